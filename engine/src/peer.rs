//! Names for the other end: a peer, one of its contexts, and the link that reaches it.

use std::fmt;
use std::num::NonZeroU32;

/// Stands for an endpoint's background context, which only a window's key can name.
pub(crate) const BACKGROUND: u16 = u16::MAX;

/// A handle for an entry of an endpoint's address vector. It stands for one run of one remote
/// endpoint, and is never used again for another.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer {
    pub(crate) serial: NonZeroU32,
    /// Tells one endpoint's handles from another's.
    pub(crate) owner: u32,
}

impl Peer {
    /// The peer's rx context `index`, rather than the default one.
    #[inline]
    pub fn context(self, index: usize) -> Target {
        Target { peer: self, context: Some(index.min(usize::from(BACKGROUND) - 1) as u16) }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.serial)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One context of a peer: where a message goes, or where it came from.
///
/// A bare [`Peer`] converts to the default: tx context i sends to rx context i mod M, unless its
/// endpoint asked to be [spread](crate::Builder::spread).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub(crate) peer: Peer,
    pub(crate) context: Option<u16>,
}

impl Target {
    /// The peer.
    #[inline]
    pub fn peer(self) -> Peer {
        self.peer
    }

    /// The context's index, or `None` for the default.
    #[inline]
    pub fn context(self) -> Option<usize> {
        self.context.map(usize::from)
    }

    /// Two words that are quick to compare. They are never both zero.
    #[inline(always)]
    pub(crate) fn key(self) -> (u64, u32) {
        let peer = u64::from(self.peer.owner) << 32 | u64::from(self.peer.serial.get());
        (peer, self.context.map_or(0, |context| u32::from(context) + 1))
    }

    /// The context, for a sentence.
    pub(crate) fn place(self) -> String {
        match self.context {
            Some(BACKGROUND) => "the background context".to_owned(),
            Some(index) => format!("context {index}"),
            None => "the default context".to_owned(),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.place(), self.peer)
    }
}

impl From<Peer> for Target {
    #[inline]
    fn from(peer: Peer) -> Self {
        Self { peer, context: None }
    }
}

/// A way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Memory that two processes of one user on one host share.
    Shm,
    /// RC or UD queue pairs, on InfiniBand or RoCE.
    Verbs,
    /// TCP, on io_uring or epoll.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        })
    }
}

/// The kind of queue pair under a link on verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    /// A queue pair of its own. The NIC makes it reliable, and does its reads and writes.
    Rc,
    /// Its context's one datagram queue pair. The two contexts make it reliable as they poll.
    Ud,
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "RC",
            Self::Ud => "UD",
        })
    }
}

/// How a link reaches its peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The context at the other end, under the handle that its messages carry as their source.
    pub target: Target,
    /// How many rx contexts the peer has.
    pub rx_contexts: usize,
    /// The transport, which the link keeps for life.
    pub transport: Transport,
    /// The kind of queue pair, on verbs. It keeps that for life too.
    pub kind: Option<LinkKind>,
    /// Each better transport, the best first, and why it was passed over. Shared memory is listed only if
    /// both ends have it and are on one host.
    pub passed_over: Vec<(Transport, String)>,
    /// The RDMA device, on verbs.
    pub device: Option<String>,
    /// The index of the local GID, on verbs.
    pub gid_index: Option<u8>,
    /// The path's MTU in bytes, on verbs.
    pub mtu: Option<u32>,
}
