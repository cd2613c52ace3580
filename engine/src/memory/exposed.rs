//! Memory that peers may change at any time, and its exposure to the NIC.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use weftline_transport::Remote;
use weftline_verbs::{Access, Device, Region};

use super::Buffer;
use crate::{Error, Result, Rights};

/// Memory for windows. Peers and other threads may change it at any time, so it is copied in and
/// out. A copy that overlaps a write may see any mix of old and new bytes.
///
/// Clones and slices share the memory, which lasts until the last of them and of its windows.
#[derive(Clone)]
pub struct Memory {
    /// Never borrowed as a slice while it is here.
    whole: Arc<Buffer>,
    offset: usize,
    len: usize,
}

/// A copy that the compiler cannot see into, so that a race is the hardware's (each byte is an old
/// or a new value) and not undefined behaviour. Rust has no byte-wise atomic `memcpy` yet.
///
/// # Safety
///
/// Both ranges must be valid, and must not overlap.
#[inline]
unsafe fn racy_copy(to: *mut u8, from: *const u8, len: usize) {
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memcpy;
    // SAFETY: the static is initialised, and the caller vouches for the ranges.
    unsafe { std::ptr::read_volatile(&raw const MEMCPY)(to.cast(), from.cast(), len) };
}

impl Memory {
    /// Takes over a buffer or a `Vec`.
    pub fn new(buffer: impl Into<Buffer>) -> Self {
        let whole = Arc::new(buffer.into());
        Self { offset: 0, len: whole.len, whole }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first byte. Making a slice from it is sound only while nothing else uses those bytes.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.whole.start.as_ptr().wrapping_add(self.offset)
    }

    /// A part of the same memory.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let len = range.end.checked_sub(range.start).unwrap_or(usize::MAX);
        self.locate(range.start, len)?;
        Ok(Self { whole: Arc::clone(&self.whole), offset: self.offset + range.start, len })
    }

    /// Copies the bytes at `offset` into `out`.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let from = self.locate(offset, out.len())?;
        // SAFETY: the range is inside the memory, of which no slice exists to overlap it.
        unsafe { racy_copy(out.as_mut_ptr(), from, out.len()) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.locate(offset, bytes.len())?;
        fence(Ordering::Release);
        // SAFETY: as above.
        unsafe { racy_copy(to, bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// The whole buffer that it was made from, once no clone, slice or window shares it.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        Arc::try_unwrap(self.whole).map_err(|whole| Self { whole, ..self })
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(self.as_ptr().wrapping_add(offset));
        }
        let size = self.len;
        Err(Error::invalid(format_args!(
            "{len} bytes at offset {offset} do not fit in memory of {size}"
        )))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len).finish_non_exhaustive()
    }
}

/// A window's memory and its own registration, which ends before the memory can.
pub(crate) struct Exposed {
    region: Option<Region>,
    memory: Memory,
}

impl Exposed {
    pub(crate) fn new(
        memory: Memory,
        rights: Rights,
        device: Option<&Arc<Device>>,
    ) -> Result<Self> {
        let remote_read = rights.contains(Rights::READ);
        let access = Access {
            remote_read,
            remote_write: rights.contains(Rights::WRITE),
            ..Access::default()
        };
        let register = |device| {
            // SAFETY: `Memory` tolerates writes, and `drop` keeps it until the NIC has let go.
            unsafe { Region::new(device, memory.as_ptr(), memory.len, access) }
        };
        let region = device.filter(|_| !memory.is_empty()).map(register);
        Ok(Self { region: region.transpose().map_err(Error::resources)?, memory })
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub(crate) fn remote(&self) -> Remote {
        self.region.as_ref().map(|region| region.remote(self.memory.as_ptr())).unwrap_or_default()
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if !self.region.as_mut().is_none_or(Region::release) {
            std::mem::forget(self.memory.clone());
        }
    }
}
