//! Sending and receiving.

use std::time::Duration;

use super::{Context, tx_options};
use crate::protocol::{Header, Options, Wanted};
use crate::{Destination, Filter, Payload, Pool, Refused, Request, Result, Tag, Target};

/// What is known of a message that no receive has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The context that sent it.
    pub source: Target,
    /// Its tag, if it has one.
    pub tag: Option<Tag>,
    /// Its immediate data, if it has any.
    pub immediate: Option<u64>,
    /// Its length in bytes.
    pub len: usize,
}

/// A message that only [`recv_claimed`](Context::recv_claimed) can receive. The context holds it
/// until then; to discard it, receive it into an empty buffer.
#[derive(Clone, Copy, Debug)]
#[must_use = "the message stays held until it is received"]
pub struct Claim {
    pub(crate) index: u32,
    pub(crate) serial: u32,
    pub(crate) envelope: Envelope,
}

impl Claim {
    /// The claimed message's envelope.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }
}

impl Context {
    /// Starts to describe a send. It is untagged unless given a [`tag`](SendOp::tag).
    ///
    /// Messages from one context to another match in the order posted, whatever their size. One
    /// above [`EAGER_LIMIT`](crate::EAGER_LIMIT) completes only after a receive has taken it.
    #[inline]
    pub fn send(
        &mut self,
        to: impl Into<Target>,
        payload: impl Into<Payload>,
    ) -> SendOp<'_, Payload> {
        let options = self.protocol.options();
        SendOp {
            context: self,
            to: to.into(),
            header: Header::default(),
            options,
            data: payload.into(),
        }
    }

    /// Starts to describe a send of at most [`EAGER_LIMIT`](crate::EAGER_LIMIT) bytes that are
    /// copied before `post` returns. It has no completion, unless it fails before it leaves.
    #[inline]
    pub fn inject<'a>(&mut self, to: impl Into<Target>, bytes: &'a [u8]) -> SendOp<'_, &'a [u8]> {
        let options =
            Options { level: crate::Level::Inject, silent: true, ..self.protocol.options() };
        SendOp { context: self, to: to.into(), header: Header::default(), options, data: bytes }
    }

    /// Starts to describe a receive, into the whole length of `buffer`. Receives match in the order
    /// posted, and only messages that were sent to this context.
    #[inline]
    pub fn recv(
        &mut self,
        filter: impl Into<Filter>,
        buffer: impl Into<Destination>,
    ) -> RecvOp<'_> {
        RecvOp {
            context: self,
            wanted: Wanted::Filter(filter.into()),
            buffer: buffer.into(),
            user: 0,
            timeout: None,
        }
    }

    /// Starts to describe a receive that stays posted, and takes each message that passes `filter` into a
    /// buffer from `pool`. Each message has a completion, with a request of its own; dropping that gives its
    /// buffer back. The receive itself ends only when it is [cancelled](Self::cancel).
    ///
    /// Every other receive comes first. While the pool is empty, messages wait, in order, as unmatched ones do.
    /// The filter names no source, and shares no tag with that of another `recv_many`.
    ///
    /// ```
    /// use weftline::{Endpoint, Filter};
    ///
    /// let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    /// let myself = endpoint.insert(&endpoint.address())?;
    /// let mut context = endpoint.token(0)?.open()?;
    /// let pool = context.pool(2, 64)?;
    /// context.recv_many(Filter::untagged(), &pool).post()?;
    ///
    /// (0..5).try_for_each(|number| context.inject(myself, &[number]).post())?;
    /// let mut heard = Vec::new();
    /// while heard.len() < 5 {
    ///     context.poll();
    ///     if let Some(done) = context.take() {
    ///         heard.extend_from_slice(done.ok()?.data());
    ///     }
    /// }
    /// assert_eq!(heard, [0, 1, 2, 3, 4]);
    /// # Ok::<(), weftline::Error>(())
    /// ```
    pub fn recv_many(&mut self, filter: impl Into<Filter>, pool: &Pool) -> RecvManyOp<'_> {
        RecvManyOp { context: self, filter: filter.into(), pool: pool.clone(), user: 0 }
    }

    /// The oldest unmatched message that passes `filter`. It stays where it is. This does not poll.
    ///
    /// It fails if there is none and the filter's source is lost.
    pub fn peek(&mut self, filter: impl Into<Filter>) -> Result<Option<Envelope>> {
        self.protocol.peek(filter.into())
    }

    /// As [`peek`](Self::peek), and sets the message aside so that no other receive can take it.
    pub fn claim(&mut self, filter: impl Into<Filter>) -> Result<Option<Claim>> {
        self.protocol.claim(filter.into())
    }

    /// Starts to describe the receive of a claimed message.
    pub fn recv_claimed(&mut self, claim: Claim, buffer: impl Into<Destination>) -> RecvOp<'_> {
        RecvOp {
            context: self,
            wanted: Wanted::Claim(claim),
            buffer: buffer.into(),
            user: 0,
            timeout: None,
        }
    }

    /// Cancels a receive that has not matched, or a [`recv_many`](Self::recv_many), which then completes as
    /// [`Cancelled`](crate::ErrorKind::Cancelled). Returns `false` for any other operation, which
    /// ends as it would have.
    pub fn cancel(&mut self, request: Request) -> bool {
        self.protocol.cancel(request)
    }
}

/// A send that has not been posted, from [`Context::send`] or [`Context::inject`].
#[must_use = "nothing happens until it is posted"]
#[derive(Debug)]
pub struct SendOp<'c, T> {
    context: &'c mut Context,
    to: Target,
    header: Header,
    options: Options,
    data: T,
}

impl<T> SendOp<'_, T> {
    /// Makes it a tagged message.
    #[inline]
    pub fn tag(mut self, tag: Tag) -> Self {
        self.header.tag = Some(tag);
        self
    }

    /// Adds 64 bits that appear in the receiver's completion.
    #[inline]
    pub fn immediate(mut self, data: u64) -> Self {
        self.header.immediate = Some(data);
        self
    }

    tx_options!();
}

impl SendOp<'_, Payload> {
    /// Posts the send. The link is made if need be, and the send waits for it.
    #[inline(always)]
    pub fn post(self) -> Result<Request, Refused> {
        let Context { protocol, wires, .. } = self.context;
        protocol.send(wires, self.to, self.header, self.data, self.options)
    }
}

impl SendOp<'_, &[u8]> {
    /// Copies the bytes and posts them.
    #[inline(always)]
    pub fn post(self) -> Result<()> {
        let Context { protocol, wires, .. } = self.context;
        let (Header { tag, immediate }, options) = (self.header, &self.options);
        let is_plain = immediate.is_none()
            && options.level == crate::Level::Inject
            && !options.fence
            && options.counter.is_none();
        if is_plain && protocol.inject_express(wires, self.to, (tag, self.data), options.batch) {
            return Ok(());
        }
        protocol.inject(wires, self.to, self.header, self.data, self.options)
    }
}

/// A receive that has not been posted, from [`Context::recv`] or [`Context::recv_claimed`].
#[must_use = "nothing happens until it is posted"]
#[derive(Debug)]
pub struct RecvOp<'c> {
    context: &'c mut Context,
    wanted: Wanted,
    buffer: Destination,
    user: u64,
    timeout: Option<Duration>,
}

impl RecvOp<'_> {
    /// A value of the caller's, returned in the completion.
    #[inline]
    pub fn user(self, user: u64) -> Self {
        Self { user, ..self }
    }

    /// Ends the receive as [`TimedOut`](crate::ErrorKind::TimedOut), at the first poll after this
    /// long, unless a message has matched it. While such a receive waits, each poll reads the clock.
    #[inline]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Posts the receive. If a message is waiting for it, the completion may be ready at once.
    #[inline(always)]
    pub fn post(self) -> Result<Request, Refused> {
        if let Some(timeout) = self.timeout {
            return self.post_within(timeout);
        }
        let Context { protocol, wires, .. } = self.context;
        match (self.wanted, self.buffer.0.try_into_owned()) {
            (Wanted::Filter(filter), Ok(buffer)) if protocol.can_line_up(&filter) => {
                Ok(protocol.line_up(filter, buffer, self.user))
            }
            (wanted, Ok(buffer)) => protocol.receive(wires, wanted, buffer.into(), self.user),
            (wanted, Err(payload)) => protocol.receive(wires, wanted, payload, self.user),
        }
    }

    fn post_within(self, timeout: Duration) -> Result<Request, Refused> {
        let Context { protocol, wires, .. } = self.context;
        let request = protocol.receive(wires, self.wanted, self.buffer.0, self.user)?;
        protocol.set_deadline(request, wires.now().saturating_add(timeout));
        Ok(request)
    }
}

/// A receive of many messages that has not been posted, from [`Context::recv_many`].
#[must_use = "nothing happens until it is posted"]
#[derive(Debug)]
pub struct RecvManyOp<'c> {
    context: &'c mut Context,
    filter: Filter,
    pool: Pool,
    user: u64,
}

impl RecvManyOp<'_> {
    /// A value of the caller's, returned in each of its completions.
    pub fn user(self, user: u64) -> Self {
        Self { user, ..self }
    }

    /// Posts the receive. Messages that were waiting for it may be ready at once.
    pub fn post(self) -> Result<Request> {
        let Context { protocol, wires, .. } = self.context;
        protocol.stand(wires, self.filter, self.pool, self.user)
    }
}
