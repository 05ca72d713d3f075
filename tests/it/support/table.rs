//! Scratch tables, read back through the Delta kernel's own scan.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::util::display::{ArrayFormatter, FormatOptions};
use delta_kernel::engine::arrow_data::ArrowEngineData;
use delta_kernel_engine::DefaultEngineBuilder;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use serde_json::Value;

use super::*;

/// A table in a temporary folder.
pub struct Table {
    pub path: PathBuf,
    pub scratch: tempfile::TempDir,
}

impl Table {
    pub fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        Self { path: scratch.path().join("table"), scratch }
    }

    pub fn name(&self) -> &str {
        self.path.to_str().unwrap()
    }

    /// Whether it has a version.
    pub fn exists(&self) -> bool {
        self.log_file(0).exists() || self.path.join("_delta_log/_last_checkpoint").exists()
    }

    pub fn options(&self) -> SinkOptions {
        SinkOptions::new(&self.path)
    }

    pub fn source(&self) -> SourceOptions {
        SourceOptions::new(&self.path)
    }

    /// Options for rows of [`Pair`], keyed in `upsert`.
    pub fn pairs(&self, mode: WriteMode) -> SinkOptions {
        pairs(self.options(), mode)
    }

    pub fn history(&self) -> History {
        History::read(&self.path).unwrap()
    }

    pub fn version(&self) -> u64 {
        self.history().versions().last().unwrap().version
    }

    pub fn rows(&self) -> Vec<String> {
        rows_in(&self.path, None)
    }

    pub fn rows_at(&self, version: u64) -> Vec<String> {
        rows_in(&self.path, Some(version))
    }

    pub fn log_file(&self, version: u64) -> PathBuf {
        self.path.join(format!("_delta_log/{version:020}.json"))
    }

    /// One version's actions of a kind.
    pub fn actions(&self, version: u64, kind: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.log_file(version)).unwrap();
        text.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap().get(kind).cloned()).collect()
    }

    /// The `add` of each live file, from the JSON commits alone.
    pub fn live_files(&self) -> Vec<Value> {
        let mut live = std::collections::BTreeMap::new();
        for version in 0..=self.version() {
            self.actions(version, "remove").iter().for_each(|remove| drop(live.remove(&remove["path"].to_string())));
            live.extend(self.actions(version, "add").into_iter().map(|add| (add["path"].to_string(), add)));
        }
        live.into_values().collect()
    }

    /// The records of its runs, oldest first.
    pub fn runs(&self) -> Vec<Value> {
        let folder = self.path.join("_ddlake/runs");
        let mut paths = if folder.exists() { files_in(&folder) } else { Vec::new() };
        paths.retain(|path| path.extension().is_some_and(|kind| kind == "json"));
        paths.sort();
        paths.iter().map(|path| serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()).collect()
    }

    /// The versions that have this operation.
    pub fn versions_of(&self, operation: &str) -> Vec<u64> {
        let history = self.history();
        history
            .versions()
            .iter()
            .filter(|version| version.operation.as_deref() == Some(operation))
            .map(|v| v.version)
            .collect()
    }

    /// Fails unless `verify` finds nothing.
    #[track_caller]
    pub fn verify(&self) {
        assert_eq!(Verify::new(&self.path).run().unwrap().problems, [""; 0]);
    }

    /// `ddlake COMMAND TABLE FLAGS`. `flags` are split at spaces.
    #[track_caller]
    pub fn ddlake(&self, command: &str, flags: &str) -> Ran {
        ddlake(&[command, self.name()].into_iter().chain(flags.split_whitespace()).collect::<Vec<_>>())
    }

    /// Moves all that has happened back by some hours: the files' times, and those in the JSON commits.
    pub fn age(&self, hours: u64) {
        for path in files_in(&self.path) {
            let modified = path.metadata().unwrap().modified().unwrap();
            if path.parent().unwrap().ends_with("_delta_log") && path.extension().is_some_and(|kind| kind == "json") {
                let older = |line: &str| {
                    let mut action: Value = serde_json::from_str(line).unwrap();
                    for time in ["/remove/deletionTimestamp", "/metaData/createdTime"] {
                        action
                            .pointer_mut(time)
                            .into_iter()
                            .for_each(|time| *time = (time.as_u64().unwrap() - hours * 3_600_000).into());
                    }
                    format!("{action}\n")
                };
                edit_json(&path, |text| text.lines().map(older).collect());
            }
            std::fs::File::open(&path)
                .unwrap()
                .set_modified(modified - std::time::Duration::from_secs(hours * 3600))
                .unwrap();
        }
    }

    /// Commits actions as another program would.
    pub fn commit(&self, actions: &[Value]) {
        let lines: String = actions.iter().map(|action| format!("{action}\n")).collect();
        std::fs::write(self.log_file(self.version() + 1), lines).unwrap();
    }

    /// Changes the latest metadata as another program would.
    pub fn alter(&self, change: impl FnOnce(&mut Value)) {
        let mut metadata =
            (0..=self.version()).rev().find_map(|version| self.actions(version, "metaData").pop()).unwrap();
        change(&mut metadata);
        self.commit(&[serde_json::json!({"metaData": metadata})]);
    }

    /// The latest columns, as `name: type`, with `?` after those that are nullable.
    pub fn columns(&self) -> Vec<String> {
        let metadata = (0..=self.version()).rev().find_map(|version| self.actions(version, "metaData").pop());
        let schema = metadata.unwrap()["schemaString"].as_str().unwrap().to_owned();
        let column = |field: &Value| {
            let type_ = field["type"].as_str().or(field["type"]["type"].as_str()).unwrap();
            format!("{}: {type_}{}", field["name"].as_str().unwrap(), if field["nullable"] == true { "?" } else { "" })
        };
        serde_json::from_str::<Value>(&schema).unwrap()["fields"].as_array().unwrap().iter().map(column).collect()
    }

    /// Writes a file beside the table, and gives its path.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.scratch.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path.to_str().unwrap().into()
    }

    /// As [`Self::file`], for a program that is looking: the file appears whole.
    pub fn deliver(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.scratch.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::rename(self.file(".delivery", content), &path).unwrap();
        path.to_str().unwrap().into()
    }

    /// Waits until the table exists and has these rows, with spaces between them.
    #[track_caller]
    pub fn await_rows(&self, rows: &str) {
        eventually(&format!("the rows are {rows}"), || self.exists() && self.rows().join(" ") == rows);
    }

    /// Runs Python with the table's path in `table`.
    #[track_caller]
    pub fn python(&self, code: &str) {
        python(&format!("table = sys.argv[1]\n{code}"), &[self.name()]);
    }
}

pub fn pairs(options: SinkOptions, mode: WriteMode) -> SinkOptions {
    options.column_names(["k", "v"]).write_mode(mode).merge_keys((mode == WriteMode::Upsert).then_some("k"))
}

/// Gives a JSON file of ours the checksum that its text has now.
pub fn resealed(mut text: String) -> String {
    if let Some(at) = text.find("\"crc32\":\"").map(|at| at + 9) {
        text.replace_range(at..at + 8, "00000000");
        text.replace_range(at..at + 8, &format!("{:08x}", crc32fast::hash(text.as_bytes())));
    }
    text
}

/// Changes a JSON file, as if it had been written that way.
pub fn edit_json(path: &Path, edit: impl FnOnce(String) -> String) {
    std::fs::write(path, resealed(edit(std::fs::read_to_string(path).unwrap()))).unwrap();
}

/// Every file below a folder.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

pub fn rows_in(table: &Path, version: Option<u64>) -> Vec<String> {
    let root = url::Url::from_directory_path(table).unwrap();
    rows_of(Arc::new(LocalFileSystem::new()), root.as_str(), version)
}

/// The rows of a version, sorted, each as its values with `|` between them.
pub fn rows_of(store: Arc<dyn ObjectStore>, root: &str, version: Option<u64>) -> Vec<String> {
    let engine = Arc::new(DefaultEngineBuilder::new(store).build());
    let builder = delta_kernel::Snapshot::builder_for(root);
    let snapshot = version.into_iter().fold(builder, |builder, version| builder.at_version(version)).build(&*engine);
    let mut rows = Vec::new();
    for data in snapshot.unwrap().scan_builder().build().unwrap().execute(engine).unwrap() {
        let data = ArrowEngineData::try_from_engine_data(data.unwrap()).unwrap();
        rows.extend(row_texts(data.record_batch()));
    }
    rows.sort();
    rows
}

/// Each row as its values with `|` between them.
pub fn row_texts(batch: &arrow::array::RecordBatch) -> Vec<String> {
    let format = FormatOptions::new().with_null("null");
    let columns: Vec<_> = batch.columns().iter().map(|c| ArrayFormatter::try_new(c, &format).unwrap()).collect();
    let text = |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join("|");
    (0..batch.num_rows()).map(text).collect()
}

pub fn write_parquet(path: &Path, rows: &arrow::array::RecordBatch) {
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(std::fs::File::create(path).unwrap(), rows.schema(), None).unwrap();
    writer.write(rows).and_then(|()| writer.close()).unwrap();
}
