//! All that talks to the brokers and the schema registry.

mod batching;
mod consumer;
mod describe;
mod reader;
mod registry;

pub use consumer::Consumer;
pub use reader::RangeReader;
