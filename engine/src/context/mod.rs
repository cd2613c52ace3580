//! The context: one thread's queues, links and memory.

mod driving;
mod links;
mod messages;
mod options;
mod rma;
#[allow(unsafe_code)]
mod scope;
mod waiting;
mod windows;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weftline_topology::Placement;

pub use messages::{Claim, Envelope, RecvManyOp, RecvOp, SendOp};
pub use rma::RmaOp;
pub use scope::Scope;

use options::tx_options;

use crate::counter::wait_for;
use crate::mailbox::Command;
use crate::memory::Sharing;
use crate::patience::Patience;
use crate::protocol::Protocol;
use crate::sleep::Bed;
use crate::wires::Wires;
use crate::{
    Buffer, Completion, Counter, Endpoint, Error, ErrorKind, Level, Peer, Pool, Request, Result,
    Waiting,
};

/// How long a dropped context keeps trying to send what it has accepted.
const LINGER: Duration = Duration::from_secs(1);

const SHORTEST_SLEEP: Duration = Duration::from_micros(200);

/// One thread's share of an endpoint: a tx half and an rx half, each with its own completion queue.
///
/// Nothing happens between calls, except what a NIC does by itself, so keep calling
/// [`poll`](Self::poll). A context takes no lock and shares no writes with another, and cannot
/// leave the thread that opened it.
///
/// Dropping it sends what was already on its way, for at most a second. Then its links and windows
/// close, and the buffers of unfinished operations are dropped. [`close`](Self::close) waits for them
/// instead.
pub struct Context {
    wires: Wires,
    protocol: Protocol,
    endpoint: Endpoint,
    node: Option<usize>,
    /// Where it is pinned, if the engine pinned it. On a shared core an idle poll yields.
    placement: Option<Arc<Placement>>,
    pub(crate) waiting: Waiting,
    /// Made when it first sleeps.
    bed: Option<Box<Bed>>,
    /// Kept so that the end of a scope allocates nothing.
    borrowers: Vec<Request>,
    /// Which queue `take` tries first.
    rx_first: bool,
    not_send: PhantomData<*const ()>,
}

impl Context {
    pub(crate) fn open(
        endpoint: Endpoint,
        index: usize,
        placement: Option<Arc<Placement>>,
        io: Option<crate::Io>,
    ) -> Result<Self> {
        let (shared, node) = (endpoint.shared(), weftline_topology::current_node());
        let device = endpoint.device_for(index, node, placement.as_deref())?;
        let (wires, queues) = Wires::open(shared, node, device, io.or(shared.settings.io))?;
        let protocol = Protocol::new(shared, index as u16);
        shared.commands.send(Command::Opened { context: index as u16, queues, node, device });
        Ok(Self {
            waiting: shared.settings.waiting,
            bed: None,
            borrowers: Vec::new(),
            wires,
            protocol,
            endpoint,
            node,
            placement,
            rx_first: false,
            not_send: PhantomData,
        })
    }

    /// Its index in the endpoint.
    pub fn index(&self) -> usize {
        self.protocol.index()
    }

    /// The endpoint that it belongs to.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The NUMA node of its memory, if the kernel says.
    pub fn node(&self) -> Option<usize> {
        self.node
    }

    /// What its TCP links run on, and why io_uring was passed over. `None` if it cannot use TCP.
    pub fn io(&self) -> Option<&crate::IoInfo> {
        self.wires.io()
    }

    /// Makes `count` zeroed buffers of `len` bytes, on this context's node and registered with the
    /// NIC. Every context of the endpoint can use them, at full speed if it is on the same NIC.
    pub fn pool(&self, count: usize, len: usize) -> Result<Pool> {
        // Only long messages are read from where they are.
        let sharing =
            self.sharing(if len > crate::EAGER_LIMIT { Sharing::Read } else { Sharing::None });
        Pool::new(count, len, self.node, self.wires.registrar(), sharing)
    }

    fn sharing(&self, wanted: Sharing) -> Sharing {
        match self.endpoint.shared() {
            shared if shared.settings.huge_pages => Sharing::NoneOnHugePages,
            shared if shared.shm.is_ok() => wanted,
            _ => Sharing::None,
        }
    }

    /// Makes one such buffer. It is slow, so keep the buffer.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Ok(self.pool(1, len)?.take().expect("a new pool is full"))
    }

    /// Registers all of `memory` with this context's NIC, until the last of its clones and slices is
    /// dropped. No operation on any slice of it then registers anything. As with a pool, a peer that is sent
    /// a long message from it is trusted not to read the rest. Without RC links this does nothing.
    pub fn register(&self, memory: &crate::Memory) -> Result<()> {
        self.wires.registrar().map_or(Ok(()), |device| memory.offer(device))
    }

    /// Sends what is waiting, handles what has arrived, and returns how many completions are ready
    /// to [`take`](Self::take). It does a bounded amount of work and never blocks.
    #[inline]
    pub fn poll(&mut self) -> usize {
        let active = self.progress();
        let ready = self.ready();
        if !active && ready == 0 && self.placement.as_ref().is_some_and(|it| it.is_crowded()) {
            std::thread::yield_now();
        }
        ready
    }

    #[inline]
    pub(crate) fn ready(&self) -> usize {
        self.protocol.tx.ready() + self.protocol.rx.ready()
    }

    /// As `poll`, but returns whether it found anything.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        let found = self.protocol.poll(&mut self.wires);
        self.wires.platform.polled(found);
        found
    }

    /// Sets the level of this context's operations that name none.
    pub fn set_level(&mut self, level: Level) {
        self.protocol.level = level;
    }

    /// Sends what is waiting, acknowledgements included. Call it before you stop polling for a
    /// while: on a busy link a post waits for the next `poll` or `submit`.
    pub fn submit(&mut self) {
        self.protocol.submit(&mut self.wires);
    }

    /// The oldest completion of the tx half or the rx half, by turns. It does not poll.
    #[inline]
    pub fn take(&mut self) -> Option<Completion> {
        self.rx_first = !self.rx_first;
        let (tx, rx) = (&self.protocol.tx, &self.protocol.rx);
        if tx.ready() == 0 || (self.rx_first && rx.ready() > 0) {
            self.take_rx()
        } else {
            self.take_tx()
        }
    }

    /// The oldest completion of the tx half: a send, an access to a window, or a flush.
    #[inline(always)]
    pub fn take_tx(&mut self) -> Option<Completion> {
        self.protocol.tx.take()
    }

    /// The oldest completion of the rx half: a receive, or an event or a change at a window.
    #[inline(always)]
    pub fn take_rx(&mut self) -> Option<Completion> {
        self.protocol.take_rx()
    }

    /// The completion of one operation, if it is ready. The others stay in their queues.
    pub fn take_request(&mut self, request: Request) -> Option<Completion> {
        self.protocol.rx.take_request(request).or_else(|| self.protocol.tx.take_request(request))
    }

    /// Polls until one operation ends, and returns its completion, whose own `result` says how. The
    /// others stay in their queues. After [`TimedOut`](ErrorKind::TimedOut) the operation goes on.
    pub fn wait(&mut self, request: Request, timeout: Duration) -> Result<Completion> {
        let done = self.poll_until(timeout, |context| {
            if context.protocol.is_pending(request) {
                return Ok(None);
            }
            context.take_request(request).map(Some).ok_or_else(|| {
                Error::invalid("the request was taken already, was silent, or is another context's")
            })
        })?;
        done.ok_or_else(|| {
            let text = format!("after {timeout:?}, {}", self.protocol.explain(request));
            Error::new(ErrorKind::TimedOut, text)
        })
    }

    /// Polls until `counter` is at least `threshold`, and returns its count. It fails with
    /// [`Failed`](ErrorKind::Failed) as soon as the counter's errors make up the shortfall.
    pub fn wait_counter(
        &mut self,
        counter: &Counter,
        threshold: u64,
        timeout: Duration,
    ) -> Result<u64> {
        self.wait_counters(&[(counter, threshold)], None, timeout).map(|(_, count)| count)
    }

    /// The same, for a count that `peer` is to bring about. It fails with
    /// [`PeerLost`](ErrorKind::PeerLost) as soon as that peer is lost, or a link to it has broken.
    pub fn wait_counter_from(
        &mut self,
        peer: Peer,
        counter: &Counter,
        threshold: u64,
        timeout: Duration,
    ) -> Result<u64> {
        self.wait_counters(&[(counter, threshold)], Some(peer), timeout).map(|(_, count)| count)
    }

    /// Polls likewise until any counter has reached its threshold, and returns its position.
    pub fn wait_any_counter(
        &mut self,
        counters: &[(&Counter, u64)],
        timeout: Duration,
    ) -> Result<usize> {
        self.wait_counters(counters, None, timeout).map(|(position, _)| position)
    }

    #[inline]
    fn wait_counters(
        &mut self,
        counters: &[(&Counter, u64)],
        from: Option<Peer>,
        timeout: Duration,
    ) -> Result<(usize, u64)> {
        wait_for(counters, timeout, &self.wires.platform.clone(), |patience| {
            from.map_or(Ok(()), |peer| self.protocol.check_source(peer))?;
            // Another context may be the one that counts, and it does not wake this one.
            self.pause(patience, (patience.waited() / 8).max(SHORTEST_SLEEP));
            Ok(())
        })
    }

    /// The loop of every blocking call. `None` means that the time ran out.
    fn poll_until<T>(
        &mut self,
        timeout: Duration,
        mut check: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut patience = Patience::new(timeout);
        loop {
            match check(self)? {
                None if patience.lasts(&self.wires.platform) => {
                    self.pause(&mut patience, Duration::MAX)
                }
                outcome => return Ok(outcome),
            }
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.protocol.desk().closing.store(true, Ordering::Release);
        if !(std::thread::panicking() || self.wires.platform.is_dead()) {
            // No event says that a peer's kernel has acknowledged.
            self.waiting = Waiting::Spin;
            self.submit();
            let settle =
                |context: &mut Self| Ok(context.protocol.settle(&mut context.wires).then_some(()));
            let _ = self.poll_until(LINGER, settle);
        }
        self.wires.shut_down();
        self.protocol.close();
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("index", &self.index()).finish_non_exhaustive()
    }
}
