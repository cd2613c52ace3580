//! What one network knows: its objects, its events, and the rules that were broken.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::c_int;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::channels::Channel;
use super::datagrams::{AddressHandle, Packet};
use super::memory::{Region, Store};
use super::queues::{CompletionQueue, Pair, ReceiveQueue};
use super::{Nic, sys};

const MOST_VIOLATIONS: usize = 16;

/// An object's place in its table. None is used twice.
pub(super) type Id = usize;

/// Why a verb fails.
pub(super) enum Refusal {
    /// The caller could not have known.
    Errno(c_int),
    /// The caller broke a rule.
    Broken(String),
}

pub(super) type Answer<T = ()> = Result<T, Refusal>;

/// Refuses the call, and records a violation, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($text:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::strict::state::Refusal::Broken(format!($($text)*)));
        }
    };
}
pub(super) use require;

/// Things that are allowed, but that a test may want to rule out or be sure of.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Requests that found no receive posted.
    pub not_ready: usize,
    /// Calls that [`Network::fail`](super::Network::fail) made fail.
    pub failed_calls: usize,
    /// Requests that named a remote key which had been revoked.
    pub revoked_keys: usize,
    /// Dma-bufs registered.
    pub dma_bufs: usize,
    /// Datagrams sent.
    pub datagrams: usize,
    /// Datagrams, and copies of them, that no receive took.
    pub datagrams_dropped: usize,
}

/// Counts that tell a simulation what needs its attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Send requests posted.
    pub posts: u64,
    /// Send requests carried out, signalled or not, and steps in which a datagram was on its way.
    pub carried: u64,
    /// Asynchronous events raised.
    pub events: u64,
}

/// The objects of one kind, and how many others were made from each.
pub(super) struct Table<T>(Vec<Option<Box<T>>>, Vec<usize>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new(), Vec::new())
    }
}

impl<T> Table<T> {
    pub(super) fn next_id(&self) -> Id {
        self.0.len()
    }

    pub(super) fn add(&mut self, object: T) -> Id {
        self.0.push(Some(Box::new(object)));
        self.1.push(0);
        self.0.len() - 1
    }

    pub(super) fn find(&self, id: Id) -> Option<&T> {
        self.0.get(id)?.as_deref()
    }

    pub(super) fn get(&mut self, id: Id) -> Answer<&mut T> {
        self.0.get_mut(id).and_then(Option::as_deref_mut).ok_or_else(Self::gone)
    }

    pub(super) fn remove(&mut self, id: Id) -> Answer<Box<T>> {
        self.0.get_mut(id).and_then(Option::take).ok_or_else(Self::gone)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.0.iter().enumerate().filter_map(|(id, object)| Some((id, object.as_deref()?)))
    }

    pub(super) fn hold(&mut self, id: Id) {
        self.1[id] += 1;
    }

    pub(super) fn let_go(&mut self, id: Id) {
        self.1[id] -= 1;
    }

    pub(super) fn is_held(&self, id: Id) -> bool {
        self.1[id] > 0
    }

    fn gone() -> Refusal {
        Refusal::Broken("the object was already destroyed".into())
    }
}

/// For objects that a live object holds, which cannot have been destroyed.
impl<T> std::ops::Index<Id> for Table<T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        self.0[id].as_deref().expect("the object is held")
    }
}

impl<T> std::ops::IndexMut<Id> for Table<T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.0[id].as_deref_mut().expect("the object is held")
    }
}

pub(super) struct Context {
    pub(super) device: usize,
    /// An eventfd, readable while there are events.
    pub(super) bell: File,
    /// Each event's type and element.
    pub(super) events: VecDeque<(u32, usize)>,
}

impl Context {
    pub(super) fn retain_events(&mut self, keep: impl FnMut(&(u32, usize)) -> bool) {
        let rang = !self.events.is_empty();
        self.events.retain(keep);
        if rang && self.events.is_empty() {
            let _ = self.bell.read(&mut [0; 8]);
        }
    }
}

pub(super) struct Domain {
    pub(super) context: Id,
    /// The domain whose regions it uses: itself, unless it is a parent domain.
    pub(super) root: Id,
    pub(super) thread_domain: Option<Id>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) nics: Vec<Nic>,
    pub(super) contexts: Table<Context>,
    pub(super) domains: Table<Domain>,
    /// Each one's context.
    pub(super) thread_domains: Table<Id>,
    pub(super) regions: Table<Region>,
    pub(super) completion_queues: Table<CompletionQueue>,
    pub(super) channels: Table<Channel>,
    /// Without a thread nothing happens to a sleeper, so a simulation's channels spare their descriptors.
    pub(super) has_thread: bool,
    pub(super) common_bell: Option<Arc<OwnedFd>>,
    pub(super) receive_queues: Table<ReceiveQueue>,
    pub(super) pairs: Table<Pair>,
    pub(super) address_handles: Table<AddressHandle>,
    /// Datagrams on their way, each with the step at which it arrives.
    pub(super) delayed: Vec<(u64, Packet)>,
    pub(super) device_lists: usize,
    /// The elements of events that have been read and not acknowledged.
    pub(super) unacknowledged: Vec<usize>,
    /// Queue pairs with requests, or with bytes that their CPU cannot see yet.
    pub(super) busy: BTreeSet<Id>,
    /// The second half of the last atomic.
    pub(super) store: Option<Store>,
    pub(super) steps: u64,
    pub(super) dropping: bool,
    /// The pairs of devices, lesser first, between which every packet is dropped.
    pub(super) cuts: BTreeSet<(usize, usize)>,
    /// The devices that neither send nor answer.
    pub(super) silent: BTreeSet<usize>,
    /// The time, which the network's thread or its simulation sets.
    pub(super) now: Duration,
    pub(super) activity: Activity,
    pub(super) stopped: bool,
    pub(super) fault: Option<(&'static str, usize)>,
    pub(super) counts: Counts,
    pub(super) violations: Vec<String>,
    seed: u64,
}

impl State {
    pub(super) fn new(seed: u64, nics: &[Nic]) -> Self {
        Self { seed, nics: nics.to_vec(), ..Self::default() }
    }

    pub(super) fn random(&mut self) -> u32 {
        self.seed = self.seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x9e37_79b9);
        (self.seed >> 32) as u32
    }

    pub(super) fn nic(&mut self, context: Id) -> Answer<Nic> {
        Ok(self.nics[self.contexts.get(context)?.device])
    }

    pub(super) fn violate(&mut self, text: String) {
        if self.violations.len() < MOST_VIOLATIONS {
            self.violations.push(text);
        }
    }

    /// Records a broken rule, and gives the `errno` for a refusal.
    pub(super) fn refuse(&mut self, verb: &str, refusal: Refusal) -> c_int {
        match refusal {
            Refusal::Errno(errno) => errno,
            Refusal::Broken(text) => {
                self.violate(format!("{verb}: {text}"));
                libc::EINVAL
            }
        }
    }

    /// Fails if this is the call that was chosen to.
    pub(super) fn admit(&mut self, verb: &str) -> Answer {
        match &mut self.fault {
            Some((chosen, 1)) if *chosen == verb => {
                self.fault = None;
                self.counts.failed_calls += 1;
                return Err(Refusal::Errno(if verb == "reg_mr" {
                    libc::ENOMEM
                } else {
                    libc::EIO
                }));
            }
            Some((chosen, left)) if *chosen == verb => *left -= 1,
            _ => {}
        }
        Ok(())
    }

    /// Refuses to destroy what is in use. After a failed call that is no fault of the caller's.
    pub(super) fn check_unused(&self, used: bool) -> Answer {
        require!(!used || self.counts.failed_calls > 0, "the object is still in use");
        if used { Err(Refusal::Errno(libc::EBUSY)) } else { Ok(()) }
    }

    pub(super) fn raise(&mut self, context: Id, event: u32, element: usize) {
        if let Ok(context) = self.contexts.get(context) {
            context.events.push_back((event, element));
            let _ = context.bell.write(&1_u64.to_ne_bytes());
            self.activity.events += 1;
        }
    }

    /// Raises an event about a device, or about its one port.
    pub(super) fn raise_on(&mut self, device: usize, event: u32) {
        let contexts = self.contexts.iter().filter(|(_, context)| context.device == device);
        for context in contexts.map(|(id, _)| id).collect::<Vec<_>>() {
            self.raise(context, event, 1);
        }
    }

    /// A completion in which every field is garbage, but for those that even an error has.
    pub(super) fn completion(&mut self, wr_id: u64, status: u32, qp_num: u32) -> sys::Wc {
        let noise = self.random();
        sys::Wc {
            wr_id,
            status,
            qp_num,
            vendor_err: status,
            opcode: [0, sys::WC_RECV, sys::WC_RECV_RDMA_WITH_IMM, noise][noise as usize % 4],
            byte_len: self.random() | 1 << 31,
            imm_data: self.random(),
            src_qp: self.random(),
            wc_flags: self.random(),
            _pkey_index: noise as u16,
            slid: noise as u16,
            _path: noise as u16,
        }
    }

    pub(super) fn connected(&self) -> impl Iterator<Item = &sys::QpAttr> {
        let pairs = self.pairs.iter().filter(|(_, pair)| !pair.is_datagram);
        pairs.map(|(_, pair)| &pair.attr).filter(|attr| attr.qp_state == sys::QPS_RTS)
    }

    pub(super) fn live_objects(&self) -> Vec<(&'static str, usize)> {
        let all = [
            ("device list", self.device_lists),
            ("context", self.contexts.iter().count()),
            ("protection domain", self.domains.iter().count()),
            ("thread domain", self.thread_domains.iter().count()),
            ("region", self.regions.iter().count()),
            ("completion queue", self.completion_queues.iter().count()),
            ("completion channel", self.channels.iter().count()),
            ("shared receive queue", self.receive_queues.iter().count()),
            ("queue pair", self.pairs.iter().count()),
            ("address handle", self.address_handles.iter().count()),
            ("unacknowledged event", self.unacknowledged.len()),
        ];
        all.into_iter().filter(|&(_, count)| count > 0).collect()
    }
}
