//! Dropping or forgetting things with work in flight: memory stays sound, and peers get errors.

use crate::harness::*;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        dropping_a_context_fails_its_peers_operations,
        a_closed_context_fails_its_senders_and_spares_its_siblings,
        a_dropped_context_first_sends_what_it_accepted,
        a_message_whose_sender_has_gone_is_never_received_wrongly,
        a_dropped_receiver_stops_writing_to_its_buffers,
        a_dropped_target_stops_writing_to_its_window,
        a_window_dropped_under_a_read_stays_readable_or_fails,
        handles_can_be_dropped_before_what_uses_them,
        forgotten_handles_leave_their_memory_valid,
        either_side_can_close_during_a_connect,
    ],
}

fn big(fabric: Fabric) -> usize {
    fabric.scale(16 * MIB, MIB)
}

/// Polls just long enough for a transfer to be under way.
fn begin(pair: &mut Pair) {
    for _ in 0..3 {
        pair.b.poll();
        pair.a.poll();
    }
}

fn dropping_a_context_fails_its_peers_operations(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0; 8], Rights::READ);
    let send = pair.send(Tag(1), pattern(0, LONG));
    pair.arrival(Tag(1));
    let Pair { mut a, b, to_b, .. } = pair;
    let recv = a.recv(Filter::untagged().source(to_b), vec![0]).post();
    drop(b);

    let done = a.outcome(0, send);
    assert_eq!(done.result.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_bytes(&done.buffer.unwrap(), &pattern(0, LONG));
    assert_eq!(a.failure(0, recv).kind(), ErrorKind::PeerLost);
    let read = a.read(remote, 0, vec![0; 8]).post();
    assert_lost(&a.failure(0, read));
    assert!(a.link(to_b).is_err());
}

fn a_closed_context_fails_its_senders_and_spares_its_siblings(fabric: Fabric) {
    let (sender, receiver) =
        (fabric.builder(A).open().unwrap(), fabric.builder(B).contexts(3).open().unwrap());
    let peer = sender.insert(&receiver.address()).unwrap();
    let mut all = open_all(&[&sender, &receiver]);
    all.link_up(0, peer.context(1)).unwrap();
    let linked = all[0].send(peer.context(1), vec![1; LONG]).post();
    let answer = all[0].recv(Filter::untagged().source(peer), vec![0]).post().unwrap();
    all.truncate(2);
    assert_lost(&all.failure(0, linked));
    let unlinked = all[0].send(peer.context(2), vec![1]).post();
    assert_eq!(all.failure(0, unlinked).kind(), ErrorKind::NotSent);

    let back = receiver.insert(&sender.address()).unwrap();
    all[1].inject(back, &[5]).post().unwrap();
    assert_eq!(all.finish(0, answer).data(), [5]);
}

fn a_dropped_context_first_sends_what_it_accepted(fabric: Fabric) {
    fabric.without_loss(|fabric| {
        let Pair { mut a, mut b, to_b, .. } = Pair::new(fabric).linked();
        for byte in 0..20 {
            a.inject(to_b, &[byte]).batch().post().unwrap();
        }
        drop(a);
        for byte in 0..20 {
            let recv = b.recv(Filter::untagged(), vec![0]).post().unwrap();
            assert_eq!(b.finish(0, recv).data(), [byte]);
        }
    });
}

fn a_message_whose_sender_has_gone_is_never_received_wrongly(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let pool = pair.a.pool(1, LONG).unwrap();
    let mut buffer = pool.take().unwrap();
    buffer.copy_from_slice(&pattern(0, LONG));
    pair.send(Tag(1), buffer);
    let claim = pair.until_some("it is claimed", |pair| pair.b.claim(Tag(1)).unwrap());

    let Pair { a, mut b, .. } = pair;
    drop(a);
    pool.take().expect("the buffer is back in its pool").fill(0xee);
    let recv = b.recv_claimed(claim, vec![0; LONG]).post();
    assert_lost(&b.failure(0, recv));
}

fn a_dropped_receiver_stops_writing_to_its_buffers(fabric: Fabric) {
    let len = big(fabric);
    let mut pair = Pair::new(fabric);
    pair.assert_carries(LONG);
    let pool = pair.b.pool(1, len).unwrap();
    let send = pair.send(Tag(1), pattern(0, len));
    pair.arrival(Tag(1));
    pair.b.recv(Tag(1), pool.take().unwrap()).post().unwrap();
    begin(&mut pair);

    let Pair { mut a, b, .. } = pair;
    drop(b);
    let mut buffer = pool.take().expect("the buffer is back in its pool");
    buffer.fill(0);
    a.outcome(0, send).result.inspect_err(assert_lost).ok();
    a.poll_for(MOMENT);
    assert_bytes(&buffer, &vec![0; len]);
}

fn a_dropped_target_stops_writing_to_its_window(fabric: Fabric) {
    let len = big(fabric);
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; len], Rights::WRITE);
    pair.write(remote, 0, vec![1; LONG]);
    let shared = SharedBuffer::new(pattern(0, len));
    let writes = [(); 3].map(|()| pair.a.write(remote, 0, &shared).post().unwrap());
    begin(&mut pair);

    let Pair { mut a, b, .. } = pair;
    drop(b);
    window.memory().write(0, &vec![0; len]).unwrap();
    for write in writes {
        a.outcome(0, write).result.inspect_err(assert_lost).ok();
    }
    let late = a.write(remote, 0, &shared).post();
    assert_lost(&a.failure(0, late));
    assert_bytes(&contents(window.memory()), &vec![0; len]);
}

fn a_window_dropped_under_a_read_stays_readable_or_fails(fabric: Fabric) {
    let len = big(fabric);
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(pattern(0, len), Rights::READ);
    let reads = [(); 2].map(|()| pair.a.read(remote, 0, vec![0; len]).post().unwrap());
    begin(&mut pair);
    drop(window);
    pair.b.poll();
    let _reuse = std::hint::black_box(vec![0xee_u8; len]);
    for read in reads {
        match pair.outcome(A, read).ok() {
            Ok(done) => assert_bytes(done.data(), &pattern(0, len)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Access),
        }
    }
    pair.assert_carries(LONG);
}

fn handles_can_be_dropped_before_what_uses_them(fabric: Fabric) {
    // A pair holds no handle to its endpoints, and these buffers none to their pools.
    let mut pair = Pair::new(fabric);
    let shared = SharedBuffer::new(Backing::Pool.buffer(&pair.a, &pattern(0, LONG)));
    pair.a.send(pair.to_b, &shared).post().unwrap();
    drop(shared);
    let recv = pair.b.recv(Filter::untagged(), pair.b.buffer(LONG).unwrap()).post().unwrap();
    let got = pair.finish(B, recv);
    let window = pair.b.window(&Memory::new(vec![4]), Rights::READ).unwrap();
    drop(pair);
    assert_bytes(got.data(), &pattern(0, LONG));
    assert_eq!(contents(window.memory()), [4]);
}

fn forgotten_handles_leave_their_memory_valid(fabric: Fabric) {
    fabric.without_loss(|fabric| {
        let mut pair = Pair::new(fabric);
        let (window, remote) = pair.attached(pattern(0, LONG), Rights::READ);
        std::mem::forget(window);
        assert_bytes(&pair.read(remote, 0, LONG), &pattern(0, LONG));

        let pool = pair.a.pool(1, LONG).unwrap();
        pair.a.read(remote, 0, pool.take().unwrap()).post().unwrap();
        // On UD, more than the congestion window would need the sender to poll.
        let len = if fabric.link_kind() == Some(LinkKind::Ud) { 64 } else { EAGER_LIMIT };
        pair.send(Tag(1), pattern(1, len));
        pair.a.submit();
        let Pair { a, mut b, .. } = pair;
        std::mem::forget(a);
        let recv = b.recv(Tag(1), vec![0; len]).post().unwrap();
        assert_bytes(b.finish(0, recv).data(), &pattern(1, len));
        assert_eq!(pool.available(), 0, "a buffer that may still be written is never handed out");
    });
}

fn either_side_can_close_during_a_connect(fabric: Fabric) {
    let mut survivor = open_one(fabric.builder(A).timeout(fabric.short_timeout()));
    // They stay reserved, since the survivor may dial one after its endpoint has closed.
    let ports: Vec<_> = (0..fabric.scale(24, 6)).map(|_| Port::reserve()).collect();
    let mut sends = Vec::new();
    for (round, port) in ports.iter().enumerate() {
        let mut brief = open_one(fabric.builder(B).listen(port.address()));
        let to_brief = survivor.endpoint().insert(&brief.endpoint().address()).unwrap();
        let to_survivor = brief.endpoint().insert(&survivor.endpoint().address()).unwrap();
        sends.push(survivor.send(to_brief, vec![1; LONG]).post());
        if round % 2 == 0 {
            brief.start_connect(to_survivor).unwrap();
        }
        survivor.poll_for(Duration::from_micros(fabric.scale(100, 10_000)) * round as u32);
    }
    for send in sends {
        assert_lost(&survivor.failure(0, send));
    }
    let mut all = vec![survivor, open_one(fabric.builder(B))];
    let peer = all[0].endpoint().insert(&all[1].endpoint().address()).unwrap();
    crate::addressing::greet(&mut all, peer);
}
