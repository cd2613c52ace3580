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

/// The rates of one thread and of two between the same endpoints, and then between endpoints of each thread's own.
fn rates(transport: Transport, [sender, receiver]: &[Endpoint; 2]) -> [f64; 4] {
    let barrier = Barrier::new(2);
    let drive = |index: usize| {
        let pinned = sender.token(index).unwrap().open_pinned().unwrap();
        let mut pairs = [Pair::join(pinned, context(receiver, index)), Pair::over(transport)];
        let rates: [f64; 4] = by_turns(|variant| {
            barrier.wait();
            if index <= variant % 2 { exchanges_a_second(&mut pairs[variant / 2]) } else { 0.0 }
        });
        barrier.wait();
        rates
    };
    let [first, second] = std::thread::scope(|scope| {
        [0, 1].map(|index| scope.spawn(move || drive(index))).map(|thread| thread.join().unwrap())
    });
    std::array::from_fn(|variant| (first[variant] + second[variant]) / 1e6)
}

pub fn run(transport: Transport) {
    let target = if transport == Transport::Shm { 1.9 } else { 1.7 };
    println!("Threads on {transport}: million exchanges a second by one and by two");
    let shared = [(); 2].map(|()| on(transport).contexts(2).open().unwrap());
    let [one, two, one_apart, two_apart] = rates(transport, &shared);
    for (what, one, two, target) in
        [("the same endpoints", one, two, target), ("their own", one_apart, two_apart, 0.0)]
    {
        let (ratio, verdict) = (two / one, verdict(two >= target * one));
        println!("  {what:<18} {one:>9.3} {two:>9.3}  ratio {ratio:.2}{verdict}");
    }
}
