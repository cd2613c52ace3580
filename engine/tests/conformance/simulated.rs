//! The faults that need processes, namespaces, threads or raw sockets, told again for the simulator.

use weftline::sim::{Host, Path};

use crate::hangs::{
    SLACK, a_cut_ends_every_wait, assert_every_wait_ends, assert_recovers, hasty_pair,
};
use crate::harness::*;

mod sim_ud {
    suite!(
        @strict on_sim_ud,
        a_kill_ends_every_wait_within_a_second
        a_stop_ends_every_wait_within_the_timeout
        a_peer_that_is_cut_off_ends_every_wait_within_the_timeout
        a_receiver_that_resumes_after_its_timeout_never_succeeds_with_wrong_bytes
        a_sender_may_exit_as_soon_as_its_last_transmit_completes
        a_receiver_may_close_as_soon_as_it_has_the_last_byte
        a_restarted_peer_is_a_new_peer
        rounds_of_open_connect_and_close_leave_nothing_behind
        strangers_are_turned_away_and_disturb_nothing
    );
}

fn world() -> Simulated {
    Simulated::current().unwrap()
}

fn host(side: usize) -> Host {
    world().hosts[side].clone()
}

fn a_kill_ends_every_wait_within_a_second(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![0], Rights::READ);
    let bound = Duration::from_secs(1);
    assert_every_wait_ends(&mut pair.a, (pair.to_b, remote), bound, || host(B).kill());
}

fn a_stop_ends_every_wait_within_the_timeout(fabric: Fabric) {
    let mut pair = hasty_pair(fabric);
    let (_window, remote) = pair.attached(vec![0], Rights::READ);
    let bound = fabric.short_timeout() + SLACK;
    assert_every_wait_ends(&mut pair.a, (pair.to_b, remote), bound, || host(B).stop());
    host(B).resume();
}

fn a_peer_that_is_cut_off_ends_every_wait_within_the_timeout(fabric: Fabric) {
    let (mut pair, Simulated { sim, hosts: [a, b], .. }) = (hasty_pair(fabric), world());
    a_cut_ends_every_wait(fabric, &mut pair, || sim.cut(&a, &b, Path::All));
    sim.heal(&a, &b);
    assert_recovers(&mut pair);
}

fn a_receiver_that_resumes_after_its_timeout_never_succeeds_with_wrong_bytes(fabric: Fabric) {
    const LEN: usize = 20 * KIB;
    let mut failures = 0;
    // It stops at ever later points of the transfer, the last of which is past its end.
    for polls in [0, 10, 30, 100, 300, 5000] {
        let mut pair = hasty_pair(fabric).linked();
        let send = pair.send(Tag(1), Backing::Pool.buffer(&pair.a, &pattern(0, LEN)));
        pair.arrival(Tag(1));
        let recv = pair.recv(Tag(1), LEN);
        (0..polls).for_each(|_| _ = pair.a.poll() + pair.b.poll());
        host(B).stop();
        let mut buffer = pair.a.outcome(0, send).buffer.unwrap();
        buffer.fill(0);
        host(B).resume();
        match pair.outcome(B, recv).ok() {
            Ok(got) => assert_bytes(got.data(), &pattern(0, LEN)),
            Err(error) => {
                assert_lost(&error);
                failures += 1;
            }
        }
    }
    assert!((1..6).contains(&failures), "{failures} of the receives failed");
}

fn a_sender_may_exit_as_soon_as_its_last_transmit_completes(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; LONG], Rights::WRITE);
    let lens: Vec<_> = (0..100).map(|index| index * 37 % 2000).collect();
    let long = pair.recv(Tag(2), LONG);
    let mut posted = vec![pair.send(Tag(2), pattern(0, LONG))];
    posted.push(pair.a.write(remote, 0, pattern(7, LONG)).post().unwrap());
    posted.extend(lens.iter().map(|&len| pair.send(Tag(1), pattern(len, len))));
    posted.into_iter().for_each(|request| _ = pair.finish(A, request));
    host(A).kill();

    let Pair { mut b, to_a, .. } = pair;
    let gone = b.recv(Filter::untagged().source(to_a), vec![]).post();
    assert_eq!(b.failure(0, gone).kind(), ErrorKind::PeerLost);
    assert_bytes(b.finish(0, long).data(), &pattern(0, LONG));
    assert_bytes(&contents(window.memory()), &pattern(7, LONG));
    for len in lens {
        let recv = b.recv(Tag(1), vec![0; len]).post().unwrap();
        assert_bytes(b.finish(0, recv).data(), &pattern(len, len));
    }
}

/// The sender must learn that its data arrived, though nobody is left to ask again.
fn a_receiver_may_close_as_soon_as_it_has_the_last_byte(fabric: Fabric) {
    for _ in 0..40 {
        let mut pair = Pair::new(fabric);
        let send = pair.send(Tag(1), pattern(0, EAGER_LIMIT + 1));
        pair.receive(Tag(1), EAGER_LIMIT + 1);
        let Pair { mut a, b, .. } = pair;
        drop(b);
        a.finish(0, send);
    }
}

fn a_restarted_peer_is_a_new_peer(fabric: Fabric) {
    let port = Port::reserve();
    let listening = || fabric.builder(B).listen(port.address());
    let mut pair = Pair::open(fabric.builder(A), listening());
    let (old_window, _) = pair.attached(vec![1], Rights::READ);
    pair.assert_carries(8);
    let stranded = pair.send(Tag(1), vec![1; LONG]);
    host(B).kill();
    let Pair { a, b, to_b: old_peer, .. } = pair;
    drop(b);
    host(B).restart();

    let b = open_one(listening());
    let to_a = b.endpoint().insert(&a.endpoint().address()).unwrap();
    let to_b = a.endpoint().insert(&b.endpoint().address()).unwrap();
    assert_ne!(to_b, old_peer);
    let mut pair = Pair { a, b, to_a, to_b };
    let (_window, remote) = pair.attached(vec![2], Rights::READ);
    assert_lost(&pair.failure(A, Ok(stranded)));
    let misdirected = pair.a.send(old_peer, b"old".to_vec()).tag(Tag(1)).post();
    assert_eq!(pair.failure(A, misdirected).kind(), ErrorKind::NotSent);
    let stale = pair.a.attach(to_b, &old_window.key()).unwrap();
    let read = pair.a.read(stale, 0, vec![0]).post();
    assert_eq!(pair.failure(A, read).kind(), ErrorKind::Access);

    assert_eq!(pair.read(remote, 0, 1), [2]);
    pair.assert_carries(LONG);
    assert_eq!(pair.b.peek(Filter::any_tag()).unwrap(), None);
}

fn rounds_of_open_connect_and_close_leave_nothing_behind(fabric: Fabric) {
    for round in 0..60 {
        let mut pair = Pair::new(fabric);
        match round % 3 {
            0 => pair.assert_carries(EAGER_LIMIT + 1),
            1 => _ = pair.linked(),
            _ => pair.a.start_connect(pair.to_b).unwrap(),
        }
    }
    assert_eq!(world().sim.live_objects(), []);
}

fn strangers_are_turned_away_and_disturb_nothing(fabric: Fabric) {
    let (log, Simulated { sim, plain, .. }) = (Log::capture(), world());
    let mut pair = hasty_pair(fabric).linked();
    let http = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec();
    let refusal = format!("{}:", plain.ip());
    for bytes in [http, pattern(1, 4 * KIB), vec![0xff; 64], b"WEFTLINE\x63\0".to_vec(), vec![]] {
        let before = log.count(&refusal);
        sim.stranger(&plain, pair.b.endpoint().local_addr(), &bytes);
        pair.assert_carries(LONG);
        pair.doze_until("the refusal is logged", |_| (log.count(&refusal) > before).then_some(()));
    }
    pair.assert_carries(LONG);
    assert!(pair.a.take_event().or(pair.b.take_event()).is_none());
}

#[test]
fn a_live_peer_behind_a_thousand_silent_ones_is_reached_long_before_they_time_out() {
    let sim = sim::Simulation::new(1);
    let (here, silent) = (sim.host(), sim.host());
    let [a, b] = [&here, &sim.host()].map(|host| host.open(Endpoint::builder()).unwrap());
    sim.cut(&here, &silent, sim::Path::All);
    let mut all = open_all(&[&a, &b]);
    for port in 1..=1000 {
        all[A].start_connect(a.insert_host(&format!("{}:{port}", silent.ip())).unwrap()).unwrap();
    }
    sim.advance(Duration::from_millis(10));
    let dialled = sim.live_objects().into_iter().find(|(kind, _)| *kind == "socket").unwrap().1;
    assert!(dialled < 100, "{dialled} sockets are open");

    all.link_up(A, a.insert(&b.address()).unwrap()).unwrap();
    assert!(sim.now() < Duration::from_secs(3), "it took {:?}", sim.now());
    sim.advance(Duration::from_secs(12));
    all[A].poll();
    assert_eq!(
        std::iter::from_fn(|| all[A].take_event())
            .filter(|it| matches!(it, Event::PeerLost { .. }))
            .count(),
        1000
    );
}
