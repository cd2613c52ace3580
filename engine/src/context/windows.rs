//! Offering windows to peers.

use std::sync::Arc;

use super::Context;
use crate::memory::Sharing;
use crate::{
    AtomicDomain, Error, ErrorKind, Memory, Pool, Request, Result, Rights, Window, WindowOptions,
};

impl Context {
    /// Allocates zeroed memory for windows, on this context's node. Peers on this host map it, so their
    /// accesses are one copy each, and need no poll here.
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        let pool = Pool::new(1, len, self.node, None, self.sharing(Sharing::Write))?;
        Ok(Memory::new(pool.take().expect("a new pool is full")))
    }

    /// Lets peers that hold its key use `memory`. Windows may overlap, each with its own rights and
    /// counters. What no NIC does for them is done when this context polls.
    ///
    /// ```
    /// use std::time::Duration;
    /// use weftline::{Endpoint, Memory, Rights, WindowOptions};
    ///
    /// let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    /// let myself = endpoint.insert(&endpoint.address())?;
    /// let mut context = endpoint.token(0)?.open()?;
    ///
    /// let memory = Memory::new(vec![0; 4096]);
    /// let window = context.window(&memory, WindowOptions::new(Rights::WRITE).counters(1))?;
    ///
    /// let remote = context.attach(myself, &window.key())?;
    /// context.write(remote, 100, b"weft".to_vec()).notify(0).post()?;
    ///
    /// context.wait_counter(&window.counter(0)?, 1, Duration::from_secs(10))?;
    /// let mut landed = [0; 4];
    /// memory.read(100, &mut landed)?;
    /// assert_eq!(&landed, b"weft");
    /// # Ok::<(), weftline::Error>(())
    /// ```
    pub fn window(&mut self, memory: &Memory, options: impl Into<WindowOptions>) -> Result<Window> {
        self.protocol.open_window(&self.wires, Some(memory.clone()), options.into())
    }

    /// A window over `len` zeroed bytes that the engine allocates on this context's node.
    pub fn allocate_window(
        &mut self,
        len: usize,
        options: impl Into<WindowOptions>,
    ) -> Result<Window> {
        self.window(&self.allocate(len)?, options)
    }

    /// The same, and peers on this host may also have the memory itself, from
    /// [`shared_memory`](Self::shared_memory), for their own loads, stores and atomics. It needs
    /// [`Rights::ALL`], and the `Cpu` domain. Peers elsewhere use it as any other window.
    pub fn shared_window(
        &mut self,
        len: usize,
        options: impl Into<WindowOptions>,
    ) -> Result<Window> {
        let options = WindowOptions { direct: true, ..options.into() };
        if options.rights != Rights::ALL || options.domain != AtomicDomain::Cpu {
            return Err(Error::invalid(
                "direct access to a shared window cannot be limited; give it Rights::ALL and the Cpu domain",
            ));
        }
        let memory = self.allocate(len)?;
        if memory.place(true).is_none() {
            let reason = self
                .endpoint
                .shared()
                .shm
                .as_ref()
                .err()
                .map_or("no file could be made; raise ulimit -n", String::as_str);
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("a shared window needs shared memory, but {reason}"),
            ));
        }
        self.window(&memory, options)
    }

    /// A window with no memory yet. Regions are added and removed while it is live, under one key.
    pub fn dynamic_window(&mut self, options: impl Into<WindowOptions>) -> Result<Window> {
        self.protocol.open_window(&self.wires, None, options.into())
    }

    /// Puts `memory` at `offset` in a dynamic window, where it must overlap no other region. Peers
    /// can use it at once. Each range of an access must lie in one region.
    pub fn add_region(&mut self, window: &Window, offset: u64, memory: &Memory) -> Result<()> {
        let key = self.own(window)?;
        self.protocol.add_region(&self.wires, key, offset, memory.clone())
    }

    /// Takes the region at `offset` out of a dynamic window. It completes as a
    /// [close](Self::close_window) does, when no peer can touch the region any more.
    pub fn remove_region(&mut self, window: &Window, offset: u64) -> Result<Request> {
        let key = self.own(window)?;
        self.protocol.remove_region(&mut self.wires, key, offset)
    }

    /// Changes how many counters a window has, up to [`MAX_COUNTERS`](crate::MAX_COUNTERS). The key,
    /// the values of those that stay, and notifications in flight are all kept; new ones start at
    /// zero. Raising the number completes at once, and lowering it as a close does.
    pub fn resize_counters(&mut self, window: &Window, count: usize) -> Result<Request> {
        let key = self.own(window)?;
        self.protocol.resize_counters(&mut self.wires, key, count)
    }

    /// Revokes a window's key. It completes, on the rx half, when no peer can touch the memory any
    /// more: each origin that has attached it must poll, finish its accesses or be lost.
    ///
    /// It fails as [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) if a peer on this host was lost while stopped
    /// in the middle of an access, which it may yet finish. Do not use that memory again.
    pub fn close_window(&mut self, window: &Window) -> Result<Request> {
        let key = self.own(window)?;
        self.protocol.close_window(&mut self.wires, key)
    }

    fn own(&self, window: &Window) -> Result<u64> {
        match Arc::ptr_eq(&window.desk, self.protocol.desk()) {
            true => Ok(window.key.secret),
            false => {
                Err(Error::invalid("the window is another context's; use the one that made it"))
            }
        }
    }
}
