//! A round trip through the engine, for what the side channel is too slow for: the client sends a
//! number, and the server answers once it has acted on it.

use anyhow::{Context, Result};
use weftline::{Request, Tag};

use super::inbox::withdraw;
use super::sender::{check_injects, was_injected};
use crate::worker::Worker;

const TAG: Tag = Tag(u64::MAX);
/// Tells a question's completion from those of the inbox.
const USER: u64 = u64::MAX;

/// Sends `number`, and waits for the answer. No other operation may be in flight.
pub fn ask(worker: &mut Worker, number: u64) -> Result<()> {
    let answer = listen(worker)?;
    send(worker, number)?;
    let done = worker.wait(|worker| {
        check_injects(worker)?;
        Ok(worker.context.take_request(answer))
    })?;
    Ok(done.result?)
}

fn listen(worker: &mut Worker) -> Result<Request> {
    Ok(worker.context.recv(TAG, Vec::new()).user(USER).post()?)
}

fn send(worker: &mut Worker, number: u64) -> Result<()> {
    worker.wait(|worker| {
        let posted = worker.context.inject(worker.partner, &[]).tag(TAG).immediate(number).post();
        Ok(was_injected(posted)?.then_some(()))
    })?;
    worker.context.submit();
    Ok(())
}

/// The server's receive for the next question.
pub struct Questions(Request);

impl Questions {
    pub fn open(worker: &mut Worker) -> Result<Self> {
        listen(worker).map(Self)
    }

    /// Whether a completion of the rx half is a question.
    #[inline]
    pub fn owns(&self, user: u64) -> bool {
        user == USER
    }

    /// The number in a question.
    pub fn read(&mut self, worker: &mut Worker, immediate: Option<u64>) -> Result<u64> {
        let number = immediate.context("a control message lacks its number")?;
        self.0 = listen(worker)?;
        Ok(number)
    }

    /// A turn of a target of RMA: it polls, and acts on a question if one has come.
    #[inline]
    pub fn turn(
        &mut self,
        worker: &mut Worker,
        act: impl FnOnce(&mut Worker, u64) -> Result<()>,
    ) -> Result<()> {
        if worker.poll()? {
            check_injects(worker)?;
            if let Some(done) = worker.context.take_rx() {
                let number = self.read(worker, done.ok()?.immediate)?;
                act(worker, number)?;
                self.answer(worker)?;
            }
        }
        Ok(())
    }

    pub fn answer(&self, worker: &mut Worker) -> Result<()> {
        send(worker, 0)
    }

    pub fn close(self, worker: &mut Worker) -> Result<()> {
        withdraw(worker, self.0)
    }
}
