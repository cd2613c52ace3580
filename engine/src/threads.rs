//! A pinned thread for each context.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::{Completion, Context, Endpoint, Error, ErrorKind, Result, Token, Waker};

/// Asks an endpoint's threads to return. A panic or an error in one of them raises it too.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<(AtomicBool, Vec<Waker>)>);

impl Stop {
    /// Asks every thread to return, and wakes those that are [idle](Context::idle).
    pub fn raise(&self) {
        self.0.0.store(true, Ordering::Release);
        self.0.1.iter().for_each(Waker::wake);
    }

    /// Whether it has been raised.
    #[inline]
    pub fn is_raised(&self) -> bool {
        self.0.0.load(Ordering::Acquire)
    }
}

/// The threads that run an endpoint's contexts. Dropping it stops them and waits for them.
#[derive(Debug)]
#[must_use = "dropping it stops the threads"]
pub struct Threads<T> {
    handles: Vec<JoinHandle<Option<Result<T>>>>,
    stop: Stop,
}

impl<T> Threads<T> {
    /// Asks every thread to return.
    pub fn stop(&self) {
        self.stop.raise();
    }

    /// The signal that [`stop`](Self::stop) raises, for a handler or another thread to hold.
    pub fn stop_signal(&self) -> Stop {
        self.stop.clone()
    }

    /// Waits for every thread, and returns what each returned, in the order of their contexts.
    /// If any panicked or failed, it returns that error, a panic first.
    pub fn join(mut self) -> Result<Vec<T>> {
        let ended = self.handles.drain(..).filter_map(|handle| handle.join().ok().flatten());
        let mut results: Vec<_> = ended.collect();
        results.sort_by_key(
            |result| !matches!(result, Err(error) if error.kind() == ErrorKind::Panicked),
        );
        results.into_iter().collect()
    }
}

impl<T> Drop for Threads<T> {
    fn drop(&mut self) {
        for handle in self.handles.drain(..) {
            self.stop.raise();
            if let Ok(Some(Err(error))) = handle.join() {
                tracing::error!("{error}");
            }
        }
    }
}

impl Endpoint {
    /// Runs `body` once for each context, on a thread of its own that is pinned to the context's
    /// [core](Self::cores). It returns when all of the contexts are open; if one cannot be, no body
    /// runs.
    pub fn spawn<T, F>(&self, body: F) -> Result<Threads<T>>
    where
        T: Send + 'static,
        F: Fn(&mut Context, &Stop) -> Result<T> + Send + Sync + 'static,
    {
        let tokens = (0..self.contexts()).map(|index| self.token(index));
        let tokens = tokens.collect::<Result<Vec<Token>>>()?;
        let body = Arc::new(body);
        let desks = self.shared().desks[..tokens.len()].iter();
        let wakers = desks.map(|desk| Waker(Arc::clone(&desk.alarm))).collect();
        let stop = Stop(Arc::new((AtomicBool::new(false), wakers)));
        let mut threads = Threads { handles: Vec::new(), stop };
        // Declared after `threads`, so that an early return lets them go before it waits for them.
        let mut gates = Vec::new();
        for token in tokens {
            let (opened, has_opened) = mpsc::sync_channel(1);
            let (gate, may_run) = mpsc::sync_channel(1);
            let (body, stop, index) = (Arc::clone(&body), threads.stop.clone(), token.index());
            let run = move || {
                let mut context =
                    token.open_pinned().map_err(|error| opened.send(Err(error))).ok()?;
                opened.send(Ok(())).ok()?;
                may_run.recv().ok()?;
                let result = catch_unwind(AssertUnwindSafe(|| body(&mut context, &stop)))
                    .unwrap_or_else(|panic| Err(panicked(index, &*panic)));
                Some(result.inspect_err(|_| stop.raise()))
            };
            let thread = std::thread::Builder::new().name(format!("weftline-{index}"));
            let cannot = |error| Error::resources(format!("cannot start a thread: {error}"));
            threads.handles.push(thread.spawn(run).map_err(cannot)?);
            gates.push(gate);
            has_opened.recv().unwrap_or_else(|_| Err(panicked(index, &())))?;
        }
        gates.into_iter().for_each(|gate| _ = gate.send(()));
        Ok(threads)
    }

    /// As [`spawn`](Self::spawn), with the polling loop run for you until the threads are stopped.
    /// `start` makes a thread's state and posts its first operations, `handle` gets each
    /// completion, and [`join`](Threads::join) returns the states.
    ///
    /// ```
    /// use weftline::{Endpoint, Filter, Kind};
    ///
    /// let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    /// let echo = endpoint.spawn_polling(
    ///     |context| Ok(context.recv(Filter::untagged(), vec![0; 256]).post().map(|_| 0_u64)?),
    ///     |served, context, done| {
    ///         if let (Kind::Recv, Some(client)) = (done.kind, done.source) {
    ///             *served += u64::from(context.inject(client, done.data()).post().is_ok());
    ///             context.recv(Filter::untagged(), done.buffer.unwrap()).post()?;
    ///         }
    ///         Ok(())
    ///     },
    /// )?;
    /// echo.stop();
    /// assert_eq!(echo.join()?, [0]);
    /// # Ok::<(), weftline::Error>(())
    /// ```
    pub fn spawn_polling<T, S, H>(&self, start: S, handle: H) -> Result<Threads<T>>
    where
        T: Send + 'static,
        S: Fn(&mut Context) -> Result<T> + Send + Sync + 'static,
        H: Fn(&mut T, &mut Context, Completion) -> Result<()> + Send + Sync + 'static,
    {
        self.spawn(move |context, stop| {
            let mut state = start(context)?;
            while !stop.is_raised() {
                // Only those ready now: a handler's own posts can complete at once, without end.
                for _ in 0..context.idle(Duration::MAX) {
                    let Some(completion) = context.take() else { break };
                    handle(&mut state, context, completion)?;
                }
            }
            Ok(state)
        })
    }
}

fn panicked(index: usize, panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(ErrorKind::Panicked, format!("the thread of context {index} panicked: {text}"))
}
