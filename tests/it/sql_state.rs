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
        (SUMS.into(), "--widen k", "k,x\nb,7\n", "`k` of `s` has gone from long to string"),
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
    event("1", r#"{"op": "c", "after": {"k": 1, "x": 9, "unread": 1}}"#).ok();
    event("2", r#"{"op": "c", "after": {"k": 1, "x": 5, "unread": 1.5}}"#).ok();
    event("3", r#"{"op": "d", "before": {"k": 1, "x": 9, "unread": 1}}"#).ok();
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
    assert_says(&resume(&joined, join, &input), &["so it is read as it is now"]);
    source.ddlake("optimize", "--zorder k").ok();
    source.ddlake("vacuum", "--retain 0s --force").ok();
    resume(&joined, join, &input);
    assert_eq!([joined.rows(), grouped.rows()].concat(), ["1|1", "2|2", "0"]);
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

#[test]
fn a_value_that_cannot_widen_its_column_is_treated_as_in_a_load() {
    let table = Table::new();
    let first = table.file("in/1.csv", "k,x\n1,5\n");
    resume(&table, SUMS, "");
    table.file("in/2.csv", "k,x\n1,2\n2,oops\n");
    insert(&table, SUMS, "").refused(&["2.csv", "line 3", "oops"]);
    resume(&table, SUMS, &format!("--rejects {}", table.scratch.path().join("rejects").display()));
    std::fs::remove_file(first).unwrap();
    table.file("in/3.csv", "k,x\n1.0,10\n");
    resume(&table, &SUMS.replace(" AS ", " "), "");
    table.file("in/4.csv", "k,x\n1,0.5\n");
    insert(&table, SUMS, "").refused(&["4.csv", "0.5"]);
    assert_eq!(table.rows(), ["1|17"]);
}

#[test]
fn a_cast_or_a_declared_type_lets_fractions_follow_archived_integers() {
    let cast = SUMS.replace("sum(x)", "sum(CAST(x AS double))");
    for (query, property) in [(&cast[..], ""), (SUMS, ", file.schema = 'x double'")] {
        let table = Table::new();
        let script =
            table.file("q.sql", format!("INSERT INTO t {query} WITH (table_path = '{}'{property})", table.name()));
        for (name, x) in [(1, "5"), (2, "0.5")] {
            let file = table.file(&format!("in/{name}.csv"), format!("k,x\n1,{x}\n"));
            ddlake(&["sql", &script, &format!("--input=s={}/in", table.scratch.path().display())]).ok();
            std::fs::remove_file(file).unwrap();
        }
        assert_eq!(table.rows(), ["1|5.5"]);
    }
}

#[test]
fn a_result_takes_the_type_of_its_inputs_first_values() {
    let (table, query) = (Table::new(), "SELECT k, max(x) AS x FROM s GROUP BY k");
    table.file("in/1.csv", "k,x\n1,\n");
    resume(&table, query, "");
    table.file("in/2.csv", "k,x\n1,9\n2,10\n");
    insert(&table, query, "").ok();
    assert_eq!(table.ddlake("read", "--where x>9 --format csv").ok().stdout, "k,x\n2,10\n");
}

#[test]
fn deliveries_under_one_name_add_up_and_a_rebuild_needs_them_all() {
    let (table, counts) = (Table::new(), SUMS.replace("sum(x)", "count(x)"));
    let archive = table.scratch.path().join("archive");
    std::fs::create_dir(&archive).unwrap();
    for (day, rows) in ["1,5\n", "1,5\n2,1\n", "1,7\n"].into_iter().enumerate() {
        let file = table.file("in/today.csv", format!("k,x\n{rows}"));
        if day == 2 {
            insert(&table, SUMS, "").refused(&["`--on-changed add` if it is a new delivery"]);
        }
        resume(&table, SUMS, "--on-changed add");
        assert_says(&resume(&table, SUMS, "--on-changed add"), &["nothing new"]);
        if day < 2 {
            std::fs::rename(file, archive.join(format!("{day}.csv"))).unwrap();
        }
    }
    assert_eq!(table.rows(), ["1|17", "2|1"]);
    insert(&table, &counts, "").refused(&["today.csv (as of ", "is gone"]);
    insert(&table, &counts, &format!("--input=s={}", archive.display())).ok();
    assert_eq!(table.rows(), ["1|3", "2|1"]);
}

#[test]
fn a_pipe_is_the_whole_input_of_every_run() {
    let table = Table::new();
    let script = table.file("q.sql", format!("INSERT INTO t {SUMS} WITH (table_path = '{}')", table.name()));
    for x in 1..3 {
        let line = format!(r"printf 'k,x\n1,{x}\n' | {} sql {script} --input s=-", ddlake_path());
        Running::start(std::process::Command::new("sh").args(["-c", &line])).wait().ok();
        assert_eq!(table.rows(), [format!("1|{x}")]);
    }
}

#[test]
fn a_table_with_another_history_or_id_is_read_anew() {
    let (source, joined, grouped, copy) = (Table::new(), Table::new(), Table::new(), Table::new());
    let append = |x: u32| source.load(&[&source.file(&format!("{x}.csv"), format!("k,x\n1,{x}\n"))], "").ok();
    let keep = |name: &str| {
        let backup = source.scratch.path().join(name);
        Running::start(std::process::Command::new("cp").arg("-a").args([&source.path, &backup])).wait().ok();
        backup
    };
    let run = |sum: u32| {
        let input = format!("--input=d={}", source.name());
        resume(&joined, "SELECT sum(s.x * d.x) AS x FROM s JOIN d USING (k)", &format!("{input} --workers 2"));
        insert(&grouped, "SELECT sum(x) AS x FROM d", &input).ok();
        assert_eq!([joined.rows(), grouped.rows()].concat(), [2 * sum, sum].map(|sum| sum.to_string()));
    };
    let (file, remove) = (joined.file("in/1.csv", "k,x\n1,2\n"), || std::fs::remove_dir_all(&source.path).unwrap());
    append(1);
    let early = keep("early");
    append(10);
    run(11);
    copy.load(&[source.name()], "").ok();
    std::fs::remove_file(file).unwrap();

    remove();
    std::fs::rename(early, &source.path).unwrap();
    append(100);
    run(101);
    copy.load(&[source.name()], "").refused(&["holds another version", "`on_restart = reconcile`"]);
    append(1000);
    run(1101);

    let (late, other) = (keep("late"), Table::new());
    other.load(&[&other.file("5.csv", "k,x\n1,5\n")], "").ok();
    let input = format!("--input=d={}", other.name());
    resume(&joined, "SELECT sum(s.x * d.x) AS x FROM s JOIN d USING (k)", &input);
    assert_eq!(joined.rows(), ["10"]);
    remove();
    std::fs::rename(late, &source.path).unwrap();
    run(1101);
}

#[test]
fn swapped_tables_are_read_anew() {
    let (view, tables) = (Table::new(), [Table::new(), Table::new()]);
    for (table, x) in tables.iter().zip([1, 20]) {
        table.load(&[&table.file("1.csv", format!("x\n{x}\n"))], "").ok();
    }
    for (a, b, expected) in [(0, 1, "-19"), (1, 0, "19"), (0, 1, "-19")] {
        let inputs = format!("--input=a={} --input=b={}", tables[a].name(), tables[b].name());
        insert(&view, "SELECT sum(x) AS x FROM (SELECT x FROM a UNION ALL SELECT -x FROM b)", &inputs).ok();
        assert_eq!(view.rows(), [expected]);
    }
}

#[test]
fn another_name_or_path_for_an_input_neither_drops_nor_repeats_rows() {
    let (table, query) = (Table::new(), "SELECT sum(x * y) AS x FROM s JOIN c USING (k)");
    let [old, new] = [1, 2].map(|y| format!("--input=c={}", table.file(&format!("c{y}.csv"), format!("k,y\n1,{y}\n"))));
    let first = table.file("in/1.csv", "k,x\n1,5\n");
    resume(&table, query, &old);
    insert(&table, query, &new).refused(&["c1.csv, and is now given other paths", "`--on-changed add`"]);
    std::fs::remove_file(first).unwrap();
    let sales = format!("{old} --input=sales={}", table.file("in/2.csv", "k,x\n1,7\n"));
    insert(&table, &query.replace("FROM s ", "FROM sales "), &sales).refused(&["1.csv is gone"]);
    assert_eq!(table.rows(), ["5"]);
}
