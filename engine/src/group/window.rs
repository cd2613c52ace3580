//! Windows that every rank makes at once, and attaches of every other.

use super::Group;
use super::wire::Call;
use crate::{Context, Error, Memory, RemoteWindow, Result, Window, WindowKey, WindowOptions};

/// This rank's window, and a handle for each rank's. The handles are for the context that made it.
///
/// Dropping it closes this rank's window, so first agree, with a flush and a barrier, that no rank still
/// uses it.
#[derive(Debug)]
pub struct GroupWindow {
    local: Window,
    remotes: Vec<RemoteWindow>,
    /// Each rank's memory, or why it is out of reach. It is empty unless the window is shared.
    memories: Vec<Result<Memory>>,
}

impl GroupWindow {
    /// This rank's window.
    #[inline]
    pub fn local(&self) -> &Window {
        &self.local
    }

    /// The window of `rank`, which may be this one. It panics if there is no such rank.
    #[inline]
    pub fn remote(&self, rank: usize) -> RemoteWindow {
        self.remotes[rank]
    }

    /// The memory of `rank`'s part of a [shared window](Group::shared_window), for direct loads, stores
    /// and atomics. The error says why there is none, as for a rank on another host.
    pub fn memory(&self, rank: usize) -> Result<&Memory> {
        super::check_place(rank, self.remotes.len())?;
        let memory = self.memories.get(rank).ok_or_else(|| {
            Error::invalid("the window gives no direct access; make it with shared_window")
        })?;
        memory.as_ref().map_err(Error::clone)
    }

    /// Frees the handles, which otherwise last as long as `context`, and returns this rank's window.
    pub fn detach(self, context: &mut Context) -> Result<Window> {
        self.remotes.iter().try_for_each(|&remote| context.detach(remote))?;
        Ok(self.local)
    }
}

impl Group {
    /// A collective [`Context::window`]. Each rank gives its own memory and options. When it returns, every
    /// rank has a link to every other and has attached its window. If one rank cannot, all fail.
    pub fn window(
        &mut self,
        context: &mut Context,
        memory: &Memory,
        options: impl Into<WindowOptions>,
    ) -> Result<GroupWindow> {
        let local = context.window(memory, options);
        self.spread(context, local, false)
    }

    /// The same for [`Context::allocate_window`]. The lengths may differ.
    pub fn allocate_window(
        &mut self,
        context: &mut Context,
        len: usize,
        options: impl Into<WindowOptions>,
    ) -> Result<GroupWindow> {
        let local = context.allocate_window(len, options);
        self.spread(context, local, false)
    }

    /// The same for [`Context::shared_window`]. [`GroupWindow::memory`] then gives the part of each rank
    /// on this host, and reads, writes and atomics reach every rank's.
    pub fn shared_window(
        &mut self,
        context: &mut Context,
        len: usize,
        options: impl Into<WindowOptions>,
    ) -> Result<GroupWindow> {
        let local = context.shared_window(len, options);
        self.spread(context, local, true)
    }

    fn spread(
        &mut self,
        context: &mut Context,
        local: Result<Window>,
        shared: bool,
    ) -> Result<GroupWindow> {
        let key = local.as_ref().map(|window| window.key().to_bytes()).map_err(Error::clone);
        let keys = self.gather(context, Call::Window, key)?;
        let mut remotes = Vec::new();
        let attached = self.attach(context, &keys, &mut remotes);
        let memory = |&remote| {
            context.shared_memory(remote)?.ok_or_else(|| {
                Error::invalid("the window changed while it was attached; make it again")
            })
        };
        let memories = remotes.iter().filter(|_| shared && attached.is_ok()).map(memory).collect();
        // No rank goes on, and perhaps closes its window, while another is still attaching it.
        if let Err(error) = self.gather(context, Call::Window, attached.map(|()| Vec::new())) {
            remotes.into_iter().for_each(|remote| _ = context.detach(remote));
            return Err(error);
        }
        let mut window = GroupWindow { local: local?, remotes, memories };
        if shared {
            window.memories[self.rank()] = Ok(window.local.memory().clone());
        }
        Ok(window)
    }

    fn attach(
        &self,
        context: &mut Context,
        keys: &[Vec<u8>],
        remotes: &mut Vec<RemoteWindow>,
    ) -> Result<()> {
        let blame = |rank: usize| {
            move |error: Error| {
                Error::new(
                    error.kind(),
                    format!("cannot attach the window of rank {rank}: {error}"),
                )
            }
        };
        for (rank, key) in keys.iter().enumerate() {
            let remote =
                WindowKey::from_bytes(key).and_then(|key| context.attach(self.peer(rank), &key));
            remotes.push(remote.map_err(blame(rank))?);
        }
        for (rank, &remote) in remotes.iter().enumerate() {
            while context.window_info(remote).map_err(blame(rank))?.is_none() {
                self.check()?;
                super::idle(context);
            }
        }
        Ok(())
    }
}
