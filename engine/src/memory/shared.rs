//! Memory that peers and other threads may change at any time.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};

use weftline_shm::{Mapping, Place};
use weftline_transport::racy_copy;
use weftline_verbs::{Access, Device, Region};

use super::{Buffer, DeviceMemory};
use crate::atomic::Spec;
use crate::{AtomicOp, Error, ErrorKind, Number, Result};

/// How much is staged at once between a device and the host.
const PIECE_LEN: usize = 16 * 1024;

enum Store {
    /// Never borrowed as a slice while it is here.
    Host(Buffer),
    /// A peer's, and the mapping that keeps it.
    Peer(Buffer, #[expect(dead_code, reason = "it is only kept")] Mapping),
    Device(Box<dyn DeviceMemory>),
}

struct Whole {
    /// For the local side of reads and writes, made at the first. It is ahead of `store`, so that
    /// it ends first.
    local: OnceLock<Option<Region>>,
    /// From `Context::register`. Peers may read through it.
    offered: OnceLock<Region>,
    store: Store,
    len: usize,
    /// The device whose atomics it takes, or `None` for the CPU's. The first use decides.
    domain: OnceLock<Option<String>>,
}

/// Memory for windows, on the host or in a device. It can be the local side of any operation too.
///
/// Peers and other threads may change it at any time, so it is copied in and out. A copy that
/// overlaps a write may see any mix of old and new bytes. Clones and slices share the memory, which
/// lasts until the last of them and of its windows.
#[derive(Clone)]
pub struct Memory {
    whole: Arc<Whole>,
    offset: usize,
    len: usize,
}

/// Returns the old bits. Like `racy_copy` it is called so that the compiler cannot see into it,
/// since a peer can race it with a copy or with an atomic of another size.
///
/// # Safety
///
/// `number` must be valid, and aligned for the size in `spec`.
unsafe fn apply(number: *mut u8, spec: Spec, operand: u64) -> u64 {
    let (set, get) = (Ordering::AcqRel, Ordering::Acquire);
    macro_rules! on {
        ($atomic:ty, $word:ty) => {{
            // SAFETY: the caller vouches for it.
            let (number, word) = (unsafe { <$atomic>::from_ptr(number.cast()) }, operand as $word);
            let combine = |old: $word| Some(spec.combine(old.into(), operand) as $word);
            u64::from(match spec.op {
                AtomicOp::Add if spec.is_integer() => number.fetch_add(word, set),
                AtomicOp::Swap => number.swap(word, set),
                AtomicOp::CompareSwap(expected) => number
                    .compare_exchange(expected as $word, word, set, get)
                    .unwrap_or_else(|old| old),
                _ => number.fetch_update(set, get, combine).unwrap_or_else(|old| old),
            })
        }};
    }
    if spec.size() == 4 { on!(AtomicU32, u32) } else { on!(AtomicU64, u64) }
}

impl Memory {
    /// Takes over a buffer or a `Vec`.
    pub fn new(buffer: impl Into<Buffer>) -> Self {
        let buffer = buffer.into();
        Self::over(buffer.len, Store::Host(buffer))
    }

    /// Takes over memory that the CPU cannot touch. It takes no atomics.
    pub fn on_device(memory: impl DeviceMemory) -> Self {
        Self::over(memory.size(), Store::Device(Box::new(memory)))
    }

    /// Maps a peer's window. Unless it is `writable`, a write to it is a fault, so no user may be given it.
    pub(crate) fn of_peer(place: Place, len: u64, writable: bool) -> Result<Self> {
        let mapping = Mapping::open(&place.handle, writable).map_err(Error::resources)?;
        let start = usize::try_from(len).ok().and_then(|len| mapping.locate(place.offset, len));
        let start = start
            .and_then(std::ptr::NonNull::new)
            .ok_or_else(|| Error::invalid("the peer's window lies outside its file"))?;
        mapping.populate();
        // SAFETY: the range is inside the mapping, which lasts as long as the buffer, and which is never borrowed.
        let buffer = unsafe { Buffer::from_raw(start, len as usize) };
        Ok(Self::over(buffer.len, Store::Peer(buffer, mapping)))
    }

    /// Where a peer can map it: to read, or if `writable` to write too.
    #[inline]
    pub(crate) fn place(&self, writable: bool) -> Option<Place> {
        let Store::Host(buffer) = &self.whole.store else { return None };
        buffer.shared().filter(|it| it.is_writable() || !writable).map(|it| it.place(self.as_ptr()))
    }

    /// Copies `len` bytes from `at` in other memory to `offset`. The two may overlap.
    pub(super) fn copy_from(
        &self,
        offset: usize,
        other: &Self,
        at: usize,
        len: usize,
    ) -> Result<()> {
        self.locate(offset, len).and(other.locate(at, len))?;
        let (to, from) = (self.as_ptr().wrapping_add(offset), other.as_ptr().wrapping_add(at));
        if self.is_on_device() || other.is_on_device() || to.addr().abs_diff(from.addr()) < len {
            let mut piece = [0; PIECE_LEN];
            let count = len.div_ceil(PIECE_LEN);
            return (0..count).try_for_each(|step| {
                let done = PIECE_LEN * if to > from { count - 1 - step } else { step };
                let piece = &mut piece[..(len - done).min(PIECE_LEN)];
                other.read(at + done, piece)?;
                self.write(offset + done, piece)
            });
        }
        fence(Ordering::Release);
        // SAFETY: both ranges are inside host memory, and are apart.
        unsafe { racy_copy(to, from, len) };
        fence(Ordering::Acquire);
        Ok(())
    }

    fn over(len: usize, store: Store) -> Self {
        let whole = Whole {
            local: OnceLock::new(),
            offered: OnceLock::new(),
            store,
            len,
            domain: OnceLock::new(),
        };
        Self { whole: Arc::new(whole), offset: 0, len }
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

    /// Whether it is in a device.
    #[inline]
    pub fn is_on_device(&self) -> bool {
        matches!(self.whole.store, Store::Device(_))
    }

    /// Its first byte, or null in a device. Making a slice from it is sound only while nothing else
    /// uses those bytes.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        match &self.whole.store {
            Store::Host(buffer) | Store::Peer(buffer, _) => {
                buffer.start.as_ptr().wrapping_add(self.offset)
            }
            Store::Device(_) => std::ptr::null_mut(),
        }
    }

    /// A part of the same memory.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let len = range.end.checked_sub(range.start).unwrap_or(usize::MAX);
        Ok(Self { offset: self.locate(range.start, len)?, whole: Arc::clone(&self.whole), len })
    }

    /// Copies the bytes at `offset` into `out`.
    #[inline(always)]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        if self.try_read(offset, out) { Ok(()) } else { self.read_apart(offset, out) }
    }

    #[inline(never)]
    fn read_apart(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match (self.locate(offset, out.len())?, &self.whole.store) {
            (at, Store::Device(device)) if !out.is_empty() => {
                device.copy_out(at, out).map_err(|error| copy_failed("from", &error))
            }
            _ => Ok(()),
        }
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if self.try_write(offset, bytes) {
            return Ok(());
        }
        match (self.locate(offset, bytes.len())?, &self.whole.store) {
            (at, Store::Device(device)) if !bytes.is_empty() => {
                device.copy_in(at, bytes).map_err(|error| copy_failed("to", &error))
            }
            _ => Ok(()),
        }
    }

    /// Does an atomic here, on the aligned number at `offset`, and returns its old value. It is
    /// atomic with those of peers, and puts the memory in the [`Cpu`](crate::AtomicDomain::Cpu)
    /// domain.
    pub fn fetch_atomic<T: Number>(&self, offset: usize, op: AtomicOp<T>, operand: T) -> Result<T> {
        let spec = Spec::new(op)?;
        self.join_domain(None)?;
        self.apply(offset, spec, operand.bits()).map(T::with_bits)
    }

    #[inline]
    pub(crate) fn apply(&self, offset: usize, spec: Spec, operand: u64) -> Result<u64> {
        self.locate(offset, spec.size())?;
        self.try_apply(offset, spec, operand).ok_or_else(|| {
            Error::invalid(format_args!(
                "offset {offset} is not aligned for a number of {} bytes",
                spec.size()
            ))
        })
    }

    /// The start of a range of host memory, if it is inside.
    #[inline(always)]
    fn host_range(&self, offset: usize, len: usize) -> Option<*mut u8> {
        let fits =
            offset.checked_add(len).is_some_and(|end| end <= self.len) && !self.is_on_device();
        fits.then(|| self.as_ptr().wrapping_add(offset))
    }

    /// As [`read`](Self::read) on the host, but it only says whether it could.
    #[inline(always)]
    pub(crate) fn try_read(&self, offset: usize, out: &mut [u8]) -> bool {
        let Some(from) = self.host_range(offset, out.len()) else { return false };
        // SAFETY: the range is inside the memory, of which no slice exists to overlap it.
        unsafe { racy_copy(out.as_mut_ptr(), from, out.len()) };
        fence(Ordering::Acquire);
        true
    }

    #[inline(always)]
    pub(crate) fn try_write(&self, offset: usize, bytes: &[u8]) -> bool {
        let Some(to) = self.host_range(offset, bytes.len()) else { return false };
        fence(Ordering::Release);
        // SAFETY: as above.
        unsafe { racy_copy(to, bytes.as_ptr(), bytes.len()) };
        true
    }

    #[inline(always)]
    pub(crate) fn try_apply(&self, offset: usize, spec: Spec, operand: u64) -> Option<u64> {
        static APPLY: unsafe fn(*mut u8, Spec, u64) -> u64 = apply;
        let number =
            self.host_range(offset, spec.size()).filter(|it| it.addr() & (spec.size() - 1) == 0)?;
        // SAFETY: the number is inside host memory and aligned, and the static is initialised.
        Some(unsafe { std::ptr::read_volatile(&raw const APPLY)(number, spec, operand) })
    }

    /// Settles whose atomics the memory takes: a device's, or with `None` the CPU's.
    pub(super) fn join_domain(&self, device: Option<&str>) -> Result<()> {
        let refuse = |text: String| Err(Error::new(ErrorKind::Unsupported, text));
        if self.is_on_device() {
            return refuse(
                "memory in a device takes no atomics; keep such numbers on the host".to_owned(),
            );
        }
        match self.whole.domain.get_or_init(|| device.map(str::to_owned)).as_deref() {
            domain if domain == device => Ok(()),
            domain => refuse(format!(
                "the memory takes the atomics of {}, and those of {} are not atomic with them; use one domain",
                domain.unwrap_or("the CPU"),
                device.unwrap_or("the CPU"),
            )),
        }
    }

    /// The whole buffer that it was made from, once no clone, slice, window or operation shares it. Memory
    /// that peers can map is copied, since one that was lost may still write to it.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        if !matches!(self.whole.store, Store::Host(_)) {
            return Err(self);
        }
        let Whole { local, offered, store, .. } =
            Arc::try_unwrap(self.whole).map_err(|whole| Self { whole, ..self })?;
        drop((local, offered));
        let Store::Host(buffer) = store else { unreachable!("it is the host's") };
        if buffer.shared().is_some_and(|shared| shared.is_writable()) {
            let mut copy = vec![0; buffer.len];
            Self::new(buffer).read(0, &mut copy).expect("it is on the host");
            return Ok(copy.into());
        }
        Ok(buffer)
    }

    /// The address by which a NIC knows its first byte.
    #[inline]
    pub(super) fn nic_address(&self) -> *mut u8 {
        match &self.whole.store {
            Store::Host(_) | Store::Peer(..) => self.as_ptr(),
            Store::Device(device) => {
                let start = device.dma_buf().map_or(0, |(_, offset)| offset as usize);
                std::ptr::without_provenance_mut(start.wrapping_add(self.offset))
            }
        }
    }

    /// `None` means that it is in a device that the NIC cannot reach.
    ///
    /// # Safety
    ///
    /// If `access` lets peers change it, the memory must be kept until the region is released.
    pub(super) unsafe fn register(
        &self,
        device: &Arc<Device>,
        access: Access,
    ) -> Result<Option<Region>> {
        let Store::Device(store) = &self.whole.store else {
            // SAFETY: this type tolerates writes, and the caller keeps it.
            let region = unsafe { Region::new(device, self.as_ptr(), self.len, access) };
            return region.map(Some).map_err(Error::resources);
        };
        Ok(store.dma_buf().and_then(|(descriptor, _)| {
            let region = Region::dma_buf(
                device,
                descriptor,
                self.nic_address().addr() as u64,
                self.len,
                access,
            );
            region
                .inspect_err(|error| {
                    tracing::info!("device memory is staged through the host: {error}")
                })
                .ok()
        }))
    }

    /// Registers the whole memory for every use as a payload, unless it has been.
    pub(crate) fn offer(&self, device: &Arc<Device>) -> Result<()> {
        if self.offered().is_none() && self.whole.len > 0 {
            let all = Self { whole: Arc::clone(&self.whole), offset: 0, len: self.whole.len };
            let access = Access { local_write: true, remote_read: true, ..Access::default() };
            // SAFETY: peers may not write.
            let region = unsafe { all.register(device, access) }?;
            let _ = region.map(|region| self.whole.offered.set(region));
        }
        match self.offered().is_none_or(|region| region.key_on(device).is_some()) {
            true => Ok(()),
            false => Err(Error::invalid(
                "the memory is registered with another endpoint or NIC; give each its own",
            )),
        }
    }

    /// That registration, or the one of the pool that the memory came from.
    #[inline]
    pub(super) fn offered(&self) -> Option<&Region> {
        match &self.whole.store {
            Store::Host(buffer) => buffer.region().or(self.whole.offered.get()),
            _ => self.whole.offered.get(),
        }
    }

    /// The registration for local work, made if `make` is set and it has not been tried.
    #[inline]
    pub(super) fn local_region(&self, device: &Arc<Device>, make: bool) -> Option<&Region> {
        let register = || {
            let all = Self { whole: Arc::clone(&self.whole), offset: 0, len: self.whole.len };
            // SAFETY: peers are given no access.
            unsafe { all.register(device, Access { local_write: true, ..Access::default() }) }
                .ok()
                .flatten()
        };
        let local = &self.whole.local;
        (if make { Some(local.get_or_init(register)) } else { local.get() })?.as_ref()
    }

    /// The offset of a range in the whole memory.
    #[inline]
    fn locate(&self, offset: usize, len: usize) -> Result<usize> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(self.offset + offset);
        }
        let size = self.len;
        Err(Error::invalid(format_args!(
            "{len} bytes at offset {offset} do not fit in memory of {size}"
        )))
    }
}

fn copy_failed(direction: &str, error: &std::io::Error) -> Error {
    Error::new(ErrorKind::Failed, format!("cannot copy {direction} the device's memory: {error}"))
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_copy_within_one_memory_may_overlap_either_way() {
        let bytes: Vec<u8> = (0..4 * PIECE_LEN).map(|at| (at % 251) as u8).collect();
        for (to, from) in [(100, 0), (0, 100)] {
            let (memory, mut expected) = (Memory::new(bytes.clone()), bytes.clone());
            memory.copy_from(to, &memory, from, 3 * PIECE_LEN).unwrap();
            expected.copy_within(from..from + 3 * PIECE_LEN, to);
            assert!(memory.into_buffer().unwrap()[..] == expected);
        }
    }
}
