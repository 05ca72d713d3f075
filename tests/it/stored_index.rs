//! The stored index, which these tests bring about with a small `memory_limit`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rand::prelude::*;

use crate::support::*;

/// The index in memory then holds 8,192 rows, and a run ends with at most 512 that no stored run covers.
const LIMIT: u64 = 256 << 10;

const ROWS: i64 = 20_000;

fn index_files(table: &Table, extension: &str) -> Vec<PathBuf> {
    let all = files_in(&table.path.join("_ddlake")).into_iter();
    all.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

fn upserts(table: &Table) -> SinkOptions {
    table.pairs(WriteMode::Upsert).memory_limit(LIMIT)
}

/// Gives keys a value in the stream's next epoch, and deletes those without one.
fn update(options: &SinkOptions, workers: usize, epoch: u64, changes: &[(i64, Option<&str>)]) {
    let step =
        |(key, value): &(i64, Option<&str>)| value.map_or(retract(*key, "", epoch), |value| put(*key, value, epoch));
    run(options, workers, changes.iter().map(step).collect::<Vec<_>>()).unwrap();
}

/// A table whose keys all have the value `a`, and are in the stored index.
fn indexed() -> Table {
    let table = Table::new();
    insert_all(&upserts(&table), (0..ROWS).map(|key| pair(key, "a"))).unwrap();
    assert!(!index_files(&table, "run").is_empty());
    table
}

/// The rows after the first `count` keys got the value `b`.
fn with_b(count: i64) -> Vec<String> {
    texts((0..ROWS).map(|key| (key, if key < count { "b" } else { "a" })))
}

fn set_b(table: &Table, workers: usize, epoch: u64, count: i64) {
    update(&upserts(table), workers, epoch, &Vec::from_iter((0..count).map(|key| (key, Some("b")))));
    assert_eq!(table.rows(), with_b(count));
}

#[test]
fn random_histories_equal_a_map_through_restarts_merges_and_compactions() {
    for (seed, mode, keyed) in
        [(0, WriteMode::Upsert, true), (1, WriteMode::Mirror, true), (2, WriteMode::Mirror, false)]
    {
        let (mut rng, table, mut model) = (StdRng::seed_from_u64(seed), Table::new(), BTreeMap::new());
        let options = table.options().column_names(["k", "v"]).write_mode(mode).merge_keys(keyed.then_some("k"));
        let options = options.memory_limit(LIMIT).target_file_size(64 << 10).on_restart(Restart::Resume);
        for first in (0..40).step_by(8) {
            let mut steps = Vec::new();
            for epoch in first..first + 8 {
                let count = *[3, 300, 4000].choose(&mut rng).unwrap();
                for key in rand::seq::index::sample(&mut rng, 30_000, count).into_iter().map(|key| key as i64) {
                    steps.extend(model.remove(&key).map(|old: String| retract(key, &old, epoch)));
                    if rng.random_bool(0.85) {
                        steps.push(put(key, model.entry(key).or_insert(epoch.to_string()), epoch));
                    }
                }
                steps.push(Commit(epoch));
            }
            run(&options, rng.random_range(1..=3), steps).unwrap();
            assert_eq!(table.rows(), texts(model.clone()), "seed {seed}");
        }
        let runs = index_files(&table, "run").len();
        assert!((1..=8).contains(&runs) && index_files(&table, "segment").len() == runs, "{runs} runs");
        table.verify();
    }
}

#[test]
fn a_start_reads_no_data_file_and_little_of_the_index() {
    let store = spy::Spy::new();
    let options = pairs(store.options(), WriteMode::Upsert).memory_limit(8 * LIMIT).auto_compact(false);
    insert_all(&options, (0..200_000).map(|key| pair(key, "a"))).unwrap();
    let (_, before) = (store.take_requests(), store.bytes_read.load(Ordering::SeqCst));
    update(&options, 3, 1, &[(5, Some("b")), (7, None)]);
    let reads_of_data = store.take_requests().into_iter().filter(|request| request.starts_with("get t/part-"));
    assert!(reads_of_data.count() <= 1);
    assert!(store.bytes_read.load(Ordering::SeqCst) - before < 24 * 200_000 / 4);
    let rows = (0..200_000).filter(|key| *key != 7).map(|key| (key, if key == 5 { "b" } else { "a" }));
    assert_eq!(store.rows(None), texts(rows));
}

#[test]
fn a_lost_or_damaged_index_is_built_again() {
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let flip: Damage =
        |bytes| Some(bytes.into_iter().enumerate().map(|(at, byte)| byte ^ u8::from(at % 97 == 50)).collect());
    let damages: [(&str, Damage); 5] = [
        ("segment", flip),
        ("run", flip),
        ("segment", |bytes| Some(bytes[..1000].into())),
        ("segment", |_| None),
        ("run", |_| None),
    ];
    let table = indexed();
    for (epoch, (extension, damage)) in (1..).zip(damages) {
        let damaged = index_files(&table, extension);
        for path in &damaged {
            let bytes = damage(std::fs::read(path).unwrap());
            bytes.map_or_else(|| std::fs::remove_file(path), |bytes| std::fs::write(path, bytes)).unwrap();
        }
        set_b(&table, 2, epoch, 50 * epoch as i64);
        assert!(!index_files(&table, "run").is_empty() && damaged.iter().all(|path| !path.exists()), "damage {epoch}");
    }
}

#[test]
fn rows_that_a_restore_brings_back_are_found_though_the_index_left_them_out() {
    let table = Table::new();
    let in_memory = table.pairs(WriteMode::Upsert);
    insert_all(&in_memory, (0..ROWS).map(|key| pair(key, "a"))).unwrap();
    let whole = table.version();
    update(&in_memory, 2, 1, &[(0, None), (1, None)]);
    update(&upserts(&table), 2, 2, &[(2, None)]);
    assert!(!index_files(&table, "run").is_empty());
    table.ddlake("restore", &format!("--version {whole}")).ok();
    set_b(&table, 3, 5, 3);
}

#[test]
fn the_index_follows_other_programs_rewrites_and_edits_beside_a_sink() {
    for code in ["table.optimize.compact()", "table.update(new_values={'v': 'a'}, predicate='k % 2 = 1')"] {
        let table = Table::new();
        let options = upserts(&table).deletion_vectors(false);
        let (first, later) =
            ((0..ROWS).map(|key| pair(key, "a")).collect(), (0..9).map(|key| (pair(key, "b"), 1)).collect());
        around(&options, first, outside(&table, code), later).unwrap();
        assert_eq!(table.rows(), with_b(9));
        set_b(&table, 3, 9, 20);
    }
}

#[test]
fn an_index_of_other_key_types_is_not_used() {
    let table = Table::new();
    let flags = format!("--set merge_keys=k --set memory_limit={LIMIT}");
    let rows: String = (0..ROWS).map(|key| format!("{key},a\n")).collect();
    table.load(&[&table.file("1.csv", format!("k,v\n{rows}"))], &flags).ok();
    table.load(&[&table.file("2.csv", "k,v\n0,b\nx,b\n")], &format!("{flags} --widen k")).ok();
    assert_eq!(table.rows(), [with_b(1), vec!["x|b".into()]].concat());
}

#[test]
fn a_large_epoch_of_new_keys_is_right_if_a_key_comes_again_after_all() {
    for (epoch, waits) in [(0, false), (1, false), (1, true)] {
        let table = Table::new();
        let first = (0..ROWS).map(|key| put(key, "a", 0)).chain(waits.then_some(Commit(0)));
        let again = (0..3).flat_map(|key| [retract(key, "a", epoch), put(key, "b", epoch)]);
        run(&table.pairs(WriteMode::Mirror).memory_limit(LIMIT), 2, first.chain(again).collect::<Vec<_>>()).unwrap();
        assert_eq!(table.rows(), with_b(3));
    }
}

#[test]
fn a_tombstone_holds_no_value_of_its_key_and_stops_a_change_of_type_that_would_lose_it() {
    let table = Table::new();
    let load = |name, rows, flags| {
        let flags = format!("--set merge_keys=k --set sequence_column=s --diff-column d {flags}");
        table.load(&[&table.file(name, format!("k,s,d\n{rows}"))], &flags)
    };
    load("1.csv", "1234567,5,-1\n1,5,1\n", "").ok();
    let code = "
import glob, pyarrow.parquet as pq
[row] = pq.read_table(glob.glob(table + '/_ddlake/*/*.parquet')).to_pylist()
assert row['sequence'] == 5 and 1234567 not in row.values()";
    table.python(code);
    load("2.csv", "1234567,4,1\n", "").ok();
    load("3.csv", "x,1,1\n", "--widen k").refused(&["tombstones", "`tombstone_retention = 0s`"]);
    assert_eq!((table.columns()[0].as_str(), table.rows()), ("k: long?", vec!["1|5".into()]));
    load("3.csv", "x,1,1\n", "--widen k --set tombstone_retention=0s").ok();
    load("4.csv", "1234567,3,1\n", "").ok();
    assert_eq!(table.rows(), ["1234567|3", "1|5", "x|1"]);
}

#[test]
fn workers_share_large_deletion_vectors_change_files_and_the_reading_of_a_large_file() {
    let table = Table::new();
    let noise = |key: i64, epoch: u64| format!("{:032x}", StdRng::seed_from_u64(key as u64 + epoch).random::<u128>());
    let rows = |keys: Vec<i64>, epoch| {
        let values = arrow::array::StringArray::from_iter_values(keys.iter().map(|key| noise(*key, epoch)));
        let keys = arrow::array::Int64Array::from(keys);
        arrow::array::RecordBatch::try_from_iter([("k", Arc::new(keys) as _), ("v", Arc::new(values) as _)]).unwrap()
    };
    const LARGE: i64 = 2_000_000;
    let (all, some) = (rows((0..LARGE).collect(), 0), rows((0..LARGE).step_by(16).collect(), 1));
    let options = table.options().write_mode(WriteMode::Upsert).merge_keys(["k"]).change_data_feed(true);
    let epochs = [(&all, &vec![1; all.num_rows()][..]), (&some, &vec![1; some.num_rows()][..])];
    let version = run_arrow(&options, 2, &epochs).unwrap().commits[1].version;
    let vectors = table
        .actions(version, "add")
        .into_iter()
        .filter_map(|add| Some(add.get("deletionVector")?["pathOrInlineDv"].to_string()));
    assert_eq!((vectors.collect::<BTreeSet<_>>().len(), table.actions(version, "cdc").len()), (2, 2));
    let copy = Table::new();
    copy.load(&[table.name()], "--workers 5 --set write_mode=append").ok();
    let code = "
feed = pa.table(DeltaTable(sys.argv[1]).load_cdf(starting_version=int(sys.argv[3])).read_all())
counts = duck().sql('SELECT _change_type, count(*), sum(k % 16) FROM feed GROUP BY 1 ORDER BY 1').fetchall()
assert counts == [('update_postimage', 125000, 0), ('update_preimage', 125000, 0)], counts
rows = 'SELECT count(*), count(DISTINCT k), sum(hash(k, v)) FROM delta_scan(?)'
found = [duck().execute(rows, [table]).fetchone() for table in sys.argv[1:3]]
assert found[0] == found[1] and found[0][:2] == (2000000, 2000000), found";
    python(code, &[table.name(), copy.name(), &version.to_string()]);
}

#[test]
fn an_unchanged_value_is_found_without_reading_the_tables_keys() {
    let (table, flags) =
        (Table::new(), format!("--set merge_keys=k --set memory_limit={LIMIT} --set auto_compact=false"));
    let event =
        |op, k: i64, n, v: &str| format!(r#"{{"op": "{op}", "after": {{"k": {k}, "n": {n}, "v": "{v}"}}}}"#) + "\n";
    let first: String = (0..ROWS).map(|key| event("c", key, 0, &format!("v{key}"))).collect();
    table.load(&[&table.file("1.json", first)], &flags).ok();
    // A file begins with its first keys. The smallest files are not in the stored index.
    let largest = table.live_files().into_iter().max_by_key(|file| file["size"].as_u64()).unwrap();
    let flip_a_key = || {
        let path = table.path.join(largest["path"].as_str().unwrap());
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[40] ^= 1;
        std::fs::write(path, bytes).unwrap();
    };
    table.python(&format!("import pyarrow.parquet as pq; assert pq.read_metadata(table + '/' + {}).row_group(0).column(0).total_compressed_size > 40", largest["path"]));
    flip_a_key();
    for (nth, keys) in [(2, [7, 19_000]), (3, [7, 8])] {
        let events = keys.map(|key| event("u", key, nth, "__debezium_unavailable_value")).concat();
        table.load(&[&table.file(&format!("{nth}.json"), events)], &flags).ok();
    }
    table.ddlake("read", "").refused(&["checksum"]);
    flip_a_key();
    table.python(&format!(
        "assert_reads(table, \"SELECT range AS k, (CASE WHEN range IN (7, 8) THEN 3 WHEN range = 19000 THEN 2 ELSE 0 END)::BIGINT AS n, 'v' || range AS v FROM range({ROWS})\")"
    ));
}
