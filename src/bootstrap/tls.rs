//! The settings of mutual TLS.

use super::private_file::PrivateFile;
use crate::{Error, Result, transport::Tls};

/// As the user gives them. A build without the feature has them too, in order to refuse them.
#[derive(Clone, Debug, Default)]
pub struct TlsSettings {
    pub ca: Option<PrivateFile>,
    pub cert: Option<PrivateFile>,
    pub key: Option<PrivateFile>,
    pub name: Option<String>,
    /// The caller's own, which come before the files.
    pub configs: Option<Tls>,
}

impl TlsSettings {
    /// `None` only if nothing asks for TLS.
    pub fn load(&self) -> Result<Option<Tls>> {
        let Self { ca, cert, key, name, configs } = self;
        let is_wanted = ca.is_some() || cert.is_some() || key.is_some() || name.is_some() || configs.is_some();
        is_wanted.then(|| self.build()).transpose()
    }

    #[cfg(not(feature = "tls"))]
    fn build(&self) -> Result<Tls> {
        Err(Error::config(
            "an ALLHANDS_TLS_* variable is set, but this build lacks TLS; build allhands with `--features tls`",
        ))
    }
}

#[cfg(feature = "tls")]
mod with_rustls {
    use std::sync::Arc;

    use rustls::{
        ClientConfig, RootCertStore, ServerConfig,
        client::Resumption,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
        server::WebPkiClientVerifier,
        version::TLS13,
    };

    use super::{Error, PrivateFile, Result, Tls, TlsSettings};
    use crate::bootstrap::private_file::unfit;

    const CA: &str = "ALLHANDS_TLS_CA";
    const CERT: &str = "ALLHANDS_TLS_CERT";
    const KEY: &str = "ALLHANDS_TLS_KEY";

    impl TlsSettings {
        pub(super) fn build(&self) -> Result<Tls> {
            let tls = self.configs.clone().map_or_else(|| self.read_files(), Ok)?;
            let Some(name) = &self.name else { return Ok(tls) };
            let malformed = |_| Error::config(format!("ALLHANDS_TLS_NAME is `{name}`, but must be a DNS name"));
            Ok(tls.expecting(ServerName::try_from(name.trim().to_owned()).map_err(malformed)?))
        }

        fn read_files(&self) -> Result<Tls> {
            let (Some(ca), Some(cert), Some(key)) = (&self.ca, &self.cert, &self.key) else {
                let files = [(&self.ca, CA), (&self.cert, CERT), (&self.key, KEY)];
                let missing = Vec::from_iter(files.iter().filter(|(file, _)| file.is_none()).map(|(_, name)| *name));
                return Err(Error::config(format!("TLS is partly set up; set {} too", missing.join(", "))));
            };
            let mut roots = RootCertStore::empty();
            for authority in certificates(ca, CA)? {
                roots.add(authority).map_err(|error| unfit(CA, &format!("holds a bad certificate: {error}")))?;
            }
            let chain = certificates(cert, CERT)?;
            // The parser's own error may quote the file.
            let key = PrivateKeyDer::from_pem_slice(&key.read_pem(KEY)?)
                .map_err(|_| unfit(KEY, "holds no unencrypted private key in PEM"))?;
            mutual(Arc::new(roots), chain, key)
                .map_err(|error| Error::config(format!("{CERT} and {KEY} are not a certificate and its key: {error}")))
        }
    }

    fn certificates(file: &PrivateFile, variable: &str) -> Result<Vec<CertificateDer<'static>>> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&file.read_pem(variable)?).collect();
        found.ok().filter(|found| !found.is_empty()).ok_or_else(|| unfit(variable, "holds no certificates in PEM"))
    }

    fn mutual(
        roots: Arc<RootCertStore>,
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Tls, Box<dyn std::error::Error>> {
        // Not the process's default provider, which is the program's to choose.
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is quick to build; see `tls_configs`")]
        let provider = Arc::new(ring::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), key.clone_key())?;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        // All ranks have one name, so a ticket would mostly be offered to a rank that did not issue it.
        (server.send_tls13_tickets, client.resumption) = (0, Resumption::disabled());
        Ok(Tls::new(Arc::new(client), Arc::new(server)))
    }
}
