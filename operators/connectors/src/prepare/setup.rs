//! The description of a job that worker 0 broadcasts, and the plan that each worker derives from it.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::schema;
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::source::options::SourceConfig;
use serde::{Deserialize, Serialize};

use super::view::ViewSetup;
use crate::job::{Job, JobInput};
use crate::query::PlannedQuery;
use crate::settings::Settings;

/// What worker 0 sends to every worker, so that all build the same dataflow. Schemas are JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobSetup {
    /// Whether each input is a Delta table, and its columns.
    pub(super) inputs: Vec<(bool, String)>,
    /// For a view, the size that each input had when its state was first built.
    pub(super) input_bytes: Vec<u64>,
    /// The columns of the table that a query's results must suit.
    pub(super) table: Option<String>,
    pub(super) table_id: Option<String>,
    /// Whether the table has never held a row, so that its columns and layout are replaced.
    pub(super) is_blank: bool,
    /// The partition columns that a new copy inherits from its source table.
    pub(super) partition_columns: Option<Vec<String>>,
    pub view: ViewSetup,
}

/// A job's settings, schema, query and sources, from which a worker builds its dataflow.
pub struct JobPlan {
    pub settings: Settings,
    pub schema: SchemaRef,
    pub query: Option<Box<dyn PlannedQuery>>,
    /// The options of each input that is a Delta table, and `None` for files.
    pub sources: Vec<Option<SourceConfig>>,
}

/// The source options for an input that is a Delta table.
pub(super) fn source_config(jobs: &[Job], input: &JobInput, settings: &Settings, follow: bool) -> Result<SourceConfig> {
    let location = match input {
        JobInput::Paths(paths) => settings.location(&paths[0].to_string_lossy()),
        JobInput::Table(location) => location.clone(),
        JobInput::Job(earlier) => jobs[*earlier].settings(false)?.sink.location,
    };
    Ok(settings.source(location, follow))
}

impl JobSetup {
    pub fn build(&self, jobs: &[Job], nth: usize, follow: bool) -> Result<JobPlan> {
        let job = &jobs[nth];
        let mut settings = self.view.apply(job, job.settings(self.inputs.iter().any(|(is_table, _)| *is_table))?);
        settings.sink.partition_columns = settings.sink.partition_columns.or(self.partition_columns.clone());
        settings.sink.table_id.clone_from(&self.table_id);
        settings.sink.replaces_blank = self.is_blank;
        let inputs =
            self.inputs.iter().map(|(_, json)| schema::from_json(json).map(Arc::new)).collect::<Result<Vec<_>>>()?;
        // A blank table gets the default of a new one.
        let has_variants = inputs.iter().any(|input| schema::has_variants(input.fields()));
        if self.is_blank && settings.sink.write_mode.deletes() && !has_variants {
            settings.sink.deletion_vectors.get_or_insert(true);
        }
        let table = self.table.as_deref().map(schema::from_json).transpose()?.map(|table| table.fields);
        let keys =
            [&settings.sink.merge_keys[..], settings.sink.partition_columns.as_deref().unwrap_or_default()].concat();
        let query =
            job.query.clone().map(|query| query.plan(inputs.clone(), table, &keys, &self.input_bytes)).transpose()?;
        let mut paths = std::collections::HashSet::new();
        let source = |(at, input): (usize, &JobInput)| {
            let options = self.inputs[at].0.then(|| source_config(jobs, input, &settings, follow)).transpose()?;
            let columns = query.as_ref().and_then(|query| query.columns(at));
            Ok(options.map(|options| {
                // Two inputs may read the same table, and then need distinct names for their offsets.
                let name =
                    if paths.insert(Position::path(&options)) { options.name.clone() } else { Some(at.to_string()) };
                let is_state = settings.sink.stores_state && query.as_ref().is_some_and(|query| query.keeps_rows(at));
                let (starts_over, columns) =
                    (is_state && self.view.rereads_tables, columns.or(options.columns.clone()));
                let implied_filter = query.as_ref().and_then(|query| query.source_filter(at));
                SourceConfig { name, is_state, starts_over, columns, implied_filter, ..options }
            }))
        };
        let sources = job.inputs.iter().enumerate().map(source).collect::<Result<_>>()?;
        Ok(JobPlan {
            schema: query.as_ref().map_or_else(|| inputs[0].clone(), |query| query.schema()),
            settings,
            query,
            sources,
        })
    }
}
