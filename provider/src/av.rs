//! Address vectors. An `fi_addr_t` is an index, in both kinds, and each lane keeps its own copy of the table.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::errno::{Errno, Outcome};
use crate::gate::lock;
use crate::lane::Lane;
use crate::name::Name;

#[derive(Default)]
struct Table {
    names: Vec<Option<Name>>,
    free: BTreeSet<usize>,
    lanes: Vec<Arc<Lane>>,
}

pub struct Av {
    /// The high bits of an address, which name an rx context.
    pub context_bits: u32,
    table: Mutex<Table>,
}

impl Av {
    pub fn new(context_bits: u32) -> Self {
        Self { context_bits, table: Mutex::default() }
    }

    /// The index that each name has been given.
    pub fn insert(&self, names: Vec<Outcome<Name>>) -> Vec<Outcome<usize>> {
        let table = &mut *lock(&self.table);
        let mut place = |name| {
            let index = table.free.pop_first().unwrap_or(table.names.len());
            table.names.resize(table.names.len().max(index + 1), None);
            table.names[index] = Some(name);
            index
        };
        let indexes = Vec::from_iter(names.into_iter().map(|name| name.map(&mut place)));
        for mut state in table.lanes.iter().map(|lane| lane.visit()) {
            indexes
                .iter()
                .flatten()
                .for_each(|&index| state.learn(index, table.names[index].as_ref()));
        }
        indexes
    }

    fn index(&self, address: u64) -> usize {
        (address & u64::MAX >> self.context_bits) as usize
    }

    pub fn remove(&self, address: u64) -> Outcome {
        let (mut table, index) = (lock(&self.table), self.index(address));
        if table.names.get_mut(index).and_then(Option::take).is_none() {
            return unknown(address);
        }
        table.free.insert(index);
        table.lanes.iter().for_each(|lane| lane.visit().learn(index, None));
        Ok(())
    }

    pub fn look_up(&self, address: u64) -> Outcome<Name> {
        let name = lock(&self.table).names.get(self.index(address)).cloned().flatten();
        name.map_or_else(|| unknown(address), Ok)
    }

    /// Teaches an enabled lane every address, now and later.
    pub fn admit(&self, lane: &Arc<Lane>) {
        let mut table = lock(&self.table);
        let mut state = lane.visit();
        table.names.iter().enumerate().for_each(|(index, name)| state.learn(index, name.as_ref()));
        table.lanes.push(Arc::clone(lane));
    }

    pub fn dismiss(&self, lane: &Arc<Lane>) {
        lock(&self.table).lanes.retain(|other| !Arc::ptr_eq(other, lane));
    }
}

pub fn unknown<T>(address: u64) -> Outcome<T> {
    Errno::INVALID.because(format_args!(
        "the address vector has no address {address:#x} that this endpoint can use; insert it"
    ))
}
