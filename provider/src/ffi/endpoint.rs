//! `fi_endpoint`: endpoints, scalable endpoints and their contexts, up to when they are enabled.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::av::OpenAv;
use super::handle::{Object, Table, check_unused, find, own, publish, table};
use super::unsupported::*;
use super::{atomic, domain, entry_points, eq, fill, give, info, messages, needed, rma, slice};
use crate::counter::Counter;
use crate::cq::Cq;
use crate::domain::Domain;
use crate::errno::{Errno, Outcome, check_flags};
use crate::gate::lock;
use crate::lane::{Atomic, COUNTED, Core, Lane, SENDING, State};
use crate::name::{self, Name};
use crate::offer::{self, Terms};
use crate::site::{Plan, Site};
use crate::sys::*;
use crate::waiter::Waiter;

pub struct Ep {
    pub lane: Arc<Lane>,
    pub domain: Arc<Domain>,
    site: Arc<Site>,
    class: u32,
    /// That of its context in the engine.
    index: usize,
    terms: Terms,
    /// Its share of its lane's.
    caps: u64,
}

impl Object for Ep {
    type Face = fid_ep;
    const WHAT: &str = "an endpoint";
    table!(Ep);

    fn close(&self) -> Outcome {
        let _control = lock(&self.domain.control);
        if self.class == FI_CLASS_SEP {
            check_unused(&self.site, "the scalable endpoint")?;
            self.site.common_lane.iter().for_each(|lane| self.leave(lane, u64::MAX, false));
        } else {
            self.leave(&self.lane, self.caps, self.site.awaits_twin());
        }
        Ok(())
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Outcome {
        let _control = lock(&self.domain.control);
        // SAFETY: the caller's promise.
        let found =
            unsafe { (find::<OpenAv>(other), find(other), find(other), find::<eq::Eq>(other)) };
        match found {
            (Some(av), ..) if Arc::ptr_eq(&av.domain, &self.domain) => {
                let bound = self.site.av.get_or_init(|| Arc::clone(&av.av));
                if Arc::ptr_eq(bound, &av.av) {
                    Ok(())
                } else {
                    Errno::INVALID.because("it has an address vector")
                }
            }
            (_, Some(cq), ..) => self.bind_cq(cq, flags),
            (_, _, Some(counter), _) => self.bind_counter(counter, flags),
            (.., Some(_)) => Ok(()),
            _ => Errno::INVALID
                .because("an endpoint takes its own domain's address vectors, queues and counters"),
        }
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Outcome {
        if command == FI_ENABLE {
            return self.enable();
        }
        if !matches!(command, FI_GETOPSFLAG | FI_SETOPSFLAG) {
            return Err(Errno::UNSUPPORTED);
        }
        // SAFETY: both take a pointer to flags.
        let asked = *unsafe { needed(argument.cast::<u64>(), "the flags") }?;
        let state = &mut *self.lane.visit();
        let (half, known) = match asked & (FI_SEND | FI_RECV) {
            FI_SEND => (&mut state.tx, offer::TX_FLAGS),
            FI_RECV => (&mut state.rx, offer::RX_FLAGS),
            _ => return Errno::INVALID.because("give one of FI_TRANSMIT and FI_RECV"),
        };
        if command == FI_GETOPSFLAG {
            // SAFETY: as above.
            return unsafe { give(argument.cast(), half.flags) };
        }
        check_flags("FI_SETOPSFLAG", asked, known | FI_SEND | FI_RECV)
            .map(|()| half.flags = asked & known)
    }
}

impl Ep {
    fn new(site: &Arc<Site>, class: u32, index: usize, terms: Terms) -> Self {
        let asked = terms.caps | terms.tx.caps | terms.rx.caps;
        let caps =
            offer::imply(asked | if asked & offer::PRIMARY == 0 { offer::PRIMARY } else { 0 });
        let tx = offer::share(terms.tx.caps, caps, offer::TX_CAPS);
        let rx = offer::share(terms.rx.caps, caps, offer::RX_CAPS);
        let caps = match class {
            FI_CLASS_TX_CTX => tx,
            FI_CLASS_RX_CTX => rx,
            _ => tx | rx,
        };
        let common = site.common_lane.clone().filter(|_| class != FI_CLASS_SEP);
        let (lane, domain) = (common.unwrap_or_else(Lane::new), Arc::clone(&site.domain));
        lane.visit().furnish(&terms, caps);
        Self { lane, domain, site: Arc::clone(site), class, index, terms, caps }
    }

    /// A target sees an event for each number that is fetched, and `FI_RMA_EVENT` promises one for each call.
    pub fn most_fetched(&self) -> usize {
        if self.terms.caps & FI_RMA_EVENT != 0 { 1 } else { Atomic::MOST_NUMBERS }
    }

    /// Checks that `waiter` may be bound, and then has `bind` do it.
    fn attach(&self, waiter: &Waiter, bind: impl FnOnce(&mut State) -> Outcome) -> Outcome {
        let mut state = self.lane.visit();
        if self.class == FI_CLASS_SEP || !Arc::ptr_eq(&waiter.domain, &self.domain) {
            return Errno::INVALID
                .because("a queue or a counter goes on an endpoint or a context of its domain");
        }
        if !state.is_dormant(self.caps) {
            return Errno::BAD_STATE.because("bind an endpoint before you enable it");
        }
        bind(&mut state)?;
        drop(state);
        waiter.lanes.add(&self.lane);
        waiter.wake();
        Ok(())
    }

    fn bind_cq(&self, cq: &Arc<Cq>, flags: u64) -> Outcome {
        check_flags("binding a queue", flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        self.attach(&cq.waiter, |state| {
            let halves = [(&mut state.tx, FI_SEND), (&mut state.rx, FI_RECV)];
            let halves = Vec::from_iter(
                halves.into_iter().filter(|it| flags & it.1 & self.directions() != 0),
            );
            if halves.is_empty() || halves.iter().any(|it| it.0.cq.is_some()) {
                return Errno::INVALID
                    .because("bind one queue for FI_TRANSMIT, and one for FI_RECV");
            }
            for (half, _) in halves {
                (half.cq, half.is_selective) =
                    (Some(Arc::clone(cq)), flags & FI_SELECTIVE_COMPLETION != 0);
            }
            Ok(())
        })
    }

    fn bind_counter(&self, counter: &Arc<Counter>, flags: u64) -> Outcome {
        check_flags("binding a counter", flags, COUNTED.iter().sum())?;
        self.attach(&counter.waiter, |state| {
            let places = state
                .counters
                .iter_mut()
                .zip(COUNTED)
                .filter(|it| flags & it.1 & self.directions() != 0);
            let places = Vec::from_iter(places.map(|it| it.0));
            if places.is_empty() || places.iter().any(|it| it.is_some()) {
                return Errno::INVALID.because("bind one counter for each kind of operation");
            }
            places.into_iter().for_each(|place| *place = Some(Arc::clone(counter)));
            Ok(())
        })
    }

    fn enable(&self) -> Outcome {
        let _control = lock(&self.domain.control);
        let Some(av) = self.site.av.get() else {
            return Errno::NO_AV.because("bind an address vector first");
        };
        let mut state = self.lane.visit();
        if self.class == FI_CLASS_SEP || !state.is_dormant(self.caps) {
            return Ok(());
        }
        // Without either, nothing would ever poll it.
        let is_heard = |kinds: u64, cq: &Option<Arc<Cq>>| {
            let mut counters = state.counters.iter().zip(COUNTED).filter(|it| it.0.is_some());
            self.caps & kinds == 0 || cq.is_some() || counters.any(|it| it.1 & kinds != 0)
        };
        if !(is_heard(SENDING, &state.tx.cq) && is_heard(FI_RECV, &state.rx.cq)) {
            return Errno::NO_CQ
                .because("bind a queue or a counter for each direction that it has");
        }
        let is_first = matches!(state.core, Core::Idle);
        if is_first {
            state.core = self.site.open_context(self.index)?;
        }
        state.awaken(self.caps);
        state.peers.context_bits = av.context_bits;
        let is_reliable = matches!(state.core, Core::Reliable(_));
        state.waiters().for_each(Waiter::wake);
        drop(state);
        // An rx context that joins a lane needs sources and windows, which its tx context did not.
        if is_first || self.class == FI_CLASS_RX_CTX {
            self.dismiss(&self.lane);
            av.admit(&self.lane);
            if is_reliable {
                self.domain
                    .admit(&self.lane)
                    .inspect_err(|_| self.lane.visit().core = Core::Idle)?;
            }
        }
        Ok(())
    }

    /// Closes the half of `lane` that has these capabilities.
    fn leave(&self, lane: &Arc<Lane>, caps: u64, awaits_twin: bool) {
        let mut state = lane.visit();
        let queues = [&state.tx.cq, &state.rx.cq].map(Clone::clone);
        let counters = state.counters.clone();
        let goes_on = state.close(caps, awaits_twin);
        let queues = queues.iter().flatten().map(|cq| &cq.waiter);
        let bound = queues.chain(counters.iter().flatten().map(|counter| &counter.waiter));
        let freed =
            Vec::from_iter(bound.filter(|&it| !state.waiters().any(|kept| ptr::eq(kept, it))));
        drop(state);
        freed.iter().for_each(|waiter| waiter.lanes.remove(lane));
        if !goes_on {
            self.dismiss(lane);
        }
    }

    fn dismiss(&self, lane: &Arc<Lane>) {
        self.domain.dismiss(lane);
        self.site.av.get().inspect(|av| av.dismiss(lane));
    }

    /// What may be bound to it.
    fn directions(&self) -> u64 {
        match self.class {
            FI_CLASS_TX_CTX => SENDING,
            FI_CLASS_RX_CTX => !SENDING,
            _ => u64::MAX,
        }
    }

    fn context(&self, class: u32, index: c_int, change: impl FnOnce(&mut Terms)) -> Outcome<Self> {
        if self.class != FI_CLASS_SEP {
            return Errno::INVALID.because("only a scalable endpoint has contexts");
        }
        let mut terms = self.terms;
        change(&mut terms);
        check(&terms)?;
        let index = self.site.make_context(class == FI_CLASS_TX_CTX, index)?;
        let context = Self::new(&self.site, class, index, terms);
        if class == FI_CLASS_RX_CTX {
            let least = self.lane.visit().min_multi_recv;
            context.lane.visit().min_multi_recv = least;
        }
        Ok(context)
    }

    fn check_option(level: c_int, name: c_int, len: usize) -> Outcome {
        match (level as u32, name as u32) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) if len >= size_of::<usize>() => Ok(()),
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Err(Errno::TOO_SMALL),
            _ => Err(Errno::NO_OPTION),
        }
    }
}

/// An application may have changed what `fi_getinfo` gave it.
fn check(terms: &Terms) -> Outcome {
    let datagram_len = (terms.ep.type_ == FI_EP_DGRAM).then_some(usize::MAX);
    let granted = offer::grant(terms, u32::MAX, datagram_len);
    granted.map(drop).or_else(|why| Errno::INVALID.because(why))
}

/// # Safety
///
/// The contract of `fi_endpoint`.
unsafe fn make(domain: &Arc<Domain>, info: *mut fi_info, class: u32) -> Outcome<Ep> {
    // SAFETY: the contract.
    let wishes = unsafe { info::read(needed(info, "the fi_info")?) }
        .or_else(|why| Errno::INVALID.because(why))?;
    check(&wishes.terms)?;
    let site = Site::open(domain, Plan::new(&wishes, class == FI_CLASS_SEP))?;
    Ok(Ep::new(&Arc::new(site), class, 0, wishes.terms))
}

/// # Safety
///
/// `place` must be null or writable.
unsafe fn hand_over(ep: Ep, place: *mut *mut fid_ep, context: *mut c_void) -> Outcome {
    let face = |fid| fid_ep {
        fid,
        ops: OPS.get(),
        cm: CM.get(),
        msg: messages::UNTAGGED.get(),
        rma: rma::OPS.get(),
        tagged: messages::TAGGED.get(),
        atomic: atomic::OPS.get(),
        collective: COLLECTIVE.get(),
    };
    // SAFETY: the caller's promise.
    unsafe { publish(place, (ep.class, context), ep, face) }
}

static OPS: Table<fi_ops_ep> = Table(fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: Some(tx_context),
    rx_ctx: Some(rx_context),
    rx_size_left: Some(no1),
    tx_size_left: Some(no1),
});

static CM: Table<fi_ops_cm> = Table(fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: Some(no3),
    connect: Some(no4),
    listen: Some(no1),
    accept: Some(no3),
    reject: Some(no4),
    shutdown: Some(no2),
    join: Some(no5),
});

static COLLECTIVE: Table<fi_ops_collective> = Table(fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: Some(no3),
    broadcast: Some(no9),
    alltoall: Some(no10),
    allreduce: Some(no11),
    allgather: Some(no10),
    reduce_scatter: Some(no11),
    reduce: Some(no12),
    scatter: Some(no11),
    gather: Some(no11),
    msg: Some(no6),
    barrier2: Some(no4),
});

entry_points! {
    pub fn open(domain: *mut fid_domain, info: *mut fi_info, place: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        hand_over(make(domain::of(domain), info, FI_CLASS_EP)?, place, context)
    }

    pub fn open_scalable(domain: *mut fid_domain, info: *mut fi_info, place: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        hand_over(make(domain::of(domain), info, FI_CLASS_SEP)?, place, context)
    }

    fn tx_context(ep: *mut fid_ep, index: c_int, attr: *mut fi_tx_attr, place: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        let change = |terms: &mut Terms| terms.tx = attr.as_ref().copied().unwrap_or(terms.tx);
        hand_over(own::<Ep>(ep).context(FI_CLASS_TX_CTX, index, change)?, place, context)
    }

    fn rx_context(ep: *mut fid_ep, index: c_int, attr: *mut fi_rx_attr, place: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        let change = |terms: &mut Terms| terms.rx = attr.as_ref().copied().unwrap_or(terms.rx);
        hand_over(own::<Ep>(ep).context(FI_CLASS_RX_CTX, index, change)?, place, context)
    }

    fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
        let ep = own::<Ep>(ep);
        let _turn = ep.domain.turn();
        ep.lane.enter().cancel(context.expose_provenance());
        Ok(())
    }

    fn getopt(ep: *mut fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int {
        Ep::check_option(level, name, *needed(len, "optlen")?)?;
        give(len, size_of::<usize>()).and(give(value.cast(), own::<Ep>(ep).lane.visit().min_multi_recv))
    }

    fn setopt(ep: *mut fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
        Ep::check_option(level, name, len)?;
        own::<Ep>(ep).lane.visit().min_multi_recv = *needed(value.cast(), "optval")?;
        Ok(())
    }

    fn setname(ep: *mut fid, name: *mut c_void, len: usize) -> c_int {
        let name = Name::from_bytes(slice(name.cast(), len)?).or_else(|why| Errno::INVALID.because(why))?;
        own::<Ep>(ep).site.rename(name)
    }

    fn getname(ep: *mut fid, to: *mut c_void, len: *mut usize) -> c_int {
        let copied = fill(to, *needed(len, "addrlen")?, &own::<Ep>(ep).site.name().to_bytes());
        give(len, name::LEN).and(if copied == name::LEN { Ok(()) } else { Err(Errno::TOO_SMALL) })
    }
}
