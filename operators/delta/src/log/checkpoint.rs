//! Checkpoints, written in the background so that no commit waits for one.
//!
//! A checkpoint keeps a `remove` for every file that left the table within its retention, so it grows with the commits.
//! At a fixed interval their bytes would grow with the square of that. So unless an interval is set, it grows too.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use differential_deltalake_core::error::{ErrorKind, Result, catching};

use super::checkpoint_file::write;
use super::snapshot::Snapshot;
use crate::log_context::log;
use crate::store::Store;
use crate::{log, runtime};

pub const DEFAULT_INTERVAL: u64 = 100;

/// A checkpoint waits for one commit for every so many actions of the last, which is then what a commit costs.
const ACTIONS_A_COMMIT: u64 = 100;

/// Within this time of the last it waits for more commits. One that is replaced at once helps no reader.
const RECENT: Duration = Duration::from_secs(60);
const ACTIONS_A_COMMIT_IF_RECENT: u64 = 8;

/// How many commits follow a checkpoint of so many `actions` before the next, if no interval is set.
pub fn interval_after(actions: u64, is_recent: bool) -> u64 {
    (actions / if is_recent { ACTIONS_A_COMMIT_IF_RECENT } else { ACTIONS_A_COMMIT }).max(DEFAULT_INTERVAL)
}

/// Work that follows each checkpoint, on its thread.
pub type MaintenanceTask = Box<dyn FnMut(&Store, &Snapshot) + Send>;

enum CheckpointRequest {
    /// A multiple of the interval has been passed.
    Passed(u64),
    /// This version gets a checkpoint, whatever the interval.
    Owed(u64),
    /// The run ends at this version.
    Last(u64),
}

pub struct Checkpointer {
    pub task: Option<MaintenanceTask>,
    /// Whether the next commit gets a checkpoint, whatever the interval.
    pub is_owed: bool,
    /// `None` if neither the options nor the table give one.
    interval: Option<u64>,
    /// The last version that the thread was told of.
    last: u64,
    /// The last version that this run committed.
    latest: u64,
    thread: Option<(Sender<CheckpointRequest>, JoinHandle<()>)>,
}

impl Checkpointer {
    pub fn new(interval: Option<u64>, last: Option<u64>) -> Self {
        Self { task: None, is_owed: false, interval, last: last.unwrap_or(0), latest: 0, thread: None }
    }

    /// Asks for a checkpoint of `version`, if a multiple of the interval has been passed since the last.
    pub fn committed(&mut self, store: &Store, version: u64) -> Result<()> {
        self.latest = version;
        let interval = self.interval.unwrap_or(DEFAULT_INTERVAL).max(1);
        let request = if std::mem::take(&mut self.is_owed) {
            CheckpointRequest::Owed(version)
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
            requests.send(request).unwrap_or_default();
        }
        Ok(())
    }

    /// Waits for the checkpoints that were asked for. Unless an interval is set, a run that wrote any ends with one,
    /// since every reader would replay its last commits for as long as the table rests.
    pub fn finish(&mut self) {
        if let Some((requests, thread)) = self.thread.take() {
            requests.send(CheckpointRequest::Last(self.latest)).unwrap_or_default();
            thread.join().unwrap_or_default();
        }
    }
}

/// The thread's side.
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
                    CheckpointRequest::Owed(version) => self.write(version),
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
        // Without the hint the size is not known, and to write one too many does no harm.
        let hint = self.grows.then(|| self.store.block(log::hint(&self.store)).ok()).flatten().flatten();
        let is_recent = self.written.is_some_and(|(_, at)| at.elapsed() < RECENT);
        let interval = hint.map_or(0, |last| interval_after(last.size, is_recent));
        interval <= DEFAULT_INTERVAL || hint.is_some_and(|last| version.saturating_sub(last.version) >= interval)
    }

    fn write(&mut self, version: u64) {
        let Self { store, task, .. } = self;
        let work = || {
            let snapshot = Snapshot::at(store, version)?;
            if snapshot.checkpoint_version() != Some(version) {
                write(store, &snapshot)?;
            }
            task.iter_mut().for_each(|task| task(store, &snapshot));
            Ok(())
        };
        // The table is whole without it, and the next one makes up for it.
        if let Err(error) = catching(ErrorKind::Table, work) {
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
