//! A table's history as SVG charts. They hold only numbers and no user text, so they need no escaping.

use std::ops::Range;

use plotters::prelude::*;

use super::display;
use super::view::{TableView, VersionView};

/// However many versions there are, a chart has this many points.
const POINTS: usize = 120;

const MAIN: RGBColor = RGBColor(9, 105, 218);
const SECOND: RGBColor = RGBColor(207, 112, 0);

pub struct Chart {
    pub title: &'static str,
    pub svg: String,
}

/// One value for each time bucket, or `None` for a gap.
type ChartLine = Vec<Option<f64>>;

/// Draws all charts for a span of milliseconds since 1970.
pub fn all(view: &TableView, span: Range<i64>) -> Vec<Chart> {
    let width = (span.end.saturating_sub(span.start) as f64 / POINTS as f64).max(1.0);
    let mut buckets = vec![Vec::<&VersionView>::new(); POINTS];
    let first = view.versions.partition_point(|entry| entry.time < span.start);
    for entry in view.versions.range(first..) {
        buckets[(((entry.time - span.start) as f64 / width) as usize).min(POINTS - 1)].push(entry);
    }
    let rate = |rows: fn(&VersionView) -> Option<u64>| -> ChartLine {
        let sum = |bucket: &[&VersionView]| {
            bucket.iter().filter_map(|entry| rows(entry)).fold(0.0, |sum, rows| sum + rows as f64)
        };
        buckets.iter().map(|bucket| Some(sum(bucket) * 1e3 / width)).collect()
    };
    let latency = |of: fn(&[f64]) -> f64| -> ChartLine {
        let millis = |bucket: &[&VersionView]| {
            bucket.iter().filter_map(|entry| Some(entry.latency?.as_secs_f64() * 1e3)).collect::<Vec<_>>()
        };
        buckets.iter().map(|bucket| Some(millis(bucket)).filter(|all| !all.is_empty()).map(|all| of(&all))).collect()
    };
    let level = |of: fn(&VersionView) -> i64| -> ChartLine {
        let mut last = first.checked_sub(1).map(|before| &*view.versions[before]);
        let level = |bucket: &Vec<_>| {
            last = bucket.last().copied().or(last);
            last.map(|entry| of(entry).max(0) as f64)
        };
        buckets.iter().map(level).collect()
    };
    let (mean, most) = (
        |all: &[f64]| all.iter().sum::<f64>() / all.len() as f64,
        |all: &[f64]| all.iter().copied().fold(0.0, f64::max),
    );
    let charts = [
        (
            "Throughput, rows a second",
            vec![
                ("added", rate(|entry| entry.version.rows_added)),
                ("removed", rate(|entry| entry.version.rows_removed)),
            ],
        ),
        ("Commit latency, ms", vec![("mean", latency(mean)), ("slowest", latency(most))]),
        ("Live files", vec![("", level(|entry| entry.table_statistics.files))]),
        ("Dead rows", vec![("", level(|entry| entry.table_statistics.dead_rows))]),
    ];
    // A chart that cannot be drawn stays empty, so that the rest of the page is still served.
    charts
        .into_iter()
        .map(|(title, lines)| Chart { title, svg: draw(&lines, span.start, width).unwrap_or_default() })
        .collect()
}

fn draw(lines: &[(&str, ChartLine)], start: i64, width: f64) -> Result<String, Box<dyn std::error::Error>> {
    let top = lines.iter().flat_map(|(_, line)| line).flatten().copied().fold(0.0, f64::max);
    let top = if top > 0.0 { top * 1.3 } else { 1.0 };
    let format = if width * POINTS as f64 > 86_400e3 { "%m-%d %H:%M" } else { "%H:%M:%S" };
    let (mut svg, ink) = (String::new(), RGBColor(89, 99, 110));
    {
        let area = SVGBackend::with_string(&mut svg, (580, 180)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(6)
            .margin_right(34)
            .x_label_area_size(20)
            .y_label_area_size(46)
            .build_cartesian_2d(0.0..POINTS as f64, 0.0..top)?;
        let font = ("sans-serif", 14).into_font().color(&ink);
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(ink.mix(0.15))
            .axis_style(ink.mix(0.4))
            .label_style(font.clone())
            .x_labels(5)
            .y_labels(7)
            .x_label_formatter(&|at| display::instant(start.saturating_add((at * width) as i64), format))
            .y_label_formatter(&|value| display::short(*value))
            .draw()?;
        for ((name, line), color) in lines.iter().zip([MAIN, SECOND]).rev() {
            let mut points = line.iter().zip(0..).map(|(value, at)| Some((f64::from(at) + 0.5, (*value)?))).peekable();
            let mut series = chart.draw_series(LineSeries::new([], color))?;
            // A time without commits is a gap.
            while points.peek().is_some() {
                let segment: Vec<_> = points.by_ref().skip_while(Option::is_none).map_while(|point| point).collect();
                let dot = if segment.len() == 1 { 2 } else { 0 };
                series = chart.draw_series(LineSeries::new(segment, color.filled().stroke_width(2)).point_size(dot))?;
            }
            series.label(*name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], color.stroke_width(2)));
        }
        if lines.len() > 1 {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperRight)
                .margin(2)
                .background_style(WHITE.mix(0.8))
                .label_font(font)
                .draw()?;
        }
        area.present()?;
    }
    Ok(svg)
}
