//! What a context on io_uring sleeps on.
//!
//! Deferred work wakes nobody who polls the ring's own descriptor. It does signal a registered eventfd, but
//! some kernels put that off for an RCU grace period, which is tens of milliseconds. So the sockets are
//! watched too. The eventfd is for a sleeper that a socket has woken ahead of the ring.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// An edge-triggered set that is only ever waited on from another, and so is never read.
pub(crate) struct Sentry {
    set: OwnedFd,
    pub(crate) bell: OwnedFd,
}

impl Sentry {
    pub(crate) fn new() -> io::Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let sentry =
            Self { set, bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)? };
        sentry.watch(sentry.bell.as_fd())?;
        Ok(sentry)
    }

    /// A socket leaves the set when it is closed.
    pub(crate) fn watch(&self, socket: BorrowedFd) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        match epoll::add(&self.set, socket, EventData::new_u64(0), flags) {
            Err(Errno::EXIST) => Ok(()),
            added => Ok(added?),
        }
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}
