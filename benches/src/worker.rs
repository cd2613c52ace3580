//! A pinned thread's share of a run: its context, its partner on the other side, and its seat.
//!
//! A worker never times a wait. It counts its progress, and the conductor stops it if neither side
//! makes any.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use weftline::{Builder, Context, Io, IoInfo, LinkInfo, Peer, Stop, Target};

use crate::channel::Event;
use crate::loops::datagram::{self, Path};
use crate::measure::{Record, Tally};
use crate::pattern::Pattern;
use crate::plan::{Plan, Step};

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
    lifted: AtomicBool,
    note: Mutex<Note>,
}

impl Seat {
    /// A number that changes as the worker gets on.
    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }

    /// Lets the worker past its barrier.
    pub fn lift(&self, note: Note) {
        *self.note.lock().unwrap_or_else(PoisonError::into_inner) = note;
        self.lifted.store(true, Ordering::Release);
    }
}

/// What all the workers of one side are given.
pub struct Job {
    pub is_client: bool,
    pub peer: Peer,
    pub steps: Vec<Step>,
    /// With `--unreliable`, what to open, and the plan to fit to it.
    pub datagrams: Option<(Builder, Plan)>,
    pub timeout: Duration,
    pub seats: Vec<Seat>,
    pub events: SyncSender<Event>,
}

/// One thread of one side.
pub struct Worker<'a> {
    pub context: &'a mut Context,
    /// The context with the same index on the other side.
    pub partner: Target,
    job: &'a Job,
    seat: &'a Seat,
    stop: &'a Stop,
}

impl<'a> Worker<'a> {
    /// The whole life of a thread.
    pub fn run(context: &'a mut Context, stop: &'a Stop, job: &'a Job) {
        let (partner, seat) = (job.peer.context(context.index()), &job.seats[context.index()]);
        let mut worker = Self { context, partner, job, seat, stop };
        let steps = std::panic::AssertUnwindSafe(|| worker.run_steps());
        let result = std::panic::catch_unwind(steps).unwrap_or_else(|_| bail!("a thread panicked"));
        worker.tell(News::Ended(result));
        // The link stays up until the peer has been told how this side ended.
        while worker.poll().is_ok() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn run_steps(&mut self) -> Result<()> {
        let job = self.job;
        if let Some((settings, plan)) = &job.datagrams {
            return datagram::run(self, job, settings, plan);
        }
        self.context.start_connect(self.partner)?;
        let link = self.wait(|worker| Ok(worker.context.link(worker.partner)?))?;
        let io = self.context.io().cloned();
        let theirs = self.barrier(io.as_ref().map(|info| info.io.to_string()))?;
        let partner_io =
            [Io::IoUring, Io::Epoll].into_iter().find(|io| Some(io.to_string()) == theirs);
        self.tell(News::Linked(Route { link, io, partner_io }));
        for step in &self.job.steps {
            if self.job.is_client {
                let record = (step.test.client)(self, step)?;
                self.tell(News::Measured(record, None));
            } else {
                (step.test.server)(self, step)?;
            }
        }
        self.barrier(None).map(drop)
    }

    /// Passes news to the conductor.
    pub fn tell(&self, news: News) {
        // Without a conductor the run is over, and the next poll says so.
        let _ = self.job.events.send(Event::Worker(self.context.index(), news));
    }

    /// Polls once, and returns whether a completion is ready. It fails when the run is called off.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        if self.stop.is_raised() {
            return stopped();
        }
        Ok(self.context.poll() > 0)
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
            if start.elapsed() >= delay {
                return Ok(());
            }
            self.poll()?;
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
        self.pattern(step, self.job.is_client)
    }

    /// With `--verify` or `--touch`, the pattern of the bytes that its partner provides.
    pub fn partner_pattern(&self, step: &Step) -> Option<Pattern> {
        self.pattern(step, !self.job.is_client)
    }

    fn pattern(&self, step: &Step, from_client: bool) -> Option<Pattern> {
        let checked = || Pattern::new(from_client, self.context.index(), step.size);
        step.verify.then(checked).or(step.manner.touch.then(|| Pattern::plain(step.size)))
    }
}

#[cold]
fn stopped() -> Result<bool> {
    bail!("the run was called off")
}
