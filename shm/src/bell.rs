//! A context's bell: a word in which peers mark the rings that it has stopped watching, and a pipe that
//! wakes it. Unlike an eventfd, a pipe can be opened through `/proc`.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Once, OnceLock};

use rustix::pipe::{PipeFlags, pipe_with};
use weftline_topology::NodeMemory;

use crate::connection::View;
use crate::wake::{self, ASLEEP};
use crate::{Error, Handle, Mapping, file};

const MARKS: usize = 0;
/// The pipe's descriptor in the bell's process, and its inode, once there is one.
const DESCRIPTOR: usize = 16;
const INODE: usize = 24;
const LEN: usize = 32;

/// What a context's peers call it by.
pub struct Bell {
    memory: NodeMemory,
    file: file::File,
    /// Its end to read, and one to write, without which it would always be readable.
    pipe: OnceLock<[File; 2]>,
}

impl Bell {
    /// Makes one on `node`.
    pub fn new(node: Option<usize>) -> Result<Arc<Self>, Error> {
        let (memory, file) = file::File::create(LEN, node, true)?;
        Ok(Arc::new(Self { memory, file, pipe: OnceLock::new() }))
    }

    pub(crate) fn handle(&self) -> Handle {
        self.file.handle
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: each offset is that of an aligned word of the memory, which lasts as long as the reference.
        unsafe { file::word(self.memory.as_ptr(), offset) }
    }

    #[inline]
    pub(crate) fn marks(&self) -> &AtomicU64 {
        self.word(MARKS)
    }

    /// Has the next drowsy link's writer signal the descriptor.
    pub(crate) fn fall_asleep(&self) -> io::Result<BorrowedFd<'_>> {
        if self.pipe.get().is_none() {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            let [reader, _] = self.pipe.get_or_init(|| [reader.into(), writer.into()]);
            self.word(DESCRIPTOR).store(reader.as_raw_fd() as u64, Relaxed);
            self.word(INODE).store(reader.metadata()?.ino(), Release);
        }
        let [reader, _] = self.pipe.get().expect("it was just made");
        // A pipe that is not empty may not signal again.
        let _ = (&*reader).read(&mut [0; 4096]);
        wake::announce(&View(self.memory.as_ptr()));
        Ok(reader.as_fd())
    }

    pub(crate) fn wake_up(&self) {
        self.word(ASLEEP).store(0, Relaxed);
    }
}

/// Another context's bell.
pub(crate) struct Rope {
    /// It stays open for as long as that context does.
    pub(crate) handle: Handle,
    words: View,
    _mapping: Mapping,
    pipe: OnceCell<File>,
}

impl Rope {
    /// `None` if the file is too short for a bell.
    pub(crate) fn open(handle: Handle) -> Result<Option<Self>, Error> {
        let _mapping = Mapping::open(&handle, true)?;
        let words = _mapping.locate(0, LEN).map(View);
        Ok(words.map(|words| Self { handle, words, _mapping, pipe: OnceCell::new() }))
    }

    /// The context acquires this when it takes its bell's marks.
    pub(crate) fn mark(&self, bit: u64) {
        self.words.word(MARKS).fetch_or(1 << (bit % 64), Release);
    }

    /// Wakes the context if it is asleep, and `is_wanted` then says so.
    pub(crate) fn wake(&self, is_wanted: impl FnOnce() -> bool) {
        static LOGGED: Once = Once::new();
        if wake::is_asleep(&self.words)
            && is_wanted()
            && self.words.word(ASLEEP).swap(0, Acquire) != 0
            && let Err(error) = self.signal()
            && self.handle.is_held()
        {
            LOGGED.call_once(|| {
                tracing::warn!("a sleeping peer will be slow to wake: {error}; check ulimit -n");
            });
        }
    }

    fn signal(&self) -> io::Result<()> {
        let mut pipe = match self.pipe.get() {
            Some(pipe) => pipe,
            None => {
                let [inode, descriptor] =
                    [INODE, DESCRIPTOR].map(|at| self.words.word(at).load(Acquire));
                let pipe = self.handle.open_pipe(descriptor, inode)?;
                self.pipe.get_or_init(|| pipe)
            }
        };
        match pipe.write(&[1]) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }
}
