//! Naive use of the strict NIC is caught. These tests call the verbs as a careless program would.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use super::memory::ACCESS_RELAXED_ORDERING;
use super::{Network, Nic};
use crate::sys::{self, *};
use crate::{Access, Choice, Device, QueuePair, Queues, Region, Route};

const WORDS: usize = 32;
const ALL: Access =
    Access { local_write: true, remote_read: true, remote_write: true, remote_atomic: true };

struct End {
    pair: QueuePair,
    region: Region,
    words: Box<[AtomicU64; WORDS]>,
}

/// Two connected ends. Nothing happens between them but in the steps that a test takes.
struct Rig {
    network: Network,
    a: End,
    b: End,
}

impl Rig {
    fn new() -> Self {
        Self::with(64, |_| {})
    }

    fn with(completions: usize, spoil: impl Fn(&mut Route)) -> Self {
        let network = Network::start(7, &[Nic::default(); 2]);
        network.stop();
        let devices = [0, 1].map(|index| {
            let choice = Choice { device: Some(Network::device_name(index)), ..Choice::default() };
            Device::open(network.library(), &choice).unwrap()
        });
        let paths = devices.each_ref().map(|device| device.paths().unwrap());
        let [mut a, mut b] = [0, 1].map(|side| {
            let mut route = paths[side].route(&paths[1 - side], None).unwrap();
            if side == 0 {
                spoil(&mut route);
            }
            let queues = Queues::new(&devices[side], completions, 4).unwrap();
            let words = Box::new([const { AtomicU64::new(0) }; WORDS]);
            let start = words.as_ptr().cast_mut().cast();
            // SAFETY: the words are atomics, and are dropped after the region.
            let region = unsafe { Region::new(&devices[side], start, 8 * WORDS, ALL) }.unwrap();
            End { pair: QueuePair::new(&queues, route).unwrap(), region, words }
        });
        a.pair.connect(&b.pair.offer()).unwrap();
        b.pair.connect(&a.pair.offer()).unwrap();
        Self { network, a, b }
    }

    /// Posts a request on `len` bytes, from A's word `local` and B's first. Atomics add one.
    fn post(&self, opcode: u32, send_flags: u32, local: usize, len: u32) -> i32 {
        let remote = self.b.region.remote(self.b.words.as_ptr().cast());
        self.post_at(opcode, send_flags, local, len, (remote.address, remote.key))
    }

    fn post_at(&self, opcode: u32, send_flags: u32, local: usize, len: u32, at: (u64, u32)) -> i32 {
        let (pair, (remote_addr, rkey)) = (&self.a.pair, at);
        let lkey = self.a.region.key_on(&pair.queues.device).unwrap();
        let mut piece = Sge { addr: self.a.words[local].as_ptr() as u64, length: len, lkey };
        let wr = match opcode {
            WR_ATOMIC_FETCH_AND_ADD => {
                Wr { atomic: AtomicWr { remote_addr, compare_add: 1, swap: 0, rkey } }
            }
            _ => Wr { rdma: RdmaWr { remote_addr, rkey } },
        };
        let sg_list = &raw mut piece;
        let mut request =
            SendWr { opcode, send_flags, wr, sg_list, num_sge: 1, ..Default::default() };
        // SAFETY: the request is well formed, and the NIC checks the memory that it names.
        unsafe { (pair.queues.post_send)(pair.raw, &mut request, &mut null_mut()) }
    }

    fn steps(&self, count: usize) {
        (0..count).for_each(|_| self.network.lock().step());
    }

    fn poll(&self, end: &End) -> Option<Wc> {
        let (queues, mut completion) = (&end.pair.queues, Wc::default());
        // SAFETY: there is room for one.
        let polled = || unsafe { (queues.poll_cq)(queues.cq, 1, &mut completion) };
        std::iter::repeat_with(polled).take(100).any(|count| count == 1).then_some(completion)
    }

    fn status(&self) -> Option<u32> {
        self.poll(&self.a).map(|completion| completion.status)
    }

    #[track_caller]
    fn assert_caught(&self, words: &str) {
        let violations = self.network.take_violations();
        assert!(violations.iter().any(|it| it.contains(words)), "{violations:?}");
    }
}

#[test]
fn a_send_slot_is_free_only_once_a_completion_has_been_polled() {
    let rig = Rig::new();
    for _ in 0..Nic::default().max_qp_wr {
        assert_eq!(rig.post(WR_RDMA_WRITE, SEND_SIGNALED, 0, 8), 0);
    }
    rig.steps(100);
    assert_ne!(rig.post(WR_RDMA_WRITE, 0, 0, 8), 0);
    rig.assert_caught("send queue is full");
    assert!(rig.poll(&rig.a).is_some_and(|it| it.status == WC_SUCCESS && it.byte_len != 8));
    assert_eq!(rig.post(WR_RDMA_WRITE, 0, 0, 8), 0);
}

#[test]
fn an_overrun_completion_queue_is_dead() {
    let rig = Rig::with(2, |_| {});
    (0..3).for_each(|_| _ = rig.post(WR_RDMA_WRITE, SEND_SIGNALED, 0, 8));
    rig.steps(100);
    rig.assert_caught("overran");
    assert_eq!(rig.status(), None);
    rig.a.pair.queues.device.read_events();
    assert!(rig.a.pair.queues.device.broken.get().is_some());
}

#[test]
fn destroying_a_queue_pair_drops_its_completions() {
    let mut rig = Rig::new();
    rig.post(WR_RDMA_WRITE, SEND_SIGNALED, 0, 8);
    rig.steps(100);
    assert!(rig.a.pair.destroy());
    assert_eq!(rig.status(), None);
}

#[test]
fn a_completed_write_shows_its_last_byte_first_and_the_rest_after_a_read() {
    let rig = Rig::new();
    rig.post(WR_RDMA_WRITE, SEND_SIGNALED, 0, 16);
    // The source is read after the post.
    rig.a.words[..2].iter().for_each(|word| word.store(u64::MAX, SeqCst));
    assert_eq!(rig.status(), Some(WC_SUCCESS));
    let seen = || [0, 1].map(|index| rig.b.words[index].load(SeqCst));
    assert_eq!(seen(), [0, 0xff_u64.to_be()]);
    rig.post(WR_RDMA_READ, SEND_SIGNALED, 4, 1);
    assert_eq!((rig.status(), seen()), (Some(WC_SUCCESS), [u64::MAX; 2]));
}

#[test]
fn a_write_overtakes_a_read_or_an_atomic_unless_it_is_fenced() {
    for opcode in [WR_RDMA_READ, WR_ATOMIC_FETCH_AND_ADD] {
        for (fence, fetched) in [(0, 9), (SEND_FENCE, 0)] {
            let rig = Rig::new();
            rig.a.words[1].store(9, SeqCst);
            rig.post(opcode, 0, 0, 8);
            rig.post(WR_RDMA_WRITE, SEND_SIGNALED | fence, 1, 8);
            assert_eq!((rig.status(), rig.a.words[0].load(SeqCst)), (Some(WC_SUCCESS), fetched));
        }
    }
}

#[test]
fn writes_overtake_each_other_only_with_relaxed_ordering() {
    for (relaxed, last) in [(0, 2), (ACCESS_RELAXED_ORDERING, 1)] {
        let rig = Rig::new();
        let (device, start) = (&rig.b.pair.queues.device, rig.b.words[0].as_ptr());
        let access = (ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE | relaxed) as _;
        // SAFETY: the word is an atomic, and the region ends below.
        let region =
            unsafe { &mut *(device.library().ibv_reg_mr)(device.pd, start.cast(), 8, access) };
        for value in [1, 2] {
            rig.a.words[value].store(value as u64, SeqCst);
            rig.post_at(WR_RDMA_WRITE, 0, value, 8, (start as u64, region.rkey));
        }
        rig.steps(10);
        // SAFETY: it is live.
        unsafe { (device.library().ibv_dereg_mr)(region) };
        assert_eq!(rig.b.words[0].load(SeqCst), last);
    }
}

#[test]
fn an_atomic_loses_what_the_cpu_adds_meanwhile() {
    let rig = Rig::new();
    rig.post(WR_ATOMIC_FETCH_AND_ADD, SEND_SIGNALED, 0, 8);
    for _ in 0..100 {
        rig.b.words[0].fetch_add(1, SeqCst);
        rig.steps(1);
    }
    assert_eq!((rig.status(), rig.b.words[0].load(SeqCst)), (Some(WC_SUCCESS), 100));
}

#[test]
fn a_bad_remote_access_kills_both_queue_pairs() {
    for (opcode, offset, key, words) in [
        (WR_RDMA_WRITE, 8 * WORDS as u64 - 4, 0, "outside its region"),
        (WR_RDMA_READ, 0, 1, "never given out"),
        (WR_ATOMIC_FETCH_AND_ADD, 4, 0, "not aligned"),
    ] {
        let rig = Rig::new();
        let remote = rig.b.region.remote(rig.b.words.as_ptr().cast());
        rig.post_at(opcode, 0, 0, 8, (remote.address + offset, remote.key + key));
        rig.post(WR_RDMA_WRITE, 0, 0, 8);
        assert!(rig.status().is_some_and(|status| status != WC_SUCCESS));
        assert_eq!(rig.status(), Some(WC_WR_FLUSH_ERR));
        rig.assert_caught(words);
        rig.b.pair.queues.device.read_events();
        assert!(rig.b.pair.signals.last_receive.load(SeqCst));
    }
}

#[test]
fn requests_beyond_the_limits_are_refused() {
    let rig = Rig::new();
    for (opcode, flags, len, words) in [
        (WR_RDMA_WRITE, SEND_INLINE, 97, "inline"),
        (WR_RDMA_WRITE, 0, 65537, "max_msg_sz"),
        (WR_RDMA_WRITE, 0, 0, "2 GiB"),
        (WR_ATOMIC_FETCH_AND_ADD, 0, 4, "eight bytes"),
    ] {
        assert_ne!(rig.post(opcode, flags, 0, len), 0);
        rig.assert_caught(words);
    }
    assert_eq!(rig.a.pair.inline_len, 96);
}

#[test]
fn an_immediate_waits_for_a_receive() {
    let rig = Rig::new();
    rig.post(WR_RDMA_WRITE_WITH_IMM, SEND_SIGNALED, 0, 8);
    assert_eq!((rig.status(), rig.network.counts().not_ready), (None, 1));
    let queues = &rig.b.pair.queues;
    // SAFETY: the request has no buffer.
    unsafe { (queues.post_srq_recv)(queues.srq, &mut Default::default(), &mut null_mut()) };
    assert_eq!(rig.status(), Some(WC_SUCCESS));
    assert!(rig.poll(&rig.b).is_some_and(|it| it.opcode == WC_RECV_RDMA_WITH_IMM));
}

#[test]
fn the_first_gid_reaches_nobody_and_the_ends_must_agree_on_the_path() {
    let rig = Rig::with(64, |route| route.gid.index = 0);
    rig.post(WR_RDMA_WRITE, SEND_SIGNALED, 0, 8);
    assert_eq!(rig.status(), None);

    let mut rig = Rig::with(64, |route| route.mtu = 512);
    rig.post(WR_RDMA_WRITE, SEND_SIGNALED, 0, 8);
    rig.steps(10);
    rig.assert_caught("disagree on the MTU");
    assert!(rig.b.pair.connect(&rig.a.pair.offer()).is_err());
    rig.assert_caught("does not lead to state");
}

#[test]
fn an_event_must_be_acknowledged_before_its_queue_pair_goes() {
    let mut rig = Rig::new();
    let device = Arc::clone(&rig.a.pair.queues.device);
    let mut watch =
        libc::pollfd { fd: device.event_descriptor(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one descriptor.
    let mut ready = || unsafe { libc::poll(&mut watch, 1, 0) };
    rig.a.pair.fail().unwrap();
    assert_eq!(ready(), 1);
    let mut event = sys::AsyncEvent::default();
    // SAFETY: the context is open.
    unsafe { (device.library().ibv_get_async_event)(device.handle.context, &mut event) };
    assert_eq!((event.event_type, ready()), (EVENT_QP_LAST_WQE_REACHED, 0));
    rig.a.pair.destroy();
    rig.assert_caught("never acknowledged");
}

#[test]
fn two_threads_in_one_thread_domain_are_caught() {
    let rig = Rig::new();
    let (queues, network) = (&*rig.a.pair.queues, rig.network);
    // SAFETY: the request has no buffer, and this NIC has a lock after all.
    let post =
        || unsafe { (queues.post_srq_recv)(queues.srq, &mut Default::default(), &mut null_mut()) };
    std::thread::scope(|scope| {
        let (_locked, start) = (network.lock(), Instant::now());
        (0..2).for_each(|_| _ = scope.spawn(post));
        while network.0.waiting.load(SeqCst) < 2 && start.elapsed().as_secs() < 30 {
            std::thread::yield_now();
        }
    });
    rig.assert_caught("one thread domain");
}

#[test]
fn a_chain_fails_half_way() {
    let rig = Rig::new();
    let mut second = SendWr { wr_id: 2, send_flags: SEND_SIGNALED, ..Default::default() };
    let mut first = SendWr { wr_id: 1, next: &mut second, ..second };
    let (pair, mut refused) = (&rig.a.pair, null_mut());
    rig.network.fail("post_send", 2);
    // SAFETY: the chain is well formed, and names no memory.
    assert_ne!(unsafe { (pair.queues.post_send)(pair.raw, &mut first, &mut refused) }, 0);
    assert_eq!(refused, first.next);
    assert_eq!([(); 2].map(|()| rig.poll(&rig.a).map(|it| it.wr_id)), [Some(1), None]);
}

#[test]
fn objects_are_counted_until_they_are_destroyed() {
    let rig = Rig::new();
    let network = rig.network;
    assert!(network.live_objects().contains(&("thread domain", 2)));
    drop(rig);
    assert_eq!((network.live_objects(), network.take_violations()), (vec![], vec![]));
}
