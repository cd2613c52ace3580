//! Where a context's links ask for their sockets' events, and where the answers come from.
//!
//! Both backends keep io_uring's contract: each request ends with exactly one last event, and a
//! socket stays open until its requests have ended or the ring has [forgotten](Ring::forget) them.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use crate::epoll::Epoll;
use crate::uring::Uring;
use crate::{Error, Io, IoInfo};

const RECEIVE_BUFFERS: u16 = 64;

/// What a completion says.
pub(crate) enum Event<'a> {
    /// Bytes from a receive. If `more` is false the receive has ended and must be armed again.
    Received { bytes: &'a [u8], more: bool },
    /// A request ended without bytes: a readiness mask, zero at end of stream, or `-errno`.
    Ended(i32),
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) socket: RawFd,
    /// A small number. A socket has at most two requests, whose names differ only in the last bit.
    pub(crate) name: u64,
    /// The readiness to report, or `None` to receive until the stream ends.
    pub(crate) events: Option<i16>,
}

/// Requests that the kernel has not been given yet; at most four a link.
#[derive(Default)]
pub(crate) struct Requests(Vec<Request>);

impl Requests {
    /// Starts a multishot receive.
    pub(crate) fn receive(&mut self, socket: RawFd, name: u64) {
        self.0.push(Request { socket, name, events: None });
    }

    /// Asks for one completion when the socket is ready for `events`, or has failed.
    pub(crate) fn watch(&mut self, socket: RawFd, events: i16, name: u64) {
        self.0.push(Request { socket, name, events: Some(events) });
    }
}

#[allow(clippy::large_enum_variant, reason = "a context has one, and every poll reads it")]
enum Backend {
    Uring(Uring),
    Epoll(Epoll),
}

pub(crate) struct Ring {
    backend: Backend,
    pub(crate) requests: Requests,
    pub(crate) info: IoInfo,
    /// Why entering failed. That is for good, or old events could pass for those of new links.
    errno: Option<i32>,
}

impl Ring {
    /// Makes a ring for the calling thread: on what is `required`, or else on the best that works.
    pub(crate) fn new(node: Option<usize>, required: Option<Io>) -> Result<Self, Error> {
        let uring = (required != Some(Io::Epoll)).then(|| Uring::new(node, RECEIVE_BUFFERS));
        let (backend, io, passed_over) = match uring.transpose() {
            Ok(Some(uring)) => (Backend::Uring(uring), Io::IoUring, None),
            Err(error) if required.is_some() => return Err(error),
            other => {
                let epoll = Epoll::new().map_err(Error::Epoll)?;
                (Backend::Epoll(epoll), Io::Epoll, other.err().map(|error| error.to_string()))
            }
        };
        Ok(Self {
            backend,
            requests: Requests::default(),
            info: IoInfo { io, passed_over },
            errno: None,
        })
    }

    /// Enters the kernel if there may be anything to submit or to collect.
    #[inline]
    pub(crate) fn enter(&mut self) -> io::Result<()> {
        if let Some(errno) = self.errno {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let entered = match &mut self.backend {
            Backend::Uring(uring) => uring.enter(&mut self.requests.0),
            Backend::Epoll(epoll) => epoll.enter(&mut self.requests.0),
        };
        entered.inspect_err(|error| self.errno = Some(error.raw_os_error().unwrap_or(libc::EIO)))
    }

    /// Tries a socket that has a receive, which is sooner than being told. Returns whether it had bytes.
    #[inline]
    pub(crate) fn read_ahead(&mut self, socket: RawFd, name: u64) -> io::Result<bool> {
        match &mut self.backend {
            Backend::Uring(uring) => uring.read_ahead(socket, name),
            Backend::Epoll(epoll) => epoll.read_ahead(socket, name),
        }
    }

    /// Passes the next completion to `handle`, which may make new requests. It returns how many of
    /// the bytes it has left, which the next call passes again.
    #[inline]
    pub(crate) fn next(
        &mut self,
        handle: impl FnOnce(&mut Requests, u64, Event<'_>) -> usize,
    ) -> bool {
        let next = match &mut self.backend {
            Backend::Uring(uring) => uring.peek(),
            Backend::Epoll(epoll) => epoll.peek(),
        };
        let Some((name, event)) = next else { return false };
        let left = handle(&mut self.requests, name, event);
        match &mut self.backend {
            Backend::Uring(uring) => uring.consume(left),
            Backend::Epoll(epoll) => epoll.consume(left),
        }
        true
    }

    /// A descriptor that every later event signals. Each socket must be among the `new` ones once.
    pub(crate) fn arm<'s>(
        &mut self,
        mut new: impl Iterator<Item = BorrowedFd<'s>>,
    ) -> io::Result<BorrowedFd<'_>> {
        match &mut self.backend {
            Backend::Uring(uring) => {
                let sentry = uring.arm()?;
                new.try_for_each(|socket| sentry.watch(socket)).map(|()| sentry.descriptor())
            }
            Backend::Epoll(epoll) => Ok(epoll.descriptor()),
        }
    }

    pub(crate) fn disarm(&mut self) {
        if let Backend::Uring(uring) = &mut self.backend {
            uring.disarm();
        }
    }

    /// Whether the kernel has every request, and no event is left to handle.
    pub(crate) fn is_idle(&mut self) -> bool {
        self.requests.0.is_empty()
            && match &mut self.backend {
                Backend::Uring(uring) => uring.is_idle(),
                Backend::Epoll(epoll) => epoll.is_idle(),
            }
    }

    /// Lets every socket be closed, though its requests have not ended.
    pub(crate) fn forget(&mut self) {
        self.requests.0.clear();
        // io_uring holds the sockets themselves, not their descriptors.
        if let Backend::Epoll(epoll) = &mut self.backend {
            epoll.forget();
        }
    }
}
