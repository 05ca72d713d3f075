//! Plans how an input's files are read: infers their schemas and fixes their columns, before the table is touched.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use differential_deltalake_core::error::{ErrorKind, Result, bail, catch_panic};
use differential_deltalake_core::options::spell;
use differential_deltalake_core::row::column_mapping::retyped;
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::schema::{self, ByName, position, same_name};
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_delta::maintenance::progress::Progress;
use differential_deltalake_formats::{
    Conventions, DELETE_MARKER, EventOptions, FileOptions, IncompleteFile, InferenceRequest, InferredColumns,
    InferredFile, InputReader, RecordPart, TargetColumn, infer_schema,
};

use super::column_types::ColumnTypes;
use super::file_log::LoadedFile;
use super::hive_folders;
use super::input_file::{FileRange, InputFile};
use super::left_out::SkipReason;
use super::selection::FileSelector;
use super::set_aside::is_document;
use super::table_rules::table_rules;
use crate::change_events::redelivery;
use crate::job::Observer;
use crate::query::Query;
use crate::settings::Settings;

/// Up to this many bytes of downloaded files are kept between schema inference and reading.
const KEPT_BYTES: u64 = 1 << 30;

/// Notes are shown for only this many files.
const NOTED_FILES: usize = 10;

pub struct PlannedFile {
    pub part: FileRange,
    /// The file's record for the file log. `None` for a pipe.
    pub record: Option<LoadedFile>,
    pub reader: InputReader,
    /// The first and last value of its epoch column.
    pub epochs: Option<(i64, i64)>,
    pub has_rows: bool,
    pub is_of_events: bool,
    pub has_truncate: bool,
    /// The columns that some event leaves out as unchanged.
    pub unchanged: Vec<String>,
}

/// Plans the files of one input, over a whole run.
pub struct FilePlanner {
    pub selector: FileSelector,
    pub settings: Settings,
    pub events: EventOptions,
    pub conventions: Conventions,
    /// The input's columns that become merge keys as they are.
    pub keys: Vec<String>,
    pub query: Option<Arc<dyn Query>>,
    /// Whether the input's existing types may have been inferred. Those of another program's table were not.
    pub is_inferred: bool,
    pub evolution: Evolution,
    /// The specification of the table, if the rows go straight into it. A new table's has no columns.
    pub table_spec: Option<TableSpec>,
    /// The columns that the next file must suit: the table's, or those of the files so far.
    pub expected: Option<Fields>,
    /// The types of `file.schema`, and then of the table's columns that a query passes through unchanged.
    pub hints: Fields,
    /// The lower-case names of a view's input columns that are widened only on request.
    pub kept_types: BTreeSet<String>,
    /// The columns that the dataflow is built for.
    pub schema: Option<Schema>,
    /// The columns that have been widened, by lower-case name.
    pub widened: BTreeMap<String, DataType>,
    /// How many files have had notes.
    pub noted: usize,
}

/// File ranges and their inferred schemas. A range's flag says whether it is to be loaded, or only supplies types.
struct InferredInput {
    parts: Vec<(FileRange, bool)>,
    inferred_files: Vec<InferredFile>,
}

impl FilePlanner {
    /// Finds the columns of a query's input from earlier runs, if no new file has supplied them.
    pub fn recover_columns(&mut self, observer: &dyn Observer) -> Result<()> {
        self.plan(Vec::new(), observer)?;
        self.schema = self.schema.take().or(self.expected.clone().filter(|_| !self.is_direct()).map(Schema::new));
        Ok(())
    }

    /// A file's partition values, without the columns that the stream's earlier loads ignored.
    fn folders(&self, file: &InputFile, unwanted: &mut BTreeMap<String, bool>) -> hive_folders::FolderValues {
        let mut values = if self.settings.files.no_folder_columns { Vec::new() } else { hive_folders::of(file) };
        values.retain(|(name, _)| {
            !*unwanted.entry(name.clone()).or_insert_with(|| {
                let folder = format!("/{name}=");
                self.expected.as_ref().is_some_and(|expected| position(expected, name).is_none())
                    && self.selector.file_log.current().any(|(loaded, _)| loaded.contains(&folder))
            })
        });
        values.extend(self.settings.files.name_column.clone().map(|column| (column, file.name().map(String::from))));
        values
    }

    /// The candidate column names for a file with no header.
    fn layouts(&self, earlier: Option<&InferredFile>, folders: &hive_folders::FolderValues) -> Vec<Vec<String>> {
        let of_file = earlier.map(|earlier| earlier.csv_columns().iter().map(|column| column.name.clone()).collect());
        let is_added = |name: &String| {
            let added = self.settings.packed_sequence().into_iter().chain(&self.settings.files.name_column);
            folders.iter().map(|(own, _)| own).chain(added).any(|own| same_name(own, name))
        };
        let of_fields =
            |fields: &Fields| fields.iter().map(|field| field.name().clone()).filter(|name| !is_added(name)).collect();
        let of_table = self.expected.iter().chain(self.given().map(|given| given.fields())).map(of_fields);
        let own = self.expected.iter().map(of_fields).map(|mut names: Vec<String>| {
            names.retain(|name| !self.evolution.is_others(&name.to_lowercase()));
            names
        });
        of_file.into_iter().chain(of_table).chain(own).collect()
    }

    fn infer_schemas(&mut self, parts: Vec<(FileRange, bool)>, observer: &dyn Observer) -> Result<InferredInput> {
        let (total, mut done) = (parts.iter().map(|(part, _)| part.file.signature.size).sum(), 0);
        let mut all = InferredInput { parts: Vec::new(), inferred_files: Vec::new() };
        for (part, is_read) in parts {
            let (file, options) = (&part.file, &self.settings.files);
            // A loaded file's bad records have been handled already, so they must not fail inference.
            let options =
                &FileOptions { rejects: options.rejects.clone().or((!is_read).then(PathBuf::new)), ..options.clone() };
            let request = InferenceRequest {
                options,
                conventions: &self.conventions,
                epoch_column: options.epoch_column.as_deref().filter(|_| !self.settings.is_full_refresh()),
                events: &self.events,
                layouts: &self.layouts(all.inferred_files.last(), &hive_folders::of(file)),
                adds_columns: self.evolution.adds || self.expected.is_none(),
            };
            let progress = move |read: u64| observer.progress(Progress::new("checking", done + read, total));
            progress(0);
            if file.name().is_some() {
                file.hash()?;
            }
            let infer = |request: &InferenceRequest| {
                let infer =
                    |opened| catch_panic(ErrorKind::Data, || infer_schema(opened, &part.extent, request, &progress));
                file.open().map(infer)
            };
            let outcome = infer(&request)?;
            done += file.signature.size;
            if done > KEPT_BYTES {
                file.release();
            }
            file.check_unchanged()?;
            // Until the input has columns, nothing tells which of two files that disagree is the stray one.
            let other =
                all.parts.last().filter(|_| self.expected.is_none() && options.rejects.is_some() && !is_document(file));
            if let (Some((other, _)), Err(error)) = (other, &outcome)
                && infer(&InferenceRequest { layouts: &[], ..request })?.is_ok()
            {
                let (shown, other) = (&file.shown, &other.file.shown);
                bail!(Data, "{shown}: {error}. If it does not belong with {other}, move one of them away");
            }
            match outcome {
                Err(error) if file.is_open && error.cause::<IncompleteFile>().is_some() => {
                    self.selector.leave_out(file, SkipReason::Open, observer)
                }
                // An open file may have only its header so far, which would make every column of a new table text.
                Ok(inferred) if file.is_open && !inferred.has_rows && self.expected.is_none() => {
                    self.selector.leave_out(file, SkipReason::Open, observer)
                }
                Err(error) if is_read && self.selector.sets_aside(file, &error, &self.conventions, observer)? => {}
                Ok(inferred) if is_read && self.sets_aside_stray(file, &inferred, observer)? => {}
                outcome => {
                    let mut inferred = outcome.map_err(|error| error.at(&file.shown))?;
                    if let Some(messages) = &file.messages {
                        self.check_record_columns(&inferred, &file.shown)?;
                        inferred.declare(messages);
                    }
                    inferred.record_conventions(options, &mut self.conventions);
                    self.selector.set_aside.remove(&file.shown);
                    self.check_source_tables(&inferred, &file.shown)?;
                    all.inferred_files.push(inferred);
                    all.parts.push((part, is_read));
                }
            }
        }
        self.selector.check_set_aside(&self.conventions).map(|()| all)
    }

    fn check_record_columns(&self, inferred: &InferredFile, shown: &str) -> Result<()> {
        match self.record_columns().find(|(_, name)| inferred.has_column(name)) {
            Some((_, name)) => {
                bail!(Options, "the values of {shown} have a field `{name}`; give the record's column another name")
            }
            None => Ok(()),
        }
    }

    /// The columns that get the parts of a topic's records.
    pub fn record_columns(&self) -> impl Iterator<Item = (&RecordPart, &String)> {
        self.settings.topic.columns.iter().filter(|_| self.events.is_of_messages)
    }

    fn check_source_tables(&mut self, inferred: &InferredFile, shown: &str) -> Result<()> {
        let known = &mut self.conventions.source_tables;
        for table in &inferred.source_tables {
            // Flattened events may name the table without its schema.
            let is_it = |own: &String| {
                own == table || own.ends_with(&format!(".{table}")) || table.ends_with(&format!(".{own}"))
            };
            match known.first() {
                Some(first) if !known.iter().any(is_it) && !self.settings.files.any_source_table => bail!(
                    Data,
                    "{shown} has events of the table {table}, after those of {first}; load each into its own table, or {}",
                    spell("give `file.any_source_table` if it was renamed or the two share their keys")
                ),
                _ if known.iter().any(is_it) => {}
                _ => _ = known.insert(table.clone()),
            }
        }
        if inferred.has_truncate && known.len() > 1 {
            bail!(
                Data,
                "{shown} has a truncate event, and the table has rows of several source tables; delete that one's rows with \
                 another program, and take the event out of the file"
            );
        }
        Ok(())
    }

    /// Widens the columns that the input needs and the user allows. This is only possible before the dataflow is built.
    fn widen(&mut self, types: &mut ColumnTypes) {
        let typed = || self.expected.iter().flatten().chain(&self.hints).filter(|_| self.schema.is_none());
        let wider: Vec<_> =
            typed().filter_map(|field| Some((field.name().to_lowercase(), types.wider(self, field)?))).collect();
        types.known.extend(wider.clone());
        self.widened.extend(wider);
        self.expected = self.expected.as_ref().map(|expected| widened(expected, &self.widened));
        self.hints = widened(&self.hints, &self.widened);
    }

    pub fn plan(&mut self, parts: Vec<FileRange>, observer: &dyn Observer) -> Result<Vec<PlannedFile>> {
        // A stream of format 1 did not store the columns of a query's input, so they are inferred from its loaded
        // files.
        let loaded = std::mem::take(&mut self.selector.loaded)
            .into_iter()
            .filter(|_| !self.is_direct() && self.expected.is_none());
        let parts =
            loaded.map(|file| (FileRange::whole(file), false)).chain(parts.into_iter().map(|part| (part, true)));
        let InferredInput { parts, mut inferred_files } = self.infer_schemas(parts.collect(), observer)?;
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        let events = parts.iter().zip(&inferred_files).map(|((part, _), inferred)| (part, &inferred.positions));
        redelivery::check(&self.selector.file_log, &events.collect::<Vec<_>>())?;
        let (shown, unwanted) = (|nth: usize| &parts[nth].0.file.shown, &mut BTreeMap::new());
        let mut folders: Vec<_> = parts.iter().map(|(part, _)| self.folders(&part.file, unwanted)).collect();
        for (values, inferred) in folders.iter_mut().zip(&inferred_files) {
            values.retain(|(name, _)| !inferred.has_column(name));
        }
        let mut types =
            ColumnTypes::new(self, &mut inferred_files, &folders).map_err(|(nth, error)| error.at(shown(nth)))?;
        self.adopt_first_types(&types)?;
        self.widen(&mut types);
        let integer_keys = self.integer_keys();
        let given = self.given().into_iter().chain(&self.settings.files.schema).flat_map(|given| given.fields());
        let given = given.chain(&integer_keys);
        let given = given.map(|field| field.name().to_lowercase());
        let is_new = |name: &String| self.expected.as_ref().is_none_or(|expected| position(expected, name).is_none());
        let declared: Vec<_> = given.chain(types.declared().filter(|name| is_new(name)).cloned()).collect();
        self.conventions.declared.extend(declared);
        let (mut own, evolution) = (Vec::new(), self.evolution.clone());
        for (nth, (inferred, folders)) in inferred_files.iter().zip(&folders).enumerate() {
            let fields = types.fields(self, inferred, folders).map_err(|error| error.at(shown(nth)))?;
            if let Some(fields) = &fields {
                self.evolution.adopt(fields);
            }
            own.push(fields);
        }
        // A JSON file with no records has no columns of its own.
        let Some(first) = own.iter().flatten().next().or(self.expected.as_ref()) else { return Ok(Vec::new()) };
        let mut first: Vec<_> = first.iter().map(|field| Field::clone(field)).collect();
        for own in own.iter().flatten().map(ByName::new) {
            for field in first.iter_mut().filter(|field| !field.is_nullable()) {
                field.set_nullable(own.field(field.name()).is_none_or(|own| own.is_nullable()));
            }
        }
        let first = Fields::from(first);
        let (is_new, mut expected) = (self.expected.is_none(), self.expected.clone().unwrap_or(first.clone()));
        for (nth, own) in own.iter().enumerate().filter_map(|(nth, own)| Some((nth, own.as_ref()?))) {
            let place = || {
                if is_new || !self.is_direct() {
                    format!("{} differs from the other inputs", shown(nth))
                } else {
                    shown(nth).clone()
                }
            };
            expected = evolution.fit(&expected, own).map_err(|error| error.at(place()))?;
        }
        if is_new && inferred_files.iter().any(|inferred| !matches!(inferred.columns, InferredColumns::Parquet(_))) {
            let columns =
                first.iter().map(|field| format!("{} {}", field.name(), schema::type_name(field.data_type())));
            let whose = if self.is_direct() {
                "the new table's columns".into()
            } else {
                format!("the columns of {}", shown(0))
            };
            observer.note(&format!("{whose}: {}", columns.collect::<Vec<_>>().join(", ")));
        }
        let rules =
            self.table_spec.as_ref().map(|own| table_rules(own, &expected, &self.settings)).transpose()?.flatten();
        let (mut planned, folder_names) =
            (Vec::new(), folders.iter().flatten().map(|(name, _)| name.to_lowercase()).collect());
        for ((((part, _), mut inferred), own), folders) in
            parts.into_iter().zip(inferred_files).zip(own).zip(folders).filter(|((((_, is_read), _), _), _)| *is_read)
        {
            let own = own.unwrap_or(first.clone());
            if let InferredColumns::Json(members) = &inferred.columns {
                let own = ByName::new(&own);
                let is_left_out = |name: &&String| {
                    own.position(name).is_none() && !self.is_control(name) && !self.is_delete_marker(name, &inferred)
                };
                let notes: Vec<_> = members
                    .names()
                    .filter(is_left_out)
                    .map(|name| format!("`{name}` is new and has no value yet, and is added once it has"))
                    .collect();
                inferred.notes.extend(notes);
            }
            let columns = self.columns(&own, &expected, &types);
            let marker = (inferred.has_column(DELETE_MARKER) && self.is_delete_marker(DELETE_MARKER, &inferred))
                .then(|| TargetColumn::plain(&types.field(DELETE_MARKER)));
            let mut reader = self
                .build_reader(&mut inferred, columns, marker, &folders)
                .map_err(|error| error.at(&part.file.shown))?;
            reader.rules.clone_from(&rules);
            if self.sets_aside_parquet(&part, &reader, observer)? {
                continue;
            }
            self.noted += usize::from(!inferred.notes.is_empty());
            match self.noted {
                ..=NOTED_FILES => {
                    for note in &inferred.notes {
                        observer.note(&format!("{}: {note}", part.file.shown));
                    }
                }
                count if count == NOTED_FILES + 1 && !inferred.notes.is_empty() => {
                    observer.note("such notes on later files are left out")
                }
                _ => {}
            }
            let record = self.selector.record_planned(&part, &inferred, observer)?;
            let InferredFile { epochs, has_rows, is_of_events, has_truncate, unchanged, .. } = inferred;
            planned.push(PlannedFile { part, record, reader, epochs, has_rows, is_of_events, has_truncate, unchanged });
        }
        self.record_query_columns(&expected, &types, folder_names);
        self.schema.get_or_insert(Schema::new(if self.is_direct() { first } else { expected.clone() }));
        self.conventions.columns =
            (!self.is_direct()).then(|| schema::to_json(&Schema::new(expected.clone()))).transpose()?;
        (self.expected, self.evolution.has_begun) = (Some(expected), self.is_direct());

        check_epoch_order(&planned)?;
        Ok(planned)
    }

    /// Builds the reader for a file. Some of `columns` are not in the file, but come from its folders or the sequence.
    fn build_reader(
        &mut self,
        inferred: &mut InferredFile,
        mut columns: Vec<TargetColumn>,
        marker: Option<TargetColumn>,
        folders: &hive_folders::FolderValues,
    ) -> Result<InputReader> {
        let sequence = self.settings.packed_sequence();
        let folder = |column: &TargetColumn| folders.iter().find(|(name, _)| same_name(name, &column.name));
        let parts: Vec<_> = self.record_columns().map(|(part, name)| (*part, name.clone())).collect();
        let part = |column: &TargetColumn| parts.iter().find(|(_, name)| same_name(name, &column.name));
        let is_added = |column: &mut TargetColumn| {
            folder(column).is_some()
                || part(column).is_some()
                || sequence.is_some_and(|own| same_name(own, &column.name))
        };
        let mut added: Vec<_> = columns.extract_if(.., is_added).collect();
        // The sequence is added last, because it may be built from a folder's value.
        added.sort_by_key(|column| folder(column).is_none() && part(column).is_none());
        let mut reader =
            InputReader::new(inferred, columns, marker, &self.settings.files, &self.events, &mut self.conventions);
        for column in added {
            match folder(&column) {
                Some((_, value)) => {
                    let is_number = column.data_type.is_numeric();
                    let text = value.as_deref().map(|own| if is_number { hive_folders::unpadded(own) } else { own });
                    reader.add_folder_value(&column, text, value.as_deref())?;
                }
                None if let Some((part, _)) = part(&column) => reader.add_record_part(&column.name, *part),
                None => reader.add_sequence(&column.name, self.settings.sequence.clone()),
            }
        }
        Ok(reader)
    }

    /// Whether the rows go straight to the table, and not through a query.
    pub fn is_direct(&self) -> bool {
        self.query.is_none()
    }

    pub fn is_key(&self, name: &str) -> bool {
        self.keys.iter().any(|key| same_name(key, name))
    }

    /// Whether the column only marks flattened events as deletes. It is stored if the table has it already.
    pub fn is_delete_marker(&self, name: &str, file: &InferredFile) -> bool {
        let mut stored = self.expected.iter().chain(self.given().map(|given| given.fields()));
        self.is_direct()
            && self.events.is_upsert
            && !file.has_envelopes
            && same_name(name, DELETE_MARKER)
            && stored.all(|fields| position(fields, name).is_none())
    }

    pub fn is_control(&self, name: &str) -> bool {
        self.settings.files.control_columns().any(|control| same_name(control, name))
    }

    /// The `schema` option. It describes the table's columns, so it does not apply to a query's input.
    pub fn given(&self) -> Option<&Arc<Schema>> {
        self.settings.sink.schema.as_ref().filter(|_| self.is_direct())
    }
}

/// Replaces the types of the `fields` that `types` names in lower case.
pub fn widened(fields: &Fields, types: &BTreeMap<String, DataType>) -> Fields {
    let wider = |field: &Arc<Field>| {
        types.get(&field.name().to_lowercase()).map_or(field.clone(), |wider| retyped(field, wider.clone()))
    };
    fields.iter().map(wider).collect()
}

fn check_epoch_order(files: &[PlannedFile]) -> Result<()> {
    let ranges: Vec<_> = files.iter().filter_map(|planned| Some((&planned.part.file.shown, planned.epochs?))).collect();
    match ranges.windows(2).find(|pair| pair[1].1.0 < pair[0].1.1) {
        Some(&[(earlier, (_, last)), (later, (first, _))]) => bail!(
            Data,
            "{later} begins with epoch {first}, after {earlier} reached epoch {last}; give the files in epoch order"
        ),
        _ => Ok(()),
    }
}
