//! The times of round trips, and their statistics. No sample is dropped.

use std::collections::BTreeMap;

use anyhow::Result;
use hdrhistogram::Histogram;
use quanta::Clock;
use serde::{Deserialize, Serialize};

use super::Quota;
use crate::interrupt::Cut;

/// A histogram has this many bins for each doubling of the latency.
const BINS_AN_OCTAVE: f64 = 2.0;
/// Progress is shown once in this many trips.
const TRIPS_A_SHOWING: u64 = 64;

/// How many latencies were at least `from` and below `to` microseconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bin {
    pub from: f64,
    pub to: f64,
    pub count: u64,
}

/// Round trips, in nanoseconds.
#[derive(Clone)]
pub enum Samples {
    /// Each of them, where their number is known ahead.
    Exact(Vec<u64>),
    /// To three significant digits, in bounded memory.
    Binned(Histogram<u64>),
}

/// Latencies in microseconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    pub t_min: f64,
    pub t_max: f64,
    pub t_typical: f64,
    pub t_avg: f64,
    pub t_stdev: f64,
    pub percentile_99: f64,
    #[serde(rename = "percentile_99.9")]
    pub percentile_99_9: f64,
    #[serde(rename = "percentile_99.99", default)]
    pub percentile_99_99: f64,
}

impl Samples {
    /// Times `trip` again and again. One reading of the clock ends a trip and starts the next, so
    /// no work escapes it.
    #[inline]
    pub fn take(quota: Quota, mut trip: impl FnMut() -> Result<()>) -> Result<Self> {
        Self::take_some(quota, || trip().map(|()| true))
    }

    /// The same, where `trip` says whether it came back. One that did not gives no sample.
    #[inline]
    pub fn take_some(quota: Quota, trip: impl FnMut() -> Result<bool>) -> Result<Self> {
        Self::take_showing(quota, trip, |_| ())
    }

    /// The same, which now and then shows how much of the quota is done. Ctrl-C ends it early.
    #[inline]
    pub fn take_showing(
        quota: Quota,
        mut trip: impl FnMut() -> Result<bool>,
        show: impl Fn(f64),
    ) -> Result<Self> {
        // The CPU's own counter, where it is steady: the system's clock costs as much as a trip on shared memory.
        let (clock, cut) = (Clock::new(), Cut::watch());
        let mut lap = |last: &mut u64| {
            let came_back = trip()?;
            let started = std::mem::replace(last, clock.raw());
            anyhow::Ok(came_back.then(|| clock.delta_as_nanos(started, *last)))
        };
        match quota {
            Quota::Count(count) => {
                // Not zeroes, so that the pages are touched now rather than during a trip.
                let mut samples = vec![u64::MAX; count.try_into()?];
                let mut last = clock.raw();
                for (sample, index) in samples.iter_mut().zip(0..) {
                    *sample = lap(&mut last)?.unwrap_or(u64::MAX);
                    if index % TRIPS_A_SHOWING == 0 {
                        show(index as f64 / count as f64);
                    }
                    if cut.is_raised() {
                        break;
                    }
                }
                samples.retain(|&sample| sample != u64::MAX);
                Ok(Self::Exact(samples))
            }
            Quota::Time(time) => {
                let mut samples = bounded()?;
                let first = clock.raw();
                let mut last = first;
                while clock.delta(first, last) < time {
                    if let Some(sample) = lap(&mut last)? {
                        samples.saturating_record(sample);
                    }
                    if samples.len() % TRIPS_A_SHOWING == 0 {
                        show(quota.done(0, clock.delta(first, last)));
                    }
                    if cut.is_raised() {
                        break;
                    }
                }
                Ok(Self::Binned(samples))
            }
        }
    }

    /// None yet, but with room for a quota's.
    pub fn room_for(quota: Quota) -> Result<Self> {
        let Quota::Count(count) = quota else { return Ok(Self::Binned(bounded()?)) };
        let mut samples = vec![u64::MAX; count.try_into()?];
        std::hint::black_box(&mut samples).clear();
        Ok(Self::Exact(samples))
    }

    #[inline]
    pub fn record(&mut self, nanos: u64) {
        match self {
            Self::Exact(samples) => samples.push(nanos),
            Self::Binned(samples) => samples.saturating_record(nanos),
        }
    }

    pub fn into_exact(self) -> Option<Vec<u64>> {
        if let Self::Exact(samples) = self { Some(samples) } else { None }
    }

    /// The histogram of `share` of a trip, from the first bin that has any to the last.
    pub fn bins(&self, share: f64) -> Vec<Bin> {
        let mut counts = BTreeMap::new();
        let mut add = |nanos: u64, count| {
            let octaves = (nanos.max(1) as f64 * share / 1e3).log2();
            *counts.entry((octaves * BINS_AN_OCTAVE).floor() as i32).or_insert(0) += count;
        };
        match self {
            Self::Exact(samples) => samples.iter().for_each(|&nanos| add(nanos, 1)),
            Self::Binned(samples) => samples
                .iter_recorded()
                .for_each(|bin| add(bin.value_iterated_to(), bin.count_at_value())),
        }
        let Some((&first, &last)) = counts.keys().next().zip(counts.keys().next_back()) else {
            return Vec::new();
        };
        let edge = |index: i32| (f64::from(index) / BINS_AN_OCTAVE).exp2();
        let count = |index| counts.get(&index).copied().unwrap_or(0);
        (first..=last)
            .map(|it| Bin { from: edge(it), to: edge(it + 1), count: count(it) })
            .collect()
    }

    pub fn count(&self) -> u64 {
        match self {
            Self::Exact(samples) => samples.len() as u64,
            Self::Binned(samples) => samples.len(),
        }
    }

    /// Joins the samples of two threads.
    pub fn merge(mut self, other: Self) -> Self {
        match (&mut self, other) {
            (Self::Exact(all), Self::Exact(more)) => all.extend(more),
            (Self::Binned(all), Self::Binned(more)) => *all += more,
            _ => unreachable!("every thread has the same quota"),
        }
        self
    }

    /// The statistics of `share` of a trip. Percentiles are by nearest rank.
    pub fn summarise(mut self, share: f64) -> Latency {
        let (mean, stdev) = match &mut self {
            Self::Exact(samples) => {
                samples.sort_unstable();
                let count = samples.len() as f64;
                let mean = samples.iter().sum::<u64>() as f64 / count;
                let squares: f64 = samples.iter().map(|&time| (time as f64 - mean).powi(2)).sum();
                (mean, (squares / count).sqrt())
            }
            Self::Binned(samples) => (samples.mean(), samples.stdev()),
        };
        let micros = |nanos: f64| nanos * share / 1e3;
        let at = |basis_points: usize| match &self {
            Self::Exact(sorted) => {
                micros(sorted[(sorted.len() * basis_points).div_ceil(10_000).max(1) - 1] as f64)
            }
            Self::Binned(samples) => {
                micros(samples.value_at_quantile(basis_points as f64 / 1e4) as f64)
            }
        };
        Latency {
            t_min: at(0),
            t_max: at(10_000),
            t_typical: at(5000),
            t_avg: micros(mean),
            t_stdev: micros(stdev),
            percentile_99: at(9900),
            percentile_99_9: at(9990),
            percentile_99_99: at(9999),
        }
    }
}

fn bounded() -> Result<Histogram<u64>> {
    Ok(Histogram::new_with_bounds(1, 1 << 50, 3)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_exact_over_every_threads_samples() {
        let thread = |first| Samples::Exact((first..=1000).step_by(2).map(|n| n * 2000).collect());
        let latency = thread(2).merge(thread(1)).summarise(0.5);
        assert_eq!((latency.t_min, latency.t_typical, latency.t_max), (1.0, 500.0, 1000.0));
        assert_eq!((latency.percentile_99, latency.percentile_99_9), (990.0, 999.0));
        assert_eq!((latency.t_avg, latency.t_stdev.round()), (500.5, 289.0));
    }

    #[test]
    fn the_far_tail_and_the_bins_count_every_sample() {
        let samples = Samples::Exact([vec![1000; 9998], vec![2500, 4100]].concat());
        let counts = Vec::from_iter(samples.bins(1.0).iter().map(|bin| bin.count));
        assert_eq!(counts, [9998, 0, 1, 0, 1]);
        let latency = samples.summarise(1.0);
        assert_eq!((latency.percentile_99_9, latency.percentile_99_99), (1.0, 2.5));
    }

    #[test]
    fn a_count_runs_that_many_trips() {
        let mut trips = 0;
        let trip = || {
            trips += 1;
            Ok(())
        };
        assert_eq!((Samples::take(Quota::Count(7), trip).unwrap().count(), trips), (7, 7));
    }
}
