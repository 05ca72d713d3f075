//! Vacuum and log cleanup, on demand and in a sink's background.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Error, ErrorKind, Result, bail, catch_panic};
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_core::options::spell;
use futures::{StreamExt, TryStreamExt};
use humantime::format_duration;

use super::log_cleanup::LogFiles;
use super::progress::{Progress, ProgressListener, ProgressStage};
use super::unreferenced_files::MAX_UNCOMMITTED_AGE_MS;
use super::{on_table, unreferenced_files};
use crate::log::checkpoint::MaintenanceTask;
use crate::log::snapshot::Snapshot;
use crate::log::{Maintenance, checkpoint_file, parse_name};
use crate::log_context::log;
use crate::runtime;
use crate::store::{ListedFile, PARALLEL, Store};
use crate::table_metadata::DAY;

/// How long every checkpoint is kept, because a running reader may go back to the one that it started from.
const CHECKPOINT_RETENTION: Duration = Duration::from_secs(2 * 24 * 3600);

/// Removes the files and the log that no version inside the table's retention needs.
///
/// It is safe beside a live sink: a file that no commit names yet stays for at least a day.
///
/// ```
#[doc = crate::sample_lake!()]
/// use differential_deltalake::Vacuum;
///
/// let vacuumed = Vacuum::new("lake/orders").dry_run(true).run()?;
/// println!("{} bytes can go", vacuumed.bytes);
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Vacuum {
    location: TableLocation,
    retain: Option<Duration>,
    retain_log: Option<Duration>,
    force: bool,
    dry_run: bool,
    listener: ProgressListener,
}

/// What [`Vacuum`] removed, or in a dry run would remove. Paths are relative to the table's folder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vacuumed {
    /// Data, deletion-vector, change and side files.
    pub paths: Vec<String>,
    /// Commits and checkpoints.
    pub log_paths: Vec<String>,
    /// The total size of the files in both lists.
    pub bytes: u64,
    /// Every version that was the latest within this time is still readable.
    pub retention: Duration,
}

impl Vacuum {
    /// Vacuums an existing table.
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self {
            location: table.into(),
            retain: None,
            retain_log: None,
            force: false,
            dry_run: false,
            listener: ProgressListener::default(),
        }
    }

    /// How far back versions stay readable. Default: the table's `delta.deletedFileRetentionDuration`, else 7 days.
    pub fn retain(self, retention: Duration) -> Self {
        Self { retain: Some(retention), ..self }
    }

    /// How far back the log goes, and never less than [`retain`](Self::retain). The oldest version that stays gets a checkpoint.
    ///
    /// Default: the table's `delta.logRetentionDuration`, else 30 days.
    pub fn retain_log(self, retention: Duration) -> Self {
        Self { retain_log: Some(retention), ..self }
    }

    /// Allows a retention below the table's own, which can break readers of older versions.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Only reports what would be removed.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Calls `listener` with progress reports.
    pub fn on_progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: ProgressListener::new(listener), ..self }
    }

    /// Runs the vacuum. It commits nothing, and can be interrupted at any point.
    pub fn run(&self) -> Result<Vacuumed> {
        on_table(&self.location, |store| self.run_in(store))
    }

    /// The retention of files, and that of the log. The latter is `None` if the log is never cleaned up.
    fn retention(&self, snapshot: &Snapshot) -> Result<(Duration, Option<Duration>)> {
        let table_metadata = snapshot.table_metadata();
        table_metadata.check()?;
        let (files, log) = table_metadata.retention()?;
        for (what, asked, own) in [("retention", self.retain, Some(files)), ("log retention", self.retain_log, log)] {
            if let Some(asked) = asked.filter(|asked| !self.force && own.is_none_or(|own| *asked < own)) {
                bail!(
                    Options,
                    "a {what} of {} is below the table's own ({}), and readers of older versions would fail; raise \
                     it, or override that with {force}",
                    format_duration(asked),
                    own.map_or("for ever".into(), |own| format_duration(own).to_string()),
                    force = spell("`Vacuum::force`")
                );
            }
        }
        let files = self.retain.unwrap_or(files);
        Ok((files, self.retain_log.or(log).map(|log| log.max(files))))
    }

    pub(super) fn run_in(&self, store: &Store) -> Result<Vacuumed> {
        // Validate first: the listing may take long, and the folder may not even be a table.
        self.retention(&Snapshot::existing(store)?)?;
        store.log.check_allows(Maintenance::Vacuum, "vacuum")?;
        let stage = self.listener.stage("listing files", 1);
        let now = runtime::now();
        let all = store.block(store.list_files(""))?;
        let (latest, log) = (Snapshot::existing(store)?, LogFiles::among(&all));
        let (retention, log_retention) = self.retention(&latest)?;
        let log_retention = log_retention.filter(|_| store.log.allows(Maintenance::LogCleanup));
        let cutoff = |retention: Duration| now.saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX));
        let files = unreferenced_files::find(store, &all, &log, &latest, cutoff(retention), now)?;
        let protected_before = latest.table_metadata().protected_before()?;
        let long_ago = now - MAX_UNCOMMITTED_AGE_MS;
        let log_files =
            log_retention.map(|retention| self.expired_log(store, &log, cutoff(retention), long_ago, protected_before));
        let mut log_files = log_files.transpose()?.unwrap_or_default();
        if log_retention.is_some() {
            let start =
                log_files.iter().filter_map(|file| parse_name(&file.path)).map(|(version, _)| version + 1).max();
            log_files.extend(log.redundant_checkpoints(
                store,
                start.unwrap_or(0).max(protected_before),
                cutoff(CHECKPOINT_RETENTION),
            )?);
        }
        stage.advance(1);
        if !self.dry_run {
            let stage = self.listener.stage("removing files", (files.len() + log_files.len()) as u64);
            // Remove the log files last and oldest first. A stalled writer's continuity check relies on that order.
            remove(store, &files, PARALLEL, &stage)?;
            remove(store, &log_files, 1, &stage)?;
        }
        let bytes = files.iter().chain(&log_files).map(|file| file.size).sum();
        let [paths, log_paths] = [files, log_files].map(|files| files.into_iter().map(|file| file.path).collect());
        Ok(Vacuumed { paths, log_paths, bytes, retention })
    }

    /// The table's own retention ends at whichever checkpoint there is. One that was asked for ends at the very version, which
    /// gets a checkpoint for that.
    fn expired_log(
        &self,
        store: &Store,
        log: &LogFiles,
        cutoff: i64,
        long_ago: i64,
        protected_before: u64,
    ) -> Result<Vec<ListedFile>> {
        let Some(version) = self.retain_log.and_then(|_| log.lacking_checkpoint(cutoff, protected_before)) else {
            return log.expired(store, cutoff, long_ago, protected_before);
        };
        let (snapshot, long_ago) = (Snapshot::at(store, version)?, cutoff.min(long_ago));
        if self.dry_run {
            return log.before_version(store, &snapshot, version, long_ago, protected_before);
        }
        checkpoint_file::write(store, &snapshot)?;
        log.before(store, version, long_ago, protected_before)
    }
}

/// Removes files, `at_once` at a time.
pub(crate) fn remove(store: &Store, files: &[ListedFile], at_once: usize, stage: &ProgressStage) -> Result<()> {
    let deletes = futures::stream::iter(files).map(|file| store.delete(&file.path)).buffer_unordered(at_once);
    store.block(deletes.map_ok(|()| stage.advance(1)).try_collect())
}

/// The start time and the thread of a sink's latest vacuum. Dropping it waits for the thread, so the run's end does
/// too.
#[derive(Default)]
struct BackgroundVacuum(Option<(Instant, JoinHandle<()>)>);

impl Drop for BackgroundVacuum {
    fn drop(&mut self) {
        if let Some((_, thread)) = self.0.take() {
            // The thread catches and logs its own failures, so the result has nothing to report.
            let _ = thread.join();
        }
    }
}

/// A task that vacuums after a run's first checkpoint, and then about four times a day, or four times per retention
/// period if that is shorter.
pub fn automatic(asked: Option<bool>) -> MaintenanceTask {
    let mut background = BackgroundVacuum::default();
    Box::new(move |store, snapshot| {
        let table_metadata = snapshot.table_metadata();
        let retention = table_metadata.retention().map_or(DAY, |(files, _)| files);
        let age = runtime::now().saturating_sub(table_metadata.metadata.created_time().unwrap_or(0));
        let is_due = |(began, thread): &(Instant, JoinHandle<()>)| {
            thread.is_finished() && began.elapsed() >= retention.min(DAY) / 4
        };
        if !asked.unwrap_or(table_metadata.is_ours())
            || !store.log.allows(Maintenance::Vacuum)
            || i128::from(age) < retention.min(CHECKPOINT_RETENTION).as_millis() as i128
            || !background.0.as_ref().is_none_or(is_due)
        {
            return;
        }
        let warn = |store: &Store, error: Error| {
            log!(
                WARN,
                store.log_context,
                error = error.to_string(),
                "the table could not be vacuumed, which is tried again later"
            )
        };
        let own = store.clone();
        let vacuum = move || match catch_panic(ErrorKind::Table, || Vacuum::new("").run_in(&own)) {
            Ok(done) => {
                log!(
                    INFO,
                    own.log_context,
                    files = done.paths.len() + done.log_paths.len(),
                    bytes = done.bytes,
                    "vacuumed"
                )
            }
            Err(error) => warn(&own, error),
        };
        background.0 = match runtime::spawn("ddlake-vacuum", vacuum) {
            Ok(thread) => Some((Instant::now(), thread)),
            Err(error) => {
                warn(store, error);
                None
            }
        };
    })
}
