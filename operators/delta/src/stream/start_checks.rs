//! The checks that a run must pass before it claims a stream: the table's features and schema, and the restart rules.

use std::collections::{BTreeSet, HashMap};

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{Restart, SinkConfig, WriteMode};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::layout::{Layout, table_schema};
use differential_deltalake_core::row::schema::position;
use differential_deltalake_core::row::table_layout::{TableLayout, find_all};
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::restart::{self, RunStart, StreamDefinition};

use super::fencing::{SinkInput, claim_marker_path};
use super::foreign_restores;
use super::progress::{self, StreamCounter};
use super::side_files;
use super::state_manifest::StateManifest;
use super::stored_stream::{StoredStream, edits_since_commit};
use crate::log;
use crate::log::actions::Add;
use crate::log::live_files::is_tracked;
use crate::log::snapshot::Snapshot;
use crate::row_rules::RowRules;
use crate::source::filter::Filter;
use crate::store::Store;
use crate::stored_state::StoredState;
use crate::table_metadata::TableMetadata;
use crate::table_statistics::TableStatistics;

/// A table that has passed every check.
pub struct ValidatedTable {
    pub snapshot: Option<Snapshot>,
    /// The protocol and metadata as they will be after the claim.
    pub table_metadata: TableMetadata,
    pub altered: bool,
    /// The specification that the run's rows need, if the table does not accept them as it is.
    pub evolved: Option<TableSpec>,
    pub generation: i64,
    pub manifest: StateManifest,
    /// Whether the log names any state of the stream.
    pub has_state: bool,
    pub settled: Option<u64>,
    pub may_have_inline_vectors: bool,
    pub was_of_format_1: bool,
    pub beginning: RunStart,
    pub files: Vec<Add>,
    pub table_statistics: TableStatistics,
}

/// Validates the version `claimed`, or the latest if this run has no claim yet.
pub fn validate_table(
    store: &Store,
    options: &SinkConfig,
    input: &SinkInput,
    claimed: Option<u64>,
    now: i64,
) -> Result<ValidatedTable> {
    let (mode, app_id) = (options.write_mode, &options.app_id);
    // Read the marker before the snapshot, so that the snapshot includes any claim that the marker records.
    let was_claimed = store.block(store.exists(&claim_marker_path(app_id)))?;
    let (snapshot, transactions, progress, manifest, is_of_this_format) =
        match StoredStream::read(store, options, claimed)? {
            Some(StoredStream { snapshot, transactions, progress, manifest, is_of_this_format }) => {
                (Some(snapshot), transactions, progress, manifest, is_of_this_format)
            }
            None => (None, HashMap::new(), None, None, true),
        };
    let wanted = table_schema(&input.schema, mode)?;
    let (table_metadata, evolved) = match &snapshot {
        Some(snapshot) => {
            let replaced = (options.overwrite_schema && restart::replaces(options, progress.map(|p| p.upper)))
                || (options.replaces_blank && snapshot.files()?.is_empty());
            validate_existing(snapshot.table_metadata(), options, manifest.as_ref(), &wanted, replaced)?
        }
        None => {
            let table_metadata = TableMetadata::create(&wanted, options, now)?;
            let foreign = |path: &str| {
                ![log::FOLDER, side_files::FOLDER].iter().any(|ours| path.starts_with(&format!("{ours}/")))
            };
            if let Some(path) = store.block(store.list("", 1, foreign))?.first() {
                // The files may belong to a table that another writer has just created and written to.
                if Snapshot::latest(store)?.is_some() {
                    return validate_table(store, options, input, None, now);
                }
                bail!(
                    Table,
                    "the folder is no Delta table, and holds other files, such as {path}; use an empty folder"
                );
            }
            (table_metadata, None)
        }
    };
    let altered = snapshot.as_ref().is_none_or(|snapshot| snapshot.table_metadata() != table_metadata);
    let table_spec = evolved.clone().map_or_else(|| table_metadata.table_spec(), Ok)?;
    let layout = Layout::new(table_spec.clone(), options.clone())?;
    let spelled = |option, names| find_all(layout.table.fields(), option, names).map(|all| layout.names(&all));
    let definition = StreamDefinition {
        // A view that is overwritten together with its state goes on as a mirror.
        write_mode: if options.anew && options.stores_state { WriteMode::Mirror } else { mode },
        merge_keys: spelled("merge_keys", &options.merge_keys)?,
        sequence_column: spelled("sequence_column", options.sequence_column.as_slice())?.pop(),
    };
    let get = |counter: StreamCounter| counter.get(app_id, &transactions);
    let present = |counters: &[StreamCounter]| counters.iter().filter(|counter| get(**counter).is_some()).count();
    let whole = match (
        present(&[StreamCounter::Generation, StreamCounter::State]),
        present(&[StreamCounter::Lower, StreamCounter::Upper, StreamCounter::Version]),
    ) {
        (0, 0) => !was_claimed,
        (2, 0 | 3) => true,
        _ => false,
    };
    if !whole {
        bail!(
            Table,
            "the stream {app_id:?} has written here, but the log has lost its `txn` actions, so its progress is \
             unknown; restore the log, or use a new `app_id` to start a new stream on the existing rows"
        );
    }
    // A new state replaces a stored one only with the run's first commit, so a run that fails destroys nothing.
    let mut manifest = manifest.unwrap_or_else(|| StateManifest::new(app_id, definition.clone()));
    manifest.last_id = get(StreamCounter::State).unwrap_or(0);
    let is_new = manifest.is_new();
    if is_new {
        manifest.definition = definition;
    } else {
        definition.check(&manifest.definition, app_id)?;
    }
    // An upsert owns such a column from the first epoch that has it. In other modes each run's input decides.
    for column in table_spec.optional_columns()?.into_iter().filter(|_| mode != WriteMode::Upsert || is_new) {
        let is_filled = mode == WriteMode::Upsert || position(wanted.fields(), &column).is_none();
        manifest.set_filled(column, is_filled);
    }
    let others_columns = manifest.others_columns().clone();
    let layout = Layout::new(TableSpec { others_columns, ..table_spec }, options.clone())?;
    RowRules::new(&layout)?.apply(&layout, &RecordBatch::new_empty(input.schema.clone()))?;
    if options.anew {
        manifest.overwrite = Some(uuid::Uuid::new_v4().simple().to_string());
    }
    if let Some(condition) = &options.delete_when {
        Filter::parse(condition, layout.table.fields()).map_err(|error| error.at("`delete_when`"))?;
    }
    let (seed, horizon) = (manifest.seed(table_metadata.metadata.id()), options.tombstone_expiry(now));
    store.block(manifest.read_tombstones(store, &layout, seed, horizon))?;
    let mut files = snapshot.as_ref().map(Snapshot::files).transpose()?.unwrap_or_default();
    let table_statistics = TableStatistics::of(&files, options.target_file_size);
    let may_have_inline_vectors =
        table_metadata.supports("deletionVectors") && (!is_of_this_format || files.iter().any(Add::has_inline_vector));
    files.retain(|add| is_tracked(options, add));
    let since = || edits_since_commit(store, options, &transactions, snapshot.as_ref().map_or(0, Snapshot::version));
    let state = options.stores_state.then(|| StoredState::empty(&input.state));
    if progress.is_some() && !options.anew && options.on_restart.is_none_or(Restart::resumes) {
        StoredState::check_resumed(manifest.state.as_ref(), state.as_ref())?;
    } else if manifest.state != state {
        (manifest.state, manifest.is_unsaved) = (state, true);
    }
    let beginning = restart::begin(options, progress.map(|p| p.upper), input.first_epoch, !files.is_empty(), since)?;
    let generation = progress::next_generation(app_id, &transactions);
    Ok(ValidatedTable {
        has_state: get(StreamCounter::State).is_some(),
        settled: foreign_restores::settled_at(app_id, &transactions),
        snapshot,
        table_metadata,
        altered,
        evolved,
        generation,
        manifest,
        may_have_inline_vectors,
        was_of_format_1: progress.is_some() && !is_of_this_format,
        beginning,
        files,
        table_statistics,
    })
}

/// An existing table's metadata after the claim, and the new specification that the run's first rows need, if any.
fn validate_existing(
    mut table_metadata: TableMetadata,
    options: &SinkConfig,
    manifest: Option<&StateManifest>,
    wanted: &Schema,

    replaced: bool,
) -> Result<(TableMetadata, Option<TableSpec>)> {
    table_metadata.check_for(options)?;
    table_metadata.grant(options)?;
    table_metadata.check_properties(options)?;
    let mut table_spec = table_metadata.table_spec_for(options)?;
    table_spec.others_columns = others_columns(&table_spec, options, manifest)?;
    let evolved = if replaced {
        Some(table_metadata.replacement(wanted, options)?).filter(|new| *new != table_spec)
    } else {
        table_metadata.check_layout(options)?;
        let mut evolution = Evolution::new(options, &table_spec);
        evolution.any_decimal = options.is_serde;
        // An earlier run's batches may have added columns. This run's batches are each checked as they arrive.
        evolution.fills |= evolution.adds && !options.is_serde;
        let evolved = evolution.evolve(&table_spec, wanted.fields())?;
        if let Some(evolved) = &evolved {
            RowRules::new(&table_metadata.layout()?)?.evolve(&TableLayout::new(evolved.clone())?)?;
        }
        evolved
    };
    Ok((table_metadata, evolved))
}

/// The fields that a run's input may lack.
pub(super) fn others_columns(
    table_spec: &TableSpec,
    options: &SinkConfig,
    manifest: Option<&StateManifest>,
) -> Result<BTreeSet<String>> {
    let mut all = manifest.map(|manifest| manifest.others_columns().clone()).unwrap_or_default();
    if options.write_mode != WriteMode::Upsert || manifest.is_none_or(StateManifest::is_new) {
        all.extend(table_spec.optional_columns()?);
    }
    Ok(all)
}
