//! The io_uring instance and its provided buffers.
//!
//! The only memory that the kernel writes on its own time is those buffers. One belongs to the
//! kernel from when it is published until a completion names it.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::types::{BufRingEntry, Fd};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use weftline_topology::NodeMemory;

use crate::Error;

const SUBMISSIONS: u32 = 64;
const COMPLETIONS: u32 = 256;
const GROUP: u16 = 0;
/// Room for the ring of buffer descriptors, ahead of the buffers.
const DESCRIPTORS_LEN: usize = 4096;
/// Not a power of two, so that the buffers' first lines fall in different cache sets.
const BUFFER_LEN: usize = 32 * 1024 - 64;

/// What a completion says.
pub(crate) enum Event<'a> {
    /// Bytes from a receive. If `more` is false the receive has ended and must be armed again.
    Received { bytes: &'a [u8], more: bool },
    /// A request ended without bytes: a readiness mask, zero at end of stream, or `-errno`.
    Ended(i32),
}

pub(crate) struct Ring {
    uring: IoUring,
    /// `None` only while it is being leaked.
    memory: Option<NodeMemory>,
    base: *mut u8,
    buffers: u16,
    tail: u16,
    /// A completion whose last bytes have not been handled, and how many those are.
    unfinished: Option<(cqueue::Entry, usize)>,
    /// Requests that did not fit in the submission queue; at most four a link.
    backlog: Vec<squeue::Entry>,
}

impl Ring {
    /// Makes a ring for the calling thread, with `buffers` (a power of two up to 256) on `node`.
    pub(crate) fn new(node: Option<usize>, buffers: u16) -> Result<Self, Error> {
        assert!(buffers.is_power_of_two() && buffers <= 256);
        let uring = IoUring::builder()
            .dontfork()
            .setup_cqsize(COMPLETIONS)
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(SUBMISSIONS)?;
        let memory =
            NodeMemory::allocate(DESCRIPTORS_LEN + usize::from(buffers) * BUFFER_LEN, node)?;
        let base = memory.as_ptr();
        // SAFETY: the descriptors are page-aligned, and stay mapped until `drop` unregisters them.
        unsafe { uring.submitter().register_buf_ring_with_flags(base as u64, buffers, GROUP, 0) }?;
        let memory = Some(memory);
        let mut ring =
            Self { uring, memory, base, buffers, tail: 0, unfinished: None, backlog: Vec::new() };
        (0..buffers).for_each(|id| ring.provide(id));
        Ok(ring)
    }

    /// Starts a multishot receive.
    pub(crate) fn receive(&mut self, socket: RawFd, name: u64) {
        self.backlog.push(opcode::RecvMulti::new(Fd(socket), GROUP).build().user_data(name));
    }

    /// Asks for one completion when the socket is ready for `events`, or has failed.
    pub(crate) fn watch(&mut self, socket: RawFd, events: i16, name: u64) {
        let request = opcode::PollAdd::new(Fd(socket), events as u32);
        self.backlog.push(request.build().user_data(name));
    }

    /// Enters the kernel if there is anything to submit or to collect.
    #[inline]
    pub(crate) fn enter(&mut self) -> io::Result<()> {
        let mut queue = self.uring.submission();
        let room = (queue.capacity() - queue.len()).min(self.backlog.len());
        if room > 0 {
            for request in self.backlog.drain(..room) {
                // SAFETY: neither kind of request points at memory.
                unsafe { queue.push(&request) }.expect("the queue has room");
            }
        }
        let waiting = queue.len() as u32;
        if waiting == 0 && !queue.taskrun() && !queue.cq_overflow() {
            return Ok(());
        }
        drop(queue);
        let flags = EnterFlags::GETEVENTS.bits();
        // SAFETY: no argument is passed, and `waiting` requests are in the queue.
        let entered = unsafe { self.uring.submitter().enter::<()>(waiting, 0, flags, None) };
        match entered.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::EINTR | libc::EAGAIN | libc::EBUSY)) => Ok(()),
            _ => entered.map(drop),
        }
    }

    /// Passes the next completion to `handle`, which may make new requests. It returns how many of
    /// the bytes it has left, which the next call passes again.
    #[inline]
    pub(crate) fn next(&mut self, handle: impl FnOnce(&mut Self, u64, Event<'_>) -> usize) -> bool {
        let next = self
            .unfinished
            .take()
            .or_else(|| self.uring.completion().next().map(|entry| (entry, usize::MAX)));
        let Some((entry, left)) = next else { return false };
        let buffer = cqueue::buffer_select(entry.flags());
        let event = match buffer {
            Some(id) if entry.result() > 0 => {
                let len = entry.result() as usize;
                // SAFETY: the kernel filled `len` bytes of this buffer and has given it up. It is
                // provided again only after `handle`, which cannot keep the slice, has returned.
                let bytes = unsafe { std::slice::from_raw_parts(self.buffer(id), len) };
                Event::Received {
                    bytes: &bytes[len.saturating_sub(left)..],
                    more: cqueue::more(entry.flags()),
                }
            }
            _ => Event::Ended(entry.result()),
        };
        match (handle(self, entry.user_data(), event), buffer) {
            (0, Some(id)) => self.provide(id),
            (0, None) => {}
            (left, _) => self.unfinished = Some((entry, left)),
        }
        true
    }

    fn buffer(&self, id: u16) -> *mut u8 {
        assert!(id < self.buffers);
        self.base.wrapping_add(DESCRIPTORS_LEN + usize::from(id) * BUFFER_LEN)
    }

    fn provide(&mut self, id: u16) {
        let descriptors = self.base.cast::<BufRingEntry>();
        // SAFETY: the index is masked to the ring, and the kernel does not read an entry at or
        // past the tail.
        let entry = unsafe { &mut *descriptors.add(usize::from(self.tail & (self.buffers - 1))) };
        entry.set_addr(self.buffer(id) as u64);
        entry.set_len(BUFFER_LEN as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned word of the first descriptor, which only we write.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(descriptors).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Receives run only while this thread is inside the kernel, and find no buffer once the
        // group is gone.
        if self.uring.submitter().unregister_buf_ring(GROUP).is_err() {
            std::mem::forget(self.memory.take());
        }
    }
}
