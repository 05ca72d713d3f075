//! Values on which Delta writers and readers have gone wrong.

use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{DataType, Field, Schema};
use chrono::{DateTime, Utc};
use ordered_float::OrderedFloat;

use crate::support::*;

fn batch(columns: Vec<(&str, ArrayRef)>) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

fn ids(count: i64) -> (&'static str, ArrayRef) {
    ("id", Arc::new(Int64Array::from_iter_values(0..count)))
}

#[test]
fn awkward_partition_values_come_back_from_every_reader() {
    let (table, long) = (Table::new(), "é".repeat(300));
    let values = ["a b", "a%20b", "/x/", "..", "../../out", "é:+", "50%", "a=b", "a#1", "q?\\\n\"'", "null", &long];
    let values: Vec<_> = values.into_iter().map(Some).chain([None]).collect();
    let rows = batch(vec![ids(13), ("p", Arc::new(StringArray::from(values.clone())))]);
    let options = table.options().partition_by(["p"]).on_restart(Restart::Resume);
    run_arrow(&options, 2, &[(&rows, &[2; 13])]).unwrap();
    // The restart must find each row under its value, and each remove must match its add.
    run_arrow(&options, 1, &[(&rows, &[-1; 13])]).unwrap();
    let values = serde_json::to_string(&values).unwrap();
    python(
        "import json; assert_reads(sys.argv[1], pa.table({'id': range(13), 'p': json.loads(sys.argv[2])}))",
        &[table.name(), &values],
    );
    assert!(files_in(table.scratch.path()).iter().all(|file| file.starts_with(&table.path)));
    check_table(&table.path);
}

#[test]
fn partition_values_that_read_as_null_are_refused() {
    for value in ["", "__HIVE_DEFAULT_PARTITION__"] {
        let table = Table::new();
        let result = run(&table.pairs(WriteMode::Append).partition_by(["v"]), 2, [put(1, "a", 0), put(2, value, 0)]);
        assert_refused(result, ErrorKind::Data, &["partition column `v`", &format!("{value:?}"), "use null"]);
        assert_eq!(table.version(), 0);
    }
}

#[test]
fn a_timestamp_partition_just_before_1970_is_the_same_instant_in_any_zone() {
    let table = Table::new();
    let rows = batch(vec![ids(1), ("t", Arc::new(TimestampMicrosecondArray::from(vec![-1]).with_timezone("+09:00")))]);
    run_arrow(&table.options().partition_by(["t"]), 1, &[(&rows, &[1])]).unwrap();
    assert_eq!(table.actions(1, "add")[0]["partitionValues"]["t"], "1969-12-31T23:59:59.999999Z");
    table.python(
        "
import os, time
for zone in ['UTC', 'America/Los_Angeles', 'Asia/Tokyo']:
    os.environ['TZ'] = zone
    time.tzset()
    assert_reads(table, pa.table({'id': [0], 't': pa.array([-1], pa.timestamp('us', 'UTC'))}))",
    );
}

/// Python that checks each reader's filters against its own scan of everything.
fn filters_agree(version: u64, filters: &str) -> String {
    format!(
        "
for where in {filters}:
    for name, read in READERS.items():
        rows = read(table, {version})
        expected = duck().sql(f'CREATE TABLE own AS FROM rows; FROM own WHERE {{where}}').to_arrow_table()
        assert_same(read(table, {version}, where), expected, f'{{name}} where {{where}}')"
    )
}

#[test]
fn a_nan_hides_from_no_filter_and_can_be_retracted() {
    let table = Table::new();
    let steps = [Update(OrderedFloat(2.0), 0, 1), Update(OrderedFloat(f64::NAN), 0, 1), Commit(0)];
    let options = table.options().column_names(["x"]).on_restart(Restart::Resume);
    run(&options, 1, steps).unwrap();
    run(&options, 1, [Update(OrderedFloat(-f64::NAN), 1, -1)]).unwrap();
    assert_eq!((table.rows_at(1), table.rows()), (vec!["2.0".into(), "NaN".into()], vec!["2.0".into()]));
    table.python(&filters_agree(1, "['x > 5', 'x < 5', 'x = 2', 'x != 2', 'x IS NULL']"));
}

#[test]
fn infinities_leave_valid_statistics_and_hide_from_no_filter() {
    let table = Table::new();
    let rows = [1.0, f64::INFINITY, f64::NEG_INFINITY].map(|x| Update(OrderedFloat(x), 0, 1));
    run(&table.options().column_names(["x"]), 1, rows).unwrap();
    let stats: serde_json::Value = serde_json::from_str(table.actions(1, "add")[0]["stats"].as_str().unwrap()).unwrap();
    assert_eq!((&stats["numRecords"], &stats["maxValues"]["x"]), (&3.into(), &serde_json::Value::Null));
    table.python(&filters_agree(1, "['x > 5', 'x < -5', 'x = 1']"));
}

#[test]
fn arrow_rows_keep_the_sign_of_a_zero() {
    let batch = |x: [f64; 2]| {
        let (k, x) = (arrow::array::Int64Array::from(vec![1, 1]), arrow::array::Float64Array::from(x.to_vec()));
        arrow::array::RecordBatch::try_from_iter([
            ("k", std::sync::Arc::new(k) as _),
            ("x", std::sync::Arc::new(x) as _),
        ])
        .unwrap()
    };
    let (both, table) = (batch([-0.0, 0.0]), Table::new());
    run_arrow(&table.options(), 2, &[(&both, &[1, 1]), (&both, &[-1, 0])]).unwrap();
    assert_eq!((table.rows_at(1), table.rows()), (vec!["1|-0.0".into(), "1|0.0".into()], vec!["1|0.0".into()]));
    for vectors in [true, false] {
        let table = Table::new();
        let keyed = table.options().write_mode(WriteMode::Mirror).merge_keys(["k"]).deletion_vectors(vectors);
        run_arrow(&keyed, 2, &[(&both, &[1, 0]), (&both, &[-1, 1])]).unwrap();
        assert_eq!(table.rows(), ["1|0.0"]);
        assert_eq!(accumulated(&read(&table.source().changes_from(0), 1).unwrap().0, u64::MAX), ["1|0.0"]);
    }
}

#[test]
fn the_two_zeros_of_serde_rows_are_one_value() {
    let table = Table::new();
    run(&table.options(), 1, [Update(OrderedFloat(0.0), 0, 1), Commit(0), Update(OrderedFloat(-0.0), 1, -1)]).unwrap();
    assert_eq!((table.rows_at(1).len(), table.rows().len()), (1, 0));
    let table = Table::new();
    insert_all(&table.pairs(WriteMode::Append).partition_by(["k"]), [(OrderedFloat(-0.0), 1)]).unwrap();
    assert_eq!(table.actions(1, "add")[0]["partitionValues"]["k"], "0.0");
}

#[test]
fn a_key_of_microseconds_survives_a_restart_and_an_equality_filter() {
    let table = Table::new();
    let key: DateTime<Utc> = "2024-01-02T03:04:05.001999Z".parse().unwrap();
    let options = table.pairs(WriteMode::Upsert);
    run(&options, 2, [Update((key, 1), 0, 1)]).unwrap();
    run(&options, 3, [Update((key, 2), 1, 1)]).unwrap();
    assert_eq!(table.rows(), ["2024-01-02T03:04:05.001999Z|2"]);
    table.python(
        "
key = datetime.datetime(2024, 1, 2, 3, 4, 5, 1999, datetime.timezone.utc)
assert polars.scan_delta(table).filter(polars.col('k') == key).collect().height == 1
for read in [with_duckdb, with_deltalake]:
    assert read(table, None, \"k = '2024-01-02T03:04:05.001999Z'\").num_rows == 1",
    );
}

#[test]
fn the_largest_decimals_keep_their_bounds_through_checkpoints() {
    let (table, nines) = (Table::new(), 10i128.pow(38) - 1);
    let decimals = |values: Vec<i128>, precision| Decimal128Array::from(values).with_precision_and_scale(precision, 0);
    let small = Arc::new(decimals(vec![99, -99, 0], 2).unwrap());
    let rows = batch(vec![("small", small), ("large", Arc::new(decimals(vec![nines, -nines, 0], 38).unwrap()))]);
    let options = table.options().checkpoint_interval(1).on_restart(Restart::Resume);
    run_arrow(&options, 1, &[(&rows, &[1, 1, 1])]).unwrap();
    run_arrow(&options, 2, &[(&rows, &[0, 0, -1])]).unwrap();
    assert_eq!(table.rows(), [format!("-99|-{nines}"), format!("99|{nines}")]);
    assert!(table.path.join("_delta_log/00000000000000000003.checkpoint.parquet").exists());
    table.python(&filters_agree(3, "['small = 99', 'small < -98', 'large > 1', 'large < -1']"));
    check_table(&table.path);
}

#[test]
fn unsigned_integers_widen_or_are_refused() {
    let table = Table::new();
    assert_refused(
        insert_all(&table.options(), [(200u8, u64::MAX)]),
        ErrorKind::Data,
        &["`_2`", "18446744073709551615", "`schema`"],
    );
    assert_eq!((table.columns(), table.version()), (vec!["_1: short".into(), "_2: long".into()], 0));
    let table = Table::new();
    let wide = Schema::new(vec![Field::new("_2", DataType::Decimal128(20, 0), false)]);
    insert_all(&table.options().schema(wide), [(200u8, u64::MAX)]).unwrap();
    assert_eq!(table.rows(), ["200|18446744073709551615"]);
}

#[test]
fn nanoseconds_are_refused_unless_truncation_is_asked_for() {
    let keys = TimestampNanosecondArray::from(vec![1001, 1002]).with_timezone("UTC");
    let rows = batch(vec![("k", Arc::new(keys)), ("v", Arc::new(Int64Array::from(vec![1, 2])))]);
    let table = Table::new();
    let options = table.options().write_mode(WriteMode::Upsert).merge_keys(["k"]);
    let epochs = [(&rows.slice(0, 1), &[1][..]), (&rows.slice(1, 1), &[1])];
    assert_refused(run_arrow(&options, 2, &epochs), ErrorKind::Data, &["`k`", ".000001001", "`truncate_timestamps`"]);
    run_arrow(&options.truncate_timestamps(true), 2, &epochs).unwrap();
    assert_eq!(table.rows(), ["1970-01-01T00:00:00.000001Z|2"]);

    let (table, steps) = (Table::new(), [Update((DateTime::from_timestamp_nanos(-1), 1), 0, 1)]);
    assert_refused(run(&table.options(), 1, steps.clone()), ErrorKind::Data, &["`truncate_timestamps`"]);
    run(&table.options().truncate_timestamps(true), 1, steps).unwrap();
    assert_eq!(table.rows(), ["1969-12-31T23:59:59.999999Z|1"]);
}

#[test]
fn required_columns_with_odd_names_take_upserts_and_refuse_nulls() {
    let table = Table::new();
    let rows = |keys: Vec<i64>, values: Vec<Option<i64>>| {
        let values: ArrayRef = Arc::new(Int64Array::from(values));
        let columns = [("userId", Arc::new(Int64Array::from(keys)) as _), ("a b", values.clone()), ("a.b", values)];
        RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true))).unwrap()
    };
    let required = ["userId", "a b", "a.b"].map(|name| Field::new(name, DataType::Int64, false));
    let options =
        table.options().write_mode(WriteMode::Upsert).merge_keys(["userId"]).schema(Schema::new(required.to_vec()));
    run_arrow(&options, 1, &[(&rows(vec![1, 2, 3], vec![Some(10), Some(20), Some(30)]), &[1, 1, 1])]).unwrap();
    // A retraction needs only its key.
    run_arrow(&options, 1, &[(&rows(vec![1, 2], vec![Some(11), None]), &[1, -1])]).unwrap();
    let null = run_arrow(&options, 2, &[(&rows(vec![4], vec![None]), &[1])]);
    assert_refused(null, ErrorKind::Data, &["`a b` is NOT NULL"]);
    assert_eq!(table.rows(), ["1|11|11", "3|30|30"]);
    assert_says(
        table.actions(1, "add")[0]["stats"].as_str().unwrap(),
        &[r#""maxValues":{"userId":3,"a b":30,"a.b":30}"#],
    );
    table.python(&filters_agree(3, r#"['"a b" > 20', '"userId" = 3']"#));
    // DuckDB takes the dot for a path when it pushes a filter down, whoever wrote the table.
    table.python(
        r#"assert [read(table, 3, '"a.b" = 11').num_rows for read in (with_polars, with_deltalake)] == [1, 1]"#,
    );
}

#[test]
fn two_inserts_of_a_key_are_an_error_and_a_before_image_is_ignored() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert);
    assert_refused(
        run(&options, 2, [put(1, "a", 0), put(1, "b", 0)]),
        ErrorKind::Data,
        &["key (k = 1)", "`sequence_column`"],
    );
    let steps = [retract(1, "a", 0), put(1, "b", 0), put(2, "b", 0), retract(2, "a", 0)];
    run(&options, 1, steps).unwrap();
    assert_eq!(table.rows(), ["1|b", "2|b"]);
}

#[test]
fn a_delete_with_a_higher_sequence_wins_and_is_not_undone() {
    let update = |value: &str, sequence: i64, epoch, diff| Update((1, value.to_string(), sequence), epoch, diff);
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert).column_names(["k", "v", "s"]).sequence_column("s");
    run(&options, 2, [update("b", 5, 0, 1), update("", 7, 0, -1), Commit(0), update("c", 6, 1, 1)]).unwrap();
    assert_eq!(table.rows(), [""; 0]);
    run(&options, 3, [update("c", 6, 2, 1)]).unwrap();
    assert_eq!(table.rows(), [""; 0]);
    run(&options, 1, [update("d", 7, 3, 1)]).unwrap();
    assert_eq!(table.rows(), ["1|d|7"]);
}

#[test]
fn a_tombstone_ends_with_its_retention() {
    let update = |sequence: i64, epoch, diff| Update((1, "v".to_string(), sequence), epoch, diff);
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert).column_names(["k", "v", "s"]).sequence_column("s");
    let options = options.tombstone_retention(std::time::Duration::from_millis(1));
    run(&options, 1, [update(7, 0, -1)]).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(5));
    run(&options, 1, [update(6, 1, 1)]).unwrap();
    assert_eq!(table.rows(), ["1|v|6"]);
}

#[test]
fn an_update_moves_a_row_to_another_partition() {
    let table = Table::new();
    run(
        &table.pairs(WriteMode::Upsert).partition_by(["v"]),
        2,
        [put(1, "a", 0), put(2, "a", 0), Commit(0), put(1, "b", 1)],
    )
    .unwrap();
    assert_eq!(table.rows(), ["1|b", "2|a"]);
    assert!(table.actions(2, "add").iter().any(|add| add["path"].as_str().unwrap().starts_with("v=b/")));
}

#[test]
fn long_texts_and_far_dates_hide_from_no_filter() {
    let table = Table::new();
    let texts = ["a".repeat(100) + "z", "é".repeat(100), "\u{10FFFF}".repeat(40), "a".into()];
    let rows = batch(vec![
        ("text", Arc::new(StringArray::from(texts.to_vec()))),
        ("day", Arc::new(Date32Array::from(vec![0, 3_000_000, 1, -800_000]))),
        ("small", Arc::new(Float32Array::from(vec![0.1, 0.3, 0.7, 1e-40]))),
    ]);
    run_arrow(&table.options().target_file_size(1), 1, &[(&rows, &[1; 4])]).unwrap();
    let equal = texts.map(|text| format!("\"text = '{text}'\"")).join(", ");
    table.python(&filters_agree(1, &format!("[{equal}, \"text > 'b'\", 'small > 0.29', \"day > DATE '1970-01-01'\"]")));
    check_table(&table.path);
}
