//! A query with state goes on from what it has stored, and reads all its inputs again only if it must.

use crate::sql_statements::{SUMS, insert};
use crate::support::*;

const AGAIN: &str = "all inputs are read again";

/// Runs a query that must go on from its stored state.
#[track_caller]
fn resume(table: &Table, query: &str, flags: &str) -> String {
    let said = insert(table, query, flags).ok().stderr;
    assert!(!said.contains(AGAIN), "{said}");
    said
}

#[test]
fn views_of_archived_files_equal_duckdbs_answers_through_kills_and_rescaling() {
    let lake = Table::new();
    let seeds = std::env::var("VIEW_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let arguments = ["-m", "archived", ddlake_path(), &format!("{}{seed}", lake.name()), &seed.to_string()];
        Running::start(python_command().args(arguments)).wait().ok();
    }
}

#[test]
fn a_second_run_reads_only_new_files_however_the_old_ones_were_named() {
    let table = Table::new();
    let first = table.file("in/1.csv", "k,x\n1,5\n");
    resume(&table, SUMS, "");
    table.file("in/1.csv", "k,x\n1,5\n1,1\n");
    table.file("in/2.csv", "k,x\n2,7\n");
    assert_says(&resume(&table, SUMS, "--workers 3"), &["read 2 rows of 2 files", "in 1 commit"]);
    let folder = std::path::Path::new(&first).parent().unwrap();
    std::fs::remove_dir_all(folder).unwrap();
    let more = table.file("3.csv", "k,x\n1,10\n");
    let pattern = folder.join("*.csv");
    resume(&table, SUMS, &format!("--input=s={first} --input=s={} --input=s={more}", pattern.display()));
    assert_eq!(table.rows(), ["1|16", "2|7"]);
    assert_says(&resume(&table, SUMS, ""), &["nothing new"]);
    insert(&table, SUMS, &format!("--input=s={more}x")).refused(&["3.csvx"]);
}

#[test]
fn a_change_rebuilds_the_view_unless_a_file_is_gone() {
    let changes = [
        (SUMS.replace("sum(x)", "max(x)"), "", "k,x\n2,7\n", "the query has changed"),
        (SUMS.into(), "", "k,x\nb,7\n", "`k` of `s` has gone from long to string"),
        (SUMS.into(), "--widen x", "k,x\n2,0.5\n", "`x` of `s` has gone from long to double"),
    ];
    for (query, flags, second, reason) in changes {
        let (table, text) = (Table::new(), |query: &str| query.replace("SELECT k", "SELECT concat('', k) AS k"));
        let first = table.file("in/1.csv", "k,x\n1,5\n");
        resume(&table, &text(SUMS), "");
        std::fs::rename(&first, table.scratch.path().join("archived")).unwrap();
        table.file("in/2.csv", second);
        insert(&table, &text(&query), flags).refused(&[reason, "1.csv is gone", "`on_restart = reconcile`"]);
        assert_eq!(table.rows(), ["1|5"]);
        std::fs::rename(table.scratch.path().join("archived"), &first).unwrap();
        assert_says(&insert(&table, &text(&query), flags).ok().stderr, &[reason, AGAIN]);
        assert_says(&resume(&table, &text(&query), ""), &["nothing new"]);
        assert_eq!(table.rows().len(), 2);
    }
}

#[test]
fn a_column_that_the_query_does_not_read_may_change_its_type() {
    let table = Table::new();
    let first = table.file("in/1.csv", "k,x,size,day\n1,5,1,2024-01-01\n");
    resume(&table, SUMS, "");
    std::fs::remove_file(first).unwrap();
    table.file("in/2.csv", "k,x,size,day\n1,2,0.5,unknown\n");
    resume(&table, SUMS, "");
    assert_eq!(table.rows(), ["1|7"]);
}

#[test]
fn a_changed_file_is_reloaded_only_beside_all_the_others() {
    let table = Table::new();
    let other = table.file("in/2.csv", "k,x\n2,7\n");
    table.file("in/1.csv", "k,x\n1,5\n");
    resume(&table, SUMS, "");
    table.file("in/1.csv", "k,x\n1,4\n");
    insert(&table, SUMS, "").refused(&["1.csv has changed", "`--on-changed reload`"]);
    assert_says(&insert(&table, SUMS, "--on-changed reload").ok().stderr, &[AGAIN]);
    std::fs::remove_file(other).unwrap();
    resume(&table, SUMS, "--on-changed reload");
    table.file("in/1.csv", "k,x\n1,3\n");
    insert(&table, SUMS, "--on-changed reload --follow --settle 0s").refused(&["1.csv has changed", "2.csv is gone"]);
    assert_eq!(table.rows(), ["1|4", "2|7"]);
    insert(&table, SUMS, "--set on_restart=reconcile").ok();
    resume(&table, SUMS, "");
    assert_eq!(table.rows(), ["1|3"]);
}

#[test]
fn a_new_flag_applies_to_the_old_files_if_they_are_all_there() {
    let (table, query) = (Table::new(), "SELECT count(k) AS n FROM s");
    let first = table.file("in/1.csv", "k,x\n-,1\n?,1\na,1\n");
    resume(&table, query, "");
    assert_says(&insert(&table, query, "--null -").ok().stderr, &[AGAIN]);
    assert_eq!(table.rows(), ["2"]);
    std::fs::remove_file(first).unwrap();
    table.file("in/2.csv", "k,x\n?,1\nb,1\n");
    resume(&table, query, "--null ?");
    assert_eq!(table.rows(), ["3"]);
}

#[test]
fn a_file_in_two_inputs_gives_its_rows_to_both() {
    let (table, query) = (Table::new(), "SELECT count(*) AS n FROM s, t2");
    for (name, rows) in [("1", ["1"]), ("22", ["4"]), ("333", ["9"])] {
        let folder = table.file(&format!("in/{name}.csv"), format!("k\n{name}\n")).replace(&format!("/{name}.csv"), "");
        insert(&table, query, &format!("--input=t2={folder}")).ok();
        assert_eq!(table.rows(), rows);
    }
}

#[test]
fn events_retract_the_rows_of_files_that_are_gone() {
    let table = Table::new();
    let query = "SELECT k, max(x) AS x FROM s GROUP BY k";
    let event = |name: &str, json: &str| {
        let file = table.file(&format!("in/{name}.json"), json);
        let ran = insert(&table, query, "");
        std::fs::remove_file(file).unwrap();
        ran
    };
    event("1", r#"{"op": "c", "after": {"k": 1, "x": 5}}"#).ok();
    event("2", r#"{"op": "c", "after": {"k": 1, "x": 9}}"#).ok();
    event("3", r#"{"op": "d", "before": {"k": 1, "x": 9}}"#).ok();
    event("4", r#"{"op": "d", "before": {"k": 1, "x": 7}}"#).refused(&["retracts a row that no event inserted"]);
    assert_eq!(table.rows(), ["1|5"]);
}

#[test]
fn a_joined_table_is_read_again_and_a_grouped_one_is_not() {
    let (source, joined, grouped) = (Table::new(), Table::new(), Table::new());
    let upsert =
        |name: &str, rows: &str| source.load(&[&source.file(name, format!("k,x\n{rows}"))], "--set merge_keys=k").ok();
    let (input, join) =
        (format!("--input=d={}", source.name()), "SELECT s.k, s.x + d.x AS x FROM s JOIN d ON s.k = d.k");
    let sum = "SELECT sum(x) AS x FROM d";
    upsert("a.csv", "1,10\n2,20\n3,30\n");
    let file = joined.file("in/1.csv", "k,x\n1,1\n2,2\n");
    resume(&joined, join, &input);
    resume(&grouped, sum, &input);
    std::fs::remove_file(file).unwrap();
    upsert("b.csv", "1,100\n");
    upsert("c.csv", "1,1000\n");
    assert_says(&resume(&joined, join, &input), &["read 7 updates", "in 1 commit"]);
    assert_says(&resume(&grouped, sum, &input), &["read 4 updates", "in 1 commit"]);
    assert_eq!([joined.rows(), grouped.rows()].concat(), ["1|1001", "2|22", "1050"]);
    let copies = files_in(&joined.path).into_iter().filter(|path| path.parent().unwrap().ends_with("state"));
    assert_eq!(copies.count(), 1, "only the file's rows are stored");

    upsert("d.csv", "1,0\n2,0\n3,0\n");
    source.ddlake("vacuum", "--retain 0s --force").ok();
    assert_says(&insert(&grouped, sum, &input).ok().stderr, &["can no longer be read from version", AGAIN]);
    assert_eq!(grouped.rows(), ["0"]);
}

#[test]
fn a_view_goes_on_after_a_restore_a_repair_and_an_overwrite() {
    let table = Table::new();
    let first = table.file("in/1.csv", "k,x\n1,5\n");
    resume(&table, SUMS, "");
    let (version, wrong) = (table.version(), table.file("in/2.csv", "k,x\n1,999\n"));
    resume(&table, SUMS, "");
    table.ddlake("restore", &format!("--version {version}")).ok();
    [first, wrong].iter().for_each(|file| std::fs::remove_file(file).unwrap());
    table.file("in/2.csv", "k,x\n1,2\n");
    resume(&table, SUMS, "");
    assert_eq!(table.rows(), ["1|7"]);

    table.python("write_deltalake(table, pa.table({'k': [9], 'x': [9]}), mode='append')");
    insert(&table, SUMS, "").refused(&["another program", "`on_restart = repair`"]);
    resume(&table, SUMS, "--set on_restart=repair");
    assert_eq!(table.rows(), ["1|7"]);

    let counts = "SELECT k, count(*) AS n FROM s GROUP BY k";
    resume(&table, counts, "--set write_mode=overwrite --set overwrite_schema=true");
    table.file("in/3.csv", "k,x\n1,3\n");
    assert_says(&resume(&table, counts, ""), &["read 1 row of 1 file"]);
    assert_eq!(table.rows(), ["1|2"]);
}
