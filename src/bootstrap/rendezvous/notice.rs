//! A file in which rank 0 says where it listens.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use tokio::task::spawn_blocking;

use super::whereabouts::Whereabouts;
use crate::transport::random;

/// More than a host name and its spare addresses take.
const LONGEST: u64 = 1024;

/// Dropping it removes the file.
pub struct Notice {
    path: PathBuf,
    address: Whereabouts,
}

impl Notice {
    /// Replaces whatever an earlier run left. A reader sees all of the address or none.
    pub async fn post(path: PathBuf, address: Whereabouts) -> io::Result<Self> {
        let post = move || {
            let draft = path.with_extension(format!("{:x}", u64::from_le_bytes(random()?)));
            let posted = fs::write(&draft, format!("{address}\n")).and_then(|()| fs::rename(&draft, &path));
            posted.inspect_err(|_| _ = fs::remove_file(&draft))?;
            Ok(Self { path, address })
        };
        // A shared file system may hang, and the deadline must still be kept.
        spawn_blocking(post).await?
    }

    pub async fn read(path: PathBuf) -> io::Result<Whereabouts> {
        spawn_blocking(move || read(&path)).await?
    }
}

fn read(path: &Path) -> io::Result<Whereabouts> {
    let mut text = String::new();
    File::open(path)?.take(LONGEST).read_to_string(&mut text)?;
    Whereabouts::parse(text.trim()).ok_or_else(|| io::Error::other("the file holds no address"))
}

impl Drop for Notice {
    fn drop(&mut self) {
        // A later run may have put up its own.
        if read(&self.path).is_ok_and(|address| address == self.address) {
            _ = fs::remove_file(&self.path);
        }
    }
}
