//! The bytes that sends and writes carry, and the count of those in flight.

use anyhow::Result;
use weftline::{Buffer, Payload, Refused, Request, SharedBuffer};

use crate::worker::Worker;

/// One buffer that every operation shares, or one for each operation in flight.
pub struct Source {
    shared: Option<SharedBuffer>,
    spare: Vec<Buffer>,
    depth: usize,
    in_flight: usize,
}

impl Source {
    /// For `depth` operations at once. Only with `distinct` can their bytes differ.
    pub fn new(worker: &Worker, size: usize, depth: usize, distinct: bool) -> Result<Self> {
        let mut spare = buffers(worker, if distinct { depth } else { 1 }, size)?;
        let shared = spare.pop_if(|_| !distinct).map(SharedBuffer::new);
        Ok(Self { shared, spare, depth, in_flight: 0 })
    }

    /// Posts one operation, unless the depth is reached or the engine is full. `prepare` is given
    /// the buffer first, if it is a distinct one.
    #[inline]
    pub fn try_post(
        &mut self,
        prepare: impl FnOnce(&mut [u8]),
        post: impl FnOnce(Payload) -> Result<Request, Refused>,
    ) -> Result<bool> {
        if self.in_flight == self.depth {
            return Ok(false);
        }
        let payload = match &self.shared {
            Some(shared) => shared.into(),
            None => {
                let mut buffer = self.spare.pop().expect("every buffer not in flight is spare");
                prepare(&mut buffer);
                buffer.into()
            }
        };
        match post(payload) {
            Ok(_) => self.in_flight += 1,
            Err(refused) if refused.is_full() => {
                self.spare.extend(refused.buffer);
                return Ok(false);
            }
            Err(refused) => return Err(refused.error.into()),
        }
        Ok(true)
    }

    /// Takes every completion of the tx half that is ready.
    #[inline]
    pub fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        while let Some(done) = worker.context.take_tx() {
            done.result?;
            self.spare.extend(done.buffer);
            self.in_flight -= 1;
            worker.progressed();
        }
        Ok(())
    }

    /// Waits until nothing is in flight.
    pub fn drain(&mut self, worker: &mut Worker) -> Result<()> {
        worker.wait(|worker| self.reap(worker).map(|()| (self.in_flight == 0).then_some(())))
    }
}

/// All the buffers of a new pool.
pub fn buffers(worker: &Worker, count: usize, size: usize) -> Result<Vec<Buffer>> {
    let pool = worker.context.pool(count, size)?;
    Ok(std::iter::from_fn(|| pool.take()).collect())
}
