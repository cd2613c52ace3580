//! The addresses of the peers that were sent to lately. When it is full, a new one takes the place
//! of one that has not been used again since the hand last passed it.

use rustc_hash::FxHashMap;

use super::{UdAddress, UdPeer};
use crate::Error;

struct Entry {
    peer: UdPeer,
    address: UdAddress,
    reused: bool,
}

pub(super) struct Cache {
    entries: Vec<Entry>,
    places: FxHashMap<UdPeer, usize>,
    capacity: usize,
    hand: usize,
}

impl Cache {
    pub(super) fn new(capacity: usize) -> Self {
        Self { entries: Vec::new(), places: FxHashMap::default(), capacity, hand: 0 }
    }

    #[inline]
    pub(super) fn get(
        &mut self,
        peer: &UdPeer,
        make: impl FnOnce() -> Result<UdAddress, Error>,
    ) -> Result<&UdAddress, Error> {
        let Some(&place) = self.places.get(peer) else { return Ok(self.insert(*peer, make()?)) };
        let entry = &mut self.entries[place];
        entry.reused = true;
        Ok(&entry.address)
    }

    /// A send that is outstanding keeps the handle of the address that this evicts.
    #[cold]
    fn insert(&mut self, peer: UdPeer, address: UdAddress) -> &UdAddress {
        let (entry, mut place) = (Entry { peer, address, reused: false }, self.entries.len());
        if place < self.capacity {
            self.entries.push(entry);
        } else {
            while std::mem::take(&mut self.entries[self.hand].reused) {
                self.hand = (self.hand + 1) % self.capacity;
            }
            (place, self.hand) = (self.hand, (self.hand + 1) % self.capacity);
            self.places.remove(&std::mem::replace(&mut self.entries[place], entry).peer);
        }
        self.places.insert(peer, place);
        &self.entries[place].address
    }
}
