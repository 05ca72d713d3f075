//! JSON and Debezium's change events.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn lines_arrays_and_pretty_objects_give_the_same_rows_with_every_digit() {
    let a = r#"{"id": 12345678901234567890123, "code": "007", "day": "2024-01-02", "s": {"l": [1, 2.5]}, "any": 1}"#;
    let b = r#"{"ID": 1, "code": "}\"[", "s": {"more": [{"x": true}]}, "any": {"a": 1}}"#;
    let columns = "id: decimal(38,0), code: string, day: date, s: struct, any: string";
    let rows = r#"12345678901234567890123|007|2024-01-02|{l: [1.0, 2.5], more: null}|1 1|}"[|null|{l: null, more: [{x: true}]}|{"a": 1}"#;
    for text in
        [format!("{a}\r\n\r\n{b}"), format!("\u{feff}[{a},\n{b}]\n"), format!("{}\n{b}", a.replace(", \"", ",\n \""))]
    {
        assert_eq!(loaded(&[&text], ""), (columns.into(), rows.into()), "{text}");
    }
    assert_eq!(loaded(&["[]", r#"{"a": 1}"#, r#"{"b": 2}"#], ""), ("a: long, b: long".into(), "1|null null|2".into()));
}

#[test]
fn a_field_called_payload_makes_no_event() {
    assert_eq!(loaded(&["{\"id\": 1, \"payload\": null}\n{\"id\": 2, \"payload\": \"x\"}"], "").1, "1|null 2|x");
}

#[test]
fn objects_with_data_for_keys_are_maps() {
    let lines: String = (0..3000).map(|key| format!("{{\"by_user\": {{\"u{key}\": 1}}}}\n")).collect();
    let (columns, rows) = loaded(&[lines], "");
    assert_eq!((&*columns, &rows[..7]), ("by_user: map", "{u0: 1}"));
}

#[test]
fn a_bad_record_is_placed_and_nothing_is_dropped() {
    let table = Table::new();
    table.load(&[&table.file("a", r#"{"k": 1, "s": {"x": 1}}"#)], "").ok();
    let cases = [
        ("{\"k\": 2}\n{\"k\": 3\n{\"k\": 4}\n", "line 2 is not a JSON object"),
        ("[\n{\"k\": 2},\n{\"s\": {\"x\": \"one\"}}]", "line 3, column `s.x`: \"one\" is not a long"),
        ("[{\"k\": 2},", "not closed"),
        ("{\"k\": 2, \"K\": 3}", "second value"),
        ("{\"k\": \"007\"}", "as it is written"),
        ("{\"k\": 2, \"s\": {\"y\": 1}}", "no column `s.y`"),
    ];
    cases.iter().for_each(|(text, cause)| _ = table.load(&[&table.file("b", text)], "").refused(&["/b: ", cause]));
    table.load(&[&table.file("b", "{\"k\": 2.0}")], "").ok();
    assert_eq!(table.rows(), ["1|{x: 1}", "2|null"]);
}

fn event(op: &str, lsn: i64, before: Value, after: Value) -> Value {
    json!({"before": before, "after": after, "op": op, "source": {"lsn": lsn, "table": "t"}})
}

fn put(op: &str, lsn: i64, key: i64, value: &str) -> Value {
    event(op, lsn, Value::Null, json!({"k": key, "n": lsn, "v": value}))
}

fn delete(lsn: i64, key: i64) -> Value {
    event("d", lsn, json!({"k": key}), Value::Null)
}

fn load(table: &Table, events: &[Value], flags: &str) -> Ran {
    let name = format!("{}.jsonl", files_in(table.scratch.path()).len());
    table.load(&[&table.file(&name, events.iter().map(|event| format!("{event}\n")).collect::<String>())], flags)
}

const KEYED: &str = "--set merge_keys=k --workers 2";
const SEQUENCED: &str = "--set merge_keys=k --set sequence_column=source.lsn --workers 2";
const UNAVAILABLE: &str = "__debezium_unavailable_value";

#[test]
fn events_need_no_before_images_and_no_schema() {
    let events =
        [put("c", 1, 1, "a"), put("r", 2, 2, "a"), put("u", 3, 1, "b"), put("u", 4, 1, "c"), delete(5, 1), Value::Null];
    let moved = event("u", 6, json!({"k": 2}), json!({"k": 3, "n": 6, "v": "moved"}));
    for wrapped in [false, true] {
        let table = Table::new();
        let events =
            events.clone().map(|event| if wrapped { json!({"schema": null, "payload": event}) } else { event });
        load(&table, &events, "").refused(&["`merge_keys`"]);
        load(&table, &events, KEYED).ok();
        assert_eq!(table.rows(), ["2|2|a"]);
        load(&table, std::slice::from_ref(&moved), KEYED).ok();
        assert_eq!(table.rows(), ["3|6|moved"]);
    }
}

#[test]
fn a_sequence_in_the_envelope_orders_events_across_files() {
    let table = Table::new();
    load(&table, &[put("u", 5, 1, "new"), put("c", 1, 1, "old"), delete(9, 2)], SEQUENCED).ok();
    load(&table, &[put("u", 3, 1, "late"), put("c", 2, 2, "deleted")], SEQUENCED).ok();
    assert_eq!((table.columns().pop().unwrap(), table.rows()), ("source.lsn: long?".into(), vec!["1|5|new|5".into()]));
    let other = json!({"op": "c", "after": {"k": 3}, "source": {"lsn": 10, "table": "other"}});
    load(&table, &[put("c", 11, 4, "x"), other], SEQUENCED).refused(&["the table other, after those of t"]);
    load(&table, &[json!({"op": "c", "after": {"k": 3}})], SEQUENCED)
        .refused(&["line 1, column `source.lsn` has no value"]);
}

#[test]
fn an_unavailable_value_keeps_the_old_one_from_the_file_or_the_table() {
    for flags in [KEYED, SEQUENCED] {
        let table = Table::new();
        let first = [
            put("c", 1, 1, "one"),
            put("c", 2, 2, "two"),
            put("u", 3, 1, UNAVAILABLE),
            put("c", 4, 3, "three"),
            delete(6, 3),
        ];
        load(&table, &first, flags).ok();
        let second = [
            put("u", 7, 2, UNAVAILABLE),
            put("u", 8, 1, "uno"),
            put("u", 9, 1, UNAVAILABLE),
            put("u", 10, 2, UNAVAILABLE),
        ];
        load(&table, &second, flags).ok();
        let values = || {
            table.rows().iter().map(|row| row.splitn(4, '|').take(3).collect::<Vec<_>>().join("|")).collect::<Vec<_>>()
        };
        assert_eq!(values(), ["1|9|uno", "2|10|two"]);
        load(&table, &[put("u", 11, 9, UNAVAILABLE)], flags).refused(&["line 1, column `v`", "no earlier row"]);
        if flags == SEQUENCED {
            load(&table, &[put("u", 5, 3, UNAVAILABLE), put("u", 3, 1, UNAVAILABLE)], flags).ok();
            load(&table, &[put("u", 13, 1, UNAVAILABLE), put("u", 12, 1, "between")], flags)
                .refused(&["line 2", "sort the events"]);
        }
        load(&table, &[event("u", 14, json!({"k": 2}), json!({"k": 4, "n": 14, "v": UNAVAILABLE}))], flags).ok();
        assert_eq!(values(), ["1|9|uno", "4|14|two"]);
    }
}

#[test]
fn logical_types_land_as_such() {
    let (debezium, connect) = ("io.debezium.", "org.apache.kafka.connect.");
    let decimal = json!({"scale": "2", "connect.decimal.precision": "9"});
    let columns = [
        ("k", "int32", String::new(), json!(1), "integer", "1"),
        ("price", "bytes", format!("{connect}data.Decimal"), json!("z8c="), "decimal(9,2)", "-123.45"),
        (
            "any",
            "struct",
            format!("{debezium}data.VariableScaleDecimal"),
            json!({"scale": 3, "value": "BQ=="}),
            "string",
            "0.005",
        ),
        ("day", "int32", format!("{debezium}time.Date"), json!(-1), "date", "1969-12-31"),
        (
            "local",
            "int64",
            format!("{debezium}time.MicroTimestamp"),
            json!(-1),
            "timestamp_ntz",
            "1969-12-31T23:59:59.999999",
        ),
        (
            "milli",
            "int64",
            format!("{debezium}time.Timestamp"),
            json!(1500),
            "timestamp_ntz",
            "1970-01-01T00:00:01.500",
        ),
        (
            "at",
            "string",
            format!("{debezium}time.ZonedTimestamp"),
            json!("2024-01-02T03:04:05+01:00"),
            "timestamp",
            "2024-01-02T02:04:05Z",
        ),
        ("time", "int64", format!("{debezium}time.MicroTime"), json!(90_061_000_001u64), "string", "25:01:01.000001"),
        ("bytes", "bytes", String::new(), json!("AP8="), "binary", "00ff"),
        ("text", "string", String::new(), json!("2024-01-02"), "string", "2024-01-02"),
    ];
    let fields = columns
        .each_ref()
        .map(|(field, kind, name, ..)| json!({"field": field, "type": kind, "name": name, "parameters": decimal}));
    let after: String = columns.iter().map(|(field, _, _, value, ..)| format!(",\"{field}\":{value}")).collect();
    let schema = json!({"type": "struct", "fields": [{"type": "struct", "field": "after", "fields": fields}]});
    let text =
        format!(r#"{{"schema": {schema}, "payload": {{"op": "c", "before": null, "after": {{{}}}}}}}"#, &after[1..]);
    let types = columns.each_ref().map(|(field, .., stored, _)| format!("{field}: {stored}")).join(", ");
    assert_eq!(loaded(&[text], KEYED), (types, columns.map(|(.., shown)| shown).join("|")));
}

#[test]
fn the_files_of_two_tables_are_not_merged() {
    let table = Table::new();
    let other = json!({"op": "d", "before": {"k": 1}, "source": {"table": "other"}});
    table
        .load(&[&table.file("a", put("c", 1, 1, "x").to_string()), &table.file("b", other.to_string())], KEYED)
        .refused(&["table other"]);
    load(&table, &[put("c", 1, 1, "x")], KEYED).ok();
    load(&table, std::slice::from_ref(&other), KEYED).refused(&["table other", "`--any-source-table`"]);
    load(&table, &[other], &format!("{KEYED} --any-source-table")).ok();
    assert_eq!(table.rows(), [""; 0]);
    load(&table, &[event("t", 9, Value::Null, Value::Null)], KEYED).refused(&["several source tables"]);
}

/// The keys and values of a table of [`put`].
fn pairs(table: &Table) -> String {
    let pair = |row: &String| row.split('|').step_by(2).take(2).collect::<Vec<_>>().join("=");
    table.rows().iter().map(pair).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_snapshots_row_yields_to_a_transaction_that_was_open_and_stale_updates_are_counted() {
    let table = Table::new();
    load(&table, &[put("r", 500, 1, "read"), put("r", 500, 2, "read")], SEQUENCED).ok();
    let ran =
        load(&table, &[put("u", 490, 1, "open"), put("u", 600, 2, "new"), put("u", 550, 2, "old")], SEQUENCED).ok();
    assert_says(&ran.stderr, &["dropped 1 update for a lower sequence"]);
    load(&table, &[put("r", 500, 2, "again")], SEQUENCED).ok();
    assert_eq!(pairs(&table), "1=open 2=new");
    let mut incremental = put("r", 0, 1, "incremental");
    incremental["source"]["lsn"] = Value::Null;
    load(&table, &[incremental.clone(), put("u", 480, 1, "stale")], SEQUENCED).ok();
    assert_eq!(pairs(&table), "1=incremental 2=new");
    load(&table, &[incremental, put("u", 700, 1, "later")], SEQUENCED).ok();
    assert_eq!(pairs(&table), "1=later 2=new");
}

#[test]
fn a_truncate_deletes_what_came_before_it_and_nothing_else_when_it_comes_again() {
    let truncate = |lsn| event("t", lsn, Value::Null, Value::Null);
    for flags in [KEYED, SEQUENCED] {
        let table = Table::new();
        load(&table, &[put("c", 1, 1, "a")], flags).ok();
        load(&table, &[put("c", 2, 2, "b"), truncate(3), put("c", 4, 3, "c"), put("u", 5, 3, UNAVAILABLE)], flags).ok();
        assert_eq!(pairs(&table), "3=c");
        if flags == SEQUENCED {
            load(&table, &[put("c", 2, 2, "b"), truncate(3), put("c", 1, 1, "a")], flags).ok();
            assert_eq!(pairs(&table), "3=c");
        }
        load(&table, &[truncate(6)], flags).ok();
        assert_eq!(pairs(&table), "");
    }
    let flags = "--set merge_keys=k --set sequence_column=n --rejects /dev/null";
    load(&Table::new(), &[put("c", 1, 1, "a"), truncate(2)], flags).refused(&["line 2 is a truncate"]);
}

#[test]
fn a_key_change_keeps_its_large_values_however_its_two_events_arrive() {
    let (changed, gone, come) = (put("u", 2, 1, "new"), delete(3, 1), put("c", 3, 2, UNAVAILABLE));
    let arrivals = [
        vec![vec![changed.clone(), gone.clone(), Value::Null, come.clone()]],
        vec![vec![changed.clone(), come.clone(), gone.clone()]],
        vec![vec![changed.clone(), gone.clone()], vec![Value::Null], vec![come.clone()]],
        vec![vec![changed, gone.clone(), come.clone()], vec![gone, come]],
    ];
    for files in arrivals {
        let table = Table::new();
        let folder = table.file("in/0.json", put("c", 1, 1, "old").to_string()).replace("/0.json", "");
        for (nth, events) in files.iter().enumerate() {
            table
                .file(&format!("in/{}.json", nth + 1), events.iter().map(|own| format!("{own}\n")).collect::<String>());
            table.load(&[&folder], SEQUENCED).ok();
        }
        assert_eq!(pairs(&table), "2=new", "{files:?}");
    }
}

#[test]
fn one_key_change_after_another_may_each_be_split_between_files() {
    let table = Table::new();
    let files = [
        vec![put("c", 1, 1, "a"), put("c", 2, 2, "b"), delete(3, 2)],
        vec![put("c", 3, 12, UNAVAILABLE), delete(4, 1)],
        vec![put("c", 4, 11, UNAVAILABLE), put("u", 5, 12, UNAVAILABLE)],
    ];
    let files = [0, 1, 2].map(|nth| table.file(&nth.to_string(), json!(files[nth]).to_string()));
    table.load(&files.each_ref().map(String::as_str), SEQUENCED).ok();
    assert_eq!(pairs(&table), "11=a 12=b");
}

#[test]
fn a_delete_whose_key_may_be_a_filler_must_find_its_row() {
    let (table, flags) = (Table::new(), "--set merge_keys=n");
    let delete = |key| event("d", 9, json!({"k": key, "n": 0, "v": ""}), Value::Null);
    load(&table, &[put("c", 0, 1, "a"), put("c", 5, 2, "b"), delete(1)], flags).ok();
    load(&table, &[delete(2)], flags).refused(&["(n = 0)", "primary key", "`--allow-unmatched-deletes`"]);
    load(&table, &[delete(2)], &format!("{flags} --allow-unmatched-deletes")).ok();
    assert_eq!(pairs(&table), "2=b");
}

#[test]
fn a_sequence_may_have_several_columns() {
    let at = |file: &str, pos: i64, value: &str| json!({"op": "u", "after": {"k": 1, "n": 0, "v": value}, "source": {"file": format!("bin.{file}"), "pos": pos}});
    let (table, flags) = (Table::new(), "--set merge_keys=k --set sequence_column=source.file,source.pos");
    load(&table, &[at("999999", 900, "a"), at("1000000", 4, "b"), at("999999", 950, "c")], flags).ok();
    load(&table, &[at("999999", 990, "d")], flags).ok();
    assert_eq!(pairs(&table), "1=b");
    load(&table, &[at("x", 1, "e")], flags).refused(&["cannot be part of a sequence"]);
    let csv = "k,at,n\n1,2024-01-02,1\n1,2024-01-02,0\n1,2024-01-01,9\n";
    assert!(loaded(&[csv], "--set merge_keys=k --set sequence_column=at,n").1.starts_with("1|2024-01-02|1|"));
}

#[test]
fn flattened_events_delete_their_rows_in_an_upsert_and_stay_rows_elsewhere() {
    let json = "{\"k\":1,\"__deleted\":\"false\"}\n{\"k\":2,\"__deleted\":\"false\"}\n{\"k\":1,\"__deleted\":\"true\"}";
    for text in [json, "k,__deleted\n1,false\n2,false\n1,true\n"] {
        assert_eq!(loaded(&[text], KEYED).1, "2");
        assert_eq!(loaded(&["k\n1\n3\n", text], KEYED).1, "2 3");
        let (table, first) = (Table::new(), "k,__deleted\n3,false\n");
        table.load(&[&table.file("first.csv", first)], "--set app_id=plain").ok();
        table.load(&[&table.file("events", text)], KEYED).ok();
        assert_eq!(table.rows(), ["2|false", "3|false"]);
        assert_eq!(loaded(&[text], "").1, "1|false 1|true 2|false");
    }
    for text in [
        "k,__deleted\n1,1\n2,0\n",
        "k,__deleted\n1,t\n2,f\n",
        "{\"k\":1,\"__deleted\":1}\n{\"k\":2,\"__deleted\":null}",
    ] {
        assert_eq!(loaded(&["k\n1\n", text], KEYED).1, "2");
    }
    for text in ["k,__deleted\n1,2024-01-02\n", r#"{"k":1,"__deleted":"maybe"}"#] {
        let table = Table::new();
        table.load(&[&table.file("a", text)], KEYED).refused(&["neither true nor false"]);
    }
    assert_eq!(loaded(&[r#"{"op":"c","after":{"k":1,"__deleted":true}}"#], KEYED).1, "1|true");
    for text in ["{\"k\":1}\n{\"k\":1,\"__deleted\":true}", "k,__op\n1,c\n1,d\n"] {
        assert_eq!(loaded(&[text], KEYED).1, "");
    }
}

#[test]
fn a_placeholder_is_never_upserted_even_if_nothing_else_marks_its_file_as_events() {
    let (table, placeholder) = (Table::new(), "__debezium_unavailable_value");
    table.load(&[&table.file("1.json", r#"{"k":1,"n":1,"big":"hello"}"#)], KEYED).ok();
    let later = format!("{}\n{}", json!({"k": 2, "n": 2, "big": "new"}), json!({"k": 1, "n": 3, "big": placeholder}));
    table.load(&[&table.file("2.json", later)], KEYED).ok();
    table
        .load(&[&table.file("3.csv", format!("k,n,big\n1,4,{placeholder}\n"))], KEYED)
        .refused(&["as unchanged", "JSON"]);
    for text in ["X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==".into(), format!(r#""[""{placeholder}""]""#)] {
        table.load(&[&table.file("3.csv", format!("k,n,big\n1,4,{text}\n"))], KEYED).refused(&["as unchanged"]);
    }
    assert_eq!(table.rows(), ["1|3|hello", "2|2|new"]);

    let arrays = Table::new();
    for (name, big) in [("1.json", json!([7])), ("2.json", json!(placeholder.as_bytes()))] {
        arrays.load(&[&arrays.file(name, json!({"k": 1, "big": big}).to_string())], KEYED).ok();
    }
    assert_eq!(arrays.rows(), ["[7]|1"]);
    for big in
        ["p.encode()", "[p]", "[p.encode()]", "list(p.encode())", "pa.scalar([(p, p)], pa.map_(pa.utf8(), pa.utf8()))"]
    {
        let table = Table::new();
        let file = table.file("1.parquet", "");
        table.python(&format!(
            "import pyarrow.parquet as pq; p = '{placeholder}'; pq.write_table(pa.table({{'k': [1], 'big': [{big}]}}), '{file}')"
        ));
        table.load(&[&file], KEYED).refused(&["as unchanged"]);
    }
}

#[test]
fn an_event_that_is_sent_again_never_counts_twice() {
    let create = |op, lsn, key| event(op, lsn, Value::Null, json!({"k": key}));
    let first = [create("r", 5, 1), create("c", 9, 2), create("c", 10, 2), create("c", 11, 3)];
    let twice = [create("c", 10, 2), create("c", 10, 2)];
    load(&Table::new(), &twice, "--set write_mode=mirror").refused(&["sent before", "--on-duplicate load"]);
    for (again, cause) in [(create("c", 11, 3), "sent before"), (create("r", 50, 1), "second snapshot")] {
        let (mirror, flags) = (Table::new(), "--set write_mode=mirror --set on_restart=resume");
        load(&mirror, &first, flags).ok();
        load(&mirror, std::slice::from_ref(&again), flags).refused(&[cause, "`merge_keys`"]);
        load(&mirror, &[create("c", 12, 3)], flags).ok();
        assert_eq!(mirror.rows(), ["1", "2", "2", "3", "3"]);

        let (view, query) = (Table::new(), "SELECT count(*) AS n FROM s");
        view.file("in/1.jsonl", first.iter().map(|event| format!("{event}\n")).collect::<String>());
        for _ in 0..2 {
            crate::sql_statements::insert(&view, query, "").ok();
        }
        view.file("in/2.jsonl", format!("{again}\n"));
        crate::sql_statements::insert(&view, query, "").refused(&[cause]);
        assert_eq!(view.rows(), ["4"]);
        crate::sql_statements::insert(&view, query, "--on-duplicate load").ok();
        assert_eq!(view.rows(), ["5"]);
    }
}
