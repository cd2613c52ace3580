//! Chooses the GID from which to reach a peer.
//!
//! Both ends run the same choice on the same two tables, so they settle on the same class of GID.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Device, Error, Gid, GidKind};

/// The most GIDs that a peer is told of.
const MAX_GIDS: usize = 32;

/// GIDs that can talk to each other, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    InfiniBand,
    V2Ipv4,
    V2Ipv6,
    V2LinkLocal,
    V1,
}

impl Class {
    pub(crate) fn of(gid: &Gid) -> Self {
        match (gid.kind, gid.address()) {
            (GidKind::InfiniBand, _) => Self::InfiniBand,
            (GidKind::RoceV1, _) => Self::V1,
            (GidKind::RoceV2, IpAddr::V4(_)) => Self::V2Ipv4,
            (GidKind::RoceV2, IpAddr::V6(ip)) if ip.is_unicast_link_local() => Self::V2LinkLocal,
            (GidKind::RoceV2, IpAddr::V6(_)) => Self::V2Ipv6,
        }
    }
}

/// The ways to reach a port, as told to a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Paths {
    gids: Vec<Gid>,
    lid: u16,
    mtu: u32,
    needs_grh: bool,
    atomics: bool,
}

/// This end of the path to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The local GID.
    pub gid: Gid,
    /// The path's MTU in bytes: the smaller of the two ports'.
    pub mtu: u32,
    /// Whether both devices have atomics.
    pub atomics: bool,
    /// Whether their results arrive with their bytes reversed. A probe finds out.
    pub(crate) reverses_atomics: bool,
    pub(crate) remote_lid: u16,
    pub(crate) needs_grh: bool,
}

impl Device {
    /// The port's present addresses. It fails if the port is down.
    pub fn paths(&self) -> Result<Paths, Error> {
        if let Some(reason) = self.broken.get() {
            return Err(Error::NoPath(format!("{reason}; open a new endpoint to use it again")));
        }
        let mut port = self.handle.port(self.port.number)?;
        port.gids.retain(|gid| self.gid_index.is_none_or(|index| index == gid.index));
        if !port.active || port.gids.is_empty() {
            let (device, number) = (port.device, port.number);
            return Err(Error::NoPath(format!("{device} port {number} is down; check its link")));
        }
        port.gids.sort_by_key(Class::of);
        port.gids.truncate(MAX_GIDS);
        Ok(Paths {
            gids: port.gids,
            lid: port.lid,
            mtu: port.mtu.min(self.tuning.mtu.unwrap_or(u32::MAX)),
            needs_grh: port.needs_grh,
            atomics: self.has_atomics(),
        })
    }
}

impl Paths {
    /// Those of another program's port, which tells only its LID and perhaps one GID. A GID does
    /// not say which version of RoCE it speaks, so either will do.
    pub(crate) fn foreign(&self, lid: u16, gid: Option<[u8; 16]>) -> Self {
        let kinds: &[GidKind] = match (lid, gid) {
            (0, Some(_)) => &[GidKind::RoceV2, GidKind::RoceV1],
            _ => &[GidKind::InfiniBand],
        };
        let gids = kinds.iter().map(|&kind| Gid { index: 0, kind, raw: gid.unwrap_or_default() });
        Self { gids: gids.collect(), lid, needs_grh: gid.is_some(), ..*self }
    }

    /// The route to `peer`. `source` is the local address that the kernel routes to it from.
    pub fn route(&self, peer: &Self, source: Option<IpAddr>) -> Result<Route, Error> {
        let nearness = |gid: &Gid| {
            let same_class = peer.gids.iter().filter(|other| Class::of(other) == Class::of(gid));
            let bits = |gid: &Gid| u128::from_be_bytes(gid.raw);
            same_class.map(|other| (bits(gid) ^ bits(other)).leading_zeros()).max()
        };
        let candidates = self.gids.iter().filter_map(|gid| {
            let elsewhere = Some(gid.address()) != source.map(|ip| ip.to_canonical());
            Some(((Class::of(gid), elsewhere, std::cmp::Reverse(nearness(gid)?)), gid))
        });
        let (_, &gid) = candidates.min_by_key(|&(rank, _)| rank).ok_or_else(|| {
            Error::NoPath(
                "the two RDMA ports have no kind of GID in common; put both on InfiniBand, or on \
                 RoCE with addresses of one IP version"
                    .into(),
            )
        })?;
        Ok(Route {
            gid,
            mtu: self.mtu.min(peer.mtu).max(256),
            atomics: self.atomics && peer.atomics,
            reverses_atomics: false,
            remote_lid: peer.lid,
            needs_grh: self.needs_grh || peer.needs_grh,
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use GidKind::{InfiniBand, RoceV1, RoceV2};

    pub(crate) fn gid(index: u8, kind: GidKind, address: &str) -> Gid {
        Gid { index, kind, raw: address.parse::<std::net::Ipv6Addr>().unwrap().octets() }
    }

    fn roce(gids: Vec<Gid>, mtu: u32) -> Paths {
        Paths { gids, lid: 0, mtu, needs_grh: true, atomics: true }
    }

    fn table_with_holes() -> Paths {
        let gids = vec![
            gid(0, RoceV1, "fe80::1"),
            gid(1, RoceV2, "fe80::1"),
            gid(4, RoceV1, "::ffff:10.2.0.1"),
            gid(7, RoceV2, "::ffff:10.1.0.1"),
            gid(9, RoceV2, "::ffff:10.2.0.1"),
        ];
        roce(gids, 4096)
    }

    #[test]
    fn the_v2_gid_on_the_peers_subnet_is_chosen() {
        let peer = roce(vec![gid(0, RoceV2, "fe80::2"), gid(3, RoceV2, "::ffff:10.2.0.9")], 1024);
        let route = table_with_holes().route(&peer, None).unwrap();
        assert_eq!((route.gid.index, route.mtu), (9, 1024));
    }

    #[test]
    fn the_address_that_routes_to_the_peer_wins() {
        let peer = roce(vec![gid(3, RoceV2, "::ffff:10.2.0.9")], 4096);
        assert_eq!(table_with_holes().route(&peer, "10.1.0.1".parse().ok()).unwrap().gid.index, 7);
    }

    #[test]
    fn both_ends_fall_to_the_class_that_they_share() {
        let peer = roce(vec![gid(2, RoceV2, "fd00::2"), gid(1, RoceV2, "fe80::2")], 4096);
        assert_eq!(table_with_holes().route(&peer, None).unwrap().gid.index, 1);
        assert_eq!(peer.route(&table_with_holes(), None).unwrap().gid.index, 1);
    }

    #[test]
    fn infiniband_routes_by_lid_and_never_to_roce() {
        let port = |lid| Paths {
            gids: vec![gid(0, InfiniBand, "fe80::7")],
            lid,
            mtu: 4096,
            needs_grh: false,
            atomics: true,
        };
        let route = port(3).route(&port(8), None).unwrap();
        assert_eq!((route.remote_lid, route.needs_grh), (8, false));
        assert!(port(3).route(&table_with_holes(), None).is_err());
    }
}
