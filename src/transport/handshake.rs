//! Two ends of a new connection prove to each other that they know the job's secret.
//!
//! Each sends a fresh nonce, then a keyed hash of its role, both nonces and its [`Hello`]. The dialler goes first, so a
//! stranger who connects learns nothing to guess against. Every message has a fixed size.

use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::random;
use crate::{
    Rank,
    wire::{self, Wire, Wish, wire_struct},
};

const MAGIC: [u8; 8] = *b"allhands";

/// The key that a job's secret stands for.
#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("allhands handshake key", secret))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// Tells apart the runs of jobs that share a secret.
pub type JobId = [u8; 16];

wire_struct! {
    /// Who is at one end of a connection.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Hello {
        /// All zeros at the rendezvous, where the job has none yet.
        pub job: JobId,
        pub rank: Rank,
        pub size: usize,
        /// This end's own limit on frames.
        pub max_msg_size: usize,
        pub compression: Wish,
    }
}

wire_struct! {
    /// The same in every version of the wire, so that any two can tell that they differ.
    #[derive(Default)]
    struct Greeting {
        pub magic: [u8; 8],
        pub version: u16,
        pub nonce: [u8; 32],
    }
}

wire_struct! {
    #[derive(Default)]
    struct Proof {
        pub hello: Hello,
        pub hash: [u8; 32],
    }
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("what answers there is not an allhands job")]
    Stranger,
    #[error("the two ends speak wire versions {ours} and {theirs}; build every rank with the same allhands release")]
    Version { ours: u16, theirs: u16 },
    #[error("the two ends have different secrets; give every rank the same ALLHANDS_SECRET")]
    WrongSecret,
}

/// One end of a handshake.
#[derive(Clone, Debug)]
pub struct Identity {
    pub secret: Secret,
    pub hello: Hello,
    pub version: u16,
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin + ?Sized> Stream for S {}

impl Identity {
    pub fn new(secret: Secret, hello: Hello) -> Self {
        Self { secret, hello, version: wire::VERSION }
    }

    pub async fn dial(&self, stream: &mut impl Stream) -> Result<Hello, HandshakeError> {
        let ours = self.greeting()?;
        stream.write_all(&ours.to_bytes()).await?;
        let theirs = read_greeting(stream).await?;
        self.check_version(&theirs)?;
        let nonces = [ours.nonce, theirs.nonce];
        stream.write_all(&self.prove(b"dial", &nonces).to_bytes()).await?;
        self.verify(b"accept", &nonces, &read(stream).await?)
    }

    pub async fn accept(&self, stream: &mut impl Stream) -> Result<Hello, HandshakeError> {
        let theirs = read_greeting(stream).await?;
        let ours = self.greeting()?;
        stream.write_all(&ours.to_bytes()).await?;
        self.check_version(&theirs)?;
        let nonces = [theirs.nonce, ours.nonce];
        let peer = self.verify(b"dial", &nonces, &read(stream).await?);
        // A blank proof tells the dialler why it is turned away, and nothing else.
        let proof = if peer.is_ok() { self.prove(b"accept", &nonces) } else { Proof::default() };
        stream.write_all(&proof.to_bytes()).await?;
        peer
    }

    fn greeting(&self) -> io::Result<Greeting> {
        Ok(Greeting { magic: MAGIC, version: self.version, nonce: random()? })
    }

    fn check_version(&self, greeting: &Greeting) -> Result<(), HandshakeError> {
        let (ours, theirs) = (self.version, greeting.version);
        if ours == theirs { Ok(()) } else { Err(HandshakeError::Version { ours, theirs }) }
    }

    fn hash(&self, role: &[u8], nonces: &[[u8; 32]; 2], hello: &Hello) -> blake3::Hash {
        blake3::keyed_hash(&self.secret.0, &[role, nonces.as_flattened(), &hello.to_bytes()].concat())
    }

    fn prove(&self, role: &[u8], nonces: &[[u8; 32]; 2]) -> Proof {
        Proof { hello: self.hello, hash: self.hash(role, nonces, &self.hello).into() }
    }

    fn verify(&self, role: &[u8], nonces: &[[u8; 32]; 2], proof: &Proof) -> Result<Hello, HandshakeError> {
        // `Hash` compares in constant time.
        if self.hash(role, nonces, &proof.hello) == proof.hash {
            Ok(proof.hello)
        } else {
            Err(HandshakeError::WrongSecret)
        }
    }
}

/// Reads a value whose encoding always has the same length.
async fn read<T: Wire + Default>(stream: &mut impl Stream) -> Result<T, HandshakeError> {
    let mut bytes = T::default().to_bytes();
    stream.read_exact(&mut bytes).await?;
    T::from_bytes(&bytes).map_err(|_| HandshakeError::Stranger)
}

async fn read_greeting(stream: &mut impl Stream) -> Result<Greeting, HandshakeError> {
    let greeting: Greeting = read(stream).await?;
    if greeting.magic == MAGIC { Ok(greeting) } else { Err(HandshakeError::Stranger) }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{io::duplex, join, time::timeout};

    use super::*;

    type Outcome = Result<Hello, HandshakeError>;

    fn identity(secret: &str, rank: Rank) -> Identity {
        Identity::new(Secret::new(secret.as_bytes()), Hello { rank, ..Hello::default() })
    }

    /// Runs both ends over a stream that passes one byte at a time.
    async fn meet(dialler: Identity, acceptor: Identity) -> (Outcome, Outcome) {
        let (mut near, mut far) = duplex(1);
        let both = async { join!(dialler.dial(&mut near), acceptor.accept(&mut far)) };
        timeout(Duration::from_secs(10), both).await.unwrap()
    }

    #[tokio::test]
    async fn ends_with_one_secret_learn_who_the_other_is() {
        let (dialled, accepted) = meet(identity("same", 1), identity("same", 2)).await;
        assert_eq!((dialled.unwrap().rank, accepted.unwrap().rank), (2, 1));
    }

    #[tokio::test]
    async fn both_ends_find_out_that_their_secrets_differ() {
        let outcomes = meet(identity("one", 1), identity("other", 2)).await;
        assert!(matches!(outcomes, (Err(HandshakeError::WrongSecret), Err(HandshakeError::WrongSecret))));
    }

    #[tokio::test]
    async fn both_ends_name_both_versions_when_they_differ() {
        let (dialled, accepted) = meet(Identity { version: 900, ..identity("same", 1) }, identity("same", 2)).await;
        assert!(dialled.unwrap_err().to_string().contains(&format!("900 and {}", wire::VERSION)));
        assert!(accepted.unwrap_err().to_string().contains(&format!("{} and 900", wire::VERSION)));
    }

    #[tokio::test]
    async fn a_listener_that_echoes_the_dialler_proves_nothing() {
        let (mut near, far) = duplex(1024);
        let (mut from, mut to) = tokio::io::split(far);
        tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        let outcome = timeout(Duration::from_secs(10), identity("secret", 1).dial(&mut near)).await.unwrap();
        assert!(matches!(outcome, Err(HandshakeError::WrongSecret)));
    }
}
