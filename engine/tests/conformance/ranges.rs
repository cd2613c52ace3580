//! Reads and writes of lists and strides, and `Memory` as an operation's local side.

use std::ops::Range;

use crate::harness::*;
use crate::notifications::{SIZES, await_count, counts, methods, offer, settle};
use crate::regions::{add, dynamic};

suite! {
    also_on_mapped_windows,
    every_fabric: [
        a_write_scatters_to_its_ranges_and_notifies_once,
        a_read_gathers_from_its_ranges_and_notifies_once,
        a_read_may_repeat_a_range,
        a_byte_counter_adds_the_ranges_and_not_the_gaps,
        one_access_spans_the_regions_of_a_dynamic_window,
        ranges_that_do_not_add_up_to_the_buffer_are_refused,
        one_bad_range_moves_nothing,
        memory_is_the_local_side_of_every_operation,
    ],
}

const LEN: usize = 3 * LONG;

/// Ranges that do not overlap, each with the list that it stands for.
fn shapes(fabric: Fabric) -> Vec<(Ranges, Vec<Range<u64>>)> {
    let long = LONG as u64;
    let strides = [
        (5, 3, 7, 1),
        (1, 8, 8, 9),
        (3, 2, 5, fabric.scale(3000, 300)),
        (9, 0, 4, 6),
        (7, LONG, long + 11, 2),
    ];
    let strided = strides.map(|(offset, len, stride, count)| {
        let starts = (0..count as u64).map(|index| offset + index * stride);
        let list = starts.map(|start| start..start + len as u64).collect();
        (Ranges::strided(offset, len, stride, count), list)
    });
    let lists = [
        vec![90..100, 0..1, 40..47],
        vec![3..3, 10..20, 30..30, 50..51, 3 * long..3 * long],
        vec![0..0, 8..8],
        vec![2 * long..3 * long, 0..1, 100..9000, 50..52],
    ];
    strided.into_iter().chain(lists.map(|list| (Ranges::list(list.clone()), list))).collect()
}

fn gathered(whole: &[u8], list: &[Range<u64>]) -> Vec<u8> {
    let pieces = list.iter().map(|range| &whole[range.start as usize..range.end as usize]);
    pieces.collect::<Vec<_>>().concat()
}

fn a_write_scatters_to_its_ranges_and_notifies_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0; LEN], options);
        let (mut expected, mut count) = (vec![0; LEN], 0);
        for (ranges, list) in shapes(fabric) {
            for backing in [Backing::Vec, Backing::Pool] {
                count += 1;
                let source = pattern(count, LEN);
                for range in list.iter().map(|range| range.start as usize..range.end as usize) {
                    expected[range.clone()].copy_from_slice(&source[range]);
                }
                let bytes = gathered(&source, &list);
                let payload = backing.payload(&pair.a, &bytes);
                let write = pair.a.write(remote, &ranges, payload).notify(0).post().unwrap();
                await_count(&mut pair, &counter, count as u64);
                assert_bytes(&contents(window.memory()), &expected);
                assert_eq!(pair.finish(A, write).len, bytes.len());
            }
        }
        settle(&mut pair);
        assert_eq!((counter.get(), pair.a.poll()), (count as u64, 0));
    }
}

fn a_read_gathers_from_its_ranges_and_notifies_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, pattern(0, LEN), options);
        let mut count = 0;
        for (ranges, list) in shapes(fabric) {
            for backing in [Backing::Vec, Backing::Pool] {
                let expected = gathered(&pattern(count, LEN), &list);
                count += 1;
                let buffer = backing.buffer(&pair.a, &vec![0; expected.len()]);
                let read = pair.a.read(remote, &ranges, buffer).notify(0).post().unwrap();
                await_count(&mut pair, &counter, count as u64);
                window.memory().write(0, &pattern(count, LEN)).unwrap();
                assert_bytes(pair.finish(A, read).data(), &expected);
            }
        }
        settle(&mut pair);
        assert_eq!((counter.get(), pair.a.poll()), (count as u64, 0));
    }
}

fn a_read_may_repeat_a_range(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.window(b"weft".to_vec(), Rights::READ);
    for (stride, expected) in [(0, b"wewewe"), (1, b"weefft")] {
        let read = pair.a.read(remote, Ranges::strided(0, 2, stride, 3), vec![0; 6]).post();
        assert_eq!(pair.finish(A, read.unwrap()).data(), expected);
    }
}

fn a_byte_counter_adds_the_ranges_and_not_the_gaps(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let options = options.counter_kind(CounterKind::Bytes);
        let (_window, remote, counter) = offer(&mut pair, vec![0; LEN], options);
        let mut total = 0;
        for (ranges, list) in shapes(fabric) {
            let len = list.iter().map(|range| range.end - range.start).sum::<u64>();
            pair.a.write(remote, &ranges, vec![1; len as usize]).notify(0).post().unwrap();
            await_count(&mut pair, &counter, total + len);
            pair.a.read(remote, &ranges, vec![0; len as usize]).notify(0).post().unwrap();
            total += 2 * len;
            await_count(&mut pair, &counter, total);
        }
    }
}

fn one_access_spans_the_regions_of_a_dynamic_window(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote) = dynamic(&mut pair, options);
        let places = [(1 << 40, LONG), (0, 8), (8, 5)];
        let regions = places.map(|(offset, len)| add(&mut pair, &window, offset, vec![0; len]));
        let ranges = Ranges::list(places.map(|(offset, len)| offset..offset + len as u64));
        let (bytes, counter) = (pattern(0, LONG + 13), window.counter(0).unwrap());
        pair.a.write(remote, &ranges, bytes.clone()).notify(0).post().unwrap();
        await_count(&mut pair, &counter, 1);
        assert_bytes(&regions.map(|memory| contents(&memory)).concat(), &bytes);
        let read = pair.a.read(remote, &ranges, vec![0; bytes.len()]).notify(0).post().unwrap();
        assert_bytes(pair.finish(A, read).data(), &bytes);
        await_count(&mut pair, &counter, 2);
    }
}

fn ranges_that_do_not_add_up_to_the_buffer_are_refused(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; 64], Rights::ALL);
    let cases = [
        (Ranges::list([0..4, 8..11]), 8, "7 bytes"),
        (Ranges::strided(0, 3, 4, 3), 8, "9 bytes"),
        (Ranges::list([0..8, Range { start: 9, end: 8 }]), 8, "ends before it starts"),
        (Ranges::list([0..u64::MAX, 0..9]), 8, "overflow"),
        (Ranges::strided(0, (1 << 63) + 4, 0, 2), 8, "overflow"),
        (Ranges::list([]), 0, "not 0"),
        (Ranges::strided(0, 0, 0, 65_537), 0, "65536"),
    ];
    for (ranges, len, words) in cases {
        let write = pair.a.write(remote, &ranges, vec![1; len]).post();
        for posted in [write, pair.a.read(remote, &ranges, vec![1; len]).post()] {
            let refused = posted.unwrap_err();
            assert_eq!(refused.error.kind(), ErrorKind::Invalid);
            assert_names(&refused.error, &[words]);
            assert_eq!(refused.buffer.unwrap().into_vec(), vec![1; len]);
        }
    }
    settle(&mut pair);
    assert_eq!(contents(window.memory()), [0; 64]);
}

fn one_bad_range_moves_nothing(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, _) = offer(&mut pair, vec![7; 64], options);
        let local = Memory::new(vec![0; 12]);
        for ranges in [
            Ranges::list([0..4, 8..12, 61..65]),
            Ranges::list([0..4, 100..104, 8..12]),
            Ranges::list([0..12, 65..65]),
            Ranges::strided(1, 4, 30, 3),
            // These wrap round to offsets inside the window.
            Ranges::strided(8, 4, u64::MAX, 3),
            Ranges::strided(0, 4, 1 << 63, 3),
        ] {
            let write = pair.a.write(remote, &ranges, &local).notify(0).post();
            for posted in [write, pair.a.read(remote, &ranges, &local).notify(0).post()] {
                assert_eq!(pair.failure(A, posted).kind(), ErrorKind::Access, "{ranges:?}");
            }
        }
        settle(&mut pair);
        assert_eq!((contents(window.memory()), contents(&local)), (vec![7; 64], vec![0; 12]));
        assert_eq!(counts(&window), [0]);
    }
}

/// Passes bytes along slices of the memories that `make` gives: by a send and a receive from A to
/// B, and by a write and a read through a window of B's. No byte beside a slice may change.
pub fn relay(pair: &mut Pair, len: usize, make: impl Fn(Vec<u8>) -> Memory) -> [Memory; 3] {
    let bytes = pattern(len, len);
    let framed = [&[0; 3], &bytes[..], &[0; 5]].concat();
    let [source, received, fetched] =
        [framed.clone(), vec![0; len + 8], vec![0; len + 8]].map(make);
    let inner = |memory: &Memory| memory.slice(3..3 + len).unwrap();

    // The receive has room to spare.
    let recv = pair.b.recv(Tag(1), received.slice(3..len + 8).unwrap()).post().unwrap();
    let send = pair.a.send(pair.to_b, inner(&source)).tag(Tag(1)).post().unwrap();
    assert_eq!(pair.finish(B, recv).len, len);
    assert_bytes(&contents(&received), &framed);
    pair.finish(A, send);

    // This message arrives before its receive.
    received.write(3, &vec![0; len]).unwrap();
    let send = pair.a.send(pair.to_b, inner(&source)).tag(Tag(2)).post().unwrap();
    pair.arrival(Tag(2));
    let recv = pair.b.recv(Tag(2), inner(&received)).post().unwrap();
    pair.finish(B, recv);
    assert_bytes(&contents(&received), &framed);
    pair.finish(A, send);

    let (window, remote) = pair.window(vec![0; len], Rights::READ | Rights::WRITE);
    let write = pair.a.write(remote, 0, inner(&source)).level(Level::Delivery).post().unwrap();
    pair.finish(A, write);
    assert_bytes(&contents(window.memory()), &bytes);
    let read = pair.a.read(remote, 0, inner(&fetched)).post().unwrap();
    assert_eq!(pair.finish(A, read).len, len);
    assert_bytes(&contents(&fetched), &framed);
    [source, received, fetched]
}

fn memory_is_the_local_side_of_every_operation(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in SIZES {
        for memory in relay(&mut pair, len, Memory::new) {
            assert!(memory.into_buffer().is_ok(), "an operation of {len} bytes still holds it");
        }
    }
}
