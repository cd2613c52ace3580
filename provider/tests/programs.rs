//! libfabric's own programs, and our example, on each transport.

mod harness;

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use harness::{command, compile, succeed};

macro_rules! on_each_transport {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            fn tcp() {
                super::$test("tcp");
            }

            #[test]
            fn shm() {
                super::$test("shm");
            }

            #[test]
            #[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
            fn verbs() {
                super::$test("verbs");
            }
        }
    )*};
}

on_each_transport!(
    fi_info_lists_the_types_of_endpoint,
    fi_pingpong_passes_messages,
    fi_pingpong_passes_tagged_messages,
    the_example_is_notified
);

fn fi_info_lists_the_types_of_endpoint(transport: &str) {
    let listed = succeed(command("fi_info", transport).args(["-p", "weftline"]));
    assert!(listed.contains("provider: weftline") && listed.contains("FI_EP_RDM"), "{listed}");
    assert_eq!(listed.contains("FI_EP_DGRAM"), transport != "shm", "{listed}");
}

/// It ends with the test, however that does.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Server {
    /// Whether it has this port, which another process may have taken first.
    fn listens_on(&self, port: u16) -> bool {
        let (sockets, id) = (std::fs::read_to_string("/proc/net/tcp").unwrap(), self.0.id());
        let files = std::fs::read_dir(format!("/proc/{id}/fd")).into_iter().flatten().flatten();
        let files = Vec::from_iter(files.flat_map(|file| std::fs::read_link(file.path())));
        sockets.lines().map(|line| Vec::from_iter(line.split_whitespace())).any(|fields| {
            let is_listening = fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A";
            is_listening && files.contains(&format!("socket:[{}]", fields[9]).into())
        })
    }

    fn start(program: impl Fn() -> Command) -> (Self, u16) {
        for _ in 0..3 {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let child = program()
                .args(["-B", &port.to_string()])
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn();
            let mut server = Self(child.expect("fi_pingpong comes with libfabric-bin"));
            while server.0.try_wait().unwrap().is_none() {
                if server.listens_on(port) {
                    return (server, port);
                }
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        panic!("fi_pingpong does not start");
    }
}

fn ping_pong(transport: &str, options: &str) {
    let program = || {
        let mut program = command("fi_pingpong", transport);
        program.args(["-p", "weftline", "-c", "-I", "5"]).args(options.split(' '));
        program
    };
    let (mut server, port) = Server::start(program);
    let table = succeed(program().args(["-P", &port.to_string(), "127.0.0.1"]));
    assert!(table.lines().skip(1).all(|row| row.contains("=5")) && table.contains("=5"), "{table}");
    assert!(server.0.wait().unwrap().success());
}

fn fi_pingpong_passes_messages(transport: &str) {
    ping_pong(transport, "-e rdm -m msg -S 64");
}

fn fi_pingpong_passes_tagged_messages(transport: &str) {
    ping_pong(transport, "-e rdm -m tagged -S 65536");
}

#[test]
fn fi_pingpong_passes_datagrams_on_udp() {
    ping_pong("tcp", "-e dgram -S 256");
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn fi_pingpong_passes_datagrams_on_verbs() {
    ping_pong("verbs", "-e dgram -S 256");
}

fn the_example_is_notified(transport: &str) {
    let printed =
        succeed(&mut command(compile("cc", "examples/notify.c", &["-lfabric"]), transport));
    assert_eq!(printed, "counter 1 says that \"hello\" has arrived\n");
}
