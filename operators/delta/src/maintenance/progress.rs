//! How a long command says how far it is.

use std::cell::Cell;
use std::sync::Arc;

/// How far a command is with one of its stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What it is doing, in words for people, such as `rewriting rows`.
    pub stage: &'static str,
    /// How many of the stage's things are done.
    pub done: u64,
    /// How many there are.
    pub total: u64,
}

impl Progress {
    #[doc(hidden)]
    pub fn new(stage: &'static str, done: u64, total: u64) -> Self {
        Self { stage, done, total }
    }
}

/// Whoever asked to be told.
#[derive(Clone, Default)]
pub struct Listener(Option<Arc<dyn Fn(Progress) + Send + Sync>>);

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}

impl Listener {
    pub fn new(listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    pub fn stage(&self, stage: &'static str, total: u64) -> Stage<'_> {
        let stage = Stage { listener: self, progress: Cell::new(Progress { stage, done: 0, total }) };
        stage.advance(0);
        stage
    }
}

pub struct Stage<'a> {
    listener: &'a Listener,
    progress: Cell<Progress>,
}

impl Stage<'_> {
    pub fn advance(&self, done: u64) {
        self.progress.update(|progress| Progress { done: progress.done + done, ..progress });
        self.listener.0.iter().for_each(|listener| listener(self.progress.get()));
    }
}
