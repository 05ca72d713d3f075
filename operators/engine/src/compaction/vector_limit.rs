//! The limit on how many of a table's files have a deletion vector.
//!
//! `deltalake`, and Polars through it, hang on a table with about 500 such files. So a commit that would exceed the
//! limit rewrites the cheapest of them without their dead rows.

use crate::message::FileId;

/// The most bytes that one commit rewrites to keep the limit. If more would be needed, the table exceeds the limit.
pub const MAX_PURGED_BYTES: u64 = 1_000_000_000;

/// Which of `files` to rewrite so that at most `limit` are left. Each comes with the bytes of its live rows.
pub fn to_purge(mut files: Vec<(u64, FileId)>, limit: usize) -> Vec<FileId> {
    let Some(excess) = files.len().checked_sub(limit).filter(|excess| *excess > 0) else { return Vec::new() };
    files.select_nth_unstable(excess - 1);
    files.truncate(excess);
    if files.iter().map(|(bytes, _)| *bytes).fold(0, u64::saturating_add) > MAX_PURGED_BYTES {
        return Vec::new();
    }
    files.into_iter().map(|(_, id)| id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cheapest_files_go_unless_they_cost_too_much() {
        let files = |sizes: &[u64]| sizes.iter().map(|size| (*size, FileId::Found(*size))).collect();
        let mut purged = to_purge(files(&[9, 2, 7, 1, 8]), 3);
        purged.sort();
        assert_eq!(purged, [FileId::Found(1), FileId::Found(2)]);
        assert_eq!(to_purge(files(&[9, 2, 7]), 3), []);
        assert_eq!(to_purge(files(&[MAX_PURGED_BYTES, u64::MAX]), 1), [FileId::Found(MAX_PURGED_BYTES)]);
        assert_eq!(to_purge(files(&[1, MAX_PURGED_BYTES, u64::MAX]), 1), []);
    }
}
