//! The threads that do a source's I/O. Each runs a little ahead, and ends once its channels are gone.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use differential_deltalake_core::error::{ErrorKind, Result, catching, error};
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::source::fetch::{FetchedUpdates, fetch};
use differential_deltalake_delta::source::follower::{Begin, NextVersion, Opening};
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_delta::source::step::{ReadRequest, ReadTask, SourceSummary, VersionRead};
use differential_deltalake_delta::store::Store;
use timely::scheduling::SyncActivator;

/// A thread's two channels.
pub struct Thread<In, Out> {
    pub orders: Sender<In>,
    pub results: Receiver<Result<Out>>,
}

impl<In: Send + 'static, Out: Send + 'static> Thread<In, Out> {
    fn spawn(
        name: &str,
        activator: Arc<SyncActivator>,
        work: impl FnOnce(&Receiver<In>, &dyn Fn(Out) -> Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let ((orders, queue), (sender, results)) = (unbounded(), bounded(4));
        runtime::spawn(name, move || {
            let send = |result| {
                sender.send(result).map_err(|_| error!(Aborted, "the source has stopped"))?;
                activator.activate().map_err(|_| error!(Aborted, "the worker has stopped"))
            };
            catching(ErrorKind::Table, || work(&queue, &|result| send(Ok(result))))
                .or_else(|error| send(Err(error)))
                .unwrap_or_default();
        })?;
        Ok(Self { orders, results })
    }

    /// If the thread has failed, its error is on its way.
    pub fn send(&self, order: In) {
        self.orders.send(order).unwrap_or_default();
    }
}

pub enum ToFollower {
    Begin(Begin),
    StopFollowing,
}

/// What the director needs to know of the table.
pub struct OpenedTable {
    pub id: String,
    pub changelog: bool,
    pub bucketing: String,
}

pub enum Followed {
    /// Answered by [`ToFollower::Begin`].
    Opened(OpenedTable),
    Step(Box<VersionRead>),
    End,
}

pub fn follow(options: SourceConfig, activator: Arc<SyncActivator>) -> Result<Thread<ToFollower, Followed>> {
    Thread::spawn("ddlake-follow", activator, move |orders, send| {
        let store = Store::open(&options.location)?;
        let opening = Opening::new(&store, &options)?;
        send(Followed::Opened(OpenedTable {
            id: opening.id.clone(),
            changelog: opening.changelog,
            bucketing: opening.bucketing(),
        }))?;
        let mut stop = false;
        let mut follower = loop {
            match orders.recv() {
                Ok(ToFollower::Begin(begin)) => break opening.begin(begin)?,
                Ok(ToFollower::StopFollowing) => stop = true,
                Err(_) => return Ok(()),
            }
        };
        let poll = options.poll_interval.unwrap_or(Duration::from_millis(if store.is_local { 20 } else { 500 }));
        loop {
            if stop {
                follower.stop_following()?;
            }
            let wait = match follower.next()? {
                NextVersion::Step(step) => send(Followed::Step(step)).map(|()| Duration::ZERO)?,
                NextVersion::Wait => poll.max(Duration::from_millis(1)),
                NextVersion::End => return send(Followed::End),
            };
            stop = match orders.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                order => order.is_ok(),
            };
        }
    })
}

pub enum Fetched {
    Updates(FetchedUpdates),
    /// That was all of one order.
    Done(SourceSummary),
}

/// A version, and one worker's share of it.
pub type SplitAssignment = (u64, ReadRequest, Vec<ReadTask>);

pub fn fetcher(location: TableLocation, activator: Arc<SyncActivator>) -> Result<Thread<SplitAssignment, Fetched>> {
    Thread::spawn("ddlake-fetch", activator, move |orders: &Receiver<SplitAssignment>, send| {
        let store = Store::open(&location)?;
        orders.iter().try_for_each(|(version, request, tasks)| {
            let counts = fetch(&store, &request, &tasks, &mut |updates| send(Fetched::Updates(updates)));
            send(Fetched::Done(counts.map_err(|error| error.at(format_args!("version {version}")))?))
        })
    })
}
