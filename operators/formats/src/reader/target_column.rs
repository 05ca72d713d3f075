//! The type and constraints of a column that is being read, and the parsing of text for it.

use std::borrow::Cow;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field};
use differential_deltalake_core::options::{declaration, spell, spell_option, widening_remedy};
use differential_deltalake_core::row::schema::type_name;
use differential_deltalake_core::row::text::{self, ConversionError};
use differential_deltalake_core::row::wire;
use serde::{Deserialize, Serialize};

use crate::NA;
use crate::inference::text_type::TypeCandidates;
use crate::parse_error::{ParseError, type_with_article};

/// Receives a row's index and its parse error.
pub type ErrorReporter<'a> = &'a mut dyn FnMut(usize, ParseError);

/// The type and constraints that a column's values must meet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetColumn {
    pub name: String,
    #[serde(with = "wire::data_type")]
    pub data_type: DataType,
    /// Whether an inserted row must have a value.
    pub required: bool,
    /// Whether the table has a default for the column, so that a record which leaves it out does not mean null.
    pub has_default: bool,
    /// Whether to refuse a value that the type would not preserve as it is written.
    pub exact: bool,
    pub is_key: bool,
    /// The table's key that is a copy of this column. A query may give it another name.
    pub key_name: Option<String>,
    /// Whether the type was inferred from earlier input. A number that does not fit then calls for widening, and is not
    /// a bad record.
    pub is_inferred: bool,
    /// Whether widening would make the column a string without changing any row, as in a query's input.
    pub widens_to_text: bool,
    pub truncate_timestamps: bool,
}

impl TargetColumn {
    /// A column with no constraints.
    pub fn plain(field: &Field) -> Self {
        Self {
            name: field.name().clone(),
            data_type: field.data_type().clone(),
            required: false,
            has_default: false,
            exact: false,
            is_key: false,
            key_name: None,
            is_inferred: false,
            widens_to_text: false,
            truncate_timestamps: false,
        }
    }

    /// Parses texts for the column, or for its nested field at `path`. A bad value is reported, and becomes null.
    pub fn parse<'a>(
        &self,
        texts: impl Iterator<Item = Option<Cow<'a, str>>>,
        target: &DataType,
        path: &str,
        report: ErrorReporter,
    ) -> ArrayRef {
        if *target == DataType::Utf8 {
            return text::parse_each(texts, target, false, &mut |_, _, _| {});
        }
        // As keys, `1.0` and `-0` differ from `1` and `0`.
        let is_strict = self.is_key && self.is_inferred && target.is_integer();
        let (mut inexact, checks, is_integer) =
            (Vec::new(), self.exact || is_strict, target.is_integer() && !is_strict);
        let texts = texts.enumerate().map(|(row, text)| {
            let mut text = text?;
            if target.is_integer()
                && matches!(text.as_bytes(), [b'0'] | [b'1'..=b'9', ..])
                && text.len() < 16
                && text.bytes().all(|own| own.is_ascii_digit())
            {
                return Some(text);
            }
            // Programs that have no null for integers write 12.0.
            if is_integer
                && let Some((whole, _)) = text.split_once('.').filter(|(_, rest)| rest.bytes().all(|byte| byte == b'0'))
            {
                text = whole.to_owned().into();
            }
            if checks {
                inexact.extend(
                    (!TypeCandidates::of(&text).is_kept_by(target)
                        || (is_strict && text == "-0")
                        || (*target == DataType::Float32 && !fits_float(&text)))
                    .then(|| (row, text.to_string())),
                );
            }
            Some(text)
        });
        let type_ = type_name(target);
        let parsed = text::parse_each(texts, target, self.truncate_timestamps, &mut |row, text, unfit| {
            if let Some(parse_error) = self.widening_error(text, target, path) {
                return report(row, parse_error);
            }
            let cause = match unfit {
                ConversionError::TooFine => {
                    spell("is finer than Delta's microseconds; give `truncate_timestamps = true`")
                }
                ConversionError::Invalid => {
                    let expected = type_with_article(target);
                    let remedy = spell("correct it, name it with `file.null`, or set it aside with `file.rejects`");
                    if self.is_inferred && (self.is_key || self.widens_to_text) && target.is_numeric() {
                        format!("is not {expected}; {} to make it a string, or {remedy}", widening_remedy(&self.name))
                    } else {
                        format!("is not {expected}; {remedy}")
                    }
                }
            };
            report(row, ParseError::of_value(path, Some(text), cause));
        });
        for (row, text) in inexact {
            let widening =
                if self.is_inferred && target.is_integer() { widening_remedy(&self.name) } else { "correct it".into() };
            let cause = format!(
                "would not be stored as it is written in a column of type {type_}; {widening}, or accept that by naming the column in {}",
                spell("`schema = …`")
            );
            let widening_error = self.widening_error(&text, target, path).filter(|_| self.is_key);
            report(row, widening_error.unwrap_or(ParseError::of_value(path, Some(&text), cause)));
        }
        parsed
    }

    /// The fatal error for a valid value that needs a wider type than the inferred one.
    fn widening_error(&self, text: &str, target: &DataType, path: &str) -> Option<ParseError> {
        let is_number = text::float::<f64>(text).is_some_and(f64::is_finite);
        let is_whole = target.is_integer() || matches!(target, DataType::Decimal128(..));
        (self.is_inferred && is_whole && (is_number || (self.is_key && text == NA))).then(|| {
            let (type_, name) = (type_name(target), &self.name);
            let remedy = widening_remedy(name);
            let expected = type_with_article(target);
            let cause = format!("is not {expected}, which is the type that earlier values gave the column; {remedy}");
            let key = self.key_name.as_ref().filter(|_| text::float::<f64>(text).is_some_and(|own| own.fract() == 0.0));
            let declaration = key.map(|key| spell_option("schema", &declaration(key, &type_)));
            let other = declaration.map(|own| format!(" to make it another key, or {own} if it is that number"));
            ParseError::of_value(path, Some(text), cause + &other.unwrap_or_default()).fatal()
        })
    }
}

/// Whether a number is the shortest text of an `f32`, or its exact value.
fn fits_float(text: &str) -> bool {
    let (Ok(float), Ok(double)) = (text.parse::<f32>(), text.parse::<f64>()) else { return true };
    float.is_nan() || f64::from(float) == double || float.to_string().parse() == Ok(double)
}
