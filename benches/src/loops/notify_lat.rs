//! `notify_lat`: each side puts to the other's window, and watches the counter of its own.

use anyhow::Result;

use super::notifier::{self, Origin, Target};
use super::slots::Slots;
use super::source::Source;
use super::timing;
use crate::measure::Record;
use crate::plan::Step;
use crate::worker::Worker;

/// A reply can arrive before the completion of the put that caused it.
const DEPTH: usize = 2;

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    let (mut side, waits) = (Side::open(worker, step)?, step.manner.waits());
    let record = timing::trips(worker, step, |worker| {
        side.put(worker)?;
        while !side.poll(worker)? {}
        if waits { side.origin.drain(worker) } else { Ok(()) }
    })?;
    side.close(worker)?;
    Ok(record)
}

pub fn server(worker: &mut Worker, step: &Step) -> Result<()> {
    let (mut side, waits) = (Side::open(worker, step)?, step.manner.waits());
    worker.arrive(None);
    while !worker.is_lifted() {
        if side.poll(worker)? {
            side.put(worker)?;
            if waits {
                side.origin.drain(worker)?;
            }
        }
    }
    side.close(worker)
}

struct Side {
    origin: Origin,
    target: Target,
}

impl Side {
    fn open(worker: &mut Worker, step: &Step) -> Result<Self> {
        let source = Source::new(worker, step.size, DEPTH, true)?;
        let slots = Slots::open(worker, step, notifier::options(step))?;
        let key = worker.barrier(slots.key())?;
        let origin = Origin::open(worker, step, source, key)?;
        Ok(Self { origin, target: Target::open(worker, step, slots)? })
    }

    /// Puts, and gets ready for the reply while that travels.
    #[inline]
    fn put(&mut self, worker: &mut Worker) -> Result<()> {
        self.origin.put(worker)?;
        self.target.next_round(worker)
    }

    /// Polls once, and returns whether the partner's next put has been counted.
    #[inline]
    fn poll(&mut self, worker: &mut Worker) -> Result<bool> {
        if worker.poll()? {
            self.origin.reap(worker)?;
            if let Some(done) = worker.context.take_rx() {
                self.target.receive(done)?;
            }
        }
        self.target.look(worker)
    }

    fn close(self, worker: &mut Worker) -> Result<()> {
        self.origin.close(worker)?;
        self.target.close(worker)
    }
}
