//! Atomics do a plain model's arithmetic, lose nothing in a race, and keep to their domain.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::events::offer;
use crate::harness::AtomicOp::{Add, And, CompareSwap, Max, Min, Or, Swap, Xor};
use crate::harness::*;
use crate::levels::finish_early;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        every_atomic_on_32_bit_integers_follows_the_model,
        every_atomic_on_64_bit_integers_follows_the_model,
        every_atomic_on_floats_follows_the_model,
        accumulates_over_long_arrays_follow_the_model,
        only_a_fetch_of_the_same_size_has_a_result,
        misaligned_and_outlying_atomics_are_refused,
        alignment_is_that_of_the_memory_and_not_of_the_offset,
        atomics_need_their_own_right_and_no_other,
        floats_refuse_bitwise_operations,
    ],
    unsimulated: [
        local_atomics_lose_nothing_to_remote_ones,
        four_origins_on_mixed_transports_lose_no_add,
    ],
    with_rc: [
        nic_atomics_finish_while_the_target_does_not_poll,
        a_delivered_nic_atomic_is_in_the_targets_memory_at_once,
        four_origins_lose_no_add_in_the_nic_domain,
        the_nic_domain_refuses_what_a_nic_cannot_do,
        the_nic_domain_refuses_an_origin_on_tcp,
        memory_keeps_to_one_domain,
    ],
}

/// A number's arithmetic, written without the engine's.
trait Model: Number + Debug + PartialEq + 'static {
    /// Values where wrapping, sign or width shows.
    const EDGES: [Self; 5];
    const OPS: &[AtomicOp<Self>];
    fn after(self, op: AtomicOp<Self>, operand: Self) -> Self;
    fn to_bytes(self) -> Vec<u8>;
    fn from_bytes(bytes: &[u8]) -> Self;
}

macro_rules! models {
    ($($number:ty),*: $edges:expr, $ops:expr, $after:expr) => {$(
        impl Model for $number {
            const EDGES: [Self; 5] = $edges;
            const OPS: &[AtomicOp<Self>] = &$ops;

            fn after(self, op: AtomicOp<Self>, operand: Self) -> Self {
                let after: fn(Self, AtomicOp<Self>, Self) -> Self = $after;
                after(self, op, operand)
            }

            fn to_bytes(self) -> Vec<u8> {
                self.to_ne_bytes().to_vec()
            }

            fn from_bytes(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().unwrap())
            }
        }
    )*};
}

models! {
    u32, i32, u64, i64:
    [0, 0x35, !0, 1 << (Self::BITS - 1), !(1 << (Self::BITS - 1))],
    [Add, And, Or, Xor, Min, Max, Swap, CompareSwap(0), CompareSwap(!0)],
    |old, op, operand| match op {
        Add => (i128::from(old) + i128::from(operand)) as Self,
        And => old & operand,
        Or => old | operand,
        Xor => old ^ operand,
        Min if old < operand => old,
        Max if old > operand => old,
        CompareSwap(expected) if old != expected => old,
        _ => operand,
    }
}

models! {
    f32, f64:
    [0.1, -2.5, Self::MAX, Self::NEG_INFINITY, Self::NAN],
    [Add, Min, Max, Swap],
    |old, op, operand| match op {
        Add => old + operand,
        Min if old < operand || operand.is_nan() => old,
        Max if old > operand || operand.is_nan() => old,
        _ => operand,
    }
}

/// As `assert_eq!`, but a NaN equals a NaN.
#[track_caller]
fn assert_same<T: Model>(actual: T, expected: T, case: impl Debug) {
    let is_nan = |number: T| T::ne(&number, &number);
    let (same, name) = (actual == expected, std::any::type_name::<T>());
    assert!(
        same || is_nan(actual) && is_nan(expected),
        "{name} {case:?}: {actual:?}, not {expected:?}"
    );
}

fn store<T: Model>(memory: &Memory, numbers: impl Iterator<Item = T>) {
    memory.write(0, &numbers.flat_map(T::to_bytes).collect::<Vec<_>>()).unwrap();
}

fn load<T: Model>(memory: &Memory) -> Vec<T> {
    contents(memory).chunks(size_of::<T>()).map(T::from_bytes).collect()
}

fn flush(pair: &mut Pair) {
    let flush = pair.a.flush_all().unwrap();
    pair.finish(A, flush);
}

/// Every pair of edges has its own number, side by side, so that a spill shows in a neighbour.
fn follows_the_model<T: Model>(pair: &mut Pair, options: WindowOptions, ops: &[AtomicOp<T>]) {
    let cases: Vec<_> = T::EDGES.iter().flat_map(|&old| T::EDGES.map(|it| (old, it))).collect();
    let (window, remote) = offer(pair, cases.len() * size_of::<T>(), options);
    for (&op, fetch) in ops.iter().flat_map(|op| [(op, false), (op, true)]) {
        store(window.memory(), cases.iter().map(|case| case.0));
        let posted =
            cases.iter().zip((0..).step_by(size_of::<T>())).map(|(case, offset)| match fetch {
                true => pair.a.fetch_atomic(remote, offset, op, case.1).post().unwrap(),
                false => pair.a.atomic(remote, offset, op, case.1).post().unwrap(),
            });
        let posted: Vec<_> = posted.collect();
        flush(pair);
        for ((request, &(old, operand)), new) in
            posted.into_iter().zip(&cases).zip(load(window.memory()))
        {
            let done = pair.finish(A, request);
            assert_eq!(done.kind, Kind::Atomic);
            if fetch {
                assert_same(done.fetched().unwrap(), old, (old, op, operand));
            }
            assert_same(new, old.after(op, operand), (old, op, operand));
        }
    }
}

fn every_atomic_follows_the_model<T: Model>(pair: &mut Pair) {
    follows_the_model(pair, Rights::ATOMIC.into(), T::OPS);
    let memory = pair.b.allocate(size_of::<T>()).unwrap();
    for (&op, old) in T::OPS.iter().flat_map(|op| T::EDGES.map(|old| (op, old))) {
        for operand in T::EDGES {
            store(&memory, [old].into_iter());
            assert_same(memory.fetch_atomic(0, op, operand).unwrap(), old, (old, op, operand));
            assert_same(load(&memory)[0], old.after(op, operand), (old, op, operand));
        }
    }
}

fn every_atomic_on_32_bit_integers_follows_the_model(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    every_atomic_follows_the_model::<u32>(&mut pair);
    every_atomic_follows_the_model::<i32>(&mut pair);
}

fn every_atomic_on_64_bit_integers_follows_the_model(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    every_atomic_follows_the_model::<u64>(&mut pair);
    every_atomic_follows_the_model::<i64>(&mut pair);
}

fn every_atomic_on_floats_follows_the_model(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    every_atomic_follows_the_model::<f32>(&mut pair);
    every_atomic_follows_the_model::<f64>(&mut pair);
}

/// The array has one number on each side that must not change.
fn accumulates<T: Model>(pair: &mut Pair, len: usize) {
    let count = len / size_of::<T>() + 1;
    let edges =
        |seed, count| pattern(seed, count).into_iter().map(|it| T::EDGES[usize::from(it % 5)]);
    let (before, operands): (Vec<_>, Vec<_>) =
        (edges(1, count + 2).collect(), edges(2, count).collect());
    let (window, remote) = offer(pair, size_of_val(&before[..]), Rights::ATOMIC.into());
    let initial: Vec<u8> = before.iter().flat_map(|it| it.to_bytes()).collect();
    for &op in T::OPS {
        window.memory().write(0, &initial).unwrap();
        let all = pair.a.accumulate(remote, size_of::<T>() as u64, op, &operands);
        let all = all.level(Level::Delivery).post().unwrap();
        assert_eq!(pair.finish(A, all).len, size_of_val(&operands[..]));
        for (index, (&old, new)) in before.iter().zip(load(window.memory())).enumerate() {
            let operand = operands.get(index.wrapping_sub(1));
            assert_same(new, operand.map_or(old, |&it| old.after(op, it)), (op, index));
        }
    }
}

fn accumulates_over_long_arrays_follow_the_model(fabric: Fabric) {
    let (mut pair, len) = (Pair::new(fabric), fabric.scale(LONG, 2 * EAGER_LIMIT));
    accumulates::<u32>(&mut pair, len);
    accumulates::<i32>(&mut pair, len);
    accumulates::<u64>(&mut pair, len);
    accumulates::<i64>(&mut pair, len);
    accumulates::<f32>(&mut pair, len);
    accumulates::<f64>(&mut pair, len);
}

fn only_a_fetch_of_the_same_size_has_a_result(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = offer(&mut pair, 8, Rights::ALL.into());
    let posted = [
        pair.a.atomic(remote, 0, Add, 1_u64).post(),
        pair.a.fetch_atomic(remote, 0, Add, 1_u32).post(),
        pair.a.read(remote, 0, vec![0; 8]).post(),
        pair.a.accumulate::<u64>(remote, 0, Add, &[]).post(),
    ];
    for request in posted {
        let error = pair.finish(A, request.unwrap()).fetched::<u64>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
    }
}

#[track_caller]
fn assert_refused(pair: &mut Pair, posted: Result<Request, Refused>, kind: ErrorKind, word: &str) {
    let error = pair.failure(A, posted);
    assert_eq!(error.kind(), kind, "{error}");
    assert_names(&error, &[word]);
}

/// Asserts that the link still works, and that `memory` is still all zeroes.
#[track_caller]
fn assert_untouched(pair: &mut Pair, memory: &Memory) {
    flush(pair);
    pair.assert_carries(8);
    assert_bytes(&contents(memory), &vec![0; memory.len()]);
}

fn misaligned_and_outlying_atomics_are_refused(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let window = pair.b.allocate_window(28, Rights::ATOMIC).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    // Before the key is traded, and after.
    for _ in 0..2 {
        let posted = [
            (pair.a.atomic(remote, 4, Add, 1_u64).post(), "aligned"),
            (pair.a.fetch_atomic(remote, 2, Add, 1_u32).post(), "aligned"),
            (pair.a.accumulate(remote, 1, Add, &[1_f32; 2]).post(), "aligned"),
            (pair.a.fetch_atomic(remote, 24, Add, 1_u64).post(), "fit"),
            (pair.a.accumulate(remote, 0, Add, &[1_u32; 8]).post(), "fit"),
            (pair.a.atomic(remote, u64::MAX - 7, Add, 1_u64).post(), "fit"),
        ];
        for (posted, word) in posted {
            assert_refused(&mut pair, posted, ErrorKind::Access, word);
        }
    }
    for offset in [4, 24, usize::MAX - 7] {
        let error = window.memory().fetch_atomic(offset, Add, 1_u64).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
    }
    assert_untouched(&mut pair, window.memory());
}

fn alignment_is_that_of_the_memory_and_not_of_the_offset(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let memory = pair.b.allocate(16).unwrap();
    let window = pair.b.window(&memory.slice(3..16).unwrap(), Rights::ATOMIC).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    let misaligned = pair.a.atomic(remote, 0, Add, 1_u64).post();
    assert_refused(&mut pair, misaligned, ErrorKind::Access, "aligned");
    pair.a.atomic(remote, 5, Add, 7_u64).post().unwrap();
    flush(&mut pair);
    assert_eq!(load::<u64>(&memory), [0, 7]);
}

fn atomics_need_their_own_right_and_no_other(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.window(vec![0; 8], Rights::READ | Rights::WRITE);
    for _ in 0..2 {
        let swap = pair.a.fetch_atomic(remote, 0, Swap, 1_u64).post();
        assert_refused(&mut pair, swap, ErrorKind::Access, "ATOMIC");
    }
    let atomic_only = pair.b.window(window.memory(), Rights::ATOMIC).unwrap();
    let remote = pair.a.attach(pair.to_b, &atomic_only.key()).unwrap();
    let write = pair.a.write(remote, 0, vec![1]).post();
    assert_refused(&mut pair, write, ErrorKind::Access, "WRITE");
    let read = pair.a.read(remote, 0, vec![1]).post();
    assert_refused(&mut pair, read, ErrorKind::Access, "READ");
    assert_untouched(&mut pair, window.memory());
    let swap = pair.a.fetch_atomic(remote, 0, Swap, 1_u64).post().unwrap();
    assert_eq!(pair.finish(A, swap).fetched::<u64>().unwrap(), 0);
}

fn floats_refuse_bitwise_operations(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = offer(&mut pair, 8, Rights::ATOMIC.into());
    for (float, double) in [(And, And), (Or, Or), (Xor, Xor), (CompareSwap(0.0), CompareSwap(0.0))]
    {
        let posted = [
            pair.a.accumulate(remote, 0, float, &[1_f32; 2]).post(),
            pair.a.fetch_atomic(remote, 0, double, 1_f64).post(),
        ];
        for posted in posted {
            assert_refused(&mut pair, posted, ErrorKind::Invalid, "floats");
        }
        assert_names(&window.memory().fetch_atomic(0, float, 1_f32).unwrap_err(), &["floats"]);
    }
    assert_untouched(&mut pair, window.memory());
}

/// Stops a thread when it is dropped, so that a failed assertion does not hang.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn local_atomics_lose_nothing_to_remote_ones(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = offer(&mut pair, 16, Rights::ATOMIC.into());
    let (memory, stop, rounds) = (window.memory(), AtomicBool::new(false), fabric.scale(100, 3));
    let local = std::thread::scope(|scope| {
        let local = scope.spawn(|| {
            let add = || (memory.fetch_atomic(0, Add, 1_u64), memory.fetch_atomic(8, Add, 1_u32));
            let adds = std::iter::repeat_with(add).map(|it| (it.0.unwrap(), it.1.unwrap()));
            adds.take_while(|_| !stop.load(Ordering::Relaxed)).count() + 1
        });
        let raise = Raise(&stop);
        pair.until("the local adds begin", |_| load::<u64>(memory)[0] > 0);
        for _ in 0..rounds {
            for _ in 0..100 {
                pair.a.atomic(remote, 0, Add, 1_u64).silent().post().unwrap();
                pair.a.atomic(remote, 8, Add, 1_u32).silent().post().unwrap();
            }
            flush(&mut pair);
        }
        drop(raise);
        local.join().unwrap()
    });
    let total = local + rounds * 100;
    assert_eq!((load::<u64>(memory)[0], load::<u32>(memory)[2]), (total as u64, total as u32));
}

/// Each origin has its own thread. Every add must find a value that no other found.
fn four_origins_add(fabric: Fabric, origins: [Fabric; 4], domain: AtomicDomain) {
    const BURST: usize = 25;
    let mut target = open_one(fabric.mixed(B));
    let window =
        target.allocate_window(8, WindowOptions::new(Rights::ATOMIC).atomics(domain)).unwrap();
    let (address, key, rounds) = (target.endpoint().address(), window.key(), fabric.scale(20, 4));
    let ready = std::sync::atomic::AtomicUsize::new(0);
    let origin = |fabric: Fabric| {
        let mut context = open_one(fabric.builder(A));
        let peer = context.endpoint().insert(&address).unwrap();
        let remote = context.attach(peer, &key).unwrap();
        assert_eq!(context.link_up(0, peer).unwrap().transport, fabric.transport());
        ready.fetch_add(1, Ordering::Relaxed);
        context.until("every origin is linked", |_| ready.load(Ordering::Relaxed) == 4);
        let mut found = Vec::new();
        for _ in 0..rounds {
            let adds = [(); BURST].map(|()| context.fetch_atomic(remote, 0, Add, 1_u64).post());
            found.extend(adds.map(|add| context.finish(0, add.unwrap()).fetched::<u64>().unwrap()));
        }
        let flush = context.flush(peer).unwrap();
        context.finish(0, flush);
        found
    };
    let mut found = std::thread::scope(|scope| {
        let threads = origins.map(|fabric| scope.spawn(move || origin(fabric)));
        target.until("the origins are done", |_| threads.iter().all(|it| it.is_finished()));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    let total = (4 * rounds * BURST) as u64;
    found.sort_unstable();
    assert!(found.into_iter().eq(0..total), "two adds found the same value");
    assert_eq!(load::<u64>(window.memory()), [total]);
}

fn four_origins_on_mixed_transports_lose_no_add(fabric: Fabric) {
    four_origins_add(fabric, [fabric, Fabric::Tcp, fabric, Fabric::Tcp], AtomicDomain::Cpu);
}

fn four_origins_lose_no_add_in_the_nic_domain(fabric: Fabric) {
    four_origins_add(fabric, [fabric; 4], AtomicDomain::Nic);
}

fn on_the_nic() -> WindowOptions {
    WindowOptions::new(Rights::ALL).atomics(AtomicDomain::Nic)
}

fn nic_atomics_finish_while_the_target_does_not_poll(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    follows_the_model::<u64>(&mut pair, on_the_nic(), &[Add, CompareSwap(0x35)]);
    follows_the_model::<i64>(&mut pair, on_the_nic(), &[Add, CompareSwap(-1)]);

    let (window, remote) = offer(&mut pair, 8, on_the_nic());
    let origin = &mut pair.a;
    for (op, operand, old) in [(Add, -3, 0), (CompareSwap(3), 8, -3), (CompareSwap(-3), 9, -3)] {
        let fetch = origin.fetch_atomic::<i64>(remote, 0, op, operand).post().unwrap();
        assert_eq!(origin.finish(0, fetch).fetched::<i64>().unwrap(), old);
    }
    let add = origin.atomic(remote, 0, Add, 1_i64).level(Level::Delivery).post().unwrap();
    origin.finish(0, add);
    assert_eq!(load::<i64>(window.memory()), [10]);
}

fn a_delivered_nic_atomic_is_in_the_targets_memory_at_once(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = offer(&mut pair, 8, on_the_nic());
    for sum in 1..20_u64 {
        let add = pair.a.atomic(remote, 0, Add, 1_u64).level(Level::Delivery).post().unwrap();
        finish_early(&mut pair, add);
        assert_eq!(load::<u64>(window.memory()), [sum]);
    }
}

fn the_nic_domain_refuses_what_a_nic_cannot_do(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let window = pair.b.allocate_window(16, on_the_nic()).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    // Before the key is traded, and after.
    for _ in 0..2 {
        let others = [And, Or, Xor, Min, Max, Swap];
        let mut posted = others
            .map(|op| pair.a.fetch_atomic(remote, 0, op, 1_u64).post())
            .into_iter()
            .collect::<Vec<_>>();
        posted.extend([
            pair.a.atomic(remote, 0, Add, 1_u32).post(),
            pair.a.fetch_atomic(remote, 0, CompareSwap(0), 1_i32).post(),
            pair.a.atomic(remote, 0, Add, 1_f64).post(),
            pair.a.accumulate(remote, 0, Add, &[1_u64; 2]).post(),
        ]);
        for posted in posted {
            assert_refused(&mut pair, posted, ErrorKind::Unsupported, "Nic domain");
        }
    }
    let misaligned = pair.a.atomic(remote, 4, Add, 1_u64).post();
    assert_refused(&mut pair, misaligned, ErrorKind::Access, "aligned");
    assert_untouched(&mut pair, window.memory());
}

fn the_nic_domain_refuses_an_origin_on_tcp(fabric: Fabric) {
    let mut pair = Pair::open(Fabric::Tcp.builder(A), fabric.mixed(B));
    let (window, remote) = offer(&mut pair, 8, on_the_nic());
    let add = pair.a.fetch_atomic(remote, 0, Add, 1_u64).post();
    assert_refused(&mut pair, add, ErrorKind::Unsupported, "an RC link");
    assert_untouched(&mut pair, window.memory());
    assert_eq!(pair.read(remote, 0, 8), [0; 8]);
}

#[test]
fn the_nic_domain_is_refused_to_an_endpoint_on_tcp() {
    let mut context = open_one(Fabric::Tcp.builder(B));
    let memory = context.allocate(8).unwrap();
    let error = context.window(&memory, on_the_nic()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_names(&error, &["AtomicDomain::Nic", "verbs"]);
    assert_eq!(memory.fetch_atomic(0, Add, 1_u64).unwrap(), 0, "the refusal settles no domain");
}

fn memory_keeps_to_one_domain(fabric: Fabric) {
    let mut context = open_one(fabric.builder(B));
    let [nic, cpu, local] = [(); 3].map(|()| context.allocate(16).unwrap());
    let _windows = [
        context.window(&nic, on_the_nic()).unwrap(),
        context.window(&nic, on_the_nic()).unwrap(),
        context.window(&nic, Rights::READ | Rights::WRITE).unwrap(),
        context.window(&cpu, Rights::ATOMIC).unwrap(),
    ];
    local.fetch_atomic(0, Add, 1_u64).unwrap();
    let errors = [
        context.window(&nic, Rights::ATOMIC).unwrap_err(),
        context.window(&nic.slice(8..16).unwrap(), Rights::ATOMIC).unwrap_err(),
        nic.fetch_atomic(0, Add, 1_u64).unwrap_err(),
        context.window(&cpu, on_the_nic()).unwrap_err(),
        context.window(&local, on_the_nic()).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_names(&error, &["the CPU", &fabric.device(B).unwrap(), "one domain"]);
    }
}
