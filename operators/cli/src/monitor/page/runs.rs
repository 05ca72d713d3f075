//! The page's lists of runs: how they stand, how far they are behind their inputs, and where their time went.

use differential_deltalake_delta::stream::run_record::InputRecord;
use differential_deltalake_engine::committer::Activity;
use maud::{Markup, html};

use super::PageQuery;
use super::grid::{Column, Row, grid, name, or_dash, text};
use crate::monitor::display::{self, duration, number};
use crate::monitor::runs::{RunView, Status};
use crate::monitor::view::TableView;

const RUNS_A_PAGE: usize = 10;

pub const STREAM: Column = ("Stream", "A writer's app_id. A new run goes on where the stream's last run stopped.");
pub const LAG: Column =
    ("Lag", "How long the oldest input that is not in the table has waited, as of the run's last heartbeat.");
pub const REJECTED: Column =
    ("Rejected", "The bad records, and the whole files, that the run has listed in its rejects file.");
const STARTED: Column = ("Started", "When the run began, in UTC. A run is one process's work on one stream.");

const STATUSES: [Column; 8] = [
    ("waiting for data", "The run is alive, and has had no rows from which to make the table."),
    ("running", "The run is alive."),
    ("retrying", "The run has met an error that may pass, and keeps trying."),
    ("stalled", "Work has been waiting for a long time, and nothing has been committed."),
    ("lost", "The run has missed three heartbeats. It was killed, or cannot reach the store."),
    ("failed", "The run ended with an error."),
    ("replaced", "A newer run or a restore took over the stream."),
    ("finished", "The run committed all that it had read."),
];

const STAGES: [(Activity, Column); 6] = [
    (Activity::Start, ("start", "Claiming the table, and reading its keys into the index.")),
    (Activity::Input, ("input", "Waiting for input, or reading and transforming it.")),
    (Activity::Apply, ("apply", "Looking the updates up in the index.")),
    (Activity::Write, ("write", "Encoding and storing data files.")),
    (Activity::Commit, ("commit", "Putting the version into the log.")),
    (Activity::Finish, ("finish", "The last compactions and the last checkpoint.")),
];

pub fn badge(status: Status) -> Markup {
    html! { span class={ "badge " (status.name()) } { (status.name()) @if status == Status::Waiting { " for data" } } }
}

/// For example `1,200 files`. `unit` is a plural.
fn amount(count: u64, unit: &str) -> String {
    format!("{} {}", number(count), unit.strip_suffix('s').filter(|_| count == 1).unwrap_or(unit))
}

pub fn rejected(records: u64, files: u64) -> Markup {
    let counts = [(records, "records"), (files, "files")].into_iter().filter(|(count, _)| *count > 0);
    let counts: Vec<_> = counts.map(|(count, unit)| amount(count, unit)).collect();
    html! { @if counts.is_empty() { "0" } @else { span .badge .stalled { (counts.join(", ")) } } }
}

pub fn of_table(view: &TableView, query: &PageQuery) -> Markup {
    let mut runs: Vec<_> = view.runs.values().rev().map(|run| &**run).collect();
    runs.sort_by_key(|run| !run.status.is_active());
    let shown: Vec<_> = runs.iter().copied().skip(query.runs).take(RUNS_A_PAGE).collect();
    let heading = html! {
        "Runs"
        nav {
            @if query.runs > 0 { a data-key="latest" href=(query.link(|query| query.runs = 0)) { "latest" } }
            @if runs.len().saturating_sub(query.runs) > RUNS_A_PAGE {
                a data-key="older" href=(query.link(|query| query.runs += RUNS_A_PAGE)) { "older" }
            }
        }
    };
    sections(heading, &shown, query)
}

pub fn of_run(run: &RunView, query: &PageQuery) -> Markup {
    let record = &run.record;
    let heading = html! {
        span .name { "Run " (run.id) }
        span .quiet {
            (record.write_mode) ", " (amount(record.workers as u64, "workers"))
            @if record.restarts > 0 { ", " (amount(record.restarts, "restarts")) " after errors" }
        }
    };
    sections(heading, &[run], query)
}

fn sections(heading: Markup, runs: &[&RunView], query: &PageQuery) -> Markup {
    html! {
        section #runs {
            h3 { (heading) }
            @if runs.is_empty() { p .quiet { "No run has left a record here." } } @else { (list(runs, query)) }
        }
        section #inputs { (inputs(runs)) }
        section #matrix { @if !runs.is_empty() { h3 { "Time by stage" } (stage_matrix(runs)) } }
    }
}

fn problem(run: &RunView) -> Option<String> {
    let retrying = run.record.retrying.as_ref().map(|error| format!("It is trying again after this: {error}"));
    match run.status {
        Status::Lost => Some(format!(
            "No sign of life since {}. It was killed, or cannot reach the store.",
            display::time(run.alive_at)
        )),
        Status::Stalled => Some(format!(
            "Nothing has been committed for {}. {}",
            duration(run.record.stalled_ms as f64),
            retrying.unwrap_or_default()
        )),
        Status::Retrying => retrying,
        _ => run.record.error.clone(),
    }
}

fn list(runs: &[&RunView], query: &PageQuery) -> Markup {
    const COLUMNS: [Column; 9] = [
        STARTED,
        STREAM,
        ("Status", ""),
        ("Duration", ""),
        ("Commits", "The versions in which the run wrote its input. Compactions do not count."),
        ("Added", "The rows that it wrote. An update adds one row and removes one."),
        ("Removed", "The rows that it deleted."),
        REJECTED,
        ("Frontier", "The first epoch that is not in the table yet. An epoch is a step of the input, such as a file."),
    ];
    let row = |run: &&RunView| {
        let (record, link) = (&run.record, query.link(|query| query.run = Some(run.id.clone())));
        let cells = [
            html! { a href=(link) { (display::time(record.started)) } },
            name(&record.app_id),
            badge(run.status),
            text(duration(record.updated.abs_diff(record.started) as f64)),
            text(number(record.commits)),
            text(number(record.rows_added)),
            text(number(record.rows_removed)),
            rejected(record.rejected_records, record.rejected_files),
            or_dash(record.durable_frontier.map(|frontier| frontier.to_string())),
        ];
        Row { problem: problem(run), ..Row::new(&run.id, cells) }
    };
    grid(&COLUMNS, runs.iter().map(row), &STATUSES)
}

/// The inputs of the runs that are active.
fn inputs(runs: &[&RunView]) -> Markup {
    const COLUMNS: [Column; 4] =
        [("Input", ""), STREAM, ("Behind", "How much the input has that is not in the table yet."), LAG];
    let row = |run: &RunView, InputRecord { name: input, unit, backlog, lag_ms }: &InputRecord| {
        let cells =
            [name(input), name(&run.record.app_id), text(amount(*backlog, unit)), text(duration(*lag_ms as f64))];
        Row::new(format!("{} {input}", run.id), cells)
    };
    let active = runs.iter().filter(|run| run.status.is_active());
    let rows: Vec<_> = active.flat_map(|run| run.record.inputs.iter().map(|input| row(run, input))).collect();
    html! { @if !rows.is_empty() { h3 { "Inputs" } (grid(&COLUMNS, rows, &[])) } }
}

fn stage_matrix(runs: &[&RunView]) -> Markup {
    let cell = |run: &RunView, stage: Activity| {
        let record = &run.record;
        let (spent, is_last) = (record.stage_ms.get(&stage), record.stage == Some(stage));
        let rows = match stage {
            Activity::Input => Some(record.updates_in),
            Activity::Apply => Some(record.updates_applied),
            Activity::Write => Some(record.rows_added),
            Activity::Commit => Some(record.rows_added.saturating_add(record.rows_removed)),
            Activity::Start | Activity::Finish => None,
        };
        html! {
            @if is_last || spent.is_some() {
                div class={ "stage " (if is_last { run.status.name() } else { "finished" }) } {
                    @if is_last { b { (run.status.name()) } } @else { "✓" }
                    " " (duration(spent.copied().unwrap_or(0) as f64))
                    @if let Some(rows) = rows { " " small { (amount(rows, "rows")) } }
                }
            } @else { "–" }
        }
    };
    let row = |run: &&RunView| {
        let first = [text(display::time(run.record.started)), name(&run.record.app_id)];
        Row::new(&run.id, [&first[..], &STAGES.map(|(stage, _)| cell(run, stage))].concat())
    };
    grid(&[&[STARTED, STREAM][..], &STAGES.map(|(_, column)| column)].concat(), runs.iter().map(row), &[])
}
