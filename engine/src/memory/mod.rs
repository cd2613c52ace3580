//! Who owns which bytes.
//!
//! A [`Buffer`] has one owner, and moves into an operation. A [`SharedBuffer`] is read-only.
//! [`Memory`] may change at any time, so it is only copied in and out. Each is an address, a length
//! and whatever keeps them valid, and that address stays put when the value moves.

mod buffer;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod exposed;
mod foreign;
mod list;
mod payload;
mod pool;
mod shared;

pub use buffer::{Buffer, SharedBuffer};
#[cfg(feature = "cuda")]
pub use cuda::CudaMemory;
pub use device::DeviceMemory;
pub(crate) use exposed::{Exposed, ExposedCounters};
pub use list::{Gather, Scatter};
pub use payload::{Destination, Payload};
pub use pool::Pool;
pub(crate) use pool::Sharing;
pub use shared::Memory;
