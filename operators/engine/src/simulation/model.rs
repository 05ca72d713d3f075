//! A naive model of the write modes, and random histories for it. The integration tests use it too.

use std::collections::{BTreeMap, BTreeSet};

use rand::prelude::*;
use serde::{Deserialize, Serialize};

use super::{SinkOptions, WriteMode};

/// A key, a value, a sequence and a partition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ModelRow {
    pub k: Option<i64>,
    pub v: i64,
    pub s: Option<i64>,
    pub p: Option<String>,
}

impl ModelRow {
    pub fn random(rng: &mut StdRng) -> Self {
        Self {
            k: rng.random_bool(0.95).then(|| rng.random_range(0..12)),
            v: rng.random_range(0..3),
            s: Some(rng.random_range(0..40)),
            p: [None, Some("a"), Some("b c")].choose(rng).unwrap().map(String::from),
        }
    }

    fn text(&self) -> String {
        let cell = |value: Option<String>| value.unwrap_or("null".into());
        let (k, s) = (cell(self.k.map(|k| k.to_string())), cell(self.s.map(|s| s.to_string())));
        format!("{k}|{}|{s}|{}", self.v, cell(self.p.clone()))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub mode: WriteMode,
    pub keyed: bool,
    pub sequenced: bool,
    pub partitioned: bool,
}

impl Stream {
    /// Consecutive seeds go through every mode.
    pub fn of_seed(seed: u64) -> Self {
        use WriteMode::*;
        let kinds = [
            (Mirror, false, false),
            (Mirror, true, false),
            (Upsert, true, false),
            (Upsert, true, true),
            (Append, false, false),
            (Overwrite, false, false),
            (Overwrite, true, false),
            (Changelog, false, false),
        ];
        let (mode, keyed, sequenced) = kinds[seed as usize % kinds.len()];
        Self { mode, keyed, sequenced, partitioned: seed / 8 % 2 == 1 }
    }

    pub fn mirrors(self) -> bool {
        matches!(self.mode, WriteMode::Mirror | WriteMode::Overwrite)
    }

    pub fn configure(self, options: SinkOptions) -> SinkOptions {
        let options = options.write_mode(self.mode).merge_keys(self.keyed.then_some("k"));
        let options = options.partition_by(self.partitioned.then_some("p"));
        if self.sequenced { options.sequence_column("s") } else { options }
    }
}

pub type Updates = Vec<(ModelRow, i64)>;

#[derive(Clone, Debug)]
pub struct Model {
    stream: Stream,
    pub rows: Vec<ModelRow>,
    /// The sequence at which each key was last deleted.
    pub tombstones: BTreeMap<Option<i64>, i64>,
    log: Vec<String>,
}

impl Model {
    /// The table's rows, as sorted texts.
    pub fn texts(&self) -> Vec<String> {
        let mut texts: Vec<_> = self.rows.iter().map(ModelRow::text).chain(self.log.clone()).collect();
        texts.sort();
        texts
    }

    /// The state after one more epoch, or `None` if the epoch is an error.
    pub fn after(&self, epoch: usize, updates: &Updates) -> Option<Self> {
        let mut next = self.clone();
        let mut net = BTreeMap::<&ModelRow, i64>::new();
        for (row, diff) in updates {
            *net.entry(row).or_default() += diff;
        }
        net.retain(|_, diff| *diff != 0);
        match self.stream.mode {
            WriteMode::Changelog => {
                next.log.extend(net.iter().map(|(row, diff)| format!("{}|{epoch}|{diff}", row.text())))
            }
            WriteMode::Append if net.values().any(|diff| *diff < 0) => return None,
            WriteMode::Upsert => {
                for key in net.keys().map(|row| row.k).collect::<BTreeSet<_>>() {
                    let of_key =
                        |sign: i64| net.iter().filter(move |(row, diff)| row.k == key && diff.signum() == sign);
                    next.command(key, of_key(1).map(|u| *u.0).collect(), of_key(-1).map(|u| *u.0).collect())?;
                }
            }
            _ => {
                let same = |a: &ModelRow, b: &ModelRow| if self.stream.keyed { a.k == b.k } else { a == b };
                for (row, _) in net.iter().flat_map(|update| std::iter::repeat_n(update, (-update.1).max(0) as usize)) {
                    next.rows.remove(next.rows.iter().position(|held| same(held, row))?);
                }
                for (row, _) in net.iter().flat_map(|update| std::iter::repeat_n(update, (*update.1).max(0) as usize)) {
                    if self.stream.keyed && next.rows.iter().any(|held| held.k == row.k) {
                        return None;
                    }
                    next.rows.push((*row).clone());
                }
            }
        }
        Some(next)
    }

    fn command(&mut self, key: Option<i64>, inserts: Vec<&ModelRow>, retractions: Vec<&ModelRow>) -> Option<()> {
        let mut insert = inserts.first();
        if self.stream.sequenced {
            let sequences = |rows: &[&ModelRow]| rows.iter().map(|row| row.s).collect::<Option<BTreeSet<_>>>();
            let (of_inserts, of_retractions) = (sequences(&inserts)?, sequences(&retractions)?);
            if of_inserts.len() != inserts.len() {
                return None;
            }
            let top = *of_inserts.union(&of_retractions).last()?;
            let held = self.rows.iter().filter(|row| row.k == key).filter_map(|row| row.s).max();
            if held.or(self.tombstones.get(&key).copied()).is_some_and(|highest| top < highest) {
                return Some(());
            }
            insert = inserts.iter().find(|row| row.s == Some(top));
            self.tombstones.extend(insert.is_none().then_some((key, top)));
        } else if inserts.len() > 1 {
            return None;
        }
        self.rows.retain(|row| row.k != key);
        self.rows.extend(insert.map(|row| (*row).clone()));
        Some(())
    }

    /// Updates that are often, but not always, valid.
    fn random_epoch(&self, rng: &mut StdRng) -> Updates {
        // A first load, whose files have several rows to delete one by one.
        if self.rows.is_empty() && rng.random_bool(0.5) {
            return (0..12).map(|k| (ModelRow { k: Some(k), ..ModelRow::random(rng) }, 1)).collect();
        }
        let mut updates = Vec::new();
        for _ in 0..[0, 1, 2, 4, 7].choose(rng).copied().unwrap() {
            let (new, old) = (ModelRow::random(rng), self.rows.choose(rng).cloned());
            match (rng.random_range(0..20), old) {
                (0..3, _) => updates.extend([(new.clone(), 1), (new, -1)]),
                (3..7, Some(old)) => updates.push((old, -1)),
                (7..11, Some(old)) => updates.extend([(ModelRow { k: old.k, ..new }, 1), (old, -1)]),
                (11, Some(old)) => updates.push((old, 1)),
                (12, _) => updates.push((new, -1)),
                (13, _) => updates.push((new, 2)),
                (14, _) => updates.push((ModelRow { s: None, ..new }, 1)),
                _ => updates.push((new, 1)),
            }
        }
        updates.shuffle(rng);
        updates
    }
}

/// Epochs of updates, and the state at each frontier.
pub struct Story {
    pub epochs: Vec<Updates>,
    /// From before the first epoch to before the bad one, or to the end.
    pub states: Vec<Model>,
    /// The first epoch that is an error.
    pub bad_epoch: Option<usize>,
}

impl Story {
    pub fn random(stream: Stream, length: usize, may_fail: bool, rng: &mut StdRng) -> Self {
        let first = Model { stream, rows: Vec::new(), tombstones: BTreeMap::new(), log: Vec::new() };
        let mut story = Self { epochs: Vec::new(), states: vec![first], bad_epoch: None };
        while story.epochs.len() < length {
            let (state, epoch) = (story.states.last().unwrap(), story.epochs.len());
            let updates = state.random_epoch(rng);
            match state.after(epoch, &updates) {
                _ if story.bad_epoch.is_some() => {}
                Some(next) => story.states.push(next),
                None if may_fail && epoch > length / 2 => story.bad_epoch = Some(epoch),
                None => continue,
            }
            story.epochs.push(updates);
        }
        story
    }
}
