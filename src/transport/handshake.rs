//! Two ends of a new connection prove to each other that they know the job's secret.
//!
//! Each sends a [`Greeting`] with a fresh nonce, then a keyed hash of its role, both greetings and its [`Hello`]. So
//! nobody in between can talk them into an older version, or out of encryption. The dialler goes first, so a stranger
//! who connects learns nothing to guess against. Every message has a fixed size.
//!
//! TLS starts between the greetings and the proofs. The hashes then cover a key of its session, so that nobody can sit
//! between two ranks and pass on their proofs. That is why its certificates need not be vouched for.

use std::{fmt, io};

use tokio::io::AsyncReadExt;

pub use super::greeting::{Abilities, Demand};
use super::{
    Connection,
    greeting::{Agreement, Disagreement, Greeting},
    record::send_bytes,
};
use crate::{
    Rank,
    wire::{CompressionPolicy, Wire, wire_struct},
};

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
    greetings: [Greeting; 2],
    agreement: Agreement,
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
        /// The wire version and the features that the two ends have agreed on. The handshake fills them in.
        pub version: u16,
        pub features: u64,
    }
}

/// Stands for a backend's name, where several take their connections at one port.
pub type BackendTag = [u8; 8];

pub fn tag_of(backend: &str) -> BackendTag {
    *blake3::hash(backend.as_bytes()).as_bytes().first_chunk().expect("a hash is longer")
}

wire_struct! {
    #[derive(Default)]
    struct Proof {
        pub hello: Hello,
        pub backend: BackendTag,
        pub hash: [u8; 32],
    }
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("what answers there is not an allhands job")]
    Stranger,
    #[error(transparent)]
    Disagreement(#[from] Disagreement),
    #[error("the two ends have different secrets; give every rank the same ALLHANDS_SECRET")]
    WrongSecret,
    #[cfg(feature = "tls")]
    #[error("TLS failed: {0}; each rank needs a certificate for ALLHANDS_TLS_NAME from an authority that all accept")]
    Tls(String),
}

/// One end of a handshake.
#[derive(Clone, Debug)]
pub struct Identity {
    pub secret: Secret,
    pub hello: Hello,
    pub abilities: Abilities,
}

impl Identity {
    pub fn new(secret: Secret, hello: Hello) -> Self {
        Self { secret, hello, abilities: Abilities::default() }
    }

    pub async fn dial(&self, connection: &mut dyn Connection) -> Result<Hello, HandshakeError> {
        let ours = Greeting::new(&self.abilities, connection.demand())?;
        send_bytes(connection, &ours.0).await?;
        let theirs = read_greeting(connection).await?;
        let agreement = ours.agree_with(&theirs)?;
        let session = if agreement.is_encrypted { Some(connection.start_tls(Role::Dialler).await?) } else { None };
        let transcript = Transcript { greetings: [ours, theirs], agreement, session };
        let proof = self.prove(Role::Dialler, &transcript, connection.backend().map(tag_of).unwrap_or_default());
        send_bytes(connection, &proof.to_bytes()).await?;
        self.verify(Role::Acceptor, &transcript, &read_proof(connection).await?)
    }

    pub async fn accept(&self, connection: &mut dyn Connection) -> Result<Hello, HandshakeError> {
        let theirs = read_greeting(connection).await?;
        let ours = Greeting::new(&self.abilities, connection.demand())?;
        send_bytes(connection, &ours.0).await?;
        let agreement = ours.agree_with(&theirs)?;
        let session = if agreement.is_encrypted { Some(connection.start_tls(Role::Acceptor).await?) } else { None };
        let transcript = Transcript { greetings: [theirs, ours], agreement, session };
        let claimed = read_proof(connection).await?;
        let peer = self.verify(Role::Dialler, &transcript, &claimed);
        let proof = if peer.is_ok() {
            connection.assign_backend(claimed.backend);
            self.prove(Role::Acceptor, &transcript, claimed.backend)
        } else {
            // It tells the dialler why it is turned away, and nothing else.
            Proof::default()
        };
        send_bytes(connection, &proof.to_bytes()).await?;
        peer
    }

    fn hash(&self, role: Role, transcript: &Transcript, hello: &Hello, backend: &BackendTag) -> blake3::Hash {
        let role: &[u8] = match role {
            Role::Dialler => b"dial",
            Role::Acceptor => b"accept",
        };
        let Transcript { greetings: [first, second], session, .. } = transcript;
        let parts = [role, &first.0, &second.0, &hello.to_bytes(), backend, session.as_slice().as_flattened()];
        blake3::keyed_hash(&self.secret.0, &parts.concat())
    }

    fn prove(&self, role: Role, transcript: &Transcript, backend: BackendTag) -> Proof {
        let Agreement { version, features, .. } = transcript.agreement;
        let hello = Hello { version, features, ..self.hello };
        Proof { hello, backend, hash: self.hash(role, transcript, &hello, &backend).into() }
    }

    fn verify(&self, role: Role, transcript: &Transcript, proof: &Proof) -> Result<Hello, HandshakeError> {
        // `Hash` compares in constant time.
        let holds = self.hash(role, transcript, &proof.hello, &proof.backend) == proof.hash;
        if holds { Ok(proof.hello) } else { Err(HandshakeError::WrongSecret) }
    }
}

async fn read_greeting(connection: &mut dyn Connection) -> Result<Greeting, HandshakeError> {
    let mut greeting = Greeting([0; Greeting::LEN]);
    connection.read_exact(&mut greeting.0).await?;
    if greeting.is_from_allhands() { Ok(greeting) } else { Err(HandshakeError::Stranger) }
}

async fn read_proof(connection: &mut dyn Connection) -> Result<Proof, HandshakeError> {
    let mut bytes = Proof::default().to_bytes();
    connection.read_exact(&mut bytes).await?;
    Proof::from_bytes(&bytes).map_err(|_| HandshakeError::Stranger)
}

#[cfg(test)]
mod tests {
    use std::{net::Ipv4Addr, time::Duration};

    use tokio::{
        io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional, duplex, split},
        join,
        net::{TcpListener, TcpStream},
        time::timeout,
    };

    use super::*;
    use crate::{
        transport::{Encryption, tcp_connection},
        wire,
    };

    type Outcome = Result<Hello, HandshakeError>;

    async fn within<F: Future>(future: F) -> F::Output {
        timeout(Duration::from_secs(60), future).await.expect("the test's deadline passed")
    }

    fn identity(secret: &str, rank: Rank) -> Identity {
        Identity::new(Secret::new(secret.as_bytes()), Hello { rank, ..Hello::default() })
    }

    /// Runs both ends. Each hangs up once it is done.
    async fn meet_over(
        (dialler, mut near): (Identity, Box<dyn Connection>),
        (acceptor, mut far): (Identity, Box<dyn Connection>),
    ) -> (Outcome, Outcome) {
        join!(async move { dialler.dial(&mut *near).await }, async move { acceptor.accept(&mut *far).await })
    }

    /// Over a stream that passes one byte at a time.
    async fn meet(dialler: Identity, acceptor: Identity) -> (Outcome, Outcome) {
        let (near, far) = duplex(1);
        within(meet_over((dialler, Box::new(near)), (acceptor, Box::new(far)))).await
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
    async fn both_ends_learn_the_version_and_the_features_that_they_share() {
        let able = |versions, features| Identity { abilities: Abilities { versions, features }, ..identity("same", 0) };
        let (dialled, accepted) = meet(able(8..=12, 0b011), able(10..=15, 0b110)).await;
        assert_eq!([dialled, accepted].map(Result::unwrap).map(|it| (it.version, it.features)), [(12, 0b010); 2]);
    }

    /// Release 0.1.0 sends this and reads as many bytes, in either order. It then names the version that it finds
    /// after the magic `allhands`.
    #[tokio::test]
    async fn the_first_release_is_refused_and_both_ends_can_name_both_versions() {
        for (magic, is_dialler) in
            [(b"allhands", true), (b"allhands", false), (b"allh+tls", true), (b"allh+tls", false)]
        {
            let ((mut near, mut far), ours) = (duplex(1024), identity("same", 1));
            far.write_all(&[&magic[..], &6u16.to_le_bytes(), &[0xa5; 32]].concat()).await.unwrap();
            let outcome =
                if is_dialler { within(ours.dial(&mut near)).await } else { within(ours.accept(&mut near)).await };
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(&format!("wire versions {} and 6", wire::OLDEST_VERSION)), "{message}");
            drop(near);
            let mut heard = Vec::new();
            within(far.read_to_end(&mut heard)).await.unwrap();
            assert_eq!(
                (heard.len(), &heard[..8], &heard[8..10]),
                (42, &b"allhands"[..], &wire::VERSION.to_bytes()[..])
            );
        }
    }

    /// Passes bytes on until either end hangs up, and flips the lowest bit of the one at `altered`.
    async fn relay(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, altered: Option<usize>) {
        for position in 0.. {
            let Ok(byte) = from.read_u8().await else { break };
            if to.write_u8(byte ^ u8::from(altered == Some(position))).await.is_err() {
                break;
            }
        }
        _ = to.shutdown().await;
    }

    #[tokio::test]
    async fn no_byte_can_be_altered_on_its_way() {
        let end = || Identity { abilities: Abilities { versions: 8..=11, features: 1 }, ..identity("same", 0) };
        let meet_altered = async |up, down| {
            let ((near, left), (right, far)) = (duplex(256), duplex(256));
            let ((from_near, to_near), (from_far, to_far)) = (split(left), split(right));
            let ends = meet_over((end(), Box::new(near)), (end(), Box::new(far)));
            within(async { join!(ends, relay(from_near, to_far, up), relay(from_far, to_near, down)).0 }).await
        };
        assert!(matches!(meet_altered(None, None).await, (Ok(_), Ok(_))));
        for position in 0..Greeting::LEN + Proof::default().to_bytes().len() {
            assert!(matches!(meet_altered(Some(position), None).await, (Err(_), Err(_))), "{position}");
            let (dialled, accepted) = meet_altered(None, Some(position)).await;
            assert!(dialled.is_err() && accepted.is_err() == (position < Greeting::LEN), "{position}");
        }
    }

    async fn connected(encryption: &Encryption) -> [Box<dyn Connection>; 2] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        [near, listener.accept().await.unwrap().0].map(|stream| tcp_connection(stream, encryption))
    }

    /// Any certificate is taken, so only the proofs can tell.
    #[tokio::test]
    async fn a_proxy_that_decrypts_and_encrypts_again_is_found_out() {
        let everywhere = Encryption::everywhere();
        let ([near, mut left], [mut right, far]) = (connected(&everywhere).await, connected(&everywhere).await);
        let proxy = async move {
            send_bytes(&mut right, &read_greeting(&mut *left).await.unwrap().0).await.unwrap();
            send_bytes(&mut left, &read_greeting(&mut *right).await.unwrap().0).await.unwrap();
            left.start_tls(Role::Acceptor).await.unwrap();
            right.start_tls(Role::Dialler).await.unwrap();
            _ = copy_bidirectional(&mut left, &mut right).await;
        };
        let ends = meet_over((identity("same", 1), near), (identity("same", 2), far));
        let outcomes = within(async { join!(ends, proxy).0 }).await;
        assert!(matches!(outcomes, (Err(HandshakeError::WrongSecret), Err(HandshakeError::WrongSecret))));
    }

    #[tokio::test]
    async fn a_listener_that_echoes_the_dialler_proves_nothing() {
        let (mut near, far) = duplex(1024);
        let (mut from, mut to) = split(far);
        tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        let outcome = within(identity("secret", 1).dial(&mut near)).await;
        assert!(matches!(outcome, Err(HandshakeError::WrongSecret)));
    }
}
