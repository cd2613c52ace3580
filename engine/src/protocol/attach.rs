//! An origin's handles for the windows of peers.
//!
//! A NIC answers a bad access by killing the queue pair, so the origin trades a key for the window's
//! terms first, and checks every access against them. Terms can grow without notice: an access that
//! they refuse trades once more before it fails. Before they shrink, the target revokes them. The
//! origin then starts nothing, lets its started accesses finish, says so, and trades again.

use weftline_transport::LinkId;

use super::link::{Reply, State};
use super::operation::name;
use super::wire::Frame;
use super::{Protocol, Violation};
use crate::mailbox::Command;
use crate::terms::Terms;
use crate::{Error, ErrorKind, Memory, RemoteWindow, Result, Rights, Target, WindowInfo};

const MOST_ATTACHED: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// The answer to this trade is awaited, or the link on which to ask.
    Trading(u32),
    /// The terms from this trade hold.
    Current(u32),
    /// The target is waiting for the started accesses to finish.
    Revoked,
}

pub(super) struct Attached {
    serial: u32,
    /// `None` once the link is gone.
    pub(super) link: Option<LinkId>,
    pub(super) key: u64,
    pub(super) standing: Standing,
    /// The latest terms, which a started access goes on using.
    pub(super) terms: Option<Terms>,
    pub(super) mapped: Option<Memory>,
    /// What the terms let its CPU do with no note to the target.
    quiet_rights: Rights,
    /// Why it takes no new access, and why those that it has taken cannot start.
    refusal: Option<Error>,
    pub(super) failure: Option<Error>,
    /// The accesses that have not ended, and those of them that have started.
    pub(super) users: usize,
    pub(super) started: usize,
    detached: bool,
}

impl Attached {
    /// Its link and its memory, if `handle` may touch that now with no more said.
    #[inline(always)]
    pub(super) fn open_mapping(
        &self,
        handle: RemoteWindow,
        right: Rights,
    ) -> Option<(LinkId, &Memory)> {
        let is_open = self.serial == handle.serial
            && !self.detached
            && self.refusal.is_none()
            && matches!(self.standing, Standing::Current(_))
            && self.quiet_rights.contains(right);
        self.link.zip(self.mapped.as_ref()).filter(|_| is_open)
    }

    fn fail(&mut self, error: Error) {
        (self.refusal, self.failure, self.mapped) = (Some(error.clone()), Some(error), None);
    }
}

impl Protocol {
    pub(crate) fn attach(&mut self, target: Target, key: u64) -> Result<RemoteWindow> {
        self.tx.check_present()?;
        if self.remote_windows.len() == MOST_ATTACHED {
            return Err(Error::resources(format!(
                "{MOST_ATTACHED} windows are attached; detach some"
            )));
        }
        let (link, serial) = (Some(self.link_for(target)?), self.next_serial());
        let (standing, (terms, refusal, failure, users, started, detached)) =
            (Standing::Trading(serial), Default::default());
        let index = self.remote_windows.insert(Attached {
            serial,
            link,
            key,
            standing,
            terms,
            mapped: None,
            quiet_rights: Rights(0),
            refusal,
            failure,
            users,
            started,
            detached,
        });
        self.trade(index);
        Ok(RemoteWindow { index, serial })
    }

    /// Asks for a window's terms, once its link is up. Any earlier answer is ignored from now on.
    pub(super) fn trade(&mut self, index: u32) {
        let serial = self.next_serial();
        let window = &mut self.remote_windows[index];
        window.standing = Standing::Trading(serial);
        let link = window.link.map(|id| &self.links[id]).filter(|link| link.state == State::Up);
        if let (Some(ticket), None) = (link.and_then(|link| link.ticket), &window.failure) {
            self.shared.commands.send(Command::Trade {
                ticket,
                handle: name(index, serial),
                key: window.key,
            });
        }
    }

    /// The windows that waited for link `from` now have link `to`, which may be the same one.
    pub(super) fn trade_windows(&mut self, from: LinkId, to: LinkId) {
        for index in self.remote_windows.select(|window| window.link == Some(from)) {
            self.remote_windows[index].link = Some(to);
            self.trade(index);
        }
    }

    pub(super) fn on_traded(&mut self, handle: u64, terms: Option<Terms>, mapped: Option<Memory>) {
        let serial = (handle >> 32) as u32;
        let window = self.remote_windows.get_mut(handle as u32);
        let Some(window) = window.filter(|window| window.standing == Standing::Trading(serial))
        else {
            return;
        };
        let Some(id) = window.link else { return };
        window.standing = Standing::Current(serial);
        match terms {
            Some(terms) => {
                let is_quiet = !(terms.events || terms.counted || terms.nic_atomics);
                window.quiet_rights = Rights(if is_quiet { terms.rights } else { 0 });
                (window.terms, window.mapped) = (Some(terms), mapped);
            }
            None => {
                let text = format!(
                    "{} has no window with that key; ask it for a new one",
                    self.links[id].peer_name
                );
                window.fail(Error::new(ErrorKind::Access, text));
            }
        }
        self.list(id);
    }

    /// The window, if it can take an access.
    #[inline]
    pub(super) fn attached(&self, handle: RemoteWindow) -> Result<&Attached> {
        let window = self.held_by(handle)?;
        window.refusal.clone().map_or(Ok(window), Err)
    }

    #[inline]
    fn held_by(&self, handle: RemoteWindow) -> Result<&Attached> {
        let window = self.remote_windows.get(handle.index);
        let window = window.filter(|window| window.serial == handle.serial && !window.detached);
        window.ok_or_else(|| {
            Error::invalid("the window's handle was detached, or is another context's")
        })
    }

    pub(crate) fn window_info(&self, handle: RemoteWindow) -> Result<Option<WindowInfo>> {
        let info = |terms: &Terms| WindowInfo {
            len: terms.len(),
            counters: terms.counters as usize,
            rights: Rights(terms.rights),
        };
        Ok(self.attached(handle)?.terms.as_ref().map(info))
    }

    pub(crate) fn detach(&mut self, handle: RemoteWindow) -> Result<()> {
        self.held_by(handle)?;
        let window = &mut self.remote_windows[handle.index];
        window.detached = true;
        if window.users == 0 {
            self.remote_windows.remove(handle.index);
        }
        Ok(())
    }

    /// An access has ended.
    #[inline]
    pub(super) fn leave_window(&mut self, index: u32, started: bool) {
        let window = &mut self.remote_windows[index];
        window.users -= 1;
        window.started -= usize::from(started);
        let drained =
            window.link.filter(|_| window.standing == Standing::Revoked && window.started == 0);
        let key = window.key;
        if window.detached && window.users == 0 {
            self.remote_windows.remove(index);
        }
        if let Some(id) = drained {
            self.release_if_drained(id, key);
        }
    }

    pub(super) fn on_revoke(
        &mut self,
        id: LinkId,
        key: u64,
        closed: bool,
    ) -> Result<(), Violation> {
        for index in
            self.remote_windows.select(|window| window.link == Some(id) && window.key == key)
        {
            let window = &mut self.remote_windows[index];
            window.standing = Standing::Revoked;
            if closed {
                let text = format!("{} has closed the window", self.links[id].peer_name);
                window.fail(Error::new(ErrorKind::Access, text));
            }
        }
        self.links[id].revoked.push(key);
        self.release_if_drained(id, key);
        self.hurry(id);
        self.check_owed(id)
    }

    /// Answers each revocation of a key, once no handle for it has a started access.
    #[cold]
    fn release_if_drained(&mut self, id: LinkId, key: u64) {
        let revoked = |window: &Attached| {
            window.standing == Standing::Revoked && window.link == Some(id) && window.key == key
        };
        let handles = self.remote_windows.select(revoked);
        if handles.iter().all(|&index| self.remote_windows[index].started == 0) {
            for _ in 0..self.links[id].revoked.extract_if(.., |&mut other| other == key).count() {
                self.owe(id, Reply::Frame(Frame::Released { key }));
            }
            handles.into_iter().for_each(|index| self.trade(index));
        }
    }

    /// A link is ending, so its windows take no more accesses.
    pub(super) fn lose_windows(&mut self, id: LinkId, error: &Error) {
        for index in self.remote_windows.select(|window| window.link == Some(id)) {
            let window = &mut self.remote_windows[index];
            window.link = None;
            window.fail(error.clone());
        }
    }

    /// A link is closing, so its windows finish their accesses and take no others.
    pub(super) fn retire_windows(&mut self, id: LinkId, error: &Error) {
        for index in self.remote_windows.select(|window| window.link == Some(id)) {
            self.remote_windows[index].refusal.get_or_insert_with(|| error.clone());
        }
    }
}
