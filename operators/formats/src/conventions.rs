//! How a stream's input is written, as its files have settled it. It is stored with the stream, for later files and runs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::csv::Escape;
use crate::locale_format::DateOrder;
use crate::options::FileOptions;

/// How a column's numbers or dates are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    /// With a decimal point, or the day first.
    First,
    /// With a decimal comma, or the month first.
    Second,
    /// With a decimal point, though no value has shown that.
    Assumed,
    /// In the first way in some files, and in the second in others.
    Mixed,
}

/// What holds for the CSV files with one separator. Files with another are likely from another program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CsvConventions {
    pub unquoted: bool,
    /// Once a flag or a file has told.
    pub escape: Option<Escape>,
    /// If a flag has told.
    pub decimal_comma: Option<bool>,
    /// Of numbers, and of dates, by the columns' names in lower case.
    pub ways: [BTreeMap<String, Way>; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conventions {
    /// A hash of the query that reads the input, which is empty for a plain load.
    pub query: String,
    /// The columns of a query's input, which has no table to keep them, as Delta's schema JSON.
    pub columns: Option<String>,
    /// The columns whose types `schema` or Parquet gave, in lower case. The others' were inferred.
    pub declared: BTreeSet<String>,
    /// For each text column that has had a bare `NA`, whether that is null.
    pub na_is_null: BTreeMap<String, bool>,
    pub by_separator: BTreeMap<char, CsvConventions>,
    /// Of the files that are not UTF-8, and whether the user named it.
    pub encoding: Option<(String, bool)>,
    pub null: Option<String>,
    pub date_order: Option<DateOrder>,
    pub no_header: bool,
    /// The tables that its change events are of.
    pub source_tables: BTreeSet<String>,
}

impl Conventions {
    /// Keeps what `options` say for later runs, and gives them what earlier runs said.
    pub fn exchange(&mut self, options: &mut FileOptions) {
        self.null = options.null.clone().or(self.null.take());
        self.date_order = options.date_order.or(self.date_order);
        (options.null, options.date_order) = (self.null.clone(), self.date_order);
        self.no_header = options.no_header || (self.no_header && options.header_line.is_none());
        if let Some(encoding) = options.encoding.filter(|encoding| encoding.is_ascii_compatible()) {
            self.encoding = Some((encoding.name().into(), true));
        }
    }
}
