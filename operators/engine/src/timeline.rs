//! The rules of `history`: what a key's events do to its versions.
//!
//! A key's *timeline* has a point at each time at which it had an event. A point holds the rows that were inserted then,
//! and the last of them lasts until the next point, unless a delete came after it. The others end where they begin.

use std::collections::{BTreeMap, BTreeSet};

use differential_deltalake_core::row::fingerprint::Fingerprint;

/// One row of a history. `R` says where its values are.
#[derive(Clone, Debug, PartialEq)]
pub struct Version<R> {
    pub row: R,
    /// The fingerprint of its values, without its times.
    pub values: Fingerprint,
    pub from: i128,
    pub to: Option<i128>,
}

#[derive(Clone, Debug)]
pub enum Event<R> {
    /// Its `to` is ignored.
    Insert(Version<R>),
    /// A row that a database's snapshot read at that time, and that may be older.
    Snapshot(Version<R>),
    Delete(i128),
}

impl<R> Event<R> {
    /// The event changes no version that ended before this time.
    pub fn reach(&self) -> i128 {
        match self {
            Self::Insert(version) => version.from,
            Self::Snapshot(_) => i128::MIN,
            Self::Delete(time) => *time,
        }
    }
}

struct Point<R> {
    /// Each version, and whether the table has it.
    versions: Vec<(Version<R>, bool)>,
    lasts: bool,
}

impl<R> Default for Point<R> {
    fn default() -> Self {
        Self { versions: Vec::new(), lasts: false }
    }
}

impl<R> Point<R> {
    fn lasting(&self) -> Option<Fingerprint> {
        self.versions.last().filter(|_| self.lasts).map(|(version, _)| version.values)
    }
}

struct Timeline<R>(BTreeMap<i128, Point<R>>);

impl<R> Timeline<R> {
    fn values_at(&self, time: i128) -> Option<Fingerprint> {
        self.0.range(..=time).next_back().and_then(|(_, point)| point.lasting())
    }

    /// With sequences, a row that comes again at its own time is a redelivery.
    fn insert(&mut self, version: Version<R>) {
        let point = self.0.entry(version.from).or_default();
        let known = point.versions.iter().position(|(own, _)| own.values == version.values);
        let version = known.map_or((version, false), |at| point.versions.remove(at));
        point.versions.push(version);
        point.lasts = true;
    }

    /// No event can come before this one, so a row that changes nothing needs no version.
    fn append(&mut self, version: Version<R>) {
        let (time, values) = (version.from, Some(version.values));
        let was_deleted = self.0.get(&time).is_some_and(|point| point.versions.is_empty());
        if was_deleted && self.values_at(time.saturating_sub(1)) == values {
            self.0.remove(&time);
        } else if self.values_at(time) != values {
            let point = self.0.entry(time).or_default();
            point.versions.push((version, false));
            point.lasts = true;
        }
    }

    /// A transaction that was open during the snapshot arrives later with a lower sequence, and must still come after it.
    fn snapshot(&mut self, version: Version<R>) {
        match self.0.last_key_value() {
            None => self.insert(Version { from: version.from.min(0), ..version }),
            Some((last, _)) if *last > version.from || self.values_at(version.from) == Some(version.values) => {}
            Some(_) => self.insert(version),
        }
    }
}

/// Applies a key's `events` in order, and passes each row that the table gains or loses to `emit`, with its diff.
///
/// `versions` are sorted by time, and include all that the events [reach](Event::reach). `tombstones` are the times of the
/// deletes that have ended no version, since an older insert may still come. `in_order` says that none will.
pub fn apply<R: Clone>(
    versions: &mut Vec<Version<R>>,
    tombstones: &mut BTreeSet<i128>,
    events: Vec<Event<R>>,
    in_order: bool,
    mut emit: impl FnMut(&Version<R>, i64),
) {
    let Some(reach) = events.iter().map(Event::reach).min() else { return };
    let reached = versions.split_off(versions.partition_point(|own| own.to.is_some_and(|to| to < reach)));
    let mut timeline =
        Timeline(tombstones.split_off(&reach).into_iter().map(|time| (time, Point::default())).collect());
    for version in reached {
        if let Some(to) = version.to {
            timeline.0.entry(to).or_default();
        }
        let point = timeline.0.entry(version.from).or_default();
        point.lasts = version.to != Some(version.from);
        point.versions.push((version, true));
    }
    for event in events {
        match event {
            Event::Insert(version) if in_order => timeline.append(version),
            Event::Insert(version) => timeline.insert(version),
            Event::Snapshot(version) => timeline.snapshot(version),
            Event::Delete(time) => timeline.0.entry(time).or_default().lasts = false,
        }
    }
    let (mut points, mut was_live) = (timeline.0.into_iter().peekable(), false);
    while let Some((time, Point { versions: own, lasts })) = points.next() {
        if own.is_empty() && !was_live && !in_order {
            tombstones.insert(time);
        }
        let (next, count) = (points.peek().map(|(next, _)| *next), own.len());
        for (nth, (mut version, is_stored)) in own.into_iter().enumerate() {
            let to = if lasts && nth + 1 == count { next } else { Some(time) };
            if is_stored && version.to != to {
                emit(&version, -1);
            }
            if std::mem::replace(&mut version.to, to) != to || !is_stored {
                emit(&version, 1);
            }
            versions.push(version);
        }
        was_live = lasts;
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_order_of_arrival_and_redeliveries_do_not_change_a_history() {
        for seed in 0..2000 {
            let random = &mut StdRng::seed_from_u64(seed);
            let value = |random: &mut StdRng| random.random_bool(0.6).then(|| random.random_range(1..4));
            let events: Vec<_> = (0..random.random_range(1..9)).map(|time| (time, value(random))).collect();
            let end = |time: i128| Some(time + 1).filter(|next| *next < events.len() as i128);
            let expected = events.iter().filter_map(|(time, value)| Some(((*time, end(*time), (*value)?), 1)));

            let mut arrivals = events.clone();
            arrivals.extend(events.choose_multiple(random, 3));
            arrivals.shuffle(random);
            let (mut versions, mut tombstones, mut table) = (Vec::new(), BTreeSet::new(), BTreeMap::new());
            for epoch in arrivals.chunks(random.random_range(1..4)) {
                let event = |&(from, value): &(i128, Option<u64>)| match value {
                    Some(row) => Event::Insert(Version { row, values: Fingerprint(row, 0), from, to: None }),
                    None => Event::Delete(from),
                };
                apply(&mut versions, &mut tombstones, epoch.iter().map(event).collect(), false, |own, diff| {
                    *table.entry((own.from, own.to, own.row)).or_insert(0) += diff
                });
            }
            table.retain(|_, copies| *copies != 0);
            assert_eq!(table, expected.collect(), "seed {seed}");
        }
    }
}
