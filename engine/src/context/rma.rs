//! Offering windows, and reading and writing those of peers.

use std::sync::Arc;

use super::{Context, tx_options};
use crate::memory::Exposed;
use crate::protocol::{Direction, Options};
use crate::{
    Buffer, Error, Memory, Payload, Peer, Pool, Refused, RemoteWindow, Request, Result, Rights,
    Window, WindowInfo, WindowKey,
};

impl Context {
    /// Allocates zeroed memory for windows, on this context's node.
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        let pool = Pool::new(1, len, self.node, None)?;
        Ok(Memory::new(pool.take().expect("a new pool is full")))
    }

    /// Lets peers that hold its key use `memory`. On TCP they are served when this context polls.
    ///
    /// ```
    /// use std::time::Duration;
    /// use weftline::{Endpoint, Rights};
    ///
    /// let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    /// let myself = endpoint.insert(&endpoint.address())?;
    /// let mut context = endpoint.token(0)?.open()?;
    ///
    /// let memory = context.allocate(4096)?;
    /// memory.write(100, b"weft")?;
    /// let window = context.window(&memory, Rights::READ)?;
    ///
    /// let remote = context.attach(myself, &window.key())?;
    /// let read = context.read(remote, 100, vec![0; 4]).post()?;
    /// assert_eq!(context.wait(read, Duration::from_secs(10))?.ok()?.data(), b"weft");
    /// # Ok::<(), weftline::Error>(())
    /// ```
    pub fn window(&mut self, memory: &Memory, rights: Rights) -> Result<Window> {
        let exposed = Exposed::new(memory.clone(), rights, self.wires.device())?;
        let key = WindowKey {
            secret: u64::from_le_bytes(crate::host::random()),
            context: self.index() as u16,
        };
        self.protocol.serve(key.secret, exposed, rights)?;
        Ok(Window { key, memory: memory.clone(), desk: Arc::clone(self.protocol.desk()) })
    }

    /// Revokes a window's key. It completes, on the rx half, when no peer can touch the memory any
    /// more: each origin that has attached it must poll, finish its accesses or be lost.
    pub fn close_window(&mut self, window: &Window) -> Result<Request> {
        if !Arc::ptr_eq(&window.desk, self.protocol.desk()) {
            return Err(Error::invalid(
                "the window is another context's; close it there, or drop it",
            ));
        }
        self.protocol.close_window(&mut self.wires, window.key.secret)
    }

    /// A handle for the window of `peer` that `key` names. It returns at once: operations wait
    /// while the key is traded for the window's bounds and rights, and fail if it is refused.
    ///
    /// The handle is for this context only, and lasts as long as the window and the link to it.
    pub fn attach(&mut self, peer: Peer, key: &WindowKey) -> Result<RemoteWindow> {
        self.protocol.attach(peer.context(key.context.into()), key.secret)
    }

    /// The window's bounds and rights: `None` until they are known, and an error if it is unusable.
    pub fn window_info(&self, window: RemoteWindow) -> Result<Option<WindowInfo>> {
        self.protocol.window_info(window)
    }

    /// Frees a handle. Operations that were accepted go on.
    pub fn detach(&mut self, window: RemoteWindow) -> Result<()> {
        self.protocol.detach(window)
    }

    /// Starts to describe a write of `payload` to `offset` in a peer's window. Reads and writes are
    /// not ordered with each other or with sends.
    #[inline]
    pub fn write(
        &mut self,
        window: RemoteWindow,
        offset: u64,
        payload: impl Into<Payload>,
    ) -> RmaOp<'_> {
        self.rma(Direction::Write, window, offset, payload.into())
    }

    /// Starts to describe a read that fills `buffer` from `offset` in a peer's window.
    #[inline]
    pub fn read(
        &mut self,
        window: RemoteWindow,
        offset: u64,
        buffer: impl Into<Buffer>,
    ) -> RmaOp<'_> {
        self.rma(Direction::Read, window, offset, buffer.into().into())
    }

    #[inline]
    fn rma(
        &mut self,
        direction: Direction,
        window: RemoteWindow,
        offset: u64,
        payload: Payload,
    ) -> RmaOp<'_> {
        let options = self.protocol.options();
        RmaOp { context: self, direction, window, offset, payload, options }
    }
}

/// A read or a write that has not been posted, from [`Context::read`] or [`Context::write`].
#[must_use = "nothing happens until it is posted"]
#[derive(Debug)]
pub struct RmaOp<'c> {
    context: &'c mut Context,
    direction: Direction,
    window: RemoteWindow,
    offset: u64,
    payload: Payload,
    options: Options,
}

impl RmaOp<'_> {
    tx_options!();

    /// Posts the operation. An access that the window does not allow is refused here, or, if its
    /// key is still being traded, ends in an error. Either way no byte moves.
    #[inline]
    pub fn post(self) -> Result<Request, Refused> {
        let Context { protocol, wires, .. } = self.context;
        protocol.access(wires, self.direction, self.window, self.offset, self.payload, self.options)
    }
}
