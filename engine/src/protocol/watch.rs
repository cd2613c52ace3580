//! What a context does as time passes: it shows that it polls, gives up links whose traffic does not
//! get through, logs what has waited long, and ends receives whose time is up.
//!
//! The control thread ticks the desk's clock, so a poll pays for one comparison. A sweep over links
//! and operations is spread over many polls.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weftline_transport::{Flow, LinkId, NAP};

use super::Protocol;
use super::link::State;
use super::receive::Stage;
use crate::Request;
use crate::wires::Wires;

const SWEEPS_A_TIMEOUT: u64 = 16;
/// A context with more links than this frees the queues of those that have been silent for a timeout.
const FEW_LINKS: usize = 64;
const PLACES_A_POLL: usize = 32;
/// A context has surely read its links when its count of polls has risen by this much.
const ENOUGH_POLLS: u32 = 1024;
/// A poll that finds nothing shows that all has been read, so it counts as many.
const IDLE_POLL: u32 = ENOUGH_POLLS / 2;

#[derive(Default)]
pub(super) struct Watch {
    /// A poll does nothing here while the desk's clock says this.
    pub(super) asleep_ms: u64,
    tick_ms: u64,
    /// What idle polls have added to the count of polls.
    bonus: u32,
    /// When the last sweep began, and the time that it stands for.
    swept_ms: u64,
    span_ms: u64,
    /// The next place in the slabs, during a sweep.
    cursor: Option<u32>,
    /// The sweep logs what was born from the first time up to the second, and so logs each once.
    overdue: (u32, u32),
    /// The oldest of those that it has met, and how many: operations, receives and messages.
    late: [Option<(Duration, u32, usize)>; 3],
    /// It can hold receives that have ended, which are thrown out as they come up.
    deadlines: BinaryHeap<Reverse<(Duration, u32, u32)>>,
}

impl Watch {
    /// Has each poll keep watch, until there is no more need.
    #[inline]
    pub(super) fn stay_awake(&mut self) {
        self.asleep_ms = u64::MAX;
    }
}

/// How much a context has polled since a stall began.
#[derive(Default)]
struct Polls {
    last: u32,
    base: u32,
    rises: u8,
}

impl Polls {
    fn since(count: u32) -> Self {
        Self { last: count, ..Self::default() }
    }

    /// Returns whether it has surely read all that had reached it when the stall began.
    fn have_reached(&mut self, count: u32) -> bool {
        if std::mem::replace(&mut self.last, count) != count {
            self.rises = self.rises.saturating_add(1);
            // A count is told late, so its first two rises may be from before the stall.
            self.base = if self.rises <= 2 { count } else { self.base };
        }
        self.rises > 2 && count.wrapping_sub(self.base) >= ENOUGH_POLLS
    }
}

/// A link's traffic has stopped getting through.
pub(super) struct Stall {
    lasted_ms: u64,
    ours: Polls,
    theirs: Polls,
}

impl Stall {
    pub(super) fn is_despite_polls(&self) -> bool {
        self.theirs.rises >= 2
    }
}

impl Protocol {
    /// The desk's clock, for telling ages by.
    #[inline(always)]
    pub(super) fn stamp(&self) -> u32 {
        self.desk.now_ms.load(Relaxed) as u32
    }

    pub(super) fn timeout_ms(&self) -> u64 {
        self.shared.settings.timeout.as_millis() as u64
    }

    #[inline(never)]
    pub(super) fn keep_watch(&mut self, wires: &mut Wires) {
        let now_ms = self.desk.now_ms.load(Relaxed);
        if std::mem::replace(&mut self.watch.tick_ms, now_ms) != now_ms {
            self.on_tick(wires, now_ms);
        }
        self.sweep(wires, PLACES_A_POLL);
        if !self.watch.deadlines.is_empty() {
            self.expire(wires.now());
        }
        self.catch_up(wires);
        let counting = self.take_census(wires, now_ms);
        let busy = self.watch.cursor.is_some() || !self.watch.deadlines.is_empty();
        let busy = busy || counting || self.is_behind();
        self.watch.asleep_ms = if busy { u64::MAX } else { now_ms };
    }

    #[cold]
    fn on_tick(&mut self, wires: &mut Wires, now_ms: u64) {
        if !self.active {
            self.watch.bonus = self.watch.bonus.wrapping_add(IDLE_POLL);
            self.pace = Default::default();
        }
        self.desk.polls.store(self.round.wrapping_add(self.watch.bonus), Relaxed);
        self.desk.unmatched.store(self.held.len(), Relaxed);
        let every_ms = self.timeout_ms() / SWEEPS_A_TIMEOUT;
        let gap_ms = now_ms - self.watch.swept_ms;
        if gap_ms < every_ms {
            return;
        }
        // A context that seldom polls must still get round.
        self.sweep(wires, usize::MAX);
        let cutoff = now_ms.saturating_sub(self.timeout_ms() / 2) as u32;
        let watch = &mut self.watch;
        // Time in which this context did not poll says nothing about its links.
        (watch.swept_ms, watch.span_ms) = (now_ms, gap_ms.min(2 * every_ms + 50));
        (watch.cursor, watch.overdue) = (Some(0), (watch.overdue.1, cutoff));
    }

    fn sweep(&mut self, wires: &mut Wires, places: usize) {
        let Some(start) = self.watch.cursor else { return };
        let bounds =
            [self.links.bound(), self.ops.bound(), self.receives.bound(), self.held.bound()];
        let bound = bounds.into_iter().max().unwrap_or(0);
        let end = (start as usize).saturating_add(places).min(bound) as u32;
        for index in start..end {
            self.watch_link(wires, index);
            let fetching =
                self.receives.get(index).filter(|it| !matches!(it.stage, Stage::Posted(_)));
            let births = [
                self.ops.get(index).filter(|op| !op.reported).map(|op| op.born),
                fetching.map(|receive| receive.born),
                self.held.get(index).map(|held| held.born),
            ];
            for (kind, born) in births.into_iter().enumerate() {
                if let Some(age) = born.filter(|&it| self.is_overdue(it)).map(|it| self.age(it)) {
                    let late = self.watch.late[kind].get_or_insert((age, index, 0));
                    *late = if age > late.0 {
                        (age, index, late.2 + 1)
                    } else {
                        (late.0, late.1, late.2 + 1)
                    };
                }
            }
        }
        self.watch.cursor = Some(end).filter(|&end| (end as usize) < bound);
        if self.watch.cursor.is_none() {
            self.log_overdue();
        }
    }

    fn is_overdue(&self, born: u32) -> bool {
        let (from, to) = self.watch.overdue;
        born.wrapping_sub(from) < to.wrapping_sub(from)
    }

    fn log_overdue(&mut self) {
        let [op, receive, message] = std::mem::take(&mut self.watch.late);
        let log = |what: &dyn std::fmt::Display, count: usize| match count {
            1 => tracing::warn!(context = self.index, "{what}"),
            _ => tracing::warn!(context = self.index, "{what} ({count} have waited about as long)"),
        };
        // One may have ended since the sweep met it, and another taken its place.
        let still = |born: Option<u32>| born.is_some_and(|born| self.is_overdue(born));
        if let Some((_, index, count)) = op.filter(|it| still(self.ops.get(it.1).map(|it| it.born)))
        {
            log(&self.explained(self.outline_op(index)), count);
        }
        if let Some((_, index, count)) =
            receive.filter(|it| still(self.receives.get(it.1).map(|it| it.born)))
        {
            log(&self.report_receive(index), count);
        }
        if let Some((_, index, count)) =
            message.filter(|it| still(self.held.get(it.1).map(|it| it.born)))
        {
            log(&self.report_message(index), count);
        }
        if self.has_overdue_others() {
            let mut others = self.outline_others();
            others.retain(|&(born, _)| self.is_overdue(born));
            let count = others.len();
            let oldest = others.into_iter().map(|(_, it)| it).max_by_key(|it| it.age);
            oldest.into_iter().for_each(|outline| log(&self.explained(outline), count));
        }
    }

    /// Asked first, since outlining them allocates.
    fn has_overdue_others(&self) -> bool {
        let changes = self.served.values().flat_map(|served| &served.changes).map(|it| it.born);
        let flushes = self.flushes.iter().map(|(_, flush)| flush.born);
        let disconnects = self.disconnects.iter().map(|it| it.born);
        changes.chain(flushes).chain(disconnects).any(|born| self.is_overdue(born))
    }

    /// Gives a link up if its traffic has stopped, and that cannot be for want of the peer's polls.
    fn watch_link(&mut self, wires: &mut Wires, id: LinkId) {
        let crowded = self.links.len() > FEW_LINKS;
        let Some(link) = self.links.get_mut(id).filter(|link| link.state == State::Up) else {
            return;
        };
        let silent = std::mem::replace(&mut link.watched, link.received) == link.received;
        link.silent_sweeps = if silent { link.silent_sweeps.saturating_add(1) } else { 0 };
        if crowded && u64::from(link.silent_sweeps) == SWEEPS_A_TIMEOUT {
            link.release_queues();
        }
        // On verbs an answer can wait behind the peer's long writes or lost packets, which it watches.
        let unanswered = (link.probed.frames > link.confirmed.frames || link.asked > 0)
            && silent
            && link.wire.is_socket();
        let flow = wires.flow(link.wire);
        if flow == Flow::Moving || (flow == Flow::Idle && !unanswered) {
            link.stall = None;
            return;
        }
        let (ours, theirs) = (self.desk.polls.load(Relaxed), self.polls_of(self.links[id].target));
        let limit_ms = self.timeout_ms() * 3 / 4;
        let begin = || {
            Box::new(Stall { lasted_ms: 0, ours: Polls::since(ours), theirs: Polls::since(theirs) })
        };
        let stall = self.links[id].stall.get_or_insert_with(begin);
        stall.lasted_ms += self.watch.span_ms;
        // Until we have polled enough, the answer may be waiting here behind other traffic.
        let (we_poll, they_poll) =
            (stall.ours.have_reached(ours), stall.theirs.have_reached(theirs));
        if stall.lasted_ms >= limit_ms && we_poll && (they_poll || flow == Flow::Stuck) {
            let lasted = Duration::from_millis(stall.lasted_ms);
            let reason = format!("nothing has been acknowledged for {lasted:.1?}; check the path");
            self.lose_link(wires, id, &reason);
        }
    }

    /// It changes when an operation ends, even a silent one.
    pub(crate) fn tally(&self) -> [usize; 3] {
        [self.ops.len(), self.tx.ready(), self.rx.ready()]
    }

    /// After a submit, whether something waits for room.
    pub(crate) fn is_blocked(&self) -> bool {
        !self.listed.is_empty()
    }

    /// How long it needs no poll, if its transports were armed knowing whether it was `blocked`. It must
    /// wake for each sweep, which is also how peers know that it polls.
    pub(crate) fn rest(&self, now: Duration, blocked: bool) -> Duration {
        let is_closing = |&id: &LinkId| self.links.get(id).is_some_and(|it| it.closing.is_some());
        if self.watch.cursor.is_some()
            || self.census.is_under_way()
            || (self.is_blocked() && !blocked)
        {
            return Duration::ZERO;
        }
        let sweep = Duration::from_millis((self.timeout_ms() / SWEEPS_A_TIMEOUT).max(25));
        // Nothing says that another thread has given a buffer back to its pool.
        let is_hasty = self.is_behind() || self.listed.iter().any(is_closing);
        let rest = if is_hasty { NAP } else { sweep.min(self.desk.board.period()) };
        self.watch.deadlines.peek().map_or(rest, |next| rest.min(next.0.0.saturating_sub(now)))
    }

    /// Has a receive fail at `deadline`, unless it has matched by then.
    pub(crate) fn set_deadline(&mut self, request: Request, deadline: Duration) {
        let mut deadlines = std::mem::take(&mut self.watch.deadlines);
        if deadlines.len() > 2 * self.receives.len() + 64 {
            deadlines
                .retain(|&Reverse((_, index, serial))| self.is_posted(Request::new(index, serial)));
        }
        deadlines.push(Reverse((deadline, request.index(), request.serial())));
        (self.watch.deadlines, self.watch.asleep_ms) = (deadlines, u64::MAX);
    }

    fn expire(&mut self, now: Duration) {
        for _ in 0..PLACES_A_POLL {
            let Some(&Reverse((deadline, index, serial))) = self.watch.deadlines.peek() else {
                return;
            };
            if deadline > now && self.is_posted(Request::new(index, serial)) {
                return;
            }
            self.watch.deadlines.pop();
            self.time_out(Request::new(index, serial));
        }
    }
}
