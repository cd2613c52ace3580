//! What only the strict NIC can show: hardware that Soft-RoCE is not, and verbs that fail.

#[macro_use]
mod harness;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use harness::*;
use weftline_verbs::strict::{Atomics, FALLIBLE_VERBS, Network, Nic};

suite! {
    on_strict_nics: [
        an_infiniband_port_needs_no_ip_address,
        a_driver_without_thread_domains_or_inline_data_works,
        the_fabrics_settings_reach_every_queue_pair_and_address,
        a_path_that_drops_everything_is_passed_over,
        a_port_that_has_gone_down_is_passed_over,
        infiniband_and_roce_do_not_meet,
        any_verb_may_fail_and_every_operation_still_completes,
        after_a_verb_fails_under_traffic_the_next_link_works,
    ],
}

/// Messages, a write and a read, each of `len` bytes.
#[track_caller]
fn assert_moves(pair: &mut Pair, len: usize) {
    pair.assert_carries(len);
    let (window, remote) = pair.attached(vec![0; len], Rights::READ | Rights::WRITE);
    let write = pair.a.write(remote, 0, pattern(1, len)).level(Level::Delivery).post().unwrap();
    pair.finish(A, write);
    assert_bytes(&contents(window.memory()), &pattern(1, len));
    assert_bytes(&pair.read(remote, 0, len), &pattern(1, len));
}

fn the_fabrics_settings_reach_every_queue_pair_and_address(fabric: Fabric) {
    let tuned = |side| {
        let builder = fabric.builder(side).service_level(5).traffic_class(104).inline_limit(40);
        builder.retry_timeout(Duration::from_secs(1)).outstanding_reads(1)
    };
    let mut pair = Pair::open(tuned(A).mtu(512), tuned(B));
    assert_moves(&mut pair, LONG);
    assert_eq!(pair.b.link(pair.to_a).unwrap().unwrap().mtu, Some(512));
    let network = fabric.network().unwrap();
    assert_eq!(network.classes(), [(5, 104); 2]);
    assert_eq!(network.limits(), vec![(18, 1, 40); if fabric.is_native() { 2 } else { 0 }]);

    assert_names(&tuned(B).mtu(2048).open().unwrap_err(), &["MTU", "1024"]);
    assert_names(&tuned(B).mtu(1000).open().unwrap_err(), &["256, 512", "1000"]);
    assert_names(&tuned(B).service_level(16).open().unwrap_err(), &["0 to 15"]);
    assert_names(&tuned(B).partition_index(1).open().unwrap_err(), &["index 1", "0 to 0"]);
}

fn an_infiniband_port_needs_no_ip_address(fabric: Fabric) {
    fabric.with_nics([Nic { infiniband: true, ..Nic::default() }; 2], |fabric, _| {
        assert_moves(&mut Pair::new(fabric), LONG);
    });
}

#[test]
fn the_gid_that_routes_is_found_among_holes_and_the_smaller_mtu_is_used() {
    Fabric::on_strict(|fabric| {
        let mut pair = Pair::new(fabric);
        let link = pair.link_up(A, pair.to_b).unwrap();
        assert_eq!((link.gid_index, link.mtu), (Some(Nic::ROUTED_GID), Some(1024)));
        let error = fabric.builder(A).gid_index(2).open().unwrap_err();
        assert_names(&error, &["no GID at index 2"]);
    });
}

fn a_driver_without_thread_domains_or_inline_data_works(fabric: Fabric) {
    fabric.with_nics(
        [Nic { thread_domains: false, max_inline: 0, ..Nic::default() }; 2],
        |it, _| {
            assert_moves(&mut Pair::new(it), 8);
        },
    );
}

#[test]
fn transfers_beyond_max_msg_sz_arrive_whole_and_notify_once() {
    Fabric::on_nics([Nic { max_msg_sz: 20_000, ..Nic::default() }; 2], |fabric, _| {
        let mut pair = Pair::new(fabric);
        assert_moves(&mut pair, MIB + 1);
        for method in [NotifyMethod::default(), NotifyMethod::Nic] {
            let options = WindowOptions::new(Rights::WRITE).counters(1).notify_method(method);
            let window = pair.b.allocate_window(MIB, options).unwrap();
            let (remote, counter) = (attach(&mut pair, &window), window.counter(0).unwrap());
            let write = pair.a.write(remote, 0, pattern(2, MIB)).notify(0).post().unwrap();
            pair.until("it is counted", |_| counter.reached(1));
            assert_bytes(&contents(window.memory()), &pattern(2, MIB));
            pair.finish(A, write);
            pair.poll_for(MOMENT);
            assert_eq!(counter.get(), 1);
        }
    });
}

fn attach(pair: &mut Pair, window: &Window) -> RemoteWindow {
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    pair.until_some("the key is traded", |pair| pair.a.window_info(remote).unwrap());
    remote
}

/// With TCP allowed it is used, and without it the link fails. Both give the reason.
#[track_caller]
fn assert_verbs_is_passed_over(fabric: Fabric, spoil: impl Fn(), reason: &str) {
    let [mut mixed, mut required] = [Fabric::mixed, Fabric::builder].map(|builder| {
        let [a, b] = [A, B].map(|side| builder(fabric, side).timeout(Duration::from_secs(5)));
        Pair::open(a, b)
    });
    spoil();
    let link = mixed.link_up(A, mixed.to_b).unwrap();
    assert_eq!((link.transport, link.passed_over[0].0), (Transport::Tcp, Transport::Verbs));
    assert_names(&link.passed_over[0].1, &[reason]);
    assert_moves(&mut mixed, LONG);
    assert_names(&required.link_up(A, required.to_b).unwrap_err(), &["verbs", reason]);
}

fn a_path_that_drops_everything_is_passed_over(fabric: Fabric) {
    fabric.with_nics([Nic { never_gives_up: true, ..Nic::default() }; 2], |fabric, network| {
        assert_verbs_is_passed_over(fabric, || network.set_dropping(true), "RDMA");
    });
}

fn a_port_that_has_gone_down_is_passed_over(fabric: Fabric) {
    for side in [A, B] {
        fabric.with_nics([Nic::default(); 2], |fabric, network| {
            assert_verbs_is_passed_over(fabric, || network.set_active(side, false), "is down");
        });
    }
}

fn infiniband_and_roce_do_not_meet(fabric: Fabric) {
    fabric.with_nics([Nic { infiniband: true, ..Nic::default() }, Nic::default()], |fabric, _| {
        assert_verbs_is_passed_over(fabric, || (), "no kind of GID in common");
    });
}

#[test]
fn a_port_that_is_down_at_open_is_an_error_only_if_it_was_named() {
    Fabric::on_nics([Nic { active: false, ..Nic::default() }; 2], |fabric, network| {
        assert_names(&fabric.mixed(A).open().unwrap_err(), &["no RDMA port is active"]);
        let [a, b] = [A, B].map(|side| Fabric::Tcp.mixed(side).verbs_library(network.library()));
        let mut pair = Pair::open(a, b);
        let link = pair.link_up(A, pair.to_b).unwrap();
        assert_eq!(link.transport, Transport::Tcp);
        assert_names(&link.passed_over[0].1, &["no RDMA port is active"]);
    });
}

#[test]
fn a_path_that_dies_loses_the_link_when_the_nic_gives_up() {
    Fabric::on_nics([Nic::default(); 2], |fabric, network| {
        let mut pair = Pair::new(fabric).linked();
        network.set_dropping(true);
        let send = pair.a.send(pair.to_b, vec![1]).post();
        // Unpolled, the context hears of the failure from an event before it sees the completion.
        std::thread::sleep(Duration::from_millis(2200));
        let error = pair.failure(A, send);
        assert_lost(&error);
        assert_names(&error, &["check the RDMA path"]);
    });
}

#[test]
fn big_endian_replies_give_the_right_values() {
    let big = Nic { atomics: Atomics::BigEndian, ..Nic::default() };
    for nics in [[big, big], [big, Nic::default()], [Nic::default(), big]] {
        // Either side may be the one that makes the link.
        for first in [A, B] {
            Fabric::on_nics(nics, |fabric, _| {
                let mut pair = Pair::new(fabric);
                pair.link_up(first, [pair.to_b, pair.to_a][first]).unwrap();
                let options = WindowOptions::new(Rights::ALL).atomics(AtomicDomain::Nic);
                let window = pair.b.allocate_window(8, options).unwrap();
                let remote = attach(&mut pair, &window);
                for (op, operand, old) in [
                    (AtomicOp::Add, 0x0102_u64, 0_u64),
                    (AtomicOp::CompareSwap(0x0102), 7, 0x0102),
                    (AtomicOp::Add, 0, 7),
                ] {
                    let fetch = pair.a.fetch_atomic(remote, 0, op, operand).post().unwrap();
                    assert_eq!(pair.finish(A, fetch).fetched::<u64>().unwrap(), old);
                }
            });
        }
    }
}

fn options_that_need_atomics() -> [(WindowOptions, &'static str); 2] {
    let options = || WindowOptions::new(Rights::ALL).counters(1);
    [
        (options().atomics(AtomicDomain::Nic), "AtomicDomain::Nic"),
        (options().notify_method(NotifyMethod::Nic), "NotifyMethod::Nic"),
    ]
}

#[test]
fn a_device_without_atomics_refuses_what_needs_them_by_name() {
    Fabric::on_nics([Nic { atomics: Atomics::None, ..Nic::default() }; 2], |fabric, _| {
        let mut pair = Pair::new(fabric);
        for (options, name) in options_that_need_atomics() {
            let error = pair.b.allocate_window(8, options).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert_names(&error, &[name, "strict1"]);
        }
        let (_window, remote) = pair.attached(5_u64.to_ne_bytes().into(), Rights::ALL);
        let fetch = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).post().unwrap();
        assert_eq!(pair.finish(A, fetch).fetched::<u64>().unwrap(), 5);
    });
}

#[test]
fn an_origin_without_atomics_still_notifies_and_is_refused_nic_atomics() {
    Fabric::on_nics([Nic { atomics: Atomics::None, ..Nic::default() }, Nic::default()], |it, _| {
        let mut pair = Pair::new(it);
        let [adds, counts] = options_that_need_atomics()
            .map(|(options, _)| pair.b.allocate_window(8, options).unwrap());
        let remote = attach(&mut pair, &adds);
        let add = pair.a.atomic(remote, 0, AtomicOp::Add, 1_u64).post();
        assert_eq!(pair.failure(A, add).kind(), ErrorKind::Unsupported);

        let remote = attach(&mut pair, &counts);
        let write = pair.a.write(remote, 0, vec![1]).notify(0).post().unwrap();
        pair.finish(A, write);
        pair.until("it is counted", |_| counts.counter(0).unwrap().reached(1));
    });
}

/// Device memory that is a memfd, which the strict NIC takes for a dma-buf.
#[derive(Clone)]
struct Card {
    file: Arc<File>,
    copies: Arc<AtomicUsize>,
}

impl Card {
    /// Where the memory starts in its dma-buf.
    const START: u64 = 8192;

    fn holding(bytes: &[u8]) -> Self {
        // SAFETY: the name ends in a zero.
        let descriptor = unsafe { libc::memfd_create(c"card".as_ptr(), libc::MFD_CLOEXEC) };
        assert!(descriptor >= 0);
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all_at(bytes, Self::START).unwrap();
        Self { file: Arc::new(file), copies: Arc::default() }
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.size()];
        self.file.read_exact_at(&mut bytes, Self::START).unwrap();
        bytes
    }
}

impl DeviceMemory for Card {
    fn size(&self) -> usize {
        (self.file.metadata().unwrap().len() - Self::START) as usize
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.copies.fetch_add(1, Ordering::Relaxed);
        self.file.write_all_at(bytes, Self::START + offset as u64)
    }

    fn copy_out(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.copies.fetch_add(1, Ordering::Relaxed);
        self.file.read_exact_at(out, Self::START + offset as u64)
    }

    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        Some((self.file.as_fd(), Self::START))
    }
}

/// Writes and reads between cards, and returns whether each side copied through the host.
fn staged_between_cards(dma_buf: [bool; 2], len: usize) -> [bool; 2] {
    Fabric::on_nics(dma_buf.map(|dma_buf| Nic { dma_buf, ..Nic::default() }), |fabric, _| {
        let mut pair = Pair::new(fabric);
        let [source, target, back] = [1, 2, 3].map(|seed| Card::holding(&pattern(seed, len)));
        let memory = |card: &Card| Memory::on_device(card.clone());
        let window = pair.b.window(&memory(&target), Rights::READ | Rights::WRITE).unwrap();
        let remote = attach(&mut pair, &window);

        let write = pair.a.write(remote, 0, memory(&source)).level(Level::Delivery).post().unwrap();
        pair.finish(A, write);
        assert_bytes(&target.bytes(), &pattern(1, len));
        let read = pair.a.read(remote, 0, memory(&back)).post().unwrap();
        pair.finish(A, read);
        assert_bytes(&back.bytes(), &pattern(1, len));
        let copied = |card: &Card| card.copies.load(Ordering::Relaxed) > 0;
        [copied(&source) || copied(&back), copied(&target)]
    })
}

#[test]
fn the_nic_moves_dma_bufs_itself() {
    for len in [8, LONG, MIB] {
        assert_eq!(staged_between_cards([true, true], len), [false, false], "{len} bytes");
    }
}

#[test]
fn device_memory_is_staged_where_the_nic_takes_no_dma_buf() {
    assert_eq!(staged_between_cards([false, false], LONG), [true, true]);
    assert_eq!(staged_between_cards([false, true], LONG), [true, false]);
    assert!(staged_between_cards([true, false], LONG)[B]);
}

#[test]
fn a_long_message_between_dma_bufs_is_not_staged() {
    Fabric::on_strict(|fabric| {
        let mut pair = Pair::new(fabric).linked();
        let [from, to] = [1, 2].map(|seed| Card::holding(&pattern(seed, MIB)));
        let recv = pair.b.recv(Filter::untagged(), Memory::on_device(to.clone())).post().unwrap();
        let send = pair.a.send(pair.to_b, Memory::on_device(from.clone())).post().unwrap();
        pair.finish(B, recv);
        pair.finish(A, send);
        assert_bytes(&to.bytes(), &pattern(1, MIB));
        assert_eq!([from, to].map(|card| card.copies.load(Ordering::Relaxed)), [0, 0]);
    });
}

#[test]
fn a_flood_meets_no_empty_receive_queue_and_leaves_no_object() {
    Fabric::on_nics([Nic::default(); 2], |fabric, network| {
        let mut pair = Pair::new(fabric).linked();
        let window =
            pair.b.allocate_window(8, WindowOptions::new(Rights::ALL).counters(1)).unwrap();
        let remote = attach(&mut pair, &window);
        let mut posted = Vec::new();
        for round in 0..300 {
            posted.push(pair.send(Tag(1), pattern(round, 4000)));
            posted.push(
                pair.insist(vec![1; 8], |it, one| it.a.write(remote, 0, one).notify(0).post()),
            );
        }
        // The target does not poll for a while.
        pair.a.poll_for(MOMENT);
        for round in 0..300 {
            assert_bytes(pair.receive(Tag(1), 4000).data(), &pattern(round, 4000));
        }
        posted.into_iter().for_each(|request| _ = pair.finish(A, request));
        assert_moves(&mut pair, LONG);
        drop((pair, window));
        assert_eq!((network.counts().not_ready, network.live_objects()), (0, vec![]));
    });
}

/// Uses every verb. Whatever is accepted must complete, and what succeeds must be right.
fn run_through_a_failure(fabric: Fabric, network: Network) -> Result<(), Error> {
    let open = |side| fabric.builder(side).timeout(fabric.short_timeout()).open()?.token(0)?.open();
    let mut both = vec![open(A)?, open(B)?];
    // An event, for the control thread to read before it makes the link.
    network.set_active(A, true);
    let to_b = both[A].endpoint().insert(&both[B].endpoint().address())?;
    let card = Memory::on_device(Card::holding(&pattern(1, LONG)));
    let window = both[B].window(&card, Rights::READ)?;
    let remote = both[A].attach(to_b, &window.key())?;
    let mut posted = Vec::new();
    for len in [8, 5000, LONG] {
        let recv = both[B].recv(Tag(len as u64), vec![0; len]).post().unwrap();
        let send = both[A].send(to_b, pattern(1, len)).tag(Tag(len as u64)).batch().post();
        let read = both[A].read(remote, 0, vec![0; len]).batch().post();
        posted.push((len, recv, send, read));
    }
    for (len, recv, send, read) in posted {
        let sent = send.is_ok_and(|send| both.outcome(A, send).result.is_ok());
        let read = read.map(|read| both.outcome(A, read).ok());
        // A receive from any source outlives a link, and a failing link can lose what it had taken.
        if !sent || network.counts().failed_calls > 0 {
            both[B].cancel(recv);
        }
        for done in [read.ok().and_then(Result::ok), both.outcome(B, recv).ok().ok()] {
            done.inspect(|done| assert_bytes(done.data(), &pattern(1, len)));
        }
    }
    // Ending the link fails what waits on it.
    let unmatched = both[A].send(to_b, vec![0; LONG]).post();
    both[A].endpoint().remove(to_b)?;
    both.failure(A, unmatched);
    Ok(())
}

/// Fails the first calls of `verb` one by one, and later ones at growing intervals.
fn fail_in_turn(fabric: Fabric, verb: &'static str) {
    let calls = std::iter::successors(Some(1), |nth| Some(nth + 1 + nth / 12 * nth));
    for nth in calls.take_while(|&nth| nth < 2000) {
        let failed = fabric.with_nics([Nic::default(); 2], |fabric, network| {
            eprintln!("failing call {nth} of {verb}");
            network.fail(verb, nth);
            let result = run_through_a_failure(fabric, network);
            let failed = network.counts().failed_calls > 0;
            assert!(failed || result.is_ok(), "{result:?}");
            let frees = ["close", "de"].iter().any(|start| verb.starts_with(start));
            assert!(frees || network.live_objects().is_empty(), "{:?}", network.live_objects());
            failed
        });
        if !failed {
            // Over UD the CPU copies every byte, so no device memory is registered.
            let is_unused = verb == "reg_dmabuf_mr" && !fabric.is_native();
            return assert!(nth > 1 || is_unused, "{verb} was never called");
        }
    }
}

fn any_verb_may_fail_and_every_operation_still_completes(fabric: Fabric) {
    std::thread::scope(|scope| {
        for verbs in FALLIBLE_VERBS.chunks(7) {
            scope.spawn(|| verbs.iter().for_each(|verb| fail_in_turn(fabric, verb)));
        }
    });
}

/// The verbs that traffic calls. Under UD, the context's one queue pair must come back from each.
fn after_a_verb_fails_under_traffic_the_next_link_works(fabric: Fabric) {
    let network = fabric.network().unwrap();
    let mut pair = Pair::new(fabric).linked();
    for (verb, nth) in
        ["post_send", "post_srq_recv", "poll_cq"].into_iter().flat_map(|it| [(it, 1), (it, 6)])
    {
        let failed_before = network.counts().failed_calls;
        network.fail(verb, nth);
        pair.until("the verb fails", |pair| {
            _ = pair.a.inject(pair.to_b, &[1; 8]).tag(Tag(1)).post();
            network.counts().failed_calls > failed_before
        });
        // If the link is lost, one side may not have heard yet.
        let probe = pair.a.send(pair.to_b, vec![1]).tag(Tag(1)).level(Level::Delivery).post();
        probe.into_iter().for_each(|probe| _ = pair.outcome(A, probe));
        pair = pair.linked();
        assert_moves(&mut pair, LONG);
    }
}
