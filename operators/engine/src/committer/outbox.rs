//! The effects that the committer asks its caller to carry out.

use crate::compaction::job::BackgroundJob;
use crate::log_requests::{LogRequest, Token};
use crate::message::{Coalescing, ToWriter};

#[derive(Debug)]
pub enum CommitterEffect {
    ToWriter(usize, ToWriter),
    ToAll(ToWriter),
    /// Any reply goes to [`Committer::on_reply`](super::Committer::on_reply).
    Log(LogRequest),
    /// Answered by [`Committer::on_done`](super::Committer::on_done).
    Job(BackgroundJob),
}

/// Queues effects in order, and issues the ids by which their results are recognised.
pub struct CommitterOutbox {
    effects: Vec<CommitterEffect>,
    last_token: Token,
    last_job: u64,
}

impl CommitterOutbox {
    pub fn new(seed: u64) -> Self {
        Self { effects: Vec::new(), last_token: Token::from(seed) << 64, last_job: 0 }
    }

    pub fn take(&mut self) -> Vec<CommitterEffect> {
        std::mem::take(&mut self.effects)
    }

    pub fn send(&mut self, worker: usize, message: ToWriter) {
        self.effects.push(CommitterEffect::ToWriter(worker, message));
    }

    pub fn send_coalescing(&mut self, messages: Vec<(usize, Coalescing)>) {
        for (worker, message) in messages {
            self.send(worker, ToWriter::Coalescing(message));
        }
    }

    pub fn broadcast(&mut self, message: ToWriter) {
        self.effects.push(CommitterEffect::ToAll(message));
    }

    pub fn log(&mut self, request: LogRequest) {
        self.effects.push(CommitterEffect::Log(request));
    }

    pub fn new_token(&mut self) -> Token {
        self.last_token += 1;
        self.last_token
    }

    /// The id that the next job must have.
    pub fn next_job_id(&self) -> u64 {
        self.last_job + 1
    }

    pub fn start_job(&mut self, job: BackgroundJob) {
        self.last_job = job.id;
        self.effects.push(CommitterEffect::Job(job));
    }
}
