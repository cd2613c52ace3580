//! Values by connection, packed tightly: an endpoint may have tens of thousands.
//!
//! An id is a serial number above an index. So ids rise, none is used twice, and indices are reused.

use super::ConnId;
use crate::slab::{Slab, make_room};

const INDEX_BITS: u32 = 24;

fn index(id: ConnId) -> usize {
    id & ((1 << INDEX_BITS) - 1)
}

/// The network's table, which gives the ids out.
pub(super) struct Table<T> {
    all: Slab<(ConnId, T)>,
    last_serial: usize,
}

impl<T> Table<T> {
    pub(super) fn new() -> Self {
        Self { all: Slab::default(), last_serial: 0 }
    }

    pub(super) fn add(&mut self, make: impl FnOnce(ConnId) -> T) -> ConnId {
        self.last_serial += 1;
        let id = self.last_serial << INDEX_BITS | self.all.next_index() as usize;
        self.all.insert((id, make(id)));
        id
    }

    pub(super) fn get(&self, id: ConnId) -> Option<&T> {
        self.all.get(index(id) as u32).filter(|it| it.0 == id).map(|it| &it.1)
    }

    pub(super) fn get_mut(&mut self, id: ConnId) -> Option<&mut T> {
        self.all.get_mut(index(id) as u32).filter(|it| it.0 == id).map(|it| &mut it.1)
    }

    pub(super) fn remove(&mut self, id: ConnId) -> Option<T> {
        self.get(id)?;
        Some(self.all.remove(index(id) as u32).1)
    }
}

/// A table under the ids of another. An entry must go before its socket's place is used again.
pub(super) struct Beside<T>(Vec<Option<(ConnId, T)>>);

impl<T> Beside<T> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn insert(&mut self, id: ConnId, value: T) {
        while self.0.len() <= index(id) {
            make_room(&mut self.0);
            self.0.push(None);
        }
        let old = self.0[index(id)].replace((id, value));
        debug_assert!(old.is_none());
    }

    pub(super) fn get(&self, id: ConnId) -> Option<&T> {
        self.0.get(index(id))?.as_ref().filter(|it| it.0 == id).map(|it| &it.1)
    }

    pub(super) fn get_mut(&mut self, id: ConnId) -> Option<&mut T> {
        self.0.get_mut(index(id))?.as_mut().filter(|it| it.0 == id).map(|it| &mut it.1)
    }

    pub(super) fn remove(&mut self, id: ConnId) -> Option<T> {
        self.0.get_mut(index(id))?.take_if(|it| it.0 == id).map(|it| it.1)
    }
}
