//! The command line. Whatever is wrong with it comes out as one line.

mod foreign;
mod mode;
mod values;

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use clap::{Command, CommandFactory, FromArgMatches, Parser, value_parser};
use weftline_verbs::Choice;

pub use mode::Mode;
pub use values::{parse_limit, parse_seconds, parse_size};

use crate::fabric::Fabric;
use crate::flow::Flow;
use crate::gpu::{Allocate, Gpu};
use crate::loops::{TESTS, Test};
use crate::manner::Manner;
use crate::plan::{Connection, IoChoice, Wire};
use crate::ranks::{Limits, Traffic};
use crate::report::Style;
use crate::terminal;

const DEFAULT_PORT: u16 = 18515;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const COMMANDS: &str = "survey, info, run, plot, compare, completions, man";
const USAGE: &str = "weft survey [HOST]           one table for every transport that works
       weft info [HOST]             this machine, or the path to a server step by step
       weft TEST [FLAGS]            serve one client; with --persist, one after another
       weft TEST [FLAGS] HOST       be the client, which sets the test's parameters
       weft TEST [FLAGS] --local    run both sides, as two processes
       weft serve [FLAGS]           serve any test, survey or info, until stopped
       weft TEST [FLAGS]            incast, alltoall or mesh: be one rank, under a launcher
       weft run -n N PROGRAM ...    start the N ranks of a group on this host
       weft plot A.json B.json      draw runs side by side, as SVG
       weft compare A.json B.json   fail if B is worse than A
       weft completions SHELL       print a shell's completions
       weft man                     print the manual page";
const EXAMPLES: &str = "Examples:
  weft tag_lat --local --histogram          latency within this host
  weft serve                                on node1, for the next four
  weft write_bw -a --report_gbits node1     bandwidth at every size
  weft send_bw -b -q 4 -D 10 node1          both ways on four links, for ten seconds
  weft send_lat --rate 50000 -D 10 node1    tails at a set rate
  weft read_bw -d mlx5_0 -w 11000 node1     fail below 11000 MiB/sec
  weft write_bw --perftest node2            against a stock ib_write_bw on node2
  mpiexec -n 16 weft mesh                   every pair of a cluster";

/// Measures Weftline's latency and bandwidth.
#[derive(Debug, Parser)]
#[command(name = "weft", version, override_usage = USAGE, after_help = EXAMPLES)]
#[command(args_override_self = true, infer_long_args = true)]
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
    /// Be the client or the server of a stock perftest; give both sides the same flags
    #[arg(long, conflicts_with_all = ["local", "child", "persist"])]
    pub perftest: bool,
    /// Refuse a test that needs more memory than this on this side [default: half of the host's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory_limit: Option<usize>,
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
    /// Put this side's buffers on reserved huge pages, or fail
    #[arg(long = "use_hugepages", help_heading = "How")]
    pub use_hugepages: bool,
    /// Put this side's buffers in this GPU's memory
    #[arg(
        long = "use_cuda",
        value_name = "GPU",
        conflicts_with = "use_hugepages",
        help_heading = "How"
    )]
    pub use_cuda: Option<u32>,
    /// What stands in for CUDA, in a test.
    #[arg(skip)]
    pub allocate: Option<Allocate>,
    /// Accepted for perftest's sake; weft's clock does not depend on the CPU's frequency
    #[arg(short = 'F', long = "CPU-freq", help_heading = "How")]
    cpu_freq: bool,
    /// Pinned threads a side, each with its own context
    #[arg(long, value_name = "COUNT", default_value_t = 1, help_heading = "How")]
    pub threads: usize,
    /// Give every message its own pattern, and check every byte
    #[arg(long, help_heading = "How")]
    verify: bool,
    /// How long the peer may be silent or absent [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = "How")]
    pub timeout: Option<Duration>,

    #[command(flatten)]
    pub flow: Flow,
    /// Where --rate_limit is kept; weft does it in software
    #[arg(long = "rate_limit_type", value_name = "TYPE", value_parser = ["SW"], requires = "rate_limit", help_heading = "Traffic")]
    rate_limit_type: Option<String>,
    #[command(flatten)]
    pub fabric: Fabric,
    #[command(flatten)]
    pub style: Style,
    /// Also write the results as JSON
    #[arg(long = "out_json", help_heading = "Output")]
    out_json: bool,
    /// Where the JSON goes; implies --out_json [default: perftest_out.json]
    #[arg(long = "out_json_file", value_name = "FILE", help_heading = "Output")]
    out_json_file: Option<PathBuf>,
}

/// The flags of the tests, for the manual page and the completions.
pub fn command() -> Command {
    Args::command()
}

/// The test that this program is, if it was called by one of perftest's names.
pub fn linked_test() -> Option<&'static Test> {
    let program = std::env::args_os().next()?;
    let test = Test::named(Path::new(&program).file_name()?.to_str()?.strip_prefix("ib_")?)?;
    test.is_perftests().then_some(test)
}

impl Args {
    /// Reads this process's command line. `--help` and `--version` print, and exit.
    pub fn read() -> Result<(Self, Mode), String> {
        let mut words = Vec::from_iter(std::env::args_os());
        let link = linked_test();
        if let Some(test) = link {
            words.insert(1, test.name.into());
        }
        if words.len() < 2 {
            return Err(
                "name a command or a test, such as survey or write_bw; see weft --help".into()
            );
        }
        if words[1] == "help" {
            words[1] = "--help".into();
        }
        let is_csv = |word: &OsString| Path::new(word).extension().is_some_and(|it| it == "csv");
        if words.windows(2).any(|pair| pair[0] == "--csv" && is_csv(&pair[1])) {
            return Err("a word after --csv is taken for HOST; write --csv=FILE".into());
        }
        Self::from_words(words, link)
    }

    /// The same for a command line of the caller's, whose first word is the program.
    pub fn from_words(
        words: impl IntoIterator<Item = impl Into<OsString> + Clone>,
        link: Option<&Test>,
    ) -> Result<(Self, Mode), String> {
        let matches = foreign::add(command()).try_get_matches_from(words).map_err(complain)?;
        let notes = foreign::judge(&matches)?;
        let mut args = Self::from_arg_matches(&matches).map_err(complain)?;
        args.perftest |= link.is_some() && !args.local;
        args.persist |= args.test == "serve";
        let mode = args.imply(link.is_some()).and_then(|()| args.mode());
        let mode = mode.map_err(|error| error.to_string())?;
        notes.iter().for_each(|note| terminal::say(format_args!("note: {note}")));
        Ok((args, mode))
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
        Choice { device, port, gid_index, tuning: self.fabric.tuning(), ..Choice::default() }
    }

    /// The GPU that has this side's buffers, if any does.
    pub fn gpu(&self) -> Option<Gpu> {
        let cuda = Gpu::cuda(self.use_cuda? as usize);
        Some(Gpu { allocate: self.allocate.unwrap_or(cuda.allocate), ..cuda })
    }

    /// What every pair of a mesh must reach.
    pub fn limits(&self) -> Limits {
        Limits { bandwidth: self.style.limit_bw, latency: self.style.limit_lat }
    }

    /// Where the JSON goes, if it is wanted.
    pub fn json_path(&self) -> Option<PathBuf> {
        self.out_json_file.clone().or_else(|| self.out_json.then(|| "perftest_out.json".into()))
    }
}

/// clap knows only of the tests, so its list of choices would leave out the commands.
fn complain(error: clap::Error) -> String {
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    if error.kind() != ErrorKind::InvalidValue || context(ContextKind::InvalidArg) != "<TEST>" {
        return one_line(error, "weft");
    }
    let (word, tests) = (context(ContextKind::InvalidValue), context(ContextKind::ValidValue));
    format!("{word:?} is no command or test; choose from {COMMANDS}, {tests}")
}

fn test_names() -> clap::builder::PossibleValuesParser {
    TESTS
        .iter()
        .map(|test| test.name)
        .chain(Traffic::ALL.map(Traffic::name))
        .chain(["serve"])
        .into()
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
