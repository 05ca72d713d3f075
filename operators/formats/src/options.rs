//! The options for input files.

use std::path::PathBuf;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use differential_deltalake_core::error::{Result, bail, error, suggestion};
use differential_deltalake_core::options::{columns, duration, list, spell, switch};
use encoding_rs::Encoding;

use crate::csv::Escape;
use crate::locale_format::DateOrder;

const PROPERTIES: &[&str] = &[
    "on_changed",
    "on_duplicate",
    "on_late",
    "order",
    "null",
    "separator",
    "quote",
    "escape",
    "encoding",
    "header_line",
    "no_header",
    "no_folder_columns",
    "decimal",
    "date_order",
    "widen",
    "any_source_table",
    "allow_unmatched_deletes",
    "raw_events",
    "rejects",
    "settle",
    "forget_after",
    "schema",
    "name_column",
];

/// What to do with a loaded file whose content has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnChanged {
    #[default]
    Error,
    Skip,
    Reload,
    /// It is a new delivery under an old name.
    Add,
}

/// What to do with a new file that may be a copy of a loaded one, or older than one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnAmbiguous {
    #[default]
    Error,
    Skip,
    Load,
}

/// Which of a run's files is the newest, in an `upsert` with no sequence column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileOrder {
    Name,
    Time,
}

/// How to read input files. A format option that is `None` is detected from the file.
#[derive(Clone, Debug, Default)]
pub struct FileOptions {
    pub epoch_column: Option<String>,
    pub diff_column: Option<String>,
    pub on_changed: OnChanged,
    pub on_duplicate: OnAmbiguous,
    pub on_late: OnAmbiguous,
    /// `None` if the names and the times must agree.
    pub order: Option<FileOrder>,
    /// The unquoted text that stands for null in CSV.
    pub null: Option<String>,
    pub separator: Option<u8>,
    pub encoding: Option<&'static Encoding>,
    pub quotes: Option<bool>,
    pub escape: Option<Escape>,
    pub header_line: Option<u64>,
    pub no_header: bool,
    pub no_folder_columns: bool,
    /// The columns whose types may become wider.
    pub widen: Vec<String>,
    /// Whether change events may come from other source tables than the stream's earlier events.
    pub any_source_table: bool,
    /// Whether a delete may find no row although its key could lack a value.
    pub allow_unmatched_deletes: bool,
    /// Whether each change event is stored as a row, and not applied.
    pub raw_events: bool,
    pub decimal_comma: Option<bool>,
    pub date_order: Option<DateOrder>,
    pub rejects: Option<PathBuf>,
    /// How long a local file must stay unchanged before a job that follows its inputs loads it.
    pub settle: Option<Duration>,
    /// How long the stream remembers a file that it has loaded. `None` is for ever.
    pub forget_after: Option<Duration>,
    /// The types of some columns of a query's text files.
    pub schema: Option<SchemaRef>,
    /// The column that gets the path or URL of each row's file.
    pub name_column: Option<String>,
}

impl FileOptions {
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let bad = |form: &str| error!(Options, "{} cannot be {value:?}; use {form}", spell(&format!("`file.{key}`")));
        let on_ambiguous = || match value {
            "error" => Ok(OnAmbiguous::Error),
            "skip" => Ok(OnAmbiguous::Skip),
            "load" => Ok(OnAmbiguous::Load),
            _ => Err(bad("error, skip or load")),
        };
        match (key, value) {
            ("epoch_column", _) => self.epoch_column = Some(value.into()),
            ("diff_column", _) => self.diff_column = Some(value.into()),
            ("on_changed", "error") => self.on_changed = OnChanged::Error,
            ("on_changed", "skip") => self.on_changed = OnChanged::Skip,
            ("on_changed", "reload") => self.on_changed = OnChanged::Reload,
            ("on_changed", "add") => self.on_changed = OnChanged::Add,
            ("on_changed", _) => return Err(bad("error, skip, reload or add")),
            ("on_duplicate", _) => self.on_duplicate = on_ambiguous()?,
            ("on_late", _) => self.on_late = on_ambiguous()?,
            ("order", "name") => self.order = Some(FileOrder::Name),
            ("order", "time") => self.order = Some(FileOrder::Time),
            ("order", _) => return Err(bad("name or time")),
            ("quote", "double" | "\"") => self.quotes = Some(true),
            ("quote", "none" | "") => self.quotes = Some(false),
            ("quote", _) => return Err(bad("double or none")),
            ("escape", "double" | "\"") => self.escape = Some(Escape::Double),
            ("escape", "spark") => self.escape = Some(Escape::Spark),
            ("escape", "backslash" | "\\") => self.escape = Some(Escape::Backslash),
            ("escape", _) => return Err(bad("double, spark or backslash")),
            ("no_header", _) => self.no_header = switch(key, value)?,
            ("no_folder_columns", _) => self.no_folder_columns = switch(key, value)?,
            ("allow_unmatched_deletes", _) => self.allow_unmatched_deletes = switch(key, value)?,
            ("raw_events", _) => self.raw_events = switch(key, value)?,
            ("any_source_table", _) => self.any_source_table = switch(key, value)?,
            ("widen", _) => self.widen.extend(list(key, value)?),
            ("null", _) => self.null = Some(value.into()),
            ("separator", "tab" | "\\t") => self.separator = Some(b'\t'),
            ("separator", _) => match value.as_bytes() {
                [byte] if !b"\"\\\r\n".contains(byte) => self.separator = Some(*byte),
                _ => return Err(bad("one ASCII character, or `tab`")),
            },
            ("encoding", _) => {
                let encoding = Encoding::for_label_no_replacement(value.as_bytes());
                self.encoding = Some(encoding.ok_or_else(|| bad("a name such as utf-8, utf-16le or windows-1250"))?);
            }
            ("header_line", _) => {
                let line = value.parse().ok().filter(|line| *line > 0);
                self.header_line = Some(line.ok_or_else(|| bad("a line's number, from 1"))?);
            }
            ("decimal", "point" | ".") => self.decimal_comma = Some(false),
            ("decimal", "comma" | ",") => self.decimal_comma = Some(true),
            ("decimal", _) => return Err(bad("point or comma")),
            ("date_order", "dmy") => self.date_order = Some(DateOrder::Dmy),
            ("date_order", "mdy") => self.date_order = Some(DateOrder::Mdy),
            ("date_order", "ymd") => self.date_order = Some(DateOrder::Ymd),
            ("date_order", "none") => self.date_order = Some(DateOrder::None),
            ("date_order", _) => return Err(bad("dmy, mdy, ymd or none")),
            ("schema", _) => self.schema = Some(columns::parse(value)?.into()),
            ("name_column", _) => self.name_column = Some(value.into()),
            ("rejects", _) => self.rejects = Some(value.into()),
            ("forget_after", _) => {
                let period = duration(key, value).ok().filter(|period| *period >= Duration::from_secs(1));
                self.forget_after = Some(period.ok_or_else(|| bad("a duration of at least a second, such as 30d"))?);
            }
            ("settle", _) => self.settle = Some(duration(key, value).map_err(|_| bad("a duration such as 5s or 2m"))?),
            _ => {
                let near = suggestion(key, PROPERTIES.iter().copied());
                bail!(Options, "unknown file property {key:?}{near}; correct it, or leave it out")
            }
        }
        Ok(())
    }

    /// The epoch and diff columns, which are not stored.
    pub fn control_columns(&self) -> impl Iterator<Item = &String> {
        self.epoch_column.iter().chain(&self.diff_column)
    }
}
