//! The local memory of an operation, whatever its kind.

use std::sync::Arc;

use weftline_transport::{Remote, Segment};
use weftline_verbs::{Access, Device, Region};

use super::{Buffer, Memory, SharedBuffer};
use crate::{Error, Result};

#[derive(Default)]
enum Bytes {
    #[default]
    None,
    Owned(Buffer),
    Shared(SharedBuffer),
    Window(Memory),
}

/// What a send or a write carries: a [`Buffer`], a `Vec<u8>` or a [`SharedBuffer`].
#[derive(Default)]
pub struct Payload {
    /// A registration for this operation alone. It is ahead of `bytes`, so that it ends first.
    region: Option<Box<Region>>,
    bytes: Bytes,
}

impl Payload {
    #[inline]
    fn new(bytes: Bytes) -> Self {
        Self { region: None, bytes }
    }

    #[inline]
    pub(crate) fn window(memory: Memory) -> Self {
        Self::new(Bytes::Window(memory))
    }

    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        match &self.bytes {
            Bytes::Owned(buffer) => Some(buffer),
            Bytes::Shared(shared) => Some(&shared.0),
            Bytes::None | Bytes::Window(_) => None,
        }
    }

    /// The bytes of a buffer. A window has none to show.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.buffer().map_or(&[], |buffer| buffer)
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.bytes {
            Bytes::Owned(buffer) => buffer,
            _ => &mut [],
        }
    }

    #[inline]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        drop(self.region);
        match self.bytes {
            Bytes::Owned(buffer) => Some(buffer),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        matches!(self.bytes, Bytes::Owned(_) | Bytes::Window(_))
    }

    #[inline]
    fn region_on(&self, device: &Device) -> Option<&Region> {
        let region = self.region.as_deref().or_else(|| self.buffer()?.region());
        region.filter(|region| region.key_on(device).is_some())
    }

    /// All of the memory, with its key on `device` if it has one.
    #[inline]
    pub(crate) fn segment(&self, device: Option<&Device>) -> Segment {
        let (start, len) = match (&self.bytes, self.buffer()) {
            (Bytes::Window(memory), _) => (memory.as_ptr(), memory.len()),
            (_, Some(buffer)) => (buffer.start.as_ptr(), buffer.len),
            _ => (std::ptr::null_mut(), 0),
        };
        let key = device.and_then(|device| self.region_on(device)?.key_on(device));
        Segment { start, len, key }
    }

    /// Registers the first `len` bytes, unless the memory is registered already. Returns where a
    /// peer can read them, if `access` allows that.
    pub(crate) fn register(
        &mut self,
        device: &Arc<Device>,
        len: usize,
        access: Access,
    ) -> Result<Remote> {
        assert!(!access.remote_write);
        let segment = self.segment(None);
        if let Some(region) = self.region_on(device) {
            return Ok(region.remote(segment.start));
        }
        // SAFETY: peers may not write.
        let region = unsafe { Region::new(device, segment.start, len.min(segment.len), access) };
        Ok(self.region.insert(Box::new(region.map_err(Error::resources)?)).remote(segment.start))
    }
}

impl From<Buffer> for Payload {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self::new(Bytes::Owned(buffer))
    }
}

impl From<Vec<u8>> for Payload {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Buffer::from(bytes).into()
    }
}

impl From<SharedBuffer> for Payload {
    #[inline]
    fn from(shared: SharedBuffer) -> Self {
        Self::new(Bytes::Shared(shared))
    }
}

impl From<&SharedBuffer> for Payload {
    #[inline]
    fn from(shared: &SharedBuffer) -> Self {
        shared.clone().into()
    }
}

impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Payload").field("len", &self.segment(None).len).finish_non_exhaustive()
    }
}
