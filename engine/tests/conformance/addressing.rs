//! The address vector: how peers are named, added and removed, and what happens when nobody answers.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};

use crate::harness::*;

suite! {
    every_fabric: [
        an_address_survives_serialisation,
        peers_can_come_and_go_while_contexts_run,
        removing_a_peer_fails_what_waits_on_it,
        a_removed_peer_can_be_inserted_again,
        another_endpoints_handle_is_refused,
        a_refused_connection_names_the_address,
        a_failed_inject_is_still_reported,
        connect_tries_again_after_a_refusal,
    ],
    unsimulated: [
        a_peer_can_be_named_by_host_and_port,
        two_spellings_of_one_address_are_one_peer,
        a_receive_can_name_a_peer_that_is_known_only_by_its_port,
        a_listener_that_is_not_an_endpoint_is_named,
    ],
}

/// Sends from the first context to the second, and returns the source that the message shows.
#[track_caller]
pub fn greet(all: &mut Vec<Context>, to: Peer) -> Peer {
    let send = all[0].send(to, b"hello".to_vec()).post().unwrap();
    all.finish(0, send);
    let recv = all[1].recv(Filter::untagged(), vec![0; 8]).post().unwrap();
    let got = all.finish(1, recv);
    assert_eq!(got.data(), b"hello");
    got.source.unwrap().peer()
}

fn an_address_survives_serialisation(fabric: Fabric) {
    let mut all = vec![open_one(fabric.builder(A)), open_one(fabric.builder(B))];
    let (ours, address) = (all[0].endpoint().clone(), all[1].endpoint().address());
    assert!(address.to_bytes().len() <= Address::MAX_LEN);
    let from_bytes = ours.insert(&Address::from_bytes(&address.to_bytes()).unwrap()).unwrap();
    let from_text = ours.insert(&address.to_string().parse().unwrap()).unwrap();
    assert_eq!(from_bytes, from_text);
    assert_eq!(greet(&mut all, from_text), all[1].endpoint().insert(&ours.address()).unwrap());
}

fn a_peer_can_be_named_by_host_and_port(fabric: Fabric) {
    let (v4, v6) = (IpAddr::from(Ipv4Addr::LOCALHOST), IpAddr::from(Ipv6Addr::LOCALHOST));
    for (ip, host) in [(v4, "127.0.0.1"), (v4, "localhost"), (v6, "[::1]")] {
        let builders = [A, B].map(|side| fabric.builder(side).listen((ip, 0)).job_key("key"));
        let mut all = Vec::from(builders.map(open_one));
        let port = all[1].endpoint().local_addr().port();
        let peer = all[0].endpoint().insert_host(&format!("{host}:{port}")).unwrap();
        greet(&mut all, peer);
        assert_eq!(all[0].link(peer).unwrap().unwrap().transport, fabric.transport());
    }
}

#[test]
fn text_that_is_not_host_and_port_is_refused() {
    let endpoint = Fabric::Tcp.builder(A).open().unwrap();
    let full = endpoint.address().to_string();
    for text in [
        "",
        "localhost",
        "localhost:0",
        "localhost:65536",
        ":80",
        "::1",
        "a b:80",
        "\x1b[2J:80",
        &full,
    ] {
        let error = endpoint.insert_host(text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{text:?}");
        assert!(
            !error.to_string().contains(char::is_control) && !error.to_string().contains(&full)
        );
    }
}

fn two_spellings_of_one_address_are_one_peer(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A).job_key("key"), fabric.builder(B).job_key("key"));
    let port = pair.b.endpoint().local_addr().port();
    let by_host = |host| pair.a.endpoint().insert_host(&format!("{host}:{port}")).unwrap();
    let spellings = [by_host("localhost"), pair.to_b, by_host("127.0.0.1")];
    let targets = spellings.map(|peer| pair.link_up(A, peer).unwrap().target);
    assert_eq!(targets, [pair.to_b.context(0); 3]);

    for byte in 0..30 {
        pair.a.inject(spellings[usize::from(byte) % 3], &[byte]).post().unwrap();
    }
    for byte in 0..30 {
        assert_eq!(pair.receive(Filter::untagged().source(pair.to_a), 1).data(), [byte]);
    }
    for peer in spellings {
        let recv = pair.a.recv(Filter::untagged().source(peer), vec![0]).post().unwrap();
        pair.b.inject(pair.to_a, &[1]).post().unwrap();
        pair.finish(A, recv);
    }
    pair.a.endpoint().remove(spellings[0]).unwrap();
    assert!(spellings.iter().all(|&peer| pair.a.endpoint().remove(peer).is_err()));
}

fn a_receive_can_name_a_peer_that_is_known_only_by_its_port(fabric: Fabric) {
    for host in ["127.0.0.1", "localhost"] {
        let mut all = Vec::from([A, B].map(|side| open_one(fabric.builder(side).job_key("key"))));
        let [to_b, to_a] = [(A, B), (B, A)].map(|(ours, theirs)| {
            let port = all[theirs].endpoint().local_addr().port();
            all[ours].endpoint().insert_host(&format!("{host}:{port}")).unwrap()
        });
        let recv = all[B].recv(Filter::untagged().source(to_a), vec![0]).post().unwrap();
        all[A].inject(to_b, &[1]).post().unwrap();
        assert_eq!(all.finish(B, recv).data(), [1]);
    }
}

fn peers_can_come_and_go_while_contexts_run(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let endpoint = pair.a.endpoint().clone();
    let mut seen = vec![pair.to_b];
    for _ in 0..fabric.scale(10, 3) {
        let mut visitor = open_one(fabric.builder(B));
        let address = visitor.endpoint().address();
        let steady = pair.send(Tag(1), pattern(0, LONG));
        let peer = std::thread::scope(|scope| scope.spawn(|| endpoint.insert(&address)).join());
        let peer = peer.unwrap().unwrap();
        assert!(!seen.contains(&peer), "a handle is never used again");
        seen.push(peer);

        pair.a.inject(peer, &[1]).post().unwrap();
        pair.until_some("the visitor is reached", |_| {
            visitor.poll();
            visitor.peek(Filter::untagged()).unwrap()
        });
        std::thread::scope(|scope| _ = scope.spawn(|| endpoint.remove(peer).unwrap()));
        assert_bytes(pair.receive(Tag(1), LONG).data(), &pattern(0, LONG));
        pair.finish(A, steady);
    }
}

fn removing_a_peer_fails_what_waits_on_it(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let send = pair.a.send(pair.to_b, vec![1; LONG]).post();
    let recv = pair.a.recv(Filter::untagged().source(pair.to_b), vec![0]).post();
    let anyone = pair.a.recv(Filter::untagged(), vec![0]).post().unwrap();
    pair.a.endpoint().remove(pair.to_b).unwrap();
    assert_lost(&pair.failure(A, send));
    assert_lost(&pair.failure(A, recv));
    assert!(pair.a.cancel(anyone));

    let later = pair.a.send(pair.to_b, vec![1]).post();
    assert_names(&pair.failure(A, later), &[&pair.to_b.to_string()]);
    assert_eq!(pair.a.endpoint().remove(pair.to_b).unwrap_err().kind(), ErrorKind::Invalid);
}

fn a_removed_peer_can_be_inserted_again(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for _ in 0..3 {
        pair.assert_carries(LONG);
        let old = pair.to_b;
        pair.a.endpoint().remove(old).unwrap();
        pair.to_b = pair.a.endpoint().insert(&pair.b.endpoint().address()).unwrap();
        assert_ne!(pair.to_b, old);
    }
    pair.assert_carries(1);
}

fn another_endpoints_handle_is_refused(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let send = pair.a.send(pair.to_a, vec![1]).post();
    assert_eq!(pair.failure(A, send).kind(), ErrorKind::Invalid);
    let recv = pair.a.recv(Filter::untagged().source(pair.to_a), vec![0]).post();
    assert_eq!(pair.failure(A, recv).kind(), ErrorKind::Invalid);
    assert_eq!(pair.a.endpoint().remove(pair.to_a).unwrap_err().kind(), ErrorKind::Invalid);
}

fn a_refused_connection_names_the_address(fabric: Fabric) {
    let port = Port::reserve();
    let (place, closed) = (port.address().to_string(), fabric.builder(B).listen(port.address()));
    let address = closed.open().unwrap().address();
    let mut context = open_one(fabric.builder(A).timeout(fabric.short_timeout()));
    let endpoint = context.endpoint().clone();
    for peer in [endpoint.insert(&address).unwrap(), endpoint.insert_host(&place).unwrap()] {
        let send = context.send(peer, vec![7]).post().unwrap();
        let done = context.outcome(0, send);
        let error = done.result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotSent);
        assert_names(&error, &[&place, "refused"]);
        assert_eq!(done.buffer.unwrap().into_vec(), [7]);

        let again = context.send(peer, vec![7]).post();
        assert_eq!(context.failure(0, again).kind(), ErrorKind::NotSent);
        assert_names(&context.connect(peer).unwrap_err(), &[&place, "refused"]);
    }
}

fn a_failed_inject_is_still_reported(fabric: Fabric) {
    let port = Port::reserve();
    let mut context = open_one(fabric.builder(A).timeout(fabric.short_timeout()));
    let peer = context.endpoint().insert_host(&port.address().to_string()).unwrap();
    context.inject(peer, b"lost").user(4).post().unwrap();
    let done = context.until_some("the failure is reported", Context::take_tx);
    assert_eq!(
        (done.kind, done.user, done.result.unwrap_err().kind()),
        (Kind::Send, 4, ErrorKind::NotSent)
    );
}

fn connect_tries_again_after_a_refusal(fabric: Fabric) {
    let port = Port::reserve();
    let mut all = vec![open_one(fabric.builder(A).timeout(fabric.short_timeout()))];
    let peer = all[0].endpoint().insert_host(&port.address().to_string()).unwrap();
    assert!(all[0].connect(peer).is_err());
    all.push(open_one(fabric.builder(B).listen(port.address()).admit_anyone()));
    all.link_up(0, peer).unwrap();
    greet(&mut all, peer);
}

fn a_listener_that_is_not_an_endpoint_is_named(fabric: Fabric) {
    let mut context = open_one(fabric.builder(A).timeout(fabric.short_timeout()));
    for answer in [&b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n"[..], &[0x1b; 300], b""]
    {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let place = listener.local_addr().unwrap().to_string();
        let peer = context.endpoint().insert_host(&place).unwrap();
        let send = context.send(peer, vec![1]).post();
        let (mut stream, _) = context.until_some("the endpoint dials", |_| listener.accept().ok());
        stream.write_all(answer).unwrap();

        let error = context.failure(0, send);
        assert_eq!(error.kind(), ErrorKind::NotSent);
        assert_names(&error, &[&place]);
        assert!(!error.to_string().contains(char::is_control));
    }
}

/// In about one run in four, the new connection overtakes the goodbye on the old one.
#[test]
fn a_peer_that_is_inserted_again_at_once_gets_the_next_message_whatever_the_delays() {
    for seed in 0..40 {
        let sim = sim::Simulation::new(seed);
        let [a, b] = [A, B].map(|_| sim.host().open(Endpoint::builder()).unwrap());
        let mut all = open_all(&[&a, &b]);
        for round in 0..4 {
            let peer = a.insert(&b.address()).unwrap();
            let send = all[A].send(peer, vec![round]).post().unwrap();
            all.finish(A, send);
            let recv = all[B].recv(Filter::untagged(), vec![0]).post().unwrap();
            assert_eq!(all.finish(B, recv).data(), [round]);
            a.remove(peer).unwrap();
        }
    }
}
