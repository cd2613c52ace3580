//! Tagged messages and remote memory access between processes, over RDMA or, without it, TCP.
//!
//! An [`Endpoint`] is one address with many [`Context`]s. A context belongs to one thread, which
//! posts operations to it and polls it for their [`Completion`]s. A buffer moves into its operation
//! and comes back with the completion, so it cannot be touched while the NIC or the kernel has it.
//!
//! ```
//! use std::time::Duration;
//! use weftline::{Endpoint, Tag};
//!
//! let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
//! let myself = endpoint.insert(&endpoint.address())?;
//! let mut context = endpoint.token(0)?.open()?;
//!
//! let receive = context.recv(Tag(7), vec![0; 64]).post()?;
//! context.send(myself, b"hello".to_vec()).tag(Tag(7)).post()?;
//! let completion = context.wait(receive, Duration::from_secs(10))?.ok()?;
//! assert_eq!(completion.data(), b"hello");
//! # Ok::<(), weftline::Error>(())
//! ```

#![deny(unsafe_code)]
#![warn(missing_debug_implementations)]

mod address;
mod address_vector;
pub mod asynchronous;
mod atomic;
mod background;
mod builder;
mod completion;
mod context;
mod control;
mod counter;
mod datagram;
mod devices;
mod endpoint;
mod environment;
mod error;
mod event;
#[allow(unsafe_code)]
mod fifo;
mod group;
mod host;
mod lazy;
mod mailbox;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod movable;
mod patience;
mod peer;
mod platform;
#[allow(unsafe_code)]
mod prefetch;
#[forbid(unsafe_code)]
mod protocol;
mod ranges;
mod report;
#[cfg(feature = "sim")]
pub mod sim;
mod slab;
mod sleep;
mod stats;
mod stored;
mod tag;
mod terms;
mod threads;
mod window;
#[allow(unsafe_code)]
mod wires;

pub use address::Address;
pub use atomic::{AtomicDomain, AtomicOp, Number};
pub use background::Background;
pub use builder::{Builder, Capability};
pub use completion::{Completion, Kind, Level, Request};
pub use context::{Claim, Context, Envelope, RecvManyOp, RecvOp, RmaOp, Scope, SendOp};
pub use counter::Counter;
pub use datagram::{
    DatagramAddress, DatagramCompletion, DatagramEndpoint, DatagramInfo, DatagramRecvOp,
    DatagramSendOp,
};
pub use endpoint::{Endpoint, Token};
pub use error::{Error, ErrorKind, Refused, Result};
pub use event::Event;
pub use group::{Group, GroupWindow, MAX_GATHER, MAX_RANKS};
#[cfg(feature = "cuda")]
pub use memory::CudaMemory;
pub use memory::{
    Buffer, Destination, DeviceMemory, Gather, Memory, Payload, Pool, Scatter, SharedBuffer,
};
pub use movable::Movable;
pub use peer::{LinkInfo, LinkKind, Peer, Target, Transport};
pub use ranges::Ranges;
pub use report::{
    LinkReport, LinkState, Listed, MessageReport, OperationReport, ReceiveReport, Report,
};
pub use sleep::{Waiting, Waker};
pub use stats::{ContextStats, LinkStats, Monitor, Traffic};
pub use tag::{Filter, Tag, TagFormat};
pub use threads::{Stop, Threads};
pub use weftline_uring::{Io, IoInfo};
pub use window::{
    CounterKind, NotifyMethod, RemoteWindow, Rights, Window, WindowInfo, WindowKey, WindowOptions,
};

/// The longest message that is sent at once, and the longest that can be injected. A longer one is
/// announced, and moves when a receive matches it.
pub const EAGER_LIMIT: usize = 8192;

/// The most tx or rx contexts that an endpoint can have.
pub const MAX_CONTEXTS: usize = 1024;

/// The most counters that a window can have.
pub const MAX_COUNTERS: usize = 1 << 16;

/// The most regions that a dynamic window can have at once.
pub const MAX_REGIONS: usize = 1024;

/// Which types may cross threads is part of the API.
const _: () = {
    const fn shared<T: Send + Sync + Unpin>() {}
    shared::<(Address, Builder, Endpoint, Token, Monitor, Waker, Stop, Threads<()>)>();
    shared::<(Buffer, SharedBuffer, Pool, Memory, Window, Counter)>();
    shared::<(Payload, Destination, Gather, Scatter)>();
    shared::<(asynchronous::Handle, asynchronous::Submitted)>();
    shared::<(Completion, Error, Refused, Event, Report)>();
};
