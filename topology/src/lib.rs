//! Cores, NUMA nodes, NIC locality, pinning and node-local memory for Weftline.
//!
//! [`Topology`] describes the machine, [`Topology::place`] chooses a CPU for each polling thread,
//! and a thread that has pinned itself takes [`NodeMemory`] from its own node.
//!
//! ```
//! use weftline_topology::{NodeMemory, Topology, pin_current_thread};
//!
//! let topology = Topology::discover()?;
//! let placement = topology.place(1, topology.node_of_interface("eth0"), None)?;
//! let cpu = placement.cpus()[0];
//! pin_current_thread(cpu)?;
//! let pool = NodeMemory::allocate(1 << 20, topology.node_of_cpu(cpu))?;
//! assert_eq!(pool.len(), 1 << 20);
//! # Ok::<(), weftline_topology::Error>(())
//! ```
//!
//! CPUs, cores and nodes come from sysfs, or from libhwloc with the feature `hwloc`. That feature
//! is not the default because it needs the library both to build and to start.

mod affinity;
mod cgroup;
mod cpu_list;
mod error;
#[cfg(feature = "hwloc")]
mod hwloc;
mod lease;
mod limits;
mod machine;
mod memory;
mod nic;
mod placement;
mod sysfs;

pub use affinity::{confine_current_thread, current_cpu, current_node, pin_current_thread};
pub use cpu_list::parse_cpu_list;
pub use error::Error;
pub use limits::locked_memory_limit;
pub use machine::{Cpu, Node, Topology};
pub use memory::{NodeMemory, PageKind, node_of_address};
pub use placement::Placement;

/// The readers of the kernel's text that are otherwise private, for the fuzz targets.
#[doc(hidden)]
pub mod parsers {
    pub use crate::cgroup::{cpu_quota, memory_limit};
    pub use crate::cpu_list::format_cpu_list;
    pub use crate::limits::may_lock_anything;
}
