//! When the committer retries a commit, and when it gives up.

use std::time::Duration;

use differential_deltalake_core::error::{Error, Result, bail, error};

/// How often one version is put without learning whose commit it holds, before the sink gives up.
const MAX_TRIES: u32 = 10;

/// The sink gives up once this many attempts in a row have conflicted, over at least [`MAX_CONFLICT_TIME`].
const MAX_CONFLICTS: u32 = 10;
const MAX_CONFLICT_TIME: Duration = Duration::from_secs(600);

/// The puts of one version that did not clearly succeed.
#[derive(Default)]
pub struct PutRetries {
    tries: u32,
    /// `None` if the store said that the version exists.
    last_error: Option<Error>,
}

impl PutRetries {
    pub fn on_failure(&mut self, error: Option<Error>) {
        self.tries += 1;
        self.last_error = error;
    }

    /// The version holds another writer's commit, so no earlier put can land any more. Counting starts again.
    pub fn on_version_taken(&mut self) {
        self.tries = 0;
    }

    /// How long to wait before `version` is put, or an error if it has been tried too often.
    pub fn backoff(&self, version: u64) -> Result<Duration> {
        if self.tries >= MAX_TRIES {
            let cause = self.last_error.as_ref().map_or("it exists, yet is absent".into(), Error::to_string);
            let error = error!(
                Storage,
                "version {version} could not be committed in {MAX_TRIES} tries ({cause}); once the store works, start \
                 again, which finds out whether it landed"
            );
            return Err(match &self.last_error {
                Some(last) => error.caused_by(last.clone()),
                None => error,
            });
        }
        Ok(Duration::from_millis(if self.tries == 0 { 0 } else { 10 << self.tries }))
    }
}

/// The attempts in a row that were abandoned because they conflicted with other writers' commits.
#[derive(Default)]
pub struct ConflictRetries {
    /// When the first was abandoned, and how many there have been.
    streak: Option<(Duration, u32)>,
}

impl ConflictRetries {
    /// Counts an abandoned attempt. Only a sink whose intervals wait gives up, because a compaction can be dropped.
    pub fn on_conflict(&mut self, now: Duration, intervals_wait: bool) -> Result<()> {
        let (since, count) = self.streak.get_or_insert((now, 0));
        *count += 1;
        if *count >= MAX_CONFLICTS && now.saturating_sub(*since) >= MAX_CONFLICT_TIME && intervals_wait {
            bail!(
                Conflict,
                "other programs changed the table before each of this sink's last {count} attempts to commit; use \
                 smaller epochs, or start again when they are less busy"
            );
        }
        Ok(())
    }

    pub fn reset(&mut self) {
        self.streak = None;
    }
}
