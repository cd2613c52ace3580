//! The engine's endpoint under an endpoint or a scalable endpoint.
//!
//! A plain endpoint has one context. A scalable one has one for each rx context, and after those one for each tx
//! context, so that no two threads share any.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use weftline::{Builder, Endpoint, Transport};

use crate::av::Av;
use crate::domain::Domain;
use crate::errno::{Errno, Outcome};
use crate::lane::Core;
use crate::name::Name;
use crate::offer::{self, Terms};
use crate::sys::*;

/// An `fi_info`, as an endpoint reads it.
#[derive(Default)]
pub struct Wishes {
    pub terms: Terms,
    pub source: Option<Name>,
    pub destination: Option<Name>,
    pub auth_key: Option<Vec<u8>>,
}

pub struct Site {
    pub domain: Arc<Domain>,
    /// `None` for datagrams, whose lane has all that there is.
    endpoint: Option<Endpoint>,
    pub name: Name,
    pub av: OnceLock<Arc<Av>>,
    /// Whether each of a scalable endpoint's contexts has been made, the rx ones first.
    made: Vec<AtomicBool>,
    rx_contexts: usize,
}

impl Wishes {
    fn listener(&self) -> Option<SocketAddr> {
        if let Some(Name::Host(address)) = self.source { Some(address) } else { None }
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
        let is_udp = self.has_service() || matches!(self.destination, Some(Name::Host(_)));
        if is_udp { self.builder().transports([Transport::Tcp]) } else { self.builder() }
    }
}

impl Site {
    /// Returns a datagram endpoint's core too, since it has no address until it is open.
    pub fn open(
        domain: &Arc<Domain>,
        wishes: &Wishes,
        is_scalable: bool,
    ) -> Outcome<(Self, Option<Core>)> {
        let ep = &wishes.terms.ep;
        let counts =
            if is_scalable { [ep.tx_ctx_cnt, ep.rx_ctx_cnt].map(|it| it.max(1)) } else { [0, 0] };
        let key = wishes.auth_key.as_ref().or(domain.auth_key.as_ref());
        let (endpoint, name, core) = match ep.type_ {
            FI_EP_DGRAM if !is_scalable && wishes.auth_key.is_none() => {
                let datagrams = wishes.datagram_builder().open_movable_datagrams()?;
                (
                    None,
                    Name::Datagram(datagrams.address()),
                    Some(Core::Datagrams(Box::new(datagrams))),
                )
            }
            FI_EP_RDM | FI_EP_UNSPEC if counts.iter().all(|&it| it <= offer::MOST_CONTEXTS) => {
                let builder = wishes.builder().rx_contexts(counts[1].max(1));
                let builder = builder.tx_contexts((counts[0] + counts[1]).max(1));
                let endpoint = match key {
                    Some(key) => builder.job_key(key).open()?,
                    None if wishes.has_service() => {
                        tracing::warn!(
                            "whoever reaches the service is admitted; set FI_WEFTLINE_KEY"
                        );
                        builder.admit_anyone().open()?
                    }
                    None => builder.open()?,
                };
                (Some(endpoint.clone()), Name::Reliable(endpoint.address()), None)
            }
            _ => {
                let text = "an endpoint is FI_EP_RDM, with at most 256 contexts of each kind and none \
                            shared, or FI_EP_DGRAM, with no auth_key and not scalable";
                return Errno::UNSUPPORTED.because(text);
            }
        };
        let made = (0..counts[0] + counts[1]).map(|_| AtomicBool::new(false)).collect();
        let (domain, av) = (Arc::clone(domain), OnceLock::new());
        Ok((Self { domain, endpoint, name, av, made, rx_contexts: counts[1] }, core))
    }

    /// The engine's index for a scalable endpoint's context. Each can be made once.
    pub fn make_context(&self, is_tx: bool, index: i32) -> Outcome<usize> {
        let mut range = if is_tx { self.rx_contexts..self.made.len() } else { 0..self.rx_contexts };
        let (kind, count) = (if is_tx { "tx" } else { "rx" }, range.len());
        match index.try_into().ok().and_then(|index| range.nth(index)) {
            Some(place) if !self.made[place].swap(true, Ordering::Relaxed) => Ok(place),
            Some(_) => Errno::BUSY.because(format_args!("{kind} context {index} was made already")),
            None => Errno::INVALID.because(format_args!(
                "there is no {kind} context {index}: the endpoint has {count}"
            )),
        }
    }

    pub fn open_context(&self, index: usize) -> Outcome<Core> {
        let endpoint = self.endpoint.as_ref().ok_or(Errno::BAD_STATE)?;
        Ok(Core::Reliable(Box::new(endpoint.token(index)?.open_movable()?)))
    }
}
