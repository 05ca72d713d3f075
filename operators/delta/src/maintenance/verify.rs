//! The `Verify` command, which reads a whole table and reports what is damaged.

use std::collections::HashSet;

use differential_deltalake_core::error::{ErrorKind, Result, bail, catch_panic, error};
use differential_deltalake_core::options::{TableLocation, WriteMode, strings};
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter};
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_engine::message::LiveFile;
use futures::StreamExt;

use super::on_table;
use super::progress::{Progress, ProgressListener, ProgressStage};
use super::verify_statistics::StatisticsChecker;
use crate::data_files::open_file::CheckedParquetFile;
use crate::data_files::read::{DataFileReader, ReadExtras, ReadRows, RowSelector};
use crate::data_files::statistics;
use crate::log::actions::{Add, Cdc, decode_path};
use crate::log::live_files::LiveFiles;
use crate::log::snapshot::Snapshot;
use crate::log::{AddsByPath, CommitFile, LogListing, by_path};
use crate::row_rules::{RowRules, Violation};
use crate::store::{PARALLEL, Store};
use crate::stream::progress::StreamCounter;
use crate::stream::state_manifest::StateManifest;

/// Checks a table's log and side files, and every row, statistic, deletion vector and constraint of its latest version.
///
/// It writes nothing, and is safe beside a live sink.
///
/// ```
#[doc = crate::sample_lake!()]
/// use differential_deltalake::Verify;
///
/// let verified = Verify::new("lake/orders").run()?;
/// assert!(verified.problems.is_empty(), "{:#?}", verified.problems);
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Verify {
    location: TableLocation,
    keys: Option<Vec<String>>,
    listener: ProgressListener,
}

/// What [`Verify`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// The version that it checked.
    pub version: u64,
    /// The commits that it read.
    pub commit_count: u64,
    /// The live files.
    pub files: u64,
    /// The live rows that it read.
    pub rows: u64,
    /// The columns that it checked for uniqueness.
    pub keys: Vec<String>,
    /// A description of each problem. Empty if the table is intact.
    pub problems: Vec<String>,
}

impl Verified {
    /// Records damage as a problem. Other errors, such as a store's, say nothing about the table and are returned.
    fn note<T>(&mut self, checked: Result<T>) -> Result<Option<T>> {
        match checked {
            Err(error) if matches!(error.kind(), ErrorKind::Table | ErrorKind::Data | ErrorKind::Schema) => {
                let problem = error.to_string();
                if self.problems.last() != Some(&problem) {
                    self.problems.push(problem);
                }
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

impl Verify {
    /// Verifies an existing table.
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self { location: table.into(), keys: None, listener: ProgressListener::default() }
    }

    /// The columns that must be unique, which costs 16 bytes a row.
    ///
    /// Default: the `merge_keys` of the stream that committed last.
    pub fn keys(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { keys: Some(strings(columns)), ..self }
    }

    /// Calls `listener` with progress reports.
    pub fn on_progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: ProgressListener::new(listener), ..self }
    }

    /// Runs the checks. Damage is not an error: it is reported in [`Verified::problems`].
    pub fn run(&self) -> Result<Verified> {
        on_table(&self.location, |store| {
            let mut verified = Verified::default();
            let replayed = self.log(store, &mut verified)?;
            let checked = catch_panic(ErrorKind::Table, || self.latest(store, replayed, &mut verified));
            verified.note(checked)?;
            Ok(verified)
        })
    }

    /// Checks every commit. Returns the live files that replaying them gives, or `None` if they cannot all be replayed.
    fn log(&self, store: &Store, verified: &mut Verified) -> Result<Option<AddsByPath>> {
        let listing = store.block(LogListing::read(store))?;
        let Some(latest) = listing.latest() else { return Err(store.no_table()) };
        verified.version = latest;
        let stage = self.listener.stage("reading the log", listing.commits.len() as u64);
        let oldest = listing.checkpoints.first().copied().filter(|_| !listing.commits.contains(&0));
        let first = oldest.map(|oldest| Snapshot::at(store, oldest)?.files()).transpose();
        let mut files = first.ok().map(|adds| by_path(adds.unwrap_or_default()));
        let read = async |version: &u64| (*version, CommitFile::read(store, *version).await);
        let mut commits = futures::stream::iter(&listing.commits).map(read).buffered(PARALLEL);
        let mut next = oldest.map_or(0, |oldest| oldest + 1);
        while let Some((version, commit)) = store.block(commits.next()) {
            // A commit that has disappeared since the listing was cleaned up.
            let commit = verified.note(commit)?.flatten();
            verified.commit_count += u64::from(commit.is_some());
            for cdc in commit.iter().flat_map(|commit| &commit.lines).filter_map(|line| line.cdc.as_ref()) {
                verified.note(store.block(check_change_file(store, cdc)))?;
            }
            if let Some((commit, files)) = commit.filter(|_| version == next).zip(files.as_mut()) {
                commit.apply_to_files(files);
                next += 1;
            }
            stage.advance(1);
        }
        // Ignore gaps before the oldest checkpoint. No reader needs a commit there, and a stalled writer may have left
        // one.
        let needed = listing.commits.range(oldest.unwrap_or(0)..);
        for (before, after) in needed.clone().zip(needed.skip(1)).filter(|(a, b)| **b > **a + 1) {
            // A listing may miss what is committed or cleaned up while it runs.
            let exists = |version| store.block(store.log.exists(store, version));
            if !exists(before + 1)? && exists(*before)? {
                verified
                    .problems
                    .push(format!("the log lacks the versions between {before} and {after}; restore them from a copy"));
            }
        }
        Ok(files.filter(|_| next > latest))
    }

    fn latest(&self, store: &Store, replayed: Option<AddsByPath>, verified: &mut Verified) -> Result<()> {
        let snapshot = Snapshot::at(store, verified.version)?;
        let (transactions, adds, table_metadata) =
            (snapshot.transactions()?, snapshot.files()?, snapshot.table_metadata());
        verified.files = adds.len() as u64;
        verified.note(snapshot.check_checkpoint())?;
        if let Some((replayed, checkpoint)) = replayed.zip(snapshot.checkpoint_version()) {
            let agrees = |add: &Add| {
                replayed.get(&decode_path(&add.path)).is_some_and(|other| other.deletion_vector == add.deletion_vector)
            };
            if replayed.len() != adds.len() || !adds.iter().all(agrees) {
                verified.problems.push(format!("the checkpoint of version {checkpoint} has other files than the commits; remove it and `_last_checkpoint` before any vacuum"));
            }
        }
        let mut streams = Vec::new();
        for (app_id, id) in StreamCounter::State.all(&transactions) {
            let manifest = verified.note(store.block(StateManifest::read(store, app_id, id)))?;
            streams.extend(manifest.map(|manifest| (StreamCounter::Version.get(app_id, &transactions), manifest)));
        }
        let last = streams.iter().filter(|(version, _)| version.is_some()).max_by_key(|(version, _)| *version);
        let last = last.filter(|(_, manifest)| manifest.definition.write_mode != WriteMode::History);
        let own_keys = last.map(|(_, manifest)| manifest.definition.merge_keys.clone()).unwrap_or_default();
        let with_keys = |keys: &[String]| TableLayout::with_keys(table_metadata.table_spec()?, keys);
        // A restore or a new schema may have removed the stream's key columns since.
        let layout = self
            .keys
            .as_ref()
            .map_or_else(|| with_keys(&own_keys).or_else(|_| with_keys(&[])), |keys| with_keys(keys))?;
        verified.keys = if layout.keyed { layout.names(&layout.identity) } else { Vec::new() };
        for (_, manifest) in &streams {
            verified.note(store.block(manifest.check_tombstones(store)))?;
            verified.note(store.block(manifest.check_state(store)))?;
        }

        let stage = self
            .listener
            .stage("reading rows", adds.iter().filter_map(|add| statistics::rows(add.stats.as_deref())).sum());
        let rules = verified.note(RowRules::new(&layout))?;
        let (mut paths, mut keys, mut sound) = (HashSet::new(), Vec::new(), Vec::new());
        // Read all deletion vectors at once. The error is dropped because each file is then read alone, which reports
        // the damaged one.
        let adopt = |adds: &[Add]| store.block(LiveFiles::default().adopt(store, &layout, adds.to_vec()));
        let mut all = adopt(&adds).unwrap_or_default().into_iter();
        for add in &adds {
            let checked = catch_panic(ErrorKind::Table, || {
                let live =
                    all.next().map_or_else(|| adopt(std::slice::from_ref(add)).map(|mut one| one.remove(0)), Ok)?;
                if !paths.insert(decode_path(&add.path)) {
                    bail!(Table, "{} is live twice, with two deletion vectors; repair the log", live.file.path);
                }
                // A table may have its checkpoints leave the statistics out.
                if add.deletion_vector.is_some()
                    && table_metadata.has_json_statistics()
                    && statistics::rows(add.stats.as_deref()).is_none()
                {
                    bail!(
                        Table,
                        "{} has a deletion vector and no count of rows in the log; repair the log",
                        live.file.path
                    );
                }
                check_file(store, &layout, rules.as_ref(), add, &live, &mut keys, &stage).map(|()| live)
            });
            sound.extend(verified.note(checked)?);
        }
        verified.rows = sound.iter().map(LiveFile::live_rows).sum();
        check_keys(store, &layout, &sound, keys)
    }
}

/// Verifies a change file's checksums. A missing file is no problem, since it may have been vacuumed.
async fn check_change_file(store: &Store, cdc: &Cdc) -> Result<()> {
    let path = decode_path(&cdc.path);
    if store.exists(&path).await? {
        CheckedParquetFile::open(store, &path, cdc.size as u64).await?.check().await
    } else {
        Ok(())
    }
}

fn check_file(
    store: &Store,
    layout: &TableLayout,
    rules: Option<&RowRules>,
    add: &Add,
    live: &LiveFile,
    keys: &mut Vec<Fingerprint>,
    stage: &ProgressStage,
) -> Result<()> {
    let LiveFile { file, dead } = live;
    let wrong = |what: String| {
        error!(Table, "the data file {} {what}; restore it from a copy, or an earlier version", file.path)
    };
    match store.block(store.size(&file.path))? {
        None => return Err(wrong("is missing".into())),
        Some(size) if size != file.size => {
            return Err(wrong(format!("has {size} bytes, and the log says {}", file.size)));
        }
        Some(_) => {}
    }
    let has_vector = add.deletion_vector.is_some();
    let stats = add.stats.as_deref().filter(|stats| !stats.is_empty()).unwrap_or("{}");
    let checker = StatisticsChecker::parse(stats, layout.table.fields(), &layout.physical, has_vector);
    let mut checker = checker.ok_or_else(|| wrong("has statistics that are not JSON".into()))?;
    let bad_statistics = |what| wrong(format!("has wrong statistics: {what}"));
    DataFileReader { store, layout, columns: &layout.all() }.read_with(
        &[(file, RowSelector::Except(dead))],
        &ReadExtras { checks_all: true, ..ReadExtras::default() },
        &mut |ReadRows { batch, .. }| {
            let rows = batch.num_rows();
            if let Some(what) = checker.check_rows(batch.columns()) {
                return Err(bad_statistics(what));
            }
            let mut columns = layout.table.fields().iter().zip(batch.columns());
            if let Some((field, _)) = columns.find(|(field, column)| !field.is_nullable() && column.null_count() > 0) {
                return Err(wrong(format!("has a null in the NOT NULL column `{}`", field.name())));
            }
            let violations = rules.map(|rules| rules.check_stored(layout, batch.columns())).unwrap_or_default();
            if let Some(Violation { row, cause }) = violations.first() {
                let row = layout.describe_columns(layout.identity.iter().copied(), &batch, *row);
                bail!(Table, "in the data file {}, the {row} {cause}; update or delete it", file.path);
            }
            if file
                .group
                .bucket
                .zip(layout.bucketer(&batch))
                .is_some_and(|(own, bucket)| (0..rows).map(bucket).any(|other| other != own))
            {
                return Err(wrong("holds rows of another bucket than its name says".into()));
            }
            if layout.keyed {
                keys.extend(layout.identities(&batch, 0).all(rows));
            }
            stage.advance(rows as u64);
            Ok(())
        },
    )?;
    stage.advance(dead.len());
    checker.wrong_count(file.rows).map_or(Ok(()), |what| Err(bad_statistics(what)))
}

fn check_keys(store: &Store, layout: &TableLayout, files: &[LiveFile], mut keys: Vec<Fingerprint>) -> Result<()> {
    keys.sort_unstable();
    let repeated: HashSet<_> = keys.chunk_by(|a, b| a == b).filter(|same| same.len() > 1).map(|same| same[0]).collect();
    if repeated.is_empty() {
        return Ok(());
    }
    let files: Vec<_> = files.iter().map(|live| (&live.file, RowSelector::Except(&live.dead))).collect();
    DataFileReader { store, layout, columns: &layout.all() }.read(&files, &mut |ReadRows { batch, .. }| {
        let mut keys: Fingerprinter = layout.identities(&batch, 0);
        let Some(row) = (0..batch.num_rows()).find(|row| repeated.contains(&keys.row(*row))) else { return Ok(()) };
        let (count, key) = (repeated.len(), layout.describe_columns(layout.identity.iter().copied(), &batch, row));
        bail!(Table, "{count} of the keys have more than one row, such as {key}; upsert each of them again")
    })
}
