//! The bytes that sends and writes carry, and the count of those in flight.

use anyhow::Result;
use weftline::{Buffer, ErrorKind, Kind, Memory, Payload, Refused, Request, SharedBuffer};

use super::timing::How;
use crate::worker::Worker;

/// One buffer that every operation shares, or one for each operation in flight.
pub struct Source {
    shared: Option<SharedBuffer>,
    /// With `--use_cuda`, what they share in its place.
    device: Option<Memory>,
    spare: Vec<Buffer>,
    /// Like `in_flight`, it counts only those that complete.
    depth: usize,
    in_flight: usize,
    flushing: usize,
    /// How many flushes have completed.
    pub flushed: u64,
}

impl Source {
    /// For `depth` operations at once. Only with `distinct` can their bytes differ.
    pub fn new(worker: &Worker, size: usize, depth: usize, distinct: bool) -> Result<Self> {
        let device = worker.device_memory(size)?;
        let mut spare = match device {
            Some(_) => Vec::new(),
            None => buffers(worker, if distinct { depth } else { 1 }, size)?,
        };
        let shared = spare.pop_if(|_| !distinct).map(SharedBuffer::new);
        Ok(Self { shared, device, spare, depth, in_flight: 0, flushing: 0, flushed: 0 })
    }

    /// Posts one operation, unless the depth is reached or the engine is full. `prepare` is given
    /// the buffer first, if it is a distinct one.
    #[inline(always)]
    pub fn try_post(
        &mut self,
        how: How,
        prepare: impl FnOnce(&mut [u8]),
        post: impl FnOnce(Payload) -> Result<Request, Refused>,
    ) -> Result<bool> {
        if self.in_flight == self.depth {
            return Ok(false);
        }
        let payload = match (&self.shared, &self.device) {
            (Some(shared), _) => shared.into(),
            (None, Some(memory)) => memory.into(),
            (None, None) => {
                let mut buffer = self.spare.pop().expect("every buffer not in flight is spare");
                prepare(&mut buffer);
                buffer.into()
            }
        };
        match post(payload) {
            Ok(_) => self.in_flight += usize::from(!how.silent),
            Err(refused) if refused.is_full() => {
                self.spare.extend(refused.buffer);
                return Ok(false);
            }
            Err(refused) => return Err(refused.error.into()),
        }
        Ok(true)
    }

    /// Posts a flush of everything so far, and polls first if it must.
    #[inline]
    pub fn flush(&mut self, worker: &mut Worker) -> Result<()> {
        while let Err(error) = worker.context.flush(worker.partner.peer()) {
            if error.kind() != ErrorKind::Full {
                return Err(error.into());
            }
            worker.poll()?;
            self.reap(worker)?;
        }
        self.flushing += 1;
        Ok(())
    }

    /// Takes every completion of the tx half that is ready.
    #[inline]
    pub fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        while let Some(done) = worker.context.take_tx() {
            done.result?;
            if done.kind == Kind::Flush {
                self.flushing -= 1;
                self.flushed += 1;
            } else {
                self.spare.extend(done.buffer);
                self.in_flight -= 1;
            }
            worker.progressed();
        }
        Ok(())
    }

    /// Waits until nothing is in flight.
    pub fn drain(&mut self, worker: &mut Worker) -> Result<()> {
        worker.wait(|worker| {
            self.reap(worker)?;
            Ok((self.in_flight + self.flushing == 0).then_some(()))
        })
    }
}

/// All the buffers of a new pool.
pub fn buffers(worker: &Worker, count: usize, size: usize) -> Result<Vec<Buffer>> {
    let pool = worker.context.pool(count, size)?;
    Ok(std::iter::from_fn(|| pool.take()).collect())
}
