//! The end of a run. Once all is mended and everybody receives, everything must end within a bound
//! of virtual time, links must work again, and nothing may be left over.

use std::collections::BTreeMap;

use weftline::{EAGER_LIMIT, Level, LinkKind, LinkState};

use crate::chores::{Chore, Errand};
use crate::matching::{Receive, Wanted};
use crate::model::{Options, Run, State, Task, note};

/// How many of the endpoints' timeouts each stage of the ending may take.
const PATIENCE: u32 = 10;

impl Run {
    pub fn finish(&mut self) {
        note!(self, "the program is over");
        self.repair(100);
        self.trust_disconnects();
        self.world.habits.neglect = 0;
        self.actors.iter_mut().for_each(|actor| actor.busy_until = 0);
        self.settle(Self::unfinished);
        self.prove_links();
        for actor in self.open_actors() {
            self.settle(|run| (!run.flush(actor, None)).then(|| format!("room at actor {actor}")));
        }
        self.settle(Self::unfinished);
        self.settle(Self::uncancelled);
        self.settle(Self::unbalanced);
        self.end_silent_ops();
        self.settle(Self::unfinished);
        for actor in self.open_actors() {
            self.audit(actor);
            self.check_pool(actor);
        }
        self.tear_down();
    }

    fn open_actors(&self) -> Vec<usize> {
        (0..self.actors.len()).filter(|&actor| self.is_open(actor)).collect()
    }

    /// Polls and receives until `awaited` names nothing.
    fn settle(&mut self, mut awaited: impl FnMut(&mut Self) -> Option<String>) {
        let limit = self.sim.now() + self.world.timeout * PATIENCE;
        let (mut completions, mut quiet_rounds) = (self.completions, 0);
        while let Some(what) = awaited(self) {
            assert!(self.sim.now() < limit, "the run hangs, waiting for {what}");
            // A context that others wait for opens at last.
            let wanted: Vec<_> = self.channels.keys().map(|&(_, to)| to).collect();
            wanted.into_iter().for_each(|actor| _ = self.wake(actor));
            for actor in self.open_actors() {
                self.sweep(actor);
            }
            (0..4).for_each(|_| self.poll_all());
            // Only timers are left once nothing has completed for a while.
            let quiet = std::mem::replace(&mut completions, self.completions) == self.completions;
            quiet_rounds = if quiet { quiet_rounds + 1 } else { 0 };
            // Silent operations can keep a closing link busy, and it must be given its time.
            let closing =
                |it: &Chore| it.is_pending() && matches!(it.errand, Errand::Disconnect(_));
            if quiet_rounds > 40 && !self.chores.iter().any(closing) {
                self.sim.advance(self.world.timeout / 32);
            }
        }
    }

    /// Receives all that an actor has claimed or holds, cancelling a receive if that needs room.
    fn sweep(&mut self, actor: usize) {
        self.take_all(actor);
        let mut room = self.receive_claimed(actor);
        for (tag, ignore) in [(None, 0), (Some(0), u64::MAX)] {
            let wanted = Wanted { tag, ignore, source: None };
            let filter = self.filter(actor, wanted);
            while room && self.context(actor).peek(filter).is_ok_and(|found| found.is_some()) {
                let id = self.peek(actor, wanted).expect("a peek takes nothing");
                room = self.receive(actor, wanted, self.message(id).len, None);
            }
        }
        if !room {
            self.cancel_any(actor);
        }
        self.take_all(actor);
    }

    /// Something that has yet to end, or to take effect.
    fn unfinished(&mut self) -> Option<String> {
        for id in (0..self.ops.len()).rev() {
            let op = &self.ops[id];
            let seen_to_end = !op.options.silent || op.options.counter.is_some();
            if op.state == State::Pending && seen_to_end && !self.actors[op.from].gone {
                return Some(format!("the end of op {id}"));
            }
            let lack = match &op.task {
                _ if !self.is_due(id) => None,
                Task::Message(message) => (!message.received).then_some("it is not received"),
                Task::Access(_) if op.delivered_at.is_some() => None,
                Task::Access(_) => self.lack_of_access(id, false),
            };
            match lack {
                Some(lack) => return Some(format!("the effect of op {id}: {lack}")),
                None if self.is_due(id) => self.ops[id].delivered_at = Some(self.tick()),
                None => {}
            }
        }
        if let Some(tally) = self.watched_tallies.iter().find(|&&tally| self.is_behind(tally)) {
            return Some(format!("the count of tally {tally}"));
        }
        let alive = |actor: usize| !self.actors[actor].gone;
        if let Some(id) = self.chores.iter().position(|it| it.is_pending() && alive(it.actor)) {
            return Some(format!("chore {id}, {:?}", self.chores[id].errand));
        }
        let timed = |it: &Receive| !it.ended && it.deadline.is_some() && alive(it.actor);
        if let Some(id) = self.receives.iter().position(timed) {
            return Some(format!("the deadline of receive {id}"));
        }
        let unaware = self.actors.iter().position(|it| !it.gone && !it.bereaved.is_empty());
        unaware.map(|actor| format!("a PeerLost event at actor {actor}"))
    }

    /// Each couple that is alive can talk again, though a loss that was under way may cost a try.
    fn prove_links(&mut self) {
        for (from, to) in self.world.couples.clone() {
            let (from, to) = (self.seated(from), self.seated(to));
            if !(self.wake(from) && self.wake(to)) {
                continue;
            }
            let (mut sent, mut failures) = (None::<usize>, 0);
            self.settle(|run| {
                match sent.map(|id| run.ops[id].state) {
                    Some(State::Succeeded) => return None,
                    Some(State::Pending) => {}
                    state => {
                        failures += usize::from(state.is_some());
                        assert!(failures < 5, "actor {from} cannot reach {to} any more");
                        run.start_connect(from, to);
                        let options = Options { silent: false, ..run.options(from) };
                        let options = Options { level: Level::Match, names_level: true, ..options };
                        sent = run.send(from, to, EAGER_LIMIT, options);
                    }
                }
                Some(format!("a last message from actor {from} to {to}"))
            });
            if self.is_disturbed(from, to) && self.channel(from, to).lost_at > 0 {
                self.saw("reconnection");
            }
        }
    }

    fn uncancelled(&mut self) -> Option<String> {
        let mut left = None;
        for id in 0..self.receives.len() {
            let actor = self.receives[id].actor;
            if !self.receives[id].ended && self.is_open(actor) {
                self.cancel(id);
                self.take_all(actor);
                left = left.or((!self.receives[id].ended).then_some(id));
            }
        }
        left.map(|id| format!("the end of receive {id}"))
    }

    /// Something that a context still holds, or credit that its two ends count differently.
    fn unbalanced(&mut self) -> Option<String> {
        let mut balances = BTreeMap::<_, isize>::new();
        for actor in self.open_actors() {
            let report = self.context(actor).report();
            let lists = [report.operations.count, report.receives.count, report.unmatched.count];
            if lists != [0; 3] || report.completions > 0 {
                return Some(format!("actor {actor} to hold nothing"));
            }
            for link in report.links.iter().filter(|link| link.state != LinkState::Lost) {
                let other = self.actor_named(actor, link.target);
                self.wake(other);
                if link.state != LinkState::Up || link.held + link.operations > 0 {
                    return Some(format!("the link of actor {actor} to {other} to be idle"));
                }
                *balances.entry((actor, other)).or_default() += link.credit as isize;
                *balances.entry((other, actor)).or_default() -= link.granted as isize;
                let (a, b) = (self.actors[actor].machine, self.actors[other].machine);
                let best = link.transport == Some(self.world.transport(a, b));
                assert!(best || self.shaken[a][b], "actor {actor} has {link:?}");
                self.saw(match link.kind {
                    None => "TCP",
                    Some(LinkKind::Ud) => "UD",
                    Some(_) => "RC",
                });
            }
        }
        let ((from, to), excess) = balances.into_iter().find(|&(_, excess)| excess != 0)?;
        Some(format!("the credit of actor {from} at {to}, which is {excess} off its grant"))
    }

    /// No context holds an operation, so the silent ones that have not failed have succeeded.
    fn end_silent_ops(&mut self) {
        for id in 0..self.ops.len() {
            let op = &mut self.ops[id];
            if op.state == State::Pending && !self.actors[op.from].gone {
                std::mem::take(&mut op.loan).write_off();
                self.on_success(id);
            }
        }
        self.keep_promises();
    }

    fn tear_down(&mut self) {
        (0..self.processes.len()).for_each(|process| self.exit(process));
        for (id, op) in self.ops.iter().enumerate() {
            let counts = op.options.counter.as_ref().map_or(0, |it| it.get() + it.errors());
            assert!(counts <= 1, "{} was counted twice", self.describe(id));
            let has_event = op.access().is_some_and(|access| access.event_seen);
            assert!(!(has_event && op.never_left()), "{} had an event", self.describe(id));
        }
        (0..self.tallies.len()).for_each(|tally| self.check_tally(tally));
        self.check_memory();
        self.regions.clear();
        self.audit(0);
        let live = self.sim.live_objects();
        assert!(live.is_empty(), "all is dropped, and these are left: {live:?}");
    }
}
