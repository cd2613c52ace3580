//! A lane that nobody polls: arming it for a sleeper, and tending it for the janitor.

use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weftline::Context;

use super::{Core, State};
use crate::waiter::{Rest, Waiter};

const POLLS_A_VISIT: usize = 16;

/// For a context that is armed.
fn needs_poll(context: &mut Context) -> bool {
    let is_quiet =
        |it| poll(&mut [PollFd::new(&it, PollFlags::IN)], Some(&Timespec::default())) == Ok(0);
    !context.descriptor().is_ok_and(is_quiet)
}

impl State {
    /// Those of the queues and counters that are bound to it.
    pub fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        let queues = [&self.tx.cq, &self.rx.cq].into_iter().flatten().map(|cq| &cq.waiter);
        queues.chain(self.counters.iter().flatten().map(|counter| &counter.waiter))
    }

    /// Whatever touches an armed context must have its sleepers arm it again.
    #[inline(always)]
    pub(super) fn rouse(&mut self) {
        if self.is_armed {
            self.wake_sleepers();
        }
    }

    /// The context's waker would not do, since the first to arm it again takes that signal from the rest.
    #[cold]
    fn wake_sleepers(&mut self) {
        self.is_armed = false;
        self.waiters().for_each(Waiter::stir);
        self.windows.stir_watchers();
    }

    /// `watch` is given the descriptor, and says whether it could take it. Unless the answer is to
    /// sleep, the caller must make progress.
    pub fn arm(&mut self, watch: impl FnOnce(BorrowedFd) -> bool) -> Rest {
        let context = match &mut self.core {
            Core::Reliable(context) => context,
            Core::Datagrams(_) => return Rest::Nap,
            Core::Idle => return Rest::Sleep,
        };
        if !context.descriptor().is_ok_and(watch) {
            return Rest::Nap;
        }
        let is_quiet = if self.is_armed { !needs_poll(context) } else { context.arm() };
        self.is_armed |= is_quiet;
        if is_quiet && !self.is_feedable() { Rest::Sleep } else { Rest::Busy }
    }

    /// For the janitor. A program may arm a lane, and then not wait on it.
    pub fn tend(&mut self) {
        let Core::Reliable(context) = &mut self.core else { return };
        if self.is_armed && !needs_poll(context) {
            return;
        }
        (0..POLLS_A_VISIT).for_each(|_| _ = context.poll());
        context.submit();
        self.run = 0;
        self.rouse();
    }
}
