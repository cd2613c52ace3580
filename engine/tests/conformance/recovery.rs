//! RDMA ports and queue pairs that fail are events. TCP stands in, and verbs can be had back.

use weftline_verbs::strict::Network;

use crate::closing::disconnect;
use crate::harness::*;
use crate::losses::{events, losses, next_event};

suite! {
    every_fabric: [falling_back_is_an_event_only_where_verbs_was_allowed],
    on_strict_nics: [
        a_port_that_goes_down_is_an_event_and_tcp_stands_in_until_it_is_up,
        tcp_stands_in_for_a_dead_rdma_path_until_it_is_back,
        a_fatal_queue_pair_loses_its_link_and_the_next_is_on_verbs,
        a_fatal_queue_pair_between_links_harms_none,
        a_late_event_about_an_old_failure_harms_no_link,
        a_device_that_fails_is_an_event_and_tcp_stands_in,
    ],
}

fn falling_back_is_an_event_only_where_verbs_was_allowed(fabric: Fabric) {
    let mut pair = Pair::open(fabric.mixed(A), Fabric::Tcp.builder(B));
    pair.assert_carries(8);
    let seen = events(&mut pair.a);
    let [Event::FellBack { target, transport, reason, .. }] = &seen[..] else { panic!("{seen:?}") };
    assert_eq!((*target, *transport), (pair.to_b.context(0), Transport::Tcp));
    assert_eq!(*reason, pair.a.link(pair.to_b).unwrap().unwrap().passed_over[0].1);
    assert!(pair.b.take_event().is_none());
}

/// Connects again, which must give TCP and one event on each side that says why.
#[track_caller]
pub fn assert_falls_back(pair: &mut Pair, why: &str) {
    for (side, peer) in [(A, pair.to_b), (B, pair.to_a)] {
        pair.at(side).start_connect(peer).unwrap();
        let link = pair.doze_until("the link is up", |pair| pair.at(side).link(peer).unwrap());
        assert_eq!(link.transport, Transport::Tcp);
        let event = next_event(pair, side);
        let Event::FellBack { target, reason, .. } = &event else { panic!("{event:?}") };
        assert_eq!(*target, peer.context(0));
        assert_names(reason, &[why]);
    }
    pair.assert_carries(LONG);
}

/// Trades a TCP link for one on verbs, with no event and with order kept.
#[track_caller]
pub fn assert_returns_to_verbs(pair: &mut Pair) {
    pair.a.inject(pair.to_b, b"tcp").post().unwrap();
    disconnect(pair);
    pair.a.inject(pair.to_b, b"verbs").post().unwrap();
    for (side, peer) in [(A, pair.to_b), (B, pair.to_a)] {
        let link = pair.link_up(side, peer).unwrap();
        assert_eq!(link.transport, Transport::Verbs, "{link:?}");
    }
    for word in [&b"tcp"[..], b"verbs"] {
        assert_eq!(pair.receive(Filter::untagged(), 8).data(), word);
    }
    pair.assert_carries(LONG);
    let event = pair.a.take_event().or(pair.b.take_event());
    assert!(event.is_none(), "{event:?}");
}

/// Runs `test` with a pair that is linked by verbs and may use TCP.
fn linked_by_verbs(fabric: Fabric) -> (Pair, Network) {
    let [a, b] = [A, B].map(|side| fabric.mixed(side).timeout(fabric.short_timeout()));
    let pair = Pair::open(a, b).linked();
    assert_eq!(pair.a.link(pair.to_b).unwrap().unwrap().kind, fabric.link_kind());
    (pair, fabric.network().unwrap())
}

/// A send must fail, and each side hear once that the link is lost.
#[track_caller]
fn assert_link_is_lost(pair: &mut Pair) {
    if let Ok(send) = pair.a.send(pair.to_b, vec![1; LONG]).tag(Tag(7)).post() {
        let done = pair.doze_until("the send ends", |pair| pair.a.take_request(send));
        assert_lost(&done.result.unwrap_err());
    }
    for (side, peer) in [(A, pair.to_b), (B, pair.to_a)] {
        let seen = [vec![next_event(pair, side)], events(pair.at(side))].concat();
        assert_eq!(losses(&seen), (vec![peer.context(0)], vec![]));
    }
}

#[track_caller]
fn assert_port_event(pair: &mut Pair, side: usize, name: &str, up: bool) {
    match (next_event(pair, side), up) {
        (Event::PortDown { device, .. }, false) | (Event::PortUp { device, .. }, true) => {
            assert_eq!(device, name);
        }
        (other, _) => panic!("{other:?}"),
    }
}

fn a_port_that_goes_down_is_an_event_and_tcp_stands_in_until_it_is_up(fabric: Fabric) {
    for side in [A, B] {
        let (mut pair, network) = linked_by_verbs(fabric);
        // Soft-RoCE too reports a change twice.
        (0..2).for_each(|_| network.set_active(side, false));
        assert_port_event(&mut pair, side, &Network::device_name(side), false);
        assert_link_is_lost(&mut pair);
        assert_falls_back(&mut pair, "is down");
        (0..2).for_each(|_| network.set_active(side, true));
        assert_port_event(&mut pair, side, &Network::device_name(side), true);
        assert_returns_to_verbs(&mut pair);
    }
}

fn tcp_stands_in_for_a_dead_rdma_path_until_it_is_back(fabric: Fabric) {
    let (mut pair, network) = linked_by_verbs(fabric);
    network.set_dropping(true);
    assert_link_is_lost(&mut pair);
    assert_falls_back(&mut pair, "RDMA");
    network.set_dropping(false);
    assert_returns_to_verbs(&mut pair);
}

#[track_caller]
fn assert_next_link_is_on_verbs(fabric: Fabric, pair: &mut Pair) {
    for (side, peer) in [(A, pair.to_b), (B, pair.to_a)] {
        let link = pair.link_up(side, peer).unwrap();
        assert_eq!(link.kind, fabric.link_kind(), "{link:?}");
    }
    pair.assert_carries(LONG);
}

fn a_fatal_queue_pair_loses_its_link_and_the_next_is_on_verbs(fabric: Fabric) {
    let (mut pair, network) = linked_by_verbs(fabric);
    for side in [B, B, A] {
        network.fail_queue_pairs(side);
        assert_link_is_lost(&mut pair);
        assert_next_link_is_on_verbs(fabric, &mut pair);
    }
}

/// A context keeps its UD queue pair when its last link ends.
fn a_fatal_queue_pair_between_links_harms_none(fabric: Fabric) {
    let (mut pair, network) = linked_by_verbs(fabric);
    disconnect(&mut pair);
    pair.doze_for(MOMENT);
    [A, B].into_iter().for_each(|side| network.fail_queue_pairs(side));
    pair.doze_for(MOMENT);
    assert_next_link_is_on_verbs(fabric, &mut pair);
    assert!(pair.a.take_event().or(pair.b.take_event()).is_none());
}

fn a_late_event_about_an_old_failure_harms_no_link(fabric: Fabric) {
    let (mut pair, network) = linked_by_verbs(fabric);
    network.repeat_drained_event(A);
    pair.doze_for(MOMENT);
    pair.assert_carries(LONG);
    assert!(pair.a.take_event().or(pair.b.take_event()).is_none());
}

fn a_device_that_fails_is_an_event_and_tcp_stands_in(fabric: Fabric) {
    let (mut pair, network) = linked_by_verbs(fabric);
    let pair = &mut pair;
    network.fail_device(A);
    let seen = [vec![next_event(pair, A), next_event(pair, A)], events(&mut pair.a)].concat();
    let (failed, lost): (Vec<_>, Vec<_>) =
        seen.into_iter().partition(|event| matches!(event, Event::DeviceFailed { .. }));
    assert!(matches!(&failed[..], [Event::DeviceFailed { device, .. }] if device == "strict0"));
    assert_eq!(losses(&lost), (vec![pair.to_b.context(0)], vec![]));
    assert_eq!(losses(&[next_event(pair, B)]), (vec![pair.to_a.context(0)], vec![]));
    assert_falls_back(pair, "failed");
}

mod guest {
    use super::*;

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn a_port_that_goes_down_is_an_event_and_tcp_stands_in_until_it_is_up() {
        take_a_port_down_and_up(Fabric::Verbs);
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn a_port_that_goes_down_is_an_event_and_tcp_stands_in_for_ud_until_it_is_up() {
        take_a_port_down_and_up(Fabric::VerbsUd);
    }

    fn take_a_port_down_and_up(fabric: Fabric) {
        // A device of its own, since an interface that goes down loses its routes.
        let _device = Change::make(
            "echo 'link add spare0 up type veth peer name spare1
                   link set spare1 up
                   address add 10.78.0.1/24 dev spare0' | ip -batch -
             rdma link add spare type rxe netdev spare0",
            "rdma link delete spare; ip link delete spare0",
        );
        let [a, b] = [A, B].map(|side| fabric.mixed(side).device("spare"));
        let mut pair = Pair::open(a, b);
        pair.assert_carries(8);
        assert_eq!(pair.a.link(pair.to_b).unwrap().unwrap().kind, fabric.link_kind());
        disconnect(&mut pair);

        let down = Change::make("ip link set spare0 down", "ip link set spare0 up");
        [A, B].into_iter().for_each(|side| assert_port_event(&mut pair, side, "spare", false));
        assert_falls_back(&mut pair, "is down");
        drop(down);
        [A, B].into_iter().for_each(|side| assert_port_event(&mut pair, side, "spare", true));
        assert_returns_to_verbs(&mut pair);
    }
}
