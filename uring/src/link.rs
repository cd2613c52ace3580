//! One TCP link: a socket for frames, and on first need a second for bulk data.
//!
//! A link ends by shutting its sockets down. That makes the kernel deliver what it still has and
//! then end every request of the link, and the link is forgotten after the last of them.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;

use socket2::Socket;
use weftline_transport::{Flow, Gauge, Inbox, LinkId, Outcome, Sink};

use crate::bulk::{Direction, Step, Transfers};
use crate::outbox::{Chunks, Outbox};
use crate::ring::{Requests, Ring};
use crate::socket::{retransmissions, tune_for_bulk, unacknowledged};

const RECEIVE: u64 = 0;
const WRITABLE: u64 = 1;
const PUSHABLE: u64 = 2;
const PULLABLE: u64 = 3;

/// The link that a request's name belongs to.
pub(crate) fn owner(name: u64) -> LinkId {
    (name >> 2) as LinkId
}

pub(crate) struct Link {
    id: LinkId,
    socket: Socket,
    pub(crate) outbox: Outbox,
    inbox: Inbox,
    /// The socket is full, and the ring will say when it is not.
    blocked: bool,
    receiving: bool,
    /// The stream has lost its framing, so the rest of it is thrown away.
    garbled: bool,
    bulk: Option<Socket>,
    asked_for_bulk: bool,
    /// Nothing more can be read from the second socket.
    bulk_spent: bool,
    /// The polls since the last frame. The protocol needs one to post the pulls that it announced.
    polls_since_end: u8,
    pub(crate) pushes: Transfers,
    pub(crate) pulls: Transfers,
    gauges: [Gauge; 2],
    /// The bytes of frames that had been sent when bulk data last moved.
    frames_ahead: u64,
    /// Whether the link is in its transport's list of links with work to do.
    pub(crate) listed: bool,
    /// Why the link is ending.
    pub(crate) ending: Option<String>,
}

impl Link {
    pub(crate) fn new(id: LinkId, socket: Socket, ring: &mut Requests) -> Self {
        let link = Self {
            id,
            socket,
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            blocked: false,
            receiving: true,
            garbled: false,
            bulk: None,
            asked_for_bulk: false,
            bulk_spent: false,
            polls_since_end: 0,
            pushes: Transfers::default(),
            pulls: Transfers::default(),
            gauges: Default::default(),
            frames_ahead: 0,
            listed: false,
            ending: None,
        };
        ring.receive(link.socket.as_raw_fd(), link.name(RECEIVE));
        link
    }

    fn name(&self, request: u64) -> u64 {
        u64::from(self.id) << 2 | request
    }

    pub(crate) fn sockets(&self) -> impl Iterator<Item = &Socket> {
        std::iter::once(&self.socket).chain(&self.bulk)
    }

    pub(crate) fn retries(&self) -> u64 {
        self.sockets().map(retransmissions).sum()
    }

    pub(crate) fn set_bulk(&mut self, socket: Socket) {
        tune_for_bulk(self.bulk.get_or_insert(socket));
    }

    #[cold]
    pub(crate) fn end(&mut self, reason: impl ToString) {
        self.ending.get_or_insert_with(|| reason.to_string());
        for socket in self.sockets() {
            // It fails only on a socket that is already down.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    #[cold]
    fn fail(&mut self, error: &io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            UnexpectedEof | BrokenPipe | ConnectionReset => self.end("it closed the connection"),
            _ => self.end(format_args!("the connection failed: {error}")),
        }
    }

    pub(crate) fn send_frames(&mut self, ring: &mut Requests, chunks: &mut Chunks) {
        if self.outbox.is_empty() || self.blocked || self.ending.is_some() {
            return;
        }
        match self.outbox.send(&self.socket, chunks) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.blocked = true;
                ring.watch(self.socket.as_raw_fd(), libc::POLLOUT, self.name(WRITABLE));
            }
            Err(error) => self.fail(&error),
        }
    }

    pub(crate) fn move_bulk(&mut self, direction: Direction, step: Step, ring: &mut Requests) {
        let (transfers, events, request) = match direction {
            Direction::Out => (&mut self.pushes, libc::POLLOUT, PUSHABLE),
            Direction::In => (&mut self.pulls, libc::POLLIN, PULLABLE),
        };
        if !transfers.can_move() || (self.ending.is_some() && direction == Direction::Out) {
            return;
        }
        let Some(socket) = self.bulk.as_ref().map(Socket::as_raw_fd) else { return };
        match transfers.advance(socket, direction, step.len) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && self.ending.is_none() => {
                if !transfers.should_retry(step) {
                    transfers.watched = true;
                    ring.watch(socket, events, self.name(request));
                }
            }
            Err(error) => {
                self.bulk_spent |= direction == Direction::In;
                self.fail(&error);
            }
        }
    }

    /// Returns whether the ring now has bytes of this link's.
    #[inline]
    pub(crate) fn read_ahead(&mut self, ring: &mut Ring) -> bool {
        self.ending.is_none()
            && ring.read_ahead(self.socket.as_raw_fd(), self.name(RECEIVE)).unwrap_or_else(
                |error| {
                    self.fail(&error);
                    false
                },
            )
    }

    /// Delivers received frames, out of `budget`. Returns how many bytes are left for the next poll.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        bytes: &[u8],
        more: bool,
        budget: &mut usize,
        ring: &mut Requests,
        sink: &mut impl Sink,
    ) -> usize {
        let bytes = if self.garbled { &[] } else { bytes };
        let left = self
            .inbox
            .feed(bytes, budget, |frame| sink.frame(self.id, frame))
            .unwrap_or_else(|error| {
                self.garbled = true;
                self.end(error);
                0
            });
        if !more && left == 0 {
            ring.receive(self.socket.as_raw_fd(), self.name(RECEIVE));
        }
        left
    }

    /// Handles the end of a request, after which the link has work to do.
    pub(crate) fn request_ended(&mut self, name: u64, result: i32, ring: &mut Requests) {
        match name & 3 {
            RECEIVE => match -result {
                libc::ENOBUFS | libc::EINTR | libc::EAGAIN | libc::ECANCELED => {
                    ring.receive(self.socket.as_raw_fd(), name);
                }
                errno => {
                    self.receiving = false;
                    self.fail(&match errno {
                        0 => io::ErrorKind::UnexpectedEof.into(),
                        _ => io::Error::from_raw_os_error(errno),
                    });
                }
            },
            WRITABLE => self.blocked = false,
            PUSHABLE => self.pushes.watched = false,
            _ => self.pulls.watched = false,
        }
    }

    /// Moves what can move. Returns whether the next poll should call again.
    pub(crate) fn work(
        &mut self,
        ring: &mut Requests,
        chunks: &mut Chunks,
        step: Step,
        sink: &mut impl Sink,
    ) -> bool {
        self.send_frames(ring, chunks);
        self.move_bulk(Direction::In, step, ring);
        self.move_bulk(Direction::Out, step, ring);
        for token in self.pulls.take_finished().chain(self.pushes.take_finished()) {
            sink.finished(token, Outcome::Done);
        }
        let wants_to_move = self.pulls.can_move() || self.pushes.can_move();
        if wants_to_move && self.bulk.is_none() && !self.asked_for_bulk {
            self.asked_for_bulk = true;
            sink.needs_bulk_lane(self.id);
        }
        self.polls_since_end = self.polls_since_end.saturating_add((!self.receiving).into());
        !self.receiving || (wants_to_move && self.bulk.is_some() && self.ending.is_none())
    }

    /// Whether the peer's kernel has acknowledged all that was sent. Closing a socket with unread
    /// input resets it, which would throw the rest away.
    pub(crate) fn is_settled(&self) -> bool {
        let acknowledged = |socket| unacknowledged(socket) == 0;
        let sent = self.outbox.is_empty() && acknowledged(&self.socket);
        self.ending.is_some() || (sent && self.bulk.as_ref().is_none_or(acknowledged))
    }

    pub(crate) fn flow(&mut self) -> Flow {
        let [frames, bulk] = &mut self.gauges;
        let read = |gauge: &mut Gauge, socket, sent: u64| {
            gauge.read(sent, || sent.saturating_sub(unacknowledged(socket)))
        };
        let bulk = self.bulk.as_ref().map(|socket| read(bulk, socket, self.pushes.total));
        let flow = read(frames, &self.socket, self.outbox.total);
        if bulk != Some(Flow::Blocked) {
            self.frames_ahead = self.outbox.total;
        }
        // The peer takes bulk data only once it has the frame that announces it.
        if frames.taken() < self.frames_ahead { flow } else { flow.max(bulk.unwrap_or(Flow::Idle)) }
    }

    /// Whether the link has ended, all that had arrived is taken, and the ring has no request of it.
    pub(crate) fn is_over(&self) -> bool {
        let pulling = self.pulls.can_move() && self.bulk.is_some() && !self.bulk_spent;
        self.polls_since_end > 1
            && !(pulling || self.blocked || self.pushes.watched || self.pulls.watched)
    }

    pub(crate) fn report_end(mut self, sink: &mut impl Sink) {
        for (token, outcome) in self.pulls.take_all().chain(self.pushes.take_all()) {
            sink.finished(token, outcome);
        }
        sink.closed(self.id, self.ending.as_deref().unwrap_or_default());
    }
}
