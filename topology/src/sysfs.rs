//! Reads CPUs, cores and nodes from a sysfs tree.
//!
//! Any file may be missing. A CPU that the tree does not describe is a core of its own, and a tree
//! without nodes is one node.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use crate::{Cpu, Node, parse_cpu_list};

const CPUS: &str = "devices/system/cpu";
const NODES: &str = "devices/system/node";

/// The one value in a file.
pub(crate) fn read_value<T: FromStr>(path: &Path) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn read_list(path: &Path) -> Option<Vec<usize>> {
    parse_cpu_list(&fs::read_to_string(path).ok()?).ok()
}

/// The online CPUs and the nodes, each in order. `allowed` stands in for a missing list of CPUs.
pub(crate) fn read_layout(root: &Path, allowed: &[usize]) -> (Vec<Cpu>, Vec<Node>) {
    let mut online = read_list(&root.join(CPUS).join("online")).unwrap_or_else(|| allowed.to_vec());
    online.sort_unstable();
    online.dedup();

    let mut nodes: Vec<Node> = node_ids(root).into_iter().map(|id| read_node(root, id)).collect();
    if nodes.is_empty() {
        nodes.push(Node { id: 0, cpus: Vec::new(), memory_bytes: 0 });
    }
    let describe = |id| {
        let node = nodes.iter().find(|node| node.cpus.contains(&id)).unwrap_or(&nodes[0]);
        Cpu { id, core: read_core(root, id), node: node.id }
    };
    let cpus: Vec<Cpu> = online.into_iter().map(describe).collect();
    for node in &mut nodes {
        node.cpus = cpus.iter().filter(|cpu| cpu.node == node.id).map(|cpu| cpu.id).collect();
    }
    (cpus, nodes)
}

/// The firmware's distance from node `from` to each node, as (node, distance).
pub(crate) fn read_distances(root: &Path, from: usize) -> Vec<(usize, u32)> {
    let row = read_value::<String>(&root.join(NODES).join(format!("node{from}/distance")));
    let row = row.unwrap_or_default();
    node_ids(root).into_iter().zip(row.split(' ').map_while(|word| word.parse().ok())).collect()
}

/// A core is named by its lowest CPU, since `core_id` repeats from one socket or die to the next.
fn read_core(root: &Path, cpu: usize) -> usize {
    let siblings = root.join(CPUS).join(format!("cpu{cpu}/topology/thread_siblings_list"));
    read_list(&siblings).and_then(|siblings| siblings.into_iter().min()).unwrap_or(cpu)
}

fn node_ids(root: &Path) -> Vec<usize> {
    let entries = fs::read_dir(root.join(NODES)).into_iter().flatten().flatten();
    let mut ids: Vec<usize> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
        .collect();
    ids.sort_unstable();
    ids
}

fn read_node(root: &Path, id: usize) -> Node {
    let directory = root.join(NODES).join(format!("node{id}"));
    let meminfo = fs::read_to_string(directory.join("meminfo")).unwrap_or_default();
    let kib = meminfo.split_whitespace().skip_while(|&word| word != "MemTotal:").nth(1);
    Node {
        id,
        cpus: read_list(&directory.join("cpulist")).unwrap_or_default(),
        memory_bytes: kib.and_then(|kib| kib.parse::<u64>().ok()?.checked_mul(1024)).unwrap_or(0),
    }
}
