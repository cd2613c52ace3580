//! One link: its numbers, which it always has, and its traffic, which it borrows room for.

use weftline_transport::frame::COUNT_START;
use weftline_transport::{Flow, LinkId, Port, Sink};

use crate::incoming::Incoming;
use crate::pace::Pace;
use crate::packet::{ACK_HEADER_LEN, DATA_HEADER_LEN, Data, Header, Receipt};
use crate::supplies::{Room, Supplies};
use crate::{Micros, WINDOW, is_after};

/// The protocol posts a pull in the poll that delivers its frame, so this is ample.
const MOST_POLLS_WAITING: u8 = 16;
/// A context that seldom polls seldom tries again, and chance alone can lose a few packets in a row.
const FEWEST_TRIES: u8 = 16;
/// How often a link that is about to go repeats its last ack, since the peer cannot ask for it again.
const LAST_ACKS: u8 = 6;

/// The way to a link's other end.
pub struct Path<A> {
    /// The other end's port.
    pub address: A,
    /// This end's name for the link, and the other's. They must be random.
    pub cookies: [u64; 2],
    /// The longest datagram, from 256 bytes.
    pub mtu: usize,
    /// How many datagrams the other end's port can hold.
    pub receives: usize,
}

pub(crate) struct Link<A> {
    pub(crate) address: A,
    pub(crate) cookie: u64,
    peer_cookie: u64,
    payload_len: u16,
    /// The oldest unacknowledged sequence number, the last order used, and the highest echoed.
    first: u32,
    order: u32,
    echoed: u32,
    /// The next sequence number to deliver, and the highest order that has arrived.
    next: u32,
    echo: u32,
    pub(crate) owes_ack: bool,
    /// The repeats that are left. They run down as the link lies idle.
    last_acks: u8,
    leaving: bool,
    pace: Pace,
    /// When the packet that was last echoed had been sent, until the clock is next read.
    sample: Micros,
    room: Option<Box<Room>>,
    /// Whether anything has been acknowledged since its flow was asked about.
    moved: bool,
    /// The packets sent since anything was.
    tries: u8,
    /// Whether anything waited when its flow was last asked about.
    waited: bool,
    polls_waiting: u8,
    pub(crate) retries: u32,
    /// The stream has lost its meaning, so the rest of it is thrown away.
    garbled: bool,
    /// Why it is ending.
    pub(crate) ending: Option<Box<str>>,
}

impl<A> Link<A> {
    pub(crate) fn new(path: Path<A>) -> Self {
        let ([cookie, peer_cookie], start) = (path.cookies, COUNT_START);
        Self {
            address: path.address,
            cookie,
            peer_cookie,
            payload_len: (path.mtu.clamp(256, 1 << 15) - DATA_HEADER_LEN) as u16,
            first: start,
            order: start,
            echoed: start,
            next: start,
            echo: start,
            owes_ack: false,
            last_acks: 0,
            leaving: false,
            pace: Pace::new((path.receives / 2).clamp(1, WINDOW), start),
            sample: 0,
            room: None,
            moved: false,
            tries: 0,
            waited: false,
            polls_waiting: 0,
            retries: 0,
            garbled: false,
            ending: None,
        }
    }

    #[inline]
    pub(crate) fn room(&mut self, supplies: &mut Supplies) -> &mut Room {
        supplies.lend(&mut self.room, self.payload_len)
    }

    /// Gives its room back, if nothing is in it.
    #[inline]
    pub(crate) fn tidy(&mut self, supplies: &mut Supplies) {
        if let Some(room) = self.room.take_if(|it| it.outgoing.is_empty() && it.incoming.is_empty())
        {
            supplies.put_back(room);
        }
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.ending.is_some() || self.room.as_ref().is_none_or(|room| room.outgoing.is_empty())
    }

    /// Whether the next packet is here, and waits only for a pull.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.garbled && self.room.as_ref().is_some_and(|room| room.incoming.is_waiting())
    }

    #[cold]
    pub(crate) fn end(&mut self, reason: &str) {
        self.ending.get_or_insert_with(|| reason.into());
    }

    #[cold]
    fn garble(&mut self, reason: &str) {
        self.garbled = true;
        self.end(reason);
    }

    /// Sends what the window allows. Returns whether it sent any, and whether the port had room for all.
    #[inline]
    pub(crate) fn send(&mut self, port: &mut impl Port<Address = A>) -> (bool, bool) {
        let Some(room) = self.room.as_deref_mut().filter(|_| self.ending.is_none()) else {
            return (false, true);
        };
        let receipt =
            Receipt { next: self.next, echo: self.echo, holes: room.incoming.has_holes() };
        let mut sent = false;
        while let Some(index) = room.outgoing.next(&self.pace, self.payload_len.into()) {
            let flight = &room.outgoing.flights[index];
            let Some(space) = port.packet(&mut self.address, DATA_HEADER_LEN + flight.len) else {
                return (sent, false);
            };
            self.retries = self.retries.saturating_add(flight.was_sent.into());
            self.order = self.order.wrapping_add(1);
            let sequence = self.first.wrapping_add(index as u32);
            let data = Some(Data { bulk: flight.is_bulk(), sequence, order: self.order });
            let space = Header { cookie: self.peer_cookie, receipt, data }.encode(space);
            room.outgoing.send(index, self.order, space);
            self.owes_ack &= receipt.holes;
            (sent, self.tries) = (true, self.tries.saturating_add(1));
        }
        (sent, true)
    }

    /// Sends the acknowledgement that is owed, if the port has room.
    #[inline]
    pub(crate) fn acknowledge(&mut self, port: &mut impl Port<Address = A>) {
        let incoming = self.room.as_ref().map(|room| &room.incoming);
        if self.owes_ack
            && let Some(space) = port
                .packet(&mut self.address, ACK_HEADER_LEN + incoming.map_or(0, Incoming::bits_len))
        {
            let receipt = Receipt { next: self.next, echo: self.echo, holes: false };
            let bits = Header { cookie: self.peer_cookie, receipt, data: None }.encode(space);
            incoming.inspect(|incoming| incoming.write_bits(bits));
            self.owes_ack = false;
        }
    }

    /// Sends an ack ahead of the link's end. Returns whether the peer has been sent enough of them.
    pub(crate) fn take_leave(&mut self, port: &mut impl Port<Address = A>) -> bool {
        self.leaving = true;
        if !self.owes_ack && self.last_acks > 0 {
            (self.owes_ack, self.last_acks) = (true, self.last_acks - 1);
        }
        self.acknowledge(port);
        !self.owes_ack && self.last_acks == 0
    }

    /// Handles a packet. Returns whether the link now needs the time.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        id: LinkId,
        (header, bytes): (Header, &[u8]),
        supplies: &mut Supplies,
        sink: &mut impl Sink,
    ) -> bool {
        let held = if header.data.is_none() { bytes } else { &[] };
        let learned = self.on_receipt(header.receipt, held, sink);
        if let Some(data) = header.data.filter(|_| !self.garbled) {
            self.echo = if is_after(data.order, self.echo) { data.order } else { self.echo };
            self.owes_ack = true;
            if !self.leaving {
                self.last_acks = LAST_ACKS;
            }
            let ahead = data.sequence.wrapping_sub(self.next) as usize;
            let incoming = &mut self.room(supplies).incoming;
            let is_next = ahead == 0 && !incoming.is_waiting();
            match if is_next { incoming.deliver(id, data.bulk, bytes, sink) } else { Ok(false) } {
                Ok(true) => {
                    incoming.pass();
                    self.next = self.next.wrapping_add(1);
                    self.deliver_held(id, supplies, sink);
                }
                Ok(false) => incoming.hold(ahead, data.bulk, bytes, &mut supplies.shelf),
                Err(reason) => self.garble(&reason),
            }
        }
        learned
    }

    #[inline]
    fn on_receipt(&mut self, receipt: Receipt, held: &[u8], sink: &mut impl Sink) -> bool {
        let Some(room) = &mut self.room else { return false };
        // Only a receipt that lists all that has arrived can show that a packet has not.
        let is_whole = !receipt.holes && !is_after(self.first, receipt.next);
        let is_later = is_after(receipt.echo, self.echoed) && !is_after(receipt.echo, self.order);
        let news = room.outgoing.on_receipt(self.first, receipt, held, &mut self.pace, sink);
        self.first = self.first.wrapping_add(news.delivered);
        if news.moved {
            (self.moved, self.tries) = (true, 0);
        }
        self.sample = self.sample.max(news.sample);
        if is_whole && is_later {
            self.echoed = receipt.echo;
        }
        news.moved || (is_whole && is_later)
    }

    #[inline]
    fn deliver_held(&mut self, id: LinkId, supplies: &mut Supplies, sink: &mut impl Sink) {
        let Some(room) = self.room.as_mut().filter(|room| room.incoming.is_waiting()) else {
            return;
        };
        let before = self.next;
        if let Err(reason) =
            room.incoming.deliver_held(id, &mut self.next, &mut supplies.shelf, sink)
        {
            self.garble(&reason);
        }
        if self.next != before {
            (self.owes_ack, self.polls_waiting) = (true, 0);
        }
    }

    /// Tries again, once a poll, to deliver bulk data that came ahead of its pull.
    pub(crate) fn retry(&mut self, id: LinkId, supplies: &mut Supplies, sink: &mut impl Sink) {
        self.polls_waiting += 1;
        self.deliver_held(id, supplies, sink);
        if self.polls_waiting > MOST_POLLS_WAITING {
            self.garble("it sent bulk data that it had not announced");
        }
    }

    /// Returns when to call again, and whether there is now something to send again.
    pub(crate) fn on_time(&mut self, now: Micros, longest: Micros) -> (Option<Micros>, bool) {
        match std::mem::take(&mut self.sample) {
            0 => {}
            sent => self.pace.measure(now.saturating_sub(sent).min(longest)),
        }
        self.pace.forget_losses_before(self.echoed.wrapping_sub(1 << 20));
        let Some(room) = self.room.as_mut().filter(|_| self.ending.is_none()) else {
            return (None, false);
        };
        let again = room.outgoing.on_time(now, (self.echoed, self.order), longest, &mut self.pace);
        (again, room.outgoing.has_due())
    }

    pub(crate) fn flow(&mut self) -> Flow {
        // A peer that polls and lacks an ack has asked for it several times since the last call.
        (self.last_acks, self.leaving) = (self.last_acks / 2, false);
        let (waits, moved) = (!self.is_settled(), std::mem::take(&mut self.moved));
        match (std::mem::replace(&mut self.waited, waits), waits) {
            (true, true) if !moved && self.tries >= FEWEST_TRIES => Flow::Blocked,
            (_, false) if !moved => Flow::Idle,
            _ => Flow::Moving,
        }
    }

    /// Reports what was left in it, and its end.
    pub(crate) fn report_end(self, id: LinkId, supplies: &mut Supplies, sink: &mut impl Sink) -> A {
        if let Some(room) = self.room {
            supplies.write_off(&room);
            room.incoming.fail(&mut supplies.shelf, sink);
            room.outgoing.fail(sink);
        }
        sink.closed(id, self.ending.as_deref().unwrap_or_default());
        self.address
    }
}
