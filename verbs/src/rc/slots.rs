//! A context's registered packet buffers: one half for receives, the other for sends.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;

use weftline_topology::NodeMemory;
use weftline_transport::frame::{MAX_LEN, PREFIX_LEN};

use crate::error::status;
use crate::{Access, Device, Error, Queues, Region, sys};

/// The longest packet.
pub(super) const SLOT_LEN: usize = PREFIX_LEN + MAX_LEN;
/// Marks the name of a receive request. A failed completion has no opcode to tell it by.
pub(crate) const RECEIVE: u64 = 1 << 63;
const CHAIN: usize = 16;

pub(crate) type Slot = u16;

pub(crate) struct Slots {
    region: Region,
    memory: ManuallyDrop<NodeMemory>,
    base: *mut u8,
    slot_len: usize,
    pub(crate) key: u32,
    /// Free send buffers. The last freed is the next used, while it is still in the cache.
    pub(super) free: Vec<Slot>,
    /// The most of them that one link may hold, so that a stalled link cannot stop the others.
    pub(super) most_a_link: usize,
    /// Receive buffers that are not in the receive queue.
    pub(crate) spent: Vec<Slot>,
}

impl Slots {
    pub(super) fn new(
        device: &Arc<Device>,
        node: Option<usize>,
        receives: usize,
        sends: usize,
    ) -> Result<Self, Error> {
        Self::with_len(device, node, receives, sends, SLOT_LEN)
    }

    pub(crate) fn with_len(
        device: &Arc<Device>,
        node: Option<usize>,
        receives: usize,
        sends: usize,
        slot_len: usize,
    ) -> Result<Self, Error> {
        let memory = NodeMemory::allocate((receives + sends) * slot_len, node)?;
        let (base, access) = (memory.as_ptr(), Access { local_write: true, ..Access::default() });
        // SAFETY: peers are given no access.
        let region = unsafe { Region::new(device, base, memory.len(), access) }?;
        Ok(Self {
            key: region.key_on(device).expect("it was registered there"),
            region,
            memory: ManuallyDrop::new(memory),
            base,
            slot_len,
            free: (receives..receives + sends).rev().map(|slot| slot as Slot).collect(),
            most_a_link: sends / 2,
            spent: (0..receives as Slot).collect(),
        })
    }

    #[inline]
    pub(crate) fn start(&self, slot: Slot) -> *mut u8 {
        self.base.wrapping_add(usize::from(slot) * self.slot_len)
    }

    /// Gives every spent buffer back to the receive queue.
    pub(crate) fn refill(&mut self, queues: &Queues) -> std::io::Result<()> {
        let mut pieces = [sys::Sge::default(); CHAIN];
        let mut requests = [sys::RecvWr::default(); CHAIN];
        let (pieces, requests) = (pieces.as_mut_ptr(), requests.as_mut_ptr());
        while !self.spent.is_empty() {
            let count = self.spent.len().min(CHAIN);
            for (index, &slot) in self.spent.iter().rev().take(count).enumerate() {
                let (addr, length) = (self.start(slot) as u64, self.slot_len as u32);
                // SAFETY: `index` is below `CHAIN`.
                unsafe {
                    *pieces.add(index) = sys::Sge { addr, length, lkey: self.key };
                    *requests.add(index) = sys::RecvWr {
                        wr_id: RECEIVE | u64::from(slot),
                        next: if index + 1 < count { requests.add(index + 1) } else { null_mut() },
                        sg_list: pieces.add(index),
                        num_sge: 1,
                    };
                }
            }
            let mut refused = null_mut();
            // SAFETY: the chain is well formed, and nothing borrows a spent buffer.
            let result =
                status(unsafe { (queues.post_srq_recv)(queues.srq, requests, &mut refused) });
            let posted =
                if result.is_ok() { count } else { super::posted_before(refused, requests) };
            self.spent.truncate(self.spent.len() - posted.min(count));
            result?;
        }
        Ok(())
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if self.region.release() {
            // SAFETY: the NIC can no longer reach the memory, and this is its only drop.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
