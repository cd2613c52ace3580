//! The facts about this host, as the drawing and the JSON both give them.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use serde::Serialize;
use weftline::Io;
use weftline_topology::{Topology, locked_memory_limit};
use weftline_verbs::{Error, Gid, GidKind, Port};

use super::obstacles::{self, names_in};
use super::probes;

const INTERFACES: &str = "/sys/class/net";

#[derive(Serialize)]
pub struct Machine {
    pub host: String,
    pub nodes: Vec<Node>,
    pub rdma_ports: Vec<RdmaPort>,
    pub no_rdma_reason: Option<String>,
    pub interfaces: Vec<Interface>,
    pub limits: Limits,
    pub obstacles: Vec<Obstacle>,
}

#[derive(Serialize)]
pub struct Node {
    pub id: usize,
    pub memory_bytes: u64,
    /// The CPUs of each physical core.
    pub cores: Vec<Vec<usize>>,
}

#[derive(Serialize)]
pub struct RdmaPort {
    pub device: String,
    pub port: u8,
    pub active: bool,
    pub link_layer: &'static str,
    pub lid: Option<u16>,
    pub mtu: u32,
    pub speed_mbps: Option<u32>,
    pub node: Option<usize>,
    pub interface: Option<String>,
    pub gids: Vec<GidEntry>,
}

#[derive(Serialize)]
pub struct GidEntry {
    pub index: u8,
    pub address: IpAddr,
    pub kind: &'static str,
}

/// A network interface.
#[derive(Serialize)]
pub struct Interface {
    pub name: String,
    pub up: bool,
    pub mtu: Option<u32>,
    pub speed_mbps: Option<u32>,
    pub node: Option<usize>,
}

#[derive(Serialize)]
pub struct Limits {
    pub allowed_cpus: Vec<usize>,
    pub cpu_quota: Option<f64>,
    pub locked_memory_bytes: Option<u64>,
    pub descriptors: Option<u64>,
    pub io_uring: bool,
    pub shared_memory: bool,
}

#[derive(Serialize)]
pub struct Obstacle {
    pub name: &'static str,
    pub text: String,
}

impl Machine {
    pub fn describe(topology: &Topology, ports: &Result<Vec<Port>, Error>) -> Self {
        let no_ring = weftline_uring::probe(Io::IoUring).err().map(|error| error.to_string());
        let no_shm = weftline_shm::Card::new().err().map(|error| error.to_string());
        let obstacles = obstacles::find(topology, ports, no_ring.as_deref(), no_shm.as_deref());
        let rdma_ports = Vec::from_iter(ports.iter().flatten().map(|it| rdma_port(it, topology)));
        Self {
            host: host_name(),
            nodes: nodes(topology),
            interfaces: interfaces(topology, &rdma_ports),
            rdma_ports,
            no_rdma_reason: ports.as_ref().err().map(Error::to_string),
            limits: Limits {
                allowed_cpus: topology.allowed().to_vec(),
                cpu_quota: topology.cpu_quota(),
                locked_memory_bytes: locked_memory_limit(),
                descriptors: probes::descriptor_limit(),
                io_uring: no_ring.is_none(),
                shared_memory: no_shm.is_none(),
            },
            obstacles: obstacles.into_iter().map(|(name, text)| Obstacle { name, text }).collect(),
        }
    }
}

impl From<&Gid> for GidEntry {
    fn from(gid: &Gid) -> Self {
        let kind = match gid.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        Self { index: gid.index, address: gid.address(), kind }
    }
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn host_name() -> String {
    read("/proc/sys/kernel/hostname").unwrap_or_else(|| "this host".into())
}

/// The network interface behind a RoCE port.
pub fn interface_of(port: &Port) -> Option<String> {
    let Port { device, number, gids, .. } = port;
    let names = Path::new("/sys/class/infiniband").join(device);
    let by_gid =
        |gid: &Gid| read(names.join(format!("ports/{number}/gid_attrs/ndevs/{}", gid.index)));
    // Soft-RoCE names its interface even when that is down, and has no GID.
    gids.iter().find_map(by_gid).or_else(|| read(names.join("parent")))
}

fn nodes(topology: &Topology) -> Vec<Node> {
    let describe = |node: &weftline_topology::Node| {
        let mut cpus = Vec::from_iter(topology.cpus().iter().filter(|cpu| cpu.node == node.id));
        cpus.sort_by_key(|cpu| (cpu.core, cpu.id));
        let cores = cpus.chunk_by(|a, b| a.core == b.core);
        let cores = cores.map(|core| core.iter().map(|cpu| cpu.id).collect()).collect();
        Node { id: node.id, memory_bytes: node.memory_bytes, cores }
    };
    topology.nodes().iter().map(describe).collect()
}

fn rdma_port(port: &Port, topology: &Topology) -> RdmaPort {
    RdmaPort {
        device: port.device.clone(),
        port: port.number,
        active: port.active,
        link_layer: if port.ethernet { "RoCE" } else { "InfiniBand" },
        lid: (!port.ethernet).then_some(port.lid),
        mtu: port.mtu,
        speed_mbps: (port.active && port.speed_mbps > 0).then_some(port.speed_mbps),
        node: topology.node_of_rdma_device(&port.device),
        interface: interface_of(port),
        gids: port.gids.iter().map(GidEntry::from).collect(),
    }
}

/// Those on hardware or under an RDMA port: a host of containers has hundreds of others. Inside a
/// container there are only the others.
fn interfaces(topology: &Topology, ports: &[RdmaPort]) -> Vec<Interface> {
    let file = |name: &str, file: &str| Path::new(INTERFACES).join(name).join(file);
    let is_real = |name: &String| {
        file(name, "device").exists() || ports.iter().any(|it| it.interface.as_ref() == Some(name))
    };
    let is_up = |name: &String| read(file(name, "carrier")).is_some_and(|it| it == "1");
    let mut names = names_in(Path::new(INTERFACES));
    match names.iter().any(is_real) {
        true => names.retain(is_real),
        false => names.retain(|name| name != "lo" && is_up(name)),
    }
    let describe = |name: String| Interface {
        up: is_up(&name),
        mtu: read(file(&name, "mtu")).and_then(|text| text.parse().ok()),
        speed_mbps: read(file(&name, "speed")).and_then(|text| text.parse().ok()),
        node: topology.node_of_interface(&name),
        name,
    };
    names.into_iter().map(describe).collect()
}
