//! What a table's log declares of its columns and files is honoured, or refused.

use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use serde_json::{Value, json};

use crate::support::*;

fn column(name: &str, kind: &str, metadata: Value) -> Value {
    json!({"name": name, "type": kind, "nullable": true, "metadata": metadata})
}

/// An empty table of another program, with a column `id` and one more.
fn declared(other: Value, features: &[&str], partitions: &[&str]) -> Table {
    let table = Table::new();
    let schema = json!({"type": "struct", "fields": [column("id", "long", json!({})), other]}).to_string();
    let protocol = json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": features}});
    let metadata = json!({"metaData": {"id": "1", "format": {"provider": "parquet", "options": {}},
        "schemaString": schema, "partitionColumns": partitions, "configuration": {}, "createdTime": 1}});
    table.file(&format!("table/_delta_log/{:020}.json", 0), format!("{protocol}\n{metadata}\n"));
    table
}

/// Commits a file of one `id` at `path`, which the log calls `uri`.
fn add(table: &Table, path: &std::path::Path, uri: &str, id: i64, partition: Value) {
    write_parquet(path, &RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from(vec![id])) as _)]).unwrap());
    let size = path.metadata().unwrap().len();
    table.commit(&[json!({"add": {"path": uri, "partitionValues": partition, "size": size, "modificationTime": 1,
        "dataChange": true}})]);
}

fn csv(table: &Table) -> String {
    let text = table.ddlake("read", "--format csv").ok().stdout;
    let mut rows: Vec<_> = text.lines().skip(1).collect();
    rows.sort();
    rows.join(" ")
}

#[test]
fn a_varchar_takes_no_longer_text_and_a_char_is_padded() {
    for (kind, expected) in [("varchar(3)", ["1|é", "2|ééé"]), ("char(3)", ["1|é  ", "2|ééé"])] {
        let table = declared(column("v", "string", json!({"__CHAR_VARCHAR_TYPE_STRING": kind})), &[], &[]);
        table.load(&[&table.file("long.csv", "id,v\n3,abcd\n")], "").refused(&["`v`", "3 characters"]);
        table.load(&[&table.file("short.csv", "id,v\n1,é\n2,ééé\n")], "").ok();
        assert_eq!(table.rows(), expected);
    }
}

#[test]
fn a_column_with_a_default_that_is_not_supported_is_never_filled_with_null() {
    let table = declared(column("v", "string", json!({"CURRENT_DEFAULT": "uuid()"})), &["allowColumnDefaults"], &[]);
    for (name, text) in [("a.csv", "id\n1\n"), ("a.jsonl", "{\"id\":1,\"v\":\"a\"}\n{\"id\":2}\n")] {
        table.load(&[&table.file(name, text)], "--set schema_evolution=true").refused(&["default of `v`", "uuid"]);
    }
    table.load(&[&table.file("b.jsonl", "{\"id\":1,\"v\":null}\n")], "").ok();
    assert_eq!(csv(&table), "1,");
}

#[test]
fn a_void_column_reads_as_null() {
    let table = declared(column("v", "void", json!({})), &[], &[]);
    add(&table, &table.path.join("a.parquet"), "a.parquet", 1, json!({}));
    assert_eq!(table.ddlake("read", "--format jsonl").ok().stdout, "{\"id\":1,\"v\":null}\n");
    assert_eq!(csv(&table), "1,");
}

#[test]
fn a_rewrite_keeps_a_partition_value_that_has_no_zone() {
    let table = declared(column("at", "timestamp", json!({})), &[], &["at"]);
    for (id, at) in [(1, "2024-03-01 00:00:00"), (2, "2024-03-01 00:00:00"), (3, "2024-03-01T00:00:00.000000Z")] {
        add(&table, &table.path.join(format!("{id}.parquet")), &format!("{id}.parquet"), id, json!({"at": at}));
    }
    assert_eq!(Optimize::new(&table.path).run().unwrap().files_removed, 2);
    assert_eq!(table.actions(4, "add")[0]["partitionValues"]["at"], "2024-03-01 00:00:00");
}

#[test]
fn a_widened_partition_value_is_read_in_its_old_spelling() {
    for (kind, value, expected) in [("decimal(9,3)", "1.5", "1,1.500"), ("double", "7", "1,7.0")] {
        let table = declared(column("p", kind, json!({})), &[], &["p"]);
        add(&table, &table.path.join("a.parquet"), "a.parquet", 1, json!({"p": value}));
        assert_eq!(csv(&table), expected);
    }
}

#[test]
fn files_outside_the_table_are_read_and_never_deleted() {
    let table = declared(column("v", "string", json!({})), &[], &[]);
    let elsewhere = table.scratch.path().join("elsewhere");
    std::fs::create_dir(&elsewhere).unwrap();
    std::os::unix::fs::symlink(&elsewhere, table.path.join("link")).unwrap();
    let [first, second] = ["a b.parquet", "c.parquet"].map(|name| elsewhere.join(name));
    add(&table, &first, &format!("file:{}/a%20b.parquet", elsewhere.display()), 1, json!({}));
    add(&table, &second, "link/c.parquet", 2, json!({}));
    assert_eq!(csv(&table), "1, 2,");
    table.load(&[&table.file("new.csv", "id,v\n1,a\n2,b\n")], "--set merge_keys=id").ok();
    table.commit(&[json!({"remove": {"path": "../elsewhere/c.parquet", "deletionTimestamp": 1, "dataChange": true}})]);
    table.ddlake("vacuum", "--retain 0s --force").ok();
    assert_eq!((csv(&table), first.exists(), second.exists()), ("1,a 2,b".into(), true, true));
}

#[test]
fn a_required_column_brings_the_feature_that_spark_asks_for() {
    let table = Table::new();
    run(&table.pairs(WriteMode::Upsert), 1, [put(1, "a", 0)]).unwrap();
    assert_eq!(table.columns(), ["k: long", "v: string"]);
    assert_says(&table.actions(0, "protocol")[0]["writerFeatures"].to_string(), &["invariants"]);
}

#[test]
fn a_name_that_spark_cannot_alter_loads_with_a_note() {
    let table = Table::new();
    assert_says(&table.load(&[&table.file("a.csv", "Order ID\n1\n")], "").ok().stderr, &["Order ID", "Spark"]);
    assert_eq!(table.columns(), ["Order ID: long?"]);
}

#[test]
fn a_column_that_becomes_shorter_stops_a_live_sink() {
    let table = Arc::new(Table::new());
    let other = table.clone();
    let shorten = move || other.alter(|metadata| declare(metadata, "varchar(1)"));
    let ran = around(&table.pairs(WriteMode::Append), vec![pair(1, "a")], shorten, vec![(pair(2, "long"), 1)]);
    assert_refused(ran, ErrorKind::Conflict, &["length", "start again"]);
    assert_eq!(table.rows(), ["1|a"]);
}

/// Gives the second column a type that Spark knows and Delta does not.
fn declare(metadata: &mut Value, kind: &str) {
    let mut schema: Value = serde_json::from_str(metadata["schemaString"].as_str().unwrap()).unwrap();
    schema["fields"][1]["metadata"] = json!({"__CHAR_VARCHAR_TYPE_STRING": kind});
    metadata["schemaString"] = schema.to_string().into();
}

#[test]
fn a_char_that_was_stored_without_padding_is_still_the_same_key() {
    for keys in [&["v"][..], &[]] {
        let table = Table::new();
        let options = table.pairs(WriteMode::Mirror).merge_keys(keys.to_vec()).on_restart(Restart::Resume);
        run(&options, 1, [put(1, "a", 0), put(2, "b", 0)]).unwrap();
        table.alter(|metadata| declare(metadata, "char(3)"));
        run(&options, 2, [retract(1, "a", 1), put(3, "a", 1)]).unwrap();
        assert_eq!(table.rows(), ["2|b", "3|a  "]);
    }
}

#[test]
fn a_char_is_read_without_padding_however_it_was_stored() {
    let table = Table::new();
    run(&table.pairs(WriteMode::Append), 1, [put(1, "a", 0)]).unwrap();
    table.alter(|metadata| declare(metadata, "char(3)"));
    run(&table.pairs(WriteMode::Append), 1, [put(2, "a", 1), put(3, "b", 1)]).unwrap();
    assert_eq!(accumulated(&read(&table.source().filter("v = 'a'"), 1).unwrap().0, u64::MAX), ["1|a", "2|a"]);
}
