//! The cost of the engine's parts, in one thread. What needs a link has one on shared memory.

mod framing;
mod messages;

use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion};
use weftline::{Buffer, Context, Counter, Endpoint, Tag};

fn open() -> Context {
    let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open().unwrap();
    endpoint.token(0).unwrap().open().unwrap()
}

fn idle_poll(criterion: &mut Criterion) {
    let mut context = open();
    criterion.bench_function("idle poll", |bencher| bencher.iter(|| context.poll()));
}

/// Matching is hashed, so the number of other receives should hardly matter.
fn post_and_cancel(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("post and cancel a receive");
    for others in [10, 100_000] {
        let mut context = open();
        for tag in 0..others {
            context.recv(Tag(tag), Vec::new()).post().unwrap();
        }
        let mut buffer = Some(Buffer::from(vec![0; 64]));
        group.bench_function(BenchmarkId::new("among", others), |bencher| {
            bencher.iter(|| {
                let receive = context.recv(black_box(Tag(others)), buffer.take().unwrap());
                let request = receive.post().unwrap();
                assert!(context.cancel(request));
                buffer = context.take_rx().unwrap().buffer;
            });
        });
    }
    group.finish();
}

fn pools(criterion: &mut Criterion) {
    let pool = open().pool(64, 4096).unwrap();
    let mut group = criterion.benchmark_group("pool");
    group.bench_function("take and drop one", |bencher| bencher.iter(|| pool.take().unwrap()));
    let mut held = Vec::with_capacity(64);
    group.bench_function("take and drop 64", |bencher| {
        bencher.iter(|| {
            held.extend((0..64).map(|_| pool.take().unwrap()));
            held.clear();
        });
    });
    group.finish();
}

fn counters(criterion: &mut Criterion) {
    let counter = Counter::new();
    let mut group = criterion.benchmark_group("counter");
    group.bench_function("reached", |bencher| bencher.iter(|| counter.reached(black_box(1))));
    group.bench_function("reset", |bencher| bencher.iter(|| counter.reset()));
    messages::counted(&mut group, &counter);
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600))
        .nresamples(5000)
        .configure_from_args();
    idle_poll(&mut criterion);
    post_and_cancel(&mut criterion);
    messages::matching(&mut criterion);
    messages::rings(&mut criterion);
    framing::frames(&mut criterion);
    pools(&mut criterion);
    counters(&mut criterion);
    criterion.final_summary();
}
