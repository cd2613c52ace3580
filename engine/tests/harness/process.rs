//! Child processes. A child is this binary, running the same test as far as [`Program::new`], which
//! there runs the child's part and exits.

use std::cell::RefCell;
use std::fmt::{Debug, Display};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::str::FromStr;
use std::time::{Duration, Instant};

use super::PATIENCE;

const IS_CHILD: &str = "WEFT_TEST_CHILD";

thread_local! {
    static TEST: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Records which test this thread runs.
pub fn enter(module: &str, function: &str) {
    let path: Vec<_> = module.split("::").skip(1).chain([function]).collect();
    TEST.set(Some(path.join("::")));
}

/// Runs `body` in a process of its own.
#[track_caller]
pub fn alone(body: impl FnOnce()) {
    Program::new(|_| body()).start().assert_succeeds();
}

/// The child's part of a test.
pub struct Program(String);

impl Program {
    /// Call it before the test does anything that a child should not.
    pub fn new(body: impl FnOnce(&mut Channel)) -> Self {
        if std::env::var_os(IS_CHILD).is_none() {
            return Self(TEST.with_borrow(Clone::clone).expect("the test is listed in suite!"));
        }
        // SAFETY: it only sets an attribute of this thread.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        let mut parent =
            Channel::new(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
        parent.say("started");
        body(&mut parent);
        std::process::exit(0);
    }

    pub fn start(&self) -> Process {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", &self.0, "--include-ignored", "--nocapture"])
            .env(IS_CHILD, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn();
        let mut process = Process { child: child.unwrap(), channel: Channel::new(ours) };
        process.channel.expect("started");
        process
    }
}

/// Lines of text between a test and its child, apart from the engine.
pub struct Channel {
    socket: UnixStream,
    partial: Vec<u8>,
}

impl Channel {
    fn new(socket: UnixStream) -> Self {
        socket.set_nonblocking(true).unwrap();
        Self { socket, partial: Vec::new() }
    }

    pub fn say(&mut self, line: impl Display) {
        self.socket.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// The next line, if it has come.
    #[track_caller]
    pub fn try_hear(&mut self) -> Option<String> {
        let mut byte = [0];
        loop {
            match (self.socket.read(&mut byte), byte) {
                (Ok(1), [b'\n']) => {
                    return String::from_utf8(std::mem::take(&mut self.partial)).ok();
                }
                (Ok(1), [byte]) => self.partial.push(byte),
                (Err(error), _) if error.kind() == ErrorKind::WouldBlock => return None,
                _ => panic!("the other process has ended"),
            }
        }
    }

    /// Waits for the next line, and polls nothing meanwhile.
    #[track_caller]
    pub fn hear<T: FromStr<Err: Debug>>(&mut self) -> T {
        sleep_until("the other process speaks", || self.try_hear()).parse().unwrap()
    }

    #[track_caller]
    pub fn expect(&mut self, line: &str) {
        assert_eq!(self.hear::<String>(), line);
    }
}

/// A running child, which is killed when this is dropped.
pub struct Process {
    child: Child,
    pub channel: Channel,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: it touches no memory, and the id is the child's until that is waited for.
        assert_eq!(unsafe { libc::kill(self.child.id() as libc::pid_t, signal) }, 0);
    }

    #[track_caller]
    pub fn wait_until_stopped(&self) {
        let path = format!("/proc/{}/stat", self.child.id());
        let is_stopped = || std::fs::read_to_string(&path).unwrap().contains(") T ");
        sleep_until("the child stops", || is_stopped().then_some(()));
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(mut self) -> ExitStatus {
        // Longer than the child's own patience, so that it says what it was waiting for.
        let start = Instant::now();
        while !self.has_ended() {
            assert!(start.elapsed() < PATIENCE * 3, "gave up waiting until the child ends");
            std::thread::sleep(Duration::from_millis(5));
        }
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn assert_succeeds(self) {
        let status = self.wait();
        assert!(status.success(), "the child ended with {status}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[track_caller]
fn sleep_until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
