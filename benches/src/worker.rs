//! A pinned thread's share of a run: its context, its partner on the other side, and its seat.
//!
//! A worker never times a wait. It counts its progress, and the conductor stops it if neither side
//! makes any.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use weftline::{
    Builder, Context, Endpoint, Io, IoInfo, LinkInfo, Memory, Peer, Stop, Target, Waker,
};

use crate::channel::Event;
use crate::gpu::Gpu;
use crate::loops::datagram::{self, Path};
use crate::loops::fan::Fan;
use crate::measure::{Record, Tally};
use crate::pattern::Pattern;
use crate::plan::{Plan, Step};

/// With `-e`, the longest sleep.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// What a worker hands its partner at a barrier, such as a window's key.
pub type Note = Option<String>;

/// How a worker reaches its partner.
#[derive(Clone)]
pub struct Route {
    pub link: LinkInfo,
    /// What each end's TCP runs on, whether or not the link uses it.
    pub io: Option<IoInfo>,
    pub partner_io: Option<Io>,
}

/// What a worker tells the conductor.
pub enum News {
    Linked(Route),
    /// In place of a link, datagrams. These are the steps that fit them.
    Opened(Path, Vec<Step>),
    Arrived(Note),
    Measured(Record, Option<Tally>),
    Ended(Result<()>),
}

/// What a worker shares with the conductor, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Seat {
    progress: AtomicU64,
    /// How much of this size is done, in thousandths.
    done: AtomicU32,
    lifted: AtomicBool,
    ending: AtomicBool,
    note: Mutex<Note>,
    waker: OnceLock<Waker>,
}

impl Seat {
    /// A number that changes as the worker gets on.
    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }

    /// How much of this size is done, in thousandths.
    pub fn done(&self) -> u32 {
        self.done.load(Ordering::Relaxed)
    }

    /// Lets the worker past its barrier. If the run is `ending`, it starts no further size.
    pub fn lift(&self, note: Note, ending: bool) {
        *self.note.lock().unwrap_or_else(PoisonError::into_inner) = note;
        self.ending.store(ending, Ordering::Relaxed);
        self.lifted.store(true, Ordering::Release);
        if let Some(waker) = self.waker.get() {
            waker.wake();
        }
    }
}

/// What all the workers of one side are given.
pub struct Job {
    /// Whether this side runs the client's loops, as the server does with `--reversed`.
    pub leads: bool,
    pub peer: Peer,
    /// With `-b` or `-q`, it has the contexts of every link but each thread's first.
    pub annex: Option<Endpoint>,
    pub gpu: Option<Gpu>,
    /// Whether a poll with nothing to do sleeps.
    pub sleeps: bool,
    pub steps: Vec<Step>,
    /// With `--unreliable`, what to open, and the plan to fit to it.
    pub datagrams: Option<(Builder, Plan)>,
    pub timeout: Duration,
    pub seats: Vec<Seat>,
    pub events: SyncSender<Event>,
}

/// A thread's place in its job, which all of its links share.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    job: &'a Job,
    index: usize,
    seat: &'a Seat,
    stop: &'a Stop,
}

impl<'a> Post<'a> {
    /// The thread at work on one link. Each of its polls also calls `aside`.
    #[inline]
    pub fn worker(
        self,
        context: &'a mut Context,
        partner: Target,
        aside: Option<Aside<'a>>,
    ) -> Worker<'a> {
        let Self { job, index, seat, stop } = self;
        let is_plain = aside.is_none() && !job.sleeps;
        Worker { context, partner, job, index, seat, stop, aside, is_plain }
    }

    /// Passes news to the conductor.
    pub fn tell(self, news: News) {
        // Without a conductor the run is over, and the next poll says so.
        let _ = self.job.events.send(Event::Worker(self.index, news));
    }

    /// Shows how much of this size is done, from 0 to 1.
    #[inline]
    pub fn show(self, done: f64) {
        self.seat.done.store((done.min(1.0) * 1e3) as u32, Ordering::Relaxed);
    }

    pub fn leads(self) -> bool {
        self.job.leads
    }

    #[inline]
    pub fn is_lifted(self) -> bool {
        self.seat.lifted.load(Ordering::Acquire)
    }

    /// Whether both sides knew of a Ctrl-C by the last barrier.
    pub fn is_ending(self) -> bool {
        self.seat.ending.load(Ordering::Relaxed)
    }
}

type Aside<'a> = &'a dyn Fn() -> Result<()>;

/// One thread of one side, at work on one link.
pub struct Worker<'a> {
    pub context: &'a mut Context,
    /// The context with the same index on the other side.
    pub partner: Target,
    job: &'a Job,
    index: usize,
    seat: &'a Seat,
    stop: &'a Stop,
    aside: Option<Aside<'a>>,
    /// Whether a poll is just the context's.
    is_plain: bool,
}

impl<'a> Worker<'a> {
    /// The whole life of a thread.
    pub fn run(context: &'a mut Context, stop: &'a Stop, job: &'a Job) {
        let (index, mut others) = (context.index(), Vec::new());
        let post = Post { job, index, seat: &job.seats[index], stop };
        if job.sleeps {
            post.seat.waker.get_or_init(|| context.waker());
        }
        let mut worker = post.worker(context, job.peer.context(index), None);
        let steps = std::panic::AssertUnwindSafe(|| worker.run_steps(&mut others));
        let result = std::panic::catch_unwind(steps).unwrap_or_else(|_| bail!("a thread panicked"));
        let failed = result.is_err();
        post.tell(News::Ended(result));
        // The links stay up until the peer has been told how this side ended.
        while worker.poll().is_ok() {
            others.iter_mut().for_each(|(context, _)| _ = context.poll());
            std::thread::sleep(Duration::from_millis(1));
        }
        if let Some((context, partner)) = others.first().filter(|_| failed) {
            // Or else each context would linger over what a stopped peer has not taken.
            let _ = context.endpoint().remove(partner.peer());
        }
    }

    fn run_steps(&mut self, others: &mut Vec<(Context, Target)>) -> Result<()> {
        let (job, post) = (self.job, self.post());
        if let Some((settings, plan)) = &job.datagrams {
            return datagram::run(self, job, settings, plan);
        }
        let link = self.connect()?;
        let io = self.context.io().cloned();
        let theirs = self.barrier(io.as_ref().map(|info| info.io.to_string()))?;
        let partner_io =
            [Io::IoUring, Io::Epoll].into_iter().find(|io| Some(io.to_string()) == theirs);
        if let Some(annex) = &job.annex {
            self.connect_others(annex, &link, others)?;
        }
        self.tell(News::Linked(Route { link, io, partner_io }));
        for step in &job.steps {
            let record = if !others.is_empty() {
                Fan::new(self, others).run(step)?
            } else if job.leads {
                Some((step.test.client)(self, step)?)
            } else {
                (step.test.server)(self, step).map(|()| None)?
            };
            record.into_iter().for_each(|record| post.tell(News::Measured(record, None)));
            Fan::new(self, others).barrier(None)?;
            if post.is_ending() {
                break;
            }
        }
        Ok(())
    }

    fn connect(&mut self) -> Result<LinkInfo> {
        self.context.start_connect(self.partner)?;
        self.wait(|worker| Ok(worker.context.link(worker.partner)?))
    }

    /// Makes this thread's other links, which must be like its `first`.
    fn connect_others(
        &mut self,
        annex: &Endpoint,
        first: &LinkInfo,
        others: &mut Vec<(Context, Target)>,
    ) -> Result<()> {
        let count = annex.contexts() / self.job.seats.len();
        let address = self.barrier(Some(annex.address().to_string()))?;
        let peer = annex.insert(&address.context("no address came")?.parse()?)?;
        for index in self.index * count..(self.index + 1) * count {
            others.push((annex.token(index)?.open()?, peer.context(index)));
            self.progressed();
        }
        let fan = Fan::new(self, others);
        fan.barrier(None)?;
        for lane in 1..=count {
            let link = fan.on(lane, true, |worker| worker.connect())?;
            ensure!(
                (link.transport, link.kind) == (first.transport, first.kind),
                "the links took different transports; require one with --transport or -c"
            );
        }
        Ok(())
    }

    #[inline]
    pub fn post(&self) -> Post<'a> {
        Post { job: self.job, index: self.index, seat: self.seat, stop: self.stop }
    }

    /// Passes news to the conductor.
    pub fn tell(&self, news: News) {
        self.post().tell(news);
    }

    /// Shows how much of this size is done, from 0 to 1.
    #[inline]
    pub fn show(&self, done: f64) {
        self.post().show(done);
    }

    pub fn has_device(&self) -> bool {
        self.job.gpu.is_some()
    }

    /// With `--use_cuda`, memory in the GPU.
    pub fn device_memory(&self, len: usize) -> Result<Option<Memory>> {
        self.job.gpu.map(|gpu| gpu.memory(len)).transpose()
    }

    /// Polls once, and returns whether a completion is ready. It fails when the run is called off.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        self.poll_within(LONGEST_SLEEP)
    }

    /// The same, which with `-e` sleeps for no more than `limit`.
    #[inline]
    pub fn poll_within(&mut self, limit: Duration) -> Result<bool> {
        if self.stop.is_raised() || !self.is_plain {
            return self.poll_apart(limit);
        }
        Ok(self.context.poll() > 0)
    }

    #[cold]
    fn poll_apart(&mut self, limit: Duration) -> Result<bool> {
        ensure!(!self.stop.is_raised(), "the run was called off");
        self.aside.map_or(Ok(()), |aside| aside())?;
        let sleeps = self.job.sleeps && !limit.is_zero();
        Ok(if sleeps { self.context.idle(limit.min(LONGEST_SLEEP)) } else { self.context.poll() }
            > 0)
    }

    /// Polls until `check` finds something, which counts as progress.
    #[inline]
    pub fn wait<T>(&mut self, mut check: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        loop {
            if let Some(found) = check(self)? {
                self.progressed();
                return Ok(found);
            }
            self.poll()?;
        }
    }

    /// Polls for `delay`, if there is one, and takes nothing. That is no stall, however long.
    #[inline]
    pub fn dawdle(&mut self, delay: Option<Duration>) -> Result<()> {
        delay.map_or(Ok(()), |delay| self.poll_for(delay))
    }

    #[cold]
    fn poll_for(&mut self, delay: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            self.progressed();
            let Some(left) = delay.checked_sub(start.elapsed()) else { return Ok(()) };
            self.poll_within(left)?;
        }
    }

    /// Shows the conductor that this side is getting on.
    #[inline]
    pub fn progressed(&self) {
        self.seat.progress.store(self.seat.progress().wrapping_add(1), Ordering::Relaxed);
    }

    /// Polls until every worker of both sides has reached the barrier. Returns the partner's note.
    pub fn barrier(&mut self, note: Note) -> Result<Note> {
        self.arrive(note);
        while !self.is_lifted() {
            self.poll()?;
            // The conductor may need this core to lift it.
            std::thread::yield_now();
        }
        Ok(self.seat.note.lock().unwrap_or_else(PoisonError::into_inner).take())
    }

    /// Reaches a barrier without waiting. A server does so, and serves until it is lifted.
    pub fn arrive(&self, note: Note) {
        self.seat.lifted.store(false, Ordering::Relaxed);
        self.tell(News::Arrived(note));
    }

    /// Whether everyone has reached the barrier that this worker last reached.
    #[inline]
    pub fn is_lifted(&self) -> bool {
        self.seat.lifted.load(Ordering::Acquire)
    }

    /// How long the peer may take over anything.
    pub fn timeout(&self) -> Duration {
        self.job.timeout
    }

    /// With `--verify` or `--touch`, the pattern of the bytes that this worker provides.
    pub fn own_pattern(&self, step: &Step) -> Option<Pattern> {
        self.pattern(step, self.job.leads)
    }

    /// With `--verify` or `--touch`, the pattern of the bytes that its partner provides.
    pub fn partner_pattern(&self, step: &Step) -> Option<Pattern> {
        self.pattern(step, !self.job.leads)
    }

    fn pattern(&self, step: &Step, from_client: bool) -> Option<Pattern> {
        let checked = || Pattern::new(from_client, self.context.index(), step.size);
        step.verify.then(checked).or(step.manner.touch.then(|| Pattern::plain(step.size)))
    }
}
