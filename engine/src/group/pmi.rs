//! A client of PMI-1, which MPICH's `mpiexec` and `srun --mpi=pmi2` serve. It carries one value, the
//! root's address, from rank 0 to the others.
//!
//! Each request is a line of `key=value` words, and has one line in answer.

use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use socket2::Socket;

use super::name_ranks;
use super::wire::plain;
use crate::{Error, Result};

const KEY: &str = "weftline-root";
const LONGEST_LINE: usize = 4096;
/// How often a wait looks at the clock and calls the roll.
const LOOK: Duration = Duration::from_millis(100);

pub(super) struct Pmi {
    socket: Socket,
    timeout: Duration,
    since: Instant,
}

/// The launcher's answer to one request.
struct Reply(String);

impl Reply {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    fn need(&self, key: &str) -> Result<&str> {
        self.get(key).ok_or_else(|| failure(format!("its answer has no {key}")))
    }
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "cannot use the launcher's PMI-1 service: {cause}; set WEFT_ROOT to rank 0's host:port to do without it"
    ))
}

#[allow(unsafe_code)]
fn duplicate(fd: i32) -> io::Result<OwnedFd> {
    // SAFETY: it touches no memory, and fails if `fd` is not open.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

impl Pmi {
    fn open(
        name: &str,
        timeout: Duration,
        open: impl FnOnce() -> io::Result<Socket>,
    ) -> Result<Self> {
        static USED: AtomicBool = AtomicBool::new(false);
        if USED.swap(true, Ordering::Relaxed) {
            return Err(failure("it serves a process once, and this one has joined before"));
        }
        // Setting the timeout also shows that it is a socket, before anything is written to it.
        let socket = open().and_then(|socket| socket.set_read_timeout(Some(LOOK)).map(|()| socket));
        let socket = socket.map_err(|error| failure(format!("{name} gives {error}")))?;
        Ok(Self { socket, timeout, since: Instant::now() })
    }

    pub(super) fn inherit(fd: i32, timeout: Duration) -> Result<Self> {
        Self::open("PMI_FD", timeout, || duplicate(fd).map(Socket::from))
    }

    /// Also returns the rank and the size.
    pub(super) fn connect(
        server: &str,
        id: usize,
        timeout: Duration,
    ) -> Result<(Self, usize, usize)> {
        let mut pmi =
            Self::open("PMI_PORT", timeout, || TcpStream::connect(server).map(Socket::from))?;
        pmi.ask(&format!("initack pmiid={id}"), "initack")?;
        // The size, the rank and a debugging flag follow, a line each.
        let lines = [(); 3].map(|()| pmi.hear("set", &mut || ()).map(|reply| reply.0));
        let all = Reply(lines.into_iter().collect::<Result<Vec<_>>>()?.join(" "));
        let number =
            |key| all.need(key)?.parse().map_err(|_| failure(format!("its {key} is no number")));
        Ok((pmi, number("rank")?, number("size")?))
    }

    /// Rank 0 gives `value`, and every rank returns it. The launcher is then told that this process is
    /// done with it, or it would take the process's exit for a crash.
    pub(super) fn broadcast(
        mut self,
        value: Option<&str>,
        (rank, size): (usize, usize),
        is_one_host: bool,
    ) -> Result<String> {
        self.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let space = self.ask("get_my_kvsname", "my_kvsname")?.need("kvsname")?.to_owned();
        if let Some(value) = value {
            self.ask(&format!("put kvsname={space} key={KEY} value={value}"), "put_result")?;
        }
        let mut roll = is_one_host.then(|| Roll::enter(&space, rank, size)).flatten();
        self.say("barrier_in")?;
        let passed = self.hear("barrier_out", &mut || roll.iter_mut().for_each(Roll::call));
        if passed.is_err() && self.since.elapsed() > self.timeout {
            let missing = roll.map(|roll| roll.missing).filter(|missing| !missing.is_empty());
            let who = missing.map_or("a rank, which PMI-1 does not name,".to_owned(), name_ranks);
            let text = format!(
                "{who} did not join within {:?}: check the launch, or raise WEFT_JOIN_TIMEOUT",
                self.timeout
            );
            return Err(Error::new(crate::ErrorKind::TimedOut, text));
        }
        passed?;
        let reply = self.ask(&format!("get kvsname={space} key={KEY}"), "get_result")?;
        self.ask("finalize", "finalize_ack")?;
        reply.need("value").map(str::to_owned)
    }

    fn ask(&mut self, request: &str, answer: &str) -> Result<Reply> {
        self.say(request)?;
        self.hear(answer, &mut || ())
    }

    /// Slurm takes one read for one request, so a line is one write.
    fn say(&mut self, request: &str) -> Result<()> {
        let line = format!("cmd={request}\n");
        match self.socket.send_with_flags(line.as_bytes(), libc::MSG_NOSIGNAL) {
            Ok(len) if len == line.len() => Ok(()),
            Ok(_) => Err(failure("it took only part of a request")),
            Err(error) => Err(failure(error)),
        }
    }

    fn hear(&mut self, answer: &str, idle: &mut dyn FnMut()) -> Result<Reply> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while line.last() != Some(&b'\n') {
            match self.socket.read(&mut byte) {
                Ok(0) => return Err(failure("it closed the connection")),
                Ok(_) if line.len() == LONGEST_LINE => {
                    return Err(failure("its answer has no end"));
                }
                Ok(_) => line.extend(byte),
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    idle();
                    if self.since.elapsed() > self.timeout {
                        return Err(failure(format!("no {answer} came within {:?}", self.timeout)));
                    }
                }
                Err(error) => return Err(failure(error)),
            }
        }
        // An answer can hold the root's secret, so errors quote only these two words of it.
        let reply = Reply(String::from_utf8_lossy(&line).into_owned());
        match (reply.need("cmd")?, reply.get("rc").unwrap_or("0")) {
            (command, "0") if command == answer => Ok(reply),
            (command, code) => Err(failure(plain(&format!(
                "it answered {command} with code {code}, for {answer}"
            )))),
        }
    }
}

/// Which ranks of this host have reached the launcher's barrier, which does not tell. Each holds a name
/// in the abstract socket namespace while it waits, and no data crosses the sockets.
struct Roll {
    space: String,
    missing: Vec<usize>,
    _name: UnixDatagram,
}

impl Roll {
    fn name(space: &str, rank: usize) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("weftline/roll/{space:.64}/{rank}"))
    }

    fn enter(space: &str, rank: usize, size: usize) -> Option<Self> {
        let _name = UnixDatagram::bind_addr(&Self::name(space, rank).ok()?).ok()?;
        Some(Self { space: space.to_owned(), missing: (0..size).collect(), _name })
    }

    fn call(&mut self) {
        let Ok(probe) = UnixDatagram::unbound() else { return };
        let answers =
            |rank| Self::name(&self.space, rank).and_then(|name| probe.connect_addr(&name));
        self.missing.retain(|&rank| answers(rank).is_err());
    }
}
