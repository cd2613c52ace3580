//! Posting sends and receives of datagrams, and what they report.

use super::carrier::Offer;
use super::{DatagramAddress, DatagramEndpoint};
use crate::error::Cause;
use crate::{Buffer, Error, ErrorKind, Kind, Level, Refused, Request, Result};

static TX_FULL: Cause =
    Cause::fixed(ErrorKind::Full, "the tx queue is full; poll, take completions and try again");
static RX_FULL: Cause =
    Cause::fixed(ErrorKind::Full, "the rx queue is full; take completions, or raise rx_depth");

/// The end of a datagram's send or receive.
#[derive(Debug)]
#[non_exhaustive]
pub struct DatagramCompletion {
    /// What `post` returned.
    pub request: Request,
    /// The value given to the operation's `user`, or zero.
    pub user: u64,
    /// [`Kind::Send`] or [`Kind::Recv`].
    pub kind: Kind,
    /// Whether it succeeded. A send that did may still be lost.
    pub result: Result<()>,
    /// The datagram's whole length, even if it was truncated.
    pub len: usize,
    /// Who sent a received datagram. A reply can be sent straight to it.
    pub source: Option<DatagramAddress>,
    /// The operation's buffer, at the length that it was posted with.
    pub buffer: Buffer,
}

impl DatagramCompletion {
    /// The part of the buffer that the operation filled or sent.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.buffer[..self.len.min(self.buffer.len())]
    }

    /// The completion if it succeeded, else its error. The buffer is dropped with an error.
    #[inline]
    pub fn ok(self) -> Result<Self> {
        match self.result {
            Ok(()) => Ok(self),
            Err(error) => Err(error),
        }
    }
}

impl DatagramEndpoint {
    /// Starts to describe the send of a buffer, of at most [`max_len`](Self::max_len) bytes.
    #[inline]
    pub fn send(
        &mut self,
        to: DatagramAddress,
        buffer: impl Into<Buffer>,
    ) -> DatagramSendOp<'_, Buffer> {
        let level = self.level;
        DatagramSendOp { endpoint: self, to, data: buffer.into(), user: 0, level, batch: false }
    }

    /// Starts to describe a send whose bytes are copied before `post` returns. It has no completion.
    #[inline]
    pub fn inject<'a>(
        &mut self,
        to: DatagramAddress,
        bytes: &'a [u8],
    ) -> DatagramSendOp<'_, &'a [u8]> {
        DatagramSendOp {
            endpoint: self,
            to,
            data: bytes,
            user: 0,
            level: Level::Inject,
            batch: false,
        }
    }

    /// Starts to describe a receive, into the whole length of `buffer`. Receives are filled in the
    /// order posted, from any sender.
    #[inline]
    pub fn recv(&mut self, buffer: impl Into<Buffer>) -> DatagramRecvOp<'_> {
        DatagramRecvOp { endpoint: self, buffer: buffer.into(), user: 0 }
    }

    #[inline]
    fn accept(&mut self, kind: Kind, user: u64, len: usize, buffer: Buffer) -> DatagramCompletion {
        self.serial = self.serial.wrapping_add(1);
        let request = Request::new(self.name, self.serial);
        DatagramCompletion { request, user, kind, result: Ok(()), len, source: None, buffer }
    }

    /// Sends a datagram. If its level is not met yet, returns the number to watch for.
    #[inline]
    fn offer(
        &mut self,
        to: &DatagramAddress,
        bytes: &[u8],
        level: Level,
        batch: bool,
    ) -> Result<Option<u64>> {
        self.health.clone()?;
        let watched = level == Level::Transmit;
        let offer = self.carrier.send(to, bytes, watched)?;
        if !batch {
            self.carrier.ring();
        }
        match offer {
            Offer::NoRoom => Err(Error::fixed(&TX_FULL)),
            Offer::Queued(number) if watched => Ok(Some(number)),
            Offer::Queued(_) | Offer::Left => Ok(None),
        }
    }

    #[inline]
    fn check(&self, len: usize, level: Level) -> Result<()> {
        if len > self.max_len {
            return Err(Error::invalid(format!(
                "a datagram holds at most {} bytes here, not {len}; split it, or use an Endpoint",
                self.max_len
            )));
        }
        if level > Level::Transmit {
            let text = format!(
                "nothing acknowledges a datagram, so it cannot have the level {level:?}; use \
                 Inject or Transmit, or an Endpoint"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(())
    }
}

/// A send that has not been posted, from [`DatagramEndpoint::send`] or [`DatagramEndpoint::inject`].
#[must_use = "nothing happens until it is posted"]
#[derive(Debug)]
pub struct DatagramSendOp<'e, T> {
    endpoint: &'e mut DatagramEndpoint,
    to: DatagramAddress,
    data: T,
    user: u64,
    level: Level,
    batch: bool,
}

impl<T> DatagramSendOp<'_, T> {
    /// Lets it wait for the next `poll` or `submit`, so that several share a doorbell.
    #[inline]
    pub fn batch(self) -> Self {
        Self { batch: true, ..self }
    }
}

impl DatagramSendOp<'_, Buffer> {
    /// A value of the caller's, returned in the completion.
    #[inline]
    pub fn user(self, user: u64) -> Self {
        Self { user, ..self }
    }

    /// What the completion promises, instead of the endpoint's default. [`Level::Transmit`] means
    /// that the NIC has sent the datagram, or the kernel has it. Higher levels are refused.
    #[inline]
    pub fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Posts the send.
    #[inline]
    pub fn post(self) -> Result<Request, Refused> {
        let Self { endpoint, to, data, user, level, batch } = self;
        let offered = endpoint.check(data.len(), level).and_then(|()| {
            if endpoint.leaving.len() + endpoint.sent.len() >= endpoint.tx_depth {
                return Err(Error::fixed(&TX_FULL));
            }
            endpoint.offer(&to, &data, level, batch)
        });
        let number = match offered {
            Ok(number) => number,
            Err(error) => return Err(Refused { error, buffer: Some(data) }),
        };
        let done = endpoint.accept(Kind::Send, user, data.len(), data);
        let request = done.request;
        match number {
            Some(number) => endpoint.leaving.push_back((number, done)),
            None => endpoint.sent.push_back(done),
        }
        Ok(request)
    }
}

impl DatagramSendOp<'_, &[u8]> {
    /// Copies the bytes and posts them.
    #[inline]
    pub fn post(self) -> Result<()> {
        self.endpoint.check(self.data.len(), self.level)?;
        self.endpoint.offer(&self.to, self.data, self.level, self.batch).map(drop)
    }
}

/// A receive that has not been posted, from [`DatagramEndpoint::recv`].
#[must_use = "nothing happens until it is posted"]
#[derive(Debug)]
pub struct DatagramRecvOp<'e> {
    endpoint: &'e mut DatagramEndpoint,
    buffer: Buffer,
    user: u64,
}

impl DatagramRecvOp<'_> {
    /// A value of the caller's, returned in the completion.
    #[inline]
    pub fn user(self, user: u64) -> Self {
        Self { user, ..self }
    }

    /// Posts the receive.
    #[inline]
    pub fn post(self) -> Result<Request, Refused> {
        let Self { endpoint, buffer, user } = self;
        let is_full = endpoint.posted.len() + endpoint.received.len() >= endpoint.rx_depth;
        let obstacle = endpoint.health.clone().err();
        if let Some(error) = obstacle.or_else(|| is_full.then(|| Error::fixed(&RX_FULL))) {
            return Err(Refused { error, buffer: Some(buffer) });
        }
        let receive = endpoint.accept(Kind::Recv, user, 0, buffer);
        let request = receive.request;
        endpoint.posted.push_back(receive);
        Ok(request)
    }
}
