//! The TCP connection to perftest. The client writes each record, and the server answers in kind.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use weftline_verbs::Port;
use weftline_verbs::bare::Key;

use super::record::{self, LONG_KEY_LEN, Outcome, SHORT_KEY_LEN};

/// The remedy for most of what goes wrong.
pub const SAME_FLAGS: &str =
    "give both sides the same test, and the same -c, -b, -q, -s, -a, -n and -D";
/// How often a wait looks at the clock.
const TICK: Duration = Duration::from_millis(100);
/// How a weft without `--perftest` starts.
const WEFT: &[u8] = b"weft";

/// What the peer has done since the last record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stir {
    Nothing,
    Spoken,
    Gone,
}

pub struct Line {
    stream: TcpStream,
    /// Such as "the server at 192.0.2.7:18515".
    pub peer: String,
    pub is_client: bool,
    pub timeout: Duration,
    /// Counters of the port's packets, whose rise counts as a sign of life.
    pulse: Vec<PathBuf>,
}

impl Line {
    pub fn new(stream: TcpStream, is_client: bool, timeout: Duration) -> Result<Self> {
        let (address, role) = (stream.peer_addr()?, if is_client { "server" } else { "client" });
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        stream.set_read_timeout(Some(TICK))?;
        let peer = format!("the {role} at {address}");
        Ok(Self { stream, peer, is_client, timeout, pulse: Vec::new() })
    }

    pub fn local_ip(&self) -> Result<IpAddr> {
        Ok(self.stream.local_addr()?.ip().to_canonical())
    }

    /// From now on the peer is not silent while packets reach `port`. Its reads, writes and atomics
    /// show in no other way.
    pub fn heed(&mut self, port: &Port) {
        let folder = format!("/sys/class/infiniband/{}/ports/{}", port.device, port.number);
        let counters = ["counters/port_rcv_packets", "hw_counters/rcvd_pkts"];
        self.pulse = counters.map(|name| PathBuf::from(&folder).join(name)).into();
    }

    /// Whether a new client says anything. One that only checks that the port is open does not.
    pub fn is_greeted(&self) -> bool {
        let start = Instant::now();
        while self.stir() == Stir::Nothing && start.elapsed() < self.timeout {
            std::thread::sleep(TICK / 20);
        }
        self.stir() == Stir::Spoken
    }

    /// Looks without waiting.
    pub fn stir(&self) -> Stir {
        let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
        let room = &mut [std::mem::MaybeUninit::uninit()];
        match socket2::SockRef::from(&self.stream).recv_with_flags(room, flags) {
            Ok(1) => Stir::Spoken,
            Err(error) if is_passing(&error) => Stir::Nothing,
            _ => Stir::Gone,
        }
    }

    pub fn gone(&self) -> anyhow::Error {
        anyhow!(
            "{} went away before the test was over; see its output, and {SAME_FLAGS}",
            self.peer
        )
    }

    pub fn out_of_step(&self) -> anyhow::Error {
        anyhow!("{} is out of step; {SAME_FLAGS}", self.peer)
    }

    fn write(&mut self, record: &[u8]) -> Result<()> {
        self.stream.write_all(record).map_err(|_| self.gone())
    }

    fn read(&mut self, mut record: &mut [u8]) -> Result<()> {
        let (mut since, mut counts) = (Instant::now(), Vec::new());
        while !record.is_empty() {
            match self.stream.read(record) {
                Ok(len @ 1..) => record = &mut record[len..],
                Err(error) if is_passing(&error) => {
                    let now = self.pulse.iter().filter_map(|path| std::fs::read(path).ok());
                    if std::mem::replace(&mut counts, now.collect()) != counts {
                        since = Instant::now();
                    }
                    ensure!(
                        since.elapsed() < self.timeout,
                        "{} was silent for {:?}; check the RDMA path, {SAME_FLAGS}, or raise --timeout",
                        self.peer,
                        self.timeout
                    );
                }
                _ => return Err(self.gone()),
            }
        }
        Ok(())
    }

    /// Writes `ours` and has `hear` read the peer's, in the order of this side's role.
    fn trade<T>(&mut self, ours: &[u8], hear: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.is_client {
            self.write(ours)?;
            hear(self)
        } else {
            let theirs = hear(self)?;
            self.write(ours).map(|()| theirs)
        }
    }

    fn swap<const LEN: usize>(&mut self, ours: [u8; LEN]) -> Result<[u8; LEN]> {
        let mut theirs = [0; LEN];
        self.trade(&ours, |line| line.read(&mut theirs)).map(|()| theirs)
    }

    pub fn versions(&mut self, ours: [u8; 16]) -> Result<()> {
        let mut theirs = [0; 16];
        let (start, rest) = theirs.split_at_mut(8);
        self.trade(&ours, |line| {
            line.read(start)?;
            if start.starts_with(WEFT) { Ok(()) } else { line.read(rest) }
        })?;
        ensure!(
            !theirs.starts_with(WEFT),
            "{} is a weft without --perftest; give that flag to both sides, or to neither",
            self.peer
        );
        record::check_version(&ours, &theirs).map_err(|fault| anyhow!("{} {fault}", self.peer))
    }

    /// The greater of two sides' sizes of a page or a cache line.
    pub fn greater_size(&mut self, ours: u32) -> Result<usize> {
        let size = ours.max(u32::from_be_bytes(self.swap(ours.to_be_bytes())?));
        ensure!(size.is_power_of_two() && size <= 1 << 24, self.out_of_step());
        Ok(size as usize)
    }

    pub fn lesser_mtu(&mut self, ours: u32) -> Result<u32> {
        match self.swap([b'0' + ours.ilog2() as u8 - 7, 0])? {
            [digit @ b'1'..=b'5', 0] => Ok(ours.min(128 << (digit - b'0'))),
            _ => Err(self.out_of_step()),
        }
    }

    pub fn tell_key(&mut self, ours: &Key) -> Result<()> {
        self.write(&record::write_key(ours))
    }

    pub fn hear_key(&mut self) -> Result<Key> {
        let mut record = [0; LONG_KEY_LEN];
        // A peer that sends a result instead would wait for an answer to these few bytes.
        self.read(&mut record[..5])?;
        ensure!(record[4] == b':', self.out_of_step());
        self.read(&mut record[5..SHORT_KEY_LEN])?;
        if record[SHORT_KEY_LEN - 1] != 0 {
            self.read(&mut record[SHORT_KEY_LEN..])?;
        }
        record::read_key(&record).ok_or_else(|| self.out_of_step())
    }

    pub fn keys(&mut self, ours: &Key) -> Result<Key> {
        self.trade(&record::write_key(ours), Self::hear_key)
    }

    /// Trades results. The answers of a server that has none mean nothing.
    pub fn results(&mut self, ours: [u64; 5], wants_theirs: bool) -> Result<Option<Outcome>> {
        let mut theirs = [0; 5];
        for (theirs, ours) in theirs.iter_mut().zip(ours) {
            *theirs = u64::from_be_bytes(self.swap(ours.to_be_bytes())?);
        }
        wants_theirs.then(|| Outcome::read(theirs).with_context(|| self.out_of_step())).transpose()
    }

    /// The last record, which nobody reads. The peer may have closed already.
    pub fn say_done(&mut self) {
        let _ = self.write(b"done\0");
    }

    /// Ends a test that has no last record, once the peer no longer needs this side's NIC.
    pub fn linger(&mut self) -> Result<()> {
        let (_, start) = (self.stream.shutdown(Shutdown::Write), Instant::now());
        loop {
            match self.stir() {
                Stir::Gone => return Ok(()),
                Stir::Spoken => return Err(self.out_of_step()),
                Stir::Nothing if start.elapsed() < self.timeout => std::thread::sleep(TICK / 20),
                Stir::Nothing => bail!("{} has not finished; {SAME_FLAGS}", self.peer),
            }
        }
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
}
