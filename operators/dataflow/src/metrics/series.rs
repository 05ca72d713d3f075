//! A sink's time series in the `metrics` facade, named by Prometheus's conventions.

use std::time::Duration;

use differential_deltalake_delta::log_context::LogContext;
use differential_deltalake_engine::message::Commit;
use metrics::{Counter, Gauge, Histogram, Label};

use super::Metrics;
use super::backlog::InputLag;

/// A series' name without the `ddlake_` prefix, its help text, and how to read its value.
type SeriesDefinition<T> = (&'static str, &'static str, fn(&Metrics) -> T);

const WORKER_COUNTERS: &[SeriesDefinition<u64>] = &[
    ("updates_in_total", "Updates fed on the worker", |m| m.updates_in),
    ("worker_updates_total", "Updates that the exchange gave to the worker", |m| m.worker_updates),
    ("backpressure_seconds_total", "Time for which the worker's input was held back", |m| m.backpressure.as_secs()),
    ("store_retries_total", "Requests to the store that were made again", |m| m.store_retries),
];

const WORKER_GAUGES: &[SeriesDefinition<f64>] = &[
    ("index_rows", "Keys in the worker's index", |m| m.index_rows as f64),
    ("index_bytes", "Memory of the worker's index", |m| m.index_bytes as f64),
];

const COUNTERS: &[SeriesDefinition<u64>] = &[
    ("commits_total", "Commits of epochs", |m| m.commit_count),
    ("rows_added_total", "Rows written", |m| m.rows_added),
    ("rows_removed_total", "Rows deleted", |m| m.rows_removed),
    ("files_added_total", "Data files that commits of epochs wrote", |m| m.files_added),
    ("written_bytes_total", "Bytes that commits of epochs wrote", |m| m.bytes_written),
    ("commit_retries_total", "Puts of a commit that got no clear reply", |m| m.commit_retries),
    ("conflicts_total", "Versions that another writer took first", |m| m.conflicts),
    ("stale_updates_total", "Updates dropped for a lower sequence", |m| m.stale_updates),
    ("rejected_records_total", "Bad records that went to the rejects file", |m| m.rejected_records),
    ("rejected_files_total", "Input files that were set aside whole", |m| m.rejected_files),
    ("restarts_total", "Times that the run started again by itself after an error", |m| m.restarts),
    ("compactions_total", "Commits of compactions", |m| m.compactions),
    ("compaction_failures_total", "Compactions that failed", |m| m.compaction_failures),
    ("compaction_written_bytes_total", "Bytes that compactions wrote", |m| m.compaction_bytes),
];

const GAUGES: &[SeriesDefinition<f64>] = &[
    ("input_frontier", "The first epoch that is still open", |m| m.input_frontier.unwrap_or(0) as f64),
    ("durable_frontier", "The first epoch that is not durable", |m| m.durable_frontier.unwrap_or(0) as f64),
    ("lag_epochs", "Epochs that are closed and not durable", |m| m.lag_epochs as f64),
    ("lag_seconds", "Age of the oldest input or closed epoch that is not durable", |m| m.lag.as_secs_f64()),
    ("stalled_seconds", "Time that work has waited with nothing becoming durable", |m| m.stalled.as_secs_f64()),
    ("version", "The version of the last commit of epochs", |m| m.version.unwrap_or(0) as f64),
    ("files", "Live files of the table", |m| m.files as f64),
    ("small_files", "Live files below a quarter of the target size", |m| m.small_files as f64),
    ("table_bytes", "Size of the live files", |m| m.table_bytes as f64),
    ("dead_rows", "Rows that deletion vectors hide", |m| m.dead_rows as f64),
    ("worker_skew_ratio", "The busiest worker's updates over the mean", |m| m.skew),
];

type CounterSeries = (Counter, fn(&Metrics) -> u64, u64);
type GaugeSeries = (Gauge, fn(&Metrics) -> f64);

pub(crate) struct Series {
    /// Each counter remembers the value that it last published. It is raised by the difference, because a process's
    /// runs add up.
    counters: Vec<CounterSeries>,
    gauges: Vec<GaugeSeries>,
    apply_duration: Histogram,
    /// Only on worker 0.
    sink: Option<SinkSeries>,
}

struct SinkSeries {
    labels: [Label; 2],
    trigger: Gauge,
    running: Gauge,
    failures: Counter,
    commits: Histogram,
    stages: [Histogram; 4],
}

macro_rules! define_register_fn {
    ($register:ident, $describe:ident, $Kind:ty) => {
        pub fn $register(name: &str, help: &'static str, labels: &[Label]) -> $Kind {
            metrics::$describe!(format!("ddlake_{name}"), help);
            metrics::$register!(format!("ddlake_{name}"), labels.to_vec())
        }
    };
}

define_register_fn!(counter, describe_counter, Counter);
define_register_fn!(gauge, describe_gauge, Gauge);
define_register_fn!(histogram, describe_histogram, Histogram);

impl Series {
    /// Registers the series with the recorder that is installed now.
    pub fn new(log_context: &LogContext, worker: usize) -> Self {
        let sink_labels = [
            Label::new("table", log_context.table.clone()),
            Label::new("app_id", log_context.app_id.clone().unwrap_or_default()),
        ];
        let with = |name, value: String| [&sink_labels[..], &[Label::new(name, value)]].concat();
        let worker_labels = with("worker", worker.to_string());
        let apply_duration =
            histogram("worker_duration_seconds", "The worker's time to apply an interval of epochs", &worker_labels);
        let mut series = Self { counters: Vec::new(), gauges: Vec::new(), apply_duration, sink: None };
        series.add(WORKER_COUNTERS, WORKER_GAUGES, &worker_labels);
        if worker == 0 {
            series.add(COUNTERS, GAUGES, &sink_labels);
            let stage = |stage: &str| {
                histogram("stage_duration_seconds", "A commit's time in a stage", &with("stage", stage.into()))
            };
            series.sink = Some(SinkSeries {
                labels: sink_labels.clone(),
                trigger: gauge("trigger_seconds", "The period of the trigger, or 0", &sink_labels),
                running: gauge("running", "Whether the run goes on", &sink_labels),
                failures: counter("failures_total", "Runs that ended with an error", &sink_labels),
                commits: histogram(
                    "commit_duration_seconds",
                    "From an interval's barrier until its epochs were durable",
                    &sink_labels,
                ),
                stages: ["apply", "queue", "write", "commit"].map(stage),
            });
        }
        series
    }

    fn add(&mut self, counters: &[SeriesDefinition<u64>], gauges: &[SeriesDefinition<f64>], labels: &[Label]) {
        self.counters.extend(counters.iter().map(|(name, help, value)| (counter(name, help, labels), *value, 0)));
        self.gauges.extend(gauges.iter().map(|(name, help, value)| (gauge(name, help, labels), *value)));
    }

    /// `succeeded` is set once, at the run's end.
    pub fn publish(&mut self, metrics: &Metrics, succeeded: Option<bool>) {
        for (counter, value, published) in &mut self.counters {
            let new = value(metrics).saturating_sub(*published);
            counter.increment(new);
            *published += new;
        }
        for (gauge, value) in &self.gauges {
            gauge.set(value(metrics));
        }
        if let Some(sink) = &self.sink {
            sink.running.set(u8::from(succeeded.is_none()));
            sink.failures.increment(u64::from(succeeded == Some(false)));
            for InputLag { input, unit, backlog, lag } in &metrics.inputs {
                let mut labels = [&sink.labels[..], &[Label::new("input", input.clone())]].concat();
                gauge("input_lag_seconds", "Age of the oldest part of the input that is not durable", &labels)
                    .set(*lag);
                labels.push(Label::new("unit", *unit));
                gauge("input_backlog", "How much of the input is not durable", &labels).set(*backlog as f64);
            }
        }
    }

    pub fn on_trigger(&self, period: Duration) {
        self.sink.iter().for_each(|sink| sink.trigger.set(period));
    }

    pub fn on_applied(&self, took: Duration) {
        self.apply_duration.record(took);
    }

    pub fn on_commit(&self, Commit { elapsed, stages, .. }: &Commit) {
        let Some(sink) = &self.sink else { return };
        sink.commits.record(*elapsed);
        let times = [stages.apply, stages.queue, stages.write, stages.commit];
        for (stage, took) in sink.stages.iter().zip(times) {
            stage.record(took);
        }
    }
}
