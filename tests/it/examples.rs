//! The examples, run as a user runs them and read by other programs.

use crate::support::*;

fn run_example(name: &str, arguments: &[&str], folder: &Table) -> Ran {
    Running::start(example(name).args(arguments).current_dir(folder.scratch.path())).wait().ok()
}

#[test]
fn the_first_program_opens_the_readme_and_its_second_run_counts_on() {
    assert!(include_str!("../../README.md").contains(include_str!("../../examples/first.rs")));
    let folder = Table::new();
    for expected in [["be|3", "or|1", "to|2"], ["be|6", "or|2", "to|4"]] {
        run_example("first", &[], &folder);
        let table = folder.scratch.path().join("lake/words");
        assert_eq!(rows_in(&table, None), expected);
        check_table(&table);
    }
}

#[test]
fn the_queue_continues_from_its_offset() {
    let folder = Table::new();
    run_example("queue", &[], &folder);
    assert_eq!(rows_in(&folder.scratch.path().join("lake/stock"), None), ["bolt|4", "nail|9"]);
}

#[test]
fn orders_prints_each_versions_cost_and_reconciles_on_other_workers() {
    let folder = Table::new();
    let ran = run_example("orders", &["lake", "-w", "3"], &folder);
    assert_says(&ran.stdout, &["rows removed", "\n      1      0 ", "     10   ", "delta_scan('lake/revenue')"]);
    run_example("orders", &[], &folder);
    let table = folder.scratch.path().join("lake/revenue");
    // TPC-H has 150,000 orders at this scale, and both runs begin from all of them.
    let code = "
tenth, last = map(int, sys.argv[2:])
first, changed = with_duckdb(sys.argv[1], 1), with_duckdb(sys.argv[1], tenth)
assert duck().sql('SELECT sum(orders), min(year), max(year) FROM first').fetchone() == (150_000, 1992, 1998)
assert 147_000 < duck().sql('SELECT sum(orders) FROM changed').fetchone()[0] < 149_000
assert_reads(sys.argv[1], changed, tenth)
assert_reads(sys.argv[1], first, last)";
    let history = History::read(&table).unwrap();
    let [tenth, last] = [10, 11].map(|epoch| match history.version_at(epoch) {
        EpochVersion::Exact(version) => version.to_string(),
        other => panic!("{other:?}"),
    });
    python(code, &[table.to_str().unwrap(), &tenth, &last]);
    check_table(&table);
}

#[test]
#[ignore = "needs SHARED_DIR"]
fn the_flights_equal_duckdbs_answer_at_sampled_versions_through_a_kill() {
    let (data, folder) = (shared("data/flights"), Table::new());
    let (data, lake) = (data.to_str().unwrap(), folder.name());
    let killed = Running::start(example("flights").args([data, lake, "-w", "2"]));
    eventually("a hundred days are in", || folder.path.join("flights/_delta_log/00000000000000000100.json").exists());
    drop(killed);
    assert_says(&run_example("flights", &[data, lake, "-w", "3"], &folder).stdout, &["were already there"]);
    let samples = ["flights", "delays"].map(|name| {
        let history = History::read(folder.path.join(name)).unwrap();
        let versions = [1, 2, 99, 103, 250, history.versions().len() as u64 - 1];
        (name, versions.map(|version| (version, history.frontier_at(version).unwrap())))
    });
    python("import flights; flights.check(*sys.argv[1:])", &[data, lake, &serde_json::to_string(&samples).unwrap()]);
    ["flights", "delays"].iter().for_each(|name| check_table(&folder.path.join(name)));
}

#[test]
#[ignore = "needs SHARED_DIR"]
fn ddlake_loads_the_flights_as_duckdb_reads_them() {
    let (file, table) = (shared("data/flights/flights.csv.gz"), Table::new());
    let flags = "--workers 2 --set merge_keys=year,month,day,carrier,flight,origin --set partition_columns=origin";
    assert_says(&table.load(&[file.to_str().unwrap()], flags).ok().stderr, &["NA as null", "336776 rows"]);
    table.python(&format!("assert_reads(table, \"FROM read_csv('{}', nullstr = 'NA')\")", file.display()));
}
