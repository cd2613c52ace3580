//! What a simulation steps: its network, its NICs and its endpoints' control logic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use weftline_sim::{Machine, Network};
use weftline_verbs::strict::{self, Activity};

use crate::control::SimulatedControl;
use crate::mailbox::lock;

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
    last_process: u64,
    contexts: usize,
    stopped: BTreeSet<Machine>,
    /// The steps since anything happened.
    quiet: usize,
    bytes_moved: u64,
    nics: Activity,
}

pub(super) struct World {
    pub(super) network: Network,
    /// Made for the first host that has a NIC.
    pub(super) nics: OnceLock<strict::Network>,
    state: Mutex<State>,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        Self { network: Network::new(seed), nics: OnceLock::new(), state: Mutex::default() }
    }

    fn step(&self, state: &mut State, time: Duration) {
        let (now, bytes_moved) = self.network.advance(time);
        let nics = self.nics.get().map(|nics| nics.step(now)).unwrap_or_default();
        let before = std::mem::replace(&mut state.nics, nics);
        let mut busy = std::mem::replace(&mut state.bytes_moved, bytes_moved) != bytes_moved;
        let alerts = self.network.take_alerts();
        for Process { machine, control, .. } in state.processes.values_mut() {
            control.alerted |= !alerts.is_empty() && alerts.contains(machine);
            control.device_alerted |= before.events != nics.events;
            if state.stopped.is_empty() || !state.stopped.contains(machine) {
                busy |= control.step(now);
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
        let all = &mut lock(&self.state).stopped;
        let _ = if stopped { all.insert(machine) } else { all.remove(&machine) };
    }

    pub(super) fn kill(&self, machine: Machine) {
        self.network.kill(machine);
        let state = &mut *lock(&self.state);
        state.stopped.remove(&machine);
        state.processes.retain(|_, process| {
            let dies = process.machine == machine;
            process.dead.store(dies, Ordering::Relaxed);
            state.contexts -= if dies { process.contexts } else { 0 };
            !dies
        });
    }
}

/// An endpoint's place in a simulation.
#[derive(Clone)]
pub(crate) struct Seat {
    world: Arc<World>,
    machine: Machine,
    dead: Arc<AtomicBool>,
}

impl Seat {
    pub(super) fn new(world: &Arc<World>, machine: Machine) -> Self {
        Self { world: Arc::clone(world), machine, dead: Arc::default() }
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
        (state.last_process, state.quiet) = (state.last_process + 1, 0);
        state.contexts += contexts;
        let (machine, dead) = (self.machine, Arc::clone(&self.dead));
        state.processes.insert(state.last_process, Process { machine, contexts, control, dead });
        Running { world: Arc::clone(&self.world), process: state.last_process }
    }
}

pub(super) struct Running {
    world: Arc<World>,
    process: u64,
}

impl Drop for Running {
    fn drop(&mut self) {
        let state = &mut *lock(&self.world.state);
        if let Some(process) = state.processes.remove(&self.process) {
            state.contexts -= process.contexts;
            // After a panic inside a step, its state may be half changed.
            if !std::thread::panicking() {
                process.control.stop(self.world.network.now());
            }
        }
    }
}
