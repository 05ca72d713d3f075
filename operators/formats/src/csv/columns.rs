//! What schema inference learns about a CSV column, and the matching of column names.

use std::collections::{HashMap, HashSet};

use super::table::CsvTable;
use crate::inference::locale_evidence::LocaleEvidence;
use crate::inference::text_type::TypeCandidates;
use crate::inference::{InferredColumns, InferredFile};
use crate::locale_format::LocaleFormat;
use crate::options::FileOptions;
use crate::{NA, NULL_MARK, is_value};

#[derive(Clone, Debug, Default)]
pub struct CsvColumn {
    pub name: String,
    /// The evidence from all values other than `NA`.
    pub evidence: LocaleEvidence,
    pub has_na: bool,
    pub has_null_mark: bool,
    /// Whether any value is unquoted, and whether any has quotes that it does not need.
    pub has_bare: bool,
    pub has_needless_quotes: bool,
    /// Whether a value that begins with a letter, and can only be text, has needless quotes.
    pub has_quoted_word: bool,
    /// The number of values that are not null.
    pub values: u64,
    /// This field and the next are set when the file's locale formats are chosen.
    pub candidates: TypeCandidates,
    pub locale: Option<LocaleFormat>,
}

impl CsvColumn {
    pub fn of(table: &CsvTable, at: usize, separator: u8, options: &FileOptions) -> Self {
        let (mut column, mut greatest, null) = (Self::default(), None, options.null.as_deref());
        let null_is_word = null.is_none_or(|null| null.parse::<u32>().is_err());
        for (cell, (line, _)) in table.column(at).zip(&table.records) {
            if let Some(integer) = table.short_integer(cell).filter(|_| null_is_word) {
                (greatest, column.values) = (greatest.max(Some(integer)), column.values + 1);
                continue;
            }
            let field = table.field(cell);
            column.has_bare |= !field.quoted && !field.raw.is_empty();
            if field.quoted && !column.has_needless_quotes {
                let is_special = |byte: u8| [separator, b'"', b'\n', b'\r'].contains(&byte);
                column.has_needless_quotes = !field.raw.is_empty() && !field.raw.bytes().any(is_special);
            }
            if field.quoted && !column.has_quoted_word && field.raw.starts_with(char::is_alphabetic) {
                column.has_quoted_word = field.raw.chars().all(|c| c.is_alphanumeric() || " -_.@".contains(c))
                    && field.raw.trim() == field.raw
                    && !is_value(field.raw);
            }
            match field.raw {
                NULL_MARK if !field.quoted && null.is_none() => column.has_null_mark = true,
                NA if !field.quoted && null.is_none() => column.has_na = true,
                // The column is text already, so skip the value. If the table gives the column another type, an earlier
                // value will stop the load.
                _ if column.evidence.is_text() && options.rejects.is_none() => column.evidence.needs_normalizing = true,
                text if field.is_blank() || (!field.quoted && Some(text) == null) => {}
                text => {
                    column.evidence.observe(text, *line, options.date_order);
                    column.values += 1;
                }
            }
        }
        column.has_bare |= greatest.is_some();
        if let Some(integer) = greatest {
            column.evidence.observe(&integer.to_string(), 0, None);
        }
        column
    }

    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn merge(&mut self, later: Self) {
        self.evidence.merge(later.evidence);
        self.has_null_mark |= later.has_null_mark;
        self.has_bare |= later.has_bare;
        self.has_quoted_word |= later.has_quoted_word;
        self.has_needless_quotes |= later.has_needless_quotes;
        (self.has_na, self.values) = (self.has_na || later.has_na, self.values + later.values);
    }

    pub fn is_used(&self) -> bool {
        self.has_na || self.values > 0
    }
}

/// A name in lower case, without spaces, hyphens and underscores.
pub fn normalized_name(name: &str) -> String {
    name.to_lowercase().replace(|c: char| c.is_whitespace() || c == '_' || c == '-', "")
}

impl InferredFile {
    /// Renames each CSV column to the `known` name that differs only in case and word separators, such as `Order ID` to
    /// `order_id`. Adds the other columns' names to `known`.
    pub fn adopt_names(&mut self, known: &mut Vec<String>) {
        let InferredColumns::Csv(columns) = &mut self.columns else { return };
        let own: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
        if known.is_empty() || known.starts_with(&own) {
            return known.extend(own.into_iter().skip(known.len()));
        }
        let lower = |names: &[String]| names.iter().map(|name| name.to_lowercase()).collect::<HashSet<_>>();
        let (of_own, mut of_known, mut spare) = (lower(&own), lower(known), HashMap::<_, Vec<_>>::new());
        for name in known.iter().rev().filter(|name| !of_own.contains(&name.to_lowercase())) {
            spare.entry(normalized_name(name)).or_default().push(name.clone());
        }
        for column in columns.iter_mut().filter(|column| !column.name.is_empty()) {
            if of_known.contains(&column.name.to_lowercase()) {
                continue;
            } else if let Some(name) = spare.get_mut(&normalized_name(&column.name)).and_then(Vec::pop) {
                column.name = name;
            } else {
                of_known.insert(column.name.to_lowercase());
                known.push(column.name.clone());
            }
        }
    }
}
