//! The simulation that this thread's test runs in, if any, and the clock that tests wait by.

use std::cell::RefCell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use weftline::sim::{Host, Nic, Simulation};

thread_local! {
    static CURRENT: RefCell<Option<Simulated>> = const { RefCell::new(None) };
}

#[derive(Clone)]
pub struct Simulated {
    pub sim: Simulation,
    /// For sides A and B, each with a NIC.
    pub hosts: [Host; 2],
    /// For the endpoints that have no device.
    pub plain: Host,
}

/// Puts back the simulation that another was nested in.
struct Outer(Option<Simulated>);

impl Drop for Outer {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

impl Simulated {
    /// Runs `test` with every endpoint that this thread's fabrics open in a new simulation.
    pub fn run<T>(seed: u64, nics: [Nic; 2], test: impl FnOnce(&Simulation) -> T) -> T {
        let sim = Simulation::new(seed);
        let (hosts, plain) = (nics.map(|nic| sim.rdma_host_with(nic)), sim.host());
        let _outer = Outer(CURRENT.replace(Some(Self { sim: sim.clone(), hosts, plain })));
        let result = test(&sim);
        assert_eq!(sim.violations(), [""; 0]);
        result
    }

    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }
}

/// As `Instant`, on the simulation's clock if this thread has one.
#[derive(Clone, Copy)]
pub struct Stopwatch(Duration);

impl Stopwatch {
    pub fn start() -> Self {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self(
            CURRENT
                .with_borrow(|it| it.as_ref().map_or_else(|| ORIGIN.elapsed(), |it| it.sim.now())),
        )
    }

    pub fn elapsed(self) -> Duration {
        Self::start().0 - self.0
    }
}

/// Lets time pass in which this thread polls nothing.
pub fn sleep(time: Duration) {
    Simulated::current().map_or_else(|| std::thread::sleep(time), |it| it.sim.advance(time));
}

/// Lets whatever else there is have a turn.
pub fn give_way() {
    match Simulated::current() {
        Some(it) => it.sim.advance(Duration::from_micros(1)),
        None => std::thread::yield_now(),
    }
}
