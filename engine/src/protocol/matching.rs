//! Hashed matching of messages and receives.
//!
//! A filter's *shape* is its mask, and whether it names a tag and a source. Among filters of one
//! shape a message matches exactly one key, so a match costs one lookup for each shape in use,
//! however many receives or messages wait. Entries are named by the caller's slab indices.

use foldhash::HashMap;

use crate::{Filter, Peer, Tag};

const NONE: u32 = u32::MAX;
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

#[inline(always)]
fn set<T: Copy>(table: &mut Vec<T>, index: u32, value: T) {
    if table.len() <= index as usize {
        table.resize(index as usize + 1, value);
    }
    table[index as usize] = value;
}

/// The first and last entries of a queue.
type Ends = (u32, u32);

/// A queue of entries for each key, doubly linked so that any entry can leave.
#[derive(Default)]
struct Lists {
    /// One queue is kept outside the map, so that a stream with one key hashes nothing.
    front: Option<(Key, Ends)>,
    others: HashMap<Key, Ends>,
    /// Each entry's previous and next.
    neighbours: Vec<(u32, u32)>,
}

impl Lists {
    #[inline(always)]
    fn ends(&mut self, key: &Key) -> Option<&mut Ends> {
        match &mut self.front {
            Some((front, ends)) if front == key => Some(ends),
            _ if self.others.is_empty() => None,
            _ => self.others.get_mut(key),
        }
    }

    #[inline(always)]
    fn first(&mut self, key: &Key) -> Option<u32> {
        self.ends(key).map(|&mut (first, _)| first)
    }

    #[inline(always)]
    fn push(&mut self, key: Key, index: u32) {
        let previous = self.ends(&key).map(|(_, last)| std::mem::replace(last, index));
        set(&mut self.neighbours, index, (previous.unwrap_or(NONE), NONE));
        match (previous, &self.front) {
            (Some(previous), _) => self.neighbours[previous as usize].1 = index,
            (None, None) => self.front = Some((key, (index, index))),
            (None, Some(_)) => _ = self.others.insert(key, (index, index)),
        }
    }

    #[inline(always)]
    fn remove(&mut self, key: &Key, index: u32) {
        let (previous, next) = self.neighbours[index as usize];
        if (previous, next) == (NONE, NONE) {
            if self.front.take_if(|(front, _)| front == key).is_none() {
                self.others.remove(key);
            }
            return;
        }
        match previous {
            NONE => self.ends(key).expect("the entry is queued").0 = next,
            _ => self.neighbours[previous as usize].1 = next,
        }
        match next {
            NONE => self.ends(key).expect("the entry is queued").1 = previous,
            _ => self.neighbours[next as usize].0 = previous,
        }
    }
}

/// Receives that wait for a message.
#[derive(Default)]
pub(super) struct Posted {
    lists: Lists,
    /// The shapes in use, and how many receives have each.
    shapes: Vec<(Shape, usize)>,
    /// When each receive was posted.
    order: Vec<u64>,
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
        set(&mut self.order, index, self.clock);
        self.lists.push(key, index);
    }

    /// Removes and returns the oldest receive that takes the message.
    #[inline(always)]
    pub(super) fn take(&mut self, source: Peer, tag: Option<Tag>) -> Option<u32> {
        let (index, position) = self.oldest(source, tag)?;
        self.unlink(index, &self.shapes[position].0.key(source, tag)?, position);
        Some(index)
    }

    #[inline(always)]
    pub(super) fn has_none_for(&mut self, source: Peer, tag: Option<Tag>) -> bool {
        let message = Some((source, tag.is_some(), tag.map_or(0, |tag| tag.0)));
        self.shapes.is_empty() || self.miss == message || self.lacks(source, tag)
    }

    #[inline(never)]
    fn lacks(&mut self, source: Peer, tag: Option<Tag>) -> bool {
        let lacks = self.oldest(source, tag).is_none();
        self.miss = lacks.then_some((source, tag.is_some(), tag.map_or(0, |tag| tag.0)));
        lacks
    }

    /// The oldest receive that takes the message, and the position of its shape.
    #[inline(always)]
    fn oldest(&mut self, source: Peer, tag: Option<Tag>) -> Option<(u32, usize)> {
        let mut oldest: Option<(u32, usize)> = None;
        for (position, (shape, _)) in self.shapes.iter().enumerate() {
            if let Some(index) = shape.key(source, tag).and_then(|key| self.lists.first(&key))
                && oldest.is_none_or(|(other, _)| self.order(index) < self.order(other))
            {
                oldest = Some((index, position));
            }
        }
        oldest
    }

    pub(super) fn remove(&mut self, index: u32, filter: Filter) {
        let key = Key::of(filter);
        let position = self.shapes.iter().position(|(shape, _)| *shape == key.shape);
        self.unlink(index, &key, position.expect("a posted receive's shape is listed"));
    }

    #[inline]
    pub(super) fn order(&self, index: u32) -> u64 {
        self.order[index as usize]
    }

    /// `position` is that of the key's shape.
    #[inline(always)]
    fn unlink(&mut self, index: u32, key: &Key, position: usize) {
        self.lists.remove(key, index);
        self.shapes[position].1 -= 1;
        if self.shapes[position].1 == 0 {
            self.shapes.swap_remove(position);
        }
    }
}

#[derive(Clone, Copy)]
struct Arrival {
    order: u64,
    source: Peer,
    tag: Option<Tag>,
}

/// Messages that wait for a receive.
#[derive(Default)]
pub(super) struct Unexpected {
    arrivals: Vec<Option<Arrival>>,
    count: usize,
    clock: u64,
    /// The messages by key, for each shape that has been asked for, the latest first.
    indexes: Vec<(Shape, Lists)>,
    sorting: Vec<(u64, u32, Key)>,
}

impl Unexpected {
    pub(super) fn len(&self) -> usize {
        self.count
    }

    /// When a message arrived, unless it has been claimed.
    pub(super) fn order(&self, index: u32) -> Option<u64> {
        self.arrivals[index as usize].map(|arrival| arrival.order)
    }

    pub(super) fn oldest(&self) -> Option<(Peer, Option<Tag>)> {
        self.arrivals
            .iter()
            .flatten()
            .min_by_key(|arrival| arrival.order)
            .map(|it| (it.source, it.tag))
    }

    #[inline]
    pub(super) fn insert(&mut self, index: u32, source: Peer, tag: Option<Tag>) {
        self.clock += 1;
        self.count += 1;
        if self.arrivals.len() <= index as usize {
            self.arrivals.resize(index as usize + 1, None);
        }
        self.arrivals[index as usize] = Some(Arrival { order: self.clock, source, tag });
        for (shape, lists) in &mut self.indexes {
            if let Some(key) = shape.key(source, tag) {
                lists.push(key, index);
            }
        }
    }

    /// The oldest message that passes `filter`.
    #[inline(always)]
    pub(super) fn find(&mut self, filter: Filter) -> Option<u32> {
        if self.count == 0 { None } else { self.search(filter) }
    }

    fn search(&mut self, filter: Filter) -> Option<u32> {
        let key = Key::of(filter);
        let position = self.indexes.iter().position(|(shape, _)| *shape == key.shape);
        let position = position.unwrap_or_else(|| self.build_index(key.shape));
        if position > 0 {
            self.indexes[..=position].rotate_right(1);
        }
        self.indexes[0].1.first(&key)
    }

    #[inline]
    pub(super) fn remove(&mut self, index: u32) {
        let arrival = self.arrivals[index as usize].take().expect("the message is waiting");
        self.count -= 1;
        for (shape, lists) in &mut self.indexes {
            if let Some(key) = shape.key(arrival.source, arrival.tag) {
                lists.remove(&key, index);
            }
        }
    }

    #[cold]
    fn build_index(&mut self, shape: Shape) -> usize {
        let reused = if self.indexes.len() == INDEXES { self.indexes.pop() } else { None };
        let mut lists = reused.map(|(_, lists)| lists).unwrap_or_default();
        lists.front = None;
        lists.others.clear();
        self.sorting.extend((0..).zip(&self.arrivals).filter_map(|(index, arrival)| {
            let Arrival { order, source, tag } = (*arrival)?;
            Some((order, index, shape.key(source, tag)?))
        }));
        self.sorting.sort_unstable_by_key(|&(order, ..)| order);
        self.sorting.drain(..).for_each(|(_, index, key)| lists.push(key, index));
        self.indexes.push((shape, lists));
        self.indexes.len() - 1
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
                        prop_assert_eq!(unexpected.find(filter), at.map(|at| messages[at].0));
                        match (step, at) {
                            (Step::Peek(_), _) => {}
                            (_, Some(at)) => {
                                let (index, ..) = messages.remove(at);
                                unexpected.remove(index);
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
                        let (index, filter) = receives.remove(choice % receives.len());
                        posted.remove(index, filter);
                        receive_ids.remove(index);
                    }
                }
                prop_assert_eq!(unexpected.len(), messages.len());
            }
        }
    }
}
