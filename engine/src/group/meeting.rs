//! From a launcher's word to a running thread: rank 0 listens, and the others dial it.

use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::launcher::{self, Launch};
use super::member::{self, Member};
use super::pmi::Pmi;
use super::root::Root;
use super::thread::GroupThread;
use super::wire::plain;
use super::{Terms, check_place, store};
use crate::platform::Platform;
use crate::{Address, Endpoint, Error, Result, host};

pub(super) struct Meeting<'e> {
    endpoint: &'e Endpoint,
    key: Vec<u8>,
    join_timeout: Duration,
}

/// The rank, the size, and the thread.
type Met = (usize, usize, GroupThread);

impl<'e> Meeting<'e> {
    pub(super) fn new(endpoint: &'e Endpoint, key: Option<Vec<u8>>) -> Result<Self> {
        let key = endpoint.shared().settings.job_key.clone().or(key).unwrap_or_default();
        Ok(Self { endpoint, key, join_timeout: launcher::process().join_timeout()? })
    }

    pub(super) fn hold(&self, launch: Launch) -> Result<Met> {
        let through_pmi = |pmi: Pmi, rank, size| {
            let is_one_host = launcher::process().is_one_host(size);
            self.through(rank, size, |value, _| pmi.broadcast(value, (rank, size), is_one_host))
        };
        match launch {
            Launch::Alone => self.lead(self.terms(0, 1)?, None),
            Launch::At { rank, size, root } => self.at(self.terms(rank, size)?, &root),
            Launch::Store { rank, size, store, attempt } => {
                self.through(rank, size, |value, terms| {
                    store::broadcast(&store, attempt, value, terms)
                })
            }
            Launch::PmiFd { rank, size, fd } => {
                through_pmi(Pmi::inherit(fd, self.join_timeout)?, rank, size)
            }
            Launch::PmiPort { server, id } => {
                let (pmi, rank, size) = Pmi::connect(&server, id, self.join_timeout)?;
                through_pmi(pmi, rank, size)
            }
        }
    }

    fn terms(&self, rank: usize, size: usize) -> Result<Terms> {
        check_place(rank, size)?;
        let (key, timeout) = (self.key.clone(), self.endpoint.shared().settings.timeout);
        Ok(Terms {
            rank,
            size,
            key,
            timeout,
            join_timeout: self.join_timeout,
            since: Instant::now(),
        })
    }

    fn own_ip(&self) -> IpAddr {
        self.endpoint.local_addr().ip()
    }

    /// Meets at a root that every rank was told of.
    fn at(&self, terms: Terms, root: &str) -> Result<Met> {
        let (name, port) = split(root)?;
        let locate = || match root.to_socket_addrs() {
            Ok(addresses) => Ok(addresses.collect::<Vec<_>>()),
            Err(error) => Err(format!("cannot resolve {name}: {error}")),
        };
        if terms.rank != 0 {
            return self.follow(terms, locate);
        }
        if terms.size == 1 {
            return self.lead(terms, None);
        }
        // A host's own name often resolves, on that host alone, to a loopback address.
        let address = match name == "localhost" || root.parse::<SocketAddr>().is_ok() {
            true => locate().map_err(Error::invalid)?.into_iter().min_by_key(SocketAddr::is_ipv6),
            false => None,
        };
        let listener = host::listen(address.unwrap_or((self.own_ip(), port).into()))
            .map_err(|error| Error::resources(format!("rank 0, as the group's root, {error}")))?;
        self.lead(terms, Some(listener))
    }

    /// Meets at a port that the kernel picks. The launcher's `broadcast` spreads it, with a new secret.
    fn through(
        &self,
        rank: usize,
        size: usize,
        broadcast: impl FnOnce(Option<&str>, &Terms) -> Result<String>,
    ) -> Result<Met> {
        let (mut terms, namespace) = (self.terms(rank, size)?, self.endpoint.shared().namespace);
        let listener = (rank == 0).then(|| host::listen((self.own_ip(), 0).into())).transpose()?;
        let bound =
            listener.as_ref().map(TcpListener::local_addr).transpose().map_err(Error::resources)?;
        let own =
            bound.map(|bound| host::new_address(bound, namespace, &Platform::Real).to_string());
        let root: Address = broadcast(own.as_deref(), &terms)?.parse().map_err(|error| {
            Error::invalid(format!("the launcher damaged the root's address: {error}"))
        })?;
        terms.key.extend(root.secret);
        match rank {
            0 => self.lead(terms, listener.filter(|_| size > 1)),
            _ => self.follow(terms, || Ok(root.candidates(namespace))),
        }
    }

    fn lead(&self, terms: Terms, listener: Option<TcpListener>) -> Result<Met> {
        let (size, timeout) = (terms.size, terms.timeout);
        let role = |outcomes| Root::new(terms, listener, outcomes);
        Ok((0, size, GroupThread::start(self.endpoint.spare_cpus(), timeout, role)?))
    }

    fn follow(
        &self,
        terms: Terms,
        locate: impl Fn() -> Result<Vec<SocketAddr>, String>,
    ) -> Result<Met> {
        let (rank, size, timeout) = (terms.rank, terms.size, terms.timeout);
        let line = member::dial(&terms, locate)?;
        let role = |outcomes| Member::new(terms, line, outcomes);
        Ok((rank, size, GroupThread::start(self.endpoint.spare_cpus(), timeout, role)?))
    }
}

fn split(root: &str) -> Result<(&str, u16)> {
    let is_name = |name: &str| {
        !name.is_empty()
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it))
    };
    let parts = root.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse().ok()?)));
    let is_whole =
        |&(name, port): &_| port != 0 && (is_name(name) || root.parse::<SocketAddr>().is_ok());
    parts.filter(is_whole).ok_or_else(|| {
        Error::invalid(format!(
            "the group's root is {:?}; give rank 0's host:port, with a port from 1 to 65535",
            plain(root)
        ))
    })
}
