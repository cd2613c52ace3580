//! One entry of a link's send queue, and the work request that it becomes.

use std::ptr::null_mut;

use weftline_transport::{Action, Remote, Segment, Work, racy_copy};

use super::slots::{SLOT_LEN, Slot, Slots};
use crate::{QueuePair, sys};

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// Frames, up to the link's `frames`-th. With none it only returns credit.
    Packet {
        frames: u32,
        awaited: bool,
    },
    Work(Action),
    /// An empty write, whose completion shows that all before it have completed or been flushed.
    Marker,
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) kind: Kind,
    pub(super) start: *mut u8,
    pub(super) len: usize,
    pub(super) key: u32,
    pub(super) on_device: bool,
    pub(super) slot: Option<Slot>,
    /// Where a result that lands in a slot belongs.
    pub(super) copy_to: *mut u8,
    pub(super) token: Option<u32>,
}

impl Request {
    #[inline]
    pub(super) fn empty(kind: Kind) -> Self {
        Self {
            kind,
            start: null_mut(),
            len: 0,
            key: 0,
            on_device: false,
            slot: None,
            copy_to: null_mut(),
            token: None,
        }
    }

    #[inline]
    pub(super) fn for_work(work: Work) -> Self {
        let Segment { start, len, on_device, key } = work.segment;
        let (key, token) = (key.unwrap_or(0), Some(work.token));
        Self { start, len, key, on_device, token, ..Self::empty(Kind::Work(work.action)) }
    }

    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        self.slot.is_some() || !matches!(self.kind, Kind::Packet { awaited: false, .. })
    }

    #[inline]
    fn sends(&self) -> bool {
        matches!(
            self.kind,
            Kind::Packet { .. } | Kind::Work(Action::Write(_) | Action::WriteNotify(..))
        )
    }

    #[inline]
    pub(super) fn is_inline(&self, pair: &QueuePair) -> bool {
        self.sends() && !self.on_device && (1..=pair.inline_len).contains(&self.len)
    }

    /// Goes through a slot, for memory that is not registered.
    ///
    /// # Safety
    ///
    /// The request's segment must be lent.
    #[inline]
    pub(super) unsafe fn bounce(&mut self, slots: &mut Slots) {
        assert!(self.len <= SLOT_LEN && !self.on_device, "the segment must be registered");
        let (slot, segment) = (slots.free.pop().expect("the link can post"), self.start);
        (self.start, self.key, self.slot) = (slots.start(slot), slots.key, Some(slot));
        if self.sends() {
            // SAFETY: the segment is lent, and fits in the slot that we own.
            unsafe { racy_copy(self.start, segment, self.len) };
        } else {
            self.copy_to = segment;
        }
    }

    /// Puts a result where it belongs.
    ///
    /// # Safety
    ///
    /// The request must have succeeded, and its segment must still be lent.
    #[inline]
    pub(super) unsafe fn deliver(&self, pair: &QueuePair) {
        if let Kind::Work(Action::FetchAdd(..) | Action::CompareSwap(..)) = self.kind
            && self.len == 8
            && pair.route.reverses_atomics
        {
            let word = self.start.cast::<u64>();
            // SAFETY: these are the eight bytes that the NIC has finished with.
            unsafe { word.write_unaligned(word.read_unaligned().swap_bytes()) };
        }
        if !self.copy_to.is_null() {
            // SAFETY: the NIC has filled the slot, and the segment has this length.
            unsafe { racy_copy(self.copy_to, self.start, self.len) };
        }
    }

    /// Cuts the front off a transfer that is longer than the port allows, and returns it.
    #[inline(always)]
    pub(super) fn split(&mut self, max_len: usize) -> Option<Self> {
        if self.len <= max_len {
            return None;
        }
        let front = Self { len: max_len, token: None, ..*self };
        let Kind::Work(Action::Read(remote) | Action::Write(remote)) = &mut self.kind else {
            unreachable!("only plain reads and writes can be that long");
        };
        *remote = remote.offset(max_len as u64);
        self.start = self.start.wrapping_add(max_len);
        self.len -= max_len;
        Some(front)
    }

    #[inline(always)]
    pub(super) fn describe(&self, pair: &QueuePair) -> (sys::Sge, sys::SendWr) {
        let mut piece =
            sys::Sge { addr: self.start as u64, length: self.len as u32, lkey: self.key };
        let mut wr = sys::SendWr::default();
        let rdma =
            |at: Remote| sys::Wr { rdma: sys::RdmaWr { remote_addr: at.address, rkey: at.key } };
        let mut atomic = |at: Remote, compare_add, swap| {
            if self.len == 0 {
                piece = pair.queues.beacon.bin(8);
            }
            sys::Wr {
                atomic: sys::AtomicWr { remote_addr: at.address, compare_add, swap, rkey: at.key },
            }
        };
        (wr.opcode, wr.wr) = match self.kind {
            Kind::Packet { .. } => (sys::WR_SEND_WITH_IMM, wr.wr),
            Kind::Marker => (sys::WR_RDMA_WRITE, wr.wr),
            Kind::Work(Action::Read(at)) => (sys::WR_RDMA_READ, rdma(at)),
            Kind::Work(Action::Write(at)) => (sys::WR_RDMA_WRITE, rdma(at)),
            Kind::Work(Action::WriteNotify(at, word)) => {
                wr.imm_data = word.to_be();
                (sys::WR_RDMA_WRITE_WITH_IMM, rdma(at))
            }
            Kind::Work(Action::FetchAdd(at, add)) => {
                (sys::WR_ATOMIC_FETCH_AND_ADD, atomic(at, add, 0))
            }
            Kind::Work(Action::CompareSwap(at, old, new)) => {
                (sys::WR_ATOMIC_CMP_AND_SWP, atomic(at, old, new))
            }
            Kind::Work(Action::Flush(at)) => {
                // An empty read need not touch the bus.
                piece = pair.queues.beacon.bin(1);
                (sys::WR_RDMA_READ, rdma(at.unwrap_or(pair.beacon)))
            }
            Kind::Work(Action::Push | Action::Pull) => unreachable!("RC has no bulk stream"),
        };
        wr.num_sge = (piece.length > 0).into();
        if self.is_inline(pair) {
            wr.send_flags = sys::SEND_INLINE;
        }
        (piece, wr)
    }
}
