//! A table's history as SVG charts. They hold only numbers and no user text, so they need no escaping.

use std::ops::Range;

use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use super::PageQuery;
use super::grid::{Column, glossary};
use crate::monitor::display;
use crate::monitor::view::{TableView, VersionView};

const SPANS: [(&str, u32); 4] = [("5 min", 300), ("1 hour", 3600), ("1 day", 86_400), ("all", 0)];

/// However many versions there are, a chart has at most about this many points.
const MAX_POINTS: i64 = 150;

/// The seconds for which a point may stand. Beyond them, it stands for whole days.
const PERIODS: [i64; 11] = [1, 2, 5, 10, 30, 60, 300, 600, 1800, 3600, 21_600];

/// The colours of a chart's lines, which `page.css` repeats for their names.
const COLORS: [RGBColor; 2] = [RGBColor(9, 105, 218), RGBColor(188, 76, 0)];

const TERMS: [Column; 4] = [
    ("Rows a second", "The rows of a period's commits, divided by its length. A longer period flattens a burst."),
    ("Commit latency", "The time from the decision to commit until the version is stored."),
    ("Live files", "The data files of the latest version."),
    super::DEAD_ROWS,
];

/// One value for each period, or `None` for a gap.
type ChartLine = Vec<Option<f64>>;

/// A span of time, cut into equal periods. Times are in milliseconds since 1970.
struct Timeline<'a> {
    start: i64,
    period: i64,
    /// The versions of each period.
    buckets: Vec<Vec<&'a VersionView>>,
    /// The last version before them.
    before: Option<&'a VersionView>,
}

impl<'a> Timeline<'a> {
    fn new(view: &'a TableView, span: Range<i64>) -> Self {
        let least = span.end.saturating_sub(span.start) / MAX_POINTS;
        let round = PERIODS.into_iter().map(|seconds| seconds * 1000).find(|period| *period >= least);
        let period = round.unwrap_or((least / 86_400_000 + 1) * 86_400_000);
        // Periods begin at round times, so that a commit stays in the same one as the span moves on.
        let start = span.start - span.start.rem_euclid(period);
        let bucket = |time: i64| (time.saturating_sub(start) / period) as usize;
        let first = view.versions.partition_point(|entry| entry.time < start);
        let mut buckets = vec![Vec::new(); bucket(span.end) + 1];
        view.versions.range(first..).for_each(|entry| buckets[bucket(entry.time)].push(&**entry));
        Self { start, period, buckets, before: first.checked_sub(1).map(|before| &*view.versions[before]) }
    }

    fn rate(&self, rows: fn(&VersionView) -> Option<u64>) -> ChartLine {
        let sum = |bucket: &[&VersionView]| {
            bucket.iter().filter_map(|entry| rows(entry)).fold(0.0, |sum, rows| sum + rows as f64)
        };
        self.buckets.iter().map(|bucket| Some(sum(bucket) * 1e3 / self.period as f64)).collect()
    }

    fn latency(&self, of: fn(&[f64]) -> f64) -> ChartLine {
        let millis = |bucket: &[&VersionView]| {
            bucket.iter().filter_map(|entry| Some(entry.latency?.as_secs_f64() * 1e3)).collect::<Vec<_>>()
        };
        self.buckets
            .iter()
            .map(|bucket| Some(millis(bucket)).filter(|all| !all.is_empty()).map(|all| of(&all)))
            .collect()
    }

    fn level(&self, of: fn(&VersionView) -> i64) -> ChartLine {
        let mut last = self.before;
        let level = |bucket: &Vec<_>| {
            last = bucket.last().copied().or(last);
            last.map(|entry| of(entry).max(0) as f64)
        };
        self.buckets.iter().map(level).collect()
    }

    /// The versions of the first period in which `line` is highest.
    fn peak(&self, line: &ChartLine) -> &[&'a VersionView] {
        let top = line.iter().flatten().copied().fold(0.0, f64::max);
        line.iter().position(|value| top > 0.0 && *value == Some(top)).map_or(&[], |at| &self.buckets[at])
    }

    /// Draws a chart, and names `versions` as those of its peak.
    fn figure(&self, title: &str, lines: &[(&str, ChartLine)], versions: &[&VersionView], query: &PageQuery) -> Markup {
        let numbers = versions.first().zip(versions.last()).map(|(a, b)| (a.version.version, b.version.version));
        html! { figure {
            figcaption {
                span { (title) @for (name, _) in lines { @if !name.is_empty() { " " b { (name) } } } }
                @if let Some((first, last)) = numbers {
                    a href=(query.versions_link(Some(last))) {
                        @if first == last { "peak at version " (last) } @else { "peak at versions " (first) " to " (last) }
                    }
                }
            }
            // A chart that cannot be drawn stays empty, so that the rest of the page is still served.
            (PreEscaped(self.draw(lines).unwrap_or_default()))
        } }
    }

    fn draw(&self, lines: &[(&str, ChartLine)]) -> Result<String, Box<dyn std::error::Error>> {
        let top = lines.iter().flat_map(|(_, line)| line).flatten().copied().fold(0.0, f64::max);
        let (top, points) = (if top > 0.0 { top * 1.1 } else { 1.0 }, self.buckets.len() as f64);
        let format = if self.period as f64 * points > 86_400e3 { "%m-%d %H:%M" } else { "%H:%M:%S" };
        let time = |at: &f64| display::instant(self.start.saturating_add((at * self.period as f64) as i64), format);
        let (mut svg, ink) = (String::new(), RGBColor(89, 99, 110));
        {
            let area = SVGBackend::with_string(&mut svg, (580, 180)).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(8)
                .margin_right(50)
                .x_label_area_size(24)
                .y_label_area_size(56)
                .build_cartesian_2d(0.0..points, 0.0..top)?;
            chart
                .configure_mesh()
                .disable_x_mesh()
                .max_light_lines(0)
                .bold_line_style(ink.mix(0.15))
                .axis_style(ink.mix(0.4))
                .label_style(("sans-serif", 14).into_font().color(&ink))
                .x_labels(4)
                .y_labels(6)
                .x_label_formatter(&time)
                .y_label_formatter(&|value| display::short(*value))
                .draw()?;
            for ((_, line), color) in lines.iter().zip(COLORS).rev() {
                let mut points =
                    line.iter().zip(0..).map(|(value, at)| Some((f64::from(at) + 0.5, (*value)?))).peekable();
                // A time without commits is a gap.
                while points.peek().is_some() {
                    let segment: Vec<_> =
                        points.by_ref().skip_while(Option::is_none).map_while(|point| point).collect();
                    let dot = if segment.len() == 1 { 2 } else { 0 };
                    chart.draw_series(LineSeries::new(segment, color.filled().stroke_width(2)).point_size(dot))?;
                }
            }
            area.present()?;
        }
        Ok(svg)
    }
}

pub fn history(view: &TableView, query: &PageQuery, now: i64) -> Markup {
    let (Some(first), Some(last)) = (view.versions.iter().find(|entry| entry.time > 0), view.versions.back()) else {
        return html! {};
    };
    let is_moving = query.span > 0 || view.runs.values().any(|run| run.status.is_active());
    let end = if is_moving { view.read_at.unwrap_or(now).max(last.time) } else { last.time };
    let start = if query.span > 0 { end - i64::from(query.span) * 1000 } else { first.time.min(end - 10_000) };
    let timeline = Timeline::new(view, start..end);

    let (added, removed) =
        (timeline.rate(|entry| entry.version.rows_added), timeline.rate(|entry| entry.version.rows_removed));
    let busiest = timeline.peak(&added.iter().zip(&removed).map(|(a, b)| Some((*a)?.max((*b)?))).collect());
    let throughput = format!("Rows a second, averaged over {}:", display::period(timeline.period));
    let mean = timeline.latency(|all| all.iter().sum::<f64>() / all.len() as f64);
    let most = timeline.latency(|all| all.iter().copied().fold(0.0, f64::max));
    let slowest = timeline.peak(&most).iter().copied().max_by_key(|entry| entry.latency);
    let level = |title, of| {
        let line = timeline.level(of);
        let peak = timeline.peak(&line).last().copied();
        timeline.figure(title, &[("", line)], peak.as_slice(), query)
    };
    html! {
        h3 {
            "History"
            nav { @for (name, span) in SPANS {
                @if span == query.span { b { (name) } } @else { a href={ (query.link(|query| query.span = span)) "#charts" } { (name) } }
            } }
        }
        div .charts {
            (timeline.figure(&throughput, &[("added", added), ("removed", removed)], busiest, query))
            (timeline.figure("Commit latency, ms:", &[("mean", mean), ("slowest", most)], slowest.as_slice(), query))
            (level("Live files", |entry| entry.table_statistics.files))
            (level("Dead rows", |entry| entry.table_statistics.dead_rows))
        }
        (glossary(&TERMS))
    }
}
