//! A link on shared memory whose peer forges its records, and changes the words that control both rings.
//!
//! The forger is this process, so a forged address makes the link read only this process's memory.

use std::collections::BTreeMap;
use std::time::Duration;

use weftline_shm::{Bell, End, Handle, Mapping, Offer, Shared, Shm};
use weftline_transport::{Action, LinkId, Outcome, Segment, Sink, Transport, Work, frame};

use crate::assert_plain;
use crate::input::Input;

/// The layout of a ring, from `docs/wire-format.md`.
const LINE: usize = 64;
const RECORDS: usize = 8 * LINE;
const LAP: usize = 64 * 1024;

const POOL_LEN: usize = 4096;
/// Follows each lent buffer, and must not change.
const GUARD: [u8; 64] = [0xa5; 64];

/// What the link has told, and the buffers that it has.
#[derive(Default)]
struct Ledger {
    now: Duration,
    lent: BTreeMap<u32, Vec<u8>>,
    took_any: bool,
    closed: bool,
}

impl Sink for Ledger {
    fn now(&self) -> Duration {
        self.now
    }

    fn frame(&mut self, _: LinkId, frame: &[u8]) {
        assert!(!self.closed && (1..=frame::MAX_LEN).contains(&frame.len()));
        self.took_any = true;
    }

    fn notified(&mut self, _: LinkId, _: u32, _: usize) {
        panic!("a ring has no native writes");
    }

    fn arrived(&mut self, _: LinkId, _: u32) {}

    fn finished(&mut self, token: u32, outcome: Outcome) {
        let buffer = self.lent.remove(&token).expect("work is reported once");
        assert!(buffer.ends_with(&GUARD), "a pull ran past its buffer");
        self.took_any |= outcome == Outcome::Done;
    }

    fn needs_bulk_lane(&mut self, _: LinkId) {
        panic!("a ring carries its own bulk data");
    }

    fn closed(&mut self, _: LinkId, reason: &str) {
        assert_plain(&reason);
        assert!(!std::mem::replace(&mut self.closed, true), "the link ended twice");
        assert!(self.lent.is_empty(), "the link ended with work unreported");
    }
}

/// The other end, which has both rings: first the one that the link reads.
struct Forger {
    rings: [Mapping; 2],
    position: usize,
    pool: Shared,
}

/// Reads a value's private fields, as a peer does that is sent it.
fn fields<T: serde::de::DeserializeOwned>(value: &impl serde::Serialize) -> T {
    postcard::from_bytes(&postcard::to_allocvec(value).unwrap()).unwrap()
}

impl Forger {
    fn new(offers: [Offer; 2]) -> Self {
        let map = |offer| Mapping::open(&fields::<(Handle, Handle)>(&offer).0, true).unwrap();
        let pool = Shared::allocate(POOL_LEN, None, false).unwrap();
        Self { rings: offers.map(map), position: 0, pool }
    }

    fn store(&self, ring: usize, offset: usize, bytes: &[u8]) {
        let to = self.rings[ring].locate(offset as u64, bytes.len()).unwrap();
        // SAFETY: the range is inside a writable mapping, which only this thread uses.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    fn span(&self, input: &mut Input) -> Vec<u8> {
        let (_, descriptor, token): (u32, u32, u64) =
            fields(&self.pool.place(self.pool.as_ptr()).handle);
        let (len, offset) = (input.number() as u32, input.number());
        let address = (self.pool.as_ptr().addr() as u64).wrapping_add(offset);
        let packed = u64::from(descriptor) << 32 | u64::from(len);
        [address, packed, input.pick(&[token, 0, !token]), offset].map(u64::to_le_bytes).concat()
    }

    fn forge_record(&mut self, input: &mut Input) {
        let kind = if input.one_in(16) { input.byte() } else { input.pick(&[1, 1, 2, 3]) };
        let mut payload = match kind {
            1 => {
                let frame = [vec![1], input.bytes(100)].concat();
                [&(frame.len() as u16).to_le_bytes()[..], &frame].concat()
            }
            3 => self.span(input),
            _ => vec![1; input.number() as usize % 8192],
        };
        input.damage(&mut payload);
        payload.truncate(8192);
        let len = if input.one_in(16) { input.number() as u16 } else { payload.len() as u16 };
        let stamp = 1 << 63 | ((self.position / LINE) as u64) << 24;
        let header = stamp | u64::from(kind) << 16 | u64::from(len);
        self.store(
            0,
            RECORDS + self.position % LAP,
            &[&header.to_ne_bytes()[..], &payload].concat(),
        );
        self.position += (8 + usize::from(len)).next_multiple_of(LINE);
    }
}

/// Returns whether the link took a frame, or finished a transfer.
pub fn rings(bytes: &[u8]) -> bool {
    let (input, bell) = (&mut Input::new(bytes), Bell::new(None).unwrap());
    let [ours, theirs] = [[1, 2], [2, 1]].map(|names| End::new(&bell, None, names).unwrap());
    let (mut shm, mut ledger) = (Shm::default(), Ledger::default());
    shm.attach(0, ours.connect(&theirs.offer()).unwrap());
    let mut forger = Forger::new([ours.offer(), theirs.offer()]);

    for token in 0..64 {
        if input.is_empty() || ledger.closed {
            break;
        }
        match input.below(8) {
            0..=2 => forger.forge_record(input),
            3 => {
                let (ring, offset) = (input.below(2), 8 * input.below(RECORDS / 8));
                let offset = if input.one_in(2) { offset } else { offset / 128 * 128 };
                forger.store(ring, offset, &input.number().to_ne_bytes());
            }
            4 => {
                let len = input.pick(&[1, 100, frame::MAX_LEN]);
                shm.frame(0, len, input.one_in(2)).into_iter().for_each(|space| space.fill(1));
            }
            choice => {
                let len = input.pick(&[1, 8, 1024, 100_000]);
                let buffer =
                    ledger.lent.entry(token).or_insert([&vec![0; len][..], &GUARD].concat());
                let segment = Segment { start: buffer.as_mut_ptr(), len, ..Segment::NONE };
                let action = if choice == 5 { Action::Push } else { Action::Pull };
                // SAFETY: the ledger keeps the buffer, untouched, until the work is reported.
                unsafe { shm.post(0, Work { action, segment, token }) };
            }
        }
        shm.submit(0);
        shm.poll(&mut ledger);
        shm.flow(0);
    }
    shm.close(0);
    for _ in 0..2000 {
        ledger.now += Duration::from_millis(100);
        shm.poll(&mut ledger);
        if ledger.closed {
            return ledger.took_any;
        }
    }
    panic!("the link never ends");
}
