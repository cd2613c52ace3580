//! The time of an exchange beside 100,000 posted receives or unmatched messages, against beside ten.
//!
//! One thread drives both ends. Each exchange uses up one of those that wait, and replaces it.

use std::time::Instant;

use weftline::{Buffer, Filter, Tag, Transport};
use weftline_gauges::Pair;

use crate::by_turns;

const DEPTHS: [u64; 2] = [10, 100_000];
/// Messages are sent this many at a time, so that the wire's cost hides less of the matcher's.
const BURST: u64 = 5;
const BURSTS: u64 = 4000;
/// A prime, so that a walk with this stride visits every tag, in an order that defeats the caches.
const SCATTERED: u64 = 61_813;

#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    Receives,
    Messages,
}

struct Backlog {
    pair: Pair,
    depth: u64,
    stride: u64,
    ignore: u64,
    position: u64,
    spare: Vec<Buffer>,
}

impl Backlog {
    fn new(transport: Transport, waiting: Waiting, depth: u64, stride: u64, ignore: u64) -> Self {
        let (pair, spare) = (Pair::over(transport), Vec::new());
        let mut this = Self { pair, depth, stride, ignore, position: 0, spare };
        for tag in (0..depth).map(Tag) {
            match waiting {
                Waiting::Receives => this.post(tag),
                Waiting::Messages => this.pair.inject(tag),
            }
        }
        while waiting == Waiting::Messages
            && this.pair.receiver.peek(Tag(depth - 1)).unwrap().is_none()
        {
            this.pair.poll();
        }
        this
    }

    fn post(&mut self, tag: Tag) {
        let buffer = self.spare.pop().unwrap_or_else(|| vec![0; 8].into());
        self.pair.receiver.recv(Filter::tagged(tag).ignoring(self.ignore), buffer).post().unwrap();
    }

    fn burst(&mut self) {
        let tags: [Tag; BURST as usize] = std::array::from_fn(|_| {
            let tag = Tag(self.position);
            self.position = (self.position + self.stride) % self.depth;
            tag
        });
        for tag in tags {
            self.post(tag);
            self.pair.inject(tag);
        }
        self.pair.poll();
        for _ in tags {
            self.spare.push(self.pair.received());
        }
    }

    fn nanoseconds(&mut self) -> f64 {
        let start = Instant::now();
        (0..BURSTS).for_each(|_| self.burst());
        start.elapsed().as_secs_f64() * 1e9 / (BURSTS * BURST) as f64
    }
}

pub fn run(transport: Transport) {
    println!("Matching on {transport}: ns an exchange, beside 10 and beside 100,000");
    let orders = [("in order", 1, 0), ("scattered", SCATTERED, 0), ("masked", SCATTERED, 1 << 40)];
    for (what, waiting) in [("receives", Waiting::Receives), ("messages", Waiting::Messages)] {
        for (order, stride, ignore) in orders {
            let mut both =
                DEPTHS.map(|depth| Backlog::new(transport, waiting, depth, stride, ignore));
            let [few, many] = by_turns(|variant| both[variant].nanoseconds());
            println!("  {what}, {order:<10} {few:>9.1} {many:>9.1}  ratio {:.2}", many / few);
        }
    }
}
