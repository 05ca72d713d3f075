//! What the benchmarks share. Their rows follow from their id and revision, so every run gets the same.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128_with_seed;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The command, which `benches/run` builds into the folder above this benchmark's own.
pub fn ddlake_path() -> std::path::PathBuf {
    let benchmark = std::env::current_exe().expect("a process knows its program");
    benchmark.with_file_name("../ddlake")
}

/// The first rows are made and handed over this many at a time.
pub const LOAD_BATCH: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Row {
    pub id: i64,
    pub customer: i64,
    pub cents: i64,
    pub day: i32,
    pub rev: i32,
    pub status: String,
    pub note: String,
}

pub fn row(id: usize, rev: u64) -> Row {
    let [bits, note] = [0, 1].map(|nth| xxh3_128_with_seed(&id.to_le_bytes(), 2 * rev + nth));
    Row {
        id: id as i64,
        customer: (bits as u32 % 1_000_000).into(),
        cents: ((bits >> 32) as u32 % 10_000_000).into(),
        day: i32::from((bits >> 64) as u16 % 365),
        rev: rev as i32,
        status: ["new", "paid", "shipped", "returned"][(bits >> 96) as usize % 4].into(),
        note: format!("{note:032x}"),
    }
}

/// The `nth` batch of the table's first rows.
pub fn first_rows(table_rows: usize, nth: usize) -> Vec<Row> {
    (nth * LOAD_BATCH..table_rows.min((nth + 1) * LOAD_BATCH)).map(|id| row(id, 0)).collect()
}

pub fn schema() -> SchemaRef {
    let types = [("id", DataType::Int64), ("customer", DataType::Int64), ("cents", DataType::Int64)].into_iter();
    let types = types.chain([("day", DataType::Int32), ("rev", DataType::Int32)]);
    let types = types.chain([("status", DataType::Utf8), ("note", DataType::Utf8)]);
    Arc::new(Schema::new(types.map(|(name, data_type)| Field::new(name, data_type, false)).collect::<Vec<_>>()))
}

pub fn batch(rows: &[Row]) -> Result<RecordBatch, Failure> {
    Ok(serde_arrow::to_record_batch(schema().fields(), &rows)?)
}

/// Writes batches of rows as a Parquet file.
pub fn export(path: &Path, batches: impl Iterator<Item = Vec<Row>>) -> Result<(), Failure> {
    let mut writer = ArrowWriter::try_new(File::create(path)?, schema(), None)?;
    for rows in batches {
        writer.write(&batch(&rows)?)?;
    }
    Ok(writer.close().map(drop)?)
}

pub fn export_first(path: &Path, table_rows: usize) -> Result<(), Failure> {
    export(path, (0..table_rows.div_ceil(LOAD_BATCH)).map(|nth| first_rows(table_rows, nth)))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The peak resident bytes of a process, given as its id or `self`, where the system says.
pub fn peak_memory(process: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// Runs a command that must succeed, and gives its peak resident bytes.
pub fn peak_of(command: &mut Command) -> Result<u64, Failure> {
    let mut child = command.spawn()?;
    let mut peak = None;
    while child.try_wait()?.is_none() {
        peak = peak.max(peak_memory(&child.id().to_string()));
        std::thread::sleep(Duration::from_millis(5));
    }
    if !child.wait()?.success() {
        return Err(format!("{command:?} failed").into());
    }
    Ok(peak.ok_or("the system does not report peak memory")?)
}
