//! Runs that succeed, on TCP, and what they report.

use std::net::TcpStream;

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use weftline_topology::Topology;

use crate::process::{Ended, Weft, turn};
use crate::{ATOMIC_TESTS, TESTS};

pub fn local(arguments: &str) -> Ended {
    Weft::run(&format!("{arguments} --local --transport tcp --out_json"))
}

/// The words of the table's heading and of its first row.
fn table(ended: &Ended) -> (String, Vec<f64>) {
    let mut lines = ended.stdout.lines().skip_while(|line| !line.contains("#bytes"));
    let heading = Vec::from_iter(lines.next().unwrap().split_whitespace()).join(" ");
    (heading, lines.next().unwrap().split_whitespace().map(|cell| cell.parse().unwrap()).collect())
}

fn assert_row_matches(row: &[f64], results: &Value, keys: &[&str]) {
    assert_eq!(row.len(), keys.len());
    for (cell, key) in row.iter().zip(keys) {
        assert!((cell - results[key].as_f64().unwrap()).abs() < 0.006, "{key}: {cell}, {results}");
    }
}

#[test]
fn every_test_verifies_at_every_size() {
    let _turn = turn();
    for test in TESTS {
        local(&format!("{test} --verify -a -n 3")).assert_all_sizes(3);
    }
}

#[test]
fn every_test_verifies_odd_sizes_at_shallow_depths() {
    let _turn = turn();
    for test in TESTS {
        for (size, tx, rx) in [(1, "-t 1", "-r 1"), (8193, "-t 7", "-r 3")] {
            let tx = if test.ends_with("bw") { tx } else { "" };
            let rx = if test.starts_with("send") || test.starts_with("tag") { rx } else { "" };
            let json = local(&format!("{test} --verify -s {size} -n 300 {tx} {rx}")).json();
            assert_eq!(json["results"]["n_iterations"], 300, "{test}");
        }
    }
}

#[test]
fn every_test_runs_two_threads_a_side() {
    let _turn = turn();
    for test in TESTS.iter().chain(&ATOMIC_TESTS) {
        let json = local(&format!("{test} --verify --threads 2 -n 20")).json();
        assert_eq!(json["results"]["n_iterations"], 40, "{test}");
        assert_eq!(json["test_info"]["cores"].as_array().unwrap().len(), 2, "{test}");
    }
}

#[test]
fn every_test_runs_for_a_duration() {
    let _turn = turn();
    for test in TESTS.iter().chain(&ATOMIC_TESTS) {
        let json = local(&format!("{test} -D 0.1")).json();
        assert!(json["results"]["n_iterations"].as_u64().unwrap() > 0, "{test}");
    }
}

#[test]
fn a_passive_server_outlasts_its_timeout_while_the_client_gets_on() {
    let _turn = turn();
    assert_eq!(local("read_bw -D 3.5 --timeout 2").json()["results"]["MsgSize"], 65536);
}

#[test]
fn latency_has_perftests_columns_and_keys() {
    let _turn = turn();
    let ended = local("tag_lat -n 200");
    let (json, (heading, row)) = (ended.json(), table(&ended));
    let columns = "#bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] \
                   t_stdev[usec] 99% percentile[usec] 99.9% percentile[usec]";
    assert_eq!(heading, columns);
    let keys =
        "MsgSize n_iterations t_min t_max t_typical t_avg t_stdev percentile_99 percentile_99.9";
    assert_row_matches(&row, &json["results"], &Vec::from_iter(keys.split(' ')));
    assert_eq!(row[..2], [2.0, 200.0]);
    assert!([0.0, row[2], row[4], row[7], row[8], row[3]].is_sorted(), "{row:?}");
    assert!(json.get("all_results").is_none());
}

#[test]
fn bandwidth_has_perftests_columns_and_keys() {
    let _turn = turn();
    let ended = local("send_bw -n 200");
    let (json, (heading, row)) = (ended.json(), table(&ended));
    assert_eq!(heading, "#bytes #iterations BW peak[MiB/sec] BW average[MiB/sec] MsgRate[Mpps]");
    let keys = ["MsgSize", "n_iterations", "BW_peak", "BW_average", "MsgRate"];
    assert_row_matches(&row, &json["results"], &keys);
    let [peak, average, rate] = [2, 3, 4].map(|key| json["results"][keys[key]].as_f64().unwrap());
    assert!(peak >= average && (rate * 1e6 / 16.0 / average - 1.0).abs() < 1e-9, "{json}");

    let expected = json!({
        "format_version": 1, "unreliable": false, "test": "send_bw", "transport": "tcp", "io": "io_uring",
        "fallback_reason": null, "Device": null, "Connection_type": "TCP",
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(json["test_info"].get(key), Some(value), "{key}");
    }
}

#[test]
fn local_gives_the_client_the_second_half_of_the_cores() {
    let _turn = turn();
    let topology = Topology::discover().unwrap();
    let (first, last) = (topology.allowed()[0], topology.allowed().last().unwrap());
    let json = local(&format!("tag_lat -n 10 --cores {first},{last}")).json();
    assert_eq!(json["test_info"]["cores"], json!([last]));
}

#[test]
fn a_server_takes_its_parameters_from_the_client() {
    let _turn = turn();
    for (ip, host) in [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "localhost"), ("::1", "::1")] {
        let (server, port) = Weft::serve("write_bw --out_json", ip);
        let flags = "--transport tcp --verify -s 1K -n 50 --out_json";
        let client = Weft::run(&format!("write_bw {flags} -p {port} {host}")).json();
        let server = server.wait().json();
        for json in [client, server] {
            assert_eq!([&json["results"]["MsgSize"], &json["results"]["n_iterations"]], [1024, 50]);
            assert_eq!(json["test_info"]["verify"], true);
        }
    }
}

#[test]
fn a_client_waits_for_a_server_that_starts_late() {
    let _turn = turn();
    // Bound but not listening, it keeps the port for the server and refuses the client.
    let holder = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    holder.set_reuse_address(true).unwrap();
    holder.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let port = holder.local_addr().unwrap().as_socket().unwrap().port();
    let client =
        Weft::start(&format!("send_lat -n 10 --transport tcp --out_json -p {port} 127.0.0.1"));
    std::thread::sleep(std::time::Duration::from_millis(300));
    let server = Weft::run(&format!("send_lat --bind 127.0.0.1 -p {port} --timeout 10"));
    assert_eq!(client.wait().json()["results"]["n_iterations"], 10);
    assert_eq!(server.status, Some(0));
}

#[test]
fn a_check_that_the_port_is_open_does_not_end_the_server() {
    let _turn = turn();
    let (server, port) = Weft::serve("tag_lat --transport tcp", "127.0.0.1");
    drop(TcpStream::connect(("127.0.0.1", port)).unwrap());
    let json = Weft::run(&format!("tag_lat -n 10 --out_json -p {port} 127.0.0.1")).json();
    assert_eq!(json["test_info"]["fallback_reason"], Value::Null);
    assert_eq!(server.wait().status, Some(0));
}
