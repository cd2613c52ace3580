//! What an operation reports when it ends, and what that report promises.

use crate::{Buffer, Error, Number, Result, Tag, Target};

/// What the completion of a send, a write or an atomic promises. The engine may give more, never
/// less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Level {
    /// The buffer may be used again.
    Inject,
    /// The peer's host has the data, so the sender may exit.
    #[default]
    Transmit,
    /// The target can see it: a write is in its memory and counted, a message is in its rx context.
    Delivery,
    /// A receive has taken the message. For a write or an atomic it means `Delivery`.
    Match,
}

/// Names an accepted operation, on the context that accepted it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Request(u64);

/// It is one word, because two halves that are stored apart and loaded together stall the CPU.
impl Request {
    #[inline(always)]
    pub(crate) fn new(index: u32, serial: u32) -> Self {
        Self(u64::from(serial) << 32 | u64::from(index))
    }

    /// Where the operation is kept, if it did not end at once.
    #[inline(always)]
    pub(crate) fn index(self) -> u32 {
        self.0 as u32
    }

    /// Counts the context's operations, and wraps.
    #[inline(always)]
    pub(crate) fn serial(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Request")
            .field("index", &self.index())
            .field("serial", &self.serial())
            .finish()
    }
}

/// The operation that a completion ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A send, or an inject that failed.
    Send,
    /// A receive.
    Recv,
    /// A write to a remote window.
    Write,
    /// A read from a remote window.
    Read,
    /// An atomic or an accumulate on a remote window.
    Atomic,
    /// A flush.
    Flush,
    /// The closing of a link.
    Disconnect,
    /// The closing of a window.
    CloseWindow,
    /// The removal of a region from a dynamic window.
    RemoveRegion,
    /// A change to a window's number of counters.
    ResizeCounters,
    /// An event at the target: a peer has written to a window.
    RemoteWrite,
    /// An event at the target: a peer has read from a window.
    RemoteRead,
    /// An event at the target: a peer has done an atomic on a window.
    RemoteAtomic,
}

impl Kind {
    #[inline]
    pub(crate) fn is_event(self) -> bool {
        matches!(self, Self::RemoteWrite | Self::RemoteRead | Self::RemoteAtomic)
    }
}

/// The end of an operation. Every accepted operation has exactly one, unless it is silent and
/// succeeds.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What `post` returned. An event at a target has one that names nothing.
    pub request: Request,
    /// The value given to the operation's `user`, or to the window's, or zero.
    pub user: u64,
    /// The kind of operation.
    pub kind: Kind,
    /// Whether it succeeded.
    pub result: Result<()>,
    /// The bytes moved. For a truncated receive it is the message's whole length.
    pub len: usize,
    /// The context that sent a message or made an access. A reply can be sent straight to it.
    pub source: Option<Target>,
    /// A received message's tag.
    pub tag: Option<Tag>,
    /// The immediate data of a received message, or of a peer's access.
    pub immediate: Option<u64>,
    /// The offset of an event, or the bits that an atomic fetched.
    pub(crate) word: u64,
    pub(crate) has_fetched: bool,
    /// The operation's own buffer, at the length that it was posted with.
    pub buffer: Option<Buffer>,
}

// Anything larger is moved by a call to `memcpy`, several times a message.
const _: () = assert!(size_of::<Completion>() <= 128);

impl Completion {
    #[inline]
    pub(crate) fn new(request: Request, user: u64, kind: Kind, result: Result<()>) -> Self {
        Self {
            request,
            user,
            kind,
            result,
            len: 0,
            source: None,
            tag: None,
            immediate: None,
            word: 0,
            has_fetched: false,
            buffer: None,
        }
    }

    /// The part of the buffer that the operation filled or sent.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.buffer.as_deref().map_or(&[], |bytes| &bytes[..self.len.min(bytes.len())])
    }

    /// For an event at a target, where in the window the access began.
    #[inline]
    pub fn offset(&self) -> Option<u64> {
        self.kind.is_event().then_some(self.word)
    }

    /// Whether it is the event of a peer's fetching atomic, rather than of a plain one.
    #[inline]
    pub fn is_remote_fetch(&self) -> bool {
        self.kind == Kind::RemoteAtomic && self.has_fetched
    }

    /// The old value that a fetching atomic found, or the operation's error.
    #[inline]
    pub fn fetched<T: Number>(&self) -> Result<T> {
        self.result.clone()?;
        let is_own = self.has_fetched && !self.kind.is_event();
        let bits = (is_own && self.len == size_of::<T>()).then_some(self.word);
        bits.map(T::with_bits)
            .ok_or_else(|| Error::invalid("the operation did not fetch a number of that size"))
    }

    /// The completion if it succeeded, else its error. The buffer is dropped with an error.
    #[inline]
    pub fn ok(self) -> Result<Self, Error> {
        match self.result {
            Ok(()) => Ok(self),
            Err(error) => Err(error),
        }
    }
}
