//! `weft info` draws this machine, and finds the step at which a path fails.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use weftline_topology::Topology;

use crate::process::{Ended, Weft, tell, turn};

/// Runs `weft` where libibverbs does not load, whatever this host has.
pub fn without_rdma(arguments: &str) -> Ended {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("libibverbs.so.1"), "").unwrap();
    Weft::start_with(arguments, |it| _ = it.env("LD_LIBRARY_PATH", directory.path())).wait()
}

/// A port of loopback that refuses connections for as long as the socket lives.
pub fn refusing_port() -> (Socket, u16) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

/// Checks a path's text, JSON and exit status. `statuses` has the first letter of each step's.
#[track_caller]
fn assert_path(ended: &Ended, statuses: &str, words: &[&str]) {
    println!("{}{}", ended.stdout, ended.stderr);
    let path = &serde_json::from_str::<Value>(&ended.json).unwrap()["path"];
    let steps = path["steps"].as_array().unwrap();
    let found: String = steps.iter().map(|step| &step["status"].as_str().unwrap()[..1]).collect();
    assert_eq!(found, statuses, "{ended:?}");
    match statuses.find('f').map(|index| &steps[index]) {
        Some(step) => {
            ended.assert_failed(1, step["name"].as_str().unwrap());
            assert!(path["failed_step"] == step["name"] && step["remedy"].is_string(), "{path}");
        }
        None => assert_eq!((ended.status, &path["failed_step"]), (Some(0), &Value::Null)),
    }
    for word in words {
        assert!(ended.stdout.contains(word) && ended.json.contains(word), "{word}: {ended:?}");
    }
}

#[test]
fn the_drawing_and_the_json_have_every_node_and_mark_the_contexts() {
    let topology = Topology::discover().unwrap();
    let cpu = *topology.allowed().last().unwrap();
    let ended = Weft::run(&format!("info --threads 2 --cores {cpu} --transport tcp --out_json"));
    let json = ended.json();
    assert_eq!([&json["format_version"], &json["path"]], [&json!(1), &Value::Null]);
    assert_eq!(json["choice"]["cores"], json!([cpu, cpu]));
    assert_eq!(json["choice"]["transport"], "tcp");
    assert!(json["choice"]["warnings"][0].as_str().unwrap().contains("outnumber"), "{json}");
    assert_eq!(json["limits"]["allowed_cpus"], json!(topology.allowed()));

    let boxes = Vec::from_iter(ended.stdout.lines().filter(|line| line.ends_with(['+', '|'])));
    assert!(boxes.iter().all(|line| line.len() == boxes[0].len()), "{}", ended.stdout);
    let drawing = boxes.concat();
    assert!(drawing.matches('*').count() == 1 && drawing.contains(&format!("{cpu}*")), "{drawing}");
    for (index, node) in topology.nodes().iter().enumerate() {
        assert!(drawing.contains(&format!("node {}:", node.id)), "{drawing}");
        let cores = json["nodes"][index]["cores"].clone();
        let mut cpus = serde_json::from_value::<Vec<Vec<usize>>>(cores).unwrap().concat();
        cpus.sort();
        assert_eq!(cpus, node.cpus);
    }
}

#[test]
fn json_replaces_the_text_and_has_the_obstacles() {
    let json: Value = serde_json::from_str(&without_rdma("info --json").stdout).unwrap();
    assert_eq!(json["obstacles"][0]["name"], "rdma-core");
    assert_eq!([&json["rdma_ports"], &json["choice"]["device"]], [&json!([]), &Value::Null]);
}

#[test]
fn bad_input_is_one_line() {
    let cases = [
        ("info -d a --transport tcp", 2, "are for verbs"),
        ("info -d a --io epoll", 2, "is for TCP"),
        ("info --transport shm 127.0.0.1", 2, "no path"),
        ("info --threads 0", 2, "--threads"),
        ("info -p 0 127.0.0.1", 2, "--port"),
        ("info -d nonesuch", 1, "cannot use verbs"),
        ("info --cores 8000", 1, "8000"),
    ];
    for (arguments, status, words) in cases {
        let ended = Weft::run(arguments);
        ended.assert_failed(status, words);
        assert_eq!(ended.stderr.lines().count(), 1, "{ended:?}");
    }
}

#[test]
fn a_path_without_a_server_fails_at_tcp() {
    let (_socket, port) = refusing_port();
    let ended = Weft::run(&format!("info --out_json --timeout 0.2 -p {port} 127.0.0.1"));
    assert_path(&ended, "fssssss", &[&format!("weft serve -p {port}")]);
}

#[test]
fn a_path_without_rdma_fails_at_the_device_unless_only_tcp_is_asked_for() {
    let _turn = turn();
    let (mut server, port) = Weft::serve("serve", "127.0.0.1");
    let questions = [json!(null), json!([1]), json!({"about": {"path": "\u{1b}[2J"}})];
    let _strangers = questions.map(|question| tell(port, &json!({ "inquiry": question })));
    server.await_text("stderr", "does not know the question");
    let info = format!("info --out_json --timeout 60 -p {port} 127.0.0.1");
    assert_path(&without_rdma(&info), "oofssss", &["install rdma-core"]);
    assert_path(&without_rdma(&format!("{info} --transport tcp")), "oosssss", &["8 bytes"]);

    let (_server, port) = Weft::serve("read_lat", "127.0.0.1");
    let ended = Weft::run(&format!("info --out_json --timeout 60 -p {port} 127.0.0.1"));
    assert_path(&ended, "ofsssss", &["read_lat", "run weft serve there"]);
}

/// These break the network, and so run only in the guest of `scripts/rxe-vm`.
mod guest {
    use super::*;
    use crate::guest::{Change, shell};

    /// Both sides share a CPU and yield to each other, so a busy host does not slow each trip.
    fn serve(flags: &str) -> (Weft, u16) {
        Weft::serve(&format!("serve --cores 0 {flags}"), "10.77.0.1")
    }

    /// From `rxe1` to a server, which its address puts on `rxe0`. A step that hangs costs
    /// the timeout, which must yet leave a slow guest time for the sound ones.
    fn check(port: u16, flags: &str) -> Ended {
        Weft::run(&format!(
            "info --out_json --cores 0 -d rxe1 --timeout 15 -p {port} {flags} 10.77.0.1"
        ))
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn a_sound_path_passes_and_mismatched_mtus_are_a_warning() {
        let _turn = turn();
        let (_server, port) = serve("");
        let words = ["rxe1 port 1 (RoCE) here, rxe0", "1 (10.77.0.2, RoCE v2) here", "4096 bytes"];
        assert_path(&check(port, "--timeout 60"), "ooooooo", &words);
        let _mtu = Change::make("ip link set veth0 mtu 1500", "ip link set veth0 mtu 4200");
        let words = ["4096 here and 1024 there", "ip link set veth0 mtu 4200", "1024 bytes"];
        assert_path(&check(port, "--timeout 60"), "oooowoo", &words);
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn a_missing_device_a_dead_link_and_bad_gids_each_fail_their_step() {
        let _turn = turn();
        let _spare = Change::make(
            "ip link add spare0 type veth peer name spare1; ip addr add 10.78.0.1/24 dev spare0
             ip link set spare0 up; ip link set spare1 up; rdma link add spare type rxe netdev spare0",
            "rdma link delete spare || true; ip link delete spare0",
        );
        let (_server, port) = serve("-d spare -x 1");
        assert_path(&check(port, "-x 0"), "osofsss", &["no kind of GID", "drop -x"]);
        let rule =
            Change::make("ip rule add pref 5 to 10.78.0.1 unreachable", "ip rule del pref 5");
        assert_path(&check(port, ""), "osofsss", &["no route from 10.77.0.2 to 10.78.0.1"]);
        drop(rule);
        shell("ip link set spare0 down");
        assert_path(&check(port, ""), "osfssss", &["on the server: spare port 1", "cable"]);
        assert_path(&check(port, "-d spare"), "osfssss", &["spare port 1", "cable"]);
        shell("rdma link delete spare");
        assert_path(&check(port, ""), "osfssss", &["on the server: there is no RDMA device"]);
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn a_network_that_drops_roce_or_only_its_full_packets_is_found_out() {
        let _turn = turn();
        let (_server, port) = serve("-d rxe0");
        let firewall = Change::make(
            "ip rule add pref 5 iif veth0 ipproto udp dport 4791 blackhole",
            "ip rule del pref 5",
        );
        assert_path(&check(port, ""), "osooofs", &["UDP port 4791"]);
        drop(firewall);
        let _narrow = Change::make(
            "ip route change 10.77.0.1 dev veth1 src 10.77.0.2 table 11 mtu lock 3000",
            "ip route change 10.77.0.1 dev veth1 src 10.77.0.2 table 11",
        );
        let words = ["2048 bytes pass, but those of 4096 do not", "ip link set veth1 mtu 2152"];
        assert_path(&check(port, ""), "osoooof", &words);
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn a_firewall_that_opens_only_the_servers_port_fails_the_tcp_link() {
        let _turn = turn();
        let (_server, port) = serve("");
        let _firewall = Change::make(
            &format!(
                "ip rule add pref 3 ipproto tcp dport {port} lookup local
                 ip rule add pref 4 ipproto tcp sport {port} lookup local
                 ip rule add pref 5 ipproto tcp dport 1024-65000 blackhole"
            ),
            "for pref in 3 4 5; do ip rule del pref $pref; done",
        );
        assert_path(&check(port, ""), "ofsssss", &["ip_local_port_range"]);
    }
}
