//! The write modes: what one key's updates do to the table.
//!
//! Updates are consolidated and evaluated epoch by epoch, so neither the result nor an error depends on how epochs were
//! grouped into commits.

use differential_deltalake_core::diff_batch::{DOUBTFUL_DELETE_DIFF, KEY_DELETE_DIFF, SNAPSHOT_DIFF};
use differential_deltalake_core::options::{WriteMode, spell};
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::gather::RowRef;
use differential_deltalake_core::row::layout::Layout;

/// The most copies that one interval may add of one row, and that one pass may add of all its rows.
pub const MAX_COPIES: i128 = 100_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Update {
    pub epoch: i64,
    pub diff: i128,
    pub row: RowRef,
}

/// What the rules may ask about a row.
pub trait RowValues {
    fn fingerprint(&mut self, row: RowRef) -> Fingerprint;
    fn sequence(&self, row: RowRef) -> Option<i128>;
    fn line(&self, row: RowRef) -> u64;
}

/// What the table holds for the key before the interval.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoredKey {
    pub copies: usize,
    /// The sequence of its row, or else of its tombstone.
    pub sequence: Option<i128>,
}

/// What one key's updates do to the table.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyOutcome {
    /// How many of the stored copies are deleted.
    pub delete: usize,
    /// A row to write, and how many copies of it. In a change log the number is the row's diff.
    pub add: Option<(RowRef, i64)>,
    /// The sequence of the key's last delete. It is kept even beside `add`, which another program may delete.
    pub tombstone: Option<i128>,
    /// The sequence of `add`.
    pub sequence: i128,
    /// Whether the row of `add` is to be stored with that sequence in place of its own.
    pub is_resequenced: bool,
    /// Whether the key's stored row was deleted before `add` came, so that `add` keeps none of its values.
    pub is_reinserted: bool,
    /// How many updates were dropped because an earlier one had a higher sequence.
    pub stale: u64,
}

/// A rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleViolation {
    Absent,
    VersionGone,
    Retraction,
    TwoRows,
    TwoInserts,
    TiedInserts,
    NullSequence,
    Unmatched,
    TooMany,
}

impl RuleViolation {
    /// The cause and the remedy, for a key or row described as `what`.
    pub fn explain(self, what: &str) -> String {
        match self {
            Self::Absent => format!(
                "{what} is retracted, but the table does not hold it. Retract only what was inserted; if the \
                 updates are commands use `upsert`, and if the table is out of step restart with `reconcile`"
            ),
            Self::VersionGone => {
                format!("another program changed {what} while its version was being ended; start again")
            }
            Self::Retraction => format!(
                "{what} is retracted, but `append` only inserts; use `mirror` or `upsert` to delete rows, or \
                 `changelog` to record retractions"
            ),
            Self::TwoRows => {
                format!("{what} has two rows; retract the old one, correct `merge_keys`, or use `upsert` to replace")
            }
            Self::TwoInserts => format!(
                "{what} has two different inserts in one epoch; put them in separate epochs, or set `sequence_column`"
            ),
            Self::TiedInserts => {
                format!("{what} has two different inserts with one sequence in one epoch; give them distinct sequences")
            }
            Self::NullSequence => format!("{what} has a null sequence; give every update one, retractions too"),
            Self::Unmatched => format!(
                "a delete comes to {what}, which has no row, so the event may lack a column of that key; load the events with \
                 the source table's primary key as `merge_keys`, and query that table, or {}",
                spell("give `file.allow_unmatched_deletes` if the key is whole")
            ),
            Self::TooMany => format!("{what} has a diff too large to store (at most {MAX_COPIES} copies); correct it"),
        }
    }
}

/// The error is a violation, with the update at which it shows.
type RuleResult<T> = Result<T, (RuleViolation, Update)>;

#[derive(Clone, Copy, Debug)]
pub struct WriteRules {
    pub mode: WriteMode,
    pub keyed: bool,
    pub sequenced: bool,
    pub last_wins: bool,
    pub deletes_must_match: bool,
}

/// A buffer that is reused between keys.
pub type RuleScratch = Vec<(Fingerprint, Update)>;

impl WriteRules {
    pub fn new(layout: &Layout) -> Self {
        Self {
            mode: layout.options.write_mode,
            keyed: layout.keyed,
            sequenced: layout.sequence.is_some(),
            last_wins: layout.options.last_wins,
            deletes_must_match: layout.options.deletes_must_match,
        }
    }

    /// Evaluates all of one key's updates in an interval. They must be in epoch order.
    pub fn evaluate(
        self,
        updates: &[Update],
        before: StoredKey,
        values: &mut impl RowValues,
        scratch: &mut RuleScratch,
    ) -> RuleResult<KeyOutcome> {
        match self.mode {
            WriteMode::Changelog => changelog(updates),
            WriteMode::Upsert => self.upsert(updates, before, values, scratch),
            _ if self.keyed => keyed_mirror(updates, before, values, scratch),
            _ => self.multiset(updates, before),
        }
    }

    /// `append`, `history`, and `mirror` with no key. All the updates are of one row.
    fn multiset(self, updates: &[Update], before: StoredKey) -> RuleResult<KeyOutcome> {
        let mut change = 0;
        for epoch in epochs(updates) {
            let net = net(epoch);
            change += net;
            if self.mode == WriteMode::Append && net < 0 {
                return Err((RuleViolation::Retraction, epoch[0]));
            } else if change < -(before.copies as i128) {
                let is_history = self.mode == WriteMode::History;
                return Err((if is_history { RuleViolation::VersionGone } else { RuleViolation::Absent }, epoch[0]));
            } else if change > MAX_COPIES {
                return Err((RuleViolation::TooMany, epoch[0]));
            }
        }
        let add = (change > 0).then_some((updates[0].row, change as i64));
        Ok(KeyOutcome { delete: (-change).max(0) as usize, add, ..KeyOutcome::default() })
    }

    fn upsert(
        self,
        updates: &[Update],
        before: StoredKey,
        values: &mut impl RowValues,
        scratch: &mut RuleScratch,
    ) -> RuleResult<KeyOutcome> {
        let (mut outcome, mut highest, mut has_row) = (KeyOutcome::default(), before.sequence, before.copies > 0);
        let mut was_deleted = false;
        for epoch in epochs(updates) {
            self.commands(epoch, values, scratch)?;
            for &(_, command) in scratch.iter() {
                // Only a delete by key gets here without a sequence.
                let own = values.sequence(command.row).or(highest).unwrap_or_default();
                if self.sequenced && highest.is_some_and(|highest| own < highest) {
                    outcome.stale += 1;
                    continue;
                } else if command.diff < 0
                    && !has_row
                    && (!self.sequenced || highest.is_none())
                    && self.must_match(command)
                {
                    return Err((RuleViolation::Unmatched, command));
                }
                let is_resequenced = self.last_wins && self.sequenced && command.diff == SNAPSHOT_DIFF.into();
                let sequence = if is_resequenced { highest.unwrap_or(own.min(0)) } else { own };
                (highest, has_row) = (Some(sequence), command.diff > 0);
                was_deleted |= !has_row && before.copies > 0;
                outcome.is_reinserted = was_deleted && has_row;
                let add = has_row.then_some((command.row, 1));
                let tombstone = (self.sequenced && !has_row).then_some(sequence).or(outcome.tombstone);
                outcome = KeyOutcome { delete: before.copies, add, tombstone, sequence, is_resequenced, ..outcome };
            }
        }
        Ok(outcome)
    }

    fn must_match(self, delete: Update) -> bool {
        self.deletes_must_match || (self.last_wins && delete.diff == DOUBTFUL_DELETE_DIFF.into())
    }

    /// Leaves in `scratch` the commands that an epoch's updates amount to. With `last_wins` those are all the updates,
    /// in the order of their lines. Otherwise there is at most one.
    fn commands(self, epoch: &[Update], values: &mut impl RowValues, scratch: &mut RuleScratch) -> RuleResult<()> {
        if self.last_wins {
            scratch.clear();
            scratch.extend(epoch.iter().map(|update| (Fingerprint::default(), *update)));
        } else {
            consolidate(epoch, values, scratch);
        }
        let needs_sequence =
            |update: &Update| self.sequenced && !(self.last_wins && update.diff == KEY_DELETE_DIFF.into());
        if let Some((_, update)) = scratch.iter().find(|(_, u)| needs_sequence(u) && values.sequence(u.row).is_none()) {
            return Err((RuleViolation::NullSequence, *update));
        }
        // An insert ranks above a retraction of its own sequence, which is then its before-image.
        let rank = |update: &Update| {
            let line = if self.last_wins { values.line(update.row) } else { 0 };
            (line, values.sequence(update.row).unwrap_or_default(), update.diff > 0)
        };
        scratch.sort_unstable_by_key(|(_, update)| rank(update));
        if let Some(pair) = scratch.windows(2).find(|pair| pair[0].1.diff > 0 && rank(&pair[0].1) == rank(&pair[1].1)) {
            return Err((
                if self.sequenced { RuleViolation::TiedInserts } else { RuleViolation::TwoInserts },
                pair[0].1,
            ));
        }
        if !self.last_wins {
            scratch.drain(..scratch.len().saturating_sub(1));
        }
        Ok(())
    }
}

/// A change log's rows hold their epoch, so all the updates are of one row in one epoch.
fn changelog(updates: &[Update]) -> RuleResult<KeyOutcome> {
    let diff = i64::try_from(net(updates)).map_err(|_| (RuleViolation::TooMany, updates[0]))?;
    Ok(KeyOutcome { add: (diff != 0).then_some((updates[0].row, diff)), ..KeyOutcome::default() })
}

/// `mirror` with merge keys. A retraction is matched by its key alone, because the index holds nothing else of the row.
fn keyed_mirror(
    updates: &[Update],
    before: StoredKey,
    values: &mut impl RowValues,
    scratch: &mut RuleScratch,
) -> RuleResult<KeyOutcome> {
    let (mut outcome, mut rows) = (KeyOutcome::default(), before.copies as i128);
    for epoch in epochs(updates) {
        consolidate(epoch, values, scratch);
        for (_, retraction) in scratch.iter().filter(|(_, update)| update.diff < 0) {
            rows += retraction.diff;
            if rows < 0 {
                return Err((RuleViolation::Absent, *retraction));
            }
            outcome = KeyOutcome { delete: before.copies, ..KeyOutcome::default() };
        }
        for (_, insert) in scratch.iter().filter(|(_, update)| update.diff > 0) {
            rows += insert.diff;
            if rows > 1 {
                return Err((RuleViolation::TwoRows, *insert));
            }
            outcome.add = Some((insert.row, 1));
        }
    }
    Ok(outcome)
}

fn epochs(updates: &[Update]) -> impl Iterator<Item = &[Update]> {
    updates.chunk_by(|a, b| a.epoch == b.epoch)
}

fn net(updates: &[Update]) -> i128 {
    updates.iter().map(|update| update.diff).sum()
}

/// Leaves in `scratch` one update for each distinct row whose diffs do not cancel.
fn consolidate(epoch: &[Update], values: &mut impl RowValues, scratch: &mut RuleScratch) {
    scratch.clear();
    if let [only] = epoch {
        scratch.push((Fingerprint::default(), *only));
    } else {
        scratch.extend(epoch.iter().map(|update| (values.fingerprint(update.row), *update)));
        scratch.sort_unstable_by_key(|(fingerprint, _)| *fingerprint);
        scratch.dedup_by(|later, kept| {
            let same = later.0 == kept.0;
            kept.1.diff += if same { later.1.diff } else { 0 };
            same
        });
    }
    scratch.retain(|(_, update)| update.diff != 0);
}
