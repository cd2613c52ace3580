//! `weft info`: what this host has, what a run would choose from it, and what is in the way.
//! With a host, it checks the [`path`] there. `docs/diagnosis.md` is its manual.

mod decision;
mod drawing;
pub mod end;
pub mod flags;
mod machine;
mod obstacles;
mod path;
#[allow(unsafe_code)]
mod probes;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use clap::error::{ContextKind, ErrorKind};
use serde::Serialize;
use weftline_topology::Topology;
use weftline_verbs::Library;

use crate::args::one_line;
use crate::plan::{IoChoice, Wire};
use decision::Decision;
pub use end::answer;
use machine::Machine;

const FORMAT_VERSION: u32 = 1;
const EXAMPLES: &str = "Examples:
  weft info                  this host, and what a run would choose from it
  weft info --threads 4      where four contexts would go
  weft info node1            check the path to node1, which runs weft serve";

/// Draws this machine and names its obstacles, or checks the RDMA path to a host step by step.
#[derive(Debug, Parser)]
#[command(name = "info", bin_name = "weft info", args_override_self = true, after_help = EXAMPLES)]
struct Options {
    #[command(flatten)]
    flags: flags::Flags,
    /// The transport that a run would require
    #[arg(long, value_enum, default_value_t)]
    transport: Wire,
    /// How many contexts to place
    #[arg(long, value_name = "COUNT", default_value_t = 1, conflicts_with = "host", value_parser = clap::value_parser!(u16).range(1..=weftline::MAX_CONTEXTS as i64))]
    threads: u16,
}

/// The command line, for the man page and completions.
pub fn command() -> clap::Command {
    <Options as clap::CommandFactory>::command()
}

#[derive(Serialize)]
struct Json<'a> {
    format_version: u32,
    #[serde(flatten)]
    machine: &'a Machine,
    choice: &'a Decision,
    path: Option<&'a path::Path>,
}

/// The whole of `weft info`.
pub fn main() -> ExitCode {
    flags::conclude(Options::read(std::env::args_os().skip(1)), Options::run)
}

impl Options {
    fn read(words: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let mut options = Self::try_parse_from(words).map_err(complaint)?;
        let Self { flags, transport, .. } = &mut options;
        let implied = [
            (flags.names_a_port(), Wire::Verbs, "-d, -i and -x are for verbs; drop them"),
            (flags.io != IoChoice::Auto, Wire::Tcp, "--io is for TCP; drop it"),
        ];
        for (_, wire, complaint) in implied.into_iter().filter(|&(given, ..)| given) {
            if let Some(other) = transport.required().filter(|_| *transport != wire) {
                return Err(format!("{complaint}, or the flags that ask for {other}"));
            }
            *transport = wire;
        }
        if flags.host.is_some() && *transport == Wire::Shm {
            return Err("shm has no path to check; drop HOST, or --transport shm".into());
        }
        Ok(options)
    }

    fn run(&self) -> Result<()> {
        let page = self.flags.open_page()?;
        let (topology, ports) = (Topology::discover()?, Library::system().and_then(Library::ports));
        let machine = Machine::describe(&topology, &ports);
        let choice = Decision::make(self, &machine, &topology, &ports)?;
        let path = match &self.flags.host {
            Some(host) => Some(path::check(host, &self.flags, self.transport, &page)?),
            None => drawing::print(&page, &machine, &choice).map(|()| None)?,
        };
        let (machine, choice, path) = (&machine, &choice, path.as_ref());
        page.finish(&Json { format_version: FORMAT_VERSION, machine, choice, path })?;
        match (path, &choice.not_verbs) {
            (Some(path), _) => path.verdict(),
            (None, Some(reason)) if self.flags.names_a_port() => {
                bail!("cannot use verbs: {reason}")
            }
            (None, _) => Ok(()),
        }
    }
}

fn complaint(error: clap::Error) -> String {
    let unknown = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    match unknown.filter(|_| error.kind() == ErrorKind::UnknownArgument).as_deref() {
        Some("--local") => "info needs no peer to describe this host; drop --local".into(),
        Some(flag) if flag.starts_with('-') => {
            format!("info runs no test of your choosing, and has no {flag}; see weft info --help")
        }
        _ => one_line(error, "weft info"),
    }
}

/// CPUs as `--cores` takes them.
fn list(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    if cpus.is_empty() { "none".into() } else { runs.collect::<Vec<_>>().join(",") }
}
