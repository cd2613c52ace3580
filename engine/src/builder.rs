//! An endpoint's settings.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use crate::{Endpoint, Error, Io, Level, LinkKind, MAX_CONTEXTS, Result, Transport, Waiting};

/// The deepest tx queue, which also bounds the replies that a peer can make us owe.
pub(crate) const MAX_TX_DEPTH: usize = 1 << 16;
const MAX_RX_DEPTH: usize = 1 << 24;

/// Something that a program needs of an endpoint. One that cannot be met fails at open, by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Capability {
    /// Sending messages, tagged or not. It needs a tx context.
    Send,
    /// Receiving messages. It needs an rx context.
    Receive,
    /// Reading and writing remote windows. It needs a tx context.
    Rma,
    /// Offering windows to peers. It needs an rx context.
    RmaTarget,
    /// Reads and writes that finish while their target does not poll. Every link must then be on
    /// RC.
    NativeRma,
}

/// The settings for a new [`Endpoint`].
///
/// These variables override them as it opens, unless it [ignores](Self::ignore_environment) them:
///
/// | variable | example | overrides |
/// |---|---|---|
/// | `WEFTLINE_TRANSPORT` | `shm,tcp` | [`transports`](Self::transports) |
/// | `WEFTLINE_DEVICE` | `mlx5_0,mlx5_1:2` | [`device`](Self::device) and its port |
/// | `WEFTLINE_GID_INDEX` | `3` | [`gid_index`](Self::gid_index) |
/// | `WEFTLINE_CORES` | `0-3,8` | [`cores`](Self::cores) |
/// | `WEFTLINE_LISTEN` | `7000` | [`listen`](Self::listen) |
/// | `WEFTLINE_ADVERTISE` | `192.0.2.7:30700` | [`advertise`](Self::advertise) |
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) tx_contexts: usize,
    pub(crate) rx_contexts: usize,
    pub(crate) listen: SocketAddr,
    pub(crate) advertise: Option<SocketAddr>,
    pub(crate) reads_environment: bool,
    pub(crate) job_key: Option<Vec<u8>>,
    pub(crate) admit_anyone: bool,
    pub(crate) spread: bool,
    pub(crate) transports: Vec<Transport>,
    pub(crate) io: Option<Io>,
    pub(crate) link_kind: Option<LinkKind>,
    pub(crate) rc_limit: usize,
    pub(crate) capabilities: Vec<Capability>,
    pub(crate) verbs: weftline_verbs::Choice,
    /// In place of the host's libibverbs.
    pub(crate) verbs_library: Option<&'static weftline_verbs::Library>,
    /// In place of the real host.
    #[cfg(feature = "sim")]
    host: Option<crate::sim::Host>,
    pub(crate) cores: Option<Vec<usize>>,
    pub(crate) huge_pages: bool,
    pub(crate) level: Level,
    pub(crate) waiting: Waiting,
    pub(crate) tx_depth: usize,
    pub(crate) rx_depth: usize,
    pub(crate) holding_budget: usize,
    pub(crate) timeout: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            tx_contexts: 1,
            rx_contexts: 1,
            listen: (Ipv6Addr::UNSPECIFIED, 0).into(),
            advertise: None,
            reads_environment: true,
            job_key: None,
            admit_anyone: false,
            spread: false,
            transports: vec![Transport::Shm, Transport::Verbs, Transport::Tcp],
            io: None,
            link_kind: None,
            rc_limit: 1024,
            capabilities: Vec::new(),
            verbs: weftline_verbs::Choice::default(),
            verbs_library: None,
            #[cfg(feature = "sim")]
            host: None,
            cores: None,
            huge_pages: false,
            level: Level::default(),
            waiting: Waiting::Spin,
            tx_depth: 1024,
            rx_depth: 1 << 17,
            holding_budget: 64 << 20,
            timeout: Duration::from_secs(10),
        }
    }
}

impl Builder {
    /// This many contexts, each with a tx half and an rx half. The default is one.
    pub fn contexts(self, count: usize) -> Self {
        self.tx_contexts(count).rx_contexts(count)
    }

    /// Gives contexts `0..count` a tx half, which sends, reads and writes.
    pub fn tx_contexts(self, count: usize) -> Self {
        Self { tx_contexts: count, ..self }
    }

    /// Gives contexts `0..count` an rx half, which receives and serves windows.
    pub fn rx_contexts(self, count: usize) -> Self {
        Self { rx_contexts: count, ..self }
    }

    /// Where to listen for peers. The default is every address, on a port that the kernel picks.
    /// An RDMA port that has this address is preferred.
    pub fn listen(self, address: impl Into<SocketAddr>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// What to put in the endpoint's [`Address`](crate::Address), where peers reach it through NAT or
    /// a port mapping. Port 0 stands for the port that it listens on.
    pub fn advertise(self, address: impl Into<SocketAddr>) -> Self {
        Self { advertise: Some(address.into()), ..self }
    }

    /// Keeps these settings whatever the `WEFTLINE_*` variables say. A simulated host always does.
    pub fn ignore_environment(self) -> Self {
        Self { reads_environment: false, ..self }
    }

    /// Admits peers that hold the same key, and proves it to those that we reach by `host:port`.
    /// Make it long and random: a recorded handshake lets guesses be checked.
    pub fn job_key(self, key: impl AsRef<[u8]>) -> Self {
        Self { job_key: Some(key.as_ref().to_vec()), ..self }
    }

    /// Admits whoever can reach the listening port.
    pub fn admit_anyone(self) -> Self {
        Self { admit_anyone: true, ..self }
    }

    /// For a client of a service: what is sent to a bare [`Peer`](crate::Peer) goes to whichever of its rx
    /// contexts had the fewest such clients when the two met. Further contexts of this endpoint take the next ones.
    pub fn spread(self) -> Self {
        Self { spread: true, ..self }
    }

    /// The transports that links may use. The best that works is chosen for each peer, whatever
    /// their order here. The default is all of them.
    pub fn transports(self, allowed: impl IntoIterator<Item = Transport>) -> Self {
        Self { transports: allowed.into_iter().collect(), ..self }
    }

    /// What TCP links must run on: the endpoint or a context fails to open rather than use the
    /// other. By default each context takes io_uring if it can, and otherwise epoll.
    pub fn io(self, io: Io) -> Self {
        Self { io: Some(io), ..self }
    }

    /// Allows only this kind of link on verbs. By default a context makes RC links up to its
    /// [limit](Self::rc_limit), and UD links after that.
    pub fn link_kind(self, kind: LinkKind) -> Self {
        Self { link_kind: Some(kind), ..self }
    }

    /// How many RC links a context makes before it turns to UD: 1,024 by default. It does not hold
    /// where UD is not allowed, or for a [reserved](Endpoint::reserve_rc) peer.
    pub fn rc_limit(self, links: usize) -> Self {
        Self { rc_limit: links, ..self }
    }

    /// Makes `open` fail unless the endpoint has this capability.
    pub fn require(mut self, capability: Capability) -> Self {
        self.capabilities.push(capability);
        self
    }

    /// The RDMA devices that contexts choose from, such as `mlx5_0` or `mlx5_0,mlx5_1:2`, where `:2` is
    /// a port. By default they are the best and its equals, and each context takes the nearest. `open`
    /// fails if a device, port or GID that was named cannot be used.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.verbs.device = Some(name.into());
        self
    }

    /// The port, from 1, of each RDMA device that was not named with one.
    pub fn device_port(mut self, number: u8) -> Self {
        self.verbs.port = Some(number);
        self
    }

    /// The index of the GID to send from. By default one is chosen for each peer.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.verbs.gid_index = Some(index);
        self
    }

    /// The service level of every RDMA packet, from 0, the default, to 15.
    pub fn service_level(mut self, level: u8) -> Self {
        self.verbs.tuning.service_level = level;
        self
    }

    /// The traffic class of every RDMA packet that has a routing header. On RoCE v2 it is the IP
    /// header's DSCP, times four, plus ECN. The default is 0.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.verbs.tuning.traffic_class = class;
        self
    }

    /// The partition key, by its place in the port's table. The default is 0.
    pub fn partition_index(mut self, index: u16) -> Self {
        self.verbs.tuning.partition_index = index;
        self
    }

    /// How long the NIC waits for an acknowledgement on RC before it sends again, which it does six
    /// times. It is rounded up to 4.096 µs times a power of two. The default is 268 ms.
    pub fn retry_timeout(mut self, timeout: Duration) -> Self {
        self.verbs.tuning.retry_timeout = timeout;
        self
    }

    /// The most bytes in an RDMA packet: 256, 512, 1024, 2048 or 4096, and no more than the port's MTU,
    /// which is the default. A link uses the smaller of its two ends'.
    pub fn mtu(mut self, bytes: u32) -> Self {
        self.verbs.tuning.mtu = Some(bytes);
        self
    }

    /// The most bytes, headers included, that go to the NIC inside a work request: 512 by default,
    /// or less if the device allows less.
    pub fn inline_limit(mut self, bytes: usize) -> Self {
        self.verbs.tuning.inline_limit = bytes;
        self
    }

    /// The most reads and atomics that an RC link has in the NIC at once: 128 by default, or fewer if
    /// either device allows fewer.
    pub fn outstanding_reads(mut self, count: u8) -> Self {
        self.verbs.tuning.outstanding_reads = count;
        self
    }

    /// Makes pools and allocated windows fail unless they get reserved huge pages. Peers on this host
    /// cannot map those. By default large ones take huge pages where there are any.
    pub fn require_huge_pages(self) -> Self {
        Self { huge_pages: true, ..self }
    }

    /// Uses `library` in place of the host's libibverbs.
    #[cfg(feature = "strict-nic")]
    #[doc(hidden)]
    pub fn verbs_library(self, library: &'static weftline_verbs::Library) -> Self {
        Self { verbs_library: Some(library), ..self }
    }

    /// Makes [`open`](Self::open) open the endpoint on a simulated host.
    #[cfg(feature = "sim")]
    #[doc(hidden)]
    pub fn simulated_host(self, host: &crate::sim::Host) -> Self {
        Self { host: Some(host.clone()), ..self }
    }

    /// The CPUs for pinned contexts, in order. By default they are free cores near the NIC.
    pub fn cores(self, cores: impl IntoIterator<Item = usize>) -> Self {
        Self { cores: Some(cores.into_iter().collect()), ..self }
    }

    /// The level of operations that name none, until a context sets its own. The default is
    /// [`Level::Transmit`].
    pub fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// How contexts wait, until one sets its own way. The default is [`Waiting::Spin`].
    pub fn waiting(self, waiting: Waiting) -> Self {
        Self { waiting, ..self }
    }

    /// How many operations a tx half holds, from the post until the completion is taken: 1,024 by
    /// default, and at most 65,536.
    pub fn tx_depth(self, depth: usize) -> Self {
        Self { tx_depth: depth, ..self }
    }

    /// The same for an rx half: 131,072 by default. Memory is taken only as it is needed.
    pub fn rx_depth(self, depth: usize) -> Self {
        Self { rx_depth: depth, ..self }
    }

    /// The bytes of unmatched messages that each rx half holds before senders are told "full",
    /// on top of 32 KiB a link. The default is 64 MiB.
    pub fn holding_budget(self, bytes: usize) -> Self {
        Self { holding_budget: bytes, ..self }
    }

    /// How long a peer may be silent or unreachable before it is lost. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Starts listening, and starts the control thread.
    pub fn open(self) -> Result<Endpoint> {
        #[cfg(feature = "sim")]
        if let Some(host) = &self.host {
            return host.open(Self { host: None, ..self.clone() });
        }
        self.open_overridden(Endpoint::open)
    }

    pub(crate) fn allows(&self, transport: Transport) -> bool {
        self.transports.contains(&transport)
    }

    pub(crate) fn context_count(&self) -> usize {
        self.tx_contexts.max(self.rx_contexts)
    }

    /// The background context comes after the numbered ones, and has an rx half.
    pub(crate) fn has_rx_half(&self, context: u16) -> bool {
        usize::from(context) < self.rx_contexts || usize::from(context) == self.context_count()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let timeout_ms = self.timeout.as_millis().try_into().unwrap_or(usize::MAX);
        let ranges = [
            ("the number of contexts", self.context_count(), 1, MAX_CONTEXTS),
            ("tx_depth", self.tx_depth, 1, MAX_TX_DEPTH),
            ("rx_depth", self.rx_depth, 1, MAX_RX_DEPTH),
            ("holding_budget", self.holding_budget, 0, usize::MAX >> 2),
            ("the timeout in milliseconds", timeout_ms, 100, u32::MAX as usize),
        ];
        for (name, value, least, most) in ranges {
            if !(least..=most).contains(&value) {
                return Err(Error::invalid(format!(
                    "{name} must be from {least} to {most}, not {value}"
                )));
            }
        }
        if let Some(ip) = self.advertise.map(|address| address.ip().to_canonical())
            && (ip.is_unspecified() || ip.is_multicast())
        {
            return Err(Error::invalid(format!(
                "cannot advertise {ip}; give an address at which peers reach this endpoint"
            )));
        }
        if self.transports.is_empty() {
            return Err(Error::invalid("no transport is allowed; name at least one"));
        }
        if self.job_key.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("the job key is empty; give one, or use admit_anyone"));
        }
        self.verbs.tuning.check().map_err(Error::invalid)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("tx_contexts", &self.tx_contexts)
            .field("rx_contexts", &self.rx_contexts)
            .field("listen", &self.listen)
            .field("transports", &self.transports)
            .finish_non_exhaustive()
    }
}
