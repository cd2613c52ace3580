//! A context's RC links, behind the transport trait.
//!
//! Frames travel in packets, each one SEND into the peer's shared receive queue. A packet costs one
//! wire credit, as does a write with immediate data, and a packet's own immediate data returns the
//! credit that this side owes. Credit is given only for buffers that are in the receive queue, so
//! "receiver not ready" is only a backstop.

mod link;
mod request;
pub(crate) mod slots;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustc_hash::FxHashMap;
use weftline_transport::{Flow, LinkId, NAP, Outcome, Reach, Sink, Sleep, Transport, Work};

use crate::{Device, Error, QueuePair, Queues, sys};
use link::{FIRST_CREDIT, Link, Supplies};
use slots::{RECEIVE, SLOT_LEN, Slot, Slots};

const COMPLETIONS: usize = 4096;
const COMPLETIONS_A_POLL: usize = 32;
const RECEIVES: usize = 256;
const FEWEST_RECEIVES: usize = 2 * FIRST_CREDIT as usize;
const REFILL_BATCH: usize = 16;
const MOST_CREDIT: usize = 64;
const LEAST_CREDIT: usize = 4;
/// Packets that only return credit cost none. At most this many are unread on a link.
const CREDIT_PACKETS: usize = 3;
/// A request shows no progress until it completes, and a link that shows none is given up.
const LONGEST_REQUEST: usize = 1 << 20;
/// The reason for an end whose cause no completion has given.
const UNEXPLAINED: &str = "the queue pair failed";

/// One context's RC links.
pub struct Rc {
    links: Vec<Option<Link>>,
    by_number: FxHashMap<u32, LinkId>,
    /// The link that last received.
    last: LinkId,
    /// Links that have received since the last refill, and whether a peer is now short of credit.
    heard: Vec<LinkId>,
    short: bool,
    /// Links with requests that found no room.
    stalled: Vec<LinkId>,
    ending: Vec<LinkId>,
    /// Completions from `unread` on have been polled but not handled.
    batch: [sys::Wc; COMPLETIONS_A_POLL],
    unread: std::ops::Range<usize>,
    receives: usize,
    /// The packets that all peers together may send.
    promised: u32,
    alarms_seen: u32,
    queues: Arc<Queues>,
    supplies: Supplies,
}

/// How many requests of a chain were posted, given the first that was refused.
fn posted_before<T>(refused: *mut T, chain: *mut T) -> usize {
    (refused as usize).saturating_sub(chain as usize) / size_of::<T>()
}

impl Rc {
    /// Opens the transport with its buffers on `node`. Where locked memory is limited, the
    /// endpoint's `contexts` together take at most a third of it.
    pub fn open(device: &Arc<Device>, node: Option<usize>, contexts: usize) -> Result<Self, Error> {
        let limits = &device.handle.limits;
        let affordable = weftline_topology::locked_memory_limit()
            .map_or(RECEIVES, |limit| limit as usize / 3 / contexts.max(1) / (SLOT_LEN * 3 / 2));
        let completions = COMPLETIONS.min(limits.max_cqe as usize);
        let receives = (affordable.clamp(FEWEST_RECEIVES, RECEIVES))
            .min(limits.max_srq_wr as usize)
            .min(completions / 2);
        let mut slots = Slots::new(device, node, receives, receives / 2)?;
        let queues = Queues::new(device, completions, receives)?;
        slots.refill(&queues).map_err(device.handle.failed("post receives"))?;
        Ok(Self {
            links: Vec::new(),
            by_number: FxHashMap::default(),
            last: 0,
            heard: Vec::with_capacity(receives),
            short: false,
            stalled: Vec::new(),
            ending: Vec::new(),
            batch: [sys::Wc::default(); COMPLETIONS_A_POLL],
            unread: 0..0,
            receives,
            promised: 0,
            alarms_seen: 0,
            queues,
            supplies: Supplies {
                slots,
                completions: completions - receives,
                completions_low: (completions - receives) / 2,
                max_message_len: (device.port.max_message_len as usize)
                    .clamp(SLOT_LEN, LONGEST_REQUEST),
            },
        })
    }

    /// The queues on which this context's queue pairs must be made.
    pub fn queues(&self) -> &Arc<Queues> {
        &self.queues
    }

    #[cold]
    fn end(&mut self, id: LinkId, reason: impl ToString) {
        if let Some(Some(link)) = self.links.get_mut(id as usize) {
            link.end(reason.to_string(), &mut self.supplies);
            if !self.ending.contains(&id) {
                self.ending.push(id);
            }
        }
    }

    /// An event or a flush can come ahead of the completion that names the cause.
    #[cold]
    fn end_for(&mut self, id: LinkId, completion: &sys::Wc) {
        self.end(id, UNEXPLAINED);
        if let Some(Link { ending: Some((reason, _)), .. }) = &mut self.links[id as usize]
            && reason == UNEXPLAINED
            && completion.status != sys::WC_WR_FLUSH_ERR
        {
            *reason = self.queues.device.library().describe(completion);
        }
    }

    #[cold]
    fn end_all(&mut self, reason: &str, failed: impl Fn(&Link) -> bool) {
        for id in 0..self.links.len() {
            if self.links[id].as_ref().is_some_and(&failed) {
                self.end(id as LinkId, reason);
            }
        }
    }

    /// Kept apart so that a short send saves few registers.
    #[inline(never)]
    fn send_queued(
        &mut self,
        id: LinkId,
        (len, awaited): (usize, bool),
        now: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(space) = self.frame(id, len, awaited) else { return false };
        fill(space);
        if now {
            self.submit(id);
        }
        true
    }

    /// Handles a batch of completions. Returns whether it left the queue empty.
    #[inline(always)]
    fn complete(&mut self, sink: &mut impl Sink) -> bool {
        // A packet can come before its link is attached, but not before the link is in the
        // context's mailbox. So an unknown queue pair's packet waits for one more poll.
        let second_try = !self.unread.is_empty();
        if !second_try {
            let (queues, room) = (&self.queues, COMPLETIONS_A_POLL as _);
            // SAFETY: the queue is live, and the batch has this much room.
            let count = unsafe { (queues.poll_cq)(queues.cq, room, self.batch.as_mut_ptr()) };
            if count == 0 {
                return true;
            }
            if count < 0 {
                self.end_all("the completion queue failed", |_| true);
            }
            self.unread = 0..count.max(0) as usize;
        }
        self.handle_unread(second_try, sink)
    }

    /// Kept apart so that an idle poll stays short.
    #[inline(never)]
    fn handle_unread(&mut self, second_try: bool, sink: &mut impl Sink) -> bool {
        while !self.unread.is_empty() {
            let completion = self.batch[self.unread.start];
            if completion.wr_id & RECEIVE == 0 {
                self.sent(&completion, sink);
            } else {
                match self.link_of(completion.qp_num) {
                    Some(id) => self.received(id, &completion, sink),
                    None if !second_try => return false,
                    None => {}
                }
                self.supplies.slots.spent.push(completion.wr_id as Slot);
            }
            self.unread.start += 1;
        }
        !second_try && self.unread.end < COMPLETIONS_A_POLL
    }

    #[inline(always)]
    fn link_of(&mut self, number: u32) -> Option<LinkId> {
        if !matches!(self.links.get(self.last as usize), Some(Some(link)) if link.pair.number() == number)
        {
            self.last = *self.by_number.get(&number)?;
        }
        Some(self.last)
    }

    #[inline]
    fn sent(&mut self, completion: &sys::Wc, sink: &mut impl Sink) {
        let (id, number) = ((completion.wr_id >> 32) as LinkId, completion.wr_id as u32);
        let Some(Some(link)) = self.links.get_mut(id as usize) else { return };
        if link.pair.number() != completion.qp_num {
            return;
        }
        if completion.status == sys::WC_SUCCESS {
            link.retire(number, Outcome::Done, &mut self.supplies, sink);
        } else {
            link.retire(number, Outcome::Failed, &mut self.supplies, sink);
            self.end_for(id, completion);
        }
    }

    #[inline(always)]
    fn received(&mut self, id: LinkId, completion: &sys::Wc, sink: &mut impl Sink) {
        let Some(link) = &mut self.links[id as usize] else { return };
        if completion.status != sys::WC_SUCCESS {
            return self.end_for(id, completion);
        }
        let notifies = completion.opcode == sys::WC_RECV_RDMA_WITH_IMM;
        if !(notifies || completion.opcode == sys::WC_RECV)
            || completion.wc_flags & sys::WC_WITH_IMM == 0
        {
            return self.end(id, "it sent a packet that is not Weftline's");
        }
        let (word, len) = (u32::from_be(completion.imm_data), completion.byte_len as usize);
        if notifies || len > 0 {
            if link.allowed > 0 {
                link.allowed -= 1;
                self.promised -= 1;
            }
            self.short |= link.allowed <= link.owed + FIRST_CREDIT / 2;
            if self.heard.last() != Some(&id) {
                self.heard.push(id);
            }
        }
        if notifies {
            return sink.notified(id, word, len);
        }
        link.credit = link.credit.saturating_add(word);
        let start = self.supplies.slots.start(completion.wr_id as Slot);
        // SAFETY: the NIC has filled this much of the slot, and gets it back only at a refill.
        let packet = unsafe { std::slice::from_raw_parts(start, len.min(SLOT_LEN)) };
        if sink.frames(id, packet).is_none() {
            self.end(id, "it sent a packet that holds a frame of the wrong length");
        }
    }

    /// Refills the receive queue, and brings each link that drew on it back to its share.
    fn refill(&mut self) {
        self.short = false;
        if let Err(error) = self.supplies.slots.refill(&self.queues) {
            return self.end_all(&format!("cannot post receives: {error}"), |_| true);
        }
        let links = self.by_number.len().max(1);
        let share = (self.receives / links)
            .saturating_sub(CREDIT_PACKETS)
            .clamp(LEAST_CREDIT, MOST_CREDIT) as u32;
        // An idle link keeps its credit, so growth leaves a quarter of the queue for links to come.
        let limit = (self.receives * 3 / 4).saturating_sub(links * CREDIT_PACKETS) as u32;
        while let Some(id) = self.heard.pop() {
            let Some(link) = &mut self.links[id as usize] else { continue };
            let room = limit.saturating_sub(self.promised);
            let more =
                share.min(FIRST_CREDIT.max(link.allowed + room)).saturating_sub(link.allowed);
            link.owed += more;
            link.allowed += more;
            self.promised += more;
            if link.owed > 0 && link.owed >= link.allowed / 2 && link.ending.is_none() {
                link.return_credit();
                self.submit(id);
            }
        }
    }

    #[cold]
    fn check_alarms(&mut self, alarms: u32) {
        self.alarms_seen = alarms;
        match self.queues.device.broken.get() {
            Some(reason) => self.end_all(reason, |_| true),
            None => {
                self.end_all(UNEXPLAINED, |link| link.pair.signals.failed.load(Ordering::Acquire))
            }
        }
    }

    /// Destroys the ending links that were drained before the completion queue was last empty.
    #[cold]
    fn poll_while_ending(&mut self, sink: &mut impl Sink) {
        let now = sink.now();
        let is_drained =
            |id: &LinkId| self.links[*id as usize].as_mut().is_some_and(|it| it.is_drained(now));
        let drained = self.ending.iter().position(is_drained);
        // A busy queue may never be empty, but it cannot hold more than its size.
        let batches = if drained.is_some() { COMPLETIONS / COMPLETIONS_A_POLL + 1 } else { 1 };
        let _ = (0..batches).any(|_| self.complete(sink) || !self.unread.is_empty());
        if let Some(index) = drained.filter(|_| self.unread.is_empty()) {
            let id = self.ending.swap_remove(index);
            let link = self.links[id as usize].take().expect("an ending link exists");
            self.by_number.remove(&link.pair.number());
            self.promised -= link.allowed;
            link.report_end(&mut self.supplies, sink);
        }
    }
}

impl Transport for Rc {
    type Connection = QueuePair;

    const REACH: Reach = Reach::Native;

    fn attach(&mut self, link: LinkId, pair: QueuePair) {
        assert!(Arc::ptr_eq(&pair.queues, &self.queues), "the queue pair is another context's");
        if self.links.len() <= link as usize {
            self.links.resize_with(link as usize + 1, || None);
        }
        assert!(self.links[link as usize].is_none(), "the link is in use");
        let failed = pair.signals.failed.load(Ordering::Acquire);
        self.by_number.insert(pair.number(), link);
        self.promised += FIRST_CREDIT;
        self.links[link as usize] = Some(Link::new(link, pair));
        if failed {
            self.end(link, UNEXPLAINED);
        }
    }

    #[inline]
    fn frame(&mut self, link: LinkId, len: usize, awaited: bool) -> Option<&mut [u8]> {
        self.links.get_mut(link as usize)?.as_mut()?.frame(len, awaited, &mut self.supplies.slots)
    }

    #[inline(always)]
    fn send(
        &mut self,
        id: LinkId,
        len: usize,
        awaited: bool,
        now: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(Some(link)) = self.links.get_mut(id as usize) else { return false };
        if !(now && link.can_post_short(len, &self.supplies)) {
            return self.send_queued(id, (len, awaited), now, fill);
        }
        if !link.post_short((len, awaited), &mut self.supplies, fill) {
            self.end(id, "");
        }
        true
    }

    #[inline]
    fn can_post(&self, link: LinkId) -> bool {
        matches!(self.links.get(link as usize), Some(Some(link)) if link.can_take_slot(&self.supplies.slots))
    }

    #[inline]
    fn notify_room(&self, link: LinkId) -> usize {
        let has_credit =
            matches!(self.links.get(link as usize), Some(Some(link)) if link.credit > 0);
        if has_credit { self.supplies.max_message_len } else { 0 }
    }

    #[inline]
    unsafe fn post(&mut self, link: LinkId, work: Work) {
        let link = self.links[link as usize].as_mut().expect("the link can post");
        // SAFETY: the caller makes the same promise.
        unsafe { link.push(work, &mut self.supplies.slots) };
    }

    #[inline]
    fn submit(&mut self, id: LinkId) {
        let Some(Some(link)) = self.links.get_mut(id as usize) else { return };
        if !link.ring(&mut self.supplies) && !std::mem::replace(&mut link.stalled, true) {
            self.stalled.push(id);
        }
        if link.ending.is_some() {
            self.end(id, "");
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        let alarms = self.queues.device.alarms.load(Ordering::Acquire);
        if alarms != self.alarms_seen {
            self.check_alarms(alarms);
        }
        let spent_before = self.supplies.slots.spent.len();
        if self.ending.is_empty() {
            self.complete(sink);
        } else {
            self.poll_while_ending(sink);
        }
        // A small refill waits for a poll that receives nothing, so that it delays no reply.
        let spent = self.supplies.slots.spent.len();
        if spent >= REFILL_BATCH || (self.short && spent == spent_before) {
            self.refill();
        }
        for _ in 0..self.stalled.len() {
            let id = self.stalled.remove(0);
            if let Some(link) = &mut self.links[id as usize] {
                link.stalled = false;
                self.submit(id);
            }
        }
    }

    fn settle(&mut self, id: LinkId) -> bool {
        let Some(Some(link)) = self.links.get_mut(id as usize) else { return true };
        let settled = link.settle();
        self.submit(id);
        settled
    }

    fn flow(&mut self, id: LinkId) -> Flow {
        // Unsignalled requests would otherwise look stuck.
        self.settle(id);
        self.links.get_mut(id as usize).and_then(Option::as_mut).map_or(Flow::Idle, Link::flow)
    }

    fn close(&mut self, link: LinkId) {
        self.end(link, "the link was closed");
    }

    fn shut_down(&mut self) -> bool {
        self.by_number.clear();
        self.heard.clear();
        self.stalled.clear();
        self.ending.clear();
        // No completion is wanted any more, so the queue pairs need no drain.
        let stuck = self
            .links
            .drain(..)
            .flatten()
            .filter_map(|mut link| (!link.pair.destroy()).then_some(()));
        stuck.count() == 0
    }
}

impl Sleep for Rc {
    fn arm(&mut self, _blocked: bool) -> std::io::Result<Option<BorrowedFd<'_>>> {
        if self.unread.is_empty() {
            self.unread = 0..0;
        }
        (!self.by_number.is_empty()).then(|| self.queues.arm()).transpose()
    }

    fn rest(&mut self, _now: Duration) -> Duration {
        match self.unread.end > 0 || self.short {
            true => Duration::ZERO,
            false if self.ending.is_empty() => Duration::MAX,
            false => NAP,
        }
    }
}
