//! Errors: a kind for programs, and one sentence for people.

#[allow(unsafe_code)]
mod cause;

use std::fmt;

pub(crate) use cause::Cause;
use cause::Handle;

use crate::Buffer;

/// A result whose error is Weftline's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A queue is full, or the receiver has given no credit. Poll, take completions and try again.
    Full,
    /// The peer could not be reached or was lost before the operation left. It is safe to retry.
    NotSent,
    /// The link was lost after the operation left. It may or may not have taken effect.
    OutcomeUnknown,
    /// The peer that a receive or a wait was waiting for is gone, or a link to it has broken.
    PeerLost,
    /// The message was longer than the buffer, which holds its start.
    Truncated,
    /// The receive was cancelled.
    Cancelled,
    /// The window does not exist or has closed, or the access is outside its bounds or rights.
    Access,
    /// An argument or a setting is wrong.
    Invalid,
    /// This host or endpoint cannot do what was asked.
    Unsupported,
    /// Memory, locked memory, descriptors or threads ran out, or a port is in use.
    Resources,
    /// A wait ran out of time, and what it waited for goes on. Or a receive did, and has ended.
    TimedOut,
    /// A device could not copy its memory, the receiver could not put a message in its buffer, or
    /// operations that a counter was counting have failed.
    Failed,
    /// A spawned thread panicked.
    Panicked,
}

/// An error. Its text names the cause and, where there is one, the remedy.
#[derive(Clone)]
pub struct Error(Handle);

impl Error {
    /// For errors that steady traffic can meet, which must not allocate.
    #[inline]
    pub(crate) fn fixed(cause: &'static Cause) -> Self {
        Self(Handle::fixed(cause))
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl ToString) -> Self {
        Self(Handle::counted(kind, text.to_string()))
    }

    #[cold]
    pub(crate) fn invalid(text: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, text)
    }

    #[cold]
    pub(crate) fn resources(text: impl ToString) -> Self {
        Self::new(ErrorKind::Resources, text)
    }

    /// What kind of error it is.
    #[inline]
    pub fn kind(&self) -> ErrorKind {
        self.0.get().kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.get().text())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        use std::io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::Full => Io::WouldBlock,
            ErrorKind::NotSent => Io::NotConnected,
            ErrorKind::OutcomeUnknown | ErrorKind::PeerLost => Io::ConnectionAborted,
            ErrorKind::Access => Io::PermissionDenied,
            ErrorKind::Invalid => Io::InvalidInput,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::TimedOut => Io::TimedOut,
            _ => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// A post that was not accepted. Nothing happened, and no completion will come.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused {
    /// Why.
    pub error: Error,
    /// The operation's buffer, if it was given one of its own.
    pub buffer: Option<Buffer>,
}

impl Refused {
    /// Whether the post should simply be tried again after a poll.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.error.kind() == ErrorKind::Full
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refused {}
