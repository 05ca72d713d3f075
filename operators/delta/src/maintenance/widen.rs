//! Widens column types by rewriting every file, in one commit.
//!
//! Delta's own type widening would lock out some readers, and cannot turn a long into a double or a string. Every value
//! is converted without loss, so the commit changes no row and the table's streams continue.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::{SinkConfig, spell};
use differential_deltalake_core::row::column_mapping;
use differential_deltalake_core::row::conform::UnfitValue;
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::message::FileId;

use super::on_table;
use crate::compaction::rewrite::Rewriter;
use crate::data_files::encode;
use crate::log::actions::{Action, Provenance};
use crate::log::head::TableHead;
use crate::log::live_files::LiveFiles;
use crate::log::snapshot::Snapshot;
use crate::row_rules::RowRules;
use crate::runtime;
use crate::stream::stored_stream::StoredStream;

const OPERATION: &str = "CHANGE COLUMN";

/// Widens the columns in `types`, which maps lower-case column names to their new types.
pub fn widen(options: &SinkConfig, types: &BTreeMap<String, DataType>) -> Result<()> {
    on_table(&options.location, |store| {
        let mut head = TableHead::of(store, &Snapshot::existing(store)?)?;
        head.table_metadata.check_for(options)?;
        let (before, old) = (head.table_metadata.clone(), head.table_metadata.table_spec_for(options)?);
        let placing = old.partition_columns.iter().chain(old.buckets.iter().flat_map(|buckets| &buckets.columns));
        if let Some(name) = placing.into_iter().find(|name| types.contains_key(&name.to_lowercase())) {
            bail!(Options, "`{name}` is a partition or bucket column, and is never widened; load into a new table");
        }
        let evolution = Evolution::new(options, &old);
        if let Some((cause, remedy)) =
            types.iter().find_map(|(name, data_type)| evolution.missing_feature(data_type, name))
        {
            bail!(Schema, "{cause}; {remedy}");
        }
        let widened = |field: &Field| {
            field.clone().with_data_type(types.get(&field.name().to_lowercase()).unwrap_or(field.data_type()).clone())
        };
        let columns: Fields = old.columns()?.fields().iter().map(|field| widened(field)).collect();
        let new = old.with_columns(&Schema::new(columns))?;
        let new = TableSpec { schema: column_mapping::without_type_changes(&new.schema)?, ..new };
        let (mut table_metadata, layout) = (before.clone(), &Layout::new(new.clone(), options.clone())?);
        table_metadata.follow(&new)?;
        RowRules::new(&before.layout()?)?.evolve(layout)?;
        // Tombstones that the new types would not match must stop this before the table has changed.
        if let Some(mut manifest) = StoredStream::read(store, options, None)?.and_then(|stream| stream.manifest) {
            let seed = manifest.seed(before.metadata.id());
            store.block(manifest.read_tombstones(store, layout, seed, options.tombstone_expiry(runtime::now())))?;
        }
        let replaced: Vec<_> = head.files.values().cloned().collect();
        let (mut number, mut files) = (0, Vec::new());
        let new_id = &mut || {
            number += 1;
            FileId::Rewritten { job: 0, number }
        };
        let mut rewriter = Rewriter { store, layout, owners: None, new_id, on_rows: &|_| Ok(()) };
        for live in store.block(LiveFiles::default().adopt(store, layout, replaced.clone()))? {
            let rewritten = rewriter.rewrite(&vec![live], false).map_err(|error| {
                let Some(unfit) = error.cause::<UnfitValue>() else { return error };
                let remedy = spell("also give a type that holds it, such as `schema = COLUMN decimal(38,6)`");
                error!(Data, "the table cannot be widened: {unfit}; {remedy}")
            });
            files.extend(rewritten?.files);
        }
        head.prepare()?;
        loop {
            let is_live = |add| head.files.get(&crate::log::actions::decode_path(add));
            let is_same = replaced
                .iter()
                .all(|old| is_live(&old.path).is_some_and(|add| add.deletion_vector == old.deletion_vector));
            if head.table_metadata != before || head.files.len() != replaced.len() || !is_same {
                bail!(Conflict, "the table changed while it was being widened; stop its writers, and start again");
            }
            let now = runtime::now();
            let added: Vec<_> =
                files.iter().map(|file| head.with_row_ids(encode::add(layout, file, now, false), file.rows)).collect();
            let mut actions = table_metadata.actions_after(&before);
            actions.extend(replaced.iter().map(|add| Action::Remove(add.remove(now, false))));
            actions.extend(added.iter().map(Action::Add));
            if head.try_commit(OPERATION, Provenance::default(), actions)? {
                return Ok(());
            }
        }
    })
}
