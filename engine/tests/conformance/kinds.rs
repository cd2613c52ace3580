//! The choice between RC and UD for each verbs link, and what a UD link leaves to the CPU.

use weftline_verbs::strict::Nic;

use crate::harness::*;

suite! {
    with_rc: [
        links_past_the_limit_are_ud_and_that_is_logged_once,
        either_ends_limit_makes_a_link_ud,
        a_reserved_peer_gets_rc_past_the_limit,
        a_reservation_does_not_lift_the_other_ends_limit,
        a_link_that_ends_gives_its_place_back,
        one_context_can_use_rc_and_ud_at_once,
        an_end_that_allows_both_kinds_takes_the_other_ends,
        ends_with_no_kind_in_common_fall_back_to_tcp_with_the_reason,
        the_nic_domain_refuses_an_origin_on_ud,
        over_ud_the_nic_method_counts_when_the_target_polls,
    ],
}

/// A hub at position 0, and after it `count` contexts that allow both kinds.
fn star(fabric: Fabric, hub: Builder, count: usize) -> Vec<Context> {
    std::iter::once(hub).chain((0..count).map(|_| fabric.builder(A))).map(open_one).collect()
}

/// The handle that the context at `from` has for the one at `to`.
fn peer(all: &[Context], from: usize, to: usize) -> Peer {
    all[from].endpoint().insert(&all[to].endpoint().address()).unwrap()
}

/// Makes a link, and returns the kind that both of its ends report.
#[track_caller]
fn join(all: &mut Vec<Context>, from: usize, to: usize) -> LinkKind {
    let [dialled, accepted] = [(from, to), (to, from)].map(|(at, other)| {
        let link = all.link_up(at, peer(all, at, other)).unwrap();
        assert_eq!(link.transport, Transport::Verbs);
        link.kind.unwrap()
    });
    assert_eq!(dialled, accepted);
    dialled
}

fn over_ud(fabric: Fabric) -> Pair {
    Pair::open(fabric.builder(A).link_kind(LinkKind::Ud), fabric.builder(B))
}

fn links_past_the_limit_are_ud_and_that_is_logged_once(fabric: Fabric) {
    // No other test has this limit, so no other logs this line.
    let (log, mut all) = (Log::capture(), star(fabric, fabric.builder(B).rc_limit(3), 5));
    let pairs = [(0, 1), (2, 0), (0, 3), (0, 4), (5, 0)];
    let kinds = pairs.map(|(from, to)| join(&mut all, from, to));
    assert_eq!(kinds, [LinkKind::Rc, LinkKind::Rc, LinkKind::Rc, LinkKind::Ud, LinkKind::Ud]);
    assert_eq!(log.count("its 3 RC links, so more are on UD"), 1);
}

fn either_ends_limit_makes_a_link_ud(fabric: Fabric) {
    let mut all = star(fabric, fabric.builder(B).rc_limit(0), 2);
    assert_eq!([join(&mut all, 0, 1), join(&mut all, 2, 0)], [LinkKind::Ud; 2]);
}

fn a_reserved_peer_gets_rc_past_the_limit(fabric: Fabric) {
    let mut all = star(fabric, fabric.builder(B).rc_limit(0), 3);
    for reserved in [1, 2] {
        all[0].endpoint().reserve_rc(peer(&all, 0, reserved)).unwrap();
    }
    let kinds = [(0, 1), (2, 0), (3, 0)].map(|(from, to)| join(&mut all, from, to));
    assert_eq!(kinds, [LinkKind::Rc, LinkKind::Rc, LinkKind::Ud]);
    assert!(all[0].endpoint().reserve_rc(peer(&all, 1, 2)).is_err(), "another endpoint's handle");
}

fn a_reservation_does_not_lift_the_other_ends_limit(fabric: Fabric) {
    let mut all = star(fabric, fabric.builder(B).rc_limit(0), 1);
    all[1].endpoint().reserve_rc(peer(&all, 1, 0)).unwrap();
    assert_eq!(join(&mut all, 1, 0), LinkKind::Ud);
}

fn a_link_that_ends_gives_its_place_back(fabric: Fabric) {
    let mut all = star(fabric, fabric.builder(B).rc_limit(1), 2);
    assert_eq!(join(&mut all, 0, 1), LinkKind::Rc);
    let first = peer(&all, 0, 1);
    let disconnect = all[0].disconnect(first).unwrap();
    all.finish(0, disconnect);
    all.poll_for(MOMENT);
    assert_eq!([join(&mut all, 0, 2), join(&mut all, 0, 1)], [LinkKind::Rc, LinkKind::Ud]);
}

fn one_context_can_use_rc_and_ud_at_once(fabric: Fabric) {
    let mut all = star(fabric, fabric.builder(B).rc_limit(1), 2);
    assert_eq!([join(&mut all, 1, 0), join(&mut all, 2, 0)], [LinkKind::Rc, LinkKind::Ud]);
    let window = all[0].window(&Memory::new(pattern(9, LONG)), Rights::READ).unwrap();
    let posted = [1, 2].map(|at| {
        let (hub, tag) = (peer(&all, at, 0), Tag(at as u64));
        let remote = all[at].attach(hub, &window.key()).unwrap();
        let read = all[at].read(remote, 0, vec![0; LONG]).post().unwrap();
        let send = all[at].send(hub, pattern(at, LONG)).tag(tag).post().unwrap();
        (at, read, send, all[0].recv(tag, vec![0; LONG]).post().unwrap())
    });
    for (at, read, send, recv) in posted {
        assert_bytes(all.finish(0, recv).data(), &pattern(at, LONG));
        assert_bytes(all.finish(at, read).data(), &pattern(9, LONG));
        all.finish(at, send);
    }
}

fn an_end_that_allows_both_kinds_takes_the_other_ends(fabric: Fabric) {
    for kind in [LinkKind::Rc, LinkKind::Ud] {
        let mut all = star(fabric, fabric.builder(B).link_kind(kind), 2);
        assert_eq!([join(&mut all, 0, 1), join(&mut all, 2, 0)], [kind; 2]);
    }
}

fn ends_with_no_kind_in_common_fall_back_to_tcp_with_the_reason(fabric: Fabric) {
    for kinds in [[LinkKind::Rc, LinkKind::Ud], [LinkKind::Ud, LinkKind::Rc]] {
        let [mut mixed, mut required] = [Fabric::mixed, Fabric::builder].map(|builder| {
            let [a, b] = [A, B].map(|side| builder(fabric, side).link_kind(kinds[side]));
            Pair::open(a, b)
        });
        mixed.assert_carries(LONG);
        for (side, peer) in [(A, mixed.to_b), (B, mixed.to_a)] {
            let link = mixed.link_up(side, peer).unwrap();
            assert_eq!((link.transport, link.kind), (Transport::Tcp, None));
            assert_eq!(link.passed_over[0].0, Transport::Verbs);
            assert_names(&link.passed_over[0].1, &["RC", "UD"]);
        }
        assert_names(&required.link_up(A, required.to_b).unwrap_err(), &["RC", "UD"]);
    }
}

fn the_nic_domain_refuses_an_origin_on_ud(fabric: Fabric) {
    let mut pair = over_ud(fabric);
    let options = WindowOptions::new(Rights::ALL).atomics(AtomicDomain::Nic);
    let window = pair.b.allocate_window(8, options).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    // Before the key is traded, and after.
    for _ in 0..2 {
        let add = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).post();
        let error = pair.failure(A, add);
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_names(&error, &["RC"]);
    }
    assert_eq!(pair.read(remote, 0, 8), [0; 8]);
}

fn over_ud_the_nic_method_counts_when_the_target_polls(fabric: Fabric) {
    let mut pair = over_ud(fabric);
    let options = WindowOptions::new(Rights::ALL).counters(1).notify_method(NotifyMethod::Nic);
    let (window, remote, counter) = crate::notifications::offer(&mut pair, vec![0; 8], options);
    let put = pair.a.write(remote, 0, pattern(1, 8)).notify(0).post().unwrap();
    pair.a.poll_for(MOMENT);
    assert_eq!(counter.get(), 0);
    pair.until("the put is counted", |_| counter.reached(1));
    assert_bytes(&contents(window.memory()), &pattern(1, 8));
    pair.finish(A, put);
    assert_eq!(counter.get(), 1);
}

/// Without this, the tests on the `ud` fabric could pass on a perfect network.
#[test]
fn the_ud_fabric_loses_datagrams_and_an_rc_link_sends_none() {
    Fabric::on_ud(|fabric| {
        Pair::new(fabric).assert_carries(MIB);
        let counts = fabric.network().unwrap().counts();
        assert!(counts.datagrams > 1024 && counts.datagrams_dropped > 50, "{counts:?}");
    });
    Fabric::on_nics([Nic::default(); 2], |fabric, network| {
        Pair::new(fabric).assert_carries(MIB);
        assert_eq!(network.counts().datagrams, 0);
    });
}
