//! The engine's endpoint under an endpoint or a scalable endpoint.
//!
//! A plain endpoint has one context. A scalable one has one for each rx context, and after those one for each tx
//! context, so that no two threads share any. But where it has one of each, and they cannot be in use at once, they
//! share a lane: a reply then goes back on its request's link, and on TCP carries the kernel's acknowledgement.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use weftline::{Builder, Endpoint, Transport};

use crate::av::Av;
use crate::domain::Domain;
use crate::errno::{Errno, Outcome};
use crate::gate::lock;
use crate::lane::{Core, Lane};
use crate::name::Name;
use crate::offer::{self, Terms};
use crate::sys::*;

/// An `fi_info`, as an endpoint reads it.
pub struct Wishes {
    pub terms: Terms,
    pub source: Option<Name>,
    pub destination: Option<Name>,
    pub auth_key: Option<Vec<u8>>,
}

/// What the engine's endpoint is opened from. Unlike `Wishes`, it has no pointers, and can be kept.
#[derive(Clone)]
pub struct Plan {
    kind: fi_ep_type,
    /// How many of tx and of rx the application may make: none, unless it is scalable.
    contexts: [usize; 2],
    source: Option<Name>,
    is_to_a_service: bool,
    auth_key: Option<Vec<u8>>,
}

struct Base {
    /// `None` for datagrams, whose lane has all that there is.
    endpoint: Option<Endpoint>,
    /// A datagram endpoint has no address until it is open, so it waits here to be enabled.
    datagrams: Option<Core>,
    name: Name,
}

pub struct Site {
    pub domain: Arc<Domain>,
    /// With what it was opened for, until a context is enabled and it can no longer move.
    base: Mutex<(Base, Option<Plan>)>,
    pub av: OnceLock<Arc<Av>>,
    /// Whether each of a scalable endpoint's contexts has been made, the rx ones first.
    made: Vec<AtomicBool>,
    rx_contexts: usize,
    pub common_lane: Option<Arc<Lane>>,
}

impl Plan {
    pub fn new(wishes: &Wishes, is_scalable: bool) -> Self {
        let ep = &wishes.terms.ep;
        Self {
            kind: ep.type_,
            contexts: [ep.tx_ctx_cnt, ep.rx_ctx_cnt]
                .map(|it| if is_scalable { it.max(1) } else { 0 }),
            source: wishes.source.clone(),
            is_to_a_service: matches!(wishes.destination, Some(Name::Host(_))),
            auth_key: wishes.auth_key.clone(),
        }
    }

    pub fn listener(&self) -> Option<SocketAddr> {
        match self.source {
            Some(Name::Host(address)) if self.source != Some(Name::ANY) => Some(address),
            _ => None,
        }
    }

    fn builder(&self) -> Builder {
        let builder = Endpoint::builder().tx_depth(offer::TX_SIZE).rx_depth(2 * offer::RX_SIZE);
        self.listener().into_iter().fold(builder, Builder::listen).holding_budget(offer::BUFFERED)
    }

    fn has_service(&self) -> bool {
        self.listener().is_some_and(|address| address.port() != 0)
    }

    /// A node and a service name a UDP socket.
    pub fn datagram_builder(&self) -> Builder {
        let is_udp = self.has_service() || self.is_to_a_service;
        if is_udp { self.builder().transports([Transport::Tcp]) } else { self.builder() }
    }
}

impl Base {
    fn open(domain: &Domain, plan: &Plan) -> Outcome<Self> {
        if matches!(plan.source, Some(Name::Reliable(_) | Name::Datagram(_))) {
            return Errno(libc::EADDRNOTAVAIL).because(
                "a name from fi_getname belongs to one endpoint; take a source from fi_getinfo",
            );
        }
        let [tx, rx] = plan.contexts;
        match plan.kind {
            FI_EP_DGRAM if tx + rx == 0 && plan.auth_key.is_none() => {
                let datagrams = plan.datagram_builder().open_movable_datagrams()?;
                let name = Name::Datagram(datagrams.address());
                Ok(Self {
                    endpoint: None,
                    name,
                    datagrams: Some(Core::Datagrams(Box::new(datagrams))),
                })
            }
            FI_EP_RDM | FI_EP_UNSPEC if tx.max(rx) <= offer::MOST_CONTEXTS => {
                let builder = plan.builder().rx_contexts(rx.max(1)).tx_contexts((tx + rx).max(1));
                let endpoint = match plan.auth_key.as_ref().or(domain.auth_key.as_ref()) {
                    Some(key) => builder.job_key(key).open()?,
                    None if plan.has_service() => {
                        tracing::warn!(
                            "whoever reaches the service is admitted; set FI_WEFTLINE_KEY"
                        );
                        builder.admit_anyone().open()?
                    }
                    None => builder.open()?,
                };
                let name = Name::Reliable(endpoint.address());
                Ok(Self { endpoint: Some(endpoint), name, datagrams: None })
            }
            _ => {
                let text = "an endpoint is FI_EP_RDM, with at most 256 contexts of each kind and none \
                            shared, or FI_EP_DGRAM, with no auth_key and not scalable";
                Errno::UNSUPPORTED.because(text)
            }
        }
    }
}

impl Site {
    pub fn open(domain: &Arc<Domain>, plan: Plan) -> Outcome<Self> {
        let base = Base::open(domain, &plan)?;
        let [tx, rx_contexts] = plan.contexts;
        let made = (0..tx + rx_contexts).map(|_| AtomicBool::new(false)).collect();
        let (domain, av) = (Arc::clone(domain), OnceLock::new());
        let common_lane =
            ([tx, rx_contexts] == [1, 1] && domain.all_lanes.is_some()).then(Lane::new);
        Ok(Self {
            domain,
            base: Mutex::new((base, Some(plan))),
            av,
            made,
            rx_contexts,
            common_lane,
        })
    }

    pub fn name(&self) -> Name {
        lock(&self.base).0.name.clone()
    }

    /// Moves it to another source. It stays where it was if that fails.
    pub fn rename(&self, source: Name) -> Outcome {
        let (base, Some(plan)) = &mut *lock(&self.base) else {
            return Errno::BAD_STATE.because("set an endpoint's name before you enable it");
        };
        if source != base.name && Some(&source) != plan.source.as_ref() {
            let moved = Plan { source: Some(source), ..plan.clone() };
            (*base, *plan) = (Base::open(&self.domain, &moved)?, moved);
        }
        Ok(())
    }

    /// The engine's index for a scalable endpoint's context. Each can be made once.
    pub fn make_context(&self, is_tx: bool, index: i32) -> Outcome<usize> {
        let mut range = if is_tx { self.rx_contexts..self.made.len() } else { 0..self.rx_contexts };
        let (kind, count) = (if is_tx { "tx" } else { "rx" }, range.len());
        match index.try_into().ok().and_then(|index| range.nth(index)) {
            Some(place) if !self.made[place].swap(true, Ordering::Relaxed) => {
                Ok(if self.common_lane.is_some() { 0 } else { place })
            }
            Some(_) => Errno::BUSY.because(format_args!("{kind} context {index} was made already")),
            None => Errno::INVALID.because(format_args!(
                "there is no {kind} context {index}: the endpoint has {count}"
            )),
        }
    }

    /// Whether a context that would share the common lane may still be made.
    pub fn awaits_twin(&self) -> bool {
        self.common_lane.is_some() && self.made.iter().any(|it| !it.load(Ordering::Relaxed))
    }

    pub fn open_context(&self, index: usize) -> Outcome<Core> {
        let (base, plan) = &mut *lock(&self.base);
        *plan = None;
        match &base.endpoint {
            Some(it) => Ok(Core::Reliable(Box::new(it.token(index)?.open_movable()?))),
            None => base.datagrams.take().ok_or(Errno::BAD_STATE),
        }
    }
}
