//! Mutual TLS on a TCP connection. It starts in the midst of the [handshake](crate::transport::handshake).

mod pipe;

use std::{
    fmt, io, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use async_trait::async_trait;
use rustls::{ClientConfig, ServerConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use self::pipe::Encrypted;
use super::Pipe;
use crate::transport::{
    Connection,
    handshake::{HandshakeError, Role, SessionKey},
};

/// Ranks dial addresses that the kernel or a scheduler picked, so their certificates bear one name for the whole job.
const NAME: &str = "allhands";
const EXPORTER_LABEL: &[u8] = b"EXPORTER-allhands-handshake";

/// What a rank proves and demands on its TCP connections.
#[derive(Clone)]
pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    name: ServerName<'static>,
}

impl Tls {
    pub fn new(client: Arc<ClientConfig>, server: Arc<ServerConfig>) -> Self {
        Self { client, server, name: NAME.try_into().expect("it is a DNS name") }
    }

    pub fn expecting(self, name: ServerName<'static>) -> Self {
        Self { name, ..self }
    }

    pub(super) fn guard(&self, stream: TcpStream) -> Box<dyn Connection> {
        Box::new(TlsConnection { tls: self.clone(), stage: Stage::Greeting(stream) })
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tls").field("name", &self.name).finish_non_exhaustive()
    }
}

enum Stage {
    Greeting(TcpStream),
    Encrypted(Box<TlsStream<TcpStream>>),
    Failed,
}

struct TlsConnection {
    tls: Tls,
    stage: Stage,
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

impl TlsConnection {
    fn stream(&mut self) -> io::Result<Pin<&mut dyn Stream>> {
        match &mut self.stage {
            Stage::Greeting(stream) => Ok(Pin::new(stream)),
            Stage::Encrypted(stream) => Ok(Pin::new(stream)),
            Stage::Failed => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    async fn encrypt(&mut self, role: Role) -> io::Result<SessionKey> {
        let Stage::Greeting(stream) = mem::replace(&mut self.stage, Stage::Failed) else {
            return Err(io::ErrorKind::NotConnected.into());
        };
        let Tls { client, server, name } = self.tls.clone();
        let key = SessionKey::default();
        // A client's handshake ends before its certificate is judged, so the server follows with a byte of its verdict.
        let (key, stream) = match role {
            Role::Dialler => {
                let mut stream = TlsConnector::from(client).connect(name, stream).await?;
                if stream.read_u8().await? == 0 {
                    return Err(not_mutual());
                }
                (stream.get_ref().1.export_keying_material(key, EXPORTER_LABEL, None), stream.into())
            }
            Role::Acceptor => {
                let mut stream = TlsAcceptor::from(server).accept(stream).await?;
                let is_mutual = stream.get_ref().1.peer_certificates().is_some();
                stream.write_u8(is_mutual.into()).await?;
                stream.flush().await?;
                if !is_mutual {
                    return Err(not_mutual());
                }
                (stream.get_ref().1.export_keying_material(key, EXPORTER_LABEL, None), stream.into())
            }
        };
        self.stage = Stage::Encrypted(Box::new(stream));
        key.map_err(io::Error::other)
    }
}

fn not_mutual() -> io::Error {
    io::Error::other(rustls::Error::NoCertificatesPresented)
}

#[async_trait]
impl Connection for TlsConnection {
    fn needs_tls(&self) -> bool {
        true
    }

    async fn start_tls(&mut self, role: Role) -> Result<Option<SessionKey>, HandshakeError> {
        self.encrypt(role).await.map(Some).map_err(|error| match error.downcast::<rustls::Error>() {
            Ok(refusal) => HandshakeError::Tls(refusal.to_string()),
            Err(error) => error.into(),
        })
    }

    fn socket(&self) -> Option<&TcpStream> {
        if let Stage::Encrypted(stream) = &self.stage { Some(stream.get_ref().0) } else { None }
    }

    fn into_pipe(self: Box<Self>) -> io::Result<Box<dyn Pipe>> {
        let Stage::Encrypted(stream) = self.stage else { return Err(io::ErrorKind::NotConnected.into()) };
        let (stream, session): (_, rustls::Connection) = match *stream {
            TlsStream::Client(stream) => {
                let (stream, session) = stream.into_inner();
                (stream, session.into())
            }
            TlsStream::Server(stream) => {
                let (stream, session) = stream.into_inner();
                (stream, session.into())
            }
        };
        Ok(Box::new(Encrypted::new(stream.into_std()?.into(), session)))
    }
}

impl AsyncRead for TlsConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.stream()?.poll_read(cx, into)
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
