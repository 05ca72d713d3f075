//! The threads that do a source's I/O. Each reads a little ahead, and ends once its channels are dropped.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic, error};
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::source::fetch::{FetchedUpdates, fetch};
use differential_deltalake_delta::source::follower::{NextVersion, OpenedSourceTable, SourceBegin};
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_delta::source::read_plan::{ReadRequest, ReadTask, SourceSummary, VersionRead};
use differential_deltalake_delta::store::Store;
use timely::scheduling::SyncActivator;

use super::position::Position;
use crate::metrics::backlog::InputMeter;

/// How often the log's end is looked for, while the follower is too busy to reach it.
const LOOK_PERIOD: Duration = Duration::from_secs(1);

/// The request and result channels of an I/O thread.
pub struct SourceThread<In, Out> {
    pub requests: Sender<In>,
    pub results: Receiver<Result<Out>>,
}

impl<In: Send + 'static, Out: Send + 'static> SourceThread<In, Out> {
    pub fn spawn(
        name: &str,
        activator: Arc<SyncActivator>,
        work: impl FnOnce(&Receiver<In>, &dyn Fn(Out) -> Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let ((requests, queue), (sender, results)) = (unbounded(), bounded(4));
        runtime::spawn(name, move || {
            let send = |result| {
                sender.send(result).map_err(|_| error!(Aborted, "the source has stopped"))?;
                activator.activate().map_err(|_| error!(Aborted, "the worker has stopped"))
            };
            // If the error cannot be sent, the source has stopped and nobody is left to tell.
            catch_panic(ErrorKind::Table, || work(&queue, &|result| send(Ok(result))))
                .or_else(|error| send(Err(error)))
                .unwrap_or_default();
        })?;
        Ok(Self { requests, results })
    }

    /// A send fails only if the thread has ended, and a thread that failed reports its error itself.
    pub fn send(&self, request: In) {
        self.requests.send(request).unwrap_or_default();
    }
}

pub enum ToFollower {
    /// With the sinks' positions, and the meter that tells them how far they are behind.
    Begin(SourceBegin, Vec<Position>, InputMeter),
    StopFollowing,
}

/// What the split enumerator needs to know about the table.
pub struct OpenedTable {
    pub id: String,
    pub changelog: bool,
    pub bucketing: String,
    /// The last version to read that exists already.
    pub latest: u64,
}

pub enum FollowerEvent {
    /// Answered by [`ToFollower::Begin`].
    Opened(OpenedTable),
    Read(Box<VersionRead>),
    End,
}

/// Starts the thread that reads the log, on worker 0.
pub fn follow(options: SourceConfig, activator: Arc<SyncActivator>) -> Result<SourceThread<ToFollower, FollowerEvent>> {
    SourceThread::spawn("ddlake-follow", activator, move |requests, send| {
        let store = Store::open(&options.location)?;
        let opening = OpenedSourceTable::new(&store, &options)?;
        send(FollowerEvent::Opened(OpenedTable {
            id: opening.id.clone(),
            changelog: opening.changelog,
            bucketing: opening.bucketing(),
            latest: opening.last_existing(),
        }))?;
        let mut stop = false;
        let (mut follower, held, meter) = loop {
            match requests.recv() {
                Ok(ToFollower::Begin(begin, positions, meter)) => {
                    positions.iter().try_for_each(|position| position.check_history(&opening))?;
                    break (opening.begin(begin)?, positions.iter().map(|own| own.version).min().flatten(), meter);
                }
                Ok(ToFollower::StopFollowing) => stop = true,
                Err(_) => return Ok(()),
            }
        };
        let known = follower.known_versions();
        meter.start("versions", held.map_or(known.start, |held| held + 1));
        meter.on_end(known.end);
        let follows = options.follow && options.until.is_none();
        let _watching = follows.then(|| watch_end(store.clone(), meter.clone())).transpose()?;
        let poll = options.poll_interval.unwrap_or(Duration::from_millis(if store.is_local { 20 } else { 500 }));
        loop {
            if let Some(error) = options.writer_failure.get() {
                return Err(error.clone());
            } else if stop {
                follower.stop_following()?;
            }
            let wait = match follower.next_version()? {
                NextVersion::Read(read) => {
                    let time = read.time.filter(|_| !read.tasks.is_empty());
                    meter.on_arrival(read.version, time.unwrap_or_else(runtime::now));
                    send(FollowerEvent::Read(read)).map(|()| Duration::ZERO)?
                }
                NextVersion::Wait => {
                    meter.on_end(follower.known_versions().end);
                    poll.max(Duration::from_millis(1))
                }
                NextVersion::End => return send(FollowerEvent::End),
            };
            stop = match requests.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                request => request.is_ok(),
            };
        }
    })
}

/// Keeps `meter` told of the log's end, until the result is dropped.
fn watch_end(store: Store, meter: InputMeter) -> Result<Sender<()>> {
    let (watching, ended) = bounded(0);
    runtime::spawn("ddlake-log-end", move || {
        while ended.recv_timeout(LOOK_PERIOD) == Err(RecvTimeoutError::Timeout) {
            // The follower reports a store that fails.
            if let Some(Ok(end)) = meter.stale_end(LOOK_PERIOD).map(|known| store.block(store.log.end(&store, known))) {
                meter.on_end(end);
            }
        }
    })?;
    Ok(watching)
}

pub enum FetchEvent {
    Updates(FetchedUpdates),
    /// One assignment has been read completely.
    Done(SourceSummary),
}

/// A version, and the tasks of it that one worker reads.
pub type SplitAssignment = (u64, ReadRequest, Vec<ReadTask>);

/// Starts the thread that reads and decodes one worker's data files.
pub fn fetcher(
    location: TableLocation,
    activator: Arc<SyncActivator>,
) -> Result<SourceThread<SplitAssignment, FetchEvent>> {
    SourceThread::spawn("ddlake-fetch", activator, move |requests: &Receiver<SplitAssignment>, send| {
        let store = Store::open(&location)?;
        requests.iter().try_for_each(|(version, request, tasks)| {
            let counts = fetch(&store, &request, &tasks, &mut |updates| send(FetchEvent::Updates(updates)));
            send(FetchEvent::Done(counts.map_err(|error| error.at(format_args!("version {version}")))?))
        })
    })
}
