//! The two ends of a test of reads.
//!
//! With `--verify` the reads go in rounds: the server fills every slot with a new pattern, and the
//! client reads and checks each.

use anyhow::{Result, ensure};
use weftline::{Buffer, Memory, RemoteWindow, Rights};

use super::question::{self, Questions};
use super::slots::{self, Layout, Slots};
use super::source;
use super::timing::{How, Origin, Sink, Stream, shaped};
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::{Note, Worker};

/// The client's end.
pub struct Reader {
    window: RemoteWindow,
    layout: Layout,
    pattern: Option<Pattern>,
    /// With `--use_cuda`, what every read fills. Empty buffers then count the reads that may start.
    device: Option<Memory>,
    spare: Vec<Buffer>,
    size: usize,
    depth: usize,
    posted: u64,
    /// The iterations below this one have been put in the window.
    filled: u64,
}

impl Origin for Reader {
    fn open(worker: &mut Worker, step: &Step, key: Note) -> Result<Self> {
        let (device, size, depth) = (worker.device_memory(step.size)?, step.size, step.tx_depth);
        let spare = match device {
            Some(_) => (0..depth).map(|_| Vec::new().into()).collect(),
            None => source::buffers(worker, depth, size)?,
        };
        let (window, pattern) = (slots::attach(worker, key)?, worker.partner_pattern(step));
        let layout = Layout::of(step);
        Ok(Self { window, layout, pattern, device, spare, size, depth, posted: 0, filled: 0 })
    }

    fn close(self, worker: &mut Worker) -> Result<()> {
        Ok(worker.context.detach(self.window)?)
    }
}

impl Stream for Reader {
    #[inline(always)]
    fn try_post(&mut self, worker: &mut Worker, how: How) -> Result<bool> {
        if self.pattern.is_some() && self.posted == self.filled {
            self.confirm(worker)?;
            question::ask(worker, self.posted)?;
            self.filled += self.layout.slots;
        }
        let Some(buffer) = self.spare.pop() else { return Ok(false) };
        let offset = self.layout.offset(self.posted);
        let read = match &self.device {
            None => worker.context.read(self.window, offset, buffer),
            Some(memory) => worker.context.read(self.window, offset, memory),
        };
        match shaped!(read.user(self.posted), how).post() {
            Ok(_) => self.posted += 1,
            Err(refused) if refused.is_full() => {
                self.spare.push(refused.buffer.unwrap_or_else(|| Vec::new().into()));
                return Ok(false);
            }
            Err(refused) => return Err(refused.error.into()),
        }
        Ok(true)
    }

    #[inline]
    fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        while let Some(done) = worker.context.take_tx() {
            done.result?;
            let buffer = done.buffer.unwrap_or_else(|| Vec::new().into());
            ensure!(done.len == self.size, "a read moved {} bytes of {}", done.len, self.size);
            if let Some(pattern) = &self.pattern {
                pattern.check(done.user, &buffer)?;
            }
            self.spare.push(buffer);
            worker.progressed();
        }
        Ok(())
    }

    #[inline]
    fn confirm(&mut self, worker: &mut Worker) -> Result<()> {
        while self.spare.len() < self.depth {
            if worker.poll()? {
                self.reap(worker)?;
            }
        }
        Ok(())
    }
}

/// The server's end.
pub struct Target {
    slots: Slots,
    questions: Questions,
    pattern: Option<Pattern>,
}

impl Sink for Target {
    fn open(worker: &mut Worker, step: &Step) -> Result<(Self, Note)> {
        let slots = Slots::open(worker, step, Rights::READ)?;
        let (key, pattern) = (slots.key(), worker.own_pattern(step));
        Ok((Self { slots, questions: Questions::open(worker)?, pattern }, key))
    }

    #[inline]
    fn turn(&mut self, worker: &mut Worker) -> Result<()> {
        let Self { slots, questions, pattern } = self;
        questions.turn(worker, |worker, first| {
            let Some(pattern) = pattern else { return Ok(()) };
            for iteration in first..first.saturating_add(slots.layout.slots) {
                slots.fill(pattern, iteration)?;
                worker.progressed();
            }
            Ok(())
        })
    }

    fn close(self: Box<Self>, worker: &mut Worker) -> Result<()> {
        self.questions.close(worker)?;
        self.slots.close(worker)
    }
}
