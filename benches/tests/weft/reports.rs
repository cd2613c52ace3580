//! A report tells the truth: of when the receiver had the last byte, and of what really ran.

use serde_json::{Value, json};

use crate::process::{Ended, Weft, turn};
use crate::runs::local;

/// What the server and the client printed, after a run with these flags on each.
fn both_sides(test: &str, server: &str, client: &str) -> [Ended; 2] {
    let (server, port) = Weft::serve(&format!("{test} {server} --out_json"), "127.0.0.1");
    let client = Weft::run(&format!("{test} {client} --out_json -p {port} 127.0.0.1"));
    [server.wait(), client]
}

#[test]
fn the_clock_stops_when_a_slow_receiver_has_the_last_byte() {
    let _turn = turn();
    // Each run fits in the socket's buffers or the posted receives, so the sender is done at once.
    for flags in ["send_bw -s 8", "tag_bw -s 8 -r 1", "tag_bw -s 20K --verify", "send_bw -r 2"] {
        let ended = local(&format!("{flags} -n 50 --recv-delay 2000"));
        let rate = ended.json()["results"]["MsgRate"].as_f64().unwrap() * 1e6;
        assert!(rate <= 500.0, "{flags}: {rate} messages a second, at 2 ms each");
        assert_eq!(ended.header("Receive delay"), Some("2000 usec"));
    }
}

#[test]
fn a_slow_receiver_is_part_of_each_round_trip_and_is_no_stall() {
    let _turn = turn();
    let json = local("tag_lat -n 1 --recv-delay 700000 --timeout 0.5").json();
    assert!(json["results"]["t_min"].as_f64().unwrap() >= 350_000.0, "{json}");
}

#[test]
fn a_timed_run_on_a_slow_path_does_not_warm_up_for_long() {
    let _turn = turn();
    // A thousand of these trips would outlast the harness's patience.
    let json = local("tag_lat -D 0.1 --recv-delay 200000").json();
    // The server's delay may start before the client's clock does.
    assert!(json["results"]["t_max"].as_f64().unwrap() >= 10_000.0, "{json}");
}

#[test]
fn where_the_sides_flags_differ_both_report_what_ran() {
    let _turn = turn();
    let server = "--io epoll -s 4K -n 7 --completion match --threads 2 --verify --recv-delay 10";
    let sides = both_sides("tag_bw", server, "-s 100 -n 40 -r 9");
    for (side, [io, peer_io]) in sides.iter().zip([["epoll", "io_uring"], ["io_uring", "epoll"]]) {
        let json = side.json();
        let expected = json!({
            "transport": "tcp", "io": io, "peer_io": peer_io, "io_fallback_reason": null,
            "completion": "inject", "threads": 1, "verify": false, "recv_delay": 10,
        });
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(json["test_info"].get(key), Some(value), "{key}");
        }
        let ran = ["MsgSize", "n_iterations", "rx_depth"].map(|key| &json["results"][key]);
        assert_eq!(ran, [100, 40, 9]);
        assert_eq!([side.header("I/O"), side.header("Peer's I/O")], [Some(io), Some(peer_io)]);
    }
}

#[test]
fn local_requires_the_same_io_of_both_sides() {
    let _turn = turn();
    for io in ["epoll", "io_uring"] {
        let ended = Weft::run(&format!("read_bw --local --io {io} --verify -n 50 --out_json"));
        let info = &ended.json()["test_info"];
        assert_eq!([&info["transport"], &info["io"], &info["peer_io"]], ["tcp", io, io]);
        assert_eq!((&info["io_fallback_reason"], ended.header("Peer's I/O")), (&Value::Null, None));
    }
}
