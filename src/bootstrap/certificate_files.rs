//! Reads the three PEM files of mutual TLS, and reads them again when they have been renewed.

use std::{path, sync::Arc};

use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};

use super::private_file::{PrivateFile, unfit};
use crate::{
    Error, Result,
    transport::{Certificates, TlsConfigs},
};

const CA: &str = "ALLHANDS_TLS_CA";
const CERT: &str = "ALLHANDS_TLS_CERT";
const KEY: &str = "ALLHANDS_TLS_KEY";

/// Of the authorities, the certificate and the key.
type Contents = [Vec<u8>; 3];

pub fn load(files: [&Option<PrivateFile>; 3], name: ServerName<'static>) -> Result<Certificates> {
    let [Some(ca), Some(cert), Some(key)] = files else {
        let missing = files.into_iter().zip([CA, CERT, KEY]).filter(|(file, _)| file.is_none()).map(|(_, name)| name);
        return Err(Error::config(format!("TLS is partly set up; set {} too", Vec::from_iter(missing).join(", "))));
    };
    let files = [ca, cert, key];
    let contents = read(files)?;
    let (configs, verdict) = parse(&contents, &name)?;
    let certificates = Certificates::new(configs, name.clone());
    // A pipe can be read only once.
    if !files.iter().all(|file| file.0.is_file()) {
        return Ok(certificates);
    }
    // The program may change its directory.
    let files = files.map(|file| path::absolute(&file.0).map_or_else(|_| file.clone(), PrivateFile));
    let mut watch = Watch { files, name, contents, trusts_itself: verdict.is_ok(), last_fault: None };
    Ok(certificates.renewed_by(move || watch.renewal()))
}

/// The files, and the last good set that they held.
struct Watch {
    files: [PrivateFile; 3],
    name: ServerName<'static>,
    contents: Contents,
    /// Whether its certificate is good by its own authorities, as is usual. Then the next set's has to be.
    trusts_itself: bool,
    last_fault: Option<String>,
}

impl Watch {
    fn renewal(&mut self) -> Option<TlsConfigs> {
        let outcome = self.read_if_changed();
        let fault = outcome.as_ref().err().map(Error::to_string);
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.last_fault) {
            tracing::warn!("the TLS files have changed, but the earlier ones stay in use: {fault}");
        }
        self.last_fault = fault;
        outcome.ok().flatten().inspect(|_| tracing::info!("new connections use the renewed TLS files"))
    }

    fn read_if_changed(&mut self) -> Result<Option<TlsConfigs>> {
        let contents = read(self.files.each_ref())?;
        if contents == self.contents {
            return Ok(None);
        }
        match parse(&contents, &self.name)? {
            // Each file is whole, but one of them has yet to be replaced.
            (_, Err(fault)) if self.trusts_itself => Err(fault),
            (configs, verdict) => {
                (self.contents, self.trusts_itself) = (contents, verdict.is_ok());
                Ok(Some(configs))
            }
        }
    }
}

fn read([ca, cert, key]: [&PrivateFile; 3]) -> Result<Contents> {
    Ok([ca.read_pem(CA)?, cert.read_pem(CERT)?, key.read_pem(KEY)?])
}

/// The configs, and whether a rank with the same would accept their certificate.
fn parse([ca, cert, key]: &Contents, name: &ServerName) -> Result<(TlsConfigs, Result<()>)> {
    let mut roots = RootCertStore::empty();
    for authority in certificates(ca, CA)? {
        roots.add(authority).map_err(|error| unfit(CA, &format!("holds a bad certificate: {error}")))?;
    }
    let (roots, chain) = (Arc::new(roots), certificates(cert, CERT)?);
    // The parser's own error may quote the file.
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| unfit(KEY, "holds no unencrypted private key in PEM"))?;
    let verdict = TlsConfigs::verify(roots.clone(), &chain, name)
        .map_err(|error| unfit(CERT, &format!("is not good by {CA}: {error}")));
    let configs = TlsConfigs::mutual(roots, chain, key)
        .map_err(|error| Error::config(format!("{CERT} and {KEY} are not a certificate and its key: {error}")))?;
    Ok((configs, verdict))
}

fn certificates(pem: &[u8], variable: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| unfit(variable, "holds no certificates in PEM"))
}
