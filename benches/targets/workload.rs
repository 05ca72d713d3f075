//! Random updates into a table, and the model of what they leave.

use std::collections::BTreeMap;
use std::path::Path;

use rand::prelude::*;
use serde::{Deserialize, Serialize};

use crate::common::{self, Failure, LOAD_BATCH, Row};
use crate::processes::peer;

/// Epoch 0 brings the table's rows. Each later one gives some distinct ids the revision that is its number.
#[derive(Clone, Serialize, Deserialize)]
pub struct Workload {
    /// With none, each epoch's ids are new.
    pub rows: usize,
    /// Runs of epochs: how many, and the updates in each.
    pub runs: Vec<(usize, usize)>,
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Plain,
    ChangeFeed,
    /// By `day`, which then has 100 values and follows from the id.
    Partitioned,
    /// Clustered by `id`, with row tracking and a CHECK constraint.
    Tracked,
}

impl Workload {
    pub fn new(rows: usize, epochs: usize, updates: usize) -> Self {
        Self { rows, runs: vec![(epochs, updates)], shape: Shape::Plain }
    }

    pub fn row(&self, id: usize, rev: u64) -> Row {
        let row = common::row(id, rev);
        if self.shape == Shape::Partitioned { Row { day: (id % 100) as i32, ..row } } else { row }
    }

    /// The `nth` batch of epoch 0.
    pub fn first_rows(&self, nth: usize) -> Vec<Row> {
        (nth * LOAD_BATCH..self.rows.min((nth + 1) * LOAD_BATCH)).map(|id| self.row(id, 0)).collect()
    }

    /// Each epoch after the first, with its ids.
    pub fn epochs(&self) -> impl Iterator<Item = (u64, Vec<usize>)> {
        let sizes = self.runs.iter().flat_map(|(epochs, updates)| std::iter::repeat_n(*updates, *epochs));
        (1..).zip(sizes).map(|(epoch, updates)| {
            let ids = match self.rows {
                0 => (epoch as usize * updates..).take(updates).collect(),
                rows => rand::seq::index::sample(&mut StdRng::seed_from_u64(epoch), rows, updates).into_vec(),
            };
            (epoch, ids)
        })
    }

    fn last_rows(&self) -> impl Iterator<Item = Row> {
        let (mut revisions, mut new) = (vec![0u16; self.rows], Vec::new());
        for (epoch, ids) in self.epochs() {
            ids.into_iter().for_each(|id| match revisions.get_mut(id) {
                Some(revision) => *revision = epoch as u16,
                None => new.push(self.row(id, epoch)),
            });
        }
        revisions.into_iter().enumerate().map(|(id, revision)| self.row(id, revision.into())).chain(new)
    }

    /// Fails unless the table holds what the last epoch leaves.
    pub fn check(&self, table: &Path, storage: &BTreeMap<String, String>) -> Result<(), Failure> {
        let expected = self.last_rows().fold((0, 0), |(count, sum), row| (count + 1, sum + mix(&row)));
        match peer::<(i64, i64)>("digest", (table, storage))? {
            found if found == expected => Ok(()),
            found => Err(format!("{} has the digest {found:?}, and the model {expected:?}", table.display()).into()),
        }
    }

    /// Writes `first.parquet` and `updates.parquet` for a peer.
    pub fn export(&self, folder: &Path) -> Result<(), Failure> {
        common::export(
            &folder.join("first.parquet"),
            (0..self.rows.div_ceil(LOAD_BATCH)).map(|nth| self.first_rows(nth)),
        )?;
        let epochs = self.epochs().map(|(epoch, ids)| ids.into_iter().map(|id| self.row(id, epoch)).collect());
        common::export(&folder.join("updates.parquet"), epochs)
    }
}

/// A number that rests on every column, and that `peers.py` works out in SQL.
fn mix(row: &Row) -> i64 {
    let quarters = (0..4).map(|nth| i64::from_str_radix(&row.note[8 * nth..][..8], 16).unwrap_or_default());
    let numbers = [row.customer, row.cents, row.day.into(), row.rev.into(), row.status.len() as i64];
    (row.id + 1) * quarters.chain(numbers).sum::<i64>() % 1_000_000_007
}
