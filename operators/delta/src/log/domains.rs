//! The metadata domains that this library understands: the clustering columns, and the highest row id.
//!
//! It changes no other domain, and the kernel carries those into its checkpoints.

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_engine::message::RowIdCounter;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub const CLUSTERING: &str = "delta.clustering";
pub const ROW_TRACKING: &str = "delta.rowTracking";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DomainMetadata {
    pub domain: String,
    /// JSON, in the domains here.
    pub configuration: String,
    pub removed: bool,
}

impl DomainMetadata {
    pub fn of_clustering(columns: &[Vec<String>]) -> Self {
        let configuration = json!({ "clusteringColumns": columns }).to_string();
        Self { domain: CLUSTERING.into(), configuration, removed: false }
    }

    pub fn of_row_ids(ids: RowIdCounter) -> Self {
        let configuration = json!({ "rowIdHighWaterMark": ids.high_water_mark }).to_string();
        Self { domain: ROW_TRACKING.into(), configuration, removed: false }
    }

    /// The clustering columns, if this is their domain. Those that cannot be parsed count as none, which costs only speed.
    pub fn cluster_columns(&self) -> Option<Vec<Vec<String>>> {
        /// Spark writes a list of names, and the protocol's example one name.
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Column {
            Path(Vec<String>),
            Name(String),
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Configuration {
            clustering_columns: Vec<Column>,
        }
        let path = |column| match column {
            Column::Path(names) => names,
            Column::Name(name) => vec![name],
        };
        (self.domain == CLUSTERING).then(|| {
            let parsed = serde_json::from_str::<Configuration>(&self.configuration).ok().filter(|_| !self.removed);
            parsed.into_iter().flat_map(|own| own.clustering_columns).map(path).collect()
        })
    }

    /// The row ids that have been given out, if this is their domain.
    pub fn row_ids(&self) -> Result<Option<RowIdCounter>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Configuration {
            row_id_high_water_mark: i64,
        }
        if self.domain != ROW_TRACKING || self.removed {
            return Ok(None);
        }
        let parsed: Configuration = serde_json::from_str(&self.configuration).map_err(|cause| {
            error!(Table(cause), "the log's highest row id cannot be read ({cause}); restore the log from a copy")
        })?;
        Ok(Some(RowIdCounter { high_water_mark: parsed.row_id_high_water_mark }))
    }
}
