//! The time of an exchange beside 100,000 posted receives or unmatched messages, against beside ten.
//!
//! One thread drives both ends. Each exchange uses up one of those that wait, and replaces it, except in
//! the rows where they stand idle.

use std::time::Instant;

use weftline::{Buffer, Filter, Tag, Transport};
use weftline_gauges::Pair;

use crate::by_turns;

const DEPTHS: [u64; 2] = [10, 100_000];
/// Messages are sent this many at a time, so that the wire's cost hides less of the matcher's.
const BURST: u64 = 5;
const BURSTS: u64 = 4000;
/// A prime, so that a walk with this stride visits every tag, in an order that defeats the caches. After one
/// lap the replacements stand in the order of the walk, so only a random walk stays out of order.
const SCATTERED: u64 = 61_813;

#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    Receives,
    Messages,
    /// The control: nothing waits in the engine, and the walk chooses among the user's own buffers.
    Buffers,
}

/// How each exchange's tag is chosen.
#[derive(Clone, Copy)]
enum Walk {
    Stride(u64),
    Random,
    /// Round this many tags that nothing in the backlog has.
    Aside(u64),
}

struct Backlog {
    pair: Pair,
    depth: u64,
    waiting: Waiting,
    walk: Walk,
    ignore: u64,
    position: u64,
    spare: Vec<Buffer>,
}

impl Backlog {
    fn new(transport: Transport, waiting: Waiting, depth: u64, walk: Walk, ignore: u64) -> Self {
        let (pair, spare) = (Pair::over(transport), Vec::new());
        let mut this = Self { pair, depth, waiting, walk, ignore, position: 0, spare };
        for tag in (0..depth).map(Tag) {
            match waiting {
                Waiting::Receives => this.post(tag),
                Waiting::Messages => this.pair.inject(tag),
                Waiting::Buffers => this.spare.push(vec![0; 8].into()),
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

    fn next_tag(&mut self) -> Tag {
        let position = self.position;
        match self.walk {
            Walk::Stride(stride) => {
                self.position = (position + stride) % self.depth;
                Tag(position)
            }
            Walk::Random => {
                // Knuth's linear congruential generator, whose high bits are the good ones.
                self.position = position.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                Tag(((self.position >> 32) * self.depth) >> 32)
            }
            Walk::Aside(tags) => {
                self.position = (position + 1) % tags;
                Tag(self.depth + position)
            }
        }
    }

    fn burst(&mut self) {
        let tags: [Tag; BURST as usize] = std::array::from_fn(|_| self.next_tag());
        for tag in tags {
            if self.waiting == Waiting::Buffers {
                let last = self.spare.len() - 1;
                self.spare.swap(last.min(tag.0 as usize), last);
            }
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

/// The microseconds of the one exchange that is the first to pass over a whole backlog of receives.
fn first_pass(transport: Transport) -> f64 {
    let mut backlog = Backlog::new(transport, Waiting::Receives, DEPTHS[1], Walk::Aside(1), 0);
    let start = Instant::now();
    backlog.burst();
    start.elapsed().as_secs_f64() * 1e6
}

pub fn run(transport: Transport) {
    println!("Matching on {transport}: ns an exchange, beside 10 and beside 100,000");
    let row = |name: &str, waiting, walk, ignore| {
        let mut both = DEPTHS.map(|depth| Backlog::new(transport, waiting, depth, walk, ignore));
        let [few, many] = by_turns(|variant| both[variant].nanoseconds());
        println!("  {name:<28} {few:>9.1} {many:>9.1}  ratio {:.2}", many / few);
    };
    let orders = [
        ("idle, one tag", Walk::Aside(1), 0),
        ("idle, new tags", Walk::Aside(u64::MAX), 0),
        ("in order", Walk::Stride(1), 0),
        ("scattered", Walk::Stride(SCATTERED), 0),
        ("masked", Walk::Stride(SCATTERED), 1 << 40),
        ("at random", Walk::Random, 0),
    ];
    for (what, waiting) in [("receives", Waiting::Receives), ("messages", Waiting::Messages)] {
        for (order, walk, ignore) in orders {
            row(&format!("{what}, {order}"), waiting, walk, ignore);
        }
    }
    row("buffers alone, at random", Waiting::Buffers, Walk::Random, 0);
    let [once] = by_turns(|_| first_pass(transport));
    println!("  the first burst to pass over 100,000 receives takes {once:.0} µs");
}
