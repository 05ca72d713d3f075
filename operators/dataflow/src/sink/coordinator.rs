//! The coordinator on worker 0: it compares the workers' settings, claims the table and runs the committer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::schema;
use differential_deltalake_delta::stored_state;
use differential_deltalake_delta::stream::fencing::{ResumeState, SinkInput};
use differential_deltalake_delta::table_statistics::TableStatistics;
use differential_deltalake_engine::committer::{Claimed, Committer, CommitterEffect};
use differential_deltalake_engine::message::{ToCommitter, ToWriter};

use super::io::{CoordinatorEvent, IoEventSender, LogThread};
use super::timer::WakeTimer;
use super::wiring::SinkWiring;
use crate::control_channel::{COORDINATOR, SinkMessage};
use crate::metrics::meter::Meter;
use crate::metrics::{SinkTotals, WorkerLoad};

/// Lists the settings that must be the same on every worker.
///
/// Storage options are left out, because they may differ between machines and hold secrets.
pub fn hello(options: &SinkConfig, input: &SinkInput) -> Result<SinkMessage> {
    let mut settings = vec![
        ("library version", env!("CARGO_PKG_VERSION").into()),
        ("schema", schema::to_json(&input.schema)?),
        ("stored collections", format!("{:?}", stored_state::describe(&input.state))),
        ("time type's first epoch", input.first_epoch.to_string()),
    ];
    settings.extend(options.shared());
    Ok(SinkMessage::Hello(settings.into_iter().map(|(name, value)| (name.into(), value)).collect()))
}

enum CoordinatorState {
    /// Some worker has not sent its settings yet.
    AwaitingWorkers,
    Claiming(LogThread),
    Committing(LogThread, Box<Committer>),
}

pub struct Coordinator {
    input: SinkInput,
    /// Each worker's settings, once they have arrived.
    settings: Vec<Option<Vec<(String, String)>>>,
    state: CoordinatorState,
    timer: WakeTimer,
    meter: Arc<Meter>,
    loads: Vec<WorkerLoad>,
    table_statistics: TableStatistics,
    /// The totals that were last broadcast.
    totals: SinkTotals,
}

impl Coordinator {
    pub fn new(input: SinkInput, workers: usize, meter: Arc<Meter>) -> Self {
        Self {
            input,
            settings: vec![None; workers],
            state: CoordinatorState::AwaitingWorkers,
            timer: WakeTimer::default(),
            meter,
            loads: vec![WorkerLoad::default(); workers],
            table_statistics: TableStatistics::default(),
            totals: SinkTotals::default(),
        }
    }

    /// `None` until the table is claimed.
    pub fn committer(&mut self) -> Option<&mut Committer> {
        if let CoordinatorState::Committing(_, committer) = &mut self.state { Some(committer) } else { None }
    }

    /// Starts the claim once every worker has sent the same settings.
    pub fn on_hello(
        &mut self,
        from: usize,
        settings: Vec<(String, String)>,
        options: &SinkConfig,
        now: Duration,
        events: &IoEventSender,
    ) -> Result<()> {
        self.settings[from] = Some(settings);
        let Some(all) = self.settings.iter().map(Option::as_ref).collect::<Option<Vec<_>>>() else { return Ok(()) };
        for (worker, settings) in all.iter().enumerate() {
            let difference = all[0].iter().zip(*settings).find(|(ours, theirs)| ours != theirs);
            if let Some(((name, ours), (_, theirs))) = difference {
                bail!(
                    Options,
                    "the workers disagree on the {name}: worker 0 has {ours}, and worker {worker} has {theirs}; start \
                     every process from one build, with the same options"
                );
            }
        }
        let log = LogThread::spawn(options.clone(), self.input.clone(), now, self.meter.log_context.clone(), events)?;
        self.state = CoordinatorState::Claiming(log);
        Ok(())
    }

    pub fn on_load(&mut self, from: usize, load: WorkerLoad) {
        self.loads[from] = load;
    }

    pub fn on_event(
        &mut self,
        event: CoordinatorEvent,
        options: &SinkConfig,
        now: Duration,
        wiring: &mut SinkWiring,
    ) -> Result<()> {
        match (event, self.committer()) {
            (CoordinatorEvent::Claimed(claimed), _) => self.on_claimed(*claimed, options, now, wiring)?,
            (CoordinatorEvent::TableStatistics(statistics), _) => self.table_statistics = statistics,
            (CoordinatorEvent::Log(reply), Some(committer)) => committer.on_reply(reply, now)?,

            (CoordinatorEvent::Log(_), None) => {}
        }
        Ok(())
    }

    /// Creates the committer, and starts the workers.
    fn on_claimed(
        &mut self,
        (resume_state, claimed): (ResumeState, Claimed),
        options: &SinkConfig,
        now: Duration,
        wiring: &mut SinkWiring,
    ) -> Result<()> {
        let beginning = resume_state.beginning;
        let mut committer = Committer::new(resume_state.writer_config(options, wiring.workers)?, claimed, now);
        wiring.control.broadcast(&SinkMessage::Start(Box::new(resume_state)));
        if wiring.context.clock.is_shared() {
            // An imported table is complete only from the epoch that the shared clock has reached.
            let epoch = wiring.context.clock.reserve_snapshot_epoch(beginning.start);
            if beginning.reconcile || beginning.replace {
                committer.on_message(COORDINATOR, ToCommitter::Snapshot { epoch }, now)?;
            }
        }
        self.state = match std::mem::replace(&mut self.state, CoordinatorState::AwaitingWorkers) {
            CoordinatorState::Claiming(log) => CoordinatorState::Committing(log, Box::new(committer)),
            _ => unreachable!("only the log thread reports a claim, and it does so once"),
        };
        Ok(())
    }

    /// Runs the committer, carries out its effects, and sets a timer for when it is next due.
    pub fn work(&mut self, frontier: Option<i64>, now: Duration, wiring: &mut SinkWiring) -> Result<()> {
        let CoordinatorState::Committing(log, committer) = &mut self.state else { return Ok(()) };
        if let Some(frontier) = frontier {
            committer.on_frontier(frontier);
        }
        let due = committer.work(now);
        self.meter.on_activity(committer.activity(), committer.log_version());
        let (effects, counters, table_statistics) =
            (committer.take_effects(), committer.counters, self.table_statistics);
        let is_durable = |effect: &CommitterEffect| matches!(effect, CommitterEffect::ToAll(ToWriter::Durable { .. }));
        if effects.iter().any(is_durable)
            || (counters, table_statistics) != (self.totals.counters, self.totals.table_statistics)
        {
            let (load, skew) = total_load_and_skew(&self.loads);
            self.totals = SinkTotals { counters, table_statistics, load, skew };
            wiring.control.broadcast(&SinkMessage::Totals(self.totals));
        }
        // The effects go out even if `due` is an error, so that the workers learn of the last commit.
        for effect in effects {
            match effect {
                CommitterEffect::ToWriter(worker, message) => wiring.control.send(worker, SinkMessage::Writer(message)),
                CommitterEffect::ToAll(message) => wiring.control.broadcast(&SinkMessage::Writer(message)),
                CommitterEffect::Log(request) => log.send(request),
            }
        }
        if let Some(due) = due? {
            self.timer.schedule(due, now, &wiring.write_operator);
        }
        Ok(())
    }

    /// Stops the log thread, and waits for it until `deadline`.
    pub fn stop(self, deadline: Instant) {
        if let CoordinatorState::Claiming(log) | CoordinatorState::Committing(log, _) = self.state {
            log.stop(deadline);
        }
    }
}

/// Sums the workers' loads. The skew is the busiest worker's updates divided by the mean, and is at least 1.
fn total_load_and_skew(loads: &[WorkerLoad]) -> (WorkerLoad, f64) {
    let received = loads.iter().map(|load| load.received);
    let total = WorkerLoad { fed: loads.iter().map(|load| load.fed).sum(), received: received.clone().sum() };
    let skew = received.max().unwrap_or(0) as f64 * loads.len() as f64 / total.received.max(1) as f64;
    (total, skew.max(1.0))
}
