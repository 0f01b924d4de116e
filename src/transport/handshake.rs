//! Two ends of a new connection prove to each other that they know the job's secret.
//!
//! Each sends a fresh nonce, then a keyed hash of its role, both nonces and its [`Hello`]. The dialler goes first, so a
//! stranger who connects learns nothing to guess against. Every message has a fixed size.
//!
//! TLS starts between the greetings and the proofs. The hashes then cover a key of its session, so that someone with a
//! certificate and no secret cannot pass on the proofs of two ranks and sit between them.

use std::{fmt, io};

use tokio::io::AsyncReadExt;

use super::{Connection, random, record::send_bytes};
use crate::{
    Rank,
    wire::{self, CompressionPolicy, Wire, wire_struct},
};

const MAGIC: [u8; 8] = *b"allhands";
/// In its place, from an end that goes on only with TLS.
const MAGIC_FOR_TLS: [u8; 8] = *b"allh+tls";

/// What the two ends of one TLS session know, and nobody else.
pub type SessionKey = [u8; 32];

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Dialler,
    Acceptor,
}

/// What sets one handshake apart from all others.
struct Transcript {
    /// The dialler's first.
    nonces: [[u8; 32]; 2],
    session: Option<SessionKey>,
}

/// The key that a job's secret stands for.
#[derive(Clone)]
#[cfg_attr(test, derive(PartialEq))]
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
        pub compression: CompressionPolicy,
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
    #[error("only one of the two ends uses TLS; give every rank ALLHANDS_TLS_CA, _CERT and _KEY, or give none any")]
    OneSidedTls,
    #[cfg(feature = "tls")]
    #[error("TLS failed: {0}; each rank needs a certificate for ALLHANDS_TLS_NAME from an authority that all accept")]
    Tls(String),
}

/// One end of a handshake.
#[derive(Clone, Debug)]
pub struct Identity {
    pub secret: Secret,
    pub hello: Hello,
    pub version: u16,
}

impl Identity {
    pub fn new(secret: Secret, hello: Hello) -> Self {
        Self { secret, hello, version: wire::VERSION }
    }

    pub async fn dial(&self, connection: &mut dyn Connection) -> Result<Hello, HandshakeError> {
        let ours = self.greeting(connection)?;
        send_bytes(connection, &ours.to_bytes()).await?;
        let theirs = read_greeting(connection).await?;
        ours.check_fits(&theirs)?;
        let session = connection.start_tls(Role::Dialler).await?;
        let transcript = Transcript { nonces: [ours.nonce, theirs.nonce], session };
        send_bytes(connection, &self.prove(Role::Dialler, &transcript).to_bytes()).await?;
        self.verify(Role::Acceptor, &transcript, &read(connection).await?)
    }

    pub async fn accept(&self, connection: &mut dyn Connection) -> Result<Hello, HandshakeError> {
        let theirs = read_greeting(connection).await?;
        let ours = self.greeting(connection)?;
        send_bytes(connection, &ours.to_bytes()).await?;
        ours.check_fits(&theirs)?;
        let session = connection.start_tls(Role::Acceptor).await?;
        let transcript = Transcript { nonces: [theirs.nonce, ours.nonce], session };
        let peer = self.verify(Role::Dialler, &transcript, &read(connection).await?);
        // A blank proof tells the dialler why it is turned away, and nothing else.
        let proof = if peer.is_ok() { self.prove(Role::Acceptor, &transcript) } else { Proof::default() };
        send_bytes(connection, &proof.to_bytes()).await?;
        peer
    }

    fn greeting(&self, connection: &dyn Connection) -> io::Result<Greeting> {
        let magic = if connection.needs_tls() { MAGIC_FOR_TLS } else { MAGIC };
        Ok(Greeting { magic, version: self.version, nonce: random()? })
    }

    fn hash(&self, role: Role, Transcript { nonces, session }: &Transcript, hello: &Hello) -> blake3::Hash {
        let role: &[u8] = match role {
            Role::Dialler => b"dial",
            Role::Acceptor => b"accept",
        };
        let parts = [role, nonces.as_flattened(), &hello.to_bytes(), session.as_slice().as_flattened()];
        blake3::keyed_hash(&self.secret.0, &parts.concat())
    }

    fn prove(&self, role: Role, transcript: &Transcript) -> Proof {
        Proof { hello: self.hello, hash: self.hash(role, transcript, &self.hello).into() }
    }

    fn verify(&self, role: Role, transcript: &Transcript, proof: &Proof) -> Result<Hello, HandshakeError> {
        // `Hash` compares in constant time.
        let holds = self.hash(role, transcript, &proof.hello) == proof.hash;
        if holds { Ok(proof.hello) } else { Err(HandshakeError::WrongSecret) }
    }
}

impl Greeting {
    fn check_fits(&self, theirs: &Self) -> Result<(), HandshakeError> {
        if self.version != theirs.version {
            return Err(HandshakeError::Version { ours: self.version, theirs: theirs.version });
        }
        if self.magic == theirs.magic { Ok(()) } else { Err(HandshakeError::OneSidedTls) }
    }
}

/// Reads a value whose encoding always has the same length.
async fn read<T: Wire + Default>(connection: &mut dyn Connection) -> Result<T, HandshakeError> {
    let mut bytes = T::default().to_bytes();
    connection.read_exact(&mut bytes).await?;
    T::from_bytes(&bytes).map_err(|_| HandshakeError::Stranger)
}

async fn read_greeting(connection: &mut dyn Connection) -> Result<Greeting, HandshakeError> {
    let greeting: Greeting = read(connection).await?;
    if [MAGIC, MAGIC_FOR_TLS].contains(&greeting.magic) { Ok(greeting) } else { Err(HandshakeError::Stranger) }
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

    #[test]
    fn a_proof_holds_only_in_its_own_tls_session() {
        let (identity, transcript) =
            (identity("secret", 1), |session| Transcript { nonces: [[1; 32], [2; 32]], session });
        let proof = identity.prove(Role::Dialler, &transcript(Some([3; 32])));
        let holds_in = |session| identity.verify(Role::Dialler, &transcript(session), &proof).is_ok();
        assert_eq!([Some([3; 32]), Some([4; 32]), None].map(holds_in), [true, false, false]);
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
