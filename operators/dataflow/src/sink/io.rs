//! The threads that do a sink's I/O, so that no worker waits for a store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use differential_deltalake_core::error::{Error, ErrorKind, Result, catch_panic, error};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_delta::data_files::encode::{Encoded, Encoder};
use differential_deltalake_delta::data_files::index_scan::IndexScanner;
use differential_deltalake_delta::data_files::read::{DataFileReader, RowSelector};
use differential_deltalake_delta::log_context::LogContext;
use differential_deltalake_delta::maintenance::{inline_vectors, vacuum};
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::{PARALLEL, Store};
use differential_deltalake_delta::stored_state::StateFormats;
use differential_deltalake_delta::stream::fencing::{ResumeState, SinkInput, claim, open_for_claim};
use differential_deltalake_delta::table_statistics::TableStatistics;
use differential_deltalake_engine::committer::Claimed;
use differential_deltalake_engine::compaction::job::JobResult;
use differential_deltalake_engine::log_requests::{LogReply, LogRequest};
use differential_deltalake_engine::message::{
    DataFile, FileId, LookupResult, Scan, ScannedRows, StateRun, StateUpdates,
};
use differential_deltalake_engine::writer::{JobSize, WriteJob};
use timely::scheduling::SyncActivator;
use tokio::sync::Semaphore;

use super::job_thread::{JobRequest, JobRunner};

/// A local file up to this size is stored within a few milliseconds.
const SMALL_FILE: usize = 1 << 20;

/// What an I/O thread reports to its worker.
pub enum IoEvent {
    Coordinator(CoordinatorEvent),
    Written(Vec<DataFile>, JobSize),
    LookedUp(LookupResult),
    StateStored(Option<StateRun>),
    JobDone(u64, Box<Result<JobResult>>),
    Failed(Error),
}

/// What the log thread reports to the coordinator.
pub enum CoordinatorEvent {
    Claimed(Box<(ResumeState, Claimed)>),
    Log(LogReply),
    TableStatistics(TableStatistics),
}

/// Sends events to a worker, and wakes it.
#[derive(Clone)]
pub struct IoEventSender {
    sender: Sender<IoEvent>,
    activator: Arc<SyncActivator>,
}

impl IoEventSender {
    pub fn channel(activator: SyncActivator) -> (Self, Receiver<IoEvent>) {
        let (sender, receiver) = unbounded();
        (Self { sender, activator: Arc::new(activator) }, receiver)
    }

    /// Errors are dropped, because they only mean that the worker has ended.
    pub fn send(&self, event: IoEvent) {
        self.sender.send(event).unwrap_or_default();
        self.activator.activate().unwrap_or_default();
    }

    fn tell_coordinator(&self, event: CoordinatorEvent) {
        self.send(IoEvent::Coordinator(event));
    }

    /// Runs `work` on a new thread, and reports its error or panic as an event.
    pub fn spawn(&self, name: &str, work: impl FnOnce(&IoEventSender) -> Result<()> + Send + 'static) -> Result<()> {
        let events = self.clone();
        let report =
            move || catch_panic(ErrorKind::Table, || work(&events)).unwrap_or_else(|e| events.send(IoEvent::Failed(e)));
        runtime::spawn(name, report)?;
        Ok(())
    }
}

/// When dropped, tells a thread to start no more work.
#[derive(Default)]
struct StopOnDrop(Arc<AtomicBool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// The thread that claims the table, and then serves the committer's requests to the log.
pub struct LogThread {
    requests: Sender<LogRequest>,
    stop: StopOnDrop,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

impl LogThread {
    pub fn spawn(
        options: SinkConfig,
        input: SinkInput,
        now: Duration,
        log_context: Arc<LogContext>,
        events: &IoEventSender,
    ) -> Result<Self> {
        let ((requests, queue), (running, ended), stop) = (unbounded(), bounded(0), StopOnDrop::default());
        let stopped = stop.0.clone();
        events.spawn("ddlake-log", move |events| {
            let _running: Sender<()> = running;
            let now = now.as_millis() as i64;
            let store = open_for_claim(&options, &input, &log_context, now)?;
            let (resume_state, claimed, mut log) = claim(&store, &options, &input, now)?;
            // The committer treats the commits that replace inline deletion vectors as another program's compactions.
            if log.may_have_inline_vectors {
                inline_vectors::replace(&store, &options)?;
            }
            log.checkpointer.task = Some(vacuum::automatic(options.auto_vacuum));
            events.tell_coordinator(CoordinatorEvent::TableStatistics(log.table_statistics));
            events.tell_coordinator(CoordinatorEvent::Claimed(Box::new((resume_state, claimed))));
            for request in queue.iter().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                let (before, reply) = (log.table_statistics, log.handle(request)?);
                if log.table_statistics != before {
                    events.tell_coordinator(CoordinatorEvent::TableStatistics(log.table_statistics));
                }
                if let Some(reply) = reply {
                    events.tell_coordinator(CoordinatorEvent::Log(reply));
                }
            }
            Ok(())
        })?;
        Ok(Self { requests, stop, ended })
    }

    /// A send fails only if the thread has failed, and the thread reports that error itself.
    pub fn send(&self, request: LogRequest) {
        self.requests.send(request).unwrap_or_default();
    }

    /// Stops the thread. Unless the store is stalled, nothing is committed after this returns.
    pub fn stop(self, deadline: Instant) {
        drop((self.stop, self.requests));
        // Nothing is ever sent: the error is the expected disconnection, or the timeout.
        self.ended.recv_deadline(deadline).unwrap_or_default();
    }
}

pub enum FileJob {
    Write(WriteJob),
    StoreState(Vec<StateUpdates>, i64),
    Scan(Scan, Arc<Layout>),
    ReadBack(i64, Vec<DataFile>, Arc<Layout>),
}

/// What a scan or a read-back job delivers to the writer.
pub enum FileReadResult {
    Scanned(ScannedRows),
    /// Lists the files that are missing from the store.
    ScanEnded(Vec<(FileId, Error)>),
    /// Rows of an epoch that was flushed eagerly.
    RowsReadBack(i64, RecordBatch),
    ReadBackEnded,
}

/// Encodes, uploads and scans one worker's data files.
pub struct FileThread {
    jobs: Sender<FileJob>,
    requests: Sender<JobRequest>,
    /// The channel is bounded, so that reading cannot run far ahead of the worker.
    pub results: Receiver<FileReadResult>,
    _stop: StopOnDrop,
}

impl FileThread {
    pub fn spawn(
        SinkConfig { location, app_id, .. }: SinkConfig,
        resume_state: ResumeState,
        state_formats: StateFormats,
        worker: usize,
        log_context: Arc<LogContext>,
        events: &IoEventSender,
    ) -> Result<Self> {
        let ((jobs, queue), (reads, results), stop) = (unbounded(), bounded(8), StopOnDrop::default());
        let (stopped, (requests, request_queue)) = (stop.0.clone(), unbounded());
        events.spawn("ddlake-files", move |events| {
            let (store, uploads) = (Store::open_on(&location, &log_context)?, Arc::new(Semaphore::new(PARALLEL)));
            resume_state.check_visible(&store, worker)?;
            let ResumeState { table_id, seed, has_backups, .. } = resume_state;
            let runner = JobRunner {
                store: store.clone(),
                table_id,
                app_id,
                seed,
                has_backups,
                state_formats,
                stopped: stopped.clone(),
            };
            runner.clone().spawn(request_queue, events)?;
            let mut encoder = Encoder::default();
            let deliver = |read| {
                reads.send(read).map_err(|_| error!(Aborted, "the sink has stopped"))?;
                // An error means that the worker has ended, which the next send reports.
                events.activator.activate().unwrap_or_default();
                Ok(())
            };
            for job in queue.iter().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                match job {
                    FileJob::Write(job) => write_files(&store, &mut encoder, job, (&uploads, &queue), events)?,
                    FileJob::StoreState(updates, frontier) => events.send(IoEvent::StateStored(runner.state().store(
                        &runner.state_formats,
                        &updates,
                        frontier,
                    )?)),
                    FileJob::Scan(scan, layout) => {
                        let scanner = IndexScanner { store: &store, layout: &layout, seed };
                        let missing = scanner.scan(scan, &mut |found| deliver(FileReadResult::Scanned(found)))?;
                        deliver(FileReadResult::ScanEnded(missing))?;
                    }
                    FileJob::ReadBack(epoch, files, layout) => {
                        let (reader, picks) = (
                            DataFileReader { store: &store, layout: &layout, columns: &layout.all() },
                            files.iter().map(|file| (file, RowSelector::All)),
                        );
                        reader.read(&picks.collect::<Vec<_>>(), &mut |rows| {
                            deliver(FileReadResult::RowsReadBack(epoch, rows.batch))
                        })?;
                        deliver(FileReadResult::ReadBackEnded)?;
                        // A failed delete only leaves an unreferenced file, which vacuum removes.
                        for file in &files {
                            store.block(store.delete(&file.path)).unwrap_or_default();
                        }
                    }
                }
            }
            Ok(())
        })?;
        Ok(Self { jobs, requests, results, _stop: stop })
    }

    /// A send fails only if the thread has failed, and the thread reports that error itself.
    pub fn send(&self, job: FileJob) {
        self.jobs.send(job).unwrap_or_default();
    }

    /// As [`Self::send`], for the thread of lookups and background jobs.
    pub fn request(&self, request: JobRequest) {
        self.requests.send(request).unwrap_or_default();
    }
}

/// Encodes and uploads a job's files. Each upload overlaps with encoding the next file.
fn write_files(
    store: &Store,
    encoder: &mut Encoder,
    mut job: WriteJob,
    (uploads, queue): (&Arc<Semaphore>, &Receiver<FileJob>),
    events: &IoEventSender,
) -> Result<()> {
    let mut puts = Vec::new();
    let is_single_file = job.files.len() == 1;
    for plan in job.files {
        let (file, bytes) = match encoder.encode(&job.layout, &plan)? {
            Encoded::Whole(file, bytes) => (file, bytes),
            Encoded::Unended(size) => {
                job.size.open_file_bytes = size;
                continue;
            }
        };
        // Store the file on this thread: there is nothing to overlap with, and a commit is waiting.
        if is_single_file && store.is_local && bytes.len() <= SMALL_FILE && queue.is_empty() {
            store.put_fresh_now(&file.path, bytes)?;
            events.send(IoEvent::Written(vec![file], job.size));
            return Ok(());
        }
        let (store, uploads) = (store.clone(), uploads.clone());
        puts.push(store.runtime.clone().spawn(async move {
            let _permit = uploads.acquire().await;
            store.put_fresh(&file.path, bytes).await.map(|()| file)
        }));
    }
    let events = events.clone();
    store.runtime.spawn(async move {
        let stored =
            puts.into_iter().map(async |put| put.await.map_err(|e| error!(Storage(e), "an upload failed: {e}"))?);
        let stored = futures::future::try_join_all(stored.collect::<Vec<_>>()).await;
        events.send(stored.map_or_else(IoEvent::Failed, |files| IoEvent::Written(files, job.size)));
    });
    Ok(())
}
