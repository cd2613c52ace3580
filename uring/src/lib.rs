//! Weftline's TCP transport.
//!
//! Each context has one ring. Frames arrive by multishot receive into a provided-buffer ring, so an
//! idle poll only reads two words of shared memory. Frames leave, and bulk data moves, by direct
//! non-blocking calls, with the ring reporting when a full or empty socket is ready again. The
//! kernel therefore never holds a user's buffer between two calls.

mod bulk;
mod inbox;
mod link;
mod outbox;
mod ring;
mod tcp;

pub use tcp::Tcp;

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

/// Checks that this process may use io_uring as the transport does.
pub fn probe() -> Result<(), Error> {
    ring::Ring::new(None, 1).map(drop)
}
