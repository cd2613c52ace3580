//! The engine's promises, each tested once through the public API and run on every fabric.
//!
//! A test is named `TOPIC::FABRIC::PROMISE`, so `cargo test --test conformance ::tcp::` picks a
//! fabric. Those on `verbs` are ignored unless asked for, and need `WEFT_TEST_DEVICES`.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod addressing;
mod admission;
mod completions;
mod contexts;
mod credits;
mod isolation;
mod matching;
mod messages;
mod processes;
mod rma;
mod settings;
mod teardown;
mod threads;
mod transports;
mod windows;
