//! Schema enforcement and evolution: whether rows suit a table, and what the table must become for them.
//!
//! Order and nullability never count as a difference. A table only ever gains fields, at the end, and widens.

use std::collections::BTreeSet;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};

use super::column_mapping::retyped;
use super::field_rules;
use super::identity_columns::IdentityColumn;
use super::schema::{ByName, TIMESTAMP_NTZ, contains, enforceable, has_local_times, paths, same_name, type_name};
use super::table_spec::TableSpec;
use super::variant::is_variant;
use crate::error::{Result, bail};
use crate::options::{ENABLE_LOCAL_TIMES, ENABLE_VARIANTS, ENABLE_WIDENING, SinkConfig, WriteMode, spell_option};

/// The schema differences that are accepted. The default accepts none.
#[derive(Clone, Debug, Default)]
pub struct Evolution {
    /// Whether new fields are added, and narrower input is cast up.
    pub adds: bool,
    /// Whether fields that the input lacks are null.
    pub fills: bool,
    /// Whether the input's decimals declare no precision, and suit any decimal column.
    pub any_decimal: bool,
    /// Whether the run has computed fingerprints already, which a type change must not invalidate.
    pub running: bool,
    /// Whether the table may have changed since these rules were made.
    pub has_begun: bool,
    /// Whether replacing the table is a remedy. It is not if the run already replaces it, or if the files of a query's
    /// input are compared with each other.
    pub can_replace_table: bool,
    widens: bool,
    local_times: bool,
    variants: bool,
    is_upsert: bool,
    /// The merge keys and the sequence column.
    keys: Vec<String>,
    /// Whether rows are identified by all their columns.
    whole_rows: bool,
    /// The columns that decide a row's partition and bucket.
    placement_columns: Vec<String>,
    /// The paths of the fields that the input may lack, because other programs added them.
    others_columns: BTreeSet<String>,
    /// The lower-case names of the columns that have a default, and of those that are generated.
    defaults: BTreeSet<String>,
    generated: BTreeSet<String>,
    identity_columns: Vec<IdentityColumn>,
}

/// The schema differences that were refused, and their remedies.
#[derive(Default)]
struct SchemaMismatches {
    differences: Vec<String>,
    remedies: BTreeSet<String>,
}

impl SchemaMismatches {
    fn add(&mut self, difference: String, remedy: Option<String>) {
        self.differences.push(difference);
        self.remedies.extend(remedy);
    }
}

impl Evolution {
    pub fn new(options: &SinkConfig, table: &TableSpec) -> Self {
        let bucketing = table.buckets.iter().flat_map(|buckets| &buckets.columns);
        Self {
            adds: options.schema_evolution,
            fills: options.merge_schema,
            can_replace_table: !options.overwrite_schema,
            widens: table.widening,
            local_times: table.local_times,
            variants: table.variants,
            is_upsert: options.write_mode == WriteMode::Upsert,
            keys: options.merge_keys.iter().chain(&options.sequence_column).cloned().collect(),
            whole_rows: options.write_mode == WriteMode::History
                || (options.merge_keys.is_empty() && options.write_mode != WriteMode::Append),
            placement_columns: table.partition_columns.iter().chain(bucketing).cloned().collect(),
            others_columns: table.others_columns.clone(),
            defaults: field_rules::defaults(&table.schema).into_iter().map(|(name, _)| name).collect(),
            generated: field_rules::generated(&table.schema).into_iter().map(|(name, _)| name).collect(),
            // The table's layout reports one that is damaged.
            identity_columns: IdentityColumn::all(&table.schema).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Whether the table declares a default for the column.
    pub fn has_default(&self, column: &str) -> bool {
        self.defaults.contains(&column.to_lowercase())
    }

    /// Whether the table gives a value to a row that has a null in the column.
    pub fn replaces_null(&self, column: &str) -> bool {
        self.generated.contains(&column.to_lowercase())
            || self.identity_columns.iter().any(|own| same_name(&own.name, column))
    }

    /// Whether the values of the field at this lower-case path come from another program or from the table.
    pub fn is_others(&self, path: &str) -> bool {
        self.others_columns.contains(path) || self.generated.contains(path)
    }

    /// Records that the input has these fields, which makes them the stream's own.
    pub fn adopt(&mut self, input: &Fields) {
        if !self.others_columns.is_empty() {
            self.others_columns = &self.others_columns - &paths(input).into_iter().collect();
        }
    }

    /// The rules for merging the schemas of one epoch's inputs, of which none takes precedence.
    pub fn among_inputs(&self) -> Self {
        Self { adds: true, fills: true, widens: true, ..self.clone() }
    }

    /// Whether the column as it `is` can hold every value of the column as it `was`.
    pub fn has_only_grown(was: &FieldRef, is: &FieldRef) -> bool {
        let (any, is) = (
            Self { adds: true, widens: true, local_times: true, variants: true, ..Self::default() },
            Fields::from([is.clone()]),
        );
        any.fit(&[was.clone()].into(), &is).is_ok_and(|grown| Self::default().fit(&grown, &is).is_ok())
    }

    /// The fields that `table` must have to take rows of `input`. Both are stored fields.
    pub fn fit(&self, table: &Fields, input: &Fields) -> Result<Fields> {
        let mut mismatches = SchemaMismatches::default();
        let fields = self.fields(table, input, None, &mut mismatches);
        if !mismatches.differences.is_empty() {
            let remedies: String = mismatches.remedies.iter().map(|remedy| format!("{remedy}, or ")).collect();
            let replacement = if self.can_replace_table {
                ", or replace the table with `write_mode = overwrite` and `overwrite_schema`"
            } else {
                ""
            };
            bail!(
                Schema,
                "the rows' columns are not the table's: {}. To go on, {remedies}convert the input{replacement}",
                mismatches.differences.join("; ")
            );
        }
        Ok(fields)
    }

    /// The specification that `table` needs to take rows of `input`. `None` if it needs no change.
    pub fn evolve(&self, table: &TableSpec, input: &Fields) -> Result<Option<TableSpec>> {
        let before = table.columns()?.fields;
        let after = self.fit(&before, input)?;
        (after != before).then(|| table.with_columns(&Schema::new(after))).transpose()
    }

    /// For nested fields, `within` is their top-level column and their path.
    fn fields(
        &self,
        table: &Fields,
        input: &Fields,
        within: Option<(&str, &str)>,
        mismatches: &mut SchemaMismatches,
    ) -> Fields {
        let path = |name: &str| within.map_or(name.into(), |(_, path)| format!("{path}.{name}"));
        let (mut fields, of_table, of_input) = (table.to_vec(), ByName::new(table), ByName::new(input));
        for field in input {
            let (name, path) = (field.name(), path(field.name()));
            match of_table.position(name) {
                Some(at) => {
                    fields[at] =
                        self.field(&table[at], field, (within.map_or(name, |within| within.0), &path), mismatches)
                }
                None if !self.adds => {
                    mismatches.add(format!("the table has no column `{path}`"), set("schema_evolution"));
                    let restart = "start again if another program has added it since this run began";
                    mismatches.remedies.extend(self.has_begun.then(|| restart.into()));
                }
                None => {
                    self.check_protocol(field.data_type(), &path, mismatches);
                    fields.push(enforceable(&Field::clone(field).with_nullable(true)));
                }
            }
        }
        for field in table.iter().filter(|field| of_input.position(field.name()).is_none()) {
            let path = path(field.name());
            let (lacking, path) = (format!("the input has no column `{path}`"), path.to_lowercase());
            if within.is_none() && names(&self.keys, field.name()) {
                mismatches.add(format!("{lacking}, which every update needs"), None);
            } else if within.is_none() && (self.has_default(&path) || self.replaces_null(&path)) {
                if self.is_upsert && !self.fills && !self.is_others(&path) {
                    let remedy = set("merge_schema")
                        .map(|set| set + " to have the table fill it in, also in the rows that it replaces");
                    mismatches.add(format!("{lacking}, which it has had before"), remedy);
                }
            } else if !self.fills && !self.others_columns.contains(&path) && !field.data_type().is_null() {
                let remedy =
                    set("merge_schema").map(|set| set + " to store null there, also in the rows that it replaces");
                mismatches.add(lacking, remedy.filter(|_| field.is_nullable()));
            } else if !field.is_nullable() {
                mismatches.add(format!("{lacking}, which is NOT NULL"), None);
            }
        }
        fields.into()
    }

    fn field(
        &self,
        table: &FieldRef,
        input: &Field,
        within: (&str, &str),
        mismatches: &mut SchemaMismatches,
    ) -> FieldRef {
        use DataType::*;
        let (ours, theirs) = (input.data_type(), table.data_type());
        let data_type = match (theirs, ours) {
            // Text is parsed as JSON.
            _ if is_variant(theirs) && (is_variant(ours) || *ours == Utf8) => theirs.clone(),
            _ if is_variant(theirs) || is_variant(ours) => self.flat(theirs, ours, within, mismatches).clone(),
            (Struct(theirs), Struct(ours)) => Struct(self.fields(theirs, ours, Some(within), mismatches)),
            (List(theirs), List(ours)) => List(self.field(theirs, ours, within, mismatches)),
            (Map(theirs, sorted), Map(ours, _)) => Map(self.field(theirs, ours, within, mismatches), *sorted),
            (Decimal128(..), Decimal128(..)) if self.any_decimal => theirs.clone(),
            // A void column takes any input, as long as its values are null.
            _ if ours == theirs || theirs.is_null() => theirs.clone(),
            _ => self.flat(theirs, ours, within, mismatches).clone(),
        };
        retyped(table, data_type)
    }

    /// The wider of two different flat types. If the change is refused, records why and returns the table's type.
    fn flat<'a>(
        &self,
        table: &'a DataType,
        input: &'a DataType,
        (column, path): (&str, &str),
        mismatches: &mut SchemaMismatches,
    ) -> &'a DataType {
        let (narrower, wider) = (widens(input, table), widens(table, input));
        let fingerprinted = self.running && (self.whole_rows || names(&self.keys, column));
        let (why, remedy) = match () {
            () if !narrower && !wider => ("", None),
            () if wider && names(&self.placement_columns, column) => {
                (", and a partition or bucket column is never widened", None)
            }
            () if !self.adds => ("", set("schema_evolution")),
            () if wider && !self.widens => ("", set(ENABLE_WIDENING).map(|set| set + ", which locks out some readers")),
            () if fingerprinted && !same_values(input, table) => {
                (", and rows are known by it", Some("start the sink again with the input's new schema".into()))
            }
            () if narrower => return table,
            () => {
                self.check_protocol(input, path, mismatches);
                return input;
            }
        };
        mismatches.add(
            format!("`{path}` is {} in the input and {} in the table{why}", type_name(input), type_name(table)),
            remedy,
        );
        table
    }

    fn check_protocol(&self, data_type: &DataType, path: &str, mismatches: &mut SchemaMismatches) {
        if let Some((cause, remedy)) = self.missing_feature(data_type, path) {
            mismatches.add(cause, Some(remedy));
        }
    }

    /// The cause and the remedy, if the table's protocol does not allow a column of this type.
    pub fn missing_feature(&self, data_type: &DataType, path: &str) -> Option<(String, String)> {
        let (name, option) = match () {
            () if !self.local_times && has_local_times(data_type) => ("timestamp_ntz", ENABLE_LOCAL_TIMES),
            () if !self.variants && contains(data_type, &is_variant) => ("variant", ENABLE_VARIANTS),
            () => return None,
        };
        Some((
            format!("`{path}` needs {name}, which the table's protocol lacks"),
            format!("set {}, which raises the table's protocol", spell_option(option, "supported")),
        ))
    }
}

fn set(option: &str) -> Option<String> {
    Some(format!("set `{option} = true`"))
}

fn names(columns: &[String], column: &str) -> bool {
    columns.iter().any(|name| same_name(name, column))
}

/// Whether Delta lets a column of one type become another.
pub fn widens(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let holds =
        |digits: u8, scale: i8| matches!(*to, Decimal128(p, s) if s >= scale && p as i8 - s >= digits as i8 - scale);
    match (from, to) {
        _ if from.is_signed_integer() && to.is_signed_integer() => from.primitive_width() < to.primitive_width(),
        (Int8 | Int16 | Int32 | Float32, Float64) => true,
        (Date32, _) => *to == TIMESTAMP_NTZ,
        (Int8 | Int16 | Int32, _) => holds(10, 0),
        (Int64, _) => holds(20, 0),
        (Decimal128(precision, scale), _) => holds(*precision, *scale),
        _ => false,
    }
}

/// Whether a value has the same fingerprint in both types.
fn same_values(a: &DataType, b: &DataType) -> bool {
    match (a, b) {
        (DataType::Decimal128(_, a), DataType::Decimal128(_, b)) => a == b,
        _ => (a.is_integer() && b.is_integer()) || (a.is_floating() && b.is_floating()),
    }
}
