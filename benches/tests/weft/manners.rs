//! Completion levels, atomics and ways to notify, on TCP: each verifies, and is reported as it ran.

use std::process::Command;

use serde_json::{Value, json};

use crate::process::turn;
use crate::runs::local;
use crate::{ATOMIC_TESTS, TESTS};

/// Each setting's key in the JSON, and its name in the header.
const SETTINGS: [(&str, &str); 5] = [
    ("completion", "Completion"),
    ("atomic_type", "Atomic type"),
    ("atomic_domain", "Atomic domain"),
    ("notify_method", "Notify method"),
    ("counters", "Counters"),
];

/// Runs with `--verify`, and returns the settings on which the header and the JSON agree.
fn verified(arguments: &str) -> Value {
    let ended = local(&format!("{arguments} --verify -n 200"));
    let json = ended.json();
    assert_eq!(json["results"]["n_iterations"], 200, "{arguments}");
    let settings = SETTINGS.into_iter().filter_map(|(key, name)| {
        let shown = ended.header(name);
        assert_eq!(json["test_info"].get(key), Some(&json!(shown)), "{arguments}: {key}");
        Some((key, shown?))
    });
    settings.collect()
}

#[test]
fn every_level_verifies_where_it_has_a_meaning() {
    let _turn = turn();
    for test in TESTS.iter().filter(|test| !test.starts_with("read")) {
        let has_receives = test.starts_with("send") || test.starts_with("tag");
        let levels = ["inject", "transmit", "delivery"].into_iter();
        for level in levels.chain(has_receives.then_some("match")) {
            let ran = verified(&format!("{test} -s 100 --completion {level}"));
            assert_eq!(ran["completion"], level, "{test}");
        }
    }
}

#[test]
fn a_test_reports_the_defaults_that_it_uses_and_no_others() {
    let _turn = turn();
    assert_eq!(verified("read_lat"), json!({}));
    assert_eq!(verified("write_lat"), json!({ "completion": "inject" }));
    let atomic = json!({ "atomic_type": "FETCH_AND_ADD", "atomic_domain": "cpu" });
    assert_eq!(verified("atomic_lat"), atomic);
    let notify = json!({ "completion": "inject", "notify_method": "poll", "counters": "fixed" });
    assert_eq!(verified("notify_lat"), notify);
}

#[test]
fn a_touched_stream_is_reported_as_one() {
    let _turn = turn();
    for test in ["send_bw -s 13", "tag_bw -s 64K"] {
        let json = local(&format!("{test} --touch -n 200")).json();
        assert_eq!(json["test_info"]["touch"], true, "{test}");
        assert_eq!(json["results"]["n_iterations"], 200, "{test}");
    }
}

#[test]
fn both_atomics_fetch_the_right_values() {
    let _turn = turn();
    for test in ATOMIC_TESTS {
        for (flag, kind) in [("-A ", "FETCH_AND_ADD"), ("--atomic_type=", "CMP_AND_SWAP")] {
            assert_eq!(verified(&format!("{test} {flag}{kind}"))["atomic_type"], kind);
        }
    }
}

#[test]
fn resized_counters_and_flush_send_verify() {
    let _turn = turn();
    for test in ["notify_lat", "notify_lat -s 20000", "notify_bw -s 8", "notify_bw -s 20000 -t 7"] {
        assert_eq!(verified(&format!("{test} --counters resized"))["counters"], "resized");
        let ran = verified(&format!("{test} --notify-method flush-send"));
        assert_eq!(ran, json!({ "completion": "inject", "notify_method": "flush-send" }));
    }
}

#[test]
fn compare_notify_has_a_row_for_each_way_to_notify() {
    let _turn = turn();
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/compare-notify"));
    command.args(["--rounds", "2", env!("CARGO_BIN_EXE_weft"), "--transport", "tcp", "-n", "20"]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let rows = Vec::from_iter(text.lines().skip(2).map(|it| Vec::from_iter(it.split_whitespace())));
    let names = Vec::from_iter(rows.iter().map(|row| row[..2].join(" ")));
    assert_eq!(names, ["flush-send -", "poll fixed", "poll resized"]);
    assert!(rows[2][2..].iter().all(|cell| cell.parse::<f64>().is_ok()), "{text}");
}
