//! Rows as bytes in Arrow's row format, which is how differential holds them.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use arrow::datatypes::FieldRef;
use arrow::row::{RowConverter, SortField};
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_expressions::comparison::sort_key;
use serde::{Deserialize, Serialize};

use crate::step::row_error;

/// The longest row that needs no allocation. Two integers fit, or a text of 16 bytes.
const INLINE_BYTES: usize = 22;

/// Equal rows have equal bytes, and the bytes of a column sort as its values do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Row {
    /// Padded with zeros, and followed by the length.
    Inline([u8; INLINE_BYTES], u8),
    Allocated(Box<[u8]>),
}

impl Default for Row {
    fn default() -> Self {
        Self::Inline([0; INLINE_BYTES], 0)
    }
}

impl From<&[u8]> for Row {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        let mut padded = [0; INLINE_BYTES];
        let Some(start) = padded.get_mut(..bytes.len()) else { return Self::Allocated(bytes.into()) };
        start.copy_from_slice(bytes);
        Self::Inline(padded, bytes.len() as u8)
    }
}

impl Deref for Row {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(padded, length) => &padded[..usize::from(*length)],
            Self::Allocated(bytes) => bytes,
        }
    }
}

impl Ord for Row {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let start = |padded: &[u8; INLINE_BYTES]| padded.first_chunk().map(|start| u128::from_be_bytes(*start));
        match (self, other) {
            (Self::Inline(ours, _), Self::Inline(theirs, _)) if start(ours) != start(theirs) => {
                start(ours).cmp(&start(theirs))
            }
            _ => (**self).cmp(other),
        }
    }
}

impl PartialOrd for Row {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Differential's hasher spreads regular keys badly, so it is given a good hash.
impl Hash for Row {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(xxhash_rust::xxh3::xxh3_64(self));
    }
}

#[derive(Clone)]
pub struct RowCodec(Arc<RowConverter>);

impl RowCodec {
    pub fn new(fields: &[FieldRef]) -> Result<Self> {
        Self::ordered(fields, std::iter::repeat(SortOptions::default()))
    }

    pub fn ordered(fields: &[FieldRef], options: impl Iterator<Item = SortOptions>) -> Result<Self> {
        let fields = fields
            .iter()
            .zip(options)
            .map(|(field, options)| SortField::new_with_options(field.data_type().clone(), options));
        let refuse = |cause| {
            error!(
                Options(cause),
                "a column of this type is not supported in a join, a group or a window ({cause}); leave it out"
            )
        };
        RowConverter::new(fields.collect()).map(|converter| Self(Arc::new(converter))).map_err(refuse)
    }

    pub fn encode(&self, columns: &[ArrayRef], count: usize) -> Result<Vec<Row>> {
        if columns.is_empty() {
            return Ok(vec![Row::default(); count]);
        }
        Ok(self.0.convert_columns(columns).map_err(row_error)?.iter().map(|row| row.data().into()).collect())
    }

    pub fn encode_updates(&self, columns: &[ArrayRef], diffs: &[i64]) -> Result<Vec<(Row, isize)>> {
        Ok(self.encode(columns, diffs.len())?.into_iter().zip(diffs.iter().map(|diff| *diff as isize)).collect())
    }

    /// Encodes keys, so that values which SQL considers equal get equal bytes.
    pub fn encode_keys(&self, columns: &[ArrayRef], count: usize) -> Result<Vec<Row>> {
        self.encode(&columns.iter().map(sort_key).collect::<Result<Vec<_>, _>>().map_err(row_error)?, count)
    }

    pub fn decode<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> Result<Vec<ArrayRef>> {
        let parser = self.0.parser();
        let rows: Vec<_> = rows.filter(|row| !row.is_empty()).map(|row| parser.parse(row)).collect();
        self.0.convert_rows(rows).map_err(row_error)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn rows_compare_as_their_bytes_do_whatever_their_length() {
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..20_000 {
            let [a, b] =
                [(); 2].map(|()| Vec::from_iter((0..rng.random_range(0..30)).map(|_| u8::from(rng.random_bool(0.05)))));
            let (of_a, of_b) = (Row::from(&a[..]), Row::from(&b[..]));
            assert_eq!((of_a.cmp(&of_b), of_a == of_b, &*of_a), (a.cmp(&b), a == b, &a[..]));
        }
    }
}
