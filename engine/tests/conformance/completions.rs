//! When operations leave, and what their completions promise.

use crate::harness::*;

suite! {
    every_fabric: [
        an_inject_level_send_completes_while_the_peer_does_not_poll,
        a_buffer_may_be_reused_after_an_inject_level_completion,
        the_endpoints_level_is_the_default,
        a_transmitted_message_outlives_its_sender,
        a_long_send_completes_only_after_its_match,
        a_post_on_an_idle_link_leaves_without_a_poll,
        batched_posts_wait_for_a_submit,
        a_post_takes_the_batch_before_it_along,
        each_half_has_its_own_completion_queue,
        a_wait_leaves_other_completions_in_their_queues,
        a_peer_that_computes_for_longer_than_the_timeout_is_not_lost,
    ],
}

fn an_inject_level_send_completes_while_the_peer_does_not_poll(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    for len in [0, 64, 4 * KIB, EAGER_LIMIT] {
        let send = pair.a.send(pair.to_b, pattern(0, len)).level(Level::Inject).post().unwrap();
        pair.a.finish(0, send);
    }
}

fn a_buffer_may_be_reused_after_an_inject_level_completion(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [8, 600, EAGER_LIMIT, LONG] {
        let receives = [(); 8].map(|()| pair.recv(Filter::untagged(), len));
        let mut buffer = pair.a.buffer(len).unwrap();
        for index in 0..receives.len() {
            buffer.copy_from_slice(&pattern(index, len));
            let send = pair
                .insist(buffer, |pair, it| pair.a.send(pair.to_b, it).level(Level::Inject).post());
            buffer = pair.finish(A, send).buffer.unwrap();
            buffer.fill(0);
        }
        for (index, recv) in receives.into_iter().enumerate() {
            assert_bytes(pair.finish(B, recv).data(), &pattern(index, len));
        }
    }
}

fn the_endpoints_level_is_the_default(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A).level(Level::Inject), fabric.builder(B)).linked();
    let send = pair.send(Tag(1), vec![1]);
    pair.a.finish(0, send);
}

#[test]
fn on_tcp_transmit_waits_for_the_peers_acknowledgement() {
    let mut pair = Pair::new(Fabric::Tcp).linked();
    let send = pair.send(Tag(1), vec![1]);
    assert_eq!(pair.a.wait(send, MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    pair.finish(A, send);
}

fn a_transmitted_message_outlives_its_sender(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let sends = [0, 1, 2].map(|index| pair.send(Tag(1), pattern(index, EAGER_LIMIT)));
    let gone = pair.b.recv(Filter::untagged().source(pair.to_a), vec![]).post();
    for send in sends {
        pair.finish(A, send);
    }
    let Pair { a, mut b, to_a, .. } = pair;
    drop(a);
    assert_eq!(b.failure(0, gone).kind(), ErrorKind::PeerLost);

    let filter = Filter::tagged(Tag(1)).source(to_a);
    for index in 0..3 {
        let recv = b.recv(filter, vec![0; EAGER_LIMIT]).post().unwrap();
        assert_bytes(b.finish(0, recv).data(), &pattern(index, EAGER_LIMIT));
    }
    assert_eq!(b.peek(filter).unwrap_err().kind(), ErrorKind::PeerLost);
}

fn a_long_send_completes_only_after_its_match(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for level in [Level::Inject, Level::Transmit] {
        let long = pair
            .a
            .send(pair.to_b, vec![1; EAGER_LIMIT + 1])
            .tag(Tag(1))
            .level(level)
            .post()
            .unwrap();
        let eager =
            pair.a.send(pair.to_b, vec![2; EAGER_LIMIT]).tag(Tag(2)).level(level).post().unwrap();
        pair.finish(A, eager);
        pair.arrival(Tag(1));
        pair.poll_for(MOMENT);
        assert!(pair.a.take_request(long).is_none());
        pair.receive(Tag(1), LONG);
        pair.finish(A, long);
    }
}

fn a_post_on_an_idle_link_leaves_without_a_poll(fabric: Fabric) {
    fabric.without_loss(|fabric| {
        let mut pair = Pair::new(fabric).linked();
        let (window, remote) = pair.attached(vec![0], Rights::WRITE);
        for len in [1, EAGER_LIMIT, LONG] {
            pair.poll_for(MOMENT);
            pair.a.send(pair.to_b, vec![1; len]).tag(Tag(len as u64)).post().unwrap();
            pair.b.until_some("the send arrives", |b| b.peek(Tag(len as u64)).unwrap());
        }
        pair.receive(Tag(LONG as u64), LONG);

        pair.poll_for(MOMENT);
        pair.a.inject(pair.to_b, &[]).post().unwrap();
        pair.b.until_some("the inject arrives", |b| b.peek(Filter::untagged()).unwrap());

        pair.poll_for(MOMENT);
        pair.a.write(remote, 0, vec![5]).post().unwrap();
        pair.b.until("the write arrives", |_| contents(window.memory()) == [5]);
    });
}

fn batched_posts_wait_for_a_submit(fabric: Fabric) {
    fabric.without_loss(|fabric| {
        let mut pair = Pair::new(fabric).linked();
        let receives = [(); 3].map(|()| pair.recv(Filter::untagged(), 1));
        for byte in 0..3 {
            pair.a.send(pair.to_b, vec![byte]).batch().post().unwrap();
        }
        pair.b.poll_for(MOMENT);
        assert_eq!(pair.b.poll(), 0);
        pair.a.submit();
        assert_eq!(receives.map(|recv| pair.b.finish(0, recv).data()[0]), [0, 1, 2]);
    });
}

fn a_post_takes_the_batch_before_it_along(fabric: Fabric) {
    fabric.without_loss(|fabric| {
        let mut pair = Pair::new(fabric).linked();
        pair.poll_for(MOMENT);
        let receives = [(); 2].map(|()| pair.recv(Filter::untagged(), 1));
        pair.a.inject(pair.to_b, &[0]).batch().post().unwrap();
        pair.a.inject(pair.to_b, &[1]).post().unwrap();
        assert_eq!(receives.map(|recv| pair.b.finish(0, recv).data()[0]), [0, 1]);
    });
}

/// A pair whose A has one completion ready on each half.
fn with_both_ready(fabric: Fabric) -> (Pair, Request, Request) {
    let mut pair = Pair::new(fabric);
    let recv = pair.a.recv(Filter::untagged(), vec![0]).post().unwrap();
    let send = pair.send(Tag(1), vec![1]);
    pair.b.inject(pair.to_a, &[2]).post().unwrap();
    pair.until("both have completed", |pair| pair.a.poll() == 2);
    (pair, send, recv)
}

fn each_half_has_its_own_completion_queue(fabric: Fabric) {
    let (mut pair, send, recv) = with_both_ready(fabric);
    assert_eq!(pair.a.take_tx().unwrap().request, send);
    assert!(pair.a.take_tx().is_none());
    assert_eq!(pair.a.take_rx().unwrap().request, recv);
    assert!(pair.a.take().is_none());
}

fn a_wait_leaves_other_completions_in_their_queues(fabric: Fabric) {
    let (mut pair, send, recv) = with_both_ready(fabric);
    assert_eq!(pair.a.wait(recv, PATIENCE).unwrap().data(), [2]);
    assert_eq!(pair.a.wait(recv, PATIENCE).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(pair.a.take().unwrap().request, send);
}

fn a_peer_that_computes_for_longer_than_the_timeout_is_not_lost(fabric: Fabric) {
    let timeout = fabric.short_timeout();
    let mut pair =
        Pair::open(fabric.builder(A).timeout(timeout), fabric.builder(B).timeout(timeout)).linked();
    let sends = [10, LONG].map(|len| (len, pair.send(Tag(1), pattern(0, len))));
    pair.a.poll_for(timeout * 2);
    for (len, send) in sends {
        assert_bytes(pair.receive(Tag(1), len).data(), &pattern(0, len));
        pair.finish(A, send);
    }
}
