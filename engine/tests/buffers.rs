//! The buffers that users already have, as payloads and as destinations.

#[macro_use]
mod harness;

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::{Bytes, BytesMut};
use harness::*;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        every_source_is_sent_and_written,
        a_scatter_list_is_filled_in_turn,
        a_write_of_a_list_is_counted_once_with_all_its_bytes,
        a_shared_buffer_goes_to_many_peers_at_once,
        a_scope_moves_borrowed_slices,
        a_scope_cancels_its_own_receives_only,
    ],
    unsimulated: [
        a_scope_that_panics_lets_go_of_its_slices,
        a_scope_cuts_the_link_that_holds_it_up,
    ],
}

const LENS: [usize; 5] = [0, 7, EAGER_LIMIT, EAGER_LIMIT + 1, LONG];

/// Three slices that lie out of order and apart in one memory, with an empty one among them.
fn parts(len: usize) -> Vec<Memory> {
    let (memory, third) = (Memory::new(vec![0; 2 * len + 2]), len / 3);
    let ranges = [len + 2..len + 2 + third, 1..1, 0..third, third + 1..len - third + 1];
    ranges.map(|range| memory.slice(range).unwrap()).into()
}

fn filled_parts(bytes: &[u8]) -> Vec<Memory> {
    let (parts, mut at) = (parts(bytes.len()), 0);
    for part in &parts {
        part.write(0, &bytes[at..at + part.len()]).unwrap();
        at += part.len();
    }
    parts
}

fn sources(context: &Context, bytes: &[u8]) -> Vec<Payload> {
    let registered = Memory::new([&[9; 5], bytes].concat());
    context.register(&registered).unwrap();
    let (head, tail) = bytes.split_at(bytes.len() / 2);
    let mixed = [Payload::from(head.to_vec()), Bytes::copy_from_slice(tail).into()];
    let kept = [Backing::Pool.payload(context, head), SharedBuffer::new(tail.to_vec()).into()];
    vec![
        Box::<[u8]>::from(bytes).into(),
        Bytes::from([&[9; 3], bytes].concat()).slice(3..).into(),
        BytesMut::from(bytes).into(),
        SharedBuffer::new(bytes.to_vec()).into(),
        registered.slice(5..5 + bytes.len()).unwrap().into(),
        Memory::new(Backing::Pool.buffer(context, bytes)).into(),
        Gather::new(filled_parts(bytes)).unwrap().into(),
        Gather::new(mixed).unwrap().into(),
        Gather::new(kept).unwrap().into(),
    ]
}

fn every_source_is_sent_and_written(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let (window, remote) = pair.attached(vec![0; LONG], Rights::ALL);
    for len in LENS {
        let bytes = pattern(len, len);
        for source in sources(&pair.a, &bytes) {
            let receive = pair.b.recv(Tag(1), Box::<[u8]>::from(vec![0; len])).post().unwrap();
            let send = pair.a.send(pair.to_b, source).tag(Tag(1)).post().unwrap();
            assert_bytes(pair.finish(B, receive).data(), &bytes);
            assert_eq!(pair.finish(A, send).len, len);
        }
        let halves = Ranges::list([0..len as u64 / 4, len as u64 / 4..len as u64]);
        for to in [Ranges::from(0), halves] {
            for source in sources(&pair.a, &bytes) {
                window.memory().write(0, &vec![0; len]).unwrap();
                let write = pair.a.write(remote, &to, source).level(Level::Delivery).post();
                pair.finish(A, write.unwrap());
                assert_bytes(&contents(window.memory())[..len], &bytes);
            }
        }
    }
}

fn a_scatter_list_is_filled_in_turn(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let joined = |parts: &[Memory]| parts.iter().flat_map(contents).collect::<Vec<_>>();
    let (_window, remote) = pair.attached(pattern(3, LONG), Rights::READ);
    for len in LENS {
        // The message leaves the end of the list as it was.
        let (into, bytes) = (filled_parts(&vec![1; len + 9]), pattern(len, len));
        let receive = pair.b.recv(Tag(1), Scatter::new(into.clone()).unwrap()).post().unwrap();
        pair.send(Tag(1), bytes.clone());
        assert_eq!(pair.finish(B, receive).len, len);
        assert_bytes(&joined(&into), &[&bytes[..], &[1; 9]].concat());

        let into = parts(len);
        let read = pair.a.read(remote, 0, Scatter::new(into.clone()).unwrap()).post().unwrap();
        pair.finish(A, read);
        assert_bytes(&joined(&into), &pattern(3, LONG)[..len]);
    }
}

fn a_write_of_a_list_is_counted_once_with_all_its_bytes(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let memory = window_memory(&pair.b, vec![0; LONG]);
    let window = pair.b.window(&memory, WindowOptions::new(Rights::ALL).counters(1)).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    for (count, len) in (1..).zip(LENS) {
        let (bytes, counter) = (pattern(len, len), window.counter(0).unwrap());
        let list = Gather::new(filled_parts(&bytes)).unwrap();
        let write = pair.a.write(remote, 0, &list).notify(0).post().unwrap();
        pair.until("it is counted", |_| counter.reached(count));
        assert_bytes(&contents(&memory)[..len], &bytes);
        pair.finish(A, write);
        assert_eq!(counter.get(), count);
    }
}

fn a_shared_buffer_goes_to_many_peers_at_once(fabric: Fabric) {
    let mut all: Vec<_> = [A, B, B, B].map(|side| open_one(fabric.builder(side))).into();
    let shared = SharedBuffer::new(pattern(1, LONG));
    let mut posted = Vec::new();
    for at in 1..all.len() {
        let peer = all[0].endpoint().insert(&all[at].endpoint().address()).unwrap();
        let send = all[0].send(peer, &shared).tag(Tag(1)).post().unwrap();
        posted.push((at, send, all[at].recv(Tag(1), vec![0; LONG]).post().unwrap()));
    }
    let shared = shared.into_buffer().expect_err("the sends hold it");
    for (at, send, receive) in posted {
        assert_bytes(all.finish(at, receive).data(), &shared);
        all.finish(0, send);
    }
    assert_bytes(&shared.into_buffer().unwrap(), &pattern(1, LONG));
}

/// Polls both sides until A has `count` completions, none of which may hold a buffer.
fn finish_in(scope: &mut Scope, other: &mut Context, mut count: usize) {
    other.until("the scope's operations end", |_| {
        scope.poll();
        if let Some(done) = scope.take() {
            assert!(done.ok().unwrap().buffer.is_none());
            count -= 1;
        }
        count == 0
    });
}

fn a_scope_moves_borrowed_slices(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let (_window, remote) = pair.attached(vec![0; LONG], Rights::ALL);
    for len in LENS {
        let (ours, theirs) = (pattern(1, len), pattern(2, len));
        let (mut received, mut read) = (vec![0; len], vec![0; len]);
        let receive = pair.recv(Tag(1), len);
        pair.b.send(pair.to_a, theirs.clone()).tag(Tag(2)).silent().post().unwrap();
        let ended = pair.a.scope(|scope| {
            scope.send(pair.to_b, &ours).tag(Tag(1)).post()?;
            scope.recv(Tag(2), &mut received).post()?;
            scope.write(remote, 0, &ours).post()?;
            scope.read(remote, 0, &mut read).fence().post()?;
            finish_in(scope, &mut pair.b, 4);
            Ok(())
        });
        ended.unwrap();
        assert_bytes(pair.finish(B, receive).data(), &ours);
        assert_bytes(&received, &theirs);
        assert_bytes(&read, &ours);
    }
}

fn a_scope_cancels_its_own_receives_only(fabric: Fabric) {
    let (mut pair, mut slice) = (Pair::new(fabric).linked(), [0; 8]);
    let owned = pair.recv(Tag(2), 8);
    let borrowed = pair.b.scope(|scope| Ok(scope.recv(Tag(1), &mut slice).post()?)).unwrap();
    let done = pair.b.take_request(borrowed).unwrap();
    assert!(done.buffer.is_none());
    assert_eq!(done.result.unwrap_err().kind(), ErrorKind::Cancelled);
    for tag in [Tag(1), Tag(2)] {
        pair.send(tag, vec![7; 8]);
    }
    assert_eq!(pair.finish(B, owned).data(), [7; 8]);
    assert_eq!(slice, [0; 8]);
}

fn a_scope_that_panics_lets_go_of_its_slices(fabric: Fabric) {
    let mut context = open_one(fabric.builder(A));
    let myself = context.endpoint().insert(&context.endpoint().address()).unwrap();
    let (bytes, mut unused) = (pattern(1, LONG), [0; 8]);
    let receive = context.recv(Tag(1), vec![0; LONG]).post().unwrap();
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        context.scope(|scope| -> Result<()> {
            std::mem::forget(scope.send(myself, &bytes));
            scope.recv(Tag(2), &mut unused).post()?;
            scope.send(myself, &bytes).tag(Tag(1)).post()?;
            std::panic::resume_unwind(Box::new(()))
        })
    }));
    assert!(panicked.is_err());
    assert_bytes(context.take_request(receive).unwrap().data(), &bytes);
    context.take_tx().unwrap().ok().unwrap();
    assert_eq!(context.take_rx().unwrap().result.unwrap_err().kind(), ErrorKind::Cancelled);
}

fn a_scope_cuts_the_link_that_holds_it_up(fabric: Fabric) {
    let builder = |side| fabric.builder(side).timeout(fabric.short_timeout());
    let (mut pair, bytes) = (Pair::open(builder(A), builder(B)).linked(), pattern(1, LONG));
    let mut send = None;
    let ended = pair.a.scope(|scope| {
        send = Some(scope.send(pair.to_b, &bytes).tag(Tag(1)).post()?);
        pair.b.until("it is announced", |b| {
            scope.poll();
            b.peek(Tag(1)).unwrap().is_some()
        });
        Ok(())
    });
    // A link whose peer has stopped polling may be given up a moment sooner.
    assert!(ended.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::TimedOut), "{ended:?}");
    let done = pair.a.take_request(send.unwrap()).expect("it ended with the scope");
    assert_lost(&done.result.unwrap_err());
    drop(bytes);
    let receive = pair.b.recv(Tag(1), vec![0; LONG]).post();
    assert_lost(&pair.failure(B, receive));
}

#[test]
fn what_is_registered_once_is_not_registered_again() {
    Fabric::on_strict(|fabric| {
        let (mut pair, network) = (Pair::new(fabric).linked(), fabric.network().unwrap());
        let (_window, remote) = pair.attached(vec![0; LONG], Rights::ALL);
        let (region, shared) = (Memory::new(vec![0; 2 * LONG]), SharedBuffer::new(vec![0; LONG]));
        let [pooled, landing] = [A, B].map(|at| Memory::new(pair.at(at).buffer(LONG).unwrap()));
        pair.a.register(&region).unwrap();
        let first_use = pair.a.write(remote, 0, &shared).post().unwrap();
        pair.finish(A, first_use);

        network.fail("reg_mr", 1);
        let part = region.slice(9..9 + LONG).unwrap();
        let halves = [LONG..LONG + LONG / 2, 0..LONG / 2].map(|it| region.slice(it).unwrap());
        let mut posted = vec![
            pair.a.write(remote, 0, Gather::new(halves.clone()).unwrap()).post(),
            pair.a.read(remote, 0, Scatter::new(halves).unwrap()).post(),
        ];
        let sources = || [Payload::from(&part), (&pooled).into(), (&shared).into()];
        for (sent, written) in sources().into_iter().zip(sources()) {
            pair.b.recv(Tag(1), &landing).post().unwrap();
            posted.push(pair.a.send(pair.to_b, sent).tag(Tag(1)).post());
            posted.push(pair.a.write(remote, 0, written).post());
        }
        posted.into_iter().for_each(|request| _ = pair.finish(A, request.unwrap()));
        assert_eq!(network.counts().failed_calls, 0);
        // The fault was there to be met.
        assert!(pair.a.register(&Memory::new(vec![0; 1])).is_err());
    });
}

#[test]
fn a_list_refuses_a_list_and_too_many_parts() {
    let inner = Gather::new([vec![1]]).unwrap();
    assert_names(&Gather::new([inner]).unwrap_err(), &["part 0", "a list"]);
    assert_names(&Gather::new(std::iter::repeat(Vec::new())).unwrap_err(), &["65536 parts"]);
}
