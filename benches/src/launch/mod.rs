//! `weft run`: starts the ranks of a group on this host, and sees that they all end.

#[allow(unsafe_code)]
mod family;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, ValueHint, value_parser};
use socket2::{Domain, Socket, Type};

use crate::args::{one_line, parse_seconds};
use crate::terminal;
use family::Family;

/// How long a rank has between a signal that it can catch and `SIGKILL`.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Starts the ranks of a group on this host.
#[derive(Debug, Parser)]
#[command(name = "weft run", override_usage = "weft run -n N [--grace SECONDS] PROGRAM [ARGS...]")]
struct Launch {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    ranks: u16,
    /// How long the others have to end by themselves, once a rank has failed
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value = "2")]
    grace: Duration,
    /// What each rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// How the wait for the ranks ended.
enum Outcome {
    Succeeded,
    Failed(usize, ExitStatus),
    Signalled(i32),
}

pub fn command() -> clap::Command {
    Launch::command()
}

/// The whole of `weft run`. The process must have only one thread.
pub fn main() -> ExitCode {
    let launch = match Launch::try_parse_from(std::env::args_os().skip(1)) {
        Ok(launch) => launch,
        Err(error) => {
            terminal::say(one_line(error, "weft run"));
            return ExitCode::from(2);
        }
    };
    let (complaint, status) = match launch.run() {
        Ok(Outcome::Succeeded) => return ExitCode::SUCCESS,
        Ok(Outcome::Failed(rank, status)) => match (status.code(), status.signal()) {
            (Some(code), _) => (format!("rank {rank} exited with status {code}"), code),
            (_, signal) => {
                (format!("rank {rank} was killed by {status}"), 128 + signal.unwrap_or(0))
            }
        },
        Ok(Outcome::Signalled(signal)) => {
            (format!("the ranks were ended on {}", ExitStatus::from_raw(signal)), 128 + signal)
        }
        Err(error) => (format!("{error:#}"), 1),
    };
    terminal::say(complaint.replace("signal: ", "signal "));
    ExitCode::from(status as u8)
}

impl Launch {
    fn run(&self) -> Result<Outcome> {
        let mut family = Family::new().context("cannot start a process to watch the ranks")?;
        let (_reservation, root) = reserve_port().context("cannot find a free port on loopback")?;
        let mut key = [0; 16];
        getrandom::fill(&mut key).or_else(|error| anyhow::bail!("cannot make a key: {error}"))?;
        for rank in 0..self.ranks {
            let mut command = Command::new(&self.command[0]);
            command.args(&self.command[1..]);
            command.env("WEFT_RANK", rank.to_string()).env("WEFT_SIZE", self.ranks.to_string());
            command.env("WEFT_ROOT", root.to_string());
            command.env("WEFT_KEY", format!("{:032x}", u128::from_ne_bytes(key)));
            // The ranks are not in the terminal's foreground, so reading it would stop them.
            if rank > 0 || io::stdin().is_terminal() {
                command.stdin(Stdio::null());
            }
            let program = &self.command[0];
            family
                .start(command)
                .with_context(|| format!("cannot start {program:?} as rank {rank}"))?;
        }
        let outcome = self.watch(&mut family)?;
        family.signal(if let Outcome::Signalled(signal) = outcome {
            signal
        } else {
            libc::SIGTERM
        });
        let start = Instant::now();
        while family.is_running() && start.elapsed() < LAST_WORDS {
            family.wait(LAST_WORDS.saturating_sub(start.elapsed()));
            family.reap()?;
        }
        Ok(outcome)
    }

    /// Waits until all have ended, the grace after a failure is over, or a signal comes.
    fn watch(&self, family: &mut Family) -> Result<Outcome> {
        let (mut failures, mut since) = (Vec::new(), None::<Instant>);
        while family.is_running() {
            let left = since.map_or(Duration::MAX, |it| self.grace.saturating_sub(it.elapsed()));
            if left.is_zero() {
                break;
            }
            if let Some(signal) = family.wait(left) {
                return Ok(Outcome::Signalled(signal));
            }
            failures.extend(family.reap()?.into_iter().filter(|(_, status)| !status.success()));
            since = since.or((!failures.is_empty()).then(Instant::now));
        }
        // A killed rank's sockets close before it can be reaped, so its peers may exit first.
        let cause = failures.into_iter().min_by_key(|(_, status)| status.code().is_some());
        Ok(cause.map_or(Outcome::Succeeded, |(rank, status)| Outcome::Failed(rank, status)))
    }
}

/// A socket that is bound but does not listen. The kernel gives its port to nobody who asks for a free
/// one, and rank 0 can still listen there.
fn reserve_port() -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = socket.local_addr()?.as_socket().expect("it is an IP socket");
    Ok((socket, address))
}
