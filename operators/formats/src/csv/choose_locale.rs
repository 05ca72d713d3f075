//! Chooses the locale format of each CSV column's numbers and dates.
//!
//! The evidence counts in this order: the column's own values, the same column in the stream's other files, the other
//! columns of its file, and the other columns of the stream. If none of it decides, and a value has two readings, the
//! load stops and asks for a flag.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::spell;

use super::columns::CsvColumn;
use super::table::CsvHeader;
use crate::conventions::{Conventions, LocaleVariant};
use crate::inference::locale_evidence::{DATES, NUMBERS};
use crate::inference::text_type::TypeCandidates;
use crate::inference::{FileFormat, InferredColumns, InferredFile};
use crate::locale_format::LocaleFormat;
use crate::options::FileOptions;

const CHOICES: [&str; 2] =
    ["`file.decimal = point` or `file.decimal = comma`", "`file.date_order = dmy` or `file.date_order = mdy`"];

/// For each locale variant, whether any column votes for it.
type VariantVotes = [bool; 2];

/// Chooses locale formats for the files of one run, and records them in the stream's conventions.
pub struct LocaleResolver<'a> {
    pub options: &'a FileOptions,
    pub conventions: &'a mut Conventions,
    /// Returns a column's type, if the table or an option has fixed it.
    pub typed: &'a dyn Fn(&str) -> Option<DataType>,
    pub is_key: &'a dyn Fn(&str) -> bool,
}

/// The evidence for a column's locale variant, apart from its own values.
struct LocaleContext {
    separator: u8,
    kind: usize,
    /// The column's variant in earlier files, or else in the later files of this run.
    of_column: Option<LocaleVariant>,
    of_file: VariantVotes,
    of_stream: VariantVotes,
    /// Whether the file has a decimal comma that cannot be a list separator.
    has_decimals: bool,
}

/// The variant that most of a column's unambiguous values have.
fn vote(column: &CsvColumn, kind: usize) -> Option<usize> {
    let [first, second] = column.evidence.votes[kind];
    (first + second > 0).then_some(usize::from(second > first))
}

fn variant_of(number: usize) -> LocaleVariant {
    [LocaleVariant::First, LocaleVariant::Second][number]
}

/// Combines the variant of a column's earlier files with that of a later file.
fn combine(earlier: Option<LocaleVariant>, later: LocaleVariant) -> LocaleVariant {
    match (earlier, later) {
        (None | Some(LocaleVariant::Assumed), _) => later,
        (Some(earlier), _) if earlier == later || later == LocaleVariant::Assumed => earlier,
        _ => LocaleVariant::Mixed,
    }
}

impl LocaleResolver<'_> {
    /// Sets the locale format and type candidates of every CSV column. An error comes with the index of its file.
    pub fn resolve(&mut self, inferred_files: &mut [InferredFile]) -> Result<(), (usize, Error)> {
        let mut of_run = HashMap::<_, HashMap<_, _>>::new();
        for inferred in inferred_files.iter_mut() {
            let (InferredColumns::Csv(columns), FileFormat::Csv(header)) = (&mut inferred.columns, &inferred.format)
            else {
                continue;
            };
            let kinds = self.kinds(columns, header);
            for (column, kind) in columns.iter().zip(kinds).filter_map(|(column, kind)| Some((column, kind?))) {
                if let Some(variant) = vote(column, kind) {
                    let variants = of_run.entry((header.dialect.separator, kind)).or_default();
                    variants.insert(
                        column.name.to_lowercase(),
                        combine(variants.get(&column.name.to_lowercase()).copied(), variant_of(variant)),
                    );
                }
            }
        }
        for (nth, inferred) in inferred_files.iter_mut().enumerate() {
            self.resolve_file(inferred, &of_run).map_err(|error| (nth, error))?;
        }
        Ok(())
    }

    /// What `file.decimal` says, in this run or an earlier one.
    fn decimal_comma(&self, separator: u8) -> Option<bool> {
        self.options.decimal_comma.or(self
            .conventions
            .by_separator
            .get(&separator.into())
            .and_then(|own| own.decimal_comma))
    }

    /// Whether a column with no type yet is text, though its values look like something else.
    fn is_text(&self, column: &CsvColumn, quotes_text_only: bool) -> bool {
        let candidates = [0, 1].map(|variant| column.evidence.candidates(variant));
        let is_iso = candidates[0].data_type().is_temporal() && !column.evidence.needs_normalizing;
        (self.typed)(&column.name).is_none()
            && ((self.is_key)(&column.name) && (column.has_na || candidates.iter().any(TypeCandidates::merges_texts))
                || (quotes_text_only && column.has_needless_quotes && !column.has_bare && !is_iso))
    }

    /// For each column, whether it holds `NUMBERS` or `DATES`. Also sets the type candidates, which are final for a
    /// column that holds neither.
    fn kinds(&self, columns: &mut [CsvColumn], header: &CsvHeader) -> Vec<Option<usize>> {
        // Programs that quote numbers too quote the header, or every value.
        let quotes_words = columns.iter().any(|column| column.has_quoted_word);
        let quotes_text_only =
            header.quoted.contains(&false) && (columns.iter().any(|own| own.has_bare) || !quotes_words);
        let decimal_comma = self.decimal_comma(header.dialect.separator);
        let kind = |column: &mut CsvColumn| {
            let is_text = self.is_text(column, quotes_text_only);
            // Whether a key's `1.0` is text or the number 1 is for the user to say, once all files are known.
            let may_be_integers = (self.is_key)(&column.name) && column.has_bare && !column.has_na;
            let integers = [false, true].into_iter().filter(|comma| decimal_comma.is_none_or(|own| own == *comma));
            let mut integers = integers.map(|comma| column.evidence.candidates(comma.into()));
            column.candidates = match integers.find(|own| may_be_integers && own.has_integers_with_point()) {
                _ if !is_text => column.evidence.candidates(0),
                integers => integers.unwrap_or(TypeCandidates::text()),
            };
            let type_of =
                |variant| (self.typed)(&column.name).unwrap_or_else(|| column.evidence.candidates(variant).data_type());
            let kind = |of: DataType| [of.is_numeric(), of.is_temporal()].iter().position(|is| *is);
            [0, 1].into_iter().map(type_of).find_map(kind).filter(|_| !is_text)
        };
        columns.iter_mut().map(kind).collect()
    }

    fn resolve_file(
        &mut self,
        inferred: &mut InferredFile,
        of_run: &HashMap<(u8, usize), HashMap<String, LocaleVariant>>,
    ) -> Result<()> {
        let (InferredColumns::Csv(columns), FileFormat::Csv(header)) = (&mut inferred.columns, &inferred.format) else {
            return Ok(());
        };
        let (kinds, separator) = (self.kinds(columns, header), header.dialect.separator);
        let mut variants = self.conventions.by_separator.entry(separator.into()).or_default().variants.clone();
        let of_kind = |kind| columns.iter().zip(&kinds).filter(move |(_, own)| **own == Some(kind)).map(|(own, _)| own);
        let of_file = [NUMBERS, DATES]
            .map(|kind| [0, 1].map(|variant| of_kind(kind).any(|own| vote(own, kind) == Some(variant))));
        let has_decimals = of_kind(NUMBERS).any(|column| column.evidence.is_no_list);
        let of_stream = [NUMBERS, DATES].map(|kind| {
            let all =
                || variants[kind].values().chain(of_run.get(&(separator, kind)).into_iter().flat_map(HashMap::values));
            [0, 1].map(|variant| all().any(|own| [variant_of(variant), LocaleVariant::Mixed].contains(own)))
        });
        let mut second_variant = [Vec::new(), Vec::new()];
        for (column, kind) in columns.iter_mut().zip(kinds) {
            let (name, mut variant) = (column.name.to_lowercase(), 0);
            if let Some(kind) = kind {
                let (stored, later) = (variants[kind].get(&name).copied(), of_run.get(&(separator, kind)));
                let of_column = stored.or(later.and_then(|later| later.get(&name).copied()));
                let (of_file, of_stream) = (of_file[kind], of_stream[kind]);
                let found = self.choose_variant(
                    column,
                    &LocaleContext { separator, kind, of_column, of_file, of_stream, has_decimals },
                )?;
                variant = usize::from(found == LocaleVariant::Second);
                column.candidates = column.evidence.candidates(variant);
                let is_typed = (self.typed)(&name).is_some() || column.candidates.data_type() != DataType::Utf8;
                if is_typed && (column.evidence.votes[kind][variant] > 0 || column.evidence.ambiguous[kind].is_some()) {
                    let is_given = kind == NUMBERS && self.decimal_comma(separator).is_some();
                    variants[kind].insert(name.clone(), combine(stored.filter(|_| !is_given), found));
                    if variant == 1 {
                        second_variant[kind].push(column.name.clone());
                    }
                }
            }
            if let Some((line, value)) =
                column.evidence.first_outlier(column.values).filter(|_| (self.typed)(&name).is_none())
            {
                let name = &column.name;
                inferred.notes.push(format!(
                    "`{name}` is text because of {value:?} on line {line}; {}",
                    spell("if that means null, give `file.null`")
                ));
            }
            column.locale =
                column.evidence.needs_normalizing.then_some(LocaleFormat { variant, order: self.options.date_order });
        }
        for (names, what) in second_variant.iter().zip(["decimal commas", "dates with the month first"]) {
            if !names.is_empty() {
                inferred.notes.push(format!("reading {what} in {}", names.join(", ")));
            }
        }
        self.conventions.by_separator.entry(separator.into()).or_default().variants = variants;
        Ok(())
    }

    fn choose_variant(&self, column: &CsvColumn, context: &LocaleContext) -> Result<LocaleVariant> {
        let (&LocaleContext { separator, kind, of_column, of_file, of_stream, has_decimals }, name) =
            (context, &column.name);
        let (evidence, has_type) = (&column.evidence, (self.typed)(name).is_some());
        let is_typed = |variant: usize| has_type || evidence.candidates(variant).data_type() != DataType::Utf8;
        let ambiguity = evidence.ambiguous[kind].as_ref().filter(|_| is_typed(0) && is_typed(1));
        let refuse = |(line, value): &(u64, String), cause: &str| {
            error!(Data, "line {line}, column `{name}`: {value:?} {cause}; give {}", spell(CHOICES[kind]))
        };
        let differs = "may be written as in the stream's other files, or as other values of this file suggest";
        match (kind, &evidence.short_year, &evidence.comma) {
            (NUMBERS, ..) if let Some(comma) = self.decimal_comma(separator) => return Ok(variant_of(comma.into())),
            // In a comma-separated file that also has decimal points, "1,2" is a list.
            (NUMBERS, ..) if separator == b',' && of_file[0] && !(has_type && vote(column, kind) == Some(1)) => {
                return Ok(LocaleVariant::First);
            }
            (NUMBERS, _, Some((line, value))) if separator == b',' && !has_type && !has_decimals && is_typed(1) => {
                bail!(
                    Data,
                    "line {line}, column `{name}`: {value:?} may be a list or a number; {}",
                    spell("give `file.decimal = point` to keep it as text, or `file.decimal = comma`")
                )
            }
            (DATES, Some((line, value)), _) => bail!(
                Data,
                "line {line}, column `{name}`: {value:?} has a year of two digits; {}",
                spell(
                    "give `file.date_order = dmy`, `mdy` or `ymd` to read it as 1969 to 2068, or `none` to keep it as text"
                )
            ),
            _ => {}
        }
        let settled = match of_column {
            Some(LocaleVariant::First | LocaleVariant::Assumed) => Some(0),
            Some(LocaleVariant::Second) => Some(1),
            _ => None,
        };
        match (vote(column, kind), settled, ambiguity) {
            (Some(1), ..) if let (Some(LocaleVariant::Assumed), Some(comma)) = (of_column, &evidence.comma) => {
                return Err(refuse(
                    comma,
                    "has a decimal comma, and numbers such as 1.234 in earlier files were read with a decimal point",
                ));
            }
            // One stray value is too little to overrule the stream.
            (Some(own), Some(settled), Some(ambiguity)) if own != settled && evidence.votes[kind][own] == 1 => {
                return Err(refuse(ambiguity, differs));
            }
            (Some(own), ..) => return Ok(variant_of(own)),
            (_, Some(settled), Some(ambiguity)) if of_file[1 - settled] && !of_file[settled] => {
                return Err(refuse(ambiguity, differs));
            }
            (_, Some(_), _) => return Ok(of_column.unwrap_or(LocaleVariant::First)),
            _ => {}
        }
        let has_comma = evidence.ambiguous[kind].as_ref().is_some_and(|(_, value)| value.contains(','));
        let is_usual = kind == NUMBERS && separator != b';' && !has_comma;
        Ok(match (if of_file == [false; 2] { of_stream } else { of_file }, ambiguity) {
            ([true, false], _) => LocaleVariant::First,
            // Another column's "1,2" may be a list, which is too weak a reason to read 1.234 as 1234.
            ([false, true], _) if !is_usual => LocaleVariant::Second,
            (_, None) => LocaleVariant::First,
            _ if is_usual && separator == b',' && !of_file[1] => LocaleVariant::First,
            ([_, false], _) if is_usual => LocaleVariant::Assumed,
            (_, Some(ambiguity)) if kind == NUMBERS => {
                return Err(refuse(ambiguity, "may have a thousands separator or decimals, and no value tells which"));
            }
            (_, Some(ambiguity)) => {
                return Err(refuse(ambiguity, "may have the day or the month first, and no value tells which"));
            }
        })
    }
}
