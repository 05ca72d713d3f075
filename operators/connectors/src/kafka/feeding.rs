//! Feeds a topic's unread records to a job.
//!
//! In each epoch every worker reads its partitions with the reader that was planned last. A worker that meets a batch
//! which that reader cannot take stops there, and sends it to worker 0, which plans and reads it as it does a file.

use differential_deltalake_core::error::Result;
use differential_deltalake_delta::maintenance::progress::Progress;

use super::input::TopicInput;
use super::position::shares;
use super::records::RecordBatch;
use super::split::{TopicOutcome, TopicSplit};
use crate::files::feeder::Feeder;
use crate::input_writer::{InputItem, JobContext};
use crate::prepare::FileInput;

impl Feeder {
    /// Feeds the records up to where the topic ended at the last look.
    pub fn feed_topic(
        &mut self,
        nth: usize,
        files: &mut FileInput,
        topic: &mut TopicInput,
        context: &mut JobContext,
    ) -> Result<()> {
        // A position that has only skipped lost records is recorded too.
        let mut is_due = std::mem::take(&mut topic.has_new) || self.writer.keeps_epoch_open;
        while std::mem::take(&mut is_due) || !topic.unread().is_empty() {
            self.writer.reserve_epoch();
            let outcomes = self.read_shares(nth, files, topic, context)?;
            topic.check_same_topic(context.observer)?;
            let mut leftovers = Vec::new();
            for TopicOutcome { rows, next, keys_differ, leftover } in outcomes {
                self.rows += rows;
                topic.position.keys_differ |= keys_differ;
                topic.position.advance(next);
                leftovers.extend(leftover);
            }
            self.end_records(files, topic, context)?;
            for RecordBatch { messages, next, .. } in leftovers {
                self.writer.reserve_epoch();
                self.rejects.add_messages(&topic.address.to_string(), &messages)?;
                if let Some(mut planned) = topic.plan(messages, &mut files.planner, context.observer)? {
                    planned.reader.add_text_columns(&self.text_columns[nth])?;
                    let read = self.read_file(nth, &planned, self.writer.epoch(), context);
                    read.map_err(|error| {
                        planned.part.file.messages.iter().fold(error, |error, own| own.locate(error))
                    })?;
                    self.latest = Some((planned.part, self.writer.epoch()));
                }
                topic.position.advance(next);
                self.end_records(files, topic, context)?;
            }
            if topic.follow && context.observer.interrupted() && !self.writer.keeps_epoch_open {
                break;
            }
        }
        Ok(())
    }

    /// Has every worker read its share of the unread records, and waits for them.
    fn read_shares(
        &mut self,
        nth: usize,
        files: &FileInput,
        topic: &TopicInput,
        context: &mut JobContext,
    ) -> Result<Vec<TopicOutcome>> {
        let needs_worker_0 = |is_of_events: bool| {
            (self.holds_state && (is_of_events || self.counts.is_some()))
                || !files.planner.conventions.untyped.is_empty()
        };
        let mut reader = topic
            .latest
            .clone()
            .filter(|(own, is_of_events)| !own.needs_rules() && !needs_worker_0(*is_of_events))
            .map(|own| own.0);
        if let Some(reader) = &mut reader {
            reader.rejects = false;
            reader.add_text_columns(&self.text_columns[nth])?;
        }
        let (unread, mut lines) = (topic.unread(), Vec::new());
        for (worker, ranges) in shares(&unread, context.worker.peers()) {
            let (epoch, first_line, address, follow) =
                (self.writer.epoch(), self.assigner.take_lines(), topic.address.clone(), topic.follow);
            let split = TopicSplit {
                worker,
                epoch,
                first_line,
                address,
                follow,
                ranges,
                rules: topic.rules(&files.planner),
                reader: reader.clone(),
            };
            self.writer.send_item(nth, InputItem::Topic(split.into()));
            lines.push(first_line);
        }
        let mut outcomes = Vec::new();
        for line in lines {
            outcomes.push(loop {
                if let Some(outcome) = self.assigner.take_records(line) {
                    break outcome?;
                }
                self.writer.wait_for_backpressure(nth, Progress::new("loading", 0, 0), context)?;
                context.worker.step_or_park(Some(std::time::Duration::from_millis(20)));
            });
        }
        Ok(outcomes)
    }

    /// Records the position with the rows so far, and closes their epoch unless it is to stay open.
    fn end_records(&mut self, files: &mut FileInput, topic: &TopicInput, context: &JobContext) -> Result<()> {
        for (source, offset) in files.take_notes().into_iter().chain([(topic.source.clone(), topic.position.offset())])
        {
            self.writer.record_offset(source, offset, context)?;
        }
        topic.meter.on_fed(topic.position.total(), self.writer.epoch() as i64 + 1);
        self.writer.advance_to(self.writer.epoch() + u64::from(!self.writer.keeps_epoch_open));
        Ok(())
    }
}
