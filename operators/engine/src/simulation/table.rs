//! The simulated table, and the checks on each version.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, Int64Array, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use differential_deltalake_core::options::{SinkConfig, SinkOptions, WriteMode};
use differential_deltalake_core::row::layout::{Layout, table_schema};
use differential_deltalake_core::row::serde_rows::RowEncoder;
use differential_deltalake_core::row::table_spec::{Buckets, TableSpec};
use differential_deltalake_core::row::wire::WireBatch;
use rand::prelude::*;
use roaring::RoaringBitmap;

use super::World;
use super::model::{ModelRow, Stream};
use super::stored_index::SimulatedIndexRun;
use crate::log_requests::Token;
use crate::message::{RunId, StateChanges};

/// A column that another program adds. Its rows from then on have a `v` of at least [`FOREIGN_VALUES`], and that value
/// in this column too, so a row shows what it must hold there.
pub const ADDED_COLUMN: &str = "added";
pub const FOREIGN_VALUES: i64 = 1000;

pub type SimulatedFiles = BTreeMap<String, Arc<RoaringBitmap>>;

/// A version, as its actions.
#[derive(Clone, Debug, Default)]
pub struct Actions {
    pub operation: &'static str,
    pub token: Option<Token>,
    /// The generation that wrote it, if a sink did.
    pub generation: Option<usize>,
    pub epochs: Option<std::ops::Range<i64>>,
    /// The first of those epochs that its writer had not already called durable.
    pub first_new_epoch: i64,
    /// The most files that its writer may leave with a deletion vector, if it adds one.
    pub vector_limit: Option<usize>,
    pub changes_data: bool,
    /// Whether it is a restore to before the stream's last commit.
    pub undoes: bool,
    /// The removed files, each with the deletion vector that the version's writer believed it to have.
    pub removed: SimulatedFiles,
    pub added: SimulatedFiles,
    pub offsets: BTreeMap<String, String>,
    pub tombstones: Vec<WireBatch>,
    pub state: Option<StateChanges>,
}

pub struct SimulatedTable {
    /// The table's id, which is above every generation of the tables that were at its path before.
    pub id: usize,
    /// The seed of its fingerprints.
    pub seed: u64,
    pub encoder: RowEncoder,
    pub layout: Arc<Layout>,
    pub log: Vec<Actions>,
    /// The commits before this version have been removed, so their names are free.
    pub cleaned: u64,
    /// The live files of each version since the columns last changed.
    pub versions: BTreeMap<usize, SimulatedFiles>,
    /// How many copies of each row restores have added to those of an `append` or a change log.
    restored: BTreeMap<String, i64>,
    pub data: BTreeMap<String, RecordBatch>,
    /// The rows in each file that the log has named.
    pub rows: BTreeMap<String, u64>,
    pub vacuumed: BTreeSet<String>,
    pub runs: BTreeMap<RunId, SimulatedIndexRun>,
    pub live: SimulatedFiles,
    /// Puts that timed out, and may yet land.
    pub late: Vec<(u64, Actions)>,
}

impl SimulatedTable {
    pub fn new(stream: Stream, bucketed: bool, id: usize, seed: u64) -> Self {
        let options = SinkConfig::from(stream.configure(SinkOptions::new("simulated")));
        let encoder = RowEncoder::new::<ModelRow>(&options).unwrap();
        let schema = table_schema(&encoder.schema, stream.mode).unwrap();
        let buckets = bucketed.then(|| Buckets { columns: vec!["k".into()], count: 2 });
        let table_spec = TableSpec {
            partition_columns: options.partition_columns.clone().unwrap(),
            buckets,
            ..TableSpec::default()
        };
        let layout = Arc::new(Layout::new(table_spec.with_columns(&schema).unwrap(), options).unwrap());
        let (log, versions, restored, data, rows, vacuumed, live, late) = Default::default();
        Self {
            id,
            seed,
            encoder,
            layout,
            log,
            cleaned: 0,
            versions,
            restored,
            data,
            rows,
            vacuumed,
            live,
            late,
            runs: BTreeMap::new(),
        }
    }

    pub fn generation(&self) -> usize {
        self.id + self.log.iter().filter(|version| version.operation == "CLAIM").count()
    }

    pub fn frontier(&self) -> Option<i64> {
        self.log.iter().rev().find_map(|version| Some(version.epochs.as_ref()?.end))
    }

    /// The version since the stream's last commit at which another program changed rows.
    pub fn tampered_at(&self) -> Option<u64> {
        let since = self.log.iter().enumerate().rev().take_while(|(_, version)| version.epochs.is_none());
        since.filter(|(_, version)| version.changes_data).map(|(number, _)| number as u64).next()
    }

    pub fn live_rows(&self, path: &str) -> RecordBatch {
        let rows = self.data.get(path).unwrap_or_else(|| panic!("{path} is live and was vacuumed"));
        let live: BooleanArray = (0..rows.num_rows() as u32).map(|row| Some(!self.live[path].contains(row))).collect();
        self.layout.recast(&filter_record_batch(rows, &live).unwrap()).unwrap()
    }

    /// Fails unless the added column holds what other programs put there, and is null in every other row.
    fn check_added_column(&self) {
        for rows in self.live.keys().map(|path| self.live_rows(path)) {
            let Some(added) = rows.column_by_name(ADDED_COLUMN) else { return };
            let values = rows["v"].as_primitive::<Int64Type>();
            let expected: Int64Array = values.iter().map(|v| v.filter(|v| *v >= FOREIGN_VALUES)).collect();
            assert_eq!(added.as_primitive::<Int64Type>(), &expected, "the added column changed");
        }
    }

    fn with_vectors(&self) -> usize {
        self.live.values().filter(|dead| !dead.is_empty()).count()
    }

    /// The stream's rows. Those that another appender added are not its own.
    fn texts(&self) -> Vec<String> {
        let (mut texts, format) = (Vec::new(), FormatOptions::new().with_null("null"));
        for mut batch in self.live.keys().filter(|path| !path.starts_with("APPEND")).map(|path| self.live_rows(path)) {
            if let Ok(added) = batch.schema().index_of(ADDED_COLUMN) {
                batch.remove_column(added);
            }
            let columns: Vec<_> =
                batch.columns().iter().map(|c| ArrayFormatter::try_new(c, &format).unwrap()).collect();
            let text = |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join("|");
            texts.extend((0..batch.num_rows()).map(text));
        }
        texts.sort();
        texts
    }
}

impl World {
    /// A conditional put. Returns whether it was stored.
    pub fn put(&mut self, version: u64, actions: Actions) -> bool {
        assert!(version <= self.table.log.len() as u64, "version {version} would leave a gap");
        let free = version == self.table.log.len() as u64;
        if free {
            self.commit(actions);
        }
        free
    }

    pub fn commit(&mut self, actions: Actions) {
        let (number, Actions { operation, epochs, removed, added, .. }) = (self.table.log.len(), &actions);
        self.note(format_args!("version {number}: {operation} {epochs:?} removes {removed:?} adds {added:?}"));
        let before = ["COMPACT", "RESTORE"].contains(operation).then(|| self.table.texts());
        let with_vectors = self.table.with_vectors();
        for (path, dead) in &actions.removed {
            assert_eq!(self.table.live.remove(path).as_ref(), Some(dead), "{path} is not live with that vector");
        }
        for (path, dead) in &actions.added {
            assert!(self.table.live.insert(path.clone(), dead.clone()).is_none(), "{path} is live twice");
            let rows = self.table.data.get(path).unwrap_or_else(|| panic!("{path} is committed and not stored"));
            self.table.rows.insert(path.clone(), rows.num_rows() as u64);
        }
        match before {
            Some(before) if *operation == "COMPACT" => {
                assert_eq!(self.table.texts(), before, "a compaction changed rows")
            }
            Some(before) if !self.stream.mode.deletes() => {
                let gained = self.table.texts().into_iter().map(|text| (text, 1));
                for (text, diff) in gained.chain(before.into_iter().map(|text| (text, -1))) {
                    *self.table.restored.entry(text).or_default() += diff;
                }
            }
            _ => {}
        }
        self.table.check_added_column();
        self.table.versions.insert(number, self.table.live.clone());
        let limit = actions.vector_limit.unwrap_or(usize::MAX).max(with_vectors);
        assert!(self.table.with_vectors() <= limit, "over {limit} files have a deletion vector");
        let (lower, epochs) = (self.table.frontier().unwrap_or(0), actions.epochs.clone());
        let generation = actions.generation;
        if self.stream.mode == WriteMode::Upsert {
            self.extend_history(&actions);
        }
        self.table.log.push(actions);
        assert!(generation.is_none_or(|own| own == self.table.generation()), "a replaced writer committed");
        if self.stores_state {
            self.check_state();
        }
        let Some(epochs) = epochs else { return };
        assert!(epochs.start == lower && epochs.end > lower, "{epochs:?} follows {lower}");
        let mut since_claim = self.table.log.iter().rev().take_while(|version| version.operation != "CLAIM");
        assert!(!since_claim.any(|version| version.undoes), "a run went on after its commits were undone");
        let mut copies = self.table.restored.clone();
        for text in self.history.last().unwrap_or(&self.story.states[epochs.end as usize]).texts() {
            *copies.entry(text).or_default() += 1;
        }
        let expected = copies.into_iter().flat_map(|(text, copies)| std::iter::repeat_n(text, copies as usize));
        assert_eq!(self.table.texts(), expected.collect::<Vec<_>>(), "at {epochs:?}");
        let offset = self.table.log.iter().rev().find_map(|version| version.offsets.get("source"));
        assert_eq!(offset, Some(&(epochs.end - 1).to_string()), "the offset at {epochs:?}");
    }

    /// An upsert applies to the rows as they are, whoever wrote them.
    fn extend_history(&mut self, actions: &Actions) {
        let mut model = self.history.last().unwrap_or(&self.story.states[0]).clone();
        if let Some(epochs) = &actions.epochs {
            for epoch in actions.first_new_epoch as usize..epochs.end as usize {
                model = model.after(epoch, &self.story.epochs[epoch]).expect("a bad epoch was committed");
            }
        } else if actions.changes_data {
            model.rows = self.table.texts().iter().map(|text| parse(text)).collect();
        }
        self.history.push(model);
    }

    pub fn land_late_put(&mut self) {
        if !self.table.late.is_empty() {
            let (version, actions) = self.table.late.swap_remove(self.rng.random_range(0..self.table.late.len()));
            self.put(version, actions);
        }
    }
}

fn parse(text: &str) -> ModelRow {
    let cells: Vec<_> = text.split('|').map(|cell| (cell != "null").then_some(cell)).collect();
    let number = |nth: usize| cells[nth].map(|cell| cell.parse().unwrap());
    ModelRow { k: number(0), v: number(1).unwrap(), s: number(2), p: cells[3].map(String::from) }
}
