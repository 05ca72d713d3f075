//! Patterns, following, rejects and limits.

use serde_json::{Value, json};

use crate::support::*;

fn rows_if_any(table: &Table) -> Vec<String> {
    if table.log_file(0).exists() { table.rows() } else { Vec::new() }
}

#[test]
fn a_pattern_takes_files_of_any_format_in_natural_order() {
    let table = Table::new();
    table.file("in/day=10/a.x", "{\"k\": 1, \"v\": \"last\"}");
    table.file("in/day=9/a.x", zstd::encode_all(&b"k\tv\n1\tfirst\n2\tb\n"[..], 1).unwrap());
    _ = ["in/day=9/.b.x", "in/day=9/b.y", "in/_temporary/a.x"].map(|name| table.file(name, "not a table"));
    let pattern = table.file("in/day=9/empty.x", "").replace("day=9/empty", "*/*");
    assert_says(
        &table.load(&[&pattern], "--set merge_keys=k").ok().stderr,
        &["3 rows of 2 files", "left out 3 files: 1 empty, 2 hidden or temporary by name"],
    );
    assert_eq!(table.rows(), ["1|last|10", "2|b|9"]);
    table.load(&[&pattern.replace(".x", ".z")], "--set merge_keys=k").refused(&["no file is at"]);
}

#[test]
fn the_names_of_hive_folders_are_columns_however_the_files_are_named() {
    let lake = Table::new();
    let first = lake.file("env=prod/in/month=07/city=S%C3%A3o Paulo/a.csv", "k\n1\n");
    let second = lake.file("env=prod/in/month=10/city=__HIVE_DEFAULT_PARTITION__/a.csv", "k\n1\n");
    let root = first.split("/month").next().unwrap();
    let months = [format!("{root}/month=07"), format!("{root}/month=10")];
    for inputs in [&[root][..], &[&format!("{root}/*/*/*.csv")], &[&months[0], &months[1]], &[&first, &second]] {
        let table = Table::new();
        table.load(inputs, "--set partition_columns=month").ok();
        assert_eq!(table.columns(), ["k: long?", "month: long?", "city: string?"]);
        assert_eq!(table.rows(), ["1|10|null", "1|7|São Paulo"]);
        table.load(&[&lake.file("other/month=x/city=y/a.csv", "k\n2\n")], "").refused(&["its folder", "`month`"]);
    }
    lake.load(&[&lake.file("own/k=5/day=1/a.csv", "k\n1\n")], "--no-folder-columns").ok();
    lake.load(&[&lake.file("own/k=5/day=2/a.csv", "k\n2\n")], "").ok();
    assert_eq!(lake.rows(), ["1", "2"]);
}

#[test]
fn the_files_of_a_run_replace_their_partitions_together() {
    let table = Table::new();
    table.load(&[&table.file("all.csv", "k,day\n1,1\n9,2\n")], "--set partition_columns=day").ok();
    table.file("fix/1.csv", "k,day\n2,1\n");
    let folder = table.file("fix/2.csv", "k,day\n3,1\n").replace("/2.csv", "");
    let open = std::fs::File::options().append(true).open(format!("{folder}/2.csv")).unwrap();
    table.load(&[&folder], "--set replace_partitions=true").refused(&["2.csv is still being written"]);
    drop(open);
    (0..2).for_each(|_| _ = table.load(&[&folder], "--set replace_partitions=true").ok());
    assert_eq!(table.rows(), ["2|1", "3|1", "9|2"]);
    let flags = "--set replace_partitions=true --on-changed reload";
    table.file("fix/2.csv", "k,day\n3,1\n4,1\n");
    table.load(&[&folder], flags).ok();
    assert_eq!(table.rows(), ["2|1", "3|1", "4|1", "9|2"]);
    table.load(&[&table.file("later.csv", "k,day\n8,2\n")], flags).ok();
    table.file("fix/2.csv", "k,day\n5,1\n");
    table.load(&[&folder], flags).refused(&["together with", "1.csv"]);
}

#[test]
fn a_load_goes_on_from_the_last_overwrite() {
    let table = Table::new();
    let [a, b, c] = [1, 2, 3].map(|k| table.file(&format!("{k}.csv"), format!("k\n{k}\n")));
    table.load(&[&a], "").ok();
    table.load(&[&b], "--set write_mode=overwrite").ok();
    (0..2).for_each(|_| _ = table.load(&[&a, &b], "").ok());
    assert_eq!(table.rows(), ["1", "2"]);
    table.load(&[&c], "--set write_mode=overwrite").ok();
    table.load(&[table.name()], "--set write_mode=overwrite --set overwrite_schema=true").ok();
    table.load(&[&b, &c], "").ok();
    assert_eq!(table.rows(), ["2", "3"]);
}

#[test]
fn a_load_that_failed_or_had_no_rows_does_not_shape_the_next() {
    let flags = "--set merge_keys=k --set sequence_column=s";
    for (first, own) in [("k,x,s\n1,oops,1\n2,5,\n", flags), ("k,x,s\n1,oops,1\n2,5,\n", "--set schema=s date")] {
        let table = Table::new();
        let file = table.file("a.csv", first);
        let mut command = table.load_command(&[&file], "");
        let own = if own == flags {
            own.split(' ').collect()
        } else {
            Vec::from(<[_; 2]>::from(own.split_once(' ').unwrap()))
        };
        Running::start(command.args(own)).wait().refused(&["line"]);
        assert_eq!(table.version(), 0);
        table.load(&[&table.file("a.csv", "k,x,s\n1,4,1\n")], flags).ok();
        assert_eq!(table.columns(), ["k: long?", "x: long?", "s: long?"]);
    }
    let table = Table::new();
    table.load(&[&table.file("a.csv", "k,x\n")], "").ok();
    table.load(&[&table.file("b.csv", "k,x\n1,0.5\n")], "").ok();
    assert_eq!(table.columns(), ["k: long?", "x: double?"]);
    let deletes = Table::new();
    deletes.load(&[&deletes.file("a.csv", "k,s,__deleted\nx,5,true\n1,5,true\n")], flags).ok();
    deletes.load(&[&deletes.file("b.csv", "k,s,__deleted\n1,4,false\n2,4,false\n")], flags).ok();
    assert_eq!(deletes.rows(), ["2|4"]);
    let theirs = Table::new();
    theirs.python("write_deltalake(table, pa.table({'k': pa.array([], pa.string())}))");
    theirs.load(&[&theirs.file("a.csv", "k\n1\n")], "").ok();
    assert_eq!(theirs.columns(), ["k: string?"]);
}

#[test]
fn an_error_and_a_signal_do_not_wait_for_a_timed_trigger() {
    for ends_badly in [true, false] {
        let table = Table::new();
        let folder = table.file("in/1.csv", "k\n1\n").replace("/1.csv", "");
        let running = Running::start(&mut table.load_command(&[&folder], "--follow --settle 0s --set trigger=1h"));
        eventually("it has begun", || rows_if_any(&table).len() == 1);
        table.file("in/2.csv", "k\nNA\n");
        eventually("it is planned", || running.stderr().contains("2.csv: reading NA"));
        if ends_badly {
            table.file("in/3.csv", "k\nx\n");
        } else {
            running.signal("TERM");
        }
        assert_ne!(running.wait().code, None);
        assert!(!ends_badly || table.rows() == ["1", "null"]);
    }
}

#[test]
fn a_parquet_footer_cannot_hide_rows_or_overflow_the_stack() {
    let table = Table::new();
    table.python(
        r#"
pq.write_table(pa.table({"k": list(range(37))}), table + ".zero")
data = open(table + ".zero", "rb").read()
at = data.index(b"\x16\x4a\x19", len(data) - 8 - int.from_bytes(data[-8:-4], "little"))
open(table + ".zero", "wb").write(data[:at + 1] + b"\0" + data[at + 2:])
deep = pa.array([1])
for _ in range(3000):
    deep = pa.StructArray.from_arrays([deep], ["a"])
pq.write_table(pa.table({"a": deep}), table + ".deep", store_schema=False)"#,
    );
    table.load(&[&format!("{}.deep", table.name())], "").refused(&["nested more than"]);
    table.load(&[&format!("{}.zero", table.name())], "").ok();
    assert_eq!(table.rows().len(), 37);
}

#[test]
fn following_takes_each_file_once_through_kills() {
    let table = Table::new();
    let folder = table.file("in/a.csv.part", "k\n-1\n").replace("/a.csv.part", "");
    let mut expected = Vec::new();
    for (round, signal) in ["KILL", "KILL", "INT"].into_iter().enumerate() {
        let running = Running::start(&mut table.load_command(&[&folder], "--follow --settle 50ms --workers 2"));
        for nth in 10 * round..10 * round + 10 {
            let file = table.file(&format!("in/{nth}.csv.tmp"), format!("k\n{nth}\n"));
            std::fs::rename(&file, file.replace(".csv.tmp", ".csv")).unwrap();
            expected.push(nth.to_string());
            eventually("it is loaded", || nth % 4 != 1 || rows_if_any(&table).len() == expected.len());
        }
        running.signal(signal);
        assert_eq!(running.wait().code, (signal == "INT").then_some(0));
    }
    expected.sort();
    assert_eq!(table.rows(), expected);
}

#[test]
fn a_field_that_first_appears_in_mid_file_is_added_or_refused_and_never_dropped() {
    for evolves in [true, false] {
        let table = Table::new();
        let folder = table.file("in/1.jsonl", "{\"k\": 1}\n").replace("/1.jsonl", "");
        let flags = format!("--follow --settle 300ms --set schema_evolution={evolves}");
        let running = Running::start(&mut table.load_command(&[&folder], &flags));
        eventually("it has begun", || rows_if_any(&table).len() == 1);
        table.file("in/2.jsonl", "{\"k\": 2, \"new\": null}\n");
        if evolves {
            table.file("in/3.jsonl", "{\"k\": 3}\n{\"k\": 4, \"new\": null}\n{\"k\": 5, \"new\": 0.5}\n");
            eventually("it is loaded", || table.rows().len() == 5);
            assert_eq!(table.rows()[3..], ["4|null", "5|0.5"]);
            table.file("in/1.jsonl", "{\"k\": 10}\n");
        }
        running.wait().refused(&[if evolves { "1.jsonl has changed" } else { "no column `new`" }]);
    }
}

#[test]
fn bad_records_go_to_the_rejects_file_and_are_counted() {
    let table = Table::new();
    let rejects = table.file("in/0.csv", "k,v\n1,a\n").replace("0.csv", "rejects.jsonl");
    let (folder, flags) = (rejects.replace("/rejects.jsonl", ""), format!("--rejects {rejects}"));
    table.load(&[&folder], &flags).ok();
    let csv = table.file("in/1.csv", "k,v\n2,b\nx,\"c\nd\"\n3\n4,\"e\"f\n5,g\n");
    table.file("in/2.json", "{\"k\": 6}\n{\"k\": [7]}\nnot JSON\n");
    assert_says(&table.load(&[&folder], &flags).ok().stderr, &["read 3 rows of 2 files, rejected 5 records"]);
    assert_says(&table.load(&[&folder], &flags).ok().stderr, &["nothing new"]);
    assert_eq!(table.rows(), ["1|a", "2|b", "5|g", "6|null"]);
    let mut lines: Vec<Value> =
        std::fs::read_to_string(rejects).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(lines.iter().map(|line| line["line"].as_u64().unwrap()).collect::<Vec<_>>(), [3, 5, 6, 2, 3]);
    assert_says(lines[0]["cause"].take().as_str().unwrap(), &["is not a long"]);
    assert_eq!(
        lines[0],
        json!({"file": csv, "line": 3, "column": "k", "value": "x", "cause": null, "record": "x,\"c\nd\""})
    );
}

#[test]
fn input_up_to_the_limits_loads_and_input_past_them_is_refused() {
    let wide = |columns: usize| {
        format!(
            "{}\n{}1\n",
            (0..columns).map(|at| format!("c{at}")).collect::<Vec<_>>().join(","),
            "1,".repeat(columns - 1)
        )
    };
    let deep = |depth: usize| format!("{}1{}", "{\"a\":".repeat(depth + 1), "}".repeat(depth + 1));
    assert_eq!(loaded(&[wide(1500)], "").1.len(), 2999);
    assert_eq!(loaded(&[deep(32)], "").1.matches('{').count(), 32);
    let endless =
        |start: &str| zstd::encode_all([start.as_bytes(), &vec![b'x'; 100 << 20]].concat().as_slice(), 1).unwrap();
    let many: String = (0..10_001).map(|at| format!("{{\"c{at}\": 1}}\n")).collect();
    let cases = [
        (wide(10_001).into(), "the most is 10000"),
        (many.into(), "more than 10000 fields"),
        (deep(33).into(), "more than 32 deep"),
        (deep(100_000).into(), "more than 32 deep"),
        (endless("k,v\n1,\""), "line 2 begins a record of more than 64 MiB"),
        (endless("[{\"k\": \""), "more than 64 MiB"),
        (endless(""), "more than 64 MiB"),
    ];
    let table = Table::new();
    cases
        .iter()
        .for_each(|(bytes, cause): &(Vec<u8>, _)| _ = table.load(&[&table.file("a", bytes)], "").refused(&[cause]));
    assert!(!table.exists());
}

#[test]
fn completions_know_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert_says(&ddlake(&["completions", shell]).ok().stdout, &["vacuum", "date-order"]);
    }
}

#[test]
fn names_that_are_not_utf_8_are_told_apart() {
    use std::os::unix::ffi::OsStrExt;
    let table = Table::new();
    for byte in [0xe4, 0xf6] {
        std::fs::write(table.scratch.path().join(std::ffi::OsStr::from_bytes(&[b'm', byte])), format!("k\n{byte}\n"))
            .unwrap();
    }
    (0..2).for_each(|_| _ = table.load(&[table.scratch.path().to_str().unwrap()], "").ok());
    assert_eq!(table.rows(), ["228", "246"]);
}

#[test]
fn a_command_that_failed_or_rejected_everything_runs_again() {
    let table = Table::new();
    let first = table.file("feb.csv", "k,v\n1,1\n");
    table.load(&[&table.file("a.csv", "k,v\n0,0\n")], "--set merge_keys=k").ok();
    table.load(&[&first, &table.file("apr.csv", "k,v\n1,x\n")], "--set merge_keys=k").refused(&["apr.csv"]);
    table.load(&[&first, &table.file("apr.csv", "k,v\n1,2\n")], "--set merge_keys=k").ok();
    let (rejected, flags) =
        (table.file("x.csv", "e,k,v\n5,1,x\n"), "--set merge_keys=k --epoch-column e --rejects /dev/null");
    table.load(&[&rejected], flags).ok();
    (0..2).for_each(|_| _ = table.load(&[&rejected, &table.file("y.csv", "e,k,v\n6,2,2\n")], flags).ok());
    assert_eq!(table.rows(), ["0|0", "1|2", "2|2"]);
}
