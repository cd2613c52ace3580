//! The command line. Whatever is wrong with it comes out as one line.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::{Parser, value_parser};
use weftline::Transport;
use weftline_verbs::Choice;

use crate::loops::{Operation, TESTS, Test};
use crate::manner::Manner;
use crate::measure::{Metric, Quota};
use crate::plan::{self, Connection, IoChoice, Plan, Wire};
use crate::ranks::{Limits, Traffic};

const DEFAULT_PORT: u16 = 18515;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const USAGE: &str =
    "weft TEST [FLAGS]            serve one client; with --persist, one after another
       weft TEST [FLAGS] HOST       be the client, which sets the test's parameters
       weft TEST [FLAGS] --local    run both sides, as two processes
       weft TEST [FLAGS]            incast, alltoall or mesh: be one rank, under a launcher
       weft run -n N PROGRAM ...    start the N ranks of a group on this host
       weft info                    devices, nodes, limits, obstacles, and what would be chosen";

/// Measures Weftline's latency and bandwidth.
#[derive(Debug, Parser)]
#[command(name = "weft", version, override_usage = USAGE, args_override_self = true)]
pub struct Args {
    /// What to run
    #[arg(value_parser = test_names())]
    test: String,
    /// The server's name, or its IPv4 or IPv6 address
    host: Option<String>,
    /// Run both sides on this host
    #[arg(long, conflicts_with = "host")]
    local: bool,
    /// As a server, serve one client after another until killed
    #[arg(long, conflicts_with_all = ["host", "local", "child"])]
    pub persist: bool,
    /// Be the server that --local starts
    #[arg(long, hide = true, conflicts_with_all = ["host", "local"])]
    pub child: bool,

    /// The server's TCP port, or 0 for a free one [default: 18515, or a free one with --local]
    #[arg(short, long, help_heading = "Where")]
    pub port: Option<u16>,
    /// The address that the server listens on [default: all]
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["host", "local"], help_heading = "Where")]
    pub bind: Option<IpAddr>,
    /// This side's RDMA device; implies --transport verbs
    #[arg(short = 'd', long, value_name = "DEVICE", help_heading = "Where")]
    pub ib_dev: Option<String>,
    /// The device's port
    #[arg(short, long, value_name = "NUMBER", value_parser = value_parser!(u8).range(1..), help_heading = "Where")]
    pub ib_port: Option<u8>,
    /// The index of the GID to send from
    #[arg(short = 'x', long, value_name = "INDEX", help_heading = "Where")]
    pub gid_index: Option<u8>,
    /// Anything but auto is required, and never replaced
    #[arg(long, value_enum, default_value_t, help_heading = "Where")]
    pub transport: Wire,
    /// The queue pairs that links must use, both reliable unless --unreliable; implies --transport verbs [default: RC if possible]
    #[arg(
        short,
        long,
        value_enum,
        value_name = "TYPE",
        ignore_case = true,
        help_heading = "Where"
    )]
    connection: Option<Connection>,
    /// Run a send_ test on raw datagrams, UD or with --transport tcp UDP, and report loss
    #[arg(long, help_heading = "Where")]
    unreliable: bool,
    /// What this side's TCP runs on; anything but auto is required, and implies --transport tcp
    #[arg(long, value_enum, default_value_t, help_heading = "Where")]
    pub io: IoChoice,
    /// The CPUs to pin to, such as 0-3,8; with --local the server takes the first half
    #[arg(long, value_name = "LIST", value_parser = weftline_topology::parse_cpu_list, help_heading = "Where")]
    // The full path tells clap that this is one value, and not a repeated flag.
    pub cores: Option<std::vec::Vec<usize>>,

    /// Bytes a message, such as 512, 64K, 1M or 2G [default: 2 for latency, 64K for bandwidth, 8 for atomics]
    #[arg(short, long, value_parser = parse_size, help_heading = "How much")]
    size: Option<usize>,
    /// Run every power of two from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size", help_heading = "How much")]
    all: bool,
    /// Iterations a thread, at each size [default: 1000, or 5000 for write_bw]
    #[arg(short = 'n', long, value_name = "COUNT", help_heading = "How much")]
    iters: Option<u64>,
    /// Run each size for this long instead
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = parse_seconds, conflicts_with = "iters", help_heading = "How much")]
    duration: Option<Duration>,

    /// Operations in flight in a bandwidth test [default: 128, less for large messages]
    #[arg(short, long, value_name = "DEPTH", help_heading = "How")]
    tx_depth: Option<usize>,
    /// Receives kept posted [default: 512, less for large messages]
    #[arg(short, long, value_name = "DEPTH", help_heading = "How")]
    rx_depth: Option<usize>,
    #[command(flatten)]
    pub manner: Manner,
    /// Pinned threads a side, each with its own context
    #[arg(long, value_name = "COUNT", default_value_t = 1, help_heading = "How")]
    pub threads: usize,
    /// Give every message its own pattern, and check every byte
    #[arg(long, help_heading = "How")]
    verify: bool,
    /// How long the peer may be silent or absent [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = "How")]
    pub timeout: Option<Duration>,

    /// Make mesh fail if a pair moves fewer MiB a second than this, either way
    #[arg(long = "limit_bw", value_name = "MIB/SEC", value_parser = parse_limit, help_heading = "Output")]
    limit_bw: Option<f64>,
    /// Make mesh fail if a pair's typical latency is above this
    #[arg(long = "limit_lat", value_name = "MICROSECONDS", value_parser = parse_limit, help_heading = "Output")]
    limit_lat: Option<f64>,
    /// Also write the results as JSON
    #[arg(long = "out_json", help_heading = "Output")]
    out_json: bool,
    /// Where the JSON goes; implies --out_json [default: perftest_out.json]
    #[arg(long = "out_json_file", value_name = "FILE", help_heading = "Output")]
    out_json_file: Option<PathBuf>,
}

/// The part that this process plays.
pub enum Mode {
    Info,
    Server(&'static Test),
    Client(Plan, String),
    Local(Plan),
    Child(&'static Test),
    Rank(Traffic, Plan),
}

impl Args {
    /// Reads this process's command line. `--help` and `--version` print, and exit.
    pub fn read() -> Result<(Self, Mode), String> {
        let mut args = Self::try_parse().map_err(|error| one_line(error, "weft"))?;
        if args.ib_dev.is_some() || args.ib_port.is_some() || args.gid_index.is_some() {
            if let Some(other @ (Transport::Tcp | Transport::Shm)) = args.transport.required() {
                return Err(format!(
                    "-d, -i and -x are for verbs; drop them, or --transport {other}"
                ));
            }
            args.transport = Wire::Verbs;
        }
        let needs_verbs = args.manner.nic_flag().is_some() || args.connection.is_some();
        if needs_verbs && args.transport == Wire::Auto {
            args.transport = Wire::Verbs;
        }
        if args.io != IoChoice::Auto {
            if let Some(other @ (Transport::Verbs | Transport::Shm)) = args.transport.required() {
                return Err(format!("--io is for TCP; drop it, or the flags that ask for {other}"));
            }
            args.transport = Wire::Tcp;
        }
        let mode = args.mode().map_err(|error| error.to_string())?;
        Ok((args, mode))
    }

    fn mode(&self) -> anyhow::Result<Mode> {
        let traffic = Traffic::named(&self.test);
        for (flag, limit) in [("--limit_bw", self.limit_bw), ("--limit_lat", self.limit_lat)] {
            let applies = limit.is_none() || traffic == Some(Traffic::Mesh);
            ensure!(applies, "{flag} does not apply to {}; drop it, or run mesh", self.test);
        }
        if let Some(traffic) = traffic {
            return Ok(Mode::Rank(traffic, self.plan_for_a_group()?));
        }
        let Some(test) = Test::named(&self.test) else {
            ensure!(self.host.is_none() && !self.local, "info describes this host; give no peer");
            let amounts = [self.size, self.tx_depth, self.rx_depth];
            let has_quota = self.iters.is_some() || self.duration.is_some();
            let shapes_a_test = amounts.iter().any(Option::is_some)
                || has_quota
                || self.all
                || self.verify
                || self.persist
                || self.unreliable
                || self.connection.is_some()
                || self.manner != Manner::default();
            ensure!(!shapes_a_test, "info runs no test; drop the flags that describe one");
            return Ok(Mode::Info);
        };
        let plan = self.plan(test);
        plan.check(test)?;
        Ok(if let Some(host) = &self.host {
            ensure!(self.port != Some(0), "a client cannot use port 0; give the server's port");
            Mode::Client(plan, host.clone())
        } else if self.local {
            let enough = self.cores.as_ref().is_none_or(|cores| cores.len() >= 2);
            ensure!(enough, "--local splits --cores between two sides; name at least two CPUs");
            Mode::Local(plan)
        } else if self.child {
            Mode::Child(test)
        } else {
            Mode::Server(test)
        })
    }

    fn plan_for_a_group(&self) -> anyhow::Result<Plan> {
        let (name, manner) = (&self.test, self.manner);
        let sides = [
            ("HOST", self.host.is_some()),
            ("--local", self.local),
            ("--persist", self.persist),
            ("--child", self.child),
            ("--port", self.port.is_some()),
        ];
        for (flag, given) in sides {
            ensure!(
                !given,
                "{flag} does not apply to {name}, which a launcher starts; try weft run -n 4 weft {name}"
            );
        }
        let others = [
            ("--all", self.all),
            ("--threads", self.threads != 1),
            ("--unreliable", self.unreliable),
            ("--completion", manner.completion.is_some()),
            ("-A", manner.atomic_type.is_some()),
            ("--atomics", manner.atomic_domain.is_some()),
            ("--notify-method", manner.notify_method.is_some()),
            ("--counters", manner.counters.is_some()),
            ("--recv-delay", manner.recv_delay.is_some()),
            ("--touch", manner.touch),
        ];
        for (flag, given) in others {
            ensure!(!given, "{flag} does not apply to {name}; drop it");
        }
        let stream = Test::named("tag_bw").expect("it is one of the tests");
        let plan = self.plan(stream);
        plan.check(stream)?;
        Ok(plan)
    }

    fn plan(&self, test: &Test) -> Plan {
        let sizes = match (self.all, test.metric) {
            (true, _) => plan::all_sizes(),
            _ if test.operation == Operation::Atomic => {
                vec![self.size.unwrap_or(plan::ATOMIC_SIZE)]
            }
            (false, Metric::Bandwidth) => vec![self.size.unwrap_or(65536)],
            (false, _) => vec![self.size.unwrap_or(2)],
        };
        let count = Quota::Count(self.iters.unwrap_or(test.iterations));
        Plan {
            test: test.name.to_owned(),
            sizes,
            quota: self.duration.map_or(count, Quota::Time),
            tx_depth: self.tx_depth,
            rx_depth: self.rx_depth,
            threads: self.threads,
            verify: self.verify,
            manner: self.manner,
            transport: self.transport,
            connection: self.connection,
            unreliable: self.unreliable,
            size_is_named: self.size.is_some(),
            timeout: self.timeout(),
        }
    }

    /// The server's port, outside `--local`.
    pub fn port(&self) -> u16 {
        self.port.unwrap_or(DEFAULT_PORT)
    }

    /// How long the peer may be silent or absent.
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// What the user has fixed of the RDMA device, port and GID.
    pub fn choice(&self) -> Choice {
        let (device, port, gid_index) = (self.ib_dev.clone(), self.ib_port, self.gid_index);
        Choice { device, port, gid_index, ..Choice::default() }
    }

    /// What every pair of a mesh must reach.
    pub fn limits(&self) -> Limits {
        Limits { bandwidth: self.limit_bw, latency: self.limit_lat }
    }

    /// Where the JSON goes, if it is wanted.
    pub fn json_path(&self) -> Option<PathBuf> {
        self.out_json_file.clone().or_else(|| self.out_json.then(|| "perftest_out.json".into()))
    }
}

fn test_names() -> clap::builder::PossibleValuesParser {
    TESTS.iter().map(|test| test.name).chain(Traffic::ALL.map(Traffic::name)).chain(["info"]).into()
}

/// The first paragraph of clap's complaint, which names the cause.
pub fn one_line(error: clap::Error, command: &str) -> String {
    if !error.use_stderr() {
        error.exit();
    }
    let text = error.to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    format!("{}; see {command} --help", cause.lines().map(str::trim).collect::<Vec<_>>().join(" "))
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let (digits, shift) = [(['K', 'k'], 10), (['M', 'm'], 20), (['G', 'g'], 30)]
        .into_iter()
        .find_map(|(suffix, shift)| Some((text.strip_suffix(suffix)?, shift)))
        .unwrap_or((text, 0));
    let size = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(1 << shift));
    size.ok_or("give a whole number of bytes, such as 512, 64K, 1M or 2G")
}

fn parse_limit(text: &str) -> Result<f64, &'static str> {
    let limit = text.parse().ok().filter(|limit: &f64| limit.is_finite() && *limit > 0.0);
    limit.ok_or("give a number above 0, such as 1000 or 2.5")
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("give a number of seconds, such as 10 or 0.5")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_suffixes() {
        let sizes = ["7", "64K", "1m", "2G"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [7, 65536, 1 << 20, 2 << 30]);
        for text in ["", "K", "1.5M", "-1", "1T", "1KK", "99999999999999G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn defaults_are_those_of_perftest() {
        let plan = |name| Args::parse_from(["weft", name]).plan(Test::named(name).unwrap());
        let shape = |name| (plan(name).sizes, plan(name).quota);
        assert_eq!(shape("send_lat"), (vec![2], Quota::Count(1000)));
        assert_eq!(shape("read_bw"), (vec![65536], Quota::Count(1000)));
        assert_eq!(shape("write_bw"), (vec![65536], Quota::Count(5000)));
    }
}
