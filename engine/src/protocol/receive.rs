//! Receives, and the messages that arrive before them.

use weftline_transport::{LinkId, Remote, copy_short};

use super::link::Reply;
use super::wire::{Frame, Header};
use super::{Protocol, Violation, credit};
use crate::error::Cause;
use crate::wires::Wires;
use crate::{
    Claim, Completion, EAGER_LIMIT, Envelope, Error, ErrorKind, Filter, Kind, Payload, Peer,
    Refused, Request, Result,
};

/// Set in the index of a request that belongs to the rx half.
pub(super) const RX: u32 = 1 << 31;
/// The index of a request that is kept nowhere under its index.
pub(super) const UNKEPT: u32 = u32::MAX;
/// The index of a request that was never pending.
pub(super) const ENDED: u32 = u32::MAX - 1;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Wanted {
    Filter(Filter),
    Claim(Claim),
}

/// Where the bytes of an announced message are.
#[derive(Clone, Copy)]
pub(super) struct Announced {
    pub(super) op: u64,
    pub(super) source: Remote,
}

pub(super) enum Stage {
    Posted(Filter),
    /// It has matched an announced message. `asked` means that a `Payload` frame is due.
    Fetching {
        link: LinkId,
        envelope: Envelope,
        message: Announced,
        asked: bool,
    },
}

pub(super) struct Receive {
    pub(super) serial: u32,
    pub(super) born: u32,
    pub(super) user: u64,
    pub(super) payload: Payload,
    pub(super) stage: Stage,
}

/// The most bytes that fit in a held message's record, which saves a cache miss.
const INLINE: usize = 32;

enum Body {
    /// With its envelope's length. No send awaits the match.
    Inline([u8; INLINE]),
    /// With the name of a send that awaits the match.
    Whole(Vec<u8>, Option<u64>),
    Announced(Announced),
    /// It was announced, and its link is gone. It keeps its place, so that no message overtakes it.
    Lost(Error),
}

/// A message that no receive has taken.
pub(super) struct Held {
    pub(super) envelope: Envelope,
    body: Body,
    pub(super) born: u32,
    pub(super) link: Option<LinkId>,
    /// The serial of its claim.
    pub(super) claim: Option<u32>,
}

impl Protocol {
    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        wires: &mut Wires,
        wanted: Wanted,
        payload: Payload,
        user: u64,
    ) -> Result<Request, Refused> {
        let (filter, held) = match self.rx.check_room().and_then(|()| self.look_for(wanted)) {
            Ok(found) => found,
            Err(error) => return Err(Refused { error, buffer: payload.into_buffer() }),
        };
        let payload = match held {
            Some(_) => payload,
            None => match payload.try_into_owned() {
                Ok(buffer) => return Ok(self.line_up(filter, buffer, user)),
                Err(payload) => {
                    self.hash_line();
                    payload
                }
            },
        };
        self.rx.reserve();
        let (serial, born) = (self.next_serial(), self.stamp());
        let receive = || Receive { serial, born, user, payload, stage: Stage::Posted(filter) };
        let index = self.receives.insert_with(receive);
        match held {
            None => self.posted.insert(index, filter),
            Some(held) => {
                if let Some(id) = self.deliver_held(index, held) {
                    self.serve_link(wires, id);
                    self.kick(wires, id, false);
                }
            }
        }
        Ok(Request::new(RX | index, serial))
    }

    #[inline(always)]
    pub(super) fn find_held(&mut self, filter: Filter) -> Option<u32> {
        self.unexpected.find(filter, |likely| self.held.prefetch(likely))
    }

    /// The filter with its source's identity, and the oldest held message that it takes.
    #[inline(always)]
    fn look_for(&mut self, wanted: Wanted) -> Result<(Filter, Option<u32>)> {
        match wanted {
            Wanted::Filter(filter @ Filter { source: None, .. }) => {
                Ok((filter, self.find_held(filter)))
            }
            Wanted::Filter(filter @ Filter { source: Some(peer), .. }) => {
                let (identity, reachable) = self.source(peer);
                let filter = filter.source(identity);
                match self.find_held(filter) {
                    None => reachable.map(|()| (filter, None)),
                    held => Ok((filter, held)),
                }
            }
            Wanted::Claim(claim) => match self.held.get(claim.index) {
                Some(held) if held.claim == Some(claim.serial) => {
                    Ok((Filter::untagged(), Some(claim.index)))
                }
                _ => Err(Error::invalid("the claim was received already, or is another context's")),
            },
        }
    }

    pub(crate) fn peek(&mut self, filter: Filter) -> Result<Option<Envelope>> {
        self.rx.check_present()?;
        let (_, held) = self.look_for(Wanted::Filter(filter))?;
        Ok(held.map(|index| self.held[index].envelope))
    }

    pub(crate) fn claim(&mut self, filter: Filter) -> Result<Option<Claim>> {
        self.rx.check_present()?;
        let Some(index) = self.look_for(Wanted::Filter(filter))?.1 else { return Ok(None) };
        self.unexpected.remove(index, |likely| self.held.prefetch(likely));
        let serial = self.next_serial();
        let held = &mut self.held[index];
        held.claim = Some(serial);
        Ok(Some(Claim { index, serial, envelope: held.envelope }))
    }

    pub(super) fn receive_of(&self, request: Request) -> Option<&Receive> {
        let index = request.index().checked_sub(RX)?;
        self.receives.get(index).filter(|receive| receive.serial == request.serial())
    }

    pub(super) fn is_posted(&self, request: Request) -> bool {
        self.filter_of(request).is_some()
    }

    /// What a receive is waiting for, unless it has matched.
    pub(super) fn filter_of(&self, request: Request) -> Option<Filter> {
        match self.receive_of(request) {
            Some(&Receive { stage: Stage::Posted(filter), .. }) => Some(filter),
            Some(_) => None,
            None => Some(self.line.get(self.place_in_line(request)?)?.filter()),
        }
    }

    /// A receive that has matched a long message, if there is one.
    pub(super) fn fetching(&self) -> Option<Request> {
        let all = self.receives.iter().map(|(at, it)| Request::new(RX | at, it.serial));
        all.into_iter().find(|&request| !self.is_posted(request))
    }

    /// Ends a receive unless it has matched. Returns whether it did.
    fn give_up(&mut self, request: Request, error: impl FnOnce(&Self, Filter) -> Error) -> bool {
        let Some(filter) = self.unpost(request) else { return false };
        self.fail_receive(request.index() - RX, error(self, filter), None);
        true
    }

    pub(crate) fn cancel(&mut self, request: Request) -> bool {
        static CANCELLED: Cause = Cause::fixed(ErrorKind::Cancelled, "the receive was cancelled");
        match request.index() {
            UNKEPT => self.end_standing(request, Error::fixed(&CANCELLED)),
            _ => self.give_up(request, |_, _| Error::fixed(&CANCELLED)),
        }
    }

    pub(super) fn time_out(&mut self, request: Request) {
        self.active |= self.give_up(request, |this, filter| {
            let text = format!("the receive timed out: {}", this.explain_absence(filter, false));
            Error::new(ErrorKind::TimedOut, text)
        });
    }

    /// Checks a message's credit, and gives it its envelope.
    #[inline(always)]
    fn admit_arrival(&self, id: LinkId, header: Header, len: usize) -> Result<Envelope, Violation> {
        self.check_credit(id, credit::cost(len))?;
        Ok(Envelope {
            source: self.links[id].target,
            tag: header.tag,
            immediate: header.immediate,
            len,
        })
    }

    /// The receive that takes a message that has been admitted.
    #[inline(always)]
    fn match_arrival(&mut self, id: LinkId, envelope: Envelope) -> Option<u32> {
        self.links[id].traffic.count_received(envelope.len);
        let Envelope { source, tag, .. } = envelope;
        self.take_posted(source.peer, tag).or_else(|| self.take_standing(tag))
    }

    #[inline(always)]
    pub(super) fn on_message(
        &mut self,
        id: LinkId,
        header: Header,
        receipt: Option<u64>,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        if bytes.len() > EAGER_LIMIT {
            return Err("a message above the eager limit");
        }
        let envelope = self.admit_arrival(id, header, bytes.len())?;
        let matched = self.match_arrival(id, envelope);
        let filled = matched.map(|index| self.fill(index, envelope, bytes));
        if matched.is_none() {
            let body = if bytes.len() <= INLINE && receipt.is_none() {
                let mut inline = [0; INLINE];
                copy_short(&mut inline[..bytes.len()], bytes);
                Body::Inline(inline)
            } else {
                Body::Whole(self.store.copy(bytes), receipt)
            };
            self.hold(id, envelope, body);
        }
        self.charge(id, credit::cost(bytes.len()), matched.is_none());
        match receipt.zip(filled) {
            Some((op, filled)) => {
                self.owe(id, Reply::Frame(Frame::Done { op, failed: !filled }));
                self.check_owed(id)
            }
            None => Ok(()),
        }
    }

    pub(super) fn on_announce(
        &mut self,
        id: LinkId,
        header: Header,
        message: Announced,
        len: u64,
        ahead: bool,
    ) -> Result<(), Violation> {
        let len = usize::try_from(len).ok().filter(|&len| len > EAGER_LIMIT);
        let envelope =
            self.admit_arrival(id, header, len.ok_or("an announcement of a short message")?)?;
        let matched = self.match_arrival(id, envelope);
        match matched {
            Some(index) => self.match_announced(index, id, envelope, message),
            None => self.hold(id, envelope, Body::Announced(message)),
        }
        self.charge(id, credit::cost(envelope.len), matched.is_none());
        if ahead {
            self.expect_parts(id, matched, envelope.len)?;
        } else if let Some(index) = matched {
            self.begin_fetch(index, true);
        }
        self.check_owed(id)
    }

    fn hold(&mut self, id: LinkId, envelope: Envelope, body: Body) {
        let (born, link) = (self.stamp(), Some(id));
        self.links[id].unmatched += 1;
        let index = self.held.insert_with(|| Held { envelope, body, born, link, claim: None });
        self.unexpected.insert(index, envelope.source.peer, envelope.tag);
    }

    /// Gives a held message to a receive. Returns the link, if it now has something to send.
    #[inline(never)]
    fn deliver_held(&mut self, receive: u32, index: u32) -> Option<LinkId> {
        let Held { envelope, body, link, claim, .. } = self.held.remove(index);
        if claim.is_none() {
            self.unexpected.remove(index, |likely| self.held.prefetch(likely));
        }
        link.inspect(|&id| self.links[id].unmatched -= 1);
        self.discharge(link, credit::cost(envelope.len));
        match body {
            Body::Inline(bytes) => _ = self.fill(receive, envelope, &bytes[..envelope.len]),
            Body::Whole(bytes, receipt) => {
                let failed = !self.fill(receive, envelope, &bytes);
                self.store.recycle(bytes);
                if let Some((id, op)) =
                    link.zip(receipt).filter(|&(id, _)| !self.links[id].is_ending())
                {
                    self.owe(id, Reply::Frame(Frame::Done { op, failed }));
                    return link;
                }
            }
            Body::Announced(message) => {
                let id = link.expect("an announcement is marked lost with its link");
                self.match_announced(receive, id, envelope, message);
                self.begin_fetch(receive, false);
                return link.filter(|_| !self.links[id].is_ending());
            }
            Body::Lost(error) => self.fail_receive(receive, error, Some(envelope)),
        }
        None
    }

    /// Returns whether the buffer took the bytes that fit.
    #[inline(always)]
    fn fill(&mut self, index: u32, envelope: Envelope, bytes: &[u8]) -> bool {
        let payload = &mut self.receives[index].payload;
        let copied = payload.copy_in(0, &bytes[..bytes.len().min(payload.len())]);
        let filled = copied.is_ok();
        self.end_receive(index, envelope, copied);
        filled
    }

    /// Ends a receive whose buffer has as much of the message as fits, unless that copy failed.
    #[inline(always)]
    pub(super) fn end_receive(&mut self, index: u32, envelope: Envelope, copied: Result<()>) {
        if let Err(error) = copied {
            return self.fail_receive(index, error, Some(envelope));
        }
        let (len, room) = (envelope.len, self.receives[index].payload.len());
        let result = if len <= room {
            Ok(())
        } else {
            Err(Error::new(
                ErrorKind::Truncated,
                format_args!("a message of {len} bytes met a buffer of {room}; post a longer one"),
            ))
        };
        self.complete_receive(index, result, len, Some(envelope));
    }

    pub(super) fn fail_receive(&mut self, index: u32, error: Error, envelope: Option<Envelope>) {
        self.complete_receive(index, Err(error), 0, envelope);
    }

    #[inline(always)]
    fn complete_receive(
        &mut self,
        index: u32,
        result: Result<()>,
        len: usize,
        envelope: Option<Envelope>,
    ) {
        let receive = &mut self.receives[index];
        let (serial, user, buffer) =
            (receive.serial, receive.user, std::mem::take(&mut receive.payload).into_buffer());
        self.receives.discard(index);
        self.rx.push(Completion {
            len,
            source: envelope.map(|envelope| envelope.source),
            tag: envelope.and_then(|envelope| envelope.tag),
            immediate: envelope.and_then(|envelope| envelope.immediate),
            buffer,
            ..Completion::new(Request::new(RX | index, serial), user, Kind::Recv, result)
        });
    }

    /// Takes the posted receives that pass `test` out of the matcher, oldest first.
    fn withdraw(&mut self, test: impl Fn(&Filter, u32) -> bool) -> Vec<(u32, Filter)> {
        self.hash_line();
        let posted = self.receives.iter().filter_map(|(index, receive)| match receive.stage {
            Stage::Posted(filter) if test(&filter, receive.serial) => Some((index, filter)),
            _ => None,
        });
        let mut posted: Vec<_> = posted.collect();
        posted.sort_by_key(|&(index, _)| self.posted.order(index));
        posted.iter().for_each(|&(index, _)| self.posted.remove(index));
        posted
    }

    /// `alias` has turned out to name the same peer as `identity`. Every receive is posted again,
    /// which keeps their order.
    pub(super) fn rename_source(&mut self, alias: Peer, identity: Peer) {
        for (index, mut filter) in self.withdraw(|_, _| true) {
            if filter.source == Some(alias) {
                filter.source = Some(identity);
                self.receives[index].stage = Stage::Posted(filter);
            }
            match self.find_held(filter) {
                Some(held) => _ = self.deliver_held(index, held),
                None => self.posted.insert(index, filter),
            }
        }
    }

    /// Fails the receives that name a peer, but for those posted after the serial `until`.
    pub(super) fn fail_receives_from(&mut self, peer: Peer, until: u32, error: &Error) {
        let now = self.serial();
        let is_older = |serial: u32| now.wrapping_sub(serial) >= now.wrapping_sub(until);
        for (index, _) in
            self.withdraw(|filter, serial| filter.source == Some(peer) && is_older(serial))
        {
            self.fail_receive(index, error.clone(), None);
        }
    }

    /// A link is gone. Its whole messages stay matchable; those whose bytes never came fail.
    pub(super) fn orphan_messages(&mut self, id: LinkId, cause: &Error) {
        let error =
            Error::new(ErrorKind::PeerLost, format!("{cause}; the message never arrived whole"));
        self.event_links.iter_mut().for_each(|link| _ = link.take_if(|&mut link| link == id));
        for index in self.held.select(|held| held.link == Some(id)) {
            let held = &mut self.held[index];
            held.link = None;
            if let Body::Announced(_) = held.body {
                held.body = Body::Lost(error.clone());
            }
        }
        let fetching = self.receives.iter().filter_map(|(index, receive)| match receive.stage {
            Stage::Fetching { link, envelope, .. } if link == id => Some((index, envelope)),
            _ => None,
        });
        for (index, envelope) in fetching.collect::<Vec<_>>() {
            self.fail_receive(index, error.clone(), Some(envelope));
        }
    }
}
