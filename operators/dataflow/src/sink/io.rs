//! The threads that do a sink's I/O, so that no worker waits for a store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use differential_deltalake_core::error::{Error, ErrorKind, Result, catching, error};
use differential_deltalake_core::options::{SinkConfig, TableLocation};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_delta::compaction::jobs;
use differential_deltalake_delta::data_files::encode::{Encoded, Encoder};
use differential_deltalake_delta::data_files::index_scan::Scanner;
use differential_deltalake_delta::data_files::read::{DataFileReader, Pick};
use differential_deltalake_delta::log_context::{LogContext, log};
use differential_deltalake_delta::maintenance::{inline_vectors, vacuum};
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::{PARALLEL, Store};
use differential_deltalake_delta::stream::fencing::{ResumeState, SinkInput, claim};
use differential_deltalake_delta::table_statistics::TableStatistics;
use differential_deltalake_engine::committer::Claimed;
use differential_deltalake_engine::compaction::job::{self, JobResult};
use differential_deltalake_engine::log_requests::{LogReply, LogRequest};
use differential_deltalake_engine::message::{DataFile, FileId, Scan, ScannedRows};
use differential_deltalake_engine::writer::{JobSize, WriteJob};
use timely::scheduling::SyncActivator;
use tokio::sync::Semaphore;

/// A local file up to this size is stored within a few milliseconds.
const SMALL_FILE: usize = 1 << 20;

pub enum IoEvent {
    Claimed(Box<(ResumeState, Claimed)>),
    Log(LogReply),
    TableStatistics(TableStatistics),
    Done(u64, Result<JobResult>),
    Written(Vec<DataFile>, JobSize),
    Failed(Error),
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

    /// A worker that is gone needs no news.
    fn send(&self, event: IoEvent) {
        self.sender.send(event).unwrap_or_default();
        self.activator.activate().unwrap_or_default();
    }

    fn spawn(&self, name: &str, work: impl FnOnce(&IoEventSender) -> Result<()> + Send + 'static) -> Result<()> {
        let events = self.clone();
        let report =
            move || catching(ErrorKind::Table, || work(&events)).unwrap_or_else(|e| events.send(IoEvent::Failed(e)));
        runtime::spawn(name, report).map(drop)
    }
}

/// Tells a thread to begin nothing more, when dropped.
#[derive(Default)]
struct Stop(Arc<AtomicBool>);

impl Drop for Stop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

pub enum LogThreadRequest {
    Log(LogRequest),
    /// It gets a thread of its own.
    Job(job::BackgroundJob),
}

/// Claims the table, and then serves the committer.
pub struct LogThread {
    requests: Sender<LogThreadRequest>,
    stop: Stop,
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
        let ((requests, queue), (running, ended), stop) = (unbounded(), bounded(0), Stop::default());
        let stopped = stop.0.clone();
        events.spawn("ddlake-log", move |events| {
            let _running: Sender<()> = running;
            let store = Store::open_on(&options.location, &log_context)?;
            let (start, claimed, mut log) = claim(&store, &options, &input, now.as_millis() as i64)?;
            // To the committer, these commits are another program's compactions.
            if log.may_have_inline_vectors {
                inline_vectors::replace(&store, &options)?;
            }
            log.checkpointer.task = Some(vacuum::automatic(options.auto_vacuum));
            events.send(IoEvent::TableStatistics(log.table_statistics));
            events.send(IoEvent::Claimed(Box::new((start, claimed))));
            for request in queue.iter().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                match request {
                    LogThreadRequest::Log(request) => {
                        let (before, reply) = (log.table_statistics, log.handle(request)?);
                        if log.table_statistics != before {
                            events.send(IoEvent::TableStatistics(log.table_statistics));
                        }
                        reply.into_iter().for_each(|reply| events.send(IoEvent::Log(reply)))
                    }
                    LogThreadRequest::Job(job) => run_job(store.clone(), job, stopped.clone(), events)?,
                }
            }
            Ok(())
        })?;
        Ok(Self { requests, stop, ended })
    }

    /// If the thread has failed, its error is on its way.
    pub fn send(&self, request: LogThreadRequest) {
        self.requests.send(request).unwrap_or_default();
    }

    /// Stops the thread. Unless the store is stalled, nothing is committed after this returns.
    pub fn stop(self, deadline: Instant) {
        drop((self.stop, self.requests));
        self.ended.recv_deadline(deadline).unwrap_or_default();
    }
}

fn run_job(store: Store, job: job::BackgroundJob, stopped: Arc<AtomicBool>, events: &IoEventSender) -> Result<()> {
    events.spawn("ddlake-rewrite", move |events| {
        let done = catching(ErrorKind::Table, || jobs::run(&store, &job, &stopped));
        if let Some(error) = done.as_ref().err().filter(|error| job.compacts && error.kind() != ErrorKind::Aborted) {
            log!(WARN, store.log_context, error = error.to_string(), "a compaction failed, and is tried again later");
        }
        events.send(IoEvent::Done(job.id, done));
        Ok(())
    })
}

pub enum FileJob {
    Write(WriteJob),
    Scan(Scan, Arc<Layout>),
    ReadBack(i64, Vec<DataFile>, Arc<Layout>),
}

/// What a job reads.
pub enum Read {
    Found(ScannedRows),
    /// With the files that the store no longer has.
    ScanEnded(Vec<(FileId, Error)>),
    /// `None` is the end.
    RowsReadBack(Option<(i64, RecordBatch)>),
}

/// Encodes, uploads and scans one worker's data files.
pub struct FileThread {
    jobs: Sender<FileJob>,
    /// Bounded, so that reading keeps pace with the worker.
    pub read: Receiver<Read>,
    _stop: Stop,
}

impl FileThread {
    pub fn spawn(
        location: TableLocation,
        start: ResumeState,
        worker: usize,
        log_context: Arc<LogContext>,
        events: &IoEventSender,
    ) -> Result<Self> {
        let ((jobs, queue), (reads, read), stop) = (unbounded(), bounded(8), Stop::default());
        let stopped = stop.0.clone();
        events.spawn("ddlake-files", move |events| {
            let (store, uploads) = (Store::open_on(&location, &log_context)?, Arc::new(Semaphore::new(PARALLEL)));
            start.check_visible(&store, worker)?;
            let mut encoder = Encoder::default();
            let deliver = |read| {
                reads.send(read).map_err(|_| error!(Aborted, "the sink has stopped"))?;
                events.activator.activate().unwrap_or_default();
                Ok(())
            };
            for job in queue.iter().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                match job {
                    FileJob::Write(job) => write(&store, &mut encoder, job, (&uploads, &queue), events)?,
                    FileJob::Scan(scan, layout) => {
                        let scanner = Scanner { store: &store, layout: &layout, seed: start.seed };
                        let missing = scanner.scan(scan, &mut |found| deliver(Read::Found(found)))?;
                        deliver(Read::ScanEnded(missing))?;
                    }
                    FileJob::ReadBack(epoch, files, layout) => {
                        let (reader, picks) = (
                            DataFileReader { store: &store, layout: &layout, columns: &layout.all() },
                            files.iter().map(|file| (file, Pick::All)),
                        );
                        reader.read(&picks.collect::<Vec<_>>(), &mut |rows| {
                            deliver(Read::RowsReadBack(Some((epoch, rows.batch))))
                        })?;
                        deliver(Read::RowsReadBack(None))?;
                        // One that stays is litter, which vacuum removes.
                        files.iter().for_each(|file| store.block(store.delete(&file.path)).unwrap_or_default());
                    }
                }
            }
            Ok(())
        })?;
        Ok(Self { jobs, read, _stop: stop })
    }

    pub fn send(&self, job: FileJob) {
        self.jobs.send(job).unwrap_or_default();
    }
}

/// Encodes a job's files. Their uploads overlap the encoding of the next.
fn write(
    store: &Store,
    encoder: &mut Encoder,
    mut job: WriteJob,
    (uploads, queue): (&Arc<Semaphore>, &Receiver<FileJob>),
    events: &IoEventSender,
) -> Result<()> {
    let mut puts = Vec::new();
    let is_lone = job.files.len() == 1;
    for plan in job.files {
        let (file, bytes) = match encoder.encode(&job.layout, &plan)? {
            Encoded::Whole(file, bytes) => (file, bytes),
            Encoded::Unended(size) => {
                job.size.unended = size;
                continue;
            }
        };
        // There is nothing to overlap, and a commit is waiting.
        if is_lone && store.is_local && bytes.len() <= SMALL_FILE && queue.is_empty() {
            store.put_fresh_now(&file.path, bytes)?;
            events.send(IoEvent::Written(vec![file], job.size));
            return Ok(());
        }
        let (store, uploads) = (store.clone(), uploads.clone());
        puts.push(store.runtime.clone().spawn(async move {
            let _turn = uploads.acquire().await;
            store.put_fresh(&file.path, bytes).await.map(|()| file)
        }));
    }
    let events = events.clone();
    store.runtime.spawn(async move {
        let stored =
            puts.into_iter().map(async |put| put.await.map_err(|e| error!(Storage, "an upload failed: {e}"))?);
        let stored = futures::future::try_join_all(stored.collect::<Vec<_>>()).await;
        events.send(stored.map_or_else(IoEvent::Failed, |files| IoEvent::Written(files, job.size)));
    });
    Ok(())
}
