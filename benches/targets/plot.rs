//! Latency and throughput against the updates in an epoch.

use std::path::Path;

use plotters::prelude::*;

use crate::common::Failure;

const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];

fn short(number: &f64) -> String {
    match number.round() {
        number if number >= 1e6 => format!("{}M", number / 1e6),
        number if number >= 1e3 => format!("{}k", number / 1e3),
        _ => format!("{number:.1}").trim_end_matches(".0").into(),
    }
}

/// Each writer has its seconds an epoch, for each of `sizes`.
pub fn draw(path: &Path, sizes: &[usize], writers: [(&str, &[f64]); 3]) -> Result<(), Failure> {
    type Figure = fn(f64, f64) -> f64;
    // One legend serves both, in a corner that no line reaches.
    let figures: [(&str, Figure, _); 2] = [
        ("Milliseconds until durable", |_, seconds| seconds * 1e3, None),
        ("Updates a second", |size, seconds| size / seconds, Some(SeriesLabelPosition::LowerRight)),
    ];
    let page = SVGBackend::new(path, (900, 360)).into_drawing_area();
    page.fill(&WHITE)?;
    for (area, (title, figure, legend)) in page.split_evenly((1, 2)).iter().zip(figures) {
        let points = |seconds: &[f64]| -> Vec<_> {
            sizes.iter().zip(seconds).map(|(size, seconds)| (*size as f64, figure(*size as f64, *seconds))).collect()
        };
        let all = || writers.iter().flat_map(|(_, seconds)| points(seconds));
        let (low, high) = all().fold((f64::MAX, 0.0), |(low, high), (_, y)| (y.min(low), y.max(high)));
        let heights = 10f64.powf(low.log10().floor())..10f64.powf(high.log10().ceil());
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 20))
            .margin(18)
            .x_label_area_size(42)
            .y_label_area_size(42)
            .build_cartesian_2d((1.0..all().map(|(x, _)| x).fold(1.0, f64::max)).log_scale(), heights.log_scale())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .x_desc("Updates an epoch, into 10M rows")
            .x_label_formatter(&short)
            .y_label_formatter(&short)
            .draw()?;
        for ((name, seconds), colour) in writers.iter().zip(COLOURS) {
            let line = LineSeries::new(points(seconds), colour.filled().stroke_width(2)).point_size(3);
            let sample = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2));
            chart.draw_series(line)?.label(*name).legend(sample);
        }
        if let Some(position) = legend {
            chart.configure_series_labels().position(position).label_font(("sans-serif", 15)).draw()?;
        }
    }
    Ok(page.present()?)
}
