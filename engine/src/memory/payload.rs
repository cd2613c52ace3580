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
    Memory(Memory),
}

/// What an operation needs only when its memory is not ready for the transport.
#[derive(Default)]
struct Extra {
    /// A registration for this operation alone. It is ahead of the memory, so that it ends first.
    region: Option<Region>,
    /// The host's copy of memory in a device, which stands in for it.
    staging: Option<Buffer>,
}

/// What a send or a write carries: a [`Buffer`], a `Vec<u8>`, a [`SharedBuffer`] or a [`Memory`].
#[derive(Default)]
pub struct Payload {
    extra: Option<Box<Extra>>,
    bytes: Bytes,
}

/// What a receive or a read fills: a [`Buffer`], a `Vec<u8>` or a [`Memory`].
#[derive(Debug)]
pub struct Destination(pub(crate) Payload);

impl Payload {
    #[inline]
    fn new(bytes: Bytes) -> Self {
        Self { extra: None, bytes }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.bytes {
            Bytes::None => 0,
            Bytes::Owned(buffer) => buffer.len,
            Bytes::Shared(shared) => shared.0.len,
            Bytes::Memory(memory) => memory.len(),
        }
    }

    /// The host buffer that holds the bytes, unless they are in a `Memory` that is not staged.
    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        match &self.bytes {
            Bytes::Owned(buffer) => Some(buffer),
            Bytes::Shared(shared) => Some(&shared.0),
            Bytes::None | Bytes::Memory(_) => self.extra.as_ref()?.staging.as_ref(),
        }
    }

    #[inline]
    fn memory(&self) -> Option<&Memory> {
        if let Bytes::Memory(memory) = &self.bytes { Some(memory) } else { None }
    }

    /// Its bytes, if it is a buffer.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        match &self.bytes {
            Bytes::Owned(buffer) => Some(buffer),
            Bytes::Shared(shared) => Some(shared),
            Bytes::None | Bytes::Memory(_) => None,
        }
    }

    #[inline(always)]
    pub(crate) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        if let Bytes::Owned(buffer) = &mut self.bytes { Some(buffer) } else { None }
    }

    /// Its buffer, if it is one that it owns and that needs nothing more.
    #[inline(always)]
    pub(crate) fn try_into_owned(self) -> Result<Buffer, Self> {
        match self {
            Self { extra: None, bytes: Bytes::Owned(buffer) } => Ok(buffer),
            other => Err(other),
        }
    }

    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        matches!(self.bytes, Bytes::Owned(_))
    }

    #[inline]
    pub(crate) fn is_buffer(&self) -> bool {
        matches!(self.bytes, Bytes::Owned(_) | Bytes::Shared(_))
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        matches!(self.bytes, Bytes::Owned(_) | Bytes::Memory(_))
    }

    /// If it is in a device, gives it a stand-in on the host. A source's is filled.
    #[inline]
    pub(crate) fn stage(&mut self, source: bool) -> Result<()> {
        match self.memory() {
            Some(memory) if memory.is_on_device() && self.buffer().is_none() => {
                let mut staging = Vec::new();
                staging.try_reserve_exact(memory.len()).map_err(|_| {
                    Error::resources(format!(
                        "there is no host memory to stage {} bytes; move fewer at once",
                        memory.len()
                    ))
                })?;
                staging.resize(memory.len(), 0);
                if source {
                    memory.read(0, &mut staging)?;
                }
                self.extra.get_or_insert_default().staging = Some(staging.into());
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// A transport has filled the first `len` bytes. If those were a stand-in, they go to the device.
    #[inline]
    pub(crate) fn land(&self, len: usize) -> Result<()> {
        match (self.memory(), &self.extra) {
            (Some(memory), Some(extra)) => {
                extra.staging.as_ref().map_or(Ok(()), |staged| memory.write(0, &staged[..len]))
            }
            _ => Ok(()),
        }
    }

    /// Copies from a source that has been [staged](Self::stage).
    #[inline]
    pub(crate) fn copy_out(&self, offset: usize, out: &mut [u8]) {
        match (self.buffer(), self.memory()) {
            (Some(buffer), _) => out.copy_from_slice(&buffer[offset..offset + out.len()]),
            (_, Some(memory)) => {
                memory.read(offset, out).expect("it is on the host, and the range is inside")
            }
            _ => debug_assert!(out.is_empty()),
        }
    }

    /// Copies into a destination. Only a device can fail.
    #[inline(always)]
    pub(crate) fn copy_in(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        match &mut self.bytes {
            Bytes::Owned(buffer) => buffer[offset..offset + bytes.len()].copy_from_slice(bytes),
            Bytes::Memory(memory) => memory.write(offset, bytes)?,
            Bytes::None | Bytes::Shared(_) => unreachable!("it is not a destination"),
        }
        Ok(())
    }

    /// Copies `len` bytes from `at` to `offset` in a window.
    #[inline(always)]
    pub(crate) fn copy_to(
        &self,
        at: usize,
        window: &Memory,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        match &self.bytes {
            Bytes::Owned(buffer) => window.write(offset, &buffer[at..at + len]),
            Bytes::Shared(shared) => window.write(offset, &shared[at..at + len]),
            Bytes::Memory(memory) => window.copy_from(offset, memory, at, len),
            Bytes::None => Ok(()),
        }
    }

    /// The same the other way, into a destination.
    #[inline(always)]
    pub(crate) fn copy_from(
        &mut self,
        at: usize,
        window: &Memory,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        match &mut self.bytes {
            Bytes::Owned(buffer) => window.read(offset, &mut buffer[at..at + len]),
            Bytes::Memory(memory) => memory.copy_from(at, window, offset, len),
            Bytes::None | Bytes::Shared(_) => unreachable!("it is not a destination"),
        }
    }

    /// Where a peer on this host can map it.
    #[inline]
    pub(crate) fn place(&self) -> Option<weftline_shm::Place> {
        match self.buffer() {
            Some(buffer) => Some(buffer.shared()?.place(buffer.start.as_ptr())),
            None => self.memory()?.place(false),
        }
    }

    #[inline(always)]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        if let Some(extra) = self.extra {
            drop(extra);
        }
        if let Bytes::Owned(buffer) = self.bytes { Some(buffer) } else { None }
    }

    /// A registration that was made for this operation, or for its pool.
    #[inline]
    fn own_region(&self, device: &Device) -> Option<&Region> {
        let made = self.extra.as_ref().and_then(|extra| extra.region.as_ref());
        made.or_else(|| self.buffer()?.region()).filter(|region| region.key_on(device).is_some())
    }

    /// All of the memory, with its key on `device` if it has one.
    #[inline]
    pub(crate) fn segment(&self, device: Option<&Arc<Device>>) -> Segment {
        let own_key = device.and_then(|device| self.own_region(device)?.key_on(device));
        match (self.buffer(), self.memory()) {
            (Some(buffer), _) => Segment {
                start: buffer.start.as_ptr(),
                len: buffer.len,
                on_device: false,
                key: own_key,
            },
            (_, Some(memory)) => {
                let key = own_key.or_else(|| memory.local_region(device?, false)?.key_on(device?));
                Segment {
                    start: memory.nic_address(),
                    len: memory.len(),
                    on_device: memory.is_on_device(),
                    key,
                }
            }
            _ => Segment::NONE,
        }
    }

    /// Makes the first `len` bytes fit for a transport, which is native if there is a `device`.
    /// Unless `must_register`, that may copy host memory that has no key.
    #[inline]
    pub(crate) fn prepare(
        &mut self,
        device: Option<&Arc<Device>>,
        len: usize,
        fills: bool,
        must_register: bool,
    ) -> Result<Segment> {
        let segment = self.segment(device);
        if segment.key.is_some() || !(segment.on_device || (must_register && device.is_some())) {
            return Ok(segment);
        }
        let whole = device
            .zip(self.memory())
            .and_then(|(device, memory)| memory.local_region(device, true)?.key_on(device));
        if whole.is_none() {
            self.stage(!fills)?;
            if let Some(device) = device.filter(|_| must_register) {
                self.register(device, len, Access { local_write: fills, ..Access::default() })?;
            }
        }
        Ok(self.segment(device))
    }

    /// Lets a peer read all of it, for as long as the payload lives.
    pub(crate) fn expose(&mut self, device: &Arc<Device>) -> Result<Remote> {
        let access = Access { remote_read: true, ..Access::default() };
        if let (None, Some(memory), None) = (self.own_region(device), self.memory(), self.buffer())
        {
            // SAFETY: peers may not write.
            let region = unsafe { memory.register(device, access) }?;
            self.extra.get_or_insert_default().region = region;
        }
        if self.own_region(device).is_none() {
            self.stage(true)?;
            self.register(device, self.len(), access)?;
        }
        Ok(self
            .own_region(device)
            .expect("it was just registered")
            .remote(self.segment(None).start))
    }

    fn register(&mut self, device: &Arc<Device>, len: usize, access: Access) -> Result<()> {
        let segment = self.segment(None);
        assert!(!segment.on_device && len <= segment.len);
        // SAFETY: no caller lets peers change it.
        let region = unsafe { Region::new(device, segment.start, len, access) };
        self.extra.get_or_insert_default().region = Some(region.map_err(Error::resources)?);
        Ok(())
    }
}

macro_rules! convert {
    ($($from:ty => $variant:ident($make:expr) $(, $destination:ident)?;)*) => {$(
        impl From<$from> for Payload {
            #[inline]
            fn from(value: $from) -> Self {
                Self::new(Bytes::$variant($make(value)))
            }
        }

        $(impl From<$from> for $destination {
            #[inline]
            fn from(value: $from) -> Self {
                Self(value.into())
            }
        })?
    )*};
}

convert! {
    Buffer => Owned(Buffer::from), Destination;
    Vec<u8> => Owned(Buffer::from), Destination;
    SharedBuffer => Shared(SharedBuffer::from);
    &SharedBuffer => Shared(SharedBuffer::clone);
    Memory => Memory(Memory::from), Destination;
    &Memory => Memory(Memory::clone), Destination;
}

impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Payload").field("len", &self.len()).finish_non_exhaustive()
    }
}
