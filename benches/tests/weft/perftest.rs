//! weft against Debian's perftest, and against itself over perftest's protocol.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::process::{Ended, Weft, eventually, turn};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Tool {
    Stock,
    /// weft, called by perftest's name.
    Ours,
    /// weft, with its own protocol.
    Plain,
}
use Tool::{Ours, Plain, Stock};

/// Starts a test and its flags on the server's device, or with a host on the client's.
fn start(tool: Tool, line: &str, port: u16, host: &str) -> Weft {
    let names = std::env::var("WEFT_TEST_DEVICES").expect("WEFT_TEST_DEVICES must name devices");
    let (server, client) = names.split_once(',').unwrap_or((&names, &names));
    let device = if host.is_empty() { server } else { client };
    let (test, flags) = line.split_once(' ').unwrap_or((line, ""));
    let flags = format!("{flags} -F -d {device} -p {port} {host}");
    match tool {
        Ours => Weft::start_with(&flags, |command| _ = command.arg0(format!("ib_{test}"))),
        Plain => Weft::start(&format!("{test} {flags}")),
        Stock => {
            let mut command = Command::new(format!("ib_{test}"));
            command.args(["-x", "1"]).args(flags.split_whitespace());
            Weft::spawn(command)
        }
    }
}

/// Starts a server, and a client once it listens, since perftest's tries only once.
fn pair(tools: [Tool; 2], lines: [&str; 2]) -> [Weft; 2] {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut server = start(tools[0], lines[0], port, "");
    let entry = format!(":{port:04X} 0");
    eventually("the server to listen", || {
        assert!(server.child.try_wait().unwrap().is_none(), "{}", server.read("stderr"));
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
        let text = String::from_iter(tables.into_iter().flatten());
        text.lines().any(|line| line.contains(&entry) && line.contains(":0000 0A ")).then_some(())
    });
    [server, start(tools[1], lines[1], port, "127.0.0.1")]
}

/// The rows of a table, as a script for perftest would cut them.
fn rows(ended: &Ended) -> Vec<Vec<f64>> {
    let lines = ended.stdout.lines().skip_while(|line| !line.contains("#bytes"));
    let numbers = |line: &str| line.split_whitespace().map(|word| word.parse().ok()).collect();
    lines.filter_map(numbers).filter(|row: &Vec<f64>| !row.is_empty()).collect()
}

/// The server's rows and the client's, from a run that both must pass.
#[track_caller]
fn run(tools: [Tool; 2], line: &str) -> [Vec<Vec<f64>>; 2] {
    let [server, client] = pair(tools, [line; 2]);
    let client = client.wait();
    assert_eq!(client.status, Some(0), "{tools:?} {line}: {client:?} {}", server.read("stderr"));
    let server = server.wait();
    assert_eq!(server.status, Some(0), "{tools:?} {line}: {server:?}");
    [rows(&server), rows(&client)]
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn every_test_passes_against_perftest_in_both_roles() {
    let _turn = turn();
    let lines = ["send", "write", "read", "atomic"].map(|verb| [verb, ""]);
    for [verb, flags] in lines.into_iter().chain([["send", "-c UD"]]) {
        for (kind, tools) in ["lat", "bw"]
            .into_iter()
            .flat_map(|kind| [[Stock, Ours], [Ours, Stock]].map(|tools| (kind, tools)))
        {
            let (size, flag) = if verb == "atomic" { (8.0, "") } else { (512.0, "-s 512") };
            let line = format!("{verb}_{kind} {flags} {flag} -n 30");
            let [server, client] = run(tools, &line);
            let only_serves = kind == "lat" && matches!(verb, "read" | "atomic");
            assert_eq!([server.len(), client.len()], [usize::from(!only_serves), 1], "{line}");
            for row in server.iter().chain(&client) {
                assert_eq!(row[..2], [size, 30.0], "{tools:?} {line}");
            }
        }
    }
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn the_flags_that_change_the_handshake_work() {
    let _turn = turn();
    let runs = [
        ([Stock, Ours], "send_bw -c UD -m 256 -a -n 10", 8, Some(10.0)),
        ([Ours, Stock], "send_bw -b -q 2 -s 64 -n 20", 1, Some(40.0)),
        ([Ours, Stock], "read_bw -b -q 3 -s 4096 -o 2 -n 20", 1, Some(60.0)),
        ([Ours, Stock], "send_bw -s 64 -D 1", 1, None),
        ([Stock, Ours], "write_lat -D 1", 1, None),
        ([Ours, Ours], "send_bw -b -e -s 64 -I 64 -t 8 -l 3 -Q 5 -r 16 -n 50", 1, Some(50.0)),
        ([Ours, Ours], "send_lat -c UD -m 256 -a -e -n 5", 8, Some(5.0)),
        ([Ours, Ours], "atomic_bw -A CMP_AND_SWAP -D 0.3", 1, None),
    ];
    for (tools, line, sizes, iterations) in runs {
        for rows in run(tools, line) {
            assert_eq!(rows.len(), sizes, "{line}");
            let counts = |row: &Vec<f64>| iterations.is_none_or(|count| row[1] == count);
            assert!(rows.iter().all(counts), "{line}: {rows:?}");
        }
    }
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn the_report_says_what_ran_and_a_limit_is_judged_where_there_are_figures() {
    let _turn = turn();
    let line = "write_bw -s 64 -n 200 -S 1 --tclass 32 -u 16 --out_json";
    for side in pair([Ours; 2], [line; 2]) {
        let info = &side.wait().json()["test_info"];
        let ran = ["CQ_Moderation", "qp", "sl", "tclass", "qp_timeout"].map(|key| &info[key]);
        assert_eq!(ran, [100, 1, 1, 32, 16]);
        assert!(info["perftest"] == true && info["completion"].is_null(), "{info}");
    }
    let [server, client] = pair([Ours; 2], ["read_lat -n 5 --limit_lat 0.001"; 2]);
    client.wait().assert_failed(1, "above the --limit_lat");
    assert_eq!(server.wait().status, Some(0));
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn one_parser_reads_perftests_output_and_ours() {
    let _turn = turn();
    for tools in [[Stock; 2], [Ours; 2]] {
        let [_, table] = run(tools, "write_bw -n 20");
        let [bytes, count, _peak, average, rate] = table[0][..] else { panic!("{table:?}") };
        assert_eq!([bytes, count], [65536.0, 20.0]);
        assert!((rate * 1e6 / 16.0 - average).abs() < 0.1, "{tools:?} {table:?}");

        let [_, table] = run(tools, "read_lat -n 200");
        let [bytes, count, min, max, typical, mean, _, p99, _] = table[0][..] else {
            panic!("{table:?}")
        };
        assert_eq!([bytes, count], [2.0, 200.0]);
        assert!([min, typical, p99].is_sorted() && [min, mean, max].is_sorted(), "{table:?}");
    }
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn a_killed_stopped_or_mismatched_peer_is_named() {
    let _turn = turn();
    let [server, mut client] = pair([Stock, Ours], ["send_bw -c UD -D 600"; 2]);
    client.await_header();
    drop(server);
    client.wait().assert_failed(1, "went away before the test was over");

    let [mut server, client] = pair([Ours; 2], ["read_bw --timeout 15", "read_bw -D 600 -s 64"]);
    server.await_header();
    client.signal(libc::SIGSTOP);
    server.wait().assert_failed(1, "was silent for 15s");

    let mismatches = [
        (Stock, ["write_bw -q 2", "write_bw"], "the same test and -q"),
        (Stock, ["write_bw", "read_bw"], "runs a read or an atomic test"),
        (Stock, ["send_lat -s 8", "send_lat -s 4"], "a message of 4 bytes"),
        (Stock, ["send_bw -s 8 -n 20", "send_bw -s 8 -n 10"], "10 of 20 messages came"),
        (Ours, ["send_lat", "write_lat"], "runs write_lat"),
        (Ours, ["send_lat -n 6", "send_lat -n 7"], "differs in -n"),
        (Plain, ["send_lat"; 2], "a weft without --perftest"),
    ];
    for (tool, lines, words) in mismatches {
        let [server, _client] = pair([Ours, tool], lines);
        server.wait().assert_failed(1, words);
    }
    let [_server, client] = pair([Plain, Ours], ["send_lat"; 2]);
    client.wait().assert_failed(1, "a weft without --perftest");
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn meeting_perftest_without_the_flag_says_so() {
    let _turn = turn();
    let [_server, client] = pair([Stock, Plain], ["send_lat"; 2]);
    client.wait().assert_failed(1, "--perftest");
    let [server, _client] = pair([Plain, Stock], ["send_lat"; 2]);
    eventually("the server to say so", || server.read("stderr").find("--perftest"));
}

#[test]
fn what_the_protocol_cannot_do_is_refused_by_name() {
    let endless = ["--out_json --run_infinitely", "--limit_bw 5 --run_infinitely"];
    for flag in ["--verify", "--threads 2", "--reversed", "-o 4", "-a -D 1"].iter().chain(&endless)
    {
        let name = flag.split(' ').next().unwrap();
        Weft::run(&format!("send_bw --perftest {flag} 127.0.0.1")).assert_failed(2, name);
    }
}
