//! A context's links, behind the transport trait.
//!
//! A poll looks only at the *watched* links. One that stays quiet asks its writer to ring the context's
//! bell, is watched a while longer for a record that was already on its way, and is then left alone. The
//! protocol's sweep looks at it too, so a bell that a peer has spoiled only delays.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use weftline_transport::{Action, Flow, LinkId, NAP, Reach, Sink, Sleep, Transport, Work};

use crate::connection::{Connection, LONGEST_RECORD, View};
use crate::incoming::{Incoming, Scratch};
use crate::outgoing::Outgoing;
use crate::ring::{HEADER_LEN, LINE, Words};
use crate::wake::{BELL_BIT, DROWSY, WANTS_ROOM, WISHES};
use crate::{Bell, Place, gate};

/// Few enough that a user who posts receives again after each poll keeps ahead of a stream.
const FRAMES_A_POLL: usize = 64;
/// Watching this many links costs no more than the bell.
const ALWAYS_WATCHED: usize = 4;
const QUIET_POLLS: u16 = 4096;
/// How long a peer that is inside our memory as the link ends is given to leave.
const LONGEST_VISIT: Duration = Duration::from_millis(250);

struct Ending {
    reason: String,
    /// Nothing past this was in the ring when it began to end.
    last: u64,
    /// When it was first seen to wait for the peer to leave our memory.
    since: Option<Duration>,
}

struct Link {
    connection: Connection,
    outgoing: Outgoing,
    incoming: Incoming,
    /// The polls since it last had anything to do, while many are watched.
    quiet: u16,
    watched: bool,
    /// What its writer has been told, since the word in the ring is not to be trusted.
    wishes: u16,
    ending: Option<Box<Ending>>,
}

impl Link {
    /// Changes the wishes under `mask`.
    fn wish(&mut self, mask: u64, value: u64) {
        let wishes = u64::from(self.wishes) & !mask | value;
        if u64::from(std::mem::replace(&mut self.wishes, wishes as u16)) != wishes {
            self.connection.inbound.store(WISHES, wishes, Relaxed);
        }
    }

    #[cold]
    fn end(&mut self, reason: &str) {
        gate::shut(&self.connection.inbound);
        self.outgoing.close();
        let last = self.incoming.reader.position + View::LAP as u64;
        self.ending
            .get_or_insert_with(|| Box::new(Ending { reason: reason.into(), last, since: None }));
    }

    #[inline(always)]
    fn watch(&mut self, id: LinkId, watched: &mut Vec<LinkId>) {
        if self.quiet >= QUIET_POLLS {
            self.wake(id, watched);
        }
    }

    #[cold]
    fn wake(&mut self, id: LinkId, watched: &mut Vec<LinkId>) {
        self.quiet = 0;
        self.wish(BELL_BIT, 0);
        if !std::mem::replace(&mut self.watched, true) {
            watched.push(id);
        }
    }

    /// Takes records out of `budget`. Returns whether there were any.
    #[inline(always)]
    fn receive(
        &mut self,
        id: LinkId,
        budget: &mut usize,
        scratch: &mut Scratch,
        sink: &mut impl Sink,
    ) -> bool {
        let mut any = false;
        while let Some(record) = self.incoming.peek(&self.connection) {
            any = true;
            let cost = self.incoming.take((id, record), &mut self.connection, scratch, sink);
            if record.len <= LINE - HEADER_LEN {
                self.outgoing.expect_reply(&self.connection);
            }
            *budget = budget.saturating_sub(cost.unwrap_or(0));
            if cost.is_none() || *budget == 0 {
                break;
            }
        }
        if any {
            self.connection.announce_room();
        }
        any
    }

    #[inline(never)]
    fn work(&mut self, id: LinkId, sink: &mut impl Sink) {
        self.outgoing.report(id, &self.connection, sink);
        if let Some(reason) = self.incoming.fault.clone() {
            self.end(&reason);
        }
        match self.ending {
            None if self.outgoing.refused => self.end("it closed the link"),
            None => self.outgoing.resume(&self.connection),
            Some(_) => {}
        }
    }

    /// Whether an ending link has delivered all that it had, and has waited for its peer to leave.
    #[cold]
    fn is_over(&mut self, id: LinkId, received: bool, sink: &mut impl Sink) -> bool {
        let Some(ending) = &mut self.ending else { return false };
        if received && self.incoming.reader.position < ending.last {
            return false;
        }
        if gate::is_occupied(&self.connection.inbound) && self.connection.rope.handle.is_held() {
            let now = sink.now();
            if now - *ending.since.get_or_insert(now) < LONGEST_VISIT {
                return false;
            }
            sink.still_inside(id);
        }
        self.outgoing.report(id, &self.connection, sink);
        self.incoming.fail(sink);
        self.outgoing.fail(sink);
        sink.closed(id, &ending.reason);
        true
    }
}

/// One context's links to others on its host.
pub struct Shm {
    links: Vec<Option<Box<Link>>>,
    watched: Vec<LinkId>,
    /// How many links there are, watched or not.
    count: usize,
    bell: Option<Arc<Bell>>,
    scratch: Box<Scratch>,
    /// Whether every link is drowsy, and when a sleep first found that the newest was.
    all_drowsy: bool,
    drowsy_since: Option<Duration>,
    /// The links that have asked to hear of room.
    wanting: Vec<LinkId>,
}

impl Default for Shm {
    fn default() -> Self {
        let (links, watched, count, bell, all_drowsy, drowsy_since, wanting) = Default::default();
        let scratch = Box::new([0; LONGEST_RECORD]);
        Self { links, watched, count, bell, scratch, all_drowsy, drowsy_since, wanting }
    }
}

impl Shm {
    #[inline(always)]
    fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id as usize)?.as_deref_mut()
    }

    /// Posts a push whose bytes the peer can map.
    ///
    /// # Safety
    ///
    /// As for [`Transport::post`]. The place must be that of the segment's first byte.
    pub unsafe fn push(&mut self, id: LinkId, work: Work, place: Option<Place>) {
        let link = self.links[id as usize].as_mut().expect("the link can post");
        // SAFETY: the caller makes the same promises.
        unsafe { link.outgoing.push(work, place) };
        link.watch(id, &mut self.watched);
    }

    /// Whether the peer had closed the link when something was published.
    #[inline(always)]
    pub fn was_refused(&mut self, id: LinkId) -> bool {
        self.link(id).is_none_or(|link| link.outgoing.refused)
    }

    /// Returns whether the peer's mapped memory may be used until [`leave`](Self::leave). If not, the peer
    /// has closed the link.
    #[inline(always)]
    pub fn enter(&mut self, id: LinkId) -> bool {
        self.link(id)
            .is_some_and(|link| link.ending.is_none() && gate::enter(&link.connection.outbound))
    }

    /// Ends what [`enter`](Self::enter) began.
    #[inline(always)]
    pub fn leave(&mut self, id: LinkId) {
        if let Some(link) = self.link(id) {
            gate::leave(&link.connection.outbound);
        }
    }

    #[cold]
    fn answer_bell(&mut self) {
        let bits = self.bell.as_ref().map_or(0, |bell| bell.marks().swap(0, Acquire));
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            for (id, link) in (0..).zip(&mut self.links).skip(bit).step_by(64) {
                if let Some(link) =
                    link.as_mut().filter(|it| it.incoming.peek(&it.connection).is_some())
                {
                    link.watch(id, &mut self.watched);
                }
            }
        }
    }
}

impl Transport for Shm {
    type Connection = Connection;
    const REACH: Reach = Reach::Stream;

    fn attach(&mut self, id: LinkId, connection: Connection) {
        self.links.resize_with(self.links.len().max(id as usize + 1), || None);
        assert!(self.links[id as usize].is_none(), "the link is in use");
        self.bell.get_or_insert_with(|| Arc::clone(&connection.bell));
        let (outgoing, incoming) = (Outgoing::new(), Incoming::default());
        let link = Link {
            connection,
            outgoing,
            incoming,
            quiet: 0,
            watched: true,
            wishes: 0,
            ending: None,
        };
        self.links[id as usize] = Some(Box::new(link));
        self.count += 1;
        self.all_drowsy = false;
        self.watched.reserve(self.count - self.watched.len());
        self.watched.push(id);
    }

    #[inline(always)]
    fn frame(&mut self, id: LinkId, len: usize, awaited: bool) -> Option<&mut [u8]> {
        let link = self.link(id)?;
        link.outgoing.frame(&link.connection, len, awaited)
    }

    #[inline(always)]
    fn send(
        &mut self,
        id: LinkId,
        len: usize,
        awaited: bool,
        now: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(Some(link)) = self.links.get_mut(id as usize) else { return false };
        let Some(space) = link.outgoing.frame(&link.connection, len, awaited) else { return false };
        fill(space);
        if now {
            link.outgoing.submit(&link.connection);
            link.watch(id, &mut self.watched);
        }
        true
    }

    #[inline]
    fn can_post(&self, id: LinkId) -> bool {
        matches!(self.links.get(id as usize), Some(Some(_)))
    }

    unsafe fn post(&mut self, id: LinkId, work: Work) {
        match work.action {
            // SAFETY: the caller makes the same promise.
            Action::Push => unsafe { self.push(id, work, None) },
            // SAFETY: as above.
            Action::Pull => unsafe {
                self.link(id).expect("the link can post").incoming.pull(work)
            },
            _ => unreachable!("a stream has no native RMA"),
        }
    }

    #[inline(always)]
    fn submit(&mut self, id: LinkId) {
        let link = self.links.get_mut(id as usize).and_then(Option::as_deref_mut);
        if let Some(link) = link.filter(|link| link.ending.is_none()) {
            link.outgoing.submit(&link.connection);
            link.watch(id, &mut self.watched);
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        if self.count == 0 {
            return;
        }
        let is_rung = |bell: &Arc<Bell>| bell.marks().load(Relaxed) != 0;
        if self.count > self.watched.len() && self.bell.as_ref().is_some_and(is_rung) {
            self.answer_bell();
        }
        let (mut position, mut budget, crowded) = (0, FRAMES_A_POLL, self.count > ALWAYS_WATCHED);
        while let Some(&id) = self.watched.get(position) {
            let link = self.links[id as usize].as_deref_mut().expect("a watched link exists");
            let received = link.receive(id, &mut budget, &mut self.scratch, sink);
            let busy = link.outgoing.is_busy() | link.incoming.fault.is_some();
            position += 1;
            if !(busy | crowded) && budget > 0 {
                continue;
            }
            if busy {
                link.work(id, sink);
            }
            if link.ending.is_some() {
                if link.is_over(id, received, sink) {
                    (self.links[id as usize], self.count, position) =
                        (None, self.count - 1, position - 1);
                    self.watched.remove(position);
                }
            } else if received || busy {
                link.watch(id, &mut self.watched);
                link.quiet = 0;
            } else if crowded {
                link.quiet += 1;
                if link.quiet == QUIET_POLLS {
                    link.wish(BELL_BIT, u64::from(id % 64) + 1);
                } else if link.quiet == 2 * QUIET_POLLS {
                    (link.watched, position) = (false, position - 1);
                    self.watched.remove(position);
                }
            }
            if budget == 0 {
                return self.watched.rotate_left(position);
            }
        }
    }

    fn settle(&mut self, id: LinkId) -> bool {
        self.submit(id);
        self.link(id).is_none_or(|link| link.ending.is_some() || link.outgoing.is_settled())
    }

    fn flow(&mut self, id: LinkId) -> Flow {
        let Some(Some(link)) = self.links.get_mut(id as usize) else { return Flow::Idle };
        link.connection.source.forget_freed_pools();
        if link.incoming.peek(&link.connection).is_some() {
            link.watch(id, &mut self.watched);
        }
        link.outgoing.flow(&link.connection)
    }

    fn close(&mut self, id: LinkId) {
        if let Some(Some(link)) = self.links.get_mut(id as usize) {
            link.end("the link was closed");
            link.watch(id, &mut self.watched);
        }
    }

    fn shut_down(&mut self) -> bool {
        self.links.drain(..).flatten().for_each(|link| gate::shut(&link.connection.inbound));
        (self.watched, self.count) = (Vec::new(), 0);
        true
    }
}

impl Sleep for Shm {
    fn arm(&mut self, blocked: bool) -> std::io::Result<Option<BorrowedFd<'_>>> {
        if self.count == 0 {
            return Ok(None);
        }
        self.disarm();
        if !std::mem::replace(&mut self.all_drowsy, true) {
            self.links.iter_mut().flatten().for_each(|link| link.wish(DROWSY, DROWSY));
            self.drowsy_since = None;
        }
        let Self { links, watched, wanting, .. } = self;
        let is_busy =
            |id: &LinkId| links[*id as usize].as_ref().is_some_and(|it| it.outgoing.is_busy());
        match blocked {
            true => wanting.extend(0..links.len() as LinkId),
            false => wanting.extend(watched.iter().copied().filter(is_busy)),
        }
        for &id in &*wanting {
            links[id as usize].iter_mut().for_each(|link| link.wish(WANTS_ROOM, WANTS_ROOM));
        }
        self.bell.as_ref().map(|bell| bell.fall_asleep()).transpose()
    }

    fn rest(&mut self, now: Duration) -> Duration {
        let has_work = |&id: &LinkId| {
            let link = self.links[id as usize].as_deref().expect("a watched link exists");
            link.incoming.peek(&link.connection).is_some()
                || link.incoming.fault.is_some()
                || link.ending.is_some()
                || link.outgoing.has_news()
                || (link.outgoing.is_busy() && u64::from(link.wishes) & WANTS_ROOM == 0)
        };
        if self.count == 0 {
            Duration::MAX
        } else if !self.all_drowsy || self.watched.iter().any(has_work) {
            Duration::ZERO
        } else if now - *self.drowsy_since.get_or_insert(now) < NAP {
            // A writer that had not seen the wish has not fenced, so its record may show late.
            NAP
        } else {
            Duration::MAX
        }
    }

    fn disarm(&mut self) {
        self.bell.iter().for_each(|bell| bell.wake_up());
        for id in self.wanting.drain(..) {
            if let Some(Some(link)) = self.links.get_mut(id as usize) {
                link.wish(WANTS_ROOM, 0);
            }
        }
    }
}
