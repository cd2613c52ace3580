//! The program's windows, at their targets: opening, changing and closing them.

use weftline::{
    AtomicDomain, CounterKind, ErrorKind, Kind, Memory, NotifyMethod, Request, Result, Rights,
    Window, WindowKey, WindowOptions,
};

use crate::accesses::Access;
use crate::chores::Errand;
use crate::counts::Tally;
use crate::model::{Run, State, Task, note};
use crate::slots::{REGION_LEN, Region};

/// The most that a window gets here. It is more than the engine's first chunk holds.
pub const COUNTERS: usize = 10;

/// A window, and what it was opened with.
pub struct Offer {
    pub actor: usize,
    window: Option<Window>,
    pub key: WindowKey,
    pub rights: Rights,
    dynamic: bool,
    pub events: bool,
    pub counts_bytes: bool,
    pub nic_domain: bool,
    /// How many counters it has now, and the tally of the first. The others follow, and after
    /// `COUNTERS` of them that of its accesses.
    pub counters: usize,
    pub first_tally: usize,
    pub counts_accesses: bool,
    pub regions: Vec<usize>,
    pub closed: bool,
}

impl Run {
    pub fn open_window(&mut self, actor: usize) -> Option<usize> {
        let (id, machine, dice) = (self.offers.len(), self.actors[actor].machine, &mut self.dice);
        let some = [Rights::READ, Rights::WRITE, Rights::READ | Rights::WRITE, Rights::ATOMIC];
        let rights = if dice.percent(85) { Rights::ALL } else { dice.pick(&some) };
        let by_nic = if self.world.has_port(machine) { 35 } else { 2 };
        let [dynamic, events, counts_bytes, counts_accesses, nic_domain, nic_notify] =
            [30, 25, 35, 20, by_nic, by_nic].map(|chance| dice.percent(chance));
        let counters = dice.pick(&[1, 3, 6, COUNTERS]);
        let mut options = WindowOptions::new(rights)
            .user(id as u64 + 1)
            .counters(counters)
            .counter_kind(if counts_bytes { CounterKind::Bytes } else { CounterKind::Accesses })
            .notify_method(if nic_notify { NotifyMethod::Nic } else { NotifyMethod::Poll })
            .atomics(if nic_domain { AtomicDomain::Nic } else { AtomicDomain::Cpu });
        options = if events { options.events() } else { options };
        options = if counts_accesses { options.count_accesses() } else { options };
        let opened = match dynamic {
            true => self.context(actor).dynamic_window(options),
            false => self.context(actor).window(&Memory::new(vec![0; REGION_LEN]), options),
        };
        note!(self, "actor {actor} opens window {id}, dynamic: {dynamic}, {options:?}: {opened:?}");
        let sure = self.world.has_nic_atomics(machine) && !self.shaken[machine][machine];
        let window = opened.inspect_err(|error| {
            let explained = error.kind() == ErrorKind::Unsupported && (nic_domain || nic_notify);
            assert!(explained && !sure, "nothing explains that a window is refused: {error:?}");
        });
        let (window, first_tally) = (window.ok()?, self.tallies.len());
        let handles = (0..COUNTERS).map(|index| window.counter(index).ok());
        self.tallies.extend(handles.chain([window.accesses().cloned()]).map(Tally::new));
        let (key, memory) = (window.key(), window.memory().clone());
        self.offers.push(Offer {
            actor,
            window: Some(window),
            key,
            rights,
            dynamic,
            events,
            counts_bytes,
            nic_domain,
            counters,
            first_tally,
            counts_accesses,
            regions: Vec::new(),
            closed: false,
        });
        if nic_notify {
            self.saw("notification by the NIC");
        }
        match dynamic {
            true => self.add_region(id),
            false => self.record_region(id, 0, memory),
        }
        Some(id)
    }

    fn record_region(&mut self, offer: usize, offset: u64, memory: Memory) {
        self.offers[offer].regions.push(self.regions.len());
        self.regions.push(Region::new(offer, offset, memory));
    }

    fn add_region(&mut self, id: usize) {
        let Offer { actor, window, regions, .. } = &self.offers[id];
        let (offset, memory) = ((regions.len() as u64 + 1) << 20, Memory::new(vec![0; REGION_LEN]));
        let context = self.actors[*actor].context.as_mut().unwrap();
        context.add_region(window.as_ref().unwrap(), offset, &memory).unwrap();
        note!(self, "window {id} gets region {}", self.regions.len());
        self.record_region(id, offset, memory);
    }

    /// Adds to one of the actor's windows, or takes from it.
    pub fn change_window(&mut self, actor: usize) {
        let offers = &self.offers;
        let own = |id: usize| offers[id].actor == actor && offers[id].window.is_some();
        let Some(id) = self.dice.find(offers.len(), own) else { return };
        match self.dice.below(10) {
            0..=1 if self.offers[id].dynamic => self.add_region(id),
            2..=4 if self.offers[id].dynamic => self.remove_region(id),
            0..=5 => self.resize_counters(id),
            6 => self.reset_counter(id),
            7 => {
                note!(self, "window {id} is dropped");
                self.saw("dropped window");
                self.withdraw(id);
            }
            _ => {
                let context = self.actors[actor].context.as_mut().unwrap();
                let posted = context.close_window(self.offers[id].window.as_ref().unwrap());
                if self.record_change(id, posted, Errand::CloseWindow(id)) {
                    self.withdraw(id);
                }
            }
        }
    }

    fn record_change(&mut self, id: usize, posted: Result<Request>, errand: Errand) -> bool {
        match posted {
            Ok(request) => self.add_chore(self.offers[id].actor, request, errand),
            Err(ref error) => assert_eq!(error.kind(), ErrorKind::Full, "{errand:?}: {error}"),
        }
        posted.is_ok()
    }

    /// Lets the accesses that have not ended, and that pass `test`, be refused by their window.
    fn endanger(&mut self, test: impl Fn(&Access) -> bool) {
        for op in self.ops.iter_mut().filter(|op| op.state == State::Pending) {
            if let Task::Access(access) = &mut op.task {
                access.at_risk |= test(access);
            }
        }
    }

    fn withdraw(&mut self, id: usize) {
        self.offers[id].window = None;
        self.offers[id].regions.iter().for_each(|&region| self.regions[region].leaving = true);
        self.endanger(|access| access.offer == id);
    }

    fn remove_region(&mut self, id: usize) {
        let offer = &self.offers[id];
        let region = self.dice.pick(&offer.regions);
        if self.regions[region].leaving {
            return self.add_region(id);
        }
        let context = self.actors[offer.actor].context.as_mut().unwrap();
        let posted =
            context.remove_region(offer.window.as_ref().unwrap(), self.regions[region].offset);
        if self.record_change(id, posted, Errand::RemoveRegion(region)) {
            self.regions[region].leaving = true;
            self.endanger(|access| access.region == region);
        }
    }

    fn resize_counters(&mut self, id: usize) {
        let (offer, count) = (&self.offers[id], self.dice.between(0, COUNTERS));
        let (window, before) = (offer.window.as_ref().unwrap(), offer.counters);
        let resizing = |errand| matches!(errand, Errand::ResizeCounters(other) if other == id);
        if count > before && self.chores.iter().any(|it| it.is_pending() && resizing(it.errand)) {
            return;
        }
        let tallies = &mut self.tallies[offer.first_tally..][..COUNTERS];
        let totals: Vec<_> = tallies.iter().map(Tally::total).collect();
        let context = self.actors[offer.actor].context.as_mut().unwrap();
        let posted = context.resize_counters(window, count);
        for index in (before..count).filter(|_| posted.is_ok()) {
            tallies[index].renew(window.counter(index).unwrap(), totals[index]);
        }
        if self.record_change(id, posted, Errand::ResizeCounters(id)) {
            note!(self, "window {id} goes from {before} counters to {count}");
            self.offers[id].counters = count;
            self.endanger(|it| it.offer == id && it.notify.is_some_and(|index| index >= count));
        }
    }

    fn reset_counter(&mut self, id: usize) {
        let tally = self.offers[id].first_tally + self.dice.below(3);
        self.tallies[tally].reset();
        self.saw("counter reset");
    }

    /// Nothing may touch a window from now on.
    pub fn seal_window(&mut self, id: usize) {
        let offer = &mut self.offers[id];
        (offer.window, offer.closed) = (None, true);
        offer.regions.iter().for_each(|&region| self.regions[region].seal());
        self.tallies[offer.first_tally..][..=COUNTERS].iter_mut().for_each(Tally::seal);
    }

    pub fn on_window_changed(&mut self, errand: Errand, kind: Kind, user: u64) {
        let (expected, offer, what) = match errand {
            Errand::CloseWindow(id) => {
                self.seal_window(id);
                (Kind::CloseWindow, id, "window closed")
            }
            Errand::RemoveRegion(region) => {
                self.regions[region].seal();
                (Kind::RemoveRegion, self.regions[region].offer, "region removed")
            }
            Errand::ResizeCounters(id) => (Kind::ResizeCounters, id, "counters resized"),
            _ => unreachable!("{errand:?} is not about a window"),
        };
        assert_eq!((kind, user), (expected, offer as u64 + 1), "the completion of {errand:?}");
        self.saw(what);
    }
}
