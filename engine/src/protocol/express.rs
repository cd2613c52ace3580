//! The short ways: a message or a mapped access that has nothing in its way.
//!
//! Each does just what the general path would, or changes nothing and leaves the job to it. So none refuses
//! anything or explains anything.

use weftline_transport::{LinkId, copy_short};

use super::line::Lined;
use super::link::State;
use super::operation::Options;
use super::plan::Verb;
use super::receive::{ENDED, RX};
use super::wire::PlainMessage;
use super::{Protocol, credit};
use crate::wires::Wires;
use crate::{
    Buffer, Completion, EAGER_LIMIT, Kind, Level, Payload, RemoteWindow, Request, Tag, Target,
};

/// What has become of a send whose frame is written.
pub(super) enum Sent {
    Done,
    Awaited(LinkId),
}

impl Protocol {
    /// The link that was used last, if it goes to `to` and a message of `len` bytes can leave on it.
    #[inline(always)]
    fn clear_link(&self, to: Target, len: usize) -> Option<LinkId> {
        let (_, id) = Some(self.last).filter(|(last, _)| *last == to.key())?;
        let link = self.links.get(id)?;
        let is_clear =
            link.state == State::Up && link.waiting.is_empty() && link.starved.is_empty();
        let fits = len <= EAGER_LIMIT && link.credit >= credit::cost(len) && self.tx.has_room();
        (is_clear && fits).then_some(id)
    }

    /// Writes a message on a clear link, and starts it unless the link is busy. Returns whether it fitted.
    #[inline(always)]
    fn emit(
        &mut self,
        wires: &mut Wires,
        id: LinkId,
        message: PlainMessage,
        awaited: bool,
        batch: bool,
    ) -> bool {
        let link = &mut self.links[id];
        if link.owes_ack() && !link.acknowledge_apart(wires) {
            return false;
        }
        let now = !batch && link.busy_in != self.round;
        if !wires.send(link.wire, message, awaited, now) {
            return false;
        }
        link.sent += 1;
        link.effects.frames = link.sent;
        link.traffic.count_sent(message.bytes.len());
        link.credit -= credit::cost(message.bytes.len());
        link.unsubmitted = !now;
        if now {
            link.busy_in = self.round;
        } else {
            link.deferred |= !batch;
            if !std::mem::replace(&mut link.listed, true) {
                self.listed.push(id);
            }
        }
        true
    }

    /// Returns whether it has injected the message.
    #[inline(always)]
    pub(crate) fn inject_express(
        &mut self,
        wires: &mut Wires,
        to: Target,
        (tag, bytes): (Option<Tag>, &[u8]),
        batch: bool,
    ) -> bool {
        let message = PlainMessage { tag, ack: false, bytes };
        let Some(id) = self.clear_link(to, bytes.len()) else { return false };
        self.emit(wires, id, message, false, batch)
    }

    /// Sends at `Inject` or `Transmit`.
    #[inline(always)]
    pub(super) fn send_express(
        &mut self,
        wires: &mut Wires,
        to: Target,
        (tag, bytes): (Option<Tag>, &[u8]),
        level: Level,
        batch: bool,
    ) -> Option<Sent> {
        let id = self.clear_link(to, bytes.len()).filter(|_| self.ops.len() < self.tx_depth)?;
        let link = &self.links[id];
        // What is published in a ring is on the peer's host.
        let is_published = link.wire.is_shm()
            && !batch
            && link.busy_in != self.round
            && link.in_transit.is_empty();
        let (awaited, wire) = (level == Level::Transmit && !is_published, link.wire);
        if !self.emit(
            wires,
            id,
            PlainMessage { tag, ack: link.needs_ack(level), bytes },
            awaited,
            batch,
        ) {
            return None;
        }
        Some(if awaited || (is_published && wires.was_refused(wire)) {
            Sent::Awaited(id)
        } else {
            Sent::Done
        })
    }

    #[inline(always)]
    pub(crate) fn complete_express(
        &mut self,
        kind: Kind,
        (len, buffer): (usize, Option<Buffer>),
        fetched: Option<u64>,
        options: Options,
    ) -> Request {
        self.tx.reserve();
        let request = Request::new(ENDED, self.next_serial());
        let (word, has_fetched) = (fetched.unwrap_or(0), fetched.is_some());
        let done = Completion::new(request, options.user, kind, Ok(()));
        self.deliver(Completion { len, word, has_fetched, buffer, ..done }, options);
        request
    }

    /// Accesses one range of a mapped window that wants no note. Returns its length, and what it fetched.
    #[inline(always)]
    pub(crate) fn touch_express(
        &mut self,
        wires: &mut Wires,
        (handle, offset): (RemoteWindow, usize),
        (verb, silent): (Verb, bool),
        payload: &mut Payload,
        operand: Option<u64>,
    ) -> Option<(usize, Option<u64>)> {
        let (id, memory) =
            self.remote_windows.get(handle.index)?.open_mapping(handle, verb.right())?;
        let link = self.links.get_mut(id).filter(|link| link.is_clear() && self.tx.has_room())?;
        if silent && verb.fetches() {
            return None;
        }
        let done = wires.inside(
            link.wire,
            #[inline(always)]
            |_| match verb {
                Verb::Write => {
                    let bytes = payload.bytes()?;
                    memory.try_write(offset, bytes).then_some((bytes.len(), None))
                }
                Verb::Read => {
                    let bytes = payload.bytes_mut()?;
                    memory.try_read(offset, bytes).then_some((bytes.len(), None))
                }
                Verb::Atomic { spec, fetch } => {
                    let old = memory.try_apply(offset, spec, operand?)?;
                    Some((spec.size(), fetch.then_some(old)))
                }
            },
        )??;
        link.traffic.count_access(done.0);
        Some(done)
    }

    /// Returns whether the frame was a message that the next receive has taken whole.
    #[inline(always)]
    pub(super) fn receive_express(&mut self, id: LinkId, frame: &[u8]) -> bool {
        let Some(PlainMessage { tag, ack, bytes }) = PlainMessage::decode(frame) else {
            return false;
        };
        let (cost, len) = (credit::cost(bytes.len()), bytes.len());
        let is_sound = |link: &&mut super::Link| {
            link.fault.is_none() && link.account.granted() >= cost && len <= EAGER_LIMIT
        };
        let Some(link) = self.links.get_mut(id).filter(is_sound) else { return false };
        let source = link.target;
        let Some(next) = self.line.front_mut().filter(|it| it.takes(source.peer, tag)) else {
            return false;
        };
        let Some(space) =
            next.buffer.get_mut(..len).filter(|_| self.posted.has_none_for(source.peer, tag))
        else {
            return false;
        };
        copy_short(space, bytes);
        link.received = link.received.wrapping_add(1);
        link.traffic.count_received(len);
        let is_low = link.account.pay_and_free(cost);
        self.receives.unreserve(next.request.index() - RX);

        let Lined { request, user, buffer, .. } = self.line.pop().expect("it was just seen");
        let done = Completion::new(request, user, Kind::Recv, Ok(()));
        self.rx.push(Completion { len, source: Some(source), tag, buffer: Some(buffer), ..done });
        self.active = true;
        self.pace.note_short_frame();
        if ack | is_low {
            self.after_message(id, ack, is_low);
        }
        true
    }

    #[inline(never)]
    fn after_message(&mut self, id: LinkId, ack: bool, is_low: bool) {
        if ack {
            self.links[id].ack_wanted = true;
            self.list(id);
        }
        if is_low {
            self.top_up(id);
        }
    }
}
