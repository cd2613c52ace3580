//! The target's side of RMA: a lane's window for each region, and what happens at it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use weftline::{Completion, Kind, Request, Window};

use super::completions::received;
use super::{Core, State};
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
    served: HashMap<u64, Served>,
    /// The closes and resizes that have not completed.
    changes: HashSet<Request>,
}

impl State {
    pub fn serve(&mut self, region: &Arc<Region>) -> Outcome {
        let Core::Reliable(context) = &mut self.core else { return Ok(()) };
        let is_local = region.access & (FI_SEND | FI_RECV | FI_READ | FI_WRITE) != 0;
        if is_local
            && !region.is_vast()
            && let Err(error) = context.register(&region.memory)
        {
            tracing::info!("each long operation registers its own part of a region: {error}");
        }
        if let Some(rights) = region.rights_under(self.caps) {
            let window = region.open_window(context, rights, self.caps & FI_RMA_EVENT != 0)?;
            let served = Served { window, region: Arc::clone(region), closing: None };
            self.windows.served.insert(region.key, served);
        }
        Ok(())
    }

    pub fn close_window(&mut self, key: u64) -> Outcome<Option<Request>> {
        self.rouse();
        let Some(served) = self.windows.served.get_mut(&key) else { return Ok(None) };
        if served.closing.is_none() {
            served.closing = Some(self.core.context()?.close_window(&served.window)?);
            self.windows.changes.extend(served.closing);
        }
        Ok(served.closing)
    }

    pub fn resize_counters(&mut self, key: u64, count: usize) -> Outcome<Option<Request>> {
        self.rouse();
        let Some(served) = self.windows.served.get(&key) else { return Ok(None) };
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

    pub fn notifications(&self, key: u64, index: usize) -> Outcome<weftline::Counter> {
        match self.windows.served.get(&key) {
            Some(served) => Ok(served.window.counter(index)?),
            None => Errno::INVALID.because("this endpoint or context does not serve that region"),
        }
    }

    pub(super) fn on_window_news(&mut self, done: &Completion) {
        let flags = match done.kind {
            Kind::RemoteWrite => FI_RMA | FI_REMOTE_WRITE,
            Kind::RemoteRead => FI_RMA | FI_REMOTE_READ,
            Kind::RemoteAtomic => FI_ATOMIC | FI_REMOTE_WRITE,
            kind => {
                self.windows.changes.remove(&done.request);
                if kind == Kind::CloseWindow {
                    self.windows.served.remove(&done.user);
                }
                return;
            }
        };
        let region = self.windows.served.get(&done.user).map(|served| &served.region);
        let own = region.and_then(|it| it.counter.get()).filter(|_| flags & FI_REMOTE_WRITE != 0);
        own.inspect(|counter| counter.record(true));
        // Where no counter would show the event, an entry does.
        let reports = done.immediate.is_some() || (own.is_none() && self.counter(flags).is_none());
        let entry = Entry { flags, len: done.len, ..Entry::default() };
        self.report(received(entry, &self.peers, done.source, None, done.immediate), reports);
    }
}
