//! Triggers, frontiers, and the map between epochs and versions.

use std::time::Duration;

use differential_dataflow::input::Input;

use crate::support::EpochVersion::*;
use crate::support::*;

fn intervals(summary: &SinkSummary) -> Vec<(i64, i64)> {
    summary.commits.iter().map(|commit| (commit.epochs.start, commit.epochs.end)).collect()
}

fn spread() -> Vec<Step<Pair>> {
    vec![put(1, "a", 1), put(2, "a", 2), put(3, "a", 3), retract(3, "a", 3), put(5, "a", 5), Commit(6)]
}

#[test]
fn the_epoch_trigger_makes_a_version_of_each_epoch_that_changes_something() {
    let table = Table::new();
    let summary = run(&table.pairs(WriteMode::Mirror).trigger(Trigger::Epoch), 3, spread()).unwrap();
    assert_eq!(intervals(&summary), [(0, 2), (2, 3), (3, 6), (6, 7)]);
    let history = table.history();
    let versions: Vec<_> = (0..8).map(|epoch| history.version_at(epoch)).collect();
    assert_eq!(versions, [Exact(0), Exact(1), Exact(2), Exact(2), Exact(2), Exact(3), Exact(3), Pending]);
    assert_eq!((history.epochs_of(3), history.epochs_of(0), history.frontier()), (Some(3..6), None, Some(7)));
}

#[test]
fn an_epoch_inside_a_group_gives_the_versions_on_each_side() {
    let table = Table::new();
    assert_eq!(intervals(&run(&table.pairs(WriteMode::Mirror), 3, spread()).unwrap()), [(0, 7)]);
    let (history, between) = (table.history(), Between { before: 0, after: 1 });
    assert_eq!(
        [0, 1, 4, 5, 6].map(|epoch| history.version_at(epoch)),
        [Exact(0), between, between, Exact(1), Exact(1)]
    );
    assert_eq!(history.app_id("another").version_at(0), Pending);
}

#[test]
fn a_duration_commits_no_more_often_and_at_finish() {
    let table = Table::new();
    let later = (1..50).flat_map(|epoch| [put(epoch as i64, "a", epoch), Advance(epoch + 1)]);
    let steps: Vec<_> = [put(0, "a", 0), Commit(0)].into_iter().chain(later).collect();
    let hourly = table.pairs(WriteMode::Append).trigger(Trigger::Every(Duration::from_secs(3600)));
    assert_eq!(intervals(&run(&hourly, 2, steps).unwrap()), [(0, 1), (1, 50)]);

    let steps = (50..53).flat_map(|epoch| [put(0, "a", epoch), Commit(epoch)]).collect::<Vec<_>>();
    let summary = run(&hourly.trigger(Trigger::Every(Duration::from_millis(40))), 2, steps).unwrap();
    let time = |nth: usize| table.history().versions()[summary.commits[nth].version as usize].time.unwrap();
    assert!(time(2).duration_since(time(1)).unwrap() >= Duration::from_millis(40));
}

#[test]
fn epochs_map_to_versions_after_a_checkpoint_and_log_cleanup() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Upsert).checkpoint_interval(4);
    let steps = (0..6).flat_map(|nth| [put(1, &nth.to_string(), 10 * nth), Commit(10 * nth)]);
    run(&options, 2, steps.collect::<Vec<_>>()).unwrap();
    assert_eq!(table.history().version_at(15), Exact(2));
    for cleaned in 0..=4 {
        std::fs::remove_file(table.log_file(cleaned)).unwrap();
        let history = table.history();
        assert_eq!(
            [29, 30, 39, 40, 50].map(|epoch| history.version_at(epoch)),
            [Expired, Exact(4), Exact(4), Exact(5), Exact(6)]
        );
        assert_eq!(
            (history.epochs_of(4), history.frontier_at(4), history.epochs_of(5)),
            (Some(21..31), Some(31), Some(31..41))
        );
    }
    assert_eq!(run(&options, 3, [put(1, "last", 51)]).unwrap().commits[0].epochs, 51..52);
    table.python("assert_reads(table, \"SELECT 1 AS k, 'last' AS v\")");
}

#[test]
fn finishing_without_advancing_commits_the_rows() {
    let table = Table::new();
    let summary = run(&table.pairs(WriteMode::Mirror), 2, [put(1, "a", 0), put(2, "b", 0), put(3, "c", 0)]).unwrap();
    assert_eq!((table.rows().len(), summary.frontier), (3, 1));
}

#[test]
fn changes_that_cancel_across_epochs_are_not_durable_without_a_commit() {
    let table = Table::new();
    run(&table.pairs(WriteMode::Mirror), 1, [put(1, "a", 0), retract(1, "a", 1), Commit(1), Abandon]).unwrap();
    assert_eq!((table.history().frontier(), table.history().version_at(0)), (Some(2), Between { before: 0, after: 1 }));
}

#[test]
fn a_closed_input_can_still_be_waited_for() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Mirror);
    let frontiers = on_workers(2, move |worker| {
        let (mut input, sink) = build(worker, &options);
        input.update_at(pair(1, "a"), 3, 1);
        input.update_at(pair(2, "a"), 8, 1);
        drop(input);
        sink.wait_for(worker, 3).unwrap();
        (sink.commits()[0].epochs.end, sink.finish(worker).unwrap().frontier)
    });
    assert_eq!((frontiers, table.rows_at(1).len()), (vec![Ok((4, 9)); 2], 2));
}

#[test]
fn empty_epochs_are_durable_without_a_flood_of_commits() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Mirror).trigger(Trigger::Epoch);
    let summaries = on_workers(1, move |worker| {
        let (mut input, sink) = build::<Pair>(worker, &options);
        for epoch in 0..100_000 {
            commit(worker, &mut input, &sink, epoch).unwrap();
            assert_eq!(sink.durable_frontier(), epoch + 1);
        }
        drop(input);
        sink.finish(worker).unwrap()
    });
    // One a minute is allowed, and the test gives up after four.
    assert!(summaries[0].as_ref().unwrap().commit_count <= 5);
    assert_eq!(table.history().frontier(), Some(100_000));
}

#[test]
fn signed_and_narrow_times_work_or_say_why_not() {
    let table = Table::new();
    let options = table.options().write_mode(WriteMode::Changelog);
    let signed = options.clone();
    let resumed = on_workers(1, move |worker| {
        let (mut input, sink) = worker.dataflow::<i64, _, _>(|scope| {
            let (input, rows) = scope.new_collection::<i64, i32>();
            (input, rows.sink_delta(&signed))
        });
        let resumed = sink.resume_epoch(worker).unwrap();
        input.update_at(1, -5, -2);
        input.update_at(2, 300, 1);
        drop(input);
        (resumed, sink.finish(worker).unwrap().frontier)
    });
    assert_eq!((resumed, table.rows()), (vec![Ok((i64::MIN, 301))], vec!["1|-5|-2".into(), "2|300|1".into()]));
    let narrow = options.clone();
    let mut results = on_workers(1, move |worker| {
        let sink = worker.dataflow::<u8, _, _>(|scope| scope.new_collection::<i64, i32>().1.sink_delta(&narrow));
        sink.resume_epoch(worker)
    });
    assert_refused(results.remove(0).unwrap(), ErrorKind::Options, &["epoch 301", "`u8`"]);
    assert_refused(run(&options, 2, [Update(1i64, u64::MAX - 1, 1)]), ErrorKind::Data, &["too large"]);
}
