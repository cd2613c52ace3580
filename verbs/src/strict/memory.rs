//! Domains and regions, and every access that the strict NIC makes to memory.
//!
//! A [`Place`] is only made from a live region, and whatever holds one is finished before that
//! region ends. Unlike a kernel we cannot pin pages, so memory must stay mapped while registered.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use weftline_transport::racy_copy;

use super::state::{Answer, Domain, Id, Refusal, State, require};
use super::table::{Made, Object};
use super::{Atomics, sys};

pub(super) const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
/// A key is a region's number and one of these, so that the two kinds cannot be confused.
pub(super) const LOCAL_KEY: u32 = 0x4c;
pub(super) const REMOTE_KEY: u32 = 0x52;

pub(super) struct Region {
    domain: Id,
    /// Where requests say that it starts, and where it does.
    address: u64,
    host: usize,
    len: usize,
    access: u32,
    /// Our own mapping of a dma-buf.
    mapping: Option<(usize, usize)>,
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some((start, len)) = self.mapping {
            // SAFETY: the mapping is ours, and no place in it is left.
            unsafe { libc::munmap(start as _, len) };
        }
    }
}

/// A checked range of registered memory.
#[derive(Clone, Copy)]
pub(super) struct Place {
    region: Id,
    host: usize,
    pub(super) len: usize,
    relaxed: bool,
}

impl Place {
    pub(super) fn append_to(self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + self.len, 0);
        // SAFETY: the place is registered, and the vector has just grown by its length.
        unsafe { racy_copy(bytes[start..].as_mut_ptr(), self.host as _, self.len) };
    }

    /// Writes `bytes` at `offset`, the later blocks first.
    pub(super) fn fill(self, offset: usize, bytes: &[u8]) {
        const BLOCK: usize = 4096;
        assert!(offset + bytes.len() <= self.len);
        for (index, block) in bytes.chunks(BLOCK).enumerate().rev() {
            let to = self.host + offset + index * BLOCK;
            // SAFETY: the block is inside the place, which is registered.
            unsafe { racy_copy(to as _, block.as_ptr(), block.len()) };
        }
    }
}

/// Why a key does not give access.
pub(super) enum Denial {
    Revoked,
    Wrong(&'static str),
}

/// A write that the NIC has acknowledged, and that its CPU cannot see yet.
pub(super) struct Held {
    pub(super) place: Place,
    pub(super) bytes: Vec<u8>,
    pub(super) since: Duration,
}

/// An atomic has loaded a word, and will store this whatever the CPU has done meanwhile.
pub(super) struct Store(pub(super) Place, pub(super) u64);

impl State {
    /// Checks a range against a key of the `kind` given, in `domain`, for the rights in `access`.
    pub(super) fn locate(
        &self,
        domain: Id,
        kind: u32,
        piece: sys::Sge,
        access: u32,
    ) -> Result<Place, Denial> {
        let id = (piece.lkey >> 8) as Id;
        if piece.lkey & 0xff != kind || id >= self.regions.next_id() {
            return Err(Denial::Wrong("a key that was never given out for this use"));
        }
        let region = self.regions.find(id).ok_or(Denial::Revoked)?;
        let (offset, len) = (piece.addr.wrapping_sub(region.address) as usize, piece.length as _);
        if region.domain != self.domains[domain].root {
            Err(Denial::Wrong("a key of another protection domain"))
        } else if offset > region.len || len > region.len - offset {
            Err(Denial::Wrong("a range outside its region"))
        } else if region.access & access != access {
            Err(Denial::Wrong("a region without the right"))
        } else {
            let relaxed = region.access & ACCESS_RELAXED_ORDERING != 0;
            Ok(Place { region: id, host: region.host + offset, len, relaxed })
        }
    }

    pub(super) fn finish_atomic(&mut self) {
        if let Some(Store(place, value)) = self.store.take() {
            place.fill(0, &value.to_ne_bytes());
        }
    }

    /// Takes a write for `pair`. Its last byte shows at once, if nothing has to land before it.
    pub(super) fn hold(&mut self, pair: Id, place: Place, bytes: Vec<u8>) {
        const MOST_HELD: usize = 64;
        if self.pairs[pair].held.len() == MOST_HELD {
            self.land(pair);
        }
        self.finish_atomic();
        let held = &mut self.pairs[pair].held;
        if (held.is_empty() || place.relaxed) && bytes.len() > 1 {
            place.fill(bytes.len() - 1, &bytes[bytes.len() - 1..]);
        }
        held.push(Held { place, bytes, since: self.now });
        self.busy.insert(pair);
    }

    /// Lets the CPU see every write that `pair` has taken. Relaxed ones overtake each other.
    pub(super) fn land(&mut self, pair: Id) {
        self.finish_atomic();
        let held = std::mem::take(&mut self.pairs[pair].held);
        for run in held.chunk_by(|first, second| first.place.relaxed && second.place.relaxed) {
            run.iter().rev().for_each(|write| write.place.fill(0, &write.bytes));
        }
    }
}

pub(super) extern "C" fn alloc_pd(context: &Object<sys::Context>) -> Made<sys::Pd> {
    context.make("alloc_pd", |state| {
        state.contexts.get(context.id)?;
        let root = state.domains.next_id();
        state.contexts.hold(context.id);
        state.domains.add(Domain { context: context.id, root, thread_domain: None });
        Ok(context.child(root, sys::Pd::default()))
    })
}

pub(super) extern "C" fn alloc_td(context: &Object<sys::Context>, _mask: &u32) -> Made<()> {
    context.make("alloc_td", |state| {
        state.contexts.get(context.id)?;
        let id = state.thread_domains.add(context.id);
        state.contexts.hold(context.id);
        let occupied = Some(&*Box::leak(Box::<AtomicBool>::default()));
        Ok(Box::into_raw(Box::new(Object { raw: (), network: context.network, id, occupied })))
    })
}

pub(super) extern "C" fn dealloc_td(td: &Object<()>) -> c_int {
    td.call("dealloc_td", |state| {
        state.check_unused(state.thread_domains.is_held(td.id))?;
        state.thread_domains.remove(td.id).map(|context| state.contexts.let_go(*context))
    })
}

/// The start of `ibv_parent_domain_init_attr`.
#[repr(C)]
pub(super) struct Parents<'a>(&'a Object<sys::Pd>, &'a Object<()>);

pub(super) extern "C" fn alloc_parent_domain(
    context: &Object<sys::Context>,
    &Parents(pd, td): &Parents<'_>,
) -> Made<sys::Pd> {
    context.make("alloc_parent_domain", |state| {
        let root = state.domains.get(pd.id)?.root;
        require!(*state.thread_domains.get(td.id)? == context.id, "it is another context's");
        let domain = Domain { context: context.id, root, thread_domain: Some(td.id) };
        state.contexts.hold(context.id);
        state.domains.hold(root);
        state.thread_domains.hold(td.id);
        Ok(td.child(state.domains.add(domain), sys::Pd::default()))
    })
}

pub(super) extern "C" fn dealloc_pd(pd: &Object<sys::Pd>) -> c_int {
    pd.call("dealloc_pd", |state| {
        state.check_unused(state.domains.is_held(pd.id))?;
        let Domain { context, root, thread_domain } = *state.domains.remove(pd.id)?;
        state.contexts.let_go(context);
        if let Some(thread_domain) = thread_domain {
            state.domains.let_go(root);
            state.thread_domains.let_go(thread_domain);
        }
        Ok(())
    })
}

fn register(state: &mut State, pd: &Object<sys::Pd>, mut region: Region) -> Answer<Made<sys::Mr>> {
    let &mut Domain { context, root, .. } = state.domains.get(pd.id)?;
    let has = |rights| region.access & rights != 0;
    require!(region.len > 0, "the region is empty");
    require!(
        has(sys::ACCESS_LOCAL_WRITE) || !has(sys::ACCESS_REMOTE_WRITE | sys::ACCESS_REMOTE_ATOMIC),
        "remote changes need local write access"
    );
    require!(
        !has(sys::ACCESS_REMOTE_ATOMIC) || state.nic(context)?.atomics != Atomics::None,
        "the device has no atomics"
    );
    region.domain = root;
    state.domains.hold(root);
    let (addr, length) = (region.address as _, region.len);
    let id = state.regions.add(region);
    let [lkey, rkey] = [LOCAL_KEY, REMOTE_KEY].map(|kind| (id as u32) << 8 | kind);
    Ok(pd.child(id, sys::Mr { addr, length, lkey, rkey, ..Default::default() }))
}

pub(super) extern "C" fn reg_mr(
    pd: &Object<sys::Pd>,
    start: *mut c_void,
    len: usize,
    access: u32,
) -> Made<sys::Mr> {
    let (address, host) = (start as u64, start as usize);
    let region = Region { domain: pd.id, address, host, len, access, mapping: None };
    pd.make("reg_mr", |state| register(state, pd, region))
}

pub(super) extern "C" fn reg_dmabuf_mr(
    pd: &Object<sys::Pd>,
    offset: u64,
    len: usize,
    address: u64,
    descriptor: c_int,
    access: u32,
) -> Made<sys::Mr> {
    pd.make("reg_dmabuf_mr", |state| {
        let context = state.domains.get(pd.id)?.context;
        if !state.nic(context)?.dma_buf {
            return Err(Refusal::Errno(libc::EOPNOTSUPP));
        }
        require!(offset % 4096 == address % 4096, "the address and the offset differ in a page");
        let end = (offset as usize).saturating_add(len);
        // SAFETY: it takes no pointer. Seeking to the end is how a dma-buf tells its size.
        let size = unsafe { libc::lseek(descriptor, 0, libc::SEEK_END) };
        require!(usize::try_from(size).is_ok_and(|size| end <= size), "it overruns the dma-buf");
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses where the mapping goes.
        let start = unsafe { libc::mmap(null_mut(), end, rights, libc::MAP_SHARED, descriptor, 0) };
        if start == libc::MAP_FAILED {
            return Err(Refusal::Errno(libc::EINVAL));
        }
        let (host, mapping) = (start as usize + offset as usize, Some((start as usize, end)));
        state.counts.dma_bufs += 1;
        register(state, pd, Region { domain: pd.id, address, host, len, access, mapping })
    })
}

pub(super) extern "C" fn dereg_mr(mr: &Object<sys::Mr>) -> c_int {
    mr.call("dereg_mr", |state| {
        state.finish_atomic();
        for id in state.busy.clone() {
            if state.pairs[id].held.iter().any(|write| write.place.region == mr.id) {
                state.land(id);
            }
        }
        state.regions.remove(mr.id).map(|region| state.domains.let_go(region.domain))
    })
}
