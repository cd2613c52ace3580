//! A fenced operation, and later ones on its link, start when the earlier ones have taken effect.

use crate::harness::*;
use crate::levels::{assert_pending, finish_early};

suite! {
    also_on_mapped_windows,
    every_fabric: [
        a_fenced_write_waits_for_an_earlier_read,
        a_fenced_write_waits_for_an_earlier_atomic,
        a_fenced_write_lands_on_top_of_an_earlier_one,
        a_fenced_read_sees_earlier_writes_and_atomics,
        a_fenced_atomic_sees_an_earlier_write,
        a_fenced_send_follows_earlier_writes,
        a_fenced_send_follows_an_earlier_read,
        a_fenced_write_follows_an_earlier_send,
        a_fence_holds_later_operations_too,
        a_fence_lifts_earlier_writes_to_its_level,
        a_fence_lifts_earlier_sends_to_its_level,
        a_fence_does_not_wait_for_a_match,
        a_strict_fence_waits_until_a_long_send_is_received,
        a_fence_holds_only_its_own_link,
        fences_on_both_sides_hold_back_no_reply,
        a_waiting_fence_fails_with_its_link,
    ],
}

fn lens(fabric: Fabric) -> Vec<usize> {
    [8, EAGER_LIMIT, LONG, fabric.scale(2 * MIB, 2 * LONG)].repeat(fabric.scale(3, 1))
}

/// Posts a write that completes as early as it may.
fn write(pair: &mut Pair, remote: RemoteWindow, offset: usize, bytes: Vec<u8>) -> Request {
    pair.a.write(remote, offset as u64, bytes).level(Level::Inject).post().unwrap()
}

/// Makes the next atomic wait for the target's poll. On a mapped window, only a fence behind a message does.
fn stall_atomics(pair: &mut Pair, fabric: Fabric, remote: RemoteWindow) {
    if fabric.maps_windows() {
        pair.a.inject(pair.to_b, &[]).post().unwrap();
        pair.a.read(remote, 0, vec![0]).fence().post().unwrap();
    }
}

/// The write is short and aims at the read's end, so it would win a race.
fn a_fenced_write_waits_for_an_earlier_read(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in lens(fabric) {
        let (window, remote) = pair.attached(pattern(0, len), Rights::ALL);
        let read = pair.a.read(remote, 0, vec![0; len]).post().unwrap();
        let write = pair.a.write(remote, len as u64 - 8, vec![0; 8]).fence();
        let write = write.level(Level::Delivery).post().unwrap();
        pair.finish(A, write);
        assert_eq!(contents(window.memory())[len - 8..], [0; 8]);
        assert_bytes(pair.finish(A, read).data(), &pattern(0, len));
    }
}

/// The atomic needs the target's CPU, and on verbs the write does not.
fn a_fenced_write_waits_for_an_earlier_atomic(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for fetch in [true, false] {
        let (window, remote) = pair.attached(5_u64.to_ne_bytes().to_vec(), Rights::ALL);
        stall_atomics(&mut pair, fabric, remote);
        let add = match fetch {
            true => pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64),
            false => pair.a.atomic(remote, 0, AtomicOp::Add, 1_u64),
        };
        let add = add.level(Level::Inject).post().unwrap();
        let write = pair.a.write(remote, 0, 100_u64.to_ne_bytes().to_vec()).fence();
        let write = write.level(Level::Delivery).post().unwrap();
        assert_pending(&mut pair.a, write);
        assert_eq!(contents(window.memory()), 5_u64.to_ne_bytes());

        pair.finish(A, write);
        assert_eq!(pair.finish(A, add).fetched::<u64>().ok(), fetch.then_some(5));
        assert_eq!(contents(window.memory()), 100_u64.to_ne_bytes());
    }
}

fn a_fenced_write_lands_on_top_of_an_earlier_one(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in lens(fabric) {
        let (window, remote) = pair.attached(vec![0; len], Rights::WRITE);
        write(&mut pair, remote, 0, pattern(0, len));
        pair.a.write(remote, len as u64 - 4, vec![0; 4]).fence().post().unwrap();
        let flush = pair.a.flush_all().unwrap();
        pair.finish(A, flush);
        assert_bytes(&contents(window.memory()), &[pattern(0, len - 4), vec![0; 4]].concat());
    }
}

fn a_fenced_read_sees_earlier_writes_and_atomics(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in lens(fabric) {
        let (_window, remote) = pair.attached(vec![0; len + 8], Rights::ALL);
        write(&mut pair, remote, 0, pattern(0, len));
        pair.a
            .atomic(remote, len as u64, AtomicOp::Add, 9_u64)
            .level(Level::Inject)
            .post()
            .unwrap();
        let read = pair.a.read(remote, len as u64 - 8, vec![0; 16]).fence().post().unwrap();
        let expected = [&pattern(0, len)[len - 8..], &9_u64.to_ne_bytes()].concat();
        assert_bytes(finish_early(&mut pair, read).data(), &expected);
    }
}

fn a_fenced_atomic_sees_an_earlier_write(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in lens(fabric) {
        let (_window, remote) = pair.attached(vec![0; len], Rights::ALL);
        write(&mut pair, remote, 0, vec![0xff; len]);
        let swap = pair.a.fetch_atomic(remote, len as u64 - 8, AtomicOp::Swap, 1_u64);
        let swap = swap.fence().post().unwrap();
        assert_eq!(pair.finish(A, swap).fetched::<u64>().unwrap(), u64::MAX);
    }
}

fn a_fenced_send_follows_earlier_writes(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for (round, len) in lens(fabric).into_iter().enumerate() {
        let (window, remote) = pair.attached(vec![0; len + 8], Rights::WRITE);
        let bytes = pattern(round, len + 8);
        write(&mut pair, remote, 0, bytes[..len].to_vec());
        write(&mut pair, remote, len, bytes[len..].to_vec());
        match round % 3 {
            0 => pair.a.inject(pair.to_b, &[]).tag(Tag(1)).fence().post().unwrap(),
            1 => _ = pair.a.send(pair.to_b, vec![1]).tag(Tag(1)).fence().post().unwrap(),
            _ => _ = pair.a.send(pair.to_b, vec![1; LONG]).tag(Tag(1)).fence().post().unwrap(),
        }
        pair.arrival(Tag(1));
        assert_bytes(&contents(window.memory()), &bytes);
        pair.receive(Tag(1), LONG);
    }
}

fn a_fenced_send_follows_an_earlier_read(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in lens(fabric) {
        let (window, remote) = pair.attached(pattern(0, len), Rights::READ);
        let read = pair.a.read(remote, 0, vec![0; len]).post().unwrap();
        pair.a.inject(pair.to_b, &[]).tag(Tag(1)).fence().post().unwrap();
        pair.receive(Tag(1), 0);
        window.memory().write(0, &vec![0; len]).unwrap();
        assert_bytes(pair.finish(A, read).data(), &pattern(0, len));
    }
}

fn a_fenced_write_follows_an_earlier_send(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [8, LONG] {
        let (window, remote) = pair.attached(vec![0], Rights::WRITE);
        pair.a.send(pair.to_b, vec![1; len]).tag(Tag(1)).level(Level::Inject).post().unwrap();
        pair.a.write(remote, 0, vec![1]).fence().post().unwrap();
        pair.a.poll_for(MOMENT);
        pair.until("the write lands", |_| contents(window.memory()) == [1]);
        assert!(pair.b.peek(Tag(1)).unwrap().is_some(), "the write overtook {len} bytes");
        pair.receive(Tag(1), len);
    }
}

fn a_fence_holds_later_operations_too(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in lens(fabric) {
        let (window, remote) = pair.attached([pattern(0, len), vec![0; 16]].concat(), Rights::ALL);
        let before = contents(window.memory());
        stall_atomics(&mut pair, fabric, remote);
        let read = pair.a.read(remote, 0, vec![0; len]).post().unwrap();
        let add = pair.a.fetch_atomic(remote, len as u64, AtomicOp::Add, 1_u64).post().unwrap();
        pair.a.write(remote, len as u64 + 8, vec![1]).fence().post().unwrap();
        let later = write(&mut pair, remote, len - 8, vec![0xff; 16]);
        pair.a.poll_for(MOMENT / 5);
        assert_bytes(&contents(window.memory()), &before);

        assert_bytes(pair.finish(A, read).data(), &pattern(0, len));
        assert_eq!(pair.finish(A, add).fetched::<u64>().unwrap(), 0);
        pair.finish(A, later);
    }
}

fn a_fence_lifts_earlier_writes_to_its_level(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_other, elsewhere) = pair.attached(vec![0], Rights::WRITE);
    for len in lens(fabric) {
        let (window, remote) = pair.attached(vec![0; len], Rights::WRITE);
        for round in 0..2 {
            write(&mut pair, remote, 0, pattern(round, len));
            let fenced = match round {
                0 => pair.a.write(elsewhere, 0, vec![1]).fence().level(Level::Delivery).post(),
                _ => pair.a.send(pair.to_b, vec![1]).fence().level(Level::Delivery).post(),
            };
            finish_early(&mut pair, fenced.unwrap());
            assert_bytes(&contents(window.memory()), &pattern(round, len));
        }
    }
}

fn a_fence_lifts_earlier_sends_to_its_level(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0], Rights::WRITE);
    pair.a.inject(pair.to_b, &[1]).tag(Tag(1)).post().unwrap();
    pair.send(Tag(2), vec![2; EAGER_LIMIT]);
    let write = pair.a.write(remote, 0, vec![1]).fence().level(Level::Delivery).post().unwrap();
    assert_pending(&mut pair.a, write);
    finish_early(&mut pair, write);
    assert!([1, 2].iter().all(|&tag| pair.b.peek(Tag(tag)).unwrap().is_some()));
}

fn a_fence_does_not_wait_for_a_match(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0], Rights::WRITE);
    for (len, level) in [(LONG, Level::Transmit), (8, Level::Match)] {
        let unmatched = pair.a.send(pair.to_b, pattern(0, len)).tag(Tag(1));
        let unmatched = unmatched.level(level).post().unwrap();
        let write = pair.a.write(remote, 0, vec![1]).fence().level(Level::Delivery).post().unwrap();
        let send = pair.a.send(pair.to_b, vec![1]).fence().level(Level::Delivery).post().unwrap();
        pair.finish(A, write);
        pair.finish(A, send);
        assert_pending(&mut pair, unmatched);
        assert_bytes(pair.receive(Tag(1), len).data(), &pattern(0, len));
        pair.finish(A, unmatched);
    }
}

fn a_strict_fence_waits_until_a_long_send_is_received(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0], Rights::WRITE);
    let len = fabric.scale(2 * MIB, LONG);
    for (round, is_posted) in [false, true, true].into_iter().enumerate() {
        let early = is_posted.then(|| pair.recv(Tag(1), len));
        let long = pair.a.send(pair.to_b, pattern(round, len)).tag(Tag(1));
        let long = long.level(Level::Inject).post().unwrap();
        let fenced = match round {
            1 => pair.a.send(pair.to_b, vec![1]).strict_fence().level(Level::Delivery).post(),
            _ => pair.a.write(remote, 0, vec![1]).strict_fence().level(Level::Delivery).post(),
        };
        let fenced = fenced.unwrap();
        // Neither this nor its match is waited for.
        pair.a.send(pair.to_b, vec![2]).tag(Tag(2)).level(Level::Match).post().unwrap();
        let recv = early.unwrap_or_else(|| {
            assert_pending(&mut pair, fenced);
            pair.recv(Tag(1), len)
        });
        finish_early(&mut pair, fenced);
        assert!(pair.a.take_request(long).is_some());
        assert_bytes(pair.b.take_request(recv).unwrap().data(), &pattern(round, len));
    }
}

fn a_fence_holds_only_its_own_link(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0; 8], Rights::ALL);
    stall_atomics(&mut pair, fabric, remote);
    pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).post().unwrap();
    let held = pair.a.write(remote, 0, vec![1]).fence().post().unwrap();

    let mut all = vec![pair.a, open_one(fabric.builder(B))];
    let other = all[0].endpoint().insert(&all[1].endpoint().address()).unwrap();
    let send = all[0].send(other, vec![1]).fence().level(Level::Delivery).post().unwrap();
    all.finish(0, send);
    assert_pending(&mut all, held);
    all.push(pair.b);
    all.finish(0, held);
}

/// Each side's fence waits for answers that the other gives from behind its own.
fn fences_on_both_sides_hold_back_no_reply(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [8, LONG] {
        let windows = [A, B].map(|side| {
            let memory = window_memory(pair.at(side), [pattern(side, len), vec![0; 8]].concat());
            pair.at(side).window(&memory, Rights::ALL).unwrap()
        });
        let remotes = [(A, B, pair.to_b), (B, A, pair.to_a)].map(|(side, other, peer)| {
            let remote = pair.at(side).attach(peer, &windows[other].key()).unwrap();
            pair.until_some("the key is traded", |pair| pair.at(side).window_info(remote).unwrap());
            (side, other, peer, remote)
        });
        let posted = remotes.map(|(side, other, peer, remote)| {
            let context = pair.at(side);
            let read = context.read(remote, 0, vec![0; len]).post();
            let rest = [
                context.recv(Tag(1), vec![0; len]).post(),
                context.send(peer, vec![1; len]).tag(Tag(1)).level(Level::Match).post(),
                context.fetch_atomic(remote, len as u64, AtomicOp::Add, 1_u64).post(),
                context.write(remote, 0, vec![0; len]).fence().level(Level::Delivery).post(),
            ];
            (side, other, read.unwrap(), rest.map(Result::unwrap))
        });
        for (side, other, read, rest) in posted {
            assert_bytes(pair.finish(side, read).data(), &pattern(other, len));
            for request in rest {
                pair.finish(side, request);
            }
            let expected = [&vec![0; len][..], &1_u64.to_ne_bytes()].concat();
            assert_bytes(&contents(windows[other].memory()), &expected);
        }
    }
}

fn a_waiting_fence_fails_with_its_link(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; 16], Rights::ALL);
    stall_atomics(&mut pair, fabric, remote);
    let add = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).post();
    let fenced = pair.a.write(remote, 8, vec![7; 8]).fence().post().unwrap();
    assert_pending(&mut pair.a, fenced);
    let Pair { mut a, b, .. } = pair;
    drop(b);
    assert_lost(&a.failure(0, add));
    let done = a.outcome(0, fenced);
    assert_eq!(done.result.unwrap_err().kind(), ErrorKind::NotSent);
    assert_eq!(done.buffer.unwrap().into_vec(), [7; 8]);
    assert_eq!(contents(window.memory())[8..], [0; 8]);
}
