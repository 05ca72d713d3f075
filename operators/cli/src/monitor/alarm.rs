//! Alerts, to the log and the webhook: once when a run fails, stalls or is lost, and once when its stream recovers.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_delta::runtime;
use serde::Serialize;

use super::runs::{RunView, Status};
use super::view::TableView;

/// While the webhook is down, the oldest events past this many are dropped.
const MAX_WAITING: usize = 1000;

/// The receiver of alerts. Its URL is a secret, so no message contains it.
pub struct Webhook {
    url: reqwest::Url,
    client: reqwest::Client,
}

impl Webhook {
    pub fn new(url: &str) -> Result<Self> {
        let Some(url) = reqwest::Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme())) else {
            bail!(Options, "the webhook is not an http or https URL; correct it")
        };
        let client =
            reqwest::Client::builder().timeout(Duration::from_secs(10)).redirect(reqwest::redirect::Policy::none());
        let client = client.build().map_err(|cause| {
            error!(Options, "no HTTP client can be made ({cause}); check the proxy and certificates")
        })?;
        Ok(Self { url, client })
    }

    /// Posts an event, and returns the response's status.
    fn post(&self, event: &AlarmEvent) -> Result<reqwest::StatusCode> {
        let request = self.client.post(self.url.clone()).header("content-type", "application/json");
        // An event holds only strings and integers, so serializing it cannot fail.
        let request = request.body(serde_json::to_vec(event).unwrap_or_default());
        let sent = runtime::handle()?.block_on(async { request.send().await });
        sent.map(|response| response.status()).map_err(|cause| -> Error {
            let how = if cause.is_timeout() { "does not answer" } else { "cannot be reached" };
            error!(Storage, "it {how}")
        })
    }
}

#[derive(Serialize)]
struct AlarmEvent {
    /// A status, `unreadable` or `recovered`.
    event: &'static str,
    table: String,
    path: String,
    app_id: Option<String>,
    /// The run's id.
    run: Option<String>,
    version: Option<u64>,
    epoch: Option<i64>,
    error: Option<String>,
    time: String,
    /// A one-line summary, which chat services display.
    text: String,
}

/// The alerts that have been raised for one table.
#[derive(Default)]
struct RaisedAlerts {
    /// Whether the table's runs have been evaluated before.
    evaluated: bool,
    unreadable: bool,
    /// The unhealthy runs that have been seen, by their id.
    runs: HashMap<String, Status>,
    /// The unhealthy streams, each with the time of the record that showed the problem.
    streams: HashMap<String, i64>,
}

pub struct Alarm {
    webhook: Option<Webhook>,
    tables: HashMap<String, RaisedAlerts>,
    waiting: VecDeque<AlarmEvent>,
    is_down: bool,
}

impl AlarmEvent {
    fn new(event: &'static str, view: &TableView, run: Option<&RunView>, now: i64) -> Self {
        let record = run.map(|run| &run.record);
        let subject = record.map_or(view.title().into(), |record| format!("{} ({})", view.title(), record.app_id));
        Self {
            event,
            table: view.title().into(),
            path: view.path.clone(),
            app_id: record.map(|record| record.app_id.clone()),
            run: run.map(|run| run.id.clone()),
            version: record.and_then(|record| record.version),
            epoch: record.and_then(|record| record.durable_frontier),
            error: record.map_or_else(
                || view.unreadable(now).map(String::from),
                |own| own.error.clone().or(own.retrying.clone()),
            ),
            time: super::display::instant(now, "%Y-%m-%dT%H:%M:%SZ"),
            // Chat services treat these three characters as markup.
            text: format!("{subject}: {event}").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
        }
    }
}

impl Alarm {
    pub fn new(webhook: Option<Webhook>) -> Self {
        Self { webhook, tables: HashMap::new(), waiting: VecDeque::new(), is_down: false }
    }

    pub fn evaluate(&mut self, view: &TableView, now: i64) {
        let (raised, mut events) = (self.tables.entry(view.path.clone()).or_default(), Vec::new());
        if std::mem::replace(&mut raised.unreadable, view.unreadable(now).is_some()) != raised.unreadable {
            events.push(AlarmEvent::new(if raised.unreadable { "unreadable" } else { "recovered" }, view, None, now));
        }
        let streams = view.streams();
        let current_runs: HashSet<_> = streams.values().map(|run| &run.id).collect();
        raised.runs.retain(|id, _| view.runs.get(id).is_some_and(|run| run.status.is_unhealthy()));
        for (id, run) in &view.runs {
            let status = run.status;
            // Of the runs from before the monitor started, only each stream's current run raises an alert.
            let should_alert = raised.evaluated || current_runs.contains(id);
            if status.is_unhealthy() && raised.runs.insert(id.clone(), status) != Some(status) && should_alert {
                let since = raised.streams.entry(run.record.app_id.clone()).or_default();
                *since = run.record.updated.max(*since);
                events.push(AlarmEvent::new(status.name(), view, Some(run), now));
            }
        }
        raised.evaluated |= view.read_at.is_some();
        for (app_id, run) in streams {
            let record = &run.record;
            // A run that has only just begun may be about to fail like the last.
            let has_lasted =
                record.ended || record.commits > 0 || record.updated.abs_diff(record.started) >= record.heartbeat_ms;
            let is_healthy = has_lasted && matches!(run.status, Status::Waiting | Status::Running | Status::Finished);
            if is_healthy && raised.streams.get(app_id).is_some_and(|since| *since < record.updated) {
                raised.streams.remove(app_id);
                events.push(AlarmEvent::new("recovered", view, Some(run), now));
            }
        }
        for event in events {
            let AlarmEvent { table, app_id, epoch, version, error, .. } = &event;
            tracing::warn!(table, app_id, epoch, version, error, "{}", event.event);
            if self.webhook.is_some() {
                self.waiting.push_back(event);
            }
        }
        self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING));
    }

    /// Posts the waiting events in order. After a transient failure, it keeps the rest for the next call.
    pub fn deliver(&mut self) {
        while let Some((webhook, event)) = self.webhook.as_ref().zip(self.waiting.front()) {
            let transient_error = match webhook.post(event) {
                Ok(status) if status.is_success() => None,
                Ok(status) if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
                    Some(format!("it answers {status}"))
                }
                Ok(status) => {
                    tracing::error!(table = event.table, %status, "the webhook refused an event; check its URL");
                    None
                }
                Err(error) => Some(error.to_string()),
            };
            if !std::mem::replace(&mut self.is_down, transient_error.is_some()) && self.is_down {
                tracing::warn!(
                    table = event.table,
                    cause = transient_error,
                    "the webhook is down, and its events wait"
                );
            }
            if self.is_down {
                return;
            }
            self.waiting.pop_front();
        }
    }
}
