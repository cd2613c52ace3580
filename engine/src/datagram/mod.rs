//! Unreliable datagrams, on a UD queue pair or a UDP socket.
//!
//! Only the user's bytes go on the wire. They are copied to and from the carrier's own buffers, so
//! no NIC or kernel holds a user's buffer between calls, and any memory will do.

mod address;
mod carrier;
mod operations;

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

pub use address::DatagramAddress;
pub use carrier::DatagramInfo;
use carrier::{Carrier, Opened};
pub use operations::{DatagramCompletion, DatagramRecvOp, DatagramSendOp};

use crate::error::Cause;
use crate::patience::Patience;
use crate::platform::Platform;
use crate::{Builder, Capability, Error, ErrorKind, Level, Request, Result};

static TRUNCATED: Cause = Cause::fixed(
    ErrorKind::Truncated,
    "the datagram was longer than its buffer; post a longer one",
);
static CANCELLED: Cause = Cause::fixed(ErrorKind::Cancelled, "the receive was cancelled");

/// Sends and receives datagrams, which may be lost, repeated or reordered but arrive whole.
///
/// It has no peers, links or threads, and admits anyone who can reach it. It cannot leave the thread
/// that [opened](Builder::open_datagrams) it, and nothing happens between calls, so keep calling
/// [`poll`](Self::poll).
///
/// ```
/// use std::time::Duration;
/// use weftline::{Endpoint, Transport};
///
/// // `Transport::Tcp` stands for UDP. Leave it out to have UD wherever there is RDMA.
/// let settings = Endpoint::builder().listen(([127, 0, 0, 1], 0)).transports([Transport::Tcp]);
/// let mut server = settings.clone().open_datagrams()?;
/// let mut client = settings.open_datagrams()?;
///
/// let question = server.recv(vec![0; 64]).post()?;
/// let answer = client.recv(vec![0; 64]).post()?;
/// client.inject(server.address(), b"ping").post()?;
///
/// let asked = server.wait(question, Duration::from_secs(10))?.ok()?;
/// server.inject(asked.source.unwrap(), b"pong").post()?;
/// assert_eq!(client.wait(answer, Duration::from_secs(10))?.ok()?.data(), b"pong");
/// # Ok::<(), weftline::Error>(())
/// ```
pub struct DatagramEndpoint {
    carrier: Carrier,
    address: DatagramAddress,
    max_len: usize,
    info: DatagramInfo,
    level: Level,
    tx_depth: usize,
    rx_depth: usize,
    /// The index in its requests. It is random, so that another endpoint's are refused.
    name: u32,
    serial: u32,
    /// Sends that wait for the NIC, each with its number on the carrier.
    leaving: VecDeque<(u64, DatagramCompletion)>,
    sent: VecDeque<DatagramCompletion>,
    posted: VecDeque<DatagramCompletion>,
    received: VecDeque<DatagramCompletion>,
    /// Which queue `take` tries first.
    rx_first: bool,
    dropped: u64,
    /// An error once the carrier has failed for good.
    health: Result<()>,
}

impl Builder {
    /// Opens a datagram endpoint on this thread: on UD if verbs is allowed and works, and else on UDP,
    /// which [`Transport::Tcp`](crate::Transport::Tcp) allows.
    ///
    /// It takes `transports`, `listen`, `advertise`, `io`, `device`, `device_port`, `gid_index`, `level`,
    /// `tx_depth` and `rx_depth` from these settings. It cannot check a job key, and refuses one.
    pub fn open_datagrams(self) -> Result<DatagramEndpoint> {
        self.open_overridden(Self::open_datagrams_as_set)
    }

    fn open_datagrams_as_set(mut self) -> Result<DatagramEndpoint> {
        self.check()?;
        let unsupported = |text| Err(Error::new(ErrorKind::Unsupported, text));
        let is_beyond = |it: &&Capability| !matches!(it, Capability::Send | Capability::Receive);
        if let Some(capability) = self.capabilities.iter().find(is_beyond) {
            return unsupported(format!(
                "the capability {capability:?} cannot be met by datagrams; use open"
            ));
        }
        if self.job_key.is_some() {
            return unsupported("a datagram endpoint admits anyone; drop the job key".into());
        }
        let Opened { carrier, address, max_len, info } = carrier::open(&mut self)?;
        let (leaving, sent, posted, received) = Default::default();
        Ok(DatagramEndpoint {
            carrier,
            address,
            max_len,
            info,
            level: self.level,
            tx_depth: self.tx_depth,
            rx_depth: self.rx_depth,
            name: u32::from_le_bytes(Platform::Real.random()),
            serial: 0,
            leaving,
            sent,
            posted,
            received,
            rx_first: false,
            dropped: 0,
            health: Ok(()),
        })
    }
}

impl DatagramEndpoint {
    /// The address to give to peers. If it listens on every IP address, this has the likeliest, and
    /// replies leave from whichever one the route to their peer has.
    pub fn address(&self) -> DatagramAddress {
        self.address
    }

    /// The longest datagram that it sends: the port's MTU on UD, and on UDP what the interface's MTU
    /// leaves after the headers, up to 8 KiB. A peer's may be less.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// What it runs on, and why.
    pub fn info(&self) -> &DatagramInfo {
        &self.info
    }

    /// How many datagrams got here and were dropped: those that a poll found with no receive posted,
    /// and on UDP those that overflowed the socket. A NIC does not say what it had no room for.
    pub fn dropped(&self) -> u64 {
        self.dropped + self.carrier.dropped()
    }

    /// Sends what is waiting, fills receives, and returns how many completions are ready to
    /// [`take`](Self::take). It does a bounded amount of work and never blocks.
    ///
    /// It reads no more datagrams than there are receives. If there are none, it drops what it finds.
    #[inline]
    pub fn poll(&mut self) -> usize {
        if self.health.is_ok() {
            self.carrier.ring();
            match self.fill_receives() {
                Ok(()) => self.end_sends(),
                Err(reason) => self.fail(&reason),
            }
        }
        self.sent.len() + self.received.len()
    }

    #[inline]
    fn fill_receives(&mut self) -> Result<(), String> {
        let most = if self.posted.is_empty() { usize::MAX } else { self.posted.len() };
        self.carrier.receive(most, |source, bytes, len| {
            let Some(mut done) = source.and_then(|_| self.posted.pop_front()) else {
                self.dropped += 1;
                return;
            };
            let kept = bytes.len().min(done.buffer.len());
            done.buffer[..kept].copy_from_slice(&bytes[..kept]);
            if kept < len {
                // Where the carrier kept only a part, the rest of the buffer must not pass for data.
                done.buffer[kept..].fill(0);
                done.result = Err(Error::fixed(&TRUNCATED));
            }
            (done.source, done.len) = (source, len);
            self.received.push_back(done);
        })
    }

    #[inline]
    fn end_sends(&mut self) {
        while self.leaving.front().is_some_and(|&(number, _)| number < self.carrier.sent()) {
            self.sent.extend(self.leaving.pop_front().map(|(_, done)| done));
        }
    }

    #[cold]
    fn fail(&mut self, reason: &str) {
        let error = Error::new(ErrorKind::OutcomeUnknown, format!("{reason} during the send"));
        let ended = |done, error: &Error| DatagramCompletion { result: Err(error.clone()), ..done };
        self.sent.extend(self.leaving.drain(..).map(|(_, done)| ended(done, &error)));
        if self.carrier.recovers() {
            return tracing::warn!(
                "{reason}; datagrams are lost until the queue pair has restarted"
            );
        }
        let error =
            Error::new(ErrorKind::Failed, format!("{reason}; open a new datagram endpoint"));
        tracing::warn!("{error}");
        self.received.extend(self.posted.drain(..).map(|done| ended(done, &error)));
        self.health = Err(error);
    }

    /// Sends what was [batched](DatagramSendOp::batch).
    #[inline]
    pub fn submit(&mut self) {
        self.carrier.ring();
    }

    /// The oldest completion of a send or of a receive, by turns. It does not poll.
    #[inline]
    pub fn take(&mut self) -> Option<DatagramCompletion> {
        self.rx_first = !self.rx_first;
        if self.sent.is_empty() || (self.rx_first && !self.received.is_empty()) {
            self.take_rx()
        } else {
            self.take_tx()
        }
    }

    /// The oldest completion of a send.
    #[inline]
    pub fn take_tx(&mut self) -> Option<DatagramCompletion> {
        self.sent.pop_front()
    }

    /// The oldest completion of a receive.
    #[inline]
    pub fn take_rx(&mut self) -> Option<DatagramCompletion> {
        self.received.pop_front()
    }

    /// Cancels a receive that is still empty, which then completes as
    /// [`Cancelled`](ErrorKind::Cancelled). Returns `false` for any other operation.
    pub fn cancel(&mut self, request: Request) -> bool {
        let Some(done) = remove(&mut self.posted, request) else { return false };
        self.received
            .push_back(DatagramCompletion { result: Err(Error::fixed(&CANCELLED)), ..done });
        true
    }

    /// Polls until one operation ends, and returns its completion, whose own `result` says how. The
    /// others stay in their queues. After [`TimedOut`](ErrorKind::TimedOut) the operation goes on.
    pub fn wait(&mut self, request: Request, timeout: Duration) -> Result<DatagramCompletion> {
        let leaving = self.leaving.iter().map(|(_, done)| done);
        let mut all = self.received.iter().chain(&self.sent).chain(leaving).chain(&self.posted);
        if !all.any(|done| done.request == request) {
            return Err(Error::invalid("the request was taken already, or is another endpoint's"));
        }
        let mut patience = Patience::new(timeout);
        loop {
            match remove(&mut self.received, request).or_else(|| remove(&mut self.sent, request)) {
                Some(done) => return Ok(done),
                None if patience.lasts(&Platform::Real) => _ = self.poll(),
                None => {
                    let text = format!(
                        "after {timeout:?}, the datagram has not come or gone; it may be lost"
                    );
                    return Err(Error::new(ErrorKind::TimedOut, text));
                }
            }
        }
    }
}

fn remove(
    queue: &mut VecDeque<DatagramCompletion>,
    request: Request,
) -> Option<DatagramCompletion> {
    queue.remove(queue.iter().position(|done| done.request == request)?)
}

impl fmt::Debug for DatagramEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatagramEndpoint").field("address", &self.address).finish_non_exhaustive()
    }
}
