//! New tables, and tables that others made.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_new_table_has_the_lowest_protocol_that_serves_its_mode() {
    let protocol = |mode| {
        let table = Table::new();
        run(&table.pairs(mode), 1, [put(1, "a", 0)]).unwrap();
        (table.actions(0, "protocol").remove(0), table.columns().len())
    };
    let lowest = json!({"minReaderVersion": 1, "minWriterVersion": 2});
    assert_eq!((protocol(WriteMode::Append), protocol(WriteMode::Changelog)), ((lowest.clone(), 2), (lowest, 4)));
    let (mirror, columns) = protocol(WriteMode::Mirror);
    assert_eq!((&mirror["readerFeatures"], columns), (&json!(["deletionVectors"]), 2));
}

#[test]
fn a_name_and_properties_go_to_a_new_table_and_are_never_ignored() {
    let table = Table::new();
    let options =
        table.pairs(WriteMode::Append).table_name("pairs").table_property("delta.dataSkippingNumIndexedCols", "1");
    run(&options, 1, [put(1, "a", 0)]).unwrap();
    run(&options, 1, [put(2, "a", 1)]).unwrap();
    assert_eq!(table.actions(0, "metaData")[0]["name"], "pairs");
    assert_says(table.actions(1, "add")[0]["stats"].as_str().unwrap(), &[r#""minValues":{"k":1}"#]);
    for (other, word) in [
        (options.clone().table_name("other"), "`table_name`"),
        (options.clone().table_property("delta.appendOnly", "true"), "`delta.appendOnly`"),
        (options.partition_by(["v"]), "`partition_columns`"),
    ] {
        assert_refused(run(&other, 1, [put(3, "a", 2)]), ErrorKind::Options, &[word, "leave it out"]);
    }
}

#[test]
fn a_table_is_not_created_among_other_files() {
    let table = Table::new();
    table.file("table/notes/today.txt", "mine");
    assert_refused(
        run(&table.pairs(WriteMode::Append), 2, [put(1, "a", 0)]),
        ErrorKind::Table,
        &["notes/today.txt", "empty folder"],
    );
    assert_eq!(files_in(&table.path).len(), 1);
    let file = pairs(SinkOptions::new(table.path.join("notes/today.txt")), WriteMode::Append);
    assert_refused(run(&file, 2, [put(1, "a", 0)]), ErrorKind::Options, &["is a file"]);
}

#[test]
fn a_folder_with_an_awkward_name_works_as_a_path_and_as_a_url() {
    let mut table = Table::new();
    table.path = table.path.join("a b/50%20#é?");
    run(&table.pairs(WriteMode::Upsert).checkpoint_interval(1), 2, [put(1, "a", 0), put(2, "a", 0)]).unwrap();
    let url = url::Url::from_directory_path(&table.path).unwrap();
    run(&pairs(SinkOptions::new(url.as_str()), WriteMode::Upsert), 2, [put(1, "b", 1)]).unwrap();
    // The kernel itself cannot read a table under this name.
    let plain = table.scratch.path().join("plain");
    std::fs::rename(&table.path, &plain).unwrap();
    assert_eq!(rows_in(&plain, None), ["1|b", "2|a"]);
}

#[test]
fn other_columns_are_refused_with_the_difference() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Append);
    run(&options, 1, [put(1, "a", 0)]).unwrap();
    let other = run(&options.clone().column_names(["k", "w"]), 2, [Update((1i32, 1i32), 1, 1)]);
    assert_refused(
        other,
        ErrorKind::Schema,
        &["`k` is integer in the input and long in the table", "no column `w`", "no column `v`"],
    );
    run(&options.column_names(["V", "K"]), 2, [Update(("b".to_string(), 2i64), 1, 1)]).unwrap();
    assert_eq!(table.rows(), ["1|a", "2|b"]);
}

#[test]
fn another_writers_table_gets_deletion_vectors_only_when_asked() {
    let table = Table::new();
    table.python("write_deltalake(table, pa.table({'k': [1, 2, 3, 3], 'v': ['x:y z+é'] * 4}), partition_by='v')");
    let options = table.pairs(WriteMode::Upsert);
    let steps = [put(1, "b", 0), put(3, "b", 0)];
    run(&options, 2, steps).unwrap();
    assert!((1..=table.version()).all(|version| table.actions(version, "protocol").is_empty()));
    assert!(table.live_files().iter().all(|add| add.get("deletionVector").is_none()));
    run(&options.deletion_vectors(true), 2, [put(1, "b", 1)]).unwrap();
    assert!(table.live_files().iter().any(|add| add.get("deletionVector").is_some()));
    table.python("assert_reads(table, pa.table({'k': [1, 2, 3], 'v': ['b', 'x:y z+é', 'b']}))");
}

#[test]
fn an_active_feature_is_refused_by_name_and_a_listed_one_is_not() {
    let attempt = |features: Value, configuration: Value, metadata: Value, mode| {
        let table = Table::new();
        let field =
            |name, type_, metadata| json!({"name": name, "type": type_, "nullable": true, "metadata": metadata});
        let schema =
            json!({"type": "struct", "fields": [field("k", "long", metadata), field("v", "string", json!({}))]});
        let protocol = json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": features}});
        let metadata = json!({"metaData": {"id": "1", "format": {"provider": "parquet", "options": {}},
            "schemaString": schema.to_string(), "partitionColumns": [], "configuration": configuration}});
        table.file("table/_delta_log/00000000000000000000.json", format!("{protocol}\n{metadata}\n"));
        let result = run(&table.pairs(mode).deletion_vectors(true), 1, [put(1, "a", 0)]);
        assert_eq!(table.version(), if result.is_ok() { 2 } else { 0 });
        result
    };
    let (none, append) = (json!({}), WriteMode::Append);
    let listed = json!(["appendOnly", "invariants", "checkConstraints", "generatedColumns", "changeDataFeed"]);
    attempt(listed.clone(), none.clone(), none.clone(), WriteMode::Upsert).unwrap();
    for (result, name) in [
        (attempt(listed.clone(), json!({"delta.constraints.c": "hash(k) > 0"}), none.clone(), append), "hash(long)"),
        (attempt(listed.clone(), none.clone(), json!({"delta.invariants": "{}"}), append), "the invariant of `k`"),
        (attempt(listed.clone(), none.clone(), json!({"delta.generationExpression": "rand()"}), append), "rand()"),
        (attempt(listed.clone(), json!({"delta.appendOnly": "true"}), none.clone(), WriteMode::Upsert), "appendOnly"),
        (
            attempt(json!(["identityColumns"]), none.clone(), json!({"delta.identity.start": 1}), append),
            "identity column `k`",
        ),
        (
            attempt(json!(["icebergCompatV2"]), json!({"delta.enableIcebergCompatV2": "true"}), none.clone(), append),
            "icebergCompatV2",
        ),
        (attempt(json!(["fromTheFuture"]), none.clone(), none, append), "fromTheFuture"),
    ] {
        assert_refused(result, ErrorKind::Table, &[name]);
    }
}

/// Version 0 of a table of pairs that lists features for both readers and writers.
fn create(features: Value, writer_features: Value, configuration: Value, value_type: &str, first_line: Value) -> Table {
    let table = Table::new();
    let field = |name, type_| json!({"name": name, "type": type_, "nullable": true, "metadata": {}});
    let schema = json!({"type": "struct", "fields": [field("k", "long"), field("v", value_type)]});
    let protocol = json!({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features,
        "writerFeatures": writer_features}});
    let metadata = json!({"metaData": {"id": "1", "format": {"provider": "parquet", "options": {}},
        "schemaString": schema.to_string(), "partitionColumns": [], "configuration": configuration}});
    table.file("table/_delta_log/00000000000000000000.json", format!("{first_line}\n{protocol}\n{metadata}\n"));
    table
}

#[test]
fn a_catalog_managed_table_is_refused_by_every_command_without_its_catalog() {
    let (info, timestamps) =
        (json!({"commitInfo": {"inCommitTimestamp": 1}}), json!({"delta.enableInCommitTimestamps": "true"}));
    let table =
        create(json!(["catalogManaged"]), json!(["catalogManaged", "inCommitTimestamp"]), timestamps, "string", info);
    assert_refused(run(&table.pairs(WriteMode::Append), 1, [put(1, "a", 0)]), ErrorKind::Table, &["set `catalog`"]);
    for (command, flags) in [("optimize", ""), ("vacuum", ""), ("restore", "--version 0")] {
        table.ddlake(command, flags).refused(&["set `catalog`"]);
    }
    assert_eq!(files_in(&table.path).len(), 1);
}

#[test]
fn in_commit_timestamps_rise_through_every_kind_of_commit_whatever_the_clock_says() {
    let ahead: i64 = 9_000_000_000_000;
    let (on, info) =
        (json!({"delta.enableInCommitTimestamps": "true"}), json!({"commitInfo": {"inCommitTimestamp": ahead}}));
    let table = std::sync::Arc::new(create(json!([]), json!(["inCommitTimestamp"]), on, "string", info));
    let options = table.pairs(WriteMode::Upsert).checkpoint_interval(3);
    run(&options, 2, epochs_of(0..12, "a", |epoch| [epoch])).unwrap();
    let path = table.path.clone();
    around(
        &options,
        vec![pair(20, "a")],
        move || assert_eq!(Optimize::new(&path).run().unwrap().commit_count, 1),
        vec![(pair(1, "b"), 1)],
    )
    .unwrap();
    Restore::new(&table.path, 3).run().unwrap();
    assert!(table.versions_of("OPTIMIZE").len() > 1);
    for version in 0..=table.version() {
        let first = std::fs::read_to_string(table.log_file(version)).unwrap();
        let first: Value = serde_json::from_str(first.lines().next().unwrap()).unwrap();
        assert_eq!(first["commitInfo"]["inCommitTimestamp"], ahead + version as i64);
    }
    assert_eq!(table.rows(), ["0|a", "1|a"]);
}

#[test]
fn an_append_only_table_is_compacted_and_never_loses_a_row() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Append).table_property("delta.appendOnly", "true").partition_by(["v"]);
    run(&options, 1, epochs_of(0..10, "a", |epoch| [epoch])).unwrap();
    assert!(table.live_files().len() < 10);
    let replacing = table.pairs(WriteMode::Append).replace_partitions(true);
    assert_refused(run(&replacing, 1, [put(1, "a", 10)]), ErrorKind::Table, &["appendOnly", "replace_partitions"]);
    assert_refused(Restore::new(&table.path, 1).run(), ErrorKind::Table, &["appendOnly"]);
    assert_eq!(table.rows().len(), 10);
}
