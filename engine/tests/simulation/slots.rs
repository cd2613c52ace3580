//! What the memory of windows must hold.
//!
//! Each write or atomic gets a *slot* that no other changes, so its bytes say how far it has got.
//! Reads share slots with writes. Besides, a region's first word is a sum, to which each atomic adds
//! a bit of its own. All the rest stays zero.

use std::borrow::Cow;

use weftline::{Memory, Ranges};

use crate::bytes::{ZEROS, background};
use crate::model::Run;

pub const REGION_LEN: usize = 96 << 10;

pub struct Region {
    pub offer: usize,
    /// Where it is in its window.
    pub offset: u64,
    pub memory: Memory,
    used: usize,
    /// The atomics on its sum. The nth adds `1 << 2 * n`, so that one that is applied twice shows.
    pub addends: Vec<usize>,
    /// Its removal, or its window's close, has been asked for.
    pub leaving: bool,
    /// What it held when that completed.
    pub sealed: Option<Vec<u8>>,
}

impl Region {
    pub fn new(offer: usize, offset: u64, memory: Memory) -> Self {
        Self { offer, offset, memory, used: 8, addends: Vec::new(), leaving: false, sealed: None }
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(offset, &mut bytes).unwrap();
        bytes
    }

    pub fn sum(&self) -> u64 {
        let mut word = [0; 8];
        self.memory.read(0, &mut word).unwrap();
        u64::from_ne_bytes(word)
    }

    /// From now on nothing may change it.
    pub fn seal(&mut self) {
        if self.sealed.is_none() {
            (self.leaving, self.sealed) = (true, Some(self.read(0, self.used)));
        }
    }
}

pub struct Slot {
    pub region: usize,
    /// Offsets in the region and lengths, in the order of the buffer.
    pub pieces: Vec<(usize, usize)>,
    /// The distance between them, if they are a stride.
    stride: Option<usize>,
    pub old: Cow<'static, [u8]>,
    /// The operation that changes it, and what that leaves.
    pub change: Option<(usize, Cow<'static, [u8]>)>,
    /// It has one read, and its owner wipes it on hearing that the read is done.
    pub private: bool,
}

impl Run {
    /// A slot of `len` bytes in `count` pieces, which it divides into evenly if there are over three.
    pub fn new_slot(&mut self, region: usize, len: usize, count: usize) -> Option<usize> {
        let (start, each) = (self.regions[region].used, len / count);
        let stride = each + self.dice.pick(&[0, 1, 24]);
        let mut pieces: Vec<_> = (0..count).map(|n| (start + n * stride, each)).collect();
        let is_stride = count > 3;
        if !is_stride {
            pieces[count - 1].1 += len % count;
            pieces.reverse();
        }
        let len = pieces.iter().map(|piece| piece.1).sum();
        let end = (start + count * stride + count + 1).next_multiple_of(8);
        if end > REGION_LEN {
            return None;
        }
        self.regions[region].used = end;
        let id = self.slots.len();
        let (stride, old) = (is_stride.then_some(stride), background(id, len).into());
        self.slots.push(Slot { region, pieces, stride, old, change: None, private: false });
        self.fill_slot(id, background(id, len).into());
        Some(id)
    }

    /// The window's owner stores bytes in a slot.
    pub fn fill_slot(&mut self, id: usize, bytes: Cow<'static, [u8]>) {
        let (slot, mut at) = (&mut self.slots[id], 0);
        for &(offset, len) in &slot.pieces {
            self.regions[slot.region].memory.write(offset, &bytes[at..at + len]).unwrap();
            at += len;
        }
        slot.old = bytes;
    }

    pub fn contents(&self, id: usize) -> Vec<u8> {
        let (slot, mut at) = (&self.slots[id], 0);
        let mut bytes = vec![0; slot.old.len()];
        for &(offset, len) in &slot.pieces {
            self.regions[slot.region].memory.read(offset, &mut bytes[at..at + len]).unwrap();
            at += len;
        }
        bytes
    }

    /// Whether its change is wholly in place.
    pub fn has_landed(&self, id: usize) -> bool {
        self.slots[id].change.as_ref().is_some_and(|(_, new)| self.contents(id) == **new)
    }

    /// Whether its first bytes have changed. It is cheap enough to ask after every poll.
    pub fn is_touched(&self, id: usize) -> bool {
        let (slot, mut first) = (&self.slots[id], [0; 8]);
        let (offset, len) = (slot.pieces[0].0, slot.pieces[0].1.min(8));
        self.regions[slot.region].memory.read(offset, &mut first[..len]).unwrap();
        first[..len] != slot.old[..len]
    }

    /// Where its first piece is in the window.
    pub fn slot_offset(&self, id: usize) -> u64 {
        self.regions[self.slots[id].region].offset + self.slots[id].pieces[0].0 as u64
    }

    /// Its ranges in the window. With `stray`, the last of them starts there instead.
    pub fn ranges(&mut self, id: usize, stray: Option<u64>) -> Ranges {
        let (slot, first) = (&self.slots[id], self.slot_offset(id));
        let (base, count) = (self.regions[slot.region].offset, slot.pieces.len());
        let range = |(position, &(offset, len)): (usize, &(usize, usize))| {
            let start = stray.filter(|_| position == count - 1).unwrap_or(base + offset as u64);
            start..start.saturating_add(len as u64)
        };
        let (shape, ranges) = match slot.stride.filter(|_| stray.is_none()) {
            _ if count == 1 => ("one range", stray.unwrap_or(first).into()),
            Some(stride) => {
                ("stride", Ranges::strided(first, slot.pieces[0].1, stride as u64, count))
            }
            None => ("list of ranges", Ranges::list(slot.pieces.iter().enumerate().map(range))),
        };
        self.saw(shape);
        ranges
    }

    /// Whether each byte is the slot's old or its new one.
    pub fn is_mix(&self, id: usize, bytes: &[u8]) -> bool {
        let Slot { old, change, .. } = &self.slots[id];
        let new = change.as_ref().map_or(old, |(_, new)| new);
        let blocks = bytes.chunks(256).zip(old.chunks(256).zip(new.chunks(256)));
        blocks.into_iter().all(|(block, (old, new))| {
            block == old
                || block == new
                || (0..block.len()).all(|at| block[at] == old[at] || block[at] == new[at])
        })
    }

    /// At the end: nothing has changed that should not have. It wipes the memory as it goes.
    pub fn check_memory(&mut self) {
        for (id, region) in self.regions.iter().enumerate() {
            if let Some(sealed) = &region.sealed {
                let same = region.read(0, sealed.len()) == *sealed;
                assert!(same, "region {id} of window {} changed after it closed", region.offer);
            }
            let left = region.addends.iter().enumerate().filter(|(_, op)| self.may_act(**op));
            let possible: u64 = left.map(|(position, _)| 1 << (2 * position)).sum();
            let sum = region.sum();
            assert_eq!(sum & !possible, 0, "region {id} sums {:?} to {sum:#x}", region.addends);
            region.memory.write(0, &[0; 8]).unwrap();
        }
        for id in 0..self.slots.len() {
            let (slot, bytes) = (&self.slots[id], self.contents(id));
            match slot.change {
                Some((op, _)) if self.may_act(op) => {
                    assert!(self.is_mix(id, &bytes), "{} left wrong bytes", self.describe(op));
                }
                Some((op, _)) => assert!(bytes == *slot.old, "{} did land", self.describe(op)),
                None => assert!(bytes == *slot.old, "slot {id} changed, and nothing wrote to it"),
            }
            self.fill_slot(id, ZEROS[..bytes.len()].into());
        }
        for (id, region) in self.regions.iter().enumerate() {
            let clean = region.read(0, REGION_LEN) == ZEROS[..REGION_LEN];
            assert!(clean, "region {id} changed outside the ranges of any access");
        }
    }
}
