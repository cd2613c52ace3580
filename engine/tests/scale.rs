//! What thousands of idle peers cost one context in memory. `--nocapture` shows the figures, and
//! `benches/idle_links.rs` has the cost in time.
//!
//! Both count a whole process's heap, so the simulated one runs in a process of its own.

mod crowd;
#[macro_use]
mod harness;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crowd::{Hub, Simulated};
use harness::*;

/// The bytes of the heap's blocks, by the era in which they were made.
static LIVE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static ERA: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What glibc takes for a block: its header, rounded up.
fn footprint(layout: Layout) -> usize {
    (layout.size() + 8).next_multiple_of(16).max(32)
}

/// With a last byte for the era.
fn extended(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size() + 1, layout.align()).unwrap()
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let era = ERA.load(Relaxed);
        LIVE[era].fetch_add(footprint(layout), Relaxed);
        // SAFETY: the block has a byte more than was asked for.
        unsafe {
            let start = System.alloc(extended(layout));
            if !start.is_null() {
                start.add(layout.size()).write(era as u8);
            }
            start
        }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the block came from `alloc`.
        unsafe {
            LIVE[usize::from(start.add(layout.size()).read())]
                .fetch_sub(footprint(layout), Relaxed);
            System.dealloc(start, extended(layout));
        }
    }
}

const TIMEOUT: Duration = Duration::from_secs(10);

#[test]
fn ten_thousand_simulated_peers_dial_at_once_over_ud_and_then_take_under_2_kib_each() {
    const PEERS: usize = 10_000;
    enter(
        module_path!(),
        "ten_thousand_simulated_peers_dial_at_once_over_ud_and_then_take_under_2_kib_each",
    );
    alone(|| {
        let Simulated { mut hub, peers, hosts, sim } = Simulated::over_ud(PEERS, TIMEOUT);
        let (joined, links) = (sim.now(), hub.context.report().links);
        assert_eq!(links.iter().filter(|link| link.kind == Some(LinkKind::Ud)).count(), PEERS);
        let pairs = sim.live_objects().into_iter().find(|(kind, _)| *kind == "queue pair");
        assert_eq!(pairs, Some(("queue pair", PEERS + 1)), "each context has one");

        while sim.now() < joined + TIMEOUT * 5 / 4 {
            (0..16).for_each(|_| hub.serve());
            sim.advance(Duration::from_millis(10));
        }
        assert!(hub.context.take_event().is_none(), "heartbeats keep every peer");

        // The peers share the heap, so the hub's part is what its death frees. That counts its fixed
        // costs too, and the simulated NIC's record of each address handle.
        hosts.iter().for_each(sim::Host::stop);
        let before = LIVE[0].load(Relaxed);
        ERA.store(1, Relaxed);
        hosts[0].kill();
        drop(hub);
        let each = (before - LIVE[0].load(Relaxed)) / PEERS;
        eprintln!(
            "{PEERS} peers over UD joined in {joined:.1?} of virtual time, and take {each} bytes each"
        );
        assert!((500..2 * KIB).contains(&each), "{each} bytes a peer");
        std::mem::forget((peers, links));
    });
}

#[test]
fn a_thousand_tcp_peers_dial_at_once_and_then_take_under_16_kib_each() {
    const PEERS: usize = 1000;
    enter(module_path!(), "a_thousand_tcp_peers_dial_at_once_and_then_take_under_16_kib_each");
    let program = Program::new(|parent| {
        let _peers = crowd::tcp_peers(&parent.hear(), PEERS, PATIENCE * 4);
        parent.say("idle");
        parent.expect("done");
        std::process::exit(0);
    });
    crowd::allow_descriptors(2 * PEERS);
    let mut hub = Hub::new(crowd::open(crowd::on_tcp(PATIENCE * 4).open()));
    let (mut child, before) = (program.start(), LIVE[0].load(Relaxed));
    child.channel.say(hub.context.endpoint().address());
    while child.channel.try_hear().is_none() {
        hub.serve();
        std::thread::sleep(Duration::from_millis(1));
    }

    let each = (LIVE[0].load(Relaxed) - before) / PEERS;
    eprintln!("{PEERS} peers over TCP take {each} bytes each");
    assert_eq!(hub.context.report().links.len(), PEERS);
    assert!((500..16 * KIB).contains(&each), "{each} bytes a peer");
    child.channel.say("done");
    child.assert_succeeds();
}
