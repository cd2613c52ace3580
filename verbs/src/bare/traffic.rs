//! Posting and polling. A send-queue slot counts as free only once a completion has shown it.

use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::time::Duration;

use super::{HEADER_LEN, Key, Pairs, Verb};
use crate::error::status;
use crate::{Error, sys};

/// The most completions that a poll takes, and the most receives in a post.
const BATCH: usize = 16;
/// A receive's `wr_id`. A request's has its queue pair's index, and below that the slots it frees.
const RECEIVE: u64 = u64::MAX;

/// What the requests are like.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// The bytes in each.
    pub len: usize,
    /// One in this many asks for a completion.
    pub signal_every: usize,
    /// Each starts this many bytes after the last, on both sides.
    pub stride: usize,
    /// They start again from the front rather than pass this offset.
    pub cycle: usize,
}

/// What a poll found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Harvest {
    /// How many requests have ended.
    pub completed: u64,
    /// How many messages have come.
    pub received: u64,
    /// The length of one of those that is not the work's.
    pub odd_len: Option<usize>,
}

/// Room for one post's requests and one poll's completions.
pub(super) struct Chain {
    requests: Vec<(sys::Sge, sys::SendWr)>,
    receives: [sys::RecvWr; BATCH],
    completions: [sys::Wc; BATCH],
}

impl Chain {
    pub(super) fn new(depth: usize) -> Self {
        let (receives, completions) = Default::default();
        Self { requests: vec![Default::default(); depth], receives, completions }
    }
}

impl Pairs {
    /// Sets what later requests are like, or says why the device cannot carry them.
    ///
    /// # Panics
    ///
    /// If they do not fit in the layout's span, or are atomics on anything but aligned words.
    pub fn set_work(&mut self, work: Work) -> Result<(), Error> {
        let (verb, mtu) = (self.layout.verb, self.layout.mtu as usize);
        assert!(work.len > 0 && work.len.max(work.cycle).max(work.stride) <= self.layout.span);
        assert!(!verb.is_atomic() || (work.len == 8 && work.stride.is_multiple_of(8)));
        if matches!(verb, Verb::Datagram(_)) && work.len > mtu {
            let fault = format!("a datagram holds at most the MTU, {mtu} bytes; lower the size");
            return Err(Error::NoPath(fault));
        }
        self.work = work;
        self.lanes.iter_mut().for_each(|lane| lane.offset = 0);
        Ok(())
    }

    /// How many more requests queue pair `pair` takes now.
    #[inline]
    pub fn room(&self, pair: usize) -> usize {
        self.layout.send_depth - self.lanes[pair].in_flight
    }

    /// Whether no request that asked for a completion still awaits it.
    pub fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| lane.in_flight == lane.unsignalled)
    }

    /// Posts `count` requests with one doorbell. With `awaited`, the last asks for a completion.
    /// So it does if there would otherwise never be room for as many again.
    ///
    /// # Panics
    ///
    /// If the queue pair is not connected, has no work set, or lacks the room.
    #[inline]
    pub fn post(&mut self, pair: usize, count: usize, awaited: bool) -> Result<(), Error> {
        let Work { len, signal_every, stride, cycle } = self.work;
        assert!(len > 0 && (1..=self.room(pair)).contains(&count));
        let inline = if len <= self.inline_len() { sys::SEND_INLINE } else { 0 };
        let handle = self.held.handle.as_ref().map_or(null_mut(), |handle| handle.raw);
        let (lane, first) = (&mut self.lanes[pair], self.chain.requests.as_mut_ptr());
        let peer = lane.peer.as_ref().expect("the queue pair is connected");
        for index in 0..count {
            let last = index + 1 == count;
            lane.unsignalled += 1;
            let signalled = lane.unsignalled >= signal_every
                || last && (awaited || lane.unsignalled + count > self.layout.send_depth);
            let freed = if signalled { std::mem::take(&mut lane.unsignalled) } else { 0 };
            let addr = self.source.0 as u64 + lane.offset as u64;
            // SAFETY: the chain is as long as the send queue, which has room for `count`.
            unsafe {
                let entry = first.add(index);
                (*entry).0 = sys::Sge { addr, length: len as u32, lkey: self.source.1 };
                let request = &raw mut (*entry).1;
                (*request).wr_id = (pair as u64) << 32 | freed as u64;
                (*request).next = if last { null_mut() } else { &raw mut (*entry.add(1)).1 };
                ((*request).sg_list, (*request).num_sge) = (&raw mut (*entry).0, 1);
                (*request).send_flags = inline | if signalled { sys::SEND_SIGNALED } else { 0 };
                ((*request).opcode, (*request).wr) =
                    aim(self.layout.verb, peer, lane.offset, handle);
            }
            lane.offset =
                if lane.offset + stride + len <= cycle { lane.offset + stride } else { 0 };
        }
        lane.in_flight += count;
        let post = self.held.queues.post_send;
        // SAFETY: the queue pair is live, and the requests name only memory and a handle that are
        // kept until it is destroyed.
        status(unsafe { post(lane.pair.raw, &raw mut (*first).1, &mut null_mut()) })
            .map_err(|error| self.device().handle.failed("post a request")(error))
    }

    /// Takes some completions, and posts a receive for each message. It fails if a request has.
    #[inline]
    pub fn poll(&mut self) -> Result<Harvest, Error> {
        let (queues, mut harvest) = (&self.held.queues, Harvest::default());
        let completions = self.chain.completions.as_mut_ptr();
        // SAFETY: the queue is live, and there is room for a batch.
        let found = unsafe { (queues.poll_cq)(queues.cq, BATCH as _, completions) };
        let Ok(found) = usize::try_from(found) else {
            return Err(self.device().handle.failed("poll")(io::ErrorKind::Other.into()));
        };
        for completion in &self.chain.completions[..found] {
            if completion.status != sys::WC_SUCCESS {
                return Err(self.failure(completion));
            } else if completion.wr_id == RECEIVE {
                let len = (completion.byte_len as usize).saturating_sub(self.header_len());
                harvest.received += 1;
                harvest.odd_len = harvest.odd_len.or((len != self.work.len).then_some(len));
            } else {
                let freed = completion.wr_id as u32;
                self.lanes[(completion.wr_id >> 32) as usize].in_flight -= freed as usize;
                harvest.completed += u64::from(freed);
            }
        }
        self.post_receives(harvest.received as usize)?;
        Ok(harvest)
    }

    /// Polls, and if that finds nothing sleeps until a completion comes or `patience` has passed.
    pub fn poll_or_sleep(&mut self, patience: Duration) -> Result<Harvest, Error> {
        let armed = self.held.queues.arm().map(|channel| channel.as_raw_fd());
        let fd = armed.map_err(|error| self.device().handle.failed("ask for events")(error))?;
        let harvest = self.poll()?;
        if harvest != Harvest::default() {
            return Ok(harvest);
        }
        let mut channel = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: it is given one entry. Whatever ends the wait, the poll that follows is right.
        unsafe { libc::poll(&mut channel, 1, patience.as_millis().min(1 << 30) as _) };
        self.poll()
    }

    /// Sets the last byte that a request from the front of the source carries.
    #[inline]
    pub fn set_last_byte(&mut self, value: u8) {
        // SAFETY: the work fits in the source.
        unsafe { self.source.0.add(self.work.len.saturating_sub(1)).write_volatile(value) };
    }

    /// The byte of the first target where that of such a request from the peer lands.
    #[inline]
    pub fn last_byte(&self) -> u8 {
        let offset = self.layout.target(0) + self.work.len.saturating_sub(1);
        // SAFETY: the work fits in the target, and any value is a byte.
        unsafe { self.source.0.add(offset).read_volatile() }
    }

    #[inline]
    fn header_len(&self) -> usize {
        if matches!(self.layout.verb, Verb::Datagram(_)) { HEADER_LEN } else { 0 }
    }

    #[inline]
    pub(super) fn post_receives(&mut self, mut count: usize) -> Result<(), Error> {
        while count > 0 {
            let (header, batch) = (self.header_len(), count.min(BATCH));
            let mut piece = sys::Sge {
                addr: self.source.0 as u64 + (self.layout.target(0) - header) as u64,
                length: (self.layout.span + header) as u32,
                lkey: self.source.1,
            };
            let (sg_list, mut next) = (&raw mut piece, null_mut());
            for receive in &mut self.chain.receives[..batch] {
                *receive = sys::RecvWr { wr_id: RECEIVE, next, sg_list, num_sge: 1 };
                next = receive;
            }
            let queues = &self.held.queues;
            // SAFETY: the queue is live, and the memory is kept until its queue pairs are gone.
            status(unsafe { (queues.post_srq_recv)(queues.srq, next, &mut null_mut()) })
                .map_err(|error| self.device().handle.failed("post a receive")(error))?;
            count -= batch;
        }
        Ok(())
    }
}

/// A request's opcode, and where it goes.
#[inline]
fn aim(verb: Verb, peer: &Key, offset: usize, ah: *mut sys::Ah) -> (u32, sys::Wr) {
    let (remote_addr, rkey) = (peer.address.wrapping_add(offset as u64), peer.remote_key);
    let rdma = sys::Wr { rdma: sys::RdmaWr { remote_addr, rkey } };
    let atomic =
        |compare_add| sys::Wr { atomic: sys::AtomicWr { remote_addr, compare_add, swap: 0, rkey } };
    match verb {
        Verb::Send => (sys::WR_SEND, rdma),
        Verb::Datagram(remote_qkey) => {
            (sys::WR_SEND, sys::Wr { ud: sys::UdWr { ah, remote_qpn: peer.number, remote_qkey } })
        }
        Verb::Write => (sys::WR_RDMA_WRITE, rdma),
        Verb::Read => (sys::WR_RDMA_READ, rdma),
        Verb::FetchAdd => (sys::WR_ATOMIC_FETCH_AND_ADD, atomic(1)),
        Verb::CompareSwap => (sys::WR_ATOMIC_CMP_AND_SWP, atomic(0)),
    }
}
