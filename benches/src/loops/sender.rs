//! Sends a test's messages: injected where their size and level allow, else from a [`Source`].

use anyhow::Result;
use weftline::{EAGER_LIMIT, ErrorKind, Level, SendOp, Tag};

use super::Operation;
use super::source::Source;
use super::timing::{How, shaped};
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::Worker;

/// The tag of a test's messages, if they have one.
pub fn tag_of(step: &Step) -> Option<Tag> {
    (step.test.operation == Operation::Tag).then_some(Tag(1))
}

enum Bytes {
    Injected(Vec<u8>),
    Lent(Source),
}

pub struct Sender {
    bytes: Bytes,
    tag: Option<Tag>,
    level: Level,
    pattern: Option<Pattern>,
    /// How many messages have been accepted.
    pub sent: u64,
}

impl Sender {
    pub fn new(worker: &Worker, step: &Step, depth: usize) -> Result<Self> {
        let distinct = step.verify || step.manner.touch;
        let bytes = match step.size {
            ..=EAGER_LIMIT if !step.manner.waits() && !worker.has_device() => {
                Bytes::Injected(vec![0; step.size])
            }
            _ => Bytes::Lent(Source::new(worker, step.size, depth, distinct)?),
        };
        Ok(Self {
            bytes,
            tag: tag_of(step),
            level: step.manner.level(),
            pattern: worker.own_pattern(step),
            sent: 0,
        })
    }

    /// Posts the next message, unless there is no room for it until after a poll.
    #[inline(always)]
    pub fn try_send(&mut self, worker: &mut Worker, how: How) -> Result<bool> {
        let (context, partner, tag) = (&mut *worker.context, worker.partner, self.tag);
        let fill = |bytes: &mut [u8]| {
            if let Some(pattern) = &self.pattern {
                pattern.fill(self.sent, bytes);
            }
        };
        let accepted = match &mut self.bytes {
            Bytes::Injected(bytes) => {
                fill(bytes);
                let inject = tagged(context.inject(partner, bytes), tag);
                was_injected(if how.batch { inject.batch() } else { inject }.post())?
            }
            Bytes::Lent(source) => source.try_post(how, fill, |payload| {
                shaped!(tagged(context.send(partner, payload), tag).level(self.level), how).post()
            })?,
        };
        self.sent += u64::from(accepted);
        Ok(accepted)
    }

    /// Posts the next message, and polls first if it must.
    #[inline]
    pub fn send(&mut self, worker: &mut Worker) -> Result<()> {
        while !self.try_send(worker, How::PLAIN)? {
            worker.poll()?;
            self.reap(worker)?;
        }
        Ok(())
    }

    /// Takes every completion of the tx half that is ready.
    #[inline]
    pub fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        match &mut self.bytes {
            Bytes::Injected(_) => check_injects(worker),
            Bytes::Lent(source) => source.reap(worker),
        }
    }

    /// Waits until the engine holds none of its buffers.
    pub fn drain(&mut self, worker: &mut Worker) -> Result<()> {
        match &mut self.bytes {
            Bytes::Injected(_) => check_injects(worker),
            Bytes::Lent(source) => source.drain(worker),
        }
    }
}

#[inline]
fn tagged<T>(send: SendOp<'_, T>, tag: Option<Tag>) -> SendOp<'_, T> {
    match tag {
        Some(tag) => send.tag(tag),
        None => send,
    }
}

/// Whether an inject was accepted, rather than refused until after a poll.
#[inline]
pub fn was_injected(posted: weftline::Result<()>) -> Result<bool> {
    match posted {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Full => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Where only injects are in flight, a completion of the tx half is a failure.
#[inline]
pub fn check_injects(worker: &mut Worker) -> Result<()> {
    Ok(worker.context.take_tx().map_or(Ok(()), |done| done.result)?)
}
