//! Schedules checkpoints, and writes them on a background thread so that no commit waits for one.
//!
//! A checkpoint keeps a `remove` for every file that left the table within the retention period, so it grows with the
//! number of commits. At a fixed interval, the total checkpoint bytes would grow quadratically. So unless an interval
//! is configured, the interval grows with the checkpoint's size.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic};

use super::checkpoint_file::write;
use super::snapshot::Snapshot;
use crate::log_context::log;
use crate::store::Store;
use crate::{log, runtime};

pub const DEFAULT_INTERVAL: u64 = 100;

/// The interval is one commit for this many actions in the last checkpoint. That bounds the checkpoint cost per commit.
const ACTIONS_PER_COMMIT: u64 = 100;

/// The interval is longer while the last checkpoint is this recent. A checkpoint that is replaced at once helps no
/// reader.
const RECENT: Duration = Duration::from_secs(60);
const ACTIONS_PER_COMMIT_IF_RECENT: u64 = 8;

/// How many commits to wait after a checkpoint with this many `actions`, if no interval is configured.
pub fn interval_after(actions: u64, is_recent: bool) -> u64 {
    (actions / if is_recent { ACTIONS_PER_COMMIT_IF_RECENT } else { ACTIONS_PER_COMMIT }).max(DEFAULT_INTERVAL)
}

/// Work that runs after each checkpoint, on the checkpoint thread.
pub type MaintenanceTask = Box<dyn FnMut(&Store, &Snapshot) + Send>;

enum CheckpointRequest {
    /// A multiple of the interval has been passed.
    Passed(u64),
    /// This version gets a checkpoint, whatever the interval.
    Forced(u64),
    /// The run ends at this version.
    Last(u64),
}

/// The committer's handle on the checkpoint thread, which starts with the first request.
pub struct Checkpointer {
    pub task: Option<MaintenanceTask>,
    /// Whether the next commit gets a checkpoint, whatever the interval.
    pub is_forced: bool,
    /// `None` if neither the options nor the table's properties set one.
    interval: Option<u64>,
    /// The last version that was sent to the thread.
    last: u64,
    /// The last version that this run committed.
    latest: u64,
    thread: Option<(Sender<CheckpointRequest>, JoinHandle<()>)>,
}

impl Checkpointer {
    pub fn new(interval: Option<u64>, last: Option<u64>) -> Self {
        Self { task: None, is_forced: false, interval, last: last.unwrap_or(0), latest: 0, thread: None }
    }

    /// Requests a checkpoint of `version` if one is forced, or if a multiple of the interval was passed since the last.
    pub fn committed(&mut self, store: &Store, version: u64) -> Result<()> {
        self.latest = version;
        let interval = self.interval.unwrap_or(DEFAULT_INTERVAL).max(1);
        let request = if std::mem::take(&mut self.is_forced) {
            CheckpointRequest::Forced(version)
        } else if version / interval > self.last / interval {
            CheckpointRequest::Passed(version)
        } else {
            return Ok(());
        };
        self.last = version;
        if self.thread.is_none() {
            let (requests, queue) = unbounded();
            let writer = CheckpointWriter {
                store: store.clone(),
                task: self.task.take(),
                grows: self.interval.is_none(),
                written: None,
            };
            self.thread = Some((requests, runtime::spawn("ddlake-checkpoint", move || writer.run(&queue))?));
        }
        if let Some((requests, _)) = &self.thread {
            // The send fails only if the thread has panicked, and the table is complete without checkpoints.
            let _ = requests.send(request);
        }
        Ok(())
    }

    /// Waits for the requested checkpoints. Unless an interval is configured, a run that wrote any checkpoint also ends
    /// with one. Otherwise every reader would replay the run's last commits for as long as the table is idle.
    pub fn finish(&mut self) {
        if let Some((requests, thread)) = self.thread.take() {
            // Both fail only if the thread has panicked. A missing checkpoint must not fail a run that has committed.
            let _ = requests.send(CheckpointRequest::Last(self.latest));
            let _ = thread.join();
        }
    }
}

/// The state of the checkpoint thread.
struct CheckpointWriter {
    store: Store,
    task: Option<MaintenanceTask>,
    /// Whether the interval grows with the checkpoints.
    grows: bool,
    /// The version of this run's last checkpoint, and when that was written.
    written: Option<(u64, Instant)>,
}

impl CheckpointWriter {
    fn run(mut self, queue: &Receiver<CheckpointRequest>) {
        let mut waiting = None;
        loop {
            let (first, mut last) = (queue.recv_timeout(RECENT), None);
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return;
            }
            for request in first.into_iter().chain(queue.try_iter()) {
                match request {
                    CheckpointRequest::Passed(version) => waiting = Some(version),
                    CheckpointRequest::Forced(version) => self.write(version),
                    CheckpointRequest::Last(version) => last = Some(version),
                }
            }
            if let Some(version) = waiting.take_if(|version| self.is_due(*version)) {
                self.write(version);
            }
            if let Some(last) = last {
                if self.grows && self.written.is_some_and(|(version, _)| last >= version + DEFAULT_INTERVAL / 10) {
                    self.write(last);
                }
                return;
            }
        }
    }

    fn is_due(&self, version: u64) -> bool {
        // Without `_last_checkpoint` the size is unknown, so write one: an extra checkpoint does no harm.
        let hint = self.grows.then(|| self.store.block(log::hint(&self.store)).ok()).flatten().flatten();
        let is_recent = self.written.is_some_and(|(_, at)| at.elapsed() < RECENT);
        let interval = hint.map_or(0, |last| interval_after(last.size, is_recent));
        interval <= DEFAULT_INTERVAL || hint.is_some_and(|last| version.saturating_sub(last.version) >= interval)
    }

    fn write(&mut self, version: u64) {
        let Self { store, task, .. } = self;
        let work = || {
            store.block(store.log.publish(store, version))?;
            let snapshot = Snapshot::at(store, version)?;
            if snapshot.checkpoint_version() != Some(version) {
                write(store, &snapshot)?;
            }
            if let Some(task) = task {
                task(store, &snapshot);
            }
            Ok(())
        };
        // Only warn: the table is complete without this checkpoint, and the next one covers the same commits.
        if let Err(error) = catch_panic(ErrorKind::Table, work) {
            log!(
                WARN,
                store.log_context,
                checkpoint = version,
                error = error.to_string(),
                "a checkpoint could not be written"
            );
        }
        self.written = Some((version, Instant::now()));
    }
}
