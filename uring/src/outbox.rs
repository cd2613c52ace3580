//! Frames that wait to share one `send`.
//!
//! A link borrows a chunk only while it has bytes to send, so an idle link holds none.

use std::io;

use socket2::Socket;
use weftline_transport::frame::{self, PREFIX_LEN};

const CHUNK_LEN: usize = 64 * 1024;
/// How many free chunks a context keeps.
const SPARE_CHUNKS: usize = 64;

/// A context's free chunks. The pinned thread touches them first, which places them on its node.
pub(crate) struct Chunks(Vec<Box<[u8]>>);

impl Chunks {
    pub(crate) fn new() -> Self {
        Self(Vec::with_capacity(SPARE_CHUNKS))
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    chunk: Box<[u8]>,
    sent: usize,
    filled: usize,
    /// All the bytes that the socket has taken.
    pub(crate) total: u64,
}

impl Outbox {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.filled == 0
    }

    #[inline]
    pub(crate) fn has_room(&self, len: usize) -> bool {
        self.filled + PREFIX_LEN + len <= CHUNK_LEN
    }

    /// Appends a frame for which there [is room](Self::has_room).
    #[inline]
    pub(crate) fn frame(&mut self, len: usize, chunks: &mut Chunks) -> &mut [u8] {
        if self.chunk.is_empty() {
            self.chunk = chunks.0.pop().unwrap_or_else(|| vec![0; CHUNK_LEN].into());
        }
        let start = self.filled;
        self.filled += PREFIX_LEN + len;
        frame::begin(&mut self.chunk[start..], len)
    }

    /// Sends what the socket will take. `WouldBlock` means that some is left.
    pub(crate) fn send(&mut self, socket: &Socket, chunks: &mut Chunks) -> io::Result<()> {
        while self.sent < self.filled {
            let bytes = &self.chunk[self.sent..self.filled];
            match socket.send_with_flags(bytes, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT) {
                Ok(sent) => (self.sent, self.total) = (self.sent + sent, self.total + sent as u64),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        let chunk = std::mem::replace(self, Self { total: self.total, ..Self::default() }).chunk;
        if chunks.0.len() < SPARE_CHUNKS && !chunk.is_empty() {
            chunks.0.push(chunk);
        }
        Ok(())
    }
}
