//! The local memory of an operation, whatever its kind.

use std::ptr::NonNull;
use std::sync::Arc;

use weftline_transport::{Remote, Segment};
use weftline_verbs::{Access, Device, Region};

use super::foreign::{Foreign, Other};
use super::list::List;
use super::{Buffer, Gather, Memory, Scatter, SharedBuffer};
use crate::{EAGER_LIMIT, Error, Result};

#[derive(Default)]
enum Bytes {
    #[default]
    None,
    Owned(Buffer),
    Shared(SharedBuffer),
    Memory(Memory),
    Foreign(Foreign),
}

/// What an operation needs only when its memory is not ready for the transport.
#[derive(Default)]
struct Extra {
    /// A registration for this operation alone. It is ahead of the memory, so that it ends first.
    region: Option<Region>,
    /// The host's copy of memory in a device, or of a list, which stands in for it.
    staging: Option<Buffer>,
}

/// What a send or a write carries: a [`Buffer`], a `Vec<u8>`, a `Box<[u8]>`, a [`SharedBuffer`],
/// `Bytes`, `BytesMut`, a [`Memory`] or a [`Gather`]. The first three come back, as a `Buffer`.
#[derive(Default)]
pub struct Payload {
    extra: Option<Box<Extra>>,
    bytes: Bytes,
}

// Every operation moves one.
const _: () = assert!(size_of::<Payload>() <= 48);

/// What a receive or a read fills: a [`Buffer`], a `Vec<u8>`, a `Box<[u8]>`, a [`Memory`] or a
/// [`Scatter`].
#[derive(Debug)]
pub struct Destination(pub(crate) Payload);

impl Payload {
    #[inline]
    fn new(bytes: Bytes) -> Self {
        Self { extra: None, bytes }
    }

    /// # Safety
    ///
    /// The bytes must stay borrowed, exclusively if `writable`, for as long as it is used or lent.
    pub(crate) unsafe fn borrowed(bytes: NonNull<[u8]>, writable: bool) -> Self {
        // SAFETY: the caller vouches for it.
        Self::new(Bytes::Foreign(unsafe { Foreign::borrowed(bytes, writable) }))
    }

    #[inline]
    fn foreign(&self) -> Option<&Foreign> {
        if let Bytes::Foreign(foreign) = &self.bytes { Some(foreign) } else { None }
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.foreign().is_some_and(Foreign::is_borrowed)
    }

    #[inline]
    fn list(&self) -> Option<&List> {
        self.foreign()?.list()
    }

    #[inline]
    pub(crate) fn is_list(&self) -> bool {
        self.list().is_some()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.bytes {
            Bytes::None => 0,
            Bytes::Owned(buffer) => buffer.len,
            Bytes::Shared(shared) => shared.buffer().len,
            Bytes::Foreign(foreign) => foreign.len(),
            Bytes::Memory(memory) => memory.len(),
        }
    }

    /// The host buffer that holds the bytes, if it is one or is staged.
    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        match &self.bytes {
            Bytes::Owned(buffer) => Some(buffer),
            Bytes::Shared(shared) => Some(shared.buffer()),
            Bytes::None | Bytes::Memory(_) | Bytes::Foreign(_) => {
                self.extra.as_ref()?.staging.as_ref()
            }
        }
    }

    #[inline]
    pub(super) fn memory(&self) -> Option<&Memory> {
        if let Bytes::Memory(memory) = &self.bytes { Some(memory) } else { None }
    }

    /// Its bytes, if they are one slice.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        match &self.bytes {
            Bytes::Owned(buffer) => Some(buffer),
            Bytes::Shared(shared) => Some(shared),
            Bytes::Foreign(foreign) => foreign.bytes(),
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
            || self.foreign().is_some_and(Foreign::is_writable)
    }

    /// If it is in a device, gives it a stand-in on the host. A source's is filled.
    #[inline]
    pub(crate) fn stage_device(&mut self, source: bool) -> Result<()> {
        match self.memory() {
            Some(memory) if memory.is_on_device() => self.make_stand_in(source),
            _ => Ok(()),
        }
    }

    /// The same, and also for a list that is too long for a frame, so that it can move as one range.
    #[inline]
    pub(crate) fn stage(&mut self, source: bool) -> Result<()> {
        match &self.bytes {
            Bytes::Memory(memory) if memory.is_on_device() => self.make_stand_in(source),
            Bytes::Foreign(it) if it.list().is_some() && it.len() > EAGER_LIMIT => {
                self.make_stand_in(source)
            }
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn make_stand_in(&mut self, source: bool) -> Result<()> {
        if self.buffer().is_some() {
            return Ok(());
        }
        let (mut staging, len) = (Vec::new(), self.len());
        staging.try_reserve_exact(len).map_err(|_| {
            Error::resources(format!(
                "there is no host memory to stage {len} bytes; move fewer at once"
            ))
        })?;
        staging.resize(len, 0);
        match self.memory() {
            Some(memory) if source => memory.read(0, &mut staging)?,
            None if source => self.copy_out(0, &mut staging),
            _ => {}
        }
        self.extra.get_or_insert_default().staging = Some(staging.into());
        Ok(())
    }

    /// A transport has filled the first `len` bytes. If those were a stand-in, they go where they belong.
    #[inline]
    pub(crate) fn land(&self, len: usize) -> Result<()> {
        let Some(staged) = self.extra.as_ref().and_then(|it| it.staging.as_ref()) else {
            return Ok(());
        };
        match self.memory() {
            Some(memory) => memory.write(0, &staged[..len]),
            None => self.list().map_or(Ok(()), |list| list.copy_in(0, &staged[..len])),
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
            _ => match self.foreign() {
                Some(foreign) => foreign.copy_out(offset, out),
                None => debug_assert!(out.is_empty()),
            },
        }
    }

    /// Copies into a destination. Only a device can fail.
    #[inline(always)]
    pub(crate) fn copy_in(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        match &mut self.bytes {
            Bytes::Owned(buffer) => buffer[offset..offset + bytes.len()].copy_from_slice(bytes),
            Bytes::Memory(memory) => memory.write(offset, bytes)?,
            Bytes::Foreign(foreign) => foreign.copy_in(offset, bytes)?,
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
            Bytes::Foreign(foreign) => foreign.copy_to(at, window, offset, len),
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
            Bytes::Foreign(foreign) => foreign.copy_from(at, window, offset, len),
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

    /// A registration that was made for this operation, or that its memory keeps.
    #[inline]
    fn own_region(&self, device: &Device) -> Option<&Region> {
        let made = self.extra.as_ref().and_then(|extra| extra.region.as_ref());
        let fits = |region: &&Region| region.key_on(device).is_some();
        made.or_else(|| self.buffer()?.region())
            .filter(fits)
            .or_else(|| self.kept_region().filter(fits))
    }

    #[inline(never)]
    fn kept_region(&self) -> Option<&Region> {
        match &self.bytes {
            Bytes::Shared(shared) => shared.region(),
            Bytes::Memory(memory) if self.buffer().is_none() => memory.offered(),
            _ => None,
        }
    }

    /// Makes the registration that later operations can share, if its kind keeps one.
    fn register_for_all(&self, device: &Arc<Device>) {
        match &self.bytes {
            Bytes::Shared(shared) => shared.offer(device),
            Bytes::Memory(memory) => _ = memory.local_region(device, true),
            _ => {}
        }
    }

    /// The registered pieces of a range of a list that is lent as it lies, each with its offset in the range.
    pub(crate) fn segments(
        &self,
        device: &Arc<Device>,
        offset: usize,
        len: usize,
    ) -> impl Iterator<Item = (usize, Segment)> {
        self.list().expect("the range is inside its segment").pieces(offset, len).map(|it| {
            let whole = it.part.segment(Some(device));
            assert!(whole.key.is_some());
            (it.done, Segment { start: whole.start.wrapping_add(it.within), len: it.len, ..whole })
        })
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
            _ => match self.foreign().filter(|it| it.list().is_none()) {
                Some(it) => {
                    Segment { start: it.start(), len: it.len(), on_device: false, key: own_key }
                }
                None => Segment::NONE,
            },
        }
    }

    /// Makes the first `len` bytes fit for a transport, which is native if there is a `device`.
    /// Unless `must_register`, that may copy host memory that has no key. A list that a NIC can
    /// reach where it lies has no segment, but [`segments`](Self::segments).
    #[inline]
    pub(crate) fn prepare(
        &mut self,
        device: Option<&Arc<Device>>,
        len: usize,
        fills: bool,
        must_register: bool,
    ) -> Result<Segment> {
        let segment = self.segment(device);
        let is_plain = !(segment.on_device || (must_register && device.is_some()));
        if segment.key.is_some() || (is_plain && len <= segment.len) {
            return Ok(segment);
        }
        self.prepare_apart(device, len, fills, must_register)
    }

    #[inline(never)]
    fn prepare_apart(
        &mut self,
        device: Option<&Arc<Device>>,
        len: usize,
        fills: bool,
        must_register: bool,
    ) -> Result<Segment> {
        let is_reached = |payload: &Self| {
            let has_key = || payload.segment(device).key.is_some();
            has_key()
                || device.is_some_and(|device| {
                    payload.register_for_all(device);
                    has_key()
                })
        };
        let is_ready = match self.list().filter(|_| self.buffer().is_none()) {
            Some(list) => list.pieces(0, len).all(|it| is_reached(it.part)),
            None => is_reached(self),
        };
        if !is_ready {
            if self.is_list() {
                self.make_stand_in(!fills)?;
            }
            self.stage_device(!fills)?;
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
        if let (None, Bytes::Shared(shared)) = (self.own_region(device), &self.bytes) {
            shared.offer(device);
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
    Box<[u8]> => Owned(Buffer::from), Destination;
    SharedBuffer => Shared(SharedBuffer::from);
    &SharedBuffer => Shared(SharedBuffer::clone);
    Memory => Memory(Memory::from), Destination;
    &Memory => Memory(Memory::clone), Destination;
    bytes::Bytes => Foreign(Foreign::Frozen);
    &bytes::Bytes => Foreign(|it: &bytes::Bytes| Foreign::Frozen(it.clone()));
    bytes::BytesMut => Foreign(|it: bytes::BytesMut| Foreign::Frozen(it.freeze()));
    Gather => Foreign(|it: Gather| Foreign::Other(Other::List(it.0)));
    &Gather => Foreign(|it: &Gather| Foreign::Other(Other::List(Arc::clone(&it.0))));
    Scatter => Foreign(|it: Scatter| Foreign::Other(Other::List(it.0))), Destination;
    &Scatter => Foreign(|it: &Scatter| Foreign::Other(Other::List(Arc::clone(&it.0)))), Destination;
}

impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Payload").field("len", &self.len()).finish_non_exhaustive()
    }
}
