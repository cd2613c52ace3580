//! An endpoint's RDMA devices, and which of them each context takes.
//!
//! A context keeps one device for life, and its links, pools and windows are on that one.

use std::collections::BTreeMap;
use std::sync::Arc;

use weftline_topology::Topology;
use weftline_verbs::{Choice, Device, Library};

pub(crate) const MAX_DEVICES: usize = 16;

/// From one to [`MAX_DEVICES`], or why there is none.
pub(crate) type Devices = Result<Vec<Arc<Device>>, String>;

/// Reads a list such as `mlx5_0,mlx5_1:2` into names and ports.
pub(crate) fn parse_list(text: &str) -> Result<Vec<(&str, Option<u8>)>, String> {
    let items = text.split(',').map(str::trim).map(|item| match item.split_once(':') {
        Some((name, port)) => Some((name, Some(port.parse().ok().filter(|&port| port > 0)?))),
        None => Some((item, None)),
    });
    let items = items.map(|item| item.filter(|(name, _)| !name.is_empty()));
    items.collect::<Option<Vec<_>>>().filter(|all| all.len() <= MAX_DEVICES).ok_or_else(|| {
        format!("give up to {MAX_DEVICES} of device or device:port, as in mlx5_0,mlx5_1:2")
    })
}

/// Opens every device that is named, or else the best and its equals.
pub(crate) fn open(library: &'static Library, choice: &Choice) -> Devices {
    if let Some(list) = &choice.device {
        let named = parse_list(list).map_err(|remedy| format!("bad device {list:?}: {remedy}"))?;
        let open = |(name, port): (&str, Option<u8>)| {
            let (device, port) = (Some(name.to_owned()), port.or(choice.port));
            Device::open(library, &Choice { device, port, ..choice.clone() })
        };
        return named.into_iter().map(|it| open(it).map_err(|error| error.to_string())).collect();
    }
    let mut devices = Vec::new();
    for opened in Device::open_best(library, choice).map_err(|error| error.to_string())? {
        match opened {
            Ok(device) => devices.push(device),
            Err(error) if devices.is_empty() => return Err(error.to_string()),
            Err(error) => tracing::warn!("an RDMA device is left out: {error}"),
        }
    }
    devices.truncate(MAX_DEVICES);
    Ok(devices)
}

/// The NUMA node of each device, where it is known.
pub(crate) fn nodes(devices: &[Arc<Device>], topology: &Topology) -> Vec<Option<usize>> {
    devices.iter().map(|device| topology.node_of_rdma_device(&device.port().device)).collect()
}

/// The index of the device for a context on `node`: the nearest whose port is up. Contexts that have
/// the same choice take turns, so `earlier` has the node of each context before this one.
pub(crate) fn choose(
    devices: &[Arc<Device>],
    topology: &Topology,
    node: Option<usize>,
    earlier: impl Iterator<Item = Option<usize>>,
) -> usize {
    let (all, nodes) = (0..devices.len(), nodes(devices, topology));
    let mut usable: Vec<_> = all.clone().filter(|&it| devices[it].paths().is_ok()).collect();
    if usable.is_empty() {
        usable.extend(all);
    }
    let nearest = |from: Option<usize>| -> Vec<usize> {
        let distance = |it: usize| topology.distance(from?, nodes[it]?);
        let distances: Vec<_> = usable.iter().map(|&it| distance(it).unwrap_or(u32::MAX)).collect();
        let least = distances.iter().min();
        usable.iter().zip(&distances).filter(|it| Some(it.1) == least).map(|it| *it.0).collect()
    };
    let (ours, mut choices) = (nearest(node), BTreeMap::new());
    let turn =
        earlier.filter(|&node| *choices.entry(node).or_insert_with(|| nearest(node)) == ours);
    ours[turn.count() % ours.len()]
}
