//! Groups: processes that find each other under a launcher, and their collectives.
//!
//! Each rank has one TCP connection to rank 0, the root, beside the engine's links. So a collective
//! touches none of a context's queues, and needs no link between ranks that never talk. Every collective
//! is one exchange: each rank sends its part to the root, which sends all the parts to each.

mod launcher;
mod meeting;
mod member;
mod pmi;
mod root;
mod store;
mod thread;
mod window;
mod wire;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use window::GroupWindow;

use crate::{Address, Builder, Context, Endpoint, Error, ErrorKind, Peer, Result};
use launcher::Launch;
use meeting::Meeting;
use thread::GroupThread;
use wire::{Call, Part, plain};

/// The most ranks that a group can have.
pub const MAX_RANKS: usize = 1 << 16;

/// The most bytes that one [`Group::all_gather`] collects. Each rank may give an equal share of it.
pub const MAX_GATHER: usize = 64 << 20;

/// The processes of one job, each with a rank and an endpoint that knows all the others.
///
/// Every rank calls the same collectives in the same order. They poll the context while they wait, leave
/// its messages, completions and events alone, and wait for as long as every rank lives. Once a rank has
/// died, stopped or left, they fail on all the others as [`PeerLost`](ErrorKind::PeerLost), and name it.
///
/// Dropping it leaves the group. The endpoint, its peers and its links are not affected.
///
/// ```
/// use weftline::{Endpoint, Group};
///
/// // Without a launcher, this is a group of one.
/// let mut group = Group::join(Endpoint::builder())?;
/// let mut context = group.endpoint().token(0)?.open()?;
/// let all = group.all_gather(&mut context, &[group.rank() as u8])?;
/// assert_eq!(all[group.size() - 1], [group.size() as u8 - 1]);
/// # Ok::<(), weftline::Error>(())
/// ```
pub struct Group {
    thread: GroupThread,
    endpoint: Endpoint,
    rank: usize,
    peers: Vec<Peer>,
    ranks: HashMap<Peer, usize>,
    hosts: Vec<String>,
}

impl Group {
    /// Opens an endpoint, and waits until every rank has. The environment says who this process is:
    ///
    /// | launcher | variables |
    /// |---|---|
    /// | `weft run`, or your own | `WEFT_RANK`, `WEFT_SIZE`, `WEFT_ROOT` |
    /// | `torchrun` | `RANK`, `WORLD_SIZE`, `MASTER_ADDR`, `MASTER_PORT` |
    /// | MPICH's `mpiexec`, `srun --mpi=pmi2` | `PMI_FD` or `PMI_PORT` |
    /// | none | It is a group of one. |
    ///
    /// Ranks prove the [job key](Builder::job_key) to each other, or else `WEFT_KEY`. It gives up after
    /// `WEFT_JOIN_TIMEOUT` seconds, 300 by default, and names the ranks that are missing.
    pub fn join(settings: Builder) -> Result<Self> {
        let environment = launcher::process();
        Self::form(settings, environment.launch()?, environment.key())
    }

    /// The same, with no launcher. Rank 0 listens at `root`, a `host:port`, until all have come. Without a
    /// [job key](Builder::job_key), whoever reaches that port meanwhile can take a rank.
    pub fn join_at(settings: Builder, rank: usize, size: usize, root: &str) -> Result<Self> {
        Self::form(settings, Launch::At { rank, size, root: root.to_owned() }, None)
    }

    fn form(settings: Builder, launch: Launch, key: Option<Vec<u8>>) -> Result<Self> {
        let endpoint = settings.open()?;
        let (rank, size, mut thread) = Meeting::new(&endpoint, key)?.hold(launch)?;
        let mut own = endpoint.address().to_bytes();
        own.resize(Address::MAX_LEN, 0);
        own.extend(std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default().trim_ascii());
        let nap = || std::thread::sleep(Duration::from_millis(1));
        let parts = thread.exchange(Part { call: Call::Join, body: Ok(own) }, nap)?;
        let (mut peers, mut hosts) = (Vec::with_capacity(size), Vec::with_capacity(size));
        for (rank, bytes) in bodies(parts)?.iter().enumerate() {
            let (address, host) = bytes.split_at(bytes.len().min(Address::MAX_LEN));
            let address = Address::from_bytes(address)
                .map_err(|error| Error::invalid(format!("from rank {rank}, {error}")))?;
            peers.push(endpoint.insert(&address)?);
            hosts.push(plain(&String::from_utf8_lossy(host)));
        }
        let ranks = peers.iter().copied().zip(0..).collect();
        Ok(Self { thread, endpoint, rank, peers, ranks, hosts })
    }

    /// This process's rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// This rank's endpoint.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The endpoint of `rank`, which may be this one. It panics if there is no such rank.
    #[inline]
    pub fn peer(&self, rank: usize) -> Peer {
        self.peers[rank]
    }

    /// The rank of a peer, such as a message's source, if it is in the group.
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.ranks.get(&peer).copied()
    }

    /// The name of `rank`'s host. It panics if there is no such rank.
    pub fn host_of(&self, rank: usize) -> &str {
        &self.hosts[rank]
    }

    /// Fails, as a collective would, if a rank has died, stopped or left. It is one load, so a loop that
    /// waits for other ranks can call it at every turn.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.thread.check()
    }

    /// Returns when every rank has called it.
    ///
    /// It does not complete earlier operations. For a write to be visible after the barrier, wait before it
    /// for a [flush](Context::flush_all), or for the write's completion at
    /// [`Delivery`](crate::Level::Delivery).
    pub fn barrier(&mut self, context: &mut Context) -> Result<()> {
        self.gather(context, Call::Barrier, Ok(Vec::new())).map(drop)
    }

    /// A barrier that returns every rank's `bytes`, by rank. Their lengths may differ, up to
    /// [`MAX_GATHER`] divided by the size.
    pub fn all_gather(&mut self, context: &mut Context, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (len, most) = (bytes.len(), MAX_GATHER / self.size());
        let body = (len <= most).then(|| bytes.to_vec()).ok_or_else(|| {
            Error::invalid(format!(
                "all_gather takes at most {most} bytes from each rank, not {len}; send more as messages"
            ))
        });
        self.gather(context, Call::AllGather, body)
    }

    /// A rank that has no bytes to give still takes part, so that the others fail too rather than wait.
    fn gather(
        &mut self,
        context: &mut Context,
        call: Call,
        body: Result<Vec<u8>>,
    ) -> Result<Vec<Vec<u8>>> {
        let body = match Arc::ptr_eq(context.endpoint().shared(), self.endpoint.shared()) {
            true => body,
            false => {
                Err(Error::invalid("the context is not of the group's endpoint; open one of that"))
            }
        };
        let own_error = body.as_ref().err().cloned();
        let part = Part { call, body: body.map_err(|error| plain(&error.to_string())) };
        context.poll();
        let parts = self.thread.exchange(part, || idle(context));
        // The caller may not poll for a long time, and others may be waiting for acknowledgements.
        context.submit();
        let parts = parts?;
        own_error.map_or_else(|| bodies(parts), Err)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

/// One turn of a wait. The group's thread, or the awaited rank, may need this core.
fn idle(context: &mut Context) {
    context.poll();
    std::thread::yield_now();
}

/// Every rank's bytes, if all made the same call and had some to give.
fn bodies(parts: Vec<Part>) -> Result<Vec<Vec<u8>>> {
    if let Some(odd) = parts.iter().position(|part| part.call != parts[0].call) {
        return Err(Error::invalid(format!(
            "rank {odd} called {} while rank 0 called {}; call the same collectives in the same order",
            parts[odd].call.name(),
            parts[0].call.name()
        )));
    }
    let body = |(rank, Part { call, body })| {
        body.map_err(|text| {
            let text = format!("rank {rank} failed in {}: {}", call.name(), plain(&text));
            Error::new(ErrorKind::Failed, text)
        })
    };
    parts.into_iter().enumerate().map(body).collect()
}

/// What one rank brings to its connections.
struct Terms {
    rank: usize,
    size: usize,
    key: Vec<u8>,
    /// How long the other end may be silent.
    timeout: Duration,
    join_timeout: Duration,
    since: Instant,
}

impl Terms {
    fn timeout_ms(&self) -> u32 {
        self.timeout.as_millis() as u32
    }

    /// What is left of the time to join.
    fn time_left(&self) -> Option<Duration> {
        self.join_timeout.checked_sub(self.since.elapsed())
    }

    /// The end of a sentence that starts with a silent rank.
    fn silence(&self) -> String {
        format!("has been silent for {:?}, so it is stopped or cut off", self.timeout)
    }
}

fn check_place(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::invalid(format!(
            "a group's size must be from 1 to {MAX_RANKS}, not {size}"
        )));
    }
    match rank < size {
        true => Ok(()),
        false => {
            Err(Error::invalid(format!("a group of {size} has no rank {rank}; ranks start at 0")))
        }
    }
}

/// "rank 1", "ranks 1, 2", or the first few and how many more.
fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let mut ranks = ranks.into_iter();
    let first: Vec<_> = ranks.by_ref().take(16).map(|rank| rank.to_string()).collect();
    match (&first[..], ranks.count()) {
        ([only], _) => format!("rank {only}"),
        (_, 0) => format!("ranks {}", first.join(", ")),
        (_, more) => format!("ranks {} and {more} more", first.join(", ")),
    }
}
