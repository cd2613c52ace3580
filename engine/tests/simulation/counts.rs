//! A window's counter never runs ahead of its data, and never lags what has been promised.

use weftline::Counter;

use crate::model::{Run, State};
use crate::windows::COUNTERS;

struct Share {
    op: usize,
    amount: u64,
    /// The count is known to include it.
    counted: bool,
}

/// One counter of a window, through its resets, and the accesses that add to it.
pub struct Tally {
    counter: Option<Counter>,
    /// What resets have taken from it.
    taken: u64,
    /// The total when it was last checked, and when its window closed.
    checked: u64,
    sealed: Option<u64>,
    shares: Vec<Share>,
}

impl Tally {
    pub fn new(counter: Option<Counter>) -> Self {
        Self { counter, taken: 0, checked: 0, sealed: None, shares: Vec::new() }
    }

    pub fn total(&self) -> u64 {
        self.taken + self.counter.as_ref().map_or(0, Counter::get)
    }

    pub fn reset(&mut self) {
        self.taken += self.counter.as_ref().map_or(0, Counter::reset);
    }

    /// The window has gained this counter, whose forerunners had counted `total`.
    pub fn renew(&mut self, counter: Counter, total: u64) {
        assert_eq!(counter.get(), 0, "a new counter starts at zero");
        (self.counter, self.taken) = (Some(counter), total);
    }

    pub fn seal(&mut self) {
        self.sealed = self.sealed.or(Some(self.total()));
    }

    /// Its counter, and a threshold that is one more than it has.
    pub fn next(&self) -> Option<(Counter, u64)> {
        self.counter.as_ref().map(|counter| (counter.clone(), counter.get() + 1))
    }
}

impl Run {
    /// The tallies that an access adds to, and how much.
    fn shares_of(&self, id: usize) -> impl Iterator<Item = (usize, u64)> + use<> {
        let access = self.access(id);
        let offer = &self.offers[access.offer];
        let amount = if offer.counts_bytes { access.len as u64 } else { 1 };
        let notified = access.notify.map(|index| (offer.first_tally + index, amount));
        let counted = offer.counts_accesses.then_some((offer.first_tally + COUNTERS, 1));
        notified.into_iter().chain(counted).filter(move |&(_, amount)| amount > 0 && !access.void)
    }

    pub fn expect_counts(&mut self, id: usize) {
        for (tally, amount) in self.shares_of(id) {
            if self.tallies[tally].shares.is_empty() {
                self.watched_tallies.push(tally);
            }
            self.tallies[tally].shares.push(Share { op: id, amount, counted: false });
        }
    }

    /// Whether the counts are high enough to include an access, besides those known to be in them.
    /// If that has been `promised`, it is known from now on.
    pub fn may_be_counted(&mut self, id: usize, promised: bool) -> bool {
        let certain = promised && self.ops[id].state == State::Succeeded;
        self.shares_of(id).all(|(tally, _)| {
            let tally = &mut self.tallies[tally];
            let known = tally.shares.iter().filter(|share| share.counted || share.op == id);
            let enough = known.map(|share| share.amount).sum::<u64>() <= tally.total();
            let own = tally.shares.iter_mut().find(|share| share.op == id).unwrap();
            own.counted |= enough && certain;
            enough
        })
    }

    /// Whether a tally lacks any of the accesses that must count before the run ends.
    pub fn is_behind(&self, id: usize) -> bool {
        let due = self.tallies[id].shares.iter().filter(|it| it.counted || self.is_due(it.op));
        self.tallies[id].total() < due.map(|share| share.amount).sum()
    }

    pub fn watch_tallies(&mut self) {
        for position in 0..self.watched_tallies.len() {
            let id = self.watched_tallies[position];
            if self.tallies[id].total() != self.tallies[id].checked {
                self.check_tally(id);
            }
        }
    }

    pub fn check_tally(&mut self, id: usize) {
        let (tally, total) = (&self.tallies[id], self.tallies[id].total());
        assert!(total >= tally.checked, "tally {id} fell from {} to {total}", tally.checked);
        assert!(tally.sealed.is_none_or(|it| it == total), "tally {id} rose after its close");
        let mut done: Vec<_> = (0..tally.shares.len()).collect();
        done.retain(|&position| {
            let Share { op, counted, .. } = tally.shares[position];
            self.may_act(op) && (counted || self.is_applied(op))
        });
        let most: u64 = done.iter().map(|&position| tally.shares[position].amount).sum();
        assert!(
            total <= most,
            "tally {id} is at {total}, ahead of its data: of ops {:?}, {most} is in place",
            tally.shares.iter().map(|share| share.op).collect::<Vec<_>>(),
        );
        self.tallies[id].checked = total;
        for position in done {
            let share = &mut self.tallies[id].shares[position];
            // The others cannot make up the total without it.
            if most - share.amount < total && !std::mem::replace(&mut share.counted, true) {
                let op = share.op;
                let bytes = self.offers[self.access(op).offer].counts_bytes;
                self.saw(if bytes { "count of bytes" } else { "count of accesses" });
                self.on_notified(op);
            }
        }
    }
}
