//! `--local`: the server runs as a child process, on loopback.
//!
//! The child prints one line, its port or why it has none, and reports all else over the side
//! channel. It exits when its standard input closes, so it cannot outlive even a killed parent.

use std::io::{self, BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use crate::args::Args;
use crate::channel::Listener;
use crate::loops::Test;
use crate::plan::Plan;
use crate::{session, terminal};

/// How long the server is given to close its endpoint, after a run that succeeded.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// Starts the server, and runs `plan` against it.
pub fn run(mut args: Args, plan: &Plan) -> Result<()> {
    session::check_requirements(&args)?;
    let server_cores = args.cores.as_mut().map(|cores| {
        let theirs = cores.drain(..cores.len() / 2).map(|core| core.to_string());
        theirs.collect::<Vec<_>>().join(",")
    });
    let flags = [
        ("port", args.port.map(|port| port.to_string())),
        ("ib-dev", args.ib_dev.clone()),
        ("ib-port", args.ib_port.map(|port| port.to_string())),
        ("gid-index", args.gid_index.map(|index| index.to_string())),
        ("io", args.io.required().map(|io| io.to_string())),
        ("use_cuda", args.use_cuda.map(|gpu| gpu.to_string())),
        ("memory-limit", args.memory_limit.map(|limit| limit.to_string())),
        ("cores", server_cores),
    ];
    let mut command = Command::new(std::env::current_exe().context("cannot find weft's own file")?);
    // Under its own name, since this one may be perftest's.
    command.arg0("weft");
    command.args([&plan.test, "--child"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    command
        .args(flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))));
    command.args(args.use_hugepages.then_some("--use_hugepages"));
    let mut server = Server(command.spawn().context("cannot start the server")?);
    args.port = Some(server.port(plan.timeout)?);
    session::call(&args, plan, &Ipv4Addr::LOCALHOST.to_string())?;
    let start = Instant::now();
    while server.0.try_wait()?.is_none() && start.elapsed() < EXIT_GRACE {
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// The child, which is killed on drop.
struct Server(Child);

impl Server {
    fn port(&mut self, timeout: Duration) -> Result<u16> {
        let stdout = BufReader::new(self.0.stdout.take().expect("its output is piped"));
        let (sender, line) = mpsc::channel();
        std::thread::Builder::new().spawn(move || sender.send(stdout.lines().next()))?;
        let line = line.recv_timeout(timeout).map_err(|_| {
            anyhow!("the local server did not start within {timeout:?}; raise --timeout")
        })?;
        let line = line.context("the local server ended before it listened")??;
        line.parse().map_err(|_| anyhow!(line))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The child's whole life.
pub fn serve_parent(args: &Args, test: &Test) -> ExitCode {
    let start = || {
        std::thread::Builder::new().name("weft-parent".into()).spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(1);
        })?;
        let listener = Listener::bind(Some(Ipv4Addr::LOCALHOST.into()), args.port.unwrap_or(0))?;
        terminal::print(listener.address()?.port())?;
        listener.accept(None, args.timeout())
    };
    let channel = start().inspect_err(|error| _ = terminal::print(format_args!("{error:#}")));
    match channel.and_then(|channel| session::run_server(channel, args, Some(test), None)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}
