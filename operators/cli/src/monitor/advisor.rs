//! Runs `Advise` for the page. A review lists the table's whole folder, so it is made only while someone looks at the table.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_delta::maintenance::advise::{Advise, Finding};
use differential_deltalake_delta::runtime;

/// The least pause after a review, and how many times the review's duration it lasts if that is longer.
const PAUSE: Duration = Duration::from_secs(30);
const PAUSE_FACTOR: u32 = 50;

pub struct Review {
    /// When it began, in milliseconds since 1970.
    pub time: i64,
    pub findings: Result<Vec<Finding>>,
}

pub struct Advisor {
    requests: SyncSender<()>,
    latest: Arc<Mutex<Option<Arc<Review>>>>,
}

impl Advisor {
    pub fn spawn(location: TableLocation) -> Result<Self> {
        let ((requests, queue), latest) = (sync_channel(1), Arc::<Mutex<_>>::default());
        let shared = latest.clone();
        runtime::spawn("ddlake-advise", move || {
            while queue.recv().is_ok() {
                let began = Instant::now();
                let review = Review { time: runtime::now(), findings: Advise::new(location.clone()).run() };
                *shared.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(review));
                std::thread::sleep(PAUSE.max(PAUSE_FACTOR * began.elapsed()));
            }
        })?;
        Ok(Self { requests, latest })
    }

    /// Returns the latest review, and asks for a new one.
    pub fn review(&self) -> Option<Arc<Review>> {
        // It fails if a request is waiting already.
        self.requests.try_send(()).unwrap_or_default();
        self.latest.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
