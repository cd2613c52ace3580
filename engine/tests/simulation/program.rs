//! The random program: which context does what, step by step.

use crate::model::{Run, note};
use crate::world::Seat;

/// Something that an actor does, with another in mind.
type Action = fn(&mut Run, usize, usize);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The sender of a couple does it.
    Origin,
    /// The receiver does.
    Target,
    Either,
}

/// Each action, who does it, and the weights from which a seed picks its own.
const ACTIONS: &[(Action, Role, &[usize])] = &[
    (Run::send_any, Role::Origin, &[10, 60, 120]),
    (Run::flood, Role::Origin, &[0, 2, 8]),
    (Run::receive_any, Role::Target, &[10, 60, 120]),
    (Run::peek_or_claim, Role::Target, &[0, 10, 20]),
    (|run, actor, _| _ = run.receive_claimed(actor), Role::Target, &[6]),
    (|run, actor, _| run.cancel_any(actor), Role::Target, &[0, 6]),
    (Run::access_any, Role::Origin, &[0, 60, 60, 150]),
    (Run::access_often, Role::Origin, &[0, 6, 12]),
    (|run, actor, _| _ = run.open_window(actor), Role::Target, &[0, 3]),
    (|run, actor, _| run.change_window(actor), Role::Target, &[0, 6, 20]),
    (|run, actor, other| _ = run.flush(actor, Some(other)), Role::Origin, &[0, 6, 20]),
    (|run, actor, _| _ = run.flush(actor, None), Role::Origin, &[0, 4]),
    (|run, actor, _| run.wait(actor), Role::Origin, &[0, 8]),
    (Run::wait_counter, Role::Target, &[0, 3]),
    (|run, actor, _| run.context(actor).submit(), Role::Either, &[5]),
    (|run, actor, _| run.take_all(actor), Role::Either, &[10]),
    (|run, actor, _| run.compute(actor), Role::Either, &[0, 3, 8]),
    (|run, _, _| run.pass_time(), Role::Either, &[0, 0, 1]),
    (Run::start_connect, Role::Either, &[3]),
    (Run::connect, Role::Either, &[0, 2]),
    (Run::disconnect, Role::Either, &[0, 0, 3, 8]),
    (|run, actor, _| run.leave(actor), Role::Either, &[0, 0, 1, 3]),
];
const FAULT_WEIGHTS: [usize; 3] = [4, 8, 16];

impl Run {
    /// Runs the whole of a seed. It panics if the engine breaks a promise.
    pub fn play(&mut self) {
        (0..self.machines.len()).for_each(|machine| self.start_process(machine));
        let mut actions: Vec<_> = ACTIONS
            .iter()
            .map(|&(act, role, weights)| (act, role, self.dice.pick(weights)))
            .collect();
        if self.world.faulty {
            actions.push((Run::strike, Role::Either, self.dice.pick(&FAULT_WEIGHTS)));
        }
        let total: usize = actions.iter().map(|action| action.2).sum();
        if self.dice.percent(65) {
            self.warm_up();
        }
        while self.step < self.world.steps {
            self.step += 1;
            let mut roll = self.dice.below(total);
            let chosen = actions.iter().find(|action| {
                roll = roll.wrapping_sub(action.2);
                roll >= total
            });
            let &(act, role, _) = chosen.expect("the roll is below the total");
            let (actor, other) = self.cast(role);
            if self.wake(actor) {
                act(self, actor, other);
                self.observe(actor);
                self.audit(actor);
            }
            self.make_progress(actor, other);
            self.repair(8);
        }
        self.finish();
    }

    pub fn seated(&self, (machine, index): Seat) -> usize {
        self.processes[self.machines[machine].process].first_actor + index
    }

    fn cast(&mut self, role: Role) -> (usize, usize) {
        let (mut from, mut to) = self.dice.pick(&self.world.couples);
        if self.dice.percent(1) {
            to = self.world.any_seat(&mut self.dice);
        }
        let swap = match role {
            Role::Origin => 20,
            Role::Target => 80,
            Role::Either => 50,
        };
        if self.dice.percent(swap) {
            (from, to) = (to, from);
        }
        (self.seated(from), self.seated(to))
    }

    /// Makes the couples' links first, so that the program's posts do not all wait for them.
    fn warm_up(&mut self) {
        for (from, to) in self.world.couples.clone() {
            let (from, to) = (self.seated(from), self.seated(to));
            if self.wake(from) && self.wake(to) {
                self.connect(from, to);
            }
        }
    }

    /// Polls nobody, one side alone, or everybody. One side alone is what shows an early completion.
    fn make_progress(&mut self, actor: usize, other: usize) {
        let (alone, times) = match self.dice.below(10) {
            0..=2 => return,
            3..=4 => (actor, self.dice.pick(&[1, 4, 12])),
            5 => (other, self.dice.pick(&[1, 4])),
            _ => return (0..self.dice.pick(&[1, 1, 2, 5])).for_each(|_| self.poll_all()),
        };
        if self.is_open(alone) && self.can_act(alone) {
            (0..times).for_each(|_| self.poll(alone));
        }
    }

    /// Several accesses with no poll between them, so that only fences keep them in order.
    fn access_often(&mut self, from: usize, to: usize) {
        (0..self.dice.between(2, 7)).for_each(|_| self.access_any(from, to));
    }

    /// An actor stops polling for some steps.
    fn compute(&mut self, actor: usize) {
        self.actors[actor].busy_until = self.step + self.dice.between(3, 25);
        note!(self, "actor {actor} computes until step {}", self.actors[actor].busy_until);
        if self.dice.percent(15) {
            self.pass_time();
        }
    }

    /// Lets part of the timeout pass, or more than all of it, while those that are not busy poll.
    pub fn pass_time(&mut self) {
        let eighths = self.dice.pick(&[1, 4, 7, 10, 12]);
        note!(self, "{eighths} eighths of the timeout pass");
        if eighths > 8 && self.actors.iter().any(|actor| actor.busy_until > self.step) {
            self.saw("busy for longer than the timeout");
        }
        for _ in 0..eighths {
            self.sim.advance(self.world.timeout / 8);
            self.poll_all();
            self.poll_all();
        }
    }

    fn leave(&mut self, actor: usize) {
        match self.dice.below(4) {
            0 => {
                self.saw("dropped context");
                self.drop_context(actor);
            }
            1 => {
                self.saw("exit");
                self.exit(self.actors[actor].process);
            }
            _ => {
                (0..self.dice.pick(&[0, 20])).for_each(|_| self.poll_all());
                self.close_context(actor);
            }
        }
    }
}
