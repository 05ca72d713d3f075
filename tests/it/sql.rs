//! `ddlake sql` and `Sql`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use differential_deltalake::{Loaded, Sql};

use crate::support::*;

/// A query into `table`, with the properties after its path.
fn insert(table: &Table, query: &str, properties: &str) -> Sql {
    Sql::new(format!("INSERT INTO t {query}\nWITH (table_path = '{}' {properties})", table.name()))
        .cluster(Cluster::new(2))
}

fn changed(loaded: Result<Vec<Loaded>, Error>) -> (u64, u64) {
    loaded.unwrap()[0].summary.as_ref().map_or((0, 0), |summary| (summary.rows_added, summary.rows_removed))
}

#[test]
fn views_equal_duckdbs_answers_through_changes_and_restarts() {
    let lake = Table::new();
    let seeds = std::env::var("VIEW_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let arguments = ["-m", "views", ddlake_path(), &format!("{}{seed}", lake.name()), &seed.to_string(), "5"];
        Running::start(python_command().args(arguments)).wait().ok();
    }
}

#[test]
#[ignore = "needs SHARED_DIR"]
fn every_block_of_the_connectors_manual_runs_as_it_is_written() {
    let (manual, lake) = (shared("seeds/002_40a265afa135cb37.txt"), Table::new());
    let manual = std::fs::read_to_string(manual)
        .unwrap()
        .replace("s3://data-lake", lake.name())
        .replace("'/delta", &format!("'{}", lake.name()));
    let blocks: Vec<_> = manual.split("```sql").skip(1).map(|block| block.split("```").next().unwrap()).collect();
    lake.file("evolving/1.csv", "id,a\n1,x\n");
    let inputs = [
        (
            "orders",
            lake.file("orders.csv", "Order_ID,customer_id,amount,order_date\n1,7,2.5,2024-03-01\n2,7,1,2023-12-31\n"),
        ),
        ("new_records", lake.file("new.jsonl", "{\"id\": 1}\n")),
        (
            "updates",
            lake.file(
                "updates.csv",
                "customer_id,name,updated_at\n1,new,2024-01-02 00:00:00\n1,old,2024-01-01 00:00:00\n",
            ),
        ),
        ("evolving_data", lake.file("evolving/2.jsonl", "{\"id\": 2, \"b\": 0.5}\n").replace("/2.jsonl", "")),
    ];
    let expected: [(_, &[_]); 4] = [
        ("sales", &["1|7|2.5|2024|3", "2|7|1.0|2023|12"]),
        ("events", &["1"]),
        ("customers", &["1|new|2024-01-02T00:00:00"]),
        ("flexible", &["1|x|null", "2|null|0.5"]),
    ];
    assert_eq!(blocks.len(), expected.len());
    for (block, (table, rows)) in blocks.iter().zip(expected) {
        let inputs = inputs.iter().map(|(name, path)| format!("--input={name}={path}"));
        let arguments: Vec<_> = ["sql".into(), lake.file("script.sql", block)].into_iter().chain(inputs).collect();
        ddlake(&arguments).ok();
        assert_says(&ddlake(&arguments).ok().stderr, &["nothing new"]);
        assert_eq!(rows_in(&lake.path.join(table), None), rows);
    }
    assert!(lake.path.join("sales/year=2024/month=3").is_dir());
}

#[test]
fn a_connection_takes_every_property_and_an_overwrite_leaves_the_same_rows() {
    let (from, table) = (Table::new(), Table::new());
    run(&from.pairs(WriteMode::Append), 1, [put(1, "a", 0), put(2, "a", 0)]).unwrap();
    for (query, rows) in
        [("SELECT k, v FROM a", &["1|a", "2|a"][..]), ("SELECT sum(k) AS k, v FROM a GROUP BY v", &["3|a"])]
    {
        let script = format!(
            r#"create connection c from delta_sink with (table_path = '{}', table_name = 'named', write_mode = 'overwrite',
               partition_columns = '["v"]', checkpoint_interval = 2, optimize_write = false, auto_compact = FALSE,
               schema_evolution = true); insert into t {query} with (connection = 'c')"#,
            table.name()
        );
        for _ in 0..2 {
            Sql::new(&script).input("a", &from.path).run().unwrap();
            assert_eq!(table.rows(), rows);
        }
    }
    assert_eq!(table.actions(0, "metaData")[0]["name"], "named");
    assert!(table.path.join("_delta_log/_last_checkpoint").exists() && table.path.join("v=a").exists());
}

#[test]
fn what_is_not_supported_is_refused_with_its_place_before_anything_is_written() {
    let (first, second) = (Table::new(), Table::new());
    let input = first.file("a.csv", "k,v\n1,a\n");
    let cases = [
        ("SELECT rank() FROM a", "line 3, column 8: rank with FILTER, or without OVER"),
        ("SELECT k FROM a FETCH FIRST 1 ROW WITH TIES", "line 3, column 17: FETCH with TIES"),
        ("SELECT count(DISTINCT k) OVER (ORDER BY k) FROM a", "only over a whole partition"),
        ("SELECT first(v) FROM a", "a group's rows have no order"),
        ("SELECT (SELECT sum(a.k)) FROM a", "has only columns of the outer query"),
        ("SELECT a.k FROM a LEFT JOIN a b ON b.k IN (SELECT 1)", "only an inner join's ON"),
        ("WITH RECURSIVE r (n) AS (SELECT 1 UNION SELECT max(n) FROM r) SELECT * FROM r", "below a group"),
        ("WITH RECURSIVE r (n) AS (SELECT 1 UNION SELECT x.n FROM r, r x) SELECT * FROM r", "reads itself twice"),
        ("WITH RECURSIVE r (n) AS (SELECT 1 UNION SELECT n * 1.5 FROM r) SELECT * FROM r", "needs a CAST"),
        ("SELECT * FROM a LEFT JOIN a b USING (q)", "the left side of a join has no column `q`"),
        ("SELECT * FROM a WITH (partition_columns = 'p')", "`partition_columns` names"),
        ("SELECT k FROM a WITH (source.filter = 'k = 1')", "needs a Delta table"),
        ("SELECT mode(k) FROM a", "line 3, column 8: the function mode"),
        ("SELECT now() FROM a", "line 3, column 8: the function now"),
        ("SELECT uper(v) FROM a", "did you mean `upper`"),
        ("SELECT k FROM b", "line 3, column 15: there is no input `b`"),
        ("SELECT kk FROM a", "line 3, column 8"),
        ("SELECT k FROM a WHERE k = = 1", "line 3, column 27: Expected"),
        ("SELECT k FROM a WITH (merge_keys = 'v')", "`merge_keys` names \"v\""),
        ("SELECT count(*) FROM a WITH (write_mode = 'append')", "holds state"),
        ("SELECT k FROM a WITH (connector = 'kafka')", "\"kafka\" is not supported"),
        ("SELECT k FROM a WITH (connection = 'none')", "no connection \"none\""),
        ("SELECT k FROM a WITH (partition_column = 'k')", "did you mean `partition_columns`"),
        ("SELECT k FROM a; DELETE FROM a", "line 3, column 18: DELETE is not supported"),
    ];
    assert_refused(Sql::new("").set("compresion", "zstd"), ErrorKind::Options, &["did you mean `compression`"]);
    let long = format!("SELECT k{} FROM a", " + 1".repeat(20_000));
    for (query, cause) in cases.into_iter().chain([(&*long, "more than 256 deep")]) {
        let script =
            format!("INSERT INTO x SELECT * FROM a WITH (table_path = '{}');\nINSERT INTO y\n{query}", first.name());
        assert_refused(
            Sql::new(script).input("a", &input).set("table_path", second.name()).unwrap().run(),
            ErrorKind::Options,
            &[cause],
        );
        assert!(!first.exists() && !second.exists(), "{query}");
    }
}

#[test]
fn a_query_without_state_takes_only_new_files_and_follows_their_columns() {
    let table = Table::new();
    let folder = table.file("in/1.csv", "userId,zip,n\n1,007,1\n1,008,2\n2,009,0\n").replace("/1.csv", "");
    let query =
        insert(&table, "SELECT *, N * 2 FROM a WHERE \"n\" > 0", ", merge_keys = 'userid', schema_evolution = true")
            .input("A", folder);
    assert_eq!(changed(query.clone().run()), (1, 0));
    table.file("in/2.csv", "userId,zip,n,extra\n3,100,3,x\n");
    table.file("in/3.csv", "userId,zip,n,extra,more\n4,200,4,y,0.5\n");
    assert_eq!((changed(query.clone().run()), changed(query.run())), ((2, 0), (0, 0)));
    assert_eq!(
        table.columns().join(" "),
        "userId: long? zip: string? n: long? n_2: long? extra: string? more: double?"
    );
    assert_eq!(table.rows(), ["1|008|2|4|null|null", "3|100|3|6|x|null", "4|200|4|8|y|0.5"]);
}

#[test]
fn a_view_of_files_and_a_table_follows_both_and_feeds_a_later_statement() {
    let (names, view, total) = (Table::new(), Table::new(), Table::new());
    run(&names.pairs(WriteMode::Upsert), 1, [put(1, "ann", 0), put(2, "bob", 0)]).unwrap();
    let folder = view.file("in/1.json", r#"{"who": {"userId": 1}, "n": 5}"#).replace("/1.json", "");
    let script = format!(
        "INSERT INTO spent (name, total) SELECT v, sum(n) FROM sales JOIN names ON who.userid = k GROUP BY v WITH (table_path = '{}');
         INSERT INTO summed SELECT sum(total) FROM spent WITH (table_path = '{}')",
        view.name(),
        total.name()
    );
    let sql = Sql::new(script).input("sales", folder).input("names", &names.path).cluster(Cluster::new(3));
    let stop = Arc::new(AtomicBool::new(false));
    let following = sql.clone().set("file.settle", "300ms").unwrap().follow_until(stop.clone());
    let running = std::thread::spawn(move || following.run());
    let wait_for = |rows: &[&str], sum: &str| {
        eventually("it is current", || {
            running.is_finished() || (total.log_file(0).exists() && view.rows() == rows && total.rows() == [sum])
        });
    };
    wait_for(&["ann|5"], "5");
    view.file("in/2.json", r#"{"who": {"userId": 2}, "n": 1}"#);
    wait_for(&["ann|5", "bob|1"], "6");
    run(&names.pairs(WriteMode::Upsert), 1, [put(2, "ann", 1)]).unwrap();
    wait_for(&["ann|6"], "6");
    stop.store(true, Ordering::SeqCst);
    let loaded = running.join().unwrap().unwrap();
    assert_eq!((loaded[0].files, loaded[0].rows, loaded[0].updates, changed(sql.run())), (2, 2, 4, (0, 0)));
    assert_eq!(
        (view.columns(), total.columns()),
        (vec!["name: string?".into(), "total: long?".into()], vec!["sum_total: long?".into()])
    );
}

#[test]
fn an_expression_fails_only_on_a_row_that_is_there() {
    let (from, to) = (Table::new(), Table::new());
    let load = |name: &str, text: &str| from.load(&[&from.file(name, text)], "--set merge_keys=k").ok();
    load("1", "k,a,b\n1,1,2\n");
    // For a moment the join pairs the new a with the old b, or the old a with the new b.
    load("2", "k,a,b\n1,2,1\n");
    let query = insert(&to, "SELECT 6 / (x.a - y.b) AS q FROM t x JOIN t y USING (k)", "").input("t", &from.path);
    query.clone().set("source.at_version", "1").unwrap().set("source.until_version", "3").unwrap().run().unwrap();
    load("3", "k,a,b\n2,3,3\n3,4,1\n");
    assert_refused(query.run(), ErrorKind::Data, &["division by zero"]);
    assert_eq!(to.rows(), ["6.0"]);
    let large = from.file("large", "n\n9223372036854775807\n1\n");
    for (query, cause) in [("SELECT n + 1 FROM t", "verflow"), ("SELECT sum(n) FROM t", "too large")] {
        assert_refused(insert(&Table::new(), query, "").input("t", &large).run(), ErrorKind::Data, &[cause]);
    }
}

#[test]
fn expressions_mean_what_sql_says() {
    let scratch = Table::new();
    let rows = [
        r#"{"k": 1, "n": 0, "d": 4321.1, "ok": true, "at": "2024-01-01 00:00:00", "s": {"Name": "a"}}"#,
        r#"{"k": 2, "n": 4, "d": 1e25, "ok": false}"#,
        r#"{"k": 3}"#,
    ];
    let input = scratch.file("t", rows.join("\n"));
    let cases = [
        ("SELECT k, coalesce(d, 0.5) FROM t WHERE d IN (4321.1, 2.5) OR d IS NULL", "1|4321.1 3|0.5"),
        ("SELECT d FROM t WHERE d > 5000.5 UNION ALL SELECT 0.1", "0.1 1e25"),
        (
            "SELECT k FROM t WHERE ok IS DISTINCT FROM true AND k > 2 OR NOT n IS NOT DISTINCT FROM 1 - 1 AND k = 2",
            "2 3",
        ),
        ("SELECT k FROM t WHERE CAST(CAST(k + 0.5 AS DECIMAL(5, 1)) AS INT) = 2", "2"),
        ("SELECT count(*) FROM t HAVING 1 = 0", ""),
        ("SELECT k / 2, k / 1e3, 1.0 / 8 FROM t WHERE k = 1", "0.5|0.001|0.125"),
        ("SELECT k FROM t WHERE CASE WHEN n <> 0 THEN 10 / n > 1 ELSE false END", "2"),
        ("SELECT k FROM t WHERE 10 / n > 1 AND n <> 0", "2"),
        ("SELECT a.k FROM t a JOIN (SELECT k FROM t WHERE NOT ok) b ON a.k = b.k WHERE 10 / n > 1", "2"),
        (
            "SELECT k FROM t WHERE at < '9999-12-31' AND at < DATE '9999-12-31' AND at < TIMESTAMP '9999-12-31 00:00:00'",
            "1",
        ),
        ("SELECT x.name FROM (SELECT s.name FROM t WHERE k = 1) x", "a"),
        (
            "SELECT k, nvl(b.n, 7), concat_ws('-', k, b.n) FROM t LEFT JOIN (SELECT * FROM t WHERE k = 2) b USING (k)",
            "1|7|1 2|4|2-4 3|7|3",
        ),
    ];
    for (query, expected) in cases {
        let table = Table::new();
        insert(&table, query, "").input("t", &input).run().unwrap_or_else(|error| panic!("{query}: {error}"));
        assert_eq!(table.rows().join(" "), expected, "{query}");
    }
}

#[test]
fn loaded_files_keep_the_types_of_a_querys_input() {
    let table = Table::new();
    let folder = table.file("in/1.csv", "code,v\nx,1.5\n").replace("/1.csv", "");
    let query = insert(&table, "SELECT upper(code) Name, v * 2 AS date FROM a", "").input("a", folder);
    query.clone().run().unwrap();
    table.file("in/2.csv", "code,v\n1.50,\n");
    query.run().unwrap();
    assert_eq!(
        (table.columns().join(" "), table.rows().join(" ")),
        ("Name: string? date: double?".into(), "1.50|null X|3.0".into())
    );
}

#[test]
fn a_mirror_does_not_resume_under_another_query() {
    let (from, to) = (Table::new(), Table::new());
    run(&from.pairs(WriteMode::Append), 1, [put(1, "a", 0), put(2, "b", 0)]).unwrap();
    let run = |query, properties| insert(&to, query, properties).input("a", &from.path).run();
    run("SELECT k FROM a WHERE k > 1", "").unwrap();
    assert_eq!(changed(run("select K -- the same\nfrom a where k>1", "")), (0, 0));
    assert_refused(run("SELECT k FROM a", ""), ErrorKind::Options, &["another query", "reconcile"]);
    assert_eq!(changed(run("SELECT k FROM a", ", on_restart = reconcile")), (1, 0));
}

#[test]
fn change_events_are_an_input_unless_the_query_would_get_them_wrong() {
    let table = Table::new();
    let events = |before: &str| {
        let created = r#"{"op": "c", "after": {"k": 1, "v": "a"}} {"op": "c", "after": {"k": 2, "v": "a"}}"#;
        table.file("events", format!(r#"{created} {{"op": "d", "before": {before}}}"#))
    };
    let counts = |events| {
        insert(&table, "SELECT v, count(*) FROM e GROUP BY v", ", file.on_changed = reload").input("e", events).run()
    };
    counts(events(r#"{"k": 1, "v": "a"}"#)).unwrap();
    assert_refused(counts(events(r#"{"k": 1}"#)), ErrorKind::Data, &["no event inserted"]);
    let keyed = Table::new();
    let upsert = |query| insert(&keyed, query, ", merge_keys = 'k'").input("e", events(r#"{"k": 1}"#)).run();
    assert_refused(upsert("SELECT * FROM e WHERE v = 'a'"), ErrorKind::Options, &["WHERE"]);
    upsert("SELECT k, upper(v) AS v FROM e").unwrap();
    assert_eq!((table.rows(), keyed.rows()), (vec!["a|1".into()], vec!["2|A".into()]));
}

#[test]
fn a_view_runs_on_several_processes() {
    let table = Table::new();
    let lines: String = (0..200_000).map(|n| format!("{},{n}\n", n % 3)).collect();
    let script = table.file(
        "view.sql",
        format!(
            "INSERT INTO t SELECT k, min(n), avg(n * 0.5) FROM a GROUP BY k WITH (table_path = '{}')",
            table.name()
        ),
    );
    let (input, hosts) = (format!("--input=a={}", table.file("a.csv", format!("k,n\n{lines}"))), hostfile(&table, 2));
    let start = |process| {
        Running::start(&mut ddlake_command(&[
            "sql",
            &script,
            &input,
            "-w2",
            "--processes=2",
            "--hostfile",
            &hosts,
            "--process",
            process,
        ]))
    };
    _ = ["0", "1"].map(start).map(|running| running.wait().ok());
    let rows: Vec<_> = table.rows().iter().map(|row| row.trim_end_matches('0').to_owned()).collect();
    assert_eq!(rows, ["0|0|49999.5", "1|1|50000.", "2|2|49999.75"]);
}
