//! The receives that stay posted for a test's messages.

use std::time::Duration;

use anyhow::{Result, ensure};
use weftline::{Buffer, Completion, ErrorKind, Filter, Request};

use super::{sender, source};
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::Worker;

pub struct Inbox {
    filter: Filter,
    size: usize,
    pattern: Option<Pattern>,
    /// For each buffer, its receive and the number of the message that it must get. Receives match
    /// in the order posted, whatever order they complete in.
    posted: Vec<(Request, u64)>,
    /// How many messages have been recycled.
    pub received: u64,
}

impl Inbox {
    /// Posts the step's depth of receives.
    pub fn open(worker: &mut Worker, step: &Step) -> Result<Self> {
        let filter = sender::tag_of(step).map_or(Filter::untagged(), Filter::tagged);
        let mut posted = Vec::new();
        for (buffer, slot) in
            source::buffers(worker, step.rx_depth, step.size)?.into_iter().zip(0..)
        {
            posted.push((worker.context.recv(filter, buffer).user(slot).post()?, slot));
        }
        let pattern = worker.partner_pattern(step);
        Ok(Self { filter, size: step.size, pattern, posted, received: 0 })
    }

    /// Checks a received message, and posts its buffer again.
    #[inline(always)]
    pub fn recycle(&mut self, worker: &mut Worker, done: Completion) -> Result<()> {
        done.result?;
        ensure!(done.len == self.size, "a message of {} bytes came, not {}", done.len, self.size);
        let buffer: Buffer = done.buffer.expect("a receive returns its buffer");
        let next = self.received + self.posted.len() as u64;
        let posted = &mut self.posted[done.user as usize];
        if let Some(pattern) = &self.pattern {
            pattern.check(posted.1, &buffer)?;
        }
        *posted = (worker.context.recv(self.filter, buffer).user(done.user).post()?, next);
        self.received += 1;
        Ok(())
    }

    /// The same, after a delay. It is kept apart so that the usual path holds no completion across a call.
    #[cold]
    #[inline(never)]
    pub fn recycle_late(
        &mut self,
        worker: &mut Worker,
        done: Completion,
        delay: Option<Duration>,
    ) -> Result<()> {
        worker.dawdle(delay)?;
        self.recycle(worker, done)
    }

    /// Takes the receives back.
    pub fn close(self, worker: &mut Worker) -> Result<()> {
        self.posted.into_iter().try_for_each(|(request, _)| withdraw(worker, request))
    }
}

/// Cancels a receive that nothing should have matched, and takes its completion.
pub fn withdraw(worker: &mut Worker, request: Request) -> Result<()> {
    worker.context.cancel(request);
    match worker.wait(|worker| Ok(worker.context.take_request(request)))?.result {
        Err(error) if error.kind() == ErrorKind::Cancelled => Ok(()),
        Err(error) => Err(error.into()),
        Ok(()) => anyhow::bail!("more messages came than were sent"),
    }
}
