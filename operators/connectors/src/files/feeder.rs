//! Feeds planned files to a job's dataflow, epoch by epoch, and records each file's progress as an offset.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use arrow::array::{RecordBatch, RecordBatchOptions};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, ErrorKind, Result, bail, catch_panic, error};
use differential_deltalake_core::options::Restart;
use differential_deltalake_core::options::spell;
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_delta::maintenance::progress::Progress;
use differential_deltalake_delta::runtime;
use differential_deltalake_formats::FileRows;
use timely::dataflow::InputHandleVec;

use super::file_log::LoadedFile;
use super::input_file::FileRange;
use super::plan::PlannedFile;
use super::rejects::Rejects;
use super::split_assigner::{FileProgress, SplitAssigner};
use super::split_reader::updates;
use crate::change_events::row_counts::{RowCounts, check_inserts_only};
use crate::change_events::truncate::Truncater;
use crate::change_events::unchanged_values::UnchangedValueFiller;
use crate::input_writer::{InputHandle, InputWriter, JobContext};
use crate::prepare::{FileInput, JobPreparation, VIEW_SOURCE};
use crate::settings::Settings;

/// One batch of a file may hold very many epochs, so backpressure is also checked after this many.
const EPOCHS_AT_ONCE: usize = 256;

/// While the workers read, worker 0 looks for an interrupt at least this often.
const SPLIT_POLL: Duration = Duration::from_millis(20);

/// The input handles of a dataflow that was just built.
pub struct DataflowInputs {
    pub settings: Settings,
    pub holds_state: bool,
    pub counts: Option<RowCounts>,
    pub inputs: Vec<InputHandle>,
    pub start: InputHandleVec<u64, DiffBatch>,
    pub assigner: SplitAssigner,
    /// For each input, the text columns that a query reads.
    pub text_columns: Vec<Vec<String>>,
    pub clock: Option<Rc<DataflowContext>>,
}

/// Feeds one job's files and topics to its dataflow, from worker 0. It reads a file itself, or assigns it to the workers.
pub struct Feeder {
    settings: Settings,
    pub writer: InputWriter,
    pub assigner: SplitAssigner,
    pub text_columns: Vec<Vec<String>>,
    /// Set for a query with state over change events.
    pub counts: Option<RowCounts>,
    pub holds_state: bool,
    /// The file range that was fed last, and its epoch.
    pub latest: Option<(FileRange, u64)>,
    pub rejects: Rejects,
    pub files: u64,
    pub rows: u64,
    /// For progress: the bytes fed so far, and the total of the planned files.
    bytes: (u64, u64),
}

impl Feeder {
    /// Waits for the sink's claim, and sends the single row of the `start` input.
    pub fn new(handles: DataflowInputs, preparation: &mut JobPreparation, context: &mut JobContext) -> Result<Self> {
        let DataflowInputs { settings, holds_state, mut counts, inputs, mut start, assigner, text_columns, clock } =
            handles;
        let resumed = context.sink.resume_point(context.worker)?;
        preparation.replan(&resumed.offsets, context.observer)?;
        let is_full_refresh = settings.is_full_refresh();
        let replays = settings.sink.on_restart == Some(Restart::Replay) && !is_full_refresh;
        if replays && clock.is_some() {
            bail!(Options, "`replay` cannot give files and Delta tables their epochs again; use resume or reconcile");
        }
        let epoch = if replays { 0 } else { resumed.epoch };
        let writer = InputWriter::new(inputs, epoch, clock, is_full_refresh || holds_state);
        if let Some(offset) = preparation.new_view_offset() {
            writer.record_offset(VIEW_SOURCE, offset, context)?;
        }
        let one_row = RecordBatch::try_new_with_options(
            arrow::datatypes::Schema::empty().into(),
            Vec::new(),
            &RecordBatchOptions::new().with_row_count(Some(1)),
        );
        start.advance_to(if settings.restores_view() { epoch.saturating_sub(1) } else { epoch });
        start.send(DiffBatch::inserts(one_row.map_err(|cause| error!(Data(cause), "{cause}"))?));
        drop(start);
        counts.iter_mut().try_for_each(|counts| counts.restore(epoch, context))?;
        let rejects = Rejects::new(settings.files.rejects.clone(), preparation.meter.clone());
        Ok(Self {
            settings,
            writer,
            assigner,
            text_columns,
            counts,
            holds_state,
            latest: preparation.files.iter_mut().flatten().find_map(|files| files.planner.selector.latest.take()),
            rejects,
            files: 0,
            rows: 0,
            bytes: (0, 0),
        })
    }

    /// Feeds all planned files. With `close`, also closes the last epoch. After a failure, the epochs that were closed
    /// are still committed.
    pub fn feed(&mut self, preparation: &mut JobPreparation, close: bool, context: &mut JobContext) -> Result<()> {
        let (start, all) =
            (self.writer.epoch(), || preparation.files.iter().flatten().flat_map(|files| &files.planned));
        for PlannedFile { part: FileRange { file, .. }, epochs, .. } in
            all().filter(|planned| planned.part.through.is_none())
        {
            if let Some((first, _)) = epochs.filter(|(first, _)| (*first as u64) < start) {
                bail!(
                    Data,
                    "{} is new and has rows of epoch {first}, but the table already holds the epochs before {start}; \
                     give its rows later epochs",
                    file.shown
                );
            }
        }
        self.bytes = (0, all().map(|planned| planned.part.file.signature.size).sum());
        let has_epochs = self.by_column() && all().any(|planned| planned.epochs.is_some());
        let is_open = self.writer.keeps_epoch_open
            || has_epochs
            || (self.settings.replaces_partitions() && all().next().is_some());
        // Pending notes are recorded first, because a file's own record must replace any note under its name.
        if all().next().is_some() && (has_epochs || !self.by_column()) {
            self.writer.keep_up();
            for (source, offset) in preparation.files.iter_mut().flatten().flat_map(FileInput::take_notes) {
                self.writer.record_offset(source, offset, context)?;
            }
        }
        let mut inputs =
            preparation.files.iter_mut().enumerate().filter_map(|(nth, files)| Some((nth, files.as_mut()?)));
        let fed: Result<()> = inputs.try_for_each(|(nth, files)| {
            files.planner.selector.has_begun = true;
            if let Some(mut topic) = files.topic.take() {
                let fed = self.feed_topic(nth, files, &mut topic, context);
                files.topic = Some(topic);
                return fed;
            }
            let planned = &mut files.planned;
            planned.iter_mut().try_for_each(|planned| planned.reader.add_text_columns(&self.text_columns[nth]))?;
            let mut left = VecDeque::from(std::mem::take(planned));
            while let Some(planned) = left.front() {
                self.writer.reserve_epoch();
                self.assign_splits(nth, &left);
                if self.assigner.files_in_flight() > 0 {
                    self.wait_for_splits(nth, &planned.part.file.shown, context)?;
                } else {
                    self.read_file(nth, planned, start, context)?;
                }
                let epoch = self.writer.epoch() as i64;
                self.end_file(planned, context)?;
                if planned.record.is_some() {
                    files.meter.on_next_fed(epoch + i64::from(planned.has_rows));
                }
                left.pop_front();
            }
            Ok(())
        });
        if fed.is_err() {
            self.writer.commit_closed_epochs(context)?;
        }
        self.writer.keeps_epoch_open = false;
        fed?;
        self.writer.advance_to(self.writer.epoch() + u64::from(is_open && close));
        Ok(())
    }

    fn by_column(&self) -> bool {
        self.settings.files.epoch_column.is_some() && !self.settings.is_full_refresh()
    }

    /// Whether each file is an epoch.
    fn by_file(&self) -> bool {
        !self.by_column() && !self.writer.keeps_epoch_open && !self.settings.replaces_partitions()
    }

    /// Assigns the first of the files that are `left` to the workers, as far as worker 0 need not see their rows.
    fn assign_splits(&mut self, nth: usize, left: &VecDeque<PlannedFile>) {
        for (ahead, planned) in left.iter().enumerate().skip(self.assigner.files_in_flight()) {
            let PlannedFile { reader, has_truncate, unchanged, is_of_events, .. } = planned;
            let needs_worker_0 = self.settings.files.epoch_column.is_some()
                || reader.rejects
                || reader.needs_rules()
                || *has_truncate
                || !unchanged.is_empty()
                || (self.holds_state && (*is_of_events || self.counts.is_some()));
            if needs_worker_0 || self.assigner.is_full() || (ahead > 0 && self.writer.shares_epochs()) {
                return;
            }
            let epoch = self.writer.epoch() + if self.by_file() { ahead as u64 } else { 0 };
            let Some(splits) = self.assigner.assign(planned, epoch) else { return };
            self.writer.send_splits(nth, splits);
        }
    }

    /// Waits until the workers have read the oldest file that they were assigned.
    fn wait_for_splits(&mut self, nth: usize, shown: &str, context: &mut JobContext) -> Result<()> {
        loop {
            self.writer.wait_for_backpressure(nth, Progress::new("loading", self.bytes.0, self.bytes.1), context)?;
            let FileProgress { rows, reassigned, missing, is_done } = self.assigner.poll()?;
            self.rows += rows;
            self.writer.send_splits(nth, reassigned);
            for process in missing {
                context.observer.note(&format!(
                    "process {process} reads no more files, since it does not have {shown} as process 0 has it"
                ));
            }
            if is_done {
                return Ok(());
            }
            context.sink.check()?;
            context.worker.step_or_park(Some(SPLIT_POLL));
        }
    }

    pub fn read_file(&mut self, nth: usize, planned: &PlannedFile, start: u64, context: &mut JobContext) -> Result<()> {
        let (file, extent, reader) = (&planned.part.file, planned.part.extent, planned.reader.clone());
        let at = |error: Error| error.at(&file.shown);
        if planned.has_truncate || !planned.unchanged.is_empty() {
            if self.by_column() {
                bail!(
                    Options,
                    "{} has a truncate or events with unchanged values, and needs an epoch of its own; {}",
                    file.shown,
                    spell("leave `file.epoch_column` out")
                );
            }
            self.writer.commit_closed_epochs(context)?;
        }
        let sink = &self.settings.sink;
        let filler = (!planned.unchanged.is_empty())
            .then(|| catch_panic(ErrorKind::Data, || UnchangedValueFiller::new(planned, self.latest.as_ref(), sink)));
        let truncater = planned.has_truncate.then(|| Truncater::new(reader.schema(), sink));
        let (mut filler, mut truncater) = (filler.transpose().map_err(at)?, truncater.transpose().map_err(at)?);
        // Decoding runs ahead on its own thread.
        let ((sender, batches), opened) = (crossbeam_channel::bounded(2), file.open()?);
        runtime::spawn("ddlake-read", move || {
            let mut deliver = |rows, read| sender.send(Ok(Some((rows, read)))).map_err(|_| error!(Aborted, "enough"));
            let read = catch_panic(ErrorKind::Data, || reader.read(opened, &extent, &mut deliver));
            // The send fails only if the feeder has stopped with an error of its own.
            _ = sender.send(read.map(|()| None));
        })?;
        let (mut begun, mut line) = (None, self.assigner.take_lines());
        let next = || batches.recv().unwrap_or_else(|_| Err(error!(Aborted, "its reader stopped; load it again")));
        let mut waiting = VecDeque::new();
        let mut next = || {
            if waiting.is_empty()
                && let Some((rows, read)) = next()?
            {
                let all = if let Some(truncater) = &mut truncater { truncater.expand(rows)? } else { vec![rows] };
                waiting.extend(all.into_iter().map(|rows| (rows, read)));
            }
            Ok(waiting.pop_front())
        };
        while let Some((mut rows, read)) = next().map_err(at)? {
            if let Some(filler) = &mut filler {
                rows = filler.fill(rows).map_err(at)?;
            }
            self.rejects.add(&file.shown, file.messages.as_deref(), std::mem::take(&mut rows.bad))?;
            match &mut self.counts {
                Some(counts) => counts.add(nth, &rows).map_err(at)?,
                None if self.holds_state => check_inserts_only(&rows).map_err(at)?,
                None => {}
            }
            let progress = Progress::new("loading", self.bytes.0 + read, self.bytes.1);
            for (count, (epoch, updates)) in (1..).zip(self.split(rows).map_err(at)?) {
                if planned.part.through.is_some_and(|through| self.by_column() && epoch <= through) {
                    continue;
                } else if epoch < start {
                    bail!(
                        Data,
                        "{} has rows of epoch {epoch} that are not loaded, but the table has gone on to epoch {start} since; give those rows later epochs, in a new file",
                        file.shown
                    );
                } else if epoch < self.writer.epoch() {
                    return Err(file.changed());
                }
                self.writer.advance_to(epoch);
                if self.by_column() && begun.replace(epoch) != Some(epoch) {
                    self.record(planned, Some(epoch), context)?;
                }
                let rows = updates.diffs().len() as u64;
                self.writer.send(nth, updates.at_line(line));
                (self.rows, line) = (self.rows + rows, line + rows);
                if count % EPOCHS_AT_ONCE == 0 {
                    self.writer.wait_for_backpressure(nth, progress, context)?;
                }
            }
            self.writer.wait_for_backpressure(nth, progress, context)?;
        }
        Ok(())
    }

    /// Records a file whose rows have all been sent, and closes its epoch if it has its own.
    fn end_file(&mut self, planned: &PlannedFile, context: &JobContext) -> Result<()> {
        let file = &planned.part.file;
        file.check_unchanged()?;
        file.release();
        // A file with no rows must not use up an epoch of the epoch column.
        if planned.epochs.is_some() || !self.by_column() {
            self.record(planned, None, context)?;
        }
        if planned.has_rows || planned.has_truncate {
            self.latest = Some((planned.part.clone(), self.writer.epoch()));
        }
        if self.by_file() {
            self.writer.advance_to(self.writer.epoch() + 1);
        }
        (self.files, self.bytes.0) = (self.files + 1, self.bytes.0 + file.signature.size);
        Ok(())
    }

    /// Splits rows into one batch of updates for each epoch.
    fn split(&self, FileRows { mut batch, diffs, .. }: FileRows) -> Result<Vec<(u64, DiffBatch)>> {
        let options = &self.settings.files;
        let epochs =
            options.epoch_column.as_ref().map(|column| DiffBatch::take_epochs(&mut batch, column)).transpose()?;
        let runs: Vec<_> = match epochs.filter(|_| self.by_column()) {
            Some(epochs) => epochs.chunk_by(|a, b| a == b).map(|run| (run[0] as u64, run.len())).collect(),
            None => vec![(self.writer.epoch(), batch.num_rows())],
        };
        let mut end = 0;
        let updates = runs.into_iter().map(|(epoch, count)| {
            end += count;
            let diffs = diffs.as_ref().map(|diffs| diffs[end - count..end].to_vec());
            let rows = FileRows { diffs, ..batch.slice(end - count, count).into() };
            Ok((epoch, updates(rows, options.diff_column.as_ref())?))
        });
        updates.collect()
    }

    /// Records the file's offset in the current epoch. `through` is its latest epoch, if it is not fully fed.
    fn record(
        &self,
        PlannedFile { part, record, has_rows, has_truncate, .. }: &PlannedFile,
        through: Option<u64>,
        context: &JobContext,
    ) -> Result<()> {
        let (Some(name), Some(record)) = (part.file.name(), record.clone()) else { return Ok(()) };
        let last_part = if *has_rows || *has_truncate {
            Some((if part.extent.starts_in_content { 0 } else { part.extent.start }, self.writer.epoch()))
        } else {
            record.last_part
        };
        self.writer.record_offset(name, LoadedFile { through, last_part, ..record }.offset(), context)
    }
}
