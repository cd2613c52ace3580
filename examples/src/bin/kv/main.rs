//! A store that is sharded by core, and a load generator for it.
//!
//! A put is a tagged request to its shard's context. A get is a one-sided read of the shard's window, which
//! on RDMA or shared memory takes nothing of the server's CPU.

mod load;
mod record;
mod serve;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};
use weftline::{Endpoint, Tag, Waiting};

/// Asks a shard for its window's key, and answers.
const DIRECTORY: Tag = Tag(0);
/// Carries a record, with any immediate data. The answer is empty, and has the same data.
const PUT: Tag = Tag(1);

#[derive(Parser)]
struct Flags {
    /// What admits a client; give both sides the same
    #[arg(long)]
    key: String,
    /// Sleep, rather than spin, while there is nothing to do
    #[arg(long)]
    sleep: bool,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    /// Serve until killed
    Serve {
        /// Where to listen, such as 127.0.0.1:7000
        address: SocketAddr,
        /// Pinned threads, each with its share of the keys
        #[arg(long, default_value_t = 1)]
        shards: usize,
    },
    /// Put and get as fast as the server answers, and report
    Load(load::Flags),
}

fn main() -> ExitCode {
    let Flags { key, sleep, role } = Flags::parse();
    let waiting =
        if sleep { Waiting::SpinThenSleep(Duration::from_micros(20)) } else { Waiting::Spin };
    let builder = Endpoint::builder().job_key(key).waiting(waiting);
    let result = match role {
        Role::Serve { address, shards } => {
            serve::run(builder.listen(address).contexts(shards)).map_err(Into::into)
        }
        Role::Load(flags) => load::run(builder, &flags),
    };
    result
        .inspect_err(|error| eprintln!("kv: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
