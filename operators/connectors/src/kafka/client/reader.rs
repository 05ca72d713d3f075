//! Reads exact ranges of some partitions, with one consumer that keeps fetching ahead between them.
//!
//! The end of a range may be a transaction's marker, or a record that was aborted or compacted away. So a range also ends
//! once the consumer's position has passed it, or at the end of a partition that was assigned after the range was known.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use differential_deltalake_core::error::Result;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::batching::{Batcher, RawRecord};
use super::consumer::Consumer;
use super::registry::Registry;
use crate::kafka::options::{TopicAddress, TopicOptions};
use crate::kafka::position::Ranges;
use crate::kafka::records::{RecordBatch, RecordRules};

const POLL: Duration = Duration::from_millis(10);

/// After this long without a record, the partitions are assigned again, so that their ends can be trusted.
const REASSIGN_AFTER: Duration = Duration::from_secs(2);

/// After this long without a record, a read that does not follow the topic fails.
const STALL_LIMIT: Duration = Duration::from_secs(120);

/// The most bytes of records after their range that are kept for the next one.
const AHEAD_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
struct Partition {
    next: i64,
    end: i64,
    /// Whether the consumer's next "end of partition" is at or after `end`.
    trusts_end: bool,
    /// Whether records after `end` were dropped, so that it must be assigned again.
    is_paused: bool,
}

pub struct RangeReader {
    consumer: Consumer,
    batcher: Batcher,
    partitions: BTreeMap<i32, Partition>,
    /// Records that came after their range, in order, and their bytes.
    ahead: (VecDeque<RawRecord<Vec<u8>>>, usize),
    waits_for_ever: bool,
}

impl RangeReader {
    pub fn new(address: &TopicAddress, options: &TopicOptions, follow: bool) -> Result<Self> {
        let (consumer, batcher) = (Consumer::new(address, options)?, Batcher::new(Registry::new(options)?));
        Ok(Self { consumer, batcher, partitions: BTreeMap::new(), ahead: Default::default(), waits_for_ever: follow })
    }

    /// Makes the consumer fetch these partitions from their next offsets.
    fn assign(&mut self, numbers: &[i32], known: &[i32]) -> Result<()> {
        let list = |numbers: &[i32]| {
            let mut list = TopicPartitionList::new();
            let next = |number: &i32| Offset::Offset(self.partitions[number].next);
            numbers
                .iter()
                .try_for_each(|own| list.add_partition_offset(&self.consumer.address.name, *own, next(own)))
                .map(|()| list)
        };
        let inner = &self.consumer.inner;
        let assign = || {
            if !known.is_empty() {
                inner.resume(&list(known)?).and_then(|()| inner.incremental_unassign(&list(known)?))?;
            }
            if numbers.is_empty() { Ok(()) } else { inner.incremental_assign(&list(numbers)?) }
        };
        assign().map_err(|cause| self.consumer.failed(cause))?;
        self.ahead.0.retain(|own| !numbers.contains(&own.partition));
        for number in numbers {
            self.partitions.entry(*number).and_modify(|own| (own.trusts_end, own.is_paused) = (true, false));
        }
        Ok(())
    }

    fn begin(&mut self, ranges: &Ranges) -> Result<()> {
        let (mut moved, mut known) = (Vec::new(), Vec::new());
        for own in self.partitions.values_mut() {
            own.trusts_end &= own.next < own.end;
        }
        for (number, range) in ranges {
            let old = self.partitions.get(number).copied();
            if old.is_none_or(|own| own.next != range.start || own.is_paused) {
                moved.push(*number);
                known.extend(old.map(|_| *number));
            }
            let trusts_end = old.is_some_and(|own| own.trusts_end && own.end == range.end);
            self.partitions
                .insert(*number, Partition { next: range.start, end: range.end, trusts_end, is_paused: false });
        }
        for (_, own) in self.partitions.iter_mut().filter(|(number, _)| !ranges.contains_key(number)) {
            own.end = own.next;
        }
        self.assign(&moved, &known)
    }

    fn unread(&self) -> Vec<i32> {
        self.partitions.iter().filter(|(_, own)| own.next < own.end).map(|(number, _)| *number).collect()
    }

    /// Moves past the markers and the aborted records that the consumer has skipped. Just after a partition is assigned, its
    /// position may be an earlier assignment's.
    fn take_positions(&mut self) -> Result<()> {
        for found in self.consumer.inner.position().map_err(|cause| self.consumer.failed(cause))?.elements() {
            if let (Some(own), Offset::Offset(position)) =
                (self.partitions.get_mut(&found.partition()).filter(|own| !own.trusts_end), found.offset())
            {
                own.next = own.next.max(position.min(own.end));
            }
        }
        Ok(())
    }

    /// Delivers the records of `ranges` in batches, of which some may be empty, until `deliver` returns false. Each
    /// partition's records are in order.
    pub fn read(
        &mut self,
        ranges: &Ranges,
        rules: &RecordRules,
        deliver: &mut dyn FnMut(RecordBatch) -> Result<bool>,
    ) -> Result<()> {
        self.begin(ranges)?;
        let (mut earlier, _) = std::mem::take(&mut self.ahead);
        let (mut left, mut idle_since) = (ranges.len(), None);
        loop {
            let Self { consumer, batcher, partitions, ahead, .. } = self;
            let mut take = |record: RawRecord<&[u8]>| {
                let Some(own) = partitions.get_mut(&record.partition).filter(|own| record.offset >= own.next) else {
                    return;
                };
                left -= usize::from(own.next < own.end && record.offset + 1 >= own.end);
                own.next = own.end.min(record.offset + 1);
                if record.offset < own.end {
                    batcher.push(record, rules);
                } else if ahead.1 < AHEAD_BYTES && !own.is_paused {
                    ahead.1 += 100 + record.value.unwrap_or_default().len();
                    ahead.0.push_back(record.to_owned());
                } else if !std::mem::replace(&mut own.is_paused, true) {
                    let mut list = TopicPartitionList::new();
                    list.add_partition(&consumer.address.name, record.partition);
                    // If it goes on fetching, those records are dropped too.
                    _ = consumer.inner.pause(&list);
                }
            };
            let is_idle = match earlier.pop_front().ok_or_else(|| consumer.inner.poll(POLL)) {
                Ok(record) => {
                    take(record.borrowed());
                    false
                }
                Err(Some(Ok(own))) => {
                    let (partition, offset, time) = (own.partition(), own.offset(), own.timestamp().to_millis());
                    take(RawRecord { partition, offset, time, key: own.key(), value: own.payload() });
                    false
                }
                Err(Some(Err(KafkaError::PartitionEOF(number)))) => {
                    if let Some(own) = partitions.get_mut(&number).filter(|own| own.trusts_end && own.next < own.end) {
                        (own.next, left) = (own.end, left - 1);
                    }
                    false
                }
                Err(Some(Err(error))) => consumer.check(&error).map(|()| true)?,
                Err(None) => true,
            };
            if is_idle {
                self.wait(idle_since.get_or_insert_with(Instant::now).elapsed())?;
                left = self.unread().len();
            } else {
                idle_since = None;
            }
            if left == 0 || self.batcher.is_full(rules) || idle_since.is_some_and(|own| own.elapsed() > REASSIGN_AFTER)
            {
                let next = self.partitions.iter().map(|(number, own)| (*number, own.next)).collect();
                let messages = self.batcher.finish(rules)?;
                if !deliver(RecordBatch { messages, next, keys_differ: self.batcher.keys_differ })? || left == 0 {
                    self.ahead.0.extend(earlier);
                    return Ok(());
                }
            }
        }
    }

    /// Handles a poll that gave no record, `idle` after the last one.
    fn wait(&mut self, idle: Duration) -> Result<()> {
        self.take_positions()?;
        let doubtful: Vec<_> = self.unread().into_iter().filter(|number| !self.partitions[number].trusts_end).collect();
        match idle {
            _ if idle > STALL_LIMIT && !self.waits_for_ever => {
                Err(self.consumer.failed("no record has come for two minutes"))
            }
            _ if idle > REASSIGN_AFTER => self.assign(&doubtful, &doubtful),
            _ => Ok(()),
        }
    }
}
