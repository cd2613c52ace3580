//! The seam between Weftline's protocol and a wire.
//!
//! A transport gives one context ordered, reliable *links*. A link carries two things:
//!
//! - *frames*: short records, copied in and delivered whole and in order;
//! - *work*: transfers of memory that the caller lends until the transport reports it finished.
//!
//! A transport knows nothing of tags, counters or completion levels.

mod flow;
pub mod frame;
mod inbox;
mod port;
mod sleep;
mod work;

use std::time::Duration;

pub use flow::{Flow, Gauge};
pub use inbox::Inbox;
pub use port::Port;
pub use sleep::{NAP, Sleep};
pub use work::{Action, Outcome, Remote, Segment, Work, copy_short, racy_copy};

/// A link's index in its context. The protocol chooses it, and may use it again after
/// [`Sink::closed`].
pub type LinkId = u32;

/// What a transport's links can do, beyond carrying frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Reads, writes and atomics reach the peer's memory without its CPU, and
    /// [`Sink::arrived`] reports frames that its host has taken.
    Native,
    /// Memory moves only between an [`Action::Push`] and the peer's [`Action::Pull`].
    Stream,
}

/// One context's end of a wire. No method blocks.
pub trait Transport {
    /// What the control thread hands over once it has set a link up.
    type Connection;

    /// What this transport's links can do.
    const REACH: Reach;

    /// Takes over a connection. A failure is reported through [`Sink::closed`].
    fn attach(&mut self, link: LinkId, connection: Self::Connection);

    /// Queues a frame of `len` bytes, from 1 to [`frame::MAX_LEN`], for the caller to fill.
    ///
    /// `None` means that the link has no room until a later poll, or is closing. `awaited` asks
    /// for a prompt [`Sink::arrived`].
    fn frame(&mut self, link: LinkId, len: usize, awaited: bool) -> Option<&mut [u8]>;

    /// Queues a frame that `fill` writes, and if it is to leave `now`, [submits](Self::submit) the link.
    /// Returns whether there was room.
    #[inline(always)]
    fn send(
        &mut self,
        link: LinkId,
        len: usize,
        awaited: bool,
        now: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(space) = self.frame(link, len, awaited) else { return false };
        fill(space);
        if now {
            self.submit(link);
        }
        true
    }

    /// Whether [`post`](Self::post) may be called on this link now: once for a segment without a
    /// key, and any number of times for others.
    fn can_post(&self, link: LinkId) -> bool;

    /// The longest [`Action::WriteNotify`] that may be posted on this link now. It may be zero.
    fn notify_room(&self, _link: LinkId) -> usize {
        0
    }

    /// Queues work behind the link's earlier frames and work. [`Sink::finished`] reports it
    /// exactly once.
    ///
    /// # Safety
    ///
    /// The segment must stay valid, and registered if it has a key, until the work is reported done
    /// or failed, or [`shut_down`](Self::shut_down) returns `true`. Memory that the action writes
    /// must not be borrowed meanwhile.
    unsafe fn post(&mut self, link: LinkId, work: Work);

    /// Starts whatever is queued on the link, with one system call or doorbell where it can.
    fn submit(&mut self, link: LinkId);

    /// Does a bounded amount of work, and tells `sink` what happened.
    fn poll(&mut self, sink: &mut impl Sink);

    /// Whether the peer's host has every frame queued on the link, so that closing would lose
    /// none. Asking hurries them along.
    fn settle(&mut self, link: LinkId) -> bool;

    /// Whether the link's traffic has been getting through since the last call, which was tens of
    /// milliseconds ago or more. It must be cheap on an idle link.
    fn flow(&mut self, link: LinkId) -> Flow;

    /// How many of the link's packets have been sent again, where that can be known.
    fn retries(&self, _link: LinkId) -> u64 {
        0
    }

    /// Ends a link. Frames that have already arrived are still delivered; [`Sink::closed`] follows.
    fn close(&mut self, link: LinkId);

    /// Ends every link without reporting anything more. Returns `false` if the wire may still
    /// touch lent memory, which the caller must then leak.
    fn shut_down(&mut self) -> bool;
}

/// Receives what a poll finds.
pub trait Sink {
    /// The time since some fixed moment. It reads a clock, so ask only when it matters.
    fn now(&self) -> Duration;

    /// The link's next frame. Its bytes come from the peer and are not to be trusted.
    fn frame(&mut self, link: LinkId, frame: &[u8]);

    /// The link's next frames, each behind its prefix. Returns how many, unless they are not all whole.
    #[inline]
    fn frames(&mut self, link: LinkId, bytes: &[u8]) -> Option<usize> {
        frame::split_all(bytes, |frame| self.frame(link, frame))
    }

    /// The link's next frame is an [`Action::WriteNotify`], whose `len` bytes have landed.
    fn notified(&mut self, link: LinkId, word: u32, len: usize);

    /// The peer's host has the link's frames up to this count, from [`frame::COUNT_START`].
    fn arrived(&mut self, link: LinkId, frames: u32);

    /// The work posted with `token` is over. Unless it was done, the link is closing.
    fn finished(&mut self, token: u32, outcome: Outcome);

    /// Whether bulk data should move in short steps, because short traffic shares the context. Ask before
    /// each step.
    fn should_yield(&mut self) -> bool {
        false
    }

    /// The link needs its second connection, for pushes and pulls.
    fn needs_bulk_lane(&mut self, link: LinkId);

    /// Just before the link's end: its peer has stopped in the middle of writing our mapped memory, and
    /// may yet finish.
    fn still_inside(&mut self, _link: LinkId) {}

    /// The link has ended, after its last frame and its last piece of work.
    fn closed(&mut self, link: LinkId, reason: &str);
}
