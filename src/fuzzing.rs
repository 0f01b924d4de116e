//! What must hold for any bytes from outside. `fuzz/` searches for bytes that break it, and the tests try seeded ones.

use std::{
    io::{self, Cursor},
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll},
};

use async_trait::async_trait;
use futures::FutureExt;
use tokio::io::{AsyncRead, Join, ReadBuf, Sink};

pub use crate::bootstrap::fuzzing::{host_list, rendezvous};
use crate::{
    Diagnosis, Rank,
    transport::{
        Connection, Link, Throwaway,
        handshake::{Demand, HandshakeError, Hello, Identity, Role, Secret, SessionKey},
    },
    wire::{Codec, Frame, MAX_HEADER, Wire, report::Survey},
};

/// A value has one encoding.
pub(crate) fn decoded<T: Wire>(bytes: &[u8]) -> Option<T> {
    T::from_bytes(bytes).ok().inspect(|value| assert_eq!(value.to_bytes(), bytes))
}

/// A frame as a custom backend carries it: the length of its header, the header, and the payload.
pub fn frame(bytes: &[u8]) {
    let Some((header, payload)) = bytes.split_first().and_then(|(&len, rest)| rest.split_at_checked(len.into())) else {
        return;
    };
    let frame = decoded::<Frame>(header);
    assert!(frame.is_none() || header.len() <= MAX_HEADER);
    assert_eq!(Frame::read_eager(header).is_some(), matches!(frame, Some(Frame::Eager { .. })));
    if let Some(Frame::CompressedEager { len, .. } | Frame::CompressedFragment { len, .. }) = frame {
        let _ = Codec::default().decompress(payload, &mut vec![0; len.min(1 << 17)]);
    }
}

/// Whatever a stranger says, neither end of a handshake believes it, or waits once it has hung up.
pub fn handshake(bytes: &[u8]) {
    let identity = Identity::new(Secret::new(b"unknown to the stranger"), Hello::default());
    for demand in [Demand::Plain, Demand::Either, Demand::Encrypted, Demand::Certificates] {
        let stranger = || tokio::io::join(Script { bytes: Cursor::new(bytes), demand }, tokio::io::sink());
        assert!(matches!(identity.accept(&mut stranger()).now_or_never(), Some(Err(_))));
        assert!(matches!(identity.dial(&mut stranger()).now_or_never(), Some(Err(_))));
    }
}

/// What a stranger says, and how the end that hears it is set up.
struct Script<'a> {
    bytes: Cursor<&'a [u8]>,
    demand: Demand,
}

impl AsyncRead for Script<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.bytes).poll_read(cx, into)
    }
}

#[async_trait]
impl Connection for Join<Script<'_>, Sink> {
    fn demand(&self) -> Demand {
        self.reader().demand
    }

    async fn start_tls(&mut self, role: Role) -> Result<SessionKey, HandshakeError> {
        static KEYS: LazyLock<Throwaway> = LazyLock::new(Throwaway::default);
        KEYS.encrypt(role, self).await?;
        panic!("a stranger that heard nothing has finished a key exchange");
    }

    async fn into_link(self: Box<Self>, _: Rank, _: Rank) -> io::Result<Box<dyn Link>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Any reports can be printed, and none steers a terminal.
pub fn survey(bytes: &[u8]) {
    if let Some(diagnosis) = decoded::<Survey>(bytes).map(Diagnosis::new) {
        let text = diagnosis.to_string() + &diagnosis.to_dot();
        assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeded_bytes_break_nothing() {
        // Mostly zeros and small numbers, as are the counts and variants that get past a decoder.
        const ALPHABET: &[u8] = b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x01\x02\x03\x04\x10\xffn1[],-:";
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..20_000 {
            let bytes = Vec::from_iter((0..random.usize(..130)).map(|_| ALPHABET[random.usize(..ALPHABET.len())]));
            [frame, handshake, host_list, rendezvous, survey].iter().for_each(|target| target(&bytes));
        }
        // Past a greeting that fits. Fewer, since each may begin a key exchange.
        for demand in (0..400).map(|round| round as u8 % 5) {
            let bytes = Vec::from_iter((0..random.usize(..200)).map(|_| ALPHABET[random.usize(..ALPHABET.len())]));
            let version = crate::wire::VERSION.to_bytes();
            handshake(&[&b"allhands"[..], &version, &version, &[0; 8], &[demand], &bytes].concat());
        }
    }
}
