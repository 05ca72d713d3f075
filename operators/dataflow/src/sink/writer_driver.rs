//! Runs one worker's writer: feeds it what the file thread has read, and carries out its effects.

use std::time::{Duration, Instant};

use differential_deltalake_core::error::Result;
use differential_deltalake_engine::backpressure::FlowControl;
use differential_deltalake_engine::message::ToCommitter;
use differential_deltalake_engine::writer::{Writer, WriterEffect};

use super::end_of_input::EndOfInputSignal;
use super::io::{FileJob, FileReadResult, FileThread};
use super::job_thread::JobRequest;
use super::wiring::SinkWiring;
use crate::control_channel::{COORDINATOR, ControlChannel, SinkMessage};
use crate::metrics::meter::Meter;

/// How long the writer works before it yields to timely.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// How many of the file thread's results the writer takes in one activation.
const READS_PER_ACTIVATION: usize = 8;

pub struct WriterDriver {
    pub writer: Writer,
    files: FileThread,
    /// Whether the writer was congested when the workers were last told.
    congested: bool,
}

impl WriterDriver {
    pub fn new(writer: Writer, files: FileThread) -> Self {
        Self { writer, files, congested: false }
    }

    /// Runs the writer for one time slice. `frontier` is `None` once the input has closed.
    pub fn work(
        &mut self,
        frontier: Option<i64>,
        end_of_input: &mut EndOfInputSignal,
        wiring: &mut SinkWiring,
        meter: &Meter,
    ) -> Result<()> {
        self.writer.on_frontier(frontier);
        self.receive_reads(wiring)?;
        if frontier.is_none() {
            end_of_input.deliver(&mut self.writer);
        }
        let began = Instant::now();
        loop {
            let worked = self.writer.work()?;
            // Background work runs one step per activation, so that it delays neither the program nor the next barrier.
            if !worked && self.writer.apply_index_changes()? {
                wiring.write_operator.activate();
            }
            self.run_effects(&mut wiring.control, meter);
            if !worked {
                break;
            } else if began.elapsed() > TIME_SLICE {
                wiring.write_operator.activate();
                break;
            }
        }
        let congested = self.writer.congested();
        if congested != self.congested {
            self.congested = congested;
            wiring.control.broadcast(&SinkMessage::FlowControl(FlowControl::Congested(congested)));
        }
        Ok(())
    }

    fn receive_reads(&mut self, wiring: &SinkWiring) -> Result<()> {
        for result in self.files.results.try_iter().take(READS_PER_ACTIVATION) {
            match result {
                FileReadResult::Scanned(rows) => self.writer.on_rows_scanned(rows),
                FileReadResult::ScanEnded(missing) => self.writer.on_scan_ended(missing),
                FileReadResult::RowsReadBack(epoch, batch) => self.writer.on_rows_read_back(epoch, batch)?,
                FileReadResult::ReadBackEnded => self.writer.on_read_back_ended(),
            }
            wiring.write_operator.activate();
        }
        Ok(())
    }

    fn run_effects(&mut self, control: &mut ControlChannel, meter: &Meter) {
        for effect in self.writer.take_effects() {
            if matches!(effect, WriterEffect::ToCommitter(ToCommitter::Report(_) | ToCommitter::Scanned(_))) {
                control.send(COORDINATOR, SinkMessage::Load(meter.on_report(self.writer.rows.index_size())));
            }
            match effect {
                WriterEffect::ToCommitter(message) => control.send(COORDINATOR, SinkMessage::Committer(message)),
                WriterEffect::ToWriter(worker, message) => control.send(worker, SinkMessage::Writer(message)),
                WriterEffect::Lookup(lookup, layout) => self.files.request(JobRequest::Lookup(lookup, layout)),
                WriterEffect::Job(job, layout) => self.files.request(JobRequest::Job(job, layout)),
                WriterEffect::Write(job) => self.files.send(FileJob::Write(job)),
                WriterEffect::StoreState(updates, frontier) => self.files.send(FileJob::StoreState(updates, frontier)),
                WriterEffect::Scan(scan, layout) => self.files.send(FileJob::Scan(scan, layout)),
                WriterEffect::ReadBack(epoch, files, layout) => {
                    self.files.send(FileJob::ReadBack(epoch, files, layout))
                }
            }
        }
    }
}
