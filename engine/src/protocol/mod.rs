//! The protocol of one context, written once for every transport.
//!
//! It opens no socket and reads no clock. Transports call it back during a poll, when it may not
//! send; what it then owes a peer waits on the link, and [`outgoing`] sends it.

mod access;
mod ahead;
mod attach;
#[cfg(feature = "sim")]
mod audit;
mod borrowers;
mod connect;
mod credit;
mod disconnect;
mod eager;
mod explain;
mod express;
mod fence;
mod line;
mod link;
mod lists;
mod loss;
mod mapped;
mod matching;
mod notify;
mod operation;
mod outgoing;
mod pace;
mod plan;
mod queue;
mod receive;
mod rendezvous;
mod report;
mod responder;
mod standing;
mod stats;
mod store;
mod watch;
mod windows;
mod wire;

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;
use weftline_transport::{LinkId, frame};

pub(crate) use credit::Budget;
pub(crate) use operation::Options;
pub(crate) use plan::{Access, Verb};
pub(crate) use receive::Wanted;
pub(crate) use wire::{Header, PlainMessage};

use crate::endpoint::Shared;
use crate::event::Events;
use crate::fifo::Fifo;
use crate::mailbox::{Command, Desk, Mail, Ticket, lock};
use crate::slab::Slab;
use crate::wires::Wires;
use crate::{Error, Level, LinkInfo, Payload, Peer, Target};
use link::Link;
use queue::Queue;
use wire::Frame;

/// What a peer did that the protocol forbids. It ends the link.
type Violation = &'static str;

/// Why a payload was lent to a transport.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// It is this tx operation's.
    Operation(u32),
    /// It is this receive's.
    Receive(u32),
    /// It is part of a window that a peer is reading or writing.
    Serve { link: LinkId, write: bool },
    /// It is empty, and its work confirms the link's first `writes` native writes.
    Flush { link: LinkId, writes: u64 },
}

pub(crate) struct Protocol {
    pub(crate) tx: Queue,
    pub(crate) rx: Queue,
    pub(crate) events: Events,
    watch: watch::Watch,
    census: stats::Census,
    tx_depth: usize,
    /// Its low half names operations and handles.
    serials: u64,
    /// Counts polls and submits. A link that has sent in this round is busy.
    round: u32,
    /// Whether this poll has found anything.
    active: bool,
    /// Whether this poll has found something that should be answered before it returns.
    urgent: bool,
    pace: pace::Pace,
    /// The level of operations that name none.
    pub(crate) level: Level,
    /// Whether its user may sleep while waiting for a window's counter.
    pub(crate) sleeps: bool,

    links: Slab<Link>,
    /// Every way in which the user or a message has named a live link.
    named: HashMap<Target, LinkId>,
    /// The key of the last of those to be used, or zeroes.
    last: ((u64, u32), LinkId),
    tickets: HashMap<Ticket, LinkId>,
    routes: HashMap<Peer, Box<connect::Route>>,
    /// The descriptions of recent links, for others to share.
    infos: VecDeque<Arc<LinkInfo>>,
    /// Links that have something to send, and the list's spare.
    listed: Vec<LinkId>,
    sending: Vec<LinkId>,

    ops: Slab<operation::Op>,
    jobs: Slab<access::Job>,
    flushes: Slab<fence::Flush>,
    disconnects: Vec<disconnect::Disconnect>,
    /// Spare room for the list of a flush's links.
    chosen: Vec<LinkId>,
    /// Losses for the next flush of a peer, or with none of any peer, to report.
    unreported: Vec<(Option<Peer>, Error)>,
    /// One for the next flush of all peers, and for any flush of one that has been forgotten.
    departed: Option<Error>,
    receives: Slab<receive::Receive>,
    held: Slab<receive::Held>,
    line: Fifo<line::Lined>,
    /// Until `serials` reaches this, the line is known to be in the order of age.
    line_sorted_until: Cell<u64>,
    posted: matching::Posted,
    unexpected: matching::Unexpected,
    standing: Vec<standing::Standing>,
    store: store::Store,
    hunger: credit::Hunger,

    remote_windows: Slab<attach::Attached>,
    served: HashMap<u64, windows::Served>,
    /// The keys of the served windows, by the names that fit in a write's immediate data.
    short_names: Slab<u64>,
    /// The link that each event in the rx queue is charged to, while it lasts.
    event_links: VecDeque<Option<LinkId>>,

    index: u16,
    desk: Arc<Desk>,
    shared: Arc<Shared>,
}

impl Protocol {
    pub(crate) fn new(shared: &Arc<Shared>, index: u16) -> Self {
        let settings = &shared.settings;
        let depth = |present, depth| if present { depth } else { 0 };
        Self {
            tx: Queue::tx(depth(usize::from(index) < settings.tx_contexts, settings.tx_depth)),
            rx: Queue::rx(depth(settings.has_rx_half(index), settings.rx_depth)),
            // Far from other contexts' serials, so that their requests and handles are refused.
            serials: (shared.address.incarnation >> 32) + (u64::from(index) << 22),
            round: 1,
            tx_depth: settings.tx_depth,
            events: Events::default(),
            watch: watch::Watch::default(),
            disconnects: Vec::new(),
            active: false,
            urgent: false,
            pace: pace::Pace::default(),
            level: settings.level,
            sleeps: settings.waiting != crate::Waiting::Spin,
            links: Slab::default(),
            named: HashMap::default(),
            last: Default::default(),
            tickets: HashMap::default(),
            routes: HashMap::default(),
            infos: VecDeque::new(),
            listed: Vec::new(),
            sending: Vec::new(),
            jobs: Slab::default(),
            flushes: Slab::default(),
            chosen: Vec::new(),
            unreported: Vec::new(),
            departed: None,
            short_names: Slab::default(),
            event_links: VecDeque::new(),
            ops: Slab::default(),
            receives: Slab::default(),
            held: Slab::default(),
            line: Fifo::default(),
            line_sorted_until: Cell::new(0),
            posted: matching::Posted::default(),
            unexpected: matching::Unexpected::default(),
            standing: Vec::new(),
            census: stats::Census::default(),
            store: store::Store::new(settings.holding_budget),
            hunger: credit::Hunger::default(),
            remote_windows: Slab::default(),
            served: HashMap::default(),
            index,
            desk: Arc::clone(&shared.desks[usize::from(index)]),
            shared: Arc::clone(shared),
        }
    }

    pub(crate) fn index(&self) -> usize {
        self.index.into()
    }

    pub(crate) fn desk(&self) -> &Arc<Desk> {
        &self.desk
    }

    #[inline]
    pub(crate) fn options(&self) -> Options {
        Options { level: self.level, ..Options::default() }
    }

    /// An empty vector for a copy of the user's operands, which comes back with its operation.
    #[inline]
    pub(crate) fn scratch(&mut self, len: usize) -> Vec<u8> {
        self.store.take(len)
    }

    #[inline]
    fn next_serial(&mut self) -> u32 {
        self.serials += 1;
        self.serial()
    }

    /// The last serial given out.
    #[inline(always)]
    fn serial(&self) -> u32 {
        self.serials as u32
    }

    /// The poll loop. Returns whether it found anything.
    #[inline]
    pub(crate) fn poll(&mut self, wires: &mut Wires) -> bool {
        self.round = self.round.wrapping_add(1);
        self.active = false;
        if !self.desk.mail.is_empty() {
            self.read_mail(wires);
        }
        if self.hunger.is_felt() {
            self.feed_hungry_links();
        }
        if !self.listed.is_empty() {
            self.send_listed(wires, true);
        }
        wires.poll(self);
        // Bare acknowledgements wait for the next poll, in the hope of a reply to ride on.
        if std::mem::take(&mut self.urgent) {
            self.send_listed(wires, false);
        }
        if self.desk.now_ms.load(Ordering::Relaxed) != self.watch.asleep_ms {
            self.keep_watch(wires);
        }
        self.active
    }

    pub(crate) fn submit(&mut self, wires: &mut Wires) {
        self.send_listed(wires, true);
        wires.acknowledge();
        self.round = self.round.wrapping_add(1);
    }

    #[cold]
    fn read_mail(&mut self, wires: &mut Wires) {
        self.active = true;
        for _ in 0..self.desk.mail.len() {
            let Some(event) = self.desk.mail.pop() else { break };
            match event {
                Mail::Resolved { peer, known } => self.on_resolved(peer, &known),
                Mail::PeerLost { peer, cause, forgotten } => {
                    self.on_peer_lost(wires, peer, cause, forgotten);
                }
                Mail::Datagrams(ud) => wires.add_ud(*ud, self.shared.settings.timeout),
                Mail::LinkOpen(link) => self.on_link_open(wires, *link),
                Mail::LinkReady { ticket } => self.on_link_ready(ticket),
                Mail::LinkLost { ticket, reason } => {
                    if let Some(&id) = self.tickets.get(&ticket) {
                        self.lose_link(wires, id, &reason);
                    }
                }
                Mail::LinkBroken { identity, ticket } => self.on_link_broken(identity, ticket),
                Mail::Device(event) => self.events.push(event),
                Mail::LinkRefused { identity, remote, reason } => {
                    self.on_link_refused(
                        wires,
                        Target { peer: identity, context: Some(remote) },
                        &reason,
                    );
                }
                Mail::BulkLane { ticket, stream } => {
                    if let Some(&id) = self.tickets.get(&ticket) {
                        wires.attach_bulk(self.links[id].wire, stream);
                    }
                }
                Mail::Traded { handle, terms, mapped } => {
                    self.on_traded(handle, terms.map(|it| *it), mapped)
                }
                Mail::WindowDropped { key, counters } => {
                    self.on_window_dropped(wires, key, &counters)
                }
            }
        }
    }

    #[inline(never)]
    pub(crate) fn on_frame(&mut self, id: LinkId, bytes: &[u8]) {
        if !self.receive_express(id, bytes) {
            self.on_any_frame(id, bytes);
        }
    }

    #[inline(never)]
    pub(crate) fn on_frames(&mut self, id: LinkId, bytes: &[u8]) -> Option<usize> {
        if self.posted.is_large() && !self.posted.has_just_missed() {
            self.foresee(id, bytes);
        }
        frame::split_all(
            bytes,
            #[inline(always)]
            |frame| {
                if !self.receive_express(id, frame) {
                    self.on_any_frame(id, frame);
                }
            },
        )
    }

    #[inline(never)]
    fn on_any_frame(&mut self, id: LinkId, bytes: &[u8]) {
        self.count_frame(id, |this| {
            let (frame, payload) = Frame::decode(bytes).ok_or("a frame that cannot be read")?;
            this.handle(id, frame, payload)
        });
    }

    /// Handles the link's next frame, unless the link is at fault.
    #[inline(always)]
    fn count_frame(&mut self, id: LinkId, handle: impl FnOnce(&mut Self) -> Result<(), Violation>) {
        self.active = true;
        let link = &mut self.links[id];
        if link.fault.is_none() {
            link.received = link.received.wrapping_add(1);
            if let Err(violation) = handle(self) {
                self.violated(id, violation);
            }
        }
    }

    #[cold]
    fn violated(&mut self, id: LinkId, violation: Violation) {
        self.fault(id, format!("it broke the protocol with {violation}"));
    }

    /// Has this poll end the link, before it acknowledges anything more.
    fn fault(&mut self, id: LinkId, reason: String) {
        self.links[id].fault.get_or_insert(reason.into());
        self.hurry(id);
    }

    /// A step of bulk data is about to be taken, so this poll is not an idle one.
    pub(crate) fn should_yield(&mut self) -> bool {
        self.active = true;
        self.pace.step(self.round)
    }

    #[inline(always)]
    fn handle(&mut self, id: LinkId, frame: Frame, payload: &[u8]) -> Result<(), Violation> {
        const SHORT: u64 = crate::EAGER_LIMIT as u64;
        if let Frame::Message { ack: true, .. }
        | Frame::Write { ack: true, .. }
        | Frame::Atomic { ack: true, .. }
        | Frame::Notify { ack: true, .. }
        | Frame::Ping = frame
        {
            self.links[id].ack_wanted = true;
            self.list(id);
        }
        if let Frame::Message { .. }
        | Frame::Write { .. }
        | Frame::Atomic { .. }
        | Frame::ReadData { .. }
        | Frame::Read { len: ..=SHORT, .. } = frame
        {
            self.pace.note_short_frame();
        }
        match frame {
            Frame::Message { header, receipt, .. } => {
                self.on_message(id, header, receipt, payload)?
            }
            Frame::Ack { frames, credit } => self.on_ack(id, frames, credit),
            Frame::Announce { header, op, len, source, ahead } => {
                self.on_announce(id, header, receive::Announced { op, source }, len, ahead)?
            }
            Frame::Part => self.on_part(id, payload)?,
            Frame::Pull { op, receive, len, prompt } => {
                self.on_pull(id, op, receive, len, prompt)?
            }
            Frame::Payload { receive } => self.on_payload(id, receive)?,
            Frame::Done { op, failed } => self.on_done(id, op, failed)?,
            Frame::Write { place, note, .. } => self.on_write(id, place, note, payload)?,
            Frame::WriteBulk { op, place, len, note } => {
                self.on_write_bulk(id, op, place, len, note)?
            }
            Frame::Read { op, place, len } => self.on_read(id, op, place, len)?,
            Frame::ReadData { op } => self.on_read_data(id, op, payload)?,
            Frame::ReadBulk { op } => self.on_read_bulk(id, op)?,
            Frame::Atomic { place, spec, op, note, .. } => {
                self.on_atomic(id, place, spec, op, note, payload)?
            }
            Frame::Notify { key, note, .. } => self.on_note(id, key, note)?,
            Frame::Revoke { key, closed } => self.on_revoke(id, key, closed)?,
            Frame::Released { key } => self.on_released(id, key)?,
            Frame::Close { drained } => self.on_close(id, drained)?,
            Frame::Ping => (self.links[id].pinged, self.urgent) = (true, true),
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn on_returned(&mut self, purpose: Purpose, payload: Payload, done: bool) {
        self.active = true;
        match purpose {
            Purpose::Operation(index) => self.on_op_returned(index, payload, done),
            Purpose::Receive(index) => self.on_fetched(index, payload, done),
            Purpose::Serve { link, write } => self.on_served(link, write, done),
            Purpose::Flush { link, writes } if done => self.on_flushed(link, writes),
            Purpose::Flush { .. } => {}
        }
    }

    /// Whether dropping the context now would lose nothing that is on its way.
    pub(crate) fn settle(&mut self, wires: &mut Wires) -> bool {
        let unsettled = |link: &Link| link.has_output() | !wires.settle(link.wire);
        self.links
            .iter()
            .map(|(_, link)| link)
            .filter(|link| !link.is_ending())
            .map(unsettled)
            .filter(|&it| it)
            .count()
            == 0
    }

    pub(crate) fn close(&mut self) {
        self.close_census();
        lock(&self.desk.windows).clear();
        self.served.clear();
        self.shared.commands.send(Command::Closed { context: self.index });
    }
}
