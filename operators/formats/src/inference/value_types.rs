//! Infers a column's type from its observed values, including nested objects and arrays.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use differential_deltalake_core::error::{Error, Result, bail};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::schema::{ByName, list_of, map_of};
use differential_deltalake_core::row::variant::is_variant;

use super::text_type::TypeCandidates;
use crate::parse_error::ParseError;
use crate::{MAX_COLUMNS, MAX_DEPTH, json};

/// Objects with more distinct keys than this become maps.
const MAX_STRUCT_KEYS: usize = 1000;

/// Why a value could not be observed.
pub enum ObserveError {
    Malformed(ParseError),
    LimitExceeded(Error),
}

/// What has been observed of the values of one column or field.
#[derive(Clone, Debug, Default)]
pub struct ObservedType {
    pub candidates: TypeCandidates,
    /// The members of the values that are objects.
    members: Option<ObservedFields>,
    /// The items of the values that are arrays.
    item: Option<Box<ObservedType>>,
    /// The type that a file's own schema declares.
    declared: Option<DataType>,
}

/// Observed columns, or the fields of objects, in order of first appearance.
#[derive(Clone, Debug, Default)]
pub struct ObservedFields {
    all: Vec<(String, ObservedType)>,
    /// The index in `all` of each lower-case name.
    places: HashMap<String, usize>,
    /// Whether there were too many keys for a struct, so that they are no longer tracked.
    has_too_many_keys: bool,
}

fn too_many() -> Error {
    differential_deltalake_core::error::error!(
        Data,
        "it has more than {MAX_COLUMNS} fields, nested ones included; make objects with data for keys into arrays"
    )
}

impl ObservedFields {
    /// Finds or adds a field. `hint` is its likely index.
    fn entry(&mut self, name: &str, hint: usize) -> &mut ObservedType {
        let at = if self.all.get(hint).is_some_and(|(own, _)| own == name) {
            hint
        } else {
            *self.places.entry(name.to_lowercase()).or_insert(self.all.len())
        };
        if at == self.all.len() {
            self.all.push((name.into(), ObservedType::default()));
        }
        &mut self.all[at].1
    }

    pub fn get(&self, name: &str) -> Option<&ObservedType> {
        self.places.get(&name.to_lowercase()).map(|at| &self.all[*at].1)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.all.iter().map(|(name, _)| name)
    }

    fn count(&self) -> usize {
        self.all.iter().map(|(_, observed)| 1 + observed.count()).sum()
    }

    pub fn add_candidates(&mut self, name: &str, candidates: TypeCandidates) {
        self.entry(name, 0).candidates.merge(candidates);
    }

    /// Makes a column text if its type would turn two different texts into one number.
    pub fn keep_texts_apart(&mut self, name: &str) {
        if self.get(name).is_some_and(|observed| observed.candidates.merges_texts()) {
            self.add_candidates(name, TypeCandidates::text());
        }
    }

    pub fn declare(&mut self, field: &Field) {
        self.entry(field.name(), 0)
            .merge(&ObservedType { declared: Some(field.data_type().clone()), ..ObservedType::default() });
    }

    /// Observes an object's members. `count` is the running total of fields at all depths.
    pub fn observe<'a>(
        &mut self,
        members: impl Iterator<Item = (&'a str, &'a str)>,
        depth: usize,
        count: &mut usize,
    ) -> Result<(), ObserveError> {
        for (hint, (name, raw)) in members.enumerate() {
            if self.has_too_many_keys {
                break;
            }
            let before = self.all.len();
            self.entry(name, hint).observe(name, raw, depth, count)?;
            *count += self.all.len() - before;
            if depth > 0 && (self.all.len() > MAX_STRUCT_KEYS || name.is_empty()) {
                *count -= self.count().min(*count);
                *self = Self { has_too_many_keys: true, ..Self::default() };
            } else if *count > MAX_COLUMNS {
                return Err(ObserveError::LimitExceeded(too_many()));
            }
        }
        Ok(())
    }

    /// Merges the columns of a later block or file.
    pub fn add(&mut self, later: &Self) -> Result<()> {
        self.merge(later);
        if self.count() > MAX_COLUMNS { Err(too_many()) } else { Ok(()) }
    }

    fn merge(&mut self, later: &Self) {
        self.has_too_many_keys |= later.has_too_many_keys;
        for (hint, (name, observed)) in later.all.iter().enumerate() {
            self.entry(name, hint).merge(observed);
        }
    }

    /// The fields of `known`, and then the others. All are nullable.
    fn fields(&self, known: &Fields) -> Fields {
        let old = known.iter().map(|field| {
            let data_type =
                self.get(field.name()).unwrap_or(&ObservedType::default()).data_type(Some(field.data_type()));
            Field::new(field.name(), data_type, true)
        });
        // A field's type cannot be changed later, so a field joins a known struct only once a value shows its type.
        let by_name = ByName::new(known);
        let new = self
            .all
            .iter()
            .filter(|(name, observed)| by_name.position(name).is_none() && (known.is_empty() || observed.is_typed()));
        old.chain(new.map(|(name, observed)| Field::new(name, observed.data_type(None), true))).collect()
    }
}

impl ObservedType {
    fn observe(&mut self, name: &str, raw: &str, depth: usize, count: &mut usize) -> Result<(), ObserveError> {
        let malformed = |cause| ObserveError::Malformed(json::invalid(name, raw, &cause));
        match raw.as_bytes().first() {
            Some(b'{' | b'[') if depth >= MAX_DEPTH => return too_deep().map_err(ObserveError::LimitExceeded),
            Some(b'{') => {
                let members = json::members(raw).map_err(malformed)?;
                let members = members.iter().map(|(name, raw)| (&**name, *raw));
                self.members.get_or_insert_default().observe(members, depth + 1, count)?;
            }
            Some(b'[') => {
                let item = self.item.get_or_insert_default();
                for raw in json::items(raw).map_err(malformed)? {
                    item.observe(name, raw, depth + 1, count)?;
                }
            }
            Some(b'"') if self.candidates.is_text() => {}
            Some(b'"') => self.candidates.observe_string(&json::string(raw).map_err(malformed)?),
            Some(b'n') | None => {}
            Some(_) => self.candidates.observe(raw),
        }
        Ok(())
    }

    fn count(&self) -> usize {
        self.members.as_ref().map_or(0, ObservedFields::count) + self.item.as_ref().map_or(0, |item| item.count())
    }

    fn merge(&mut self, later: &Self) {
        self.candidates.merge(later.candidates);
        if let Some(later) = &later.members {
            let members = self.members.get_or_insert_default();
            members.merge(later);
            if members.has_too_many_keys || members.all.len() > MAX_STRUCT_KEYS {
                *members = ObservedFields { has_too_many_keys: true, ..ObservedFields::default() };
            }
        }
        if let Some(later) = &later.item {
            self.item.get_or_insert_default().merge(later);
        }
        self.declared = match (self.declared.take(), &later.declared) {
            (Some(own), Some(later)) if own != *later => {
                let [own, later] = [own, later.clone()].map(|of| Fields::from([Arc::new(Field::new("", of, true))]));
                let wider = Evolution::default().among_inputs().fit(&own, &later);
                Some(wider.map_or(DataType::Utf8, |wider| wider[0].data_type().clone()))
            }
            (own, later) => own.or(later.clone()),
        };
    }

    pub fn member(&self, name: &str) -> Option<&Self> {
        self.members.as_ref()?.get(name)
    }

    pub fn item(&self) -> Option<&Self> {
        self.item.as_deref()
    }

    pub fn declared(&self) -> Option<&DataType> {
        self.declared.as_ref()
    }

    /// Whether any value or declaration determines the type.
    pub fn is_typed(&self) -> bool {
        self.candidates.has_value()
            || self.declared.is_some()
            || self.members.as_ref().is_some_and(|members| members.has_too_many_keys || !members.all.is_empty())
            || self.item.as_ref().is_some_and(|item| item.is_typed())
    }

    /// Returns `known` extended by any new fields, or else the inferred type. Values of mixed types become text.
    pub fn data_type(&self, known: Option<&DataType>) -> DataType {
        let (no_members, no_item) = (ObservedFields::default(), Self::default());
        match (known.or(self.declared.as_ref()), &self.members, self.item.as_deref()) {
            (Some(known), ..) if is_variant(known) => known.clone(),
            (Some(DataType::Struct(fields)), members, _) => {
                DataType::Struct(members.as_ref().unwrap_or(&no_members).fields(fields))
            }
            (Some(DataType::List(known)), _, item) => {
                list_of(item.unwrap_or(&no_item).data_type(Some(known.data_type())), true)
            }
            (Some(known), ..) => known.clone(),
            (None, None, None) => self.candidates.data_type(),
            _ if self.candidates.has_value() => DataType::Utf8,
            (None, Some(members), None) if members.has_too_many_keys => map_of(DataType::Utf8, DataType::Utf8, true),
            (None, Some(members), None) if !members.all.is_empty() => {
                DataType::Struct(members.fields(&Fields::empty()))
            }
            (None, None, Some(item)) => list_of(item.data_type(None), true),
            _ => DataType::Utf8,
        }
    }
}

pub fn too_deep<T>() -> Result<T> {
    bail!(Data, "it is nested more than {MAX_DEPTH} deep; flatten it, or write the deep part as a string")
}
