//! Pools of equal buffers, on a context's node and registered once.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use weftline_shm::Shared;
use weftline_topology::NodeMemory;
use weftline_verbs::{Access, Device, Region};

use super::buffer::Buffer;
use crate::{Error, Result};

const CACHE_LINE: usize = 64;

/// What peers on this host may do with a pool's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sharing {
    None,
    Read,
    Write,
    /// Nothing, since it must be on reserved huge pages.
    NoneOnHugePages,
}

enum Backing {
    Private(NodeMemory),
    Shared(Shared),
}

impl Backing {
    fn new(len: usize, node: Option<usize>, sharing: Sharing) -> Result<Self> {
        if sharing == Sharing::NoneOnHugePages {
            return NodeMemory::on_huge_pages(len, node)
                .map(Self::Private)
                .map_err(Error::resources);
        }
        match (sharing != Sharing::None)
            .then(|| Shared::allocate(len, node, sharing == Sharing::Write))
        {
            Some(Ok(shared)) => return Ok(Self::Shared(shared)),
            Some(Err(error)) => tracing::info!("peers on this host cannot map new memory: {error}"),
            None => {}
        }
        NodeMemory::allocate(len, node).map(Self::Private).map_err(Error::resources)
    }

    #[inline]
    fn as_ptr(&self) -> *mut u8 {
        match self {
            Self::Private(memory) => memory.as_ptr(),
            Self::Shared(shared) => shared.as_ptr(),
        }
    }
}

pub(super) struct Slabs {
    /// Ahead of `memory`, so that it ends first.
    pub(super) region: Option<Region>,
    memory: Backing,
    /// The offsets of the buffers that nobody holds.
    free: ArrayQueue<usize>,
    buffer_len: usize,
}

impl Slabs {
    #[inline]
    pub(super) fn shared(&self) -> Option<&Shared> {
        if let Backing::Shared(shared) = &self.memory { Some(shared) } else { None }
    }
    #[inline]
    pub(super) fn put_back(&self, start: NonNull<u8>) {
        let pushed = self.free.push(start.as_ptr() as usize - self.memory.as_ptr() as usize);
        debug_assert!(pushed.is_ok(), "each buffer has a place");
    }
}

/// A fixed number of equal buffers, from [`Context::pool`](crate::Context::pool). Clones share
/// them, and the memory lasts until the last buffer is dropped.
#[derive(Clone)]
pub struct Pool(Arc<Slabs>);

impl Pool {
    pub(crate) fn new(
        count: usize,
        buffer_len: usize,
        node: Option<usize>,
        device: Option<&Arc<Device>>,
        sharing: Sharing,
    ) -> Result<Self> {
        let stride = buffer_len.max(1).checked_next_multiple_of(CACHE_LINE);
        let total = stride.and_then(|stride| stride.checked_mul(count)).filter(|&total| total > 0);
        let total = total.ok_or_else(|| {
            Error::invalid(format!("a pool cannot have {count} buffers of {buffer_len} bytes"))
        })?;
        let memory = Backing::new(total, node, sharing)?;
        // A peer reads a long message straight from its buffer.
        let access = Access { local_write: true, remote_read: true, ..Access::default() };
        // SAFETY: peers may not write.
        let region =
            device.map(|device| unsafe { Region::new(device, memory.as_ptr(), total, access) });
        let region = region.transpose().map_err(Error::resources)?;
        let free = ArrayQueue::new(count);
        (0..count).for_each(|index| _ = free.push(index * (total / count)));
        Ok(Self(Arc::new(Slabs { region, memory, free, buffer_len })))
    }

    /// A buffer at its full length, or `None` if all are in use. It holds whatever it last held.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        let start = NonNull::new(self.0.memory.as_ptr().wrapping_add(self.0.free.pop()?))?;
        // SAFETY: it has just left the list of free ones.
        Some(unsafe { Buffer::of_pool(Arc::clone(&self.0), start, self.0.buffer_len) })
    }

    /// How many buffers are free.
    pub fn available(&self) -> usize {
        self.0.free.len()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Pool");
        fields
            .field("buffer_len", &self.0.buffer_len)
            .field("available", &self.available())
            .finish()
    }
}
