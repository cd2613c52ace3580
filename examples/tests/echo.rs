//! The `echo` example runs, and is the program of the page on services.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

fn echo(key: &str, arguments: [&str; 2]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_echo"));
    command.env("ECHO_KEY", key).args(arguments).stdout(Stdio::piped());
    command
}

#[test]
fn it_answers_whoever_has_its_key() {
    let mut server = echo("key", ["serve", "127.0.0.1:0"]).spawn().unwrap();
    let said = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let address = said.replace("serving on ", "");
    let [stranger, friend] = ["other", "key"].map(|key| echo(key, [&address, "hi"]).output());
    server.kill().and(server.wait()).unwrap();
    assert_eq!(friend.unwrap().stdout, b"\"hi\"\n");
    assert!(String::from_utf8_lossy(&stranger.unwrap().stderr).contains("the job keys differ"));
}

#[test]
fn the_docs_show_it() {
    let (_, program) = include_str!("../src/bin/echo.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../docs/services.md").contains(program));
}
