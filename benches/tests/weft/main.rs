//! Runs the `weft` binary as its users do. Every socket is on loopback.

mod failures;
mod guest;
mod hosts;
mod info;
mod launch;
mod manners;
mod manual;
mod perftest;
mod persist;
mod process;
mod ranks;
mod reports;
mod results;
mod runs;
mod shapes;
mod shm;
mod soft_roce;
mod survey;
mod unreliable;
mod usage;

/// The tests that take any size.
const TESTS: [&str; 10] = [
    "send_lat",
    "send_bw",
    "tag_lat",
    "tag_bw",
    "write_lat",
    "write_bw",
    "read_lat",
    "read_bw",
    "notify_lat",
    "notify_bw",
];
const ATOMIC_TESTS: [&str; 2] = ["atomic_lat", "atomic_bw"];
