//! A lane: an endpoint, a tx context or an rx context, with the engine's context under it.
//!
//! Every operation but an injected message has a record here, whose index is its `user` value in the engine.

mod atomics;
mod completions;
mod datagrams;
mod halves;
mod messages;
mod multi;
mod peers;
mod rma;
mod sleep;
mod windows;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use slab::Slab;
use weftline::{Buffer, Claim, Context, DatagramEndpoint, Level, Movable, Pool, Request};

pub use atomics::{Atomic, Sort};
pub use messages::{Receive, Send};
pub use rma::Access;

use crate::counter::Counter;
use crate::cq::{Cq, Failure};
use crate::domain::Domain;
use crate::errno::{Errno, Outcome};
use crate::gate::{Gate, Pass};
use crate::offer;
use crate::sys::*;
use crate::user::{Described, Parts, Span};

/// Between two polls, this many posts leave at once. A longer run is a stream, and leaves in ever larger
/// batches, up to the longest.
const PROMPT_POSTS: u32 = 4;
const LONGEST_BATCH: u32 = 64;
/// In each pool of copies. More are made as they are needed.
const COPIES: usize = 256;

pub enum Core {
    /// It is not enabled yet, or has closed.
    Idle,
    Reliable(Box<Movable<Context>>),
    Datagrams(Box<Movable<DatagramEndpoint>>),
}

impl Core {
    #[inline(always)]
    fn context(&mut self) -> Outcome<&mut Context> {
        match self {
            Self::Reliable(context) => Ok(context),
            Self::Idle => Errno::BAD_STATE.because("the endpoint or context is not enabled"),
            Self::Datagrams(_) => Errno::UNSUPPORTED.because("FI_EP_DGRAM has only plain messages"),
        }
    }
}

#[derive(Default)]
pub struct Half {
    pub cq: Option<Arc<Cq>>,
    pub is_selective: bool,
    /// Those of the calls that take none.
    pub flags: u64,
}

impl Half {
    #[inline(always)]
    fn reports(&self, flags: u64) -> bool {
        !self.is_selective || flags & FI_COMPLETION != 0
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.cq.as_ref().is_none_or(|cq| cq.has_room())
    }
}

/// A flag of our own, for the fence that an order takes. Unlike `FI_FENCE`, it waits for no match.
const ORDERED: u64 = 1 << 60;

/// The directions of the tx half.
pub const SENDING: u64 = FI_SEND | FI_READ | FI_WRITE;

/// What a counter can be bound to count, in the order of [`State::counters`].
pub const COUNTED: [u64; 6] =
    [FI_READ, FI_WRITE, FI_RECV, FI_SEND, FI_REMOTE_READ, FI_REMOTE_WRITE];

/// What every call that starts an operation says about its end.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub context: usize,
    /// `None` for the endpoint's own.
    pub flags: Option<u64>,
    /// What the call itself implies.
    pub implied: u64,
    /// It is one of the inject calls, and has no completion.
    pub is_mute: bool,
}

impl Ticket {
    #[inline(always)]
    fn flags(&self, half: &Half) -> u64 {
        self.flags.unwrap_or(half.flags) | self.implied
    }
}

enum Role {
    Plain,
    /// It throws its message away.
    Discard,
    /// It puts one number here.
    Fetch(Span),
    Array(Box<atomics::Array>),
    Queued(Box<multi::Queued>),
}

struct Op {
    context: usize,
    /// Those of its entry.
    flags: u64,
    /// Its buffer's length and address.
    len: usize,
    buffer: usize,
    reports: bool,
    /// That of a receive, to cancel it by.
    request: Option<Request>,
    role: Role,
}

impl Op {
    #[inline(always)]
    fn new(ticket: &Ticket, half: &Half, flags: u64, len: usize) -> Self {
        let (context, reports) =
            (ticket.context, !ticket.is_mute && half.reports(ticket.flags(half)));
        Self { context, flags, len, buffer: 0, reports, request: None, role: Role::Plain }
    }
}

pub struct State {
    /// First, so that it lets go of the application's memory before anything else is dropped.
    pub core: Core,
    /// Those of what is enabled, and of what is not yet.
    pub caps: u64,
    dormant: u64,
    pub order: u64,
    pub tx: Half,
    pub rx: Half,
    pub counters: [Option<Arc<Counter>>; 6],
    pub min_multi_recv: usize,
    pub peers: peers::Peers,
    ops: Slab<Op>,
    /// The untagged receives that wait here, behind or as one of many messages.
    queue: VecDeque<usize>,
    claims: HashMap<usize, Claim>,
    /// An array of atomics that the engine has not had room for. Later posts wait.
    unposted: Option<usize>,
    remotes: rma::Remotes,
    windows: windows::Windows,
    described: Described,
    copies: Vec<Pool>,
    /// The posts since the last poll.
    run: u32,
    /// The writes, reads and atomics that have ended, for the log.
    accesses: [u64; 3],
    /// Somebody may be sleeping on its descriptor.
    is_armed: bool,
}

pub struct Lane {
    state: Gate<State>,
    /// How often its owner has started or ended a poll, and what the janitor last saw of that.
    polls: AtomicU32,
    seen: AtomicU32,
}

impl Lane {
    pub fn new() -> Arc<Self> {
        let state = State {
            core: Core::Idle,
            caps: 0,
            dormant: 0,
            order: 0,
            tx: Half::default(),
            rx: Half::default(),
            counters: Default::default(),
            min_multi_recv: 64,
            peers: Default::default(),
            ops: Slab::new(),
            queue: VecDeque::new(),
            claims: HashMap::default(),
            unposted: None,
            remotes: Default::default(),
            windows: Default::default(),
            described: Described::default(),
            copies: Vec::new(),
            run: 0,
            accesses: [0; 3],
            is_armed: false,
        };
        Arc::new(Self {
            state: Gate::new(state),
            polls: AtomicU32::new(0),
            seen: AtomicU32::new(0),
        })
    }

    #[inline(always)]
    pub fn enter(&self) -> Pass<'_, State> {
        self.state.enter()
    }

    /// A visitor must not touch the lane's completion queues.
    pub fn visit(&self) -> Pass<'_, State> {
        self.state.visit()
    }

    #[inline]
    pub fn progress(&self) {
        let polls = self.polls.load(Relaxed) | 1;
        self.polls.store(polls, Relaxed);
        self.enter().progress();
        self.polls.store(polls.wrapping_add(1), Relaxed);
    }

    /// Whether its owner has not polled since the last call, and is not in one long poll.
    pub fn is_neglected(&self) -> bool {
        let polls = self.polls.load(Relaxed);
        self.seen.swap(polls, Relaxed) == polls && polls.is_multiple_of(2)
    }

    /// Runs a call that posts. A caller that is told to try again need not read a queue first.
    #[inline(always)]
    pub fn post(&self, domain: &Domain, post: impl FnOnce(&mut State) -> Outcome) -> Outcome {
        let _turn = domain.turn();
        let mut state = self.enter();
        state.rouse();
        let outcome = post(&mut state);
        if outcome == Err(Errno::AGAIN) {
            state.progress();
        }
        if state.run > PROMPT_POSTS {
            domain.janitor.hurry();
        }
        outcome
    }
}

#[inline(always)]
fn level(flags: u64, otherwise: Level) -> Level {
    match flags & offer::LEVELS {
        0 => otherwise,
        FI_MATCH_COMPLETE.. => Level::Match,
        FI_DELIVERY_COMPLETE.. => Level::Delivery,
        FI_TRANSMIT_COMPLETE.. => Level::Transmit,
        _ => Level::Inject,
    }
}

impl State {
    #[inline(always)]
    fn allow(&self, needed: u64) -> Outcome {
        if self.caps & needed == needed {
            return Ok(());
        }
        if (self.caps | self.dormant) & needed == needed {
            return Errno::BAD_STATE.because("the endpoint or context is not enabled");
        }
        Errno::NOT_ALLOWED.because(format_args!(
            "the call needs the capabilities {needed:#x}, and this endpoint or context has {:#x}",
            self.caps
        ))
    }

    #[inline(always)]
    fn allow_tx(&self, needed: u64) -> Outcome {
        self.allow(needed).and(self.unposted.map_or(Ok(()), |_| Err(Errno::AGAIN)))
    }

    /// After a post of the tx half.
    #[inline(always)]
    fn posted(&mut self, flags: u64) {
        let Core::Reliable(context) = &mut self.core else { return };
        self.run = self.run.saturating_add(1);
        let run = self.run;
        if flags & FI_MORE != 0 {
            self.run = run.max(PROMPT_POSTS + 1);
        } else if run > 1
            && (run <= PROMPT_POSTS || run.is_power_of_two() || run.is_multiple_of(LONGEST_BATCH))
        {
            context.submit();
        }
    }

    /// For `FI_INJECT`.
    fn copy(&mut self, parts: &Parts) -> Outcome<Buffer> {
        check_inject(parts.len)?;
        let mut copy = match self.copies.iter().find_map(Pool::take) {
            Some(copy) => copy,
            None if self.copies.len() * COPIES >= offer::TX_SIZE => return Err(Errno::AGAIN),
            None => {
                let pool = self.core.context()?.pool(COPIES, offer::INJECT_SIZE)?;
                self.copies.push(pool);
                self.copies.last().and_then(Pool::take).ok_or(Errno::AGAIN)?
            }
        };
        copy.set_len(parts.len)?;
        parts.copy_to(&mut copy);
        Ok(copy)
    }

    /// Ends a receive that has not matched. It says nothing of any other operation.
    pub fn cancel(&mut self, context: usize) {
        self.rouse();
        let waiting =
            self.ops.iter().filter(|(_, op)| op.context == context && op.flags & FI_RECV != 0);
        let waiting = Vec::from_iter(waiting.map(|(index, _)| index));
        if waiting.into_iter().any(|index| self.cancel_receive(index)) {
            self.progress();
        }
    }

    fn cancel_receive(&mut self, index: usize) -> bool {
        match (&mut self.core, self.ops[index].request) {
            (Core::Reliable(context), Some(request)) => context.cancel(request),
            (Core::Datagrams(endpoint), Some(request)) => endpoint.cancel(request),
            _ => self.withdraw(index, Some(Failure::new(Errno::CANCELLED, "it was cancelled"))),
        }
    }
}

#[inline(always)]
fn check_inject(len: usize) -> Outcome {
    match len <= offer::INJECT_SIZE {
        true => Ok(()),
        false => Errno::TOO_LONG.because(format_args!("{len} bytes are more than inject_size")),
    }
}
