//! The order of barriers, runs and results in each of perftest's tests, once the keys are known.

use anyhow::{Result, ensure};

use super::record::Outcome;
use super::setup::{self, Geometry};
use super::side::Side;
use super::stream::{self, Stream};
use super::trips;
use crate::loops::Operation;
use crate::measure::{Bandwidth, Figures, Metric, Quota, Record, Row};
use crate::plan::Step;
use crate::report::Report;

pub struct Script<'a> {
    pub side: Side,
    pub report: &'a mut Report,
    pub geometry: Geometry,
    /// Whether `-a` was given, which adds barriers.
    pub all_sizes: bool,
    pub in_gigabits: bool,
}

/// Trades the keys, and connects every queue pair.
pub fn connect(side: &mut Side, step: &Step) -> Result<()> {
    let (pairs, sends) = (step.flow.links(), step.test.operation == Operation::Send);
    if !sends && step.test.metric != Metric::Bandwidth {
        side.barrier()?;
    }
    side.trade_keys(pairs)?;
    side.connect()?;
    if sends {
        side.barrier()?;
    }
    side.trade_keys(pairs)
}

impl Script<'_> {
    pub fn run(mut self, steps: &[Step]) -> Result<()> {
        let test = steps[0].test;
        let last_row = match (test.operation, test.metric) {
            (Operation::Send, Metric::Bandwidth) => self.each(steps, Self::send_stream)?,
            (Operation::Send, _) => self.each(steps, |script, step| {
                script.side.barrier()?;
                script.bounce(step)
            })?,
            (_, metric) => {
                self.side.barrier()?;
                match metric {
                    Metric::Bandwidth => self.access_streams(steps)?,
                    Metric::HalfRoundTrip => self.each(steps, Self::bounce)?,
                    Metric::RoundTrip if self.side.line.is_client => {
                        self.each(steps, Self::fetch)?
                    }
                    Metric::RoundTrip => None,
                }
            }
        };
        if (test.operation, test.metric) == (Operation::Write, Metric::HalfRoundTrip) {
            self.side.line.linger()?;
        } else {
            self.side.barrier()?;
            self.side.line.say_done();
        }
        last_row.map_or(Ok(()), |row| self.report.add(row))
    }

    /// Runs and prints each step, but returns the last row: it counts only if the peer finishes.
    fn each(
        &mut self,
        steps: &[Step],
        mut run: impl FnMut(&mut Self, &Step) -> Result<Row>,
    ) -> Result<Option<Row>> {
        for (index, step) in steps.iter().enumerate() {
            self.side.pairs.set_work(setup::work(step, self.geometry))?;
            (self.side.completed, self.side.received) = (0, 0);
            self.side.note_progress();
            let row = run(self, step)?;
            if index + 1 == steps.len() {
                return Ok(Some(row));
            }
            self.report.add(row)?;
        }
        Ok(None)
    }

    fn fetch(&mut self, step: &Step) -> Result<Row> {
        Ok(Row::measured(step, vec![Record::Latency(trips::fetch(&mut self.side, step)?)]))
    }

    fn bounce(&mut self, step: &Step) -> Result<Row> {
        let samples = trips::bounce(&mut self.side, step)?;
        let mut row = Row::measured(step, vec![Record::Latency(samples)]);
        row.iterations += 1;
        Ok(row)
    }

    fn send_stream(&mut self, step: &Step) -> Result<Row> {
        let (is_client, both) = (self.side.line.is_client, step.flow.bidirectional);
        self.side.barrier()?;
        let mut outcome = self.stream(step, is_client || both, !is_client || both)?;
        if !is_client {
            stream::outlast(&mut self.side, step)?;
        }
        if both && matches!(step.quota, Quota::Count(_)) {
            self.add_the_peers(&mut outcome)?;
        }
        if self.all_sizes {
            self.side.barrier()?;
        }
        Ok(row(step, outcome))
    }

    fn access_streams(&mut self, steps: &[Step]) -> Result<Option<Row>> {
        if steps[0].flow.bidirectional {
            return self.each(steps, |script, step| {
                script.side.barrier()?;
                let mut outcome = script.stream(step, true, false)?;
                if script.all_sizes {
                    script.side.barrier()?;
                }
                script.add_the_peers(&mut outcome)?;
                Ok(row(step, outcome))
            });
        }
        let (is_client, mut ours, mut last_row) = (self.side.line.is_client, [0; 5], None);
        if is_client {
            last_row = self.each(steps, |script, step| {
                let outcome = script.stream(step, true, false)?;
                ours = outcome.write(script.in_gigabits);
                Ok(row(step, outcome))
            })?;
        }
        self.side.barrier()?;
        let theirs = self.side.line.results(ours, !is_client)?;
        Ok(last_row.or(theirs.map(|outcome| row(&steps[0], outcome))))
    }

    /// With `--run_infinitely` this prints row after row, and returns only an error.
    fn stream(&mut self, step: &Step, sends: bool, receives: bool) -> Result<Outcome> {
        let mut stream = Stream::new(step, sends, receives);
        loop {
            let meter = stream.run(&mut self.side)?;
            let iterations = match step.quota {
                Quota::Count(count) => count * step.flow.links() as u64,
                Quota::Time(_) => meter.count(),
            };
            let rates = Bandwidth::of(&[meter], step.size);
            let outcome = Outcome { size: step.size, iterations, rates };
            if !step.flow.run_infinitely {
                return Ok(outcome);
            }
            ensure!(self.side.stir == super::line::Stir::Nothing, self.side.line.out_of_step());
            self.report.add(row(step, outcome))?;
        }
    }

    fn add_the_peers(&mut self, ours: &mut Outcome) -> Result<()> {
        let line = &mut self.side.line;
        let theirs = line.results(ours.write(self.in_gigabits), true)?.expect("they were wanted");
        ensure!(theirs.size == ours.size, line.out_of_step());
        ours.rates.peak += theirs.rates.peak;
        ours.rates.average += theirs.rates.average;
        ours.rates.message_rate += theirs.rates.message_rate;
        Ok(())
    }
}

fn row(step: &Step, Outcome { size, iterations, rates }: Outcome) -> Row {
    Row::reported(&Step { size, ..*step }, iterations, Figures::Bandwidth(rates))
}
