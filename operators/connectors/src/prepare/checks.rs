//! Checks that refuse a job before anything is written.

use arrow::datatypes::{Fields, SchemaRef};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::options::spell;
use differential_deltalake_core::row::layout::{VALID_FROM, VALID_TO};
use differential_deltalake_core::row::schema::ByName;
use differential_deltalake_core::row::table_layout::find_all;

use super::{JobPlan, JobPreparation};
use crate::files::plan::{FilePlanner, PlannedFile};
use crate::settings::Settings;

impl JobPreparation {
    /// Makes the sink's schema checks early, so that no earlier job has written if they fail. Returns the rows' schema.
    pub fn check(&self, JobPlan { settings: Settings { sink, .. }, schema, query, .. }: JobPlan) -> Result<SchemaRef> {
        let named = [
            ("merge_keys", &sink.merge_keys[..]),
            ("sequence_column", sink.sequence_column.as_slice()),
            ("partition_columns", sink.partition_columns.as_deref().unwrap_or_default()),
        ];
        if let Some(table) = self.table.as_ref().filter(|_| query.is_some() && sink.schema.is_none()) {
            self.evolution.fit(table, schema.fields())?;
        }
        let own = ByName::new(schema.fields());
        let others = self.table.iter().flatten().filter(|field| own.position(field.name()).is_none());
        let columns: Fields = schema.fields().iter().chain(others).cloned().collect();
        for (property, names) in named.iter().filter(|_| sink.write_mode != WriteMode::Changelog) {
            let is_input = |name: &&String| {
                sink.write_mode != WriteMode::History || ![VALID_FROM, VALID_TO].contains(&name.as_str())
            };
            find_all(&columns, property, &Vec::from_iter(names.iter().filter(is_input).cloned()))?;
        }
        Ok(schema)
    }
}

/// Refuses change events that the job would get wrong.
pub fn check_events(planner: &FilePlanner, planned: &PlannedFile) -> Result<()> {
    let (shown, sink) = (&planned.part.file.shown, &planner.settings.sink);
    const FIRST: &str = "load the events into a table with `merge_keys`, and use that as the input";
    if sink.write_mode == WriteMode::Append {
        bail!(
            Options,
            "{shown} holds Debezium change events, and `append` cannot apply them; name the key with `merge_keys`, or {}",
            spell("give `file.raw_events` to store each event as a row")
        );
    } else if planner.settings.files.diff_column.is_some() {
        let remedy = spell("leave `file.diff_column` out");
        bail!(Options, "{shown} holds Debezium change events, which have their own diffs; {remedy}");
    } else if planner.query.as_ref().is_some_and(|query| query.drops_rows() && !query.holds_state()) {
        bail!(Options, "{shown} holds Debezium change events, whose deletes may lack what WHERE tests; {FIRST}");
    } else if planned.has_truncate && planner.query.is_some() {
        bail!(Data, "{shown} has a truncate event, which only a plain `upsert` can apply; {FIRST}");
    } else if let Some(column) =
        planned.unchanged.first().filter(|_| planner.query.is_some() || planner.events.keys.is_empty())
    {
        bail!(
            Data,
            "{shown} has events that leave `{column}` out as unchanged, which only a plain `upsert` can fill in; {FIRST}"
        );
    }
    Ok(())
}
