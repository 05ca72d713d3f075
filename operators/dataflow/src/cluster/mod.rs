//! Runs timely workers so that a failure anywhere ends as an error everywhere.

mod connection;
pub mod failure_watch;
mod joining;
mod link;
mod secret;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, unbounded};
use differential_deltalake_core::error::{Error, Result, bail, error, panic_text};
use differential_deltalake_delta::runtime;
use failure_watch::{ErrorOrigin, FailureWatch};
use joining::ClusterPosition;
use secret::Secret;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::{AllocatorBuilder, ProcessBuilder};
use timely::communication::{Config, Hooks};
use timely::worker::Worker;

/// After a failure, how long the other workers get to stop by themselves. They get as long again after being told to.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// The timely workers of a program: threads in one process, or in several.
///
/// It does what `timely::execute` does, and sinks work under either. A `Cluster` also returns the workers' results as
/// one `Result`. If a process dies, freezes or never starts, it returns an error within
/// [`peer_timeout`](Self::peer_timeout), where timely would panic or wait forever.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cluster {
    workers: usize,
    addresses: Vec<String>,
    process: usize,
    timeout: Duration,
    secret: Option<Secret>,
}

/// What a worker's thread reports.
enum WorkerReport<R, E> {
    Returned(usize, Result<R, E>),
    Panicked(Error),
    /// Every worker's dataflows have ended, and every connection has closed.
    AllEnded,
}

impl Cluster {
    /// One process of `workers` threads.
    pub fn new(workers: usize) -> Self {
        let secret = std::env::var_os(secret::VARIABLE)
            .filter(|secret| !secret.is_empty())
            .map(|secret| Secret(secret.into_encoded_bytes()));
        Self { workers, addresses: Vec::new(), process: 0, timeout: Duration::from_secs(60), secret }
    }

    /// Parses timely's flags: `-w` workers, `-n` processes, `-p` this process and `-h` a host file. Arguments that are
    /// not flags are left to the program.
    pub fn from_args(args: impl IntoIterator<Item = String>) -> Result<Self> {
        let config = Config::from_args(args.into_iter());
        Ok(
            match config
                .map_err(|cause| error!(Options(cause), "bad timely flags ({cause}); they are -w, -n, -p and -h"))?
                .0
            {
                Config::Thread => Self::new(1),
                Config::Process(workers) | Config::ProcessBinary(workers) => Self::new(workers),
                Config::Cluster { threads, process, addresses, .. } => Self::new(threads).processes(addresses, process),
            },
        )
    }

    /// Makes this process number `process` among those at `addresses`, each a `host:port`. Give every process the same
    /// list.
    pub fn processes(mut self, addresses: impl IntoIterator<Item = impl Into<String>>, process: usize) -> Self {
        (self.addresses, self.process) = (addresses.into_iter().map(Into::into).collect(), process);
        self
    }

    /// Like [`processes`](Self::processes), with the first `count` lines of a host file, or with local ports if there
    /// is none.
    #[doc(hidden)]
    pub fn hosts(self, file: Option<&std::path::Path>, count: usize, process: usize) -> Result<Self> {
        /// The same default as timely's.
        const FIRST_PORT: usize = 2101;
        let Some(file) = file else {
            return Ok(self.processes((0..count).map(|nth| format!("127.0.0.1:{}", FIRST_PORT + nth)), process));
        };
        let name = file.display();
        let text = std::fs::read_to_string(file)
            .map_err(|e| error!(Options(e), "cannot read {name} ({e}); check the path"))?;
        let addresses: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).take(count).collect();
        if addresses.len() < count {
            bail!(Options, "{name} names {} of {count} processes; give each a line of host:port", addresses.len());
        }
        Ok(self.processes(addresses, process))
    }

    /// The secret that all the processes share, of 16 characters or more. With one, they accept only each other, and
    /// encrypt their connections with TLS. It is required unless every address is a loopback address.
    ///
    /// Default: the environment variable `DDLAKE_CLUSTER_SECRET`.
    pub fn secret(mut self, secret: impl Into<String>) -> Self {
        self.secret = Some(Secret(secret.into().into_bytes()));
        self
    }

    #[doc(hidden)]
    pub fn workers_per_process(&self) -> usize {
        self.workers
    }

    #[doc(hidden)]
    pub fn process(&self) -> usize {
        self.process
    }

    /// The number of workers in all processes.
    #[doc(hidden)]
    pub fn workers(&self) -> usize {
        self.workers * self.addresses.len().max(1)
    }

    /// How long a process may take to join, or be silent, before the others stop. Default: 60 seconds.
    ///
    /// A busy worker is not silent: heartbeats have their own thread.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.clamp(Duration::from_millis(100), Duration::from_secs(1 << 24));
        self
    }

    /// Runs `program` on each of this process's workers. Returns their results in worker order, or the error that
    /// caused a failure.
    pub fn run<R, E>(self, program: impl Fn(&mut Worker) -> Result<R, E> + Send + Sync + 'static) -> Result<Vec<R>, E>
    where
        R: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let (watch, (report, reports)) = (FailureWatch::default(), unbounded());
        let (allocators, network, disconnect) = self.connect(&watch)?;
        let mut config = timely::WorkerConfig::default();
        config.set(failure_watch::KEY.into(), watch.clone());
        let (all_ended, worker_watch) = (report.clone(), watch.clone());
        // A report cannot be sent once this function has returned. Its result is settled by then, so the error is
        // dropped.
        let guards = timely::execute::execute_from(allocators, network, config, move |worker| {
            let index = worker.index();
            let ran = catch_unwind(AssertUnwindSafe(|| {
                report.send(WorkerReport::Returned(index, program(worker))).unwrap_or_default();
                while worker.has_dataflows() && worker_watch.lost().is_none() {
                    worker.step_or_park(Some(Duration::from_millis(100)));
                }
            }));
            if let Err(panic) = ran {
                let error = error!(Aborted, "worker {index} panicked: {}", panic_text(&*panic));
                report.send(WorkerReport::Panicked(error)).unwrap_or_default();
            }
            for dataflow in worker.installed_dataflows() {
                worker.drop_dataflow(dataflow);
            }
        });
        let guards = guards.map_err(|cause| error!(Aborted(cause), "the workers cannot start ({cause}); use fewer"))?;
        runtime::spawn("ddlake-cluster", move || {
            guards.join();
            all_ended.send(WorkerReport::AllEnded).unwrap_or_default();
        })?;

        let (mut results, mut failures) = (Vec::new(), Vec::<(ErrorOrigin, E)>::new());
        let mut deadline: Option<Instant> = None;
        loop {
            match reports.recv_timeout(Duration::from_millis(20)) {
                Ok(WorkerReport::Returned(index, Ok(result))) => results.push((index, result)),
                Ok(WorkerReport::Returned(index, Err(error))) => failures.push((watch.error_origin(index), error)),
                Ok(WorkerReport::Panicked(error)) => {
                    watch.fail_all(error.clone());
                    failures.push((ErrorOrigin::Own, error.into()));
                }
                Ok(WorkerReport::AllEnded) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {}
            }
            let lost = watch.lost().is_some();
            let all_returned = results.len() + failures.len() >= self.workers;
            if lost || !failures.is_empty() {
                let overdue = *deadline.get_or_insert(Instant::now() + GRACE_PERIOD) <= Instant::now();
                if lost && (all_returned || overdue) {
                    break;
                } else if overdue {
                    // A worker that failed before it built its sink cannot tell the others itself.
                    watch.fail_all(error!(
                        Aborted,
                        "another worker failed, so nothing more is committed; see its error"
                    ));
                    deadline = None;
                }
            }
        }
        if watch.lost().is_some() {
            disconnect();
        }
        if let Some((_, error)) = failures.into_iter().min_by_key(|(origin, _)| *origin) {
            return Err(error);
        }
        if let Some(error) = watch.lost().filter(|_| results.len() < self.workers) {
            return Err(error.into());
        }
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// Returns the workers' allocators, a guard that keeps the network alive, and a function that disconnects it.
    fn connect(&self, watch: &FailureWatch) -> Result<Connected> {
        let Self { workers, process, timeout, ref addresses, ref secret } = *self;
        let count = addresses.len().max(1);
        if workers == 0 {
            bail!(Options, "a process cannot have 0 workers; give it one or more");
        } else if process >= count {
            bail!(Options, "there is no process {process} among {count}; count from 0");
        }
        let failed = |cause: String| error!(Aborted(cause), "the workers cannot be connected ({cause}); start again");
        if addresses.len() <= 1 {
            let (allocators, network) = Config::Process(workers).try_build().map_err(failed)?;
            return Ok((allocators, network, Box::new(|| ())));
        }
        let connections =
            ClusterPosition { addresses, process, workers, timeout, secret: secret.as_ref() }.connect(watch)?;
        let breakers: Vec<_> = connections.iter().flatten().map(|connection| connection.breaker()).collect();
        let hooks = Hooks::default();
        let threads = ProcessBuilder::new_typed_vector(workers, hooks.refill.clone(), hooks.spill.clone());
        let (allocators, network) = initialize_networking_from_sockets(threads, connections, process, workers, hooks)
            .map_err(|cause| failed(cause.to_string()))?;
        let allocators = allocators.into_iter().map(AllocatorBuilder::Tcp).collect();
        Ok((
            allocators,
            Box::new(network),
            Box::new(move || {
                for breaker in &breakers {
                    breaker();
                }
            }),
        ))
    }
}

type Connected = (Vec<AllocatorBuilder>, Box<dyn Any + Send>, Box<dyn Fn()>);
