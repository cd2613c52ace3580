//! The times of round trips, and their statistics. No sample is dropped.

use anyhow::Result;
use hdrhistogram::Histogram;
use quanta::Clock;
use serde::{Deserialize, Serialize};

use super::Quota;

/// Round trips, in nanoseconds.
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
    pub fn take_some(quota: Quota, mut trip: impl FnMut() -> Result<bool>) -> Result<Self> {
        // The CPU's own counter, where it is steady: the system's clock costs as much as a trip on shared memory.
        let clock = Clock::new();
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
                for sample in &mut samples {
                    *sample = lap(&mut last)?.unwrap_or(u64::MAX);
                }
                samples.retain(|&sample| sample != u64::MAX);
                Ok(Self::Exact(samples))
            }
            Quota::Time(time) => {
                let mut samples = Histogram::new_with_bounds(1, 1 << 50, 3)?;
                let first = clock.raw();
                let mut last = first;
                while clock.delta(first, last) < time {
                    if let Some(sample) = lap(&mut last)? {
                        samples.saturating_record(sample);
                    }
                }
                Ok(Self::Binned(samples))
            }
        }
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
        let at = |thousandths: usize| match &self {
            Self::Exact(sorted) => {
                micros(sorted[(sorted.len() * thousandths).div_ceil(1000).max(1) - 1] as f64)
            }
            Self::Binned(samples) => {
                micros(samples.value_at_quantile(thousandths as f64 / 1e3) as f64)
            }
        };
        Latency {
            t_min: at(0),
            t_max: at(1000),
            t_typical: at(500),
            t_avg: micros(mean),
            t_stdev: micros(stdev),
            percentile_99: at(990),
            percentile_99_9: at(999),
        }
    }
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
    fn a_count_runs_that_many_trips() {
        let mut trips = 0;
        let trip = || {
            trips += 1;
            Ok(())
        };
        assert_eq!((Samples::take(Quota::Count(7), trip).unwrap().count(), trips), (7, 7));
    }
}
