//! A file in which rank 0 says where it listens.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

use super::published::PublishedAddress;
use crate::{Error, Result, transport::random};

/// More than a host name and its fallback addresses take.
const LONGEST: u64 = 1024;

/// Dropping it removes the file.
pub struct AddressFile {
    path: PathBuf,
    address: PublishedAddress,
}

impl AddressFile {
    /// Replaces whatever an earlier run left. A reader sees all of the address or none.
    pub async fn write(path: PathBuf, address: PublishedAddress, deadline: Instant) -> Result<Self> {
        let shown = path.display().to_string();
        let write = move || {
            let draft = path.with_extension(format!("{:x}", u64::from_le_bytes(random()?)));
            let renamed = fs::write(&draft, format!("{address}\n")).and_then(|()| fs::rename(&draft, &path));
            renamed.inspect_err(|_| _ = fs::remove_file(&draft))?;
            Ok(Self { path, address })
        };
        // A shared file system may hang, and the deadline must still be kept.
        let written: io::Result<Self> = async { timeout_at(deadline, spawn_blocking(write)).await?? }.await;
        written.map_err(|error| {
            let advice = "name a directory that all ranks share in ALLHANDS_RENDEZVOUS_DIR";
            Error::config(format!("rank 0 cannot write {shown}: {error}; {advice}"))
        })
    }

    pub async fn read(path: PathBuf) -> io::Result<PublishedAddress> {
        spawn_blocking(move || read(&path)).await?
    }
}

fn read(path: &Path) -> io::Result<PublishedAddress> {
    let mut text = String::new();
    File::open(path)?.take(LONGEST).read_to_string(&mut text)?;
    PublishedAddress::parse(text.trim()).ok_or_else(|| io::Error::other("the file holds no address"))
}

impl Drop for AddressFile {
    fn drop(&mut self) {
        // A later run may have written its own.
        if read(&self.path).is_ok_and(|address| address == self.address) {
            _ = fs::remove_file(&self.path);
        }
    }
}
