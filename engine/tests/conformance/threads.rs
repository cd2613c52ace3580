//! The threads that an endpoint spawns: pinning, the polling loop, stop, join and panics.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use weftline_topology::current_cpu;

use crate::harness::*;

suite! {
    unsimulated: [
        spawn_runs_each_context_on_its_own_pinned_thread,
        contexts_run_on_the_cores_that_were_named,
        spawn_polling_hands_over_each_completion,
        a_panic_stops_the_other_threads_and_is_reported,
        a_handlers_error_stops_the_threads_and_is_reported,
        dropping_the_threads_stops_them,
        no_body_runs_unless_every_context_is_free,
    ],
}

fn poll_until_stopped(context: &mut Context, stop: &Stop) {
    context.until("the threads are stopped", |_| stop.is_raised());
}

fn spawn_runs_each_context_on_its_own_pinned_thread(fabric: Fabric) {
    let endpoint = fabric.builder(A).contexts(3).open().unwrap();
    let threads = endpoint.spawn(|context, _| {
        let allowed = std::thread::available_parallelism().unwrap().get();
        Ok((context.index(), current_cpu(), allowed))
    });
    let expected =
        endpoint.cores().unwrap().iter().enumerate().map(|(index, &cpu)| (index, Some(cpu), 1));
    assert_eq!(threads.unwrap().join().unwrap(), expected.collect::<Vec<_>>());
}

fn contexts_run_on_the_cores_that_were_named(fabric: Fabric) {
    let cpu = current_cpu().unwrap();
    let endpoint = fabric.builder(A).contexts(2).cores([cpu, cpu]).open().unwrap();
    assert!(!endpoint.placement_warnings().unwrap().is_empty(), "sharing a core is warned of");
    let threads = endpoint.spawn(|_, _| Ok(current_cpu())).unwrap();
    assert_eq!(threads.join().unwrap(), [Some(cpu); 2]);
}

fn spawn_polling_hands_over_each_completion(fabric: Fabric) {
    let server = fabric.builder(B).contexts(2).open().unwrap();
    let echo = server.spawn_polling(
        |context| Ok(context.recv(Filter::untagged(), vec![0; 64]).post().map(|_| 0)?),
        |served, context, done| {
            let done = done.ok()?;
            context.inject(done.source.unwrap(), done.data()).immediate(*served).post()?;
            context.recv(Filter::untagged(), done.buffer.unwrap()).post()?;
            *served += 1;
            Ok(())
        },
    );
    let echo = echo.unwrap();

    let mut client = open_one(fabric.builder(A));
    let peer = client.endpoint().insert(&server.address()).unwrap();
    for (index, before) in [(0, 0), (1, 0), (1, 1), (0, 1), (1, 2)] {
        let recv = client.recv(Filter::untagged(), vec![0; 64]).post().unwrap();
        client.inject(peer.context(index), &pattern(index, 50)).post().unwrap();
        let got = client.finish(0, recv);
        assert_eq!((got.source, got.immediate), (Some(peer.context(index)), Some(before)));
        assert_bytes(got.data(), &pattern(index, 50));
    }
    echo.stop();
    assert_eq!(echo.join().unwrap(), [2, 3]);
}

fn a_panic_stops_the_other_threads_and_is_reported(fabric: Fabric) {
    let endpoint = fabric.builder(A).contexts(2).open().unwrap();
    let threads = endpoint.spawn(|context, stop| {
        assert_ne!(context.index(), 1, "the loom is on fire");
        poll_until_stopped(context, stop);
        Ok(())
    });
    let error = threads.unwrap().join().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Panicked);
    assert_names(&error, &["context 1", "the loom is on fire"]);
}

fn a_handlers_error_stops_the_threads_and_is_reported(fabric: Fabric) {
    let endpoint = fabric.builder(A).contexts(2).open().unwrap();
    let start = |context: &mut Context| {
        let recv = context.recv(Tag(1), vec![]).post()?;
        Ok(context.index() == 1 && context.cancel(recv))
    };
    let threads = endpoint.spawn_polling(start, |_, _, done| done.result).unwrap();
    assert_eq!(threads.join().unwrap_err().kind(), ErrorKind::Cancelled);
}

fn dropping_the_threads_stops_them(fabric: Fabric) {
    let endpoint = fabric.builder(A).contexts(2).open().unwrap();
    let returned = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&returned);
    let threads = endpoint.spawn(move |context, stop| {
        poll_until_stopped(context, stop);
        Ok(counter.fetch_add(1, Ordering::AcqRel))
    });
    let signal = threads.as_ref().unwrap().stop_signal();
    assert!(!signal.is_raised());
    drop(threads);
    assert_eq!((signal.is_raised(), returned.load(Ordering::Acquire)), (true, 2));
}

fn no_body_runs_unless_every_context_is_free(fabric: Fabric) {
    let endpoint = fabric.builder(A).contexts(2).open().unwrap();
    let token = endpoint.token(1).unwrap();
    assert_names(&endpoint.spawn(|_, _| Ok(())).unwrap_err(), &["context 1"]);
    drop(token);
    assert_eq!(endpoint.spawn(|context, _| Ok(context.index())).unwrap().join().unwrap(), [0, 1]);
}
