//! The target's side of RMA: a lane's window for each region, and what happens at it.

use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use weftline::{Completion, Kind, Request, Window};

use super::completions::received;
use super::{Core, State};
use crate::counter::Counter;
use crate::cq::Entry;
use crate::errno::{Errno, Outcome};
use crate::region::Region;
use crate::sys::*;

struct Served {
    window: Window,
    region: Arc<Region>,
    closing: Option<Request>,
}

#[derive(Default)]
pub(super) struct Windows {
    /// By their regions' serial numbers.
    served: HashMap<usize, Served>,
    /// The counters of closed regions, whose last events may still be in the engine.
    pub(super) closed: HashMap<usize, Weak<Counter>>,
    /// The regions' counters, each once. Their sleepers arm every lane.
    watchers: Vec<Weak<Counter>>,
    /// The closes and resizes that have not completed.
    changes: HashSet<Request>,
}

impl Windows {
    pub(super) fn stir_watchers(&self) {
        self.watchers.iter().filter_map(Weak::upgrade).for_each(|it| it.waiter.stir());
    }
}

impl State {
    pub fn serve(&mut self, region: &Arc<Region>) -> Outcome {
        self.rouse();
        region.counter.get().inspect(|counter| self.add_watcher(counter));
        let Core::Reliable(context) = &mut self.core else { return Ok(()) };
        if region.is_useful_locally() {
            self.described.insert(region.serial, region.memory.clone());
            if region.access & (FI_SEND | FI_RECV | FI_READ | FI_WRITE) != 0
                && let Err(error) = context.register(&region.memory)
            {
                tracing::info!("each long operation registers its own part of a region: {error}");
            }
        }
        if let Some(rights) = region.rights_under(self.caps) {
            let window = region.open_window(context, rights, self.caps & FI_RMA_EVENT != 0)?;
            let served = Served { window, region: Arc::clone(region), closing: None };
            self.windows.served.insert(region.serial, served);
        }
        Ok(())
    }

    pub fn add_watcher(&mut self, counter: &Arc<Counter>) {
        let new = Arc::downgrade(counter);
        self.windows.watchers.retain(|old| old.strong_count() > 0 && !old.ptr_eq(&new));
        self.windows.watchers.push(new);
    }

    pub fn close_region(&mut self, serial: usize) -> Outcome<Option<Request>> {
        self.rouse();
        self.described.remove(&serial);
        let Some(served) = self.windows.served.get_mut(&serial) else { return Ok(None) };
        if served.closing.is_none() {
            served.closing = Some(self.core.context()?.close_window(&served.window)?);
            self.windows.changes.extend(served.closing);
        }
        Ok(served.closing)
    }

    pub fn resize_counters(&mut self, serial: usize, count: usize) -> Outcome<Option<Request>> {
        self.rouse();
        let Some(served) = self.windows.served.get(&serial) else { return Ok(None) };
        let request = self.core.context()?.resize_counters(&served.window, count)?;
        self.windows.changes.insert(request);
        Ok(Some(request))
    }

    /// For a visitor, who polls meanwhile.
    pub fn has_changed(&mut self, request: Request) -> bool {
        self.rouse();
        if let Core::Reliable(context) = &mut self.core {
            context.poll();
            context.take_request(request).inspect(|done| self.on_window_news(done));
        }
        !self.windows.changes.contains(&request)
    }

    pub fn notifications(&self, serial: usize, index: usize) -> Outcome<weftline::Counter> {
        match self.windows.served.get(&serial) {
            Some(served) => Ok(served.window.counter(index)?),
            None => Errno::INVALID.because("this endpoint or context does not serve that region"),
        }
    }

    fn on_changed(&mut self, done: &Completion) {
        self.windows.changes.remove(&done.request);
        if done.kind == Kind::CloseWindow
            && let Some(Served { region, .. }) = self.windows.served.remove(&(done.user as usize))
            && let Some(counter) = region.counter.get()
        {
            self.windows.closed.insert(region.serial, Arc::downgrade(counter));
        }
    }

    pub(super) fn on_window_news(&mut self, done: &Completion) {
        let flags = match done.kind {
            Kind::RemoteWrite => FI_RMA | FI_REMOTE_WRITE,
            Kind::RemoteRead => FI_RMA | FI_REMOTE_READ,
            Kind::RemoteAtomic if done.is_remote_fetch() => FI_ATOMIC | FI_REMOTE_READ,
            Kind::RemoteAtomic => FI_ATOMIC | FI_REMOTE_WRITE,
            _ => return self.on_changed(done),
        };
        let (serial, closed) = (done.user as usize, &self.windows.closed);
        let revived = closed.get(&serial).and_then(Weak::upgrade);
        let served = self.windows.served.get(&serial);
        let own = served.and_then(|it| it.region.counter.get()).or(revived.as_ref());
        own.filter(|_| done.kind != Kind::RemoteRead).inspect(|counter| counter.record(true));
        // A program that counts accesses may never read its queue, and a full one would stop the count.
        let is_counted = own.is_some()
            || closed.contains_key(&serial)
            || self.counter(FI_REMOTE_READ).or(self.counter(FI_REMOTE_WRITE)).is_some();
        let reports = done.immediate.is_some() || (!is_counted && self.rx.reports(self.rx.flags));
        let entry = Entry { flags, len: done.len, ..Entry::default() };
        let entry = received(entry, self.source(done.source), None, done.immediate);
        self.report(entry, reports);
    }
}
