//! The `/metrics` and `/health` endpoints of a whole process.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use differential_deltalake_core::error::{Result, error};
use hyper::{Response, StatusCode};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::json;

use super::http::{self, TEXT, reply};
use super::meter::Meter;

/// A run that has stalled for this long is not healthy.
pub const STALLED: Duration = Duration::from_secs(300);

/// Histogram buckets in seconds, from a local commit to a large load.
const BUCKETS: [f64; 18] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0];

/// For each table and `app_id`, the index of this process's first worker and its meter for the latest run.
type MeterRegistry = BTreeMap<(String, Option<String>), (usize, Arc<Meter>)>;

static METERS: OnceLock<Mutex<MeterRegistry>> = OnceLock::new();

fn registry() -> Option<MutexGuard<'static, MeterRegistry>> {
    Some(METERS.get()?.lock().unwrap_or_else(PoisonError::into_inner))
}

pub(super) fn register(meter: &Arc<Meter>, worker: usize) {
    let (Some(mut registry), stream) =
        (registry(), (meter.log_context.table.clone(), meter.log_context.app_id.clone()))
    else {
        return;
    };
    if registry.get(&stream).is_none_or(|(first, _)| worker <= *first) {
        registry.insert(stream, (worker, meter.clone()));
    }
}

/// Serves `/metrics` for Prometheus, and `/health`, until the process ends. Returns the address that it listens on.
///
/// Call it once, before any sink is built. It installs the recorder of the `metrics` facade, so the program's own
/// metrics are served too. A program with another recorder needs none of this, and finds the sinks' metrics there.
///
/// ```
/// let address = differential_deltalake::serve_metrics("127.0.0.1:0")?;
/// println!("see http://{address}/metrics");
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
pub fn serve_metrics(address: impl ToString) -> Result<SocketAddr> {
    let (listener, address) = http::bind(&address.to_string())?;
    let installed = PrometheusBuilder::new().set_buckets(&BUCKETS).and_then(PrometheusBuilder::install_recorder);
    let recorder = installed.map_err(|_| {
        error!(Options, "the process has a metrics recorder already; serve that one, which gets the sinks' metrics too")
    })?;
    METERS.get_or_init(Mutex::default);
    let upkeep = recorder.clone();
    let handler = move |request: &hyper::http::request::Parts| match request.uri.path() {
        "/metrics" => reply(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", recorder.render()),
        "/health" => health(STALLED),
        _ => reply(StatusCode::NOT_FOUND, TEXT, "There are /metrics and /health here.\n"),
    };
    http::serve(listener, handler, move || upkeep.run_upkeep())?;
    Ok(address)
}

fn health(stall_after: Duration) -> Response<String> {
    let meters: Vec<_> =
        registry().iter().flat_map(|registry| registry.values()).map(|(_, meter)| meter.clone()).collect();
    let (mut healthy, mut sinks) = (true, Vec::new());
    for meter in meters {
        let metrics = meter.snapshot();
        // The error's text is left out, because it may quote a row. The log has it.
        let run = meter.status();
        let status = match run.outcome {
            Some(Ok(())) => "finished",
            Some(Err(_)) => "failed",
            None if metrics.stalled > stall_after => "stalled",
            None if run.retrying.is_some() => "retrying",
            None => "running",
        };
        healthy &= !matches!(status, "failed" | "stalled");
        sinks.push(json!({
            "table": meter.log_context.table,
            "app_id": meter.log_context.app_id,
            "status": status,
            "durable_frontier": metrics.durable_frontier,
            "lag_seconds": metrics.lag.as_secs_f64(),
        }));
    }
    let status = if healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    reply(status, "application/json", format!("{}\n", json!({ "healthy": healthy, "sinks": sinks })))
}

#[cfg(test)]
mod tests {
    use differential_deltalake_core::options::SinkConfig;

    use super::*;

    #[test]
    fn a_stalled_or_failed_run_is_unhealthy_until_it_goes_on_or_is_replaced() {
        METERS.get_or_init(Mutex::default);
        let (options, says) = (SinkConfig::new("t"), |stall_after, status: &str| {
            let health = health(stall_after);
            assert!(health.body().contains(status), "{health:?}");
            health.status().as_u16()
        });
        let meter = Meter::new(&options, 0);
        meter.on_claim(0, 0);
        assert_eq!(says(Duration::ZERO, "running"), 200);
        meter.on_frontier(1);
        std::thread::sleep(Duration::from_millis(1));
        assert_eq!((says(Duration::ZERO, "stalled"), says(STALLED, "running")), (503, 200));
        meter.on_durable(1);
        assert_eq!(says(Duration::ZERO, "running"), 200);
        meter.end(Err(error!(Storage, "down")));
        assert_eq!(says(STALLED, "failed"), 503);
        Meter::new(&options, 0).end(Ok(()));
        assert_eq!(says(STALLED, "finished"), 200);
    }
}
