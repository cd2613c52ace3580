//! A context's links on one port, behind the transport trait.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use foldhash::HashMap;
use weftline_transport::{Action, Flow, LinkId, Port, Reach, Sink, Sleep, Transport, Work};

use crate::Micros;
use crate::link::{Link, Path};
use crate::packet::Header;
use crate::supplies::Supplies;

/// While packets keep coming, the clock is read only once in this many polls.
const POLLS_A_READING: u8 = 8;
/// A busy port may never be empty, but in this many polls it has given all that it held.
const POLLS_TO_DRAIN: u8 = 64;

/// The room for alarms that outlasts a burst.
const ALARMS_KEPT: usize = 1024;

struct Entry<A> {
    link: Link<A>,
    /// Whether it is among the links that have work, and those that need the time.
    listed: bool,
    timed: bool,
    /// When its timer is due, or zero.
    alarm: Micros,
    /// The polls since it began to end.
    polls_ending: u8,
}

/// The links that need attention.
#[derive(Default)]
struct Agenda {
    listed: VecDeque<LinkId>,
    timed: Vec<LinkId>,
}

impl Agenda {
    #[inline]
    fn list<A>(&mut self, id: LinkId, entry: &mut Entry<A>) {
        if !std::mem::replace(&mut entry.listed, true) {
            self.listed.push_back(id);
        }
    }

    #[inline]
    fn time<A>(&mut self, id: LinkId, entry: &mut Entry<A>) {
        if !std::mem::replace(&mut entry.timed, true) {
            self.timed.push(id);
        }
    }
}

/// One context's reliable links over a datagram port.
pub struct Reliable<P: Port> {
    port: P,
    links: Vec<Option<Box<Entry<P::Address>>>>,
    by_cookie: HashMap<u64, LinkId>,
    agenda: Agenda,

    /// It can hold alarms that have been moved, which are thrown out as they come up.
    alarms: BinaryHeap<Reverse<(Micros, LinkId)>>,
    supplies: Supplies,
    longest_timeout: Micros,
    polls_unread: u8,
    /// Whether the last poll left the port empty.
    emptied: bool,
    was_used: bool,
}

impl<P: Port> Reliable<P> {
    /// A transport with no links. However often it backs off, a link probes within `longest_timeout`.
    pub fn new(port: P, longest_timeout: Duration) -> Self {
        Self {
            port,
            links: Vec::new(),
            by_cookie: HashMap::default(),
            agenda: Agenda::default(),

            alarms: BinaryHeap::with_capacity(ALARMS_KEPT),
            supplies: Supplies::default(),
            longest_timeout: longest_timeout.as_micros() as Micros,
            polls_unread: 0,
            emptied: true,
            was_used: false,
        }
    }

    /// Sends the acknowledgements that would otherwise wait for the next poll.
    pub fn acknowledge(&mut self) {
        for &id in &self.agenda.listed {
            if let Some(entry) = &mut self.links[id as usize] {
                entry.link.acknowledge(&mut self.port);
                if entry.link.owes_ack {
                    break;
                }
            }
        }
        self.port.ring();
    }

    /// Returns whether it sent anything, and whether the port had room for all.
    #[inline]
    fn send(&mut self, id: LinkId) -> (bool, bool) {
        let Some(Some(entry)) = self.links.get_mut(id as usize) else { return (false, true) };
        let (sent, had_room) = entry.link.send(&mut self.port);
        if sent {
            self.agenda.time(id, entry);
        }
        if !had_room {
            self.agenda.list(id, entry);
        }
        (sent, had_room)
    }

    /// Links take turns, and once the port is full the rest keep their places for the next poll. So a
    /// poll is short however many are waiting. Returns whether it was full.
    fn work(&mut self, sink: &mut impl Sink) -> bool {
        let mut is_full = false;
        for _ in 0..self.agenda.listed.len() {
            if is_full {
                break;
            }
            let id = self.agenda.listed.pop_front().expect("it was counted");
            let Some(entry) = &mut self.links[id as usize] else { continue };
            entry.listed = false;
            let waited = entry.link.is_waiting();
            if waited {
                entry.link.retry(id, &mut self.supplies, sink);
            }
            let (sent, had_room) = self.send(id);
            let entry = self.links[id as usize].as_mut().expect("it was just seen");
            entry.link.acknowledge(&mut self.port);
            is_full = !had_room || entry.link.owes_ack;
            entry.link.tidy(&mut self.supplies);
            let is_ending = entry.link.ending.is_some();
            entry.polls_ending = entry.polls_ending.saturating_add(is_ending.into());
            let drained = self.emptied || entry.polls_ending > POLLS_TO_DRAIN;
            if entry.polls_ending > 1 && drained && !waited {
                self.remove(id, sink);
            } else if is_ending || entry.link.owes_ack || entry.link.is_waiting() {
                self.agenda.list(id, entry);
            }
            // One that got no room has not had its turn.
            if is_full && !sent && self.agenda.listed.back() == Some(&id) {
                self.agenda.listed.rotate_right(1);
            }
        }
        self.port.ring();
        is_full
    }

    #[cold]
    fn remove(&mut self, id: LinkId, sink: &mut impl Sink) {
        let entry = self.links[id as usize].take().expect("an ending link exists");
        self.by_cookie.remove(&entry.link.cookie);
        self.port.retire(entry.link.report_end(id, &mut self.supplies, sink));
        // Only a link's sweep trims them.
        if self.by_cookie.is_empty() {
            self.supplies = Supplies::default();
        }
    }

    /// Returns whether anything came.
    #[inline]
    fn receive(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        let received = self.port.receive(|bytes| {
            any = true;
            let Some(packet) = Header::decode(bytes) else { return };
            let Some(&id) = self.by_cookie.get(&packet.0.cookie) else { return };
            let entry = self.links[id as usize].as_mut().expect("a link with a cookie exists");
            if entry.link.receive(id, packet, &mut self.supplies, sink) {
                self.agenda.time(id, entry);
            }
            self.agenda.list(id, entry);
        });
        self.emptied = received != Ok(false);
        if let Err(reason) = received {
            (0..self.links.len() as LinkId).for_each(|id| self.end(id, &reason));
        }
        any
    }

    #[cold]
    fn end(&mut self, id: LinkId, reason: &str) {
        if let Some(Some(entry)) = self.links.get_mut(id as usize) {
            entry.link.end(reason);
            self.agenda.list(id, entry);
        }
    }

    fn keep_time(&mut self, now: Micros) {
        while let Some(&Reverse((due, id))) = self.alarms.peek().filter(|it| it.0.0 <= now) {
            self.alarms.pop();
            if let Some(entry) = self.links[id as usize].as_mut().filter(|it| it.alarm == due) {
                entry.alarm = 0;
                self.agenda.time(id, entry);
            }
        }
        if self.alarms.is_empty() {
            self.alarms.shrink_to(ALARMS_KEPT);
        }
        while let Some(id) = self.agenda.timed.pop() {
            let Some(entry) = &mut self.links[id as usize] else { continue };
            entry.timed = false;
            let (again, resends) = entry.link.on_time(now, self.longest_timeout);
            if let Some(due) = again.filter(|&due| entry.alarm == 0 || due < entry.alarm) {
                entry.alarm = due;
                self.alarms.push(Reverse((due, id)));
            }
            if resends {
                self.agenda.list(id, entry);
            }
        }
    }
}

impl<P: Port> Transport for Reliable<P> {
    type Connection = Path<P::Address>;

    const REACH: Reach = Reach::Stream;

    fn attach(&mut self, id: LinkId, path: Path<P::Address>) {
        self.links.resize_with(self.links.len().max(id as usize + 1), || None);
        assert!(self.links[id as usize].is_none(), "the link is in use");
        // A port without links is not polled, and an old fault of its own must not end this one.
        if self.by_cookie.is_empty() && self.was_used {
            let _ = (0..POLLS_TO_DRAIN).any(|_| self.port.receive(|_| {}) != Ok(false));
        }
        self.was_used = true;
        self.by_cookie.insert(path.cookies[0], id);
        let count = self.by_cookie.len();
        self.agenda.listed.reserve(count.saturating_sub(self.agenda.listed.len()));
        self.agenda.timed.reserve(count.saturating_sub(self.agenda.timed.len()));
        let link = Link::new(path);
        let entry = Entry { link, listed: false, timed: false, alarm: 0, polls_ending: 0 };
        self.links[id as usize] = Some(Box::new(entry));
    }

    #[inline]
    fn frame(&mut self, id: LinkId, len: usize, _awaited: bool) -> Option<&mut [u8]> {
        let entry =
            self.links.get_mut(id as usize)?.as_mut().filter(|it| it.link.ending.is_none())?;
        entry.link.room(&mut self.supplies).outgoing.frame(len)
    }

    #[inline]
    fn can_post(&self, id: LinkId) -> bool {
        matches!(self.links.get(id as usize), Some(Some(_)))
    }

    unsafe fn post(&mut self, id: LinkId, work: Work) {
        let entry = self.links[id as usize].as_mut().expect("the link can post");
        let room = entry.link.room(&mut self.supplies);
        match work.action {
            // SAFETY: the caller makes the same promise.
            Action::Push => unsafe { room.outgoing.push(work) },
            // SAFETY: as above.
            Action::Pull => unsafe { room.incoming.pull(work) },
            _ => unreachable!("a stream has no native RMA"),
        }
    }

    #[inline]
    fn submit(&mut self, id: LinkId) {
        self.send(id);
        self.port.ring();
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        if self.by_cookie.is_empty() {
            return;
        }
        // A bare acknowledgement has waited since the last poll, in the hope of data to ride on.
        let was_full = !self.agenda.listed.is_empty() && self.work(sink);
        let any = self.receive(sink);
        // The room that has just come free is for those in line, not for the next to submit.
        if was_full {
            self.work(sink);
        }
        if !(self.agenda.timed.is_empty() && self.alarms.is_empty()) {
            self.polls_unread += 1;
            if !any || self.polls_unread == POLLS_A_READING {
                self.polls_unread = 0;
                self.keep_time(sink.now().as_micros() as Micros + 1);
            }
        }
    }

    fn settle(&mut self, id: LinkId) -> bool {
        let Some(Some(entry)) = self.links.get_mut(id as usize) else { return true };
        let has_left = entry.link.take_leave(&mut self.port);
        self.port.ring();
        entry.link.is_settled() && (entry.link.ending.is_some() || has_left)
    }

    fn flow(&mut self, id: LinkId) -> Flow {
        self.supplies.trim(self.by_cookie.len());
        let entry = self.links.get_mut(id as usize).and_then(Option::as_mut);
        entry.map_or(Flow::Idle, |entry| entry.link.flow())
    }

    fn retries(&self, id: LinkId) -> u64 {
        let entry = self.links.get(id as usize).and_then(Option::as_ref);
        entry.map_or(0, |entry| entry.link.retries.into())
    }

    fn close(&mut self, id: LinkId) {
        self.end(id, "the link was closed");
    }

    fn shut_down(&mut self) -> bool {
        self.by_cookie.clear();
        self.agenda = Agenda::default();
        self.alarms.clear();
        // The port has only copies, so no lent memory is in its hands.
        self.links.drain(..).flatten().for_each(|entry| self.port.retire(entry.link.address));
        true
    }
}

impl<P: Port + Sleep> Sleep for Reliable<P> {
    fn arm(&mut self, blocked: bool) -> std::io::Result<Option<BorrowedFd<'_>>> {
        if self.by_cookie.is_empty() { Ok(None) } else { self.port.arm(blocked) }
    }

    fn rest(&mut self, now: Duration) -> Duration {
        if self.by_cookie.is_empty() {
            return Duration::MAX;
        }
        if !(self.emptied && self.agenda.listed.is_empty() && self.agenda.timed.is_empty()) {
            return Duration::ZERO;
        }
        let until = |due: Micros| Duration::from_micros(due).saturating_sub(now);
        self.alarms.peek().map_or(Duration::MAX, |alarm| until(alarm.0.0)).min(self.port.rest(now))
    }
}
