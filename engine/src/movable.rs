//! Contexts that may change threads.
//!
//! The one thing that ties a context to its thread is an io_uring instance, which only its maker may enter.
//! These use epoll instead.

use std::ops::{Deref, DerefMut};

use crate::{Builder, Context, DatagramEndpoint, Error, ErrorKind, Io, Result, Token};

/// A [`Context`] or a [`DatagramEndpoint`] that may be sent to another thread, and so used behind a lock.
/// Its sockets are on epoll, so an idle poll of TCP links makes a system call.
#[derive(Debug)]
pub struct Movable<T>(T);

// SAFETY: a context shares nothing with its thread. If one that is on io_uring is swapped in, the kernel refuses
// the other thread's calls, which loses its TCP links and leaks its ring's buffers, and is still sound.
unsafe impl Send for Movable<Context> {}
// SAFETY: as above.
unsafe impl Send for Movable<DatagramEndpoint> {}

impl<T> Deref for Movable<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Movable<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

fn check(required: Option<Io>) -> Result<()> {
    let text = "io_uring ties a context to its thread; leave Builder::io unset for one that moves";
    if required == Some(Io::IoUring) {
        Err(Error::new(ErrorKind::Unsupported, text))
    } else {
        Ok(())
    }
}

impl Token {
    /// As [`open`](Self::open), for a context that may change threads.
    pub fn open_movable(self) -> Result<Movable<Context>> {
        check(self.endpoint.shared().settings.io)?;
        self.open_with(None, Some(Io::Epoll)).map(Movable)
    }
}

impl Builder {
    /// As [`open_datagrams`](Self::open_datagrams), for an endpoint that may change threads.
    pub fn open_movable_datagrams(self) -> Result<Movable<DatagramEndpoint>> {
        check(self.io)?;
        self.io(Io::Epoll).open_datagrams().map(Movable)
    }
}
