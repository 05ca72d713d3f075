//! `ddlake read` and `ddlake changes`, and `ddlake load` from a Delta table.

use crate::support::*;

fn two_versions() -> Table {
    let table = Table::new();
    run(&table.pairs(WriteMode::Upsert), 1, [put(1, "a", 5), put(2, "x,\"y\"\n", 5), Commit(5), put(1, "", 7)])
        .unwrap();
    table
}

#[test]
fn read_prints_any_version_in_each_format() {
    let table = two_versions();
    assert_eq!(table.ddlake("read", "--version 1").ok().stdout, "k  v\n1  a\n2  x,\"y\"\\n\n");
    assert_eq!(table.ddlake("read", "--epoch 6 --format csv --limit 1").ok().stdout, "k,v\n1,a\n");
    let filtered = table.ddlake("read", "--where k=2 --format jsonl --columns v").ok();
    assert_eq!(filtered.stdout, "{\"v\":\"x,\\\"y\\\"\\n\"}\n");
    assert_says(&filtered.stderr, &["1 row at version 2", "1 by statistics"]);
    for name in ["out.csv", "out.parquet"] {
        let (file, copy) = (table.file(name, "old"), Table::new());
        table.ddlake("read", &format!("--output {file} --where nope=1")).refused(&["no column"]);
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "old");
        table.ddlake("read", &format!("--output {file}")).ok();
        copy.load(&[&file], "").ok();
        assert_eq!(copy.rows(), table.rows());
    }
    table.ddlake("read", "--version 9").refused(&["its latest is 2"]);
    table.ddlake("read", "--time yesterday").refused(&["such as 2024"]);
}

#[test]
fn json_keeps_what_it_has_no_word_for() {
    let table = Table::new();
    table.python("write_deltalake(table, pa.table({'x': [float('nan')], 'm': pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())), 's': [{'l': [1, None]}]}))");
    assert_eq!(
        table.ddlake("read", "--format jsonl").ok().stdout,
        "{\"x\":\"NaN\",\"m\":{\"1\":2},\"s\":{\"l\":[1,null]}}\n"
    );
}

#[test]
fn maps_with_binary_and_nested_keys_load_back() {
    for format in ["jsonl", "csv"] {
        let table = Table::new();
        table.python(
            "key = pa.struct([('a', pa.int64()), ('b', pa.string())])\n\
             write_deltalake(table, pa.table({\n\
             'm': pa.array([[(b'\\x12\\x34', 1)]], pa.map_(pa.binary(), pa.int64())),\n\
             'n': pa.array([[({'a': 1, 'b': 'x'}, 2)]], pa.map_(key, pa.int64()))}))",
        );
        let row = r#"{"m":{"EjQ=":1},"n":{"{\"a\":1,\"b\":\"x\"}":2}}"#;
        let output = table.file("out", table.ddlake("read", &format!("--format {format}")).ok().stdout);
        table.load(&[&output], "").ok();
        assert_eq!(table.ddlake("read", "--format jsonl").ok().stdout, format!("{row}\n{row}\n"));
    }
}

#[test]
fn a_table_is_aligned_by_the_width_of_its_text() {
    let table = Table::new();
    table.load(&[&table.file("cities.csv", "city,n\n東京,1\nMalmo\u{308},2\n")], "").ok();
    assert_eq!(table.ddlake("read", "").ok().stdout, "city   n\n東京   1\nMalmo\u{308}  2\n");
}

#[test]
fn changes_prints_each_versions_updates() {
    let table = two_versions();
    assert_eq!(
        table.ddlake("changes", "--from 2 --format csv").ok().stdout,
        "_commit_version,_change,k,v\n2,-1,1,a\n2,1,1,\"\"\n"
    );
    assert_eq!(
        table.ddlake("changes", "--from 0 --to 1 --format csv --columns k").ok().stdout,
        "_commit_version,_change,k\n1,1,1\n1,1,2\n"
    );
}

#[test]
fn a_load_from_a_table_keeps_an_exact_copy_and_goes_on_from_its_version() {
    let (from, to) = (Table::new(), Table::new());
    from.python("write_deltalake(table, pa.table({'k': [1, 1, 2], 'p': ['a', 'a', None]}), partition_by='p')");
    to.load(&[from.name()], "--workers 2").ok();
    assert_eq!(to.actions(0, "metaData")[0]["partitionColumns"][0], "p");
    assert_says(&to.load(&[from.name()], "").ok().stderr, &["nothing new"]);
    from.python("write_deltalake(table, pa.table({'k': [3], 'p': ['b'], 'new': [1.5]}), mode='append', schema_mode='merge'); DeltaTable(table).delete('k = 1')");
    assert_says(
        &to.load(&[from.name()], "").ok().stderr,
        &["read 3 updates, up to version 2", "added 1 and removed 2 in 2 commits"],
    );
    assert_eq!(to.rows(), from.rows());
    check_table(&to.path);

    let follower = Running::start(&mut to.load_command(&[from.name()], "--follow --workers 2"));
    from.python("DeltaTable(table).update({'k': 'k + 10'})");
    eventually("it is copied", || to.rows() == from.rows());
    follower.signal("INT");
    assert_says(&follower.wait().ok().stderr, &["up to version 3"]);

    let file = to.file("a.csv", "k\n1\n");
    to.load(&[from.name(), &file], "").refused(&["the only input"]);
    let other = Table::new();
    other.load(&[&file], "").ok();
    to.load(&[other.name()], "").refused(&["other inputs", "reconcile"]);
    to.load(&[from.name()], "--set source.name=again").refused(&["other inputs"]);
    to.load(&[from.name()], "--set source.reload=true").refused(&["`source.reload`"]);
    to.load(&[from.name()], "--set source.filter=k>1").refused(&["another `filter`"]);
    to.load(&[to.name()], "").refused(&["both the input and the table"]);
}
