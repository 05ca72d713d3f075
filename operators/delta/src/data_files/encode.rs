//! Encodes new data files and change files, names them, and builds their `add` actions.

use std::ops::Deref;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::row::column_mapping::relabel;
use differential_deltalake_core::row::layout::{CHANGE_TYPE_COLUMN, Layout};
use differential_deltalake_core::row::partition::NULL_FOLDER;
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::message::{
    Clustering, ClusteringMark, DataFile, FileGroup, FileId, ZORDER_CELL_SUFFIX,
};
use differential_deltalake_engine::writer::row_placement::FilePlan;
use percent_encoding::utf8_percent_encode;
use uuid::Uuid;

use super::parquet_file::{Pages, ParquetFile};
use super::row_ids::row_id_fields;
use super::statistics;
use crate::log::actions::{Add, Cdc, StringMap, UNRESERVED, encode_path};
use crate::store::Store;

pub const CHANGE_FOLDER: &str = "_change_data";

const CLUSTERING_PROVIDER: &str = "ddlake";

/// The tag of a clustered file, which holds the columns that the table was clustered by at the time.
const CLUSTERED_BY_TAG: &str = "ddlake.clusteredBy";

/// A partition folder's name is truncated to this many bytes. That is safe, as readers take partition values from the
/// log.
const LONGEST_FOLDER: usize = 160;

/// A file that is being encoded.
pub struct NewFile<L> {
    layout: L,
    group: FileGroup,
    schema: SchemaRef,
    is_change_file: bool,
    is_cell: bool,
    /// How many columns each batch has after the table's: the change type, or the row id and the row commit version.
    extra_columns: usize,
    parquet: ParquetFile,
}

fn refuse(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    error!(Data(cause), "rows cannot be written as Parquet ({cause}); correct them")
}

impl<L: Deref<Target = Layout>> NewFile<L> {
    pub fn data(layout: L, group: FileGroup, is_cell: bool) -> Self {
        Self { is_cell, ..Self::new(layout, group, Vec::new(), false) }
    }

    /// A data file for rows that have been in the table. If that keeps row ids, the batches end with [`row_id_fields`].
    pub fn rewritten(layout: L, group: FileGroup, is_cell: bool) -> Self {
        let extra = row_id_fields(&layout);
        Self { is_cell, ..Self::new(layout, group, extra, false) }
    }

    /// A change file. Its batches have the change type as their last column.
    pub fn changes(layout: L, group: FileGroup) -> Self {
        let change_type = Arc::new(Field::new(CHANGE_TYPE_COLUMN, DataType::Utf8, true));
        Self::new(layout, FileGroup { bucket: None, ..group }, vec![change_type], true)
    }

    fn new(layout: L, group: FileGroup, extra: Vec<FieldRef>, is_change_file: bool) -> Self {
        let extra_columns = extra.len();
        let fields = layout.data.iter().map(|at| layout.physical[*at].clone()).chain(extra);
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let TableSpec { change_feed, deletion_vectors, .. } = *layout.table_spec;
        // Small pages compress less well, and whoever chooses a codec cares for the size.
        let is_read_back =
            change_feed || layout.keeps_row_ids() || (deletion_vectors && layout.options.compression.is_none());
        let pages = if is_read_back && !is_change_file { Pages::Small } else { Pages::Large };
        let parquet =
            ParquetFile::new(schema.clone(), layout.options.compression, pages).with_packed_integers(deletion_vectors);
        Self { layout, group, schema, is_change_file, is_cell: false, extra_columns, parquet }
    }

    pub fn rows(&self) -> u64 {
        self.parquet.rows as u64
    }

    pub fn size(&self) -> u64 {
        self.parquet.size() as u64
    }

    /// Appends rows. `columns` has all the table's columns, including the partition columns.
    pub fn write(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let stored =
            self.layout.data.iter().map(|at| &columns[*at]).chain(&columns[columns.len() - self.extra_columns..]);
        let stored = stored.zip(self.schema.fields()).map(|(array, field)| relabel(array, field.data_type()));
        let batch =
            stored.collect::<Result<_, _>>().and_then(|stored| RecordBatch::try_new(self.schema.clone(), stored));
        self.parquet.write(batch.map_err(refuse)?).map_err(refuse)
    }

    /// Finishes the file, and waits until it is stored.
    pub fn store(self, store: &Store, id: FileId) -> Result<DataFile> {
        let (file, bytes) = self.finish(id)?;
        store.put_fresh_now(&file.path, bytes).map(|()| file)
    }

    fn finish(self, id: FileId) -> Result<(DataFile, Bytes)> {
        let (rows, layout, group) = (self.rows(), self.layout, self.group);
        let (bytes, footer) = self.parquet.finish().map_err(refuse)?;
        let names = layout.partitions.iter().map(|at| layout.physical[*at].name());
        let folders: String =
            names.zip(group.logged_partition()).map(|(name, value)| folder(name, value.as_deref())).collect();
        let (uuid, bucket) =
            (Uuid::new_v4(), group.bucket.map(|bucket| format!(".bucket-{bucket:05}")).unwrap_or_default());
        let (path, stats) = if self.is_change_file {
            (format!("{CHANGE_FOLDER}/{folders}cdc-{uuid}.parquet"), None)
        } else {
            let stats = statistics::collect(&self.schema.fields()[..layout.data.len()], &footer, &layout.table_spec);
            let mark = if self.is_cell { ZORDER_CELL_SUFFIX } else { "" };
            (format!("{folders}part-{uuid}{bucket}{mark}.parquet"), Some(stats))
        };
        Ok((DataFile { stats, ..DataFile::new(id, path, bytes.len() as u64, rows, group) }, bytes))
    }
}

/// Encodes one writer's file plans, in order.
#[derive(Default)]
pub struct Encoder {
    /// The file that the next plan continues. A writer has at most one unfinished file.
    unfinished: Option<NewFile<Arc<Layout>>>,
}

pub enum Encoded {
    Whole(DataFile, Bytes),
    /// The file stays open for another plan. The value is its approximate size so far.
    Unended(u64),
}

impl Encoder {
    pub fn encode(&mut self, layout: &Arc<Layout>, plan: &FilePlan) -> Result<Encoded> {
        let mut file = match plan.first {
            0 => NewFile::data(layout.clone(), plan.group.clone(), false),
            _ => self.unfinished.take().expect("a plan goes on with a file that was left unended"),
        };
        for batch in &plan.batches(layout)? {
            file.write(batch.columns())?;
        }
        if plan.ends {
            file.finish(plan.id).map(|(file, bytes)| Encoded::Whole(file, bytes))
        } else {
            Ok(Encoded::Unended(self.unfinished.insert(file).size()))
        }
    }
}

/// `Some` if the file name in `path` is one that this library generates. The inner value is the file's bucket, if any.
pub fn parse_name(path: &str) -> Option<Option<u32>> {
    let name = path.rsplit('/').next()?.strip_suffix(".parquet")?;
    let name = name.strip_prefix("part-").or_else(|| name.strip_prefix("cdc-"))?;
    let name = name.strip_suffix(ZORDER_CELL_SUFFIX).unwrap_or(name);
    let (uuid, bucket) = name.split_once(".bucket-").map_or((name, None), |(uuid, bucket)| (uuid, Some(bucket)));
    Uuid::try_parse(uuid).ok().filter(|_| uuid.len() == 36)?;
    bucket.map(str::parse).transpose().ok()
}

/// The action that names a change file.
pub fn cdc(layout: &TableLayout, file: &DataFile) -> Cdc {
    let (path, partition_values) = (encode_path(&file.path), partition_values(layout, file));
    Cdc { path, partition_values, size: file.size as i64, data_change: false }
}

/// The partition values that the folders of a path spell. They are cut short if they are long.
pub fn folder_values(path: &str) -> StringMap {
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = path.rsplit('/').skip(1).filter_map(|folder| folder.split_once('='));
    pairs.map(|(name, value)| (decode(name), (value != NULL_FOLDER).then(|| decode(value)))).collect()
}

fn partition_values(layout: &TableLayout, file: &DataFile) -> StringMap {
    layout
        .partitions
        .iter()
        .map(|at| layout.physical[*at].name().clone())
        .zip(file.group.logged_partition().to_vec())
        .collect()
}

/// The action that adds a new file.
pub fn add(layout: &TableLayout, file: &DataFile, now: i64, data_change: bool) -> Add {
    let (clustering_provider, tags) = match &file.clustering {
        Clustering::None => (None, None),
        Clustering::Ours => {
            (Some(CLUSTERING_PROVIDER.into()), Some([(CLUSTERED_BY_TAG.into(), Some(clustered_by(layout)))].into()))
        }
        Clustering::Others(mark) => (Some(mark.provider.clone()), mark.tags.clone()),
    };
    Add {
        path: encode_path(&file.path),
        partition_values: partition_values(layout, file),
        size: file.size as i64,
        modification_time: now,
        data_change,
        stats: file.stats.clone(),
        tags,
        deletion_vector: None,
        base_row_id: file.row_defaults.map(|own| own.base_row_id),
        default_row_commit_version: file.row_defaults.map(|own| own.commit_version),
        clustering_provider,
    }
}

fn clustered_by(layout: &TableLayout) -> String {
    serde_json::json!(layout.table_spec.cluster_columns).to_string()
}

pub fn clustering_of(layout: &TableLayout, add: &Add) -> Clustering {
    let tag = add.tags.as_ref().and_then(|tags| tags.get(CLUSTERED_BY_TAG)?.as_ref());
    match add.clustering_provider.as_deref().filter(|_| !layout.clustering.is_empty()) {
        Some(CLUSTERING_PROVIDER) if tag == Some(&clustered_by(layout)) => Clustering::Ours,
        Some(CLUSTERING_PROVIDER) | None => Clustering::None,
        Some(other) => Clustering::Others(ClusteringMark { provider: other.into(), tags: add.tags.clone() }.into()),
    }
}

/// A Hive-style partition folder. The value is escaped, so that it cannot point outside the folder.
fn folder(column: &str, value: Option<&str>) -> String {
    let escape = |text, longest: usize| {
        let mut escaped = utf8_percent_encode(text, UNRESERVED).to_string();
        let whole = |end: &usize| percent_encoding::percent_decode_str(&escaped[..*end]).decode_utf8().is_ok();
        let at_escape = |end: &usize| escaped[end.saturating_sub(2)..*end].contains('%');
        let end = (0..=escaped.len().min(longest)).rev().find(|end| !at_escape(end) && whole(end));
        escaped.truncate(end.unwrap_or(0));
        escaped
    };
    format!("{}={}/", escape(column, LONGEST_FOLDER / 2), escape(value.unwrap_or(NULL_FOLDER), LONGEST_FOLDER))
}
