//! `send_bw` and `tag_bw`: a stream of messages. At its end the client says how many it sent, and
//! the server answers when that many receives have completed.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::inbox::{Inbox, Received};
use super::question::{self, Questions};
use super::sender::{Sender, check_injects};
use super::timing::{How, Origin, Sink, Stream};
use crate::plan::Step;
use crate::worker::{Note, Worker};

impl Origin for Sender {
    fn open(worker: &mut Worker, step: &Step, _: Note) -> Result<Self> {
        Self::new(worker, step, step.tx_depth / step.moderation())
    }

    fn close(self, _: &mut Worker) -> Result<()> {
        Ok(())
    }
}

impl Stream for Sender {
    #[inline(always)]
    fn try_post(&mut self, worker: &mut Worker, how: How) -> Result<bool> {
        self.try_send(worker, how)
    }

    #[inline]
    fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        Sender::reap(self, worker)
    }

    fn confirm(&mut self, worker: &mut Worker) -> Result<()> {
        self.drain(worker)?;
        question::ask(worker, self.sent)
    }
}

/// The server's end.
pub struct Receiver {
    inbox: Inbox,
    questions: Questions,
    /// How many messages the client has asked about.
    awaited: Option<u64>,
    delay: Option<Duration>,
}

impl Sink for Receiver {
    fn open(worker: &mut Worker, step: &Step) -> Result<(Self, Note)> {
        let (inbox, questions) = (Inbox::open(worker, step)?, Questions::open(worker)?);
        Ok((Self { inbox, questions, awaited: None, delay: step.manner.delay() }, None))
    }

    #[inline(always)]
    fn turn(&mut self, worker: &mut Worker) -> Result<()> {
        if !worker.poll()? {
            return Ok(());
        }
        let Self { inbox, questions, awaited, delay } = self;
        while let Some(done) = Received::take(worker)? {
            if questions.owns(done.user) {
                *awaited = Some(questions.read(worker, done.immediate)?);
            } else {
                worker.dawdle(*delay)?;
                inbox.recycle(worker, done)?;
            }
        }
        worker.progressed();
        check_injects(worker)?;
        if let Some(sent) = awaited.take_if(|&mut sent| inbox.received >= sent) {
            ensure!(inbox.received == sent, "{} messages came of {sent} sent", inbox.received);
            questions.answer(worker)?;
        }
        Ok(())
    }

    fn close(self: Box<Self>, worker: &mut Worker) -> Result<()> {
        self.questions.close(worker)?;
        self.inbox.close(worker)
    }
}
