//! A collection that takes one word until something is put in it, for the state of idle peers.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

pub(crate) trait Collection: Default + 'static {
    const EMPTY: &'static Self;

    fn is_empty(&self) -> bool;
}

impl<T: 'static> Collection for Vec<T> {
    const EMPTY: &'static Self = &Self::new();

    #[inline]
    fn is_empty(&self) -> bool {
        self.is_empty()
    }
}

impl<T: 'static> Collection for VecDeque<T> {
    const EMPTY: &'static Self = &Self::new();

    #[inline]
    fn is_empty(&self) -> bool {
        self.is_empty()
    }
}

/// Borrowing it mutably makes the collection, so use [`existing`](Self::existing) to take things out.
#[derive(Default)]
pub(crate) struct Lazy<C>(Option<Box<C>>);

impl<C: Collection> Lazy<C> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(|all| all.is_empty())
    }

    #[inline]
    pub(crate) fn existing(&mut self) -> Option<&mut C> {
        self.0.as_deref_mut()
    }

    pub(crate) fn take(&mut self) -> C {
        self.0.take().map(|all| *all).unwrap_or_default()
    }

    /// Frees its memory if it holds nothing.
    pub(crate) fn release(&mut self) {
        self.0.take_if(|all| all.is_empty());
    }
}

impl<T: 'static> Lazy<Vec<T>> {
    pub(crate) fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        if let Some(all) = self.existing() {
            all.retain(keep);
        }
    }

    #[inline]
    pub(crate) fn iter_mut(&mut self) -> std::slice::IterMut<'_, T> {
        self.existing().map_or(&mut [][..], Vec::as_mut_slice).iter_mut()
    }
}

impl<T: 'static> Lazy<VecDeque<T>> {
    #[inline]
    pub(crate) fn pop_front(&mut self) -> Option<T> {
        self.existing()?.pop_front()
    }
}

impl<C: Collection> Deref for Lazy<C> {
    type Target = C;

    #[inline]
    fn deref(&self) -> &C {
        self.0.as_deref().unwrap_or(C::EMPTY)
    }
}

impl<C: Collection> DerefMut for Lazy<C> {
    #[inline]
    fn deref_mut(&mut self) -> &mut C {
        self.0.get_or_insert_default()
    }
}
