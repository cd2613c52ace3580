//! The progress of a stream, marked now and then, and the rates that follow.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const MAX_MARKS: usize = 1024;
/// The peak is the best of at most this many equal parts of a run.
const MAX_PARTS: u64 = 20;
const MIN_PART_SECONDS: f64 = 0.01;
const MIN_PART_MESSAGES: u64 = 256;

/// How many operations one thread had posted, at some moments. Its memory is fixed.
pub struct Meter {
    /// Never empty.
    marks: Vec<(Instant, u64)>,
    spacing: Duration,
}

impl Meter {
    /// A meter for a run that starts now.
    pub fn start() -> Self {
        let mut marks = Vec::with_capacity(MAX_MARKS + 1);
        marks.push((Instant::now(), 0));
        Self { marks, spacing: Duration::from_micros(500) }
    }

    pub fn started(&self) -> Instant {
        self.marks[0].0
    }

    fn last(&self) -> (Instant, u64) {
        self.marks[self.marks.len() - 1]
    }

    /// Notes the count, unless the last mark is recent.
    pub fn mark(&mut self, now: Instant, count: u64) {
        if now < self.last().0 + self.spacing {
            return;
        }
        if self.marks.len() == MAX_MARKS {
            let mut keep = [true, false].into_iter().cycle();
            self.marks.retain(|_| keep.next() == Some(true));
            self.spacing *= 2;
        }
        self.marks.push((now, count));
    }

    /// Ends the run, when the peer has confirmed all `count` operations.
    pub fn stop(mut self, now: Instant, count: u64) -> Self {
        self.marks.push((now, count));
        self
    }

    /// Counts only the `arrived` of its operations, taking the loss as even.
    pub fn discount(mut self, arrived: u64) -> Self {
        let all = u128::from(self.count().max(1));
        for (_, count) in &mut self.marks {
            *count = (u128::from(*count) * u128::from(arrived) / all) as u64;
        }
        self
    }

    pub fn count(&self) -> u64 {
        self.last().1
    }

    /// The count at any moment, taking the rate between two marks as steady.
    fn count_at(&self, time: Instant) -> f64 {
        let next = self.marks.partition_point(|&(marked, _)| marked <= time);
        match self.marks.get(next.saturating_sub(1)..=next) {
            Some(&[(from, low), (to, high)]) => {
                low as f64 + (high - low) as f64 * (time - from).div_duration_f64(to - from)
            }
            Some(_) => 0.0,
            None => self.count() as f64,
        }
    }
}

/// Rates in MiB a second, and in millions of messages a second.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bandwidth {
    #[serde(rename = "BW_peak")]
    pub peak: f64,
    #[serde(rename = "BW_average")]
    pub average: f64,
    #[serde(rename = "MsgRate")]
    pub message_rate: f64,
}

impl Bandwidth {
    /// The rates of one or more threads together, from the first start to the last stop.
    pub fn of(meters: &[Meter], size: usize) -> Self {
        let start = meters.iter().map(Meter::started).min().expect("a run has a thread");
        let end = meters.iter().map(|meter| meter.last().0).max().expect("a run has a thread");
        let span = (end - start).max(Duration::from_nanos(1));
        let count: u64 = meters.iter().map(Meter::count).sum();
        let average = count as f64 / span.as_secs_f64();

        let parts = (span.as_secs_f64() / MIN_PART_SECONDS) as u64;
        let parts = parts.min(count / MIN_PART_MESSAGES).clamp(1, MAX_PARTS) as u32;
        let part = span / parts;
        let before = |index: u32| -> f64 {
            meters.iter().map(|meter| meter.count_at(start + part * index)).sum()
        };
        // The first part fills the queues, which says nothing of the wire.
        let rates =
            (1..parts).map(|index| (before(index + 1) - before(index)) / part.as_secs_f64());
        let mib = size as f64 / f64::from(1 << 20);
        Self {
            peak: rates.fold(average, f64::max) * mib,
            average: average * mib,
            message_rate: average / 1e6,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meter(start: Instant, marks: &[(u64, u64)]) -> Meter {
        let marks = marks.iter().map(|&(second, n)| (start + Duration::from_secs(second), n));
        Meter { marks: marks.collect(), spacing: Duration::ZERO }
    }

    #[test]
    fn peak_is_the_best_part_after_the_first() {
        let run = meter(Instant::now(), &[(0, 0), (1, 9000), (10, 9900), (11, 14900), (20, 20000)]);
        let rates = Bandwidth::of(&[run], 1 << 20);
        assert_eq!((rates.peak, rates.average, rates.message_rate), (5000.0, 1000.0, 0.001));
    }

    #[test]
    fn threads_that_take_turns_are_not_added_up() {
        let start = Instant::now();
        let turns = [meter(start, &[(0, 0), (10, 10000)]), meter(start, &[(10, 0), (20, 10000)])];
        let rates = Bandwidth::of(&turns, 1 << 20);
        assert_eq!((rates.peak.round(), rates.average), (1000.0, 1000.0));
    }

    #[test]
    fn a_long_run_keeps_a_bounded_number_of_marks() {
        let mut meter = Meter::start();
        let start = meter.started();
        (1..100_000).for_each(|n| meter.mark(start + Duration::from_millis(n), n));
        assert!((MAX_MARKS / 2..=MAX_MARKS).contains(&meter.marks.len()));
        assert_eq!(meter.count_at(start + Duration::from_secs(50)).round(), 50_000.0);
    }
}
