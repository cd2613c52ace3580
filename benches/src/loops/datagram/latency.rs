//! A datagram, and one in return with the same stamp. A trip whose answer is late counts as lost.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weftline::DatagramCompletion;

use super::port::{Port, patience};
use crate::measure::{Record, Samples, Tally};
use crate::plan::Step;
use crate::worker::Worker;

pub fn client(worker: &mut Worker, port: &mut Port, step: &Step) -> Result<(Record, Tally)> {
    let (patience, mut number, mut reply) = (patience(worker, step), 1, None);
    // The clock is read, and the last receive recycled, while a datagram travels.
    port.send(worker, number)?;
    let mut run = |quota| {
        let (first, post) = (number, worker.post());
        let trip = || {
            reply.take().map_or(Ok(()), |done| port.recycle(done))?;
            reply = await_reply(worker, port, number, patience)?;
            number += 1;
            port.send(worker, number)?;
            Ok(reply.is_some())
        };
        let samples = Samples::take_showing(quota, trip, |done| post.show(done))?;
        let sent = number - first;
        anyhow::Ok((Tally { sent, lost: sent - samples.count() }, samples))
    };
    step.warm(&mut run)?;
    let (tally, samples) = run(step.quota)?;
    reply.map_or(Ok(()), |done| port.recycle(done))?;
    await_reply(worker, port, number, patience)?.map_or(Ok(()), |done| port.recycle(done))?;
    ensure!(samples.count() > 0, "none of {} datagrams was answered; check the path", tally.sent);
    Ok((Record::Latency(samples), tally))
}

#[inline]
fn await_reply(
    worker: &mut Worker,
    port: &mut Port,
    number: u64,
    patience: Duration,
) -> Result<Option<DatagramCompletion>> {
    let mut since = None;
    loop {
        let looks = port.poll(worker)?;
        while let Some(done) = port.take() {
            port.check(&done)?;
            if port.read(&done) == Some(port.stamp(number)) {
                worker.progressed();
                return Ok(Some(done));
            }
            port.recycle(done)?;
        }
        if looks && since.get_or_insert_with(Instant::now).elapsed() > patience {
            return Ok(None);
        }
    }
}

pub fn server(worker: &mut Worker, port: &mut Port, step: &Step) -> Result<()> {
    let delay = step.manner.delay();
    while !worker.is_lifted() {
        port.poll(worker)?;
        if let Some(done) = port.take() {
            if let Some(stamp) = port.read(&done) {
                worker.dawdle(delay)?;
                port.send(worker, stamp)?;
            }
            port.check(&done)?;
            port.recycle(done)?;
        }
    }
    Ok(())
}
