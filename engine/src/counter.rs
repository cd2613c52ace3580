//! Counters: of notifications and accesses at a target, and of operations at an initiator.
//!
//! The CPU's share and the NIC's are separate words, since their atomics are not atomic with each
//! other. Neither is ever lowered: a reset moves a base, so it cannot lose a concurrent count.

use std::fmt;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::patience::Patience;
use crate::platform::Platform;
use crate::{Error, ErrorKind, MAX_COUNTERS, Result};

/// An atomic word: the machine's, or loom's in the tests.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn fetch_add(&self, amount: u64, order: Ordering) -> u64;
    fn fetch_max(&self, value: u64, order: Ordering) -> u64;
}

macro_rules! impl_word {
    ($atomic:ty) => {
        impl Word for $atomic {
            #[inline(always)]
            fn load(&self, order: Ordering) -> u64 {
                self.load(order)
            }

            #[inline(always)]
            fn fetch_add(&self, amount: u64, order: Ordering) -> u64 {
                self.fetch_add(amount, order)
            }

            #[inline(always)]
            fn fetch_max(&self, value: u64, order: Ordering) -> u64 {
                self.fetch_max(value, order)
            }
        }
    };
}

impl_word!(AtomicU64);

#[derive(Default)]
#[repr(C, align(32))]
pub(crate) struct Cell<W = AtomicU64> {
    /// First, so that its address is the cell's.
    nic: W,
    cpu: W,
    base: W,
    errors: W,
}

impl<W: Word> Cell<W> {
    /// The release that [`total`](Self::total) acquires.
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.cpu.fetch_add(amount, Release);
    }

    #[inline]
    fn total(&self) -> u64 {
        self.cpu.load(Acquire).wrapping_add(self.nic.load(Acquire))
    }

    #[inline]
    fn get(&self) -> u64 {
        // The base is never above a total that is read after it.
        let base = self.base.load(Acquire);
        self.total().saturating_sub(base)
    }

    fn reset(&self) -> u64 {
        let total = self.total();
        total.saturating_sub(self.base.fetch_max(total, AcqRel))
    }
}

/// A count that any thread may read, wait for and reset. Clones share it.
///
/// [`Window::counter`](crate::Window::counter) gives one that counts notifications. A thread that
/// reads the new count sees the data of a put, and may overwrite the source of a get.
/// [`Counter::new`] makes one for an initiator to count its own operations with.
#[derive(Clone)]
pub struct Counter {
    chunk: Arc<[Cell]>,
    slot: usize,
}

impl Default for Counter {
    fn default() -> Self {
        Self::new()
    }
}

impl Counter {
    /// A counter at zero, for an operation's `count`.
    pub fn new() -> Self {
        Self { chunk: Arc::new([Cell::default()]), slot: 0 }
    }

    #[inline]
    pub(crate) fn cell(&self) -> &Cell {
        &self.chunk[self.slot]
    }

    #[inline]
    pub(crate) fn record(&self, succeeded: bool) {
        let cell = self.cell();
        (if succeeded { &cell.cpu } else { &cell.errors }).fetch_add(1, Release);
    }

    /// The count since the last reset.
    #[inline]
    pub fn get(&self) -> u64 {
        self.cell().get()
    }

    /// Whether the count is at least `threshold`.
    #[inline]
    pub fn reached(&self, threshold: u64) -> bool {
        self.get() >= threshold
    }

    /// How many of the operations that it counts have failed since the last reset. They are not in
    /// the count.
    pub fn errors(&self) -> u64 {
        self.cell().errors.load(Acquire)
    }

    /// Returns the count, and zeroes it. What is added meanwhile is either in the result or stays in
    /// the counter. The errors are zeroed too, so reset only when you have dealt with them.
    pub fn reset(&self) -> u64 {
        self.cell().errors.store(0, Release);
        self.cell().reset()
    }

    /// Waits until the count is at least `threshold`, and returns it. This polls nothing: on a
    /// context's own thread, use [`Context::wait_counter`](crate::Context::wait_counter).
    ///
    /// It fails with [`Failed`](ErrorKind::Failed) as soon as errors make up the shortfall.
    pub fn wait(&self, threshold: u64, timeout: Duration) -> Result<u64> {
        wait_for(&[(self, threshold)], timeout, &Platform::Real, spin).map(|(_, count)| count)
    }

    /// Waits likewise until any counter has reached its threshold, and returns its position.
    pub fn wait_any(counters: &[(&Self, u64)], timeout: Duration) -> Result<usize> {
        wait_for(counters, timeout, &Platform::Real, spin).map(|(position, _)| position)
    }
}

fn spin(_: &mut Patience) -> Result<()> {
    std::hint::spin_loop();
    Ok(())
}

/// The position and count of the first counter to reach its threshold. `progress` can end the wait.
pub(crate) fn wait_for(
    counters: &[(&Counter, u64)],
    timeout: Duration,
    platform: &Platform,
    mut progress: impl FnMut(&mut Patience) -> Result<()>,
) -> Result<(usize, u64)> {
    let Some(&(first, first_threshold)) = counters.first() else {
        return Err(Error::invalid("there is no counter to wait for"));
    };
    let mut patience = Patience::new(timeout);
    loop {
        for (position, &(counter, threshold)) in counters.iter().enumerate() {
            let count = counter.get();
            if count >= threshold {
                return Ok((position, count));
            }
        }
        for &(counter, threshold) in counters {
            let errors = counter.errors();
            if errors > 0 && (threshold.saturating_sub(errors)..threshold).contains(&counter.get())
            {
                let text = format!(
                    "{errors} of the {threshold} counted operations failed; their completions say why"
                );
                return Err(Error::new(ErrorKind::Failed, text));
            }
        }
        if !patience.lasts(platform) {
            let count = first.get();
            let text = format!(
                "after {timeout:?}, a counter is at {count} of {first_threshold}; is its context polling?"
            );
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        progress(&mut patience)?;
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter")
            .field("count", &self.get())
            .field("errors", &self.errors())
            .finish()
    }
}

/// A window's counters, in chunks that never move. Each chunk after the first doubles the capacity.
pub(crate) struct Table {
    chunks: [OnceLock<Arc<[Cell]>>; MAX_COUNTERS.ilog2() as usize + 1],
    /// A power of two.
    first_len: usize,
    len: AtomicU32,
}

impl Table {
    /// It is empty, and its first chunk will hold `expected` counters.
    pub(crate) fn new(expected: usize) -> Self {
        let first_len = expected.clamp(8, MAX_COUNTERS).next_power_of_two();
        Self { chunks: Default::default(), first_len, len: AtomicU32::new(0) }
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(Acquire) as usize
    }

    /// The chunk's number, and its first counter's.
    #[inline]
    fn chunk_of(&self, index: usize) -> (usize, usize) {
        match (index >> self.first_len.trailing_zeros()).checked_ilog2() {
            None => (0, 0),
            Some(doublings) => (doublings as usize + 1, self.first_len << doublings),
        }
    }

    /// Any counter that has ever existed, since a notification can be in flight when it is removed.
    #[inline]
    pub(crate) fn cell(&self, index: usize) -> Option<&Cell> {
        let (chunk, first) = self.chunk_of(index);
        self.chunks.get(chunk)?.get()?.get(index - first)
    }

    pub(crate) fn counter(&self, index: usize) -> Option<Counter> {
        let (chunk, first) = self.chunk_of(index);
        let chunk = self.chunks.get(chunk)?.get().filter(|_| index < self.len())?;
        Some(Counter { chunk: Arc::clone(chunk), slot: index - first })
    }

    /// The chunks that `len` counters need, made if need be, each with its first counter's index.
    pub(crate) fn chunks_for(&self, len: usize) -> impl Iterator<Item = (usize, &Arc<[Cell]>)> {
        let firsts = std::iter::successors(Some(0), |&first| Some((first * 2).max(self.first_len)));
        firsts.take_while(move |&first| first < len).zip(&self.chunks).map(|(first, chunk)| {
            (
                first,
                chunk.get_or_init(|| {
                    (0..first.max(self.first_len)).map(|_| Cell::default()).collect()
                }),
            )
        })
    }

    /// Counters that are added start at zero.
    pub(crate) fn resize(&self, len: usize) {
        self.chunks_for(len).for_each(drop);
        (self.len()..len).filter_map(|index| self.cell(index)).for_each(|cell| _ = cell.reset());
        self.len.store(len as u32, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_up_to_the_limit_has_a_cell_of_its_own_that_never_moves() {
        let table = Table::new(3);
        table.resize(3);
        let early = table.counter(2).unwrap();
        table.resize(MAX_COUNTERS);
        (0..MAX_COUNTERS).for_each(|index| table.cell(index).unwrap().add(index as u64));
        assert!((0..MAX_COUNTERS).all(|index| table.counter(index).unwrap().get() == index as u64));
        assert_eq!(early.get(), 2);
        assert!(table.cell(MAX_COUNTERS).is_none());
    }

    #[test]
    fn racing_resets_lose_no_count_and_make_none_up() {
        let counter = Counter::new();
        let taken: u64 = std::thread::scope(|scope| {
            scope.spawn(|| (0..200_000).for_each(|_| counter.cell().add(1)));
            let reset = || scope.spawn(|| (0..50_000).map(|_| counter.reset()).sum::<u64>());
            [reset(), reset()].map(|thread| thread.join().unwrap()).iter().sum()
        });
        assert_eq!(taken + counter.get(), 200_000);
    }
}

/// A cell under loom, which tries every order that the memory model allows.
#[cfg(test)]
mod model {
    use std::sync::atomic::Ordering::{self, Relaxed};

    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;
    use loom::thread::spawn;

    use super::{Cell, Word};

    impl_word!(AtomicU64);

    #[test]
    fn a_thread_that_reads_a_count_sees_what_was_stored_before_each_add() {
        for read in [Cell::<AtomicU64>::get, Cell::reset] {
            loom::model(move || {
                let shared = Arc::new((Cell::default(), [(); 2].map(|()| AtomicU64::new(0))));
                for index in 0..2 {
                    let shared = Arc::clone(&shared);
                    spawn(move || {
                        shared.1[index].store(1, Relaxed);
                        shared.0.add(1 << index);
                    });
                }
                let count = read(&shared.0);
                for index in (0..2).filter(|index| count >> index & 1 == 1) {
                    assert_eq!(shared.1[index].load(Relaxed), 1);
                }
            });
        }
    }

    #[test]
    fn each_add_goes_to_one_of_two_racing_resets_or_stays() {
        loom::model(|| {
            let cell = Arc::new(Cell::<AtomicU64>::default());
            let resets = [(); 2].map(|()| {
                let cell = Arc::clone(&cell);
                spawn(move || cell.reset())
            });
            cell.add(1);
            cell.add(2);
            let taken: u64 = resets.into_iter().map(|reset| reset.join().unwrap()).sum();
            assert_eq!(taken + cell.get(), 3);
        });
    }
}
