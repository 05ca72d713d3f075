//! What a Delta table remembers of its source table, and what a difference from the catalog means.
//!
//! The log has no record of DDL, although DDL can change rows: a default or a new type changes a column's values, and a
//! partition comes and goes with its rows. So the catalog is compared with the stored definition, and a table whose
//! rows may have changed in that way is copied again.

use std::collections::{BTreeMap, BTreeSet};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::schema::type_name;
use serde::{Deserialize, Serialize};

use super::catalog::{Relation, Table};
use super::client::Connection;

/// It is stored as JSON, so the names of its fields must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub id: u32,
    pub keys: Vec<String>,
    /// Each column's name and stored type, by its number.
    columns: BTreeMap<i32, (String, String)>,
    /// The numbers of the generated columns.
    generated: BTreeSet<i32>,
    type_parts: BTreeMap<u32, String>,
    /// The table's entry in the publication, if it is not published by its partitions.
    membership: Option<String>,
    /// The transaction that attached each partition, at every level.
    partitions: BTreeMap<u32, u32>,
    leaves: BTreeMap<u32, Leaf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Leaf {
    file: u32,
    attributes: Option<u64>,
    membership: Option<String>,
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
        let leaf = |own: &Relation| {
            (own.id, Leaf { file: own.file, attributes: own.attributes, membership: own.membership.clone() })
        };
        Self {
            id: table.id,
            keys: table.keys().into(),
            columns: table.columns.iter().map(column).collect(),
            generated: table.left_out.iter().map(|own| own.number).collect(),
            type_parts: table.type_parts.clone(),
            membership: table.root().membership.clone(),
            partitions: table.partitions().iter().filter_map(|own| Some((own.id, own.attached?.0))).collect(),
            leaves: table.leaves().map(leaf).collect(),
        }
    }

    /// The number and the name of each column.
    pub fn names(&self) -> impl Iterator<Item = (i32, &String)> {
        self.columns.iter().map(|(number, (name, _))| (*number, name))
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
                Difference::Unpublished("its entry in the publication has changed".into())
            }
            () if self.keys != now.keys => Difference::NeedsCopy("its key has changed".into()),
            () if let Some(((name, old), Some((_, new)))) = columns().find(|(old, new)| Some(*old) != *new) => {
                Difference::NeedsCopy(format!("its column `{name}` has gone from {old} to {new}"))
            }
            () if let Some((_, (name, _))) = added.iter().find(|(_, (name, _))| has_default(name)) => {
                Difference::NeedsCopy(format!("it has gained the column `{name}`, with a default"))
            }
            () if let Some((_, (name, _))) = added.iter().find(|(number, _)| self.generated.contains(number)) => {
                Difference::NeedsCopy(format!("its column `{name}` is no longer generated"))
            }
            () if has_changed(&self.type_parts, &now.type_parts) => {
                Difference::NeedsCopy("the type of a column was altered, and with it the text of its values".into())
            }
            () if has_changed(&self.partitions, &now.partitions) => {
                Difference::NeedsCopy("a partition was detached, and attached again".into())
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
        for own in table.partitions().iter().filter(|own| !self.partitions.contains_key(&own.id)) {
            let (is_leaf, (created, first)) = (table.leaves().any(|leaf| leaf.id == own.id), own.created);
            let may_have_rows = match own.attached {
                _ if self.membership.is_none() => true,
                _ if own.was_created_as_partition => false,
                // Its transaction may have filled it in between. Under a savepoint, only the command shows that.
                Some((attached, last)) if is_leaf && attached == created => {
                    let filled = format!(
                        "SELECT 1 FROM {} WHERE tableoid = {} AND (xmin::text = '{created}' \
                         OR cmin::text::int8 BETWEEN {first} + 1 AND {last}) LIMIT 1",
                        table.root().sql_name,
                        own.id
                    );
                    !connection.row(&filled)?.is_empty()
                }
                _ => true,
            };
            if may_have_rows {
                return Ok(Some(&own.sql_name));
            }
        }
        Ok(None)
    }
}

/// Whether a key that both have has another value now.
fn has_changed<V: PartialEq>(old: &BTreeMap<u32, V>, new: &BTreeMap<u32, V>) -> bool {
    old.iter().any(|(id, old)| new.get(id).is_some_and(|new| new != old))
}
