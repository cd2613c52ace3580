//! Every test of two sides, on shared memory.

use std::time::Duration;

use serde_json::json;

use crate::process::{Ended, Weft, assert_client_gives_up, turn};
use crate::{ATOMIC_TESTS, TESTS};

#[track_caller]
fn verified(arguments: &str) -> Ended {
    let ended = Weft::run(&format!("{arguments} --local --transport shm --verify --out_json"));
    assert_eq!(ended.json()["test_info"]["transport"], "shm", "{arguments}");
    ended
}

#[test]
fn every_test_verifies_at_every_size() {
    let _turn = turn();
    for test in TESTS {
        verified(&format!("{test} -a -n 3")).assert_all_sizes(3);
    }
}

#[test]
fn long_runs_verify_in_every_manner() {
    let _turn = turn();
    let odd = TESTS.map(|test| format!("{test} -s 8193 --threads 2 -n 150"));
    let atomics =
        ATOMIC_TESTS.map(|it| [format!("{it} -n 300"), format!("{it} -n 300 -A CMP_AND_SWAP")]);
    let manners = [
        "send_bw -s 1K -r 3",
        "tag_lat --completion match",
        "tag_bw -s 100 --completion delivery",
        "write_lat --completion delivery",
        "write_bw -s 100 --completion transmit",
        "notify_lat --counters resized",
        "notify_bw -s 8 --counters resized",
        "notify_lat --notify-method flush-send",
        "notify_bw -s 8 --notify-method flush-send",
    ];
    let manners = manners.map(|flags| format!("{flags} -n 300"));
    for arguments in odd.iter().chain(atomics.as_flattened()).chain(&manners) {
        assert_eq!(verified(arguments).json()["results"]["n_iterations"], 300, "{arguments}");
    }
}

#[test]
fn it_is_chosen_on_one_host_and_reported() {
    let _turn = turn();
    let ended = Weft::run("tag_lat --local -n 10 --out_json");
    let expected = json!({
        "transport": "shm", "Connection_type": "SHM", "fallback_reason": null, "io": null, "Device": null,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(ended.json()["test_info"].get(key), Some(value), "{key}");
    }
    assert_eq!([ended.header("Transport"), ended.header("I/O")], [Some("shm"), None]);
    let info = Weft::run("info");
    assert!(info.stdout.contains("on this host    shm"), "{info:?}");
    assert_eq!(info.obstacle("shared memory"), None);
}

#[test]
fn a_server_that_requires_it_refuses_datagrams() {
    let (server, port) = Weft::serve("send_lat --transport shm", "127.0.0.1");
    let client = Weft::run(&format!("send_lat --unreliable -p {port} 127.0.0.1"));
    for side in [client, server.wait()] {
        side.assert_failed(1, "--unreliable does not run on shm");
    }
}

/// Accesses to a mapped window go on succeeding without the server.
#[test]
fn the_client_of_a_killed_or_stopped_server_gives_up_in_time() {
    let (_turn, flags) = (turn(), ["", "--transport shm --timeout 0.5"]);
    for test in ["tag_bw", "write_bw", "atomic_lat"] {
        assert_client_gives_up(test, flags, libc::SIGKILL, Duration::ZERO);
        assert_client_gives_up(test, flags, libc::SIGSTOP, Duration::from_millis(500));
    }
}
