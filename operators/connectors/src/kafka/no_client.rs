//! Takes the client's place without the feature `kafka`. Neither type has a value, so only their constructors can run.

use differential_deltalake_core::error::{Error, Result, error};

use super::options::{TopicAddress, TopicOptions};
use super::position::{Ranges, TopicState};
use super::records::{RecordBatch, RecordRules};

fn missing() -> Error {
    error!(Options, "reading a topic needs the cargo feature `kafka`; turn it on")
}

pub enum Consumer {}

impl Consumer {
    pub fn new(_: &TopicAddress, _: &TopicOptions) -> Result<Self> {
        Err(missing())
    }

    pub fn describe(&self) -> Result<(String, usize)> {
        match *self {}
    }

    pub fn state(&self) -> Result<TopicState> {
        match *self {}
    }
}

pub enum RangeReader {}

impl RangeReader {
    pub fn new(_: &TopicAddress, _: &TopicOptions, _: bool) -> Result<Self> {
        Err(missing())
    }

    pub fn read(&mut self, _: &Ranges, _: &RecordRules, _: &mut dyn FnMut(RecordBatch) -> Result<bool>) -> Result<()> {
        match *self {}
    }
}
