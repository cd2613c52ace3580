//! A link or a context that is closed in good order first finishes its work, or says what is left.

use crate::harness::*;
use crate::losses::{events, losses};

suite! {
    every_fabric: [
        a_disconnect_finishes_what_both_ends_had_posted,
        order_holds_across_a_disconnect,
        both_ends_may_disconnect_at_once,
    ],
    unsimulated: [a_close_waits_until_everything_is_delivered],
    without_devices: [
        a_disconnect_detaches_windows_and_keeps_receives,
        a_disconnect_needs_a_link_that_is_made,
        a_disconnect_that_the_peer_ignores_fails_after_the_timeout,
        a_close_says_what_is_left_or_what_failed,
    ],
}

#[track_caller]
pub fn disconnect(pair: &mut Pair) {
    let request = pair.a.disconnect(pair.to_b).unwrap();
    assert_eq!(pair.finish(A, request).kind, Kind::Disconnect);
}

fn a_disconnect_finishes_what_both_ends_had_posted(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let (window, remote) = pair.attached(vec![0; LONG], Rights::WRITE);
    let recv = pair.a.recv(Tag(2), vec![0; LONG]).post().unwrap();
    let theirs = pair.b.send(pair.to_a, pattern(2, LONG)).tag(Tag(2)).post().unwrap();
    let write = pair.a.write(remote, 0, pattern(1, LONG)).level(Level::Inject).post().unwrap();
    pair.a.inject(pair.to_b, b"last").post().unwrap();
    disconnect(&mut pair);

    assert_bytes(&contents(window.memory()), &pattern(1, LONG));
    assert!(pair.b.peek(Filter::untagged()).unwrap().is_some());
    assert_bytes(pair.a.take_request(recv).unwrap().ok().unwrap().data(), &pattern(2, LONG));
    pair.a.take_request(write).unwrap().ok().unwrap();
    pair.finish(B, theirs);
    for (side, peer) in [(A, pair.to_b), (B, pair.to_a)] {
        assert_eq!(losses(&events(pair.at(side))), (vec![], vec![]));
        assert!(pair.at(side).link(peer).unwrap().is_none());
    }
}

fn order_holds_across_a_disconnect(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let lens = [LONG, 8, 8, LONG, 0, 600];
    let sides = [(A, pair.to_b), (B, pair.to_a)];
    let receives = [A, B].map(|it| lens.map(|len| pair.at(it).recv(Tag(1), vec![0; len]).post()));
    let mut posted = Vec::new();
    for (index, len) in lens.into_iter().enumerate() {
        if index == 2 {
            posted.push((A, pair.a.disconnect(pair.to_b).unwrap()));
        }
        for (side, peer) in sides {
            let send = |pair: &mut Pair, it| pair.at(side).send(peer, it).tag(Tag(1)).post();
            posted.push((side, pair.insist(pattern(index, len), send)));
            pair.at(side).poll();
        }
    }
    for (side, receives) in receives.into_iter().enumerate() {
        for (index, recv) in receives.into_iter().enumerate() {
            assert_bytes(pair.finish(side, recv.unwrap()).data(), &pattern(index, lens[index]));
        }
    }
    posted.into_iter().for_each(|(side, request)| _ = pair.finish(side, request));
    assert!(pair.a.take_event().or(pair.b.take_event()).is_none());
}

fn both_ends_may_disconnect_at_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for _ in 0..fabric.scale(5, 2) {
        pair.assert_carries(8);
        let requests = [pair.a.disconnect(pair.to_b), pair.b.disconnect(pair.to_a)];
        for (side, request) in requests.into_iter().enumerate() {
            pair.finish(side, request.unwrap());
        }
    }
    assert!(pair.a.take_event().or(pair.b.take_event()).is_none());
}

fn a_disconnect_detaches_windows_and_keeps_receives(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![7], Rights::READ);
    let recv = pair.recv(Filter::untagged().source(pair.to_a), 1);
    disconnect(&mut pair);
    let read = pair.a.read(remote, 0, vec![0]).post();
    assert_eq!(pair.failure(A, read).kind(), ErrorKind::NotSent);

    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    assert_eq!(pair.read(remote, 0, 1), [7]);
    pair.doze_for(MOMENT * 3);
    pair.a.inject(pair.to_b, &[8]).post().unwrap();
    assert_eq!(pair.finish(B, recv).data(), [8]);
}

fn a_disconnect_needs_a_link_that_is_made(fabric: Fabric) {
    let (mut a, unopened) = (open_one(fabric.builder(A)), fabric.builder(B).open().unwrap());
    let peer = a.endpoint().insert(&unopened.address()).unwrap();
    let request = a.disconnect(peer).unwrap();
    a.take_request(request).expect("with no link it completes at once").ok().unwrap();
    a.start_connect(peer).unwrap();
    assert_eq!(a.disconnect(peer).unwrap_err().kind(), ErrorKind::Full);
}

fn a_disconnect_that_the_peer_ignores_fails_after_the_timeout(fabric: Fabric) {
    let hasty = fabric.builder(A).timeout(fabric.short_timeout());
    let Pair { mut a, b: _computing, to_b, .. } = Pair::open(hasty, fabric.builder(B)).linked();
    let (start, request) = (Stopwatch::start(), a.disconnect(to_b).unwrap());
    let error = a.doze_until("it ends", |a| a.take_request(request)).result.unwrap_err();
    assert!(start.elapsed() >= fabric.short_timeout() * 3 / 4, "{error}");
    assert_names(&error, &[&to_b.to_string()]);
    assert_eq!(losses(&events(&mut a)), (vec![to_b.context(0)], vec![]));
}

fn a_close_waits_until_everything_is_delivered(fabric: Fabric) {
    let mut b = open_one(fabric.builder(B));
    let window = b.allocate_window(LONG, Rights::WRITE).unwrap();
    let long = b.recv(Tag(1), vec![0; LONG]).post().unwrap();
    let (builder, address, key) = (fabric.builder(A), b.endpoint().address(), window.key());
    let closer = std::thread::spawn(move || {
        let mut a = open_one(builder.level(Level::Inject));
        let peer = a.endpoint().insert(&address)?;
        let remote = a.attach(peer, &key)?;
        // The link is not even made yet.
        a.write(remote, 0, pattern(2, LONG)).post()?;
        a.send(peer, pattern(1, LONG)).tag(Tag(1)).post()?;
        (0..20).try_for_each(|number| a.inject(peer, &[number]).post())?;
        a.close(PATIENCE)
    });
    sleep(MOMENT * 2);
    assert!(!closer.is_finished(), "it closed though the peer had not polled");
    b.until("the other context has closed", |_| closer.is_finished());
    closer.join().unwrap().unwrap();

    assert_bytes(&contents(window.memory()), &pattern(2, LONG));
    assert_bytes(b.take_request(long).unwrap().ok().unwrap().data(), &pattern(1, LONG));
    for number in 0..20 {
        let recv = b.recv(Filter::untagged(), vec![0]).post().unwrap();
        assert_eq!(b.finish(0, recv).data(), [number]);
    }
}

fn a_close_says_what_is_left_or_what_failed(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    pair.send(Tag(1), vec![1; LONG]);
    pair.arrival(Tag(1));
    let Pair { a, mut b, to_a, to_b } = pair;
    let error = a.close(MOMENT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    assert_names(&error, &[&to_b.to_string()]);

    // The context is gone all the same.
    b.doze_until("the link is lost", |b| b.link(to_a).err());
    let port = Port::reserve();
    let absent = b.endpoint().insert_host(&port.address().to_string()).unwrap();
    b.inject(absent, &[1]).post().unwrap();
    let error = b.close(PATIENCE).unwrap_err();
    assert_lost(&error);
    assert_names(&error, &[&port.address().to_string()]);

    let mut idle = open_one(fabric.builder(A));
    idle.recv(Tag(1), vec![0]).post().unwrap();
    idle.close(Duration::ZERO).expect("a receive is nothing to wait for");
}
