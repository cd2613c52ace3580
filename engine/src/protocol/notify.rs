//! What a target does when an access is done: its counters, and its events.

use weftline_transport::LinkId;

use super::receive::ENDED;
use super::wire::{Note, Touch};
use super::{Protocol, Violation, credit};
use crate::{Completion, CounterKind, Kind, Request, Rights};

impl Protocol {
    /// The access's bytes must be in place, so that the count's release publishes them.
    #[inline]
    pub(super) fn on_note(&mut self, id: LinkId, key: u64, note: Note) -> Result<(), Violation> {
        let served = self.served.get(&key).ok_or("a notification for no window")?;
        let (kind, right) = match note.touch {
            Touch::Write => (Kind::RemoteWrite, Rights::WRITE),
            Touch::Read => (Kind::RemoteRead, Rights::READ),
            Touch::Atomic | Touch::Fetch => (Kind::RemoteAtomic, Rights::ATOMIC),
        };
        if !served.options.rights.contains(right) || isize::try_from(note.len).is_err() {
            return Err("a notification of an access that cannot have happened");
        }
        if let Some(index) = note.counter {
            let amount =
                if served.options.counter_kind == CounterKind::Bytes { note.len } else { 1 };
            served
                .counters
                .cell(index as usize)
                .ok_or("a notification for no counter")?
                .add(amount);
        }
        if let Some(accesses) = &served.accesses {
            accesses.cell().add(1);
        }
        let Some(event) = note.event else { return Ok(()) };
        self.check_credit(id, credit::EVENT)?;

        self.rx.push(Completion {
            len: note.len as usize,
            source: Some(self.links[id].target),
            immediate: event.immediate,
            word: event.offset,
            has_fetched: note.touch == Touch::Fetch,
            ..Completion::new(Request::new(ENDED, 0), served.options.user, kind, Ok(()))
        });
        self.event_links.push_back(Some(id));
        self.charge(id, credit::EVENT, true);
        Ok(())
    }

    /// A native write has landed, whose word has a window's short name and a counter's index.
    #[inline]
    pub(crate) fn on_notified(&mut self, id: LinkId, word: u32, len: usize) {
        let note = Note {
            touch: Touch::Write,
            len: len as u64,
            counter: Some(word & 0xffff),
            event: None,
        };
        self.count_frame(id, |this| {
            let key = *this.short_names.get(word >> 16).ok_or("a notification for no window")?;
            this.on_note(id, key, note)
        });
    }

    /// The rx half's oldest completion. An event holds credit until it is taken.
    #[inline(always)]
    pub(crate) fn take_rx(&mut self) -> Option<Completion> {
        if self.rx.next_is_event() {
            self.forget_event();
        }
        self.rx.take()
    }

    #[inline(never)]
    fn forget_event(&mut self) {
        self.rx.expect_event();
        let link = self.event_links.pop_front().expect("each event has an entry");
        self.discharge(link, credit::EVENT);
    }
}
