//! The flags that shape a test's traffic: its directions, links, batches and pace.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::loops::{Operation, Test};
use crate::measure::Metric;
use crate::plan::Plan;

/// The value of `--rate_units`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum RateUnit {
    #[value(name = "M")]
    #[serde(rename = "M")]
    Mebibytes,
    #[value(name = "g")]
    #[serde(rename = "g")]
    Gigabits,
    #[value(name = "p")]
    #[serde(rename = "p")]
    Messages,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Traffic", about = None, long_about = None)]
#[serde(default)]
pub struct Flow {
    /// Stream both ways at once, and report the sum
    #[arg(short, long)]
    pub bidirectional: bool,
    /// Have the server send, write or read, and the client serve
    #[arg(long, conflicts_with = "bidirectional")]
    pub reversed: bool,
    /// Links that each thread drives in turn; -n and -t are for each [default: 1]
    #[arg(short, long, value_name = "COUNT")]
    pub qp: Option<usize>,
    /// Posts that share a doorbell or a system call [default: the engine's choice]
    #[arg(short = 'l', long = "post_list", value_name = "COUNT")]
    pub post_list: Option<usize>,
    /// Sends or writes that share a completion [default: 1]
    #[arg(short = 'Q', long, value_name = "COUNT")]
    pub cq_mod: Option<usize>,
    /// Sleep while there is nothing to do, instead of spinning
    #[arg(short, long)]
    pub events: bool,
    /// Stream until Ctrl-C, and print a row every -D seconds [default: 5]
    #[arg(long = "run_infinitely", conflicts_with_all = ["all", "iters"])]
    pub run_infinitely: bool,
    /// The most that each thread of a bandwidth test sends, in --rate_units
    #[arg(long = "rate_limit", value_name = "RATE")]
    pub rate_limit: Option<f64>,
    /// MiB, gigabits or messages a second [default: g]
    #[arg(long = "rate_units", value_name = "UNIT", requires = "rate_limit")]
    pub rate_units: Option<RateUnit>,
    /// Messages that leave together under --rate_limit [default: the tx depth]
    #[arg(long = "burst_size", value_name = "COUNT", requires = "rate_limit")]
    pub burst_size: Option<usize>,
    /// Open loop: a latency test's trips a second, each timed from when it was due
    #[arg(long, value_name = "PER_SECOND")]
    pub rate: Option<f64>,
}

impl Flow {
    /// The links of a thread, in each direction.
    pub fn links(&self) -> usize {
        self.qp.unwrap_or(1)
    }

    /// All the links of a thread.
    pub fn lanes(&self) -> usize {
        self.links() * (1 + usize::from(self.bidirectional))
    }

    /// Whether a stream needs more than the plain loop.
    pub fn shapes_stream(&self) -> bool {
        self.events || self.stream_flags().next().is_some()
    }

    /// With `--rate_limit`, the most messages of `size` bytes in a second.
    pub fn messages_a_second(&self, size: usize) -> Option<f64> {
        let unit = match self.rate_units.unwrap_or(RateUnit::Gigabits) {
            RateUnit::Mebibytes => f64::from(1 << 20) / size as f64,
            RateUnit::Gigabits => 1e9 / 8.0 / size as f64,
            RateUnit::Messages => 1.0,
        };
        self.rate_limit.map(|limit| limit * unit)
    }

    /// The flags that were given, of those that only a bandwidth test has.
    pub fn stream_flags(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("-b", self.bidirectional),
            ("-q", self.links() > 1),
            ("-l", self.post_list > Some(1)),
            ("-Q", self.cq_mod > Some(1)),
            ("--run_infinitely", self.run_infinitely),
            ("--rate_limit", self.rate_limit.is_some()),
        ];
        flags.into_iter().filter_map(|(flag, given)| given.then_some(flag))
    }

    /// All the flags that were given and change anything.
    pub fn flags(&self) -> impl Iterator<Item = &'static str> {
        let rest =
            [("--reversed", self.reversed), ("-e", self.events), ("--rate", self.rate.is_some())];
        self.stream_flags()
            .chain(rest.into_iter().filter_map(|(flag, given)| given.then_some(flag)))
    }

    /// Refuses what is out of range, or has no meaning in `test`.
    pub fn check(&self, test: &Test) -> Result<()> {
        let counts = [
            ("-q", self.qp, 256),
            ("-l", self.post_list, 1024),
            ("-Q", self.cq_mod, 1024),
            ("--burst_size", self.burst_size, 1 << 20),
        ];
        for (flag, count, most) in counts {
            ensure!((1..=most).contains(&count.unwrap_or(1)), "{flag} must be from 1 to {most}");
        }
        for (flag, rate) in [("--rate_limit", self.rate_limit), ("--rate", self.rate)] {
            let fits = (0.001..=1e10).contains(&rate.unwrap_or(1.0));
            ensure!(fits, "{flag} must be from 0.001 to 10000000000");
        }
        let (name, streams) = (test.name, test.metric == Metric::Bandwidth);
        if let Some(flag) = self.stream_flags().next() {
            ensure!(streams, "{flag} does not apply to {name}; drop it, or run a _bw test");
        }
        ensure!(
            !streams || self.rate.is_none(),
            "--rate does not apply to {name}; use --rate_limit"
        );
        ensure!(!(self.reversed && self.bidirectional), "-b goes both ways; drop --reversed");
        ensure!(
            !self.events || name != "write_lat",
            "-e does not apply to write_lat, which watches memory; drop it"
        );
        Ok(())
    }

    /// Refuses what weft's own loops cannot combine.
    pub fn check_own(&self, plan: &Plan, test: &Test) -> Result<()> {
        let name = test.name;
        if let Some(flag) = self.flags().find(|&flag| flag != "--reversed") {
            ensure!(!plan.unreliable, "{flag} does not apply to raw datagrams; drop it");
        }
        let many = self.bidirectional || self.links() > 1;
        if test.operation == Operation::Notify {
            ensure!(!many, "-b and -q do not apply to {name}; use --threads, or write_bw");
            ensure!(!self.events, "-e does not apply to {name}, which watches a counter; drop it");
        }
        ensure!(!(many && self.events), "-e sleeps on one link one way; drop it, or -b and -q");
        if self.cq_mod > Some(1) {
            ensure!(
                test.sends_messages() || test.operation == Operation::Write,
                "-Q does not apply to {name}, where each operation needs its completion; drop it"
            );
            ensure!(
                !plan.verify && !plan.manner.touch,
                "with --verify or --touch each completion returns a buffer; drop -Q"
            );
        }
        Ok(())
    }
}
