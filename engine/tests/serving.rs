//! What a server needs: news of its clients, receives from a pool, an even load, and counts.

#[macro_use]
mod harness;

use harness::*;

suite! {
    every_fabric: [
        a_client_joins_once_is_answered_and_is_forgotten,
        one_receive_takes_many_messages_in_order_from_a_small_pool,
        counts_show_what_has_crossed_and_outlast_the_link,
    ],
    without_devices: [
        other_receives_come_before_one_of_many,
        a_full_rx_queue_holds_messages_back_from_a_receive_of_many,
        a_receive_of_many_refuses_a_source_and_an_overlap,
        an_inserted_peer_does_not_join,
        a_flush_still_reports_the_losses_of_clients_that_are_long_gone,
        a_sender_without_credit_counts_its_stalls,
    ],
}

fn events(context: &mut Context) -> Vec<Event> {
    std::iter::from_fn(|| context.take_event()).collect()
}

fn next(pair: &mut Pair) -> Completion {
    pair.until_some("a message is received", |pair| pair.b.take_rx())
}

fn a_client_joins_once_is_answered_and_is_forgotten(fabric: Fabric) {
    let [server, client] =
        [fabric.builder(B), fabric.builder(A).contexts(2)].map(|it| it.open().unwrap());
    let mut all = open_all(&[&server, &client]);
    let to_server = client.insert(&server.address()).unwrap();
    let pool = all[0].pool(1, 8).unwrap();
    all[0].recv_many(Filter::any_tag(), &pool).post().unwrap();
    let mut news = Vec::new();
    for at in [1, 2] {
        all[at].inject(to_server, b"ask").tag(Tag(1)).post().unwrap();
        let source = all.until_some("it asks", |all| all[0].take_rx()).source.unwrap();
        news.extend(events(&mut all[0]));
        assert!(
            matches!(news[..], [Event::PeerJoined { peer, .. }] if peer == source.peer()),
            "{news:?}"
        );
        all[0].inject(source, b"answer").post().unwrap();
        let answer = all[at].recv(Filter::untagged(), vec![0; 8]).post().unwrap();
        assert_eq!(all.finish(at, answer).data(), b"answer");
    }
    let Event::PeerJoined { peer: joined, .. } = news[0] else { unreachable!() };
    client.remove(to_server).unwrap();
    let is_lost = |event: &Event| matches!(event, Event::PeerLost { peer, .. } if *peer == joined);
    all.until("it is lost", |all| events(&mut all[0]).iter().any(is_lost));
    assert_names(&server.remove(joined).unwrap_err(), &["not in this endpoint's"]);
    assert!(all[0].report().links.is_empty());
}

fn a_flush_still_reports_the_losses_of_clients_that_are_long_gone(fabric: Fabric) {
    let mut all = vec![open_one(fabric.builder(B))];
    let clients = [(); 12].map(|()| {
        all.push(open_one(fabric.builder(A)));
        let address = all[1].endpoint().address();
        let client = all[0].endpoint().insert(&address).unwrap();
        all.link_up(0, client).unwrap();
        all[0].inject(client, &[]).post().unwrap();
        all[0].endpoint().remove(client).unwrap();
        all[0].until("it is lost", |it| matches!(it.take_event(), Some(Event::PeerLost { .. })));
        all.pop();
        client
    });
    let server = &mut all[0];
    let stranger = server.endpoint().insert(&server.endpoint().address()).unwrap();
    let peers = [Some(stranger), Some(clients[0]), Some(clients[11]), None, None];
    let failures = peers.map(|peer| {
        let flush = if let Some(peer) = peer { server.flush(peer) } else { server.flush_all() };
        server.outcome(0, flush.unwrap()).result.is_err()
    });
    assert_eq!(failures, [false, true, true, true, false]);
}

fn an_inserted_peer_does_not_join(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    pair.assert_carries(1);
    assert!(events(&mut pair.a).is_empty() && events(&mut pair.b).is_empty());
}

fn one_receive_takes_many_messages_in_order_from_a_small_pool(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let lens = [0, 8, 20 * KIB, 1000, EAGER_LIMIT, 30 * KIB, 1].repeat(3);
    let send = |pair: &mut Pair, number: usize| {
        pair.send(Tag(number as u64), pattern(number, lens[number]));
    };
    (0..2).for_each(|number| send(&mut pair, number));
    pair.arrival(Tag(1));
    let pool = pair.b.pool(2, 20 * KIB).unwrap();
    let request = pair.b.recv_many(Filter::any_tag(), &pool).user(7).post().unwrap();
    let kept = [next(&mut pair), next(&mut pair)];
    (2..lens.len()).for_each(|number| send(&mut pair, number));
    pair.arrival(Tag(4));
    assert!(pair.b.take_rx().is_none());
    assert_names(&pair.b.wait(request, Duration::ZERO).unwrap_err(), &["pool has no free buffer"]);

    // With one buffer, completions come in the order of the matches.
    let [first, second] = kept;
    assert_eq!([first.tag, second.tag], [0, 1].map(|tag| Some(Tag(tag))));
    drop(first);
    for (number, &len) in lens.iter().enumerate().skip(2) {
        let done = next(&mut pair);
        assert_eq!((done.tag, done.user, done.len), (Some(Tag(number as u64)), 7, len));
        assert_ne!(done.request, request);
        let error = done.result.as_ref().err().map(Error::kind);
        assert_eq!(error, (len > 20 * KIB).then_some(ErrorKind::Truncated));
        assert_bytes(done.data(), &pattern(number, len)[..len.min(20 * KIB)]);
    }
    assert!(pair.b.cancel(request) && !pair.b.cancel(request));
    let end = pair.outcome(B, request);
    assert_eq!((end.user, end.result.unwrap_err().kind()), (7, ErrorKind::Cancelled));
    pair.assert_carries(1);
}

fn other_receives_come_before_one_of_many(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let pool = pair.b.pool(4, 8).unwrap();
    pair.b.recv_many(Filter::tagged(Tag(0)).ignoring(1), &pool).user(7).post().unwrap();
    pair.recv(Tag(1), 8);
    [1, 1, 2, 0].into_iter().for_each(|tag| _ = pair.send(Tag(tag), vec![]));
    let taken = [(); 3].map(|()| next(&mut pair)).map(|done| (done.tag.unwrap().0, done.user));
    assert_eq!(taken, [(1, 0), (1, 7), (0, 7)]);
    pair.arrival(Tag(2));
}

fn a_full_rx_queue_holds_messages_back_from_a_receive_of_many(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A), fabric.builder(B).rx_depth(2)).linked();
    let pool = pair.b.pool(8, 8).unwrap();
    let request = pair.b.recv_many(Filter::any_tag(), &pool).post().unwrap();
    (0..5).for_each(|tag| _ = pair.send(Tag(tag), vec![]));
    pair.arrival(Tag(4));
    let report = pair.b.report();
    assert_eq!(report.receives.oldest[0].request, request);
    assert_names(&report.receives.oldest[0].waits_for, &["rx_depth"]);
    (0..5).for_each(|tag| assert_eq!(next(&mut pair).tag, Some(Tag(tag))));
}

fn a_receive_of_many_refuses_a_source_and_an_overlap(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (pool, sourced) = (pair.b.pool(1, 8).unwrap(), Filter::untagged().source(pair.to_a));
    let mut post = |filter: Filter| pair.b.recv_many(filter, &pool).post();
    assert_names(&post(sourced).unwrap_err(), &["any source"]);
    post(Filter::tagged(Tag(0x10)).ignoring(0xf)).unwrap();
    assert_names(&post(Filter::tagged(Tag(1)).ignoring(0xf0)).unwrap_err(), &["same tags"]);
    post(Tag(0x20).into()).and(post(Filter::untagged())).unwrap();
}

#[test]
fn a_hundred_spread_clients_load_four_contexts_evenly_among_others_and_as_they_come_and_go() {
    let server = Fabric::Shm.builder(B).contexts(4).open().unwrap();
    let mut all = open_all(&[&server]);
    let join = |all: &mut Vec<Context>, builder: Builder| {
        all.push(open_one(builder));
        let at = all.len() - 1;
        let peer = all[at].endpoint().insert(&server.address()).unwrap();
        assert_eq!(all.link_up(at, peer).unwrap().rx_contexts, 4);
        all[at].inject(peer, &[]).post().unwrap();
        let takes = |it: &mut Context| it.claim(Filter::untagged()).unwrap().is_some();
        let context =
            all.until_some("its message arrives", |all| all[..4].iter_mut().position(takes));
        (context, all.pop().unwrap())
    };
    let spread = || Fabric::Shm.builder(A).spread();
    let mut clients = Vec::new();
    for number in 0..100 {
        if number % 10 == 0 {
            assert_eq!(join(&mut all, Fabric::Shm.builder(A)).0, 0);
        }
        clients.push(join(&mut all, spread()));
    }
    let load = |context| clients.iter().filter(|it| it.0 == context).count();
    assert_eq!([0, 1, 2, 3].map(load), [25; 4]);

    clients.retain(|it| it.0 != 2);
    let mut lost = 0;
    all.until("they are lost", |all| {
        lost +=
            events(&mut all[2]).iter().filter(|it| matches!(it, Event::PeerLost { .. })).count();
        lost == 25
    });
    assert_eq!([(); 3].map(|()| join(&mut all, spread())).map(|it| it.0), [2; 3]);
}

fn counts_show_what_has_crossed_and_outlast_the_link(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    pair.a.inject(pair.to_b, &[0; 5]).post().unwrap();
    [0, 100, 100, 20 * KIB].into_iter().for_each(|len| pair.assert_carries(len));
    let (_window, remote) = pair.window(vec![0; 64], Rights::ALL);
    pair.write(remote, 0, vec![0; 10]);
    pair.read(remote, 0, 20);
    let [a, b] = [A, B].map(|side| pair.at(side).endpoint().monitor());
    let read = |monitor: &Monitor| monitor.read().remove(0);
    pair.until("both publish", |_| read(&a).links.len() + read(&b).links.len() == 2);

    let (sender, receiver, bytes) = (read(&a), read(&b), 205 + 20 * KIB as u64);
    let (sent, received) = (sender.traffic, receiver.traffic);
    assert_eq!([sent.messages_sent, sent.bytes_sent, sent.messages_received], [5, bytes, 0]);
    assert_eq!([sent.accesses, sent.bytes_accessed, sent.credit_stalls], [2, 30, 0]);
    assert_eq!([received.messages_received, received.bytes_received], [5, bytes]);
    let link = receiver.links[0];
    assert_eq!((link.target.peer(), link.transport), (pair.to_a, fabric.transport()));
    assert_eq!((link.traffic, link.unmatched, receiver.unmatched), (received, 1, 1));

    let closing = pair.a.disconnect(pair.to_b).unwrap();
    pair.finish(A, closing);
    pair.until("the link is gone", |_| read(&b).links.is_empty());
    assert_eq!((read(&b).traffic.bytes_received, read(&b).unmatched), (bytes, 1));
    drop(pair);
    assert_eq!(read(&a).traffic.bytes_sent, bytes);
}

fn a_sender_without_credit_counts_its_stalls(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A), fabric.builder(B).holding_budget(0)).linked();
    let refused = (0..10).filter(|_| pair.a.inject(pair.to_b, &[0; EAGER_LIMIT]).post().is_err());
    let (stalls, monitor) = (refused.count() as u64, pair.a.endpoint().monitor());
    assert!(stalls > 0);
    pair.until("they are counted", |_| monitor.read()[0].traffic.credit_stalls == stalls);
}

#[test]
fn lost_datagrams_are_counted_as_retries() {
    Fabric::on_sim_ud(|fabric| {
        let mut pair = Pair::new(fabric).linked();
        let monitor = pair.a.endpoint().monitor();
        pair.assert_carries(MIB);
        pair.until("they are counted", |_| monitor.read()[0].traffic.retries > 10);
    });
}

#[test]
fn a_sleeper_publishes_to_another_thread_and_to_a_recorder() {
    let endpoint = Fabric::Tcp.builder(A).waiting(Waiting::Sleep).timeout(PATIENCE * 100);
    let endpoint = endpoint.open().unwrap();
    let myself = endpoint.insert(&endpoint.address()).unwrap();
    let start = move |context: &mut Context| context.inject(myself, b"abc").post();
    let _threads = endpoint.spawn_polling(start, |(), _, _| Ok(())).unwrap();
    let monitor = endpoint.monitor();
    let has_arrived = |stats: &ContextStats| stats.unmatched == 1 && stats.traffic.bytes_sent == 3;
    let stats = Vec::new().until_some("it publishes", |_| monitor.read().pop().filter(has_arrived));

    let recorder = Recorder::default();
    metrics::with_local_recorder(&recorder, || {
        stats.export(&[("service", "kv")]);
        stats.export_links(&[]);
    });
    assert_eq!(recorder.get("weftline_bytes_sent_total service=kv context=0"), 3);
    assert_eq!(f64::from_bits(recorder.get("weftline_unmatched service=kv context=0")), 1.0);
    let name = "weftline_link_bytes_sent_total context=0 peer=1 peer_context=0 transport=tcp";
    assert_eq!(recorder.get(name), 3);
}

use recorder::Recorder;

mod recorder {
    use std::collections::HashMap;
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::sync::{Arc, Mutex};

    use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};

    #[derive(Default)]
    pub struct Recorder(Mutex<HashMap<String, Arc<AtomicU64>>>);

    impl Recorder {
        pub fn get(&self, name: &str) -> u64 {
            self.0.lock().unwrap()[name].load(Ordering::Relaxed)
        }

        fn cell(&self, key: &Key) -> Arc<AtomicU64> {
            let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
            let name = key.name().to_owned() + &String::from_iter(labels);
            Arc::clone(self.0.lock().unwrap().entry(name).or_default())
        }
    }

    impl metrics::Recorder for Recorder {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

        fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
            Counter::from_arc(self.cell(key))
        }

        fn register_gauge(&self, key: &Key, _: &Metadata) -> Gauge {
            Gauge::from_arc(self.cell(key))
        }

        fn register_histogram(&self, _: &Key, _: &Metadata) -> Histogram {
            Histogram::noop()
        }
    }
}
