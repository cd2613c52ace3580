//! Whether two keys can reach each other, and the address handle of a datagram peer.

use std::net::Ipv6Addr;
use std::sync::Arc;

use super::Key;
use crate::error::created;
use crate::{Device, Error, Route, sys};

/// Says why no packet could pass between the two, where their keys show it.
pub(super) fn check(ours: &Key, theirs: &Key) -> Result<(), Error> {
    let address = |key: &Key| key.gid.map(|raw| Ipv6Addr::from(raw).to_canonical());
    let fault = match (address(ours), address(theirs)) {
        _ if (ours.lid == 0) != (theirs.lid == 0) => {
            "one port is InfiniBand and the other RoCE; choose devices of one kind".to_owned()
        }
        (Some(_), None) | (None, Some(_)) => {
            "only one side uses a GID; name a GID index on both sides, or on neither".to_owned()
        }
        (Some(here), Some(there)) if here.is_ipv4() != there.is_ipv4() => format!(
            "the GID here is {here} and the peer's is {there}; name GID indices of one IP version"
        ),
        _ => return Ok(()),
    };
    Err(Error::NoPath(fault))
}

pub(super) struct AddressHandle {
    pub(super) raw: *mut sys::Ah,
    device: Arc<Device>,
}

impl AddressHandle {
    pub(super) fn new(device: &Arc<Device>, route: &Route, peer: &Key) -> Result<Self, Error> {
        let gids = peer.gid.map(|gid| (route.gid.index, gid));
        let mut attr = device.tuning.path(device.port.number, peer.lid, gids);
        // SAFETY: the domain is live.
        let raw = created(unsafe { (device.library().ibv_create_ah)(device.pd, &mut attr) })
            .map_err(device.handle.failed("make an address handle"))?;
        Ok(Self { raw, device: Arc::clone(device) })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: its owner has destroyed every queue pair whose sends could name it.
        unsafe { (self.device.library().ibv_destroy_ah)(self.raw) };
    }
}
