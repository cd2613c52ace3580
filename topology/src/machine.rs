//! The machine as this process sees it: CPUs, nodes, and the part of them that it may use.

use std::path::{Path, PathBuf};

use crate::lease::Registry;
use crate::{Error, affinity, cgroup, nic, sysfs};

/// Where sysfs is mounted.
pub(crate) const SYSFS: &str = "/sys";

/// One hardware thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    /// The kernel's number for it.
    pub id: usize,
    /// Its physical core, named by that core's lowest CPU. Only sibling threads share this value.
    pub core: usize,
    /// Its NUMA node.
    pub node: usize,
}

/// One NUMA node. It may lack CPUs, or memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The kernel's number for it. Numbers may have gaps.
    pub id: usize,
    /// Its online CPUs, in order.
    pub cpus: Vec<usize>,
    /// The size of its memory; 0 if it has none or the kernel does not say.
    pub memory_bytes: u64,
}

/// The CPUs and nodes of a machine. One without NUMA has a single node, numbered 0.
#[derive(Clone, Debug)]
pub struct Topology {
    cpus: Vec<Cpu>,
    nodes: Vec<Node>,
    allowed: Vec<usize>,
    cpu_quota: Option<f64>,
    root: PathBuf,
    /// Present only for the machine that this process runs on.
    registry: Option<Registry>,
}

impl Topology {
    /// Describes this machine. Without sysfs, each allowed CPU counts as one core of a single node.
    pub fn discover() -> Result<Self, Error> {
        let root = Path::new(SYSFS);
        let allowed = affinity::allowed_cpus()?;
        #[cfg(feature = "hwloc")]
        let layout = crate::hwloc::read_layout()?;
        #[cfg(not(feature = "hwloc"))]
        let layout = sysfs::read_layout(root, allowed);
        let topology = Self::assemble(root, layout, allowed, &cgroup::own_membership())?;
        Ok(topology.with_registry(Registry::host()))
    }

    /// Describes the machine whose `/sys` is copied at `root`, for a process that may use `allowed`.
    ///
    /// The result owes nothing to this host: its placements neither take leases nor see them, and
    /// any online CPU may be named.
    pub fn from_sysfs(root: &Path, allowed: &[usize]) -> Result<Self, Error> {
        Self::assemble(root, sysfs::read_layout(root, allowed), allowed, cgroup::TOP)
    }

    fn assemble(
        root: &Path,
        (cpus, nodes): (Vec<Cpu>, Vec<Node>),
        allowed: &[usize],
        membership: &str,
    ) -> Result<Self, Error> {
        let allowed: Vec<usize> =
            cpus.iter().map(|cpu| cpu.id).filter(|id| allowed.contains(id)).collect();
        if allowed.is_empty() {
            return Err(Error::NoCpus);
        }
        let cpu_quota = cgroup::cpu_quota(root, membership);
        Ok(Self { cpus, nodes, allowed, cpu_quota, root: root.to_owned(), registry: None })
    }

    pub(crate) fn with_registry(self, registry: Registry) -> Self {
        Self { registry: Some(registry), ..self }
    }

    /// Every online CPU, allowed or not, in order.
    pub fn cpus(&self) -> &[Cpu] {
        &self.cpus
    }

    /// The CPUs that this process may use by default, in order. Never empty.
    ///
    /// This is what any of its threads could use when this crate first looked, which it does
    /// before it pins one. A process whose every thread was pinned earlier, by other code, looks
    /// the same as one started under `taskset`.
    pub fn allowed(&self) -> &[usize] {
        &self.allowed
    }

    /// Every node, in order. Never empty.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node of an online CPU.
    pub fn node_of_cpu(&self, cpu: usize) -> Option<usize> {
        self.cpu(cpu).map(|cpu| cpu.node)
    }

    /// The node of an RDMA device, if known. A Soft-RoCE device is where its interface is.
    pub fn node_of_rdma_device(&self, name: &str) -> Option<usize> {
        nic::node_of_rdma_device(&self.root, name)
    }

    /// The node of a network interface, if known. A bond or VLAN is where all its ports are.
    pub fn node_of_interface(&self, name: &str) -> Option<usize> {
        nic::node_of_interface(&self.root, name)
    }

    /// The firmware's distance between two nodes, where 10 is a node's own.
    pub fn distance(&self, from: usize, to: usize) -> Option<u32> {
        let listed = self.distances(from).into_iter().find(|&(node, _)| node == to);
        listed.map(|(_, distance)| distance).or((from == to).then_some(10))
    }

    /// How many CPUs' worth of time this process's cgroup may use, if that is limited.
    pub fn cpu_quota(&self) -> Option<f64> {
        self.cpu_quota
    }

    pub(crate) fn cpu(&self, id: usize) -> Option<Cpu> {
        self.cpus.binary_search_by_key(&id, |cpu| cpu.id).ok().map(|index| self.cpus[index])
    }

    pub(crate) fn registry(&self) -> Option<&Registry> {
        self.registry.as_ref()
    }

    /// The distance from node `from` to each node that has one, as (node, distance).
    pub(crate) fn distances(&self, from: usize) -> Vec<(usize, u32)> {
        sysfs::read_distances(&self.root, from)
    }
}
