//! What a query reads, keeps and stops at. Its rows are compared with DuckDB's in `tests/python/views.sql`.

use parquet::file::reader::{FileReader, SerializedFileReader};

use crate::sql_statements::insert;
use crate::support::*;

fn explain(table: &Table, query: &str, flags: &str) -> String {
    insert(table, query, &format!("--explain {flags}")).ok().stdout
}

#[test]
fn the_smallest_join_comes_first_and_a_restart_keeps_the_order() {
    let (table, query) = (Table::new(), "SELECT count(*) AS n FROM s, big, small WHERE s.k = big.k AND s.j = small.j");
    let rows =
        |header: &str, count| format!("{header}\n{}", (0..count).map(|n| format!("{n},{n}\n")).collect::<String>());
    table.file("in/1.csv", rows("k,j", 100));
    let [big, small] = [("big", "k,x", 5000), ("small", "j,x", 3)].map(|(name, header, count)| {
        let file = table.file(&format!("{name}/1.csv"), rows(header, count));
        format!("--input={name}={}", file.trim_end_matches("/1.csv"))
    });
    let inputs = format!("{big} {small}");
    let plan = explain(&table, query, &inputs);
    assert!(plan.find("Read small") < plan.find("Read big") && !table.path.exists(), "{plan}");
    insert(&table, query, &inputs).ok();
    table.file("small/2.csv", rows("j,x", 50_000));
    assert!(!insert(&table, query, &inputs).ok().stderr.contains("read again"));
    assert_eq!((explain(&table, query, &inputs), table.rows()), (plan, vec!["103".into()]));
}

#[test]
fn a_with_query_that_is_used_twice_is_computed_once() {
    let table = Table::new();
    table.file("in/1.csv", "k,x\n1,5\n2,7\n");
    let query = "WITH w AS (SELECT k, sum(x) AS x FROM s GROUP BY k) SELECT k FROM w WHERE x = (SELECT max(x) FROM w)";
    let plan = explain(&table, query, "");
    assert_eq!((plan.matches("Read s ").count(), plan.matches("Read shared 1").count()), (1, 2), "{plan}");
}

#[test]
fn a_condition_skips_the_files_of_a_table() {
    let (source, table) = (Table::new(), Table::new());
    source.load(&[&source.file("1.csv", "day,x\n2024-01-01,1\n2024-01-02,2\n")], "--set partition_columns=day").ok();
    std::fs::remove_dir_all(source.path.join("day=2024-01-01")).unwrap();
    let input = format!("--input=d={}", source.name());
    insert(&table, "SELECT x FROM (SELECT * FROM d WHERE x < 2.5) WHERE day > '2024-01-01'", &input).ok();
    assert_eq!(table.rows(), ["2"]);
    let both = "SELECT x FROM d WHERE day > '2024-01-01' UNION ALL SELECT x FROM d WHERE x = 1";
    insert(&Table::new(), both, &input).refused(&["is missing"]);
}

#[test]
fn each_keys_latest_row_is_all_that_is_stored_of_files() {
    let table = Table::new();
    let query = "SELECT k, n, file FROM s QUALIFY row_number() OVER (PARTITION BY k ORDER BY n DESC) = 1";
    let first =
        table.file("in/1.csv", format!("k,n\n{}", (0..1000).map(|n| format!("{},{n}\n", n % 2)).collect::<String>()));
    insert(&table, query, "--name-column file --workers 3").ok();
    let stored = files_in(&table.path).into_iter().filter(|path| path.parent().unwrap().ends_with("state"));
    let rows = |path| {
        SerializedFileReader::new(std::fs::File::open(path).unwrap()).unwrap().metadata().file_metadata().num_rows()
    };
    assert_eq!(stored.map(rows).sum::<i64>(), 2);
    std::fs::remove_file(&first).unwrap();
    let second = table.file("in/2.csv", "k,n\n0,5\n1,2000\n");
    insert(&table, query, "--name-column file").ok();
    assert_eq!(table.rows(), [format!("0|998|{first}"), format!("1|2000|{second}")]);
}

#[test]
fn ties_fall_the_same_way_on_any_number_of_workers() {
    let rows: String = (0..20_000).map(|n| format!("{},{}\n", n % 3, n * 7919 % 20_011)).collect();
    let query = "SELECT * FROM (SELECT x, 0 AS n FROM s ORDER BY k LIMIT 5) \
                 UNION ALL SELECT x, row_number() OVER (PARTITION BY k) AS n FROM s QUALIFY n % 2000 = 0";
    let results = [1, 3].map(|workers| {
        let table = Table::new();
        table.file("in/1.csv", format!("k,x\n{rows}"));
        insert(&table, query, &format!("--workers {workers}")).ok();
        table.rows()
    });
    assert!(results[0] == results[1] && results[0].len() == 14, "{results:?}");
}

#[test]
fn a_query_that_has_no_answer_stops_and_commits_nothing() {
    let cases = [
        ("SELECT (SELECT x FROM s) AS x", "has several rows"),
        ("WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n FROM r, s) SELECT count(*) FROM r", "has not ended"),
        ("SELECT * FROM s QUALIFY row_number() OVER (PARTITION BY v ORDER BY x) = 1", "1.1 and 1.10"),
        ("SELECT v FROM s GROUP BY v HAVING count(*) = 1", "1.1 and 1.10"),
        ("SELECT x FROM s WHERE v IN (SELECT v FROM s WHERE x = 1)", "are the same number"),
    ];
    for (query, cause) in cases {
        let table = Table::new();
        table.file("in/1.csv", "v,x\n1.1,1\n1.10,2\n");
        insert(&table, query, "").refused(&[cause]);
        assert!(table.rows().is_empty());
    }
}

#[test]
fn a_deviation_of_large_close_values_is_exact() {
    let table = Table::new();
    table.file("in/1.csv", "x\n1000000000000001\n1000000000000003\n");
    insert(&table, "SELECT stddev_pop(x) AS a, var_samp(x) AS b, var_pop(0.1e0) AS c FROM s", "").ok();
    assert_eq!(table.rows(), ["1.0|2.0|0.0"]);
}

#[test]
fn a_full_join_in_a_subquery_sees_each_outer_row() {
    let table = Table::new();
    table.file("in/1.csv", "x\n1\n2\n3\n");
    let pairs = "(SELECT x FROM s WHERE x <= o.x) a FULL JOIN (SELECT x + 2 AS y FROM s WHERE x < o.x) b ON a.x = b.y";
    insert(&table, &format!("SELECT x, (SELECT count(*) FROM {pairs}) AS n FROM s o"), "").ok();
    assert_eq!(table.rows(), ["1|1", "2|3", "3|4"]);
}

#[test]
fn moving_and_copying_operators_changes_no_row() {
    let first = "(SELECT a, b, sum(b) OVER () AS total FROM (SELECT * FROM s WHERE s.k = o.k LIMIT 1))";
    let cases = [
        (format!("SELECT DISTINCT x.b = total AS same FROM s o, LATERAL {first} x"), "true"),
        ("SELECT quantile_cont(b, 0.5 ORDER BY a DESC) AS q FROM s".into(), "20.0"),
        ("SELECT string_agg(a) AS a, string_agg(b) AS b, arg_max(b, k * 0) AS c FROM s".into(), "1,2,3|20,10,40|20"),
        ("SELECT DISTINCT k FROM (SELECT DISTINCT ON (k) * FROM s ORDER BY k DESC, b) LIMIT 1".into(), "2"),
        ("SELECT string_agg(e, '') AS e FROM unnest(['c', 'a', 'b']) z (e)".into(), "cab"),
        ("SELECT count(one) AS n FROM s LEFT JOIN LATERAL (SELECT one, unnest(array_slice([a], 2, 2)) FROM (SELECT 1 AS one)) ON true".into(), "0"),
        ("SELECT x.a FROM s JOIN (SELECT p.a FROM s p JOIN s q USING (a) WHERE q.a > 1) x ON 2 // (x.a - 1) = s.k".into(), "2 3 3"),
        ("SELECT (WITH w AS (SELECT x.a) SELECT (SELECT max(a) FROM w) FROM (SELECT 9 AS a) x) AS a FROM s x".into(), "1 2 3"),
    ];
    for (query, expected) in cases {
        let table = Table::new();
        table.file("in/1.csv", "k,a,b\n1,1,20\n1,2,10\n2,3,40\n");
        insert(&table, &query, "").ok();
        assert_eq!(table.rows().join(" "), expected, "{query}");
    }
}
