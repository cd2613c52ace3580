//! A row as it is shown: perftest's columns first and ours after them, in text, CSV and JSON.

use anyhow::Result;
use serde::Serialize;

use super::gauges::Rises;
use super::style::{Figure, Style};
use crate::measure::{Bin, Figures, Latency, Metric, Part, Quota, Row};
use crate::plan::Step;
use crate::terminal::print;

const GIGABITS_A_MIB: f64 = 8.0 * (1 << 20) as f64 / 1e9;
const BAR_WIDTH: f64 = 50.0;

/// A row in the report's units, with what this side saw meanwhile.
#[derive(Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub row: Row,
    #[serde(skip_serializing_if = "Option::is_none")]
    tps_average: Option<f64>,
    #[serde(rename = "CPU_util", skip_serializing_if = "Option::is_none")]
    pub cpu_util: Option<f64>,
    /// The figure of `--output`, under perftest's key.
    #[serde(flatten)]
    chosen: std::collections::BTreeMap<&'static str, f64>,
    #[serde(skip_serializing_if = "Rises::is_empty")]
    pub nic_counters: Rises,
}

impl Entry {
    pub fn new(mut row: Row, style: &Style, step: &Step) -> Self {
        let unit = if style.report_gbits { GIGABITS_A_MIB } else { 1.0 };
        for figures in row.all_figures() {
            if let Figures::Bandwidth(it) = figures {
                it.peak *= if style.no_peak { 0.0 } else { unit };
                it.average *= unit;
            }
        }
        let chosen = match (&row.figures, style.output) {
            (_, None) => None,
            (Figures::Latency(it), _) => Some(("avg_lat", it.t_avg)),
            (Figures::Bandwidth(it), Some(Figure::MessageRate)) => {
                Some(("msgRate_avg", it.message_rate))
            }
            (Figures::Bandwidth(it), _) => Some(("bw_avg", it.average)),
        };
        let of_threads = row.threads.iter().map(|part| trips_a_second(&part.figures, step));
        let tps_average = match row.threads.is_empty() {
            true => trips_a_second(&row.figures, step),
            false => of_threads.sum(),
        };
        let (chosen, nic_counters) = (chosen.into_iter().collect(), Rises::new());
        Self { row, tps_average, cpu_util: None, chosen, nic_counters }
    }

    /// The figure of `--output`.
    pub fn chosen(&self) -> Option<f64> {
        self.chosen.values().next().copied()
    }

    /// Each field of the CSV that follows the test's name, with its title.
    pub fn fields(&self, style: &Style) -> Vec<(&'static str, String)> {
        let row = &self.row;
        let mut numbers = match &row.figures {
            Figures::Latency(it) => vec![
                ("t_min", it.t_min),
                ("t_max", it.t_max),
                ("t_typical", it.t_typical),
                ("t_avg", it.t_avg),
                ("t_stdev", it.t_stdev),
                ("percentile_99", it.percentile_99),
                ("percentile_99.9", it.percentile_99_9),
                ("percentile_99.99", it.percentile_99_99),
            ],
            Figures::Bandwidth(it) => {
                vec![("BW_peak", it.peak), ("BW_average", it.average), ("MsgRate", it.message_rate)]
            }
        };
        numbers.extend(row.loss.as_ref().map(|loss| ("loss_percent", loss.percent)));
        numbers.extend(self.cpu_util.map(|busy| ("CPU_util", busy)));
        let unit = if matches!(row.figures, Figures::Latency(_)) { "usec" } else { style.unit() };
        let counts =
            [("MsgSize", row.size.to_string()), ("n_iterations", row.iterations.to_string())];
        let numbers = numbers.into_iter().map(|(title, number)| (title, format!("{number:.6}")));
        counts.into_iter().chain(numbers).chain([("unit", unit.to_owned())]).collect()
    }
}

/// In a timed closed loop, for which perftest gives this and the average alone.
fn trips_a_second(figures: &Figures, step: &Step) -> Option<f64> {
    let Figures::Latency(it) = figures else { return None };
    is_brief(step).then(|| 1e6 * step.test.metric.share() / it.t_avg)
}

fn is_brief(step: &Step) -> bool {
    matches!(step.quota, Quota::Time(_)) && step.flow.rate.is_none()
}

/// The columns of the text.
#[derive(Default)]
pub struct Table(Vec<String>);

impl Table {
    pub fn new(step: &Step, style: &Style, has_loss: bool) -> Self {
        let unit = style.unit();
        let figures = match step.test.metric {
            Metric::Bandwidth => &format!("BW peak[{unit}],BW average[{unit}],MsgRate[Mpps]"),
            _ if is_brief(step) => "t_avg[usec],tps average",
            _ => {
                "t_min[usec],t_max[usec],t_typical[usec],t_avg[usec],t_stdev[usec],\
                 99% percentile[usec],99.9% percentile[usec]"
            }
        };
        let groups = [
            ("#bytes,#iterations", true),
            (figures, true),
            ("99.99% percentile[usec]", step.flow.rate.is_some()),
            ("CPU_Util[%]", style.cpu_util),
            ("#lost,loss[%]", has_loss),
        ];
        let shown = groups.into_iter().filter(|group| group.1).flat_map(|group| group.0.split(','));
        Self(shown.map(str::to_owned).collect())
    }

    pub fn titles(&self) -> String {
        self.line(&self.0)
    }

    pub fn rule(&self) -> String {
        "-".repeat(self.titles().len())
    }

    fn line(&self, cells: &[String]) -> String {
        let widths = self.0.iter().map(|title| title.len().max(10));
        let cells = cells.iter().zip(widths).map(|(cell, width)| format!(" {cell:width$} "));
        cells.collect::<String>().trim_end().to_owned()
    }

    /// Prints a row, and a line for each of its threads.
    pub fn print(&self, entry: &Entry, step: &Step) -> Result<()> {
        let row = &entry.row;
        let mut cells = vec![row.size.to_string(), row.iterations.to_string()];
        cells.extend(figure_cells(&row.figures, entry.tps_average, step));
        cells.extend(entry.cpu_util.map(|busy| format!("{busy:.2}")));
        if let Some(loss) = &row.loss {
            cells.extend([loss.lost.to_string(), format!("{:.3}", loss.percent)]);
        }
        print(self.line(&cells))?;
        for (index, Part { iterations, figures }) in row.threads.iter().enumerate() {
            let mut cells = vec![format!("  thread{index}"), iterations.to_string()];
            cells.extend(figure_cells(figures, trips_a_second(figures, step), step));
            print(self.line(&cells))?;
        }
        Ok(())
    }
}

fn figure_cells(figures: &Figures, tps: Option<f64>, step: &Step) -> Vec<String> {
    let times = match (figures, tps) {
        (Figures::Bandwidth(it), _) => {
            let places = if it.average < 0.1 { 6 } else { 2 };
            let rates = [(it.peak, places), (it.average, places), (it.message_rate, 6)];
            return rates.map(|(rate, places)| format!("{rate:.places$}")).into();
        }
        (Figures::Latency(it), Some(tps)) => vec![it.t_avg, tps],
        (Figures::Latency(it), None) => {
            let spread = [it.t_min, it.t_max, it.t_typical, it.t_avg, it.t_stdev];
            let far = step.flow.rate.map(|_| it.percentile_99_99);
            spread.into_iter().chain([it.percentile_99, it.percentile_99_9]).chain(far).collect()
        }
    };
    times.into_iter().map(|time| format!("{time:.2}")).collect()
}

/// Lists `share` of each trip, as perftest does.
pub fn print_samples(samples: &[u64], share: f64) -> Result<()> {
    print("#, usec")?;
    let mut lines = samples.iter().zip(1..);
    lines.try_for_each(|(&nanos, index)| {
        print(format_args!("{index}, {}", nanos as f64 * share / 1e3))
    })
}

pub fn print_percentiles(size: usize, it: &Latency) -> Result<()> {
    print(format_args!(
        " {size} bytes, in usec: 50% {:.2}, 99% {:.2}, 99.9% {:.2}, 99.99% {:.2}, max {:.2}",
        it.t_typical, it.percentile_99, it.percentile_99_9, it.percentile_99_99, it.t_max
    ))
}

/// The bars are logarithmic, so that a tail shows beside the peak. Empty bins in a row share a line.
pub fn print_histogram(bins: &[Bin]) -> Result<()> {
    let all: f64 = bins.iter().map(|bin| bin.count as f64).sum();
    let most = bins.iter().map(|bin| bin.count).max().unwrap_or(0) as f64;
    print(format_args!(
        " {:>10} {:>10} {:>10} {:>9}  (log scale)",
        "from[usec]", "to[usec]", "count", "so far"
    ))?;
    let mut so_far = 0.0;
    for run in bins.chunk_by(|a, b| a.count == 0 && b.count == 0) {
        let (Bin { from, count, .. }, to) = (&run[0], run[run.len() - 1].to);
        let count = *count;
        so_far += 100.0 * count as f64 / all;
        let bar = "#".repeat((BAR_WIDTH * (count as f64).ln_1p() / most.ln_1p()).ceil() as usize);
        print(format!(" {from:>10.2} {to:>10.2} {count:>10} {so_far:>8.3}%  {bar}").trim_end())?;
    }
    Ok(())
}
