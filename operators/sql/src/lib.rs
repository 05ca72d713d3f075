//! SQL as incremental dataflows into tables.
//!
//! ```text
//! script ─► statements ─ audit, resolve ─► DataFusion's logical plan ─ translate ─┐
//!      dataflow ◄─ plan nodes ◄─ compile ─ relations ◄─ number_texts, optimize ◄──┘
//! ```
//!
//! DataFusion resolves names. Expressions get their types and meaning in the crate `expressions`. DataFusion's optimizer and
//! execution engine are not used. Rows flow as Arrow batches, and only operators with state make differential collections of them.

mod aggregate;
mod audit;
mod clauses;
mod collections;
mod compile;
mod dataflow;
mod join;
mod limits;
mod lineage;
mod number_texts;
mod optimize;
mod parse;
mod plan_node;
mod planner;
mod recursion;
mod relation;
mod resolve;
mod rows;
mod script;
mod sorted;
mod state;
mod statement;
mod step;
mod syntax;
mod translate;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use differential_deltalake_connectors::{Job, Loaded, LoggingObserver, Settings, explain, run};
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic, error};

use differential_deltalake_dataflow::cluster::Cluster;

/// A script of `CREATE CONNECTION` and `INSERT INTO … SELECT … WITH (…)` statements, with its inputs.
///
/// Each `INSERT` maintains one table, and stores the state of its joins and groups there. A second run reads only what is
/// new in the inputs.
///
/// ```
/// # use differential_deltalake_sql as differential_deltalake;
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
/// # Ok::<(), differential_deltalake_core::Error>(())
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

    /// Binds a name in `FROM` to a Delta table, a topic, a database's table, or a file, folder, pattern or URL.
    /// Call it again to add more files.
    pub fn input(mut self, name: impl Into<String>, path: impl AsRef<Path>) -> Self {
        self.inputs.push((name.into(), path.as_ref().into()));
        self
    }

    /// Sets a default property for every statement: a sink option, `source.KEY` or `file.KEY`.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        Settings::check_property(key, value)?;
        self.properties.push((key.into(), value.into()));
        Ok(self)
    }

    /// Sets the workers that run the script.
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster, ..self }
    }

    /// Keeps every table current with new files and versions, until `stop` is set.
    pub fn follow_until(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop: Some(stop), ..self }
    }

    /// Checks every statement, and then runs them in order. Returns what each `INSERT` did.
    pub fn run(&self) -> Result<Vec<Loaded>> {
        run(self.jobs()?, self.stop.is_some(), self.cluster.clone(), Arc::new(LoggingObserver(self.stop.clone())))
    }

    /// Describes each statement's plan and what it keeps in memory, and writes nothing.
    pub fn explain(&self) -> Result<String> {
        explain(self.jobs()?, &LoggingObserver(None))
    }

    #[doc(hidden)]
    pub fn jobs(&self) -> Result<Vec<Job>> {
        with_large_stack(|| script::jobs(&self.script, &self.inputs, &self.properties))
    }
}

/// Leaves out the script and the properties, which may hold credentials.
impl std::fmt::Debug for Sql {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let inputs: Vec<_> = self.inputs.iter().map(|(name, _)| name).collect();
        f.debug_struct("Sql").field("inputs", &inputs).field("cluster", &self.cluster).finish_non_exhaustive()
    }
}

/// Runs work that recurses over a statement on a thread whose stack is large enough for the longest statement.
fn with_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(256 << 20)
            .spawn_scoped(scope, || catch_panic(ErrorKind::Options, work));
        let thread =
            thread.map_err(|cause| error!(Aborted(cause), "no thread could be started ({cause}); raise the limit"))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
