//! What an origin gets for a window's key.

use serde::{Deserialize, Serialize};
use weftline_transport::Remote;

use crate::counter::Cell;

/// An address and a remote key.
pub(crate) type Native = (u64, u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) rights: u8,
    /// In order of offset. A window that is not dynamic has one, at zero.
    pub(crate) parts: Vec<Part>,
    pub(crate) dynamic: bool,
    pub(crate) nic_atomics: bool,
    /// Whether every access makes a completion at the target, and whether it is counted there.
    pub(crate) events: bool,
    pub(crate) counted: bool,
    /// Whether a frame must follow what the NIC counts, since that wakes nobody.
    pub(crate) sleeps: bool,
    pub(crate) counters: u32,
    pub(crate) counts_bytes: bool,
    /// Where the NIC is to count: each chunk's first index and place, in order.
    pub(crate) nic_counters: Vec<(u32, Native)>,
    /// Names the window in the 32 bits that a write with immediate data carries.
    pub(crate) short_name: Option<u16>,
    /// Where a peer on this host can map it, and whether the user there may then have the memory.
    pub(crate) place: Option<weftline_shm::Place>,
    pub(crate) direct: bool,
}

/// One region of a window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) offset: u64,
    pub(crate) len: u64,
    /// `None` if the NIC cannot reach it, so that the target serves every access.
    pub(crate) native: Option<Native>,
    /// Its address, modulo eight.
    pub(crate) skew: u8,
    pub(crate) on_device: bool,
}

impl Part {
    #[inline]
    pub(crate) fn holds(&self, offset: u64, len: usize) -> bool {
        let end = offset.checked_sub(self.offset).and_then(|start| start.checked_add(len as u64));
        end.is_some_and(|end| end <= self.len)
    }

    /// The NIC's name for an offset that it holds.
    #[inline]
    pub(crate) fn remote(&self, offset: u64) -> Option<Remote> {
        self.native.map(|(address, key)| Remote { address, key }.offset(offset - self.offset))
    }
}

impl Terms {
    /// The region that holds the whole of a range.
    #[inline]
    pub(crate) fn locate(&self, offset: u64, len: usize) -> Option<&Part> {
        let after = self.parts.partition_point(|part| part.offset <= offset);
        self.parts.get(after.checked_sub(1)?).filter(|part| part.holds(offset, len))
    }

    /// Where its last region ends.
    pub(crate) fn len(&self) -> u64 {
        self.parts.last().map_or(0, |part| part.offset.saturating_add(part.len))
    }

    /// The NIC's word of a counter, if the NIC is to count.
    #[inline]
    pub(crate) fn nic_counter(&self, index: u32) -> Option<Remote> {
        let &(first, (address, key)) =
            self.nic_counters.iter().rfind(|(first, _)| *first <= index)?;
        Some(Remote { address, key }.offset(u64::from(index - first) * size_of::<Cell>() as u64))
    }
}
