//! Converts JSON values to Arrow columns of given types.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, ListArray, MapArray, StructArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Fields};
use arrow::error::ArrowError;
use arrow::temporal_conversions::date32_to_datetime;
use base64::prelude::{BASE64_STANDARD, Engine};
use differential_deltalake_core::row::schema::map_fields;
use differential_deltalake_core::row::variant::{self, is_variant};
use serde::de::IgnoredAny;

use crate::debezium::connect_schema::infinity;
use crate::json;
use crate::parse_error::{ParseError, type_with_article};
use crate::reader::{ErrorReporter, TargetColumn};

/// The most values of one struct in a block. Every object takes memory for every field, even one that it lacks.
const MAX_STRUCT_VALUES: usize = 16 << 20;

/// Values as raw JSON text. `None` is null.
type JsonValues<'a> = Vec<Option<&'a str>>;

/// Routes the members of objects to the fields that they name. A value with no field is reported, never dropped.
pub struct MemberRouter<'a, 'f> {
    fields: &'f Fields,
    places: HashMap<String, usize>,
    pub columns: Vec<JsonValues<'a>>,
}

impl<'a, 'f> MemberRouter<'a, 'f> {
    pub fn new(fields: &'f Fields, rows: usize) -> Self {
        let places = fields.iter().enumerate().map(|(at, field)| (field.name().to_lowercase(), at)).collect();
        Self { fields, places, columns: vec![vec![None; rows]; fields.len()] }
    }

    /// Routes one object's members. `prefix` is the path to the object, for messages.
    pub fn route(
        &mut self,
        row: usize,
        members: impl Iterator<Item = (impl AsRef<str>, &'a str)>,
        prefix: &str,
        report: ErrorReporter,
    ) {
        for (hint, (name, raw)) in members.enumerate().filter(|(_, (_, raw))| *raw != "null") {
            let name = name.as_ref();
            let is_hinted = self.fields.get(hint).is_some_and(|field| field.name() == name);
            let cause = match if is_hinted { Some(&hint) } else { self.places.get(&name.to_lowercase()) } {
                Some(at) if self.columns[*at][row].replace(raw).is_none() => continue,
                Some(_) => "is its second value in one object, letter case aside; remove one",
                None if raw.replace("null", "").bytes().all(|byte| b"[]{}, \t\r\n".contains(&byte)) => continue,
                None => "has no column to go in; remove it, or store its object as a map or a string",
            };
            report(row, ParseError::of_value(&format!("{prefix}{name}"), Some(raw), cause));
        }
    }
}

/// Converts one column's values, including nested ones.
pub struct JsonConverter<'c> {
    pub column: &'c TargetColumn,
    /// Whether the values come from change events, where a number in a date column counts days.
    pub is_of_events: bool,
}

impl JsonConverter<'_> {
    pub fn convert(
        &self,
        values: &[Option<&str>],
        target: &DataType,
        path: &str,
        report: ErrorReporter,
    ) -> Result<ArrayRef, ArrowError> {
        let mismatch =
            |raw| ParseError::of_value(path, Some(raw), format!("is not {}; correct it", type_with_article(target)));
        let present = || values.iter().enumerate().filter_map(|(row, raw)| Some((row, (*raw)?)));
        let nulls = || Some(values.iter().map(Option::is_some).collect::<NullBuffer>());
        let not_null = |raw| Some(raw).filter(|raw: &&str| *raw != "null");
        Ok(match target {
            _ if is_variant(target) => {
                // An event has a database's JSON as a string.
                let inner =
                    |raw| json::string(raw).ok().filter(|inner| serde_json::from_str::<IgnoredAny>(inner).is_ok());
                let text = |raw| if self.is_of_events { inner(raw) } else { None }.unwrap_or(raw.into());
                let texts: Vec<_> = values.iter().map(|raw| raw.map(text)).collect();
                variant::from_json(texts.iter().map(Option::as_deref), &mut |row, cause| {
                    report(
                        row,
                        ParseError::of_value(
                            path,
                            values[row],
                            format!("is not JSON as a variant needs ({cause}); correct it"),
                        ),
                    )
                })
            }
            DataType::Struct(fields) if values.len() * fields.len() > MAX_STRUCT_VALUES => {
                let cause = format!(
                    "`{path}` has too many objects for its {} fields; make it a map or a string with `schema`",
                    fields.len()
                );
                return Err(ArrowError::JsonError(cause));
            }
            DataType::Struct(fields) => {
                let (mut router, prefix) = (MemberRouter::new(fields, values.len()), format!("{path}."));
                for (row, raw) in present() {
                    match json::members(raw) {
                        Ok(members) => router.route(row, members.into_iter(), &prefix, report),
                        Err(_) => report(row, mismatch(raw)),
                    }
                }
                let children = fields.iter().zip(&router.columns).map(|(field, values)| {
                    self.convert(values, field.data_type(), &format!("{prefix}{}", field.name()), report)
                });
                Arc::new(StructArray::try_new(fields.clone(), children.collect::<Result<_, _>>()?, nulls())?)
            }
            DataType::List(item) => {
                let (mut items, mut owners, mut lengths) = (Vec::new(), Vec::new(), vec![0; values.len()]);
                for (row, raw) in present() {
                    // The error is reported, which rejects the row. Until then its list is empty.
                    let own = json::items(raw).map_err(|_| report(row, mismatch(raw))).unwrap_or_default();
                    lengths[row] = own.len();
                    items.extend(own.into_iter().map(not_null));
                    owners.resize(items.len(), row);
                }
                let items = self
                    .convert(&items, item.data_type(), path, &mut |at, parse_error| report(owners[at], parse_error))?;
                Arc::new(ListArray::try_new(item.clone(), OffsetBuffer::from_lengths(lengths), items, nulls())?)
            }
            DataType::Map(entries, _) if let Some((key, value)) = map_fields(entries) => {
                let (mut pairs, mut owners, mut lengths) = (Vec::new(), Vec::new(), vec![0; values.len()]);
                for (row, raw) in present() {
                    // The error is reported, which rejects the row. Until then its map is empty.
                    let own = json::members(raw).map_err(|_| report(row, mismatch(raw))).unwrap_or_default();
                    lengths[row] = own.len();
                    pairs.extend(own);
                    owners.resize(pairs.len(), row);
                }
                let report: ErrorReporter = &mut |at, parse_error| report(owners[at], parse_error);
                let keys = self.map_keys(pairs.iter().map(|(name, _)| name), key.data_type(), path, report)?;
                // A row with a bad key is dropped later, but until then Arrow needs a non-null key there.
                let keys = arrow::array::make_array(keys.to_data().into_builder().nulls(None).build()?);
                let items: JsonValues = pairs.iter().map(|(_, raw)| not_null(raw)).collect();
                let children = vec![keys, self.convert(&items, value.data_type(), path, report)?];
                let pairs = StructArray::try_new(vec![key.clone(), value.clone()].into(), children, None)?;
                Arc::new(MapArray::try_new(
                    entries.clone(),
                    OffsetBuffer::from_lengths(lengths),
                    pairs,
                    nulls(),
                    false,
                )?)
            }
            DataType::Binary => {
                let decode = |(row, raw): (usize, &Option<&str>)| {
                    let bytes = json::string((*raw)?).ok().and_then(|text| BASE64_STANDARD.decode(&*text).ok());
                    bytes.or_else(|| {
                        report(row, ParseError::of_value(path, *raw, "is not Base64, as a binary must be; correct it"));
                        None
                    })
                };
                Arc::new(values.iter().enumerate().map(decode).collect::<BinaryArray>())
            }
            _ => {
                let text = |(row, raw): (usize, &Option<_>)| -> Option<Cow<str>> {
                    let raw: &str = (*raw)?;
                    match target {
                        _ if self.is_of_events
                            && target.is_temporal()
                            && let Some(text) = infinity(raw, target) =>
                        {
                            Some(text.into())
                        }
                        DataType::Date32
                            if self.is_of_events
                                && let Some(day) = raw.parse().ok().and_then(date32_to_datetime) =>
                        {
                            Some(day.date().to_string().into())
                        }
                        DataType::Timestamp(..) if raw.parse::<i64>().is_ok() => {
                            let cause = "is a number of no known unit; write it in ISO 8601, or send events with their `schema`";
                            report(row, ParseError::of_value(path, Some(raw), cause));
                            None
                        }
                        _ => json::string(raw).map_err(|cause| report(row, json::invalid(path, raw, &cause))).ok(),
                    }
                };
                let texts: Vec<_> = values.iter().enumerate().map(text).collect();
                self.column.parse(texts.into_iter(), target, path, report)
            }
        })
    }

    /// Converts an object's member names to the keys of a map. The name of a nested key is its JSON.
    fn map_keys<'n>(
        &self,
        names: impl Iterator<Item = &'n Cow<'n, str>>,
        target: &DataType,
        path: &str,
        report: ErrorReporter,
    ) -> Result<ArrayRef, ArrowError> {
        let as_json: Vec<_> = match target {
            DataType::Binary => names.map(|name| serde_json::Value::from(&**name).to_string()).collect(),
            _ if target.is_nested() => names.map(|name| name.to_string()).collect(),
            _ => return Ok(self.column.parse(names.map(|name| Some(Cow::Borrowed(&**name))), target, path, report)),
        };
        self.convert(&as_json.iter().map(|json| Some(json.as_str())).collect::<Vec<_>>(), target, path, report)
    }
}
