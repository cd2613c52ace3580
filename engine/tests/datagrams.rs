//! Unreliable datagrams, on UDP, on the strict NIC and on Soft-RoCE.

mod harness;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Instant;

use harness::*;
use weftline_verbs::RawUd;
use weftline_verbs::strict::{Network, Nic};

/// Makes a test of each function for each fabric. Those in `real` would measure the strict NIC.
macro_rules! on_each_fabric {
    ([$($test:ident),* $(,)?], real: [$($real:ident),* $(,)?]) => {
        on_each_fabric!(@module udp, cfg(test), |test| test(Fabric::Tcp), $($test)* $($real)*);
        on_each_fabric!(@module calls, cfg(test), |test| test(Fabric::Epoll), $($test)* $($real)*);
        on_each_fabric!(@module roce, cfg(test), |test| on_nics(Nic::default(), test), $($test)*);
        on_each_fabric!(@module infiniband, cfg(test), |test| on_nics(infiniband(), test), $($test)*);
        on_each_fabric!(
            @module verbs,
            ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE",
            |test| test(Fabric::Verbs),
            $($test)* $($real)*
        );
    };
    (@module $name:ident, $attribute:meta, $run:expr, $($test:ident)*) => {
        mod $name {
            use super::*;
            const RUN: fn(fn(Fabric)) = $run;
            $(
                #[test]
                #[$attribute]
                fn $test() {
                    RUN(super::$test);
                }
            )*
        }
    };
}

on_each_fabric!(
    [
        every_length_arrives_with_its_sender_and_is_answered,
        what_a_datagram_cannot_do_is_refused_at_the_call,
        truncation_and_cancelling_return_the_buffer,
        a_burst_waits_for_one_receive_and_is_dropped_for_none,
        full_queues_refuse_until_completions_are_taken,
    ],
    real: [warm_traffic_allocates_nothing]
);

fn infiniband() -> Nic {
    Nic { infiniband: true, ..Nic::default() }
}

fn on_nics(nic: Nic, test: impl FnOnce(Fabric)) {
    Fabric::on_nics([nic; 2], |fabric, network| {
        test(fabric);
        assert_eq!(network.live_objects(), []);
    });
}

/// A strict NIC is told which of its addresses the switch routes.
fn settings(fabric: Fabric, side: usize) -> Builder {
    match fabric.network() {
        Some(_) => fabric.builder(side).listen(([127, 77, 0, side as u8 + 1], 0)),
        None => fabric.builder(side),
    }
}

fn pair(fabric: Fabric) -> [DatagramEndpoint; 2] {
    [A, B].map(|side| settings(fabric, side).open_datagrams().unwrap())
}

#[track_caller]
fn until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting");
        std::thread::yield_now();
    }
}

/// Sends `bytes` to `address`, and returns the sender as `to` sees it.
#[track_caller]
fn carry(
    from: &mut DatagramEndpoint,
    to: &mut DatagramEndpoint,
    address: DatagramAddress,
    bytes: &[u8],
) -> DatagramAddress {
    let receive = to.recv(vec![0xee; bytes.len() + 1]).user(7).post().unwrap();
    let send = from.send(address, bytes.to_vec()).user(9).post().unwrap();
    let sent = from.wait(send, PATIENCE).unwrap().ok().unwrap();
    assert_eq!((sent.kind, sent.user, sent.data()), (Kind::Send, 9, bytes));
    let done = to.wait(receive, PATIENCE).unwrap().ok().unwrap();
    assert_eq!((done.kind, done.user, done.data()), (Kind::Recv, 7, bytes));
    done.source.unwrap()
}

#[track_caller]
fn assert_converse(a: &mut DatagramEndpoint, b: &mut DatagramEndpoint, len: usize) {
    let bytes = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
    let source = carry(a, b, b.address().to_string().parse().unwrap(), &bytes);
    assert_eq!(source, a.address());
    assert_eq!(carry(b, a, source, &bytes), b.address());
}

fn every_length_arrives_with_its_sender_and_is_answered(fabric: Fabric) {
    let [mut a, mut b] = pair(fabric);
    assert_eq!((a.info().transport, &a.info().device), (fabric.transport(), &fabric.device(A)));
    // Enough of them to go round every ring, and to meet every kind of garbage in a header.
    for len in [0, a.max_len(), 513].into_iter().chain(1..fabric.scale(150, 70)) {
        assert_converse(&mut a, &mut b, len);
    }
    assert_eq!((a.dropped(), b.dropped()), (0, 0));
}

fn what_a_datagram_cannot_do_is_refused_at_the_call(fabric: Fabric) {
    let [mut a, mut b] = pair(fabric);
    let (to, most) = (b.address(), a.max_len());
    let refused = a.send(to, vec![1; most + 1]).post().unwrap_err();
    assert_names(&refused, &[&most.to_string(), "split"]);
    assert_eq!(refused.buffer.unwrap().len(), most + 1);
    assert_eq!(a.inject(to, &vec![1; most + 1]).post().unwrap_err().kind(), ErrorKind::Invalid);
    for level in [Level::Delivery, Level::Match] {
        let refused = a.send(to, vec![1; 3]).level(level).post().unwrap_err();
        assert_names(&refused, &[&format!("{level:?}"), "Transmit"]);
        assert_eq!(*refused.buffer.unwrap(), [1; 3]);
    }
    let other = match fabric.transport() {
        Transport::Verbs => Fabric::Epoll.builder(A).open_datagrams().unwrap().address(),
        _ => Fabric::on_nics([Nic::default(); 2], |strict, _| pair(strict)[A].address()),
    };
    assert_names(&a.inject(other, b"x").post().unwrap_err(), &["on UD", "on UDP", "transports"]);
    assert_eq!(a.poll(), 0);
    assert_converse(&mut a, &mut b, 5);
}

fn truncation_and_cancelling_return_the_buffer(fabric: Fabric) {
    let [mut a, mut b] = pair(fabric);
    let [first, second] = [9, 4].map(|len| b.recv(vec![0; len]).post().unwrap());
    assert_eq!(b.wait(first, Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(b.cancel(first) && !b.cancel(first));
    let done = b.take().unwrap();
    assert_eq!((done.request, done.buffer.len()), (first, 9));
    assert_eq!(done.result.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(b.wait(first, PATIENCE).unwrap_err().kind(), ErrorKind::Invalid);

    a.inject(b.address(), b"too long").post().unwrap();
    let done = b.wait(second, PATIENCE).unwrap();
    assert_eq!((done.data(), done.len, done.source), (&b"too "[..], 8, Some(a.address())));
    assert_eq!(done.result.unwrap_err().kind(), ErrorKind::Truncated);
}

fn a_burst_waits_for_one_receive_and_is_dropped_for_none(fabric: Fabric) {
    let [mut a, mut b] = pair(fabric);
    (0..8).for_each(|number| a.inject(b.address(), &[number]).batch().post().unwrap());
    a.submit();
    for _ in 0..5 {
        let receive = b.recv(vec![0]).post().unwrap();
        b.wait(receive, PATIENCE).unwrap().ok().unwrap();
    }
    assert_eq!(b.dropped(), 0);
    until(|| b.poll() == 0 && b.dropped() == 3);
    assert_converse(&mut a, &mut b, 5);
}

fn full_queues_refuse_until_completions_are_taken(fabric: Fabric) {
    let mut a = settings(fabric, A).tx_depth(2).rx_depth(2).open_datagrams().unwrap();
    let myself = a.address();
    for level in [Level::Inject, Level::Transmit] {
        a.recv(vec![0]).post().unwrap();
        a.send(myself, vec![1]).level(level).post().unwrap();
    }
    until(|| a.poll() == 4);
    assert!(a.recv(vec![0]).post().unwrap_err().is_full());
    assert!(a.send(myself, vec![1]).post().unwrap_err().is_full());
    assert!([a.take(), a.take()].iter().all(Option::is_some));
    assert!(a.recv(vec![0]).post().is_ok() && a.send(myself, vec![1]).post().is_ok());
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and the count needs no allocation or destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

fn warm_traffic_allocates_nothing(fabric: Fabric) {
    let [mut a, mut b] = pair(fabric);
    let mut buffers = [600, 600, 8].map(|len| Buffer::from(vec![0; len]));
    let mut warm = 0;
    for trip in 0..200 {
        if trip == 2 {
            warm = ALLOCATIONS.get();
        }
        let [out, there, back] = buffers;
        let (there, back) = (b.recv(there).post().unwrap(), a.recv(back).post().unwrap());
        let out = a.send(b.address(), out).post().unwrap();
        let there = b.wait(there, PATIENCE).unwrap();
        b.inject(there.source.unwrap(), there.data()).post().unwrap();
        let [out, back] = [out, back].map(|request| a.wait(request, PATIENCE).unwrap());
        buffers = [out.buffer, there.buffer, back.buffer];
    }
    assert_eq!(ALLOCATIONS.get(), warm);
}

#[test]
fn the_sender_is_read_from_every_kind_of_header() {
    // RoCE v1, v2 on IPv6, v1 with an IPv4 address, v2 on IPv4, and InfiniBand with a GRH.
    let roce = [0, 1, 5, 6].map(|index| (Nic::default(), index));
    for (nic, index) in roce.into_iter().chain([(infiniband(), 0)]) {
        on_nics(nic, |fabric| {
            let open = || fabric.builder(A).gid_index(index).open_datagrams().unwrap();
            assert_converse(&mut open(), &mut open(), 30);
        });
    }
}

#[test]
fn an_address_that_no_gid_reaches_is_refused() {
    Fabric::on_nics([Nic::default(), infiniband()], |fabric, _| {
        let [mut roce, other] = pair(fabric);
        assert_names(&roce.inject(other.address(), b"x").post().unwrap_err(), &["InfiniBand"]);
        let mut v1 = fabric.builder(A).gid_index(0).open_datagrams().unwrap();
        assert_names(&v1.inject(roce.address(), b"x").post().unwrap_err(), &["gid_index"]);
    });
}

#[test]
fn address_handles_are_kept_and_bounded() {
    let handles = |network: Network| {
        network.live_objects().iter().find(|it| it.0 == "address handle").map(|it| it.1)
    };
    on_nics(infiniband(), |fabric| {
        let ([mut a, mut b], network) = (pair(fabric), fabric.network().unwrap());
        (0..3).for_each(|_| assert_converse(&mut a, &mut b, 1));
        assert_eq!(handles(network), Some(2));
        // Other ports of the strict switch.
        let mut bytes = b.address().to_bytes();
        for lid in 0x100..0x200 + RawUd::CACHED_PEERS as u16 {
            bytes[2..4].copy_from_slice(&lid.to_le_bytes());
            let to = DatagramAddress::from_bytes(&bytes).unwrap();
            until(|| a.poll() == 0 && a.inject(to, b"x").batch().post().is_ok());
        }
        assert_eq!(handles(network), Some(RawUd::CACHED_PEERS + 1));
        until(|| a.poll() == 0 && network.counts().datagrams > RawUd::CACHED_PEERS + 0x100);
        assert_converse(&mut a, &mut b, 1);
    });
}

#[test]
fn a_failed_queue_pair_comes_back_and_a_failed_device_ends_everything() {
    on_nics(Nic::default(), |fabric| {
        let ([mut a, mut b], network) = (pair(fabric), fabric.network().unwrap());
        network.fail_queue_pairs(B);
        let receive = b.recv(vec![0]).post().unwrap();
        until(|| {
            let _ = a.inject(b.address(), b"x").post();
            a.poll() + b.poll() > 0
        });
        assert_eq!(b.wait(receive, PATIENCE).unwrap().ok().unwrap().data(), b"x");

        let receive = a.recv(vec![0; 3]).post().unwrap();
        network.fail_device(A);
        let done = a.wait(receive, PATIENCE).unwrap();
        assert_eq!((done.result.unwrap_err().kind(), done.buffer.len()), (ErrorKind::Failed, 3));
        assert_names(&a.inject(b.address(), b"x").post().unwrap_err(), &["device failed", "open"]);
        assert!(a.recv(vec![0]).post().is_err());
    });
}

#[test]
fn udp_stands_in_for_verbs_and_says_why() {
    Fabric::on_nics([Nic { active: false, ..Nic::default() }; 2], |fabric, network| {
        let free = Fabric::Tcp.mixed(A).verbs_library(network.library()).open_datagrams().unwrap();
        assert_eq!(free.info().transport, Transport::Tcp);
        assert_names(free.info().passed_over.as_ref().unwrap(), &["active"]);
        assert_names(&fabric.mixed(A).open_datagrams().unwrap_err(), &["active"]);
    });
    let refusal = |builder: Builder| builder.open_datagrams().unwrap_err();
    assert_names(&refusal(Fabric::Tcp.builder(A).require(Capability::Rma)), &["Rma"]);
    assert_names(&refusal(Fabric::Tcp.builder(A).job_key("key")), &["job key"]);
}

#[test]
fn plain_calls_stand_in_where_io_uring_is_forbidden() {
    enter(module_path!(), "plain_calls_stand_in_where_io_uring_is_forbidden");
    alone(|| {
        seccomp::forbid(&[libc::SYS_io_uring_setup]);
        let open = || Fabric::Tcp.mixed(A).transports([Transport::Tcp]).open_datagrams().unwrap();
        let io = open().info().io.clone().unwrap();
        assert_eq!(io.io, Io::Epoll);
        assert_names(&io.passed_over.unwrap(), &["seccomp"]);
        assert_converse(&mut open(), &mut open(), 9);
        assert_names(&Fabric::Tcp.builder(A).open_datagrams().unwrap_err(), &["io_uring"]);
    });
}

#[test]
fn udp_carries_bare_bytes_counts_an_overflow_and_frees_its_port() {
    let ips = [
        Ipv4Addr::LOCALHOST.into(),
        Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        Ipv6Addr::LOCALHOST.into(),
    ];
    for (fabric, ip) in
        [Fabric::Tcp, Fabric::Epoll].into_iter().flat_map(|it| ips.map(|ip| (it, ip)))
    {
        let mut ours = fabric.builder(A).listen(SocketAddr::new(ip, 0)).open_datagrams().unwrap();
        let local = ours.address().socket_addr().unwrap();
        let plain = UdpSocket::bind((local.ip(), 0)).unwrap();
        plain.set_read_timeout(Some(PATIENCE)).unwrap();
        let receive = ours.recv(vec![0; 4]).post().unwrap();
        plain.send_to(&[5; 60_000], local).unwrap();
        let done = ours.wait(receive, PATIENCE).unwrap();
        assert_eq!((done.len, done.data()), (60_000, &[5; 4][..]));
        ours.inject(done.source.unwrap(), b"bare").post().unwrap();
        let mut reply = [0; 8];
        assert_eq!((plain.recv_from(&mut reply).unwrap(), reply), ((4, local), *b"bare\0\0\0\0"));

        (0..300).for_each(|_| _ = plain.send_to(&[5; 60_000], local).unwrap());
        until(|| ours.poll() == 0 && ours.dropped() == 300);
        assert_names(&fabric.builder(A).listen(local).open_datagrams().unwrap_err(), &["port"]);
        drop(ours);
        // A child process that is just starting has a copy of the socket for a moment.
        until(|| UdpSocket::bind(local).is_ok());
    }
}
