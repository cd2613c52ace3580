//! A lane's copy of its address vector, in the engine's terms.

use foldhash::{HashMap, HashSet};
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
    /// The entries, given as a node and a service, whose messages may turn out to carry another handle.
    unmet: Vec<usize>,
    /// Those that were removed while they lived. The dead ones are forgotten when there are `sweep_at`.
    removed: HashSet<Peer>,
    sweep_at: usize,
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
        let Peers { known: all, sources, unmet, removed, .. } = &mut self.peers;
        all.resize(all.len().max(index + 1), None);
        let old = std::mem::replace(&mut all[index], known);
        if let Some(Known::Peer(peer)) = known {
            removed.remove(&peer);
        }
        if let Some(known) = known.filter(|_| self.caps & FI_SOURCE != 0) {
            sources.entry(known).or_insert(index as u64);
            unmet.extend(
                matches!((name, known), (Some(Name::Host(_)), Known::Peer(_))).then_some(index),
            );
        }
        if let Some(old) = old.filter(|&old| Some(old) != known) {
            self.release(old, index);
        }
    }

    /// An entry names `old` no more.
    fn release(&mut self, old: Known, index: usize) {
        let Peers { known: all, sources, removed, sweep_at, .. } = &mut self.peers;
        let twin = all.iter().position(|&other| other == Some(old));
        match twin.zip(sources.get_mut(&old)) {
            Some((twin, source)) if *source == index as u64 => *source = twin as u64,
            Some(_) => {}
            None => _ = sources.remove(&old),
        }
        // Removing one that lives would fail its receives, and it may be inserted again.
        let (Core::Reliable(it), Known::Peer(peer), None) = (&self.core, old, twin) else { return };
        let lives =
            |&peer: &Peer| it.link(peer).inspect_err(|_| _ = it.endpoint().remove(peer)).is_ok();
        removed.extend(Some(peer).filter(lives));
        if removed.len() > *sweep_at {
            removed.retain(lives);
            *sweep_at = 2 * removed.len();
        }
    }

    #[inline(always)]
    pub(super) fn source(&mut self, sender: Option<Target>) -> Option<fi_addr_t> {
        let known = Known::Peer(sender?.peer());
        match self.peers.source(known) {
            None if !self.peers.unmet.is_empty() => self.identify(known),
            source => source,
        }
    }

    /// Gives each entry whose link has come up the handle that its messages carry, and looks again.
    #[cold]
    fn identify(&mut self, stranger: Known) -> Option<fi_addr_t> {
        let (Core::Reliable(context), peers) = (&self.core, &mut self.peers) else { return None };
        let Peers { known: all, sources, unmet, removed, .. } = peers;
        unmet.retain(|&index| {
            let Some(Known::Peer(peer)) = all[index] else { return false };
            let Ok(Some(link)) = context.link(peer) else { return true };
            let identity = Known::Peer(link.target.peer());
            sources.remove(&Known::Peer(peer));
            sources.entry(identity).or_insert(index as u64);
            removed.remove(&link.target.peer());
            all[index] = Some(identity);
            false
        });
        self.peers.source(stranger)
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
