//! How the processes of a cluster find and accept each other.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail, error};

use super::connection::Connection;
use super::failure_watch::FailureWatch;
use super::link::Link;
use super::secret::{Secret, Tls, VARIABLE};

const GREETING: &str = "differential-deltalake";
const GREETING_SIZE: usize = 96;
const POLL: Duration = Duration::from_millis(20);

/// This process's place in a cluster.
pub struct ClusterPosition<'a> {
    pub addresses: &'a [String],
    pub process: usize,
    pub workers: usize,
    pub timeout: Duration,
    pub secret: Option<&'a Secret>,
}

impl ClusterPosition<'_> {
    /// Connects to every other process. Each dials those before it.
    pub fn connect(&self, watch: &FailureWatch) -> Result<Vec<Option<Connection>>> {
        let (own, tls) = (&self.addresses[self.process], self.tls()?);
        // Whether some connection began and failed, as it does between processes whose secrets differ.
        let mut was_refused = false;
        let deadline = Instant::now() + self.timeout;
        let mut connections: Vec<Option<Connection>> = self.addresses.iter().map(|_| None).collect();
        let listener = TcpListener::bind(own).and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        let listener =
            listener.map_err(|cause| error!(Options(cause), "cannot listen on {own} ({cause}); correct the hosts"))?;
        while let Some(missing) =
            (0..connections.len()).find(|peer| *peer != self.process && connections[*peer].is_none())
        {
            if Instant::now() > deadline {
                let (address, waited) = (&self.addresses[missing], humantime::format_duration(self.timeout));
                let secrets = if was_refused { ", and give them all the same secret" } else { "" };
                bail!(
                    Aborted,
                    "process {missing} ({address}) did not join within {waited}; start every process{secrets}"
                );
            }
            let socket = if missing < self.process {
                dial(&self.addresses[missing], self.timeout)
            } else {
                listener.accept().map(|(socket, _)| socket)
            };
            // Ignore a connection that does not complete the handshake, such as a port scan.
            let wait =
                if missing < self.process { deadline.saturating_duration_since(Instant::now()) } else { 100 * POLL };
            match socket.map(|socket| self.handshake(socket, tls.as_ref(), missing < self.process, wait.max(POLL))) {
                Ok(Ok((greeting, link))) => {
                    let peer = self.check(&greeting, &connections)?;
                    connections[peer] = Some(Connection::new(
                        link,
                        format!("process {peer} ({})", self.addresses[peer]),
                        self.timeout,
                        watch,
                    )?);
                }
                Ok(Err(cause)) if missing < self.process && has_other_key(&cause) => {
                    let address = &self.addresses[missing];
                    bail!(Options, "process {missing} ({address}) has another secret; give every process the same one");
                }
                failed => {
                    was_refused |= failed.is_ok();
                    std::thread::sleep(POLL);
                }
            }
        }
        Ok(connections)
    }

    /// `None` if the cluster has no secret, which is allowed only on loopback.
    fn tls(&self) -> Result<Option<Tls>> {
        let is_loopback = |address: &&String| {
            address.to_socket_addrs().is_ok_and(|mut found| found.all(|own| own.ip().is_loopback()))
        };
        match (self.secret, self.addresses.iter().find(|address| !is_loopback(address))) {
            (Some(secret), _) => Tls::new(secret).map(Some),
            (None, None) => Ok(None),
            (None, Some(address)) => bail!(
                Options,
                "{address} is not a loopback address, so the cluster needs a secret; make one with `openssl rand -hex 32`, \
                 and give it to every process in the environment variable {VARIABLE}"
            ),
        }
    }

    /// Describes the settings that all processes must agree on.
    fn terms(&self) -> String {
        format!("version {}, {} processes of {} workers", env!("CARGO_PKG_VERSION"), self.addresses.len(), self.workers)
    }

    /// Exchanges greetings, and returns the peer's process number and terms.
    fn handshake(
        &self,
        socket: TcpStream,
        tls: Option<&Tls>,
        has_dialled: bool,
        wait: Duration,
    ) -> io::Result<((usize, String), Link)> {
        let session = tls.map(|tls| tls.session(has_dialled)).transpose().map_err(io::Error::other)?;
        let link = Link::new(socket, session, Instant::now() + wait)?;
        link.socket.set_read_timeout(Some(wait))?;
        let ours = format!("{GREETING} {} {}", self.process, self.terms());
        link.write(&mut [IoSlice::new(&format!("{ours:GREETING_SIZE$}").as_bytes()[..GREETING_SIZE])])?;
        let mut theirs = [0; GREETING_SIZE];
        (&link).read_exact(&mut theirs)?;
        let theirs = String::from_utf8_lossy(&theirs);
        let parts = theirs.strip_prefix(GREETING).and_then(|rest| rest.trim().split_once(' '));
        let greeting = parts.and_then(|(peer, terms)| Some((peer.parse().ok()?, terms.into())));
        Ok((greeting.ok_or(ErrorKind::InvalidData)?, link))
    }

    fn check(&self, (peer, terms): &(usize, String), connections: &[Option<Connection>]) -> Result<usize> {
        if *terms != self.terms() {
            let (process, ours) = (self.process, self.terms());
            bail!(Options, "process {peer} has {terms}, and process {process} has {ours}; start them all alike");
        }
        if *peer == self.process || !matches!(connections.get(*peer), Some(None)) {
            bail!(Options, "two processes say that they are process {peer}; give each its own number");
        }
        Ok(*peer)
    }
}

fn has_other_key(cause: &io::Error) -> bool {
    matches!(cause.get_ref().and_then(|cause| cause.downcast_ref()), Some(rustls::Error::InvalidCertificate(_)))
}

fn dial(address: &str, timeout: Duration) -> io::Result<TcpStream> {
    let mut sockets =
        address.to_socket_addrs()?.map(|address| TcpStream::connect_timeout(&address, timeout.min(100 * POLL)));
    sockets.find(Result::is_ok).unwrap_or_else(|| Err(ErrorKind::NotConnected.into()))
}
