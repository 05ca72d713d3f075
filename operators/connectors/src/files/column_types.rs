//! Decides the column types of a load's files, from the options, the table and schema inference.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::{declaration, spell_option};
use differential_deltalake_core::row::evolution::{Evolution, widens};
use differential_deltalake_core::row::schema::{self, names, position, same_name};
use differential_deltalake_formats::{
    InferredColumns, InferredFile, LocaleResolver, ObservedFields, ObservedType, SEQUENCE_TYPE, TypeCandidates,
};

use super::hive_folders;
use super::plan::FilePlanner;
use super::widening::ColumnRequirements;

/// The column types of the files that are planned together.
pub struct ColumnTypes {
    /// The fixed types by lower-case name: from the `schema` option, else the table, else Parquet.
    pub known: HashMap<String, DataType>,
    /// What was observed in all the text files, and in the folder names.
    observed: ObservedFields,
    /// The types that the Parquet files declare. The last file wins.
    of_parquet: HashMap<String, DataType>,
}

impl ColumnTypes {
    /// `folders` has each file's partition values from its folder names. An error comes with the index of its file.
    pub fn new(
        planner: &mut FilePlanner,
        inferred_files: &mut [InferredFile],
        folders: &[hive_folders::FolderValues],
    ) -> Result<Self, (usize, differential_deltalake_core::error::Error)> {
        let (sink, mut known, mut names) = (&planner.settings.sink, HashMap::new(), Vec::new());
        let stored = |field: &FieldRef| {
            schema::stored(&[field.clone()].into())
                .map_or(field.data_type().clone(), |stored| stored.field(0).data_type().clone())
        };
        let parquet = inferred_files.iter().filter_map(|inferred| {
            if let InferredColumns::Parquet(fields) = &inferred.columns { Some(fields) } else { None }
        });
        let mut of_parquet = HashMap::new();
        for field in parquet.clone().flatten().filter(|field| !field.data_type().is_null()) {
            of_parquet.insert(field.name().to_lowercase(), field);
        }
        let of_parquet = of_parquet.into_iter().map(|(name, field)| (name, stored(field))).collect();
        let of_table =
            planner.given().map(|given| given.fields()).into_iter().chain(&planner.expected).chain([&planner.hints]);
        let of_table = of_table.flatten().filter(|field| {
            let is_untyped = planner.conventions.untyped.contains(&field.name().to_lowercase());
            names.extend(is_untyped.then(|| field.name().clone()));
            !is_untyped
        });
        let of_table: Vec<_> = of_table.collect();
        let integer_keys = planner.integer_keys();
        for field in of_table
            .into_iter()
            .chain(&integer_keys)
            .chain(parquet.flatten())
            .filter(|field| !field.data_type().is_null())
        {
            known.entry(field.name().to_lowercase()).or_insert_with(|| {
                names.push(field.name().clone());
                stored(field)
            });
        }
        let of_options =
            sink.merge_keys.iter().chain(&planner.settings.sequence).chain(sink.partition_columns.iter().flatten());
        let of_options = of_options.filter(|_| planner.is_direct()).chain(planner.settings.files.control_columns());
        names.extend(of_options.filter(|name| !known.contains_key(&name.to_lowercase())).cloned());
        for inferred in inferred_files.iter_mut() {
            inferred.adopt_names(&mut names);
        }
        let keys = &planner.keys;
        let (typed, is_key) = (&|name: &str| known.get(&name.to_lowercase()).cloned(), &|name: &str| {
            keys.iter().any(|key| same_name(key, name))
        });
        LocaleResolver { options: &planner.settings.files, conventions: &mut planner.conventions, typed, is_key }
            .resolve(inferred_files)?;
        let mut observed = ObservedFields::default();
        for (nth, (inferred, folders)) in inferred_files.iter().zip(folders).enumerate() {
            for column in inferred.csv_columns().iter().filter(|column| !column.name.is_empty()) {
                observed.add_candidates(&column.name, column.candidates);
            }
            if let InferredColumns::Json(members) = &inferred.columns {
                observed.add(members).map_err(|error| (nth, error))?;
            }
            for (name, value) in folders {
                let text =
                    value.as_deref().map(|value| if is_key(name) { value } else { hive_folders::unpadded(value) });
                observed.add_candidates(name, text.map(TypeCandidates::of).unwrap_or_default());
            }
        }
        let is_unclear = |(key, source): &(&String, String)| {
            observed.get(source).is_some_and(|own| own.candidates.has_integers_with_point())
                && !known.contains_key(&source.to_lowercase())
                && planner.declared_type(key).is_none()
        };
        if let Some((key, _)) = planner.copied_keys().find(is_unclear) {
            let [long, string] = ["long", "string"].map(|to| spell_option("schema", &declaration(key, to)));
            let error = error!(
                Data,
                "`{key}` has whole numbers that are written like 1.0; give {long} if that is the same as 1, or \
                 {string} to keep the two apart"
            );
            return Err((inferred_files.len() - 1, error));
        }
        // Rows with different values of these belong to different folders.
        let of_folders = folders.iter().flatten().map(|(name, _)| name);
        let partitions = planner.settings.sink.partition_columns.iter().flatten().filter(|_| planner.is_direct());
        for name in keys.iter().chain(of_folders).chain(partitions) {
            observed.keep_texts_apart(name);
        }
        if let Some(sequence) = planner.settings.packed_sequence() {
            known.insert(sequence.to_lowercase(), SEQUENCE_TYPE);
        }
        known.extend(planner.record_columns().map(|(part, name)| (name.to_lowercase(), part.data_type())));
        Ok(Self { known, observed, of_parquet })
    }

    /// The wider type that an existing column should get. A column is widened if `file.widen` names it, if the source
    /// database has widened it and `schema_evolution` is on, or if it is a view's input, which is then read again.
    pub fn wider(&self, planner: &FilePlanner, field: &Field) -> Option<DataType> {
        let (name, options, observed) = (field.name(), &planner.settings.files, self.observed.get(field.name()));
        let of_events = observed.and_then(|observed| observed.declared());
        let follows =
            planner.settings.sink.schema_evolution && of_events.is_some_and(|own| widens(field.data_type(), own));
        let is_asked = follows || options.widen.iter().any(|own| same_name(own, name));
        let required = ColumnRequirements {
            given: planner
                .given()
                .or(options.schema.as_ref())
                .and_then(|given| Some(given.field(position(given.fields(), name)?).data_type())),
            declared: of_events.or(self.of_parquet.get(&name.to_lowercase())),
            observed,
            is_key: planner.is_key(name) && (is_asked || observed.is_some_and(|own| own.candidates.is_text())),
            widens_to_text: planner.widens_to_text(name),
            rejects: options.rejects.is_some(),
        };
        let is_rejected = options.rejects.is_some() && observed.is_some_and(|own| own.candidates.is_text());
        let is_declared = options.schema.as_ref().is_some_and(|own| position(own.fields(), name).is_some());
        let is_kept = is_rejected || is_declared || planner.kept_types.contains(&name.to_lowercase());
        (is_asked || (planner.settings.restores_view() && !is_kept)).then(|| required.wider_type(field.data_type()))?
    }

    /// Whether neither a schema nor a value has shown the column's type.
    pub fn is_untyped(&self, name: &str) -> bool {
        !self.known.contains_key(&name.to_lowercase()) && self.observed.get(name).is_none_or(|own| !own.is_typed())
    }

    /// The columns whose types Parquet declares.
    pub fn declared(&self) -> impl Iterator<Item = &String> {
        self.of_parquet.keys()
    }

    pub fn field(&self, name: &str) -> FieldRef {
        let known = self.known.get(&name.to_lowercase());
        let data_type = self.observed.get(name).map(|observed| observed.data_type(known)).or(known.cloned());
        Arc::new(Field::new(name, data_type.unwrap_or(DataType::Utf8), true))
    }

    /// A file's stored columns, including those from its `folders` and any composite sequence.
    pub fn fields(
        &self,
        planner: &FilePlanner,
        inferred: &InferredFile,
        folders: &hive_folders::FolderValues,
    ) -> Result<Option<Fields>> {
        let all: Fields = match &inferred.columns {
            InferredColumns::Parquet(fields) => fields
                .iter()
                .map(|field| if field.data_type().is_null() { self.field(field.name()) } else { field.clone() })
                .collect(),
            InferredColumns::Csv(columns) => {
                columns.iter().filter(|column| !column.name.is_empty()).map(|column| self.field(&column.name)).collect()
            }
            InferredColumns::Json(_) if !inferred.has_rows => return Ok(None),
            InferredColumns::Json(own) => {
                let fields = self.of_json(planner, own).into_iter().map(|name| self.field(&name));
                fields
                    .filter_map(|field| without_others(&field, "", own.get(field.name()), &planner.evolution))
                    .collect()
            }
        };
        let of_records = planner.record_columns().map(|(_, name)| name);
        let added = folders.iter().map(|(name, _)| name).chain(of_records).chain(planner.settings.packed_sequence());
        let added = added.filter(|name| position(&all, name).is_none()).map(|name| self.field(name));
        let all = schema::stored(&all.iter().cloned().chain(added).collect())?.fields;
        for name in planner.settings.files.control_columns() {
            match (position(&all, name), &inferred.columns) {
                (None, _) => bail!(Schema, "it has no column {name:?}; its columns are {}", names(&all)),
                (Some(at), InferredColumns::Parquet(_)) if !all[at].data_type().is_integer() => {
                    bail!(Schema, "its column {name:?} does not hold integers; name a column that does")
                }
                _ => {}
            }
        }
        let is_stored = |name| !planner.is_control(name) && !planner.is_delete_marker(name, inferred);
        let own: Fields = all.iter().filter(|field| is_stored(field.name())).cloned().collect();
        let own = planner.given().map_or(Ok(own.clone()), |explicit| schema::overridden(&own, explicit))?;
        Ok(Some(schema::stored(&own)?.fields))
    }

    /// In JSON an absent field is null, so a file is taken to have all known columns, except for keys that it lacks.
    fn of_json(&self, planner: &FilePlanner, own: &ObservedFields) -> Vec<String> {
        let sink = &planner.settings.sink;
        let is_key = |name: &String| {
            planner.is_direct()
                && sink.merge_keys.iter().chain(&planner.settings.sequence).any(|key| same_name(key, name))
        };
        let of_table = planner
            .expected
            .iter()
            .chain(planner.given().map(|given| given.fields()))
            .flatten()
            .map(|field| field.name());
        let waits = planner.expected.is_some() && planner.evolution.adds;
        let new = if planner.expected.is_some() { own } else { &self.observed }.names();
        // A column's type cannot be changed later, so a new column is added only once a value shows its type.
        let new = new.filter(|name| !waits || self.observed.get(name).is_some_and(|observed| observed.is_typed()));
        let mut named = HashSet::new();
        of_table
            .chain(new)
            .filter(|name| (own.get(name).is_some() || !is_key(name)) && named.insert(name.to_lowercase()))
            .cloned()
            .collect()
    }
}

/// A JSON field, less those that another program added and no record has. They are absent, and not null.
fn without_others(
    field: &FieldRef,
    prefix: &str,
    observed: Option<&ObservedType>,
    evolution: &Evolution,
) -> Option<FieldRef> {
    fn inside(field: &FieldRef, prefix: &str, observed: Option<&ObservedType>, evolution: &Evolution) -> FieldRef {
        let data_type = match field.data_type() {
            DataType::Struct(members) => {
                let observed = |name| observed?.member(name);
                DataType::Struct(
                    members
                        .iter()
                        .filter_map(|own| without_others(own, prefix, observed(own.name()), evolution))
                        .collect(),
                )
            }
            DataType::List(item) => {
                DataType::List(inside(item, prefix, observed.and_then(ObservedType::item), evolution))
            }
            _ => return field.clone(),
        };
        Arc::new(Field::clone(field).with_data_type(data_type))
    }
    let path = format!("{prefix}{}", field.name().to_lowercase());
    (observed.is_some() || !evolution.is_others(&path)).then(|| inside(field, &(path + "."), observed, evolution))
}
