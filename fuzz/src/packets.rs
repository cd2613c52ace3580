//! Packets on a UD port: lost, repeated, late, damaged or made up. Only link 0's cookie is known.

use std::time::Duration;

use weftline_transport::LinkId;
use weftline_transport::frame::{COUNT_START, MAX_LEN};

use crate::ends::{End, MTU};
use crate::heap;
use crate::input::Input;

const VICTIM: LinkId = 0;
const BYSTANDER: LinkId = 1;
const COOKIE_LEN: usize = 8;
/// They bound what the test itself holds.
const MOST_SENDS: usize = 40;
const MOST_FLYING: usize = 256;
/// It leaves room for the memory that the test lends.
const HEAP_LIMIT: isize = 2 << 20;

struct Network {
    ends: [End; 2],
    /// On their way to each end.
    flying: [Vec<Vec<u8>>; 2],
    sends: usize,
    forgeries: usize,
}

/// Every link that was not forged on delivers all of its bytes. Returns whether one that was lived on.
pub fn packets(bytes: &[u8]) -> bool {
    heap::within(HEAP_LIMIT, || {
        let (input, ends) = (&mut Input::new(bytes), [End::new(), End::new()]);
        let mut network = Network { ends, flying: Default::default(), sends: 0, forgeries: 0 };
        // A third of the inputs only lose, repeat and reorder.
        let forges = input.below(3) > 0;
        while !input.is_empty() {
            network.act(input, forges);
        }
        network.finish()
    })
}

impl Network {
    fn act(&mut self, input: &mut Input, forges: bool) {
        let side = input.below(2);
        match input.below(12) {
            0..=2 if self.sends < MOST_SENDS => {
                self.sends += 1;
                let len = input.pick(&[1, 8, 229, 230, 231, 232, 1000, MAX_LEN]);
                self.ends[side].send(input.pick(&[VICTIM, BYSTANDER]), len, input.one_in(2));
            }
            3 | 4 => self.carry(input, side),
            5 => (0..=input.below(4)).for_each(|_| self.round(Duration::from_micros(5))),
            6 => self.ends[side].sweep(),
            7 | 8 if forges => self.forge(input, side),
            9 if forges && input.one_in(16) => {
                self.spoil();
                self.ends[side].close(VICTIM);
            }
            _ => {
                let micros = input.pick(&[1, 0, 30, 300, 3000, 1 << 20, 1 << 33]);
                self.poll(side, Duration::from_micros(micros));
            }
        }
    }

    fn poll(&mut self, side: usize, time: Duration) {
        self.ends[side].poll(time);
        let flying = &mut self.flying[1 - side];
        flying.extend(self.ends[side].queues.borrow_mut().sent.drain(..));
        flying.truncate(MOST_FLYING);
    }

    fn deliver(&mut self, side: usize, packet: Vec<u8>) {
        let arrived = &mut self.ends[side].queues.borrow_mut().arrived;
        arrived.extend((arrived.len() < MOST_FLYING).then_some(packet));
    }

    /// Delivers, repeats or loses any one of the packets on their way to `side`.
    fn carry(&mut self, input: &mut Input, side: usize) {
        let at = input.below(self.flying[side].len());
        let Some(packet) = self.flying[side].get(at).cloned() else { return };
        let (arrives, stays) = input.pick(&[(true, false), (true, true), (false, false)]);
        if !stays {
            self.flying[side].remove(at);
        }
        if arrives {
            self.deliver(side, packet);
        }
    }

    /// Both ends poll, on a network that does no harm.
    fn round(&mut self, time: Duration) {
        for side in 0..2 {
            std::mem::take(&mut self.flying[side])
                .into_iter()
                .for_each(|it| self.deliver(side, it));
            self.poll(side, time);
        }
    }

    fn spoil(&mut self) {
        self.ends.iter_mut().for_each(|end| end.books.links[VICTIM as usize].spoiled = true);
    }

    fn forge(&mut self, input: &mut Input, side: usize) {
        let cookie = |link: LinkId| u64::from(link).to_le_bytes();
        let real = self.flying[side].iter().rfind(|it| it.starts_with(&cookie(VICTIM))).cloned();
        let mut packet = match real.filter(|_| input.one_in(2)) {
            Some(mut packet) => {
                let at = COOKIE_LEN + input.below((packet.len() - COOKIE_LEN).min(20));
                packet[at] = packet[at].wrapping_add(input.pick(&[1, 255, 2, 128]));
                packet
            }
            None => [&cookie(VICTIM)[..], &made_up(input)].concat(),
        };
        input.damage(&mut packet);
        packet.truncate(MTU);
        if !packet.starts_with(&cookie(BYSTANDER)) {
            self.spoil();
            self.forgeries += 1;
            self.deliver(side, packet);
        }
    }

    /// Lets the sound links finish, and then closes both.
    fn finish(mut self) -> bool {
        let is_sound = |link: &LinkId| !self.ends[0].books.links[*link as usize].spoiled;
        for link in [VICTIM, BYSTANDER].into_iter().filter(is_sound).collect::<Vec<_>>() {
            self.until("a sound link is stuck", |ends| {
                ends.iter_mut().all(|end| end.is_done(link))
            });
            let [a, b] = self.ends.each_ref().map(|end| &end.books.links[link as usize]);
            assert_eq!((a.sent, b.sent), (b.received, a.received), "frames were lost or doubled");
        }
        let lived = self.ends.iter().all(|end| !end.books.links[VICTIM as usize].closed);
        for end in &mut self.ends {
            for link in [VICTIM, BYSTANDER] {
                end.books.links[link as usize].spoiled = true;
                end.close(link);
            }
        }
        let is_closed = |end: &End| end.books.links.iter().all(|link| link.closed);
        self.until("a closed link does not end", |ends| ends.iter().all(is_closed));
        lived && self.forgeries > 0
    }

    fn until(&mut self, complaint: &str, check: impl Fn(&mut [End; 2]) -> bool) {
        let happened = (0..20_000).any(|_| {
            self.round(Duration::from_micros(100));
            check(&mut self.ends)
        });
        assert!(happened, "{complaint}");
    }
}

/// All of a packet but its cookie, with numbers that are mostly near those of a young link.
fn made_up(input: &mut Input) -> Vec<u8> {
    let number = |input: &mut Input| {
        let step = if input.one_in(4) { input.number() } else { input.below(40) as u64 };
        COUNT_START.wrapping_add(step as u32).to_le_bytes()
    };
    let (next, echo, kind) =
        (number(input), number(input), input.pick(&[0, 1, 2, 0x81, 0x82, 0x80]));
    let mut packet = [&next[..], &echo, &[kind]].concat();
    if kind & 0x7f != 0 {
        packet.extend([number(input), number(input)].concat());
    }
    match input.below(3) {
        0 => packet.extend(input.bytes(40)),
        1 => packet.extend([3, 0, 1, 2, 3]),
        _ => packet.resize(MTU, input.byte()),
    }
    packet
}
