//! Long messages: announced, matched, and then moved straight into the receive's buffer.
//!
//! On a native link the receiver reads the bytes. Elsewhere it asks for them with `Pull`, and they
//! come over the bulk stream, unless they were sent ahead. Either way its `Done` ends the send.

use weftline_transport::{Action, LinkId, Remote};

use super::link::{Intake, Reply};
use super::operation::{Awaits, name};
use super::outgoing::Step;
use super::receive::{Announced, Stage};
use super::wire::{Frame, Header};
use super::{Protocol, Purpose, Violation};
use crate::wires::Wires;
use crate::{Envelope, Error, Payload};

impl Protocol {
    pub(super) fn announce(
        &mut self,
        wires: &mut Wires,
        index: u32,
        header: Header,
        source: Remote,
    ) -> Step {
        let op = &mut self.ops[index];
        let link = &mut self.links[op.link];
        let (len, ahead) = (op.len as u64, link.should_send_ahead(op));
        let frame = Frame::Announce { header, op: name(index, op.serial), len, source, ahead };
        if link.write(wires, frame, 0, false).is_none() {
            return Step::NoRoom;
        }
        link.traffic.count_sent(op.len);
        op.awaits = Awaits::Match;
        op.mark_frame(link);
        if ahead {
            self.send_parts(wires, index);
        }
        Step::Taken
    }

    /// A receive has matched an announced message.
    pub(super) fn match_announced(
        &mut self,
        index: u32,
        link: LinkId,
        envelope: Envelope,
        message: Announced,
    ) {
        let (born, receive) = (self.stamp(), &mut self.receives[index]);
        receive.born = born;
        receive.stage = Stage::Fetching { link, envelope, message, asked: false };
    }

    /// Goes for a matched message's bytes. `prompt` means that it matched on arrival.
    pub(super) fn begin_fetch(&mut self, index: u32, prompt: bool) {
        let receive = &mut self.receives[index];
        let Stage::Fetching { link, envelope, message, ref mut asked } = receive.stage else {
            unreachable!("only a matched receive is fetched");
        };
        let len = envelope.len.min(receive.payload.len()) as u64;
        let native = self.links[link].wire.is_native();
        *asked = !native;
        let pull =
            Frame::Pull { op: message.op, receive: name(index, receive.serial), len, prompt };
        // Once the bytes have been asked for, they must be taken.
        if let Err(error) = if native { Ok(()) } else { receive.payload.stage(false) } {
            self.refuse_fetch(index, error);
        } else if len == 0 {
            self.finish_fetch(index);
        } else if native {
            self.expect(link, Intake::Message(index));
        } else {
            self.owe(link, Reply::Frame(pull));
        }
    }

    pub(super) fn on_pull(
        &mut self,
        id: LinkId,
        op: u64,
        receive: u64,
        len: u64,
        prompt: bool,
    ) -> Result<(), Violation> {
        let index = self.named_op(id, op, &[Awaits::Match])?;
        let op = &mut self.ops[index];
        if self.links[id].wire.is_native() || !(1..=op.len as u64).contains(&len) {
            return Err("a pull that does not fit the message");
        }
        op.awaits = Awaits::Reply;
        self.links[id].matches_promptly = prompt;
        self.owe(id, Reply::Push { op: index, receive, len: len as usize });
        Ok(())
    }

    /// Returns whether there was room.
    pub(super) fn push_message(
        &mut self,
        wires: &mut Wires,
        index: u32,
        receive: u64,
        len: usize,
    ) -> bool {
        let op = &self.ops[index];
        let written =
            self.links[op.link].write(wires, Frame::Payload { receive }, 0, false).is_some();
        if written {
            self.lend_op(wires, index, Action::Push, len, Awaits::Done);
        }
        written
    }

    pub(super) fn on_payload(&mut self, id: LinkId, name: u64) -> Result<(), Violation> {
        let receive =
            self.receives.get_mut(name as u32).filter(|it| it.serial == (name >> 32) as u32);
        match receive.map(|receive| &mut receive.stage) {
            Some(Stage::Fetching { link, asked, .. }) if *link == id && *asked => *asked = false,
            _ => return Err("bytes that were not asked for"),
        }
        self.expect(id, Intake::Message(name as u32));
        Ok(())
    }

    /// Lends a receive's buffer to the transport, to be filled.
    pub(super) fn fetch(&mut self, wires: &mut Wires, index: u32) {
        let receive = &mut self.receives[index];
        let Stage::Fetching { link: id, envelope, message, .. } = receive.stage else {
            unreachable!("only a matched receive is fetched");
        };
        let link = &mut self.links[id];
        let action =
            if link.wire.is_native() { Action::Read(message.source) } else { Action::Pull };
        let len = envelope.len.min(receive.payload.len());
        link.unsubmitted = true;
        if let Err(error) =
            wires.transfer(link.wire, action, &mut receive.payload, len, Purpose::Receive(index))
        {
            self.refuse_fetch(index, error);
        }
    }

    /// If the transfer failed, the receive fails with its link.
    pub(super) fn on_fetched(&mut self, index: u32, payload: Payload, done: bool) {
        self.receives[index].payload = payload;
        if done {
            self.finish_fetch(index);
        }
    }

    pub(super) fn refuse_fetch(&mut self, index: u32, error: Error) {
        if let Stage::Fetching { link, envelope, message, .. } = self.receives[index].stage {
            self.owe(link, Reply::Frame(Frame::Done { op: message.op, failed: true }));
            self.fail_receive(index, error, Some(envelope));
        }
    }

    pub(super) fn finish_fetch(&mut self, index: u32) {
        let receive = &self.receives[index];
        if let Stage::Fetching { link, envelope, message, .. } = receive.stage {
            let landed = receive.payload.land(envelope.len.min(receive.payload.len()));
            self.owe(link, Reply::Frame(Frame::Done { op: message.op, failed: landed.is_err() }));
            self.end_receive(index, envelope, landed);
        }
    }
}
