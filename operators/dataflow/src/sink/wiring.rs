//! The channels and activators that connect one worker's side of a sink to everything else.

use std::rc::Rc;

use crossbeam_channel::Receiver;
use timely::scheduling::Activator;

use super::io::{IoEvent, IoEventSender};
use crate::cluster::failure_watch::FailureWatcher;
use crate::context::DataflowContext;
use crate::control_channel::ControlChannel;

pub struct SinkWiring {
    pub worker: usize,
    pub workers: usize,
    pub control: ControlChannel,
    pub io_sender: IoEventSender,
    pub io_events: Receiver<IoEvent>,
    pub route_operator: Activator,
    pub write_operator: Activator,
    pub watcher: FailureWatcher,
    pub context: Rc<DataflowContext>,
}
