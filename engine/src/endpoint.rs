//! The endpoint: one address, its peers, its control thread, and the tokens for its contexts.

use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use weftline_shm::Card;
use weftline_topology::{Placement, Topology};
use weftline_verbs::{Device, Library};

use crate::address_vector::AddressVector;
use crate::control::ControlThread;
use crate::devices::{self, Devices};
use crate::mailbox::{Command, Commands, Desk, lock};
use crate::platform::Platform;
use crate::{
    Address, Builder, Capability, Context, Error, ErrorKind, Io, LinkKind, Peer, Result, Transport,
    host,
};

/// What the endpoint's handles, its contexts and its control thread all see.
pub(crate) struct Shared {
    pub(crate) settings: Builder,
    pub(crate) address: Address,
    pub(crate) namespace: u32,
    /// Each transport, or why it cannot be used.
    pub(crate) devices: Devices,
    pub(crate) tcp: Result<(), String>,
    pub(crate) shm: Result<Card, String>,
    pub(crate) peers: Mutex<AddressVector>,
    pub(crate) desks: Vec<Arc<Desk>>,
    pub(crate) commands: Commands,
    pub(crate) platform: Platform,
}

impl Shared {
    pub(crate) fn new(
        settings: Builder,
        platform: Platform,
        address: Address,
        namespace: u32,
        (devices, tcp, shm): Transports,
        commands: Commands,
    ) -> Self {
        let peers = Mutex::new(AddressVector::new(address.incarnation as u32));
        // The last is the background context's.
        let desks = (0..=settings.context_count()).map(|_| Desk::new(settings.holding_budget));
        let desks = desks.map(Arc::new).collect();
        Self { settings, address, namespace, devices, tcp, shm, peers, desks, commands, platform }
    }

    pub(crate) fn device(&self, index: u8) -> Result<Arc<Device>, String> {
        self.devices.as_ref().map(|all| Arc::clone(&all[usize::from(index)])).map_err(String::clone)
    }
}

struct Inner {
    shared: Arc<Shared>,
    local_addr: SocketAddr,
    topology: OnceLock<Result<Topology>>,
    placement: OnceLock<Result<Arc<Placement>>>,
    taken: Vec<AtomicBool>,
    /// Dropping it stops the control logic.
    _control: Box<dyn Send + Sync>,
}

/// One address with many contexts.
///
/// Clones share the endpoint, and any thread may use one. It closes when the last clone, token and
/// context are gone.
#[derive(Clone)]
pub struct Endpoint(Arc<Inner>);

impl Endpoint {
    /// The default settings: one context, every transport, and a port that the kernel picks.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn open(mut settings: Builder) -> Result<Self> {
        settings.check()?;
        let topology = Topology::discover().map_err(Error::resources)?;
        settings.verbs.near = Some(settings.listen.ip().to_canonical());
        let transports = open_transports(&mut settings, &Platform::Real)?;
        let listener = host::listen(settings.listen)?;
        let local_addr = listener.local_addr().map_err(Error::resources)?;
        let namespace = host::namespace();
        let address =
            host::new_address(host::advertised(&settings, local_addr), namespace, &Platform::Real);
        let (control, shared) = ControlThread::start(listener, topology.allowed(), |commands| {
            Shared::new(settings, Platform::Real, address, namespace, transports, commands)
        })?;
        Self::assemble(shared, local_addr, Some(topology), control)
    }

    /// Without a `topology`, it is read when it is first needed.
    pub(crate) fn assemble(
        shared: Arc<Shared>,
        local_addr: SocketAddr,
        topology: Option<Topology>,
        control: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let taken = shared.desks.iter().map(|_| AtomicBool::new(false)).collect();
        let topology = topology.map(Ok).map_or_else(OnceLock::new, OnceLock::from);
        let (placement, control) = (OnceLock::new(), Box::new(control));
        let inner = Inner { shared, local_addr, topology, placement, taken, _control: control };
        let endpoint = Self(Arc::new(inner));
        if endpoint.shared().settings.cores.is_some() {
            endpoint.placement()?;
        }
        Ok(endpoint)
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    /// The address to give to peers. It carries the secret that admits them.
    pub fn address(&self) -> Address {
        self.shared().address.clone()
    }

    /// Where the endpoint listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// How many contexts it has: the larger of the numbers of tx and rx halves.
    pub fn contexts(&self) -> usize {
        self.shared().settings.context_count()
    }

    /// Adds a peer by its address. Nothing is sent until a context uses it. An endpoint that is
    /// already known keeps its handle.
    pub fn insert(&self, address: &Address) -> Result<Peer> {
        lock(&self.shared().peers).insert(address)
    }

    /// Adds a peer as `name:port`, `192.0.2.7:port` or `[2001:db8::7]:port`. It must share our
    /// [job key](Builder::job_key) or [admit anyone](Builder::admit_anyone).
    ///
    /// The handle belongs to the first run of the peer that it reaches. After a restart, insert the
    /// name again.
    pub fn insert_host(&self, host_and_port: &str) -> Result<Peer> {
        lock(&self.shared().peers).insert_host(host_and_port)
    }

    /// Removes a peer, under every handle that names it. Its links close, and operations that wait
    /// on it fail at each context's next polls.
    pub fn remove(&self, peer: Peer) -> Result<()> {
        let (incarnation, handles) = lock(&self.shared().peers).remove(peer).ok_or_else(|| {
            Error::invalid(format!("{peer} is not in this endpoint's address vector"))
        })?;
        self.shared().commands.send(Command::Remove { incarnation, handles });
        Ok(())
    }

    /// Lets new links to `peer` be RC even past this endpoint's [limit](Builder::rc_limit). The peer has
    /// a limit of its own, so reserve on both sides.
    pub fn reserve_rc(&self, peer: Peer) -> Result<()> {
        lock(&self.shared().peers).reserve(peer).ok_or_else(|| {
            Error::invalid(format!("{peer} is not in this endpoint's address vector"))
        })
    }

    /// The token that opens context `index`. There is one, and it is free again if it is dropped
    /// unopened.
    pub fn token(&self, index: usize) -> Result<Token> {
        let taken = self.0.taken[..self.contexts()].get(index).ok_or_else(|| {
            Error::invalid(format!(
                "there is no context {index}: the endpoint has {}",
                self.contexts()
            ))
        })?;
        if taken.swap(true, Ordering::AcqRel) {
            return Err(Error::invalid(format!(
                "context {index} was already taken; each opens once"
            )));
        }
        Ok(Token { endpoint: self.clone(), index, opened: false })
    }

    pub(crate) fn background_token(&self) -> Result<Token> {
        if self.0.taken[self.contexts()].swap(true, Ordering::AcqRel) {
            return Err(Error::invalid(
                "the background context was already started; keep its handle",
            ));
        }
        Ok(Token { endpoint: self.clone(), index: self.contexts(), opened: false })
    }

    /// The CPUs that no pinned context has taken so far, or all of them if none is left.
    pub(crate) fn spare_cpus(&self) -> Vec<usize> {
        match self.0.placement.get() {
            Some(Ok(placement)) => placement.spare(),
            _ => self.topology().map_or(&[][..], Topology::allowed),
        }
        .to_vec()
    }

    /// The CPU for each context when it is pinned. The first call chooses them, and keeps other
    /// Weftline processes on this host off them.
    pub fn cores(&self) -> Result<&[usize]> {
        self.placement().map(|placement| placement.cpus())
    }

    /// What is wrong with those CPUs, such as having to share them. It is logged too.
    pub fn placement_warnings(&self) -> Result<&[String]> {
        self.placement().map(|placement| placement.warnings())
    }

    /// The index of the device for a context that is opening on `node`.
    pub(crate) fn device_for(
        &self,
        context: usize,
        node: Option<usize>,
        placement: Option<&Placement>,
    ) -> Result<u8> {
        let several = self.shared().devices.as_ref().ok().filter(|devices| devices.len() > 1);
        // Peers count on the background context's device before it opens.
        let Some(devices) = several.filter(|_| context < self.contexts()) else { return Ok(0) };
        let topology = self.topology()?;
        let node_of =
            |other: usize| placement.map_or(node, |it| topology.node_of_cpu(it.cpus()[other]));
        Ok(devices::choose(devices, topology, node, (0..context).map(node_of)) as u8)
    }

    fn topology(&self) -> Result<&Topology> {
        let discover = || Topology::discover().map_err(Error::resources);
        self.0.topology.get_or_init(discover).as_ref().map_err(Error::clone)
    }

    fn placement(&self) -> Result<&Arc<Placement>> {
        let (shared, topology) = (self.shared(), self.topology()?);
        let place = || {
            let near = match &shared.devices {
                Ok(all) => devices::nodes(all, topology),
                Err(_) => vec![
                    host::interface_with(shared.address.ips[0])
                        .and_then(|name| topology.node_of_interface(&name)),
                ],
            };
            let near: Vec<_> = near.into_iter().flatten().collect();
            let named = shared.settings.cores.as_deref();
            let placement =
                topology.place_among(self.contexts(), &near, named).map_err(Error::invalid)?;
            let placement = Arc::new(placement);
            shared.commands.send(Command::Placed(Arc::clone(&placement)));
            Ok(placement)
        };
        self.0.placement.get_or_init(place).as_ref().map_err(Error::clone)
    }
}

pub(crate) type Transports = (Devices, Result<(), String>, Result<Card, String>);

/// Opens what the settings allow, and checks the capabilities against it.
pub(crate) fn open_transports(settings: &mut Builder, platform: &Platform) -> Result<Transports> {
    if settings.capabilities.contains(&Capability::NativeRma) {
        settings.link_kind.get_or_insert(LinkKind::Rc);
    }
    let settings = &*settings;
    let allowed = |transport| match settings.allows(transport) {
        true => Ok(()),
        false => Err("the endpoint's settings do not allow it".to_owned()),
    };
    let unsupported = |text: String| Err(Error::new(ErrorKind::Unsupported, text));
    let choice = &settings.verbs;
    let device = allowed(Transport::Verbs).and_then(|()| {
        let system = || match platform.is_real() {
            true => Library::system(),
            false => Err(weftline_verbs::Error::NoDevice),
        };
        let library = settings.verbs_library.map_or_else(system, Ok);
        devices::open(library.map_err(|error| error.to_string())?, choice)
    });
    // Unless io_uring is required, epoll is enough: each context tries for a ring of its own.
    let io = settings.io.unwrap_or(Io::Epoll);
    let probe = |()| if platform.is_real() { weftline_uring::probe(io) } else { Ok(()) };
    let mut tcp = match allowed(Transport::Tcp).map(probe) {
        Ok(Err(error)) if settings.io.is_some() => return unsupported(error.to_string()),
        probed => probed.and_then(|probed| probed.map_err(|error| error.to_string())),
    };
    let mut shm = allowed(Transport::Shm).and_then(|()| match platform.is_real() {
        true => Card::new()
            .inspect_err(|error| tracing::info!("peers on this host cannot share memory: {error}"))
            .map_err(|error| error.to_string()),
        false => Err("simulated hosts share no memory".to_owned()),
    });
    for capability in &settings.capabilities {
        let obstacle = match (capability, &device) {
            (Capability::Send | Capability::Rma, _) if settings.tx_contexts == 0 => {
                "it needs a tx context"
            }
            (Capability::Receive | Capability::RmaTarget, _) if settings.rx_contexts == 0 => {
                "it needs an rx context"
            }
            (Capability::NativeRma, Err(reason)) => &format!("it needs verbs, but {reason}"),
            (Capability::NativeRma, _) if settings.link_kind == Some(LinkKind::Ud) => "it needs RC",
            (Capability::NativeRma, Ok(_)) => {
                let reason = "the endpoint requires NativeRma";
                (tcp, shm) = (Err(reason.to_owned()), Err(reason.to_owned()));
                continue;
            }
            _ => continue,
        };
        return unsupported(format!("the capability {capability:?} cannot be met: {obstacle}"));
    }
    let named = choice.device.is_some() || choice.port.is_some() || choice.gid_index.is_some();
    match (&device, &tcp, &shm) {
        (Err(verbs), ..) if named || settings.transports == [Transport::Verbs] => {
            unsupported(format!("cannot use verbs: {verbs}"))
        }
        (.., Err(shm)) if settings.transports == [Transport::Shm] => {
            unsupported(format!("cannot use shared memory: {shm}"))
        }
        (Err(verbs), Err(tcp), Err(shm)) => {
            unsupported(format!("cannot use TCP ({tcp}), verbs ({verbs}) or shared memory ({shm})"))
        }
        _ => Ok((device, tcp, shm)),
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("local_addr", &self.0.local_addr).finish_non_exhaustive()
    }
}

/// The right to open one context. Send it to the thread that will use the context.
#[derive(Debug)]
pub struct Token {
    pub(crate) endpoint: Endpoint,
    index: usize,
    opened: bool,
}

impl Token {
    /// The context's index.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Opens the context on this thread, with its memory on the NUMA node where the thread is
    /// running. Pin the thread first, or use [`open_pinned`](Self::open_pinned).
    pub fn open(self) -> Result<Context> {
        self.open_with(None, None)
    }

    /// Pins this thread to the context's [core](Endpoint::cores), and then opens the context.
    pub fn open_pinned(self) -> Result<Context> {
        let placement = Arc::clone(self.endpoint.placement()?);
        weftline_topology::pin_current_thread(placement.cpus()[self.index])
            .map_err(Error::resources)?;
        self.open_with(Some(placement), None)
    }

    /// `io` is in place of the setting.
    pub(crate) fn open_with(
        mut self,
        placement: Option<Arc<Placement>>,
        io: Option<Io>,
    ) -> Result<Context> {
        let context = Context::open(self.endpoint.clone(), self.index, placement, io)?;
        self.opened = true;
        Ok(context)
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.endpoint.0.taken[self.index].store(self.opened, Ordering::Release);
    }
}
