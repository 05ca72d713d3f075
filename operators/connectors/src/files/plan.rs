//! With which columns an input's files will be read, decided before the table is touched.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use differential_deltalake_core::error::{ErrorKind, Result, bail, catching};
use differential_deltalake_core::row::column_mapping::retyped;
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::schema::{self, ByName, position, same_name};
use differential_deltalake_delta::maintenance::progress::Progress;
use differential_deltalake_formats::{
    Added, Conventions, EventOptions, FileOptions, InferenceRequest, InferredColumns, InferredFile, Reading,
    TargetColumn, is_cut_short, survey,
};

use super::column_types::Types;
use super::file_log::LoadedFile;
use super::hive_folders;
use super::input_file::{FileRange, InputFile};
use super::left_out::Reason;
use super::selection::Selector;
use crate::job::{Observer, Settings};

/// Up to this many bytes of remote files are kept between their survey and their reading.
const KEPT_BYTES: u64 = 1 << 30;

/// After this many files, a kind of note is only counted.
const NOTED_FILES: usize = 10;

pub struct PlannedFile {
    pub part: FileRange,
    /// What the table is to record of it. `None` for a pipe.
    pub record: Option<LoadedFile>,
    pub reading: Reading,
    /// The first and last value of its epoch column.
    pub epochs: Option<(i64, i64)>,
    pub has_rows: bool,
    pub is_of_events: bool,
    pub has_truncate: bool,
    /// The columns in which an event keeps the old value.
    pub unchanged: Vec<String>,
}

/// One input of files, over a whole run.
pub struct FilePlanner {
    pub selector: Selector,
    pub settings: Settings,
    pub events: EventOptions,
    pub conventions: Conventions,
    /// The input's columns that become merge keys as they are.
    pub keys: Vec<String>,
    /// Whether its rows go to the table as they are, and not through a query.
    pub is_direct: bool,
    /// Whether the types that the input has been given may have been inferred, which is not so in another program's table.
    pub is_inferred: bool,
    pub evolution: Evolution,
    /// The columns that the next file must suit: the table's, or those of the files so far.
    pub agreed: Option<Fields>,
    /// The types of the table's columns that a query takes as they are.
    pub hints: Fields,
    /// The columns that the dataflow is built for.
    pub schema: Option<Schema>,
    /// The columns that have been given wider types, by their names in lower case.
    pub widened: BTreeMap<String, DataType>,
    /// How many files have had notes.
    pub noted: usize,
}

/// A part of a file, what it holds, and whether it is to be read or only tells types.
struct InferredInput {
    parts: Vec<(FileRange, bool)>,
    surveys: Vec<InferredFile>,
}

impl FilePlanner {
    /// Looks for files, and plans those that are to be read.
    pub fn look(&mut self, observer: &dyn Observer) -> Result<Vec<PlannedFile>> {
        let parts = self.selector.look(observer)?;
        if parts.is_empty() { Ok(Vec::new()) } else { self.plan(parts, observer) }
    }

    /// Finds a query's input's columns, if no new file has given them.
    pub fn recall(&mut self, observer: &dyn Observer) -> Result<()> {
        self.plan(Vec::new(), observer)?;
        self.schema = self.schema.take().or(self.agreed.clone().filter(|_| !self.is_direct).map(Schema::new));
        Ok(())
    }

    /// The values in a file's folders' names, but for those that the stream has always loaded its files without.
    fn folders(&self, file: &InputFile, unwanted: &mut BTreeMap<String, bool>) -> hive_folders::FolderValues {
        let mut values = if self.settings.files.no_folder_columns { Vec::new() } else { hive_folders::of(file) };
        values.retain(|(name, _)| {
            !*unwanted.entry(name.clone()).or_insert_with(|| {
                let folder = format!("/{name}=");
                self.agreed.as_ref().is_some_and(|agreed| position(agreed, name).is_none())
                    && self.selector.file_log.current().any(|(loaded, _)| loaded.contains(&folder))
            })
        });
        values
    }

    /// The lists of names that a file with no header may have.
    fn layouts(&self, earlier: Option<&InferredFile>, folders: &hive_folders::FolderValues) -> Vec<Vec<String>> {
        let of_file = earlier.map(|earlier| earlier.csv_columns().iter().map(|column| column.name.clone()).collect());
        let is_added = |name: &String| {
            folders.iter().map(|(own, _)| own).chain(self.settings.packed_sequence()).any(|own| same_name(own, name))
        };
        let of_fields =
            |fields: &Fields| fields.iter().map(|field| field.name().clone()).filter(|name| !is_added(name)).collect();
        let of_table = self.agreed.iter().chain(self.given().map(|given| given.fields())).map(of_fields);
        of_file.into_iter().chain(of_table).collect()
    }

    fn survey(&mut self, parts: Vec<(FileRange, bool)>, observer: &dyn Observer) -> Result<InferredInput> {
        let (total, mut done) = (parts.iter().map(|(part, _)| part.file.stamp.size).sum(), 0);
        let mut all = InferredInput { parts: Vec::new(), surveys: Vec::new() };
        for (part, is_read) in parts {
            let (file, options) = (&part.file, &self.settings.files);
            // The bad records of a loaded file have been dealt with.
            let options =
                &FileOptions { rejects: options.rejects.clone().or((!is_read).then(PathBuf::new)), ..options.clone() };
            let request = InferenceRequest {
                options,
                conventions: &self.conventions,
                epoch_column: options.epoch_column.as_deref().filter(|_| !self.settings.is_whole_view()),
                events: &self.events,
                layouts: &self.layouts(all.surveys.last(), &hive_folders::of(file)),
                adds_columns: self.evolution.adds || self.agreed.is_none(),
            };
            let progress = |read: u64| observer.progress(Progress::new("checking", done + read, total));
            progress(0);
            file.name().map(|_| file.hash()).transpose()?;
            let surveyed = file
                .open()
                .map(|opened| catching(ErrorKind::Data, || survey(opened, &part.extent, &request, &progress)))?;
            done += file.stamp.size;
            if done > KEPT_BYTES {
                file.release();
            }
            file.check_unchanged()?;
            match surveyed {
                Err(error) if file.is_open && is_cut_short(&error) => {
                    self.selector.leave_out(file, Reason::Open, observer)
                }
                // Its header alone would make every column of a new table text.
                Ok(survey) if file.is_open && !survey.has_rows && self.agreed.is_none() => {
                    self.selector.leave_out(file, Reason::Open, observer)
                }
                surveyed => {
                    let survey = surveyed.map_err(|error| error.at(&file.shown))?;
                    survey.teach(options, &mut self.conventions);
                    self.check_source_tables(&survey, &file.shown)?;
                    all.surveys.push(survey);
                    all.parts.push((part, is_read));
                }
            }
        }
        Ok(all)
    }

    fn check_source_tables(&mut self, survey: &InferredFile, shown: &str) -> Result<()> {
        let known = &mut self.conventions.source_tables;
        for table in &survey.source_tables {
            // Flattened events may name the table without its schema.
            let is_it = |own: &String| {
                own == table || own.ends_with(&format!(".{table}")) || table.ends_with(&format!(".{own}"))
            };
            match known.first() {
                Some(first) if !known.iter().any(is_it) && !self.settings.files.any_source_table => bail!(
                    Data,
                    "{shown} has events of the table {table}, after those of {first}; load each into its own table, or give \
                     `--any-source-table` if it was renamed or the two share their keys"
                ),
                _ if known.iter().any(is_it) => {}
                _ => _ = known.insert(table.clone()),
            }
        }
        if survey.has_truncate && known.len() > 1 {
            bail!(
                Data,
                "{shown} has a truncate event, and the table has rows of several source tables; delete that one's rows with \
                 another program, and take the event out of the file"
            );
        }
        Ok(())
    }

    /// Gives columns the wider types that the input needs and the user allows. That must precede the dataflow.
    fn widen(&mut self, types: &mut Types) {
        let typed = || self.agreed.iter().flatten().chain(&self.hints).filter(|_| self.schema.is_none());
        let wider: Vec<_> =
            typed().filter_map(|field| Some((field.name().to_lowercase(), types.wider(self, field)?))).collect();
        types.known.extend(wider.clone());
        self.widened.extend(wider);
        self.agreed = self.agreed.as_ref().map(|agreed| widened(agreed, &self.widened));
        self.hints = widened(&self.hints, &self.widened);
    }

    fn plan(&mut self, parts: Vec<FileRange>, observer: &dyn Observer) -> Result<Vec<PlannedFile>> {
        // A stream of format 1 has not stored a query's input's columns, so its loaded files tell them.
        let loaded =
            std::mem::take(&mut self.selector.loaded).into_iter().filter(|_| !self.is_direct && self.agreed.is_none());
        let parts =
            loaded.map(|file| (FileRange::whole(file), false)).chain(parts.into_iter().map(|part| (part, true)));
        let InferredInput { parts, mut surveys } = self.survey(parts.collect(), observer)?;
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        let (shown, unwanted) = (|nth: usize| &parts[nth].0.file.shown, &mut BTreeMap::new());
        let mut folders: Vec<_> = parts.iter().map(|(part, _)| self.folders(&part.file, unwanted)).collect();
        folders
            .iter_mut()
            .zip(&surveys)
            .for_each(|(values, survey)| values.retain(|(name, _)| !survey.has_column(name)));
        let mut types = Types::new(self, &mut surveys, &folders).map_err(|(nth, error)| error.at(shown(nth)))?;
        self.widen(&mut types);
        let given = self.given().into_iter().flat_map(|given| given.fields()).map(|field| field.name().to_lowercase());
        let is_new = |name: &String| self.agreed.as_ref().is_none_or(|agreed| position(agreed, name).is_none());
        let declared: Vec<_> = given.chain(types.declared().filter(|name| is_new(name)).cloned()).collect();
        self.conventions.declared.extend(declared);
        let own = surveys.iter().zip(&folders).enumerate();
        let own = own
            .map(|(nth, (survey, folders))| types.fields(self, survey, folders).map_err(|error| error.at(shown(nth))));
        let own = own.collect::<Result<Vec<_>>>()?;
        // A JSON file with no records has no columns of its own.
        let Some(first) = own.iter().flatten().next().or(self.agreed.as_ref()) else { return Ok(Vec::new()) };
        let mut first: Vec<_> = first.iter().map(|field| Field::clone(field)).collect();
        for own in own.iter().flatten().map(ByName::new) {
            for field in first.iter_mut().filter(|field| !field.is_nullable()) {
                field.set_nullable(own.field(field.name()).is_none_or(|own| own.is_nullable()));
            }
        }
        let first = Fields::from(first);
        let (is_new, mut agreed) = (self.agreed.is_none(), self.agreed.clone().unwrap_or(first.clone()));
        for (nth, own) in own.iter().enumerate().filter_map(|(nth, own)| Some((nth, own.as_ref()?))) {
            let place = || {
                if is_new || !self.is_direct {
                    format!("{} differs from the other inputs", shown(nth))
                } else {
                    shown(nth).clone()
                }
            };
            agreed = self.evolution.fit(&agreed, own).map_err(|error| error.at(place()))?;
        }
        if is_new && surveys.iter().any(|survey| !matches!(survey.columns, InferredColumns::Parquet(_))) {
            let columns =
                first.iter().map(|field| format!("{} {}", field.name(), schema::type_name(field.data_type())));
            let whose =
                if self.is_direct { "the new table's columns".into() } else { format!("the columns of {}", shown(0)) };
            observer.note(&format!("{whose}: {}", columns.collect::<Vec<_>>().join(", ")));
        }
        let mut planned = Vec::new();
        for ((((part, _), mut survey), own), folders) in
            parts.into_iter().zip(surveys).zip(own).zip(folders).filter(|((((_, is_read), _), _), _)| *is_read)
        {
            let own = own.unwrap_or(first.clone());
            if let InferredColumns::Json(members) = &survey.columns {
                let own = ByName::new(&own);
                let is_left_out = |name: &&String| own.position(name).is_none() && !self.is_control(name);
                let notes: Vec<_> = members
                    .names()
                    .filter(is_left_out)
                    .map(|name| format!("`{name}` is new and has no value yet, and is added once it has"))
                    .collect();
                survey.notes.extend(notes);
            }
            let columns = self.columns(&own, &agreed, &types);
            let reading = self.reading(&mut survey, columns, &folders).map_err(|error| error.at(&part.file.shown))?;
            self.noted += usize::from(!survey.notes.is_empty());
            match self.noted {
                ..=NOTED_FILES => {
                    survey.notes.iter().for_each(|note| observer.note(&format!("{}: {note}", part.file.shown)))
                }
                count if count == NOTED_FILES + 1 && !survey.notes.is_empty() => {
                    observer.note("such notes on later files are left out")
                }
                _ => {}
            }
            let record = self.selector.enter(&part, survey.has_rows || survey.has_truncate, observer)?;
            let InferredFile { epochs, has_rows, is_of_events, has_truncate, unchanged, .. } = survey;
            planned.push(PlannedFile {
                part,
                record,
                reading,
                epochs,
                has_rows,
                is_of_events,
                has_truncate,
                unchanged,
            });
        }
        self.schema.get_or_insert(Schema::new(if self.is_direct { first } else { agreed.clone() }));
        self.conventions.columns =
            (!self.is_direct).then(|| schema::to_json(&Schema::new(agreed.clone()))).transpose()?;
        self.agreed = Some(agreed);
        check_epoch_order(&planned).map(|()| planned)
    }

    /// How to read a file whose rows are to have these columns, of which some are not in the file itself.
    fn reading(
        &mut self,
        survey: &mut InferredFile,
        mut columns: Vec<TargetColumn>,
        folders: &hive_folders::FolderValues,
    ) -> Result<Reading> {
        let sequence = self.settings.packed_sequence();
        let folder = |column: &TargetColumn| folders.iter().find(|(name, _)| same_name(name, &column.name));
        let is_added = |column: &mut TargetColumn| {
            folder(column).is_some() || sequence.is_some_and(|own| same_name(own, &column.name))
        };
        let mut added: Vec<_> = columns.extract_if(.., is_added).collect();
        // The sequence may be made of a folder's value.
        added.sort_by_key(|column| folder(column).is_none());
        let mut reading = Reading::new(survey, columns, &self.settings.files, &self.events, &mut self.conventions);
        for column in added {
            let values = match folder(&column) {
                Some((_, value)) => {
                    let is_number = column.data_type.is_numeric();
                    let (text, mut parse_error) =
                        (value.as_deref().map(|own| if is_number { hive_folders::unpadded(own) } else { own }), None);
                    let value = column.parse(
                        [text.map(Into::into)].into_iter(),
                        &column.data_type,
                        &column.name,
                        &mut |_, own| parse_error = Some(own),
                    );
                    if let Some(parse_error) = parse_error {
                        bail!(
                            Data,
                            "its folder gives `{}` the value {:?}, which {}",
                            column.name,
                            text.unwrap_or_default(),
                            parse_error.cause
                        );
                    }
                    Added::Constant(value)
                }
                None => Added::Sequence(self.settings.sequence.clone()),
            };
            reading.add(&column.name, column.data_type, values);
        }
        Ok(reading)
    }

    pub fn is_key(&self, name: &str) -> bool {
        self.keys.iter().any(|key| same_name(key, name))
    }

    pub fn is_control(&self, name: &str) -> bool {
        self.settings.files.control_columns().any(|control| same_name(control, name))
    }

    /// The `schema` option, which is about the table's columns.
    pub fn given(&self) -> Option<&Arc<Schema>> {
        self.settings.sink.schema.as_ref().filter(|_| self.is_direct)
    }

    /// What the values of a file's columns must be.
    fn columns(&self, own: &Fields, agreed: &Fields, types: &Types) -> Vec<TargetColumn> {
        let (sink, files) = (&self.settings.sink, &self.settings.files);
        let given = self.given().map(|given| ByName::new(given.fields()));
        let column = |name: &String, data_type: &DataType, required| TargetColumn {
            name: name.clone(),
            data_type: data_type.clone(),
            required,
            has_default: self.is_direct && self.evolution.has_default(name),
            exact: types.known.contains_key(&name.to_lowercase())
                && given.as_ref().is_none_or(|given| given.position(name).is_none()),
            is_key: self.is_key(name),
            is_inferred: self.is_inferred
                && !self.conventions.declared.contains(&name.to_lowercase())
                && !self.is_control(name),
            truncate_timestamps: sink.truncate_timestamps,
        };
        let not_null: HashSet<_> =
            agreed.iter().filter(|field| !field.is_nullable()).map(|field| field.name().to_lowercase()).collect();
        let is_required = |name: &str| {
            self.is_direct
                && ((files.diff_column.is_none() && not_null.contains(&name.to_lowercase()))
                    || self.settings.sequence.iter().any(|sequence| same_name(sequence, name)))
        };
        let stored = own.iter().map(|field| column(field.name(), field.data_type(), is_required(field.name())));
        stored.chain(files.control_columns().map(|name| column(name, &DataType::Int64, true))).collect()
    }
}

/// `fields` with the `types` of those that it names in lower case.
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
