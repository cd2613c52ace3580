//! The bandwidth tests.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::line::Stir;
use super::side::Side;
use crate::measure::{Meter, Quota};
use crate::plan::Step;

/// Holds a stream to `--rate_limit`.
struct Pace {
    burst: u64,
    gap: Duration,
    due: Instant,
    /// What the present burst may still post.
    left: u64,
}

/// One size of a stream, which sends, receives or does both.
pub struct Stream {
    quota: Quota,
    sends: bool,
    receives: bool,
    /// For each queue pair, how many requests are still to be posted.
    unposted: Vec<u64>,
    /// The queue pair that is offered the next post.
    turn: usize,
    list: u64,
    pace: Option<Pace>,
}

impl Stream {
    pub fn new(step: &Step, sends: bool, receives: bool) -> Self {
        let (flow, quota) = (&step.flow, step.quota);
        let each = if let Quota::Count(count) = quota { count } else { u64::MAX };
        let burst = flow.burst_size.unwrap_or(step.tx_depth) as u64;
        let pace = flow.messages_a_second(step.size).map(|rate| {
            let gap = Duration::from_secs_f64((burst as f64 / rate).min(1e7));
            Pace { burst, gap, due: Instant::now(), left: 0 }
        });
        let (unposted, list) = (vec![each; flow.links()], flow.post_list.unwrap_or(1) as u64);
        Self { quota, sends, receives, unposted, turn: 0, list, pace }
    }

    /// Runs for the quota. A timed stream may then be run again, and goes on where it stopped.
    pub fn run(&mut self, side: &mut Side) -> Result<Meter> {
        match self.quota {
            Quota::Count(count) => self.run_counted(side, count * self.unposted.len() as u64),
            Quota::Time(time) => self.run_timed(side, time),
        }
    }

    fn run_counted(&mut self, side: &mut Side, total: u64) -> Result<Meter> {
        let (sends, receives) = (self.sends, self.receives);
        let (mut meter, mut untimed) = (Meter::start(), 0);
        while (sends && side.completed < total) || (receives && side.received < total) {
            let before = side.received;
            if !self.step(side)? {
                let is_short = receives && side.stir == Stir::Spoken && side.received < total;
                ensure!(!is_short, shortfall(side, total));
                continue;
            }
            // A receiver's clock starts with its first messages, which it therefore leaves out.
            if !sends && before == 0 && side.received < total {
                (meter, untimed) = (Meter::start(), side.received);
            }
            let now = Instant::now();
            meter.mark(now, if sends { side.completed } else { side.received - untimed });
            side.check_line(now)?;
        }
        Ok(meter.stop(Instant::now(), total - untimed))
    }

    /// Counts what ends in `time`, both ways. What is in flight then is left so, as perftest does.
    fn run_timed(&mut self, side: &mut Side, time: Duration) -> Result<Meter> {
        while !self.sends && side.received == 0 {
            self.step(side)?;
            ensure!(side.stir == Stir::Nothing, side.stalled());
        }
        let (mut meter, before) = (Meter::start(), side.completed + side.received);
        let (mut last, end) = (meter.started(), meter.started() + time);
        while last < end {
            if self.step(side)? {
                last = Instant::now();
                meter.mark(last, side.completed + side.received - before);
                side.check_line(last)?;
            } else if !self.sends && side.stir == Stir::Spoken {
                break;
            } else if self.pace.as_ref().is_some_and(|pace| pace.left == 0 && pace.due >= end)
                && Instant::now() >= end
            {
                last = end;
            }
        }
        let has_crossed =
            side.completed + side.received > 0 && (!self.receives || side.received > 0);
        ensure!(has_crossed, side.stalled());
        Ok(meter.stop(last, side.completed + side.received - before))
    }

    /// Posts what there is room for, and polls once.
    #[inline]
    fn step(&mut self, side: &mut Side) -> Result<bool> {
        if self.sends {
            self.post(side)?;
        }
        let has_moved = side.poll()?;
        ensure!(side.stir != Stir::Gone, side.line.gone());
        Ok(has_moved)
    }

    #[inline]
    fn post(&mut self, side: &mut Side) -> Result<()> {
        let mut allowed = self.pace.as_mut().map_or(Ok(u64::MAX), |pace| pace.allow(side))?;
        for _ in 0..self.unposted.len() {
            let pair = self.turn;
            let unposted = &mut self.unposted[pair];
            loop {
                let count = self.list.min(*unposted).min(allowed);
                if count == 0 || count > side.pairs.room(pair) as u64 {
                    break;
                }
                (*unposted, allowed) = (*unposted - count, allowed - count);
                let awaited = *unposted == 0 || allowed == 0;
                side.pairs.post(pair, count as usize, awaited)?;
                if let Some(pace) = &mut self.pace {
                    pace.left = allowed;
                }
            }
            self.turn = if pair + 1 == self.unposted.len() { 0 } else { pair + 1 };
            if allowed == 0 {
                break;
            }
        }
        Ok(())
    }
}

impl Pace {
    /// How many requests may be posted now.
    fn allow(&mut self, side: &mut Side) -> Result<u64> {
        if self.left == 0 {
            let now = Instant::now();
            if now >= self.due {
                (self.left, self.due) = (self.burst, (self.due + self.gap).max(now));
            } else if side.pairs.is_idle() {
                side.note_progress();
                side.check_line(now)?;
            }
        }
        Ok(self.left)
    }
}

fn shortfall(side: &Side, total: u64) -> anyhow::Error {
    anyhow::anyhow!(
        "{} has finished, but {} of {total} messages came; give both sides the same -n, and on UD \
         check the RDMA path or raise -r",
        side.line.peer,
        side.received
    )
}

/// Keeps a server's receives posted until its client, which may send for longer, has finished.
pub fn outlast(side: &mut Side, step: &Step) -> Result<()> {
    while side.line.stir() == Stir::Nothing {
        // Until a poll finds nothing, since looking at the line is a system call.
        while side.poll()? {}
    }
    while side.poll()? {}
    match step.quota {
        Quota::Count(count) if side.received > count * step.flow.links() as u64 => {
            bail!("{} sent {} messages; give both sides the same -n", side.line.peer, side.received)
        }
        _ => Ok(()),
    }
}
