//! A context's UD queue pair, behind the datagram port trait.
//!
//! A failed queue pair is drained and then reset. It keeps its number, so peers' addresses stay good.

mod address;
mod cache;
mod pair;
mod peer;
mod raw;
mod sends;

use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use weftline_transport::{NAP, Port, Sleep};

use crate::rc::slots::{RECEIVE, Slot, Slots};
use crate::{Device, Error, Queues, sys};
pub(crate) use address::AddressHandles;
pub use address::{UdAddress, UdName, UdOffer};
use pair::Pair;
pub use peer::UdPeer;
pub use raw::RawUd;
use sends::{DOORBELL, Sends};

/// The Q_Key under reliable links. One with the high bit set would need privilege.
const LINK_KEY: u32 = 0x5745_4654;
/// The room that a receive leaves for the routing header, whether or not there is one.
const HEADER_LEN: usize = 40;
const LARGEST_MTU: usize = 4096;
const CACHE_LINE: usize = 64;
const RECEIVES: usize = 512;
const FEWEST_RECEIVES: usize = 32;
const RECEIVES_A_SEND: usize = 4;
const COMPLETIONS_A_POLL: usize = 32;
const REFILL_BATCH: usize = 16;
/// How long a failed queue pair waits for the event that says it holds no receive. Some drivers
/// never raise it.
const DRAIN_LIMIT: Duration = Duration::from_millis(10);

enum State {
    Working,
    /// It has failed, for a reason that has not been reported.
    Failed(String),
    /// It has been in the error state since then.
    Draining(Instant),
}

/// One context's datagram port.
pub struct Ud {
    state: State,
    mtu: usize,
    /// The longest datagram that a receive holds.
    longest: usize,
    /// The restarts in a row that have failed.
    failed_restarts: u32,
    receives: usize,
    completions: usize,
    batch: [sys::Wc; COMPLETIONS_A_POLL],
    pair: Pair,
    sends: ManuallyDrop<Sends>,
    slots: ManuallyDrop<Slots>,
}

// SAFETY: it owns its queues and buffers, which may move between threads, and uses them through
// `&mut self`.
unsafe impl Send for Ud {}

impl Ud {
    /// Opens a port with its buffers on `node`. Where locked memory is limited, the endpoint's
    /// `contexts` together take at most a sixth of it, unless that leaves too few buffers to work.
    pub fn open(device: &Arc<Device>, node: Option<usize>, contexts: usize) -> Result<Self, Error> {
        Self::with_key(device, node, contexts, LINK_KEY)
    }

    fn with_key(
        device: &Arc<Device>,
        node: Option<usize>,
        contexts: usize,
        key: u32,
    ) -> Result<Self, Error> {
        let (limits, mtu) = (&device.handle.limits, device.port.mtu as usize);
        // Anyone may send to a raw port, and a datagram that overflows its receive fails the queue pair.
        let longest = if key == LINK_KEY { mtu } else { LARGEST_MTU };
        let slot_len = (HEADER_LEN + longest).next_multiple_of(CACHE_LINE);
        let affordable = weftline_topology::locked_memory_limit().map_or(RECEIVES, |limit| {
            limit as usize / 6 / contexts.max(1) / (slot_len + slot_len / RECEIVES_A_SEND)
        });
        let receives = (affordable.clamp(FEWEST_RECEIVES, RECEIVES))
            .min(limits.max_srq_wr as usize)
            .min(limits.max_cqe as usize / 2);
        let depth = 1 << (receives / RECEIVES_A_SEND).min(limits.max_qp_wr as usize).max(1).ilog2();
        // A failing queue pair reports even its unsignalled sends.
        let completions = receives + depth;
        let slots = Slots::with_len(device, node, receives, depth, slot_len)?;
        let mut port = Self {
            state: State::Working,
            mtu,
            longest,
            failed_restarts: 0,
            receives,
            completions,
            batch: [sys::Wc::default(); COMPLETIONS_A_POLL],
            pair: Pair::new(Queues::new(device, completions, receives)?, depth, key)?,
            sends: ManuallyDrop::new(Sends::new(depth, receives)),
            slots: ManuallyDrop::new(slots),
        };
        port.start()?;
        Ok(port)
    }

    /// What peers know it by.
    pub fn name(&self) -> UdName {
        UdName { number: self.pair.number, receives: self.receives as u16 }
    }

    fn start(&mut self) -> Result<(), Error> {
        let queues = &self.pair.queues;
        self.slots.refill(queues).map_err(queues.device.handle.failed("post receives"))?;
        self.pair.start()
    }

    #[cold]
    fn fail(&mut self, reason: String) {
        if let State::Working = self.state {
            self.state = State::Failed(reason);
        }
    }

    /// Handles up to `most` completions, and passes on each datagram with its header. Returns whether
    /// it left the queue empty.
    #[inline]
    fn complete(
        &mut self,
        most: usize,
        deliver: &mut impl FnMut(&sys::Wc, &[u8; HEADER_LEN], &[u8]),
    ) -> bool {
        let (queues, room) = (&self.pair.queues, most.min(COMPLETIONS_A_POLL) as _);
        // SAFETY: the queue is live, and the batch has this much room.
        let count = unsafe { (queues.poll_cq)(queues.cq, room, self.batch.as_mut_ptr()) };
        if count < 0 {
            self.fail("the completion queue failed".into());
        }
        for index in 0..count.max(0) as usize {
            let sys::Wc { wr_id, status, byte_len, .. } = self.batch[index];
            if wr_id & RECEIVE != 0 {
                self.slots.spent.push(wr_id as Slot);
            }
            if status != sys::WC_SUCCESS {
                self.fail(self.pair.queues.device.library().describe(&self.batch[index]));
            } else if wr_id & RECEIVE == 0 {
                self.sends.complete(wr_id);
            } else if (HEADER_LEN..=HEADER_LEN + self.longest).contains(&(byte_len as usize)) {
                let start = self.slots.start(wr_id as Slot);
                // SAFETY: the NIC is done with this much of the slot, and gets it back at a refill.
                let bytes = unsafe { std::slice::from_raw_parts(start, byte_len as usize) };
                let (header, payload) = bytes.split_first_chunk().expect("it has a header");
                deliver(&self.batch[index], header, payload);
            }
        }
        count < room
    }

    /// Queues a send of at most the MTU, if there is room, and returns its buffer.
    #[inline]
    fn queue(&mut self, to: &UdAddress, len: usize) -> Option<&mut [u8]> {
        if self.sends.unposted() == DOORBELL {
            self.ring();
        }
        let State::Working = self.state else { return None };
        let Some(slot) = self.sends.push(&to.0, len) else {
            self.ring();
            return None;
        };
        // SAFETY: the range is inside a slot that this unposted send owns.
        Some(unsafe { std::slice::from_raw_parts_mut(self.slots.start(slot), len) })
    }

    /// Completes, refills and recovers. Returns whether it left the completion queue empty.
    #[inline]
    fn poll(
        &mut self,
        most: usize,
        mut deliver: impl FnMut(&sys::Wc, &[u8; HEADER_LEN], &[u8]),
    ) -> Result<bool, String> {
        if let Some(&reason) = self.pair.queues.device.broken.get() {
            self.fail(reason.into());
            return Err(reason.into());
        }
        let spent_before = self.slots.spent.len();
        let all = self.complete(most, &mut deliver);
        if self.pair.signals.failed.load(Ordering::Acquire) && matches!(self.state, State::Working)
        {
            self.note_event();
        }
        let State::Working = self.state else { return self.recover() };
        // A small refill waits for a poll that receives nothing, so that it delays no reply.
        let spent = self.slots.spent.len();
        if (spent >= REFILL_BATCH || (spent > 0 && spent == spent_before))
            && let Err(error) = self.slots.refill(&self.pair.queues)
        {
            self.fail(format!("cannot post receives: {error}"));
            return self.recover();
        }
        Ok(all)
    }

    /// Empties the completion queue of a stopped queue pair, and drops its datagrams.
    fn drain(&mut self) {
        let _ = (0..=self.completions / COMPLETIONS_A_POLL)
            .any(|_| self.complete(COMPLETIONS_A_POLL, &mut |_, _, _| {}));
    }

    /// An event may be about a failure that is over: it can be late, and Soft-RoCE repeats it.
    #[cold]
    fn note_event(&mut self) {
        let signals = &self.pair.signals;
        signals.failed.store(false, Ordering::Release);
        let flushed = signals.last_receive.swap(false, Ordering::AcqRel);
        if !self.pair.is_working() {
            signals.last_receive.fetch_or(flushed, Ordering::AcqRel);
            self.fail("the queue pair failed".into());
        }
    }

    /// Reports a failure once, and on later calls brings the queue pair back.
    #[cold]
    fn recover(&mut self) -> Result<bool, String> {
        match &mut self.state {
            State::Working => Ok(true),
            State::Failed(reason) => {
                let reason = std::mem::take(reason);
                // If this fails, the drain runs to its limit instead.
                let _ = self.pair.enter(sys::QPS_ERR);
                self.state = State::Draining(Instant::now());
                Err(reason)
            }
            State::Draining(since) => {
                let flushed = self.pair.signals.last_receive.load(Ordering::Acquire);
                if flushed || since.elapsed() > DRAIN_LIMIT {
                    *since = Instant::now();
                    self.failed_restarts = self.failed_restarts.saturating_add(1);
                    self.restart().map_err(|error| error.to_string())?;
                    self.failed_restarts = 0;
                }
                Ok(true)
            }
        }
    }

    fn restart(&mut self) -> Result<(), Error> {
        // Some drivers discard completions at a reset, and with them the names of the receives.
        self.drain();
        self.pair.signals.last_receive.store(false, Ordering::Release);
        self.pair.enter(sys::QPS_RESET)?;
        self.drain();
        self.sends.clear();
        self.pair.signals.failed.store(false, Ordering::Release);
        self.start()?;
        self.state = State::Working;
        Ok(())
    }
}

impl Port for Ud {
    type Address = UdAddress;

    #[inline]
    fn packet(&mut self, to: &mut UdAddress, len: usize) -> Option<&mut [u8]> {
        assert!((1..=self.mtu).contains(&len), "a datagram fits the MTU");
        let device = &self.pair.queues.device;
        assert!(Arc::ptr_eq(&to.0.handle.device, device), "the address is another device's");
        self.queue(to, len)
    }

    #[inline]
    fn ring(&mut self) {
        if self.sends.unposted() > 0
            && let State::Working = self.state
            && let Err(error) = self.sends.post(&self.pair, &self.slots)
        {
            self.fail(format!("cannot post to the queue pair: {error}"));
        }
    }

    #[inline]
    fn receive(&mut self, mut deliver: impl FnMut(&[u8])) -> Result<bool, String> {
        self.poll(COMPLETIONS_A_POLL, |_, _, payload| {
            if !payload.is_empty() {
                deliver(payload);
            }
        })
    }

    fn retire(&mut self, address: UdAddress) {
        self.sends.retire(address.0);
    }
}

impl Sleep for Ud {
    fn arm(&mut self, _blocked: bool) -> std::io::Result<Option<BorrowedFd<'_>>> {
        self.pair.queues.arm().map(Some)
    }

    fn rest(&mut self, _now: Duration) -> Duration {
        if let State::Working = self.state { Duration::MAX } else { NAP }
    }
}

impl Drop for Ud {
    fn drop(&mut self) {
        if self.pair.destroy() {
            // SAFETY: the NIC can no longer use the handles or buffers, and this is their only drop.
            unsafe {
                ManuallyDrop::drop(&mut self.sends);
                ManuallyDrop::drop(&mut self.slots);
            }
        }
    }
}
