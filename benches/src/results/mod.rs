//! Stored results: `weft plot` and `weft compare`. `docs/results.md` is their manual.

mod compare;
mod figure;
mod plot;
mod run;
mod syntax;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::args::one_line;
use crate::terminal;

#[derive(Parser)]
#[command(name = "weft", disable_help_subcommand = true)]
enum Command {
    Plot(plot::Plot),
    Compare(compare::Compare),
}

pub fn commands() -> Vec<clap::Command> {
    Command::command().get_subcommands().cloned().collect()
}

/// As with `diff`, all trouble is 2, so that 1 always means a regression.
pub fn main() -> ExitCode {
    let name = std::env::args_os().nth(1).unwrap_or_default();
    let result = match Command::try_parse() {
        Ok(Command::Plot(plot)) => plot.run().map(|()| None),
        Ok(Command::Compare(compare)) => compare.run(),
        Err(error) => Err(anyhow::Error::msg(one_line(error, &format!("weft {}", name.display())))),
    };
    let (complaint, status) = match result {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(regression)) => (regression, 1),
        Err(error) => (format!("{error:#}"), 2),
    };
    terminal::say(complaint);
    ExitCode::from(status)
}
