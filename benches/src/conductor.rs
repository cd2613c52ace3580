//! The main thread's part in a run: barriers, results, errors, and the watch for a stall.
//!
//! It sleeps between events, so it takes next to nothing from the cores that poll.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::channel::{Channel, Event, Message};
use crate::loops::datagram::Path;
use crate::measure::{self, Record, Row, Tally};
use crate::plan::Step;
use crate::report::Report;
use crate::worker::{Job, News, Note, Route, Seat};

/// The engine gives up on a link after the same timeout, and knows the cause better.
const LINK_GRACE: Duration = Duration::from_millis(500);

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
    records: Vec<Record>,
    tallies: Vec<Tally>,
    rows: usize,
    ended: usize,
    peer_done: bool,
}

impl<'a> Conductor<'a> {
    pub fn new(channel: &'a mut Channel, report: &'a mut Report, job: &'a Job) -> Self {
        let (links, arrived, peer_arrived, records, rows, ended, peer_done) = Default::default();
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
        while !(self.peer_done && self.ended == self.job.seats.len()) {
            let wake = deadline.min(looked + tick);
            let event = self.channel.event(wake.saturating_duration_since(Instant::now()));
            let mut alive = event.is_some();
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
                (looked, progress) = (Instant::now(), latest);
            }
            if alive {
                let is_linked = self.links.len() + self.paths.len() == self.job.seats.len();
                let grace = if is_linked { Duration::ZERO } else { LINK_GRACE };
                deadline = Instant::now() + timeout + grace;
            } else if Instant::now() >= deadline {
                let peer = self.channel.peer();
                bail!("{peer} made no progress for {timeout:?}; check it, or raise --timeout");
            }
        }
        Ok(())
    }

    fn hear_peer(&mut self, message: Message) -> Result<()> {
        let job = self.job;
        let rows_due = !job.is_client && self.rows < self.steps.len();
        match message {
            Message::Progress => {}
            Message::Barrier(notes)
                if notes.len() == job.seats.len() && self.peer_arrived.is_none() =>
            {
                self.peer_arrived = Some(notes);
                self.lift_if_all_arrived();
            }
            Message::Row(row) if rows_due => self.add_row(row)?,
            Message::Done if !rows_due => self.peer_done = true,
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
                    self.channel.send(&Message::Barrier(in_order(&mut self.arrived)));
                    self.lift_if_all_arrived();
                }
            }
            News::Measured(record, tally) => {
                self.tallies.extend(tally);
                self.records.push(record);
                if self.records.len() == threads {
                    let row = self.combine_records();
                    self.channel.send(&Message::Row(row.clone()));
                    self.add_row(row)?;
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
            seats.iter().zip(notes).for_each(|(seat, note)| seat.lift(note));
        }
    }

    fn combine_records(&mut self) -> Row {
        let step = &self.steps[self.rows];
        let records = std::mem::take(&mut self.records);
        let (iterations, figures) = measure::combine(records, step.test.metric, step.size);
        let (size, tx_depth, rx_depth) = (step.size, step.tx_depth, step.rx_depth);
        let loss = measure::loss(std::mem::take(&mut self.tallies));
        let iterations = loss.as_ref().map_or(iterations, |loss| loss.sent);
        Row { size, iterations, figures, loss, tx_depth, rx_depth }
    }

    fn add_row(&mut self, row: Row) -> Result<()> {
        self.rows += 1;
        self.report.add(row)
    }
}

/// What each worker sent, in the order of their contexts.
fn in_order<T: Clone>(items: &mut [(usize, T)]) -> Vec<T> {
    items.sort_by_key(|&(index, _)| index);
    items.iter().map(|(_, item)| item.clone()).collect()
}
