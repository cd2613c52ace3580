//! The two futures that all others are made of: one operation's, and a wait for a change.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll, Waker};

use super::AsyncContext;
use super::state::{Interest, Sleeper, Slot, Watcher};
use crate::{Completion, Error, Request, Result};

impl AsyncContext {
    #[inline]
    fn sleeper(&self, waker: &Waker) -> Sleeper {
        if waker.will_wake(&self.0.root) { Sleeper::Root } else { Sleeper::Task(waker.clone()) }
    }
}

/// The completion of a posted operation, from [`AsyncContext::wait`].
///
/// Dropping it cancels a receive. If that had already matched, its message is not lost: it comes from
/// [`next_completion`](AsyncContext::next_completion), with its `user`. Any other operation goes on, and
/// when it ends its buffer and its result are dropped.
///
/// To keep a receive across a `select!` or a timeout, await `&mut operation`.
#[must_use = "dropping it cancels a receive"]
pub struct Operation {
    context: AsyncContext,
    request: Request,
    stage: Stage,
}

enum Stage {
    Slot(u32),
    Refused(Error),
    Taken,
}

impl Operation {
    #[inline]
    pub(super) fn claim(context: &AsyncContext, request: Request) -> Self {
        let stage = context.enter(|it| it.claim(request)).map_or_else(Stage::Refused, Stage::Slot);
        Self { context: context.clone(), request, stage }
    }

    /// As [`Context::cancel`](crate::Context::cancel). Await it afterwards, for its buffer or its message.
    pub fn cancel(&self) -> bool {
        self.context.with(|context| context.cancel(self.request))
    }

    #[cold]
    fn abandon(&mut self) {
        let stage = std::mem::replace(&mut self.stage, Stage::Taken);
        let _sleeper = self.context.enter(|state| match stage {
            Stage::Slot(slot) => state.abandon(self.request, slot),
            Stage::Refused(_) | Stage::Taken => None,
        });
    }
}

impl Future for Operation {
    type Output = Result<Completion>;

    #[inline]
    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Stage::Slot(slot) = this.stage {
            let mut state = this.context.0.state.borrow_mut();
            if let Slot::Awaited(sleeper) = &mut state.slots[slot] {
                let _old = sleeper.replace(this.context.sleeper(task.waker()));
                drop(state);
                return Poll::Pending;
            }
            let Slot::Done(done) = state.slots.remove(slot) else {
                unreachable!("the slot of a live future is awaited or done")
            };
            this.stage = Stage::Taken;
            return Poll::Ready(Ok(done));
        }
        Poll::Ready(match std::mem::replace(&mut this.stage, Stage::Taken) {
            Stage::Refused(error) => Err(error),
            _ => Err(Error::invalid("the operation's completion was taken already")),
        })
    }
}

impl Drop for Operation {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Taken) {
            self.abandon();
        }
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("request", &self.request).finish_non_exhaustive()
    }
}

/// A place among the watchers, for a loop that checks something and waits.
pub(super) struct Watch<'c> {
    context: &'c AsyncContext,
    /// Zero until it first waits.
    id: u64,
}

impl<'c> Watch<'c> {
    #[inline]
    pub(super) fn new(context: &'c AsyncContext) -> Self {
        Self { context, id: 0 }
    }

    /// Waits until the task is next polled, which `interest` brings about.
    pub(super) async fn next(&mut self, interest: Interest) {
        let mut interest = Some(interest);
        std::future::poll_fn(|task| {
            let Some(interest) = interest.take() else { return Poll::Ready(()) };
            let (is_new, sleeper) = (self.id == 0, self.context.sleeper(task.waker()));
            self.leave();
            self.context.enter(|state| {
                state.stirred |= is_new;
                state.last_watcher += 1;
                self.id = state.last_watcher;
                state.watchers.push(Watcher { id: self.id, interest, sleeper });
            });
            Poll::Pending
        })
        .await
    }

    #[inline]
    fn leave(&mut self) {
        if self.id != 0 {
            let mut state = self.context.0.state.borrow_mut();
            let place = state.watchers.binary_search_by_key(&self.id, |watcher| watcher.id);
            let _old = place.map(|place| state.watchers.remove(place));
            drop(state);
        }
    }
}

impl Drop for Watch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}
