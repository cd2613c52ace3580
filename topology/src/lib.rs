//! Cores, NUMA nodes, NIC locality, pinning and node-local memory.
