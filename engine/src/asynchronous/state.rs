//! Who waits for what, and one turn of the driver: poll, hand out completions, and note whom to wake.
//!
//! A waker can run any code, so none is woken or dropped while this is borrowed.

use std::collections::VecDeque;
use std::task::Waker;

use foldhash::HashMap;

use super::handle::{Desk, Reply};
use crate::slab::Slab;
use crate::{Completion, Context, Counter, Error, Kind, Request, Result};

/// With this many unclaimed completions here, the rest stay in the context, which bounds them.
const MOST_UNCLAIMED: usize = 1024;
/// A claim looks for its completion among this many, which saves it a slot.
const FEW: usize = 4;

pub(super) enum Sleeper {
    /// The future that the driver runs, which is woken with no atomic.
    Root,
    Task(Waker),
}

pub(super) enum Slot {
    /// Its future has a sleeper once it has been polled.
    Awaited(Option<Sleeper>),
    Done(Completion),
    /// Its future has been dropped.
    Abandoned,
    /// It came through a handle.
    Submitted(Reply),
}

pub(super) enum Interest {
    /// Anything at all.
    Change,
    Count {
        counter: Counter,
        threshold: u64,
        or_change: bool,
    },
    Event,
    Unclaimed,
}

pub(super) struct Watcher {
    pub(super) id: u64,
    pub(super) interest: Interest,
    pub(super) sleeper: Sleeper,
}

/// Those whose wait is over.
#[derive(Default)]
pub(super) struct Due {
    pub(super) root: bool,
    pub(super) tasks: Vec<Waker>,
}

impl Due {
    #[inline]
    fn add(&mut self, sleeper: Sleeper) {
        match sleeper {
            Sleeper::Root => self.root = true,
            Sleeper::Task(waker) => self.tasks.push(waker),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        !self.root && self.tasks.is_empty()
    }
}

pub(super) struct State {
    /// First, so that its buffers are free before a handle's user hears that it has gone.
    pub(super) context: Context,
    /// The slots of the operations that have not completed.
    claims: HashMap<Request, u32>,
    pub(super) slots: Slab<Slot>,
    pub(super) unclaimed: VecDeque<Completion>,
    /// In the order of their ids.
    pub(super) watchers: Vec<Watcher>,
    pub(super) last_watcher: u64,
    pub(super) due: Due,
    pub(super) desk: Option<Desk>,
    /// Nothing has touched the context since the driver armed it.
    pub(super) armed: bool,
    /// Something has happened outside a turn, or a wait has begun.
    pub(super) stirred: bool,
    pub(super) is_driven: bool,
}

pub(super) fn is_settled(counter: &Counter, threshold: u64) -> bool {
    counter.get().saturating_add(counter.errors()) >= threshold
}

impl State {
    pub(super) fn new(context: Context) -> Self {
        Self {
            context,
            claims: HashMap::default(),
            slots: Slab::default(),
            unclaimed: VecDeque::new(),
            watchers: Vec::new(),
            last_watcher: 0,
            due: Due::default(),
            desk: None,
            armed: false,
            stirred: false,
            is_driven: false,
        }
    }

    /// The completion of an operation that ended as it was posted.
    #[inline(always)]
    pub(super) fn take_at_once(&mut self, request: Request) -> Option<Completion> {
        match self.context.ready() {
            1..=FEW if !self.is_claimed(request) => self.context.take_request(request),
            _ => None,
        }
    }

    #[inline]
    fn is_claimed(&self, request: Request) -> bool {
        !self.claims.is_empty() && self.claims.contains_key(&request)
    }

    /// Gives an operation a slot, which is `Done` if its completion is among the unclaimed.
    #[inline]
    pub(super) fn claim(&mut self, request: Request) -> Result<u32> {
        if self.is_claimed(request) {
            return Err(Error::invalid("the request has a future already; await that one"));
        }
        if !self.context.will_complete(request) {
            return self.claim_late(request);
        }
        let slot = self.slots.insert_with(|| Slot::Awaited(None));
        self.claims.insert(request, slot);
        Ok(slot)
    }

    #[cold]
    fn claim_late(&mut self, request: Request) -> Result<u32> {
        let is_it = |done: &Completion| done.request == request && !done.kind.is_event();
        let done = self.take_claimed(request).or_else(|| {
            self.unclaimed.iter().position(is_it).and_then(|at| self.unclaimed.remove(at))
        });
        done.map(|done| self.slots.insert(Slot::Done(done))).ok_or_else(|| {
            Error::invalid(
                "the request was taken already, is another context's, or is silent; post a silent one with retry",
            )
        })
    }

    /// Nobody waits for an operation any more. Returns what its slot held, to be dropped by the caller.
    pub(super) fn abandon(&mut self, request: Request, slot: u32) -> Option<Slot> {
        if let Slot::Done(_) = self.slots[slot] {
            if let Slot::Done(done) = self.slots.remove(slot) {
                self.orphan(done);
            }
            return None;
        }
        self.context.cancel(request);
        Some(std::mem::replace(&mut self.slots[slot], Slot::Abandoned))
    }

    /// Keeps a completion that nobody waits for, if it has taken a message.
    pub(super) fn orphan(&mut self, done: Completion) {
        if done.kind == Kind::Recv && done.source.is_some() {
            self.unclaimed.push_back(done);
            self.spill();
        }
    }

    /// Takes a completion out of turn. An orphan has the first call on the place that this frees.
    fn take_claimed(&mut self, request: Request) -> Option<Completion> {
        self.context.take_request(request).inspect(|_| self.spill())
    }

    /// Only orphans get past the bound. They go back to the context, and so hold back later receives.
    fn spill(&mut self) {
        while self.unclaimed.len() > MOST_UNCLAIMED && self.context.has_rx_room() {
            let done = self.unclaimed.remove(MOST_UNCLAIMED).expect("there are more");
            self.context.put_back_rx(done);
        }
    }

    /// Polls the context. Returns whether anything has happened.
    #[inline]
    pub(super) fn turn(&mut self, nudged: bool) -> bool {
        let mut stirred = std::mem::take(&mut self.stirred);
        if self.desk.as_ref().is_some_and(|desk| nudged || desk.is_behind()) {
            stirred |= self.serve_desk();
        }
        stirred |= self.context.stir();
        if self.context.ready() > 0 {
            stirred |= self.collect();
        }
        if !self.watchers.is_empty() {
            self.notice(stirred);
        }
        stirred
    }

    /// Whether completions are being left in the context.
    pub(super) fn is_clogged(&self) -> bool {
        self.unclaimed.len() >= MOST_UNCLAIMED
    }

    #[inline]
    pub(super) fn collect(&mut self) -> bool {
        let mut any = false;
        while !self.is_clogged() {
            let Some(done) = self.context.take() else { return any };
            self.route(done);
            any = true;
        }
        self.collect_claimed() | any
    }

    #[cold]
    fn collect_claimed(&mut self) -> bool {
        let ended = |request: &Request| !self.context.will_complete(*request);
        let ended: Vec<_> = self.claims.keys().copied().filter(ended).collect();
        let mut any = false;
        for request in ended {
            if let Some(done) = self.take_claimed(request) {
                self.route(done);
                any = true;
            }
        }
        any
    }

    #[inline(always)]
    fn route(&mut self, done: Completion) {
        let claimed = if done.kind.is_event() { None } else { self.claims.remove(&done.request) };
        let Some(slot) = claimed else { return self.unclaimed.push_back(done) };
        let place = &mut self.slots[slot];
        if let Slot::Awaited(sleeper) = place {
            sleeper.take().into_iter().for_each(|sleeper| self.due.add(sleeper));
            *place = Slot::Done(done);
            return;
        }
        match self.slots.remove(slot) {
            Slot::Submitted(reply) => self.answer(reply, Ok(done)),
            _ => self.orphan(done),
        }
    }

    /// Makes due the watchers that have what they wait for. `changed` says that any might.
    pub(super) fn notice(&mut self, changed: bool) {
        let (has_event, has_unclaimed) = (self.context.has_event(), !self.unclaimed.is_empty());
        let is_due = |watcher: &mut Watcher| match &watcher.interest {
            Interest::Change => changed,
            Interest::Count { counter, threshold, or_change } => {
                (changed && *or_change) || is_settled(counter, *threshold)
            }
            Interest::Event => has_event,
            Interest::Unclaimed => has_unclaimed,
        };
        self.watchers.extract_if(.., is_due).for_each(|watcher| self.due.add(watcher.sleeper));
    }

    /// Whether somebody waits for what may not wake the context.
    pub(super) fn needs_looks(&self) -> bool {
        let is_vague =
            |it: &Watcher| matches!(it.interest, Interest::Change | Interest::Count { .. });
        self.watchers.iter().any(is_vague) || self.desk.as_ref().is_some_and(Desk::is_behind)
    }
}
