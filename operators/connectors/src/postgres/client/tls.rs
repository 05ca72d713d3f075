//! TLS as libpq's `sslmode` and its files ask for it.

use std::net::TcpStream;

use differential_deltalake_core::error::{Result, bail, error};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{HandshakeError, SslConnector, SslFiletype, SslMethod, SslRef, SslStream, SslVerifyMode};
use openssl::x509::store::{X509Lookup, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;

use super::{Parameters, outage};

fn mode(parameters: &Parameters) -> &str {
    let trusts_system = parameters.get("sslrootcert") == Some("system");
    parameters.get("sslmode").unwrap_or(if trusts_system { "verify-full" } else { "prefer" })
}

/// For each attempt to connect, in order, whether it uses TLS.
pub fn attempts(parameters: &Parameters) -> Result<&'static [bool]> {
    Ok(match mode(parameters) {
        "disable" => &[false],
        "allow" => &[false, true],
        "prefer" => &[true, false],
        "require" | "verify-ca" | "verify-full" => &[true],
        other => bail!(
            Options,
            "`sslmode` cannot be {other:?}; use disable, allow, prefer, require, verify-ca or verify-full"
        ),
    })
}

fn connector(parameters: &Parameters) -> Result<SslConnector> {
    let unusable = |cause: ErrorStack| error!(Options(cause), "a file for TLS cannot be used ({cause}); correct it");
    let mut builder = SslConnector::builder(SslMethod::tls_client()).map_err(unusable)?;
    let roots = parameters.file("sslrootcert", ".postgresql/root.crt");
    match (parameters.get("sslrootcert"), mode(parameters)) {
        (Some("system"), "verify-full") => {}
        (Some("system"), _) => bail!(Options, "`sslrootcert=system` needs `sslmode=verify-full`; leave `sslmode` out"),
        _ if roots.exists() => {
            let mut store = X509StoreBuilder::new().map_err(unusable)?;
            let revoked = parameters.file("sslcrl", ".postgresql/root.crl");
            let lookup = store.add_lookup(X509Lookup::file()).map_err(unusable)?;
            lookup.load_cert_file(&roots, SslFiletype::PEM).map_err(unusable)?;
            if revoked.exists() {
                lookup.load_crl_file(&revoked, SslFiletype::PEM).map_err(unusable)?;
                store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL).map_err(unusable)?;
            }
            builder.set_cert_store(store.build());
        }
        (_, "verify-ca" | "verify-full") => bail!(
            Options,
            "there is no {} to verify the server with; name its authority's certificate with `sslrootcert`, or set \
             that to `system`",
            roots.display()
        ),
        _ => builder.set_verify(SslVerifyMode::NONE),
    }
    let certificate = parameters.file("sslcert", ".postgresql/postgresql.crt");
    if certificate.exists() {
        let path = parameters.file("sslkey", ".postgresql/postgresql.key");
        let key = std::fs::read(&path)
            .map_err(|cause| error!(Options(cause), "cannot read {} ({cause}); check `sslkey`", path.display()))?;
        let key = PKey::private_key_from_pem_passphrase(&key, parameters.of("sslpassword").as_bytes());
        builder.set_certificate_chain_file(certificate).map_err(unusable)?;
        builder.set_private_key(&*key.map_err(unusable)?).map_err(unusable)?;
    }
    Ok(builder.build())
}

pub fn handshake(socket: TcpStream, parameters: &Parameters) -> Result<SslStream<TcpStream>> {
    let configuration = connector(parameters)?.configure().map_err(outage)?;
    let configuration = configuration.verify_hostname(mode(parameters) == "verify-full");
    configuration.connect(parameters.of("host"), socket).map_err(|failure| match failure {
        HandshakeError::Failure(stream) if stream.error().io_error().is_none() => error!(
            Options,
            "the TLS handshake failed (verification: {}; {}); check `sslrootcert`, and that the host is the one in \
             the server's certificate",
            stream.ssl().verify_result(),
            stream.error()
        ),
        other => outage(other),
    })
}

/// The hash of the server's certificate, which SCRAM binds to the channel.
pub fn end_point(session: &SslRef) -> Option<Vec<u8>> {
    let certificate = session.peer_certificate()?;
    let digest = match certificate.signature_algorithm().object().nid().signature_algorithms()?.digest {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    certificate.digest(digest).ok().map(|hash| hash.to_vec())
}
