//! The drivers, which poll the context and one future by turns.
//!
//! A driver polls its future itself, so a completion for that future never goes through the executor.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use super::AsyncContext;
use super::signal::{NUDGED, WOKEN};
use crate::{Error, Result, Waiting};

/// How long a driver keeps its thread before it lets others run.
const BURST: Duration = Duration::from_micros(100);
const TURNS_A_LOOK: u32 = 32;
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);

enum Step<T> {
    Done(T),
    /// Let others run, and come back at once. `idle` says that nothing has happened for a whole burst.
    Yield {
        idle: bool,
    },
    /// Wait for the descriptor or the signal.
    Sleep,
}

struct Driver<'c> {
    context: &'c AsyncContext,
    /// It yields at each idle turn, and never sleeps.
    is_modest: bool,
    /// When it first saw that nothing was happening.
    idle_since: Option<Duration>,
    has_armed: bool,
    spare: Vec<Waker>,
}

impl<'c> Driver<'c> {
    fn new(context: &'c AsyncContext, is_modest: bool) -> Self {
        let mut state = context.0.state.borrow_mut();
        assert!(!state.is_driven, "the context has a driver already; run one at a time");
        (state.is_driven, state.due.root) = (true, true);
        Self { context, is_modest, idle_since: None, has_armed: false, spare: Vec::new() }
    }

    #[inline]
    fn burst<F: Future>(&mut self, mut future: Pin<&mut F>) -> Step<F::Output> {
        let shared = &*self.context.0;
        self.rouse();
        let (mut turns, mut began) = (0_u32, None);
        loop {
            let news = shared.signal.take();
            let is_due = std::mem::take(&mut shared.state.borrow_mut().due.root);
            if (is_due || news & WOKEN != 0)
                && let Poll::Ready(output) =
                    future.as_mut().poll(&mut task::Context::from_waker(&shared.root))
            {
                return Step::Done(output);
            }
            let mut state = shared.state.borrow_mut();
            let stirred = state.turn(news & NUDGED != 0);
            let (has_tasks, is_idle) = (!state.due.tasks.is_empty(), state.due.is_empty());
            let may_sleep = state.context.waiting != Waiting::Spin;
            drop(state);
            if stirred {
                self.idle_since = None;
            }
            if has_tasks && self.wake_tasks() {
                return Step::Yield { idle: false };
            }
            if is_idle && !stirred {
                if self.is_modest {
                    return self.pause(false);
                }
                if may_sleep && !shared.signal.is_woken() && self.arm() {
                    return Step::Sleep;
                }
            }
            turns = turns.wrapping_add(1);
            if turns.is_multiple_of(TURNS_A_LOOK) {
                let now = shared.state.borrow().context.now();
                let idle_since = *self.idle_since.get_or_insert(now);
                if now - *began.get_or_insert(now) >= BURST {
                    return self.pause(now - idle_since >= BURST);
                }
            }
        }
    }

    /// Returns whether the tasks are the executor's to run, rather than part of the driver's future.
    fn wake_tasks(&mut self) -> bool {
        std::mem::swap(&mut self.context.0.state.borrow_mut().due.tasks, &mut self.spare);
        self.spare.drain(..).for_each(Waker::wake);
        !self.context.0.signal.is_woken()
    }

    fn pause<T>(&mut self, idle: bool) -> Step<T> {
        self.look();
        Step::Yield { idle }
    }

    /// Has those who wait for any change look again, since some changes show in no poll.
    fn look(&mut self) {
        self.context.0.state.borrow_mut().notice(true);
        self.wake_tasks();
    }

    /// Returns whether it has spun for long enough, and may now sleep.
    #[inline(never)]
    fn arm(&mut self) -> bool {
        let mut state = self.context.0.state.borrow_mut();
        let now = state.context.now();
        let waited = now - *self.idle_since.get_or_insert(now);
        if matches!(state.context.waiting, Waiting::SpinThenSleep(spin) if waited < spin) {
            return false;
        }
        let longest = match state.needs_looks() {
            true => (waited / 8).max(SHORTEST_SLEEP),
            false => Duration::MAX,
        };
        self.has_armed = true;
        let verdict = state.context.arm_past_completions(longest);
        state.stirred |= verdict.is_none();
        state.notice(false);
        state.armed = verdict == Some(true) && state.due.is_empty();
        let armed = state.armed;
        drop(state);
        if !armed {
            self.rouse();
        }
        armed
    }

    fn rouse(&mut self) {
        if std::mem::take(&mut self.has_armed) {
            let mut state = self.context.0.state.borrow_mut();
            state.armed = false;
            state.context.disarm();
        }
    }

    async fn sleep(
        &mut self,
        readable: &mut impl FnMut(&mut task::Context<'_>) -> Poll<io::Result<()>>,
    ) -> Result<()> {
        let rang = poll_fn(|task| match readable(task) {
            Poll::Pending if self.context.0.signal.park(task.waker()) => Poll::Pending,
            Poll::Pending => Poll::Ready(Ok(false)),
            ready => ready.map_ok(|()| true),
        });
        if rang.await.map_err(cannot_wait)? {
            self.look();
        }
        Ok(())
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        self.rouse();
        let mut state = self.context.0.state.borrow_mut();
        state.is_driven = false;
        if !std::thread::panicking() {
            state.context.submit();
        }
        drop(state);
        self.wake_tasks();
        // It may have taken a nudge and not acted on it.
        self.context.0.signal.nudge();
    }
}

fn cannot_wait(error: io::Error) -> Error {
    Error::resources(format!(
        "the executor cannot wait on the context's descriptor: {error}; check ulimit -n, and that its reactor runs"
    ))
}

async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|task| match std::mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => {
            task.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await
}

/// The drivers. Each runs `future` to its end, and meanwhile serves all of the context's futures, in
/// whatever task they are. Each panics if another driver of this context is running.
impl AsyncContext {
    /// Drives the context on this thread, with no executor. It spins or sleeps as its [`Waiting`] says.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let (mut driver, mut future) = (Driver::new(self, false), pin!(future));
        let alarm = Waker::from(Arc::clone(&self.with(|context| context.waker()).0));
        loop {
            match driver.burst(future.as_mut()) {
                Step::Done(output) => return output,
                Step::Yield { idle: true } => std::thread::yield_now(),
                Step::Yield { idle: false } => {}
                Step::Sleep if self.0.signal.park(&alarm) => {
                    self.0.state.borrow_mut().context.sleep_armed();
                    driver.look();
                }
                Step::Sleep => {}
            }
        }
    }

    /// Drives the context on any executor. It always spins, and yields after each idle poll.
    pub async fn run<F: Future>(&self, future: F) -> F::Output {
        let (mut driver, mut future) = (Driver::new(self, true), pin!(future));
        loop {
            match driver.burst(future.as_mut()) {
                Step::Done(output) => return output,
                _ => yield_now().await,
            }
        }
    }

    /// Drives the context on an executor that has a reactor, and spins or sleeps as its [`Waiting`] says.
    /// `readable` polls for the [descriptor](crate::Context::descriptor) to have become readable since
    /// `readable` was last ready. While it spins, it yields every 100 µs, and when it has woken a task.
    pub async fn run_sleeping<F: Future>(
        &self,
        readable: impl FnMut(&mut task::Context<'_>) -> Poll<io::Result<()>>,
        future: F,
    ) -> Result<F::Output> {
        self.drive(readable, yield_now, future).await
    }

    /// [`run_sleeping`](Self::run_sleeping) on tokio's reactor. Give it the `LocalSet` that holds the
    /// context's tasks, as in `context.run_on_tokio(tasks.run_until(main))`: they then run with no trip
    /// through the runtime.
    ///
    /// # Panics
    ///
    /// If it needs to sleep outside a runtime with I/O enabled.
    #[cfg(feature = "tokio")]
    pub async fn run_on_tokio<F: Future>(&self, future: F) -> Result<F::Output> {
        use tokio::io::Interest;
        use tokio::io::unix::AsyncFd;

        // It is made at the first sleep, since a context that has a descriptor costs its peers more.
        let mut watched = None;
        let readable = |task: &mut task::Context<'_>| {
            let watched = match &mut watched {
                Some(watched) => watched,
                None => {
                    let context = &mut self.0.state.borrow_mut().context;
                    let own =
                        context.descriptor().map_err(io::Error::other)?.try_clone_to_owned()?;
                    #[allow(deprecated, reason = "it is sound for a descriptor that it owns")]
                    let registered = AsyncFd::with_interest(own, Interest::READABLE)?;
                    watched.insert(registered)
                }
            };
            watched.poll_read_ready(task).map_ok(|mut ready| ready.clear_ready())
        };
        // A plain yield would not let tokio look at its sockets and timers.
        self.drive(readable, tokio::task::yield_now, future).await
    }

    async fn drive<F: Future>(
        &self,
        mut readable: impl FnMut(&mut task::Context<'_>) -> Poll<io::Result<()>>,
        give_way: impl AsyncFn(),
        future: F,
    ) -> Result<F::Output> {
        let (mut driver, mut future) = (Driver::new(self, false), pin!(future));
        loop {
            match driver.burst(future.as_mut()) {
                Step::Done(output) => return Ok(output),
                Step::Yield { .. } => give_way().await,
                Step::Sleep => driver.sleep(&mut readable).await?,
            }
        }
    }
}
