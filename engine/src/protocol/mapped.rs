//! Accesses to a window that this process has mapped: one copy, or one atomic instruction.
//!
//! They are done inside the link's gate, so the target knows when none can be under way.

use weftline_transport::LinkId;

use super::Protocol;
use super::operation::{Awaits, Options};
use super::outgoing::Step;
use super::plan::{Access, Plan, Verb};
use super::wire::Frame;
use crate::wires::Wires;
use crate::{Error, ErrorKind, Level, Memory, Payload, RemoteWindow, Result, atomic};

/// A fetching atomic leaves the old value in the payload, as an answer from the target would.
#[inline(always)]
fn touch(window: &Memory, access: &Access, payload: &mut Payload) -> Result<()> {
    let mut at = 0;
    for (offset, len) in access.ranges.iter(payload.len()) {
        let offset = offset as usize;
        match access.verb {
            Verb::Write => payload.copy_to(at, window, offset, len)?,
            Verb::Read => payload.copy_from(at, window, offset, len)?,
            Verb::Atomic { spec, fetch } => {
                for step in (0..len).step_by(spec.size()) {
                    let operand = &mut [0; 8][..spec.size()];
                    payload.copy_out(at + step, operand);
                    let old = window.apply(offset + step, spec, atomic::operand(operand))?;
                    if fetch {
                        payload.copy_in(0, &old.to_le_bytes()[..spec.size()])?;
                    }
                }
            }
        }
        at += len;
    }
    Ok(())
}

impl Protocol {
    /// Does an access that needs no record, if nothing is in its way. Returns its result if it did.
    #[inline(always)]
    pub(super) fn touch_at_once(
        &mut self,
        wires: &mut Wires,
        (id, window): (LinkId, u32),
        (access, plan): (&Access, &Plan),
        payload: &mut Payload,
        options: &Options,
    ) -> Option<Result<()>> {
        let (window, link) = (&self.remote_windows[window], &mut self.links[id]);
        let awaits_note =
            plan.note.is_some() && options.level > Level::Inject && !access.verb.fetches();
        if awaits_note || options.fence || !link.is_clear() || !payload.is_buffer() {
            return None;
        }
        wires.inside(link.wire, |wires| {
            // The note is not published until the link is submitted, which is after the copy.
            if let Some(note) = plan.note {
                link.write(wires, Frame::Notify { key: window.key, note, ack: false }, 0, false)?;
                link.effects.frames = link.sent;
            }
            Some(touch(window.mapped.as_ref().expect("its plan says so"), access, payload))
        })?
    }

    pub(super) fn start_mapped(&mut self, wires: &mut Wires, index: u32, job_index: u32) -> Step {
        let (op, job) = (&mut self.ops[index], &self.jobs[job_index]);
        let (id, window) = (op.link, self.remote_windows[job.window].mapped.as_ref());
        let window = window.expect("its plan says so");
        let touched =
            wires.inside(self.links[id].wire, |_| touch(window, &job.access, &mut op.payload));
        match touched {
            None => {
                self.fault(id, "it closed the link".to_owned());
                return Step::Later;
            }
            Some(Err(error)) => self.end(index, Err(error)),
            Some(Ok(())) => {
                op.awaits = Awaits::Nothing;
                self.mark_started(id, job_index);
                self.reach(index);
                self.serve_link(wires, id);
            }
        }
        Step::Taken
    }

    pub(crate) fn shared_memory(&self, handle: RemoteWindow) -> Result<Option<Memory>> {
        let window = self.attached(handle)?;
        let Some(terms) = &window.terms else { return Ok(None) };
        let link = &self.links[window.link.expect("a window without a link has failed")];
        let obstacle = match &window.mapped {
            _ if !terms.direct => "its owner did not make it with shared_window",
            Some(memory) => return Ok(Some(memory.clone())),
            None if link.wire.is_shm() => "it could not be mapped, as the log says",
            None => "the link to it is not on shared memory; use reads and writes",
        };
        let text = format!("the window of {} gives no direct access: {obstacle}", link.peer_name);
        Err(Error::new(ErrorKind::Unsupported, text))
    }
}
