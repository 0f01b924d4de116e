//! TLS on a TCP connection. It starts in the midst of the [handshake](crate::transport::handshake).

#[cfg(feature = "tls")]
mod certificates;
mod pipe;
mod provider;
mod throwaway;

use std::{
    io, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use async_trait::async_trait;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::TlsStream;

#[cfg(feature = "tls")]
pub use self::certificates::{Certificates, Configs};
use self::pipe::Encrypted;
pub use self::throwaway::Throwaway;
use super::{Pipe, is_within_host};
use crate::transport::{
    Connection,
    handshake::{Demand, HandshakeError, Role, SessionKey},
};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-allhands-handshake";

/// What a rank does about its TCP connections.
#[derive(Clone, Debug)]
pub enum Encryption {
    Off,
    /// The secret alone tells who is at the other end.
    BySecret {
        keys: Arc<Throwaway>,
        spares_own_host: bool,
    },
    #[cfg(feature = "tls")]
    ByCertificates(Certificates),
}

impl Default for Encryption {
    fn default() -> Self {
        Self::BySecret { keys: Arc::default(), spares_own_host: true }
    }
}

impl Encryption {
    /// Treats loopback as it would a network.
    #[cfg(test)]
    pub fn everywhere() -> Self {
        Self::BySecret { keys: Arc::default(), spares_own_host: false }
    }

    pub fn has_certificates(&self) -> bool {
        !matches!(self, Self::Off | Self::BySecret { .. })
    }

    fn demand_on(&self, stream: &TcpStream) -> Demand {
        match self {
            Self::Off => Demand::Plain,
            Self::BySecret { spares_own_host: true, .. } if is_within_host(stream).unwrap_or(false) => Demand::Either,
            Self::BySecret { .. } => Demand::Encrypted,
            #[cfg(feature = "tls")]
            Self::ByCertificates(_) => Demand::Certificates,
        }
    }
}

enum Stage {
    Plain(TcpStream),
    Encrypted(Box<TlsStream<TcpStream>>),
    Failed,
}

/// A TCP connection that is plain until its handshake starts TLS, which it may never do.
pub struct TlsConnection {
    encryption: Encryption,
    demand: Demand,
    stage: Stage,
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

impl TlsConnection {
    pub fn new(stream: TcpStream, encryption: &Encryption) -> Self {
        Self { encryption: encryption.clone(), demand: encryption.demand_on(&stream), stage: Stage::Plain(stream) }
    }

    pub fn tcp_stream(&self) -> io::Result<&TcpStream> {
        match &self.stage {
            Stage::Plain(stream) => Ok(stream),
            Stage::Encrypted(stream) => Ok(stream.get_ref().0),
            Stage::Failed => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn stream(&mut self) -> io::Result<Pin<&mut dyn Stream>> {
        match &mut self.stage {
            Stage::Plain(stream) => Ok(Pin::new(stream)),
            Stage::Encrypted(stream) => Ok(Pin::new(stream)),
            Stage::Failed => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

#[async_trait]
impl Connection for TlsConnection {
    fn demand(&self) -> Demand {
        self.demand
    }

    async fn start_tls(&mut self, role: Role) -> Result<SessionKey, HandshakeError> {
        let Stage::Plain(stream) = mem::replace(&mut self.stage, Stage::Failed) else {
            return Err(io::Error::from(io::ErrorKind::NotConnected).into());
        };
        let stream = match &self.encryption {
            Encryption::Off => return Err(io::Error::from(io::ErrorKind::Unsupported).into()),
            Encryption::BySecret { keys, .. } => keys.encrypt(role, stream).await?,
            #[cfg(feature = "tls")]
            Encryption::ByCertificates(certificates) => certificates.encrypt(role, stream).await?,
        };
        let blank = SessionKey::default();
        let key = match &stream {
            TlsStream::Client(stream) => stream.get_ref().1.export_keying_material(blank, EXPORTER_LABEL, None),
            TlsStream::Server(stream) => stream.get_ref().1.export_keying_material(blank, EXPORTER_LABEL, None),
        };
        self.stage = Stage::Encrypted(Box::new(stream));
        Ok(key.map_err(io::Error::other)?)
    }

    fn socket(&self) -> Option<&TcpStream> {
        self.tcp_stream().ok()
    }

    fn into_pipe(self: Box<Self>) -> io::Result<Box<dyn Pipe>> {
        let (stream, session): (_, rustls::Connection) = match self.stage {
            Stage::Failed => return Err(io::ErrorKind::NotConnected.into()),
            Stage::Plain(stream) => return Box::new(stream).into_pipe(),
            Stage::Encrypted(stream) => match *stream {
                TlsStream::Client(stream) => {
                    let (stream, session) = stream.into_inner();
                    (stream, session.into())
                }
                TlsStream::Server(stream) => {
                    let (stream, session) = stream.into_inner();
                    (stream, session.into())
                }
            },
        };
        Ok(Box::new(Encrypted::new(stream.into_std()?.into(), session)))
    }
}

impl AsyncRead for TlsConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        match self.stream()?.poll_read(cx, into) {
            // No end says goodbye in TLS, and every message has a known length, so a cut one is noticed anyway.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            outcome => outcome,
        }
    }
}

impl AsyncWrite for TlsConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(cx)
    }
}
