//! Two threads, each driving both ends of its own link between the same two endpoints, against one.
//!
//! Threads that share no endpoint are measured too, which shows what the machine allows.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use weftline::{Buffer, Endpoint, Tag, Transport};
use weftline_gauges::{Pair, context, on};

use crate::{by_turns, verdict};

const TURN: Duration = Duration::from_millis(60);

fn exchanges_a_second(pair: &mut Pair) -> f64 {
    let (mut buffer, mut count) = (Buffer::from(vec![0; 8]), 0);
    let start = Instant::now();
    while start.elapsed() < TURN {
        for _ in 0..64 {
            pair.receiver.recv(Tag(1), buffer).post().unwrap();
            pair.inject(Tag(1));
            buffer = pair.received();
        }
        count += 64;
    }
    f64::from(count) / start.elapsed().as_secs_f64()
}

/// The rates of one thread and of two, where thread `i` has context `i` of `ends[i]`.
fn one_and_two(ends: [&[Endpoint; 2]; 2]) -> [f64; 2] {
    let barrier = Barrier::new(2);
    let drive = |index: usize| {
        let [sender, receiver] = ends[index];
        let pinned = sender.token(index).unwrap().open_pinned().unwrap();
        let mut pair = Pair::join(pinned, context(receiver, index));
        let rates = by_turns(|variant| {
            barrier.wait();
            if index <= variant { exchanges_a_second(&mut pair) } else { 0.0 }
        });
        barrier.wait();
        rates
    };
    let [first, second] = std::thread::scope(|scope| {
        [0, 1].map(|index| scope.spawn(move || drive(index))).map(|thread| thread.join().unwrap())
    });
    [first[0], first[1] + second[1]]
}

pub fn run(transport: Transport) {
    let target = if transport == Transport::Shm { 1.9 } else { 1.7 };
    println!("Threads on {transport}: million exchanges a second by one and by two");
    let shared = [(); 2].map(|()| on(transport).contexts(2).open().unwrap());
    let cores = shared[0].cores().unwrap().to_vec();
    let open = |_| on(transport).contexts(2).cores(cores.clone()).open().unwrap();
    let apart = [(); 2].map(|()| [0, 1].map(open));
    let cases =
        [("the same endpoints", [&shared, &shared], target), ("their own", apart.each_ref(), 0.0)];
    for (what, ends, target) in cases {
        let [one, two] = one_and_two(ends).map(|rate| rate / 1e6);
        let (ratio, verdict) = (two / one, verdict(two >= target * one));
        println!("  {what:<18} {one:>9.3} {two:>9.3}  ratio {ratio:.2}{verdict}");
    }
}
