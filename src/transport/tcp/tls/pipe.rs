//! The bytes of a link, through rustls.
//!
//! The executor sleeps on the socket alone, so nothing may hide in rustls. All that is read is delivered in the same
//! poll, and bytes count as written only once the kernel has their records.

use std::{
    io::{self, IoSlice, Read, Write},
    mem,
    os::fd::{AsFd, BorrowedFd},
};

use rustls::Connection;
use socket2::Socket;

use crate::transport::{
    Inbox, hung_up,
    tcp::{Direct, FRAGMENT_SIZE, INLINE_SIZE, Pipe, reader::Reader, writer::Sink},
};

/// Four records, which stay in the cache while they are decrypted.
const READ_AT_ONCE: usize = 64 << 10;
/// Many connections never carry more than heartbeats.
const READ_AT_FIRST: usize = 1 << 10;
/// The longest eager frame goes in one write, and encrypting this much takes about as long as a plain write may.
const ENCRYPTED_AT_ONCE: usize = INLINE_SIZE + (16 << 10);

pub struct Encrypted {
    socket: Socket,
    session: Connection,
    records: Vec<u8>,
    /// rustls may hold bytes that it read during the handshake.
    is_new: bool,
    /// Bytes that rustls has taken, and that the writer will offer again because it has not been told so.
    taken: usize,
}

impl Encrypted {
    pub fn new(socket: Socket, mut session: Connection) -> Self {
        session.set_buffer_limit(Some(ENCRYPTED_AT_ONCE));
        Self { socket, session, records: vec![0; READ_AT_FIRST], is_new: true, taken: 0 }
    }
}

impl Sink for Encrypted {
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        if self.taken == 0 {
            self.taken = self.session.writer().write_vectored(slices)?;
        }
        while self.session.wants_write() {
            if self.session.write_tls(&mut Direct(&self.socket))? == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        Ok(mem::take(&mut self.taken))
    }
}

impl Pipe for Encrypted {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn deliver(&mut self, reader: &mut Reader, inbox: &mut dyn Inbox) -> io::Result<()> {
        if mem::take(&mut self.is_new) {
            while reader.poll(&mut Decrypting { session: &mut self.session, records: &[] }, inbox)? > 0 {}
        }
        let mut moved = 0;
        while moved < FRAGMENT_SIZE {
            let read = match Direct(&self.socket).read(&mut self.records) {
                Ok(0) => return Err(hung_up()),
                Ok(read) => read,
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => break,
                Err(error) => return Err(error),
            };
            let mut plain = Decrypting { session: &mut self.session, records: &self.records[..read] };
            while reader.poll(&mut plain, inbox)? > 0 {}
            moved += read;
            if read < self.records.len() {
                break;
            }
            self.records.resize(READ_AT_ONCE, 0);
            if reader.is_paused {
                break;
            }
        }
        Ok(())
    }
}

/// Would block only once all its records are used up.
struct Decrypting<'a> {
    session: &'a mut Connection,
    records: &'a [u8],
}

impl Read for Decrypting<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.session.reader().read(into) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !self.records.is_empty() => {}
                outcome => return outcome,
            }
            // A record that was changed on its way is no fault of the peer's. It costs the connection, and not the link.
            self.session.read_tls(&mut self.records).map_err(io::Error::other)?;
            self.session.process_new_packets().map_err(io::Error::other)?;
        }
    }
}
