//! One connection: what is on its way in each direction, and what has arrived.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use crate::{Machine, Traffic};

pub(crate) enum Segment {
    Open,
    Bytes(Vec<u8>),
    End,
    Reset(ErrorKind),
}

pub(crate) struct End {
    /// `None` for an address that no machine has.
    pub(crate) machine: Option<Machine>,
    pub(crate) address: SocketAddr,
    /// What it has sent and the other host has not taken, each with the time that it is due.
    pub(crate) outgoing: VecDeque<(Duration, Segment)>,
    /// The bytes that it has written, and those of them that the other host has taken.
    pub(crate) written: u64,
    pub(crate) taken: u64,
    /// The first of those bytes, on a control connection.
    pub(crate) opening: Vec<u8>,
    pub(crate) unread: VecDeque<u8>,
    /// The other end will send no more.
    pub(crate) ended: bool,
    pub(crate) failure: Option<ErrorKind>,
    /// It takes and sends no more. What has arrived can still be read.
    pub(crate) shut: bool,
    /// Whether a socket, or a listener's backlog, has it.
    pub(crate) held: bool,
    /// What its socket's owner calls it.
    pub(crate) label: usize,
}

impl End {
    pub(crate) fn new(machine: Option<Machine>, address: SocketAddr, held: bool) -> Self {
        let (outgoing, written, taken, opening, unread, ended, failure, shut) = Default::default();
        Self {
            machine,
            address,
            outgoing,
            written,
            taken,
            opening,
            unread,
            ended,
            failure,
            shut,
            held,
            label: 0,
        }
    }

    /// Throws away what it has not got across, and tells the other end.
    pub(crate) fn abort(&mut self, due: Duration, kind: ErrorKind) {
        self.outgoing.clear();
        self.outgoing.push_back((due, Segment::Reset(kind)));
        self.failure.get_or_insert(kind);
    }

    pub(crate) fn has_news(&self) -> bool {
        !self.unread.is_empty() || self.ended || self.failure.is_some()
    }
}

pub(crate) struct Connection {
    /// The dialler's end is first.
    pub(crate) ends: [End; 2],
    pub(crate) traffic: Traffic,
    /// Whether it carries a link's bulk data rather than its frames.
    pub(crate) bulk: bool,
    /// The size of each send buffer and each receive buffer.
    pub(crate) buffer_len: usize,
}

impl Connection {
    /// The end `side`, and the other.
    pub(crate) fn sides(&mut self, side: usize) -> (&mut End, &mut End) {
        let [first, second] = &mut self.ends;
        if side == 0 { (first, second) } else { (second, first) }
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.ends.iter().all(|end| end.outgoing.is_empty())
    }

    /// Lands the next segment from `side`, if it is due and there is room. An `Open` is returned.
    pub(crate) fn land(&mut self, side: usize, now: Duration) -> Option<Landed> {
        let buffer_len = self.buffer_len;
        let (from, to) = self.sides(side);
        let blocked = to.unread.len() >= buffer_len && !to.shut;
        match from.outgoing.front()? {
            (due, _) if *due > now => return None,
            (_, Segment::Bytes(_)) if blocked => return None,
            _ => {}
        }
        match from.outgoing.pop_front()?.1 {
            Segment::Open => return Some(Landed::Open),
            Segment::Bytes(_) if to.failure.is_some() => {}
            Segment::Bytes(_) if to.shut => to.abort(now, ErrorKind::ConnectionReset),
            Segment::Bytes(bytes) => {
                from.taken += bytes.len() as u64;
                to.unread.extend(&bytes);
            }
            Segment::End => to.ended = true,
            Segment::Reset(kind) => {
                to.failure.get_or_insert(kind);
                to.outgoing.retain(|(_, segment)| matches!(segment, Segment::Reset(_)));
            }
        }
        Some(Landed::Other)
    }
}

pub(crate) enum Landed {
    Open,
    Other,
}
