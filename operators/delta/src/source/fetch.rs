//! Reads one worker's part of a version, as rows and their diffs.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch};
use arrow::compute::{filter_record_batch, sort_to_indices, take_record_batch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::row::conform::Conformer;
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter, Zeros};
use differential_deltalake_core::row::layout::recast;
use differential_deltalake_core::row::parquet_decoding::Decoding;
use differential_deltalake_core::row::schema::ByName;
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::message::{DataFile, FileId, LiveFile, UNCOUNTED};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use roaring::RoaringBitmap;

use super::data_skipping::ColumnBounds;
use super::filter::Filter;
use super::read_plan::{FileChange, ReadRequest, ReadTask, SourceSummary, WireVector};
use crate::data_files::open_file::RowReader;
use crate::data_files::read::{DataFileReader, ReadExtras, ReadRows, RowSelector};
use crate::deletion_vectors;
use crate::store::{PARALLEL, Store};

/// How many removed rows are cancelled against added rows in one pass. More rows need several passes over both sides.
const NETTED_ROWS: u64 = 4 << 20;

/// A batch of updates, with the requested columns.
pub struct FetchedUpdates {
    pub batch: RecordBatch,
    pub diffs: Arc<[i64]>,
    /// For a change log, the epoch of all these rows.
    pub epoch: Option<i64>,
}

type Deliver<'a> = &'a mut dyn FnMut(FetchedUpdates) -> Result<()>;

/// Delivers the updates of `tasks`, until `deliver` fails.
pub fn fetch(store: &Store, request: &ReadRequest, tasks: &[ReadTask], deliver: Deliver) -> Result<SourceSummary> {
    let layout = |table_spec: &TableSpec| TableLayout::new(table_spec.clone());
    let schema = request.columns.schema();
    let fetcher = Fetcher {
        filter: request.filter.as_ref().map(|condition| Filter::parse(condition, schema.fields())).transpose()?,
        before: request.before.as_ref().map(layout).transpose()?,
        after: layout(&request.after)?,
        counts: Cell::new(SourceSummary {
            files_read: tasks.iter().flatten().filter(|(_, change)| change.part().0 == 0).count() as u64,
            ..SourceSummary::default()
        }),
        store,
        request,
        schema,
    };
    // Work in chunks, so that files are opened concurrently and a shared deletion-vector file is fetched once for many.
    for tasks in tasks.chunks(4 * PARALLEL) {
        let described = tasks.iter().flatten().flat_map(|(_, change)| change.vectors());
        let described: Vec<_> = described.filter_map(|dead| dead.0.as_ref()).collect();
        let mut bitmaps = store.block(deletion_vectors::read(store, &described))?.into_iter();
        let mut bitmap = |dead: &WireVector| dead.0.as_ref().and_then(|_| bitmaps.next()).unwrap_or_default();
        let mut alone = BTreeMap::<_, FileSelections>::new();
        for task in tasks {
            let mut netted = FileSelections::default();
            for (file, change) in task {
                let selections = if task.len() > 1 { &mut netted } else { alone.entry(change.part()).or_default() };
                selections.push(file, change, &mut bitmap);
            }
            fetcher.emit_net_changes(&netted, deliver)?;
        }
        for (part, alone) in &alone {
            for (kind, files) in alone.by_kind() {
                fetcher
                    .read(kind, &files, Pass { part: *part, counts: true }, &mut |rows| fetcher.emit(rows, deliver))?;
            }
        }
    }
    Ok(fetcher.counts.get())
}

/// A version's data files, each with its deleted rows. Their ids count from zero.
pub fn live_files(
    store: &Store,
    snapshot: &crate::log::snapshot::Snapshot,
    layout: &TableLayout,
) -> Result<Vec<LiveFile>> {
    let (adds, mut describer) = (snapshot.files()?, crate::log::live_files::FileDescriber::default());
    let described: Vec<_> = adds.iter().filter_map(|add| add.deletion_vector.as_ref()).collect();
    let mut bitmaps = store.block(deletion_vectors::read(store, &described))?.into_iter();
    let files = adds.iter().zip(0..).map(|(add, nth)| {
        let dead = add.deletion_vector.as_ref().and_then(|_| bitmaps.next()).unwrap_or_default();
        let file = describer.describe(layout, &add.path, &add.partition_values, add.size)?;
        Ok(LiveFile { file: DataFile { id: FileId::Found(nth), ..file }, dead: dead.into() })
    });
    files.collect()
}

#[derive(Clone, Copy, PartialEq)]
enum ChangeKind {
    Removed,
    Deleted,
    Undeleted,
    Added,
    ChangeFile,
}

/// Files with a bitmap each. For an added or removed file it has the rows to leave out, and otherwise the rows to read.
#[derive(Default)]
struct FileSelections<'a>(Vec<(ChangeKind, &'a DataFile, RoaringBitmap)>);

impl<'a> FileSelections<'a> {
    fn push(&mut self, file: &'a DataFile, change: &FileChange, bitmap: &mut dyn FnMut(&WireVector) -> RoaringBitmap) {
        match change {
            FileChange::Added(dead) => self.0.push((ChangeKind::Added, file, bitmap(dead))),
            FileChange::Removed(dead) => self.0.push((ChangeKind::Removed, file, bitmap(dead))),
            FileChange::ChangeFile => self.0.push((ChangeKind::ChangeFile, file, RoaringBitmap::new())),
            FileChange::Part { change, .. } => self.push(file, change, bitmap),
            FileChange::VectorChanged(was, is) => {
                let (was, is) = (bitmap(was), bitmap(is));
                let both = [(ChangeKind::Deleted, file, &is - &was), (ChangeKind::Undeleted, file, was - is)];
                self.0.extend(both.into_iter().filter(|(.., rows)| !rows.is_empty()));
            }
        }
    }

    fn of(&self, wanted: ChangeKind) -> Vec<(&DataFile, RowSelector<'_>)> {
        let pick = if matches!(wanted, ChangeKind::Deleted | ChangeKind::Undeleted) {
            RowSelector::Only
        } else {
            RowSelector::Except
        };
        self.0.iter().filter(|(kind, ..)| *kind == wanted).map(|(_, file, rows)| (*file, pick(rows))).collect()
    }

    fn by_kind(&self) -> impl Iterator<Item = (ChangeKind, Vec<(&DataFile, RowSelector<'_>)>)> {
        [ChangeKind::Removed, ChangeKind::Deleted, ChangeKind::Undeleted, ChangeKind::Added, ChangeKind::ChangeFile]
            .into_iter()
            .map(|kind| (kind, self.of(kind)))
    }
}

struct Fetcher<'a> {
    store: &'a Store,
    request: &'a ReadRequest,
    schema: SchemaRef,
    filter: Option<Filter>,
    before: Option<TableLayout>,
    after: TableLayout,
    counts: Cell<SourceSummary>,
}

/// One read of some files.
#[derive(Clone, Copy)]
struct Pass {
    /// Which of how many ranges of each file's row groups it reads.
    part: (usize, usize),
    /// Whether the summary counts its row groups, as it does in the first read of a file.
    counts: bool,
}

fn failed(cause: arrow::error::ArrowError) -> Error {
    error!(Table(cause), "the rows cannot be read: {cause}")
}

impl Fetcher<'_> {
    fn count(&self, change: impl FnOnce(&mut SourceSummary)) {
        let mut counts = self.counts.get();
        change(&mut counts);
        self.counts.set(counts);
    }

    /// Delivers the rows that pass the filter. Columns that only the filter needs are dropped, and the diff is
    /// appended.
    fn read(
        &self,
        kind: ChangeKind,
        files: &[(&DataFile, RowSelector)],
        pass: Pass,
        deliver: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let layout = self.before.as_ref().filter(|_| kind == ChangeKind::Removed).unwrap_or(&self.after);
        let table = ByName::new(layout.table.fields());
        let columns: Vec<_> = self.schema.fields().iter().filter_map(|field| table.position(field.name())).collect();
        let kept = self.request.output_columns + if self.request.changelog { 2 } else { 0 };
        let fields =
            self.schema.fields()[..kept].iter().cloned().chain([Field::new("", DataType::Int64, false).into()]);
        let with_diffs = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let skip = |file: &RowReader, decoding: &Decoding| self.skipped_groups(layout, file, decoding, pass);
        let extras = ReadExtras {
            change_type: kind == ChangeKind::ChangeFile,
            skip: Some(&skip),
            unpads: true,
            ..ReadExtras::default()
        };
        DataFileReader { store: self.store, layout, columns: &columns }.read_with(
            files,
            &extras,
            &mut |ReadRows { nth, batch, .. }| {
                let diffs = match kind {
                    ChangeKind::Removed | ChangeKind::Deleted => Int64Array::from_value(-1, batch.num_rows()),
                    ChangeKind::Added | ChangeKind::Undeleted => Int64Array::from_value(1, batch.num_rows()),
                    ChangeKind::ChangeFile => recorded_diffs(batch.column(columns.len()), files[nth].0)?,
                };
                let batch = recast(&batch, &self.schema)?;
                let rows = RecordBatch::try_new(
                    with_diffs.clone(),
                    [&batch.columns()[..kept], &[Arc::new(diffs) as ArrayRef]].concat(),
                );
                let passing = |rows: RecordBatch| match &self.filter {
                    Some(filter) => filter_record_batch(&rows, &filter.evaluate(&batch)?),
                    None => Ok(rows),
                };
                deliver(rows.and_then(passing).map_err(failed)?)
            },
        )
    }

    /// For each row group, whether the filter rules it out, or it is in another part.
    fn skipped_groups(
        &self,
        layout: &TableLayout,
        file: &RowReader,
        decoding: &Decoding,
        Pass { part: (part, parts), counts }: Pass,
    ) -> Vec<bool> {
        let (table, find) =
            (ByName::new(layout.table.fields()), layout.table_spec.mapping.finder(file.schema().fields()));
        let groups = file.metadata().row_groups();
        let mut skipped = vec![true; groups.len()];
        for (nth, group) in groups.iter().enumerate().filter(|(nth, _)| nth * parts / groups.len() == part) {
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
                Some(ColumnBounds {
                    min,
                    max,
                    exact: false,
                    all_null: nulls == Some(group.num_rows() as u64),
                    none_null: nulls == Some(0),
                })
            };
            let is_read =
                self.filter.as_ref().is_none_or(|filter| filter.may_match(&|at| bounds(at).unwrap_or_default()));
            self.count(|all| {
                *(if is_read { &mut all.row_groups_read } else { &mut all.row_groups_skipped }) += u64::from(counts)
            });
            skipped[nth] = !is_read;
        }
        skipped
    }

    /// Delivers the added rows and retracts the removed ones, leaving out the rows that are on both sides.
    fn emit_net_changes(&self, parts: &FileSelections, deliver: Deliver) -> Result<()> {
        let (removed, added) = (parts.of(ChangeKind::Removed), parts.of(ChangeKind::Added));
        let rows: u64 = removed
            .iter()
            .map(|(file, _)| if file.rows == UNCOUNTED { file.size / 16 } else { file.rows }.min(u32::MAX.into()))
            .sum();
        let rounds = rows.div_ceil(NETTED_ROWS).max(u64::from(!removed.is_empty())) as usize;
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        let fingerprints = |rows: &RecordBatch| {
            // The last column is no part of the row.
            let zeros = std::iter::repeat_n(Zeros::Signed, rows.num_columns() - 1);
            Fingerprinter::whole(rows, seed, zeros).all(rows.num_rows())
        };
        let whole = |counts| Pass { part: (0, 1), counts };
        for round in 0..rounds {
            let (mut left, is_due) =
                (HashMap::<Fingerprint, u64>::new(), |row: &Fingerprint| row.share(rounds) == round);
            self.read(ChangeKind::Removed, &removed, whole(round == 0), &mut |rows| {
                for row in fingerprints(&rows).into_iter().filter(is_due) {
                    *left.entry(row).or_default() += 1;
                }
                Ok(())
            })?;
            for (kind, files) in [(ChangeKind::Added, &added), (ChangeKind::Removed, &removed)] {
                let mut take = |row: &Fingerprint| match left.get_mut(row) {
                    Some(count) if *count > 0 => {
                        *count -= 1;
                        true
                    }
                    _ => false,
                };
                self.read(kind, files, whole(round == 0 && kind == ChangeKind::Added), &mut |rows| {
                    let kept: BooleanArray = fingerprints(&rows)
                        .iter()
                        .map(|row| is_due(row) && take(row) == (kind == ChangeKind::Removed))
                        .collect();
                    self.emit(filter_record_batch(&rows, &kept).map_err(failed)?, deliver)
                })?;
            }
        }
        Ok(())
    }

    fn emit(&self, rows: RecordBatch, deliver: Deliver) -> Result<()> {
        let (output_columns, count) = (self.request.output_columns, rows.num_rows());
        self.count(|all| all.updates += count as u64);
        let project = |rows: &RecordBatch| rows.project(&(0..output_columns).collect::<Vec<_>>()).map_err(failed);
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
                diffs: longs(&rows, output_columns)?[..].into(),
                epoch: None,
            });
        }
        let rows = sort_to_indices(rows.column(output_columns), None, None)
            .and_then(|order| take_record_batch(&rows, &order))
            .map_err(failed)?;
        let (batch, diffs, signs, mut first) =
            (project(&rows)?, longs(&rows, output_columns + 1)?, longs(&rows, output_columns + 2)?, 0);
        for run in longs(&rows, output_columns)?.chunk_by(|a, b| a == b) {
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
