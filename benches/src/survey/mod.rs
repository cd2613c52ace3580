//! `weft survey`: one table for every transport.

use std::time::Duration;

use crate::args::parse_seconds;
use crate::info::flags::Flags;

const EXAMPLES: &str = "Examples:
  weft survey                between two processes on this host
  weft survey node1          between this host and node1, which runs weft serve
  weft survey --json -D 3    longer runs, for a script";

/// Measures latency, message rate and bandwidth on every transport, or says why one does not work.
#[derive(Debug, clap::Parser)]
#[command(name = "survey", bin_name = "weft survey", args_override_self = true, after_help = EXAMPLES)]
struct Options {
    #[command(flatten)]
    flags: Flags,
    /// How long to measure each figure [default: what makes about ten seconds in all]
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = parse_seconds)]
    duration: Option<Duration>,
}

/// The command line, for the man page and completions.
pub fn command() -> clap::Command {
    <Options as clap::CommandFactory>::command()
}

pub fn main() -> std::process::ExitCode {
    crate::test()
}
