//! Random programs on the simulator, checked against a plain model.
//!
//! A seed chooses a [`world`] and a [`program`] over the whole public API, with [`faults`] in half
//! of the seeds. `WEFT_SIM_SEEDS=7` or `WEFT_SIM_SEEDS=0..200000` picks other seeds than the default.

mod accesses;
mod bytes;
mod chores;
mod counts;
mod dice;
mod effects;
mod ending;
mod faults;
mod lives;
mod matching;
mod messages;
mod model;
mod numbers;
mod operations;
mod program;
mod progress;
mod promises;
mod regressions;
mod seeds;
mod slots;
mod windows;
mod world;

use std::process::Command;

/// What must each happen in several of the default seeds, so that the generator cannot rot.
const COVERAGE: &str = include_str!("coverage.txt");
const FEWEST_SEEDS: usize = 3;

#[test]
fn random_programs_keep_every_promise() {
    let named = seeds::named();
    let coverage = seeds::play_all(named.clone().unwrap_or(seeds::DEFAULT));
    coverage.iter().for_each(|(what, seeds)| println!("{seeds:>7} seeds: {what}"));
    if named.is_none() {
        let is_rare = |what: &&str| coverage.get(what).is_none_or(|&seeds| seeds < FEWEST_SEEDS);
        let rare: Vec<_> = COVERAGE.lines().filter(is_rare).collect();
        assert!(rare.is_empty(), "the default seeds hardly reach {rare:?}");
    }
}

/// The fingerprints and traces of a few seeds.
fn records() -> Vec<String> {
    let record = |seed| {
        let outcome = seeds::play(seed, true);
        format!("seed {seed} has fingerprint {:x}\n{}\n", outcome.fingerprint, outcome.trace)
    };
    (0..16).map(record).collect()
}

#[test]
fn a_seed_replays_exactly_in_this_process_and_in_another() {
    let records = records();
    if std::env::var_os("WEFT_SIM_CHILD").is_some() {
        return print!("{}", records.concat());
    }
    let child = Command::new(std::env::current_exe().unwrap())
        .args(["a_seed_replays_exactly", "--nocapture"])
        .env("WEFT_SIM_CHILD", "1")
        .output()
        .unwrap();
    let elsewhere = String::from_utf8(child.stdout).unwrap();
    for (seed, record) in records.iter().enumerate() {
        let untraced = seeds::play(seed as u64, false).fingerprint;
        let heading = format!("seed {seed} has fingerprint {untraced:x}\n");
        assert!(record.starts_with(&heading), "seed {seed} differs when it is played again");
        assert!(elsewhere.contains(record), "seed {seed} differs in another process");
    }
}
