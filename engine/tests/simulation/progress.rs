//! Polling and waiting, and handing all that they show to the model before anything polls again.

use std::time::Duration;

use weftline::{Completion, Error, ErrorKind, Event, Kind};

use crate::model::{Run, State, note};

impl Run {
    pub fn can_act(&self, actor: usize) -> bool {
        let actor = &self.actors[actor];
        !actor.gone && actor.busy_until <= self.step && !self.machines[actor.machine].stopped
    }

    pub fn poll(&mut self, actor: usize) {
        let ready = self.context(actor).poll();
        self.observe(actor);
        if ready > 0 && !self.dice.percent(self.world.habits.neglect) {
            self.take_all(actor);
        }
    }

    /// Polls each context that is not busy, from a random one on.
    pub fn poll_all(&mut self) {
        let (count, first) = (self.actors.len(), self.dice.below(self.actors.len()));
        for turn in 0..count {
            let actor = (first + turn) % count;
            if self.is_open(actor) && self.can_act(actor) {
                self.poll(actor);
            }
        }
    }

    /// Looks at all that may have changed while an actor polled, other than its completions.
    pub fn observe(&mut self, actor: usize) {
        if !self.watched_disconnects.is_empty() {
            self.watch_disconnects();
        }
        while let Some(event) = self.actors[actor].context.as_mut().and_then(|it| it.take_event()) {
            note!(self, "actor {actor} hears {event:?}");
            self.on_event(actor, event);
        }
        self.watch_tallies();
        self.watch_accesses();
        self.watch_counts();
        self.keep_promises();
    }

    pub fn take_all(&mut self, actor: usize) {
        while let Some(done) = self.context(actor).take_tx() {
            self.on_completion(actor, done);
        }
        self.take_rx(actor);
        self.keep_promises();
    }

    pub fn take_rx(&mut self, actor: usize) {
        while let Some(done) = self.actors[actor].context.as_mut().and_then(|it| it.take_rx()) {
            self.on_completion(actor, done);
        }
    }

    fn on_completion(&mut self, actor: usize, done: Completion) {
        let Completion { kind, user, result, len, tag, immediate, .. } = &done;
        let name = user.wrapping_sub(1) as i64;
        note!(self, "actor {actor} takes {kind:?} {name}: {result:?} {len} {tag:?} {immediate:?}");
        self.completions += 1;
        match done.kind {
            Kind::Send | Kind::Write | Kind::Read | Kind::Atomic => self.on_op_end(actor, done),
            Kind::Recv => self.on_receive_end(actor, done),
            Kind::RemoteWrite | Kind::RemoteRead | Kind::RemoteAtomic => {
                self.on_window_event(actor, &done);
            }
            _ => self.on_chore_end(actor, &done),
        }
    }

    /// Blocks on the actor's latest operation while no other context polls, which shows a completion
    /// that does not wait for the target.
    pub fn wait(&mut self, actor: usize) {
        let awaited = self.ops.iter().rev().find(|op| op.from == actor && !op.options.silent);
        let awaited = awaited.filter(|op| op.state == State::Pending);
        let Some(request) = awaited.and_then(|op| op.request) else { return };
        let timeout = Duration::from_micros(self.dice.pick(&[50, 300]));
        let (start, waited) = (self.sim.now(), self.context(actor).wait(request, timeout));
        self.observe(actor);
        match waited {
            Ok(done) => {
                self.saw("wait");
                self.on_completion(actor, done);
            }
            Err(error) => self.check_timed_out(&error, start + timeout),
        }
        self.take_all(actor);
    }

    /// Blocks until one of the actor's counters rises, or `other` is lost.
    pub fn wait_counter(&mut self, actor: usize, other: usize) {
        let offer = self.offers.iter().rfind(|offer| offer.actor == actor);
        let next = offer.and_then(|offer| self.tallies[offer.first_tally].next());
        let process = self.actors[other].process;
        let Some(((counter, threshold), peer)) = next.zip(self.peer(actor, process)) else {
            return;
        };
        let (start, timeout) = (self.sim.now(), Duration::from_micros(200));
        let waited = self.context(actor).wait_counter_from(peer, &counter, threshold, timeout);
        note!(self, "actor {actor} has waited for a counter: {waited:?}");
        self.observe(actor);
        match waited {
            Ok(count) => assert!((threshold..=counter.get()).contains(&count)),
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                assert!(self.may_lose(actor, process), "nothing explains {error:?}");
            }
            Err(error) => self.check_timed_out(&error, start + timeout),
        }
    }

    fn check_timed_out(&mut self, error: &Error, deadline: Duration) {
        assert!(error.kind() == ErrorKind::TimedOut && self.sim.now() >= deadline, "{error:?}");
        self.saw("wait timed out");
    }

    fn on_event(&mut self, actor: usize, event: Event) {
        let machine = self.actors[actor].machine;
        match event {
            Event::PeerLost { peer, .. } => {
                self.on_peer_lost(actor, self.process_named(actor, peer))
            }
            Event::LinkLost { target, cause, .. } => {
                self.saw("LinkLost event");
                let other = self.actor_named(actor, target);
                let explained = self.is_disturbed(actor, other);
                assert!(explained, "nothing explains that actor {actor} lost {other}: {cause}");
                self.channel(actor, other).lost_at = self.tick();
            }
            Event::FellBack { .. } => self.saw("FellBack event"),
            Event::PortDown { .. } | Event::PortUp { .. } if self.shaken[machine][machine] => {
                self.saw("port event");
            }
            _ => panic!("nothing explains {event:?} at actor {actor}"),
        }
    }

    /// A loss is reported once, and only after the receives that name the peer have failed.
    fn on_peer_lost(&mut self, actor: usize, process: usize) {
        self.saw("PeerLost event");
        assert!(self.may_lose(actor, process), "actor {actor} lost process {process} for nothing");
        let (own, machine) = (self.actors[actor].process, self.processes[process].machine);
        let dials = |actor: usize, to: usize| *self.actors[actor].dials.get(&to).unwrap_or(&0);
        // While both live, any context on either side can bring the peer back, to be lost again.
        let returns = match self.shaken[self.actors[actor].machine][machine] {
            false => dials(actor, process),
            true => (0..self.actors.len())
                .map(|other| match self.actors[other].process {
                    it if it == own => 1 + dials(other, process),
                    it if it == process => 1 + dials(other, own),
                    _ => 0,
                })
                .sum(),
        };
        self.actors[actor].bereaved.remove(&process);
        let losses = self.actors[actor].losses.entry(process).or_default();
        *losses += 1;
        assert!(*losses <= 1 + returns, "actor {actor} lost process {process} {losses} times");
        // A peer can return before its old links have drained, and receives posted since then stand.
        let peer = self.peer(actor, process);
        if self.context(actor).report().links.iter().any(|it| Some(it.target.peer()) == peer) {
            return;
        }
        for id in 0..self.receives.len() {
            let receive = &self.receives[id];
            let names_it = receive.wanted.is_some_and(|wanted| wanted.source == Some(process));
            if receive.actor == actor && !receive.ended && names_it {
                assert!(!self.cancel(id), "receive {id} outlived its source, process {process}");
            }
        }
    }

    /// The engine's own books, and the rules of verbs.
    pub fn audit(&mut self, actor: usize) {
        if let Some(Err(fault)) = self.actors[actor].context.as_ref().map(|it| self.sim.audit(it)) {
            panic!("the books of actor {actor} are wrong: {fault}");
        }
        let violations = self.sim.violations();
        assert!(violations.is_empty(), "rules of verbs were broken: {violations:?}");
    }
}
