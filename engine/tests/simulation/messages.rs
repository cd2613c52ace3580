//! The program's sends, receives, peeks, claims and cancels.

use std::time::Duration;

use weftline::{EAGER_LIMIT, ErrorKind, Level, Refused, Tag};

use crate::bytes::{LONGEST, Loan, length, pattern};
use crate::matching::{Message, Receive, Wanted};
use crate::model::{Options, Run, Task, note};
use crate::operations::post;

/// Few, so that messages compete for receives.
const TAGS: [u64; 5] = [0, 1, 2, 3, 1 << 63 | 1];
const MASKS: [u64; 8] = [0, 0, 0, 1, 2, 3, 1 << 63, u64::MAX];

impl Run {
    fn tag(&mut self) -> Option<u64> {
        self.dice.percent(75).then(|| self.dice.pick(&TAGS))
    }

    pub fn send_any(&mut self, from: usize, to: usize) {
        let (len, options) = (length(&mut self.dice, self.world.habits.long), self.options(from));
        self.send(from, to, len, options);
    }

    /// Sends more at once than the link has credit, packets or send slots for.
    pub fn flood(&mut self, from: usize, to: usize) {
        let (len, count) = self.dice.pick(&[(EAGER_LIMIT, 6), (5000, 6), (200, 12), (16, 20)]);
        for _ in 0..count {
            let (len, options) = (len - self.dice.below(16), self.options(from));
            if self.send(from, to, len, options).is_none() {
                break;
            }
            if self.dice.percent(50) {
                self.context(from).submit();
            }
        }
    }

    pub fn send(
        &mut self,
        from: usize,
        to: usize,
        len: usize,
        mut options: Options,
    ) -> Option<usize> {
        let (id, target, tag) = (self.ops.len(), self.target(from, to)?, self.tag());
        let mut message = Message::new(tag, len);
        if self.dice.percent(25) || self.has_twin(from, to, &message) {
            message.immediate = Some(!(id as u64));
        }
        macro_rules! address {
            ($builder:expr) => {{
                let mut builder = $builder;
                if let Some(tag) = tag {
                    builder = builder.tag(Tag(tag));
                }
                if let Some(immediate) = message.immediate {
                    builder = builder.immediate(immediate);
                }
                post!(builder, options, id)
            }};
        }
        let posted = if options.silent && len <= EAGER_LIMIT && self.dice.percent(60) {
            self.saw("inject");
            if !options.names_level || self.dice.percent(70) {
                (options.level, options.names_level) = (Level::Inject, false);
            }
            let posted = address!(self.context(from).inject(target, pattern(id, len)));
            posted.map(|()| (None, Loan::Nothing))
        } else {
            let (payload, loan) = self.payload(from, pattern(id, len));
            match address!(self.context(from).send(target, payload)) {
                Ok(request) => Ok((Some(request), loan)),
                Err(Refused { error, buffer, .. }) => {
                    loan.redeem(buffer, |bytes| assert!(bytes == pattern(id, len)));
                    Err(error)
                }
            }
        };
        let (request, loan) = posted.map_err(|error| self.on_refusal(from, to, &error)).ok()?;
        Some(self.accept((from, to), request, options, loan, Task::Message(message)))
    }

    /// A filter, most often one that a message on its way passes, and that message's length.
    fn wanted(&mut self, actor: usize, other: usize) -> (Wanted, Option<usize>) {
        let ops = &self.ops;
        let coming = self.dice.find(ops.len(), |id| {
            ops[id].to == actor && ops[id].message().is_some_and(|it| it.taken_at.is_none())
        });
        let (tag, sender, len) = match coming.filter(|_| self.dice.percent(75)) {
            Some(id) => (self.message(id).tag, self.ops[id].from, Some(self.message(id).len)),
            None => (self.tag(), other, None),
        };
        let process = self.actors[sender].process;
        let directed = self.dice.percent(40) && self.peer(actor, process).is_some();
        let ignore = if tag.is_some() { self.dice.pick(&MASKS) } else { 0 };
        (Wanted { tag, ignore, source: directed.then_some(process) }, len)
    }

    fn room_for(&mut self, len: Option<usize>) -> usize {
        match (self.dice.below(10), len) {
            (0, _) => length(&mut self.dice, 20),
            (1, Some(len)) => len.saturating_sub(1),
            (2..=6, Some(len)) => len,
            _ => self.dice.pick(&[EAGER_LIMIT, 17_000, LONGEST]),
        }
    }

    pub fn receive_any(&mut self, actor: usize, other: usize) {
        let (wanted, len) = self.wanted(actor, other);
        let room = self.room_for(len);
        let timeout = self.dice.percent(12).then(|| self.dice.pick(&[0, 100, 2000, 30_000]));
        self.receive(actor, wanted, room, timeout.map(Duration::from_micros));
    }

    /// Returns whether it was accepted.
    pub fn receive(
        &mut self,
        actor: usize,
        wanted: Wanted,
        room: usize,
        timeout: Option<Duration>,
    ) -> bool {
        let (id, filter) = (self.receives.len(), self.filter(actor, wanted));
        let (buffer, loan) = self.destination(actor, room);
        let mut builder = self.context(actor).recv(filter, buffer).user(id as u64 + 1);
        if let Some(timeout) = timeout {
            builder = builder.timeout(timeout);
        }
        match builder.post() {
            Ok(request) => {
                note!(self, "actor {actor} posts receive {id}: {wanted:?}, {room}, {timeout:?}");
                let mut receive = Receive::new(actor, request, self.tick(), room, loan);
                receive.wanted = Some(wanted);
                receive.deadline = timeout.map(|timeout| self.sim.now() + timeout);
                self.receives.push(receive);
                true
            }
            Err(Refused { error, buffer, .. }) => {
                note!(self, "actor {actor} is refused a receive of {wanted:?}: {error:?}");
                loan.redeem(buffer, |_| {});
                if error.kind() != ErrorKind::Full {
                    self.check_source_lost(actor, wanted, &error);
                    self.check_nothing_waits(actor, wanted);
                }
                false
            }
        }
    }

    pub fn peek_or_claim(&mut self, actor: usize, other: usize) {
        let (wanted, _) = self.wanted(actor, other);
        if self.dice.percent(50) {
            self.peek(actor, wanted);
            return;
        }
        let filter = self.filter(actor, wanted);
        let claimed = self.context(actor).claim(filter);
        note!(self, "actor {actor} claims {wanted:?}: {claimed:?}");
        let envelope = claimed.clone().map(|claim| claim.map(|claim| claim.envelope()));
        if let (Some(id), Ok(Some(claim))) = (self.check_sighting(actor, wanted, envelope), claimed)
        {
            self.saw("claim");
            let now = self.tick();
            self.take_message(id, now);
            self.actors[actor].claims.push((claim, id));
        }
    }

    /// The message that a peek finds.
    pub fn peek(&mut self, actor: usize, wanted: Wanted) -> Option<usize> {
        let filter = self.filter(actor, wanted);
        let found = self.context(actor).peek(filter);
        if !matches!(found, Ok(None)) {
            note!(self, "actor {actor} peeks at {wanted:?}: {found:?}");
            self.saw("peek");
        }
        self.check_sighting(actor, wanted, found)
    }

    /// Receives the actor's latest claim. Returns `false` if there is no room to.
    pub fn receive_claimed(&mut self, actor: usize) -> bool {
        let Some(&(claim, message)) = self.actors[actor].claims.last() else { return true };
        let (id, room) = (self.receives.len(), self.room_for(Some(claim.envelope().len)));
        let (buffer, loan) = self.destination(actor, room);
        match self.context(actor).recv_claimed(claim, buffer).user(id as u64 + 1).post() {
            Ok(request) => {
                note!(self, "actor {actor} posts receive {id} for its claim on op {message}");
                let mut receive = Receive::new(actor, request, self.tick(), room, loan);
                receive.claimed = Some(message);
                self.receives.push(receive);
                self.actors[actor].claims.pop();
                true
            }
            Err(refused) => {
                assert!(refused.is_full(), "the claim on op {message} is refused: {refused}");
                loan.redeem(refused.buffer, |_| {});
                false
            }
        }
    }

    pub fn cancel_any(&mut self, actor: usize) {
        let receives = &self.receives;
        let pending = |id: usize| receives[id].actor == actor && !receives[id].ended;
        if let Some(id) = self.dice.find(receives.len(), pending) {
            self.cancel(id);
        }
    }

    /// Returns whether the receive had not matched.
    pub fn cancel(&mut self, id: usize) -> bool {
        let Receive { actor, request, cancelled: before, .. } = self.receives[id];
        let cancelled = self.context(actor).cancel(request);
        if cancelled {
            note!(self, "actor {actor} cancels receive {id}");
            assert!(!before, "receive {id} was cancelled twice");
            self.receives[id].cancelled = true;
        }
        cancelled
    }
}
