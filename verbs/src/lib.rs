//! Weftline's RDMA transport.
//!
//! An endpoint opens one [`Device`]. Each of its contexts opens an [`Rc`] on its own thread, with
//! one completion queue and one shared receive queue. The control thread chooses a [`Route`] to a
//! peer, checks it with a [`Probe`], and makes a [`QueuePair`] for each link.
//!
//! A context may also have a [`Ud`]: one datagram queue pair, with queues of its own, that reaches
//! any peer whose [`UdOffer`] has been made into a [`UdAddress`]. A [`RawUd`] is one that needs no
//! introductions: it sends to any [`UdPeer`], and says which one each datagram came from.

pub mod bare;
mod beacon;
mod device;
mod error;
mod events;
mod inventory;
mod probe;
mod queue_pair;
mod queues;
mod rc;
mod region;
mod route;
#[cfg(any(test, feature = "strict-nic"))]
pub mod strict;
mod sys;
mod tuning;
mod ud;

pub use device::{Choice, Device};
pub use error::Error;
pub use events::DeviceEvent;
pub use inventory::{Gid, GidKind, Port};
pub use probe::Probe;
pub use queue_pair::{Offer, QueuePair};
pub use queues::Queues;
pub use rc::Rc;
pub use region::{Access, Region};
pub use route::{Paths, Route};
pub use sys::Library;
pub use tuning::Tuning;
pub use ud::{RawUd, Ud, UdAddress, UdName, UdOffer, UdPeer};
