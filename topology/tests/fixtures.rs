//! Discovery and placement on sysfs trees of machines that we lack.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use weftline_topology::{Error, Node, Topology};

struct Sysfs(tempfile::TempDir);

impl Sysfs {
    fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Two sockets of two cores of two threads, numbered as Intel's are: n and n + 4 are siblings.
    fn two_sockets() -> Self {
        let sysfs = Self::empty();
        sysfs.cores("0-7", &[[0, 4], [1, 5], [2, 6], [3, 7]]);
        sysfs.node(0, "0-1,4-5", 1024, "10 21");
        sysfs.node(1, "2-3,6-7", 2048, "21 10");
        sysfs
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn file(&self, name: &str, text: &str) {
        fs::write(self.path(name), format!("{text}\n")).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        fs::create_dir_all(self.path(target)).unwrap();
        symlink(self.path(target), self.path(name)).unwrap();
    }

    fn cores(&self, online: &str, cores: &[[usize; 2]]) {
        self.file("devices/system/cpu/online", online);
        for [first, second] in cores {
            for cpu in [first, second] {
                let name = format!("devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
                self.file(&name, &format!("{first},{second}"));
            }
        }
    }

    fn node(&self, id: usize, cpus: &str, kib: u64, distances: &str) {
        let directory = format!("devices/system/node/node{id}");
        self.file(&format!("{directory}/cpulist"), cpus);
        self.file(&format!("{directory}/distance"), distances);
        let meminfo = format!("Node {id} MemTotal:   {kib} kB\nNode {id} MemFree:   0 kB");
        self.file(&format!("{directory}/meminfo"), &meminfo);
    }

    fn pci_device(&self, class: &str, name: &str, node: &str) {
        self.file(&format!("devices/pci/{name}/numa_node"), node);
        self.link(&format!("class/{class}/{name}/device"), &format!("devices/pci/{name}"));
    }

    fn topology(&self) -> Topology {
        self.within(&Vec::from_iter(0..8))
    }

    fn within(&self, allowed: &[usize]) -> Topology {
        Topology::from_sysfs(self.0.path(), allowed).unwrap()
    }
}

#[test]
fn two_sockets_show_their_cores_and_nodes() {
    let topology = Sysfs::two_sockets().topology();
    let cpus = Vec::from_iter(topology.cpus().iter().map(|cpu| (cpu.core, cpu.node)));
    assert_eq!(cpus, [(0, 0), (1, 0), (2, 1), (3, 1), (0, 0), (1, 0), (2, 1), (3, 1)]);
    assert_eq!(topology.nodes()[1], Node { id: 1, cpus: vec![2, 3, 6, 7], memory_bytes: 2 << 20 });
    assert_eq!((topology.node_of_cpu(6), topology.node_of_cpu(8)), (Some(1), None));
}

#[test]
fn near_cores_come_first_then_far_cores_then_siblings() {
    let sysfs = Sysfs::two_sockets();
    let near = sysfs.topology().place(2, Some(1), None).unwrap();
    assert_eq!((near.cpus(), near.spare()), (&[2, 3][..], &[0, 1, 4, 5, 6, 7][..]));
    assert!(near.warnings().is_empty());

    let all = sysfs.topology().place(8, Some(1), None).unwrap();
    assert_eq!(all.cpus(), [2, 3, 0, 1, 6, 7, 4, 5]);
    assert!(!all.is_crowded());
    assert!(all.warnings()[0].contains("share physical cores"));
    assert!(all.warnings()[1].contains("not on NUMA node 1"));
}

#[test]
fn threads_beyond_the_cpuset_share_it_with_a_warning() {
    let placement = Sysfs::two_sockets().within(&[6, 1, 5, 99]).place(5, None, None).unwrap();
    assert_eq!(placement.cpus(), [1, 6, 5, 6, 1]);
    assert_eq!(placement.spare(), [1, 5, 6]);
    assert!(placement.is_crowded() && placement.refresh());
    assert!(placement.warnings()[0].contains("5 to 3"));
}

#[test]
fn node_without_cpus_borrows_from_the_nearest() {
    let sysfs = Sysfs::two_sockets();
    sysfs.node(4, "", 4096, "30 14 10");
    let topology = sysfs.topology();
    assert_eq!(topology.nodes()[2], Node { id: 4, cpus: vec![], memory_bytes: 4 << 20 });
    assert_eq!(topology.place(3, Some(4), None).unwrap().cpus(), [2, 3, 0]);
}

#[test]
fn node_without_memory_still_takes_threads() {
    let sysfs = Sysfs::two_sockets();
    sysfs.node(1, "2-3,6-7", 0, "21 10");
    assert_eq!(sysfs.topology().nodes()[1].memory_bytes, 0);
    assert_eq!(sysfs.topology().place(1, Some(1), None).unwrap().cpus(), [2]);
}

#[test]
fn machine_without_numa_is_one_node() {
    let sysfs = Sysfs::empty();
    sysfs.cores("0-3", &[[0, 1], [2, 3]]);
    let topology = sysfs.topology();
    assert_eq!(topology.nodes(), [Node { id: 0, cpus: vec![0, 1, 2, 3], memory_bytes: 0 }]);
    assert_eq!(topology.place(3, Some(0), None).unwrap().cpus(), [0, 2, 1]);
}

#[test]
fn missing_sysfs_leaves_the_allowed_cpus() {
    let sysfs = Sysfs::empty();
    assert_eq!(sysfs.within(&[5, 3]).place(2, None, None).unwrap().cpus(), [3, 5]);
    assert!(matches!(Topology::from_sysfs(sysfs.0.path(), &[]), Err(Error::NoCpus)));
}

#[test]
fn named_cpus_are_kept_in_order_even_outside_the_default_set() {
    let topology = Sysfs::two_sockets().within(&[0, 1]);
    let placement = topology.place(2, None, Some(&[7, 1, 2])).unwrap();
    assert_eq!((placement.cpus(), placement.spare()), (&[7, 1][..], &[0][..]));
    assert!(!placement.is_crowded());

    let short = topology.place(3, None, Some(&[7, 1])).unwrap();
    assert_eq!(short.cpus(), [7, 1, 7]);
    assert!(short.is_crowded());
}

#[test]
fn impossible_placement_says_what_to_choose() {
    let topology = Sysfs::two_sockets().topology();
    let error = topology.place(1, None, Some(&[8])).unwrap_err();
    assert_eq!(error.to_string(), "CPU 8 does not exist or is offline; choose from 0-7");
    assert!(matches!(topology.place(1, None, Some(&[])), Err(Error::NoCpus)));
    assert!(matches!(topology.place(usize::MAX, None, None), Err(Error::TooManyThreads { .. })));
    assert!(topology.place(0, None, None).unwrap().cpus().is_empty());
}

#[test]
fn quota_below_the_thread_count_is_crowded() {
    let sysfs = Sysfs::two_sockets();
    sysfs.file("fs/cgroup/cpu.max", "150000 100000");
    let topology = sysfs.topology();
    assert_eq!(topology.cpu_quota(), Some(1.5));
    assert!(!topology.place(1, None, None).unwrap().is_crowded());
    let placement = topology.place(2, None, None).unwrap();
    assert!(placement.is_crowded() && placement.warnings()[0].contains("quota is 1.50"));
}

#[test]
fn fixture_ignores_the_leases_of_this_host() {
    let host = Topology::discover().unwrap().place(1, None, None).unwrap();
    let cpu = host.cpus()[0];
    let placement = Sysfs::empty().within(&[cpu, cpu + 1]).place(1, None, None).unwrap();
    assert_eq!(placement.cpus(), [cpu]);
    assert!(!placement.is_crowded());
}

#[test]
fn nic_is_on_the_node_of_its_hardware() {
    let sysfs = Sysfs::two_sockets();
    sysfs.pci_device("infiniband", "mlx5_0", "1");
    sysfs.pci_device("net", "eth0", "1");
    sysfs.file("class/infiniband/rxe0/parent", "eth0");
    sysfs.link("class/net/ens3/device", "devices/pci/eth0/virtio2");
    sysfs.link("class/net/bond0/lower_eth0", "class/net/eth0");
    sysfs.link("class/net/bond0.7/lower_bond0", "class/net/bond0");
    let topology = sysfs.topology();
    for device in ["mlx5_0", "rxe0"] {
        assert_eq!(topology.node_of_rdma_device(device), Some(1), "{device}");
    }
    for interface in ["eth0", "ens3", "bond0", "bond0.7"] {
        assert_eq!(topology.node_of_interface(interface), Some(1), "{interface}");
    }
}

#[test]
fn nic_without_one_known_node_has_none() {
    let sysfs = Sysfs::two_sockets();
    for (name, node) in [("eth0", "0"), ("eth1", "1"), ("unknown", "-1")] {
        sysfs.pci_device("net", name, node);
    }
    sysfs.link("class/net/silent/device", "devices/platform/silent");
    sysfs.link("class/net/split/lower_eth0", "class/net/eth0");
    sysfs.link("class/net/split/lower_eth1", "class/net/eth1");
    sysfs.link("class/net/cycle/lower_cycle", "class/net/cycle");
    sysfs.file("class/infiniband/rxe0/parent", "unknown");
    let topology = sysfs.topology();
    for name in ["unknown", "silent", "split", "cycle", "absent", "", "../net/eth0"] {
        assert_eq!(topology.node_of_interface(name), None, "{name}");
    }
    assert_eq!(topology.node_of_rdma_device("rxe0"), None);
}
