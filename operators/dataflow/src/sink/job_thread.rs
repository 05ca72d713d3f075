//! The thread that answers a writer's lookups in the stored index, and that starts its background jobs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::Receiver;
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_delta::compaction::jobs;
use differential_deltalake_delta::log_context::log;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stored_index::{IndexFolder, RunReader};
use differential_deltalake_delta::stored_state::{StateFolder, StateFormats};
use differential_deltalake_engine::compaction::job::{BackgroundJob, JobWork};
use differential_deltalake_engine::message::Lookup;

use super::io::{IoEvent, IoEventSender};

pub enum JobRequest {
    Lookup(Lookup, Arc<Layout>),
    /// Each job runs on a thread of its own.
    Job(BackgroundJob, Arc<Layout>),
}

#[derive(Clone)]
pub struct JobRunner {
    pub store: Store,
    pub table_id: String,
    pub app_id: String,
    pub seed: u64,
    pub has_backups: bool,
    pub state_formats: StateFormats,
    pub stopped: Arc<AtomicBool>,
}

impl JobRunner {
    fn index<'a>(&'a self, layout: &'a Layout) -> IndexFolder<'a> {
        IndexFolder { store: &self.store, layout, table_id: &self.table_id }
    }

    pub fn state(&self) -> StateFolder<'_> {
        StateFolder { store: &self.store, app_id: &self.app_id, has_backups: self.has_backups }
    }

    pub fn spawn(self, requests: Receiver<JobRequest>, events: &IoEventSender) -> Result<()> {
        events.spawn("ddlake-lookups", move |events| {
            let mut reader = RunReader::default();
            for request in requests.iter().take_while(|_| !self.stopped.load(Ordering::SeqCst)) {
                match request {
                    JobRequest::Lookup(lookup, layout) => {
                        let found = reader.look_up(self.index(&layout), self.seed, lookup)?;
                        self.index(&layout).disown(&found.lost_runs);
                        events.send(IoEvent::LookedUp(found));
                    }
                    JobRequest::Job(job, layout) => self.clone().start(job, layout, events)?,
                }
            }
            Ok(())
        })
    }

    fn start(self, job: BackgroundJob, layout: Arc<Layout>, events: &IoEventSender) -> Result<()> {
        events.spawn("ddlake-job", move |events| {
            let (id, context) = (job.id, &self.store.log_context);
            let warning = match job.work {
                JobWork::Prepare { .. } | JobWork::StoreVectors(_) => None,
                JobWork::Compact(_) => Some("a compaction failed, and is tried again later"),
                JobWork::MergeState(_) => Some("the stored state could not be merged, which is tried again later"),
                _ => Some("the index could not be stored, which is tried again later"),
            };
            let state = (self.state(), &self.state_formats);
            let done = catch_panic(ErrorKind::Table, || jobs::run(self.index(&layout), state, job, &self.stopped));
            if let Some((error, warning)) =
                done.as_ref().err().filter(|error| error.kind() != ErrorKind::Aborted).zip(warning)
            {
                log!(WARN, context, error = error.to_string(), "{warning}");
            }
            events.send(IoEvent::JobDone(id, done.into()));
            Ok(())
        })
    }
}
