//! What the tests share.

mod drive;
#[path = "../../../operators/engine/src/simulation/model.rs"]
pub mod model;
mod programs;
mod reading;
pub mod spy;
mod table;

pub use differential_deltalake::{
    Cluster, Delete, DeltaSink, EpochVersion, Error, ErrorKind, History, Optimize, Restart, Restore, SinkDelta,
    SinkOptions, SinkSummary, SourceDelta, SourceOptions, SourceSummary, TableLocation, Trigger, Vacuum, Verify,
    WriteMode,
};
pub use drive::*;
pub use programs::*;
pub use reading::*;
pub use table::*;

/// Fails unless `result` is an error of `kind` whose message has all of `words`.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, words: &[&str]) {
    let error = result.expect_err("it should have been refused");
    assert_eq!(error.kind(), kind, "{error}");
    assert_says(&error.to_string(), words);
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in: {text}");
    }
}
