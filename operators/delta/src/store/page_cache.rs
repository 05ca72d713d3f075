//! Drops the files that have left a local table from the operating system's cache.
//!
//! A stream of updates replaces megabytes of deletion vectors in each commit. They would push live files out of the
//! cache. And on a virtual machine, a write to memory that was never used takes five times as long as one to memory that
//! was just freed.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;

use super::Store;

/// A source that follows the table reads what a commit removed. It is seldom more commits behind than this.
const KEPT_COMMITS: usize = 8;

/// A smaller file is not worth the system calls.
const MIN_BYTES: u64 = 64 << 10;

/// The files that the last commits removed, oldest first.
#[derive(Default)]
pub struct RemovedFiles(VecDeque<Vec<String>>);

impl RemovedFiles {
    /// Records a commit, with the number of bytes that it leaves unused in each file.
    pub fn on_commit(&mut self, store: &Store, unused: BTreeMap<String, u64>) {
        self.0.push_back(unused.into_iter().filter(|(_, bytes)| *bytes >= MIN_BYTES).map(|(path, _)| path).collect());
        let due = (self.0.len() > KEPT_COMMITS).then(|| self.0.pop_front()).flatten().unwrap_or_default();
        if !due.is_empty() {
            let own = store.clone();
            store.runtime.spawn_blocking(move || {
                for path in due.iter().filter(|path| own.holds(path)).filter_map(|path| own.local_path(path)) {
                    drop_from_cache(&path);
                }
            });
        }
    }
}

/// It is only advice, so a failure is ignored.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "the standard library has no `posix_fadvise`")]
fn drop_from_cache(path: &Path) {
    use std::os::fd::AsRawFd;

    if let Ok(file) = std::fs::File::open(path) {
        // SAFETY: the descriptor is open, and the other arguments are integers.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    }
}

#[cfg(not(target_os = "linux"))]
fn drop_from_cache(_: &Path) {}
