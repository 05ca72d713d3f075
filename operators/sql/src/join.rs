//! Inner and outer joins.

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::datatypes::{Schema, SchemaRef};
use differential_dataflow::operators::ThresholdTotal;
use differential_deltalake_core::error::Result;
use timely::dataflow::operators::Concat;

use crate::dataflow::Builder;
use crate::rows::{Codec, Collection, Row, Timed, batches, collect};
use crate::step::Step;

/// Each side's batches have their keys first, and then their own columns.
#[derive(Clone)]
pub struct Join {
    keys: usize,
    key: Codec,
    sides: [Codec; 2],
    /// How many of the result's columns are the left side's.
    split: usize,
    schema: SchemaRef,
    /// The rest of the condition.
    filter: Vec<Step>,
    /// Whether each side's rows are kept if nothing matches them.
    keeps: [bool; 2],
    nulls_match: bool,
}

impl Join {
    pub fn new(
        inputs: [&Schema; 2],
        keys: usize,
        schema: SchemaRef,
        (filter, keeps, nulls_match): (Vec<Step>, [bool; 2], bool),
    ) -> Result<Self> {
        let [left, right] = inputs.map(|input| Codec::new(&input.fields()[keys..]));
        let (key, split) = (Codec::new(&inputs[0].fields()[..keys])?, inputs[0].fields().len() - keys);
        Ok(Self { keys, key, sides: [left?, right?], split, schema, filter, keeps, nulls_match })
    }

    /// A side's rows by key. One with a null there matches nothing, and gets a key of its own that spreads the work.
    fn keyed<'scope>(&self, side: usize, input: Timed<'scope>) -> Collection<'scope, (Row, Row)> {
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
                    key.extend([side as u8, join.keeps[side].then(|| xxhash_rust::xxh3::xxh3_64(&row) as u8)?]);
                }
                Some(((key, row), *diff as isize))
            });
            Ok(rows.collect())
        })
    }

    pub fn build<'scope>(&self, [left, right]: [Timed<'scope>; 2], builder: &mut Builder<'scope>) -> Timed<'scope> {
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
            .filter(|side| self.keeps[*side])
            .fold(matched.clone(), |all, side| all.concat(self.unmatched(side, &sides, matched.clone())))
    }

    /// The rows of one side that nothing matches, with nulls for the other.
    fn unmatched<'scope>(
        &self,
        side: usize,
        sides: &[Collection<'scope, (Row, Row)>; 2],
        matched: Timed<'scope>,
    ) -> Timed<'scope> {
        let own = [0..self.split, self.split..self.schema.fields().len()][side].clone();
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
