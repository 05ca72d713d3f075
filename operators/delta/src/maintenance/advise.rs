//! The `Advise` command: a review of a table's layout and history.
//!
//! Each threshold lies beyond what a sink with default options produces. So such a table gets no finding that the
//! sink's own maintenance would fix.

use std::collections::BTreeMap;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{
    DEFAULT_FILE_SIZE, DEFAULT_FILES_WITH_VECTORS, TableLocation, check_sizes, strings,
};
use differential_deltalake_core::row::table_layout::{TableLayout, find_all};
use differential_deltalake_engine::message::{DataFile, FileGroup};
use serde::Serialize;

use super::vacuum::Vacuum;
use super::{file_overlap, on_table};
use crate::data_files::encode;
use crate::log::actions::Add;
use crate::log::live_files::{FileDescriber, count_rows, is_inside};
use crate::log::snapshot::Snapshot;
use crate::log::{self, CheckpointHint, checkpoint};
use crate::store::Store;
use crate::stream::run_record;
use crate::table_statistics::TableStatistics;

/// This many files in one group count as too many. For comparison, compaction merges eight files of similar size.
const MANY_FILES: usize = 16;
const MANY_PARTITIONS: usize = 100;
const LONG_LOG: u64 = 500;

/// Reviews a table, and says what would make it faster or smaller. It changes nothing.
///
/// ```
#[doc = crate::sample_lake!()]
/// for finding in differential_deltalake::Advise::new("lake/orders").filter_columns(["customer"]).run()? {
///     println!("{}: {}", finding.evidence, finding.command);
/// }
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Advise {
    location: TableLocation,
    filter_columns: Vec<String>,
    target_file_size: Option<u64>,
}

/// Something that [`Advise`] found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// `small_files`, `many_partitions`, `skewed_partitions`, `dead_rows`, `many_vectors`, `poor_skipping`,
    /// `long_log` or `reclaimable_space`. Later releases may add more.
    pub kind: &'static str,
    /// What was measured.
    pub evidence: String,
    /// The command that fixes it, quoted for a POSIX shell. It omits the storage options, which may be secrets.
    pub command: String,
    /// How to keep it from recurring.
    pub advice: String,
}

impl Advise {
    /// Reviews an existing table.
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self { location: table.into(), filter_columns: Vec::new(), target_file_size: None }
    }

    /// The columns that queries filter by, the most important first. By default, good skipping on any one column is
    /// enough.
    pub fn filter_columns(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { filter_columns: strings(columns), ..self }
    }

    /// The size in bytes that files should reach. Default: the table's `delta.targetFileSize`, else that of its last run,
    /// else 128 MiB.
    pub fn target_file_size(self, bytes: u64) -> Self {
        Self { target_file_size: Some(bytes), ..self }
    }

    /// Runs the review. A healthy table has no findings. A table that the suggested commands could not write is
    /// refused.
    pub fn run(&self) -> Result<Vec<Finding>> {
        on_table(&self.location, |store| {
            let snapshot = Snapshot::existing(store)?;
            snapshot.table_metadata().check()?;
            let of_table = snapshot.table_metadata().target_file_size();
            let target = self.target_file_size.or(of_table).map_or_else(|| store.block(last_target(store)), Ok)?;
            check_sizes(target, None)?;
            let layout = snapshot.table_metadata().layout()?;
            let (adds, mut describer, mut files) = (snapshot.files()?, FileDescriber::default(), Vec::new());
            for add in adds.iter().filter(|add| is_inside(add)) {
                let file = describer.describe(&layout, &add.path, &add.partition_values, add.size)?;
                let (rows, clustering) = (store.block(count_rows(store, add))?, encode::clustering_of(&layout, add));
                files.push((DataFile { rows, clustering, ..file }, add));
            }
            let review = TableReview {
                location: &self.location,
                layout,
                files,
                target,
                default_target: of_table.unwrap_or(DEFAULT_FILE_SIZE),
            };
            let findings = [
                review.small_files(),
                review.partitions(snapshot.table_metadata().is_append_only()),
                review.dead_rows(),
                review.many_vectors(),
                review.skipping(&self.filter_columns)?,
                review.long_log(&snapshot, store.block(log::hint(store))?.unwrap_or_default()),
                review.reclaimable(store)?,
            ];
            Ok(findings.into_iter().flatten().collect())
        })
    }
}

async fn last_target(store: &Store) -> Result<u64> {
    Ok(run_record::latest(store, |run| run.commits > 0).await?.map_or(DEFAULT_FILE_SIZE, |run| run.target_file_size))
}

struct TableReview<'a> {
    location: &'a TableLocation,
    layout: TableLayout,
    files: Vec<(DataFile, &'a Add)>,
    target: u64,
    /// The target of a command that is given none.
    default_target: u64,
}

fn size(bytes: u64) -> String {
    let (unit, name) =
        [(1e9, "GB"), (1e6, "MB")].into_iter().find(|(unit, _)| bytes as f64 >= *unit).unwrap_or((1e3, "kB"));
    format!("{:.1} {name}", bytes as f64 / unit)
}

fn sum(numbers: impl Iterator<Item = u64>) -> u64 {
    numbers.fold(0, u64::saturating_add)
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

impl TableReview<'_> {
    fn table(&self) -> String {
        let table = self.location.to_string();
        if table.starts_with('-') { format!("./{table}") } else { table }
    }

    /// Formats `ddlake COMMAND TABLE ARGUMENTS`, adding the target file size for the commands that write files.
    fn command(&self, command: &str, arguments: &[&str]) -> String {
        let (table, target) = (self.table(), format!("target_file_size={}", self.target));
        let mut words = [&["ddlake", command, &table], arguments].concat();
        if command != "vacuum" && self.target != self.default_target {
            words.extend(["--set", &target]);
        }
        let is_plain = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "=,_-./:".contains(c));
        // Quoting fails only on a NUL byte, which no command line can hold anyway.
        let quote = |word: &str| {
            if is_plain(word) { word.into() } else { shlex::try_quote(word).unwrap_or_default().into_owned() }
        };
        words.into_iter().map(quote).collect::<Vec<String>>().join(" ")
    }

    fn names(&self, columns: &[usize]) -> String {
        let names = self.layout.names(columns);
        let is_plain = |name: &String| name.trim() == name && !name.contains(',') && !name.starts_with(['[', '-']);
        if names.iter().all(is_plain) { names.join(",") } else { serde_json::Value::from(names).to_string() }
    }

    fn is_small(&self, file: &DataFile) -> bool {
        file.size < self.target / 4 && !file.is_never_merged()
    }

    fn small_files(&self) -> Option<Finding> {
        let mut tiers = BTreeMap::<_, Vec<u64>>::new();
        for (file, _) in self.files.iter().filter(|(file, _)| self.is_small(file)) {
            tiers.entry((&file.group, file.size.max(1).ilog(4))).or_default().push(file.size);
        }
        let crowded: Vec<_> = tiers.into_values().filter(|tier| tier.len() >= MANY_FILES).flatten().collect();
        (!crowded.is_empty() && crowded.len() * 20 >= self.files.len()).then(|| Finding {
            kind: "small_files",
            evidence: format!(
                "{} of {} files could be merged; they average {}, and the target is {}",
                crowded.len(),
                self.files.len(),
                size(sum(crowded.iter().copied()) / crowded.len() as u64),
                size(self.target)
            ),
            command: self.command("optimize", &[]),
            advice: "Leave `auto_compact` on, or have other writers commit less often.".into(),
        })
    }

    fn partitions(&self, is_append_only: bool) -> Option<Finding> {
        let mut partitions = BTreeMap::<_, (u64, u64)>::new();
        for (file, _) in &self.files {
            let (rows, bytes) = partitions.entry(&file.group.partition).or_default();
            (*rows, *bytes) = (rows.saturating_add(file.rows), bytes.saturating_add(file.size));
        }
        let mut sorted: Vec<_> = partitions.into_iter().collect();
        sorted.sort_by_key(|(_, sizes)| *sizes);
        let (count, rows) = (sorted.len(), sum(sorted.iter().map(|(_, (rows, _))| *rows)));
        let ((values, (most, _)), (_, (usual_rows, usual_bytes))) = (sorted.last()?, sorted[(count - 1) / 2]);
        let (by, mean) =
            (self.names(&self.layout.partitions), sum(sorted.iter().map(|(_, (_, bytes))| *bytes)) / count as u64);
        let (kind, evidence) = if count >= MANY_PARTITIONS && usual_bytes.max(mean) < self.target / 16 {
            let usual = size(usual_bytes);
            (
                "many_partitions",
                format!("{count} partitions by {by} have a median of {usual}, and no file can span two"),
            )
        } else if count >= 8 && rows >= 100_000 && *most > rows / 2 && most / 20 > usual_rows {
            let values: Vec<_> = values.iter().map(|value| value.as_deref().unwrap_or("null")).collect();
            let (values, share) = (values.join(","), percent(*most, rows));
            let evidence = format!(
                "of {count} partitions by {by}, {values:?} has {share:.0}% of the rows, and the median one has {usual_rows}"
            );
            ("skewed_partitions", evidence)
        } else {
            return None;
        };
        let (mut table, mut settings) = (self.table(), vec!["partition_columns=".to_owned()]);
        let mut advice = if is_append_only {
            table = format!("{}-unpartitioned", table.trim_end_matches('/'));
            "`delta.appendOnly` forbids a rewrite, so it makes a copy without partitions. Move the writers there"
        } else {
            settings.extend(["write_mode=overwrite", "overwrite_schema=true"].map(String::from));
            "It rewrites the table without partitions, in one commit, so stop the writers first. Start them again"
        }
        .to_owned();
        advice += &format!(
            " with `zorder_columns={by}` in place of `partition_columns`. A mirror, or a copy of another table, needs \
             `on_restart=reconcile` once."
        );
        if self.layout.table_spec.schema.contains("\"comment\":") {
            advice += " The columns' comments are not kept.";
        }
        if self.layout.table_spec.row_tracking.columns().is_some() {
            advice += " All rows get new ids.";
        }
        if let Some(buckets) = &self.layout.table_spec.buckets {
            settings.push(format!("bucket_columns={}", self.names(&self.layout.buckets)));
            settings.push(format!("bucket_count={}", buckets.count));
        }
        let arguments: Vec<_> =
            ["--table", &table].into_iter().chain(settings.iter().flat_map(|setting| ["--set", setting])).collect();
        Some(Finding { kind, evidence, command: self.command("load", &arguments), advice })
    }

    fn dead_rows(&self) -> Option<Finding> {
        let dead = TableStatistics::of(self.files.iter().map(|(_, add)| *add), self.target).dead_rows.max(0) as u64;
        let rows = sum(self.files.iter().map(|(file, _)| file.rows));
        (dead >= 10_000 && percent(dead, rows) >= 35.0).then(|| Finding {
            kind: "dead_rows",
            evidence: format!(
                "{dead} of {rows} stored rows ({:.0}%) are deleted, and every scan reads them",
                percent(dead, rows)
            ),
            command: self.command("optimize", &[]),
            advice: "Leave `auto_compact` on, which purges a file once a quarter to a half of it is dead.".into(),
        })
    }

    fn many_vectors(&self) -> Option<Finding> {
        let count = self.files.iter().filter(|(_, add)| add.deletion_vector.is_some()).count();
        (count > DEFAULT_FILES_WITH_VECTORS).then(|| Finding {
            kind: "many_vectors",
            evidence: format!(
                "{count} files have a deletion vector, and `deltalake` and Polars hang on a table with about 500"
            ),
            command: self.command("optimize", &[]),
            advice: "A sink keeps under `max_files_with_vectors` unless one commit would rewrite over 1 GB. For those \
                     readers, use smaller epochs or `deletion_vectors = false`. Spark, Trino and DuckDB need nothing."
                .into(),
        })
    }

    fn skipping(&self, named: &[String]) -> Result<Option<Finding>> {
        let layout = &self.layout;
        let mut columns = find_all(layout.table.fields(), "filter_columns", named)?;
        columns.retain(|at| !layout.partitions.contains(at));
        if let Some(at) = columns.iter().find(|at| !file_overlap::has_bounds(layout, **at)) {
            bail!(
                Options,
                "files have no bounds for {:?}, because of its type or `delta.dataSkippingNumIndexedCols`, so no order \
                 helps a filter on it; leave it out",
                layout.table.field(*at).name()
            );
        }
        if named.is_empty() {
            columns.extend(layout.data.iter().filter(|at| file_overlap::has_bounds(layout, **at)));
        }
        let mut groups = BTreeMap::<&FileGroup, Vec<&Add>>::new();
        for (file, add) in self.files.iter().filter(|(file, _)| !self.is_small(file)) {
            groups.entry(&file.group).or_default().push(add);
        }
        groups.retain(|_, files| files.len() >= MANY_FILES);
        // A Z-order needs twice as many files for each further column, so the smallest group limits the columns.
        let fewest = groups.values().map(Vec::len).min().filter(|_| !named.is_empty());
        columns.truncate(fewest.map_or(usize::MAX, |files| files.ilog2() as usize - 1));
        let files: usize = groups.values().map(Vec::len).sum();
        let overlap = |at: usize| {
            let shares = groups.values().map(|group| file_overlap::share(layout, group, at) * group.len() as f64);
            100.0 * shares.sum::<f64>() / files.max(1) as f64
        };
        let shares: Vec<_> = columns.iter().map(|at| (layout.table.field(*at).name(), overlap(*at))).collect();
        let poor: Vec<_> = shares.iter().filter(|(_, share)| *share > 80.0).collect();
        let (Some((name, share)), true) = (poor.first(), !named.is_empty() || poor.len() == shares.len()) else {
            return Ok(None);
        };
        let (by, also) = match named {
            [] => (self.names(&columns[..1]), "; no other column does much better"),
            _ => (self.names(&columns), ""),
        };
        let (command, advice) = if layout.clustering.is_empty() {
            let advice = "Order by the two or three columns that queries filter by, and give the sink the same `zorder_columns`.";
            (self.command("optimize", &["--zorder", &by]), advice.into())
        } else {
            let advice = format!(
                "The command clusters new files by {}. If queries filter by other columns, first change those with Spark's \
                 `ALTER TABLE … CLUSTER BY`.",
                layout.cluster_names().join(", ")
            );
            (self.command("optimize", &[]), advice)
        };
        Ok(Some(Finding {
            kind: "poor_skipping",
            evidence: format!("a file's range of {name} overlaps {share:.0}% of the others, among {files} files{also}"),
            command,
            advice,
        }))
    }

    fn long_log(&self, snapshot: &Snapshot, last: CheckpointHint) -> Option<Finding> {
        let commits = snapshot.version() - snapshot.checkpoint_version().unwrap_or(0);
        (commits >= LONG_LOG.max(2 * checkpoint::interval_after(last.size, true))).then(|| Finding {
            kind: "long_log",
            evidence: format!("every reader replays {commits} commits that no checkpoint covers"),
            command: self.command("optimize", &[]),
            advice: "It ends with a checkpoint. Leave `checkpoint_interval` out, or keep it at 100 or less.".into(),
        })
    }

    fn reclaimable(&self, store: &Store) -> Result<Option<Finding>> {
        let unreferenced = Vacuum::new("").dry_run(true).run_in(store)?;
        if unreferenced.bytes < 1 << 20 {
            return Ok(None);
        }
        let stored = sum(store.block(store.list_files(""))?.iter().map(|file| file.size));
        Ok((percent(unreferenced.bytes, stored) >= 10.0).then(|| Finding {
            kind: "reclaimable_space",
            evidence: format!(
                "{} of {} lie in {} files that no version of the last {} needs",
                size(unreferenced.bytes),
                size(stored),
                unreferenced.paths.len() + unreferenced.log_paths.len(),
                humantime::format_duration(unreferenced.retention)
            ),
            command: self.command("vacuum", &[]),
            advice: "With `auto_vacuum` on, a sink does this after its checkpoints.".into(),
        }))
    }
}
