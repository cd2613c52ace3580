//! Two registered words that belong to no window.
//!
//! A peer reads the first to flush its writes, since a read cannot pass them on the bus. It needs no
//! right to the memory that it wrote. Results that nobody wants land in the second.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weftline_transport::Remote;

use crate::{Access, Device, Error, Region, sys};

/// The first word's value. It differs from its reverse, so it shows a NIC's byte order.
pub(crate) const SIGN: u64 = 0x0123_4567_89ab_cdef;

pub(crate) struct Beacon {
    region: Region,
    key: u32,
    words: Arc<[AtomicU64; 2]>,
}

impl Beacon {
    pub(crate) fn new(device: &Arc<Device>) -> Result<Self, Error> {
        let words = Arc::new([AtomicU64::new(SIGN), AtomicU64::new(0)]);
        let remote_atomic = device.has_atomics();
        let access =
            Access { local_write: true, remote_read: true, remote_write: false, remote_atomic };
        // SAFETY: the words are atomics, and `drop` keeps them until the NIC has let go.
        let region = unsafe { Region::new(device, words.as_ptr().cast_mut().cast(), 16, access) }?;
        Ok(Self { key: region.key_on(device).expect("it was registered there"), region, words })
    }

    pub(crate) fn remote(&self) -> Remote {
        self.region.remote(self.words.as_ptr().cast())
    }

    /// Where to put `length` unwanted bytes, at most eight.
    pub(crate) fn bin(&self, length: u32) -> sys::Sge {
        sys::Sge { addr: self.words[1].as_ptr() as u64, length, lkey: self.key }
    }

    pub(crate) fn last_result(&self) -> u64 {
        self.words[1].load(Ordering::Acquire)
    }
}

impl Drop for Beacon {
    fn drop(&mut self) {
        if !self.region.release() {
            std::mem::forget(Arc::clone(&self.words));
        }
    }
}
