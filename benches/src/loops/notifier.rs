//! The two ends of a put that its target learns of: from a counter, or with `flush-send` from an
//! empty message, which the origin injects when a flush after the put has completed.
//!
//! Setting up takes three barriers: for the key, for the attach, and for the window's growth.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use weftline::{
    Completion, Counter, Level, NotifyMethod, RemoteWindow, Request, Rights, Tag, WindowOptions,
};

use super::inbox::withdraw;
use super::sender::was_injected;
use super::slots::{self, Layout, Slots};
use super::source::Source;
use super::timing::{How, shaped};
use crate::manner::{Counters, Method};
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::{Note, Worker};

const COUNTERS: usize = 4096;
const INDEX: usize = COUNTERS - 1;
const TAG: Tag = Tag(2);

/// The settings of a target's window.
pub fn options(step: &Step) -> WindowOptions {
    let method = match step.manner.notify_method {
        Some(Method::Nic) => NotifyMethod::Nic,
        _ => NotifyMethod::Poll,
    };
    let counters = match step.manner.counters {
        Some(Counters::Fixed) => COUNTERS,
        Some(Counters::Resized) => 1,
        None => 0,
    };
    WindowOptions::new(Rights::WRITE).counters(counters).notify_method(method)
}

/// The end that puts.
pub struct Origin {
    source: Source,
    window: RemoteWindow,
    layout: Layout,
    pattern: Option<Pattern>,
    level: Level,
    flushes: bool,
    depth: u64,
    /// How many puts have been accepted.
    pub posted: u64,
    /// How many of them have had their notification, or their message, posted.
    announced: u64,
}

impl Origin {
    /// Attaches the partner's window.
    pub fn open(worker: &mut Worker, step: &Step, source: Source, key: Note) -> Result<Self> {
        Ok(Self {
            source,
            window: slots::attach(worker, key)?,
            layout: Layout::of(step),
            pattern: worker.own_pattern(step),
            level: step.manner.level(),
            flushes: step.manner.flushes(),
            depth: step.tx_depth as u64,
            posted: 0,
            announced: 0,
        })
    }

    /// Posts the next put, unless there is no room for it until after a poll.
    #[inline]
    pub fn try_put(&mut self, worker: &mut Worker, how: How) -> Result<bool> {
        if self.posted - self.announced == self.depth {
            return Ok(false);
        }
        let offset = self.layout.offset(self.posted);
        let accepted = self.source.try_post(
            how,
            |bytes| self.pattern.iter().for_each(|pattern| pattern.fill(self.posted, bytes)),
            |payload| {
                let put = worker.context.write(self.window, offset, payload).level(self.level);
                // A put shares its doorbell or system call with its flush.
                if self.flushes {
                    put.batch().post()
                } else {
                    shaped!(put.notify(INDEX), how).post()
                }
            },
        )?;
        self.posted += u64::from(accepted);
        if !self.flushes {
            self.announced = self.posted;
        } else if accepted {
            self.source.flush(worker)?;
        }
        Ok(accepted)
    }

    /// Posts the next put, and polls until its notification or its message is on its way.
    #[inline]
    pub fn put(&mut self, worker: &mut Worker) -> Result<()> {
        while !self.try_put(worker, How::PLAIN)? {
            worker.poll()?;
            self.reap(worker)?;
        }
        self.await_messages(worker)
    }

    /// Takes every completion of the tx half that is ready, and sends a message for each flush.
    #[inline]
    pub fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        self.source.reap(worker)?;
        while self.announced < self.source.flushed {
            if was_injected(worker.context.inject(worker.partner, &[]).tag(TAG).post())? {
                self.announced += 1;
            } else {
                worker.poll()?;
                self.source.reap(worker)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn await_messages(&mut self, worker: &mut Worker) -> Result<()> {
        while self.announced < self.posted {
            if worker.poll()? {
                self.reap(worker)?;
            }
        }
        Ok(())
    }

    /// Waits until every put has completed and been announced.
    pub fn drain(&mut self, worker: &mut Worker) -> Result<()> {
        self.await_messages(worker)?;
        self.source.drain(worker)
    }

    pub fn close(mut self, worker: &mut Worker) -> Result<()> {
        self.drain(worker)?;
        Ok(worker.context.detach(self.window)?)
    }
}

/// The end that is told of puts.
pub struct Target {
    slots: Slots,
    /// Without one, the count is of `messages`.
    counter: Option<Counter>,
    messages: u64,
    receives: VecDeque<Request>,
    rx_depth: usize,
    pattern: Option<Pattern>,
    /// With `--verify`, the iterations of this round that have not been found whole.
    unchecked: VecDeque<u64>,
    /// The count when it was last looked at.
    pub seen: u64,
}

impl Target {
    /// Passes the last two barriers. Between them the partner has the window attached.
    pub fn open(worker: &mut Worker, step: &Step, slots: Slots) -> Result<Self> {
        worker.barrier(None)?;
        if step.manner.counters == Some(Counters::Resized) {
            let resize = worker.context.resize_counters(slots.window(), COUNTERS)?;
            worker.wait(|worker| Ok(worker.context.take_request(resize)))?.result?;
        }
        let mut target = Self {
            counter: step.manner.counters.map(|_| slots.window().counter(INDEX)).transpose()?,
            slots,
            messages: 0,
            receives: VecDeque::new(),
            rx_depth: step.rx_depth,
            pattern: worker.partner_pattern(step),
            unchecked: VecDeque::new(),
            seen: 0,
        };
        target.next_round(worker)?;
        worker.barrier(None)?;
        Ok(target)
    }

    /// Counts a message of `flush-send`.
    #[inline]
    pub fn receive(&mut self, done: Completion) -> Result<()> {
        self.receives.pop_front();
        self.messages += 1;
        Ok(done.result?)
    }

    /// Replaces the receives that messages have taken.
    #[inline]
    pub fn refill(&mut self, worker: &mut Worker) -> Result<()> {
        while self.receives.len() < self.rx_depth {
            self.receives.push_back(worker.context.recv(TAG, Vec::new()).post()?);
        }
        Ok(())
    }

    /// Gets ready for the origin to use every slot again.
    #[inline]
    pub fn next_round(&mut self, worker: &mut Worker) -> Result<()> {
        if self.pattern.is_some() {
            self.unchecked.clear();
            self.unchecked.extend(self.seen..self.seen + self.slots.layout.slots);
        }
        self.refill(worker)
    }

    /// Returns whether the count has risen. With `--verify` that many more puts must be whole now.
    #[inline]
    pub fn look(&mut self, worker: &Worker) -> Result<bool> {
        let count = self.counter.as_ref().map_or(self.messages, Counter::get);
        if count == self.seen {
            return Ok(false);
        }
        if let Some(pattern) = self.pattern {
            self.check(&pattern, count - self.seen)?;
        }
        self.seen = count;
        worker.progressed();
        Ok(true)
    }

    /// A count says how many puts are done and not which, so any of the round's will do. It reads
    /// no slot twice, and never polls.
    fn check(&mut self, pattern: &Pattern, mut due: u64) -> Result<()> {
        ensure!(due <= self.unchecked.len() as u64, "more puts were counted than were posted");
        let (mut position, mut first_wrong) = (0, Ok(()));
        while due > 0 {
            let Some(&iteration) = self.unchecked.get(position) else { return first_wrong };
            let outcome = self.slots.check(pattern, iteration);
            if outcome.is_ok() {
                self.unchecked.remove(position);
                due -= 1;
            } else {
                first_wrong = first_wrong.and(outcome);
                position += 1;
            }
        }
        Ok(())
    }

    pub fn close(self, worker: &mut Worker) -> Result<()> {
        self.receives.into_iter().try_for_each(|request| withdraw(worker, request))?;
        self.slots.close(worker)
    }
}
