//! An upsert into a table to which another program has added a column.

use serde_json::{Value, json};

use crate::support::*;

const KEYED: &str = "--set merge_keys=k";

/// Adds a nullable string field to a struct type in Delta's schema JSON.
fn add_field(struct_type: &mut Value, name: &str) {
    let field = json!({"name": name, "type": "string", "nullable": true, "metadata": {}});
    struct_type["fields"].as_array_mut().unwrap().push(field);
}

fn alter_schema(table: &Table, change: impl FnOnce(&mut Value)) {
    table.alter(|metadata| {
        let mut schema = serde_json::from_str(metadata["schemaString"].as_str().unwrap()).unwrap();
        change(&mut schema);
        metadata["schemaString"] = schema.to_string().into();
    });
}

/// Adds the column `note`, and has another stream give the keys 1 to 4 a value in it.
fn annotate(table: &Table) {
    alter_schema(table, |schema| add_field(schema, "note"));
    let notes = table.file("notes.csv", "k,v,note\n1,a,n1\n2,a,n2\n3,a,n3\n4,a,n4\n");
    table.load(&[&notes], &format!("{KEYED} --set app_id=notes")).ok();
}

#[test]
fn a_replaced_row_keeps_its_value_and_a_deleted_one_does_not_however_epochs_are_grouped() {
    for (workers, vectors, feed, commits_each) in
        [(1, true, false, true), (3, true, true, false), (2, false, false, false)]
    {
        let table = Table::new();
        let options = table.pairs(WriteMode::Upsert).deletion_vectors(vectors).change_data_feed(feed);
        run(&options, workers, [put(1, "a", 0)]).unwrap();
        annotate(&table);
        let (annotated, before) = (table.version(), table.rows());
        let first = [put(1, "b", 1), retract(2, "a", 1), retract(3, "a", 1), put(3, "b", 1), put(5, "b", 1)];
        let later = [put(1, "c", 2), put(2, "c", 2)];
        let steps: Vec<_> = first.into_iter().chain(commits_each.then_some(Commit(1))).chain(later).collect();
        run(&options, workers, steps).unwrap();
        assert_eq!(table.rows(), ["1|c|n1", "2|c|null", "3|b|n3", "4|a|n4", "5|b|null"]);
        let read = read(&table.source().changes_from(annotated + 1), 2).unwrap().0;
        let changes: Vec<_> = before.into_iter().map(|row| (0, row, 1)).chain(read).collect();
        assert_eq!(accumulated(&changes, u64::MAX), table.rows());
        table.verify();
    }
}

#[test]
fn a_column_becomes_the_streams_own_once_its_input_has_it() {
    let table = Table::new();
    let load = |name, rows, flags| table.load(&[&table.file(name, rows)], &format!("{KEYED} {flags}"));
    load("1.csv", "k,v\n1,a\n", "").ok();
    annotate(&table);
    load("2.json", r#"{"k": 1, "v": "b"}"#, "").ok();
    load("3.csv", "k,v\n2,b\n", "--set merge_schema=true").ok();
    assert_eq!(table.rows(), ["1|b|n1", "2|b|n2", "3|a|n3", "4|a|n4"]);

    let both = [table.file("4.csv", "k,v,note\n1,c,\n"), table.file("5.csv", "k,v\n2,c\n")];
    table.load(&[&both[0], &both[1]], KEYED).refused(&["`note`", "merge_schema"]);
    table.load(&[&both[0]], KEYED).ok();
    table.load(&[&both[1]], KEYED).refused(&["`note`", "merge_schema"]);
    table.load(&[&both[1]], &format!("{KEYED} --set merge_schema=true")).ok();
    load("6.json", r#"{"k": 3, "v": "c"}"#, "").ok();
    assert_eq!(table.rows(), ["1|c|null", "2|c|null", "3|c|null", "4|a|n4"]);
}

#[test]
fn a_field_inside_a_struct_is_kept_too() {
    let table = Table::new();
    let load = |name, rows, flags| table.load(&[&table.file(name, rows)], &format!("{KEYED} {flags}")).ok();
    load("1.json", r#"{"k": 1, "at": {"city": "a"}}"#, "");
    alter_schema(&table, |schema| add_field(&mut schema["fields"][1]["type"], "zip"));
    load("zips.json", r#"[{"k": 1, "at": {"zip": "z1"}}, {"k": 2, "at": {"zip": "z2"}}]"#, "--set app_id=zips");
    load("2.json", r#"[{"k": 1, "at": {"city": "b"}}, {"k": 2, "at": null}, {"k": 3, "at": {"city": "b"}}]"#, "");
    assert_eq!(table.rows(), ["1|{city: b, zip: z1}", "2|null", "3|{city: b, zip: null}"]);
    let epochs = r#"[{"t": 100, "k": 1, "at": null}, {"t": 101, "k": 1, "at": {"city": "c"}}]"#;
    load("3.json", epochs, "--epoch-column t --set trigger=1h");
    assert_eq!(table.rows()[0], "1|{city: c, zip: null}");
}

#[test]
fn a_json_file_keeps_the_values_though_a_later_file_of_its_run_has_the_column() {
    let table = Table::new();
    table.load(&[&table.file("1.csv", "k,v\n1,a\n")], KEYED).ok();
    annotate(&table);
    let files = [r#"{"k": 1, "v": "b"}"#, r#"{"k": 2, "v": "b", "note": "ours"}"#, r#"{"k": 3, "v": "b"}"#];
    let files: Vec<_> = files.iter().zip(2..).map(|(rows, nth)| table.file(&format!("{nth}.json"), rows)).collect();
    table.load(&[&files[0], &files[1], &files[2]], KEYED).ok();
    assert_eq!(table.rows(), ["1|b|n1", "2|b|ours", "3|b|null", "4|a|n4"]);
}

#[test]
fn the_column_stays_another_programs_after_a_restore_and_a_cleanup_of_the_log() {
    let table = Table::new();
    table.load(&[&table.file("1.csv", "k,v\n1,a\n")], KEYED).ok();
    annotate(&table);
    let (annotated, file) = (table.version(), table.file("2.json", r#"{"k": 1, "v": "b"}"#));
    table.python("DeltaTable(table).create_checkpoint()");
    table.ddlake("vacuum", "--retain 0s --retain-log 0s --force").ok();
    assert!(!table.log_file(1).exists());
    for _ in 0..2 {
        table.load(&[&file], KEYED).ok();
        assert_eq!(table.rows()[0], "1|b|n1");
        table.ddlake("restore", &format!("--version {annotated}")).ok();
    }
    table.load(&[&table.file("3.csv", "2,c\n")], &format!("{KEYED} --no-header")).ok();
    assert_eq!(table.rows()[..2], ["1|a|n1", "2|c|n2"]);
}
