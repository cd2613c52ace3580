//! Order and matching hold, with exact bytes and no duplicates.
//!
//! No two messages on a channel have the same envelope, so each match names its message. A receive
//! or a claim *takes* a message. Two rules then cover every order that is promised:
//! - Of two messages that a receive would take, the earlier goes to a taker that is no younger.
//! - When a receive matches, no older receive that would take the message is still unmatched.

use std::time::Duration;

use weftline::{
    Completion, EAGER_LIMIT, Envelope, Error, ErrorKind, Filter, Level, Request, Result, Tag,
    Target,
};

use crate::bytes::{Loan, ZEROS, pattern};
use crate::model::{Run, Task};

#[derive(Debug)]
pub struct Message {
    pub tag: Option<u64>,
    pub immediate: Option<u64>,
    pub len: usize,
    /// When its taker was posted, and the time before which that must have been.
    pub taken_at: Option<u64>,
    taken_before: u64,
    /// Whether a receive has ended with its bytes.
    pub received: bool,
}

impl Message {
    pub fn new(tag: Option<u64>, len: usize) -> Self {
        Self { tag, immediate: None, len, taken_at: None, taken_before: u64::MAX, received: false }
    }

    pub fn is_long(&self) -> bool {
        self.len > EAGER_LIMIT
    }

    /// A long message's length is left out, since a receive that loses it does not report one.
    fn name(&self) -> Name {
        (self.tag, self.immediate, self.len.min(EAGER_LIMIT + 1))
    }
}

type Name = (Option<u64>, Option<u64>, usize);

/// A filter, whose source is a process.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub tag: Option<u64>,
    pub ignore: u64,
    pub source: Option<usize>,
}

pub struct Receive {
    pub actor: usize,
    pub request: Request,
    posted_at: u64,
    room: usize,
    pub loan: Loan,
    /// It has a filter, or else the message of a claim.
    pub wanted: Option<Wanted>,
    pub claimed: Option<usize>,
    pub deadline: Option<Duration>,
    pub cancelled: bool,
    pub ended: bool,
}

impl Receive {
    pub fn new(actor: usize, request: Request, posted_at: u64, room: usize, loan: Loan) -> Self {
        let (wanted, claimed, deadline, cancelled, ended) = Default::default();
        Self { actor, request, posted_at, room, loan, wanted, claimed, deadline, cancelled, ended }
    }
}

impl Run {
    pub fn message(&self, id: usize) -> &Message {
        self.ops[id].message().expect("the operation is a send")
    }

    fn message_mut(&mut self, id: usize) -> &mut Message {
        let Task::Message(message) = &mut self.ops[id].task else { panic!("op {id} is no send") };
        message
    }

    pub fn filter(&self, actor: usize, wanted: Wanted) -> Filter {
        let tagged = |tag| Filter::tagged(Tag(tag)).ignoring(wanted.ignore);
        let filter = wanted.tag.map_or(Filter::untagged(), tagged);
        let source = wanted.source.and_then(|process| self.peer(actor, process));
        source.map_or(filter, |peer| filter.source(peer))
    }

    fn passes(&self, actor: usize, wanted: Wanted, id: usize) -> bool {
        let op = &self.ops[id];
        let Task::Message(message) = &op.task else { return false };
        op.to == actor
            && wanted.source.is_none_or(|process| process == self.actors[op.from].process)
            && match (wanted.tag, message.tag) {
                (Some(wants), Some(has)) => (wants ^ has) & !wanted.ignore == 0,
                (wants, has) => wants == has,
            }
    }

    fn find_message(&self, from: usize, to: usize, name: Name) -> Option<usize> {
        let named = |id: &usize| self.ops[*id].message().is_some_and(|it| it.name() == name);
        self.channels.get(&(from, to))?.ops.iter().copied().find(named)
    }

    pub fn has_twin(&self, from: usize, to: usize, message: &Message) -> bool {
        self.find_message(from, to, message.name()).is_some()
    }

    fn identify(&self, actor: usize, source: Target, name: Name) -> usize {
        let from = self.actor_named(actor, source);
        let id = self.find_message(from, actor, (name.0, name.1, name.2.min(EAGER_LIMIT + 1)));
        let id = id.unwrap_or_else(|| panic!("actor {from} never sent actor {actor} {name:?}"));
        assert!(!self.ops[id].never_left(), "{} did arrive", self.describe(id));
        id
    }

    fn identify_envelope(&self, actor: usize, envelope: Envelope) -> usize {
        let name = (envelope.tag.map(|tag| tag.0), envelope.immediate, envelope.len);
        let id = self.identify(actor, envelope.source, name);
        assert_eq!(envelope.len, self.message(id).len, "the length of op {id}");
        id
    }

    pub fn take_message(&mut self, id: usize, taker_posted_at: u64) {
        let message = self.message_mut(id);
        let twice = message.taken_at.replace(taker_posted_at).is_some();
        let overtaken = taker_posted_at >= message.taken_before;
        assert!(!twice, "{} was received twice", self.describe(id));
        assert!(!overtaken, "{} was overtaken by a later message", self.describe(id));
    }

    /// A receive, a peek or a claim from the time `posted_at` has found message `id`.
    fn check_order(&mut self, actor: usize, wanted: Wanted, posted_at: u64, id: usize) {
        assert!(self.passes(actor, wanted, id), "{wanted:?} matched {}", self.describe(id));
        let (from, sent_at) = (self.ops[id].from, self.ops[id].posted_at);
        for earlier in 0..id {
            let op = &self.ops[earlier];
            let ahead = op.from == from || op.delivered_at.is_some_and(|at| at < sent_at);
            if ahead && self.passes(actor, wanted, earlier) {
                let message = self.message_mut(earlier);
                message.taken_before = message.taken_before.min(posted_at);
                let in_order = message.taken_at.is_none_or(|at| at < posted_at);
                assert!(in_order, "{} overtook op {earlier}", self.describe(id));
            }
        }
        for older in 0..self.receives.len() {
            let receive = &self.receives[older];
            if !receive.ended
                && receive.actor == actor
                && receive.posted_at < posted_at
                && receive.wanted.is_some_and(|wanted| self.passes(actor, wanted, id))
            {
                assert!(!self.cancel(older), "{} passed receive {older}", self.describe(id));
            }
        }
        self.on_effect(id);
    }

    /// Checks the answer to a peek or a claim, and returns its message.
    pub fn check_sighting(
        &mut self,
        actor: usize,
        wanted: Wanted,
        found: Result<Option<Envelope>>,
    ) -> Option<usize> {
        let found = found.map_err(|error| self.check_source_lost(actor, wanted, &error));
        let Ok(Some(envelope)) = found else {
            self.check_nothing_waits(actor, wanted);
            return None;
        };
        let (id, now) = (self.identify_envelope(actor, envelope), self.tick());
        assert!(self.message(id).taken_at.is_none(), "{} is there twice", self.describe(id));
        self.check_order(actor, wanted, now, id);
        Some(id)
    }

    pub fn check_source_lost(&mut self, actor: usize, wanted: Wanted, error: &Error) {
        let lost = wanted.source.is_some_and(|process| self.may_lose(actor, process));
        let explained = lost && error.kind() == ErrorKind::PeerLost;
        assert!(explained, "nothing explains, for {wanted:?} at actor {actor}, {error:?}");
        self.saw("PeerLost for a named source");
    }

    /// The context has said that it holds no message that passes a filter.
    pub fn check_nothing_waits(&mut self, actor: usize, wanted: Wanted) {
        self.take_rx(actor);
        for id in 0..self.ops.len() {
            if self.ops[id].delivered_at.is_some() && self.passes(actor, wanted, id) {
                let taken = self.message(id).taken_at.is_some();
                assert!(taken, "{wanted:?} does not find {}", self.describe(id));
            }
        }
    }

    pub fn on_receive_end(&mut self, actor: usize, mut done: Completion) {
        let id = (done.user as usize).wrapping_sub(1);
        let receive = self.receives.get_mut(id);
        let receive = receive.filter(|it| (it.actor, it.request) == (actor, done.request));
        let receive = receive.unwrap_or_else(|| panic!("actor {actor} never posted {done:?}"));
        assert!(!std::mem::replace(&mut receive.ended, true), "receive {id} ended twice");
        let Receive { wanted, claimed, posted_at, room, cancelled, .. } = *receive;
        let (loan, error) = (std::mem::take(&mut receive.loan), done.result.as_ref().err());
        let kind = error.map(Error::kind);
        assert_eq!(cancelled, kind == Some(ErrorKind::Cancelled), "receive {id}: {done:?}");
        let Some(source) = done.source else {
            self.check_unmatched_end(id, error.expect("a message has a source"));
            return loan.redeem(done.buffer, |bytes| assert!(bytes == &ZEROS[..room]));
        };
        let lost = kind == Some(ErrorKind::PeerLost);
        let len = if lost { usize::MAX } else { done.len };
        let message = self.identify(actor, source, (done.tag.map(|it| it.0), done.immediate, len));
        match wanted {
            Some(wanted) => {
                self.take_message(message, posted_at);
                self.check_order(actor, wanted, posted_at, message);
            }
            None => assert_eq!(claimed, Some(message), "receive {id} is for a claim"),
        }
        let (from, len) = (self.ops[message].from, self.message(message).len);
        if lost {
            self.saw("PeerLost for a long message");
            assert!(self.is_disturbed(from, actor), "nothing explains {done:?}");
            return loan.redeem(done.buffer, |_| {});
        }
        let expected = (len, (len > room).then_some(ErrorKind::Truncated));
        assert_eq!((done.len, kind), expected, "receive {id} of {}", self.describe(message));
        loan.redeem(done.buffer.take(), |bytes| {
            let (filled, rest) = bytes.split_at(len.min(room));
            let exact = filled == pattern(message, filled.len()) && rest == &ZEROS[..rest.len()];
            assert!(exact, "receive {id} has wrong bytes for {}", self.describe(message));
        });
        self.message_mut(message).received = true;
        self.saw(match (len > EAGER_LIMIT, len > room) {
            (false, false) if from == actor => "message to itself",
            (false, false) => "short message",
            (false, true) => "truncated short message",
            (true, false) => "long message",
            (true, true) => "truncated long message",
        });
    }

    fn check_unmatched_end(&mut self, id: usize, error: &Error) {
        let Receive { actor, wanted, deadline, .. } = self.receives[id];
        let wanted = wanted.unwrap_or_else(|| panic!("the claim of receive {id}: {error:?}"));
        match error.kind() {
            ErrorKind::Cancelled => self.saw("Cancelled"),
            ErrorKind::TimedOut => {
                let due = deadline.is_some_and(|deadline| deadline <= self.sim.now());
                assert!(due, "receive {id} timed out before its deadline, {deadline:?}");
                self.saw("receive timed out");
            }
            _ => self.check_source_lost(actor, wanted, error),
        }
    }

    /// A send has succeeded at `level`. If that promises a match, the receive has its bytes.
    pub fn check_matched(&mut self, id: usize, level: Level) {
        let to = self.ops[id].to;
        let promised = if self.message(id).is_long() { Level::Transmit } else { Level::Match };
        if level >= promised && !self.actors[to].gone {
            self.saw("Match");
            self.take_rx(to);
            assert!(self.message(id).received, "{} has not matched", self.describe(id));
        }
    }

    /// What keeps a message from counting as delivered, if anything does.
    pub fn lack_of_message(&mut self, id: usize) -> Option<&'static str> {
        let to = self.ops[id].to;
        if self.actors[to].gone {
            return None;
        }
        self.take_rx(to);
        let message = self.message(id);
        if message.is_long() || message.taken_at.is_some() || !self.is_open(to) {
            let taken = message.received || (!message.is_long() && message.taken_at.is_some());
            return (!taken).then_some("it had not been received");
        }
        self.saw("Delivery of an unmatched message");
        let wanted = Wanted { tag: self.message(id).tag, ignore: 0, source: None };
        let filter = self.filter(to, wanted);
        let held = match self.context(to).peek(filter).unwrap() {
            None => false,
            Some(oldest) if self.identify_envelope(to, oldest) == id => true,
            Some(_) => {
                let unmatched = self.context(to).report().unmatched;
                let mut listed = unmatched.oldest.iter().map(|held| held.envelope);
                unmatched.count > unmatched.oldest.len()
                    || listed.any(|envelope| self.identify_envelope(to, envelope) == id)
            }
        };
        (!held).then_some("it was not in its rx context")
    }
}
