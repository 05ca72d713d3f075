//! The checks between the sources of one dataflow: what they must agree on, and what they must not share.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;

use differential_deltalake_core::error::{Result, bail};

#[derive(Default)]
pub struct SourceConstraints {
    /// The names under which sources store their positions in the sinks.
    offset_names: RefCell<HashSet<String>>,
    /// The bucketing of the first source that has `by_bucket`.
    bucketing: OnceCell<String>,
}

impl SourceConstraints {
    /// Fails if another source already stores its position under `name`.
    pub fn reserve_offset_name(&self, name: &str) -> Result<()> {
        if !self.offset_names.borrow_mut().insert(name.into()) {
            bail!(
                Options,
                "two sources of one dataflow read this table, and would share a position; give one a `name`"
            );
        }
        Ok(())
    }

    /// Fails if another source with `by_bucket` is bucketed differently, since equal keys would not meet on one worker.
    pub fn check_bucketing(&self, bucketing: &str) -> Result<()> {
        let first = self.bucketing.get_or_init(|| bucketing.into());
        if first != bucketing {
            bail!(Options, "it has {bucketing}, and another source with `by_bucket` has {first}; bucket them alike");
        }
        Ok(())
    }
}
