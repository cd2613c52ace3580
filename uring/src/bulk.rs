//! One direction of a link's second socket, which moves large payloads without a copy of ours.
//!
//! The stream has no headers: both ends queue their transfers in the same order.

use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;

use weftline_transport::{Outcome, Segment, Work};

/// The most transfers that one system call moves.
const MAX_PIECES: usize = 32;

/// How bulk data moves in one poll.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    /// The most bytes in one system call. Long calls have more bandwidth, and keep the thread longer.
    pub(crate) len: usize,
    /// How many polls in a row try a full or empty socket again before it is left to the ring.
    /// A request there costs the other end a wake-up for each batch of packets.
    retries: u8,
}

impl Step {
    /// `alone` says that no other link has work to do.
    pub(crate) fn new(yields: bool, alone: bool) -> Self {
        let len = if yields { 60 << 10 } else { 1 << 20 };
        Self { len, retries: if alone && !yields { u8::MAX } else { 0 } }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Out,
    In,
}

#[derive(Default)]
pub(crate) struct Transfers {
    /// The first `finished` are over but not yet reported. The others shrink as they move.
    queue: VecDeque<(Segment, u32)>,
    finished: usize,
    /// All the bytes that have moved.
    pub(crate) total: u64,
    /// The ring will say when the socket is ready; until then there is no point in trying.
    pub(crate) watched: bool,
    /// The calls in vain since bytes last moved.
    retries: u8,
}

impl Transfers {
    /// # Safety
    ///
    /// As for `Transport::post`, until the token is reported.
    pub(crate) unsafe fn push(&mut self, work: Work) {
        self.queue.push_back((work.segment, work.token));
    }

    pub(crate) fn can_move(&self) -> bool {
        !self.watched && self.finished < self.queue.len()
    }

    /// Notes a call in vain. Returns whether the next poll should make another.
    pub(crate) fn should_retry(&mut self, step: Step) -> bool {
        self.retries = self.retries.saturating_add(1);
        self.retries < step.retries
    }

    /// Makes one non-blocking call.
    pub(crate) fn advance(
        &mut self,
        socket: RawFd,
        direction: Direction,
        stride: usize,
    ) -> io::Result<()> {
        let mut pieces = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; MAX_PIECES];
        let (mut count, mut budget) = (0, stride);
        for (segment, _) in self.queue.iter().skip(self.finished).take(MAX_PIECES) {
            let len = segment.len.min(budget);
            pieces[count] = libc::iovec { iov_base: segment.start.cast(), iov_len: len };
            (count, budget) = (count + 1, budget - len);
            if budget == 0 {
                break;
            }
        }
        // SAFETY: all zeroes is a message header with no name and no control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = pieces.as_mut_ptr();
        message.msg_iovlen = count as _;
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: each piece lies in a segment that `push`'s caller keeps valid for this access.
        let moved = unsafe {
            match direction {
                Direction::Out => libc::sendmsg(socket, &message, flags),
                Direction::In => libc::recvmsg(socket, &mut message, flags),
            }
        };
        let mut moved = match usize::try_from(moved) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => moved,
            Err(_) => return Err(io::Error::last_os_error()),
        };
        (self.total, self.retries) = (self.total + moved as u64, 0);
        while moved > 0 {
            let segment = &mut self.queue[self.finished].0;
            let step = segment.len.min(moved);
            segment.start = segment.start.wrapping_add(step);
            segment.len -= step;
            moved -= step;
            self.finished += usize::from(segment.len == 0);
        }
        Ok(())
    }

    pub(crate) fn take_finished(&mut self) -> impl Iterator<Item = u32> {
        self.queue.drain(..std::mem::take(&mut self.finished)).map(|(_, token)| token)
    }

    /// Gives up every transfer.
    pub(crate) fn take_all(&mut self) -> impl Iterator<Item = (u32, Outcome)> {
        self.finished = 0;
        self.queue.drain(..).map(|(segment, token)| {
            (token, if segment.len == 0 { Outcome::Done } else { Outcome::Failed })
        })
    }
}
