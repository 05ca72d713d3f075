//! A sink beside other sinks and other programs.

use serde_json::json;

use crate::support::*;

#[test]
fn the_newer_of_two_sinks_goes_on_and_the_older_stops() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert);
    let newer = options.clone();
    let older = around(
        &options,
        vec![pair(1, "a")],
        move || drop(run(&newer, 3, [put(1, "newer", 1)]).unwrap()),
        vec![(pair(1, "older"), 1)],
    );
    assert_refused(older, ErrorKind::Fenced, &["newer writer", "\"default\""]);
    assert_eq!(table.rows(), ["1|newer"]);
}

#[test]
fn a_newer_sink_takes_over_from_one_that_never_pauses() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Append);
    let feed = |options: SinkOptions, epochs: u64| {
        move |worker: &mut timely::worker::Worker| {
            let (mut input, sink) = build(worker, &options);
            for epoch in (sink.resume_epoch(worker)?..).take(epochs as usize) {
                input.update_at(pair(epoch as i64, "a"), epoch, 1);
                commit(worker, &mut input, &sink, epoch)?;
            }
            drop(input);
            sink.finish(worker)
        }
    };
    let older = std::thread::spawn({
        let program = feed(options.clone(), 1_000_000);
        move || on_workers(1, program).remove(0).unwrap()
    });
    eventually("the older sink commits", || table.log_file(20).exists());
    let newer = on_workers(1, feed(options, 5)).remove(0).unwrap().unwrap();
    assert_refused(older.join().unwrap(), ErrorKind::Fenced, &[]);
    let mut expected: Vec<_> = (0..newer.frontier).map(|epoch| format!("{epoch}|a")).collect();
    expected.sort();
    assert_eq!(table.rows(), expected);
}

#[test]
fn a_stalled_writer_does_not_commit_into_a_cleaned_log() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Append);
    let (newer, log) = (options.clone().checkpoint_interval(5), table.path.join("_delta_log"));
    let move_on = move || {
        run(&newer, 1, (1..5).flat_map(|epoch| [put(2, "newer", epoch), Commit(epoch)]).collect::<Vec<_>>()).unwrap();
        (0..5).for_each(|version| std::fs::remove_file(log.join(format!("{version:020}.json"))).unwrap());
    };
    let older = around(&options, vec![pair(1, "a")], move_on, vec![(pair(3, "older"), 1)]);
    assert_refused(older, ErrorKind::Conflict, &["cleaned up", "start again"]);
    assert!(!table.log_file(2).exists());
}

#[test]
fn four_appenders_share_a_table() {
    let table = Table::new();
    let appenders = (0..4).map(|nth| {
        let options = table.pairs(WriteMode::Append).app_id(format!("appender {nth}")).trigger(Trigger::Epoch);
        std::thread::spawn(move || {
            run(&options, 1, (0..50).map(|epoch| put(50 * nth + epoch as i64, "a", epoch)).collect::<Vec<_>>())
        })
    });
    for appender in appenders.collect::<Vec<_>>() {
        assert_eq!(appender.join().unwrap().unwrap().commit_count, 50);
    }
    table.python("assert_reads(table, \"SELECT range AS k, 'a' AS v FROM range(200)\")");
    assert_eq!(table.history().app_id("appender 2").frontier(), Some(50));
}

#[test]
fn a_sink_lives_through_an_outside_optimize_and_z_order() {
    for (mode, code) in [
        (WriteMode::Mirror, "assert table.optimize.compact()['numFilesRemoved'] > 1"),
        (
            WriteMode::Upsert,
            "table.optimize.z_order(['v', 'k']); table.optimize.z_order(['k']); table.vacuum(0, False, False)",
        ),
    ] {
        let table = Table::new();
        let options = table.pairs(mode).on_restart(Restart::Resume);
        let earlier = (0..50).map(|key| put(key, "a", 0)).chain([Commit(0), retract(0, "a", 1)]);
        run(&options, 3, earlier.collect::<Vec<_>>()).unwrap();
        let changes = [1, 2, 60].into_iter().flat_map(|key| [(pair(key, "a"), -1), (pair(key, "b"), 1)]).collect();
        let summary =
            around(&options, (50..100).map(|key| pair(key, "a")).collect(), outside(&table, code), changes).unwrap();
        assert_eq!(summary.rows_removed, 3);
        table.python(
            "assert_reads(table, \"SELECT range AS k, if(range IN (1, 2, 60), 'b', 'a') AS v FROM range(1, 100)\")",
        );
        run(&options, 1, [retract(99, "a", 4)]).unwrap();
        assert_eq!(table.rows().len(), 98);
    }
}

#[test]
fn an_outside_data_change_stops_a_mirror_until_it_reconciles() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Mirror).merge_keys(["k"]).on_restart(Restart::Reconcile);
    let tamper =
        outside(&table, "write_deltalake(table, pa.table({'k': [1, 9], 'v': ['twin', 'stray']}), mode='append')");
    let stopped = around(&options, vec![pair(1, "a")], tamper, vec![(pair(2, "b"), 1)]);
    assert_refused(stopped, ErrorKind::Conflict, &["version 2 (WRITE)", "reconcile"]);
    assert_eq!(table.rows(), ["1|a", "1|twin", "9|stray"]);
    run(&options, 2, [put(1, "a", 0), put(2, "b", 0)]).unwrap();
    assert_eq!(table.rows(), ["1|a", "2|b"]);
}

#[test]
fn an_appender_takes_outside_changes_but_not_a_feature_it_lacks() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Append);
    let harmless =
        outside(&table, "table.delete('k = 1'); table.alter.set_table_properties({'delta.checkpointInterval': '7'})");
    around(&options, vec![pair(1, "a")], harmless, vec![(pair(2, "b"), 1)]).unwrap();
    let constrained = outside(&table, "table.alter.add_constraint({'small': 'k < 5'})");
    assert_refused(
        around(&options, vec![], constrained, vec![(pair(7, "b"), 1)]),
        ErrorKind::Conflict,
        &["its constraints", "start again"],
    );
    assert_refused(insert_all(&options, [pair(7, "b")]), ErrorKind::Data, &["the constraint `small`"]);
    assert_eq!(table.rows(), ["2|b"]);
}

#[test]
fn a_rewrite_that_loses_rows_is_noticed() {
    let table = std::sync::Arc::new(Table::new());
    let other = table.clone();
    let lose =
        move || other.commit(&[json!({"remove": {"path": other.actions(1, "add")[0]["path"], "dataChange": false}})]);
    let result = around(&table.pairs(WriteMode::Upsert), vec![pair(1, "a")], lose, vec![(pair(2, "b"), 1)]);
    assert_refused(result, ErrorKind::Conflict, &["their rows differ"]);
}
