//! Finds the NUMA node of a network interface or an RDMA device in a sysfs tree.

use std::fs;
use std::path::{Path, PathBuf};

use crate::sysfs::read_value;

/// How deep the kernel lets interfaces stack, such as a VLAN on a bond on a port.
const MAX_STACK_DEPTH: usize = 8;

pub(crate) fn node_of_rdma_device(root: &Path, name: &str) -> Option<usize> {
    let directory = class_entry(root, "infiniband", name)?;
    match read_value::<String>(&directory.join("parent")) {
        // Soft-RoCE has no hardware of its own.
        Some(interface) => node_of_interface(root, &interface),
        None => node_of_hardware(root, &directory),
    }
}

pub(crate) fn node_of_interface(root: &Path, name: &str) -> Option<usize> {
    node_of_stack(root, name, MAX_STACK_DEPTH)
}

/// An interface without hardware is on a node if all those beneath it are on that node.
fn node_of_stack(root: &Path, name: &str, depth_left: usize) -> Option<usize> {
    let directory = class_entry(root, "net", name)?;
    node_of_hardware(root, &directory).or_else(|| {
        let depth_left = depth_left.checked_sub(1)?;
        let mut nodes = fs::read_dir(&directory).ok()?.flatten().filter_map(|entry| {
            Some(node_of_stack(
                root,
                entry.file_name().to_str()?.strip_prefix("lower_")?,
                depth_left,
            ))
        });
        let first = nodes.next()?;
        first.filter(|_| nodes.all(|node| node == first))
    })
}

/// A virtio or USB device has no `numa_node`, but the PCI function above it does. -1 is unknown.
fn node_of_hardware(root: &Path, directory: &Path) -> Option<usize> {
    let root = root.canonicalize().ok()?;
    let device = directory.join("device").canonicalize().ok()?;
    let mut chain = device.ancestors().take_while(|device| device.starts_with(&root));
    chain.find_map(|device| read_value::<i64>(&device.join("numa_node")))?.try_into().ok()
}

fn class_entry(root: &Path, class: &str, name: &str) -> Option<PathBuf> {
    let is_one_name = !matches!(name, "" | "." | "..") && !name.contains('/');
    is_one_name.then(|| root.join("class").join(class).join(name))
}
