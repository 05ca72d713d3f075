//! Opens a connection, and authenticates.

use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use differential_deltalake_core::error::{Result, bail, error};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;

use super::{Connection, Cursor, Parameters, Socket, StopSignal, is_outage, outage, tls};

/// These make the text of values the same on every server, and keep a long copy from being cut short or filtered.
const SETTINGS: [(&str, &str); 13] = [
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("search_path", "pg_catalog"),
    ("row_security", "off"),
    ("jit", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("default_transaction_isolation", "read committed"),
];

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// `None` if TLS is wanted and the server has none.
fn open_socket(parameters: &Parameters, uses_tls: bool, timeout: Duration) -> Result<Option<Socket>> {
    let (host, port) = (parameters.get("hostaddr").unwrap_or(parameters.of("host")), parameters.of("port"));
    if host.starts_with('/') {
        return UnixStream::connect(format!("{host}/.s.PGSQL.{port}"))
            .map(|own| Some(Socket::Unix(own)))
            .map_err(outage);
    }
    let mut socket = Err(std::io::ErrorKind::AddrNotAvailable.into());
    for address in (host, port.parse().unwrap_or_default()).to_socket_addrs().map_err(outage)? {
        socket = socket.or_else(|_| TcpStream::connect_timeout(&address, timeout));
    }
    let mut socket = socket.map_err(outage)?;
    socket.set_nodelay(true).and_then(|()| socket.set_read_timeout(Some(timeout))).map_err(outage)?;
    if !uses_tls {
        return Ok(Some(Socket::Tcp(socket)));
    }
    let (mut request, mut answer) = (BytesMut::new(), [0]);
    frontend::ssl_request(&mut request);
    socket.write_all(&request).and_then(|()| socket.read_exact(&mut answer)).map_err(outage)?;
    (answer == *b"S").then(|| tls::handshake(socket, parameters).map(|own| Socket::Tls(own.into()))).transpose()
}

impl Connection {
    /// With `replicates`, the connection takes the commands of logical replication. Any wait ends once `stop` says so.
    pub fn open(parameters: &Parameters, replicates: bool, stop: &StopSignal) -> Result<Self> {
        let seconds = parameters.get("connect_timeout").and_then(|own| own.parse().ok()).filter(|own: &u32| *own > 0);
        let timeout = seconds.map_or(DEFAULT_TIMEOUT, |own| Duration::from_secs(own.into()));
        let mut refusal = None;
        for uses_tls in tls::attempts(parameters)? {
            let attempt = open_socket(parameters, *uses_tls, timeout).and_then(|socket| {
                let Some(mut connection) = socket.map(|socket| Self::new(socket, stop.clone())) else {
                    return Ok(None);
                };
                connection.deadline = Some(Instant::now() + timeout);
                connection.log_in(parameters, replicates)?;
                connection.deadline = None;
                Ok(Some(connection))
            });
            match attempt {
                Ok(Some(connection)) => return Ok(connection),
                Ok(None) => {}
                Err(error) if is_outage(&error) => return Err(error),
                Err(error) => _ = refusal.get_or_insert(error),
            }
        }
        Err(refusal
            .unwrap_or_else(|| error!(Options, "the server has no TLS, which `sslmode` requires; turn it on there")))
    }

    fn log_in(&mut self, parameters: &Parameters, replicates: bool) -> Result<()> {
        let (user, name) = (parameters.of("user"), parameters.get("application_name").unwrap_or("ddlake"));
        let own = [("user", user), ("database", parameters.of("dbname")), ("application_name", name)];
        let optional =
            [parameters.get("options").map(|own| ("options", own)), replicates.then_some(("replication", "database"))];
        let all = own.into_iter().chain(optional.into_iter().flatten()).chain(SETTINGS);
        self.send(|out| frontend::startup_message(all, out))?;

        let refused = |cause| error!(Options(cause), "the login failed ({cause}); check the password and the server");
        let needs_binding = parameters.get("channel_binding") == Some("require");
        let (mut scram, mut is_bound) = (None::<ScramSha256>, false);
        loop {
            let (tag, body) = self.message()?;
            let mut body = Cursor(body);
            let (request, data) = match tag {
                b'R' => (body.u32()?, body.0.to_vec()),
                b'Z' => return Ok(()),
                _ => continue,
            };
            match (request, &mut scram) {
                (10, None) => {
                    let offers_binding = data.split(|byte| *byte == 0).any(|own| own == SCRAM_SHA_256_PLUS.as_bytes());
                    let end_point = match &self.socket {
                        Socket::Tls(own) if parameters.get("channel_binding") != Some("disable") => {
                            tls::end_point(own.ssl())
                        }
                        _ => None,
                    };
                    is_bound = offers_binding && end_point.is_some();
                    let (mechanism, binding) = match end_point {
                        Some(hash) if is_bound => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)),
                        Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                        None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                    };
                    let own = scram.insert(ScramSha256::new(parameters.password()?.as_bytes(), binding));
                    self.send(|out| frontend::sasl_initial_response(mechanism, own.message(), out))?;
                }
                _ if needs_binding && !is_bound => {
                    bail!(
                        Options,
                        "the server does not bind the channel, as `channel_binding` requires; use SCRAM over TLS"
                    )
                }
                (11, Some(own)) => {
                    own.update(&data).map_err(refused)?;
                    self.send(|out| frontend::sasl_response(own.message(), out))?;
                }
                (12, Some(own)) => {
                    own.finish(&data).map_err(refused)?;
                    scram = None;
                }
                (0, None) => {}
                (3 | 5, None) => {
                    let password = parameters.password()?;
                    let hashed = data.first_chunk().map(|salt| md5_hash(user.as_bytes(), password.as_bytes(), *salt));
                    self.send(|out| frontend::password_message(hashed.unwrap_or(password).as_bytes(), out))?;
                }
                _ => bail!(
                    Options,
                    "the server's way to log in is not supported; allow scram-sha-256 or cert in pg_hba.conf"
                ),
            }
        }
    }
}
