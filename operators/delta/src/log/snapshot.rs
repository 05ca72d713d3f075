//! One version of a table, as the Delta kernel loads it.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel::scan::StatsOptions;
use delta_kernel::schema::{DataType, StructField, StructType};
use delta_kernel::table_configuration::TableConfiguration;
use delta_kernel::{DeltaResult, Engine, EngineData, LogPath, SnapshotRef};
use delta_kernel_engine::DefaultEngineBuilder;
use delta_kernel_engine::executor::tokio::TokioMultiThreadExecutor;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_engine::message::RowIdCounter;
use futures::TryStreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::actions::{Add, StringMap, Txn, VectorDescriptor};
use super::domains::{CLUSTERING, DomainMetadata, ROW_TRACKING};
use super::{CatalogCommits, CommitFile, FOLDER, LogListing};
use crate::data_files::open_file::CheckedParquetFile;
use crate::store::{Store, is_transient};
use crate::table_metadata::TableMetadata;

/// The kernel gets a store that is rooted at the table, so it has no path that it could encode twice. The scheme is
/// `file:` because the kernel then sorts listings itself, which any store may need.
const ROOT: &str = "file:///";

/// How many log files the kernel opens at once. Each takes a file descriptor and a decoder's buffers, so the kernel's
/// default of 1,000 exceeds the usual limit on open files. A remote store needs many requests to hide its latency.
const LOCAL_READ_AHEAD: NonZero<usize> = NonZero::new(4).unwrap();
const REMOTE_READ_AHEAD: NonZero<usize> = NonZero::new(64).unwrap();

#[derive(Clone)]
pub struct Snapshot {
    store: Store,
    engine: Arc<dyn Engine>,
    inner: SnapshotRef,
    /// The first bytes of the version's commit, if it was loaded as the latest version and the commit is still in the
    /// log.
    start: Option<Bytes>,
    cluster_columns: Vec<Vec<String>>,
}

/// The fields of a `remove` that vacuum needs.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Removal {
    pub path: String,
    pub deletion_timestamp: Option<i64>,
    pub deletion_vector: Option<VectorDescriptor>,
}

#[derive(Deserialize)]
struct ActionRow<A> {
    action: Option<A>,
}

fn struct_type(fields: &[(&str, DataType)]) -> DeltaResult<StructType> {
    StructType::try_new(fields.iter().map(|(name, data_type)| StructField::nullable(*name, data_type.clone())))
}

impl Snapshot {
    /// The latest version of a table that must exist.
    pub fn existing(store: &Store) -> Result<Self> {
        Self::latest(store)?.ok_or_else(|| store.no_table())
    }

    /// The latest version, or `None` if there is no table.
    pub fn latest(store: &Store) -> Result<Option<Self>> {
        let failure = match Self::load(store, None) {
            Ok(snapshot) => return snapshot.with_start().map(Some),
            Err(failure) if failure.kind() == differential_deltalake_core::error::ErrorKind::Storage => {
                return Err(failure);
            }
            Err(failure) => failure,
        };
        let Some(latest) = store.block(LogListing::read(store))?.latest() else { return Ok(None) };
        store.block(CommitFile::read(store, latest))?;
        // Another writer may have created the table just now.
        Self::load(store, None).map_err(|_| failure)?.with_start().map(Some)
    }

    fn with_start(self) -> Result<Self> {
        // Read the commit ourselves, because the kernel accepts an empty file as a commit with no actions.
        let commit = self.store.block(CommitFile::read(&self.store, self.version()))?;
        Ok(Self { start: commit.map(|commit| commit.start), ..self })
    }

    /// For a snapshot of the latest version: whether `commit` is the one that the version had when it was loaded.
    pub fn ends_with(&self, commit: Option<&CommitFile>) -> bool {
        self.start.as_ref() == commit.map(|commit| &commit.start)
    }

    /// Verifies the checksums of the commits and the checkpoint that the snapshot was built from. The kernel does not.
    pub fn check(&self) -> Result<()> {
        let commits = self.inner.log_segment().listed.ascending_commit_files.iter().map(|commit| commit.version);
        self.store.block(CommitFile::read_all(&self.store, commits).try_for_each(|_| std::future::ready(Ok(()))))?;
        self.check_checkpoint()
    }

    pub fn check_checkpoint(&self) -> Result<()> {
        // Only this library's checkpoints have checksums, and those are one Parquet file.
        let [part] = &self.inner.log_segment().listed.checkpoint_parts[..] else { return Ok(()) };
        if part.extension != "parquet" {
            return Ok(());
        }
        let path = format!("{FOLDER}/{}", part.filename);
        // A checkpoint can be replaced, so it is not read through the cache.
        let store = self.store.without_cache();
        store.block(async { CheckedParquetFile::open(&store, &path, part.location.size).await?.check().await })
    }

    pub fn at(store: &Store, version: u64) -> Result<Self> {
        Self::load(store, Some(version))
    }

    fn load(store: &Store, version: Option<u64>) -> Result<Self> {
        let executor = Arc::new(TokioMultiThreadExecutor::new(store.runtime.clone()));
        let engine = DefaultEngineBuilder::new(store.objects.clone()).with_task_executor(executor);
        let engine = Arc::new(
            engine.with_buffer_size(if store.is_local { LOCAL_READ_AHEAD } else { REMOTE_READ_AHEAD }).build(),
        );
        let of_catalog = store.block(store.log.catalog_commits())?;
        let inner = call_kernel(store, || {
            let mut builder = delta_kernel::Snapshot::builder_for(ROOT);
            if let Some(version) = version {
                builder = builder.at_version(version);
            }
            if let Some(CatalogCommits { latest, ratified }) = &of_catalog {
                let root = url::Url::parse(ROOT)?;
                let staged =
                    ratified.iter().map(|own| LogPath::staged_commit(root.clone(), &own.name, own.modified, own.size));
                builder = builder.with_log_tail(staged.collect::<DeltaResult<_>>()?).with_max_catalog_version(*latest);
            }
            builder.build(&*engine)
        })?;
        let mut snapshot = Self { store: store.clone(), engine, inner, start: None, cluster_columns: Vec::new() };
        if snapshot.table_metadata().supports("clustering") {
            snapshot.cluster_columns =
                snapshot.domain(CLUSTERING)?.and_then(|own| own.cluster_columns()).unwrap_or_default();
        }
        Ok(snapshot)
    }

    /// The latest action of a metadata domain.
    fn domain(&self, name: &str) -> Result<Option<DomainMetadata>> {
        let fields =
            [("domain", DataType::STRING), ("configuration", DataType::STRING), ("removed", DataType::BOOLEAN)];
        self.fold(("domainMetadata", &fields), |latest: &mut Option<_>, action: DomainMetadata| {
            if action.domain == name {
                latest.get_or_insert(action);
            }
        })
    }

    /// The row ids that the table has given out.
    pub fn row_ids(&self) -> Result<RowIdCounter> {
        let domain = if self.table_metadata().supports("rowTracking") { self.domain(ROW_TRACKING)? } else { None };
        Ok(domain.map(|domain| domain.row_ids()).transpose()?.flatten().unwrap_or_default())
    }

    pub fn version(&self) -> u64 {
        self.inner.version()
    }

    pub fn checkpoint_version(&self) -> Option<u64> {
        self.inner.log_segment().checkpoint_version
    }

    pub fn table_id(&self) -> &str {
        self.inner.table_configuration().metadata().id()
    }

    pub fn table_metadata(&self) -> TableMetadata {
        let table = self.inner.table_configuration();
        TableMetadata {
            protocol: table.protocol().clone(),
            metadata: table.metadata().clone(),
            cluster_columns: self.cluster_columns.clone(),
        }
    }

    /// Folds the actions of one kind: those since the checkpoint, newest first, and then those in the checkpoint.
    fn fold<A: DeserializeOwned, S: Default>(
        &self,
        (kind, fields): (&str, &[(&str, DataType)]),
        take: impl Fn(&mut S, A),
    ) -> Result<S> {
        call_kernel(&self.store, || {
            let schema = StructType::try_new([StructField::nullable(kind, struct_type(fields)?)])?;
            let mut state = S::default();
            for batch in self.inner.log_segment().read_actions(&*self.engine, Arc::new(schema))? {
                let batch = ArrowEngineData::try_from_engine_data(batch?.actions)?;
                let Some(actions) = batch.record_batch().column_by_name(kind) else { continue };
                let actions = RecordBatch::try_from_iter([("action", actions.clone())])?;
                let actions: Vec<ActionRow<A>> =
                    serde_arrow::from_record_batch(&actions).map_err(delta_kernel::Error::generic)?;
                for action in actions.into_iter().filter_map(|row| row.action) {
                    take(&mut state, action);
                }
            }
            Ok(state)
        })
    }

    /// The latest version of every `txn`, in one pass over the log.
    pub fn transactions(&self) -> Result<HashMap<String, i64>> {
        let fields = [("appId", DataType::STRING), ("version", DataType::LONG)];
        self.fold(("txn", &fields), |latest: &mut HashMap<_, _>, txn: Txn| {
            latest.entry(txn.app_id).or_insert(txn.version);
        })
    }

    /// Folds the `remove` actions that no checkpoint has dropped yet.
    pub fn removals<S: Default>(&self, take: impl Fn(&mut S, Removal)) -> Result<S> {
        let vector = [
            ("storageType", DataType::STRING),
            ("pathOrInlineDv", DataType::STRING),
            ("sizeInBytes", DataType::INTEGER),
            ("cardinality", DataType::LONG),
        ];
        let vector = struct_type(&vector).map_err(|cause| explain(&self.store, &cause))?.into();
        let fields = [("path", DataType::STRING), ("deletionTimestamp", DataType::LONG), ("deletionVector", vector)];
        self.fold(("remove", &fields), take)
    }

    /// The names of the sidecar files of its checkpoint.
    pub fn sidecars(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Sidecar {
            path: String,
        }
        self.fold(("sidecar", &[("path", DataType::STRING)]), |all: &mut Vec<_>, sidecar: Sidecar| {
            all.push(sidecar.path)
        })
    }

    /// The live files.
    pub fn files(&self) -> Result<Vec<Add>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct ScanFileRow {
            path: String,
            size: i64,
            modification_time: Option<i64>,
            stats: Option<String>,
            deletion_vector: Option<VectorDescriptor>,
            file_constant_values: Constants,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Constants {
            partition_values: Option<StringMap>,
            tags: Option<StringMap>,
            base_row_id: Option<i64>,
            default_row_commit_version: Option<i64>,
            clustering_provider: Option<String>,
        }
        call_kernel(&self.store, || {
            let mut files = Vec::new();
            // The kernel turns a checkpoint's `stats_parsed` back into JSON only if it is asked for both.
            let statistics = if self.table_metadata().has_json_statistics() {
                StatsOptions::json_only()
            } else {
                StatsOptions::all()
            };
            let scan = self.inner.clone().scan_builder().with_stats(statistics).without_row_transforms().build()?;
            for batch in scan.scan_metadata(&*self.engine)? {
                files.extend(rows::<ScanFileRow>(batch?.scan_files.apply_selection_vector()?)?.into_iter().map(
                    |row| Add {
                        path: row.path,
                        partition_values: row.file_constant_values.partition_values.unwrap_or_default(),
                        size: row.size,
                        modification_time: row.modification_time.unwrap_or_default(),
                        data_change: true,
                        stats: row.stats,
                        tags: row.file_constant_values.tags,
                        deletion_vector: row.deletion_vector,
                        base_row_id: row.file_constant_values.base_row_id,
                        default_row_commit_version: row.file_constant_values.default_row_commit_version,
                        clustering_provider: row.file_constant_values.clustering_provider,
                    },
                ));
            }
            Ok(files)
        })
    }

    /// Folds the actions that a checkpoint of this version holds.
    pub fn reconciled<S: Default>(&self, take: impl Fn(&mut S, RecordBatch) -> DeltaResult<()>) -> Result<S> {
        // The kernel drops old actions according to the table's retention, and parses only one spelling of a duration.
        let TableMetadata { protocol, metadata, .. } = self.table_metadata().with_plain_retention()?;
        call_kernel(&self.store, || {
            let table = TableConfiguration::try_new(
                metadata.clone(),
                protocol.clone(),
                self.inner.table_root().clone(),
                self.version(),
            )?;
            let snapshot = Arc::new(delta_kernel::Snapshot::try_new(self.inner.log_segment().clone(), table)?);
            let mut state = S::default();
            for data in snapshot.create_checkpoint_writer(&*self.engine)?.checkpoint_data(&*self.engine)? {
                take(
                    &mut state,
                    ArrowEngineData::try_from_engine_data(data?.apply_selection_vector()?)?.record_batch().clone(),
                )?;
            }
            Ok(state)
        })
    }
}

fn rows<T: DeserializeOwned>(data: Box<dyn EngineData>) -> DeltaResult<Vec<T>> {
    let mut batch: RecordBatch = ArrowEngineData::try_from_engine_data(data)?.record_batch().clone();
    if let Ok(at) = batch.schema_ref().index_of("stats_parsed") {
        batch.remove_column(at);
    }
    serde_arrow::from_record_batch(&batch).map_err(delta_kernel::Error::generic)
}

/// The store error that caused a kernel error, if any.
fn store_error(error: &delta_kernel::Error) -> Option<&object_store::Error> {
    match error {
        delta_kernel::Error::Backtraced { source, .. } => store_error(source),
        delta_kernel::Error::ObjectStore(cause) => Some(cause),
        delta_kernel::Error::Parquet(parquet::errors::ParquetError::External(cause)) => cause.downcast_ref(),
        delta_kernel::Error::Arrow(arrow::error::ArrowError::ExternalError(cause)) => cause.downcast_ref(),
        _ => None,
    }
}

/// Runs a kernel call, and retries it after transient store errors.
fn call_kernel<T>(store: &Store, call: impl Fn() -> DeltaResult<T>) -> Result<T> {
    let transient = |error: &delta_kernel::Error| store_error(error).is_some_and(is_transient);
    // The kernel blocks, so it is called outside the runtime's context.
    let external = || std::future::ready(tokio::task::block_in_place(&call));
    store.block(store.retry(transient, external)).map_err(|cause| store.with_source(explain(store, &cause), cause))
}

fn explain(store: &Store, error: &delta_kernel::Error) -> Error {
    match (store_error(error), error) {
        (Some(cause), _) => store.explain("read", "the log", cause),
        (None, delta_kernel::Error::Backtraced { source, .. }) => explain(store, source),
        (None, delta_kernel::Error::MaxCatalogVersion(_))
            if store.block(store.log.catalog_commits()).is_ok_and(|own| own.is_none()) =>
        {
            error!(
                Table,
                "the table uses catalogManaged, so only its catalog knows its latest version; set `catalog`, and give the table's name there"
            )
        }
        (None, delta_kernel::Error::Unsupported(what)) => {
            error!(
                Table,
                "the table uses what this library cannot honour ({what}); use a newer library, or name another table"
            )
        }
        (None, _) => {
            error!(Table, "the log cannot be read: {}; repair it, or restore it from a copy", store.describe(error))
        }
    }
}
