//! `weft survey` has figures or a reason for every transport.

use serde_json::Value;

use crate::hosts::filtered;
use crate::info::{refusing_port, without_rdma};
use crate::process::{Ended, Weft, turn};

const SURVEY: &str = "survey -D 0.02 --timeout 60";

/// Checks which of shm, RC, UD and TCP work, and gives the reasons of the others.
#[track_caller]
fn assert_works(json: &Value, expected: [bool; 4]) -> Vec<String> {
    let rows = json["transports"].as_array().unwrap();
    let kinds = Vec::from_iter(rows.iter().map(|row| &row["Connection_type"]));
    assert_eq!((&json["format_version"], kinds.len()), (&1.into(), 4));
    assert_eq!(kinds, ["SHM", "RC", "UD", "TCP"]);
    for (row, works) in rows.iter().zip(expected) {
        assert_eq!([row["works"] == true, row["reason"].is_null()], [works; 2], "{row}");
        for key in ["t_typical", "percentile_99", "MsgRate", "BW_average"] {
            assert_eq!(row["results"][key].as_f64() > Some(0.0), works, "{key}: {row}");
        }
    }
    rows.iter().filter_map(|row| Some(row["reason"].as_str()?.to_owned())).collect()
}

fn figures_of(ended: &Ended, name: &str) -> Vec<f64> {
    let line = ended.stdout.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

#[test]
fn the_table_and_the_json_have_the_same_figures_and_reasons() {
    let _turn = turn();
    let ended = without_rdma(&format!("{SURVEY} --io epoll --out_json"));
    let json = ended.json();
    let reasons = assert_works(&json, [true, false, false, true]);
    assert!(reasons[0].contains("install rdma-core"), "{reasons:?}");
    assert!(ended.stdout.contains(&format!("verbs RC, verbs UD: {}", reasons[0])), "{ended:?}");
    assert_eq!(json["transports"][3]["io"], "epoll");
    for (name, row) in [("shm ", 0), ("tcp ", 3)] {
        let keys = ["t_typical", "percentile_99", "MsgRate", "BW_average"];
        let exact = keys.map(|key| json["transports"][row]["results"][key].as_f64().unwrap());
        let shown = figures_of(&ended, name);
        let agree = shown.iter().zip(exact).all(|(a, b)| (a - b).abs() <= b / 100.0 + 1e-6);
        assert!(shown.len() == 4 && agree, "{shown:?}, {exact:?}");
    }
}

#[test]
fn a_transport_whose_test_fails_has_that_tests_reason() {
    let _turn = turn();
    let ended = filtered(&format!("{SURVEY} --out_json"), &[libc::SYS_memfd_create], libc::EPERM);
    let rows = &ended.json()["transports"];
    assert!(rows[0]["reason"].as_str().unwrap().contains("memfd_create"), "{ended:?}");
    assert_eq!([&rows[0]["works"], &rows[3]["works"]], [false, true]);
}

#[test]
fn a_host_is_surveyed_on_what_its_server_allows() {
    let _turn = turn();
    let (_server, port) = Weft::serve("serve --transport tcp", "127.0.0.1");
    let ended = Weft::run(&format!("{SURVEY} --json -p {port} 127.0.0.1"));
    assert_eq!(ended.status, Some(0), "{ended:?}");
    let json = serde_json::from_str(&ended.stdout).unwrap();
    let reasons = assert_works(&json, [false, false, false, true]);
    assert!(reasons.iter().all(|it| it.contains("the server's flags require tcp")), "{reasons:?}");

    let (_server, port) = Weft::serve("read_lat --persist", "127.0.0.1");
    let ended = Weft::run(&format!("{SURVEY} -p {port} 127.0.0.1"));
    ended.assert_failed(1, "no transport works");
    assert!(ended.stdout.contains("read_lat"), "{ended:?}");
}

#[test]
fn bad_input_is_one_line_and_no_table() {
    let (_socket, port) = refusing_port();
    let absent = format!("survey --timeout 0.2 -p {port} 127.0.0.1");
    let cases = [
        ("survey -D 0", 2, "0.001"),
        ("survey --timeout 0", 2, "0.1"),
        ("survey --cores 0", 2, "two CPUs"),
        ("survey -p 5", 2, "<HOST>"),
        ("survey --frob", 2, "weft survey --help"),
        ("survey -d nonesuch", 1, "cannot use verbs"),
        ("survey --cores 8000-8001", 1, "8000"),
        ("survey --out_json_file no/such/file", 1, "no/such/file"),
        (&absent, 1, "cannot reach"),
    ];
    for (arguments, status, words) in cases {
        let ended = Weft::run(arguments);
        ended.assert_failed(status, words);
        assert_eq!((ended.stderr.lines().count(), &*ended.stdout), (1, ""), "{ended:?}");
    }
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn every_transport_works_where_there_is_a_device() {
    let _turn = turn();
    let devices = std::env::var("WEFT_TEST_DEVICES").expect("WEFT_TEST_DEVICES names the devices");
    let device = devices.rsplit(',').next().unwrap();
    let ended = Weft::run(&format!("{SURVEY} -d {device} --out_json"));
    println!("{}", ended.stdout);
    assert_works(&ended.json(), [true; 4]);
    assert_eq!(ended.json()["transports"][2]["Device"], device);
}
