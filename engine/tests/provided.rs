//! What the libfabric provider leans on: contexts that move, numbered windows, and the order of atomics.

#[macro_use]
mod harness;

use harness::*;

suite! {
    every_fabric: [
        a_number_is_free_once_its_window_has_closed,
        an_unregistered_window_is_written_and_read,
        cpu_atomics_take_effect_in_the_order_posted,
    ],
    real_fabrics: [a_movable_context_keeps_its_link_on_another_thread],
}

fn a_number_is_free_once_its_window_has_closed(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let options = || WindowOptions::new(Rights::ALL).numbered(7);
    for byte in 1..=3 {
        let memory = window_memory(&pair.b, vec![0]);
        let window = pair.b.window(&memory, options()).unwrap();
        assert_names(&pair.b.window(&memory, options()).unwrap_err(), &["numbered 7"]);
        let remote = pair.a.attach(pair.to_b, &WindowKey::numbered(0, 7)).unwrap();
        pair.write(remote, 0, vec![byte]);
        assert_eq!(pair.read(remote, 0, 1), [byte]);
        // The handle is dropped with no poll before the next window is made.
        let close = pair.b.close_window(&window).unwrap();
        pair.finish(B, close);
    }
}

fn an_unregistered_window_is_written_and_read(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let memory = window_memory(&pair.b, vec![0; LONG]);
    let window = pair.b.window(&memory, WindowOptions::new(Rights::ALL).unregistered()).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    pair.write(remote, 0, pattern(1, LONG));
    assert_bytes(&pair.read(remote, 0, LONG), &pattern(1, LONG));
}

fn cpu_atomics_take_effect_in_the_order_posted(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.window(vec![0; 8], Rights::ALL);
    // The first round waits for the link and the key.
    for _ in 0..2 {
        let fetches = Vec::from_iter((0..20_u64).map(|number| {
            pair.a.atomic(remote, 0, AtomicOp::Swap, number).post().unwrap();
            pair.a.accumulate(remote, 0, AtomicOp::Add, &[number]).post().unwrap();
            (number, pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).post().unwrap())
        }));
        for (number, fetch) in fetches {
            assert_eq!(pair.finish(A, fetch).fetched::<u64>().unwrap(), 2 * number);
        }
    }
}

fn a_movable_context_keeps_its_link_on_another_thread(fabric: Fabric) {
    let endpoint = fabric.builder(A).open().unwrap();
    let peer = endpoint.insert(&endpoint.address()).unwrap();
    let mut context = match endpoint.token(0).unwrap().open_movable() {
        Ok(context) => context,
        // This fabric insists on io_uring.
        Err(error) => {
            assert_eq!(fabric, Fabric::Tcp);
            return assert_names(&error, &["io_uring", "Builder::io"]);
        }
    };
    for byte in 0..3 {
        let turn = std::thread::spawn(move || {
            let receive = context.recv(Tag(1), vec![0]).post().unwrap();
            context.send(peer, vec![byte]).tag(Tag(1)).post().unwrap();
            assert_eq!(context.finish(0, receive).data(), [byte]);
            context
        });
        context = turn.join().unwrap();
    }
}
