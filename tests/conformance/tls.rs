//! TLS from the caller's own configs.

use std::sync::{Arc, LazyLock};

use allhands::{Builder, ErrorKind};
use rustls::{ClientConfig, RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};

use crate::{custom::QUEUES, harness::run};

/// A client and a server with one certificate, which is its own authority.
pub static CONFIGS: LazyLock<(Arc<ClientConfig>, Arc<ServerConfig>)> = LazyLock::new(|| {
    let made = rcgen::generate_simple_self_signed(["allhands".into()]).unwrap();
    let (chain, key) = (vec![made.cert.der().clone()], PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into()));
    let mut roots = RootCertStore::empty();
    roots.add(chain[0].clone()).unwrap();
    #[expect(deprecated, reason = "it is the provider that the crate builds")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone()).build().unwrap();
    let client = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions().unwrap();
    let client = client.with_root_certificates(roots).with_client_auth_cert(chain.clone(), key.clone_key()).unwrap();
    let server = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    (client.into(), server.with_client_cert_verifier(verifier).with_single_cert(chain, key).unwrap().into())
});

#[test]
fn a_backend_that_would_send_in_the_clear_is_refused_with_tls() {
    run(async || {
        let (client, server) = CONFIGS.clone();
        let error = Builder::new().backend(QUEUES).tls_configs(client, server).local(2).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains("does not cover the backend `queues`"), "{error}");
        Ok(())
    });
}
