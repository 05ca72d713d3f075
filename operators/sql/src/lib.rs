//! SQL as incremental dataflows into tables.
//!
//! ```text
//! script ─► statements ─ audit ─► DataFusion's plan ─ compile ─► nodes ─► batches, through differential where there is state
//! ```
//!
//! DataFusion parses and plans. Expressions get their types and meaning in `bind` and `functions`, and are evaluated by
//! Arrow's kernels, some of DataFusion's, and our own. None of its execution is used.

mod aggregate;
mod audit;
mod bind;
mod calendar;
mod casts;
mod comparison;
mod compile;
mod dataflow;
mod expression;
mod functions;
mod join;
mod limits;
mod lineage;
mod parse;
mod rewrite;
mod rows;
mod script;
mod statement;
mod step;
mod sums;
mod syntax;
mod types;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use differential_deltalake_connectors::{Job, Loaded, Observer, Settings, run};
use differential_deltalake_core::error::{ErrorKind, Result, catching, error};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_dataflow::cluster::Cluster;
use differential_deltalake_delta::maintenance::progress::Progress;

/// A script of `CREATE CONNECTION` and `INSERT INTO … SELECT … WITH (…)` statements, with its inputs.
///
/// Each `INSERT` keeps a table. Running it again adds what is new in the inputs, and else changes nothing.
///
/// ```
/// use differential_deltalake::Sql;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let (orders, table) = (folder.path().join("orders.csv"), folder.path().join("spent"));
/// # std::fs::write(&orders, "customer,amount\nann,2\nann,3\nbob,4\n").unwrap();
/// let loaded = Sql::new("INSERT INTO spent SELECT customer, sum(amount) AS total FROM orders GROUP BY customer")
///     .input("orders", orders)
///     .set("table_path", &table.to_string_lossy())?
///     .run()?;
/// assert_eq!(loaded[0].summary.as_ref().map(|summary| summary.rows_added), Some(2));
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Sql {
    script: String,
    inputs: Vec<(String, PathBuf)>,
    properties: Vec<(String, String)>,
    cluster: Cluster,
    stop: Option<Arc<AtomicBool>>,
}

impl Sql {
    /// A script that runs on one worker.
    pub fn new(script: impl Into<String>) -> Self {
        Self { script: script.into(), inputs: Vec::new(), properties: Vec::new(), cluster: Cluster::new(1), stop: None }
    }

    /// Gives a name in `FROM` its Delta table, or a file, folder, pattern or URL. A name may be given several files.
    pub fn input(mut self, name: impl Into<String>, path: impl AsRef<Path>) -> Self {
        self.inputs.push((name.into(), path.as_ref().into()));
        self
    }

    /// Sets a property for the statements that do not: a sink's, `source.KEY` or `file.KEY`.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        Settings::blank(SinkConfig::new("")).set(key, value)?;
        self.properties.push((key.into(), value.into()));
        Ok(self)
    }

    /// Runs it on these workers.
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster, ..self }
    }

    /// Keeps every table current with new files and versions, until `stop` is set.
    pub fn follow_until(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop: Some(stop), ..self }
    }

    /// Checks every statement, and then runs them in order. It gives what each `INSERT` did.
    pub fn run(&self) -> Result<Vec<Loaded>> {
        run(self.jobs()?, self.stop.is_some(), self.cluster.clone(), Arc::new(Quiet(self.stop.clone())))
    }

    #[doc(hidden)]
    pub fn jobs(&self) -> Result<Vec<Job>> {
        deeply(|| script::jobs(&self.script, &self.inputs, &self.properties))
    }
}

/// The script and the properties may hold credentials.
impl std::fmt::Debug for Sql {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let inputs: Vec<_> = self.inputs.iter().map(|(name, _)| name).collect();
        f.debug_struct("Sql").field("inputs", &inputs).field("cluster", &self.cluster).finish_non_exhaustive()
    }
}

struct Quiet(Option<Arc<AtomicBool>>);

impl Observer for Quiet {
    fn note(&self, note: &str) {
        tracing::info!(note);
    }

    fn progress(&self, _: Progress) {}

    fn feeding(&self) {}

    fn interrupted(&self) -> bool {
        self.0.as_ref().is_some_and(|stop| stop.load(Ordering::SeqCst))
    }
}

/// Runs work that recurses over a statement, on a stack that suits the longest.
fn deeply<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(256 << 20)
            .spawn_scoped(scope, || catching(ErrorKind::Options, work));
        let thread =
            thread.map_err(|cause| error!(Aborted, "no thread could be started ({cause}); raise the limit"))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
