//! What a completion promises at `Delivery` and at `Match`, and how a level is chosen.

use crate::harness::*;

suite! {
    every_fabric: [
        a_delivery_send_does_not_complete_while_the_target_does_not_poll,
        a_delivered_message_is_in_the_targets_context,
        a_match_send_completes_only_when_a_receive_takes_it,
        a_match_send_completes_against_a_receive_posted_before_it,
        match_sends_complete_in_the_order_that_they_are_taken,
        a_truncating_receive_is_a_match,
        an_unmatched_send_fails_when_its_target_goes,
        a_delivered_write_is_in_the_targets_memory_at_once,
        a_delivered_strided_write_is_whole_at_once,
        a_delivered_atomic_is_in_the_targets_memory_at_once,
        a_fetching_atomic_has_its_result_whatever_level_was_asked,
        a_contexts_level_is_the_default_for_its_operations,
        a_context_starts_at_its_endpoints_level_and_changes_only_its_own,
        waiting_for_one_atomic_neither_waits_for_nor_takes_anything_else,
    ],
}

/// Waits for one of A's operations, and lets B poll only when A is stuck. So a completion that comes
/// too early is not covered up by B catching up.
#[track_caller]
pub fn finish_early(pair: &mut Pair, request: Request) -> Completion {
    let start = Stopwatch::start();
    loop {
        match pair.a.wait(request, Duration::from_micros(300)) {
            Ok(done) => return done.ok().unwrap(),
            Err(error) => {
                assert!(
                    error.kind() == ErrorKind::TimedOut && start.elapsed() < PATIENCE,
                    "{error}"
                );
            }
        }
        pair.b.poll();
    }
}

/// Asserts that an operation of the first context has not ended after all of them have polled.
#[track_caller]
pub fn assert_pending(all: &mut impl Drive, request: Request) {
    all.poll_for(MOMENT);
    let early = all.at(0).wait(request, Duration::ZERO).map(|done| (done.kind, done.result));
    assert_eq!(early.expect_err("it has ended too early").kind(), ErrorKind::TimedOut);
}

fn send_at(pair: &mut Pair, level: Level, tag: Tag, len: usize) -> Request {
    pair.insist(pattern(len, len), |pair, it| {
        pair.a.send(pair.to_b, it).tag(tag).level(level).post()
    })
}

fn a_delivery_send_does_not_complete_while_the_target_does_not_poll(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    for len in [0, 8, EAGER_LIMIT, LONG] {
        let recv = pair.recv(Tag(1), len);
        let send = send_at(&mut pair, Level::Delivery, Tag(1), len);
        assert_pending(&mut pair.a, send);
        pair.finish(A, send);
        let got = pair.b.take_request(recv).or_else(|| (len == LONG).then(|| pair.finish(B, recv)));
        assert_bytes(got.expect("the message is delivered").data(), &pattern(len, len));
    }
}

fn a_delivered_message_is_in_the_targets_context(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [0, 8, 1000, EAGER_LIMIT].repeat(fabric.scale(20, 3)) {
        let send = send_at(&mut pair, Level::Delivery, Tag(1), len);
        finish_early(&mut pair, send);
        assert_eq!(pair.b.peek(Tag(1)).unwrap().map(|it| it.len), Some(len));
        pair.receive(Tag(1), len);
    }
}

fn a_match_send_completes_only_when_a_receive_takes_it(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    pair.recv(Tag(2), LONG);
    for len in [0, 8, EAGER_LIMIT, LONG] {
        let send = send_at(&mut pair, Level::Match, Tag(1), len);
        pair.arrival(Tag(1));
        assert_pending(&mut pair, send);
        let claim = pair.b.claim(Tag(1)).unwrap().unwrap();
        assert_pending(&mut pair, send);

        let recv = pair.b.recv_claimed(claim, vec![0; len]).post().unwrap();
        assert_eq!(pair.finish(A, send).len, len);
        assert_bytes(pair.finish(B, recv).data(), &pattern(len, len));
    }
}

fn a_match_send_completes_against_a_receive_posted_before_it(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    for len in [8, LONG] {
        let recv = pair.recv(Tag(1), len);
        let send = send_at(&mut pair, Level::Match, Tag(1), len);
        assert_pending(&mut pair.a, send);
        finish_early(&mut pair, send);
        assert!(!pair.b.cancel(recv), "the receive has matched");
        assert_bytes(pair.finish(B, recv).data(), &pattern(len, len));
    }
}

fn match_sends_complete_in_the_order_that_they_are_taken(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let sends = [0, 1, 2].map(|tag| send_at(&mut pair, Level::Match, Tag(tag), 8));
    let delivered = send_at(&mut pair, Level::Delivery, Tag(3), 8);
    pair.finish(A, delivered);
    for tag in [2, 0, 1] {
        assert_pending(&mut pair, sends[tag]);
        pair.receive(Tag(tag as u64), 8);
        pair.finish(A, sends[tag]);
    }
}

fn a_truncating_receive_is_a_match(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for (len, room) in [(100, 10), (100, 0), (LONG, 10), (LONG, 0)] {
        let send = send_at(&mut pair, Level::Match, Tag(1), len);
        pair.arrival(Tag(1));
        let recv = pair.b.recv(Tag(1), vec![0; room]).post();
        assert_eq!(pair.failure(B, recv).kind(), ErrorKind::Truncated);
        pair.finish(A, send);
    }
}

fn an_unmatched_send_fails_when_its_target_goes(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let send = send_at(&mut pair, Level::Match, Tag(1), 8);
    pair.arrival(Tag(1));
    assert_pending(&mut pair, send);
    let Pair { mut a, b, .. } = pair;
    drop(b);
    assert_eq!(a.failure(0, Ok(send)).kind(), ErrorKind::OutcomeUnknown);
}

/// For a write, `Match` means `Delivery`.
fn a_delivered_write_is_in_the_targets_memory_at_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [1, 64, EAGER_LIMIT, LONG] {
        let (window, remote) = pair.window(vec![0; len], Rights::WRITE);
        for round in 0..fabric.scale(30, 6) {
            let (bytes, level) = (pattern(round, len), [Level::Delivery, Level::Match][round % 2]);
            let payload = [Backing::Vec, Backing::Pool, Backing::Shared][round % 3];
            let payload = payload.payload(&pair.a, &bytes);
            let write = pair.a.write(remote, 0, payload).level(level).post().unwrap();
            finish_early(&mut pair, write);
            assert_bytes(&contents(window.memory()), &bytes);
        }
    }
}

fn a_delivered_strided_write_is_whole_at_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; 40 * 200], Rights::WRITE);
    for round in 0..fabric.scale(20, 4) {
        let (bytes, ranges) = (pattern(round, 40 * 100), Ranges::strided(0, 100, 200, 40));
        let expected: Vec<u8> = bytes.chunks(100).flat_map(|it| [it, &[0; 100]].concat()).collect();
        let write = pair.a.write(remote, ranges, bytes).level(Level::Delivery).post().unwrap();
        finish_early(&mut pair, write);
        assert_bytes(&contents(window.memory()), &expected);
    }
}

fn a_delivered_atomic_is_in_the_targets_memory_at_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; 8], Rights::ATOMIC);
    for (level, sum) in [Level::Delivery, Level::Match].into_iter().zip(1_u64..) {
        let add = pair.a.atomic(remote, 0, AtomicOp::Add, 1_u64).level(level).post().unwrap();
        assert_pending(&mut pair.a, add);
        finish_early(&mut pair, add);
        assert_eq!(contents(window.memory()), sum.to_ne_bytes());
    }
}

fn a_fetching_atomic_has_its_result_whatever_level_was_asked(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(7_u64.to_ne_bytes().to_vec(), Rights::ATOMIC);
    let levels = [Level::Inject, Level::Transmit, Level::Delivery, Level::Match];
    for (level, old) in levels.into_iter().zip(7..) {
        let add = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).level(level).post().unwrap();
        assert_eq!(finish_early(&mut pair, add).fetched::<u64>().unwrap(), old);
    }
}

fn a_contexts_level_is_the_default_for_its_operations(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; 8], Rights::ALL);
    pair.a.set_level(Level::Match);
    let matched = pair.send(Tag(1), vec![1]);
    let lowered = send_at(&mut pair, Level::Inject, Tag(2), 8);
    pair.a.finish(0, lowered);

    let add = pair.a.atomic(remote, 0, AtomicOp::Add, 1_u64).post().unwrap();
    assert_pending(&mut pair.a, add);
    pair.finish(A, add);
    let write = pair.a.write(remote, 0, pattern(0, 8)).post().unwrap();
    finish_early(&mut pair, write);
    assert_bytes(&contents(window.memory()), &pattern(0, 8));

    pair.a.set_level(Level::Inject);
    let injected = pair.send(Tag(3), vec![1]);
    pair.a.finish(0, injected);
    assert_pending(&mut pair, matched);
    pair.receive(Tag(1), 1);
    pair.finish(A, matched);
}

fn a_context_starts_at_its_endpoints_level_and_changes_only_its_own(fabric: Fabric) {
    let origin = fabric.builder(A).contexts(2).level(Level::Match).open().unwrap();
    let target = fabric.builder(B).open().unwrap();
    let peer = origin.insert(&target.address()).unwrap();
    let mut all = open_all(&[&origin, &target]);
    all[1].set_level(Level::Delivery);
    let [matched, delivered] =
        [0, 1].map(|at| all[at].send(peer, vec![1]).tag(Tag(at as u64)).post().unwrap());
    all.finish(1, delivered);
    all.until_some("the other arrives", |all| all[2].peek(Tag(0)).unwrap());
    assert_pending(&mut all, matched);
    all[2].recv(Tag(0), vec![0]).post().unwrap();
    all.finish(0, matched);
}

fn waiting_for_one_atomic_neither_waits_for_nor_takes_anything_else(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0; 8], Rights::ATOMIC);
    let stuck = [(Tag(1), 8), (Tag(2), LONG)]
        .map(|(tag, len)| (tag, len, send_at(&mut pair, Level::Match, tag, len)));
    let recv = pair.a.recv(Tag(3), vec![0]).post().unwrap();
    pair.b.inject(pair.to_a, &[3]).tag(Tag(3)).post().unwrap();
    let earlier = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 5_u64).post().unwrap();
    pair.until("two completions are ready", |pair| pair.a.poll() == 2);

    let awaited = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).post().unwrap();
    assert_eq!(finish_early(&mut pair, awaited).fetched::<u64>().unwrap(), 5);

    let left = pair.a.take_tx().unwrap();
    assert_eq!((left.request, left.fetched::<u64>().unwrap()), (earlier, 0));
    assert_eq!(pair.a.take_rx().unwrap().request, recv);
    assert!(pair.a.take().is_none());
    for (tag, len, send) in stuck {
        pair.receive(tag, len);
        pair.finish(A, send);
    }
}
