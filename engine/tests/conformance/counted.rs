//! Silent operations, and the counters with which an initiator follows them.

use crate::harness::*;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        silent_operations_are_counted_and_give_no_completion,
        a_counted_operation_that_is_not_silent_completes_too,
        an_operation_is_counted_only_at_its_level,
        a_counted_delivery_is_in_the_targets_memory,
        silent_operations_give_back_their_buffers_and_their_room,
        failures_are_counted_apart_and_still_reported,
        a_lost_link_fails_silent_operations_aloud,
        a_refused_post_is_not_counted,
        a_silent_read_needs_memory_that_outlives_it,
    ],
}

#[track_caller]
fn await_count(pair: &mut Pair, counter: &Counter, count: u64) {
    pair.until("the operations are counted", |_| counter.get() + counter.errors() >= count);
    assert_eq!((counter.get(), counter.errors()), (count, 0));
}

fn silent_operations_are_counted_and_give_no_completion(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.window(vec![0; LONG + 8], Rights::ALL);
    let counter = Counter::new();
    for level in [Level::Inject, Level::Transmit, Level::Delivery, Level::Match] {
        pair.a.set_level(level);
        for len in [0, 8, LONG] {
            pair.a.send(pair.to_b, pattern(0, len)).silent().count(&counter).post().unwrap();
            pair.a.write(remote, 8, pattern(0, len)).silent().count(&counter).post().unwrap();
            assert_bytes(pair.receive(Filter::untagged(), len).data(), &pattern(0, len));
        }
        pair.a.atomic(remote, 0, AtomicOp::Add, 1_u64).silent().count(&counter).post().unwrap();
        pair.a.inject(pair.to_b, &[1]).tag(Tag(1)).count(&counter).post().unwrap();
        await_count(&mut pair, &counter, 8);

        let flush = pair.a.flush_all().unwrap();
        pair.finish(A, flush);
        assert_eq!((pair.a.poll(), counter.reset(), counter.get()), (0, 8, 0));
    }
}

fn a_counted_operation_that_is_not_silent_completes_too(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0; 24], Rights::ALL);
    let (counter, other) = (Counter::new(), Counter::new());
    let posted = [
        pair.a.send(pair.to_b, vec![1]).count(&counter).post(),
        pair.a.write(remote, 0, vec![1]).count(&counter).post(),
        pair.a.read(remote, 8, vec![0]).count(&counter).post(),
        pair.a.fetch_atomic(remote, 16, AtomicOp::Add, 1_u64).count(&other).post(),
    ];
    let kinds = posted.map(|request| pair.finish(A, request.unwrap()).kind);
    assert_eq!(kinds, [Kind::Send, Kind::Write, Kind::Read, Kind::Atomic]);
    assert_eq!((counter.get(), other.get()), (3, 1));
}

fn an_operation_is_counted_only_at_its_level(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let counter = Counter::new();
    for level in [Level::Inject, Level::Delivery, Level::Match] {
        let send = pair.a.send(pair.to_b, vec![1]).tag(Tag(level as u64));
        send.level(level).silent().count(&counter).post().unwrap();
    }
    assert_eq!(pair.a.wait_counter(&counter, 1, PATIENCE).unwrap(), 1);
    assert_eq!(pair.a.wait_counter(&counter, 2, MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    await_count(&mut pair, &counter, 2);
    pair.poll_for(MOMENT);
    assert_eq!(counter.get(), 2);
    pair.receive(Tag(Level::Match as u64), 1);
    await_count(&mut pair, &counter, 3);
}

fn a_counted_delivery_is_in_the_targets_memory(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let counter = Counter::new();
    for len in [8, LONG] {
        let (window, remote) = pair.attached(vec![0; len], Rights::WRITE);
        for round in 0..fabric.scale(20, 4) {
            let write = pair.a.write(remote, 0, pattern(round, len)).level(Level::Delivery);
            write.silent().count(&counter).post().unwrap();
            await_count(&mut pair, &counter, 1);
            assert_bytes(&contents(window.memory()), &pattern(round, len));
            counter.reset();
        }
    }
}

/// Many more operations than the pool has buffers or the tx half has room, and nothing is taken.
fn silent_operations_give_back_their_buffers_and_their_room(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A).tx_depth(4), fabric.builder(B));
    let (_window, remote) = pair.attached(vec![0; 20 * KIB], Rights::WRITE);
    let (pool, counter) = (pair.a.pool(3, 20 * KIB).unwrap(), Counter::new());
    let mut receives = Vec::new();
    for index in 0..60 {
        let len = [8, 2000, 20 * KIB][index % 3];
        let mut buffer = pair.until_some("a buffer comes back", |_| pool.take());
        buffer.set_len(len).unwrap();
        buffer.copy_from_slice(&pattern(index, len));
        if index % 2 == 0 {
            pair.insist(buffer, |pair, it| {
                pair.a.write(remote, 0, it).silent().count(&counter).post()
            });
        } else {
            receives.push((pair.recv(Filter::untagged(), len), pattern(index, len)));
            pair.insist(buffer, |pair, it| {
                pair.a.send(pair.to_b, it).silent().count(&counter).post()
            });
        }
    }
    await_count(&mut pair, &counter, 60);
    assert_eq!((pool.available(), pair.a.poll()), (3, 0));
    for (recv, bytes) in receives {
        assert_bytes(pair.finish(B, recv).data(), &bytes);
    }
}

/// The key is not traded yet, so the bad writes are accepted.
fn failures_are_counted_apart_and_still_reported(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.window(vec![0; 8], Rights::WRITE);
    let counter = Counter::new();
    for offset in [0, 100, 1, 200, 2] {
        pair.a.write(remote, offset, vec![1]).user(offset).silent().count(&counter).post().unwrap();
    }
    pair.until("all have ended", |_| counter.get() + counter.errors() == 5);
    assert_eq!((counter.get(), counter.errors()), (3, 2));
    assert_eq!(pair.a.wait_counter(&counter, 3, PATIENCE).unwrap(), 3);
    assert_eq!(pair.a.wait_counter(&counter, 5, PATIENCE).unwrap_err().kind(), ErrorKind::Failed);

    let failures = std::iter::from_fn(|| pair.a.take_tx());
    let mut failures: Vec<_> =
        failures.map(|it| (it.user, it.result.unwrap_err().kind())).collect();
    failures.sort_by_key(|&(user, _)| user);
    assert_eq!(failures, [(100, ErrorKind::Access), (200, ErrorKind::Access)]);
    assert_eq!((counter.reset(), counter.get(), counter.errors()), (3, 0, 0));
}

fn a_lost_link_fails_silent_operations_aloud(fabric: Fabric) {
    let Pair { mut a, b, to_b, .. } = Pair::new(fabric).linked();
    let (pool, counter) = (a.pool(2, LONG).unwrap(), Counter::new());
    let sends = [8, LONG].map(|len| {
        let mut buffer = pool.take().unwrap();
        buffer.set_len(len).unwrap();
        a.send(to_b, buffer).level(Level::Match).silent().count(&counter).post()
    });
    drop(b);
    for send in sends {
        assert_lost(&a.failure(0, send));
    }
    assert_eq!((counter.get(), counter.errors(), pool.available()), (0, 2, 2));
}

fn a_refused_post_is_not_counted(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0; 8], Rights::WRITE);
    let counter = Counter::new();
    let refused = pair.a.write(remote, 8, vec![1]).silent().count(&counter).post().unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::Access);
    pair.poll_for(MOMENT);
    assert_eq!((counter.get(), counter.errors(), pair.a.poll()), (0, 0, 0));
}

fn a_silent_read_needs_memory_that_outlives_it(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(pattern(0, LONG), Rights::ALL);
    let read = pair.a.read(remote, 0, vec![0; 8]).silent().post();
    let fetch = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).silent().post();
    for refused in [read, fetch].map(Result::unwrap_err) {
        assert_eq!(refused.error.kind(), ErrorKind::Invalid);
        assert_names(&refused, &["silent"]);
    }
    for len in [8, LONG] {
        let (memory, counter) = (Memory::new(vec![0; len]), Counter::new());
        pair.a.read(remote, 0, &memory).silent().count(&counter).post().unwrap();
        await_count(&mut pair, &counter, 1);
        assert_bytes(&contents(&memory), &pattern(0, len));
    }
    assert_eq!(pair.a.poll(), 0);
}
