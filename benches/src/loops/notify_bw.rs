//! `notify_bw`: a stream of notified puts. At its end the client says how many it posted, and the
//! server answers when its count has reached that.
//!
//! With `--verify` the client also asks before it uses the slots again.

use anyhow::{Result, ensure};

use super::notifier::{self, Origin, Target};
use super::question::{self, Questions};
use super::sender::check_injects;
use super::slots::{Layout, Slots};
use super::source::Source;
use super::timing::{self, How, Stream};
use crate::measure::Record;
use crate::plan::Step;
use crate::worker::Worker;

struct Putter {
    origin: Origin,
    /// With `--verify`, the puts in a round.
    round: Option<u64>,
    /// The server has counted this many.
    counted: u64,
}

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    if step.manner.nic_flag().is_some() {
        // This fails on a device without atomics, whose puts the server's CPU would count.
        drop(worker.context.allocate_window(1, notifier::options(step).counters(1))?);
    }
    let source = Source::new(worker, step.size, step.tx_depth, step.verify)?;
    let key = worker.barrier(None)?;
    let origin = Origin::open(worker, step, source, key)?;
    // The server's window grows between these two.
    worker.barrier(None)?;
    worker.barrier(None)?;
    let round = step.verify.then_some(Layout::of(step).slots);
    let mut putter = Putter { origin, round, counted: 0 };
    let record = timing::stream(worker, step, &mut putter)?;
    putter.origin.close(worker)?;
    Ok(record)
}

impl Stream for Putter {
    #[inline]
    fn try_post(&mut self, worker: &mut Worker, how: How) -> Result<bool> {
        if self.round == Some(self.origin.posted - self.counted) {
            self.confirm(worker)?;
        }
        self.origin.try_put(worker, how)
    }

    #[inline]
    fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        self.origin.reap(worker)
    }

    fn confirm(&mut self, worker: &mut Worker) -> Result<()> {
        self.origin.drain(worker)?;
        self.counted = self.origin.posted;
        question::ask(worker, self.counted)
    }
}

pub fn server(worker: &mut Worker, step: &Step) -> Result<()> {
    let slots = Slots::open(worker, step, notifier::options(step))?;
    worker.barrier(slots.key())?;
    let (mut target, mut questions) =
        (Target::open(worker, step, slots)?, Questions::open(worker)?);
    worker.arrive(None);
    let mut awaited = None;
    while !worker.is_lifted() {
        if worker.poll()? {
            while let Some(done) = worker.context.take_rx() {
                if questions.owns(done.user) {
                    awaited = Some(questions.read(worker, done.ok()?.immediate)?);
                } else {
                    target.receive(done)?;
                    target.refill(worker)?;
                }
            }
            check_injects(worker)?;
        }
        target.look(worker)?;
        if let Some(posted) = awaited.take_if(|&mut posted| target.seen >= posted) {
            ensure!(target.seen == posted, "{} puts were counted of {posted} posted", target.seen);
            target.next_round(worker)?;
            questions.answer(worker)?;
        }
    }
    questions.close(worker)?;
    target.close(worker)
}
