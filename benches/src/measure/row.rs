//! The result at one size.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Bandwidth, Bin, Latency, Loss, Meter, Record, Samples};
use crate::plan::Step;

/// Under the names that the JSON gives it.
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
    /// Each thread's, if there are several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub threads: Vec<Part>,
    /// With `-b`, what this side sent and what the other did.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub directions: Vec<Part>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub histogram: Vec<Bin>,
    /// Every trip's nanoseconds in the order measured, on the side that kept them.
    #[serde(skip)]
    pub samples: Option<Arc<Vec<u64>>>,
}

/// What one thread or direction adds to a row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    #[serde(rename = "n_iterations")]
    pub iterations: u64,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Figures {
    Latency(Latency),
    Bandwidth(Bandwidth),
}

impl Row {
    /// From this side's records, one a thread. It keeps the samples, for `-H` and `-U`.
    pub fn measured(step: &Step, records: Vec<Record>) -> Self {
        let (share, has_parts) = (step.test.metric.share(), records.len() > 1);
        let latency = |samples: &Samples| Part {
            iterations: samples.count(),
            figures: Figures::Latency(samples.clone().summarise(share)),
        };
        let bandwidth = |meters: &[Meter]| Part {
            iterations: meters.iter().map(Meter::count).sum(),
            figures: Figures::Bandwidth(Bandwidth::of(meters, step.size)),
        };
        let (mut samples, mut meters, mut threads) = (Vec::new(), Vec::new(), Vec::new());
        for record in records {
            match record {
                Record::Latency(record) => {
                    threads.extend(has_parts.then(|| latency(&record)));
                    samples.push(record);
                }
                Record::Bandwidth(record) => {
                    threads.extend(has_parts.then(|| bandwidth(std::slice::from_ref(&record))));
                    meters.push(record);
                }
            }
        }
        let samples = samples.into_iter().reduce(Samples::merge);
        let whole = samples.as_ref().map_or_else(|| bandwidth(&meters), latency);
        Self {
            threads,
            histogram: samples.as_ref().map(|samples| samples.bins(share)).unwrap_or_default(),
            samples: samples.and_then(Samples::into_exact).map(Arc::new),
            ..Self::reported(step, whole.iterations, whole.figures)
        }
    }

    /// From figures alone. Bandwidth is in MiB a second, whatever the report's unit.
    pub fn reported(step: &Step, iterations: u64, figures: Figures) -> Self {
        let Step { size, tx_depth, rx_depth, .. } = *step;
        let (loss, threads, directions, histogram, samples) = Default::default();
        Self {
            size,
            iterations,
            figures,
            loss,
            tx_depth,
            rx_depth,
            threads,
            directions,
            histogram,
            samples,
        }
    }

    /// Adds the other direction's rates. As in perftest, the iterations stay this side's.
    pub fn with_reverse(mut self, other: Self) -> Self {
        let part = |row: &Self| Part { iterations: row.iterations, figures: row.figures.clone() };
        self.directions = vec![part(&self), part(&other)];
        self.figures.add(&other.figures);
        for (ours, theirs) in self.threads.iter_mut().zip(&other.threads) {
            ours.figures.add(&theirs.figures);
        }
        self
    }

    /// Its own figures, and those of its parts.
    pub fn all_figures(&mut self) -> impl Iterator<Item = &mut Figures> {
        let parts = self.threads.iter_mut().chain(&mut self.directions);
        parts.map(|part| &mut part.figures).chain([&mut self.figures])
    }
}

impl Figures {
    fn add(&mut self, other: &Self) {
        if let (Self::Bandwidth(sum), Self::Bandwidth(more)) = (self, other) {
            sum.peak += more.peak;
            sum.average += more.average;
            sum.message_rate += more.message_rate;
        }
    }
}
