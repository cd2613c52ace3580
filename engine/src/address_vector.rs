//! The endpoint's table of peers. Users add and remove entries, and so does the control thread.
//!
//! Several handles can turn out to name one incarnation. The first is its *identity*: links belong
//! to it, and its messages carry it as their source.

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;

use smallvec::SmallVec;

use crate::{Address, Error, Peer, Result};

/// How the user named a peer.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Spelling {
    /// In its serialised form, which is the smaller.
    Address(Box<[u8]>),
    Host(Box<str>),
}

#[derive(Clone)]
pub(crate) struct Entry {
    /// `None` for a peer that connected to us, which is forgotten when it leaves.
    pub(crate) spelling: Option<Spelling>,
    incarnation: u64,
    met: bool,
    /// Its links may be RC past the limit.
    pub(crate) reserved: bool,
}

impl Entry {
    pub(crate) fn incarnation(&self) -> Option<u64> {
        self.met.then_some(self.incarnation)
    }
}

pub(crate) struct AddressVector {
    owner: u32,
    last_serial: u32,
    entries: BTreeMap<Peer, Entry>,
    /// Each incarnation's handles, its identity first.
    handles: BTreeMap<u64, SmallVec<[Peer; 2]>>,
    /// Names that have not been met yet.
    unmet: BTreeMap<String, Peer>,
}

impl AddressVector {
    pub(crate) fn new(owner: u32) -> Self {
        let (entries, handles, unmet) = Default::default();
        Self { owner, last_serial: 0, entries, handles, unmet }
    }

    fn add(&mut self, spelling: Option<Spelling>) -> Result<Peer> {
        let serial =
            self.last_serial.checked_add(1).and_then(NonZeroU32::new).ok_or_else(|| {
                Error::resources("the endpoint has used up its 2^32 peer handles; open a new one")
            })?;
        self.last_serial = serial.get();
        let peer = Peer { serial, owner: self.owner };
        self.entries.insert(peer, Entry { spelling, incarnation: 0, met: false, reserved: false });
        Ok(peer)
    }

    pub(crate) fn get(&self, peer: Peer) -> Option<&Entry> {
        self.entries.get(&peer)
    }

    pub(crate) fn handles(&self, incarnation: u64) -> &[Peer] {
        self.handles.get(&incarnation).map_or(&[], SmallVec::as_slice)
    }

    pub(crate) fn reserve(&mut self, peer: Peer) -> Option<()> {
        self.entries.get_mut(&peer).map(|entry| entry.reserved = true)
    }

    /// Whether any of a peer's handles is reserved.
    pub(crate) fn is_reserved(&self, peer: Peer) -> bool {
        let handles =
            self.get(peer).and_then(|entry| entry.incarnation()).map(|it| self.handles(it));
        handles.into_iter().flatten().any(|handle| self.entries[handle].reserved)
    }

    pub(crate) fn insert(&mut self, address: &Address) -> Result<Peer> {
        let peer = self.meet(address.incarnation, None)?;
        let entry = self.entries.get_mut(&peer).expect("the peer was just met");
        entry.spelling = Some(Spelling::Address(address.to_bytes().into()));
        Ok(peer)
    }

    pub(crate) fn insert_host(&mut self, text: &str) -> Result<Peer> {
        let name = normalise(text)?;
        if let Some(&peer) = self.unmet.get(&name) {
            return Ok(peer);
        }
        let peer = self.add(Some(Spelling::Host(name.as_str().into())))?;
        self.unmet.insert(name, peer);
        Ok(peer)
    }

    /// The identity of an incarnation, made if need be. `listener` is where it listens, which the
    /// user may have inserted already.
    pub(crate) fn meet(&mut self, incarnation: u64, listener: Option<SocketAddr>) -> Result<Peer> {
        if let Some(&identity) = self.handles(incarnation).first() {
            return Ok(identity);
        }
        let peer = match listener.and_then(|listener| self.unmet.get(&listener.to_string())) {
            Some(&peer) => peer,
            None => self.add(None)?,
        };
        self.bind(peer, incarnation);
        Ok(peer)
    }

    /// Records whom a handle has turned out to name.
    pub(crate) fn bind(&mut self, peer: Peer, incarnation: u64) {
        if let Some(entry) =
            self.entries.get_mut(&peer).filter(|entry| entry.incarnation().is_none())
        {
            (entry.incarnation, entry.met) = (incarnation, true);
            self.handles.entry(incarnation).or_default().push(peer);
            if let Some(Spelling::Host(name)) = &entry.spelling {
                self.unmet.remove(&**name);
            }
        }
    }

    /// Removes a peer under all of its handles, and returns them.
    pub(crate) fn remove(&mut self, peer: Peer) -> Option<(Option<u64>, Vec<Peer>)> {
        let entry = self.entries.remove(&peer)?;
        let handles = entry.incarnation().and_then(|incarnation| self.handles.remove(&incarnation));
        if let (None, Some(Spelling::Host(name))) = (&handles, &entry.spelling) {
            self.unmet.remove(&**name);
        }
        let handles = handles.map_or_else(|| vec![peer], SmallVec::into_vec);
        handles.iter().for_each(|handle| _ = self.entries.remove(handle));
        Some((entry.incarnation(), handles))
    }

    /// Forgets an incarnation that has left, unless the user inserted it. Returns whether it did.
    pub(crate) fn forget(&mut self, incarnation: u64) -> bool {
        match *self.handles(incarnation) {
            [only] if self.entries[&only].spelling.is_none() => self.remove(only).is_some(),
            _ => false,
        }
    }
}

/// Checks `host:port`, and spells a literal address in the one way.
fn normalise(text: &str) -> Result<String> {
    let text = text.trim();
    if let Ok(address) = text.parse::<SocketAddr>()
        && address.port() != 0
    {
        return Ok(address.to_string());
    }
    if text.starts_with("weft:") && text.len() > 16 {
        return Err(Error::invalid(
            "that is a full address, not host:port; parse it and use insert",
        ));
    }
    let is_name = |host: &str| {
        let legal = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        (1..=253).contains(&host.len()) && host.chars().all(legal)
    };
    match text.rsplit_once(':') {
        Some((host, port)) if is_name(host) && port.parse::<u16>().is_ok_and(|port| port != 0) => {
            Ok(text.to_owned())
        }
        _ if text.parse::<Ipv6Addr>().is_ok() => Err(Error::invalid(format!(
            "{text:?} is not host:port; put an IPv6 address in brackets, as in [::1]:7000"
        ))),
        _ => Err(Error::invalid(format!("{text:?} is not host:port, with a port from 1 to 65535"))),
    }
}
