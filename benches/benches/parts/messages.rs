//! Whole exchanges over shared memory, arranged to weigh on the matcher, the rings or a counter.

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, Throughput};
use weftline::{Buffer, Counter, Filter, Tag, Transport};
use weftline_gauges::Pair;

const BURST: u64 = 64;

/// A name, the filter of each receive, and the tag of each message.
type Order = (&'static str, fn(u64) -> Filter, fn(u64) -> Tag);

const ORDERS: [Order; 4] = [
    ("in order", |index| Tag(index).into(), Tag),
    ("out of order", |index| Tag(index).into(), |index| Tag(BURST - 1 - index)),
    ("any tag", |_| Filter::any_tag(), Tag),
    (
        "four masks, out of order",
        |index| Filter::tagged(Tag(index)).ignoring(1 << (32 + index % 4)),
        |index| Tag(BURST - 1 - index),
    ),
];

fn buffers(pair: &Pair, count: u64, len: usize) -> Vec<Buffer> {
    let pool = pair.receiver.pool(count as usize, len).unwrap();
    std::iter::from_fn(|| pool.take()).collect()
}

pub fn matching(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("matching");
    group.throughput(Throughput::Elements(BURST));
    for (order, filter, tag) in ORDERS {
        for (first, is_expected) in [("receives first", true), ("messages first", false)] {
            let mut pair = Pair::over(Transport::Shm);
            let mut free = buffers(&pair, BURST, 8);
            let send = |pair: &mut Pair| (0..BURST).for_each(|index| pair.inject(tag(index)));
            group.bench_function(BenchmarkId::new(order, first), |bencher| {
                bencher.iter(|| {
                    if !is_expected {
                        send(&mut pair);
                        while pair.receiver.peek(filter(tag(BURST - 1).0)).unwrap().is_none() {
                            pair.poll();
                        }
                    }
                    for (index, buffer) in (0..).zip(free.drain(..)) {
                        pair.receiver.recv(filter(index), buffer).post().unwrap();
                    }
                    if is_expected {
                        send(&mut pair);
                    }
                    free.extend((0..BURST).map(|_| pair.received()));
                });
            });
        }
    }
    group.finish();
}

/// A lone message has a record of the ring to itself. Short ones in a burst share records.
pub fn rings(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    for (count, len) in [(1, 8), (1, 1024), (1, 8192), (BURST, 8), (BURST, 1024)] {
        let mut pair = Pair::over(Transport::Shm);
        let (mut free, bytes) = (buffers(&pair, count, len), vec![1; len]);
        group.throughput(Throughput::Elements(count));
        group.bench_function(format!("{count} of {len} bytes"), |bencher| {
            bencher.iter(|| {
                for buffer in free.drain(..) {
                    pair.receiver.recv(Tag(1), buffer).post().unwrap();
                    pair.sender.inject(pair.to, &bytes).tag(Tag(1)).post().unwrap();
                }
                free.extend((0..count).map(|_| pair.received()));
            });
        });
    }
    group.finish();
}

/// The exchange of "ring/1 of 8 bytes", with the send counted.
pub fn counted(group: &mut BenchmarkGroup<WallTime>, counter: &Counter) {
    let mut pair = Pair::over(Transport::Shm);
    let mut buffer = buffers(&pair, 1, 8).pop();
    group.bench_function("exchange with a counted send", |bencher| {
        bencher.iter(|| {
            let before = counter.get();
            pair.receiver.recv(Tag(1), buffer.take().unwrap()).post().unwrap();
            pair.sender.inject(pair.to, &[0; 8]).tag(Tag(1)).count(counter).post().unwrap();
            buffer = Some(pair.received());
            assert!(counter.reached(before + 1));
        });
    });
}
