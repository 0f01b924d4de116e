//! Which cryptography TLS uses, and which of its parts.

use std::sync::Arc;

use rustls::{
    ClientConfig, ConfigBuilder, ServerConfig, WantsVerifier,
    client::Resumption,
    crypto::{
        CryptoProvider,
        ring::{self, cipher_suite::*},
    },
    pki_types::ServerName,
    server::NoServerSessionStorage,
    version::TLS13,
};

/// Ranks dial addresses that the kernel or a scheduler picked, so their certificates bear one name for the whole job.
pub const NAME: &str = "allhands";

pub fn default_name() -> ServerName<'static> {
    NAME.try_into().expect("it is a DNS name")
}

fn has_aes_instructions() -> bool {
    cfg_select! {
        any(target_arch = "x86", target_arch = "x86_64") => std::arch::is_x86_feature_detected!("aes"),
        target_arch = "aarch64" => std::arch::is_aarch64_feature_detected!("aes"),
        _ => false,
    }
}

/// Not the process's default provider, which is the program's to choose. Its quickest cipher comes first.
pub fn provider() -> Arc<CryptoProvider> {
    let mut cipher_suites = vec![TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384];
    cipher_suites.insert(if has_aes_instructions() { cipher_suites.len() } else { 0 }, TLS13_CHACHA20_POLY1305_SHA256);
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is quick to build; see `tls_configs`")]
    Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() })
}

/// `identify` says whom the client trusts, and what it shows.
pub fn client(
    identify: impl FnOnce(ConfigBuilder<ClientConfig, WantsVerifier>) -> Result<ClientConfig, rustls::Error>,
) -> Result<Arc<ClientConfig>, rustls::Error> {
    let mut config = identify(ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?)?;
    // All ranks have one name, so a ticket would mostly be offered to a rank that did not issue it.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

pub fn server(
    identify: impl FnOnce(ConfigBuilder<ServerConfig, WantsVerifier>) -> Result<ServerConfig, rustls::Error>,
) -> Result<Arc<ServerConfig>, rustls::Error> {
    let mut config = identify(ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?)?;
    (config.send_tls13_tickets, config.session_storage) = (0, Arc::new(NoServerSessionStorage {}));
    // So AES is used only if it is quick at both ends.
    config.ignore_client_order = !has_aes_instructions();
    Ok(Arc::new(config))
}
