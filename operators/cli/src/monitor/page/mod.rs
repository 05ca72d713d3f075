//! The monitor's HTML page. `maud` escapes everything that is put into it, except the charts.
//!
//! `page.js` fetches the page again and again, and changes the one on the screen to match. It recognises an element by its
//! `id` or `data-key`, or else by its place.

mod advice;
mod charts;
mod grid;
mod query;
mod runs;
mod versions;

use std::sync::Arc;

use maud::{DOCTYPE, Markup, html};
pub use query::PageQuery;

use self::grid::{Column, Row, grid, or_dash};
use super::advisor::Review;
use super::display::{self, duration, number};
use super::runs::RunView;
use super::view::{TableView, VersionView};

const DEAD_ROWS: Column = ("Dead rows", "Rows that are deleted, and still take space in a file until it is compacted.");

/// `review` gives the advice for one of the `views`.
pub fn render(
    views: &[Arc<TableView>],
    review: impl Fn(usize) -> Option<Arc<Review>>,
    mut query: PageQuery,
    now: i64,
) -> String {
    let chosen = views.iter().position(|view| query.table.as_ref().is_none_or(|path| *path == view.path));
    let view = chosen.map(|nth| &*views[nth]);
    query.table = view.map(|view| view.path.clone()).or(query.table);
    let review = chosen.filter(|nth| !views[*nth].versions.is_empty()).map(review);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (view.map_or("", |view| view.title())) " · ddlake monitor" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script src="page.js" defer {}
            }
            body {
                p #offline .problem role="alert" hidden { "The monitor does not answer, so this page is out of date." }
                main {
                    header #top { h1 { "ddlake monitor" } span .quiet { (display::time(now)) " UTC" } }
                    section #tables { (tables(views, &query, now)) }
                    @if let Some(view) = view {
                        (table(view, review.map(|review| advice::of_table(review.as_deref())), &query, now))
                    } @else {
                        p .problem { "This monitor does not watch the table " (query.table.unwrap_or_default()) ". Choose one above." }
                    }
                }
            }
        }
    };
    page.into_string()
}

fn tables(views: &[Arc<TableView>], query: &PageQuery, now: i64) -> Markup {
    const COLUMNS: [Column; 9] = [
        ("Table", ""),
        ("Status", "The worst status among the latest runs of the table's streams."),
        ("Version", "The number of the table's latest commit."),
        ("Last commit", ""),
        runs::LAG,
        runs::REJECTED,
        ("Files", "The data files of the latest version."),
        ("Size", "Their total size."),
        DEAD_ROWS,
    ];
    let row = |view: &Arc<TableView>| {
        let (streams, last) = (view.streams(), view.versions.back());
        let lag = streams.values().filter(|run| run.status.is_active()).map(|run| run.record.lag_ms).max();
        let total = |of: fn(&RunView) -> u64| streams.values().map(|run| of(run)).fold(0, u64::saturating_add);
        let statistic = |of: fn(&VersionView) -> i64| last.map(|last| of(last).max(0) as u64);
        let own = PageQuery { table: Some(view.path.clone()), span: query.span, ..PageQuery::default() };
        let is_chosen = own.table == query.table;
        let cells = [
            html! { a .name href=(own.link(|_| {})) title=(view.path) aria-current=[is_chosen.then_some("true")] { (view.title()) } },
            html! {
                @if view.error.is_some() || view.unreadable(now).is_some() { span .badge .failed { "unreadable" } }
                @else if view.read_at.is_none() { span .quiet { "reading…" } }
                @else if let Some(worst) = streams.values().map(|run| run.status).max() { (runs::badge(worst)) }
                @else { span .quiet { "no runs" } }
            },
            or_dash(last.map(|last| last.version.version.to_string())),
            or_dash(last.map(|last| duration(now.saturating_sub(last.time).max(0) as f64) + " ago")),
            or_dash(lag.map(|lag| duration(lag as f64))),
            runs::rejected(total(|run| run.record.rejected_records), total(|run| run.record.rejected_files)),
            or_dash(statistic(|last| last.table_statistics.files).map(number)),
            or_dash(
                statistic(|last| last.table_statistics.bytes).map(|bytes| indicatif::HumanBytes(bytes).to_string()),
            ),
            or_dash(statistic(|last| last.table_statistics.dead_rows).map(number)),
        ];
        Row::new(&view.path, cells)
    };
    grid(&COLUMNS, views.iter().map(row), &[])
}

fn table(view: &TableView, advice: Option<Markup>, query: &PageQuery, now: i64) -> Markup {
    html! {
        section #title {
            h2 { (view.title()) @if view.name.is_some() { " " span .quiet { (view.path) } } }
            @if let Some(error) = view.error.as_deref().or(view.unreadable(now)) {
                p .problem {
                    "The table cannot be read: " (error) "."
                    @if let Some(time) = view.read_at { " This is how it stood at " (display::time(time)) "." }
                }
            } @else if view.read_at.is_some() && view.versions.is_empty() {
                p .quiet { "The table has no version yet. The first rows that are loaded will make it." }
            }
        }
        @match query.run.as_ref().map(|id| view.runs.get(id)) {
            None => {
                (runs::of_table(view, query))
                section #charts { (charts::history(view, query, now)) }
                section #advice { (advice.unwrap_or_default()) }
                section #versions { (versions::latest(view, query)) }
            }
            Some(run) => {
                nav #back { a href=(query.link(|query| query.run = None)) { "All runs" } }
                @if let Some(run) = run {
                    (runs::of_run(run, query))
                    section #slowest { (versions::slowest(view, run, query)) }
                    section #time { (advice::of_run(&run.record)) }
                    section #advice { (advice.unwrap_or_default()) }
                } @else {
                    p .problem { "The table has no record of this run. Vacuum removes old records." }
                }
            }
        }
    }
}
