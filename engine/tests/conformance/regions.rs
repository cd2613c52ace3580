//! Dynamic windows, whose regions come and go under one key.

use crate::harness::*;
use crate::notifications::{attach, await_count, methods, put, settle};

suite! {
    every_fabric: [
        a_region_is_usable_at_once_by_an_origin_that_attached_earlier,
        an_access_outside_one_region_fails_and_moves_nothing,
        a_region_that_overlaps_or_has_no_place_is_refused,
        a_removal_waits_for_origins_and_gives_the_memory_back,
        no_byte_of_a_region_changes_after_its_removal_under_traffic,
        an_offset_that_is_used_again_reaches_the_new_region,
        a_window_holds_the_most_regions_and_no_more,
        closing_a_dynamic_window_revokes_all_of_its_regions,
    ],
}

const FAR: u64 = 1 << 40;

/// A window with no regions and one counter, and A's handle for it.
pub fn dynamic(pair: &mut Pair, options: WindowOptions) -> (Window, RemoteWindow) {
    let window = pair.b.dynamic_window(options).unwrap();
    let remote = attach(pair, &window);
    (window, remote)
}

#[track_caller]
pub fn add(pair: &mut Pair, window: &Window, offset: u64, bytes: Vec<u8>) -> Memory {
    let memory = Memory::new(bytes);
    pair.b.add_region(window, offset, &memory).unwrap();
    memory
}

#[track_caller]
fn remove(pair: &mut Pair, window: &Window, offset: u64) {
    let request = pair.b.remove_region(window, offset).unwrap();
    assert_eq!(pair.finish(B, request).kind, Kind::RemoveRegion);
}

#[track_caller]
fn assert_denied(pair: &mut Pair, remote: RemoteWindow, offset: u64, len: usize) {
    let write = pair.a.write(remote, offset, vec![0; len]).post();
    for posted in [write, pair.a.read(remote, offset, vec![0; len]).post()] {
        let error = pair.failure(A, posted);
        assert_eq!(error.kind(), ErrorKind::Access, "{len} bytes at {offset}: {error}");
    }
}

fn a_region_is_usable_at_once_by_an_origin_that_attached_earlier(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote) = dynamic(&mut pair, options);
        assert_denied(&mut pair, remote, 0, 1);
        let places = [(FAR, LONG), (0, 8), (u64::MAX - 8, 8), (4099, 300)];
        for (count, (offset, len)) in (1..).zip(places) {
            let memory = add(&mut pair, &window, offset, pattern(0, len));
            assert_bytes(&pair.read(remote, offset, len), &pattern(0, len));
            put(&mut pair, remote, offset + 1, pattern(1, len - 1), 0);
            await_count(&mut pair, &window.counter(0).unwrap(), count);
            assert_bytes(&contents(&memory), &[pattern(0, 1), pattern(1, len - 1)].concat());
        }
        assert_eq!(pair.a.window_info(remote).unwrap().unwrap().len, u64::MAX);
    }
}

fn an_access_outside_one_region_fails_and_moves_nothing(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = dynamic(&mut pair, Rights::ALL.into());
    let regions = [100, 110, 130].map(|offset| add(&mut pair, &window, offset, vec![7; 10]));
    for (offset, len) in [(0, 1), (99, 2), (109, 2), (119, 2), (125, 1), (115, 20), (140, 1)] {
        assert_denied(&mut pair, remote, offset, len);
    }
    settle(&mut pair);
    assert_eq!(regions.map(|memory| contents(&memory)), [[7; 10]; 3]);
    assert_eq!(pair.read(remote, 110, 10), [7; 10]);
}

fn a_region_that_overlaps_or_has_no_place_is_refused(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = dynamic(&mut pair, Rights::ALL.into());
    add(&mut pair, &window, 100, vec![1; 10]);
    let overlapping = [(100, 10), (91, 10), (109, 5), (102, 2), (0, 500)];
    for (offset, len) in overlapping.into_iter().chain([(0, 0), (u64::MAX, 2)]) {
        let memory = Memory::new(vec![2; len]);
        let error = pair.b.add_region(&window, offset, &memory).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{len} bytes at {offset}");
        assert!(memory.into_buffer().is_ok(), "a refused region is held");
    }
    assert_names(&pair.b.remove_region(&window, 101).unwrap_err(), &["offset 101"]);
    assert_eq!(pair.read(remote, 100, 10), [1; 10]);

    let (fixed, memory) = (pair.b.allocate_window(8, Rights::ALL).unwrap(), Memory::new(vec![0]));
    assert_names(&pair.b.add_region(&fixed, 8, &memory).unwrap_err(), &["not dynamic"]);
    assert_eq!(pair.b.remove_region(&fixed, 0).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(pair.a.add_region(&window, 0, &memory).unwrap_err().kind(), ErrorKind::Invalid);
}

fn a_removal_waits_for_origins_and_gives_the_memory_back(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = dynamic(&mut pair, WindowOptions::new(Rights::ALL).user(42));
    let going = add(&mut pair, &window, 0, vec![1]);
    add(&mut pair, &window, 1, vec![2]);
    assert_eq!(pair.read(remote, 0, 1), [1]);

    let removal = pair.b.remove_region(&window, 0).unwrap();
    assert_eq!(pair.b.wait(removal, MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(pair.b.remove_region(&window, 0).is_err());
    let going = going.into_buffer().expect_err("an origin can still touch it");
    assert_eq!(pair.finish(B, removal).user, 42);
    assert_eq!(going.into_buffer().unwrap().into_vec(), [1]);
    assert_denied(&mut pair, remote, 0, 1);
    assert_eq!(pair.read(remote, 1, 1), [2]);
}

fn no_byte_of_a_region_changes_after_its_removal_under_traffic(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let len = fabric.scale(MIB, 20 * KIB);
    for options in methods(fabric) {
        let (window, remote) = dynamic(&mut pair, options.counters(2));
        let staying = add(&mut pair, &window, FAR, vec![0; 4 * len]);
        let (mut landed, counter) = (0, window.counter(0).unwrap());
        // Each round gives the puts a longer start.
        for round in 0..4 {
            let going = add(&mut pair, &window, 0, vec![0; 4 * len]);
            pair.read(remote, 0, 1);
            let whole = pattern(round, 4 * len);
            let writes = whole.chunks(len).zip((0..).step_by(len)).map(|(piece, offset)| {
                let first = put(&mut pair, remote, offset, piece.to_vec(), 0);
                (first, put(&mut pair, remote, FAR + offset, piece.to_vec(), 1))
            });
            let writes: Vec<_> = writes.collect();
            (0..round * round).for_each(|_| _ = (pair.a.poll(), pair.b.poll()));
            remove(&mut pair, &window, 0);
            let at_removal = contents(&going);
            let buffer = going.into_buffer().unwrap();

            for (index, (to_going, to_staying)) in writes.into_iter().enumerate() {
                let range = index * len..(index + 1) * len;
                if let Err(error) = pair.outcome(A, to_going).result {
                    assert_eq!(error.kind(), ErrorKind::Access);
                    assert_bytes(&at_removal[range], &vec![0; len]);
                } else {
                    landed += 1;
                    assert_bytes(&at_removal[range.clone()], &whole[range]);
                }
                pair.finish(A, to_staying);
            }
            await_count(&mut pair, &window.counter(1).unwrap(), 4 * (round as u64 + 1));
            assert_bytes(&contents(&staying), &whole);
            assert_bytes(&buffer, &at_removal);
            assert_eq!(counter.get(), landed);
        }
        pair.assert_carries(LONG);
    }
}

fn an_offset_that_is_used_again_reaches_the_new_region(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = dynamic(&mut pair, Rights::ALL.into());
    let old = add(&mut pair, &window, 0, vec![1; 8]);
    assert_eq!(pair.read(remote, 0, 8), [1; 8]);
    remove(&mut pair, &window, 0);
    let new = add(&mut pair, &window, 0, vec![2; 4]);
    pair.write(remote, 0, vec![3; 2]);
    settle(&mut pair);
    assert_eq!((contents(&old), contents(&new)), (vec![1; 8], vec![3, 3, 2, 2]));
    assert_denied(&mut pair, remote, 0, 8);
}

fn a_window_holds_the_most_regions_and_no_more(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = dynamic(&mut pair, Rights::ALL.into());
    let whole = Memory::new(pattern(0, MAX_REGIONS));
    for index in (0..MAX_REGIONS).rev() {
        let region = whole.slice(index..index + 1).unwrap();
        pair.b.add_region(&window, index as u64 * 16, &region).unwrap();
    }
    let extra = Memory::new(vec![9]);
    assert_names(
        &pair.b.add_region(&window, FAR, &extra).unwrap_err(),
        &[&MAX_REGIONS.to_string()],
    );
    let each = Ranges::strided(0, 1, 16, MAX_REGIONS);
    let read = pair.a.read(remote, each, vec![0; MAX_REGIONS]).post().unwrap();
    assert_bytes(pair.finish(A, read).data(), &contents(&whole));

    remove(&mut pair, &window, 16);
    pair.b.add_region(&window, FAR, &extra).unwrap();
    assert_eq!(pair.read(remote, FAR, 1), [9]);
}

fn closing_a_dynamic_window_revokes_all_of_its_regions(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = dynamic(&mut pair, Rights::ALL.into());
    let regions = [0, FAR].map(|offset| (offset, add(&mut pair, &window, offset, vec![1])));
    assert_eq!(pair.read(remote, FAR, 1), [1]);
    let removal = pair.b.remove_region(&window, 0).unwrap();
    let close = pair.b.close_window(&window).unwrap();
    assert!(pair.b.add_region(&window, 8, &Memory::new(vec![0])).is_err());
    pair.finish(B, close);
    pair.finish(B, removal);
    for (offset, memory) in regions {
        assert_denied(&mut pair, remote, offset, 1);
        assert_eq!(memory.into_buffer().unwrap().into_vec(), [1]);
    }
}
