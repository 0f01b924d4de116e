//! Files that hold secrets and keys.

use std::{fmt, fs::File, io::Read, path::PathBuf};

use super::text::{bare, decoded};
use crate::{Error, Result, error::explain, transport::handshake::Secret};

/// The most that a Kubernetes secret holds, and several times a system's whole bundle of authorities.
const LONGEST: u64 = 1 << 20;

/// Its path is never shown, since people give the contents in its place by mistake.
#[derive(Clone)]
pub struct PrivateFile(pub PathBuf);

impl PrivateFile {
    pub fn read_secret(&self) -> Result<Secret> {
        const VARIABLE: &str = "ALLHANDS_SECRET_FILE";
        match bare(&self.read(VARIABLE)?) {
            [] => Err(unfit(VARIABLE, "is empty; `allhands secret` prints a new secret")),
            secret => Ok(Secret::new(secret)),
        }
    }

    /// Files that were joined with `cat` have a byte order mark each, and the parser skips a section after one.
    #[cfg(feature = "tls")]
    pub fn read_pem(&self, variable: &str) -> Result<Vec<u8>> {
        Ok(String::from_utf8_lossy(&self.read(variable)?).replace('\u{feff}', "").into())
    }

    fn read(&self, variable: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match File::open(&self.0).and_then(|file| file.take(LONGEST + 1).read_to_end(&mut bytes)) {
            Ok(len) if len as u64 > LONGEST => Err(unfit(variable, "is longer than 1 MiB")),
            Ok(_) => Ok(decoded(&bytes)),
            Err(error) => Err(unfit(variable, &format!("cannot be read: {}{}", explain(&error), self.hint()))),
        }
    }

    /// What the user would have seen at once in the path.
    fn hint(&self) -> String {
        match self.0.as_os_str().as_encoded_bytes() {
            [sign @ (b'~' | b'$'), ..] => {
                format!("; no shell has expanded the `{}` in its path, so write that in full", *sign as char)
            }
            _ => String::new(),
        }
    }
}

pub fn unfit(variable: &str, fault: &str) -> Error {
    Error::config(format!("the file that {variable} names {fault}"))
}

impl fmt::Debug for PrivateFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<hidden>")
    }
}
