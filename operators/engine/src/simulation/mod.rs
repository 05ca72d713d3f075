//! A deterministic simulation of writers, committer and store, checked against a naive model.
//!
//! One seed fixes a history of updates and every choice of what happens next: which message arrives, which put is lost
//! or lands late, when a run crashes or lingers beside its successor, when another program edits, compacts, vacuums,
//! restores, adds a column, cleans the log or replaces the table, when a job ends, when a
//! run of the stored index is lost, whether a restored view is wrong, and how many workers the next run has.
//! Every version is checked as it is committed, and so is every frontier that is called durable.
//!
//! `SIMULATION_SEEDS=N` runs the first N seeds, and `SIMULATION_SEED=S` replays one with a trace.

mod io;
mod model;
mod other_writers;
mod run;
mod stored_index;
mod stored_state;
mod table;

use std::panic::{AssertUnwindSafe, catch_unwind};

use differential_deltalake_core::error::{ErrorKind, panic_text};
use differential_deltalake_core::options::{SinkOptions, WriteMode};
use model::{Model, Story, Stream};
use rand::prelude::*;
use run::SimulatedRun;
use table::SimulatedTable;

const EPOCHS: usize = 8;

/// Parts of the error messages with which a run rightly stops after another program's action.
const STOPS: [&str; 6] = [
    "`on_restart = repair`, which",
    "was lost with its file",
    "(TAMPER)",
    "(RESTORE)",
    "was replaced",
    "was cleaned up",
];

/// A deliberate bug in the commit logic, which the simulation must notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sabotage {
    /// The committer does not recognise its own commit, and commits it again.
    BlindRetry,
    NoFencing,
    IgnoreRewrites,
    /// Files are reported before they are stored.
    ReportEarly,
    /// A writer applies a barrier without waiting for its own frontier.
    TrustTheBarrier,
    /// An unclear reply is taken for success.
    AssumeStored,
    ForgetTombstones,
    /// A compaction does not carry over the deletes made meanwhile.
    ForgetDeletes,
    /// Writers do not learn where a rewrite put their rows.
    IgnoreRemaps,
    /// Vacuum deletes files that wait for their commit.
    VacuumStaged,
    /// Eagerly flushed files are not read back after a retraction.
    ForgetReadBack,
    /// Rows are lost on their way to their owner.
    DropReshuffle,
    /// A file loses the rows that earlier passes gave it.
    ForgetOpenFile,
    /// The log is read only after a put.
    StayBehind,
    /// The index does not learn of rows that another program inserts.
    IgnoreInserts,
    /// Updates are not applied again after another program has edited their keys.
    NoRollback,
    /// Any number of files may have a deletion vector.
    NoVectorLimit,
    /// A run goes on after a restore has undone its commits.
    IgnoreUndo,
    /// A run does not check that its table is still the one at its path.
    IgnoreReplacement,
    /// A run does not check that the log still has the last version that it knows.
    IgnoreCleanup,
    /// A run does not learn of an added column.
    IgnoreColumn,

    /// A run that cannot be read is taken to have no entries.
    SkipLostRun,
    /// Writers are not told which rows of a newly covered file are dead.
    CoverDeadRows,
    /// A merge of state leaves one of its runs out.
    LoseMergedRun,
    /// The committer does not hear that a restored view differs from the table.
    SkipCheck,
    /// A writer reports a barrier before its state is stored.
    ReportStateEarly,
}

struct World {
    rng: StdRng,
    stream: Stream,
    story: Story,
    table: SimulatedTable,
    /// In `upsert`, where other programs' edits count, what the table must hold at each version.
    history: Vec<Model>,
    /// The deletion vectors that workers have stored.
    vectors: Vec<std::sync::Arc<roaring::RoaringBitmap>>,
    stores_state: bool,
    /// The runs of state that have been stored, by their ids.
    state_runs: Vec<stored_state::Counts>,
    sabotage: Option<Sabotage>,
    /// While this is true, faults are injected.
    injects_faults: bool,
    now: std::time::Duration,
    trace: bool,
}

impl World {
    fn draw_fault(&mut self, chance: f64) -> bool {
        self.injects_faults && self.rng.random_bool(chance)
    }

    fn note(&self, what: std::fmt::Arguments) {
        if self.trace {
            eprintln!("{what}");
        }
    }
}

fn simulate(seed: u64, sabotage: Option<Sabotage>, trace: bool) {
    let (mut rng, stream) = (StdRng::seed_from_u64(seed), Stream::of_seed(seed));
    let story = Story::random(stream, EPOCHS, seed.is_multiple_of(5), &mut rng);
    let (calm_from, crash_chance) = (rng.random_range(0..1500), *[0.0, 0.003, 0.02].choose(&mut rng).unwrap());
    let now = std::time::Duration::from_secs(1 << 30);
    let mut world = World {
        rng,
        stream,
        story,
        table: SimulatedTable::new(stream, seed.is_multiple_of(3), 0, seed),
        history: Vec::new(),
        vectors: Vec::new(),
        stores_state: seed % 7 < 3,
        state_runs: Vec::new(),
        sabotage,
        injects_faults: true,
        now,
        trace,
    };
    // The newest run is last. Any run before it has not yet learned that it was fenced.
    let mut runs: Vec<SimulatedRun> = Vec::new();
    for step in 0..100_000 {
        world.injects_faults = step < calm_from;
        world.now += std::time::Duration::from_millis(if world.rng.random_bool(0.005) { 70_000 } else { 1 });
        if world.draw_fault(0.0005) {
            world.replace_table();
        }
        if runs.last().is_none_or(|run| run.generation != world.table.generation()) || world.draw_fault(crash_chance) {
            runs.retain(|_| world.rng.random_bool(0.5));
            runs.push(SimulatedRun::claim(&mut world));
        }
        if world.draw_fault(0.01) {
            world.foreign_commit();
        }
        if world.draw_fault(0.01) {
            world.vacuum(runs.iter().map(|run| run.generation));
        }
        if world.draw_fault(0.002) {
            world.clean_log();
        }
        if world.draw_fault(0.004) {
            world.damage_run();
        }
        if world.draw_fault(0.05) {
            world.land_late_put();
        }
        let nth = world.rng.random_range(0..runs.len());
        let Some(outcome) = runs[nth].step(&mut world) else { continue };
        let run = runs.remove(nth);
        let newest = run.generation == world.table.generation();
        world.note(format_args!("a run ends: {outcome:?}"));
        match outcome.map_err(|error| (error.kind(), error.to_string())) {
            // Its files went with its table, so any read of them fails.
            Ok(()) | Err((ErrorKind::Table, _)) if run.table != world.table.id => {}
            Err((ErrorKind::Options, message)) if run.has_wrong_view && message.contains("logic has changed") => {}
            Ok(()) => {
                assert!(!run.has_wrong_view, "a wrong view was accepted");
                assert_eq!(world.story.bad_epoch, None, "a bad epoch was accepted");
                return run.check_durable(EPOCHS as i64, &world);
            }
            Err((ErrorKind::Data, message)) => {
                let bad = world.story.bad_epoch.unwrap_or_else(|| panic!("valid updates were refused: {message}"));
                return assert!(message.starts_with(&format!("epoch {bad}:")), "epoch {bad} is the bad one: {message}");
            }
            Err((ErrorKind::Fenced, _)) if !newest => {}
            Err((ErrorKind::Conflict, message)) if STOPS.iter().any(|cause| message.contains(cause)) => {}
            Err((ErrorKind::Storage, _)) => {}
            Err(other) => panic!("a run failed for no reason: {other:?}"),
        }
    }
    panic!("no run finishes");
}

fn failure(seed: u64, sabotage: Option<Sabotage>) -> Option<String> {
    catch_unwind(AssertUnwindSafe(|| simulate(seed, sabotage, false))).err().map(|panic| panic_text(&*panic).into())
}

/// In the first, another program rewrites two rows of one key with different sequences, of which the stored index has
/// one. In the second, it adds a file with a deletion vector after a commit has chosen the files to purge. In the third,
/// it deletes a row whose key one commit had deleted and inserted again. In the fourth, the first new epoch after a replay
/// changes no row, and cancels all of the state.
const RARE_SEEDS: [u64; 4] = [19_051, 653_202, 186_499, 10_250];

#[test]
fn every_version_equals_the_model_whatever_goes_wrong() {
    let number = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    if let Some(seed) = number("SIMULATION_SEED") {
        return simulate(seed, None, true);
    }
    let (seeds, threads) = (number("SIMULATION_SEEDS").unwrap_or(1000), std::thread::available_parallelism().unwrap());
    let share =
        |first: u64| (first..seeds).step_by(threads.get()).chain(RARE_SEEDS.into_iter().filter(move |_| first == 0));
    let describe = |seed| Some(format!("replay with SIMULATION_SEED={seed}: {}", failure(seed, None)?));
    let failures: Vec<String> = std::thread::scope(|scope| {
        let spawn = |first| scope.spawn(move || Vec::from_iter(share(first).filter_map(describe).take(10)));
        let threads: Vec<_> = (0..threads.get() as u64).map(spawn).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn each_break_of_the_protocol_is_caught() {
    use Sabotage::*;
    for sabotage in [
        BlindRetry,
        NoFencing,
        IgnoreRewrites,
        ReportEarly,
        TrustTheBarrier,
        AssumeStored,
        ForgetTombstones,
        ForgetDeletes,
        IgnoreRemaps,
        VacuumStaged,
        ForgetReadBack,
        DropReshuffle,
        ForgetOpenFile,
        StayBehind,
        IgnoreInserts,
        NoRollback,
        NoVectorLimit,
        IgnoreUndo,
        IgnoreReplacement,
        IgnoreCleanup,
        IgnoreColumn,
        SkipLostRun,
        CoverDeadRows,
        LoseMergedRun,
        SkipCheck,
        ReportStateEarly,
    ] {
        let caught = (0..1000).find_map(|seed| Some((seed, failure(seed, Some(sabotage))?)));
        let (seed, how) = caught.unwrap_or_else(|| panic!("{sabotage:?} went unnoticed"));
        assert_eq!(failure(seed, Some(sabotage)).as_ref(), Some(&how), "seed {seed} does not replay");
        assert_eq!(failure(seed, None), None);
        println!("{sabotage:?} is caught by seed {seed}: {}", how.lines().next().unwrap_or_default());
    }
}
