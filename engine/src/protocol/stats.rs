//! Copies the links' counts to the context's board, a few links at each poll.

use std::sync::TryLockError;
use std::sync::atomic::Ordering;

use weftline_transport::LinkId;

use super::Protocol;
use super::link::Link;
use crate::mailbox::lock;
use crate::stats::PERIOD;
use crate::wires::Wires;
use crate::{ContextStats, LinkStats, Traffic};

/// Asking a socket for its retries is a system call.
const LINKS_A_POLL: u32 = 4;

#[derive(Default)]
pub(super) struct Census {
    due_ms: u64,
    /// The next link to count, while a draft is being made.
    cursor: Option<LinkId>,
    draft: ContextStats,
    /// The traffic of links that have ended.
    retired: Traffic,
}

impl Census {
    pub(super) fn is_under_way(&self) -> bool {
        self.cursor.is_some()
    }

    /// A draft must count each link once, though it ends meanwhile.
    pub(super) fn retire(&mut self, id: LinkId, link: &Link) {
        self.retired += link.traffic;
        if self.cursor.is_some_and(|next| id >= next) {
            self.draft.traffic += link.traffic;
        }
    }
}

impl Protocol {
    /// Returns whether it has more to do.
    pub(super) fn take_census(&mut self, wires: &mut Wires, now_ms: u64) -> bool {
        let (census, board) = (&mut self.census, &self.desk.board);
        let first = match census.cursor {
            Some(next) => next,
            None if now_ms >= census.due_ms && board.is_watched.load(Ordering::Relaxed) => {
                // A sleeper that wakes once a period must not find that a tick is missing.
                census.due_ms = now_ms + PERIOD.as_millis() as u64 * 3 / 4;
                census.draft.links.clear();
                census.draft.traffic = census.retired;
                0
            }
            None => return false,
        };
        let end = first + LINKS_A_POLL;
        for id in first..end {
            let Some(link) = self.links.get_mut(id) else { continue };
            link.traffic.retries = link.traffic.retries.max(wires.retries(link.wire));
            census.draft.traffic += link.traffic;
            census.draft.links.extend(link.info.as_ref().map(|info| LinkStats {
                target: link.target,
                transport: info.transport,
                traffic: link.traffic,
                unmatched: link.unmatched as usize,
            }));
        }
        census.cursor = Some(end).filter(|&end| (end as usize) < self.links.bound());
        if census.cursor.is_none() {
            census.draft.unmatched = self.held.len();
            match board.latest.try_lock() {
                Ok(mut latest) => std::mem::swap(&mut *latest, &mut census.draft),
                Err(TryLockError::WouldBlock | TryLockError::Poisoned(_)) => census.due_ms = 0,
            }
        }
        census.is_under_way()
    }

    pub(super) fn close_census(&mut self) {
        let mut traffic = self.census.retired;
        self.links.iter().for_each(|(_, link)| traffic += link.traffic);
        *lock(&self.desk.board.latest) = ContextStats { traffic, ..ContextStats::default() };
    }
}
