//! `persist`: state that is committed with the rows, and restored at a start.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::path::PathBuf;
use std::time::Duration;

use differential_dataflow::input::Input;
use differential_dataflow::{ExchangeData, VecCollection};
use differential_deltalake::Persist;
use rand::prelude::*;
use serde::{Deserialize, Serialize};

use crate::support::*;

type Rows<'s, D = (i64, i64)> = VecCollection<'s, u64, D>;
type Logic = for<'s> fn(Rows<'s>) -> Rows<'s>;
type Epoch = Vec<((i64, i64), isize)>;

fn sums(rows: Rows) -> Rows {
    rows.explode(|(key, value)| Some((key, value as isize))).persist("sums").count().map(|(key, sum)| (key, sum as i64))
}

/// Joins the rows of even and odd value, and counts each key's pairs. The last `persist` is computed from the others.
fn pairs_by_key(rows: Rows) -> Rows {
    let side = |rest: i64, name| rows.clone().filter(move |(_, value)| value % 2 == rest).persist(name);
    let keys = side(0, "even").join_map(side(1, "odd"), |key, _, _| *key);
    keys.persist("pairs").count().map(|(key, count)| (key, count as i64))
}

/// Feeds epochs from the resume epoch on, and waits for each.
fn feed(options: &SinkOptions, workers: usize, logic: Logic, epochs: &[Epoch]) -> Result<SinkSummary, Error> {
    let (options, epochs) = (options.clone().column_names(["k", "v"]), epochs.to_vec());
    let results = on_workers(workers, move |worker| {
        let (mut input, sink) = worker.dataflow(|scope| {
            let (input, rows) = scope.new_collection();
            (input, logic(rows).sink_delta(&options))
        });
        for (epoch, updates) in (sink.resume_epoch(worker)?..).zip(&epochs) {
            input.advance_to(epoch);
            updates.iter().skip(worker.index()).step_by(workers).for_each(|(row, diff)| input.update(*row, *diff));
            commit(worker, &mut input, &sink, epoch)?;
        }
        drop(input);
        sink.finish(worker)
    });
    results.into_iter().map(Result::unwrap).reduce(|a, b| a.and(b)).unwrap()
}

fn inserts(rows: impl IntoIterator<Item = (i64, i64)>) -> Epoch {
    rows.into_iter().map(|row| (row, 1)).collect()
}

fn state_files(table: &Table) -> Vec<PathBuf> {
    files_in(&table.path).into_iter().filter(|path| path.parent().unwrap().ends_with("state")).collect()
}

#[test]
fn views_equal_a_model_through_restarts_on_any_number_of_workers() {
    for seed in 0..8 {
        let (mut rng, table, mut live) = (StdRng::seed_from_u64(seed), Table::new(), Vec::<(i64, i64)>::new());
        let options = match seed / 2 {
            0 => table.options(),
            1 => table.options().trigger(Trigger::Epoch).merge_keys(["k"]),
            2 => table.options().write_mode(WriteMode::Upsert).merge_keys(["k"]),
            _ => table.options().write_mode(WriteMode::Overwrite),
        };
        for _ in 0..5 {
            let mut update = |rng: &mut StdRng| match rng.random_range(0..2 * live.len() + 1) {
                at if at < live.len() => (live.swap_remove(at), -1),
                _ => (*live.push_mut((rng.random_range(0..4), rng.random_range(1..9))), 1),
            };
            let epochs: Vec<Epoch> = (0..rng.random_range(0..12))
                .map(|_| (0..rng.random_range(0..9)).map(|_| update(&mut rng)).collect())
                .collect();
            feed(&options, rng.random_range(1..=4), [sums, pairs_by_key][seed as usize % 2], &epochs).unwrap();
            let expected = (0..4).map(|key| {
                let values = || live.iter().filter(move |row| row.0 == key).map(|row| row.1);
                let with = |rest| values().filter(|value| value % 2 == rest).count() as i64;
                (key, if seed % 2 == 0 { values().sum() } else { with(0) * with(1) })
            });
            assert_eq!(table.rows(), texts(expected.filter(|(_, value)| *value != 0)), "seed {seed}");
        }
        table.verify();
    }
}

#[test]
fn a_start_stops_if_the_restored_view_is_not_the_table() {
    let doubled: Logic = |rows| sums(rows).map(|(key, sum)| (key, 2 * sum));
    let filtered: Logic = |rows| sums(rows).filter(|(key, _)| *key > 1);
    let half_stored: Logic = |rows| rows.clone().persist("left").join_map(rows, |key, a, b| (*key, a * b));
    let (first, second) = ([inserts([(1, 5), (2, 7)])], [inserts([(1, 1)])]);
    for mode in [WriteMode::Mirror, WriteMode::Upsert, WriteMode::Changelog] {
        for (before, after) in [(sums as Logic, doubled), (sums, filtered), (half_stored, half_stored)] {
            let table = Table::new();
            let options = table.options().write_mode(mode).merge_keys((mode == WriteMode::Upsert).then_some("k"));
            feed(&options, 2, before, &first).unwrap();
            let rows = table.rows();
            assert_refused(feed(&options, 3, after, &second), ErrorKind::Options, &["logic has changed", "`persist`"]);
            assert_eq!(table.rows(), rows);
        }
    }
    let table = Table::new();
    feed(&table.options(), 2, sums, &first).unwrap();
    assert_refused(
        feed(&table.options(), 1, doubled, &[]),
        ErrorKind::Options,
        &["a row (k = ", "on_restart = repair"],
    );
    feed(&table.options().on_restart(Restart::Repair), 2, doubled, &second).unwrap();
    feed(&table.options(), 2, doubled, &second).unwrap();
    assert_eq!(table.rows(), ["1|14", "2|14"]);

    table.python("write_deltalake(table, pa.table({'k': [9], 'v': [9]}), mode='append')");
    assert_refused(feed(&table.options(), 2, doubled, &second), ErrorKind::Conflict, &["another program", "repair"]);
    feed(&table.options().on_restart(Restart::Repair), 3, doubled, &[]).unwrap();
    assert_eq!(table.rows(), ["1|14", "2|14"]);
}

#[test]
fn other_collections_than_the_stored_ones_are_refused_until_the_state_is_rebuilt() {
    let stateless: Logic = |rows| rows;
    let renamed: Logic = |rows| rows.persist("rows");
    let retyped: Logic =
        |rows| rows.map(|(key, value)| (key as i32, value)).persist("rows").map(|(k, v)| (k.into(), v));
    let (table, epochs) = (Table::new(), [inserts([(1, 5)])]);
    let (resume, reconcile) =
        (table.options().on_restart(Restart::Resume), table.options().on_restart(Restart::Reconcile));
    feed(&resume, 1, stateless, &epochs).unwrap();
    for (logic, kind, words) in [
        (sums as Logic, ErrorKind::Options, "without storing the collection \"sums\""),
        (renamed, ErrorKind::Options, "does not `persist` it"),
        (retyped, ErrorKind::Schema, "was stored as (data: struct<_1: long"),
        (stateless, ErrorKind::Options, "does not `persist` it"),
    ] {
        let version = table.version();
        assert_refused(feed(&resume, 2, logic, &epochs), kind, &[words, "reconcile"]);
        assert_eq!(table.version(), version, "a refused run fences no other");
        feed(&reconcile, 2, logic, &epochs).unwrap();
        feed(&resume, 3, logic, &[]).unwrap();
        assert_eq!(table.rows(), ["1|5"]);
    }
    assert_refused(
        feed(&table.options().on_restart(Restart::Repair), 1, stateless, &[]),
        ErrorKind::Options,
        &["has none"],
    );
    assert_refused(feed(&reconcile, 2, |rows| sums(sums(rows)), &epochs), ErrorKind::Options, &["its own name"]);
}

#[test]
fn input_before_the_resume_epoch_is_never_dropped() {
    for stored_epochs in [1, 3] {
        let table = Table::new();
        feed(&table.options(), 1, sums, &vec![inserts([(1, 5)]); stored_epochs]).unwrap();
        let (options, rows) = (table.options().column_names(["k", "v"]), table.rows());
        let results = on_workers(2, move |worker| {
            worker.dataflow(|scope| sums(scope.new_collection_from([(2, 7)]).1).sink_delta(&options)).finish(worker)
        });
        for result in results {
            assert_says(&result.unwrap().unwrap_err().to_string(), &["`resume_epoch()`"]);
        }
        assert_eq!(table.rows(), rows);
    }
}

#[test]
fn a_replay_stores_the_state_only_once_it_has_reached_the_frontier() {
    let table = Table::new();
    let replay = |logic: Logic, epochs: u64| {
        let options = table.options().column_names(["k", "v"]).on_restart(Restart::Replay);
        let results = on_workers(2, move |worker| {
            let (mut input, sink) = worker.dataflow(|scope| {
                let (input, rows) = scope.new_collection();
                (input, logic(rows).sink_delta(&options))
            });
            (0..epochs).for_each(|epoch| input.update_at((1, 1), epoch, 1));
            drop(input);
            sink.finish(worker)
        });
        results.into_iter().for_each(|result| drop(result.unwrap().unwrap()));
    };
    replay(|rows| rows.map(|(key, _)| key).count().map(|(key, count)| (key, count as i64)), 3);
    replay(sums, 4);
    replay(sums, 2);
    feed(&table.options(), 1, sums, &[inserts([(1, 100)])]).unwrap();
    assert_eq!(table.rows(), ["1|108"]);
}

#[test]
fn an_epoch_that_changes_only_the_state_is_stored_before_it_is_durable() {
    let table = Table::new();
    let options = table.options().column_names(["k", "v"]);
    let results = on_workers(1, move |worker| {
        let (mut input, sink) = worker.dataflow(|scope| {
            let (input, rows) = scope.new_collection();
            (input, pairs_by_key(rows).sink_delta(&options))
        });
        input.insert((1, 2));
        commit(worker, &mut input, &sink, 0)
    });
    results.into_iter().for_each(|result| result.unwrap().unwrap());
    feed(&table.options(), 2, pairs_by_key, &[inserts([(1, 3)])]).unwrap();
    assert_eq!(table.rows(), ["1|1"]);
}

#[test]
fn merges_keep_the_state_small_and_vacuum_removes_what_they_replaced() {
    let (table, groups) = (Table::new(), 70_000);
    let mut epochs = vec![inserts((0..groups).map(|key| (key, 1))); 3];
    epochs.extend((0..40).map(|key| inserts([(key, 10)])));
    feed(&table.options(), 2, sums, &epochs).unwrap();
    let before = state_files(&table).len();
    Vacuum::new(&table.path).retain(Duration::ZERO).force(true).run().unwrap();
    let files = state_files(&table);
    assert!(before > 45 && files.len() < 24, "{before} files, and then {}", files.len());
    table.python(&format!(
        "rows, total = duck().sql(\"SELECT count(*), sum(diff) FROM '{}/*.parquet'\").fetchone()
assert rows < 2.1 * {groups} and total == 3 * {groups} + 400, (rows, total)",
        files[0].parent().unwrap().display()
    ));
    feed(&table.options(), 3, sums, &[inserts([(0, 100)])]).unwrap();
    let expected = (0..groups).map(|key| (key, 3 + 10 * i64::from(key < 40) + 100 * i64::from(key == 0)));
    assert_eq!(table.rows(), texts(expected));
    table.verify();
    check_table(&table.path);
}

#[test]
fn a_restore_brings_the_state_back_even_after_a_vacuum() {
    let table = Table::new();
    let first = feed(&table.options(), 2, sums, &[inserts([(1, 5)])]).unwrap().version;
    feed(&table.options(), 1, sums, &vec![inserts([(1, 1), (2, 1)]); 20]).unwrap();
    Vacuum::new(&table.path).run().unwrap();
    Restore::new(&table.path, first).run().unwrap();
    Vacuum::new(&table.path).retain(Duration::ZERO).force(true).run().unwrap();
    assert_eq!(state_files(&table).len(), 1);
    feed(&table.options(), 3, sums, &[inserts([(1, 2)])]).unwrap();
    assert_eq!(table.rows(), ["1|7"]);
}

#[test]
fn a_missing_or_damaged_file_of_the_state_is_an_error() {
    for is_removed in [true, false] {
        let table = Table::new();
        feed(&table.options(), 1, sums, &[inserts([(1, 5)])]).unwrap();
        let file = &state_files(&table)[0];
        let mut bytes = std::fs::read(file).unwrap();
        bytes[30] ^= 1;
        if is_removed { std::fs::remove_file(file) } else { std::fs::write(file, bytes) }.unwrap();
        let name = file.file_name().unwrap().to_str().unwrap();
        assert_refused(feed(&table.options(), 2, sums, &[inserts([(1, 1)])]), ErrorKind::Table, &[name, "reconcile"]);
        assert_says(&Verify::new(&table.path).run().unwrap().problems.concat(), &[name]);
        feed(&table.options().on_restart(Restart::Reconcile), 2, sums, &[inserts([(1, 6)])]).unwrap();
        feed(&table.options(), 2, sums, &[inserts([(1, 1)])]).unwrap();
        assert_eq!(table.rows(), ["1|7"]);
    }
}

/// Stores values, and checks that a second run gets exactly those back.
fn assert_restored<D: ExchangeData + Hash + std::fmt::Debug + Sync>(values: Vec<D>) {
    let table = Table::new();
    for fed in [values, Vec::new()] {
        let options = table.options();
        let results = on_workers(1, move |worker| {
            let shown =
                |values: Rows<'_, D>| values.persist("values").map(|value| format!("{value:?}")).sink_delta(&options);
            worker.dataflow(|scope| shown(scope.new_collection_from(fed.clone()).1)).finish(worker)
        });
        results.into_iter().for_each(|result| drop(result.unwrap().unwrap()));
        assert!(!table.rows().is_empty());
    }
}

#[test]
fn any_type_that_differential_can_exchange_is_restored_exactly() {
    #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
    enum Event {
        Opened,
        Paid { cents: i128 },
    }
    #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
    enum Colour {
        Red,
        Blue,
    }
    #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
    struct Item {
        id: u64,
        colour: Option<Colour>,
        tags: BTreeMap<String, Vec<Option<u8>>>,
        #[serde(with = "chrono::serde::ts_seconds")]
        at: chrono::DateTime<chrono::Utc>,
    }
    let at = chrono::DateTime::from_timestamp(-20_000_000_000, 0).unwrap();
    let item =
        Item { id: u64::MAX, colour: Some(Colour::Blue), tags: [("a".into(), vec![None, Some(255)])].into(), at };
    assert_restored(vec![(item.clone(), None), (Item { colour: Some(Colour::Red), ..item.clone() }, Some(item))]);
    assert_restored(vec![Event::Opened, Event::Paid { cents: i128::MIN }]);
    assert_restored(vec![None, Some(None), Some(Some(1))]);
    assert_restored(vec![((), 'é', [1u8, 2], vec![3u8], [4i16; 2], BTreeSet::from([true]), Some(String::new()))]);
    assert_restored(vec![(
        at,
        at.date_naive(),
        chrono::NaiveTime::MIN,
        Duration::new(1, 2),
        rust_decimal::Decimal::new(150, 2),
    )]);
    assert_restored([f64::NAN, -0.0, 1e-320].map(ordered_float::OrderedFloat).into());
    assert_restored(vec![()]);
}

#[test]
fn a_source_goes_on_from_its_position_into_a_sink_that_is_added_later() {
    let (source, lake) = (Table::new(), Table::new());
    let run = |names: &'static [&str]| {
        let (from, lake) = (source.source().columns(["k", "v"]), lake.path.clone());
        let results = on_workers(2, move |worker| {
            let (sinks, handle) = worker.dataflow::<u64, _, _>(|scope| {
                let (rows, handle) = scope.source_delta::<(i64, i64)>(&from);
                let view = sums(rows);
                let sink = |name| view.clone().sink_delta(&SinkOptions::new(lake.join(name)).column_names(["k", "v"]));
                (names.iter().map(sink).collect::<Vec<_>>(), handle)
            });
            sinks.into_iter().try_for_each(|sink| sink.finish(worker).map(drop)).map(|()| handle.summary().updates)
        });
        results.into_iter().next().unwrap().unwrap().unwrap()
    };
    let append =
        |rows: &str| source.load(&[&source.file(&format!("{}.csv", rows.len()), format!("k,v\n{rows}"))], "").ok();
    append("1,5\n2,7\n");
    assert_eq!(run(&["a"]), 2);
    append("1,1\n");
    assert_eq!(run(&["a"]), 1);
    append("2,10\n");
    run(&["a", "b"]);
    append("3,100\n");
    assert_eq!(run(&["b"]), 1);
    append("3,1000\n");
    assert_eq!(run(&["a", "b"]), 2);
    for name in ["a", "b"] {
        assert_eq!(rows_in(&lake.path.join(name), None), ["1|6", "2|17", "3|1100"]);
    }
}
