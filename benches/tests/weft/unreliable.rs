//! `--unreliable`, on UDP.

use std::time::Duration;

use crate::process::{Weft, assert_client_gives_up, turn};

const FLAGS: &str = "--unreliable --transport tcp --out_json";

#[test]
fn all_sizes_verify_and_stop_at_the_mtu() {
    let _turn = turn();
    let runs = [
        ("send_lat", "io_uring", ""),
        ("send_lat", "epoll", "--completion transmit --threads 2"),
        ("send_bw", "io_uring", "--completion transmit -t 2"),
        ("send_bw", "epoll", ""),
    ];
    for (test, io, more) in runs {
        let ended =
            Weft::run(&format!("{test} --local {FLAGS} -a -n 10 --verify --io {io} {more}"));
        let json = ended.json();
        let info = &json["test_info"];
        assert_eq!([&info["Connection_type"], &info["io"], &info["peer_io"]], ["UDP", io, io]);
        assert_eq!((info["unreliable"].as_bool(), ended.header("MTU")), (Some(true), Some("8192")));
        let rows = json["all_results"].as_array().unwrap();
        let sizes = Vec::from_iter(rows.iter().map(|row| row["MsgSize"].as_u64().unwrap()));
        assert_eq!(sizes, Vec::from_iter((1..=13).map(|power| 1 << power)));
        let sent = 10 * info["threads"].as_u64().unwrap();
        assert!(rows.iter().all(|row| row["n_sent"] == sent && row["n_lost"].is_u64()), "{json}");
    }
}

#[test]
fn the_default_size_falls_to_the_mtu_and_a_named_one_is_refused() {
    let _turn = turn();
    let json = Weft::run(&format!("send_bw --local {FLAGS} -n 5")).json();
    assert_eq!([&json["results"]["MsgSize"], &json["results"]["n_lost"]], [8192, 0]);
    let ended = Weft::run(&format!("send_lat --local {FLAGS} -s 8193"));
    ended.assert_failed(1, "--size 8193 is above the MTU, which holds 8192 bytes");
}

#[test]
fn what_a_slow_server_drops_is_reported() {
    let _turn = turn();
    // Far more than its socket holds, in far less time than it would need.
    let ended = Weft::run(&format!("send_bw --local {FLAGS} -n 5000 --recv-delay 1000 --verify"));
    let json = ended.json();
    let (row, lost) = (&json["results"], json["results"]["n_lost"].as_u64().unwrap());
    assert!((1..5000).contains(&lost) && row["n_iterations"] == 5000, "{row}");
    let printed = ended.stdout.lines().find(|line| line.starts_with(" 8192 ")).unwrap();
    let percent = format!("{:.3}", row["loss_percent"].as_f64().unwrap());
    assert_eq!(Vec::from_iter(printed.split_whitespace())[5..], [&lost.to_string(), &percent]);
    assert!(ended.stdout.contains("#lost"), "{ended:?}");
}

#[test]
fn a_client_gives_up_on_a_server_that_answers_nothing() {
    let _turn = turn();
    let flags = ["", "--unreliable --transport tcp --timeout 1"];
    assert_client_gives_up("send_lat", flags, libc::SIGSTOP, Duration::from_millis(1500));
}
