//! Messages arrive whole and in order, whatever their size and whatever holds them.

use crate::harness::*;

suite! {
    every_fabric: [
        completions_describe_the_message,
        every_size_arrives_exactly_in_vecs,
        every_size_arrives_exactly_in_pool_buffers,
        every_size_arrives_exactly_from_shared_buffers,
        every_size_can_arrive_before_its_receive,
        order_holds_across_sizes,
        middling_messages_are_whole_whether_their_receives_are_early_or_late,
        order_holds_among_unexpected_messages,
        a_long_stream_keeps_its_order,
        immediate_data_has_64_bits_at_every_size,
        an_inject_is_copied_at_once_and_has_no_completion,
        an_inject_over_the_eager_limit_is_refused,
        a_truncated_receive_reports_the_real_length,
        a_context_can_send_to_itself,
        both_sides_can_send_long_messages_before_they_receive,
        many_sends_can_hold_one_shared_buffer,
        a_shortened_buffer_sends_only_its_length,
        a_buffer_from_another_endpoints_pool_works,
        a_reply_goes_to_the_source,
    ],
    on_sockets: [
        a_message_over_2_gib_arrives_exactly,
        a_middling_message_reaches_a_posted_receive_though_its_sender_stops_polling,
    ],
}

/// Zero, one, and either side of the inline sizes, the MTUs, the eager limit and larger steps.
pub fn sizes(fabric: Fabric) -> Vec<usize> {
    let limits = [1, 64, 96, 256, 512, KIB, 4 * KIB, EAGER_LIMIT, 16 * KIB, 64 * KIB];
    let around = limits.into_iter().flat_map(|limit| [limit - 1, limit, limit + 1]);
    around.chain(fabric.scale(vec![MIB - 1, MIB, 9 * MIB + 1], vec![MIB + 1])).collect()
}

const MIXED: [usize; 10] = [LONG, 1, EAGER_LIMIT + 1, 0, EAGER_LIMIT, LONG, LONG, 8, 600, 20 * KIB];

fn completions_describe_the_message(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let recv = pair.b.recv(Filter::untagged(), vec![9; 8]).user(11).post().unwrap();
    let send = pair.a.send(pair.to_b, b"hello".to_vec()).user(22).post().unwrap();

    let got = pair.finish(B, recv);
    assert_eq!((got.request, got.kind, got.user, got.len), (recv, Kind::Recv, 11, 5));
    assert_eq!((got.source, got.tag, got.immediate), (Some(pair.to_a.context(0)), None, None));
    assert_eq!(got.buffer.unwrap().into_vec(), b"hello\x09\x09\x09");

    let sent = pair.finish(A, send);
    assert_eq!((sent.request, sent.kind, sent.user, sent.len), (send, Kind::Send, 22, 5));
    assert_eq!(sent.buffer.unwrap().into_vec(), b"hello");

    pair.poll_for(MOMENT);
    assert_eq!((pair.a.poll(), pair.b.poll()), (0, 0), "each operation has one completion");
}

fn every_size_arrives_exactly(fabric: Fabric, backing: Backing) {
    let mut pair = Pair::new(fabric).linked();
    for len in sizes(fabric) {
        let mut bytes = pattern(len, len);
        let room = backing.buffer(&pair.b, &vec![0; len + 3]);
        let recv = pair.b.recv(Tag(1), room).post().unwrap();
        // A moment's polling returns the credit of the message before.
        let send = pair.until_some("the send is accepted", |pair| {
            let payload = backing.payload(&pair.a, &bytes);
            let posted = pair.a.send(pair.to_b, payload).tag(Tag(1)).post();
            posted.inspect_err(|refused| assert!(refused.is_full(), "{refused}")).ok()
        });
        let got = pair.finish(B, recv);
        assert_eq!((got.len, pair.finish(A, send).len), (len, len));
        bytes.extend([0; 3]);
        assert_bytes(&got.buffer.unwrap(), &bytes);
    }
}

fn every_size_arrives_exactly_in_vecs(fabric: Fabric) {
    every_size_arrives_exactly(fabric, Backing::Vec);
}

fn every_size_arrives_exactly_in_pool_buffers(fabric: Fabric) {
    every_size_arrives_exactly(fabric, Backing::Pool);
}

fn every_size_arrives_exactly_from_shared_buffers(fabric: Fabric) {
    every_size_arrives_exactly(fabric, Backing::Shared);
}

fn every_size_can_arrive_before_its_receive(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in sizes(fabric) {
        let send = pair.send(Tag(1), pattern(len, len));
        assert_eq!(pair.arrival(Tag(1)).len, len);
        assert_bytes(pair.receive(Tag(1), len).data(), &pattern(len, len));
        pair.finish(A, send);
    }
}

/// Asks for huge pages, since faults on small ones would take most of the test's time.
fn huge_zeroes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0_u8; len];
    let skip = bytes.as_ptr().align_offset(2 * MIB);
    // SAFETY: the range is inside the vector, and the advice changes no byte.
    unsafe { libc::madvise(bytes[skip..].as_mut_ptr().cast(), len - skip, libc::MADV_HUGEPAGE) };
    bytes
}

fn a_message_over_2_gib_arrives_exactly(fabric: Fabric) {
    const LEN: usize = (2 << 30) + 4097;
    // One fabric at a time, since the receive takes that much memory.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    // Only the marked pages of the source take memory.
    let mut bytes = huge_zeroes(LEN);
    for (index, at) in (0..LEN).step_by(16 * MIB - 1).chain([LEN - 1]).enumerate() {
        bytes[at] = index as u8 + 1;
    }
    let mut pair = Pair::new(fabric);
    let send = pair.send(Tag(1), bytes);
    let recv = pair.b.recv(Tag(1), huge_zeroes(LEN)).post().unwrap();
    let got = pair.finish(B, recv);
    assert_eq!(got.len, LEN);
    assert_bytes(got.data(), pair.finish(A, send).data());
}

fn send_mixed(pair: &mut Pair) {
    for (index, len) in MIXED.into_iter().enumerate() {
        pair.send(Tag(1), pattern(index, len));
    }
}

fn assert_mixed(pair: &mut Pair, receives: [Request; MIXED.len()]) {
    for (index, recv) in receives.into_iter().enumerate() {
        assert_bytes(pair.finish(B, recv).data(), &pattern(index, MIXED[index]));
    }
}

fn order_holds_across_sizes(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let receives = MIXED.map(|_| pair.recv(Tag(1), LONG));
    send_mixed(&mut pair);
    assert_mixed(&mut pair, receives);
}

fn order_holds_among_unexpected_messages(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    send_mixed(&mut pair);
    pair.send(Tag(2), vec![]);
    pair.arrival(Tag(2));
    let receives = MIXED.map(|_| pair.recv(Tag(1), LONG));
    assert_mixed(&mut pair, receives);
}

/// Long enough to go round every ring, and on a fast fabric past any 16-bit sequence number.
fn a_long_stream_keeps_its_order(fabric: Fabric) {
    let count: usize = fabric.scale(70_000, 3_000);
    let mut pair = Pair::new(fabric);
    for _ in 0..64 {
        pair.recv(Tag(1), 8);
    }
    let (mut sent, mut completed, mut received) = (0_usize, 0, 0_usize);
    pair.until("the stream ends", |pair| {
        while sent < count {
            match pair.a.send(pair.to_b, sent.to_le_bytes().to_vec()).tag(Tag(1)).post() {
                Ok(_) => sent += 1,
                Err(refused) if refused.is_full() => break,
                Err(refused) => panic!("{refused}"),
            }
        }
        while let Some(done) = pair.a.take() {
            done.ok().unwrap();
            completed += 1;
        }
        while let Some(got) = pair.b.take() {
            assert_eq!(got.data(), received.to_le_bytes());
            received += 1;
            pair.b.recv(Tag(1), got.buffer.unwrap()).post().unwrap();
        }
        (completed, received) == (count, count)
    });
}

fn immediate_data_has_64_bits_at_every_size(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for (len, data) in
        [(0, 0), (8, u64::MAX), (EAGER_LIMIT, 1 << 63), (LONG, 0x0123_4567_89ab_cdef)]
    {
        let recv = pair.recv(Filter::untagged(), len);
        pair.a.send(pair.to_b, pattern(0, len)).immediate(data).post().unwrap();
        let got = pair.finish(B, recv);
        assert_eq!((got.immediate, got.tag), (Some(data), None));

        pair.a.send(pair.to_b, pattern(0, len)).tag(Tag(!data)).immediate(data).post().unwrap();
        assert_eq!(pair.arrival(Tag(!data)).immediate, Some(data));
        let got = pair.receive(Tag(!data), len);
        assert_eq!((got.immediate, got.tag), (Some(data), Some(Tag(!data))));
        assert_bytes(got.data(), &pattern(0, len));
    }
}

fn an_inject_is_copied_at_once_and_has_no_completion(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    // The first is posted before there is a link.
    for len in [100, 0, 1, 96, 513, EAGER_LIMIT] {
        let mut bytes = pattern(len, len);
        pair.a.inject(pair.to_b, &bytes).tag(Tag(1)).immediate(5).post().unwrap();
        bytes.fill(0);
        let got = pair.receive(Tag(1), EAGER_LIMIT);
        assert_bytes(got.data(), &pattern(len, len));
        assert_eq!(got.immediate, Some(5));
    }
    pair.poll_for(MOMENT);
    assert_eq!(pair.a.poll(), 0);
}

fn an_inject_over_the_eager_limit_is_refused(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let error = pair.a.inject(pair.to_b, &[1; EAGER_LIMIT + 1]).post().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert_names(&error, &["8192"]);
}

fn a_truncated_receive_reports_the_real_length(fabric: Fabric) {
    let cases = [(100, 99), (1, 0), (EAGER_LIMIT, 10), (LONG, LONG - 1), (LONG, 10), (LONG, 0)];
    let mut pair = Pair::new(fabric);
    for ((len, room), unexpected) in
        cases.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        let send = pair.send(Tag(1), pattern(len, len));
        pair.send(Tag(1), b"next".to_vec());
        if unexpected {
            pair.arrival(Tag(1));
        }
        let mut buffer = Buffer::from(vec![0; room + 8]);
        buffer.set_len(room).unwrap();
        let recv = pair.b.recv(Tag(1), buffer).post().unwrap();

        let got = pair.outcome(B, recv);
        assert_eq!(got.result.as_ref().unwrap_err().kind(), ErrorKind::Truncated);
        assert_eq!((got.len, got.tag), (len, Some(Tag(1))));
        assert_bytes(got.data(), &pattern(len, len)[..room]);
        let mut buffer = got.buffer.unwrap();
        buffer.set_len(room + 8).unwrap();
        assert_eq!(buffer[room..], [0; 8], "nothing is written past the buffer");

        pair.finish(A, send);
        assert_eq!(pair.receive(Tag(1), 8).data(), b"next");
    }
}

fn a_context_can_send_to_itself(fabric: Fabric) {
    let mut context = open_one(fabric.builder(A));
    let myself = context.endpoint().insert(&context.endpoint().address()).unwrap();
    let sends =
        MIXED.map(|len| context.send(myself, pattern(len, len)).tag(Tag(1)).post().unwrap());
    for (len, send) in MIXED.into_iter().zip(sends) {
        let recv =
            context.recv(Filter::tagged(Tag(1)).source(myself), vec![0; len]).post().unwrap();
        let got = context.finish(0, recv);
        assert_bytes(got.data(), &pattern(len, len));
        assert_eq!(got.source, Some(myself.context(0)));
        context.finish(0, send);
    }
}

fn both_sides_can_send_long_messages_before_they_receive(fabric: Fabric) {
    let len = fabric.scale(16 * MIB, MIB);
    let mut pair = Pair::new(fabric).linked();
    let sends = [(A, pair.to_b), (B, pair.to_a)]
        .map(|(side, to)| pair.at(side).send(to, pattern(side, len)).post().unwrap());
    let receives =
        [A, B].map(|side| pair.at(side).recv(Filter::untagged(), vec![0; len]).post().unwrap());
    for (side, other) in [(A, B), (B, A)] {
        assert_bytes(pair.finish(side, receives[side]).data(), &pattern(other, len));
        pair.finish(side, sends[side]);
    }
}

fn many_sends_can_hold_one_shared_buffer(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [300, LONG] {
        let shared = SharedBuffer::new(pattern(0, len));
        let sends = [(); 5].map(|()| pair.a.send(pair.to_b, &shared).post().unwrap());
        for send in sends {
            assert_bytes(pair.receive(Filter::untagged(), len).data(), &shared);
            assert!(pair.finish(A, send).buffer.is_none());
        }
        assert!(shared.into_buffer().is_ok(), "every send has let go of it");
    }
}

fn a_shortened_buffer_sends_only_its_length(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let pool = pair.a.pool(1, LONG).unwrap();
    for len in [0, 7, LONG / 2] {
        let mut buffer = pool.take().unwrap();
        buffer.copy_from_slice(&pattern(len, LONG));
        buffer.set_len(len).unwrap();
        let send = pair.send(Tag(1), buffer);
        assert_bytes(pair.receive(Tag(1), LONG).data(), &pattern(len, len));
        assert_eq!(pair.finish(A, send).buffer.unwrap().len(), len);
        assert_eq!(pool.available(), 1);
    }
}

fn a_buffer_from_another_endpoints_pool_works(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [4 * KIB, LONG] {
        let send = pair.send(Tag(1), Backing::Pool.buffer(&pair.b, &pattern(0, len)));
        let recv = pair.b.recv(Tag(1), pair.a.buffer(len).unwrap()).post().unwrap();
        assert_bytes(pair.finish(B, recv).data(), &pattern(0, len));
        pair.finish(A, send);
    }
}

fn a_reply_goes_to_the_source(fabric: Fabric) {
    // The server has never heard of its client.
    let (client, server) = (fabric.builder(A).contexts(2), fabric.builder(B));
    let (client, server) = (client.open().unwrap(), server.open().unwrap());
    let to_server = client.insert(&server.address()).unwrap();
    let mut all = open_all(&[&client, &server]);
    let decoy = all[0].recv(Filter::untagged(), vec![0; 8]).post().unwrap();
    let answer = all[1].recv(Filter::untagged(), vec![0; 8]).post().unwrap();
    let question = all[2].recv(Filter::untagged(), vec![0; 8]).post().unwrap();

    all[1].inject(to_server, b"ping").post().unwrap();
    let source = all.finish(2, question).source.unwrap();
    assert_eq!(source.context(), Some(1));
    all[2].inject(source, b"pong").post().unwrap();
    assert_eq!(all.finish(1, answer).data(), b"pong");
    assert!(all[0].cancel(decoy));
}

fn middling_messages_are_whole_whether_their_receives_are_early_or_late(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let lengths = [EAGER_LIMIT + 1, 16 * KIB, 16 * KIB, 16 * KIB, 16 * KIB, 64 * KIB];
    // Each burst is more than a ring takes, so that room runs out in the middle of a message.
    for (round, early) in [true, false, false, true, true].into_iter().enumerate() {
        let post = |pair: &mut Pair| lengths.map(|len| pair.recv(Tag(1), len));
        let posted = early.then(|| post(&mut pair));
        let sends = lengths.map(|len| pair.send(Tag(1), pattern(round + len, len)));
        if !early {
            pair.arrival(Tag(1));
        }
        let receives = posted.unwrap_or_else(|| post(&mut pair));
        for ((send, receive), len) in sends.into_iter().zip(receives).zip(lengths) {
            assert_bytes(pair.finish(B, receive).data(), &pattern(round + len, len));
            pair.finish(A, send);
        }
    }
}

fn a_middling_message_reaches_a_posted_receive_though_its_sender_stops_polling(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    pair.assert_carries(8);
    pair.a.poll();
    let receive = pair.recv(Tag(1), 20 * KIB);
    let send = pair.send(Tag(1), pattern(1, 20 * KIB));
    pair.a.submit();
    let done = pair.b.until_some("it arrives", |b| b.take_request(receive));
    assert_bytes(done.data(), &pattern(1, 20 * KIB));
    pair.finish(A, send);
}
