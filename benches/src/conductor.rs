//! The main thread's part in a run: barriers, results, errors, and the watch for a stall.
//!
//! It sleeps between events, so it takes next to nothing from the cores that poll.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::channel::{Channel, Event, Message};
use crate::interrupt::{self, Cut};
use crate::loops::datagram::Path;
use crate::measure::{self, Record, Row, Tally};
use crate::plan::Step;
use crate::report::{Progress, Report};
use crate::worker::{Job, News, Note, Route, Seat};

/// The engine gives up on a link after the same timeout, and knows the cause better.
const LINK_GRACE: Duration = Duration::from_millis(500);

/// The most rows that one direction of `-b` may be ahead of the other.
const MAX_ROWS_AHEAD: usize = 64;

/// Leads one side's workers through their job.
pub struct Conductor<'a> {
    channel: &'a mut Channel,
    report: &'a mut Report,
    job: &'a Job,
    /// The job's, less those that do not fit a datagram.
    steps: Vec<Step>,
    links: Vec<(usize, Route)>,
    paths: Vec<(usize, Path)>,
    /// The notes of our workers that are at the barrier.
    arrived: Vec<(usize, Note)>,
    /// The peer's notes, once all of its workers are.
    peer_arrived: Option<Vec<Note>>,
    /// Whether this side has told of a Ctrl-C, and whether the peer has.
    told_of_cut: [bool; 2],
    /// Whether either did so before it reached this barrier, which both sides therefore know.
    ending: bool,
    /// Each thread's records that are in no row yet.
    records: Vec<VecDeque<Record>>,
    /// With `-b`, our rows and the peer's that wait for each other.
    halves: [VecDeque<Row>; 2],
    /// How many rows this side has measured, and how many the peer has sent.
    counts: [usize; 2],
    progress: Progress,
    tallies: Vec<Tally>,
    rows: usize,
    ended: usize,
    peer_done: bool,
}

impl<'a> Conductor<'a> {
    pub fn new(channel: &'a mut Channel, report: &'a mut Report, job: &'a Job) -> Self {
        let records = job.seats.iter().map(|_| VecDeque::new()).collect();
        let progress = Progress::new(report.is_printed() && job.leads, &job.steps[0]);
        let (told_of_cut, ending, halves, counts) = Default::default();
        let (links, arrived, peer_arrived, rows, ended, peer_done) = Default::default();
        let (steps, paths, tallies) = (job.steps.clone(), Vec::new(), Vec::new());
        Self {
            channel,
            report,
            job,
            steps,
            paths,
            tallies,
            links,
            arrived,
            peer_arrived,
            records,
            told_of_cut,
            ending,
            halves,
            counts,
            progress,
            rows,
            ended,
            peer_done,
        }
    }

    /// Returns when both sides are done, or either has failed. Every `tick` it tells the peer if
    /// this side has made progress, since the target of RMA cannot see that for itself.
    pub fn run(mut self, tick: Duration) -> Result<()> {
        let timeout = self.job.timeout;
        let (mut looked, mut progress) = (Instant::now(), 0);
        let mut deadline = looked + timeout + LINK_GRACE;
        let mut ticks_since_cut = 0;
        while !(self.peer_done && self.ended == self.job.seats.len()) {
            let wake = deadline.min(looked + tick);
            let event = self.channel.event(wake.saturating_duration_since(Instant::now()));
            let mut alive = event.is_some();
            if Cut::watch().is_raised() && !std::mem::replace(&mut self.told_of_cut[0], true) {
                self.channel.send(&Message::Cut);
            }
            match event {
                Some(Event::Peer(message)) => self.hear_peer(message?)?,
                Some(Event::Worker(index, news)) => self.hear_worker(index, news)?,
                None => {}
            }
            if Instant::now() >= wake {
                let latest = self.job.seats.iter().map(Seat::progress).fold(0, u64::wrapping_add);
                if latest != progress {
                    self.channel.send(&Message::Progress);
                    alive = true;
                }
                ticks_since_cut += u64::from(self.told_of_cut[0]);
                if ticks_since_cut > 1 {
                    interrupt::lose_patience();
                }
                let done = self.job.seats.iter().map(Seat::done).min().unwrap_or(0);
                if self.is_linked() {
                    self.progress.show(done, self.rows, self.steps.len());
                } else {
                    self.progress.clear();
                }
                (looked, progress) = (Instant::now(), latest);
            }
            if alive {
                let grace = if self.is_linked() { Duration::ZERO } else { LINK_GRACE };
                deadline = Instant::now() + timeout + grace;
            } else if Instant::now() >= deadline {
                let peer = self.channel.peer();
                bail!("{peer} made no progress for {timeout:?}; check it, or raise --timeout");
            }
        }
        Ok(())
    }

    /// Whether every thread has its link, and so the header is out.
    fn is_linked(&self) -> bool {
        self.links.len() + self.paths.len() == self.job.seats.len()
    }

    fn hear_peer(&mut self, message: Message) -> Result<()> {
        let job = self.job;
        let flow = self.steps[0].flow;
        let has_more = flow.run_infinitely || self.counts[1] < self.steps.len();
        let rows_due = (!job.leads || flow.bidirectional) && has_more;
        match message {
            Message::Progress => {}
            Message::Cut => {
                self.told_of_cut[1] = true;
                Cut::watch().raise();
            }
            Message::Barrier(notes)
                if notes.len() == job.seats.len() && self.peer_arrived.is_none() =>
            {
                self.peer_arrived = Some(notes);
                self.ending |= self.told_of_cut[1];
                self.lift_if_all_arrived();
            }
            Message::Row(row) if rows_due && self.halves[1].len() < MAX_ROWS_AHEAD => {
                self.add_row(1, row)?
            }
            Message::Done if !rows_due || self.ending => self.peer_done = true,
            _ => return Err(self.channel.out_of_turn()),
        }
        Ok(())
    }

    fn hear_worker(&mut self, index: usize, news: News) -> Result<()> {
        let threads = self.job.seats.len();
        match news {
            News::Linked(link) => {
                self.links.push((index, link));
                if self.links.len() == threads {
                    self.report.begin(&in_order(&mut self.links))?;
                }
            }
            News::Opened(path, steps) => {
                self.paths.push((index, path));
                if self.paths.len() == threads {
                    self.report.begin_datagrams(&in_order(&mut self.paths), &steps)?;
                    self.steps = steps;
                }
            }
            News::Arrived(note) => {
                self.arrived.push((index, note));
                if self.arrived.len() == threads {
                    self.ending |= self.told_of_cut[0];
                    self.channel.send(&Message::Barrier(in_order(&mut self.arrived)));
                    self.lift_if_all_arrived();
                }
            }
            News::Measured(record, tally) => {
                self.tallies.extend(tally);
                self.records[index].push_back(record);
                if !self.records.iter().any(VecDeque::is_empty) {
                    let row = self.combine_records();
                    self.channel.send(&Message::Row(row.clone()));
                    self.add_row(0, row)?;
                }
            }
            News::Ended(result) => {
                result.with_context(|| format!("the test with {} failed", self.channel.peer()))?;
                self.ended += 1;
                if self.ended == threads {
                    self.channel.send(&Message::Done);
                }
            }
        }
        Ok(())
    }

    fn lift_if_all_arrived(&mut self) {
        let seats = &self.job.seats;
        if let Some(notes) = self.peer_arrived.take_if(|_| self.arrived.len() == seats.len()) {
            self.arrived.clear();
            seats.iter().zip(notes).for_each(|(seat, note)| seat.lift(note, self.ending));
        }
    }

    fn combine_records(&mut self) -> Row {
        let step = &self.steps[self.counts[0].min(self.steps.len() - 1)];
        let row =
            Row::measured(step, self.records.iter_mut().filter_map(VecDeque::pop_front).collect());
        let loss = measure::loss(std::mem::take(&mut self.tallies));
        Row { iterations: loss.as_ref().map_or(row.iterations, |loss| loss.sent), loss, ..row }
    }

    /// Takes a row of this `side`, 0, or of the peer, 1.
    fn add_row(&mut self, side: usize, mut row: Row) -> Result<()> {
        self.counts[side] += 1;
        if self.steps[0].flow.bidirectional {
            let Some(other) = self.halves[1 - side].pop_front() else {
                self.halves[side].push_back(row);
                return Ok(());
            };
            row = if side == 0 { row.with_reverse(other) } else { other.with_reverse(row) };
        }
        self.rows += 1;
        self.progress.clear();
        self.report.add(row)
    }
}

/// What each worker sent, in the order of their contexts.
fn in_order<T: Clone>(items: &mut [(usize, T)]) -> Vec<T> {
    items.sort_by_key(|&(index, _)| index);
    items.iter().map(|(_, item)| item.clone()).collect()
}
