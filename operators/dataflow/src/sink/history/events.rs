//! Turns one epoch's updates into each key's events.

use std::collections::HashMap;
use std::rc::Rc;

use arrow::array::RecordBatch;
use differential_deltalake_core::diff_batch::{KEY_DELETE_DIFF, SNAPSHOT_DIFF};
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::row::conform::show;
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter, Zeros};
use differential_deltalake_core::row::layout::{Layout, VALID_FROM, VALID_TO, sequence_at};
use differential_deltalake_core::row::schema::{position, same_name};
use differential_deltalake_core::row::table_layout::find_all;
use differential_deltalake_delta::row_finder::key_fingerprints;
use differential_deltalake_engine::timeline::{Event, Version};
use differential_deltalake_engine::write_modes::RuleViolation;

use super::OwnedUpdates;

/// A batch, and a row of it.
pub type Row = (Rc<RecordBatch>, u32);

/// One key's events in an epoch.
#[derive(Default)]
pub struct KeyEvents {
    pub events: Vec<Event<Row>>,
    /// A delete that has no sequence and comes before the events. It is allowed only if there is no version to end.
    pub timeless_delete: Option<Row>,
}

/// The fingerprints of each row's key, and of the values that make one version differ from another.
pub fn fingerprints(layout: &Layout, batch: &RecordBatch) -> Result<Vec<(Fingerprint, Fingerprint)>> {
    let (fields, options, count) = (batch.schema_ref().fields(), &layout.options, batch.num_rows());
    let keys = find_all(fields, "merge_keys", &options.merge_keys)?;
    let is_value = |at: &usize| {
        let name = fields[*at].name();
        let mut times = [VALID_FROM, VALID_TO].into_iter().chain(options.sequence_column.as_deref());
        !times.any(|own| same_name(own, name)) && !layout.table_spec.others_columns.contains(&name.to_lowercase())
    };
    let values = batch.project(&Vec::from_iter((0..fields.len()).filter(is_value)));
    let values = values.expect("the positions are the batch's own");
    let values = Fingerprinter::whole(
        &values,
        0,
        std::iter::repeat(if options.is_serde { Zeros::Equal } else { Zeros::Signed }),
    )
    .all(count);
    Ok(key_fingerprints(keys.iter().map(|at| batch.column(*at)), count).into_iter().zip(values).collect())
}

fn describe_key(layout: &Layout, (batch, row): &Row) -> String {
    let value = |name: &String| {
        let column = batch.column(position(batch.schema_ref().fields(), name)?);
        Some(format!("{name} = {}", show(column, *row as usize)))
    };
    format!("the key ({})", layout.options.merge_keys.iter().filter_map(value).collect::<Vec<_>>().join(", "))
}

fn broken(rule: RuleViolation, layout: &Layout, row: &Row) -> Error {
    error!(Data, "{}", rule.explain(&describe_key(layout, row)))
}

pub fn cannot_end_version(layout: &Layout, row: &Row) -> Error {
    error!(
        Data,
        "a record with no value deletes {}, and has no sequence to end its version with; load the topic into a new \
         table whose sequence is the records' time, from `source.kafka.time_column`",
        describe_key(layout, row)
    )
}

struct Update {
    line: u64,
    diff: i64,
    /// Whether `delete_when` marks the row.
    is_marked: bool,
    version: Version<Row>,
}

impl Update {
    fn inserts(&self) -> bool {
        self.diff > 0 && !self.is_marked
    }
}

pub fn of_epoch(layout: &Layout, epoch: i64, all: Vec<OwnedUpdates>) -> Result<HashMap<Fingerprint, KeyEvents>> {
    let options = &layout.options;
    let (mut updates, mut events) = (HashMap::<_, Vec<Update>>::new(), HashMap::<_, KeyEvents>::new());
    let mut timeless = Vec::new();
    for OwnedUpdates { updates: own, lines, marks, .. } in all {
        let batch = Rc::new(own.batch().clone());
        let sequence = find_all(batch.schema_ref().fields(), "sequence_column", options.sequence_column.as_slice())?;
        for (at, (key, values)) in fingerprints(layout, &batch)?.into_iter().enumerate() {
            let (row, diff) = ((batch.clone(), at as u32), own.diffs()[at]);
            match sequence.first().map_or(Some(epoch.into()), |column| sequence_at(batch.column(*column), at)) {
                Some(from) => {
                    let version = Version { row, values, from, to: None };
                    updates.entry(key).or_default().push(Update {
                        line: lines[at],
                        diff,
                        is_marked: marks[at],
                        version,
                    });
                }
                None if options.last_wins && diff == KEY_DELETE_DIFF => timeless.push((key, lines[at], row)),
                None => return Err(broken(RuleViolation::NullSequence, layout, &row)),
            }
        }
    }
    for own in updates.values_mut() {
        if options.last_wins {
            own.sort_by_key(|update| update.line);
        } else {
            consolidate(own, layout)?;
        }
    }
    for (key, line, row) in timeless {
        match updates.get(&key).and_then(|own| own[..own.partition_point(|update| update.line < line)].last()) {
            Some(before) if before.inserts() => return Err(cannot_end_version(layout, &row)),
            Some(_) => {}
            None => events.entry(key).or_default().timeless_delete = Some(row),
        }
    }
    for (key, own) in updates {
        let event = |Update { diff, is_marked, version, .. }| match diff {
            _ if diff < 0 || is_marked => Event::Delete(version.from),
            SNAPSHOT_DIFF if options.last_wins && options.sequence_column.is_some() => Event::Snapshot(version),
            _ => Event::Insert(version),
        };
        events.entry(key).or_default().events = own.into_iter().map(event).collect();
    }
    Ok(events)
}

/// Adds up the diffs of equal rows, and drops the retractions that are before-images, as `upsert` does.
fn consolidate(updates: &mut Vec<Update>, layout: &Layout) -> Result<()> {
    updates.sort_by_key(|update| (update.version.from, !update.is_marked, update.version.values));
    updates.dedup_by(|later, kept| {
        let is_same = (later.version.from, later.version.values) == (kept.version.from, kept.version.values);
        kept.diff = kept.diff.saturating_add(if is_same { later.diff } else { 0 });
        is_same
    });
    let last_insert = updates.iter().filter(|update| update.diff > 0).map(|update| update.version.from).max();
    updates.retain(|update| update.diff > 0 || (update.diff < 0 && Some(update.version.from) > last_insert));
    match updates.windows(2).find(|pair| pair[0].inserts() && pair[0].version.from == pair[1].version.from) {
        Some(tie) if layout.options.sequence_column.is_some() => {
            Err(broken(RuleViolation::TiedInserts, layout, &tie[0].version.row))
        }
        Some(tie) => Err(broken(RuleViolation::TwoInserts, layout, &tie[0].version.row)),
        None => Ok(()),
    }
}
