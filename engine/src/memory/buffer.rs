//! Owned and shared buffers.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use weftline_verbs::{Access, Device, Region};

use super::pool::Slabs;
use crate::{Error, Result};

/// Null for the caller's memory, odd for a `Vec` of half that capacity, and otherwise a pool's `Arc`.
/// As an enum it would keep the optimiser from holding a buffer in registers.
#[derive(Clone, Copy)]
struct Owner(*const Slabs);

impl Owner {
    const CALLER: Self = Self(std::ptr::null());

    #[inline]
    fn vec_capacity(self) -> Option<usize> {
        (self.0.addr() & 1 == 1).then_some(self.0.addr() >> 1)
    }

    #[inline]
    fn pool(self) -> Option<*const Slabs> {
        (!self.0.is_null() && self.0.addr() & 1 == 0).then_some(self.0)
    }

    /// # Safety
    ///
    /// It must be the owner of the buffer at `start`, which is not used again.
    #[inline(never)]
    unsafe fn release(self, start: NonNull<u8>) {
        // SAFETY: these are the parts that the buffer was made from.
        unsafe {
            if let Some(slabs) = self.pool() {
                Arc::from_raw(slabs).put_back(start);
            } else if let Some(capacity) = self.vec_capacity() {
                drop(Vec::from_raw_parts(start.as_ptr(), 0, capacity));
            }
        }
    }
}

/// Bytes with one owner. It moves into an operation, and comes back with its completion or refusal.
///
/// An operation uses the buffer's whole length. A buffer from a [`Pool`](crate::Pool) is registered
/// and on the context's node, and goes back to the pool when dropped. One made from a `Vec` costs
/// verbs a copy, or above 8 KiB a registration, each time that it is used.
pub struct Buffer {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    /// All of these bytes are initialised.
    pub(super) capacity: usize,
    owner: Owner,
}

// SAFETY: the buffer owns its bytes as a `Vec` does, and its pool is thread-safe.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// A buffer over memory that the caller manages.
    ///
    /// # Safety
    ///
    /// `start` must be valid for reads and writes of `len` initialised bytes, which nothing else
    /// may use, until the buffer is dropped. If a context is forgotten, or warns that it leaked its
    /// buffers, that is for ever.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, capacity: len, owner: Owner::CALLER }
    }

    /// # Safety
    ///
    /// The bytes must be one of the pool's buffers, which nobody holds.
    #[inline]
    pub(super) unsafe fn of_pool(slabs: Arc<Slabs>, start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, capacity: len, owner: Owner(Arc::into_raw(slabs)) }
    }

    #[inline]
    fn pool(&self) -> Option<&Slabs> {
        // SAFETY: the buffer holds a count of the `Arc`.
        self.owner.pool().map(|slabs| unsafe { &*slabs })
    }

    /// The most that [`set_len`](Self::set_len) accepts: the length that the buffer was made with.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Changes how much of the buffer is in use. The bytes stay as they are.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity {
            let text = format!("{len} bytes do not fit in a buffer of {}", self.capacity);
            return Err(Error::invalid(text));
        }
        self.len = len;
        Ok(())
    }

    /// The bytes in use, as a `Vec`: the very one that the buffer was made from, or else a copy.
    pub fn into_vec(mut self) -> Vec<u8> {
        self.take_vec().unwrap_or_else(|| self.to_vec())
    }

    #[inline]
    fn take_vec(&mut self) -> Option<Vec<u8>> {
        let capacity = self.owner.vec_capacity()?;
        self.owner = Owner::CALLER;
        // SAFETY: these are the parts of the original `Vec`, and the buffer no longer owns them.
        Some(unsafe { Vec::from_raw_parts(self.start.as_ptr(), self.len, capacity) })
    }

    /// The file that it is in, if peers can map it.
    #[inline]
    pub(super) fn shared(&self) -> Option<&weftline_shm::Shared> {
        self.pool()?.shared()
    }

    #[inline]
    pub(super) fn region(&self) -> Option<&Region> {
        self.pool()?.region.as_ref()
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the buffer's end.
        unsafe { self.owner.release(self.start) };
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        let mut bytes = ManuallyDrop::new(bytes);
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a Vec's pointer is never null");
        let owner = Owner(std::ptr::without_provenance(bytes.capacity() << 1 | 1));
        Self { start, len: bytes.len(), capacity: bytes.len(), owner }
    }
}

impl From<Box<[u8]>> for Buffer {
    #[inline]
    fn from(bytes: Box<[u8]>) -> Self {
        bytes.into_vec().into()
    }
}

/// With this, `Bytes::from_owner` takes a buffer with no copy.
impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours. While a transport has them, the buffer is
        // locked away in its loan.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}

/// Read-only bytes that many sends and writes may hold at once. Clones share them.
///
/// On verbs it is registered at most once, however many peers it goes to.
#[derive(Clone)]
pub struct SharedBuffer(Arc<Frozen>);

struct Frozen {
    /// Made when it is first needed. It is ahead of `buffer`, so that it ends first.
    region: OnceLock<Region>,
    buffer: Buffer,
}

impl SharedBuffer {
    /// Shares a buffer.
    pub fn new(buffer: impl Into<Buffer>) -> Self {
        Self(Arc::new(Frozen { region: OnceLock::new(), buffer: buffer.into() }))
    }

    /// The buffer, if no clone and no operation holds it.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        Arc::try_unwrap(self.0).map(|frozen| frozen.buffer).map_err(Self)
    }

    #[inline(always)]
    pub(super) fn buffer(&self) -> &Buffer {
        &self.0.buffer
    }

    pub(super) fn region(&self) -> Option<&Region> {
        self.0.region.get()
    }

    /// Registers it, unless it has been. A failure is left for the operation's own attempt to report.
    pub(super) fn offer(&self, device: &Arc<Device>) {
        let Frozen { region, buffer } = &*self.0;
        if region.get().is_none() {
            let access = Access { remote_read: true, ..Access::default() };
            // SAFETY: peers may not write.
            let made = unsafe { Region::new(device, buffer.start.as_ptr(), buffer.len, access) };
            let _ = made.map(|made| region.set(made));
        }
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl AsRef<[u8]> for SharedBuffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.buffer()
    }
}
