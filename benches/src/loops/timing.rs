//! The client's two ways to run: one trip after another, or a stream. Each warms up, measures, and
//! then passes the barrier that lets the server go.

use std::time::Instant;

use anyhow::Result;

use crate::measure::{Meter, Quota, Record, Samples};
use crate::plan::Step;
use crate::worker::Worker;

/// A stream reads the clock about once in this many bytes.
const BYTES_A_READING: usize = 8 << 20;

/// Measures the latency of `trip`.
#[inline]
pub fn trips(
    worker: &mut Worker,
    step: &Step,
    mut trip: impl FnMut(&mut Worker) -> Result<()>,
) -> Result<Record> {
    let mut run = |quota| Samples::take(quota, || trip(worker));
    run(step.warm_up)?;
    let samples = run(step.quota)?;
    worker.barrier(None)?;
    Ok(Record::Latency(samples))
}

/// The same, where `turn` ends the trip that is under way, and starts another if it is told to.
#[inline]
pub fn overlapped_trips(
    worker: &mut Worker,
    step: &Step,
    mut turn: impl FnMut(&mut Worker, bool) -> Result<()>,
) -> Result<Record> {
    let mut run = |quota| Samples::take(quota, || turn(worker, true));
    run(step.warm_up)?;
    let samples = run(step.quota)?;
    turn(worker, false)?;
    worker.barrier(None)?;
    Ok(Record::Latency(samples))
}

/// The client's end of a bandwidth test.
pub trait Stream {
    /// Posts the next operation, unless there is no room for it until after a poll.
    fn try_post(&mut self, worker: &mut Worker) -> Result<bool>;

    /// Takes every completion that is ready.
    fn reap(&mut self, worker: &mut Worker) -> Result<()>;

    /// Waits until the last byte posted is known to have arrived.
    fn confirm(&mut self, worker: &mut Worker) -> Result<()>;
}

/// Measures the bandwidth of `stream`.
pub fn stream(worker: &mut Worker, step: &Step, stream: &mut impl Stream) -> Result<Record> {
    pump(worker, step, step.warm_up, stream)?;
    let meter = pump(worker, step, step.quota, stream)?;
    worker.barrier(None)?;
    Ok(Record::Bandwidth(meter))
}

fn pump(worker: &mut Worker, step: &Step, quota: Quota, stream: &mut impl Stream) -> Result<Meter> {
    let stride = (BYTES_A_READING / step.size).clamp(2, 1024) as u64;
    let mut meter = Meter::start();
    let (mut limit, end) = match quota {
        Quota::Count(count) => (count, None),
        Quota::Time(time) => (u64::MAX, Some(meter.started() + time)),
    };
    let (mut posted, mut next_reading) = (0, stride);
    while posted < limit {
        let (before, burst_end) = (posted, limit.min(posted + step.tx_depth as u64));
        while posted < burst_end && stream.try_post(worker)? {
            posted += 1;
        }
        if posted > before {
            worker.progressed();
        }
        if worker.poll()? {
            stream.reap(worker)?;
        }
        if posted >= next_reading {
            let now = Instant::now();
            meter.mark(now, posted);
            next_reading = posted + stride;
            if end.is_some_and(|end| now >= end) {
                limit = posted;
            }
        }
    }
    stream.confirm(worker)?;
    Ok(meter.stop(Instant::now(), posted))
}
