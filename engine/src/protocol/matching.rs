//! Hashed matching of messages and receives.
//!
//! A filter's *shape* is its mask, and whether it names a tag and a source. Among filters of one
//! shape a message matches exactly one key, so a match costs one lookup for each shape in use,
//! however many receives or messages wait. Entries are named by the caller's slab indices.
//!
//! What remains is cache misses. A search for a message takes `likely`, which it calls with an entry as soon
//! as the hash points to it, so that the caller's record is fetched together with the key.

use super::lists::{Lists, NONE, set};
use crate::{Filter, Peer, Tag, prefetch};

/// Unmatched messages are indexed for this many shapes. Another shape's index replaces the oldest.
const INDEXES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    ignore: u64,
    tagged: bool,
    sourced: bool,
}

#[derive(Clone, Copy, Eq)]
struct Key {
    shape: Shape,
    tag: u64,
    source: Option<Peer>,
}

impl PartialEq for Key {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.tag == other.tag && self.shape == other.shape && self.source == other.source
    }
}

impl std::hash::Hash for Key {
    #[inline]
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let source = self.source.map_or(0, |peer| u64::from(peer.serial.get()));
        state.write_u128(u128::from(self.shape.ignore ^ source) << 64 | u128::from(self.tag));
    }
}

impl Key {
    #[inline(always)]
    fn of(filter: Filter) -> Self {
        let ignore = filter.tag.map_or(0, |_| filter.ignore);
        let shape =
            Shape { ignore, tagged: filter.tag.is_some(), sourced: filter.source.is_some() };
        Self { shape, tag: filter.tag.map_or(0, |tag| tag.0 & !ignore), source: filter.source }
    }
}

impl Shape {
    /// The key of the filters of this shape that take the message, if any can.
    #[inline(always)]
    fn key(self, source: Peer, tag: Option<Tag>) -> Option<Key> {
        (self.tagged == tag.is_some()).then(|| Key {
            shape: self,
            tag: tag.map_or(0, |tag| tag.0 & !self.ignore),
            source: self.sourced.then_some(source),
        })
    }
}

#[derive(Clone, Copy)]
struct Wish {
    key: Key,
    /// When it was posted.
    order: u64,
}

/// Receives that wait for a message.
#[derive(Default)]
pub(super) struct Posted {
    lists: Lists,
    wishes: Vec<Wish>,
    /// The shapes in use, and how many receives have each.
    shapes: Vec<(Shape, usize)>,
    clock: u64,
    /// A message that no receive takes. A stream of its like is then looked up once.
    miss: Option<(Peer, bool, u64)>,
}

impl Posted {
    #[inline(always)]
    pub(super) fn insert(&mut self, index: u32, filter: Filter) {
        let key = Key::of(filter);
        match self.shapes.iter_mut().find(|(shape, _)| *shape == key.shape) {
            Some((_, count)) => *count += 1,
            None => self.shapes.push((key.shape, 1)),
        }
        self.miss = None;
        self.clock += 1;
        set(&mut self.wishes, index, Wish { key, order: self.clock });
        self.lists.push(self.lists.hash(key), index, |it| self.wishes[it as usize].key == key);
    }

    /// Removes and returns the oldest receive that takes the message.
    #[inline(always)]
    pub(super) fn take(&mut self, source: Peer, tag: Option<Tag>) -> Option<u32> {
        let (index, hash, position) = self.oldest(source, tag)?;
        self.unlink(index, hash, position);
        self.miss = None;
        Some(index)
    }

    #[inline(always)]
    pub(super) fn has_none_for(&mut self, source: Peer, tag: Option<Tag>) -> bool {
        let message = Some((source, tag.is_some(), tag.map_or(0, |tag| tag.0)));
        self.shapes.is_empty() || self.miss == message || self.lacks(source, tag)
    }

    /// Whether the latest message went past all of these to the line.
    #[inline(always)]
    pub(super) fn has_just_missed(&self) -> bool {
        self.miss.is_some()
    }

    #[inline(never)]
    fn lacks(&mut self, source: Peer, tag: Option<Tag>) -> bool {
        let lacks = self.oldest(source, tag).is_none();
        self.miss = lacks.then_some((source, tag.is_some(), tag.map_or(0, |tag| tag.0)));
        lacks
    }

    /// The oldest receive that takes the message, its hash, and the position of its shape.
    #[inline(always)]
    fn oldest(&self, source: Peer, tag: Option<Tag>) -> Option<(u32, u32, usize)> {
        let mut oldest: Option<(u32, u32, usize)> = None;
        for (position, (shape, _)) in self.shapes.iter().enumerate() {
            if let Some(key) = shape.key(source, tag)
                && let hash = self.lists.hash(key)
                && let Some(index) =
                    self.lists.first(hash, |it| self.wishes[it as usize].key == key)
                && oldest.is_none_or(|(other, ..)| self.order(index) < self.order(other))
            {
                oldest = Some((index, hash, position));
            }
        }
        oldest
    }

    pub(super) fn remove(&mut self, index: u32) {
        let key = self.wishes[index as usize].key;
        let position = self.shapes.iter().position(|(shape, _)| *shape == key.shape);
        let position = position.expect("a posted receive's shape is listed");
        self.unlink(index, self.lists.hash(key), position);
    }

    #[inline]
    pub(super) fn order(&self, index: u32) -> u64 {
        self.wishes[index as usize].order
    }

    /// `position` is that of the receive's shape.
    #[inline(always)]
    fn unlink(&mut self, index: u32, hash: u32, position: usize) {
        let key = |index: u32| &self.wishes[index as usize].key;
        self.lists.remove(hash, index, |other| key(other) == key(index));
        self.shapes[position].1 -= 1;
        if self.shapes[position].1 == 0 {
            self.shapes.swap_remove(position);
        }
    }

    /// Whether prefetching pays.
    #[inline(always)]
    pub(super) fn is_large(&self) -> bool {
        self.lists.is_large()
    }

    /// Fetches what inserting a receive will touch.
    #[inline(always)]
    pub(super) fn expect_receive(&self, index: u32, filter: Filter) {
        self.lists.prefetch(self.lists.hash(Key::of(filter)));
        prefetch::element(&self.wishes, index);
    }

    /// Fetches the slots that a message will look at, and gives their hashes.
    #[inline(always)]
    pub(super) fn expect_message(&self, source: Peer, tag: Option<Tag>, mut each: impl FnMut(u32)) {
        for key in self.shapes.iter().filter_map(|(shape, _)| shape.key(source, tag)) {
            let hash = self.lists.hash(key);
            self.lists.prefetch(hash);
            each(hash);
        }
    }

    /// Fetches the key of the receive that a hash points to. That is almost surely a match, but not surely.
    #[inline(always)]
    pub(super) fn guess(&self, hash: u32) -> Option<u32> {
        self.lists.first(hash, |_| true).inspect(|&index| prefetch::element(&self.wishes, index))
    }
}

#[derive(Clone, Copy)]
struct Arrival {
    /// Zero once it has left.
    order: u64,
    source: Peer,
    tag: Option<Tag>,
    /// Its neighbours in the order of arrival.
    older: u32,
    newer: u32,
}

impl Arrival {
    #[inline(always)]
    fn key(&self, shape: Shape) -> Option<Key> {
        shape.key(self.source, self.tag)
    }
}

/// The messages that searches of one shape have passed over, by key. The rest are newer, and are not hashed.
struct Index {
    shape: Shape,
    lists: Lists,
    /// The order of the last message to be passed over.
    through: u64,
    /// The oldest of the rest.
    next: u32,
}

/// Messages that wait for a receive.
pub(super) struct Unexpected {
    arrivals: Vec<Arrival>,
    oldest: u32,
    newest: u32,
    count: usize,
    clock: u64,
    /// One for each shape that has been asked for, the latest first.
    indexes: Vec<Index>,
}

impl Default for Unexpected {
    fn default() -> Self {
        let (arrivals, indexes) = Default::default();
        Self { arrivals, oldest: NONE, newest: NONE, count: 0, clock: 0, indexes }
    }
}

impl Unexpected {
    pub(super) fn len(&self) -> usize {
        self.count
    }

    /// When a message arrived, unless it has been claimed.
    pub(super) fn order(&self, index: u32) -> Option<u64> {
        Some(self.arrivals[index as usize].order).filter(|&order| order != 0)
    }

    pub(super) fn oldest(&self) -> Option<(Peer, Option<Tag>)> {
        self.arrivals.get(self.oldest as usize).map(|it| (it.source, it.tag))
    }

    #[inline]
    pub(super) fn insert(&mut self, index: u32, source: Peer, tag: Option<Tag>) {
        self.clock += 1;
        self.count += 1;
        let older = std::mem::replace(&mut self.newest, index);
        let arrival = Arrival { order: self.clock, source, tag, older, newer: NONE };
        set(&mut self.arrivals, index, arrival);
        *self.arrivals.get_mut(older as usize).map_or(&mut self.oldest, |it| &mut it.newer) = index;
        for it in self.indexes.iter_mut().filter(|it| it.next == NONE) {
            it.next = index;
        }
        self.expect_hashing(&arrival);
    }

    /// Fetches a message's slot in the latest index, if that is large.
    #[inline(always)]
    fn expect_hashing(&self, arrival: &Arrival) {
        if let Some(Index { shape, lists, .. }) = self.indexes.first()
            && lists.is_large()
            && let Some(key) = arrival.key(*shape)
        {
            lists.prefetch(lists.hash(key));
        }
    }

    /// The oldest message that passes `filter`.
    #[inline(always)]
    pub(super) fn find(&mut self, filter: Filter, likely: impl Fn(u32)) -> Option<u32> {
        if self.count == 0 { None } else { self.search(filter, likely) }
    }

    fn search(&mut self, filter: Filter, likely: impl Fn(u32)) -> Option<u32> {
        let key = Key::of(filter);
        if self.indexes.first().is_none_or(|index| index.shape != key.shape) {
            self.turn_to(key.shape);
        }
        let (Index { shape, lists, through, next }, arrivals) =
            (&mut self.indexes[0], &self.arrivals);
        let key_of = |index: u32| arrivals[index as usize].key(*shape);
        if !lists.is_empty()
            && let Some(index) = lists.first(lists.hash(key), |index| {
                prefetch::element(arrivals, index);
                likely(index);
                key_of(index) == Some(key)
            })
        {
            return Some(index);
        }
        while let Some(arrival) = arrivals.get(*next as usize) {
            match arrival.key(*shape) {
                Some(passed) if passed == key => return Some(*next),
                Some(passed) => {
                    lists.push(lists.hash(passed), *next, |it| key_of(it) == Some(passed));
                }
                None => {}
            }
            (*through, *next) = (arrival.order, arrival.newer);
        }
        None
    }

    /// Puts a shape's index first.
    fn turn_to(&mut self, shape: Shape) {
        let position = self.indexes.iter().position(|index| index.shape == shape);
        let position = position.unwrap_or_else(|| {
            let reused = if self.indexes.len() == INDEXES { self.indexes.pop() } else { None };
            let mut lists = reused.map(|index| index.lists).unwrap_or_default();
            lists.clear();
            self.indexes.push(Index { shape, lists, through: 0, next: self.oldest });
            self.indexes.len() - 1
        });
        self.indexes[..=position].rotate_right(1);
    }

    /// If it was the oldest, `likely` gets one that will soon be.
    #[inline]
    pub(super) fn remove(&mut self, index: u32, likely: impl Fn(u32)) {
        let arrival @ Arrival { order, older, newer, .. } = self.arrivals[index as usize];
        assert!(order != 0, "the message is waiting");
        for Index { shape, lists, through, next } in &mut self.indexes {
            if *next == index {
                *next = newer;
            } else if order <= *through
                && let Some(key) = arrival.key(*shape)
            {
                let has_key = |it: u32| self.arrivals[it as usize].key(*shape) == Some(key);
                lists.remove(lists.hash(key), index, has_key);
            }
        }
        self.count -= 1;
        self.arrivals[index as usize].order = 0;
        *self.arrivals.get_mut(older as usize).map_or(&mut self.oldest, |it| &mut it.newer) = newer;
        *self.arrivals.get_mut(newer as usize).map_or(&mut self.newest, |it| &mut it.older) = older;
        if older == NONE
            && let Some(following) = self.arrivals.get(newer as usize)
            && let Some(after) = self.arrivals.get(following.newer as usize)
        {
            likely(following.newer);
            if after.newer != NONE {
                prefetch::element(&self.arrivals, after.newer);
            }
            self.expect_hashing(after);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::slab::Slab;

    #[derive(Clone, Debug)]
    enum Step {
        Post(Filter),
        Peek(Filter),
        Arrive(Peer, Option<Tag>),
        Cancel(usize),
    }

    fn step() -> impl Strategy<Value = Step> {
        let peer = || (1..4_u32).prop_map(|n| Peer { serial: n.try_into().unwrap(), owner: 0 });
        let tag = || prop::option::weighted(0.85, (0..16_u64).prop_map(|n| Tag(n << 60 | n)));
        let mask = (0..16_u64).prop_map(|n| if n == 15 { u64::MAX } else { n << 60 | n });
        let filter = (tag(), mask, prop::option::of(peer()))
            .prop_map(|(tag, ignore, source)| Filter { tag, ignore, source });
        prop_oneof![
            4 => filter.clone().prop_map(Step::Post),
            1 => filter.prop_map(Step::Peek),
            4 => (peer(), tag()).prop_map(|(source, tag)| Step::Arrive(source, tag)),
            1 => any::<usize>().prop_map(Step::Cancel),
        ]
    }

    /// The rule, as the docs state it.
    fn passes(filter: &Filter, source: Peer, tag: Option<Tag>) -> bool {
        let tags_agree = match (filter.tag, tag) {
            (Some(wanted), Some(tag)) => (wanted.0 ^ tag.0) & !filter.ignore == 0,
            (wanted, tag) => wanted == tag,
        };
        tags_agree && filter.source.is_none_or(|wanted| wanted == source)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_matcher_agrees_with_two_plain_lists(steps in prop::collection::vec(step(), 0..400)) {
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let (mut receive_ids, mut message_ids) = (Slab::default(), Slab::default());
            let mut receives: Vec<(u32, Filter)> = Vec::new();
            let mut messages: Vec<(u32, Peer, Option<Tag>)> = Vec::new();
            for step in steps {
                match step {
                    Step::Post(filter) | Step::Peek(filter) => {
                        let at = messages.iter().position(|&(_, source, tag)| passes(&filter, source, tag));
                        prop_assert_eq!(unexpected.find(filter, drop), at.map(|at| messages[at].0));
                        match (step, at) {
                            (Step::Peek(_), _) => {}
                            (_, Some(at)) => {
                                let (index, ..) = messages.remove(at);
                                unexpected.remove(index, drop);
                                message_ids.remove(index);
                            }
                            (_, None) => {
                                let index = receive_ids.insert(());
                                posted.insert(index, filter);
                                receives.push((index, filter));
                            }
                        }
                    }
                    Step::Arrive(source, tag) => {
                        let at = receives.iter().position(|(_, filter)| passes(filter, source, tag));
                        prop_assert_eq!(posted.take(source, tag), at.map(|at| receives[at].0));
                        if let Some(at) = at {
                            receive_ids.remove(receives.remove(at).0);
                        } else {
                            let index = message_ids.insert(());
                            unexpected.insert(index, source, tag);
                            messages.push((index, source, tag));
                        }
                    }
                    Step::Cancel(_) if receives.is_empty() => {}
                    Step::Cancel(choice) => {
                        let (index, _) = receives.remove(choice % receives.len());
                        posted.remove(index);
                        receive_ids.remove(index);
                    }
                }
                prop_assert_eq!(unexpected.len(), messages.len());
                prop_assert_eq!(unexpected.oldest(), messages.first().map(|&(_, source, tag)| (source, tag)));
            }
        }
    }
}
