//! Starts `weft`, collects what it printed, and never leaves it running.

use std::fs;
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
    json: String,
}

impl Weft {
    /// Starts it, with arguments that spaces divide.
    pub fn start(arguments: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = |name| fs::File::create(directory.path().join(name)).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
        command.args(arguments.split_whitespace()).current_dir(directory.path());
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

    fn await_text(&mut self, stream: &str, wanted: &str) -> String {
        eventually(wanted, || {
            assert!(self.child.try_wait().unwrap().is_none(), "{}", self.read("stderr"));
            Some(self.read(stream)).filter(|text| text.contains(wanted) && text.ends_with('\n'))
        })
    }

    fn read(&self, name: &str) -> String {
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
