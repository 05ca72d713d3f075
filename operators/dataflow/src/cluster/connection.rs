//! The TCP connections under timely, with a deadline on silence.
//!
//! Timely's own connections wait forever on a peer that is absent or frozen, and panic when one dies. These connections
//! carry timely's bytes in frames, and a background thread sends heartbeats between the frames. So a busy worker is
//! never mistaken for a lost one.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_delta::runtime;
use timely::communication::allocator::zero_copy::stream::Stream;

use super::failure_watch::FailureWatch;
use super::link::Link;

/// A frame starts with its length. These two lengths are reserved for frames without a payload.
const HEARTBEAT: u32 = 0;
const GOODBYE: u32 = u32::MAX;
const MAX_FRAME_SIZE: usize = 1 << 20;

struct SharedSocket {
    link: Link,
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
        *open =
            *open && self.link.write(&mut [IoSlice::new(&header), IoSlice::new(bytes)]).is_ok() && length != GOODBYE;
    }
}

pub struct Connection {
    shared: Arc<SharedSocket>,

    /// The unread bytes of the current frame.
    frame_remaining: usize,
}

impl Connection {
    /// `name` names the peer in errors.
    pub fn new(link: Link, name: String, timeout: Duration, watch: &FailureWatch) -> Result<Self> {
        link.socket
            .set_read_timeout(Some(timeout))
            .map_err(|cause| error!(Aborted(cause), "the connection to {name} failed ({cause}); start again"))?;
        let shared = Arc::new(SharedSocket { link, open: Mutex::new(true), name, timeout, watch: watch.clone() });
        let weak: Weak<SharedSocket> = Arc::downgrade(&shared);
        runtime::spawn("ddlake-heartbeat", move || {
            while let Some(socket) = weak.upgrade() {
                socket.send(HEARTBEAT, &[]);
                // The thread must not keep the socket open while it sleeps.
                drop(socket);
                std::thread::sleep((timeout / 8).min(Duration::from_secs(1)));
            }
        })?;
        Ok(Self { shared, frame_remaining: 0 })
    }

    /// Returns a function that closes the connection, so that the peer learns at once that this process has failed.
    pub fn breaker(&self) -> impl Fn() + use<> {
        let weak = Arc::downgrade(&self.shared);
        move || {
            if let Some(shared) = weak.upgrade() {
                // An error means that the socket is closed already.
                shared.link.socket.shutdown(Shutdown::Both).unwrap_or_default();
            }
        }
    }

    fn read_frames(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame_remaining == 0 {
            let mut length = [0; 4];
            (&self.shared.link).read_exact(&mut length)?;
            match u32::from_le_bytes(length) {
                GOODBYE => return Ok(0),
                length => self.frame_remaining = length as usize,
            }
        }
        let wanted = self.frame_remaining.min(buffer.len());
        (&self.shared.link).read_exact(&mut buffer[..wanted])?;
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
        let SharedSocket { name, timeout, watch, link, .. } = &*self.shared;
        let how = match cause.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                format!("was silent for {}", humantime::format_duration(*timeout))
            }
            ErrorKind::InvalidData => "sent bytes that were altered on the way".into(),
            _ => "has stopped".into(),
        };
        watch.fail_all(error!(Aborted, "{name} {how}, so nothing more is committed; start every process again"));
        // An error means that the socket is closed already.
        link.socket.shutdown(Shutdown::Both).unwrap_or_default();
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
        Ok(Self { shared: self.shared.clone(), frame_remaining: 0 })
    }

    fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.shared.link.socket.set_nonblocking(nonblocking)
    }

    fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        self.shared.send(GOODBYE, &[]);
        Ok(())
    }
}
