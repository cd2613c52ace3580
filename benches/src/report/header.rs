//! What really ran: the header, and the JSON's `test_info`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use weftline::{Io, IoInfo};

use crate::fabric::Fabric;
use crate::flow::{Flow, RateUnit};
use crate::manner::{Manner, spelling};
use crate::plan::Step;
use crate::terminal::{print, printable};

#[derive(Default, Serialize)]
pub struct TestInfo {
    pub format_version: u32,
    pub test: String,
    pub transport: String,
    pub io: Option<String>,
    pub peer_io: Option<String>,
    pub io_fallback_reason: Option<String>,
    pub fallback_reason: Option<String>,
    #[serde(rename = "Device")]
    pub device: Option<String>,
    #[serde(rename = "Connection_type")]
    pub connection_type: String,
    pub gid_index: Option<u8>,
    pub mtu: Option<u32>,
    pub threads: usize,
    pub cores: Vec<usize>,
    pub verify: bool,
    pub unreliable: bool,
    pub perftest: bool,
    #[serde(flatten)]
    pub manner: Manner,
    #[serde(flatten)]
    pub flow: Flow,
    #[serde(flatten)]
    pub fabric: Fabric,
    pub report_gbits: bool,
    pub use_hugepages: bool,
    pub cuda_device: Option<u32>,
    pub interrupted: bool,
    /// Some of the above again, under perftest's keys.
    #[serde(flatten)]
    pub aliases: BTreeMap<&'static str, usize>,
}

impl TestInfo {
    /// Notes what each thread's sockets run on, on this side and on the other.
    pub fn note_io(&mut self, ours: &[&IoInfo], theirs: impl Iterator<Item = Io>) {
        self.io = slowest(ours.iter().map(|info| info.io));
        self.peer_io = slowest(theirs);
        let reasons = Vec::from_iter(ours.iter().filter_map(|info| info.passed_over.as_ref()));
        self.io_fallback_reason = reasons.first().map(|reason| match ours.len() {
            all if all == reasons.len() => printable(reason),
            all => printable(format_args!("on {} of {all} threads, {reason}", reasons.len())),
        });
    }

    /// Notes what perftest has keys of its own for.
    pub fn note_aliases(&mut self, step: &Step) {
        let aliases = [
            ("Number_of_qps", Some(step.flow.links())),
            ("TX_depth", Some(step.tx_depth)),
            ("RX_depth", Some(step.rx_depth).filter(|&depth| depth > 0)),
            ("CQ_Moderation", Some(step.moderation())),
            ("Post_List", step.flow.post_list),
            ("Mtu", self.mtu.map(|mtu| mtu as usize)),
            ("GID_index", self.gid_index.map(usize::from)),
        ];
        self.aliases = aliases.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    }

    pub fn print(&self, steps: &[Step]) -> Result<()> {
        let cores: Vec<String> = self.cores.iter().map(usize::to_string).collect();
        let lines = [
            ("Test", Some(self.test.clone())),
            ("Transport", Some(self.transport.clone())),
            ("Protocol", self.perftest.then(|| "perftest's, on bare queue pairs".to_owned())),
            ("I/O", self.io.clone()),
            ("I/O reason", self.io_fallback_reason.clone()),
            ("Peer's I/O", self.peer_io.clone().filter(|_| self.peer_io != self.io)),
            ("Fallback reason", self.fallback_reason.clone()),
            ("Connection type", Some(self.connection_type.clone())),
            ("Unreliable", self.unreliable.then(|| "the figures are of what arrived".to_owned())),
            ("Device", self.device.clone()),
            ("GID index", self.gid_index.map(|index| index.to_string())),
            ("MTU", self.mtu.map(|mtu| mtu.to_string())),
            ("Threads", Some(self.threads.to_string())),
            ("Cores", Some(cores.join(","))),
            ("TX depth", depth(steps, |step| step.tx_depth)),
            ("RX depth", depth(steps, |step| step.rx_depth)),
            ("Completion", spelling(self.manner.completion)),
            ("Atomic type", spelling(self.manner.atomic_type)),
            ("Atomic domain", spelling(self.manner.atomic_domain)),
            ("Notify method", spelling(self.manner.notify_method)),
            ("Counters", spelling(self.manner.counters)),
            ("Receive delay", self.manner.recv_delay.map(|delay| format!("{delay} usec"))),
            ("Touch", self.manner.touch.then(|| "every byte, on both sides".to_owned())),
            ("Verify", self.verify.then(|| "every byte, which the figures include".to_owned())),
        ];
        let fabric = self.fabric.given().map(|(_, name, value)| (name, Some(value.to_string())));
        for (name, value) in lines.into_iter().chain(self.traffic(&steps[0])).chain(fabric) {
            value.map_or(Ok(()), |value| print(format_args!(" {name:<15} : {value}")))?;
        }
        Ok(())
    }

    fn traffic(&self, step: &Step) -> impl Iterator<Item = (&'static str, Option<String>)> {
        let (flow, when) = (self.flow, |given: bool, text: &str| given.then(|| text.to_owned()));
        let unit = match flow.rate_units.unwrap_or(RateUnit::Gigabits) {
            RateUnit::Mebibytes => "MiB/sec",
            RateUnit::Gigabits => "Gb/sec",
            RateUnit::Messages => "messages/sec",
        };
        let lines = [
            ("Direction", when(flow.bidirectional, "both ways, summed")),
            ("Direction", when(flow.reversed, "the server leads")),
            ("Number of qps", flow.qp.filter(|&count| count > 1).map(|count| count.to_string())),
            ("Post list", flow.post_list.map(|count| count.to_string())),
            ("CQ moderation", step.flow.cq_mod.map(|_| step.moderation().to_string())),
            ("Waiting", when(flow.events, "asleep")),
            ("Rate limit", flow.rate_limit.map(|rate| format!("{rate} {unit} a thread"))),
            (
                "Open loop",
                flow.rate.map(|rate| format!("{rate} trips/sec a thread, timed from when due")),
            ),
            ("Memory", when(self.use_hugepages, "huge pages")),
            ("Memory", self.cuda_device.map(|gpu| format!("GPU {gpu}"))),
        ];
        lines.into_iter()
    }
}

/// A depth, which falls as the size grows. `None` if the test has no such queue.
fn depth(steps: &[Step], of: fn(&Step) -> usize) -> Option<String> {
    let (first, last) = (steps.first()?, steps.last()?);
    match (of(first), of(last)) {
        (0, _) => None,
        (most, least) if most == least => Some(most.to_string()),
        (most, least) => Some(format!("{most}, falling to {least} at {} bytes", last.size)),
    }
}

/// What a side's threads run on: epoll if any of them does.
fn slowest(threads: impl Iterator<Item = Io>) -> Option<String> {
    threads.max_by_key(|&io| io == Io::Epoll).map(|io| io.to_string())
}
