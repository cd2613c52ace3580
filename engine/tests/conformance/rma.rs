//! Reads and writes move the right bytes, and complete at their initiator.

use std::ptr::NonNull;

use crate::harness::*;
use crate::messages::sizes;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        a_read_completes_at_its_initiator_with_nothing_special_enabled,
        a_write_completes_at_its_initiator_and_not_at_its_target,
        every_size_moves_exactly_with_vecs,
        every_size_moves_exactly_with_pool_buffers,
        every_size_moves_exactly_from_shared_buffers,
        many_accesses_can_be_in_flight,
        both_sides_can_read_and_write_at_once,
        a_buffer_may_be_reused_after_an_inject_level_write,
        a_read_has_its_data_whatever_level_was_asked,
        any_context_can_use_any_contexts_window,
        a_context_can_use_its_own_window,
        fresh_memory_at_an_old_address_is_the_memory_that_is_used,
        fresh_memory_at_an_old_address_serves_messages_and_windows,
    ],
    with_rc: [native_accesses_finish_while_the_target_does_not_poll],
}

fn both() -> Rights {
    Rights::READ | Rights::WRITE
}

/// `Transmit` does not promise that the target's CPU can see a write yet.
#[track_caller]
pub fn await_contents(all: &mut impl Drive, memory: &Memory, expected: &[u8]) {
    all.until("the window holds what was written", |_| contents(memory) == expected);
}

fn a_read_completes_at_its_initiator_with_nothing_special_enabled(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.window(b"warp and weft".to_vec(), Rights::READ);
    let read = pair.a.read(remote, 9, vec![0; 4]).user(6).post().unwrap();
    let done = pair.until_some("the read completes", |pair| pair.a.take_tx()).ok().unwrap();
    assert_eq!(
        (done.request, done.kind, done.user, done.data()),
        (read, Kind::Read, 6, &b"weft"[..])
    );
    assert_eq!(pair.b.poll(), 0);
}

fn a_write_completes_at_its_initiator_and_not_at_its_target(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.window(b"warp and ....".to_vec(), Rights::WRITE);
    let write = pair.a.write(remote, 9, b"weft".to_vec()).user(6).post().unwrap();
    let done = pair.finish(A, write);
    assert_eq!((done.kind, done.user, done.data()), (Kind::Write, 6, &b"weft"[..]));
    await_contents(&mut pair, window.memory(), b"warp and weft");
    assert_eq!(pair.b.poll(), 0);
}

fn every_size_moves_exactly(fabric: Fabric, backing: Backing) {
    let mut pair = Pair::new(fabric);
    for len in sizes(fabric) {
        let (window, remote) = pair.attached(vec![0; len + 6], both());
        let bytes = pattern(len, len);
        let payload = backing.payload(&pair.a, &bytes);
        let write = pair.a.write(remote, 3, payload).post().unwrap();
        assert_eq!(pair.finish(A, write).len, len);
        await_contents(&mut pair, window.memory(), &[&[0; 3], &bytes[..], &[0; 3]].concat());

        let room = backing.buffer(&pair.a, &vec![0; len]);
        let read = pair.a.read(remote, 3, room).post().unwrap();
        assert_bytes(pair.finish(A, read).data(), &bytes);
    }
}

fn every_size_moves_exactly_with_vecs(fabric: Fabric) {
    every_size_moves_exactly(fabric, Backing::Vec);
}

fn every_size_moves_exactly_with_pool_buffers(fabric: Fabric) {
    every_size_moves_exactly(fabric, Backing::Pool);
}

fn every_size_moves_exactly_from_shared_buffers(fabric: Fabric) {
    every_size_moves_exactly(fabric, Backing::Shared);
}

/// More than a NIC has reads outstanding, or a send queue has entries.
fn many_accesses_can_be_in_flight(fabric: Fabric) {
    let lens: Vec<_> =
        (0..500).map(|index| if index % 50 == 0 { 20 * KIB } else { index }).collect();
    let total = lens.iter().sum();
    let (old, new) = (pattern(1, total), pattern(2, total));
    let mut pair = Pair::new(fabric);
    let (_source, from) = pair.window(old.clone(), Rights::READ);
    let (sink, to) = pair.window(vec![0; total], Rights::WRITE);

    let (mut start, mut posted) = (0, Vec::new());
    for len in lens {
        let (range, offset) = (start..start + len, start as u64);
        let read =
            pair.insist(vec![0; len], |pair, buffer| pair.a.read(from, offset, buffer).post());
        let bytes = new[range.clone()].to_vec();
        let write = pair.insist(bytes, |pair, buffer| pair.a.write(to, offset, buffer).post());
        posted.push((range, read, write));
        start += len;
    }
    for (range, read, write) in posted {
        assert_bytes(pair.finish(A, read).data(), &old[range]);
        pair.finish(A, write);
    }
    await_contents(&mut pair, sink.memory(), &new);
}

fn both_sides_can_read_and_write_at_once(fabric: Fabric) {
    let len = fabric.scale(8 * MIB, MIB / 2);
    let mut pair = Pair::new(fabric);
    let windows = [A, B].map(|side| {
        let bytes = [pattern(side, len), vec![0; len]].concat();
        let memory = window_memory(pair.at(side), bytes);
        pair.at(side).window(&memory, both()).unwrap()
    });
    let posted = [(A, B, pair.to_b), (B, A, pair.to_a)].map(|(side, other, peer)| {
        let context = pair.at(side);
        let remote = context.attach(peer, &windows[other].key()).unwrap();
        let read = context.read(remote, 0, vec![0; len]).post().unwrap();
        let write = context.write(remote, len as u64, pattern(side + 2, len)).post().unwrap();
        (side, other, read, write)
    });
    for (side, other, read, write) in posted {
        assert_bytes(pair.finish(side, read).data(), &pattern(other, len));
        pair.finish(side, write);
        let expected = [pattern(other, len), pattern(side + 2, len)].concat();
        await_contents(&mut pair, windows[other].memory(), &expected);
    }
}

fn a_buffer_may_be_reused_after_an_inject_level_write(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for len in [8, 600, EAGER_LIMIT, LONG] {
        let (window, remote) = pair.attached(vec![0; 4 * len], Rights::WRITE);
        let (mut buffer, bytes) = (pair.a.buffer(len).unwrap(), pattern(len, 4 * len));
        for (index, part) in bytes.chunks(len).enumerate() {
            buffer.copy_from_slice(part);
            let offset = (index * len) as u64;
            let write = pair.insist(buffer, |pair, it| {
                pair.a.write(remote, offset, it).level(Level::Inject).post()
            });
            buffer = pair.finish(A, write).buffer.unwrap();
            buffer.fill(0);
        }
        await_contents(&mut pair, window.memory(), &bytes);
    }
}

fn a_read_has_its_data_whatever_level_was_asked(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(pattern(0, LONG), Rights::READ);
    for len in [8, LONG] {
        let read = pair.a.read(remote, 0, vec![0; len]).level(Level::Inject).post().unwrap();
        assert_bytes(pair.finish(A, read).data(), &pattern(0, len));
    }
}

fn any_context_can_use_any_contexts_window(fabric: Fabric) {
    let [origin, target] = [A, B].map(|side| fabric.builder(side).contexts(2).open().unwrap());
    let peer = origin.insert(&target.address()).unwrap();
    let mut all = open_all(&[&origin, &target]);
    for owner in [2, 3] {
        let memory = all[owner].allocate(2).unwrap();
        let window = all[owner].window(&memory, Rights::WRITE).unwrap();
        for user in [0, 1] {
            let remote = all[user].attach(peer, &window.key()).unwrap();
            let write =
                all[user].write(remote, user as u64, vec![(owner + user) as u8]).post().unwrap();
            all.finish(user, write);
        }
        await_contents(&mut all, &memory, &[owner as u8, owner as u8 + 1]);
    }
}

fn a_context_can_use_its_own_window(fabric: Fabric) {
    let mut context = open_one(fabric.builder(A));
    let myself = context.endpoint().insert(&context.endpoint().address()).unwrap();
    let window = context.window(&context.allocate(LONG).unwrap(), both()).unwrap();
    let remote = context.attach(myself, &window.key()).unwrap();

    let write = context.write(remote, 0, pattern(0, LONG)).post().unwrap();
    context.finish(0, write);
    await_contents(&mut context, window.memory(), &pattern(0, LONG));
    let read = context.read(remote, 0, vec![0; LONG]).post().unwrap();
    assert_bytes(context.finish(0, read).data(), &pattern(0, LONG));
    let close = context.close_window(&window).unwrap();
    context.finish(0, close);
}

/// New pages, in place of this test's own at `old`.
fn map_pages(old: Option<NonNull<u8>>) -> NonNull<u8> {
    let at = old.map_or(std::ptr::null_mut(), |old| old.as_ptr().cast());
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | old.map_or(0, |_| libc::MAP_FIXED);
    // SAFETY: a fixed mapping replaces only this test's own, which no buffer holds by then.
    let start = unsafe { libc::mmap(at, LONG, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    NonNull::new(start.cast()).unwrap()
}

fn fresh_memory_at_an_old_address_serves_messages_and_windows(fabric: Fabric) {
    let (mut pair, start) = (Pair::new(fabric), map_pages(None));
    for round in 0..3 {
        // SAFETY: the mapping is zeroed and is never unmapped, and the last round's window is gone.
        let buffer = unsafe { Buffer::from_raw(map_pages(Some(start)), LONG) };
        let recv = pair.b.recv(Tag(1), buffer).post().unwrap();
        pair.send(Tag(1), pattern(round, LONG));
        let buffer = pair.finish(B, recv).buffer.unwrap();
        assert_bytes(&buffer, &pattern(round, LONG));

        let window = pair.b.window(&Memory::new(buffer), both()).unwrap();
        let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
        assert_bytes(&pair.read(remote, 0, LONG), &pattern(round, LONG));
        pair.write(remote, 0, pattern(round + 10, LONG));
        await_contents(&mut pair, window.memory(), &pattern(round + 10, LONG));
        let close = pair.b.close_window(&window).unwrap();
        pair.finish(B, close);
    }
}

fn fresh_memory_at_an_old_address_is_the_memory_that_is_used(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; LONG], both());
    let start = map_pages(None);
    for round in 0..3 {
        let start = map_pages(Some(start));
        // SAFETY: the mapping is zeroed and is never unmapped, and the last round's buffer is gone.
        let mut buffer = unsafe { Buffer::from_raw(start, LONG) };
        buffer.copy_from_slice(&pattern(round, LONG));
        let buffer = pair.write(remote, 0, buffer).buffer.unwrap();
        await_contents(&mut pair, window.memory(), &pattern(round, LONG));

        window.memory().write(0, &pattern(round + 10, LONG)).unwrap();
        let read = pair.a.read(remote, 0, buffer).post().unwrap();
        assert_bytes(pair.finish(A, read).data(), &pattern(round + 10, LONG));
    }
}

fn native_accesses_finish_while_the_target_does_not_poll(fabric: Fabric) {
    let mut pair = Pair::open(fabric.mixed(A).require(Capability::NativeRma), fabric.mixed(B));
    let (window, remote) = pair.attached(vec![0; LONG], both());
    let origin = &mut pair.a;
    // More operations than a link has credits.
    for len in [8; 300].into_iter().chain([EAGER_LIMIT, LONG]) {
        let write = origin.write(remote, 0, pattern(len, len)).post().unwrap();
        origin.finish(0, write);
        let read = origin.read(remote, 0, vec![0; len]).post().unwrap();
        assert_bytes(origin.finish(0, read).data(), &pattern(len, len));
    }
    await_contents(origin, window.memory(), &pattern(LONG, LONG));
}

#[test]
fn on_tcp_an_access_is_served_when_its_target_polls() {
    let mut pair = Pair::new(Fabric::Tcp);
    let (_window, remote) = pair.attached(vec![5], Rights::READ);
    let read = pair.a.read(remote, 0, vec![0]).post().unwrap();
    assert_eq!(pair.a.wait(read, MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(pair.finish(A, read).data(), [5]);
}
