//! perftest's flags: the traffic that they shape, and the reports that they ask for.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::process::{Ended, Weft, eventually, turn};
use crate::runs::local;

fn number(json: &Value, key: &str) -> f64 {
    json[key].as_f64().unwrap_or_else(|| panic!("{key}: {json}"))
}

/// The words of the table's heading, and of each line below it.
fn table(ended: &Ended) -> Vec<Vec<&str>> {
    let lines = ended.stdout.lines().skip_while(|line| !line.contains("#bytes"));
    lines.map(|line| line.split_whitespace().collect()).collect()
}

#[test]
fn every_byte_arrives_both_ways_on_every_link() {
    let _turn = turn();
    for test in ["send_bw -s 8", "tag_bw -s 20K", "write_bw -s 9K", "read_bw -s 9K", "atomic_bw"] {
        let json = local(&format!("{test} -b -q 2 -l 3 -t 8 -n 20 --verify")).json();
        let results = &json["results"];
        let [ours, theirs] = [0, 1].map(|way| &results["directions"][way]);
        assert_eq!([results, ours, theirs].map(|it| &it["n_iterations"]), [40, 40, 40], "{test}");
        let sum = number(ours, "BW_average") + number(theirs, "BW_average");
        assert!((sum / number(results, "BW_average") - 1.0).abs() < 1e-9, "{json}");
    }
}

#[test]
fn batched_silent_sleeping_and_reversed_runs_do_their_whole_count() {
    let _turn = turn();
    let lines = [
        "write_bw -Q 7 -l 4",
        "tag_bw -Q 1000 -t 4",
        "notify_bw -l 4 --verify",
        "send_bw -e -s 8 --verify",
        "tag_lat -e --verify",
        "atomic_lat -e --reversed --verify",
        "read_bw -q 3 --reversed -n 10",
    ];
    for line in lines {
        let (test, flags) = line.split_once(' ').unwrap();
        let json = local(&format!("{test} -n 30 {flags}")).json();
        assert_eq!(json["results"]["n_iterations"], 30, "{line}");
    }
}

#[test]
fn a_rate_limit_is_never_exceeded_in_any_unit() {
    let _turn = turn();
    for limit in ["400 --rate_units p --burst_size 3", "25 --rate_units M", "0.2097152"] {
        let json = local(&format!("write_bw -n 40 --rate_limit {limit}")).json();
        assert!(number(&json["results"], "BW_average") <= 25.001, "{json}");
    }
}

#[test]
fn an_open_loop_counts_the_time_that_trips_were_held_up() {
    let _turn = turn();
    // All are due within 20 microseconds, and the last is answered after 100 ms. With one receive,
    // it cannot start for 95 of them.
    for (depth, least) in [(1, 95_000.0), (32, 49_000.0)] {
        let json = local(&format!("tag_lat -n 20 --rate 1e6 --recv-delay 5000 -r {depth}")).json();
        assert!(number(&json["results"], "percentile_99.99") >= least, "{json}");
    }
    let json = local("write_lat -n 20 --rate 1000 --verify").json();
    assert_eq!(json["results"]["n_iterations"], 20);
}

#[test]
fn reports_have_perftests_units_and_columns() {
    let _turn = turn();
    let ended = local("write_bw -n 20 --report_gbit -N --threads 2 -F -R");
    let (json, lines) = (ended.json(), table(&ended));
    let gigabits = number(&json["results"], "MsgRate") * 65536.0 * 8.0 / 1e3;
    assert!((gigabits / number(&json["results"], "BW_average") - 1.0).abs() < 1e-9, "{json}");
    assert_eq!((lines[0][5], number(&json["results"], "BW_peak")), ("average[Gb/sec]", 0.0));
    assert_eq!([&lines[2][..2], &lines[3][..2]], [["thread0", "20"], ["thread1", "20"]]);
    assert!(ended.stderr.contains("note: -R"), "{ended:?}");

    let ended = local("send_lat -D 0.1 --cpu_util");
    assert_eq!(
        table(&ended)[0].join(" "),
        "#bytes #iterations t_avg[usec] tps average CPU_Util[%]"
    );
    let results = &ended.json()["results"];
    assert!((number(results, "tps_average") * number(results, "t_avg") - 5e5).abs() < 1.0);

    let ended = local("read_lat -n 20 --output latency");
    assert_eq!(ended.stdout, format!("{:.6}\n", number(&ended.json()["results"], "t_avg")));

    let ended = local("tag_bw -n 20 --csv");
    let start =
        "test,transport,MsgSize,n_iterations,BW_peak,BW_average,MsgRate,unit\ntag_bw,tcp,65536,20,";
    assert!(ended.stdout.starts_with(start) && ended.stdout.lines().count() == 2, "{ended:?}");

    local("tag_bw -n 20 -w 1e12").assert_failed(1, "below the --limit_bw");
    local("tag_bw -n 20 -w 1e-9 -y 1e6").assert_failed(1, "below the --limit_msgrate");
}

#[test]
fn every_sample_is_listed_and_drawn() {
    let _turn = turn();
    let ended = local("read_lat -n 25 -U -H --histogram");
    let times = ended.stdout.lines().filter_map(|line| line.split_once(", ")?.1.parse().ok());
    let mut times: Vec<f64> = times.collect();
    let sorted = times.split_off(25);
    times.sort_by(f64::total_cmp);
    let results = &ended.json()["results"];
    assert_eq!(times, sorted);
    assert!((sorted[24] / number(results, "t_max") - 1.0).abs() < 1e-9, "{ended:?}");
    let bins = results["histogram"].as_array().unwrap().iter();
    assert_eq!(bins.map(|bin| number(bin, "count")).sum::<f64>(), 25.0);
    assert!(ended.stdout.contains("100.000%  #"), "{ended:?}");
}

#[test]
fn ctrl_c_on_either_side_prints_what_was_measured_on_both() {
    let _turn = turn();
    let cases = [
        ("tag_lat", "-a -D 600", 0),
        ("write_bw", "-b -n 1000000000", 1),
        ("send_bw", "-D 600", 1),
    ];
    for (test, flags, pressed) in cases {
        let (server, port) = Weft::serve(&format!("{test} --out_json"), "127.0.0.1");
        let client = Weft::start(&format!("{test} {flags} --out_json -p {port} 127.0.0.1"));
        let mut sides = [server, client];
        sides.iter_mut().for_each(Weft::await_header);
        sides[pressed].signal(libc::SIGINT);
        for ended in sides.map(Weft::wait) {
            ended.assert_failed(1, "was interrupted");
            let json: Value = serde_json::from_str(&ended.json).unwrap();
            assert_eq!(json["test_info"]["interrupted"], true);
            assert!(number(&json["results"], "n_iterations") >= 1.0, "{json}");
        }
    }
    let endless = Weft::start("tag_bw --local --run_infinitely -D 0.05 --output bandwidth");
    eventually("three rows", || (endless.read("stdout").lines().count() >= 3).then_some(()));
    endless.signal(libc::SIGINT);
    assert_eq!(endless.wait().status, Some(0));
}

#[test]
fn a_server_of_any_test_keeps_to_its_memory_limit_and_outlives_a_trickle() {
    let _turn = turn();
    let (mut server, port) = Weft::serve("serve --memory-limit 32M --timeout 1", "127.0.0.1");
    server.await_text("stderr", "--memory-limit of 32 MiB");
    let mut slow = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let is_dropped = b"weft\0\0\0\x06\0\0\0\0\0\0\0".iter().any(|&byte| {
        std::thread::sleep(Duration::from_millis(200));
        slow.write_all(&[byte]).is_err() || server.read("stderr").contains("is silent")
    });
    assert!(is_dropped, "{}", server.read("stderr"));
    let run = |line| Weft::run(&format!("{line} --out_json -p {port} 127.0.0.1"));
    for line in ["write_bw -s 64M", "tag_bw -q 16", "tag_bw -q 4 -b", "send_lat -n 9000000 -U"] {
        run(line).assert_failed(1, "more than the --memory-limit of 32 MiB");
    }
    assert_eq!(run("read_lat -n 5").json()["results"]["n_iterations"], 5);
}

#[test]
fn a_peer_that_greets_as_perftest_is_named_in_either_role() {
    let version = b"6.06\0\0\0\0\0\0\0\0\0\0\0\0";
    let (server, port) = Weft::serve("write_bw", "127.0.0.1");
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(version).unwrap();
    server.wait().assert_failed(1, "is a stock perftest; add --perftest");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let client = Weft::start(&format!("write_bw -p {port} 127.0.0.1"));
    let (mut stream, _) = listener.accept().unwrap();
    stream.read_exact(&mut [0; 16]).unwrap();
    stream.write_all(version).unwrap();
    client.wait().assert_failed(1, "is a stock perftest; add --perftest");
}

#[test]
fn no_flag_of_the_installed_perftest_is_unknown() {
    let mut flags = BTreeSet::new();
    for verb in ["send", "write", "read", "atomic"] {
        for kind in ["lat", "bw"] {
            let help = Command::new(format!("ib_{verb}_{kind}")).arg("--help").output();
            let help = String::from_utf8(help.expect("install perftest").stdout).unwrap();
            for line in help.lines() {
                let names = line.split_whitespace().take_while(|word| word.starts_with('-'));
                flags.extend(names.map(|word| word.split([',', '=']).next().unwrap().to_owned()));
            }
        }
    }
    assert!(flags.len() > 100, "{flags:?}");
    for flag in flags {
        // The flag after it ends the run before it starts, and is named only if this one is known.
        let ended = Weft::run(&format!("send_bw {flag} --unheard-of"));
        assert!(!ended.stderr.contains(&format!("unexpected argument '{flag}'")), "{ended:?}");
    }
}
