//! A server with `--persist` outlives whatever its clients do, and keeps nothing of theirs.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::process::{Weft, eventually, tell, turn};

/// A process's descriptors and threads, and its resident KiB.
fn holdings(weft: &Weft) -> [usize; 3] {
    let path = |name| format!("/proc/{}/{name}", weft.child.id());
    let [descriptors, threads] = ["fd", "task"].map(|it| fs::read_dir(path(it)).unwrap().count());
    let status = fs::read_to_string(path("status")).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    [descriptors, threads, resident.trim_end_matches("kB").trim().parse().unwrap()]
}

#[test]
fn it_serves_on_after_failed_killed_stopped_and_garbage_clients_and_leaks_nothing() {
    let _turn = turn();
    let (mut server, port) = Weft::serve("tag_bw --persist --timeout 0.5 --out_json", "127.0.0.1");
    let start = |flags: &str| Weft::start(&format!("{flags} --transport tcp -p {port} 127.0.0.1"));
    let succeed = |count: u64| {
        let json = start(&format!("tag_bw -s 1M --verify -n {count} --out_json")).wait().json();
        assert_eq!(json["results"]["n_iterations"], count);
    };
    let interrupt = |signal| {
        let mut client = start("tag_bw -s 1M -D 600");
        client.await_header();
        client.signal(signal);
        client
    };
    let [descriptors, threads, _] = holdings(&server);
    // These keep their connections open to the end.
    let (mut stopped, mut strangers) = (Vec::new(), Vec::new());
    let mut resident = Vec::new();
    for round in 1..=3 {
        start("read_lat").wait().assert_failed(1, "name the same test");
        interrupt(libc::SIGKILL);
        stopped.push(interrupt(libc::SIGSTOP));
        strangers.extend([json!("done"), json!([1])].map(|message| tell(port, &message)));
        for noise in ["GET / HTTP/1.1\r\n\r\n", ""] {
            let mut stranger = TcpStream::connect(("127.0.0.1", port)).unwrap();
            stranger.write_all(noise.as_bytes()).unwrap();
            // It ends, by a reset or not, when the server has turned the stranger away.
            let _ = stranger.read_to_end(&mut Vec::new());
            strangers.push(stranger);
        }
        succeed(round);
        server.await_served(6 * round as usize);
        let json: Value = serde_json::from_str(&server.read("perftest_out.json")).unwrap();
        assert_eq!(json["results"]["n_iterations"], round, "the file holds the last run");
        let is_idle = |now: &[usize; 3]| now[..2] == [descriptors, threads];
        let idle = || Some(holdings(&server)).filter(is_idle);
        resident.push(eventually("descriptors and threads to be given back", idle)[2]);
    }
    // Each of a round's three runs has 4 MiB of receives.
    assert!(resident[2] < resident[0] + 4096, "resident KiB after each round: {resident:?}");
    let said = server.read("stderr");
    for words in ["name the same test", "out of turn", "makes no sense", "is not weft"] {
        assert_eq!(said.matches(words).count(), 3, "{words}: {said}");
    }
    let resumed = stopped.pop().unwrap();
    resumed.signal(libc::SIGCONT);
    resumed.wait().assert_failed(1, "the server at 127.0.0.1:");
}
