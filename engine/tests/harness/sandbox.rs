//! A process with network and mount namespaces of its own, and hosts made inside them.
//!
//! Nothing that a test does to addresses, routes or mounts in here reaches the real host.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use weftline::{Builder, Context};

use super::{A, B, Fabric, Pair, alone, open_one};

const IS_INSIDE: &str = "WEFT_TEST_SANDBOX";

/// Runs `body` in a process that is root in namespaces of its own.
#[track_caller]
pub fn sandboxed(fabric: Fabric, body: impl FnOnce()) {
    alone(|| {
        if std::env::var_os(IS_INSIDE).is_none() {
            restart_under_unshare(&["--net", "--mount"]);
        }
        shell("ip link set lo up");
        body();
        if let Some(network) = fabric.network() {
            assert_eq!(network.take_violations(), [""; 0]);
        }
    });
}

/// A process that has threads cannot enter a user namespace, so it starts afresh.
pub fn restart_under_unshare(namespaces: &[&str]) -> ! {
    let error = Command::new("unshare")
        .args(permitted_flags(namespaces))
        .arg(std::env::current_exe().unwrap())
        .args(std::env::args_os().skip(1))
        .env(IS_INSIDE, "1")
        .exec();
    panic!("cannot run unshare: {error}");
}

/// Any user may have a user namespace on most hosts, and root does without one on the others.
fn permitted_flags<'a>(namespaces: &[&'a str]) -> Vec<&'a str> {
    let mut refusals = Vec::new();
    for flags in [[&["--map-root-user"], namespaces].concat(), namespaces.to_vec()] {
        let tried = Command::new("unshare").args(&flags).arg("true").output();
        let tried = tried.expect("this test needs unshare; install the package util-linux");
        if tried.status.success() {
            return flags;
        }
        refusals.push(String::from_utf8_lossy(&tried.stderr).trim().to_owned());
    }
    panic!(
        "this test needs namespaces, and is refused them ({refusals:?}); run it as root, or allow \
         user namespaces (user.max_user_namespaces, kernel.apparmor_restrict_unprivileged_userns)"
    );
}

/// Runs commands that must succeed, in the calling thread's namespaces.
#[track_caller]
pub fn shell(script: &str) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let ran = Command::new("sh").args(["-ec", script]).env("PATH", path).output().unwrap();
    let complaint = String::from_utf8_lossy(&ran.stderr);
    assert!(ran.status.success(), "{script:?} failed: {complaint:?}; ip and tc are in iproute2");
}

#[track_caller]
fn assert_inside() {
    assert!(std::env::var_os(IS_INSIDE).is_some(), "call this inside `sandboxed`");
}

/// Hides a directory of the host under an empty one.
#[track_caller]
pub fn cover(directory: &str) {
    assert_inside();
    let (path, kind) = (std::ffi::CString::new(directory).unwrap(), c"tmpfs".as_ptr());
    // SAFETY: the strings end in zeroes, and tmpfs needs no options.
    let status = unsafe { libc::mount(kind, path.as_ptr(), kind, 0, std::ptr::null()) };
    assert_eq!(status, 0, "cannot cover {directory}: {}", std::io::Error::last_os_error());
}

/// Two network namespaces, for sides A and B, joined by a veth pair whose ends are named `wire`.
///
/// What either sends by its routing table 7 leaves on the wire, and nobody takes it.
pub struct Hosts([File; 2]);

impl Hosts {
    pub const IPS: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

    pub fn new() -> Self {
        assert_inside();
        let hosts = Self([A, B].map(|_| {
            // SAFETY: it moves only this thread, and touches no memory.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
            File::open("/proc/thread-self/ns/net").unwrap()
        }));
        let a = format!("/proc/{}/fd/{}", std::process::id(), hosts.0[A].as_raw_fd());
        // The high index lists it after any interface that a test adds.
        hosts.run(B, &format!("ip link add wire index 99 type veth peer name wire netns {a}"));
        for side in [A, B] {
            let ip = Self::IPS[side];
            let commands = format!(
                "link set lo up
                 link set wire up
                 address add {ip}/24 dev wire noprefixroute
                 route add 192.0.2.0/24 dev wire quickack 1
                 neighbour add 192.0.2.7 lladdr 02:00:00:00:00:07 dev wire
                 route add default via 192.0.2.7 table 7"
            );
            hosts.run(side, &format!("echo '{commands}' | ip -batch -"));
        }
        hosts
    }

    /// Moves this thread to a host. The threads and sockets that it makes there stay there.
    pub fn enter(&self, side: usize) {
        // SAFETY: it moves only this thread, and the descriptor is open.
        assert_eq!(unsafe { libc::setns(self.0[side].as_raw_fd(), libc::CLONE_NEWNET) }, 0);
    }

    #[track_caller]
    pub fn run(&self, side: usize, script: &str) {
        self.enter(side);
        shell(script);
    }

    /// Sets a value under `/proc/sys/net/ipv4`.
    #[track_caller]
    pub fn set(&self, side: usize, name: &str, value: &str) {
        self.enter(side);
        std::fs::write(format!("/proc/sys/net/ipv4/{name}"), value).unwrap();
    }

    /// From now on a host's packets vanish, if they pass this selector of `ip rule`.
    #[track_caller]
    pub fn lose(&self, side: usize, selector: &str) {
        self.run(side, &format!("ip rule add pref 7 {selector} lookup 7"));
    }

    /// Undoes one [`lose`](Self::lose) on each host.
    #[track_caller]
    pub fn heal(&self) {
        [A, B].into_iter().for_each(|side| self.run(side, "ip rule delete pref 7"));
    }

    /// Opens a context that listens on its host's end of the wire.
    #[track_caller]
    pub fn open(&self, side: usize, builder: Builder) -> Context {
        self.enter(side);
        open_one(builder.listen((Self::IPS[side], 0)))
    }

    #[track_caller]
    pub fn pair(&self, builder: impl Fn(usize) -> Builder) -> Pair {
        let [a, b] = [A, B].map(|side| self.open(side, builder(side)));
        let to_a = b.endpoint().insert(&a.endpoint().address()).unwrap();
        let to_b = a.endpoint().insert(&b.endpoint().address()).unwrap();
        Pair { a, b, to_a, to_b }
    }
}
