//! The context: one thread's queues, links and memory.

mod messages;
mod rma;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_topology::Placement;

pub use messages::{Claim, Envelope, RecvOp, SendOp};
pub use rma::RmaOp;

use crate::mailbox::Command;
use crate::protocol::Protocol;
use crate::wires::Wires;
use crate::{
    Buffer, Completion, Endpoint, Error, ErrorKind, LinkInfo, Pool, Request, Result, Target,
};

/// How long a dropped context keeps trying to send what it has accepted.
const LINGER: Duration = Duration::from_secs(1);
/// A blocking call spins this many times between looks at the clock and offers to yield.
const SPINS: u32 = 256;

/// One thread's share of an endpoint: a tx half and an rx half, each with its own completion queue.
///
/// Nothing happens between calls, except what a NIC does by itself, so keep calling
/// [`poll`](Self::poll). A context takes no lock and shares no writes with another, and cannot
/// leave the thread that opened it.
///
/// Dropping it sends what was already on its way, for at most a second. Then its links and windows
/// close, and the buffers of unfinished operations are dropped.
pub struct Context {
    wires: Wires,
    protocol: Protocol,
    endpoint: Endpoint,
    node: Option<usize>,
    /// Where it is pinned, if the engine pinned it. On a shared core an idle poll yields.
    placement: Option<Arc<Placement>>,
    /// Which queue `take` tries first.
    rx_first: bool,
    not_send: PhantomData<*const ()>,
}

impl Context {
    pub(crate) fn open(
        endpoint: Endpoint,
        index: usize,
        placement: Option<Arc<Placement>>,
    ) -> Result<Self> {
        let (shared, node) = (endpoint.shared(), weftline_topology::current_node());
        let (wires, queues) = Wires::open(shared, node)?;
        let protocol = Protocol::new(shared, index as u16);
        shared.commands.send(Command::Opened { context: index as u16, queues });
        Ok(Self {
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

    /// Makes `count` zeroed buffers of `len` bytes, on this context's node and registered with the
    /// NIC. Every context of the endpoint can use them at full speed.
    pub fn pool(&self, count: usize, len: usize) -> Result<Pool> {
        Pool::new(count, len, self.node, self.wires.device())
    }

    /// Makes one such buffer. It is slow, so keep the buffer.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Ok(self.pool(1, len)?.take().expect("a new pool is full"))
    }

    /// Sends what is waiting, handles what has arrived, and returns how many completions are ready
    /// to [`take`](Self::take). It does a bounded amount of work and never blocks.
    #[inline]
    pub fn poll(&mut self) -> usize {
        let active = self.protocol.poll(&mut self.wires);
        let ready = self.protocol.tx.ready() + self.protocol.rx.ready();
        if !active && ready == 0 && self.placement.as_ref().is_some_and(|it| it.is_crowded()) {
            std::thread::yield_now();
        }
        ready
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
        let (tx, rx) = (&mut self.protocol.tx, &mut self.protocol.rx);
        if tx.ready() == 0 || (self.rx_first && rx.ready() > 0) { rx.take() } else { tx.take() }
    }

    /// The oldest completion of the tx half: a send, a read or a write.
    #[inline]
    pub fn take_tx(&mut self) -> Option<Completion> {
        self.protocol.tx.take()
    }

    /// The oldest completion of the rx half: a receive, or a window that has closed.
    #[inline]
    pub fn take_rx(&mut self) -> Option<Completion> {
        self.protocol.rx.take()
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

    /// Makes the link to `target` ahead of traffic, and reports its transport. It polls for at
    /// most the endpoint's timeout. It is also the way to try again after a link or a peer is lost.
    pub fn connect(&mut self, target: impl Into<Target>) -> Result<LinkInfo> {
        let target = target.into();
        self.start_connect(target)?;
        // The control thread gives up after the timeout, and knows the cause better.
        let timeout = self.endpoint.shared().settings.timeout + Duration::from_secs(1);
        self.poll_until(timeout, |context| context.link(target))?.ok_or_else(|| {
            let text = format!("after {timeout:?}, {}", self.protocol.explain_link(target));
            Error::new(ErrorKind::TimedOut, text)
        })
    }

    /// Starts what [`connect`](Self::connect) waits for. Poll, and ask [`link`](Self::link).
    pub fn start_connect(&mut self, target: impl Into<Target>) -> Result<()> {
        self.protocol.connect(target.into())
    }

    /// The link to `target`: `None` if it is not up yet, and an error if it failed or was lost.
    pub fn link(&self, target: impl Into<Target>) -> Result<Option<LinkInfo>> {
        self.protocol.link_info(target.into())
    }

    /// The loop of every blocking call. `None` means that the time ran out.
    fn poll_until<T>(
        &mut self,
        timeout: Duration,
        mut check: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut since = None;
        loop {
            for _ in 0..if timeout.is_zero() { 1 } else { SPINS } {
                if let Some(value) = check(self)? {
                    return Ok(Some(value));
                }
                self.poll();
            }
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if waited >= timeout {
                return check(self);
            }
            if waited > Duration::from_micros(100) {
                std::thread::yield_now();
            }
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !std::thread::panicking() {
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

/// The options that sends, reads and writes have in common, for a builder with a field `options`.
macro_rules! tx_options {
    () => {
        /// A value of the caller's, returned in the completion.
        #[inline]
        pub fn user(mut self, user: u64) -> Self {
            self.options.user = user;
            self
        }

        /// What the completion promises, instead of the endpoint's default. A read always
        /// completes when its data has arrived.
        #[inline]
        pub fn level(mut self, level: $crate::Level) -> Self {
            self.options.level = level;
            self
        }

        /// Lets the operation wait for the next `poll` or `submit` even on an idle link, so that
        /// several share a doorbell or a system call.
        #[inline]
        pub fn batch(mut self) -> Self {
            self.options.batch = true;
            self
        }
    };
}
use tx_options;
