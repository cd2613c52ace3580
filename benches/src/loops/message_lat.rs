//! `send_lat` and `tag_lat`: a message, and one in return.
//!
//! Each side sends first and recycles the last receive afterwards, while the message travels. The client
//! reads the clock then too, so a sample runs from one send to the next.

use anyhow::Result;

use super::inbox::{Inbox, Received};
use super::paced::{self, Turn};
use super::sender::Sender;
use super::timing::{self, How};
use crate::measure::Record;
use crate::plan::Step;
use crate::worker::Worker;

/// A reply can arrive before the completion of the send that caused it.
const DEPTH: usize = 2;

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    if let Some(rate) = step.flow.rate {
        return open_loop(worker, step, rate);
    }
    let (mut sender, mut inbox) = (Sender::new(worker, step, DEPTH)?, Inbox::open(worker, step)?);
    worker.barrier(None)?;
    let (mut reply, waits) = (None, step.manner.waits());
    sender.send(worker)?;
    let record = timing::overlapped_trips(worker, step, |worker, again| {
        if let Some(done) = reply.take() {
            inbox.recycle(worker, done)?;
        }
        while reply.is_none() {
            if worker.poll()? {
                sender.reap(worker)?;
                reply = Received::take(worker)?;
            }
        }
        if waits {
            sender.drain(worker)?;
        }
        if again {
            sender.send(worker)?;
        }
        worker.progressed();
        Ok(())
    })?;
    if let Some(done) = reply {
        inbox.recycle(worker, done)?;
    }
    sender.drain(worker)?;
    inbox.close(worker)?;
    Ok(record)
}

/// Sends when each message is due, without waiting for the replies to earlier ones.
fn open_loop(worker: &mut Worker, step: &Step, rate: f64) -> Result<Record> {
    let window = step.rx_depth;
    let (mut sender, mut inbox) = (Sender::new(worker, step, window)?, Inbox::open(worker, step)?);
    worker.barrier(None)?;
    let record = paced::trips(worker, step, (rate, window), |worker, turn| {
        sender.reap(worker)?;
        if turn == Turn::Start {
            let sent = sender.try_send(worker, How::PLAIN)?;
            worker.context.submit();
            return Ok(sent);
        }
        let Some(reply) = Received::take(worker)? else { return Ok(false) };
        inbox.recycle(worker, reply).map(|()| true)
    })?;
    sender.drain(worker)?;
    inbox.close(worker)?;
    Ok(record)
}

pub fn server(worker: &mut Worker, step: &Step) -> Result<()> {
    let (mut sender, mut inbox) = (Sender::new(worker, step, DEPTH)?, Inbox::open(worker, step)?);
    worker.barrier(None)?;
    worker.arrive(None);
    let (waits, delay) = (step.manner.waits(), step.manner.delay());
    while !worker.is_lifted() {
        if worker.poll()? {
            if let Some(done) = Received::take(worker)? {
                worker.dawdle(delay)?;
                sender.send(worker)?;
                inbox.recycle(worker, done)?;
                if waits {
                    sender.drain(worker)?;
                }
            }
            sender.reap(worker)?;
        }
    }
    sender.drain(worker)?;
    inbox.close(worker)
}
