//! A record, as it travels and as it lies in a window: a key, a value and a checksum of both.
//!
//! A read that overlaps a put may see any mix of the two records, and no order of bytes is promised. So
//! version numbers around the value would not do, and a checksum does.

use std::hash::BuildHasher;

pub const VALUE_LEN: usize = 48;
pub const LEN: usize = 8 + VALUE_LEN + 8;
/// In each shard. A key evicts whichever had its slot, as in a cache.
pub const SLOTS: u64 = 1 << 14;

#[derive(Debug, PartialEq)]
pub enum Found<'a> {
    Value(&'a [u8]),
    Nothing,
    Torn,
}

/// A key's shard, and its offset in that shard's window.
pub fn place(key: u64, shards: usize) -> (usize, u64) {
    ((key % shards as u64) as usize, key / shards as u64 % SLOTS * LEN as u64)
}

fn checksum(bytes: &[u8]) -> [u8; 8] {
    // Both sides must be one build, since this hash may change between versions.
    foldhash::quality::FixedState::default().hash_one(bytes).to_le_bytes()
}

pub fn encode(key: u64, value: &[u8; VALUE_LEN]) -> [u8; LEN] {
    let mut record = [0; LEN];
    let (body, sum) = record.split_at_mut(LEN - 8);
    body[..8].copy_from_slice(&key.to_le_bytes());
    body[8..].copy_from_slice(value);
    sum.copy_from_slice(&checksum(body));
    record
}

/// The key of a record that is whole.
pub fn key_of(record: &[u8]) -> Option<u64> {
    let (body, sum) = record.split_last_chunk().filter(|_| record.len() == LEN)?;
    body.first_chunk().filter(|_| checksum(body) == *sum).map(|key| u64::from_le_bytes(*key))
}

pub fn decode(key: u64, record: &[u8]) -> Found<'_> {
    match key_of(record) {
        Some(found) if found == key => Found::Value(&record[8..LEN - 8]),
        None if record != [0; LEN] => Found::Torn,
        _ => Found::Nothing,
    }
}

#[test]
fn any_mix_of_two_records_is_torn() {
    let [old, new] = [1, 2].map(|byte| encode(7, &[byte; VALUE_LEN]));
    assert_eq!(decode(7, &new), Found::Value(&[2; VALUE_LEN]));
    assert_eq!([decode(8, &new), decode(7, &[0; LEN])], [Found::Nothing, Found::Nothing]);
    for cut in 9..=LEN - 8 {
        assert_eq!(decode(7, &[&new[..cut], &old[cut..]].concat()), Found::Torn);
    }
}
