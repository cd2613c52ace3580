//! Runs real endpoints in one thread, on a seeded network and a virtual clock.
//!
//! Use it to test a service against lost links and dead peers. The same seed and the same calls give
//! the same run, so a failure can be replayed. Nothing leaves the process.
//!
//! Every [`poll`](Context::poll) is a step of the simulation: the clock moves a little, and the
//! network, the NICs and the endpoints' control logic run. Steps lengthen while nothing happens, so a
//! timeout of ten seconds passes in milliseconds. A blocking call polls only its own context, so poll
//! each context in turn instead. Threads and [`Counter::wait`](crate::Counter::wait) are not
//! simulated.
//!
//! ```
//! use std::time::Duration;
//! use weftline::sim::Simulation;
//! use weftline::{Endpoint, ErrorKind, Filter, Tag};
//!
//! for seed in 0..10 {
//!     let sim = Simulation::new(seed);
//!     let (here, there) = (sim.host(), sim.host());
//!     let mut client = here.open(Endpoint::builder())?.token(0)?.open()?;
//!     let mut server = there.open(Endpoint::builder())?.token(0)?.open()?;
//!     let peer = client.endpoint().insert(&server.endpoint().address())?;
//!
//!     client.inject(peer, b"question").tag(Tag(1)).post()?;
//!     let answer = client.recv(Filter::tagged(Tag(2)).source(peer), vec![0; 8]).post()?;
//!     while server.peek(Tag(1))?.is_none() {
//!         client.poll();
//!         server.poll();
//!     }
//!
//!     there.stop();
//!     let done = client.wait(answer, Duration::from_secs(60))?;
//!     assert_eq!(done.result.unwrap_err().kind(), ErrorKind::PeerLost);
//!     assert!(sim.now() >= Duration::from_secs(10));
//! }
//! # Ok::<(), weftline::Error>(())
//! ```

mod world;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weftline_sim::{Listener, Machine, Socket, Traffic};
use weftline_verbs::{Library, strict};

#[doc(hidden)]
pub use weftline_verbs::strict::{Atomics, Nic};
pub(crate) use world::Seat;
use world::World;

use crate::control::SimulatedControl;
use crate::endpoint::{Shared, open_transports};
use crate::mailbox::{Commands, lock};
use crate::platform::Platform;
use crate::{Builder, Context, Endpoint, Error, Result, host};

/// Which traffic between two hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// All of it.
    All,
    /// That of links, on every transport. Heartbeats still cross.
    Data,
    /// Only RDMA packets.
    Rdma,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forged {
    Frame,
    Control,
}

struct Run {
    seed: u64,
    world: Arc<World>,
    strangers: Mutex<Vec<Socket>>,
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let now = self.world.network.now();
            eprintln!("the simulation with seed {} ended in a panic at {now:?}", self.seed);
        }
    }
}

/// A network of simulated hosts. Clones share it. If a panic drops it, it prints its seed.
#[derive(Clone)]
pub struct Simulation(Arc<Run>);

impl Simulation {
    /// A simulation with no hosts, in which `seed` decides everything.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Run { seed, world: Arc::new(World::new(seed)), strangers: Mutex::default() }))
    }

    fn network(&self) -> &weftline_sim::Network {
        &self.0.world.network
    }

    /// Adds a host with no RDMA device.
    pub fn host(&self) -> Host {
        Host { simulation: self.clone(), machine: self.network().machine(), nic: None }
    }

    /// Adds a host with an RDMA device, which takes every liberty that hardware may.
    pub fn rdma_host(&self) -> Host {
        self.rdma_host_with(Nic::default())
    }

    /// The same, with a device of your choice.
    #[doc(hidden)]
    pub fn rdma_host_with(&self, nic: Nic) -> Host {
        let nics = self.0.world.nics.get_or_init(|| strict::Network::new(self.0.seed, &[]));
        let (device, library) = nics.add_nic(nic);
        Host { nic: Some((*nics, device, library)), ..self.host() }
    }

    /// The virtual time since the simulation began.
    pub fn now(&self) -> Duration {
        self.network().now()
    }

    /// Lets time pass in which no context polls.
    pub fn advance(&self, time: Duration) {
        self.0.world.advance(time);
    }

    /// A number below `bound`, or zero if that is zero, for a test's own choices.
    pub fn rng(&self, bound: u64) -> u64 {
        self.network().below(bound.max(1))
    }

    /// Stops traffic between two hosts, both ways and without a word.
    pub fn cut(&self, a: &Host, b: &Host, path: Path) {
        self.set_cut(a, b, path, true);
    }

    /// Lets all traffic between two hosts cross again. TCP goes on where it stopped.
    pub fn heal(&self, a: &Host, b: &Host) {
        self.set_cut(a, b, Path::All, false);
    }

    fn set_cut(&self, a: &Host, b: &Host, path: Path, cut: bool) {
        if path == Path::All {
            self.network().set_cut(a.machine, b.machine, Traffic::Control, cut);
        }
        if path != Path::Rdma {
            self.network().set_cut(a.machine, b.machine, Traffic::Data, cut);
        }
        if let (Some((nics, a, _)), Some((_, b, _))) = (a.nic, b.nic) {
            nics.set_cut(a, b, cut);
        }
    }

    /// Resets the sockets of the TCP links between two hosts, as a firewall may.
    pub fn reset(&self, a: &Host, b: &Host) {
        self.network().reset(a.machine, b.machine);
    }

    /// Checks that a context has lost track of no credit, queue place or operation.
    #[doc(hidden)]
    pub fn audit(&self, context: &Context) -> Result<(), String> {
        context.audit()
    }

    /// The rules of verbs that the engine has broken since the last call.
    #[doc(hidden)]
    pub fn violations(&self) -> Vec<String> {
        self.0.world.nics.get().map(|nics| nics.take_violations()).unwrap_or_default()
    }

    /// The kinds of socket and verbs object that exist, with their numbers.
    #[doc(hidden)]
    pub fn live_objects(&self) -> Vec<(&'static str, usize)> {
        let mut all = self.0.world.nics.get().map(|nics| nics.live_objects()).unwrap_or_default();
        let sockets = self.network().open_sockets() - lock(&self.0.strangers).len();
        all.extend((sockets > 0).then_some(("socket", sockets)));
        all
    }

    /// A digest of the run so far. The same seed and the same calls give the same digest.
    pub fn fingerprint(&self) -> u64 {
        self.network().fingerprint()
    }

    /// The hosts' RDMA devices, in the order that they were added, if there are any.
    #[doc(hidden)]
    pub fn nics(&self) -> Option<strict::Network> {
        self.0.world.nics.get().copied()
    }

    /// Puts bytes on a live connection as if `from` had sent them. Returns whether there is one.
    #[doc(hidden)]
    pub fn forge(&self, from: &Host, to: &Host, what: Forged, bytes: &[u8]) -> bool {
        let (traffic, bytes) = match what {
            Forged::Frame => (Traffic::Data, [&(bytes.len() as u16).to_le_bytes(), bytes].concat()),
            Forged::Control => (Traffic::Control, bytes.to_vec()),
        };
        self.network().forge(from.machine, to.machine, traffic, &bytes)
    }

    /// The start of what `from` has said to `to` on their control connection.
    #[doc(hidden)]
    pub fn overheard(&self, from: &Host, to: &Host) -> Vec<u8> {
        self.network().overheard(from.machine, to.machine)
    }

    /// Connects from a host, sends bytes, and leaves the connection open.
    #[doc(hidden)]
    pub fn stranger(&self, from: &Host, to: SocketAddr, bytes: &[u8]) {
        let socket = Socket::dial(self.network(), from.machine, to);
        socket.write(bytes).expect("a new socket takes anything");
        lock(&self.0.strangers).push(socket);
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").field("seed", &self.0.seed).field("now", &self.now()).finish()
    }
}

/// A simulated machine.
#[derive(Clone)]
pub struct Host {
    simulation: Simulation,
    machine: Machine,
    nic: Option<(strict::Network, usize, &'static Library)>,
}

impl Host {
    /// Its address, which means something only inside the simulation.
    pub fn ip(&self) -> IpAddr {
        self.machine.ip()
    }

    /// Opens an endpoint on it. Of the listening address in `settings`, only the port is used.
    pub fn open(&self, mut settings: Builder) -> Result<Endpoint> {
        settings.check()?;
        let (world, port) = (&self.simulation.0.world, settings.listen.port());
        let seat = Seat::new(world, self.machine);
        let platform = Platform::Simulated(seat.clone());
        settings.verbs_library = self.nic.map(|(.., library)| library);
        let transports = open_transports(&mut settings, &platform)?;
        let listener = Listener::bind(&world.network, self.machine, port).map_err(|_| {
            Error::resources(format!("port {port} is in use on {}; choose another", self.ip()))
        })?;
        let (local_addr, contexts) = (listener.address(), settings.context_count());
        let address = host::new_address(local_addr, 0, &platform);
        let shared =
            Shared::new(settings, platform, address, 0, transports, Commands::new(seat.bell()));
        let shared = Arc::new(shared);
        let control = SimulatedControl::new(&shared, &world.network, self.machine, listener);
        Endpoint::assemble(shared, local_addr, None, seat.run(control, contexts))
    }

    /// Kills its processes. Drop their contexts and endpoints, which then send nothing, and call
    /// [`restart`](Self::restart) before you open others.
    pub fn kill(&self) {
        self.simulation.0.world.kill(self.machine);
        self.nic.inspect(|&(nics, device, _)| nics.set_silent(device, true));
    }

    /// Makes a killed host ready for new endpoints.
    pub fn restart(&self) {
        self.nic.inspect(|&(nics, device, _)| nics.set_silent(device, false));
    }

    /// Stops its processes, as `SIGSTOP` does. Its kernel and its NIC go on. Do not poll its
    /// contexts until it resumes.
    pub fn stop(&self) {
        self.simulation.0.world.set_stopped(self.machine, true);
    }

    /// Lets its processes go on.
    pub fn resume(&self) {
        self.simulation.0.world.set_stopped(self.machine, false);
    }

    /// Brings its RDMA port up, or takes it down. On a host without one it does nothing.
    pub fn set_port(&self, up: bool) {
        self.nic.inspect(|&(nics, device, _)| nics.set_active(device, up));
    }
}

impl PartialEq for Host {
    fn eq(&self, other: &Self) -> bool {
        self.machine == other.machine && Arc::ptr_eq(&self.simulation.0, &other.simulation.0)
    }
}

impl Eq for Host {}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("ip", &self.ip()).field("rdma", &self.nic.is_some()).finish()
    }
}
