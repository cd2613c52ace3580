//! Faults of the network and of machines, and their repair. Each marks the pairs of machines whose
//! errors it may explain; every other pair must not notice it.

use weftline::sim::Path;

use crate::model::{Run, note};

impl Run {
    /// Strikes an actor that can act, or its way to another.
    pub fn strike(&mut self, actor: usize, other: usize) {
        let (a, b) = (self.actors[actor].machine, self.actors[other].machine);
        let (here, there) = (self.machines[a].host.clone(), self.machines[b].host.clone());
        match self.dice.below(10) {
            0..=2 if a != b => {
                let choices =
                    [(Path::All, "cut"), (Path::Data, "data cut"), (Path::Rdma, "RDMA cut")];
                let (path, what) = self.dice.pick(&choices);
                note!(self, "{what} between machines {a} and {b}");
                self.saw(what);
                self.sim.cut(&here, &there, path);
                self.cuts.push((a, b));
                self.shake(a, b);
            }
            3..=4 if self.world.has_port(a) => {
                note!(self, "the port of machine {a} goes down");
                self.saw("port down");
                here.set_port(false);
                self.machines[a].port_down = true;
                self.shake_machine(a);
            }
            3..=5 if a != b => {
                note!(self, "reset between machines {a} and {b}");
                self.saw("reset");
                self.sim.reset(&here, &there);
                self.shake(a, b);
            }
            6..=7 => {
                note!(self, "machine {a} stops");
                self.saw("stop");
                here.stop();
                self.machines[a].stopped = true;
                self.shake_machine(a);
            }
            _ => self.kill(actor, other),
        }
        if self.dice.percent(40) {
            self.pass_time();
        }
    }

    fn shake_machine(&mut self, machine: usize) {
        (0..self.machines.len()).for_each(|other| self.shake(machine, other));
    }

    /// Mends each thing that is broken, with this chance.
    pub fn repair(&mut self, chance: usize) {
        for (a, b) in std::mem::take(&mut self.cuts) {
            if self.dice.percent(chance) {
                note!(self, "machines {a} and {b} are healed");
                self.sim.heal(&self.machines[a].host, &self.machines[b].host);
            } else {
                self.cuts.push((a, b));
            }
        }
        for index in 0..self.machines.len() {
            let machine = &mut self.machines[index];
            let ended = self.processes[machine.process].endpoint.is_none();
            if !(ended || machine.stopped || machine.port_down) || !self.dice.percent(chance) {
                continue;
            }
            if std::mem::take(&mut machine.stopped) {
                machine.host.resume();
            }
            if std::mem::take(&mut machine.port_down) {
                machine.host.set_port(true);
            }
            note!(self, "machine {index} is mended");
            if ended {
                self.saw("restart");
                self.start_process(index);
            }
        }
    }
}
