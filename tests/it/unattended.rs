//! What lets a load run for months with nobody watching: it sets files aside, rides out outages and forgets old files.

use std::io::Write;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::support::*;

fn folder(table: &Table) -> String {
    format!("{}/in", table.scratch.path().display())
}

fn rejects_flag(table: &Table) -> String {
    format!("--rejects {}/rejects.jsonl", table.scratch.path().display())
}

/// The names of the files that were set aside, without their folders.
fn set_aside(table: &Table) -> Vec<String> {
    let text = std::fs::read_to_string(table.scratch.path().join("rejects.jsonl")).unwrap_or_default();
    let lines =
        text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|own| own["whole_file"] == true);
    let mut names: Vec<_> =
        lines.map(|line| line["file"].as_str().unwrap().rsplit('/').next().unwrap().to_owned()).collect();
    names.sort();
    names
}

/// Files of the columns `id` and `v` that cannot be read to their end. Each begins with good rows.
fn unreadable_files() -> Vec<(&'static str, Vec<u8>)> {
    let rows: String = (100..40_000).map(|id| format!("{id},x{}\n", id * 7919)).collect();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    write!(gzip, "id,v\n{rows}").unwrap();
    let gzip = gzip.finish().unwrap();
    vec![
        ("2-quote.csv", format!("id,v\n{rows}9,\"open\n8,x\n").into()),
        ("3-cut.csv.gz", gzip[..gzip.len() / 2].into()),
        ("4-cut.json", b"[{\"id\": 7, \"v\": \"x\"}, {\"id\": 8".into()),
        ("5-cut.parquet", b"PAR1 and no footer".into()),
        ("README.md", b"# Exports\n\nThese files come from the shop, each night.\n".into()),
    ]
}

#[test]
fn an_unreadable_file_is_set_aside_whole_and_loaded_once_it_is_mended() {
    for mode in ["", "--set merge_keys=v --set sequence_column=id"] {
        let table = Table::new();
        let (names, flags) =
            (unreadable_files().into_iter().map(|(name, _)| name), format!("{mode} {}", rejects_flag(&table)));
        unreadable_files().into_iter().for_each(|(name, bytes)| drop(table.file(&format!("in/{name}"), bytes)));
        table.file("in/1.csv", "id,v\n1,a\n");
        table.file("in/6.csv", "id,v\n6,c\n");
        table.load(&[&folder(&table)], mode).refused(&["2-quote.csv"]);
        assert_says(&table.load(&[&folder(&table)], &flags).ok().stderr, &["set 5 files aside"]);
        assert_eq!((table.rows().join(" "), set_aside(&table)), ("1|a 6|c".into(), names.map(String::from).collect()));
        assert_eq!(table.runs().last().unwrap()["rejected_files"], 5);

        table.file("in/2-quote.csv", "id,v\n2,b\n");
        assert_says(&table.load(&[&folder(&table)], &flags).ok().stderr, &["set 4 files aside"]);
        assert_eq!(table.rows().join(" "), "1|a 2|b 6|c");
    }
}

#[test]
fn a_file_that_later_ones_depend_on_is_not_set_aside() {
    for (flags, reason) in [
        ("--set merge_keys=id", "order"),
        ("--set write_mode=overwrite", "together"),
        ("--set partition_columns=v --set replace_partitions=true", "together"),
        ("--epoch-column id", "epochs"),
    ] {
        let table = Table::new();
        let flags = format!("{flags} {}", rejects_flag(&table));
        table.file("in/1.csv", "id,v,w\n1,a,a\n");
        let bad = table.file("in/2.csv", "id,v,w\n2,a,\"a\n");
        table.file("in/3.csv", "id,v,w\n3,a,a\n");
        table.file("in/README.md", "Nightly exports.\n");
        table.load(&[&folder(&table)], &flags).refused(&["2.csv", "not set aside", reason]);
        std::fs::remove_file(bad).unwrap();
        table.load(&[&folder(&table)], &flags).ok();
        assert_eq!(table.rows().len(), 2, "{flags}");
    }
}

#[test]
fn junk_does_not_stop_a_load_or_the_first_run_of_a_view() {
    let (table, view) = (Table::new(), Table::new());
    table.file("in/1.csv", "id,name\n1,a\n");
    table.load(&[&folder(&table)], "").ok();
    let query = format!("INSERT INTO v SELECT sum(id) FROM t WITH (table_path = '{}')", view.name());
    let sql =
        ["sql", &view.file("v.sql", query), &format!("--input=t={}", folder(&table)), "--follow", "--settle=10ms"];
    table.file("in/2-early.csv", "id,name\n\"2,b\n");
    let _follower = Running::start(ddlake_command(&sql).args(rejects_flag(&view).split(' ')));
    view.await_rows("1");
    std::os::unix::fs::symlink("gone", format!("{}/2-link.csv", folder(&table))).unwrap();
    std::os::unix::fs::symlink("2-loop.csv", format!("{}/2-loop.csv", folder(&table))).unwrap();
    for (name, content) in [("cut", "id,na"), ("quote", "id,name\n\"2,b\n"), ("twice", "id,name,name\n2,b,c\n")] {
        table.deliver(&format!("in/2-{name}.csv"), content);
    }
    table.deliver("in/3.csv", "id,name\n3,c\n");
    view.await_rows("4");
    assert_says(&table.load(&[&folder(&table)], &rejects_flag(&table)).ok().stderr, &["set 6 files aside"]);
    assert_eq!(table.rows(), ["1|a", "3|c"]);
}

#[test]
fn a_stray_file_does_not_make_a_new_table_at_the_cost_of_the_others() {
    let table = Table::new();
    table.file("in/0-manifest.csv", "file,checksum\na.csv,f00\n");
    table.file("in/a.csv", "id,v\n1,a\n");
    table.load(&[&folder(&table)], &rejects_flag(&table)).refused(&["a.csv", "0-manifest.csv"]);
    assert!(!table.exists());
}

#[test]
fn a_cut_file_of_change_events_is_not_set_aside() {
    let table = Table::new();
    let event = |lsn| {
        format!("{{\"op\": \"c\", \"before\": null, \"after\": {{\"id\": {lsn}}}, \"source\": {{\"lsn\": {lsn}}}}}\n")
    };
    let flags = format!("--set merge_keys=id --set sequence_column=source.lsn {}", rejects_flag(&table));
    let is_refused = |name: &str| {
        let cut = table.file(&format!("in/{name}"), format!("[{}", event(2)));
        table.load(&[&folder(&table)], &flags).refused(&[name, "change events"]);
        std::fs::remove_file(cut).unwrap();
    };
    table.file("in/1.json", event(1));
    is_refused("0.json");
    is_refused("2.json");
    table.load(&[&folder(&table)], &flags).ok();
    is_refused("2.json");
}

#[test]
fn unnamed_and_control_columns_do_not_make_a_header_damaged() {
    let table = Table::new();
    let flags = format!("--diff-column d --set merge_keys=id {}", rejects_flag(&table));
    table.file("in/1.csv", "id,name,d,,\n1,a,1,,\n");
    table.load(&[&folder(&table)], &flags).ok();
    table.file("in/2.csv", "id,name,d\n");
    table.load(&[&folder(&table)], &flags).ok();
    assert_eq!((table.rows(), set_aside(&table)), (vec!["1|a".into()], vec![]));
}

#[test]
fn a_follower_waits_for_the_target_of_a_link() {
    let table = Table::new();
    let (target, away) = (table.scratch.path().join("mount"), table.scratch.path().join("away"));
    table.file("in/1.csv", "id\n1\n");
    table.file("mount/2.csv", "id\n2\n");
    std::os::unix::fs::symlink(&target, format!("{}/remote", folder(&table))).unwrap();
    let mut follower = Running::start(&mut table.load_command(&[&folder(&table)], "--follow --settle 10ms"));
    table.await_rows("1 2");
    std::fs::rename(&target, &away).unwrap();
    eventually("it notices", || follower.stderr().contains("cannot read"));
    assert!(!follower.has_ended(), "{}", follower.stderr());
    table.file("away/3.csv", "id\n3\n");
    std::fs::rename(&away, &target).unwrap();
    table.await_rows("1 2 3");
}

#[test]
fn a_follower_counts_each_bad_file_once_and_goes_on() {
    let table = Table::new();
    table.file("in/1.csv", "id,v\n1,a\n");
    let flags = format!("--follow --settle 10ms --metrics-addr 127.0.0.1:0 {}", rejects_flag(&table));
    let follower = Running::start(&mut table.load_command(&[&folder(&table)], &flags));
    table.await_rows("1|a");
    unreadable_files().into_iter().for_each(|(name, bytes)| drop(table.deliver(&format!("in/{name}"), bytes)));
    table.deliver("in/6.csv", "id,v\n6,a\nsix,a\n");
    table.await_rows("1|a 6|a");
    table.deliver("in/2-quote.csv", "id,v\n2,a\n");
    table.await_rows("1|a 2|a 6|a");
    let count = |name| metric(&follower.address(), name, "");
    eventually("they are counted", || {
        [count("rejected_files_total"), count("rejected_records_total")] == [Some(5.0), Some(1.0)]
    });
    assert_eq!(set_aside(&table).len(), 5);
}

#[test]
fn a_follower_rides_out_outages_of_its_store_and_its_input() {
    scenario("outages", "DDLAKE_PYTHON");
}

#[test]
fn a_follower_waits_for_a_folder_that_has_gone_for_a_while() {
    let table = Table::new();
    table.file("in/1.csv", "id\n1\n");
    let mut follower = Running::start(&mut table.load_command(&[&folder(&table)], "--follow --settle 10ms"));
    table.await_rows("1");
    let away = table.scratch.path().join("away");
    std::fs::rename(folder(&table), &away).unwrap();
    std::fs::write(away.join("2.csv"), "id\n2\n").unwrap();
    std::thread::sleep(Duration::from_secs(1));
    assert!(!follower.has_ended(), "{}", follower.stderr());
    std::fs::rename(&away, folder(&table)).unwrap();
    table.await_rows("1 2");
}

#[test]
fn old_files_are_forgotten_and_then_never_loaded() {
    let table = Table::new();
    let load = |flags: &str| table.load(&[&folder(&table)], flags);
    (1..=3).for_each(|id| drop(table.file(&format!("in/{id}.csv"), format!("id\n{id}\n"))));
    load("").ok();
    std::thread::sleep(Duration::from_millis(1200));
    table.file("in/4.csv", "id\n4\n");
    load("--forget-after 1s").ok();
    // The table stores the horizon, so it holds without the flag too.
    assert_says(&load("").ok().stderr, &["nothing new", "3 older than the horizon"]);

    let late = table.file("in/5.csv", "id\n5\n");
    std::fs::File::open(&late).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
    load("").refused(&["5.csv", "forgotten", "fresh copy"]);
    assert_says(&load(&rejects_flag(&table)).ok().stderr, &["set 1 file aside"]);
    table.deliver("in/5.csv", "id\n5\n");
    load("").ok();

    std::fs::rename(format!("{}/1.csv", folder(&table)), format!("{}/6.csv", folder(&table))).unwrap();
    load("").refused(&["6.csv", "forgotten"]);
    assert_eq!(table.rows().join(" "), "1 2 3 4 5");
}

#[test]
fn a_backlog_that_is_older_than_the_horizon_is_loaded_whole() {
    let table = Table::new();
    for id in 1..=4 {
        let path =
            table.file(&format!("in/{id}.csv"), format!("id\n{}\n", if id == 3 { "x".into() } else { id.to_string() }));
        std::fs::File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(id * 3600)).unwrap();
    }
    std::thread::sleep(Duration::from_millis(1200));
    let mut command = table.load_command(&[&folder(&table)], "--forget-after 1s");
    Running::start(command.args(["--set", "schema=id long"])).wait().refused(&["3.csv"]);
    table.deliver("in/3.csv", "id\n3\n");
    table.load(&[&folder(&table)], "--forget-after 1s").ok();
    assert_eq!(table.rows().join(" "), "1 2 3 4");
}

#[test]
#[ignore = "needs DDLAKE_SYSTEMD_ANALYZE"]
fn systemd_accepts_the_unit_and_its_command_follows_until_it_is_stopped() {
    let table = Table::new();
    let unit =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/ddlake-orders.service")).unwrap();
    let scratch = table.scratch.path().to_str().unwrap();
    let unit = unit.replace("/usr/local/bin/ddlake", ddlake_path()).replace("/srv", scratch).replace(":9464", ":0");
    let verified = Running::start(
        Command::new(needed("DDLAKE_SYSTEMD_ANALYZE")).arg("verify").arg(table.file("orders.service", &unit)),
    );
    // It only warns of a setting that it does not know.
    assert!(!verified.wait().ok().stderr.contains("orders.service"));

    let unit = unit.replace("\\\n", " ").replace("%S", scratch);
    let words: Vec<_> =
        unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap().split_whitespace().collect();
    table.file("inbox/orders/1.csv", "id,updated_at\n1,1\n");
    table.file("ddlake/.keep", "");
    let orders = Table { path: table.scratch.path().join("lake/orders"), ..Table::new() };
    let service = Running::start(&mut ddlake_command(&words[1..]));
    orders.await_rows("1|1");
    service.signal("TERM");
    service.wait().ok();
}
