//! Reading, waiting for and resetting a window's counters, and changing their number.

use crate::harness::*;
use crate::notifications::{SIZES, attach, await_count, counts, methods, offer, put, settle};

suite! {
    also_on_mapped_windows,
    every_fabric: [
        a_counter_is_read_tested_and_reset,
        raising_keeps_values_keys_and_handles,
        raising_keeps_notifications_in_flight,
        more_counters_than_the_limit_are_refused,
        lowering_completes_only_after_origins_drain,
        a_counter_that_comes_back_starts_at_zero,
    ],
    unsimulated: [
        a_wait_polls_until_its_threshold_or_times_out,
        a_wait_for_any_names_the_counter_that_reached_its_threshold,
        resets_that_race_notifications_lose_none,
    ],
}

#[track_caller]
fn resize(pair: &mut Pair, window: &Window, count: usize) {
    let request = pair.b.resize_counters(window, count).unwrap();
    assert_eq!(pair.finish(B, request).kind, Kind::ResizeCounters);
    assert_eq!(window.counters(), count);
}

fn a_counter_is_read_tested_and_reset(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0], options.counters(2));
        assert_eq!(pair.a.window_info(remote).unwrap().unwrap().counters, 2);
        assert_names(&window.counter(2).unwrap_err(), &["counter 2"]);
        assert!(counter.reached(0) && !counter.reached(1));
        for index in [0, 1, 0, 0] {
            put(&mut pair, remote, 0, vec![1], index);
        }
        settle(&mut pair);
        assert_eq!(counts(&window), [3, 1]);
        assert!(counter.reached(3) && !counter.reached(4));

        assert_eq!([counter.reset(), counter.reset()], [3, 0]);
        assert_eq!(counts(&window), [0, 1]);
        put(&mut pair, remote, 0, vec![1], 0);
        await_count(&mut pair, &counter, 1);
    }
}

fn a_wait_polls_until_its_threshold_or_times_out(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (_window, remote, counter) = offer(&mut pair, vec![0], options);
        for _ in 0..2 {
            put(&mut pair, remote, 0, vec![1], 0);
        }
        let Pair { a, b, .. } = &mut pair;
        let start = Stopwatch::start();
        while b.wait_counter(&counter, 2, MOMENT / 10).is_err() {
            assert!(start.elapsed() < PATIENCE, "waiting does not poll");
            a.poll();
        }
        assert_eq!(b.wait_counter(&counter, 1, Duration::ZERO).unwrap(), 2);
        assert_eq!(counter.wait(2, Duration::ZERO).unwrap(), 2);

        let start = Stopwatch::start();
        for waited in [b.wait_counter(&counter, 3, MOMENT), counter.wait(3, MOMENT)] {
            let error = waited.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert_names(&error, &["2 of 3"]);
        }
        assert!(start.elapsed() >= 2 * MOMENT, "a wait gave up early");
    }
}

fn a_wait_for_any_names_the_counter_that_reached_its_threshold(fabric: Fabric) {
    fabric.without_loss(|fabric| {
        let mut pair = Pair::new(fabric);
        for options in methods(fabric) {
            let (_one, to_first, first) = offer(&mut pair, vec![0], options);
            let (_other, to_second, second) = offer(&mut pair, vec![0], options);
            let wanted = [(&first, 2), (&second, 1)];
            put(&mut pair, to_first, 0, vec![1], 0);
            await_count(&mut pair, &first, 1);
            let error = pair.b.wait_any_counter(&wanted, MOMENT).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);

            std::thread::scope(|scope| {
                let waiter = scope.spawn(|| Counter::wait_any(&wanted, PATIENCE));
                put(&mut pair, to_second, 0, vec![1], 0);
                pair.until("the waiter wakes", |_| waiter.is_finished());
                assert_eq!(waiter.join().unwrap().unwrap(), 1);
            });
            second.reset();
            put(&mut pair, to_first, 0, vec![1], 0);
            pair.a.submit();
            assert_eq!(pair.b.wait_any_counter(&wanted, PATIENCE).unwrap(), 0);
        }
        assert_eq!(pair.b.wait_any_counter(&[], PATIENCE).unwrap_err().kind(), ErrorKind::Invalid);
    });
}

fn resets_that_race_notifications_lose_none(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let total = fabric.scale(10_000, 300);
    for options in methods(fabric) {
        let (_window, remote, counter) = offer(&mut pair, vec![0], options);
        let theirs = counter.clone();
        let resetter = std::thread::spawn(move || {
            let (start, mut taken) = (Stopwatch::start(), 0);
            while taken < total && start.elapsed() < PATIENCE {
                taken += (0..256).map(|_| theirs.reset()).sum::<u64>();
                std::thread::yield_now();
            }
            taken
        });
        for _ in 0..total {
            pair.insist(vec![1], |pair, byte| {
                pair.a.write(remote, 0, byte).notify(0).silent().post()
            });
        }
        pair.until("every count is taken", |_| resetter.is_finished());
        settle(&mut pair);
        assert_eq!((resetter.join().unwrap(), counter.get()), (total, 0));
    }
}

fn raising_keeps_values_keys_and_handles(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, first) = offer(&mut pair, vec![0], options.counters_hint(16));
        let (key, mut expected) = (window.key(), vec![0]);
        for count in [2, 16, 17, 1000, MAX_COUNTERS] {
            let raise = pair.b.resize_counters(&window, count).unwrap();
            pair.b.take_request(raise).expect("raising completes at once").ok().unwrap();
            let first_new = expected.len();
            expected.resize(count, 0);
            for index in [count - 1, first_new, 0] {
                put(&mut pair, remote, 0, vec![1], index);
                expected[index] += 1;
            }
            settle(&mut pair);
            assert!(counts(&window) == expected, "the counts are wrong among {count}");
            assert_eq!(first.get(), expected[0]);
        }
        assert_eq!(window.key(), key);
        let late = attach(&mut pair, &window);
        assert_eq!(pair.a.window_info(late).unwrap().unwrap().counters, MAX_COUNTERS);
    }
}

fn raising_keeps_notifications_in_flight(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0; LONG], options);
        let mut requests = Vec::new();
        for (step, len) in SIZES.into_iter().enumerate() {
            requests.push(put(&mut pair, remote, 0, vec![1; len], 0));
            requests.push(pair.a.read(remote, 0, vec![0; len]).notify(0).post().unwrap());
            pair.a.submit();
            resize(&mut pair, &window, 9 << step);
            // A new index makes the origin trade the key again, under the others.
            requests.push(put(&mut pair, remote, 0, vec![], (9 << step) - 1));
        }
        requests.into_iter().for_each(|request| _ = pair.finish(A, request));
        await_count(&mut pair, &counter, 2 * SIZES.len() as u64);
        settle(&mut pair);
        assert_eq!(counts(&window).iter().sum::<u64>(), 3 * SIZES.len() as u64);
    }
}

fn more_counters_than_the_limit_are_refused(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, counter) = offer(&mut pair, vec![0], options);
        for count in [MAX_COUNTERS + 1, usize::MAX] {
            let at_creation = pair.b.allocate_window(1, options.counters(count)).unwrap_err();
            for error in [at_creation, pair.b.resize_counters(&window, count).unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::Invalid);
                assert_names(&error, &[&MAX_COUNTERS.to_string()]);
            }
        }
        assert_eq!(window.counters(), 1);
        put(&mut pair, remote, 0, vec![1], 0);
        await_count(&mut pair, &counter, 1);
    }
}

fn lowering_completes_only_after_origins_drain(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, kept) = offer(&mut pair, vec![0; LONG], options.counters(20));
        let going = window.counter(19).unwrap();
        let to_kept = SIZES.map(|len| put(&mut pair, remote, 0, vec![1; len], 0));
        let to_going = SIZES.map(|len| put(&mut pair, remote, 0, vec![1; len], 19));
        let lower = pair.b.resize_counters(&window, 1).unwrap();
        assert_eq!(pair.b.wait(lower, MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
        pair.finish(B, lower);

        let at_end = going.get();
        let done = to_going.into_iter().filter(|&write| pair.outcome(A, write).result.is_ok());
        assert_eq!(done.count() as u64, at_end);
        to_kept.into_iter().for_each(|write| _ = pair.finish(A, write));
        await_count(&mut pair, &kept, SIZES.len() as u64);

        assert!(window.counter(1).is_err());
        for index in [1, 19] {
            let posted = pair.a.write(remote, 0, vec![2]).notify(index).post();
            assert_eq!(pair.failure(A, posted).kind(), ErrorKind::Access);
        }
        assert_eq!((pair.read(remote, 0, 1), going.get()), (vec![1], at_end));
    }
}

fn a_counter_that_comes_back_starts_at_zero(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in methods(fabric) {
        let (window, remote, _) = offer(&mut pair, vec![0], options.counters(3));
        for index in 0..3 {
            put(&mut pair, remote, 0, vec![1], index);
        }
        settle(&mut pair);
        // This one is in flight when its counter goes.
        let late = put(&mut pair, remote, 0, vec![1], 2);
        resize(&mut pair, &window, 1);
        pair.outcome(A, late);
        resize(&mut pair, &window, 3);
        settle(&mut pair);
        assert_eq!(counts(&window), [1, 0, 0]);
        put(&mut pair, remote, 0, vec![1], 2);
        settle(&mut pair);
        assert_eq!(counts(&window), [1, 0, 1]);

        resize(&mut pair, &window, 0);
        resize(&mut pair, &window, 3);
        assert_eq!(counts(&window), [0; 3]);
    }
}
