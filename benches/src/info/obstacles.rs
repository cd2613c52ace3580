//! What on this host keeps Weftline from its best, each with what it costs and its remedy.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use weftline_topology::{Topology, locked_memory_limit};
use weftline_verbs::{Choice, Error, Library, Port};

use super::{list, probes};

const MIB: u64 = 1 << 20;
/// The locked memory that the engine's defaults fit in, and that `-a` on verbs fits in.
const LOCKED_FOR_DEFAULTS: u64 = 8 * MIB;
const LOCKED_FOR_ALL_SIZES: u64 = 64 * MIB;
const ENOUGH_DESCRIPTORS: u64 = 4096;
const CAP_SYS_PTRACE: u32 = 19;

/// A short name, and one sentence.
pub type Obstacle = (&'static str, String);

/// Every obstacle, given the host's RDMA ports and why io_uring and shared memory cannot be used.
pub fn find(
    topology: &Topology,
    ports: &Result<Vec<Port>, Error>,
    no_ring: Option<&str>,
    no_shm: Option<&str>,
) -> Vec<Obstacle> {
    let has_port = ports.as_ref().is_ok_and(|ports| !ports.is_empty());
    let others = [
        ("io_uring", no_ring.map(|reason| format!("TCP runs on epoll: {reason}"))),
        (
            "shared memory",
            no_shm.map(|reason| format!("links within this host use verbs or TCP: {reason}")),
        ),
        ("locked memory", locked_memory_limit().and_then(|limit| locked_memory(limit, has_port))),
        ("descriptors", descriptors()),
        ("mbind", memory_policy()),
        ("process reads", cross_process_reads()),
        ("cpuset", cpuset(topology)),
        ("CPU quota", cpu_quota(topology)),
    ];
    let mut found = rdma(ports, Path::new("/"));
    found.extend(others.into_iter().filter_map(|(name, text)| Some((name, text?))));
    found
}

pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.flat_map(|entry| entry.file_name().into_string()));
    names.sort();
    names
}

/// libibverbs leaves out a device that it cannot use, so the kernel's list under `root` is read too.
fn rdma(ports: &Result<Vec<Port>, Error>, root: &Path) -> Vec<Obstacle> {
    let devices = names_in(&root.join("sys/class/infiniband"));
    let mut found = device_nodes(root);
    match ports {
        Err(error @ Error::Library(_)) => found.push(("rdma-core", error.to_string())),
        Err(_) if devices.is_empty() || !found.is_empty() => {}
        Err(Error::NoDevice) => {
            let text = format!(
                "the kernel has {}, but libibverbs finds none; install the package \
                 ibverbs-providers, and load ib_uverbs",
                devices.join(", ")
            );
            found.push(("RDMA driver", text));
        }
        Err(error) => found.push(("RDMA device", error.to_string())),
        Ok(ports) => found.extend(ports.iter().filter(|port| !port.active).map(port_down)),
    }
    if devices.is_empty() && ports.is_err() {
        let text = "there is no RDMA device, so links to other hosts use TCP; load the NIC's driver, or \
                    add a Soft-RoCE device with rdma link add rxe0 type rxe netdev INTERFACE";
        found.push(("RDMA device", text.to_owned()));
    }
    found
}

/// Why `choice` gave `error` and no port. An obstacle knows the cause better, where there is one.
pub fn explain(error: &Error, choice: &Choice) -> String {
    let mut ports = Library::system().and_then(Library::ports);
    if let Ok(ports) = &mut ports {
        ports.retain(|port| {
            choice.device.as_ref().is_none_or(|name| *name == port.device)
                && choice.port.is_none_or(|number| number == port.number)
        });
        if ports.is_empty() || ports.iter().any(|port| port.active) {
            return error.to_string();
        }
    }
    let first = rdma(&ports, Path::new("/")).into_iter().next();
    first.map_or_else(|| error.to_string(), |(_, text)| text)
}

fn device_nodes(root: &Path) -> Vec<Obstacle> {
    let names = names_in(&root.join("sys/class/infiniband_verbs"));
    let closed = names.iter().filter(|name| name.starts_with("uverbs")).filter_map(|name| {
        let node = root.join("dev/infiniband").join(name);
        let error = fs::File::options().read(true).write(true).open(&node).err()?;
        let remedy = match error.kind() {
            ErrorKind::NotFound => "pass it into the container, as with --device /dev/infiniband",
            _ => "give this user read and write access, with chmod or a udev rule",
        };
        Some(("device node", format!("cannot open {}: {error}; {remedy}", node.display())))
    });
    closed.collect()
}

fn port_down(port: &Port) -> Obstacle {
    let remedy = match port.ethernet {
        true => "check its cable, and bring its interface up with ip link set",
        false => "check its cable, and that a subnet manager such as opensm runs",
    };
    ("port down", format!("{} port {} carries no traffic; {remedy}", port.device, port.number))
}

fn locked_memory(limit: u64, has_port: bool) -> Option<String> {
    let cost = match limit {
        ..LOCKED_FOR_DEFAULTS => "verbs needs up to 8 MiB by default, and io_uring counts too",
        LOCKED_FOR_DEFAULTS..LOCKED_FOR_ALL_SIZES if has_port => {
            "large messages on verbs need more"
        }
        _ => return None,
    };
    Some(format!("the limit is {} KiB, but {cost}; raise it with ulimit -l", limit >> 10))
}

fn descriptors() -> Option<String> {
    let limit = probes::descriptor_limit().filter(|&limit| limit < ENOUGH_DESCRIPTORS)?;
    Some(format!(
        "the limit is {limit}, and each peer takes one and each TCP link up to two; \
         raise it with ulimit -n"
    ))
}

fn memory_policy() -> Option<String> {
    let error = probes::bind_memory().err()?;
    let remedy = match error.raw_os_error() {
        Some(libc::ENOSYS) => "use a kernel with NUMA, or allow it in the seccomp profile",
        _ => "allow it in the seccomp profile, which in Docker takes --cap-add SYS_NICE",
    };
    Some(format!("it is refused ({error}), so memory lands wherever its thread runs; {remedy}"))
}

fn cross_process_reads() -> Option<String> {
    let (cause, remedy) = match probes::read_a_process() {
        Err(error) => (
            format!("process_vm_readv is refused ({error})"),
            "allow it in the seccomp profile, which in Docker takes --cap-add SYS_PTRACE",
        ),
        Ok(()) => {
            let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?;
            let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
            let remedy = yama_remedy(scope.trim(), &status)?;
            (format!("kernel.yama.ptrace_scope is {}", scope.trim()), remedy)
        }
    };
    Some(format!(
        "{cause}, so shared memory copies a large message twice unless its buffer is from a pool; \
         {remedy}"
    ))
}

/// `None` if Yama lets a process with this `/proc/self/status` read its user's other processes.
fn yama_remedy(scope: &str, status: &str) -> Option<&'static str> {
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    match scope {
        "0" => None,
        "3" => Some("set it to 0 at the next boot"),
        _ if effective.is_some_and(|set| set & (1 << CAP_SYS_PTRACE) != 0) => None,
        _ => Some("set it to 0 with sysctl, or grant CAP_SYS_PTRACE"),
    }
}

fn cpuset(topology: &Topology) -> Option<String> {
    let (allowed, online) = (topology.allowed(), topology.cpus().len());
    (allowed.len() < online).then(|| {
        format!(
            "this process may use {} of {online} CPUs ({}), and more pollers than that take turns; \
             widen the cpuset, or the mask given to taskset",
            allowed.len(),
            list(allowed)
        )
    })
}

fn cpu_quota(topology: &Topology) -> Option<String> {
    let quota = topology.cpu_quota().filter(|&quota| quota < topology.allowed().len() as f64)?;
    Some(format!(
        "the cgroup may use {quota:.2} CPUs, and each poller spins on a whole one or is throttled; \
         raise cpu.max, which in Docker is --cpus"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_libibverbs_misses_is_traced_to_its_cause() {
        let root = tempfile::tempdir().unwrap();
        let add = |path: &str| fs::create_dir_all(root.path().join(path)).unwrap();
        let assert_found = |name: &str, words: &str| {
            let found = rdma(&Err(Error::NoDevice), root.path());
            assert!(
                matches!(&found[..], [it] if it.0 == name && it.1.contains(words)),
                "{found:?}"
            );
        };
        assert_found("RDMA device", "rdma link add");
        add("sys/class/infiniband/mlx5_0");
        assert_found("RDMA driver", "mlx5_0");
        add("sys/class/infiniband_verbs/uverbs0");
        assert_found("device node", "--device /dev/infiniband");
    }

    #[test]
    fn the_usual_lock_limit_is_an_obstacle_only_with_a_device() {
        let cases = [(8 * MIB, false), (8 * MIB, true), (64 * MIB, true), (MIB, false)];
        let found = cases.map(|(limit, has_port)| locked_memory(limit, has_port).is_some());
        assert_eq!(found, [false, true, false, true]);
    }

    #[test]
    fn the_capability_overrides_yama_below_its_last_level() {
        let blocked = |status| ["0", "1", "2", "3"].map(|it| yama_remedy(it, status).is_some());
        assert_eq!(blocked("CapEff:\t0000000000000000\n"), [false, true, true, true]);
        assert_eq!(blocked("CapEff:\t0000000000080000\n"), [false, false, false, true]);
    }
}
