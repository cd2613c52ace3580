//! A context's transports behind one safe face, with static dispatch.
//!
//! Memory that a transport works on is *lent*: its payload moves in here, and comes out again only
//! when the transport has let go. That is what lets the protocol do without `unsafe`.

use std::sync::{Arc, Once};
use std::time::Duration;

use weftline_reliable::Reliable;
use weftline_shm::{Place, Shm};
use weftline_transport::frame::MAX_LEN;
use weftline_transport::{
    Action, Flow, LinkId, Outcome, Reach, Remote, Segment, Sink, Sleep, Transport, Work,
};
use weftline_uring::Tcp;
use weftline_verbs::{Device, Rc, Ud};

use crate::endpoint::Shared;
use crate::mailbox::{Connection, Stream, Verbs};
use crate::platform::Platform;
use crate::protocol::{PlainMessage, Protocol, Purpose};
use crate::slab::Slab;
use crate::sleep::Bed;
use crate::{Error, Io, IoInfo, LinkKind, Payload, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Carrier {
    None,
    Shm,
    Tcp,
    Rc,
    Ud,
    #[cfg(feature = "sim")]
    Simulated,
}

/// A link, as its transport knows it.
#[derive(Clone, Copy)]
pub(crate) struct Wire {
    id: LinkId,
    carrier: Carrier,
}

impl Wire {
    /// For a link that has no transport yet. It takes no frames.
    pub(crate) const NONE: Self = Self { id: 0, carrier: Carrier::None };

    #[inline]
    pub(crate) fn is_native(self) -> bool {
        let reach = if self.carrier == Carrier::Rc { Rc::REACH } else { Tcp::REACH };
        reach == Reach::Native
    }

    /// Whether a relay on its path could acknowledge bytes that never reach the peer.
    pub(crate) fn is_socket(self) -> bool {
        !matches!(self.carrier, Carrier::Shm | Carrier::Rc | Carrier::Ud)
    }

    #[inline]
    pub(crate) fn is_shm(self) -> bool {
        self.carrier == Carrier::Shm
    }

    /// Whether the transport says when frames have reached the peer's host, and whether an access can
    /// take effect without passing through the peer's context.
    #[inline]
    pub(crate) fn is_direct(self) -> bool {
        matches!(self.carrier, Carrier::Shm | Carrier::Rc)
    }
}

/// Calls the transport that carries `wire`.
macro_rules! on {
    ($wires:expr, $wire:expr, $transport:ident => $call:expr, else $otherwise:expr) => {
        match ($wire.carrier, &mut $wires.tcp, &mut $wires.rc) {
            (Carrier::Shm, ..) => {
                let $transport = &mut $wires.shm;
                $call
            }
            (Carrier::Tcp, Some($transport), _) => $call,
            (Carrier::Rc, _, Some($transport)) => $call,
            (Carrier::Ud, ..) => match &mut $wires.ud {
                Some($transport) => $call,
                None => $otherwise,
            },
            #[cfg(feature = "sim")]
            (Carrier::Simulated, ..) => match &mut $wires.simulated {
                Some($transport) => $call,
                None => $otherwise,
            },
            _ => $otherwise,
        }
    };
}

struct Loan {
    payload: Payload,
    purpose: Purpose,
    /// The work on it that has not finished, and the worst outcome of that which has.
    outstanding: usize,
    outcome: Outcome,
}

/// How a payload is to be used.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    /// Its first `len` bytes, which may be none.
    pub(crate) len: usize,
    pub(crate) fills: bool,
    /// Whether more than one piece of work will name those bytes.
    pub(crate) in_pieces: bool,
}

/// A loan to which work is being added. It needs at least one piece.
pub(crate) struct Lending<'w> {
    wires: &'w mut Wires,
    wire: Wire,
    token: u32,
    segment: Segment,
    /// Where the peer can map it.
    place: Option<Place>,
    fills: bool,
}

impl Lending<'_> {
    /// Starts `action` on `len` bytes at `offset` in the payload. With none, any result is dropped.
    #[inline]
    pub(crate) fn post(&mut self, action: Action, offset: usize, len: usize) {
        let reads = matches!(action, Action::Write(_) | Action::WriteNotify(..) | Action::Push);
        assert!(len == 0 || reads || self.fills);
        if offset.checked_add(len).is_none_or(|end| end > self.segment.len) {
            return self.post_parts(action, offset, len);
        }
        let segment =
            Segment { start: self.segment.start.wrapping_add(offset), len, ..self.segment };
        let (wire, work) = (self.wire, Work { action, segment, token: self.token });
        self.wires.loans[self.token].outstanding += 1;
        if let Some(place) = self.place.filter(|_| action == Action::Push) {
            let place = Place { offset: place.offset + offset as u64, ..place };
            // SAFETY: as below, and the place is the segment's.
            return unsafe { self.wires.shm.push(wire.id, work, Some(place)) };
        }
        // SAFETY: the segment lies in the payload, whose memory and registration stay put. Nothing
        // can borrow or drop it until the transport has reported all of the work or has shut down.
        on!(self.wires, wire, transport => unsafe { transport.post(wire.id, work) }, else unreachable!());
    }

    /// The same for a list that is lent as it lies, which has no segment: one piece of work for each part.
    #[cold]
    fn post_parts(&mut self, action: Action, offset: usize, len: usize) {
        let (wires, wire, token) = (&mut *self.wires, self.wire, self.token);
        let (rc, device) = wires.rc.as_mut().zip(wires.device.as_ref()).expect("it is native");
        let Loan { payload, outstanding, .. } = &mut wires.loans[token];
        for (done, segment) in payload.segments(device, offset, len) {
            let action = match action {
                Action::Read(remote) => Action::Read(remote.offset(done as u64)),
                Action::Write(remote) => Action::Write(remote.offset(done as u64)),
                _ => unreachable!("only reads and writes have parts"),
            };
            *outstanding += 1;
            // SAFETY: as above.
            unsafe { rc.post(wire.id, Work { action, segment, token }) };
        }
    }
}

pub(crate) struct Wires {
    shm: Shm,
    tcp: Option<Tcp>,
    rc: Option<Rc>,
    ud: Option<Box<Reliable<Ud>>>,
    device: Option<Arc<Device>>,
    loans: Slab<Loan>,
    pub(crate) platform: Platform,
    #[cfg(feature = "sim")]
    simulated: Option<weftline_sim::Streams>,
}

impl Wires {
    /// Also returns the queues for the control thread, or the reason that there are none.
    pub(crate) fn open(
        shared: &Shared,
        node: Option<usize>,
        device: u8,
        io: Option<Io>,
    ) -> Result<(Self, Verbs)> {
        let (platform, device) = (shared.platform.clone(), shared.device(device));
        let tcp =
            (shared.tcp.is_ok() && platform.is_real()).then(|| open_tcp(node, io)).transpose()?;
        let rc = device.clone().and_then(|device| {
            let open = || Rc::open(&device, node, shared.settings.context_count());
            let has_rc = shared.settings.link_kind != Some(LinkKind::Ud);
            has_rc.then(open).transpose().map_err(|error| error.to_string())
        });
        let queues = |rc: &Option<Rc>| rc.as_ref().map(|rc| Arc::clone(rc.queues()));
        let queues = rc.as_ref().map(queues).map_err(String::clone);
        if let (Err(reason), Err(_), Err(_)) = (&queues, &shared.tcp, &shared.shm) {
            return Err(Error::resources(reason));
        }
        let device = device.ok().filter(|_| rc.is_ok());
        let wires = Self {
            shm: Shm::default(),
            tcp,
            rc: rc.ok().flatten(),
            ud: None,
            device,
            loans: Slab::default(),
            #[cfg(feature = "sim")]
            simulated: match &platform {
                Platform::Real => None,
                Platform::Simulated(seat) => Some(weftline_sim::Streams::new(seat.network())),
            },
            platform,
        };
        Ok((wires, queues))
    }

    pub(crate) fn add_ud(&mut self, ud: Ud, timeout: Duration) {
        // A link must get several tries in the time after which it is given up.
        self.ud = Some(Box::new(Reliable::new(ud, timeout / 64)));
    }

    /// Sends what a transport owes by itself.
    #[inline]
    pub(crate) fn acknowledge(&mut self) {
        if let Some(ud) = &mut self.ud {
            ud.acknowledge();
        }
    }

    pub(crate) fn now(&self) -> Duration {
        self.platform.now()
    }

    pub(crate) fn io(&self) -> Option<&IoInfo> {
        self.tcp.as_ref().map(Tcp::io)
    }

    pub(crate) fn device(&self) -> Option<&Arc<Device>> {
        self.device.as_ref()
    }

    /// The device to register memory with. Without RC the CPU copies every byte, so none is locked.
    pub(crate) fn registrar(&self) -> Option<&Arc<Device>> {
        self.device.as_ref().filter(|_| self.rc.is_some())
    }

    pub(crate) fn attach(&mut self, id: LinkId, connection: Connection) -> Wire {
        let carrier = match (connection, &mut self.tcp, &mut self.rc) {
            #[cfg(feature = "sim")]
            (Connection::Tcp(Stream::Simulated(socket)), ..) => {
                self.simulated.as_mut().expect("the context is simulated").attach(id, socket);
                Carrier::Simulated
            }
            (Connection::Tcp(Stream::Tcp(stream)), Some(tcp), _) => {
                tcp.attach(id, stream);
                Carrier::Tcp
            }
            (Connection::Shm(rings), ..) => {
                self.shm.attach(id, rings);
                Carrier::Shm
            }
            (Connection::Rc(pair), _, Some(rc)) => {
                rc.attach(id, pair);
                Carrier::Rc
            }
            (Connection::Ud(path), ..) => {
                self.ud.as_mut().expect("its queue pair came first").attach(id, path);
                Carrier::Ud
            }
            _ => unreachable!("links are made only on transports that the context has"),
        };
        Wire { id, carrier }
    }

    pub(crate) fn attach_bulk(&mut self, wire: Wire, stream: Stream) {
        match (wire.carrier, stream, &mut self.tcp) {
            (Carrier::Tcp, Stream::Tcp(stream), Some(tcp)) => tcp.attach_bulk(wire.id, stream),
            #[cfg(feature = "sim")]
            (Carrier::Simulated, Stream::Simulated(socket), _) => {
                self.simulated.as_mut().expect("it has the link").attach_bulk(wire.id, socket);
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub(crate) fn frame(&mut self, wire: Wire, len: usize, awaited: bool) -> Option<&mut [u8]> {
        on!(self, wire, transport => transport.frame(wire.id, len, awaited), else None)
    }

    /// As `frame` and, if it is to leave `now`, `submit`. Only shared memory is quick enough to
    /// gain from being inlined.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        wire: Wire,
        message: PlainMessage,
        awaited: bool,
        now: bool,
    ) -> bool {
        if !wire.is_shm() {
            return match &mut self.rc {
                Some(rc) if wire.is_native() => rc.send(
                    wire.id,
                    message.len(),
                    awaited,
                    now,
                    #[inline(always)]
                    move |space| message.encode(space),
                ),
                _ => self.send_far(wire, message, awaited, now),
            };
        }
        self.shm.send(
            wire.id,
            message.len(),
            awaited,
            now,
            #[inline(always)]
            |space| message.encode(space),
        )
    }

    #[inline(never)]
    fn send_far(&mut self, wire: Wire, message: PlainMessage, awaited: bool, now: bool) -> bool {
        let len = message.len();
        on!(self, wire, transport => transport.send(wire.id, len, awaited, now, |space| message.encode(space)), else false)
    }

    /// Whether the peer on a shared-memory link had closed it when something was published.
    #[inline(always)]
    pub(crate) fn was_refused(&mut self, wire: Wire) -> bool {
        self.shm.was_refused(wire.id)
    }

    #[inline]
    pub(crate) fn can_lend(&mut self, wire: Wire) -> bool {
        on!(self, wire, transport => transport.can_post(wire.id), else false)
    }

    /// Lets a peer on a native link read the payload for as long as it lives.
    pub(crate) fn expose(&self, payload: &mut Payload) -> Result<Remote> {
        payload.expose(self.device.as_ref().expect("a native link has a device"))
    }

    /// Runs `body`, which uses the mapped memory of a peer, unless that peer has closed the link.
    #[inline(always)]
    pub(crate) fn inside<T>(&mut self, wire: Wire, body: impl FnOnce(&mut Self) -> T) -> Option<T> {
        if !self.shm.enter(wire.id) {
            return None;
        }
        let result = body(self);
        self.shm.leave(wire.id);
        Some(result)
    }

    /// The longest write that can carry a word to the peer now.
    #[inline]
    pub(crate) fn notify_room(&mut self, wire: Wire) -> usize {
        on!(self, wire, transport => transport.notify_room(wire.id), else 0)
    }

    /// Lends a payload on a link that [can](Self::can_lend). On success the payload is taken, and a
    /// later poll returns it with `purpose`, once all the work on it has finished.
    #[inline]
    pub(crate) fn lend(
        &mut self,
        wire: Wire,
        payload: &mut Payload,
        usage: Use,
        purpose: Purpose,
    ) -> Result<Lending<'_>> {
        let Use { len, fills, in_pieces } = usage;
        let device = self.device.as_ref().filter(|_| wire.is_native());
        let segment = match len {
            0 => Segment::NONE,
            _ => payload.prepare(device, len, fills, in_pieces || len > MAX_LEN)?,
        };
        assert!(!fills || payload.is_writable());
        let len = if len <= segment.len {
            len
        } else {
            assert!(payload.is_list() && wire.is_native());
            0
        };
        let place = wire.is_shm().then(|| payload.place()).flatten();
        let loan = Loan {
            payload: std::mem::take(payload),
            purpose,
            outstanding: 0,
            outcome: Outcome::Done,
        };
        let token = self.loans.insert(loan);
        Ok(Lending { wires: self, wire, token, segment: Segment { len, ..segment }, place, fills })
    }

    /// Lends the first `len` bytes of a payload for one action.
    #[inline]
    pub(crate) fn transfer(
        &mut self,
        wire: Wire,
        action: Action,
        payload: &mut Payload,
        len: usize,
        purpose: Purpose,
    ) -> Result<()> {
        let usage =
            Use { len, fills: matches!(action, Action::Read(_) | Action::Pull), in_pieces: false };
        self.lend(wire, payload, usage, purpose).map(|mut lending| lending.post(action, 0, len))
    }

    /// Why each of a scope's slices that a transport has was lent.
    pub(crate) fn borrowed_loans(&self) -> impl Iterator<Item = Purpose> {
        self.loans.iter().filter(|(_, it)| it.payload.is_borrowed()).map(|(_, it)| it.purpose)
    }

    /// Starts an action that has no memory of ours.
    pub(crate) fn signal(&mut self, wire: Wire, action: Action, purpose: Purpose) {
        self.transfer(wire, action, &mut Payload::default(), 0, purpose)
            .expect("there is nothing to prepare");
    }

    #[inline(always)]
    pub(crate) fn submit(&mut self, wire: Wire) {
        on!(self, wire, transport => transport.submit(wire.id), else ());
    }

    pub(crate) fn settle(&mut self, wire: Wire) -> bool {
        on!(self, wire, transport => transport.settle(wire.id), else true)
    }

    pub(crate) fn flow(&mut self, wire: Wire) -> Flow {
        on!(self, wire, transport => transport.flow(wire.id), else Flow::Idle)
    }

    pub(crate) fn retries(&mut self, wire: Wire) -> u64 {
        on!(self, wire, transport => transport.retries(wire.id), else 0)
    }

    pub(crate) fn close(&mut self, wire: Wire) {
        on!(self, wire, transport => transport.close(wire.id), else ());
    }

    #[inline]
    pub(crate) fn poll(&mut self, protocol: &mut Protocol) {
        let mut sink = Courier { protocol, loans: &mut self.loans, platform: &self.platform };
        if let Some(rc) = &mut self.rc {
            poll_apart(rc, &mut sink);
        }
        self.poll_streams(protocol);
    }

    /// For use while mail is being read, when a native link may have packets though it is not
    /// attached yet. Polling would throw those away.
    #[inline(always)]
    pub(crate) fn poll_streams(&mut self, protocol: &mut Protocol) {
        let mut sink = Courier { protocol, loans: &mut self.loans, platform: &self.platform };
        self.shm.poll(&mut sink);
        if let Some(tcp) = self.tcp.as_mut().filter(|tcp| tcp.has_links()) {
            poll_apart(tcp, &mut sink);
        }
        if let Some(ud) = &mut self.ud {
            poll_apart(&mut **ud, &mut sink);
        }
        #[cfg(feature = "sim")]
        if let Some(simulated) = &mut self.simulated {
            simulated.poll(&mut sink);
        }
    }

    fn sleepers(&mut self) -> impl Iterator<Item = &mut dyn Sleep> {
        let tcp = self.tcp.as_mut().map(|it| it as &mut dyn Sleep);
        let (rc, ud) =
            (self.rc.as_mut().map(|it| it as _), self.ud.as_deref_mut().map(|it| it as _));
        [Some(&mut self.shm as _), tcp, rc, ud].into_iter().flatten()
    }

    /// Arms every transport that can be, and returns the first failure.
    pub(crate) fn arm(&mut self, bed: &mut Bed, blocked: bool) -> std::io::Result<()> {
        let arm = |it: &mut dyn Sleep| it.arm(blocked)?.map_or(Ok(()), |it| bed.watch(it));
        self.sleepers().map(arm).fold(Ok(()), Result::and)
    }

    pub(crate) fn rest(&mut self, now: Duration) -> Duration {
        self.sleepers().map(|it| it.rest(now)).fold(Duration::MAX, Duration::min)
    }

    pub(crate) fn disarm(&mut self) {
        self.sleepers().for_each(Sleep::disarm);
    }

    /// Ends every link, and only then drops what was lent.
    pub(crate) fn shut_down(&mut self) {
        self.shm.shut_down();
        let tcp = self.tcp.take().is_none_or(|mut tcp| tcp.shut_down());
        let ud = self.ud.take().is_none_or(|mut ud| ud.shut_down());
        let rc = self.rc.take().is_none_or(|mut rc| rc.shut_down());
        #[cfg(feature = "sim")]
        drop(self.simulated.take());
        let loans = std::mem::take(&mut self.loans);
        if !(tcp && ud && rc) {
            tracing::warn!("a queue pair could not be destroyed, so its buffers are leaked");
            std::mem::forget(loans);
        }
    }
}

/// A borrowed slice cannot be leaked, and its owner is about to use it again.
#[cold]
fn abort_for_slice() -> ! {
    use std::io::Write;
    let text =
        "weftline: aborting, since a queue pair that has a scope's slice cannot be destroyed";
    let _ = writeln!(std::io::stderr(), "{text}");
    std::process::abort()
}

/// Keeps a poll short where this transport is not in use.
#[inline(never)]
fn poll_apart(transport: &mut impl Transport, sink: &mut Courier) {
    transport.poll(sink);
}

fn open_tcp(node: Option<usize>, io: Option<Io>) -> Result<Tcp> {
    static LOGGED: Once = Once::new();
    let tcp = Tcp::open(node, io).map_err(Error::resources)?;
    if let Some(reason) = &tcp.io().passed_over {
        LOGGED.call_once(|| tracing::warn!("TCP runs on epoll: {reason}"));
    }
    Ok(tcp)
}

impl Drop for Wires {
    fn drop(&mut self) {
        self.shut_down();
    }
}

/// Passes what a transport finds to the protocol, turning tokens back into payloads.
struct Courier<'a> {
    protocol: &'a mut Protocol,
    loans: &'a mut Slab<Loan>,
    platform: &'a Platform,
}

impl Sink for Courier<'_> {
    fn now(&self) -> Duration {
        self.platform.now()
    }

    #[inline(always)]
    fn frame(&mut self, link: LinkId, frame: &[u8]) {
        self.protocol.on_frame(link, frame);
    }

    #[inline(always)]
    fn frames(&mut self, link: LinkId, bytes: &[u8]) -> Option<usize> {
        self.protocol.on_frames(link, bytes)
    }

    fn should_yield(&mut self) -> bool {
        self.protocol.should_yield()
    }

    #[inline]
    fn notified(&mut self, link: LinkId, word: u32, len: usize) {
        self.protocol.on_notified(link, word, len);
    }

    #[inline]
    fn arrived(&mut self, link: LinkId, frames: u32) {
        self.protocol.on_arrived(link, frames);
    }

    #[inline]
    fn finished(&mut self, token: u32, outcome: Outcome) {
        let loan = &mut self.loans[token];
        loan.outstanding -= 1;
        if loan.outcome != Outcome::Stuck && outcome != Outcome::Done {
            loan.outcome = outcome;
        }
        if loan.outstanding > 0 {
            return;
        }
        let Loan { mut payload, purpose, outcome, .. } = self.loans.remove(token);
        if outcome == Outcome::Stuck {
            if payload.is_borrowed() {
                abort_for_slice();
            }
            tracing::warn!("a queue pair could not be destroyed, so a buffer is leaked");
            std::mem::forget(std::mem::take(&mut payload));
        }
        self.protocol.on_returned(purpose, payload, outcome == Outcome::Done);
    }

    fn needs_bulk_lane(&mut self, link: LinkId) {
        self.protocol.on_needs_bulk_lane(link);
    }

    fn still_inside(&mut self, link: LinkId) {
        self.protocol.on_still_inside(link);
    }

    fn closed(&mut self, link: LinkId, reason: &str) {
        self.protocol.on_closed(link, reason);
    }
}
