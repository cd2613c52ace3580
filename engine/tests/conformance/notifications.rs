//! A notified access adds to its counter once, when all of it is done, by either method.

use std::ops::Range;

use crate::harness::*;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        a_put_notifies_once_at_every_size,
        a_get_notifies_once_at_every_size,
        a_fetching_atomic_notifies_once_whether_or_not_it_swaps,
        an_access_that_names_no_counter_adds_to_none,
        a_get_s_count_lets_the_target_overwrite_the_source,
        a_delivered_put_has_been_counted,
        a_byte_counter_adds_the_length_of_every_kind_of_access,
        a_byte_counter_adds_up_pieces_from_many_origins,
        fenced_puts_count_in_order,
        a_burst_deeper_than_the_queues_loses_no_count,
        a_bad_index_fails_and_moves_nothing,
        an_access_that_fails_is_not_counted,
        every_flavour_of_window_is_notified,
        overlapping_windows_have_their_own_rights_and_counters,
        a_closed_window_counts_exactly_the_puts_that_succeeded,
    ],
    unsimulated: [a_megabyte_put_is_whole_when_another_thread_sees_its_count],
    with_rc: [
        the_nic_counts_while_the_target_does_not_poll,
        atomics_in_the_nic_domain_notify_once,
        tcp_and_verbs_origins_add_to_one_counter,
    ],
}

#[test]
fn the_nic_method_is_refused_without_a_nic() {
    let options = WindowOptions::new(Rights::ALL).notify_method(NotifyMethod::Nic);
    let error = open_one(Fabric::Tcp.builder(B)).allocate_window(8, options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_names(&error, &["NotifyMethod::Nic"]);
}

/// Lengths that are empty, inline, eager and long.
pub const SIZES: [usize; 6] = [0, 1, 200, EAGER_LIMIT, EAGER_LIMIT + 1, LONG];

/// Settings with every right and one counter, for each method that the fabric has.
pub fn methods(fabric: Fabric) -> impl Iterator<Item = WindowOptions> {
    let count = if fabric.transport() == Transport::Verbs { 2 } else { 1 };
    [NotifyMethod::Poll, NotifyMethod::Nic].into_iter().take(count).map(|method| {
        println!("with NotifyMethod::{method:?}");
        WindowOptions::new(Rights::ALL).counters(1).notify_method(method)
    })
}

/// A's handle for a window of B's, with the key traded.
#[track_caller]
pub fn attach(pair: &mut Pair, window: &Window) -> RemoteWindow {
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    pair.until_some("the key is traded", |pair| pair.a.window_info(remote).unwrap());
    remote
}

/// A window on B that holds `bytes`, A's handle for it, and its first counter.
#[track_caller]
pub fn offer(
    pair: &mut Pair,
    bytes: Vec<u8>,
    options: WindowOptions,
) -> (Window, RemoteWindow, Counter) {
    let window = pair.b.window(&window_memory(&pair.b, bytes), options).unwrap();
    let (remote, counter) = (attach(pair, &window), window.counter(0).unwrap());
    (window, remote, counter)
}

/// Posts a write from A that notifies counter `index`.
#[track_caller]
pub fn put(
    pair: &mut Pair,
    to: RemoteWindow,
    offset: u64,
    bytes: Vec<u8>,
    index: usize,
) -> Request {
    pair.insist(bytes, |pair, bytes| pair.a.write(to, offset, bytes).notify(index).post())
}

/// Returns at the first poll that brings the count to `count`, which it must not pass.
#[track_caller]
pub fn await_count(drive: &mut impl Drive, counter: &Counter, count: u64) {
    drive.until(&format!("a counter is at {count}"), |_| counter.reached(count));
    assert_eq!(counter.get(), count);
}

/// Lets everything that A has posted take effect, a stray notification included.
#[track_caller]
pub fn settle(pair: &mut Pair) {
    let flush = pair.a.flush(pair.to_b).unwrap();
    pair.finish(A, flush);
    pair.assert_carries(1);
}

pub fn counts(window: &Window) -> Vec<u64> {
    (0..window.counters()).map(|index| window.counter(index).unwrap().get()).collect()
}

pub fn part(memory: &Memory, range: Range<usize>) -> Vec<u8> {
    contents(&memory.slice(range).unwrap())
}

fn a_put_notifies_once_at_every_size(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, _) = offer(&mut pair, vec![0; LONG], options.counters(SIZES.len()));
        for (count, backing) in (1..).zip([Backing::Vec, Backing::Pool, Backing::Shared]) {
            for (index, len) in SIZES.into_iter().enumerate() {
                let bytes = pattern(len + count as usize, len);
                let payload = backing.payload(&pair.a, &bytes);
                let write = pair.a.write(remote, 0, payload).notify(index).post().unwrap();
                await_count(&mut pair, &window.counter(index).unwrap(), count);
                assert_bytes(&part(window.memory(), 0..len), &bytes);
                let done = pair.finish(A, write);
                assert_eq!((done.kind, done.len), (Kind::Write, len));
            }
        }
        settle(&mut pair);
        assert_eq!(counts(&window), [3; SIZES.len()]);
        assert_eq!(pair.b.poll(), 0, "a notification is not a completion");
    }
}

fn a_get_notifies_once_at_every_size(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let options = options.counters(SIZES.len());
        let (window, remote, _) = offer(&mut pair, pattern(0, LONG), options);
        for (count, backing) in (1..).zip([Backing::Vec, Backing::Pool]) {
            for (index, len) in SIZES.into_iter().enumerate() {
                let buffer = backing.buffer(&pair.a, &vec![0; len]);
                let read = pair.a.read(remote, 0, buffer).notify(index).post().unwrap();
                assert_bytes(pair.finish(A, read).data(), &pattern(0, len));
                await_count(&mut pair, &window.counter(index).unwrap(), count);
            }
        }
        settle(&mut pair);
        assert_eq!(counts(&window), [2; SIZES.len()]);
    }
}

/// The window holds a zero word.
fn assert_atomics_notify(pair: &mut Pair, options: WindowOptions) {
    let window = pair.b.allocate_window(8, options.counters(3)).unwrap();
    let remote = attach(pair, &window);
    let steps = [
        (AtomicOp::Add, 5, 0, 5),
        (AtomicOp::CompareSwap(5), 9, 5, 9),
        (AtomicOp::CompareSwap(5), 1_u64, 9, 9_u64),
    ];
    for (index, (op, operand, old, new)) in steps.into_iter().enumerate() {
        let atomic = pair.a.fetch_atomic(remote, 0, op, operand).notify(index).post().unwrap();
        await_count(pair, &window.counter(index).unwrap(), 1);
        assert_eq!(contents(window.memory()), new.to_ne_bytes());
        assert_eq!(pair.finish(A, atomic).fetched::<u64>().unwrap(), old);
    }
    settle(pair);
    assert_eq!(counts(&window), [1; 3]);
}

fn a_fetching_atomic_notifies_once_whether_or_not_it_swaps(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    methods(fabric).for_each(|options| assert_atomics_notify(&mut pair, options));
}

fn atomics_in_the_nic_domain_notify_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        assert_atomics_notify(&mut pair, options.atomics(AtomicDomain::Nic));
    }
}

fn an_access_that_names_no_counter_adds_to_none(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (_window, remote, counter) = offer(&mut pair, vec![0; LONG], options);
        pair.write(remote, 0, pattern(0, LONG));
        pair.read(remote, 0, 8);
        let add = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).post().unwrap();
        pair.finish(A, add);
        settle(&mut pair);
        assert_eq!(counter.get(), 0);
    }
}

fn a_megabyte_put_is_whole_when_another_thread_sees_its_count(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0; MIB], options);
        for round in 1..=fabric.scale(8, 1) {
            let (memory, counter) = (window.memory().clone(), counter.clone());
            let watcher = std::thread::spawn(move || {
                counter.wait(round as u64, PATIENCE).unwrap();
                // The end first, before bytes that trail the count can catch up.
                (part(&memory, MIB - 64..MIB), contents(&memory))
            });
            let bytes = pattern(round, MIB);
            let write = put(&mut pair, remote, 0, bytes.clone(), 0);
            pair.until("the count is seen", |_| watcher.is_finished());
            let (end, whole) = watcher.join().unwrap();
            assert_bytes(&end, &bytes[MIB - 64..]);
            assert_bytes(&whole, &bytes);
            pair.finish(A, write);
        }
    }
}

fn a_get_s_count_lets_the_target_overwrite_the_source(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    // The longest does not fit in a socket's buffer.
    let most = fabric.scale(16 * MIB, 3 * LONG);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0; most], options);
        for (count, len) in (1..).zip([8, EAGER_LIMIT, LONG, most]) {
            let (bytes, zeros) = (pattern(len, len), vec![0; len]);
            window.memory().write(0, &bytes).unwrap();
            let read = pair.a.read(remote, 0, zeros.clone()).notify(0).post().unwrap();
            await_count(&mut pair, &counter, count);
            window.memory().write(0, &zeros).unwrap();
            assert_bytes(pair.finish(A, read).data(), &bytes);
        }
    }
}

fn a_delivered_put_has_been_counted(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    pair.a.set_level(Level::Delivery);
    for options in methods(fabric) {
        let (_window, remote, counter) = offer(&mut pair, vec![0; LONG], options);
        for (count, len) in (1..).zip(SIZES) {
            let write = put(&mut pair, remote, 0, pattern(0, len), 0);
            // While only the origin polls, it either completes counted or waits.
            let early = pair.a.wait(write, MOMENT / 5).ok();
            early.unwrap_or_else(|| pair.outcome(A, write)).ok().unwrap();
            assert_eq!(counter.get(), count, "{len} bytes");
        }
    }
}

fn a_byte_counter_adds_the_length_of_every_kind_of_access(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let options = options.counters(3).counter_kind(CounterKind::Bytes);
        let (window, remote, puts) = offer(&mut pair, vec![0; LONG], options);
        let mut total = 0;
        for len in SIZES {
            total += len as u64;
            put(&mut pair, remote, 0, pattern(len, len), 0);
            await_count(&mut pair, &puts, total);
            pair.a.read(remote, 0, vec![0; len]).notify(1).post().unwrap();
            await_count(&mut pair, &window.counter(1).unwrap(), total);
        }
        pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).notify(2).post().unwrap();
        pair.a.fetch_atomic(remote, 8, AtomicOp::CompareSwap(0), 1_u32).notify(2).post().unwrap();
        await_count(&mut pair, &window.counter(2).unwrap(), 12);
        settle(&mut pair);
        assert_eq!(counts(&window), [total, total, 12]);
    }
}

/// Every context but the first puts one piece of each size into a window of the first's.
fn gather(all: &mut Vec<Context>, options: WindowOptions, kind: CounterKind) {
    let (origins, share) = (all.len() - 1, SIZES.iter().sum::<usize>());
    let whole = pattern(7, origins * share);
    let window = all[0].allocate_window(whole.len(), options.counter_kind(kind)).unwrap();
    let (address, mut offset) = (all[0].endpoint().address(), 0);
    for at in 1..=origins {
        let peer = all[at].endpoint().insert(&address).unwrap();
        let remote = all[at].attach(peer, &window.key()).unwrap();
        for len in SIZES {
            all.insist(whole[offset..offset + len].to_vec(), |all, piece| {
                all[at].write(remote, offset as u64, piece).notify(0).post()
            });
            offset += len;
        }
    }
    let total = if kind == CounterKind::Bytes { whole.len() } else { origins * SIZES.len() };
    let counter = window.counter(0).unwrap();
    await_count(all, &counter, total as u64);
    assert_bytes(&contents(window.memory()), &whole);
    for at in 1..=origins {
        let flush = all[at].flush_all().unwrap();
        all.finish(at, flush);
    }
    assert_eq!((counter.reset(), counter.get()), (total as u64, 0));
}

fn a_byte_counter_adds_up_pieces_from_many_origins(fabric: Fabric) {
    let mut all = Vec::from([B, A, A, A].map(|side| open_one(fabric.builder(side))));
    methods(fabric).for_each(|options| gather(&mut all, options, CounterKind::Bytes));
}

fn tcp_and_verbs_origins_add_to_one_counter(fabric: Fabric) {
    let builders = [fabric.mixed(B), fabric.builder(A), Fabric::Tcp.builder(A)];
    let mut all = Vec::from(builders.map(open_one));
    for (at, transport) in [(1, Transport::Verbs), (2, Transport::Tcp)] {
        let peer = all[at].endpoint().insert(&all[0].endpoint().address()).unwrap();
        assert_eq!(all.link_up(at, peer).unwrap().transport, transport);
    }
    for options in methods(fabric) {
        gather(&mut all, options, CounterKind::Accesses);
        gather(&mut all, options, CounterKind::Bytes);
    }
}

fn the_nic_counts_while_the_target_does_not_poll(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let options = WindowOptions::new(Rights::ALL).counters(1).notify_method(NotifyMethod::Nic);
    let options = options.atomics(AtomicDomain::Nic);
    let (window, remote, counter) = offer(&mut pair, vec![0; LONG], options);
    let a = &mut pair.a;
    for len in SIZES {
        a.write(remote, 0, pattern(len, len)).notify(0).post().unwrap();
        await_count(a, &counter, 1);
        assert_bytes(&part(window.memory(), 0..len), &pattern(len, len));
        let read = a.read(remote, 0, vec![0; len]).notify(0).post().unwrap();
        await_count(a, &counter, 2);
        assert_bytes(a.finish(0, read).data(), &pattern(len, len));
        assert_eq!(counter.reset(), 2);
    }
    a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).notify(0).post().unwrap();
    await_count(a, &counter, 1);
}

fn fenced_puts_count_in_order(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    // A short put would overtake the long one before it.
    let lens = [fabric.scale(MIB, LONG), 8].repeat(3);
    let ends: Vec<usize> = (0..=lens.len()).map(|count| lens[..count].iter().sum()).collect();
    let whole = pattern(0, ends[lens.len()]);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0; whole.len()], options);
        for range in ends.windows(2) {
            let piece = whole[range[0]..range[1]].to_vec();
            pair.a.write(remote, range[0] as u64, piece).notify(0).fence().post().unwrap();
        }
        let mut seen = 0;
        while seen < lens.len() {
            pair.until("the count rises", |_| counter.get() > seen as u64);
            seen = counter.get() as usize;
            assert_bytes(&part(window.memory(), 0..ends[seen]), &whole[..ends[seen]]);
        }
    }
}

fn a_burst_deeper_than_the_queues_loses_no_count(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let total = fabric.scale(5000, 600);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0; total], options);
        let whole = pattern(0, total);
        for (offset, &byte) in (0..).zip(&whole) {
            pair.insist(vec![byte], |pair, byte| {
                pair.a.write(remote, offset, byte).notify(0).silent().post()
            });
        }
        await_count(&mut pair, &counter, total as u64);
        assert_bytes(&contents(window.memory()), &whole);
    }
}

fn a_bad_index_fails_and_moves_nothing(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let memory = Memory::new(pattern(0, LONG));
        let window = pair.b.window(&memory, options.counters(2).counters_hint(64)).unwrap();
        // The first is posted while the key is being traded.
        let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
        let local = Memory::new(vec![0; 8]);
        for index in [2, 63, MAX_COUNTERS, 1 << 32, usize::MAX] {
            let posts = [
                pair.a.write(remote, 0, vec![0; 8]).notify(index).post(),
                pair.a.write(remote, 0, vec![0; LONG]).notify(index).post(),
                pair.a.read(remote, 0, &local).notify(index).post(),
                pair.a.fetch_atomic(remote, 0, AtomicOp::Swap, 0_u64).notify(index).post(),
            ];
            for posted in posts {
                let error = pair.failure(A, posted);
                assert_eq!(error.kind(), ErrorKind::Access, "{error}");
                assert_names(&error, &["counter"]);
            }
        }
        settle(&mut pair);
        assert_bytes(&contents(&memory), &pattern(0, LONG));
        assert_eq!((contents(&local), counts(&window)), (vec![0; 8], vec![0; 2]));
    }
}

fn an_access_that_fails_is_not_counted(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (_window, remote, counter) = offer(&mut pair, vec![0; 16], options);
        let posts = [
            pair.a.write(remote, 9, vec![1; 8]).notify(0).post(),
            pair.a.read(remote, 17, vec![]).notify(0).post(),
            pair.a.fetch_atomic(remote, 4, AtomicOp::Add, 1_u64).notify(0).post(),
        ];
        posts.into_iter().for_each(|posted| _ = pair.failure(A, posted));
        settle(&mut pair);
        assert_eq!(counter.get(), 0);
    }
}

fn every_flavour_of_window_is_notified(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (users, region) = (Memory::new(vec![0; LONG]), pair.b.allocate(LONG).unwrap());
        let over = pair.b.window(&users, options).unwrap();
        let allocated = pair.b.allocate_window(LONG, options).unwrap();
        let dynamic = pair.b.dynamic_window(options).unwrap();
        pair.b.add_region(&dynamic, 0, &region).unwrap();
        for (window, memory) in
            [(&over, &users), (&allocated, allocated.memory()), (&dynamic, &region)]
        {
            let (remote, counter) = (attach(&mut pair, window), window.counter(0).unwrap());
            assert_bytes(&contents(memory), &vec![0; LONG]);
            pair.a.atomic(remote, 0, AtomicOp::Add, 3_u64).notify(0).post().unwrap();
            await_count(&mut pair, &counter, 1);
            assert_eq!(part(memory, 0..8), 3_u64.to_ne_bytes());
            put(&mut pair, remote, 0, pattern(1, LONG), 0);
            await_count(&mut pair, &counter, 2);
            assert_bytes(&contents(memory), &pattern(1, LONG));
            let read = pair.a.read(remote, 0, vec![0; LONG]).notify(0).post().unwrap();
            await_count(&mut pair, &counter, 3);
            assert_bytes(pair.finish(A, read).data(), &pattern(1, LONG));
        }
    }
}

fn overlapping_windows_have_their_own_rights_and_counters(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (all, writer, accesses) = offer(&mut pair, b"........".to_vec(), options);
        let options = WindowOptions::new(Rights::READ).counters(2).counter_kind(CounterKind::Bytes);
        let tail = pair.b.window(&all.memory().slice(3..8).unwrap(), options).unwrap();
        let reader = attach(&mut pair, &tail);
        put(&mut pair, writer, 1, b"weft".to_vec(), 0);
        await_count(&mut pair, &accesses, 1);
        let read = pair.a.read(reader, 0, vec![0; 3]).notify(1).post().unwrap();
        assert_eq!(pair.finish(A, read).data(), b"ft.");
        await_count(&mut pair, &tail.counter(1).unwrap(), 3);

        for (remote, index) in [(reader, 0), (writer, 1)] {
            let posted = pair.a.write(remote, 0, vec![0]).notify(index).post();
            assert_eq!(pair.failure(A, posted).kind(), ErrorKind::Access);
        }
        settle(&mut pair);
        assert_eq!((counts(&all), counts(&tail)), (vec![1], vec![0, 3]));
        assert_eq!(contents(all.memory()), b".weft...");
    }
}

fn a_closed_window_counts_exactly_the_puts_that_succeeded(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0; LONG], options);
        let writes = SIZES.map(|len| put(&mut pair, remote, 0, pattern(0, len), 0));
        let close = pair.b.close_window(&window).unwrap();
        pair.finish(B, close);
        let at_close = counter.get();
        let done = writes.into_iter().filter(|&write| pair.outcome(A, write).result.is_ok());
        assert_eq!(done.count() as u64, at_close);

        let (_successor, _, fresh) = offer(&mut pair, vec![0; 8], options);
        let posted = pair.a.write(remote, 0, vec![1]).notify(0).post();
        assert_eq!(pair.failure(A, posted).kind(), ErrorKind::Access);
        settle(&mut pair);
        assert_eq!((counter.get(), fresh.get()), (at_close, 0));
    }
}
