//! Every write mode against the naive model, with random workers, groupings and restarts.

use std::time::Duration;

use rand::prelude::*;

use crate::support::model::{ModelRow, Story, Stream};
use crate::support::spy::Spy;
use crate::support::*;

const EPOCHS: usize = 12;

/// Feeds a story in up to four runs. The last goes on to the end, and its result is returned.
fn play(story: &Story, stream: Stream, table: &TableLocation, rng: &mut StdRng) -> Result<SinkSummary, Error> {
    let mut ends: Vec<_> = (0..rng.random_range(0..4)).map(|_| rng.random_range(0..story.states.len())).collect();
    ends.sort();
    let mut result = Ok(SinkSummary::default());
    for end in ends.into_iter().chain([EPOCHS]) {
        let stored = History::read(table.clone()).ok().and_then(|history| history.frontier()).unwrap_or(0) as usize;
        let may_reconcile = stream.mirrors() && stored + 1 < story.states.len() && stored < end;
        let restarts = [Restart::Resume, Restart::Replay, Restart::Reconcile];
        let restart = *restarts[..if may_reconcile { 3 } else { 2 }].choose(rng).unwrap();
        let trigger =
            *[Trigger::Progress, Trigger::Epoch, Trigger::Every(Duration::from_millis(3))].choose(rng).unwrap();
        let options = stream.configure(SinkOptions::new(table.clone())).on_restart(restart).trigger(trigger);
        let options = options.allow_empty(stream.mirrors()).checkpoint_interval(4);
        let options = if rng.random_bool(0.3) { options.memory_limit(64 << 10).target_file_size(40) } else { options };
        let mut steps = Vec::<Step<ModelRow>>::new();
        for epoch in if restart == Restart::Replay { 0 } else { stored }..end {
            if restart == Restart::Reconcile && epoch == stored {
                let view = story.states[stored + 1].rows.iter();
                steps.extend(view.map(|row| Update(row.clone(), rng.random_range(0..=stored) as u64, 1)));
            } else {
                steps.extend(
                    story.epochs[epoch].iter().map(|(row, diff)| Update(row.clone(), epoch as u64, *diff as isize)),
                );
            }
            steps.extend(
                [Some(Commit(epoch as u64)), Some(Advance(epoch as u64 + 1)), None, None].choose(rng).unwrap().clone(),
            );
        }
        if end < EPOCHS && rng.random_bool(0.5) {
            steps.push(Abandon);
        }
        result = run(&options, rng.random_range(1..=4), steps);
        assert!(result.is_ok() || end == EPOCHS, "{result:?}");
    }
    result
}

fn check(seed: u64) {
    let (mut rng, stream, store) = (StdRng::seed_from_u64(seed), Stream::of_seed(seed), Spy::new());
    let story = Story::random(stream, EPOCHS, seed.is_multiple_of(3), &mut rng);
    let result = play(&story, stream, &store.location(), &mut rng);
    match story.bad_epoch {
        Some(epoch) => assert_refused(result, ErrorKind::Data, &[&format!("epoch {epoch}:")]),
        None => assert_eq!(store.rows(Some(result.unwrap().version)), story.states[EPOCHS].texts()),
    }
    let history = History::read(store.location()).unwrap();
    let rows: Vec<_> = history.versions().iter().map(|version| store.rows(Some(version.version))).collect();
    let mut frontier = 0;
    for version in history.versions() {
        if let Some(epochs) = &version.epochs {
            // An overwrite with nothing at all is the one commit that covers no epoch.
            let covers = epochs.end > frontier || (frontier == 0 && stream.mode == WriteMode::Overwrite);
            assert!(epochs.start == frontier && covers, "{epochs:?} follows {frontier}");
            frontier = epochs.end;
        }
        assert_eq!(rows[version.version as usize], story.states[frontier as usize].texts(), "{version:?}");
    }
    for epoch in 0..EPOCHS as i64 {
        match history.version_at(epoch) {
            EpochVersion::Exact(version) => {
                assert_eq!(rows[version as usize], story.states[epoch as usize + 1].texts())
            }
            EpochVersion::Between { before, after } => {
                assert!(
                    history.frontier_at(before).unwrap_or(0) <= epoch
                        && epoch + 1 < history.frontier_at(after).unwrap()
                );
            }
            other => assert!(other == EpochVersion::Pending && epoch >= frontier, "{other:?} at {epoch}"),
        }
    }
}

#[test]
fn every_version_equals_the_model_in_every_mode() {
    let seeds = std::env::var("MODEL_SEEDS").map_or(240, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let passed = std::panic::catch_unwind(|| check(seed)).is_ok();
        assert!(passed, "seed {seed}: {:?}", Stream::of_seed(seed));
    }
}

#[test]
fn other_readers_get_the_models_rows_at_every_version_in_every_mode() {
    let scratch = Table::new();
    let mut expected = Vec::new();
    for seed in [0, 9, 2, 11, 4, 13, 6, 15] {
        let (mut rng, stream) = (StdRng::seed_from_u64(seed), Stream::of_seed(seed));
        let (story, path) = (Story::random(stream, EPOCHS, false, &mut rng), scratch.path.join(seed.to_string()));
        play(&story, stream, &TableLocation::new(&path), &mut rng).unwrap();
        let history = History::read(&path).unwrap();
        for version in history.versions() {
            let frontier = history.frontier_at(version.version).unwrap_or(0);
            expected.push((path.clone(), version.version, story.states[frontier as usize].texts()));
        }
    }
    let code = "
import json
for table, version, expected in json.load(open(sys.argv[1])):
    for name, read in READERS.items():
        rows = read(table, version)
        columns = [c for c in ['k', 'v', 's', 'p', '_epoch', '_diff'] if c in rows.column_names]
        texts = ['|'.join('null' if row[c] is None else str(row[c]) for c in columns) for row in rows.to_pylist()]
        assert sorted(texts) == expected, (name, table, version, texts, expected)";
    python(code, &[&scratch.file("expected.json", serde_json::to_string(&expected).unwrap())]);
}

#[test]
fn an_insert_and_its_retraction_in_one_commit_delete_the_older_row() {
    let table = Table::new();
    let steps = [put(1, "old", 0), Commit(0), put(1, "new", 1), retract(1, "new", 2)];
    let summary = run(&table.pairs(WriteMode::Upsert), 2, steps).unwrap();
    assert_eq!((table.rows(), summary.commits[1].epochs.clone()), (vec![], 1..3));
}

#[test]
fn each_mode_names_the_row_that_breaks_it_and_the_remedy() {
    let refusal = |options: SinkOptions, steps: &[Step<Pair>], words: &[&str]| {
        assert_refused(run(&options, 3, steps), ErrorKind::Data, words);
    };
    let absent = [put(1, "a", 0), retract(1, "b", 1)];
    refusal(Table::new().pairs(WriteMode::Mirror), &absent, &["epoch 1", "row (k = 1, v = \"b\")", "`upsert`"]);
    let retracted = [put(1, "a", 0), retract(1, "a", 1)];
    refusal(Table::new().pairs(WriteMode::Append), &retracted, &["epoch 1", "k = 1", "`mirror`", "`changelog`"]);
    let two = [put(1, "a", 0), put(1, "b", 1), retract(1, "a", 2)];
    refusal(Table::new().pairs(WriteMode::Mirror).merge_keys(["k"]), &two, &["epoch 1", "key (k = 1) has two rows"]);
    refusal(Table::new().pairs(WriteMode::Mirror), &[Update(pair(1, "a"), 0, isize::MAX)], &["too large"]);
}

#[test]
fn a_hot_row_that_spills_keeps_its_count() {
    let table = Table::new();
    let steps = (0..40_000)
        .map(|nth| Update(pair(1, if nth % 4 == 0 { "rare" } else { "hot" }), 0, if nth % 2 == 0 { 1 } else { -1 }));
    let steps: Vec<_> = steps.chain([Update(pair(1, "hot"), 0, 10_002), Update(pair(1, "rare"), 0, -9_999)]).collect();
    run(&table.pairs(WriteMode::Mirror).memory_limit(1 << 20), 1, steps).unwrap();
    assert_eq!(table.rows(), ["1|hot", "1|hot", "1|rare"]);
}

#[test]
fn an_epoch_larger_than_the_memory_limit_gives_the_same_table() {
    let inserts = (0..30_000).map(|key| put(key, "first", 0));
    let changes = (0..30_000).step_by(3).flat_map(|key| [retract(key, "first", 0), put(key, "second", key as u64 % 2)]);
    let steps: Vec<_> = inserts.chain(changes).collect();
    let mut expected: Vec<_> =
        (0..30_000).map(|k| format!("{k}|{}", if k % 3 == 0 { "second" } else { "first" })).collect();
    expected.sort();
    for mode in [WriteMode::Mirror, WriteMode::Upsert, WriteMode::Append] {
        let table = Table::new();
        let summary = run(&table.pairs(mode).memory_limit(1 << 20).optimize_write(false), 2, steps.clone()).unwrap();
        // Each worker needs about ten passes, which share their files.
        assert!(summary.commits.iter().all(|commit| commit.files_added <= 6), "{mode}: {summary:?}");
        assert!(table.rows() == expected, "{mode}");
    }
}
