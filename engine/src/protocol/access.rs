//! Reads, writes and atomics at their origin, from the post to the notification.
//!
//! A notification follows the whole access. It rides on the last frame that the target serves, or
//! follows a native write in the queue pair's order. Otherwise it waits for the access to complete.

use weftline_transport::{Action, LinkId};

use super::attach::Standing;
use super::link::{Intake, Reply};
use super::operation::{Awaits, Options, Task, name};
use super::outgoing::Step;
use super::plan::{Access, Path, Plan, Refusal, Verb};
use super::wire::{Frame, Place};
use super::{Protocol, Purpose, Violation, credit};
use crate::wires::{Use, Wires};
use crate::{
    AtomicOp, EAGER_LIMIT, Error, Level, Payload, Refused, RemoteWindow, Request, Result, atomic,
};

/// The pieces of reads that a link may have unanswered, which bounds what the target must queue.
pub(super) const MOST_ASKED: u32 = 4096;

/// An access that has been accepted.
pub(super) struct Job {
    pub(super) access: Access,
    pub(super) window: u32,
    /// With the standing of the window that it was made for.
    plan: Option<(Plan, Standing)>,
    retraded: bool,
    /// It has the holding credit for an event, and has not spent it.
    pub(super) paid: bool,
    pub(super) started: bool,
    /// The next piece: its range, its place in the range, and its place in the payload.
    range: usize,
    within: usize,
    emitted: usize,
    /// The pieces that are unanswered, and the bytes that answers have brought.
    asked: usize,
    filled: usize,
    error: Option<Error>,
}

impl Job {
    #[inline]
    fn plan(&mut self) -> &mut Plan {
        &mut self.plan.as_mut().expect("a started access has a plan").0
    }

    #[inline]
    fn take_note(&mut self) {
        self.plan().note = None;
        self.paid = false;
    }
}

fn has_event(plan: &Plan) -> bool {
    plan.note.is_some_and(|note| note.event.is_some())
}

impl Protocol {
    #[inline(never)]
    pub(crate) fn access(
        &mut self,
        wires: &mut Wires,
        handle: RemoteWindow,
        access: Access,
        mut payload: Payload,
        options: Options,
    ) -> Result<Request, Refused> {
        let (id, plan, paid) = match self.admit_access(handle, &access, &payload, &options) {
            Ok(admitted) => admitted,
            Err(error) => {
                let buffer = self.user_buffer(payload, matches!(access.verb, Verb::Atomic { .. }));
                return Err(Refused { error, buffer });
            }
        };
        self.links[id].traffic.count_access(payload.len());
        if let Some((plan, _)) = &plan {
            let ended = match plan.path {
                Path::Mapped => self.touch_at_once(
                    wires,
                    (id, handle.index),
                    (&access, plan),
                    &mut payload,
                    &options,
                ),
                _ => self
                    .write_at_once(wires, handle.index, &access, plan, &payload, &options)
                    .then_some(Ok(())),
            };
            if let Some(result) = ended {
                return Ok(self.complete_at_once(
                    wires,
                    id,
                    (access.verb, result),
                    payload,
                    options,
                ));
            }
        }
        self.remote_windows[handle.index].users += 1;
        let (retraded, started, range, within, emitted, asked, filled, error) = Default::default();
        let window = handle.index;
        let job = self.jobs.insert_with(|| Job {
            access,
            window,
            plan,
            retraded,
            paid,
            started,
            range,
            within,
            emitted,
            asked,
            filled,
            error,
        });
        let batch = options.batch;
        let request = self.accept(id, Task::Access(job), payload, options);
        self.launch(wires, id, request.index(), batch);
        Ok(request)
    }

    /// The link, the plan if the terms allow one yet, and whether an event has been paid for.
    #[inline(always)]
    #[expect(clippy::type_complexity, reason = "the three are named above")]
    fn admit_access(
        &mut self,
        handle: RemoteWindow,
        access: &Access,
        payload: &Payload,
        options: &Options,
    ) -> Result<(LinkId, Option<(Plan, Standing)>, bool)> {
        self.check_tx_room()?;
        access.ranges.check(payload.len())?;
        if options.silent && access.verb.fetches() && payload.is_owned() {
            return Err(Error::invalid(
                "a silent operation would lose its result; drop silent, or read into Memory",
            ));
        }
        let window = self.attached(handle)?;
        let id = window.link.expect("a window without a link has failed");
        let (Standing::Current(_), Some(terms)) = (window.standing, &window.terms) else {
            return Ok((id, None, false));
        };
        let plan = match access.plan(payload.len(), terms, window.mapped.is_some(), &self.links[id])
        {
            Ok(plan) => (plan, window.standing),
            Err(Refusal { provisional: true, .. }) => return Ok((id, None, false)),
            Err(refusal) => return Err(refusal.error),
        };
        let paid = has_event(&plan.0);
        if paid {
            self.links[id].spend(credit::EVENT)?;
        }
        Ok((id, Some(plan), paid))
    }

    /// Sends a write that is over once its one frame is written, if nothing is in its way.
    #[inline(always)]
    fn write_at_once(
        &mut self,
        wires: &mut Wires,
        window: u32,
        access: &Access,
        plan: &Plan,
        payload: &Payload,
        options: &Options,
    ) -> bool {
        let (window, len) = (&self.remote_windows[window], payload.len());
        let link = &mut self.links[window.link.expect("it has a plan")];
        let one_frame = access.verb == Verb::Write
            && plan.path == Path::Frames
            && access.ranges.count() == 1
            && len <= EAGER_LIMIT;
        if !(one_frame
            && options.level == Level::Inject
            && !options.fence
            && link.is_clear()
            && payload.is_buffer())
        {
            return false;
        }
        let place = Place { key: window.key, offset: access.ranges.get(0, len).0 };
        let Some(space) =
            link.write(wires, Frame::Write { place, ack: false, note: plan.note }, len, false)
        else {
            return false;
        };
        payload.copy_out(0, space);
        link.effects.frames = link.sent;
        true
    }

    /// Readies an access for its first step. `false` means that it must wait.
    #[inline]
    fn begin_access(&mut self, index: u32, job_index: u32) -> Result<bool> {
        let (op, job) = (&mut self.ops[index], &mut self.jobs[job_index]);
        let (window, link) = (&mut self.remote_windows[job.window], &mut self.links[op.link]);
        window.failure.clone().map_or(Ok(()), Err)?;
        let (Standing::Current(_), Some(terms)) = (window.standing, &window.terms) else {
            return Ok(false);
        };
        if job.plan.is_none_or(|(_, standing)| standing != window.standing) {
            match job.access.plan(op.len, terms, window.mapped.is_some(), link) {
                Ok(plan) => job.plan = Some((plan, window.standing)),
                Err(Refusal { provisional: true, .. })
                    if !std::mem::replace(&mut job.retraded, true) =>
                {
                    let window = job.window;
                    self.trade(window);
                    return Ok(false);
                }
                Err(refusal) => return Err(refusal.error),
            }
        }
        if has_event(job.plan()) && !job.paid {
            if link.credit < credit::EVENT {
                let id = op.link;
                return Ok(self.recall_credit(id) && self.begin_access(index, job_index)?);
            }
            (link.credit, job.paid) = (link.credit - credit::EVENT, true);
        }
        if job.plan().path == Path::Frames && job.access.verb == Verb::Write {
            op.payload.stage_device(true)?;
        }
        Ok(true)
    }

    #[inline]
    pub(super) fn start_access(&mut self, wires: &mut Wires, index: u32, job: u32) -> Step {
        if !self.jobs[job].started {
            match self.begin_access(index, job) {
                Ok(true) => {}
                Ok(false) => return Step::Later,
                Err(error) => {
                    self.end(index, Err(error));
                    return Step::Taken;
                }
            }
        }
        match self.jobs[job].plan().path {
            Path::Native => self.start_native(wires, index, job),
            Path::Mapped => self.start_mapped(wires, index, job),
            Path::Bulk => self.start_bulk(wires, index, job),
            Path::Frames => self.send_pieces(wires, index, job),
        }
    }

    /// From here on the access holds up fences and revocations.
    #[inline]
    pub(super) fn mark_started(&mut self, id: LinkId, job: u32) {
        let job = &mut self.jobs[job];
        if !std::mem::replace(&mut job.started, true) {
            self.remote_windows[job.window].started += 1;
            self.links[id].accesses += 1;
        }
    }

    #[inline]
    fn start_native(&mut self, wires: &mut Wires, index: u32, job_index: u32) -> Step {
        let id = self.ops[index].link;
        let wire = self.links[id].wire;
        if !wires.can_lend(wire) {
            return Step::NoRoom;
        }
        self.mark_started(id, job_index);
        let (op, job, link) =
            (&mut self.ops[index], &mut self.jobs[job_index], &mut self.links[id]);
        let (len, verb, plan) = (op.len, job.access.verb, *job.plan());
        op.awaits = Awaits::Nothing;
        if len == 0 {
            self.reach(index);
            self.serve_link(wires, id);
            return Step::Taken;
        }
        let terms = self.remote_windows[job.window].terms.as_ref().expect("it has a plan");
        // Nothing may follow at once what can be overtaken, or a write that a device must flush.
        let (in_order, in_pieces) =
            (verb == Verb::Write && !plan.on_device, job.access.ranges.count() > 1);
        let word = plan.note.filter(|note| {
            let is_whole = !in_pieces && !op.payload.is_list();
            in_order && is_whole && note.event.is_none() && len <= wires.notify_room(wire)
        });
        let word = word.and_then(|note| {
            Some(u32::from(terms.short_name?) << 16 | u32::from(u16::try_from(note.counter?).ok()?))
        });
        let mut operand = [0; 8];
        if let Verb::Atomic { .. } = verb {
            op.payload.copy_out(0, &mut operand);
        }
        let lent_len = if verb == Verb::Write || verb.fetches() { len } else { 0 };
        let usage = Use { len: lent_len, fills: verb.fetches(), in_pieces };
        let mut lending = match wires.lend(wire, &mut op.payload, usage, Purpose::Operation(index))
        {
            Ok(lending) => lending,
            Err(error) => {
                self.end(index, Err(error));
                return Step::Taken;
            }
        };
        (op.lent, link.unsubmitted) = (true, true);
        let (mut at, operand, mut unflushed_device) = (0, atomic::operand(&operand), None);
        for (offset, len) in job.access.ranges.iter(len).filter(|&(_, len)| len > 0) {
            let part = terms.locate(offset, len).expect("the plan has checked it");
            let remote = part.remote(offset).expect("the plan is native");
            let action = match verb {
                Verb::Read => Action::Read(remote),
                Verb::Write => {
                    word.map_or(Action::Write(remote), |word| Action::WriteNotify(remote, word))
                }
                Verb::Atomic { spec, .. } => match spec.op {
                    AtomicOp::CompareSwap(expected) => {
                        Action::CompareSwap(remote, expected, operand)
                    }
                    _ => Action::FetchAdd(remote, operand),
                },
            };
            if let Some((_, byte)) = unflushed_device.take_if(|(region, _)| *region != part.offset)
            {
                lending.post(Action::Flush(Some(byte)), 0, 0);
            }
            lending.post(action, at, len.min(lent_len));
            unflushed_device =
                (verb == Verb::Write && part.on_device).then_some((part.offset, remote));
            at += len;
        }
        if let Some((_, byte)) = unflushed_device {
            lending.post(Action::Flush(Some(byte)), 0, 0);
        }
        if let Some((counter, amount)) = job.plan().bump.take_if(|_| in_order) {
            lending.post(Action::FetchAdd(counter, amount), 0, 0);
        }
        // A note could overtake the NIC's count, so it then waits for that to complete.
        let noted_now = in_order && plan.note.is_some() && plan.bump.is_none();
        // The target's acknowledgement of a note shows the write too.
        if verb != Verb::Read && !noted_now {
            if op.options.level >= Level::Delivery && !verb.fetches() {
                lending.post(Action::Flush(None), 0, 0);
            } else {
                op.mark_write(link);
            }
        }
        if word.is_some() {
            job.take_note();
            link.sent += 1;
            op.mark_frame(link);
            if op.options.level >= Level::Delivery {
                self.framed(index);
                self.owe(id, Reply::Frame(Frame::Ping));
                self.answer(wires, id);
            }
        } else if noted_now {
            // If there is no room now, it follows the write's completion.
            self.send_note(wires, index);
        }
        Step::Taken
    }

    fn start_bulk(&mut self, wires: &mut Wires, index: u32, job_index: u32) -> Step {
        let (op, job) = (&mut self.ops[index], &mut self.jobs[job_index]);
        let (id, len, writes) = (op.link, op.len, job.access.verb == Verb::Write);
        // Once the frame has left, the bytes must follow.
        if let Err(error) = op.payload.stage(writes) {
            self.end(index, Err(error));
            return Step::Taken;
        }
        let place = Place {
            key: self.remote_windows[job.window].key,
            offset: job.access.ranges.get(0, len).0,
        };
        let (name, note) = (name(index, op.serial), job.plan().note);
        let frame = match writes {
            true => Frame::WriteBulk { op: name, place, len: len as u64, note },
            false => Frame::Read { op: name, place, len: len as u64 },
        };
        if self.links[id].write(wires, frame, 0, false).is_none() {
            return Step::NoRoom;
        }
        op.awaits = Awaits::Bulk;
        if writes {
            job.take_note();
            self.lend_op(wires, index, Action::Push, len, Awaits::Done);
        }
        self.mark_started(id, job_index);
        Step::Taken
    }

    /// Sends as many of an access's frames as there is room for.
    #[inline]
    fn send_pieces(&mut self, wires: &mut Wires, index: u32, job_index: u32) -> Step {
        loop {
            let (op, job) = (&mut self.ops[index], &mut self.jobs[job_index]);
            let (id, verb, link) = (op.link, job.access.verb, &mut self.links[op.link]);
            let (offset, range_len) = job.access.ranges.get(job.range, op.len);
            let len = (range_len - job.within).min(EAGER_LIMIT);
            let last = job.emitted + len == op.len;
            if len == 0 && !last {
                (job.range, job.within) = (job.range + 1, 0);
                continue;
            }
            if verb.fetches() && link.asked == MOST_ASKED {
                return Step::Later;
            }
            let place = Place {
                key: self.remote_windows[job.window].key,
                offset: offset + job.within as u64,
            };
            let awaited = last && !verb.fetches() && op.options.level > Level::Inject;
            let (name, ack) = (name(index, op.serial), awaited && link.needs_ack(op.options.level));
            let note = job.plan().note.filter(|_| last);
            let (frame, carried) = match verb {
                Verb::Read => (Frame::Read { op: name, place, len: len as u64 }, 0),
                Verb::Write => (Frame::Write { place, ack, note }, len),
                Verb::Atomic { spec, fetch } => {
                    (Frame::Atomic { place, spec, op: fetch.then_some(name), ack, note }, len)
                }
            };
            let Some(space) = link.write(wires, frame, carried, awaited) else {
                return Step::NoRoom;
            };
            if verb != Verb::Read {
                op.payload.copy_out(job.emitted, space);
            }
            if last && verb != Verb::Read {
                job.take_note();
            }
            job.within += len;
            job.emitted += len;
            job.asked += usize::from(verb.fetches());
            link.asked += u32::from(verb.fetches());
            op.awaits = if verb.fetches() { Awaits::Data } else { Awaits::Rest };
            self.mark_started(id, job_index);
            if last {
                if !verb.fetches() {
                    self.framed(index);
                }
                return Step::Taken;
            }
        }
    }

    fn job_of(&mut self, index: u32) -> &mut Job {
        let Task::Access(job) = self.ops[index].task else { unreachable!("it is an access") };
        &mut self.jobs[job]
    }

    pub(super) fn on_read_data(
        &mut self,
        id: LinkId,
        name: u64,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let index = self.named_op(id, name, &[Awaits::Data])?;
        let op = &mut self.ops[index];
        let Task::Access(job) = op.task else { unreachable!("only an access awaits data") };
        let job = &mut self.jobs[job];
        let filled = job.filled + bytes.len();
        if job.asked == 0 || filled > job.emitted || (job.asked == 1 && filled != job.emitted) {
            return Err("an answer of the wrong length");
        }
        job.error = job.error.take().or(op.payload.copy_in(job.filled, bytes).err());
        (job.asked, job.filled) = (job.asked - 1, filled);
        self.links[id].asked -= 1;
        if job.asked == 0 && filled == op.len {
            op.awaits = Awaits::Nothing;
            match job.error.take() {
                Some(error) => self.end(index, Err(error)),
                None => self.reach(index),
            }
        }
        self.wake(id);
        Ok(())
    }

    pub(super) fn on_read_bulk(&mut self, id: LinkId, name: u64) -> Result<(), Violation> {
        let index = self.named_op(id, name, &[Awaits::Bulk])?;
        self.ops[index].awaits = Awaits::Reply;
        self.expect(id, Intake::Read(index));
        Ok(())
    }

    /// The transport has finished with an access's payload.
    #[inline]
    pub(super) fn land(&mut self, index: u32, job: u32) -> Result<()> {
        let op = &mut self.ops[index];
        match self.jobs[job].access.verb {
            _ if op.reported => Ok(()),
            Verb::Read => op.payload.land(op.len),
            // A NIC gives the result in this host's byte order.
            Verb::Atomic { fetch: true, .. } if cfg!(target_endian = "big") => {
                let mut word = [0; 8];
                op.payload.copy_out(0, &mut word);
                op.payload.copy_in(0, &u64::from_ne_bytes(word).to_le_bytes())
            }
            _ => Ok(()),
        }
    }

    /// Queues the next thing that must follow a finished access. Returns whether there is one.
    #[inline]
    pub(super) fn follow_up(&mut self, index: u32, job: u32) -> bool {
        let (op, job) = (&mut self.ops[index], &mut self.jobs[job]);
        let (id, bumps) = (op.link, job.plan().bump.is_some());
        if !bumps && job.plan().note.is_none() {
            return false;
        }
        op.awaits = Awaits::Reply;
        if job.access.verb.fetches() || op.options.level == Level::Inject {
            self.report(index, Ok(()));
        }
        if bumps {
            self.expect(id, Intake::Bump(index));
        } else {
            self.owe(id, Reply::Note(index));
        }
        true
    }

    /// Has the target's NIC add to a counter.
    pub(super) fn bump(&mut self, wires: &mut Wires, index: u32) {
        let (counter, amount) =
            self.job_of(index).plan().bump.take().expect("it was queued for this");
        let op = &mut self.ops[index];
        let link = &mut self.links[op.link];
        let usage = Use { len: 0, fills: false, in_pieces: false };
        let lending = wires.lend(link.wire, &mut op.payload, usage, Purpose::Operation(index));
        let mut lending = lending.expect("there is nothing to prepare");
        lending.post(Action::FetchAdd(counter, amount), 0, 0);
        if op.options.level >= Level::Delivery && !op.reported {
            lending.post(Action::Flush(None), 0, 0);
        } else {
            op.mark_write(link);
        }
        (op.awaits, op.lent, link.unsubmitted) = (Awaits::Nothing, true, true);
    }

    /// Tells the target's context of an access. Returns whether there was room.
    pub(super) fn send_note(&mut self, wires: &mut Wires, index: u32) -> bool {
        let job = self.job_of(index);
        let (window, note) = (job.window, job.plan().note.expect("it has one to send"));
        let op = &mut self.ops[index];
        if op.reported {
            op.options.level = Level::Inject;
        }
        let (link, level) = (&mut self.links[op.link], op.options.level);
        let frame = Frame::Notify {
            key: self.remote_windows[window].key,
            note,
            ack: link.needs_ack(level),
        };
        let written = link.write(wires, frame, 0, level > Level::Inject).is_some();
        if written {
            self.job_of(index).take_note();
            self.framed(index);
        }
        written
    }
}
