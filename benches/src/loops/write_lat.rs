//! `write_lat`: each side writes to the other's window, and watches the last byte of its own.

use anyhow::Result;
use weftline::{Level, RemoteWindow, Rights};

use super::slots::{self, Slots};
use super::source::Source;
use super::timing::{self, How};
use crate::measure::Record;
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::Worker;

/// A reply can arrive before the completion of the write that caused it.
const DEPTH: usize = 2;

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    let (mut side, waits) = (Side::open(worker, step)?, step.manner.waits());
    let record = timing::trips(worker, step, |worker| {
        side.write(worker)?;
        while !side.poll(worker)? {}
        worker.progressed();
        if waits { side.source.drain(worker) } else { Ok(()) }
    })?;
    side.close(worker)?;
    Ok(record)
}

pub fn server(worker: &mut Worker, step: &Step) -> Result<()> {
    let (mut side, waits) = (Side::open(worker, step)?, step.manner.waits());
    worker.arrive(None);
    while !worker.is_lifted() {
        if side.poll(worker)? {
            side.write(worker)?;
            if waits {
                side.source.drain(worker)?;
            }
        }
    }
    side.close(worker)
}

/// The last byte of an iteration: never zero, as a new window is, nor that of the one before.
#[inline]
fn marker(iteration: u64) -> u8 {
    (iteration % 255) as u8 + 1
}

struct Side {
    source: Source,
    own: Slots,
    remote: RemoteWindow,
    level: Level,
    /// The offset of the marker. A pattern fills the bytes before it.
    last: usize,
    own_pattern: Option<Pattern>,
    partner_pattern: Option<Pattern>,
    written: u64,
    seen: u64,
}

impl Side {
    fn open(worker: &mut Worker, step: &Step) -> Result<Self> {
        let source = Source::new(worker, step.size, DEPTH, true)?;
        let own = Slots::open(worker, step, Rights::WRITE)?;
        let key = worker.barrier(own.key())?;
        Ok(Self {
            source,
            own,
            remote: slots::attach(worker, key)?,
            level: step.manner.level(),
            last: step.size - 1,
            own_pattern: worker.own_pattern(step),
            partner_pattern: worker.partner_pattern(step),
            written: 0,
            seen: 0,
        })
    }

    #[inline(always)]
    fn write(&mut self, worker: &mut Worker) -> Result<()> {
        let prepare = |bytes: &mut [u8]| {
            if let Some(pattern) = &self.own_pattern {
                pattern.fill(self.written, &mut bytes[..self.last]);
            }
            bytes[self.last] = marker(self.written);
        };
        while !self.source.try_post(How::PLAIN, prepare, |payload| {
            worker.context.write(self.remote, 0, payload).level(self.level).post()
        })? {
            worker.poll()?;
            self.source.reap(worker)?;
        }
        self.written += 1;
        Ok(())
    }

    /// Polls once, and returns whether the partner's next write has landed.
    #[inline(always)]
    fn poll(&mut self, worker: &mut Worker) -> Result<bool> {
        if worker.poll()? {
            self.source.reap(worker)?;
        }
        if self.own.last_byte()? != marker(self.seen) {
            return Ok(false);
        }
        if let Some(pattern) = &self.partner_pattern {
            self.own.expect(worker, pattern, self.seen, self.last)?;
        }
        self.seen += 1;
        Ok(true)
    }

    fn close(mut self, worker: &mut Worker) -> Result<()> {
        self.source.drain(worker)?;
        worker.context.detach(self.remote)?;
        self.own.close(worker)
    }
}
