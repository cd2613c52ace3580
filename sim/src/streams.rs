//! A stream transport on simulated sockets. It takes the liberties that TCP does: frames and bulk
//! data pass each other, move in pieces of any size, and stop half-way when a link ends.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};

use weftline_transport::frame::{self, PREFIX_LEN};
use weftline_transport::{
    Action, Flow, Gauge, LinkId, Outcome, Reach, Sink, Transport, Work, racy_copy,
};

use crate::{Network, Socket};

/// Room for one longest frame and a little more, so that "no room" is common.
const OUTBOX_LEN: usize = 12 * 1024;
const MOST_AT_ONCE: u64 = 64 * 1024;

struct Link {
    frames: Socket,
    bulk: Option<Socket>,
    asked_for_bulk: bool,
    outbox: Vec<u8>,
    /// How much of the outbox has been submitted.
    submitted: usize,
    inbox: Vec<u8>,
    pushes: VecDeque<Work>,
    pulls: VecDeque<Work>,
    gauges: [Gauge; 2],
    /// Bytes have come since its flow was last asked about.
    heard: bool,
    ending: Option<String>,
    /// The polls since the last frame. The protocol needs one to post the pulls that it announced.
    polls_since_end: Option<u8>,
}

impl Link {
    fn end(&mut self, reason: impl ToString) {
        self.ending.get_or_insert_with(|| reason.to_string());
        self.sockets().for_each(Socket::shut_down);
    }

    fn sockets(&self) -> impl Iterator<Item = &Socket> {
        std::iter::once(&self.frames).chain(&self.bulk)
    }

    fn send_frames(&mut self) {
        if self.submitted > 0 && self.ending.is_none() {
            match self.frames.write(&self.outbox[..self.submitted]) {
                Ok(len) => self.submitted -= self.outbox.drain(..len).len(),
                Err(_) => self.end("it closed the connection"),
            }
        }
    }

    /// Reads until it has delivered a frame. The protocol takes a poll that finds nothing to mean
    /// that all has been read, as it does on a real socket.
    fn receive_frames(&mut self, id: LinkId, network: &Network, sink: &mut impl Sink) {
        let mut delivered = false;
        while !delivered && self.polls_since_end.is_none() && self.frames.is_readable() {
            let most = [64, 1024, MOST_AT_ONCE][network.below(3) as usize];
            let read = self.frames.read_into(&mut self.inbox, 1 + network.below(most) as usize);
            let deliver = |frame: &[u8]| {
                sink.frame(id, frame);
                delivered = true;
                true
            };
            match (frame::split(&self.inbox, deliver).map(<[u8]>::len), read) {
                (Ok(left), Ok(1..)) => {
                    self.inbox.drain(..self.inbox.len() - left);
                    self.heard = true;
                    continue;
                }
                (Ok(_), _) => self.end("it closed the connection"),
                (Err(error), _) => self.end(error),
            }
            self.polls_since_end = Some(0);
        }
    }

    /// Moves a piece of the oldest transfer in one direction. Returns whether it could.
    fn move_bulk(&mut self, pushing: bool, network: &Network, sink: &mut impl Sink) -> bool {
        let queue = if pushing { &mut self.pushes } else { &mut self.pulls };
        let (Some(work), Some(socket)) = (queue.front_mut(), &self.bulk) else { return false };
        if !pushing && !socket.is_readable() {
            return false;
        }
        let segment = &mut work.segment;
        // A pull takes all that has come, which the network has cut into pieces already.
        let most = if pushing { 1 + network.below(MOST_AT_ONCE) } else { MOST_AT_ONCE };
        let mut piece = vec![0; segment.len.min(most as usize)];
        let moved = if pushing {
            // SAFETY: the segment is lent, and is no shorter than the piece.
            unsafe { racy_copy(piece.as_mut_ptr(), segment.start, piece.len()) };
            socket.write(&piece)
        } else {
            socket.read(&mut piece).and_then(|len| {
                // SAFETY: the segment is lent to be filled, and is no shorter than the piece.
                unsafe { racy_copy(segment.start, piece.as_ptr(), len) };
                if len == 0 { Err(io::Error::from(ErrorKind::UnexpectedEof)) } else { Ok(len) }
            })
        };
        let Ok(len) = moved else {
            self.end("it closed the connection");
            return false;
        };
        (segment.start, segment.len) = (segment.start.wrapping_add(len), segment.len - len);
        if segment.len == 0 {
            sink.finished(work.token, Outcome::Done);
            queue.pop_front();
        }
        len > 0
    }

    /// Returns whether the link is over.
    fn poll(&mut self, id: LinkId, network: &Network, sink: &mut impl Sink) -> bool {
        self.send_frames();
        self.receive_frames(id, network, sink);
        let pulled = self.move_bulk(false, network, sink);
        self.move_bulk(true, network, sink);
        let wants_bulk = !(self.pushes.is_empty() && self.pulls.is_empty()) && self.bulk.is_none();
        if wants_bulk && !std::mem::replace(&mut self.asked_for_bulk, true) {
            sink.needs_bulk_lane(id);
        }
        self.polls_since_end = self.polls_since_end.map(|polls| polls.saturating_add(1));
        self.polls_since_end > Some(1) && !pulled
    }
}

/// One context's links on simulated sockets.
pub struct Streams {
    network: Network,
    links: BTreeMap<LinkId, Link>,
}

impl Streams {
    /// A transport with no links.
    pub fn new(network: &Network) -> Self {
        Self { network: network.clone(), links: BTreeMap::new() }
    }

    /// Gives a link the second connection that it [asked for](Sink::needs_bulk_lane).
    pub fn attach_bulk(&mut self, link: LinkId, socket: Socket) {
        if let Some(link) = self.links.get_mut(&link) {
            socket.carry_data(true);
            link.bulk.get_or_insert(socket);
        }
    }
}

impl Transport for Streams {
    type Connection = Socket;

    const REACH: Reach = Reach::Stream;

    fn attach(&mut self, id: LinkId, frames: Socket) {
        frames.carry_data(false);
        let (bulk, asked_for_bulk, outbox, submitted, inbox, pushes, pulls, gauges) =
            Default::default();
        let link = Link {
            frames,
            bulk,
            asked_for_bulk,
            outbox,
            submitted,
            inbox,
            pushes,
            pulls,
            gauges,
            heard: false,
            ending: None,
            polls_since_end: None,
        };
        assert!(self.links.insert(id, link).is_none(), "the link is in use");
    }

    fn frame(&mut self, id: LinkId, len: usize, _awaited: bool) -> Option<&mut [u8]> {
        let has_room = |link: &Link| link.outbox.len() + PREFIX_LEN + len <= OUTBOX_LEN;
        if !has_room(self.links.get(&id)?) {
            self.submit(id);
        }
        let link =
            self.links.get_mut(&id).filter(|link| has_room(link) && link.ending.is_none())?;
        let start = link.outbox.len();
        link.outbox.resize(start + PREFIX_LEN + len, 0);
        Some(frame::begin(&mut link.outbox[start..], len))
    }

    fn can_post(&self, id: LinkId) -> bool {
        self.links.contains_key(&id)
    }

    unsafe fn post(&mut self, id: LinkId, work: Work) {
        let link = self.links.get_mut(&id).expect("the link can post");
        match work.action {
            Action::Push => link.pushes.push_back(work),
            Action::Pull => link.pulls.push_back(work),
            _ => unreachable!("a stream has no native RMA"),
        }
    }

    fn submit(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(&id) {
            link.submitted = link.outbox.len();
            link.send_frames();
        }
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        self.links.retain(|&id, link| {
            let over = link.poll(id, &self.network, sink);
            if over {
                for work in link.pulls.drain(..).chain(link.pushes.drain(..)) {
                    sink.finished(work.token, Outcome::Failed);
                }
                sink.closed(id, link.ending.as_deref().unwrap_or_default());
            }
            !over
        });
    }

    fn settle(&mut self, id: LinkId) -> bool {
        self.links.get(&id).filter(|link| link.ending.is_none()).is_none_or(|link| {
            let mut progress = link.sockets().map(Socket::progress);
            link.outbox.is_empty() && progress.all(|(written, taken)| written == taken)
        })
    }

    fn flow(&mut self, id: LinkId) -> Flow {
        let Some(link) = self.links.get_mut(&id) else { return Flow::Idle };
        let progress: Vec<_> = link.sockets().map(Socket::progress).collect();
        let flows = link.gauges.iter_mut().zip(progress);
        let flows = flows.map(|(gauge, (written, taken))| gauge.read(written, || taken));
        // Bulk data is not taken until its frame has come, so it may wait while frames move.
        let worse =
            |frames: Flow, bulk| if frames == Flow::Moving { frames } else { frames.max(bulk) };
        let flow = flows.reduce(worse).unwrap_or(Flow::Idle);
        // These sockets can hold less than a frame, so an answer may take many of the peer's polls.
        if std::mem::take(&mut link.heard) { flow.max(Flow::Moving) } else { flow }
    }

    fn close(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(&id) {
            link.end("the link was closed");
        }
    }

    fn shut_down(&mut self) -> bool {
        self.links.clear();
        true
    }
}
