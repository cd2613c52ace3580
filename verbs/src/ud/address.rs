//! Where datagrams go: what a port tells its peers, and the address handles that reach them.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

use crate::error::created;
use crate::{Device, Error, Route, sys};

pub(super) const NUMBER_MASK: u32 = 0xff_ffff;

/// What identifies a [`Ud`](super::Ud), for the thread that introduces it to peers.
#[derive(Clone, Copy, Debug)]
pub struct UdName {
    pub(super) number: u32,
    pub(super) receives: u16,
}

impl UdName {
    /// What to tell the peer at the other end of `route`.
    pub fn offer(&self, route: &Route) -> UdOffer {
        UdOffer { number: self.number, gid: route.gid.raw, receives: self.receives }
    }
}

/// What a peer needs to send to a [`Ud`](super::Ud).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UdOffer {
    number: u32,
    gid: [u8; 16],
    receives: u16,
}

impl UdOffer {
    /// How many datagrams it can hold, from all of its peers together.
    pub fn receives(&self) -> u16 {
        self.receives
    }
}

/// A peer's datagram queue pair, and the path to it.
pub struct UdAddress(pub(super) Arc<Target>);

/// Sends count references to this rather than to the handle, which other threads share.
pub(super) struct Target {
    pub(super) handle: Arc<AddressHandle>,
    pub(super) number: u32,
}

impl UdAddress {
    /// The address of `peer`. It can block while the kernel resolves a new path.
    pub fn new(device: &Arc<Device>, route: &Route, peer: &UdOffer) -> Result<Self, Error> {
        if route.mtu > device.port.mtu {
            let name = &device.handle.name;
            return Err(Error::NoPath(format!("{name}'s MTU has grown; open a new endpoint")));
        }
        let gids = route.needs_grh.then_some((route.gid, peer.gid));
        let path = Path {
            lid: route.remote_lid,
            gids: gids.map(|(ours, theirs)| (ours.index, ours.raw, theirs)),
        };
        Self::along(device, path, peer.number)
    }

    pub(super) fn along(device: &Arc<Device>, path: Path, number: u32) -> Result<Self, Error> {
        let known = device.address_handles.lock().get(&path.key()).and_then(Weak::upgrade);
        let known = known.filter(|handle| handle.path == path);
        let handle = known.map_or_else(|| AddressHandle::new(device, path), Ok)?;
        Ok(Self(Arc::new(Target { handle, number: number & NUMBER_MASK })))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Path {
    pub(super) lid: u16,
    /// Our GID's index, our GID and the peer's, where packets carry them.
    pub(super) gids: Option<(u8, [u8; 16], [u8; 16])>,
}

impl Path {
    fn key(&self) -> u64 {
        FxBuildHasher.hash_one(self)
    }
}

/// A device's live address handles, by the hash of their path. Paths that collide only share less.
#[derive(Default)]
pub(crate) struct AddressHandles(Mutex<FxHashMap<u64, Weak<AddressHandle>>>);

impl AddressHandles {
    fn lock(&self) -> MutexGuard<'_, FxHashMap<u64, Weak<AddressHandle>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct AddressHandle {
    pub(super) raw: *mut sys::Ah,
    pub(super) device: Arc<Device>,
    path: Path,
}

// SAFETY: an address handle never changes, and any thread may use or destroy it.
unsafe impl Send for AddressHandle {}
// SAFETY: as above.
unsafe impl Sync for AddressHandle {}

impl AddressHandle {
    fn new(device: &Arc<Device>, path: Path) -> Result<Arc<Self>, Error> {
        let gids = path.gids.map(|(index, _, theirs)| (index, theirs));
        let mut attr = device.tuning.path(device.port.number, path.lid, gids);
        // SAFETY: the domain is live.
        let raw = created(unsafe { (device.library().ibv_create_ah)(device.pd, &mut attr) })
            .map_err(device.handle.failed("make an address handle"))?;
        let handle = Arc::new(Self { raw, device: Arc::clone(device), path });
        device.address_handles.lock().insert(path.key(), Arc::downgrade(&handle));
        Ok(handle)
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: each outstanding send holds the handle that it names, so there is none.
        unsafe { (self.device.library().ibv_destroy_ah)(self.raw) };
        let mut handles = self.device.address_handles.lock();
        // A newer handle may have taken the entry.
        if handles.get(&self.path.key()).is_some_and(|entry| entry.strong_count() == 0) {
            handles.remove(&self.path.key());
        }
    }
}
