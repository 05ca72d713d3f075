//! The columns of a load's files, and where their types come from.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::evolution::widens;
use differential_deltalake_core::row::schema::{self, names, position, same_name};
use differential_deltalake_formats::{Guess, InferredColumns, InferredFile, SEQUENCE_TYPE, SeenFields, Settler};

use super::hive_folders;
use super::plan::FilePlanner;
use super::widening::Wanted;

/// The types of some files' columns.
pub struct Types {
    /// From the `schema` option, else the table, else Parquet. By lower-case name.
    pub known: HashMap<String, DataType>,
    /// Of all the text, and of the folders' names.
    seen: SeenFields,
    /// Of the Parquet files. The last one counts.
    of_parquet: HashMap<String, DataType>,
}

impl Types {
    /// `folders` has the values in the names of each file's folders. An error comes with its file's position.
    pub fn new(
        planner: &mut FilePlanner,
        surveys: &mut [InferredFile],
        folders: &[hive_folders::FolderValues],
    ) -> Result<Self, (usize, differential_deltalake_core::error::Error)> {
        let (sink, mut known, mut names) = (&planner.settings.sink, HashMap::new(), Vec::new());
        let stored = |field: &FieldRef| {
            schema::stored(&[field.clone()].into())
                .map_or(field.data_type().clone(), |stored| stored.field(0).data_type().clone())
        };
        let parquet = surveys.iter().filter_map(|survey| {
            if let InferredColumns::Parquet(fields) = &survey.columns { Some(fields) } else { None }
        });
        let mut of_parquet = HashMap::new();
        for field in parquet.clone().flatten().filter(|field| !field.data_type().is_null()) {
            of_parquet.insert(field.name().to_lowercase(), field);
        }
        let of_parquet = of_parquet.into_iter().map(|(name, field)| (name, stored(field))).collect();
        let of_table =
            planner.given().map(|given| given.fields()).into_iter().chain(&planner.agreed).chain([&planner.hints]);
        for field in of_table.chain(parquet).flatten().filter(|field| !field.data_type().is_null()) {
            known.entry(field.name().to_lowercase()).or_insert_with(|| {
                names.push(field.name().clone());
                stored(field)
            });
        }
        let of_options =
            sink.merge_keys.iter().chain(&planner.settings.sequence).chain(sink.partition_columns.iter().flatten());
        let of_options = of_options.filter(|_| planner.is_direct).chain(planner.settings.files.control_columns());
        names.extend(of_options.filter(|name| !known.contains_key(&name.to_lowercase())).cloned());
        surveys.iter_mut().for_each(|survey| survey.adopt_names(&mut names));
        let keys = &planner.keys;
        let (typed, is_key) = (&|name: &str| known.get(&name.to_lowercase()).cloned(), &|name: &str| {
            keys.iter().any(|key| same_name(key, name))
        });
        Settler { options: &planner.settings.files, conventions: &mut planner.conventions, typed, is_key }
            .settle(surveys)?;
        let mut seen = SeenFields::default();
        for (nth, (survey, folders)) in surveys.iter().zip(folders).enumerate() {
            for column in survey.csv_columns().iter().filter(|column| !column.name.is_empty()) {
                seen.add_guess(&column.name, column.guess);
            }
            if let InferredColumns::Json(members) = &survey.columns {
                seen.add(members).map_err(|error| (nth, error))?;
            }
            for (name, value) in folders {
                let text =
                    value.as_deref().map(|value| if is_key(name) { value } else { hive_folders::unpadded(value) });
                seen.add_guess(name, text.map(Guess::of).unwrap_or_default());
            }
        }
        keys.iter().for_each(|key| seen.keep_texts_apart(key));
        if let Some(sequence) = planner.settings.packed_sequence() {
            known.insert(sequence.to_lowercase(), SEQUENCE_TYPE);
        }
        Ok(Self { known, seen, of_parquet })
    }

    /// The wider type that a column with one should get: if `--widen` names it, or if the source database has widened it
    /// and the table follows changes of schema.
    pub fn wider(&self, planner: &FilePlanner, field: &Field) -> Option<DataType> {
        let (name, options, seen) = (field.name(), &planner.settings.files, self.seen.get(field.name()));
        let of_events = seen.and_then(|seen| seen.declared());
        let follows =
            planner.settings.sink.schema_evolution && of_events.is_some_and(|own| widens(field.data_type(), own));
        let wanted = Wanted {
            given: planner.given().and_then(|given| Some(given.field(position(given.fields(), name)?).data_type())),
            declared: of_events.or(self.of_parquet.get(&name.to_lowercase())),
            seen,
            is_key: planner.is_key(name),
            rejects: options.rejects.is_some(),
        };
        (follows || options.widen.iter().any(|own| same_name(own, name))).then(|| wanted.beside(field.data_type()))?
    }

    /// The columns whose types Parquet gives.
    pub fn declared(&self) -> impl Iterator<Item = &String> {
        self.of_parquet.keys()
    }

    fn field(&self, name: &str) -> FieldRef {
        let known = self.known.get(&name.to_lowercase());
        let data_type = self.seen.get(name).map(|seen| seen.data_type(known)).or(known.cloned());
        Arc::new(Field::new(name, data_type.unwrap_or(DataType::Utf8), true))
    }

    /// A file's stored columns, with those of its `folders` and any sequence that is made of several.
    pub fn fields(
        &self,
        planner: &FilePlanner,
        survey: &InferredFile,
        folders: &hive_folders::FolderValues,
    ) -> Result<Option<Fields>> {
        let all: Fields = match &survey.columns {
            InferredColumns::Parquet(fields) => fields
                .iter()
                .map(|field| if field.data_type().is_null() { self.field(field.name()) } else { field.clone() })
                .collect(),
            InferredColumns::Csv(columns) => {
                columns.iter().filter(|column| !column.name.is_empty()).map(|column| self.field(&column.name)).collect()
            }
            InferredColumns::Json(_) if !survey.has_rows => return Ok(None),
            InferredColumns::Json(own) => self.of_json(planner, own).iter().map(|name| self.field(name)).collect(),
        };
        let added = folders.iter().map(|(name, _)| name).chain(planner.settings.packed_sequence());
        let added = added.filter(|name| position(&all, name).is_none()).map(|name| self.field(name));
        let all = schema::stored(&all.iter().cloned().chain(added).collect())?.fields;
        for name in planner.settings.files.control_columns() {
            match (position(&all, name), &survey.columns) {
                (None, _) => bail!(Schema, "it has no column {name:?}; its columns are {}", names(&all)),
                (Some(at), InferredColumns::Parquet(_)) if !all[at].data_type().is_integer() => {
                    bail!(Schema, "its column {name:?} does not hold integers; name a column that does")
                }
                _ => {}
            }
        }
        let own: Fields = all.iter().filter(|field| !planner.is_control(field.name())).cloned().collect();
        let own = planner.given().map_or(Ok(own.clone()), |explicit| schema::overridden(&own, explicit))?;
        Ok(Some(schema::stored(&own)?.fields))
    }

    /// In JSON a field that is left out is null, so a file has every column that there is, but for the keys.
    fn of_json(&self, planner: &FilePlanner, own: &SeenFields) -> Vec<String> {
        let sink = &planner.settings.sink;
        let is_key = |name: &String| {
            planner.is_direct
                && sink.merge_keys.iter().chain(&planner.settings.sequence).any(|key| same_name(key, name))
        };
        let of_table = planner
            .agreed
            .iter()
            .chain(planner.given().map(|given| given.fields()))
            .flatten()
            .map(|field| field.name());
        let waits = planner.agreed.is_some() && planner.evolution.adds;
        let new = if planner.agreed.is_some() { own } else { &self.seen }.names();
        // A type is for good, so a new column gets none until a value tells it.
        let new = new.filter(|name| !waits || self.seen.get(name).is_some_and(|seen| seen.is_typed()));
        let mut named = HashSet::new();
        of_table
            .chain(new)
            .filter(|name| (own.get(name).is_some() || !is_key(name)) && named.insert(name.to_lowercase()))
            .cloned()
            .collect()
    }
}
