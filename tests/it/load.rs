//! `ddlake load` and `ddlake history`: modes, epochs, and files that are loaded exactly once.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

fn history(table: &Table) -> Vec<Value> {
    ddlake(&["history", table.name(), "--json"]).ok().stdout.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_folder_loads_in_natural_order_one_epoch_a_file() {
    let table = Table::new();
    let files = [2, 10, 1].map(|nth| table.file(&format!("in/day{nth}.csv"), format!("k,v\n1,day{nth}\n{nth}0,x\n")));
    table.file("in/_SUCCESS", "");
    table.file("in/.day3.csv.tmp", "half");
    let ran = table.load(&[files[0].strip_suffix("/day2.csv").unwrap()], "--set merge_keys=k --workers 3").ok();
    assert_says(&ran.stderr, &["6 rows of 3 files", "added 6 and removed 2 in 3 commits"]);
    assert_eq!(
        (ran.stdout, table.rows()),
        (String::new(), ["100|x", "10|x", "1|day10", "20|x"].map(String::from).into())
    );
    let mut last = history(&table).pop().unwrap();
    assert!(last["time"].take().as_str().unwrap().ends_with('Z'));
    let input = std::fs::canonicalize(&files[1]).unwrap();
    let expected = json!({"version": 3, "time": null, "operation": "UPSERT", "app_id": "default", "lower": 2, "upper": 3,
        "rows_added": 2, "rows_removed": 1, "inputs": [input]});
    assert_eq!(last, expected);
    assert_says(&ddlake(&["history", table.name()]).ok().stdout, &["CREATE TABLE", "[2, 3)", "day10.csv"]);
    table
        .load(&[&table.file("in/day3.csv", "k,v\n1,late\n")], "--set merge_keys=k")
        .refused(&["sorts before", "day10.csv"]);
    ddlake(&["history", &files[0].replace(".csv", "")]).refused(&["no Delta table"]);
}

#[test]
fn a_loaded_file_is_skipped_and_a_changed_one_needs_a_decision() {
    let table = Table::new();
    let file = table.file("a.csv", "k\n1\n");
    table.load(&[&file, &file], "").ok();
    table.file("a.csv", "k\n1\n");
    assert_says(&table.load(&[&file], "").ok().stderr, &["already loaded", "nothing new"]);
    assert_eq!((table.version(), table.rows()), (1, vec!["1".into()]));
    table.file("a.csv", "k\n2\n");
    table.load(&[&file], "").refused(&["a.csv has changed", "--on-changed"]);
    table.load(&[&file, &table.file("b.csv", "k\n3\n")], "--on-changed skip").ok();
    table.load(&[&file], "--on-changed reload").ok();
    table.load(&[&file], "").ok();
    assert_eq!(table.rows(), ["1", "2", "3"]);
    table
        .load(&[&file], "--set merge_keys=k --set deletion_vectors=true")
        .refused(&["`write_mode = append`", "`app_id`"]);
}

#[test]
fn standard_input_is_never_skipped() {
    let table = Table::new();
    for _ in 0..2 {
        let mut load = Running::start(&mut table.load_command(&["-"], ""));
        load.child.stdin.as_mut().unwrap().write_all(b"k\n1\n").unwrap();
        load.wait().ok();
    }
    assert_eq!(table.rows(), ["1", "1"]);
}

#[test]
fn each_overwrite_is_a_new_stream_that_skips_nothing() {
    let table = Table::new();
    let (old, a, b) = (table.file("old.csv", "k\n0\n"), table.file("a.csv", "k\n1\n"), table.file("b.csv", "k\n2\n"));
    table.load(&[&old], "").ok();
    for _ in 0..2 {
        assert_says(&table.load(&[&a, &b], "--set write_mode=overwrite").ok().stderr, &["in 1 commit;"]);
        assert_eq!(table.rows(), ["1", "2"]);
    }
    table.load(&[&table.file("c.csv", "k\n3\n")], "").ok();
    assert_eq!(table.rows(), ["1", "2", "3"]);
    table.load(&[&table.file("none.csv", "k\n")], "--set write_mode=overwrite").ok();
    assert_eq!(table.rows(), [""; 0]);
}

#[test]
fn a_keys_last_line_wins_after_its_sequence() {
    let table = Table::new();
    let filler: String = (10..20_000).map(|key| format!("{key},x,0\n")).collect();
    let file = table.file("a.csv", format!("k,v,s\n1,a,5\n2,a,9\n1,b,5\n{filler}1,a,5\n2,b,3\n"));
    for (flags, expected) in [("", ["1|a|5", "2|b|3"]), ("--set sequence_column=s", ["1|a|5", "2|a|9"])] {
        let table = Table::new();
        table.load(&[&file], &format!("--set merge_keys=k --workers 3 --set memory_limit=1MiB {flags}")).ok();
        assert_eq!(table.rows().into_iter().filter(|row| !row.contains('x')).collect::<Vec<_>>(), expected);
    }
    let with_diffs = table.file("b.csv", "k,v,d\n1,a,1\n1,b,1\n");
    table.load(&[&with_diffs], "--set merge_keys=k --diff-column d").refused(&["key (k = 1)", "two different inserts"]);
}

#[test]
fn a_hot_key_that_spills_keeps_its_winner_and_its_errors() {
    let table = Table::new();
    let lines: String = (0..50_000).map(|line| format!("1,{line},{}\n", line % 1000)).collect();
    let flags = "--set merge_keys=k --set sequence_column=s --set memory_limit=1MiB";
    table.load(&[&table.file("a.csv", format!("k,v,s\n{lines}1,-1,0\n"))], flags).ok();
    assert_eq!(table.rows(), ["1|49999|999"]);
    table
        .load(&[&table.file("b.csv", format!("k,v,s\n1,0,\n{lines}"))], flags)
        .refused(&["line 2, column `s` has no value"]);
}

#[test]
fn epoch_and_diff_columns_drive_a_mirror_and_are_not_stored() {
    let table = Table::new();
    let (a, b) = (table.file("a.csv", "t,k,d\n3,1,2\n3,2,1\n5,1,-1\n"), table.file("b.csv", "d,T,k\n-1,5,2\n1,9,3\n"));
    let flags = "--set write_mode=mirror --epoch-column t --diff-column d --workers 2";
    table.load(&[&b, &a], flags).refused(&["a.csv begins with epoch 3", "epoch order"]);
    table.load(&[&table.file("c.csv", "t,k,d\n2,1,1\n1,1,1\n")], flags).refused(&["c.csv", "line 3", "sort"]);
    table.load(&[&a], "--epoch-column time").refused(&["a.csv", "no column \"time\""]);
    assert!(!table.exists());
    table.load(&[&a, &b], flags).ok();
    assert_eq!(
        (table.columns(), table.rows_at(1).len(), table.rows_at(2)),
        (vec!["k: long?".into()], 3, vec!["1".into()])
    );
    assert_eq!(
        history(&table).iter().map(|version| version["upper"].as_i64()).collect::<Vec<_>>(),
        [None, Some(4), Some(6), Some(10)]
    );

    let late = table.file("late.csv", "t,k,d\n9,4,1\n");
    table.load(&[&late], flags).refused(&["`on_restart`"]);
    table.load(&[&late], &format!("{flags} --set on_restart=resume")).refused(&[
        "late.csv is new",
        "epoch 9",
        "before 10",
    ]);
    let next = table.file("next.csv", "t,k,d\n10,4,1\n");
    assert_says(&table.load(&[&a, &b, &next], &format!("{flags} --set on_restart=replay")).ok().stderr, &["dropped 5"]);
    assert_eq!(table.rows(), ["1", "3", "4"]);
    table.load(&[&a], &format!("{flags} --set on_restart=reconcile")).ok();
    assert_eq!(table.rows(), ["1", "2"]);
}

#[test]
fn an_interrupted_file_goes_on_after_its_committed_epochs() {
    let table = Table::new();
    let lines: String = (0..600_000).map(|row| format!("{},{row}\n", row / 1000)).collect();
    let (file, flags) = (table.file("a.csv", format!("t,k\n{lines}")), "--epoch-column t --set memory_limit=1MiB");
    for (signal, version, code) in [("INT", 5, Some(130)), ("KILL", 150, None)] {
        let load = Running::start(&mut table.load_command(&[&file], flags));
        eventually("it has begun", || table.log_file(version).exists());
        load.signal(signal);
        assert_eq!(load.wait().code, code);
        assert_eq!(table.rows().len() as i64, 1000 * table.history().frontier().unwrap());
    }
    table.load(&[&file], flags).ok();
    assert_says(&table.load(&[&file], flags).ok().stderr, &["already loaded"]);
    table.python("assert_reads(table, 'SELECT range AS k FROM range(600000)')");
}

#[test]
fn rows_that_are_written_before_their_epoch_closes_land_with_it_or_not_at_all() {
    let table = Table::new();
    let file = |nth: usize, end: &str| {
        let lines: String =
            (0..300_000).map(|row| format!("{},{},{row:032}\n", 300_000 * nth + row, row % 2)).collect();
        table.file(&format!("{nth}.csv"), format!("k,p,v\n{lines}{end}"))
    };
    let flags = "--set memory_limit=16MiB --set partition_columns=p --workers 2";
    table.load(&[&file(0, "")], flags).ok();
    table.load(&[&file(1, ""), &file(2, ""), &file(3, "bad,0,x\n")], flags).refused(&["3.csv: line 300002"]);
    assert_eq!(
        history(&table)
            .iter()
            .filter_map(|version| version["rows_added"].as_u64())
            .filter(|rows| *rows > 0)
            .collect::<Vec<_>>(),
        [300_000; 3]
    );
    table.load(&[&file(3, ""), &file(4, "")], &format!("{flags} --set trigger=1h")).ok();
    table.python("assert_same(with_duckdb(table).select(['k']), duck().sql('SELECT range AS k FROM range(1500000)').to_arrow_table(), table)");
    table.verify();
}

#[test]
fn parquet_keeps_its_types_and_a_change_log_keeps_its_diffs() {
    let table = Table::new();
    table.python(
        "
rows = duck().sql('''SELECT range::UTINYINT AS k, {'a': [range, NULL], 'm': MAP {'x': 1.5}} AS s, DATE '2024-01-01' AS day,
    (range * 2 - 1)::INT AS d FROM range(3)''').to_arrow_table()
pq.write_table(rows, table + '.parquet')
pq.write_table(rows.set_column(0, 'k', pa.array(['0', '1', '2'])), table + '.other')",
    );
    let (file, flags) = (format!("{}.parquet", table.name()), "--set write_mode=changelog --diff-column d");
    table.load(&[&file], flags).ok();
    table.python("assert_reads(table, f\"SELECT k, s, day, 0 AS _epoch, d AS _diff FROM '{table}.parquet'\")");
    table
        .load(&[&format!("{}.other", table.name())], flags)
        .refused(&["table.other", "`k` is string in the input and short"]);
    let whole = std::fs::read(&file).unwrap();
    table.load(&[&table.file("cut.parquet", &whole[..whole.len() / 2])], flags).refused(&["cut.parquet", "cut short"]);
}

#[test]
fn a_begun_file_goes_on_once_its_bad_row_is_corrected() {
    let table = Table::new();
    let flags = "--set write_mode=mirror --set on_restart=resume --epoch-column t --diff-column d";
    table.load(&[&table.file("a.csv", "t,k,d\n1,1,1\n2,2,-1\n")], flags).refused(&["epoch 2"]);
    let file = table.file("a.csv", "t,k,d\n1,1,1\n2,2,1\n");
    table.load(&[&file], flags).refused(&["its first epochs", "--on-changed reload"]);
    table.load(&[&file], &format!("{flags} --on-changed reload")).ok();
    assert_eq!(table.rows(), ["1", "2"]);
}

#[test]
fn a_folder_may_hold_its_table_and_replay_drops_no_new_file() {
    let table = Table::new();
    table.file("a.csv", "k\n1\n");
    table.file("b.csv.tmp", "k\n2");
    (0..2).for_each(|_| drop(table.load(&[table.scratch.path().to_str().unwrap()], "").ok()));
    let new = table.file("0.csv", "k\n3\n");
    (0..2).for_each(|_| _ = table.load(&[&new, &new.replace("0.csv", "a.csv")], "--set on_restart=replay").ok());
    assert_eq!(table.rows(), ["1", "3"]);
    table.load(&["-"], "--set on_restart=replay").refused(&["`--epoch-column`"]);
}

#[test]
fn legacy_timestamps_keep_their_year_and_a_null_column_takes_a_later_files_type() {
    let table = Table::new();
    table.python(
        "
times = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]
for name, v in [('a', [None, None]), ('b', [1, 2])]:
    rows = pa.table({'at': times, 's': [{'all': times}] * 2, 'v': v})
    pq.write_table(rows, table + name, use_deprecated_int96_timestamps=True, store_schema=False)",
    );
    table.load(&[&format!("{}a", table.name()), &format!("{}b", table.name())], "").ok();
    assert_eq!(table.columns(), ["at: timestamp?", "s: struct?", "v: long?"]);
    let (first, last) = ("0001-01-01T00:00:00Z", "9999-12-31T00:00:00Z");
    assert_eq!(table.rows()[2], format!("{last}|{{all: [{last}, {first}]}}|1"));
}

#[test]
fn bad_arguments_are_named_and_touch_nothing() {
    let table = Table::new();
    let file = table.file("a.csv", "k\n1\n");
    assert_eq!(table.load(&[&file], "--set merge_key=k").refused(&["`merge_keys`"]).code, Some(2));
    table.load(&[&file], "--set merge_keys").refused(&["KEY=VALUE"]);
    table.load(&[&file], "--set merge_keys=id").refused(&["\"id\"", "`k`"]);
    table.load(&["-"], "--follow").refused(&["--follow", "pipe"]);
    table.load(&[&file], "--separator ab").refused(&["`--separator`"]);
    table.load(&[&file], "--workers 0").refused(&["--workers"]);
    table.load(&[&file], "--process 1").refused(&["no process 1 among 1"]);
    assert_eq!(table.load(&[&file, "missing.csv"], "").refused(&["missing.csv"]).code, Some(3));
    assert!(!table.exists());
}
