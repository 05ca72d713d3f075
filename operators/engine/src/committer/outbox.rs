//! The effects that the committer asks its caller to carry out.

use differential_deltalake_core::row::layout::Layout;

use crate::compaction::job::{BackgroundJob, JobWork, Owners};
use crate::log_requests::{LogRequest, Token};
use crate::message::{Coalescing, ToWriter, VectorChanges};

#[derive(Debug)]
pub enum CommitterEffect {
    ToWriter(usize, ToWriter),
    ToAll(ToWriter),
    /// Any reply goes to [`Committer::on_reply`](super::Committer::on_reply).
    Log(LogRequest),
}

/// Queues effects in order, and issues the ids by which their results are recognised.
pub struct CommitterOutbox {
    effects: Vec<CommitterEffect>,
    last_token: Token,
    last_job: u64,
    /// For each worker, the jobs that it is running.
    jobs: Vec<Vec<u64>>,
    /// The worker that got the last job.
    last_worker: usize,
}

impl CommitterOutbox {
    pub fn new(seed: u64, workers: usize) -> Self {
        Self {
            effects: Vec::new(),
            last_token: Token::from(seed) << 64,
            last_job: 0,
            jobs: vec![Vec::new(); workers],
            last_worker: 0,
        }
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

    /// Gives a job to the next of the workers that run the fewest, and returns its id.
    pub fn start_job(&mut self, layout: &Layout, owners: Option<Owners>, work: JobWork) -> u64 {
        let (id, workers) = (self.next_job_id(), self.jobs.len());
        let in_turn = (1..=workers).map(|step| (self.last_worker + step) % workers);
        let worker = in_turn.min_by_key(|worker| self.jobs[*worker].len()).expect("there is a worker");
        self.jobs[worker].push(id);
        (self.last_job, self.last_worker) = (id, worker);
        self.send(worker, ToWriter::Job(BackgroundJob { id, table_spec: layout.table_spec.clone(), owners, work }));
        id
    }

    /// Asks a worker to store deletion vectors, and returns the id of that job.
    pub fn store_vectors(&mut self, worker: usize, changes: VectorChanges) -> u64 {
        self.last_job += 1;
        self.send(worker, ToWriter::StoreVectors(self.last_job, changes));
        self.last_job
    }

    pub fn on_job_done(&mut self, worker: usize, id: u64) {
        self.jobs[worker].retain(|job| *job != id);
    }
}
