//! The program that `benches/count-instructions` runs under callgrind: `counts shm|tcp|rc ROUNDS PAUSE_US`.
//!
//! Callgrind counts only inside the `counted_` functions, and writes its counts out at each `end_batch`, which
//! prints the batch's name. Nothing spins: each poll follows a pause in which its message arrives.
//! `counts-ucx.c` takes the same steps with UCX.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Duration;

use weftline::{Buffer, Context, Endpoint, Level, LinkKind, Tag, Target, Transport};
use weftline_gauges::{Pair, open};

/// The script takes their median, so the first may warm up.
const BATCHES: usize = 5;

#[inline(never)]
fn counted_post_receive(context: &mut Context, tag: Tag, buffer: Buffer) {
    context.recv(tag, buffer).post().unwrap();
}

#[inline(never)]
fn counted_inject(context: &mut Context, to: Target, tag: Tag, bytes: &[u8]) {
    context.inject(to, bytes).tag(tag).post().unwrap();
}

#[inline(never)]
fn counted_send(context: &mut Context, to: Target, tag: Tag, buffer: Buffer) {
    context.send(to, buffer).tag(tag).post().unwrap();
}

#[inline(never)]
fn counted_poll(context: &mut Context) -> usize {
    context.poll()
}

#[inline(never)]
fn counted_take_receive(context: &mut Context) -> Buffer {
    let done = context.take_rx().unwrap();
    done.result.unwrap();
    done.buffer.unwrap()
}

#[inline(never)]
fn counted_take_send(context: &mut Context) -> Buffer {
    let done = context.take_tx().unwrap();
    done.result.unwrap();
    done.buffer.unwrap()
}

#[inline(never)]
fn end_batch(name: &str) {
    println!("{name}");
}

struct Exchanges {
    pair: Pair,
    buffers: Vec<Buffer>,
    pause: Duration,
}

impl Exchanges {
    /// One message: a send that completes at `level`, or else an inject. The sender polls even if it is owed
    /// nothing, so that what it put off is counted.
    fn run(&mut self, level: Option<Level>) {
        let Pair { sender, receiver, to } = &mut self.pair;
        let (to, tag) = black_box((*to, Tag(1)));
        counted_post_receive(receiver, tag, self.buffers.pop().unwrap());
        if let Some(level) = level {
            sender.set_level(level);
            counted_send(sender, to, tag, self.buffers.pop().unwrap());
        } else {
            counted_inject(sender, to, tag, black_box(&[0; 8]));
        }
        std::thread::sleep(self.pause);
        while counted_poll(receiver) == 0 {
            std::thread::sleep(self.pause);
        }
        self.buffers.push(counted_take_receive(receiver));
        while counted_poll(sender) == 0 && level.is_some() {
            counted_poll(receiver);
            std::thread::sleep(self.pause);
        }
        self.buffers.extend(level.map(|_| counted_take_send(sender)));
    }
}

fn parse(arguments: &[String]) -> Option<(Pair, usize, Duration)> {
    let [transport, rounds, pause] = arguments else { return None };
    let (rounds, pause) = (rounds.parse().ok()?, Duration::from_micros(pause.parse().ok()?));
    let on_rc = || {
        let settings = Endpoint::builder().ignore_environment().transports([Transport::Verbs]);
        open(settings.link_kind(LinkKind::Rc).device("rxe0").timeout(Duration::from_secs(120)))
    };
    let pair = match transport.as_str() {
        "shm" => Pair::over(Transport::Shm),
        "tcp" => Pair::over(Transport::Tcp),
        "rc" => Pair::join(on_rc(), on_rc()),
        _ => return None,
    };
    Some((pair, rounds, pause))
}

fn main() -> ExitCode {
    let Some((pair, rounds, pause)) = parse(&std::env::args().skip(1).collect::<Vec<_>>()) else {
        eprintln!("counts: give shm, tcp or rc, the rounds in a batch, and a pause in µs");
        return ExitCode::from(2);
    };
    let pool = pair.sender.pool(2, 8).unwrap();
    let buffers = std::iter::from_fn(|| pool.take()).collect();
    let mut exchanges = Exchanges { pair, buffers, pause };
    let manners =
        [("inject", None), ("send", Some(Level::Inject)), ("transmit", Some(Level::Transmit))];
    for (name, level) in manners {
        for _ in 0..BATCHES {
            (0..rounds).for_each(|_| exchanges.run(level));
            end_batch(black_box(name));
        }
    }
    // A hot TCP link is read directly for some hundreds of polls more.
    (0..1000).for_each(|_| exchanges.pair.poll());
    for _ in 0..BATCHES {
        (0..rounds).for_each(|_| assert_eq!(counted_poll(&mut exchanges.pair.receiver), 0));
        end_batch(black_box("idle"));
    }
    ExitCode::SUCCESS
}
