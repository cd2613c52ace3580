//! The files and mappings that shared memory holds, and what it does where it may not have them.

use crate::harness::*;
use crate::side::{FILE_NAME, Side, assert_carries, borrowed_mappings, descriptors, mappings};

suite! {
    on_shared_memory: [
        without_cross_process_reads_a_vec_goes_through_the_ring_and_a_pool_is_mapped,
        without_memfds_tcp_is_used_and_the_log_says_why,
        a_killed_peer_leaves_no_file_and_no_mapping,
        a_freed_pool_is_unmapped_by_the_peer_that_read_it,
        more_pools_than_descriptors_all_work,
        with_no_descriptor_left_a_pool_is_read_from_its_process_or_the_error_says_so,
    ],
}

/// A pool is the only thing that is mapped read-only here.
fn mapped_pools() -> usize {
    mappings().iter().filter(|(_, writable)| !writable).count()
}

fn without_cross_process_reads_a_vec_goes_through_the_ring_and_a_pool_is_mapped(fabric: Fabric) {
    alone(|| {
        let log = Log::capture();
        seccomp::forbid(&[libc::SYS_process_vm_readv]);
        let mut pair = Pair::new(fabric);
        for len in [EAGER_LIMIT + 1, 64 * KIB, MIB + 1] {
            assert_carries(&mut pair, Backing::Vec, len);
        }
        assert_eq!((log.count("process_vm_readv is refused"), mapped_pools()), (1, 0));
        assert_carries(&mut pair, Backing::Pool, MIB + 1);
        assert_eq!(mapped_pools(), 1);
    });
}

fn without_memfds_tcp_is_used_and_the_log_says_why(fabric: Fabric) {
    alone(|| {
        let log = Log::capture();
        seccomp::forbid(&[libc::SYS_memfd_create]);
        let either = |side| fabric.mixed(side).transports([Transport::Shm, Transport::Tcp]);
        let mut pair = Pair::open(either(A), either(B));
        assert_carries(&mut pair, Backing::Pool, LONG);
        assert_eq!(pair.link_up(A, pair.to_b).unwrap().transport, Transport::Tcp);
        assert!(log.mentions("memfd_create"));
        assert_names(&fabric.builder(A).open().unwrap_err(), &["memfd_create"]);
    });
}

/// The survivor is a child too, so that no other test's mappings are counted.
fn a_killed_peer_leaves_no_file_and_no_mapping(fabric: Fabric) {
    let program = Program::new(|parent| {
        let mut side = Side::meet(fabric.builder(A), parent);
        let window = side.context.allocate_window(8, Rights::ALL).unwrap();
        parent.say(window.key());
        side.attach(parent);
        let (context, peer) = (&mut side.context, side.peer);
        let buffer = Backing::Pool.buffer(context, &pattern(0, LONG));
        let send = context.send(peer, buffer).post().unwrap();
        let recv = context.recv(Filter::untagged(), vec![0; LONG]).post().unwrap();
        [send, recv].into_iter().for_each(|request| _ = context.finish(0, request));

        // What has no name in a directory cannot outlast its last holder.
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        for line in maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s')) {
            assert!(line.contains(FILE_NAME) || line.contains("anon_inode:"), "{line}");
        }
        assert!(borrowed_mappings() >= 3, "it has mapped the peer's ring, bell and window");
        let gone = context.recv(Filter::untagged().source(peer), vec![]).post();
        parent.say("ready");
        assert_lost(&context.failure(0, gone));
        context.until("only its own are mapped", |_| borrowed_mappings() == 0);
    });
    let [mut survivor, mut victim] = [program.start(), program.start()];
    crate::strangers::relay(&mut survivor, &mut victim, "ready");
    drop(victim);
    survivor.assert_succeeds();
}

fn a_freed_pool_is_unmapped_by_the_peer_that_read_it(fabric: Fabric) {
    alone(|| {
        // The sweep that finds it comes sixteen times in a timeout.
        let builder = |side| fabric.builder(side).timeout(Duration::from_secs(4));
        let mut pair = Pair::open(builder(A), builder(B));
        let pool = pair.a.pool(1, LONG).unwrap();
        let send = pair.send(Tag(1), pool.take().unwrap());
        pair.receive(Tag(1), LONG);
        pair.finish(A, send);
        assert_eq!(mapped_pools(), 1);
        drop(pool);
        pair.until("the pool is unmapped", |_| mapped_pools() == 0);
        pair.assert_carries(8);
    });
}

fn limit_descriptors(most: u64) {
    let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
    // SAFETY: it changes only this process's limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
}

fn more_pools_than_descriptors_all_work(fabric: Fabric) {
    const LIMIT: usize = 320;
    alone(|| {
        let (log, len) = (Log::capture(), 20 * KIB);
        limit_descriptors(LIMIT as u64);
        let mut pair = Pair::new(fabric);
        let pools: Vec<_> = (0..LIMIT + 1).map(|_| pair.a.pool(1, len).unwrap()).collect();
        assert!(descriptors().len() <= LIMIT / 4 && log.mentions("ulimit -n"));

        // More of them are shared than a peer keeps mapped, so the first are mapped twice.
        for (index, pool) in pools[..100].iter().chain(&pools[..4]).enumerate() {
            let mut buffer = pool.take().unwrap();
            buffer.copy_from_slice(&pattern(index, len));
            let send = pair.send(Tag(1), buffer);
            assert_bytes(pair.receive(Tag(1), len).data(), &pattern(index, len));
            pair.finish(A, send);
        }
        assert!((1..=64).contains(&mapped_pools()));
        assert_names(&pair.b.shared_window(8, Rights::ALL).unwrap_err(), &["ulimit -n"]);
        drop(pools);
        pair.b.shared_window(8, Rights::ALL).unwrap();
    });
}

fn with_no_descriptor_left_a_pool_is_read_from_its_process_or_the_error_says_so(fabric: Fabric) {
    alone(|| {
        limit_descriptors(200);
        let mut pair = Pair::new(fabric).linked();
        let [first, second] = [(); 2].map(|()| Backing::Pool.buffer(&pair.a, &pattern(0, LONG)));
        pair.poll_for(MOMENT);
        let _rest: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        pair.send(Tag(1), first);
        assert_bytes(pair.receive(Tag(1), LONG).data(), &pattern(0, LONG));

        seccomp::forbid(&[libc::SYS_process_vm_readv]);
        pair.send(Tag(1), second);
        let recv = pair.recv(Tag(1), LONG);
        assert_names(&pair.failure(B, Ok(recv)), &["ulimit -n"]);
    });
}
