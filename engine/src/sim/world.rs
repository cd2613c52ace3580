//! What a simulation steps: its network, its NICs and its endpoints' control logic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use weftline_sim::{Machine, Network};
use weftline_verbs::strict::{self, Activity};

use crate::control::SimulatedControl;
use crate::mailbox::{Bell, lock};

/// A step is up to this long while anything is happening.
const BUSY_STEP_US: u64 = 16;
const LONGEST_STEP: Duration = Duration::from_millis(5);
/// Steps lengthen after this many rounds of all contexts in which nothing happened.
const QUIET_ROUNDS: usize = 16;

struct Process {
    machine: Machine,
    contexts: usize,
    control: SimulatedControl,
    dead: Arc<AtomicBool>,
}

#[derive(Default)]
struct State {
    processes: BTreeMap<u64, Process>,
    by_machine: BTreeSet<(Machine, u64)>,
    /// When each process's timers are next due. It can hold times that have been moved.
    alarms: BTreeSet<(Duration, u64)>,
    contexts: usize,
    stopped: BTreeSet<Machine>,
    /// The steps since anything happened.
    quiet: usize,
    bytes_moved: u64,
    nics: Activity,
}

impl State {
    fn processes_on(&self, machine: Machine) -> Vec<u64> {
        self.by_machine.range((machine, 0)..=(machine, u64::MAX)).map(|&(_, id)| id).collect()
    }

    fn remove(&mut self, id: u64) -> Option<Process> {
        let process = self.processes.remove(&id)?;
        self.by_machine.remove(&(process.machine, id));
        self.contexts -= process.contexts;
        Some(process)
    }
}

pub(super) struct World {
    pub(super) network: Network,
    /// Made for the first host that has a NIC.
    pub(super) nics: OnceLock<strict::Network>,
    state: Mutex<State>,
    last_process: AtomicU64,
    /// The processes that have been sent a command, or have resumed.
    asked: Arc<SegQueue<u64>>,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let (nics, state, last_process, asked) = Default::default();
        Self { network: Network::new(seed), nics, state, last_process, asked }
    }

    /// Its cost is by the processes that have something to do, however many there are.
    fn step(&self, state: &mut State, time: Duration) {
        let (now, bytes_moved) = self.network.advance(time);
        let nics = self.nics.get().map(|nics| nics.step(now)).unwrap_or_default();
        let before = std::mem::replace(&mut state.nics, nics);
        let mut busy = std::mem::replace(&mut state.bytes_moved, bytes_moved) != bytes_moved;
        let mut woken: Vec<_> = std::iter::from_fn(|| self.asked.pop()).collect();
        for (machine, socket) in self.network.take_alerts() {
            for id in state.processes_on(machine) {
                state.processes.get_mut(&id).expect("it is listed").control.alerted.insert(socket);
                woken.push(id);
            }
        }
        if before.events != nics.events {
            state.processes.values_mut().for_each(|process| process.control.device_alerted = true);
            woken.extend(state.processes.keys());
        }
        while state.alarms.first().is_some_and(|&(due, _)| due <= now) {
            woken.extend(state.alarms.pop_first().map(|(_, id)| id));
        }
        woken.sort_unstable();
        woken.dedup();
        for id in woken {
            let process = state.processes.get_mut(&id);
            if let Some(process) = process.filter(|it| !state.stopped.contains(&it.machine)) {
                busy |= process.control.step(now);
                state.alarms.insert((process.control.due, id));
            }
        }
        state.quiet = if busy || before != nics { 0 } else { state.quiet + 1 };
    }

    fn next_step(&self, state: &State) -> Duration {
        let doublings = (state.quiet / state.contexts.max(1)).saturating_sub(QUIET_ROUNDS) / 2;
        let step =
            Duration::from_micros((1 + self.network.below(BUSY_STEP_US)) << doublings.min(16));
        step.min(LONGEST_STEP)
    }

    pub(super) fn advance(&self, time: Duration) {
        let (mut state, mut left) = (lock(&self.state), time);
        while !left.is_zero() {
            let step = self.next_step(&state).min(left);
            self.step(&mut state, step);
            left -= step;
        }
    }

    pub(super) fn set_stopped(&self, machine: Machine, stopped: bool) {
        let state = &mut *lock(&self.state);
        let _ =
            if stopped { state.stopped.insert(machine) } else { state.stopped.remove(&machine) };
        state.processes_on(machine).into_iter().for_each(|id| self.asked.push(id));
    }

    pub(super) fn kill(&self, machine: Machine) {
        self.network.kill(machine);
        let state = &mut *lock(&self.state);
        state.stopped.remove(&machine);
        for id in state.processes_on(machine) {
            state.remove(id).expect("it is listed").dead.store(true, Ordering::Relaxed);
        }
    }
}

/// An endpoint's place in a simulation.
#[derive(Clone)]
pub(crate) struct Seat {
    world: Arc<World>,
    machine: Machine,
    process: u64,
    dead: Arc<AtomicBool>,
}

impl Seat {
    pub(super) fn new(world: &Arc<World>, machine: Machine) -> Self {
        let process = world.last_process.fetch_add(1, Ordering::Relaxed);
        Self { world: Arc::clone(world), machine, process, dead: Arc::default() }
    }

    pub(super) fn bell(&self) -> Bell {
        Bell::Simulated(Arc::clone(&self.world.asked), self.process)
    }

    pub(crate) fn network(&self) -> &Network {
        &self.world.network
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.dead.load(Ordering::Relaxed)
    }

    pub(crate) fn polled(&self, found: bool) {
        let state = &mut *lock(&self.world.state);
        state.quiet = if found { 0 } else { state.quiet };
        self.world.step(state, self.world.next_step(state));
    }

    /// Steps `control` until the result is dropped.
    pub(super) fn run(&self, control: SimulatedControl, contexts: usize) -> Running {
        let state = &mut *lock(&self.world.state);
        state.quiet = 0;
        state.contexts += contexts;
        let (machine, dead) = (self.machine, Arc::clone(&self.dead));
        state.by_machine.insert((machine, self.process));
        state.alarms.insert((control.due, self.process));
        state.processes.insert(self.process, Process { machine, contexts, control, dead });
        Running { world: Arc::clone(&self.world), process: self.process }
    }
}

pub(super) struct Running {
    world: Arc<World>,
    process: u64,
}

impl Drop for Running {
    fn drop(&mut self) {
        let state = &mut *lock(&self.world.state);
        if let Some(process) = state.remove(self.process) {
            // After a panic inside a step, its state may be half changed.
            if !std::thread::panicking() {
                process.control.stop(self.world.network.now());
            }
        }
    }
}
