//! The client's two ways to run: one trip after another, or a stream. Each warms up, measures, and
//! then passes the barrier that lets the server go.

use std::time::Instant;

use anyhow::Result;

use super::fan::Fan;
use super::paced::{self, Turn};
use crate::interrupt::Cut;
use crate::measure::{Meter, Quota, Record, Samples};
use crate::plan::Step;
use crate::worker::{Note, Worker};

/// A stream reads the clock about once in this many bytes.
const BYTES_A_READING: usize = 8 << 20;

/// Measures the latency of `trip`.
#[inline]
pub fn trips(
    worker: &mut Worker,
    step: &Step,
    mut trip: impl FnMut(&mut Worker) -> Result<()>,
) -> Result<Record> {
    if let Some(rate) = step.flow.rate {
        let turn = |worker: &mut Worker, turn| {
            if turn == Turn::Start { trip(worker).map(|()| true) } else { Ok(true) }
        };
        return paced::trips(worker, step, (rate, 1), turn);
    }
    let post = worker.post();
    let mut run = |quota| {
        Samples::take_showing(quota, || trip(worker).map(|()| true), |done| post.show(done))
    };
    step.warm(&mut run)?;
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
    let post = worker.post();
    let mut run = |quota| {
        Samples::take_showing(quota, || turn(worker, true).map(|()| true), |done| post.show(done))
    };
    step.warm(&mut run)?;
    let samples = run(step.quota)?;
    turn(worker, false)?;
    worker.barrier(None)?;
    Ok(Record::Latency(samples))
}

/// What `-l` and `-Q` ask of one post.
#[derive(Clone, Copy)]
pub struct How {
    pub batch: bool,
    pub silent: bool,
}

impl How {
    pub const PLAIN: Self = Self { batch: false, silent: false };
}

/// Gives an operation, of whatever type, the options in a [`How`].
macro_rules! shaped {
    ($operation:expr, $how:expr) => {{
        let operation = $operation;
        let operation = if $how.batch { operation.batch() } else { operation };
        if $how.silent { operation.silent() } else { operation }
    }};
}
pub(super) use shaped;

/// The client's end of a bandwidth test.
pub trait Stream {
    /// Posts the next operation, unless there is no room for it until after a poll.
    fn try_post(&mut self, worker: &mut Worker, how: How) -> Result<bool>;

    /// Takes every completion that is ready.
    fn reap(&mut self, worker: &mut Worker) -> Result<()>;

    /// Waits until the last byte posted is known to have arrived.
    fn confirm(&mut self, worker: &mut Worker) -> Result<()>;
}

/// A stream that needs only its sink's key to start.
pub trait Origin: Stream + Sized {
    fn open(worker: &mut Worker, step: &Step, key: Note) -> Result<Self>;

    fn close(self, worker: &mut Worker) -> Result<()>;
}

/// The end that serves an [`Origin`].
pub trait Sink {
    fn open(worker: &mut Worker, step: &Step) -> Result<(Self, Note)>
    where
        Self: Sized;

    /// Polls once, and deals with what has come.
    fn turn(&mut self, worker: &mut Worker) -> Result<()>;

    fn close(self: Box<Self>, worker: &mut Worker) -> Result<()>;
}

/// The client's loop of a bandwidth test on one link.
pub fn client<O: Origin>(worker: &mut Worker, step: &Step) -> Result<Record> {
    let key = worker.barrier(None)?;
    let mut origin = O::open(worker, step, key)?;
    let record = stream(worker, step, &mut origin)?;
    origin.close(worker)?;
    Ok(record)
}

/// The server's loop on one link.
pub fn server<S: Sink>(worker: &mut Worker, step: &Step) -> Result<()> {
    let (mut sink, key) = S::open(worker, step)?;
    worker.barrier(key)?;
    worker.arrive(None);
    while !worker.is_lifted() {
        sink.turn(worker)?;
    }
    Box::new(sink).close(worker)
}

/// Measures the bandwidth of `stream`.
pub fn stream(worker: &mut Worker, step: &Step, stream: &mut impl Stream) -> Result<Record> {
    let record = if step.flow.shapes_stream() {
        Fan::new(worker, &mut []).drive(step, vec![(0, stream)], &[])?
    } else {
        step.warm(|quota| pump(worker, step, quota, stream))?;
        Record::Bandwidth(pump(worker, step, step.quota, stream)?)
    };
    worker.barrier(None)?;
    Ok(record)
}

fn pump(worker: &mut Worker, step: &Step, quota: Quota, stream: &mut impl Stream) -> Result<Meter> {
    let stride = (BYTES_A_READING / step.size).clamp(2, 1024) as u64;
    let mut meter = Meter::start();
    let mut limit = if let Quota::Count(count) = quota { count } else { u64::MAX };
    let cut = Cut::watch();
    let (mut posted, mut next_reading) = (0, stride);
    while posted < limit {
        let (before, burst_end) = (posted, limit.min(posted + step.tx_depth as u64));
        while posted < burst_end && stream.try_post(worker, How::PLAIN)? {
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
            let done = quota.done(posted, now - meter.started());
            worker.show(done);
            if done >= 1.0 || cut.is_raised() {
                limit = posted;
            }
        }
    }
    stream.confirm(worker)?;
    Ok(meter.stop(Instant::now(), posted))
}
