//! The two ends of a test of reads.
//!
//! With `--verify` the reads go in rounds: the server fills every slot with a new pattern, and the
//! client reads and checks each.

use anyhow::{Result, ensure};
use weftline::{Buffer, RemoteWindow, Rights};

use super::slots::{self, Layout, Slots};
use super::{question, source};
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::Worker;

/// The client's end.
pub struct Reader {
    window: RemoteWindow,
    layout: Layout,
    pattern: Option<Pattern>,
    spare: Vec<Buffer>,
    depth: usize,
    posted: u64,
    /// The iterations below this one have been put in the window.
    filled: u64,
}

impl Reader {
    /// Passes the first barrier, and attaches the server's window.
    pub fn open(worker: &mut Worker, step: &Step) -> Result<Self> {
        let spare = source::buffers(worker, step.tx_depth, step.size)?;
        let key = worker.barrier(None)?;
        let (window, pattern) = (slots::attach(worker, key)?, worker.partner_pattern(step));
        let (layout, depth) = (Layout::of(step), step.tx_depth);
        Ok(Self { window, layout, pattern, spare, depth, posted: 0, filled: 0 })
    }

    /// Posts the next read, unless there is no room for it until after a poll.
    #[inline]
    pub fn try_read(&mut self, worker: &mut Worker) -> Result<bool> {
        if self.pattern.is_some() && self.posted == self.filled {
            self.drain(worker)?;
            question::ask(worker, self.posted)?;
            self.filled += self.layout.slots;
        }
        let Some(buffer) = self.spare.pop() else { return Ok(false) };
        let read = worker.context.read(self.window, self.layout.offset(self.posted), buffer);
        match read.user(self.posted).post() {
            Ok(_) => self.posted += 1,
            Err(refused) if refused.is_full() => {
                self.spare.extend(refused.buffer);
                return Ok(false);
            }
            Err(refused) => return Err(refused.error.into()),
        }
        Ok(true)
    }

    /// Takes every read that has completed.
    #[inline]
    pub fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        while let Some(done) = worker.context.take_tx() {
            done.result?;
            let buffer = done.buffer.expect("a read returns its buffer");
            ensure!(
                done.len == buffer.len(),
                "a read moved {} bytes of {}",
                done.len,
                buffer.len()
            );
            if let Some(pattern) = &self.pattern {
                pattern.check(done.user, &buffer)?;
            }
            self.spare.push(buffer);
            worker.progressed();
        }
        Ok(())
    }

    /// Waits until no read is in flight.
    #[inline]
    pub fn drain(&mut self, worker: &mut Worker) -> Result<()> {
        while self.spare.len() < self.depth {
            if worker.poll()? {
                self.reap(worker)?;
            }
        }
        Ok(())
    }

    pub fn close(self, worker: &mut Worker) -> Result<()> {
        Ok(worker.context.detach(self.window)?)
    }
}

/// The server's end.
pub fn serve(worker: &mut Worker, step: &Step) -> Result<()> {
    let mut slots = Slots::open(worker, step, Rights::READ)?;
    let pattern = worker.own_pattern(step);
    worker.barrier(slots.key())?;
    question::serve(worker, |worker, first| {
        let Some(pattern) = &pattern else { return Ok(()) };
        for iteration in first..first.saturating_add(slots.layout.slots) {
            slots.fill(pattern, iteration)?;
            worker.progressed();
        }
        Ok(())
    })?;
    slots.close(worker)
}
