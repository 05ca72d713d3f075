//! The logging and metrics flags that every command takes.

use std::sync::atomic::{AtomicBool, Ordering};

use differential_deltalake_core::error::Result;
use differential_deltalake_delta::log_context::FAILURES;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The `tracing` target of a command's messages to the user, when they go into the log.
pub const USER_MESSAGES: &str = "ddlake";

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[command(next_help_heading = "Monitoring")]
pub struct MonitoringFlags {
    /// Serve /metrics and /health on this address, such as 127.0.0.1:9464
    #[arg(long, global = true, value_name = "ADDR")]
    metrics_addr: Option<String>,
    /// With json, every line on standard error is an object
    #[arg(long, global = true, default_value = "text", value_name = "FORMAT", value_parser = ["text", "json"])]
    log_format: String,
    /// From info on, each commit is logged [default: warn, or info with json]
    #[arg(long, global = true, value_name = "LEVEL", value_parser = ["error", "warn", "info"])]
    log_level: Option<String>,
}

impl MonitoringFlags {
    pub fn start(self) -> Result<()> {
        let is_json = self.log_format == "json";
        let usual = if is_json { LevelFilter::INFO } else { LevelFilter::WARN };
        let level = self.log_level.and_then(|level| level.parse().ok()).unwrap_or(usual);
        // With text logs, the command prints its error as the last line anyway, so do not log it twice.
        let failures = if is_json || level > LevelFilter::WARN { level } else { LevelFilter::OFF };
        let filter = Targets::new().with_targets([
            ("differential_deltalake", level),
            (USER_MESSAGES, level),
            (FAILURES, failures),
        ]);
        let log = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_ansi(false)
            .with_target(false)
            .log_internal_errors(false);
        let log = if is_json { log.json().flatten_event(true).boxed() } else { log.boxed() };
        // This fails only if a subscriber is installed already, and that one then gets the events.
        tracing_subscriber::registry().with(log).with(filter).try_init().unwrap_or_default();
        IS_JSON.store(is_json, Ordering::Relaxed);
        if let Some(address) = self.metrics_addr {
            crate::say(&format!(
                "metrics are at http://{}/metrics",
                differential_deltalake_dataflow::metrics::server::serve_metrics(address)?
            ));
        }
        Ok(())
    }
}

pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}
