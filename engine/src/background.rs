//! A context that the engine polls, so that windows are served while the user's threads compute.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::{Context, Endpoint, Error, Memory, Result, Waiting, Waker, Window, WindowOptions};

/// How long the thread spins after the last traffic.
const SPIN: Duration = Duration::from_micros(200);

type Job = Box<dyn FnOnce(&mut Context) + Send>;

/// An extra rx context on a thread of the engine's, from [`Endpoint::background`]. Puts, gets,
/// atomics and notifications on its windows finish on every transport though no other thread polls.
///
/// It takes no messages, and is not among the endpoint's numbered contexts. Its thread spins while
/// there is traffic, and sleeps when there is none. Dropping it closes its windows.
#[derive(Debug)]
pub struct Background {
    jobs: Option<SyncSender<Job>>,
    thread: Option<JoinHandle<()>>,
    waker: Waker,
}

impl Endpoint {
    /// Starts the endpoint's background context. There is one, and it starts once.
    pub fn background(&self) -> Result<Background> {
        let (token, cpus) = (self.background_token()?, self.spare_cpus());
        let ((jobs, inbox), (opened, has_opened)) = (mpsc::sync_channel(1), mpsc::sync_channel(1));
        let run = move || {
            // If it cannot leave an inherited pin it still works, only slowly.
            let _ = weftline_topology::confine_current_thread(&cpus);
            match token.open() {
                Ok(context) => _ = opened.send(Ok(())).map(|()| serve(context, &inbox)),
                Err(error) => _ = opened.send(Err(error)),
            }
        };
        let thread = std::thread::Builder::new().name("weftline-background".to_owned()).spawn(run);
        let thread =
            thread.map_err(|error| Error::resources(format!("cannot start a thread: {error}")))?;
        let waker = Waker(Arc::clone(&self.shared().desks[self.contexts()].alarm));
        let background = Background { jobs: Some(jobs), thread: Some(thread), waker };
        has_opened.recv().map_err(Error::resources)?.map(|()| background)
    }
}

fn serve(mut context: Context, jobs: &Receiver<Job>) {
    // Nobody waits here for a counter, so what the NIC counts need not wake it.
    context.waiting = Waiting::SpinThenSleep(SPIN);
    loop {
        match jobs.try_recv() {
            Ok(job) => job(&mut context),
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => context.idle_past_completions(),
        }
    }
}

impl Background {
    /// As [`Context::window`], for a window that is served in the background.
    pub fn window(&self, memory: &Memory, options: impl Into<WindowOptions>) -> Result<Window> {
        let (memory, options) = (memory.clone(), options.into());
        self.run(move |context| context.window(&memory, options))
    }

    /// Calls `job` on the background thread, and waits for it. This is how its windows are closed
    /// and changed, and their events taken. Nothing is served until the job returns or polls.
    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Context) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = mpsc::sync_channel(1);
        let job: Job = Box::new(move |context| {
            _ = answer.send(catch_unwind(AssertUnwindSafe(|| job(context))))
        });
        let _ = self.jobs.as_ref().expect("only drop takes it").send(job);
        self.waker.wake();
        answered
            .recv()
            .expect("the background thread has panicked")
            .unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.jobs = None;
        self.waker.wake();
        let other =
            self.thread.take().filter(|thread| thread.thread().id() != std::thread::current().id());
        if other.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the background thread panicked");
        }
    }
}
