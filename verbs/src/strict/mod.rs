//! A strict NIC for tests: libibverbs in memory, behind the same table of functions.
//!
//! Soft-RoCE forgives what hardware does not. This takes every liberty that the specification
//! allows a NIC, and records each rule that its user breaks. It has RC and UD queue pairs on
//! shared receive queues, and reaches only this process.
//!
//! | file | its job |
//! |---|---|
//! | `model` | What a device has, and its limits. |
//! | `table` | The C objects, and the table of functions. |
//! | `state` | What one network knows. |
//! | `devices`, `memory`, `queues`, `channels`, `connect`, `posting` | The verbs, with their checks. |
//! | `wire` | What the NICs do with requests, late and out of order. |
//! | `datagrams` | UD queue pairs, address handles, and packets that are lost, repeated or late. |

mod channels;
mod connect;
mod datagrams;
mod devices;
mod memory;
mod model;
mod posting;
mod queues;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use model::{Atomics, Nic};
use state::State;
pub use state::{Activity, Counts};
pub use table::FALLIBLE_VERBS;
pub(crate) use table::about_to_list;

use crate::{Library, sys};

/// How often the NICs work while nobody polls, and how many steps they then take.
const TIMER: Duration = Duration::from_millis(1);
const TIMER_STEPS: usize = 32;

/// Some strict NICs and the switch between them. Networks do not see each other.
///
/// Its few hundred bytes, and each handle that it gives out, are never freed: that is how a use
/// after destruction is caught.
#[derive(Clone, Copy)]
pub struct Network(&'static Inner);

struct Inner {
    library: Library,
    state: Mutex<State>,
    /// Callers that pollers must let in first, since the lock is not fair.
    waiting: AtomicUsize,
}

impl Network {
    /// Starts a network whose devices are `strict0`, `strict1` and so on. `seed` decides the
    /// delays and the garbage.
    pub fn start(seed: u64, nics: &[Nic]) -> Self {
        let (network, start) = (Self::new(seed, nics), Instant::now());
        network.lock().has_thread = true;
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(TIMER);
                let mut state = network.lock();
                if state.stopped {
                    return;
                }
                state.now = start.elapsed();
                (0..TIMER_STEPS).for_each(|_| state.step());
            }
        });
        network
    }

    /// A network with no thread, whose clock moves only in [`step`](Self::step).
    pub fn new(seed: u64, nics: &[Nic]) -> Self {
        let state = Mutex::new(State::new(seed, nics));
        let inner = Inner { library: table::library(), state, waiting: AtomicUsize::new(0) };
        let network = Self(Box::leak(Box::new(inner)));
        table::enrol(network.library(), network, None);
        network
    }

    /// Sets the time, and lets the NICs take a step.
    pub fn step(self, now: Duration) -> Activity {
        let mut state = self.lock();
        state.now = now;
        state.step();
        state.activity
    }

    /// Adds a device. Returns its index, and a table through which it alone is seen.
    pub fn add_nic(self, nic: Nic) -> (usize, &'static Library) {
        let mut state = self.lock();
        state.nics.push(nic);
        let (device, library) = (state.nics.len() - 1, Box::leak(Box::new(table::library())));
        table::enrol(library, self, Some(device));
        (device, library)
    }

    /// Drops every packet between two devices, or carries them again.
    pub fn set_cut(self, a: usize, b: usize, cut: bool) {
        let (mut state, path) = (self.lock(), (a.min(b), a.max(b)));
        let _ = if cut { state.cuts.insert(path) } else { state.cuts.remove(&path) };
    }

    /// Makes a device neither send nor answer, with no event, or lets it go on.
    pub fn set_silent(self, device: usize, silent: bool) {
        let mut state = self.lock();
        let _ = if silent { state.silent.insert(device) } else { state.silent.remove(&device) };
    }

    /// The table through which its devices are reached.
    pub fn library(self) -> &'static Library {
        &self.0.library
    }

    /// The name of device `index`.
    pub fn device_name(index: usize) -> String {
        format!("strict{index}")
    }

    /// Makes the `nth` call from now of one of [`FALLIBLE_VERBS`] fail, counting from one. Each
    /// request of a chained post counts as a call.
    pub fn fail(self, verb: &'static str, nth: usize) {
        assert!(FALLIBLE_VERBS.contains(&verb) && nth > 0, "cannot fail call {nth} of {verb}");
        self.lock().fault = Some((verb, nth));
    }

    /// Takes a device's port down, or brings it back.
    pub fn set_active(self, device: usize, active: bool) {
        let mut state = self.lock();
        state.nics[device].active = active;
        let event = if active { sys::EVENT_PORT_ACTIVE } else { sys::EVENT_PORT_ERR };
        state.raise_on(device, event);
    }

    /// Breaks every queue pair of a device, with a fatal event.
    pub fn fail_queue_pairs(self, device: usize) {
        let mut state = self.lock();
        let pairs = state.pairs.iter().filter(|(_, pair)| pair.device == device);
        for id in pairs.map(|(id, _)| id).collect::<Vec<_>>() {
            state.break_pair(id, Some(sys::EVENT_QP_FATAL));
        }
    }

    /// Says of each datagram queue pair of a device that it has been drained, as Soft-RoCE may long after
    /// one has been reset.
    pub fn repeat_drained_event(self, device: usize) {
        let mut state = self.lock();
        let pairs = state.pairs.iter().filter(|(_, it)| it.device == device && it.is_datagram);
        for (context, element) in pairs.map(|(_, it)| (it.context, it.element)).collect::<Vec<_>>()
        {
            state.raise(context, sys::EVENT_QP_LAST_WQE_REACHED, element);
        }
    }

    /// Silences a device, with a fatal event.
    pub fn fail_device(self, device: usize) {
        self.set_silent(device, true);
        self.lock().raise_on(device, sys::EVENT_DEVICE_FATAL);
    }

    /// Makes the switch drop every packet without a word, or carry them again.
    pub fn set_dropping(self, dropping: bool) {
        self.lock().dropping = dropping;
    }

    /// The service level and traffic class of each connected queue pair and each address handle.
    pub fn classes(self) -> Vec<(u8, u8)> {
        let state = self.lock();
        let handles = state.address_handles.iter().map(|(_, handle)| handle.path);
        let paths = state.connected().map(|attr| attr.ah_attr).chain(handles);
        paths.map(|path| (path.sl, path.grh.traffic_class)).collect()
    }

    /// The retry timeout's exponent, the reads in flight and the inline size of each connected queue pair.
    pub fn limits(self) -> Vec<(u8, u8, u32)> {
        let limits =
            |attr: &sys::QpAttr| (attr.timeout, attr.max_rd_atomic, attr.cap.max_inline_data);
        self.lock().connected().map(limits).collect()
    }

    /// What has happened so far.
    pub fn counts(self) -> Counts {
        self.lock().counts
    }

    /// The rules that have been broken since the last call.
    pub fn take_violations(self) -> Vec<String> {
        std::mem::take(&mut self.lock().violations)
    }

    /// The kinds of object that exist, with their numbers.
    pub fn live_objects(self) -> Vec<(&'static str, usize)> {
        self.lock().live_objects()
    }

    /// Ends the network's thread. From then on it works only while somebody polls, and
    /// a write lands only when something pushes it.
    pub fn stop(self) {
        self.lock().stopped = true;
    }

    fn lock(self) -> MutexGuard<'static, State> {
        self.0.waiting.fetch_add(1, Ordering::Relaxed);
        let state = self.0.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.waiting.fetch_sub(1, Ordering::Relaxed);
        state
    }

    fn give_way(self) {
        if self.0.waiting.load(Ordering::Relaxed) > 0 {
            std::thread::yield_now();
        }
    }
}

impl PartialEq for Network {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Network {}

impl std::fmt::Debug for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Network")
    }
}
