//! libibverbs, as far as we use it: its types, and one table of its functions.

#[cfg(feature = "link-ibverbs")]
mod layout;
mod library;
mod types;

pub use library::Library;
pub(crate) use types::*;
