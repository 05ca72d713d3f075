//! Goes through a table's log, and says of each version what there is to read.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use arrow::datatypes::{DataType, Fields, Schema};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{WriteMode, distinct};
use differential_deltalake_engine::message::DataFile;

use super::query::SourceQuery;
use super::start::{SNAPSHOT_AGAIN, first_version, snapshot};
use super::step::{Dead, FileChange, SourceSummary, VersionRead, tasks};
use crate::log::actions::{Add, decode_path};
use crate::log::snapshot::Snapshot;
use crate::log::{AddsByPath, CommitFile, LogListing, by_path, commit_path, hinted_checkpoint};
use crate::source::options::{SourceConfig, SourceStart};
use crate::store::Store;
use crate::stream::progress::Counter;
use crate::stream::side_files::StateManifest;
use crate::table_metadata::TableMetadata;

/// How often a wait makes sure that the next version is only late.
const DOUBT_EVERY: Duration = Duration::from_secs(2);

/// A table, before it is known where a source goes on from.
pub struct Opening {
    store: Store,
    options: SourceConfig,
    latest: Snapshot,
    first: u64,
    /// `None` if it follows without end.
    pub last: Option<u64>,
    /// As of the last version that exists.
    query: SourceQuery,
    pub id: String,
    pub changelog: bool,
}

/// Where a source begins, given what its sinks hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Begin {
    AsAsked,
    After(u64),
    /// As asked, but with any snapshot of this version.
    NoLaterThan(u64),
}

impl Opening {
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

    /// The columns that the source gives at its last version, or at the table's latest.
    pub fn schema(&self) -> Schema {
        self.query.schema()
    }

    pub fn partition_columns(&self) -> &[String] {
        &self.query.layout.table_spec.partition_columns
    }

    /// Equal for two tables whose equal values have one bucket.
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

    pub fn begin(self, begin: Begin) -> Result<Follower> {
        let Self { store, options, latest, first, last, query, changelog, id } = self;
        let (base, with_snapshot) = match (begin, options.start) {
            (Begin::After(held) | Begin::NoLaterThan(held), _) if held > latest.version() => bail!(
                Conflict,
                "a sink holds this table up to version {held}, and its latest is {}; restore its log, or start with \
                 `on_restart = reconcile`",
                latest.version()
            ),
            (Begin::After(held), _) => (Some(held), false),
            (_, SourceStart::Changes(_)) => (first.checked_sub(1), false),
            (Begin::NoLaterThan(held), _) => (Some(held), true),
            (Begin::AsAsked, _) => (Some(first), true),
        };
        if base > Some(latest.version()) {
            bail!(Options, "the table has no version {first}; its latest is {}", latest.version());
        }
        let at = snapshot(&store, base.unwrap_or(0), &latest)?;
        at.check()?;
        let (table_metadata, later) = (at.table_metadata(), query.layout.table.fields().clone());
        table_metadata.check_readable()?;
        let upper = (with_snapshot && options.original_epochs).then(|| at.transactions()).transpose()?;
        let upper = upper.and_then(|transactions| Counter::Upper.get(&options.app_id, &transactions));
        let mut follower = Follower {
            query: SourceQuery::new(table_metadata.layout()?, &options, changelog, &later)?,
            files: if base.is_some() { by_path(at.files()?) } else { AddsByPath::new() },
            next: base.map_or(0, |base| base + 1),
            known: latest.version(),
            snapshot: None,
            doubted: Instant::now(),
            anchor: (latest.version(), mark(&store, latest.version())?),
            id,
            store,
            options,
            table_metadata,
            later,
            last,
            changelog,
        };
        if with_snapshot {
            let mut step = follower.step(at.version(), upper.map(|upper| (upper.saturating_sub(1), upper)), None);
            let (mut files, mut adds) = (Vec::new(), follower.files.values().collect::<Vec<_>>());
            adds.sort_by_key(|add| (add.modification_time, &add.path));
            for add in adds {
                let change = FileChange::Added(Dead(add.deletion_vector.clone()));
                files.extend(admit(&mut follower.query, add, &mut step.skipped)?.map(|file| (file, change)));
            }
            follower.snapshot = Some(follower.fill(VersionRead { is_snapshot: true, ..step }, files, true)?);
        }
        Ok(follower)
    }
}

/// The hash of a version's commit, if the log has it.
fn mark(store: &Store, version: u64) -> Result<Option<u64>> {
    Ok(store.block(store.get(&commit_path(version)))?.map(|bytes| xxhash_rust::xxh3::xxh3_64(&bytes)))
}

fn is_changelog(store: &Store, latest: &Snapshot, app_id: &str) -> Result<bool> {
    let transactions = latest.transactions()?;
    let Some(id) = Counter::State.get(app_id, &transactions) else {
        let streams: Vec<_> = Counter::State.all(&transactions).map(|(app_id, _)| app_id).collect();
        bail!(
            Options,
            "`original_epochs` needs the stream {app_id:?}, and the table has {streams:?}; set `app_id`, or leave it out"
        )
    };
    Ok(store.block(StateManifest::read(store, app_id, id))?.definition.write_mode == WriteMode::Changelog)
}

fn admit(query: &mut SourceQuery, add: &Add, skipped: &mut SourceSummary) -> Result<Option<DataFile>> {
    query.admit((&add.path, &add.partition_values, add.size), add.stats.as_deref(), skipped)
}

#[must_use]
pub enum NextVersion {
    Step(Box<VersionRead>),
    /// The next version is not there yet.
    Wait,
    End,
}

pub struct Follower {
    store: Store,
    options: SourceConfig,
    changelog: bool,
    table_metadata: TableMetadata,
    query: SourceQuery,
    /// The columns at the source's last version.
    later: Fields,
    files: AddsByPath,
    snapshot: Option<VersionRead>,
    next: u64,
    last: Option<u64>,
    /// The versions up to this one have been seen to exist.
    known: u64,
    doubted: Instant,
    /// The latest version that is known to be of this table, and the hash of its commit.
    anchor: (u64, Option<u64>),
    id: String,
}

impl Follower {
    /// Ends at the version that is the latest now.
    pub fn stop_following(&mut self) -> Result<()> {
        self.known = self.store.block(LogListing::read(&self.store))?.latest().unwrap_or(0).max(self.known);
        self.last = Some(self.last.map_or(self.known, |last| last.min(self.known)));
        Ok(())
    }

    pub fn next(&mut self) -> Result<NextVersion> {
        let version = self.next;
        if let Some(snapshot) = self.snapshot.take() {
            return Ok(NextVersion::Step(snapshot.into()));
        } else if self.last.is_some_and(|last| version > last) {
            return Ok(NextVersion::End);
        }
        match self.store.block(CommitFile::read(&self.store, version))? {
            Some(commit) => {
                if version > self.anchor.0 {
                    let anchor = (version, mark(&self.store, version)?);
                    self.check_anchor()?;
                    self.anchor = anchor;
                }
                self.next += 1;
                self.changes(version, &commit).map(|step| NextVersion::Step(step.into()))
            }
            None if version <= self.known => bail!(
                Table,
                "the log lacks {}, so the changes of version {version} are unknown; restore it from a copy, or if it was \
                 cleaned up begin from a later snapshot, {SNAPSHOT_AGAIN}",
                commit_path(version)
            ),
            None => self.doubt().map(|()| NextVersion::Wait),
        }
    }

    /// Now and then, looks for signs that the next version will never come.
    fn doubt(&mut self) -> Result<()> {
        let (store, Some(last)) = (&self.store, self.next.checked_sub(1)) else { return Ok(()) };
        if self.doubted.elapsed() < DOUBT_EVERY {
            return Ok(());
        }
        self.doubted = Instant::now();
        let later = store.block(store.exists(&commit_path(last + 2)))?.then_some(last + 2);
        self.known = later.max(store.block(hinted_checkpoint(store))?).unwrap_or(0).max(self.known);
        self.check_anchor()
    }

    /// Makes sure that the table is still the one that was opened. Another at its path has versions of the same numbers.
    fn check_anchor(&self) -> Result<()> {
        let (version, hash) = self.anchor;
        let is_same = match mark(&self.store, version)? {
            Some(now) => Some(now) == hash,
            None => Snapshot::latest(&self.store)?
                .is_some_and(|now| now.version() >= version && now.table_metadata().metadata.id() == self.id),
        };
        if !is_same {
            bail!(Conflict, "the table was removed or replaced after version {version}; start again on the new one");
        }
        Ok(())
    }

    fn step(&self, version: u64, epochs: Option<(i64, i64)>, before: Option<&SourceQuery>) -> VersionRead {
        let (request, skipped) = (self.query.request(&self.options, self.changelog, before), SourceSummary::default());
        VersionRead { version, is_snapshot: false, epochs, request, tasks: Vec::new(), skipped }
    }

    fn fill(&self, step: VersionRead, files: Vec<(DataFile, FileChange)>, same_layout: bool) -> Result<VersionRead> {
        if let Some((file, _)) = files.iter().find(|(file, _)| self.options.by_bucket && file.group.bucket.is_none()) {
            bail!(
                Table,
                "`by_bucket` is set, and {} has no bucket; run `ddlake optimize`, and read from that version",
                file.path
            );
        }
        Ok(VersionRead { tasks: tasks(files, same_layout), ..step })
    }

    /// Takes in a new protocol or metadata, and gives the query as it was.
    fn alter(&mut self, version: u64, commit: &CommitFile) -> Result<SourceQuery> {
        let table_metadata = commit.apply_to(self.table_metadata.clone());
        table_metadata.check_readable()?;
        let layout = table_metadata.layout()?;
        self.query.check_followed_by(&layout, version)?;
        if self.options.by_bucket && layout.table_spec.buckets != self.query.layout.table_spec.buckets {
            bail!(
                Schema,
                "version {version} changes the table's buckets; begin from a snapshot of that version or a later one, {SNAPSHOT_AGAIN}"
            );
        }
        self.table_metadata = table_metadata;
        Ok(std::mem::replace(&mut self.query, SourceQuery::new(layout, &self.options, self.changelog, &self.later)?))
    }

    fn changes(&mut self, version: u64, commit: &CommitFile) -> Result<VersionRead> {
        let mut before = commit.alters_table().then(|| self.alter(version, commit)).transpose()?;
        let own = commit.info().and_then(|info| info.ddlake.as_ref()).filter(|own| own.app_id == self.options.app_id);
        let epochs = own.and_then(|own| Some((own.changed, own.epochs?.1)));
        let epochs = epochs.map(|(changed, upper)| (changed.map_or(upper.saturating_sub(1), |(_, last)| last), upper));
        let (mut step, mut files) = (self.step(version, epochs, before.as_ref()), Vec::new());
        // Each file whose rows it changes, as it was.
        let removes = commit
            .lines
            .iter()
            .filter_map(|line| line.remove.as_ref())
            .map(|remove| (&remove.path, remove.data_change));
        let adds = commit.lines.iter().filter_map(|line| line.add.as_ref()).map(|add| (&add.path, add.data_change));
        let paths = removes.chain(adds).filter(|(_, data_change)| *data_change).map(|(path, _)| decode_path(path));
        let touched: BTreeMap<_, _> = paths.map(|path| (path.clone(), self.files.get(&path).cloned())).collect();
        commit.apply_to_files(&mut self.files);
        // A change file holds rows of any bucket.
        let recorded: Vec<_> =
            commit.lines.iter().filter_map(|line| line.cdc.as_ref()).filter(|_| !self.options.by_bucket).collect();
        for cdc in &recorded {
            let file = self.query.admit((&cdc.path, &cdc.partition_values, cdc.size), None, &mut step.skipped)?;
            files.extend(file.map(|file| (file, FileChange::Recorded)));
        }
        for (path, was) in touched.iter().filter(|_| recorded.is_empty()) {
            let dead = |add: &Add| Dead(add.deletion_vector.clone());
            let (query, add, change) = match (was, self.files.get(path)) {
                (None, Some(is)) => (&mut self.query, is.clone(), FileChange::Added(dead(is))),
                (Some(was), None) => {
                    (before.as_mut().unwrap_or(&mut self.query), was.clone(), FileChange::Removed(dead(was)))
                }
                (Some(was), Some(is)) if was.deletion_vector != is.deletion_vector => {
                    // Bounds may be of the live rows alone, so those that hold are of the side that has more.
                    let count = |add: &Add| add.deletion_vector.as_ref().map_or(0, |dead| dead.cardinality);
                    let fuller = if count(was) <= count(is) { was } else { is };
                    let is_wide = count(fuller) == 0
                        || fuller.stats.as_ref().is_some_and(|stats| stats.contains(r#""tightBounds":false"#));
                    let add = Add { stats: fuller.stats.clone().filter(|_| is_wide), ..is.clone() };
                    (&mut self.query, add, FileChange::Marked(dead(was), dead(is)))
                }
                _ => continue,
            };
            files.extend(admit(query, &add, &mut step.skipped)?.map(|file| (file, change)));
        }
        let placing = |query: &SourceQuery| {
            (query.layout.names(&query.layout.partitions), query.layout.table_spec.buckets.clone())
        };
        self.fill(step, files, before.as_ref().is_none_or(|before| placing(before) == placing(&self.query)))
    }
}
