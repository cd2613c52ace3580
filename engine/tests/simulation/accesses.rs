//! The program's reads, writes and atomics, good and bad.

use std::fmt;

use weftline::{ErrorKind, Kind, Refused, RemoteWindow, Rights};

use crate::bytes::{Loan, length, pattern};
use crate::model::{Op, Options, Run, Task, note};
use crate::numbers::Atomic;
use crate::operations::post;
use crate::slots::REGION_LEN;
use crate::windows::COUNTERS;

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Write,
    /// `landed` means that the slot's write was in place when the read was posted.
    Read {
        landed: bool,
    },
    Atomic(Atomic),
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Slot(usize),
    /// The region's sum, with the bit that it adds and what the sum was at the post.
    Sum {
        bit: u64,
        before: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub offer: usize,
    pub region: usize,
    pub verb: Verb,
    pub place: Place,
    pub offset: u64,
    pub len: usize,
    pub notify: Option<usize>,
    pub immediate: Option<u64>,
    /// It must have no effect.
    pub void: bool,
    /// Its window may refuse it.
    pub at_risk: bool,
    /// Whether it makes an event at the target, and whether that has come.
    pub has_event: bool,
    pub event_seen: bool,
}

impl Access {
    pub fn kind(&self) -> Kind {
        match self.verb {
            Verb::Write => Kind::Write,
            Verb::Read { .. } => Kind::Read,
            Verb::Atomic(_) => Kind::Atomic,
        }
    }

    pub fn fetches(&self) -> bool {
        matches!(self.verb, Verb::Read { .. } | Verb::Atomic(Atomic { fetch: true, .. }))
    }

    fn right(&self) -> Rights {
        match self.verb {
            Verb::Write => Rights::WRITE,
            Verb::Read { .. } => Rights::READ,
            Verb::Atomic(_) => Rights::ATOMIC,
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verb, len, place, offer, region, notify, has_event, void, .. } = self;
        write!(f, "{verb:?} of {len} at {place:?} in window {offer}, region {region}")?;
        notify.map_or(Ok(()), |index| write!(f, ", notify {index}"))?;
        f.write_str(if *has_event { ", with an event" } else { "" })?;
        f.write_str(if *void { ", bad" } else { "" })
    }
}

impl Run {
    /// One of `to`'s regions, now and then one that has gone. A window is opened if need be.
    fn choose_region(&mut self, to: usize) -> Option<usize> {
        let stale = self.dice.percent(8) || self.actors[to].gone;
        let (regions, offers) = (&self.regions, &self.offers);
        let usable = |id: usize| offers[regions[id].offer].actor == to;
        let found =
            self.dice.find(regions.len(), |id| usable(id) && (stale || !regions[id].leaving));
        if found.is_some() || !self.wake(to) {
            return found;
        }
        self.open_window(to).map(|offer| self.offers[offer].regions[0])
    }

    fn attach(&mut self, from: usize, offer: usize) -> Option<RemoteWindow> {
        if let Some(&window) = self.actors[from].attached.get(&offer) {
            return Some(window);
        }
        let (to, key) = (self.offers[offer].actor, self.offers[offer].key);
        let peer = self.peer(from, self.actors[to].process)?;
        note!(self, "actor {from} attaches window {offer}");
        let attached = self.context(from).attach(peer, &key);
        let window = attached.map_err(|error| self.on_refusal(from, to, &error)).ok()?;
        self.actors[from].attached.insert(offer, window);
        Some(window)
    }

    fn detach(&mut self, actor: usize, offer: usize) {
        if let Some(window) = self.actors[actor].attached.remove(&offer) {
            note!(self, "actor {actor} detaches window {offer}");
            self.context(actor).detach(window).unwrap();
        }
    }

    fn any_slot(&mut self, region: usize) -> Option<usize> {
        let len = length(&mut self.dice, self.world.habits.long);
        let count = if self.dice.percent(25) { self.dice.pick(&[2, 3, 5, 30]) } else { 1 };
        self.new_slot(region, len, count).or_else(|| self.new_slot(region, 16, 1))
    }

    /// One of the latest slots that is shared, and has been written or has not.
    fn recent_slot(&mut self, region: usize, written: bool) -> Option<usize> {
        let is_write = |op: usize| self.ops[op].access().is_some_and(|it| it.kind() == Kind::Write);
        let suits = |id: &usize| {
            let slot = &self.slots[*id];
            let changed = slot.change.as_ref().map(|(op, _)| is_write(*op));
            slot.region == region && !slot.private && changed == written.then_some(true)
        };
        let latest = (0..self.slots.len()).rev().take(6).find(suits);
        latest.filter(|_| self.regions[region].sealed.is_none() && self.dice.percent(65))
    }

    fn choose_place(&mut self, region: usize) -> Option<(Verb, Place)> {
        let nic_domain = self.offers[self.regions[region].offer].nic_domain;
        let addends = self.regions[region].addends.len();
        Some(match self.dice.below(10) {
            0..=4 => {
                let slot = self.recent_slot(region, false).or_else(|| self.any_slot(region))?;
                (Verb::Write, Place::Slot(slot))
            }
            5..=6 => {
                let slot = self.recent_slot(region, true).or_else(|| {
                    let slot = self.any_slot(region)?;
                    self.slots[slot].private = self.dice.percent(40);
                    Some(slot)
                })?;
                (Verb::Read { landed: self.has_landed(slot) }, Place::Slot(slot))
            }
            7 if addends < 31 => {
                let (bit, before) = (1 << (2 * addends), self.regions[region].sum());
                (Verb::Atomic(Atomic::add(bit, self.dice.percent(50))), Place::Sum { bit, before })
            }
            _ => {
                let for_a_nic = nic_domain && self.dice.percent(90);
                let atomic = Atomic::choose(&mut self.dice, for_a_nic);
                let slot = self.new_slot(region, atomic.len(), 1)?;
                self.fill_slot(slot, atomic.before().into());
                (Verb::Atomic(atomic), Place::Slot(slot))
            }
        })
    }

    fn choose_access(&mut self, from: usize, region: usize) -> Option<Access> {
        let (verb, place) = self.choose_place(region)?;
        let (offset, len) = match place {
            Place::Slot(slot) => (self.slot_offset(slot), self.slots[slot].old.len()),
            Place::Sum { .. } => (self.regions[region].offset, 8),
        };
        let offer = self.regions[region].offer;
        let (counters, events) = (self.offers[offer].counters, self.offers[offer].events);
        let notify = self.dice.percent(self.world.habits.notify).then(|| {
            let bound = if self.dice.percent(6) { COUNTERS + 1 } else { counters.max(1) };
            self.dice.below(bound)
        });
        // No two events look alike.
        let twin = |op: &Op| {
            op.from == from
                && op.access().is_some_and(|it| (it.offer, it.offset) == (offer, offset))
        };
        let marked = self.dice.percent(10) || (events && self.ops.iter().any(twin));
        Some(Access {
            offer,
            region,
            verb,
            place,
            offset,
            len,
            notify,
            immediate: marked.then_some(!(self.ops.len() as u64)),
            void: false,
            at_risk: self.regions[region].leaving || notify.is_some_and(|it| it >= counters),
            has_event: events || marked,
            event_seen: false,
        })
    }

    /// Now and then, an offset that the window must refuse for the access's last range.
    fn stray(&mut self, access: &Access) -> Option<u64> {
        let Place::Slot(slot) = access.place else { return None };
        let (pieces, base) = (&self.slots[slot].pieces, self.regions[access.region].offset);
        let last_len = pieces[pieces.len() - 1].1 as u64;
        let over_the_end = base + REGION_LEN as u64 + 1 - last_len;
        let other = match access.verb {
            Verb::Atomic(_) => access.offset + 1,
            _ if pieces.len() == 1 => u64::MAX - last_len / 2,
            _ => over_the_end,
        };
        self.dice.percent(4).then(|| self.dice.pick(&[over_the_end, other]))
    }

    pub fn access_any(&mut self, from: usize, to: usize) {
        let Some(region) = self.choose_region(to) else { return };
        let offer = self.regions[region].offer;
        let Some(window) = self.attach(from, offer) else { return };
        let Some(mut access) = self.choose_access(from, region) else { return };
        let (stray, mut options) = (self.stray(&access), self.options(from));
        options.silent &= !access.fetches();
        let beyond_a_nic = matches!(access.verb, Verb::Atomic(atomic) if !atomic.suits_a_nic());
        let forbidden = stray.is_some()
            || access.notify == Some(COUNTERS)
            || !self.offers[offer].rights.contains(access.right())
            || (beyond_a_nic && self.offers[offer].nic_domain);
        access.void = forbidden || self.regions[region].sealed.is_some();
        access.at_risk |= access.void;
        let Some(id) = self.post_access(from, window, access, stray, options) else { return };
        // An origin that has not heard of its link's loss does not know that the window has gone.
        if forbidden || (access.void && !self.is_disturbed(from, to)) {
            self.ops[id].doom = Some("its window does not allow it".to_owned());
        }
        match (access.verb, access.place) {
            (Verb::Read { .. }, _) => {}
            (_, Place::Sum { .. }) => self.regions[region].addends.push(id),
            (Verb::Write, Place::Slot(slot)) => {
                self.slots[slot].change = Some((id, pattern(id, access.len).into()));
            }
            (Verb::Atomic(atomic), Place::Slot(slot)) => {
                self.slots[slot].change = Some((id, atomic.after().into()));
            }
        }
        self.expect_effects(id);
        if self.dice.percent(2) {
            self.detach(from, offer);
        }
    }

    fn post_access(
        &mut self,
        from: usize,
        window: RemoteWindow,
        access: Access,
        stray: Option<u64>,
        options: Options,
    ) -> Option<usize> {
        let (id, to) = (self.ops.len(), self.offers[access.offer].actor);
        let (mut builder, loan) = match (access.verb, access.place) {
            (Verb::Atomic(atomic), _) => {
                let offset = stray.unwrap_or(access.offset);
                (atomic.start(self.context(from), window, offset), Loan::Nothing)
            }
            (Verb::Write, Place::Slot(slot)) => {
                let ranges = self.ranges(slot, stray);
                let (payload, loan) = self.payload(from, pattern(id, access.len));
                (self.context(from).write(window, ranges, payload), loan)
            }
            (_, Place::Slot(slot)) => {
                let ranges = self.ranges(slot, stray);
                let (buffer, loan) = self.destination(from, access.len);
                (self.context(from).read(window, ranges, buffer), loan)
            }
            (_, Place::Sum { .. }) => unreachable!("only atomics touch a sum"),
        };
        if let Some(index) = access.notify {
            builder = builder.notify(index);
        }
        if let Some(immediate) = access.immediate {
            builder = builder.immediate(immediate);
        }
        let Refused { error, buffer, .. } = match post!(builder, options, id) {
            Ok(request) => {
                let task = Task::Access(access);
                return Some(self.accept((from, to), Some(request), options, loan, task));
            }
            Err(refused) => refused,
        };
        loan.redeem(buffer, |_| {});
        note!(self, "actor {from} cannot post {access}: {error:?}");
        if self.explains_access_error(from, &access, error.kind()) {
            self.saw("bad access, as a refusal");
        } else {
            self.on_refusal(from, to, &error);
        }
        if error.kind() == ErrorKind::NotSent {
            self.detach(from, access.offer);
        }
        None
    }

    /// Whether an access may fail so while its link is sound.
    pub fn explains_access_error(&self, from: usize, access: &Access, kind: ErrorKind) -> bool {
        let to = self.offers[access.offer].actor;
        let (origin, target) = (self.actors[from].machine, self.actors[to].machine);
        match (kind, access.verb) {
            (ErrorKind::Access, _) => access.at_risk || self.actors[to].gone,
            (ErrorKind::NotSent, _) => {
                self.channels.get(&(from, to)).is_some_and(|channel| channel.disconnected)
            }
            (ErrorKind::Unsupported, Verb::Atomic(atomic)) => {
                let reachable = self.world.has_nic_atomics(origin)
                    && self.world.is_all_rc()
                    && !self.shaken[origin][target];
                self.offers[access.offer].nic_domain && !(atomic.suits_a_nic() && reachable)
            }
            _ => false,
        }
    }
}
