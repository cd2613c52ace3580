//! The cost of a context's own work, with no wire involved.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion};
use weftline::{Buffer, Context, Endpoint, Tag};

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

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    idle_poll(&mut criterion);
    post_and_cancel(&mut criterion);
    criterion.final_summary();
}
