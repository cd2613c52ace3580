//! What the polling thread does not do once it is warm: allocate, or when idle call the kernel.

#[macro_use]
mod harness;

use std::alloc::{GlobalAlloc, Layout, System};
use std::backtrace::Backtrace;
use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;

use harness::*;
use weftline::asynchronous::AsyncContext;

suite! {
    real_fabrics: [
        expected_messages_allocate_nothing,
        unexpected_messages_allocate_nothing,
        injects_allocate_nothing,
        bytes_and_slices_of_memory_allocate_nothing,
        reads_and_writes_allocate_nothing,
        atomics_allocate_nothing,
        notified_puts_and_gets_allocate_nothing,
        strided_and_listed_accesses_allocate_nothing,
        events_allocate_nothing,
        fences_and_flushes_allocate_nothing,
        counted_sends_allocate_nothing_at_any_level,
        being_told_full_allocates_nothing,
        a_receive_of_many_allocates_nothing,
        scoped_messages_allocate_nothing,
        futures_allocate_nothing,
    ],
    without_epoll: [an_idle_poll_makes_no_system_call],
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

    /// A window on B with room for any of the buffers, twice over.
    fn window(&mut self, options: WindowOptions) -> (Window, RemoteWindow) {
        let window = self.pair.b.allocate_window(2 * ANNOUNCED, options).unwrap();
        let remote = self.pair.a.attach(self.pair.to_b, &window.key()).unwrap();
        (window, remote)
    }

    /// Does a burst of accesses of `len` bytes, each with the options that `set` gives it.
    fn writes_and_reads(
        &mut self,
        remote: RemoteWindow,
        ranges: &Ranges,
        len: usize,
        set: fn(RmaOp<'_>) -> RmaOp<'_>,
    ) {
        let accesses = std::array::from_fn(|index| {
            self.pair.insist(self.buffer(A, len), |pair, buffer| match index % 2 {
                0 => set(pair.a.write(remote, ranges, buffer)).post(),
                _ => set(pair.a.read(remote, ranges, buffer)).post(),
            })
        });
        self.finish(A, accesses, len);
    }

    /// Does a burst of the atomics that every domain has, half of them notified.
    fn atomics(&mut self, remote: RemoteWindow) {
        let origin = &mut self.pair.a;
        let atomics = std::array::from_fn(|index| {
            let atomic = match index % 3 {
                0 => origin.atomic(remote, 0, AtomicOp::Add, 1_u64),
                1 => origin.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64),
                _ => origin.fetch_atomic(remote, 8, AtomicOp::CompareSwap(0), 0_u64),
            };
            if index % 2 == 0 { atomic.notify(0) } else { atomic }.post().unwrap()
        });
        self.finish(A, atomics, 8);
    }

    fn await_count(&mut self, counter: &Counter, count: usize) {
        self.pair.until("all are counted", |_| counter.reached(count as u64));
        assert_eq!(counter.reset(), count as u64);
    }

    #[track_caller]
    fn assert_steady(mut self, fabric: Fabric, mut round: impl FnMut(&mut Self)) {
        assert_steady(fabric, || round(&mut self));
    }
}

#[track_caller]
fn assert_steady(fabric: Fabric, mut round: impl FnMut()) {
    let (cold, rounds) = (ALLOCATIONS.get(), fabric.scale(100, 12));
    assert!(cold > 0, "the allocator counts");
    (0..rounds).for_each(|_| round());
    // How deep a queue gets depends on timing, so one may reach its high-water mark late, but not again
    // and again.
    let is_steady = (0..3).any(|_| {
        let warm = ALLOCATIONS.get();
        IS_WARM.set(true);
        // One round that allocates is enough, and keeps the report short.
        for _ in (0..2 * rounds).take_while(|_| ALLOCATIONS.get() == warm) {
            round();
        }
        IS_WARM.set(false);
        ALLOCATIONS.get() == warm
    });
    assert!(is_steady, "three stretches of {} rounds each allocated", 2 * rounds);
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

fn bytes_and_slices_of_memory_allocate_nothing(fabric: Fabric) {
    let traffic = Traffic::new(Pair::new(fabric));
    let (bytes, memory) = (bytes::Bytes::from(vec![1; KIB]), Memory::new(vec![1; 2 * ANNOUNCED]));
    traffic.pair.a.register(&memory).unwrap();
    traffic.assert_steady(fabric, |traffic| {
        let part = memory.slice(9..9 + ANNOUNCED).unwrap();
        for (payload, len) in [(Payload::from(&bytes), KIB), (part.into(), ANNOUNCED)] {
            let [tag, ..] = traffic.tags();
            let (receive, pair) = (traffic.recv(tag), &mut traffic.pair);
            let send = pair.a.send(pair.to_b, payload).tag(tag).post().unwrap();
            assert_eq!(pair.finish(B, receive).len, len);
            pair.finish(A, send);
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

fn with_a_counter() -> WindowOptions {
    WindowOptions::new(Rights::ALL).counters(1)
}

fn atomics_allocate_nothing(fabric: Fabric) {
    let mut traffic = Traffic::new(Pair::new(fabric));
    let (window, remote) = traffic.window(with_a_counter());
    let (counter, operands) = (window.counter(0).unwrap(), [0.5_f32; ANNOUNCED / 4]);
    traffic.assert_steady(fabric, |traffic| {
        traffic.atomics(remote);
        traffic.await_count(&counter, BURST / 2);
        for count in [1, 250, operands.len()] {
            let sum = traffic.pair.a.accumulate(remote, 16, AtomicOp::Add, &operands[..count]);
            let sum = sum.post().unwrap();
            traffic.pair.finish(A, sum);
        }
    });
}

/// One round of notified writes and reads, of each size.
fn notify(traffic: &mut Traffic, remote: RemoteWindow, counter: &Counter) {
    for len in EAGER.into_iter().chain([ANNOUNCED]) {
        traffic.writes_and_reads(remote, &0.into(), len, |access| access.notify(0));
        traffic.await_count(counter, BURST);
    }
}

fn notified_puts_and_gets_allocate_nothing(fabric: Fabric) {
    let mut traffic = Traffic::new(Pair::new(fabric));
    let (window, remote) = traffic.window(with_a_counter());
    let counter = window.counter(0).unwrap();
    traffic.assert_steady(fabric, |traffic| notify(traffic, remote, &counter));
}

/// Not on the strict NIC, whose own allocations would be counted.
#[test]
#[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]
fn what_the_targets_nic_does_allocates_nothing() {
    let fabric = Fabric::Verbs;
    let mut traffic = Traffic::new(Pair::new(fabric));
    let options = with_a_counter().atomics(AtomicDomain::Nic).notify_method(NotifyMethod::Nic);
    let (window, remote) = traffic.window(options);
    let counter = window.counter(0).unwrap();
    traffic.assert_steady(fabric, |traffic| {
        notify(traffic, remote, &counter);
        traffic.atomics(remote);
        traffic.await_count(&counter, BURST / 2);
    });
}

fn strided_and_listed_accesses_allocate_nothing(fabric: Fabric) {
    let mut traffic = Traffic::new(Pair::new(fabric));
    let (_window, remote) = traffic.window(Rights::ALL.into());
    let shapes = [
        (Ranges::strided(0, 8, 64, 10), 80),
        (Ranges::strided(0, ANNOUNCED / 2, ANNOUNCED as u64, 2), ANNOUNCED),
        (Ranges::list([900..1000, 0..50, 2000..2850]), 1000),
    ];
    traffic.assert_steady(fabric, |traffic| {
        for (ranges, len) in &shapes {
            traffic.writes_and_reads(remote, ranges, *len, |access| access);
        }
    });
}

fn events_allocate_nothing(fabric: Fabric) {
    let mut traffic = Traffic::new(Pair::new(fabric));
    let (window, remote) =
        traffic.window(WindowOptions::new(Rights::ALL).events().count_accesses());
    traffic.assert_steady(fabric, |traffic| {
        for len in [0, 8, ANNOUNCED] {
            traffic.writes_and_reads(remote, &0.into(), len, |access| access.immediate(7));
            traffic.await_count(window.accesses().unwrap(), BURST);
            for _ in 0..BURST {
                assert_eq!(traffic.pair.b.take_rx().unwrap().immediate, Some(7));
            }
        }
    });
}

fn fences_and_flushes_allocate_nothing(fabric: Fabric) {
    let mut traffic = Traffic::new(Pair::new(fabric));
    let (_window, remote) = traffic.window(Rights::ALL.into());
    traffic.assert_steady(fabric, |traffic| {
        for len in [8, ANNOUNCED] {
            traffic.writes_and_reads(remote, &0.into(), len, |access| access.fence());
            let (buffer, pair) = (traffic.buffer(A, len), &mut traffic.pair);
            pair.a.write(remote, 0, buffer).level(Level::Inject).silent().post().unwrap();
            pair.a.atomic(remote, 0, AtomicOp::Or, 1_u32).fence().silent().post().unwrap();
            for flush in [pair.a.flush(pair.to_b), pair.a.flush_all()] {
                pair.finish(A, flush.unwrap());
            }
        }
    });
}

fn counted_sends_allocate_nothing_at_any_level(fabric: Fabric) {
    let counter = Counter::new();
    Traffic::new(Pair::new(fabric)).assert_steady(fabric, |traffic| {
        for level in [Level::Inject, Level::Transmit, Level::Delivery, Level::Match] {
            let tags = traffic.tags();
            let receives = tags.map(|tag| traffic.recv(tag));
            for tag in tags {
                traffic.pair.insist(traffic.buffer(A, 8), |pair, buffer| {
                    let send = pair.a.send(pair.to_b, buffer).tag(tag);
                    send.level(level).silent().count(&counter).post()
                });
            }
            traffic.finish(B, receives, 8);
            traffic.await_count(&counter, BURST);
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

fn a_receive_of_many_allocates_nothing(fabric: Fabric) {
    let mut traffic = Traffic::new(Pair::new(fabric));
    // It is too small for a burst, so some messages wait for it.
    let pool = traffic.pair.b.pool(BURST / 2, ANNOUNCED).unwrap();
    traffic.pair.b.recv_many(Filter::any_tag(), &pool).post().unwrap();
    traffic.assert_steady(fabric, |traffic| {
        for len in [8, 1000, ANNOUNCED] {
            let sends = traffic.tags().map(|tag| traffic.send(tag, len));
            for _ in sends {
                let done = traffic.pair.until_some("a message comes", |pair| pair.b.take_rx());
                assert_eq!(done.ok().unwrap().len, len);
            }
            traffic.finish(A, sends, len);
        }
    });
}

fn scoped_messages_allocate_nothing(fabric: Fabric) {
    let mut context = open_one(fabric.builder(A));
    let myself = context.endpoint().insert(&context.endpoint().address()).unwrap();
    assert_steady(fabric, || {
        let (question, mut answer) = ([7; 100], [0; 100]);
        let ended = context.scope(|scope| {
            let receive = scope.recv(Tag(1), &mut answer).post()?;
            scope.send(myself, &question).tag(Tag(1)).silent().post()?;
            scope.wait(receive, PATIENCE)?.ok()
        });
        ended.unwrap();
        assert_eq!(answer, question);
    });
}

fn futures_allocate_nothing(fabric: Fabric) {
    for waiting in [Waiting::Spin, Waiting::Sleep] {
        let context = open_one(fabric.builder(A).waiting(waiting).tx_depth(1));
        let myself = context.endpoint().insert(&context.endpoint().address()).unwrap();
        let (pool, counter) = (context.pool(4, 1000).unwrap(), Counter::new());
        let (context, buffer) = (AsyncContext::new(context), || pool.take().unwrap());
        context.with(|it| it.recv_many(Tag(2), &pool).post()).unwrap();
        let round = async || -> Result<()> {
            let receive = context.wait(context.with(|it| it.recv(Tag(1), buffer()).post())?);
            let send = |it: &mut Context, buffer| it.send(myself, buffer).tag(Tag(1)).post();
            context.post_with(buffer(), send).await?.ok()?;
            assert_eq!(receive.await?.ok()?.len, 1000);
            // The second finds the context full.
            for _ in 0..2 {
                let send = |it: &mut Context| {
                    it.send(myself, buffer()).tag(Tag(2)).silent().count(&counter).post()
                };
                context.retry(send).await?;
            }
            context.wait_counter(&counter, 2).await?;
            for _ in 0..counter.reset() {
                assert_eq!(context.next_completion().await.ok()?.len, 1000);
            }
            drop(context.wait(context.with(|it| it.recv(Tag(3), buffer()).post())?));
            context.post(|it| it.flush(myself)).await?.ok().map(drop)
        };
        assert_steady(fabric, || context.block_on(round()).unwrap());
    }
}

fn an_idle_poll_makes_no_system_call(fabric: Fabric) {
    let program = Program::new(|parent| {
        let misbehave: bool = parent.hear();
        // Sixteen times in a timeout, a context asks the kernel whether its last traffic got through.
        let patient = |side| fabric.builder(side).timeout(Duration::from_secs(3600));
        let mut pair = Pair::open(patient(A), patient(B));
        pair.assert_carries(8);
        pair.assert_carries(LONG);
        pair.recv(Tag(1), 8);
        pair.poll_for(MOMENT * 4);
        // A hot TCP link is read directly for some hundreds of polls more.
        assert_eq!((0..1000).map(|_| pair.a.poll() + pair.b.poll()).sum::<usize>(), 0);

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
