//! A run that cannot go on exits with 1, says why on both sides, and leaves nothing behind.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use serde_json::json;

use crate::process::{Weft, assert_client_gives_up, eventually, tell, turn};
use crate::{ATOMIC_TESTS, TESTS};

/// A live process's parent.
fn parent_of(process: &str) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|&state| state != "Z").and_then(|_| fields.next()?.parse().ok())
}

#[test]
fn the_client_of_a_killed_server_exits_within_a_second() {
    let _turn = turn();
    for test in TESTS.iter().chain(&ATOMIC_TESTS) {
        assert_client_gives_up(test, ["", "--transport tcp"], libc::SIGKILL, Duration::ZERO);
    }
}

#[test]
fn the_client_of_a_stopped_server_exits_within_a_second_of_its_timeout() {
    let (_turn, timeout) = (turn(), Duration::from_millis(500));
    for test in TESTS.iter().chain(&ATOMIC_TESTS) {
        assert_client_gives_up(test, ["", "--transport tcp --timeout 0.5"], libc::SIGSTOP, timeout);
    }
}

#[test]
fn a_killed_client_fails_its_server() {
    let _turn = turn();
    let (server, port) = Weft::serve("write_bw", "127.0.0.1");
    let mut client = Weft::start(&format!("write_bw --transport tcp -D 600 -p {port} 127.0.0.1"));
    client.await_header();
    drop(client);
    server.wait().assert_failed(1, "the client at 127.0.0.1:");
}

#[test]
fn the_local_server_does_not_outlive_a_killed_parent() {
    let _turn = turn();
    let mut parent = Weft::start("tag_lat --local --transport tcp -D 600");
    parent.await_header();
    let names =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|it| it.file_name().into_string());
    let children = Vec::from_iter(names.filter(|name| parent_of(name) == Some(parent.child.id())));
    assert_eq!(children.len(), 1);
    drop(parent);
    eventually("the server to exit", || parent_of(&children[0]).is_none().then_some(()));
}

#[test]
fn an_absent_peer_times_out() {
    // The local port of a connection is taken, and nothing listens on it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let port = connection.local_addr().unwrap().port();
    let client = Weft::run(&format!("tag_lat --timeout 0.2 -p {port} 127.0.0.1"));
    client.assert_failed(1, &format!("cannot reach a server at 127.0.0.1 port {port}"));
    Weft::run("tag_lat --timeout 0.2 --bind 127.0.0.1 -p 0").assert_failed(1, "no client came");
}

#[test]
fn a_port_that_is_not_wefts_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let client = Weft::start(&format!("tag_lat -p {port} 127.0.0.1"));
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"220 ready\r\n").unwrap();
    client.wait().assert_failed(1, "is not weft");
    Weft::run(&format!("tag_lat --timeout 0.2 -p {port} 127.0.0.1")).assert_failed(1, "is silent");
    Weft::run(&format!("tag_lat --local -p {port}")).assert_failed(1, "cannot listen on 127.0.0.1");
}

#[test]
fn different_tests_fail_on_both_sides() {
    let (server, port) = Weft::serve("tag_lat", "127.0.0.1");
    let client = Weft::run(&format!("read_bw -p {port} 127.0.0.1"));
    for side in [client, server.wait()] {
        side.assert_failed(1, "the server runs tag_lat and the client read_bw");
    }
}

#[test]
fn a_server_refuses_a_plan_that_is_out_of_bounds() {
    let cases = [
        ("threads", json!(0), "--threads must be"),
        ("sizes", json!([1_u64 << 40]), "half of this host's"),
        ("test", json!("\u{1b}[2J"), "name the same test"),
        ("manner", json!({ "counters": "fixed" }), "--counters does not apply"),
        ("manner", json!({ "recv_delay": u64::MAX }), "--recv-delay must be"),
        ("quota", json!(null), "makes no sense"),
    ];
    for (key, value, words) in cases {
        let mut plan = json!({
            "test": "tag_bw", "sizes": [8], "quota": { "count": 1 }, "threads": 1,
            "verify": false, "manner": {}, "transport": "tcp", "timeout": { "secs": 10, "nanos": 0 },
        });
        plan[key] = value;
        let (server, port) = Weft::serve("tag_bw", "127.0.0.1");
        let _stream = tell(port, &json!({ "hello": { "plan": plan, "address": "" } }));
        server.wait().assert_failed(1, words);
    }
}

#[test]
fn a_device_that_is_missing_is_never_replaced() {
    Weft::run("tag_lat --local -d no_such_device").assert_failed(1, "cannot use verbs");
}

#[test]
fn a_json_file_that_cannot_be_made_fails_before_the_run() {
    let ended = Weft::run("tag_lat --local --out_json_file missing/out.json");
    ended.assert_failed(1, "missing/out.json");
    assert_eq!(ended.stdout, "");
}
