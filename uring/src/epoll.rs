//! The ring's contract on epoll, for hosts where io_uring cannot be used.
//!
//! Sockets are level-triggered, and each that is ready gets one `recv` a round. The kernel rotates
//! its list of ready ones, so none is starved. A socket leaves the set as its last request ends:
//! closing it would not remove it while a forked child holds a copy of the descriptor.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use crate::ring::{Event, Request};

const SOCKETS_A_ROUND: usize = 64;
/// While a socket is being read ahead in vain, the others are asked about only this often.
const MISSES_A_ROUND: u8 = 4;
const BUFFER_LEN: usize = 64 * 1024;
const FAILED: u32 = (libc::EPOLLERR | libc::EPOLLHUP) as u32;

/// A socket's requests, by the last bit of their names.
type Waiting = [Option<Request>; 2];

/// The readiness that a request waits for. `poll` and epoll give the bits the same values.
fn awaited(request: &Request) -> u32 {
    request.events.unwrap_or(libc::POLLIN) as u32
}

fn interest(waiting: &Waiting) -> u32 {
    waiting.iter().flatten().fold(0, |all, request| all | awaited(request))
}

pub(crate) struct Epoll {
    set: OwnedFd,
    /// By a request's name without its last bit.
    sockets: Vec<Waiting>,
    /// How many are in the set. With none, a poll makes no system call.
    registered: usize,
    ready: Box<[libc::epoll_event]>,
    /// What is left of this round. Each ready socket has two turns, one for each request.
    turns: Range<usize>,
    /// The requests that the set would not take, each with its `errno`.
    refused: Vec<(u64, i32)>,
    /// The polling thread touches it first, which places it on its node.
    buffer: Box<[u8]>,
    /// The receive whose bytes are in the buffer, and those of them that are not yet handled.
    unread: (u64, Range<usize>),
    /// How many reads ahead have found nothing, and whether the last stands in for the next round.
    misses: u8,
    skips_round: bool,
}

impl Epoll {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: it takes no pointer.
        let set = unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) };
        if set < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            // SAFETY: the descriptor is new, and nothing else owns it.
            set: unsafe { OwnedFd::from_raw_fd(set) },
            sockets: Vec::new(),
            registered: 0,
            ready: vec![libc::epoll_event { events: 0, u64: 0 }; SOCKETS_A_ROUND].into(),
            turns: 0..0,
            refused: Vec::new(),
            buffer: vec![0; BUFFER_LEN].into(),
            unread: (0, 0..0),
            misses: 0,
            skips_round: false,
        })
    }

    /// Takes the new requests, and starts a round if the last one is over.
    pub(crate) fn enter(&mut self, requests: &mut Vec<Request>) -> io::Result<()> {
        for request in requests.drain(..) {
            if let Err(errno) = self.put(request.socket, request.name, Some(request)) {
                self.refused.push((request.name, errno));
            }
        }
        if std::mem::take(&mut self.skips_round) || self.registered == 0 || !self.turns.is_empty() {
            return Ok(());
        }
        let (ready, room) = (self.ready.as_mut_ptr(), self.ready.len() as libc::c_int);
        // SAFETY: the kernel writes at most `room` events.
        let count = unsafe { libc::epoll_wait(self.set.as_raw_fd(), ready, room, 0) };
        match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
            Ok(count) => self.turns = 0..2 * count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Reads a socket without asking whether it is ready. Returns whether that has made an event. The end of the
    /// stream is left for a round to report.
    #[inline]
    pub(crate) fn read_ahead(&mut self, socket: RawFd, name: u64) -> io::Result<bool> {
        if !(self.turns.is_empty() && self.unread.1.is_empty()) {
            return Ok(false);
        }
        match self.receive(Request { socket, name, events: None }) {
            Some(errno @ ..0) => Err(io::Error::from_raw_os_error(-errno)),
            None if self.unread.1.is_empty() => {
                self.misses = (self.misses + 1) % MISSES_A_ROUND;
                self.skips_round = self.misses > 0;
                Ok(false)
            }
            ended => Ok(ended.is_none()),
        }
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }

    /// Whether the last round found nothing, so that whatever is ready next signals the set.
    pub(crate) fn is_idle(&self) -> bool {
        (self.turns.end == 0 || self.registered == 0)
            && self.unread.1.is_empty()
            && self.refused.is_empty()
    }

    /// The next event, which must then be [consumed](Self::consume).
    pub(crate) fn peek(&mut self) -> Option<(u64, Event<'_>)> {
        while self.unread.1.is_empty() {
            if let Some((name, errno)) = self.refused.pop() {
                return Some((name, Event::Ended(-errno)));
            }
            let turn = self.turns.next()?;
            let libc::epoll_event { events, u64: index } = self.ready[turn / 2];
            let request = self.sockets[index as usize][turn % 2];
            let Some(request) = request.filter(|it| events & (awaited(it) | FAILED) != 0) else {
                continue;
            };
            let result = match request.events {
                Some(_) => Some(events as i32),
                None => self.receive(request),
            };
            if let Some(result) = result {
                self.withdraw(request);
                return Some((request.name, Event::Ended(result)));
            }
        }
        let (name, range) = self.unread.clone();
        Some((name, Event::Received { bytes: &self.buffer[range], more: true }))
    }

    /// Keeps the last `left` bytes of the event for the next `peek`.
    pub(crate) fn consume(&mut self, left: usize) {
        self.unread.1.start = self.unread.1.end - left;
    }

    /// Drops every request, with no event.
    pub(crate) fn forget(&mut self) {
        for request in self.sockets.clone().into_iter().flatten().flatten() {
            self.withdraw(request);
        }
        self.refused.clear();
        self.consume(0);
    }

    /// Fills the buffer from the socket. If the receive has ended instead, returns its result.
    fn receive(&mut self, request: Request) -> Option<i32> {
        let (start, room) = (self.buffer.as_mut_ptr().cast(), self.buffer.len());
        // SAFETY: the kernel writes at most `room` bytes.
        let len = unsafe { libc::recv(request.socket, start, room, libc::MSG_DONTWAIT) };
        match usize::try_from(len).map_err(|_| errno()) {
            Ok(0) => return Some(0),
            Ok(len) => self.unread = (request.name, 0..len),
            Err(libc::EAGAIN | libc::EINTR) => {}
            Err(errno) => return Some(-errno),
        }
        None
    }

    fn withdraw(&mut self, request: Request) {
        // Only adding a socket needs memory, so this cannot fail while the socket is open.
        let _ = self.put(request.socket, request.name, None);
    }

    /// Records or removes the request called `name`, and tells the kernel.
    fn put(&mut self, socket: RawFd, name: u64, request: Option<Request>) -> Result<(), i32> {
        let index = (name >> 1) as usize;
        if self.sockets.len() <= index {
            self.sockets.resize(index + 1, [None; 2]);
        }
        let mut waiting = self.sockets[index];
        waiting[(name & 1) as usize] = request;
        let (before, events) = (interest(&self.sockets[index]), interest(&waiting));
        let change = match (before, events) {
            (0, _) => libc::EPOLL_CTL_ADD,
            (_, 0) => libc::EPOLL_CTL_DEL,
            _ => libc::EPOLL_CTL_MOD,
        };
        let mut event = libc::epoll_event { events, u64: index as u64 };
        // SAFETY: the kernel only reads the event.
        let failed = unsafe { libc::epoll_ctl(self.set.as_raw_fd(), change, socket, &mut event) };
        if failed != 0 && request.is_some() {
            return Err(errno());
        }
        self.sockets[index] = waiting;
        self.registered = self.registered + usize::from(events != 0) - usize::from(before != 0);
        Ok(())
    }
}

fn errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn receive(socket: &UnixStream, index: usize) -> Request {
        Request { socket: socket.as_raw_fd(), name: 2 * index as u64, events: None }
    }

    #[test]
    fn every_ready_socket_has_a_turn_before_any_has_two() {
        let mut pairs: Vec<_> =
            (0..2 * SOCKETS_A_ROUND).map(|_| UnixStream::pair().unwrap()).collect();
        let mut requests = pairs.iter().enumerate().map(|(at, it)| receive(&it.0, at)).collect();
        let (mut epoll, mut turns) = (Epoll::new().unwrap(), vec![0; pairs.len()]);
        for _ in 0..2 {
            pairs.iter_mut().for_each(|pair| pair.1.write_all(&[1]).unwrap());
            epoll.enter(&mut requests).unwrap();
            while let Some((name, _)) = epoll.peek() {
                turns[name as usize / 2] += 1;
                epoll.consume(0);
            }
        }
        assert_eq!(turns, vec![1; pairs.len()]);
    }

    #[test]
    fn a_socket_that_ended_is_silent_though_a_copy_of_it_is_open() {
        let ((ended, _), (idle, _peer)) =
            (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let (_copy, mut epoll) = (ended.try_clone().unwrap(), Epoll::new().unwrap());
        ended.shutdown(std::net::Shutdown::Both).unwrap();
        epoll.enter(&mut vec![receive(&ended, 0), receive(&idle, 1)]).unwrap();
        assert!(matches!(epoll.peek(), Some((0, Event::Ended(0)))));
        assert!(epoll.peek().is_none());
        drop(ended);
        epoll.enter(&mut Vec::new()).unwrap();
        assert!(epoll.turns.is_empty());
    }
}
