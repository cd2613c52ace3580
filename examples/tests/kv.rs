//! The `kv` example serves puts and gets on each transport, and its client outlives its server.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};

struct Kv(Child, Lines<BufReader<ChildStdout>>);

impl Kv {
    fn start(transport: &str, arguments: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kv"));
        command.args(["--key", "test", "--sleep"]).args(arguments.split(' '));
        command.env("WEFTLINE_TRANSPORT", transport);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    fn line(&mut self) -> String {
        self.1.next().expect("kv has ended").unwrap()
    }
}

impl Drop for Kv {
    fn drop(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}

fn serves_across_a_restart(transport: &str, host: &str) {
    let mut server = Kv::start(transport, &format!("serve {host}:0 --shards 2"));
    let address = server.line().replace("serving on ", "");
    let mut client = Kv::start(transport, &format!("load {address} -c 2 -d 8 -s 6"));
    assert_eq!(client.line(), format!("connected over {transport}"));
    drop(server);
    let _server = Kv::start(transport, &format!("serve {address} --shards 3"));
    assert_eq!(client.line(), format!("connected over {transport}"));

    let report = client.line();
    let figures: Vec<u64> = report.split(' ').filter_map(|word| word.parse().ok()).collect();
    assert!(matches!(figures[..], [rate, _, _, 1] if rate > 0), "{report}");
    assert!(client.line().contains("p99.9"));
    assert!(client.0.wait().unwrap().success());

    // Each run draws the same keys, so the gets find what the puts wrote.
    let hits = |gets| {
        let mut client = Kv::start(transport, &format!("load {address} -d 64 -s 1 -g {gets}"));
        client.line();
        client.line().split(' ').nth(2).unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(hits(0), 0);
    assert!(hits(100) > 0);
}

// Each has a loopback address of its own, so that no other test can take its port during the restart.
#[test]
fn on_tcp() {
    serves_across_a_restart("tcp", "127.0.7.1");
}

#[test]
fn on_shared_memory() {
    serves_across_a_restart("shm", "127.0.7.2");
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn on_verbs() {
    serves_across_a_restart("verbs", "127.0.7.3");
}
