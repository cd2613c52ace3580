//! Finds out whether RDMA packets really reach a peer, by exchanging one empty message with it.

use std::ptr::null_mut;
use std::sync::Arc;

use crate::error::status;
use crate::{Device, Error, Offer, QueuePair, Queues, Route, sys};

const SENT: u64 = 1;

/// One end of the exchange. It uses no memory of ours.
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

    /// Connects to the other end.
    pub fn connect(&mut self, peer: &Offer) -> Result<(), Error> {
        self.0.connect(peer)
    }

    /// Sends the message, once the other end has connected.
    pub fn send(&mut self) -> Result<(), Error> {
        let (opcode, send_flags) = (sys::WR_SEND, sys::SEND_SIGNALED);
        let mut request = sys::SendWr { wr_id: SENT, opcode, send_flags, ..Default::default() };
        // SAFETY: the queue pair is live, and the request has no buffer.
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
                return Ok(true);
            }
        }
        Ok(false)
    }
}
