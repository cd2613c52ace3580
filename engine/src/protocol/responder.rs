//! The target of reads and writes: it serves those that no NIC does, and closes windows.

use weftline_transport::{Action, LinkId};

use super::link::{Intake, Reply};
use super::receive::UNKEPT;
use super::wire::{Frame, Place};
use super::{Protocol, Purpose, Violation};
use crate::builder::MAX_TX_DEPTH;
use crate::mailbox::{Listing, Ticket, lock};
use crate::memory::Exposed;
use crate::window::Terms;
use crate::wires::Wires;
use crate::{Completion, EAGER_LIMIT, Error, Kind, Memory, Payload, Request, Result, Rights};

/// More than a peer that keeps to its tx depth can make us owe.
const MOST_OWED: usize = 4 * MAX_TX_DEPTH;

pub(super) struct Served {
    exposed: Exposed,
    terms: Terms,
    pub(super) closing: Option<Closing>,
}

pub(super) struct Closing {
    /// The links whose origins have not let go.
    pub(super) holders: Vec<LinkId>,
    pub(super) request: Option<Request>,
}

impl Protocol {
    pub(crate) fn serve(&mut self, key: u64, exposed: Exposed, rights: Rights) -> Result<()> {
        self.rx.check_present()?;
        let (remote, len) = (exposed.remote(), exposed.memory().len() as u64);
        let terms = Terms { len, rights: rights.0, native: (remote.address, remote.key) };
        self.served.insert(key, Served { exposed, terms, closing: None });
        lock(&self.desk.windows).insert(key, Listing { terms, holders: Default::default() });
        Ok(())
    }

    pub(crate) fn close_window(&mut self, wires: &mut Wires, key: u64) -> Result<Request> {
        self.rx.check_room()?;
        if self.served.get(&key).is_none_or(|served| served.closing.is_some()) {
            return Err(Error::invalid("the window was closed already"));
        }
        self.rx.reserve();
        let request = Request { index: UNKEPT, serial: self.next_serial() };
        self.revoke(wires, key, Some(request));
        self.flush(wires, false);
        Ok(request)
    }

    pub(super) fn revoke(&mut self, wires: &mut Wires, key: u64, request: Option<Request>) {
        let Some(listing) = lock(&self.desk.windows).remove(&key) else { return };
        // A holder's link can still be in the mailbox.
        if listing.holders.iter().any(|ticket| !self.tickets.contains_key(ticket)) {
            self.read_mail(wires);
        }
        let holders = listing.holders.iter().filter_map(|ticket| self.tickets.get(ticket).copied());
        let holders: Vec<_> = holders.collect();
        holders.iter().for_each(|&id| self.owe(id, Reply::Frame(Frame::Revoke { key })));
        self.served.get_mut(&key).expect("a listed window is served").closing =
            Some(Closing { holders, request });
        self.release_window(LinkId::MAX, key);
    }

    /// The origin on a link has let go of a window. After the last, the window is closed.
    pub(super) fn release_window(&mut self, id: LinkId, key: u64) {
        let Some(closing) = self.served.get_mut(&key).and_then(|served| served.closing.as_mut())
        else {
            return;
        };
        closing.holders.retain(|&holder| holder != id);
        if closing.holders.is_empty() {
            let request = closing.request;
            self.served.remove(&key);
            if let Some(request) = request {
                self.rx.push(Completion::new(request, 0, Kind::CloseWindow, Ok(())));
            }
        }
    }

    /// A link is gone, and with it its origin's hold on every window.
    pub(super) fn release_windows(&mut self, id: LinkId, ticket: Ticket) {
        lock(&self.desk.windows)
            .values_mut()
            .for_each(|listing| _ = listing.holders.remove(&ticket));
        let closing = self.served.iter().filter(|(_, served)| served.closing.is_some());
        let mut keys: Vec<_> = closing.map(|(&key, _)| key).collect();
        keys.sort_unstable();
        keys.into_iter().for_each(|key| self.release_window(id, key));
    }

    pub(super) fn check_owed(&self, id: LinkId) -> Result<(), Violation> {
        let link = &self.links[id];
        if link.replies.len() + link.intakes.len() + link.serving > MOST_OWED {
            Err("too many requests at once")
        } else {
            Ok(())
        }
    }

    /// The origin has made this check already, so only a faulty one fails it.
    #[inline]
    fn window_for(&self, place: Place, right: Rights, len: u64) -> Result<&Memory, Violation> {
        let served = self.served.get(&place.key);
        let served = served.filter(|served| served.terms.allow(right, place.offset, len).is_ok());
        served
            .map(|served| served.exposed.memory())
            .ok_or("an access that its window does not allow")
    }

    /// The part of a window for an access that is answered later.
    fn part_for(
        &self,
        id: LinkId,
        place: Place,
        right: Rights,
        len: u64,
    ) -> Result<Memory, Violation> {
        self.check_owed(id)?;
        if self.links[id].wire.is_native() || len == 0 {
            return Err("an access that it should have made itself");
        }
        let (memory, offset) = (self.window_for(place, right, len)?, place.offset as usize);
        Ok(memory.slice(offset..offset + len as usize).expect("the access was checked"))
    }

    #[inline]
    pub(super) fn on_write(
        &mut self,
        id: LinkId,
        place: Place,
        ack: bool,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let memory = self.window_for(place, Rights::WRITE, bytes.len() as u64)?;
        memory.write(place.offset as usize, bytes).expect("the access was checked");
        if ack {
            self.links[id].ack_wanted = true;
            self.list(id);
        }
        Ok(())
    }

    pub(super) fn on_write_bulk(
        &mut self,
        id: LinkId,
        op: u64,
        place: Place,
        len: u64,
    ) -> Result<(), Violation> {
        let to = self.part_for(id, place, Rights::WRITE, len)?;
        self.expect(id, Intake::Write { op, to });
        Ok(())
    }

    pub(super) fn on_read(
        &mut self,
        id: LinkId,
        op: u64,
        place: Place,
        len: u64,
    ) -> Result<(), Violation> {
        let from = self.part_for(id, place, Rights::READ, len)?;
        self.owe(id, Reply::Data { op, from });
        Ok(())
    }

    /// Answers a read. Returns whether there was room.
    pub(super) fn send_data(
        &mut self,
        wires: &mut Wires,
        id: LinkId,
        op: u64,
        from: &Memory,
    ) -> bool {
        let link = &mut self.links[id];
        if from.len() <= EAGER_LIMIT {
            let space = link.write(wires, Frame::ReadData { op }, from.len(), false);
            return space.map(|space| from.read(0, space).expect("it is the whole part")).is_some();
        }
        let written = link.write(wires, Frame::ReadBulk { op }, 0, false).is_some();
        if written {
            self.lend_window(wires, id, Action::Push, from, None);
        }
        written
    }

    pub(super) fn lend_window(
        &mut self,
        wires: &mut Wires,
        id: LinkId,
        action: Action,
        part: &Memory,
        op: Option<u64>,
    ) {
        let link = &mut self.links[id];
        link.serving += 1;
        let (mut payload, purpose) =
            (Payload::window(part.clone()), Purpose::Serve { link: id, op });
        wires
            .lend(link.wire, action, &mut payload, part.len(), purpose)
            .expect("a stream registers nothing");
    }

    pub(super) fn on_served(&mut self, id: LinkId, landed: Option<u64>) {
        self.links[id].serving -= 1;
        if let Some(op) = landed {
            self.owe(id, Reply::Frame(Frame::Done { op, failed: false }));
        }
    }
}
