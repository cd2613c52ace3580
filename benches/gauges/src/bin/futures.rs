//! What the asynchronous layer adds to the latency of an 8-byte tagged message.
//!
//! Each manner makes the same calls: a send, a receive, and a wait for each. They take turns, in short
//! rounds on one link, and the table has the medians. `futures one` has one thread send to itself, which
//! shows the cost in CPU and suits a busy host; `futures two` is a ping-pong between two pinned threads.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use tokio::task::LocalSet;
use weftline::asynchronous::AsyncContext;
use weftline::{Buffer, Completion, Context, Peer, Request, Tag, Transport};
use weftline_gauges::on;

const TAG: Tag = Tag(1);
const ROUNDS: usize = 41;
const MANNERS: [&str; 4] = ["plain", "block_on", "tokio", "tokio task"];

/// One end's part in a round.
#[derive(Clone, Copy)]
struct Part {
    peer: Peer,
    trips: u32,
    serves: bool,
}

fn buffer_of(done: Completion) -> Buffer {
    done.result.unwrap();
    done.buffer.unwrap()
}

fn finish(context: &mut Context, request: Request) -> Buffer {
    loop {
        match context.take_request(request) {
            Some(done) => return buffer_of(done),
            None => _ = context.poll(),
        }
    }
}

fn plain(context: &mut Context, part: Part) {
    let mut buffer = Buffer::from(vec![0; 8]);
    for step in 0..2 * part.trips {
        let request = match (step % 2 == 1) == part.serves {
            true => context.send(part.peer, buffer).tag(TAG).post(),
            false => context.recv(TAG, buffer).post(),
        };
        buffer = finish(context, request.unwrap());
    }
}

async fn awaited(context: AsyncContext, part: Part) {
    let mut buffer = Buffer::from(vec![0; 8]);
    for step in 0..2 * part.trips {
        let done = context.post_with(buffer, |it, buffer| match (step % 2 == 1) == part.serves {
            true => it.send(part.peer, buffer).tag(TAG).post(),
            false => it.recv(TAG, buffer).post(),
        });
        buffer = buffer_of(done.await.unwrap());
    }
}

/// The time of each round, for each manner.
fn play(mut context: Context, part: Part) -> [Vec<Duration>; 4] {
    // Otherwise each send waits for an acknowledgement, which would hide the layer's cost.
    context.set_level(weftline::Level::Inject);
    let context = AsyncContext::new(context);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let mut times = <[Vec<_>; 4]>::default();
    for turn in 0..ROUNDS * MANNERS.len() {
        let (manner, began) = (turn % MANNERS.len(), Instant::now());
        let round = awaited(context.clone(), part);
        match manner {
            0 => context.with(|context| plain(context, part)),
            1 => context.block_on(round),
            2 => runtime.block_on(context.run_on_tokio(round)).unwrap(),
            _ => {
                let tasks = LocalSet::new();
                let task = tasks.run_until(tasks.spawn_local(round));
                runtime.block_on(context.run_on_tokio(task)).unwrap().unwrap();
            }
        }
        times[manner].push(began.elapsed());
    }
    times
}

/// Nanoseconds a message, for each manner.
fn measure(transport: Transport, threads: u32) -> [f64; 4] {
    let trips = if transport == Transport::Shm { 20_000 } else { 1000 };
    let near = on(transport).open().unwrap();
    let times = if threads == 1 {
        let part = Part { peer: near.insert(&near.address()).unwrap(), trips, serves: false };
        play(near.token(0).unwrap().open().unwrap(), part)
    } else {
        let far = on(transport).open().unwrap();
        let ends = [(&near, &far, false), (&far, &near, true)].map(|(own, other, serves)| {
            let part = Part { peer: own.insert(&other.address()).unwrap(), trips, serves };
            let token = own.token(0).unwrap();
            std::thread::spawn(move || play(token.open_pinned().unwrap(), part))
        });
        let [times, _] = ends.map(|end| end.join().unwrap());
        times
    };
    times.map(|mut rounds| {
        rounds.sort();
        rounds[ROUNDS / 2].as_nanos() as f64 / f64::from(trips * threads)
    })
}

fn main() -> ExitCode {
    let threads = match std::env::args_os().skip(1).collect::<Vec<_>>().as_slice() {
        [word] if word == "one" => 1,
        [word] if word == "two" => 2,
        _ => {
            eprintln!("futures: say how many threads to use, as `futures one` or `futures two`");
            return ExitCode::from(2);
        }
    };
    println!("{:<10}{:<12}{:>10}{:>10}{:>9}", "transport", "manner", "ns", "added ns", "added");
    for transport in [Transport::Shm, Transport::Tcp] {
        let times = measure(transport, threads);
        for (manner, time) in MANNERS.iter().zip(times) {
            let (name, added) = (transport.to_string(), time - times[0]);
            let share = 100.0 * added / times[0];
            println!("{name:<10}{manner:<12}{time:>10.0}{added:>10.0}{share:>8.1}%");
        }
    }
    ExitCode::SUCCESS
}
