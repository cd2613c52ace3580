//! Runs on the RDMA devices that `WEFT_TEST_DEVICES` names: `rxe0,rxe1`, or just one.

use std::collections::BTreeMap;
use std::process::Command;

use crate::TESTS;
use crate::process::{Weft, turn};

/// Receiver-not-ready, as sent and as received, and the retries for it running out.
const NOT_READY: [&str; 3] = ["send_rnr_err", "rcvd_rnr_err", "retry_rnr_exceeded_err"];

/// The server's device and the client's.
fn devices() -> [String; 2] {
    let names =
        std::env::var("WEFT_TEST_DEVICES").expect("WEFT_TEST_DEVICES must name the devices");
    let (server, client) = names.split_once(',').unwrap_or((&names, &names));
    [server, client].map(str::to_owned)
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
fn every_test_verifies_over_rc_and_never_finds_the_receiver_unready() {
    let (_turn, devices) = (turn(), devices());
    for test in TESTS {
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
