//! What the calls that start an operation have in common: their buffers and their flags.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::endpoint::Ep;
use super::handle::own;
use super::slice;
use crate::errno::{Errno, Outcome, check_flags};
use crate::lane::{State, Ticket};
use crate::offer::{self, IOV_LIMIT};
use crate::sys::*;
use crate::user::{Parts, Span, Spans};

/// The names that the tables' long signatures use.
pub type EpPtr = *mut fid_ep;
pub type Opaque = *mut c_void;
pub type Bytes = *const c_void;

pub const TX_FLAGS: u64 = offer::TX_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE | FI_FENCE;

impl Ticket {
    /// For a call that takes the endpoint's flags.
    #[inline(always)]
    pub(super) fn usual(context: Opaque, implied: u64) -> Self {
        Self { context: context.expose_provenance(), flags: None, implied, is_mute: false }
    }

    #[inline(always)]
    pub(super) fn inject(implied: u64) -> Self {
        Self { is_mute: true, ..Self::usual(null_mut(), implied | FI_INJECT) }
    }

    #[inline(always)]
    pub(super) fn flagged(context: Opaque, flags: u64, known: u64) -> Outcome<Self> {
        check_flags("the call", flags, known)?;
        Ok(Self { flags: Some(flags), ..Self::usual(context, 0) })
    }
}

/// A call's buffers.
pub struct Vector {
    spans: Spans,
    count: usize,
    descriptor: Opaque,
}

impl Vector {
    pub const NONE: Self =
        Self { spans: [Span::EMPTY; IOV_LIMIT], count: 0, descriptor: null_mut() };

    /// # Safety
    ///
    /// The contract, here and below: the bytes stay valid.
    #[inline(always)]
    pub unsafe fn one(start: Bytes, len: usize, descriptor: Opaque) -> Outcome<Self> {
        let mut spans = Self::NONE.spans;
        // SAFETY: the contract.
        spans[0] = unsafe { Span::new(start, len) }?;
        Ok(Self { spans, count: 1, descriptor })
    }

    /// # Safety
    ///
    /// As above.
    #[inline(always)]
    pub unsafe fn of(parts: impl ExactSizeIterator<Item = (Opaque, usize)>) -> Outcome<Self> {
        if parts.len() > IOV_LIMIT {
            return Errno::INVALID
                .because(format_args!("iov_limit is {IOV_LIMIT}, not {}", parts.len()));
        }
        let mut vector = Self::NONE;
        for (start, len) in parts.filter(|part| part.1 > 0) {
            // SAFETY: the contract.
            vector.spans[vector.count] = unsafe { Span::new(start, len) }?;
            vector.count += 1;
        }
        Ok(vector)
    }

    /// # Safety
    ///
    /// As above, and both arrays have `count` elements. That of descriptors may be null.
    #[inline(always)]
    pub unsafe fn many(iov: *const iovec, descriptors: *mut Opaque, count: usize) -> Outcome<Self> {
        // SAFETY: the contract.
        unsafe {
            let vector = Self::of(slice(iov, count)?.iter().map(|it| (it.iov_base, it.iov_len)))?;
            let is_single = count == 1 && !descriptors.is_null();
            Ok(Self { descriptor: if is_single { *descriptors } else { null_mut() }, ..vector })
        }
    }

    #[inline(always)]
    pub fn parts(&self) -> Parts<'_> {
        Parts::new(&self.spans[..self.count], self.descriptor.addr())
    }
}

/// # Safety
///
/// `ep` must be an open endpoint or context of ours.
#[inline(always)]
pub unsafe fn post(ep: EpPtr, post: impl FnOnce(&mut State) -> Outcome) -> Outcome {
    // SAFETY: the caller's promise.
    let ep = unsafe { own::<Ep>(ep) };
    ep.lane.post(&ep.domain, post)
}
