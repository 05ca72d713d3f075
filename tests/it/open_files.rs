//! No command holds a file open for each commit, partition or input.

use std::process::Command;

use crate::support::*;

/// Twice as many as a command may have open.
const MANY: i64 = 256;

#[track_caller]
fn with_few_files(arguments: &[&str]) -> Ran {
    let script = format!("ulimit -n {} && exec \"$0\" \"$@\"", MANY / 2);
    Running::start(Command::new("sh").args(["-c", &script, ddlake_path()]).args(arguments)).wait().ok()
}

#[test]
fn many_inputs_commits_and_partitions_need_few_open_files() {
    let (table, copy) = (Table::new(), Table::new());
    let inputs: Vec<_> =
        (0..MANY).map(|key| table.file(&format!("{key}.csv"), format!("k,v\n{key},p{key}\n"))).collect();
    let settings = ["--workers=2", "--set=merge_keys=k", "--set=partition_columns=v"];
    let load = [&["load", "--table", table.name(), "--set=checkpoint_interval=10000"], &settings[..]].concat();
    // The second run starts on a log that no checkpoint covers.
    for count in [inputs.len() - 1, inputs.len()] {
        with_few_files(&load.iter().copied().chain(inputs[..count].iter().map(String::as_str)).collect::<Vec<_>>());
    }
    assert_eq!(with_few_files(&["read", table.name(), "--format=jsonl"]).stdout.lines().count(), MANY as usize);
    with_few_files(&["changes", table.name(), "--from=0"]);
    with_few_files(&[&["load", table.name(), "--table", copy.name()], &settings[..]].concat());
    for command in ["history", "verify", "advise", "vacuum", "optimize"] {
        with_few_files(&[command, table.name()]);
    }
    let rows = texts((0..MANY).map(|key| (key, format!("p{key}"))));
    assert_eq!((table.rows(), copy.rows()), (rows.clone(), rows));
}
