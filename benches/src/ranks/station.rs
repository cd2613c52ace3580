//! One rank's poll loop. Whatever it waits for, it takes data, answers pings and confirms streams.
//!
//! A rank waits for others' work as long as that takes, since the group names one that dies or stops.
//! Only a rank that has work of its own declares a stall.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use weftline::{Buffer, Completion, Context, Event, Group, LinkInfo, Peer};

use super::signal::{self, DATA_FILTER, Word};
use crate::loops::sender::was_injected;
use crate::pattern::Pattern;
use crate::plan::Step;

/// The receives that stay posted for words, and the longest text of a failure.
const WORD_DEPTH: usize = 32;
const WORD_LEN: usize = 1024;
/// The bytes of every other word, and so of a ping.
pub const PING_LEN: usize = 2;
const POLLS_A_LOOK: u32 = 256;
const SPINS_BEFORE_YIELD: u32 = 128;
const NAP: Duration = Duration::from_millis(1);
/// How long a rank that fails listens for the cause. Until then it does not exit, and so cannot be
/// taken for the cause itself.
const INQUEST: Duration = Duration::from_millis(200);
/// A stall is declared this much after the timeout, since a silent rank is the better explanation.
const STALL_MARGIN: Duration = Duration::from_secs(1);

/// How a rank waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// It is being timed, or serves one that is. It spins, and then yields.
    Eager,
    /// It has no part in what is measured, and sleeps between polls.
    Drowsy,
}

/// What is known of another rank.
#[derive(Clone, Default)]
pub struct Neighbour {
    pub sent: u64,
    pub in_flight: usize,
    /// Whether it has yet to confirm a stream.
    pub owes: bool,
    pub received: u64,
    /// How many it says that it has sent.
    awaited: Option<u64>,
    is_linked: bool,
}

/// One rank.
pub struct Station {
    pub context: Context,
    pub group: Group,
    pub step: Step,
    pub peers: Vec<Peer>,
    pub neighbours: Vec<Neighbour>,
    /// The send buffers that are not in flight, with `--verify`.
    pub spare: Vec<Buffer>,
    /// What had come from each rank when the first stream to this one ended.
    pub at_first_end: Option<Vec<u64>>,
    pub pongs: u64,
    pub turns: u64,
    /// Whether the last gathering is over, after which the other ranks may be gone.
    pub has_finished: bool,
    arrivals: usize,
    goes: u64,
    /// Words that found the engine full.
    outbox: VecDeque<(usize, Word, u64)>,
    timeout: Duration,
    polls: u32,
    idle_polls: u32,
    progress: u64,
    /// The progress at the last look, and when it last changed.
    last_progress: (u64, Instant),
    /// The first failure that another rank told of.
    rumour: Option<String>,
}

impl Station {
    pub fn open(group: Group, mut context: Context, step: Step, timeout: Duration) -> Result<Self> {
        for _ in 0..WORD_DEPTH {
            context.recv(Word::FILTER, vec![0; WORD_LEN]).user(1).post()?;
        }
        Ok(Self {
            peers: (0..group.size()).map(|rank| group.peer(rank)).collect(),
            neighbours: vec![Neighbour::default(); group.size()],
            context,
            group,
            step,
            spare: Vec::new(),
            at_first_end: None,
            pongs: 0,
            turns: 0,
            has_finished: false,
            arrivals: 0,
            goes: 0,
            outbox: VecDeque::new(),
            timeout,
            polls: 0,
            idle_polls: 0,
            progress: 0,
            last_progress: (0, Instant::now()),
            rumour: None,
        })
    }

    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// Every rank but this one, starting with the next.
    pub fn others(&self) -> Vec<usize> {
        (self.rank() + 1..self.peers.len()).chain(0..self.rank()).collect()
    }

    /// Posts the receives for data, which all senders share.
    pub fn listen(&mut self) -> Result<()> {
        let pool = self.context.pool(self.step.rx_depth, self.step.size)?;
        while let Some(buffer) = pool.take() {
            self.context.recv(DATA_FILTER, buffer).post()?;
        }
        Ok(())
    }

    /// Makes the links to `ranks`.
    pub fn connect(&mut self, ranks: &[usize]) -> Result<Vec<LinkInfo>> {
        ranks.iter().try_for_each(|&rank| self.context.start_connect(self.peers[rank]))?;
        let await_link = |&rank: &usize| loop {
            let link = self.context.link(self.peers[rank]);
            if let Some(link) = link.with_context(|| format!("cannot reach rank {rank}"))? {
                self.neighbours[rank].is_linked = true;
                return Ok(link);
            }
            self.poll(Pace::Drowsy)?;
        };
        ranks.iter().map(await_link).collect()
    }

    /// Sends a word, now or as soon as there is room.
    #[inline]
    pub fn say(&mut self, to: usize, word: Word, number: u64) -> Result<()> {
        if !self.try_say(to, word, number)? {
            self.outbox.push_back((to, word, number));
        }
        Ok(())
    }

    #[inline]
    fn try_say(&mut self, to: usize, word: Word, number: u64) -> Result<bool> {
        let tag = word.tag(self.rank(), number);
        let send = self.context.inject(self.peers[to], &[0; PING_LEN]).tag(tag).user(to as u64);
        was_injected(send.post()).with_context(|| format!("cannot send to rank {to}"))
    }

    /// Waits until every rank is here. Rank 0 gets the time at which they were, which is before any
    /// goes on.
    pub fn meet(&mut self, pace: Pace) -> Result<Instant> {
        let (goes, others) = (self.goes, self.peers.len() - 1);
        if self.rank() != 0 {
            self.say(0, Word::Arrived, 0)?;
            while self.goes == goes {
                self.poll(pace)?;
            }
            return Ok(Instant::now());
        }
        while self.arrivals < others {
            self.poll(pace)?;
        }
        let now = Instant::now();
        self.arrivals -= others;
        (1..=others).try_for_each(|rank| self.say(rank, Word::Go, 0))?;
        while !self.outbox.is_empty() {
            self.poll(Pace::Eager)?;
        }
        self.context.submit();
        Ok(now)
    }

    /// Meets the others, and returns what each brought.
    pub fn gather<T>(&mut self, ours: &T) -> Result<Vec<T>>
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
    {
        self.meet(Pace::Drowsy)?;
        let all = self.group.all_gather(&mut self.context, &serde_json::to_vec(ours)?)?;
        let parse = |(rank, bytes): (usize, &Vec<u8>)| {
            serde_json::from_slice(bytes)
                .with_context(|| format!("rank {rank} makes no sense; run one version of weft"))
        };
        all.iter().enumerate().map(parse).collect()
    }

    /// Polls until `partner` has brought `is_done` about.
    #[inline]
    pub fn wait_for(&mut self, partner: usize, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        self.progressed();
        while !is_done(self) {
            self.poll_for(|_| partner)?;
        }
        Ok(())
    }

    /// Polls once, on work that must get on. If it has not, `culprit` is the rank that holds it up.
    #[inline]
    pub fn poll_for(&mut self, culprit: impl FnOnce(&Self) -> usize) -> Result<()> {
        if self.poll(Pace::Eager)? && self.last_progress.1.elapsed() > self.timeout + STALL_MARGIN {
            bail!(
                "nothing has moved between ranks {} and {} for {:?}; check their link, or raise --timeout",
                self.rank(),
                culprit(self),
                self.timeout
            );
        }
        Ok(())
    }

    #[inline]
    pub fn progressed(&mut self) {
        self.progress += 1;
    }

    /// Polls once. Returns whether it also looked for losses and progress.
    #[inline]
    fn poll(&mut self, pace: Pace) -> Result<bool> {
        if self.context.poll() > 0 {
            self.idle_polls = 0;
            self.take_all()?;
        } else if pace == Pace::Drowsy {
            std::thread::sleep(NAP);
        } else if self.idle_polls < SPINS_BEFORE_YIELD {
            self.idle_polls += 1;
        } else {
            std::thread::yield_now();
        }
        for _ in 0..self.outbox.len() {
            let (to, word, number) = self.outbox.pop_front().expect("it has that many");
            self.say(to, word, number)?;
        }
        self.polls = self.polls.wrapping_add(1);
        // A nap or a yield may take long, so it looks after each.
        let looks = pace == Pace::Drowsy
            || self.idle_polls == SPINS_BEFORE_YIELD
            || self.polls.is_multiple_of(POLLS_A_LOOK);
        if looks {
            self.look()?;
        }
        Ok(looks)
    }

    #[inline]
    fn take_all(&mut self) -> Result<()> {
        while let Some(done) = self.context.take_tx() {
            let to = done.user as usize;
            done.result.with_context(|| format!("cannot send to rank {to}"))?;
            self.neighbours[to].in_flight -= 1;
            self.spare.extend(done.buffer);
            self.progressed();
        }
        // A receive that is posted again may complete at once, so the number is bounded.
        for _ in 0..self.step.rx_depth + WORD_DEPTH {
            let Some(done) = self.context.take_rx() else { break };
            self.receive(done)?;
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, done: Completion) -> Result<()> {
        done.result?;
        let (tag, buffer) = done.tag.zip(done.buffer).expect("a tagged receive has both");
        let (from, number) = signal::unpack(tag);
        let (rank, size) = (self.rank(), self.step.size);
        let neighbour = self.neighbours.get_mut(from).context("a message came from no rank")?;
        if done.user == 0 {
            ensure!(done.len == size, "rank {from} sent {} bytes, not {size}", done.len);
            if self.step.verify {
                let checked = Pattern::between(from, rank, size).check(number, &buffer);
                checked.with_context(|| format!("from rank {from} to rank {rank}"))?;
            }
            neighbour.received += 1;
            self.progressed();
            self.context.recv(DATA_FILTER, buffer).post()?;
            return self.confirm(from);
        }
        let word = Word::of(tag).with_context(|| format!("rank {from} makes no sense"))?;
        self.hear(from, word, number, &buffer[..done.len])?;
        self.context.recv(Word::FILTER, buffer).user(1).post()?;
        Ok(())
    }

    #[inline]
    fn hear(&mut self, from: usize, word: Word, number: u64, text: &[u8]) -> Result<()> {
        match word {
            Word::Sent => {
                self.neighbours[from].awaited = Some(number);
                self.confirm(from)?;
            }
            Word::Confirmed => self.neighbours[from].owes = false,
            Word::Ping => self.say(from, Word::Pong, 0)?,
            Word::Pong => self.pongs += 1,
            Word::Turn => self.turns += 1,
            Word::Arrived => self.arrivals += 1,
            Word::Go => self.goes += 1,
            Word::Failed => {
                self.rumour.get_or_insert_with(|| String::from_utf8_lossy(text).into_owned());
                bail!("rank {from} failed");
            }
        }
        self.progressed();
        Ok(())
    }

    /// Tells a sender if the last of its messages has come.
    #[inline]
    fn confirm(&mut self, from: usize) -> Result<()> {
        let Neighbour { awaited, received, .. } = &mut self.neighbours[from];
        if awaited.take_if(|sent| *sent == signal::wrap(*received)).is_none() {
            return Ok(());
        }
        let counts = || self.neighbours.iter().map(|it| it.received).collect();
        self.at_first_end.get_or_insert_with(counts);
        self.say(from, Word::Confirmed, 0)
    }

    /// Fails if a rank or a link is lost, and notes the time of any progress.
    fn look(&mut self) -> Result<()> {
        self.group.check()?;
        while let Some(event) = self.context.take_event() {
            let (peer, cause) = match event {
                Event::PeerLost { peer, cause, .. } => (peer, cause),
                Event::LinkLost { target, cause, .. } => (target.peer(), cause),
                _ => continue,
            };
            if let Some(rank) = self.group.rank_of(peer) {
                bail!("its link to rank {rank} is lost: {cause}");
            }
        }
        if self.last_progress.0 != self.progress {
            self.last_progress = (self.progress, Instant::now());
        }
        Ok(())
    }

    /// Finds the first cause of a failure here, and tells the ranks that this one has links to.
    pub fn fail(&mut self, error: anyhow::Error) -> anyhow::Error {
        let start = Instant::now();
        while self.rumour.is_none() && start.elapsed() < INQUEST {
            self.context.poll();
            // Each failed operation ends a call, and is only a consequence.
            if self.take_all().is_ok() {
                std::thread::sleep(NAP);
            }
        }
        let text = self.rumour.take().or(self.group.check().err().map(|loss| loss.to_string()));
        let text = text.unwrap_or_else(|| format!("rank {} failed: {error:#}", self.rank()));
        let (tag, bytes) = (Word::Failed.tag(self.rank(), 0), text.as_bytes());
        for (&peer, _) in self.peers.iter().zip(&self.neighbours).filter(|(_, it)| it.is_linked) {
            let _ = self.context.inject(peer, &bytes[..bytes.len().min(WORD_LEN)]).tag(tag).post();
        }
        anyhow!(text)
    }
}
