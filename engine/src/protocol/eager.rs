//! Posting a message, and sending a short one whole.

use weftline_transport::LinkId;

use super::link::{Link, State};
use super::operation::{Options, Task};
use super::outgoing::Step;
use super::wire::{Frame, Header};
use super::{Protocol, credit};
use crate::wires::Wires;
use crate::{EAGER_LIMIT, Error, ErrorKind, Level, Payload, Refused, Request, Result, Target};

const NO_CREDIT: Error = Error::fixed(&(
    ErrorKind::Full,
    "the receiver has given no more credit; poll and try again, and check that it posts receives",
));

impl Link {
    /// Returns whether there was room.
    #[inline]
    fn write_message(
        &mut self,
        wires: &mut Wires,
        header: Header,
        bytes: &[u8],
        level: Level,
    ) -> bool {
        // A native transport reports the frame's arrival by itself.
        let (awaited, native) = (level > Level::Inject, self.wire.is_native());
        let frame = Frame::Message { header, ack: awaited && !native };
        self.write(wires, frame, bytes.len(), awaited)
            .map(|space| space.copy_from_slice(bytes))
            .is_some()
    }
}

impl Protocol {
    /// Finds the link for a message and takes its credit. A link that is not up yet knows of no
    /// credit, so its messages pay later.
    #[inline]
    fn admit(&mut self, to: Target, len: usize) -> Result<(LinkId, bool)> {
        self.check_tx_room()?;
        let id = self.link_for(to)?;
        let link = &mut self.links[id];
        if link.state != State::Up {
            link.unpaid += 1;
            return Ok((id, false));
        }
        match link.credit.checked_sub(credit::cost(len)) {
            Some(left) if link.unpaid == 0 => link.credit = left,
            _ => return Err(NO_CREDIT),
        }
        Ok((id, true))
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        wires: &mut Wires,
        to: Target,
        header: Header,
        payload: Payload,
        options: Options,
    ) -> Result<Request, Refused> {
        let (id, paid) = match self.admit(to, payload.bytes().len()) {
            Ok(admitted) => admitted,
            Err(error) => return Err(Refused { error, buffer: payload.into_buffer() }),
        };
        let request =
            self.accept(id, Task::Send { header, paid, injected: false }, payload, options);
        self.launch_message(wires, id, request.index, options.batch);
        Ok(request)
    }

    #[inline]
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
        let direct = options.level == Level::Inject && link.is_clear() && link.starved.is_empty();
        if direct && link.write_message(wires, header, bytes, Level::Inject) {
            self.kick(wires, id, options.batch);
        } else {
            let copy = self.store.copy(bytes).into();
            let request =
                self.accept(id, Task::Send { header, paid, injected: true }, copy, options);
            self.launch_message(wires, id, request.index, options.batch);
        }
        Ok(())
    }

    /// As `launch`, but never past a message that has been paid for and has found no room.
    #[inline]
    fn launch_message(&mut self, wires: &mut Wires, id: LinkId, index: u32, batch: bool) {
        let link = &mut self.links[id];
        if link.starved.is_empty() {
            self.launch(wires, id, index, batch);
        } else {
            link.waiting.push_back(index);
        }
    }

    #[inline]
    pub(super) fn start_send(&mut self, wires: &mut Wires, index: u32, header: Header) -> Step {
        let op = &self.ops[index];
        if op.len > EAGER_LIMIT {
            return self.announce(wires, index, header);
        }
        if !self.links[op.link].write_message(wires, header, op.payload.bytes(), op.options.level) {
            return Step::NoRoom;
        }
        self.framed(index);
        Step::Taken
    }
}
