//! A context that sleeps is woken by everything that it could be waiting for.
//!
//! The endpoints' timeout is so long that no sweep could stand in for a lost wake-up. A wait's own timer
//! may be left from an earlier one, so it is set well past what a wait is allowed.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::harness::*;

suite! {
    unsimulated: [
        round_trips_between_sleepers_lose_no_wake_up,
        a_stream_between_sleepers_gets_past_full_queues,
        a_sleeper_serves_accesses_and_hears_of_notifications,
        the_descriptor_is_readable_only_when_there_is_work,
        a_sleeper_is_not_woken_while_nothing_happens,
        a_sleeper_learns_that_its_peer_has_gone,
    ],
    without_devices: [a_sleeping_wait_and_a_receive_end_at_their_timeouts],
}

fn sleeper(fabric: Fabric, side: usize) -> Builder {
    fabric.builder(side).waiting(Waiting::Sleep).timeout(PATIENCE * 100)
}

/// Runs each side on a thread of its own, which keeps serving until both are done.
fn duet(
    fabric: Fabric,
    a: impl FnOnce(&mut Context, Peer),
    b: impl FnOnce(&mut Context, Peer) + Send,
) {
    let [ours, theirs] = [A, B].map(|side| sleeper(fabric, side).open().unwrap());
    let (to_b, to_a) =
        (ours.insert(&theirs.address()).unwrap(), theirs.insert(&ours.address()).unwrap());
    let farewell = |context: &mut Context, peer| {
        let heard = context.recv(Tag(u64::MAX), vec![]).post().unwrap();
        let said = insist(context, |it| it.send(peer, vec![]).tag(Tag(u64::MAX)).post());
        finish(context, heard);
        // The peer may leave before it has acknowledged.
        context.wait(said, PATIENCE).unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut context = theirs.token(0).unwrap().open().unwrap();
            b(&mut context, to_a);
            farewell(&mut context, to_a);
        });
        let mut context = ours.token(0).unwrap().open().unwrap();
        a(&mut context, to_b);
        farewell(&mut context, to_b);
    });
}

#[track_caller]
fn finish(context: &mut Context, request: Request) -> Completion {
    let start = Stopwatch::start();
    let done = context.wait(request, PATIENCE * 3).unwrap().ok().unwrap();
    assert!(start.elapsed() < PATIENCE, "only the timeout woke it");
    done
}

#[track_caller]
fn idle(context: &mut Context) {
    let start = Stopwatch::start();
    context.idle(PATIENCE * 3);
    assert!(start.elapsed() < PATIENCE, "only the timeout woke it");
}

#[track_caller]
fn insist(
    context: &mut Context,
    post: impl Fn(&mut Context) -> Result<Request, Refused>,
) -> Request {
    loop {
        match post(context) {
            Ok(request) => return request,
            Err(refused) => assert!(refused.is_full(), "{refused:?}"),
        }
        idle(context);
    }
}

fn receive(context: &mut Context, len: usize) -> Completion {
    let request = context.recv(Filter::untagged(), vec![0; len]).post().unwrap();
    finish(context, request)
}

/// `WEFT_TEST_ROUNDS` makes the tests that count rounds longer.
fn rounds(usual: u64) -> u64 {
    std::env::var("WEFT_TEST_ROUNDS")
        .map_or(usual, |it| it.parse().expect("WEFT_TEST_ROUNDS must be a number"))
}

fn round_trips_between_sleepers_lose_no_wake_up(fabric: Fabric) {
    let rounds = rounds(fabric.scale(5000, 200));
    let ask = |context: &mut Context, peer| {
        for round in 0..rounds {
            context.inject(peer, &round.to_le_bytes()).post().unwrap();
            assert_eq!(receive(context, 8).data(), round.to_le_bytes());
        }
    };
    duet(fabric, ask, |context, peer| {
        for _ in 0..rounds {
            let question = receive(context, 8);
            context.inject(peer, question.data()).post().unwrap();
        }
    });
}

fn a_stream_between_sleepers_gets_past_full_queues(fabric: Fabric) {
    let short = std::iter::repeat_n(EAGER_LIMIT, fabric.scale(2000, 60));
    let lens: Vec<_> = short.chain([LONG, 20 * KIB, fabric.scale(16 * MIB, LONG), 0]).collect();
    let send = |context: &mut Context, peer| {
        for (number, &len) in lens.iter().enumerate() {
            let bytes = SharedBuffer::new(pattern(number, len));
            insist(context, |it| it.send(peer, bytes.clone()).silent().post());
        }
    };
    duet(fabric, send, |context, _| {
        for (number, &len) in lens.iter().enumerate() {
            if number == 1 {
                sleep(MOMENT);
            }
            assert_bytes(receive(context, len).data(), &pattern(number, len));
        }
    });
}

fn a_sleeper_serves_accesses_and_hears_of_notifications(fabric: Fabric) {
    let by_nic = fabric.is_native().then_some(NotifyMethod::Nic);
    for method in by_nic.into_iter().chain([NotifyMethod::Poll]) {
        let origin = |context: &mut Context, peer| {
            let key = WindowKey::from_bytes(receive(context, 64).data()).unwrap();
            let remote = context.attach(peer, &key).unwrap();
            for round in 0..20 {
                let write = context.write(remote, 0, pattern(round, LONG >> round)).notify(0);
                let write = write.post().unwrap();
                finish(context, write);
                receive(context, 0);
                let read = context.read(remote, 0, vec![0; LONG >> round]).post().unwrap();
                assert_bytes(finish(context, read).data(), &pattern(round, LONG >> round));
            }
        };
        duet(fabric, origin, |context, peer| {
            let options = WindowOptions::new(Rights::ALL).counters(1).notify_method(method);
            let window = context.allocate_window(LONG, options).unwrap();
            context.inject(peer, &window.key().to_bytes()).post().unwrap();
            for count in 1..=20 {
                while !window.counter(0).unwrap().reached(count) {
                    idle(context);
                }
                context.inject(peer, &[]).post().unwrap();
            }
            // The last read is still to come.
            std::mem::forget(window);
        });
    }
}

fn is_readable(context: &mut Context, within: Duration) -> bool {
    let fd = context.descriptor().unwrap().as_raw_fd();
    let mut asked = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut asked, 1, within.as_millis() as i32) == 1 }
}

/// Arms B until it stays quiet, as it must once the link's set-up and timers are over.
fn fall_quiet(pair: &mut Pair) {
    pair.until("it is quiet", |pair| pair.b.arm() && !is_readable(&mut pair.b, MOMENT));
}

fn the_descriptor_is_readable_only_when_there_is_work(fabric: Fabric) {
    fabric.without_loss(|fabric| {
        let mut pair = Pair::open(sleeper(fabric, A), sleeper(fabric, B)).linked();
        for round in 0..3 {
            let receive = pair.recv(Filter::untagged(), 1);
            fall_quiet(&mut pair);
            pair.a.inject(pair.to_b, &[round]).post().unwrap();
            pair.a.submit();
            assert!(is_readable(&mut pair.b, PATIENCE));
            assert_eq!(pair.finish(B, receive).data(), [round]);
        }
        fall_quiet(&mut pair);
        pair.b.waker().wake();
        assert!(is_readable(&mut pair.b, PATIENCE));
        assert!(!pair.b.arm());
    });
}

fn a_sleeper_is_not_woken_while_nothing_happens(fabric: Fabric) {
    let mut pair = Pair::open(sleeper(fabric, A), sleeper(fabric, B)).linked();
    pair.assert_carries(LONG);
    fall_quiet(&mut pair);
    let (start, mut wakes) = (Stopwatch::start(), 0);
    while start.elapsed() < MOMENT * 6 {
        wakes += u32::from(!pair.b.arm() || is_readable(&mut pair.b, MOMENT));
    }
    assert!(wakes < 20, "it woke {wakes} times");
}

fn a_sleeper_learns_that_its_peer_has_gone(fabric: Fabric) {
    let mut pair = Pair::open(sleeper(fabric, A), sleeper(fabric, B)).linked();
    let receive = pair.recv(Filter::untagged().source(pair.to_a), 1);
    let (endpoint, start) = (pair.a.endpoint().clone(), Stopwatch::start());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(MOMENT);
            endpoint.remove(pair.to_b).unwrap();
        });
        assert_lost(&pair.b.wait(receive, PATIENCE).unwrap().result.unwrap_err());
    });
    assert!(start.elapsed() < PATIENCE);
}

fn a_sleeping_wait_and_a_receive_end_at_their_timeouts(fabric: Fabric) {
    let mut context = open_one(sleeper(fabric, A));
    let start = Stopwatch::start();
    let receive = context.recv(Tag(1), vec![0]).timeout(MOMENT).post().unwrap();
    let error = context.wait(receive, PATIENCE).unwrap().result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    let receive = context.recv(Tag(1), vec![0]).post().unwrap();
    assert_eq!(context.wait(receive, MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!((2 * MOMENT..PATIENCE).contains(&start.elapsed()));
}

#[test]
fn a_waker_loses_no_wake_up() {
    let (rounds, turn) = (rounds(50_000), AtomicU64::new(0));
    let endpoint = sleeper(Fabric::Tcp, A).contexts(2).open().unwrap();
    let wakers = [(); 2].map(|()| std::sync::OnceLock::<Waker>::new());
    let play = |side: usize| {
        let mut context = endpoint.token(side).unwrap().open().unwrap();
        wakers[side].set(context.waker()).unwrap();
        for round in 0..rounds {
            while turn.load(Ordering::Relaxed) != 2 * round + side as u64 {
                idle(&mut context);
            }
            turn.fetch_add(1, Ordering::Relaxed);
            wakers[1 - side].wait().wake();
        }
    };
    std::thread::scope(|scope| _ = [0, 1].map(|side| scope.spawn(move || play(side))));
    assert_eq!(turn.into_inner(), 2 * rounds);
}

#[test]
fn a_sleeping_wait_sees_a_count_that_another_context_makes() {
    let (mut context, counter) = (open_one(sleeper(Fabric::Shm, A)), Counter::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(MOMENT);
            let mut pair = Pair::new(Fabric::Shm);
            let send = pair.a.send(pair.to_b, vec![]).count(&counter).post().unwrap();
            pair.finish(A, send);
        });
        let start = Stopwatch::start();
        assert_eq!(context.wait_counter(&counter, 1, PATIENCE).unwrap(), 1);
        assert!(start.elapsed() < PATIENCE);
    });
}

#[test]
fn stopping_wakes_sleeping_threads() {
    let endpoint = sleeper(Fabric::Shm, A).open().unwrap();
    let threads = endpoint.spawn_polling(|_| Ok(7), |_, _, _| Ok(())).unwrap();
    sleep(MOMENT);
    let start = Stopwatch::start();
    threads.stop();
    assert_eq!(threads.join().unwrap(), [7]);
    assert!(start.elapsed() < PATIENCE);
}
