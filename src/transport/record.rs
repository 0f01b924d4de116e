//! Records on a connection that is being set up, each with its length in front.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::wire::Wire;

pub fn framed(record: &impl Wire) -> Vec<u8> {
    record.to_bytes().to_bytes()
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), record: &impl Wire) -> io::Result<()> {
    send_bytes(stream, &framed(record)).await
}

/// With a flush, since TLS holds back what the kernel does not take at once.
pub async fn send_bytes(stream: &mut (impl AsyncWrite + Unpin + ?Sized), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

/// Memory grows with the bytes that arrive, not with the length that is announced.
pub async fn receive<T: Wire>(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<T> {
    let len = stream.read_u64_le().await?;
    if len > limit as u64 {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a record of {len} bytes is too long")));
    }
    let mut bytes = Vec::new();
    if stream.take(len).read_to_end(&mut bytes).await? as u64 != len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    T::from_bytes(&bytes).map_err(|malformed| io::Error::new(io::ErrorKind::InvalidData, malformed))
}
