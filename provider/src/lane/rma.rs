//! Reads and writes, and the handles of the peers' windows.

use foldhash::HashMap;
use weftline::{
    Context, ErrorKind, Level, Refused, RemoteWindow, Request, RmaOp, Target, WindowKey,
};

use super::{ORDERED, Op, State, Ticket, level};
use crate::errno::Outcome;
use crate::offer;
use crate::sys::*;
use crate::user::Parts;

/// The remote side of a read, a write or an atomic.
#[derive(Clone, Copy)]
pub struct Access {
    pub peer: fi_addr_t,
    pub address: u64,
    pub key: u64,
    /// It counts only with `FI_REMOTE_CQ_DATA`.
    pub data: u64,
    pub notify: Option<usize>,
    pub ticket: Ticket,
}

impl Access {
    #[inline(always)]
    pub(super) fn post(&self, op: RmaOp, flags: u64, user: u64) -> Result<Request, Refused> {
        let op = op.user(user).level(level(flags, Level::Transmit));
        let op = if let Some(index) = self.notify { op.notify(index) } else { op };
        let op = if flags & FI_REMOTE_CQ_DATA != 0 { op.immediate(self.data) } else { op };
        let op = if flags & ORDERED != 0 { op.fence() } else { op };
        let op = if flags & FI_FENCE != 0 { op.strict_fence() } else { op };
        if flags & FI_MORE != 0 { op.batch() } else { op }.post()
    }
}

#[derive(Default)]
pub(super) struct Remotes {
    handles: HashMap<(Target, u64), RemoteWindow>,
    /// Those of closed windows are thrown out when there are this many.
    sweep_at: usize,
}

impl Remotes {
    #[cold]
    fn attach(
        &mut self,
        context: &mut Context,
        target: Target,
        key: u64,
    ) -> weftline::Result<RemoteWindow> {
        if self.handles.len() >= self.sweep_at {
            self.handles.retain(|_, &mut it| {
                context.window_info(it).is_ok() || context.detach(it).is_err()
            });
            self.sweep_at = 2 * self.handles.len() + 64;
        }
        let numbered = WindowKey::numbered(target.context().unwrap_or(0), key);
        let handle = context.attach(target.peer(), &numbered)?;
        self.handles.insert((target, key), handle).map_or(Ok(()), |old| context.detach(old))?;
        Ok(handle)
    }
}

impl State {
    #[inline(always)]
    pub(super) fn access_flags(&self, access: &Access) -> u64 {
        let fence = if self.order & offer::ORDER_OF_ACCESSES != 0 { ORDERED } else { 0 };
        access.ticket.flags(&self.tx) | fence
    }

    /// Calls `post` with the window's handle. A key may since have been given to another region, so a handle
    /// that refuses is replaced once. A bad access then ends as an error entry, as it would on a NIC.
    #[inline(always)]
    pub(super) fn with_window(
        &mut self,
        access: &Access,
        mut post: impl FnMut(&mut Self, RemoteWindow) -> Outcome<Result<Request, Refused>>,
    ) -> Outcome {
        self.core.context()?;
        let target = self.peers.target(access.peer)?;
        if let Some(&handle) = self.remotes.handles.get(&(target, access.key)) {
            let Err(Refused { error, .. }) = post(self, handle)? else { return Ok(()) };
            if !matches!(error.kind(), ErrorKind::Access | ErrorKind::NotSent) {
                return Err(error.into());
            }
        }
        let handle = self.remotes.attach(self.core.context()?, target, access.key);
        let handle = handle.map_err(|error| self.refused(target, error))?;
        post(self, handle)?.map(drop).map_err(|refused| self.refused(target, refused.error))
    }

    pub fn write(&mut self, access: Access, parts: Parts) -> Outcome {
        self.allow_tx(FI_RMA | FI_WRITE)?;
        let (flags, user) = (self.access_flags(&access), self.ops.vacant_key() as u64);
        self.with_window(&access, |state, window| {
            let bytes = if flags & FI_INJECT != 0 {
                state.copy(&parts)?.into()
            } else {
                parts.payload(&state.described)?
            };
            Ok(access.post(state.core.context()?.write(window, access.address, bytes), flags, user))
        })?;
        self.ops.insert(Op::new(&access.ticket, &self.tx, FI_RMA | FI_WRITE, parts.len));
        self.posted(flags);
        Ok(())
    }

    pub fn read(&mut self, access: Access, parts: Parts) -> Outcome {
        self.allow_tx(FI_RMA | FI_READ)?;
        let (flags, user) = (self.access_flags(&access), self.ops.vacant_key() as u64);
        self.with_window(&access, |state, window| {
            let op = state.core.context()?.read(
                window,
                access.address,
                parts.destination(&state.described)?,
            );
            Ok(access.post(op, flags, user))
        })?;
        self.ops.insert(Op::new(&access.ticket, &self.tx, FI_RMA | FI_READ, parts.len));
        self.posted(flags);
        Ok(())
    }
}
