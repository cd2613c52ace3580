//! `incast`, `alltoall` and `mesh`, under `weft run`.

use std::process::Command;

use serde_json::{Value, json};
use weftline_topology::Topology;

use crate::process::{Ended, Weft, turn};

const WEFT: &str = env!("CARGO_BIN_EXE_weft");

/// Starts `size` ranks of a shell script, in which `$0` is `weft`.
fn start(size: usize, script: &str) -> Weft {
    Weft::start_with(&format!("run -n {size} sh -c"), |it| _ = it.args([script, WEFT]))
}

/// Runs `size` ranks of `weft`, with `--out_json`.
pub fn run(size: usize, arguments: &str) -> Ended {
    start(size, &format!("exec \"$0\" {arguments} --out_json")).wait()
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|it| it.as_f64().unwrap()).collect()
}

#[test]
fn incast_and_alltoall_verify_and_give_each_senders_share() {
    let _turn = turn();
    let tests = [("incast", json!([1, 2, 3]), 100), ("alltoall", json!([0, 1, 2, 3]), 300)];
    for (test, senders, each) in tests {
        for (transport, flags) in [("shm", "-s 13"), ("shm", "-s 20K"), ("tcp", "-s 20K -t 2 -r 1")]
        {
            let ended = run(4, &format!("{test} --transport {transport} {flags} -n 100 --verify"));
            let json = ended.json();
            let (rows, all) = (&json["senders"], &json["results"]);
            assert_eq!(
                (column(rows, "rank"), ended.header("Transport")),
                (senders.clone(), Some(transport))
            );
            let counts = numbers(&column(rows, "n_iterations"));
            assert!(counts.iter().all(|&count| count == f64::from(each)), "{json}");
            assert_eq!(all["n_iterations"].as_f64(), Some(counts.iter().sum()));
            let shares = numbers(&column(rows, "share_percent"));
            assert!((shares.iter().sum::<f64>() - 100.0).abs() < 1e-6, "{json}");
            // The whole run's clock spans every sender's.
            let rates = numbers(&column(rows, "MsgRate"));
            let slowest = rates.iter().copied().fold(f64::MAX, f64::min);
            assert!(all["MsgRate"].as_f64().unwrap() <= slowest * rates.len() as f64, "{json}");
            assert_eq!(ended.stdout.matches("#rank").count(), 1, "only rank 0 prints");
        }
    }
}

#[test]
fn mesh_measures_every_pair_and_fails_only_past_a_limit() {
    let _turn = turn();
    let ended = run(3, "mesh --transport tcp -D 0.02 --verify --limit_bw 0.001 --limit_lat 1e7");
    let json = ended.json();
    assert_eq!(column(&json["pairs"], "ranks"), json!([[0, 1], [0, 2], [1, 2]]));
    assert_eq!((&json["failures"], ended.stdout.matches("  tcp  ").count()), (&json!([]), 3));
    run(2, "mesh -n 10 --limit_lat 0.001").assert_failed(1, "rank 0 exited");
    let ended = run(2, "mesh -n 10 --limit_bw 1e9");
    assert!(ended.header("Past the limit").unwrap().starts_with("ranks 0 and 1 ("), "{ended:?}");
    assert_eq!(ended.status, Some(1));
}

#[test]
fn a_hosts_ranks_take_the_named_cores_in_order() {
    let (_turn, topology) = (turn(), Topology::discover().unwrap());
    let (first, last) = (topology.allowed()[0], topology.allowed().last().unwrap());
    let ended = run(3, &format!("incast -n 5 --cores {last},{first}"));
    assert_eq!(ended.json()["test_info"]["cores"], json!([last, first, last]));
    assert!(ended.header("Crowding").is_some(), "{ended:?}");
}

#[test]
fn ranks_that_wait_their_turn_outlast_the_timeout() {
    let _turn = turn();
    let json = run(3, "mesh -D 0.35 --timeout 1 -s 8").json();
    assert_eq!(column(&json["pairs"], "transport"), json!(["shm", "shm", "shm"]));
}

#[test]
fn ranks_whose_flags_differ_all_fail_and_say_how() {
    let cases = [
        ("incast -s $((8 + WEFT_RANK / 2))", "rank 2 has -s 9 and rank 0 has -s 8"),
        (
            "$([ $WEFT_RANK = 1 ] && echo mesh || echo incast)",
            "rank 1 has mesh and rank 0 has incast",
        ),
    ];
    for (arguments, words) in cases {
        let ended = run(3, arguments);
        assert_eq!((ended.status, ended.stderr.matches(words).count()), (Some(1), 3), "{ended:?}");
    }
    Weft::run("mesh").assert_failed(1, "needs two ranks or more");
}

#[test]
fn a_failure_on_rank_0_is_told_to_the_others() {
    let _turn = turn();
    let ended = run(3, "incast --out_json_file missing/out.json");
    assert_eq!(ended.stderr.matches("rank 0 failed: cannot write").count(), 3, "{ended:?}");
}

#[test]
fn every_rank_names_one_that_is_killed_or_stopped() {
    let _turn = turn();
    let cases = [
        ("incast", libc::SIGKILL),
        ("alltoall", libc::SIGKILL),
        ("mesh", libc::SIGKILL),
        ("alltoall", libc::SIGSTOP),
    ];
    for (test, signal) in cases {
        let script = format!("echo $$ >pid$WEFT_RANK; exec \"$0\" {test} -D 600 --timeout 1");
        let mut ranks = start(4, &script);
        ranks.await_text("stdout", "#rank");
        // SAFETY: it touches no memory, and the rank lives until it gets this signal.
        assert_eq!(unsafe { libc::kill(ranks.read("pid2").trim().parse().unwrap(), signal) }, 0);
        let ended = ranks.wait();
        let lines = Vec::from_iter(ended.stderr.lines().filter(|line| !line.contains("warning")));
        assert!(lines.len() == 4 && lines[..3].iter().all(|it| it.contains("rank 2")), "{ended:?}");
        assert_ne!(ended.status, Some(0));
    }
}

/// Four network namespaces on a bridge, inside the one that `unshare` makes. What rank 1 sends to
/// rank 3 takes a veth of its own, at 2 Mbit/s.
const SLOW_LINK: &str = r#"
    PATH=$PATH:/usr/sbin:/sbin
    mount -t tmpfs none /run
    ip link add name hub up type bridge
    for rank in 0 1 2 3; do
        ip netns add host$rank
        ip link add name port$rank up master hub type veth peer name wire netns host$rank
        printf '%s\n' "link set lo up" "link set wire up" "address add 192.0.2.1$rank/24 dev wire" |
            ip -n host$rank -batch -
    done
    ip -n host1 link add name slow up type veth peer name slow netns host3
    ip -n host3 link set slow up
    ip -n host1 route add 192.0.2.13 dev slow src 192.0.2.11
    ip -n host3 route add 192.0.2.11 dev slow src 192.0.2.13
    tc -n host1 qdisc add dev slow root tbf rate 2mbit burst 4k limit 1m
    exec "$0" run -n 4 sh -c 'WEFT_ROOT=192.0.2.10:18515 exec nsenter --net=/run/netns/host$WEFT_RANK \
        "$0" mesh --transport tcp --bind 192.0.2.1$WEFT_RANK -s 16K -n 30 --limit_bw 0.4 --out_json' "$0"
"#;

#[test]
fn mesh_names_the_slow_link_among_four_network_namespaces() {
    let _turn = turn();
    // Any user may have a user namespace on most hosts, and root does without one on the others.
    let choices = [&["--map-root-user", "--net", "--mount"][..], &["--net", "--mount"]];
    let works = |flags: &&[&str]| {
        Command::new("unshare")
            .args(*flags)
            .arg("true")
            .output()
            .is_ok_and(|it| it.status.success())
    };
    let flags = choices.into_iter().find(works);
    let mut command = Command::new("unshare");
    command.args(flags.expect("this test needs unshare, and root or user namespaces"));
    command.args(["sh", "-ec", SLOW_LINK, WEFT]);
    let ended = Weft::spawn(command).wait();
    assert!(ended.status == Some(1) && ended.stderr.contains("ranks 1 and 3 (tcp"), "{ended:?}");
    assert!(ended.header("Past the limit").unwrap().contains("from 1 to 3"), "{ended:?}");
    let json: Value = serde_json::from_str(&ended.json).unwrap();
    assert_eq!(column(&json["failures"], "ranks"), json!([[1, 3]]));
    let slow = json["outliers"].as_array().unwrap().iter().find(|it| it["figure"] == "BW_average");
    assert_eq!(slow.unwrap()["ranks"], json!([1, 3]), "{ended:?}");
}
