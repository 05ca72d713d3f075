//! Joins of every kind. Each input has the keys first, and then the columns that the join passes on or tests.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::implementations::ValSpine;
use differential_dataflow::{Hashable, VecCollection};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_dataflow::state::StateCodec;
use timely::dataflow::operators::Concat;

use crate::collections::{Batches, Collection, Errors, Time, batches, collect};
use crate::dataflow::StatefulBuilder;
use crate::relation::JoinKind;
use crate::rows::{Row, RowCodec};
use crate::state::{NodeRows, StateColumns};
use crate::step::Step;

/// Begins the key of a row that matches nothing. No value's encoding begins with it.
const NO_MATCH: u8 = 0xfe;

/// A side's rows with their keys.
pub type KeyedRows<'scope, T> = VecCollection<'scope, T, (Row, Row)>;

type ArrangedSide<'scope, T> = Arranged<'scope, TraceAgent<ValSpine<Row, Row, T, isize>>>;

/// One input of a join.
#[derive(Clone)]
pub struct JoinSide {
    /// 0 for the left side, and 1 for the right.
    nth: u8,
    /// For each key, whether two nulls are equal.
    nulls_match: Vec<bool>,
    key: RowCodec,
    /// The key in which every value is null.
    null_key: Row,
    own: RowCodec,
    fields: Vec<FieldRef>,
    columns: StateColumns,
    /// Whether its rows are kept if nothing matches them.
    keeps_unmatched: bool,
}

#[derive(Clone)]
pub struct Join {
    pub sides: [JoinSide; 2],
    kind: JoinKind,
    /// The columns of both sides.
    pairs: SchemaRef,
    /// The part of the join condition that is not an equality of keys.
    filter: Vec<Step>,
}

impl JoinSide {
    /// The rows of a batch, by key. A row with a null key matches nothing, so it is dropped unless the join keeps it.
    /// Then its key is its side and a hash, which prevents a match and spreads such rows over the workers.
    fn by_key(&self, updates: &DiffBatch) -> Result<Vec<((Row, Row), isize)>> {
        let ((keys, own), count) = (updates.batch().columns().split_at(self.nulls_match.len()), updates.diffs().len());
        let strict = keys.iter().zip(&self.nulls_match).filter(|(_, nulls_match)| !**nulls_match);
        let nulls: Vec<_> = strict.filter_map(|(key, _)| key.logical_nulls()).collect();
        let rows =
            self.key.encode_keys(keys, count)?.into_iter().zip(self.own.encode(own, count)?).zip(updates.diffs());
        let rows = rows.enumerate().filter_map(|(at, ((mut key, row), diff))| {
            if nulls.iter().any(|nulls| nulls.is_null(at)) {
                key = [NO_MATCH, self.nth, self.keeps_unmatched.then(|| xxhash_rust::xxh3::xxh3_64(&row) as u8)?][..]
                    .into();
            }
            Some(((key, row), *diff as isize))
        });
        Ok(rows.collect())
    }

    pub fn keyed<'scope, T: Time>(&self, rows: Batches<'scope, T>) -> KeyedRows<'scope, T> {
        let side = self.clone();
        collect(rows, move |updates| side.by_key(updates))
    }

    pub fn stored<'scope>(
        &self,
        rows: NodeRows<'scope>,
        builder: &mut StatefulBuilder<'scope>,
    ) -> Collection<'scope, (Row, Row)> {
        let role = ["left of join", "right of join"][usize::from(self.nth)];
        builder.stored(rows, |rows| self.keyed(rows), role, self.clone(), |(key, _)| key.hashed())
    }
}

impl StateCodec<(Row, Row), isize> for JoinSide {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn encode(&self, updates: &[((Row, Row), isize)]) -> Result<RecordBatch> {
        let keys =
            updates.iter().map(|((key, _), _)| if key.first() == Some(&NO_MATCH) { &self.null_key } else { key });
        let columns = [self.key.decode(keys)?, self.own.decode(updates.iter().map(|((_, row), _)| row))?];
        self.columns.pack_updates(columns.concat(), updates)
    }

    fn decode(&self, stored: &RecordBatch) -> Result<Vec<((Row, Row), isize)>> {
        self.by_key(&self.columns.unpack_updates(stored)?)
    }
}

impl Join {
    pub fn new(inputs: [&[FieldRef]; 2], nulls_match: &[bool], kind: JoinKind, filter: Vec<Step>) -> Result<Self> {
        let side = |nth: u8, keeps_unmatched| -> Result<_> {
            let (keys, own) = inputs[usize::from(nth)].split_at(nulls_match.len());
            let (key, nulls) =
                (RowCodec::new(keys)?, Vec::from_iter(keys.iter().map(|own| new_null_array(own.data_type(), 1))));
            Ok(JoinSide {
                nth,
                nulls_match: nulls_match.to_vec(),
                null_key: key.encode(&nulls, 1)?.remove(0),
                key,
                own: RowCodec::new(own)?,
                fields: own.to_vec(),
                columns: StateColumns::with_diffs(inputs[usize::from(nth)]),
                keeps_unmatched,
            })
        };
        let sides = [side(0, !matches!(kind, JoinKind::Inner | JoinKind::Semi))?, side(1, kind == JoinKind::Full)?];
        Ok(Self {
            pairs: Arc::new(Schema::new([&sides[0].fields[..], &sides[1].fields].concat())),
            sides,
            kind,
            filter,
        })
    }

    pub fn schema(&self) -> SchemaRef {
        let left = &self.sides[0].fields[..];
        match &self.kind {
            JoinKind::Semi | JoinKind::Anti => Arc::new(Schema::new(left)),
            JoinKind::Mark(mark) => Arc::new(Schema::new([left, std::slice::from_ref(mark)].concat())),
            _ => self.pairs.clone(),
        }
    }

    pub fn build<'scope, T: Time>(
        &self,
        sides: [KeyedRows<'scope, T>; 2],
        errors: &mut Errors<'scope, T>,
    ) -> Batches<'scope, T> {
        let (is_of_pairs, [left, right]) =
            (matches!(self.kind, JoinKind::Inner | JoinKind::Left | JoinKind::Full), sides);
        let left = left.arrange_by_key();
        if !is_of_pairs && self.filter.is_empty() {
            let keys = T::distinct(right.map(|(key, _)| key)).arrange_by_self();
            return self.filtered(&left, left.clone().join_core(keys, |_, row, ()| Some(row.clone())));
        }
        let sides = [left, right.arrange_by_key()];
        let pairs = sides[0].clone().join_core(sides[1].clone(), |_, left, right| Some([left.clone(), right.clone()]));
        let codecs = self.sides.each_ref().map(|side| side.own.clone());
        let pairs = batches(pairs, self.pairs.clone(), move |pairs| {
            Ok([
                codecs[0].decode(pairs.iter().map(|pair| &pair[0]))?,
                codecs[1].decode(pairs.iter().map(|pair| &pair[1]))?,
            ]
            .concat())
        });
        let pairs = self.filter.iter().fold(pairs, |pairs, filter| errors.step(pairs, filter.clone()));
        if !is_of_pairs {
            return self.filtered(&sides[0], self.matched(0, &sides, pairs));
        }
        (0..2).filter(|side| self.sides[*side].keeps_unmatched).fold(pairs.clone(), |all, side| {
            all.concat(self.rows_of(side, unmatched(&sides[side], self.matched(side, &sides, pairs.clone())), None))
        })
    }

    /// The result of a join that gives only the left rows.
    fn filtered<'scope, T: Time>(
        &self,
        left: &ArrangedSide<'scope, T>,
        matched: VecCollection<'scope, T, Row>,
    ) -> Batches<'scope, T> {
        match self.kind {
            JoinKind::Semi => self.rows_of(0, matched, None),
            JoinKind::Anti => self.rows_of(0, unmatched(left, matched), None),
            _ => self.rows_of(0, matched.clone(), Some(true)).concat(self.rows_of(
                0,
                unmatched(left, matched),
                Some(false),
            )),
        }
    }

    /// The position of a side's first column.
    fn start_of(&self, side: usize) -> usize {
        side * self.sides[0].fields.len()
    }

    /// The rows of one side that have a match among `pairs`.
    fn matched<'scope, T: Time>(
        &self,
        side: usize,
        sides: &[ArrangedSide<'scope, T>; 2],
        pairs: Batches<'scope, T>,
    ) -> VecCollection<'scope, T, Row> {
        if self.filter.is_empty() {
            let keys = T::distinct(sides[1 - side].clone().as_collection(|key, _| key.clone())).arrange_by_self();
            return sides[side].clone().join_core(keys, |_, row, ()| Some(row.clone()));
        }
        // The key alone does not tell whether a row has a match. In such a join, a row includes what its key is made of.
        let (codec, start) = (self.sides[side].own.clone(), self.start_of(side));
        let columns = start..start + self.sides[side].fields.len();
        let found = collect(pairs, move |updates| {
            codec.encode_updates(&updates.batch().columns()[columns.clone()], updates.diffs())
        });
        let all = sides[side].clone().as_collection(|_, row| (row.clone(), ()));
        all.semijoin(T::distinct(found)).map(|(row, ())| row)
    }

    /// A side's rows in the result's columns. The others are null, or have the `mark`.
    fn rows_of<'scope, T: Time>(
        &self,
        side: usize,
        rows: VecCollection<'scope, T, Row>,
        mark: Option<bool>,
    ) -> Batches<'scope, T> {
        let (codec, schema, start) = (self.sides[side].own.clone(), self.schema(), self.start_of(side));
        batches(rows, schema.clone(), move |rows| {
            let other = |field: &FieldRef| match mark {
                Some(mark) => Arc::new(BooleanArray::from(vec![mark; rows.len()])),
                None => new_null_array(field.data_type(), rows.len()),
            };
            let own = codec.decode(rows.iter().copied())?;
            let (before, after) = (&schema.fields()[..start], &schema.fields()[start + own.len()..]);
            Ok(before.iter().map(other).chain(own).chain(after.iter().map(other)).collect::<Vec<ArrayRef>>())
        })
    }
}

fn unmatched<'scope, T: Time>(
    side: &ArrangedSide<'scope, T>,
    matched: VecCollection<'scope, T, Row>,
) -> VecCollection<'scope, T, Row> {
    side.clone().as_collection(|_, row| row.clone()).concat(matched.negate())
}
