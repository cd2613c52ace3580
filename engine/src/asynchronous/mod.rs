//! Futures for a context's operations, on any single-threaded executor.
//!
//! An [`AsyncContext`] wraps a [`Context`]. Operations are described with the context's own builders, inside
//! a closure, and nothing moves unless one of its drivers is running: [`block_on`](AsyncContext::block_on),
//! [`run`](AsyncContext::run), [`run_sleeping`](AsyncContext::run_sleeping), or `run_on_tokio` with the
//! feature `tokio`.
//!
//! ```
//! use weftline::asynchronous::AsyncContext;
//! use weftline::{Endpoint, Tag};
//!
//! let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
//! let myself = endpoint.insert(&endpoint.address())?;
//! let context = AsyncContext::new(endpoint.token(0)?.open()?);
//!
//! let done = context.block_on(async {
//!     context.retry(|it| it.inject(myself, b"hello").tag(Tag(7)).post()).await?;
//!     context.post_with(vec![0; 64], |it, buffer| it.recv(Tag(7), buffer).post()).await?.ok()
//! })?;
//! assert_eq!(done.data(), b"hello");
//! # Ok::<(), weftline::Error>(())
//! ```

mod driver;
mod futures;
mod handle;
mod signal;
mod state;

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

pub use futures::Operation;
pub use handle::{Handle, Submitted};

use crate::{
    Buffer, Completion, Context, Counter, Error, ErrorKind, Event, LinkInfo, Peer, Refused,
    Request, Result, Target,
};
use futures::Watch;
use signal::Signal;
use state::{Interest, State};

/// A [`Context`] whose operations are awaited. Clones share it, and all stay on its thread.
///
/// Every future here is safe to drop. [`Operation`] says what becomes of one that has been posted.
#[derive(Clone)]
pub struct AsyncContext(Rc<Shared>);

struct Shared {
    state: RefCell<State>,
    signal: Arc<Signal>,
    /// The waker of the future that the driver runs.
    root: Waker,
}

impl AsyncContext {
    /// Wraps `context`. Operations that it already has go on, and are unclaimed.
    pub fn new(context: Context) -> Self {
        let signal = Arc::new(Signal::default());
        let root = Waker::from(Arc::clone(&signal));
        Self(Rc::new(Shared { state: RefCell::new(State::new(context)), signal, root }))
    }

    /// The context again, for instance to [close](Context::close) it, unless a clone or an [`Operation`]
    /// is left. Unclaimed completions may be dropped, and its [`Handle`]s are told that it has gone.
    pub fn into_inner(self) -> Result<Context, Self> {
        Rc::try_unwrap(self.0).map(|shared| shared.state.into_inner().context).map_err(Self)
    }

    /// Calls `act` on the context, for whatever needs no wait: pools, windows, reports, plain posts.
    /// It must not take completions, which futures may be waiting for.
    ///
    /// # Panics
    ///
    /// If `act` uses this `AsyncContext`, or drops one of its futures. So do the other closures here.
    #[inline]
    pub fn with<T>(&self, act: impl FnOnce(&mut Context) -> T) -> T {
        self.enter(|state| act(&mut state.context))
    }

    /// Whatever touches the context must have a sleeping driver poll and arm it again.
    #[inline]
    fn enter<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.state.borrow_mut();
        let was_armed = std::mem::take(&mut state.armed);
        let outcome = act(&mut state);
        drop(state);
        if was_armed {
            self.0.signal.nudge();
        }
        outcome
    }

    /// Posts an operation that takes no [`Buffer`], and waits for its completion, whose own `result`
    /// says how it ended. While it is refused as [`Full`](ErrorKind::Full), `post` is called again.
    #[inline]
    pub async fn post<E: Into<Error>>(
        &self,
        post: impl FnMut(&mut Context) -> Result<Request, E>,
    ) -> Result<Completion> {
        let request = self.retry(post).await?;
        if let Some(done) = self.0.state.borrow_mut().take_at_once(request) {
            return Ok(done);
        }
        self.wait(request).await
    }

    /// The same for an operation that takes `buffer`, which each attempt is given.
    #[inline]
    pub async fn post_with(
        &self,
        buffer: impl Into<Buffer>,
        mut post: impl FnMut(&mut Context, Buffer) -> Result<Request, Refused>,
    ) -> Result<Completion, Refused> {
        let mut buffer = buffer.into();
        let mut watch = Watch::new(self);
        let request = loop {
            match self.with(|context| post(context, buffer)) {
                Ok(request) => break request,
                Err(Refused { error, buffer: Some(back) }) if error.kind() == ErrorKind::Full => {
                    buffer = back;
                }
                Err(refused) => return Err(refused),
            }
            watch.next(Interest::Change).await;
        };
        if let Some(done) = self.0.state.borrow_mut().take_at_once(request) {
            return Ok(done);
        }
        self.wait(request).await.map_err(|error| Refused { error, buffer: None })
    }

    /// Calls `post` until it is not refused as [`Full`](ErrorKind::Full), and waits for no completion.
    /// It is for injects and silent operations.
    #[inline]
    pub async fn retry<T, E: Into<Error>>(
        &self,
        mut post: impl FnMut(&mut Context) -> Result<T, E>,
    ) -> Result<T> {
        self.until(|context| match post(context).map_err(Into::into) {
            Err(error) if error.kind() == ErrorKind::Full => Ok(None),
            outcome => outcome.map(Some),
        })
        .await
    }

    /// Claims the completion of an operation that has been posted. Call it before the next `await`, or
    /// [`next_completion`](Self::next_completion) may have the completion first.
    #[inline]
    pub fn wait(&self, request: Request) -> Operation {
        Operation::claim(self, request)
    }

    /// Calls `check` whenever something has happened, and now and then besides, until it has an answer.
    /// It suits [`claim`](Context::claim) and [`window_info`](Context::window_info).
    #[inline]
    pub async fn until<T>(
        &self,
        mut check: impl FnMut(&mut Context) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut watch = Watch::new(self);
        loop {
            match self.with(&mut check)? {
                Some(answer) => return Ok(answer),
                None => watch.next(Interest::Change).await,
            }
        }
    }

    /// As [`Context::connect`].
    pub async fn connect(&self, target: impl Into<Target>) -> Result<LinkInfo> {
        let target = target.into();
        let since = self.with(|context| context.start_connect(target).map(|()| context.now()))?;
        self.until(|context| context.link_begun_at(target, since)).await
    }

    /// As [`Context::wait_counter`], with no timeout.
    pub async fn wait_counter(&self, counter: &Counter, threshold: u64) -> Result<u64> {
        self.count(None, counter, threshold).await
    }

    /// As [`Context::wait_counter_from`], with no timeout.
    pub async fn wait_counter_from(
        &self,
        peer: Peer,
        counter: &Counter,
        threshold: u64,
    ) -> Result<u64> {
        self.count(Some(peer), counter, threshold).await
    }

    async fn count(&self, from: Option<Peer>, counter: &Counter, threshold: u64) -> Result<u64> {
        let mut watch = Watch::new(self);
        loop {
            if state::is_settled(counter, threshold) {
                match counter.wait(threshold, std::time::Duration::ZERO) {
                    // Another thread has just reset it.
                    Err(error) if error.kind() == ErrorKind::TimedOut => {}
                    outcome => return outcome,
                }
            }
            from.map_or(Ok(()), |peer| self.with(|context| context.check_source(peer)))?;
            let counter = counter.clone();
            watch.next(Interest::Count { counter, threshold, or_change: from.is_some() }).await;
        }
    }

    /// The oldest completion that no future has claimed: a message of a receive that takes many, an event
    /// at a window, the failure of a silent operation, or the message of a dropped receive.
    ///
    /// They keep their buffers until they are taken. Once 1,024 wait, more stay in the context's own
    /// queues, where they hold back their senders and later posts. Claimed ones still get past.
    pub async fn next_completion(&self) -> Completion {
        let mut watch = Watch::new(self);
        loop {
            match self.enter(|state| state.unclaimed.pop_front()) {
                Some(done) => return done,
                None => watch.next(Interest::Unclaimed).await,
            }
        }
    }

    /// The oldest [event](Context::take_event).
    pub async fn next_event(&self) -> Event {
        let mut watch = Watch::new(self);
        loop {
            match self.with(Context::take_event) {
                Some(event) => return event,
                None => watch.next(Interest::Event).await,
            }
        }
    }

    /// Lets other threads post to this context.
    pub fn handle(&self) -> Handle {
        self.enter(|state| {
            state.desk.get_or_insert_with(|| handle::Desk::new(&self.0.signal)).handle()
        })
    }
}

impl fmt::Debug for AsyncContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncContext").finish_non_exhaustive()
    }
}
