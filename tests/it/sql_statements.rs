//! A statement never destroys rows, or mixes those of two queries, unasked.

use crate::support::*;

fn arguments(table: &Table, query: &str, flags: &str) -> Vec<String> {
    let script = table.file("q.sql", format!("INSERT INTO t {query} WITH (table_path = '{}')", table.name()));
    let input = format!("--input=s={}/in", table.scratch.path().display());
    ["sql", &script, &input].into_iter().chain(flags.split_whitespace()).map(String::from).collect()
}

pub fn insert(table: &Table, query: &str, flags: &str) -> Ran {
    ddlake(&arguments(table, query, flags))
}

pub const SUMS: &str = "SELECT k, sum(x) AS x FROM s GROUP BY k";

#[test]
fn a_view_replaces_other_programs_rows_only_when_it_is_told_to() {
    let table = Table::new();
    let write = || table.python("write_deltalake(table, pa.table({'k': [9], 'x': [9]}), mode='append')");
    table.file("in/1.csv", "k,x\n1,5\n");
    for cure in ["reconcile", "repair"] {
        write();
        let before = table.rows();
        insert(&table, SUMS, "").refused(&[&format!("`on_restart = {cure}`")]);
        assert_eq!(table.rows(), before);
        insert(&table, SUMS, &format!("--set on_restart={cure}")).ok();
        insert(&table, SUMS, "").ok();
        assert_eq!(table.rows(), ["1|5"]);
    }
    write();
    insert(&table, "SELECT k, x + 1 AS x FROM s", "--set app_id=beside").ok();
    assert_eq!(table.rows(), ["1|5", "1|6", "9|9"]);
}

#[test]
fn a_view_does_not_replace_what_a_load_or_a_query_of_other_inputs_wrote() {
    let (table, source) = (Table::new(), Table::new());
    source.load(&[&source.file("a.csv", "k,x\n9,9\n")], "").ok();
    table.load(&[source.name()], "").ok();
    let (on_copy, on_files) = (SUMS.replace(" s ", " c "), table.file("in/1.csv", "k,x\n1,5\n"));
    let inputs = format!("--input=c={} --input=f={on_files}", source.name());
    insert(&table, SUMS, "").refused(&["`on_restart = reconcile`"]);
    insert(&table, &on_copy, &inputs).refused(&["`on_restart = reconcile`"]);
    insert(&table, &on_copy, &format!("{inputs} --set on_restart=reconcile")).ok();
    insert(&table, &on_copy.replace("sum(x)", "sum(x + 1)"), &inputs).ok();
    insert(&table, &SUMS.replace(" s ", " f "), &inputs).refused(&["other inputs"]);
    assert_eq!(table.rows(), ["9|10"]);
}

#[test]
fn a_changed_query_is_refused_in_every_mode_and_its_cure_works() {
    let overwrite = "--set write_mode=overwrite --set overwrite_schema=true";
    let cases = [
        ("", "`write_mode = overwrite`", overwrite, "1|50 2|70"),
        ("--set merge_keys=k", "`app_id`", "--set app_id=second", "1|50 2|70"),
        ("--set write_mode=mirror --set on_restart=resume", "reconcile", "--set on_restart=reconcile", "1|50 2|70"),
    ];
    for (flags, advice, cure, rows) in cases {
        let (table, new) = (Table::new(), "SELECT k, x * 10 AS x FROM s");
        table.file("in/1.csv", "k,x\n1,5\n");
        insert(&table, "SELECT k, x FROM s", flags).ok();
        table.file("in/2.csv", "k,x\n2,7\n");
        insert(&table, new, flags).refused(&["the statement at line 1", "another query", advice]);
        let renamed = format!("{flags} --input=r={}", table.file("other.csv", "k,x\n3,1\n"));
        insert(&table, &new.replace("FROM s", "FROM r"), &renamed).refused(&["another query"]);
        insert(&table, new, &format!("{flags} {cure}")).ok();
        insert(&table, new, &format!("{flags} {}", if cure.contains("app_id") { cure } else { "" })).ok();
        assert_eq!(table.rows().join(" "), rows);
    }
    let (source, table) = (Table::new(), Table::new());
    source.load(&[&source.file("a.csv", "k\n1\n")], "").ok();
    std::os::unix::fs::symlink(&source.path, table.scratch.path().join("in")).unwrap();
    insert(&table, "SELECT k FROM s", "--set write_mode=append").ok();
    insert(&table, "SELECT -k AS k FROM s", "--set write_mode=append").refused(&["another query"]);
}

#[test]
fn an_inputs_types_hold_for_later_runs_and_widen_with_its_results() {
    let (table, query) = (Table::new(), "SELECT concat('v', code) AS code, price * 2 AS twice FROM s");
    let first = table.file("in/1.csv", "code,price\nx,1\n");
    insert(&table, query, "").ok();
    std::fs::remove_file(first).unwrap();
    table.file("in/2.csv", "code,price\n1.10,0.25\n");
    insert(&table, query, "").refused(&["`--widen price`"]);
    insert(&table, query, "--widen price").ok();
    assert_eq!(table.rows(), ["v1.10|0.5", "vx|2.0"]);

    let view = Table::new();
    view.file("in/1.csv", "k,x\n1,5\n");
    insert(&view, SUMS, "").ok();
    view.file("in/2.csv", "k,x\n1,0.5\n");
    insert(&view, SUMS, "").refused(&["`--widen x`"]);
    insert(&view, SUMS, "--widen x").ok();
    assert_eq!(view.rows(), ["1|5.5"]);

    let (renamed, query) = (Table::new(), "SELECT k, sum(x) AS total FROM s GROUP BY k");
    renamed.file("in/1.csv", "k,x\n1,5\n");
    insert(&renamed, query, "").ok();
    renamed.file("in/2.csv", "k,x\n1,0.5\n");
    insert(&renamed, query, "--widen x").ok();
    assert_eq!(renamed.rows(), ["1|5.5"]);
}

#[test]
fn files_of_different_columns_are_refused_with_a_remedy_that_works() {
    let table = Table::new();
    table.file("in/1.csv", "k,x,note\n1,5,a\n");
    table.file("in/2.csv", "k,x\n1,2\n");
    let refused = insert(&table, SUMS, "").refused(&["merge_schema"]);
    assert!(!refused.stderr.contains("overwrite_schema"), "{}", refused.stderr);
    insert(&table, SUMS, "--set merge_schema=true").ok();
    assert_eq!(table.rows(), ["1|7"]);
}

#[test]
fn a_renamed_key_is_a_key_and_a_delete_must_find_a_computed_one() {
    let table = Table::new();
    table.file("in/1.csv", "sku\n1.1\n1.10\n");
    let queries = [
        "SELECT sku AS id FROM s",
        "SELECT upper(CAST(code AS string)) || '' AS id FROM (SELECT sku AS code FROM s) x",
        "(id) SELECT sku FROM s GROUP BY sku",
        "SELECT CASE WHEN true THEN nullif(sku, '') END AS id FROM s",
    ];
    for query in queries {
        insert(&table, query, "--set merge_keys=id").ok();
        assert_eq!(table.rows(), ["1.1", "1.10"]);
        std::fs::remove_dir_all(&table.path).unwrap();
    }
    for (before, is_matched) in [("\"A\"", true), ("null", false)] {
        let table = Table::new();
        table.file("in/1.json", r#"{"op": "c", "after": {"id": 1, "email": "A"}}"#);
        table.file("in/2.json", format!(r#"{{"op": "d", "before": {{"id": 1, "email": {before}}}}}"#));
        let ran = insert(&table, "SELECT lower(email) AS email, id FROM s", "--set merge_keys=email");
        _ = if is_matched { ran.ok() } else { ran.refused(&["a delete", "has no row"]) };
        assert_eq!(table.rows().is_empty(), is_matched);
    }
}

#[test]
fn a_column_that_had_no_value_takes_the_type_of_its_first_ones() {
    for (query, rows) in [
        ("SELECT id FROM s WHERE paid >= due", &["3"][..]),
        ("SELECT id, paid FROM s WHERE paid >= due", &["3|1100.50"]),
        ("SELECT max(due) AS due FROM s", &["100"]),
        ("SELECT id FROM s WHERE (paid, id) > (due, id)", &["3"]),
        ("SELECT id FROM s WHERE CASE paid WHEN 9.5 THEN true ELSE false END", &["2"]),
        ("SELECT id FROM s WHERE 9.5 IN (paid, due)", &["2"]),
        ("SELECT id FROM (SELECT * FROM s) t(id, a, b, c) WHERE a >= b", &["3"]),
        ("SELECT id FROM (SELECT id, paid AS a, due AS b FROM s) WHERE a >= b", &["3"]),
        ("SELECT trim(note) AS note FROM s WHERE note IS NOT NULL AND note <> ''", &["5", "6", "word"]),
    ] {
        let table = Table::new();
        let files = ["1;;;", "2;9,5;100;5\n3;1.100,50;20;6", "4;;;word"];
        for (nth, text) in files.iter().enumerate().take(if query.contains("note") { 3 } else { 2 }) {
            table.file(&format!("in/{nth}.csv"), format!("id;paid;due;note\n{text}\n"));
            insert(&table, query, "").ok();
        }
        assert_eq!(table.rows(), rows, "{query}");
    }
}

#[test]
fn schema_says_that_a_querys_key_1_point_0_is_1() {
    for is_one_run in [true, false] {
        let table = Table::new();
        let run = |schema: &str| {
            let flags = format!("--set merge_keys=id --set write_mode=upsert {schema}");
            insert(&table, "SELECT k AS id, v FROM s", &flags)
        };
        table.file("in/1.csv", "k,v\n1,a\n");
        if !is_one_run {
            run("").ok();
        }
        table.file("in/2.csv", "k,v\n1.0,b\n");
        run("").refused(&["schema=id long"]);
        run(r#"--set schema={"type":"struct","fields":[{"name":"id","type":"long","nullable":true,"metadata":{}}]}"#)
            .ok();
        assert_eq!(table.rows(), ["1|b"]);
    }
}
