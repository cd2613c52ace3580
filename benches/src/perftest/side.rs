//! One side's queue pairs and line, and the polling that notices a peer that is gone or stuck.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use weftline_topology::Placement;
use weftline_verbs::bare::{Harvest, Key, Pairs, Verb};

use super::line::{Line, SAME_FLAGS, Stir};

/// How many empty polls pass between two looks at the clock.
const POLLS_A_LOOK: u32 = 256;
/// The time between two looks at the line, and the longest sleep.
const TICK: Duration = Duration::from_millis(20);
/// How long the last packets may lag behind the peer's word that it has finished.
const GRACE: Duration = Duration::from_millis(400);

pub struct Side {
    pub pairs: Pairs,
    pub line: Line,
    /// How many requests have ended, and how many messages have come, at this size.
    pub completed: u64,
    pub received: u64,
    /// What the peer had done on the line, once nothing had moved for a while.
    pub stir: Stir,
    /// The peer's key for each queue pair.
    keys: Vec<Key>,
    placement: Placement,
    sleeps: bool,
    empty_polls: u32,
    has_moved: bool,
    /// The last look, and the last that found that something had moved.
    looked: Instant,
    moved: Instant,
    next_peek: Instant,
}

impl Side {
    pub fn new(pairs: Pairs, line: Line, placement: Placement, sleeps: bool) -> Self {
        let now = Instant::now();
        Self {
            pairs,
            line,
            completed: 0,
            received: 0,
            stir: Stir::Nothing,
            keys: Vec::new(),
            placement,
            sleeps,
            empty_polls: 0,
            has_moved: true,
            looked: now,
            moved: now,
            next_peek: now,
        }
    }

    /// Trades a key for each of the first `count` queue pairs. Those seen before must not differ.
    pub fn trade_keys(&mut self, count: usize) -> Result<()> {
        for pair in 0..count {
            let theirs = if self.keys.is_empty() && !self.line.is_client {
                let theirs = self.line.hear_key()?;
                self.pairs.face(&theirs)?;
                self.line.tell_key(&self.pairs.key(pair)).map(|()| theirs)?
            } else {
                self.line.keys(&self.pairs.key(pair))?
            };
            let known = self.keys.iter().position(|key| key.number == theirs.number);
            ensure!(
                known == (pair < self.keys.len()).then_some(pair),
                "{} has another number of queue pairs, or another test; give both sides the same \
                 test and -q",
                self.line.peer
            );
            self.keys.extend(known.is_none().then_some(theirs));
        }
        self.stir = Stir::Nothing;
        self.note_progress();
        Ok(())
    }

    /// Waits until the peer has come this far too.
    pub fn barrier(&mut self) -> Result<()> {
        self.trade_keys(1)
    }

    pub fn connect(&mut self) -> Result<()> {
        let peer = &self.line.peer;
        // perftest offers one read in the tests that make none.
        let fetches = [Verb::Read, Verb::FetchAdd, Verb::CompareSwap];
        ensure!(
            self.keys[0].reads <= 1 || fetches.contains(&self.pairs.layout().verb),
            "{peer} runs a read or an atomic test; name the same test on both sides"
        );
        let connected =
            self.keys.iter().enumerate().try_for_each(|(pair, key)| self.pairs.connect(pair, key));
        connected.map_err(|error| anyhow!("cannot connect to {peer}: {error}"))
    }

    /// Starts the wait for a stall afresh.
    #[inline]
    pub fn note_progress(&mut self) {
        self.has_moved = true;
    }

    /// Polls once, and returns whether anything came. It fails if nothing has for the timeout.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        let polled = if self.sleeps { self.pairs.poll_or_sleep(TICK) } else { self.pairs.poll() };
        match polled {
            Ok(Harvest { completed: 0, received: 0, .. }) => {
                self.empty_polls = self.empty_polls.wrapping_add(1);
                if self.sleeps || self.empty_polls.is_multiple_of(POLLS_A_LOOK) {
                    self.look()?;
                }
                Ok(false)
            }
            Ok(Harvest { completed, received, odd_len: None }) => {
                self.completed += completed;
                self.received += received;
                self.note_progress();
                Ok(true)
            }
            Ok(Harvest { odd_len: Some(len), .. }) => {
                bail!(
                    "{} sent a message of {len} bytes; give both sides the same -s",
                    self.line.peer
                )
            }
            Err(error) => Err(self.explain(error)),
        }
    }

    #[cold]
    pub fn explain(&self, error: weftline_verbs::Error) -> anyhow::Error {
        match self.line.stir() {
            Stir::Gone => self.line.gone(),
            _ => anyhow!("RDMA with {} failed: {error}; {}", self.line.peer, self.remedy()),
        }
    }

    #[cold]
    fn look(&mut self) -> Result<()> {
        self.looked = Instant::now();
        if std::mem::take(&mut self.has_moved) {
            self.moved = self.looked;
        }
        if self.placement.is_crowded() {
            std::thread::yield_now();
        }
        let quiet = self.looked - self.moved;
        if quiet > GRACE.min(self.line.timeout / 2) && self.looked >= self.next_peek {
            (self.stir, self.next_peek) = (self.line.stir(), self.looked + TICK);
        }
        ensure!(quiet < self.line.timeout, self.stalled());
        Ok(())
    }

    /// Fails if the peer has left. This is for a busy side, since datagrams leave all the same.
    #[inline]
    pub fn check_line(&mut self, now: Instant) -> Result<()> {
        if now >= self.next_peek {
            self.next_peek = now + 10 * TICK;
            ensure!(self.line.stir() != Stir::Gone, self.line.gone());
        }
        Ok(())
    }

    /// If `deadline` had passed at the last look, how long before it something last moved.
    #[inline]
    pub fn overdue(&self, deadline: Instant) -> Option<Duration> {
        (self.looked >= deadline && !self.has_moved).then(|| deadline - self.moved.min(deadline))
    }

    pub fn stalled(&self) -> anyhow::Error {
        let (peer, quiet) = (&self.line.peer, self.looked - self.moved);
        anyhow!("nothing came from {peer} for {quiet:.1?}; {}, or raise --timeout", self.remedy())
    }

    fn remedy(&self) -> String {
        let from = self.pairs.gid().map(|it| format!(" from GID {} ({})", it.index, it.address()));
        format!("check the RDMA path{}, and {SAME_FLAGS}", from.unwrap_or_default())
    }
}
