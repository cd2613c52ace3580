//! A small message's latency while its context, the hub, has other things to do.
//!
//! One thread drives the hub and its partner, and latency is half a round trip. That leaves a core for the
//! other peers and the control threads, so that two cores measure the engine and not the scheduler.
//!
//! `benches/peers/stalls.h` does the same for UCX and libfabric, step for step. Change both alike.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weftline::{Address, Buffer, Context, Tag, Target, Transport};
use weftline_gauges::{Pair, on, open, target};
use weftline_topology::{Topology, pin_current_thread};

use crate::{ROUNDS, name, percentile};

const TURN: Duration = Duration::from_millis(200);
const WARM_UP: Duration = Duration::from_millis(20);
const BULK_LEN: usize = 1 << 20;
const BULK_WINDOW: usize = 4;
/// How many visit in a turn, evenly spaced.
const VISITORS: u32 = 10;
const SMALL: Tag = Tag(1);
const BULK: Tag = Tag(2);
const GREETING: Tag = Tag(3);
/// Holds the hub's address in a process that is to visit it.
const HUB: &str = "WEFT_BENCH_HUB";
/// Holds a load's key and milliseconds, to ask for the bare figures of one such turn.
const ONE_TURN: &str = "WEFT_BENCH_TURN";

#[derive(Clone, Copy, PartialEq)]
enum Load {
    None,
    BulkFromPartner,
    BulkFromOther,
    Visitors,
}

/// Each with its key and its title.
const LOADS: [(&str, &str, Load); 4] = [
    ("alone", "alone", Load::None),
    ("same", "1 MiB stream, same link", Load::BulkFromPartner),
    ("other", "1 MiB stream, other peer", Load::BulkFromOther),
    ("visitors", "peers connect and die", Load::Visitors),
];

/// In a visitor's process: says that it is ready, and waits for its input to close. Then it sends
/// the hub one message, and ends without closing anything.
pub fn visit_if_asked(transport: Transport) {
    let Ok(address) = std::env::var(HUB) else { return };
    let mut context = open(on(transport));
    std::io::stdout().write_all(b"\n").unwrap();
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    let hub = context.endpoint().insert(&address.parse().unwrap()).unwrap().context(0);
    context.send(hub, Buffer::from(vec![0; 8])).tag(GREETING).post().unwrap();
    loop {
        context.poll();
        if let Some(done) = context.take_tx() {
            done.result.unwrap();
            std::process::exit(0);
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// All start before the turn, so that their pace does not depend on how long a start takes.
fn send_visitors(transport: Transport, hub: &Address, turn: Duration, are_ready: &AtomicBool) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(name(transport)).env(HUB, hub.to_string());
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let start_one = |_| {
        let mut visitor = command.spawn().unwrap();
        visitor.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("a visitor could not start");
        visitor
    };
    let visitors: Vec<Child> = (0..VISITORS).map(start_one).collect();
    are_ready.store(true, Relaxed);
    let start = Instant::now();
    for (index, mut visitor) in (1..).zip(visitors) {
        std::thread::sleep((turn * index / (VISITORS + 1)).saturating_sub(start.elapsed()));
        // Waiting closes its input.
        assert!(visitor.wait().unwrap().success(), "a visitor could not connect");
    }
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

/// Streams to the hub from a new endpoint until the turn is over.
fn stream_from_afar(transport: Transport, hub: &Address, is_over: &AtomicBool) {
    let mut context = open(on(transport));
    let to = context.endpoint().insert(hub).unwrap().context(0);
    let mut stream = Stream { to, free: bulk_buffers(&context) };
    while stream.pump(&mut context, !is_over.load(Relaxed)) {
        context.poll();
    }
}

struct Scene {
    transport: Transport,
    /// Where everything runs but the hub and its partner.
    other_cpu: usize,
    /// The receiver is the hub.
    pair: Pair,
    back: Target,
    stream: Stream,
    is_streaming: bool,
    bulk_received: usize,
    greetings: u32,
}

impl Scene {
    /// Pins the calling thread.
    fn new(transport: Transport) -> Self {
        let &[cpu, other_cpu, ..] = Topology::discover().unwrap().allowed() else {
            panic!("only one CPU is allowed; allow two");
        };
        let hub = on(transport).cores([cpu]).open().unwrap();
        let hub = hub.token(0).unwrap().open_pinned().unwrap();
        let mut pair = Pair::join(open(on(transport)), hub);
        for buffer in bulk_buffers(&pair.receiver) {
            pair.receiver.recv(BULK, buffer).post().unwrap();
        }
        pair.receiver.recv(GREETING, Buffer::from(vec![0; 8])).post().unwrap();
        let back = target(&pair.receiver, &pair.sender);
        let stream = Stream { to: pair.to, free: bulk_buffers(&pair.sender) };
        let (is_streaming, bulk_received, greetings) = (false, 0, 0);
        Self { transport, other_cpu, pair, back, stream, is_streaming, bulk_received, greetings }
    }

    /// Polls both ends once. Returns the buffer of a small message, if one has come to either.
    fn poll(&mut self) -> Option<Buffer> {
        self.pair.poll();
        let Pair { sender: partner, receiver: hub, .. } = &mut self.pair;
        self.stream.pump(partner, self.is_streaming);
        while hub.take_event().is_some() {}
        while let Some(done) = hub.take_rx().or_else(|| partner.take_rx()) {
            done.result.unwrap();
            let tag = done.tag.unwrap();
            match tag {
                SMALL => return done.buffer,
                BULK => self.bulk_received += 1,
                _ => self.greetings += 1,
            }
            hub.recv(tag, done.buffer.unwrap()).post().unwrap();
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

    /// Makes round trips until `is_done`, which is told the time so far. Returns their halves, in µs.
    fn trips(&mut self, is_done: impl Fn(&Self, Duration) -> bool) -> Vec<f64> {
        let (mut buffer, mut times) = (Buffer::from(vec![0; 8]), Vec::new());
        let first = Instant::now();
        loop {
            let start = Instant::now();
            buffer = self.pass(true, buffer);
            buffer = self.pass(false, buffer);
            let end = Instant::now();
            times.push((end - start).as_secs_f64() * 1e6 / 2.0);
            if is_done(self, end - first) {
                return times;
            }
        }
    }

    /// Returns the median, the 99.9th percentile and the worst in µs, the trips, and bulk MiB/s.
    fn take_turn(&mut self, load: Load, turn: Duration) -> [f64; 5] {
        self.trips(|_, time| time >= WARM_UP);
        (self.bulk_received, self.greetings) = (0, 0);
        self.is_streaming = load == Load::BulkFromPartner;
        let (transport, cpu) = (self.transport, self.other_cpu);
        let hub = self.pair.receiver.endpoint().address();
        let (are_ready, is_over) = (AtomicBool::new(false), AtomicBool::new(false));
        let (mut times, bandwidth) = std::thread::scope(|scope| {
            let other = scope.spawn(|| {
                pin_current_thread(cpu).unwrap();
                match load {
                    Load::Visitors => send_visitors(transport, &hub, turn, &are_ready),
                    Load::BulkFromOther => stream_from_afar(transport, &hub, &is_over),
                    Load::None | Load::BulkFromPartner => {}
                }
            });
            self.trips(|scene, _| match load {
                Load::None => other.is_finished(),
                Load::Visitors => are_ready.load(Relaxed),
                _ => scene.bulk_received >= 4 * BULK_WINDOW,
            });
            let (start, before) = (Instant::now(), self.bulk_received);
            let times = self.trips(|scene, time| {
                time >= turn
                    && (load != Load::Visitors
                        || scene.greetings == VISITORS && other.is_finished())
            });
            let bandwidth = (self.bulk_received - before) as f64 / start.elapsed().as_secs_f64();
            self.is_streaming = false;
            is_over.store(true, Relaxed);
            while self.stream.pump(&mut self.pair.sender, false) || !other.is_finished() {
                self.poll();
            }
            (times, bandwidth)
        });
        let [median, tail] = [0.5, 0.999].map(|share| percentile(&mut times, share));
        [median, tail, times[times.len() - 1], times.len() as f64, bandwidth]
    }
}

fn parse_turn(text: &str) -> Option<(Load, Duration)> {
    let (key, millis) = text.split_once(' ')?;
    let (.., load) = LOADS.into_iter().find(|it| it.0 == key)?;
    Some((load, Duration::from_millis(millis.parse::<u16>().ok()?.into())))
}

pub fn run(transport: Transport) {
    if let Ok(text) = std::env::var(ONE_TURN) {
        let Some((load, turn)) = parse_turn(&text) else {
            eprintln!("limits: set {ONE_TURN} to alone, same, other or visitors, and milliseconds");
            std::process::exit(2);
        };
        let figures = Scene::new(transport).take_turn(load, turn);
        return println!("{}", figures.map(|figure| format!("{figure:.4}")).join(" "));
    }
    println!("Stalls on {transport}: µs at the median, the 99.9th percentile and the worst");
    let mut scene = Scene::new(transport);
    let rounds: Vec<_> =
        (0..ROUNDS).map(|_| LOADS.map(|(.., load)| scene.take_turn(load, TURN))).collect();
    let medians = |load: usize| -> [f64; 5] {
        std::array::from_fn(|column| {
            percentile(&mut rounds.iter().map(|it| it[load][column]).collect::<Vec<_>>(), 0.5)
        })
    };
    let [alone, alone_tail, ..] = medians(0);
    for (index, (_, what, _)) in LOADS.into_iter().enumerate() {
        let [median, tail, worst, trips, bandwidth] = medians(index);
        println!(
            "  {what:<25} {median:>8.2} {tail:>8.2} {worst:>8.0}  ratios {:.2} and {:.2}  ({trips} trips a turn, beside {bandwidth:.0} MiB/s)",
            median / alone,
            tail / alone_tail,
        );
    }
}
