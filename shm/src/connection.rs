//! Making a link's two ends, and finding out first whether two processes can share memory at all.

use std::io;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Once};

use serde::{Deserialize, Serialize};
use weftline_topology::NodeMemory;
use weftline_transport::frame::{MAX_LEN, PREFIX_LEN};

use crate::bell::{Bell, Rope};
use crate::file::{File, word};
use crate::gate::SHUT;
use crate::ring::{HEADER_LEN, RECORDS, Words};
use crate::source::Source;
use crate::wake::{BELL_BIT, DROWSY, WANTS_ROOM, WISHES};
use crate::{Error, Handle, Mapping};

pub(crate) const LONGEST_RECORD: usize = PREFIX_LEN + MAX_LEN;
const FILE_LEN: usize = RECORDS + View::LAP + HEADER_LEN + LONGEST_RECORD;

/// The reader's incarnation, the writer's, and the reader's address for its token, which is the last.
const READER: usize = 0;
const WRITER: usize = 8;
const TOKEN_ADDRESS: usize = 16;
const TOKEN: usize = 24;
/// Whether the reader can read the writer's process.
pub(crate) const READS_PROCESS: usize = SHUT + 16;

/// A mapped ring, or a bell. Whatever holds one also holds the [`Connection`]'s memory.
#[derive(Clone, Copy)]
pub(crate) struct View(pub(crate) *mut u8);

// SAFETY: the memory is shared with another process anyway, and is only used through atomics and copies.
unsafe impl Send for View {}

impl View {
    /// The start of the payload at `offset`, which has room for the longest record.
    #[inline(always)]
    pub(crate) fn payload(self, offset: usize) -> *mut u8 {
        debug_assert!(offset + LONGEST_RECORD <= FILE_LEN);
        self.0.wrapping_add(offset)
    }

    /// Asks for a line ahead of the stores that would wait for it.
    #[inline(always)]
    pub(crate) fn will_write(self, offset: usize) {
        let _line = self.0.wrapping_add(offset);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch changes no memory and never faults.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
        }
    }

    #[inline(always)]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        debug_assert!(offset < RECORDS + Self::LAP && offset.is_multiple_of(8));
        // SAFETY: every offset is a constant or is masked to the lap, and the file is mapped whole.
        unsafe { word(self.0, offset) }
    }
}

impl Words for View {
    const LAP: usize = 64 * 1024;

    #[inline(always)]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.word(offset).load(order)
    }

    #[inline(always)]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value, order);
    }

    #[inline(always)]
    fn fence(order: Ordering) {
        fence(order);
    }
}

/// An endpoint's trial file. A peer that can map it can map the others.
pub struct Card {
    file: File,
    boot: u128,
}

/// What a peer needs to try a [`Card`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CardOffer {
    boot: u128,
    handle: Handle,
}

impl Card {
    /// It fails if this process could not share memory even with its like.
    pub fn new() -> Result<Self, Error> {
        let (_, file) = File::create(8, None, true)?;
        Mapping::open(&file.handle, true)?;
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or_default();
        Ok(Self { file, boot })
    }

    /// What to tell a peer.
    pub fn offer(&self) -> CardOffer {
        CardOffer { boot: self.boot, handle: self.file.handle }
    }

    /// Whether this process can map a peer's card. `None` means that the peer is on another host.
    pub fn try_peer(&self, theirs: &CardOffer) -> Option<Result<(), Error>> {
        (self.boot == theirs.boot).then(|| Mapping::open(&theirs.handle, true).map(drop))
    }
}

/// What the other end needs to write to an [`End`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Offer {
    ring: Handle,
    bell: Handle,
}

/// The ring that one end of a link reads. Keep it until the other end has connected too.
pub struct End {
    memory: Arc<NodeMemory>,
    file: File,
    bell: Arc<Bell>,
    incarnations: [u64; 2],
}

/// Both of a link's rings, ready for its context.
pub struct Connection {
    pub(crate) inbound: View,
    pub(crate) outbound: View,
    pub(crate) source: Source,
    pub(crate) bell: Arc<Bell>,
    pub(crate) rope: Rope,
    _memory: (Arc<NodeMemory>, Mapping),
}

impl End {
    /// Makes a ring on `node`, for a link between these incarnations: ours, and then the peer's.
    pub fn new(
        bell: &Arc<Bell>,
        node: Option<usize>,
        incarnations: [u64; 2],
    ) -> Result<Self, Error> {
        let (memory, file) = File::create(FILE_LEN, node, true)?;
        let (view, [ours, theirs]) = (View(memory.as_ptr()), incarnations);
        let address = (memory.as_ptr().addr() + TOKEN) as u64;
        for (offset, value) in
            [(READER, ours), (WRITER, theirs), (TOKEN_ADDRESS, address), (TOKEN, file.handle.token)]
        {
            view.store(offset, value, Relaxed);
        }
        Ok(Self { memory: Arc::new(memory), file, bell: Arc::clone(bell), incarnations })
    }

    /// What to tell the other end.
    pub fn offer(&self) -> Offer {
        Offer { ring: self.file.handle, bell: self.bell.handle() }
    }

    /// Maps the other end's ring.
    pub fn connect(&self, theirs: &Offer) -> Result<Connection, Error> {
        let pid = theirs.ring.pid;
        let unfit = || Error::Open { pid, cause: io::Error::other("it is not this link's ring") };
        let (ring, rope) =
            (Mapping::open(&theirs.ring, true)?, Rope::open(theirs.bell)?.ok_or_else(unfit)?);
        let start = ring.locate(0, FILE_LEN);
        let (inbound, outbound) = (View(self.memory.as_ptr()), View(start.ok_or_else(unfit)?));
        if [WRITER, READER].map(|offset| outbound.load(offset, Relaxed)) != self.incarnations {
            return Err(unfit());
        }
        ring.populate();
        let source = Source::new(pid, outbound.load(TOKEN_ADDRESS, Relaxed), theirs.ring.token);
        match source.probe() {
            Ok(()) => inbound.store(READS_PROCESS, 1, Relaxed),
            Err(error) => log_two_copies(&error),
        }
        Ok(Connection {
            inbound,
            outbound,
            source,
            bell: Arc::clone(&self.bell),
            rope,
            _memory: (Arc::clone(&self.memory), ring),
        })
    }
}

impl Connection {
    /// Follows a record that was published. No fence is needed ahead of this: a reader looks again a while
    /// after it has changed its wishes.
    #[inline(always)]
    pub(crate) fn announce_record(&self) {
        match self.outbound.load(WISHES, Relaxed) {
            0 => {}
            wishes => self.call(wishes),
        }
    }

    #[cold]
    fn call(&self, wishes: u64) {
        if let Some(bit) = (wishes & BELL_BIT).checked_sub(1) {
            self.rope.mark(bit);
        }
        if wishes & DROWSY != 0 {
            self.rope.wake(|| true);
        }
    }

    /// Follows records that were read.
    #[inline(always)]
    pub(crate) fn announce_room(&self) {
        if self.outbound.load(WISHES, Relaxed) & DROWSY != 0 {
            self.offer_room();
        }
    }

    #[cold]
    fn offer_room(&self) {
        self.rope.wake(|| self.outbound.load(WISHES, Relaxed) & WANTS_ROOM != 0);
    }
}

fn log_two_copies(error: &io::Error) {
    static LOGGED: Once = Once::new();
    LOGGED.call_once(|| {
        tracing::info!(
            "process_vm_readv is refused ({error}), so long messages from outside pools are copied \
             twice; send from a pool, or allow it (seccomp, kernel.yama.ptrace_scope)"
        );
    });
}
