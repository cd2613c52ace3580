//! `atomic_lat` and `atomic_bw`: fetching atomics on 64-bit words.
//!
//! Without `--verify` all go to one word. Atomics in flight are not ordered, so with it each has a
//! word to itself, whose value the client therefore knows.

use anyhow::{Result, ensure};
use weftline::{AtomicDomain, AtomicOp, RemoteWindow, Rights, WindowOptions};

use super::question::Questions;
use super::slots::{self, Layout, Slots};
use super::timing::{self, How, Origin, Sink, Stream, shaped};
use crate::manner::{AtomicType, Domain};
use crate::measure::Record;
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::{Note, Worker};

pub fn latency(worker: &mut Worker, step: &Step) -> Result<Record> {
    let key = worker.barrier(None)?;
    let mut origin = Atomics::open(worker, step, key)?;
    let record = timing::trips(worker, step, |worker| {
        while !origin.try_post(worker, How::PLAIN)? {
            worker.poll()?;
        }
        origin.confirm(worker)
    })?;
    origin.close(worker)?;
    Ok(record)
}

/// The server's end.
pub struct Target {
    slots: Slots,
    questions: Questions,
}

impl Sink for Target {
    fn open(worker: &mut Worker, step: &Step) -> Result<(Self, Note)> {
        let domain = match step.manner.atomic_domain {
            Some(Domain::Nic) => AtomicDomain::Nic,
            _ => AtomicDomain::Cpu,
        };
        let mut slots =
            Slots::open(worker, step, WindowOptions::new(Rights::ATOMIC).atomics(domain))?;
        if let Some(pattern) = worker.own_pattern(step) {
            (0..slots.layout.slots).try_for_each(|slot| slots.fill(&pattern, slot))?;
        }
        let key = slots.key();
        Ok((Self { slots, questions: Questions::open(worker)? }, key))
    }

    #[inline]
    fn turn(&mut self, worker: &mut Worker) -> Result<()> {
        self.questions.turn(worker, |_, _| Ok(()))
    }

    fn close(self: Box<Self>, worker: &mut Worker) -> Result<()> {
        self.questions.close(worker)?;
        self.slots.close(worker)
    }
}

/// One atomic on the word of one slot.
#[derive(Clone, Copy)]
struct Change {
    slot: usize,
    op: AtomicOp<u64>,
    operand: u64,
}

/// What `--verify` knows of the server's words.
struct Ledger {
    operands: Pattern,
    /// For each slot, what the atomic in flight must fetch, and what it leaves there.
    words: Vec<(u64, u64)>,
    /// The slots with no atomic in flight.
    idle: Vec<usize>,
}

impl Ledger {
    fn new(operands: Pattern, initial: Pattern, slots: usize) -> Self {
        let words = (0..slots as u64).map(|slot| (0, initial.word(slot))).collect();
        Self { operands, words, idle: (0..slots).collect() }
    }

    /// The next atomic. Every third compare-and-swap is meant to miss.
    fn propose(&self, iteration: u64, swaps: bool) -> Change {
        let slot = *self.idle.last().expect("there is a slot for each atomic in flight");
        let word = self.words[slot].1;
        let expected = if iteration % 3 == 2 { !word } else { word };
        let op = if swaps { AtomicOp::CompareSwap(expected) } else { AtomicOp::Add };
        Change { slot, op, operand: self.operands.word(iteration) }
    }

    fn record(&mut self, Change { slot, op, operand }: Change) {
        let old = self.words[slot].1;
        let new = match op {
            AtomicOp::CompareSwap(expected) if expected == old => operand,
            AtomicOp::CompareSwap(_) => old,
            _ => old.wrapping_add(operand),
        };
        self.words[slot] = (old, new);
        self.idle.pop();
    }

    fn check(&mut self, slot: usize, fetched: u64) -> Result<()> {
        let due = self.words[slot].0;
        ensure!(
            fetched == due,
            "verification failed: an atomic on word {slot} fetched {fetched:#x}, not {due:#x}"
        );
        self.idle.push(slot);
        Ok(())
    }
}

/// The client's end.
pub struct Atomics {
    window: RemoteWindow,
    layout: Layout,
    swaps: bool,
    ledger: Option<Ledger>,
    depth: usize,
    in_flight: usize,
    posted: u64,
}

impl Origin for Atomics {
    fn close(self, worker: &mut Worker) -> Result<()> {
        Ok(worker.context.detach(self.window)?)
    }

    fn open(worker: &mut Worker, step: &Step, key: Note) -> Result<Self> {
        let patterns = worker.own_pattern(step).zip(worker.partner_pattern(step));
        Ok(Self {
            window: slots::attach(worker, key)?,
            layout: Layout::of(step),
            swaps: step.manner.atomic_type == Some(AtomicType::CmpAndSwap),
            ledger: patterns.map(|(own, partner)| Ledger::new(own, partner, step.tx_depth)),
            depth: step.tx_depth,
            in_flight: 0,
            posted: 0,
        })
    }
}

impl Stream for Atomics {
    #[inline(always)]
    fn try_post(&mut self, worker: &mut Worker, how: How) -> Result<bool> {
        if self.in_flight == self.depth {
            return Ok(false);
        }
        let change = match (&self.ledger, self.swaps) {
            (Some(ledger), _) => ledger.propose(self.posted, self.swaps),
            (None, false) => Change { slot: 0, op: AtomicOp::Add, operand: 1 },
            (None, true) => {
                Change { slot: 0, op: AtomicOp::CompareSwap(self.posted), operand: self.posted + 1 }
            }
        };
        let (slot, context) = (change.slot as u64, &mut *worker.context);
        let offset = self.layout.offset(slot);
        let atomic = context.fetch_atomic(self.window, offset, change.op, change.operand);
        match shaped!(atomic.user(slot), how).post() {
            Ok(_) => {}
            Err(refused) if refused.is_full() => return Ok(false),
            Err(refused) => return Err(refused.error.into()),
        }
        if let Some(ledger) = &mut self.ledger {
            ledger.record(change);
        }
        self.in_flight += 1;
        self.posted += 1;
        Ok(true)
    }

    #[inline(always)]
    fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        while let Some(done) = worker.context.take_tx() {
            let fetched = done.fetched()?;
            if let Some(ledger) = &mut self.ledger {
                ledger.check(done.user as usize, fetched)?;
            }
            self.in_flight -= 1;
            worker.progressed();
        }
        Ok(())
    }

    #[inline(always)]
    fn confirm(&mut self, worker: &mut Worker) -> Result<()> {
        while self.in_flight > 0 {
            if worker.poll()? {
                self.reap(worker)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_atomic_that_had_no_effect_is_caught_by_the_next() {
        let initial = Pattern::new(false, 0, 8);
        for swaps in [false, true] {
            let mut ledger = Ledger::new(Pattern::new(true, 0, 8), initial, 1);
            ledger.record(ledger.propose(0, swaps));
            ledger.check(0, initial.word(0)).unwrap();
            ledger.record(ledger.propose(1, swaps));
            assert!(ledger.check(0, initial.word(0)).is_err());
        }
    }
}
