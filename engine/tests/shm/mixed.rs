//! One context with peers on shared memory, RC and TCP at once.

use std::sync::Barrier;

use crate::harness::*;

const TRANSPORTS: [Transport; 3] = [Transport::Shm, Transport::Verbs, Transport::Tcp];

#[test]
fn peers_on_three_transports_share_receives_a_word_and_a_counter() {
    Fabric::on_strict(three_transports_at_once);
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn peers_on_three_transports_share_receives_a_word_and_a_counter_on_a_device() {
    three_transports_at_once(Fabric::Verbs);
}

#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn the_defaults_take_shared_memory_and_else_find_the_rdma_device() {
    enter(module_path!(), "the_defaults_take_shared_memory_and_else_find_the_rdma_device");
    let chosen = || {
        let defaults = || Endpoint::builder().listen(([127, 0, 0, 1], 0));
        let mut pair = Pair::open(defaults(), defaults());
        pair.assert_carries(8);
        pair.link_up(A, pair.to_b).unwrap().transport
    };
    alone(|| {
        assert_eq!(chosen(), Transport::Shm);
        seccomp::forbid(&[libc::SYS_memfd_create]);
        assert_eq!(chosen(), Transport::Verbs);
    });
}

fn len_of(round: usize) -> usize {
    if round % 10 == 9 { 20 * KIB } else { 8 + round }
}

/// Each peer has a thread, so the one that maps the window races the hub's responder for the word.
fn three_transports_at_once(fabric: Fabric) {
    let rounds = if fabric == Fabric::Verbs { 20 } else { 200 };
    let mut hub = open_one(fabric.mixed(B).transports(TRANSPORTS));
    let window = hub.allocate_window(8, WindowOptions::new(Rights::ALL).counters(1)).unwrap();
    let (address, key, ready) = (hub.endpoint().address(), window.key(), Barrier::new(3));
    let peer = |index: usize| {
        let transport = TRANSPORTS[index];
        let base = if transport == Transport::Verbs { fabric } else { Fabric::Tcp };
        let mut context = open_one(base.mixed(A).transports([transport]));
        let hub = context.endpoint().insert(&address).unwrap();
        let remote = context.attach(hub, &key).unwrap();
        context.until_some("the key is traded", |it| it.window_info(remote).unwrap());
        ready.wait();
        let round = |round| {
            let add = context.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).notify(0).post();
            let old = context.finish(0, add.unwrap()).fetched::<u64>().unwrap();
            let send = context.insist(pattern(index, len_of(round)), |context, buffer| {
                context.send(hub, buffer).level(Level::Delivery).post()
            });
            context.finish(0, send);
            old
        };
        (0..rounds).map(round).collect::<Vec<_>>()
    };

    let mut olds: Vec<u64> = std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|index| scope.spawn(move || peer(index)));
        let (mut sources, mut next) = (Vec::new(), [0; 3]);
        for _ in 0..3 * rounds {
            let recv = hub.recv(Filter::untagged(), vec![0; 20 * KIB]).post().unwrap();
            let done = hub.finish(0, recv);
            let source = done.source.unwrap();
            // A peer that has sent its last may be gone, so each link is asked about only once.
            if !sources.iter().any(|(known, _)| *known == source) {
                sources.push((source, hub.link(source).unwrap().unwrap()));
            }
            let (_, link) = sources.iter().find(|(known, _)| *known == source).unwrap();
            let index = TRANSPORTS.iter().position(|&it| it == link.transport).unwrap();
            assert_eq!(link.kind, (link.transport == Transport::Verbs).then_some(LinkKind::Rc));
            assert_bytes(done.data(), &pattern(index, len_of(next[index])));
            next[index] += 1;
        }
        hub.until("the peers end", |_| threads.iter().all(|thread| thread.is_finished()));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let total = 3 * rounds as u64;
    olds.sort_unstable();
    assert!(olds.into_iter().eq(0..total), "each add saw a value of its own");
    assert_eq!(contents(window.memory()), total.to_ne_bytes());
    assert_eq!(window.counter(0).unwrap().get(), total);
}
