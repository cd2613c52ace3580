//! Progress: from the engine's completions to libfabric's entries and counters.

use std::sync::Arc;

use weftline::{Completion, ErrorKind, Kind, Tag};

use super::{Core, Role, State};
use crate::counter::Counter;
use crate::cq::{Entry, Failure};
use crate::errno::Errno;
use crate::sys::*;

/// In the `user` value of an injected message, with its entry's flags. It has no record.
pub(super) const INJECTED: u64 = 1 << 63;

#[inline(always)]
pub(super) fn received(
    entry: Entry,
    source: Option<fi_addr_t>,
    tag: Option<Tag>,
    immediate: Option<u64>,
) -> Entry {
    Entry {
        flags: entry.flags | immediate.map_or(0, |_| FI_REMOTE_CQ_DATA),
        data: immediate.unwrap_or(0),
        tag: tag.map_or(0, |tag| tag.0),
        source,
        ..entry
    }
}

/// Notes how an operation ended. `room` is its buffer's length.
#[inline(always)]
pub(super) fn judge(entry: &mut Entry, result: &weftline::Result<()>, room: usize) {
    if let Err(error) = result {
        let overflow = entry.len.saturating_sub(room);
        entry.failure =
            Some(Box::new(Failure { errno: Errno::of(error), overflow, text: error.to_string() }));
        entry.len -= overflow;
    }
}

impl State {
    #[inline]
    pub fn progress(&mut self) {
        self.rouse();
        self.run = 0;
        let mut ready = match &mut self.core {
            Core::Reliable(context) => context.poll() > 0,
            Core::Datagrams(_) => return self.poll_datagrams(),
            Core::Idle => return,
        };
        if !self.queue.is_empty() {
            self.feed();
            ready = true;
        }
        if ready {
            self.collect();
        }
        if self.unposted.is_some() {
            self.post_array();
        }
    }

    fn collect(&mut self) {
        self.collect_rx();
        self.collect_tx();
    }

    #[inline(always)]
    pub(super) fn collect_rx(&mut self) {
        while let Core::Reliable(context) = &mut self.core
            && self.rx.has_room()
        {
            match context.take_rx() {
                Some(done) if done.kind == Kind::Recv => self.finish(&done),
                Some(done) => self.on_window_news(&done),
                None => return self.windows.closed.clear(),
            }
        }
    }

    #[inline(always)]
    pub(super) fn collect_tx(&mut self) {
        while let Core::Reliable(context) = &mut self.core
            && self.tx.has_room()
            && let Some(done) = context.take_tx()
        {
            self.finish(&done);
        }
    }

    #[inline(always)]
    fn finish(&mut self, done: &Completion) {
        if done.user & INJECTED != 0 {
            let mut entry = Entry { flags: done.user & !INJECTED, ..Entry::default() };
            judge(&mut entry, &done.result, 0);
            return self.report(entry, false);
        }
        let index = done.user as u32 as usize;
        let op = &self.ops[index];
        let (context, flags, buffer, len) = (op.context, op.flags, op.buffer, op.len);
        let mut entry = Entry { context, flags, buffer, len, ..Entry::default() };
        match done.kind {
            Kind::Recv => {
                entry.len = done.len;
                entry = received(entry, self.source(done.source), done.tag, done.immediate);
            }
            Kind::Write => self.accesses[0] += 1,
            Kind::Read => self.accesses[1] += 1,
            Kind::Atomic => self.accesses[2] += 1,
            _ => {}
        }
        match &self.ops[index].role {
            Role::Plain => judge(&mut entry, &done.result, len),
            Role::Discard
                if done.result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Truncated) => {}
            Role::Discard => judge(&mut entry, &done.result, usize::MAX),
            Role::Fetch(result) => judge(&mut entry, &super::atomics::deliver(done, *result), len),
            Role::Array(_) => return self.on_element(index, done),
            Role::Queued(_) => return self.on_packed(index, entry, done),
        }
        let reports = self.ops.remove(index).reports;
        self.report(entry, reports);
    }

    /// The counter for an entry with these flags, of which one is a direction.
    #[inline(always)]
    pub(super) fn counter(&self, flags: u64) -> Option<&Arc<Counter>> {
        self.counters.get((flags / FI_READ).trailing_zeros() as usize)?.as_ref()
    }

    /// A failure is reported whatever was asked.
    #[inline(always)]
    pub(super) fn report(&self, entry: Entry, reports: bool) {
        let half = if entry.flags & super::SENDING != 0 { &self.tx } else { &self.rx };
        if let Some(counter) = self.counter(entry.flags) {
            counter.record(entry.failure.is_none());
        }
        match (&half.cq, &entry.failure) {
            (Some(cq), Some(_)) => cq.push(entry),
            (Some(cq), None) if reports => cq.push(entry),
            (None, Some(failure)) => tracing::warn!("{}", failure.text),
            _ => {}
        }
    }
}

// `counter` finds a direction's place from its bit.
const _: () = {
    let mut place = 0;
    while place < super::COUNTED.len() {
        assert!(super::COUNTED[place] == FI_READ << place);
        place += 1;
    }
};
