//! What the engine's tests are written with: fabrics, endpoints that one thread drives, and child
//! processes.
//!
//! A test is a `fn(Fabric)`, and [`suite!`] makes a `#[test]` of it for each fabric. Every endpoint
//! listens on loopback or in its test's own network namespace, and dials only what its test has made.

#![allow(dead_code, unused_imports, unused_macros, reason = "each test binary uses a part")]

mod bytes;
mod doze;
mod drive;
mod fabric;
mod guest;
mod log;
mod pair;
mod port;
mod process;
mod relay;
mod sandbox;
pub mod seccomp;
mod simulated;
mod warnings;

pub use std::time::Duration;

pub use bytes::{Backing, assert_bytes, contents, pattern};
pub use doze::Doze;
pub use drive::{Drive, MOMENT, PATIENCE};
pub use fabric::{A, B, Fabric, open_all, open_one, window_memory};
pub use guest::Change;
pub use log::Log;
pub use pair::Pair;
pub use port::Port;
pub use process::{Channel, Process, Program, alone, enter};
pub use relay::Relay;
pub use sandbox::{Hosts, cover, restart_under_unshare, sandboxed, shell};
pub use simulated::{Simulated, Stopwatch, give_way, sleep};
pub use warnings::warnings_during;
pub use weftline::*;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// A length that is announced, and moves when it is matched.
pub const LONG: usize = 100 * KIB;

/// Asserts that an error's text holds each of `words`.
#[track_caller]
pub fn assert_names(error: &impl ToString, words: &[&str]) {
    let text = error.to_string();
    for word in words {
        assert!(text.contains(word), "{text:?} does not name {word:?}");
    }
}

/// Asserts that an error says that the peer is out of reach.
#[track_caller]
pub fn assert_lost(error: &Error) {
    use ErrorKind::{NotSent, OutcomeUnknown, PeerLost};
    assert!(matches!(error.kind(), NotSent | OutcomeUnknown | PeerLost), "{error:?}");
}

/// Makes a module of tests for each fabric, from the functions of the calling module.
///
/// - `every_fabric`: they stay on this thread, and reach the world only through the engine.
/// - `unsimulated`: they stay in this process, and need threads, host names or sockets of their own.
/// - `real_fabrics`: they stay in this process, and would measure the strict NIC by mistake.
/// - `with_verbs`: they need a fabric with an RDMA device.
/// - `with_rc`: they need a fabric with RC links.
/// - `on_strict_nics`: they make a device fail, so they run on the strict NIC and in the simulator.
/// - `without_devices`: they test logic that no device takes part in, so Soft-RoCE is spared them.
/// - `sandboxed`: they run in namespaces, which neither a real device nor the simulator reaches.
/// - `on_sockets`: they are about the sockets of TCP links.
/// - `alone`: they change their whole process, so they have one to themselves.
/// - `with_processes`: they start others, which the fabric must reach too. The strict NIC cannot.
/// - `without_epoll`: likewise, and they check a promise that epoll does not make.
///
/// With `also_on_mapped_windows` ahead of them, the first two groups also run on the fabric `mapped`.
/// `on_shared_memory` stands alone, for tests of that transport.
macro_rules! suite {
    (on_shared_memory: [$($test:ident),* $(,)?],) => {
        mod shm {
            suite!(@each Shm, cfg(test), $($test)*);
        }
    };
    (
        also_on_mapped_windows,
        every_fabric: [$($every:ident),* $(,)?],
        unsimulated: [$($outside:ident),* $(,)?],
        $($rest:tt)*
    ) => {
        mod mapped {
            suite!(@strict on_mapped, $($every)* $($outside)*);
        }
        suite! { every_fabric: [$($every),*], unsimulated: [$($outside),*], $($rest)* }
    };
    (also_on_mapped_windows, every_fabric: [$($every:ident),* $(,)?], $($rest:tt)*) => {
        suite! { also_on_mapped_windows, every_fabric: [$($every),*], unsimulated: [], $($rest)* }
    };
    (
        $(every_fabric: [$($every:ident),* $(,)?],)?
        $(unsimulated: [$($outside:ident),* $(,)?],)?
        $(real_fabrics: [$($real:ident),* $(,)?],)?
        $(with_verbs: [$($verbs:ident),* $(,)?],)?
        $(with_rc: [$($rc:ident),* $(,)?],)?
        $(on_strict_nics: [$($strict:ident),* $(,)?],)?
        $(without_devices: [$($logic:ident),* $(,)?],)?
        $(sandboxed: [$($boxed:ident),* $(,)?],)?
        $(on_sockets: [$($socket:ident),* $(,)?],)?
        $(alone: [$($alone:ident),* $(,)?],)?
        $(with_processes: [$($process:ident),* $(,)?],)?
        $(without_epoll: [$($ring:ident),* $(,)?],)?
    ) => {
        mod shm {
            suite!(
                @each Shm, cfg(test), $($($every)*)? $($($outside)*)? $($($real)*)? $($($logic)*)?
                $($($boxed)*)? $($($alone)*)? $($($process)*)? $($($ring)*)?
            );
        }
        mod tcp {
            suite!(
                @each Tcp, cfg(test), $($($every)*)? $($($outside)*)? $($($real)*)? $($($logic)*)?
                $($($boxed)*)? $($($socket)*)? $($($alone)*)? $($($process)*)? $($($ring)*)?
            );
        }
        mod epoll {
            suite!(
                @each Epoll, cfg(test), $($($every)*)? $($($outside)*)? $($($real)*)? $($($logic)*)?
                $($($boxed)*)? $($($socket)*)? $($($alone)*)? $($($process)*)?
            );
        }
        mod strict {
            suite!(
                @strict on_strict, $($($every)*)? $($($outside)*)? $($($verbs)*)? $($($rc)*)?
                $($($strict)*)? $($($logic)*)? $($($boxed)*)? $($($alone)*)?
            );
        }
        mod ud {
            suite!(
                @strict on_ud, $($($every)*)? $($($outside)*)? $($($verbs)*)? $($($strict)*)?
                $($($logic)*)? $($($boxed)*)? $($($alone)*)?
            );
        }
        mod sim_ud {
            suite!(@strict on_sim_ud, $($($every)*)? $($($verbs)*)? $($($strict)*)? $($($logic)*)?);
        }
        mod verbs_ud {
            suite!(
                @each VerbsUd,
                ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE",
                $($($every)*)? $($($outside)*)? $($($real)*)? $($($verbs)*)? $($($alone)*)?
                $($($process)*)? $($($ring)*)?
            );
        }
        mod verbs {
            suite!(
                @each Verbs,
                ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE",
                $($($every)*)? $($($outside)*)? $($($real)*)? $($($verbs)*)? $($($rc)*)?
                $($($alone)*)? $($($process)*)? $($($ring)*)?
            );
        }
    };
    (@strict $on:ident, $($test:ident)*) => {$(
        #[test]
        fn $test() {
            crate::harness::enter(module_path!(), stringify!($test));
            crate::harness::Fabric::$on(super::$test);
        }
    )*};
    (@each $fabric:ident, $attribute:meta, $($test:ident)*) => {$(
        #[test]
        #[$attribute]
        fn $test() {
            crate::harness::enter(module_path!(), stringify!($test));
            super::$test(crate::harness::Fabric::$fabric);
        }
    )*};
}
