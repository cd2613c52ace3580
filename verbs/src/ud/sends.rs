//! The send queue: a ring of places, each with a buffer.
//!
//! Sends are numbered for the port's life. Those from `done` to `posted` are the NIC's, and keep
//! their places until a signalled completion at or after them has been polled.

use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use super::address::Target;
use super::pair::Pair;
use crate::error::status;
use crate::rc::slots::{Slot, Slots};
use crate::sys;

pub(super) const DOORBELL: usize = 16;
const SIGNAL_EVERY: usize = 32;

#[derive(Default)]
struct Place {
    /// Kept after the send, so that the next one to the same peer counts no reference.
    target: Option<Arc<Target>>,
    len: usize,
}

pub(super) struct Sends {
    /// Their number is a power of two.
    places: Box<[Place]>,
    first_slot: usize,
    pub(super) done: u64,
    posted: u64,
    pub(super) queued: u64,
    unsignalled: usize,
    /// Once this many are done, no send names a retired address.
    sweep_at: Option<u64>,
}

impl Sends {
    pub(super) fn new(depth: usize, first_slot: usize) -> Self {
        let places = (0..depth).map(|_| Place::default()).collect();
        Self { places, first_slot, done: 0, posted: 0, queued: 0, unsignalled: 0, sweep_at: None }
    }

    #[inline]
    fn index(&self, number: u64) -> usize {
        number as usize & (self.places.len() - 1)
    }

    #[inline]
    fn room(&self) -> usize {
        self.places.len() - (self.queued - self.done) as usize
    }

    #[inline]
    pub(super) fn unposted(&self) -> usize {
        (self.queued - self.posted) as usize
    }

    /// Makes the next doorbell ask for a completion.
    #[inline]
    pub(super) fn signal_next(&mut self) {
        self.unsignalled = SIGNAL_EVERY;
    }

    /// Queues a send if there is room, and returns its buffer.
    #[inline]
    pub(super) fn push(&mut self, to: &Arc<Target>, len: usize) -> Option<Slot> {
        if self.room() == 0 {
            return None;
        }
        let index = self.index(self.queued);
        let place = &mut self.places[index];
        if !place.target.as_ref().is_some_and(|target| Arc::ptr_eq(target, to)) {
            place.target = Some(Arc::clone(to));
        }
        place.len = len;
        self.queued += 1;
        Some((self.first_slot + index) as Slot)
    }

    /// Rings one doorbell for all that is queued. After an error the queue pair must be reset.
    #[inline]
    pub(super) fn post(&mut self, pair: &Pair, slots: &Slots) -> std::io::Result<()> {
        let (count, depth) = (self.unposted(), self.places.len());
        assert!((1..=DOORBELL).contains(&count));
        let mut pieces = MaybeUninit::<[sys::Sge; DOORBELL]>::uninit();
        let mut chain = MaybeUninit::<[sys::SendWr; DOORBELL]>::uninit();
        let (pieces, chain) =
            (pieces.as_mut_ptr().cast::<sys::Sge>(), chain.as_mut_ptr().cast::<sys::SendWr>());
        self.unsignalled += count;
        let signal = self.unsignalled >= SIGNAL_EVERY.min(depth / 2)
            || self.room() <= depth / 4
            || self.sweep_at.is_some();
        for (step, wr_id) in (self.posted..self.queued).enumerate() {
            let (index, last) = (self.index(wr_id), step + 1 == count);
            let Place { target, len } = &self.places[index];
            let target = target.as_ref().expect("a queued send has a target");
            let addr = slots.start((self.first_slot + index) as Slot) as u64;
            let ud = sys::UdWr {
                ah: target.handle.raw,
                remote_qpn: target.number,
                remote_qkey: pair.key,
            };
            let mut wr = sys::SendWr {
                wr_id,
                next: if last { null_mut() } else { chain.wrapping_add(step + 1) },
                sg_list: pieces.wrapping_add(step),
                // To some NICs a piece of length zero is one of 2 GiB.
                num_sge: (*len > 0).into(),
                opcode: sys::WR_SEND,
                send_flags: if *len <= pair.inline_len { sys::SEND_INLINE } else { 0 },
                ..Default::default()
            };
            wr.wr.ud = ud;
            if last && signal {
                wr.send_flags |= sys::SEND_SIGNALED;
                self.unsignalled = 0;
            }
            // SAFETY: `step` is below `DOORBELL`.
            unsafe {
                pieces.add(step).write(sys::Sge { addr, length: *len as u32, lkey: slots.key });
                chain.add(step).write(wr);
            }
        }
        self.posted = self.queued;
        // SAFETY: the chain is well formed, and its places keep their buffers and handles.
        status(unsafe { (pair.queues.post_send)(pair.raw, chain, &mut null_mut()) })
    }

    /// Frees the place of the send `number` and all before it.
    #[inline]
    pub(super) fn complete(&mut self, number: u64) {
        if (self.done..self.posted).contains(&number) {
            self.done = number + 1;
            if self.sweep_at.take_if(|at| *at <= self.done).is_some() {
                self.sweep();
            }
        }
    }

    /// Frees every place, once the queue pair has been reset.
    pub(super) fn clear(&mut self) {
        (self.done, self.posted) = (self.queued, self.queued);
        (self.unsignalled, self.sweep_at) = (0, None);
        self.sweep();
    }

    /// Lets go of `target` now, or when the sends that name it are done.
    pub(super) fn retire(&mut self, target: Arc<Target>) {
        self.sweep();
        if Arc::strong_count(&target) > 1 {
            self.sweep_at = Some(self.queued);
        }
    }

    /// Lets go of the targets of the free places.
    #[cold]
    fn sweep(&mut self) {
        for number in self.queued..self.queued + self.room() as u64 {
            self.places[self.index(number)].target = None;
        }
    }
}
