//! Ordered, reliable links over any datagram [`Port`](weftline_transport::Port).
//!
//! A link's frames and its bulk data are cut into packets with one sequence of numbers. Each packet
//! also carries the *order* of its transmission, which is new each time it is sent, and acks echo the
//! highest order seen. So a round trip is never ambiguous, and a packet is lost when a later one has
//! arrived and time has been allowed for reordering. A timeout only probes, with one packet, since the
//! usual cause is a peer that is not polling.
//!
//! An idle link holds no buffer, and costs a poll nothing.

mod incoming;
mod link;
mod links;
mod outgoing;
mod pace;
mod packet;
mod supplies;

pub use link::Path;
pub use links::Reliable;

/// The most packets that a link has between its oldest unacknowledged one and its newest.
const WINDOW: usize = 256;

/// The pushes, and the pulls, that a furnished room has places for. More make it grow.
const WORK_PLACES: usize = 64;

/// Microseconds on the sink's clock. Zero stands for a time that has not been read yet.
type Micros = u64;

/// Whether `a` comes after `b`, among numbers that wrap.
#[inline]
fn is_after(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) > 0
}
