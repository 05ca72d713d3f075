//! Inner and outer joins.

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::{FieldRef, SchemaRef};
use differential_dataflow::Hashable;
use differential_dataflow::operators::ThresholdTotal;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::implementations::ValSpine;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_dataflow::state::StateCodec;
use timely::dataflow::operators::Concat;

use crate::collections::{EpochBatches, batches, collect};
use crate::dataflow::StatefulBuilder;
use crate::rows::{Row, RowCodec};
use crate::state::{NodeRows, StateColumns};
use crate::step::Step;

/// A side's rows by their keys.
type ArrangedSide<'scope> = Arranged<'scope, TraceAgent<ValSpine<Row, Row, u64, isize>>>;

/// One input of a join.
#[derive(Clone)]
struct JoinSide {
    /// 0 for the left side, and 1 for the right.
    nth: u8,
    /// Puts the join keys in front of the side's own columns.
    add_keys: Step,
    keys: usize,
    key: RowCodec,
    own: RowCodec,
    columns: StateColumns,
    /// Whether its rows are kept if nothing matches them.
    keeps_unmatched: bool,
    nulls_match: bool,
}

#[derive(Clone)]
pub struct Join {
    sides: [JoinSide; 2],
    /// The number of result columns that come from the left side.
    left_width: usize,
    schema: SchemaRef,
    /// The part of the join condition that is not an equality of keys.
    filter: Vec<Step>,
}

impl JoinSide {
    /// The rows of a batch that has their keys, by key. A row with a null key matches nothing, so it is dropped unless the
    /// join is outer. There its key gets the side and a hash appended, which prevents a match and spreads such rows over
    /// the workers.
    fn by_key(&self, updates: &DiffBatch) -> Result<Vec<((Row, Row), isize)>> {
        let ((keys, own), count) = (updates.batch().columns().split_at(self.keys), updates.diffs().len());
        let nulls: Vec<_> = keys.iter().filter(|_| !self.nulls_match).filter_map(|key| key.logical_nulls()).collect();
        let rows =
            self.key.encode_keys(keys, count)?.into_iter().zip(self.own.encode(own, count)?).zip(updates.diffs());
        let rows = rows.enumerate().filter_map(|(at, ((mut key, row), diff))| {
            if nulls.iter().any(|nulls| nulls.is_null(at)) {
                let suffix = [self.nth, self.keeps_unmatched.then(|| xxhash_rust::xxh3::xxh3_64(&row) as u8)?];
                key = [&key[..], &suffix].concat()[..].into();
            }
            Some(((key, row), *diff as isize))
        });
        Ok(rows.collect())
    }

    fn arrange<'scope>(&self, rows: NodeRows<'scope>, builder: &mut StatefulBuilder<'scope>) -> ArrangedSide<'scope> {
        let rows = rows.map(|rows| builder.step(rows, self.add_keys.clone()));
        let by_key = |rows| {
            let side = self.clone();
            collect(rows, move |updates| side.by_key(updates))
        };
        let role = ["left of join", "right of join"][usize::from(self.nth)];
        builder.stored(rows, by_key, role, self.clone(), |(key, _)| key.hashed()).arrange_by_key()
    }
}

/// Only the side's own columns are stored, and the keys are computed from them again.
impl StateCodec<(Row, Row), isize> for JoinSide {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn encode(&self, updates: &[((Row, Row), isize)]) -> Result<RecordBatch> {
        self.columns.pack_updates(self.own.decode(updates.iter().map(|((_, row), _)| row))?, updates)
    }

    fn decode(&self, stored: &RecordBatch) -> Result<Vec<((Row, Row), isize)>> {
        self.by_key(&self.add_keys.apply(&self.columns.unpack_updates(stored)?)?)
    }
}

impl Join {
    /// Each side comes as the step that puts the `keys` in front of its columns.
    pub fn new(
        [left, right]: [Step; 2],
        keys: &[FieldRef],
        left_width: usize,
        schema: SchemaRef,
        (filter, keeps_unmatched, nulls_match): (Vec<Step>, [bool; 2], bool),
    ) -> Result<Self> {
        let (key, keys) = (RowCodec::new(keys)?, keys.len());
        let side = |nth: u8, add_keys, own| -> Result<_> {
            let (columns, keeps_unmatched) = (StateColumns::with_diffs(own), keeps_unmatched[usize::from(nth)]);
            Ok(JoinSide {
                nth,
                add_keys,
                keys,
                key: key.clone(),
                own: RowCodec::new(own)?,
                columns,
                keeps_unmatched,
                nulls_match,
            })
        };
        let (of_left, of_right) = schema.fields().split_at(left_width);
        Ok(Self { sides: [side(0, left, of_left)?, side(1, right, of_right)?], left_width, schema, filter })
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    pub fn build<'scope>(
        &self,
        [left, right]: [NodeRows<'scope>; 2],
        builder: &mut StatefulBuilder<'scope>,
    ) -> EpochBatches<'scope> {
        let sides = [self.sides[0].arrange(left, builder), self.sides[1].arrange(right, builder)];
        let pairs = sides[0].clone().join_core(sides[1].clone(), |_, left, right| Some([left.clone(), right.clone()]));
        let codecs = self.sides.each_ref().map(|side| side.own.clone());
        let matched = batches(pairs, self.schema.clone(), move |pairs| {
            Ok([
                codecs[0].decode(pairs.iter().map(|pair| &pair[0]))?,
                codecs[1].decode(pairs.iter().map(|pair| &pair[1]))?,
            ]
            .concat())
        });
        let matched = self.filter.iter().fold(matched, |matched, filter| builder.step(matched, filter.clone()));
        (0..2)
            .filter(|side| self.sides[*side].keeps_unmatched)
            .fold(matched.clone(), |all, side| all.concat(self.unmatched(side, &sides, matched.clone())))
    }

    /// The rows of one side that nothing matches, with nulls for the other.
    fn unmatched<'scope>(
        &self,
        side: usize,
        sides: &[ArrangedSide<'scope>; 2],
        matched: EpochBatches<'scope>,
    ) -> EpochBatches<'scope> {
        let own = [0..self.left_width, self.left_width..self.schema.fields().len()][side].clone();
        let (codec, columns) = (self.sides[side].own.clone(), own.clone());
        let all = sides[side].clone().as_collection(|_, row| row.clone());
        let unmatched = if self.filter.is_empty() {
            let keys = sides[1 - side].clone().as_collection(|key, _| key.clone()).distinct_total().arrange_by_self();
            sides[side].clone().join_core(keys, |_, row, ()| Some(row.clone())).negate().concat(all)
        } else {
            // The key alone does not tell whether a row has a match.
            let found = collect(matched, move |updates| {
                let rows = codec.encode(&updates.batch().columns()[columns.clone()], updates.diffs().len())?;
                Ok(rows.into_iter().zip(updates.diffs().iter().map(|diff| *diff as isize)).collect())
            });
            all.map(|row| (row, ())).antijoin(found.distinct_total()).map(|(row, ())| row)
        };
        let (codec, schema) = (self.sides[side].own.clone(), self.schema.clone());
        batches(unmatched, schema.clone(), move |rows| {
            let mut columns: Vec<ArrayRef> =
                schema.fields().iter().map(|field| new_null_array(field.data_type(), rows.len())).collect();
            columns.splice(own.clone(), codec.decode(rows.iter().copied())?);
            Ok(columns)
        })
    }
}
