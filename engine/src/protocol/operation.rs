//! The life of a tx operation: accepted, waiting, started, and ended exactly once.

use weftline_transport::{Action, LinkId};

use super::access::Job;
use super::fence::Mark;
use super::link::{Link, Numbered};
use super::plan::Verb;
use super::receive::ENDED;
use super::wire::Header;
use super::{Protocol, Purpose, Violation, credit};

use crate::wires::Wires;
use crate::{Buffer, Completion, Counter, Error, ErrorKind, Kind, Level, Payload, Request, Result};

#[derive(Debug, Default)]
pub(crate) struct Options {
    pub(crate) user: u64,
    pub(crate) level: Level,
    pub(crate) batch: bool,
    /// Only a failure is reported.
    pub(crate) silent: bool,
    pub(crate) fence: bool,
    /// The fence waits for long messages too.
    pub(crate) is_strict: bool,
    pub(crate) counter: Option<Counter>,
}

#[derive(Clone, Copy)]
pub(super) enum Task {
    /// `injected` means that the payload is the store's copy of the user's bytes.
    Send { header: Header, paid: bool, injected: bool },
    /// The index of its job.
    Access(u32),
}

/// What an operation needs next, besides the return of a payload that is lent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaits {
    /// Its turn. Nothing of it has left.
    Start,
    /// Room for its other frames.
    Rest,
    /// Its last frame's arrival at the peer's host, or the peer's acknowledgement of it.
    Frame,
    /// `Pull` or `Done`, for an announced message.
    Match,
    /// `ReadData`.
    Data,
    /// `ReadBulk`.
    Bulk,
    /// Our own next step, which is queued on the link.
    Reply,
    Done,
    Nothing,
    /// The end of its link, since its transfer has failed.
    Loss,
}

pub(super) struct Op {
    pub(super) serial: u32,
    pub(super) born: u32,
    pub(super) link: LinkId,
    pub(super) task: Task,
    pub(super) options: Options,
    pub(super) payload: Payload,
    pub(super) len: usize,
    pub(super) awaits: Awaits,
    pub(super) lent: bool,
    /// Its completion has been given, though it has more to do.
    pub(super) reported: bool,
    pub(super) holds_flushes: bool,
    /// The last of its effects that its link must confirm.
    pub(super) mark: Mark,
    /// The peer could not take its bytes.
    refused: bool,
}

impl Op {
    /// The link's last frame is this operation's.
    #[inline]
    pub(super) fn mark_frame(&mut self, link: &mut Link) {
        (self.mark.frames, link.effects.frames) = (link.sent, link.sent);
    }

    /// It has posted a native write or atomic that the target's CPU may not see when it completes.
    #[inline]
    pub(super) fn mark_write(&mut self, link: &mut Link) {
        link.effects.writes += 1;
        self.mark.writes = link.effects.writes;
    }
}

/// The name by which a peer refers to one of our operations or receives.
#[inline]
pub(super) fn name(index: u32, serial: u32) -> u64 {
    u64::from(serial) << 32 | u64::from(index)
}

impl Protocol {
    #[inline(always)]
    pub(super) fn check_tx_room(&self) -> Result<()> {
        self.tx.check_room()?;
        // An operation can outlive its completion, so the slab has a bound of its own.
        if self.ops.len() < self.tx_depth { Ok(()) } else { Err(self.tx.refusal()) }
    }

    #[inline(always)]
    pub(super) fn accept(
        &mut self,
        link: LinkId,
        task: Task,
        payload: Payload,
        options: Options,
    ) -> Request {
        self.tx.reserve();
        self.links[link].live += 1;
        let (serial, len, awaits) = (self.next_serial(), payload.len(), Awaits::Start);
        let (lent, reported, holds_flushes, mark, refused) =
            (false, false, true, Mark::default(), false);
        let born = self.stamp();
        let op = || Op {
            serial,
            born,
            link,
            task,
            options,
            payload,
            len,
            awaits,
            lent,
            reported,
            holds_flushes,
            mark,
            refused,
        };
        Request::new(self.ops.insert_with(op), serial)
    }

    pub(super) fn kind_of(&self, op: &Op) -> Kind {
        match op.task {
            Task::Send { .. } => Kind::Send,
            Task::Access(job) => self.jobs[job].access.verb.kind(),
        }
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

    /// An operation's last frame has just been written, as the link's last.
    #[inline]
    pub(super) fn framed(&mut self, index: u32) {
        let op = &mut self.ops[index];
        let link = &mut self.links[op.link];
        op.mark_frame(link);
        op.awaits = Awaits::Frame;
        if link.needs_ack(op.options.level) {
            link.probed.frames = link.sent;
            link.unacknowledged.push_back((link.sent, index));
        } else if op.options.level == Level::Transmit {
            link.in_transit.push_back((link.sent, index));
        } else {
            op.awaits = Awaits::Nothing;
            self.reach(index);
        }
    }

    /// Lends an operation's payload, or ends the operation if it cannot be made ready.
    #[inline]
    pub(super) fn lend_op(
        &mut self,
        wires: &mut Wires,
        index: u32,
        action: Action,
        len: usize,
        next: Awaits,
    ) {
        let op = &mut self.ops[index];
        let link = &mut self.links[op.link];
        match wires.transfer(link.wire, action, &mut op.payload, len, Purpose::Operation(index)) {
            Ok(()) => (op.awaits, op.lent, link.unsubmitted) = (next, true, true),
            Err(error) => self.end(index, Err(error)),
        }
    }

    /// Moves on the operations of a queue whose frames are among the link's first `frames`.
    #[inline]
    fn pass_frames(&mut self, id: LinkId, frames: u64, queue: fn(&mut Link) -> &mut Numbered) {
        while let Some(&(_, index)) =
            queue(&mut self.links[id]).front().filter(|(number, _)| *number <= frames)
        {
            queue(&mut self.links[id]).pop_front();
            if self.ops[index].awaits == Awaits::Frame {
                self.ops[index].awaits = Awaits::Nothing;
                self.reach(index);
            }
        }
    }

    #[inline]
    pub(crate) fn on_arrived(&mut self, id: LinkId, frames: u32) {
        self.active = true;
        self.pass_frames(id, self.links[id].widen(frames), |link| &mut link.in_transit);
    }

    #[inline]
    pub(super) fn on_ack(&mut self, id: LinkId, frames: u32, credit: u32) {
        let link = &mut self.links[id];
        let frames = link.widen(frames);
        link.confirmed.frames = link.confirmed.frames.max(frames);
        link.credit = link.credit.saturating_add(credit as usize);
        self.pass_frames(id, frames, |link| &mut link.unacknowledged);
        self.wake(id);
    }

    pub(super) fn on_done(&mut self, id: LinkId, name: u64, failed: bool) -> Result<(), Violation> {
        let index = self.named_op(id, name, &[Awaits::Match, Awaits::Done])?;
        let op = &mut self.ops[index];
        (op.awaits, op.refused) = (Awaits::Nothing, failed);
        // The peer has handled the operation's frame, and so all before it.
        let confirmed = &mut self.links[id].confirmed;
        confirmed.frames = confirmed.frames.max(op.mark.frames);
        self.reach(index);
        Ok(())
    }

    #[inline]
    pub(super) fn on_op_returned(&mut self, index: u32, payload: Payload, done: bool) {
        let op = &mut self.ops[index];
        (op.payload, op.lent) = (payload, false);
        match (op.awaits, op.task) {
            _ if !done => op.awaits = Awaits::Loss,
            (Awaits::Nothing, Task::Access(job)) => match self.land(index, job) {
                Ok(()) => self.reach(index),
                failure => self.end(index, failure),
            },
            (Awaits::Nothing, _) => self.reach(index),
            _ if op.options.level == Level::Inject => self.report(index, Ok(())),
            _ => {}
        }
    }

    /// An operation awaits nothing more from the peer. It ends, unless something else is left.
    #[inline]
    pub(super) fn reach(&mut self, index: u32) {
        let Op { lent, task, refused, link, .. } = self.ops[index];
        if lent {
            return;
        }
        if refused {
            let name = &self.links[link].peer_name;
            let text =
                format!("{name} could not put the message in its buffer; see its receive's error");
            self.end(index, Err(Error::new(ErrorKind::Failed, text)));
        } else if !matches!(task, Task::Access(job) if self.follow_up(index, job)) {
            self.end(index, Ok(()));
        }
    }

    /// The buffer to give back to the user. One that is `ours` goes back to the store.
    #[inline]
    pub(super) fn user_buffer(&mut self, payload: Payload, ours: bool) -> Option<Buffer> {
        let mut buffer = payload.into_buffer();
        if let Some(copy) = buffer.take_if(|_| ours) {
            self.store.recycle(copy.into_vec());
        }
        buffer
    }

    /// Gives an operation's completion, unless it has been given.
    #[inline]
    pub(super) fn report(&mut self, index: u32, result: Result<()>) {
        let op = &mut self.ops[index];
        if std::mem::replace(&mut op.reported, true) {
            return;
        }
        let (verb, injected) = match op.task {
            Task::Send { injected, .. } => (None, injected),
            Task::Access(job) => (Some(self.jobs[job].access.verb), false),
        };
        let (request, payload) =
            (Request::new(index, op.serial), (op.len, std::mem::take(&mut op.payload)));
        let options = Options { counter: op.options.counter.take(), ..op.options };
        let done = self.completion(request, options.user, verb, injected, payload, result);
        self.deliver(done, options);
    }

    /// Ends an access that was done as it was posted, with no need to keep it.
    #[inline(always)]
    pub(super) fn complete_at_once(
        &mut self,
        wires: &mut Wires,
        id: LinkId,
        (verb, result): (Verb, Result<()>),
        payload: Payload,
        options: Options,
    ) -> Request {
        if self.links[id].unsubmitted {
            self.kick(wires, id, options.batch);
        }
        self.tx.reserve();
        let request = Request::new(ENDED, self.next_serial());
        let done = self.completion(
            request,
            options.user,
            Some(verb),
            false,
            (payload.len(), payload),
            result,
        );
        self.deliver(done, options);
        request
    }

    /// `verb` is `None` for a send. `len` is the payload's, which a transport may still have.
    #[inline(always)]
    fn completion(
        &mut self,
        request: Request,
        user: u64,
        verb: Option<Verb>,
        injected: bool,
        (len, payload): (usize, Payload),
        result: Result<()>,
    ) -> Completion {
        let fetched = (matches!(verb, Some(Verb::Atomic { fetch: true, .. })) && result.is_ok())
            .then(|| {
                let mut bytes = [0; 8];
                payload.copy_out(0, &mut bytes[..len]);
                u64::from_le_bytes(bytes)
            });
        let (kind, len) =
            (verb.map_or(Kind::Send, Verb::kind), if result.is_ok() { len } else { 0 });
        let buffer = self.user_buffer(payload, injected || kind == Kind::Atomic);
        let (word, has_fetched) = (fetched.unwrap_or(0), fetched.is_some());
        Completion {
            len,
            word,
            has_fetched,
            buffer,
            ..Completion::new(request, user, kind, result)
        }
    }

    #[inline(always)]
    pub(super) fn deliver(&mut self, done: Completion, options: Options) {
        let succeeded = done.result.is_ok();
        if options.silent && succeeded {
            // The buffer is back in its pool before the count says so.
            drop(done);
            self.tx.release();
        } else {
            self.tx.push(done);
        }
        if let Some(counter) = options.counter {
            counter.record(succeeded);
        }
    }

    /// Ends an operation that is in none of its link's queues, and whose payload is not lent.
    #[inline]
    pub(super) fn end(&mut self, index: u32, result: Result<()>) {
        self.report(index, result);
        self.stop_holding_flushes(index);
        let id = self.ops[index].link;
        if let Task::Access(job) = self.ops[index].task {
            let (Job { window, started, paid, .. }, link) = (&self.jobs[job], &mut self.links[id]);
            let (window, started) = (*window, *started);
            link.accesses -= u32::from(started);
            link.credit = link.credit.saturating_add(if *paid { credit::EVENT } else { 0 });
            self.jobs.discard(job);
            self.leave_window(window, started);
        }
        self.ops.discard(index);
        self.wake(id);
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
            std::cmp::Reverse(self.serial().wrapping_sub(self.ops[index].serial))
        });
    }
}
