//! A context's TCP links, behind the transport trait.

use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use weftline_transport::{Action, Flow, LinkId, Reach, Sink, Sleep, Transport, Work};

use crate::bulk::{Direction, Step};
use crate::link::{self, Link};
use crate::outbox::Chunks;
use crate::ring::{Event, Ring};
use crate::{Error, Io, IoInfo};

const COMPLETIONS_A_POLL: usize = 64;
/// Few enough that a user who posts receives again after each poll keeps ahead of a stream.
const FRAMES_A_POLL: usize = 128;
/// How many polls in a row try a hot link in vain before it is left to the ring.
const HOT_POLLS: u16 = 512;
/// More bytes at once than this are a stream, which a reader that spins on the socket would only slow.
const HOT_LEN: usize = 512;

/// The link that brought the latest bytes. It is *hot* if it brought those before them too.
#[derive(Default)]
struct Latest {
    link: LinkId,
    hot_polls: u16,
    /// The last poll got bytes from it, so this one is the ring's.
    passed_ring: bool,
}

/// One context's TCP links. It works only on the thread that made it.
pub struct Tcp {
    ring: Ring,
    links: Vec<Option<Link>>,
    /// The links that have something to do, so that idle ones cost a poll nothing.
    busy: Vec<LinkId>,
    count: usize,
    chunks: Chunks,
    latest: Latest,
    step: Step,
    /// The links with sockets that are new since it was last armed. `None` means all of them.
    fresh: Option<Vec<LinkId>>,
}

impl Tcp {
    /// Opens the transport on the calling thread, with its receive buffers on `node`.
    /// Unless one of them is `required`, it uses io_uring if it can and epoll if not.
    pub fn open(node: Option<usize>, required: Option<Io>) -> Result<Self, Error> {
        let ring = Ring::new(node, required)?;
        Ok(Self {
            ring,
            links: Vec::new(),
            busy: Vec::new(),
            count: 0,
            chunks: Chunks::new(),
            latest: Latest::default(),
            step: Step::new(false, true),
            fresh: None,
        })
    }

    /// Without any, a poll has nothing to do.
    #[inline]
    pub fn has_links(&self) -> bool {
        self.count > 0
    }

    /// What it runs on, and why.
    pub fn io(&self) -> &IoInfo {
        &self.ring.info
    }

    /// Gives a link the second connection that it [asked for](Sink::needs_bulk_lane).
    pub fn attach_bulk(&mut self, link: LinkId, stream: TcpStream) {
        if let Some(Some(state)) = self.links.get_mut(link as usize) {
            state.set_bulk(stream.into());
            list(&mut self.busy, state, link);
            self.note_socket(link);
        }
    }

    fn note_socket(&mut self, link: LinkId) {
        self.fresh.take_if(|fresh| fresh.len() > self.links.len());
        self.fresh.iter_mut().for_each(|fresh| fresh.push(link));
    }

    /// Tries the hot link, if there is one. Returns whether the ring can wait for the next poll.
    #[inline]
    fn read_hot_link(&mut self) -> bool {
        let latest = &mut self.latest;
        if latest.hot_polls == 0 || !self.busy.is_empty() || std::mem::take(&mut latest.passed_ring)
        {
            return false;
        }
        latest.hot_polls -= 1;
        let link = self.links.get_mut(latest.link as usize).and_then(Option::as_mut);
        latest.passed_ring = link.is_some_and(|link| link.read_ahead(&mut self.ring));
        latest.passed_ring
    }

    fn work(&mut self, sink: &mut impl Sink) {
        self.step = Step::new(sink.should_yield(), self.busy.len() == 1);
        self.busy.retain(|&id| {
            let slot = &mut self.links[id as usize];
            let link = slot.as_mut().expect("a listed link exists");
            link.listed = link.work(&mut self.ring.requests, &mut self.chunks, self.step, sink)
                && !link.is_over();
            let listed = link.listed;
            if let Some(link) = slot.take_if(|link| link.is_over()) {
                self.count -= 1;
                link.report_end(sink);
            }
            listed
        });
    }

    /// With no ring there are no completions to wait for, so every link ends at once.
    #[cold]
    fn lose_ring(&mut self, error: &std::io::Error, sink: &mut impl Sink) {
        self.busy.clear();
        (self.count, self.latest) = (0, Latest::default());
        self.ring.forget();
        for mut link in self.links.iter_mut().filter_map(Option::take) {
            link.end(format_args!("{} failed: {error}", self.ring.info.io));
            link.report_end(sink);
        }
    }
}

fn list(busy: &mut Vec<LinkId>, link: &mut Link, id: LinkId) {
    if !std::mem::replace(&mut link.listed, true) {
        busy.push(id);
    }
}

impl Transport for Tcp {
    type Connection = TcpStream;

    const REACH: Reach = Reach::Stream;

    fn attach(&mut self, link: LinkId, stream: TcpStream) {
        if self.links.len() <= link as usize {
            self.links.resize_with(link as usize + 1, || None);
        }
        self.count += 1;
        self.note_socket(link);
        self.links[link as usize] = Some(Link::new(link, stream.into(), &mut self.ring.requests));
    }

    #[inline]
    fn frame(&mut self, link: LinkId, len: usize, _awaited: bool) -> Option<&mut [u8]> {
        let link = self.links.get_mut(link as usize)?.as_mut()?;
        if !link.outbox.has_room(len) {
            link.send_frames(&mut self.ring.requests, &mut self.chunks);
        }
        let open = link.outbox.has_room(len) && link.ending.is_none();
        open.then(|| link.outbox.frame(len, &mut self.chunks))
    }

    #[inline]
    fn can_post(&self, link: LinkId) -> bool {
        matches!(self.links.get(link as usize), Some(Some(_)))
    }

    unsafe fn post(&mut self, link: LinkId, work: Work) {
        let state = self.links[link as usize].as_mut().expect("the link can post");
        let transfers = match work.action {
            Action::Push => &mut state.pushes,
            Action::Pull => &mut state.pulls,
            _ => unreachable!("TCP has no native RMA"),
        };
        // SAFETY: the caller makes the same promise.
        unsafe { transfers.push(work) };
        list(&mut self.busy, state, link);
    }

    #[inline]
    fn submit(&mut self, link: LinkId) {
        if let Some(Some(link)) = self.links.get_mut(link as usize) {
            link.send_frames(&mut self.ring.requests, &mut self.chunks);
            link.move_bulk(Direction::Out, self.step, &mut self.ring.requests);
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        if !self.read_hot_link()
            && let Err(error) = self.ring.enter()
        {
            return self.lose_ring(&error, sink);
        }
        let mut budget = FRAMES_A_POLL;
        for _ in 0..COMPLETIONS_A_POLL {
            let found = self.ring.next(|ring, name, event| {
                let id = link::owner(name);
                let Some(Some(link)) = self.links.get_mut(id as usize) else { return 0 };
                match event {
                    Event::Received { bytes, more } => {
                        let again = std::mem::replace(&mut self.latest.link, id) == id;
                        self.latest.hot_polls =
                            if again && bytes.len() <= HOT_LEN { HOT_POLLS } else { 0 };
                        link.receive(bytes, more, &mut budget, ring, sink)
                    }
                    Event::Ended(result) => {
                        link.request_ended(name, result, ring);
                        list(&mut self.busy, link, id);
                        0
                    }
                }
            });
            if !found || budget == 0 {
                break;
            }
        }
        if !self.busy.is_empty() {
            self.work(sink);
        }
    }

    fn settle(&mut self, link: LinkId) -> bool {
        !matches!(self.links.get(link as usize), Some(Some(link)) if !link.is_settled())
    }

    fn flow(&mut self, link: LinkId) -> Flow {
        self.links.get_mut(link as usize).and_then(Option::as_mut).map_or(Flow::Idle, Link::flow)
    }

    fn retries(&self, link: LinkId) -> u64 {
        self.links.get(link as usize).and_then(Option::as_ref).map_or(0, Link::retries)
    }

    fn close(&mut self, link: LinkId) {
        if let Some(Some(link)) = self.links.get_mut(link as usize) {
            link.end("the link was closed");
        }
    }

    fn shut_down(&mut self) -> bool {
        self.busy.clear();
        self.ring.forget();
        self.links.drain(..).flatten().for_each(|mut link| link.end(""));
        true
    }
}

impl Sleep for Tcp {
    fn arm(&mut self, _blocked: bool) -> std::io::Result<Option<BorrowedFd<'_>>> {
        self.latest.hot_polls = 0;
        if !self.has_links() {
            return Ok(None);
        }
        let fresh = self.fresh.get_or_insert_with(|| (0..self.links.len() as LinkId).collect());
        let links = fresh.iter().filter_map(|&id| self.links.get(id as usize)?.as_ref());
        let descriptor = self.ring.arm(links.flat_map(Link::sockets).map(AsFd::as_fd))?;
        fresh.clear();
        Ok(Some(descriptor))
    }

    fn rest(&mut self, _now: Duration) -> Duration {
        let is_idle = !self.has_links() || (self.busy.is_empty() && self.ring.is_idle());
        if is_idle { Duration::MAX } else { Duration::ZERO }
    }

    fn disarm(&mut self) {
        self.ring.disarm();
    }
}
