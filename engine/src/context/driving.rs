//! What the asynchronous layer asks of a context, beyond the public API.

use std::time::Duration;

use super::Context;
use crate::{Completion, Error, ErrorKind, LinkInfo, Peer, Request, Result, Target};

impl Context {
    pub(crate) fn now(&self) -> Duration {
        self.wires.platform.now()
    }

    #[inline]
    pub(crate) fn has_event(&self) -> bool {
        !self.protocol.events.is_empty()
    }

    /// Whether the operation has a completion yet to come, even if it succeeds.
    #[inline]
    pub(crate) fn will_complete(&self, request: Request) -> bool {
        self.protocol.is_pending(request) && !self.protocol.is_silent(request)
    }

    pub(crate) fn has_rx_room(&self) -> bool {
        self.protocol.rx.has_room()
    }

    /// Queues a receive's completion again. There must be room.
    pub(crate) fn put_back_rx(&mut self, done: Completion) {
        self.protocol.rx.put_back(done);
    }

    pub(crate) fn check_source(&mut self, peer: Peer) -> Result<()> {
        self.protocol.check_source(peer)
    }

    /// As [`link`](Self::link), and it gives up when `connect` would.
    pub(crate) fn link_begun_at(
        &self,
        target: Target,
        since: Duration,
    ) -> Result<Option<LinkInfo>> {
        let timeout = self.endpoint.shared().settings.timeout + Duration::from_secs(1);
        match self.link(target)? {
            None if self.now() - since >= timeout => {
                let text = format!("after {timeout:?}, {}", self.protocol.explain_link(target));
                Err(Error::new(ErrorKind::TimedOut, text))
            }
            link => Ok(link),
        }
    }
}
