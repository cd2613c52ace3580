//! `write_bw`: a stream of writes, which ends when a flush says that all are in the server's memory.
//!
//! With `--verify` the writes go in rounds: the client fills every slot, and the server checks each.

use anyhow::{Result, ensure};
use weftline::{Level, RemoteWindow, Rights};

use super::question;
use super::slots::{self, Layout, Slots};
use super::source::Source;
use super::timing::{self, Stream};
use crate::measure::Record;
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::Worker;

struct Writer {
    source: Source,
    window: RemoteWindow,
    layout: Layout,
    pattern: Option<Pattern>,
    level: Level,
    posted: u64,
    /// The server has checked the iterations below this one.
    checked: u64,
}

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    let source = Source::new(worker, step.size, step.tx_depth, step.verify)?;
    let key = worker.barrier(None)?;
    let (window, pattern) = (slots::attach(worker, key)?, worker.own_pattern(step));
    let (layout, level) = (Layout::of(step), step.manner.level());
    let mut writer = Writer { source, window, layout, pattern, level, posted: 0, checked: 0 };
    let record = timing::stream(worker, step, &mut writer)?;
    worker.context.detach(window)?;
    Ok(record)
}

impl Stream for Writer {
    #[inline]
    fn try_post(&mut self, worker: &mut Worker) -> Result<bool> {
        if self.pattern.is_some() && self.posted == self.checked + self.layout.slots {
            self.confirm(worker)?;
        }
        let offset = self.layout.offset(self.posted);
        let accepted = self.source.try_post(
            |bytes| self.pattern.iter().for_each(|pattern| pattern.fill(self.posted, bytes)),
            |payload| worker.context.write(self.window, offset, payload).level(self.level).post(),
        )?;
        self.posted += u64::from(accepted);
        Ok(accepted)
    }

    #[inline]
    fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        self.source.reap(worker)
    }

    fn confirm(&mut self, worker: &mut Worker) -> Result<()> {
        self.source.flush(worker)?;
        self.source.drain(worker)?;
        if self.pattern.is_some() {
            question::ask(worker, self.posted)?;
            self.checked = self.posted;
        }
        Ok(())
    }
}

pub fn server(worker: &mut Worker, step: &Step) -> Result<()> {
    let mut slots = Slots::open(worker, step, Rights::WRITE)?;
    let pattern = worker.partner_pattern(step);
    worker.barrier(slots.key())?;
    let mut checked = 0;
    question::serve(worker, |worker, written| {
        let Some(pattern) = &pattern else { return Ok(()) };
        let round = written.checked_sub(checked);
        ensure!(round.is_some_and(|len| len <= slots.layout.slots), "a round overran the window");
        for iteration in checked..written {
            slots.check(pattern, iteration)?;
            worker.progressed();
        }
        checked = written;
        Ok(())
    })?;
    slots.close(worker)
}
