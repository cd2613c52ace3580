//! Requests that move no data: flushes, connects, disconnects and changes to windows.

use weftline::{Completion, ErrorKind, Kind, Level, Request};

use crate::model::{Run, State, note};

#[derive(Clone, Copy, Debug)]
pub enum Errand {
    /// Of one process, or of all.
    Flush(Option<usize>),
    /// From this actor.
    Disconnect(usize),
    CloseWindow(usize),
    RemoveRegion(usize),
    ResizeCounters(usize),
}

#[derive(Clone, Copy)]
pub struct Chore {
    pub actor: usize,
    pub request: Request,
    pub errand: Errand,
    posted_at: u64,
    /// When it ended, and whether it succeeded.
    end: Option<(u64, bool)>,
}

impl Chore {
    pub fn is_pending(&self) -> bool {
        self.end.is_none()
    }
}

impl Run {
    pub fn add_chore(&mut self, actor: usize, request: Request, errand: Errand) {
        note!(self, "actor {actor} posts chore {}: {errand:?}", self.chores.len());
        let posted_at = self.tick();
        self.chores.push(Chore { actor, request, errand, posted_at, end: None });
    }

    /// Flushes one actor's process, or all. Returns whether there was room to.
    pub fn flush(&mut self, actor: usize, other: Option<usize>) -> bool {
        let process = other.map(|other| self.actors[other].process);
        let peer = process.and_then(|process| self.peer(actor, process));
        let posted = match peer {
            Some(peer) => self.context(actor).flush(peer),
            None => self.context(actor).flush_all(),
        };
        match &posted {
            Ok(request) => {
                self.reserve_tx(actor);
                self.add_chore(actor, *request, Errand::Flush(peer.and(process)));
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Full, "a flush: {error}"),
        }
        posted.is_ok()
    }

    fn record_dial(&mut self, from: usize, to: usize) {
        note!(self, "actor {from} connects to {to}");
        let process = self.actors[to].process;
        *self.actors[from].dials.entry(process).or_default() += 1;
    }

    pub fn start_connect(&mut self, from: usize, to: usize) {
        let Some(target) = self.target(from, to) else { return };
        self.record_dial(from, to);
        if let Err(error) = self.context(from).start_connect(target) {
            assert!(self.is_disturbed(from, to), "actor {from} cannot connect to {to}: {error:?}");
        }
    }

    /// It blocks, so it is for a context that is open, and has no disconnect to finish first.
    pub fn connect(&mut self, from: usize, to: usize) {
        if !self.is_open(to) || self.channel(from, to).disconnected {
            return self.start_connect(from, to);
        }
        let Some(target) = self.target(from, to) else { return };
        self.record_dial(from, to);
        let linked = self.context(from).connect(target);
        note!(self, "actor {from} has connected to {to}: {linked:?}");
        self.observe(from);
        match linked {
            Ok(link) => {
                self.saw("connect");
                assert_eq!(self.actor_named(from, link.target), to, "{link:?}");
            }
            Err(error) => assert!(self.is_disturbed(from, to), "{from} to {to}: {error:?}"),
        }
    }

    pub fn disconnect(&mut self, from: usize, to: usize) {
        let Some(target) = self.target(from, to) else { return };
        let mut posted = self.context(from).disconnect(target);
        // Trying again after each poll catches a link at the instant that it opens.
        for _ in 0..self.dice.pick(&[0, 60]) {
            if posted.as_ref().is_err_and(|error| error.kind() == ErrorKind::Full) {
                self.poll(from);
                posted = self.context(from).disconnect(target);
            }
        }
        match posted {
            Ok(request) => {
                // It gives up after the timeout, by a clock that is coarser than this one.
                let limit = self.sim.now() + self.world.timeout * 3 / 4;
                self.watched_disconnects.push((self.chores.len(), limit));
                self.reserve_tx(from);
                self.add_chore(from, request, Errand::Disconnect(to));
                self.channel(from, to).disconnected = true;
                self.channel(to, from).disconnected = true;
            }
            Err(error) => self.on_refusal(from, to, &error),
        }
    }

    /// A disconnect that runs out of time cuts its link, which is a fault like any other.
    pub fn watch_disconnects(&mut self) {
        for (id, limit) in std::mem::take(&mut self.watched_disconnects) {
            let Chore { actor, errand: Errand::Disconnect(to), end: None, .. } = self.chores[id]
            else {
                continue;
            };
            if self.sim.now() < limit {
                self.watched_disconnects.push((id, limit));
            } else {
                self.shake(self.actors[actor].machine, self.actors[to].machine);
            }
        }
    }

    /// From now on all contexts poll and receive, so a disconnect with most of its time left has
    /// no reason to run out of it.
    pub fn trust_disconnects(&mut self) {
        let soon = self.sim.now() + self.world.timeout / 2;
        self.watched_disconnects.retain(|&(_, limit)| limit < soon);
    }

    pub fn on_chore_end(&mut self, actor: usize, done: &Completion) {
        let named = |it: &Chore| (it.actor, it.request) == (actor, done.request) && it.is_pending();
        let id = self.chores.iter().position(named);
        let id = id.unwrap_or_else(|| panic!("actor {actor} does not wait for {done:?}"));
        self.chores[id].end = Some((self.tick(), done.result.is_ok()));
        let Chore { errand, posted_at, .. } = self.chores[id];
        if matches!(errand, Errand::Flush(_) | Errand::Disconnect(_)) {
            self.actors[actor].tx_owed -= 1;
        }
        match (errand, done.kind, &done.result) {
            (Errand::Flush(process), Kind::Flush, Ok(())) => {
                self.lift_flushed(actor, process, posted_at, ("flush", id));
            }
            (Errand::Flush(process), Kind::Flush, Err(error)) => {
                self.saw("failed flush");
                let explained = (0..self.actors.len()).any(|to| {
                    process.is_none_or(|process| process == self.actors[to].process)
                        && self.channels.contains_key(&(actor, to))
                        && self.is_disturbed(actor, to)
                });
                assert!(explained && error.kind() == ErrorKind::OutcomeUnknown, "{done:?}");
            }
            (Errand::Disconnect(to), Kind::Disconnect, Ok(())) => {
                self.saw("disconnect");
                // One that finds no link, after a loss, says nothing of what the lost one carried.
                for op in self.channel(actor, to).ops.clone() {
                    if self.ops[op].posted_at < posted_at && !self.is_disturbed(actor, to) {
                        self.lift(op, Level::Delivery, ("disconnect", id));
                    }
                }
            }
            (Errand::Disconnect(to), Kind::Disconnect, Err(_)) => {
                self.saw("failed disconnect");
                assert!(self.is_disturbed(actor, to), "nothing explains {done:?}");
            }
            (Errand::Flush(_) | Errand::Disconnect(_), ..) | (_, _, Err(_)) => {
                panic!("{errand:?} ended as {done:?}")
            }
            (_, kind, Ok(())) => self.on_window_changed(errand, kind, done.user),
        }
    }

    /// Whether another flush has reported, or may yet report, that an operation was lost.
    fn is_excused(&self, id: usize) -> bool {
        let op = &self.ops[id];
        let covers = |process: usize| process == self.actors[op.to].process;
        self.is_disturbed(op.from, op.to)
            && self.chores.iter().any(|chore| {
                chore.actor == op.from
                    && matches!(chore.errand, Errand::Flush(of) if of.is_none_or(covers))
                    && chore.end.is_none_or(|(at, ok)| !ok && at > op.posted_at)
            })
    }

    /// All that an actor posted to a process, or to any, before a time has reached `Delivery`.
    pub fn lift_flushed(
        &mut self,
        actor: usize,
        process: Option<usize>,
        before: u64,
        by: (&'static str, usize),
    ) {
        for id in 0..self.ops.len() {
            let op = &self.ops[id];
            if op.from == actor
                && op.posted_at < before
                && op.delivered_at.is_none()
                && process.is_none_or(|process| process == self.actors[op.to].process)
                && !self.is_excused(id)
            {
                let unread = op.state == State::Pending
                    && !self.actors[actor].gone
                    && op.access().is_some_and(|access| access.fetches());
                assert!(!unread, "{} has no result at {by:?}", self.describe(id));
                self.saw("lifted by a flush");
                self.lift(id, Level::Delivery, by);
            }
        }
    }
}
