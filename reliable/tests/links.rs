//! Links on a switch that loses, doubles, reorders and queues, with a clock of one packet a microsecond.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use weftline_reliable::{Path, Reliable};
use weftline_transport::{LinkId, Outcome, Port, Sink, Transport};

const MTU: usize = 1024;
const LATENCY_US: u64 = 3;

/// Each port's output has one queue, which drops what does not fit.
struct Switch {
    now_us: u64,
    rng: fastrand::Rng,
    /// How often a packet is lost, how often doubled, and how often held back.
    percent: u8,
    queue_len: usize,
    /// By arrival time, and then in the order sent.
    flying: BTreeMap<(u64, u64), (usize, Vec<u8>)>,
    sent: u64,
    queues: Vec<VecDeque<Vec<u8>>>,
}

impl Switch {
    fn new(seed: u64, ports: usize, queue_len: usize, percent: u8) -> Rc<RefCell<Self>> {
        let (rng, queues) = (fastrand::Rng::with_seed(seed), vec![VecDeque::new(); ports]);
        let flying = BTreeMap::new();
        Rc::new(RefCell::new(Self { now_us: 0, rng, percent, queue_len, flying, sent: 0, queues }))
    }

    fn chance(&mut self) -> bool {
        self.rng.u8(..100) < self.percent
    }

    fn send(&mut self, to: usize, packet: &[u8]) {
        for _ in 0..usize::from(!self.chance()) + usize::from(self.chance()) {
            let extra = if self.chance() { self.rng.u64(..300) } else { 0 };
            self.sent += 1;
            self.flying
                .insert((self.now_us + LATENCY_US + extra, self.sent), (to, packet.to_vec()));
        }
    }

    fn step(&mut self) {
        self.now_us += 1;
        let mut due = Vec::new();
        while let Some(entry) = self.flying.first_entry().filter(|it| it.key().0 <= self.now_us) {
            due.push(entry.remove());
        }
        // Packets that arrive together meet the queue in no set order.
        self.rng.shuffle(&mut due);
        for (to, packet) in due {
            if self.queues[to].len() < self.queue_len {
                self.queues[to].push_back(packet);
            }
        }
    }
}

/// It sends and receives one packet a step.
struct Nic {
    switch: Rc<RefCell<Switch>>,
    index: usize,
    sending: VecDeque<(usize, Vec<u8>)>,
}

impl Port for Nic {
    type Address = usize;

    fn packet(&mut self, to: &mut usize, len: usize) -> Option<&mut [u8]> {
        assert!((1..=MTU).contains(&len));
        (self.sending.len() < 32).then(|| {
            self.sending.push_back((*to, vec![0; len]));
            &mut self.sending.back_mut().unwrap().1[..]
        })
    }

    fn ring(&mut self) {}

    fn receive(&mut self, deliver: impl FnMut(&[u8])) -> Result<bool, String> {
        let mut switch = self.switch.borrow_mut();
        self.sending.pop_front().inspect(|(to, packet)| switch.send(*to, packet));
        let packet = switch.queues[self.index].pop_front();
        packet.iter().map(Vec::as_slice).for_each(deliver);
        Ok(packet.is_none())
    }

    fn retire(&mut self, _: usize) {}
}

#[derive(Default)]
struct Seen {
    now_us: u64,
    /// For each link, how many frames have come, and their bytes.
    frames: BTreeMap<LinkId, (u8, usize)>,
    in_order: bool,
    closed: Vec<LinkId>,
}

impl Sink for Seen {
    fn now(&self) -> Duration {
        Duration::from_micros(self.now_us)
    }

    fn frame(&mut self, link: LinkId, frame: &[u8]) {
        let (count, bytes) = self.frames.entry(link).or_default();
        self.in_order &= frame[0] == *count && frame[frame.len() - 1] == *count;
        (*count, *bytes) = (count.wrapping_add(1), *bytes + frame.len());
    }

    fn closed(&mut self, link: LinkId, _: &str) {
        self.closed.push(link);
    }

    fn notified(&mut self, _: LinkId, _: u32, _: usize) {
        unreachable!("it is a stream");
    }

    fn arrived(&mut self, _: LinkId, _: u32) {
        unreachable!("it is a stream");
    }

    fn finished(&mut self, _: u32, _: Outcome) {
        unreachable!("no work is posted");
    }

    fn needs_bulk_lane(&mut self, _: LinkId) {
        unreachable!("bulk data shares the link");
    }
}

/// Port 0 receives, and has link i to the sender on port i + 1.
struct Incast {
    switch: Rc<RefCell<Switch>>,
    receiver: Reliable<Nic>,
    senders: Vec<(Reliable<Nic>, u8)>,
    seen: Seen,
    bytes_sent: usize,
}

impl Incast {
    fn new(seed: u64, senders: usize, queue_len: usize, percent: u8) -> Self {
        let switch = Switch::new(seed, senders + 1, queue_len, percent);
        let open = |index| {
            let nic = Nic { switch: Rc::clone(&switch), index, sending: VecDeque::new() };
            Reliable::new(nic, Duration::from_secs(10) / 64)
        };
        let path = |address, cookies| Path { address, cookies, mtu: MTU, receives: 512 };
        let mut receiver = open(0);
        let join = |link: usize| {
            let mut sender = open(link + 1);
            receiver.attach(link as LinkId, path(link + 1, [link as u64, u64::MAX]));
            sender.attach(0, path(0, [u64::MAX, link as u64]));
            (sender, 0)
        };
        let senders = (0..senders).map(join).collect();
        let seen = Seen { in_order: true, ..Seen::default() };
        Self { switch, receiver, senders, seen, bytes_sent: 0 }
    }

    /// Each sender keeps its link full of frames of `len` bytes, if there is one.
    fn run(&mut self, micros: u64, len: Option<usize>) {
        for _ in 0..micros {
            self.switch.borrow_mut().step();
            self.seen.now_us += 1;
            for (sender, count) in &mut self.senders {
                if let Some(frame) = len.and_then(|len| sender.frame(0, len, false)) {
                    frame.fill(std::mem::replace(count, count.wrapping_add(1)));
                    self.bytes_sent += frame.len();
                    sender.submit(0);
                }
                sender.poll(&mut self.seen);
            }
            self.receiver.poll(&mut self.seen);
        }
    }

    fn received(&self) -> Vec<usize> {
        let links = 0..self.senders.len() as LinkId;
        links.map(|link| self.seen.frames.get(&link).map_or(0, |&(_, bytes)| bytes)).collect()
    }
}

#[test]
fn frames_arrive_once_and_in_order_whatever_the_network_does() {
    for (seed, percent) in (0..12).zip([0, 2, 10, 30].into_iter().cycle()) {
        let mut incast = Incast::new(seed, 2, 64, percent);
        [1, 100, 997, 8000].into_iter().for_each(|len| incast.run(300, Some(len)));
        while !incast.senders.iter_mut().all(|(sender, _)| sender.settle(0)) {
            assert!(incast.seen.now_us < 20_000_000, "seed {seed} is stuck");
            incast.run(100, None);
        }
        assert!(incast.seen.in_order && incast.seen.closed.is_empty(), "seed {seed}");
        assert_eq!(incast.received().iter().sum::<usize>(), incast.bytes_sent, "seed {seed}");
    }
}

#[test]
fn a_hundred_senders_fill_one_switch_queue_and_each_gets_half_of_its_share() {
    const MICROS: u64 = 100_000;
    let mut incast = Incast::new(1, 100, 256, 0);
    incast.run(MICROS, Some(8000));
    let received = incast.received();
    let total: usize = received.iter().sum();
    let goodput = total as f64 / (MICROS as usize * MTU) as f64;
    let least = *received.iter().min().unwrap() as f64 * 100.0 / total as f64;
    println!("goodput {goodput:.3} of the link; the least sender has {least:.2} of its share");
    assert!(incast.seen.in_order && goodput >= 0.8 && least >= 0.5);
}

#[test]
fn damaged_packets_harm_only_the_link_that_they_name() {
    for seed in 0..40 {
        let (mut incast, mut rng) = (Incast::new(seed, 2, 512, 0), fastrand::Rng::with_seed(seed));
        for _ in 0..200 {
            incast.run(3, Some(500));
            let mut switch = incast.switch.borrow_mut();
            let real = switch.flying.values().rfind(|(to, packet)| *to == 1 || packet[0] == 0);
            if let Some((to, mut packet)) = real.cloned() {
                let at = rng.usize(8..packet.len().min(30));
                packet[at] = packet[at].wrapping_add(rng.u8(1..4));
                packet.resize(rng.choice([packet.len(), 12, 17, 25, 60]).unwrap(), 0xff);
                switch.send(to, &packet);
            }
        }
        let before = incast.received()[1];
        incast.run(3000, Some(500));
        assert!(incast.received()[1] > before && !incast.seen.closed.contains(&1), "seed {seed}");
    }
}

#[test]
fn a_sender_hears_that_its_data_arrived_though_the_receiver_goes_once_it_has_settled() {
    for seed in 0..200 {
        let mut incast = Incast::new(seed, 1, 64, 10);
        incast.run(1, Some(100));
        while incast.received() != [100] || !incast.receiver.settle(0) {
            incast.run(1, None);
        }
        incast.receiver.shut_down();
        // Its NIC sends what it was given.
        incast.receiver.attach(0, Path { address: 1, cookies: [7, 7], mtu: MTU, receives: 512 });
        incast.run(400, None);
        assert!(incast.senders[0].0.settle(0), "seed {seed}");
    }
}

#[test]
fn a_link_that_keeps_its_port_full_leaves_the_others_their_turn() {
    let mut incast = Incast::new(1, 2, 512, 0);
    // The port gains one place a step, and the stream could use eight.
    for _ in 0..5000 {
        if let Some(frame) = incast.receiver.frame(0, 8000, false) {
            frame.fill(0);
        }
        incast.receiver.submit(0);
        incast.run(1, None);
        if incast.seen.now_us == 2000 {
            incast.senders[1].0.frame(0, 1, false).unwrap().fill(0);
            incast.senders[1].0.submit(0);
        }
    }
    assert!(incast.senders[1].0.settle(0), "its frame has been acknowledged");
}
