//! MPICH runs over the provider on four ranks. `mpi/check.c` checks the results.

mod harness;

use std::process::Command;

const PARTS: usize = 7;

/// Runs one part of the program, or all. Returns the log.
fn run(transport: &str, part: Option<&str>, variables: &[(&str, &str)]) -> String {
    let found =
        Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/mpich")).output().unwrap();
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    let prefix = String::from_utf8(found.stdout).unwrap().trim_end().to_owned();
    let flags = [
        format!("-isystem{prefix}/include"),
        format!("{prefix}/lib/libmpi.so"),
        format!("-Wl,-rpath,{prefix}/lib,--allow-shlib-undefined"),
    ];
    let program =
        harness::compile("gcc", "tests/mpi/check.c", &flags.each_ref().map(String::as_str));

    let mut mpiexec = harness::command(format!("{prefix}/bin/mpiexec.hydra"), transport);
    mpiexec.args("-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -n 4".split(' '));
    mpiexec.env("MPIR_CVAR_CH4_NETMOD", "ofi").env("MPIR_CVAR_NOLOCAL", "1");
    mpiexec
        .env("MPIEXEC_TIMEOUT", "400")
        .env("FI_LOG_LEVEL", "info")
        .env("FI_LOG_PROV", "weftline");
    let output = mpiexec.envs(variables.iter().copied()).arg(program).args(part).output().unwrap();
    let [said, log] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    assert!(output.status.success(), "{said}{log}");
    assert_eq!(said.matches("passed on 4 ranks").count(), part.map_or(PARTS, |_| 1), "{said}");
    log
}

/// Each rank's writes, reads and atomics, as the provider logs them.
fn accesses(log: &str) -> Vec<[u64; 3]> {
    let counts = |line: &str| {
        let words = line.split_once("closed after ")?.1.split(' ');
        Vec::from_iter(words.filter_map(|word| word.parse().ok())).try_into().ok()
    };
    let all = Vec::from_iter(log.lines().filter_map(counts));
    assert_eq!(all.len(), 4, "{log}");
    all
}

fn assert_passes(transport: &str, variables: &[(&str, &str)]) {
    let all = accesses(&run(transport, None, variables));
    assert!(all.iter().flatten().all(|&count| count > 0), "{all:?}");
}

#[test]
fn mpich_passes_on_tcp() {
    assert_passes("tcp", &[]);
}

#[test]
fn mpich_passes_on_shared_memory() {
    assert_passes("shm", &[]);
}

#[test]
fn mpich_passes_on_plain_endpoints() {
    assert_passes("shm", &[("MPIR_CVAR_CH4_OFI_ENABLE_SCALABLE_ENDPOINTS", "0")]);
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn mpich_passes_on_verbs() {
    assert_passes("verbs", &[]);
}

#[test]
fn mpich_puts_and_gets_with_fi_write_and_fi_read_unless_told_to_emulate_them() {
    // The program puts and gets once at each of seven lengths above zero.
    assert_eq!(accesses(&run("tcp", Some("puts_and_gets"), &[])), [[7, 7, 0]; 4]);
    let emulated = run("tcp", Some("puts_and_gets"), &[("MPIR_CVAR_CH4_OFI_ENABLE_RMA", "0")]);
    assert!(accesses(&emulated).iter().all(|&[writes, ..]| writes == 0));
}
