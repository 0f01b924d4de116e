//! Where rank 0 says that it listens, written as `node0:41234,10.0.0.1,fd00::1`, and a file that holds that.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use tokio::task::spawn_blocking;

use crate::{
    Error, Result,
    bootstrap::{
        address::Address,
        clock::{Deadline, before},
        on_drop::OnDrop,
    },
    sys::host,
    transport::random,
};

/// More than a host name and its fallback addresses take.
const LONGEST: u64 = 1024;
/// Each may cost a client a timeout. With the longest name they fit in the 1,024 bytes of a PMI value.
const MOST_FALLBACKS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublishedAddress {
    pub address: Address,
    /// The addresses of a host whose name others may be unable to look up, as a container's often is.
    pub fallbacks: Vec<IpAddr>,
}

impl PublishedAddress {
    pub fn of_listener(listening: SocketAddr) -> Result<Self> {
        if !listening.ip().is_unspecified() {
            return Ok(Self { address: Address::Literal(listening), fallbacks: Vec::new() });
        }
        let name = host::name();
        let address = Address::of_host(&name, listening.port()).ok_or_else(|| {
            Error::config(format!("rank 0's host is named `{name}`, which no rank can look up; set ALLHANDS_INTERFACE"))
        })?;
        let mut fallbacks = own_addresses();
        fallbacks.sort_by_key(IpAddr::is_ipv6);
        fallbacks.truncate(MOST_FALLBACKS);
        Ok(Self { address, fallbacks })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(',');
        let address = Address::parse(parts.next()?)?;
        Some(Self { address, fallbacks: parts.map(|ip| ip.parse().ok()).collect::<Option<_>>()? })
    }

    /// Everywhere that rank 0 may be listening now, the likeliest first.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let named = self.address.resolve().await;
        if self.fallbacks.is_empty() {
            return named;
        }
        // An address that this host has too may be a bridge that every host has, so no address record may name it.
        let own = own_addresses();
        let fallbacks = self.fallbacks.iter().map(|ip| if own.contains(ip) { Ipv4Addr::LOCALHOST.into() } else { *ip });
        Ok(named.into_iter().flatten().chain(fallbacks.map(|ip| (ip, self.address.port()).into())).collect())
    }
}

fn own_addresses() -> Vec<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    interfaces.filter(|found| !found.is_loopback() && !found.is_link_local()).map(|found| found.ip()).collect()
}

impl fmt::Display for PublishedAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(f)?;
        self.fallbacks.iter().try_for_each(|ip| write!(f, ",{ip}"))
    }
}

/// Replaces whatever an earlier run left at `path`. A reader sees all of the address or none.
/// Dropping the result removes the file.
pub async fn write_file(
    path: PathBuf,
    address: PublishedAddress,
    deadline: Deadline<'_>,
) -> Result<impl Sized + use<>> {
    let shown = path.display().to_string();
    let write = move || {
        let draft = path.with_extension(format!("{:x}", u64::from_le_bytes(random()?)));
        let renamed = fs::write(&draft, format!("{address}\n")).and_then(|()| fs::rename(&draft, &path));
        renamed.inspect_err(|_| _ = fs::remove_file(&draft))?;
        io::Result::Ok(OnDrop::new((path, address), |(path, ours)| {
            // A later run may have written its own.
            if read_file(&path).is_ok_and(|address| address == ours) {
                _ = fs::remove_file(&path);
            }
        }))
    };
    // A shared file system may hang, and the deadline must still be kept.
    let written = before(deadline.passed(), spawn_blocking(write)).await.ok_or(io::ErrorKind::TimedOut);
    written.map_err(io::Error::from).and_then(|outcome| outcome?).map_err(|error| {
        let advice = "name a directory that all ranks share in ALLHANDS_RENDEZVOUS_DIR";
        Error::config(format!("rank 0 cannot write {shown}: {error}; {advice}"))
    })
}

/// It blocks for as long as the file system does.
pub fn read_file(path: &Path) -> io::Result<PublishedAddress> {
    let mut text = String::new();
    File::open(path)?.take(LONGEST).read_to_string(&mut text)?;
    PublishedAddress::parse(text.trim()).ok_or_else(|| io::Error::other("the file holds no address"))
}
