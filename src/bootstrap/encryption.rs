//! The settings of encryption and of certificates.

use super::private_file::PrivateFile;
use crate::{Error, Result, transport::Encryption};

/// As the user gives them. A build without the feature `tls` has the files too, in order to refuse them.
#[derive(Clone, Debug, Default)]
pub struct EncryptionSettings {
    pub is_off: bool,
    pub ca: Option<PrivateFile>,
    pub cert: Option<PrivateFile>,
    pub key: Option<PrivateFile>,
    pub name: Option<String>,
    /// The caller's own, which come before the files.
    #[cfg(feature = "tls")]
    pub configs: Option<crate::transport::TlsConfigs>,
    #[cfg(test)]
    pub covers_loopback: bool,
}

impl EncryptionSettings {
    pub fn load(&self) -> Result<Encryption> {
        match (self.is_off, self.asks_for_certificates()) {
            #[cfg(test)]
            (false, false) if self.covers_loopback => Ok(Encryption::everywhere()),
            (false, false) => Ok(Encryption::default()),
            (false, true) => self.by_certificates(),
            (true, false) => Ok(Encryption::Off),
            (true, true) => Err(Error::config(
                "encryption (ALLHANDS_ENCRYPTION) is off, but TLS certificates are set up, which always encrypt; \
                 turn it on, or unset ALLHANDS_TLS_*",
            )),
        }
    }

    fn asks_for_certificates(&self) -> bool {
        #[cfg(feature = "tls")]
        if self.configs.is_some() {
            return true;
        }
        self.ca.is_some() || self.cert.is_some() || self.key.is_some() || self.name.is_some()
    }

    #[cfg(not(feature = "tls"))]
    fn by_certificates(&self) -> Result<Encryption> {
        Err(Error::config(
            "an ALLHANDS_TLS_* variable is set, but this build takes no certificates; \
             build allhands with `--features tls`",
        ))
    }

    #[cfg(feature = "tls")]
    fn by_certificates(&self) -> Result<Encryption> {
        use crate::transport::Certificates;

        let name = match &self.name {
            Some(name) => name
                .trim()
                .to_owned()
                .try_into()
                .map_err(|_| Error::config(format!("ALLHANDS_TLS_NAME is `{name}`, but must be a DNS name")))?,
            None => Certificates::default_name(),
        };
        Ok(Encryption::ByCertificates(match self.configs.clone() {
            Some(configs) => Certificates::new(configs, name),
            None => super::certificate_files::load([&self.ca, &self.cert, &self.key], name)?,
        }))
    }
}
