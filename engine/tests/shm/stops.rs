//! A peer that is stopped while it uses our memory.

use std::sync::atomic::{AtomicPtr, Ordering};

use crate::harness::*;
use crate::side::Side;

suite! {
    on_shared_memory: [
        a_pull_from_a_pool_that_resumes_after_its_timeout_fails,
        a_pull_from_a_vec_that_resumes_after_its_timeout_fails,
        a_window_whose_peer_is_lost_inside_a_put_closes_as_outcome_unknown,
        a_window_whose_peer_is_killed_inside_a_put_closes_cleanly,
    ],
}

fn a_pull_from_a_pool_that_resumes_after_its_timeout_fails(fabric: Fabric) {
    a_pull_that_resumes_fails(fabric, Backing::Pool);
}

fn a_pull_from_a_vec_that_resumes_after_its_timeout_fails(fabric: Fabric) {
    a_pull_that_resumes_fails(fabric, Backing::Vec);
}

/// The places of all its pieces are in the ring when it stops, so it could go on with no word from the sender.
fn a_pull_that_resumes_fails(fabric: Fabric, backing: Backing) {
    let program = Program::new(|parent| {
        let Side { mut context, .. } = Side::meet(fabric.builder(B), parent);
        let landing = Memory::new(vec![0; MIB]);
        let recv = context.recv(Filter::untagged(), landing.clone()).post().unwrap();
        let has_landed = |offset| {
            let mut byte = [0];
            landing.read(offset, &mut byte).unwrap();
            byte != [0]
        };
        context.until("the pull begins", |_| has_landed(0));
        assert!(!has_landed(MIB - 1), "one poll took the whole message");
        parent.say("stopping");
        // SAFETY: it touches no memory.
        unsafe { libc::raise(libc::SIGSTOP) };
        assert_lost(&context.failure(0, Ok(recv)));
    });
    let mut child = program.start();
    let builder = fabric.builder(A).timeout(fabric.short_timeout());
    let mut side = Side::meet(builder, &mut child.channel);
    let buffer = backing.buffer(&side.context, &pattern(0, MIB));
    let send = side.context.send(side.peer, buffer).post().unwrap();
    side.hear(&mut child.channel);
    child.wait_until_stopped();

    let mut done = side.context.outcome(0, send);
    assert_lost(done.result.as_ref().unwrap_err());
    done.buffer.as_mut().unwrap().fill(0);
    child.signal(libc::SIGCONT);
    child.assert_succeeds();
}

/// Makes this process stop when it first touches a page in the middle of `bytes`.
fn stop_inside(bytes: &mut [u8]) {
    static PAGE: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn stop(_: libc::c_int) {
        // SAFETY: the page gets back the rights that it had.
        unsafe {
            libc::raise(libc::SIGSTOP);
            libc::mprotect(PAGE.load(Ordering::Relaxed), 1, libc::PROT_READ | libc::PROT_WRITE);
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        }
    }
    let middle = bytes.len() / 2;
    let page = bytes[middle..].as_mut_ptr().map_addr(|it| it.next_multiple_of(64 * KIB)).cast();
    PAGE.store(page, Ordering::Relaxed);
    // SAFETY: the page lies inside the bytes, and the handler undoes this at their first use.
    unsafe {
        libc::signal(libc::SIGSEGV, stop as *const () as usize);
        assert_eq!(libc::mprotect(page, 1, libc::PROT_NONE), 0);
    }
}

/// A child that is stopped half-way through a put, and the window that it writes.
fn stopped_inside_a_put(fabric: Fabric, timeout: Duration) -> (Process, Side, Window) {
    let program = Program::new(|parent| {
        let mut side = Side::meet(fabric.builder(B), parent);
        let (remote, mut bytes) = (side.attach(parent), pattern(0, MIB));
        stop_inside(&mut bytes);
        parent.say("putting");
        side.context.write(remote, 0, bytes).post().unwrap();
        let late = side.context.write(remote, 0, pattern(1, MIB)).post();
        assert_lost(&side.context.failure(0, late));
    });
    let mut child = program.start();
    let mut side = Side::meet(fabric.builder(A).timeout(timeout), &mut child.channel);
    let window = side.context.allocate_window(MIB, Rights::WRITE).unwrap();
    child.channel.say(window.key());
    side.hear(&mut child.channel);
    child.wait_until_stopped();
    (child, side, window)
}

fn a_window_whose_peer_is_lost_inside_a_put_closes_as_outcome_unknown(fabric: Fabric) {
    let (child, Side { mut context, peer }, window) =
        stopped_inside_a_put(fabric, fabric.short_timeout());
    let untouched = context.allocate_window(8, Rights::WRITE).unwrap();
    let close = context.close_window(&window).unwrap();
    let error = context.failure(0, Ok(close));
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    assert_names(&error, &[&peer.to_string(), "stopped in an access"]);
    let close = context.close_window(&untouched).unwrap();
    context.finish(0, close);

    // It finishes the put that it was in, and no other.
    child.signal(libc::SIGCONT);
    child.assert_succeeds();
    assert_bytes(&contents(window.memory()), &pattern(0, MIB));
}

fn a_window_whose_peer_is_killed_inside_a_put_closes_cleanly(fabric: Fabric) {
    let (child, Side { mut context, .. }, window) = stopped_inside_a_put(fabric, PATIENCE * 2);
    let close = context.close_window(&window).unwrap();
    context.poll_for(MOMENT);
    assert!(context.take_request(close).is_none(), "the put may still go on");
    drop(child);
    context.finish(0, close);
}
