//! `write_bw`: a stream of writes, which ends when a flush says that all are in the server's memory.
//!
//! With `--verify` the writes go in rounds: the client fills every slot, and the server checks each.

use anyhow::{Result, ensure};
use weftline::{Level, RemoteWindow, Rights};

use super::question::{self, Questions};
use super::slots::{self, Layout, Slots};
use super::source::Source;
use super::timing::{How, Origin, Sink, Stream, shaped};
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::{Note, Worker};

pub struct Writer {
    source: Source,
    window: RemoteWindow,
    layout: Layout,
    pattern: Option<Pattern>,
    level: Level,
    posted: u64,
    /// The server has checked the iterations below this one.
    checked: u64,
}

impl Origin for Writer {
    fn open(worker: &mut Worker, step: &Step, key: Note) -> Result<Self> {
        let source =
            Source::new(worker, step.size, step.tx_depth / step.moderation(), step.verify)?;
        let (window, pattern) = (slots::attach(worker, key)?, worker.own_pattern(step));
        let (layout, level) = (Layout::of(step), step.manner.level());
        Ok(Self { source, window, layout, pattern, level, posted: 0, checked: 0 })
    }

    fn close(self, worker: &mut Worker) -> Result<()> {
        Ok(worker.context.detach(self.window)?)
    }
}

impl Stream for Writer {
    #[inline(always)]
    fn try_post(&mut self, worker: &mut Worker, how: How) -> Result<bool> {
        if self.pattern.is_some() && self.posted == self.checked + self.layout.slots {
            self.confirm(worker)?;
        }
        let offset = self.layout.offset(self.posted);
        let accepted = self.source.try_post(
            how,
            |bytes| self.pattern.iter().for_each(|pattern| pattern.fill(self.posted, bytes)),
            |payload| {
                shaped!(worker.context.write(self.window, offset, payload).level(self.level), how)
                    .post()
            },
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

/// The server's end.
pub struct Target {
    slots: Slots,
    questions: Questions,
    pattern: Option<Pattern>,
    checked: u64,
}

impl Sink for Target {
    fn open(worker: &mut Worker, step: &Step) -> Result<(Self, Note)> {
        let slots = Slots::open(worker, step, Rights::WRITE)?;
        let (key, pattern) = (slots.key(), worker.partner_pattern(step));
        Ok((Self { slots, questions: Questions::open(worker)?, pattern, checked: 0 }, key))
    }

    #[inline]
    fn turn(&mut self, worker: &mut Worker) -> Result<()> {
        let Self { slots, questions, pattern, checked } = self;
        questions.turn(worker, |worker, written| {
            let Some(pattern) = pattern else { return Ok(()) };
            let fits = written.checked_sub(*checked).is_some_and(|len| len <= slots.layout.slots);
            ensure!(fits, "a round overran the window");
            for iteration in *checked..written {
                slots.check(pattern, iteration)?;
                worker.progressed();
            }
            *checked = written;
            Ok(())
        })
    }

    fn close(self: Box<Self>, worker: &mut Worker) -> Result<()> {
        self.questions.close(worker)?;
        self.slots.close(worker)
    }
}
