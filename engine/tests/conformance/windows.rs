//! A window's key, rights, bounds and lifetime. A bad access fails alone and changes nothing.

use crate::harness::*;
use crate::rma::await_contents;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        a_key_is_traded_for_bounds_and_rights,
        a_key_survives_serialisation,
        a_missing_right_fails_that_access_alone,
        an_access_out_of_bounds_fails_alone,
        a_window_on_a_slice_exposes_only_the_slice,
        a_forged_key_is_refused,
        a_key_for_another_endpoint_or_context_is_refused,
        an_empty_window_allows_only_empty_accesses,
        a_closed_window_is_stale_and_gives_its_memory_back,
        a_close_waits_for_accesses_in_flight,
        a_close_waits_for_its_origins_until_they_are_lost,
        a_dropped_window_closes,
        closing_one_window_leaves_another_on_the_same_memory,
        a_window_closes_only_on_its_own_context,
        a_detached_handle_is_refused_and_its_operations_go_on,
    ],
}

const LEN: usize = 20 * KIB;

fn both() -> Rights {
    Rights::READ | Rights::WRITE
}

#[track_caller]
fn assert_denied(pair: &mut Pair, remote: RemoteWindow, offset: u64, len: usize) {
    let write = pair.a.write(remote, offset, vec![0; len]).post();
    let read = pair.a.read(remote, offset, vec![0; len]).post();
    for posted in [write, read] {
        let error = pair.failure(A, posted);
        assert_eq!(error.kind(), ErrorKind::Access, "{len} bytes at {offset}: {error}");
    }
}

fn a_key_is_traded_for_bounds_and_rights(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for (len, rights) in [(1, Rights::READ), (LEN, Rights::WRITE), (77, both())] {
        let (_window, remote) = pair.attached(vec![0; len], rights);
        let info = pair.a.window_info(remote).unwrap().unwrap();
        assert_eq!((info.len, info.rights), (len as u64, rights));
    }
}

fn a_key_survives_serialisation(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let window = pair.b.window(&Memory::new(b"weft".to_vec()), Rights::READ).unwrap();
    let (bytes, text) = (window.key().to_bytes(), window.key().to_string());
    for key in [WindowKey::from_bytes(&bytes).unwrap(), text.parse().unwrap()] {
        let remote = pair.a.attach(pair.to_b, &key).unwrap();
        assert_eq!(pair.read(remote, 0, 4), b"weft");
    }
}

fn a_missing_right_fails_that_access_alone(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (readable, read_only) = pair.window(pattern(0, LEN), Rights::READ);
    let (writable, write_only) = pair.window(vec![0; LEN], Rights::WRITE);
    // The first is posted while the keys are being traded.
    for len in [8, 8, LEN] {
        let write = pair.a.write(read_only, 0, vec![0; len]).post();
        let read = pair.a.read(write_only, 0, vec![0; len]).post();
        for (posted, right) in [(write, "WRITE"), (read, "READ")] {
            let error = pair.failure(A, posted);
            assert_eq!(error.kind(), ErrorKind::Access);
            assert_names(&error, &[right]);
        }
    }
    assert_bytes(&pair.read(read_only, 0, LEN), &pattern(0, LEN));
    assert_bytes(&contents(readable.memory()), &pattern(0, LEN));
    pair.write(write_only, 0, pattern(1, LEN));
    await_contents(&mut pair, writable.memory(), &pattern(1, LEN));
}

fn an_access_out_of_bounds_fails_alone(fabric: Fabric) {
    let end = LEN as u64;
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.window(pattern(0, LEN), both());
    let outside = [
        (0, LEN + 1),
        (end, 1),
        (end - 1, 2),
        (end + 1, 0),
        (1 << 32, 1),
        (u64::MAX, 1),
        (u64::MAX - 3, 8),
    ];
    for (offset, len) in outside {
        assert_denied(&mut pair, remote, offset, len);
    }
    let refused = pair.a.write(remote, end, vec![7]).post().unwrap_err();
    assert_eq!(refused.buffer.unwrap().into_vec(), [7]);

    assert_eq!(pair.read(remote, end, 0), []);
    assert_bytes(&pair.read(remote, end - 1, 1), &pattern(0, LEN)[LEN - 1..]);
    assert_bytes(&contents(window.memory()), &pattern(0, LEN));
    pair.assert_carries(8);
}

fn a_window_on_a_slice_exposes_only_the_slice(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let memory = window_memory(&pair.b, b"...abc...".to_vec());
    let window = pair.b.window(&memory.slice(3..6).unwrap(), both()).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    assert_eq!(pair.read(remote, 0, 3), b"abc");
    assert_denied(&mut pair, remote, 1, 3);
    pair.write(remote, 0, b"xyz".to_vec());
    await_contents(&mut pair, &memory, b"...xyz...");
}

#[track_caller]
fn assert_key_is_refused(pair: &mut Pair, key: &WindowKey) {
    let remote = pair.a.attach(pair.to_b, key).unwrap();
    assert_denied(pair, remote, 0, 1);
    assert_eq!(pair.a.window_info(remote).unwrap_err().kind(), ErrorKind::Access);
}

fn a_forged_key_is_refused(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![1], both());
    for byte in 3..11 {
        let mut forged = window.key().to_bytes();
        forged[byte] ^= 1;
        assert_key_is_refused(&mut pair, &WindowKey::from_bytes(&forged).unwrap());
    }
    assert_eq!(pair.read(remote, 0, 1), [1]);
}

fn a_key_for_another_endpoint_or_context_is_refused(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (theirs, remote) = pair.attached(vec![1], both());
    let ours = pair.a.window(&Memory::new(vec![2]), both()).unwrap();
    assert_key_is_refused(&mut pair, &ours.key());

    let mut elsewhere = theirs.key().to_bytes();
    elsewhere[1] = 9;
    let error = match pair.a.attach(pair.to_b, &WindowKey::from_bytes(&elsewhere).unwrap()) {
        Ok(missing) => pair.until_some("it is refused", |pair| pair.a.window_info(missing).err()),
        Err(error) => error,
    };
    assert_names(&error, &["context 9"]);
    assert_eq!(pair.read(remote, 0, 1), [1]);
}

fn an_empty_window_allows_only_empty_accesses(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.window(vec![], both());
    assert_eq!(pair.write(remote, 0, vec![]).len, 0);
    assert_eq!(pair.read(remote, 0, 0), []);
    assert_denied(&mut pair, remote, 0, 1);
}

fn a_closed_window_is_stale_and_gives_its_memory_back(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(pattern(0, LEN), both());
    let close = pair.b.close_window(&window).unwrap();
    let done = pair.until_some("the window closes", |pair| pair.b.take_rx()).ok().unwrap();
    assert_eq!((done.request, done.kind), (close, Kind::CloseWindow));

    // A successor does not revive the key or the handle.
    let (_successor, fresh) = pair.attached(vec![3], both());
    assert_denied(&mut pair, remote, 0, 1);
    assert_key_is_refused(&mut pair, &window.key());
    assert_eq!(pair.read(fresh, 0, 1), [3]);

    let memory = window.memory().clone();
    drop(window);
    assert_bytes(&memory.into_buffer().unwrap(), &pattern(0, LEN));
}

fn a_close_waits_for_accesses_in_flight(fabric: Fabric) {
    let len = fabric.scale(MIB, LONG);
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![0; 8 * len], both());
    let writes: Vec<_> = (0..8)
        .map(|index| {
            pair.a.write(remote, (index * len) as u64, pattern(index, len)).post().unwrap()
        })
        .collect();
    let close = pair.b.close_window(&window).unwrap();
    pair.finish(B, close);
    let at_close = contents(window.memory());

    for (index, (write, part)) in writes.into_iter().zip(at_close.chunks(len)).enumerate() {
        match pair.outcome(A, write).result {
            Ok(()) => assert_bytes(part, &pattern(index, len)),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Access);
                assert_bytes(part, &vec![0; len]);
            }
        }
    }
    pair.assert_carries(LONG);
    assert_bytes(&contents(window.memory()), &at_close);
}

fn a_close_waits_for_its_origins_until_they_are_lost(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let unused = pair.b.window(&Memory::new(vec![0]), both()).unwrap();
    let close = pair.b.close_window(&unused).unwrap();
    pair.b.finish(0, close);

    let (window, _) = pair.attached(vec![0], both());
    let Pair { a, mut b, .. } = pair;
    let close = b.close_window(&window).unwrap();
    assert_eq!(b.wait(close, MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    drop(a);
    b.finish(0, close);
}

fn a_dropped_window_closes(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.attached(vec![1], both());
    let (key, memory) = (window.key(), window.memory().clone());
    std::thread::spawn(move || drop(window)).join().unwrap();
    pair.until("the origin is told", |pair| pair.a.window_info(remote).is_err());
    assert_denied(&mut pair, remote, 0, 1);
    assert_key_is_refused(&mut pair, &key);

    let mut memory = Some(memory);
    let buffer = pair.until_some("the memory is let go", |_| {
        memory.take().unwrap().into_buffer().map_err(|held| memory = Some(held)).ok()
    });
    assert_eq!(buffer.into_vec(), [1]);
    assert_eq!(pair.b.poll(), 0, "dropping has no completion");
}

fn closing_one_window_leaves_another_on_the_same_memory(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (first, writer) = pair.attached(vec![0], Rights::WRITE);
    let second = pair.b.window(first.memory(), Rights::READ).unwrap();
    let reader = pair.a.attach(pair.to_b, &second.key()).unwrap();
    pair.write(writer, 0, vec![8]);
    let close = pair.b.close_window(&first).unwrap();
    pair.finish(B, close);
    assert_eq!(pair.read(reader, 0, 1), [8]);
}

fn a_window_closes_only_on_its_own_context(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.window(vec![1], Rights::READ);
    assert_eq!(pair.a.close_window(&window).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(pair.read(remote, 0, 1), [1]);
}

fn a_detached_handle_is_refused_and_its_operations_go_on(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.window(pattern(0, LEN), Rights::READ);
    let read = pair.a.read(remote, 0, vec![0; LEN]).post().unwrap();
    pair.a.detach(remote).unwrap();
    assert_bytes(pair.finish(A, read).data(), &pattern(0, LEN));

    let again = pair.a.attach(pair.to_b, &window.key()).unwrap();
    assert!(pair.a.read(remote, 0, vec![0]).post().is_err());
    assert!(pair.a.detach(remote).is_err());
    assert_bytes(&pair.read(again, 0, 8), &pattern(0, 8));
}
