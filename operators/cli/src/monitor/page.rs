//! The monitor's HTML page. `maud` escapes everything that is put into it, except the charts.

use std::sync::Arc;

use differential_deltalake_engine::committer::Activity;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::charts;
use super::display::{self, duration, number};
use super::view::{RunView, Status, TableView, VersionView};

const RUNS_A_PAGE: usize = 10;
const VERSIONS_A_PAGE: usize = 20;

const SPANS: [(&str, i64); 4] = [("5 min", 300), ("1 hour", 3600), ("1 day", 86_400), ("all", 0)];

const STAGES: [(Activity, &str); 6] = [
    (Activity::Start, "start"),
    (Activity::Input, "input"),
    (Activity::Apply, "apply"),
    (Activity::Write, "write"),
    (Activity::Commit, "commit"),
    (Activity::Finish, "finish"),
];

/// The parameters in the page's query string.
#[derive(Clone, Copy, Default)]
pub struct PageQuery {
    table: usize,
    /// How many seconds the charts go back, or 0 for the whole history.
    span: i64,
    /// How many of the latest runs are skipped.
    runs: usize,
    /// The last version that is listed.
    version: Option<u64>,
    /// If set, only the versions that hold this epoch are listed.
    epoch: Option<i64>,
}

impl PageQuery {
    pub fn parse(query_string: &str) -> Self {
        fn get<T: std::str::FromStr>(query_string: &str, wanted: &str) -> Option<T> {
            url::form_urlencoded::parse(query_string.as_bytes()).find(|(key, _)| key == wanted)?.1.trim().parse().ok()
        }
        Self {
            table: get(query_string, "table").unwrap_or(0),
            span: get::<u32>(query_string, "span").unwrap_or(0).into(),
            runs: get(query_string, "runs").unwrap_or(0),
            version: get(query_string, "version"),
            epoch: get(query_string, "epoch"),
        }
    }

    fn link(self) -> String {
        let version = self.version.map(|version| format!("&version={version}")).unwrap_or_default();
        format!("?table={}&span={}&runs={}{version}", self.table, self.span, self.runs)
    }
}

pub fn render(views: &[Arc<TableView>], mut query: PageQuery, now: i64) -> String {
    query.table = query.table.min(views.len().saturating_sub(1));
    let view = views.get(query.table);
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
                p #offline .problem hidden { "The monitor does not answer, so this page is out of date." }
                main {
                    header #top { h1 { "ddlake monitor" } span .quiet { (display::time(now)) " UTC" } }
                    section #tables { (tables(views, query, now)) }
                    @if let Some(view) = view { (table(view, query, now)) }
                }
            }
        }
    };
    page.into_string()
}

fn badge(name: &str) -> Markup {
    html! { span class={ "badge " (name) } { (name) } }
}

fn table_header(names: &[&str]) -> Markup {
    html! { thead { tr { @for name in names { th scope="col" { (name) } } } } }
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "–".into())
}

fn tables(views: &[Arc<TableView>], query: PageQuery, now: i64) -> Markup {
    html! { table {
        (table_header(&["Table", "Status", "Version", "Last commit", "Lag", "Files", "Size", "Dead rows"]))
        @for (nth, view) in views.iter().enumerate() {
            @let (streams, last) = (view.streams(), view.versions.back());
            @let lags = streams.values().filter(|(.., status)| status.is_active()).map(|(_, run, _)| run.record.lag_ms);
            @let statistic = |of: fn(&VersionView) -> i64| last.map(|last| of(last).max(0) as u64);
            tr .chosen[nth == query.table] {
                td .text title=(view.path) { a href=(PageQuery { table: nth, span: query.span, ..PageQuery::default() }.link()) { (view.title()) } }
                td {
                    @if view.error.is_some() || view.unreadable(now).is_some() { (badge("unreadable")) }
                    @else if view.read_at.is_none() { span .quiet { "reading…" } }
                    @else if let Some(worst) = streams.values().map(|(.., status)| *status).max() { (badge(worst.name())) }
                    @else { span .quiet { "no runs" } }
                }
                td { (or_dash(last.map(|last| last.version.version.to_string()))) }
                td { (or_dash(last.map(|last| duration(now.saturating_sub(last.time).max(0) as f64) + " ago"))) }
                td { (or_dash(lags.max().map(|lag| duration(lag as f64)))) }
                td { (or_dash(statistic(|last| last.table_statistics.files).map(number))) }
                td { (or_dash(statistic(|last| last.table_statistics.bytes).map(|bytes| indicatif::HumanBytes(bytes).to_string()))) }
                td { (or_dash(statistic(|last| last.table_statistics.dead_rows).map(number))) }
            }
        }
    } }
}

fn table(view: &TableView, query: PageQuery, now: i64) -> Markup {
    let mut runs: Vec<_> =
        view.runs.iter().rev().map(|(path, run)| (display::run_name(path), &**run, view.status(run))).collect();
    runs.sort_by_key(|(.., status)| !status.is_active());
    let shown: Vec<_> = runs.iter().copied().skip(query.runs).take(RUNS_A_PAGE).collect();
    html! {
        section #title {
            h2 { (view.title()) @if view.name.is_some() { " " span .quiet { (view.path) } } }
            @if let Some(error) = view.error.as_deref().or(view.unreadable(now)) {
                p .problem {
                    "The table cannot be read: " (error) "."
                    @if let Some(time) = view.read_at { " This is how it stood at " (display::time(time)) "." }
                }
            }
        }
        section #runs {
            h3 {
                "Runs"
                nav {
                    @if query.runs > 0 { a href=(PageQuery { runs: 0, ..query }.link()) { "latest" } }
                    @if runs.len().saturating_sub(query.runs) > RUNS_A_PAGE {
                        a href=(PageQuery { runs: query.runs + RUNS_A_PAGE, ..query }.link()) { "older" }
                    }
                }
            }
            @if shown.is_empty() { p .quiet { "No run has left a record here." } } @else { (run_list(&shown)) }
        }
        section #matrix { @if !shown.is_empty() { h3 { "Runs by stage" } (stage_matrix(&shown)) } }
        section #charts { (history(view, query, now, runs.first().is_some_and(|(.., status)| status.is_active()))) }
        section #find {
            h3 {
                "Versions"
                form {
                    input type="hidden" name="table" value=(query.table);
                    label { "Find epoch " input name="epoch" size="10" value=[query.epoch]; }
                }
            }
        }
        section #versions { (versions(view, query)) }
    }
}

fn problem_text(run: &RunView, status: Status) -> Option<String> {
    match status {
        Status::Lost => Some(format!(
            "No sign of life since {}. It was killed, or cannot reach the store.",
            display::time(run.alive_at)
        )),
        Status::Stalled => Some(format!("Nothing has become durable for {}.", duration(run.record.stalled_ms as f64))),
        _ => run.record.error.clone(),
    }
}

fn run_list(runs: &[(&str, &RunView, Status)]) -> Markup {
    html! { table {
        (table_header(&["Started", "Stream", "Status", "Duration", "Commits", "Added", "Removed", "Frontier", "Error"]))
        @for (name, run, status) in runs {
            @let record = &run.record;
            tr {
                td title={ "run " (name) } { (display::time(record.started)) }
                td .text title={ (record.write_mode) ", workers: " (record.workers) } { (record.app_id) }
                td { (badge(status.name())) }
                td { (duration(record.updated.abs_diff(record.started) as f64)) }
                @for count in [record.commits, record.rows_added, record.rows_removed] { td { (number(count)) } }
                td { (or_dash(record.durable_frontier.map(|frontier| frontier.to_string()))) }
                td .text .error { (problem_text(run, *status).unwrap_or_default()) }
            }
        }
    } }
}

fn stage_matrix(runs: &[(&str, &RunView, Status)]) -> Markup {
    html! { table .matrix {
        (table_header(&[&["Started", "Stream"][..], &STAGES.map(|(_, name)| name)].concat()))
        @for (_, run, status) in runs {
            @let record = &run.record;
            tr {
                td { (display::time(record.started)) }
                td .text { (record.app_id) }
                @for (stage, _) in STAGES {
                    @let (spent, is_last) = (record.stage_ms.get(&stage), record.stage == Some(stage));
                    @let rows = match stage {
                        Activity::Input => Some(record.updates_in),
                        Activity::Apply => Some(record.updates_applied),
                        Activity::Write => Some(record.rows_added),
                        Activity::Commit => Some(record.rows_added.saturating_add(record.rows_removed)),
                        Activity::Start | Activity::Finish => None,
                    };
                    @if is_last || spent.is_some() {
                        td class=(if is_last { status.name() } else { "finished" }) title=[problem_text(run, *status).filter(|_| is_last)] {
                            @if is_last { b { (status.name()) } } @else { "✓" }
                            " " (duration(spent.copied().unwrap_or(0) as f64))
                            @if let Some(rows) = rows { small { (number(rows)) " rows" } }
                        }
                    } @else { td .quiet { "–" } }
                }
            }
        }
    } }
}

fn history(view: &TableView, query: PageQuery, now: i64, is_active: bool) -> Markup {
    let (Some(first), Some(last)) = (view.versions.iter().find(|entry| entry.time > 0), view.versions.back()) else {
        return html! {};
    };
    let end = if is_active || query.span > 0 { view.read_at.unwrap_or(now).max(last.time) } else { last.time };
    let start =
        if query.span > 0 { end.saturating_sub(query.span * 1000) } else { first.time.min(end.saturating_sub(10_000)) };
    html! {
        h3 {
            "History"
            nav { @for (name, span) in SPANS {
                @if span == query.span { b { (name) } } @else { a href=(PageQuery { span, ..query }.link()) { (name) } }
            } }
        }
        div .charts { @for chart in charts::all(view, start..end) {
            figure { figcaption { (chart.title) } (PreEscaped(chart.svg)) }
        } }
    }
}

fn versions(view: &TableView, query: PageQuery) -> Markup {
    let is_wanted = |entry: &&Arc<VersionView>| match query.epoch {
        Some(epoch) => entry.version.epochs.as_ref().is_some_and(|epochs| epochs.contains(&epoch)),
        None => query.version.is_none_or(|last| entry.version.version <= last),
    };
    let mut versions = view.versions.iter().rev().filter(is_wanted);
    let shown: Vec<_> = versions.by_ref().take(VERSIONS_A_PAGE).collect();
    let epochs = |epochs: &std::ops::Range<i64>| match epochs.end.saturating_sub(1) {
        last if last <= epochs.start => last.to_string(),
        last => format!("{} to {last}", epochs.start),
    };
    html! {
        @if shown.is_empty() { p .quiet { "There is none among the latest " (number(view.versions.len() as u64)) " versions." } } @else {
            table {
                (table_header(&["Version", "Time", "Operation", "Stream", "Epochs", "Added", "Removed", "Latency", "Files", "Dead rows"]))
                @for entry in shown {
                    @let version = &entry.version;
                    tr {
                        td { (version.version) }
                        td { (display::time(entry.time)) }
                        td .text { (or_dash(version.operation.clone())) }
                        td .text { (or_dash(version.app_id.clone())) }
                        td { (or_dash(version.epochs.as_ref().map(epochs))) }
                        td { (or_dash(version.rows_added.map(number))) }
                        td { (or_dash(version.rows_removed.map(number))) }
                        td { (or_dash(entry.latency.map(|latency| duration(latency.as_secs_f64() * 1e3)))) }
                        td { (number(entry.table_statistics.files.max(0) as u64)) }
                        td { (number(entry.table_statistics.dead_rows.max(0) as u64)) }
                    }
                }
            }
        }
        nav {
            @if query.version.is_some() || query.epoch.is_some() { a href={ (PageQuery { version: None, ..query }.link()) "#find" } { "latest" } }
            @if let Some(next) = versions.next() { a href={ (PageQuery { version: Some(next.version.version), ..query }.link()) "#find" } { "older" } }
        }
    }
}
