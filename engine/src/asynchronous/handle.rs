//! Posting from threads that own no context.
//!
//! A job and its reply answer when they are dropped, so an operation ends once wherever it is when the
//! context goes. A poster pushes, fences and looks whether the mailbox is closed; the context closes it,
//! fences and empties it. So one of the two drops the job.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_queue::{ArrayQueue, SegQueue};

use super::signal::Signal;
use super::state::{Slot, State};
use crate::error::Cause;
use crate::mailbox::lock;
use crate::{Buffer, Completion, Context, Error, ErrorKind, Refused, Request, Result};

const DEPTH: usize = 1024;
const JOBS_A_TURN: usize = 64;

static FULL: Cause =
    Cause::fixed(ErrorKind::Full, "the context's mailbox is full; wait for an earlier operation");
static GONE: Cause =
    Cause::fixed(ErrorKind::NotSent, "the context had gone, so the operation was not posted");
static LEFT: Cause = Cause::fixed(
    ErrorKind::OutcomeUnknown,
    "the context has gone; the operation may or may not have taken effect",
);

type Outcome = Result<Completion, Refused>;
type Post = dyn FnMut(&mut Context, Option<Buffer>) -> Result<Request, Refused> + Send;

struct Mailbox {
    jobs: ArrayQueue<Job>,
    /// At most one for each accepted operation.
    dropped: SegQueue<Dropped>,
    is_closed: AtomicBool,
    signal: Arc<Signal>,
}

impl Mailbox {
    fn empty_if_closed(&self) {
        fence(SeqCst);
        if self.is_closed.load(Relaxed) {
            while self.jobs.pop().is_some() || self.dropped.pop().is_some() {}
        }
    }
}

/// What a dropped [`Submitted`] leaves for the context to do.
enum Dropped {
    Posted(Request),
    Done(Completion),
}

#[derive(Default)]
struct Answer {
    request: Option<Request>,
    outcome: Option<Outcome>,
    waker: Option<Waker>,
    is_unwanted: bool,
}

/// The context's end of a [`Submitted`].
pub(super) struct Reply(Option<Arc<Mutex<Answer>>>);

impl Reply {
    /// Returns whom to wake, or the outcome if nobody wants it.
    fn give(&mut self, outcome: Outcome) -> (Option<Waker>, Option<Outcome>) {
        let Some(answer) = self.0.take() else { return (None, None) };
        let mut answer = lock(&answer);
        if answer.is_unwanted {
            return (None, Some(outcome));
        }
        answer.outcome = Some(outcome);
        (answer.waker.take(), None)
    }

    fn fail(&mut self, cause: &'static Cause, buffer: Option<Buffer>) {
        let (waker, _) = self.give(Err(Refused { error: Error::fixed(cause), buffer }));
        waker.into_iter().for_each(Waker::wake);
    }

    /// Returns whether the operation is still wanted.
    fn accept(&self, request: Request) -> bool {
        self.0.as_deref().map(lock).is_some_and(|mut answer| {
            answer.request = Some(request);
            !answer.is_unwanted
        })
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.fail(&LEFT, None);
    }
}

struct Job {
    post: Box<Post>,
    buffer: Option<Buffer>,
    reply: Reply,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.reply.fail(&GONE, self.buffer.take());
    }
}

/// The context's end of the mailbox.
pub(super) struct Desk {
    mailbox: Arc<Mailbox>,
    /// The oldest job, if the context was full or the turn was over.
    next: Option<Job>,
}

impl Desk {
    pub(super) fn new(signal: &Arc<Signal>) -> Self {
        let mailbox = Mailbox {
            jobs: ArrayQueue::new(DEPTH),
            dropped: SegQueue::new(),
            is_closed: AtomicBool::new(false),
            signal: Arc::clone(signal),
        };
        Self { mailbox: Arc::new(mailbox), next: None }
    }

    pub(super) fn handle(&self) -> Handle {
        Handle(Arc::clone(&self.mailbox))
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.next.is_some()
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        self.mailbox.is_closed.store(true, Relaxed);
        self.mailbox.empty_if_closed();
    }
}

impl State {
    /// Posts what handles have left. Returns whether anything came of it.
    #[inline(never)]
    pub(super) fn serve_desk(&mut self) -> bool {
        let Some(mut desk) = self.desk.take() else { return false };
        let mut served = 0;
        for _ in 0..desk.mailbox.dropped.len() {
            match desk.mailbox.dropped.pop() {
                Some(Dropped::Posted(request)) => _ = self.context.cancel(request),
                Some(Dropped::Done(done)) => self.orphan(done),
                None => break,
            }
        }
        while let Some(mut job) = desk.next.take().or_else(|| desk.mailbox.jobs.pop()) {
            if served == JOBS_A_TURN || !self.try_job(&mut job) {
                desk.next = Some(job);
                break;
            }
            served += 1;
        }
        self.desk = Some(desk);
        served > 0
    }

    /// Returns `false` if it must be tried again.
    fn try_job(&mut self, job: &mut Job) -> bool {
        let had_buffer = job.buffer.is_some();
        let posted = match (job.post)(&mut self.context, job.buffer.take()) {
            Err(refused) if refused.is_full() && refused.buffer.is_some() == had_buffer => {
                job.buffer = refused.buffer;
                return false;
            }
            posted => posted,
        };
        let reply = Reply(job.reply.0.take());
        let claimed = posted.and_then(|request| {
            let slot = self.claim(request).map_err(|error| Refused { error, buffer: None })?;
            Ok((request, slot))
        });
        match claimed {
            Err(refused) => self.answer(reply, Err(refused)),
            Ok((request, slot)) if matches!(self.slots[slot], Slot::Awaited(_)) => {
                if !reply.accept(request) {
                    self.context.cancel(request);
                }
                self.slots[slot] = Slot::Submitted(reply);
            }
            Ok((_, slot)) => {
                if let Slot::Done(done) = self.slots.remove(slot) {
                    self.answer(reply, Ok(done));
                }
            }
        }
        true
    }

    #[inline(never)]
    pub(super) fn answer(&mut self, mut reply: Reply, outcome: Outcome) {
        let (waker, unwanted) = reply.give(outcome);
        self.due.tasks.extend(waker);
        if let Some(Ok(done)) = unwanted {
            self.orphan(done);
        }
    }
}

/// Posts to a context from any thread, through a mailbox of 1,024 operations. It is from
/// [`AsyncContext::handle`](super::AsyncContext::handle).
///
/// The context's driver posts them in the order submitted, and waits while the context is full. Each costs
/// two allocations and a trip between threads, so a thread that has many should have a context.
#[derive(Clone)]
pub struct Handle(Arc<Mailbox>);

impl Handle {
    /// Has the context's thread do an [`AsyncContext::post`](super::AsyncContext::post). It is refused as
    /// [`Full`](ErrorKind::Full) if the mailbox is.
    pub fn post<E: Into<Error>>(
        &self,
        mut post: impl FnMut(&mut Context) -> Result<Request, E> + Send + 'static,
    ) -> Result<Submitted> {
        let post = move |context: &mut Context, _| {
            post(context).map_err(|error| Refused { error: error.into(), buffer: None })
        };
        Ok(self.submit(Box::new(post), None)?)
    }

    /// The same for [`AsyncContext::post_with`](super::AsyncContext::post_with).
    pub fn post_with(
        &self,
        buffer: impl Into<Buffer>,
        mut post: impl FnMut(&mut Context, Buffer) -> Result<Request, Refused> + Send + 'static,
    ) -> Result<Submitted, Refused> {
        let post = move |context: &mut Context, buffer: Option<Buffer>| {
            post(context, buffer.expect("a job is tried again only with its buffer"))
        };
        self.submit(Box::new(post), Some(buffer.into()))
    }

    fn submit(&self, post: Box<Post>, buffer: Option<Buffer>) -> Result<Submitted, Refused> {
        let answer = Arc::<Mutex<Answer>>::default();
        let job = Job { post, buffer, reply: Reply(Some(Arc::clone(&answer))) };
        if let Err(mut job) = self.0.jobs.push(job) {
            return Err(Refused { error: Error::fixed(&FULL), buffer: job.buffer.take() });
        }
        self.0.signal.nudge();
        self.0.empty_if_closed();
        Ok(Submitted { answer: Some(answer), mailbox: Arc::clone(&self.0) })
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("waiting", &self.0.jobs.len()).finish_non_exhaustive()
    }
}

/// The completion of an operation that went through a [`Handle`]: a `Send` future, or a blocking
/// [`wait`](Self::wait). Dropping it does what dropping an [`Operation`](super::Operation) does.
///
/// If the context goes first, it fails as [`NotSent`](ErrorKind::NotSent), with its buffer, or if it had been
/// posted, as [`OutcomeUnknown`](ErrorKind::OutcomeUnknown).
#[must_use = "dropping it cancels a receive"]
pub struct Submitted {
    /// Until the outcome is taken.
    answer: Option<Arc<Mutex<Answer>>>,
    mailbox: Arc<Mailbox>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Submitted {
    /// Sleeps until the operation ends. After [`TimedOut`](ErrorKind::TimedOut) it goes on, and can be
    /// waited for again. Do not call it on the context's own thread.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion, Refused> {
        thread_local!(static UNPARK: Waker = Arc::new(Unpark(thread::current())).into());
        let began = Instant::now();
        loop {
            if let Poll::Ready(outcome) = UNPARK.with(|waker| self.check(waker)) {
                return outcome;
            }
            let Some(left) = timeout.checked_sub(began.elapsed()) else {
                let text = format!(
                    "after {timeout:?}, a submitted operation has not ended; is its context's driver running?"
                );
                return Err(Refused { error: Error::new(ErrorKind::TimedOut, text), buffer: None });
            };
            thread::park_timeout(left);
        }
    }

    fn check(&mut self, waker: &Waker) -> Poll<Outcome> {
        let Some(mut answer) = self.answer.as_deref().map(lock) else {
            let error = Error::invalid("the operation's completion was taken already");
            return Poll::Ready(Err(Refused { error, buffer: None }));
        };
        let outcome = answer.outcome.take();
        let _old = outcome.is_none().then(|| answer.waker.replace(waker.clone()));
        drop(answer);
        self.answer.take_if(|_| outcome.is_some());
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Future for Submitted {
    type Output = Result<Completion, Refused>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        self.get_mut().check(task.waker())
    }
}

impl Drop for Submitted {
    fn drop(&mut self) {
        let Some(answer) = self.answer.take() else { return };
        let unwanted = Answer { is_unwanted: true, ..Answer::default() };
        let Answer { request, outcome, .. } = std::mem::replace(&mut *lock(&answer), unwanted);
        self.mailbox.dropped.push(match (outcome, request) {
            (Some(Ok(done)), _) if done.source.is_some() => Dropped::Done(done),
            (None, Some(request)) => Dropped::Posted(request),
            _ => return,
        });
        self.mailbox.signal.nudge();
        self.mailbox.empty_if_closed();
    }
}

impl fmt::Debug for Submitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submitted").finish_non_exhaustive()
    }
}
