//! `weft survey`: one table for every transport. `docs/diagnosis.md` is its manual.

pub mod trial;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use serde::Serialize;
use serde_json::{Value, json};
use weftline_topology::Topology;

use crate::args::{one_line, parse_seconds};
use crate::info::end::{Rdma, inquire};
use crate::info::flags::{Flags, Page, conclude};
use crate::plan::Connection;
use trial::Way;

const FORMAT_VERSION: u32 = 1;
const WAYS: [Way; 4] = [Way::Shm, Way::Verbs(Connection::Rc), Way::Verbs(Connection::Ud), Way::Tcp];
/// What the measuring may take in all. Starting and warming up take the rest of ten seconds.
const BUDGET: Duration = Duration::from_secs(8);
const SMALL: usize = 8;
/// perftest's default, which fits in the usual limit on locked memory.
const LARGE: usize = 64 << 10;
/// Each test, its size, and the keys of its results that are kept.
const TRIALS: [(&str, usize, &[&str]); 3] = [
    ("tag_lat", SMALL, &["t_typical", "percentile_99"]),
    ("tag_bw", SMALL, &["MsgRate"]),
    ("tag_bw", LARGE, &["BW_average"]),
];
const EXAMPLES: &str = "Examples:
  weft survey                between two processes on this host
  weft survey node1          between this host and node1, which runs weft serve
  weft survey --json -D 3    longer runs, for a script";

/// Measures latency, message rate and bandwidth on every transport, or says why one does not work.
#[derive(Debug, Parser)]
#[command(name = "survey", bin_name = "weft survey", args_override_self = true, after_help = EXAMPLES)]
struct Options {
    #[command(flatten)]
    flags: Flags,
    /// How long to measure each figure [default: what makes about ten seconds in all]
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = parse_duration)]
    duration: Option<Duration>,
}

/// The command line, for the man page and completions.
pub fn command() -> clap::Command {
    <Options as clap::CommandFactory>::command()
}

/// The whole of `weft survey`.
pub fn main() -> ExitCode {
    conclude(Options::read(), Options::run)
}

/// One transport's line of the table.
#[derive(Default, Serialize)]
struct Row {
    transport: &'static str,
    #[serde(rename = "Connection_type")]
    connection: &'static str,
    #[serde(rename = "Device")]
    device: Option<String>,
    io: Option<String>,
    works: bool,
    reason: Option<String>,
    results: serde_json::Map<String, Value>,
    /// The arguments of each test that ran.
    commands: Vec<Vec<String>>,
}

impl Options {
    fn read() -> Result<Self, String> {
        let options = Self::try_parse_from(std::env::args_os().skip(1))
            .map_err(|error| one_line(error, "weft survey"))?;
        let Flags { host, cores, .. } = &options.flags;
        if host.is_none() && cores.as_ref().is_some_and(|cores| cores.len() < 2) {
            return Err("without HOST, two sides share --cores; name at least two CPUs".into());
        }
        Ok(options)
    }

    fn run(&self) -> Result<()> {
        let page = self.flags.open_page()?;
        let obstacles = self.find_obstacles()?;
        let runs = obstacles.iter().filter(|it| it.is_none()).count().max(2) * TRIALS.len();
        let share = Duration::from_millis(BUDGET.as_millis() as u64 / runs as u64);
        let duration = self.duration.unwrap_or(share);

        self.print_heading(&page)?;
        let (mut rows, mut warnings) = (Vec::new(), Vec::new());
        for (way, reason) in WAYS.into_iter().zip(obstacles) {
            let [transport, connection] = way.names();
            let mut row = Row { transport, connection, reason, ..Row::default() };
            if row.reason.is_none() {
                row.reason = row.measure(way, duration, &self.flags, &mut warnings).err();
                row.works = row.reason.is_none();
            }
            page.line(row.line())?;
            rows.push(row);
        }
        print_notes(&page, &rows, &warnings)?;
        page.finish(&json!({
            "format_version": FORMAT_VERSION,
            "host": self.flags.host,
            "duration": duration.as_secs_f64(),
            "small_size": SMALL,
            "large_size": LARGE,
            "transports": rows,
            "warnings": warnings,
        }))?;

        let advice =
            self.flags.host.as_ref().map_or("weft info".into(), |it| format!("weft info {it}"));
        if let Some(row) = rows.iter().find(|row| !row.works && !row.results.is_empty()) {
            bail!("{} failed part of the way; try {advice}", row.name());
        }
        ensure!(rows.iter().any(|row| row.works), "no transport works; try {advice}");
        Ok(())
    }

    /// Why each of [`WAYS`] is not worth trying. What the flags name must be there.
    fn find_obstacles(&self) -> Result<[Option<String>; 4]> {
        let flags = &self.flags;
        if let Some(io) = flags.io.required() {
            weftline_uring::probe(io).or_else(|error| bail!("{error}"))?;
        }
        if let Some(cores) = &flags.cores {
            Topology::discover()?.place(1, None, Some(cores))?;
        }
        let no_port = Rdma::open(&flags.choice()).err();
        if let Some(reason) = no_port.as_ref().filter(|_| flags.names_a_port()) {
            bail!("cannot use verbs: {reason}");
        }
        let ends = flags.host.as_ref().map(|host| inquire(host, flags)).transpose()?;
        let server = ends.as_ref().map(|[_, there]| there);
        Ok(WAYS.map(|way| {
            let other = server.filter(|it| it.transport != way.wire());
            if let Some(other) = other.and_then(|server| server.transport.required()) {
                return Some(format!("the server's flags require {other}; start it without them"));
            }
            let theirs = server.and_then(|server| server.rdma.as_ref().err());
            let theirs = theirs.map(|reason| format!("on the server: {reason:.500}"));
            no_port.clone().or(theirs).filter(|_| matches!(way, Way::Verbs(_)))
        }))
    }

    fn print_heading(&self, page: &Page) -> Result<()> {
        match &self.flags.host {
            Some(host) => {
                page.line(format_args!("Tagged messages between this host and {host}"))?
            }
            None => page.line("Tagged messages between two processes on this host")?,
        }
        let (small, large) = (format!("{SMALL} B"), format!("{} KiB", LARGE >> 10));
        page.line("")?;
        page.line(line("", ["latency", "99%", "message rate", "bandwidth"], ""))?;
        let units = [(&small, "usec"), (&small, "usec"), (&small, "M/sec"), (&large, "MiB/sec")];
        page.line(line("transport", units.map(|(size, unit)| format!("{size}, {unit}")), "on"))
    }
}

impl Row {
    fn measure(
        &mut self,
        way: Way,
        duration: Duration,
        flags: &Flags,
        warnings: &mut Vec<String>,
    ) -> Result<(), String> {
        for (test, size, keys) in TRIALS {
            let test = format!("{test} -s {size} -D {}", duration.as_secs_f64());
            let arguments = trial::arguments(&test, way, flags);
            self.commands.push(arguments.clone());
            let outcome = trial::run(&arguments)?;
            let (info, results) = (&outcome.json["test_info"], &outcome.json["results"]);
            [self.device, self.io] =
                ["Device", "io"].map(|it| info[it].as_str().map(str::to_owned));
            self.results.extend(keys.iter().map(|&key| (key.to_owned(), results[key].clone())));
            for warning in outcome.warnings {
                if !warnings.contains(&warning) {
                    warnings.push(warning);
                }
            }
        }
        Ok(())
    }

    fn name(&self) -> String {
        match self.transport {
            "verbs" => format!("verbs {}", self.connection),
            other => other.to_owned(),
        }
    }

    fn line(&self) -> String {
        let keys = ["t_typical", "percentile_99", "MsgRate", "BW_average"];
        let figures = keys.map(|key| self.results.get(key).and_then(Value::as_f64));
        let on = match self.works {
            true => self.device.as_ref().or(self.io.as_ref()).map_or("", String::as_str),
            false => "see below",
        };
        line(&self.name(), figures.map(|figure| figure.map_or("-".into(), round)), on)
    }
}

fn line(name: &str, cells: [impl std::fmt::Display; 4], on: &str) -> String {
    let [latency, tail, rate, bandwidth] = cells;
    format!("{name:<9} {latency:>11} {tail:>11} {rate:>14} {bandwidth:>17}   {on}")
        .trim_end()
        .into()
}

/// Three significant digits, which is all that so short a run can tell, or a whole number.
fn round(figure: f64) -> String {
    let decimals = (2.0 - figure.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{figure:.decimals$}")
}

fn print_notes(page: &Page, rows: &[Row], warnings: &[String]) -> Result<()> {
    page.line("")?;
    page.line("Latency is half a round trip: its median, and its 99th percentile.")?;
    for alike in rows.chunk_by(|a, b| a.reason == b.reason) {
        if let Some(reason) = &alike[0].reason {
            let names = Vec::from_iter(alike.iter().map(Row::name)).join(", ");
            page.line(format_args!("{names}: {reason}"))?;
        }
    }
    warnings.iter().try_for_each(|warning| page.line(format_args!("warning: {warning}")))
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration =
        Some(parse_seconds(text)?).filter(|it| (0.001..=3600.0).contains(&it.as_secs_f64()));
    duration.ok_or("give from 0.001 to 3600 seconds")
}

#[cfg(test)]
mod tests {
    #[test]
    fn figures_keep_three_digits_at_any_scale() {
        let rounded = [0.004_567, 0.1, 7.654, 38.21, 12_345.6].map(super::round);
        assert_eq!(rounded, ["0.00457", "0.100", "7.65", "38.2", "12346"]);
    }
}
