//! Progress reports from long-running commands.

use std::cell::Cell;
use std::sync::Arc;

/// The progress of one stage of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What the command is doing, for display, such as `rewriting rows`.
    pub stage: &'static str,
    /// How many of the stage's units of work are done.
    pub done: u64,
    /// How many units the stage has.
    pub total: u64,
}

impl Progress {
    #[doc(hidden)]
    pub fn new(stage: &'static str, done: u64, total: u64) -> Self {
        Self { stage, done, total }
    }
}

/// The caller's progress callback, if there is one.
#[derive(Clone, Default)]
pub struct ProgressListener(Option<Arc<dyn Fn(Progress) + Send + Sync>>);

impl std::fmt::Debug for ProgressListener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}

impl ProgressListener {
    pub fn new(listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    pub fn stage(&self, stage: &'static str, total: u64) -> ProgressStage<'_> {
        let stage = ProgressStage { listener: self, progress: Cell::new(Progress { stage, done: 0, total }) };
        stage.advance(0);
        stage
    }
}

pub struct ProgressStage<'a> {
    listener: &'a ProgressListener,
    progress: Cell<Progress>,
}

impl ProgressStage<'_> {
    pub fn advance(&self, done: u64) {
        self.progress.update(|progress| Progress { done: progress.done + done, ..progress });
        if let Some(listener) = &self.listener.0 {
            listener(self.progress.get());
        }
    }
}
