//! The library's own tokio runtime, and the threads that wait on it.
//!
//! Only threads that the library started ever block on the runtime. So users need no runtime, and may also call the
//! library from inside one of their own.

use std::sync::OnceLock;
use std::thread::{Builder, JoinHandle};

use differential_deltalake_core::error::{ErrorKind, Result, catch_panic, error};
use tokio::runtime::{Handle, Runtime};

pub fn handle() -> Result<Handle> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let runtime = RUNTIME.get_or_init(|| {
        let threads = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("ddlake-io")
            .enable_all()
            .build()
    });
    runtime.as_ref().map(|runtime| runtime.handle().clone()).map_err(no_thread)
}

fn no_thread(cause: &std::io::Error) -> differential_deltalake_core::error::Error {
    error!(Aborted, "no thread could be started ({cause}); raise the limit on threads or open files")
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    Builder::new().name(name.into()).spawn(work).map_err(|cause| no_thread(&cause))
}

/// Runs work that blocks on the runtime in a new thread, because the calling thread may belong to another runtime.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_own_threads([work]).map(|mut results| results.remove(0))
}

/// As [`on_own_thread`], for several pieces of work at once.
pub fn on_own_threads<T: Send>(all: impl IntoIterator<Item = impl FnOnce() -> Result<T> + Send>) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let spawn = |work| Builder::new().spawn_scoped(scope, || catch_panic(ErrorKind::Table, work));
        let threads: Vec<_> = all.into_iter().map(spawn).collect();
        let results = threads.into_iter().map(|thread| {
            thread.map_err(|cause| no_thread(&cause))?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        results.collect()
    })
}

/// The wall clock, in milliseconds since 1970.
pub fn now() -> i64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}
