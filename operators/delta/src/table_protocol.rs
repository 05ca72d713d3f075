//! Which features a table's protocol supports, and the lowest protocol that supports one more.

use std::collections::BTreeSet;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::field_rules;
use serde_json::json;

use crate::table_metadata::{TableMetadata, parse};

/// The features that each legacy writer version adds, from version 2 on.
const LEGACY: &[&[&str]] = &[
    &["appendOnly", "invariants"],
    &["checkConstraints"],
    &["changeDataFeed", "generatedColumns"],
    &["columnMapping"],
    &["identityColumns"],
];

impl TableMetadata {
    pub fn writer_features(&self) -> BTreeSet<String> {
        match self.protocol.writer_features() {
            Some(features) => features.iter().map(ToString::to_string).collect(),
            None => {
                let versions = usize::try_from(self.protocol.min_writer_version() - 1).unwrap_or(0);
                LEGACY.iter().take(versions).copied().flatten().map(ToString::to_string).collect()
            }
        }
    }

    pub fn supports(&self, feature: &str) -> bool {
        self.writer_features().contains(feature)
    }

    pub fn supports_variants(&self) -> bool {
        self.supports("variantType") || self.supports("variantType-preview")
    }

    /// Raises the protocol as far as a feature needs.
    pub(crate) fn support(&mut self, feature: &str) -> Result<()> {
        let (mut writers, mut protocol) = (self.writer_features(), json!(self.protocol));
        if !writers.insert(feature.into()) {
            return Ok(());
        }
        let is_legacy = ["changeDataFeed", "checkConstraints", "invariants"].contains(&feature);
        if !is_legacy && !["clustering", "domainMetadata", "inCommitTimestamp", "rowTracking"].contains(&feature) {
            let mut readers: BTreeSet<_> =
                self.protocol.reader_features().into_iter().flatten().map(ToString::to_string).collect();
            readers.extend(writers.get("columnMapping").cloned().into_iter().chain([feature.into()]));
            (protocol["minReaderVersion"], protocol["readerFeatures"]) = (3.into(), json!(readers));
        }
        if !is_legacy || self.protocol.min_writer_version() >= 7 {
            (protocol["minWriterVersion"], protocol["writerFeatures"]) = (7.into(), json!(writers));
        } else {
            let versions = LEGACY.iter().position(|features| features.contains(&feature)).unwrap_or(0);
            protocol["minWriterVersion"] = (versions + 2).into();
        }
        self.protocol = parse(protocol)?;
        self.support_not_null()
    }

    /// Spark treats NOT NULL as an invariant, and will not even read a table that has one without the `invariants`
    /// feature.
    pub(crate) fn support_not_null(&mut self) -> Result<()> {
        let mut has_not_null = false;
        field_rules::for_each_field(self.metadata.schema_string(), &mut |_, field| {
            has_not_null |= field["nullable"] == false
        });
        if has_not_null { self.support("invariants") } else { Ok(()) }
    }
}
