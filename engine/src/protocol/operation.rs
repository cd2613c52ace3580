//! The life of a tx operation: accepted, waiting, started, and ended exactly once.

use weftline_transport::LinkId;

use super::rma::Direction;
use super::wire::Header;
use super::{Protocol, Violation};
use crate::{Buffer, Completion, Error, ErrorKind, Kind, Level, Payload, Request, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) user: u64,
    pub(crate) level: Level,
    pub(crate) batch: bool,
    /// Only a failure is reported.
    pub(crate) silent: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Task {
    /// `injected` means that the payload is the store's copy of the user's bytes.
    Send {
        header: Header,
        paid: bool,
        injected: bool,
    },
    Access {
        direction: Direction,
        window: u32,
        offset: u64,
    },
}

/// What an operation needs next, besides the return of a payload that is lent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaits {
    /// Its turn. Nothing of it has left.
    Start,
    /// Its frame's arrival.
    Arrival,
    /// `Pull` or `Done`, for an announced message.
    Match,
    /// `ReadData` or `ReadBulk`.
    Data,
    /// Our own next step, which is among the link's replies.
    Reply,
    Done,
    Nothing,
    /// The end of its link, since its transfer has failed.
    Loss,
}

pub(super) struct Op {
    pub(super) serial: u32,
    pub(super) link: LinkId,
    pub(super) task: Task,
    pub(super) options: Options,
    pub(super) payload: Payload,
    pub(super) len: usize,
    pub(super) awaits: Awaits,
    pub(super) lent: bool,
    /// Its completion has been given, at a level that it reached early.
    pub(super) reported: bool,
}

/// The name by which a peer refers to one of our operations or receives.
#[inline]
pub(super) fn name(index: u32, serial: u32) -> u64 {
    u64::from(serial) << 32 | u64::from(index)
}

impl Protocol {
    #[inline]
    pub(super) fn check_tx_room(&self) -> Result<()> {
        self.tx.check_room()?;
        // An operation can outlive its completion, so the slab has a bound of its own.
        if self.ops.len() < self.shared.settings.tx_depth { Ok(()) } else { Err(self.tx.refusal()) }
    }

    #[inline]
    pub(super) fn accept(
        &mut self,
        link: LinkId,
        task: Task,
        payload: Payload,
        options: Options,
    ) -> Request {
        self.tx.reserve();
        let (serial, len) = (self.next_serial(), payload.bytes().len());
        let awaits = Awaits::Start;
        let op =
            Op { serial, link, task, options, payload, len, awaits, lent: false, reported: false };
        Request { index: self.ops.insert(op), serial }
    }

    /// The operation that a peer has named, if it may.
    #[inline]
    pub(super) fn named_op(
        &self,
        link: LinkId,
        name: u64,
        allowed: &[Awaits],
    ) -> Result<u32, Violation> {
        let op = self.ops.get(name as u32).filter(|op| op.serial == (name >> 32) as u32);
        match op {
            Some(op) if op.link == link && allowed.contains(&op.awaits) => Ok(name as u32),
            _ => Err("an answer to nothing that was asked"),
        }
    }

    /// An operation's frame has just been written, as the link's last.
    #[inline]
    pub(super) fn framed(&mut self, index: u32) {
        let op = &mut self.ops[index];
        if op.options.level == Level::Inject {
            return self.end(index, Ok(()));
        }
        op.awaits = Awaits::Arrival;
        let link = &mut self.links[op.link];
        link.in_transit.push_back((link.sent, index));
    }

    #[inline]
    pub(crate) fn on_arrived(&mut self, id: LinkId, frames: u32) {
        self.active = true;
        while let Some(&(number, index)) = self.links[id].in_transit.front() {
            if (frames.wrapping_sub(number) as i32) < 0 {
                break;
            }
            self.links[id].in_transit.pop_front();
            self.end(index, Ok(()));
        }
    }

    #[inline]
    pub(super) fn on_ack(&mut self, id: LinkId, frames: u32, credit: u32) -> Result<(), Violation> {
        let link = &mut self.links[id];
        link.credit = link.credit.saturating_add(credit as usize);
        if !link.starved.is_empty() {
            self.hurry(id);
        }
        self.on_arrived(id, frames);
        Ok(())
    }

    pub(super) fn on_done(&mut self, id: LinkId, name: u64, failed: bool) -> Result<(), Violation> {
        let index = self.named_op(id, name, &[Awaits::Match, Awaits::Done])?;
        let op = &mut self.ops[index];
        op.awaits = Awaits::Nothing;
        match (op.lent, failed) {
            (false, false) => self.end(index, Ok(())),
            (false, true) => {
                let name = &self.links[id].peer_name;
                let text =
                    format!("{name} could not register its buffer for the message; see its error");
                self.end(index, Err(Error::resources(text)));
            }
            (true, false) => {}
            (true, true) => return Err("a refusal of bytes that it had asked for"),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn on_op_returned(&mut self, index: u32, payload: Payload, done: bool) {
        let op = &mut self.ops[index];
        (op.payload, op.lent) = (payload, false);
        if !done {
            op.awaits = Awaits::Loss;
        } else if op.awaits == Awaits::Nothing {
            self.end(index, Ok(()));
        } else if op.options.level == Level::Inject {
            self.report(index, Ok(()));
        }
    }

    /// Gives an operation's completion, unless it has been given.
    #[inline]
    fn report(&mut self, index: u32, result: Result<()>) {
        let op = &mut self.ops[index];
        if std::mem::replace(&mut op.reported, true) {
            return;
        }
        let mut buffer = std::mem::take(&mut op.payload).into_buffer();
        let kind = match op.task {
            Task::Send { injected, .. } => {
                if let Some(copy) = buffer.take_if(|_| injected) {
                    self.store.recycle(Buffer::into_vec(copy));
                }
                Kind::Send
            }
            Task::Access { direction: Direction::Write, .. } => Kind::Write,
            Task::Access { direction: Direction::Read, .. } => Kind::Read,
        };
        if op.options.silent && result.is_ok() {
            return self.tx.release();
        }
        let len = if result.is_ok() { op.len } else { 0 };
        let request = Request { index, serial: op.serial };
        self.tx.push(Completion {
            len,
            buffer,
            ..Completion::new(request, op.options.user, kind, result)
        });
    }

    /// Ends an operation that is in none of its link's queues, and whose payload is not lent.
    #[inline]
    pub(super) fn end(&mut self, index: u32, result: Result<()>) {
        self.report(index, result);
        if let Task::Access { window, .. } = self.ops.remove(index).task {
            self.leave_window(window);
        }
    }

    /// Ends every operation of a link that is gone, oldest first.
    pub(super) fn fail_ops(&mut self, id: LinkId, error: &Error) {
        let mut doomed = self.ops.select(|op| op.link == id);
        self.sort_by_age(&mut doomed);
        let unknown = format!("{error}; the operation may or may not have taken effect");
        let unknown = Error::new(ErrorKind::OutcomeUnknown, unknown);
        for index in doomed {
            let started = self.ops[index].awaits != Awaits::Start;
            self.end(index, Err(if started { &unknown } else { error }.clone()));
        }
    }

    pub(super) fn sort_by_age(&self, ops: &mut [u32]) {
        ops.sort_by_key(|&index| {
            std::cmp::Reverse(self.serial.wrapping_sub(self.ops[index].serial))
        });
    }
}
