//! Tracks the input files that a run skips, and why.

use std::collections::{BTreeMap, HashMap};

use crate::job::Observer;

/// Only this many files are reported by name for each reason. The rest are counted.
const NOTED_FILES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SkipReason {
    Loaded,
    Moved,
    Changed,
    Late,
    Forgotten,
    Hidden,
    Empty,
    Open,
    OpenLastLine,
    Waiting,
}

impl SkipReason {
    /// The reason as the end of a sentence that begins "it is".
    fn text(self) -> &'static str {
        match self {
            Self::Loaded => "already loaded",
            Self::Moved => "already loaded under another name",
            Self::Changed => "changed since it was loaded",
            Self::Late => "older by name than a loaded file",
            Self::Forgotten => "older than the horizon",
            Self::Hidden => "hidden or temporary by name",
            Self::Empty => "empty",
            Self::Open => "still being written",
            Self::OpenLastLine => "still being written, and loaded up to its last whole line",
            Self::Waiting => "waiting for a file that is still being written",
        }
    }
}

#[derive(Default)]
pub struct SkippedFiles {
    /// `None` for a file that this run reads.
    files: HashMap<String, Option<SkipReason>>,
    noted: HashMap<SkipReason, usize>,
}

impl SkippedFiles {
    pub fn add(&mut self, shown: &str, reason: SkipReason, observer: &dyn Observer) {
        let before = self.files.get(shown).copied();
        if before == Some(Some(reason)) || (before == Some(None) && reason == SkipReason::Loaded) {
            return;
        }
        self.files.insert(shown.into(), Some(reason));
        let noted = self.noted.entry(reason).or_default();
        *noted += 1;
        match reason {
            _ if *noted > NOTED_FILES => {}
            SkipReason::Changed => observer.note(&format!("skipping {shown}: it has changed since it was loaded")),
            SkipReason::OpenLastLine => observer.note(&format!("{shown} is {}", reason.text())),
            _ => observer.note(&format!("skipping {shown}: it is {}", reason.text())),
        }
    }

    pub fn read(&mut self, shown: &str) {
        self.files.insert(shown.into(), None);
    }

    /// Forgets the temporary and empty files that are no longer `found`.
    pub fn keep_only(&mut self, found: &[(String, SkipReason)]) {
        let found: std::collections::HashSet<_> = found.iter().map(|(shown, _)| shown).collect();
        self.files.retain(|shown, reason| {
            !matches!(reason, Some(SkipReason::Hidden | SkipReason::Empty)) || found.contains(shown)
        });
    }

    pub fn count_into(&self, counts: &mut BTreeMap<String, u64>) {
        for reason in self.files.values().flatten() {
            *counts.entry(reason.text().into()).or_default() += 1;
        }
    }
}
