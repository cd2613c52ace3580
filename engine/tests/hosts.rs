//! The engine as a guest of its host: limits, signals, forks, NUMA nodes, and leaving nothing behind.
//!
//! These tests change or measure a whole process, so each runs in one of its own.

#[macro_use]
mod harness;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use harness::*;
use weftline_topology::{current_cpu, current_node, node_of_address};

suite! {
    on_strict_nics: [a_registration_that_the_lock_limit_refuses_is_explained],
    alone: [
        signals_have_no_effect,
        a_fork_has_no_effect,
        it_works_where_memory_policy_and_cross_process_reads_are_forbidden,
        pollers_that_share_one_cpu_are_warned_and_take_turns,
    ],
    with_processes: [
        the_defaults_work_with_8_mib_of_lockable_memory,
        with_64_kib_of_lockable_memory_tcp_works_and_verbs_says_why_not,
        rounds_of_open_connect_and_close_leave_nothing_behind,
        peers_that_come_and_go_leave_nothing_behind,
    ],
}

/// As `alone`, and one at a time: io_uring counts locked memory across a user's processes.
#[track_caller]
fn on_a_quiet_host(fabric: Fabric, body: impl FnOnce()) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    alone(|| {
        body();
        fabric.network().inspect(|network| assert_eq!(network.take_violations(), [""; 0]));
    });
}

/// Messages, a write and a read, each both short and long.
fn assert_works(pair: &mut Pair) {
    let (_window, remote) = pair.window(vec![0; LONG], Rights::READ | Rights::WRITE);
    for len in [8, LONG] {
        pair.assert_carries(len);
        pair.write(remote, 0, pattern(len, len));
        assert_bytes(&pair.read(remote, 0, len), &pattern(len, len));
    }
}

/// Root is exempt from the limit, so root becomes a user that has no other process.
fn become_a_user_who_may_lock(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as u64, rlim_max: bytes as u64 };
    // SAFETY: these calls change only this process's limits and identity.
    unsafe {
        assert_eq!(
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit),
            0,
            "ulimit -Hl is below {bytes} bytes"
        );
        if libc::geteuid() == 0 {
            assert_eq!(libc::setuid(61_000 + std::process::id() % 4000), 0);
            assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 1), 0);
        }
    }
}

fn the_defaults_work_with_8_mib_of_lockable_memory(fabric: Fabric) {
    on_a_quiet_host(fabric, || {
        become_a_user_who_may_lock(8 * MIB);
        let mut pair = Pair::open(fabric.builder(A), fabric.builder(B));
        assert_works(&mut pair);
        pair.assert_carries(MIB);
    });
}

fn with_64_kib_of_lockable_memory_tcp_works_and_verbs_says_why_not(fabric: Fabric) {
    on_a_quiet_host(fabric, || {
        become_a_user_who_may_lock(64 * KIB);
        let automatic = || Fabric::Tcp.mixed(A);
        let mut pair = Pair::open(automatic(), automatic());
        assert_works(&mut pair);
        let link = pair.link_up(A, pair.to_b).unwrap();
        assert_eq!(link.transport, Transport::Tcp);

        if fabric.transport() == Transport::Verbs {
            assert_blames_the_lock_limit(&link.passed_over[0].1);
            assert_verbs_blames_the_lock_limit(fabric, || ());
        }
    });
}

#[track_caller]
fn assert_blames_the_lock_limit(reason: &impl ToString) {
    assert_names(reason, &["cannot register", "iB on ", "64 KiB", "ulimit -l"]);
}

/// RC registers its buffers as a context opens, and UD at its first link. `refuse` is called just before.
fn assert_verbs_blames_the_lock_limit(fabric: Fabric, refuse: impl Fn()) {
    if fabric.is_native() {
        let endpoint = fabric.builder(A).open().unwrap();
        refuse();
        return assert_blames_the_lock_limit(&endpoint.token(0).unwrap().open().unwrap_err());
    }
    let mut mixed = Pair::open(fabric.mixed(A), fabric.mixed(B));
    refuse();
    let link = mixed.link_up(A, mixed.to_b).unwrap();
    assert_eq!(link.transport, Transport::Tcp);
    assert_blames_the_lock_limit(&link.passed_over[0].1);
    assert_works(&mut mixed);
    drop(mixed);

    let mut required = Pair::new(fabric);
    refuse();
    assert_blames_the_lock_limit(&required.link_up(A, required.to_b).unwrap_err());
}

/// A strict NIC locks nothing, so it is told to refuse as the kernel would.
fn a_registration_that_the_lock_limit_refuses_is_explained(fabric: Fabric) {
    on_a_quiet_host(fabric, || {
        become_a_user_who_may_lock(64 * KIB);
        // Before a UD queue pair is made, each end registers a few bytes to try the path.
        let (network, nth) = (fabric.network().unwrap(), if fabric.is_native() { 1 } else { 3 });
        assert_verbs_blames_the_lock_limit(fabric, || network.fail("reg_mr", nth));
    });
}

/// What an allocator, or AddressSanitizer's, may keep. One left by each of 200 rounds is far more.
const SPARE_MAPPINGS: usize = 40;

/// What the process holds.
#[derive(Clone, Copy, Debug)]
struct Holdings {
    descriptors: usize,
    threads: usize,
    mappings: usize,
    pinned_kib: usize,
    resident_kib: usize,
}

impl Holdings {
    fn now() -> Self {
        let entries = |path| std::fs::read_dir(path).unwrap().count();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let kib = |field| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
            line.trim_end_matches("kB").trim().parse().unwrap()
        };
        Self {
            descriptors: entries("/proc/self/fd"),
            threads: entries("/proc/self/task"),
            mappings: std::fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
            pinned_kib: kib("VmPin:"),
            resident_kib: kib("VmRSS:"),
        }
    }

    /// Calls `wait` until the process is back to these, give or take what the allocator keeps.
    #[track_caller]
    fn assert_regained(self, mut wait: impl FnMut()) {
        let start = Instant::now();
        loop {
            let now = Self::now();
            let exact = now.descriptors <= self.descriptors && now.threads <= self.threads;
            let near = now.mappings <= self.mappings + SPARE_MAPPINGS
                && now.resident_kib <= self.resident_kib + 8 * KIB;
            if exact && near && now.pinned_kib <= self.pinned_kib {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "the process held {self:?}, and now holds {now:?}");
            wait();
        }
    }
}

fn rounds_of_open_connect_and_close_leave_nothing_behind(fabric: Fabric) {
    let round = |index: usize| {
        let mut pair = Pair::new(fabric);
        match index % 4 {
            0 => assert_works(&mut pair),
            1 => _ = pair.linked(),
            2 => pair.assert_carries(8),
            // A closes first, and so never dials a port that B has given up.
            _ => pair.a.start_connect(pair.to_b).unwrap(),
        }
    };
    on_a_quiet_host(fabric, || {
        (0..4).for_each(round);
        let before = Holdings::now();
        (0..fabric.scale(1000, 16)).for_each(round);
        before.assert_regained(|| std::thread::sleep(MOMENT));
    });
}

fn peers_that_come_and_go_leave_nothing_behind(fabric: Fabric) {
    on_a_quiet_host(fabric, || {
        let mut all = vec![open_one(fabric.builder(B))];
        let address = all[0].endpoint().address();
        let visit = |all: &mut Vec<Context>| {
            all.push(open_one(fabric.builder(A)));
            let server = all[1].endpoint().insert(&address).unwrap();
            let send = all[1].send(server, vec![1; LONG]).post().unwrap();
            let recv = all[0].recv(Filter::untagged(), vec![0; LONG]).post().unwrap();
            all.finish(0, recv);
            all.finish(1, send);
            all.truncate(1);
        };
        (0..3).for_each(|_| visit(&mut all));
        all.poll_for(MOMENT * 4);
        let before = Holdings::now();
        (0..fabric.scale(200, 12)).for_each(|_| visit(&mut all));
        before.assert_regained(|| all.poll_for(MOMENT));
    });
}

fn signals_have_no_effect(fabric: Fabric) {
    extern "C" fn ignore(_: libc::c_int) {}
    on_a_quiet_host(fabric, || {
        // SAFETY: all zeroes is a valid action, without `SA_RESTART`, and the handler does nothing.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
        }
        static DONE: AtomicBool = AtomicBool::new(false);
        let pest = std::thread::spawn(move || {
            while !DONE.load(Ordering::Acquire) {
                for task in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let thread: libc::pid_t = task.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: it reaches only threads of this process, which handle it.
                    unsafe {
                        libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1)
                    };
                }
                std::thread::sleep(Duration::from_micros(fabric.scale(200, 5000)));
            }
        });
        for _ in 0..fabric.scale(20, 2) {
            let mut pair = Pair::new(fabric);
            assert_works(&mut pair);
            pair.assert_carries(MIB);
        }
        DONE.store(true, Ordering::Release);
        pest.join().unwrap();
    });
}

fn a_fork_has_no_effect(fabric: Fabric) {
    on_a_quiet_host(fabric, || {
        let mut pair = Pair::new(fabric);
        let (window, remote) = pair.attached(vec![0; LONG], Rights::READ);
        let recv = pair.recv(Tag(1), LONG);
        let lost = pair.a.recv(Filter::untagged().source(pair.to_b), vec![]).post();
        // SAFETY: the child only sleeps until it is killed, below or by its alarm.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(2 * PATIENCE.as_secs() as u32);
                loop {
                    libc::pause();
                }
            }
            child
        };
        assert!(child > 0);

        // A write after a fork must not move the parent off the pages that the NIC has.
        window.memory().write(0, &pattern(1, LONG)).unwrap();
        assert_bytes(&pair.read(remote, 0, LONG), &pattern(1, LONG));
        pair.send(Tag(1), pattern(2, LONG));
        assert_bytes(pair.finish(B, recv).data(), &pattern(2, LONG));
        assert_works(&mut pair);

        // Nor may the child's copies of the sockets keep a closed endpoint alive.
        let Pair { mut a, b, .. } = pair;
        drop(b);
        assert_eq!(a.failure(0, lost).kind(), ErrorKind::PeerLost);
        // SAFETY: the id is the child's until it is waited for.
        unsafe {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
    });
}

fn it_works_where_memory_policy_and_cross_process_reads_are_forbidden(fabric: Fabric) {
    on_a_quiet_host(fabric, || {
        let log = Log::capture();
        seccomp::forbid(&[
            libc::SYS_mbind,
            libc::SYS_get_mempolicy,
            libc::SYS_set_mempolicy,
            libc::SYS_move_pages,
            libc::SYS_process_vm_readv,
            libc::SYS_process_vm_writev,
        ]);
        let mut pair = Pair::new(fabric);
        assert_eq!(pair.a.pool(4, LONG).unwrap().available(), 4);
        assert_works(&mut pair);
        assert!(log.mentions("using the nearest memory"));
    });
}

fn pollers_that_share_one_cpu_are_warned_and_take_turns(fabric: Fabric) {
    on_a_quiet_host(fabric, || {
        let cpu = current_cpu().unwrap();
        let taskset = [
            "--all-tasks",
            "--cpu-list",
            "--pid",
            &cpu.to_string(),
            &std::process::id().to_string(),
        ];
        assert!(std::process::Command::new("taskset").args(taskset).status().unwrap().success());
        let endpoint = fabric.builder(A).contexts(2).open().unwrap();
        assert_eq!(endpoint.cores().unwrap(), [cpu, cpu], "they stay inside the allowed set");
        assert_warned_and_take_turns(&endpoint, "share");
    });
}

thread_local! {
    static YIELDS: Cell<usize> = const { Cell::new(0) };
}

/// Stands in for the C library's in this program, to count each thread's calls.
#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> libc::c_int {
    YIELDS.set(YIELDS.get() + 1);
    // SAFETY: the call takes no argument.
    unsafe { libc::syscall(libc::SYS_sched_yield) as libc::c_int }
}

/// The endpoint must warn, with `word`. Its two contexts must yield when idle, and stay on their
/// cores while they pass messages.
#[track_caller]
fn assert_warned_and_take_turns(endpoint: &Endpoint, word: &str) {
    assert_names(&endpoint.placement_warnings().unwrap().join("; "), &[word]);
    let myself = endpoint.insert(&endpoint.address()).unwrap();
    let threads = endpoint.spawn(move |context, _| {
        let before = YIELDS.get();
        (0..100).for_each(|_| _ = context.poll());
        assert!(YIELDS.get() > before + 50, "an idle poller does not yield");
        for round in 0..100 {
            let recv = context.recv(Filter::untagged(), vec![0]).post()?;
            context.inject(myself.context(1 - context.index()), &[round]).post()?;
            assert_eq!(context.wait(recv, PATIENCE)?.ok()?.data(), [round]);
        }
        Ok(current_cpu())
    });
    let ran_on: Vec<_> = threads.unwrap().join().unwrap().into_iter().flatten().collect();
    assert_eq!(ran_on, endpoint.cores().unwrap());
}

/// The quota is only written where the engine reads it. The guest has a real one.
#[test]
fn pollers_under_a_cpu_quota_are_warned_and_take_turns() {
    enter(module_path!(), "pollers_under_a_cpu_quota_are_warned_and_take_turns");
    sandboxed(Fabric::Tcp, || {
        cover("/sys/fs/cgroup");
        shell(
            "cd /sys/fs/cgroup; mkdir cpu
             echo 50000 100000 | tee cpu.max >cpu/cpu.max",
        );
        assert_warned_and_take_turns(&Fabric::Tcp.builder(A).contexts(2).open().unwrap(), "quota");
    });
}

#[test]
fn without_rdma_core_tcp_is_used_and_verbs_says_what_to_install() {
    enter(module_path!(), "without_rdma_core_tcp_is_used_and_verbs_says_what_to_install");
    sandboxed(Fabric::Tcp, || {
        // What the program itself needs is loaded by now.
        for directory in ["/usr", "/lib", "/lib64"] {
            if std::path::Path::new(directory).exists() {
                cover(directory);
            }
        }
        let mut pair = Pair::open(Fabric::Tcp.mixed(A), Fabric::Tcp.mixed(B));
        assert_works(&mut pair);
        let link = pair.link_up(A, pair.to_b).unwrap();
        assert_eq!(link.transport, Transport::Tcp);
        assert_names(&link.passed_over[0].1, &["libibverbs", "install rdma-core"]);
        let required = Fabric::Tcp.mixed(A).transports([Transport::Verbs]).open();
        assert_names(&required.unwrap_err(), &["libibverbs", "install rdma-core"]);
    });
}

mod guest {
    use super::*;

    /// Runs `body` in a process of its own, in a cgroup that has this setting.
    fn in_a_cgroup(file: &str, value: &str, body: impl FnOnce()) {
        const GROUP: &str = "/sys/fs/cgroup/weftline-test";
        let program = Program::new(|_| {
            std::fs::write(format!("{GROUP}/cgroup.procs"), "0").unwrap();
            body();
        });
        let make = format!(
            "echo +cpu +cpuset >/sys/fs/cgroup/cgroup.subtree_control
             mkdir {GROUP}; echo {value} >{GROUP}/{file}"
        );
        let undo =
            format!("rmdir {GROUP}; echo -cpu -cpuset >/sys/fs/cgroup/cgroup.subtree_control");
        let _group = Change::make(&make, &undo);
        program.start().assert_succeeds();
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn pollers_stay_inside_a_cpuset_and_a_core_outside_it_is_refused() {
        enter(module_path!(), "pollers_stay_inside_a_cpuset_and_a_core_outside_it_is_refused");
        in_a_cgroup("cpuset.cpus", "1", || {
            let endpoint = Fabric::Verbs.builder(A).contexts(2).open().unwrap();
            assert_eq!(endpoint.cores().unwrap(), [1, 1]);
            assert_warned_and_take_turns(&endpoint, "share");
            let outside = Fabric::Verbs.builder(A).cores([0]).open();
            let outside = outside.and_then(|endpoint| endpoint.token(0)?.open_pinned());
            assert_names(&outside.unwrap_err(), &["CPU 0", "cpuset"]);
        });
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn pollers_under_a_cpu_quota_are_warned_and_take_turns() {
        enter(module_path!(), "pollers_under_a_cpu_quota_are_warned_and_take_turns");
        in_a_cgroup("cpu.max", "150000 100000", || {
            let endpoint = Fabric::Verbs.builder(A).contexts(2).open().unwrap();
            assert_warned_and_take_turns(&endpoint, "quota");
        });
    }
}

#[test]
#[ignore = "needs two NUMA nodes: scripts/test runs it in the guest"]
fn two_nodes_each_contexts_pages_are_on_its_threads_node() {
    let topology = weftline_topology::Topology::discover().unwrap();
    let mut cores = topology.allowed().to_vec();
    cores.sort_by_key(|&cpu| topology.node_of_cpu(cpu));
    cores.dedup_by_key(|cpu| topology.node_of_cpu(*cpu));
    assert!(cores.len() >= 2, "this process may use only one node");

    // With every transport, so that the pools are registered where there is a device, and long ones shared.
    let endpoint = Fabric::Shm.mixed(A).contexts(2).cores(cores).open().unwrap();
    let threads = endpoint.spawn(|context, _| {
        let node = current_node().unwrap();
        assert_eq!(context.node(), Some(node));
        for len in [4 * KIB, 4 * MIB] {
            let (buffer, memory) = (context.pool(1, len)?.take().unwrap(), context.allocate(len)?);
            for offset in (0..len).step_by(4 * KIB) {
                assert_eq!(node_of_address(&buffer[offset]), Some(node));
                assert_eq!(node_of_address(memory.as_ptr().wrapping_add(offset)), Some(node));
            }
        }
        Ok(node)
    });
    let nodes = threads.unwrap().join().unwrap();
    assert_ne!(nodes[0], nodes[1]);
}
