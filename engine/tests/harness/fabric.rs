//! The fabrics that the tests run on, and endpoints on them.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::Duration;

use weftline::{Builder, Context, Endpoint, Io, LinkKind, Memory, Transport};
use weftline_verbs::strict::{Network, Nic};

use super::{PATIENCE, Simulated};

/// The side that usually sends, reads and writes.
pub const A: usize = 0;
/// The side that usually receives and offers windows.
pub const B: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// Shared memory.
    Shm,
    /// TCP on io_uring.
    Tcp,
    /// TCP on epoll.
    Epoll,
    /// The devices in `WEFT_TEST_DEVICES`, perhaps on an emulated CPU.
    Verbs,
    /// Two devices in memory, which enforce what Soft-RoCE forgives.
    Strict(Network),
    /// UD links on strict devices, which lose, repeat and reorder datagrams.
    Ud(Network),
    /// The same in the simulator, on its network and its clock.
    SimUd(Network),
    /// UD links on the devices of `Verbs`.
    VerbsUd,
}

thread_local! {
    /// Whether this thread's test runs under [`Fabric::on_mapped`].
    static MAPS_WINDOWS: Cell<bool> = const { Cell::new(false) };
}

/// Ends a strict network with its test, and fails the test if a rule was broken.
struct Audit(Network, u64);

impl Drop for Audit {
    fn drop(&mut self) {
        let Self(network, seed) = *self;
        network.stop();
        let violations = network.take_violations();
        if std::thread::panicking() {
            eprintln!("WEFT_TEST_SEED={seed}, {:?}, violations: {violations:#?}", network.counts());
        } else {
            assert!(violations.is_empty(), "with WEFT_TEST_SEED={seed}: {violations:#?}");
        }
    }
}

fn seed() -> u64 {
    std::env::var("WEFT_TEST_SEED")
        .map_or(1, |seed| seed.parse().expect("WEFT_TEST_SEED must be a number"))
}

/// A NIC that mistreats a tenth of its datagrams in each way.
fn lossy(nic: Nic) -> Nic {
    Nic { loss: 10, duplication: 10, reordering: 10, ..nic }
}

/// Two NICs whose limits differ, so that they must be negotiated.
fn unequal() -> [Nic; 2] {
    [Nic { mtu: 4096, max_rd_atomic: 4, ..Nic::default() }, Nic::default()]
}

impl Fabric {
    /// Runs `test` over shared memory, where its origins map every [`window_memory`].
    pub fn on_mapped(test: impl FnOnce(Self)) {
        MAPS_WINDOWS.set(true);
        test(Self::Shm);
        MAPS_WINDOWS.set(false);
    }

    /// Whether origins map a [`window_memory`].
    pub fn maps_windows(self) -> bool {
        MAPS_WINDOWS.get()
    }

    /// Runs `test` over RC, on two strict NICs.
    pub fn on_strict(test: impl FnOnce(Self)) {
        Self::on_nics(unequal(), |fabric, _| test(fabric));
    }

    /// Runs `test` over UD, on two lossy strict NICs.
    pub fn on_ud(test: impl FnOnce(Self)) {
        Self::on_nics(unequal().map(lossy), |_, network| test(Self::Ud(network)));
    }

    /// The same in a simulation.
    pub fn on_sim_ud(test: impl FnOnce(Self)) {
        Self::simulate(unequal().map(lossy), |fabric, _| test(fabric));
    }

    /// Runs `test` on this fabric, or on its like that loses nothing. It is for tests in which a sender
    /// does not poll, and so could not send a lost datagram again.
    pub fn without_loss(self, test: impl FnOnce(Self)) {
        let nics = [Nic { duplication: 10, ..Nic::default() }; 2];
        match self {
            Self::Ud(_) => Self::on_nics(nics, |_, network| test(Self::Ud(network))),
            Self::SimUd(_) => Self::simulate(nics, |fabric, _| test(fabric)),
            _ => test(self),
        }
    }

    /// Runs `test` on the like of this strict fabric, with other NICs. Under UD they are lossy too.
    pub fn with_nics<T>(self, nics: [Nic; 2], test: impl FnOnce(Self, Network) -> T) -> T {
        match self {
            Self::Strict(_) => Self::on_nics(nics, test),
            Self::Ud(_) => Self::on_nics(nics.map(lossy), |_, it| test(Self::Ud(it), it)),
            Self::SimUd(_) => Self::simulate(nics.map(lossy), test),
            _ => panic!("{self:?} has no strict NICs; list the test under on_strict_nics"),
        }
    }

    /// Runs `test` on a network of its own, with a strict NIC for each side.
    pub fn on_nics<T>(nics: [Nic; 2], test: impl FnOnce(Self, Network) -> T) -> T {
        let audit = Audit(Network::start(seed(), &nics), seed());
        test(Self::Strict(audit.0), audit.0)
    }

    fn simulate<T>(nics: [Nic; 2], test: impl FnOnce(Self, Network) -> T) -> T {
        Simulated::run(seed(), nics, |sim| {
            let network = sim.nics().unwrap();
            test(Self::SimUd(network), network)
        })
    }

    pub fn transport(self) -> Transport {
        match self {
            Self::Shm => Transport::Shm,
            Self::Tcp | Self::Epoll => Transport::Tcp,
            _ => Transport::Verbs,
        }
    }

    pub fn link_kind(self) -> Option<LinkKind> {
        match self {
            Self::Shm | Self::Tcp | Self::Epoll => None,
            Self::Verbs | Self::Strict(_) => Some(LinkKind::Rc),
            Self::Ud(_) | Self::SimUd(_) | Self::VerbsUd => Some(LinkKind::Ud),
        }
    }

    /// Whether the NIC does the reads and writes of its links. If not, they are streams.
    pub fn is_native(self) -> bool {
        self.link_kind() == Some(LinkKind::Rc)
    }

    /// The network of its devices, if they are strict ones.
    pub fn network(self) -> Option<Network> {
        match self {
            Self::Strict(network) | Self::Ud(network) | Self::SimUd(network) => Some(network),
            Self::Shm | Self::Tcp | Self::Epoll | Self::Verbs | Self::VerbsUd => None,
        }
    }

    /// Settings that allow this fabric alone.
    pub fn builder(self, side: usize) -> Builder {
        let builder = self.mixed(side).transports([self.transport()]);
        if self == Self::Tcp { builder.io(Io::IoUring) } else { builder }
    }

    /// Settings that allow every transport but a better one, with this fabric's device if it has one.
    ///
    /// The timeout is longer than any test waits, so that it cannot stand in for a prompt failure.
    pub fn mixed(self, side: usize) -> Builder {
        let mut builder =
            Endpoint::builder().listen((Ipv4Addr::LOCALHOST, 0)).timeout(PATIENCE * 2);
        if self != Self::Shm {
            builder = builder.transports([Transport::Verbs, Transport::Tcp]);
        }
        if let Some(network) = self.network() {
            builder = builder.verbs_library(network.library());
        }
        if let Some(Simulated { hosts, plain, .. }) = Simulated::current() {
            builder = builder.simulated_host(self.network().map_or(&plain, |_| &hosts[side % 2]));
        }
        if self.link_kind() == Some(LinkKind::Ud) {
            builder = builder.link_kind(LinkKind::Ud);
        }
        if self == Self::Epoll {
            builder = builder.io(Io::Epoll);
        }
        match self.device(side) {
            Some(device) => builder.device(device),
            None => builder,
        }
    }

    pub fn device(self, side: usize) -> Option<String> {
        if self.network().is_some() {
            return Some(Network::device_name(side % 2));
        }
        (self.transport() == Transport::Verbs).then(|| {
            let names = std::env::var("WEFT_TEST_DEVICES")
                .expect("WEFT_TEST_DEVICES must name one or two RDMA devices, as in rxe0,rxe1");
            names.split(',').cycle().nth(side).unwrap().to_owned()
        })
    }

    /// A count or a size: `emulated` where the CPU or the NIC may be a hundred times slower.
    pub fn scale<T>(self, native: T, emulated: T) -> T {
        if self.transport() == Transport::Verbs { emulated } else { native }
    }

    /// A timeout that a test can wait out, and that a live peer on a busy host still meets.
    pub fn short_timeout(self) -> Duration {
        Duration::from_millis(self.scale(800, 1500))
    }
}

/// Memory that holds `bytes`, for a window of `context`. Only on the fabric `mapped` can peers map it.
pub fn window_memory(context: &Context, bytes: Vec<u8>) -> Memory {
    if !MAPS_WINDOWS.get() {
        return Memory::new(bytes);
    }
    let memory = context.allocate(bytes.len()).unwrap();
    memory.write(0, &bytes).unwrap();
    memory
}

/// Opens an endpoint and its first context.
#[track_caller]
pub fn open_one(builder: Builder) -> Context {
    builder.open().unwrap().token(0).unwrap().open().unwrap()
}

/// Opens every context of each endpoint on this thread, in order.
#[track_caller]
pub fn open_all(endpoints: &[&Endpoint]) -> Vec<Context> {
    let tokens = endpoints.iter().flat_map(|it| (0..it.contexts()).map(|index| it.token(index)));
    tokens.map(|token| token.unwrap().open().unwrap()).collect()
}
