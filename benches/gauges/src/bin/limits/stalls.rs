//! A small message's latency while its context, the hub, has other things to do.
//!
//! One thread drives the hub and its partner, and latency is half a round trip. That leaves a core for the
//! other peers and the control threads, so that two cores measure the engine and not the scheduler.

use std::process::Command;
use std::time::{Duration, Instant};

use weftline::{Address, Buffer, Context, Endpoint, Tag, Target, Transport};
use weftline_gauges::{Pair, on, open, target};

use crate::{ROUNDS, name, percentile};

const TURN: Duration = Duration::from_millis(150);
const BULK_LEN: usize = 1 << 20;
const BULK_WINDOW: usize = 4;
const SMALL: Tag = Tag(1);
const BULK: Tag = Tag(2);
/// Holds the hub's address in a process that is to visit it.
const HUB: &str = "WEFT_BENCH_HUB";

#[derive(Clone, Copy, PartialEq)]
enum Load {
    None,
    BulkFromPartner,
    BulkFromOther,
    Visitors,
}

const LOADS: [(&str, Load); 4] = [
    ("alone", Load::None),
    ("1 MiB stream, same link", Load::BulkFromPartner),
    ("1 MiB stream, other peer", Load::BulkFromOther),
    ("peers connect and die", Load::Visitors),
];

/// In a visitor's process: connects to the hub, and ends without closing anything.
pub fn visit_if_asked(transport: Transport) {
    let Ok(address) = std::env::var(HUB) else { return };
    let mut context = open(on(transport));
    let hub = context.endpoint().insert(&address.parse().unwrap()).unwrap();
    context.start_connect(hub).unwrap();
    while context.link(hub).unwrap().is_none() {
        context.poll();
        std::thread::sleep(Duration::from_micros(100));
    }
    std::process::exit(0);
}

/// Starts visitors one after another for a turn, and returns how many.
fn send_visitors(transport: Transport, hub: &Address) -> usize {
    let mut visitor = Command::new(std::env::current_exe().unwrap());
    visitor.arg(name(transport)).env(HUB, hub.to_string());
    let (start, mut count) = (Instant::now(), 0);
    while start.elapsed() < TURN {
        assert!(visitor.status().unwrap().success(), "a visitor could not connect");
        count += 1;
    }
    count
}

fn bulk_buffers(context: &Context) -> Vec<Buffer> {
    let pool = context.pool(BULK_WINDOW, BULK_LEN).unwrap();
    let mut buffers: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
    buffers.iter_mut().for_each(|buffer| buffer.fill(1));
    buffers
}

/// The sending end of a stream.
struct Stream {
    to: Target,
    free: Vec<Buffer>,
}

impl Stream {
    /// Returns whether any send is under way.
    fn pump(&mut self, context: &mut Context, goes_on: bool) -> bool {
        while let Some(done) = context.take_tx() {
            done.result.unwrap();
            self.free.extend(done.buffer);
        }
        while goes_on && let Some(buffer) = self.free.pop() {
            context.send(self.to, buffer).tag(BULK).post().unwrap();
        }
        self.free.len() < BULK_WINDOW
    }
}

/// Streams to the hub from a new endpoint for a turn.
fn stream_from_afar(transport: Transport, hub: &Endpoint) {
    let mut context = open(on(transport));
    let to = context.endpoint().insert(&hub.address()).unwrap().context(0);
    let mut stream = Stream { to, free: bulk_buffers(&context) };
    let start = Instant::now();
    while stream.pump(&mut context, start.elapsed() < TURN) {
        context.poll();
    }
}

struct Scene {
    /// The receiver is the hub.
    pair: Pair,
    back: Target,
    stream: Stream,
    is_streaming: bool,
    bulk_received: usize,
}

impl Scene {
    fn new(transport: Transport) -> Self {
        let mut pair = Pair::over(transport);
        for buffer in bulk_buffers(&pair.receiver) {
            pair.receiver.recv(BULK, buffer).post().unwrap();
        }
        let back = target(&pair.receiver, &pair.sender);
        let stream = Stream { to: pair.to, free: bulk_buffers(&pair.sender) };
        Self { pair, back, stream, is_streaming: false, bulk_received: 0 }
    }

    /// Polls both ends once. Returns the buffer of a small message, if one has come to either.
    fn poll(&mut self) -> Option<Buffer> {
        self.pair.poll();
        let Pair { sender: partner, receiver: hub, .. } = &mut self.pair;
        self.stream.pump(partner, self.is_streaming);
        while hub.take_event().is_some() {}
        while let Some(done) = hub.take_rx().or_else(|| partner.take_rx()) {
            done.result.unwrap();
            if done.tag == Some(SMALL) {
                return done.buffer;
            }
            self.bulk_received += 1;
            hub.recv(BULK, done.buffer.unwrap()).post().unwrap();
        }
        None
    }

    fn pass(&mut self, to_hub: bool, buffer: Buffer) -> Buffer {
        let Pair { sender, receiver, to } = &mut self.pair;
        let (from, to, target) =
            if to_hub { (sender, receiver, *to) } else { (receiver, sender, self.back) };
        to.recv(SMALL, buffer).post().unwrap();
        from.inject(target, &[0; 8]).tag(SMALL).post().unwrap();
        loop {
            if let Some(buffer) = self.poll() {
                return buffer;
            }
        }
    }

    /// Adds a turn's latencies to `times`, in µs. Returns how many visitors or bulk messages came.
    fn take_turn(&mut self, transport: Transport, load: Load, times: &mut Vec<f64>) -> usize {
        let hub = self.pair.receiver.endpoint().clone();
        let other = std::thread::spawn(move || {
            match load {
                Load::Visitors => return send_visitors(transport, &hub.address()),
                Load::BulkFromOther => stream_from_afar(transport, &hub),
                Load::None | Load::BulkFromPartner => std::thread::sleep(TURN),
            }
            0
        });
        self.is_streaming = load == Load::BulkFromPartner;
        let mut buffer = Buffer::from(vec![0; 8]);
        while !other.is_finished() {
            let (start, bulk_before) = (Instant::now(), self.bulk_received);
            buffer = self.pass(true, buffer);
            buffer = self.pass(false, buffer);
            let time = start.elapsed();
            // The other peer takes a while to start its stream.
            if load != Load::BulkFromOther || bulk_before > 0 {
                times.push(time.as_secs_f64() * 1e6 / 2.0);
            }
        }
        self.is_streaming = false;
        while self.stream.pump(&mut self.pair.sender, false) {
            self.poll();
        }
        other.join().unwrap() + std::mem::take(&mut self.bulk_received)
    }
}

pub fn run(transport: Transport) {
    println!("Stalls on {transport}: µs at the median, the 99.9th percentile and the worst");
    let mut scene = Scene::new(transport);
    let mut times = Vec::new();
    let mut turn = |(_, load)| {
        times.clear();
        let count = scene.take_turn(transport, load, &mut times);
        assert!(!times.is_empty(), "the stream did not start within a turn; use an idle machine");
        let [median, tail] = [0.5, 0.999].map(|share| percentile(&mut times, share));
        [median, tail, times[times.len() - 1], times.len() as f64, count as f64]
    };
    let rounds: Vec<_> = (0..ROUNDS).map(|_| LOADS.map(&mut turn)).collect();
    let medians = |load: usize| -> [f64; 5] {
        std::array::from_fn(|column| {
            percentile(&mut rounds.iter().map(|it| it[load][column]).collect::<Vec<_>>(), 0.5)
        })
    };
    let [alone, alone_tail, ..] = medians(0);
    for (index, (what, load)) in LOADS.into_iter().enumerate() {
        let [median, tail, worst, trips, count] = medians(index);
        let unit = if load == Load::Visitors { "peers" } else { "MiB" };
        println!(
            "  {what:<25} {median:>8.2} {tail:>8.2} {worst:>8.0}  ratios {:.2} and {:.2}  ({trips} trips and {count} {unit} a turn)",
            median / alone,
            tail / alone_tail,
        );
    }
}
