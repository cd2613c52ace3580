//! What the host counts while a run goes on: the port's counters, and the CPUs' idle time.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// Those that rise with loss or congestion, by the names that the drivers give them.
const TROUBLE: &[&str] = &[
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "counters/port_xmit_wait",
    "hw_counters/completer_retry_err",
    "hw_counters/duplicate_request",
    "hw_counters/implied_nak_seq_err",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/np_cnp_sent",
    "hw_counters/np_ecn_marked_roce_packets",
    "hw_counters/out_of_buffer",
    "hw_counters/out_of_seq_request",
    "hw_counters/out_of_sequence",
    "hw_counters/packet_seq_err",
    "hw_counters/rcvd_rnr_err",
    "hw_counters/rcvd_seq_err",
    "hw_counters/retry_exceeded_err",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/roce_adp_retrans",
    "hw_counters/rp_cnp_handled",
    "hw_counters/send_rnr_err",
];

/// How far some counters rose.
pub type Rises = BTreeMap<String, u64>;

/// Counters of one port, which count every process's traffic.
#[derive(Default)]
pub struct Counters {
    directory: PathBuf,
    last: Vec<(String, u64)>,
}

impl Counters {
    pub fn directory(device: &str, port: u8) -> PathBuf {
        format!("/sys/class/infiniband/{device}/ports/{port}").into()
    }

    /// Those that tell of trouble, as far as the port has them.
    pub fn of_trouble(directory: &Path) -> Self {
        let last = TROUBLE.iter().filter_map(|&name| Some((name.into(), read(directory, name)?)));
        Self { directory: directory.into(), last: last.collect() }
    }

    /// Those with these names, which the port must have.
    pub fn named(directory: &Path, names: &[String]) -> Result<Self> {
        let files = |folder: &'static str| {
            let entries = fs::read_dir(directory.join(folder)).into_iter().flatten().flatten();
            entries.map(move |entry| format!("{folder}/{}", entry.file_name().to_string_lossy()))
        };
        let mut known = Vec::from_iter(files("counters").chain(files("hw_counters")));
        known.sort();
        let mut last = Vec::new();
        for name in names {
            match known.contains(name).then(|| read(directory, name)).flatten() {
                Some(value) => last.push((name.clone(), value)),
                None => {
                    bail!("-W: the port has no counter {name:?}; choose from {}", known.join(", "))
                }
            }
        }
        Ok(Self { directory: directory.into(), last })
    }

    /// How far each has risen since the last call.
    pub fn rises(&mut self) -> impl Iterator<Item = (String, u64)> {
        self.last.iter_mut().map(|(name, last)| {
            let now = read(&self.directory, name).unwrap_or(*last);
            (name.clone(), now.saturating_sub(std::mem::replace(last, now)))
        })
    }
}

fn read(directory: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(directory.join(name)).ok()?.trim().parse().ok()
}

/// The ticks of all the host's CPUs.
#[derive(Clone, Copy, Default)]
pub struct Ticks {
    idle: u64,
    all: u64,
}

impl Ticks {
    pub fn now() -> Self {
        let text = fs::read_to_string("/proc/stat").unwrap_or_default();
        // From user to steal time. The guests' ticks after those are counted in them already.
        let ticks = text.split_whitespace().skip(1).take(8).map(|it| it.parse().unwrap_or(0));
        Self { idle: ticks.clone().nth(3).unwrap_or(0), all: ticks.sum() }
    }

    /// The percentage that was not idle since the last call.
    pub fn busy_percent(&mut self) -> f64 {
        let before = std::mem::replace(self, Self::now());
        let all = self.all.saturating_sub(before.all);
        let busy = all.saturating_sub(self.idle.saturating_sub(before.idle));
        100.0 * busy as f64 / all.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rise_is_counted_once_and_only_the_ports_own_counters_can_be_named() {
        let port = tempfile::tempdir().unwrap();
        let (port, name) = (port.path(), "hw_counters/np_cnp_sent");
        fs::create_dir(port.join("hw_counters")).unwrap();
        fs::write(port.join("lid"), "1\n").unwrap();
        fs::write(port.join(name), "5\n").unwrap();
        let mut counters = Counters::of_trouble(port);
        fs::write(port.join(name), "12\n").unwrap();
        for rise in [7, 0] {
            assert_eq!(Vec::from_iter(counters.rises()), [(name.to_owned(), rise)]);
        }
        let error = Counters::named(port, &["hw_counters/../lid".into()]).err().unwrap();
        assert!(error.to_string().ends_with("choose from hw_counters/np_cnp_sent"), "{error}");
    }
}
