//! `send_bw` and `tag_bw`: a stream of messages. At its end the client says how many it sent, and
//! the server answers when that many receives have completed.

use anyhow::{Result, ensure};

use super::inbox::{Inbox, Received};
use super::question::{self, Questions};
use super::sender::{Sender, check_injects};
use super::timing::{self, Stream};
use crate::measure::Record;
use crate::plan::Step;
use crate::worker::Worker;

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    let mut sender = Sender::new(worker, step, step.tx_depth)?;
    worker.barrier(None)?;
    timing::stream(worker, step, &mut sender)
}

impl Stream for Sender {
    #[inline(always)]
    fn try_post(&mut self, worker: &mut Worker) -> Result<bool> {
        self.try_send(worker)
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

pub fn server(worker: &mut Worker, step: &Step) -> Result<()> {
    let (mut inbox, mut questions) = (Inbox::open(worker, step)?, Questions::open(worker)?);
    worker.barrier(None)?;
    worker.arrive(None);
    let (mut awaited, delay) = (None, step.manner.delay());
    while !worker.is_lifted() {
        if !worker.poll()? {
            continue;
        }
        while let Some(done) = Received::take(worker)? {
            if questions.owns(done.user) {
                awaited = Some(questions.read(worker, done.immediate)?);
            } else {
                worker.dawdle(delay)?;
                inbox.recycle(worker, done)?;
            }
        }
        worker.progressed();
        check_injects(worker)?;
        if let Some(sent) = awaited.take_if(|&mut sent| inbox.received >= sent) {
            ensure!(inbox.received == sent, "{} messages came of {sent} sent", inbox.received);
            questions.answer(worker)?;
        }
    }
    questions.close(worker)?;
    inbox.close(worker)
}
