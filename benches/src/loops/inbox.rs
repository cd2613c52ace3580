//! The receives that stay posted for a test's messages.

use anyhow::{Result, ensure};
use weftline::{Buffer, ErrorKind, Filter, Memory, Request};

use super::{sender, source};
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::Worker;

/// What the loops need of a receive's completion, which is too large to pass around for each message.
pub struct Received {
    pub user: u64,
    pub immediate: Option<u64>,
    len: usize,
    /// None, if the bytes went to a device.
    buffer: Option<Buffer>,
}

impl Received {
    /// The next receive that has completed.
    #[inline(always)]
    pub fn take(worker: &mut Worker) -> weftline::Result<Option<Self>> {
        let Some(done) = worker.context.take_rx() else { return Ok(None) };
        let (user, immediate, len, buffer) = (done.user, done.immediate, done.len, done.buffer);
        done.result?;
        Ok(Some(Self { user, immediate, len, buffer }))
    }
}

pub struct Inbox {
    filter: Filter,
    size: usize,
    /// With `--use_cuda`, what every receive fills.
    device: Option<Memory>,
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
        let (mut posted, device) = (Vec::new(), worker.device_memory(step.size)?);
        if let Some(memory) = &device {
            for slot in 0..step.rx_depth as u64 {
                posted.push((worker.context.recv(filter, memory).user(slot).post()?, slot));
            }
        } else {
            let buffers = source::buffers(worker, step.rx_depth, step.size)?;
            for (buffer, slot) in buffers.into_iter().zip(0..) {
                posted.push((worker.context.recv(filter, buffer).user(slot).post()?, slot));
            }
        }
        let pattern = worker.partner_pattern(step);
        Ok(Self { filter, size: step.size, device, pattern, posted, received: 0 })
    }

    /// Checks a received message, and posts its buffer again.
    #[inline(always)]
    pub fn recycle(&mut self, worker: &mut Worker, done: Received) -> Result<()> {
        ensure!(done.len == self.size, "a message of {} bytes came, not {}", done.len, self.size);
        let Some(buffer) = done.buffer else { return self.recycle_on_device(worker, done.user) };
        let next = self.received + self.posted.len() as u64;
        let posted = &mut self.posted[done.user as usize];
        if let Some(pattern) = &self.pattern {
            pattern.check(posted.1, &buffer)?;
        }
        *posted = (worker.context.recv(self.filter, buffer).user(done.user).post()?, next);
        self.received += 1;
        Ok(())
    }

    #[cold]
    fn recycle_on_device(&mut self, worker: &mut Worker, slot: u64) -> Result<()> {
        let memory = self.device.as_ref().expect("a receive returns its buffer");
        self.posted[slot as usize].0 =
            worker.context.recv(self.filter, memory).user(slot).post()?;
        self.received += 1;
        Ok(())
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
