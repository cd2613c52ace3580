//! The objects that the application holds: libfabric's structure, and behind it ours.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::unsupported::*;
use super::{give, guard, needed};
use crate::errno::{Errno, Outcome};
use crate::sys::*;

/// A table of entry points, which nothing changes.
pub struct Table<T>(pub T);

// SAFETY: it has only numbers and functions.
unsafe impl<T> Sync for Table<T> {}

impl<T> Table<T> {
    pub const fn get(&'static self) -> *mut T {
        (&raw const self.0).cast_mut()
    }
}

/// What stands behind one kind of `fid`.
pub trait Object: Sized + 'static {
    /// libfabric's structure, which starts with a `fid`.
    type Face;
    const WHAT: &str;

    /// Its own table, by which its handles are told from others.
    fn table() -> &'static Table<fi_ops>;

    /// The handle is freed if this succeeds.
    fn close(&self) -> Outcome;

    /// # Safety
    ///
    /// `other` is a valid `fid`.
    unsafe fn bind(&self, _other: *mut fid, _flags: u64) -> Outcome {
        Errno::UNSUPPORTED.because(format_args!("nothing can be bound to {}", Self::WHAT))
    }

    /// # Safety
    ///
    /// `argument` is what the command says.
    unsafe fn control(&self, _command: u32, _argument: *mut c_void) -> Outcome {
        Err(Errno::UNSUPPORTED)
    }
}

#[repr(C)]
struct Handle<T: Object> {
    face: T::Face,
    object: T,
}

pub const fn ops<T: Object>() -> fi_ops {
    fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(close::<T>),
        bind: Some(bind::<T>),
        control: Some(control::<T>),
        ops_open: Some(no5),
        tostr: None,
        ops_set: Some(no5),
    }
}

/// Defines `Object::table`.
macro_rules! table {
    ($object:ty) => {
        fn table() -> &'static $crate::ffi::handle::Table<fi_ops> {
            use $crate::ffi::handle::{Table, ops};
            static TABLE: Table<fi_ops> = Table(ops::<$object>());
            &TABLE
        }
    };
}
pub(super) use table;

/// Gives the application a new handle. `face` makes libfabric's structure around its `fid`.
///
/// # Safety
///
/// `place` must be null or writable.
pub unsafe fn publish<T: Object>(
    place: *mut *mut T::Face,
    (class, context): (u32, *mut c_void),
    object: T,
    face: impl FnOnce(fid) -> T::Face,
) -> Outcome {
    if place.is_null() {
        object.close()?;
        return Errno::INVALID.because(format_args!("the place for {} must not be null", T::WHAT));
    }
    let face = face(fid { fclass: class as usize, context, ops: T::table().get() });
    // SAFETY: the caller's promise.
    unsafe { give(place, Box::into_raw(Box::new(Handle { face, object })).cast()) }
}

/// # Safety
///
/// `handle` must be an open one of this kind, as it is when it has led to one of that kind's tables.
#[inline(always)]
pub unsafe fn own<'a, T: Object>(handle: *mut impl Sized) -> &'a T {
    // SAFETY: the caller's promise.
    unsafe { &(*handle.cast::<Handle<T>>()).object }
}

/// # Safety
///
/// `handle` must be null or a valid `fid`, of any kind and provider.
pub unsafe fn find<'a, T: Object>(handle: *mut impl Sized) -> Option<&'a T> {
    // SAFETY: the caller's promise, and only handles of this kind have its table.
    unsafe {
        handle.cast::<fid>().as_ref().filter(|it| it.ops == T::table().get()).map(|_| own(handle))
    }
}

/// # Safety
///
/// As for `find`.
pub unsafe fn expect<'a, T: Object>(handle: *mut impl Sized) -> Outcome<&'a T> {
    // SAFETY: the caller's promise.
    let found = unsafe { find(handle) };
    found.map_or_else(
        || Errno::INVALID.because(format_args!("that is not {} of weftline's", T::WHAT)),
        Ok,
    )
}

/// For a close: fails if anything else holds the object.
pub fn check_unused<T>(object: &Arc<T>, what: &str) -> Outcome {
    match Arc::strong_count(object) {
        1 => Ok(()),
        _ => Errno::BUSY.because(format_args!("{what} is in use; first close what uses it")),
    }
}

unsafe extern "C" fn close<T: Object>(handle: *mut fid) -> c_int {
    // SAFETY: the contract, and `publish` made the handle from a box.
    guard(|| unsafe {
        own::<T>(handle).close().map(|()| drop(Box::from_raw(handle.cast::<Handle<T>>())))
    })
}

unsafe extern "C" fn bind<T: Object>(handle: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the contract.
    guard(|| unsafe {
        needed(other, "what is bound").and_then(|_| own::<T>(handle).bind(other, flags))
    })
}

unsafe extern "C" fn control<T: Object>(
    handle: *mut fid,
    command: c_int,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: the contract.
    guard(|| unsafe { own::<T>(handle).control(command as u32, argument) })
}
