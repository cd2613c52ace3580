//! Nothing waits for ever on a peer or a path that has died, and a busy peer is not taken for one.

use weftline_verbs::strict::Nic;

use crate::harness::*;
use crate::losses::{events, losses};

suite! {
    every_fabric: [a_peer_may_compute_past_the_timeout_with_every_buffer_full],
    on_strict_nics: [
        an_rdma_path_that_drops_everything_loses_the_link_though_the_nic_never_gives_up,
    ],
    without_devices: [a_peer_that_seldom_polls_may_take_a_long_message_in_short_steps],
    sandboxed: [a_peer_that_is_cut_off_ends_every_wait_within_the_timeout],
    on_sockets: [
        data_sockets_that_drop_everything_lose_the_link_within_the_timeout,
        a_bulk_socket_that_drops_everything_loses_the_link_within_the_timeout,
    ],
    with_processes: [
        a_kill_ends_every_wait_within_a_second,
        a_stop_ends_every_wait_within_the_timeout,
    ],
}

/// What a timeout may be overrun by: the grace for data in flight, and a busy host.
pub const SLACK: Duration = Duration::from_secs(1);

/// Leaves sends, a receive, reads and a counter wait pending on a peer that does not poll, and has
/// `strike` put it out of reach. Each must then end within `bound`, in an error that names the peer.
#[track_caller]
pub fn assert_every_wait_ends(
    context: &mut Context,
    (peer, remote): (Peer, RemoteWindow),
    bound: Duration,
    strike: impl FnOnce() + Send,
) {
    let mut pending = vec![
        context.recv(Filter::untagged().source(peer), vec![0]).post(),
        context.send(peer, vec![1; LONG]).post(),
        context.send(peer, vec![1]).level(Level::Delivery).post(),
    ];
    let link = context.link(peer).unwrap().unwrap();
    if link.kind != Some(LinkKind::Rc) && link.transport != Transport::Shm {
        pending.push(context.read(remote, 0, vec![0]).post());
    }
    // The fence keeps a NIC, or a mapping, from serving it.
    pending.push(context.read(remote, 0, vec![0]).fence().post());

    let strike = || {
        sleep(MOMENT);
        strike();
        Stopwatch::start()
    };
    let mut wait = || context.wait_counter_from(peer, &Counter::new(), 1, PATIENCE);
    let (struck, waited) = match Simulated::current() {
        Some(_) => (strike(), wait()),
        None => std::thread::scope(|scope| {
            let (striker, waited) = (scope.spawn(strike), wait());
            (striker.join().unwrap(), waited)
        }),
    };
    let mut errors = vec![waited.unwrap_err()];
    errors.extend(pending.into_iter().map(|posted| context.failure(0, Ok(posted.unwrap()))));
    assert!(struck.elapsed() < bound, "it took {:?}: {errors:#?}", struck.elapsed());
    for error in &errors {
        assert_lost(error);
        assert_names(error, &[&peer.to_string()]);
    }
    assert_eq!(losses(&events(context)), (vec![peer.context(0)], vec![peer]));
}

fn a_signal_ends_every_wait(fabric: Fabric, signal: i32, timeout: Duration, bound: Duration) {
    let program = Program::new(|parent| {
        let mut context = open_one(fabric.builder(B));
        let window = context.allocate_window(1, Rights::READ).unwrap();
        parent.say(context.endpoint().address());
        parent.say(window.key());
        context.doze_until("the parent has attached", |_| parent.try_hear());
        parent.say("idle");
        sleep(PATIENCE);
    });
    let mut child = program.start();
    let mut context = open_one(fabric.builder(A).timeout(timeout));
    let peer = context.endpoint().insert(&child.channel.hear()).unwrap();
    let remote = context.attach(peer, &child.channel.hear()).unwrap();
    context.doze_until("the key is traded", |context| context.window_info(remote).unwrap());
    child.channel.say("attached");
    child.channel.expect("idle");
    assert_every_wait_ends(&mut context, (peer, remote), bound, || child.signal(signal));
}

fn a_kill_ends_every_wait_within_a_second(fabric: Fabric) {
    a_signal_ends_every_wait(fabric, libc::SIGKILL, PATIENCE * 2, Duration::from_secs(1));
}

fn a_stop_ends_every_wait_within_the_timeout(fabric: Fabric) {
    let timeout = fabric.short_timeout();
    a_signal_ends_every_wait(fabric, libc::SIGSTOP, timeout, timeout + SLACK);
}

fn hasty(fabric: Fabric, side: usize) -> Builder {
    fabric.builder(side).timeout(fabric.short_timeout())
}

pub fn hasty_pair(fabric: Fabric) -> Pair {
    Pair::open(hasty(fabric, A), hasty(fabric, B))
}

/// Waits until both sides have a new link, and sends over it.
#[track_caller]
pub fn assert_recovers(pair: &mut Pair) {
    pair.link_up(A, pair.to_b).unwrap();
    pair.link_up(B, pair.to_a).unwrap();
    pair.assert_carries(LONG);
}

pub fn a_cut_ends_every_wait(fabric: Fabric, pair: &mut Pair, cut: impl FnOnce() + Send) {
    let (_window, remote) = pair.attached(vec![0], Rights::READ);
    pair.link_up(B, pair.to_a).unwrap();
    let bound = fabric.short_timeout() + SLACK;
    assert_every_wait_ends(&mut pair.a, (pair.to_b, remote), bound, cut);
    let lost = pair.b.wait_counter_from(pair.to_a, &Counter::new(), 1, bound).unwrap_err();
    assert_eq!(lost.kind(), ErrorKind::PeerLost, "{lost}");
    assert_eq!(losses(&events(&mut pair.b)), (vec![pair.to_a.context(0)], vec![pair.to_a]));
}

fn a_peer_that_is_cut_off_ends_every_wait_within_the_timeout(fabric: Fabric) {
    sandboxed(fabric, || {
        let hosts = Hosts::new();
        let mut pair = hosts.pair(|side| hasty(fabric, side));
        let switch = |dropping| {
            if let Some(network) = fabric.network() {
                network.set_dropping(dropping);
            }
        };
        a_cut_ends_every_wait(fabric, &mut pair, || {
            [A, B].into_iter().for_each(|side| hosts.lose(side, "from all"));
            switch(true);
        });
        hosts.heal();
        switch(false);
        assert_recovers(&mut pair);
    });
}

/// With the data path dead and both sides polling, `post`'s operation must end the link on both
/// sides within the timeout, and the peer must not be taken for lost. Returns the operation's error.
#[track_caller]
fn assert_only_the_link_is_lost(
    fabric: Fabric,
    pair: &mut Pair,
    post: impl FnOnce(&mut Pair) -> Request,
) -> Error {
    let sides = [(A, pair.to_b), (B, pair.to_a)];
    let named = sides.map(|(side, peer)| {
        pair.at(side).recv(Filter::untagged().source(peer), vec![]).post().unwrap()
    });
    let (request, start) = (post(pair), Stopwatch::start());
    let done = pair.doze_until("the operation ends", |pair| pair.a.take_request(request));
    assert!(start.elapsed() < fabric.short_timeout() + SLACK, "it took {:?}", start.elapsed());
    let error = done.result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
    assert_names(&error, &[&pair.to_b.to_string()]);
    for (side, peer) in sides {
        let done = pair.doze_until("the receive ends", |it| it.at(side).take_request(named[side]));
        assert_eq!(done.result.unwrap_err().kind(), ErrorKind::PeerLost);
        assert_eq!(losses(&events(pair.at(side))), (vec![peer.context(0)], vec![]));
    }
    error
}

/// A pair whose control connection, first socket and bulk socket come from A's ports 40,000, 50,000
/// and 51,000 or a little above.
fn pair_with_known_ports(fabric: Fabric, hosts: &Hosts) -> Pair {
    let dial_from =
        |port: u16| hosts.set(A, "ip_local_port_range", &format!("{port} {}", port + 99));
    hosts.enter(B);
    let b = hasty(fabric, B).listen((Hosts::IPS[B], 0)).open().unwrap();
    dial_from(40_000);
    let mut a = hosts.open(A, hasty(fabric, A));
    let to_b = a.endpoint().insert(&b.address()).unwrap();
    // The link waits for B's context, but the control connection does not.
    a.start_connect(to_b).unwrap();
    let dialled = format!(":{:04X} 01 ", b.local_addr().port());
    a.doze_until("the control connection is made", |_| {
        let sockets = std::fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
        sockets.contains(&dialled).then_some(())
    });
    dial_from(50_000);
    let to_a = b.insert(&a.endpoint().address()).unwrap();
    let mut pair = Pair { a, b: b.token(0).unwrap().open().unwrap(), to_a, to_b };
    pair.assert_carries(8);
    dial_from(51_000);
    pair.assert_carries(LONG);
    pair
}

fn dropping_sockets_loses_the_link(fabric: Fabric, ports: &str, len: usize) {
    sandboxed(fabric, || {
        let hosts = Hosts::new();
        let mut pair = pair_with_known_ports(fabric, &hosts);
        let (_window, remote) = pair.attached(vec![0; len], Rights::WRITE);
        hosts.lose(A, &format!("ipproto tcp sport {ports}"));
        hosts.lose(B, &format!("ipproto tcp dport {ports}"));
        let write = |pair: &mut Pair| pair.a.write(remote, 0, vec![1; len]).post().unwrap();
        let error = assert_only_the_link_is_lost(fabric, &mut pair, write);
        assert_names(&error, &["acknowledged"]);
        hosts.heal();
        assert_recovers(&mut pair);
    });
}

fn data_sockets_that_drop_everything_lose_the_link_within_the_timeout(fabric: Fabric) {
    dropping_sockets_loses_the_link(fabric, "50000-51099", 8);
}

fn a_bulk_socket_that_drops_everything_loses_the_link_within_the_timeout(fabric: Fabric) {
    dropping_sockets_loses_the_link(fabric, "51000-51099", LONG);
}

fn send_one(pair: &mut Pair) -> Request {
    pair.send(Tag(1), vec![1])
}

/// Runs `test` with a linked pair on NICs that retry for ever, and a way to break their path.
fn on_tireless_nics(fabric: Fabric, test: impl FnOnce(Fabric, Pair, &dyn Fn(bool))) {
    fabric.with_nics([Nic { never_gives_up: true, ..Nic::default() }; 2], |fabric, network| {
        test(fabric, hasty_pair(fabric).linked(), &|dropping| network.set_dropping(dropping));
    });
}

fn an_rdma_path_that_drops_everything_loses_the_link_though_the_nic_never_gives_up(fabric: Fabric) {
    on_tireless_nics(fabric, |fabric, mut pair, set_dropping| {
        set_dropping(true);
        assert_names(&assert_only_the_link_is_lost(fabric, &mut pair, send_one), &["acknowledged"]);
        set_dropping(false);
        assert_recovers(&mut pair);
    });
}

#[test]
fn a_native_read_on_a_dead_path_ends_though_its_target_never_polls() {
    Fabric::on_strict(|fabric| {
        on_tireless_nics(fabric, |fabric, mut pair, set_dropping| {
            let (_window, remote) = pair.attached(vec![0], Rights::READ);
            set_dropping(true);
            let (read, start) =
                (pair.a.read(remote, 0, vec![0]).post().unwrap(), Stopwatch::start());
            let done = pair.a.doze_until("the read ends", |a| a.take_request(read));
            assert!(
                start.elapsed() < fabric.short_timeout() + SLACK,
                "it took {:?}",
                start.elapsed()
            );
            assert_lost(&done.result.unwrap_err());
        })
    });
}

fn a_peer_may_compute_past_the_timeout_with_every_buffer_full(fabric: Fabric) {
    let mut pair = hasty_pair(fabric);
    // More than the kernel's buffers at both ends of a socket take.
    let len = fabric.scale(48 * MIB, MIB);
    let (window, remote) = pair.attached(vec![0; len], Rights::WRITE);
    pair.assert_carries(LONG);

    // From here B computes. Short writes need no credit, so they fill the first socket.
    let bytes = SharedBuffer::new(pattern(1, len));
    let mut posted = vec![pair.a.write(remote, 0, bytes).level(Level::Delivery).post().unwrap()];
    for _ in 0..fabric.scale(900, 20) {
        posted.push(pair.a.write(remote, 0, pattern(1, EAGER_LIMIT)).post().unwrap());
    }
    let next = |number| pattern(number, EAGER_LIMIT);
    let sent = (0..).take_while(|&it| pair.a.inject(pair.to_b, &next(it)).post().is_ok()).count();
    pair.a.doze_for(fabric.short_timeout() * 3 / 2);

    for number in 0..sent {
        assert_bytes(pair.receive(Filter::untagged(), EAGER_LIMIT).data(), &next(number));
    }
    posted.into_iter().for_each(|request| _ = pair.finish(A, request));
    assert_bytes(&contents(window.memory()), &pattern(1, len));
    pair.assert_carries(LONG);
    assert!(pair.a.take_event().or(pair.b.take_event()).is_none());
}

fn a_peer_that_seldom_polls_may_take_a_long_message_in_short_steps(fabric: Fabric) {
    let mut pair = hasty_pair(fabric);
    pair.assert_carries(LONG);
    let mut buffer = pair.a.buffer(MIB).unwrap();
    buffer.copy_from_slice(&pattern(1, MIB));
    let receive = pair.recv(Tag(1), MIB);
    // The short messages make the long one yield.
    (0..2).for_each(|_| pair.a.inject(pair.to_b, b"short").post().unwrap());
    let send = pair.send(Tag(1), buffer);
    for _ in 0..10 {
        pair.a.doze_for(fabric.short_timeout() * 3 / 10);
        pair.b.poll();
    }
    assert_bytes(pair.finish(B, receive).data(), &pattern(1, MIB));
    pair.finish(A, send);
}

mod guest {
    use super::*;

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn a_peer_that_is_cut_off_ends_every_wait_within_the_timeout() {
        cut_off(Fabric::Verbs);
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn a_peer_that_is_cut_off_ends_every_wait_within_the_timeout_over_ud() {
        cut_off(Fabric::VerbsUd);
    }

    fn cut_off(fabric: Fabric) {
        let (mut pair, mut cut) = (hasty_pair(fabric), None);
        a_cut_ends_every_wait(fabric, &mut pair, || {
            cut = Some(Change::lose_packets(&["lo", "veth0", "veth1"]));
        });
        drop(cut);
        assert_recovers(&mut pair);
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn an_rdma_path_that_drops_everything_loses_the_link_and_tcp_stands_in_until_it_is_back() {
        lose_the_rdma_path(Fabric::Verbs, false);
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn tcp_stands_in_for_an_rdma_path_on_which_no_neighbour_can_be_found() {
        lose_the_rdma_path(Fabric::Verbs, true);
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn an_rdma_path_that_drops_everything_loses_the_link_and_tcp_stands_in_for_ud() {
        lose_the_rdma_path(Fabric::VerbsUd, false);
    }

    /// A probe that knows its neighbour gets no answer. One that does not cannot even connect.
    fn lose_the_rdma_path(fabric: Fabric, forget_neighbours: bool) {
        // Connecting a queue pair over a dead path can hold up the heartbeats for a second or more.
        let [a, b] = [A, B].map(|side| fabric.mixed(side).timeout(2 * fabric.short_timeout()));
        let mut pair = Pair::open(a, b).linked();
        let cut = Change::lose_packets(&["veth0", "veth1"]);
        assert_only_the_link_is_lost(fabric, &mut pair, send_one);
        if forget_neighbours {
            shell("ip neigh flush dev veth0 && ip neigh flush dev veth1");
        }
        crate::recovery::assert_falls_back(&mut pair, "an RDMA probe");
        drop(cut);
        crate::recovery::assert_returns_to_verbs(&mut pair);
    }
}
