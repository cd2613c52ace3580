//! The peer's memory, from which bulk data is copied.

use std::io;

use weftline_transport::racy_copy;

use crate::{Handle, Mapping, Place};

pub(crate) const SPAN_LEN: usize = 32;
const MOST_MAPPINGS: usize = 64;

/// Some bytes of the sender's.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) len: u32,
    /// The descriptor, token and offset of their file. With none, the token is zero.
    descriptor: u32,
    token: u64,
    offset: u64,
}

impl Span {
    pub(crate) fn new(start: *const u8, len: usize, place: Option<Place>) -> Self {
        let (descriptor, token, offset) =
            place.map_or((0, 0, 0), |it| (it.handle.descriptor, it.handle.token, it.offset));
        Self { address: start.addr() as u64, len: len as u32, descriptor, token, offset }
    }

    /// At most `len` of its bytes, from `start` on.
    pub(crate) fn part(self, start: u32, len: u32) -> Self {
        let [address, offset] = [self.address, self.offset].map(|at| at.wrapping_add(start.into()));
        Self { address, offset, len: self.len.saturating_sub(start).min(len), ..self }
    }

    pub(crate) fn encode(self) -> [[u8; 8]; SPAN_LEN / 8] {
        let packed = u64::from(self.descriptor) << 32 | u64::from(self.len);
        [self.address, packed, self.token, self.offset].map(u64::to_le_bytes)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[address, packed, token, offset], []) = bytes.as_chunks() else { return None };
        let [address, packed, token, offset] =
            [address, packed, token, offset].map(u64::from_le_bytes);
        Some(Self { address, len: packed as u32, descriptor: (packed >> 32) as u32, token, offset })
    }
}

pub(crate) struct Source {
    pid: u32,
    /// Where the peer has a word of this value. It shows that the id has not gone to another process.
    witness: (u64, u64),
    /// Its pools, by token, the latest used first.
    mappings: Vec<(u64, Mapping)>,
}

impl Source {
    pub(crate) fn new(pid: u32, address: u64, value: u64) -> Self {
        Self { pid, witness: (address, value), mappings: Vec::new() }
    }

    /// Finds out whether the peer's process can be read.
    pub(crate) fn probe(&self) -> io::Result<()> {
        // SAFETY: no byte is written.
        unsafe { self.read_process(std::ptr::null_mut(), 0, 0) }
    }

    /// # Safety
    ///
    /// `to` must be valid for writes of the span's length.
    #[inline]
    pub(crate) unsafe fn copy(&mut self, to: *mut u8, span: Span) -> Result<(), String> {
        let len = span.len as usize;
        let mapped = (span.token != 0).then(|| self.bring_forward(span));
        if mapped != Some(Ok(())) {
            // SAFETY: the caller vouches for `to`.
            let read = unsafe { self.read_process(to, span.address, len) };
            let unmapped = mapped.and_then(Result::err);
            return read.map_err(|error| {
                unmapped.unwrap_or_else(|| format!("cannot read its memory: {error}"))
            });
        }
        let (_, mapping) = &self.mappings[0];
        let from = mapping.locate(span.offset, len).ok_or("it named bytes outside its pool")?;
        // SAFETY: the source is inside a mapping, and the caller vouches for `to`.
        unsafe { racy_copy(to, from, len) };
        Ok(())
    }

    /// Makes the span's pool the first of the mappings.
    #[inline]
    fn bring_forward(&mut self, span: Span) -> Result<(), String> {
        match self.mappings.iter().position(|(token, _)| *token == span.token) {
            Some(0) => {}
            Some(position) => self.mappings[..=position].rotate_right(1),
            None => self.map(span)?,
        }
        Ok(())
    }

    #[cold]
    fn map(&mut self, Span { descriptor, token, .. }: Span) -> Result<(), String> {
        self.forget_freed_pools();
        let handle = Handle { pid: self.pid, descriptor, token };
        let mapping = Mapping::open(&handle, false).map_err(|error| error.to_string())?;
        self.mappings.truncate(MOST_MAPPINGS - 1);
        self.mappings.insert(0, (token, mapping));
        Ok(())
    }

    /// A mapping would otherwise keep their memory.
    pub(crate) fn forget_freed_pools(&mut self) {
        self.mappings.retain(|(_, mapping)| !mapping.is_abandoned());
    }

    /// # Safety
    ///
    /// `to` must be valid for writes of `len` bytes.
    unsafe fn read_process(&self, to: *mut u8, from: u64, len: usize) -> io::Result<()> {
        let (piece, mut seen) = (|iov_base, iov_len| libc::iovec { iov_base, iov_len }, 0_u64);
        let local = [piece((&raw mut seen).cast(), 8), piece(to.cast(), len)];
        let remote = [piece(self.witness.0 as _, 8), piece(from as _, len)];
        // SAFETY: the kernel writes only the local pieces, and checks the remote ones.
        let read = unsafe {
            libc::process_vm_readv(
                self.pid as libc::pid_t,
                local.as_ptr(),
                2,
                remote.as_ptr(),
                2,
                0,
            )
        };
        match usize::try_from(read) {
            Ok(read) if read == 8 + len && seen == self.witness.1 => Ok(()),
            Ok(_) => Err(io::Error::other("it is no longer there")),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}
