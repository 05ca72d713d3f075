//! A worker's share of a topic's epoch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic};
use differential_deltalake_formats::InputReader;
use serde::{Deserialize, Serialize};

use super::client::RangeReader;
use super::options::{TopicAddress, TopicOptions};
use super::position::Ranges;
use super::records::{RecordBatch, RecordRules};
use crate::files::split_reader::updates;
use crate::settings::Settings;

/// A worker ends its share after this many bytes of records, so that a long backlog is committed as it is read.
const SPLIT_BYTES: usize = 128 << 20;

/// A worker's consumer, which lives from one split to the next.
#[derive(Clone, Default)]
pub struct SharedReader(Arc<Mutex<Option<RangeReader>>>);

impl SharedReader {
    pub fn read(
        &self,
        (address, options, follow): (&TopicAddress, &TopicOptions, bool),
        (ranges, rules): (&Ranges, &RecordRules),
        deliver: &mut dyn FnMut(RecordBatch) -> Result<bool>,
    ) -> Result<()> {
        let mut own = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let reader = own.take().map_or_else(|| RangeReader::new(address, options, follow), Ok);
        let read =
            reader.and_then(|reader| catch_panic(ErrorKind::Data, || own.insert(reader).read(ranges, rules, deliver)));
        read.map_err(|error| error.at(address))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TopicSplit {
    pub worker: usize,
    pub epoch: u64,
    /// Orders its rows after those of earlier splits, and identifies it.
    pub first_line: u64,
    pub address: TopicAddress,
    pub follow: bool,
    pub ranges: Ranges,
    pub rules: RecordRules,
    /// `None` if worker 0 must see every record.
    pub reader: Option<InputReader>,
}

/// How far a worker has read its split.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TopicOutcome {
    pub rows: u64,
    /// Each partition's next offset after the rows that were sent.
    pub next: BTreeMap<i32, i64>,
    pub keys_differ: bool,
    /// The records after those, if they need more than the split's reader: a new column, the rejects file or the table.
    pub leftover: Option<RecordBatch>,
}

impl TopicSplit {
    pub fn read(
        &self,
        consumer: &SharedReader,
        settings: &Settings,
        deliver: &dyn Fn(Option<DiffBatch>) -> Result<()>,
    ) -> Result<TopicOutcome> {
        let (mut outcome, mut bytes) = (TopicOutcome::default(), 0);
        consumer.read((&self.address, &settings.topic, self.follow), (&self.ranges, &self.rules), &mut |batch| {
            outcome.keys_differ |= batch.keys_differ;
            if batch.messages.origins.is_empty() {
                outcome.next = batch.next;
                return deliver(None).map(|()| true);
            }
            // Worker 0 meets any error again, and reports it.
            let rows = self
                .reader
                .as_ref()
                .filter(|_| batch.messages.bad_records().is_empty())
                .map(|own| own.read_messages(&batch.messages));
            let Some(Ok(rows)) =
                rows.filter(|rows| rows.as_ref().is_ok_and(|own| own.truncates.is_empty() && own.unchanged.is_empty()))
            else {
                outcome.leftover = Some(batch);
                return Ok(false);
            };
            let updates = updates(rows, settings.files.diff_column.as_ref())?.at_line(self.first_line + outcome.rows);
            (outcome.rows, outcome.next, bytes) =
                (outcome.rows + updates.diffs().len() as u64, batch.next, bytes + batch.messages.text.len());
            deliver(Some(updates)).map(|()| bytes < SPLIT_BYTES)
        })?;
        Ok(outcome)
    }
}
