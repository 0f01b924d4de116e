//! A link's way to its socket without TLS.

use std::io::{self, IoSlice};

use socket2::Socket;

use super::{Pipe, reader::Reader, send_quietly, splice::Splicer, writer::Sink};
use crate::transport::Inbox;

pub struct Plain {
    socket: Socket,
    splicer: Splicer,
}

impl Plain {
    pub fn new(socket: Socket) -> Self {
        Self { socket, splicer: Splicer::default() }
    }
}

impl Pipe for Plain {
    const HAS_ZERO_COPY: bool = true;

    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn deliver(&mut self, reader: &mut Reader, inbox: &mut dyn Inbox) -> io::Result<usize> {
        reader.poll(&mut self.socket, inbox)
    }

    fn rest(&mut self) {
        self.splicer.rest();
    }
}

impl Sink for Plain {
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        send_quietly(&self.socket, slices)
    }

    fn write_before_more(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        self.socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL | libc::MSG_MORE)
    }

    fn write_zero_copy(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.splicer.write(&self.socket, bytes).unwrap_or_else(|| self.write(&[IoSlice::new(bytes)]))
    }
}
