//! The protocol of one context, written once for every transport.
//!
//! It opens no socket and reads no clock. Transports call it back during a poll, when it may not
//! send; what it then owes a peer waits on the link, and [`outgoing`] sends it.

mod connect;
mod credit;
mod eager;
mod explain;
mod link;
mod matching;
mod operation;
mod outgoing;
mod queue;
mod receive;
mod rendezvous;
mod responder;
mod rma;
mod store;
mod wire;

use std::sync::Arc;

use foldhash::HashMap;
use weftline_transport::LinkId;

pub(crate) use credit::Budget;
pub(crate) use operation::Options;
pub(crate) use receive::Wanted;
pub(crate) use rma::Direction;
pub(crate) use wire::Header;

use crate::endpoint::Shared;
use crate::mailbox::{Command, Desk, Event, Ticket, lock};
use crate::slab::Slab;
use crate::wires::Wires;
use crate::{Payload, Peer, Target};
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
    /// It is part of a window that a peer is accessing. If `op` is set, the peer awaits `Done`.
    Serve { link: LinkId, op: Option<u64> },
}

pub(crate) struct Protocol {
    pub(crate) tx: Queue,
    pub(crate) rx: Queue,
    /// Names operations and handles.
    serial: u32,
    /// Counts polls and submits. A link that has sent in this round is busy.
    round: u32,
    /// Whether this poll has found anything.
    active: bool,
    /// Whether this poll has found something that should be answered before it returns.
    urgent: bool,
    defaults: Options,

    links: Slab<Link>,
    /// Every way in which the user or a message has named a live link.
    named: HashMap<Target, LinkId>,
    /// The last of those to be used.
    last: Option<(Target, LinkId)>,
    tickets: HashMap<Ticket, LinkId>,
    routes: HashMap<Peer, connect::Route>,
    /// Links that have something to send, and the list's spare.
    listed: Vec<LinkId>,
    flushing: Vec<LinkId>,

    ops: Slab<operation::Op>,
    receives: Slab<receive::Receive>,
    held: Slab<receive::Held>,
    posted: matching::Posted,
    unexpected: matching::Unexpected,
    store: store::Store,
    hunger: credit::Hunger,

    remote_windows: Slab<rma::Attached>,
    served: HashMap<u64, responder::Served>,

    index: u16,
    desk: Arc<Desk>,
    shared: Arc<Shared>,
}

impl Protocol {
    pub(crate) fn new(shared: &Arc<Shared>, index: u16) -> Self {
        let settings = &shared.settings;
        let depth = |contexts, depth| if usize::from(index) < contexts { depth } else { 0 };
        Self {
            tx: Queue::tx(depth(settings.tx_contexts, settings.tx_depth)),
            rx: Queue::rx(depth(settings.rx_contexts, settings.rx_depth)),
            // Far from other contexts' serials, so that their requests and handles are refused.
            serial: ((shared.address.incarnation >> 32) as u32)
                .wrapping_add(u32::from(index) << 22),
            round: 1,
            active: false,
            urgent: false,
            defaults: Options { user: 0, level: settings.level, batch: false, silent: false },
            links: Slab::default(),
            named: HashMap::default(),
            last: None,
            tickets: HashMap::default(),
            routes: HashMap::default(),
            listed: Vec::new(),
            flushing: Vec::new(),
            ops: Slab::default(),
            receives: Slab::default(),
            held: Slab::default(),
            posted: matching::Posted::default(),
            unexpected: matching::Unexpected::default(),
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
        self.defaults
    }

    #[inline]
    fn next_serial(&mut self) -> u32 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// The poll loop. Returns whether it found anything.
    #[inline]
    pub(crate) fn poll(&mut self, wires: &mut Wires) -> bool {
        self.round = self.round.wrapping_add(1);
        self.active = false;
        if !self.desk.events.is_empty() {
            self.read_mail(wires);
        }
        if self.hunger.is_felt() {
            self.feed_hungry_links();
        }
        if !self.listed.is_empty() {
            self.flush(wires, true);
        }
        wires.poll(self);
        // Bare acknowledgements wait for the next poll, in the hope of a reply to ride on.
        if std::mem::take(&mut self.urgent) {
            self.flush(wires, false);
        }
        self.active
    }

    pub(crate) fn submit(&mut self, wires: &mut Wires) {
        self.flush(wires, true);
        self.round = self.round.wrapping_add(1);
    }

    #[cold]
    fn read_mail(&mut self, wires: &mut Wires) {
        self.active = true;
        for _ in 0..self.desk.events.len() {
            let Some(event) = self.desk.events.pop() else { break };
            match event {
                Event::Resolved { peer, known } => self.on_resolved(peer, &known),
                Event::PeerLost { peer, cause, forgotten } => {
                    self.on_peer_lost(wires, peer, cause, forgotten);
                }
                Event::LinkOpen(link) => self.on_link_open(wires, *link),
                Event::LinkReady { ticket } => self.on_link_ready(ticket),
                Event::LinkLost { ticket, reason } => {
                    if let Some(&id) = self.tickets.get(&ticket) {
                        self.lose_link(wires, id, &reason);
                    }
                }
                Event::LinkRefused { identity, remote, reason } => {
                    self.on_link_refused(wires, identity.context(remote.into()), &reason);
                }
                Event::BulkLane { ticket, stream } => {
                    if let Some(&id) = self.tickets.get(&ticket) {
                        wires.attach_bulk(self.links[id].wire, stream);
                    }
                }
                Event::Traded { handle, terms } => self.on_traded(handle, terms),
                Event::WindowDropped { key } => self.revoke(wires, key, None),
            }
        }
    }

    #[inline]
    pub(crate) fn on_frame(&mut self, id: LinkId, bytes: &[u8]) {
        self.active = true;
        let link = &mut self.links[id];
        if link.violation.is_some() {
            return;
        }
        link.received = link.received.wrapping_add(1);
        let handled = match Frame::decode(bytes) {
            Some((frame, payload)) => self.handle(id, frame, payload),
            None => Err("a frame that cannot be read"),
        };
        if let Err(violation) = handled {
            self.links[id].violation = Some(violation);
            self.hurry(id);
        }
    }

    #[inline]
    fn handle(&mut self, id: LinkId, frame: Frame, payload: &[u8]) -> Result<(), Violation> {
        match frame {
            Frame::Message { header, ack } => self.on_message(id, header, ack, payload),
            Frame::Ack { frames, credit } => self.on_ack(id, frames, credit),
            Frame::Announce { header, op, len, source } => {
                self.on_announce(id, header, op, len, source)
            }
            Frame::Pull { op, receive, len } => self.on_pull(id, op, receive, len),
            Frame::Payload { receive } => self.on_payload(id, receive),
            Frame::Done { op, failed } => self.on_done(id, op, failed),
            Frame::Write { place, ack } => self.on_write(id, place, ack, payload),
            Frame::WriteBulk { op, place, len } => self.on_write_bulk(id, op, place, len),
            Frame::Read { op, place, len } => self.on_read(id, op, place, len),
            Frame::ReadData { op } => self.on_read_data(id, op, payload),
            Frame::ReadBulk { op } => self.on_read_bulk(id, op),
            Frame::Revoke { key } => self.on_revoke(id, key),
            Frame::Released { key } => {
                self.release_window(id, key);
                Ok(())
            }
        }
    }

    #[inline]
    pub(crate) fn on_returned(&mut self, purpose: Purpose, payload: Payload, done: bool) {
        self.active = true;
        match purpose {
            Purpose::Operation(index) => self.on_op_returned(index, payload, done),
            Purpose::Receive(index) => self.on_fetched(index, payload, done),
            Purpose::Serve { link, op } => self.on_served(link, op.filter(|_| done)),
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
        lock(&self.desk.windows).clear();
        self.served.clear();
        self.shared.commands.send(Command::Closed { context: self.index });
    }
}
