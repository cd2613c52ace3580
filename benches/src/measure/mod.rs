//! What a thread records while it runs, and the figures that come of all threads' records.

mod bandwidth;
mod latency;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use bandwidth::{Bandwidth, Meter};
pub use latency::{Latency, Samples};

/// How much to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quota {
    Count(u64),
    Time(Duration),
}

/// What a test reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    HalfRoundTrip,
    RoundTrip,
    Bandwidth,
}

/// One thread's record of one size.
pub enum Record {
    Latency(Samples),
    Bandwidth(Meter),
}

/// The result at one size, under the names that the JSON gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    #[serde(rename = "MsgSize")]
    pub size: usize,
    /// Of all threads together.
    #[serde(rename = "n_iterations")]
    pub iterations: u64,
    #[serde(flatten)]
    pub figures: Figures,
    pub tx_depth: usize,
    pub rx_depth: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Figures {
    Latency(Latency),
    Bandwidth(Bandwidth),
}

/// The iterations and figures of all threads together.
pub fn combine(records: Vec<Record>, metric: Metric, size: usize) -> (u64, Figures) {
    let (mut samples, mut meters) = (Vec::new(), Vec::new());
    for record in records {
        match record {
            Record::Latency(record) => samples.push(record),
            Record::Bandwidth(record) => meters.push(record),
        }
    }
    match samples.into_iter().reduce(Samples::merge) {
        Some(samples) => {
            let share = if metric == Metric::HalfRoundTrip { 0.5 } else { 1.0 };
            (samples.count(), Figures::Latency(samples.summarise(share)))
        }
        None => {
            let count = meters.iter().map(Meter::count).sum();
            (count, Figures::Bandwidth(Bandwidth::of(&meters, size)))
        }
    }
}
