//! The `rpc` example, on each transport: one call is late, the others are right, and nothing is left.

use std::process::Command;

fn runs_over(transport: &str) {
    let mut rpc = Command::new(env!("CARGO_BIN_EXE_rpc"));
    rpc.env("WEFTLINE_TRANSPORT", transport);
    if transport == "verbs" {
        let devices = std::env::var("WEFT_TEST_DEVICES")
            .expect("WEFT_TEST_DEVICES must name one or two RDMA devices, as in rxe0,rxe1");
        rpc.env("WEFTLINE_DEVICE", devices.split(',').next().unwrap());
    }
    let output = rpc.output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
    let sum: u64 = (0..200).filter(|&number| number != 13).map(|number| number * number).sum();
    let expected = format!(
        "calling over {transport}\ncall 13 passed its deadline\n199 replies add up to {sum}\n\
         0 receives and 0 unmatched messages are left\n"
    );
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
}

#[test]
fn a_late_call_harms_no_other_over_tcp() {
    runs_over("tcp");
}

#[test]
fn a_late_call_harms_no_other_over_shared_memory() {
    runs_over("shm");
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn a_late_call_harms_no_other_over_verbs() {
    runs_over("verbs");
}
