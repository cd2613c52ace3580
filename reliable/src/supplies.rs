//! The memory that a context's links borrow while they are busy.
//!
//! A new room holds nothing, and grows with its traffic. A few that are used again and again are
//! *furnished* with all that a link can need, so that steady traffic never allocates, whatever its timing.

use crate::incoming::{Incoming, Shelf};
use crate::outgoing::Outgoing;

/// How many spare rooms a context keeps while it has links, and the most that it furnishes.
const ROOMS_KEPT: usize = 16;
const USES_TO_FURNISH: u8 = 16;

#[derive(Default)]
pub(crate) struct Room {
    pub(crate) outgoing: Outgoing,
    pub(crate) incoming: Incoming,
    uses: u8,
    is_furnished: bool,
}

#[derive(Default)]
pub(crate) struct Supplies {
    #[expect(clippy::vec_box, reason = "links take and return the boxes themselves")]
    rooms: Vec<Box<Room>>,
    pub(crate) shelf: Shelf,
    furnished: usize,
    /// The fewest rooms that have been spare since the last trimming, and the calls since then.
    unneeded: usize,
    calls: usize,
}

impl Supplies {
    /// Frees what a burst has left, once it has lain unused for a call from each of the `links`.
    pub(crate) fn trim(&mut self, links: usize) {
        self.calls += 1;
        if self.calls >= links {
            let kept = (self.rooms.len() - self.unneeded).max(ROOMS_KEPT);
            // Rooms are taken from the end, so the furnished ones go there.
            self.rooms.sort_unstable_by_key(|room| room.is_furnished);
            self.rooms.drain(..self.rooms.len().saturating_sub(kept));
            (self.unneeded, self.calls) = (self.rooms.len(), 0);
            self.shelf.trim();
        }
    }

    /// The room in `place`, which is lent one if it is empty. Its packets carry up to `payload_len` bytes.
    #[inline]
    pub(crate) fn lend<'a>(
        &mut self,
        place: &'a mut Option<Box<Room>>,
        payload_len: u16,
    ) -> &'a mut Room {
        let room = place.get_or_insert_with(|| {
            let room = self.rooms.pop().unwrap_or_default();
            self.unneeded = self.unneeded.min(self.rooms.len());
            room
        });
        room.uses = room.uses.wrapping_add(1);
        if room.uses == USES_TO_FURNISH && !room.is_furnished {
            self.furnish(room, payload_len);
        }
        room
    }

    #[cold]
    fn furnish(&mut self, room: &mut Room, payload_len: u16) {
        if self.furnished < ROOMS_KEPT {
            (room.is_furnished, self.furnished) = (true, self.furnished + 1);
            self.rooms.reserve(ROOMS_KEPT);
            room.outgoing.furnish();
            room.incoming.furnish();
            self.shelf.furnish(payload_len.into());
        }
    }

    #[inline]
    pub(crate) fn put_back(&mut self, room: Box<Room>) {
        self.rooms.push(room);
    }

    /// The room will not come back.
    pub(crate) fn write_off(&mut self, room: &Room) {
        self.furnished -= usize::from(room.is_furnished);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_furnishes_only_the_rooms_that_outlast_it() {
        let mut supplies = Supplies::default();
        let mut places: Vec<_> = (0..100).map(|_| None).collect();
        for _ in 0..USES_TO_FURNISH {
            places.iter_mut().for_each(|place| _ = supplies.lend(place, 100));
        }
        places.into_iter().flatten().for_each(|room| supplies.put_back(room));
        let furnished = |it: &Supplies| it.rooms.iter().filter(|room| room.is_furnished).count();
        assert_eq!((supplies.rooms.len(), furnished(&supplies)), (100, ROOMS_KEPT));
        (0..2).for_each(|_| supplies.trim(1));
        assert_eq!((supplies.rooms.len(), furnished(&supplies)), (ROOMS_KEPT, ROOMS_KEPT));
    }
}
