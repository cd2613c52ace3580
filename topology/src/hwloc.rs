//! Reads CPUs, cores and nodes from libhwloc, in the same terms as the sysfs reader.

use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::BuildFlags;

use crate::{Cpu, Error, Node};

/// The online CPUs and the nodes of this machine, each in order, whatever the cpuset.
pub(crate) fn read_layout() -> Result<(Vec<Cpu>, Vec<Node>), Error> {
    let builder = hwlocality::Topology::builder()
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)
        .map_err(|error| Error::Hwloc(error.to_string()))?;
    Ok(convert(&builder.build().map_err(|error| Error::Hwloc(error.to_string()))?))
}

fn convert(machine: &hwlocality::Topology) -> (Vec<Cpu>, Vec<Node>) {
    let mut nodes: Vec<Node> =
        machine.objects_with_type(ObjectType::NUMANode).filter_map(convert_node).collect();
    nodes.sort_by_key(|node| node.id);

    let describe = |unit: &TopologyObject| {
        let id = unit.os_index()?;
        let core = unit.first_ancestor_with_type(ObjectType::Core).map(cpus_of);
        // hwloc credits a node without CPUs with those nearby. The narrowest claim is the true one.
        let claims = nodes.iter().filter(|node| node.cpus.contains(&id));
        let node = claims.min_by_key(|node| node.cpus.len()).or(nodes.first())?.id;
        Some(Cpu { id, core: core.and_then(|cpus| cpus.first().copied()).unwrap_or(id), node })
    };
    let mut cpus: Vec<Cpu> =
        machine.objects_with_type(ObjectType::PU).filter_map(describe).collect();
    cpus.sort_by_key(|cpu| cpu.id);
    for node in &mut nodes {
        node.cpus = cpus.iter().filter(|cpu| cpu.node == node.id).map(|cpu| cpu.id).collect();
    }
    (cpus, nodes)
}

fn convert_node(node: &TopologyObject) -> Option<Node> {
    let Some(ObjectAttributes::NUMANode(attributes)) = node.attributes() else { return None };
    let memory_bytes = attributes.local_memory().map_or(0, u64::from);
    Some(Node { id: node.os_index()?, cpus: cpus_of(node), memory_bytes })
}

fn cpus_of(object: &TopologyObject) -> Vec<usize> {
    object.cpuset().map(|set| set.iter_set().map(usize::from).collect()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hwloc_and_sysfs_agree_on_this_machine() {
        let allowed = crate::affinity::allowed_cpus().unwrap();
        let (sysfs_cpus, sysfs_nodes) = crate::sysfs::read_layout("/sys".as_ref(), allowed);
        let (cpus, nodes) = read_layout().unwrap();
        assert_eq!(cpus, sysfs_cpus);
        assert_eq!(nodes.len(), sysfs_nodes.len());
        for (node, expected) in nodes.iter().zip(&sysfs_nodes) {
            assert_eq!((node.id, &node.cpus), (expected.id, &expected.cpus));
            // Without NUMA in the kernel, sysfs does not give the size.
            assert!([node.memory_bytes, 0].contains(&expected.memory_bytes));
        }
    }

    #[test]
    fn siblings_share_a_core_and_a_second_memory_has_no_cpus() {
        let builder = hwlocality::Topology::builder();
        let machine = builder.from_synthetic("pack:2 [numa] [numa] core:2 pu:2").unwrap();
        let (cpus, nodes) = convert(&machine.build().unwrap());
        assert_eq!(cpus.iter().map(|cpu| cpu.core).collect::<Vec<_>>(), [0, 0, 2, 2, 4, 4, 6, 6]);
        let owned: Vec<&[usize]> = nodes.iter().map(|node| &node.cpus[..]).collect();
        assert_eq!(owned, [&[0, 1, 2, 3][..], &[], &[4, 5, 6, 7], &[]]);
    }
}
