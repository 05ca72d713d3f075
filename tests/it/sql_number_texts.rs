//! A query keeps a file's text for each fractional number, so that `1.1` and `1.10` are never mixed up unasked.

use crate::sql_statements::{SUMS, insert};
use crate::support::*;

#[test]
fn two_texts_of_one_number_are_not_grouped_or_joined_unasked() {
    let with_releases = || {
        let table = Table::new();
        table.file("in/1.csv", "k,x\n1.1,1.5\n1.2,1.50\n");
        table.file("in/2.csv", "k,x\n1.10,2\n");
        table
    };
    for query in [
        SUMS,
        "SELECT k AS release, count(*) AS n FROM s GROUP BY 1",
        "SELECT DISTINCT k FROM s",
        "SELECT DISTINCT * FROM (SELECT k FROM s)",
        "SELECT k FROM s UNION SELECT k FROM s",
        "SELECT CASE k WHEN '1.10' THEN 1 END AS n FROM s",
        "SELECT x FROM s WHERE '1.10' <> k",
        "SELECT CASE k WHEN '1.1' THEN 1 WHEN '1.10' THEN 2 END AS n FROM s",
        "WITH z AS (SELECT a.k, b.k AS other FROM s a, s b) SELECT k FROM z WHERE k = other",
        "SELECT a.k = b.k AS same FROM s a, s b",
        "SELECT a.x FROM s a JOIN s b ON (1, a.k) = (1, b.k)",
        "SELECT struct(k) AS k, count(*) AS n FROM s GROUP BY 1",
        "SELECT sum(DISTINCT k) AS n FROM s",
        "SELECT count(DISTINCT k) AS n FROM s",
        "SELECT count(DISTINCT CASE WHEN x > 0 THEN k END) AS n FROM s",
        "SELECT CASE x WHEN 0 THEN 0 ELSE k END AS k, count(*) AS n FROM s GROUP BY 1",
        "SELECT DISTINCT nullif(k, 0) AS k FROM s",
        "SELECT x FROM s WHERE k = '1.10'",
        "SELECT x FROM s WHERE k IN ('1.10', '2')",
        "SELECT a.x FROM s a JOIN s b USING (k)",
        "SELECT a.x FROM s a, (SELECT k AS other FROM s) b WHERE a.k = b.other",
    ] {
        let table = with_releases();
        insert(&table, query, "").refused(&["same number", "AS string)", "AS double)"]);
        assert_eq!(table.rows(), [""; 0]);
    }
    for (data_type, rows) in [("string", &["1.10|2.0", "1.1|1.5", "1.2|1.5"][..]), ("double", &["1.1|3.5", "1.2|1.5"])]
    {
        let table = with_releases();
        insert(&table, &format!(r#"SELECT CAST("k" AS {data_type}) AS k, sum(x) AS x FROM s GROUP BY 1"#), "").ok();
        assert_eq!(table.rows(), rows);
    }
    for (query, rows) in [
        ("SELECT max(x) AS x, count(DISTINCT CAST(x AS string)) AS n FROM s WHERE k = k", ["100.25|3"]),
        ("SELECT max(CAST(k AS double)) AS x, count(DISTINCT CAST(k AS string)) AS n FROM s", ["10.5|3"]),
    ] {
        let table = Table::new();
        table.file("in/1.csv", "k,x\n9.5,9.5\n9.50,10.5\n10.5,100.25\n");
        insert(&table, query, "").ok();
        assert_eq!(table.rows(), rows);
    }
    let refused = insert(&with_releases(), "SELECT sum(CAST(k AS string)) AS n FROM s", "");
    refused.refused(&["'sum' cannot take String, which needs a CAST"]);
    let prices = Table::new();
    prices.file("in/1.csv", "k,x\n9.50,1\n10.25,1\n9.50,1\n");
    insert(&prices, SUMS, "").ok();
    assert_eq!(prices.rows(), ["10.25|1", "9.5|2"]);
}

#[test]
fn two_texts_of_one_number_do_not_meet_across_columns_inputs_or_folders() {
    let run = |other: &str, query: &str| {
        let table = Table::new();
        table.file("in/1.csv", "k,x\n1.1,1\n1.2,2\n");
        let other = format!("--input other={}", table.file("other.csv", other));
        (insert(&table, query, &other), table)
    };
    let (numbers, texts) = ("r,y\n1.10,3\n1.2,4\n", "r,y\n1.10,3\n1.2,4\nbeta,5\n");
    for query in [
        "SELECT x, y FROM s JOIN other ON k = r",
        "SELECT x, y FROM s JOIN (SELECT r AS k, y FROM other) o USING (k)",
        "SELECT x, y FROM s JOIN other ON k IN (r, 7)",
        "SELECT x, y FROM s JOIN other ON x + 2 = y AND k <> r",
        "SELECT k FROM s UNION SELECT r FROM other",
        "SELECT k, 1 AS n FROM s UNION SELECT * REPLACE (1 AS y) FROM other",
        "SELECT x FROM s JOIN (SELECT max(r) AS r FROM other WHERE y = 3) o ON k = r",
        "WITH o(a, b) AS (SELECT * FROM other) SELECT x, b FROM s, o WHERE k = a",
        "SELECT k, count(*) AS n FROM (SELECT k FROM s UNION ALL SELECT r FROM other) GROUP BY k",
    ] {
        run(numbers, query).0.refused(&["same number", "AS string)", "AS double)"]);
    }
    run(texts, "SELECT x, y FROM s JOIN other ON k = r").0.refused(&["1.10", "AS string)", "AS double)"]);
    for (other, query, rows) in [
        (numbers, "SELECT x, y FROM s JOIN other ON CAST(k AS string) = CAST(r AS string)", &["2|4"][..]),
        (texts, "SELECT x, y FROM s JOIN other ON CAST(k AS string) = CAST(r AS string)", &["2|4"]),
        (numbers, "SELECT x, y FROM s JOIN other ON CAST(k AS double) = CAST(r AS double)", &["1|3", "2|4"]),
        (texts, "SELECT k FROM s UNION SELECT r FROM other", &["1.1", "1.10", "1.2", "beta"]),
        (numbers, "SELECT other.* FROM s JOIN other ON x + 2 = y WHERE CAST(r AS string) = '1.10'", &["1.1|3"]),
        (numbers, "SELECT r, y FROM s JOIN other ON x + 2 = y WHERE r LIKE '%.10'", &["1.1|3"]),
        (numbers, "SELECT y FROM s JOIN other ON x + 2 = y WHERE r = '1.10'", &["3"]),
        ("r,y\n1.2,4\n", "SELECT CAST(k AS string) AS label, y FROM s JOIN other ON k = r", &["1.2|4"]),
        ("k,x\n1.10,1\n", "SELECT s.k, max(o.k) AS n FROM s JOIN other o USING (x) GROUP BY s.k", &["1.1|1.1"]),
        (numbers, "SELECT k, r FROM s JOIN other ON x + 2 = y GROUP BY k, r", &["1.1|1.1", "1.2|1.2"]),
        (numbers, "SELECT x, CAST(r AS string) AS r FROM s JOIN other ON x + 2 = y", &["1|1.10", "2|1.2"]),
        (numbers, "SELECT r, CAST(r AS string) AS label FROM s JOIN other ON x + 2 = y", &["1.1|1.10", "1.2|1.2"]),
        ("r,y\n1.0,3\n,4\n", "SELECT x, y FROM s JOIN other ON x = r", &["1|3"]),
    ] {
        let (ran, table) = run(other, query);
        ran.ok();
        assert_eq!(table.rows(), rows, "{query}");
    }
    let folders = Table::new();
    folders.file("in/k=1.1/1.csv", "x\n1\n");
    folders.file("in/k=1.10/1.csv", "x\n2\n");
    insert(&folders, SUMS, "").ok();
    assert_eq!(folders.rows(), ["1.10|2", "1.1|1"]);
}

/// The rows that a query makes of one file.
fn rows_of(text: &str, query: &str, flags: &str) -> Vec<String> {
    let table = Table::new();
    table.file("in/1.csv", text);
    insert(&table, query, flags).ok();
    table.rows()
}

#[test]
fn a_number_that_becomes_text_has_its_files_text() {
    for (query, rows) in [
        ("SELECT v, CAST(v AS string) AS t FROM s", &["1.1|1.10", "2.5|2.50"][..]),
        ("SELECT *, 'v' || v AS t FROM s", &["a|1.1|v1.10", "b|2.5|v2.50"]),
        ("SELECT concat(k, v) AS t, length(v) AS n, v * 2 AS d FROM s", &["a1.10|4|2.2", "b2.50|4|5.0"]),
        ("SELECT lpad(w, 5, '0') AS t FROM (SELECT v AS w FROM s) WHERE w > 2", &["02.50"]),
        ("SELECT split_part(v, '.', 2) AS t, trim(v) AS u FROM s", &["10|1.10", "50|2.50"]),
        ("SELECT max(v) FILTER (WHERE k = 'A') AS t, max(v) FILTER (WHERE k = 'a') AS u FROM s", &["null|1.1"]),
        (
            "SELECT '' || w AS t FROM (SELECT DISTINCT v FROM s) JOIN (SELECT DISTINCT v AS w FROM s) ON v = w",
            &["1.10", "2.50"],
        ),
        ("SELECT k FROM s WHERE v LIKE '%.10' AND v < 2", &["a"]),
        ("SELECT CAST(v AS string) AS t, count(*) AS n FROM s GROUP BY v", &["1.10|1", "2.50|1"]),
        ("SELECT 'v' || max(v) AS t, 'v' || min(v) FILTER (WHERE k = 'b') AS u FROM s", &["v2.50|v2.50"]),
        ("SELECT '' || greatest(v, 2) AS t, '' || coalesce(nullif(v, 2.5), 0) AS u FROM s", &["2.0|1.10", "2.50|0.0"]),
        ("SELECT '' || CASE k WHEN 'a' THEN v ELSE '3.00' END AS t FROM s", &["1.10", "3.00"]),
        ("SELECT '' || v AS t FROM (SELECT v FROM s UNION SELECT 7)", &["1.10", "2.50", "7.0"]),
        ("SELECT v FROM s UNION ALL SELECT k FROM s", &["1.10", "2.50", "a", "b"]),
        ("SELECT a.k || b.v AS t FROM s a LEFT JOIN s b ON a.v < b.v WHERE a.k = 'a'", &["a2.50"]),
        ("SELECT CAST(CAST(v AS double) AS string) AS t, '' || (v + 0) AS u FROM s", &["1.1|1.1", "2.5|2.5"]),
    ] {
        for text in
            ["k,v\na,1.10\nb,2.50\n", "v;k\n1,10;a\n2,50;b\n"].iter().take(if query.contains("*,") { 1 } else { 2 })
        {
            assert_eq!(rows_of(text, query, ""), rows, "{query}");
        }
    }
}

#[test]
fn only_texts_that_meet_stop_a_query() {
    let prices = "sku,price\na,9.5\nb,9.50\nb,9.50\n";
    assert_eq!(rows_of(prices, "SELECT DISTINCT sku, price FROM s", ""), ["a|9.5", "b|9.5"]);
    assert_eq!(rows_of(prices, "SELECT price, count(*) AS n FROM s WHERE sku = 'b' GROUP BY 1", ""), ["9.5|2"]);
    assert_eq!(
        rows_of(prices, "SELECT sku FROM s WHERE price IN ('9.5', '9.50') AND price = 9.5", ""),
        ["a", "b", "b"]
    );
    assert_eq!(rows_of(prices, "SELECT count(DISTINCT price) FILTER (WHERE sku = 'b') AS n FROM s", ""), ["1"]);
    let table = Table::new();
    table.file("in/1.csv", "k,x\n12000,1\n12E3,1\n");
    insert(&table, SUMS, "").refused(&["12000 and 12E3"]);
}

#[test]
fn a_merge_key_or_a_text_column_stores_a_numbers_text() {
    let releases = "k,v\na,1.1\nb,1.10\nc,\n";
    assert_eq!(rows_of(releases, "SELECT coalesce(v, 0) AS id FROM s", "--set merge_keys=id"), ["0.0", "1.1", "1.10"]);
    let query = "SELECT max(v) AS id FROM s WHERE k < 'c' GROUP BY k";
    assert_eq!(rows_of(releases, query, "--set merge_keys=id"), ["1.1", "1.10"]);
    let query = "SELECT k, v FROM s WHERE k < 'c'";
    assert_eq!(rows_of(releases, query, "--set partition_columns=v"), ["a|1.1", "b|1.10"]);
    let table = Table::new();
    table.python("write_deltalake(table, pa.table({'t': ['old']}))");
    table.file("in/1.csv", releases);
    insert(&table, "SELECT w AS t FROM (SELECT v AS w FROM s) WHERE w > 0", "").ok();
    assert_eq!(table.rows(), ["1.1", "1.10", "old"]);
}

#[test]
fn conditions_that_would_double_at_each_level_are_refused() {
    let table = Table::new();
    table.file("in/1.csv", "v\n1.5\n");
    let nested = (0..16).fold("v".to_owned(), |inner, _| format!("CASE WHEN '' || {inner} = '1.5' THEN v END"));
    insert(&table, &format!("SELECT {nested} AS v FROM s"), "").refused(&["nested too deeply"]);
    let nested = (0..10).fold("v".to_owned(), |inner, nth| format!("nullif({inner}, '{nth}')"));
    assert_eq!(rows_of("v\n1.5\n", &format!("SELECT {nested} AS v FROM s"), ""), ["1.5"]);
}

#[test]
fn a_folders_number_keeps_its_padding_as_text() {
    for (query, rows) in [
        ("SELECT month || day AS t, sum(n) AS n FROM s GROUP BY 1", &["0111|1", "1101|2"][..]),
        (
            "SELECT month + day AS t, n FROM s WHERE month = '01' AND month = '1' AND month LIKE '0%' AND day = 11",
            &["12|1"],
        ),
    ] {
        let table = Table::new();
        table.file("in/month=01/day=11/1.csv", "n\n1\n");
        table.file("in/month=11/day=01/1.csv", "n\n2\n");
        insert(&table, query, "").ok();
        assert_eq!(table.rows(), rows);
    }
    let table = Table::new();
    table.file("in/v=1.1/1.csv", "p\n2.1\n");
    table.file("in/v=1.10/1.csv", "p\n2.10\n");
    table.file("in/v=1.10/2.csv", "p\n2.1\n");
    table.load(&[&format!("{}/in", table.scratch.path().display())], "--set partition_columns=p").ok();
    assert_eq!(table.rows(), ["2.10|1.10", "2.1|1.1", "2.1|1.10"]);
}

#[test]
fn an_input_of_releases_widens_to_text() {
    let (table, query) = (Table::new(), "SELECT CAST(v AS string) AS v FROM s");
    table.file("in/1.csv", "v\n1.10\n");
    insert(&table, query, "").ok();
    table.file("in/2.csv", "v\n1.2.3\n");
    insert(&table, query, "").refused(&["`--widen v`"]);
    insert(&table, query, "--widen v").ok();
    assert_eq!(table.rows(), ["1.10", "1.2.3"]);
}

#[test]
fn a_json_number_has_its_text_too() {
    let table = Table::new();
    table.file("in/1.json", "{\"k\": 1.1, \"x\": 1}\n{\"k\": 1.10, \"x\": 2}\n{\"x\": 4}\n");
    insert(&table, SUMS, "").refused(&["1.1 and 1.10"]);
    insert(&table, "SELECT CAST(k AS string) AS k, sum(x) AS x FROM s GROUP BY 1", "").ok();
    assert_eq!(table.rows(), ["1.10|2", "1.1|1", "null|4"]);
}

#[test]
fn a_whole_json_number_is_one_value_however_it_is_written() {
    let table = Table::new();
    table.file(
        "in/1.json",
        "{\"k\": 10, \"x\": 1}\n{\"k\": 10.0, \"x\": 2}\n{\"k\": 2.5, \"x\": 4}\n{\"k\": 3.0, \"x\": 8}\n",
    );
    insert(&table, "SELECT 'v' || k AS k, sum(x) AS x FROM s GROUP BY s.k", "").ok();
    assert_eq!(table.rows(), ["v10|3", "v2.5|4", "v3.0|8"]);
}
