//! Finds out whether RDMA packets really reach a peer, by exchanging one empty message with it.
//!
//! An atomic on the peer's beacon follows, to learn the byte order in which this NIC gives results.

use std::ptr::null_mut;
use std::sync::Arc;

use crate::beacon::SIGN;
use crate::error::status;
use crate::{Device, Error, Offer, QueuePair, Queues, Route, sys};

const SENT: u64 = 1;

/// One end of the exchange.
pub struct Probe(QueuePair);

impl Probe {
    /// Makes a queue pair that is ready to receive the peer's message.
    pub fn new(device: &Arc<Device>, route: Route) -> Result<Self, Error> {
        let queues = Queues::new(device, 4, 1)?;
        // SAFETY: the queue is live, and the request has no buffer.
        status(unsafe {
            (queues.post_srq_recv)(queues.srq, &mut Default::default(), &mut null_mut())
        })
        .map_err(device.handle.failed("post a receive"))?;
        QueuePair::new(&queues, route).map(Self)
    }

    /// What to tell the other end.
    pub fn offer(&self) -> Offer {
        self.0.offer()
    }

    /// The route, with what the probe has learned of it.
    pub fn route(&self) -> Route {
        self.0.route
    }

    /// Connects to the other end.
    pub fn connect(&mut self, peer: &Offer) -> Result<(), Error> {
        self.0.connect(peer)
    }

    /// Sends the message, once the other end has connected.
    pub fn send(&mut self) -> Result<(), Error> {
        let (remote, mut result) = (self.0.beacon, self.0.queues.beacon.bin(8));
        let last =
            sys::SendWr { wr_id: SENT, send_flags: sys::SEND_SIGNALED, ..Default::default() };
        let mut atomic = sys::SendWr {
            opcode: sys::WR_ATOMIC_FETCH_AND_ADD,
            sg_list: &mut result,
            num_sge: 1,
            ..last
        };
        atomic.wr.atomic = sys::AtomicWr {
            remote_addr: remote.address,
            compare_add: 0,
            swap: 0,
            rkey: remote.key,
        };
        let mut request = match self.0.route.atomics {
            true => sys::SendWr { opcode: sys::WR_SEND, next: &mut atomic, ..Default::default() },
            false => sys::SendWr { opcode: sys::WR_SEND, ..last },
        };
        // SAFETY: the queue pair is live, and holds the beacon, which is the only memory named.
        status(unsafe { (self.0.queues.post_send)(self.0.raw, &mut request, &mut null_mut()) })
            .map_err(self.0.queues.device.handle.failed("post a send"))
    }

    /// Whether the peer's NIC has acknowledged the message yet.
    pub fn crossed(&mut self) -> Result<bool, Error> {
        let queues = &self.0.queues;
        let mut completion = sys::Wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        while unsafe { (queues.poll_cq)(queues.cq, 1, &mut completion) } == 1 {
            if completion.status != sys::WC_SUCCESS {
                return Err(Error::NoPath(queues.device.library().describe(&completion)));
            }
            if completion.wr_id == SENT {
                self.0.route.reverses_atomics = queues.beacon.last_result() == SIGN.swap_bytes();
                return Ok(true);
            }
        }
        Ok(false)
    }
}
