//! A window, divided into slots of one message each, which iterations use in turn.
//!
//! Without `--verify` there is one slot. With it, each access in flight has its own.

use std::time::Instant;

use anyhow::{Context, Result};
use weftline::{RemoteWindow, Window, WindowOptions};

use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::{Note, Worker};

/// Where each iteration's bytes are.
#[derive(Clone, Copy)]
pub struct Layout {
    pub slots: u64,
    size: usize,
}

impl Layout {
    pub fn of(step: &Step) -> Self {
        Self { slots: if step.verify { step.tx_depth as u64 } else { 1 }, size: step.size }
    }

    #[inline]
    pub fn offset(self, iteration: u64) -> u64 {
        if self.slots == 1 { 0 } else { iteration % self.slots * self.size as u64 }
    }
}

/// The target's end.
pub struct Slots {
    pub layout: Layout,
    window: Window,
    /// With `--verify`, room for the copy of one slot.
    copy: Vec<u8>,
}

impl Slots {
    pub fn open(
        worker: &mut Worker,
        step: &Step,
        options: impl Into<WindowOptions>,
    ) -> Result<Self> {
        let layout = Layout::of(step);
        let len = layout.slots as usize * step.size;
        let memory = worker.device_memory(len)?.map_or_else(|| worker.context.allocate(len), Ok)?;
        let copy = vec![0; if step.verify { step.size } else { 0 }];
        Ok(Self { layout, window: worker.context.window(&memory, options)?, copy })
    }

    pub fn window(&self) -> &Window {
        &self.window
    }

    /// The note from which the partner can [`attach`].
    pub fn key(&self) -> Note {
        Some(self.window.key().to_string())
    }

    /// The last byte of the first slot.
    #[inline]
    pub fn last_byte(&self) -> Result<u8> {
        let mut byte = [0];
        self.window.memory().read(self.layout.size - 1, &mut byte)?;
        Ok(byte[0])
    }

    /// Puts an iteration's pattern in its slot.
    pub fn fill(&mut self, pattern: &Pattern, iteration: u64) -> Result<()> {
        pattern.fill(iteration, &mut self.copy);
        Ok(self.window.memory().write(self.layout.offset(iteration) as usize, &self.copy)?)
    }

    /// Checks an iteration's slot as it is now.
    pub fn check(&mut self, pattern: &Pattern, iteration: u64) -> Result<()> {
        self.window.memory().read(self.layout.offset(iteration) as usize, &mut self.copy)?;
        pattern.check(iteration, &self.copy)
    }

    /// Checks the first `len` bytes of an iteration's slot. A write's bytes land in any order, and
    /// may do so after its completion, so they are wrong only if they stay so for the timeout.
    pub fn expect(
        &mut self,
        worker: &mut Worker,
        pattern: &Pattern,
        iteration: u64,
        len: usize,
    ) -> Result<()> {
        let (offset, copy) = (self.layout.offset(iteration) as usize, &mut self.copy[..len]);
        let mut first_miss = None;
        loop {
            self.window.memory().read(offset, copy)?;
            // This wait has its own limit, and a better error than the conductor's.
            worker.progressed();
            let Err(wrong) = pattern.check(iteration, copy) else { return Ok(()) };
            if first_miss.get_or_insert_with(Instant::now).elapsed() >= worker.timeout() {
                return Err(wrong);
            }
            worker.poll()?;
        }
    }

    /// Waits until the window has closed, so that its memory is not locked during the next size.
    pub fn close(self, worker: &mut Worker) -> Result<()> {
        let closing = worker.context.close_window(&self.window)?;
        Ok(worker.wait(|worker| Ok(worker.context.take_request(closing)))?.result?)
    }
}

/// The origin's end: the partner's window, once it is ready for use.
pub fn attach(worker: &mut Worker, key: Note) -> Result<RemoteWindow> {
    let key = key.context("no window key came")?.parse()?;
    let window = worker.context.attach(worker.partner.peer(), &key)?;
    worker.wait(|worker| Ok(worker.context.window_info(window)?))?;
    Ok(window)
}
