//! TLS between the processes of a cluster, from a secret that they share.
//!
//! Every process derives the same Ed25519 key from the secret, and presents it as a raw public key (RFC 7250). A peer
//! is accepted only if it has that very key, so there is no certificate to issue or renew.

use std::num::NonZeroU32;
use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail, error};
use ring::pbkdf2;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct, DistinguishedName,
    ServerConfig, ServerConnection, SignatureScheme,
};

/// The environment variable that gives the secret.
pub const VARIABLE: &str = "DDLAKE_CLUSTER_SECRET";

/// Anyone who reaches a port learns the public key, and can then try secrets at leisure. So a secret must be long, and
/// each try is made slow.
const MIN_LENGTH: usize = 16;
const ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).expect("it is not zero");
const SALT: &[u8] = b"differential-deltalake cluster";

/// What comes before the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Clone)]
pub struct Secret(pub Vec<u8>);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}

pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    pub fn new(Secret(secret): &Secret) -> Result<Self> {
        // A file or a command often gives its text with a line end.
        let secret = secret.trim_ascii();
        if secret.len() < MIN_LENGTH {
            bail!(
                Options,
                "the cluster's secret has fewer than {MIN_LENGTH} characters; make one with `openssl rand -hex 32`"
            );
        }
        let mut key = [0; 32];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, SALT, secret, &mut key);
        Self::with_key(key).map_err(|cause| error!(Aborted(cause), "TLS cannot be set up: {cause}"))
    }

    fn with_key(key: [u8; 32]) -> Result<Self, rustls::Error> {
        // The other provider is post-quantum, but it is a large C library that every user would have to build.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let key = provider.key_provider.load_private_key(PrivateKeyDer::Pkcs8([PKCS8_PREFIX, &key].concat().into()))?;
        let public = key.public_key().ok_or(rustls::Error::NoCertificatesPresented)?.into_owned();
        let key = Arc::new(CertifiedKey::new(vec![public.to_vec().into()], key));
        let verifier = Arc::new(SameKey { public, algorithms: provider.signature_verification_algorithms });
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.send_tls13_tickets = 0;
        Ok(Self { client: client.into(), server: server.into() })
    }

    /// A session that has yet to shake hands. The process that dialled is the client.
    pub fn session(&self, has_dialled: bool) -> Result<Connection, rustls::Error> {
        // The name is not checked, and an address is not sent.
        let name = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
        Ok(match has_dialled {
            true => ClientConnection::new(self.client.clone(), name)?.into(),
            false => ServerConnection::new(self.server.clone())?.into(),
        })
    }
}

/// Accepts a peer that proves that it has this process's own key.
#[derive(Debug)]
struct SameKey {
    public: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verified<T> = Result<T, rustls::Error>;

impl SameKey {
    fn check(&self, presented: &CertificateDer) -> Verified<()> {
        if **presented == *self.public { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// The methods that the verifiers of a client and of a server have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Verified<HandshakeSignatureValid> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Verified<HandshakeSignatureValid> {
            verify_tls13_signature_with_raw_key(message, &self.public, signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Verified<ClientCertVerified> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
