//! The results: a header that says what really ran, perftest's columns, and the JSON.

mod style;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use weftline::{Io, IoInfo, LinkInfo, Transport};
use weftline_verbs::Library;

pub use style::Style;

use crate::args::Args;
use crate::loops::datagram::Path;
use crate::manner::{Manner, spelling};
use crate::measure::{Figures, Metric, Row};
use crate::plan::{Plan, Step, Wire};
use crate::terminal::{print, printable};
use crate::worker::Route;

pub const FORMAT_VERSION: u32 = 1;
const BANDWIDTH_COLUMNS: &[&str] =
    &["#bytes", "#iterations", "BW peak[MiB/sec]", "BW average[MiB/sec]", "MsgRate[Mpps]"];
const LATENCY_COLUMNS: &[&str] = &[
    "#bytes",
    "#iterations",
    "t_min[usec]",
    "t_max[usec]",
    "t_typical[usec]",
    "t_avg[usec]",
    "t_stdev[usec]",
    "99% percentile[usec]",
    "99.9% percentile[usec]",
];
const LOSS_COLUMNS: &[&str] = &["#lost", "loss[%]"];

/// Standard output, and the JSON's file if there is one.
pub struct Output(Option<(PathBuf, File)>);

/// What a run on bare queue pairs says of itself.
pub struct Facts {
    pub device: String,
    /// The device's port, whose counters are watched.
    pub port: u8,
    /// `RC` or `UD`.
    pub connection_type: String,
    pub gid_index: Option<u8>,
    pub mtu: u32,
}

impl Output {
    /// All that the flags ask for.
    pub fn of(args: &Args) -> Result<Self> {
        Self::open(args.json_path())
    }

    /// Makes the file now, so that a bad path does not cost a whole run.
    pub fn open(json: Option<PathBuf>) -> Result<Self> {
        let Some(path) = json else { return Ok(Self(None)) };
        let file = File::create(&path).with_context(|| format!("cannot write {path:?}"))?;
        Ok(Self(Some((path, file))))
    }

    /// Writes the JSON, if it is wanted.
    pub fn write(&self, json: &impl Serialize) -> Result<()> {
        let Some((path, file)) = &self.0 else { return Ok(()) };
        let text = serde_json::to_string_pretty(json)?;
        writeln!(&*file, "{text}").with_context(|| format!("cannot write {path:?}"))
    }
}

#[derive(Default, Serialize)]
struct TestInfo {
    format_version: u32,
    test: String,
    transport: String,
    io: Option<String>,
    peer_io: Option<String>,
    io_fallback_reason: Option<String>,
    fallback_reason: Option<String>,
    #[serde(rename = "Device")]
    device: Option<String>,
    #[serde(rename = "Connection_type")]
    connection_type: String,
    gid_index: Option<u8>,
    mtu: Option<u32>,
    threads: usize,
    cores: Vec<usize>,
    verify: bool,
    unreliable: bool,
    #[serde(flatten)]
    manner: Manner,
}

impl TestInfo {
    /// Notes what each thread's sockets run on, on this side and on the other.
    fn note_io(&mut self, ours: &[&IoInfo], theirs: impl Iterator<Item = Io>) {
        self.io = slowest(ours.iter().map(|info| info.io));
        self.peer_io = slowest(theirs);
        let reasons = Vec::from_iter(ours.iter().filter_map(|info| info.passed_over.as_ref()));
        self.io_fallback_reason = reasons.first().map(|reason| match ours.len() {
            all if all == reasons.len() => printable(reason),
            all => printable(format_args!("on {} of {all} threads, {reason}", reasons.len())),
        });
    }
}

#[derive(Serialize)]
struct Json<'a> {
    test_info: &'a TestInfo,
    results: Option<&'a Row>,
    #[serde(skip_serializing_if = "Option::is_none")]
    all_results: Option<&'a [Row]>,
}

/// One side's report. Without an output it prints nothing.
pub struct Report {
    output: Option<Output>,
    info: TestInfo,
    asked: Wire,
    steps: Vec<Step>,
    rows: Vec<Row>,
}

impl Report {
    pub fn new(output: Option<Output>, plan: &Plan, steps: &[Step], cores: &[usize]) -> Self {
        let info = TestInfo {
            format_version: FORMAT_VERSION,
            test: plan.test.clone(),
            threads: plan.threads,
            cores: cores.to_vec(),
            verify: plan.verify,
            unreliable: plan.unreliable,
            manner: steps[0].manner,
            ..TestInfo::default()
        };
        Self { output, info, asked: plan.transport, steps: steps.to_vec(), rows: Vec::new() }
    }

    /// Prints the header, from each thread's link.
    pub fn begin(&mut self, routes: &[Route]) -> Result<()> {
        let (link, info) = (&routes[0].link, &mut self.info);
        ensure!(
            routes.iter().all(|other| other.link.transport == link.transport),
            "the threads' links took different transports; require one with --transport"
        );
        ensure!(
            routes.iter().all(|other| other.link.kind == link.kind),
            "some of the threads' links took RC and some UD; require one with -c"
        );
        let on_tcp = link.transport == Transport::Tcp;
        info.transport = link.transport.to_string();
        if on_tcp {
            let ours = Vec::from_iter(routes.iter().filter_map(|route| route.io.as_ref()));
            info.note_io(&ours, routes.iter().filter_map(|route| route.partner_io));
        }
        info.connection_type = connection_type(link);
        info.device = link.device.as_ref().map(printable);
        (info.gid_index, info.mtu) = (link.gid_index, link.mtu);
        info.fallback_reason = fallback_reason(link).filter(|_| self.asked == Wire::Auto);
        self.announce(on_tcp)
    }

    /// Prints the header of a run on datagrams, which has only these `steps`.
    pub fn begin_datagrams(&mut self, paths: &[Path], steps: &[Step]) -> Result<()> {
        let (path, info) = (&paths[0], &mut self.info);
        ensure!(
            paths.iter().all(|other| other.info.transport == path.info.transport),
            "some of the threads took UD and some UDP; require one with --transport"
        );
        let on_udp = path.info.transport == Transport::Tcp;
        self.steps = steps.to_vec();
        info.transport = path.info.transport.to_string();
        let ours = Vec::from_iter(paths.iter().filter_map(|path| path.info.io.as_ref()));
        info.note_io(&ours, paths.iter().filter_map(|path| path.partner_io));
        info.connection_type = if on_udp { "UDP" } else { "UD" }.into();
        info.device = path.info.device.as_ref().map(printable);
        (info.gid_index, info.mtu) = (path.info.gid_index, Some(path.max_len as u32));
        let reason = path.info.passed_over.as_ref().filter(|_| self.asked == Wire::Auto);
        info.fallback_reason = reason.map(|reason| printable(format_args!("verbs: {reason}")));
        self.announce(on_udp)
    }

    /// Prints the header of a run on bare queue pairs, which has only these `steps`.
    #[allow(dead_code)]
    pub fn begin_plain(&mut self, facts: Facts, steps: &[Step]) -> Result<()> {
        let info = &mut self.info;
        self.steps = steps.to_vec();
        info.transport = Transport::Verbs.to_string();
        (info.device, info.connection_type) =
            (Some(printable(facts.device)), facts.connection_type);
        (info.gid_index, info.mtu) = (facts.gid_index, Some(facts.mtu));
        self.announce(false)
    }

    fn announce(&self, on_sockets: bool) -> Result<()> {
        if self.output.is_none() {
            return Ok(());
        }
        let TestInfo { fallback_reason, connection_type, .. } = &self.info;
        if let Some(reason) = fallback_reason.as_ref().filter(|_| on_sockets) {
            warn_of_idle_device(connection_type, reason);
        }
        self.print_header()
    }

    fn print_header(&self) -> Result<()> {
        let info = &self.info;
        let cores: Vec<String> = info.cores.iter().map(usize::to_string).collect();
        let lines = [
            ("Test", Some(info.test.clone())),
            ("Transport", Some(info.transport.clone())),
            ("I/O", info.io.clone()),
            ("I/O reason", info.io_fallback_reason.clone()),
            ("Peer's I/O", info.peer_io.clone().filter(|_| info.peer_io != info.io)),
            ("Fallback reason", info.fallback_reason.clone()),
            ("Connection type", Some(info.connection_type.clone())),
            ("Unreliable", info.unreliable.then(|| "the figures are of what arrived".to_owned())),
            ("Device", info.device.clone()),
            ("GID index", info.gid_index.map(|index| index.to_string())),
            ("MTU", info.mtu.map(|mtu| mtu.to_string())),
            ("Threads", Some(info.threads.to_string())),
            ("Cores", Some(cores.join(","))),
            ("TX depth", self.depth(|step| step.tx_depth)),
            ("RX depth", self.depth(|step| step.rx_depth)),
            ("Completion", spelling(info.manner.completion)),
            ("Atomic type", spelling(info.manner.atomic_type)),
            ("Atomic domain", spelling(info.manner.atomic_domain)),
            ("Notify method", spelling(info.manner.notify_method)),
            ("Counters", spelling(info.manner.counters)),
            ("Receive delay", info.manner.recv_delay.map(|delay| format!("{delay} usec"))),
            ("Touch", info.manner.touch.then(|| "every byte, on both sides".to_owned())),
            ("Verify", info.verify.then(|| "every byte, which the figures include".to_owned())),
        ];
        let titles = self.line(&self.columns());
        let rule = "-".repeat(titles.len());
        print(&rule)?;
        for (name, value) in lines {
            value.map_or(Ok(()), |value| print(format_args!(" {name:<15} : {value}")))?;
        }
        print(&rule)?;
        print(titles)
    }

    /// A depth, which falls as the size grows. `None` if the test has no such queue.
    fn depth(&self, of: fn(&Step) -> usize) -> Option<String> {
        let (first, last) = (self.steps.first()?, self.steps.last()?);
        match (of(first), of(last)) {
            (0, _) => None,
            (most, least) if most == least => Some(most.to_string()),
            (most, least) => Some(format!("{most}, falling to {least} at {} bytes", last.size)),
        }
    }

    fn columns(&self) -> Vec<&'static str> {
        let figures = match self.steps[0].test.metric {
            Metric::Bandwidth => BANDWIDTH_COLUMNS,
            Metric::HalfRoundTrip | Metric::RoundTrip => LATENCY_COLUMNS,
        };
        [figures, if self.info.unreliable { LOSS_COLUMNS } else { &[] }].concat()
    }

    fn line(&self, cells: &[impl AsRef<str>]) -> String {
        let widths = self.columns().into_iter().map(|title| title.len().max(10));
        let cells =
            cells.iter().zip(widths).map(|(cell, width)| format!(" {:width$} ", cell.as_ref()));
        cells.collect::<String>().trim_end().to_owned()
    }

    /// Prints the result at the next size.
    pub fn add(&mut self, row: Row) -> Result<()> {
        if self.output.is_none() {
            return Ok(());
        }
        let mut cells = vec![row.size.to_string(), row.iterations.to_string()];
        match &row.figures {
            Figures::Latency(it) => {
                let spread = [it.t_min, it.t_max, it.t_typical, it.t_avg, it.t_stdev];
                let times = spread.into_iter().chain([it.percentile_99, it.percentile_99_9]);
                cells.extend(times.map(|time| format!("{time:.2}")));
            }
            Figures::Bandwidth(it) => {
                cells.extend([it.peak, it.average].map(|rate| format!("{rate:.2}")));
                cells.push(format!("{:.6}", it.message_rate));
            }
        }
        if let Some(loss) = &row.loss {
            cells.extend([loss.lost.to_string(), format!("{:.3}", loss.percent)]);
        }
        self.rows.push(row);
        print(self.line(&cells))
    }

    /// Ends the table, and writes the JSON.
    pub fn finish(self) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        let all_results = (self.rows.len() > 1).then_some(&self.rows[..]);
        output.write(&Json { test_info: &self.info, results: self.rows.last(), all_results })?;
        print("-".repeat(self.line(&self.columns()).len()))
    }
}

/// What a side's threads run on: epoll if any of them does.
fn slowest(threads: impl Iterator<Item = Io>) -> Option<String> {
    threads.max_by_key(|&io| io == Io::Epoll).map(|io| io.to_string())
}

/// `RC`, `UD`, `TCP` or `SHM`.
pub fn connection_type(link: &LinkInfo) -> String {
    link.kind.map_or_else(|| link.transport.to_string().to_uppercase(), |kind| kind.to_string())
}

/// Why a link is not on a better transport, if there is one.
pub fn fallback_reason(link: &LinkInfo) -> Option<String> {
    let reasons = link.passed_over.iter().map(|(what, why)| format!("{what}: {why}"));
    reasons.reduce(|all, next| format!("{all}; {next}")).map(printable)
}

/// Warns that a run fell back to sockets, if this host has an RDMA device.
pub fn warn_of_idle_device(connection_type: &str, reason: &str) {
    if Library::system().and_then(Library::ports).is_ok_and(|ports| !ports.is_empty()) {
        tracing::warn!(
            "this host has an RDMA device, but the test runs on {connection_type} ({reason})"
        );
    }
}
