//! The page's lists of versions: a table's latest ones, and a run's slowest.

use std::ops::Range;

use maud::{Markup, html};

use super::grid::{Column, Row, grid, name, or_dash, text};
use super::{DEAD_ROWS, PageQuery, runs};
use crate::monitor::display::{self, duration, number};
use crate::monitor::runs::RunView;
use crate::monitor::view::{TableView, VersionView};

const VERSIONS_A_PAGE: usize = 20;
const SLOWEST: usize = 10;

pub fn latest(view: &TableView, query: &PageQuery) -> Markup {
    let epoch = query.epoch.as_ref().map(|typed| typed.trim().parse::<i64>().map_err(|_| typed));
    let is_wanted = |entry: &&VersionView| match epoch {
        Some(Ok(epoch)) => entry.version.epochs.as_ref().is_some_and(|epochs| epochs.contains(&epoch)),
        _ => query.version.is_none_or(|last| entry.version.version <= last),
    };
    let mut versions = view.versions.iter().rev().map(|entry| &**entry).filter(is_wanted);
    let shown: Vec<_> = versions.by_ref().take(VERSIONS_A_PAGE).collect();
    html! { @if !view.versions.is_empty() {
        h3 {
            "Versions"
            form action="#versions" {
                input type="hidden" name="table" value=(view.path);
                input type="hidden" name="span" value=(query.span);
                label { "Find epoch " input name="epoch" size="10" value=[&query.epoch]; }
            }
        }
        @if let Some(Err(typed)) = epoch {
            p .problem role="alert" { "“" (typed) "” is not an epoch. Type a whole number without separators, such as 1000." }
        } @else if shown.is_empty() {
            p .quiet { "There is none among the latest " (number(view.versions.len() as u64)) " versions." }
        } @else {
            (list(view, &shown, query))
        }
        nav {
            @if query.version.is_some() || epoch.is_some() { a data-key="latest" href=(query.versions_link(None)) { "latest" } }
            @if let Some(next) = versions.next().filter(|_| epoch.is_none()) {
                a data-key="older" href=(query.versions_link(Some(next.version.version))) { "older" }
            }
        }
    } }
}

pub fn slowest(view: &TableView, run: &RunView, query: &PageQuery) -> Markup {
    let is_timed = |entry: &&VersionView| entry.run.as_ref() == Some(&run.id) && entry.latency.is_some();
    let mut commits: Vec<_> = view.versions.iter().map(|entry| &**entry).filter(is_timed).collect();
    commits.sort_by_key(|entry| std::cmp::Reverse(entry.latency));
    html! {
        h3 { "Slowest commits" }
        @if commits.is_empty() { p .quiet { "The table's latest versions have no timed commit of this run." } }
        @else { (list(view, &commits[..commits.len().min(SLOWEST)], query)) }
    }
}

fn list(view: &TableView, versions: &[&VersionView], query: &PageQuery) -> Markup {
    const COLUMNS: [Column; 10] = [
        ("Version", ""),
        ("Time", ""),
        ("Operation", ""),
        runs::STREAM,
        ("Epochs", "The steps of the input, such as files, that the version adds to the table."),
        ("Added", "The rows that it wrote."),
        ("Removed", "The rows that it deleted."),
        ("Latency", "The time from the decision to commit until the version was stored."),
        ("Files", "The table's data files after it."),
        DEAD_ROWS,
    ];
    let epochs = |epochs: &Range<i64>| match epochs.end.saturating_sub(1) {
        last if last <= epochs.start => last.to_string(),
        last => format!("{} to {last}", epochs.start),
    };
    let row = |entry: &&VersionView| {
        let (version, run) = (&entry.version, entry.run.as_ref().filter(|id| view.runs.contains_key(*id)));
        let stream = name(version.app_id.as_deref().unwrap_or("–"));
        let cells = [
            text(version.version.to_string()),
            text(display::time(entry.time)),
            name(version.operation.as_deref().unwrap_or("–")),
            html! { @if run.is_some() { a href=(query.link(|query| query.run = run.cloned())) { (stream) } } @else { (stream) } },
            or_dash(version.epochs.as_ref().map(epochs)),
            or_dash(version.rows_added.map(number)),
            or_dash(version.rows_removed.map(number)),
            or_dash(entry.latency.map(|latency| duration(latency.as_secs_f64() * 1e3))),
            text(number(entry.table_statistics.files.max(0) as u64)),
            text(number(entry.table_statistics.dead_rows.max(0) as u64)),
        ];
        Row::new(version.version, cells)
    };
    grid(&COLUMNS, versions.iter().map(row), &[])
}
