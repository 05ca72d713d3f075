//! The rules of a load's table, for the readers of its files.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{Fields, Schema};
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::layout::{Layout, table_schema};
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_delta::row_rules::RowRules;
use differential_deltalake_formats::{FileRows, TableRules};

use super::split_reader::updates;
use crate::settings::Settings;

struct LoadRules {
    layout: Layout,
    rules: RowRules,
    diff_column: Option<String>,
}

/// The rules of a table once it has `columns`. `None` if it has no rules.
pub fn table_rules(
    table_spec: &TableSpec,
    columns: &Fields,
    settings: &Settings,
) -> Result<Option<Arc<dyn TableRules>>> {
    if !table_spec.has_conditions() && table_spec.optional_columns()?.is_empty() {
        return Ok(None);
    }
    let columns = table_schema(&Schema::new(columns.clone()), settings.sink.write_mode)?;
    let layout = Layout::new(table_spec.with_columns(&columns)?, settings.sink.clone())?;
    Ok(Some(Arc::new(LoadRules {
        rules: RowRules::new(&layout)?,
        layout,
        diff_column: settings.files.diff_column.clone(),
    })))
}

impl TableRules for LoadRules {
    fn default_of(&self, column: &str) -> Option<Result<ArrayRef>> {
        self.rules.default_of(column)
    }

    fn violations(&self, rows: FileRows) -> Result<Vec<(usize, String)>> {
        let updates = updates(rows, self.diff_column.as_ref())?;
        let (_, violations) = self.rules.apply(&self.layout, updates.batch())?;
        // Without keys a retraction has its whole row, and must go where that row's insert went.
        let refused = violations.into_iter().filter(|own| updates.diffs()[own.row] > 0 || !self.layout.keyed);
        Ok(refused.map(|own| (own.row, own.cause)).collect())
    }
}
