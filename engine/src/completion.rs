//! What an operation reports when it ends, and what that report promises.

use crate::{Buffer, Error, Result, Tag, Target};

/// What the completion of a send or a write promises. The engine may give more, never less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Level {
    /// The buffer may be used again.
    Inject,
    /// The peer's host has the data, so the sender may exit.
    #[default]
    Transmit,
}

/// Names an accepted operation, on the context that accepted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// Where the operation is kept, if it did not end at once.
    pub(crate) index: u32,
    /// Counts the context's operations, and wraps.
    pub(crate) serial: u32,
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
    /// The closing of a window.
    CloseWindow,
}

/// The end of an operation. Every accepted operation has exactly one, unless it is silent and
/// succeeds.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What `post` returned.
    pub request: Request,
    /// The value given to the operation's `user`, or zero.
    pub user: u64,
    /// The kind of operation.
    pub kind: Kind,
    /// Whether it succeeded.
    pub result: Result<()>,
    /// The bytes moved. For a truncated receive it is the message's whole length.
    pub len: usize,
    /// The context that sent a received message. A reply can be sent straight to it.
    pub source: Option<Target>,
    /// A received message's tag.
    pub tag: Option<Tag>,
    /// A received message's immediate data.
    pub immediate: Option<u64>,
    /// The operation's own buffer, at the length that it was posted with.
    pub buffer: Option<Buffer>,
}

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
            buffer: None,
        }
    }

    /// The part of the buffer that the operation filled or sent.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.buffer.as_deref().map_or(&[], |bytes| &bytes[..self.len.min(bytes.len())])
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
