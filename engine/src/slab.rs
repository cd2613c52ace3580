//! Values named by a small index. It allocates only to grow past its largest size so far.

use std::ops::{Index, IndexMut};

pub(crate) struct Slab<T> {
    entries: Vec<Option<T>>,
    free: Vec<u32>,
}

/// Makes room for one more. Doubling a long vector would leave up to half of it unused.
pub(crate) fn make_room<T>(all: &mut Vec<T>) {
    if all.len() == all.capacity() {
        all.reserve_exact(all.len().clamp(4, 1024).max(all.len() / 8));
    }
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), free: Vec::new() }
    }
}

impl<T> Slab<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// Every index in use is below this.
    pub(crate) fn bound(&self) -> usize {
        self.entries.len()
    }

    /// The index that the next `insert` will return.
    #[inline]
    pub(crate) fn next_index(&self) -> u32 {
        self.free.last().copied().unwrap_or(self.entries.len() as u32)
    }

    #[inline]
    pub(crate) fn insert(&mut self, value: T) -> u32 {
        self.insert_with(|| value)
    }

    /// Lets a large value be built in its place.
    #[inline(always)]
    pub(crate) fn insert_with(&mut self, make: impl FnOnce() -> T) -> u32 {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        // The place is empty, so there is nothing to drop.
        std::mem::forget(self.entries[index as usize].replace(make()));
        index
    }

    /// Drops a value in its place.
    #[inline]
    pub(crate) fn discard(&mut self, index: u32) {
        debug_assert!(self.get(index).is_some());
        self.free.push(index);
        self.entries[index as usize] = None;
    }

    /// An index that counts as in use, and has no value until it is [filled](Self::fill).
    #[inline(always)]
    pub(crate) fn reserve(&mut self) -> u32 {
        match self.free.pop() {
            Some(index) => index,
            None => self.grow(),
        }
    }

    pub(crate) fn fill(&mut self, index: u32, value: T) {
        self.entries[index as usize] = Some(value);
    }

    /// Frees an index that was never filled.
    #[inline(always)]
    pub(crate) fn unreserve(&mut self, index: u32) {
        self.free.push(index);
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        make_room(&mut self.entries);
        self.entries.push(None);
        self.free.reserve_exact(self.entries.capacity());
        self.entries.len() as u32 - 1
    }

    #[inline]
    pub(crate) fn remove(&mut self, index: u32) -> T {
        self.free.push(index);
        self.entries[index as usize].take().expect("the entry is in use")
    }

    #[inline]
    pub(crate) fn get(&self, index: u32) -> Option<&T> {
        self.entries.get(index as usize)?.as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.entries.get_mut(index as usize)?.as_mut()
    }

    #[inline(always)]
    pub(crate) fn prefetch(&self, index: u32) {
        crate::prefetch::element(&self.entries, index);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.entries).filter_map(|(index, entry)| Some((index, entry.as_ref()?)))
    }

    /// The indices of the values that pass `test`, for a caller that will change the slab.
    pub(crate) fn select(&self, test: impl Fn(&T) -> bool) -> Vec<u32> {
        self.iter().filter(|(_, value)| test(value)).map(|(index, _)| index).collect()
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        self.get(index).expect("the entry is in use")
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.get_mut(index).expect("the entry is in use")
    }
}
