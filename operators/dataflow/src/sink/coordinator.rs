//! What worker 0 does beside writing: it compares the workers, claims the table and runs the committer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::schema;
use differential_deltalake_delta::stream::fencing::{ResumeState, SinkInput};
use differential_deltalake_delta::table_statistics::TableStatistics;
use differential_deltalake_engine::committer::{Claimed, Committer, CommitterEffect};
use differential_deltalake_engine::message::ToWriter;

use super::io::{IoEventSender, LogThread, LogThreadRequest};
use crate::control_channel::{ControlChannel, SinkMessage};
use crate::metrics::meter::Meter;
use crate::metrics::{Load, Totals};

/// What must be the same on every worker. Storage options may differ between machines, and hold secrets.
pub fn hello(options: &SinkConfig, input: &SinkInput) -> Result<SinkMessage> {
    let mut facts = vec![
        ("library version", env!("CARGO_PKG_VERSION").into()),
        ("schema", schema::to_json(&input.schema)?),
        ("time type's first epoch", input.first_epoch.to_string()),
    ];
    facts.extend(options.shared());
    Ok(SinkMessage::Hello(facts.into_iter().map(|(name, value)| (name.into(), value)).collect()))
}

pub struct Coordinator {
    input: SinkInput,
    hellos: Vec<Option<Vec<(String, String)>>>,
    log: Option<LogThread>,
    /// From the claim on.
    pub committer: Option<Committer>,
    meter: Arc<Meter>,
    pub loads: Vec<Load>,
    pub table_statistics: TableStatistics,
    /// As the workers were last told.
    totals: Totals,
}

impl Coordinator {
    pub fn new(input: SinkInput, workers: usize, meter: Arc<Meter>) -> Self {
        let (hellos, loads) = (vec![None; workers], vec![Load::default(); workers]);
        Self {
            input,
            hellos,
            log: None,
            committer: None,
            meter,
            loads,
            table_statistics: TableStatistics::default(),
            totals: Totals::default(),
        }
    }

    /// Begins the claim once every worker has said the same.
    pub fn on_hello(
        &mut self,
        from: usize,
        facts: Vec<(String, String)>,
        options: &SinkConfig,
        now: Duration,
        events: &IoEventSender,
    ) -> Result<()> {
        self.hellos[from] = Some(facts);
        let Some(all) = self.hellos.iter().map(Option::as_ref).collect::<Option<Vec<_>>>() else { return Ok(()) };
        for (worker, facts) in all.iter().enumerate() {
            if let Some(((name, ours), (_, theirs))) = all[0].iter().zip(*facts).find(|(ours, theirs)| ours != theirs) {
                bail!(
                    Options,
                    "the workers disagree on the {name}: worker 0 has {ours}, and worker {worker} has {theirs}; start \
                     every process from one build, with the same options"
                );
            }
        }
        self.log =
            Some(LogThread::spawn(options.clone(), self.input.clone(), now, self.meter.log_context.clone(), events)?);
        Ok(())
    }

    pub fn on_claimed(
        &mut self,
        (start, claimed): (ResumeState, Claimed),
        options: &SinkConfig,
        now: Duration,
        control: &mut ControlChannel,
    ) -> Result<()> {
        self.committer = Some(Committer::new(start.run(options, self.hellos.len())?, claimed, now));
        control.broadcast(&SinkMessage::Start(Box::new(start)));
        Ok(())
    }

    /// Runs the committer, and gives the time at which it is next due.
    pub fn work(&mut self, now: Duration, control: &mut ControlChannel) -> Result<Option<Duration>> {
        let (Some(committer), Some(log)) = (&mut self.committer, &self.log) else { return Ok(None) };
        let due = committer.work(now);
        self.meter.on_activity(committer.activity());
        let (effects, counters, table_statistics) =
            (committer.take_effects(), committer.counters, self.table_statistics);
        let is_durable = |effect: &CommitterEffect| matches!(effect, CommitterEffect::ToAll(ToWriter::Durable { .. }));
        if effects.iter().any(is_durable)
            || (counters, table_statistics) != (self.totals.counters, self.totals.table_statistics)
        {
            let (fed, given) = (self.loads.iter().map(|load| load.fed), self.loads.iter().map(|load| load.given));
            let load = Load { fed: fed.sum(), given: given.clone().sum() };
            let skew = given.max().unwrap_or(0) as f64 * self.loads.len() as f64 / load.given.max(1) as f64;
            self.totals = Totals { counters, table_statistics, load, skew: skew.max(1.0) };
            control.broadcast(&SinkMessage::Totals(self.totals));
        }
        // Even before an error, so that the workers learn of the last commit.
        for effect in effects {
            match effect {
                CommitterEffect::ToWriter(worker, message) => control.send(worker, SinkMessage::Writer(message)),
                CommitterEffect::ToAll(message) => control.broadcast(&SinkMessage::Writer(message)),
                CommitterEffect::Log(request) => log.send(LogThreadRequest::Log(request)),
                CommitterEffect::Job(job) => log.send(LogThreadRequest::Job(job)),
            }
        }
        due
    }

    pub fn stop(self, deadline: Instant) {
        self.log.into_iter().for_each(|log| log.stop(deadline));
    }
}
