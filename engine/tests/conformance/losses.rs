//! Each loss is one event, and receives and waits have ends of their own.

use crate::harness::*;

suite! {
    every_fabric: [
        a_lost_peer_is_one_event_after_its_operations_have_failed,
        a_peer_that_drops_one_context_loses_a_link_and_no_receive,
        a_wait_on_a_peer_ends_at_its_count_its_timeout_or_its_loss,
    ],
    without_devices: [
        a_failed_dial_is_one_event,
        each_context_that_knew_a_peer_hears_of_each_loss_once,
        a_receive_times_out_with_its_buffer_and_takes_nothing_later,
        a_receive_that_has_matched_does_not_time_out,
    ],
}

/// The events that wait, and any that follow within the grace for data in flight.
pub fn events(context: &mut Context) -> Vec<Event> {
    context.doze_for(MOMENT * 3);
    std::iter::from_fn(|| context.take_event()).collect()
}

#[track_caller]
pub fn next_event(all: &mut impl Drive, at: usize) -> Event {
    all.doze_until("an event comes", |all| all.at(at).take_event())
}

/// The links and the peers that these events say are lost. They must say nothing else.
#[track_caller]
pub fn losses(events: &[Event]) -> (Vec<Target>, Vec<Peer>) {
    let (mut links, mut peers) = (Vec::new(), Vec::new());
    for event in events {
        match event {
            Event::LinkLost { target, .. } => links.push(*target),
            Event::PeerLost { peer, cause, .. } => {
                assert_names(cause, &[&peer.to_string()]);
                peers.push(*peer);
            }
            other => panic!("{other:?} is not a loss"),
        }
    }
    (links, peers)
}

/// Every event, up to a lost peer and a little beyond.
#[track_caller]
fn events_through_a_loss(context: &mut Context) -> Vec<Event> {
    let mut seen = Vec::new();
    while !matches!(seen.last(), Some(Event::PeerLost { .. })) {
        seen.push(next_event(context, 0));
    }
    [seen, events(context)].concat()
}

fn a_lost_peer_is_one_event_after_its_operations_have_failed(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let last_words = pair.b.send(pair.to_a, b"bye".to_vec()).tag(Tag(2)).post().unwrap();
    pair.finish(B, last_words);
    let send = pair.send(Tag(1), vec![1; LONG]);
    let Pair { mut a, b, to_b, .. } = pair;
    let recv = a.recv(Filter::untagged().source(to_b), vec![]).post().unwrap();
    assert!(a.take_event().is_none());
    drop(b);

    let seen = [next_event(&mut a, 0), next_event(&mut a, 0)];
    assert!(matches!(seen[1], Event::PeerLost { .. }), "{seen:?}");
    assert_eq!(losses(&seen), (vec![to_b.context(0)], vec![to_b]));
    for request in [send, recv] {
        assert_lost(&a.take_request(request).expect("it has ended").result.unwrap_err());
    }
    assert_eq!(a.peek(Tag(2)).unwrap().unwrap().source.peer(), to_b);
    assert_lost(&a.send(to_b, vec![1]).post().unwrap_err().error);
    assert_eq!(losses(&events(&mut a)), (vec![], vec![]));
}

fn each_context_that_knew_a_peer_hears_of_each_loss_once(fabric: Fabric) {
    let [ours, theirs] = [(A, 3), (B, 2)].map(|(side, count)| fabric.builder(side).contexts(count));
    let (ours, theirs) = (ours.open().unwrap(), theirs.open().unwrap());
    let peer = ours.insert(&theirs.address()).unwrap();
    let mut all = open_all(&[&ours, &theirs]);
    let links = [vec![peer.context(0), peer.context(1)], vec![peer.context(1)]];
    for (at, targets) in links.iter().enumerate() {
        targets.iter().for_each(|&target| _ = all.link_up(at, target).unwrap());
    }
    all.truncate(3);
    drop(theirs);

    for (context, targets) in all.iter_mut().zip(links) {
        let (mut lost, peers) = losses(&events_through_a_loss(context));
        lost.sort_by_key(|target| target.context());
        assert_eq!((lost, peers), (targets, vec![peer]));
    }
    all[2].poll();
    assert!(all[2].take_event().is_none(), "this context never knew the peer");
}

fn a_failed_dial_is_one_event(fabric: Fabric) {
    let (mut context, port) = (open_one(fabric.builder(A)), Port::reserve());
    let peer = context.endpoint().insert_host(&port.address().to_string()).unwrap();
    for _ in 0..2 {
        context.start_connect(peer).unwrap();
        let seen = events_through_a_loss(&mut context);
        assert_eq!(losses(&seen), (vec![], vec![peer]));
        assert_names(&format!("{seen:?}"), &[&port.address().to_string(), "refused"]);
    }
}

#[test]
fn removing_a_peer_is_one_event_on_each_side() {
    let mut pair = Pair::new(Fabric::Tcp).linked();
    pair.a.endpoint().remove(pair.to_b).unwrap();
    for (side, peer) in [(A, pair.to_b), (B, pair.to_a)] {
        let seen = events_through_a_loss(pair.at(side));
        assert_eq!(losses(&seen), (vec![peer.context(0)], vec![peer]));
    }
}

#[test]
fn events_beyond_the_queue_are_counted() {
    const LOSSES: u64 = 4200;
    let (mut context, ports) =
        (open_one(Fabric::Tcp.builder(A)), [(); 60].map(|()| Port::reserve()));
    let peers = ports.each_ref().map(|port| port.address().to_string());
    let peers = peers.map(|place| context.endpoint().insert_host(&place).unwrap());
    for _ in 0..LOSSES / 60 {
        peers.iter().for_each(|&peer| context.start_connect(peer).unwrap());
        context.doze_until("the dials fail", |context| {
            peers.iter().all(|&peer| context.link(peer).is_err()).then_some(())
        });
    }
    let seen = events(&mut context);
    let (missed, kept): (Vec<_>, Vec<_>) =
        seen.into_iter().partition(|event| matches!(event, Event::Missed { .. }));
    let [Event::Missed { count, .. }] = missed[..] else { panic!("{missed:?}") };
    assert_eq!(losses(&kept).1.len() as u64 + count, LOSSES);
    assert!(kept.len() <= 4096);
}

fn a_peer_that_drops_one_context_loses_a_link_and_no_receive(fabric: Fabric) {
    let ours = fabric.builder(A).open().unwrap();
    let theirs = fabric.builder(B).contexts(2).open().unwrap();
    let (peer, back) = (ours.insert(&theirs.address()), theirs.insert(&ours.address()));
    let (peer, back) = (peer.unwrap(), back.unwrap());
    let mut all = open_all(&[&ours, &theirs]);
    all.link_up(0, peer.context(1)).unwrap();
    let recv = all[0].recv(Filter::untagged().source(peer), vec![0]).post().unwrap();
    all.pop();

    let seen = [vec![next_event(&mut all, 0)], events(&mut all[0])].concat();
    assert_eq!(losses(&seen), (vec![peer.context(1)], vec![]));
    all[1].inject(back, &[7]).post().unwrap();
    assert_eq!(all.finish(0, recv).data(), [7]);
}

fn a_receive_times_out_with_its_buffer_and_takes_nothing_later(fabric: Fabric) {
    let (mut pair, start) = (Pair::new(fabric).linked(), Stopwatch::start());
    // Posted out of the order of their deadlines.
    let timeouts = [Duration::MAX, MOMENT * 2, Duration::ZERO, MOMENT];
    let posted = timeouts.map(|it| pair.b.recv(Tag(1), vec![9; 4]).timeout(it).post().unwrap());
    let cancelled = pair.b.recv(Tag(1), vec![]).timeout(MOMENT).post().unwrap();
    assert!(pair.b.cancel(cancelled));
    assert_eq!(pair.failure(B, Ok(cancelled)).kind(), ErrorKind::Cancelled);
    // It may take the place of the cancelled one, and must not take its deadline.
    let patient = pair.recv(Tag(1), 4);

    for index in [2, 3, 1] {
        let done = pair.b.doze_until("it times out", |b| b.take_request(posted[index]));
        assert!(start.elapsed() >= timeouts[index]);
        assert_eq!(done.result.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(done.buffer.unwrap().into_vec(), [9; 4]);
    }
    for (recv, word) in [(posted[0], b"late"), (patient, b"last")] {
        pair.send(Tag(1), word.to_vec());
        assert_eq!(pair.finish(B, recv).data(), word);
    }
    assert_eq!(pair.b.poll(), 0);
}

fn a_receive_that_has_matched_does_not_time_out(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [8, LONG] {
        let send = pair.send(Tag(1), pattern(1, len));
        pair.arrival(Tag(1));
        let recv = pair.b.recv(Tag(1), vec![0; len]).timeout(Duration::ZERO).post().unwrap();
        // On TCP a long message cannot move while its sender does not poll.
        pair.b.doze_for(MOMENT);
        assert_bytes(pair.finish(B, recv).data(), &pattern(1, len));
        pair.finish(A, send);
    }
}

fn a_wait_on_a_peer_ends_at_its_count_its_timeout_or_its_loss(fabric: Fabric) {
    fabric.without_loss(|fabric| {
        let mut pair = Pair::new(fabric).linked();
        let options = WindowOptions::new(Rights::WRITE).counters(1);
        let window = pair.b.allocate_window(1, options).unwrap();
        let (counter, remote) =
            (window.counter(0).unwrap(), pair.a.attach(pair.to_b, &window.key()));
        let (remote, to_a) = (remote.unwrap(), pair.to_a);
        pair.until_some("the key is traded", |pair| pair.a.window_info(remote).unwrap());
        pair.a.write(remote, 0, vec![1]).notify(0).post().unwrap();
        pair.a.submit();
        let Pair { a, mut b, .. } = pair;
        assert_eq!(b.wait_counter_from(to_a, &counter, 1, PATIENCE).unwrap(), 1);

        // Another peer's loss does not end it.
        let port = Port::reserve();
        let absent = b.endpoint().insert_host(&port.address().to_string()).unwrap();
        b.start_connect(absent).unwrap();
        let error = b.wait_counter_from(to_a, &counter, 2, MOMENT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");

        drop(a);
        for _ in 0..2 {
            let error = b.wait_counter_from(to_a, &counter, 2, PATIENCE).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            assert_names(&error, &[&to_a.to_string()]);
        }
        assert_eq!(b.wait_counter_from(to_a, &counter, 1, PATIENCE).unwrap(), 1);
    });
}
