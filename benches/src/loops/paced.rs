//! `--rate`: trips that start on a schedule, whatever became of the last.
//!
//! A sample is all of the time that its trip waited past its due moment, plus the test's usual share
//! of the trip. So a stall counts against every trip that it held up, and not only against one.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use quanta::Clock;

use crate::interrupt::Cut;
use crate::measure::{Quota, Record, Samples};
use crate::plan::Step;
use crate::worker::Worker;

/// What a test is asked to try. It says whether it could.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Start,
    /// Of the oldest trip under way.
    End,
}

/// Measures `rate` trips a second, of which `window` may be under way at once.
pub fn trips(
    worker: &mut Worker,
    step: &Step,
    (rate, window): (f64, usize),
    mut turn: impl FnMut(&mut Worker, Turn) -> Result<bool>,
) -> Result<Record> {
    step.warm(|quota| run(worker, step, quota, (f64::INFINITY, 1), &mut turn))?;
    let samples = run(worker, step, step.quota, (rate, window), &mut turn)?;
    worker.barrier(None)?;
    Ok(Record::Latency(samples))
}

fn run(
    worker: &mut Worker,
    step: &Step,
    quota: Quota,
    (rate, window): (f64, usize),
    turn: &mut impl FnMut(&mut Worker, Turn) -> Result<bool>,
) -> Result<Samples> {
    let (mut samples, clock, cut) = (Samples::room_for(quota)?, Clock::new(), Cut::watch());
    // The samples are scaled by the share later, which the wait must not be.
    let wait_weight = step.test.metric.share().recip() as u64;
    let (mut under_way, mut started) = (VecDeque::with_capacity(window), 0);
    let first = clock.raw();
    let nanos = || clock.delta_as_nanos(first, clock.raw());
    loop {
        let (now, due) = (nanos(), (started as f64 * 1e9 / rate) as u64);
        let done = quota.done(started, Duration::from_nanos(now));
        let is_over = started > 0 && (done >= 1.0 || cut.is_raised());
        if !is_over && now >= due && under_way.len() < window && turn(worker, Turn::Start)? {
            under_way.push_back((now - due, now));
            started += 1;
            worker.show(done);
        } else if under_way.is_empty() && is_over {
            return Ok(samples);
        } else {
            let may_start = !is_over && under_way.len() < window;
            let until_due = Duration::from_nanos(due.saturating_sub(now));
            worker.poll_within(if may_start { until_due } else { Duration::MAX })?;
            if under_way.is_empty() && now < due {
                worker.progressed();
            }
        }
        while let Some(&(waited, start)) = under_way.front() {
            if !turn(worker, Turn::End)? {
                break;
            }
            samples.record(waited * wait_weight + nanos().saturating_sub(start));
            under_way.pop_front();
            worker.progressed();
        }
    }
}
