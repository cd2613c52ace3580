//! Node-local memory on the machine that runs the tests.

use std::{fs, ptr, slice, thread};

use weftline_topology::{
    Error, NodeMemory, PageKind, Placement, Topology, node_of_address, pin_current_thread,
};

const MIB: usize = 1 << 20;

/// The kernel's flags for the mapping that holds `address`.
fn mapping_flags(address: *const u8) -> Vec<String> {
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some(range.contains(&address.addr()))
    };
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = smaps.lines().skip_while(|line| holds(line) != Some(true));
    let flags = lines.find_map(|line| line.strip_prefix("VmFlags:")).unwrap();
    flags.split_whitespace().map(str::to_owned).collect()
}

#[test]
fn memory_of_any_size_is_zeroed_aligned_and_writable() {
    for len in [0, 1, 4097, 2 * MIB - 1, 2 * MIB, 2 * MIB + 1, 5 * MIB] {
        let memory = NodeMemory::allocate(len, Some(0)).unwrap();
        assert_eq!((memory.len(), memory.is_empty()), (len, len == 0));
        assert!(!memory.as_ptr().is_null() && memory.as_ptr().addr().is_multiple_of(4096));
        // SAFETY: the memory is live, `len` bytes long, and used by nothing else.
        let bytes = unsafe { slice::from_raw_parts_mut(memory.as_ptr(), len) };
        assert!(bytes.iter().all(|&byte| byte == 0));
        bytes.fill(0xa5);
    }
}

#[test]
fn kernel_confirms_the_page_kind_and_that_a_fork_leaves_it_out() {
    for len in [4096, MIB, 4 * MIB] {
        let memory = NodeMemory::allocate(len, None).unwrap();
        let flags = mapping_flags(memory.as_ptr());
        let has = |flag: &str| flags.iter().any(|set| set == flag);
        assert!(has("dc"), "{flags:?}");
        assert_eq!(has("ht"), memory.pages() == PageKind::Huge);
        assert_eq!(has("hg"), memory.pages() == PageKind::Transparent);
        if memory.pages() != PageKind::Plain {
            assert!(len == 4 * MIB && memory.as_ptr().addr().is_multiple_of(2 * MIB));
        }
    }
}

#[test]
fn node_that_cannot_be_bound_is_tolerated() {
    for node in [1023, usize::MAX] {
        assert_eq!(NodeMemory::allocate(2 * MIB, Some(node)).unwrap().len(), 2 * MIB);
    }
}

#[test]
fn impossible_size_is_an_error() {
    for len in [1 << 46, isize::MAX as usize, usize::MAX] {
        assert!(matches!(NodeMemory::allocate(len, None), Err(Error::TooLarge { .. })), "{len}");
    }
}

#[test]
fn unmapped_address_is_on_no_node() {
    assert_eq!(node_of_address(ptr::null()), None);
}

/// These cross threads.
const _: fn() = || {
    fn shareable<T: Send + Sync>() {}
    shareable::<(NodeMemory, Placement, Topology, Error)>();
};

#[test]
#[ignore = "needs two NUMA nodes: scripts/test runs it in the guest"]
fn two_nodes_pages_land_on_the_node_asked_for_or_else_the_threads() {
    let topology = Topology::discover().unwrap();
    let nodes = topology.nodes().iter().filter(|n| !n.cpus.is_empty() && n.memory_bytes > 0);
    let nodes = Vec::from_iter(nodes.take(2).cloned());
    assert_eq!(nodes.len(), 2);
    let test = move || {
        for (here, there) in [(&nodes[0], &nodes[1]), (&nodes[1], &nodes[0])] {
            pin_current_thread(here.cpus[0]).unwrap();
            for (asked, expected) in [(None, here.id), (Some(there.id), there.id)] {
                for len in [64 << 10, 4 * MIB] {
                    let memory = NodeMemory::allocate(len, asked).unwrap();
                    for at in (0..len).step_by(4096) {
                        assert_eq!(
                            node_of_address(memory.as_ptr().wrapping_add(at)),
                            Some(expected)
                        );
                    }
                }
            }
        }
    };
    thread::spawn(test).join().unwrap();
}

// The guest reserves a few huge pages on node 1 alone.
#[test]
#[ignore = "needs two NUMA nodes: scripts/test runs it in the guest"]
fn two_nodes_reserved_huge_pages_are_used_only_where_the_node_has_them() {
    let topology = Topology::discover().unwrap();
    assert!(topology.nodes().len() >= 2);
    for node in topology.nodes().iter().filter(|node| node.memory_bytes > 0) {
        let pool = format!("/sys/devices/system/node/node{}/hugepages/hugepages-2048kB", node.id);
        let free = fs::read_to_string(format!("{pool}/free_hugepages")).unwrap();
        let memory = NodeMemory::allocate(2 * MIB, Some(node.id)).unwrap();
        assert_eq!(memory.pages() == PageKind::Huge, free.trim() != "0", "node {}", node.id);
        assert_eq!(node_of_address(memory.as_ptr()), Some(node.id));
    }
}
