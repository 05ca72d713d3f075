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

    /// Whether each row is marked. `None` without a condition.
    pub fn find(&self, batch: &RecordBatch) -> Result<Option<Vec<bool>>> {
        let Some((filter, columns)) = &self.0 else { return Ok(None) };
        let marked = filter.evaluate(&recast(batch, columns)?);
        let marked = marked.map_err(|cause| error!(Data(cause), "`delete_when` failed ({cause}); correct it"))?;
        Ok(Some(marked.iter().map(|mark| mark == Some(true)).collect()))
    }

    /// The diffs of `batch`, with a delete in place of each insert that is marked.
    pub fn apply<'a>(&self, batch: &RecordBatch, diffs: &'a [i64]) -> Result<Cow<'a, [i64]>> {
        let Some(marks) = self.find(batch)? else { return Ok(diffs.into()) };
        Ok(marks
            .into_iter()
            .zip(diffs)
            .map(|(is_marked, diff)| if is_marked && *diff > 0 { -1 } else { *diff })
            .collect())
    }
}
