//! Completions and counts at the target of reads, writes and atomics, and immediate data.

use crate::harness::*;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        a_window_can_ask_for_a_completion_for_each_access,
        a_window_can_ask_for_a_count_of_accesses,
        a_window_can_ask_for_both,
        a_window_that_asks_for_neither_gets_neither,
        a_write_carries_64_bits_of_immediate_data,
        immediate_data_adds_no_second_event_and_takes_no_receive,
        a_write_is_whole_when_its_event_appears,
        a_write_is_whole_when_it_is_counted,
        the_source_of_a_read_may_change_once_its_event_appears,
        an_access_of_many_ranges_is_one_event,
        a_delivered_write_has_given_its_event,
        events_name_the_context_and_the_window_of_each_access,
        a_refused_access_gives_no_event,
        untaken_events_stop_the_origin_and_none_is_lost,
        untaken_immediate_data_stops_the_origin_and_none_is_lost,
    ],
    with_rc: [an_atomic_that_the_nic_does_gives_an_event_too],
}

const USER: u64 = 0x77;

fn options() -> WindowOptions {
    WindowOptions::new(Rights::ALL).user(USER)
}

/// A window on B, and A's handle for it with the key traded.
#[track_caller]
pub fn offer(pair: &mut Pair, len: usize, options: WindowOptions) -> (Window, RemoteWindow) {
    let window = pair.b.allocate_window(len, options).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    pair.until_some("the key is traded", |pair| pair.a.window_info(remote).unwrap());
    (window, remote)
}

#[track_caller]
fn next_event(pair: &mut Pair) -> Completion {
    pair.until_some("an event appears", |pair| pair.b.take_rx()).ok().unwrap()
}

#[track_caller]
fn assert_no_more_events(pair: &mut Pair) {
    let flush = pair.a.flush_all().unwrap();
    pair.finish(A, flush);
    assert_eq!(pair.b.take().map(|event| event.kind), None);
}

/// Makes every kind of access, and checks what each side hears of it.
fn each_access_is_reported(fabric: Fabric, options: WindowOptions, events: bool, counts: bool) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = offer(&mut pair, 2 * LONG, options);
    assert_eq!(window.accesses().is_some(), counts);
    let kinds = [
        (Kind::Write, Kind::RemoteWrite, [0, 5, EAGER_LIMIT, LONG]),
        (Kind::Read, Kind::RemoteRead, [0, 5, EAGER_LIMIT, LONG]),
        (Kind::Atomic, Kind::RemoteAtomic, [4, 8, 80, 3 * EAGER_LIMIT]),
    ];
    let accesses = kinds.iter().flat_map(|&(own, theirs, lens)| lens.map(|len| (own, theirs, len)));
    for ((own, theirs, len), number) in accesses.zip(1..) {
        let offset = 8 * number;
        let access = match (own, len) {
            (Kind::Write, _) => pair.a.write(remote, offset, vec![1; len]),
            (Kind::Read, _) => pair.a.read(remote, offset, vec![0; len]),
            (_, 8) => pair.a.fetch_atomic(remote, offset, AtomicOp::Add, 1_u64),
            _ => pair.a.accumulate(remote, offset, AtomicOp::Add, &vec![1_u32; len / 4]),
        };
        let request = access.user(number).post().unwrap();
        let done = pair.finish(A, request);
        assert_eq!((done.kind, done.user, done.len, done.offset()), (own, number, len, None));
        if events {
            let event = next_event(&mut pair);
            assert_eq!((event.kind, event.offset(), event.len), (theirs, Some(offset), len));
            assert_eq!((event.source, event.user), (Some(pair.to_a.context(0)), USER));
            assert!(event.immediate.is_none() && event.buffer.is_none());
            assert_eq!(event.is_remote_fetch(), (own, len) == (Kind::Atomic, 8));
            assert!(event.fetched::<u64>().is_err() && !done.is_remote_fetch());
        }
        assert_no_more_events(&mut pair);
        assert_eq!(window.accesses().map(Counter::get), counts.then_some(number));
    }
    assert_eq!(pair.a.poll(), 0);
}

fn a_window_can_ask_for_a_completion_for_each_access(fabric: Fabric) {
    each_access_is_reported(fabric, options().events(), true, false);
}

fn a_window_can_ask_for_a_count_of_accesses(fabric: Fabric) {
    each_access_is_reported(fabric, options().count_accesses(), false, true);
}

fn a_window_can_ask_for_both(fabric: Fabric) {
    each_access_is_reported(fabric, options().events().count_accesses(), true, true);
}

fn a_window_that_asks_for_neither_gets_neither(fabric: Fabric) {
    each_access_is_reported(fabric, options(), false, false);
}

fn a_write_carries_64_bits_of_immediate_data(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = offer(&mut pair, LONG + 3, options());
    for len in [0, 8, EAGER_LIMIT, LONG] {
        for (round, data) in [0, u64::MAX, 0x8877_6655_4433_2211].into_iter().enumerate() {
            let write =
                pair.a.write(remote, 3, pattern(round, len)).immediate(data).post().unwrap();
            let event = next_event(&mut pair);
            assert_bytes(&contents(window.memory())[3..3 + len], &pattern(round, len));
            assert_eq!((event.kind, event.immediate), (Kind::RemoteWrite, Some(data)));
            assert_eq!((event.offset(), event.len, event.user), (Some(3), len, USER));
            assert_eq!(event.source, Some(pair.to_a.context(0)));
            assert_eq!(pair.finish(A, write).kind, Kind::Write);
        }
    }
    assert_no_more_events(&mut pair);
}

fn immediate_data_adds_no_second_event_and_takes_no_receive(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = offer(&mut pair, 8, options().events().count_accesses().counters(1));
    let recv = pair.recv(Filter::untagged(), 8);
    pair.a.write(remote, 0, vec![1; 8]).immediate(u64::MAX).notify(0).silent().post().unwrap();
    assert_eq!(next_event(&mut pair).immediate, Some(u64::MAX));
    assert_no_more_events(&mut pair);
    assert_eq!((window.accesses().unwrap().get(), window.counter(0).unwrap().get()), (1, 1));
    assert!(pair.b.cancel(recv), "the receive is still posted");
}

fn each_write_is_whole(
    fabric: Fabric,
    options: WindowOptions,
    heard: fn(&mut Pair, &Window) -> bool,
) {
    let mut pair = Pair::new(fabric);
    for len in [8, EAGER_LIMIT, fabric.scale(MIB, LONG)] {
        let (window, remote) = offer(&mut pair, len, options);
        for round in 0..fabric.scale(10, 4) {
            let level = [Level::Inject, Level::Transmit][round % 2];
            pair.a.write(remote, 0, pattern(round, len)).level(level).post().unwrap();
            pair.until("the target hears of it", |pair| heard(pair, &window));
            assert_bytes(&contents(window.memory()), &pattern(round, len));
        }
    }
}

fn a_write_is_whole_when_its_event_appears(fabric: Fabric) {
    each_write_is_whole(fabric, options().events(), |pair, _| pair.b.take_rx().is_some());
}

fn a_write_is_whole_when_it_is_counted(fabric: Fabric) {
    let counted = |_: &mut Pair, window: &Window| window.accesses().unwrap().reset() == 1;
    each_write_is_whole(fabric, options().count_accesses(), counted);
}

fn the_source_of_a_read_may_change_once_its_event_appears(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [8, EAGER_LIMIT, fabric.scale(4 * MIB, LONG)] {
        let (window, remote) = offer(&mut pair, len, options().events());
        for round in 0..3 {
            window.memory().write(0, &pattern(round, len)).unwrap();
            let read = pair.a.read(remote, 0, vec![0; len]).post().unwrap();
            assert_eq!(next_event(&mut pair).kind, Kind::RemoteRead);
            window.memory().write(0, &vec![0; len]).unwrap();
            assert_bytes(pair.finish(A, read).data(), &pattern(round, len));
        }
    }
}

fn an_access_of_many_ranges_is_one_event(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = offer(&mut pair, 16 + 30 * 1000, options().events().count_accesses());
    let (ranges, bytes) = (Ranges::strided(16, 500, 1000, 30), pattern(0, 30 * 500));
    pair.a.write(remote, &ranges, bytes.clone()).post().unwrap();
    let event = next_event(&mut pair);
    let expected: Vec<u8> = bytes.chunks(500).flat_map(|it| [it, &[0; 500]].concat()).collect();
    assert_bytes(&contents(window.memory())[16..], &expected);
    assert_eq!((event.kind, event.offset(), event.len), (Kind::RemoteWrite, Some(16), bytes.len()));

    pair.a.read(remote, &ranges, vec![0; bytes.len()]).post().unwrap();
    let event = next_event(&mut pair);
    assert_eq!((event.kind, event.offset(), event.len), (Kind::RemoteRead, Some(16), bytes.len()));
    assert_no_more_events(&mut pair);
    assert_eq!(window.accesses().unwrap().get(), 2);
}

fn a_delivered_write_has_given_its_event(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = offer(&mut pair, LONG, options().events().count_accesses());
    for len in [0, 8, LONG] {
        let write = pair.a.write(remote, 0, vec![1; len]).level(Level::Delivery).post().unwrap();
        crate::levels::finish_early(&mut pair, write);
        assert_eq!(window.accesses().unwrap().reset(), 1);
        assert_eq!(pair.b.take_rx().map(|event| event.len), Some(len));
    }
}

fn events_name_the_context_and_the_window_of_each_access(fabric: Fabric) {
    let [origin, target] = [A, B].map(|side| fabric.builder(side).contexts(2).open().unwrap());
    let (to_target, to_origin) =
        (origin.insert(&target.address()).unwrap(), target.insert(&origin.address()).unwrap());
    let mut all = open_all(&[&origin, &target]);
    let memory = window_memory(&all[2], vec![0; 8]);
    let windows = [2, 3, 3].into_iter().zip(10..).map(|(owner, user)| {
        (owner, user, all[owner].window(&memory, options().events().user(user)).unwrap())
    });
    for (owner, user, window) in windows.collect::<Vec<_>>() {
        for from in [0, 1] {
            let remote = all[from].attach(to_target, &window.key()).unwrap();
            all[from].write(remote, 0, vec![1]).post().unwrap();
            let event = all.until_some("an event appears", |all| all[owner].take_rx());
            assert_eq!((event.source, event.user), (Some(to_origin.context(from)), user));
            assert!(all[2..].iter_mut().all(|context| context.take().is_none()));
        }
    }
}

fn a_refused_access_gives_no_event(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let options = WindowOptions::new(Rights::WRITE).events().count_accesses();
    let window = pair.b.allocate_window(8, options).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    // Before the key is traded, and after.
    for _ in 0..2 {
        let write = pair.a.write(remote, 1, vec![1; 8]).immediate(1).post();
        let read = pair.a.read(remote, 0, vec![0; 8]).post();
        for access in [write, read] {
            assert_eq!(pair.failure(A, access).kind(), ErrorKind::Access);
        }
    }
    assert_no_more_events(&mut pair);
    assert_eq!(window.accesses().unwrap().get(), 0);
}

/// The tx half is never full here: it is deeper than the most that may be held.
fn the_budget_bounds_events(fabric: Fabric, options: WindowOptions, immediate: bool) {
    const BUDGET: usize = 8 * KIB;
    const MOST: usize = (BUDGET + 32 * KIB) / 16;
    let mut pair =
        Pair::open(fabric.builder(A).tx_depth(2 * MOST), fabric.builder(B).holding_budget(BUDGET));
    let (window, remote) = offer(&mut pair, MOST, options);
    let (_quiet, elsewhere) = pair.attached(vec![0; 8], Rights::WRITE);
    let post = |pair: &mut Pair, index: usize, byte: u8| {
        let write = pair.a.write(remote, index as u64, vec![byte]).silent();
        if immediate { write.immediate(index as u64) } else { write }.post()
    };
    // The second round shows that taking them gives the budget back.
    for byte in [1, 2] {
        let (mut sent, mut accepted_at) = (0, Stopwatch::start());
        pair.until("the origin is stopped", |pair| {
            match post(pair, sent, byte) {
                Ok(_) => (sent, accepted_at) = (sent + 1, Stopwatch::start()),
                Err(refused) => {
                    assert!(refused.is_full(), "{refused:?}");
                    assert_eq!(refused.buffer.unwrap().into_vec(), [byte]);
                }
            }
            assert!(sent < MOST, "the origin is never told that it is full");
            sent > 0 && accepted_at.elapsed() > MOMENT * 3
        });
        pair.write(elsewhere, 0, vec![1; 8]);

        let mut offsets: Vec<_> =
            (0..sent).map(|_| next_event(&mut pair).offset().unwrap()).collect();
        offsets.sort_unstable();
        assert!(offsets.into_iter().eq(0..sent as u64));
        assert_no_more_events(&mut pair);
        assert_bytes(&contents(window.memory())[..sent], &vec![byte; sent]);
    }
}

fn untaken_events_stop_the_origin_and_none_is_lost(fabric: Fabric) {
    the_budget_bounds_events(fabric, options().events(), false);
}

fn untaken_immediate_data_stops_the_origin_and_none_is_lost(fabric: Fabric) {
    the_budget_bounds_events(fabric, options(), true);
}

fn an_atomic_that_the_nic_does_gives_an_event_too(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let options = options().atomics(AtomicDomain::Nic).events().count_accesses();
    let (window, remote) = offer(&mut pair, 16, options);
    for sum in 1..=4_u64 {
        let add = match sum % 2 {
            0 => pair.a.fetch_atomic(remote, 8, AtomicOp::Add, 1_u64),
            _ => pair.a.atomic(remote, 8, AtomicOp::Add, 1_u64),
        };
        let add = add.post().unwrap();
        let event = next_event(&mut pair);
        assert_eq!(contents(window.memory())[8..], sum.to_ne_bytes());
        assert_eq!((event.kind, event.offset(), event.len), (Kind::RemoteAtomic, Some(8), 8));
        assert_eq!(window.accesses().unwrap().get(), sum);
        assert_eq!(pair.finish(A, add).kind, Kind::Atomic);
    }
}
