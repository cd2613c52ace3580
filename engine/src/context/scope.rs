//! Operations on borrowed slices.
//!
//! A payload over a slice has no lifetime, so three things keep it from outliving the borrow. It goes
//! straight into an operation, from which no completion or refusal returns it. The scope never gives out
//! `&mut Context`, so the context stays where it is. And the scope's end, which no caller can skip, waits
//! until the context holds no such payload.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::time::Duration;

use super::{Claim, Context, RecvOp, RmaOp, SendOp};
use crate::{
    Completion, Counter, Destination, Error, ErrorKind, Filter, Payload, Ranges, RemoteWindow,
    Request, Result, Target,
};

/// A context whose operations use slices that are borrowed for `'env`, from [`Context::scope`].
///
/// Their completions have no buffer.
pub struct Scope<'scope, 'env> {
    context: &'scope mut Context,
    /// Both are invariant: no borrow can be shortened, and no two scopes can be swapped.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl Context {
    /// Runs `body`, whose operations may use borrowed slices with no copy, and then polls until they
    /// have let go of them, even if it panics. Completions that it has not taken stay in their queues.
    ///
    /// When `body` ends, its receives that have not matched are cancelled. Its other operations get the
    /// endpoint's timeout. Then their links are cut, and the result is
    /// [`TimedOut`](ErrorKind::TimedOut), unless `body` has failed. If a NIC cannot be made to let go of
    /// a slice, the process aborts.
    ///
    /// ```
    /// use std::time::Duration;
    /// use weftline::{Endpoint, Tag};
    ///
    /// let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    /// let myself = endpoint.insert(&endpoint.address())?;
    /// let mut context = endpoint.token(0)?.open()?;
    ///
    /// let (question, mut answer) = (*b"weft", [0; 4]);
    /// context.scope(|scope| {
    ///     let receive = scope.recv(Tag(1), &mut answer).post()?;
    ///     scope.send(myself, &question).tag(Tag(1)).silent().post()?;
    ///     scope.wait(receive, Duration::from_secs(10))?.ok()
    /// })?;
    /// assert_eq!(answer, question);
    /// # Ok::<(), weftline::Error>(())
    /// ```
    pub fn scope<'env, T>(
        &mut self,
        body: impl for<'scope> FnOnce(&mut Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let mut unwinding = Unwinding { context: self, armed: true };
        let result = body(&mut Scope { context: unwinding.context, lifetimes: PhantomData });
        let reclaimed = unwinding.context.reclaim();
        unwinding.armed = false;
        result.and_then(|value| reclaimed.map(|()| value))
    }

    /// Returns only when no operation holds a borrowed slice.
    fn reclaim(&mut self) -> Result<()> {
        let mut left = std::mem::take(&mut self.borrowers);
        left.clear();
        left.extend(self.protocol.borrowers(&self.wires));
        left.retain(|&request| !self.protocol.cancel(request));
        let result = if left.is_empty() { Ok(()) } else { self.outwait(&mut left) };
        self.borrowers = left;
        result
    }

    /// Gives these operations the timeout to end, and then ends whichever still hold a slice.
    fn outwait(&mut self, left: &mut Vec<Request>) -> Result<()> {
        let timeout = self.endpoint.shared().settings.timeout;
        if !self.wires.platform.is_dead() {
            let _ = self.poll_until(timeout, |context| {
                while left.pop_if(|it| !context.protocol.is_pending(*it)).is_some() {}
                Ok(left.is_empty().then_some(()))
            });
        }
        let mut result = Ok(());
        while let Some(request) = self.first_borrower() {
            result = result.and_then(|()| {
                let why = self.protocol.explain(request);
                let text = format!("a scope cut a link {timeout:?} after its end, since {why}");
                Err(Error::new(ErrorKind::TimedOut, text))
            });
            self.protocol.cut_borrowers(&mut self.wires);
            match self.wires.platform.is_dead() {
                true => _ = self.protocol.poll(&mut self.wires),
                false => _ = self.poll(),
            }
        }
        result
    }

    fn first_borrower(&self) -> Option<Request> {
        self.protocol.borrowers(&self.wires).next()
    }
}

/// Ends a scope that panics. A second panic in here aborts the process.
struct Unwinding<'c> {
    context: &'c mut Context,
    armed: bool,
}

impl Drop for Unwinding<'_> {
    fn drop(&mut self) {
        if self.armed {
            let _ = self.context.reclaim();
        }
    }
}

impl<'env> Scope<'_, 'env> {
    fn source(bytes: &'env [u8]) -> Payload {
        // SAFETY: `'env` outlasts the scope, and the payload is not used after that: see the module.
        unsafe { Payload::borrowed(bytes.into(), false) }
    }

    fn destination(bytes: &'env mut [u8]) -> Destination {
        // SAFETY: as above, and the borrow is exclusive.
        Destination(unsafe { Payload::borrowed(bytes.into(), true) })
    }

    /// As [`Context::send`].
    pub fn send(&mut self, to: impl Into<Target>, bytes: &'env [u8]) -> SendOp<'_, Payload> {
        self.context.send(to, Self::source(bytes))
    }

    /// As [`Context::recv`].
    pub fn recv(&mut self, filter: impl Into<Filter>, bytes: &'env mut [u8]) -> RecvOp<'_> {
        self.context.recv(filter, Self::destination(bytes))
    }

    /// As [`Context::recv_claimed`].
    pub fn recv_claimed(&mut self, claim: Claim, bytes: &'env mut [u8]) -> RecvOp<'_> {
        self.context.recv_claimed(claim, Self::destination(bytes))
    }

    /// As [`Context::write`].
    pub fn write(
        &mut self,
        window: RemoteWindow,
        to: impl Into<Ranges>,
        bytes: &'env [u8],
    ) -> RmaOp<'_> {
        self.context.write(window, to, Self::source(bytes))
    }

    /// As [`Context::read`].
    pub fn read(
        &mut self,
        window: RemoteWindow,
        from: impl Into<Ranges>,
        bytes: &'env mut [u8],
    ) -> RmaOp<'_> {
        self.context.read(window, from, Self::destination(bytes))
    }

    /// As [`Context::poll`].
    pub fn poll(&mut self) -> usize {
        self.context.poll()
    }

    /// As [`Context::take`].
    pub fn take(&mut self) -> Option<Completion> {
        self.context.take()
    }

    /// As [`Context::wait`].
    pub fn wait(&mut self, request: Request, timeout: Duration) -> Result<Completion> {
        self.context.wait(request, timeout)
    }

    /// As [`Context::wait_counter`].
    pub fn wait_counter(
        &mut self,
        counter: &Counter,
        threshold: u64,
        timeout: Duration,
    ) -> Result<u64> {
        self.context.wait_counter(counter, threshold, timeout)
    }
}

/// There is no `DerefMut`: with it, the context could be swapped for another and forgotten.
impl Deref for Scope<'_, '_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        self.context
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.context).finish()
    }
}
