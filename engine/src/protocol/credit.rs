//! Holding credit: how a receiver bounds the memory of messages that no receive has taken.
//!
//! A message costs its sender credit, and frees it on a match. Each link has [`BASE_CREDIT`] of its
//! own, so none can be starved. Busy links borrow more from the context's [`Budget`]. Credit that
//! a sender has not spent cannot be called back, so half of the budget is lent only to replace
//! credit that held messages have used.

use std::sync::atomic::{AtomicIsize, Ordering};

use weftline_transport::LinkId;

use super::{Protocol, Violation, store};
use crate::EAGER_LIMIT;

const BASE_CREDIT: usize = 32 * 1024;
const FIRST_LOAN: usize = 256 * 1024;
const MOST_UNSPENT: usize = 2 << 20;
/// What the record of a held message takes, with its places in the matcher.
const RECORD_LEN: usize = 192;
const DEAREST: usize = cost(EAGER_LIMIT);
/// The credit for an event at a target, which holds it until its completion is taken.
pub(super) const EVENT: usize = cost(0);
const COMPLAIN_AFTER_MS: u64 = 5000;

/// The credit for a message of `len` bytes. An announced one holds no bytes.
#[inline]
pub(super) const fn cost(len: usize) -> usize {
    RECORD_LEN
        + if len <= store::SMALLEST || len > EAGER_LIMIT {
            store::SMALLEST
        } else {
            store::footprint(len)
        }
}

/// What a context may still lend. The control thread draws on it when it makes a link. It is
/// negative while departed peers' messages take more than is left.
pub(crate) struct Budget {
    free: AtomicIsize,
    total: isize,
    /// What has been lent to links that their context has not met yet.
    promised: AtomicIsize,
}

impl Budget {
    pub(crate) fn new(bytes: usize) -> Self {
        let total = bytes as isize;
        Self { free: AtomicIsize::new(total), total, promised: AtomicIsize::new(0) }
    }

    /// What links and their messages have.
    #[cfg(feature = "sim")]
    pub(super) fn lent(&self) -> isize {
        self.total - self.free.load(Ordering::Relaxed) - self.promised.load(Ordering::Relaxed)
    }

    /// What may be lent for speed rather than for need.
    fn surplus(&self) -> usize {
        (self.free.load(Ordering::Relaxed) - self.total / 2).max(0) as usize
    }

    /// Takes up to `wanted`, but at most half of what is free.
    fn take(&self, wanted: usize) -> usize {
        let part = |free: isize| wanted.min(free.max(0) as usize / 2);
        let update = |free| (part(free) > 0).then(|| free - part(free) as isize);
        self.free.fetch_update(Ordering::Relaxed, Ordering::Relaxed, update).map_or(0, part)
    }

    fn add(&self, bytes: isize) {
        self.free.fetch_add(bytes, Ordering::Relaxed);
    }

    /// The credit for a new link, or `None` if departed peers' messages fill the budget twice over.
    pub(crate) fn first_grant(&self) -> Option<u32> {
        let overdrawn = self.free.load(Ordering::Relaxed) < -self.total.max(1 << 20);
        let loan = (!overdrawn).then(|| self.take(FIRST_LOAN.min(self.surplus() / 64)))?;
        self.promised.fetch_add(loan as isize, Ordering::Relaxed);
        Some((BASE_CREDIT + loan) as u32)
    }

    /// Takes back the first grant of a link that never opened.
    pub(crate) fn refund(&self, granted: u32) {
        Account::open(granted as usize, self).close(self);
    }
}

/// The receiver's account for one link. `unspent + spare + held` is all the credit that it has.
#[derive(Default)]
pub(super) struct Account {
    /// What the sender may still spend, counting what is `owed` to it.
    unspent: usize,
    pub(super) owed: usize,
    /// Freed by matches, and not yet given back to the sender.
    spare: usize,
    pub(super) held: usize,
    /// How much `unspent` is topped up to, once it is down to half of it.
    window: usize,
    hungry: bool,
}

impl Account {
    /// Takes up a first grant. A context with no rx half grants nothing.
    pub(super) fn open(granted: usize, budget: &Budget) -> Self {
        budget.promised.fetch_sub(granted.saturating_sub(BASE_CREDIT) as isize, Ordering::Relaxed);
        Self { unspent: granted, window: granted, ..Self::default() }
    }

    /// What the sender has been told that it may spend, less what has arrived.
    #[inline(always)]
    pub(super) fn granted(&self) -> usize {
        self.unspent - self.owed
    }

    /// Takes the cost of a message that has matched at once. Returns whether the sender is now short.
    #[inline(always)]
    pub(super) fn pay_and_free(&mut self, cost: usize) -> bool {
        self.unspent -= cost;
        self.spare += cost;
        self.unspent < self.window / 2
    }

    /// What it has of the budget.
    pub(super) fn borrowed(&self) -> isize {
        let own = if self.window > 0 { BASE_CREDIT } else { 0 };
        (self.unspent + self.spare + self.held) as isize - own as isize
    }

    /// Gives the budget what the link has beyond its window.
    fn repay(&mut self, budget: &Budget) {
        let excess = (self.unspent + self.spare).saturating_sub(self.window).min(self.spare);
        if excess > 0 {
            self.spare -= excess;
            budget.add(excess as isize);
        }
    }

    /// The link is gone. What it still holds stays charged to the budget until it is matched.
    pub(super) fn close(&self, budget: &Budget) {
        budget.add(self.borrowed() - self.held as isize);
    }
}

/// The links whose senders may be out of credit.
#[derive(Default)]
pub(super) struct Hunger {
    pub(super) links: Vec<LinkId>,
    since_ms: Option<u64>,
    logged: bool,
}

impl Hunger {
    #[inline]
    pub(super) fn is_felt(&self) -> bool {
        !self.links.is_empty()
    }
}

impl Protocol {
    /// Charges a link for a message, which is either `held` or has matched at once.
    #[inline(always)]
    pub(super) fn charge(&mut self, id: LinkId, cost: usize, held: bool) {
        let account = &mut self.links[id].account;
        account.unspent -= cost;
        *(if held { &mut account.held } else { &mut account.spare }) += cost;
        if account.unspent < account.window / 2 {
            self.top_up(id);
        }
    }

    #[inline(always)]
    pub(super) fn check_credit(&self, id: LinkId, cost: usize) -> Result<(), Violation> {
        if self.links[id].account.granted() < cost {
            Err("a message without credit")
        } else {
            Ok(())
        }
    }

    /// Frees the credit of a held message. `link` is `None` once its link is gone.
    #[inline]
    pub(super) fn discharge(&mut self, link: Option<LinkId>, cost: usize) {
        let Some(id) = link else { return self.desk.budget.add(cost as isize) };
        let account = &mut self.links[id].account;
        account.held -= cost;
        account.spare += cost;
        if account.unspent + account.spare > account.window + 2 * DEAREST {
            account.repay(&self.desk.budget);
        }
        if account.unspent < account.window / 2 {
            self.top_up(id);
        }
    }

    pub(super) fn top_up(&mut self, id: LinkId) {
        let account = &mut self.links[id].account;
        let budget = &self.desk.budget;
        let window =
            (account.window * 2).min(MOST_UNSPENT).min(BASE_CREDIT + budget.surplus() / 16);
        let wanted = window.saturating_sub(account.unspent);
        account.spare += budget.take(wanted.saturating_sub(account.spare));
        let given = wanted.min(account.spare);
        account.spare -= given;
        account.unspent += given;
        account.owed += given;
        account.window = account.unspent.max(BASE_CREDIT);
        account.repay(budget);
        if account.unspent < DEAREST && !std::mem::replace(&mut account.hungry, true) {
            self.hunger.links.push(id);
        }
        if given > 0 {
            self.list(id);
        }
    }

    /// Lends what other links have freed, and says so once if the budget stays exhausted.
    #[cold]
    pub(super) fn feed_hungry_links(&mut self) {
        let lendable = self.desk.budget.free.load(Ordering::Relaxed) >= 2 * DEAREST as isize;
        for _ in 0..if lendable { self.hunger.links.len() } else { 1 } {
            let id = self.hunger.links.remove(0);
            let Some(link) = self.links.get_mut(id) else { continue };
            if std::mem::take(&mut link.account.hungry) && link.account.unspent < DEAREST {
                self.top_up(id);
            }
        }
        let now_ms = self.desk.now_ms.load(Ordering::Relaxed);
        let hunger = &mut self.hunger;
        hunger.since_ms = hunger.is_felt().then(|| hunger.since_ms.unwrap_or(now_ms));
        let long = hunger.since_ms.is_some_and(|since| now_ms - since > COMPLAIN_AFTER_MS);
        if long && !hunger.logged {
            tracing::warn!(
                context = self.index,
                unmatched = self.unexpected.len(),
                "senders are held up by unmatched messages; receive them, or raise holding_budget"
            );
        }
        self.hunger.logged = long;
    }
}
