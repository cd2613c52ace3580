//! A stream of datagrams, with no flow control. At its end the client asks how many have come, again
//! and again until the server answers.
//!
//! A question is its round's number, at a length that no datagram of the test has. The answer is
//! that number and the count.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::port::Port;
use crate::interrupt::Cut;
use crate::measure::{Meter, Quota, Record, Tally};
use crate::plan::Step;
use crate::worker::Worker;

pub const ANSWER_LEN: usize = 1 + size_of::<u64>();
const ASK_EVERY: Duration = Duration::from_millis(1);
/// How long datagrams that the question overtook are waited for.
const STRAGGLE: Duration = Duration::from_millis(20);
const SENDS_A_READING: u64 = 256;

fn question_len(step: &Step) -> usize {
    if step.size == 1 { 2 } else { 1 }
}

/// `index` is the step's. Each step has four rounds: two for the warm-up, and two for the run.
pub fn client(
    worker: &mut Worker,
    port: &mut Port,
    step: &Step,
    index: u8,
) -> Result<(Record, Tally)> {
    let mut before = 0;
    let mut run = |quota, round: u8| {
        let (meter, sent) = pump(worker, port, step, quota)?;
        let mut count = ask(worker, port, step, round)?;
        let meter = meter.stop(Instant::now(), sent);
        if count.saturating_sub(before) < sent {
            worker.dawdle(Some(STRAGGLE))?;
            count = ask(worker, port, step, round + 1)?;
        }
        // The network may repeat a datagram.
        let arrived = count.saturating_sub(std::mem::replace(&mut before, count)).min(sent);
        anyhow::Ok((meter.discount(arrived), Tally { sent, lost: sent - arrived }))
    };
    // One round, since nothing holds these sends back.
    run(Quota::Count(step.warm_up), 4 * index)?;
    let (meter, tally) = run(step.quota, 4 * index + 2)?;
    ensure!(
        tally.lost < tally.sent,
        "none of {} datagrams arrived; check the path and its MTU",
        tally.sent
    );
    Ok((Record::Bandwidth(meter), tally))
}

fn pump(worker: &mut Worker, port: &mut Port, step: &Step, quota: Quota) -> Result<(Meter, u64)> {
    let mut meter = Meter::start();
    let mut limit = if let Quota::Count(count) = quota { count } else { u64::MAX };
    let cut = Cut::watch();
    let (mut sent, mut next_reading) = (0, SENDS_A_READING);
    while sent < limit {
        let (before, burst_end) = (sent, limit.min(sent + step.tx_depth as u64));
        while sent < burst_end && port.try_send(sent, true)? {
            sent += 1;
        }
        if sent > before {
            worker.progressed();
        }
        port.poll(worker)?;
        if sent >= next_reading {
            let now = Instant::now();
            meter.mark(now, sent);
            next_reading = sent + SENDS_A_READING;
            let done = quota.done(sent, now - meter.started());
            worker.show(done);
            if done >= 1.0 || cut.is_raised() {
                limit = sent;
            }
        }
    }
    Ok((meter, sent))
}

/// How many datagrams the server has had at this size.
fn ask(worker: &mut Worker, port: &mut Port, step: &Step, round: u8) -> Result<u64> {
    let mut due = Instant::now();
    loop {
        if Instant::now() >= due {
            port.say(&[round; 2][..question_len(step)])?;
            due = Instant::now() + ASK_EVERY;
        }
        port.poll(worker)?;
        while let Some(done) = port.take() {
            let count = done.data().strip_prefix(&[round]).and_then(|count| count.try_into().ok());
            port.recycle(done)?;
            if let Some(count) = count {
                worker.progressed();
                return Ok(u64::from_le_bytes(count));
            }
        }
    }
}

pub fn server(worker: &mut Worker, port: &mut Port, step: &Step) -> Result<()> {
    let (mut count, delay) = (0_u64, step.manner.delay());
    while !worker.is_lifted() {
        port.poll(worker)?;
        while let Some(done) = port.take() {
            if done.len == step.size {
                worker.dawdle(delay)?;
                port.check(&done)?;
                count += 1;
            } else if done.len == question_len(step) {
                let mut answer = [done.buffer[0]; ANSWER_LEN];
                answer[1..].copy_from_slice(&count.to_le_bytes());
                port.say(&answer)?;
            }
            port.recycle(done)?;
        }
    }
    Ok(())
}
