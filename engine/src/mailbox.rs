//! What contexts and the control thread say to each other. None of it is per message.
//!
//! A context sends at most a few commands for each peer, link and window that it has. The control
//! thread refuses new links to a context that has [`MAX_UNREAD`] pieces of mail unread.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam_queue::SegQueue;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use weftline_topology::Placement;
use weftline_verbs::{QueuePair, Queues, Ud, UdAddress};

use crate::protocol::Budget;
use crate::sleep::Alarm;
use crate::stats::Board;
use crate::terms::Terms;
use crate::{Event, LinkInfo, Memory, Peer};

pub(crate) const MAX_UNREAD: usize = 1 << 16;

/// One end's name for a link. It is random, and admits the link's sockets.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(from = "u128", into = "u128")]
pub(crate) struct Ticket([u32; 4]);

impl Ticket {
    pub(crate) fn new(random: [u8; 16]) -> Self {
        u128::from_le_bytes(random).into()
    }

    /// The part that names the link in a UD packet.
    pub(crate) fn cookie(self) -> u64 {
        u128::from(self) as u64
    }
}

// A `u128` would pad every structure that holds one to 16 bytes.
impl From<u128> for Ticket {
    fn from(bits: u128) -> Self {
        Self([96, 64, 32, 0].map(|shift| (bits >> shift) as u32))
    }
}

impl From<Ticket> for u128 {
    fn from(ticket: Ticket) -> Self {
        ticket.0.into_iter().fold(0, |bits, word| bits << 32 | Self::from(word))
    }
}

/// No invariant spans a panic under one of our locks, so poisoning is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A context's queues for RC, if it has RC, or the reason that it has no verbs.
pub(crate) type Verbs = Result<Option<Arc<Queues>>, String>;

/// To the control thread.
pub(crate) enum Command {
    Opened {
        context: u16,
        queues: Verbs,
        node: Option<usize>,
        /// Its place among the endpoint's devices.
        device: u8,
    },
    Closed {
        context: u16,
    },
    /// Find out who this is. The answer is `Resolved` or `PeerLost`.
    Resolve {
        context: u16,
        peer: Peer,
    },
    /// The answer is `LinkOpen` and `LinkReady`, or `LinkRefused`.
    Link {
        context: u16,
        identity: Peer,
        remote: u16,
    },
    BulkLane {
        ticket: Ticket,
    },
    /// It is `orderly` if nothing on the link was lost.
    CloseLink {
        ticket: Ticket,
        reason: String,
        orderly: bool,
    },
    /// The answer is `Traded`, unless the link is lost first.
    Trade {
        ticket: Ticket,
        handle: u64,
        key: u64,
    },
    Remove {
        incarnation: Option<u64>,
        handles: Vec<Peer>,
    },
    /// A name lookup has ended.
    Found {
        peer: Peer,
        addresses: Result<Vec<SocketAddr>, String>,
    },
    /// Contexts are being pinned. Keep off their CPUs, and watch for others who come to share them.
    Placed(Arc<Placement>),
    Stop,
}

/// Who a peer is. The control thread and the contexts share it.
pub(crate) type Known = Arc<Acquaintance>;

pub(crate) struct Acquaintance {
    pub(crate) identity: Peer,
    pub(crate) rx_contexts: u16,
    /// Where our context 0 sends by default.
    pub(crate) first_context: u16,
    /// For messages: `peer 3 (host:port)`.
    pub(crate) name: Box<str>,
    /// Each of its contexts' counts of polls, from its last heartbeat. The background context is last.
    pub(crate) polls: SmallVec<[AtomicU32; 4]>,
}

impl Acquaintance {
    /// A stand-in for a peer that has not answered yet.
    pub(crate) fn unmet(peer: Peer) -> Known {
        Arc::new(Self {
            identity: peer,
            rx_contexts: 0,
            first_context: 0,
            name: peer.to_string().into(),
            polls: SmallVec::new(),
        })
    }
}

impl std::fmt::Display for Acquaintance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

/// A connection that the control logic has handed over.
pub(crate) enum Stream {
    Tcp(TcpStream),
    #[cfg(feature = "sim")]
    Simulated(weftline_sim::Socket),
}

pub(crate) enum Connection {
    Tcp(Stream),
    Shm(weftline_shm::Connection),
    Rc(QueuePair),
    Ud(weftline_reliable::Path<UdAddress>),
}

/// A link that is ready to receive.
pub(crate) struct OpenLink {
    pub(crate) peer: Known,
    pub(crate) remote: u16,
    pub(crate) ticket: Ticket,
    pub(crate) connection: Connection,
    pub(crate) info: LinkInfo,
    /// Whether both ends' NICs have atomics.
    pub(crate) nic_atomics: bool,
    /// The holding credit that the peer has given us, and that we have given it.
    pub(crate) credit: u32,
    pub(crate) granted: u32,
}

/// To a context.
pub(crate) enum Mail {
    Resolved {
        peer: Peer,
        known: Known,
    },
    /// If `forgotten`, the handle has left the address vector.
    PeerLost {
        peer: Peer,
        cause: String,
        forgotten: bool,
    },
    /// The context's UD queue pair, ahead of its first link.
    Datagrams(Box<Ud>),
    LinkOpen(Box<OpenLink>),
    /// The other end is ready to receive too.
    LinkReady {
        ticket: Ticket,
    },
    LinkLost {
        ticket: Ticket,
        reason: String,
    },
    /// The context at the other end of a lost link lives, so the loss was a fault and not a close.
    LinkBroken {
        identity: Peer,
        ticket: Ticket,
    },
    Device(Event),
    /// A link that was asked for will not open.
    LinkRefused {
        identity: Peer,
        remote: u16,
        reason: String,
    },
    BulkLane {
        ticket: Ticket,
        stream: Stream,
    },
    Traded {
        handle: u64,
        terms: Option<Box<Terms>>,
        /// The window, if it has been mapped.
        mapped: Option<Memory>,
    },
    /// The user dropped a window's handle.
    WindowDropped {
        key: u64,
        counters: std::sync::Arc<crate::counter::Table>,
    },
}

/// A window, as the control thread offers it to origins.
pub(crate) struct Listing {
    pub(crate) terms: Terms,
    /// The links whose origins have traded its key.
    pub(crate) holders: BTreeSet<Ticket>,
}

/// What one context shares with the control thread, on cache lines of its own.
#[repr(align(128))]
pub(crate) struct Desk {
    pub(crate) mail: SegQueue<Mail>,
    pub(crate) alarm: Arc<Alarm>,
    /// The control thread's clock, which moves at each of its ticks.
    pub(crate) now_ms: AtomicU64,
    /// What the context says of itself at each tick that it sees.
    pub(crate) polls: AtomicU32,
    pub(crate) unmatched: AtomicUsize,
    /// The context is being dropped, so the end of its links is no fault.
    pub(crate) closing: AtomicBool,
    pub(crate) budget: Budget,
    pub(crate) board: Board,
    pub(crate) windows: Mutex<BTreeMap<u64, Listing>>,
}

impl Desk {
    pub(crate) fn new(holding_budget: usize) -> Self {
        Self {
            mail: SegQueue::new(),
            alarm: Arc::default(),
            now_ms: AtomicU64::new(0),
            polls: AtomicU32::new(0),
            unmatched: AtomicUsize::new(0),
            closing: AtomicBool::new(false),
            budget: Budget::new(holding_budget),
            board: Board::default(),
            windows: Mutex::default(),
        }
    }

    pub(crate) fn deliver(&self, mail: Mail) {
        self.mail.push(mail);
        self.alarm.ring();
    }
}

/// How the control logic learns that it has a command.
pub(crate) enum Bell {
    Thread(mio::Waker),
    /// The process's number goes on its simulation's list.
    #[cfg(feature = "sim")]
    Simulated(Arc<SegQueue<u64>>, u64),
}

/// The control thread's mailbox.
#[derive(Clone)]
pub(crate) struct Commands(Arc<(SegQueue<Command>, Bell)>);

impl Commands {
    pub(crate) fn new(bell: Bell) -> Self {
        Self(Arc::new((SegQueue::new(), bell)))
    }

    pub(crate) fn send(&self, command: Command) {
        self.0.0.push(command);
        match &self.0.1 {
            // If the wake-up fails, the thread's next tick finds the command.
            Bell::Thread(waker) => _ = waker.wake(),
            #[cfg(feature = "sim")]
            Bell::Simulated(asked, process) => asked.push(*process),
        }
    }

    #[cfg(feature = "sim")]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.0.is_empty()
    }

    pub(crate) fn next(&self) -> Option<Command> {
        self.0.0.pop()
    }
}
