//! One RC link: its send queue, its wire credit, and its end.
//!
//! Requests wait in one queue, in order. The first `posted` are the NIC's, and keep their place in
//! its send queue until a signalled completion at or after them has been polled.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weftline_transport::frame::{self, PREFIX_LEN};
use weftline_transport::{Action, Flow, LinkId, Outcome, Sink, Work};

use super::request::{Kind, Request};
use super::slots::{SLOT_LEN, Slots};
use crate::error::status;
use crate::{QueuePair, sys};

/// The packets that each end may send before it has heard from the other.
pub(super) const FIRST_CREDIT: u32 = 16;
const DOORBELL: usize = 16;
const SIGNAL_EVERY: usize = 64;
/// The longest packet that is built on the stack.
const SHORT_LEN: usize = 96;
/// A transfer this long is always signalled, so that a slow link is seen to be moving.
const LONG: u32 = 512 * 1024;
/// How long an ending link waits for its flushed requests. Some drivers never report the last one.
const DRAIN_LIMIT: Duration = Duration::from_millis(250);

/// What a context's links draw on when they send.
pub(super) struct Supplies {
    pub(super) slots: Slots,
    /// How many more requests the completion queue could report. A failing queue pair reports
    /// even the unsignalled ones, so all of them count.
    pub(super) completions: usize,
    /// Below this every doorbell is signalled, so that idle links cannot sit on what is left.
    pub(super) completions_low: usize,
    pub(super) max_message_len: usize,
}

pub(super) struct Link {
    id: LinkId,
    pub(super) pair: QueuePair,
    queue: VecDeque<Request>,
    posted: usize,
    /// The number of the queue's first request.
    retired: u32,
    unsignalled: usize,
    unfenced_atomic: bool,
    /// The send buffers that its requests hold.
    slots: usize,
    frames: u32,
    /// Packets that we may send.
    pub(super) credit: u32,
    /// Packets that the peer may send, counting the credit that is `owed` to it.
    pub(super) allowed: u32,
    pub(super) owed: u32,
    pub(super) stalled: bool,
    /// What `retired` was when its flow was last asked about, if requests were posted then.
    watched: Option<u32>,
    /// Why it is ending, and when a poll first found it so.
    pub(super) ending: Option<(String, Option<Duration>)>,
}

impl Link {
    pub(super) fn new(id: LinkId, pair: QueuePair) -> Self {
        Self {
            id,
            queue: VecDeque::with_capacity(pair.depth),
            pair,
            posted: 0,
            retired: frame::COUNT_START,
            unsignalled: 0,
            unfenced_atomic: false,
            slots: 0,
            frames: frame::COUNT_START,
            credit: FIRST_CREDIT,
            allowed: FIRST_CREDIT,
            owed: 0,
            stalled: false,
            watched: None,
            ending: None,
        }
    }

    #[inline]
    pub(super) fn unposted(&self) -> usize {
        self.queue.len() - self.posted
    }

    #[inline]
    pub(super) fn can_take_slot(&self, slots: &Slots) -> bool {
        self.slots < slots.most_a_link && !slots.free.is_empty()
    }

    /// Adds a frame to the packet that is being filled, or starts one.
    #[inline(always)]
    pub(super) fn frame(
        &mut self,
        len: usize,
        awaited: bool,
        slots: &mut Slots,
    ) -> Option<&mut [u8]> {
        assert!(len <= frame::MAX_LEN);
        let needed = PREFIX_LEN + len;
        let fits = |last: &Request| {
            matches!(last.kind, Kind::Packet { .. })
                && last.len > 0
                && last.len + needed <= SLOT_LEN
        };
        if self.ending.is_some() {
            return None;
        }
        if self.unposted() == 0 || !self.queue.back().is_some_and(fits) {
            let credit = self.credit.checked_sub(1).filter(|_| self.can_take_slot(slots))?;
            let slot = slots.free.pop()?;
            self.credit = credit;
            self.slots += 1;
            let empty = Request::empty(Kind::Packet { frames: 0, awaited: false });
            let (start, key) = (slots.start(slot), slots.key);
            self.queue.push_back(Request { start, key, slot: Some(slot), ..empty });
        }
        let packet = self.queue.back_mut()?;
        self.frames = self.frames.wrapping_add(1);
        let awaited = awaited || matches!(packet.kind, Kind::Packet { awaited: true, .. });
        packet.kind = Kind::Packet { frames: self.frames, awaited };
        // SAFETY: the range is inside a slot that this unposted packet owns.
        let space = unsafe { std::slice::from_raw_parts_mut(packet.start.add(packet.len), needed) };
        packet.len += needed;
        Some(frame::begin(space, len))
    }

    /// Whether a frame of `len` bytes can be [posted at once](Self::post_short).
    #[inline(always)]
    pub(super) fn can_post_short(&self, len: usize, supplies: &Supplies) -> bool {
        // The last places of either queue are left to `ring`, which signals them.
        PREFIX_LEN + len <= SHORT_LEN.min(self.pair.inline_len)
            && self.credit > 0
            && self.unposted() == 0
            && self.posted + 2 < self.pair.depth
            && supplies.completions > supplies.completions_low + 1
            && self.ending.is_none()
    }

    /// As [`frame`](Self::frame) and then [`ring`](Self::ring), with no send buffer. If that fails, the link ends.
    #[inline(always)]
    pub(super) fn post_short(
        &mut self,
        (len, awaited): (usize, bool),
        supplies: &mut Supplies,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let mut packet = [0; SHORT_LEN];
        fill(frame::begin(&mut packet, len));
        self.credit -= 1;
        self.frames = self.frames.wrapping_add(1);
        self.unsignalled += 1;
        let signal = awaited || self.unsignalled >= SIGNAL_EVERY.min(self.pair.depth / 2);
        let mut piece =
            sys::Sge { addr: packet.as_ptr() as u64, length: (PREFIX_LEN + len) as u32, lkey: 0 };
        let mut wr = sys::SendWr {
            wr_id: self.name(self.posted),
            sg_list: &mut piece,
            num_sge: 1,
            opcode: sys::WR_SEND_WITH_IMM,
            send_flags: sys::SEND_INLINE,
            imm_data: std::mem::take(&mut self.owed).to_be(),
            ..Default::default()
        };
        if signal {
            wr.send_flags |= sys::SEND_SIGNALED;
            self.unsignalled = 0;
        }
        // SAFETY: the request is well formed, and posting copies its bytes.
        let code = unsafe { (self.pair.queues.post_send)(self.pair.raw, &mut wr, &mut null_mut()) };
        if let Err(error) = status(code) {
            self.refused(&error, supplies);
            return false;
        }
        self.queue.push_back(Request::empty(Kind::Packet { frames: self.frames, awaited }));
        self.posted += 1;
        supplies.completions -= 1;
        true
    }

    /// The name of the queue's `index`-th request in its completion.
    #[inline(always)]
    fn name(&self, index: usize) -> u64 {
        u64::from(self.id) << 32 | u64::from(self.retired.wrapping_add(index as u32))
    }

    #[cold]
    fn refused(&mut self, error: &std::io::Error, supplies: &mut Supplies) {
        self.end(format!("cannot post to the queue pair: {error}"), supplies);
    }

    /// Queues a packet that only returns credit. It needs none itself.
    pub(super) fn return_credit(&mut self) {
        let kind = Kind::Packet { frames: self.frames, awaited: false };
        let mut waiting = self.queue.iter().skip(self.posted);
        if !waiting.any(|request| matches!(request.kind, Kind::Packet { .. })) {
            self.queue.push_back(Request::empty(kind));
        }
    }

    /// Whether every packet has completed. If none is signalled, an empty write follows them.
    pub(super) fn settle(&mut self) -> bool {
        if self.ending.is_some() || self.queue.is_empty() {
            return true;
        }
        if self.unsignalled > 0 && self.unposted() == 0 {
            self.queue.push_back(Request::empty(Kind::Marker));
        }
        false
    }

    pub(super) fn flow(&mut self) -> Flow {
        let watched = (self.posted > 0 && self.ending.is_none()).then_some(self.retired);
        let takes_a_receive = |request: &Request| {
            matches!(request.kind, Kind::Packet { .. } | Kind::Work(Action::WriteNotify(..)))
        };
        match (std::mem::replace(&mut self.watched, watched), watched) {
            (_, None) => Flow::Idle,
            (before, _) if before != watched => Flow::Moving,
            _ if self.queue.iter().take(self.posted).any(takes_a_receive) => Flow::Blocked,
            _ => Flow::Stuck,
        }
    }

    /// # Safety
    ///
    /// As for `Transport::post`.
    #[inline]
    pub(super) unsafe fn push(&mut self, work: Work, slots: &mut Slots) {
        let mut request = Request::for_work(work);
        if let Action::WriteNotify(..) = work.action {
            self.credit = self.credit.checked_sub(1).expect("the link has room to notify");
            self.frames = self.frames.wrapping_add(1);
        }
        if work.segment.key.is_none() && request.len > 0 && !request.is_inline(&self.pair) {
            // SAFETY: the caller lends the segment.
            unsafe { request.bounce(slots) };
        }
        self.slots += usize::from(request.slot.is_some());
        self.queue.push_back(request);
    }

    /// Posts as many waiting requests as there is room for. Returns whether none is left.
    #[inline(always)]
    pub(super) fn ring(&mut self, supplies: &mut Supplies) -> bool {
        while self.unposted() > 0 && self.ending.is_none() {
            // One place in the send queue is kept for the marker.
            let room = (self.pair.depth - 1 - self.posted).min(supplies.completions);
            if room == 0 {
                return false;
            }
            let count = self.unposted().min(room).min(DOORBELL);
            if let Err(error) = self.post_chain(count, count == room, supplies) {
                self.refused(&error, supplies);
            }
        }
        true
    }

    /// Rings one doorbell for the next `count` requests.
    #[inline(always)]
    fn post_chain(
        &mut self,
        count: usize,
        full: bool,
        supplies: &mut Supplies,
    ) -> std::io::Result<()> {
        let mut pieces = MaybeUninit::<[sys::Sge; DOORBELL]>::uninit();
        let mut chain = MaybeUninit::<[sys::SendWr; DOORBELL]>::uninit();
        let (pieces, chain) =
            (pieces.as_mut_ptr().cast::<sys::Sge>(), chain.as_mut_ptr().cast::<sys::SendWr>());
        self.unsignalled += count;
        let mut signal = full
            || self.unsignalled >= SIGNAL_EVERY.min(self.pair.depth / 2)
            || supplies.completions < supplies.completions_low + count;
        for step in 0..count {
            let index = self.posted + step;
            let (piece, mut wr) = self.describe(index, supplies);
            signal |= self.queue[index].is_awaited();
            wr.sg_list = pieces.wrapping_add(step);
            if step + 1 < count {
                wr.next = chain.wrapping_add(step + 1);
                wr.send_flags |= if piece.length >= LONG { sys::SEND_SIGNALED } else { 0 };
            } else if signal {
                wr.send_flags |= sys::SEND_SIGNALED;
                self.unsignalled = 0;
            }
            // SAFETY: `step` is below `DOORBELL`.
            unsafe {
                pieces.add(step).write(piece);
                chain.add(step).write(wr);
            }
        }
        let mut refused = null_mut();
        // SAFETY: the chain is well formed. Its memory is a slot of ours, or lent until retired.
        let result =
            status(unsafe { (self.pair.queues.post_send)(self.pair.raw, chain, &mut refused) });
        let taken =
            if result.is_ok() { count } else { super::posted_before(refused, chain).min(count) };
        self.posted += taken;
        supplies.completions -= taken;
        result
    }

    #[inline(always)]
    fn describe(&mut self, index: usize, supplies: &mut Supplies) -> (sys::Sge, sys::SendWr) {
        if let Some(front) = self.queue[index].split(supplies.max_message_len) {
            self.queue.insert(index, front);
        }
        let (name, request) = (self.name(index), &mut self.queue[index]);
        let (piece, mut wr) = request.describe(&self.pair);
        wr.wr_id = name;
        match request.kind {
            Kind::Packet { .. } => wr.imm_data = std::mem::take(&mut self.owed).to_be(),
            Kind::Work(Action::FetchAdd(..) | Action::CompareSwap(..)) => {
                self.unfenced_atomic = true
            }
            // A read may overtake an earlier atomic.
            Kind::Work(Action::Flush(_)) if std::mem::take(&mut self.unfenced_atomic) => {
                wr.send_flags |= sys::SEND_FENCE
            }
            _ => {}
        }
        if wr.send_flags & sys::SEND_INLINE != 0 {
            // Posting copies the bytes, and nothing takes a slot before then.
            self.slots -= usize::from(request.slot.is_some());
            supplies.slots.free.extend(request.slot.take());
        }
        (piece, wr)
    }

    /// Retires the request `number` and all before it.
    #[inline]
    pub(super) fn retire(
        &mut self,
        number: u32,
        outcome: Outcome,
        supplies: &mut Supplies,
        sink: &mut impl Sink,
    ) {
        let count = number.wrapping_sub(self.retired) as usize + 1;
        if count > self.posted {
            return;
        }
        self.posted -= count;
        self.retired = number.wrapping_add(1);
        supplies.completions += count;
        let mut arrived = None;
        for request in self.queue.drain(..count) {
            if outcome == Outcome::Done {
                if let Kind::Packet { frames, .. } = request.kind {
                    arrived = Some(frames);
                } else {
                    // SAFETY: the request has completed, and its segment is still lent.
                    unsafe { request.deliver(&self.pair) };
                }
            }
            self.slots -= usize::from(request.slot.is_some());
            supplies.slots.free.extend(request.slot);
            if let Some(token) = request.token {
                sink.finished(token, outcome);
            }
        }
        if let Some(frames) = arrived {
            sink.arrived(self.id, frames);
        }
    }

    /// Moves the queue pair to the error state, which flushes it.
    #[cold]
    pub(super) fn end(&mut self, reason: String, supplies: &mut Supplies) {
        if self.ending.is_some() {
            return;
        }
        self.ending = Some((reason, None));
        // If either step fails, or there is no room, the drain runs to its limit instead.
        if self.pair.fail().is_ok() && self.posted > 0 && supplies.completions > 0 {
            self.queue.insert(self.posted, Request::empty(Kind::Marker));
            let _ = self.post_chain(1, true, supplies);
        }
    }

    /// Whether an ending link will get no completion after those now in the queue.
    pub(super) fn is_drained(&mut self, now: Duration) -> bool {
        let flushed = self.posted == 0 && self.pair.signals.last_receive.load(Ordering::Acquire);
        let since = self.ending.as_mut().map(|(_, since)| *since.get_or_insert(now));
        since.is_some_and(|since| flushed || now - since > DRAIN_LIMIT)
    }

    /// Destroys the queue pair, and reports what was left in it.
    pub(super) fn report_end(mut self, supplies: &mut Supplies, sink: &mut impl Sink) {
        let gone = self.pair.destroy();
        supplies.completions += if gone { self.posted } else { 0 };
        for (index, request) in self.queue.drain(..).enumerate() {
            let stuck = !gone && index < self.posted;
            supplies.slots.free.extend(request.slot.filter(|_| !stuck));
            if let Some(token) = request.token {
                sink.finished(token, if stuck { Outcome::Stuck } else { Outcome::Failed });
            }
        }
        sink.closed(self.id, self.ending.as_ref().map_or("", |(reason, _)| reason));
    }
}
