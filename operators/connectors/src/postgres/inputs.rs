//! A database's tables as the inputs of `load` and `sql`.

use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_dataflow::cluster::Cluster;

use super::background::{Failure, Follower, Supervised};
use super::catalog::Selection;
use super::client::{Connection, StopSignal};
use super::is_url;
use super::progress::path_segment;
use super::replication::Replication;
use crate::job::{Job, JobInput, Loaded, Observer};

fn url_of(input: &JobInput) -> Result<Option<&str>> {
    let JobInput::Paths(paths) = input else { return Ok(None) };
    let url = paths.iter().filter_map(|path| path.to_str()).find(|path| is_url(path));
    if url.is_some() && paths.len() > 1 {
        bail!(
            Options,
            "a database's table must be its input's only source; give the others a command or a name of their own"
        );
    }
    Ok(url)
}

/// Runs jobs that may read databases. `run` gets them with a Delta table in place of each such input.
pub fn run_with_databases(
    mut jobs: Vec<Job>,
    (follow, cluster): (bool, &Cluster),
    observer: Arc<dyn Observer>,
    run: impl FnOnce(Vec<Job>, Arc<dyn Observer>) -> Result<Vec<Loaded>>,
) -> Result<Vec<Loaded>> {
    let (workers, is_first) = (cluster.workers_per_process(), cluster.process() == 0);
    if let [Job { inputs, properties, query: None, .. }] = &jobs[..]
        && let Some(url) = url_of(&inputs[0])?
    {
        let mut replication = Replication::new(url, TableLocation::new(""), &[], properties)?.into_table()?;
        (replication.workers, replication.follow) = (workers, follow);
        return if is_first { replication.run(observer) } else { Ok(Vec::new()) };
    }
    let (failure, mut followers) = (Failure::default(), Vec::new());
    for mut replication in stage(&mut jobs)?.into_iter().filter(|_| is_first) {
        replication.workers = workers;
        replication.run(observer.clone())?;
        followers.extend(follow.then(|| Follower::start(&replication, observer.clone(), failure.clone())).transpose()?);
    }
    let (outer, failed) = (observer.clone(), failure.clone());
    let stop = Arc::new(move || outer.interrupted() || failed.get().is_some());
    let loaded = run(jobs, Arc::new(Supervised { outer: observer, shows_progress: true, stop }));
    drop(followers);
    failure.get().cloned().map_or(loaded, Err)
}

impl Replication {
    /// Where the Delta table of the replication's last source table is.
    pub(super) fn last_location(&self) -> Result<TableLocation> {
        let stop: StopSignal = Arc::new(|| false);
        let names = self.tables.last().into_iter().cloned().collect();
        let selection = Selection { names, as_text: Vec::new(), publication: String::new() };
        let found = Connection::open(&self.parameters, false, &stop).and_then(|mut own| selection.describe(&mut own));
        let table = found.map_err(|error| error.at(&self.parameters))?.pop();
        let table = table.ok_or_else(|| error!(Options, "the table was just dropped; name another"))?;
        Ok(self.location_of(&table.schema, &table.name))
    }
}

/// Replaces each input that is a database's table by a Delta table, inside the folder of the first job that reads that
/// database. Returns the replications that keep those, one for each database.
pub fn stage(jobs: &mut [Job]) -> Result<Vec<Replication>> {
    let mut all = Vec::<Replication>::new();
    for job in jobs.iter_mut().filter(|job| job.inputs.iter().any(|input| url_of(input) != Ok(None))) {
        let mut properties = job.properties.clone();
        properties.retain(|(key, _)| key.starts_with("source.postgres."));
        let table = job.settings(false)?.sink.location;
        for input in &mut job.inputs {
            let Some(url) = url_of(input)? else { continue };
            let mut own = Replication::new(url, table.clone(), &[], &properties)?;
            own.clone().into_table()?;
            let database = path_segment(own.parameters.of("dbname"));
            let folder = format!("{}/_ddlake/postgres/{database}", table.path().trim_end_matches('/'));
            own.lake = table.with_path(&folder, table.storage_options().clone());
            let at = all.iter().position(|other| other.parameters == own.parameters).unwrap_or(all.len());
            if at < all.len() {
                all[at].tables.extend(own.tables);
            } else if all.iter().any(|other| other.lake.path() == folder) {
                bail!(
                    Options,
                    "two inputs have different URLs for a database {database}; use one URL, or replicate one of them first"
                );
            } else {
                all.push(own);
            }
            *input = JobInput::Table(all[at].last_location()?);
        }
    }
    Ok(all)
}
