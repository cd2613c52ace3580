//! What a test over a group reports, on rank 0 alone: a header, a table and the JSON.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use weftline::{LinkInfo, Transport};

use super::Traffic;
use super::station::Station;
use crate::report::{FORMAT_VERSION, Output, fallback_reason};
use crate::terminal::{print, printable};

const RULE_LEN: usize = 88;

/// One end's view of a link.
#[derive(Clone, Serialize, Deserialize)]
pub struct Way {
    pub transport: String,
    /// `RC`, `UD`, `TCP` or `SHM`.
    pub connection: String,
    pub fallback_reason: Option<String>,
}

impl Way {
    /// Such as `shm` or `verbs/RC`.
    pub fn label(&self) -> String {
        match self.transport == Transport::Verbs.to_string() {
            true => format!("{}/{}", self.transport, self.connection),
            false => self.transport.clone(),
        }
    }
}

/// What a rank says of itself.
#[derive(Serialize, Deserialize)]
pub struct Member {
    pub host: String,
    pub core: usize,
    device: Option<String>,
    io: Option<String>,
    /// Its links to lower ranks.
    ways: BTreeMap<usize, Way>,
}

/// The report.
pub struct Sheet {
    pub members: Vec<Member>,
    output: Option<Output>,
    info: Value,
}

impl Sheet {
    /// Learns of every rank and link, and prints the header.
    pub fn begin(
        station: &mut Station,
        (test, core, is_auto): (Traffic, usize, bool),
        links: &[(usize, LinkInfo)],
        output: Option<Output>,
    ) -> Result<Self> {
        let way = |link: &LinkInfo| Way {
            transport: link.transport.to_string(),
            connection: crate::report::connection_type(link),
            fallback_reason: fallback_reason(link).filter(|_| is_auto),
        };
        let lower = links.iter().filter(|(rank, _)| *rank < station.rank());
        let uses_tcp = links.iter().any(|(_, link)| link.transport == Transport::Tcp);
        let ours = Member {
            host: printable(station.group.host_of(station.rank())),
            core,
            device: links.iter().find_map(|(_, link)| link.device.as_ref()).map(printable),
            io: station.context.io().filter(|_| uses_tcp).map(|info| info.io.to_string()),
            ways: lower.map(|(rank, link)| (*rank, way(link))).collect(),
        };
        let mut on_tcp = ours.ways.values().filter(|way| way.connection == "TCP");
        if let Some(reason) = on_tcp.find_map(|way| way.fallback_reason.as_ref()) {
            crate::report::warn_of_idle_device("TCP", reason);
        }
        let members = station.gather(&ours)?;
        for (rank, member) in members.iter().enumerate().skip(1) {
            let needed = if test == Traffic::Incast { 1 } else { rank };
            let has_all = (0..needed).all(|lower| member.ways.contains_key(&lower));
            ensure!(has_all, "rank {rank} makes no sense; run one version of weft");
        }
        let mut sheet = Self { members, output, info: Value::Null };
        sheet.describe(station, test.name())?;
        Ok(sheet)
    }

    fn describe(&mut self, station: &Station, test: &str) -> Result<()> {
        let (members, step) = (&self.members, &station.step);
        let ways = || members.iter().flat_map(|member| member.ways.values());
        let hosts = BTreeSet::from_iter(members.iter().map(|it| &it.host)).len();
        let cores = BTreeSet::from_iter(members.iter().map(|it| (&it.host, it.core))).len();
        let reason = ways().find_map(|way| way.fallback_reason.as_ref()).map(printable);
        let [io, device] = [|it: &Member| it.io.clone(), |it: &Member| it.device.clone()]
            .map(|of: fn(&Member) -> _| distinct(members.iter().filter_map(of)));
        let rank = |(rank, it): (usize, &Member)| json!({ "rank": rank, "host": it.host, "core": it.core, "Device": it.device, "io": it.io });
        let info = json!({
            "format_version": FORMAT_VERSION,
            "test": test,
            "transport": distinct(ways().map(|way| way.transport.clone())),
            "Connection_type": distinct(ways().map(|way| way.connection.clone())),
            "fallback_reason": reason,
            "io": io,
            "Device": device,
            "cores": Vec::from_iter(members.iter().map(|it| it.core)),
            "ranks": Vec::from_iter(members.iter().enumerate().map(rank)),
            "verify": step.verify,
        });
        let crowding = format!("{} ranks take turns on {cores} cores", members.len());
        let lines = [
            ("Test", Some(test.to_owned())),
            ("Ranks", Some(members.len().to_string())),
            ("Hosts", Some(hosts.to_string())),
            ("Crowding", (cores < members.len()).then_some(crowding)),
            ("Transport", distinct(ways().map(Way::label))),
            ("I/O", io),
            ("Fallback reason", reason),
            ("Device", device),
            ("Message size", Some(step.size.to_string())),
            ("TX depth", Some(step.tx_depth.to_string())),
            ("RX depth", Some(step.rx_depth.to_string())),
            ("Verify", step.verify.then(|| "every byte, which the figures include".to_owned())),
        ];
        self.info = info;
        self.rule()?;
        for (name, value) in lines {
            value.map_or(Ok(()), |value| self.field(name, &value))?;
        }
        self.rule()
    }

    /// The link between two ranks that the test joins.
    pub fn way(&self, a: usize, b: usize) -> &Way {
        &self.members[a.max(b)].ways[&a.min(b)]
    }

    pub fn field(&self, name: &str, value: &str) -> Result<()> {
        self.print(&format!(" {name:<15} : {value}"))
    }

    pub fn rule(&self) -> Result<()> {
        self.print(&"-".repeat(RULE_LEN))
    }

    /// Prints `cells` under `columns`.
    pub fn row(&self, columns: &[&str], cells: &[impl AsRef<str>]) -> Result<()> {
        let widths = columns.iter().map(|title| title.len().max(6));
        let cells = cells.iter().zip(widths).map(|(it, width)| format!(" {:width$} ", it.as_ref()));
        self.print(cells.collect::<String>().trim_end())
    }

    fn print(&self, line: &str) -> Result<()> {
        if self.output.is_some() { print(line) } else { Ok(()) }
    }

    /// Writes the JSON: these keys, and `test_info`.
    pub fn finish(&self, mut json: Value) -> Result<()> {
        json["test_info"] = self.info.clone();
        self.output.as_ref().map_or(Ok(()), |output| output.write(&json))
    }
}

/// The different values, with commas between.
pub fn distinct(values: impl Iterator<Item = String>) -> Option<String> {
    BTreeSet::from_iter(values).into_iter().reduce(|all, next| format!("{all},{next}"))
}
