//! Pre-aggregates updates that are skewed towards few keys, so that a hot key's updates need not fit in memory.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use differential_deltalake_core::diff_batch::{DOUBTFUL_DELETE_DIFF, SNAPSHOT_DIFF};
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::layout::Layout;

use crate::chunk::{Chunk, ChunkSlice, gather};

/// Returns fewer updates with the same effect: equal rows within an epoch are summed, or with `last_wins` only each
/// key's winning insert and delete are kept. `None` if nothing is left.
pub fn reduce(mut chunk: Chunk, layout: &Layout, seed: u64, last_wins: bool) -> Result<Option<Chunk>> {
    let mut whole_rows = layout.whole_rows(0.., &chunk.batch, seed);
    let mut kept = HashMap::new();
    // A null sequence is an error, and so must not lose.
    let rank = |chunk: &Chunk, row: usize| {
        let sequence = layout.sequence(&chunk.batch, row);
        (sequence.is_none(), sequence, chunk.lines[row])
    };
    let deletes_must_match = layout.options.deletes_must_match || chunk.diffs.contains(&DOUBTFUL_DELETE_DIFF);
    for row in 0..chunk.len() {
        // The effect of these commands depends on the updates before them, so they are all kept.
        if last_wins && (chunk.diffs[row] == SNAPSHOT_DIFF || deletes_must_match) {
            continue;
        }
        // A delete that loses still ends the stored row, so the winning delete is kept beside the winning insert.
        let kind = if last_wins { Fingerprint(0, (chunk.diffs[row] > 0).into()) } else { whole_rows.row(row) };
        match kept.entry((chunk.epochs[row], chunk.keys[row], kind)) {
            Entry::Vacant(first) => {
                first.insert(row);
            }
            Entry::Occupied(mut other) if last_wins => {
                let loser = if rank(&chunk, row) > rank(&chunk, *other.get()) { other.insert(row) } else { row };
                chunk.diffs[loser] = 0;
            }
            Entry::Occupied(other) => {
                if let Some(sum) = chunk.diffs[*other.get()].checked_add(chunk.diffs[row]) {
                    (chunk.diffs[*other.get()], chunk.diffs[row]) = (sum, 0);
                }
            }
        }
    }
    let rows: Vec<_> = chunk.diffs.iter().zip(0..).filter(|(diff, _)| **diff != 0).map(|(_, row)| (0, row)).collect();
    (!rows.is_empty()).then(|| gather(&[ChunkSlice::from(chunk)], rows)).transpose()
}
