//! `fi_cq`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use super::handle::{Object, Table, check_unused, own, publish, table};
use super::{domain, entry_points, fill_text, give, guard, needed};
use crate::cq::{Cq, Entry};
use crate::errno::{Errno, Outcome};
use crate::sys::*;
use crate::waiter::{OnSignal, Waiter};

/// # Safety
///
/// `argument` is what the command says.
pub unsafe fn control_wait(waiter: &Waiter, command: u32, argument: *mut c_void) -> Outcome {
    let kind = if waiter.kind == FI_WAIT_UNSPEC { FI_WAIT_FD } else { waiter.kind };
    // SAFETY: the caller's promise.
    unsafe {
        match command {
            FI_GETWAIT => give(argument.cast(), waiter.descriptor()?),
            FI_GETWAITOBJ => give(argument.cast(), kind),
            _ => Err(Errno::UNSUPPORTED),
        }
    }
}

impl Object for Arc<Cq> {
    type Face = fid_cq;
    const WHAT: &str = "a completion queue";
    table!(Arc<Cq>);

    fn close(&self) -> Outcome {
        check_unused(self, "the completion queue")
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { control_wait(&self.waiter, command, argument) }
    }
}

/// Each format is the start of the next.
///
/// # Safety
///
/// `to` has room for `count` entries of the queue's format, and so has `sources` unless it is null.
#[inline(always)]
unsafe fn copy_out(
    cq: &Cq,
    to: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> Outcome<usize> {
    if to.is_null() && count > 0 {
        return Errno::INVALID.because("the place for entries must not be null");
    }
    cq.read(count, |at, &Entry { context, flags, len, buffer, data, tag, source, .. }| {
        let (op_context, buf) =
            (with_exposed_provenance_mut(context), with_exposed_provenance_mut(buffer));
        // SAFETY: the caller's promise.
        unsafe {
            match cq.format {
                FI_CQ_FORMAT_TAGGED => {
                    put(to, at, fi_cq_tagged_entry { op_context, flags, len, buf, data, tag })
                }
                FI_CQ_FORMAT_DATA => {
                    put(to, at, fi_cq_data_entry { op_context, flags, len, buf, data })
                }
                FI_CQ_FORMAT_MSG => put(to, at, fi_cq_msg_entry { op_context, flags, len }),
                _ => put(to, at, fi_cq_entry { op_context }),
            }
            if !sources.is_null() {
                put(sources.cast(), at, source.unwrap_or(NO_ADDRESS));
            }
        }
    })
}

/// # Safety
///
/// The array has that element.
#[inline(always)]
unsafe fn put<T>(array: *mut c_void, at: usize, value: T) {
    // SAFETY: the caller's promise.
    unsafe { array.cast::<T>().add(at).write(value) }
}

/// # Safety
///
/// As for `copy_out`.
#[inline(always)]
unsafe fn poll(cq: &Cq, to: *mut c_void, count: usize, sources: *mut fi_addr_t) -> Outcome<usize> {
    let _turn = cq.waiter.domain.turn();
    if count == 0 || cq.len() < count {
        cq.waiter.progress();
    }
    // SAFETY: the caller's promise.
    unsafe { copy_out(cq, to, count, sources) }
}

/// # Safety
///
/// As for `copy_out`.
unsafe fn block(
    cq: &Cq,
    (to, count, sources): (*mut c_void, usize, *mut fi_addr_t),
    condition: *const c_void,
    timeout: c_int,
) -> Outcome<usize> {
    // The man page has the threshold as the value of the pointer.
    let enough = if cq.has_threshold { condition.addr().clamp(1, count.max(1)) } else { 1 };
    // SAFETY: the caller's promise.
    let take = || unsafe { copy_out(cq, to, count, sources) };
    let is_signalled = cq.listen();
    let check = || (cq.len() >= enough || cq.has_failure() || is_signalled()).then(take);
    if cq.waiter.kind == FI_WAIT_NONE {
        return Errno::INVALID.because("it was opened with FI_WAIT_NONE, and so cannot block");
    }
    cq.waiter.wait(timeout, OnSignal::End, check).unwrap_or_else(|| {
        let _turn = cq.waiter.domain.turn();
        take()
    })
}

/// # Safety
///
/// The contract of `fi_cq_readerr`.
unsafe fn read_error(cq: &Cq, to: *mut fi_cq_err_entry) -> Outcome<usize> {
    let _turn = cq.waiter.domain.turn();
    // SAFETY: the contract. Before version 1.5 the structure ended after `err_data`.
    let (is_new, mut err_data, room) = unsafe {
        needed(to.cast::<usize>(), "the place for an error")?;
        let is_new = cq.waiter.domain.api_version >= (1 << 16 | 5);
        (is_new, (*to).err_data, if is_new { (*to).err_data_size } else { 0 })
    };
    let Entry { context, flags, len, buffer, data, tag, failure, .. } = cq.take_failure()?;
    let failure = failure.expect("it was chosen for that");
    let mut text = cq.last_text.borrow_mut();
    *text = CString::new(failure.text).unwrap_or_default();
    let err_data_size = match room > 0 && !err_data.is_null() {
        // Programs read these into entries that they have not initialised, as `fi_rdm_tagged_peek` does.
        true if failure.errno.is_routine() => 0,
        // SAFETY: the application has given that room.
        true => unsafe { fill_text(err_data.cast(), room, text.as_bytes()) },
        false => {
            err_data = text.as_ptr().cast_mut().cast();
            0
        }
    };
    let (op_context, buf) =
        (with_exposed_provenance_mut(context), with_exposed_provenance_mut(buffer));
    let (olen, err) = (failure.overflow, failure.errno.0);
    let entry = fi_cq_err_entry {
        op_context,
        flags,
        len,
        buf,
        data,
        tag,
        olen,
        err,
        prov_errno: err,
        err_data,
        err_data_size,
    };
    let size = size_of_val(&entry) - if is_new { 0 } else { size_of::<usize>() };
    // SAFETY: that is how long the application's structure is.
    unsafe { std::ptr::copy_nonoverlapping((&raw const entry).cast::<u8>(), to.cast(), size) };
    Ok(1)
}

/// The `err_data` of an error is the engine's sentence about it. A routine error has none.
pub unsafe extern "C" fn describe<Q>(
    _: *mut Q,
    errno: c_int,
    data: *const c_void,
    to: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the contract, and `fi_strerror` gives a static string.
    unsafe {
        let has_text = !Errno(errno).is_routine()
            && data.cast::<u8>().as_ref().is_some_and(|&first| first != 0);
        let text = if has_text { data.cast() } else { fi_strerror(errno) };
        let copied: isize = guard(|| Ok(fill_text(to, room, CStr::from_ptr(text).to_bytes())));
        if copied > 0 { to } else { text }
    }
}

static OPS: Table<fi_ops_cq> = Table(fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(readfrom),
    readerr: Some(readerr),
    sread: Some(sread),
    sreadfrom: Some(sreadfrom),
    signal: Some(signal),
    strerror: Some(describe),
});

entry_points! {
    pub fn open(domain: *mut fid_domain, attr: *mut fi_cq_attr, place: *mut *mut fid_cq, context: *mut c_void) -> c_int {
        let cq = Arc::new(Cq::new(domain::of(domain), needed(attr, "the queue's attributes")?)?);
        publish(place, (FI_CLASS_CQ, context), cq, |fid| fid_cq { fid, ops: OPS.get() })
    }

    fn read(cq: *mut fid_cq, to: *mut c_void, count: usize) -> isize {
        poll(own::<Arc<Cq>>(cq), to, count, null_mut())
    }

    fn readfrom(cq: *mut fid_cq, to: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize {
        poll(own::<Arc<Cq>>(cq), to, count, sources)
    }

    fn sread(cq: *mut fid_cq, to: *mut c_void, count: usize, condition: *const c_void, timeout: c_int) -> isize {
        block(own::<Arc<Cq>>(cq), (to, count, null_mut()), condition, timeout)
    }

    fn sreadfrom(cq: *mut fid_cq, to: *mut c_void, count: usize, sources: *mut fi_addr_t, condition: *const c_void, timeout: c_int) -> isize {
        block(own::<Arc<Cq>>(cq), (to, count, sources), condition, timeout)
    }

    fn readerr(cq: *mut fid_cq, to: *mut fi_cq_err_entry, _: u64) -> isize {
        read_error(own::<Arc<Cq>>(cq), to)
    }

    fn signal(cq: *mut fid_cq) -> c_int {
        own::<Arc<Cq>>(cq).signal();
        Ok(())
    }
}
