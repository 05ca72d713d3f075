//! Opens a table for a source, and starts a [`Follower`] at the version that the source begins or resumes from.

use std::collections::BTreeSet;
use std::time::Instant;

use arrow::datatypes::{DataType, Fields, Schema};
use differential_deltalake_core::error::{ErrorKind, Result, bail};
use differential_deltalake_core::options::{WriteMode, distinct};
use futures::TryStreamExt;

use super::{Follower, commit_hash, select_file};
use crate::deletion_vectors;
use crate::log::actions::{Add, decode_path};
use crate::log::snapshot::Snapshot;
use crate::log::{AddsByPath, CommitFile, by_path};
use crate::source::options::{SourceConfig, SourceStart};
use crate::source::query::SourceQuery;
use crate::source::read_plan::{FileChange, VersionRead, WireVector};
use crate::source::start::{first_version, purged_version, snapshot, snapshot_like};
use crate::store::Store;
use crate::stream::progress::StreamCounter;
use crate::stream::state_manifest::StateManifest;

/// A table that a source has opened, before the source knows which version to resume from.
pub struct OpenedSourceTable {
    store: Store,
    options: SourceConfig,
    latest: Snapshot,
    first: u64,
    /// The last version to read. `None` if the source follows the table without end.
    pub last: Option<u64>,
    /// The query at the last version to read that already exists.
    query: SourceQuery,
    pub id: String,
    pub changelog: bool,
}

/// Where a source begins, given the position that its sinks have stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceBegin {
    AsAsked,
    After(u64),
    /// As the options say, except that a snapshot is taken of this version.
    NoLaterThan(u64),
}

impl OpenedSourceTable {
    pub fn new(store: &Store, options: &SourceConfig) -> Result<Self> {
        distinct("columns", options.columns.as_deref().unwrap_or_default())?;
        let latest = Snapshot::existing(store)?;
        let first = first_version(store, options, latest.version())?;
        let last = match (options.until, options.start) {
            (Some(until), _) if until < first => {
                bail!(Options, "the last version to read, {until}, is before the first, {first}; swap them")
            }
            (Some(until), _) => Some(until),
            (None, _) if options.follow => None,
            (None, SourceStart::Changes(_)) => Some(latest.version()),
            (None, _) => Some(first),
        };
        let existing = last.filter(|last| !options.follow || *last < latest.version()).unwrap_or(latest.version());
        let table_metadata = snapshot(store, existing, &latest)?.table_metadata();
        let changelog = options.original_epochs && is_changelog(store, &latest, &options.app_id)?;
        let query = SourceQuery::new(table_metadata.layout()?, options, changelog, &Fields::empty())?;
        if options.by_bucket && query.layout.buckets.is_empty() {
            bail!(Options, "`by_bucket` is set, and the table has no buckets; write it with `bucket_columns`");
        }
        let id = table_metadata.metadata.id().into();
        Ok(Self { store: store.clone(), options: options.clone(), latest, first, last, query, id, changelog })
    }

    /// The source's output columns at its last version, or at the table's latest.
    pub fn schema(&self) -> Schema {
        self.query.schema()
    }

    /// The last version to read that exists already.
    pub fn last_existing(&self) -> u64 {
        self.last.map_or(self.latest.version(), |last| last.min(self.latest.version()))
    }

    /// The size of the table's data files.
    pub fn bytes(&self) -> Result<u64> {
        Ok(self.latest.files()?.iter().map(|add| add.size.unsigned_abs()).sum())
    }

    pub fn partition_columns(&self) -> &[String] {
        &self.query.layout.table_spec.partition_columns
    }

    /// Describes the bucketing. If two tables have the same description, equal values fall into the same bucket in
    /// both.
    pub fn bucketing(&self) -> String {
        let layout = &self.query.layout;
        let kinds = layout.buckets.iter().map(|at| match layout.table.field(*at).data_type() {
            integer if integer.is_integer() => "integer".into(),
            float if float.is_floating() => "float".into(),
            DataType::Decimal128(_, scale) => format!("decimal of scale {scale}"),
            other => differential_deltalake_core::row::schema::type_name(other),
        });
        let count = layout.table_spec.buckets.as_ref().map_or(0, |buckets| buckets.count);
        format!("{count} buckets by ({})", kinds.collect::<Vec<_>>().join(", "))
    }

    /// The hash of a version's commit, if the log or a purge's record of it has that.
    fn known_hash(&self, version: u64) -> Result<Option<u64>> {
        match commit_hash(&self.store, version)? {
            None => Ok(purged_version(&self.store, version)?.map(|(_, hash)| hash)),
            hash => Ok(hash),
        }
    }

    /// Refuses a table whose `version` is not the one that a sink has read, whose commit had the hash `commit`. A copy or
    /// a restored backup has the table's id, and may have been written to since.
    pub fn check_history(&self, version: u64, commit: u64) -> Result<()> {
        if self.known_hash(version)?.is_some_and(|now| now != commit) {
            bail!(
                Conflict,
                "a sink holds another version {version} of this table, which is a copy or was restored from one; read the \
                 original, or start with `on_restart = reconcile`"
            );
        }
        Ok(())
    }

    /// Whether the table still has what a source needs to go on after version `held`, and with `is_state` to read that
    /// version again.
    pub fn can_resume(&self, held: u64, is_state: bool) -> Result<bool> {
        let (store, latest) = (&self.store, &self.latest);
        if held >= self.last_existing() {
            return Ok(held == self.last_existing());
        }
        let then = match snapshot_like(store, held, latest) {
            Err(error) if error.kind() == ErrorKind::Table => return Ok(false),
            then => then?,
        };
        let paths = |add: &Add| {
            let vector = add.deletion_vector.as_ref().and_then(|vector| deletion_vectors::path(vector).ok()?);
            [decode_path(&add.path)].into_iter().chain(vector)
        };
        let (mut files, mut needed) = (by_path(then.files()?), BTreeSet::new());
        if is_state {
            needed.extend(files.values().flat_map(paths));
        }
        let mut commits = CommitFile::read_all(store, then.version() + 1..=latest.version());
        while let Some((_, commit)) = store.block(commits.try_next())? {
            let Some(commit) = commit else { return Ok(false) };
            let change_files = commit.lines.iter().filter_map(|line| Some(decode_path(&line.cdc.as_ref()?.path)));
            let mut read: Vec<_> = change_files.collect();
            for line in commit.lines.iter().filter(|_| read.is_empty()).collect::<Vec<_>>() {
                let removed = line.remove.iter().filter(|remove| remove.data_change);
                let removed = removed.filter_map(|remove| files.get(&decode_path(&remove.path)));
                read.extend(removed.chain(line.add.iter().filter(|add| add.data_change)).flat_map(paths));
            }
            needed.extend(read);
            commit.apply_to_files(&mut files);
        }
        for path in files.values().flat_map(paths) {
            needed.remove(&path);
        }
        Ok(store.block(store.missing(needed.iter().map(String::as_str)))?.is_empty())
    }

    pub fn begin(self, begin: SourceBegin) -> Result<Follower> {
        let Self { store, options, latest, first, last, query, changelog, id } = self;
        let (base, with_snapshot) = match (begin, options.start) {
            (SourceBegin::After(held) | SourceBegin::NoLaterThan(held), _) if held > latest.version() => bail!(
                Conflict,
                "a sink holds this table up to version {held}, and its latest is {}; restore its log, or start with \
                 `on_restart = reconcile`",
                latest.version()
            ),
            (SourceBegin::After(held), _) => (Some(held), false),
            (_, SourceStart::Changes(_)) => (first.checked_sub(1), false),
            (SourceBegin::NoLaterThan(held), _) => (Some(held), true),
            (SourceBegin::AsAsked, _) => (Some(first), true),
        };
        if base > Some(latest.version()) {
            bail!(Options, "the table has no version {first}; its latest is {}", latest.version());
        }
        let load = if begin == SourceBegin::AsAsked { snapshot } else { snapshot_like };
        let at = load(&store, base.unwrap_or(0), &latest)?;
        at.check()?;
        let (table_metadata, later) = (at.table_metadata(), query.layout.table.fields().clone());
        table_metadata.check_readable()?;
        let upper = (with_snapshot && options.original_epochs).then(|| at.transactions()).transpose()?;
        let upper = upper.and_then(|transactions| StreamCounter::Upper.get(&options.app_id, &transactions));
        let mut follower = Follower {
            query: SourceQuery::new(table_metadata.layout()?, &options, changelog, &later)?,
            files: if base.is_some() { by_path(at.files()?) } else { AddsByPath::new() },
            next: base.map_or(0, |base| at.version().max(base + 1)),
            known: latest.version(),
            snapshot: None,
            last_gap_check: Instant::now(),
            anchor: (latest.version(), commit_hash(&store, latest.version())?),
            id,
            store,
            options,
            table_metadata,
            later,
            last,
            changelog,
        };
        if with_snapshot {
            let version = base.unwrap_or(at.version());
            let mut read = follower.new_read(version, upper.map(|upper| (upper.saturating_sub(1), upper)), None);
            let (known, hash) = follower.anchor;
            read.commit = if known == version { hash } else { commit_hash(&follower.store, version)? };
            let (mut files, mut adds) = (Vec::new(), follower.files.values().collect::<Vec<_>>());
            adds.sort_by_key(|add| (add.modification_time, &add.path));
            for add in adds {
                let change = FileChange::Added(WireVector(add.deletion_vector.clone()));
                files.extend(select_file(&mut follower.query, add, &mut read.skipped)?.map(|file| (file, change)));
            }
            follower.snapshot = Some(follower.with_tasks(VersionRead { is_snapshot: true, ..read }, files, true)?);
        }
        Ok(follower)
    }
}

fn is_changelog(store: &Store, latest: &Snapshot, app_id: &str) -> Result<bool> {
    let transactions = latest.transactions()?;
    let Some(id) = StreamCounter::State.get(app_id, &transactions) else {
        let streams: Vec<_> = StreamCounter::State.all(&transactions).map(|(app_id, _)| app_id).collect();
        bail!(
            Options,
            "`original_epochs` needs the stream {app_id:?}, and the table has {streams:?}; set `app_id`, or leave it out"
        )
    };
    Ok(store.block(StateManifest::read(store, app_id, id))?.definition.write_mode == WriteMode::Changelog)
}
