//! Decides in which way each CSV column's numbers and dates are written.
//!
//! A column goes by its own values, else by the same column in the stream's other files, else by the other columns of its
//! file, else by those of the stream. If none of that tells, and a value can be read in two ways, the user must say.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Error, Result, bail, error};

use super::columns::CsvColumn;
use super::table::Header;
use crate::conventions::{Conventions, Way};
use crate::inference::text_type::Guess;
use crate::inference::{FileFormat, InferredColumns, InferredFile};
use crate::locale_format::{DATES, LocaleFormat, NUMBERS};
use crate::options::FileOptions;

const FLAGS: [&str; 2] = ["`--decimal point` or `--decimal comma`", "`--date-order dmy` or `--date-order mdy`"];

/// Whether there are votes for each way.
type Votes = [bool; 2];

pub struct Settler<'a> {
    pub options: &'a FileOptions,
    pub conventions: &'a mut Conventions,
    /// The type of a column that has one.
    pub typed: &'a dyn Fn(&str) -> Option<DataType>,
    pub is_key: &'a dyn Fn(&str) -> bool,
}

/// What a column's way can go by, besides its own values.
struct Evidence {
    separator: u8,
    kind: usize,
    /// What the column's earlier files, or else the later ones of this run, have shown.
    of_column: Option<Way>,
    of_file: Votes,
    of_stream: Votes,
    /// Whether the file has a decimal comma that cannot be a list's.
    has_decimals: bool,
}

fn vote(column: &CsvColumn, kind: usize) -> Option<usize> {
    let [first, second] = column.spelled.votes[kind];
    (first + second > 0).then_some(usize::from(second > first))
}

fn way_of(number: usize) -> Way {
    [Way::First, Way::Second][number]
}

/// What is known once `later` has followed `earlier`.
fn joined(earlier: Option<Way>, later: Way) -> Way {
    match (earlier, later) {
        (None | Some(Way::Assumed), _) => later,
        (Some(earlier), _) if earlier == later || later == Way::Assumed => earlier,
        _ => Way::Mixed,
    }
}

impl Settler<'_> {
    /// An error comes with its file's position.
    pub fn settle(&mut self, surveys: &mut [InferredFile]) -> Result<(), (usize, Error)> {
        let mut of_run = HashMap::<_, HashMap<_, _>>::new();
        for survey in surveys.iter_mut() {
            let (InferredColumns::Csv(columns), FileFormat::Csv(header)) = (&mut survey.columns, &survey.format) else {
                continue;
            };
            let kinds = self.kinds(columns, header);
            for (column, kind) in columns.iter().zip(kinds).filter_map(|(column, kind)| Some((column, kind?))) {
                if let Some(way) = vote(column, kind) {
                    let ways = of_run.entry((header.dialect.separator, kind)).or_default();
                    ways.insert(
                        column.name.to_lowercase(),
                        joined(ways.get(&column.name.to_lowercase()).copied(), way_of(way)),
                    );
                }
            }
        }
        surveys.iter_mut().enumerate().try_for_each(|(nth, own)| self.file(own, &of_run).map_err(|error| (nth, error)))
    }

    /// What `--decimal` says, in this run or an earlier one.
    fn decimal_comma(&self, separator: u8) -> Option<bool> {
        self.options.decimal_comma.or(self
            .conventions
            .by_separator
            .get(&separator.into())
            .and_then(|own| own.decimal_comma))
    }

    /// Whether a column with no type yet is text, though its values look like something else.
    fn is_text(&self, column: &CsvColumn, quotes_text_only: bool) -> bool {
        let guesses = [0, 1].map(|way| column.spelled.guess(way));
        let is_iso = guesses[0].data_type().is_temporal() && !column.spelled.is_spelled;
        (self.typed)(&column.name).is_none()
            && ((self.is_key)(&column.name) && (column.has_na || guesses.iter().any(Guess::merges_texts))
                || (quotes_text_only && column.has_needless_quotes && !column.has_bare && !is_iso))
    }

    /// For each column, whether it has numbers or dates. It sets the guess of one that has neither.
    fn kinds(&self, columns: &mut [CsvColumn], header: &Header) -> Vec<Option<usize>> {
        // Programs that quote numbers too quote the header, or every value.
        let quotes_words = columns.iter().any(|column| column.has_quoted_word);
        let quotes_text_only =
            header.quoted.contains(&false) && (columns.iter().any(|own| own.has_bare) || !quotes_words);
        let kind = |column: &mut CsvColumn| {
            let is_text = self.is_text(column, quotes_text_only);
            column.guess = if is_text { Guess::text() } else { column.spelled.guess(0) };
            let type_of = |way| (self.typed)(&column.name).unwrap_or_else(|| column.spelled.guess(way).data_type());
            let kind = |of: DataType| [of.is_numeric(), of.is_temporal()].iter().position(|is| *is);
            [0, 1].into_iter().map(type_of).find_map(kind).filter(|_| !is_text)
        };
        columns.iter_mut().map(kind).collect()
    }

    fn file(&mut self, survey: &mut InferredFile, of_run: &HashMap<(u8, usize), HashMap<String, Way>>) -> Result<()> {
        let (InferredColumns::Csv(columns), FileFormat::Csv(header)) = (&mut survey.columns, &survey.format) else {
            return Ok(());
        };
        let (kinds, separator) = (self.kinds(columns, header), header.dialect.separator);
        let mut ways = self.conventions.by_separator.entry(separator.into()).or_default().ways.clone();
        let of_kind = |kind| columns.iter().zip(&kinds).filter(move |(_, own)| **own == Some(kind)).map(|(own, _)| own);
        let of_file =
            [NUMBERS, DATES].map(|kind| [0, 1].map(|way| of_kind(kind).any(|own| vote(own, kind) == Some(way))));
        let has_decimals = of_kind(NUMBERS).any(|column| column.spelled.is_no_list);
        let of_stream = [NUMBERS, DATES].map(|kind| {
            let all =
                || ways[kind].values().chain(of_run.get(&(separator, kind)).into_iter().flat_map(HashMap::values));
            [0, 1].map(|way| all().any(|own| [way_of(way), Way::Mixed].contains(own)))
        });
        let mut second_way = [Vec::new(), Vec::new()];
        for (column, kind) in columns.iter_mut().zip(kinds) {
            let (name, mut way) = (column.name.to_lowercase(), 0);
            if let Some(kind) = kind {
                let (stored, later) = (ways[kind].get(&name).copied(), of_run.get(&(separator, kind)));
                let of_column = stored.or(later.and_then(|later| later.get(&name).copied()));
                let (of_file, of_stream) = (of_file[kind], of_stream[kind]);
                let found =
                    self.way(column, &Evidence { separator, kind, of_column, of_file, of_stream, has_decimals })?;
                way = usize::from(found == Way::Second);
                column.guess = column.spelled.guess(way);
                let is_typed = (self.typed)(&name).is_some() || column.guess.data_type() != DataType::Utf8;
                if is_typed && (column.spelled.votes[kind][way] > 0 || column.spelled.doubts[kind].is_some()) {
                    let is_given = kind == NUMBERS && self.decimal_comma(separator).is_some();
                    ways[kind].insert(name.clone(), joined(stored.filter(|_| !is_given), found));
                    second_way[kind].extend((way == 1).then(|| column.name.clone()));
                }
            }
            if let Some((line, value)) = column.spelled.spoiler(column.values).filter(|_| (self.typed)(&name).is_none())
            {
                let name = &column.name;
                survey.notes.push(format!(
                    "`{name}` is text because of {value:?} on line {line}; if that means null, give `--null`"
                ));
            }
            column.spelling = column.spelled.is_spelled.then_some(LocaleFormat { way, order: self.options.date_order });
        }
        for (names, what) in second_way.iter().zip(["decimal commas", "dates with the month first"]) {
            survey.notes.extend((!names.is_empty()).then(|| format!("reading {what} in {}", names.join(", "))));
        }
        self.conventions.by_separator.entry(separator.into()).or_default().ways = ways;
        Ok(())
    }

    fn way(&self, column: &CsvColumn, evidence: &Evidence) -> Result<Way> {
        let (&Evidence { separator, kind, of_column, of_file, of_stream, has_decimals }, name) =
            (evidence, &column.name);
        let (spelled, has_type) = (&column.spelled, (self.typed)(name).is_some());
        let is_typed = |way: usize| has_type || spelled.guess(way).data_type() != DataType::Utf8;
        let doubt = spelled.doubts[kind].as_ref().filter(|_| is_typed(0) && is_typed(1));
        let refuse = |(line, value): &(u64, String), cause: &str| {
            error!(Data, "line {line}, column `{name}`: {value:?} {cause}; give {}", FLAGS[kind])
        };
        let differs = "may be written as in the stream's other files, or as other values of this file suggest";
        match (kind, &spelled.short_year, &spelled.comma) {
            (NUMBERS, ..) if let Some(comma) = self.decimal_comma(separator) => return Ok(way_of(comma.into())),
            // Beside decimal points, and between commas, "1,2" is a list.
            (NUMBERS, ..) if separator == b',' && of_file[0] && !(has_type && vote(column, kind) == Some(1)) => {
                return Ok(Way::First);
            }
            (NUMBERS, _, Some((line, value))) if separator == b',' && !has_type && !has_decimals && is_typed(1) => {
                bail!(
                    Data,
                    "line {line}, column `{name}`: {value:?} may be a list or a number; give `--decimal point` to keep it as \
                 text, or `--decimal comma`"
                )
            }
            (DATES, Some((line, value)), _) => bail!(
                Data,
                "line {line}, column `{name}`: {value:?} has a year of two digits; give `--date-order dmy`, `mdy` or \
                 `ymd` to read it as 1969 to 2068, or `none` to keep it as text"
            ),
            _ => {}
        }
        let settled = match of_column {
            Some(Way::First | Way::Assumed) => Some(0),
            Some(Way::Second) => Some(1),
            _ => None,
        };
        match (vote(column, kind), settled, doubt) {
            (Some(1), ..) if let (Some(Way::Assumed), Some(comma)) = (of_column, &spelled.comma) => {
                return Err(refuse(
                    comma,
                    "has a decimal comma, and numbers such as 1.234 in earlier files were read with a decimal point",
                ));
            }
            // One stray value is too little to overrule the stream.
            (Some(own), Some(settled), Some(doubt)) if own != settled && spelled.votes[kind][own] == 1 => {
                return Err(refuse(doubt, differs));
            }
            (Some(own), ..) => return Ok(way_of(own)),
            (_, Some(settled), Some(doubt)) if of_file[1 - settled] && !of_file[settled] => {
                return Err(refuse(doubt, differs));
            }
            (_, Some(_), _) => return Ok(of_column.unwrap_or(Way::First)),
            _ => {}
        }
        let has_comma = spelled.doubts[kind].as_ref().is_some_and(|(_, value)| value.contains(','));
        let is_usual = kind == NUMBERS && separator != b';' && !has_comma;
        Ok(match (if of_file == [false; 2] { of_stream } else { of_file }, doubt) {
            ([true, false], _) => Way::First,
            // Another column's "1,2" may be a list, and too little to make 1.234 a thousand times larger.
            ([false, true], _) if !is_usual => Way::Second,
            (_, None) => Way::First,
            _ if is_usual && separator == b',' && !of_file[1] => Way::First,
            ([_, false], _) if is_usual => Way::Assumed,
            (_, Some(doubt)) if kind == NUMBERS => {
                return Err(refuse(doubt, "may have a thousands separator or decimals, and no value tells which"));
            }
            (_, Some(doubt)) => {
                return Err(refuse(doubt, "may have the day or the month first, and no value tells which"));
            }
        })
    }
}
