//! What a thread records while it runs, and the figures that come of all threads' records.

mod bandwidth;
mod latency;
mod row;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use bandwidth::{Bandwidth, Meter};
pub use latency::{Bin, Latency, Samples};
pub use row::{Figures, Part, Row};

/// How much to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quota {
    Count(u64),
    Time(Duration),
}

impl Quota {
    /// How much of it is used up: 1 or more once all is.
    pub fn done(self, count: u64, elapsed: Duration) -> f64 {
        match self {
            Self::Count(all) => count as f64 / all as f64,
            Self::Time(all) => elapsed.as_secs_f64() / all.as_secs_f64().max(1e-9),
        }
    }
}

/// What a test reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    HalfRoundTrip,
    RoundTrip,
    Bandwidth,
}

impl Metric {
    /// The part of a round trip that it reports.
    pub fn share(self) -> f64 {
        if self == Self::HalfRoundTrip { 0.5 } else { 1.0 }
    }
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
