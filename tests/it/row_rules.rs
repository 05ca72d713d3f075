//! Constraints, and generated, identity and default columns, in every write mode.

use std::collections::BTreeMap;

use differential_deltalake::DeltaTableLocation;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::sql_statements::insert;
use crate::support::spy::Spy;
use crate::support::*;

fn column(name: &str, kind: &str, metadata: Value) -> Value {
    json!({"name": name, "type": kind, "nullable": name != "id", "metadata": metadata})
}

fn identity(allows_explicit: bool) -> Value {
    let metadata = json!({"delta.identity.start": 100, "delta.identity.step": 5, "delta.identity.allowExplicitInsert": allows_explicit});
    column("id", "long", metadata)
}

fn generated(name: &str, sql: &str) -> Value {
    column(name, "long", json!({"delta.generationExpression": sql}))
}

/// An empty table with the column `k` before these.
fn with_columns(fields: &[Value], properties: Value) -> Table {
    let (table, fields) = (Table::new(), [&[column("k", "long", json!({}))], fields].concat());
    let features = ["allowColumnDefaults", "checkConstraints", "generatedColumns", "identityColumns", "invariants"];
    let protocol = json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": features}});
    let metadata = json!({"metaData": {"id": "1", "format": {"provider": "parquet", "options": {}}, "partitionColumns": [],
        "schemaString": json!({"type": "struct", "fields": fields}).to_string(), "configuration": properties}});
    table.file(&format!("table/_delta_log/{:020}.json", 0), format!("{protocol}\n{metadata}\n"));
    table
}

/// An empty table for pairs, with `id` as an identity, `state` and `at` as defaults, and `twice` as generated.
fn with_filled_columns(properties: Value) -> Table {
    let fields = [
        column("v", "string", json!({})),
        generated("twice", "k * 2"),
        column("state", "string", json!({"CURRENT_DEFAULT": "'new'"})),
        identity(false),
        column("at", "timestamp", json!({"CURRENT_DEFAULT": "current_timestamp()"})),
    ];
    with_columns(&fields, properties)
}

fn load(table: &Table, text: &str, flags: &str) -> Ran {
    table.load(&[&table.file(&format!("{}.csv", files_in(table.scratch.path()).len()), text)], flags)
}

/// For each key, its value and what the table gave it: its id and its time.
fn by_key(table: &Table) -> BTreeMap<i64, (String, (i64, String))> {
    let (rows, mut ids) = (table.rows(), std::collections::HashSet::new());
    let parsed = rows.iter().map(|row| {
        let [k, v, twice, "new", id, at] = row.split('|').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let [k, twice, id] = [k, twice, id].map(|number| number.parse::<i64>().unwrap());
        assert!(twice == 2 * k && id >= 100 && id % 5 == 0 && ids.insert(id) && at != "null", "{rows:?}");
        (k, (v.into(), (id, at.into())))
    });
    parsed.collect()
}

#[test]
fn a_row_keeps_what_the_table_gave_it_and_no_id_is_given_twice() {
    for seed in 0..9 {
        let mut rng = StdRng::seed_from_u64(seed);
        let table = with_filled_columns(json!({"delta.constraints.late": "id >= 100 AND state = 'new'"}));
        let (mode, is_keyed) =
            [(WriteMode::Upsert, true), (WriteMode::Mirror, true), (WriteMode::Mirror, false)][seed as usize % 3];
        let options =
            SinkOptions::new(&table.path).column_names(["k", "v"]).write_mode(mode).on_restart(Restart::Resume);
        let options =
            options.merge_keys(is_keyed.then_some("k")).deletion_vectors(rng.random()).change_data_feed(rng.random());
        let (mut model, mut highest_id) = (BTreeMap::<i64, String>::new(), 0);
        for epoch in 0..5 {
            let (before, mut steps) = (by_key(&table), Vec::new());
            for key in (0..12).choose_multiple(&mut rng, 6) {
                let old = model.remove(&key);
                steps.extend(old.as_ref().map(|old| retract(key, old, epoch)));
                if old.is_none() || rng.random_bool(0.7) {
                    steps.push(put(key, model.entry(key).or_insert(format!("v{epoch}")), epoch));
                }
            }
            run(&options, rng.random_range(1..4), steps).unwrap();
            let after = by_key(&table);
            assert!(after.iter().map(|(key, (value, _))| (key, value)).eq(&model), "seed {seed}");
            for (key, (value, given)) in &after {
                match before.get(key).filter(|(old, _)| is_keyed || old == value) {
                    Some((_, old)) => assert_eq!(given, old, "seed {seed}"),
                    None => assert!(given.0 > highest_id, "seed {seed}"),
                }
            }
            highest_id = after.values().map(|(_, (id, _))| *id).fold(highest_id, i64::max);
        }
        table.verify();
    }
}

#[test]
fn a_reconcile_and_a_restore_give_no_id_again() {
    let table = with_filled_columns(json!({}));
    let options = SinkOptions::new(&table.path).column_names(["k", "v"]).on_restart(Restart::Reconcile);
    insert_all(&options, [pair(1, "a")]).unwrap();
    let (first, version) = (by_key(&table), table.version());
    insert_all(&options, [pair(1, "a"), pair(2, "b")]).unwrap();
    assert_eq!(by_key(&table)[&1], first[&1]);
    Restore::new(&table.path, version).run().unwrap();
    insert_all(&options, [pair(1, "a"), pair(3, "c")]).unwrap();
    assert_eq!(by_key(&table).values().map(|(_, (id, _))| *id).collect::<Vec<_>>(), [100, 110]);
}

#[test]
fn files_replace_the_rows_of_a_table_with_an_identity() {
    let table = with_filled_columns(json!({}));
    load(&table, "k,v\n1,a\n", "--set write_mode=mirror").ok();
    let version = table.version();
    load(&table, "k,v\n2,b\n", "--set write_mode=overwrite --rejects /dev/null").ok();
    assert_eq!(by_key(&table)[&2].1.0, 105);

    load(&table, "other\n1\n", "--set write_mode=overwrite --set overwrite_schema=true").ok();
    Restore::new(&table.path, version).run().unwrap();
    load(&table, "k,v\n3,c\n", "--set app_id=other").ok();
    assert_eq!(by_key(&table)[&3].1.0, 110);
}

#[test]
fn a_constraint_sees_a_generated_column_as_it_is_stored() {
    let count = column("count", "long", json!({"CURRENT_DEFAULT": "100"}));
    let fields = [column("price", "long", json!({})), count, generated("total", "price * count")];
    for flags in ["", "--set merge_schema=true", "--set trigger=10s"] {
        let table = with_columns(&fields, json!({"delta.constraints.cap": "total <= 100"}));
        load(&table, "k,price,count\n1,1,50\n", "--set app_id=other").ok();
        let flags = format!("--set merge_keys=k {flags}");
        load(&table, "k,price\n1,2\n", &flags).ok();
        load(&table, "k,price,total\n1,1,7\n", &flags).refused(&["has 7 where the generated column `total`"]);
        let files = [table.file("a.csv", "k,price\n1,10\n"), table.file("b.csv", "k,price\n1,1\n")];
        table.load(&[&files[0], &files[1]], &flags).refused(&["the constraint `cap`", "total = 500"]);
        assert_eq!(table.rows(), ["1|2|50|100"]);
    }
}

#[test]
fn a_rule_that_reads_an_identity_waits_only_in_the_rows_that_lack_it() {
    let mut tenfold = generated("tenfold", "id * 10");
    tenfold["nullable"] = false.into();
    let table = with_columns(&[identity(true), tenfold], json!({"delta.constraints.c": "tenfold BETWEEN 0 AND 1000"}));
    load(&table, "k,id,tenfold\n1,,\n2,5,999\n3,-5,\n4,6,\n", "--rejects /dev/null").ok();
    load(&table, "k\n5\n", "").refused(&["the constraint `c`", "tenfold = 1050"]);
    assert_eq!(table.rows(), ["1|100|1000", "4|6|60"]);
}

#[test]
fn a_query_copies_a_variant_and_does_not_show_its_bytes() {
    let table = Table::new();
    table
        .load(
            &[&table.file("a.jsonl", r#"{"k": 1, "v": ["x"]}"#)],
            r#"--set schema={"type":"struct","fields":[{"name":"v","type":"variant","nullable":true,"metadata":{}}]}"#,
        )
        .ok();
    let copy = Table::new();
    std::os::unix::fs::symlink(&table.path, copy.scratch.path().join("in")).unwrap();
    for result in ["CAST(v AS string)", "v.value", "named_struct('a', v).a.value"] {
        insert(&copy, &format!("SELECT {result} AS x FROM s"), "").refused(&["only copy a variant"]);
    }
    insert(&copy, "SELECT v FROM s WHERE k = 1", "").ok();
    assert_says(&copy.ddlake("read", "").ok().stdout, &[r#"["x"]"#]);
}

#[test]
fn two_sinks_at_once_give_out_different_ids() {
    let table = with_filled_columns(json!({}));
    std::thread::scope(|scope| {
        for (app_id, first) in [("a", 0), ("b", 100)] {
            let options = table.pairs(WriteMode::Append).app_id(app_id);
            scope.spawn(move || run(&options, 2, epochs_of(0..15, "x", |epoch| [first + epoch])).unwrap());
        }
    });
    assert_eq!(by_key(&table).len(), 30);
}

#[test]
fn a_violation_names_its_constraint_and_row_and_commits_nothing_of_its_epoch() {
    for mode in [WriteMode::Append, WriteMode::Upsert, WriteMode::Mirror, WriteMode::Overwrite, WriteMode::Changelog] {
        let table = Table::new();
        let options = table.pairs(mode).constraint("Short", "length(v) < 3");
        let failed = run(&options, 2, [put(1, "a", 0), Commit(0), put(2, "b", 1), put(3, "long", 1), put(4, "c", 2)]);
        assert_refused(
            failed,
            ErrorKind::Data,
            &["epoch 1", "k = 3", "the constraint `short` (length(v) < 3)", "\"long\""],
        );
        assert_eq!(table.rows().len(), 1, "{mode}");
        table.verify();
    }
}

#[test]
fn a_constraint_that_is_not_supported_creates_no_table() {
    for (condition, cause) in
        [("soundex(v) = 'A'", "soundex(string)"), ("nothing > 0", "no column"), ("k", "condition")]
    {
        let table = Table::new();
        let options = table.pairs(WriteMode::Append).constraint("c", condition);
        assert_refused(insert_all(&options, [pair(1, "a")]), ErrorKind::Table, &["the constraint `c`", cause]);
        assert!(!table.log_file(0).exists());
    }
}

#[test]
fn verify_finds_a_row_that_violates_a_constraint_and_a_restore_takes_the_constraint_back() {
    let table = Table::new();
    insert_all(&table.pairs(WriteMode::Append), [pair(-1, "a")]).unwrap();
    let version = table.version();
    table.alter(|metadata| metadata["configuration"]["delta.constraints.positive"] = "k > 0".into());
    table.ddlake("verify", "").refused(&[]);
    let problems = Verify::new(&table.path).run().unwrap().problems.join("\n");
    assert_says(&problems, &["the constraint `positive`", "k = -1"]);
    Restore::new(&table.path, version).run().unwrap();
    table.verify();
}

#[test]
fn rejects_take_the_violations_of_every_format() {
    let table = Table::new();
    let (rejects, source) = (table.file("rejects.jsonl", ""), Table::new());
    source.load(&[&source.file("in.csv", "k,v\n5,e\n-5,f\n")], "").ok();
    let parquet = table.file("c.parquet", "");
    source.ddlake("read", &format!("--output {parquet}")).ok();
    let files =
        [table.file("a.csv", "k,v\n1,a\n-1,b\n,c\n"), table.file("b.jsonl", "{\"k\": -3}\n{\"k\": 3}\n"), parquet];
    let (files, flags): (Vec<_>, _) =
        (files.iter().map(String::as_str).collect(), "--set delta.constraints.positive=k>0");
    table.load(&files, flags).refused(&["a.csv", "line 3 violates the constraint `positive` (k>0) with k = -1"]);
    assert_says(&table.load(&files, &format!("{flags} --rejects {rejects}")).ok().stderr, &["rejected 4 records"]);
    assert_eq!(table.rows(), ["1|a", "3|null", "5|e"]);
    assert_says(&std::fs::read_to_string(rejects).unwrap(), &["-1,b", ",c", r#"{\"k\": -3}"#, r#"{\"k\":-5,"#]);
}

#[test]
fn a_column_that_a_constraint_reads_is_not_widened() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", "k,n\n1,1\n")], "--set delta.constraints.positive=k>0").ok();
    table.load(&[&table.file("b.csv", "k,n\n1.5,1\n")], "--widen k").refused(&["`k` cannot be widened", "`positive`"]);
    table.load(&[&table.file("c.csv", "k,n\n2,1.5\n")], "--widen n").ok();
    table.load(&[&table.file("d.csv", "k,n,m\n0,1,1\n")], "--set schema_evolution=true").refused(&["`positive`"]);
}

#[test]
fn a_rows_text_becomes_a_variant() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Mirror).set("schema", "v variant").unwrap();
    let steps = [put(1, r#"{"b": 1.10, "a": []}"#, 0), put(2, "7", 0), Commit(0), retract(2, "7", 1)];
    run(&options, 2, steps).unwrap();
    assert_eq!(table.ddlake("read", "--format jsonl").ok().stdout, "{\"k\":1,\"v\":{\"a\":[],\"b\":1.1}}\n");
    let failed = run(&options.on_restart(Restart::Resume), 1, [put(3, "{", 2)]);
    assert_refused(failed, ErrorKind::Data, &["`v`", "not JSON"]);
}

#[test]
fn an_open_delta_table_names_a_sink_and_a_source() {
    let table = Table::new();
    insert_all(&table.pairs(WriteMode::Append).app_id("first"), [pair(1, "a")]).unwrap();
    let spy = Spy::new();
    insert_all(&pairs(spy.options(), WriteMode::Append).app_id("first"), [pair(1, "a")]).unwrap();
    let in_memory = url::Url::parse(&format!("memory:///{}", spy.location())).unwrap();
    let builders = [
        deltalake::DeltaTableBuilder::from_url(url::Url::from_directory_path(&table.path).unwrap()).unwrap(),
        deltalake::DeltaTableBuilder::from_url(in_memory.clone()).unwrap().with_storage_backend(spy, in_memory),
    ];
    for builder in builders {
        let opened = tokio::runtime::Runtime::new().unwrap().block_on(builder.load()).unwrap();
        insert_all(&pairs(SinkOptions::new(opened.location()), WriteMode::Append), [pair(2, "b")]).unwrap();
        assert_eq!(accumulated(&read(&SourceOptions::new(opened.location()), 2).unwrap().0, u64::MAX), ["1|a", "2|b"]);
    }
}
