//! Reads one worker's share of a version, as rows and their diffs.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch};
use arrow::compute::{filter_record_batch, sort_to_indices, take_record_batch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::conform::Conformer;
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter};
use differential_deltalake_core::row::layout::{Layout, recast};
use differential_deltalake_core::row::parquet_decoding::Decoding;
use differential_deltalake_core::row::schema::ByName;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::message::DataFile;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use roaring::RoaringBitmap;

use super::data_skipping::Bounds;
use super::filter::Filter;
use super::step::{Dead, FileChange, ReadRequest, ReadTask, SourceSummary};
use crate::data_files::open_file::RowReader;
use crate::data_files::read::{DataFileReader, Extras, Pick, ReadRows, UNCOUNTED};
use crate::deletion_vectors;
use crate::store::{PARALLEL, Store};

/// How many removed rows are matched with added ones at a time. More take several reads of both.
const NETTED_ROWS: u64 = 4 << 20;

/// Rows of the columns that were asked for.
pub struct FetchedUpdates {
    pub batch: RecordBatch,
    pub diffs: Arc<[i64]>,
    /// In a change log, that of all these rows.
    pub epoch: Option<i64>,
}

type Deliver<'a> = &'a mut dyn FnMut(FetchedUpdates) -> Result<()>;

/// Hands over the updates of `tasks`, until `deliver` fails.
pub fn fetch(store: &Store, request: &ReadRequest, tasks: &[ReadTask], deliver: Deliver) -> Result<SourceSummary> {
    let layout = |table_spec: &TableSpec| Layout::new(table_spec.clone(), SinkConfig::new(""));
    let schema = request.columns.schema();
    let fetcher = Fetcher {
        filter: request.filter.as_ref().map(|condition| Filter::parse(condition, schema.fields())).transpose()?,
        before: request.before.as_ref().map(layout).transpose()?,
        after: layout(&request.after)?,
        counts: Cell::new(SourceSummary {
            files_read: tasks.iter().flatten().count() as u64,
            ..SourceSummary::default()
        }),
        store,
        request,
        schema,
    };
    // Files are opened several at a time, and a commit's deletion vectors share a file.
    for tasks in tasks.chunks(4 * PARALLEL) {
        let described = tasks.iter().flatten().flat_map(|(_, change)| match change {
            FileChange::Added(dead) | FileChange::Removed(dead) => vec![dead],
            FileChange::Marked(was, is) => vec![was, is],
            FileChange::Recorded => Vec::new(),
        });
        let described: Vec<_> = described.filter_map(|dead| dead.0.as_ref()).collect();
        let mut bitmaps = store.block(deletion_vectors::read(store, &described))?.into_iter();
        let mut bitmap = |dead: &Dead| dead.0.as_ref().and_then(|_| bitmaps.next()).unwrap_or_default();
        let mut alone = FileSelections::default();
        for task in tasks {
            let mut netted = FileSelections::default();
            task.iter().for_each(|(file, change)| {
                (if task.len() > 1 { &mut netted } else { &mut alone }).push(file, change, &mut bitmap)
            });
            fetcher.net(&netted, deliver)?;
        }
        for (kind, files) in alone.by_kind() {
            fetcher.read(kind, &files, true, &mut |rows| fetcher.give(rows, deliver))?;
        }
    }
    Ok(fetcher.counts.get())
}

/// A version's data files, each with its dead rows.
pub fn live_files(
    store: &Store,
    snapshot: &crate::log::snapshot::Snapshot,
    layout: &Layout,
) -> Result<Vec<(DataFile, RoaringBitmap)>> {
    let (adds, mut describer) = (snapshot.files()?, crate::log::live_files::Describer::default());
    let described: Vec<_> = adds.iter().filter_map(|add| add.deletion_vector.as_ref()).collect();
    let mut bitmaps = store.block(deletion_vectors::read(store, &described))?.into_iter();
    let files = adds.iter().map(|add| {
        let dead = add.deletion_vector.as_ref().and_then(|_| bitmaps.next()).unwrap_or_default();
        Ok((describer.describe(layout, &add.path, &add.partition_values, add.size)?, dead))
    });
    files.collect()
}

#[derive(Clone, Copy, PartialEq)]
enum ChangeKind {
    Removed,
    Died,
    Revived,
    Added,
    Recorded,
}

/// Files, each with the rows to read or, if it is added or removed, to leave out.
#[derive(Default)]
struct FileSelections<'a>(Vec<(ChangeKind, &'a DataFile, RoaringBitmap)>);

impl<'a> FileSelections<'a> {
    fn push(&mut self, file: &'a DataFile, change: &FileChange, bitmap: &mut dyn FnMut(&Dead) -> RoaringBitmap) {
        match change {
            FileChange::Added(dead) => self.0.push((ChangeKind::Added, file, bitmap(dead))),
            FileChange::Removed(dead) => self.0.push((ChangeKind::Removed, file, bitmap(dead))),
            FileChange::Recorded => self.0.push((ChangeKind::Recorded, file, RoaringBitmap::new())),
            FileChange::Marked(was, is) => {
                let (was, is) = (bitmap(was), bitmap(is));
                let both = [(ChangeKind::Died, file, &is - &was), (ChangeKind::Revived, file, was - is)];
                self.0.extend(both.into_iter().filter(|(.., rows)| !rows.is_empty()));
            }
        }
    }

    fn of(&self, wanted: ChangeKind) -> Vec<(&DataFile, Pick<'_>)> {
        let pick = if matches!(wanted, ChangeKind::Died | ChangeKind::Revived) { Pick::Only } else { Pick::Except };
        self.0.iter().filter(|(kind, ..)| *kind == wanted).map(|(_, file, rows)| (*file, pick(rows))).collect()
    }

    fn by_kind(&self) -> impl Iterator<Item = (ChangeKind, Vec<(&DataFile, Pick<'_>)>)> {
        [ChangeKind::Removed, ChangeKind::Died, ChangeKind::Revived, ChangeKind::Added, ChangeKind::Recorded]
            .into_iter()
            .map(|kind| (kind, self.of(kind)))
    }
}

struct Fetcher<'a> {
    store: &'a Store,
    request: &'a ReadRequest,
    schema: SchemaRef,
    filter: Option<Filter>,
    before: Option<Layout>,
    after: Layout,
    counts: Cell<SourceSummary>,
}

fn failed(cause: arrow::error::ArrowError) -> Error {
    error!(Table, "the rows cannot be read: {cause}")
}

impl Fetcher<'_> {
    fn count(&self, change: impl FnOnce(&mut SourceSummary)) {
        let mut counts = self.counts.get();
        change(&mut counts);
        self.counts.set(counts);
    }

    /// Hands over the rows that pass the filter, without its columns and with their diff as a last one.
    fn read(
        &self,
        kind: ChangeKind,
        files: &[(&DataFile, Pick)],
        counts: bool,
        deliver: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let layout = self.before.as_ref().filter(|_| kind == ChangeKind::Removed).unwrap_or(&self.after);
        let table = ByName::new(layout.table.fields());
        let columns: Vec<_> = self.schema.fields().iter().filter_map(|field| table.position(field.name())).collect();
        let kept = self.request.given + if self.request.changelog { 2 } else { 0 };
        let fields =
            self.schema.fields()[..kept].iter().cloned().chain([Field::new("", DataType::Int64, false).into()]);
        let with_diffs = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let skip = |file: &RowReader, decoding: &Decoding| self.skipped_rows(layout, file, decoding, counts);
        let extras =
            Extras { change_type: kind == ChangeKind::Recorded, skip: Some(&skip), unpads: true, ..Extras::default() };
        DataFileReader { store: self.store, layout, columns: &columns }.read_with(
            files,
            &extras,
            &mut |ReadRows { nth, batch, .. }| {
                let diffs = match kind {
                    ChangeKind::Removed | ChangeKind::Died => Int64Array::from_value(-1, batch.num_rows()),
                    ChangeKind::Added | ChangeKind::Revived => Int64Array::from_value(1, batch.num_rows()),
                    ChangeKind::Recorded => recorded_diffs(batch.column(columns.len()), files[nth].0)?,
                };
                let batch = recast(&batch, &self.schema)?;
                let rows = RecordBatch::try_new(
                    with_diffs.clone(),
                    [&batch.columns()[..kept], &[Arc::new(diffs) as ArrayRef]].concat(),
                );
                let passing = |rows| {
                    self.filter
                        .iter()
                        .try_fold(rows, |rows, filter| filter_record_batch(&rows, &filter.evaluate(&batch)?))
                };
                deliver(rows.and_then(passing).map_err(failed)?)
            },
        )
    }

    /// The rows of the row groups that the filter rules out.
    fn skipped_rows(&self, layout: &Layout, file: &RowReader, decoding: &Decoding, counts: bool) -> RoaringBitmap {
        let (table, find) =
            (ByName::new(layout.table.fields()), layout.table_spec.mapping.finder(file.schema().fields()));
        let (mut skipped, mut first) = (RoaringBitmap::new(), 0u32);
        for group in file.metadata().row_groups() {
            let bounds = |at: usize| {
                let (field, column) = (self.schema.field(at), table.position(self.schema.field(at).name())?);
                let in_file = find(&layout.physical[column]).filter(|_| !layout.is_char(column));
                let name = file
                    .schema()
                    .field(in_file.filter(|_| !layout.partitions.contains(&column) && !field.data_type().is_nested())?)
                    .name();
                let converter = StatisticsConverter::try_new(name, file.schema(), file.parquet_schema()).ok()?;
                let statistics = group.column(converter.parquet_column_index()?).statistics()?;
                // Old writers ordered bytes as signed.
                let is_sound = (!statistics.is_min_max_deprecated() || field.data_type().is_integer())
                    && !(decoding.has_legacy_calendar() && field.data_type().is_temporal());
                let bound = |array: parquet::errors::Result<ArrayRef>| {
                    Conformer { column: name, truncate: true }
                        .conform(&array.ok().filter(|_| is_sound)?, field.data_type())
                        .ok()
                };
                let (min, max, nulls) = (
                    bound(converter.row_group_mins([group])),
                    bound(converter.row_group_maxes([group])),
                    statistics.null_count_opt(),
                );
                Some(Bounds {
                    min,
                    max,
                    exact: false,
                    all_null: nulls == Some(group.num_rows() as u64),
                    none_null: nulls == Some(0),
                })
            };
            let rows = first..first.saturating_add(group.num_rows() as u32);
            let is_read =
                self.filter.as_ref().is_none_or(|filter| filter.may_match(&|at| bounds(at).unwrap_or_default()));
            self.count(|all| {
                *(if is_read { &mut all.row_groups_read } else { &mut all.row_groups_skipped }) += u64::from(counts)
            });
            first = rows.end;
            if !is_read {
                skipped.insert_range(rows);
            }
        }
        skipped
    }

    /// Gives the added rows minus the removed ones.
    fn net(&self, parts: &FileSelections, deliver: Deliver) -> Result<()> {
        let (removed, added) = (parts.of(ChangeKind::Removed), parts.of(ChangeKind::Added));
        let rows: u64 = removed
            .iter()
            .map(|(file, _)| if file.rows == UNCOUNTED { file.size / 16 } else { file.rows }.min(u32::MAX.into()))
            .sum();
        let rounds = rows.div_ceil(NETTED_ROWS).max(u64::from(!removed.is_empty())) as usize;
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        let prints = |rows: &RecordBatch| {
            Fingerprinter::new(&rows.columns()[..rows.num_columns() - 1], seed).all(rows.num_rows())
        };
        for round in 0..rounds {
            let (mut left, is_due) =
                (HashMap::<Fingerprint, u64>::new(), |row: &Fingerprint| row.share(rounds) == round);
            self.read(ChangeKind::Removed, &removed, round == 0, &mut |rows| {
                prints(&rows).into_iter().filter(is_due).for_each(|row| *left.entry(row).or_default() += 1);
                Ok(())
            })?;
            for (kind, files) in [(ChangeKind::Added, &added), (ChangeKind::Removed, &removed)] {
                let mut take = |row: &Fingerprint| {
                    left.get_mut(row).is_some_and(|count| {
                        *count > 0 && {
                            *count -= 1;
                            true
                        }
                    })
                };
                self.read(kind, files, round == 0 && kind == ChangeKind::Added, &mut |rows| {
                    let kept: BooleanArray = prints(&rows)
                        .iter()
                        .map(|row| is_due(row) && take(row) == (kind == ChangeKind::Removed))
                        .collect();
                    self.give(filter_record_batch(&rows, &kept).map_err(failed)?, deliver)
                })?;
            }
        }
        Ok(())
    }

    fn give(&self, rows: RecordBatch, deliver: Deliver) -> Result<()> {
        let (given, count) = (self.request.given, rows.num_rows());
        self.count(|all| all.updates += count as u64);
        let project = |rows: &RecordBatch| rows.project(&(0..given).collect::<Vec<_>>()).map_err(failed);
        let longs = |rows: &RecordBatch, at| match rows.column(at).as_primitive_opt::<Int64Type>() {
            Some(longs) if longs.null_count() == 0 => Ok(longs.values().clone()),
            _ => bail!(
                Table,
                "the change log has an `_epoch` or `_diff` that is no long; read it without `original_epochs`"
            ),
        };
        if count == 0 {
            return Ok(());
        } else if !self.request.changelog {
            return deliver(FetchedUpdates {
                batch: project(&rows)?,
                diffs: longs(&rows, given)?[..].into(),
                epoch: None,
            });
        }
        let rows = sort_to_indices(rows.column(given), None, None)
            .and_then(|order| take_record_batch(&rows, &order))
            .map_err(failed)?;
        let (batch, diffs, signs, mut first) = (project(&rows)?, longs(&rows, given + 1)?, longs(&rows, given + 2)?, 0);
        for run in longs(&rows, given)?.chunk_by(|a, b| a == b) {
            let diffs = (first..first + run.len()).map(|row| diffs[row].saturating_mul(signs[row])).collect();
            deliver(FetchedUpdates { batch: batch.slice(first, run.len()), diffs, epoch: Some(run[0]) })?;
            first += run.len();
        }
        Ok(())
    }
}

fn recorded_diffs(types: &ArrayRef, file: &DataFile) -> Result<Int64Array> {
    let diff = |change_type| match change_type {
        // The short names are not the protocol's, but the kernel's test tables have them.
        Some("insert" | "update_postimage" | "update_post") => Ok(1),
        Some("delete" | "update_preimage" | "update_pre") => Ok(-1),
        other => bail!(Table, "the change file {} has the type of change {other:?}; restore it from a copy", file.path),
    };
    types.as_string::<i32>().iter().map(diff).collect::<Result<Vec<_>>>().map(Int64Array::from)
}
