//! What an access does: the bytes that it leaves or fetches, and the event that follows them.

use weftline::{Completion, Kind};

use crate::accesses::{Access, Place, Verb};
use crate::bytes::{ZEROS, background};
use crate::model::{Run, State, Task, note};

impl Run {
    pub fn access(&self, id: usize) -> Access {
        *self.ops[id].access().expect("the operation is an access")
    }

    /// Whether an access may have had any effect, as far as is known.
    pub fn may_act(&self, id: usize) -> bool {
        !self.ops[id].never_left() && !self.access(id).void
    }

    /// Starts to watch for what a new access will do.
    pub fn expect_effects(&mut self, id: usize) {
        let access = self.access(id);
        if self.ops[id].fence.is_some() && !access.void && access.kind() != Kind::Read {
            self.watched_accesses.push(id);
        }
        self.expect_counts(id);
    }

    /// Whether all that an access changes is in place.
    pub fn is_applied(&self, id: usize) -> bool {
        let access = self.access(id);
        match (access.verb, access.place) {
            (Verb::Read { .. }, _) => true,
            (_, Place::Slot(slot)) => self.has_landed(slot),
            (_, Place::Sum { bit, .. }) => self.regions[access.region].sum() & bit != 0,
        }
    }

    /// Finds the fenced accesses whose bytes have begun to land.
    pub fn watch_accesses(&mut self) {
        let mut position = 0;
        while let Some(&id) = self.watched_accesses.get(position) {
            let begun = match self.access(id).place {
                Place::Slot(slot) => self.is_touched(slot),
                Place::Sum { .. } => self.is_applied(id),
            };
            let op = &self.ops[id];
            if begun || op.delivered_at.is_some() || matches!(op.state, State::Failed(_)) {
                self.watched_accesses.remove(position);
            } else {
                position += 1;
            }
            if begun {
                self.on_effect(id);
            }
        }
    }

    /// What keeps an access from counting as delivered, if anything does.
    pub fn lack_of_access(&mut self, id: usize, promised: bool) -> Option<&'static str> {
        let (to, access) = (self.ops[id].to, self.access(id));
        if access.void {
            return (access.len > 0).then_some("its window had gone");
        }
        if !self.is_applied(id) {
            return Some("its bytes were not in the window");
        }
        if !self.may_be_counted(id, promised) {
            return Some("it had not been counted");
        }
        if access.has_event && !access.event_seen && !self.actors[to].gone {
            self.take_rx(to);
            return (!self.access(id).event_seen).then_some("its event had not come");
        }
        None
    }

    pub fn check_read(&mut self, id: usize, bytes: &[u8]) {
        let Access { verb: Verb::Read { landed }, place: Place::Slot(slot), .. } = self.access(id)
        else {
            unreachable!("op {id} is a read");
        };
        self.saw("read");
        let is_old = bytes == background(slot, bytes.len());
        let Some((write, new)) = &self.slots[slot].change else {
            return assert!(is_old, "{} has wrong bytes", self.describe(id));
        };
        let (write, is_new) = (*write, bytes == &**new);
        assert!(self.is_mix(slot, bytes), "{} has wrong bytes", self.describe(id));
        assert!(is_new || !landed, "{} has stale bytes", self.describe(id));
        if self.is_fenced_after(id, write) {
            self.saw("write fenced after a read");
            assert!(is_old, "{} was overtaken by fenced op {write}", self.describe(id));
        } else if self.is_fenced_after(write, id) {
            self.saw("read fenced after a write");
            if !is_new {
                self.miss(write, format!("fenced op {id} did not read its bytes"));
            }
        }
    }

    /// Checks the result of an operation that has succeeded, if it is a fetching atomic.
    pub fn check_fetched(&mut self, id: usize, done: &Completion) {
        let Some(&Access { verb: Verb::Atomic(atomic), place, region, offer, .. }) =
            self.ops[id].access()
        else {
            return;
        };
        self.saw(if self.offers[offer].nic_domain { "NIC atomic" } else { "CPU atomic" });
        if !atomic.fetch {
            return;
        }
        self.saw("fetching atomic");
        let right = match place {
            Place::Slot(_) => atomic.fetched(done) == atomic.before(),
            Place::Sum { bit, before } => {
                let (old, now) = (done.fetched::<u64>().unwrap(), self.regions[region].sum());
                before & !old == 0 && old & !(now & !bit) == 0
            }
        };
        assert!(right, "{} fetched {:?}", self.describe(id), atomic.fetched(done));
        assert!(self.is_applied(id), "{} is not in the window", self.describe(id));
    }

    /// An event at a target. It names one access, comes once, and never runs ahead of the data.
    pub fn on_window_event(&mut self, actor: usize, done: &Completion) {
        let from = self.actor_named(actor, done.source.expect("an event has a source"));
        let (kind, what) = match done.kind {
            Kind::RemoteWrite => (Kind::Write, "write event"),
            Kind::RemoteRead => (Kind::Read, "read event"),
            _ => (Kind::Atomic, "atomic event"),
        };
        let seen = (done.user, kind, done.offset(), done.len, done.immediate);
        let name =
            |it: &Access| (it.offer as u64 + 1, it.kind(), Some(it.offset), it.len, it.immediate);
        let found = self.ops.iter_mut().enumerate().find_map(|(id, op)| match &mut op.task {
            Task::Access(access) if (op.from, op.to) == (from, actor) && access.has_event => {
                (name(access) == seen).then_some((id, access))
            }
            _ => None,
        });
        let (id, access) = found.unwrap_or_else(|| panic!("no access explains {done:?}"));
        let (twice, offer) = (std::mem::replace(&mut access.event_seen, true), access.offer);
        assert!(!twice, "{} has two events", self.describe(id));
        assert!(self.may_act(id), "{} has an event", self.describe(id));
        assert!(self.is_applied(id), "the event of {} is ahead of its data", self.describe(id));
        assert!(!self.offers[offer].closed, "{} has an event after the close", self.describe(id));
        self.saw(what);
        self.on_notified(id);
    }

    /// The target knows that an access is done. If it is a read, its source may be overwritten.
    pub fn on_notified(&mut self, id: usize) {
        self.on_effect(id);
        if let Access { place: Place::Slot(slot), region, len, .. } = self.access(id)
            && self.slots[slot].private
            && self.regions[region].sealed.is_none()
        {
            note!(self, "the source of op {id} is wiped");
            self.saw("source wiped after a notified read");
            self.fill_slot(slot, ZEROS[..len].into());
        }
    }
}
