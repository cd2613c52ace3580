//! Short stories, each of a bug that random programs have found.

use std::time::Duration;

use weftline::sim::{Host, Nic, Simulation};
use weftline::{
    Completion, Context, Endpoint, ErrorKind, Event, Filter, Peer, Ranges, Request, Rights,
    Transport, WindowOptions,
};

const TIMEOUT: Duration = Duration::from_millis(300);

fn open(host: &Host) -> Context {
    let endpoint = host.open(Endpoint::builder().timeout(TIMEOUT)).unwrap();
    endpoint.token(0).unwrap().open().unwrap()
}

fn handle(from: &Context, to: &Context) -> Peer {
    from.endpoint().insert(&to.endpoint().address()).unwrap()
}

fn wait(context: &mut Context, request: Request) -> Completion {
    context.wait(request, 10 * TIMEOUT).unwrap()
}

#[test]
fn a_disconnect_does_not_pass_a_post_that_named_the_context_by_default() {
    let sim = Simulation::new(0);
    let (mut a, b) = (open(&sim.host()), open(&sim.host()));
    let peer = handle(&a, &b);

    a.send(peer, vec![1]).post().unwrap();
    assert_eq!(a.disconnect(peer.context(0)).unwrap_err().kind(), ErrorKind::Full);
}

#[test]
fn a_link_to_itself_keeps_order_if_it_is_disconnected_as_it_opens() {
    for seed in 0..20 {
        let sim = Simulation::new(seed);
        let mut a = open(&sim.host());
        let myself = handle(&a, &a);
        let receives = [(); 2].map(|()| a.recv(Filter::untagged(), vec![0]).post().unwrap());
        let window = a.allocate_window(8, Rights::WRITE).unwrap();
        let remote = a.attach(myself, &window.key()).unwrap();

        // The write waits for its key to be traded, and the first message waits behind it.
        a.write(remote, 0, vec![7]).post().unwrap();
        a.send(myself, vec![1]).post().unwrap();
        while a.disconnect(myself).is_err() {
            a.poll();
        }
        a.send(myself, vec![2]).post().unwrap();
        assert_eq!(receives.map(|receive| wait(&mut a, receive).data()[0]), [1, 2]);
    }
}

#[test]
fn the_clock_does_not_hurry_while_a_nic_works_through_unsignalled_reads() {
    let sim = Simulation::new(0);
    let nic = Nic { max_rd_atomic: 1, max_qp_wr: 128, ..Nic::default() };
    let (mut a, mut b) = (open(&sim.rdma_host_with(nic)), open(&sim.rdma_host_with(nic)));
    let window = b.allocate_window(4096, Rights::READ).unwrap();
    let remote = a.attach(handle(&a, &b), &window.key()).unwrap();

    let read = a.read(remote, Ranges::strided(0, 8, 16, 100), vec![0; 800]).post().unwrap();
    wait(&mut a, read).ok().unwrap();
    assert!(sim.now() < TIMEOUT / 4);
}

#[test]
fn a_peer_that_seldom_polls_is_not_taken_for_a_dead_path() {
    for seed in 0..20 {
        let sim = Simulation::new(seed);
        let (mut a, mut b) = (open(&sim.host()), open(&sim.host()));
        let peer = handle(&a, &b);
        a.connect(peer).unwrap();

        let send = a.send(peer, vec![1; 8000]).post().unwrap();
        for _ in 0..10 {
            sim.advance(TIMEOUT / 4);
            a.poll();
            b.poll();
        }
        wait(&mut a, send).ok().unwrap();
    }
}

#[test]
fn a_key_that_is_traded_as_its_link_opens_is_answered() {
    for seed in 0..100 {
        let sim = Simulation::new(seed);
        let (mut a, mut b) = (open(&sim.host()), open(&sim.host()));
        let window = b.allocate_window(8, Rights::READ).unwrap();
        // It can dial too, so either end may open the link's socket.
        b.start_connect(handle(&b, &a)).unwrap();
        let remote = a.attach(handle(&a, &b), &window.key()).unwrap();

        while a.window_info(remote).unwrap().is_none() {
            assert!(sim.now() < TIMEOUT, "seed {seed}: the trade has no answer");
            a.poll();
            b.poll();
        }
    }
}

#[test]
fn a_new_link_does_not_overtake_what_a_lost_one_had_received() {
    for seed in 0..10 {
        let sim = Simulation::new(seed);
        let (here, there) = (sim.host(), sim.host());
        let (mut a, mut b) = (open(&here), open(&there));
        let peer = handle(&a, &b);
        a.connect(peer).unwrap();

        // Much of this reaches the host of `b`, which does not poll until the new link has a message.
        (0..40).for_each(|number| a.inject(peer, &[number; 40]).post().unwrap());
        a.submit();
        sim.advance(TIMEOUT / 10);
        sim.reset(&here, &there);
        while a.link(peer).is_ok() {
            a.poll();
        }
        a.connect(peer).unwrap();
        a.inject(peer, &[40]).post().unwrap();
        sim.advance(TIMEOUT / 10);

        let mut numbers = Vec::new();
        for _ in 0..=40 {
            let receive = b.recv(Filter::untagged(), vec![0; 40]).timeout(TIMEOUT / 30).post();
            numbers.extend(wait(&mut b, receive.unwrap()).data().first());
        }
        assert!(numbers.is_sorted() && numbers.contains(&40_u8), "seed {seed}: {numbers:?}");
    }
}

#[test]
fn a_peer_that_is_killed_while_both_dial_is_lost_once() {
    for (seed, polls) in (0..4).flat_map(|seed| (25..65).map(move |polls| (seed, polls))) {
        let sim = Simulation::new(seed);
        let there = sim.host();
        let (mut a, mut b) = (open(&sim.host()), open(&there));
        b.start_connect(handle(&b, &a)).unwrap();
        for poll in 0..polls {
            if poll == 5 {
                a.start_connect(handle(&a, &b)).unwrap();
            }
            b.poll();
            a.poll();
        }

        there.kill();
        while sim.now() < 2 * TIMEOUT {
            a.poll();
        }
        let events = std::iter::from_fn(|| a.take_event());
        assert_eq!(
            events.filter(|it| matches!(it, Event::PeerLost { .. })).count(),
            1,
            "seed {seed}"
        );
    }
}

/// Races too narrow to tell as stories. They hold for as long as the generator plays these seeds alike.
#[test]
fn seeds_that_once_failed_pass() {
    let seeds = [
        (77971, "a disconnect waits for the newest link, though an older one is still closing"),
        (80914, "crossed dials end or link, though one is given up after it was admitted"),
    ];
    for (seed, promise) in seeds {
        assert_eq!(crate::seeds::play(seed, false).failure, None, "{promise}");
    }
}

#[test]
fn a_new_handle_may_write_while_an_old_one_is_released() {
    for seed in 0..20 {
        let sim = Simulation::new(seed);
        let (mut a, mut b) = (open(&sim.host()), open(&sim.host()));
        let (peer, len) = (handle(&a, &b), 1 << 20);
        let window = b.allocate_window(len, WindowOptions::new(Rights::ALL).counters(1)).unwrap();
        let old = a.attach(peer, &window.key()).unwrap();
        let read = a.read(old, 0, vec![0; len / 4]).post().unwrap();
        sim.advance(TIMEOUT / 10);
        (0..50).for_each(|_| _ = a.poll());

        b.resize_counters(&window, 0).unwrap();
        sim.advance(TIMEOUT / 10);
        (0..50).for_each(|_| _ = a.poll());
        let new = a.attach(peer, &window.key()).unwrap();
        let write = a.write(new, 0, vec![0; len]).post().unwrap();
        while a.poll() < 2 {
            b.poll();
        }
        for request in [read, write] {
            wait(&mut a, request).result.unwrap();
        }
    }
}

#[test]
fn draining_a_lost_stream_drops_nothing_of_the_native_link_that_follows_it() {
    let sim = Simulation::new(0);
    let (here, there) = (sim.rdma_host(), sim.rdma_host());
    let (mut a, mut b) = (open(&here), open(&there));
    let peer = handle(&a, &b);
    here.set_port(false);
    assert_eq!(a.connect(peer).unwrap().transport, Transport::Tcp);
    b.poll();

    here.set_port(true);
    sim.reset(&here, &there);
    while a.link(peer).is_ok() {
        a.poll();
    }
    assert_eq!(a.connect(peer).unwrap().transport, Transport::Verbs);
    let send = a.send(peer, vec![7]).post().unwrap();
    wait(&mut a, send).result.unwrap();
    let receive = b.recv(Filter::untagged(), vec![0]).post().unwrap();
    assert_eq!(wait(&mut b, receive).data(), [7]);
}
