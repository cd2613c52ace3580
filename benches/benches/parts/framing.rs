//! Putting frames into a byte stream, and finding them in it again.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use weftline_transport::{Inbox, frame};

const FRAMES: usize = 64;
/// A TCP segment on Ethernet, which cuts frames anywhere.
const SEGMENT_LEN: usize = 1448;

fn write(stream: &mut [u8], payload: &[u8]) {
    for space in stream.chunks_exact_mut(frame::PREFIX_LEN + payload.len()) {
        frame::begin(space, payload.len()).copy_from_slice(payload);
    }
}

pub fn frames(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("framing");
    group.throughput(Throughput::Elements(FRAMES as u64));
    for len in [17, 1024] {
        let (payload, mut stream) = (vec![1; len], vec![0; FRAMES * (frame::PREFIX_LEN + len)]);
        write(&mut stream, &payload);
        group.bench_function(BenchmarkId::new("write", len), |bencher| {
            bencher.iter(|| write(black_box(&mut stream), black_box(&payload)));
        });
        for (what, piece_len) in [("read whole", stream.len()), ("read in segments", SEGMENT_LEN)] {
            let mut inbox = Inbox::default();
            group.bench_function(BenchmarkId::new(what, len), |bencher| {
                bencher.iter(|| {
                    let mut budget = FRAMES;
                    for piece in black_box(&stream).chunks(piece_len) {
                        inbox.feed(piece, &mut budget, |frame| _ = black_box(frame)).unwrap();
                    }
                    assert_eq!(budget, 0);
                });
            });
        }
    }
    group.finish();
}
