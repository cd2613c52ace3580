//! Making and closing links, and learning what has become of them.

use std::time::Duration;

use super::Context;
use crate::{Error, ErrorKind, Event, LinkInfo, Report, Request, Result, Target};

impl Context {
    /// Makes the link to `target` ahead of traffic, and reports its transport. It polls for at
    /// most the endpoint's timeout. It is also the way to try again after a link or a peer is lost:
    /// the transport is then chosen afresh.
    pub fn connect(&mut self, target: impl Into<Target>) -> Result<LinkInfo> {
        let target = target.into();
        self.start_connect(target)?;
        // The control thread gives up after the timeout, and knows the cause better.
        let timeout = self.endpoint.shared().settings.timeout + Duration::from_secs(1);
        self.poll_until(timeout, |context| context.link(target))?.ok_or_else(|| {
            let text = format!("after {timeout:?}, {}", self.protocol.explain_link(target));
            Error::new(ErrorKind::TimedOut, text)
        })
    }

    /// Starts what [`connect`](Self::connect) waits for. Poll, and ask [`link`](Self::link).
    pub fn start_connect(&mut self, target: impl Into<Target>) -> Result<()> {
        self.protocol.connect(target.into())
    }

    /// The link to `target`: `None` if it is not up yet, and an error if it failed or was lost.
    pub fn link(&self, target: impl Into<Target>) -> Result<Option<LinkInfo>> {
        self.protocol.link_info(target.into())
    }

    /// Closes the link to `target` once both ends have delivered all that they had posted on it. It
    /// completes on the tx half. Both must poll: after the endpoint's timeout the link is cut instead.
    ///
    /// Later posts, from either end, wait for a new link and keep their order. Its transport is chosen
    /// afresh, so this is how to get back on verbs. Windows must be attached again.
    ///
    /// While the link is still being made it is refused as [`Full`](ErrorKind::Full).
    pub fn disconnect(&mut self, target: impl Into<Target>) -> Result<Request> {
        self.protocol.disconnect(&mut self.wires, target.into())
    }

    /// Polls until every operation of the tx half has been [delivered](crate::Level::Delivery) and
    /// every long message that has matched has come, and then drops the context. It returns the first
    /// error among the tx completions that had not been taken, or says what was left at the timeout.
    pub fn close(mut self, timeout: Duration) -> Result<()> {
        let (mut result, mut flush) = (Ok(()), None);
        let finished = self.poll_until(timeout, |context| {
            while let Some(done) = context.take_tx() {
                result = result.clone().and(done.result);
            }
            if flush.is_none() && context.index() < context.endpoint.shared().settings.tx_contexts {
                flush = context.flush_all().ok();
                return Ok(None);
            }
            let flushing = flush.is_some_and(|flush| context.protocol.is_pending(flush));
            Ok((!flushing && context.protocol.unfinished().is_none()).then_some(()))
        })?;
        self.protocol.acknowledge_all();
        match self.protocol.unfinished().or(flush).filter(|&left| {
            finished.is_none() && (Some(left) != flush || self.protocol.is_pending(left))
        }) {
            Some(left) => {
                let text =
                    format!("closed after {timeout:?}, though {}", self.protocol.explain(left));
                result.and(Err(Error::new(ErrorKind::TimedOut, text)))
            }
            None => {
                std::iter::from_fn(|| self.take_tx()).fold(result, |all, it| all.and(it.result))
            }
        }
    }

    /// The oldest news of peers, links and devices. It does not poll. A program may ignore events,
    /// since every operation that a loss affects fails too.
    #[inline]
    pub fn take_event(&mut self) -> Option<Event> {
        self.protocol.events.take()
    }

    /// What the context is waiting for: its links, its oldest operations and receives, and its
    /// unmatched messages. It looks at all of them, so it is not for the hot path.
    pub fn report(&self) -> Report {
        self.protocol.report_state()
    }

    #[cfg(feature = "sim")]
    pub(crate) fn audit(&self) -> Result<(), String> {
        self.protocol.audit()
    }
}
