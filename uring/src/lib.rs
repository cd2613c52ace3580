//! Weftline's TCP transport.
//!
//! Each context has one ring. Frames arrive by multishot receive into a provided-buffer ring, so an
//! idle poll only reads two words of shared memory. Frames leave, and bulk data moves, by direct
//! non-blocking calls, with the ring reporting when a full or empty socket is ready again. The
//! kernel therefore never holds a user's buffer between two calls.
//!
//! Where io_uring is forbidden, too old or short of locked memory, epoll stands in for the ring.
//! Then every poll of a context that has a link makes a system call.
//!
//! [`Udp`] does the same for the one socket of a datagram endpoint.

mod bulk;
mod epoll;
mod link;
mod outbox;
mod ring;
mod sentry;
mod socket;
mod tcp;
mod udp;
mod uring;

use std::fmt;

pub use tcp::Tcp;
pub use udp::Udp;

/// How the TCP transport learns of its sockets' events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Io {
    /// An idle poll makes no system call, once no link is hot. It needs Linux 6.1, and a little locked memory.
    IoUring,
    /// It works everywhere, at the cost of a system call in each poll.
    Epoll,
}

impl fmt::Display for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::IoUring => "io_uring",
            Self::Epoll => "epoll",
        })
    }
}

/// What a context's TCP links run on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IoInfo {
    /// What is in use.
    pub io: Io,
    /// Why io_uring is not, and the remedy, if it was tried.
    pub passed_over: Option<String>,
}

/// Why the transport could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused the ring.
    #[error("cannot set up io_uring: {source}; {remedy}")]
    Ring {
        /// The kernel's answer.
        source: std::io::Error,
        /// What to change.
        remedy: &'static str,
    },
    /// The kernel refused an epoll instance.
    #[error("cannot set up epoll: {0}; raise ulimit -n, or allow it in the seccomp profile")]
    Epoll(std::io::Error),
    /// There was no memory for the receive buffers.
    #[error(transparent)]
    Memory(#[from] weftline_topology::Error),
}

impl From<std::io::Error> for Error {
    fn from(source: std::io::Error) -> Self {
        let remedy = match source.raw_os_error() {
            Some(libc::EPERM | libc::ENOSYS | libc::EACCES) => {
                "allow it in the seccomp profile and set kernel.io_uring_disabled to 0"
            }
            Some(libc::ENOMEM) => "rings count as locked memory, so raise ulimit -l",
            Some(libc::EMFILE | libc::ENFILE) => "raise ulimit -n",
            _ => "Linux 6.1 or later is needed",
        };
        Self::Ring { source, remedy }
    }
}

/// Checks that this process may use `io` as the transport does.
pub fn probe(io: Io) -> Result<(), Error> {
    match io {
        Io::IoUring => uring::Uring::new(None, 1).map(drop),
        Io::Epoll => epoll::Epoll::new().map(drop).map_err(Error::Epoll),
    }
}
