//! Benchmarks that each compare the engine with itself: under a load, against without it.
//!
//! The variants take turns, and each figure is the median of its rounds.

mod matching;
mod stalls;
mod threads;
mod thresholds;

use std::process::ExitCode;

use weftline::Transport;

const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];
const ROUNDS: usize = 9;

type Benchmark = fn(Transport);

const BENCHMARKS: [(&str, Benchmark); 4] = [
    ("matching", matching::run),
    ("thresholds", thresholds::run),
    ("threads", threads::run),
    ("stalls", stalls::run),
];

fn percentile(figures: &mut [f64], share: f64) -> f64 {
    figures.sort_unstable_by(f64::total_cmp);
    figures[(figures.len() as f64 * share) as usize]
}

/// The median of what `measure` gives for each variant, which take turns after a round to warm up.
fn by_turns<const N: usize>(mut measure: impl FnMut(usize) -> f64) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..=ROUNDS).map(|_| std::array::from_fn(&mut measure)).collect();
    std::array::from_fn(|variant| {
        percentile(&mut rounds[1..].iter().map(|round| round[variant]).collect::<Vec<_>>(), 0.5)
    })
}

fn verdict(holds: bool) -> &'static str {
    if holds { "" } else { "  MISSED" }
}

fn name(transport: Transport) -> &'static str {
    if transport == Transport::Shm { "shm" } else { "tcp" }
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let is_given = |word: &str| words.iter().any(|it| it == word);
    let mut benchmarks: Vec<_> = BENCHMARKS.into_iter().filter(|it| is_given(it.0)).collect();
    let mut transports: Vec<_> = TRANSPORTS.into_iter().filter(|&it| is_given(name(it))).collect();
    if benchmarks.len() + transports.len() != words.len() {
        eprintln!(
            "limits: give any of matching, thresholds, threads, stalls, shm and tcp, or nothing for all"
        );
        return ExitCode::from(2);
    }
    if benchmarks.is_empty() {
        benchmarks = BENCHMARKS.into();
    }
    if transports.is_empty() {
        transports = TRANSPORTS.into();
    }
    // Otherwise a thread would wait for ever for one that has panicked.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    stalls::visit_if_asked(transports[0]);
    for (_, run) in benchmarks {
        transports.iter().copied().for_each(run);
    }
    ExitCode::SUCCESS
}
