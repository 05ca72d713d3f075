//! How far a topic has been read, and the check that nothing is missing after that.

use std::collections::BTreeMap;
use std::ops::Range;

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::spell_option;
use differential_deltalake_delta::stream::progress::TOPIC_SOURCE;
use serde::{Deserialize, Serialize};

/// The offsets of each partition.
pub type Ranges = BTreeMap<i32, Range<i64>>;

/// A topic as its brokers have it.
#[derive(Clone, Default)]
pub struct TopicState {
    /// A topic that is made anew gets another. It is empty if the brokers are older than Kafka 2.8.
    pub id: String,
    /// From each partition's oldest record to the end of its committed ones.
    pub ranges: Ranges,
}

impl TopicState {
    /// What [`TopicPosition::total`] is once all is read.
    pub fn total(&self) -> u64 {
        self.ranges.values().map(|range| range.end.unsigned_abs()).sum()
    }
}

/// It is stored as JSON, so the names of its fields must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicPosition {
    id: String,
    /// For each partition, the first offset that was read and the next one to read.
    partitions: BTreeMap<i32, (i64, i64)>,
    /// Whether a record has shown that the topic's keys are not the merge keys, so that a key cannot say what to delete.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keys_differ: bool,
}

impl TopicPosition {
    /// Begins the names of the offsets of an input's topics. A topic's name follows.
    pub fn prefix(input: &str) -> String {
        if input.is_empty() { TOPIC_SOURCE.into() } else { format!("{TOPIC_SOURCE}{input}:") }
    }

    pub fn find(offsets: &BTreeMap<String, String>, source: &str) -> Result<Self> {
        offsets.get(source).map_or(Ok(Self::default()), |own| serde_json::from_str(own)).map_err(|cause| {
            error!(Table(cause), "the table's position in the topic cannot be read ({cause}); use a newer library")
        })
    }

    pub fn offset(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn is_of(&self, id: &str) -> bool {
        self.id == id || self.id.is_empty() || id.is_empty()
    }

    /// Whether the topic still has every record that was read.
    pub fn is_retained(&self, state: &TopicState) -> bool {
        let has = |(partition, (first, next)): (_, &(i64, i64))| {
            first == next || state.ranges.get(partition).is_some_and(|own| own.start <= *first && own.end >= *next)
        };
        self.is_of(&state.id) && self.partitions.iter().all(has)
    }

    /// Takes in new partitions, and refuses a topic that lacks unread records, unless `skips_lost`. Returns what it skips.
    pub fn follow(&mut self, state: &TopicState, skips_lost: bool) -> Result<Option<String>> {
        let (is_new, mut loss) = (self.partitions.is_empty(), None);
        let mut own = self.partitions.clone();
        if !self.is_of(&state.id) || own.keys().any(|partition| !state.ranges.contains_key(partition)) {
            loss = Some("the topic has been deleted and made anew".to_owned());
            own.clear();
        }
        for (partition, Range { start, end }) in &state.ranges {
            let (_, next) = own.entry(*partition).or_insert(if is_new { (*start, *start) } else { (0, 0) });
            if *next < *start {
                loss.get_or_insert(format!(
                    "the offsets {next} to {} of partition {partition} have expired unread",
                    start - 1
                ));
                *next = *start;
            } else if *next > *end {
                loss.get_or_insert(format!(
                    "partition {partition} now ends at offset {end}, and was read up to {next}"
                ));
                *next = *end;
            }
        }
        if let Some(loss) = loss.as_ref().filter(|_| !skips_lost) {
            let remedy = spell_option("source.kafka.on_data_loss", "skip");
            bail!(
                Conflict,
                "{loss}; give {remedy} once to go on with the records that it has, or load it into a new table"
            );
        }
        (self.id, self.partitions) = (state.id.clone(), own);
        Ok(loss)
    }

    /// The offsets from this position to the end of each partition that has any.
    pub fn unread(&self, ends: impl Fn(i32) -> Option<i64>) -> Ranges {
        let range = |(partition, (_, next)): (&i32, &(i64, i64))| Some((*partition, *next..ends(*partition)?));
        self.partitions.iter().filter_map(range).filter(|(_, range)| !range.is_empty()).collect()
    }

    /// The sum of the partitions' next offsets, which grows by one with each offset that is read.
    pub fn total(&self) -> u64 {
        self.partitions.values().map(|(_, next)| next.unsigned_abs()).sum()
    }

    #[cfg(feature = "kafka")]
    pub fn next(&self, partition: i32) -> Option<i64> {
        self.partitions.get(&partition).map(|(_, next)| *next)
    }

    pub fn advance(&mut self, offsets: impl IntoIterator<Item = (i32, i64)>) {
        for (partition, offset) in offsets {
            self.partitions.entry(partition).and_modify(|(_, next)| *next = offset.max(*next));
        }
    }
}

/// Each worker's part of `ranges`. A partition always goes to the same worker, whose consumer has fetched ahead in it.
pub fn shares(ranges: &Ranges, workers: usize) -> impl Iterator<Item = (usize, Ranges)> {
    let share = move |worker| {
        ranges.clone().into_iter().filter(|(partition, _)| *partition as usize % workers == worker).collect()
    };
    (0..workers).map(move |worker| (worker, share(worker))).filter(|(_, own): &(_, Ranges)| !own.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_of_format_2_is_read_whole() {
        let stored = serde_json::json!({"id": "a", "partitions": {"0": [2, 7], "1": [0, 3]}, "keys_differ": true});
        let position = TopicPosition::find(&[("kafka:t".into(), stored.to_string())].into(), "kafka:t").unwrap();
        assert_eq!(serde_json::json!(position), stored);
    }
}
