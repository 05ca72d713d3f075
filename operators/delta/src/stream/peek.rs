//! A read-only preview of a stream's stored state, for a program that plans its input before it claims the stream.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::{Restart, SinkConfig, TableLocation};
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::restart::{self, ForeignEdits, StreamDefinition};
use futures::TryStreamExt;

use super::progress::{StreamCounter, TOMBSTONE_SOURCE};
use super::start_checks::others_columns;
use super::stored_stream::{StoredStream, edits_since_commit};
use crate::log::actions::Add;
use crate::log::snapshot::Snapshot;
use crate::log::{CommitFile, LogListing};
use crate::maintenance::on_table;
use crate::runtime;
use crate::store::Store;

/// How often a mirror that has not started a sink polls for other programs' commits.
const POLL_PERIOD: Duration = Duration::from_secs(1);

/// A table with more versions than this is assumed to have held rows, without searching its log.
const LONGEST_BLANK_LOG: u64 = 1000;

/// What has been written to a table that this library created.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TableUsage {
    /// No run has committed anything but its claim.
    Claimed,
    /// Runs have committed epochs, but never a row.
    Blank,
    /// The table has rows but no stream, like a clone.
    Cloned,
    Other,
}

impl TableUsage {
    fn of(store: &Store, snapshot: &Snapshot, transactions: &HashMap<String, i64>) -> Result<Self> {
        let has = |counter: StreamCounter| counter.all(transactions).next().is_some();
        if !snapshot.table_metadata().is_ours() || has(StreamCounter::Written) {
            return Ok(Self::Other);
        } else if !has(StreamCounter::Generation) && !snapshot.files()?.is_empty() {
            return Ok(Self::Cloned);
        } else if snapshot.version() > LONGEST_BLANK_LOG {
            return Ok(Self::Other);
        }
        let mut commits = CommitFile::read_all(store, 0..=snapshot.version());
        while let Some((_, commit)) = store.block(commits.try_next())? {
            let is_ours = |commit: &CommitFile| commit.info().is_some_and(|info| info.ddlake.is_some());
            if !commit.is_some_and(|commit| is_ours(&commit) && !commit.changes_data()) {
                return Ok(Self::Other);
            }
        }
        Ok(if has(StreamCounter::Upper) { Self::Blank } else { Self::Claimed })
    }
}

pub struct StreamPreview {
    /// The table's specification as the claim will leave it.
    pub table_spec: TableSpec,
    pub table_id: String,
    /// The generation of the stream's last claim, or 0.
    pub generation: i64,
    /// The stream's definition and offsets, if it has committed anything.
    pub stream: Option<(StreamDefinition, BTreeMap<String, String>)>,
    /// Whether the stream has stored its dataflow's state.
    pub has_state: bool,
    /// Whether another program may have changed the rows of a view that is to be restored, which only a run can tell.
    pub needs_check: bool,
    /// Whether this library created the table, and so may have inferred its types.
    pub is_ours: bool,
    pub past: TableUsage,
    /// Whether the log may hold inline deletion vectors of format 1, which a sink replaces when it starts.
    pub may_have_inline_vectors: bool,
    /// For a mirror that resumes: the last version known to have no foreign change to its rows, and when that was
    /// checked.
    mirror: Option<(Store, u64, Instant)>,
}

pub fn exists(location: &TableLocation) -> Result<bool> {
    runtime::on_own_thread(|| {
        let store = Store::open(location)?;
        Ok(store.block(LogListing::read(&store))?.latest().is_some())
    })
}

/// Enters an existing table in its catalog, as a sink does when it starts.
pub fn register(location: &TableLocation) -> Result<()> {
    on_table(location, |store| store.block(store.log.register(store, &Snapshot::existing(store)?.table_metadata())))
}

impl StreamPreview {
    /// `None` if there is no table. It makes the same checks on the table's history as a claim, because a program that
    /// finds no new input never claims.
    pub fn read(options: &SinkConfig) -> Result<Option<Self>> {
        let peeked = runtime::on_own_thread(|| {
            let store = Store::open(&options.location)?;
            let Some(StoredStream { snapshot, progress, manifest, is_of_this_format, transactions }) =
                StoredStream::read(&store, options, None)?
            else {
                return Ok(None);
            };
            let mut table_metadata = snapshot.table_metadata();
            table_metadata.check_for(options)?;
            table_metadata.grant(options)?;
            let mut table_spec = table_metadata.table_spec_for(options)?;
            table_spec.others_columns = others_columns(&table_spec, options, manifest.as_ref())?;
            let has_state = manifest.as_ref().is_some_and(|manifest| manifest.state.is_some());
            let mut stream = manifest.map(|manifest| (manifest.definition.clone(), manifest.offsets()));
            if let Some((_, offsets)) = &mut stream {
                offsets.retain(|source, _| !source.starts_with(TOMBSTONE_SOURCE));
            }
            let resumes = options.write_mode.mirrors()
                && options.on_restart.is_some_and(|restart| restart != Restart::Reconcile)
                && stream.as_ref().is_some_and(|(definition, _)| definition.is_of(options));
            let was_edited = progress.is_some_and(|progress| progress.version < snapshot.version());
            let may_have_inline_vectors = table_metadata.supports("deletionVectors")
                && (!is_of_this_format || (was_edited && snapshot.files()?.iter().any(Add::has_inline_vector)));
            let (past, mut mirror) = (TableUsage::of(&store, &snapshot, &transactions)?, None);
            let since = || edits_since_commit(&store, options, &transactions, snapshot.version());
            if options.reconcile_is_implied {
                let has_rows = progress.is_none() && !snapshot.files()?.is_empty();
                restart::begin(options, progress.map(|progress| progress.upper), 0, has_rows, since)?;
            }
            let needs_check = resumes && options.stores_state && since()? != ForeignEdits::Unchanged;
            if progress.is_some() && resumes && !options.stores_state {
                since()?.check()?;
                mirror = Some((store, snapshot.version(), Instant::now()));
            }
            let (table_id, is_ours) = (table_metadata.metadata.id().into(), table_metadata.is_ours());
            Ok(Some(Self {
                table_spec,
                table_id,
                generation: StreamCounter::Generation.get(&options.app_id, &transactions).unwrap_or(0),
                stream,
                has_state,
                needs_check,
                is_ours,
                past,
                may_have_inline_vectors,
                mirror,
            }))
        });
        peeked.map_err(|error| error.at(&options.location))
    }

    /// Fails if another program has changed a mirror's rows since the last check. It polls at most once a second.
    pub fn check_mirror(&mut self, options: &SinkConfig) -> Result<()> {
        let Some((store, version, looked)) =
            self.mirror.as_mut().filter(|(.., looked)| looked.elapsed() >= POLL_PERIOD)
        else {
            return Ok(());
        };
        *looked = Instant::now();
        if runtime::on_own_thread(|| store.block(store.log.exists(store, *version + 1)))? {
            self.mirror = Self::read(options)?.and_then(|peek| peek.mirror);
        }
        Ok(())
    }
}
