//! Finds the rows of some files that meet a delete's condition.

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_engine::message::DataFile;
use roaring::RoaringBitmap;

use crate::data_files::read::{DataFileReader, ReadExtras, ReadRows, RowSelector};
use crate::log::actions::Add;
use crate::source::filter::Filter;
use crate::source::options::SourceConfig;
use crate::source::query::SourceQuery;
use crate::source::read_plan::SourceSummary;
use crate::store::Store;

pub struct Condition {
    /// Rules files out by what the log says of them.
    query: SourceQuery,
    /// The table's columns that `filter` reads, in the order in which it knows them.
    columns: Vec<usize>,
    filter: Filter,
}

impl Condition {
    pub fn new(text: &str, layout: TableLayout) -> Result<Self> {
        let fields = layout.table.fields();
        let mut columns = Filter::parse(text, fields)?.columns();
        columns.sort_unstable();
        columns.dedup();
        let filter = Filter::parse(text, &columns.iter().map(|at| fields[*at].clone()).collect())?;
        let options = SourceConfig { filter: Some(text.into()), ..SourceConfig::new("") };
        Ok(Self { query: SourceQuery::new(layout, &options, false, &Default::default())?, columns, filter })
    }

    /// Describes a file, unless its partition, its bucket or its statistics rule it out.
    pub fn candidate(&mut self, add: &Add) -> Result<Option<DataFile>> {
        let logged = (add.path.as_str(), &add.partition_values, add.size);
        self.query.select_file(logged, add.stats.as_deref(), &mut SourceSummary::default())
    }

    /// For each file, the positions of the rows that meet the condition, deleted ones included. `on_file` hears of each
    /// file that is begun.
    pub fn find(&self, store: &Store, files: &[DataFile], on_file: &dyn Fn()) -> Result<Vec<RoaringBitmap>> {
        let (mut found, mut last) = (vec![RoaringBitmap::new(); files.len()], None);
        let files: Vec<_> = files.iter().map(|file| (file, RowSelector::All)).collect();
        let reader = DataFileReader { store, layout: &self.query.layout, columns: &self.columns };
        let extras = ReadExtras { unpads: true, ..ReadExtras::default() };
        reader.read_with(&files, &extras, &mut |ReadRows { nth, positions, batch }| {
            if last.replace(nth) != Some(nth) {
                on_file();
            }
            let meets = self.filter.evaluate(&batch);
            let meets = meets.map_err(|cause| error!(Options(cause), "the condition fails ({cause}); correct it"))?;
            let rows = positions.into_iter().zip(&meets).filter(|(_, meets)| *meets == Some(true));
            found[nth].extend(rows.map(|(position, _)| position));
            Ok(())
        })?;
        Ok(found)
    }
}
