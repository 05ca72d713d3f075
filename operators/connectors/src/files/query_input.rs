//! What the planner does only for the input of a query, whose columns no table records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::schema::{position, type_name};
use differential_deltalake_formats::text_column;

use super::column_types::ColumnTypes;
use super::plan::{FilePlanner, widened};

impl FilePlanner {
    /// The columns that the dataflow is built for, and the text columns that a query may ask for besides.
    pub fn input_schema(&self) -> Option<Schema> {
        let fields = self.schema.as_ref()?.fields();
        let text = |field: &FieldRef| {
            let (name, own) = (field.name().to_lowercase(), field.data_type());
            let may_differ = own.is_numeric() && (!own.is_integer() || self.conventions.of_folders.contains(&name));
            (!self.is_direct() && may_differ && !self.conventions.declared.contains(&name))
                .then(|| Arc::new(Field::new(text_column(&name), DataType::Utf8, true)))
        };
        Some(Schema::new(fields.iter().cloned().chain(fields.iter().filter_map(text)).collect::<Fields>()))
    }

    /// The merge keys and partition columns that are copies of input columns, each with that column.
    pub(super) fn copied_keys(&self) -> impl Iterator<Item = (&String, String)> {
        let source = |key: &String| self.query.as_ref().map_or(Some(key.clone()), |query| query.source_of(key));
        let sink = &self.settings.sink;
        sink.merge_keys
            .iter()
            .chain(sink.partition_columns.iter().flatten())
            .filter_map(move |key| Some((key, source(key)?)))
    }

    /// The type that the option `schema` gives a column of the table.
    pub(super) fn declared_type(&self, name: &str) -> Option<&DataType> {
        let fields = self.settings.sink.schema.as_ref()?.fields();
        Some(fields[position(fields, name)?].data_type())
    }

    /// The input columns that a query copies to keys which `schema` makes integers. Their `1.0` is read as 1.
    pub(super) fn integer_keys(&self) -> Fields {
        let field = |(key, source)| {
            let is_integer = self.declared_type(key as &String).is_some_and(DataType::is_integer);
            (is_integer && !self.is_direct()).then(|| Field::new(source, DataType::Int64, true))
        };
        self.copied_keys().filter_map(field).collect()
    }

    /// Whether the column can become a string without a change to the table.
    pub(super) fn widens_to_text(&self, name: &str) -> bool {
        !self.is_direct() && position(&self.hints, name).is_none_or(|at| self.hints[at].data_type().is_string())
    }

    /// Gives the columns that had no value so far the types of their first values. As text, `9` would exceed `10`.
    pub(super) fn adopt_first_types(&mut self, types: &ColumnTypes) -> Result<()> {
        let typed = self.conventions.untyped.extract_if(.., |name| !types.is_untyped(name));
        let typed = typed.map(|name| (name.clone(), types.field(&name).data_type().clone()));
        let typed: BTreeMap<_, _> = typed.filter(|(_, own)| !own.is_string()).collect();
        if let Some((name, own)) = typed.first_key_value().filter(|_| self.schema.is_some()) {
            bail!(
                Schema,
                "`{name}` had no value when the query began, and its first values are of type {}; start the query again",
                type_name(own)
            );
        }
        self.expected = self.expected.as_ref().map(|expected| widened(expected, &typed));
        Ok(())
    }

    /// Records which of the input's `columns` still lack a type that the query depends on, and which come from folders.
    pub(super) fn record_query_columns(&mut self, columns: &Fields, types: &ColumnTypes, of_folders: BTreeSet<String>) {
        let Some(query) = &self.query else { return };
        let names = columns.iter().map(|field| field.name().to_lowercase());
        self.conventions.untyped = names.filter(|name| types.is_untyped(name) && query.computes_with(name)).collect();
        self.conventions.of_folders.extend(of_folders);
    }
}
