//! The origin of reads and writes.
//!
//! A NIC answers a bad access by killing the queue pair, so the origin trades a key for the window's
//! terms first, and checks every access against them. When the target revokes a window, the origin
//! lets its started accesses finish and then says that it has let go.

use weftline_transport::{Action, LinkId, Remote};

use super::link::{Intake, Reply, State};
use super::operation::{Awaits, Options, Task, name};
use super::outgoing::Step;
use super::wire::{Frame, Place};
use super::{Protocol, Violation};
use crate::mailbox::Command;
use crate::window::Terms;
use crate::wires::Wires;
use crate::{
    EAGER_LIMIT, Error, ErrorKind, Level, Payload, Refused, RemoteWindow, Request, Result, Rights,
    Target, WindowInfo,
};

const MOST_ATTACHED: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Direction {
    #[inline]
    fn right(self) -> Rights {
        if self == Self::Read { Rights::READ } else { Rights::WRITE }
    }
}

/// A peer's window.
pub(super) struct Attached {
    serial: u32,
    /// `None` once the link is gone.
    link: Option<LinkId>,
    key: u64,
    /// `None` while the key is being traded.
    terms: Result<Option<Terms>>,
    /// The operations on it that have not ended.
    users: usize,
    detached: bool,
    /// The target is waiting to hear that we have let go.
    revoked: bool,
}

impl Protocol {
    pub(crate) fn attach(&mut self, target: Target, key: u64) -> Result<RemoteWindow> {
        self.tx.check_present()?;
        if self.remote_windows.len() == MOST_ATTACHED {
            return Err(Error::resources(format!(
                "{MOST_ATTACHED} windows are attached; detach some"
            )));
        }
        let (id, serial) = (self.link_for(target)?, self.next_serial());
        let (link, terms) = (Some(id), Ok(None));
        let window =
            Attached { serial, link, key, terms, users: 0, detached: false, revoked: false };
        let index = self.remote_windows.insert(window);
        self.trade(index);
        Ok(RemoteWindow { index, serial })
    }

    /// Asks for a window's terms, if its link is up.
    fn trade(&self, index: u32) {
        let window = &self.remote_windows[index];
        let link = window.link.map(|id| &self.links[id]).filter(|link| link.state == State::Up);
        if let Some(ticket) = link.and_then(|link| link.ticket) {
            let handle = name(index, window.serial);
            self.shared.commands.send(Command::Trade { ticket, handle, key: window.key });
        }
    }

    /// The windows that waited for link `from` now have link `to`, which may be the same one.
    pub(super) fn trade_windows(&mut self, from: LinkId, to: LinkId) {
        for index in self.remote_windows.select(|window| window.link == Some(from)) {
            self.remote_windows[index].link = Some(to);
            self.trade(index);
        }
    }

    pub(super) fn on_traded(&mut self, handle: u64, terms: Option<Terms>) {
        let window = self.remote_windows.get_mut(handle as u32);
        let Some(window @ Attached { terms: Ok(None), link: Some(_), .. }) =
            window.filter(|window| window.serial == (handle >> 32) as u32)
        else {
            return;
        };
        let id = window.link.expect("it was just matched");
        window.terms = terms.map(Some).ok_or_else(|| {
            let name = &self.links[id].peer_name;
            Error::new(
                ErrorKind::Access,
                format!("{name} has no window with that key; ask it for a new one"),
            )
        });
        self.list(id);
    }

    #[inline]
    fn attached(&self, handle: RemoteWindow) -> Result<&Attached> {
        let window = self.remote_windows.get(handle.index);
        window.filter(|window| window.serial == handle.serial && !window.detached).ok_or_else(
            || Error::invalid("the window's handle was detached, or is another context's"),
        )
    }

    pub(crate) fn window_info(&self, handle: RemoteWindow) -> Result<Option<WindowInfo>> {
        let terms = self.attached(handle)?.terms.clone()?;
        Ok(terms.map(|terms| WindowInfo { len: terms.len, rights: Rights(terms.rights) }))
    }

    pub(crate) fn detach(&mut self, handle: RemoteWindow) -> Result<()> {
        self.attached(handle)?;
        self.remote_windows[handle.index].detached = true;
        self.tidy_window(handle.index);
        Ok(())
    }

    #[inline]
    pub(super) fn leave_window(&mut self, index: u32) {
        let window = &mut self.remote_windows[index];
        window.users -= 1;
        if window.revoked || window.detached {
            self.tidy_window(index);
        }
    }

    /// Does what was waiting for a window's last operation to end.
    #[cold]
    fn tidy_window(&mut self, index: u32) {
        let window = &mut self.remote_windows[index];
        if window.users > 0 {
            return;
        }
        let (link, key, revoked) = (window.link, window.key, std::mem::take(&mut window.revoked));
        if window.detached {
            self.remote_windows.remove(index);
        }
        if let Some(id) = link.filter(|_| revoked) {
            self.release_if_unused(id, key);
        }
    }

    fn release_if_unused(&mut self, id: LinkId, key: u64) {
        let in_use =
            |window: &Attached| window.revoked && window.link == Some(id) && window.key == key;
        if !self.remote_windows.iter().any(|(_, window)| in_use(window)) {
            self.owe(id, Reply::Frame(Frame::Released { key }));
        }
    }

    pub(super) fn on_revoke(&mut self, id: LinkId, key: u64) -> Result<(), Violation> {
        let text = format!("{} has closed the window", self.links[id].peer_name);
        let closed = Error::new(ErrorKind::Access, text);
        for index in
            self.remote_windows.select(|window| window.link == Some(id) && window.key == key)
        {
            let window = &mut self.remote_windows[index];
            (window.terms, window.revoked) = (Err(closed.clone()), window.users > 0);
        }
        self.release_if_unused(id, key);
        self.hurry(id);
        self.check_owed(id)
    }

    /// A link is ending, so its windows take no more operations.
    pub(super) fn lose_windows(&mut self, id: LinkId, error: &Error) {
        for index in self.remote_windows.select(|window| window.link == Some(id)) {
            let window = &mut self.remote_windows[index];
            (window.link, window.terms) = (None, Err(error.clone()));
        }
    }

    #[inline]
    pub(crate) fn access(
        &mut self,
        wires: &mut Wires,
        direction: Direction,
        handle: RemoteWindow,
        offset: u64,
        payload: Payload,
        options: Options,
    ) -> Result<Request, Refused> {
        let admitted = self.check_tx_room().and_then(|()| {
            let window = self.attached(handle)?;
            if let Some(terms) = window.terms.as_ref().map_err(Error::clone)? {
                terms.allow(direction.right(), offset, payload.bytes().len() as u64)?;
            }
            Ok(window.link.expect("a window without a link has failed"))
        });
        let id = match admitted {
            Ok(id) => id,
            Err(error) => return Err(Refused { error, buffer: payload.into_buffer() }),
        };
        self.remote_windows[handle.index].users += 1;
        let task = Task::Access { direction, window: handle.index, offset };
        let request = self.accept(id, task, payload, options);
        self.launch(wires, id, request.index, options.batch);
        Ok(request)
    }

    #[inline]
    pub(super) fn start_access(
        &mut self,
        wires: &mut Wires,
        index: u32,
        direction: Direction,
        window: u32,
        offset: u64,
    ) -> Step {
        let (op, window) = (&mut self.ops[index], &self.remote_windows[window]);
        let (link, len) = (&mut self.links[op.link], op.len);
        let allowed = match &window.terms {
            Ok(None) => return Step::Later,
            Ok(Some(terms)) => {
                terms.allow(direction.right(), offset, len as u64).map(|()| terms.native)
            }
            Err(error) => Err(error.clone()),
        };
        let (address, key) = match allowed {
            Ok(native) if len > 0 => native,
            ended => {
                self.end(index, ended.map(drop));
                return Step::Taken;
            }
        };
        if !wires.can_lend(link.wire) {
            return Step::NoRoom;
        }
        if link.wire.is_native() {
            let remote = Remote { address, key }.offset(offset);
            let action = if direction == Direction::Read {
                Action::Read(remote)
            } else {
                Action::Write(remote)
            };
            self.lend_op(wires, index, action, len, Awaits::Nothing);
            return Step::Taken;
        }
        let (place, name) = (Place { key: window.key, offset }, name(index, op.serial));
        let frame = match direction {
            Direction::Read => Frame::Read { op: name, place, len: len as u64 },
            Direction::Write if len > EAGER_LIMIT => {
                Frame::WriteBulk { op: name, place, len: len as u64 }
            }
            Direction::Write => Frame::Write { place, ack: op.options.level > Level::Inject },
        };
        let bytes = if let Frame::Write { .. } = frame { op.payload.bytes() } else { &[] };
        let Some(space) = link.write(wires, frame, bytes.len(), false) else { return Step::NoRoom };
        space.copy_from_slice(bytes);
        match frame {
            Frame::Read { .. } => op.awaits = Awaits::Data,
            Frame::WriteBulk { .. } => self.lend_op(wires, index, Action::Push, len, Awaits::Done),
            _ => self.framed(index),
        }
        Step::Taken
    }

    pub(super) fn on_read_data(
        &mut self,
        id: LinkId,
        name: u64,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let index = self.named_op(id, name, &[Awaits::Data])?;
        let space = self.ops[index].payload.bytes_mut();
        if space.len() != bytes.len() {
            return Err("an answer of the wrong length");
        }
        space.copy_from_slice(bytes);
        self.end(index, Ok(()));
        Ok(())
    }

    pub(super) fn on_read_bulk(&mut self, id: LinkId, name: u64) -> Result<(), Violation> {
        let index = self.named_op(id, name, &[Awaits::Data])?;
        self.ops[index].awaits = Awaits::Reply;
        self.expect(id, Intake::Read(index));
        Ok(())
    }

    pub(super) fn pull_read(&mut self, wires: &mut Wires, index: u32) {
        self.lend_op(wires, index, Action::Pull, self.ops[index].len, Awaits::Nothing);
    }
}
