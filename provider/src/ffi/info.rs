//! `fi_getinfo`, and reading and making an `fi_info`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use super::{PROVIDER, give, guard, slice, text};
use crate::errno::{Errno, Outcome};
use crate::name::{self, Name};
use crate::offer::{self, NAME, Terms};
use crate::site::{Plan, Wishes};
use crate::sys::*;

/// libfabric's own flag, by which `ofi_rxd` and its kin look for a provider to run on. They would be listed first.
const FOR_A_LAYER: u64 = 1 << 59;

/// # Safety
///
/// `start` must be null or have `len` bytes.
pub unsafe fn key(start: *const u8, len: usize) -> Option<Vec<u8>> {
    // SAFETY: the caller's promise.
    (!start.is_null() && len > 0).then(|| unsafe { slice(start, len) }.ok().map(<[u8]>::to_vec))?
}

/// `FI_WEFTLINE_KEY`.
pub fn key_of_environment() -> Option<Vec<u8>> {
    let mut value: *const c_char = null();
    // SAFETY: the parameter was defined as a string, so this is given one or is left null.
    let value = unsafe {
        fi_param_get(&raw mut PROVIDER, c"key".as_ptr(), (&raw mut value).cast());
        text(value)
    };
    value.filter(|it| !it.is_empty()).map(String::into_bytes)
}

/// # Safety
///
/// `info` must be as libfabric makes them.
pub unsafe fn read(info: &fi_info) -> Result<Wishes, String> {
    let name = |what: &str, start: *mut c_void, len| {
        // SAFETY: an address has the length that is beside it.
        let bytes =
            unsafe { key(start.cast(), len) }.filter(|_| info.addr_format == FI_FORMAT_UNSPEC);
        bytes
            .map(|it| Name::from_bytes(&it).map_err(|why| format!("{what} is not ours: {why}")))
            .transpose()
    };
    // SAFETY: each attribute is null or valid, and so is the key.
    let (terms, auth_key) = unsafe {
        let ep = info.ep_attr.as_ref().copied().unwrap_or_default();
        let terms = Terms {
            caps: info.caps,
            addr_format: info.addr_format,
            tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
            rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
            ep,
            domain: info.domain_attr.as_ref().copied().unwrap_or_default(),
        };
        (terms, key(ep.auth_key, ep.auth_key_size))
    };
    let source = name("src_addr", info.src_addr, info.src_addrlen)?;
    Ok(Wishes {
        terms,
        source,
        destination: name("dest_addr", info.dest_addr, info.dest_addrlen)?,
        auth_key,
    })
}

/// A copy for `fi_freeinfo` to free, and its length.
fn allocated<T>(bytes: Option<&[u8]>) -> (*mut T, usize) {
    let Some(bytes) = bytes else { return (null_mut(), 0) };
    // SAFETY: it is filled only as far as it was allocated.
    unsafe {
        let start = libc::calloc(1, bytes.len() + 1);
        (start.cast(), super::fill(start, bytes.len(), bytes))
    }
}

/// libfabric allocates it, since a later version's structures are longer than ours.
fn write(terms: &Terms, wishes: &Wishes, domain_key: Option<&[u8]>) -> Outcome<*mut fi_info> {
    // SAFETY: it returns null, or a zeroed `fi_info` that has every attribute.
    let (info, tx, rx, ep, domain, fabric) = unsafe {
        let info = fi_dupinfo(null()).as_mut().ok_or(Errno(libc::ENOMEM))?;
        let fi_info { tx_attr, rx_attr, ep_attr, domain_attr, fabric_attr, .. } = *info;
        (info, &mut *tx_attr, &mut *rx_attr, &mut *ep_attr, &mut *domain_attr, &mut *fabric_attr)
    };
    let address = |name: &Option<Name>| {
        allocated(name.as_ref().map(Name::to_bytes).as_ref().map(|it| &it[..name::LEN]))
    };
    (info.caps, *tx, *rx, *ep, *domain) = (terms.caps, terms.tx, terms.rx, terms.ep, terms.domain);
    (info.src_addr, info.src_addrlen) = address(&wishes.source);
    (info.dest_addr, info.dest_addrlen) = address(&wishes.destination);
    (ep.auth_key, ep.auth_key_size) = allocated(wishes.auth_key.as_deref());
    (domain.auth_key, domain.auth_key_size) = allocated(domain_key);
    [domain.name, fabric.name] = [(); 2].map(|()| allocated(Some(NAME.as_bytes())).0);
    Ok(info)
}

/// The longest datagram, which only an endpoint can tell.
fn datagram_len(wishes: &Wishes) -> Result<usize, String> {
    let plan = Plan::new(wishes, false);
    let mut builder = plan.datagram_builder();
    if let Some(address) = plan.listener() {
        builder = builder.listen((address.ip(), 0));
    }
    builder.open_movable_datagrams().map(|it| it.max_len()).map_err(|error| error.to_string())
}

/// One set of terms for each type of endpoint that can meet the hints. The log has why the others cannot.
fn grants(wishes: &Wishes, version: u32) -> Result<Vec<Terms>, String> {
    let reliable = || offer::grant(&wishes.terms, version, None);
    let datagram = || {
        offer::grant(&wishes.terms, version, Some(usize::MAX))?;
        offer::grant(&wishes.terms, version, Some(datagram_len(wishes)?))
    };
    match wishes.terms.ep.type_ {
        FI_EP_RDM => Ok(vec![reliable()?]),
        FI_EP_DGRAM => Ok(vec![datagram()?]),
        FI_EP_UNSPEC => {
            let datagram = datagram().inspect_err(|why| tracing::info!("not FI_EP_DGRAM: {why}"));
            Ok([reliable()?].into_iter().chain(datagram).collect())
        }
        _ => Err("ep_attr->type must be FI_EP_RDM or FI_EP_DGRAM".to_owned()),
    }
}

/// # Safety
///
/// The contract of `fi_getinfo`.
unsafe fn wishes(
    (node, service, flags): (*const c_char, *const c_char, u64),
    hints: *const fi_info,
) -> Result<Wishes, String> {
    let (is_source, is_named) = (flags & FI_SOURCE != 0, !node.is_null() || !service.is_null());
    // SAFETY: the contract.
    let (mut wishes, node, service, names) = unsafe {
        let mut heeded = hints.as_ref().copied().unwrap_or_default();
        if is_named {
            *if is_source { &mut heeded.src_addr } else { &mut heeded.dest_addr } = null_mut();
        }
        let wishes = read(&heeded)?;
        let fabric =
            hints.as_ref().and_then(|it| it.fabric_attr.as_ref()).and_then(|it| text(it.name));
        let names = [("fabric_attr", fabric), ("domain_attr", text(wishes.terms.domain.name))];
        (wishes, text(node), text(service), names)
    };
    if let Some((what, Some(name))) =
        names.iter().find(|it| it.1.as_ref().is_some_and(|it| it != NAME))
    {
        return Err(format!("{what}->name is {name:?}, and ours is {NAME:?}"));
    }
    if flags & FI_NUMERICHOST != 0
        && node.as_ref().is_some_and(|it| it.parse::<std::net::IpAddr>().is_err())
    {
        return Err(format!("with FI_NUMERICHOST the node must be an IP address, not {node:?}"));
    }
    wishes.source.get_or_insert(Name::ANY);
    if is_named {
        let name = Some(Name::resolve(node.as_deref(), service.as_deref(), is_source)?);
        *if is_source { &mut wishes.source } else { &mut wishes.destination } = name;
    }
    Ok(wishes)
}

pub unsafe extern "C" fn getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    place: *mut *mut fi_info,
) -> c_int {
    guard(|| {
        if flags & FOR_A_LAYER != 0 {
            return Err(Errno::NO_DATA);
        }
        let refuse =
            |why: String| Errno::NO_DATA.because(format_args!("the hints cannot be met: {why}"));
        // SAFETY: the contract.
        let found = unsafe { wishes((node, service, flags), hints) };
        let (granted, wishes) =
            found.and_then(|it| Ok((grants(&it, version)?, it))).or_else(refuse)?;
        let mut list = null_mut();
        // SAFETY: the contract, and `write` gives a valid `fi_info`.
        unsafe {
            let domain_key = key(wishes.terms.domain.auth_key, wishes.terms.domain.auth_key_size);
            for terms in granted.iter().rev() {
                let info = write(terms, &wishes, domain_key.as_deref())
                    .inspect_err(|_| fi_freeinfo(list))?;
                ((*info).next, list) = (list, info);
            }
            give(place, list)
        }
    })
}
