//! Which rows share a file: `optimize_write`, buckets and Z-order.

use chrono::{Days, NaiveDate};
use rand::prelude::*;
use serde_json::Value;

use crate::support::*;

#[test]
fn a_partition_gets_one_file_however_many_workers_and_passes_there_are() {
    for (workers, memory, optimize, files) in
        [(1, 1 << 30, true, 5..=5), (4, 1 << 30, true, 5..=5), (3, 1 << 20, true, 5..=15), (4, 1 << 30, false, 20..=20)]
    {
        let table = Table::new();
        let options = table.pairs(WriteMode::Upsert).partition_by(["v"]).auto_compact(false).optimize_write(optimize);
        let steps = (0..30_000).map(|key| put(key, &(key % 5).to_string(), 0)).chain([Commit(0)]);
        let steps = steps.chain((0..30_000).step_by(3).map(|key| retract(key, "", 1)));
        let summary = run(&options.memory_limit(memory), workers, steps.collect::<Vec<_>>()).unwrap();
        assert!(files.contains(&summary.commits[0].files_added), "{workers} workers: {:?}", summary.commits[0]);
        assert_eq!(table.rows(), texts((0..30_000).filter(|key| key % 3 != 0).map(|key| (key, key % 5))));
    }
}

#[test]
fn a_large_epochs_files_span_passes_up_to_the_target_size_and_its_rows_can_be_found_again() {
    for (partitions, target, files) in [(&[][..], 1 << 30, 1..=3), (&["v"], 1 << 30, 1..=3), (&[], 150_000, 4..=10)] {
        let table = Table::new();
        let options = table.pairs(WriteMode::Upsert).partition_by(partitions.to_vec()).auto_compact(false);
        // Packed, these keys would take no room.
        let options = options.compression(differential_deltalake::Compression::Snappy);
        let steps = (0..100_000).map(|key| put(key, "a", 0)).chain([Commit(0)]);
        let steps = steps.chain((0..100_000).step_by(3).map(|key| retract(key, "", 1)));
        // Some thirty passes.
        let options = options.memory_limit(1 << 20).target_file_size(target);
        let summary = run(&options, 1, steps.collect::<Vec<_>>()).unwrap();
        assert!(files.contains(&summary.commits[0].files_added), "{target}: {:?}", summary.commits[0]);
        assert!(table.live_files().iter().all(|add| add["size"].as_u64().unwrap() <= target.min(600_000)));
        assert_eq!(table.rows(), texts((0..100_000).filter(|key| key % 3 != 0).map(|key| (key, "a"))));
    }
}

#[test]
fn wide_rows_in_short_passes_keep_near_the_target_size() {
    let (table, mut rng) = (Table::new(), StdRng::seed_from_u64(1));
    let mut noise = || (0..2000).map(|_| rng.sample(rand::distr::Alphanumeric) as char).collect::<String>();
    let options = table.pairs(WriteMode::Upsert).auto_compact(false).memory_limit(1 << 20).target_file_size(400_000);
    run(&options, 1, (0..1500).map(|key| put(key, &noise(), 0)).collect::<Vec<_>>()).unwrap();
    // Until a file has been stored, rows are taken to shrink by half, and these do not.
    assert!(table.live_files().iter().all(|add| add["size"].as_u64().unwrap() <= 810_000));
    assert_eq!(table.rows().len(), 1500);
}

fn bucket_of(add: &Value) -> Option<u64> {
    add["path"].as_str()?.strip_suffix(".parquet")?.rsplit_once(".bucket-")?.1.parse().ok()
}

#[test]
fn buckets_follow_the_documented_hash_and_outlast_compaction_and_other_writers() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert).bucket_by(["K", "v"], 4);
    run(&options, 3, epochs_of(0..20, "é", |epoch| epoch * 20..epoch * 20 + 30)).unwrap();
    assert!(!table.versions_of("OPTIMIZE").is_empty());
    table.python("write_deltalake(table, pa.table({'k': range(1000, 1100), 'v': ['x'] * 100}), mode='append')");
    run(&table.pairs(WriteMode::Upsert), 2, [put(1000, "y", 20)]).unwrap();
    Optimize::new(&table.path).run().unwrap();
    let mut buckets: Vec<_> = table.live_files().iter().map(bucket_of).collect();
    buckets.sort();
    assert_eq!(buckets, [0, 1, 2, 3].map(Some));
    table.verify();
    table.python(
        "
import struct, xxhash
for path in DeltaTable(table).file_uris():
    for row in pq.read_table(path).to_pylist():
        text = row['v'].encode()
        key = struct.pack('<BqBI', 1, row['k'], 1, len(text)) + text
        assert path.endswith(f'.bucket-{xxhash.xxh3_64_intdigest(key) % 4:05}.parquet')
assert all(len(read(table, None, 'true')) == 510 for read in READERS.values())",
    );
    let other = table.pairs(WriteMode::Upsert).bucket_by(["k"], 4);
    assert_refused(run(&other, 1, [put(1, "a", 21)]), ErrorKind::Options, &["`bucket_columns`", "overwrite_schema"]);
    table.python("write_deltalake(table, pa.table({'other': [1]}), mode='overwrite', schema_mode='overwrite')");
    table.verify();
}

/// A skewed number, a date, a string and a float.
type Point = (i64, NaiveDate, Option<String>, ordered_float::OrderedFloat<f64>);

fn points(count: usize) -> Vec<Point> {
    let mut rng = StdRng::seed_from_u64(1);
    let point = |_| {
        let day = NaiveDate::from_ymd_opt(1960, 1, 1).unwrap() + Days::new(rng.random_range(0..9000));
        let name = rng.random_bool(0.98).then(|| format!("customer-{:06}", rng.random_range(0..999_999)));
        (rng.random_range(-1000i64..3000).pow(3), day, name, rng.random_range(-1.0..1.0).into())
    };
    (0..count).map(point).collect()
}

/// The least share of files that their statistics rule out, over equality filters on values all along a column.
fn least_skipped(files: &[Value], column: &str) -> f64 {
    let bounds = |add: &Value| {
        let stats: Value = serde_json::from_str(add["stats"].as_str().unwrap()).unwrap();
        ["minValues", "maxValues"]
            .map(|side| (stats[side][column].as_f64(), stats[side][column].as_str().map(String::from)))
    };
    let all: Vec<_> = files.iter().map(bounds).collect();
    let read = all.iter().flatten().map(|value| all.iter().filter(|[min, max]| min <= value && value <= max).count());
    1.0 - read.max().unwrap() as f64 / files.len() as f64
}

#[test]
fn a_z_order_lets_a_filter_on_either_column_skip_most_files_even_past_its_memory() {
    let table = Table::new();
    insert_all(&table.options().write_mode(WriteMode::Append).column_names(["n", "day", "name", "x"]), points(100_000))
        .unwrap();
    let rows = table.rows();
    assert_eq!(least_skipped(&table.live_files(), "n"), 0.0);
    for (columns, memory) in [("n,day", "1GiB"), ("name,x", "1MiB")] {
        table
            .ddlake("optimize", &format!("--zorder {columns} --set target_file_size=30KB --set memory_limit={memory}"))
            .ok();
        let files = table.live_files();
        assert!((64..=128).contains(&files.len()), "{}", files.len());
        for column in columns.split(',') {
            let skipped = least_skipped(&files, column);
            println!("{} files, and a filter on {column} skips at least {skipped:.2}", files.len());
            assert!(skipped >= 0.7, "{column}: {skipped}");
        }
        assert_eq!(table.rows(), rows);
    }
    // A sink with a larger target leaves the order alone, and so does a plain optimize.
    let files = table.live_files().len();
    insert_all(
        &table.options().write_mode(WriteMode::Append).column_names(["n", "day", "name", "x"]).app_id("later"),
        points(1),
    )
    .unwrap();
    Optimize::new(&table.path).run().unwrap();
    assert_eq!(table.live_files().len(), files + 1);
    table.verify();
}

#[test]
fn a_sink_z_orders_what_it_compacts_and_still_finds_its_rows() {
    let table = Table::new();
    let options =
        table.options().column_names(["n", "day", "name", "x"]).target_file_size(130_000).on_restart(Restart::Resume);
    let points = points(12_000);
    let inserts = points
        .chunks(1000)
        .zip(0..)
        .flat_map(|(rows, epoch)| rows.iter().map(move |row| Update(row.clone(), epoch, 1)).chain([Commit(epoch)]));
    run(&options.clone().auto_compact(false), 2, inserts.collect::<Vec<_>>()).unwrap();
    let deletes =
        points.iter().step_by(100).zip(12..).flat_map(|(row, epoch)| [Update(row.clone(), epoch, -1), Commit(epoch)]);
    run(&options.zorder_by(["day"]), 2, deletes.collect::<Vec<_>>()).unwrap();
    let written = table.actions(table.versions_of("OPTIMIZE")[0], "add");
    assert!(written.len() >= 3 && least_skipped(&written, "day") >= 0.3, "{written:?}");
    assert_eq!(table.rows().len(), 12_000 - 120);
    table.verify();
}

#[test]
fn a_z_order_of_equal_and_null_values_keeps_every_row() {
    let table = Table::new();
    insert_all(&table.pairs(WriteMode::Append), (0..20_000).map(|key| (1i64, (key % 2 == 0).then(|| "a".to_string()))))
        .unwrap();
    let rows = table.rows();
    Optimize::new(&table.path).zorder_by(["k", "v"]).target_file_size(100).memory_limit(64 << 10).run().unwrap();
    assert_eq!(table.rows(), rows);
}

#[test]
fn only_text_that_snappy_hardly_shrinks_is_stored_plain_and_only_by_default() {
    use parquet::basic::Compression::{SNAPPY, UNCOMPRESSED};
    use parquet::file::reader::{FileReader, SerializedFileReader};
    let row = |key: i64| {
        (format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&key.to_le_bytes())), format!("customer number {key}"))
    };
    for (codec, expected) in [(None, [UNCOMPRESSED, SNAPPY]), (Some("snappy"), [SNAPPY, SNAPPY])] {
        let table = Table::new();
        let options =
            codec.into_iter().fold(table.options(), |options, codec| options.set("compression", codec).unwrap());
        run(&options, 1, (0..1000).map(|key| Update(row(key), 0, 1)).collect::<Vec<_>>()).unwrap();
        let file = std::fs::File::open(table.path.join(table.live_files()[0]["path"].as_str().unwrap())).unwrap();
        let footer = SerializedFileReader::new(file).unwrap().metadata().clone();
        assert_eq!([0, 1].map(|at| footer.row_group(0).column(at).compression()), expected);
        assert_eq!(table.rows().len(), 1000);
    }
}
