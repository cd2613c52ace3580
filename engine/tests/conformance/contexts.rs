//! Scalable endpoints: which context gets a message, and how links between contexts come about.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::harness::*;

suite! {
    every_fabric: [
        tx_context_i_sends_to_rx_context_i_mod_m,
        the_default_context_and_its_name_share_one_order,
        a_receive_on_another_context_never_takes_the_message,
        a_context_that_does_not_exist_is_an_error_at_the_sender,
        a_context_refuses_the_work_of_a_half_that_it_lacks,
        posts_wait_in_order_for_a_context_that_is_not_open_yet,
        contexts_of_one_endpoint_reach_each_other,
        a_token_opens_its_context_once,
    ],
    unsimulated: [
        with_four_threads_a_side_every_message_arrives_once_in_order_on_its_context,
        both_sides_can_connect_at_once,
        everyone_can_connect_to_everyone_at_once,
    ],
}

const THREADS: usize = 4;

fn len_of(sequence: usize) -> usize {
    if sequence % 16 == 5 { 20 * KIB } else { sequence % 200 }
}

/// Sends `count` messages to each of the peer's contexts, and checks as many from each.
fn exchange_with_every_context(context: &mut Context, peer: Peer, count: usize) {
    let (me, total) = (context.index(), count * THREADS);
    let seed = |from: usize, to: usize, sequence: usize| (sequence * THREADS + from) * THREADS + to;
    let (mut sent, mut completed, mut posted, mut received) = (0, 0, 0, 0);
    // A long message completes late, so order is judged by the receive that it matched.
    let mut matched = vec![None; total];
    context.until("every message has crossed", |context| {
        while posted < total.min(received + 16) {
            context.recv(Filter::any_tag(), vec![0; 20 * KIB]).user(posted as u64).post().unwrap();
            posted += 1;
        }
        while sent < total {
            let (to, sequence) = (sent % THREADS, sent / THREADS);
            let send =
                context.send(peer.context(to), pattern(seed(me, to, sequence), len_of(sequence)));
            match send.tag(Tag(to as u64)).immediate(sequence as u64).post() {
                Ok(_) => sent += 1,
                Err(refused) if refused.is_full() => break,
                Err(refused) => panic!("{refused}"),
            }
        }
        while let Some(done) = context.take_tx() {
            done.ok().unwrap();
            completed += 1;
        }
        while let Some(got) = context.take_rx() {
            let got = got.ok().unwrap();
            let (source, sequence) = (got.source.unwrap(), got.immediate.unwrap() as usize);
            let from = source.context().unwrap();
            assert_eq!((source.peer(), got.tag), (peer, Some(Tag(me as u64))));
            assert_bytes(got.data(), &pattern(seed(from, me, sequence), len_of(sequence)));
            matched[got.user as usize] = Some((from, sequence));
            received += 1;
        }
        (completed, received) == (total, total)
    });
    for sender in 0..THREADS {
        let order = matched.iter().flatten().filter(|(from, _)| *from == sender);
        assert!(
            order.map(|&(_, sequence)| sequence).eq(0..count),
            "context {sender} to context {me}"
        );
    }
}

fn with_four_threads_a_side_every_message_arrives_once_in_order_on_its_context(fabric: Fabric) {
    let count = fabric.scale(400, 32);
    let [a, b] = [A, B].map(|side| fabric.builder(side).contexts(THREADS).open().unwrap());
    let finished = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for (ours, theirs) in [(&a, &b), (&b, &a)] {
            let peer = ours.insert(&theirs.address()).unwrap();
            for token in (0..THREADS).map(|index| ours.token(index).unwrap()) {
                scope.spawn(move || {
                    let mut context = token.open().unwrap();
                    exchange_with_every_context(&mut context, peer, count);
                    finished.fetch_add(1, Ordering::AcqRel);
                    context.until("all have finished", |_| {
                        finished.load(Ordering::Acquire) == 2 * THREADS
                    });
                    assert_eq!(
                        context.peek(Filter::any_tag()).unwrap(),
                        None,
                        "none arrives twice"
                    );
                });
            }
        }
    });
}

fn tx_context_i_sends_to_rx_context_i_mod_m(fabric: Fabric) {
    for (n, m) in [(5, 2), (2, 3)] {
        let sender = fabric.builder(A).tx_contexts(n).rx_contexts(0).open().unwrap();
        let receiver = fabric.builder(B).tx_contexts(0).rx_contexts(m).open().unwrap();
        let peer = sender.insert(&receiver.address()).unwrap();
        let mut all = open_all(&[&sender, &receiver]);
        for i in 0..n {
            let send = all[i].send(peer, pattern(i, LONG)).post().unwrap();
            let recv = all[n + i % m].recv(Filter::untagged(), vec![0; LONG]).post().unwrap();
            let got = all.finish(n + i % m, recv);
            assert_eq!(got.source.unwrap().context(), Some(i));
            assert_bytes(got.data(), &pattern(i, LONG));
            all.finish(i, send);
            assert_eq!(all[i].link(peer).unwrap().unwrap().target, peer.context(i % m));
        }
    }
}

fn the_default_context_and_its_name_share_one_order(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A), fabric.builder(B).contexts(2));
    // Before the link is up, the sender cannot know which context is the default.
    for byte in 0..8 {
        let to = if byte % 2 == 0 { pair.to_b.into() } else { pair.to_b.context(0) };
        pair.a.inject(to, &[byte]).post().unwrap();
    }
    assert_eq!(
        [(); 8].map(|()| pair.receive(Filter::untagged(), 1).data()[0]),
        [0, 1, 2, 3, 4, 5, 6, 7]
    );
}

fn a_receive_on_another_context_never_takes_the_message(fabric: Fabric) {
    let (sender, receiver) =
        (fabric.builder(A).open().unwrap(), fabric.builder(B).contexts(2).open().unwrap());
    let peer = sender.insert(&receiver.address()).unwrap();
    let mut all = open_all(&[&sender, &receiver]);
    let wrong = all[1].recv(Filter::any_tag(), vec![0]).post().unwrap();
    all[0].inject(peer.context(1), &[1]).tag(Tag(1)).post().unwrap();
    all.until_some("it arrives where it was sent", |all| all[2].peek(Tag(1)).unwrap());
    all.poll_for(MOMENT);
    assert!(all[1].cancel(wrong));
}

fn a_context_that_does_not_exist_is_an_error_at_the_sender(fabric: Fabric) {
    // Context 1 exists, but has no rx half.
    let mut pair = Pair::open(fabric.builder(A), fabric.builder(B).tx_contexts(2));
    for index in [7, 1] {
        let send = pair.a.send(pair.to_b.context(index), vec![1]).post();
        assert_names(&pair.failure(A, send), &[&format!("context {index}")]);
        pair.assert_carries(1);
    }
    for index in [MAX_CONTEXTS, 1 << 16, usize::MAX] {
        let send = pair.a.send(pair.to_b.context(index), vec![1]).post();
        assert_names(&pair.failure(A, send), &["context"]);
    }
    assert_names(&pair.link_up(A, pair.to_b.context(7)).unwrap_err(), &["context 7"]);
    assert_eq!(pair.b.peek(Filter::untagged()).unwrap(), None);
}

fn a_context_refuses_the_work_of_a_half_that_it_lacks(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A).rx_contexts(0), fabric.builder(B).tx_contexts(0));
    assert_names(&pair.a.recv(Tag(1), vec![0]).post().unwrap_err(), &["rx"]);
    assert_names(&pair.a.window(&Memory::new(vec![0]), Rights::READ).unwrap_err(), &["rx"]);
    assert_names(&pair.b.send(pair.to_a, vec![0]).post().unwrap_err(), &["tx"]);
    assert_names(&pair.b.inject(pair.to_a, &[0]).post().unwrap_err(), &["tx"]);
    pair.assert_carries(LONG);

    let mut deaf = Pair::open(fabric.builder(A), fabric.builder(B).rx_contexts(0));
    let send = deaf.a.send(deaf.to_b, vec![0]).post();
    assert_names(&deaf.failure(A, send), &["rx"]);
}

fn posts_wait_in_order_for_a_context_that_is_not_open_yet(fabric: Fabric) {
    let (mut a, receiver) = (open_one(fabric.builder(A)), fabric.builder(B).open().unwrap());
    let to_b = a.endpoint().insert(&receiver.address()).unwrap();
    let to_a = receiver.insert(&a.endpoint().address()).unwrap();
    let lens = [10, LONG, 0, EAGER_LIMIT];
    let sends = lens.map(|len| a.send(to_b, pattern(len, len)).post().unwrap());
    a.poll_for(MOMENT * 4);
    assert_eq!(a.poll(), 0);

    let mut pair = Pair { a, b: receiver.token(0).unwrap().open().unwrap(), to_a, to_b };
    for (len, send) in lens.into_iter().zip(sends) {
        assert_bytes(pair.receive(Filter::untagged(), LONG).data(), &pattern(len, len));
        pair.finish(A, send);
    }
}

/// Starts `count` endpoints on as many threads at the same instant, each sending to all the others.
fn all_to_all(fabric: Fabric, count: usize) {
    const EACH: u8 = 10;
    let endpoints: Vec<_> = (0..count).map(|side| fabric.builder(side).open().unwrap()).collect();
    let (start, finished) = (&Barrier::new(count), &AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for ours in &endpoints {
            let others = endpoints.iter().map(Endpoint::address).filter(|it| *it != ours.address());
            let peers: Vec<_> = others.map(|address| ours.insert(&address).unwrap()).collect();
            scope.spawn(move || {
                let context = ours.token(0).and_then(Token::open);
                start.wait();
                let mut context = context.unwrap();
                let turns =
                    || (0..EACH).flat_map(|byte| peers.iter().map(move |&peer| (byte, peer)));
                turns().for_each(|(byte, peer)| context.inject(peer, &[byte]).post().unwrap());
                for (byte, peer) in turns() {
                    let recv =
                        context.recv(Filter::untagged().source(peer), vec![0]).post().unwrap();
                    assert_eq!(context.finish(0, recv).data(), [byte]);
                }
                finished.fetch_add(1, Ordering::AcqRel);
                context.until("all have finished", |_| finished.load(Ordering::Acquire) == count);
                assert_eq!((context.poll(), context.peek(Filter::untagged()).unwrap()), (0, None));
            });
        }
    });
}

fn both_sides_can_connect_at_once(fabric: Fabric) {
    for _ in 0..fabric.scale(30, 4) {
        all_to_all(fabric, 2);
    }
}

fn everyone_can_connect_to_everyone_at_once(fabric: Fabric) {
    all_to_all(fabric, fabric.scale(8, 4));
}

fn contexts_of_one_endpoint_reach_each_other(fabric: Fabric) {
    let endpoint = fabric.builder(A).contexts(2).open().unwrap();
    let myself = endpoint.insert(&endpoint.address()).unwrap();
    let mut all = open_all(&[&endpoint]);
    let routes = [(0, 1), (1, 0), (1, 1), (0, 0)];
    let sends = routes.map(|(from, to)| {
        let send = all[from].send(myself.context(to), pattern(2 * from + to, LONG));
        send.tag(Tag(from as u64)).post().unwrap()
    });
    for ((from, to), send) in routes.into_iter().zip(sends) {
        let recv = all[to].recv(Tag(from as u64), vec![0; LONG]).post().unwrap();
        let got = all.finish(to, recv);
        assert_eq!(got.source, Some(myself.context(from)));
        assert_bytes(got.data(), &pattern(2 * from + to, LONG));
        all.finish(from, send);
    }
}

fn a_token_opens_its_context_once(fabric: Fabric) {
    let endpoint = fabric.builder(A).tx_contexts(1).rx_contexts(2).open().unwrap();
    assert_eq!(endpoint.contexts(), 2);
    assert_names(&endpoint.token(2).unwrap_err(), &["no context 2"]);

    let unused = endpoint.token(1).unwrap();
    assert_eq!(endpoint.token(1).unwrap_err().kind(), ErrorKind::Invalid);
    drop(unused);
    assert_eq!(endpoint.token(1).unwrap().open().unwrap().index(), 1);
    assert_eq!(endpoint.token(1).unwrap_err().kind(), ErrorKind::Invalid);
}
