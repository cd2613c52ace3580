//! A flush completes when earlier operations have reached `Delivery`, and reports what was lost.

use crate::harness::*;
use crate::levels::{assert_pending, finish_early};

suite! {
    also_on_mapped_windows,
    every_fabric: [
        flushed_writes_are_in_the_targets_memory_at_once,
        a_flush_covers_writes_that_have_completed,
        a_flush_waits_until_messages_and_atomics_are_delivered,
        a_flush_waits_for_reads,
        a_flush_covers_events_at_the_target,
        a_flush_before_the_link_is_up_waits_for_what_is_queued,
        a_flush_with_nothing_outstanding_needs_nothing_of_the_peer,
        a_flush_of_one_peer_ignores_the_others_and_a_flush_of_all_does_not,
        a_flush_covers_every_context_of_its_peer,
        a_flush_waits_for_a_long_send_and_holds_up_nothing_later,
        a_flush_does_not_wait_for_later_operations,
        a_flush_does_not_wait_for_the_match_of_a_short_send,
        a_waiting_flush_reports_a_loss_after_an_inject,
        a_later_flush_reports_a_loss_after_an_inject,
        a_flush_reports_no_loss_where_all_was_delivered,
    ],
}

#[track_caller]
fn flush(pair: &mut Pair) {
    let flush = pair.a.flush(pair.to_b).unwrap();
    let done = finish_early(pair, flush);
    assert_eq!((done.request, done.kind), (flush, Kind::Flush));
}

fn flushed_writes_are_in_the_targets_memory_at_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [1, 600, EAGER_LIMIT, LONG] {
        let (window, remote) = pair.attached(vec![0; 3 * len], Rights::WRITE);
        for round in 0..fabric.scale(20, 4) {
            let (bytes, level) =
                (pattern(round, 3 * len), [Level::Inject, Level::Transmit][round % 2]);
            for (part, offset) in bytes.chunks(len).zip((0..).step_by(len)) {
                pair.a.write(remote, offset, part.to_vec()).level(level).silent().post().unwrap();
            }
            flush(&mut pair);
            assert_bytes(&contents(window.memory()), &bytes);
        }
    }
}

fn a_flush_covers_writes_that_have_completed(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [8, LONG] {
        let (window, remote) = pair.attached(vec![0; len], Rights::WRITE);
        for round in 0..fabric.scale(20, 4) {
            let level = [Level::Inject, Level::Transmit][round % 2];
            let write = pair.a.write(remote, 0, pattern(round, len)).level(level).post().unwrap();
            finish_early(&mut pair, write);
            let flush = pair.a.flush_all().unwrap();
            finish_early(&mut pair, flush);
            assert_bytes(&contents(window.memory()), &pattern(round, len));
        }
    }
}

fn a_flush_waits_until_messages_and_atomics_are_delivered(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; 8], Rights::ATOMIC);
    for round in 0..3 {
        match round {
            0 => pair.a.inject(pair.to_b, &[1]).tag(Tag(1)).post().unwrap(),
            1 => _ = pair.send(Tag(1), vec![1]),
            _ => _ = pair.a.atomic(remote, 0, AtomicOp::Add, 3_u64).post().unwrap(),
        }
        pair.a.poll_for(MOMENT);
        let flush = pair.a.flush(pair.to_b).unwrap();
        // An atomic on a mapped window was delivered as it was posted.
        if round < 2 || !fabric.maps_windows() {
            assert_pending(&mut pair.a, flush);
        }
        finish_early(&mut pair, flush);
        assert_eq!(pair.b.claim(Tag(1)).unwrap().is_some(), round < 2);
    }
    assert_eq!(contents(window.memory()), 3_u64.to_ne_bytes());
}

fn a_flush_waits_for_reads(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(pattern(0, LONG), Rights::READ);
    for len in [8, LONG] {
        let read = pair.a.read(remote, 0, vec![0; len]).post().unwrap();
        flush(&mut pair);
        assert_bytes(pair.a.take_request(read).expect("the read is done").data(), &pattern(0, len));
    }
}

/// A read's event leaves only after the read has completed.
fn a_flush_covers_events_at_the_target(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let options = WindowOptions::new(Rights::ALL).count_accesses();
    let window = pair.b.allocate_window(LONG, options).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    for len in [8, LONG] {
        pair.a.write(remote, 0, vec![1; len]).level(Level::Inject).post().unwrap();
        flush(&mut pair);
        assert_eq!(window.accesses().unwrap().reset(), 1, "a write of {len} bytes");
        pair.a.read(remote, 0, vec![0; len]).post().unwrap();
        flush(&mut pair);
        assert_eq!(window.accesses().unwrap().reset(), 1, "a read of {len} bytes");
    }
}

fn a_flush_before_the_link_is_up_waits_for_what_is_queued(fabric: Fabric) {
    for all_peers in [false, true] {
        let mut pair = Pair::new(fabric);
        let (window, remote) = pair.window(vec![0; LONG], Rights::WRITE);
        pair.a.inject(pair.to_b, &[1]).tag(Tag(1)).post().unwrap();
        pair.a.write(remote, 0, pattern(0, LONG)).level(Level::Inject).post().unwrap();
        let flush = if all_peers { pair.a.flush_all() } else { pair.a.flush(pair.to_b) }.unwrap();
        assert_pending(&mut pair.a, flush);
        finish_early(&mut pair, flush);
        assert_bytes(&contents(window.memory()), &pattern(0, LONG));
        assert!(pair.b.peek(Tag(1)).unwrap().is_some());
    }
}

fn a_flush_with_nothing_outstanding_needs_nothing_of_the_peer(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for _ in 0..2 {
        for flush in [pair.a.flush(pair.to_b), pair.a.flush_all()] {
            assert_eq!(pair.a.finish(0, flush.unwrap()).kind, Kind::Flush);
        }
        pair.a.inject(pair.to_b, &[1]).post().unwrap();
        flush(&mut pair);
    }
}

fn a_flush_of_one_peer_ignores_the_others_and_a_flush_of_all_does_not(fabric: Fabric) {
    let Pair { a, b: stalled, to_b: to_stalled, .. } = Pair::new(fabric).linked();
    let mut all = vec![a, open_one(fabric.builder(B))];
    let to_live = all[0].endpoint().insert(&all[1].endpoint().address()).unwrap();
    for peer in [to_stalled, to_live] {
        all[0].inject(peer, &[1]).post().unwrap();
    }
    let [everyone, one] = [all[0].flush_all(), all[0].flush(to_live)].map(Result::unwrap);
    all.finish(0, one);
    assert!(all[1].peek(Filter::untagged()).unwrap().is_some());

    assert_pending(&mut all, everyone);
    all.push(stalled);
    all.finish(0, everyone);
    assert!(all[2].peek(Filter::untagged()).unwrap().is_some());
}

fn a_flush_covers_every_context_of_its_peer(fabric: Fabric) {
    let (origin, target) =
        (fabric.builder(A).open().unwrap(), fabric.builder(B).contexts(2).open().unwrap());
    let peer = origin.insert(&target.address()).unwrap();
    let mut all = open_all(&[&origin, &target]);
    for index in 0..2 {
        all.link_up(0, peer.context(index)).unwrap();
    }
    let stalled = all.pop().unwrap();
    for index in 0..2 {
        all[0].inject(peer.context(index), &[1]).post().unwrap();
    }
    let flush = all[0].flush(peer).unwrap();
    assert_pending(&mut all, flush);
    all.push(stalled);
    all.finish(0, flush);
    assert!(all[1..].iter_mut().all(|it| it.peek(Filter::untagged()).unwrap().is_some()));
}

fn a_flush_waits_for_a_long_send_and_holds_up_nothing_later(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(pattern(0, 8), Rights::READ);
    let send = pair.send(Tag(1), pattern(1, LONG));
    let flush = pair.a.flush(pair.to_b).unwrap();
    pair.assert_carries(8);
    pair.assert_carries(LONG);
    assert_bytes(&pair.read(remote, 0, 8), &pattern(0, 8));
    assert_pending(&mut pair, flush);

    let recv = pair.recv(Tag(1), LONG);
    finish_early(&mut pair, flush);
    assert!(pair.a.take_request(send).is_some());
    assert_bytes(pair.finish(B, recv).data(), &pattern(1, LONG));
}

fn a_flush_does_not_wait_for_later_operations(fabric: Fabric) {
    for mut pair in [Pair::new(fabric), Pair::new(fabric).linked()] {
        pair.a.inject(pair.to_b, &[1]).post().unwrap();
        let flush = pair.a.flush(pair.to_b).unwrap();
        let unmatched = pair.send(Tag(1), pattern(0, LONG));
        pair.finish(A, flush);
        assert_pending(&mut pair, unmatched);
    }
}

fn a_flush_does_not_wait_for_the_match_of_a_short_send(fabric: Fabric) {
    for mut pair in [Pair::new(fabric), Pair::new(fabric).linked()] {
        let send = pair.a.send(pair.to_b, vec![1]).tag(Tag(1)).level(Level::Match).post().unwrap();
        let flush = pair.a.flush(pair.to_b).unwrap();
        assert_pending(&mut pair.a, flush);
        finish_early(&mut pair, flush);
        assert!(pair.b.peek(Tag(1)).unwrap().is_some());
        assert_pending(&mut pair, send);
        pair.receive(Tag(1), 1);
        pair.finish(A, send);
    }
}

/// A has completed a send that B has not seen.
fn after_an_inject(fabric: Fabric) -> Pair {
    let mut pair = Pair::new(fabric).linked();
    let send = pair.a.send(pair.to_b, vec![1]).level(Level::Inject).post().unwrap();
    pair.a.finish(0, send);
    pair
}

fn a_waiting_flush_reports_a_loss_after_an_inject(fabric: Fabric) {
    let Pair { mut a, b, to_b, .. } = after_an_inject(fabric);
    let flushes = [a.flush(to_b), a.flush_all()].map(Result::unwrap);
    assert_pending(&mut a, flushes[0]);
    drop(b);
    for flush in flushes {
        assert_eq!(a.failure(0, Ok(flush)).kind(), ErrorKind::OutcomeUnknown);
    }
}

fn a_later_flush_reports_a_loss_after_an_inject(fabric: Fabric) {
    for all_peers in [false, true] {
        let Pair { mut a, b, to_b, .. } = after_an_inject(fabric);
        drop(b);
        a.until("the link is lost", |a| a.link(to_b).is_err());
        let myself = a.endpoint().insert(&a.endpoint().address()).unwrap();
        let unrelated = a.flush(myself).unwrap();
        a.finish(0, unrelated);

        let flush = if all_peers { a.flush_all() } else { a.flush(to_b) }.unwrap();
        let error = a.failure(0, Ok(flush));
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
        assert_names(&error, &["delivered"]);
    }
}

fn a_flush_reports_no_loss_where_all_was_delivered(fabric: Fabric) {
    let mut pair = after_an_inject(fabric);
    flush(&mut pair);
    let Pair { mut a, b, to_b, .. } = pair;
    drop(b);
    a.until("the link is lost", |a| a.link(to_b).is_err());
    let flush = a.flush_all().unwrap();
    assert_eq!(a.finish(0, flush).kind, Kind::Flush);
}
