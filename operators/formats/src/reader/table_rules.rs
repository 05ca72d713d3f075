//! Applies a table's constraints and defaults while a file is read, so that a violation has its line and its record.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, BooleanArray, Scalar};
use arrow::compute::kernels::zip::zip;
use arrow::json::LineDelimitedWriter;
use differential_deltalake_core::error::Result;

use super::{ErrorReporter, InputReader, unsuited};
use crate::parse_error::ParseError;
use crate::rows::FileRows;

pub trait TableRules: Send + Sync {
    /// A column's default, as one row. `None` if it has none.
    fn default_of(&self, column: &str) -> Option<Result<ArrayRef>>;

    /// The rows that the table would refuse, each with the rest of a sentence whose subject is its line.
    fn violations(&self, rows: FileRows) -> Result<Vec<(usize, String)>>;
}

impl InputReader {
    /// Whether its records may leave out columns that have defaults, so that it cannot do without its rules.
    pub fn needs_rules(&self) -> bool {
        matches!(self.format, crate::inference::FileFormat::Json(..))
            && self.columns.iter().any(|own| own.column.has_default)
    }

    /// Gives a column its default in the rows that leave it out.
    pub(super) fn with_default(
        &self,
        name: &str,
        values: ArrayRef,
        left_out: &BooleanArray,
        report: ErrorReporter,
    ) -> Result<ArrayRef> {
        match self.rules.as_ref().and_then(|rules| rules.default_of(name)) {
            Some(Ok(default)) => return zip(left_out, &Scalar::new(default), &values).map_err(unsuited),
            Some(Err(error)) => {
                for row in left_out.values().set_indices() {
                    report(row, ParseError::of_value(name, None, format!("is left out, and {error}")));
                }
            }
            None => {}
        }
        Ok(values)
    }

    pub(super) fn violations(&self, rows: &FileRows) -> Result<BTreeMap<usize, ParseError>> {
        let Some(rules) = &self.rules else { return Ok(BTreeMap::new()) };
        let own = FileRows { diffs: rows.diffs.clone(), lines: rows.lines.clone(), ..rows.batch.clone().into() };
        let all = rules.violations(self.with_added(own, self.messages.as_deref())?)?;
        // An event that leaves values out is checked by the sink, once they are filled in.
        let is_whole = |row: usize| rows.unchanged.binary_search_by_key(&row, |(row, _)| *row).is_err();
        let whole = all.into_iter().filter(|(row, _)| is_whole(*row));
        Ok(whole.map(|(row, cause)| (row, ParseError::of_record(cause + "; correct it"))).collect())
    }

    /// Moves a Parquet file's violations to `rows.bad`, as JSON. The file has `before` rows before these.
    pub(super) fn reject_violations(&self, mut rows: FileRows, before: usize) -> Result<FileRows> {
        let violations = if self.rejects { self.violations(&rows)? } else { BTreeMap::new() };
        if violations.is_empty() {
            return Ok(rows);
        }
        let mut kept = vec![true; rows.batch.num_rows()];
        for (row, parse_error) in violations {
            let mut writer = LineDelimitedWriter::new(Vec::new());
            writer.write(&rows.batch.slice(row, 1)).map_err(unsuited)?;
            let record = String::from_utf8_lossy(writer.get_ref());
            rows.bad.push(parse_error.at((before + row + 1) as u64, record.trim_end()));
            kept[row] = false;
        }
        rows.only(&kept)
    }
}
