//! Weftline's transport between processes on one host.
//!
//! A link is two rings, each made by its reader. Frames are written straight into them. For bulk data a
//! ring carries only its place, and the reader copies it once: from its own mapping of the sender's
//! pool, or else with `process_vm_readv`. Where neither is possible the bytes go through the ring.
//!
//! Nothing in shared memory is trusted. Whatever is parsed is copied out first, and every file is sealed
//! against shrinking, so a peer cannot cause a `SIGBUS`.
//!
//! | module | its job |
//! |---|---|
//! | `file` | Memory that another process of the same user can map. |
//! | `ring`, `gate`, `wake` | The order of loads and stores, over any words, so that loom can check it. |
//! | `connection` | Making a link's two ends. |
//! | `bell` | How peers call a context that does not watch their ring, or sleeps. |
//! | `outgoing`, `incoming`, `source` | One link's two directions, and the peer's memory. |
//! | `links` | A context's links, behind the transport trait. |

mod bell;
mod connection;
mod file;
mod gate;
mod incoming;
mod links;
#[cfg(test)]
mod model;
mod outgoing;
mod ring;
mod source;
mod wake;

use std::io;

pub use bell::Bell;
pub use connection::{Card, CardOffer, Connection, End, Offer};
pub use file::{Handle, Mapping, Place, Shared};
pub use links::Shm;

/// Why memory cannot be shared.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused a file.
    #[error("cannot make a memfd: {0}; raise ulimit -n, or allow memfd_create")]
    Create(io::Error),
    /// Shared memory has its share of the process's descriptors.
    #[error(
        "shared memory holds a quarter of the descriptors; raise ulimit -n, or make fewer pools"
    )]
    Descriptors,
    /// There was no memory.
    #[error(transparent)]
    Memory(#[from] weftline_topology::Error),
    /// The peer's file is out of reach.
    #[error("cannot open the memory of process {pid}: {cause}; {}", remedy(cause))]
    Open {
        /// The peer's name for its process.
        pid: u32,
        /// What went wrong.
        cause: io::Error,
    },
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE) => "raise ulimit -n",
        _ => "both must be dumpable, of one user, and in one PID namespace with /proc mounted",
    }
}
