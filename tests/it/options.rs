//! Options as properties, and their refusals.

use std::time::Duration;

use differential_deltalake::Compression;

use crate::support::*;

fn with(properties: &[(&str, &str)]) -> Result<SinkOptions, Error> {
    SinkOptions::from_properties([("table_path", "t")].iter().chain(properties).copied())
}

#[test]
fn every_typed_option_has_a_property() {
    let typed = SinkOptions::new("t")
        .table_name("name")
        .table_property("delta.logRetentionDuration", "interval 3 days")
        .storage_option("aws_region", "eu")
        .write_mode(WriteMode::Upsert)
        .merge_keys(["a", "b c"])
        .sequence_column("s")
        .tombstone_retention(Duration::from_secs(86_400))
        .trigger(Trigger::Every(Duration::from_millis(1500)))
        .app_id("app")
        .on_restart(Restart::Replay)
        .allow_empty(false)
        .compression(Compression::Zstd)
        .memory_limit(2 << 30)
        .target_file_size(5_000_000)
        .partition_by(["x,y"])
        .deletion_vectors(true)
        .checkpoint_interval(9)
        .truncate_timestamps(true)
        .column_names(["c"])
        .bucket_by(["a"], 4)
        .zorder_by(["z", "y"])
        .change_data_feed(true)
        .optimize_write(false)
        .auto_vacuum(false)
        .schema_evolution(true)
        .merge_schema(true);
    let properties: SinkOptions = serde_json::from_value(serde_json::json!({
        "table_path": "t", "table_name": "name", "delta.logRetentionDuration": "interval 3 days",
        "storage.aws_region": "eu", "write_mode": "UPSERT", "merge_keys": "a, b c", "sequence_column": "s",
        "tombstone_retention": "1d", "trigger": "1s 500ms", "app_id": "app", "on_restart": "replay", "allow_empty": false,
        "compression": "zstd", "memory_limit": "2GiB", "target_file_size": "5 MB", "partition_columns": ["x,y"],
        "deletion_vectors": "on", "checkpoint_interval": 9, "truncate_timestamps": "true", "column_names": "c",
        "bucket_columns": "a", "bucket_count": 4, "zorder_columns": "z,y", "change_data_feed": true,
        "optimize_write": false, "auto_compact": true, "auto_vacuum": false, "schema_evolution": true,
        "merge_schema": true, "overwrite_schema": false, "replace_partitions": false,
    }))
    .unwrap();
    assert_eq!(format!("{properties:?}"), format!("{typed:?}"));
}

#[test]
fn a_bad_option_is_named_with_its_remedy() {
    let cases: &[(&[(&str, &str)], &str)] = &[
        (&[("merge_key", "a")], "did you mean `merge_keys`?"),
        (&[("mode", "a")], "did you mean `write_mode`?"),
        (&[("primary_key", "a")], "did you mean `merge_keys`?"),
        (&[("colour", "a")], "\"colour\"; correct it"),
        (&[("partition_by", "a")], "did you mean `partition_columns`?"),
        (&[("write_mode", "merge")], "mirror, upsert, append, overwrite, changelog"),
        (&[("write_mode", "upsert")], "needs `merge_keys`"),
        (&[("trigger", "soon")], "a duration such as"),
        (&[("merge_keys", "[a")], "write [\"a\", \"b\"]"),
        (&[("merge_keys", "a,A")], "twice"),
        (&[("sequence_column", "s")], "use `write_mode = upsert`"),
        (&[("write_mode", "append"), ("on_restart", "reconcile")], "use resume or replay"),
        (&[("memory_limit", "99999999999999GB")], "a size such as"),
        (&[("write_mode", "append"), ("allow_empty", "true")], "cannot reconcile"),
        (&[("checkpoint_interval", "0")], "at least 1"),
        (&[("delta.logRetentionDuration", "long")], "interval 7 days"),
        (&[("schema", "id long,")], "write columns such as `price decimal(9,2), sku string`"),
        (&[("bucket_columns", "a")], "need each other"),
        (&[("bucket_columns", "a"), ("bucket_count", "0")], "use 1 to 65536"),
        (&[("cluster_columns", "a"), ("partition_columns", "b")], "exclude each other"),
        (&[("cluster_columns", "a,b,c,d,e")], "at most 4"),
        (&[("zorder_columns", "a"), ("auto_compact", "off")], "Z-order the table with `optimize`"),
        (&[("overwrite_schema", "true")], "use `write_mode = overwrite`"),
        (&[("replace_partitions", "true")], "use `write_mode = append`"),
        (&[("delta.enableChangeDataFeed", "true")], "follows from `change_data_feed`"),
        (&[("table_path", " ")], "`table_path` is missing"),
    ];
    for (properties, words) in cases {
        assert_refused(with(properties), ErrorKind::Options, &[words]);
    }
}

#[test]
fn an_option_that_does_not_work_is_refused() {
    assert_refused(with(&[("delta.columnMapping.mode", "name")]), ErrorKind::Options, &["not supported"]);
    let table = Table::new();
    let local = table.pairs(WriteMode::Append).storage_option("aws_region", "eu");
    assert_refused(run(&local, 2, [put(1, "a", 0)]), ErrorKind::Options, &["`storage.aws_region`"]);
    let unknown = pairs(SinkOptions::new("ftp://127.0.0.1/t"), WriteMode::Append);
    assert_refused(run(&unknown, 2, [put(1, "a", 0)]), ErrorKind::Options, &["`ftp://`", "s3://"]);
}

#[test]
fn an_option_that_names_a_wrong_column_is_refused_before_the_table_is_made() {
    let table = Table::new();
    let upsert = || table.pairs(WriteMode::Upsert);
    for (options, words) in [
        (upsert().merge_keys(["kk"]), "did you mean `k`?"),
        (upsert().sequence_column("v"), "is string"),
        (upsert().sequence_column("k"), "both a merge key and"),
        (upsert().partition_by(["k", "v"]), "every column"),
        (upsert().bucket_by(["kk"], 2), "did you mean `k`?"),
        (upsert().partition_by(["v"]).zorder_by(["v"]), "the partition column `v`"),
        (table.pairs(WriteMode::Append).replace_partitions(true), "needs a partitioned table"),
    ] {
        assert_refused(run(&options, 3, [put(1, "a", 0)]), ErrorKind::Options, &[words]);
    }
    let clash = table.pairs(WriteMode::Changelog).column_names(["_diff", "v"]);
    assert_refused(run(&clash, 3, [put(1, "a", 0)]), ErrorKind::Schema, &["`_diff`", "rename"]);
    assert!(!table.path.exists());
}

#[test]
fn options_print_no_secret() {
    let options = SinkOptions::new("abfss://box:hunter2@127.0.0.1/t?sig=hunter2").storage_option("token", "hunter2");
    assert!(!format!("{options:?}").contains("hunter2"));
    let error = run(&options, 1, [put(1, "a", 0)]).unwrap_err();
    assert!(error.kind() == ErrorKind::Options && !error.to_string().contains("hunter2"), "{error}");
}

#[test]
fn a_source_takes_its_options_in_the_same_ways() {
    let typed = SourceOptions::new("s3://lake/t").columns(["a", "b"]).at_version(3).storage_option("aws_region", "x");
    let map = serde_json::json!({"table_path": "s3://lake/t", "columns": ["a", "b"], "at_version": 3, "storage.aws_region": "x"});
    assert_eq!(format!("{:?}", serde_json::from_value::<SourceOptions>(map).unwrap()), format!("{typed:?}"));
    assert_refused(SourceOptions::from_properties([("follow", "true")]), ErrorKind::Options, &["table_path"]);
}
