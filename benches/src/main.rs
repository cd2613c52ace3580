//! `weft` measures Weftline's latency and bandwidth. `docs/cli.md` is its manual.
//!
//! Two processes agree on a [`plan`] over a side [`channel`]. Each opens an endpoint and runs one of
//! the [`loops`] on a pinned [`worker`] for each context, while its main thread, the [`conductor`],
//! keeps the two sides in step and watches for a stall. The tests over a group are in [`ranks`], and
//! [`launch`] starts one.

#![deny(unsafe_code)]

mod args;
mod channel;
mod conductor;
mod fabric;
mod flow;
mod gpu;
mod info;
mod interrupt;
mod launch;
mod local;
mod loops;
mod manner;
mod manual;
mod measure;
mod pattern;
mod perftest;
mod plan;
mod ranks;
mod report;
mod results;
mod session;
mod survey;
mod terminal;
mod worker;

use std::process::ExitCode;

use args::{Args, Mode};

fn main() -> ExitCode {
    if args::linked_test().is_some() {
        return test();
    }
    match std::env::args_os().nth(1).as_ref().and_then(|word| word.to_str()) {
        Some("run") => launch::main(),
        Some("info") => info::main(),
        Some("survey") => survey::main(),
        Some("plot" | "compare") => results::main(),
        Some("completions" | "man") => manual::main(),
        _ => test(),
    }
}

fn test() -> ExitCode {
    let (args, mode) = match Args::read() {
        Ok(parsed) => parsed,
        Err(complaint) => {
            terminal::say(complaint);
            return ExitCode::from(2);
        }
    };
    terminal::show_warnings(if args.child { "server warning" } else { "warning" });
    let result = match mode {
        Mode::Server(test) => session::serve(&args, test),
        Mode::Client(plan, host) => session::call(&args, &plan, &host),
        Mode::Perftest(plan, host) => perftest::run(&args, &plan, host.as_deref()),
        Mode::Local(plan) => local::run(args, &plan),
        Mode::Rank(traffic, plan) => ranks::run(&args, traffic, &plan),
        Mode::Child(test) => return local::serve_parent(&args, test),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::say(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
