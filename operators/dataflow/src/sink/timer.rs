//! The committer's clock, and the timer that wakes it.

use std::time::{Duration, Instant, SystemTime};

use timely::scheduling::Activator;

const MAX_WAIT: Duration = Duration::from_secs(3600);

/// Time since 1970 that never goes back: the wall time at the start, plus monotonic time since.
pub struct MonotonicClock {
    wall_time_at_start: Duration,
    started: Instant,
}

impl MonotonicClock {
    pub fn start() -> Self {
        // A system clock that is set before 1970 counts as 1970, which still measures intervals correctly.
        Self { wall_time_at_start: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), started: Instant::now() }
    }

    pub fn now(&self) -> Duration {
        self.wall_time_at_start + self.started.elapsed()
    }
}

/// Wakes an operator at a deadline.
#[derive(Default)]
pub struct WakeTimer {
    fires_at: Option<Duration>,
}

impl WakeTimer {
    /// Timely cannot cancel a timer, so a new one is set only if no pending one fires in time.
    pub fn schedule(&mut self, due: Duration, now: Duration, operator: &Activator) {
        if self.fires_at.is_none_or(|fires_at| fires_at <= now || due < fires_at) {
            let wait = due.saturating_sub(now).min(MAX_WAIT);
            self.fires_at = Some(now + wait);
            operator.activate_after(wait);
        }
    }
}
