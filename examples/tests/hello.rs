//! The `hello` example runs, and is the README's snippet.

use std::process::Command;

fn hello() -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_hello")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn hello_delivers_its_greeting_over_shared_memory() {
    assert_eq!(hello(), "\"hello\" arrived over shm\n");
}

#[test]
fn the_readme_shows_hello() {
    let (_, program) = include_str!("../src/bin/hello.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../README.md").contains(program));
}
