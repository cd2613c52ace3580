//! The ring, the gate and the waking of a sleeper under loom, which tries every order that the memory model allows.

use std::sync::atomic::Ordering::{self, Relaxed};

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;

use crate::ring::{LINE, RECORDS, Reader, Record, Words, Writer};
use crate::{gate, wake};

const LINES: usize = RECORDS / LINE + 6;

/// The first word of each line, and a plain cell for the rest of it. Loom reports a race on one.
struct Lines(Vec<(AtomicU64, UnsafeCell<u64>)>);

impl Words for Lines {
    const LAP: usize = 4 * LINE;

    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.0[offset / LINE].0.load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.0[offset / LINE].0.store(value, order);
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

impl Lines {
    fn write(&self, offset: usize, value: u64) {
        // SAFETY: loom fails the test rather than let another access overlap this one.
        self.0[offset / LINE].1.with_mut(|cell| unsafe { *cell = value });
    }

    fn read(&self, offset: usize) -> u64 {
        // SAFETY: as above.
        self.0[offset / LINE].1.with(|cell| unsafe { *cell })
    }
}

fn race(other: fn(&Lines), this: fn(&Lines)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let lines = (0..LINES).map(|_| (AtomicU64::new(0), UnsafeCell::new(0)));
        let lines = Arc::new(Lines(lines.collect()));
        let theirs = Arc::clone(&lines);
        let thread = loom::thread::spawn(move || other(&theirs));
        this(&lines);
        thread.join().unwrap();
    });
}

/// They go round more than once, and the last starts where the first had its second line.
const LENS: [usize; 5] = [100, 8, 8, 8, 8];

#[test]
fn records_arrive_whole_and_in_order_and_an_old_payload_never_passes_for_a_header() {
    let write = |lines: &Lines| {
        let mut writer = Writer::default();
        for (number, len) in (1..).zip(LENS) {
            while writer.room::<Lines>() < len {
                loom::thread::yield_now();
                writer.refresh(lines);
            }
            lines.write(writer.payload::<Lines>(), number);
            if len > LINE {
                // Just what this line's header will be a lap later, but for its kind.
                lines.store(writer.payload::<Lines>() + LINE, 1 << 63 | 5 << 24 | 9 << 16, Relaxed);
            }
            writer.publish(lines, Record { kind: 1, len });
        }
    };
    race(write, |lines| {
        let mut reader = Reader::default();
        for (number, len) in (1..).zip(LENS) {
            let record = loop {
                match reader.peek(lines) {
                    Some(record) => break record,
                    None => loom::thread::yield_now(),
                }
            };
            assert_eq!(record, Record { kind: 1, len });
            assert_eq!(lines.read(reader.payload::<Lines>()), number);
            reader.consume(lines, record);
        }
    });
}

#[test]
fn a_copy_that_saw_the_owner_reuse_its_memory_is_thrown_away() {
    let reuse = |lines: &Lines| {
        gate::shut(lines);
        lines.store(RECORDS, 7, Relaxed);
    };
    race(reuse, |lines| {
        let copy = lines.load(RECORDS, Relaxed);
        assert!(copy == 0 || !gate::was_open(lines));
    });
}

#[test]
fn no_put_lands_after_the_owner_has_found_the_gate_shut_and_empty() {
    let put = |lines: &Lines| {
        for value in [1, 2] {
            if gate::enter(lines) {
                lines.write(RECORDS, value);
                gate::leave(lines);
            }
        }
    };
    race(put, |lines| {
        gate::shut(lines);
        if !gate::is_occupied(lines) {
            lines.write(RECORDS, 9);
            assert_eq!(lines.read(RECORDS), 9);
        }
    });
}

#[test]
fn a_reader_that_falls_asleep_sees_the_record_or_its_writer_sees_that_it_sleeps() {
    const WOKE: usize = RECORDS + 3 * LINE;
    let write = |lines: &Lines| {
        Writer::default().publish(lines, Record { kind: 1, len: 8 });
        lines.store(WOKE, 1 + u64::from(wake::is_asleep(lines)), Relaxed);
    };
    race(write, |lines| {
        wake::announce(lines);
        if Reader::default().peek(lines).is_none() {
            while lines.load(WOKE, Relaxed) == 0 {
                loom::thread::yield_now();
            }
            assert_eq!(lines.load(WOKE, Relaxed), 2);
        }
    });
}
