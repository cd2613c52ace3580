//! A queue whose push and pop are always inlined, so that a large value is built in its place and only the
//! fields that are used are read. `VecDeque` leaves that to the optimiser, which declines.

use std::mem::ManuallyDrop;

pub(crate) struct Fifo<T> {
    /// Their number is a power of two.
    places: Box<[Option<T>]>,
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
        let places = (0..capacity.next_power_of_two()).map(|_| None).collect();
        Self { places, taken: 0, added: 0 }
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
    pub(crate) fn push(&mut self, value: T) {
        // With nothing to drop if growing panics, the value need not be written to the stack.
        let value = ManuallyDrop::new(value);
        if self.len() == self.places.len() {
            self.grow();
        }
        // The place is empty, so there is nothing to drop.
        let place = &mut self.places[self.index(self.added)];
        std::mem::forget(place.replace(ManuallyDrop::into_inner(value)));
        self.added += 1;
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let mut old = std::mem::replace(self, Self::with_capacity(2 * self.places.len()));
        std::iter::from_fn(|| old.pop()).for_each(|value| self.push(value));
    }

    #[inline(always)]
    pub(crate) fn front(&self) -> Option<&T> {
        self.places[self.index(self.taken)].as_ref()
    }

    #[inline(always)]
    pub(crate) fn front_mut(&mut self) -> Option<&mut T> {
        self.places[self.index(self.taken)].as_mut()
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<T> {
        let value = self.places[self.index(self.taken)].take()?;
        self.taken += 1;
        Some(value)
    }

    pub(crate) fn get(&self, position: usize) -> Option<&T> {
        self.places[self.index(self.taken + position)].as_ref().filter(|_| position < self.len())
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
        let at = |number| self.places[self.index(number)].as_ref().expect("it is in use");
        (self.taken..self.added).map(at)
    }

    /// Takes out the one at `position` from the front, and closes the gap from the nearer end.
    pub(crate) fn remove(&mut self, position: usize) -> Option<T> {
        let number = self.taken + position;
        if position > self.len() / 2 {
            let value = self.places[self.index(number)].take()?;
            self.added -= 1;
            (number..self.added)
                .for_each(|at| self.places.swap(self.index(at), self.index(at + 1)));
            return Some(value);
        }
        (self.taken..number)
            .rev()
            .for_each(|at| self.places.swap(self.index(at), self.index(at + 1)));
        self.pop()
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
