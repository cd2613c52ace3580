//! A seeded network and a virtual clock. Programs use it through `weftline::sim`.
//!
//! A [`Network`] carries TCP-like connections between machines, and [`Streams`] is a transport on
//! them. Every choice comes from the seed, and none depends on the bytes that are carried or, on a
//! control connection, on how many there are. So a run replays though memory addresses differ.

mod connection;
mod network;
mod socket;
mod streams;

pub use network::{Machine, Network, Traffic};
pub use socket::{Listener, Socket};
pub use streams::Streams;
