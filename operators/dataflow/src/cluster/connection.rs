//! The TCP connections under timely, with a deadline on connecting and on silence.
//!
//! Timely's own connections wait forever on a peer that is absent or frozen, and panic when one dies. These connections
//! carry timely's bytes in frames, and a background thread sends heartbeats between the frames. So a busy worker is
//! never mistaken for a lost one.

use std::io::{self, BufReader, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_delta::runtime;
use timely::communication::allocator::zero_copy::stream::Stream;

use super::failure_watch::FailureWatch;

/// A frame starts with its length. These two lengths are reserved for frames without a payload.
const HEARTBEAT: u32 = 0;
const GOODBYE: u32 = u32::MAX;
const MAX_FRAME_SIZE: usize = 1 << 20;

const GREETING: &str = "differential-deltalake";
const GREETING_SIZE: usize = 96;
const POLL: Duration = Duration::from_millis(20);

/// This process's place in a cluster.
pub struct ClusterPosition<'a> {
    pub addresses: &'a [String],
    pub process: usize,
    pub workers: usize,
    pub timeout: Duration,
}

impl ClusterPosition<'_> {
    /// Connects to every other process. Each dials those before it.
    pub fn connect(&self, watch: &FailureWatch) -> Result<Vec<Option<Connection>>> {
        let own = &self.addresses[self.process];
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
                bail!(Aborted, "process {missing} ({address}) did not join within {waited}; start every process");
            }
            let socket = if missing < self.process {
                dial(&self.addresses[missing], self.timeout)
            } else {
                listener.accept().map(|(socket, _)| socket)
            };
            // Ignore a connection that does not complete the handshake, such as a port scan.
            let wait =
                if missing < self.process { deadline.saturating_duration_since(Instant::now()) } else { 100 * POLL };
            match socket.and_then(|socket| Ok((self.handshake(&socket, wait.max(POLL))?, socket))) {
                Ok((greeting, socket)) => {
                    let peer = self.check(&greeting, &connections)?;
                    connections[peer] = Some(Connection::new(socket, peer, self, watch)?);
                }
                Err(_) => std::thread::sleep(POLL),
            }
        }
        Ok(connections)
    }

    /// Describes the settings that all processes must agree on.
    fn terms(&self) -> String {
        format!("version {}, {} processes of {} workers", env!("CARGO_PKG_VERSION"), self.addresses.len(), self.workers)
    }

    /// Exchanges greetings, and returns the peer's process number and terms.
    fn handshake(&self, mut socket: &TcpStream, wait: Duration) -> io::Result<(usize, String)> {
        socket.set_nonblocking(false)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(wait))?;
        let ours = format!("{GREETING} {} {}", self.process, self.terms());
        socket.write_all(&format!("{ours:GREETING_SIZE$}").as_bytes()[..GREETING_SIZE])?;
        let mut theirs = [0; GREETING_SIZE];
        socket.read_exact(&mut theirs)?;
        let theirs = String::from_utf8_lossy(&theirs);
        let parts = theirs.strip_prefix(GREETING).and_then(|rest| rest.trim().split_once(' '));
        parts.and_then(|(peer, terms)| Some((peer.parse().ok()?, terms.into()))).ok_or(ErrorKind::InvalidData.into())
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

fn dial(address: &str, timeout: Duration) -> io::Result<TcpStream> {
    let mut sockets =
        address.to_socket_addrs()?.map(|address| TcpStream::connect_timeout(&address, timeout.min(100 * POLL)));
    sockets.find(Result::is_ok).unwrap_or_else(|| Err(ErrorKind::NotConnected.into()))
}

struct SharedSocket {
    socket: TcpStream,
    /// Locked while a frame is written. False once nothing more may be written.
    open: Mutex<bool>,
    /// The peer's name in error messages.
    name: String,
    timeout: Duration,
    watch: FailureWatch,
}

impl SharedSocket {
    /// Writes one frame. A failed write is not reported here, because the reading side reports the cause.
    fn send(&self, length: u32, bytes: &[u8]) {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let header = length.to_le_bytes();
        let mut frame = [IoSlice::new(&header), IoSlice::new(bytes)];
        let mut rest = &mut frame[..];
        while *open && !rest.is_empty() {
            match (&self.socket).write_vectored(rest) {
                Ok(written) if written > 0 => IoSlice::advance_slices(&mut rest, written),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                _ => *open = false,
            }
        }
        *open &= length != GOODBYE;
    }
}

pub struct Connection {
    shared: Arc<SharedSocket>,
    reader: BufReader<TcpStream>,
    /// The unread bytes of the current frame.
    frame_remaining: usize,
}

impl Connection {
    fn new(socket: TcpStream, peer: usize, position: &ClusterPosition, watch: &FailureWatch) -> Result<Self> {
        let (name, timeout) = (format!("process {peer} ({})", position.addresses[peer]), position.timeout);
        let reader = socket.set_read_timeout(Some(timeout)).and_then(|()| socket.try_clone());
        let reader =
            reader.map_err(|cause| error!(Aborted(cause), "the connection to {name} failed ({cause}); start again"))?;
        let shared = Arc::new(SharedSocket { socket, open: Mutex::new(true), name, timeout, watch: watch.clone() });
        let weak: Weak<SharedSocket> = Arc::downgrade(&shared);
        runtime::spawn("ddlake-heartbeat", move || {
            while let Some(socket) = weak.upgrade() {
                socket.send(HEARTBEAT, &[]);
                // The thread must not keep the socket open while it sleeps.
                drop(socket);
                std::thread::sleep((timeout / 8).min(Duration::from_secs(1)));
            }
        })?;
        Ok(Self { shared, reader: BufReader::new(reader), frame_remaining: 0 })
    }

    /// Returns a function that closes the connection, so that the peer learns at once that this process has failed.
    pub fn breaker(&self) -> impl Fn() + use<> {
        let weak = Arc::downgrade(&self.shared);
        move || {
            if let Some(shared) = weak.upgrade() {
                // An error means that the socket is closed already.
                shared.socket.shutdown(Shutdown::Both).unwrap_or_default();
            }
        }
    }

    fn read_frames(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame_remaining == 0 {
            let mut length = [0; 4];
            self.reader.read_exact(&mut length)?;
            match u32::from_le_bytes(length) {
                GOODBYE => return Ok(0),
                length => self.frame_remaining = length as usize,
            }
        }
        let wanted = self.frame_remaining.min(buffer.len());
        self.reader.read_exact(&mut buffer[..wanted])?;
        self.frame_remaining -= wanted;
        Ok(wanted)
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let cause = match self.read_frames(buffer) {
            Ok(read) => return Ok(read),
            Err(cause) => cause,
        };
        let SharedSocket { name, timeout, watch, socket, .. } = &*self.shared;
        let how = match cause.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                format!("was silent for {}", humantime::format_duration(*timeout))
            }
            _ => "has stopped".into(),
        };
        watch.fail_all(error!(Aborted, "{name} {how}, so nothing more is committed; start every process again"));
        // An error means that the socket is closed already.
        socket.shutdown(Shutdown::Both).unwrap_or_default();
        // Never return: timely would turn any error into a panic in every worker.
        loop {
            std::thread::park();
        }
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let frame = &bytes[..bytes.len().min(MAX_FRAME_SIZE)];
        self.shared.send(frame.len() as u32, frame);
        Ok(frame.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Connection {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            shared: self.shared.clone(),
            reader: BufReader::new(self.shared.socket.try_clone()?),
            frame_remaining: 0,
        })
    }

    fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.shared.socket.set_nonblocking(nonblocking)
    }

    fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        self.shared.send(GOODBYE, &[]);
        Ok(())
    }
}
