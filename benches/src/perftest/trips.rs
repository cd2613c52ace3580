//! The latency tests.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::line::{SAME_FLAGS, Stir};
use super::side::Side;
use crate::loops::Operation;
use crate::measure::{Quota, Samples};
use crate::plan::Step;

/// How much sooner than this side's the peer's `-D` may run out.
const SLACK: Duration = Duration::from_secs(1);

/// Times reads or atomics, one at a time.
pub fn fetch(side: &mut Side, step: &Step) -> Result<Samples> {
    Samples::take(step.quota, || {
        let before = side.completed;
        side.pairs.post(0, 1, true)?;
        wait(side, None, |side| side.completed > before).map(drop)
    })
}

/// Times sends or writes there and back. Of `-n` each way, the first is not timed, since perftest
/// calibrates its clock after the last barrier.
pub fn bounce(side: &mut Side, step: &Step) -> Result<Samples> {
    let writes = step.test.operation == Operation::Write;
    let (mut sent, mut heard) = (0, 0);
    let mut send = |side: &mut Side| {
        sent += 1;
        side.pairs.set_last_byte(sent as u8);
        wait(side, None, |side| side.pairs.room(0) > 0)?;
        anyhow::Ok(side.pairs.post(0, 1, step.quota == Quota::Count(sent))?)
    };
    let mut hear = |side: &mut Side, deadline| {
        heard += 1;
        match writes {
            true => wait(side, deadline, |side| side.pairs.last_byte() == heard as u8),
            false => wait(side, deadline, |side| side.received >= heard),
        }
    };
    // The client sends first, but the server writes first.
    let leads = side.line.is_client != writes;
    if leads {
        send(side)?;
    }
    hear(side, None)?;
    let (quota, deadline) = match step.quota {
        Quota::Count(count) => (Quota::Count(count - 1), None),
        Quota::Time(time) => (step.quota, Some(Instant::now() + time)),
    };
    let mut goes_on = true;
    let samples = Samples::take_some(quota, || {
        goes_on = goes_on && send(side).and_then(|()| hear(side, deadline))?;
        Ok(goes_on)
    })?;
    ensure!(samples.count() > 0, "no round trip ended in time; raise -D");
    if let Quota::Count(count) = step.quota {
        if !leads {
            send(side)?;
        }
        wait(side, None, |side| side.completed == count)?;
    }
    Ok(samples)
}

/// Polls until `is_ready`, or returns `false` at the end of a timed run.
#[inline]
fn wait(side: &mut Side, end: Option<Instant>, is_ready: impl Fn(&Side) -> bool) -> Result<bool> {
    while !is_ready(side) {
        if side.poll()? {
            continue;
        }
        if let Some(quiet) = end.and_then(|end| side.overdue(end)) {
            ensure!(quiet < SLACK, side.stalled());
            return Ok(false);
        }
        match side.stir {
            Stir::Nothing => {}
            _ if end.is_some_and(|end| Instant::now() + SLACK > end) => return Ok(false),
            Stir::Spoken => bail!("{} finished before this side; {SAME_FLAGS}", side.line.peer),
            Stir::Gone => return Err(side.line.gone()),
        }
    }
    side.note_progress();
    Ok(true)
}
