//! The flags that `weft info` and `weft survey` share, and how both commands start and end.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use serde::Serialize;
use weftline_verbs::Choice;

use crate::args::parse_seconds;
use crate::plan::{IoChoice, TIMEOUTS};
use crate::report::Output;
use crate::terminal;

/// Where to look, and where the findings go.
#[derive(Debug, clap::Args)]
pub struct Flags {
    /// The name or address of a host that runs weft serve
    pub host: Option<String>,
    /// That server's TCP port
    #[arg(short, long, requires = "host", default_value_t = 18515, value_parser = value_parser!(u16).range(1..))]
    pub port: u16,
    /// This side's RDMA device [default: chosen]
    #[arg(short = 'd', long, value_name = "DEVICE")]
    pub ib_dev: Option<String>,
    /// The device's port [default: chosen]
    #[arg(short, long, value_name = "NUMBER", value_parser = value_parser!(u8).range(1..))]
    pub ib_port: Option<u8>,
    /// The index of the GID to send from [default: chosen]
    #[arg(short = 'x', long, value_name = "INDEX")]
    pub gid_index: Option<u8>,
    /// What this side's TCP runs on
    #[arg(long, value_enum, default_value_t)]
    pub io: IoChoice,
    /// The CPUs to pin to, such as 0-3,8 [default: free cores near the NIC]
    #[arg(long, value_name = "LIST", value_parser = weftline_topology::parse_cpu_list)]
    // The full path tells clap that this is one value, and not a repeated flag.
    pub cores: Option<std::vec::Vec<usize>>,
    /// How long the other side may be silent or absent
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = parse_timeout)]
    pub timeout: Duration,
    /// Print JSON in place of the text
    #[arg(long)]
    json: bool,
    /// Also write the JSON to perftest_out.json
    #[arg(long = "out_json")]
    out_json: bool,
    /// Also write the JSON to this file
    #[arg(long = "out_json_file", value_name = "FILE")]
    out_json_file: Option<PathBuf>,
}

impl Flags {
    /// What the user has fixed of the RDMA device, port and GID.
    pub fn choice(&self) -> Choice {
        let (device, port, gid_index) = (self.ib_dev.clone(), self.ib_port, self.gid_index);
        Choice { device, port, gid_index, ..Choice::default() }
    }

    /// Whether any of `-d`, `-i` and `-x` is given.
    pub fn names_a_port(&self) -> bool {
        self.ib_dev.is_some() || self.ib_port.is_some() || self.gid_index.is_some()
    }

    /// Makes the JSON's file now, so that a bad path does not cost a whole run.
    pub fn open_page(&self) -> Result<Page> {
        let default = self.out_json.then(|| "perftest_out.json".into());
        let file = Output::open(self.out_json_file.clone().or(default))?;
        Ok(Page { is_json: self.json, file })
    }
}

/// Standard output, as text or as JSON, and the JSON's file.
pub struct Page {
    is_json: bool,
    file: Output,
}

impl Page {
    /// Prints a line of the text.
    pub fn line(&self, line: impl std::fmt::Display) -> Result<()> {
        if self.is_json { Ok(()) } else { terminal::print(line) }
    }

    /// Prints a name and its value, under a heading.
    pub fn field(&self, name: &str, value: impl std::fmt::Display) -> Result<()> {
        self.line(format_args!("  {name:<15} {value}"))
    }

    /// Writes the JSON wherever it is wanted.
    pub fn finish(&self, json: &impl Serialize) -> Result<()> {
        self.file.write(json)?;
        if self.is_json {
            serde_json::to_string_pretty(json)?.lines().try_for_each(terminal::print)?;
        }
        Ok(())
    }
}

/// Runs a command whose flags were good, and gives the exit status.
pub fn conclude<T>(parsed: Result<T, String>, run: impl FnOnce(&T) -> Result<()>) -> ExitCode {
    let (complaint, status) = match parsed.map(|options| run(&options)) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (format!("{error:#}"), 1),
        Err(complaint) => (complaint, 2),
    };
    terminal::say(complaint);
    ExitCode::from(status)
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = Some(parse_seconds(text)?).filter(|timeout| TIMEOUTS.contains(timeout));
    timeout.ok_or("give from 0.1 to 1000000 seconds")
}
