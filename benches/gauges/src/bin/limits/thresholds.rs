//! Bandwidth one byte either side of each size at which the protocol changes.
//!
//! Each end has a pinned thread. The receiver keeps the time, from one completion to a later one.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use weftline::{Buffer, Context, EAGER_LIMIT, Endpoint, ErrorKind, Filter, Tag, Target, Transport};
use weftline_gauges::on;

use crate::{by_turns, verdict};

const TURN: Duration = Duration::from_millis(25);
const WINDOW: usize = 32;
const DATA: Tag = Tag(0);
/// The tag of a turn's last message.
const LAST: Tag = Tag(1);

/// The last size before each change.
fn thresholds(transport: Transport) -> &'static [usize] {
    match transport {
        // A tagged message fills a ring's cache line at 45 bytes.
        Transport::Shm => &[45, 56, EAGER_LIMIT, 16 << 10, 128 << 10],
        _ => &[EAGER_LIMIT, 32 << 10, 64 << 10],
    }
}

fn buffers(context: &Context, pooled: bool, len: usize) -> Vec<Buffer> {
    let pool = pooled.then(|| context.pool(WINDOW, len).unwrap());
    let buffer = |_| pool.as_ref().map_or_else(|| vec![0; len].into(), |it| it.take().unwrap());
    let mut buffers: Vec<Buffer> = (0..WINDOW).map(buffer).collect();
    buffers.iter_mut().for_each(|buffer| buffer.fill(1));
    buffers
}

/// Streams for a turn, and waits for every buffer to come back.
fn send(context: &mut Context, to: Target, free: &mut Vec<Buffer>, len: usize, stop: &AtomicBool) {
    let mut is_over = false;
    while !is_over || free.len() < WINDOW {
        while !is_over && let Some(mut buffer) = free.pop() {
            let tag = if stop.load(Relaxed) { LAST } else { DATA };
            buffer.set_len(len).unwrap();
            if let Err(refused) = context.send(to, buffer).tag(tag).post() {
                assert_eq!(refused.error.kind(), ErrorKind::Full, "{}", refused.error);
                free.extend(refused.buffer);
                break;
            }
            is_over = tag == LAST;
        }
        context.poll();
        while let Some(done) = context.take_tx() {
            done.result.unwrap();
            free.extend(done.buffer);
        }
    }
}

fn post(context: &mut Context, buffer: Buffer) {
    context.recv(Filter::any_tag(), buffer).post().unwrap();
}

/// Receives a turn's messages, and returns their MiB/s.
fn receive(context: &mut Context, stop: &AtomicBool) -> f64 {
    let (start, mut bytes, mut polls) = (Instant::now(), 0, 0_u32);
    loop {
        context.poll();
        while let Some(done) = context.take_rx() {
            done.result.unwrap();
            bytes += done.len;
            post(context, done.buffer.unwrap());
            if done.tag == Some(LAST) {
                return bytes as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64();
            }
        }
        polls += 1;
        if polls % 32 == 0 && start.elapsed() > TURN {
            stop.store(true, Relaxed);
        }
    }
}

fn either_side(transport: Transport, pooled: bool, threshold: usize) -> [f64; 2] {
    let cores = on(transport).contexts(2).open().unwrap().cores().unwrap().to_vec();
    let [ours, theirs] = [0, 1].map(|end| on(transport).cores([cores[end]]).open().unwrap());
    let pinned = |endpoint: &Endpoint| endpoint.token(0).unwrap().open_pinned().unwrap();
    let to = theirs.insert(&ours.address()).unwrap().context(0);
    let (stop, is_sent, barrier) =
        (AtomicBool::new(false), AtomicBool::new(false), Barrier::new(2));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut sender = pinned(&theirs);
            let mut free = buffers(&sender, pooled, threshold + 1);
            let _: [f64; 2] = by_turns(|variant| {
                barrier.wait();
                send(&mut sender, to, &mut free, threshold + variant, &stop);
                is_sent.store(true, Relaxed);
                0.0
            });
        });
        let receiving = scope.spawn(|| {
            let mut receiver = pinned(&ours);
            for buffer in buffers(&receiver, pooled, threshold + 1) {
                post(&mut receiver, buffer);
            }
            by_turns(|_| {
                barrier.wait();
                let bandwidth = receive(&mut receiver, &stop);
                while !is_sent.swap(false, Relaxed) {
                    receiver.poll();
                }
                stop.store(false, Relaxed);
                bandwidth
            })
        });
        receiving.join().unwrap()
    })
}

pub fn run(transport: Transport) {
    println!("Thresholds on {transport}: MiB/s at a size and one byte above, {WINDOW} in flight");
    for (memory, pooled) in [("pool", true), ("Vec", false)] {
        for &size in thresholds(transport) {
            let [at, above] = either_side(transport, pooled, size);
            let (ratio, verdict) = (above / at, verdict(above >= 0.9 * at));
            println!("  {memory:<4} {size:>7} B {at:>9.0} {above:>9.0}  ratio {ratio:.2}{verdict}");
        }
    }
}
