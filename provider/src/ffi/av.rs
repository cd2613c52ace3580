//! `fi_av`.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use super::handle::{Object, Table, check_unused, own, publish, table};
use super::unsupported::*;
use super::{domain, entry_points, fill, fill_text, give, guard, needed, slice, text};
use crate::av::Av;
use crate::domain::Domain;
use crate::errno::{Errno, Outcome, check_flags};
use crate::name::{self, Name};
use crate::sys::*;

const MOST_SYMMETRIC: usize = 1 << 24;

pub struct OpenAv {
    pub av: Arc<Av>,
    pub domain: Arc<Domain>,
}

impl Object for OpenAv {
    type Face = fid_av;
    const WHAT: &str = "an address vector";
    table!(OpenAv);

    fn close(&self) -> Outcome {
        check_unused(&self.av, "the address vector")
    }
}

fn check(attr: &mut fi_av_attr) -> Outcome<u32> {
    if !attr.name.is_null() || attr.flags & !FI_SYMMETRIC != 0 {
        return Errno::UNSUPPORTED
            .because("an address vector is not named, shared or asynchronous");
    }
    if attr.type_ > FI_AV_TABLE || !(0..=32).contains(&attr.rx_ctx_bits) {
        return Errno::INVALID
            .because("an address vector is a map or a table, with up to 32 rx_ctx_bits");
    }
    attr.type_ = if attr.type_ == FI_AV_UNSPEC { FI_AV_TABLE } else { attr.type_ };
    Ok(attr.rx_ctx_bits as u32)
}

/// Returns how many went in.
///
/// # Safety
///
/// `addresses` is null or has room for each, and with `FI_SYNC_ERR` so has `errors`.
unsafe fn insert_all(
    av: &Av,
    names: Vec<Result<Name, String>>,
    (addresses, flags, errors): (*mut fi_addr_t, u64, *mut c_void),
) -> Outcome<usize> {
    check_flags("fi_av_insert", flags, FI_MORE | FI_SYNC_ERR)?;
    let errors =
        Some(errors.cast::<c_int>()).filter(|it| flags & FI_SYNC_ERR != 0 && !it.is_null());
    let names = names.into_iter().map(|name| name.or_else(|why| Errno::INVALID.because(why)));
    let indexes = av.insert(names.collect());
    for (at, index) in indexes.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            if !addresses.is_null() {
                addresses.add(at).write(index.map_or(NO_ADDRESS, |index| index as u64));
            }
            errors.inspect(|it| it.add(at).write(index.err().map_or(0, |errno| errno.0)));
        }
    }
    Ok(indexes.iter().flatten().count())
}

/// Each of so many services on each of so many nodes.
fn symmetric(
    (node, nodes): (Option<String>, usize),
    (service, services): (Option<String>, usize),
) -> Outcome<Vec<Result<Name, String>>> {
    let count = nodes.checked_mul(services).filter(|&count| count <= MOST_SYMMETRIC);
    let (Some(node), Some(service), Some(count)) = (node, service, count) else {
        return Errno::INVALID.because(format_args!(
            "fi_av_insertsym takes a node and a service, and up to {MOST_SYMMETRIC} addresses"
        ));
    };
    let name = |at| Name::resolve_after((&node, at / services), (&service, at % services));
    Ok((0..count).map(name).collect())
}

static OPS: Table<fi_ops_av> = Table(fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: Some(insertsym),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: Some(no4),
});

entry_points! {
    pub fn open(domain: *mut fid_domain, attr: *mut fi_av_attr, place: *mut *mut fid_av, context: *mut c_void) -> c_int {
        needed(attr, "the address vector's attributes")?;
        let av = OpenAv { av: Arc::new(Av::new(check(&mut *attr)?)), domain: Arc::clone(domain::of(domain)) };
        publish(place, (FI_CLASS_AV, context), av, |fid| fid_av { fid, ops: OPS.get() })
    }

    fn insert(av: *mut fid_av, names: *const c_void, count: usize, addresses: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int {
        let names = slice(names.cast::<[u8; name::LEN]>(), count)?.iter().map(|it| Name::from_bytes(it));
        insert_all(&own::<OpenAv>(av).av, names.collect(), (addresses, flags, context))
    }

    fn insertsvc(av: *mut fid_av, node: *const c_char, service: *const c_char, address: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int {
        let name = Name::resolve(text(node).as_deref(), text(service).as_deref(), false);
        insert_all(&own::<OpenAv>(av).av, vec![name], (address, flags, context))
    }

    fn insertsym(av: *mut fid_av, node: *const c_char, nodes: usize, service: *const c_char, services: usize, addresses: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int {
        insert_all(&own::<OpenAv>(av).av, symmetric((text(node), nodes), (text(service), services))?, (addresses, flags, context))
    }

    fn remove(av: *mut fid_av, addresses: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
        check_flags("fi_av_remove", flags, 0)?;
        slice(addresses, count)?.iter().try_for_each(|&address| own::<OpenAv>(av).av.remove(address))
    }

    fn lookup(av: *mut fid_av, address: fi_addr_t, to: *mut c_void, len: *mut usize) -> c_int {
        fill(to, *needed(len, "addrlen")?, &own::<OpenAv>(av).av.look_up(address)?.to_bytes());
        give(len, name::LEN)
    }
}

unsafe extern "C" fn straddr(
    _: *mut fid_av,
    name: *const c_void,
    to: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the contract.
    let _: c_int = guard(|| unsafe {
        let text = Name::from_bytes(slice(name.cast(), name::LEN)?)
            .map_or_else(|why| why, |it| it.to_string());
        fill_text(to, *needed(len, "len")?, text.as_bytes());
        give(len, text.len() + 1)
    });
    to
}
