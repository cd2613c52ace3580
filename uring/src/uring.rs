//! The io_uring instance and its provided buffers.
//!
//! The only memory that the kernel writes on its own time is those buffers. One belongs to the
//! kernel from when it is published until a completion names it.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU16, Ordering, fence};

use io_uring::types::{BufRingEntry, CancelBuilder, Fd, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode};
use weftline_topology::NodeMemory;

use crate::Error;
use crate::ring::{Event, Request};
use crate::sentry::Sentry;
use crate::udp::Shape;

const SUBMISSIONS: u32 = 64;
const COMPLETIONS: u32 = 256;
const MOST_DOUBTS: u8 = 8;
const GROUP: u16 = 0;
/// Room for the ring of buffer descriptors, ahead of the buffers.
const DESCRIPTORS_LEN: usize = 4096;
/// Not a power of two, so that the buffers' first lines fall in different cache sets.
const BUFFER_LEN: usize = 32 * 1024 - 64;

pub(crate) struct Uring {
    uring: IoUring,
    /// `None` only while it is being leaked.
    memory: Option<NodeMemory>,
    base: *mut u8,
    buffers: u16,
    tail: u16,
    /// The completion that is being handled, and how many of its last bytes are left.
    current: Option<(cqueue::Entry, usize)>,
    /// What was [read ahead](Self::read_ahead): for which receive, and the part that is not yet handled.
    ahead: Box<[u8]>,
    unread: (u64, Range<usize>),
    sentry: Option<Sentry>,
    /// How many times in a row it was idle but for the kernel's flag.
    doubts: u8,
}

impl Uring {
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
        // A seccomp filter may forbid this call alone.
        // SAFETY: no argument is passed, and no request is submitted.
        unsafe { uring.submitter().enter::<()>(0, 0, 0, None) }?;
        let memory =
            NodeMemory::allocate(DESCRIPTORS_LEN + usize::from(buffers) * BUFFER_LEN, node)?;
        let base = memory.as_ptr();
        // SAFETY: the descriptors are page-aligned, and stay mapped until `drop` unregisters them.
        unsafe { uring.submitter().register_buf_ring_with_flags(base as u64, buffers, GROUP, 0) }?;
        let memory = Some(memory);
        let (ahead, unread) = (vec![0; BUFFER_LEN].into(), (0, 0..0));
        let mut ring = Self {
            uring,
            memory,
            base,
            buffers,
            tail: 0,
            current: None,
            ahead,
            unread,
            sentry: None,
            doubts: 0,
        };
        (0..buffers).for_each(|id| ring.provide(id));
        Ok(ring)
    }

    /// Queues a multishot receive of datagrams, each laid out in its buffer as `shape` says.
    pub(crate) fn receive_datagrams(&mut self, socket: RawFd, shape: &'static Shape) {
        let request = opcode::RecvMsgMulti::new(Fd(socket), &shape.0, GROUP);
        // SAFETY: it points only at `shape`, which the kernel reads and which lives for ever.
        unsafe { self.uring.submission().push(&request.flags(libc::MSG_TRUNC as u32).build()) }
            .expect("a socket has one receive at a time");
    }

    /// Ends every request now. Else the ring would hold their sockets for a while after its drop.
    pub(crate) fn cancel_all(&mut self) {
        let patience = Timespec::new().sec(1);
        let _ = self.uring.submitter().register_sync_cancel(Some(patience), CancelBuilder::any());
        let _ = self.enter(&mut Vec::new());
    }

    /// Enters the kernel if there is anything to submit or to collect.
    #[inline]
    pub(crate) fn enter(&mut self, backlog: &mut Vec<Request>) -> io::Result<()> {
        let mut queue = self.uring.submission();
        let room = (queue.capacity() - queue.len()).min(backlog.len());
        if room > 0 {
            for Request { socket, name, events } in backlog.drain(..room) {
                let request = match events {
                    Some(events) => opcode::PollAdd::new(Fd(socket), events as u32).build(),
                    None => opcode::RecvMulti::new(Fd(socket), GROUP).build(),
                };
                // SAFETY: neither kind of request points at memory.
                unsafe { queue.push(&request.user_data(name)) }.expect("the queue has room");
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

    pub(crate) fn arm(&mut self) -> io::Result<&Sentry> {
        if self.sentry.is_none() {
            let sentry = Sentry::new()?;
            self.uring.submitter().register_eventfd(sentry.bell.as_raw_fd())?;
            self.sentry = Some(sentry);
        }
        self.uring.completion().enable_eventfd();
        // The kernel raises its flag and then reads ours.
        fence(Ordering::SeqCst);
        Ok(self.sentry.as_ref().expect("it was just made"))
    }

    pub(crate) fn disarm(&mut self) {
        self.uring.completion().disable_eventfd();
    }

    /// Whether everything so far has been submitted and handled.
    pub(crate) fn is_idle(&mut self) -> bool {
        let queue = self.uring.submission();
        let (is_due, is_flagged) = (!queue.is_empty() || queue.cq_overflow(), queue.taskrun());
        drop(queue);
        let has_events = self.current.is_some() || !self.unread.1.is_empty();
        let is_busy = is_due || has_events || !self.uring.completion().is_empty();
        // The flag can be raised just after its work has run, and then stays up until there is more.
        self.doubts = if is_flagged && !is_busy { self.doubts + 1 } else { 0 };
        self.doubts %= MOST_DOUBTS;
        !is_busy && self.doubts == 0
    }

    /// Reads a socket without waiting for its receive to run. Returns whether that has made an event.
    ///
    /// The stream keeps its order: a receive takes bytes only inside [`enter`](Self::enter), and nothing
    /// is read while any that it took are unhandled. The end of the stream is left for it to report.
    #[inline]
    pub(crate) fn read_ahead(&mut self, socket: RawFd, name: u64) -> io::Result<bool> {
        let completions = self.uring.completion().len();
        if completions > 0
            || self.current.is_some()
            || !self.unread.1.is_empty()
            || self.uring.submission().cq_overflow()
        {
            return Ok(false);
        }
        let (start, room) = (self.ahead.as_mut_ptr().cast(), self.ahead.len());
        // SAFETY: the kernel writes at most `room` bytes.
        let len = unsafe { libc::recv(socket, start, room, libc::MSG_DONTWAIT) };
        match usize::try_from(len).map_err(|_| io::Error::last_os_error()) {
            Ok(len) => self.unread = (name, 0..len),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => {}
            Err(error) => return Err(error),
        }
        Ok(len > 0)
    }

    /// The next event, which must then be [consumed](Self::consume).
    #[inline]
    pub(crate) fn peek(&mut self) -> Option<(u64, Event<'_>)> {
        if !self.unread.1.is_empty() {
            let (name, range) = self.unread.clone();
            return Some((name, Event::Received { bytes: &self.ahead[range], more: true }));
        }
        if self.current.is_none() {
            self.current = Some((self.uring.completion().next()?, usize::MAX));
        }
        let (entry, left) = self.current.as_ref()?;
        let event = match cqueue::buffer_select(entry.flags()) {
            Some(id) if entry.result() > 0 => {
                let len = entry.result() as usize;
                // SAFETY: the kernel filled `len` bytes of this buffer and has given it up. It is
                // provided again only by `consume`, which cannot be called while the slice lives.
                let bytes = unsafe { std::slice::from_raw_parts(self.buffer(id), len) };
                Event::Received {
                    bytes: &bytes[len.saturating_sub(*left)..],
                    more: cqueue::more(entry.flags()),
                }
            }
            _ => Event::Ended(entry.result()),
        };
        Some((entry.user_data(), event))
    }

    /// Keeps the last `left` bytes of the event for the next `peek`.
    #[inline]
    pub(crate) fn consume(&mut self, left: usize) {
        let Some((entry, _)) = self.current.take() else {
            self.unread.1.start = self.unread.1.end - left;
            return;
        };
        match (left, cqueue::buffer_select(entry.flags())) {
            (0, Some(id)) => self.provide(id),
            (0, None) => {}
            _ => self.current = Some((entry, left)),
        }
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

impl Drop for Uring {
    fn drop(&mut self) {
        // Receives run only while this thread is inside the kernel, and find no buffer once the
        // group is gone.
        if self.uring.submitter().unregister_buf_ring(GROUP).is_err() {
            std::mem::forget(self.memory.take());
        }
    }
}
