//! Vacuum and log cleanup.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rand::prelude::*;
use serde_json::json;

use crate::support::spy::{Mishap, Spy};
use crate::support::*;

const DAY: u64 = 24;

fn files(table: &Table) -> BTreeSet<PathBuf> {
    files_in(&table.path).iter().map(|path| path.strip_prefix(&table.path).unwrap().into()).collect()
}

/// Enough scattered deletes for a deletion vector that has a file of its own.
fn scattered(from: i64, epoch: u64) -> Vec<Step<Pair>> {
    (from..4000).step_by(10).map(|key| retract(key, "a", epoch)).collect()
}

#[test]
fn yesterdays_version_reads_after_its_file_and_old_vector_were_rewritten_today() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert);
    insert_all(&options, (0..4000).map(|key| pair(key, "a"))).unwrap();
    run(&options, 1, scattered(0, 1)).unwrap();
    run(&options, 1, scattered(1, 2)).unwrap();
    table.age(20 * DAY);
    let (yesterday, rows) = (table.version(), table.rows());
    Optimize::new(&table.path).run().unwrap();
    let vacuumed = Vacuum::new(&table.path).run().unwrap();
    let (records, others): (Vec<_>, Vec<_>) = vacuumed.paths.iter().partition(|path| path.starts_with("_ddlake/runs/"));
    assert!(records.len() == 3 && others.len() == 1 && others[0].starts_with("deletion_vector_"), "{vacuumed:?}");
    assert_eq!(table.rows_at(yesterday), rows);
    table.age(8 * DAY);
    assert_eq!(Vacuum::new(&table.path).run().unwrap().paths.len(), 2);
    table.verify();
}

#[test]
fn only_the_replaced_file_goes_and_only_with_the_override() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Append).partition_by(["v"]).replace_partitions(true);
    run(&options, 2, [put(1, "x y", 0), put(2, "x%20y", 0), Commit(0), put(3, "x y", 1)]).unwrap();
    let ours = format!("part-{}.parquet", uuid::Uuid::new_v4());
    let nested = ["v=z/_delta_log/00000000000000000000.json".into(), format!("v=z/{ours}"), format!("backup/{ours}")];
    for name in ["notes.txt".into(), "v=x%20y/mine.parquet".into()].iter().chain(&nested) {
        let file = std::fs::File::open(table.file(&format!("table/{name}"), "mine")).unwrap();
        file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    }
    let before = files(&table);
    assert_says(&table.ddlake("vacuum", "").ok().stderr, &["removed 0 files", "7days"]);
    table.ddlake("vacuum", "--retain 0s").refused(&["below the table's own (7days)", "`--force`"]);
    assert_refused(Vacuum::new(&table.path).retain(Duration::ZERO).run(), ErrorKind::Options, &["`Vacuum::force`"]);
    let dry = table.ddlake("vacuum", "--retain 0s --force --dry-run").ok();
    assert_eq!(files(&table), before);
    assert_says(&table.ddlake("vacuum", "--retain 0s --force").ok().stderr, &["removed 1 file and 0 log files"]);
    let gone: Vec<_> = before.difference(&files(&table)).map(|path| format!("{}\n", path.display())).collect();
    assert!(gone == [dry.stdout] && gone[0].starts_with("v=x%20y/part-"), "{gone:?}");
    assert_eq!(table.rows(), ["2|x%20y", "3|x y"]);
}

#[test]
fn what_a_crashed_run_left_goes_once_it_cannot_be_a_live_writers() {
    let table = Table::new();
    run(&table.pairs(WriteMode::Upsert), 1, [put(1, "a", 0)]).unwrap();
    let (kept, id) = (files(&table), uuid::Uuid::new_v4());
    let side = kept.iter().find(|path| path.ends_with("claimed")).unwrap().with_file_name("0123456789abcdef.json");
    let left = [
        format!("part-{id}.parquet"),
        format!("deletion_vector_{id}.bin"),
        format!("_change_data/cdc-{id}.parquet"),
        format!("_delta_log/.{id}.tmp"),
        side.display().to_string(),
    ];
    left.iter().for_each(|name| drop(table.file(&format!("table/{name}"), "")));
    let vacuum = Vacuum::new(&table.path).retain(Duration::ZERO).force(true);
    assert_eq!(vacuum.run().unwrap().paths, [""; 0]);
    table.age(25);
    vacuum.run().unwrap();
    assert_eq!(files(&table), kept.into_iter().filter(|path| !path.starts_with("_ddlake/runs")).collect());
}

#[test]
fn a_live_writers_staged_files_are_safe_with_no_retention() {
    let store = Spy::new();
    let options = pairs(store.options(), WriteMode::Upsert).change_data_feed(true);
    insert_all(&options, (0..4000).map(|key| pair(key, "a"))).unwrap();
    store.stall.store(true, Ordering::SeqCst);
    store.on_put(|path| path.ends_with("00003.json").then_some(Mishap::Stalled));
    let sink = std::thread::spawn(move || run(&options, 1, [scattered(0, 1), vec![put(1, "b", 1)]].concat()));
    eventually("all is staged", || {
        store.take_requests().iter().any(|request| request.starts_with("put") && request.ends_with("00003.json"))
    });
    assert_eq!(Vacuum::new(store.location()).retain(Duration::ZERO).force(true).run().unwrap().paths, [""; 0]);
    store.stall.store(false, Ordering::SeqCst);
    sink.join().unwrap().unwrap();
    assert_eq!(store.rows(None).len(), 3600);
}

#[test]
fn the_log_is_cleaned_up_to_the_checkpoint_that_a_retained_version_needs() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Append).checkpoint_interval(4).auto_compact(false).auto_vacuum(false);
    run(&options, 1, [put(0, "a", 0)]).unwrap();
    let domain = json!({"domain": "other", "configuration": "kept", "removed": false});
    let protocol = json!({"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": ["domainMetadata"]});
    table.commit(&[
        json!({"protocol": protocol}),
        json!({"txn": {"appId": "other", "version": 41}}),
        json!({"domainMetadata": domain}),
    ]);
    run(&options, 1, epochs_of(1..4, "a", |epoch| [epoch])).unwrap();
    table.age(31 * DAY);
    run(&options, 1, epochs_of(4..6, "a", |epoch| [epoch])).unwrap();
    let rows = table.rows_at(6);
    assert_eq!(
        Vacuum::new(&table.path).run().unwrap().log_paths,
        (0..4).map(|version| format!("_delta_log/{version:020}.json")).collect::<Vec<_>>()
    );
    assert_eq!(table.rows_at(6), rows);
    table.ddlake("vacuum", "--retain 0s --retain-log 0s --force").ok();
    assert_eq!((table.history().versions()[0].version, table.history().frontier()), (9, Some(6)));
    table.python(
        "
assert DeltaTable(table).transaction_version('other') == 41
domains = pq.read_table(f'{table}/_delta_log/{9:020}.checkpoint.parquet')['domainMetadata'].drop_null().to_pylist()
assert [domain['configuration'] for domain in domains] == ['kept']",
    );
    run(&options, 1, [put(6, "a", 6)]).unwrap();
    assert_eq!(table.rows().len(), 7);
    table.verify();
}

#[test]
fn a_log_retention_that_is_asked_for_holds_without_a_checkpoint() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert).auto_compact(false);
    run(&options, 1, epochs_of(0..3, "gone", |_| [1])).unwrap();
    run(&options, 1, [put(1, "kept", 3)]).unwrap();
    let (before, latest) = (files(&table), table.version());
    let vacuum = Vacuum::new(&table.path).retain(Duration::ZERO).retain_log(Duration::ZERO).force(true);
    let foreseen = vacuum.clone().dry_run(true).run().unwrap();
    assert_eq!(files(&table), before);
    assert_eq!(vacuum.run().unwrap(), foreseen);
    assert_eq!(foreseen.log_paths.len() as u64, latest);
    for path in files(&table) {
        let bytes = std::fs::read(table.path.join(&path)).unwrap();
        assert!(!bytes.windows(4).any(|window| window == b"gone"), "{}", path.display());
    }
    run(&options, 1, [put(2, "new", 4)]).unwrap();
    assert_eq!(table.rows(), ["1|kept", "2|new"]);
    table.verify();
}

#[test]
fn a_sink_vacuums_a_table_that_it_created_and_no_other() {
    for (foreign, asked, vacuums) in
        [(false, None, true), (false, Some(false), false), (true, None, false), (true, Some(true), true)]
    {
        let table = Table::new();
        if foreign {
            table.python("write_deltalake(table, pa.table({'k': [1], 'v': ['theirs']}))");
        }
        let options = asked.into_iter().fold(table.pairs(WriteMode::Upsert), SinkOptions::auto_vacuum);
        run(&options, 1, epochs_of(0..3, "a", |_| [1])).unwrap();
        table.age(40 * DAY);
        run(&options.checkpoint_interval(2), 1, epochs_of(3..6, "b", |_| [2])).unwrap();
        let data = files(&table).iter().filter(|path| path.to_str().unwrap().starts_with("part-")).count();
        assert_eq!(data, if vacuums { 4 } else { 6 + usize::from(foreign) });
        assert_eq!(table.rows(), ["1|a", "2|b"]);
    }
}

#[test]
fn every_version_inside_the_retention_stays_whole_and_in_the_end_nothing_else_stays() {
    for seed in 0..6 {
        let (table, mut rng) = (Table::new(), StdRng::seed_from_u64(seed));
        let options = table
            .options()
            .column_names(["k", "s"])
            .write_mode(WriteMode::Upsert)
            .merge_keys(["k"])
            .sequence_column("s");
        let options =
            options.change_data_feed(true).deletion_vectors(seed % 3 > 0).checkpoint_interval(5).auto_vacuum(false);
        // Each version's rows, and the hours since a later one replaced it.
        let mut versions: Vec<(Vec<String>, u64)> = Vec::new();
        for epoch in 0..14 {
            match rng.random_range(0..6) {
                0 if epoch > 0 => drop(Optimize::new(&table.path).run().unwrap()),
                1 if epoch > 0 => drop(
                    Restore::new(&table.path, versions.iter().position(|(_, hours)| *hours < 7 * DAY).unwrap() as u64)
                        .run()
                        .unwrap(),
                ),
                _ => {
                    let keys = rand::seq::index::sample(&mut rng, 3000, if epoch == 0 { 3000 } else { 400 });
                    let steps = keys.into_iter().map(|key| {
                        Update((key as i64, epoch as i64), epoch, if key % 7 == epoch as usize % 7 { -1 } else { 1 })
                    });
                    run(&options, 1, steps.collect::<Vec<_>>()).unwrap();
                }
            }
            versions.extend((versions.len() as u64..=table.version()).map(|version| (table.rows_at(version), 0)));
            let hours = *[1, 50, 100].choose(&mut rng).unwrap();
            table.age(hours);
            versions.iter_mut().rev().skip(1).for_each(|(_, since)| *since += hours);
            Vacuum::new(&table.path).retain_log(Duration::ZERO).force(true).run().unwrap();
            for ((rows, _), version) in versions.iter().zip(0..).filter(|((_, hours), _)| *hours < 7 * DAY) {
                assert_eq!(&table.rows_at(version), rows, "seed {seed}, version {version}");
                Restore::new(&table.path, version).dry_run(true).run().unwrap();
                let is_recent = version > 0 && versions[version as usize - 1].1 < 7 * DAY;
                let changes = if is_recent { table.actions(version, "cdc") } else { Vec::new() };
                assert!(changes.iter().all(|cdc| table.path.join(cdc["path"].as_str().unwrap()).exists()));
            }
        }
        Optimize::new(&table.path).run().unwrap();
        table.age(25);
        Vacuum::new(&table.path).retain(Duration::ZERO).force(true).run().unwrap();
        let outside_folders =
            files(&table).into_iter().filter(|path| !path.starts_with("_delta_log") && !path.starts_with("_ddlake"));
        assert_eq!(outside_folders.count(), 1, "seed {seed}");
        assert!(files(&table).iter().filter(|path| path.starts_with("_ddlake")).count() <= 9, "seed {seed}");
        table.verify();
    }
}

#[test]
fn a_checkpoint_keeps_one_remove_for_each_file_and_that_protects_every_version() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert).checkpoint_interval(4).auto_compact(false);
    let mut steps = epochs_of(0..4, "a", |epoch| epoch * 4000..(epoch + 1) * 4000);
    // The first vectors of a file are in the log, and the later ones in files.
    steps.extend((4..24).flat_map(|epoch| {
        (3 * epoch as i64..16_000).step_by(100).map(move |key| retract(key, "a", epoch)).chain([Commit(epoch)])
    }));
    run(&options, 1, steps).unwrap();
    let vectors = files(&table).iter().filter(|path| path.extension().is_some_and(|kind| kind == "bin")).count();
    table.python(&format!(
        "
removes = pq.read_table(f'{{table}}/_delta_log/{{24:020}}.checkpoint.parquet')['remove'].drop_null().to_pylist()
assert len({{remove['deletionVector']['pathOrInlineDv'] for remove in removes}}) == {vectors} - 1 > 5
assert len({{remove['path'] for remove in removes}}) == 4 and len(removes) < 30"
    ));
    let rows: Vec<_> = (0..=24).map(|version| table.rows_at(version)).collect();
    table.age(3 * DAY);
    let vacuumed = Vacuum::new(&table.path).run().unwrap();
    assert!(vacuumed.paths.is_empty() && vacuumed.log_paths.iter().all(|path| path.contains("checkpoint")));
    // The first of their day and the newest stay.
    assert!((1..=4).contains(&vacuumed.log_paths.len()), "{vacuumed:?}");
    assert_eq!((0..=24).map(|version| table.rows_at(version)).collect::<Vec<_>>(), rows);
}

#[test]
fn a_longer_retention_than_the_checkpoints_keeps_what_a_restore_brought_back() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert).auto_vacuum(false);
    run(&options, 1, epochs_of(0..2, "a", |_| [1])).unwrap();
    table.age(20 * DAY);
    let restored = Restore::new(&table.path, 1).run().unwrap().version;
    table.age(5 * DAY);
    run(&options, 1, [put(1, "c", 2)]).unwrap();
    table.age(10 * DAY);
    run(&options.checkpoint_interval(1), 1, [put(2, "c", 3)]).unwrap();
    table.ddlake("vacuum", "--retain 30d").ok();
    assert_eq!(table.rows_at(restored), ["1|a"]);
}

#[test]
fn a_retention_is_read_exactly_or_not_at_all_and_a_sink_can_set_it() {
    let (table, key) = (Table::new(), "delta.deletedFileRetentionDuration");
    run(&table.pairs(WriteMode::Upsert).checkpoint_interval(2), 1, epochs_of(0..3, "a", |_| [1])).unwrap();
    let set = |key: &str, value: &str| {
        let mut metadata = table.actions(0, "metaData").remove(0);
        metadata["configuration"][key] = value.into();
        table.commit(&[json!({"metaData": metadata})]);
    };
    table.age(40 * DAY);
    for value in ["interval 1 week 53 days", "60 days"] {
        set(key, value);
        assert_eq!(Vacuum::new(&table.path).dry_run(true).run().unwrap().log_paths, [""; 0]);
    }
    set(key, "2 months");
    table.ddlake("vacuum", "").refused(&["2 months"]);
    set("delta.enableExpiredLogCleanup", "False");
    assert_eq!(Vacuum::new(&table.path).dry_run(true).run().unwrap().log_paths, [""; 0]);
    set("delta.checkpointRetentionDuration", "interval 7 days");
    run(&table.pairs(WriteMode::Upsert).table_property(key, "interval 9 weeks"), 1, [put(2, "a", 3)]).unwrap();
    assert_says(&table.ddlake("vacuum", "").ok().stderr, &["removed 0 files and 0 log"]);
}
