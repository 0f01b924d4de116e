//! Mutual TLS, with certificates that the user provides and may renew.

use std::{
    fmt, io,
    sync::{Arc, Mutex},
    time::Duration,
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime},
    server::WebPkiClientVerifier,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::provider::{self, default_name, provider};
use crate::{
    sync::lock,
    transport::handshake::{HandshakeError, Role},
};

/// A shared file system may hang. Once a renewal has taken this long, connections go on with the certificates that the rank has.
const LONGEST_RENEWAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Configs {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Configs {
    pub fn mutual(
        roots: Arc<RootCertStore>,
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build()?;
        let server = provider::server(|config| {
            config.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), key.clone_key())
        })?;
        let client = provider::client(|config| config.with_root_certificates(roots).with_client_auth_cert(chain, key))?;
        Ok(Self { client, server })
    }

    /// Fails as a rank with these authorities would, if it were shown this chain now.
    pub fn verify(
        roots: Arc<RootCertStore>,
        chain: &[CertificateDer],
        name: &ServerName,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let (own, intermediates) = chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots, provider()).build()?;
        verifier.verify_server_cert(own, intermediates, name, &[], UnixTime::now())?;
        Ok(())
    }
}

impl fmt::Debug for Configs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// Gives newer configs if there are any. It may block.
type Renew = dyn FnMut() -> Option<Configs> + Send;

struct State {
    configs: Configs,
    renewing_since: Option<Instant>,
}

/// What a rank proves and demands on its TCP connections.
#[derive(Clone)]
pub struct Certificates {
    name: ServerName<'static>,
    state: Arc<Mutex<State>>,
    /// Locked for as long as it runs, so a file system that hangs holds only one thread.
    renew: Option<Arc<tokio::sync::Mutex<Renew>>>,
}

impl Certificates {
    pub fn default_name() -> ServerName<'static> {
        default_name()
    }

    pub fn new(configs: Configs, name: ServerName<'static>) -> Self {
        Self { name, state: Arc::new(State { configs, renewing_since: None }.into()), renew: None }
    }

    /// `renew` is asked before each connection.
    pub fn renewed_by(self, renew: impl FnMut() -> Option<Configs> + Send + 'static) -> Self {
        Self { renew: Some(Arc::new(tokio::sync::Mutex::new(renew))), ..self }
    }

    async fn latest(&self) -> Configs {
        if let Some(renew) = self.renew.clone() {
            let state = self.state.clone();
            let began = lock(&state).renewing_since.unwrap_or_else(Instant::now);
            let renewal = async {
                let mut renew = renew.lock_owned().await;
                lock(&state).renewing_since = Some(Instant::now());
                let run = move || {
                    let newer = (*renew)();
                    let mut state = lock(&state);
                    state.renewing_since = None;
                    if let Some(newer) = newer {
                        state.configs = newer;
                    }
                };
                spawn_blocking(run).await
            };
            let _ = timeout_at(began + LONGEST_RENEWAL, renewal).await;
        }
        lock(&self.state).configs.clone()
    }

    pub(super) async fn encrypt(&self, role: Role, stream: TcpStream) -> Result<TlsStream<TcpStream>, HandshakeError> {
        self.shake_hands(role, stream).await.map_err(|error| match error.downcast::<rustls::Error>() {
            Ok(refusal) => HandshakeError::Tls(refusal.to_string()),
            Err(error) => error.into(),
        })
    }

    /// A client's handshake ends before its certificate is judged, so the server follows with a byte of its verdict.
    async fn shake_hands(&self, role: Role, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let Configs { client, server } = self.latest().await;
        let (is_mutual, stream) = match role {
            Role::Dialler => {
                let mut stream = TlsConnector::from(client).connect(self.name.clone(), stream).await?;
                (stream.read_u8().await? != 0, stream.into())
            }
            Role::Acceptor => {
                let mut stream = TlsAcceptor::from(server).accept(stream).await?;
                let is_mutual = stream.get_ref().1.peer_certificates().is_some();
                stream.write_u8(is_mutual.into()).await?;
                stream.flush().await?;
                (is_mutual, stream.into())
            }
        };
        if is_mutual { Ok(stream) } else { Err(io::Error::other(rustls::Error::NoCertificatesPresented)) }
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Certificates").field("name", &self.name).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::time::timeout;

    use super::*;

    fn configs() -> Configs {
        let made = rcgen::generate_simple_self_signed([provider::NAME.into()]).unwrap();
        let (mut roots, key) = (RootCertStore::empty(), PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into()));
        roots.add(made.cert.der().clone()).unwrap();
        Configs::mutual(roots.into(), vec![made.cert.der().clone()], key).unwrap()
    }

    #[tokio::test]
    async fn a_renewal_that_hangs_delays_only_the_first_connections_and_counts_once_it_ends() {
        let ((old, new), (finish, finished)) = ((configs(), configs()), mpsc::channel());
        let certificates = Certificates::new(old.clone(), default_name()).renewed_by(move || finished.recv().ok());
        let uses_within = async |limit, configs: &Configs| {
            Arc::ptr_eq(&timeout(limit, certificates.latest()).await.unwrap().server, &configs.server)
        };
        assert!(uses_within(60 * LONGEST_RENEWAL, &old).await);
        assert!(uses_within(LONGEST_RENEWAL / 2, &old).await);
        finish.send(new.clone()).unwrap();
        drop(finish);
        drop(timeout(60 * LONGEST_RENEWAL, certificates.renew.as_ref().unwrap().lock()).await.unwrap());
        assert!(uses_within(60 * LONGEST_RENEWAL, &new).await);
    }
}
