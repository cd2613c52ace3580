//! A queue of entries for each key, in a table small enough to stay near the CPU.
//!
//! A slot is eight bytes: a key's hash, and the first entry of its queue. The keys stay with the caller's
//! entries, and a queue of one entry has no links to touch. Most absent keys are told by a sieve an eighth of
//! the table's size.

use std::hash::{BuildHasher, Hash};

use crate::prefetch;

pub(super) const NONE: u32 = u32::MAX;
/// Set in a slot's `first` if the queue has more entries.
const SEVERAL: u32 = 1 << 31;
const FEWEST_SLOTS: usize = 16;
/// With more keys than this, the table and the entries outgrow the nearest caches.
const MANY: usize = 512;

#[derive(Clone, Copy)]
struct Slot {
    hash: u32,
    first: u32,
}

const VACANT: Slot = Slot { hash: 0, first: NONE };

#[derive(Clone, Copy)]
struct Neighbours {
    previous: u32,
    next: u32,
}

#[inline(always)]
fn bit(hash: u32) -> u8 {
    1 << (hash >> 29)
}

/// Sets an element of a vector that grows as needed.
#[inline(always)]
pub(super) fn set<T: Copy>(all: &mut Vec<T>, index: u32, value: T) {
    if all.len() <= index as usize {
        all.resize(index as usize + 1, value);
    }
    all[index as usize] = value;
}

/// Each method takes the key's [hash](Self::hash), and `has_key`, which tells whether an entry has that key.
#[derive(Default)]
pub(super) struct Lists {
    /// Probed linearly. Their number is a power of two, and at least half are vacant.
    slots: Vec<Slot>,
    /// For each slot, the [`bit`]s of the keys whose probes start there.
    sieve: Vec<u8>,
    keys: usize,
    /// Each queue of several entries is a ring, so any entry can leave.
    rings: Vec<Neighbours>,
    /// Seeded at random, so that a peer cannot choose tags that collide.
    hasher: foldhash::quality::RandomState,
}

impl Lists {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.keys == 0
    }

    /// Whether prefetching pays.
    #[inline(always)]
    pub(super) fn is_large(&self) -> bool {
        self.keys > MANY
    }

    pub(super) fn clear(&mut self) {
        self.slots.fill(VACANT);
        self.sieve.fill(0);
        self.keys = 0;
    }

    #[inline(always)]
    pub(super) fn hash(&self, key: impl Hash) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    #[inline(always)]
    fn wrap(&self, position: usize) -> usize {
        position & self.slots.len().wrapping_sub(1)
    }

    /// Fetches the slot, and the few after it that a probe or a removal is likely to reach.
    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u32) {
        let home = self.slots.as_ptr().wrapping_add(self.wrap(hash as usize));
        prefetch::line(self.sieve.as_ptr().wrapping_add(self.wrap(hash as usize)));
        prefetch::line(home.cast());
        prefetch::line(home.wrapping_add(3).cast());
    }

    /// The position of the key's slot, or else of the vacancy that it would take.
    #[inline(always)]
    fn probe(&self, hash: u32, has_key: impl Fn(u32) -> bool) -> Result<usize, usize> {
        let mut position = self.wrap(hash as usize);
        loop {
            match self.slots.get(position) {
                None | Some(Slot { first: NONE, .. }) => return Err(position),
                Some(slot) if slot.hash == hash && has_key(slot.first & !SEVERAL) => {
                    return Ok(position);
                }
                Some(_) => position = self.wrap(position + 1),
            }
        }
    }

    #[inline(always)]
    pub(super) fn first(&self, hash: u32, has_key: impl Fn(u32) -> bool) -> Option<u32> {
        self.sieve.get(self.wrap(hash as usize)).filter(|&bits| bits & bit(hash) != 0)?;
        self.probe(hash, has_key).ok().map(|position| self.slots[position].first & !SEVERAL)
    }

    #[inline(always)]
    pub(super) fn push(&mut self, hash: u32, index: u32, has_key: impl Fn(u32) -> bool) {
        debug_assert!(index < SEVERAL - 1);
        if 2 * self.keys >= self.slots.len() {
            self.grow();
        }
        // Growing here rather than when a key is first shared keeps allocation out of the steady state.
        if self.rings.len() <= index as usize {
            self.rings.resize(index as usize + 1, Neighbours { previous: NONE, next: NONE });
        }
        match self.probe(hash, has_key) {
            Err(vacancy) => {
                self.occupy(vacancy, Slot { hash, first: index });
                self.keys += 1;
            }
            Ok(position) => {
                let marked = self.slots[position].first;
                let first = marked & !SEVERAL;
                let last =
                    if marked == first { first } else { self.rings[first as usize].previous };
                self.slots[position].first |= SEVERAL;
                self.rings[index as usize] = Neighbours { previous: last, next: first };
                self.rings[last as usize].next = index;
                self.rings[first as usize].previous = index;
            }
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, hash: u32, index: u32, has_key: impl Fn(u32) -> bool) {
        let found = self.probe(hash, |first| first == index || has_key(first));
        let position = found.expect("the entry is queued");
        let marked = self.slots[position].first;
        if marked & SEVERAL == 0 {
            return self.vacate(position);
        }
        let Neighbours { previous, next } = self.rings[index as usize];
        self.rings[previous as usize].next = next;
        self.rings[next as usize].previous = previous;
        let first = if marked & !SEVERAL == index { next } else { marked & !SEVERAL };
        self.slots[position].first = if previous == next { first } else { first | SEVERAL };
    }

    #[inline(always)]
    fn occupy(&mut self, vacancy: usize, slot: Slot) {
        let home = self.wrap(slot.hash as usize);
        self.sieve[home] |= bit(slot.hash);
        self.slots[vacancy] = slot;
    }

    /// Moves back each later slot whose probe crosses the gap, so that no tombstones build up, and
    /// works out the sieve's byte afresh.
    #[inline(always)]
    fn vacate(&mut self, mut gap: usize) {
        self.keys -= 1;
        let home = self.wrap(self.slots[gap].hash as usize);
        self.slots[gap] = VACANT;
        let (mut position, mut bits, mut is_past) = (home, 0, false);
        loop {
            let slot = self.slots[position];
            let distance = |from: usize| self.wrap(position.wrapping_sub(from));
            if position == gap {
                is_past = true;
            } else if slot.first == NONE {
                break;
            } else {
                bits |=
                    if distance(slot.hash as usize) == distance(home) { bit(slot.hash) } else { 0 };
                if is_past && distance(slot.hash as usize) >= distance(gap) {
                    self.slots.swap(gap, position);
                    gap = position;
                }
            }
            position = self.wrap(position + 1);
        }
        self.sieve[home] = bits;
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![VACANT; FEWEST_SLOTS.max(2 * self.slots.len())];
        self.sieve = vec![0; larger.len()];
        for slot in std::mem::replace(&mut self.slots, larger) {
            if slot.first != NONE
                && let Err(vacancy) = self.probe(slot.hash, |_| false)
            {
                self.occupy(vacancy, slot);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn keys_whose_hashes_collide_keep_their_own_queues(steps in prop::collection::vec((0..5_u8, 0..40_u32), 0..300)) {
            // Few hashes, on both sides of the table's end.
            let hash = |key: u32| (key % 7).wrapping_sub(4) ^ (key % 3) << 29;
            let (mut lists, mut keys, mut queued) = (Lists::default(), Vec::new(), Vec::new());
            for (step, choice) in steps {
                if step < 3 {
                    let index = keys.len() as u32;
                    keys.push(choice);
                    queued.push(index);
                    lists.push(hash(choice), index, |it| keys[it as usize] == choice);
                } else if !queued.is_empty() {
                    let index = queued.remove(choice as usize % queued.len());
                    let key = keys[index as usize];
                    lists.remove(hash(key), index, |it| keys[it as usize] == key);
                }
                for key in 0..40 {
                    let has_key = |it: u32| keys[it as usize] == key;
                    prop_assert_eq!(lists.first(hash(key), has_key), queued.iter().copied().find(|&it| has_key(it)));
                }
            }
        }
    }
}
