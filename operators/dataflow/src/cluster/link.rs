//! A TCP socket, with or without TLS, that one thread can read while another writes.

use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rustls::Connection;

const READ_BUFFER: usize = 64 << 10;

pub struct Link {
    pub socket: TcpStream,
    incoming: Mutex<BufReader<TcpStream>>,
    /// It is never locked during a wait for the socket, so neither direction holds up the other.
    tls: Option<Mutex<Connection>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A socket whose reads end at a deadline, however slowly the other side sends.
struct Until<'a>(&'a TcpStream, Instant);

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.1.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.0.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        self.0.read(buffer)
    }
}

impl Write for Until<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Link {
    /// Completes the handshake of `tls` by the deadline.
    pub fn new(socket: TcpStream, mut tls: Option<Connection>, deadline: Instant) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_nodelay(true)?;
        while let Some(tls) = tls.as_mut().filter(|tls| tls.is_handshaking()) {
            tls.set_buffer_limit(None);
            tls.complete_io(&mut Until(&socket, deadline))?;
        }
        let incoming = BufReader::with_capacity(READ_BUFFER, socket.try_clone()?).into();
        Ok(Self { socket, incoming, tls: tls.map(Mutex::new) })
    }

    /// Writes all of `parts`. Only one thread may write at a time.
    pub fn write(&self, mut parts: &mut [IoSlice]) -> io::Result<()> {
        if let Some(tls) = &self.tls {
            let (mut tls, mut records) = (lock(tls), Vec::new());
            write_all(tls.writer(), &mut parts)?;
            while tls.wants_write() {
                tls.write_tls(&mut records)?;
            }
            drop(tls);
            return (&self.socket).write_all(&records);
        }
        write_all(&self.socket, &mut parts)
    }
}

fn write_all(mut to: impl Write, parts: &mut &mut [IoSlice]) -> io::Result<()> {
    while !parts.is_empty() {
        match to.write_vectored(parts) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(parts, written),
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

impl Read for &Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut incoming = lock(&self.incoming);
        let Some(tls) = &self.tls else { return incoming.read(buffer) };
        loop {
            match lock(tls).reader().read(buffer) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                read => return read,
            }
            let mut records = incoming.fill_buf()?;
            let mut tls = lock(tls);
            let taken = tls.read_tls(&mut records)?;
            incoming.consume(taken);
            tls.process_new_packets().map_err(|cause| io::Error::new(ErrorKind::InvalidData, cause))?;
        }
    }
}
