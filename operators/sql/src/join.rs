//! Inner and outer joins.

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::datatypes::{Schema, SchemaRef};
use differential_dataflow::operators::ThresholdTotal;
use differential_deltalake_core::error::Result;
use timely::dataflow::operators::Concat;

use crate::dataflow::StatefulBuilder;
use crate::rows::{Collection, EpochBatches, Row, RowCodec, batches, collect};
use crate::step::Step;

/// The join operator. The batches of each side have the join keys first, and then the side's own columns.
#[derive(Clone)]
pub struct Join {
    keys: usize,
    key: RowCodec,
    sides: [RowCodec; 2],
    /// The number of result columns that come from the left side.
    left_width: usize,
    schema: SchemaRef,
    /// The part of the join condition that is not an equality of keys.
    filter: Vec<Step>,
    /// Whether each side's rows are kept if nothing matches them.
    keeps_unmatched: [bool; 2],
    nulls_match: bool,
}

impl Join {
    pub fn new(
        inputs: [&Schema; 2],
        keys: usize,
        schema: SchemaRef,
        (filter, keeps_unmatched, nulls_match): (Vec<Step>, [bool; 2], bool),
    ) -> Result<Self> {
        let [left, right] = inputs.map(|input| RowCodec::new(&input.fields()[keys..]));
        let (key, left_width) = (RowCodec::new(&inputs[0].fields()[..keys])?, inputs[0].fields().len() - keys);
        Ok(Self { keys, key, sides: [left?, right?], left_width, schema, filter, keeps_unmatched, nulls_match })
    }

    /// A side's rows by key. A row with a null key matches nothing, so it is dropped unless the join is outer. There
    /// its key gets the side and a hash appended, which prevents a match and spreads such rows over the workers.
    fn keyed<'scope>(&self, side: usize, input: EpochBatches<'scope>) -> Collection<'scope, (Row, Row)> {
        let join = self.clone();
        collect(input, move |updates| {
            let ((keys, own), count) = (updates.batch().columns().split_at(join.keys), updates.diffs().len());
            let nulls: Vec<_> =
                keys.iter().filter(|_| !join.nulls_match).filter_map(|key| key.logical_nulls()).collect();
            let rows = join
                .key
                .encode_keys(keys, count)?
                .into_iter()
                .zip(join.sides[side].encode(own, count)?)
                .zip(updates.diffs());
            let rows = rows.enumerate().filter_map(|(at, ((mut key, row), diff))| {
                if nulls.iter().any(|nulls| nulls.is_null(at)) {
                    key.extend([
                        side as u8,
                        join.keeps_unmatched[side].then(|| xxhash_rust::xxh3::xxh3_64(&row) as u8)?,
                    ]);
                }
                Some(((key, row), *diff as isize))
            });
            Ok(rows.collect())
        })
    }

    pub fn build<'scope>(
        &self,
        [left, right]: [EpochBatches<'scope>; 2],
        builder: &mut StatefulBuilder<'scope>,
    ) -> EpochBatches<'scope> {
        let sides = [self.keyed(0, left), self.keyed(1, right)];
        let pairs = sides[0].clone().join_map(sides[1].clone(), |_, left, right| [left.clone(), right.clone()]);
        let codecs = self.sides.clone();
        let matched = batches(pairs, self.schema.clone(), move |pairs| {
            Ok([
                codecs[0].decode(pairs.iter().map(|pair| &pair[0]))?,
                codecs[1].decode(pairs.iter().map(|pair| &pair[1]))?,
            ]
            .concat())
        });
        let matched = self.filter.iter().fold(matched, |matched, filter| builder.step(matched, filter.clone()));
        (0..2)
            .filter(|side| self.keeps_unmatched[*side])
            .fold(matched.clone(), |all, side| all.concat(self.unmatched(side, &sides, matched.clone())))
    }

    /// The rows of one side that nothing matches, with nulls for the other.
    fn unmatched<'scope>(
        &self,
        side: usize,
        sides: &[Collection<'scope, (Row, Row)>; 2],
        matched: EpochBatches<'scope>,
    ) -> EpochBatches<'scope> {
        let own = [0..self.left_width, self.left_width..self.schema.fields().len()][side].clone();
        let (codec, columns) = (self.sides[side].clone(), own.clone());
        let unmatched = if self.filter.is_empty() {
            sides[side]
                .clone()
                .antijoin(sides[1 - side].clone().map(|(key, _)| key).distinct_total())
                .map(|(_, row)| row)
        } else {
            // The key alone does not tell whether a row has a match.
            let found = collect(matched, move |updates| {
                let rows = codec.encode(&updates.batch().columns()[columns.clone()], updates.diffs().len())?;
                Ok(rows.into_iter().zip(updates.diffs().iter().map(|diff| *diff as isize)).collect())
            });
            sides[side].clone().map(|(_, row)| (row, Row::new())).antijoin(found.distinct_total()).map(|(row, _)| row)
        };
        let (codec, schema) = (self.sides[side].clone(), self.schema.clone());
        batches(unmatched, schema.clone(), move |rows| {
            let mut columns: Vec<ArrayRef> =
                schema.fields().iter().map(|field| new_null_array(field.data_type(), rows.len())).collect();
            columns.splice(own.clone(), codec.decode(rows.iter().copied())?);
            Ok(columns)
        })
    }
}
