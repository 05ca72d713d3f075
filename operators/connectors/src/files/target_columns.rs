//! Tells the reader of a file what the table and the options demand of each column.

use std::collections::HashSet;

use arrow::datatypes::{DataType, Fields};
use differential_deltalake_core::row::schema::{ByName, position, same_name};
use differential_deltalake_formats::TargetColumn;

use super::column_types::ColumnTypes;
use super::plan::FilePlanner;

impl FilePlanner {
    /// The types and constraints that a file's values must meet.
    pub(super) fn columns(&self, own: &Fields, expected: &Fields, types: &ColumnTypes) -> Vec<TargetColumn> {
        let (sink, files) = (&self.settings.sink, &self.settings.files);
        let given = self.given().map(|given| ByName::new(given.fields()));
        let integer_keys = self.integer_keys();
        let column = |name: &String, data_type: &DataType, required| TargetColumn {
            name: name.clone(),
            data_type: data_type.clone(),
            required,
            has_default: self.is_direct() && self.evolution.has_default(name),
            exact: types.known.contains_key(&name.to_lowercase())
                && given.as_ref().is_none_or(|given| given.position(name).is_none())
                && position(&integer_keys, name).is_none(),
            is_key: self.is_key(name),
            key_name: self.copied_keys().find(|(_, source)| same_name(source, name)).map(|(key, _)| key.clone()),
            is_inferred: self.is_inferred
                && !self.conventions.declared.contains(&name.to_lowercase())
                && !self.is_control(name),
            widens_to_text: self.widens_to_text(name),
            truncate_timestamps: sink.truncate_timestamps,
        };
        let not_null: HashSet<_> = expected
            .iter()
            .filter(|field| !field.is_nullable() && !self.evolution.replaces_null(field.name()))
            .map(|field| field.name().to_lowercase())
            .collect();
        let is_required = |name: &str| {
            self.is_direct()
                && ((files.diff_column.is_none() && not_null.contains(&name.to_lowercase()))
                    // A topic's key is often only in the record's key, and all such rows would become one.
                    || (self.events.is_of_messages && self.events.is_upsert && self.is_key(name))
                    || self.settings.sequence.iter().any(|sequence| same_name(sequence, name)))
        };
        let stored = own.iter().map(|field| column(field.name(), field.data_type(), is_required(field.name())));
        stored.chain(files.control_columns().map(|name| column(name, &DataType::Int64, true))).collect()
    }
}
