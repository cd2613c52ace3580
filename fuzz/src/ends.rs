//! One end of two reliable links, on a port whose packets the fuzzer carries. It checks each report.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use weftline_reliable::{Path, Reliable};
use weftline_transport::{Action, LinkId, Outcome, Port, Segment, Sink, Transport, Work};

pub(crate) const MTU: usize = 256;
const SEND_QUEUE: usize = 24;
/// A frame that starts with this announces bulk data, and then has its length and its number.
const ANNOUNCE: u8 = 0xb1;

/// The packets that a port has been given, and those that it is about to deliver.
#[derive(Default)]
pub(crate) struct Queues {
    pub(crate) sent: VecDeque<Vec<u8>>,
    pub(crate) arrived: VecDeque<Vec<u8>>,
}

struct Nic {
    queues: Rc<RefCell<Queues>>,
    unrung: Vec<Vec<u8>>,
}

impl Port for Nic {
    type Address = ();

    fn packet(&mut self, (): &mut (), len: usize) -> Option<&mut [u8]> {
        assert!((1..=MTU).contains(&len), "a packet of {len} bytes");
        if self.unrung.len() + self.queues.borrow().sent.len() >= SEND_QUEUE {
            return None;
        }
        self.unrung.push(vec![0; len]);
        self.unrung.last_mut().map(Vec::as_mut_slice)
    }

    fn ring(&mut self) {
        self.queues.borrow_mut().sent.extend(self.unrung.drain(..));
    }

    fn receive(&mut self, mut deliver: impl FnMut(&[u8])) -> Result<bool, String> {
        let arrived = &mut self.queues.borrow_mut().arrived;
        arrived.drain(..arrived.len().min(32)).for_each(|packet| deliver(&packet));
        Ok(arrived.is_empty())
    }

    fn retire(&mut self, (): ()) {}
}

/// The frames that one link has carried, and its fate.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) sent: usize,
    pub(crate) received: usize,
    pub(crate) closed: bool,
    /// It has been given a forged packet or been closed, so its bytes mean nothing.
    pub(crate) spoiled: bool,
}

/// Lent memory. It is freed as it is reported, so that AddressSanitizer sees any later use.
struct Loan {
    link: LinkId,
    bytes: Vec<u8>,
    /// The number of the frame that announced it.
    number: u8,
}

#[derive(Default)]
pub(crate) struct Books {
    pub(crate) now: Duration,
    pub(crate) links: [Tally; 2],
    loans: BTreeMap<u32, Loan>,
    last_token: u32,
    announced: Vec<(LinkId, usize, u8)>,
}

fn body(number: u8, len: usize) -> impl Iterator<Item = u8> {
    (0..len).map(move |at| (at % 251) as u8 ^ number)
}

impl Sink for Books {
    fn now(&self) -> Duration {
        self.now
    }

    fn frame(&mut self, link: LinkId, frame: &[u8]) {
        let tally = &mut self.links[link as usize];
        assert!(!tally.closed && !frame.is_empty(), "a frame after the end, or an empty one");
        let number = tally.received as u8;
        tally.received += 1;
        if let [ANNOUNCE, low, high, said] = *frame {
            assert!(tally.spoiled || said == number, "frame {number} is out of order");
            self.announced.push((link, usize::from(u16::from_le_bytes([low, high & 0x3f])), said));
        } else {
            let is_right = frame.iter().copied().eq(body(number, frame.len()));
            assert!(tally.spoiled || is_right, "frame {number} has changed");
        }
    }

    fn finished(&mut self, token: u32, outcome: Outcome) {
        let loan = self.loans.remove(&token).expect("work is reported once");
        let is_right = loan.bytes.iter().copied().eq(body(loan.number, loan.bytes.len()));
        let spoiled = self.links[loan.link as usize].spoiled;
        assert!(outcome != Outcome::Stuck && (spoiled || (outcome == Outcome::Done && is_right)));
    }

    fn closed(&mut self, link: LinkId, reason: &str) {
        crate::assert_plain(&reason);
        let tally = &mut self.links[link as usize];
        assert!(tally.spoiled, "a sound link ended: {reason}");
        assert!(!std::mem::replace(&mut tally.closed, true), "a link ended twice");
        assert!(self.loans.values().all(|loan| loan.link != link), "work outlived its link");
    }

    fn notified(&mut self, _: LinkId, _: u32, _: usize) {
        unreachable!("it is a stream");
    }

    fn arrived(&mut self, _: LinkId, _: u32) {
        unreachable!("it is a stream");
    }

    fn needs_bulk_lane(&mut self, _: LinkId) {
        unreachable!("bulk data shares the link");
    }
}

pub(crate) struct End {
    /// It is dropped before the loans are.
    transport: Reliable<Nic>,
    pub(crate) queues: Rc<RefCell<Queues>>,
    pub(crate) books: Books,
}

impl End {
    /// Each link's cookie is its id, at both ends.
    pub(crate) fn new() -> Self {
        let queues = Rc::<RefCell<Queues>>::default();
        let nic = Nic { queues: Rc::clone(&queues), unrung: Vec::new() };
        let mut transport = Reliable::new(nic, Duration::from_millis(20));
        for link in 0..2 {
            let cookies = [link.into(); 2];
            transport.attach(link, Path { address: (), cookies, mtu: MTU, receives: 512 });
        }
        Self { transport, queues, books: Books::default() }
    }

    /// Sends a frame of `len` bytes, or announces as many and pushes them, if the link has room.
    pub(crate) fn send(&mut self, link: LinkId, len: usize, is_bulk: bool) {
        let tally = &mut self.books.links[link as usize];
        let Some(frame) = self.transport.frame(link, if is_bulk { 4 } else { len }, false) else {
            return;
        };
        let (number, [low, high]) = (tally.sent as u8, (len as u16).to_le_bytes());
        tally.sent += 1;
        if is_bulk {
            frame.copy_from_slice(&[ANNOUNCE, low, high, number]);
            self.lend(Action::Push, Loan { link, bytes: body(number, len).collect(), number });
        } else {
            frame.iter_mut().zip(body(number, len)).for_each(|(place, byte)| *place = byte);
        }
        self.transport.submit(link);
    }

    fn lend(&mut self, action: Action, loan: Loan) {
        self.books.last_token += 1;
        let token = self.books.last_token;
        let Loan { link, bytes, .. } = self.books.loans.entry(token).or_insert(loan);
        let segment = Segment { start: bytes.as_mut_ptr(), len: bytes.len(), ..Segment::NONE };
        // SAFETY: the books keep the bytes, and do not look at them, until the token is reported.
        unsafe { self.transport.post(*link, Work { action, segment, token }) };
    }

    pub(crate) fn poll(&mut self, time: Duration) {
        self.books.now += time;
        self.transport.poll(&mut self.books);
        for (link, len, number) in std::mem::take(&mut self.books.announced) {
            if self.transport.can_post(link) {
                self.lend(Action::Pull, Loan { link, bytes: vec![0; len], number });
            }
        }
    }

    /// Does what a context's sweep does.
    pub(crate) fn sweep(&mut self) {
        (0..2).for_each(|link| _ = self.transport.flow(link));
    }

    pub(crate) fn close(&mut self, link: LinkId) {
        self.transport.close(link);
    }

    /// Whether the link has nothing left to send, and all of its work is reported.
    pub(crate) fn is_done(&mut self, link: LinkId) -> bool {
        self.transport.settle(link) && self.books.loans.values().all(|loan| loan.link != link)
    }
}
