//! What libfabric calls. Every function here has the contract of its man page: pointers are valid, or null where
//! that is allowed, and calls are kept apart as the domain's threading level says. "The contract" means that.

mod atomic;
mod av;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod fabric;
mod handle;
mod info;
mod log;
mod messages;
mod notify;
mod region;
mod rma;
mod transfer;
mod unsupported;

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use crate::errno::{Errno, Outcome};
use crate::sys::*;

/// Runs an entry point's body, so that an error is its negative errno and a panic stays here.
#[inline(always)]
fn guard<R: From<i16> + TryFrom<usize>, T: Count>(body: impl FnOnce() -> Outcome<T>) -> R {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno::OTHER));
    let count = outcome.and_then(|it| it.count().try_into().map_err(|_| Errno::OTHER));
    count.unwrap_or_else(|errno| R::from(-errno.0 as i16))
}

/// What a call returns when it succeeds.
trait Count {
    fn count(self) -> usize;
}

impl Count for () {
    #[inline(always)]
    fn count(self) -> usize {
        0
    }
}

impl Count for usize {
    #[inline(always)]
    fn count(self) -> usize {
        self
    }
}

/// Defines entry points, whose bodies give an `Outcome`.
macro_rules! entry_points {
    ($($scope:vis fn $name:ident($($argument:tt: $type:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        $scope unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the contract. These bodies only pass their arguments on.
            $crate::ffi::guard(#[inline(always)] || unsafe { $body })
        }
    )*};
}
use entry_points;

/// # Safety
///
/// `pointer` must be null or valid.
#[inline(always)]
unsafe fn needed<'a, T>(pointer: *const T, what: &str) -> Outcome<&'a T> {
    // SAFETY: the caller's promise.
    let found = unsafe { pointer.as_ref() };
    found.map_or_else(|| Errno::INVALID.because(format_args!("{what} must not be null")), Ok)
}

/// # Safety
///
/// `place` must be null or writable.
unsafe fn give<T>(place: *mut T, value: T) -> Outcome {
    if place.is_null() {
        return Errno::INVALID.because("the place for a result must not be null");
    }
    // SAFETY: the caller's promise.
    unsafe { place.write_unaligned(value) };
    Ok(())
}

/// # Safety
///
/// `start` must be null, or point at `count` elements.
#[inline(always)]
unsafe fn slice<'a, T>(start: *const T, count: usize) -> Outcome<&'a [T]> {
    match count {
        0 => Ok(&[]),
        // SAFETY: the caller's promise.
        _ => unsafe { needed(start, "an array").map(|_| std::slice::from_raw_parts(start, count)) },
    }
}

/// # Safety
///
/// `text` must be null or a C string.
unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Copies as much of `bytes` as there is room for. Returns how much that was.
///
/// # Safety
///
/// `to` must be null, or have that room.
unsafe fn fill(to: *mut c_void, room: usize, bytes: &[u8]) -> usize {
    let len = if to.is_null() { 0 } else { room.min(bytes.len()) };
    if len > 0 {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(bytes.as_ptr(), to.cast(), len) };
    }
    len
}

/// As `fill`, and it ends with a zero byte even if it is cut short.
///
/// # Safety
///
/// The same.
unsafe fn fill_text(to: *mut c_char, room: usize, text: &[u8]) -> usize {
    let kept = &text[..text.len().min(room.saturating_sub(1))];
    // SAFETY: the caller's promise.
    unsafe { fill(to.cast(), room, &[kept, &[0]].concat()) }
}

/// libfabric keeps its own state in this.
static mut PROVIDER: fi_provider = fi_provider {
    version: 1,
    fi_version: 0,
    context: fi_context { internal: [null_mut(); 4] },
    name: c"weftline".as_ptr(),
    getinfo: Some(info::getinfo),
    fabric: Some(fabric::open),
    cleanup: Some(log::stop),
};

/// The newest version of the API that has been checked against.
const NEWEST: u32 = 2 << 16 | 6;

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let provider = &raw mut PROVIDER;
    let help =
        c"The job key that admits peers by node and service. Without it, a service admits anyone.";
    // SAFETY: libfabric calls this once, before anything else here, and the help has no format in it.
    unsafe {
        (*provider).fi_version = fi_version().min(NEWEST);
        fi_param_define(provider, c"key".as_ptr(), FI_PARAM_STRING, help.as_ptr());
    }
    let _ = catch_unwind(log::start);
    provider
}

#[test]
fn a_panic_or_an_error_becomes_a_negative_errno() {
    assert_eq!(guard::<i32, ()>(|| panic!("on purpose")), -(FI_EOTHER as i32));
    assert_eq!(guard::<isize, ()>(|| Err(Errno::AGAIN)), -libc::EAGAIN as isize);
    assert_eq!(guard::<isize, _>(|| Ok(3)), 3);
}
