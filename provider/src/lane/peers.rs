//! A lane's copy of its address vector, in the engine's terms.

use foldhash::HashMap;
use weftline::{DatagramAddress, Error, ErrorKind, Peer, Target};

use super::{Core, State};
use crate::av::unknown;
use crate::errno::{Errno, Outcome};
use crate::name::Name;
use crate::sys::*;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Known {
    Peer(Peer),
    Datagrams(DatagramAddress),
}

#[derive(Default)]
pub struct Peers {
    /// The high bits of an address, which name an rx context.
    pub context_bits: u32,
    known: Vec<Option<Known>>,
    /// It is kept only under `FI_SOURCE`.
    sources: HashMap<Known, fi_addr_t>,
}

impl Peers {
    #[inline(always)]
    pub fn get(&self, address: fi_addr_t) -> Option<Known> {
        *self.known.get((address & u64::MAX >> self.context_bits) as usize)?
    }

    #[inline(always)]
    pub fn target(&self, address: fi_addr_t) -> Outcome<Target> {
        let Some(Known::Peer(peer)) = self.get(address) else { return unknown(address) };
        Ok(peer.context(address.checked_shr(64 - self.context_bits).unwrap_or(0) as usize))
    }

    #[inline(always)]
    pub fn source(&self, known: Known) -> Option<fi_addr_t> {
        if self.sources.is_empty() { None } else { self.sources.get(&known).copied() }
    }
}

impl State {
    /// Sets or clears an entry. A name of the other type of endpoint is refused when it is used.
    pub fn learn(&mut self, index: usize, name: Option<&Name>) {
        let known = match (&self.core, name) {
            (Core::Reliable(it), Some(Name::Reliable(address))) => {
                it.endpoint().insert(address).map(Known::Peer).map_err(Errno::from).ok()
            }
            (Core::Reliable(it), Some(Name::Host(address))) => {
                let peer = it.endpoint().insert_host(&address.to_string());
                peer.map(Known::Peer).map_err(Errno::from).ok()
            }
            (Core::Datagrams(_), Some(&Name::Datagram(address))) => Some(Known::Datagrams(address)),
            (Core::Datagrams(_), Some(&Name::Host(address))) => {
                Some(Known::Datagrams(address.into()))
            }
            _ => None,
        };
        let Peers { known: all, sources, .. } = &mut self.peers;
        all.resize(all.len().max(index + 1), None);
        if let Some(old) = std::mem::replace(&mut all[index], known) {
            let twin = all.iter().position(|&other| other == Some(old));
            match twin.zip(sources.get_mut(&old)) {
                Some((twin, source)) => *source = twin as u64,
                None => _ = sources.remove(&old),
            }
            // Removing one that lives would fail its receives, and it may be inserted again.
            if let (Core::Reliable(it), Known::Peer(peer), None) = (&self.core, old, twin)
                && it.link(peer).is_err()
            {
                let _ = it.endpoint().remove(peer);
            }
        }
        if let Some(known) = known.filter(|_| self.caps & FI_SOURCE != 0) {
            sources.entry(known).or_insert(index as u64);
        }
    }

    /// libfabric has no call to connect again, so a refusal for a lost link starts that.
    #[cold]
    pub(super) fn refused(&mut self, target: Target, error: Error) -> Errno {
        if let (ErrorKind::NotSent, Core::Reliable(context)) = (error.kind(), &mut self.core) {
            let _ = context.start_connect(target);
        }
        error.into()
    }
}
