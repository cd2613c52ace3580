//! Runs on the RDMA devices that `WEFT_TEST_DEVICES` names: `rxe0,rxe1`, or just one.

use std::collections::BTreeMap;
use std::process::Command;

use crate::process::{Weft, turn};
use crate::{ATOMIC_TESTS, TESTS};

/// Receiver-not-ready, as sent and as received, and the retries for it running out.
const NOT_READY: [&str; 3] = ["send_rnr_err", "rcvd_rnr_err", "retry_rnr_exceeded_err"];

/// The server's device and the client's.
fn devices() -> [String; 2] {
    let names =
        std::env::var("WEFT_TEST_DEVICES").expect("WEFT_TEST_DEVICES must name the devices");
    let (server, client) = names.split_once(',').unwrap_or((&names, &names));
    [server, client].map(str::to_owned)
}

/// Runs a test with `--verify` between the two devices, and returns the client's `test_info`.
fn verify_over_rc(test: &str, flags: &str) -> serde_json::Value {
    let [server, client] = devices();
    let (server, port) = Weft::serve(&format!("{test} -d {server}"), "127.0.0.1");
    let flags = format!("{flags} -d {client} --verify -n 30 --out_json");
    let mut json = Weft::run(&format!("{test} {flags} -p {port} 127.0.0.1")).json();
    assert_eq!(server.wait().status, Some(0), "{test} {flags}");
    assert_eq!(json["results"]["n_iterations"], 30);
    assert_eq!(json["test_info"]["Connection_type"], "RC");
    json["test_info"].take()
}

/// A device's counters, which `rdma` prints as names and values in turn.
fn counters(device: &str) -> BTreeMap<String, u64> {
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
    for test in TESTS.iter().filter(|test| !test.starts_with("notify")) {
        let before = devices.each_ref().map(|device| counters(device));
        let (server, port) = Weft::serve(&format!("{test} -d {}", devices[0]), "127.0.0.1");
        let flags = format!("-d {} --verify -a -n 5 --out_json", devices[1]);
        let client = Weft::run(&format!("{test} {flags} -p {port} 127.0.0.1"));
        client.assert_all_sizes(5);
        assert_eq!(server.wait().status, Some(0), "{test}");
        let info = &client.json()["test_info"];
        let ran_on = [&info["transport"], &info["Connection_type"], &info["Device"]];
        assert_eq!(ran_on, ["verbs", "RC", &devices[1]]);

        let mut packets = 0;
        for (device, before) in devices.iter().zip(before) {
            let after = counters(device);
            let rise = |name: &str| after[name] - before[name];
            assert!(rise("sent_pkts") > 0 && rise("rcvd_pkts") > 0, "{test}, {device}: {after:?}");
            assert_eq!(NOT_READY.map(rise), [0; 3], "{test}, {device}: {NOT_READY:?}");
            packets += rise("rcvd_pkts");
        }
        // Five times the largest size alone, at the largest MTU.
        assert!(packets >= 5 * (8 << 20) / 4096, "{test}: only {packets} packets crossed");
    }
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn verbs_is_chosen_where_there_is_a_device() {
    let (_turn, [device, _]) = (turn(), devices());
    let info = Weft::run("info").stdout;
    assert!(info.contains(&format!("{device} port 1")) && info.contains("verbs, with"), "{info}");
    let json = Weft::run("tag_lat --local -n 20 --out_json").json();
    assert_eq!(json["test_info"]["transport"], "verbs", "{json}");
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn atomics_verify_over_rc_in_both_domains() {
    let _turn = turn();
    for test in ATOMIC_TESTS {
        let depth = if test == "atomic_bw" { "-t 8" } else { "" };
        for domain in ["cpu", "nic"] {
            for kind in ["FETCH_AND_ADD", "CMP_AND_SWAP"] {
                let info = verify_over_rc(test, &format!("--atomics {domain} -A {kind} {depth}"));
                assert_eq!([&info["atomic_domain"], &info["atomic_type"]], [domain, kind]);
            }
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn notified_puts_verify_over_rc_by_every_method() {
    let _turn = turn();
    let cases = [
        ("notify_lat", "poll", "--counters resized"),
        ("notify_lat", "nic", "-s 20000 --completion delivery"),
        ("notify_lat", "flush-send", ""),
        ("notify_bw", "poll", "-t 8"),
        ("notify_bw", "nic", "-t 8 --counters resized"),
        ("notify_bw", "flush-send", "-t 8"),
    ];
    for (test, method, flags) in cases {
        let info = verify_over_rc(test, &format!("--notify-method {method} {flags}"));
        assert_eq!(info["notify_method"], method);
    }
}
