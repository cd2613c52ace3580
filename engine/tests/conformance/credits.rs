//! Bounded memory: a sender that outruns its receiver is told "full", and nothing is lost.

use crate::harness::*;

suite! {
    every_fabric: [
        a_receiver_that_posts_nothing_holds_only_its_budget,
        empty_messages_draw_on_the_budget_too,
        a_budget_of_zero_still_lets_messages_through,
        a_receiver_that_never_polls_stops_its_sender,
        a_link_that_is_not_up_holds_a_bounded_amount,
        rma_does_not_wait_behind_unmatched_messages,
        replies_do_not_wait_behind_unmatched_messages,
        a_flood_leaves_other_peers_their_share,
        a_stalled_peer_does_not_hold_up_the_others,
        a_full_tx_queue_refuses_posts_and_loses_no_completion,
        a_full_rx_queue_refuses_posts_and_loses_no_completion,
    ],
}

const BUDGET: usize = 128 * KIB;
/// What each link may hold on top of the budget.
const LINK_SHARE: usize = 32 * KIB;

fn pair_with_budget(fabric: Fabric, budget: usize) -> Pair {
    Pair::open(fabric.builder(A), fabric.builder(B).holding_budget(budget)).linked()
}

/// Injects numbered messages from the first context until "full" has been the answer for a while,
/// and returns how many were accepted.
fn flood(to: Peer, all: &mut impl Drive, len: usize) -> usize {
    let (mut sent, mut accepted_at) = (0, Stopwatch::start());
    all.until("the sender is stopped", |all| {
        match all.at(0).inject(to, &pattern(sent, len)).tag(Tag(1)).immediate(sent as u64).post() {
            Ok(()) => (sent, accepted_at) = (sent + 1, Stopwatch::start()),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Full, "{error}"),
        }
        assert!(sent * len.max(64) < 64 * MIB, "the sender is never told that it is full");
        accepted_at.elapsed() > MOMENT * 3
    });
    sent
}

fn assert_flood_arrives(pair: &mut Pair, count: usize, len: usize) {
    for index in 0..count {
        let got = pair.receive(Tag(1), len);
        assert_eq!(got.immediate, Some(index as u64));
        assert_bytes(got.data(), &pattern(index, len));
    }
    pair.assert_carries(EAGER_LIMIT);
    assert_eq!(pair.b.peek(Tag(1)).unwrap(), None);
}

fn a_receiver_that_posts_nothing_holds_only_its_budget(fabric: Fabric) {
    let mut pair = pair_with_budget(fabric, BUDGET);
    // The second round shows that matching gives the budget back.
    for _ in 0..2 {
        let count = flood(pair.to_b, &mut pair, KIB);
        assert!(
            (BUDGET / 4..=BUDGET + LINK_SHARE).contains(&(count * KIB)),
            "{count} KiB are held"
        );

        let refused = pair.a.send(pair.to_b, vec![7; KIB]).post().unwrap_err();
        assert!(refused.is_full());
        assert_eq!(refused.buffer.unwrap().into_vec(), [7; KIB]);
        assert_flood_arrives(&mut pair, count, KIB);
    }
}

fn empty_messages_draw_on_the_budget_too(fabric: Fabric) {
    let mut pair = pair_with_budget(fabric, 16 * KIB);
    let count = flood(pair.to_b, &mut pair, 0);
    assert!(count * 16 <= 16 * KIB + LINK_SHARE, "{count} messages are held");
    assert_flood_arrives(&mut pair, count, 0);
}

fn a_budget_of_zero_still_lets_messages_through(fabric: Fabric) {
    let mut pair = pair_with_budget(fabric, 0);
    for len in [EAGER_LIMIT, 1, LONG, EAGER_LIMIT - 1, 3000].repeat(fabric.scale(20, 4)) {
        pair.assert_carries(len);
    }
}

fn a_receiver_that_never_polls_stops_its_sender(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let count = flood(pair.to_b, &mut pair.a, 2 * KIB);
    assert!(count > 0);
    assert_flood_arrives(&mut pair, count, 2 * KIB);
}

fn a_link_that_is_not_up_holds_a_bounded_amount(fabric: Fabric) {
    let (mut a, receiver) = (open_one(fabric.builder(A)), fabric.builder(B).open().unwrap());
    let to_b = a.endpoint().insert(&receiver.address()).unwrap();
    let to_a = receiver.insert(&a.endpoint().address()).unwrap();
    let count = flood(to_b, &mut a, KIB);
    assert!(count > 0);
    let b = receiver.token(0).unwrap().open().unwrap();
    assert_flood_arrives(&mut Pair { a, b, to_a, to_b }, count, KIB);
}

fn rma_does_not_wait_behind_unmatched_messages(fabric: Fabric) {
    let mut pair = pair_with_budget(fabric, BUDGET);
    let count = flood(pair.to_b, &mut pair, KIB);
    let (_window, remote) = pair.window(vec![0; LONG], Rights::READ | Rights::WRITE);
    for len in [8, EAGER_LIMIT, LONG] {
        pair.write(remote, 0, pattern(len, len));
        assert_bytes(&pair.read(remote, 0, len), &pattern(len, len));
    }
    assert_flood_arrives(&mut pair, count, KIB);
}

fn replies_do_not_wait_behind_unmatched_messages(fabric: Fabric) {
    let mut pair = pair_with_budget(fabric, BUDGET);
    let ahead = pair.send(Tag(2), pattern(2, LONG));
    flood(pair.to_b, &mut pair, KIB);

    assert_bytes(pair.receive(Tag(2), LONG).data(), &pattern(2, LONG));
    pair.finish(A, ahead);
    let send = pair.b.send(pair.to_a, pattern(3, LONG)).post().unwrap();
    let recv = pair.a.recv(Filter::untagged(), vec![0; LONG]).post().unwrap();
    assert_bytes(pair.finish(A, recv).data(), &pattern(3, LONG));
    pair.finish(B, send);
}

/// Sends more than any link's share from `all[from]` to `all[at]`.
fn assert_flows(all: &mut Vec<Context>, from: usize, at: usize) {
    let to = all[from].endpoint().insert(&all[at].endpoint().address()).unwrap();
    for index in 0..40 {
        let bytes = pattern(index, EAGER_LIMIT);
        all.insist(bytes.clone(), |all, buffer| all[from].send(to, buffer).tag(Tag(2)).post());
        let recv = all[at].recv(Tag(2), vec![0; EAGER_LIMIT]).post().unwrap();
        assert_bytes(all.finish(at, recv).data(), &bytes);
    }
}

fn a_flood_leaves_other_peers_their_share(fabric: Fabric) {
    let receiver = fabric.builder(B).holding_budget(BUDGET);
    let mut all = Vec::from([fabric.builder(A), fabric.builder(A), receiver].map(open_one));
    let to_receiver = all[0].endpoint().insert(&all[2].endpoint().address()).unwrap();
    all.link_up(0, to_receiver).unwrap();
    flood(to_receiver, &mut all, KIB);
    assert_flows(&mut all, 1, 2);
}

fn a_stalled_peer_does_not_hold_up_the_others(fabric: Fabric) {
    let Pair { a, b: _stalled, to_b, .. } = Pair::new(fabric).linked();
    let mut all = vec![a, open_one(fabric.builder(B))];
    flood(to_b, &mut all, EAGER_LIMIT);
    assert_flows(&mut all, 0, 1);
}

fn a_full_tx_queue_refuses_posts_and_loses_no_completion(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A).tx_depth(4), fabric.builder(B));
    let (_window, remote) = pair.attached(vec![0; 8], Rights::READ);
    for user in 0..4 {
        pair.a.send(pair.to_b, vec![0]).user(user).post().unwrap();
    }
    pair.until("all have completed", |pair| pair.a.poll() == 4);
    assert!(pair.a.send(pair.to_b, vec![0]).post().unwrap_err().is_full());
    assert!(pair.a.send(pair.to_b, vec![0]).level(Level::Inject).post().unwrap_err().is_full());
    assert!(pair.a.read(remote, 0, vec![0]).post().unwrap_err().is_full());

    let users = [(); 4].map(|()| pair.a.take_tx().unwrap().ok().unwrap().user);
    assert_eq!(users, [0, 1, 2, 3]);
    pair.assert_carries(1);
}

fn a_full_rx_queue_refuses_posts_and_loses_no_completion(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A), fabric.builder(B).rx_depth(3));
    let receives = [(); 3].map(|()| pair.recv(Tag(1), 1));
    assert!(pair.b.recv(Tag(1), vec![0]).post().unwrap_err().is_full());
    for byte in 0..4 {
        pair.send(Tag(1), vec![byte]);
    }
    pair.arrival(Tag(1));
    let refused = pair.b.recv(Tag(1), vec![9]).post().unwrap_err();
    assert!(refused.is_full(), "completions that have not been taken count too");
    assert_eq!(refused.buffer.unwrap().into_vec(), [9]);

    assert_eq!(receives.map(|recv| pair.finish(B, recv).data()[0]), [0, 1, 2]);
    assert_eq!(pair.receive(Tag(1), 1).data(), [3]);
}
