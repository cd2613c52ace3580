//! What a thread records while it runs, and the figures that come of all threads' records.

mod bandwidth;
mod latency;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::plan::Step;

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

/// What became of one thread's datagrams, or in a latency test of its round trips.
#[derive(Clone, Copy)]
pub struct Tally {
    pub sent: u64,
    pub lost: u64,
}

/// The same for all threads together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loss {
    #[serde(rename = "n_sent")]
    pub sent: u64,
    #[serde(rename = "n_lost")]
    pub lost: u64,
    #[serde(rename = "loss_percent")]
    pub percent: f64,
}

/// The loss of a run on datagrams. Any other has no tallies.
pub fn loss(tallies: Vec<Tally>) -> Option<Loss> {
    let add = |a: Tally, b: Tally| Tally { sent: a.sent + b.sent, lost: a.lost + b.lost };
    let Tally { sent, lost } = tallies.into_iter().reduce(add)?;
    Some(Loss { sent, lost, percent: 100.0 * lost as f64 / sent.max(1) as f64 })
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
    #[serde(flatten)]
    pub loss: Option<Loss>,
    pub tx_depth: usize,
    pub rx_depth: usize,
}

impl Row {
    /// From this side's records, one a thread. It keeps the samples, for `-H` and `-U`.
    pub fn measured(step: &Step, records: Vec<Record>) -> Self {
        let (iterations, figures) = combine(records, step.test.metric, step.size);
        Self::reported(step, iterations, figures)
    }

    /// From figures alone. Bandwidth is in MiB a second, whatever the report's unit.
    pub fn reported(step: &Step, iterations: u64, figures: Figures) -> Self {
        let Step { size, tx_depth, rx_depth, .. } = *step;
        Self { size, iterations, figures, loss: None, tx_depth, rx_depth }
    }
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
