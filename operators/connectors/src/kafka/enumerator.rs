//! The part of a Rust program's source that runs on worker 0. It cuts the topic into epochs, and records their offsets.
//!
//! An epoch's ranges are exact, so its offsets can be recorded before any worker has read them.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use differential_deltalake_core::error::{ErrorKind, Result, bail};
use differential_deltalake_core::options::Restart;
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_dataflow::metrics::backlog::InputMeter;
use differential_deltalake_delta::runtime;
use differential_deltalake_engine::message::Offset;
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::generic::source;
use timely::dataflow::{Scope, StreamVec};

use super::POLL_INTERVAL;
use super::client::{Consumer, RangeReader};
use super::position::{Ranges, TopicPosition, TopicState, shares};
use super::records::{RecordRules, Tombstones};
use super::source::KafkaOptions;

/// How often the operator looks at the clock, and for the topic's state.
const STEP: Duration = Duration::from_millis(10);

#[derive(Clone, Serialize, Deserialize)]
pub struct SourceSplit {
    pub worker: usize,
    pub epoch: u64,
    pub ranges: Ranges,
}

/// Sends the topic's state again and again, from a thread of its own.
fn watch(KafkaOptions { address, topic, follow }: KafkaOptions) -> Result<Receiver<Result<TopicState>>> {
    let ((sender, states), consumer) = (crossbeam_channel::bounded(0), Consumer::new(&address, &topic)?);
    runtime::spawn("ddlake-topic", move || {
        for nth in 0.. {
            let state = consumer.state();
            let is_outage =
                follow && nth > 0u64 && state.as_ref().is_err_and(|error| error.kind() == ErrorKind::Storage);
            if sender.send(if is_outage { Ok(TopicState::default()) } else { state }).is_err() {
                return;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    })?;
    Ok(states)
}

/// Tells `meter` the time of the oldest unread record, from a thread of its own.
fn date_backlog(options: KafkaOptions, position: &TopicPosition, state: &TopicState, meter: InputMeter) -> Result<()> {
    const RECORDS: i64 = 8;
    let first =
        position.unread(|partition| Some(state.ranges.get(&partition)?.end.min(position.next(partition)? + RECORDS)));
    let (rules, total) = (RecordRules::new(Tombstones::Skip, false), position.total());
    let read = move || {
        RangeReader::new(&options.address, &options.topic, false)?.read(&first, &rules, &mut |batch| {
            batch.messages.origins.iter().filter_map(|own| own.time).for_each(|time| meter.on_arrival(total, time));
            Ok(true)
        })
    };
    // The workers read the same records, and report a failure.
    if state.total() > total { runtime::spawn("ddlake-topic-age", move || _ = read()).map(drop) } else { Ok(()) }
}

struct Enumerator {
    context: Rc<DataflowContext>,
    options: KafkaOptions,
    /// `None` until the first epoch.
    position: Option<TopicPosition>,
    /// The first epoch that may still get records.
    epoch: i64,
    meter: InputMeter,
}

impl Enumerator {
    fn source(&self) -> String {
        format!("{}{}", TopicPosition::prefix(""), self.options.address.name)
    }

    /// Takes the records up to `ends` for `epoch`.
    fn cut(&mut self, epoch: i64, ends: impl Fn(i32) -> Option<i64>) -> Result<(i64, Ranges)> {
        let source = self.source();
        let position = self.position.get_or_insert_default();
        let ranges = position.unread(ends);
        position.advance(ranges.iter().map(|(partition, range)| (*partition, range.end)));
        self.context.sinks.record_offset(&Offset { epoch, source, offset: position.offset() })?;
        self.meter.on_fed(position.total(), epoch + 1);
        self.epoch = epoch + 1;
        Ok((epoch, ranges))
    }

    /// The epochs that bring the dataflow up to `state`. The sinks must have claimed their tables.
    fn epochs(&mut self, state: &TopicState) -> Result<Vec<(i64, Ranges)>> {
        let (is_first, mut epochs, mut stored) = (self.position.is_none(), Vec::new(), Vec::new());
        for own in self.context.sinks.claimed_streams().filter(|_| is_first).unwrap_or_default() {
            let position = match own.restart {
                Restart::Replay => bail!(Options, "a topic cannot give its epochs again; use `resume` or `reconcile`"),
                Restart::Reconcile => TopicPosition::default(),
                _ => TopicPosition::find(&own.offsets, &self.source())?,
            };
            stored.push((own.frontier, position));
        }
        stored.sort_by_key(|(frontier, _)| *frontier);
        let position = self.position.get_or_insert_with(|| stored.first().map(|own| own.1.clone()).unwrap_or_default());
        let loss = position.follow(state, self.options.topic.skips_lost)?;
        if let Some(loss) = &loss {
            tracing::warn!("{}: {loss}, and the source goes on", self.options.address);
        }
        if is_first || loss.is_some() {
            self.meter = self.context.sinks.input_meter(self.options.address.to_string());
            self.meter.start("offsets", position.total());
        }
        self.meter.on_end(state.total());
        if is_first {
            date_backlog(self.options.clone(), position, state, self.meter.clone())?;
        }
        let ends = |partition| state.ranges.get(&partition).map(|range| range.end);
        if let (Some((lowest, _)), Some((highest, _))) = (stored.first(), stored.last()) {
            // A sink that is ahead drops the epochs before its frontier, so those must have exactly the records that it holds.
            self.context.sinks.restart_together(*lowest);
            for (frontier, own) in stored.iter().filter(|(frontier, _)| frontier > lowest) {
                epochs.push(self.cut(frontier - 1, |partition| own.next(partition))?);
            }
            self.epoch = *highest;
        }
        if is_first {
            let epoch = self.context.reserve_snapshot_epoch(self.epoch);
            self.context.sinks.announce_snapshot(epoch);
            epochs.push(self.cut(epoch, ends)?);
        } else if self.position.as_ref().is_some_and(|own| !own.unread(ends).is_empty()) {
            let epoch = self.epoch.max(self.context.next_epoch());
            self.context.advance_clock(epoch + 1);
            epochs.push(self.cut(epoch, ends)?);
        }
        Ok(epochs)
    }
}

pub fn enumerate<'scope>(
    scope: Scope<'scope, u64>,
    options: KafkaOptions,
    follows: Rc<Cell<bool>>,
) -> StreamVec<'scope, u64, SourceSplit> {
    let (context, workers) = (DataflowContext::of(scope), scope.peers());
    source::<_, CapacityContainerBuilder<Vec<_>>, _, _>(scope, "KafkaSplits", move |capability, info| {
        let activator = scope.activator_for(info.address);
        let mut running = (scope.index() == 0).then(|| (capability, watch(options.clone())));
        let mut own = Enumerator { context, options, position: None, epoch: 0, meter: InputMeter::default() };
        // The state that is under way when a follower is stopped may be older than that, so one more is taken.
        let mut states_left = if follows.get() { 2 } else { 1 };
        move |output| {
            let Some((capability, states)) = &mut running else { return };
            if own.context.check().is_err() {
                running = None;
                return;
            }
            activator.activate_after(STEP);
            let state = match states {
                _ if own.position.is_none() && own.context.sinks.claimed_streams().is_none() => return,
                Ok(states) => {
                    states.try_recv().ok().filter(|state| state.as_ref().map_or(true, |own| !own.ranges.is_empty()))
                }
                Err(error) => Some(Err(error.clone())),
            };
            states_left -= usize::from(state.is_some() && !follows.get());
            let epochs = state.map(|state| own.epochs(&state?)).transpose();
            let epochs = epochs.map_err(|error| own.context.fail(&error.at(&own.options.address))).unwrap_or_default();
            for (epoch, ranges) in epochs.unwrap_or_default() {
                let split = |(worker, ranges)| SourceSplit { worker, epoch: epoch as u64, ranges };
                output.session(&capability.delayed(&(epoch as u64))).give_iterator(shares(&ranges, workers).map(split));
            }
            if own.position.is_some() && own.context.check().is_ok() {
                own.epoch = own.epoch.max(own.context.next_epoch());
                capability.downgrade(&(own.epoch as u64));
            }
            running.take_if(|_| states_left == 0);
        }
    })
}
