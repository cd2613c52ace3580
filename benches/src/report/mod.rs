//! The results: a header that says what really ran, perftest's columns, and the JSON.

mod gauges;
mod header;
mod output;
mod progress;
mod style;
mod table;

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use serde::Serialize;
use weftline::{LinkInfo, Transport};
use weftline_verbs::{Choice, Library};

pub use output::Output;
pub use progress::Progress;
pub use style::Style;

use crate::flow::Flow;
use crate::loops::datagram::Path;
use crate::measure::{Figures, Quota, Row};
use crate::plan::{Plan, Step, Wire};
use crate::terminal::{print, printable};
use crate::worker::Route;
use gauges::{Counters, Ticks};
use header::TestInfo;
use table::{Entry, Table};

pub const FORMAT_VERSION: u32 = 1;
/// The rows of `--run_infinitely` that the JSON keeps, which are the latest.
const MAX_ROWS: usize = 1000;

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

#[derive(Serialize)]
struct Json<'a> {
    test_info: &'a TestInfo,
    results: Option<&'a Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    all_results: Option<&'a [Entry]>,
}

/// One side's report. Without an output it prints nothing.
pub struct Report {
    output: Option<Output>,
    info: TestInfo,
    asked: Wire,
    steps: Vec<Step>,
    table: Table,
    entries: Vec<Entry>,
    /// The port's counters that tell of trouble, and those that `-W` names.
    counters: [Counters; 2],
    ticks: Ticks,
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
            flow: Flow { qp: Some(plan.flow.links()), ..plan.flow },
            fabric: plan.fabric,
            report_gbits: output.as_ref().is_some_and(|it| it.style.report_gbits),
            use_hugepages: output.as_ref().is_some_and(|it| it.huge_pages),
            cuda_device: output.as_ref().and_then(|it| it.gpu),
            ..TestInfo::default()
        };
        let (table, entries, counters, ticks) = Default::default();
        Self {
            output,
            info,
            asked: plan.transport,
            steps: steps.to_vec(),
            table,
            entries,
            counters,
            ticks,
        }
    }

    pub fn is_printed(&self) -> bool {
        self.output.is_some()
    }

    /// Marks the JSON as that of a run which Ctrl-C cut short.
    pub fn note_interruption(&mut self) {
        self.info.interrupted = true;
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
    pub fn begin_plain(&mut self, facts: Facts, steps: &[Step]) -> Result<()> {
        let info = &mut self.info;
        self.steps = steps.to_vec();
        info.transport = Transport::Verbs.to_string();
        (info.perftest, info.manner.completion) = (true, None);
        (info.device, info.connection_type) =
            (Some(printable(facts.device)), facts.connection_type);
        (info.gid_index, info.mtu) = (facts.gid_index, Some(facts.mtu));
        self.output.iter_mut().for_each(|output| output.port = Some(facts.port));
        self.announce(false)
    }

    fn announce(&mut self, on_sockets: bool) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        self.info.note_aliases(&self.steps[0]);
        let TestInfo { fallback_reason, connection_type, device, .. } = &self.info;
        if let Some(reason) = fallback_reason.as_ref().filter(|_| on_sockets) {
            warn_of_idle_device(connection_type, reason);
        }
        if let Some(device) = device {
            let choice =
                Choice { device: Some(device.clone()), port: output.port, ..Choice::default() };
            let ports = Library::system().and_then(Library::ports).unwrap_or_default();
            let port = Counters::directory(device, choice.choose(&ports).map_or(1, |it| it.number));
            self.counters = [
                Counters::of_trouble(&port),
                Counters::named(&port, &output.style.report_counters)?,
            ];
        }
        self.ticks = Ticks::now();
        self.table = Table::new(&self.steps[0], &output.style, self.info.unreliable);
        if output.has_table() {
            print(self.table.rule())?;
            self.info.print(&self.steps)?;
            print(self.table.rule())?;
            print(self.table.titles())?;
        }
        Ok(())
    }

    /// Prints the result at the next size. Its bandwidth is in MiB a second.
    pub fn add(&mut self, row: Row) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        let (style, step) = (&output.style, &self.steps[0]);
        let mut entry = Entry::new(row, style, step);
        entry.cpu_util = style.cpu_util.then(|| self.ticks.busy_percent());
        entry.nic_counters = self.counters[0].rises().filter(|&(_, rise)| rise > 0).collect();
        let named = Vec::from_iter(self.counters[1].rises());
        if style.lists() {
            self.list(output, &entry.row)?;
        }
        if let Some(figure) = entry.chosen() {
            print(format_args!("{figure:.6}"))?;
        } else if output.has_table() {
            self.table.print(&entry, step)?;
        }
        if style.csv != Some(None) {
            named
                .iter()
                .try_for_each(|(name, rise)| print(format_args!("        {name}={rise}")))?;
        }
        let what = [("test", self.info.test.clone()), ("transport", self.info.transport.clone())];
        let counts = named.iter().map(|(name, rise)| (name.as_str(), rise.to_string()));
        let mut fields = Vec::from_iter(what.into_iter().chain(entry.fields(style)));
        fields.extend(counts);
        if self.entries.is_empty() {
            output.record(fields.iter().map(|field| field.0.to_owned()))?;
        }
        output.record(fields.into_iter().map(|field| field.1))?;
        self.warn(&entry);
        entry.nic_counters.extend(named);
        entry.row.samples = None;
        if self.entries.len() == MAX_ROWS {
            self.entries.remove(0);
        }
        self.entries.push(entry);
        Ok(())
    }

    /// Prints the samples for `-U` and `-H`, and then the titles again.
    fn list(&self, output: &Output, row: &Row) -> Result<()> {
        let Some(samples) = &row.samples else {
            tracing::warn!("only the side that times the trips can list them; give it -H or -U");
            return Ok(());
        };
        let share = self.steps[0].test.metric.share();
        if output.style.unsorted {
            table::print_samples(samples, share)?;
        }
        if output.style.sorted {
            let mut sorted = samples.to_vec();
            sorted.sort_unstable();
            table::print_samples(&sorted, share)?;
        }
        if output.has_table() {
            print(self.table.rule())?;
            print(self.table.titles())?;
        }
        Ok(())
    }

    /// Says what casts doubt on a row.
    fn warn(&self, Entry { row, nic_counters, .. }: &Entry) {
        let rises = nic_counters.iter().map(|(name, rise)| format!("{name} +{rise}"));
        if let Some(rises) = rises.reduce(|all, next| format!("{all}, {next}")) {
            tracing::warn!(
                "at {} bytes the port counted retransmits or congestion: {rises}",
                row.size
            );
        }
        let step = &self.steps[0];
        if let (Some(rate), Quota::Time(time)) = (step.flow.rate, step.quota) {
            let due = rate * time.as_secs_f64() * self.info.threads as f64;
            if (row.iterations as f64) < 0.95 * due.floor() {
                tracing::warn!(
                    "only {} trips started of {due:.0} due in the whole of -D",
                    row.iterations
                );
            }
        }
    }

    /// Ends the table, writes the JSON, and fails if a limit was missed.
    pub fn finish(self) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        let all_results = (self.entries.len() > 1).then_some(&self.entries[..]);
        output.write(&Json { test_info: &self.info, results: self.entries.last(), all_results })?;
        // A script may count lines from the end, so only people get more than they asked for.
        let is_watched = output.has_table() && io::stdout().is_terminal();
        let draws = output.style.histogram || (is_watched && output.style.lists());
        if output.has_table() {
            print(self.table.rule())?;
        }
        for Entry { row, .. } in &self.entries {
            let Figures::Latency(latency) = &row.figures else { continue };
            if draws || (is_watched && matches!(self.steps[0].quota, Quota::Time(_))) {
                table::print_percentiles(row.size, latency)?;
            }
            if draws {
                table::print_histogram(&row.histogram)?;
            }
        }
        // The server of perftest's read_lat or atomic_lat has no figures: its client judges.
        if self.entries.is_empty() && self.info.perftest {
            return Ok(());
        }
        output.style.judge(self.entries.iter().map(|entry| &entry.row.figures))
    }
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
