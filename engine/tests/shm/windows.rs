//! Windows that an origin maps, and shared windows, whose memory its user may have too.

use crate::harness::AtomicOp::{Add, CompareSwap, Max};
use crate::harness::*;
use crate::side::Side;

suite! {
    on_shared_memory: [
        accesses_to_a_mapped_window_finish_while_the_target_does_not_poll,
        a_window_over_part_of_the_memory_is_mapped_at_its_offset,
        a_mapped_window_keeps_to_its_rights,
        two_processes_load_store_and_do_rma_in_each_others_shared_window,
        direct_and_posted_atomics_of_two_processes_lose_no_add,
        stores_are_there_when_their_notification_is_counted,
        only_a_shared_window_on_shared_memory_gives_direct_access,
        a_shared_window_needs_every_right_and_shared_memory,
        shared_memory_outlasts_its_window_and_its_owner,
    ],
}

fn offer(pair: &mut Pair, window: &Window) -> RemoteWindow {
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    pair.until_some("the key is traded", |pair| pair.a.window_info(remote).unwrap());
    remote
}

fn accesses_to_a_mapped_window_finish_while_the_target_does_not_poll(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let window = pair.b.allocate_window(MIB, Rights::ALL).unwrap();
    let remote = offer(&mut pair, &window);
    let a = &mut pair.a;
    for level in [Level::Inject, Level::Transmit, Level::Delivery] {
        for len in [1, 8, EAGER_LIMIT + 1, MIB] {
            let bytes = pattern(len + level as usize, len);
            let put = a.write(remote, 0, bytes.clone()).level(level).post().unwrap();
            a.finish(0, put);
            assert_bytes(&contents(window.memory())[..len], &bytes);
            let get = a.read(remote, 0, vec![0; len]).fence().post().unwrap();
            assert_bytes(a.finish(0, get).data(), &bytes);
        }
    }
    window.memory().write(0, &[0; 8]).unwrap();
    for (op, operand, old) in [(Add, 5_u64, 0), (CompareSwap(5), 7, 5), (Max, 9, 7), (Add, 0, 9)] {
        let atomic = a.fetch_atomic(remote, 0, op, operand).post().unwrap();
        assert_eq!(a.finish(0, atomic).fetched::<u64>().unwrap(), old);
    }
    let flush = a.flush(pair.to_b).unwrap();
    a.finish(0, flush);
}

fn a_window_over_part_of_the_memory_is_mapped_at_its_offset(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let memory = pair.b.allocate(9).unwrap();
    let window = pair.b.window(&memory.slice(3..6).unwrap(), Rights::ALL).unwrap();
    let remote = offer(&mut pair, &window);
    let put = pair.a.write(remote, 0, b"abc".to_vec()).post().unwrap();
    pair.a.finish(0, put);
    let outside = pair.a.write(remote, 1, b"xyz".to_vec()).post();
    assert_eq!(pair.a.failure(0, outside).kind(), ErrorKind::Access);
    assert_eq!(contents(&memory), b"\0\0\0abc\0\0\0");
}

/// A read-only window is mapped read-only, so a write that got past the check would be a fault.
fn a_mapped_window_keeps_to_its_rights(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    for rights in [Rights::READ, Rights::WRITE, Rights::ATOMIC] {
        let window = pair.b.allocate_window(8, rights).unwrap();
        let remote = offer(&mut pair, &window);
        let posts = [
            (Rights::READ, pair.a.read(remote, 0, vec![0; 8]).post()),
            (Rights::WRITE, pair.a.write(remote, 0, vec![0; 8]).post()),
            (Rights::ATOMIC, pair.a.atomic(remote, 0, Add, 0_u64).post()),
        ];
        for (needed, posted) in posts {
            match needed == rights {
                true => _ = pair.a.finish(0, posted.unwrap()),
                false => assert_eq!(pair.a.failure(0, posted).kind(), ErrorKind::Access),
            }
        }
    }
}

/// A process's shared window, and the other's.
struct Halves {
    side: Side,
    index: usize,
    ours: Window,
    remote: RemoteWindow,
    theirs: Memory,
}

/// Runs `story` in this process and in a child.
fn on_both_sides(fabric: Fabric, story: impl Fn(&mut Halves, &mut Channel)) {
    let run = |index, channel: &mut Channel| {
        let mut side = Side::meet(fabric.builder(index), channel);
        let options = WindowOptions::new(Rights::ALL).counters(1);
        let ours = side.context.shared_window(LONG, options).unwrap();
        channel.say(ours.key());
        let remote = side.attach(channel);
        let theirs = side.context.shared_memory(remote).unwrap().unwrap();
        let mut halves = Halves { side, index, ours, remote, theirs };
        story(&mut halves, channel);
        halves.side.keep_step(channel);
    };
    let mut child = Program::new(|parent| run(B, parent)).start();
    run(A, &mut child.channel);
    child.assert_succeeds();
}

fn two_processes_load_store_and_do_rma_in_each_others_shared_window(fabric: Fabric) {
    on_both_sides(fabric, |Halves { side, index, ours, remote, theirs }, channel| {
        let (us, them) = (*index, 1 - *index);
        theirs.write(0, &pattern(us, LONG)).unwrap();
        channel.say("stored");
        channel.expect("stored");
        assert_bytes(&contents(ours.memory()), &pattern(them, LONG));
        let get = side.context.read(*remote, 0, vec![0; LONG]).post().unwrap();
        assert_bytes(side.context.finish(0, get).data(), &pattern(us, LONG));
        side.keep_step(channel);

        let put = side.context.write(*remote, 0, pattern(us + 2, LONG)).post().unwrap();
        side.context.finish(0, put);
        assert_bytes(&contents(theirs), &pattern(us + 2, LONG));
        assert!(theirs.write(LONG, &[0]).is_err(), "the memory ends where the window does");
    });
}

fn direct_and_posted_atomics_of_two_processes_lose_no_add(fabric: Fabric) {
    const ROUNDS: u64 = 10_000;
    on_both_sides(fabric, |Halves { side, ours, remote, theirs, .. }, channel| {
        side.keep_step(channel);
        for _ in 0..ROUNDS {
            ours.memory().fetch_atomic(0, Add, 1_u64).unwrap();
            theirs.fetch_atomic(0, Add, 1_u64).unwrap();
            let add = side.context.atomic(*remote, 0, Add, 1_u64).post().unwrap();
            side.context.finish(0, add);
        }
        side.keep_step(channel);
        assert_eq!(ours.memory().fetch_atomic(0, Add, 0_u64).unwrap(), 3 * ROUNDS);
    });
}

/// The rounds use two slots in turn, since a side may be one round ahead of the other.
fn stores_are_there_when_their_notification_is_counted(fabric: Fabric) {
    const SLOT_LEN: usize = 256;
    on_both_sides(fabric, |Halves { side, index, ours, remote, theirs }, _| {
        let (counter, mut seen) = (ours.counter(0).unwrap(), [0; SLOT_LEN]);
        for round in 0..500 {
            let slot = round % 2 * SLOT_LEN;
            theirs.write(slot, &pattern(2 * round + *index, SLOT_LEN)).unwrap();
            side.context.notify(*remote, 0).silent().post().unwrap();
            side.context.until("it is counted", |_| counter.reached(round as u64 + 1));
            ours.memory().read(slot, &mut seen).unwrap();
            assert_bytes(&seen, &pattern(2 * round + 1 - *index, SLOT_LEN));
        }
        assert_eq!(counter.get(), 500);
    });
}

fn only_a_shared_window_on_shared_memory_gives_direct_access(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let window = pair.b.allocate_window(8, Rights::ALL).unwrap();
    let remote = offer(&mut pair, &window);
    let error = pair.a.shared_memory(remote).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_names(&error, &["shared_window"]);

    let mut pair = Pair::open(Fabric::Tcp.builder(A), fabric.mixed(B));
    let window = pair.b.shared_window(8, Rights::ALL).unwrap();
    let remote = offer(&mut pair, &window);
    assert_names(&pair.a.shared_memory(remote).unwrap_err(), &["not on shared memory"]);
    pair.write(remote, 0, b"over TCP".to_vec());
    assert_eq!(contents(window.memory()), b"over TCP");
}

fn a_shared_window_needs_every_right_and_shared_memory(fabric: Fabric) {
    let error = open_one(fabric.builder(A)).shared_window(8, Rights::READ).unwrap_err();
    assert_names(&error, &["Rights::ALL"]);
    let error = open_one(Fabric::Tcp.builder(A)).shared_window(8, Rights::ALL).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_names(&error, &["needs shared memory"]);
}

fn shared_memory_outlasts_its_window_and_its_owner(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let window = pair.b.shared_window(4, Rights::ALL).unwrap();
    let remote = offer(&mut pair, &window);
    let theirs = pair.a.shared_memory(remote).unwrap().unwrap();
    let close = pair.b.close_window(&window).unwrap();
    pair.finish(B, close);
    let late = pair.a.write(remote, 0, vec![1]).post();
    assert_eq!(pair.failure(A, late).kind(), ErrorKind::Access);
    assert!(pair.a.shared_memory(remote).is_err(), "a closed window is given out no more");

    drop((window, pair));
    theirs.write(0, b"weft").unwrap();
    assert_eq!(contents(&theirs), b"weft");
}
