//! Which receive takes which message: tags, masks, sources, peek, claim and cancel.

use crate::harness::*;

suite! {
    every_fabric: [
        a_receive_takes_only_its_tag,
        tagged_and_untagged_messages_never_mix,
        a_mask_ignores_only_its_bits,
        named_fields_choose_messages,
        receives_match_in_the_order_posted_whatever_their_filters,
        a_wildcard_takes_the_oldest_message,
        a_receive_can_name_its_source,
        many_receives_and_messages_match_in_any_order,
        a_peek_leaves_the_message,
        a_claimed_message_is_hidden_from_other_receives,
        a_claim_is_received_only_once,
        a_cancelled_receive_returns_its_buffer_and_takes_nothing,
        cancelling_deep_in_a_backlog_leaves_the_rest_in_order,
        only_an_unmatched_receive_can_be_cancelled,
        a_wait_that_times_out_reports_the_unmatched_messages,
    ],
}

fn a_receive_takes_only_its_tag(fabric: Fabric) {
    let tags = [0, 1, 1 << 32, 1 << 63, u64::MAX];
    let mut pair = Pair::new(fabric);
    let receives = tags.map(|tag| pair.recv(Tag(tag), 8));
    for tag in tags.into_iter().rev() {
        pair.send(Tag(tag), tag.to_le_bytes().to_vec());
    }
    for (tag, recv) in tags.into_iter().zip(receives) {
        let got = pair.finish(B, recv);
        assert_eq!((got.tag, got.data()), (Some(Tag(tag)), &tag.to_le_bytes()[..]));
    }
}

fn tagged_and_untagged_messages_never_mix(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let any_tag = pair.recv(Filter::any_tag(), 8);
    pair.a.inject(pair.to_b, b"plain").post().unwrap();
    pair.arrival(Filter::untagged());
    pair.send(Tag(0), b"first".to_vec());
    assert_eq!(pair.finish(B, any_tag).data(), b"first");
    assert_eq!(pair.receive(Filter::untagged(), 8).data(), b"plain");

    let untagged = pair.recv(Filter::untagged(), 8);
    pair.send(Tag(0), b"second".to_vec());
    pair.arrival(Tag(0));
    assert!(pair.b.cancel(untagged));
}

fn a_mask_ignores_only_its_bits(fabric: Fabric) {
    let filter = Filter::tagged(Tag(0x12ff)).ignoring(0xff | 1 << 63);
    let mut pair = Pair::new(fabric);
    let early = pair.recv(filter, 0);
    for tag in [0x1300, 0x1234, 0x1_1200, 0x1200 | 1 << 63, 7] {
        pair.send(Tag(tag), vec![]);
    }
    pair.arrival(Tag(7));
    assert_eq!(pair.finish(B, early).tag, Some(Tag(0x1234)));
    assert_eq!(pair.receive(filter, 0).tag, Some(Tag(0x1200 | 1 << 63)));
    assert_eq!(pair.b.peek(filter).unwrap(), None);
}

fn named_fields_choose_messages(fabric: Fabric) {
    let format = TagFormat::new(&[("service", 8), ("call", 24)]).unwrap();
    let mut pair = Pair::new(fabric);
    for (service, call) in [(1, 10), (2, 20), (1, 30)] {
        pair.send(format.tag(&[("service", service), ("call", call)]).unwrap(), vec![]);
    }
    let calls = [2, 1, 1].map(|service| {
        let got = pair.receive(format.filter(&[("service", service)]).unwrap(), 0);
        format.field(got.tag.unwrap(), "call").unwrap()
    });
    assert_eq!(calls, [20, 10, 30]);
}

fn receives_match_in_the_order_posted_whatever_their_filters(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (exact, any) = (Filter::tagged(Tag(5)), Filter::any_tag());
    let filters =
        [any, exact.source(pair.to_a), exact, exact.ignoring(3), any.source(pair.to_a), exact];
    let receives = filters.map(|filter| pair.recv(filter, 1));
    for index in 0..filters.len() {
        pair.send(Tag(5), vec![index as u8]);
    }
    assert_eq!(receives.map(|recv| pair.finish(B, recv).data()[0]), [0, 1, 2, 3, 4, 5]);
}

fn a_wildcard_takes_the_oldest_message(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for (tag, len) in [(9, LONG), (3, 1), (7, 1), (3, LONG), (1, 1)] {
        pair.send(Tag(tag), vec![0; len]);
    }
    pair.arrival(Tag(1));
    pair.receive(Tag(7), 1);
    let rest = [(); 4]
        .map(|()| pair.receive(Filter::any_tag(), LONG))
        .map(|got| (got.tag.unwrap().0, got.len));
    assert_eq!(rest, [(9, LONG), (3, 1), (3, LONG), (1, 1)]);
}

fn a_receive_can_name_its_source(fabric: Fabric) {
    let [first, second, receiver] = [A, A, B].map(|side| fabric.builder(side).open().unwrap());
    let from = [&first, &second].map(|sender| receiver.insert(&sender.address()).unwrap());
    let to = [&first, &second].map(|sender| sender.insert(&receiver.address()).unwrap());
    let mut all = open_all(&[&first, &second, &receiver]);
    let only = from.map(|peer| Filter::tagged(Tag(1)).source(peer));

    let picky = all[2].recv(only[1], vec![0]).post().unwrap();
    all[0].inject(to[0], &[10]).tag(Tag(1)).post().unwrap();
    all.until_some("the first sender's message arrives", |all| all[2].peek(only[0]).unwrap());
    for byte in [20, 21, 22] {
        all[1].inject(to[1], &[byte]).tag(Tag(1)).post().unwrap();
    }
    assert_eq!(all.finish(2, picky).data(), [20]);

    all.until_some("the second sender's message arrives", |all| all[2].peek(only[1]).unwrap());
    for (filter, sender, byte) in [(only[1], 1, 21), (Tag(1).into(), 0, 10), (Tag(1).into(), 1, 22)]
    {
        let recv = all[2].recv(filter, vec![0]).post().unwrap();
        let got = all.finish(2, recv);
        assert_eq!((got.source.unwrap().peer(), got.data()), (from[sender], &[byte][..]));
    }
}

/// Each match is at the far end of its queue, so a list walk would not finish within the patience.
fn many_receives_and_messages_match_in_any_order(fabric: Fabric) {
    let count: u64 = fabric.scale(100_000, 1_000);
    let mut pair = Pair::new(fabric).linked();
    let send_backwards = |pair: &mut Pair| {
        let mut left = count;
        pair.until("all are sent", |pair| {
            while left > 0
                && pair.a.inject(pair.to_b, &[]).tag(Tag(left - 1)).batch().post().is_ok()
            {
                left -= 1;
            }
            left == 0
        });
    };
    let post_forwards = |pair: &mut Pair| {
        (0..count).for_each(|tag| _ = pair.b.recv(Tag(tag), vec![]).user(tag).post().unwrap());
    };
    let take_all = |pair: &mut Pair| {
        pair.until("all are matched", |pair| pair.b.poll() as u64 == count);
        while let Some(got) = pair.b.take() {
            assert_eq!(got.tag, Some(Tag(got.user)));
        }
    };
    post_forwards(&mut pair);
    send_backwards(&mut pair);
    take_all(&mut pair);

    send_backwards(&mut pair);
    pair.arrival(Tag(0));
    post_forwards(&mut pair);
    take_all(&mut pair);
}

fn a_peek_leaves_the_message(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [5, LONG] {
        assert_eq!(pair.b.peek(Filter::any_tag()).unwrap(), None);
        pair.send(Tag(4), pattern(0, len));
        let seen = pair.arrival(Filter::any_tag());
        assert_eq!((seen.source, seen.tag, seen.len), (pair.to_a.context(0), Some(Tag(4)), len));
        assert_eq!(pair.b.peek(Tag(4)).unwrap(), Some(seen));
        assert_eq!(pair.b.peek(Tag(5)).unwrap(), None);
        assert_bytes(pair.receive(Tag(4), len).data(), &pattern(0, len));
    }
}

fn a_claimed_message_is_hidden_from_other_receives(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [5, LONG] {
        let send = pair.send(Tag(4), pattern(0, len));
        let claim = pair.until_some("it is claimed", |pair| pair.b.claim(Tag(4)).unwrap());
        assert_eq!(claim.envelope().len, len);
        assert_eq!(pair.b.peek(Tag(4)).unwrap(), None);

        pair.send(Tag(4), b"later".to_vec());
        assert_eq!(pair.receive(Tag(4), LONG).data(), b"later");
        let recv = pair.b.recv_claimed(claim, vec![0; len]).post().unwrap();
        assert_bytes(pair.finish(B, recv).data(), &pattern(0, len));
        pair.finish(A, send);
    }
}

fn a_claim_is_received_only_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let send = pair.send(Tag(4), vec![1; LONG]);
    let claim = pair.until_some("it is claimed", |pair| pair.b.claim(Tag(4)).unwrap());
    let discard = pair.b.recv_claimed(claim, vec![]).post();
    assert_eq!(pair.failure(B, discard).kind(), ErrorKind::Truncated);
    pair.finish(A, send);

    pair.send(Tag(4), vec![2]);
    let next = pair.until_some("it is claimed", |pair| pair.b.claim(Tag(4)).unwrap());
    let again = pair.b.recv_claimed(claim, vec![0]).post();
    assert_eq!(pair.failure(B, again).kind(), ErrorKind::Invalid);
    let recv = pair.b.recv_claimed(next, vec![0]).post().unwrap();
    assert_eq!(pair.finish(B, recv).data(), [2]);
}

fn a_cancelled_receive_returns_its_buffer_and_takes_nothing(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let first = pair.b.recv(Tag(1), vec![7; 4]).user(3).post().unwrap();
    let second = pair.recv(Tag(1), 4);
    assert!(pair.b.cancel(first));
    assert!(!pair.b.cancel(first));
    pair.send(Tag(1), b"data".to_vec());
    assert_eq!(pair.finish(B, second).data(), b"data");

    let done = pair.outcome(B, first);
    assert_eq!((done.result.unwrap_err().kind(), done.user), (ErrorKind::Cancelled, 3));
    assert_eq!(done.buffer.unwrap().into_vec(), [7; 4]);
}

fn cancelling_deep_in_a_backlog_leaves_the_rest_in_order(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let receives: Vec<_> = (0..1400).map(|n| pair.recv(Tag(n % 600), 8)).collect();
    for n in [700, 1399, 701, 101] {
        assert!(pair.b.cancel(receives[n]));
        assert!(!pair.b.cancel(receives[n]));
    }
    let takers = [100, 1300, 1301, 199, 799, 102, 702, 1302];
    for n in takers {
        pair.a.inject(pair.to_b, &[n as u8]).tag(Tag(n as u64 % 600)).post().unwrap();
    }
    for n in takers {
        assert_eq!(pair.finish(B, receives[n]).data(), [n as u8]);
    }
}

fn only_an_unmatched_receive_can_be_cancelled(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let send = pair.send(Tag(1), pattern(0, LONG));
    pair.arrival(Tag(1));
    let matched = pair.recv(Tag(1), LONG);
    assert!(!pair.a.cancel(send));
    assert!(!pair.b.cancel(matched));
    assert_bytes(pair.finish(B, matched).data(), &pattern(0, LONG));
    pair.finish(A, send);

    let successor = pair.recv(Tag(1), 1);
    assert!(!pair.b.cancel(matched), "an old request does not name a new operation");
    assert!(pair.b.cancel(successor));
}

fn a_wait_that_times_out_reports_the_unmatched_messages(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let recv = pair.recv(Tag(1), 4);
    pair.send(Tag(2), vec![0]);
    pair.arrival(Tag(2));
    let error = pair.b.wait(recv, MOMENT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_names(&error, &["Tag(1)", "Tag(2)", "context 0"]);

    pair.send(Tag(1), b"late".to_vec());
    assert_eq!(pair.finish(B, recv).data(), b"late");
}
