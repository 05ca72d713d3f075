//! Several sinks on one input: restarting them together, and reading their tables at one epoch.

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{Restart, Trigger};
use differential_deltalake_engine::message::ToCommitter;
use timely::worker::Worker;

use super::handle::{DeltaSink, ResumePoint};
use crate::epoch::{Epoch, to_epoch, to_time};

/// The resume points of sinks that share an input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResumePoints<T> {
    /// Where the input resumes: the lowest of the sinks' points, or the highest if they reconcile.
    pub shared: ResumePoint<T>,
    /// Each sink's own point, in the order given.
    pub sinks: Vec<ResumePoint<T>>,
}

/// Restarts sinks that share an input, which a crash may have left at different frontiers.
///
/// A sink that is ahead drops the updates before its own frontier. So the records that you feed again before that
/// frontier must be exactly those before that sink's own offsets. Sinks that reconcile all do so at the highest
/// frontier. Call this on each worker that feeds input, before it feeds any.
pub fn resume_together<T: Epoch>(worker: &mut Worker, sinks: &[&DeltaSink<T>]) -> Result<ResumePoints<T>> {
    let reconciles = |sink: &&DeltaSink<T>| sink.node.borrow().options.on_restart == Some(Restart::Reconcile);
    if sinks.iter().any(reconciles) && !sinks.iter().all(reconciles) {
        bail!(
            Options,
            "only some of the sinks have `on_restart = reconcile`; set it on all, or give them separate inputs"
        );
    }
    let points = sinks.iter().map(|sink| sink.resume_point(worker)).collect::<Result<Vec<_>>>()?;
    let (lowest, highest) = (points.iter().min_by_key(|p| &p.epoch), points.iter().max_by_key(|p| &p.epoch));
    let Some(shared) = if sinks.iter().any(reconciles) { highest } else { lowest }.cloned() else {
        bail!(Options, "`resume_together` was given no sink; give it those that share an input");
    };
    let epoch = to_epoch(&shared.epoch)?;
    for sink in sinks {
        sink.node.borrow_mut().tell_committer(ToCommitter::RestartTogether { epoch });
    }
    Ok(ResumePoints { shared, sinks: points })
}

/// An epoch that several tables all hold.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CommonEpoch<T> {
    /// The latest epoch that every sink has made durable.
    pub epoch: T,
    /// Each table's version that holds the updates up to and including it, in the order given.
    pub versions: Vec<u64>,
}

/// The latest epoch that all `sinks` have made durable, and the versions at which a reader can join
/// their tables. The sinks need [`Trigger::Epoch`].
///
/// It does not wait. It is `None` until every sink has passed the highest of their resume epochs.
pub fn common_epoch<T: Epoch>(sinks: &[&DeltaSink<T>]) -> Result<Option<CommonEpoch<T>>> {
    sinks.iter().try_for_each(|sink| sink.check())?;
    let nodes: Vec<_> = sinks.iter().map(|sink| sink.node.borrow()).collect();
    if let Some(options) = nodes.iter().map(|node| &node.options).find(|options| options.trigger != Trigger::Epoch) {
        let (table, trigger) = (&options.location, options.trigger);
        bail!(Options, "{table} has `trigger = {trigger}`, so not every epoch has a version; set `trigger = epoch`");
    }
    let Some(frontier) = nodes.iter().map(|node| node.progress.frontier).min().flatten() else { return Ok(None) };
    let versions = nodes.iter().map(|node| {
        let commits = &node.progress.recent_commits;
        let start = node.resume_state.as_ref().filter(|start| start.beginning.start < frontier)?;
        // With `Trigger::Epoch` a commit changes rows only at its last epoch. The exception is the first commit of a
        // run that replaces or reconciles the rows.
        let covered = commits.partition_point(|commit| commit.epochs.end <= frontier);
        let whole_run = commits.front().is_none_or(|first| first.epochs.start == start.beginning.start);
        let unchanged = whole_run && !start.beginning.replace && !start.beginning.reconcile;
        covered.checked_sub(1).map(|last| commits[last].version).or(unchanged.then_some(start.version))
    });
    let Some(versions) = versions.collect() else { return Ok(None) };
    Ok(Some(CommonEpoch { epoch: to_time(frontier - 1)?, versions }))
}
