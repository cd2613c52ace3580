//! The choice of transport for each peer, and the reason for each one passed over.

use crate::harness::*;

suite! {
    every_fabric: [a_peer_without_verbs_is_reached_by_tcp_with_the_reason],
    unsimulated: [connect_reports_the_transport],
    with_verbs: [
        verbs_is_preferred_where_both_have_it,
        rdma_ports_that_cannot_reach_each_other_fall_back_to_tcp,
        requiring_verbs_of_a_peer_without_it_is_an_error,
        one_context_can_use_both_transports,
    ],
}

fn connect_reports_the_transport(fabric: Fabric) {
    let server = fabric.builder(B).open().unwrap();
    let _polling = server.spawn_polling(|_| Ok(()), |(), _, _| Ok(())).unwrap();
    let mut context = open_one(fabric.builder(A));
    let peer = context.endpoint().insert(&server.address()).unwrap();
    assert!(context.link(peer).unwrap().is_none(), "a link is made on first use");

    for _ in 0..2 {
        let link = context.connect(peer).unwrap();
        assert_eq!((link.transport, link.target), (fabric.transport(), peer.context(0)));
        assert_eq!((link.kind, link.device), (fabric.link_kind(), fabric.device(A)));
        let on_verbs = link.transport == Transport::Verbs;
        assert_eq!((link.gid_index.is_some(), link.mtu.is_some()), (on_verbs, on_verbs));
    }
}

#[track_caller]
fn assert_falls_back(mut pair: Pair) {
    pair.assert_carries(LONG);
    for (side, peer) in [(A, pair.to_b), (B, pair.to_a)] {
        let link = pair.link_up(side, peer).unwrap();
        assert_eq!((link.transport, link.device), (Transport::Tcp, None));
        assert!(
            matches!(&link.passed_over[..], [(Transport::Verbs, reason)] if !reason.is_empty())
        );
    }
    let (_window, remote) = pair.window(pattern(0, LONG), Rights::READ);
    assert_bytes(&pair.read(remote, 0, LONG), &pattern(0, LONG));
}

fn a_peer_without_verbs_is_reached_by_tcp_with_the_reason(fabric: Fabric) {
    assert_falls_back(Pair::open(fabric.mixed(A), Fabric::Tcp.builder(B)));
    assert_falls_back(Pair::open(Fabric::Tcp.builder(A), fabric.mixed(B)));
}

fn verbs_is_preferred_where_both_have_it(fabric: Fabric) {
    let [a, b] =
        [A, B].map(|side| fabric.mixed(side).transports([Transport::Tcp, Transport::Verbs]));
    let mut pair = Pair::open(a, b);
    let link = pair.link_up(A, pair.to_b).unwrap();
    assert_eq!((link.transport, link.passed_over), (Transport::Verbs, vec![]));
}

/// On RoCE, GID 0 is a link-local IPv6 address and GID 1 is here an IPv4 one, so no path joins them.
fn rdma_ports_that_cannot_reach_each_other_fall_back_to_tcp(fabric: Fabric) {
    let apart = |builder: fn(Fabric, usize) -> Builder| {
        let [a, b] = [A, B].map(|side| builder(fabric, side).gid_index(side as u8));
        Pair::open(a, b)
    };
    assert_falls_back(apart(Fabric::mixed));
    let mut required = apart(Fabric::builder);
    assert_names(&required.link_up(A, required.to_b).unwrap_err(), &["verbs"]);
}

fn requiring_verbs_of_a_peer_without_it_is_an_error(fabric: Fabric) {
    let native = fabric.is_native().then(|| fabric.mixed(A).require(Capability::NativeRma));
    for strict in native.into_iter().chain([fabric.builder(A)]) {
        let mut pair = Pair::open(strict, Fabric::Tcp.builder(B));
        for (side, peer) in [(A, pair.to_b), (B, pair.to_a)] {
            let send = pair.at(side).send(peer, vec![1]).post();
            let error = pair.failure(side, send);
            assert_eq!(error.kind(), ErrorKind::NotSent);
            assert_names(&error, &["verbs"]);
        }
    }
}

fn one_context_can_use_both_transports(fabric: Fabric) {
    let mut all =
        Vec::from([fabric.mixed(B), fabric.builder(A), Fabric::Tcp.builder(A)].map(open_one));
    let window = all[0].window(&Memory::new(pattern(9, LONG)), Rights::READ).unwrap();
    let mut buffer = all[0].buffer(LONG).unwrap();
    for (at, transport) in [(1, Transport::Verbs), (2, Transport::Tcp)].repeat(2) {
        let hub = all[at].endpoint().insert(&all[0].endpoint().address()).unwrap();
        assert_eq!(all.link_up(at, hub).unwrap().transport, transport);
        let remote = all[at].attach(hub, &window.key()).unwrap();
        let read = all[at].read(remote, 0, vec![0; LONG]).post().unwrap();
        let send = all[at].send(hub, pattern(at, LONG)).post().unwrap();
        let recv = all[0].recv(Filter::untagged(), buffer).post().unwrap();

        buffer = all.finish(0, recv).buffer.unwrap();
        assert_bytes(&buffer, &pattern(at, LONG));
        assert_bytes(all.finish(at, read).data(), &pattern(9, LONG));
        all.finish(at, send);
    }
}
