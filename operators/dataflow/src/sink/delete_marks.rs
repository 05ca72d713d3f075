//! `delete_when`, which turns the rows that a feed marks as deleted into deletes.

use std::borrow::Cow;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::layout::{Layout, recast};
use differential_deltalake_delta::source::filter::Filter;

/// The condition, and the columns that it reads.
pub struct DeleteMarks(Option<(Filter, SchemaRef)>);

impl DeleteMarks {
    pub fn new(layout: &Layout) -> Result<Self> {
        let Some(condition) = &layout.options.delete_when else { return Ok(Self(None)) };
        let parse = |fields| Filter::parse(condition, fields).map_err(|error| error.at("`delete_when`"));
        let read = layout.updates.project(&parse(layout.updates.fields())?.columns());
        let read = read.expect("the positions are the schema's own");
        Ok(Self(Some((parse(read.fields())?, read.into()))))
    }

    /// The diffs of `batch`, with a delete in place of each insert that is marked.
    pub fn apply<'a>(&self, batch: &RecordBatch, diffs: &'a [i64]) -> Result<Cow<'a, [i64]>> {
        let Some((filter, columns)) = &self.0 else { return Ok(diffs.into()) };
        let marked = filter.evaluate(&recast(batch, columns)?);
        let marked = marked.map_err(|cause| error!(Data(cause), "`delete_when` failed ({cause}); correct it"))?;
        Ok(marked
            .iter()
            .zip(diffs)
            .map(|(mark, diff)| if mark == Some(true) && *diff > 0 { -1 } else { *diff })
            .collect())
    }
}
