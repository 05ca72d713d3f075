//! Large input files, which all workers read.

use crate::support::*;

const ROWS: u64 = 150_000;

/// Writes four files of over 4 MB into `in`. Each has every key twice, and `n` numbers all their rows.
fn write_inputs(table: &Table) -> String {
    let folder = table.scratch.path().join("in").display().to_string();
    for (nth, format) in (0..).zip(["csv", "parquet", "json", "parquet"]) {
        let name = table.file(&format!("in/day={nth}/part.{format}"), "");
        let rows = format!(
            "SELECT range % {} AS k, {nth} * {ROWS} + range AS n, md5(n::TEXT) AS v FROM range({ROWS})",
            ROWS / 2
        );
        let options = if format == "parquet" { "(ROW_GROUP_SIZE 10000, COMPRESSION uncompressed)" } else { "" };
        table.python(&format!("duck().sql(\"COPY ({rows}) TO '{name}' {options}\")"));
    }
    folder
}

/// The rows whose `n` lie in `range`.
fn assert_has(table: &Table, range: std::ops::Range<u64>) {
    let columns = format!("range % {} AS k, range AS n, md5(n::TEXT) AS v, range // {ROWS} AS day", ROWS / 2);
    table.python(&format!("assert_reads(table, 'SELECT {columns} FROM range({}, {})')", range.start, range.end));
}

/// Runs two processes of two workers. The second runs `script` first, in a mount namespace of its own.
fn load_on_two_processes(table: &Table, folder: &str, flags: &str, script: &str) -> Ran {
    let flags = format!("{flags} --workers 2 --processes 2 --hostfile {} --process", hostfile(table, 2));
    let (second, mut unshare) =
        (table.load_command(&[folder], &format!("{flags} 1")), std::process::Command::new(needed("DDLAKE_UNSHARE")));
    unshare.args(["--map-root-user", "--mount", "sh", "-c", &format!("{script} && exec \"$@\""), "sh"]);
    let second = Running::start(unshare.arg(second.get_program()).args(second.get_args()));
    let first = table.load(&[folder], &format!("{flags} 0"));
    assert_eq!(second.wait().code, first.code, "{}", first.stderr);
    first
}

/// Loads the files in each mode with `load`, which takes the table, the folder and flags.
fn assert_every_row_arrives_once_and_a_keys_last_line_wins(load: impl Fn(&Table, &str, &str) -> Ran) {
    let inputs = Table::new();
    let (folder, last) = (write_inputs(&inputs), 4 * ROWS - ROWS / 2..4 * ROWS);
    for (flags, rows) in [("", 0..4 * ROWS), ("--set merge_keys=k", last), ("--set write_mode=overwrite", 0..4 * ROWS)]
    {
        let table = Table::new();
        let messages = load(&table, &folder, flags).ok().stderr;
        assert!(messages.contains("rows of 4 files") && !messages.contains("reads no more files"), "{messages}");
        assert_has(&table, rows);
    }
}

#[test]
fn the_workers_of_one_process_share_the_reading() {
    assert_every_row_arrives_once_and_a_keys_last_line_wins(|table, folder, flags| {
        table.load(&[folder], &format!("{flags} --workers 3"))
    });
}

#[test]
#[ignore = "needs DDLAKE_UNSHARE"]
fn two_processes_share_the_reading_even_from_a_copy() {
    assert_every_row_arrives_once_and_a_keys_last_line_wins(|table, folder, flags| {
        let copy = table.scratch.path().join("copy").display().to_string();
        load_on_two_processes(table, folder, flags, &format!("cp -r {folder} {copy} && mount --bind {copy} {folder}"))
    });
}

#[test]
#[ignore = "needs DDLAKE_UNSHARE"]
fn process_0_reads_what_another_process_lacks_or_has_with_other_bytes() {
    let inputs = Table::new();
    let (folder, other) = (write_inputs(&inputs), inputs.scratch.path().join("other").display().to_string());
    let altered = format!("cp -a {folder} {other} && sed -i s/7/8/ {other}/*/*.csv && mount --bind {other} {folder}");
    for script in [format!("mount -t tmpfs none {folder}"), altered] {
        let table = Table::new();
        assert_says(
            &load_on_two_processes(&table, &folder, "", &script).ok().stderr,
            &["process 1 reads no more files"],
        );
        assert_has(&table, 0..4 * ROWS);
    }
}

#[test]
#[ignore = "needs DDLAKE_UNSHARE"]
fn a_split_that_fails_commits_nothing_of_its_file_or_of_later_ones() {
    let table = Table::new();
    let folder = write_inputs(&table);
    let path = format!("{folder}/day=1/part.parquet");
    let (whole, mut damaged) = (std::fs::read(&path).unwrap(), std::fs::read(&path).unwrap());
    damaged[whole.len() * 3 / 4..][..500_000].fill(0xff);
    std::fs::write(&path, damaged).unwrap();
    load_on_two_processes(&table, &folder, "", "true").refused(&["day=1/part.parquet", "damaged"]);
    assert_has(&table, 0..ROWS);
    std::fs::write(&path, whole).unwrap();
    load_on_two_processes(&table, &folder, "", "true").ok();
    assert_has(&table, 0..4 * ROWS);
}
