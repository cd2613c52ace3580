//! The `halo` example gives the one-process answer, bit for bit, under each launcher.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, Mutex};

use socket2::{Domain, Socket, Type};

const HALO: &str = env!("CARGO_BIN_EXE_halo");

/// A command that sees no launcher but the test's.
fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("WEFT_JOIN_TIMEOUT", "60");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn mpiexec(arguments: &[&str]) -> Command {
    let mut mpiexec = command("mpiexec.hydra");
    mpiexec.args(["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]);
    mpiexec.args(arguments);
    mpiexec
}

fn run(commands: impl IntoIterator<Item = Command>) -> Vec<Output> {
    let start = |mut command: Command| {
        command.spawn().unwrap_or_else(|error| {
            panic!(
                "cannot start {:?}: {error}; mpiexec is in Debian's mpich, and cargo test --workspace builds weft",
                command.get_program()
            )
        })
    };
    let children: Vec<_> = commands.into_iter().map(start).collect();
    children.into_iter().map(|child| child.wait_with_output().unwrap()).collect()
}

/// The plate that `commands` work out together, each given the file's name.
fn plate(ranks: usize, commands: impl IntoIterator<Item = Command>) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut commands: Vec<_> = commands.into_iter().collect();
    commands.iter_mut().for_each(|command| _ = command.arg(file.path()));
    let outputs = run(commands);
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    let report = String::from_utf8_lossy(&outputs[0].stdout);
    assert!(report.contains(&format!("ranks: {ranks},")), "{report}");
    std::fs::read(file).unwrap()
}

#[track_caller]
fn assert_four_match_one(commands: impl IntoIterator<Item = Command>) {
    assert!(plate(4, commands) == plate(1, [command(HALO)]), "the plates differ");
}

fn torchrun_ranks(master: SocketAddr, has_store: &str) -> [Command; 4] {
    ["0", "1", "2", "3"].map(|rank| {
        let mut halo = command(HALO);
        halo.env("RANK", rank).env("WORLD_SIZE", "4");
        halo.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", master.port().to_string());
        halo.env("TORCHELASTIC_USE_AGENT_STORE", has_store).env("TORCHELASTIC_RESTART_COUNT", "0");
        halo
    })
}

/// Serves one client the requests of torchrun's store that a rank makes.
fn serve_store(mut client: TcpStream, store: &Mutex<HashMap<Vec<u8>, Vec<u8>>>) -> Option<()> {
    fn read(client: &mut TcpStream, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        client.read_exact(&mut bytes).ok().map(|()| bytes)
    }
    fn counted(client: &mut TcpStream) -> Option<Vec<u8>> {
        let len = usize::from_le_bytes(read(client, 8)?.try_into().unwrap());
        read(client, len)
    }
    assert_eq!(read(&mut client, 5)?, [0, 0xce, 0xf7, 0x85, 0x3c]);
    loop {
        let request = read(&mut client, 1)?[0];
        if request == 5 {
            assert_eq!(read(&mut client, 8)?, 1_u64.to_le_bytes());
        }
        let key = counted(&mut client)?;
        let value = store.lock().unwrap().get(&key).cloned();
        match (request, value) {
            (1, _) => {
                _ = counted(&mut client).map(|value| store.lock().unwrap().insert(key, value))
            }
            (3, Some(value)) => {
                client.write_all(&[&value.len().to_le_bytes(), &value[..]].concat()).ok()?
            }
            (5, value) => client.write_all(&[value.is_none().into()]).ok()?,
            other => panic!("the store cannot serve {other:?}"),
        }
    }
}

#[test]
fn one_process_warms_every_row_less_than_the_one_above() {
    let plate = plate(1, [command(HALO)]);
    let middle = plate.as_chunks().0.iter().skip(32).step_by(64).copied().map(f64::from_le_bytes);
    let middle: Vec<_> = [100.0].into_iter().chain(middle).chain([0.0]).collect();
    assert_eq!(middle.len(), 52);
    assert!(middle.is_sorted_by(|above, below| above > below), "{middle:?}");
    // A half-infinite plate has 100 erfc(y / sqrt(4 * 0.2 * steps)), which is 26.4 at the tenth row.
    assert!((middle[10] - 26.4).abs() < 0.2, "{}", middle[10]);
}

#[test]
fn four_ranks_match_one_under_weft_run() {
    let mut weft = command(Path::new(HALO).with_file_name("weft"));
    weft.args(["run", "-n", "4", HALO]);
    assert_four_match_one([weft]);
}

#[test]
fn four_ranks_match_one_under_mpiexec() {
    assert_four_match_one([mpiexec(&["-n", "4", HALO])]);
}

#[test]
fn four_ranks_match_one_under_mpiexec_with_a_pmi_port() {
    assert_four_match_one([mpiexec(&["-pmi-port", "-n", "4", HALO])]);
}

#[test]
fn a_rank_that_never_joins_under_mpiexec_is_named() {
    let mut mpiexec = mpiexec(&["-n", "2", HALO, ":", "-n", "1", "true"]);
    mpiexec.env("WEFT_JOIN_TIMEOUT", "2");
    let output = &run([mpiexec])[0];
    let errors = String::from_utf8_lossy(&output.stderr);
    // mpiexec kills the second rank when the first fails.
    assert!(!output.status.success() && errors.contains("rank 2 did not join"), "{output:?}");
}

#[test]
fn four_ranks_match_one_with_a_master_port_that_is_free() {
    // Bound but not listening, the port is kept from others, and is free for rank 0.
    let port = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    port.set_reuse_address(true).unwrap();
    port.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    assert_four_match_one(torchrun_ranks(port.local_addr().unwrap().as_socket().unwrap(), "False"));
}

#[test]
fn four_ranks_match_one_with_a_store_on_the_master_port() {
    let (listener, store) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
    let master = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().take(4) {
            let store = Arc::clone(&store);
            std::thread::spawn(move || serve_store(client.unwrap(), &store));
        }
    });
    assert_four_match_one(torchrun_ranks(master, "True"));
}

#[test]
fn a_pmi_descriptor_that_is_no_socket_is_refused_and_not_written_to() {
    let mut halo = command(HALO);
    halo.env("PMI_FD", "1").env("PMI_RANK", "0").env("PMI_SIZE", "2");
    let output = &run([halo])[0];
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("PMI_FD"), "{output:?}");
}
