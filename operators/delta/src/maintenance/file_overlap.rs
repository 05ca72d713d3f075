//! Measures how much the files' ranges of a column overlap, which decides how well data skipping works.

use arrow::array::Array;
use arrow::compute::{concat, rank};
use differential_deltalake_core::row::table_layout::TableLayout;

use crate::data_files::statistics;
use crate::log::actions::Add;

/// Whether files can get bounds for the column at all.
pub fn has_bounds(layout: &TableLayout, at: usize) -> bool {
    let data_type = layout.table.field(at).data_type();
    let before = layout.data.iter().take_while(|other| **other != at).take(layout.table_spec.stats_columns);
    layout.data.binary_search(&at).is_ok()
        && (data_type.is_primitive() || data_type.is_string())
        && before.map(|other| statistics::columns_in(layout.table.field(*other))).sum::<usize>()
            < layout.table_spec.stats_columns
}

/// The fraction of pairs of files whose ranges of a column overlap. It is 1 if the rows are in no order.
///
/// A file with one value or none overlaps nothing, since no order could do better. A file without statistics, or with
/// malformed ones, overlaps all others.
pub fn share(layout: &TableLayout, files: &[&Add], at: usize) -> f64 {
    let (name, data_type) = (layout.physical[at].name(), layout.table.field(at).data_type());
    let (mut ends, mut unknown) = (Vec::new(), 0);
    for file in files {
        let all: statistics::StatisticsObject =
            file.stats.as_deref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let bound = |side: &str| statistics::bound(statistics::object(all.get(side).copied()).get(name)?, data_type);
        match bound("minValues").zip(bound("maxValues")) {
            Some((min, max)) => ends.extend([min, max]),
            None => unknown += usize::from(!all.contains_key("nullCount")),
        }
    }
    let ends: Vec<&dyn Array> = ends.iter().map(|end| &**end).collect();
    // `concat` fails if no file has bounds, and then there is nothing to rank.
    let ranks = concat(&ends).and_then(|ends| rank(&ends, None)).unwrap_or_default();
    let (mut mins, maxes): (Vec<_>, Vec<_>) =
        ranks.chunks_exact(2).filter(|range| range[0] < range[1]).map(|range| (range[0], range[1])).unzip();
    mins.sort_unstable();
    let apart: usize = maxes.iter().map(|max| mins.len() - mins.partition_point(|min| min < max)).sum();
    let pairs = |files: usize| files * files.saturating_sub(1) / 2;
    (pairs(mins.len() + unknown) - apart) as f64 / pairs(files.len()).max(1) as f64
}
