//! What a Delta table remembers of its source table, and what a difference from the catalog means.
//!
//! The log has no record of DDL, although DDL can change rows: a default or a new type changes a column's values, and a
//! partition comes and goes with its rows. So the catalog is compared with the stored definition, and a table whose
//! rows may have changed in that way is copied again.

use std::collections::BTreeMap;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::schema::type_name;
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, Serialize};

use super::catalog::{Relation, Table};
use super::client::Connection;

/// It is stored as JSON, so the names of its fields must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub id: u32,
    keys: Vec<String>,
    /// Each column's name and stored type, by its number.
    columns: BTreeMap<i32, (String, String)>,
    /// The table's entry in the publication, if it is not published by its partitions.
    membership: Option<u32>,
    leaves: BTreeMap<u32, Leaf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Leaf {
    file: u32,
    attributes: Option<u64>,
    membership: Option<u32>,
}

#[derive(Debug, PartialEq)]
pub enum Difference {
    /// The stream has all changes, if there are any.
    Harmless,
    /// There are new columns, in which the old rows are null.
    NewColumns,
    /// For this reason rows may have changed unseen.
    NeedsCopy(String),
    /// For this reason the stream lacks some of the table's changes.
    Unpublished(String),
    /// For this reason a copy would lose what the Delta table has.
    Breaking(String),
}

impl Definition {
    pub fn of(table: &Table) -> Self {
        let column = |own: &super::catalog::Column| (own.number, (own.name.clone(), type_name(&own.data_type())));
        let leaf = |&Relation { id, file, attributes, membership, .. }| (id, Leaf { file, attributes, membership });
        Self {
            id: table.id,
            keys: table.keys().into(),
            columns: table.columns.iter().map(column).collect(),
            membership: table.root().membership,
            leaves: table.leaves().map(leaf).collect(),
        }
    }

    /// The same, as if the table were not published.
    pub fn unpublished(mut self) -> Self {
        self.membership = None;
        self.leaves.values_mut().for_each(|leaf| leaf.membership = None);
        self
    }

    pub fn compare(&self, table: &Table, connection: &mut Connection) -> Result<Difference> {
        let now = Self::of(table);
        let kept = || self.leaves.iter().filter_map(|(id, old)| Some((old, now.leaves.get(id)?)));
        let columns = || self.columns.iter().map(|(number, old)| (old, now.columns.get(number)));
        let added: Vec<_> = now.columns.iter().filter(|(number, _)| !self.columns.contains_key(number)).collect();
        let has_default = |name| table.leaves().any(|leaf| leaf.with_defaults.contains(name));
        Ok(match () {
            () if self.id != now.id => Difference::Breaking("it was dropped and made anew".into()),
            () if let Some(((name, _), new)) = columns().find(|(old, new)| new.is_none_or(|new| new.0 != old.0)) => {
                let what = new.map_or("dropped".into(), |(name, _)| format!("renamed to `{name}`"));
                Difference::Breaking(format!("its column `{name}` was {what}"))
            }
            () if self.membership != now.membership || kept().any(|(old, new)| old.membership != new.membership) => {
                Difference::Unpublished("it has been out of the publication".into())
            }
            () if self.keys != now.keys => Difference::NeedsCopy("its key has changed".into()),
            () if let Some(((name, old), Some((_, new)))) = columns().find(|(old, new)| Some(*old) != *new) => {
                Difference::NeedsCopy(format!("its column `{name}` has gone from {old} to {new}"))
            }
            () if let Some((_, (name, _))) = added.iter().find(|(_, (name, _))| has_default(name)) => {
                Difference::NeedsCopy(format!("it has gained the column `{name}`, with a default"))
            }
            () if kept().any(|(old, new)| old.file != new.file && old.attributes != new.attributes) => {
                Difference::NeedsCopy("its columns were altered and its rows written anew".into())
            }
            () if kept().count() < self.leaves.len() => Difference::NeedsCopy("it has lost a partition".into()),
            () if let Some(name) = self.attached_with_rows(table, connection)? => {
                Difference::NeedsCopy(format!("it has gained the partition {name}"))
            }
            () if added.is_empty() => Difference::Harmless,
            () => Difference::NewColumns,
        })
    }

    /// A new partition whose rows may not all be in the stream. One that was created as a partition has no such rows.
    fn attached_with_rows<'a>(&self, table: &'a Table, connection: &mut Connection) -> Result<Option<&'a str>> {
        for leaf in table.leaves().filter(|leaf| !self.leaves.contains_key(&leaf.id)) {
            let created = escape_literal(leaf.created.as_deref().unwrap_or_default());
            // The transaction that created it may have filled it before it attached it.
            let filled = format!(
                "SELECT 1 FROM {} WHERE tableoid = {} AND xmin::text = {created} LIMIT 1",
                table.root().sql_name,
                leaf.id
            );
            if self.membership.is_none() || leaf.attached != leaf.created || !connection.row(&filled)?.is_empty() {
                return Ok(Some(&leaf.sql_name));
            }
        }
        Ok(None)
    }
}
