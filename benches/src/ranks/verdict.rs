//! Which pairs of a mesh stand out from their like, and which are past a limit.

use std::collections::BTreeMap;

use serde::Serialize;

/// How many times worse than the median of its like an outlier is.
const OUTLIER_FACTOR: f64 = 2.0;

/// The figures of two ranks, under the names that the JSON gives them.
#[derive(Clone, Default, Serialize)]
pub struct Pair {
    pub ranks: [usize; 2],
    pub hosts: [String; 2],
    pub transport: String,
    #[serde(rename = "Connection_type")]
    pub connection: String,
    pub fallback_reason: Option<String>,
    #[serde(skip)]
    pub label: String,
    pub shares_core: bool,
    pub t_typical: f64,
    pub percentile_99: f64,
    /// From the first rank to the second, and back.
    #[serde(rename = "BW_average")]
    pub bandwidths: [f64; 2],
}

/// Something wrong with a pair.
#[derive(Serialize)]
pub struct Finding {
    ranks: [usize; 2],
    /// `BW_average` or `t_typical`.
    figure: &'static str,
    /// How many times worse it is than what it was held against.
    factor: f64,
    pub text: String,
}

/// `--limit_bw` in MiB a second, and `--limit_lat` in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub bandwidth: Option<f64>,
    pub latency: Option<f64>,
}

impl Pair {
    /// That of the slower direction.
    pub fn bandwidth(&self) -> f64 {
        self.bandwidths[0].min(self.bandwidths[1])
    }

    /// Its figures that are more than `slack` times worse than `marks`, which have these `names`.
    fn findings(&self, marks: Limits, names: [&str; 2], slack: f64) -> Vec<Finding> {
        let ([a, b], [here, there]) = (self.ranks, &self.hosts);
        let hosts = if here == there { here.clone() } else { format!("{here} and {there}") };
        let crowding = if self.shares_core { ", sharing a core" } else { "" };
        let finding = |figure, factor: f64, what: String| {
            let text = format!("ranks {a} and {b} ({} on {hosts}{crowding}): {what}", self.label);
            (factor > slack).then_some(Finding { ranks: self.ranks, figure, factor, text })
        };
        let (rate, time) = (self.bandwidth(), self.t_typical);
        let (from, to) = if rate == self.bandwidths[0] { (a, b) } else { (b, a) };
        let slow = marks.bandwidth.and_then(|mark| {
            let what =
                format!("{rate:.2} MiB/sec from {from} to {to}, against {} {mark:.2}", names[0]);
            finding("BW_average", mark / rate, what)
        });
        let late = marks.latency.and_then(|mark| {
            finding(
                "t_typical",
                time / mark,
                format!("{time:.2} usec, against {} {mark:.2}", names[1]),
            )
        });
        slow.into_iter().chain(late).collect()
    }
}

impl Limits {
    /// The figures that are past them, the worst first.
    pub fn failures(self, pairs: &[Pair]) -> Vec<Finding> {
        let names = ["--limit_bw", "--limit_lat"];
        worst_first(pairs.iter().flat_map(|pair| pair.findings(self, names, 1.0)).collect())
    }
}

/// The figures that are far from those of like pairs, the worst first. Pairs are alike if they have
/// one kind of link, and both or neither are within a host.
pub fn outliers(pairs: &[Pair]) -> Vec<Finding> {
    let mut classes = BTreeMap::<_, Vec<&Pair>>::new();
    for pair in pairs {
        classes.entry((&pair.label, pair.hosts[0] == pair.hosts[1])).or_default().push(pair);
    }
    let mut found = Vec::new();
    for like in classes.values() {
        let sorted = |of: fn(&Pair) -> f64| {
            let mut figures = Vec::from_iter(like.iter().map(|pair| of(pair)));
            figures.sort_by(f64::total_cmp);
            figures
        };
        // Of two in the middle, the better: one bad rank of four spoils half of the pairs.
        let medians = Limits {
            bandwidth: Some(sorted(Pair::bandwidth)[like.len() / 2]),
            latency: Some(sorted(|pair| pair.t_typical)[(like.len() - 1) / 2]),
        };
        let names = ["a median of"; 2];
        found.extend(like.iter().flat_map(|pair| pair.findings(medians, names, OUTLIER_FACTOR)));
    }
    worst_first(found)
}

fn worst_first(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by(|a, b| b.factor.total_cmp(&a.factor));
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(figures: &[(&str, f64, [f64; 2])]) -> Vec<Pair> {
        let pair = |(index, &(label, t_typical, bandwidths)): (usize, &(&str, _, _))| Pair {
            ranks: [0, index + 1],
            label: label.into(),
            t_typical,
            bandwidths,
            ..Pair::default()
        };
        figures.iter().enumerate().map(pair).collect()
    }

    fn named(findings: &[Finding]) -> Vec<(usize, &str)> {
        findings.iter().map(|it| (it.ranks[1], it.figure)).collect()
    }

    #[test]
    fn a_pair_is_held_only_against_its_like() {
        let mut pairs = pairs(&[
            ("shm", 0.2, [9000.0; 2]),
            ("shm", 0.9, [8000.0; 2]),
            ("shm", 0.3, [9500.0; 2]),
            ("tcp", 9.0, [1000.0; 2]),
            ("tcp", 9.0, [1000.0, 100.0]),
            ("tcp", 50.0, [100.0; 2]),
        ]);
        pairs[5].hosts[1] = "far".into();
        let found = outliers(&pairs);
        assert_eq!(named(&found), [(5, "BW_average"), (2, "t_typical")]);
        assert!(found[0].text.contains("100.00 MiB/sec from 5 to 0"), "{}", found[0].text);
    }

    #[test]
    fn a_figure_at_its_limit_passes() {
        let pairs = pairs(&[("tcp", 5.0, [100.0; 2]), ("tcp", 5.5, [200.0, 50.0])]);
        let limits = Limits { bandwidth: Some(100.0), latency: Some(5.0) };
        assert_eq!(named(&limits.failures(&pairs)), [(2, "BW_average"), (2, "t_typical")]);
        assert_eq!(named(&Limits::default().failures(&pairs)), []);
    }
}
