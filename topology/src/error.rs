//! What can go wrong, each as one sentence that names the cause and the remedy.

use std::io;

use crate::cpu_list::format_cpu_list;

/// Why discovery, placement, pinning or allocation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Huge pages were required.
    #[error(
        "cannot put {len} bytes on 2 MiB huge pages: {cause}; reserve more with sysctl vm.nr_hugepages"
    )]
    HugePages {
        /// The bytes that were asked for.
        len: usize,
        /// The kernel's answer.
        cause: std::io::Error,
    },
    /// The text is not a CPU list.
    #[error("{text:?} is not a CPU list: {reason}; write numbers and ranges, such as 0-3,8")]
    CpuList {
        /// The start of the text.
        text: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// A set of CPUs that must have a member has none.
    #[error("there is no CPU to run on; name at least one that is online")]
    NoCpus,
    /// A named CPU is absent or offline.
    #[error("CPU {cpu} does not exist or is offline; choose from {}", format_cpu_list(.online))]
    UnknownCpu {
        /// The CPU that was named.
        cpu: usize,
        /// The CPUs that are online.
        online: Vec<usize>,
    },
    /// A named CPU is outside the cgroup's cpuset.
    #[error(
        "CPU {cpu} is outside this process's cpuset; choose from {}, or widen the cpuset",
        format_cpu_list(.permitted)
    )]
    ForbiddenCpu {
        /// The CPU that was named.
        cpu: usize,
        /// The CPUs that the cgroup permits.
        permitted: Vec<usize>,
    },
    /// More threads were asked for than one placement holds.
    #[error("cannot place {count} threads; ask for {limit} at most")]
    TooManyThreads {
        /// The number asked for.
        count: usize,
        /// The most that one placement holds.
        limit: usize,
    },
    /// The kernel refused to move the thread.
    #[error(
        "cannot run this thread on CPU {}: {cause}; choose CPUs that are online and in this \
         process's cpuset",
        format_cpu_list(.cpus)
    )]
    Pin {
        /// The CPUs asked for.
        cpus: Vec<usize>,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// The kernel would not say where this process may run.
    #[error("cannot learn which CPUs this process may use: {0}; permit the affinity system calls")]
    Affinity(io::Error),
    /// The size is more than the machine or the cgroup has.
    #[error(
        "cannot allocate {len} bytes: this process can have {limit} at most; ask for less, or \
         give it more memory"
    )]
    TooLarge {
        /// The size asked for, in bytes.
        len: usize,
        /// The machine's memory or the cgroup's limit, in bytes.
        limit: u64,
    },
    /// The kernel could not map or back the memory.
    #[error("cannot allocate {len} bytes: {cause}; ask for less, or raise the memory limits")]
    Allocate {
        /// The size asked for, in bytes.
        len: usize,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// libhwloc could not describe the machine.
    #[error("hwloc cannot describe this machine: {0}; build without the hwloc feature")]
    Hwloc(String),
}
