//! `fi_mr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::endpoint::Ep;
use super::handle::{Object, Table, expect, find, publish, table};
use super::{domain, entry_points, give, needed, slice};
use crate::counter::Counter;
use crate::domain::Domain;
use crate::errno::{Errno, Outcome, check_flags};
use crate::region::Region;
use crate::sys::*;
use crate::user;

pub struct OpenRegion {
    pub region: Arc<Region>,
    pub domain: Arc<Domain>,
}

impl Object for OpenRegion {
    type Face = fid_mr;
    const WHAT: &str = "a memory region";
    table!(OpenRegion);

    fn close(&self) -> Outcome {
        self.domain.deregister(&self.region)
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Outcome {
        // SAFETY: the caller's promise.
        let counter = match unsafe { find::<Ep>(other) } {
            // Every endpoint of the domain serves it already.
            Some(_) => return check_flags("fi_mr_bind", flags, 0),
            // SAFETY: as above.
            None => unsafe { expect::<Arc<Counter>>(other) }?,
        };
        if flags != FI_REMOTE_WRITE || !Arc::ptr_eq(&counter.waiter.domain, &self.domain) {
            return Errno::INVALID
                .because("a region takes a counter of its own domain, for FI_REMOTE_WRITE");
        }
        if self.region.counter.set(Arc::clone(counter)).is_err() {
            return Errno::INVALID.because("the region has a counter already");
        }
        counter.waiter.needs_all_lanes.store(true, Relaxed);
        self.domain.lanes().iter().for_each(|lane| lane.visit().add_watcher(counter));
        counter.waiter.wake();
        Ok(())
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Outcome {
        match command {
            FI_ENABLE => Ok(()),
            // SAFETY: it takes one of these, whose pointers are valid.
            FI_GET_RAW_MR => unsafe {
                let raw = needed(argument.cast::<fi_mr_raw_attr>(), "the argument")?;
                let fits = *needed(raw.key_size, "key_size")? >= size_of::<u64>();
                give(raw.key_size, size_of::<u64>()).and(if fits {
                    Ok(())
                } else {
                    Err(Errno::TOO_SMALL)
                })?;
                let key = self.region.key.to_ne_bytes();
                give(raw.base_addr, self.region.base).and(give(raw.raw_key.cast(), key))
            },
            _ => Err(Errno::UNSUPPORTED),
        }
    }
}

/// # Safety
///
/// The contract of `fi_mr_map_raw`.
pub unsafe fn map_raw(argument: *const fi_mr_map_raw) -> Outcome {
    // SAFETY: the contract.
    unsafe {
        let raw = needed(argument, "the argument")?;
        match slice(raw.raw_key, raw.key_size)?.try_into() {
            Ok(bytes) => give(raw.key, u64::from_ne_bytes(bytes)),
            Err(_) => Errno::INVALID.because("a raw key has 8 bytes; take it from fi_mr_raw_attr"),
        }
    }
}

/// # Safety
///
/// The contract of `fi_mr_regattr`.
unsafe fn register(
    domain: &Arc<Domain>,
    attr: &fi_mr_attr,
    flags: u64,
    place: *mut *mut fid_mr,
) -> Outcome {
    check_flags("fi_mr_reg", flags, FI_RMA_EVENT)?;
    // SAFETY: the contract.
    let (start, len) = match unsafe { slice(attr.mr_iov, attr.iov_count) }? {
        [] => (std::ptr::null_mut(), 0),
        [one] => (one.iov_base, one.iov_len),
        _ => return Errno::INVALID.because("mr_iov_limit is 1"),
    };
    if attr.offset != 0 || attr.auth_key_size != 0 || attr.iface != FI_HMEM_SYSTEM {
        return Errno::UNSUPPORTED
            .because("a region is in host memory, with no offset and no auth_key");
    }
    let random = || getrandom::u64().map(|bits| bits >> 1).map_err(|_| Errno::OTHER);
    let key = if domain.chooses_keys { random()? } else { attr.requested_key };
    // SAFETY: the contract.
    let (memory, skipped) = unsafe { user::region(start, len) }?;
    let base = (skipped + if domain.virtual_addresses { start.addr() } else { 0 }) as u64;
    let (counter, notifications) = Default::default();
    let region = domain.register(Region {
        serial: 0,
        key,
        access: attr.access,
        memory,
        base,
        counter,
        notifications,
    })?;
    let mem_desc = std::ptr::without_provenance_mut(region.serial);
    let object = OpenRegion { region, domain: Arc::clone(domain) };
    // SAFETY: the contract.
    unsafe {
        publish(place, (FI_CLASS_MR, attr.context), object, |fid| fid_mr { fid, mem_desc, key })
    }
}

pub static OPS: Table<fi_ops_mr> = Table(fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(reg),
    regv: Some(regv),
    regattr: Some(regattr),
});

entry_points! {
    fn reg(domain: *mut fid, start: *const c_void, len: usize, access: u64, offset: u64, requested_key: u64, flags: u64, place: *mut *mut fid_mr, context: *mut c_void) -> c_int {
        let mr_iov = &iovec { iov_base: start.cast_mut(), iov_len: len };
        let attr = fi_mr_attr { mr_iov, iov_count: 1, access, offset, requested_key, context, ..Default::default() };
        register(domain::of(domain), &attr, flags, place)
    }

    fn regv(domain: *mut fid, mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64, flags: u64, place: *mut *mut fid_mr, context: *mut c_void) -> c_int {
        let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..Default::default() };
        register(domain::of(domain), &attr, flags, place)
    }

    fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, place: *mut *mut fid_mr) -> c_int {
        // The structure grew in versions 1.5 and 1.10.
        let (domain, mut whole) = (domain::of(domain), fi_mr_attr::default());
        let len = match domain.api_version {
            ..0x1_0005 => std::mem::offset_of!(fi_mr_attr, auth_key_size),
            0x1_0005..0x1_000a => std::mem::offset_of!(fi_mr_attr, iface),
            _ => size_of::<fi_mr_attr>(),
        };
        super::fill((&raw mut whole).cast(), len, slice(attr.cast(), len)?);
        register(domain, &whole, flags, place)
    }
}
