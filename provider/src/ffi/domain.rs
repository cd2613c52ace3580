//! `fi_domain`.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use super::fabric::Fabric;
use super::handle::{Object, Table, check_unused, expect, ops, own, publish};
use super::unsupported::*;
use super::{
    atomic, av, counter, cq, endpoint, entry_points, eq, give, info, needed, notify, region, text,
};
use crate::domain::Domain;
use crate::errno::{Errno, Outcome, check_flags};
use crate::offer::NAME;
use crate::sys::*;

pub struct OpenDomain {
    domain: Arc<Domain>,
    _fabric: Fabric,
}

impl Object for OpenDomain {
    type Face = fid_domain;
    const WHAT: &str = "a domain";

    fn table() -> &'static Table<fi_ops> {
        static TABLE: Table<fi_ops> =
            Table(fi_ops { ops_open: Some(open_ops), ..ops::<OpenDomain>() });
        &TABLE
    }

    fn close(&self) -> Outcome {
        check_unused(&self.domain, "the domain")
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { expect::<eq::Eq>(other) }?;
        if flags == 0 {
            Ok(())
        } else {
            Errno::UNSUPPORTED.because("registration is never asynchronous")
        }
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Outcome {
        match command {
            // SAFETY: the caller's promise.
            FI_MAP_RAW_MR => unsafe { region::map_raw(argument.cast()) },
            FI_UNMAP_KEY => Ok(()),
            _ => Err(Errno::UNSUPPORTED),
        }
    }
}

/// # Safety
///
/// `handle` must be an open domain of ours.
pub unsafe fn of<'a>(handle: *mut impl Sized) -> &'a Arc<Domain> {
    // SAFETY: the caller's promise.
    unsafe { &own::<OpenDomain>(handle).domain }
}

static OPS: Table<fi_ops_domain> = Table(fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    endpoint: Some(endpoint::open),
    scalable_ep: Some(endpoint::open_scalable),
    cntr_open: Some(counter::open),
    poll_open: Some(no3),
    stx_ctx: Some(no4),
    srx_ctx: Some(no4),
    query_atomic: Some(atomic::query),
    query_collective: Some(no4),
    endpoint2: Some(no5),
});

entry_points! {
    pub fn open(fabric: *mut fid_fabric, info: *mut fi_info, place: *mut *mut fid_domain, context: *mut c_void) -> c_int {
        let attr = needed(needed(info, "the fi_info")?.domain_attr, "domain_attr")?;
        if text(attr.name).is_some_and(|name| name != NAME) {
            return Errno::INVALID.because("the domain's name must be \"weftline\"");
        }
        let key = info::key(attr.auth_key, attr.auth_key_size).or_else(info::key_of_environment);
        let domain = Arc::new(Domain::new(attr, key, (*fabric).api_version)?);
        let object = OpenDomain { domain, _fabric: own::<Fabric>(fabric).clone() };
        publish(place, (FI_CLASS_DOMAIN, context), object, |fid| fid_domain { fid, ops: OPS.get(), mr: region::OPS.get() })
    }

    fn open_ops(_: *mut fid, name: *const c_char, flags: u64, place: *mut *mut c_void, _: *mut c_void) -> c_int {
        check_flags("fi_open_ops", flags, 0)?;
        match text(name).map(|name| name + "\0") {
            Some(name) if name.as_bytes() == FI_WEFTLINE_NOTIFY_OPS => give(place, notify::OPS.get().cast()),
            _ => Errno::UNSUPPORTED.because("the only extension is FI_WEFTLINE_NOTIFY_OPS"),
        }
    }
}
