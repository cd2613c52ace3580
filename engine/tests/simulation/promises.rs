//! A completion never promises more than is true.
//!
//! Completions, flushes and fences *lift* operations to a level. One at `Delivery` is looked for at
//! its target before anything polls again. One at `Transmit` is looked for when the run ends.

use weftline::Level;

use crate::model::{Promise, Run, State, Task};

impl Run {
    pub fn lift(&mut self, id: usize, level: Level, by: (&'static str, usize)) {
        let op = &mut self.ops[id];
        if matches!(op.state, State::Failed(_)) || level == Level::Inject {
            return;
        }
        op.transmitted = true;
        if level >= Level::Delivery && op.delivered_at.is_none() {
            self.promises.push(Promise { op: id, by });
        }
    }

    /// Whether a fence on one link keeps `later` from starting until `earlier` has taken effect.
    pub fn is_fenced_after(&self, earlier: usize, later: usize) -> bool {
        let (first, second) = (&self.ops[earlier], &self.ops[later]);
        (first.from, first.to) == (second.from, second.to)
            && second.fence.is_some_and(|fence| earlier < fence)
            && self.channels[&(first.from, first.to)].lost_at < first.posted_at
    }

    /// An operation has reached `level`, and with it all that its fence made it wait for.
    pub fn lift_before_fence(&mut self, id: usize, level: Level, by: &'static str) {
        let op = &self.ops[id];
        if op.fence.is_none() {
            return;
        }
        for earlier in self.channels[&(op.from, op.to)].ops.clone() {
            let other = &self.ops[earlier];
            if other.delivered_at.is_none()
                && !other.message().is_some_and(|message| message.is_long())
                && self.is_fenced_after(earlier, id)
            {
                self.saw("lifted by a fence");
                self.lift(earlier, level, (by, id));
            }
        }
    }

    /// Something of an operation has been seen at its target, so it has started.
    pub fn on_effect(&mut self, id: usize) {
        self.lift_before_fence(id, Level::Delivery, "the effect of fenced op");
    }

    /// An operation has not had an effect that it should have had. That is right only if it fails,
    /// and its failure may be in a queue that has not been read.
    pub fn miss(&mut self, id: usize, complaint: String) {
        match self.ops[id].state {
            State::Succeeded => panic!("{}: {complaint}", self.describe(id)),
            State::Pending => self.ops[id].doom = Some(complaint),
            State::Failed(_) => {}
        }
    }

    /// Looks for everything that has been promised since the last poll.
    pub fn keep_promises(&mut self) {
        while let Some(Promise { op: id, by: (what, which) }) = self.promises.pop() {
            if self.ops[id].delivered_at.is_some() {
                continue;
            }
            let lack = match self.ops[id].task {
                Task::Message(_) => self.lack_of_message(id),
                Task::Access(_) => self.lack_of_access(id, true),
            };
            match lack {
                Some(lack) => self.miss(id, format!("{lack} at {what} {which}")),
                None if self.ops[id].state == State::Pending => {}
                None => self.ops[id].delivered_at = Some(self.tick()),
            }
        }
    }

    /// Whether an operation must have all of its effects before the run ends.
    pub fn is_due(&self, id: usize) -> bool {
        let op = &self.ops[id];
        op.state == State::Succeeded
            && !self.actors[op.to].gone
            && (op.transmitted || !self.is_disturbed(op.from, op.to))
    }
}
