//! Reads, writes and atomics on the windows of peers.

use std::mem::ManuallyDrop;

use super::{Context, tx_options};
use crate::atomic::{Spec, put_operands};
use crate::protocol::{Access, Options, Verb};
use crate::{
    AtomicOp, Destination, Memory, Number, Payload, Peer, Ranges, Refused, RemoteWindow, Request,
    Result, WindowInfo, WindowKey,
};

impl Context {
    /// A handle for the window of `peer` that `key` names. It returns at once: operations wait
    /// while the key is traded for the window's bounds and rights, and fail if it is refused.
    ///
    /// The handle is for this context only, and lasts as long as the window and the link to it.
    pub fn attach(&mut self, peer: Peer, key: &WindowKey) -> Result<RemoteWindow> {
        self.protocol.attach(crate::Target { peer, context: Some(key.context) }, key.secret)
    }

    /// What the window allowed when its key was last traded: `None` until that is known, and an
    /// error if it is unusable.
    pub fn window_info(&self, window: RemoteWindow) -> Result<Option<WindowInfo>> {
        self.protocol.window_info(window)
    }

    /// The memory of a peer's [shared window](Self::shared_window): `None` until its key is traded, and an
    /// error unless the peer is on this host. It stays mapped, whatever becomes of the window or the peer.
    ///
    /// ```
    /// use std::time::Duration;
    /// use weftline::{Endpoint, Rights, WindowOptions};
    ///
    /// let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    /// let myself = endpoint.insert(&endpoint.address())?;
    /// let mut context = endpoint.token(0)?.open()?;
    /// let window = context.shared_window(64, WindowOptions::new(Rights::ALL).counters(1))?;
    ///
    /// let remote = context.attach(myself, &window.key())?;
    /// let theirs = loop {
    ///     context.poll();
    ///     if let Some(memory) = context.shared_memory(remote)? {
    ///         break memory;
    ///     }
    /// };
    /// theirs.write(0, b"plain stores")?;
    /// context.notify(remote, 0).silent().post()?;
    ///
    /// context.wait_counter(&window.counter(0)?, 1, Duration::from_secs(10))?;
    /// let mut landed = [0; 12];
    /// window.memory().read(0, &mut landed)?;
    /// assert_eq!(&landed, b"plain stores");
    /// # Ok::<(), weftline::Error>(())
    /// ```
    pub fn shared_memory(&self, window: RemoteWindow) -> Result<Option<Memory>> {
        self.protocol.shared_memory(window)
    }

    /// Starts to describe a notification with no data: a write of nothing to the window's counter `index`.
    /// A thread that reads the new count sees every store that this thread made before the post.
    #[inline]
    pub fn notify(&mut self, window: RemoteWindow, index: usize) -> RmaOp<'_> {
        self.write(window, 0, Vec::new()).notify(index)
    }

    /// Frees a handle. Operations that were accepted go on.
    pub fn detach(&mut self, window: RemoteWindow) -> Result<()> {
        self.protocol.detach(window)
    }

    /// Starts to describe a write of `payload` to an offset, or to [`Ranges`], in a peer's window.
    /// Without a [fence](RmaOp::fence), accesses are not ordered with each other or with sends.
    #[inline]
    pub fn write(
        &mut self,
        window: RemoteWindow,
        to: impl Into<Ranges>,
        payload: impl Into<Payload>,
    ) -> RmaOp<'_> {
        self.rma(window, Ok(Verb::Write), to.into(), payload.into())
    }

    /// Starts to describe a read that fills `buffer` from an offset, or from [`Ranges`].
    #[inline]
    pub fn read(
        &mut self,
        window: RemoteWindow,
        from: impl Into<Ranges>,
        buffer: impl Into<Destination>,
    ) -> RmaOp<'_> {
        self.rma(window, Ok(Verb::Read), from.into(), buffer.into().0)
    }

    /// Starts to describe an atomic on the aligned number at `offset`. It completes as a write does.
    #[inline]
    pub fn atomic<T: Number>(
        &mut self,
        window: RemoteWindow,
        offset: u64,
        op: AtomicOp<T>,
        operand: T,
    ) -> RmaOp<'_> {
        self.one_atomic(window, offset, op, operand, false)
    }

    /// The same, but it completes with the number's old value, in
    /// [`Completion::fetched`](crate::Completion::fetched).
    ///
    /// ```
    /// use std::time::Duration;
    /// use weftline::{AtomicOp, Endpoint, Rights};
    ///
    /// let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    /// let myself = endpoint.insert(&endpoint.address())?;
    /// let mut context = endpoint.token(0)?.open()?;
    /// let window = context.allocate_window(8, Rights::ATOMIC)?;
    /// let remote = context.attach(myself, &window.key())?;
    ///
    /// context.atomic(remote, 0, AtomicOp::Add, 5_u64).silent().post()?;
    /// let swap = context.fetch_atomic(remote, 0, AtomicOp::CompareSwap(5), 9_u64).fence().post()?;
    /// assert_eq!(context.wait(swap, Duration::from_secs(10))?.fetched::<u64>()?, 5);
    /// # Ok::<(), weftline::Error>(())
    /// ```
    #[inline]
    pub fn fetch_atomic<T: Number>(
        &mut self,
        window: RemoteWindow,
        offset: u64,
        op: AtomicOp<T>,
        operand: T,
    ) -> RmaOp<'_> {
        self.one_atomic(window, offset, op, operand, true)
    }

    /// Starts to describe an atomic on each number of an array at `offset`. Each is atomic by
    /// itself, and the array is not. The operands are copied.
    #[inline]
    pub fn accumulate<T: Number>(
        &mut self,
        window: RemoteWindow,
        offset: u64,
        op: AtomicOp<T>,
        operands: &[T],
    ) -> RmaOp<'_> {
        let mut bytes = self.protocol.scratch(size_of_val(operands));
        put_operands(&mut bytes, operands);
        self.rma(
            window,
            Spec::new(op).map(|spec| Verb::Atomic { spec, fetch: false }),
            offset.into(),
            bytes.into(),
        )
    }

    #[inline(always)]
    fn one_atomic<T: Number>(
        &mut self,
        window: RemoteWindow,
        offset: u64,
        op: AtomicOp<T>,
        operand: T,
        fetch: bool,
    ) -> RmaOp<'_> {
        let verb = Spec::new(op).map(|spec| Verb::Atomic { spec, fetch });
        RmaOp {
            operand: Some(operand.bits()),
            ..self.rma(window, verb, offset.into(), Payload::default())
        }
    }

    #[inline(always)]
    fn rma(
        &mut self,
        window: RemoteWindow,
        verb: Result<Verb>,
        ranges: Ranges,
        payload: Payload,
    ) -> RmaOp<'_> {
        let options = self.protocol.options();
        let access = verb.map(|verb| Access { verb, ranges, notify: None, immediate: None });
        RmaOp { context: self, window, access, payload, operand: None, options }
    }

    /// Completes, on the tx half, when this context's earlier operations to `peer` have reached
    /// [`Delivery`](crate::Level::Delivery). Later ones do not wait for it.
    ///
    /// It fails if a link was lost with an operation that had completed at a lower level.
    pub fn flush(&mut self, peer: Peer) -> Result<Request> {
        self.protocol.flush(&mut self.wires, Some(peer))
    }

    /// The same, for every peer.
    pub fn flush_all(&mut self) -> Result<Request> {
        self.protocol.flush(&mut self.wires, None)
    }
}

/// A read, a write or an atomic that has not been posted.
#[must_use = "nothing happens until it is posted"]
#[derive(Debug)]
pub struct RmaOp<'c> {
    context: &'c mut Context,
    window: RemoteWindow,
    access: Result<Access>,
    payload: Payload,
    /// That of a single atomic, which gets a payload only if it must be kept.
    operand: Option<u64>,
    options: Options,
}

impl RmaOp<'_> {
    /// Adds to the window's counter `index` once the whole access is done, however many ranges it
    /// has. If there is no such counter, the operation fails and no data moves.
    #[inline]
    pub fn notify(mut self, index: usize) -> Self {
        if let Ok(access) = &mut self.access {
            access.notify = Some(index.try_into().unwrap_or(u32::MAX));
        }
        self
    }

    /// Gives the target a completion with these 64 bits once the whole access is done, whether or
    /// not its window asks for [events](crate::WindowOptions::events).
    #[inline]
    pub fn immediate(mut self, data: u64) -> Self {
        if let Ok(access) = &mut self.access {
            access.immediate = Some(data);
        }
        self
    }

    tx_options!();

    /// Posts the operation. An access that the window does not allow is refused here, or ends in an
    /// error if the target must be asked first. Either way no byte moves.
    #[inline(always)]
    pub fn post(self) -> Result<Request, Refused> {
        let Self {
            context: Context { protocol, wires, .. },
            window,
            access,
            mut payload,
            operand,
            mut options,
        } = self;
        let access = access.map_err(|error| Refused { error, buffer: None })?;
        let is_plain = access.notify.is_none() && access.immediate.is_none() && !options.fence;
        if let Some(offset) = access.ranges.offset().filter(|_| is_plain) {
            // With nothing to drop if the access panics, neither need be written to the stack.
            let mut held = ManuallyDrop::new((payload, options));
            let (verb, silent) = (access.verb, held.1.silent);
            let done = protocol.touch_express(
                wires,
                (window, offset),
                (verb, silent),
                &mut held.0,
                operand,
            );
            (payload, options) = ManuallyDrop::into_inner(held);
            if let Some((len, fetched)) = done {
                return Ok(protocol.complete_express(
                    verb.kind(),
                    (len, payload.into_buffer()),
                    fetched,
                    options,
                ));
            }
        }
        if let (Verb::Atomic { spec, .. }, Some(operand)) = (access.verb, operand) {
            let mut bytes = protocol.scratch(spec.size());
            bytes.extend_from_slice(&operand.to_le_bytes()[..spec.size()]);
            payload = bytes.into();
        }
        protocol.access(wires, window, access, payload, options)
    }
}
