//! When things leave.
//!
//! A post on an idle link leaves at once. A link is then busy until the next poll or submit, and
//! what is posted meanwhile leaves together. Whatever finds no room waits on its link, in order.

use weftline_transport::{Action, LinkId};

use super::link::{Intake, Reply, State};
use super::operation::{Awaits, Task};
use super::wire::Frame;
use super::{Protocol, credit};
use crate::wires::Wires;

/// What came of trying to start something.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// It has started or ended, and is no longer waiting.
    Taken,
    /// The transport has no room. Each poll tries again.
    NoRoom,
    /// It waits for an event, which will list the link again.
    Later,
}

impl Protocol {
    /// Has the next poll or submit look at a link.
    #[inline]
    pub(super) fn list(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self.links[id].listed, true) {
            self.listed.push(id);
        }
    }

    /// Has this poll look at a link before it returns.
    #[inline]
    pub(super) fn hurry(&mut self, id: LinkId) {
        self.urgent = true;
        self.list(id);
    }

    /// Something has happened that an operation or a flush on the link may be waiting for.
    #[inline]
    pub(super) fn wake(&mut self, id: LinkId) {
        let link = &self.links[id];
        if !(link.waiting.is_empty() && link.starved.is_empty() && link.shares.is_empty()) {
            self.hurry(id);
        }
    }

    #[inline]
    pub(super) fn owe(&mut self, id: LinkId, reply: Reply) {
        self.links[id].replies.push_back(reply);
        self.hurry(id);
    }

    #[inline]
    pub(super) fn expect(&mut self, id: LinkId, intake: Intake) {
        self.links[id].intakes.push_back(intake);
        self.hurry(id);
    }

    /// Follows a post that has written to the link.
    #[inline(always)]
    pub(super) fn kick(&mut self, wires: &mut Wires, id: LinkId, batch: bool) {
        let link = &mut self.links[id];
        if batch || link.busy_in == self.round {
            link.deferred |= !batch;
            self.list(id);
        } else {
            (link.busy_in, link.unsubmitted) = (self.round, false);
            wires.submit(link.wire);
        }
    }

    /// Starts an operation that has just been accepted, or leaves it to wait its turn.
    #[inline]
    pub(super) fn launch(&mut self, wires: &mut Wires, id: LinkId, index: u32, batch: bool) {
        let started = self.links[id].is_clear()
            && self.pass_fence(wires, id, index) == Step::Taken
            && self.start(wires, index) == Step::Taken;
        if !started {
            self.queue_up(id, index);
        }
        if self.links[id].unsubmitted {
            self.kick(wires, id, batch);
        }
    }

    pub(super) fn queue_up(&mut self, id: LinkId, index: u32) {
        self.links[id].waiting.push_back(index);
        self.list(id);
    }

    /// Starts and sends what the link owes, outside a poll.
    pub(super) fn serve_link(&mut self, wires: &mut Wires, id: LinkId) {
        self.take_in(wires, id);
        self.answer(wires, id);
    }

    /// Sends what the listed links can. Without `acks`, a bare acknowledgement stays owed.
    pub(super) fn send_listed(&mut self, wires: &mut Wires, acks: bool) {
        std::mem::swap(&mut self.listed, &mut self.sending);
        for position in 0..self.sending.len() {
            let id = self.sending[position];
            let Some(link) = self.links.get_mut(id) else { continue };
            link.listed = false;
            if let Some(fault) = link.fault.clone() {
                self.lose_link(wires, id, &fault);
                continue;
            }
            if !matches!(link.state, State::Open | State::Up) {
                // An ending link still takes in what has reached this host.
                self.take_in(wires, id);
                self.watch_flushes(wires, id);
                continue;
            }
            let steps = [
                self.take_in(wires, id),
                self.answer(wires, id),
                self.advance(wires, id),
                self.watch_flushes(wires, id),
            ];
            let blocked = steps.contains(&Step::NoRoom);
            let link = &mut self.links[id];
            if (acks || link.pinged) && link.owes_ack() {
                link.acknowledge(wires);
            }
            if std::mem::take(&mut link.deferred) {
                link.busy_in = self.round;
            }
            if std::mem::take(&mut link.unsubmitted) {
                wires.submit(link.wire);
            }
            if link.closing.is_some() {
                self.advance_closing(wires, id);
            } else if blocked || link.owes_ack() {
                self.list(id);
            }
        }
        self.sending.clear();
    }

    /// Starts the link's work that needs no frame.
    pub(super) fn take_in(&mut self, wires: &mut Wires, id: LinkId) -> Step {
        while !self.links[id].intakes.is_empty() {
            if !wires.can_lend(self.links[id].wire) {
                return Step::NoRoom;
            }
            match self.links[id].intakes.pop_front().expect("there is one") {
                Intake::Message(receive) => self.fetch(wires, receive),
                Intake::Read(op) => {
                    self.lend_op(wires, op, Action::Pull, self.ops[op].len, Awaits::Nothing)
                }
                Intake::Bump(op) => self.bump(wires, op),
                Intake::Write(to) => self.lend_window(wires, id, Action::Pull, &to),
            }
        }
        Step::Taken
    }

    /// Sends the link's replies.
    pub(super) fn answer(&mut self, wires: &mut Wires, id: LinkId) -> Step {
        while let Some(reply) = self.links[id].replies.pop_front() {
            let sent = match &reply {
                Reply::Frame(frame) => self.links[id].write(wires, *frame, 0, false).is_some(),
                Reply::Value { op, bits, size } => {
                    let space =
                        self.links[id].write(wires, Frame::ReadData { op: *op }, *size, false);
                    space.map(|space| space.copy_from_slice(&bits.to_le_bytes()[..*size])).is_some()
                }
                Reply::Note(op) => self.send_note(wires, *op),
                Reply::Data { op, from } => self.send_data(wires, id, *op, from),
                Reply::Push { op, receive, len } => self.push_message(wires, *op, *receive, *len),
            };
            if !sent {
                self.links[id].replies.push_front(reply);
                return Step::NoRoom;
            }
        }
        Step::Taken
    }

    /// Starts the link's waiting operations. A message that cannot leave steps aside.
    fn advance(&mut self, wires: &mut Wires, id: LinkId) -> Step {
        if self.links[id].state != State::Up {
            return Step::Later;
        }
        let mut messages = Step::Taken;
        while let (Step::Taken, Some(&index)) = (messages, self.links[id].starved.front()) {
            messages = if self.pay(index) { self.start(wires, index) } else { Step::Later };
            if messages == Step::Taken {
                self.links[id].starved.pop_front();
            }
        }
        while let Some(&index) = self.links[id].waiting.front() {
            let mut step = self.pass_fence(wires, id, index);
            if step == Step::Taken && matches!(self.ops[index].task, Task::Access(_)) {
                step = self.start(wires, index);
            } else if step == Step::Taken {
                if messages == Step::Taken {
                    messages = if self.pay(index) { self.start(wires, index) } else { Step::Later };
                }
                if messages != Step::Taken {
                    self.links[id].starved.push_back(index);
                }
            }
            if step != Step::Taken {
                return if messages == Step::NoRoom { messages } else { step };
            }
            self.links[id].waiting.pop_front();
        }
        messages
    }

    /// Takes back the credit of waiting operations, for an older one that they cannot pass and that
    /// learned its cost too late. Returns whether there was any.
    #[cold]
    pub(super) fn recall_credit(&mut self, id: LinkId) -> bool {
        let link = &mut self.links[id];
        let before = link.credit;
        for &index in link.waiting.iter() {
            let op = &mut self.ops[index];
            let (paid, cost, is_message) = match &mut op.task {
                Task::Send { paid, .. } => (paid, credit::cost(op.len), true),
                Task::Access(job) => (&mut self.jobs[*job].paid, credit::EVENT, false),
            };
            if std::mem::take(paid) {
                link.credit = link.credit.saturating_add(cost);
                link.unpaid += u32::from(is_message);
            }
        }
        link.credit > before
    }

    /// Whether a message has its credit, after trying to give it some.
    fn pay(&mut self, index: u32) -> bool {
        let op = &mut self.ops[index];
        let (link, cost) = (&mut self.links[op.link], credit::cost(op.len));
        let Task::Send { paid, .. } = &mut op.task else { return true };
        if !*paid && link.credit >= cost {
            link.credit -= cost;
            link.unpaid -= 1;
            *paid = true;
        }
        *paid
    }

    #[inline]
    fn start(&mut self, wires: &mut Wires, index: u32) -> Step {
        match self.ops[index].task {
            Task::Send { header, .. } => self.start_send(wires, index, header),
            Task::Access(job) => self.start_access(wires, index, job),
        }
    }
}
