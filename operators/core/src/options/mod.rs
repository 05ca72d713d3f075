//! The options of sinks: typed builder methods, the same as string properties, and their validation.

mod cache;
mod choices;
pub mod columns;
pub mod durations;
mod location;
mod properties;
mod sink;
mod sink_config;
mod spelling;
mod table_layout;
mod validate;

pub use cache::{CacheCounts, FileCache};
pub use choices::{AfterRestore, Compression, Restart, Trigger, WriteMode};
pub use columns::declaration;
pub use location::{TableLocation, without_login};
pub use properties::{count, duration, list, size, switch, texts};
pub use sink::SinkOptions;
pub use sink_config::SinkConfig;
pub use spelling::{set_spelling, spell, spell_option, widening_remedy};
pub use validate::{
    CLEAN_LOG, CONSTRAINT_PREFIX, ENABLE_LOCAL_TIMES, ENABLE_ROW_TRACKING, ENABLE_VARIANTS, ENABLE_WIDENING,
    FILE_RETENTION, LOG_RETENTION, RETENTIONS, check_sizes, constraints_among, distinct,
};

/// The `app_id` of a stream that was given none.
pub const DEFAULT_APP_ID: &str = "default";

pub const DEFAULT_FILE_SIZE: u64 = 128 << 20;
pub const DEFAULT_FILES_WITH_VECTORS: usize = 399;
pub const DEFAULT_MEMORY: u64 = 512 << 20;

pub fn strings(names: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    names.into_iter().map(Into::into).collect()
}
