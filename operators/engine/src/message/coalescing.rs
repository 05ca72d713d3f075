//! The messages by which file fragments are coalesced into files.

use differential_deltalake_core::row::wire::WireBatch;
use serde::{Deserialize, Serialize};

use super::{FileGroup, FileId};

/// Asks for fragments to be written as one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CoalesceRequest {
    pub file: FileId,
    pub group: FileGroup,
    /// The worker that writes it, to which the others send their fragments.
    pub writer: usize,
    pub fragments: Vec<FileId>,
}

/// The messages of write coalescing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Coalescing {
    /// For each of the recipient's fragments, its file and its first position there. `None` if it is not needed.
    Placed(Vec<(FileId, Option<(FileId, u32)>)>),
    /// Files to write now, of which the recipient holds a fragment.
    Requests(Vec<CoalesceRequest>),
    /// Another writer's fragments, for files that the recipient writes.
    Fragments(Vec<(FileId, Vec<WireBatch>)>),
}
