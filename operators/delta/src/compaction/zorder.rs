//! Z-order, with split points that follow the data.
//!
//! A Z-curve halves each column in turn. Here each split is at the median of a sample, so skewed and correlated columns
//! of any type give cells of equal size. A file is exactly one cell, so its bounds form a tight box: with N files and c
//! columns, a narrow filter on any one column reads about N^(1 - 1/c) files.

use std::cmp::Ordering;
use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::row::{RowConverter, Rows, SortField};
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_engine::message::LiveFile;
use roaring::RoaringBitmap;
use xxhash_rust::xxh3::xxh3_64;

use crate::data_files::read::{DataFileReader, RowSelector};
use crate::store::Store;

/// A sampled value is truncated to this many bytes. At worst that makes the cells less even.
const LONGEST_VALUE: usize = 256;

/// One value of each column, encoded as bytes that sort as the values do.
type Point = Vec<Box<[u8]>>;

enum CurveNode {
    Leaf(u32),
    Split { axis: usize, at: Point, sides: Box<[CurveNode; 2]> },
}

/// A binary tree of splits, whose leaves are numbered along the Z-curve.
pub struct ZOrderCurve {
    root: CurveNode,
    pub leaves: u32,
    /// A file's cell is split further into this many leaves, which orders its row groups and pages.
    pub leaves_per_file: u32,
}

fn comparable(columns: &[ArrayRef]) -> Result<Vec<Rows>> {
    let convert = |column: &ArrayRef| {
        RowConverter::new(vec![SortField::new(column.data_type().clone())])?
            .convert_columns(std::slice::from_ref(column))
    };
    columns
        .iter()
        .map(convert)
        .collect::<Result<_, _>>()
        .map_err(|cause| error!(Options(cause), "rows cannot be ordered: {cause}"))
}

/// Compares two points along one axis. The other axes break ties, so that a column with few values still halves a cell.
fn compare<'a>(axis: usize, value: impl Fn(usize) -> &'a [u8], other: &Point) -> Ordering {
    let axes = (axis..other.len()).chain(0..axis);
    axes.map(|axis| value(axis).cmp(&other[axis])).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

impl ZOrderCurve {
    /// Samples the columns that `layout` orders by, and splits their space into `files` cells.
    pub fn sample(store: &Store, layout: &Layout, inputs: &[LiveFile], files: u32) -> Result<Self> {
        let rows: u64 = inputs.iter().map(LiveFile::live_rows).sum();
        let stride = (rows / (u64::from(files) * 128).max(16_384)).max(1);
        let picked = inputs.iter().zip(0u64..).map(|(live, nth)| {
            // Sample a random position in each stride, because data is often periodic.
            let place = |start: u64| start + xxh3_64(&(nth << 32 | start).to_le_bytes()) % stride;
            let places = (0..live.file.rows).step_by(stride as usize).map(place).filter(|at| *at < live.file.rows);
            places.map(|at| at as u32).collect::<RoaringBitmap>() - &*live.dead
        });
        let picked: Vec<_> = picked.collect();
        let picks = inputs.iter().zip(&picked).filter(|(_, rows)| !rows.is_empty());
        let mut sample = Vec::<Point>::new();
        let columns: Vec<_> = layout.zorder.iter().map(|path| path.column).collect();
        DataFileReader { store, layout, columns: &columns }.read(
            &picks.map(|(live, rows)| (&live.file, RowSelector::Only(rows))).collect::<Vec<_>>(),
            &mut |rows| {
                let columns = comparable(&Vec::from_iter(
                    layout.zorder.iter().zip(rows.batch.columns()).map(|(path, own)| path.values(own)),
                ))?;
                let value = |column: &Rows, row| column.row(row).data().iter().copied().take(LONGEST_VALUE).collect();
                sample.extend(
                    (0..rows.batch.num_rows()).map(|row| columns.iter().map(|column| value(column, row)).collect()),
                );
                Ok(())
            },
        )?;
        let leaves_per_file = (sample.len() as u32 / files / 8).clamp(1, 256).next_power_of_two();
        let leaves = files * leaves_per_file;
        Ok(Self { root: split(&mut sample, 0..leaves, leaves_per_file, 0), leaves, leaves_per_file })
    }

    /// The leaf of each row.
    pub fn place(&self, columns: &[ArrayRef]) -> Result<Vec<u32>> {
        let columns = comparable(columns)?;
        let leaf = |row| {
            let mut node = &self.root;
            loop {
                match node {
                    CurveNode::Leaf(leaf) => return *leaf,
                    CurveNode::Split { axis, at, sides } => {
                        node = &sides[usize::from(compare(*axis, |axis| columns[axis].row(row).data(), at).is_ge())];
                    }
                }
            }
        };
        Ok((0..columns[0].num_rows()).map(leaf).collect())
    }
}

fn split(sample: &mut [Point], leaves: Range<u32>, leaves_per_file: u32, depth: usize) -> CurveNode {
    let count = leaves.len() as u32;
    if count < 2 || sample.len() < 2 {
        return CurveNode::Leaf(leaves.start);
    }
    let unit = if count > leaves_per_file { leaves_per_file } else { 1 };
    let (lower, axis) = (count / unit / 2 * unit, depth % sample[0].len());
    let middle = sample.len() * lower as usize / count as usize;
    let at = sample.select_nth_unstable_by(middle, |a, b| compare(axis, |axis| &a[axis], b)).1.clone();
    let ((below, above), middle) = (sample.split_at_mut(middle), leaves.start + lower);
    let sides = [(below, leaves.start..middle), (above, middle..leaves.end)];
    CurveNode::Split {
        axis,
        at,
        sides: sides.map(|(sample, leaves)| split(sample, leaves, leaves_per_file, depth + 1)).into(),
    }
}
