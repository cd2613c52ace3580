//! Event queues. Every control operation ends in its call, so one holds only what the application writes to it.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::cq::describe;
use super::fabric::Fabric;
use super::handle::{Object, Table, own, publish, table};
use super::{entry_points, fill, give, needed, slice};
use crate::errno::{Errno, Outcome, check_flags};
use crate::gate::lock;
use crate::sys::*;

pub struct Eq {
    _fabric: Fabric,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    size: usize,
    wait_obj: fi_wait_obj,
    /// Readable while there is an event.
    bell: OwnedFd,
}

impl Object for Eq {
    type Face = fid_eq;
    const WHAT: &str = "an event queue";
    table!(Eq);

    fn close(&self) -> Outcome {
        Ok(())
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Outcome {
        match command {
            FI_GETWAIT if self.wait_obj == FI_WAIT_NONE => Err(Errno::NO_DATA),
            // SAFETY: the command takes a place for a descriptor.
            FI_GETWAIT => unsafe { give(argument.cast(), self.bell.as_raw_fd()) },
            _ => Err(Errno::UNSUPPORTED),
        }
    }
}

impl Eq {
    fn new(fabric: &Fabric, attr: &fi_eq_attr) -> Outcome<Self> {
        check_flags("fi_eq_open", attr.flags, FI_WRITE | FI_AFFINITY)?;
        if !matches!(attr.wait_obj, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD) {
            return Errno::UNSUPPORTED.because("wait_obj must be NONE, UNSPEC, FD or YIELD");
        }
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (size, wait_obj) = (attr.size.max(1024), attr.wait_obj);
        Ok(Self { _fabric: fabric.clone(), events: Mutex::default(), size, wait_obj, bell })
    }

    pub fn check_empty(&self) -> Outcome {
        if lock(&self.events).is_empty() { Ok(()) } else { Err(Errno::AGAIN) }
    }

    fn write(&self, event: u32, bytes: &[u8]) -> Outcome<usize> {
        let mut events = lock(&self.events);
        if events.len() == self.size {
            return Err(Errno::AGAIN);
        }
        rustix::io::write(&self.bell, &1_u64.to_ne_bytes())?;
        events.push_back((event, bytes.to_vec()));
        Ok(bytes.len())
    }

    fn read(&self, room: usize, flags: u64) -> Outcome<(u32, Vec<u8>)> {
        check_flags("fi_eq_read", flags, FI_PEEK)?;
        let mut events = lock(&self.events);
        let event = events.front().ok_or(Errno::AGAIN)?.clone();
        if event.1.len() > room {
            return Err(Errno::TOO_SMALL);
        }
        if flags & FI_PEEK == 0 && events.pop_front().is_some() && events.is_empty() {
            rustix::io::read(&self.bell, &mut [0; 8])?;
        }
        Ok(event)
    }

    fn wait(&self, room: usize, flags: u64, timeout_ms: i32) -> Outcome<(u32, Vec<u8>)> {
        let timeout = timeout_ms.try_into().map_or(Duration::MAX, Duration::from_millis);
        let began = Instant::now();
        loop {
            match (self.read(room, flags), timeout.checked_sub(began.elapsed())) {
                (Err(Errno::AGAIN), Some(left)) if !timeout.is_zero() => {
                    let _ = poll(
                        &mut [PollFd::new(&self.bell, PollFlags::IN)],
                        left.try_into().ok().as_ref(),
                    );
                }
                (outcome, _) => return outcome,
            }
        }
    }
}

static OPS: Table<fi_ops_eq> = Table(fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(describe),
});

entry_points! {
    pub fn open(fabric: *mut fid_fabric, attr: *mut fi_eq_attr, place: *mut *mut fid_eq, context: *mut c_void) -> c_int {
        let eq = Eq::new(own(fabric), needed(attr, "the queue's attributes")?)?;
        publish(place, (FI_CLASS_EQ, context), eq, |fid| fid_eq { fid, ops: OPS.get() })
    }

    fn read(eq: *mut fid_eq, event: *mut u32, to: *mut c_void, room: usize, flags: u64) -> isize {
        let (kind, bytes) = own::<Eq>(eq).read(room, flags)?;
        give(event, kind).map(|()| fill(to, room, &bytes))
    }

    fn sread(eq: *mut fid_eq, event: *mut u32, to: *mut c_void, room: usize, timeout: c_int, flags: u64) -> isize {
        let (kind, bytes) = own::<Eq>(eq).wait(room, flags, timeout)?;
        give(event, kind).map(|()| fill(to, room, &bytes))
    }

    fn write(eq: *mut fid_eq, event: u32, from: *const c_void, len: usize, _: u64) -> isize {
        own::<Eq>(eq).write(event, slice(from.cast(), len)?)
    }
}

extern "C" fn readerr(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    -libc::EAGAIN as isize
}
