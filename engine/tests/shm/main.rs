//! What only shared memory has: mapped and shared windows, single copies, the bell, and peers that
//! cannot share memory or that misuse it.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod bell;
mod files;
mod mixed;
mod scribbles;
mod side;
mod stops;
mod strangers;
mod windows;
