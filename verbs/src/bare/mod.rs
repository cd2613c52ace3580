//! RC and UD queue pairs with none of Weftline's protocol, for measuring against another program.
//!
//! [`Pairs`] owns all the memory that the NIC touches, and never lends it, so its use is safe. That
//! memory is one source, which requests send from or fetch into, and then a target for each queue
//! pair, which the peer may access. Every receive lands in the first target.

mod address;
#[cfg(test)]
mod tests;
mod traffic;

use std::mem::ManuallyDrop;
use std::net::IpAddr;
use std::sync::Arc;

use weftline_topology::NodeMemory;

use crate::{Access, Device, Error, Gid, Offer, QueuePair, Queues, Region, Route, sys};
use address::AddressHandle;
pub use traffic::{Harvest, Work};

/// The header that starts a UD receive.
const HEADER_LEN: usize = 40;
/// Areas start on this boundary, and as many bytes ahead of the first target take that header.
const ALIGNMENT: usize = 256;

/// What each request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Sends a message.
    Send,
    /// Sends a datagram, on UD queue pairs that have this Q_Key.
    Datagram(u32),
    /// Writes to the peer's target.
    Write,
    /// Reads from it.
    Read,
    /// Adds one to a word of it.
    FetchAdd,
    /// Swaps zero for zero in a word of it.
    CompareSwap,
}

impl Verb {
    fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    fn fetches(self) -> bool {
        self.is_atomic() || self == Self::Read
    }
}

/// What to make.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// What both sides' requests do. The peer is allowed nothing else.
    pub verb: Verb,
    /// How many queue pairs.
    pub pairs: usize,
    /// The most requests in flight on each. It falls to what the device allows.
    pub send_depth: usize,
    /// The receives that stay posted, for all of them together. It falls likewise.
    pub receive_depth: usize,
    /// The bytes in the source, and in each target.
    pub span: usize,
    /// The path's MTU, if that is below the port's.
    pub mtu: u32,
    /// A GID with this address is preferred.
    pub near: Option<IpAddr>,
    /// The node for the memory.
    pub node: Option<usize>,
    /// Whether that must be on huge pages.
    pub huge_pages: bool,
}

/// What one side tells the other about a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key {
    /// The port's LID, which is zero on RoCE.
    pub lid: u16,
    /// Its GID, if packets are to carry one.
    pub gid: Option<[u8; 16]>,
    /// The queue pair's number.
    pub number: u32,
    /// The sequence number of its first packet.
    pub first_psn: u32,
    /// How many reads and atomics it serves at once.
    pub reads: u8,
    /// The address of its target.
    pub address: u64,
    /// The key to that.
    pub remote_key: u32,
}

struct Lane {
    pair: QueuePair,
    /// The other end, once connected.
    peer: Option<Key>,
    /// Slots of the send queue that no polled completion has freed.
    in_flight: usize,
    /// How many of those follow the last signalled one.
    unsignalled: usize,
    /// Where in the source and the target the next request starts.
    offset: usize,
}

/// Some queue pairs to one peer, which one thread drives.
pub struct Pairs {
    lanes: Vec<Lane>,
    layout: Layout,
    route: Route,
    work: Work,
    chain: traffic::Chain,
    /// The start of the source, and its local key.
    source: (*mut u8, u32),
    held: ManuallyDrop<Held>,
}

/// What the NIC may use until every queue pair is gone, in the order of release.
struct Held {
    handle: Option<AddressHandle>,
    queues: Arc<Queues>,
    region: Region,
    _memory: NodeMemory,
}

impl Layout {
    /// Lowers the depths to the device's limits, or says what it cannot do.
    fn fit(mut self, device: &Device) -> Result<Self, Error> {
        let (limits, name) = (&device.handle.limits, &device.handle.name);
        let most = |limit: libc::c_int| limit.max(1) as usize;
        let (completions, longest) = (most(limits.max_cqe), device.port.max_message_len as usize);
        let most_pairs = most(limits.max_qp).min(completions / 2);
        let fault = if !(1..=most_pairs).contains(&self.pairs) {
            format!("{name} takes from 1 to {most_pairs} queue pairs, not {}", self.pairs)
        } else if self.span > longest {
            format!("{name} carries at most {longest} bytes at once; lower the size")
        } else if self.verb.is_atomic() && !device.has_atomics() {
            format!("{name} has no atomics; run another test")
        } else {
            // A queue pair that fails completes every request, signalled or not.
            self.receive_depth =
                self.receive_depth.min(most(limits.max_srq_wr)).min(completions / 2);
            let share = (completions - self.receive_depth) / self.pairs;
            self.send_depth = self.send_depth.clamp(1, most(limits.max_qp_wr).min(share));
            self.span = self.span.max(1).next_multiple_of(ALIGNMENT);
            self.mtu = self.mtu.clamp(256, device.port.mtu);
            return Ok(self);
        };
        Err(Error::NoPath(fault))
    }

    /// The offset of a queue pair's target.
    #[inline]
    fn target(&self, pair: usize) -> usize {
        ALIGNMENT + (pair + 1) * self.span
    }
}

impl Pairs {
    /// Makes them, with their receives posted. They are not yet connected.
    pub fn new(device: &Arc<Device>, layout: Layout) -> Result<Self, Error> {
        let layout = layout.fit(device)?;
        let Layout { verb, pairs, send_depth, receive_depth, node, .. } = layout;
        let paths = device.paths()?;
        let mut route = Route { mtu: layout.mtu, ..paths.route(&paths, layout.near)? };
        route.needs_grh |= device.gid_index.is_some();

        let allocate =
            if layout.huge_pages { NodeMemory::on_huge_pages } else { NodeMemory::allocate };
        let memory = allocate(layout.target(pairs), node)?;
        let access = Access {
            local_write: true,
            remote_read: verb == Verb::Read,
            remote_write: verb == Verb::Write,
            remote_atomic: verb.is_atomic(),
        };
        // SAFETY: no reference to the memory is ever made, and it outlives the registration.
        let region = unsafe { Region::new(device, memory.as_ptr(), memory.len(), access) }?;
        let source = (memory.as_ptr(), region.key_on(device).expect("it is this device's"));
        let queues = Queues::new(device, pairs * send_depth + receive_depth, receive_depth.max(1))?;
        let held = ManuallyDrop::new(Held { handle: None, queues, region, _memory: memory });
        let (work, chain) = (Work::default(), traffic::Chain::new(send_depth));
        let mut all = Self { lanes: Vec::new(), layout, route, work, chain, source, held };
        let queue_key = if let Verb::Datagram(key) = verb { Some(key) } else { None };
        for _ in 0..pairs {
            let pair = QueuePair::with(&all.held.queues, route, send_depth as u32, queue_key)?;
            all.lanes.push(Lane { pair, peer: None, in_flight: 0, unsignalled: 0, offset: 0 });
        }
        all.post_receives(receive_depth)?;
        Ok(all)
    }

    /// What was made, within the device's limits.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The GID that it sends from, if packets carry one.
    pub fn gid(&self) -> Option<Gid> {
        self.route.needs_grh.then_some(self.route.gid)
    }

    /// The longest request that goes inline.
    pub fn inline_len(&self) -> usize {
        if self.layout.verb.fetches() { 0 } else { self.lanes[0].pair.inline_len }
    }

    /// What to tell the peer about queue pair `pair`.
    pub fn key(&self, pair: usize) -> Key {
        let ours = &self.lanes[pair].pair;
        let target = self.held.region.remote(self.source.0.wrapping_add(self.layout.target(pair)));
        Key {
            lid: self.device().port.lid,
            gid: self.gid().map(|gid| gid.raw),
            number: ours.number(),
            first_psn: ours.offer().first_psn(),
            reads: if self.layout.verb.fetches() { ours.offer().reads() } else { 1 },
            address: target.address,
            remote_key: target.key,
        }
    }

    /// Takes the GID that best suits `peer`, for a side that hears the other's key before it tells
    /// its own. If there is none, [`connect`](Self::connect) says so.
    pub fn face(&mut self, peer: &Key) -> Result<(), Error> {
        let paths = self.device().paths()?;
        if let Ok(route) = paths.route(&paths.foreign(peer.lid, peer.gid), self.layout.near) {
            self.route = Route { mtu: self.layout.mtu, ..route };
        }
        Ok(())
    }

    /// Connects queue pair `pair`. Post nothing until the peer has done the same.
    pub fn connect(&mut self, pair: usize, peer: &Key) -> Result<(), Error> {
        let ours = self.key(pair);
        address::check(&ours, peer)?;
        let route = Route { remote_lid: peer.lid, ..self.route };
        let lane = &mut self.lanes[pair];
        if !matches!(self.layout.verb, Verb::Datagram(_)) {
            lane.pair.route = route;
            lane.pair.connect(&Offer::foreign(peer, ours.reads))?;
        } else if self.held.handle.is_none() {
            self.held.handle = Some(AddressHandle::new(&self.held.queues.device, &route, peer)?);
        }
        lane.peer = Some(*peer);
        Ok(())
    }

    fn device(&self) -> &Device {
        &self.held.queues.device
    }

    fn failure(&self, completion: &sys::Wc) -> Error {
        Error::NoPath(self.device().library().describe(completion))
    }
}

impl Drop for Pairs {
    fn drop(&mut self) {
        let left = self.lanes.drain(..).filter_map(|mut lane| (!lane.pair.destroy()).then_some(()));
        if left.count() == 0 && self.held.region.release() {
            // SAFETY: the NIC can no longer use any of it, and this is its only drop.
            unsafe { ManuallyDrop::drop(&mut self.held) };
        }
    }
}
