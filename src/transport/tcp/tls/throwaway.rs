//! TLS that needs no set-up. The acceptor shows a certificate that it has made up, and the dialler takes any.
//!
//! That alone says nothing of who is there. The proofs of the secret do, which hold only in their own session.

use std::{
    fmt, io,
    sync::{Arc, OnceLock},
};

use rustls::{
    ClientConfig, DigitallySignedStruct, Error, ServerConfig, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime},
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::provider::{self, NAME, default_name};
use crate::transport::handshake::Role;

/// Each config is made when it is first needed, which in a job on one host is never.
#[derive(Default)]
pub struct Throwaway {
    client: OnceLock<Arc<ClientConfig>>,
    server: OnceLock<Arc<ServerConfig>>,
}

impl Throwaway {
    pub async fn encrypt<S: AsyncRead + AsyncWrite + Unpin>(&self, role: Role, stream: S) -> io::Result<TlsStream<S>> {
        Ok(match role {
            Role::Dialler => {
                TlsConnector::from(once(&self.client, client)?).connect(default_name(), stream).await?.into()
            }
            Role::Acceptor => TlsAcceptor::from(once(&self.server, server)?).accept(stream).await?.into(),
        })
    }
}

impl fmt::Debug for Throwaway {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

fn once<T>(cell: &OnceLock<Arc<T>>, make: fn() -> io::Result<Arc<T>>) -> io::Result<Arc<T>> {
    match cell.get() {
        Some(made) => Ok(made.clone()),
        None => make().map(|made| cell.get_or_init(|| made).clone()),
    }
}

fn client() -> io::Result<Arc<ClientConfig>> {
    let verifier = Arc::new(AnyCertificate(provider::provider().signature_verification_algorithms));
    provider::client(|config| Ok(config.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth()))
        .map_err(io::Error::other)
}

fn server() -> io::Result<Arc<ServerConfig>> {
    let made = rcgen::generate_simple_self_signed([NAME.into()]).map_err(io::Error::other)?;
    let (chain, key) = (vec![made.cert.der().clone()], PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into()));
    provider::server(|config| config.with_no_client_auth().with_single_cert(chain, key)).map_err(io::Error::other)
}

/// Checks only that the server has the key of its certificate.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::{CipherSuite, HandshakeKind, ProtocolVersion};
    use tokio::{io::duplex, time::timeout, try_join};

    use super::*;

    #[tokio::test]
    async fn each_session_has_a_key_exchange_of_its_own_under_one_certificate() {
        let (keys, mut certificates) = (Throwaway::default(), Vec::new());
        for _ in 0..2 {
            let (near, far) = duplex(1 << 16);
            let both = async { try_join!(keys.encrypt(Role::Dialler, near), keys.encrypt(Role::Acceptor, far)) };
            let (client, _server) = timeout(Duration::from_secs(60), both).await.unwrap().unwrap();
            let session = client.get_ref().1;
            assert_eq!(session.protocol_version(), Some(ProtocolVersion::TLSv1_3));
            assert_eq!(session.handshake_kind(), Some(HandshakeKind::Full));
            let has_aes = std::fs::read_to_string("/proc/cpuinfo").unwrap().split_whitespace().any(|it| it == "aes");
            let suite = session.negotiated_cipher_suite().unwrap().suite();
            assert_eq!(suite == CipherSuite::TLS13_AES_128_GCM_SHA256, has_aes);
            certificates.push(session.peer_certificates().unwrap().to_vec());
        }
        assert_eq!(certificates[0], certificates[1]);
    }
}
