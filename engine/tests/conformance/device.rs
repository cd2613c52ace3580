//! Memory that the CPU cannot touch, as a window and as an operation's buffer.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::background::Served;
use crate::harness::*;
use crate::notifications::{SIZES, attach, await_count, methods, part, put, settle};
use crate::ranges::relay;
use crate::regions::{add, dynamic};

suite! {
    every_fabric: [
        a_window_in_a_device_takes_notified_puts_and_gets,
        device_memory_is_the_local_side_of_every_operation,
        strides_go_from_device_to_device,
        one_access_spans_regions_on_the_host_and_in_a_device,
        a_dma_buf_that_the_nic_refuses_is_staged,
        a_source_that_cannot_be_copied_fails_its_operation,
        a_destination_that_cannot_be_copied_fails_its_operation,
        a_window_that_cannot_be_copied_fails_the_access_and_counts_nothing,
        device_memory_takes_no_atomics,
    ],
    unsimulated: [
        a_delivered_message_is_in_its_receive_s_device,
        a_count_appears_only_after_the_copy_to_the_device,
        delivery_includes_the_copy_to_the_device,
    ],
}

/// Where the memory starts in its file: not on a page, so that a lost offset shows.
const START: u64 = 4096 + 24;

/// A memfd that the test never maps, so that no address leads to its bytes.
struct Unmapped {
    file: File,
    len: usize,
    /// How long a copy to it takes.
    delay: Duration,
    broken: Arc<AtomicBool>,
    dma_buf: Option<File>,
}

impl Unmapped {
    fn new(bytes: &[u8]) -> Self {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"device".as_ptr(), libc::MFD_CLOEXEC) };
        assert!(descriptor >= 0, "{}", io::Error::last_os_error());
        // SAFETY: the descriptor is open, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all_at(&[&[0; START as usize], bytes].concat(), 0).unwrap();
        Self {
            file,
            len: bytes.len(),
            delay: Duration::ZERO,
            broken: Arc::default(),
            dma_buf: None,
        }
    }

    /// It offers its file as a dma-buf. The strict NIC takes a `writable` one, and no NIC another.
    fn with_dma_buf(bytes: &[u8], writable: bool) -> Self {
        let device = Self::new(bytes);
        let path = format!("/proc/self/fd/{}", device.file.as_raw_fd());
        let dma_buf = File::options().read(true).write(writable).open(path).unwrap();
        Self { dma_buf: Some(dma_buf), ..device }
    }

    fn check(&self, offset: usize, len: usize) -> io::Result<u64> {
        assert!(offset + len <= self.len, "{len} bytes at {offset} are outside the device");
        if self.broken.load(SeqCst) {
            Err(io::Error::other("unplugged"))
        } else {
            Ok(START + offset as u64)
        }
    }
}

impl DeviceMemory for Unmapped {
    fn size(&self) -> usize {
        self.len
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        std::thread::sleep(self.delay);
        self.file.write_all_at(bytes, self.check(offset, bytes.len())?)
    }

    fn copy_out(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(out, self.check(offset, out.len())?)
    }

    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.dma_buf.as_ref().map(|file| (file.as_fd(), START))
    }
}

fn on_device(bytes: Vec<u8>) -> Memory {
    Memory::on_device(Unmapped::new(&bytes))
}

fn slow(len: usize) -> Memory {
    Memory::on_device(Unmapped { delay: MOMENT / 5, ..Unmapped::new(&vec![0; len]) })
}

fn broken(len: usize) -> Memory {
    Memory::on_device(Unmapped { broken: Arc::new(true.into()), ..Unmapped::new(&vec![1; len]) })
}

/// As `methods`, without the right to atomics.
fn device_methods(fabric: Fabric) -> impl Iterator<Item = WindowOptions> {
    let options = WindowOptions::new(Rights::READ | Rights::WRITE).counters(1);
    let both = [NotifyMethod::Poll, NotifyMethod::Nic].map(|method| options.notify_method(method));
    methods(fabric).zip(both).map(|(_, options)| options)
}

/// Puts to and gets from a window on a slice of the memory that `make` gives.
fn assert_serves(pair: &mut Pair, options: WindowOptions, make: impl Fn(Vec<u8>) -> Memory) {
    let mut expected = vec![0; LONG + 16];
    let memory = make(expected.clone());
    let window = pair.b.window(&memory.slice(5..LONG + 8).unwrap(), options).unwrap();
    let (remote, counter) = (attach(pair, &window), window.counter(0).unwrap());
    for len in SIZES {
        let bytes = pattern(len, len);
        expected[8..8 + len].copy_from_slice(&bytes);
        put(pair, remote, 3, bytes.clone(), 0);
        await_count(pair, &counter, 1);
        assert_bytes(&contents(&memory), &expected);

        let read = pair.a.read(remote, 3, vec![0; len]).notify(0).post().unwrap();
        await_count(pair, &counter, 2);
        memory.write(8, &vec![0; len]).unwrap();
        assert_bytes(pair.finish(A, read).data(), &bytes);
        assert_eq!(counter.reset(), 2);
    }
}

fn a_window_in_a_device_takes_notified_puts_and_gets(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    device_methods(fabric).for_each(|options| assert_serves(&mut pair, options, on_device));
}

fn device_memory_is_the_local_side_of_every_operation(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    SIZES.into_iter().for_each(|len| _ = relay(&mut pair, len, on_device));
}

fn strides_go_from_device_to_device(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    for options in device_methods(fabric) {
        for (len, count) in [(3, 40), (20 * KIB, 3)] {
            let (bytes, memory) =
                (pattern(len, len * count), on_device(vec![0; (len + 2) * count]));
            let window = pair.b.window(&memory, options).unwrap();
            let (remote, counter) = (attach(&mut pair, &window), window.counter(0).unwrap());
            let ranges = Ranges::strided(2, len, len as u64 + 2, count);
            pair.a.write(remote, &ranges, on_device(bytes.clone())).notify(0).post().unwrap();
            await_count(&mut pair, &counter, 1);
            let spread = bytes.chunks(len).flat_map(|piece| [&[0; 2], piece]);
            assert_bytes(&contents(&memory), &spread.collect::<Vec<_>>().concat());

            let local = on_device(vec![0; bytes.len()]);
            let read = pair.a.read(remote, &ranges, &local).notify(0).post().unwrap();
            pair.finish(A, read);
            assert_bytes(&contents(&local), &bytes);
            await_count(&mut pair, &counter, 2);
        }
    }
}

fn one_access_spans_regions_on_the_host_and_in_a_device(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (len, bytes) = (LONG as u64, pattern(0, 2 * LONG));
    for options in device_methods(fabric) {
        let (window, remote) = dynamic(&mut pair, options);
        let (host, device) = (add(&mut pair, &window, 0, vec![0; LONG]), on_device(vec![0; LONG]));
        pair.b.add_region(&window, len, &device).unwrap();
        let ranges = Ranges::list([len..2 * len, 0..len]);
        pair.a.write(remote, &ranges, bytes.clone()).notify(0).post().unwrap();
        await_count(&mut pair, &window.counter(0).unwrap(), 1);
        assert_bytes(&[contents(&device), contents(&host)].concat(), &bytes);
        let read = pair.a.read(remote, &ranges, vec![0; 2 * LONG]).post().unwrap();
        assert_bytes(pair.finish(A, read).data(), &bytes);
    }
}

fn a_count_appears_only_after_the_copy_to_the_device(fabric: Fabric) {
    let (mut served, memory) = (Served::new(fabric), slow(LONG));
    for (seed, options) in device_methods(fabric).enumerate() {
        let (window, remote) = served.offer(&memory, options);
        for (count, len) in (1..).zip([8, LONG]) {
            let bytes = pattern(seed + len, len);
            served.origin.write(remote, 0, bytes.clone()).notify(0).post().unwrap();
            await_count(&mut served.origin, &window.counter(0).unwrap(), count);
            assert_bytes(&part(&memory, 0..len), &bytes);
        }
    }
}

fn delivery_includes_the_copy_to_the_device(fabric: Fabric) {
    let (mut served, memory) = (Served::new(fabric), slow(LONG));
    let (_window, remote) = served.offer(&memory, Rights::WRITE.into());
    let origin = &mut served.origin;
    for len in [8, LONG] {
        let write = origin.write(remote, 0, pattern(1, len)).level(Level::Delivery).post().unwrap();
        origin.finish(0, write);
        assert_bytes(&part(&memory, 0..len), &pattern(1, len));

        origin.write(remote, 0, pattern(2, len)).level(Level::Inject).post().unwrap();
        let flush = origin.flush_all().unwrap();
        origin.finish(0, flush);
        assert_bytes(&part(&memory, 0..len), &pattern(2, len));
    }
}

fn a_delivered_message_is_in_its_receive_s_device(fabric: Fabric) {
    let (mut sender, target) = (open_one(fabric.builder(A)), fabric.builder(B).open().unwrap());
    let peer = sender.endpoint().insert(&target.address()).unwrap();
    let messages = [8, LONG].map(|len| (pattern(len, len), slow(len)));
    let (token, finished) = (target.token(0).unwrap(), Counter::new());
    std::thread::scope(|scope| {
        // It polls only once the receives are posted, so both messages find one.
        scope.spawn(|| {
            let mut receiver = token.open().unwrap();
            for (_, memory) in &messages {
                receiver.recv(Tag(1), memory).post().unwrap();
            }
            receiver.until("the sends complete", |_| finished.reached(2));
        });
        for (bytes, memory) in &messages {
            let send = sender.send(peer, bytes.clone()).tag(Tag(1)).level(Level::Delivery);
            let send = send.count(&finished).post().unwrap();
            sender.finish(0, send);
            assert_bytes(&contents(memory), bytes);
        }
    });
}

fn assert_dma_buf_works(fabric: Fabric, writable: bool) {
    let make = |bytes: Vec<u8>| Memory::on_device(Unmapped::with_dma_buf(&bytes, writable));
    let mut pair = Pair::new(fabric);
    device_methods(fabric).for_each(|options| assert_serves(&mut pair, options, make));
    for len in [8, LONG] {
        relay(&mut pair, len, make);
    }
}

fn a_dma_buf_that_the_nic_refuses_is_staged(fabric: Fabric) {
    assert_dma_buf_works(fabric, false);
}

#[test]
fn a_dma_buf_that_the_nic_takes_serves_every_operation() {
    Fabric::on_strict(|fabric| assert_dma_buf_works(fabric, true));
}

#[test]
fn a_dma_buf_that_the_nic_takes_is_not_staged() {
    Fabric::on_strict(|fabric| {
        let mut pair = Pair::new(fabric);
        let (bytes, zeros, broken) = (pattern(0, LONG), vec![0; LONG], Arc::new(true.into()));
        // Every copy fails, so only the NIC can move the bytes.
        let [source, target, fetched] = [&bytes, &zeros, &zeros].map(|bytes| {
            let device = Unmapped::with_dma_buf(bytes, true);
            Memory::on_device(Unmapped { broken: Arc::clone(&broken), ..device })
        });
        let window = pair.b.window(&target, Rights::READ | Rights::WRITE).unwrap();
        let remote = attach(&mut pair, &window);
        let write = pair.a.write(remote, 0, &source).post().unwrap();
        let read = pair.a.read(remote, 0, &fetched).fence().post().unwrap();
        pair.finish(A, write);
        pair.finish(A, read);
        broken.store(false, SeqCst);
        assert_bytes(&contents(&target), &bytes);
        assert_bytes(&contents(&fetched), &bytes);
    });
}

#[track_caller]
fn assert_copy_failed(error: &Error) {
    assert_eq!(error.kind(), ErrorKind::Failed, "{error}");
    assert_names(error, &["unplugged"]);
}

fn a_source_that_cannot_be_copied_fails_its_operation(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let options = WindowOptions::new(Rights::WRITE).counters(1);
    let window = pair.b.window(&Memory::new(vec![7; LONG]), options).unwrap();
    let remote = attach(&mut pair, &window);
    for len in [8, LONG] {
        let write = pair.a.write(remote, 0, broken(len)).notify(0).post();
        assert_copy_failed(&pair.failure(A, write));
        let recv = pair.recv(Tag(1), len);
        let send = pair.a.send(pair.to_b, broken(len)).tag(Tag(1)).post();
        assert_copy_failed(&pair.failure(A, send));
        pair.assert_carries(8);
        // The receive is either still unmatched or has failed.
        pair.b.cancel(recv);
        assert!(pair.outcome(B, recv).result.is_err(), "{len} bytes came from nowhere");
    }
    assert_bytes(&contents(window.memory()), &vec![7; LONG]);
    assert_eq!(window.counter(0).unwrap().get(), 0);
}

fn a_destination_that_cannot_be_copied_fails_its_operation(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(pattern(0, LONG), Rights::READ);
    for len in [8, LONG] {
        let read = pair.a.read(remote, 0, broken(len)).post();
        assert_copy_failed(&pair.failure(A, read));
        for is_expected in [true, false] {
            let send = pair.send(Tag(1), pattern(0, len));
            if !is_expected {
                pair.arrival(Tag(1));
            }
            let recv = pair.b.recv(Tag(1), broken(len)).post();
            assert_copy_failed(&pair.failure(B, recv));
            pair.outcome(A, send);
        }
    }
    pair.assert_carries(LONG);
}

fn a_window_that_cannot_be_copied_fails_the_access_and_counts_nothing(fabric: Fabric) {
    for (len, is_write) in [(8, true), (8, false), (LONG, true), (LONG, false)] {
        let mut pair = Pair::new(fabric);
        let options = device_methods(fabric).last().unwrap();
        let window = pair.b.window(&broken(len), options).unwrap();
        let remote = attach(&mut pair, &window);
        let access = match is_write {
            true => pair.a.write(remote, 0, vec![2; len]).level(Level::Delivery),
            false => pair.a.read(remote, 0, vec![2; len]),
        };
        let posted = access.notify(0).post();
        pair.failure(A, posted);
        pair.poll_for(MOMENT);
        assert_eq!(window.counter(0).unwrap().get(), 0, "{len} bytes, write: {is_write}");
    }
}

fn device_memory_takes_no_atomics(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let memory = on_device(vec![0; 8]);
    let dynamic = pair.b.dynamic_window(Rights::ALL).unwrap();
    for error in [
        pair.b.window(&memory, Rights::ATOMIC).unwrap_err(),
        pair.b.add_region(&dynamic, 0, &memory).unwrap_err(),
        memory.fetch_atomic(0, AtomicOp::Add, 1_u64).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_names(&error, &["atomics"]);
    }
    let window = pair.b.window(&memory, Rights::READ | Rights::WRITE).unwrap();
    let remote = attach(&mut pair, &window);
    let posted = pair.a.fetch_atomic(remote, 0, AtomicOp::Add, 1_u64).post();
    assert_eq!(pair.failure(A, posted).kind(), ErrorKind::Access);
    settle(&mut pair);
    assert_eq!(contents(&memory), [0; 8]);
}
