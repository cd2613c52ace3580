//! On a host that forbids or limits something, `info` names it and a run goes on by other means.

use std::os::unix::process::CommandExt;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::Value;
use weftline_topology::{Topology, pin_current_thread};
use weftline_verbs::Library;

use crate::process::{Ended, Weft, turn};

const CAP_IPC_LOCK: u64 = 14;

/// Runs `weft` from a new thread, whose restrictions it inherits.
pub fn confined(arguments: &str, restrict: impl FnOnce() + Send) -> Ended {
    let run = || {
        restrict();
        Weft::run(arguments)
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// Runs `weft` under a seccomp filter that answers each of `calls` with `errno`.
pub fn filtered(arguments: &str, calls: &[i64], errno: i32) -> Ended {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let (answer, machine) = (SeccompAction::Errno(errno as u32), std::env::consts::ARCH);
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, answer, machine.try_into().unwrap());
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    confined(arguments, || seccompiler::apply_filter(&program).unwrap())
}

/// Runs `weft` with a resource limit, and without the capability that lifts the one on locking.
fn limited(arguments: &str, resource: libc::__rlimit_resource_t, most: u64) -> Ended {
    let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
    // SAFETY: both calls change only the new process, and are safe between fork and exec. The first
    // fails for a user, who has no capability to lose.
    let restrict = move || match unsafe {
        libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK, 0_u64, 0_u64, 0_u64);
        libc::setrlimit(resource, &limit)
    } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    // SAFETY: as above.
    Weft::start_with(arguments, |command| _ = unsafe { command.pre_exec(restrict) }).wait()
}

#[track_caller]
fn assert_fell_back_to_epoll(ended: &Ended, remedy: &str) {
    let info = &ended.json()["test_info"];
    assert_eq!([&info["io"], &info["peer_io"]], ["epoll"; 2]);
    assert_eq!(ended.header("I/O"), Some("epoll"));
    assert_eq!(ended.header("I/O reason"), info["io_fallback_reason"].as_str());
    assert!(ended.header("I/O reason").unwrap().contains(remedy), "{ended:?}");
    assert_eq!(ended.stderr.matches("weft: warning: TCP runs on epoll").count(), 1, "{ended:?}");
}

const RUN: &str = "tag_bw --local --transport tcp --verify -n 20 --threads 2 --out_json";

#[test]
fn where_the_kernel_refuses_io_uring_epoll_stands_in_unless_it_is_required() {
    let _turn = turn();
    let cases = [
        (libc::EPERM, "seccomp"),
        (libc::ENOSYS, "seccomp"),
        (libc::EINVAL, "Linux 6.1"),
        (libc::ENOMEM, "ulimit -l"),
    ];
    for (errno, remedy) in cases {
        let run = |arguments| filtered(arguments, &[libc::SYS_io_uring_setup], errno);
        let info = run("info --transport tcp");
        info.assert_obstacle("io_uring", &["epoll", remedy]);
        assert!(info.stdout.contains("tcp, on epoll"), "{info:?}");
        assert_fell_back_to_epoll(&run(RUN), remedy);
        run("tag_lat --local --io io_uring").assert_failed(1, remedy);
        run("tag_lat --bind 127.0.0.1 -p 0 --io io_uring").assert_failed(1, remedy);
    }
}

#[test]
fn a_low_limit_on_locked_memory_is_named_and_stops_no_run() {
    let _turn = turn();
    let [info, run] = ["info", RUN].map(|it| limited(it, libc::RLIMIT_MEMLOCK, 4096));
    info.assert_obstacle("locked memory", &["4 KiB", "ulimit -l"]);
    // Only some kernels count a ring against the limit.
    match info.obstacle("io_uring") {
        Some(_) => assert_fell_back_to_epoll(&run, "ulimit -l"),
        None => assert_eq!(run.json()["test_info"]["io"], "io_uring"),
    }
}

#[test]
fn a_low_descriptor_limit_is_named() {
    let info = |most| limited("info", libc::RLIMIT_NOFILE, most);
    info(64).assert_obstacle("descriptors", &["64", "ulimit -n"]);
    assert_eq!(info(4096).obstacle("descriptors"), None);
}

#[test]
fn forbidden_memory_calls_are_named_and_stop_no_run() {
    let _turn = turn();
    let run = |it| filtered(it, &[libc::SYS_mbind, libc::SYS_process_vm_readv], libc::EACCES);
    let info = run("info");
    info.assert_obstacle("mbind", &["os error 13", "seccomp"]);
    info.assert_obstacle("process reads", &["process_vm_readv", "os error 13", "seccomp"]);
    assert_eq!(info.obstacle("io_uring"), None);
    assert_eq!(run(RUN).json()["test_info"]["io_fallback_reason"], Value::Null);
    let json = run("tag_bw --local --verify -s 1M -n 4 --out_json").json();
    assert_eq!(json["test_info"]["transport"], "shm");
}

#[test]
fn where_memory_cannot_be_shared_auto_goes_on_and_says_why_it_is_on_tcp() {
    let _turn = turn();
    let run = |it| filtered(it, &[libc::SYS_memfd_create], libc::EPERM);
    let info = run("info");
    info.assert_obstacle("shared memory", &["os error 1", "memfd_create"]);
    assert!(info.stdout.contains("not shm, which is unavailable"), "{info:?}");
    run("tag_lat --local --transport shm").assert_failed(1, "cannot use shared memory");

    let ended = run("tag_lat --local -n 10 --out_json");
    let info = &ended.json()["test_info"];
    let has_device = Library::system().and_then(Library::ports).is_ok();
    assert_ne!(info["transport"], "shm");
    assert_eq!(info["fallback_reason"].is_string(), info["transport"] == "tcp", "{info}");
    assert_eq!(ended.stderr.contains("runs on TCP"), has_device && info["transport"] == "tcp");
}

#[test]
fn a_missing_rdma_core_is_named() {
    let _turn = turn();
    // The loader stops at the first file of that name.
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("libibverbs.so.1"), "").unwrap();
    let run = |arguments| {
        Weft::start_with(arguments, |it| _ = it.env("LD_LIBRARY_PATH", directory.path())).wait()
    };
    run("info").assert_obstacle("rdma-core", &["libibverbs.so.1", "install rdma-core"]);
    let ended = run("send_lat --local --unreliable -n 10 --out_json");
    assert_eq!(ended.json()["test_info"]["transport"], "tcp");
    assert!(ended.header("Fallback reason").unwrap().contains("rdma-core"), "{ended:?}");
}

#[test]
fn a_cpuset_is_named() {
    let topology = Topology::discover().unwrap();
    let info = confined("info", || pin_current_thread(topology.allowed()[0]).unwrap());
    match topology.cpus().len() {
        1 => assert_eq!(info.obstacle("cpuset"), None),
        online => info.assert_obstacle("cpuset", &[&format!("1 of {online} CPUs"), "widen"]),
    }
}
