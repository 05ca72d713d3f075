//! A blocking client of PostgreSQL's protocol, for simple queries, `COPY` and replication. It lends each message out of
//! its buffer, so a row is not copied on its way into a column.

mod login;
mod parameters;
mod tls;

use std::io::{self, ErrorKind as IoKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use differential_deltalake_core::error::{Error, ErrorKind, Result, bail, error};
use openssl::ssl::SslStream;
use postgres_protocol::message::frontend;
use serde::de::DeserializeOwned;

pub use self::parameters::Parameters;

const BUFFER_BYTES: usize = 1 << 20;

/// How long a read waits before it looks whether it should stop.
pub const IDLE_WAIT: Duration = Duration::from_millis(50);

pub type StopSignal = Arc<dyn Fn() -> bool + Send + Sync>;

/// The cause of an error that the server sent, or with an empty code of a connection that failed.
#[derive(Debug)]
pub struct ServerError {
    /// The SQLSTATE.
    pub code: String,
    pub message: String,
}

impl std::fmt::Display for ServerError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ServerError {}

impl ServerError {
    fn is_outage(&self) -> bool {
        // A failed connection, a shutdown or start, too many connections, and a slot that is still in use.
        self.code.is_empty() || self.code.starts_with("57P0") || ["53300", "55006"].contains(&&*self.code)
    }

    fn parse(fields: &[u8]) -> Error {
        let field = |tag: u8| fields.split(|byte| *byte == 0).find_map(|own| own.strip_prefix(&[tag]));
        let parts: Vec<_> = b"MDH".iter().filter_map(|tag| field(*tag)).map(String::from_utf8_lossy).collect();
        let code = String::from_utf8_lossy(field(b'C').unwrap_or(b"XX000")).into();
        let cause = Self { code, message: parts.join(": ").trim_end_matches('.').replace('\n', " ") };
        let (kind, remedy) = match &*cause.code {
            _ if cause.is_outage() => (ErrorKind::Storage, "start again once it is free and running"),
            "28P01" => (ErrorKind::Options, "check the user and the password"),
            "28000" => (ErrorKind::Options, "check the user, and allow it in pg_hba.conf"),
            "3D000" => (ErrorKind::Options, "check the database's name"),
            "42501" => (ErrorKind::Options, "grant that right"),
            _ => (ErrorKind::Storage, "correct that, and start again"),
        };
        // An administrator can mend a refused login while a follower waits.
        let may_pass = kind == ErrorKind::Storage || cause.code.starts_with("28");
        Error::new(kind, format!("the server says: {cause}; {remedy}")).caused_by(cause).retryable(may_pass)
    }
}

pub fn outage(cause: impl std::fmt::Display) -> Error {
    let cause = ServerError { code: String::new(), message: cause.to_string() };
    error!(Storage(cause), "the connection failed ({cause}); check the host and port, and that the server runs")
}

/// Whether the same request may succeed later.
pub fn is_outage(error: &Error) -> bool {
    error.cause::<ServerError>().is_some_and(ServerError::is_outage)
}

pub fn has_code(error: &Error, code: &str) -> bool {
    error.cause::<ServerError>().is_some_and(|own| own.code == code)
}

pub fn malformed() -> Error {
    error!(Storage, "the server's message cannot be read; check that it is PostgreSQL, with no pooler in between")
}

/// What is left of a message.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(malformed)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| malformed())
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// A text that ends with a zero byte.
    pub fn text(&mut self) -> Result<String> {
        let text = self.bytes(memchr::memchr(0, self.0).ok_or_else(malformed)? + 1)?;
        Ok(String::from_utf8_lossy(&text[..text.len() - 1]).into())
    }
}

enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<SslStream<TcpStream>>),
}

trait Duplex: Read + Write {}

impl<S: Read + Write> Duplex for S {}

impl Socket {
    fn stream(&mut self) -> &mut dyn Duplex {
        match self {
            Self::Tcp(own) => own,
            Self::Unix(own) => own,
            Self::Tls(own) => own,
        }
    }

    fn set_read_timeout(&self, timeout: Duration) -> io::Result<()> {
        match self {
            Self::Tcp(own) => own.set_read_timeout(Some(timeout)),
            Self::Unix(own) => own.set_read_timeout(Some(timeout)),
            Self::Tls(own) => own.get_ref().set_read_timeout(Some(timeout)),
        }
    }
}

pub struct Connection {
    socket: Socket,
    stop: StopSignal,
    /// When a wait for the server counts as an outage.
    pub deadline: Option<Instant>,
    timeout: Duration,
    /// The bytes from `start` to `end` are received and not yet taken.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Connection {
    fn new(socket: Socket, stop: StopSignal) -> Self {
        Self { socket, stop, deadline: None, timeout: Duration::ZERO, buffer: vec![0; BUFFER_BYTES], start: 0, end: 0 }
    }

    pub fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message).map_err(|cause| error!(Options(cause), "a name cannot be sent ({cause}); correct it"))?;
        self.socket.stream().write_all(&message).map_err(outage)
    }

    /// The length of the next message with its tag, as far as the buffer tells.
    #[inline]
    fn next_length(&self) -> usize {
        let header = self.buffer[self.start..self.end].first_chunk::<5>();
        header.map_or(5, |[_, length @ ..]| u32::from_be_bytes(*length).max(4) as usize + 1)
    }

    /// Reads once, waiting at most `timeout`. Returns how many bytes came.
    pub fn receive(&mut self, timeout: Duration) -> Result<usize> {
        let length = self.next_length();
        // Only a large row is as long as this. The answer of a server that speaks another protocol seems to be.
        if length > i32::MAX as usize || (length > BUFFER_BYTES && !b"dD".contains(&self.buffer[self.start])) {
            return Err(malformed());
        } else if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        self.buffer.resize(self.buffer.len().max(length).max(self.end + 1), 0);
        if std::mem::replace(&mut self.timeout, timeout) != timeout {
            self.socket.set_read_timeout(timeout).map_err(outage)?;
        }
        match self.socket.stream().read(&mut self.buffer[self.end..]) {
            Ok(0) => Err(outage("the server closed it")),
            Ok(count) => {
                self.end += count;
                Ok(count)
            }
            Err(cause) if matches!(cause.kind(), IoKind::WouldBlock | IoKind::TimedOut | IoKind::Interrupted) => Ok(0),
            Err(cause) => Err(outage(cause)),
        }
    }

    #[inline]
    pub fn has_message(&self) -> bool {
        self.end - self.start >= self.next_length()
    }

    /// Waits for the next message, and takes it. One that reports an error is returned as that.
    #[inline]
    pub fn message(&mut self) -> Result<(u8, &[u8])> {
        while !self.has_message() {
            if (self.stop)() {
                bail!(Aborted, "interrupted; only whole transactions are committed, and the same command goes on");
            } else if self.deadline.is_some_and(|deadline| deadline < Instant::now()) {
                return Err(outage("the server did not answer"));
            }
            self.receive(IDLE_WAIT)?;
        }
        let first = self.start;
        self.start += self.next_length();
        match (self.buffer[first], &self.buffer[first + 5..self.start]) {
            (b'E', fields) => Err(ServerError::parse(fields)),
            message => Ok(message),
        }
    }

    /// Sends a statement, and passes each message of its answer to `take`.
    pub fn run(&mut self, sql: &str, mut take: impl FnMut(u8, &[u8]) -> Result<()>) -> Result<()> {
        self.send(|out| frontend::query(sql, out))?;
        loop {
            match self.message()? {
                (b'Z', _) => return Ok(()),
                (tag, body) => take(tag, body)?,
            }
        }
    }

    /// The texts of the first row that `sql` gives, in which null is empty. After an error the connection is useless.
    pub fn row(&mut self, sql: &str) -> Result<Vec<String>> {
        let mut row = Vec::new();
        self.run(sql, |tag, body| {
            let mut body = Cursor(body);
            for _ in 0..if tag == b'D' && row.is_empty() { body.u16()? } else { 0 } {
                let length = Some(body.u32()?).filter(|length| *length != u32::MAX).unwrap_or(0);
                row.push(String::from_utf8_lossy(body.bytes(length as usize)?).into());
            }
            Ok(())
        })?;
        Ok(row)
    }

    /// The rows of a query, each read by its columns' names.
    pub fn query<T: DeserializeOwned>(&mut self, sql: &str) -> Result<Vec<T>> {
        let row = self.row(&format!("SELECT coalesce(json_agg(q), '[]') FROM ({sql}) q"))?;
        serde_json::from_str(row.first().ok_or_else(malformed)?).map_err(|cause| malformed().caused_by(cause))
    }
}

/// Says goodbye, so that the server logs no broken connection.
impl Drop for Connection {
    fn drop(&mut self) {
        // The socket is closed either way.
        _ = self.socket.stream().write_all(b"X\0\0\0\x04");
    }
}
