//! The watcher of a job that follows its inputs. It finds the files that are new or changed and have stopped changing.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::input_file::{FileOrigin, FileSignature, InputFile};

/// The default for how long a local file must stay unchanged.
pub const DEFAULT_SETTLE: Duration = Duration::from_secs(2);

/// A file that never settles, such as a busy log, is taken after this many settle periods.
const MAX_SETTLE_PERIODS: u32 = 15;

struct WatchedFile {
    signature: FileSignature,
    /// Since when the file has had this signature.
    since: Instant,
    /// Since when the file has been waiting to be taken.
    waiting: Option<Instant>,
    /// Whether the file was in the first listing, and has not been loaded since.
    is_from_start: bool,
}

#[derive(Default)]
pub struct FileWatcher {
    seen: HashMap<String, WatchedFile>,
    has_polled: bool,
}

impl FileWatcher {
    /// Splits `found` into the files that are new or changed and have settled, and the others. With `in_order`, later
    /// files wait for earlier ones.
    pub fn take(
        &mut self,
        found: Vec<InputFile>,
        settle: Duration,
        in_order: bool,
        now: Instant,
    ) -> [Vec<InputFile>; 2] {
        let (mut before, mut is_held) = (std::mem::take(&mut self.seen), false);
        let (is_from_start, mut split) = (!std::mem::replace(&mut self.has_polled, true), [Vec::new(), Vec::new()]);
        for mut file in found {
            if self.seen.contains_key(&file.shown) {
                continue;
            }
            let new = WatchedFile { signature: file.signature.clone(), since: now, waiting: Some(now), is_from_start };
            let mut own = match before.remove(&file.shown) {
                Some(old) if old.signature == file.signature => old,
                Some(old) => WatchedFile {
                    waiting: old.waiting.or(Some(now)),
                    is_from_start: old.is_from_start && old.waiting.is_some(),
                    ..new
                },
                None => new,
            };
            // An object in a store appears atomically, so it need not settle.
            file.has_settled = matches!(file.origin, FileOrigin::Remote { .. }) || now - own.since >= settle;
            let is_due = |waiting| {
                file.signature.size > 0
                    && (file.has_settled || now - waiting >= settle.saturating_mul(MAX_SETTLE_PERIODS))
            };
            let is_taken = !is_held && own.waiting.is_some_and(is_due);
            own.waiting = own.waiting.filter(|_| !is_taken);
            is_held |= in_order && own.waiting.is_some();
            self.seen.insert(file.shown.clone(), own);
            split[usize::from(!is_taken)].push(file);
        }
        split
    }

    /// Offers a taken file again, even if it does not change. With `is_needed`, a full refresh keeps waiting for it.
    pub fn retry(&mut self, shown: &str, is_needed: bool, now: Instant) {
        if let Some(own) = self.seen.get_mut(shown) {
            (own.since, own.waiting, own.is_from_start) = (now, Some(now), own.is_from_start && is_needed);
        }
    }

    pub fn is_waiting_for(&self, shown: &str) -> bool {
        self.seen.get(shown).is_some_and(|own| own.waiting.is_some())
    }

    /// Whether any file has yet to be taken. With `from_start`, only the files of the first listing count.
    pub fn is_waiting(&self, from_start: bool) -> bool {
        self.seen
            .values()
            .any(|own| own.waiting.is_some() && own.signature.size > 0 && (own.is_from_start || !from_start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_taken_once_it_has_stayed_the_same_and_again_if_it_changes() {
        for (in_order, expected) in [(false, ["", "", "b", "a", "", "", "b"]), (true, ["", "", "", "ab", "", "", "b"])]
        {
            let (mut watcher, began) = (FileWatcher::default(), Instant::now());
            let looks = [(0, 1, 1), (1, 2, 1), (2, 2, 1), (3, 2, 1), (9, 2, 1), (10, 2, 5), (12, 2, 5)];
            let taken = looks.map(|(second, a, b)| {
                let file = |(name, size): (&str, u64)| {
                    InputFile::new(
                        FileOrigin::Local(name.into()),
                        name.into(),
                        FileSignature { size, ..FileSignature::default() },
                    )
                };
                let [taken, _] = watcher.take(
                    [("a", a), ("b", b), ("b", b)].map(file).into(),
                    DEFAULT_SETTLE,
                    in_order,
                    began + Duration::from_secs(second),
                );
                taken.into_iter().map(|file| file.shown).collect::<String>()
            });
            assert_eq!(taken, expected);
        }
    }
}
