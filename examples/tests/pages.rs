//! The `pages` example lands its pages on every transport.

use std::process::Command;

fn pages(transport: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pages"));
    command.env("WEFTLINE_TRANSPORT", transport);
    command
}

#[track_caller]
fn assert_lands(command: &mut Command, transport: &str) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let expected = format!("24 pages of 16384 bytes landed over {transport}\n");
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
}

#[test]
fn pages_land_over_tcp() {
    assert_lands(&mut pages("tcp"), "tcp");
}

#[test]
fn pages_land_over_shared_memory() {
    assert_lands(&mut pages("shm"), "shm");
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn pages_land_over_verbs() {
    assert_lands(&mut pages("verbs"), "verbs");
}
