//! However the bytes of a stream are cut, delayed or numbered, the result is the same.

use std::net::Ipv4Addr;

use crate::harness::*;

suite! {
    every_fabric: [
        receive_buffers_may_run_out,
        order_holds_while_sequence_numbers_wrap,
        peers_that_flood_one_receiver_share_it,
    ],
    unsimulated: [a_stream_may_arrive_a_byte_at_a_time],
    sandboxed: [an_address_that_leads_nowhere_is_passed_over_quickly],
    on_sockets: [sends_may_be_short],
}

/// Two contexts with a relay between them, which takes a step whenever they are polled.
struct Relayed(Vec<Context>, Relay);

impl Drive for Relayed {
    fn contexts(&mut self) -> impl Iterator<Item = &mut Context> {
        self.1.step();
        self.0.iter_mut()
    }

    fn at(&mut self, at: usize) -> &mut Context {
        &mut self.0[at]
    }
}

/// On verbs that is the control connection alone.
fn a_stream_may_arrive_a_byte_at_a_time(fabric: Fabric) {
    let both = Vec::from([A, B].map(|side| open_one(fabric.builder(side).job_key("relayed"))));
    let relay = Relay::to(both[B].endpoint().local_addr());
    let to_b = both[A].endpoint().insert_host(&relay.address().to_string()).unwrap();
    let mut both = Relayed(both, relay);

    let lens = [0, 1, 300, EAGER_LIMIT + 1, 2];
    let posted = lens.map(|len| {
        let send = both.at(A).send(to_b, pattern(len, len)).tag(Tag(1)).immediate(len as u64);
        (len, send.post().unwrap(), both.at(B).recv(Tag(1), vec![0; len]).post().unwrap())
    });
    for (len, send, recv) in posted {
        let got = both.finish(B, recv);
        assert_bytes(got.data(), &pattern(len, len));
        assert_eq!(got.immediate, Some(len as u64));
        both.finish(A, send);
    }

    let options = WindowOptions::new(Rights::ALL).counters(1);
    let window = both.at(B).allocate_window(208, options).unwrap();
    let remote = both.at(A).attach(to_b, &window.key()).unwrap();
    both.at(A).write(remote, 8, pattern(1, 200)).notify(0).post().unwrap();
    both.at(A).atomic(remote, 0, AtomicOp::Add, 5_u64).post().unwrap();
    let read = both.at(A).read(remote, 0, vec![0; 208]).fence().post().unwrap();
    let expected = [&5_u64.to_ne_bytes()[..], &pattern(1, 200)].concat();
    assert_bytes(both.finish(A, read).data(), &expected);
    assert_eq!(window.counter(0).unwrap().get(), 1);

    let least = if fabric.transport() == Transport::Tcp { lens.iter().sum() } else { 200 };
    assert!(both.1.passed > least, "only {} bytes took the relay", both.1.passed);
}

fn sends_may_be_short(fabric: Fabric) {
    sandboxed(fabric, || {
        let hosts = Hosts::new();
        // A socket then takes less than one full frame at a time.
        [A, B].into_iter().for_each(|side| hosts.set(side, "tcp_wmem", "4096 4096 4096"));
        let mut pair = hosts.pair(|side| fabric.builder(side));
        let lens = [EAGER_LIMIT, 1, EAGER_LIMIT - 1, LONG, 5000, 0].repeat(12);
        let receives: Vec<_> = lens.iter().map(|&len| pair.recv(Tag(1), len)).collect();
        for (seed, &len) in lens.iter().enumerate() {
            pair.send(Tag(1), pattern(seed, len));
        }
        for (seed, recv) in receives.into_iter().enumerate() {
            assert_bytes(pair.finish(B, recv).data(), &pattern(seed, lens[seed]));
        }

        let (_window, remote) = pair.window(vec![0; MIB], Rights::READ | Rights::WRITE);
        pair.write(remote, 0, pattern(1, MIB));
        assert_bytes(&pair.read(remote, 0, MIB), &pattern(1, MIB));
    });
}

/// More arrives between two polls than a context has buffers for: 2 MiB on io_uring.
fn receive_buffers_may_run_out(fabric: Fabric) {
    let senders = fabric.builder(A).contexts(fabric.scale(40, 4)).open().unwrap();
    let receiver = fabric.builder(B).open().unwrap();
    let to = senders.insert(&receiver.address()).unwrap();
    let mut all = open_all(&[&receiver, &senders]);
    let each = fabric.scale(24, 20);
    let mut sent = vec![0; all.len()];
    let mut send_more = |all: &mut Vec<Context>| {
        for (at, context) in all.iter_mut().enumerate().skip(1) {
            let next = |number| pattern(at * each + number, EAGER_LIMIT);
            while sent[at] < each && context.inject(to, &next(sent[at])).post().is_ok() {
                sent[at] += 1;
            }
            context.poll();
        }
    };
    all[1..].iter_mut().for_each(|sender| sender.start_connect(to).unwrap());
    (1..all.len()).for_each(|at| _ = all.link_up(at, to).unwrap());
    let mut received = vec![0; all.len()];
    let mut left = each * (all.len() - 1);
    let start = Stopwatch::start();
    while left > 0 {
        assert!(start.elapsed() < PATIENCE, "{left} messages never came");
        send_more(&mut all);
        while all[0].poll() > 0 || all[0].peek(Filter::untagged()).unwrap().is_some() {
            let recv = all[0].recv(Filter::untagged(), vec![0; EAGER_LIMIT]).post().unwrap();
            let got = all[0].finish(0, recv);
            let at = got.source.unwrap().context().unwrap() + 1;
            assert_bytes(got.data(), &pattern(at * each + received[at], EAGER_LIMIT));
            received[at] += 1;
            left -= 1;
        }
    }
}

/// A link's counts of frames start 16 short of their wrap. Leading frames move it through a round.
fn order_holds_while_sequence_numbers_wrap(fabric: Fabric) {
    for leading in (0..16).step_by(fabric.scale(1, 11)) {
        let mut pair = Pair::new(fabric);
        (0..leading).for_each(|_| pair.assert_carries(1));
        assert_rounds_keep_their_order(&mut pair);
    }
}

fn assert_rounds_keep_their_order(pair: &mut Pair) {
    let (window, remote) = pair.attached(vec![0; 8], Rights::WRITE);
    for round in 0..3_u64 {
        let lens = [EAGER_LIMIT + 1, 8, 0, 600, 1, 8, 8, 8];
        let receives = lens.map(|len| pair.recv(Tag(1), len));
        let seed = |index| round as usize * 8 + index;
        let mut posted: Vec<_> =
            (0..8).map(|index| pair.send(Tag(1), pattern(seed(index), lens[index]))).collect();
        posted.push(pair.a.write(remote, 0, vec![0xff; 8]).post().unwrap());
        posted.push(pair.a.write(remote, 0, round.to_le_bytes().to_vec()).fence().post().unwrap());
        let flush = pair.a.flush(pair.to_b).unwrap();
        pair.finish(A, flush);
        assert_eq!(contents(window.memory()), round.to_le_bytes());
        for (index, recv) in receives.into_iter().enumerate() {
            assert_bytes(pair.finish(B, recv).data(), &pattern(seed(index), lens[index]));
        }
        posted.into_iter().for_each(|request| _ = pair.finish(A, request));
    }
}

/// The second sender starts when the first has already filled the receiver's budget.
fn peers_that_flood_one_receiver_share_it(fabric: Fabric) {
    let receiver = fabric.builder(B).holding_budget(64 * KIB);
    let mut all = Vec::from([fabric.builder(A), fabric.builder(A), receiver].map(open_one));
    let address = all[2].endpoint().address();
    let to = [0, 1].map(|at| all[at].endpoint().insert(&address).unwrap());
    let flood = |all: &mut Vec<Context>, at: usize| {
        while all[at].inject(to[at], &[at as u8; 512]).post().is_ok() {}
    };
    [0, 1].into_iter().for_each(|at| _ = all.link_up(at, to[at]).unwrap());
    all.doze_until("the first has filled the budget", {
        let start = Stopwatch::start();
        move |all| {
            flood(all, 0);
            (start.elapsed() > MOMENT).then_some(())
        }
    });

    let (mut taken, total) = ([0; 2], fabric.scale(2000, 500));
    for _ in 0..total {
        all.iter_mut().for_each(|context| _ = context.poll());
        all.until("a message waits", |all| {
            [0, 1].into_iter().for_each(|at| flood(all, at));
            all[2].peek(Filter::untagged()).unwrap().is_some()
        });
        let recv = all[2].recv(Filter::untagged(), vec![0; 512]).post().unwrap();
        taken[usize::from(all.finish(2, recv).data()[0])] += 1;
    }
    assert!(taken.iter().all(|&count| count >= total / 8), "their shares were {taken:?}");
}

fn an_address_that_leads_nowhere_is_passed_over_quickly(fabric: Fabric) {
    const BRIDGE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
    let add_bridge = format!(
        "ip link add docker0 up type bridge
         ip address add {BRIDGE}/24 dev docker0
         ip link add inside up master docker0 type veth peer name container
         ip link set container up"
    );
    sandboxed(fabric, || {
        let hosts = Hosts::new();
        hosts.run(B, &add_bridge);
        // The bridge is listed first once the kernel has seen its carrier.
        let mut b = Vec::<Context>::new().doze_until("the bridge comes first", |_| {
            let b = open_one(fabric.builder(B).listen((Ipv4Addr::UNSPECIFIED, 0)));
            (b.endpoint().address().to_bytes()[32..36] == BRIDGE.octets()).then_some(b)
        });
        // On A that address first swallows packets, and then is A's own bridge.
        for script in [&format!("ip route add {BRIDGE} via 192.0.2.7"), &add_bridge] {
            hosts.run(A, script);
            let a = hosts.open(A, fabric.builder(A));
            let to_b = a.endpoint().insert(&b.endpoint().address()).unwrap();
            let to_a = b.endpoint().insert(&a.endpoint().address()).unwrap();
            let (mut pair, start) = (Pair { a, b, to_a, to_b }, Stopwatch::start());
            pair.a.start_connect(to_b).unwrap();
            pair.doze_until("the link is up", |pair| pair.a.link(to_b).unwrap());
            assert!(start.elapsed() < Duration::from_secs(3), "it took {:?}", start.elapsed());
            pair.assert_carries(LONG);
            b = pair.b;
        }
    });
}
