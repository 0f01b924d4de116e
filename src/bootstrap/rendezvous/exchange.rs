//! What the two sides of the rendezvous take, send each other, and end with.
//!
//! After the handshake a client sends one [`Claim`] and the server one [`Reply`], each with its length in front.
//! In between, the server may ask any number of times whether the client is still there.

use std::{net::IpAddr, sync::Arc, time::Duration};

use tokio::net::TcpListener;

use crate::{
    Rank, Result,
    bootstrap::{
        clock::{Deadline, Stopwatch},
        settings::Settings,
    },
    memory::Region,
    transport::{Transport, handshake::JobId},
    wire::{AddressRecord, Codec, Compression, Malformed, Wire, wire_enum, wire_struct},
};

/// The job in handshakes at the rendezvous, where there is none yet.
pub const NO_JOB: JobId = [0; 16];
/// An address record takes about 200 bytes. This leaves room for backends with long addresses.
pub const MAX_CLAIM: usize = 64 << 10;
/// Rank 0 sends the table once for each rank. From about 100 ranks on it is this long, and shrinks to a fifth.
const SHORTEST_COMPRESSED_REPLY: usize = 16 << 10;
/// How long past its deadline a client waits to be told who is missing: enough for a busy rank 0 and a lost packet.
pub const REPLY_GRACE: Duration = Duration::from_secs(2);

/// What one rank knows once all have met.
pub struct Job {
    pub id: JobId,
    pub table: Vec<AddressRecord>,
    /// This rank's, in its order of preference.
    pub backends: Vec<Arc<dyn Transport>>,
}

/// How a rank is connected to the rendezvous. See [`crate::transport::Options`].
pub struct Route {
    pub interface: IpAddr,
    pub rendezvous: IpAddr,
    /// On rank 0, the listener of the rendezvous, which may go on to take links.
    pub hosted: Option<Arc<TcpListener>>,
}

/// Opens a rank's backends and writes its address record, which cannot be done before its route is known.
type OpenBackends<'a> = &'a dyn Fn(Route) -> Result<(AddressRecord, Vec<Arc<dyn Transport>>)>;

/// A rank on its way to the rendezvous.
pub struct Joiner<'a> {
    pub settings: &'a Settings,
    pub stopwatch: &'a Stopwatch,
    pub open: OpenBackends<'a>,
}

impl<'a> Joiner<'a> {
    pub fn deadline(&self) -> Deadline<'a> {
        self.stopwatch.at(self.settings.join_timeout)
    }

    pub fn deadline_for_reply(&self) -> Deadline<'a> {
        self.stopwatch.at(self.settings.join_timeout + REPLY_GRACE)
    }

    /// How long the other end may be silent before its connection is given up. That costs a live client only another
    /// call, so this stays well within the default join timeout.
    pub fn longest_silence(&self) -> Duration {
        self.settings.peer_timeout.clamp(Duration::from_millis(500), Duration::from_secs(5))
    }
}

wire_struct! {
    pub struct Claim {
        pub record: AddressRecord,
        /// The time left to the client's deadline. Hosts need not agree on the time of day.
        pub time_left_ms: u64,
        /// See [`Settings::launch_id`].
        pub launch_id: String,
    }
}

wire_enum! {
    pub enum Reply {
        0 => Formed { id: JobId, table: Vec<AddressRecord> },
        1 => Refused { reason: String },
        2 => TimedOut { missing: Vec<Rank>, message: String },
        /// Rank 0 cannot go on.
        3 => Failed { reason: String },
        /// Another reply, which decompresses to `len` bytes.
        4 => Compressed { len: usize, bytes: Vec<u8> },
        /// Not yet the last: the client answers with its `time_left_ms`, and waits on.
        5 => RollCall,
    }
}

impl Reply {
    /// The same in fewer bytes, if it is long and shrinks.
    pub fn compressed(&self) -> Option<Self> {
        let plain = Some(self.to_bytes()).filter(|plain| plain.len() >= SHORTEST_COMPRESSED_REPLY)?;
        Some(Self::Compressed { len: plain.len(), bytes: Codec::default().compress(&plain, Compression::QUICK)? })
    }

    pub fn decompressed(self, limit: usize) -> Result<Self, Malformed> {
        let Self::Compressed { len, bytes } = self else { return Ok(self) };
        let mut plain = (len <= limit).then(|| Region::zeroed(len, 1)).flatten().ok_or(Malformed)?;
        Codec::default().decompress(&bytes, &mut plain)?;
        Self::from_bytes(&plain)
    }
}

#[cfg(all(test, feature = "zstd"))]
mod tests {
    use super::*;

    #[test]
    fn a_long_reply_is_compressed_and_expands_only_within_its_limit() {
        let record = crate::bootstrap::address_record::of_this_host();
        let table = |ranks| Reply::Formed { id: NO_JOB, table: vec![record.clone(); ranks] };
        assert!(table(4).compressed().is_none());
        let (plain, compressed) = (table(400).to_bytes(), || table(400).compressed().unwrap());
        assert!(compressed().to_bytes().len() < plain.len() / 5);
        assert_eq!(compressed().decompressed(plain.len()).unwrap().to_bytes(), plain);
        assert!(compressed().decompressed(plain.len() - 1).is_err());
    }
}
