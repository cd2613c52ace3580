//! `send_lat` and `tag_lat`: a message, and one in return.
//!
//! Each side sends first and recycles the last receive afterwards, while the message travels.

use anyhow::Result;

use super::inbox::Inbox;
use super::sender::Sender;
use super::timing;
use crate::measure::Record;
use crate::plan::Step;
use crate::worker::Worker;

/// A reply can arrive before the completion of the send that caused it.
const DEPTH: usize = 2;

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    let (mut sender, mut inbox) = (Sender::new(worker, step, DEPTH)?, Inbox::open(worker, step)?);
    worker.barrier(None)?;
    let (mut reply, waits) = (None, step.manner.waits());
    let record = timing::trips(worker, step, |worker| {
        sender.send(worker)?;
        if let Some(done) = reply.take() {
            inbox.recycle(worker, done)?;
        }
        while reply.is_none() {
            if worker.poll()? {
                sender.reap(worker)?;
                reply = worker.context.take_rx();
            }
        }
        worker.progressed();
        if waits { sender.drain(worker) } else { Ok(()) }
    })?;
    if let Some(done) = reply {
        inbox.recycle(worker, done)?;
    }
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
            if let Some(done) = worker.context.take_rx() {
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
