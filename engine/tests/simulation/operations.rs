//! What sends and accesses share: their options, their acceptance, and their one end.

use weftline::{Completion, Counter, Error, ErrorKind, Kind, Level, Request};

use crate::bytes::Loan;
use crate::model::{Op, Options, Run, State, Task, note};
use crate::world::LEVELS;

/// Gives a builder the options of the operation that will have the index `$id`, and posts it.
macro_rules! post {
    ($builder:expr, $options:expr, $id:expr) => {{
        let mut builder = $builder.user($id as u64 + 1);
        if $options.names_level {
            builder = builder.level($options.level);
        }
        if $options.fence {
            builder = builder.fence();
        }
        if $options.silent {
            builder = builder.silent();
        }
        if $options.batch {
            builder = builder.batch();
        }
        if let Some(counter) = &$options.counter {
            builder = builder.count(counter);
        }
        builder.post()
    }};
}
pub(crate) use post;

impl Run {
    pub fn options(&mut self, actor: usize) -> Options {
        let (habits, dice) = (&self.world.habits, &mut self.dice);
        let (names_level, silent) = (dice.percent(85), dice.percent(habits.silent));
        let default = self.world.hosts[self.actors[actor].machine].level;
        Options {
            level: if names_level { dice.pick(&LEVELS) } else { default },
            names_level,
            fence: dice.percent(habits.fence),
            silent,
            batch: dice.percent(habits.batch),
            counter: dice.percent(if silent { 60 } else { 10 }).then(Counter::new),
        }
    }

    /// A completion is now certain to come on the actor's tx half.
    pub fn reserve_tx(&mut self, actor: usize) {
        let actor = &mut self.actors[actor];
        actor.tx_owed += 1;
        let depth = self.world.hosts[actor.machine].tx_depth;
        assert!(actor.tx_owed <= depth, "a tx half of depth {depth} accepted more than that");
    }

    pub fn accept(
        &mut self,
        (from, to): (usize, usize),
        request: Option<Request>,
        options: Options,
        loan: Loan,
        task: Task,
    ) -> usize {
        let (id, posted_at) = (self.ops.len(), self.tick());
        if !options.silent {
            self.reserve_tx(from);
        } else if options.counter.is_some() {
            self.watched_counts.push(id);
        }
        if options.batch {
            self.saw("batch");
        }
        let channel = self.channel(from, to);
        channel.ops.push(id);
        if options.fence {
            channel.last_fence = Some(id);
        }
        let fence = channel.last_fence;
        self.ops.push(Op {
            from,
            to,
            posted_at,
            options,
            request,
            loan,
            task,
            state: State::Pending,
            fence,
            transmitted: false,
            delivered_at: None,
            doom: None,
        });
        note!(self, "posted {}", self.describe(id));
        id
    }

    /// Checks that a refusal has a cause. After a loss the program often connects again.
    pub fn on_refusal(&mut self, from: usize, to: usize, error: &Error) {
        note!(self, "actor {from} to {to} is refused: {error:?}");
        match error.kind() {
            ErrorKind::Full if error.to_string().contains("credit") => self.saw("no credit"),
            ErrorKind::Full => self.saw("full queue"),
            ErrorKind::NotSent if self.is_disturbed(from, to) => {
                self.saw("refused after a loss");
                if self.dice.percent(40) {
                    self.start_connect(from, to);
                }
            }
            _ => panic!("nothing explains the refusal of actor {from} to {to}: {error:?}"),
        }
    }

    /// The completion of a send or an access.
    pub fn on_op_end(&mut self, actor: usize, mut done: Completion) {
        let id = (done.user as usize).wrapping_sub(1);
        let op = self.ops.get_mut(id).filter(|op| op.from == actor);
        let op = op.unwrap_or_else(|| panic!("actor {actor} never posted {done:?}"));
        let (kind, len) = match &op.task {
            Task::Message(message) => (Kind::Send, message.len),
            Task::Access(access) => (access.kind(), access.len),
        };
        let (ok, loan) = (done.result.is_ok(), std::mem::take(&mut op.loan));
        let counts = op.options.counter.as_ref().map(|counter| (counter.get(), counter.errors()));
        let problem = match () {
            () if op.state != State::Pending => "had ended already",
            () if done.kind != kind || op.request.is_some_and(|it| it != done.request) => {
                "has another's completion"
            }
            () if ok && op.options.silent => "is silent",
            () if ok && done.len != len => "moved another length",
            () if counts.is_some_and(|counts| counts != (ok.into(), (!ok).into())) => {
                "has a counter that disagrees"
            }
            () => "",
        };
        assert!(problem.is_empty(), "{} {problem}: {done:?}", self.describe(id));
        if !self.ops[id].options.silent {
            self.actors[actor].tx_owed -= 1;
        }
        loan.redeem(done.buffer.take(), |bytes| {
            if ok && kind == Kind::Read {
                self.check_read(id, bytes);
            }
        });
        match &done.result {
            Ok(()) => {
                self.check_fetched(id, &done);
                self.on_success(id);
            }
            Err(error) => self.on_failure(id, error),
        }
    }

    /// Records what an operation's success promises, of itself and of those before its fence.
    pub fn on_success(&mut self, id: usize) {
        if let Some(doom) = &self.ops[id].doom {
            panic!("{} succeeded, though {doom}", self.describe(id));
        }
        let op = &mut self.ops[id];
        op.state = State::Succeeded;
        let fetches = op.access().is_some_and(|access| access.fetches());
        let level = if fetches { Level::Delivery } else { op.options.level };
        // A read's notification follows its completion.
        if !fetches {
            self.lift(id, level, ("the completion of op", id));
        }
        self.lift_before_fence(id, level, "the completion of fenced op");
        if self.ops[id].message().is_some() {
            self.check_matched(id, level);
        }
    }

    fn on_failure(&mut self, id: usize, error: &Error) {
        let op = &mut self.ops[id];
        op.state = State::Failed(error.kind());
        let (from, to, silent) = (op.from, op.to, op.options.silent);
        let explained = match (error.kind(), self.ops[id].access()) {
            (ErrorKind::NotSent | ErrorKind::OutcomeUnknown, _) if self.is_disturbed(from, to) => {
                true
            }
            (kind, Some(access)) => self.explains_access_error(from, access, kind),
            _ => false,
        };
        assert!(explained, "nothing explains that {} failed: {error:?}", self.describe(id));
        let taken = self.ops[id].message().is_some_and(|message| message.taken_at.is_some());
        assert!(!(taken && self.ops[id].never_left()), "{} did arrive", self.describe(id));
        self.saw(match error.kind() {
            ErrorKind::NotSent => "NotSent",
            ErrorKind::OutcomeUnknown => "OutcomeUnknown",
            _ => "bad access, as a completion",
        });
        if silent {
            self.saw("failure of a silent operation");
        }
    }

    /// Ends the silent operations whose counters say that they have succeeded.
    pub fn watch_counts(&mut self) {
        let mut position = 0;
        while let Some(&id) = self.watched_counts.get(position) {
            let op = &mut self.ops[id];
            let count = op.options.counter.as_ref().map_or(0, Counter::get);
            if op.state == State::Pending && count == 0 {
                position += 1;
                continue;
            }
            self.watched_counts.remove(position);
            if op.state == State::Pending {
                std::mem::take(&mut op.loan).write_off();
                note!(self, "op {id} is counted");
                self.saw("counted silent operation");
                self.on_success(id);
            }
        }
    }
}
