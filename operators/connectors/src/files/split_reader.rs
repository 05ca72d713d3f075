//! Reads the splits of files and topics that worker 0 assigns to the workers, and reports what became of them.

use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, ErrorKind, Result, catch_panic};
use differential_deltalake_formats::{Extent, FileRows, InputReader};
use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::operators::core::OkErr;
use timely::dataflow::operators::{Exchange, Inspect};

use super::input_file::SharedFile;
use crate::input_writer::InputItem;
use crate::kafka::split::{SharedReader, TopicOutcome};
use crate::query::Batches;
use crate::reader_threads::{Deliver, Work, read_on_threads};
use crate::settings::Settings;

/// A file, or some row groups of one, for one worker to read.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileSplit {
    pub worker: usize,
    pub epoch: u64,
    /// Orders its rows after those of earlier splits, and identifies it.
    pub first_line: u64,
    pub file: SharedFile,
    pub extent: Extent,
    pub reader: InputReader,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum SplitOutcome {
    /// This many rows were read.
    Read(u64),
    Records(Box<TopicOutcome>),
    /// The worker does not have the file, and has sent no row of it.
    NotFound(Error),
    Failed(Error),
}

/// A split's `first_line`, and what became of it.
pub type SplitReport = (u64, SplitOutcome);

#[derive(Clone)]
enum ReaderOutput {
    Updates(DiffBatch),
    Report(SplitReport),
}

/// Turns a file's rows into updates, with the diffs of its events or of `diff_column`.
pub fn updates(FileRows { batch, diffs, .. }: FileRows, diff_column: Option<&String>) -> Result<DiffBatch> {
    match (diff_column, diffs) {
        (Some(column), _) => DiffBatch::from_column(batch, column),
        (_, Some(diffs)) => DiffBatch::new(batch, diffs),
        _ => Ok(DiffBatch::inserts(batch)),
    }
}

impl FileSplit {
    fn read(self, settings: &Settings, deliver: &dyn Fn(DiffBatch) -> Result<()>) -> SplitOutcome {
        let (file, opened) = match self.file.find(settings).and_then(|file| file.open().map(|opened| (file, opened))) {
            Ok(found) => found,
            Err(error) => return SplitOutcome::NotFound(error),
        };
        let mut rows = 0;
        let deliver = &mut |read, _| {
            let updates = updates(read, settings.files.diff_column.as_ref())?.at_line(self.first_line + rows);
            rows += updates.diffs().len() as u64;
            deliver(updates)
        };
        let read = catch_panic(ErrorKind::Data, || self.reader.read(opened, &self.extent, deliver));
        match read.map_err(|error| error.at(&file.shown)).and_then(|()| file.check_unchanged()) {
            Ok(()) => SplitOutcome::Read(rows),
            Err(error) => SplitOutcome::Failed(error),
        }
    }
}

/// Passes updates on, and replaces each split by its updates. `report` is called on worker 0, once for each split.
///
/// With `spreads`, the updates that worker 0 has read itself are spread over all workers.
pub fn read_splits<'scope>(
    items: StreamVec<'scope, u64, InputItem>,
    settings: Settings,
    spreads: bool,
    mut report: impl FnMut(SplitReport) + 'static,
) -> Batches<'scope> {
    let route = move |item: &InputItem| match item {
        InputItem::Split(split) => split.worker as u64,
        InputItem::Topic(split) => split.worker as u64,
        InputItem::Updates(updates) if spreads => xxhash_rust::xxh3::xxh3_64(&updates.first_line().to_le_bytes()),
        InputItem::Updates(_) => 0,
    };
    let (settings, consumer) = (std::sync::Arc::new(settings), SharedReader::default());
    let outputs = read_on_threads(items, route, move |item| {
        let (settings, consumer) = (settings.clone(), consumer.clone());
        match item {
            InputItem::Updates(updates) => Work::Pass(ReaderOutput::Updates(updates)),
            InputItem::Split(split) => Work::Read(
                split.epoch,
                Box::new(move |deliver: Deliver<_>| {
                    let report =
                        (split.first_line, split.read(&settings, &|own| deliver(vec![ReaderOutput::Updates(own)])));
                    deliver(vec![ReaderOutput::Report(report)])
                }),
            ),
            InputItem::Topic(split) => Work::Read(
                split.epoch,
                Box::new(move |deliver: Deliver<_>| {
                    let read = split
                        .read(&consumer, &settings, &|own| deliver(Vec::from_iter(own.map(ReaderOutput::Updates))));
                    let outcome = read.map_or_else(SplitOutcome::Failed, |own| SplitOutcome::Records(own.into()));
                    deliver(vec![ReaderOutput::Report((split.first_line, outcome))])
                }),
            ),
        }
    });
    let (updates, reports) = outputs.ok_err::<Vec<_>, _, Vec<_>, _, _>(|output| match output {
        ReaderOutput::Updates(updates) => Ok(updates),
        ReaderOutput::Report(report) => Err(report),
    });
    reports.exchange(|_| 0).inspect(move |done: &SplitReport| report(done.clone()));
    updates
}
