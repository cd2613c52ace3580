//! The protocol's state for one link.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;
use weftline_transport::frame::COUNT_START;

use super::ahead::Filling;
use super::credit::Account;
use super::disconnect::Closing;
use super::fence::{Mark, Share};
use super::watch::Stall;
use super::wire::{Frame, Note, Place};
use crate::error::Cause;
use crate::lazy::Lazy;
use crate::mailbox::{Known, Ticket};
use crate::wires::{Wire, Wires};
use crate::{Error, ErrorKind, Level, LinkInfo, Memory, Result, Target, Traffic};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// Who the peer is, and so which link this is, is not known yet.
    Resolving,
    Connecting,
    /// It can receive and answer, but the other end may not be ready.
    Open,
    Up,
    /// It is delivering what it still has.
    Ending,
}

/// A frame that this side owes.
pub(super) enum Reply {
    Frame(Frame),
    /// Send `len` bytes of this announced message.
    Push {
        op: u32,
        receive: u64,
        len: usize,
    },
    /// Answer a read.
    Data {
        op: u64,
        from: Memory,
    },
    /// Answer a fetching atomic.
    Value {
        op: u64,
        bits: u64,
        size: usize,
    },
    /// Tell the target that this access is done.
    Note(u32),
}

/// Work that needs no frame, so that it never waits behind a reply.
pub(super) enum Intake {
    /// The message that this receive has matched.
    Message(u32),
    /// The answer to this read.
    Read(u32),
    /// The bytes of a peer's write.
    Write(Memory),
    /// The NIC's count of this access.
    Bump(u32),
}

/// What follows a peer's bulk write.
pub(super) struct Landing {
    pub(super) op: u64,
    pub(super) place: Place,
    pub(super) note: Option<Note>,
}

/// Operations, each with the number of its last frame.
pub(super) type Numbered = Lazy<VecDeque<(u64, u32)>>;

pub(super) struct Link {
    pub(super) state: State,
    pub(super) wire: Wire,
    /// The other end. Unless resolving, it names the peer's identity and a context.
    pub(super) target: Target,
    /// Frames sent and handled. The wire carries the low 32 bits.
    pub(super) sent: u64,
    pub(super) received: u32,
    pub(super) ack_wanted: bool,
    /// The acknowledgement must not wait for a reply to ride on.
    pub(super) pinged: bool,
    pub(super) nic_atomics: bool,
    /// Whether the transport has frames or work that have not been submitted.
    pub(super) unsubmitted: bool,
    /// Whether a post of the user's is among them.
    pub(super) deferred: bool,
    pub(super) listed: bool,
    /// The last round in which it was busy.
    pub(super) busy_in: u32,

    /// The holding credit that this side may spend.
    pub(super) credit: usize,
    /// Messages that were accepted before the link was up, and have not had their credit.
    pub(super) unpaid: u32,
    pub(super) account: Account,
    pub(super) traffic: Traffic,
    pub(super) unmatched: u32,

    /// Accepted operations that have not started, in order.
    pub(super) waiting: Lazy<VecDeque<u32>>,
    /// Messages that lack credit or room, and have stepped aside so that RMA can pass.
    pub(super) starved: Lazy<VecDeque<u32>>,
    /// Operations that end when the frame with their number has reached the peer's host.
    pub(super) in_transit: Numbered,
    /// And those that end when the peer has handled it.
    pub(super) unacknowledged: Numbered,
    pub(super) replies: Lazy<VecDeque<Reply>>,
    pub(super) intakes: Lazy<VecDeque<Intake>>,
    pub(super) filling: Option<Filling>,
    /// The last message that the peer pulled had found its receive posted.
    pub(super) matches_promptly: bool,
    /// The peer's bulk accesses that are with the transport.
    pub(super) serving: u32,
    pub(super) landings: Lazy<VecDeque<Landing>>,
    /// The keys whose revocations have not been answered.
    pub(super) revoked: Lazy<Vec<u64>>,

    /// Operations that hold up flushes, started accesses, and unanswered pieces of reads.
    pub(super) live: u32,
    pub(super) accesses: u32,
    pub(super) asked: u32,
    /// How far there have been effects, how far the peer has been asked about them, and its answer.
    pub(super) effects: Mark,
    pub(super) probed: Mark,
    pub(super) confirmed: Mark,
    pub(super) shares: Lazy<Vec<Share>>,

    /// What `received` was at the last sweep.
    pub(super) watched: u32,
    /// The sweeps in a row that have found it silent.
    pub(super) silent_sweeps: u8,
    pub(super) stall: Option<Box<Stall>>,
    /// The other end can receive.
    pub(super) ready: bool,
    pub(super) closing: Option<Closing>,
    /// It is ending, and the context at its other end is known to live.
    pub(super) broken: bool,
    /// Why the link must end, once it can be told to.
    pub(super) fault: Option<Box<str>>,
    pub(super) names: SmallVec<[Target; 2]>,
    pub(super) peer_name: Known,
    pub(super) ticket: Option<Ticket>,
    /// Links share it, so its target may be another's.
    pub(super) info: Option<Arc<LinkInfo>>,
    /// The sentence that its operations' errors start with, once it is ending.
    pub(super) cause: Box<str>,
}

impl Link {
    pub(super) fn new(state: State, target: Target, peer_name: Known) -> Self {
        Self {
            state,
            wire: Wire::NONE,
            target,
            sent: COUNT_START.into(),
            received: COUNT_START,
            ack_wanted: false,
            unsubmitted: false,
            deferred: false,
            listed: false,
            busy_in: 0,
            credit: 0,
            unpaid: 0,
            account: Account::default(),
            traffic: Traffic::default(),
            unmatched: 0,
            waiting: Lazy::default(),
            starved: Lazy::default(),
            in_transit: Lazy::default(),
            replies: Lazy::default(),
            intakes: Lazy::default(),
            filling: None,
            matches_promptly: true,
            serving: 0,
            pinged: false,
            nic_atomics: false,
            unacknowledged: Lazy::default(),
            landings: Lazy::default(),
            revoked: Lazy::default(),
            live: 0,
            accesses: 0,
            asked: 0,
            effects: Mark::default(),
            probed: Mark::default(),
            confirmed: Mark::default(),
            shares: Lazy::default(),
            fault: None,
            watched: COUNT_START,
            silent_sweeps: 0,
            stall: None,
            ready: false,
            closing: None,
            broken: false,
            names: SmallVec::new(),
            peer_name,
            ticket: None,
            info: None,
            cause: Box::default(),
        }
    }

    /// Frees the queues that are empty, which a burst may have made long.
    pub(super) fn release_queues(&mut self) {
        for queue in [&mut self.waiting, &mut self.starved] {
            queue.release();
        }
        for queue in [&mut self.in_transit, &mut self.unacknowledged] {
            queue.release();
        }
        self.replies.release();
        self.intakes.release();
        self.landings.release();
        self.revoked.release();
        self.shares.release();
    }

    pub(super) fn is_ending(&self) -> bool {
        self.state == State::Ending
    }

    /// Whether a new operation may start without overtaking another.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.state == State::Up && self.waiting.is_empty()
    }

    /// Whether a frame at this level needs the peer's acknowledgement. Some transports report
    /// arrival by themselves.
    #[inline]
    pub(super) fn needs_ack(&self, level: Level) -> bool {
        level > if self.wire.is_direct() { Level::Transmit } else { Level::Inject }
    }

    /// The latest frame's number that has these low bits.
    #[inline]
    pub(super) fn widen(&self, frames: u32) -> u64 {
        self.sent.saturating_sub((self.sent as u32).wrapping_sub(frames).into())
    }

    /// Takes holding credit for a new post, unless older ones are still waiting for theirs.
    #[inline(always)]
    pub(super) fn spend(&mut self, cost: usize) -> Result<()> {
        static NO_CREDIT: Cause = Cause::fixed(
            ErrorKind::Full,
            "the receiver has given no more credit; poll and try again, and check that it receives",
        );
        self.credit =
            self.credit.checked_sub(cost).filter(|_| self.unpaid == 0).ok_or_else(|| {
                self.traffic.credit_stalls += 1;
                Error::fixed(&NO_CREDIT)
            })?;
        Ok(())
    }

    #[inline]
    pub(super) fn owes_ack(&self) -> bool {
        self.ack_wanted || self.account.owed > 0
    }

    pub(super) fn has_output(&self) -> bool {
        let queued =
            self.waiting.len() + self.starved.len() + self.replies.len() + self.intakes.len();
        queued > 0 || self.unsubmitted || self.owes_ack()
    }

    /// Writes the acknowledgement that is owed. Returns whether there was room.
    #[inline]
    pub(super) fn acknowledge(&mut self, wires: &mut Wires) -> bool {
        let frame = Frame::Ack { frames: self.received, credit: self.account.owed as u32 };
        let written = self.put(wires, frame, 0, false).is_some();
        if written {
            (self.ack_wanted, self.pinged, self.account.owed) = (false, false, 0);
        }
        written
    }

    #[inline(never)]
    pub(super) fn acknowledge_apart(&mut self, wires: &mut Wires) -> bool {
        self.acknowledge(wires)
    }

    /// Writes a frame, behind any acknowledgement that is owed, and returns its payload's space.
    /// It is then the link's `sent`-th frame.
    #[inline(always)]
    pub(super) fn write<'w>(
        &mut self,
        wires: &'w mut Wires,
        frame: Frame,
        payload_len: usize,
        awaited: bool,
    ) -> Option<&'w mut [u8]> {
        if self.owes_ack() && !self.acknowledge(wires) {
            return None;
        }
        self.put(wires, frame, payload_len, awaited)
    }

    #[inline(always)]
    fn put<'w>(
        &mut self,
        wires: &'w mut Wires,
        frame: Frame,
        payload_len: usize,
        awaited: bool,
    ) -> Option<&'w mut [u8]> {
        let space = wires.frame(self.wire, frame.len() + payload_len, awaited)?;
        self.sent += 1;
        self.unsubmitted = true;
        Some(frame.encode(space))
    }
}
