//! Shell completions and the man page, both made from the parsers themselves.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::Resettable::Reset;
use clap::{Arg, Command, CommandFactory, Parser};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::{args, info, launch, results, survey, terminal};

const STATUS: &str = "0 is success, 1 a failed run, and 2 bad usage. weft compare exits with 1 \
    only for a regression; it and weft plot exit with 2 for a file that they cannot use. \
    weft run exits as its first failed rank did.";

#[derive(Parser)]
#[command(name = "weft", disable_help_subcommand = true)]
enum Manual {
    /// Print a shell's completions for weft
    #[command(after_help = "Example:\n  source <(weft completions bash)")]
    Completions {
        /// The shell to complete in
        shell: Shell,
    },
    /// Print weft's man page
    #[command(after_help = "Example:\n  weft man | man -l -")]
    Man,
}

pub fn main() -> ExitCode {
    let text = match Manual::try_parse() {
        Ok(Manual::Completions { shell }) => Ok(completions(shell)),
        Ok(Manual::Man) => page(),
        Err(error) => {
            let name = std::env::args_os().nth(1).unwrap_or_default();
            terminal::say(args::one_line(error, &format!("weft {}", name.display())));
            return ExitCode::from(2);
        }
    };
    let write =
        |text: Vec<u8>| io::stdout().write_all(&text).context("cannot write to standard output");
    text.and_then(write).map_or_else(
        |error| {
            terminal::say(format_args!("{error:#}"));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// The commands that have parsers of their own.
fn commands() -> Vec<Command> {
    let own = Vec::from_iter(Manual::command().get_subcommands().cloned());
    let run = launch::command().name("run");
    [vec![survey::command(), info::command(), run], results::commands(), own].concat()
}

/// The tests' parser takes the test as its first argument. A shell needs a command for each.
fn completions(shell: Shell) -> Vec<u8> {
    let (tests, commands) = (args::command(), commands());
    let is_name = |arg: &&Arg| arg.get_id() == "test";
    let names = tests.get_arguments().filter(is_name).flat_map(Arg::get_possible_values);
    let names = names.filter(|name| commands.iter().all(|it| it.get_name() != name.get_name()));
    let flags = || tests.get_arguments().filter(|arg| !is_name(arg));
    // A command's name must be static, and this process is about to end.
    let test = |name: &str| offered(Command::new(&*name.to_owned().leak()), flags());
    let other = |it: &Command| {
        let command = Command::new(&*it.get_name().to_owned().leak());
        offered(command.about(it.get_about().cloned().unwrap_or_default()), it.get_arguments())
    };
    let mut weft = (Command::new("weft").version(env!("CARGO_PKG_VERSION")))
        .disable_help_subcommand(true)
        .subcommands(names.map(|name| test(name.get_name())))
        .subcommands(commands.iter().map(other));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut weft, "weft", &mut script);
    script
}

/// Adds the visible `flags`, less their ties to others. clap_complete would offer hidden ones too.
fn offered<'a>(command: Command, flags: impl Iterator<Item = &'a Arg>) -> Command {
    let flags = flags.filter(|flag| !flag.is_hide_set()).cloned();
    command.args(flags.map(|it| it.conflicts_with(Reset).requires(Reset).overrides_with(Reset)))
}

/// One page: the tests' flags, and then a section for each other command.
fn page() -> Result<Vec<u8>> {
    let tests = args::command();
    let (man, mut parts) = (Man::new(tests.clone()), Vec::new());
    man.render_title(&mut parts)?;
    man.render_name_section(&mut parts)?;
    let usage =
        |command: &Command| command.clone().render_usage().to_string().replace("Usage: ", "");
    let examples =
        |command: &Command| command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut roff = Roff::new();
    verbatim(roff.control("SH", ["SYNOPSIS"]), usage(&tests).lines().map(str::trim));
    roff.to_writer(&mut parts)?;
    man.render_options_section(&mut parts)?;
    let mut roff = Roff::new();
    let text = examples(&tests);
    verbatim(roff.control("SH", ["EXAMPLES"]), text.lines().filter(|&it| it != "Examples:"));
    roff.to_writer(&mut parts)?;

    for command in commands() {
        let name = format!("weft {}", command.get_name());
        let command = command.bin_name(&name).disable_help_flag(true);
        let mut roff = Roff::new();
        roff.control("SH", [name.to_uppercase().as_str()]);
        verbatim(&mut roff, usage(&command).lines().map(str::trim));
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        roff.control("PP", []).text([roman(about)]);
        roff.to_writer(&mut parts)?;
        let mut options = Vec::new();
        Man::new(command.clone()).render_options_section(&mut options)?;
        parts.extend(String::from_utf8(options)?.replace("\n.SH ", "\n.SS ").bytes());
        let mut roff = Roff::new();
        verbatim(roff.control("PP", []), examples(&command).lines());
        roff.to_writer(&mut parts)?;
    }
    Roff::new().control("SH", ["EXIT STATUS"]).text([roman(STATUS)]).to_writer(&mut parts)?;
    Ok(parts)
}

fn verbatim<'a>(roff: &mut Roff, lines: impl Iterator<Item = &'a str>) {
    roff.control("nf", []);
    for line in lines {
        roff.text([roman(line)]);
    }
    roff.control("fi", []);
}
