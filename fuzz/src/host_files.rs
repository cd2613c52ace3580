//! What the kernel says of the host: CPU lists, a sysfs tree, and the files of cgroups and `/proc`.

use std::fs;
use std::path::Path;

use weftline_topology::parsers::{cpu_quota, format_cpu_list, may_lock_anything, memory_limit};
use weftline_topology::{Topology, parse_cpu_list};

use crate::input::Input;
use crate::{assert_plain, heap};

const LISTS: &[&str] = &["0-3\n", "#", "0-#", "#-#,#", "0,#,#-#\n", "*", "#*#"];
const NUMBERS: &[&str] = &["#\n", "-1\n", "max\n", "*"];
const FILES: &[(&str, &[&str])] = &[
    ("devices/system/cpu/online", LISTS),
    ("devices/system/cpu/cpu0/topology/thread_siblings_list", LISTS),
    ("devices/system/cpu/cpu1/topology/thread_siblings_list", LISTS),
    ("devices/system/node/node0/cpulist", LISTS),
    ("devices/system/node/node2/cpulist", LISTS),
    ("devices/system/node/node0/meminfo", &["Node 0 MemTotal: # kB\n*", "*"]),
    ("devices/system/node/node0/distance", &["# #\n", "# # #", "*"]),
    ("devices/system/node/node2/distance", &["# #\n", "*"]),
    ("class/net/eth0/device/numa_node", NUMBERS),
    ("class/infiniband/rxe0/parent", &["eth0\n", "*"]),
    ("fs/cgroup/cpu.max", &["# #\n", "max #\n", "*"]),
    ("fs/cgroup/job/cpu.max", &["# #\n", "*"]),
    ("fs/cgroup/job/memory.max", NUMBERS),
    ("fs/cgroup/cpu/cpu.cfs_quota_us", NUMBERS),
    ("fs/cgroup/cpu/cpu.cfs_period_us", NUMBERS),
    ("fs/cgroup/memory/memory.limit_in_bytes", NUMBERS),
];

/// Whatever the files hold, the machine that they describe is consistent, and threads can be placed.
pub fn host_files(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    heap::within(4 << 20, || match input.below(4) {
        0 => tree(input),
        1 => capabilities(input),
        _ => cpu_list(&input.text(LISTS)),
    })
}

fn cpu_list(text: &str) -> bool {
    let Ok(cpus) = parse_cpu_list(text).inspect_err(assert_plain) else { return false };
    assert!((1..=8192).contains(&cpus.len()) && cpus.iter().all(|&cpu| cpu < 8192));
    assert_eq!(parse_cpu_list(&format_cpu_list(&cpus)).unwrap(), cpus);
    true
}

fn capabilities(input: &mut Input) -> bool {
    let status = input.text(&["Name:\t*\nCapEff:\t#\n", "CapEff:\t4000\n*", "*"]);
    let map = input.text(&["0 0 4294967295\n", "# # #\n", "*"]);
    let may = may_lock_anything(&status, Some(&map));
    assert!(!may || status.contains("CapEff:") && map.contains("4294967295"));
    may
}

fn tree(input: &mut Input) -> bool {
    let root = tempfile::tempdir().unwrap();
    for _ in 0..input.below(FILES.len()) {
        let (name, forms) = input.pick(FILES);
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, input.text(forms)).unwrap();
    }
    cgroups(input, root.path());

    let allowed: Vec<_> = (0..=input.below(4)).map(|_| input.below(6)).collect();
    let Ok(machine) = Topology::from_sysfs(root.path(), &allowed).inspect_err(assert_plain) else {
        return false;
    };
    assert!(machine.cpus().is_sorted_by(|a, b| a.id < b.id));
    let mut listed: Vec<_> = (machine.nodes().iter())
        .flat_map(|node| node.cpus.iter().map(|&cpu| (cpu, node.id)))
        .collect();
    listed.sort_unstable();
    assert!(machine.cpus().iter().map(|cpu| (cpu.id, cpu.node)).eq(listed));

    let (count, near) = (input.below(8), machine.node_of_rdma_device("rxe0"));
    let placement = machine.place(count, near.or(input.pick(&[None, Some(0)])), None).unwrap();
    assert_eq!(placement.cpus().len(), count);
    assert!(placement.cpus().iter().all(|cpu| allowed.contains(cpu)));
    placement.warnings().iter().for_each(assert_plain);
    true
}

/// Joining one more cgroup can only tighten a limit.
fn cgroups(input: &mut Input, root: &Path) {
    let forms = ["0::/job\n", "0::/job/*\n", "#:cpu,cpuacct:/*\n", "#:memory:/job\n", "*:*:*"];
    // Without `..`, every path stays inside the tree.
    let [one, other] = [(); 2].map(|()| input.text(&forms).replace("..", "."));
    let both = format!("{one}\n{other}");
    if let Some(quota) = cpu_quota(root, &one) {
        assert!(quota.is_finite() && cpu_quota(root, &both).is_some_and(|it| it <= quota));
    }
    if let Some(limit) = memory_limit(root, &one) {
        assert!(memory_limit(root, &both).is_some_and(|it| it <= limit));
    }
}
