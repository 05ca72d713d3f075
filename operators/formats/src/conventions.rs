//! The conventions of a stream's input files, such as their encoding, CSV dialect and locale format.
//!
//! They are stored as JSON with the stream, so that later files and runs are read alike. The serialized names of the
//! fields and variants must not change.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::csv::Escape;
use crate::locale_format::DateOrder;
use crate::options::FileOptions;

/// Which of the two locale variants a column's numbers or dates use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LocaleVariant {
    /// With a decimal point, or the day first.
    First,
    /// With a decimal comma, or the month first.
    Second,
    /// With a decimal point, though no value has shown that.
    Assumed,
    /// `First` in some files, and `Second` in others.
    Mixed,
}

/// The conventions of the CSV files that share a separator. Files with another one likely come from another program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CsvConventions {
    pub unquoted: bool,
    /// Set once a flag or a file has determined it.
    pub escape: Option<Escape>,
    /// Set only by a flag.
    pub decimal_comma: Option<bool>,
    /// The variant of each column by its lower-case name, for numbers and for dates.
    #[serde(rename = "ways")]
    pub variants: [BTreeMap<String, LocaleVariant>; 2],
}

/// What earlier files and flags have established about one input.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conventions {
    /// A hash of the query that reads the input, which is empty for a plain load.
    pub query: String,
    /// The columns of a query's input, as Delta's schema JSON. No table records them.
    pub columns: Option<String>,
    /// The lower-case names of the columns whose types `schema` or Parquet declared. All other types were inferred.
    pub declared: BTreeSet<String>,
    /// The columns of a query's input that have had no value yet. They are text only until one comes.
    pub untyped: BTreeSet<String>,
    /// The columns of a query's input that come from the names of folders.
    pub of_folders: BTreeSet<String>,
    /// For each text column that has had an unquoted `NA`, whether that means null.
    pub na_is_null: BTreeMap<String, bool>,
    pub by_separator: BTreeMap<char, CsvConventions>,
    /// The encoding of the files that are not UTF-8, and whether the user named it.
    pub encoding: Option<(String, bool)>,
    pub null: Option<String>,
    pub date_order: Option<DateOrder>,
    pub no_header: bool,
    /// Whether a file has had change events.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_events: bool,
    /// The source tables of the input's change events.
    pub source_tables: BTreeSet<String>,
    /// The stream has forgotten the files from before this time, in nanoseconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forgotten_before: Option<u64>,
}

impl Conventions {
    /// Stores the settings of `options` for later runs, and fills in unset options from earlier runs.
    pub fn merge_options(&mut self, options: &mut FileOptions) {
        self.null = options.null.clone().or(self.null.take());
        self.date_order = options.date_order.or(self.date_order);
        (options.null, options.date_order) = (self.null.clone(), self.date_order);
        self.no_header = options.no_header || (self.no_header && options.header_line.is_none());
        if let Some(encoding) = options.encoding.filter(|encoding| encoding.is_ascii_compatible()) {
            self.encoding = Some((encoding.name().into(), true));
        }
    }
}
