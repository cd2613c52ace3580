//! Spreads a storm of dials or probes over time.
//!
//! A few run at once. One that is slow gives up its place after a short while and goes on, so dead
//! addresses delay the others little, and two ends that each wait for the other's turn cannot deadlock.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

const AT_ONCE: usize = 64;
const LONGEST_TURN: Duration = Duration::from_millis(100);

pub(super) struct Pacer<K> {
    /// Those that a peer is waiting for, and the others.
    queues: [VecDeque<K>; 2],
    /// What each queue holds, so that asking twice takes no more room.
    queued: BTreeSet<(K, bool)>,
    /// With the end of its turn.
    running: Vec<(K, Duration)>,
}

impl<K: Copy + Ord> Pacer<K> {
    pub(super) fn new() -> Self {
        Self { queues: Default::default(), queued: BTreeSet::new(), running: Vec::new() }
    }

    pub(super) fn ask(&mut self, key: K, awaited: bool) {
        if self.queued.insert((key, awaited)) {
            self.queues[usize::from(!awaited)].push_back(key);
        }
    }

    /// The next whose turn has come. The caller is [`done`](Self::done) with one that it no longer wants.
    pub(super) fn next(&mut self, now: Duration) -> Option<K> {
        if self.queued.is_empty() {
            self.queues = Default::default();
            return None;
        }
        self.running.retain(|&(_, end)| end > now);
        if self.running.len() >= AT_ONCE {
            return None;
        }
        let awaited = !self.queues[0].is_empty();
        let key = self.queues[usize::from(!awaited)].pop_front()?;
        self.queued.remove(&(key, awaited));
        self.running.push((key, now + LONGEST_TURN));
        Some(key)
    }

    pub(super) fn has_next(&self) -> bool {
        !self.queued.is_empty() && self.running.len() < AT_ONCE
    }

    /// Gives back the latest turn of `key`.
    pub(super) fn done(&mut self, key: K) {
        if let Some(position) = self.running.iter().rposition(|&(other, _)| other == key) {
            self.running.remove(position);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns(pacer: &mut Pacer<usize>, now: Duration) -> Vec<usize> {
        std::iter::from_fn(|| pacer.next(now)).collect()
    }

    #[test]
    fn a_place_is_free_when_its_holder_is_done_or_slow_and_the_awaited_go_first() {
        let mut pacer = Pacer::new();
        (0..200).chain(0..200).for_each(|key| pacer.ask(key, false));
        assert_eq!(turns(&mut pacer, Duration::ZERO), Vec::from_iter(0..AT_ONCE));

        pacer.ask(999, true);
        [3, 4].into_iter().for_each(|key| pacer.done(key));
        assert_eq!(turns(&mut pacer, Duration::ZERO), [999, AT_ONCE]);

        let later = (1..4).flat_map(|step| turns(&mut pacer, step * LONGEST_TURN));
        assert_eq!(Vec::from_iter(later), Vec::from_iter(AT_ONCE + 1..200));
    }
}
