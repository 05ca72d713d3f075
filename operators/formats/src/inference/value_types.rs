//! What has been seen of a column's values, nested ones too, and the type that follows.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use differential_deltalake_core::error::{Error, Result, bail};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::schema::{ByName, list_of, map_of};

use super::text_type::Guess;
use crate::parse_error::ParseError;
use crate::{DEEPEST, MOST_COLUMNS, json};

/// Objects with more different keys than this are maps.
const MOST_KEYS: usize = 1000;

/// Why a value was not taken in.
pub enum Unseen {
    Flawed(ParseError),
    PastLimit(Error),
}

#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub guess: Guess,
    /// Of its objects.
    members: Option<SeenFields>,
    /// Of the items of its arrays.
    item: Option<Box<Seen>>,
    /// What a file's own schema says.
    declared: Option<DataType>,
}

/// Columns, or the fields of objects, in the order in which they first came.
#[derive(Clone, Debug, Default)]
pub struct SeenFields {
    all: Vec<(String, Seen)>,
    /// By lower-case name.
    places: HashMap<String, usize>,
    /// Whether they were too many, and are no longer told apart.
    crowded: bool,
}

fn too_many() -> Error {
    differential_deltalake_core::error::error!(
        Data,
        "it has more than {MOST_COLUMNS} fields, nested ones included; make objects with data for keys into arrays"
    )
}

impl SeenFields {
    /// `hint` is where it probably is.
    fn entry(&mut self, name: &str, hint: usize) -> &mut Seen {
        let at = match self.all.get(hint).is_some_and(|(own, _)| own == name) {
            true => hint,
            false => *self.places.entry(name.to_lowercase()).or_insert(self.all.len()),
        };
        if at == self.all.len() {
            self.all.push((name.into(), Seen::default()));
        }
        &mut self.all[at].1
    }

    pub fn get(&self, name: &str) -> Option<&Seen> {
        self.places.get(&name.to_lowercase()).map(|at| &self.all[*at].1)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.all.iter().map(|(name, _)| name)
    }

    fn count(&self) -> usize {
        self.all.iter().map(|(_, seen)| 1 + seen.count()).sum()
    }

    pub fn add_guess(&mut self, name: &str, guess: Guess) {
        self.entry(name, 0).guess.merge(guess);
    }

    /// Makes a column text if its type would make two different texts one number.
    pub fn keep_texts_apart(&mut self, name: &str) {
        if self.get(name).is_some_and(|seen| seen.guess.merges_texts()) {
            self.add_guess(name, Guess::text());
        }
    }

    pub fn declare(&mut self, field: &Field) {
        self.entry(field.name(), 0).merge(&Seen { declared: Some(field.data_type().clone()), ..Seen::default() });
    }

    /// Sees an object's members. `count` is how many fields have been seen in all.
    pub fn see<'a>(
        &mut self,
        members: impl Iterator<Item = (&'a str, &'a str)>,
        depth: usize,
        count: &mut usize,
    ) -> Result<(), Unseen> {
        for (hint, (name, raw)) in members.enumerate() {
            if self.crowded {
                break;
            }
            let before = self.all.len();
            self.entry(name, hint).see(name, raw, depth, count)?;
            *count += self.all.len() - before;
            if depth > 0 && (self.all.len() > MOST_KEYS || name.is_empty()) {
                *count -= self.count().min(*count);
                *self = Self { crowded: true, ..Self::default() };
            } else if *count > MOST_COLUMNS {
                return Err(Unseen::PastLimit(too_many()));
            }
        }
        Ok(())
    }

    /// Takes in the columns of a later block or file.
    pub fn add(&mut self, later: &Self) -> Result<()> {
        self.merge(later);
        if self.count() > MOST_COLUMNS { Err(too_many()) } else { Ok(()) }
    }

    fn merge(&mut self, later: &Self) {
        self.crowded |= later.crowded;
        later.all.iter().enumerate().for_each(|(hint, (name, seen))| self.entry(name, hint).merge(seen));
    }

    /// The fields of `known`, and then the others. All are nullable.
    fn fields(&self, known: &Fields) -> Fields {
        let old = known.iter().map(|field| {
            let data_type = self.get(field.name()).unwrap_or(&Seen::default()).data_type(Some(field.data_type()));
            Field::new(field.name(), data_type, true)
        });
        // A type is for good, so a field joins a known struct only once a value tells it.
        let by_name = ByName::new(known);
        let new = self
            .all
            .iter()
            .filter(|(name, seen)| by_name.position(name).is_none() && (known.is_empty() || seen.is_typed()));
        old.chain(new.map(|(name, seen)| Field::new(name, seen.data_type(None), true))).collect()
    }
}

impl Seen {
    fn see(&mut self, name: &str, raw: &str, depth: usize, count: &mut usize) -> Result<(), Unseen> {
        let flawed = |cause| Unseen::Flawed(json::invalid(name, raw, &cause));
        match raw.as_bytes().first() {
            Some(b'{' | b'[') if depth >= DEEPEST => return too_deep().map_err(Unseen::PastLimit),
            Some(b'{') => {
                let members = json::members(raw).map_err(flawed)?;
                let members = members.iter().map(|(name, raw)| (&**name, *raw));
                self.members.get_or_insert_default().see(members, depth + 1, count)?;
            }
            Some(b'[') => {
                let item = self.item.get_or_insert_default();
                json::items(raw).map_err(flawed)?.iter().try_for_each(|raw| item.see(name, raw, depth + 1, count))?;
            }
            Some(b'"') if self.guess.is_text() => {}
            Some(b'"') => self.guess.see_string(&json::string(raw).map_err(flawed)?),
            Some(b'n') | None => {}
            Some(_) => self.guess.see(raw),
        }
        Ok(())
    }

    fn count(&self) -> usize {
        self.members.as_ref().map_or(0, SeenFields::count) + self.item.as_ref().map_or(0, |item| item.count())
    }

    fn merge(&mut self, later: &Self) {
        self.guess.merge(later.guess);
        if let Some(later) = &later.members {
            let members = self.members.get_or_insert_default();
            members.merge(later);
            if members.crowded || members.all.len() > MOST_KEYS {
                *members = SeenFields { crowded: true, ..SeenFields::default() };
            }
        }
        later.item.iter().for_each(|later| self.item.get_or_insert_default().merge(later));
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

    /// Whether anything says what its type is.
    pub fn is_typed(&self) -> bool {
        self.guess.has_value()
            || self.declared.is_some()
            || self.members.as_ref().is_some_and(|members| members.crowded || !members.all.is_empty())
            || self.item.as_ref().is_some_and(|item| item.is_typed())
    }

    /// `known` with any fields that it lacks, or else what the values allow. Values of several kinds are text.
    pub fn data_type(&self, known: Option<&DataType>) -> DataType {
        let (no_members, no_item) = (SeenFields::default(), Self::default());
        match (known.or(self.declared.as_ref()), &self.members, self.item.as_deref()) {
            (Some(DataType::Struct(fields)), members, _) => {
                DataType::Struct(members.as_ref().unwrap_or(&no_members).fields(fields))
            }
            (Some(DataType::List(known)), _, item) => {
                list_of(item.unwrap_or(&no_item).data_type(Some(known.data_type())), true)
            }
            (Some(known), ..) => known.clone(),
            (None, None, None) => self.guess.data_type(),
            _ if self.guess.has_value() => DataType::Utf8,
            (None, Some(members), None) if members.crowded => map_of(DataType::Utf8, DataType::Utf8, true),
            (None, Some(members), None) if !members.all.is_empty() => {
                DataType::Struct(members.fields(&Fields::empty()))
            }
            (None, None, Some(item)) => list_of(item.data_type(None), true),
            _ => DataType::Utf8,
        }
    }
}

pub fn too_deep<T>() -> Result<T> {
    bail!(Data, "it is nested more than {DEEPEST} deep; flatten it, or write the deep part as a string")
}
