//! The flags that say what a side prints, and what it must reach.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::args::parse_limit;
use crate::loops::Test;
use crate::measure::{Figures, Metric};

/// The value of `--output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
}

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Output", about = None, long_about = None)]
pub struct Style {
    /// Give bandwidth in gigabits a second, and not MiB
    #[arg(long = "report_gbits")]
    pub report_gbits: bool,
    /// Print only this average, one line a size
    #[arg(long, value_enum, value_name = "FIGURE")]
    pub output: Option<Figure>,
    /// Print CSV in place of the table, or with =FILE write it there as well
    #[arg(long, value_name = "FILE", require_equals = true)]
    pub csv: Option<Option<PathBuf>>,
    /// Draw the latencies as bars, with percentiles to 99.99
    #[arg(long)]
    pub histogram: bool,
    /// List every latency in order of size, and on a terminal draw them too
    #[arg(short = 'H', long = "report-histogram", alias = "report-histogrm")]
    pub sorted: bool,
    /// List every latency in the order measured
    #[arg(short = 'U', long = "report-unsorted")]
    pub unsorted: bool,
    /// Report a peak of 0
    #[arg(short = 'N', long = "noPeak")]
    pub no_peak: bool,
    /// Add a column for how busy this host's CPUs were; it needs -D
    #[arg(long = "cpu_util")]
    pub cpu_util: bool,
    /// Print how these counters of the port rose, such as counters/port_xmit_data,hw_counters/out_of_buffer
    #[arg(short = 'W', long = "report-counters", value_name = "LIST", value_delimiter = ',')]
    pub report_counters: Vec<String>,
    /// Fail below this bandwidth, in the report's unit; in mesh, for each pair
    #[arg(short = 'w', long = "limit_bw", value_name = "RATE", value_parser = parse_limit)]
    pub limit_bw: Option<f64>,
    /// Fail below this many million messages a second
    #[arg(short = 'y', long = "limit_msgrate", value_name = "MPPS", value_parser = parse_limit)]
    pub limit_msgrate: Option<f64>,
    /// Fail above this typical latency; in mesh, for each pair
    #[arg(long = "limit_lat", value_name = "MICROSECONDS", value_parser = parse_limit)]
    pub limit_lat: Option<f64>,
}

impl Style {
    /// Each flag that was given, and whether it is only for bandwidth or only for latency.
    pub fn flags(&self) -> impl Iterator<Item = (&'static str, Option<bool>)> {
        let (bandwidth, latency) = (Some(true), Some(false));
        let flags = [
            ("--report_gbits", self.report_gbits, None),
            ("--output latency", self.output == Some(Figure::Latency), latency),
            ("--output bandwidth", self.output == Some(Figure::Bandwidth), bandwidth),
            ("--output message_rate", self.output == Some(Figure::MessageRate), bandwidth),
            ("--csv", self.csv.is_some(), None),
            ("--histogram", self.histogram, latency),
            ("-H", self.sorted, latency),
            ("-U", self.unsorted, latency),
            ("-N", self.no_peak, bandwidth),
            ("--cpu_util", self.cpu_util, None),
            ("-W", !self.report_counters.is_empty(), None),
            ("--limit_bw", self.limit_bw.is_some(), bandwidth),
            ("--limit_msgrate", self.limit_msgrate.is_some(), bandwidth),
            ("--limit_lat", self.limit_lat.is_some(), latency),
        ];
        flags.into_iter().filter_map(|(flag, given, kind)| given.then_some((flag, kind)))
    }

    /// Refuses what has no meaning in `test`, or cannot share standard output.
    pub fn check(&self, test: Option<&Test>) -> Result<()> {
        if let Some(test) = test {
            for (flag, kind) in self.flags() {
                let applies = kind.is_none_or(|it| it == (test.metric == Metric::Bandwidth));
                ensure!(applies, "{flag} does not apply to {}; drop it", test.name);
            }
        }
        let prints = self.output.is_some() || self.histogram || self.lists();
        ensure!(
            !(prints && self.csv == Some(None)),
            "--csv takes standard output from --output, --histogram, -H and -U; use --csv=FILE"
        );
        Ok(())
    }

    /// The unit of bandwidth.
    pub fn unit(&self) -> &'static str {
        if self.report_gbits { "Gb/sec" } else { "MiB/sec" }
    }

    /// Fails unless some size reached each limit, as in perftest.
    pub fn judge<'a>(&self, rows: impl Iterator<Item = &'a Figures>) -> Result<()> {
        let (mut bandwidth, mut rate, mut latency) = (0_f64, 0_f64, f64::INFINITY);
        for figures in rows {
            match figures {
                Figures::Latency(it) => latency = latency.min(it.t_typical),
                Figures::Bandwidth(it) => {
                    (bandwidth, rate) = (bandwidth.max(it.average), rate.max(it.message_rate));
                }
            }
        }
        let unit = self.unit();
        if let Some(limit) = self.limit_bw {
            ensure!(bandwidth >= limit, "{bandwidth:.2} {unit} is below the --limit_bw of {limit}");
        }
        if let Some(limit) = self.limit_msgrate {
            ensure!(rate >= limit, "{rate:.6} Mpps is below the --limit_msgrate of {limit}");
        }
        if let Some(limit) = self.limit_lat {
            ensure!(latency <= limit, "{latency:.2} usec is above the --limit_lat of {limit}");
        }
        Ok(())
    }

    /// Whether every sample is printed.
    pub fn lists(&self) -> bool {
        self.sorted || self.unsorted
    }
}
