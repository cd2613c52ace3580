//! Endpoints that are named and found by node and service.

mod harness;

#[test]
fn endpoints_are_named_moved_printed_and_inserted() {
    let program = harness::compile("cc", "tests/names/check.c", &["-lfabric"]);
    for transport in ["tcp", "shm"] {
        // The program chooses where it listens, which is always on loopback.
        let mut command = harness::command(&program, transport);
        let output = command.env_remove("WEFTLINE_LISTEN").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
