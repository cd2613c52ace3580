//! A target's windows: opening them, changing them while they are live, and closing them.
//!
//! Whatever takes something away is a [`Change`]. The terms on offer shrink at once, each origin
//! that holds the old ones is told, and the thing itself goes when all of them have let go.

use std::collections::VecDeque;
use std::sync::Arc;

use weftline_transport::LinkId;
use weftline_verbs::Device;

use super::link::Reply;
use super::receive::UNKEPT;
use super::wire::Frame;
use super::{Protocol, Violation};
use crate::counter::Table;
use crate::mailbox::{Listing, Ticket, lock};
use crate::memory::{Exposed, ExposedCounters};
use crate::peer::BACKGROUND;
use crate::terms::Terms;
use crate::wires::Wires;
use crate::{
    AtomicDomain, Completion, Counter, CounterKind, Error, ErrorKind, Kind, MAX_COUNTERS,
    MAX_REGIONS, Memory, NotifyMethod, Request, Result, Window, WindowKey, WindowOptions,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Loss {
    Window,
    Region { offset: u64 },
    Counters,
}

pub(super) struct Change {
    loss: Loss,
    /// The links whose origins have not let go.
    pub(super) holders: Vec<LinkId>,
    pub(super) request: Option<Request>,
    pub(super) born: u32,
}

impl Change {
    pub(super) fn kind(&self) -> Kind {
        match self.loss {
            Loss::Window => Kind::CloseWindow,
            Loss::Region { .. } => Kind::RemoveRegion,
            Loss::Counters => Kind::ResizeCounters,
        }
    }
}

pub(super) struct Served {
    pub(super) options: WindowOptions,
    /// In order of offset, with those that are being removed.
    pub(super) regions: Vec<Exposed>,
    dynamic: bool,
    pub(super) counters: Arc<Table>,
    /// Each chunk that the NIC adds to, with its first counter's index.
    nic_counters: Vec<(u32, ExposedCounters)>,
    pub(super) accesses: Option<Counter>,
    short_name: u32,
    sleeps: bool,
    pub(super) changes: VecDeque<Change>,
    /// Why a peer that is lost may still write to it.
    haunted: Option<Error>,
}

impl Served {
    fn is_losing(&self, loss: Loss) -> bool {
        self.changes.iter().any(|change| change.loss == loss)
    }

    fn terms(&self) -> Terms {
        let parts = self.regions.iter().map(|region| region.part);
        Terms {
            rights: self.options.rights.0,
            parts: parts
                .filter(|part| !self.is_losing(Loss::Region { offset: part.offset }))
                .collect(),
            dynamic: self.dynamic,
            nic_atomics: self.options.domain == AtomicDomain::Nic,
            events: self.options.events,
            counted: self.accesses.is_some(),
            sleeps: self.sleeps,
            counters: self.counters.len() as u32,
            counts_bytes: self.options.counter_kind == CounterKind::Bytes,
            nic_counters: self
                .nic_counters
                .iter()
                .map(|(first, chunk)| (*first, chunk.native()))
                .collect(),
            short_name: self.short_name.try_into().ok(),
            place: self.place(),
            direct: self.options.direct,
        }
    }

    /// Only memory that was allocated for windows is mapped, and only as a whole window.
    fn place(&self) -> Option<weftline_shm::Place> {
        self.regions.first().filter(|_| !self.dynamic)?.memory().place(true)
    }

    fn resize_counters(&mut self, count: usize, device: Option<&Arc<Device>>) -> Result<()> {
        if count > MAX_COUNTERS {
            return Err(Error::invalid(format!(
                "a window can have {MAX_COUNTERS} counters, not {count}"
            )));
        }
        if let Some(device) = device.filter(|_| self.options.notify_method == NotifyMethod::Nic) {
            for (first, chunk) in self.counters.chunks_for(count).skip(self.nic_counters.len()) {
                self.nic_counters.push((first as u32, ExposedCounters::new(chunk, device)?));
            }
        }
        self.counters.resize(count);
        Ok(())
    }

    fn add_region(&mut self, offset: u64, memory: Memory, wires: &Wires) -> Result<()> {
        let is_nics = self.options.domain == AtomicDomain::Nic;
        let device = if is_nics { wires.device() } else { wires.registrar() };
        let device = device.filter(|_| !self.options.unregistered);
        let region =
            Exposed::new(offset, memory, self.options.rights, self.options.domain, device)?;
        self.regions
            .insert(self.regions.partition_point(|other| other.part.offset < offset), region);
        Ok(())
    }
}

/// Fails, by name, on an option that needs a device with atomics where there is none.
fn check_nic(options: &WindowOptions, device: Option<&Arc<Device>>) -> Result<()> {
    let option = match (options.domain, options.notify_method) {
        (AtomicDomain::Nic, _) => "AtomicDomain::Nic",
        (_, NotifyMethod::Nic) => "NotifyMethod::Nic",
        _ => return Ok(()),
    };
    let obstacle = match device {
        Some(device) if device.has_atomics() => return Ok(()),
        Some(device) => format!("{} has none", device.port().device),
        None => "this context is not on verbs".to_owned(),
    };
    Err(Error::new(
        ErrorKind::Unsupported,
        format!("{option} needs a NIC with atomics, but {obstacle}; use the default"),
    ))
}

impl Protocol {
    /// With no memory the window is dynamic.
    pub(crate) fn open_window(
        &mut self,
        wires: &Wires,
        memory: Option<Memory>,
        options: WindowOptions,
    ) -> Result<Window> {
        self.rx.check_present()?;
        if options.unregistered && options.domain == AtomicDomain::Nic {
            return Err(Error::invalid(
                "a NIC cannot reach an unregistered window; use the Cpu domain",
            ));
        }
        check_nic(&options, wires.device())?;
        if let Some(number) = options.number.filter(|it| self.served.contains_key(it)) {
            let text =
                format!("the context has a window numbered {number}; close it, or use another");
            return Err(Error::invalid(text));
        }
        let counters = Arc::new(Table::new(options.counters.max(options.counters_hint)));
        let accesses = options.count_accesses.then(Counter::new);
        let mut served = Served {
            options,
            regions: Vec::new(),
            dynamic: memory.is_none(),
            counters: Arc::clone(&counters),
            nic_counters: Vec::new(),
            accesses: accesses.clone(),
            short_name: self.short_names.next_index(),
            changes: VecDeque::new(),
            sleeps: self.sleeps,
            haunted: None,
        };
        served.resize_counters(options.counters, wires.device())?;
        if let Some(memory) = &memory {
            served.add_region(0, memory.clone(), wires)?;
        }
        let secret =
            options.number.unwrap_or_else(|| u64::from_le_bytes(self.shared.platform.random()));
        self.short_names.insert(secret);
        lock(&self.desk.windows)
            .insert(secret, Listing { terms: served.terms(), holders: Default::default() });
        self.served.insert(secret, served);
        let background = self.index() == self.shared.settings.context_count();
        let key = WindowKey { secret, context: if background { BACKGROUND } else { self.index } };
        let memory = memory.unwrap_or_else(|| Memory::new(Vec::new()));
        Ok(Window { key, memory, counters, accesses, desk: Arc::clone(&self.desk) })
    }

    fn open(&mut self, key: u64) -> Result<&mut Served> {
        let served = self.served.get_mut(&key).filter(|served| !served.is_losing(Loss::Window));
        served.ok_or_else(|| Error::invalid("the window was closed already"))
    }

    /// Offers a window's present terms to origins.
    fn publish(&self, key: u64) {
        if let Some(listing) = lock(&self.desk.windows).get_mut(&key) {
            listing.terms = self.served[&key].terms();
        }
    }

    pub(crate) fn add_region(
        &mut self,
        wires: &Wires,
        key: u64,
        offset: u64,
        memory: Memory,
    ) -> Result<()> {
        let (served, len) = (self.open(key)?, memory.len() as u64);
        let end = offset.checked_add(len).filter(|_| len > 0);
        let overlaps = |region: &Exposed| {
            Some(region.part.offset) < end && offset < region.part.offset + region.part.len
        };
        let obstacle = match served.regions.iter().find(|region| overlaps(region)) {
            _ if !served.dynamic => "the window is not dynamic".to_owned(),
            _ if end.is_none() => "it is empty, or ends past 2^64".to_owned(),
            _ if served.regions.len() == MAX_REGIONS => {
                format!("the window has {MAX_REGIONS} already")
            }
            Some(other) => format!("it overlaps the one at {}", other.part.offset),
            None => {
                return served.add_region(offset, memory, wires).map(|()| self.publish(key));
            }
        };
        Err(Error::invalid(format!(
            "cannot add a region of {len} bytes at offset {offset}: {obstacle}"
        )))
    }

    pub(crate) fn remove_region(
        &mut self,
        wires: &mut Wires,
        key: u64,
        offset: u64,
    ) -> Result<Request> {
        self.rx.check_room()?;
        let (served, loss) = (self.open(key)?, Loss::Region { offset });
        if !served.dynamic
            || served.is_losing(loss)
            || served.regions.iter().all(|region| region.part.offset != offset)
        {
            return Err(Error::invalid(format!(
                "no region was added to the window at offset {offset}"
            )));
        }
        Ok(self.request_change(wires, key, loss))
    }

    pub(crate) fn resize_counters(
        &mut self,
        wires: &mut Wires,
        key: u64,
        count: usize,
    ) -> Result<Request> {
        self.rx.check_room()?;
        let served = self.open(key)?;
        let (before, user) = (served.counters.len(), served.options.user);
        // A late notification for a counter that went could land on its successor.
        if count > before && served.is_losing(Loss::Counters) {
            return Err(Error::invalid(
                "the window's counters are being lowered; wait for that to complete",
            ));
        }
        served.resize_counters(count, wires.device())?;
        if count < before {
            return Ok(self.request_change(wires, key, Loss::Counters));
        }
        self.publish(key);
        let request = self.rx_request();
        self.rx.push(Completion::new(request, user, Kind::ResizeCounters, Ok(())));
        Ok(request)
    }

    pub(crate) fn close_window(&mut self, wires: &mut Wires, key: u64) -> Result<Request> {
        self.rx.check_room()?;
        self.open(key)?;
        Ok(self.request_change(wires, key, Loss::Window))
    }

    /// A later window may have the same number, and is told apart by its counters.
    pub(super) fn on_window_dropped(&mut self, wires: &mut Wires, key: u64, counters: &Arc<Table>) {
        let is_same = self.served.get(&key).is_some_and(|it| Arc::ptr_eq(&it.counters, counters));
        if is_same && self.open(key).is_ok() {
            self.begin_change(wires, key, Loss::Window, None);
        }
    }

    fn rx_request(&mut self) -> Request {
        self.rx.reserve();
        Request::new(UNKEPT, self.next_serial())
    }

    fn request_change(&mut self, wires: &mut Wires, key: u64, loss: Loss) -> Request {
        let request = self.rx_request();
        self.begin_change(wires, key, loss, Some(request));
        self.send_listed(wires, false);
        request
    }

    fn begin_change(&mut self, wires: &mut Wires, key: u64, loss: Loss, request: Option<Request>) {
        // No link has this name. It holds the change open until its real holders are known.
        let (unknown, born) = (LinkId::MAX, self.stamp());
        let served = self.served.get_mut(&key).expect("the window is open");
        served.changes.push_back(Change { loss, holders: vec![unknown], request, born });
        self.publish(key);
        let mut listings = lock(&self.desk.windows);
        let tickets = listings.get(&key).map(|listing| listing.holders.clone()).unwrap_or_default();
        if loss == Loss::Window {
            listings.remove(&key);
        }
        drop(listings);
        // A holder's link can still be in the mailbox.
        if tickets.iter().any(|ticket| !self.tickets.contains_key(ticket)) {
            self.read_mail(wires);
        }
        let holders: Vec<_> =
            tickets.iter().filter_map(|ticket| self.tickets.get(ticket).copied()).collect();
        holders.iter().for_each(|&id| {
            self.owe(id, Reply::Frame(Frame::Revoke { key, closed: loss == Loss::Window }))
        });
        let changes = &mut self.served.get_mut(&key).expect("the change holds it").changes;
        changes
            .iter_mut()
            .find(|change| change.holders == [unknown])
            .expect("it is waiting")
            .holders = holders;
        self.finish_changes(key);
    }

    /// The origin on a link has answered its oldest revocation.
    pub(super) fn on_released(&mut self, id: LinkId, key: u64) -> Result<(), Violation> {
        let Some(served) = self.served.get_mut(&key) else { return Ok(()) };
        let mut changes = served.changes.iter_mut();
        let Some(change) = changes.find(|change| change.holders.contains(&id)) else {
            return Ok(());
        };
        // A handle that was attached since has the new terms, and may be writing under them.
        let takes = |at: u64| match change.loss {
            Loss::Window => true,
            Loss::Region { offset } => served
                .regions
                .iter()
                .any(|region| region.part.offset == offset && region.part.holds(at, 1)),
            Loss::Counters => false,
        };
        if self.links[id].landings.iter().any(|it| it.place.key == key && takes(it.place.offset)) {
            return Err("the release of memory that it is still writing");
        }
        change.holders.retain(|&holder| holder != id);
        self.finish_changes(key);
        Ok(())
    }

    pub(crate) fn on_still_inside(&mut self, id: LinkId) {
        let (link, listings) = (&self.links[id], lock(&self.desk.windows));
        let text = format!(
            "{} was lost while stopped in an access, which it may yet finish; do not use the window's memory again",
            link.peer_name
        );
        for (key, served) in self.served.iter_mut().filter(|(_, served)| served.place().is_some()) {
            let is_listed = listings
                .get(key)
                .zip(link.ticket)
                .is_some_and(|(it, ticket)| it.holders.contains(&ticket));
            if is_listed || served.changes.iter().any(|change| change.holders.contains(&id)) {
                served.haunted = Some(Error::new(ErrorKind::OutcomeUnknown, &text));
            }
        }
    }

    /// A link is gone, and with it its origin's hold on every window.
    pub(super) fn release_windows(&mut self, id: LinkId, ticket: Ticket) {
        lock(&self.desk.windows)
            .values_mut()
            .for_each(|listing| _ = listing.holders.remove(&ticket));
        let mut keys = Vec::new();
        for (&key, served) in
            self.served.iter_mut().filter(|(_, served)| !served.changes.is_empty())
        {
            served
                .changes
                .iter_mut()
                .for_each(|change| change.holders.retain(|&holder| holder != id));
            keys.push(key);
        }
        keys.sort_unstable();
        keys.into_iter().for_each(|key| self.finish_changes(key));
    }

    /// Carries out, in order, the changes that nobody holds up.
    fn finish_changes(&mut self, key: u64) {
        while let Some(served) = self
            .served
            .get_mut(&key)
            .filter(|it| it.changes.front().is_some_and(|next| next.holders.is_empty()))
        {
            let (change, user) =
                (served.changes.pop_front().expect("there is one"), served.options.user);
            let result =
                served.haunted.take_if(|_| change.loss == Loss::Window).map_or(Ok(()), Err);
            match change.loss {
                Loss::Counters => {}
                Loss::Region { offset } => {
                    served.regions.retain(|region| region.part.offset != offset)
                }
                Loss::Window => {
                    self.short_names.remove(served.short_name);
                    self.served.remove(&key);
                }
            }
            if let Some(request) = change.request {
                self.rx.push(Completion::new(request, user, change.kind(), result));
            }
        }
    }
}
