//! The beginnings and ends of processes and contexts.

use std::collections::BTreeMap;
use std::time::Duration;

use weftline::{Level, LinkState};

use crate::bytes::POOL_BUFFERS;
use crate::model::{Actor, Options, Process, Run, State, note};

impl Run {
    /// Opens an endpoint on a machine, and introduces it to all that are alive, itself included.
    pub fn start_process(&mut self, machine: usize) {
        let (id, host) = (self.processes.len(), &self.machines[machine].host);
        let endpoint = host.open(self.world.settings(machine, host)).unwrap();
        let first_actor = self.actors.len();
        note!(self, "process {id} starts on machine {machine}, with actors from {first_actor}");
        for index in 0..self.world.hosts[machine].contexts {
            self.actors.push(Actor { process: id, machine, index, ..Actor::default() });
        }
        let mut peers = BTreeMap::from([(id, endpoint.insert(&endpoint.address()).unwrap())]);
        for (other, process) in self.processes.iter_mut().enumerate() {
            if let Some(theirs) = &process.endpoint {
                process.peers.insert(id, theirs.insert(&endpoint.address()).unwrap());
                peers.insert(other, endpoint.insert(&theirs.address()).unwrap());
            }
        }
        self.processes.push(Process { machine, endpoint: Some(endpoint), peers, first_actor });
        self.machines[machine].process = id;
    }

    /// Whether an actor can do something now. If so, its context is open.
    pub fn wake(&mut self, actor: usize) -> bool {
        if self.can_act(actor) && !self.is_open(actor) {
            note!(self, "actor {actor} opens");
            let Actor { process, index, .. } = self.actors[actor];
            let token = self.processes[process].endpoint.as_ref().unwrap().token(index).unwrap();
            self.actors[actor].context = Some(token.open().unwrap());
        }
        self.can_act(actor)
    }

    /// Drops a context, whatever it has in flight.
    pub fn drop_context(&mut self, actor: usize) {
        note!(self, "actor {actor} is dropped");
        if self.is_open(actor) {
            self.take_all(actor);
        }
        self.actors[actor].gone = true;
        self.actors[actor].context = None;
        self.bury(actor);
    }

    /// Closes a context. If that succeeds, all that it posted has been delivered.
    pub fn close_context(&mut self, actor: usize) {
        self.take_all(actor);
        let timeout = Duration::from_millis(self.dice.pick(&[1, 20]));
        self.actors[actor].gone = true;
        let closed = self.actors[actor].context.take().unwrap().close(timeout);
        note!(self, "actor {actor} has closed: {closed:?}");
        self.bury(actor);
        if closed.is_err() {
            return self.saw("failed close");
        }
        self.saw("close");
        let now = self.tick();
        for op in self.ops.iter_mut().filter(|op| op.from == actor && op.state == State::Pending) {
            assert!(op.doom.is_none(), "a close hid the failure of an operation: {:?}", op.doom);
            op.state = State::Succeeded;
        }
        self.lift_flushed(actor, None, now, ("the close of actor", actor));
        self.keep_promises();
    }

    /// A context has gone. It has let go of every buffer, and nothing can reach its windows.
    fn bury(&mut self, actor: usize) {
        self.observe(actor);
        let ops = self.ops.iter_mut().filter(|op| op.from == actor).map(|op| &mut op.loan);
        let receives = self.receives.iter_mut().filter(|it| it.actor == actor);
        for loan in ops.chain(receives.map(|receive| &mut receive.loan)) {
            std::mem::take(loan).write_off();
        }
        self.check_pool(actor);
        self.actors[actor].pool = None;
        for offer in 0..self.offers.len() {
            if self.offers[offer].actor == actor {
                self.seal_window(offer);
            }
        }
    }

    pub fn check_pool(&self, actor: usize) {
        let free = self.actors[actor].pool.as_ref().map_or(POOL_BUFFERS, |pool| pool.available());
        assert_eq!(free, POOL_BUFFERS, "the free buffers in the pool of actor {actor}");
    }

    fn actors_of(&self, process: usize) -> Vec<usize> {
        let alive = |actor: &Actor| actor.process == process && !actor.gone;
        (0..self.actors.len()).filter(|&actor| alive(&self.actors[actor])).collect()
    }

    /// A process drops its contexts and its endpoint.
    pub fn exit(&mut self, process: usize) {
        note!(self, "process {process} exits");
        let endpoint = self.processes[process].endpoint.take();
        let actors = self.actors_of(process);
        actors.into_iter().for_each(|actor| self.drop_context(actor));
        drop(endpoint);
    }

    /// Kills the process of `actor`, often at the instant that a last send to `other` completes.
    pub fn kill(&mut self, actor: usize, other: usize) {
        let Actor { process, machine, .. } = self.actors[actor];
        let options = Options { level: Level::Transmit, silent: false, ..self.options(actor) };
        let options = Options { names_level: true, ..options };
        if let Some(last) = self.dice.percent(60).then(|| self.send(actor, other, 99, options)) {
            for _ in 0..30 {
                if last.is_some_and(|id| self.ops[id].state == State::Pending) {
                    self.poll_all();
                    self.take_all(actor);
                }
            }
            if last.is_some_and(|id| self.ops[id].state == State::Succeeded) {
                self.saw("kill after Transmit");
            }
        }
        for survivor in 0..self.actors.len() {
            if !self.is_open(survivor) {
                continue;
            }
            if self.actors[survivor].process == process {
                self.take_all(survivor);
            } else if self.is_linked(survivor, process) {
                self.actors[survivor].bereaved.insert(process);
            }
        }
        note!(self, "process {process} is killed");
        self.saw("kill");
        self.machines[machine].host.kill();
        self.exit(process);
        self.machines[machine].host.restart();
    }

    fn is_linked(&mut self, actor: usize, process: usize) -> bool {
        let peer = self.peer(actor, process);
        let links = self.context(actor).report().links;
        !self.may_lose(actor, process)
            && links.iter().any(|it| Some(it.target.peer()) == peer && it.state == LinkState::Up)
    }
}
