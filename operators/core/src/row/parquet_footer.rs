//! Decodes Parquet footers defensively, so that no footer can overflow the stack or hide rows.

use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataBuilder, ParquetMetaDataReader};

use super::thrift::{INTEGER, LIST, ThriftReader};

/// The deepest schema that is decoded. The `parquet` crate recurses over it, and a list takes two of these levels.
const MAX_DEPTH: usize = 128;

/// `bytes` are the footer without its length and magic number.
pub fn decode(bytes: &[u8]) -> Result<ParquetMetaData> {
    match ThriftReader(bytes).schema_depth() {
        None => return Err(ParquetError::General("its footer has no schema that can be read".into())),
        Some(0..=MAX_DEPTH) => {}
        Some(_) => return Err(ParquetError::General(format!("its schema is nested more than {MAX_DEPTH} deep"))),
    }
    let footer = ParquetMetaDataReader::decode_metadata(bytes)?;
    let rows = footer.row_groups().iter().map(|group| group.num_rows()).fold(0, i64::saturating_add);
    let file = footer.file_metadata();
    if file.num_rows() == rows {
        return Ok(footer);
    }
    // Some writers leave the total at zero, and the reader would then give no row.
    let (writer, pairs) = (file.created_by().map(String::from), file.key_value_metadata().cloned());
    let file =
        FileMetaData::new(file.version(), rows, writer, pairs, file.schema_descr_ptr(), file.column_orders().cloned());
    Ok(ParquetMetaDataBuilder::new(file).set_row_groups(footer.row_groups().to_vec()).build())
}

impl ThriftReader<'_> {
    /// How many children a `SchemaElement` has.
    fn children(&mut self) -> Option<u64> {
        let (mut last, mut children) = (0, 0);
        loop {
            let (id, kind) = self.field(last)?;
            match (id, kind) {
                (_, 0) => return Some(children),
                (5, INTEGER) => children = self.unsigned()? / 2,
                _ => self.skip(kind, 8)?,
            }
            last = id;
        }
    }

    /// The depth of the schema of a `FileMetaData`, which lists a tree's nodes depth first.
    fn schema_depth(mut self) -> Option<usize> {
        let (mut id, mut kind) = self.field(0)?;
        while (id, kind) != (2, LIST) {
            self.skip(kind, 16)?;
            (id, kind) = self.field(id)?;
        }
        // For each open group, how many of its children are still to come.
        let (mut open, mut deepest) = (Vec::<u64>::new(), 0);
        for _ in 0..self.list()?.0 {
            while open.pop_if(|left| *left == 0).is_some() {}
            if let Some(left) = open.last_mut() {
                *left -= 1;
            }
            open.push(self.children()?);
            deepest = deepest.max(open.len());
        }
        Some(deepest)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::datatypes::{DataType, Field, Schema};
    use parquet::arrow::ArrowWriter;
    use rand::prelude::*;

    use super::*;

    /// The footer of a file with a flat column, and a column nested in this many structs.
    fn footer(structs: usize) -> Vec<u8> {
        let leaf = Field::new("a", DataType::Decimal128(9, 2), true);
        let deep = (0..structs).fold(leaf.clone(), |inner, _| Field::new_struct("s", vec![inner], true));
        let writer = ArrowWriter::try_new(Vec::new(), Arc::new(Schema::new(vec![deep, leaf])), None).unwrap();
        let file = writer.into_inner().unwrap();
        file[4..file.len() - 8].to_vec()
    }

    #[test]
    fn the_depth_is_that_of_the_deepest_column() {
        for structs in [1, 2, 20] {
            assert_eq!(ThriftReader(&footer(structs)).schema_depth(), Some(structs + 2));
        }
    }

    #[test]
    fn fuzzed_footers_cause_no_panic() {
        let (sound, mut read) = (footer(3), 0);
        for seed in 0..3000 {
            let (mut rng, mut bytes) = (StdRng::seed_from_u64(seed), sound.clone());
            for _ in 0..3 {
                bytes[rng.random_range(0..80)] = rng.random();
            }
            read += u32::from(ThriftReader(&bytes).schema_depth().is_some());
        }
        assert!((1..3000).contains(&read), "{read}");
    }
}
