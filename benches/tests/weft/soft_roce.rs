//! Runs on the RDMA devices that `WEFT_TEST_DEVICES` names: `rxe0,rxe1`, or just one.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use crate::hosts::filtered;
use crate::process::{Ended, Weft, assert_client_gives_up, turn};

/// Receiver-not-ready, as sent and as received, and the retries for it running out.
const NOT_READY: [&str; 3] = ["send_rnr_err", "rcvd_rnr_err", "retry_rnr_exceeded_err"];

/// The server's device and the client's.
fn devices() -> [String; 2] {
    let names =
        std::env::var("WEFT_TEST_DEVICES").expect("WEFT_TEST_DEVICES must name the devices");
    let (server, client) = names.split_once(',').unwrap_or((&names, &names));
    [server, client].map(str::to_owned)
}

/// A server on the first device, which serves one client after another.
pub struct Server {
    pub test: &'static str,
    port: u16,
    _weft: Weft,
}

impl Server {
    pub fn start(test: &'static str, flags: &str) -> Self {
        let arguments = format!("{test} {flags} --persist -d {}", devices()[0]);
        let (_weft, port) = Weft::serve(&arguments, "127.0.0.1");
        Self { test, port, _weft }
    }

    /// Runs a client with `--verify` on the second device. It succeeds only if the server does.
    #[track_caller]
    pub fn verify(&self, flags: &str) -> Ended {
        self.verify_over("RC", flags)
    }

    /// The same, where the link must turn out to be of this kind.
    #[track_caller]
    pub fn verify_over(&self, kind: &str, flags: &str) -> Ended {
        let ended = self.start_client(flags).wait();
        let info = &ended.json()["test_info"];
        let ran_on = [&info["transport"], &info["Connection_type"], &info["Device"]];
        assert_eq!(ran_on, ["verbs", kind, &devices()[1]]);
        assert_eq!(ended.header("Connection type"), Some(kind));
        ended
    }

    /// Starts a client with `--verify` on the second device.
    pub fn start_client(&self, flags: &str) -> Weft {
        let (Self { test, port, .. }, [_, device]) = (self, devices());
        // On a busy host, an emulated CPU can be slow to set up.
        let flags = format!("{flags} -d {device} --verify --timeout 60 --out_json -p {port}");
        Weft::start(&format!("{test} {flags} 127.0.0.1"))
    }
}

/// A device's counters, which `rdma` prints as names and values in turn.
pub fn counters(device: &str) -> BTreeMap<String, u64> {
    let mut command = Command::new("rdma");
    let output = command.args(["stat", "show", "link", &format!("{device}/1")]).output();
    let output = output.expect("rdma, from iproute2, must be installed");
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let words = Vec::from_iter(text.split_whitespace());
    words.chunks_exact(2).filter_map(|pair| Some((pair[0].into(), pair[1].parse().ok()?))).collect()
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn messages_writes_and_reads_verify_over_rc_and_never_find_the_receiver_unready() {
    let (_turn, devices) = (turn(), devices());
    // Inline, eager and announced messages, and accesses of one packet and of many.
    let runs = [
        ("tag_lat", "-s 2", 2),
        ("send_lat", "-s 8193", 8193),
        ("tag_bw", "-s 8K -r 2", 8 << 10),
        ("send_bw", "-s 2M -t 2 -r 2", 2 << 20),
        ("write_lat", "-s 2", 2),
        ("write_bw", "-s 1M -t 2", 1 << 20),
        ("read_lat", "-s 2", 2),
        ("read_bw", "-s 1M -t 2", 1 << 20),
    ];
    let mut before = devices.each_ref().map(|device| counters(device));
    for (test, flags, size) in runs {
        let json = Server::start(test, "").verify(&format!("{flags} -n 3")).json();
        assert_eq!([&json["results"]["MsgSize"], &json["results"]["n_iterations"]], [size, 3]);

        let mut packets = 0;
        for (device, before) in devices.iter().zip(&mut before) {
            let after = counters(device);
            let rise = |name: &str| after[name] - before[name];
            assert!(rise("sent_pkts") > 0 && rise("rcvd_pkts") > 0, "{test}, {device}: {after:?}");
            assert_eq!(NOT_READY.map(rise), [0; 3], "{test}, {device}: {NOT_READY:?}");
            packets += rise("rcvd_pkts");
            *before = after;
        }
        // The measured iterations alone, at the largest MTU.
        assert!(packets >= 3 * size / 4096, "{test}: only {packets} packets crossed");
    }
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn verbs_is_chosen_where_there_is_a_device() {
    let (_turn, [device, _]) = (turn(), devices());
    let ended = Weft::run("info");
    let info = &ended.stdout;
    assert!(info.contains(&format!("{device} port 1")) && info.contains("verbs, with"), "{info}");
    assert_eq!(["rdma-core", "RDMA device", "RDMA driver"].map(|it| ended.obstacle(it)), [None; 3]);
    // Without shared memory, as between hosts.
    let run = "tag_lat --local -n 20 --out_json";
    let json = filtered(run, &[libc::SYS_memfd_create], libc::EPERM).json();
    assert_eq!(json["test_info"]["transport"], "verbs", "{json}");
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn three_ranks_verify_all_to_all_over_rc_and_ud() {
    let (_turn, [device, _]) = (turn(), devices());
    for kind in ["RC", "UD"] {
        let flags = format!("-d {device} -c {kind} -s 9K -n 10 -r 4 --verify --timeout 60");
        let json = crate::ranks::run(3, &format!("alltoall {flags}")).json();
        assert_eq!(json["test_info"]["Connection_type"], kind);
        assert_eq!(json["results"]["n_iterations"], 60);
    }
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn atomics_verify_over_rc_in_both_domains() {
    let _turn = turn();
    let cases = [
        ("atomic_lat", "", [("cpu", "FETCH_AND_ADD"), ("nic", "CMP_AND_SWAP")]),
        ("atomic_bw", "-t 8", [("cpu", "CMP_AND_SWAP"), ("nic", "FETCH_AND_ADD")]),
    ];
    for (test, depth, manners) in cases {
        let server = Server::start(test, "");
        for (domain, kind) in manners {
            let json = server.verify(&format!("--atomics {domain} -A {kind} {depth} -n 30")).json();
            let info = &json["test_info"];
            assert_eq!([&info["atomic_domain"], &info["atomic_type"]], [domain, kind]);
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn notified_puts_verify_over_rc_by_every_method() {
    let _turn = turn();
    let cases = [
        ("notify_lat", ["--counters resized", "-s 20000 --completion delivery", ""]),
        ("notify_bw", ["-t 8", "-t 8 --counters resized", "-t 8"]),
    ];
    for (test, flags) in cases {
        let server = Server::start(test, "");
        for (method, flags) in ["poll", "nic", "flush-send"].into_iter().zip(flags) {
            let json = server.verify(&format!("--notify-method {method} {flags} -n 30")).json();
            assert_eq!(json["test_info"]["notify_method"], method);
        }
    }
}

/// A stopped server's NIC goes on serving reads, so only its silence shows.
#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn the_client_of_a_killed_or_stopped_server_gives_up_in_time_over_rc() {
    let (_turn, [server, client]) = (turn(), devices());
    let (server, client) = (format!("-d {server}"), format!("-d {client} -s 64 --timeout 3"));
    assert_client_gives_up("tag_lat", [&server, &client], libc::SIGKILL, Duration::ZERO);
    assert_client_gives_up("read_bw", [&server, &client], libc::SIGSTOP, Duration::from_secs(3));
}
