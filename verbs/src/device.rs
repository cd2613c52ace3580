//! The devices and ports that an endpoint uses, and how they are chosen.

use std::net::IpAddr;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};

use crate::error::{created, status};
use crate::inventory::Handle;
use crate::route::Class;
use crate::sys::{self, Library};
use crate::ud::AddressHandles;
use crate::{Error, Port, Tuning};

/// What the user has fixed. The rest is chosen.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// The device's name.
    pub device: Option<String>,
    /// The port's number.
    pub port: Option<u8>,
    /// The index of the GID.
    pub gid_index: Option<u8>,
    /// A port that has this address is preferred.
    pub near: Option<IpAddr>,
    /// The settings of its queue pairs.
    pub tuning: Tuning,
}

impl Choice {
    /// The best of `ports`: one with the wanted address, else the fastest that can be routed to.
    pub fn choose<'a>(&self, ports: &'a [Port]) -> Result<&'a Port, Error> {
        self.best(ports).map(|best| best[0])
    }

    /// The best of `ports`, and then one that is as good from each other device that has one.
    fn best<'a>(&self, ports: &'a [Port]) -> Result<Vec<&'a Port>, Error> {
        let mut left: Vec<&Port> = ports.iter().collect();
        let mut narrow = |keep: &dyn Fn(&Port) -> bool, complain: &dyn Fn(&[&Port]) -> String| {
            if !left.iter().any(|port| keep(port)) {
                return Err(Error::NoPath(complain(&left)));
            }
            left.retain(|port| keep(port));
            Ok(())
        };
        if let Some(name) = &self.device {
            narrow(&|port| port.device == *name, &|all| {
                let mut names: Vec<_> = all.iter().map(|port| port.device.as_str()).collect();
                names.dedup();
                format!("there is no RDMA device {name:?}; choose from {}", names.join(", "))
            })?;
        }
        if let Some(number) = self.port {
            narrow(&|port| port.number == number, &|all| {
                format!("there is no port {number}; choose from {}", list(all))
            })?;
        }
        narrow(&|port| port.active, &|all| {
            format!("no RDMA port is active ({}); check the link and the subnet manager", list(all))
        })?;
        narrow(&|port| !port.gids.is_empty(), &|all| {
            format!("{} has no GID; give its network interface an IP address", list(all))
        })?;
        if let Some(index) = self.gid_index {
            narrow(&|port| port.gids.iter().any(|gid| gid.index == index), &|all| {
                let gids =
                    all[0].gids.iter().map(|gid| format!("{} ({})", gid.index, gid.address()));
                let gids = gids.collect::<Vec<_>>().join(", ");
                format!("{} has no GID at index {index}; choose from {gids}", list(&all[..1]))
            })?;
        }
        let rank = |port: &&Port| {
            let near = port.gids.iter().any(|gid| Some(gid.address()) == self.near);
            let class = port.gids.iter().map(Class::of).min();
            (!near, class > Some(Class::V2Ipv6), std::cmp::Reverse(port.speed_mbps), class)
        };
        let best = left.iter().map(rank).min().ok_or(Error::NoDevice)?;
        left.retain(|port| rank(port) == best);
        left.dedup_by_key(|port| &port.device);
        Ok(left)
    }
}

fn list(ports: &[&Port]) -> String {
    let names = ports.iter().map(|port| format!("{} port {}", port.device, port.number));
    names.collect::<Vec<_>>().join(", ")
}

/// An open port of a device, with the protection domain that the contexts on it share.
pub struct Device {
    pub(crate) pd: *mut sys::Pd,
    pub(crate) port: Port,
    pub(crate) gid_index: Option<u8>,
    pub(crate) tuning: Tuning,
    /// Rises with each event that a context must look into.
    pub(crate) alarms: AtomicU32,
    /// Why nothing on the device works any more.
    pub(crate) broken: OnceLock<&'static str>,
    pub(crate) address_handles: AddressHandles,

    pub(crate) handle: Handle,
}

// SAFETY: libibverbs' contexts and protection domains may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above, and at the same time.
unsafe impl Sync for Device {}

impl Device {
    /// Opens the port that `choice` selects.
    pub fn open(library: &'static Library, choice: &Choice) -> Result<Arc<Self>, Error> {
        Self::open_best(library, choice)?.next().expect("a choice has a port")
    }

    /// Opens that port, and then one that is as good on each other device that has one.
    pub fn open_best(
        library: &'static Library,
        choice: &Choice,
    ) -> Result<impl Iterator<Item = Result<Arc<Self>, Error>>, Error> {
        let mut handles = library.open_all()?;
        let mut ports = Vec::new();
        for handle in &handles {
            ports.extend(handle.ports()?);
        }
        let best: Vec<Port> = choice.best(&ports)?.into_iter().cloned().collect();
        Ok(best.into_iter().map(move |port| {
            let place = handles.iter().position(|handle| handle.name == port.device);
            let handle = handles.remove(place.expect("the port came from one of the devices"));
            Self::new(handle, port, choice)
        }))
    }

    fn new(handle: Handle, mut port: Port, choice: &Choice) -> Result<Arc<Self>, Error> {
        let (library, tuning) = (handle.library, choice.tuning);
        tuning.fit(&port)?;
        port.mtu = tuning.mtu.unwrap_or(port.mtu);
        if handle.limits.max_srq == 0 {
            let name = &handle.name;
            return Err(Error::NoPath(format!("{name} has no shared receive queues; use TCP")));
        }
        // SAFETY: the context is open, and owns the descriptor.
        status(unsafe { libc::fcntl((*handle.context).async_fd, libc::F_SETFL, libc::O_NONBLOCK) })
            .map_err(handle.failed("watch events"))?;
        // SAFETY: the context is open.
        let pd = created(unsafe { (library.ibv_alloc_pd)(handle.context) })
            .map_err(handle.failed("make a protection domain"))?;
        let (alarms, broken, address_handles) = Default::default();
        let gid_index = choice.gid_index;
        Ok(Arc::new(Self { pd, port, gid_index, tuning, alarms, broken, address_handles, handle }))
    }

    /// The port, as it was when opened.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Whether it has 64-bit fetch-and-add and compare-and-swap.
    pub fn has_atomics(&self) -> bool {
        self.handle.limits.atomic_cap != sys::ATOMIC_NONE
    }

    pub(crate) fn library(&self) -> &'static Library {
        self.handle.library
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything in the domain holds the device, so it is empty.
        unsafe { (self.library().ibv_dealloc_pd)(self.pd) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GidKind::{RoceV1, RoceV2};
    use crate::route::tests::gid;

    fn ports() -> Vec<Port> {
        let port = |device: &str, active, gids| Port {
            device: device.into(),
            number: 1,
            active,
            ethernet: true,
            lid: 0,
            mtu: 1024,
            speed_mbps: 25_000,
            gids,
            needs_grh: true,
            max_message_len: 1 << 30,
            partitions: 1,
        };
        vec![
            port("down", false, vec![gid(3, RoceV2, "::ffff:10.0.0.1")]),
            port("bare", true, vec![gid(0, RoceV1, "fe80::1"), gid(1, RoceV2, "fe80::1")]),
            port("first", true, vec![gid(3, RoceV2, "::ffff:10.1.0.1")]),
            port("second", true, vec![gid(5, RoceV2, "::ffff:10.2.0.1")]),
        ]
    }

    fn chosen(choice: Choice) -> String {
        choice.choose(&ports()).map_or_else(|error| error.to_string(), |port| port.device.clone())
    }

    #[test]
    fn an_active_port_with_a_routable_address_is_preferred() {
        assert_eq!(chosen(Choice::default()), "first");
        assert_eq!(chosen(Choice { near: "10.2.0.1".parse().ok(), ..Choice::default() }), "second");
    }

    #[test]
    fn the_fabric_is_preferred_to_a_slower_management_port() {
        let mut ports = ports();
        (ports[1].speed_mbps, ports[3].speed_mbps) = (400_000, 200_000);
        assert_eq!(Choice::default().choose(&ports).unwrap().device, "second");
    }

    #[test]
    fn only_equals_of_the_best_are_used_beside_it() {
        let mut ports = ports();
        let best = |ports: &[Port]| Choice::default().best(ports).unwrap().len();
        ports.push(Port { number: 2, ..ports[3].clone() });
        assert_eq!(best(&ports), 2);
        ports[2].speed_mbps = 1000;
        assert_eq!(best(&ports), 1);
    }

    #[test]
    fn a_bad_choice_lists_the_good_ones() {
        let named = |name: &str| Choice { device: Some(name.into()), ..Choice::default() };
        assert!(chosen(named("mlx9")).ends_with("choose from down, bare, first, second"));
        assert!(chosen(named("down")).starts_with("no RDMA port is active (down port 1)"));
        assert!(chosen(Choice { port: Some(2), ..named("first") }).ends_with("first port 1"));
        assert!(chosen(Choice { gid_index: Some(0), ..named("first") }).ends_with("3 (10.1.0.1)"));
    }
}
