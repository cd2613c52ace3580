//! A queue whose push and pop are always inlined, so that a large value is built in its place and only the
//! fields that are used are read. `VecDeque` leaves that to the optimiser, which declines.

use std::mem::{ManuallyDrop, MaybeUninit};

pub(crate) struct Fifo<T> {
    /// Their number is a power of two. Those numbered from `taken` up to `added` hold values.
    places: Box<[MaybeUninit<T>]>,
    /// How many have ever been taken from the front, and added at the back.
    taken: usize,
    added: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl<T> Fifo<T> {
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self { places: Box::new_uninit_slice(capacity.next_power_of_two()), taken: 0, added: 0 }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.added - self.taken
    }

    #[inline(always)]
    fn index(&self, number: usize) -> usize {
        number & (self.places.len() - 1)
    }

    #[inline(always)]
    fn place(&mut self, number: usize) -> &mut MaybeUninit<T> {
        let index = self.index(number);
        // SAFETY: there is at least one place, and the index is masked.
        unsafe { self.places.get_unchecked_mut(index) }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, value: T) {
        // With nothing to drop if growing panics, the value need not be written to the stack.
        let value = ManuallyDrop::new(value);
        if self.len() == self.places.len() {
            self.grow();
        }
        let number = self.added;
        self.added += 1;
        self.place(number).write(ManuallyDrop::into_inner(value));
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let mut old = std::mem::replace(self, Self::with_capacity(2 * self.places.len()));
        std::iter::from_fn(|| old.pop()).for_each(|value| self.push(value));
    }

    #[inline(always)]
    pub(crate) fn get(&self, position: usize) -> Option<&T> {
        let index = self.index(self.taken.wrapping_add(position));
        // SAFETY: the index is masked, and a place before `len` holds a value.
        (position < self.len())
            .then(|| unsafe { self.places.get_unchecked(index).assume_init_ref() })
    }

    #[inline(always)]
    pub(crate) fn front(&self) -> Option<&T> {
        self.get(0)
    }

    #[inline(always)]
    pub(crate) fn front_mut(&mut self) -> Option<&mut T> {
        if self.len() == 0 {
            return None;
        }
        // SAFETY: the front holds a value.
        Some(unsafe { self.place(self.taken).assume_init_mut() })
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<T> {
        if self.len() == 0 {
            return None;
        }
        self.taken += 1;
        // SAFETY: the place held a value, and no longer counts as holding one.
        Some(unsafe { self.place(self.taken - 1).assume_init_read() })
    }

    /// The position of the first that fails `test`, which all before it pass.
    pub(crate) fn partition_point(&self, test: impl Fn(&T) -> bool) -> usize {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.get(middle).is_some_and(&test) {
                (middle + 1, high)
            } else {
                (low, middle)
            };
        }
        low
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..).map_while(|position| self.get(position))
    }

    /// Takes out the one at `position` from the front, and closes the gap from the nearer end.
    pub(crate) fn remove(&mut self, position: usize) -> Option<T> {
        self.get(position)?;
        let number = self.taken + position;
        let swap = |this: &mut Self, at| this.places.swap(this.index(at), this.index(at + 1));
        if position <= self.len() / 2 {
            (self.taken..number).rev().for_each(|at| swap(self, at));
            return self.pop();
        }
        (number..self.added - 1).for_each(|at| swap(self, at));
        self.added -= 1;
        // SAFETY: it has been moved to the back, which no longer counts as holding a value.
        Some(unsafe { self.place(self.added).assume_init_read() })
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_agrees_with_a_plain_queue(steps in prop::collection::vec((0..5_u8, any::<usize>()), 0..200)) {
            let (mut fifo, mut plain) = (Fifo::default(), VecDeque::new());
            for (step, value) in steps {
                match step {
                    0 => prop_assert_eq!(fifo.pop(), plain.pop_front()),
                    1 if !plain.is_empty() => prop_assert_eq!(fifo.remove(value % plain.len()), plain.remove(value % plain.len())),
                    _ => {
                        fifo.push(value);
                        plain.push_back(value);
                    }
                }
                prop_assert!(fifo.iter().eq(&plain) && fifo.front() == plain.front());
            }
        }
    }
}
