//! A libfabric provider on Weftline's public API. `docs/libfabric.md` says what it offers.
//!
//! `ffi` is what libfabric calls: it checks arguments, and turns pointers into the types of `user`. The rest
//! has no protocol of its own. Each endpoint, tx context or rx context is a `lane`, with one engine context.

#![deny(unsafe_code)]

mod av;
mod counter;
mod cq;
mod domain;
mod errno;
#[allow(unsafe_code)]
mod ffi;
#[allow(unsafe_code)]
mod gate;
mod janitor;
mod lane;
mod name;
mod offer;
mod region;
mod site;
#[allow(unsafe_code)]
mod sys;
#[allow(unsafe_code)]
mod user;
mod waiter;
