//! The machines, the paths between them, the clock, and chance.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::connection::{Connection, Landed, Segment};

/// 198.18.0.1, in a range that is kept for tests.
const FIRST_IP: u32 = 0xc612_0001;

/// A machine of a [`Network`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Machine(u32);

impl Machine {
    /// Its address, which means something only inside the network.
    pub fn ip(self) -> IpAddr {
        Ipv4Addr::from(FIRST_IP + self.0).into()
    }
}

/// What a connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    /// Messages between endpoints.
    Control,
    /// A link's frames or bulk data.
    Data,
}

pub(crate) struct State {
    pub(crate) now: Duration,
    pub(crate) rng: fastrand::Rng,
    machines: u32,
    /// The usual delay is up to this long.
    latency_us: u64,
    cuts: BTreeSet<(Machine, Machine, Traffic)>,
    pub(crate) connections: BTreeMap<u64, Connection>,
    /// Those with something on its way.
    pub(crate) moving: BTreeSet<u64>,
    /// Each listener's name, and its backlog.
    pub(crate) listeners: BTreeMap<SocketAddr, (u64, VecDeque<u64>)>,
    /// Names connections and listeners.
    pub(crate) last_id: u64,
    /// The ends of control connections at which something has arrived, by machine and label.
    pub(crate) alerted: BTreeSet<(Machine, usize)>,
    pub(crate) activity: u64,
}

impl State {
    pub(crate) fn machine_at(&self, ip: IpAddr) -> Option<Machine> {
        let IpAddr::V4(ip) = ip else { return None };
        ip.to_bits().checked_sub(FIRST_IP).filter(|&index| index < self.machines).map(Machine)
    }

    /// When something that is sent now is due. Now and then it is far later than usual.
    pub(crate) fn due(&mut self) -> Duration {
        let most_us = if self.rng.u8(..32) == 0 { 2000 } else { self.latency_us };
        self.now + Duration::from_micros(self.rng.u64(..=most_us))
    }

    /// Closes one end, as a kernel does: with unread input, it resets the connection.
    pub(crate) fn shut(&mut self, id: u64, side: usize, discarding: bool) {
        let due = self.due();
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let end = &mut connection.ends[side];
        if discarding && !end.unread.is_empty() {
            end.unread.clear();
            end.abort(due, ErrorKind::ConnectionReset);
        } else if !end.shut && end.failure.is_none() {
            end.outgoing.push_back((due, Segment::End));
        }
        end.shut = true;
        self.moving.insert(id);
    }

    /// Lets go of one end for good.
    pub(crate) fn release(&mut self, id: u64, side: usize) {
        self.shut(id, side, true);
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.ends[side].held = false;
        }
    }

    pub(crate) fn stop_listening(&mut self, address: SocketAddr) {
        let (_, backlog) = self.listeners.remove(&address).unwrap_or_default();
        backlog.into_iter().for_each(|id| self.release(id, 1));
    }

    /// Lands what is due on one connection. Returns whether anything is left on its way.
    fn carry(&mut self, id: u64) -> bool {
        let Some(connection) = self.connections.get_mut(&id) else { return false };
        let [dialler, listener] = [0, 1].map(|side| connection.ends[side].machine);
        let path = dialler.zip(listener).map(|(a, b)| (a.min(b), a.max(b), connection.traffic));
        let open = path.is_some_and(|path| !self.cuts.contains(&path));
        for side in (0..2).filter(|_| open) {
            while let Some(landed) = connection.land(side, self.now) {
                let to = &mut connection.ends[1 - side];
                match (landed, self.listeners.get_mut(&to.address)) {
                    (Landed::Open, Some((_, backlog))) => {
                        backlog.push_back(id);
                        to.held = true;
                    }
                    (Landed::Open, None) => to.abort(self.now, ErrorKind::ConnectionRefused),
                    (Landed::Other, _) => {}
                }
                match connection.traffic {
                    Traffic::Control => self.alerted.extend(to.machine.map(|it| (it, to.label))),
                    Traffic::Data => self.activity += 1,
                }
            }
        }
        let abandoned = connection.ends.iter().all(|end| !end.held);
        let moving = !connection.is_quiet();
        if abandoned {
            self.connections.remove(&id);
        }
        moving && !abandoned
    }
}

/// A seeded network with a virtual clock. Clones share it.
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    /// A network with no machines, at time zero.
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let latency_us = [5, 40, 200][rng.usize(..3)];
        let (now, machines, cuts, connections, moving, listeners, last_id, alerted, activity) =
            Default::default();
        Self(Arc::new(Mutex::new(State {
            now,
            rng,
            machines,
            latency_us,
            cuts,
            connections,
            moving,
            listeners,
            last_id,
            alerted,
            activity,
        })))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a machine.
    pub fn machine(&self) -> Machine {
        let mut state = self.lock();
        state.machines += 1;
        Machine(state.machines - 1)
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        self.lock().now
    }

    /// A number below `bound`, which must not be zero.
    pub fn below(&self, bound: u64) -> u64 {
        self.lock().rng.u64(..bound)
    }

    /// Fills `bytes` from the seed. They are no secret.
    pub fn fill(&self, bytes: &mut [u8]) {
        self.lock().rng.fill(bytes);
    }

    /// A digest of the run so far.
    pub fn fingerprint(&self) -> u64 {
        let state = self.lock();
        state.rng.get_seed() ^ (state.now.as_nanos() as u64).rotate_left(24) ^ state.activity
    }

    /// Moves the clock and lands what is due. Returns the time, and a count that rises whenever a
    /// link's bytes move.
    pub fn advance(&self, time: Duration) -> (Duration, u64) {
        let mut state = self.lock();
        state.now += time;
        if !state.moving.is_empty() {
            let mut moving = std::mem::take(&mut state.moving);
            moving.retain(|&id| state.carry(id));
            state.moving = moving;
        }
        (state.now, state.activity)
    }

    /// The control connections that have had news since the last call, by machine and
    /// [label](crate::Socket::set_label). One that has not been accepted has the label zero.
    pub fn take_alerts(&self) -> BTreeSet<(Machine, usize)> {
        std::mem::take(&mut self.lock().alerted)
    }

    /// Holds up one kind of traffic between two machines, or lets it go on where it stopped.
    pub fn set_cut(&self, a: Machine, b: Machine, traffic: Traffic, cut: bool) {
        let (mut state, path) = (self.lock(), (a.min(b), a.max(b), traffic));
        let _ = if cut { state.cuts.insert(path) } else { state.cuts.remove(&path) };
    }

    /// Resets the data connections between two machines. Each end learns of it in its own time.
    pub fn reset(&self, a: Machine, b: Machine) {
        let mut state = self.lock();
        let (due, state) = (state.due(), &mut *state);
        for (&id, connection) in &mut state.connections {
            let machines = [0, 1].map(|side| connection.ends[side].machine);
            let side = machines.iter().position(|&machine| machine == Some(a));
            let side = side.filter(|side| machines[1 - side] == Some(b));
            if let (Some(side), Traffic::Data) = (side, connection.traffic) {
                connection.ends[side].abort(due, ErrorKind::ConnectionReset);
                state.moving.insert(id);
            }
        }
    }

    /// Closes everything on a machine. Whether what it has sent still gets across is left to chance.
    pub fn kill(&self, machine: Machine) {
        let mut state = self.lock();
        let here = state.listeners.keys().filter(|address| address.ip() == machine.ip());
        for address in here.copied().collect::<Vec<_>>() {
            state.stop_listening(address);
        }
        let ends = state.connections.iter().flat_map(|(&id, connection)| {
            let is_here = move |&side: &usize| {
                connection.ends[side].machine == Some(machine) && connection.ends[side].held
            };
            (0..2).filter(is_here).map(move |side| (id, side))
        });
        for (id, side) in ends.collect::<Vec<_>>() {
            state.shut(id, side, true);
            let (due, loses) = (state.due(), state.rng.bool());
            let connection = state.connections.get_mut(&id).expect("it was just listed");
            if loses {
                connection.ends[side].abort(due, ErrorKind::ConnectionReset);
            }
        }
    }

    /// Adds bytes to a connection, as if `from` had sent them: one for control, or one for frames.
    /// Returns whether there is one.
    pub fn forge(&self, from: Machine, to: Machine, traffic: Traffic, bytes: &[u8]) -> bool {
        let state = &mut *self.lock();
        for (&id, connection) in &mut state.connections {
            let suits = connection.traffic == traffic && !connection.bulk;
            for side in (0..2).filter(|_| suits) {
                let ends = [&connection.ends[side], &connection.ends[1 - side]];
                let live = ends.iter().all(|end| end.held && !end.shut && end.failure.is_none());
                if live && ends.map(|end| end.machine) == [Some(from), Some(to)] {
                    let end = &mut connection.ends[side];
                    end.written += bytes.len() as u64;
                    end.outgoing.push_back((state.now, Segment::Bytes(bytes.to_vec())));
                    state.moving.insert(id);
                    return true;
                }
            }
        }
        false
    }

    /// The first few KiB that `from` has sent on its oldest control connection with `to`.
    pub fn overheard(&self, from: Machine, to: Machine) -> Vec<u8> {
        let state = self.lock();
        let control = state.connections.values().filter(|it| it.traffic == Traffic::Control);
        let mut ways = control.flat_map(|Connection { ends: [a, b], .. }| [(a, b), (b, a)]);
        let way = ways.find(|(a, b)| (a.machine, b.machine) == (Some(from), Some(to)));
        way.map(|(sender, _)| sender.opening.clone()).unwrap_or_default()
    }

    /// How many sockets and listeners are open.
    pub fn open_sockets(&self) -> usize {
        let state = self.lock();
        let ends = state.connections.values().flat_map(|connection| &connection.ends);
        ends.filter(|end| end.held).count() + state.listeners.len()
    }
}
