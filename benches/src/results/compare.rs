//! `weft compare`: how each figure changed from one run to another.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::figure::{FIGURES, Figure, rounded, size_name};
use super::run::Run;
use crate::terminal::print;

/// Peaks, means and tails vary too much between like runs to be judged unasked.
const STEADY: [&str; 5] = ["BW_average", "MsgRate", "t_typical", "BW_min", "t_typical_max"];
const EXAMPLES: &str = "Examples:
  weft compare before.json after.json
  weft compare before.json after.json --threshold 10 --figures t_typical,percentile_99";

/// Print how each figure changed between two runs, and exit with 1 on a regression
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Compare {
    /// The run to measure against: a file from --out_json, of weft or perftest
    #[arg(value_name = "A.json")]
    before: PathBuf,
    /// The run to judge
    #[arg(value_name = "B.json")]
    after: PathBuf,
    /// How much worse than in A a figure may be
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, default_value = "5", allow_negative_numbers = true)]
    threshold: f64,
    /// The figures to judge [default: average bandwidth, message rate and median latency]
    #[arg(long, value_name = "KEYS", value_delimiter = ',', value_parser = FIGURES.map(|it| it.key))]
    figures: Vec<String>,
    /// Show bandwidth in Gbit/sec [default: if both runs did]
    #[arg(long = "report_gbits")]
    gbits: bool,
}

/// One figure at one size, in both runs.
struct Change {
    size: u64,
    figure: &'static Figure,
    values: [f64; 2],
}

impl Change {
    /// Infinite if it rose from zero.
    fn percent(&self) -> f64 {
        let [a, b] = self.values;
        if a == b { 0.0 } else { 100.0 * (b - a) / a }
    }

    /// The percentage by which it got worse.
    fn harm(&self) -> f64 {
        if self.figure.unit.more_is_better() { -self.percent() } else { self.percent() }
    }

    fn spelling(&self) -> String {
        let percent = self.percent();
        if percent.is_finite() { format!("{percent:+.1}%") } else { "from 0".into() }
    }
}

impl Compare {
    /// Prints the report, and returns a sentence on the worst regression if there is one.
    pub fn run(&self) -> Result<Option<String>> {
        let (a, b) = (Run::read(&self.before)?, Run::read(&self.after)?);
        let changes = changes(&a, &b)?;
        let judged = self.judged(&changes)?;
        print(format_args!("A: {} ({})", a.name, a.summary()))?;
        print(format_args!("B: {} ({})", b.name, b.summary()))?;
        print_differences(&a, &b, changes[0].size)?;

        // The margin keeps a change of exactly the threshold from failing by a rounding error.
        let is_past = |percent: f64| percent > self.threshold + 1e-9;
        let regressed = |it: &Change| judged.contains(&it.figure.key) && is_past(it.harm());
        print("")?;
        print(line(["#bytes", "figure", "A", "B", "change", ""]))?;
        for change in &changes {
            let (unit, scale) = change.figure.unit.shown(self.gbits || a.gbits && b.gbits);
            let [before, after] = change.values.map(|value| rounded(value / scale));
            let verdict = match change.harm() {
                _ if regressed(change) => "REGRESSION",
                harm if is_past(harm) => "worse, not judged",
                harm if is_past(-harm) => "better",
                _ => "",
            };
            let (size, name) = (change.size.to_string(), format!("{}[{unit}]", change.figure.key));
            print(line([&size, &name, &before, &after, &change.spelling(), verdict]))?;
        }
        print("")?;

        let regressions = Vec::from_iter(changes.iter().filter(|it| regressed(it)));
        let (count, threshold) = (regressions.len(), self.threshold);
        let Some(worst) = regressions.iter().max_by(|x, y| x.harm().total_cmp(&y.harm())) else {
            print(format_args!("No regression past {threshold}% in {}.", judged.join(", ")))?;
            return Ok(None);
        };
        let which = match count {
            1 => format!("a regression past {threshold}%:"),
            _ => format!("{count} regressions past {threshold}%; the worst is"),
        };
        let (key, size) = (worst.figure.key, worst.size);
        Ok(Some(format!("{which} {key} at {size} bytes, {}", worst.spelling())))
    }

    /// The keys of the figures that decide the exit status.
    fn judged(&self, changes: &[Change]) -> Result<Vec<&str>> {
        let mut shared = Vec::from_iter(FIGURES.iter().map(|it| it.key));
        shared.retain(|&key| changes.iter().any(|it| it.figure.key == key));
        let mut keys = Vec::from_iter(self.figures.iter().map(String::as_str));
        if keys.is_empty() {
            keys.extend(STEADY.iter().filter(|key| shared.contains(key)));
        }
        if keys.is_empty() {
            // With -D it is perftest's only latency.
            keys.push("t_avg");
        }
        for key in &keys {
            let choices = shared.join(", ");
            ensure!(
                shared.contains(key),
                "not both runs have {key}; give --figures from {choices}"
            );
        }
        Ok(keys)
    }
}

/// Every figure that both runs have, of which there is at least one.
fn changes(a: &Run, b: &Run) -> Result<Vec<Change>> {
    let refuse = |of_a: &str, of_b: &str, remedy: &str| {
        format!("cannot compare: {:?} has {of_a} and {:?} has {of_b}; {remedy}", a.name, b.name)
    };
    ensure!(
        a.test == b.test,
        refuse(&a.test, &b.test, "give two runs of one test, or use weft plot")
    );
    ensure!(
        a.sizes.keys().any(|size| b.sizes.contains_key(size)),
        refuse(&sizes(a), &sizes(b), "with no size in common, repeat one with the other's -s")
    );
    let mut changes = Vec::new();
    for (&size, before) in &a.sizes {
        changes.extend(FIGURES.iter().filter_map(|figure| {
            let values = [*before.get(figure.key)?, *b.sizes.get(&size)?.get(figure.key)?];
            Some(Change { size, figure, values })
        }));
    }
    ensure!(!changes.is_empty(), refuse("some figures", "only others", "repeat one of them"));
    Ok(changes)
}

fn sizes(run: &Run) -> String {
    let names = Vec::from_iter(run.sizes.keys().map(|&size| size_name(size)));
    match &names[..] {
        [first, .., last] => format!("sizes {first} to {last}"),
        only => format!("size {}", only.concat()),
    }
}

/// Says what else may explain a change, and what was left out.
fn print_differences(a: &Run, b: &Run, size: u64) -> Result<()> {
    let (of_a, of_b) = (a.settings_at(size), b.settings_at(size));
    for key in BTreeSet::from_iter(of_a.keys().chain(of_b.keys())) {
        let values = [of_a.get(key), of_b.get(key)];
        // A tool leaves out what is off, but also what only the other tool has.
        let is_known = a.by_perftest == b.by_perftest || !values.contains(&None);
        let [x, y] = values.map(|it| it.and_then(Option::as_deref).unwrap_or("none"));
        if is_known && x != y {
            print(format_args!("Setting differs: {key} is {x} in A and {y} in B"))?;
        }
    }
    for (letter, run, other) in [("A", a, b), ("B", b, a)] {
        let alone = run.sizes.keys().filter(|size| !other.sizes.contains_key(size));
        let alone = Vec::from_iter(alone.map(|&size| size_name(size))).join(" ");
        if !alone.is_empty() {
            print(format_args!("Sizes only in {letter}, left out: {alone}"))?;
        }
    }
    Ok(())
}

fn line([size, figure, a, b, change, verdict]: [&str; 6]) -> String {
    format!(" {size:<10} {figure:<22} {a:>10} {b:>10} {change:>10}  {verdict}")
        .trim_end()
        .to_owned()
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse().ok();
    let percent = percent.filter(|it: &f64| it.is_finite() && *it >= 0.0);
    percent.ok_or("give a percentage of 0 or more, such as 5 or 2.5")
}
