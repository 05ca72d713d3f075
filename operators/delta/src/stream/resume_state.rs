//! The state that every worker of a sink starts from, once worker 0 has claimed the stream.

use std::collections::BTreeMap;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::log_requests::Token;
use differential_deltalake_engine::message::StateRun;
use differential_deltalake_engine::restart::RunStart;
use differential_deltalake_engine::writer::WriterConfig;
use serde::{Deserialize, Serialize};

use crate::log::CommitFile;
use crate::store::Store;

/// What every worker needs to know of a claimed table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResumeState {
    pub beginning: RunStart,
    pub seed: u64,
    pub version: u64,
    pub table_id: String,
    /// The generation of the claim.
    pub generation: i64,
    pub offsets: BTreeMap<String, String>,
    /// The runs of the dataflow's state, if it is restored.
    pub state_runs: Vec<StateRun>,
    /// Whether side files get backup copies.
    pub has_backups: bool,
    /// The token of the claim's commit.
    pub(super) token: Token,
    /// The table's specification, as it will be once the run's first rows are committed.
    pub(super) table_spec: TableSpec,
    /// A catalog may keep that for itself.
    pub(super) allows_compaction: bool,
}

impl ResumeState {
    /// Checks that a worker's store holds this very claim. One path can mean different folders on two machines, and a
    /// commit would then reference files that are not in the table.
    pub fn check_visible(&self, store: &Store, worker: usize) -> Result<()> {
        if store.block(CommitFile::read(store, self.version))?.and_then(|claim| claim.token()) != Some(self.token) {
            bail!(
                Options,
                "worker {worker} does not find the table that worker 0 claimed under this path; give every process a path or URL of one and the same table"
            );
        }
        Ok(())
    }

    pub fn writer_config(&self, options: &SinkConfig, workers: usize) -> Result<WriterConfig> {
        let options = SinkConfig { auto_compact: options.auto_compact && self.allows_compaction, ..options.clone() };
        let layout = Layout::new(self.table_spec.clone(), options)?.into();
        Ok(WriterConfig { layout, seed: self.seed, workers, beginning: self.beginning })
    }
}
