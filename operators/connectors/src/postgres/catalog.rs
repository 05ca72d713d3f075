//! What the database's catalog says of its tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use differential_deltalake_core::error::{Result, bail, suggestion};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::client::Connection;
use super::values::data_type;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Column {
    pub name: String,
    /// It is never given to another column of the table.
    pub number: i32,
    pub type_id: u32,
    is_generated: bool,
    base_id: u32,
    modifier: i32,
    dimensions: u32,
    /// The stored type, if it does not follow from the column's own.
    #[serde(skip)]
    stored_as: Option<DataType>,
}

impl Column {
    /// A column that the table no longer has.
    pub fn dropped(name: &str, number: i32, data_type: DataType) -> Self {
        Self { name: name.into(), number, stored_as: Some(data_type), ..Self::default() }
    }

    /// Whether `wanted` is its `SCHEMA.TABLE.COLUMN`, which may be quoted, may lack `public.`, and may be in another case.
    pub fn is_named(&self, table: &str, wanted: &str) -> bool {
        let (own, wanted) = (format!("{table}.{}", self.name).to_lowercase(), wanted.replace('"', "").to_lowercase());
        own == wanted || own.strip_prefix("public.") == Some(&wanted)
    }

    pub fn data_type(&self) -> DataType {
        self.stored_as.clone().unwrap_or_else(|| data_type(self.base_id, self.modifier, self.dimensions))
    }
}

/// A table, or one of its partitions.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Relation {
    pub id: u32,
    /// Its name with its schema, quoted for SQL.
    pub sql_name: String,
    kind: char,
    is_logged: bool,
    identity: char,
    /// It changes when the rows are written anew.
    pub file: u32,
    /// The transaction and the command in it that made it a partition, and those that created it.
    pub attached: Option<(u32, u32)>,
    pub created: (u32, u32),
    /// If it is true, it has never been anything else.
    pub was_created_as_partition: bool,
    /// It changes with the definition of any column.
    pub attributes: Option<u64>,
    /// The columns that were added with a default, which the rows of that time have without a change in the log.
    pub with_defaults: Vec<String>,
    /// The id of its entry in our publication, and the transaction that last set the publication's options.
    pub membership: Option<String>,
    /// The columns of the index that is its replica identity, or else of its primary key.
    keys: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Table {
    pub id: u32,
    pub schema: String,
    pub name: String,
    is_readable: bool,
    #[serde(deserialize_with = "or_none")]
    pub columns: Vec<Column>,
    /// The generated columns, which the log does not have.
    #[serde(skip)]
    pub left_out: Vec<Column>,
    /// What its values' texts depend on, by id: each label of an enum, and the fields of each composite type.
    pub type_parts: BTreeMap<u32, String>,
    /// The table comes first.
    relations: Vec<Relation>,
}

fn or_none<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Column>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl Table {
    pub fn full_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    pub fn root(&self) -> &Relation {
        &self.relations[0]
    }

    /// Its partitions at every level.
    pub fn partitions(&self) -> &[Relation] {
        &self.relations[1..]
    }

    /// The relations that hold rows.
    pub fn leaves(&self) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(|own| own.kind != 'p')
    }

    /// It is empty if rows are known by all their values.
    pub fn keys(&self) -> &[String] {
        let keys = &self.root().keys;
        if self.left_out.iter().any(|own| keys.contains(&own.name)) { &[] } else { keys }
    }

    /// The relations that the publication should name. A new partition inherits a primary key, but no other replica
    /// identity, and its updates would fail if it were published without one.
    pub fn to_publish(&self) -> Vec<&Relation> {
        let has_primary_key = !self.keys().is_empty() && self.root().identity != 'i';
        if has_primary_key { vec![self.root()] } else { self.leaves().collect() }
    }

    pub fn arrow_schema(&self) -> SchemaRef {
        let fields = self.columns.iter().map(|own| Field::new(&own.name, own.data_type(), true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// Whether the application's updates and deletes would fail if the table were published.
    pub fn lacks_identity(&self) -> bool {
        self.leaves().any(|own| own.identity == 'n' || (own.identity != 'f' && own.keys.is_empty()))
    }

    /// Why the table cannot be replicated, with the cure.
    pub fn obstacle(&self, user: &str) -> Option<String> {
        let (name, keys) = (self.full_name(), self.keys());
        let has_keys = |own: &Relation| !keys.is_empty() && keys.iter().all(|key| own.keys.contains(key));
        let unknown = self.leaves().filter(|own| own.identity == 'n' || (own.identity != 'f' && !has_keys(own)));
        let cure: Vec<_> = unknown.map(|own| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", own.sql_name)).collect();
        Some(match () {
            () if let Some(own) = self.leaves().find(|own| !own.is_logged || own.kind != 'r') => {
                format!("{} is unlogged or foreign, so the log lacks its changes: use a logged table", own.sql_name)
            }
            () if self.columns.is_empty() => format!("{name} has no columns: add one"),
            () if !cure.is_empty() => format!(
                "{name} has no replica identity, and publishing it would make its updates fail: give it a primary key, \
                 or run `{}`",
                cure.join(" ")
            ),
            () if !self.is_readable => format!(
                "{name} may not be read: run `GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {} TO {user};`",
                escape_identifier(&self.schema),
                self.root().sql_name,
                user = escape_identifier(user),
            ),
            () => return None,
        })
    }
}

#[derive(Deserialize)]
struct ListedTable {
    id: u32,
    schema: String,
    name: String,
    /// Whether it is neither a partition nor part of an extension.
    is_default: bool,
}

const LIST: &str = "SELECT c.oid::int8 AS id, n.nspname AS schema, c.relname AS name, NOT c.relispartition AND NOT EXISTS \
    (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e') AS is_default \
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
    WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'";

/// Finds `wanted` among some tables' schemas and names. It may be quoted, may lack `public.`, and may be in another case.
pub fn find_table<'a>(wanted: &str, tables: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> Result<usize> {
    let names = || tables.clone().map(|(schema, name)| format!("{schema}.{name}"));
    let plain = wanted.trim().replace('"', "");
    let spellings = [wanted.into(), format!("public.{plain}"), plain];
    let exact = names().position(|own| spellings.contains(&own));
    let similar = || names().position(|own| spellings.iter().any(|name| name.to_lowercase() == own.to_lowercase()));
    let Some(found) = exact.or_else(similar) else {
        let names: Vec<_> = names().collect();
        let near = suggestion(&spellings[2], names.iter().map(String::as_str));
        bail!(Options, "there is no table {wanted:?}{near}; write SCHEMA.TABLE, or leave it out");
    };
    Ok(found)
}

/// Which tables are described, and how.
#[derive(Clone)]
pub struct Selection {
    /// All tables if it is empty.
    pub names: Vec<String>,
    /// Columns that are stored as their text, as `SCHEMA.TABLE.COLUMN`.
    pub as_text: Vec<String>,
    pub publication: String,
}

impl Selection {
    pub fn describe(&self, connection: &mut Connection) -> Result<Vec<Table>> {
        let listed: Vec<ListedTable> = connection.query(LIST)?;
        let find = |name: &String| find_table(name, listed.iter().map(|own| (&*own.schema, &*own.name)));
        let chosen = match &self.names[..] {
            [] => (0..listed.len()).filter(|at| listed[*at].is_default).collect(),
            names => names.iter().map(find).collect::<Result<Vec<_>>>()?,
        };
        let ids: Vec<_> = chosen.iter().map(|at| listed[*at].id.to_string()).collect();
        let sql = include_str!("catalog.sql").replace("{tables}", &format!("'{{{}}}'", ids.join(",")));
        let mut tables: Vec<Table> =
            connection.query(&sql.replace("{publication}", &escape_literal(&self.publication)))?;
        for table in &mut tables {
            table.left_out = table.columns.extract_if(.., |own| own.is_generated).collect();
            let name = table.full_name();
            for column in &mut table.columns {
                column.stored_as = self.as_text.iter().any(|own| column.is_named(&name, own)).then_some(DataType::Utf8);
            }
        }
        Ok(tables)
    }
}
