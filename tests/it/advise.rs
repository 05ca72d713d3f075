//! Each finding of `ddlake advise` appears on a sick table, and goes with the very command that it gives.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// One whose path needs quoting.
fn table() -> Table {
    let table = Table::new();
    Table { path: table.scratch.path().join("it's a $table"), ..table }
}

fn findings(table: &Table, flags: &str) -> Vec<Value> {
    table
        .ddlake("advise", &format!("--json {flags}"))
        .ok()
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn assert_cured(table: &Table, flags: &str, kind: &str, evidence: &[&str]) {
    let (found, rows) = (findings(table, flags), table.rows());
    assert_eq!(found.iter().map(|finding| &finding["kind"]).collect::<Vec<_>>(), [kind], "{found:?}");
    assert_says(found[0]["evidence"].as_str().unwrap(), evidence);
    let command = found[0]["command"].as_str().unwrap();
    assert_says(&table.ddlake("advise", flags).ok().stdout, &[command]);
    let script = format!("ddlake() {{ \"$0\" \"$@\"; }}; {command}");
    Running::start(Command::new("sh").args(["-c", &script, ddlake_path()])).wait().ok();
    assert_eq!(findings(table, flags), [Value::Null; 0]);
    assert!(table.rows() == rows);
}

/// Text that does not compress.
fn noise(key: i64) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&key.to_le_bytes()))
}

#[test]
fn a_table_that_a_sink_keeps_by_default_has_no_findings() {
    let table = table();
    let keys = |epoch| {
        if epoch == 0 {
            (0..30_000).collect::<Vec<_>>()
        } else {
            (0..300).map(|nth| (epoch * 300 + nth) * 7919 % 30_000).collect()
        }
    };
    for epochs in [0..1, 1..60, 60..330] {
        run(&table.pairs(WriteMode::Upsert), 2, epochs_of(epochs, "a", keys)).unwrap();
        let ran = table.ddlake("advise", "--filter-columns k").ok();
        assert_eq!(ran.stdout, "");
        assert_says(&ran.stderr, &["no findings"]);
    }
    table.ddlake("advise", "--filter-columns kk").refused(&["no column"]);
    Table::new().ddlake("advise", "").refused(&["no Delta table"]);
}

#[test]
fn small_files() {
    let table = table();
    run(&table.pairs(WriteMode::Append).auto_compact(false), 1, epochs_of(0..20, "a", |epoch| [epoch])).unwrap();
    assert_cured(&table, "", "small_files", &["20 of 20 files"]);
}

#[test]
fn many_partitions() {
    let table = table();
    insert_all(&table.pairs(WriteMode::Mirror).partition_by(["v"]), (0..120).map(|key| (key, key.to_string())))
        .unwrap();
    // As if a writer had committed between the reading and the claim.
    let late =
        table.load(&[table.name()], "--set write_mode=overwrite --set overwrite_schema=true --set source.at_version=0");
    late.refused(&["has changed since version 0"]);
    assert_cured(&table, "", "many_partitions", &["120 partitions by v"]);
    assert_eq!(table.versions_of("OVERWRITE").len(), 1);
    // The writer goes on as the advice says.
    let again = table.pairs(WriteMode::Mirror).zorder_by(["v"]).on_restart(Restart::Reconcile);
    let summary = insert_all(&again, (0..121).map(|key| (key, key.to_string()))).unwrap();
    assert_eq!((summary.rows_added, summary.rows_removed), (1, 0));
}

#[test]
fn skewed_partitions() {
    let table = table();
    let rows = (0..100_000).map(|key| (key, if key < 90 { (key % 9).to_string() } else { "big".into() }));
    insert_all(&table.pairs(WriteMode::Append).partition_by(["v"]).bucket_by(["k"], 2), rows).unwrap();
    assert_cured(&table, "", "skewed_partitions", &["of 10 partitions", "\"big\" has 100%"]);
    assert_eq!(table.live_files().iter().filter(|add| add["path"].to_string().contains(".bucket-")).count(), 2);
}

#[test]
fn an_append_only_table_is_copied_to_cure_its_partitions() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Append).partition_by(["v"]).table_property("delta.appendOnly", "true");
    insert_all(&options, (0..120).map(|key| (key, key.to_string()))).unwrap();
    let words = findings(&table, "")[0]["command"].as_str().unwrap().split(' ').map(String::from).collect::<Vec<_>>();
    ddlake(&words[1..]).ok();
    let copy = Table { path: table.scratch.path().join("table-unpartitioned"), ..Table::new() };
    assert!(findings(&copy, "").is_empty() && copy.rows() == table.rows());
}

#[test]
fn dead_rows() {
    let table = table();
    let steps = epochs_of(0..2, "a", |epoch| 0..20_000 - 5000 * epoch);
    run(&table.pairs(WriteMode::Upsert).auto_compact(false), 1, steps).unwrap();
    assert_cured(&table, "", "dead_rows", &["15000 of 35000"]);
}

#[test]
fn poor_skipping() {
    for (flags, is_k_sorted, column) in [("", false, "range of k"), ("--filter-columns v,k", true, "range of v")] {
        let table = table();
        let row = |epoch: i64, nth: i64| if is_k_sorted { epoch * 1000 + nth } else { nth * 40 + epoch };
        let epoch = |epoch: i64| {
            let puts = (0..1000).map(move |nth| put(row(epoch, nth), &noise(row(epoch, nth)), epoch as u64));
            puts.chain([Commit(epoch as u64)])
        };
        let options = table.pairs(WriteMode::Append).target_file_size(64 << 10);
        run(&options, 1, (0..40).flat_map(epoch).collect::<Vec<_>>()).unwrap();
        assert_eq!(findings(&table, "").is_empty(), is_k_sorted);
        assert_cured(&table, flags, "poor_skipping", &[column, "overlaps 100%"]);
    }
}

#[test]
fn long_log() {
    let table = table();
    run(&table.pairs(WriteMode::Append).checkpoint_interval(10_000), 1, epochs_of(0..500, "a", |epoch| [epoch]))
        .unwrap();
    assert_cured(&table, "", "long_log", &["commits that no checkpoint covers"]);
}

#[test]
fn reclaimable_space() {
    let table = table();
    let epoch = |epoch| (0..40_000).map(move |key| put(key, &noise(key), epoch)).chain([Commit(epoch)]);
    run(&table.pairs(WriteMode::Upsert), 1, (0..2).flat_map(epoch).collect::<Vec<_>>()).unwrap();
    assert_eq!(findings(&table, ""), [Value::Null; 0]);
    table.age(8 * 24);
    assert_cured(&table, "", "reclaimable_space", &["MB of", "7days"]);
}
