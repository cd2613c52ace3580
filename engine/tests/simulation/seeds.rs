//! Choosing seeds, spreading them over the cores, and reporting those that fail.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::model::Run;

pub const DEFAULT: Range<u64> = 0..2000;
/// A run stops once this many seeds have failed.
const MOST_FAILURES: usize = 20;

/// The seeds that `WEFT_SIM_SEEDS` names, if it is set.
pub fn named() -> Option<Range<u64>> {
    let text = std::env::var("WEFT_SIM_SEEDS").ok()?;
    let seeds = match text.split_once("..") {
        Some((first, end)) => first.parse().ok().zip(end.parse().ok()),
        None => text.parse::<u64>().ok().and_then(|seed| Some((seed, seed.checked_add(1)?))),
    };
    let seeds = seeds.map(|(first, end)| first..end).filter(|seeds| !seeds.is_empty());
    Some(seeds.unwrap_or_else(|| {
        panic!("WEFT_SIM_SEEDS is {text:?}; give one seed, such as 7, or a range, such as 0..500")
    }))
}

pub struct Outcome {
    pub failure: Option<String>,
    pub fingerprint: u64,
    /// If it was asked for. After a failure it ends with each context's report.
    pub trace: String,
    pub coverage: Vec<&'static str>,
}

pub fn play(seed: u64, traced: bool) -> Outcome {
    let mut run = Run::new(seed, traced);
    let failure = catch_unwind(AssertUnwindSafe(|| run.play())).err().map(|panic| {
        let fixed = panic.downcast_ref::<&str>().map(ToString::to_string);
        fixed.or(panic.downcast_ref::<String>().cloned()).unwrap_or_default()
    });
    let mut trace = run.trace.take().unwrap_or_default().join("\n");
    for (index, actor) in run.actors.iter().enumerate().filter(|_| traced) {
        // The engine may be what panicked, and then it need not be fit to report.
        let report = AssertUnwindSafe(|| actor.context.as_ref().map(|context| context.report()));
        if let Ok(Some(report)) = catch_unwind(report) {
            write!(trace, "\nactor {index}: {report}").unwrap();
        }
    }
    let fingerprint = if failure.is_none() { run.sim.fingerprint() } else { 0 };
    let coverage = run.coverage.iter().copied().collect();
    if failure.is_some() {
        std::mem::forget(run);
    }
    Outcome { failure, fingerprint, trace, coverage }
}

/// Plays every seed, and returns in how many of them each thing happened. If any fails, it prints
/// the first one's trace and panics with the command that replays it.
pub fn play_all(seeds: Range<u64>) -> BTreeMap<&'static str, usize> {
    let next = AtomicU64::new(seeds.start);
    let results = Mutex::new((BTreeMap::new(), BTreeMap::new()));
    let work = || {
        while let Some(seed) =
            Some(next.fetch_add(1, Ordering::Relaxed)).filter(|it| *it < seeds.end)
        {
            let outcome = play(seed, false);
            let (coverage, failures) = &mut *results.lock().unwrap();
            outcome.coverage.into_iter().for_each(|what| *coverage.entry(what).or_default() += 1);
            failures.extend(outcome.failure.map(|failure| (seed, failure)));
            if failures.len() >= MOST_FAILURES {
                break;
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
    let (coverage, failures) = results.into_inner().unwrap();
    let Some(&first) = failures.keys().next() else { return coverage };
    println!("The trace of seed {first}:\n{}", play(first, true).trace);
    let list: String = failures.iter().map(|(seed, why)| format!("seed {seed}: {why}\n")).collect();
    panic!(
        "\n{list}Replay the first, with its trace:\n  \
         WEFT_SIM_SEEDS={first} cargo test -p weftline --test simulation random_programs"
    );
}
