//! The tests. Each has a module with a loop for the client and one for the server, and a line in
//! [`TESTS`].
//!
//! A loop runs one size on one thread. Both sides set up and pass a barrier. The client warms up,
//! measures and reaches a second barrier, while the server serves until that one lifts. So a server
//! never needs to know how long the client will go on.

mod atomic;
pub mod datagram;
mod message_bw;
mod message_lat;
mod notify_bw;
mod notify_lat;
mod read_lat;
mod write_bw;
mod write_lat;

pub mod fan;
mod inbox;
mod notifier;
mod paced;
mod question;
mod reader;
pub mod sender;
mod slots;
mod source;
mod timing;

use anyhow::Result;

use crate::measure::{Metric, Record};
use crate::plan::Step;
use crate::worker::Worker;

/// What a test moves its bytes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Tag,
    Write,
    Read,
    Atomic,
    Notify,
}

type Loop<T> = fn(&mut Worker<'_>, &Step) -> Result<T>;

/// One of `weft`'s tests.
#[derive(Debug)]
pub struct Test {
    pub name: &'static str,
    pub operation: Operation,
    pub metric: Metric,
    /// The default for `-n`.
    pub iterations: u64,
    pub client: Loop<Record>,
    pub server: Loop<()>,
}

/// Every test.
pub const TESTS: &[Test] = {
    use Metric::{Bandwidth, HalfRoundTrip, RoundTrip};
    use Operation::{Atomic, Notify, Read, Send, Tag, Write};
    use atomic::Atomics;
    use message_bw::Receiver;
    use reader::Reader;
    use sender::Sender;
    use timing::{client, server};
    use write_bw::Writer;
    &[
        Test::new("send_lat", Send, HalfRoundTrip, 1000, message_lat::client, message_lat::server),
        Test::new("send_bw", Send, Bandwidth, 1000, client::<Sender>, server::<Receiver>),
        Test::new("tag_lat", Tag, HalfRoundTrip, 1000, message_lat::client, message_lat::server),
        Test::new("tag_bw", Tag, Bandwidth, 1000, client::<Sender>, server::<Receiver>),
        Test::new("write_lat", Write, HalfRoundTrip, 1000, write_lat::client, write_lat::server),
        Test::new("write_bw", Write, Bandwidth, 5000, client::<Writer>, server::<write_bw::Target>),
        Test::new("read_lat", Read, RoundTrip, 1000, read_lat::client, server::<reader::Target>),
        Test::new("read_bw", Read, Bandwidth, 1000, client::<Reader>, server::<reader::Target>),
        Test::new("atomic_lat", Atomic, RoundTrip, 1000, atomic::latency, server::<atomic::Target>),
        Test::new(
            "atomic_bw",
            Atomic,
            Bandwidth,
            1000,
            client::<Atomics>,
            server::<atomic::Target>,
        ),
        Test::new(
            "notify_lat",
            Notify,
            HalfRoundTrip,
            1000,
            notify_lat::client,
            notify_lat::server,
        ),
        Test::new("notify_bw", Notify, Bandwidth, 1000, notify_bw::client, notify_bw::server),
    ]
};

impl Test {
    const fn new(
        name: &'static str,
        operation: Operation,
        metric: Metric,
        iterations: u64,
        client: Loop<Record>,
        server: Loop<()>,
    ) -> Self {
        Self { name, operation, metric, iterations, client, server }
    }

    /// Whether its bytes go into receives, rather than a window.
    pub fn sends_messages(&self) -> bool {
        matches!(self.operation, Operation::Send | Operation::Tag)
    }

    /// Whether perftest has it too.
    pub fn is_perftests(&self) -> bool {
        !matches!(self.operation, Operation::Tag | Operation::Notify)
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        TESTS.iter().find(|test| test.name == name)
    }
}
