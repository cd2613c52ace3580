//! The engine's promises, each tested once through the public API and run on every fabric.
//!
//! A test is named `TOPIC::FABRIC::PROMISE`, so `cargo test --test conformance ::tcp::` picks a
//! fabric. Those on `verbs` and `verbs_ud` are ignored unless asked for, and need
//! `WEFT_TEST_DEVICES`. Those on `guest` also change their machine, and run only under
//! `scripts/rxe-vm`. Those on `sim_ud` run in the simulator, so they wait by the harness's clock.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod addressing;
mod admission;
mod atomics;
mod background;
mod closing;
mod completions;
mod contexts;
mod counted;
mod counters;
mod credits;
mod device;
mod events;
mod fences;
mod flushes;
mod hangs;
mod isolation;
mod kinds;
mod levels;
mod losses;
mod matching;
mod messages;
mod notifications;
mod ordering;
mod processes;
mod ranges;
mod recovery;
mod regions;
mod reports;
mod rma;
mod settings;
mod simulated;
mod sleeping;
mod streams;
mod teardown;
mod threads;
mod transports;
mod windows;
