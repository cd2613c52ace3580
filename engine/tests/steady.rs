//! What the polling thread does not do once it is warm: allocate, or when idle call the kernel.

#[macro_use]
mod harness;

use std::alloc::{GlobalAlloc, Layout, System};
use std::backtrace::Backtrace;
use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;

use harness::*;

suite! {
    every_fabric: [
        expected_messages_allocate_nothing,
        unexpected_messages_allocate_nothing,
        injects_allocate_nothing,
        reads_and_writes_allocate_nothing,
        being_told_full_allocates_nothing,
    ],
    with_processes: [an_idle_poll_makes_no_system_call],
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    /// While it is set, each allocation prints where it came from.
    static IS_WARM: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and the thread-locals need no allocation or destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let count = ALLOCATIONS.get() + 1;
        if IS_WARM.replace(false) {
            eprintln!("allocating {} bytes at:\n{}", layout.size(), Backtrace::force_capture());
            IS_WARM.set(true);
        }
        ALLOCATIONS.set(count);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

/// The operations in flight at once.
const BURST: usize = 8;
const EAGER: [usize; 4] = [0, 8, 1000, EAGER_LIMIT];
const ANNOUNCED: usize = 20 * KIB;

/// A linked pair, and a pool for each side.
struct Traffic {
    pair: Pair,
    pools: [Pool; 2],
    /// Never repeats, so that a table of tags has to forget the old ones.
    next_tag: u64,
}

impl Traffic {
    fn new(pair: Pair) -> Self {
        let mut pair = pair.linked();
        let pools = [A, B].map(|side| pair.at(side).pool(BURST + 1, ANNOUNCED).unwrap());
        Self { pair, pools, next_tag: 0 }
    }

    fn buffer(&self, side: usize, len: usize) -> Buffer {
        let mut buffer = self.pools[side].take().unwrap();
        buffer.set_len(len).unwrap();
        buffer
    }

    fn tags(&mut self) -> [Tag; BURST] {
        self.next_tag += BURST as u64;
        std::array::from_fn(|index| Tag(self.next_tag + index as u64))
    }

    fn send(&mut self, tag: Tag, len: usize) -> Request {
        self.pair.send(tag, self.buffer(A, len))
    }

    /// Takes turns among the shapes of filter.
    fn recv(&mut self, tag: Tag) -> Request {
        let exact = Filter::tagged(tag);
        let filter =
            [exact, exact.source(self.pair.to_a), exact.ignoring(1 << 63)][tag.0 as usize % 3];
        let buffer = self.buffer(B, ANNOUNCED);
        self.pair.b.recv(filter, buffer).post().unwrap()
    }

    fn finish(&mut self, side: usize, requests: [Request; BURST], len: usize) {
        for request in requests {
            assert_eq!(self.pair.finish(side, request).len, len);
        }
    }

    #[track_caller]
    fn assert_steady(mut self, fabric: Fabric, mut round: impl FnMut(&mut Self)) {
        let (cold, rounds) = (ALLOCATIONS.get(), fabric.scale(100, 12));
        assert!(cold > 0, "the allocator counts");
        (0..rounds).for_each(|_| round(&mut self));
        let warm = ALLOCATIONS.get();
        IS_WARM.set(true);
        // One round that allocates is enough, and keeps the report short.
        for _ in (0..2 * rounds).take_while(|_| ALLOCATIONS.get() == warm) {
            round(&mut self);
        }
        IS_WARM.set(false);
        assert_eq!(
            ALLOCATIONS.get() - warm,
            0,
            "allocations after the {} of the warm-up",
            warm - cold
        );
    }
}

fn expected_messages_allocate_nothing(fabric: Fabric) {
    Traffic::new(Pair::new(fabric)).assert_steady(fabric, |traffic| {
        for len in EAGER.into_iter().chain([ANNOUNCED]) {
            let tags = traffic.tags();
            let receives = tags.map(|tag| traffic.recv(tag));
            let sends = tags.map(|tag| traffic.send(tag, len));
            traffic.finish(B, receives, len);
            traffic.finish(A, sends, len);
        }
    });
}

fn unexpected_messages_allocate_nothing(fabric: Fabric) {
    Traffic::new(Pair::new(fabric)).assert_steady(fabric, |traffic| {
        for len in EAGER.into_iter().chain([ANNOUNCED]) {
            let tags = traffic.tags();
            let sends = tags.map(|tag| traffic.send(tag, len));
            traffic.pair.arrival(tags[BURST - 1]);
            let receives = tags.map(|tag| traffic.recv(tag));
            traffic.finish(B, receives, len);
            traffic.finish(A, sends, len);
        }
    });
}

fn injects_allocate_nothing(fabric: Fabric) {
    Traffic::new(Pair::new(fabric)).assert_steady(fabric, |traffic| {
        for len in EAGER {
            let tags = traffic.tags();
            let receives = tags.map(|tag| traffic.recv(tag));
            for tag in tags {
                traffic.pair.until("the inject is accepted", |pair| {
                    pair.a.inject(pair.to_b, &[1; EAGER_LIMIT][..len]).tag(tag).post().is_ok()
                });
            }
            traffic.finish(B, receives, len);
        }
    });
}

fn reads_and_writes_allocate_nothing(fabric: Fabric) {
    let mut traffic = Traffic::new(Pair::new(fabric));
    let (_window, remote) = traffic.pair.attached(vec![0; ANNOUNCED], Rights::READ | Rights::WRITE);
    traffic.assert_steady(fabric, |traffic| {
        for len in EAGER.into_iter().chain([ANNOUNCED]) {
            let accesses = std::array::from_fn(|index| {
                traffic.pair.insist(traffic.buffer(A, len), |pair, buffer| match index % 2 {
                    0 => pair.a.write(remote, 0, buffer).post(),
                    _ => pair.a.read(remote, 0, buffer).post(),
                })
            });
            traffic.finish(A, accesses, len);
        }
    });
}

fn being_told_full_allocates_nothing(fabric: Fabric) {
    let pair = Pair::open(fabric.builder(A).tx_depth(BURST), fabric.builder(B));
    Traffic::new(pair).assert_steady(fabric, |traffic| {
        let tags = traffic.tags();
        let (receives, sends) =
            (tags.map(|tag| traffic.recv(tag)), tags.map(|tag| traffic.send(tag, 8)));
        let extra = traffic.buffer(A, 8);
        assert!(traffic.pair.a.send(traffic.pair.to_b, extra).post().unwrap_err().is_full());
        traffic.finish(B, receives, 8);
        traffic.finish(A, sends, 8);
    });
}

fn an_idle_poll_makes_no_system_call(fabric: Fabric) {
    let program = Program::new(|parent| {
        let misbehave: bool = parent.hear();
        let mut pair = Pair::new(fabric);
        pair.assert_carries(8);
        pair.assert_carries(LONG);
        pair.recv(Tag(1), 8);
        pair.poll_for(MOMENT * 4);

        seccomp::die_at_any_call_but_exit();
        let ready: usize = (0..100_000).map(|_| pair.a.poll() + pair.b.poll()).sum();
        if misbehave {
            std::thread::yield_now();
        }
        // SAFETY: it ends the process, and runs nothing on the way.
        unsafe { libc::_exit(i32::from(ready != 0)) };
    });
    let run = |misbehave: bool| {
        let mut child = program.start();
        child.channel.say(misbehave);
        child.wait()
    };
    assert_eq!(run(true).signal(), Some(libc::SIGSYS), "the filter catches a system call");
    let status = run(false);
    assert!(status.success(), "the child ended with {status}");
}
