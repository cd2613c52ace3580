//! A bandwidth test that its flags shape: on several links, both ways, in batches, or at a rate.
//!
//! Each link has a context of its own at each end, and carries one direction. One thread drives
//! them all in turn, so while it waits on one it must tend the others.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use weftline::{Context, Target};

use super::timing::{How, Origin, Sink, Stream};
use super::{Operation, atomic, message_bw, reader, sender, write_bw};
use crate::interrupt::Cut;
use crate::measure::{Meter, Quota, Record};
use crate::plan::Step;
use crate::worker::{News, Note, Post, Worker};

/// The most that a rate-limited stream makes up for, after a stall.
const CATCH_UP: Duration = Duration::from_millis(20);

struct Lane<'a> {
    context: &'a mut Context,
    partner: Target,
    sink: Option<Box<dyn Sink>>,
}

/// One thread's links.
pub struct Fan<'a> {
    post: Post<'a>,
    lanes: Vec<RefCell<Lane<'a>>>,
}

impl<'a> Fan<'a> {
    /// The worker's own link, and then the `others`.
    pub fn new(worker: &'a mut Worker, others: &'a mut [(Context, Target)]) -> Self {
        let post = worker.post();
        let others = others.iter_mut().map(|(context, partner)| (context, *partner));
        let ends = std::iter::once((&mut *worker.context, worker.partner)).chain(others);
        let lanes = ends.map(|(context, partner)| Lane { context, partner, sink: None });
        Self { post, lanes: lanes.map(RefCell::new).collect() }
    }

    /// Acts on one link. If `waits`, each of its polls tends the others.
    #[inline]
    pub fn on<T>(
        &self,
        lane: usize,
        waits: bool,
        act: impl FnOnce(&mut Worker) -> Result<T>,
    ) -> Result<T> {
        let tend = || self.tend(0..self.lanes.len());
        let lane = &mut *self.lanes[lane].borrow_mut();
        let aside = (waits && self.lanes.len() > 1).then_some(&tend as &dyn Fn() -> Result<()>);
        act(&mut self.post.worker(lane.context, lane.partner, aside))
    }

    /// Polls each of these links that is not in use, and serves what has come.
    fn tend(&self, lanes: impl Iterator<Item = usize>) -> Result<()> {
        for mut lane in lanes.filter_map(|lane| self.lanes[lane].try_borrow_mut().ok()) {
            let Lane { context, partner, sink } = &mut *lane;
            let mut worker = self.post.worker(context, *partner, None);
            match sink {
                Some(sink) => sink.turn(&mut worker)?,
                None => drop(worker.poll()?),
            }
        }
        Ok(())
    }

    pub fn barrier(&self, note: Note) -> Result<Note> {
        self.on(0, true, |worker| worker.barrier(note))
    }

    /// Runs one size on every link. A side that only serves has no record.
    pub fn run(&self, step: &Step) -> Result<Option<Record>> {
        match step.test.operation {
            Operation::Write => self.run_with::<write_bw::Writer, write_bw::Target>(step),
            Operation::Read => self.run_with::<reader::Reader, reader::Target>(step),
            Operation::Atomic => self.run_with::<atomic::Atomics, atomic::Target>(step),
            _ => self.run_with::<sender::Sender, message_bw::Receiver>(step),
        }
    }

    fn run_with<O: Origin, S: Sink + 'static>(&self, step: &Step) -> Result<Option<Record>> {
        let is_ours = |lane: &usize| (*lane < step.flow.links()) == self.post.leads();
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..self.lanes.len()).partition(is_ours);
        let mut keys = Vec::new();
        for &lane in &theirs {
            let (sink, key) = self.on(lane, true, |worker| S::open(worker, step))?;
            self.lanes[lane].borrow_mut().sink = Some(Box::new(sink));
            keys.push(key);
        }
        let note = self.barrier(Some(serde_json::to_string(&keys)?))?;
        let keys = note.and_then(|note| serde_json::from_str::<Vec<Note>>(&note).ok());
        let keys = keys.filter(|keys| keys.len() == ours.len()).context("no window keys came")?;
        let mut origins = Vec::new();
        for (&lane, key) in ours.iter().zip(keys) {
            origins.push(self.on(lane, true, |worker| O::open(worker, step, key))?);
        }
        // So that both directions start together.
        self.barrier(None)?;
        let streams = Vec::from_iter(ours.iter().copied().zip(&mut origins));
        let record = (!ours.is_empty()).then(|| self.drive(step, streams, &theirs)).transpose()?;
        self.on(0, false, |worker| {
            worker.arrive(None);
            Ok(())
        })?;
        while !self.post.is_lifted() {
            self.tend(0..self.lanes.len())?;
        }
        for (&lane, origin) in ours.iter().zip(origins) {
            self.on(lane, true, |worker| origin.close(worker))?;
        }
        for &lane in &theirs {
            let sink = self.lanes[lane].borrow_mut().sink.take().expect("it was opened above");
            self.on(lane, true, |worker| sink.close(worker))?;
        }
        Ok(record)
    }

    /// Warms up and measures `streams`, each with its link, while it serves the links in `sinks`.
    pub fn drive(
        &self,
        step: &Step,
        mut streams: Vec<(usize, &mut impl Stream)>,
        sinks: &[usize],
    ) -> Result<Record> {
        step.warm(|quota| self.pump(step, (quota, None), &mut streams, sinks))?;
        let (start, rate) = (Instant::now(), step.flow.messages_a_second(step.size));
        let (mut quota, mut rows) = (step.quota, 1);
        loop {
            let record = Record::Bandwidth(self.pump(step, (quota, rate), &mut streams, sinks)?);
            match step.quota {
                Quota::Time(time) if step.flow.run_infinitely && !Cut::watch().is_raised() => {
                    self.post.tell(News::Measured(record, None));
                    // On a fixed schedule, so that threads and directions keep in step.
                    rows += 1;
                    quota = Quota::Time(time.mul_f64(rows as f64).saturating_sub(start.elapsed()));
                }
                _ => return Ok(record),
            }
        }
    }

    fn pump(
        &self,
        step: &Step,
        (quota, rate): (Quota, Option<f64>),
        streams: &mut [(usize, &mut impl Stream)],
        sinks: &[usize],
    ) -> Result<Meter> {
        let (cut, links) = (Cut::watch(), streams.len() as u64);
        let limit = if let Quota::Count(count) = quota { count } else { u64::MAX };
        let (mut posted, mut total) = (vec![0; streams.len()], 0);
        let mut meter = Meter::start();
        let burst = step.flow.burst_size.unwrap_or(step.tx_depth) as u64;
        let mut pacer = rate.map(|rate| Pacer { rate, burst, due: meter.started(), left: 0 });
        let (mut turn, mut done) = (0, 0.0);
        while total == 0 || (done < 1.0 && !cut.is_raised()) {
            let now = Instant::now();
            meter.mark(now, total);
            let (mut allowed, pause) =
                pacer.as_mut().map_or((u64::MAX, Duration::MAX), |it| it.allow(now));
            let (before, is_held) = (total, allowed == 0);
            // Each link has the first turn in turn, so that they share a rate limit evenly.
            turn = (turn + 1) % streams.len();
            for index in (turn..streams.len()).chain(0..turn) {
                let ((lane, stream), posted) = (&mut streams[index], &mut posted[index]);
                let most = allowed.min(limit - *posted).min(step.tx_depth as u64);
                let count = self.on(*lane, step.verify, |worker| {
                    let count = post(worker, step, *stream, *posted, most)?;
                    if count > 0 || is_held {
                        worker.progressed();
                    }
                    if worker.poll_within(if count > 0 { Duration::ZERO } else { pause })? {
                        stream.reap(worker)?;
                    }
                    Ok(count)
                })?;
                (*posted, total, allowed) = (*posted + count, total + count, allowed - count);
            }
            pacer.iter_mut().for_each(|pacer| pacer.left -= total - before);
            self.tend(sinks.iter().copied())?;
            done = quota.done(total / links, now - meter.started());
            self.post.show(done);
        }
        // The last burst's share of time is part of a rate-limited run.
        let end = pacer.filter(|_| limit != u64::MAX).map(Pacer::paid_until);
        for (lane, stream) in streams {
            self.on(*lane, true, |worker| stream.confirm(worker))?;
        }
        while end.is_some_and(|end| Instant::now() < end) && !cut.is_raised() {
            self.on(0, true, |worker| worker.dawdle(Some(Duration::from_micros(20))))?;
        }
        Ok(meter.stop(Instant::now(), total))
    }
}

/// Posts up to `most` operations after the first `posted`, and returns how many were accepted.
#[inline]
fn post(
    worker: &mut Worker,
    step: &Step,
    stream: &mut impl Stream,
    posted: u64,
    most: u64,
) -> Result<u64> {
    let (list, moderation) = (step.flow.post_list.unwrap_or(1), step.moderation());
    let (mut count, mut in_list) = (0, 0);
    let mut unsignalled = (posted % moderation as u64) as usize;
    while count < most {
        let how = How { batch: list > 1, silent: unsignalled + 1 < moderation };
        if !stream.try_post(worker, how)? {
            break;
        }
        (count, in_list) = (count + 1, in_list + 1);
        unsignalled = if how.silent { unsignalled + 1 } else { 0 };
        if how.batch && in_list == list {
            worker.context.submit();
            in_list = 0;
        }
    }
    Ok(count)
}

/// Lets messages go in bursts, so that they average a rate.
struct Pacer {
    rate: f64,
    burst: u64,
    /// When the next burst may go.
    due: Instant,
    /// What is left of this one.
    left: u64,
}

impl Pacer {
    /// How many may go now, and for how long that stays so.
    fn allow(&mut self, now: Instant) -> (u64, Duration) {
        if self.left == 0 && now >= self.due {
            let earliest = now.checked_sub(CATCH_UP).unwrap_or(now);
            (self.due, self.left) = (self.due.max(earliest) + self.time_of(self.burst), self.burst);
        }
        (self.left, if self.left == 0 { self.due - now } else { Duration::MAX })
    }

    /// When the rate has caught up with what has gone.
    fn paid_until(self) -> Instant {
        self.due - self.time_of(self.left)
    }

    fn time_of(&self, messages: u64) -> Duration {
        Duration::from_secs_f64((messages as f64 / self.rate).min(1e9))
    }
}
