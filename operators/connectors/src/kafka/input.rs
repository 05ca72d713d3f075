//! What worker 0 knows of a job's input that is a topic: how far it is read, and how its records are.

use std::collections::BTreeMap;
use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;

use differential_deltalake_core::error::{ErrorKind, Result, bail, error};
use differential_deltalake_core::options::spell;
use differential_deltalake_dataflow::metrics::backlog::InputMeter;
use differential_deltalake_delta::runtime;
use differential_deltalake_formats::{InputReader, Messages, OnChanged, RecordPart};

use super::client::Consumer;
use super::options::TopicAddress;
use super::position::{Ranges, TopicPosition, TopicState};
use super::records::{RecordRules, Tombstones};
use super::split::SharedReader;
use crate::files::input_file::{FileRange, InputFile};
use crate::files::plan::{FilePlanner, PlannedFile};
use crate::files::rejects::Rejects;
use crate::job::{Job, Observer};
use crate::prepare::check_events;

/// Types are inferred from this many records of each partition, up to these totals.
const SAMPLE_RECORDS: i64 = 10_000;
const SAMPLE_TOTAL: (usize, usize) = (200_000, 256 << 20);

pub struct TopicInput {
    pub address: TopicAddress,
    consumer: Consumer,
    /// The name of its offset.
    pub source: String,
    pub position: TopicPosition,
    /// The position as the table has it, if the job goes on from there.
    stored: Option<TopicPosition>,
    state: Option<TopicState>,
    pub follow: bool,
    /// Whether a row that has only its key would reach the sink.
    can_delete: bool,
    /// Whether the last look at the topic failed.
    is_away: bool,
    /// The reader of the records that were planned last, and whether they were change events.
    pub latest: Option<(InputReader, bool)>,
    /// Whether the topic has had unread records in this run.
    pub has_new: bool,
    pub meter: InputMeter,
}

impl TopicInput {
    /// `offsets` are the stream's, if the job skips what it has read.
    pub fn new(
        url: &str,
        job: &Job,
        planner: &FilePlanner,
        offsets: Option<&BTreeMap<String, String>>,
        meter: InputMeter,
        follow: bool,
    ) -> Result<Self> {
        let (address, settings) = (TopicAddress::parse(url)?, &planner.settings);
        let (files, prefix) = (&settings.files, TopicPosition::prefix(&planner.selector.reader.0));
        if files.epoch_column.is_some() || files.name_column.is_some() || settings.sink.replace_partitions {
            bail!(
                Options,
                "{} are for files; leave them out",
                spell("`file.epoch_column`, `file.name_column` and `replace_partitions`")
            );
        }
        let source = format!("{prefix}{}", address.name);
        let stored = offsets.map(|offsets| TopicPosition::find(offsets, &source)).transpose()?;
        let other = offsets.iter().flat_map(|own| own.keys()).find_map(|own| own.strip_prefix(&prefix));
        if let Some(other) = other.filter(|_| settings.restores_view() && stored == Some(TopicPosition::default()))
            && files.on_changed != OnChanged::Add
        {
            let remedy =
                "give `file.on_changed = add` if its records add to those, or run once with `on_restart = reconcile`";
            bail!(Data, "`{}` was the topic {other}, and is now another; {}", planner.selector.reader.0, spell(remedy));
        }
        Ok(Self {
            consumer: Consumer::new(&address, &settings.topic)?,
            position: stored.clone().unwrap_or_default(),
            address,
            source,
            stored,
            state: None,
            follow,
            is_away: false,
            can_delete: job.sources_of(&settings.sink.merge_keys).is_some()
                && !job.query.as_ref().is_some_and(|query| query.drops_rows()),
            latest: None,
            has_new: false,
            meter,
        })
    }

    pub fn unread(&self) -> Ranges {
        self.position.unread(|partition| Some(self.state.as_ref()?.ranges.get(&partition)?.end))
    }

    /// Whether the topic still has all that `offsets` say was read of it.
    pub fn is_retained(&self, offsets: &BTreeMap<String, String>) -> bool {
        let own = TopicPosition::find(offsets, &self.source);
        own.is_ok_and(|own| self.state.as_ref().is_some_and(|state| own.is_retained(state)))
    }

    /// Refuses to go on if another run has read the topic since this one looked at the table.
    pub fn check_claimed(&self, offsets: &BTreeMap<String, String>) -> Result<()> {
        if self.stored.is_some() && self.stored != Some(TopicPosition::find(offsets, &self.source)?) {
            bail!(Conflict, "another run read {} while this one was starting; run it again", self.address);
        }
        Ok(())
    }

    /// Makes a request. A job that follows the topic repeats it, through an outage of the brokers.
    fn ask<T>(&mut self, request: impl Fn(&Consumer) -> Result<T>, observer: &dyn Observer) -> Result<T> {
        loop {
            match request(&self.consumer).map_err(|error| error.at(&self.address)) {
                Err(error)
                    if error.kind() == ErrorKind::Storage
                        && self.follow
                        && self.state.is_some()
                        && !observer.interrupted() =>
                {
                    if !std::mem::replace(&mut self.is_away, true) {
                        observer.note(&format!("trying again, after this: {error}"));
                    }
                    std::thread::sleep(std::time::Duration::from_millis(200));
                }
                answer => return answer.inspect(|_| self.is_away = false),
            }
        }
    }

    /// Refuses records that may have come from another topic of the same name.
    pub fn check_same_topic(&mut self, observer: &dyn Observer) -> Result<()> {
        let (id, _) = self.ask(Consumer::describe, observer)?;
        if !self.position.is_of(&id) {
            bail!(
                Conflict,
                "{} was made anew while it was being read; start again, which says how to go on",
                self.address
            );
        }
        Ok(())
    }

    /// Looks where the partitions end. Until the job has begun, it also plans its columns from the first unread records.
    pub fn poll(&mut self, planner: &mut FilePlanner, observer: &dyn Observer) -> Result<()> {
        if self.state.is_none() || self.follow {
            let state = self.ask(Consumer::state, observer)?;
            let followed = self.position.follow(&state, planner.settings.topic.skips_lost);
            if let Some(loss) = followed.map_err(|error| error.at(&self.address))? {
                observer.note(&format!("{}: {loss}, and the load goes on", self.address));
                self.has_new = true;
                self.meter.start("offsets", self.position.total());
            } else if self.state.is_none() {
                self.meter.start("offsets", self.position.total());
            }
            self.meter.on_end(state.total());
            self.state = Some(state);
        }
        let (mut ranges, consumer) = (self.unread(), SharedReader::default());
        while self.latest.is_none() && !planner.selector.has_begun && !ranges.is_empty() {
            let (most_records, most_bytes) = SAMPLE_TOTAL;
            let rules = RecordRules { most_records, most_bytes, ..self.rules(planner) };
            let first =
                ranges.iter().map(|(own, range)| (*own, range.start..range.end.min(range.start + SAMPLE_RECORDS)));
            let (first, topic, mut sample) =
                (first.collect(), (&self.address, &planner.settings.topic, false), Default::default());
            runtime::on_own_thread(|| {
                consumer.read(topic, (&first, &rules), &mut |batch| {
                    sample = batch;
                    Ok(sample.messages.origins.is_empty())
                })
            })?;
            ranges.iter_mut().for_each(|(own, range)| range.start = sample.next[own]);
            ranges.retain(|_, range| !range.is_empty());
            if sample.messages.origins.is_empty() && !self.has_new {
                self.position.advance(sample.next);
                self.meter.on_fed(self.position.total(), i64::MIN);
                continue;
            } else if planner.settings.files.rejects.is_none() {
                Rejects::new(None, None).add_messages(&self.address.to_string(), &sample.messages)?;
            }
            self.has_new = true;
            if let Some(oldest) = sample.messages.origins.iter().filter_map(|record| record.time).min() {
                self.meter.on_arrival(self.position.total(), oldest);
            }
            self.plan(sample.messages, planner, observer)?;
        }
        Ok(())
    }

    pub fn rules(&self, planner: &FilePlanner) -> RecordRules {
        let (settings, events) = (&planner.settings, &planner.events);
        let tombstones = match () {
            () if !events.is_upsert => Tombstones::Skip,
            () if !self.can_delete => Tombstones::Refuse,
            () => {
                let (keys, others) = (events.keys.clone(), events.sequence.clone());
                Tombstones::Delete { keys, others, keys_differ: self.position.keys_differ }
            }
        };
        let column = settings.topic.columns.get(&RecordPart::Key);
        let needs_keys = events.is_upsert && column.is_some_and(|name| planner.is_direct() && planner.is_key(name));
        RecordRules { needs_keys, ..RecordRules::new(tombstones, column.is_some()) }
    }

    /// Plans some records as a file. `None` if no record so far has had a column.
    pub fn plan(
        &mut self,
        messages: Messages,
        planner: &mut FilePlanner,
        observer: &dyn Observer,
    ) -> Result<Option<PlannedFile>> {
        let no_room = |cause| error!(Storage(cause), "cannot keep records in a temporary file ({cause}); check TMPDIR");
        let (mut copy, messages) = (tempfile::NamedTempFile::new().map_err(no_room)?, Arc::new(messages));
        copy.write_all(messages.text.as_bytes()).map_err(no_room)?;
        let file = InputFile::of_messages(self.address.to_string(), copy.into_temp_path(), messages.clone());
        let planned =
            planner.plan(vec![FileRange::whole(Rc::new(file))], observer).map_err(|error| messages.locate(error));
        let Some(mut planned) = planned?.pop() else { return Ok(None) };
        if planned.is_of_events {
            check_events(planner, &planned)?;
            if planner.events.is_upsert && self.can_delete && planner.events.keys.is_empty() {
                bail!(Options, "{} holds change events; name their table's primary key in `merge_keys`", self.address);
            }
            if planned.has_truncate && self.state.as_ref().is_some_and(|own| own.ranges.len() > 1) {
                bail!(
                    Data,
                    "{} has a truncate event, whose place among the other partitions' events is unknown; have the \
                     connector write a new snapshot to a topic with one partition, and load that into a new table",
                    self.address
                );
            }
            if planner.events.refuses_repeats {
                bail!(
                    Options,
                    "{} holds change events, which their connector may send again, and which would then count twice; load \
                     them into a table with `merge_keys`, and use that as the input, or {}",
                    self.address,
                    spell("give `file.on_duplicate = load` if each is sent exactly once")
                );
            }
        }
        self.latest = Some((planned.reader.clone(), planned.is_of_events));
        planned.reader.messages = Some(messages);
        Ok(Some(planned))
    }
}
