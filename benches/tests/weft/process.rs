//! Starts `weft`, collects what it printed, and never leaves it running.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

/// Longer than this is a hang.
const PATIENCE: Duration = Duration::from_secs(120);

/// Runs spin on whole cores, so tests that make them take turns.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `check` finds something.
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Sends a server one message, as a client would, and keeps the connection open.
pub fn tell(port: u16, message: &Value) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let json = message.to_string();
    let len = (json.len() as u32).to_be_bytes();
    stream
        .write_all(&[b"weft\0\0\0\x06\0\0\0\0\0\0\0\0", &len[..], json.as_bytes()].concat())
        .unwrap();
    stream
}

/// Kills or stops a server in the middle of a run, and checks that its client names it and exits
/// within a second of `grace`.
#[track_caller]
pub fn assert_client_gives_up(
    test: &str,
    [server, client]: [&str; 2],
    signal: i32,
    grace: Duration,
) {
    let (server, port) = Weft::serve(&format!("{test} {server}"), "127.0.0.1");
    let mut client = Weft::start(&format!("{test} {client} -D 600 -p {port} 127.0.0.1"));
    client.await_header();
    std::thread::sleep(Duration::from_millis(100));
    assert!(client.child.try_wait().unwrap().is_none(), "{:?}", client.wait());
    let start = Instant::now();
    server.signal(signal);
    let (ended, took) = (client.wait(), start.elapsed());
    println!("{test} exited {took:.2?} after signal {signal}");
    ended.assert_failed(1, &format!("the server at 127.0.0.1:{port}"));
    assert!(took < grace + Duration::from_secs(1), "{test} took {took:?}: {ended:?}");
}

/// A running `weft`, in a directory of its own.
pub struct Weft {
    pub child: Child,
    directory: TempDir,
}

/// One that has exited.
#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub json: String,
}

impl Weft {
    /// Starts it, with arguments that spaces divide.
    pub fn start(arguments: &str) -> Self {
        Self::start_with(arguments, |_| ())
    }

    /// Starts it after `prepare` has had its say.
    pub fn start_with(arguments: &str, prepare: impl FnOnce(&mut Command)) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
        prepare(command.args(arguments.split_whitespace()));
        Self::spawn(command)
    }

    /// Starts a command that becomes `weft`.
    pub fn spawn(mut command: Command) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = |name| fs::File::create(directory.path().join(name)).unwrap();
        command.current_dir(directory.path());
        let child = command.stdout(file("stdout")).stderr(file("stderr")).spawn().unwrap();
        Self { child, directory }
    }

    pub fn run(arguments: &str) -> Ended {
        Self::start(arguments).wait()
    }

    /// Starts a server on a free port of the loopback address `ip`, and returns that port.
    pub fn serve(arguments: &str, ip: &str) -> (Self, u16) {
        let mut server = Self::start(&format!("{arguments} --bind {ip} -p 0"));
        let said = server.await_text("stderr", "waiting for a client on");
        let port = said.lines().next().unwrap().rsplit(':').next().unwrap().parse().unwrap();
        (server, port)
    }

    /// Waits until the header has been printed, which means that the link is up.
    pub fn await_header(&mut self) {
        self.await_text("stdout", "#bytes");
    }

    pub fn await_text(&mut self, stream: &str, wanted: &str) -> String {
        eventually(wanted, || {
            assert!(self.child.try_wait().unwrap().is_none(), "{}", self.read("stderr"));
            Some(self.read(stream)).filter(|text| text.contains(wanted) && text.ends_with('\n'))
        })
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: it touches no memory, and the id is the child's until that is waited for.
        assert_eq!(unsafe { libc::kill(self.child.id() as libc::pid_t, signal) }, 0);
    }

    /// Waits until a server with `--persist` has finished with `count` clients.
    pub fn await_served(&mut self, count: usize) {
        eventually("the server to be free", || {
            let said = self.read("stderr");
            assert!(self.child.try_wait().unwrap().is_none(), "{said}");
            (said.matches("waiting for a client on").count() > count).then_some(())
        });
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.directory.path().join(name)).unwrap_or_default()
    }

    pub fn wait(mut self) -> Ended {
        let status = eventually("weft to exit", || self.child.try_wait().unwrap()).code();
        let [stdout, stderr, json] =
            ["stdout", "stderr", "perftest_out.json"].map(|it| self.read(it));
        Ended { status, stdout, stderr, json }
    }
}

impl Drop for Weft {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    /// The JSON of a run that must have succeeded with `--out_json`.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        serde_json::from_str(&self.json).unwrap()
    }

    /// The value of a line of the header.
    pub fn header(&self, name: &str) -> Option<&str> {
        let prefix = format!(" {name:<15} : ");
        self.stdout.lines().find_map(|line| line.strip_prefix(&prefix))
    }

    /// What `info` says of the obstacle called `name`.
    #[track_caller]
    pub fn obstacle(&self, name: &str) -> Option<&str> {
        assert_eq!(self.status, Some(0), "{self:?}");
        let lines = self.stdout.lines().skip_while(|&line| line != "Obstacles").skip(1);
        let prefix = format!("  {name:<15} ");
        lines.take_while(|line| line.starts_with(' ')).find_map(|line| line.strip_prefix(&prefix))
    }

    /// Checks that `info` names an obstacle, in a sentence with each of `words`.
    #[track_caller]
    pub fn assert_obstacle(&self, name: &str, words: &[&str]) {
        let has_all = |text: &str| words.iter().all(|word| text.contains(word));
        assert!(self.obstacle(name).is_some_and(has_all), "{name}, {words:?}:\n{}", self.stdout);
    }

    /// Checks that it ran `count` iterations at every size of `-a`.
    #[track_caller]
    pub fn assert_all_sizes(&self, count: u64) {
        let json = self.json();
        let rows = json["all_results"].as_array().unwrap().iter();
        let ran =
            rows.map(|row| [&row["MsgSize"], &row["n_iterations"]].map(|it| it.as_u64().unwrap()));
        assert_eq!(Vec::from_iter(ran), Vec::from_iter((1..=23).map(|power| [1 << power, count])));
    }

    /// Checks the exit status, and that the last line of standard error has `words`.
    #[track_caller]
    pub fn assert_failed(&self, status: i32, words: &str) {
        assert_eq!(self.status, Some(status), "{self:?}");
        assert!(self.stderr.lines().last().is_some_and(|line| line.contains(words)), "{self:?}");
        assert!(!self.stderr.contains(|c: char| c.is_control() && c != '\n'), "{self:?}");
    }
}
