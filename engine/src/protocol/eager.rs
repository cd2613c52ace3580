//! Posting a message, and sending a short one whole.

use std::mem::ManuallyDrop;

use weftline_transport::{LinkId, Remote};

use super::express::Sent;
use super::link::State;
use super::operation::{Awaits, Options, Task, name};
use super::outgoing::Step;
use super::wire::{Frame, Header};
use super::{Protocol, credit};
use crate::wires::Wires;
use crate::{EAGER_LIMIT, Error, Kind, Level, Payload, Refused, Request, Result, Target};

impl Protocol {
    /// Finds the link for a message and takes its credit. A link that is not up yet knows of no
    /// credit, so its messages pay later.
    #[inline(always)]
    fn admit(&mut self, to: Target, len: usize) -> Result<(LinkId, bool)> {
        self.check_tx_room()?;
        let id = self.link_for(to)?;
        let link = &mut self.links[id];
        if link.state != State::Up {
            link.unpaid += 1;
            return Ok((id, false));
        }
        link.spend(credit::cost(len)).map(|()| (id, true))
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        wires: &mut Wires,
        to: Target,
        header: Header,
        payload: Payload,
        options: Options,
    ) -> Result<Request, Refused> {
        let is_plain =
            header.immediate.is_none() && options.level <= Level::Transmit && !options.fence;
        // With nothing to drop if sending panics, neither need be written to the stack.
        let held = ManuallyDrop::new((payload, options));
        let bytes = held.0.bytes().filter(|_| is_plain);
        let sent = bytes.and_then(|bytes| {
            self.send_express(wires, to, (header.tag, bytes), held.1.level, held.1.batch)
        });
        let (payload, options) = ManuallyDrop::into_inner(held);
        match sent {
            Some(Sent::Done) => {
                let len = payload.len();
                Ok(self.complete_express(Kind::Send, (len, payload.into_buffer()), None, options))
            }
            Some(Sent::Awaited(id)) => Ok(self.await_frame(id, header, payload, options)),
            None => self.send_any(wires, to, header, payload, options),
        }
    }

    /// Keeps a send whose frame is the link's last.
    #[inline(never)]
    fn await_frame(
        &mut self,
        id: LinkId,
        header: Header,
        payload: Payload,
        options: Options,
    ) -> Request {
        let request =
            self.accept(id, Task::Send { header, paid: true, injected: false }, payload, options);
        self.framed(request.index());
        request
    }

    #[inline(never)]
    fn send_any(
        &mut self,
        wires: &mut Wires,
        to: Target,
        header: Header,
        payload: Payload,
        options: Options,
    ) -> Result<Request, Refused> {
        let (id, paid) = match self.admit(to, payload.len()) {
            Ok(admitted) => admitted,
            Err(error) => return Err(Refused { error, buffer: payload.into_buffer() }),
        };
        let batch = options.batch;
        let request =
            self.accept(id, Task::Send { header, paid, injected: false }, payload, options);
        self.launch_message(wires, id, request.index(), batch);
        Ok(request)
    }

    #[inline(never)]
    pub(crate) fn inject(
        &mut self,
        wires: &mut Wires,
        to: Target,
        header: Header,
        bytes: &[u8],
        options: Options,
    ) -> Result<()> {
        let len = bytes.len();
        if len > EAGER_LIMIT {
            return Err(Error::invalid(format_args!(
                "cannot inject {len} bytes, only {EAGER_LIMIT}; use send"
            )));
        }
        let (id, paid) = self.admit(to, len)?;
        let link = &mut self.links[id];
        let batch = options.batch;
        let direct = options.level == Level::Inject
            && !options.fence
            && link.is_clear()
            && link.starved.is_empty();
        let frame = Frame::Message { header, ack: false, receipt: None };
        if direct && let Some(space) = link.write(wires, frame, len, false) {
            space.copy_from_slice(bytes);
            link.traffic.count_sent(len);
            link.effects.frames = link.sent;
            if let Some(counter) = options.counter {
                counter.record(true);
            }
            self.kick(wires, id, batch);
        } else {
            let copy = self.store.copy(bytes).into();
            let request =
                self.accept(id, Task::Send { header, paid, injected: true }, copy, options);
            self.launch_message(wires, id, request.index(), batch);
        }
        Ok(())
    }

    /// As `launch`, but never past a message that has been paid for and has found no room.
    #[inline]
    fn launch_message(&mut self, wires: &mut Wires, id: LinkId, index: u32, batch: bool) {
        if self.links[id].starved.is_empty() {
            self.launch(wires, id, index, batch);
        } else {
            self.queue_up(id, index);
        }
    }

    #[inline]
    pub(super) fn start_send(&mut self, wires: &mut Wires, index: u32, header: Header) -> Step {
        let op = &mut self.ops[index];
        let link = &mut self.links[op.link];
        let ready = if op.len > EAGER_LIMIT && link.wire.is_native() {
            wires.expose(&mut op.payload)
        } else {
            op.payload.stage(true).map(|()| Remote::default())
        };
        let source = match ready {
            Ok(source) => source,
            Err(error) => {
                link.credit = link.credit.saturating_add(credit::cost(op.len));
                self.end(index, Err(error));
                return Step::Taken;
            }
        };
        if op.len > EAGER_LIMIT {
            return self.announce(wires, index, header, source);
        }
        let level = op.options.level;
        let receipt = (level == Level::Match).then(|| name(index, op.serial));
        let frame =
            Frame::Message { header, ack: receipt.is_none() && link.needs_ack(level), receipt };
        let Some(space) = link.write(wires, frame, op.len, level == Level::Transmit) else {
            return Step::NoRoom;
        };
        op.payload.copy_out(0, space);
        link.traffic.count_sent(op.len);
        if receipt.is_some() {
            op.awaits = Awaits::Done;
            op.mark_frame(link);
            self.stop_holding_flushes(index);
        } else {
            self.framed(index);
        }
        Step::Taken
    }
}
