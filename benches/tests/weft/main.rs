//! Runs the `weft` binary as its users do. Every socket is on loopback.

mod failures;
mod process;
mod runs;
mod soft_roce;
mod usage;

const TESTS: [&str; 8] =
    ["send_lat", "send_bw", "tag_lat", "tag_bw", "write_lat", "write_bw", "read_lat", "read_bw"];
